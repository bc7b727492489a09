"""The ways to have the project: a checkout, a copy, single files, a wheel and a git URL."""

import ast
import graphlib
import json
import os
import re
import shutil
import subprocess

import helpers
import pytest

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


@pytest.mark.parametrize("page", ["docs/analyses", "docs/library"])
def test_the_manuals_code(page, monkeypatch):
    monkeypatch.chdir(helpers.ROOT)
    names = {}
    exec(re.findall(r"```python\n(.*?)```", (helpers.ROOT / f"{page}.md").read_text("utf-8"), re.S)[0], names)
    assert "g" in names


def test_the_package_has_no_cycle_and_imports_no_stage():
    files = {path.stem: path for path in helpers.ROOT.glob("nanocfg/**/*.py") if not path.stem.startswith("__")}
    stages = {path.stem for path in helpers.ROOT.glob("*.py")} - {"cfg", "exact", "model", "configurator"}
    needs = {}
    for name, path in files.items():
        nodes = [node for node in ast.walk(ast.parse(path.read_text("utf-8"))) if isinstance(node, ast.ImportFrom)]
        ours = [node for node in nodes if node.module.startswith("nanocfg")]
        needs[name] = {word for node in ours for word in (*node.module.split("."), *(x.name for x in node.names))}
        assert not needs[name] & stages
    graphlib.TopologicalSorter(needs).prepare()
