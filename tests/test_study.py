"""study.sh, with stand-ins for python and torchrun that only note their arguments; and the shipped model."""

import importlib
import os
import shutil
import subprocess

import helpers
import pytest

import cfg
import configurator
from nanocfg import checkpoint, judge


def commands(folder, fail="", **environment):
    """(stage, its settings) for each command of one call. The stage named by `fail` fails."""
    (folder / ".venv/bin").mkdir(parents=True, exist_ok=True)
    (folder / "calls").write_text("")
    shutil.copy(helpers.ROOT / "study.sh", folder)
    for name in ("python", "torchrun"):
        (folder / ".venv/bin" / name).write_text(f'#!/bin/sh\necho "$@" >> calls\n[ "$1" != "{fail}" ]\n')
        (folder / ".venv/bin" / name).chmod(0o755)
    env = {"PATH": os.environ["PATH"], **environment}
    assert subprocess.run(["bash", folder / "study.sh"], env=env, capture_output=True).returncode == bool(fail)
    found = []
    for line in (folder / "calls").read_text().splitlines():
        script, *words = line.removeprefix("--nproc_per_node=gpu").split()
        stage = script.removesuffix(".py")
        found.append((stage, configurator.parse(importlib.import_module(stage).Settings, words)))
    return found


@pytest.mark.parametrize(("scale", "grammars", "seeds"), [("cpu", 1, 2), ("paper", 7, 1)])
def test_the_variants_are_compared_on_equal_terms(scale, grammars, seeds, tmp_path):
    found = commands(tmp_path, SCALE=scale, SEEDS=" ".join(map(str, range(seeds))))
    trained = {s.out_dir: s for stage, s in found if stage == "train"}
    assert len(trained) == sum(stage == "train" for stage, _ in found)
    assert {path for stage, s in found if stage != "train" for path in s.ckpt} == {*trained, "pretrained/cfg3b"}
    compared = [s for path, s in trained.items() if path.endswith((*helpers.VARIANTS, "encoder"))]
    assert len({(s.grammar, s.seed, s.attention, s.objective) for s in compared}) == grammars * seeds * 6
    assert len({(s.batch_size, s.block_size, s.packed, s.max_iters) for s in compared}) == 1
    assert not any(s.canon for s in compared)


def test_the_study_goes_on_where_it_stopped(tmp_path):
    first, second, third = (
        [stage for stage, _ in commands(tmp_path, fail, SEEDS="0") if stage != "train"]
        for fail in ("attention.py", "", "")
    )
    assert first == ["probe", "attention"] and second[:2] == ["attention", "sample"] and third == []


def test_the_shipped_model_knows_cfg3b():
    path = helpers.ROOT / "pretrained/cfg3b/ckpt.pt"
    run = checkpoint.load(path)
    assert run.g == cfg.load("cfg3b") and run.optimizer is None and path.stat().st_size < 3e6
    scores = judge.evaluator(run, 20, seed=5)()
    assert scores["kl"] < 0.001 and scores["accuracy"] >= 0.9
