"""Other architectures: a variant added to model.py, a class in a file of its own, and tables that compare them."""

import csv
import json
import re
import shutil

import numpy as np
import pytest
import torch

import adapter
import attention
import checkpoint
import implicit
import judge
import muon
import probe
import report
import robust
import sample

import helpers
from helpers import fit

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


def test_alibi_as_the_manual_adds_it(tmp_path):
    for path in helpers.ROOT.glob("*.py"):
        shutil.copy(path, tmp_path)
    shutil.copytree(helpers.ROOT / "grammars", tmp_path / "grammars")
    entry, method = re.findall(r"```python\n(.*?)```", (helpers.ROOT / "docs/models.md").read_text("utf-8"), re.S)[:2]
    method = "".join("    " + line for line in method.splitlines(True))
    source = (tmp_path / "model.py").read_text("utf-8").replace("VARIANTS = {\n", "VARIANTS = {\n" + entry)
    (tmp_path / "model.py").write_text(source.replace("    def _pos_scores", method + "\n    def _pos_scores"), "utf-8")
    code = f"""
import attention, probe, robust, sample, train
for variant in ("alibi", "rot"):
    train.main([*{helpers.TINY}, "--max_iters", "3", "--attention", variant, "--out_dir", variant])
sample.main("--ckpt alibi rot --num_samples 5".split())
probe.main(["--ckpt", "alibi", *{QUICK_PROBE}])
attention.main("--ckpt alibi --num_samples 5".split())
robust.main("--ckpt alibi --num_samples 3 --temperatures 1".split())
"""
    done = helpers.script("-E", "-c", code, cwd=tmp_path)
    assert done.returncode == 0 and "demo     alibi" in done.stdout, done.stderr
    assert len((entry + method).splitlines()) < 15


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
    assert "as a variant" in helpers.refusal(attention.main, "--ckpt", tmp_path)


def test_a_cache_changes_no_sample(tmp_path):
    trained = fit(tmp_path, "--model", LSTM, "--max_iters", 30)

    def samples():
        generator = torch.Generator().manual_seed(0)
        return trained.gpt.generate([[4], [4, 1, 2]] * 6, 120, [0], 1.0, generator)[0]

    cached = samples()
    trained.gpt.net.step = None
    assert cached == samples() and len(set(map(len, cached))) > 2


def test_weights_are_sorted_by_shape_and_role(tmp_path):
    net = adapter.build(written(tmp_path), adapter.Config(5, 40, 1, 1, 32)).net
    names = {p: name for name, p in net.named_parameters()}
    found = {role: {names[p] for p in weights} for role, weights in muon.roles(net, 5, 40, 32).items()}
    assert found["matrices"] == {"experts", "unused.weight"} and found["filters"] == {"conv.weight"}
    assert found["tables"] == {"embed.weight", "head.weight"} and "places" in found["rest"]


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
    with pytest.warns(UserWarning, match="was it edited"):
        checkpoint.load(tmp_path)


def test_a_format_2_checkpoint_opens_whole_and_resumes(tmp_path):
    shutil.copy(helpers.DATA / "format2.pt", tmp_path / "ckpt.pt")
    old = checkpoint.load(tmp_path, models=[LSTM])
    rows = judge.log_rows(old, [old.g.encode("3 1 2")])[0]
    assert rows.ravel() == pytest.approx(json.loads((helpers.DATA / "format2.json").read_text()), abs=1e-5)
    assert fit(tmp_path, "--model", LSTM, "--n_embd", 8, "--max_iters", 6).log[0] == old.log[0]


def test_only_seeds_share_a_row(tmp_path, capsys):
    recipes = [["--model", LSTM], [], ["--n_layer", 2, "--canon", "AC"]]
    folders = [tmp_path / f"run{k}" for k in range(5)]
    runs = [fit(folder, *recipes[k // 2], "--seed", k % 2) for k, folder in enumerate(folders)]
    labels = ["LSTM n_layer=1", "rot n_layer=1 canon=none", "rot n_layer=2 canon=AC"]
    assert [(group.model(), group.members) for group in report.groups(runs)] == list(
        zip(labels, ([0, 1], [2, 3], [4]), strict=True)
    )
    assert len(report.groups([runs[0], runs[0]])) == 2

    run(sample, "--ckpt", *folders, "--num_samples", 5)
    kl = np.array([json.loads((folder / "sample.json").read_text())["kl"] for folder in folders])
    lines = list(csv.DictReader((folders[0] / "sample_compare.csv").read_text().splitlines()))
    assert [line["model"] for line in lines] == labels and lines[2]["kl_spread"] == ""
    assert [float(line["kl"]) for line in lines] == pytest.approx([kl[:2].mean(), kl[2:4].mean(), kl[4]])
    assert float(lines[1]["kl_spread"]) == pytest.approx(kl[2:4].std(ddof=1), rel=1e-3)

    capsys.readouterr()
    run(probe, "--ckpt", *folders, *QUICK_PROBE)
    assert re.search(r"LSTM on demo n_layer=1, 2 seeds +[\d.]+ ± ", capsys.readouterr().out)
    run(robust, "--ckpt", *folders, "--num_samples", 2, "--temperatures", 1)
    assert re.findall(r": (.*) on demo", capsys.readouterr().out) == labels
    run(attention, "--ckpt", *folders[2:], "--num_samples", 4, "--intervene_samples", 0)
    assert "rot on demo n_layer=1 canon=none, 2 seeds" in capsys.readouterr().out


def test_two_grammars_of_one_name_do_not_share_a_row(tmp_path):
    runs = []
    for seed, text in enumerate(("S -> a b", "S -> b a")):
        (tmp_path / "g").write_text(text)
        runs.append(fit(tmp_path / str(seed), "--grammar", tmp_path / "g", "--seed", seed))
    assert len({group.label for group in report.groups(runs)}) == 2


def test_two_classes_of_one_name_and_two_parents_of_one_path(tmp_path):
    names = []
    for seed, text in enumerate((NET, NET.replace(".relu()", ".cos()"))):
        (tmp_path / str(seed)).mkdir()
        names.append(written(tmp_path / str(seed), text))
        fit(tmp_path / str(seed), "--model", names[-1], "--seed", seed)
    runs = checkpoint.load_all([tmp_path / "0", tmp_path / "1"], models=names[1:])
    assert [run.gpt.name for run in runs] == names and len(report.groups(runs)) == 2

    children = []
    for seed in (0, 1):
        fit(tmp_path / "base", "--max_iters", 2 + seed)
        children.append(fit(tmp_path / f"child{seed}", "--init_from", tmp_path / "base", "--seed", seed))
    assert len(report.groups(children)) == 2
