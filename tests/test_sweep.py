"""A grid of runs: its folders, each entrant's rate, and the table."""

import csv
import json
import os
import shlex
import signal
import statistics
import subprocess
import sys
import time

import helpers
import pytest
import test_forking

import configurator
import sample
import sweep
import train
from nanocfg import checkpoint
from nanocfg.training import jobs

TINY = "--n_layer 1 --n_embd 16 --batch_size 4 --max_iters 6 --eval_interval 3 --eval_samples 8 --device cpu".split()


def commands(capsys, *words):
    sweep.main([*words, "--commands"])
    return [configurator.parse(train.Settings, shlex.split(x)[2:]) for x in capsys.readouterr().out.splitlines()]


def test_every_combination_has_a_folder_that_is_named_after_the_flags(capsys):
    flags = "--seed 0 1 --canon= AC --muon_rate 3e-3 0.003 --tied --ids 1=0 2=1 --device cpu config/race.py"
    found = commands(capsys, *flags.split())
    assert [(s.seed, s.canon) for s in found] == [(0, ""), (0, "AC"), (1, ""), (1, "AC")]
    assert {(s.grammar, s.ids, s.device) for s in found} == {("cfg3f_mini", ("1=0", "2=1"), "cpu")}
    assert found[1].out_dir == "out/race/canon=AC,ids=1%3D0%202%3D1,muon_rate=0.003,seed=0,tied=True"
    (one,) = commands(capsys, *"config/race.py --tied true --ids 1=0 2=1 --muon-rate .003 --canon AC --seed=0".split())
    assert one.out_dir == found[1].out_dir
    (odd,) = commands(capsys, "--grammar", "../it's here/g.cfg", "--out_dir", "a b")
    assert odd.grammar == "../it's here/g.cfg" and odd.out_dir.startswith("a b/") and odd.out_dir.count("/") == 1


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--atention rot rel", "did you mean 'attention'"),
        ("--attention rot rell", "expected one of"),
        ("--eval_interval 1 2", "cannot be an axis"),
        ("--eval_samples 0", "reads the KL"),
        ("--jobs 0", "at least 1"),
        ("rot", "unexpected 'rot'"),
    ],
)
def test_a_mistake_is_refused_before_any_run(flags, cause, tmp_path):
    assert cause in helpers.refusal(sweep.main, *flags.split(), "--out_dir", tmp_path / "x")
    assert not list(tmp_path.iterdir())


@pytest.fixture
def in_this_process(monkeypatch, no_pixels):
    def run(commands, *_):
        failed = {}
        for folder, command in commands.items():
            try:
                train.main(command[2:])
            except SystemExit as stop:
                failed[folder] = stop.code
        return failed

    monkeypatch.setattr(jobs, "run", run)
    monkeypatch.setattr(helpers.exact.Worker, "next_rows", lambda self, x: helpers.exact.next_rows(self.g, x))


def scores(folder, first="value", second="error"):
    """(entrant, measure, level, step) -> (value, error), but for the seconds."""
    with open(folder / "sweep.csv", encoding="utf-8") as file:
        rows = [x for x in csv.DictReader(file) if x["measure"] != "seconds"]
    return {(x["run"], x["measure"], x["level"], x["step"]): (float(x[first] or "nan"), x[second]) for x in rows}


@pytest.mark.slow
def test_the_best_rate_is_chosen_by_the_log_and_scored_on_other_strings(tmp_path, capsys, in_this_process):
    words = [*TINY, "--out_dir", str(tmp_path), "--num_samples", "20", "--seed", "0", "1", "--attention", "rot", "uni"]
    sweep.main([*words, "--learning_rate", "0.001", "0.02", "1e30"])
    out = capsys.readouterr().out
    found = scores(tmp_path)
    for name in ("rot", "uni"):
        label = f"{name}, n_embd=16, n_layer=1"
        by_rate = {
            rate: [checkpoint.load(x) for x in sorted(tmp_path.glob(f"attention={name},*learning_rate={rate},*"))]
            for rate in (0.001, 0.02)
        }
        best = min(by_rate, key=lambda rate: sum(run.log[-1]["kl"] for run in by_rate[rate]))
        kl = [sample.measure(sample.Settings(num_samples=20, cuts=(0,)), run).details["kl"] for run in by_rate[best]]
        assert found[label, "learning_rate", "", ""][0] == best
        assert list(map(float, found[label, "kl", "", ""])) == pytest.approx(
            [statistics.mean(kl), statistics.stdev(kl)]
        )
        assert f"{statistics.mean(kl):.5f} ± {statistics.stdev(kl):.5f}" in out and f"{label}: these diverged" in out
        logged = [run.log[0]["kl_3"] for run in by_rate[best]]
        assert found[label, "training_kl_by_level", "3", "3"][0] == pytest.approx(statistics.mean(logged))
        band = scores(tmp_path, "low", "high")[label, "training_kl_by_level", "3", "3"]
        assert list(map(float, band)) == sorted(logged)
    assert "shipped" not in out and "tried" not in out

    # With fewer rates nothing is trained again, and the best is at the edge.
    before = {path: path.read_bytes() for path in tmp_path.glob("*/ckpt.pt")}
    sweep.main([*words, "--learning_rate", "0.001", "0.02"])
    assert "its best learning_rate is the highest tried" in capsys.readouterr().out
    assert before == {path: path.read_bytes() for path in tmp_path.glob("*/ckpt.pt")} and scores(tmp_path) == found


@pytest.mark.slow
def test_limited_data_goes_by_its_held_out_loss_and_another_failure_is_no_result(tmp_path, in_this_process):
    words = [*TINY, "--out_dir", tmp_path, "--num_samples", "5", "--max_length", "50"]
    sweep.main([*map(str, words), "--muon_rate", "0.001", "0.05"])
    last = {run.settings["muon_rate"]: run.log[-1]["loss"] for run in map(checkpoint.load, tmp_path.glob("*=*"))}
    assert scores(tmp_path)["rot, n_embd=16, n_layer=1", "muon_rate", "", ""][0] == min(last, key=last.get)
    assert "1 of 2 runs failed" in helpers.refusal(sweep.main, *words, "--n_head", "3", "4")


@pytest.mark.slow
def test_entrants_never_share_a_name_and_an_extended_one_is_marked(tmp_path, capsys, in_this_process):
    (tmp_path / "fork.py").write_bytes((helpers.ROOT / "model.py").read_bytes())
    words = f"--model {tmp_path}/fork.py:GPT --attention rot abs --num_samples 5 --out_dir {tmp_path}".split()
    for steps in (2, 3):
        (tmp_path / "budget.py").write_text(f"max_iters = {steps}\nn_layer = 1\neval_samples = 4")
        sweep.main([str(tmp_path / "budget.py"), *words])
        assert ("GPT, attention=abs: it was extended" in capsys.readouterr().out) == (steps == 3)
    assert {key[0] for key in scores(tmp_path)} == {"GPT, attention=rot", "GPT, attention=abs"}


def test_the_race_that_ships_is_that_of_its_config_and_of_the_manual():
    s = configurator.parse(train.Settings, [str(helpers.ROOT / "config/race.py")])
    rows = sweep.shipped_rows({sweep.terms_of(train.new_run(s, helpers.cfg.load(s.grammar)))})
    manual = (helpers.ROOT / "docs/race.md").read_text(encoding="utf-8")
    final = [row for row in rows if row.measure == "kl"]
    assert len(final) == 6
    for row in final:
        assert row.n == 3 and row.low < row.value < row.high
        assert f"| {1000 * row.value:.2f} ± {1000 * row.error:.2f} |" in manual


@pytest.mark.slow
def test_shipped_entrants_are_shown_only_on_the_same_terms(tmp_path, capsys, monkeypatch, in_this_process):
    def table(*flags):
        sweep.main([*TINY, "--out_dir", str(tmp_path), "--num_samples", "5", *flags])
        return [line.split("  ")[0] for line in capsys.readouterr().out.splitlines() if line.startswith(("rot", "abs"))]

    table("--attention", "abs")
    (tmp_path / "config").mkdir()
    (tmp_path / "config/race.csv").write_bytes((tmp_path / "sweep.csv").read_bytes())
    monkeypatch.setattr(sweep, "ROOT", tmp_path)
    assert sorted(table()) == ["abs, n_embd=16, n_layer=1 (shipped)", "rot, n_embd=16, n_layer=1"]
    assert [line[-1] for line in (tmp_path / "sweep.txt").read_text("utf-8").splitlines() if "shipped" in line] == ["-"]
    for flags in (
        "--grammar cfg3f_mini",
        "--batch_size 5",
        "--max_iters 3",
        "--exact_targets false",
        "--shipped false",
    ):
        assert len(table(*flags.split())) == 1


@pytest.mark.slow
def test_a_fork_races_its_gate_and_a_killed_sweep_ends_with_the_same_scores(tmp_path):
    test_forking.forked(tmp_path, "A forgetting gate")
    flags = [
        *TINY,
        *"--max_iters 200 --eval_interval 100 --attention forget rot --num_samples 10 --figures svg".split(),
    ]

    def command(name):
        return [sys.executable, "sweep.py", *flags, "--out_dir", name]

    killed = subprocess.Popen(command("killed"), cwd=tmp_path, start_new_session=True, stderr=subprocess.DEVNULL)
    while killed.poll() is None and not any(log.stat().st_size for log in tmp_path.glob("killed/*/log.jsonl")):
        time.sleep(0.02)
    os.killpg(killed.pid, signal.SIGKILL)
    assert killed.wait() == -signal.SIGKILL and not (tmp_path / "killed/sweep.csv").exists()

    for name in ("whole", "killed"):
        done = subprocess.run(command(name), cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0 and "\nforget, " in done.stdout, done.stderr
    assert scores(tmp_path / "killed") == scores(tmp_path / "whole")
    figure = (tmp_path / "whole/sweep.svg").read_text("utf-8")
    assert "forget, n_embd=16" in figure and "KL just after a boundary: NT2" in figure and "Each entrant" not in figure
    assert json.loads((tmp_path / "whole/sweep.json").read_text())["files"] == ["sweep.csv", "sweep.svg", "sweep.txt"]
