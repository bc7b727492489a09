"""The README's commands, and the page of the paper's figures: outside the checkout, on few strings and steps."""

import importlib
import json
import re
import shlex
import shutil
import subprocess

import pytest

import checkpoint
import configurator
import train
from examples import paper

import helpers

pytestmark = pytest.mark.slow
SMALLER = {
    "train": "--max_iters 4 --eval_samples 4 --dtype float32",
    "sample": "--num_samples 10",
    "probe": "--num_samples 4 --fit_samples 10 --layers last --masks diagonal",
    "attention": "--num_samples 2 --intervene_samples 0",
    "patch": "--num_samples 2 --levels 6",
}


@pytest.fixture(autouse=True)
def empty_figures(monkeypatch):
    """Rendering would take most of the time, and each stage's own tests do it."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda _, path: path.touch())


def test_the_readmes_commands(tmp_path, monkeypatch, capsys):
    for folder in ("config", "examples", "pretrained/plain_rel"):
        shutil.copytree(helpers.ROOT / folder, tmp_path / folder)
    monkeypatch.chdir(tmp_path)
    text = (helpers.ROOT / "README.md").read_text(encoding="utf-8")
    commands = re.findall(r"^(?:\$ )?((?:python|printf|torchrun) .*)", text, re.M)
    for command in commands:
        program, *words = shlex.split(command, comments=True)
        if program == "printf":
            subprocess.run(["bash", "-c", command], check=True)
        elif "cfg3f" in command:  # for eight GPUs
            script, *flags = words[1:] if program == "torchrun" else words
            configurator.parse(importlib.import_module(script.removesuffix(".py")).Settings, flags)
        else:
            stage = words[0].removesuffix(".py")
            importlib.import_module(stage).main([*words[1:], *SMALLER.get(stage, "").split()])
    assert "ancestors at all positions, diagonal, %" in capsys.readouterr().out
    made = ["demo/probe.png", "demo/sample_compare.png", "look/probe.png", "look/attention.png", "look/patch.png"]
    assert all((tmp_path / "out" / name).exists() for name in made)


def test_the_page_of_the_papers_figures(tmp_path, monkeypatch):
    s = paper.Settings(str(tmp_path / "page"), str(tmp_path / "models"), scale=0.001)
    names = {word.rpartition("/")[2] for job in paper.jobs(s).values() for word in job if word.startswith(s.models)}
    for name in names:  # a tiny model stands in for each that ships
        shipped = checkpoint.load(helpers.ROOT / "pretrained" / name).settings
        tiny = {"n_layer": 1, "n_embd": 24, "n_head": 2, "max_iters": 1, "eval_samples": 2, "dtype": "float32"}
        train.train(train.Settings(**shipped | tiny | {"init_from": "scratch", "out_dir": f"{s.models}/{name}"}))

    def in_this_process(folder, stage, *flags):
        importlib.import_module(stage).main([*flags, "--out_dir", str(folder)])

    monkeypatch.setattr(paper, "run_stage", in_this_process)
    monkeypatch.setattr(paper.os, "cpu_count", lambda: 1)
    paper.paper(s)
    page = (tmp_path / "page/README.md").read_text(encoding="utf-8")
    figures = re.findall(r"!\[\]\((.*)\)", page)
    assert len(figures) == 13 and all((tmp_path / "page" / figure).exists() for figure in figures)
    r = json.loads((tmp_path / "page/figure3/2_plain_rel/sample.json").read_text(encoding="utf-8"))
    assert re.search(rf"`plain_rel` .* {1000 * r['kl']:.3f} ± .* 99.8 \| 0.11 \|", page)
