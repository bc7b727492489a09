"""The files that a fork copies, and the installed package."""

import json
import os
import re
import shutil

import pytest

import helpers

pytestmark = pytest.mark.slow


def test_the_stages_run_on_the_files_that_the_readme_lists(tmp_path):
    readme = (helpers.ROOT / "README.md").read_text("utf-8")

    def copy(purpose):
        (row,) = re.findall(rf"^\| {purpose} \|.*", readme, re.M)
        for name in re.findall(r"`(\w+\.py)`", row):
            shutil.copy(helpers.ROOT / name, tmp_path)
        return len(list(tmp_path.glob("*.py")))

    def stage(name, *flags):
        return helpers.script("-E", f"{name}.py", *flags, cwd=tmp_path)

    shutil.copytree(helpers.ROOT / "grammars", tmp_path / "grammars")
    assert copy("Train") <= 11
    for steps in (2, 3):  # the second resumes the first
        done = stage("train", *helpers.TINY, "--eval_samples", 4, "--max_iters", steps)
        assert done.returncode == 0, done.stderr

    assert copy("Train and analyse") <= 16
    flags = {"sample": "", "probe": "--fit_samples 10 --layers last", "attention": "--intervene_samples 1"}
    for name, more in flags.items():
        done = stage(name, "--ckpt", "out/demo", "--num_samples", 4, *more.split())
        assert done.returncode == 0, done.stderr
        assert json.loads((tmp_path / f"out/demo/{name}.json").read_text())["step"] == 3

    (line,) = stage("sample", "--ckpt", "out/demo", "--lengths", 40).stderr.splitlines()
    assert "generalise.py" in line


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("cfg", "g = cfg.parse('S -> a S b | a b'); assert cfg.valid(g, cfg.sample(g, 5)).all()"),
        ("model", "assert len(model.GPT(model.GPTConfig(n_layer=1)).generate([[0]], 3)[0][0]) == 3"),
    ],
)
def test_a_file_works_alone(name, code, tmp_path):
    shutil.copy(helpers.ROOT / f"{name}.py", tmp_path)
    done = helpers.script("-E", "-c", f"import {name}; {code}", cwd=tmp_path)
    assert done.returncode == 0, done.stderr


def test_a_copy_of_cfg_needs_only_the_configurator_for_its_commands(tmp_path):
    for name in ("cfg.py", "configurator.py"):
        shutil.copy(helpers.ROOT / name, tmp_path)
    (tmp_path / "g").write_text("S -> 'a' 'b'")
    done = helpers.script("-E", tmp_path / "cfg.py", "sample", "--grammar", "g", "--num_samples", 1, cwd=tmp_path)
    assert done.stdout == "a b\n", done.stderr


def test_the_installed_package_runs_from_another_folder(tmp_path):
    source, site, work = tmp_path / "source", tmp_path / "site", tmp_path / "work"
    shutil.copytree(helpers.ROOT, source, ignore=shutil.ignore_patterns(".*", "out", "build", "tests", "*.egg-info"))
    done = helpers.script(*"-m pip wheel --no-deps --no-build-isolation --no-index -w".split(), tmp_path, source)
    assert done.returncode == 0, done.stderr
    done = helpers.script(*"-m pip install --no-deps --no-index --target".split(), site, *tmp_path.glob("*.whl"))
    assert done.returncode == 0, done.stderr
    work.mkdir()
    (work / "model.py").write_text("raise SystemExit('the wrong model.py')")
    flags = ["config/cfg3b.py", *helpers.TINY, "--n_head", 2, "--max_iters", 1]
    done = helpers.script("-m", "nanocfg", "train", *flags, cwd=work, env=os.environ | {"PYTHONPATH": str(site)})
    assert done.returncode == 0, done.stderr
    assert (
        (work / "out/cfg3b/ckpt.pt").exists()
        and (site / "bin/nanocfg").exists()
        and not (site / "nanocfg/out").exists()
    )

    flags = "--ckpt pretrained/cfg3b --num_samples 2".split()
    done = helpers.script("-m", "nanocfg", "sample", *flags, cwd=work, env=os.environ | {"PYTHONPATH": str(site)})
    assert done.returncode == 0, done.stderr
    assert (work / "out/pretrained/cfg3b/sample.json").exists() and not list(site.rglob("sample.json"))

    flags = "--ckpt out/cfg3b --num_samples 4 --fit_samples 10 --layers last --masks diagonal".split()
    done = helpers.script("-m", "nanocfg", "probe", *flags, cwd=work, env=os.environ | {"PYTHONPATH": str(site)})
    assert done.returncode == 0, done.stderr
    assert (work / "out/cfg3b/probe.json").exists()


@pytest.mark.parametrize(
    ("page", "files"),
    [
        ("docs/analyses", "cfg exact data measures configurator"),
        ("docs/library", "*"),
        ("README", "cfg exact configurator"),
    ],
)
def test_the_manuals_code_runs_on_copies_of_the_files(page, files, tmp_path):
    for path in (path for name in files.split() for path in helpers.ROOT.glob(f"{name}.py")):
        shutil.copy(path, tmp_path)
    for folder in ("grammars", "pretrained/cfg3b"):
        shutil.copytree(helpers.ROOT / folder, tmp_path / folder)
    (code,) = re.findall(r"```python\n(.*?)```", (helpers.ROOT / f"{page}.md").read_text("utf-8"), re.S)
    done = helpers.script("-E", "-c", code, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
