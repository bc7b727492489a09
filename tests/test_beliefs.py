import csv
import json

import numpy as np
import pytest
import torch

import adapter
import beliefs
import cfg
import probe
import report

import helpers


def test_the_targets_of_a_known_grammar():
    g = cfg.parse("S -> A [3] | B [1]\nA -> x a\nB -> x b")
    strings = [g.encode("x b")]
    np.testing.assert_allclose(beliefs.belief(g, strings)[2], [[0.75, 0.25], [0, 1]])
    np.testing.assert_allclose(beliefs.ending(g, strings)[2], [[0, 0], [0, 1]])


@pytest.mark.slow
def test_a_planted_belief_is_read_at_its_true_size():
    g = cfg.load("demo")

    class Believer(torch.nn.Module):
        """Layer 1 holds level 3's belief, 1,000 times fainter than its noise. Layer 2 has it under noise of equal size."""

        def __init__(self, config):
            super().__init__()
            self.mix = torch.nn.Parameter(torch.randn(6, 6))

        def states(self, idx):
            p = torch.zeros(*idx.shape, 3)
            for row, ids in zip(p, idx[:, 1:].numpy(), strict=True):
                string = ids[ids > 0]
                row[1 : 1 + len(string)] = torch.tensor(beliefs.belief(g, [string[:200]])[3]) if string.size else 0
            noise = torch.randn(*idx.shape, 3)
            yield torch.cat([noise, noise], -1)
            yield torch.cat([p / 1000, noise], -1) @ self.mix
            yield torch.cat([p + spread * (noise - noise.mean(-1, keepdim=True)), 0 * p], -1)

    fit, test = cfg.sample(g, 100, 0), cfg.sample(g, 60, 1)
    values = beliefs.belief(g, fit)[3]
    spread = float(np.sqrt(values.var(0).sum() / 2))
    torch.manual_seed(0)
    config = adapter.Config(5, 200, 1, 1, 6)
    run = helpers.run_of(g, adapter.Adapter(Believer(config), config, "test.py:Net"))
    run.gpt.state_shape = (3, 6)
    run.untrained = lambda: run
    r, points = beliefs.measure(run, beliefs.belief, [0, 1, 2], fit, test)
    assert [r["model"][layer]["r2"][3] for layer in range(3)] == pytest.approx([0, 1, 0.5], abs=0.04)
    assert points[3][0] == 1 and r["next_row"]["r2"][3] < 0.9


@pytest.mark.slow
def test_the_command_with_snapshots(trained, tmp_path, monkeypatch):
    drawn = []
    monkeypatch.setattr(report, "curve", lambda ax, x, y, error, **style: drawn.append((style["label"], x, y)))
    flags = f"--target belief --num_samples 50 --snapshots true --save {tmp_path}/x.npz --figures pdf"
    probe.main(["--ckpt", str(trained), "--out_dir", str(tmp_path), *flags.split()])
    r = json.loads((tmp_path / "probe_belief.json").read_text())
    assert r["snapshots"]["400"] == r["model"] and r["snapshots"]["200"] != r["model"]

    times = (r["untrained"], r["snapshots"]["200"], r["model"])
    best = [100 * max(found["r2"]["3"] for found in by_layer.values()) for by_layer in times]
    assert drawn[-1] == ("NT3", [0, r["tokens"]["200"], r["tokens"]["400"]], pytest.approx(best))
    assert (tmp_path / "probe_belief_snapshots.pdf").exists()
    with np.load(tmp_path / "x.npz") as saved:
        assert saved["posteriors"].sum(1) == pytest.approx(np.full(len(saved["hidden"]), 4))


@pytest.mark.slow
def test_runs_are_compared_at_their_best_layers(trained, tmp_path, capsys):
    flags = f"--ckpt {trained}/snapshots/step200.pt {trained} --target ending --num_samples 30 --out_dir {tmp_path}"
    probe.main(flags.split())
    with open(tmp_path / "probe_ending_runs.csv", encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if (row["who"], row["step"], row["level"]) == ("model", "400", "2")]
    best = max(float(row["value"]) for row in rows)
    model_row = capsys.readouterr().out.strip().splitlines()[-2]  # above its twin's
    assert len(rows) == 3 and model_row.split()[-1] == f"{100 * best:.1f}"
    assert (tmp_path / "probe_ending_sweep.png").exists()


def test_a_grammar_without_levels_is_refused(tmp_path):
    run = helpers.run_of(cfg.load("parentheses"), helpers.random_gpt("rot"))
    with pytest.raises(ValueError, match="has no levels"):
        probe._require_probeable(probe.Settings(target="belief"), run)
