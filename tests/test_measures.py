"""The scorecard, on the grammar itself and on models with planted faults."""

import helpers
import numpy as np
import pytest

import cfg
from nanocfg import measures

G = cfg.load("demo")


def altered(old, new):
    text = cfg.to_text(G)
    assert old in text
    return cfg.parse(text.replace(old, new))


def score(strings, believed=G):
    card, true = measures.Scorecard(G), cfg.sample(G, 300, 7)
    errors = card.add_samples(strings, bits=-cfg.log2p(believed, strings))
    card.add_rows(true, helpers.exact_log_rows(believed, true))
    return card.results(), errors


def test_the_birthday_test_catches_a_memoriser():
    remembered = cfg.sample(G, 50, 1)
    r, _ = score([remembered[k] for k in np.random.default_rng(0).integers(50, size=1000)])
    (row,) = (row for row in r["birthday"] if (row["level"], row["to_level"]) == (1, 5))
    assert r["accuracy"][0] == 1 and row["model"]["distinct"] == 50 and row["truth"]["collisions"] == 0
    assert all(
        row["truth"]["distinct"] == len(G.rules[row["symbol"]])
        for row in r["birthday"]
        if row["to_level"] == row["level"] + 1
    )


def test_marginals_entropy_and_kl_catch_skewed_weights():
    skewed = altered("7 -> '3' '1' | '1' '2' '3'", "7 -> '3' '1' [4] | '1' '2' '3' [1]")
    r, _ = score(cfg.sample(skewed, 1000, 1), skewed)
    assert r["accuracy"][0] == 1 and r["kl"] > 10 * r["kl_error"] > 0
    assert r["entropy"]["truth"]["mean"] - r["entropy"]["model"]["mean"] > 5 * r["entropy"]["truth"]["error"]
    assert r["marginals"]["by_level"][4]["gap"] > 2 * r["marginals"]["by_level"][4]["chance"]


@pytest.mark.parametrize(("old", "new", "level"), [("S -> A B", "S -> A A", "2"), ("A -> C D", "A -> C C", "3")])
def test_kl_by_level_finds_a_wrong_rule(old, new, level):
    text = "S -> A B\nA -> C D\nB -> D C\nC -> a b | b a\nD -> c d | d c"
    g, wrong = cfg.parse(text), cfg.parse(text.replace(old, f"{old} [1] | {new[5:]} [9]"))
    card, strings = measures.Scorecard(g), cfg.sample(g, 50)
    card.add_rows(strings, helpers.exact_log_rows(wrong, strings))
    errors = card.add_samples(cfg.sample(wrong, 200))
    r = card.results()  # a level-l rule goes wrong just after one of its children, which ends at level l + 1
    assert [name for name, kl in r["kl_by_level"].items() if kl["mean"] > 1e-9] == [level]
    assert r["accuracy"][0] < 0.2 and {error["position"] for error in errors} == {5 if level == "2" else 3}


def test_kl_is_averaged_within_strings_first():
    g = cfg.parse("S -> 'a' | 'b' 'b' 'b'")
    card, strings = measures.Scorecard(g), [g.encode("a"), g.encode("bbb")]
    card.add_rows(strings, [np.log(np.full((len(x) + 1, 3), 1 / 3)) for x in strings])
    assert card.results()["kl"] == pytest.approx(
        ((np.log(1.5) + np.log(3)) / 2 + (np.log(1.5) + 3 * np.log(3)) / 4) / 2
    )


def test_wilson_interval():
    assert measures.interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4) and measures.interval(0, 10)[
        1
    ] == pytest.approx(0.2775, abs=1e-4)
