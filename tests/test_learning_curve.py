"""examples/learning_curve.py."""

import json
import math
from collections import Counter

import helpers
import pytest

import cfg
from examples import learning_curve
from nanocfg import checkpoint
from nanocfg.grammar import families


@pytest.mark.slow
def test_the_ideal_predictor_against_counting(tmp_path):
    g = cfg.Grammar(families.random_hierarchy(4, 2, 2, 2))
    strings = helpers.arrays(helpers.language(g))

    def entropy(parts):
        return -sum(n / len(parts) * math.log(n / len(parts)) for n in Counter(map(tuple, parts)).values())

    for window in (0, 1, 3):
        counted = entropy([x[3 - window :] for x in strings]) - entropy([x[3 - window : 3] for x in strings])
        assert learning_curve.ideal_loss(g, strings, window)[0] == pytest.approx(counted)
    learning_curve.sweep(learning_curve.Settings(8, 2, 2, 2, (8,), str(tmp_path)))

    # The curve's point is the held-out loss of one of the run's snapshots.
    run = checkpoint.load(tmp_path / "8")
    strings = run.source.held_out(4000, cfg.random_stream(0, "test"), run.seen)[0]
    point = json.loads((tmp_path / "curve.json").read_text())["held_out"]["8"][0]
    best = learning_curve.best_run(learning_curve.Settings(8, 2, 2, 2, (8,), str(tmp_path)), tmp_path / "rhm.cfg", 8)
    logp = best.gpt(run.vocabulary.pad(strings)[:, :4])[:, -1].log_softmax(-1)
    assert point == pytest.approx(-logp[range(len(strings)), [x[-1] for x in strings]].mean().item(), rel=1e-4)
