"""A model from elsewhere is scored on the ids that it was trained on, or refused with the cause."""

import dataclasses
import functools
import json
import pickle

import helpers
import numpy as np
import pytest
import tokenizers
import torch
import transformers

import model
import patch
import probe
import train
from nanocfg import cfg, checkpoint, judge

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_pixels")]
GRAMMAR = "S -> A B | B A A\nA -> 1 2 | 2 2 1\nB -> 2 1 | 1 2 2"
G = cfg.parse(GRAMMAR)
WORDS = ["<pad>", "<s>", "</s>", "<unk>", "1", "2", "Ġ1", "Ġ2"]
CHARACTERS = {"\n": 0, "<": 1, ">": 2, " ": 3, "1": 4, "2": 5}


@functools.cache
def taught(start=(1,), first=(4, 5), later=(4, 5), end=2, size=8):
    """The weights of a GPT-2 that has learned the grammar in these ids, and its own share of valid samples."""
    torch.manual_seed(0)
    gpt = model.GPT(model.GPTConfig(size, 16, 2, 2, 32, activation="gelu_new"))
    optimizer = torch.optim.Adam(gpt.parameters(), 0.01)
    rows = {(*start, first[x[0] - 1], *(later[t - 1] for t in x[1:]), end) for x in cfg.sample(G, 300)}
    batch = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, sorted(rows))), True, -100)
    for step in range(200):
        optimizer.param_groups[0]["lr"] = 0.005 * min(1, (200 - step) / 100)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(gpt(batch[:, :-1].clamp(min=0)).mT, batch[:, 1:]).backward()
        optimizer.step()
    samples, _ = gpt.eval().generate([start] * 300, 14, [end])
    return gpt, np.mean([tuple(row) in rows for row in samples])


def as_nanogpt(folder, gpt, meta=None, prefix="", **more):
    keys = "vocab_size block_size n_layer n_head n_embd bias dropout".split()
    arguments = {key: getattr(gpt.config, key) for key in keys} | more.pop("arguments", {})
    weights = {prefix + name: w for name, w in gpt.state_dict().items()}
    torch.save({"model": weights, "model_args": arguments} | more, folder / "ckpt.pt")
    if meta is not None:
        (folder / "meta.pkl").write_bytes(pickle.dumps(meta))


def as_transformers(folder, theirs, template=False, **special):
    theirs.save_pretrained(folder)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({x: i for i, x in enumerate(WORDS)}, "<unk>"))
    if template:
        marks = [("<s>", 1), ("</s>", 2)]
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A </s>", special_tokens=marks)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)


def gpt2_of(gpt, bos=1, eos=2):
    import gpt2

    return gpt2.convert(gpt, helpers.data.Vocabulary(8, (eos, 4, 5), bos))


def imported(folder, *flags):
    (folder / "g.cfg").write_text(GRAMMAR)
    words = [
        "--init_from",
        folder,
        "--grammar",
        folder / "g.cfg",
        "--max_iters",
        0,
        "--out_dir",
        folder / "run",
        *flags,
    ]
    train.main(list(map(str, words)))
    return checkpoint.load(folder / "run")


def refused(folder, *flags):
    return helpers.refusal(lambda _: imported(folder, *flags))


def assert_scores_its_own(run, own):
    samples = judge.complete(run, [np.zeros(0, int)] * 300, 9, 1.0, np.random.default_rng(0))
    assert own > 0.8 and samples.correct(run.g).mean() == pytest.approx(own, abs=0.06)


@pytest.mark.parametrize("layout", ["template", "tokenizer.json alone", "config", "special terminals", "all wrong"])
def test_where_transformers_declares_the_ids(layout, tmp_path, capsys):
    gpt, own = taught()
    theirs = gpt2_of(gpt, *((1, 2) if layout in ("config", "special terminals") else (0, 0)))
    special = {"template": {"eos_token": "</s>"}, "special terminals": {"extra_special_tokens": ["1", "2"]}}
    as_transformers(tmp_path, theirs, layout in ("template", "tokenizer.json alone"), **special.get(layout, {}))
    if layout == "tokenizer.json alone":
        (tmp_path / "tokenizer_config.json").unlink()
    assert_scores_its_own(imported(tmp_path), own)
    err = capsys.readouterr().err
    assert "ids: BOS=1 EOS=2 1=4 2=5" in err and ("with other ids" in err) == (layout == "all wrong")


@pytest.mark.parametrize(
    "options",
    [
        {"meta": {"stoi": CHARACTERS}},  # lines such as <1221>, and a space that the data never has
        {"meta": {"stoi": {"<bos>": 1, "<eos>": 2, "1": 4, "2": 5}}, "prefix": "module."},
        {"meta": {"stoi": CHARACTERS}, "best_val_loss": np.float32(0.4)},
    ],
)
def test_where_nanogpt_declares_the_ids(options, tmp_path):
    gpt, own = taught()
    as_nanogpt(tmp_path, gpt, **options)
    assert_scores_its_own(imported(tmp_path), own)


def test_ids_from_the_flag(tmp_path):
    gpt, own = taught()
    as_nanogpt(tmp_path, gpt, {"vocab_size": 8})
    assert "no stoi" in refused(tmp_path) and "below 8" in refused(tmp_path, "--ids", "BOS=8")
    assert_scores_its_own(imported(tmp_path, "--ids", "BOS=1", "EOS=2", "1=4", "2=5"), own)


def test_ids_from_the_folder_of_prepare(tmp_path):
    gpt, own = taught(start=(3,), first=(1, 2), later=(1, 2), end=0)
    gpt2_of(gpt).save_pretrained(tmp_path)
    (tmp_path / "g.cfg").write_text(GRAMMAR)
    cfg.main(f"prepare --grammar {tmp_path}/g.cfg --num_samples 10 --out_dir {tmp_path}/a=1".split())
    assert "or a folder with a meta.pkl" in refused(tmp_path, "--ids", tmp_path / "missing")
    assert_scores_its_own(imported(tmp_path, "--ids", tmp_path / "a=1"), own)


def test_terminals_that_always_have_a_space_are_used(tmp_path):
    gpt, own = taught(first=(6, 7), later=(6, 7))
    as_transformers(tmp_path, gpt2_of(gpt))
    assert_scores_its_own(imported(tmp_path), own)


def test_a_spelling_that_one_table_cannot_hold_is_refused_with_a_cure_that_works(tmp_path):
    as_transformers(tmp_path, gpt2_of(taught(later=(6, 7))[0]))
    message = refused(tmp_path)
    assert "'<s>' '1' 'Ġ1' 'Ġ2' '</s>'" in message
    assert imported(tmp_path, "--ids", *message.split("--ids ")[1].split()).vocabulary.ids == (2, 4, 5)


def test_two_marks_before_a_string_are_named(tmp_path):
    as_nanogpt(tmp_path, taught(start=(0, 1))[0], {"stoi": CHARACTERS})
    assert "'<' '1' '1' '2' '>'" in refused(tmp_path)


def test_gpt2s_vocabulary_beside_a_stale_meta_or_none(tmp_path):
    gpt = model.GPT(model.GPTConfig(50304, 16, 1, 1, 8))
    gpt.transformer.ln_f.bias.data[:] = gpt.lm_head.weight.data[[16, 17, 50256]] = 1  # it favours 1, 2 and end-of-text
    as_nanogpt(tmp_path, gpt)
    assert "BOS=50256 EOS=50256 1=16 2=17" in refused(
        tmp_path
    )  # they suit it best, and it is still worse than guessing
    as_nanogpt(tmp_path, gpt, {"stoi": {"\n": 0, "1": 1, "2": 2}})
    assert "another run's" in refused(tmp_path, "--overwrite")
    assert imported(tmp_path, "--overwrite", "--tokenizer", "gpt2").vocabulary.ids == (50256, 16, 17)


def test_a_fork_opens_with_the_class_that_is_advised(tmp_path):
    gpt, own = taught()
    as_nanogpt(tmp_path, gpt, {"stoi": CHARACTERS}, arguments={"use_flash": True})
    assert "use_flash in its model_args: give the fork's class" in refused(tmp_path)
    (tmp_path / "wrap.py").write_text("""import torch
from nanocfg import model
class Net(torch.nn.Module):
    def __init__(self, c):
        super().__init__()
        self.gpt = model.GPT(model.GPTConfig(c.vocab_size, c.block_size, c.n_layer, c.n_head, c.n_embd))
    def forward(self, idx):
        return self.gpt(idx)""")
    assert_scores_its_own(imported(tmp_path, "--model", f"{tmp_path}/wrap.py:Net"), own)


def test_a_file_that_does_not_open_is_told_truly(tmp_path):
    gpt, _ = taught()
    as_nanogpt(tmp_path, gpt, config=gpt.config)
    assert "holds a model.GPTConfig" in refused(tmp_path)
    (tmp_path / "ckpt.pt").write_bytes((tmp_path / "ckpt.pt").read_bytes()[:1000])
    assert "is damaged" in refused(tmp_path)
    arguments = {key: x for key, x in dataclasses.asdict(gpt.config).items() if key[:2] in ("n_", "vo", "bl", "bi")}
    torch.save({"model": gpt.state_dict(), "model_args": arguments}, tmp_path / "ckpt.pt")
    assert imported(tmp_path, "--ids", "BOS=1", "EOS=2", "1=4", "2=5").variant == "abs"

    (tmp_path / "lora").mkdir()
    (tmp_path / "lora/adapter_config.json").write_text("{}")
    assert "merge it" in refused(tmp_path / "lora")


@pytest.mark.parametrize(
    ("kind", "options"),
    [("roberta", {"is_decoder": True, "intermediate_size": 8}), ("opt", {"word_embed_proj_dim": 8, "ffn_dim": 8})],
)
def test_positions_that_count_from_the_pad_and_a_narrow_head(kind, options, tmp_path):
    shape = {"vocab_size": 8, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "max_position_embeddings": 11}
    theirs = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **shape | ids | options)
    )
    as_transformers(tmp_path, theirs)
    x = torch.tensor([[1, 4, 5, 5, 4]])
    torch.testing.assert_close(imported(tmp_path).gpt(x), theirs.eval()(x).logits)
    for stage, flags in ((probe, "--fit_samples 20 --layers all"), (patch, "")):
        stage.main(f"--ckpt {tmp_path}/run --num_samples 5 {flags}".split())
        rows = json.loads((tmp_path / f"run/{stage.__name__}.json").read_text())["rows"]
        assert {row.get("layer") for row in rows} >= {0, 1, 2}


def test_assumed_ids_that_are_worse_than_guessing_are_refused(tmp_path):
    gpt, own = taught()
    as_nanogpt(tmp_path, gpt)
    assert "give the ids that it was trained on, as in --ids" in helpers.refusal(lambda _: imported(tmp_path))
    assert own > 0.8
    imported(tmp_path, "--ids", "BOS=1", "EOS=2", "1=4", "2=5")
    run = checkpoint.load(tmp_path / "run")
    samples = judge.complete(run, [[]] * 300, 12, 1.0, np.random.default_rng(0))
    assert samples.correct(G).mean() == pytest.approx(own, abs=0.1)
