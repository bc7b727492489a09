"""Strings of one length or depth, against enumeration; and what a finite set holds out."""

import json
import math
from collections import Counter

import helpers
import numpy as np
import pytest
import torch
from helpers import bracket_depth, fit

import cfg
import configurator
import train
from nanocfg import conditional, data


def assert_drawn_from(strings, chances):
    counts, n = Counter(tuple(x.tolist()) for x in strings), len(strings)
    assert counts.keys() <= {x for x, p in chances.items() if p}
    for x, p in chances.items():
        assert abs(counts[x] - n * p) <= 5 * math.sqrt(n * p * (1 - p)) + 2


def all_strings(g, sizes):
    strings = [1 + np.array(x, int) for n in sizes for x in np.ndindex(*[len(g.tokens)] * n)]
    return dict(zip((tuple(x.tolist()) for x in strings), 2 ** cfg.log2p(g, strings), strict=True))


@pytest.mark.parametrize(
    "g",
    [
        *map(helpers.random_general, range(4)),
        cfg.parse("S -> A A | A\nA -> a | b | a b"),
        cfg.parse("S -> S S [2] | a [1] | b S [1] | ε [1]"),
        cfg.load(helpers.DATA / "unary_cycle.pcfg"),
    ],
)
def test_strings_of_one_length_against_enumeration(g):
    sampler = conditional.ByLength(g, 4)
    for n in range(5):
        chances = all_strings(g, [n])
        assert np.exp(sampler.log_chances[n]) == pytest.approx(sum(chances.values()), rel=1e-9)
        if any(chances.values()):
            assert_drawn_from(sampler.sample([n] * 4000, n), cfg.normalised(chances))


@pytest.mark.slow
def test_a_rare_length_of_an_endless_grammar(tmp_path, capsys):
    (tmp_path / "g").write_text("S -> S S | '(' S ')' | '(' ')'")
    cfg.main(f"sample --grammar {tmp_path}/g --length 300 --num_samples 3".split())
    g = cfg.load(tmp_path / "g")
    strings = [g.encode(line) for line in capsys.readouterr().out.splitlines()]
    assert [len(x) for x in strings] == [300] * 3 and cfg.valid(g, strings).all()
    assert "no string of 3 tokens" in helpers.refusal(cfg.main, "sample", "--grammar", tmp_path / "g", "--length", 3)


@pytest.mark.parametrize("text", ["S -> ( S ) S [2] | ε [3]", "S -> S S [1] | ( S ) [2] | ε [3]"])
def test_bounds_against_enumeration(text):
    g = cfg.parse(text)
    chances = all_strings(g, range(9))
    source = conditional.Source(g, max_length=8, max_depth=2)
    allowed = cfg.normalised({x: p * (bracket_depth(g, x) <= 2) for x, p in chances.items()})
    assert_drawn_from(source.fresh(10_000, np.random.default_rng(0)), allowed)
    assert 2 ** source.log2p(helpers.arrays(allowed)) == pytest.approx(list(allowed.values()))

    deep = conditional.with_depth(g, 3, exactly=True)
    found = all_strings(deep, range(9))
    assert cfg.normalised(found) == pytest.approx(
        cfg.normalised({x: p * (bracket_depth(g, x) == 3) for x, p in chances.items()})
    )


@pytest.mark.parametrize(
    ("name", "depth"), [("brackets", 1), ("brackets", 40), ("arithmetic", 0), ("arithmetic", 6), ("json", 6)]
)
def test_depth_is_the_nesting_of_brackets(name, depth):
    g = cfg.load(name)
    strings, cuts = conditional.of_depth(g, depth, 20)
    for string, cut in zip(strings, cuts, strict=True):
        assert bracket_depth(g, string) == bracket_depth(g, string[:cut]) == depth
        assert not depth or bracket_depth(g, string[: cut - 1]) < depth
    assert cfg.valid(g, [min(strings, key=len)]).all()
    assert name != "json" or all(json.loads(g.decode(x)) is not None for x in strings)


@pytest.mark.slow
def test_a_training_set_is_all_that_is_seen_and_none_of_what_is_tested(tmp_path):
    flags = ["--grammar", "brackets", "--train_strings", 30, "--eval_samples", 20, "--decay_fraction", 0]
    fit(tmp_path, *flags, "--max_iters", 2)
    run, whole = fit(tmp_path, *flags), fit(tmp_path / "whole", *flags)
    torch.testing.assert_close(run.gpt.state_dict(), whole.gpt.state_dict(), atol=0, rtol=0)
    assert run.settings["exact_targets"] is False and run.log[-1]["loss"] == whole.log[-1]["loss"]

    corpus = {tuple(x.tolist()) for x in run.source.corpus}
    stream = data.Stream(run.g, run.vocabulary, 4, 512, packed=False, source=run.source)
    shares = [batch for rank in (0, 1) for batch in stream.batches(0, rank, 2, until=stream.pool)]
    assert {tuple(x[1:n].tolist()) for batch in shares for x, n in zip(batch.x, batch.lengths, strict=True)} == corpus
    assert not corpus & {tuple(x.tolist()) for x in run.source.held_out(500, np.random.default_rng(0), run.seen)[0]}
    assert configurator.parse(train.Settings, []).exact_targets is True
