import json
import re
import shutil
from dataclasses import asdict

import helpers
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers

import cfg
import gpt2
import patch
import probe
import robust
import sample
import train
from nanocfg import checkpoint, contract, judge
from nanocfg.training import huggingface, own_model

# ------------------------------------------------------------------------------------------- GPT-2


@pytest.mark.slow
def test_terminals_become_gpt2_tokens():
    assert huggingface.vocabulary(cfg.load("demo")).ids == (50256, 16, 17, 18)
    assert huggingface.encoding().encode("Hello world") == [15496, 995]
    with pytest.raises(ValueError, match="'cfg3f' is 3 GPT-2 tokens"):
        huggingface.vocabulary(cfg.parse("S -> 'a' | 'cfg3f'"))


@pytest.mark.slow
def test_gpt2_weights_give_equal_logits_and_start_a_run(tmp_path, monkeypatch):
    theirs = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(n_layer=2, n_head=2, n_embd=16, n_positions=96, initializer_range=0.3)
    ).eval()
    theirs.save_pretrained(tmp_path / "hf")
    x = torch.randint(50257, (2, 20))
    transformers.AutoTokenizer.from_pretrained("openai-community/gpt2").save_pretrained(tmp_path / "hf")
    flags = f"--init_from {tmp_path}/hf --block_size 80 --max_iters 1 --batch_size 2 --eval_samples 2 --learning_rate 0 --muon_rate 0"
    train.main([*flags.split(), "--out_dir", str(tmp_path)])
    run = checkpoint.load(tmp_path)
    torch.testing.assert_close(run.gpt(x), theirs(x).logits, atol=1e-4, rtol=0)
    assert run.vocabulary.bos == 50256 and run.log[0]["kl"] > 5


# --------------------------------------------------------------------------------------- coming in

HEADS = {"num_attention_heads": 2}
KINDS = {
    "gpt2": HEADS,
    "llama": HEADS | {"intermediate_size": 32},
    "gpt_neox": HEADS | {"intermediate_size": 32},
    "mamba": {},
    "rwkv": {},
}
WORDS = ["<unk>", "3", "<s>", "1", "</s>", "2", "x", "xx"]


def source(folder, kind="llama", **options):
    """Save a tiny model whose every weight matters, with a tokenizer."""
    torch.manual_seed(0)
    shape = {"vocab_size": 8, "hidden_size": 16, "num_hidden_layers": 2, "bos_token_id": 2, "eos_token_id": 4}
    config = transformers.AutoConfig.for_model(kind, **shape | KINDS.get(kind, {}) | options)
    theirs = transformers.AutoModelForCausalLM.from_config(config)
    for p in theirs.parameters():
        p.data += 0.2 * torch.randn_like(p)
    theirs.save_pretrained(folder)

    pieces = tokenizers.models.BPE({word: i for i, word in enumerate(WORDS)}, [("x", "x")], unk_token="<unk>")
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(pieces), **special)
    tokenizer.save_pretrained(folder)
    return theirs.eval()


def imported(tmp_path, *flags):
    words = ["--init_from", tmp_path / "hf", "--out_dir", tmp_path / "run", "--max_iters", 0, "--block_size", 24]
    train.main(list(map(str, [*words, "--batch_size", 2, "--eval_samples", 0, "--dtype", "float32", *flags])))
    return checkpoint.load(tmp_path / "run")


def refused(tmp_path, *flags):
    message = helpers.refusal(lambda _: imported(tmp_path, *flags))
    assert not (tmp_path / "run").exists()
    return message


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options", "variant"),
    [
        ("gpt2", {}, "abs"),
        ("gpt2", {"tie_word_embeddings": False}, "abs"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "gpt2"),
        *((kind, {}, kind) for kind in ("llama", "gpt_neox", "mamba", "rwkv")),
    ],
)
def test_an_imported_model_is_the_source(kind, options, variant, tmp_path):
    theirs = source(tmp_path / "hf", kind, **options)
    imported(tmp_path)
    shutil.rmtree(tmp_path / "hf")  # the run needs nothing else
    run, x = checkpoint.load(tmp_path / "run"), torch.randint(8, (2, 20))
    assert (run.variant, run.vocabulary.ids, run.vocabulary.bos) == (variant, (4, 3, 5, 1), 2)
    torch.testing.assert_close(run.gpt(x), theirs(x).logits, atol=1e-4, rtol=0)

    # Layer 0 is the embeddings.
    embeddings = theirs.get_input_embeddings()(x) + (theirs.transformer.wpe.weight[:20] if kind == "gpt2" else 0)
    torch.testing.assert_close(run.gpt.hidden(x, [0])[0], embeddings)
    assert run.gpt.state_shape == (3, 16)

    # Generation draws from the same distribution.
    rows, logp = run.gpt.generate([[2], [2, 3, 5]], 10)
    true = theirs(torch.tensor(rows)).logits.log_softmax(-1).gather(2, torch.tensor(rows)[:, 1:, None])
    assert logp == pytest.approx([true[0].sum().item(), true[1, 2:].sum().item()], abs=1e-3)

    assert not any(map(torch.equal, run.gpt.parameters(), run.untrained().gpt.parameters()))


@pytest.mark.slow
def test_an_imported_model_is_fine_tuned_resumed_and_analysed(trained, tmp_path):
    source(tmp_path / "hf")
    (tmp_path / "g").write_text((trained / "small.cfg").read_text().translate(str.maketrans("abc", "123")))
    flags = ["--grammar", tmp_path / "g", "--decay_fraction", 0, "--eval_samples", 8]
    imported(tmp_path, *flags, "--max_iters", 2)
    resumed = imported(tmp_path, *flags, "--max_iters", 20)
    whole = imported(tmp_path, *flags, "--max_iters", 20, "--overwrite", "true")
    torch.testing.assert_close(resumed.gpt.state_dict(), whole.gpt.state_dict(), atol=0, rtol=0)
    assert resumed.log[-1]["kl"] < 0.6 * resumed.log[0]["kl"]

    stages = {sample: "", probe: "--fit_samples 30 --masks diagonal", patch: "", robust: "--temperatures 1"}
    for stage, options in stages.items():
        stage.main(["--ckpt", str(tmp_path / "run"), "--num_samples", "8", *options.split()])
        assert json.loads((tmp_path / "run" / f"{stage.__name__}.json").read_text())["step"] == 20


def test_a_stage_says_how_to_import(tmp_path):
    source(tmp_path)
    assert f"train.py --init_from {tmp_path} " in helpers.refusal(probe.main, "--ckpt", tmp_path)


@pytest.mark.parametrize("terminal", ["xxx", "q", "</s>"])
def test_a_terminal_that_is_not_one_token_is_named(terminal, tmp_path):
    source(tmp_path / "hf")
    (tmp_path / "g").write_text(f"S -> 'xx' '{terminal}'")
    assert f"no single token of its own for {terminal!r}" in refused(tmp_path, "--grammar", tmp_path / "g")


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_folder_without_a_tokenizer_is_refused(kind, tmp_path):
    source(tmp_path / "hf", kind)
    for path in (tmp_path / "hf").glob("*token*"):
        path.unlink()
    assert "give the ids" in refused(tmp_path)
    assert imported(tmp_path, "--ids", "BOS=2", "EOS=4", "1=3", "2=5", "3=1").vocabulary.ids == (4, 3, 5, 1)


def test_a_model_that_is_not_whole_or_not_causal_is_refused(tmp_path):
    source(tmp_path / "hf")
    edit_config(tmp_path / "hf", num_hidden_layers=3)
    assert "has no weights for" in refused(tmp_path)
    source(tmp_path / "hf", "bert", **KINDS["llama"])
    assert re.search("can see the future.*cannot do this with that architecture", refused(tmp_path))


def test_a_repository_chooses_no_code_to_run(tmp_path):
    source(tmp_path / "hf")
    (tmp_path / "hf" / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    edit_config(tmp_path / "hf", model_type="own", auto_map={"AutoConfig": "own.C", "AutoModelForCausalLM": "own.M"})
    assert "needs code of its own" in refused(tmp_path)
    edit_config(tmp_path / "hf", model_type="llama", auto_map={}, attn_implementation="flash_attention_2")
    assert imported(tmp_path).gpt.net.inner.config._attn_implementation == "sdpa"
    assert not (tmp_path / "ran").exists()


def test_a_format_4_checkpoint_opens_whole_and_resumes(tmp_path):
    shutil.copy(helpers.DATA / "format4.pt", tmp_path / "ckpt.pt")
    old = checkpoint.load(tmp_path)
    rows = judge.log_rows(old, [old.g.encode("3 1 2")])[0]
    assert rows.ravel() == pytest.approx(json.loads((helpers.DATA / "format4.json").read_text()), abs=1e-5)
    longer = {"out_dir": str(tmp_path), "max_iters": 4, "overwrite": False}
    new = train.train(train.Settings(**old.settings | longer))
    assert (old.step, new.step, torch.load(tmp_path / "ckpt.pt")["format"]) == (2, 4, checkpoint.FORMAT)


def test_a_model_that_is_now_built_in_another_way_is_noticed(tmp_path):
    saved = torch.load(helpers.DATA / "format4.pt")
    torch.save(saved | {"transformers": saved["transformers"].replace("silu", "tanh")}, tmp_path / "ckpt.pt")
    assert "does not compute what it did" in helpers.refusal(sample.main, "--ckpt", tmp_path)
    torch.save(saved | {"transformers": saved["transformers"].replace("llama", "unknown")}, tmp_path / "ckpt.pt")
    assert "install transformers 5." in helpers.refusal(sample.main, "--ckpt", tmp_path)


# ------------------------------------------------------------------------------------ the examples


def example(tmp_path, kind, dropout=0.0, width=16):
    """examples/huggingface.py, with one more class."""
    added = f"\nclass Net(Causal):\n    def __init__(self, c):\n        super().__init__(c, {kind!r}, **{KINDS[kind]})"
    (tmp_path / "net.py").write_text((helpers.ROOT / "examples/huggingface.py").read_text("utf-8") + added)
    return own_model.build(f"{tmp_path}/net.py:Net", asdict(own_model.Config(5, 12, 2, 2, width, dropout)))


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_dropout_is_ours_to_set(kind, dropout, tmp_path):
    source(tmp_path / "hf", kind, layer_norm_epsilon=1e-6)  # so that GPT-2 stays theirs
    x = torch.randint(5, (2, 12))
    for gpt in (example(tmp_path, kind, dropout), imported(tmp_path, "--dropout", dropout).gpt):
        assert torch.equal(gpt.train()(x), gpt.eval()(x)) == (dropout == 0)


def test_dropout_is_refused_where_there_is_none(tmp_path):
    source(tmp_path / "hf", "mamba")
    assert "mamba has no dropout" in refused(tmp_path, "--dropout", 0.1)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mamba", "rwkv"])
def test_recurrent_examples_start_at_the_embeddings_and_have_twins(kind, tmp_path):
    gpt, x = example(tmp_path, kind, width=80), torch.randint(5, (2, 12))
    contract.check(gpt, torch.arange(5))
    embeddings = gpt.net.inner.get_input_embeddings()
    assert torch.equal(gpt.hidden(x, [0])[0], embeddings(x)) and gpt.state_shape == (3, 80)
    assert not torch.equal(gpt.fresh().net.inner.get_input_embeddings().weight, embeddings.weight)


# --------------------------------------------------------------------------------------- going out


@pytest.mark.parametrize(("attention", "fraction"), [("abs", 1), ("rot", 0.25), ("rot", 0.7), ("rot", 1)])
@pytest.mark.parametrize(("bias", "activation"), [(True, "gelu_new"), (False, "relu2")])
def test_export(attention, fraction, bias, activation, tmp_path):
    gpt = helpers.random_gpt(attention, rotary_fraction=fraction, bias=bias, activation=activation)
    checkpoint.save(helpers.run_of(cfg.load("demo"), gpt), tmp_path / "ckpt.pt")
    gpt2.main(["--ckpt", str(tmp_path)])
    theirs, x = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf"), torch.randint(5, (2, 24))
    assert theirs.config.model_type == {"abs": "gpt2", "rot": "gpt_neox"}[attention]
    torch.testing.assert_close(theirs(x).logits, gpt(x))


@pytest.mark.parametrize("attention", ["abs", "rot"])
def test_export_of_untied_embeddings(attention, tmp_path):
    gpt = helpers.random_gpt(attention, tied=False)
    checkpoint.save(helpers.run_of(cfg.load("demo"), gpt), tmp_path / "ckpt.pt")
    gpt2.main(["--ckpt", str(tmp_path)])
    theirs, x = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf"), torch.randint(5, (2, 24))
    torch.testing.assert_close(theirs(x).logits, gpt(x))
    torch.testing.assert_close(imported(tmp_path).gpt(x), gpt(x))


@pytest.mark.parametrize(
    ("attention", "canon", "cause"), [("rot", "A", "Canon"), ("rel", "", "only causal abs and rot")]
)
def test_what_has_no_equivalent_is_refused(attention, canon, cause, tmp_path):
    checkpoint.save(helpers.run_of(cfg.load("demo"), helpers.random_gpt(attention, canon=canon)), tmp_path / "ckpt.pt")
    assert cause in helpers.refusal(gpt2.main, "--ckpt", tmp_path) and not (tmp_path / "hf").exists()


# ------------------------------------------------------------ models that are not what they seem

SUBCLASS = """
import torch, transformers

class ConvLlama(transformers.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.conv = torch.nn.Conv1d(16, 16, 3, padding=2, groups=16)

    def forward(self, input_ids, **options):
        x = self.model.embed_tokens(input_ids)
        return super().forward(inputs_embeds=x + self.conv(x.mT)[..., :-2].mT, **options)
"""


@pytest.mark.slow
def test_a_subclass_is_refused_until_its_class_is_given(tmp_path):
    config = source(tmp_path / "hf").config
    (tmp_path / "net.py").write_text(SUBCLASS)
    name = f"{tmp_path}/net.py:ConvLlama"
    theirs = own_model.find_class(name)[0](config).eval()
    theirs.save_pretrained(tmp_path / "hf")
    assert "--model my_net.py:ConvLlama" in refused(tmp_path)
    edit_config(tmp_path / "hf", architectures=["LlamaForCausalLM"])
    assert "the weight conv.bias" in refused(tmp_path)
    edit_config(tmp_path / "hf", auto_map={"AutoModelForCausalLM": "net.ConvLlama"})
    assert "hf/net.py:ConvLlama" in refused(tmp_path)

    run, x = imported(tmp_path, "--model", name, "--max_iters", 0), torch.randint(8, (2, 20))
    torch.testing.assert_close(run.gpt(x), theirs(x).logits, atol=1e-5, rtol=0)
    rows, logp = run.gpt.generate([[2]], 10)
    true = theirs(torch.tensor(rows)).logits.log_softmax(-1).gather(2, torch.tensor(rows)[:, 1:, None])
    assert logp == pytest.approx([true.sum().item()], abs=1e-3)
    assert run.variant == run.untrained().variant == "ConvLlama"


@pytest.mark.slow
def test_compiled_and_damaged_weights(tmp_path):
    theirs, x = source(tmp_path / "hf"), torch.randint(8, (2, 20))
    file = tmp_path / "hf/model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    assert "damaged" in refused(tmp_path)
    file.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "Git LFS pointer" in refused(tmp_path)
    safetensors.torch.save_file({f"_orig_mod.{name}": w for name, w in theirs.state_dict().items()}, file)
    torch.testing.assert_close(imported(tmp_path).gpt(x), theirs(x).logits, atol=1e-5, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("opt", HEADS | {"layerdrop": 0.5, "ffn_dim": 32, "word_embed_proj_dim": 16}),
        ("mpt", {"n_heads": 2, "attn_config": {"attn_pdrop": 1}}),
        ("mixtral", HEADS | {"num_key_value_heads": 2, "intermediate_size": 16, "router_jitter_noise": 0.5}),
    ],
)
def test_without_dropout_nothing_is_random(kind, options, tmp_path):
    source(tmp_path / "hf", kind, **options)
    gpt, x = imported(tmp_path).gpt, torch.randint(8, (2, 20))
    expected = gpt(x)
    for _ in range(5):
        torch.testing.assert_close(gpt.train()(x), expected)


@pytest.mark.slow
@pytest.mark.parametrize("attention", ["abs", "rot"])
def test_an_export_draws_from_all_its_tokens_and_keeps_its_dropout(attention, tmp_path):
    helpers.fit(tmp_path, "--bags", "disjoint", "--attention", attention, "--dropout", 0.25, "--max_iters", 0)
    gpt2.main(["--ckpt", str(tmp_path)])
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    torch.manual_seed(0)
    first = theirs.generate(torch.full((1000, 1), 301), max_new_tokens=1, do_sample=True)[:, 1]
    assert len(first.unique()) > 100
    assert {module.p for module in theirs.modules() if isinstance(module, torch.nn.Dropout)} == {0.25}
