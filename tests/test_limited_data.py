"""Finite training sets, bounds on length and depth, and tests out of distribution."""

import json
import math
from collections import Counter

import numpy as np
import pytest
import torch

import cfg
import checkpoint
import conditional
import configurator
import data
import exact
import families
import generalise
import judge
import sample
import train
from examples import learning_curve

import helpers
from helpers import fit


def scored(folder, *flags, within=""):
    sample.main(["--ckpt", str(folder), *map(str, flags)])
    return json.loads((folder / within / "sample.json").read_text())


def assert_drawn_from(strings, chances):
    counts, n = Counter(tuple(x.tolist()) for x in strings), len(strings)
    assert counts.keys() <= {x for x, p in chances.items() if p}
    for x, p in chances.items():
        assert abs(counts[x] - n * p) <= 5 * math.sqrt(n * p * (1 - p)) + 2


def all_strings(g, sizes):
    strings = [1 + np.array(x, int) for n in sizes for x in np.ndindex(*[len(g.tokens)] * n)]
    return dict(zip((tuple(x.tolist()) for x in strings), 2 ** cfg.log2p(g, strings), strict=True))


def bracket_depth(g, string):
    return np.cumsum([0, *((g.columns[t] in "([{") - (g.columns[t] in ")]}") for t in string)]).max()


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


def test_the_random_hierarchy_model(capsys):
    cfg.main("random --rhm 8 3 2 3".split())
    g = cfg.parse(capsys.readouterr().out)
    sides = [rhs for a in list(g.rules)[1:] for rhs in g.rules[a]]
    assert len(sides) == len(set(sides)) == 8 * 3 * 3 and g.layered and g.length_range == (8, 8)
    assert cfg.log2p(g, cfg.sample(g, 50)) == pytest.approx(-math.log2(8 * 3**7))  # unambiguous and uniform
    assert "m <= v^(s - 1)" in helpers.refusal(cfg.main, *"random --rhm 4 5 2 2".split())


def test_the_ideal_predictor_against_counting(tmp_path):
    g = cfg.Grammar(families.random_hierarchy(4, 2, 2, 2))
    strings = helpers.arrays(helpers.language(g))

    def entropy(parts):
        return -sum(n / len(parts) * math.log(n / len(parts)) for n in Counter(map(tuple, parts)).values())

    for window in (0, 1, 3):
        counted = entropy([x[3 - window :] for x in strings]) - entropy([x[3 - window : 3] for x in strings])
        assert learning_curve.ideal_loss(g, strings, window)[0] == pytest.approx(counted)
    learning_curve.sweep(learning_curve.Settings(8, 2, 2, 2, (8,), str(tmp_path)))
    assert json.loads((tmp_path / "curve.json").read_text())["held_out"]["8"][0] > 0


def test_a_training_set_is_all_that_is_seen_and_none_of_what_is_tested(tmp_path):
    flags = ["--grammar", "brackets", "--train_strings", 30, "--eval_samples", 20, "--decay_fraction", 0]
    fit(tmp_path, *flags, "--max_iters", 2)
    run, whole = fit(tmp_path, *flags), fit(tmp_path / "whole", *flags)
    torch.testing.assert_close(run.gpt.state_dict(), whole.gpt.state_dict(), atol=0, rtol=0)
    assert run.settings["exact_targets"] is False and run.log[-1]["loss"] > run.log[-1]["floor"] > 0

    corpus = {tuple(x.tolist()) for x in run.source.corpus}
    stream = data.Stream(run.g, run.vocabulary, 4, 512, packed=False, source=run.source)
    shares = [batch for rank in (0, 1) for batch in stream.make(0, rank, 2)]
    assert {tuple(x[1:n].tolist()) for batch in shares for x, n in zip(batch.x, batch.lengths, strict=True)} == corpus
    assert not corpus & {tuple(x.tolist()) for x in run.source.held_out(500, np.random.default_rng(0))}
    assert "would tell the model" in helpers.refusal(train.main, *flags, "--exact_targets")
    assert configurator.parse(train.Settings, []).exact_targets is True


def test_a_model_that_has_memorised_a_file_gives_copies(tmp_path):
    g = cfg.load("demo")
    (tmp_path / "x").write_text("\r\n".join(map(g.decode, cfg.sample(g, 2))), "utf-8-sig")
    flags = ["--train_file", tmp_path / "x", "--max_iters", 200, "--canon", "AC", "--attention", "abs"]
    fit(tmp_path, *flags)
    (tmp_path / "x").write_text("1 2 3")
    assert "other training strings" in helpers.refusal(lambda _: fit(tmp_path, *flags))
    r = scored(tmp_path, "--num_samples", 40, "--temperature", 0.2)["novelty"]
    assert r["model"]["copies"] > 30 and r["grammar"]["copies"] == 0
    assert r["model"]["new_subtrees"]["2"] < 0.1 and r["grammar"]["new_subtrees"]["2"] > 0.8

    (tmp_path / "x").write_text("1 2 3\n1 4 3")
    assert "x:2: 4 is no token" in helpers.refusal(lambda _: fit(tmp_path / "bad", *flags))


def test_novelty_counts():
    g = cfg.parse("S -> A A\nA -> a | b | c")
    source = conditional.Source(g)
    source.corpus = [g.encode("a b")]
    found = generalise.novelty(source, [g.encode(x) for x in ("a b", "b a", "c a", "c")], 0)["model"]
    assert found["copies"] == 1 and found["new_subtrees"] == {2: pytest.approx(1 / 6)}


def test_scores_inside_and_beyond_the_bounds(tmp_path, monkeypatch):
    run = fit(tmp_path, "--grammar", "brackets", "--max_length", 8, "--max_depth", 2, "--eval_samples", 5)
    r = scored(tmp_path, "--num_samples", 3)
    assert list(r["by_length"]) == [str(n) for n in range(2, 17, 2)] and list(r["by_depth"]) == list("1234")
    assert (tmp_path / "sample_depth.png").exists() and (tmp_path / "sample_length.png").exists()

    # A model that is exact up to depth 2, and deeper gives half of its probability away.
    def rows(run, strings):
        with np.errstate(divide="ignore"):
            return [
                np.log(p) - math.log(2) * (bracket_depth(run.g, x) > 2)
                for x, p in zip(strings, exact.next_rows(run.g, strings), strict=True)
            ]

    monkeypatch.setattr(judge, "log_rows", rows)
    assert [x["kl"] for x in generalise.by_depth(run, [2, 3], 5, 1.0, 0).values()] == pytest.approx([0, math.log(2)])


def test_another_grammar_given_strings_and_a_longer_context(trained, tmp_path):
    run = checkpoint.load(trained)
    checkpoint.save(run, tmp_path / "ckpt.pt")
    (tmp_path / "other.cfg").write_text("S -> c b")
    r = scored(tmp_path, "--grammar", tmp_path / "other.cfg", "--num_samples", 5, within="on_other")
    string = run.g.encode("c b")
    assert r["kl"] == pytest.approx(judge.nats(string, judge.log_rows(run, [string])[0]) / 3, rel=1e-5)
    assert "does not know" in helpers.refusal(sample.main, "--ckpt", tmp_path, "--grammar", "demo")

    (tmp_path / "x.txt").write_text(run.g.decode(cfg.sample(run.g, 1)[0]) + "\n\na a a\nz")
    assert scored(tmp_path, "--input", tmp_path / "x.txt", within="on_x")["kl_strings"] == 1
    valid, invalid, unknown = map(json.loads, (tmp_path / "on_x/sample_strings.jsonl").read_text().splitlines())
    assert valid["model_log2p"] == pytest.approx(valid["log2p"], abs=1) and not (tmp_path / "sample.json").exists()
    assert invalid["line"] == 3 and invalid["model_log2p"] < -10 and unknown["model_log2p"] is None

    longer = generalise.with_context(run, 300).gpt
    x = torch.randint(4, (1, 300))
    torch.testing.assert_close(longer(x)[:, :10], run.gpt(x[:, :10]), atol=1e-4, rtol=0)
    fit(tmp_path / "abs", "--attention", "abs")
    assert "has weights for a context" in helpers.refusal(sample.main, "--ckpt", tmp_path / "abs", "--block_size", 300)


def test_the_tables_test_on_what_is_new_in_one_way_only(tmp_path, monkeypatch):
    run = fit(tmp_path, "--grammar", "brackets", "--max_length", 12, "--max_depth", 2, "--train_strings", 32)
    monkeypatch.setattr(generalise, "_scores", lambda run, strings, *_: strings)
    (long,) = generalise.by_length(run, [10], 50, 1.0, 0).values()
    (deep,) = generalise.by_depth(run, [1], 50, 1.0, 0).values()
    assert all(bracket_depth(run.g, x) <= 2 and len(x) <= 12 and not run.source.is_copy(x) for x in long + deep)

    ((_, strings, _),) = sample._test_strings(sample.Settings(num_samples=50), run, [])
    assert max(map(len, strings)) > 12 and not any(map(run.source.is_copy, strings))
    batch = data.Stream(run.g, run.vocabulary, 16, 64, packed=False, source=run.source).make(0)[0]
    assert len({tuple(x[:n].tolist()) for x, n in zip(batch.x, batch.lengths, strict=True)}) > 8
