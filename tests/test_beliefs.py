import helpers
import numpy as np
import pytest
import torch

import cfg
import probe
from nanocfg import beliefs
from nanocfg.analysis import tables
from nanocfg.training import own_model


def test_the_targets_of_a_known_grammar():
    g = cfg.parse("S -> A [3] | B [1]\nA -> x a\nB -> x b")
    strings = [g.encode("x b")]
    np.testing.assert_allclose(beliefs.TARGETS["belief"](g, strings)[2], [[0.75, 0.25], [0, 1]])
    np.testing.assert_allclose(beliefs.TARGETS["ending"](g, strings)[2], [[0, 0], [0, 1]])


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
                row[1 : 1 + len(string)] = (
                    torch.tensor(beliefs.TARGETS["belief"](g, [string[:200]])[3]) if string.size else 0
                )
            noise = torch.randn(*idx.shape, 3)
            yield torch.cat([noise, noise], -1)
            yield torch.cat([p / 1000, noise], -1) @ self.mix
            yield torch.cat([p + spread * (noise - noise.mean(-1, keepdim=True)), 0 * p], -1)

    fit, test = cfg.sample(g, 100, 0), cfg.sample(g, 60, 1)
    values = beliefs.TARGETS["belief"](g, fit)[3]
    spread = float(np.sqrt(values.var(0).sum() / 2))
    torch.manual_seed(0)
    config = own_model.Config(5, 200, 1, 1, 6)
    run = helpers.run_of(g, own_model.Wrapper(Believer, config, "test.py:Net"))
    run.gpt.state_shape = (3, 6)
    run.untrained = lambda: run
    result = beliefs.measure(run, beliefs.TARGETS["belief"], [0, 1, 2], fit, test)
    assert helpers.values(result.rows, "layer", measure="r2", level=3) == pytest.approx({0: 0, 1: 1, 2: 0.5}, abs=0.04)
    assert list(helpers.values(result.rows, "layer", measure="best_r2", level=3)) == [1]
    assert helpers.values(result.rows, "level", who="next_row")[3] < 0.9


def test_the_best_layer_is_chosen_without_the_test_strings():
    run = helpers.run_of(cfg.load("demo"), helpers.random_gpt("rot", block_size=80, n_layer=6))
    fit = cfg.sample(run.g, 5, 0)
    chosen = []
    for seed in range(1, 5):
        rows = beliefs.measure(run, beliefs.TARGETS["belief"], range(7), fit, cfg.sample(run.g, 2, seed)).rows
        chosen.append({row.level: row.layer for row in tables.pick(rows, measure="best_r2", who="model")})
    assert all(layers == chosen[0] for layers in chosen)


@pytest.mark.slow
def test_the_command_with_snapshots(trained, tmp_path):
    flags = f"--target belief --num_samples 50 --snapshots true --save {tmp_path}/x.npz --figures pdf"
    probe.main(["--ckpt", str(trained), "--out_dir", str(tmp_path), *flags.split()])
    path = tmp_path / "probe_belief.json"
    by_step = helpers.values(path, "step", who="snapshot", measure="best_r2", level=3)
    ours, twin = (helpers.values(path, "level", who=who, measure="best_r2")[3] for who in ("model", "untrained"))
    assert list(by_step) == [0, 200, 400] and (by_step[0], by_step[400]) == (twin, ours) and by_step[200] != ours
    assert (tmp_path / "probe_belief_snapshots.pdf").exists()
    with np.load(tmp_path / "x.npz") as saved:
        assert saved["posteriors"].sum(1) == pytest.approx(np.full(len(saved["hidden"]), 4))


def test_a_grammar_without_levels_is_refused():
    run = helpers.run_of(cfg.load("parentheses"), helpers.random_gpt("rot"))
    with pytest.raises(ValueError, match="has no levels"):
        probe.check(probe.Settings(target="belief"), run)
