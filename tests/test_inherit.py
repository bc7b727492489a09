"""Runs made from nanoGPT's checkpoints."""

import fractions
import pickle
import shutil

import helpers
import pytest
import torch
import torch.nn.functional as F

import cfg
import configurator
import gpt2
import sample
import train
from nanocfg import checkpoint

CHARACTERS = {"\n": 0, "3": 1, "x": 2, "1": 3, "2": 4}


def nanogpt(folder, size=5, bias=False, prefix="", stoi=None, **more):
    """Write folder/out/ckpt.pt as nanoGPT's train.py does, and return its weights."""
    torch.manual_seed(0)
    matrices = {"attn.c_attn": (24, 8), "attn.c_proj": (8, 8), "mlp.c_fc": (32, 8), "mlp.c_proj": (8, 32)}
    shapes = {f"h.0.{name}": shape for name, shape in (matrices | {"ln_1": (8,), "ln_2": (8,)}).items()}
    w = {"transformer.wte.weight": torch.randn(size, 8), "transformer.wpe.weight": torch.randn(16, 8)}
    for name, shape in (shapes | {"ln_f": (8,)}).items():
        w[f"transformer.{name}.weight"] = 0.5 * torch.randn(shape)
        if bias:
            w[f"transformer.{name}.bias"] = 0.5 * torch.randn(shape[0])
    w["lm_head.weight"] = w["transformer.wte.weight"]

    args = {"n_layer": 1, "n_head": 2, "n_embd": 8, "block_size": 16, "bias": bias, "vocab_size": size, "dropout": 0.2}
    weights = {prefix + name: x for name, x in w.items()}
    (folder / "out").mkdir()
    torch.save({"model": weights, "model_args": args | more, "config": {"dataset": "mine"}}, folder / "out/ckpt.pt")
    if stoi:
        (folder / "data/mine").mkdir(parents=True)
        (folder / "data/mine/meta.pkl").write_bytes(pickle.dumps({"vocab_size": len(stoi), "stoi": stoi}))
    return w


def logits(w, idx):
    """What nanoGPT computes from those weights."""

    def weights(name):
        return w[f"transformer.{name}.weight"], w.get(f"transformer.{name}.bias")

    x = w["transformer.wte.weight"][idx] + w["transformer.wpe.weight"][: idx.size(1)]
    mixed = F.linear(F.layer_norm(x, (8,), *weights("h.0.ln_1")), *weights("h.0.attn.c_attn"))
    q, k, v = mixed.unflatten(2, (3, 2, 4)).permute(2, 0, 3, 1, 4)
    heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    x = x + F.linear(heads.transpose(1, 2).flatten(2), *weights("h.0.attn.c_proj"))
    wide = F.linear(F.layer_norm(x, (8,), *weights("h.0.ln_2")), *weights("h.0.mlp.c_fc"))
    x = x + F.linear(F.gelu(wide), *weights("h.0.mlp.c_proj"))
    return F.linear(F.layer_norm(x, (8,), *weights("ln_f")), w["lm_head.weight"])


def imported(folder, *flags):
    words = ["--init_from", folder / "out", "--out_dir", folder / "run", "--max_iters", 0, *flags]
    train.main(list(map(str, words)))
    return checkpoint.load(folder / "run")


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("prefix", ["", "_orig_mod."])
def test_the_logits_are_nanogpts(bias, prefix, tmp_path):
    w, idx = nanogpt(tmp_path, bias=bias, prefix=prefix), torch.randint(5, (2, 16))
    run = imported(tmp_path, "--ids", "BOS=4")
    assert run.variant == "abs"
    torch.testing.assert_close(run.gpt(idx), logits(w, idx))


def test_the_vocabulary_of_prepare(tmp_path, capsys):
    nanogpt(tmp_path)
    cfg.main(["prepare", "--grammar", "demo", "--num_samples", "5", "--out_dir", str(tmp_path / "data/mine")])
    v = imported(tmp_path).vocabulary
    assert (v.size, v.ids, v.bos) == (5, (0, 1, 2, 3), 4) and "note" not in capsys.readouterr().err

    (tmp_path / "g").write_text("S -> 3 2")
    assert imported(tmp_path, "--grammar", tmp_path / "g", "--overwrite", "true").vocabulary.ids == (0, 2, 3)
    assert "prepared from another grammar" in capsys.readouterr().err


def test_characters_in_a_padded_vocabulary_last_through_fine_tuning(tmp_path):
    nanogpt(tmp_path, size=8, stoi=CHARACTERS)
    first = imported(tmp_path)
    v = first.vocabulary
    assert (v.size, v.ids, v.bos) == (8, (0, 3, 4, 1), 0)
    settings = train.Settings(str(tmp_path / "tuned"), init_from=str(first.folder), max_iters=1, eval_samples=0)
    assert train.train(settings).vocabulary == v


def test_without_meta_the_ids_are_ours_and_are_shown(tmp_path, capsys):
    nanogpt(tmp_path, size=64)
    v = imported(tmp_path, "--ids", "BOS=4").vocabulary  # its weights are random, so worse than guessing
    assert (v.size, v.ids, v.bos) == (64, (0, 1, 2, 3), 4) and "ids: BOS=4 EOS=0 1=1 2=2 3=3" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"stoi": {"\n": 0, "1": 1, "2": 2}}, "no single token of its own for '3'"),
        ({"size": 4, "stoi": CHARACTERS}, "another run's"),
        ({"stoi": {"1": fractions.Fraction(1)}}, "only plain values"),
        ({"size": 4}, "where we need 5"),
        ({"prefix": "net."}, "from a fork with other layers"),
        ({"window": 4}, "window in its model_args"),
    ],
)
def test_what_cannot_be_mapped_is_refused(options, cause, tmp_path):
    nanogpt(tmp_path, **options)
    assert cause in helpers.refusal(lambda _: imported(tmp_path)) and not (tmp_path / "run").exists()


def test_a_stage_says_how_to_import(tmp_path):
    nanogpt(tmp_path)
    assert f"train.py --init_from {tmp_path / 'out'}" in helpers.refusal(sample.main, "--ckpt", tmp_path / "out")


def test_init_from_keeps_the_tokens_that_grammars_share(tmp_path):
    old = helpers.fit(tmp_path / "old", "--attention", "abs")
    (tmp_path / "g").write_text("S -> '3' 'x' | '0' 'y' '3'")
    new = helpers.fit(
        tmp_path / "new",
        "--init_from",
        tmp_path / "old",
        "--grammar",
        tmp_path / "g",
        "--learning_rate",
        0,
        "--muon_rate",
        0,
    )
    assert new.variant == "abs" and torch.equal(
        new.gpt.transformer.h[0].mlp.c_fc.weight, old.gpt.transformer.h[0].mlp.c_fc.weight
    )
    assert torch.equal(new.gpt.lm_head.weight[[0, new.g.ids["3"], 5]], old.gpt.lm_head.weight[[0, 3, 4]])
    assert "keeps its architecture" in helpers.refused(
        tmp_path / "bad", "--init_from", tmp_path / "old", "--attention", "pos"
    )


def test_the_papers_config_unties_the_embeddings_and_init_from_keeps_both(tmp_path):
    run = helpers.fit(tmp_path / "a", "config/paper.py", "--n_head", 2, "--block_size", 32)
    assert run.optimizer[0]["param_groups"][0]["eps"] == 1e-6
    assert not torch.equal(run.gpt.lm_head.weight, run.gpt.transformer.wte.weight)
    child = train.new_run(train.Settings(init_from=str(tmp_path / "a")), run.g)
    torch.testing.assert_close(child.gpt.state_dict(), run.gpt.state_dict())


def test_grams_go_on_to_the_same_tokens_only_and_are_not_exported(tmp_path):
    run = helpers.fit(tmp_path / "a", "--grams", 3)
    child = train.Settings(init_from=str(tmp_path / "a"))
    torch.testing.assert_close(train.new_run(child, cfg.load("cfg3b")).gpt.state_dict(), run.gpt.state_dict())
    with pytest.raises(configurator.Mistake, match="other tokens"):
        train.new_run(child, cfg.parse("S -> 'a' 'b' 'c'"))
    with pytest.raises(configurator.Mistake, match="no Canon layers or grams"):
        gpt2.convert(run.gpt, run.vocabulary)


@pytest.mark.parametrize("flags", ["--attention rot", "--tied false", "--size paper", "--canon A", "--block_size 500"])
def test_a_flag_that_init_from_would_not_obey_is_refused(flags, tmp_path):
    helpers.fit(tmp_path / "old", "--attention", "abs")
    words = ["--init_from", tmp_path / "old", "--out_dir", tmp_path / "new", *flags.split()]
    assert helpers.refusal(train.main, *words).endswith(f"drop {flags.split()[0]}")


def test_a_config_gives_way_to_the_source_and_the_same_command_resumes(tmp_path):
    helpers.fit(tmp_path / "old", "--attention", "rel")
    words = (
        f"config/cfg3b.py --init_from {tmp_path}/old --out_dir {tmp_path}/new --batch_size 2 --eval_samples 0".split()
    )
    for steps in ("1", "2"):
        train.main([*words, "--max_iters", steps])
    run = checkpoint.load(tmp_path / "new")
    true = {"attention": "rel", "tied": True, "size": "tiny", "n_layer": 1, "n_embd": 32, "bias": False}
    assert run.step == 2 and run.settings.items() >= true.items()


def test_a_source_that_has_trained_on_is_noticed_and_one_that_is_gone_is_not_needed(tmp_path):
    helpers.fit(tmp_path / "old")
    flags = ["--init_from", tmp_path / "old", "--max_iters", 0]
    helpers.fit(tmp_path / "new", *flags)
    longer = helpers.fit(tmp_path / "old", "--max_iters", 6)
    assert "from older weights" in helpers.refused(tmp_path / "new", *flags)
    torch.testing.assert_close(
        helpers.fit(tmp_path / "new", *flags, "--overwrite").gpt.state_dict(), longer.gpt.state_dict()
    )
    shutil.rmtree(tmp_path / "old")
    assert helpers.fit(tmp_path / "new", *flags, "--max_iters", 2).step == 2


# A model that is built and called as nanoGPT's is.
FORK = """
from dataclasses import dataclass
import torch
from torch import nn
import torch.nn.functional as F

@dataclass
class GPTConfig:
    block_size: int = 1024
    vocab_size: int = 50304
    n_layer: int = 12
    n_head: int = 12
    n_embd: int = 768
    dropout: float = 0.0
    bias: bool = True
    gain: float = 1.0

class GPT(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.gain = config.gain
        blocks = nn.ModuleList(nn.Linear(config.n_embd, config.n_embd, config.bias) for _ in range(config.n_layer))
        self.transformer = nn.ModuleDict({"wte": nn.Embedding(config.vocab_size, config.n_embd), "h": blocks})
        self.lm_head = nn.Linear(config.n_embd, config.vocab_size)
        print("number of parameters")

    def forward(self, idx, targets=None):
        x = self.transformer.wte(idx)
        for block in self.transformer.h:
            x = x + self.gain * block(x).tanh()
        if targets is None:
            return self.lm_head(x[:, [-1]]), None
        logits = self.lm_head(x)
        return logits, F.cross_entropy(logits.view(-1, logits.size(-1)), targets.view(-1))
"""


def test_a_fork_of_nanogpt_is_built_from_its_own_arguments(tmp_path, capsys):
    (tmp_path / "model.py").write_text(FORK)
    names = {"__name__": __name__}
    exec(FORK, names)
    arguments = {"n_layer": 2, "n_head": 2, "n_embd": 8, "block_size": 16, "bias": False, "vocab_size": 5, "gain": 3.0}
    theirs = names["GPT"](names["GPTConfig"](**arguments))
    (tmp_path / "out").mkdir()
    torch.save({"model": theirs.state_dict(), "model_args": arguments}, tmp_path / "out/ckpt.pt")
    capsys.readouterr()

    run, idx = imported(tmp_path, "--model", tmp_path / "model.py:GPT", "--ids", "BOS=4"), torch.randint(5, (2, 16))
    torch.testing.assert_close(run.gpt(idx), theirs(idx, idx)[0])
    torch.testing.assert_close(run.gpt.hidden(idx, [0])[0], theirs.transformer.wte(idx))
    assert run.gpt.state_shape == (3, 8) and run.settings["gain"] == 3 and not capsys.readouterr().out
