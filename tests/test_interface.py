"""The ways to have the project: a checkout, a copy, single files, a wheel and a git URL."""

import ast
import graphlib
import importlib
import json
import os
import shutil
import subprocess

import helpers
import pytest
import torch

from nanocfg import checkpoint
from nanocfg.analysis import tables

pytestmark = pytest.mark.slow
TRAIN = [*helpers.TINY, "--max_iters", 2]
ONE_CLASS = """
from nanocfg.model import GPT
import nanocfg.cfg
from nanocfg import checkpoint, exact
import cfg, model
assert GPT is model.GPT is checkpoint.model.GPT and cfg is nanocfg.cfg is exact.cfg
assert isinstance(cfg.parse('s ::= "a" s?'), cfg.Grammar)
"""


def succeeds(*words, **options):
    done = helpers.script(*words, **options)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize("place", ["checkout", "copy"])
def test_training_and_an_analysis(place, tmp_path):
    root = helpers.ROOT if place == "checkout" else helpers.copy_checkout(tmp_path / "copy")
    succeeds("-E", root / "train.py", "config/canon.py", *TRAIN, cwd=tmp_path)
    succeeds("-E", root / "robust.py", "--ckpt", "out/canon", "--num_samples", 2, cwd=tmp_path)
    assert json.loads((tmp_path / "out/canon/robust.json").read_text())["step"] == 2


def test_a_class_is_one_class_however_it_is_imported():
    assert not succeeds("-E", "-c", ONE_CLASS).stderr


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("cfg", "g = cfg.parse('S -> a S b | a b'); assert cfg.valid(g, cfg.sample(g, 5)).all()"),
        ("model", "assert len(model.GPT(model.GPTConfig(n_layer=1)).generate([[0]], 3)[0][0]) == 3"),
    ],
)
def test_a_file_works_alone(name, code, tmp_path):
    shutil.copy(helpers.ROOT / f"{name}.py", tmp_path)
    assert not succeeds("-E", "-c", f"import {name}; {code}", cwd=tmp_path).stderr


@pytest.mark.parametrize("source", ["wheel", "git URL"])
def test_the_installed_package_runs_beside_someone_elses_model_py(source, tmp_path):
    copy, site, work = helpers.copy_checkout(tmp_path / "source"), tmp_path / "site", tmp_path / "work"
    shutil.copytree(helpers.ROOT / "pretrained/plain_rel", copy / "pretrained/plain_rel")
    pip = "--no-deps --no-build-isolation --no-index --quiet".split()
    if source == "wheel":
        succeeds("-m", "pip", "wheel", *pip, "-w", tmp_path, copy)
        (package,) = tmp_path.glob("*.whl")
    else:
        git = "git init -q && git add -A && git -c user.name=test -c user.email=test@example.com commit -qm all"
        subprocess.run(git, shell=True, cwd=copy, check=True)
        package = f"git+{copy.as_uri()}"
    succeeds("-m", "pip", "install", *pip, "--target", site, package)
    assert (site / "bin/nanocfg").exists() and not list(site.rglob("snapshots"))

    work.mkdir()
    (work / "model.py").write_text("raise SystemExit('the wrong model.py')")
    there = {"cwd": work, "env": os.environ | {"PYTHONPATH": str(site)}}
    launcher = helpers.TORCHRUN if source == "wheel" else []
    succeeds(*launcher, "-m", "nanocfg", "train", "config/canon.py", *TRAIN, **there)
    succeeds("-m", "nanocfg", "view", "--ckpt", "pretrained/plain_rel", "--string", "3 1", "--fit_samples", 10, **there)
    assert (work / "out/canon/ckpt.pt").exists() and (work / "out/pretrained/plain_rel/view.html").exists()
    assert not list(site.rglob("view.json"))

    # A fork that leaves nanocfg/ behind would train the installed model.
    if source == "wheel":
        for name in ("train.py", "model.py"):
            shutil.copy(helpers.ROOT / name, work)
        assert "model.py would be ignored" in helpers.script("train.py", *TRAIN, **there).stderr


def imported_by(path):
    """The last part of each name that a file imports from us. In cfg.py, imports inside functions are left out."""
    tree = ast.parse(path.read_text("utf-8"))
    names = set()
    for node in tree.body if path.name == "cfg.py" else ast.walk(tree):
        if isinstance(node, ast.Import):
            names |= {x.name.removeprefix("nanocfg.") for x in node.names}
        elif isinstance(node, ast.ImportFrom) and (node.level or node.module.startswith("nanocfg")):
            names |= {*(node.module or "").split("."), *(x.name for x in node.names)}
    return names


def test_nothing_imports_in_a_circle_and_the_package_imports_no_stage():
    package = [path for path in helpers.ROOT.glob("nanocfg/**/*.py") if not path.stem.startswith("__")]
    scripts = list(helpers.ROOT.glob("*.py"))
    needs = {path.stem: imported_by(path) for path in package + scripts}
    graphlib.TopologicalSorter(needs).prepare()
    stages = {path.stem for path in scripts} - {"cfg", "exact", "model", "configurator"}
    assert not any(needs[path.stem] & stages for path in package)


def test_only_a_foreign_model_loads_the_code_for_one(tmp_path):
    code = f"""import sys, probe, sample, train
train.main({[*map(str, TRAIN), "--out_dir", str(tmp_path)]})
sample.main(["--ckpt", {str(tmp_path)!r}, "--num_samples", "2"])
assert not [name for name in sys.modules if name.endswith(("own_model", "huggingface", "inherit", "tiktoken"))]"""
    succeeds("-c", code)


def test_a_lone_cfg_py_runs_no_exact_py_beside_it(tmp_path):
    shutil.copy(helpers.ROOT / "cfg.py", tmp_path)
    (tmp_path / "exact.py").write_text("raise SystemExit('someone else has a file of this name')")
    (tmp_path / "g").write_text("S -> 'a' S | 'b'")
    assert '"valid": true' in succeeds("-E", "cfg.py", "check", "--grammar", "g", cwd=tmp_path, input="a b").stdout


EDITS = {  # stage -> its flags, the measure to watch, and an edit to its method
    "probe": (
        "--fit_samples 40 --layers last --masks tridiagonal",
        "ancestor",
        "[*diagonal, (-1, 0), (1, 2)]",
        "[*diagonal, (9, 10)]",
    ),
    "probe adamw": (
        "--solver adamw --max_iters 20 --layers last --masks full",
        "ancestor",
        "by_head.sum(2)",
        "by_head[:, :, -1]",
    ),
    "sample": (
        "",
        "kl",
        "judge.log_rows(run, strings)), labels)",
        "[x - 1 for x in judge.log_rows(run, strings)]), labels)",
    ),
    "attention": ("--intervene_samples 0", "effect", "(weights - mean[", "(weights - 0 * mean["),
    "robust": ("--temperatures 0.1", "accuracy", "prefix[: len(prompt)], string[len(prompt) :]", "prefix[:1], string"),
}


@pytest.mark.parametrize("case", EDITS)
def test_a_stage_that_is_copied_alone_obeys_an_edit(case, trained, tmp_path):
    stage = case.split()[0]
    flags, measure, old, new = EDITS[case]
    text = (helpers.ROOT / f"{stage}.py").read_text("utf-8")
    assert text.count(old) == 1
    (tmp_path / "mine.py").write_text(text.replace(old, new), "utf-8")
    words = ["--ckpt", str(trained), "--num_samples", "20", *flags.split(), "--out_dir"]
    succeeds("mine.py", *words, "edited", cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(helpers.ROOT)})
    importlib.import_module(stage).main([*words, str(tmp_path / "plain")])
    plain, edited = (tables.read_rows(tmp_path / name / f"{stage}.json") for name in ("plain", "edited"))
    plain, edited = ([row.value for row in tables.pick(rows, who="model", measure=measure)] for rows in (plain, edited))
    assert len(edited) == len(plain) > 0 and edited != pytest.approx(plain, rel=1e-3)


def test_a_train_py_that_is_copied_alone_obeys_an_edit(tmp_path):
    text = (helpers.ROOT / "train.py").read_text("utf-8")
    (tmp_path / "mine.py").write_text(text.replace("scaler.scale(loss / scale)", "scaler.scale(0 * loss)"), "utf-8")
    succeeds("mine.py", *TRAIN, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(helpers.ROOT)})
    run = checkpoint.load(tmp_path / "out/demo")
    torch.testing.assert_close(run.gpt.state_dict(), run.untrained().gpt.state_dict())
