"""Tilting a grammar to a mean length, and the tail of its lengths."""

import math

import helpers
import numpy as np
import pytest

import cfg
from nanocfg.grammar import lengths


def test_textbook_arithmetic_is_sampled_with_a_mean_length(tmp_path, capsys):
    (tmp_path / "g").write_text("E -> E '+' E | E '*' E | '(' E ')' | 'x'")
    flags = ["sample", "--grammar", str(tmp_path / "g"), "--num_samples", "20000"]
    assert "--mean_length" in helpers.refusal(cfg.main, *flags)
    cfg.main([*flags, "--mean_length", "7"])
    found = [len(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert abs(np.mean(found) - 7) < 4 * np.std(found) / math.sqrt(len(found))
    assert "above 1" in helpers.refusal(cfg.main, *flags, "--mean_length", "0.5")


@pytest.mark.parametrize(("name", "mean"), [("parentheses", 30), ("parentheses", 0.5), ("demo", 60)])
def test_a_tilt_multiplies_each_string_by_z_to_its_length(name, mean):
    g, tilted = cfg.load(name), cfg.load(name, mean)
    strings = cfg.sample(g, 200)
    sizes, change = [len(x) for x in strings], cfg.log2p(tilted, strings) - cfg.log2p(g, strings)
    assert tilted.mean_length == pytest.approx(mean, rel=1e-4)
    assert np.polyval(np.polyfit(sizes, change, 1), sizes) == pytest.approx(change, abs=1e-6)


def test_the_tail_against_the_catalan_numbers():
    n = np.arange(1, 2001)
    log_trees = np.array([math.lgamma(2 * k - 1) - math.lgamma(k) - math.lgamma(k + 1) for k in n])
    tail = 1 - np.exp(log_trees + (n - 1) * math.log(0.49) + n * math.log(0.51)).sum()
    assert lengths.tail(cfg.parse("S -> S S [0.49] | 'a' [0.51]"), 2000) == pytest.approx(tail, rel=0.01)
    assert lengths.tail(cfg.load("cfg3f"), 1000) == 0
