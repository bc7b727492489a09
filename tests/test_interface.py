"""The command line, single files in a fork, and the installed package."""

import dataclasses
import importlib
import os
import re
import shutil

import pytest
from torch.distributed.run import get_args_parser

import configurator
import probe
import sample
import train

import helpers

STAGES = ["cfg", "exact", "train", "sample", "probe", "attention", "implicit", "robust", "patch", "gpt2", "bench"]


@pytest.mark.parametrize(
    ("flags", "key", "value"),
    [
        ("--dropout=0", "dropout", 0.0),
        ("--compile=False", "compile", False),
        ("--compile true", "compile", True),
        ("--compile --seed 1", "compile", True),
        ("--max_iters=1e4", "max_iters", 10_000),
        ("--out_dir=runs/lr=3", "out_dir", "runs/lr=3"),
        ("--out_dir 123", "out_dir", "123"),
        ("--n_layer 3", "n_layer", 3),
        ("--canon=", "canon", ""),
        ("config/cfg3f.py --block_size None", "block_size", None),
        ("--batch_size 2 config/cfg3f.py", "batch_size", 2),
    ],
)
def test_values_convert_by_annotation(flags, key, value):
    found = getattr(configurator.parse(train.Settings, flags.split()), key)
    assert found == value and type(found) is type(value)


def test_lists():
    s = configurator.parse(sample.Settings, "--ckpt a,b c --cuts=0,50 7".split())
    assert s.ckpt == ("a,b", "c") and s.cuts == (0, 50, 7)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--n_layers 2", "did you mean 'n_layer'"),
        ("--max_iters 1.5", "whole number"),
        ("--max_iters 0", "at least 1"),
        ("--attention linear", "one of abs"),
        ("--seed", "needs a value"),
        ("config/none.py", "no config file"),
        ("--grammar cfg3z", "cfg3b"),
        ("--device tpu", "no device"),
    ],
)
def test_mistakes_are_one_line(flags, cause):
    assert cause in helpers.refusal(train.main, *flags.split())


def test_mistakes_in_a_config_file(tmp_path):
    for text, cause in (
        ("learning_rat = 1", "c.py: unknown setting 'learning_rat': did you mean 'learning_rate'"),
        ("seed = ", "SyntaxError"),
    ):
        (tmp_path / "c.py").write_text(text)
        assert cause in helpers.refusal(train.main, tmp_path / "c.py")


@pytest.mark.parametrize("path", sorted((helpers.ROOT / "config").glob("*.py")), ids=lambda path: path.name)
def test_shipped_configs_set_something(path):
    cls = probe.Settings if path.name.startswith("probe") else train.Settings
    assert configurator.parse(cls, [str(path)]) != cls()


@pytest.mark.parametrize("stage", STAGES)
def test_every_setting_has_help_and_gets_past_torchrun(stage):
    cls, reserved = importlib.import_module(stage).Settings, get_args_parser()._option_string_actions
    lines = configurator.describe(cls).split("defaults:\n")[1].splitlines()
    for field, line in zip(dataclasses.fields(cls), lines, strict=True):
        assert line.startswith(f"  --{field.name} ") and re.search(r"[a-zA-Z]", line[36:])
        assert not any(option.startswith(f"--{field.name}") for option in reserved)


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
