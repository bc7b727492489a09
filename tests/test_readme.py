"""The README's commands, and the page of the paper's figures: outside the checkout, on few strings and steps."""

import importlib
import json
import re
import shlex
import shutil
import subprocess

import helpers
import pytest

import configurator
import train
from examples import paper
from nanocfg import checkpoint

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_pixels")]
SMALLER = {
    "train": "--max_iters 4 --eval_samples 4 --dtype float32",
    "sample": "--num_samples 10",
    "probe": "--num_samples 4 --fit_samples 10 --layers last --masks diagonal",
    "attention": "--num_samples 2 --intervene_samples 0",
    "view": "--fit_samples 10",
    "patch": "--num_samples 2 --levels 6",
}


def test_the_readmes_commands(tmp_path, monkeypatch, capsys):
    for folder in ("config", "examples"):
        shutil.copytree(helpers.ROOT / folder, tmp_path / folder)
    monkeypatch.chdir(tmp_path)
    text = (helpers.ROOT / "README.md").read_text(encoding="utf-8")
    commands = re.findall(r"^(?:\$ )?((?:python|printf|torchrun) .*)", text, re.M)
    for command in commands:
        program, *words = shlex.split(command, comments=True)
        if program == "printf":
            subprocess.run(["bash", "-c", command], check=True)
        elif re.search("(config|out)/cfg3f", command):  # for eight GPUs
            script, *flags = words[1:] if program == "torchrun" else words
            configurator.parse(importlib.import_module(script.removesuffix(".py")).Settings, flags)
        else:
            stage = words[0].removesuffix(".py")
            importlib.import_module(stage).main([*words[1:], *SMALLER.get(stage, "").split()])
    assert "ancestors at all positions, diagonal, %" in capsys.readouterr().out
    assert all((tmp_path / "out" / name).exists() for name in ("mine/view.html", "pretrained/cfg3f/probe.png"))


def test_the_page_of_the_papers_figures(tmp_path, monkeypatch):
    s = paper.Settings(str(tmp_path / "page"), str(tmp_path / "models"), scale=0.001)
    names = {name for _, models, _ in paper.JOBS.values() for name in models.split()}
    for name in names:  # a tiny model stands in for each that ships
        shipped = checkpoint.load(helpers.ROOT / "pretrained" / name).settings
        tiny = {
            "n_layer": 1,
            "n_embd": 24,
            "n_head": 2,
            "max_iters": 1,
            "eval_samples": 2,
            "dtype": "float32",
            "compile": False,
        }
        train.train(train.Settings(**shipped | tiny | {"init_from": "scratch", "out_dir": f"{s.models}/{name}"}))

    def in_this_process(folder, stage, *flags):
        importlib.import_module(stage).main([*flags, "--out_dir", str(folder)])

    monkeypatch.setattr(paper, "run_stage", in_this_process)
    monkeypatch.setattr(paper.os, "cpu_count", lambda: 1)
    paper.paper(s)
    page = (tmp_path / "page/README.md").read_text(encoding="utf-8")
    figures = re.findall(r"!\[\]\((.*)\)", page)
    assert len(figures) == 12 and all((tmp_path / "page" / figure).exists() for figure in figures)
    r = json.loads((tmp_path / "page/variants/2_plain_rel/sample.json").read_text(encoding="utf-8"))
    assert re.search(rf"plain_rel \| {r['kl']:.5f} ± .* \| 0.00011 \|", page)
