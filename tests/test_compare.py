"""Comparing runs: a sweep of two widths by two seeds."""

import csv
import importlib
import json
import statistics

import helpers
import pytest

import sample
from nanocfg import checkpoint
from nanocfg.analysis import compare

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    top = tmp_path_factory.mktemp("sweep")
    for width in (32, 16):
        for seed in (0, 1):
            helpers.fit(top / f"{width}_{seed}", "--n_embd", width, "--seed", seed, "--max_iters", 1)
    return [top / name for name in ("32_0", "16_0", "32_1", "16_1")]


def test_the_one_number_that_differs_is_the_axis(folders):
    runs = [checkpoint.load(folder) for folder in folders]
    assert [group.members for group in compare.groups(runs)] == [[0, 2], [1, 3]]
    assert compare.labels(compare.groups(runs), runs) == ["rot, n_embd=32, 2 seeds", "rot, n_embd=16, 2 seeds"]
    assert compare.swept(compare.groups(runs), runs) == ("n_embd", [32, 16])
    runs[1].settings["learning_rate"] = 1.0
    assert compare.swept(compare.groups(runs), runs) is None


def test_a_number_that_comes_with_the_variant_is_no_sweep():
    runs = [checkpoint.load(helpers.ROOT / "pretrained" / name) for name in ("plain_rot", "plain_uni")]
    assert [group.settings for group in compare.groups(runs)] == [{"n_head": 3}, {"n_head": 8}]
    assert compare.swept(compare.groups(runs), runs) is None


def test_curves_and_tables_hold_the_mean_and_spread_of_seeds(folders, tmp_path, monkeypatch, capsys):
    drawn = {}
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, path, **_: drawn.update({path.name: figure}))
    sample.main(["--ckpt", *map(str, folders), "--num_samples", "5", "--out_dir", str(tmp_path)])
    kl = [json.loads(path.read_text())["kl"] for path in sorted(tmp_path.glob("*/sample.json"))]
    (ax,) = (ax for ax in drawn["sample_compare.png"].axes if ax.get_title() == "KL")
    assert ax.get_xlabel() == "n_embd" and list(ax.lines[0].get_xdata()) == [16, 32]
    assert ax.lines[0].get_ydata() == pytest.approx([statistics.mean(kl[1::2]), statistics.mean(kl[::2])])
    assert f"{statistics.mean(kl[::2]):.5f} ± {statistics.stdev(kl[::2]):.5f}" in capsys.readouterr().out

    with open(tmp_path / "sample_runs.csv") as file:
        rows = [row for row in csv.DictReader(file) if row["measure"] == "kl"]
    found = {f"{row['n_embd']}_{row['seed']}": float(row["value"]) for row in rows}
    assert found == {folder.name: value for folder, value in zip(folders, kl, strict=True)}


def test_only_seeds_share_a_row(tmp_path):
    recipes = [["--model", "examples/lstm.py:LSTM"], [], ["--n_layer", 2, "--canon", "AC"]]
    runs = [helpers.fit(tmp_path / f"run{k}", *recipes[k // 2], "--seed", k % 2) for k in range(5)]
    found = [(group.variant, group.settings, group.members) for group in compare.groups(runs)]
    assert found == [
        ("LSTM", {"n_layer": 1}, [0, 1]),
        ("rot", {"n_layer": 1, "canon": ""}, [2, 3]),
        ("rot", {"n_layer": 2, "canon": "AC"}, [4]),
    ]
    assert len(compare.groups([runs[0], runs[0]])) == 2


def test_two_grammars_of_one_name_do_not_share_a_row(tmp_path):
    runs = []
    for seed, text in enumerate(("S -> a b", "S -> b a")):
        (tmp_path / "g").write_text(text)
        runs.append(helpers.fit(tmp_path / str(seed), "--grammar", tmp_path / "g", "--seed", seed))
    assert len(set(compare.labels(compare.groups(runs), runs))) == 2


def test_a_run_with_no_record_of_either_is_a_seed_of_todays_default(tmp_path):
    old, new = helpers.fit(tmp_path / "old"), helpers.fit(tmp_path / "new", "--seed", 1)
    del old.settings["grams"], old.settings["root_loss"], old.settings["ids"]
    groups = compare.groups([old, new, helpers.fit(tmp_path / "grams", "--grams", 2)])
    assert [(group.members, group.settings) for group in groups] == [([0, 1], {"grams": 1}), ([2], {"grams": 2})]


@pytest.mark.parametrize(
    ("stage", "flags"),
    [
        ("sample", "--num_samples 5"),
        ("probe", "--num_samples 5 --fit_samples 20 --layers last --masks diagonal"),
        ("attention", "--num_samples 3 --intervene_samples 0"),
    ],
)
def test_the_snapshots_of_several_runs_are_drawn_together(stage, flags, tmp_path, monkeypatch):
    drawn = {}
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, path, **_: drawn.update({path.name: figure}))
    runs = [tmp_path / name for name in ("rot0", "rot1", "abs0")]
    for run in runs:
        helpers.fit(run, "--attention", run.name[:3], "--seed", run.name[3], "--snapshot_interval", 2)
    importlib.import_module(stage).main(["--ckpt", *map(str, runs), "--snapshots", *flags.split()])
    ax = drawn[f"{stage}_compare_snapshots.png"].axes[0]
    lines = {line.get_label(): line for line in ax.lines}
    ours, other = (next(x for label, x in lines.items() if label.startswith(name)) for name in ("rot, 2 seeds", "abs"))
    assert len(ours.get_xdata()) == 3 and ours.get_color() != other.get_color()

    wanted = {"sample": {"measure": "accuracy"}, "probe": {"measure": "ancestor", "level": 4}}
    wanted = wanted.get(stage, {"measure": "effect", "case": "a"})
    seeds = [list(helpers.values(run / f"{stage}.json", "step", who="snapshot", **wanted).values()) for run in runs[:2]]
    assert ours.get_ydata() == pytest.approx([50 * (a + b) for a, b in zip(*seeds, strict=True)])
