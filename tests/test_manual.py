"""Every block of the README and the manual. Python runs as it stands, and commands run on few strings and steps.

The diffs, and the Python of docs/forking.md, are applied and checked in test_forking.py.
"""

import importlib
import itertools
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import helpers
import numpy as np
import pytest
import torch

import configurator
from nanocfg import checkpoint
from nanocfg.analysis import tables

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_pixels")]
PAGES = {path.stem: path.read_text("utf-8") for path in [helpers.ROOT / "README.md", *helpers.ROOT.glob("docs/*.md")]}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.S)


def test_every_block_is_of_a_kind_that_is_run():
    kinds = {page: set(re.findall(r"^```(\w*)\n.*?^```", text, re.S | re.M)) for page, text in PAGES.items()}
    assert {page for page in PAGES if "python" in kinds[page]} == {*CHECKS, "forking"}
    assert {page for page in PAGES if "diff" in kinds[page]} == {"forking"}
    for page in PAGES:  # a block with no language is a grammar
        assert kinds[page] <= {"bash", "python", "diff", ""}
    (grammar,) = re.findall(r"\n\n```\n(.*?)```", "".join(PAGES.values()), re.S)
    assert helpers.cfg.valid(helpers.cfg.parse(grammar), ["the owl sleeps and sleeps"]).all()


# ------------------------------------------------------------------------------------------ Python
# Each check gets the names so far, and the numbers in the block's comments that begin with a number or with "about".


def scorecard(x, _):
    assert x["results"]["accuracy"] == {0: 0.5} and f"a KL of {x['results']['kl']:.2f}" in PAGES["analyses"]


def own_labels(x, stated):
    assert [x["found"].accuracy, x["found"].majority] == pytest.approx(stated, abs=0.015)
    assert x["shift"].shape == (96,) and x["shift"].norm() > 0


def batch_with_trees(x, _):
    g, batch = x["g"], x["batch"]
    assert batch.ancestors.shape == batch.boundaries.shape == (4, 128, 7)
    is_token = (batch.x > 0) & (batch.x < len(g.columns))
    assert [g.symbols[a] for a in batch.ancestors[is_token][:, -1]] == [g.columns[t] for t in batch.x[is_token]]


def edited_state(x, _):
    assert [len(rows) for rows in x["rows"]] == [len(string) + 1 for string in x["strings"]] and len(x["states"]) == 9
    gaps = (x["logits"] - x["gpt"](x["receiver"])).abs().amax(-1)[0]
    assert gaps[:-1].max() < 1e-4 < gaps[-1]


def methods_of_a_class(x, _):
    ours = [importlib.import_module("examples.lstm").LSTM, importlib.import_module("examples.transformer").Transformer]
    assert all(any(name in vars(cls) for cls in ours) for name, f in vars(x["Net"]).items() if callable(f))


def settings_of_a_class(x, _):
    assert configurator.parse(configurator.extended(helpers.train.Settings, x["NetConfig"], ["window"]), []).window == 8


def trained(x, _):
    assert x["batch"].y.min() == -1
    assert x["batch"].loss(x["net"](x["batch"].x)) / x["batch"].targets < 1.7 < np.log(x["vocabulary"].size)


def scores(x, stated):
    assert x["found"]["accuracy"] == pytest.approx(stated[0], abs=0.2)
    assert x["found"]["kl"] == pytest.approx(stated[1], abs=0.06)


def probed(x, stated):
    assert [x["model"].value, x["token_alone"].value] == pytest.approx(stated, abs=0.05)


def attended(x, _):
    """That effect again, a pair at a time."""
    g, cfg = x["g"], x["cfg"]
    test = x["judge"].draw(g, 300, cfg.random_stream(0, "test"), None, [g.symbols.index("ObjectRel")])
    pairs = []
    for string, spans in zip(*test, strict=True):
        A = x["net"].parts(x["vocabulary"].pad([string]))[1][0].mean(0).detach().numpy()[1:, 1:]
        ends = np.pad(spans.ends[0], 2)
        for j, i in zip(*np.tril_indices(len(string), -1), strict=True):
            pairs.append((A[j, i], j - i, ends[i + 2], ends[i : i + 5].sum() - ends[i + 2]))
    A, distance, at_end, beside = np.array(pairs).T
    distance = distance.astype(int)
    B = A - (np.bincount(distance, A) / np.bincount(distance).clip(1))[distance]
    (row,) = tables.pick(x["records"], measure="effect_at_symbol", level="ObjectRel")
    assert row.value == pytest.approx(np.average(B, weights=at_end) - np.average(B, weights=beside), abs=1e-5)


CHECKS = {
    "analyses": [scorecard, own_labels],
    "data": [batch_with_trees],
    "library": [edited_state],
    "models": [methods_of_a_class, settings_of_a_class],
    "trainer": [trained, scores, probed, attended],
}


@pytest.mark.parametrize("page", CHECKS)
def test_its_python(page, monkeypatch):
    monkeypatch.chdir(helpers.ROOT)
    names = {"__name__": __name__}
    if page == "models":  # its blocks are parts of a file
        names |= {"nn": torch.nn, "dataclass": importlib.import_module("dataclasses").dataclass}
    for code, check in zip(blocks(page, "python"), CHECKS[page], strict=True):
        exec(code, names)
        comments = " ".join(re.findall(r"# (?:about )?(0\..*)", code))
        check(names, [float(x) for x in re.findall(r"0\.\d+", comments)])


# ---------------------------------------------------------------------------------------- commands

SMALLER = {
    "train": "--max_iters 2 --eval_samples 0 --dtype float32 --compile false --batch_size 2",
    "sample": "--num_samples 4",
    "probe": "--num_samples 4 --fit_samples 10 --layers last",
    "attention": "--num_samples 2 --intervene_samples 0",
    "view": "--fit_samples 10",
    "patch": "--num_samples 2 --levels 6",
    "robust": "--num_samples 2 --temperatures 0.1",
    "implicit": "",
    "gpt2": "",
}
# These need GPUs, a network, other people's files or minutes. Ours among them have their flags checked, and tests of their own.
ELSEWHERE = re.compile(
    r"^(torchrun|nohup|sbatch|parallel|pip|source|bash|SEEDS|SCALE)|bench.py|-m examples|(config|out)/cfg3[fb]\b|nanoGPT|--dataset"
    r"|--out_dir=out-mine|out/theirs|distil|--tokenizer|treebank|\.ptb|theirs\.txt|samples\.txt|rows\.npz"
)


def commands(page):
    lines = "".join(blocks(page, "bash")).replace("\\\n", " ").replace("|\n", "| ").splitlines()
    return [line for line in lines if line.strip() and not line.startswith("#")]


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)])
def test_its_commands(page, tmp_path, monkeypatch, capsys):
    for folder in ("config", "examples"):
        shutil.copytree(helpers.ROOT / folder, tmp_path / folder)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(helpers.exact.Worker, "next_rows", lambda self, x: helpers.exact.next_rows(self.g, x))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    if page in ("analyses", "models"):  # they speak of the README's grammar and the default run
        subprocess.run(["bash", "-c", next(x for x in commands("README") if x.startswith("printf"))], check=True)
        helpers.train.main(SMALLER["train"].split())
        importlib.import_module("sample").main(SMALLER["sample"].split())

    for command in commands(page):
        words = shlex.split(command, comments=True)
        script = next((word for word in words if re.fullmatch(r"\w+\.py", word)), "")
        stage, flags = script.removesuffix(".py"), words[words.index(script) + 1 :] if script else []
        before = helpers.contents(tmp_path)
        if stage == "sweep":  # its grid, without the training
            importlib.import_module(stage).main([*itertools.takewhile(lambda word: word != ">", flags), "--commands"])
            assert capsys.readouterr().out.count("train.py") >= 3
            continue
        if "--help" in words:
            assert "--max_iters" in helpers.script(*words[1:]).stdout
            continue
        if ELSEWHERE.search(command.split("  #")[0]):
            if stage in (*SMALLER, "bench") and not re.search(r"--dataset|out-mine --device|[>&]", command):
                configurator.parse(importlib.import_module(stage).Settings, flags)
            continue
        if stage in SMALLER:
            smaller = SMALLER[stage].replace("--fit_samples", "--max_iters") if "adamw" in flags else SMALLER[stage]
            importlib.import_module(stage).main([*flags, *smaller.split()])
            said = "".join(capsys.readouterr())
        else:
            command = re.sub(r"python (cfg|exact)\.py", rf"python {helpers.ROOT}/\1.py", command)
            said = subprocess.run(["bash", "-ec", command], check=True, capture_output=True, text=True).stdout
        written = [path for path, x in helpers.contents(tmp_path).items() if before.get(path) != x]
        assert said or written, command
        assert not re.search(r"\bnan\b", said), command

        # A run opens, a stage's rows can be read, and a file that a comment names is there.
        for path in written:
            assert path.name != "ckpt.pt" or checkpoint.load(path).step == 2
            assert path.name != f"{stage}.json" or tables.read_rows(path)
        for name in re.findall(r"\w+_(?:compare|snapshots|runs)\.\w+|view\.html", command.partition("  #")[2]):
            assert name in [path.name for path in written], command
