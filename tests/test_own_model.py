"""A model in a file of its own."""

import json
import shutil
import sys
from dataclasses import asdict

import helpers
import pytest
import torch
from helpers import fit

import attention
import cfg
import implicit
import probe
import robust
import sample
from nanocfg import checkpoint, judge, muon
from nanocfg.analysis import compare
from nanocfg.training import own_model

LSTM = "examples/lstm.py:LSTM"
NET = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, config):
        super().__init__()
        C = config.n_embd
        self.embed = nn.Embedding(config.vocab_size, C)
        self.places = nn.Parameter(torch.zeros(config.block_size, C))
        self.conv = nn.Conv1d(C, C, 3, padding=2)
        self.experts = nn.Parameter(torch.randn(2, C, C) / C)
        self.unused = nn.Linear(C, C)
        self.norm = nn.BatchNorm1d(C)
        self.head = nn.Linear(C, config.vocab_size)

    def forward(self, idx):
        x = self.embed(idx) + self.places[: idx.size(1)]
        x = self.conv(x.mT)[..., :-2].mT
        return self.head(x + (x[:, None] @ self.experts).relu().sum(1))
"""
QUICK_PROBE = "--num_samples 20 --fit_samples 30 --layers last --masks diagonal".split()


def run(stage, *words):
    stage.main(list(map(str, words)))


def written(tmp_path, text=NET):
    (tmp_path / "net.py").write_text(text)
    return f"{tmp_path}/net.py:Net"


@pytest.mark.slow
@pytest.mark.parametrize("name", [LSTM, "examples/huggingface.py:Llama", "examples/huggingface.py:Mamba"])
def test_the_examples_go_through_every_stage(name, tmp_path):
    flags = ["--model", name, "--bags", "disjoint", "--bag_tokens", 6, "--eval_samples", 3, "--decay_fraction", 0]
    fit(tmp_path, *flags, "--max_iters", 2)
    resumed, whole = fit(tmp_path, *flags, "--max_iters", 8), fit(tmp_path / "whole", *flags, "--max_iters", 8)
    torch.testing.assert_close(resumed.gpt.state_dict(), whole.gpt.state_dict(), atol=0, rtol=0)
    assert resumed.log[-1]["kl"] < resumed.log[0]["kl"]

    run(sample, "--ckpt", tmp_path, "--num_samples", 4)
    run(probe, "--ckpt", tmp_path, *QUICK_PROBE)
    run(robust, "--ckpt", tmp_path, "--num_samples", 2, "--temperatures", 1)
    run(implicit, "--ckpt", tmp_path)
    assert json.loads((tmp_path / "probe.json").read_text())["variant"] == name.split(":")[1]
    assert "add a method attention_weights" in helpers.refusal(attention.main, "--ckpt", tmp_path)


@pytest.mark.slow
def test_a_cache_changes_no_sample(tmp_path):
    trained = fit(tmp_path, "--model", LSTM, "--max_iters", 30)

    def samples():
        generator = torch.Generator().manual_seed(0)
        return trained.gpt.generate([[4], [4, 1, 2]] * 6, 120, [0], 1.0, generator)[0]

    cached = samples()
    trained.gpt.net.step = None
    assert cached == samples() and len(set(map(len, cached))) > 2


def test_weights_are_sorted_by_shape_and_role(tmp_path):
    net = own_model.build(written(tmp_path), asdict(own_model.Config(5, 40, 1, 1, 32))).net
    names = {p: name for name, p in net.named_parameters()}
    found = {role: {names[p] for p in weights} for role, weights in muon.roles(net, 5, 40, 32).items()}
    assert found["matrices"] == {"experts", "unused.weight"} and found["filters"] == {"conv.weight"}
    assert found["tables"] == {"embed.weight", "head.weight"} and "places" in found["rest"]


def test_a_matrix_that_takes_no_part_does_not_decay(tmp_path):
    flags = ["--model", written(tmp_path), "--weight_decay", 1]
    before, after = fit(tmp_path / "0", *flags, "--max_iters", 0).gpt.net, fit(tmp_path / "4", *flags).gpt.net
    assert torch.equal(before.unused.weight, after.unused.weight) and not torch.equal(before.experts, after.experts)


@pytest.mark.slow
def test_two_processes_equal_one(tmp_path):
    flags = ["--model", written(tmp_path), "--max_iters", 3]
    done = helpers.script(*helpers.TORCHRUN, "train.py", *helpers.TINY, *flags, "--out_dir", tmp_path / "two")
    assert done.returncode == 0, done.stderr
    one, two = fit(tmp_path / "one", *flags), checkpoint.load(tmp_path / "two")
    torch.testing.assert_close(one.gpt.state_dict(), two.gpt.state_dict(), atol=1e-4, rtol=0)
    assert "add a method states" in helpers.refusal(probe.main, "--ckpt", tmp_path / "two")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("[..., :-2]", "[..., 1:-1]", "can see the future: in eval mode"),
        ("self.conv(x.mT)", "self.conv(self.norm(x.mT))", "can see the future: in train mode"),
        ("[: idx.size(1)]", "[-idx.size(1) :]", "can see the future"),
        ("return self.head(", "return x, self.head(", "logits alone"),
        (
            "    def forward",
            "    def step(self, idx, cache):\n        return self(idx), 1\n\n    def forward",
            "step gives",
        ),
        ("class Net", "class Other", "it has Other"),
    ],
)
def test_a_faulty_model_is_caught_before_training(old, new, cause, tmp_path):
    name = written(tmp_path, NET.replace(old, new))
    assert cause in helpers.refusal(lambda _: fit(tmp_path / "run", "--model", name))
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_someone_elses_run_executes_nothing(tmp_path, monkeypatch):
    name = written(tmp_path, NET + f"\nopen({str(tmp_path / 'ran')!r}, 'w').close()")
    fit(tmp_path, "--model", name)
    assert b"nn.Module" not in (tmp_path / "ckpt.pt").read_bytes()
    (tmp_path / "ran").unlink()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another user"))
    monkeypatch.chdir(tmp_path)
    assert "give it once with --model" in helpers.refusal(sample.main, "--ckpt", tmp_path)
    assert not (tmp_path / "ran").exists()
    run(sample, "--ckpt", tmp_path, "--model", name, "--num_samples", 2)

    written(tmp_path, NET.replace(".relu()", ".cos()"))
    assert (
        f"undo the edits to its file. To take the weights all the same, make a run of it with python train.py --init_from {tmp_path}"
        in helpers.refusal(sample.main, "--ckpt", tmp_path)
    )
    taken = fit(tmp_path / "taken", "--init_from", tmp_path, "--max_iters", 0)
    assert torch.equal(taken.gpt.net.experts, torch.load(tmp_path / "ckpt.pt")["model"]["experts"])


@pytest.mark.parametrize("place", ["at the top", "in the class"])
def test_a_class_imports_the_model_py_beside_it(place, tmp_path):
    (tmp_path / "model.py").write_text(NET.replace("class Net", "class GPT"))
    top, inner = ("from model import GPT", "pass") if place == "at the top" else ("", "from model import GPT")
    wrap = f"""from torch import nn\n{top}
class Net(nn.Module):
    def __init__(self, config):
        super().__init__()
        {inner}
        self.gpt = GPT(config)
    def forward(self, idx):
        return self.gpt(idx)"""
    trained = fit(tmp_path / "run", "--model", written(tmp_path, wrap))
    assert hasattr(trained.gpt.net.gpt, "experts") and hasattr(trained.untrained().gpt.net.gpt, "experts")
    assert sys.modules["model"].__file__ == str(helpers.ROOT / "model.py")


def test_a_precision_that_the_model_cannot_take_is_refused_before_any_write(tmp_path):
    half = "if torch.is_autocast_enabled('cpu'): raise RuntimeError('no kernel')\n        x = self.embed(idx)"
    name = written(tmp_path, NET.replace("x = self.embed(idx)", half))
    assert "give --dtype float32" in helpers.refused(tmp_path / "run", "--model", name, "--dtype", "float16")
    assert "takes no canon" in helpers.refused(tmp_path / "run", "--model", name, "--canon", "AC")
    assert not (tmp_path / "run").exists()


def test_a_format_2_checkpoint_opens_whole_and_resumes(tmp_path):
    shutil.copy(helpers.DATA / "format2.pt", tmp_path / "ckpt.pt")
    old = checkpoint.load(tmp_path, models=[LSTM])
    rows = judge.log_rows(old, [old.g.encode("3 1 2")])[0]
    assert rows.ravel() == pytest.approx(json.loads((helpers.DATA / "format2.json").read_text()), abs=1e-5)
    assert fit(tmp_path, "--model", LSTM, "--n_embd", 8, "--max_iters", 6).log[0] == old.log[0]


@pytest.mark.slow
def test_two_classes_of_one_name_and_two_parents_of_one_path(tmp_path):
    names = []
    for seed, text in enumerate((NET, NET.replace(".relu()", ".cos()"))):
        (tmp_path / str(seed)).mkdir()
        names.append(written(tmp_path / str(seed), text))
        fit(tmp_path / str(seed), "--model", names[-1], "--seed", seed)
    runs = [checkpoint.load(tmp_path / seed, models=names[1:]) for seed in "01"]
    assert [run.gpt.name for run in runs] == names and len(compare.groups(runs)) == 2

    children = []
    for seed in (0, 1):
        fit(tmp_path / "base", "--max_iters", 2 + seed)
        children.append(fit(tmp_path / f"child{seed}", "--init_from", tmp_path / "base", "--seed", seed))
    assert len(compare.groups(children)) == 2


# ----------------------------------------------------------------------------------- hidden states

SHAPE = asdict(own_model.Config(5, 12, 2, 1, 8))


def lstm(tmp_path, old="", new=""):
    """The example, with one change."""
    source = (helpers.ROOT / "examples/lstm.py").read_text("utf-8").replace("class LSTM", "class Net")
    assert old in source
    torch.manual_seed(0)
    return own_model.build(written(tmp_path, source.replace(old, new)), SHAPE).eval()


@torch.no_grad()
def test_states_that_change_in_place_are_read_and_edited_as_others(tmp_path):
    plain, in_place = lstm(tmp_path), lstm(tmp_path, "x = x + layer(x)[0]", "x += layer(x)[0]")
    idx = torch.randint(5, (2, 9))
    torch.testing.assert_close(in_place.hidden(idx, [0, 1, 2]), plain.hidden(idx, [0, 1, 2]))

    donors = list(plain.states(idx.flip(0)))
    for gpt in (plain, in_place):
        patched = gpt.edited(idx, lambda layer, _: donors[1] if layer == 1 else None)
        torch.testing.assert_close(patched, plain(idx.flip(0)))


def test_a_layer_0_that_sees_earlier_tokens_gets_a_warning(tmp_path, recwarn):
    g = cfg.load("demo")
    judge.check_layer_0(helpers.run_of(g, lstm(tmp_path)))
    assert not recwarn
    with pytest.warns(UserWarning, match="layer 0 of Net depends on earlier tokens"):
        judge.check_layer_0(helpers.run_of(g, lstm(tmp_path, "C)\n        yield x\n", "C)\n")))


# ------------------------------------------------------------------------------ the untrained twin


def loading(tmp_path, layer):
    """A run of a model that has this layer too, and loads all its weights as it is made."""
    head = "self.head = nn.Linear(C, config.vocab_size)"
    made = f"{head}\n        import torch\n        self.more = {layer}"
    weights = lstm(tmp_path, head, made).net.state_dict()
    torch.save({name: torch.randn_like(w) for name, w in weights.items()}, tmp_path / "weights.pt")
    loaded = f"{made}\n        self.load_state_dict(torch.load({str(tmp_path / 'weights.pt')!r}))"
    return helpers.run_of(cfg.load("demo"), lstm(tmp_path, head, loaded))


def test_a_model_that_loads_its_weights_gets_a_random_twin(tmp_path):
    subject = loading(tmp_path, "nn.TransformerEncoderLayer(C, 1, C)")
    twin, again = subject.untrained().gpt, subject.untrained().gpt
    assert not any(map(torch.equal, subject.gpt.parameters(), twin.parameters()))
    assert all(map(torch.equal, again.parameters(), twin.parameters()))


def test_a_weight_that_cannot_be_reset_leaves_no_twin(tmp_path, capsys):
    assert list(loading(tmp_path, "nn.Parameter(torch.ones(C))").with_twin()) == ["model"]
    assert "gives more the same values" in capsys.readouterr().err


def test_a_fixed_pattern_is_not_taken_for_loaded_weights(tmp_path):
    gpt = lstm(tmp_path, "C = config.n_embd", "C = 8; import torch; self.ramp = nn.Parameter(torch.arange(200.0))")
    twin = gpt.fresh()
    assert torch.equal(twin.net.ramp, gpt.net.ramp) and not torch.equal(twin.net.head.weight, gpt.net.head.weight)


# ------------------------------------------------------------------------------- its own settings

WITH_SETTINGS = """
from dataclasses import dataclass

@dataclass
class NetConfig:
    slope: float = 0.0
    activation: str = "silu"
    doubled: bool = False
""" + NET.replace("C = config.n_embd", "C, self.slope = config.n_embd, config.slope")


def test_a_class_has_flags_of_its_own(tmp_path, capsys):
    name = written(tmp_path, WITH_SETTINGS)
    (tmp_path / "config.py").write_text(f"model = {name!r}\nslope = 2")
    runs = [fit(tmp_path / "a", "--model", name), fit(tmp_path / "b", "--doubled", tmp_path / "config.py")]
    assert [(run.gpt.net.slope, run.gpt.config.activation) for run in runs] == [(0, "silu"), (2, "silu")]
    assert runs[1].untrained().gpt.net.slope == 2
    labels = compare.labels(compare.groups(runs), runs)
    assert labels == ["Net, slope=0.0, doubled=False", "Net, slope=2.0, doubled=True"]
    assert "slope 0.0, not 1.0" in helpers.refused(tmp_path / "a", "--model", name, "--slope", 1)
    assert "did you mean 'slope'" in helpers.refused(tmp_path / "c", "--model", name, "--slop", 1)
    assert "unknown setting 'slope'" in helpers.refused(tmp_path / "c", "--slope", 1)
    with pytest.raises(SystemExit):
        fit(tmp_path / "c", "--model", name, "--help")
    assert "--slope 0.0" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("field", "cause"), [("gamma: float = 0.9", "rename it"), ("sizes: dict = None", "cannot be a flag")]
)
def test_a_field_that_cannot_be_a_flag_is_named(field, cause, tmp_path):
    name = written(tmp_path, WITH_SETTINGS.replace("doubled: bool = False", field))
    assert cause in helpers.refused(tmp_path / "run", "--model", name)
