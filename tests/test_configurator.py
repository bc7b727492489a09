"""Flags and config files."""

import dataclasses
import importlib
import re

import helpers
import pytest
from torch.distributed.run import get_args_parser

import configurator
import probe
import sample
import train

STAGES = [
    "cfg",
    "exact",
    "train",
    "sweep",
    "sample",
    "probe",
    "attention",
    "view",
    "implicit",
    "robust",
    "patch",
    "gpt2",
    "bench",
]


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
    assert configurator.parse(probe.Settings, "--masks diagonal diagonal".split()).masks == ("diagonal",)


def test_help_has_headings_and_choices():
    text = configurator.describe(train.Settings)
    assert re.search(r"\nThe model\n  --model .*\n  --attention rot .*\(abs \| rel \| rot \| pos \| uni\)", text)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--n_layers 2", "did you mean 'n_layer'"),
        ("--min_lr 0", "'min_lr': see --help"),
        ("--beta2 1", "--beta2 must be between"),
        ("--max_iters 1.5", "whole number"),
        ("--batch_size 0", "at least 1"),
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


def test_the_index_names_every_config():
    index = (helpers.ROOT / "config/README.md").read_text(encoding="utf-8")
    listed = re.findall(r"`(\w+\.py)`", " ".join(re.findall(r"^\|[^|]*", index, re.M)))
    assert sorted(listed) == sorted(path.name for path in (helpers.ROOT / "config").glob("*.py"))


@pytest.mark.parametrize("path", sorted((helpers.ROOT / "config").glob("*.py")), ids=lambda path: path.name)
def test_shipped_configs_set_something(path):
    cls = probe.Settings if path.name.startswith("probe") else train.Settings
    assert configurator.parse(cls, [str(path)]) != cls()


@pytest.mark.parametrize("stage", STAGES)
def test_every_setting_has_help_and_gets_past_torchrun(stage):
    cls, reserved = importlib.import_module(stage).Settings, get_args_parser()._option_string_actions
    for field in dataclasses.fields(cls):
        assert re.search(rf"^  --{field.name} .* [a-zA-Z]+", configurator.describe(cls), re.M)
        assert not any(option.startswith(f"--{field.name}") for option in reserved)


def test_a_bug_keeps_its_traceback():
    with pytest.raises(ValueError, match="a bug"):
        configurator.run(train.Settings, lambda _: int("a bug"), [])
