"""Tables that compare several runs."""

import csv
import json
import re

import numpy as np
import pytest

import attention
import figures
import probe
import robust
import sample

from helpers import fit


LSTM = "examples/lstm.py:LSTM"


QUICK_PROBE = "--num_samples 20 --fit_samples 30 --layers last --masks diagonal".split()


def run(stage, *words):
    stage.main(list(map(str, words)))


@pytest.mark.slow
def test_only_seeds_share_a_row(tmp_path, capsys):
    recipes = [["--model", LSTM], [], ["--n_layer", 2, "--canon", "AC"]]
    folders = [tmp_path / f"run{k}" for k in range(5)]
    runs = [fit(folder, *recipes[k // 2], "--seed", k % 2) for k, folder in enumerate(folders)]
    labels = ["LSTM n_layer=1", "rot n_layer=1 canon=none", "rot n_layer=2 canon=AC"]
    assert [(group.model(), group.members) for group in figures.groups(runs)] == list(
        zip(labels, ([0, 1], [2, 3], [4]), strict=True)
    )
    assert len(figures.groups([runs[0], runs[0]])) == 2

    run(sample, "--ckpt", *folders, "--num_samples", 5)
    kl = np.array([json.loads((folder / "sample.json").read_text())["kl"] for folder in folders])
    lines = list(csv.DictReader((folders[0] / "sample_compare.csv").read_text().splitlines()))
    assert [line["model"] for line in lines] == labels and lines[2]["kl_spread"] == ""
    assert [float(line["kl"]) for line in lines] == pytest.approx([kl[:2].mean(), kl[2:4].mean(), kl[4]])
    assert float(lines[1]["kl_spread"]) == pytest.approx(kl[2:4].std(ddof=1), rel=1e-3)

    capsys.readouterr()
    run(probe, "--ckpt", *folders, *QUICK_PROBE)
    assert re.search(r"LSTM on demo n_layer=1, 2 seeds +[\d.]+ ± ", capsys.readouterr().out)
    run(robust, "--ckpt", *folders, "--num_samples", 2, "--temperatures", 1)
    assert re.findall(r": ((?:LSTM|rot).*)", capsys.readouterr().out) == ["LSTM", *labels[1:]]
    run(attention, "--ckpt", *folders[2:], "--num_samples", 4, "--intervene_samples", 0)
    assert "rot on demo n_layer=1 canon=none, 2 seeds" in capsys.readouterr().out


def test_two_grammars_of_one_name_do_not_share_a_row(tmp_path):
    runs = []
    for seed, text in enumerate(("S -> a b", "S -> b a")):
        (tmp_path / "g").write_text(text)
        runs.append(fit(tmp_path / str(seed), "--grammar", tmp_path / "g", "--seed", seed))
    assert len({group.label for group in figures.groups(runs)}) == 2


def test_a_run_with_no_record_of_either_is_a_seed_of_todays_default(tmp_path):
    old, new = fit(tmp_path / "old"), fit(tmp_path / "new", "--seed", 1)
    del old.settings["grams"], old.settings["root_loss"]
    groups = figures.groups([old, new, fit(tmp_path / "grams", "--grams", 2)])
    assert [(group.members, group.settings) for group in groups] == [([0, 1], {"grams": 1}), ([2], {"grams": 2})]
