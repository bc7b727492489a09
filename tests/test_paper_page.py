"""The page of the paper's figures, from tiny models and on few strings."""

import importlib
import json
import re

import helpers
import pytest

import train
from examples import paper
from nanocfg import checkpoint

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_pixels")]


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
