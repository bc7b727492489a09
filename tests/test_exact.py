"""The DP against reference values, enumeration and NLTK."""

import itertools
import json
import math
from functools import partial
from unittest import mock
from collections import defaultdict

import helpers
import nltk
import numpy as np
import pytest

import cfg
import exact
from nanocfg.grammar import families

REFERENCE = [
    json.loads(line)
    for name in ("cfg3", "general")
    for line in (helpers.DATA / f"{name}.jsonl").read_text("utf-8").splitlines()
]


def words(longest):
    return [x for n in range(longest + 1) for x in itertools.product((1, 2), repeat=n)]


@pytest.mark.parametrize("row", REFERENCE, ids=lambda row: row["grammar"])
def test_reference(row):
    g = cfg.load(helpers.DATA / row["grammar"] if "." in row["grammar"] else row["grammar"])
    string = g.encode(row["string"])
    (log2p,) = cfg.log2p(g, [string])
    assert math.isfinite(log2p) == row["valid"]
    if row.get("log2p") is not None:
        assert log2p == pytest.approx(row["log2p"], abs=1e-9)
    if "probs" in row:
        assert g.columns == row["columns"]
        np.testing.assert_allclose(exact.next_rows(g, [string])[0], row["probs"], atol=1e-9, rtol=0)


@pytest.mark.parametrize("seed", range(12))
def test_layered_against_enumeration(seed):
    g = helpers.small_layered(seed)
    table = helpers.language(g)
    strings = words(5) + list(table)[:: 1 + len(table) // 20]
    np.testing.assert_allclose(
        2 ** cfg.log2p(g, helpers.arrays(strings)), [table.get(x, 0) for x in strings], rtol=1e-10
    )
    for x, rows in zip(strings, exact.next_rows(g, helpers.arrays(strings)), strict=True):
        np.testing.assert_allclose(rows, helpers.rows_from(table, x, 3), atol=1e-12)
    fewest = [min((sum(np.not_equal(x, y)) for y in table if len(y) == len(x)), default=math.inf) for x in strings]
    assert exact.substitutions(g, helpers.arrays(strings)).tolist() == fewest


@pytest.mark.parametrize("seed", range(25))
def test_general_against_enumeration(seed):
    g = helpers.random_general(seed)
    table, strings = helpers.bounded_language(g, 5), words(5)
    np.testing.assert_allclose(
        2 ** cfg.log2p(g, helpers.arrays(strings)), [table.get(x, 0) for x in strings], rtol=1e-9
    )
    fewest = [min((sum(np.not_equal(x, y)) for y in table if len(y) == len(x)), default=math.inf) for x in strings]
    assert exact.substitutions(g, helpers.arrays(strings)).tolist() == fewest
    starts = helpers.bounded_language(g, 3, prefixes=True)
    for x, rows in zip(words(3), exact.next_rows(g, helpers.arrays(words(3))), strict=True):
        np.testing.assert_allclose(rows, helpers.rows_from(starts, x, 3), atol=1e-9)


def tree_value(g, tree):
    """(probability, tokens) of a nested tree; a KeyError if it uses a rule that the grammar lacks."""
    if isinstance(tree, str):
        return 1.0, [g.ids[tree]]
    below = [tree_value(g, child) for child in tree[1:]]
    p = g.rules[tree[0]][tuple("'" + child if isinstance(child, str) else child[0] for child in tree[1:])]
    return p * math.prod(q for q, _ in below), [t for _, tokens in below for t in tokens]


@pytest.mark.filterwarnings("ignore:BottomUpChartParser")
@pytest.mark.parametrize("seed", range(40))
@pytest.mark.slow
def test_best_parse_of_general_grammars(seed):
    g = helpers.random_general(seed)
    strings = helpers.arrays(words(4))
    best = cfg.over_charts(g, strings, lambda chart: chart.logp, "best")
    theirs = nltk.PCFG.fromstring(
        "\n".join(
            f"{a} -> {' '.join(b + b[0] if b[0] == chr(39) else b for b in rhs)} [{p:.15f}]"
            for a in g.nonterminals
            for rhs, p in g.rules[a].items()
        )
    )
    for x, tree, logp, valid in zip(strings, exact.parse(g, strings), best, cfg.valid(g, strings), strict=True):
        tokens = [g.columns[t] for t in x]
        chart = nltk.BottomUpChartParser(theirs).chart_parse(tokens)
        assert (
            valid == (tree is not None) == any(chart.select(start=0, end=len(x), lhs=theirs.start(), is_complete=True))
        )
        if tree:
            assert tree_value(g, tree) == (pytest.approx(math.exp(logp)), x.tolist())
        if tree and g.arity.all():  # NLTK's Viterbi parser takes no empty rules
            assert next(nltk.ViterbiParser(theirs).parse(tokens)).prob() == pytest.approx(math.exp(logp))


@pytest.mark.parametrize("seed", range(8))
def test_best_parse_and_posteriors_against_enumeration(seed):
    g = helpers.small_layered(seed)
    derivations = [(p, tuple(g.ids[path[-1][0]] for path in paths), paths) for p, paths in helpers.trees(g)]
    strings = sorted({x for _, x, _ in derivations})
    strings = strings[:: 1 + len(strings) // 8]
    for x, tree in zip(strings, exact.parse(g, helpers.arrays(strings)), strict=True):
        assert tree_value(g, tree) == (pytest.approx(max(p for p, y, _ in derivations if y == x)), list(x))
    for prefix in (False, True):
        for x, found in zip(strings, exact.posteriors(g, helpers.arrays(strings), prefix), strict=True):
            expected, total = np.zeros((2, len(x), len(g.symbols))), np.zeros((len(x), 1))
            for (p, y, paths), i in itertools.product(derivations, range(len(x))):
                if y[: i + 1] == x[: i + 1] if prefix else y == x:
                    total[i] += p
                    for symbol, last in paths[i]:
                        expected[:, i, g.symbols.index(symbol)] += p, p * last
            np.testing.assert_allclose(found, expected / total, atol=1e-10)


@pytest.mark.parametrize("make", [helpers.small_layered, helpers.random_general])
@pytest.mark.parametrize("seed", range(3))
def test_overlapping_bags_against_enumeration(make, seed):
    plain = make(seed)
    g = cfg.Grammar(plain.rules, bags=dict(zip(plain.terminals, [{"x": 1, "y": 3}, {"y": 1, "z": 1}], strict=True)))
    table = defaultdict(float)
    for terminals, p in helpers.bounded_language(plain, 4, prefixes=True).items():
        for draws in itertools.product(*(g.bags[plain.columns[t]].items() for t in terminals)):
            table[tuple(g.ids[o] for o, _ in draws)] += p * math.prod(q for _, q in draws)
    strings = [x for n in (2, 4) for x in itertools.product((1, 2, 3), repeat=n)]
    np.testing.assert_allclose(
        2 ** cfg.log2p(g, helpers.arrays(strings)), [table.get(x, 0) for x in strings], rtol=1e-9
    )
    for x, rows in zip(strings, exact.next_rows(g, helpers.arrays(strings)), strict=True):
        np.testing.assert_allclose(rows, helpers.rows_from(table, x, 4), atol=1e-9)


def test_bags_far_below_the_range_of_float64():
    plain = cfg.load("cfg3b")
    g = cfg.Grammar(plain.rules, bags={t: {f"{t}_{k}": 1 for k in range(100)} for t in plain.terminals})
    strings = cfg.sample(g, 5)
    terminals = [(x - 1) // 100 + 1 for x in strings]
    expected = cfg.log2p(plain, terminals) - np.array([len(x) for x in strings]) * math.log2(100)
    assert expected.max() < -1100
    np.testing.assert_allclose(cfg.log2p(g, strings), expected, atol=1e-9)
    assert np.log2(
        exact.next_rows(g, strings)[0][np.arange(len(strings[0]) + 1), np.append(strings[0], 0)]
    ).sum() == pytest.approx(expected[0])


def test_a_reading_that_was_negligible_survives():
    g = cfg.parse("S -> A 'x' | B 'y'\nA -> 'a' A | 'a'\nB -> 'a' B [1e-20] | 'a' [1]")
    string = g.encode("a" * 40 + "y")
    assert cfg.log2p(g, [string])[0] == pytest.approx(-1 + 39 * math.log2(1e-20))
    assert exact.next_rows(g, [string])[0][-1].tolist() == [1, 0, 0, 0]


def test_limits(monkeypatch):
    g = cfg.load("cfg3f")
    with pytest.raises(cfg.GrammarError, match="limit is 10,000"):
        cfg.log2p(g, [np.ones(10_001, int)])
    with pytest.raises(cfg.GrammarError, match="limit is 6,324"):
        cfg.log2p(cfg.parse("S -> S S | 'a'"), [np.ones(9000, int)])
    strings = cfg.sample(g, 20)
    expected = cfg.log2p(g, strings)
    monkeypatch.setattr(cfg, "MAX_CHART", 30_000)  # a batch that is too large is split, not refused
    np.testing.assert_allclose(cfg.log2p(g, strings), expected)
    monkeypatch.setattr(cfg, "MAX_CHART", 100)
    with pytest.raises(cfg.ChartTooLarge):
        cfg.log2p(g, strings)


def test_commands(tmp_path, capsys):
    (tmp_path / "x").write_text("( )\n , ,\n) (\n( q\n(\n")
    results = {}
    for name, main in {"check": cfg.main, "next": exact.main, "parse": exact.main, "edits": exact.main}.items():
        main([name, "--grammar", "parentheses", "--input", str(tmp_path / "x")])
        results[name] = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(r["line"], r["valid"], r.get("unknown")) for r in results["check"]] == [
        (1, True, None),
        (3, False, None),
        (4, False, ["q"]),
        (5, False, None),
    ]
    assert [len(r["probs"]) for r in results["next"]] == [3, 1, 2, 2]
    assert [r["tree"] for r in results["parse"]] == ["(S -LRB- (S) -RRB-)", None, None, None]
    assert [r["edits"] for r in results["edits"]] == [0, 2, 1, None]


FULL = {
    "plain": "S -> S S [3] | S A S [1] | 'a' [6] | 'b' [4]\nA -> A S [1] | 'b' [3] | S [1]",
    "empty": "S -> S S [3] | S A S [1] | 'a' [6] | 'b' [4]\nA -> A S [1] | 'b' [3] | ε [1]",
    "rare tokens": "S -> S S [3] | S 'c' S [1] | 'c' S S [1] | 'a' [6] | 'b' [4] | T [1]\nT -> S 'b' S [1] | S [1]",
    "underflows": "S -> S S [3] | 'a' [6] | 'b' [1e-60]",
}


@pytest.mark.parametrize("name", FULL)
def test_the_best_tree_of_a_full_chart_has_the_best_value(name):
    g = cfg.parse(FULL[name])
    strings = [g.encode(text) for text in ("a " * 30 + "b " * 14 + "a " * 9, "a b a " * 9, "a")]

    def logp(tree):
        rhs = tuple(child[0] if isinstance(child, list) else "'" + child for child in tree[1:])
        return math.log(g.rules[tree[0]][rhs]) + sum(logp(child) for child in tree[1:] if isinstance(child, list))

    assert list(map(logp, exact.parse(g, strings))) == pytest.approx(cfg.Chart(g, strings, "best").logp)


DEEP = cfg.Grammar(families.layered([1] + [4] * 6, (2, 3), (1, 2, 2, 3), True, False, 0))
RARE = cfg.parse("S -> A A\nA -> B B | B\nB -> C C | C\nC -> D D | D\nD -> 'a' 'a' [1] | 'a' [1] | 'b' [1e-60]")
CALLS = [cfg.log2p, exact.next_rows, exact.next_symbols, exact.posteriors, partial(exact.posteriors, prefix=True)]


@pytest.mark.parametrize("g", [DEEP, families.with_bags(DEEP, "overlap", 8, "rank", 0), RARE])
def test_matrices_give_what_the_sparse_chart_gives(g):
    strings = [g.encode("b " * 8 + "a a"), g.encode("a a a")] if g is RARE else cfg.sample(g, 3, 0)
    strings += [strings[0][:-1], strings[0][::-1], np.append(strings[0][:5], [0, 1])]  # a prefix, and invalid ones

    def with_every_chart(kind, call):
        with mock.patch.object(cfg, "over_charts", lambda g, xs, read, mode="sum": [kind(x, read, mode) for x in xs]):
            return call(g, strings)

    def sparse(string, read, mode):
        return read(cfg.Chart(g, [string], mode))[0]

    for call in CALLS:
        dense = with_every_chart(partial(cfg.read_full, g), call)
        for ours, theirs in zip(dense, with_every_chart(sparse, call), strict=True):
            np.testing.assert_allclose(np.array(ours, float), np.array(theirs, float), rtol=1e-9, atol=1e-12)
    assert with_every_chart(partial(cfg.read_full, g), exact.parse) == with_every_chart(sparse, exact.parse)
    if g is RARE:  # too small for a float, so the sparse chart has taken over
        assert -1700 < with_every_chart(partial(cfg.read_full, g), cfg.log2p)[0] < -1590
    else:
        assert cfg.Dense(g, strings[:1]).logp == pytest.approx(cfg.Chart(g, strings[:1]).logp, rel=1e-12)


def test_only_a_full_chart_goes_to_the_matrices(monkeypatch):
    like_cfg0 = cfg.Grammar(families.layered([1] + [4] * 11, (2, 3), (1, 2), True, False, 0))
    read_full = mock.Mock(wraps=cfg.read_full)
    monkeypatch.setattr(cfg, "read_full", read_full)
    for g, count in ((cfg.load("cfg3f"), 0), (cfg.load("cfg3e1"), 0), (like_cfg0, 2)):
        assert cfg.valid(g, cfg.sample(g, 2, 0)).all() and read_full.call_count == count


def test_slow_parsing_is_announced_with_an_estimate(monkeypatch):
    monkeypatch.setattr("time.perf_counter", iter([0, 3.2, 0, 0.01]).__next__)  # for 32 strings
    with pytest.warns(UserWarning, match="parsing demo will take about 10 minutes: ask for fewer") as caught:
        cfg.warn_if_slow(cfg.load("demo"), 6000, "ask for fewer")
        cfg.warn_if_slow(cfg.load("demo"), 1e7, "this is only a long run")
    assert len(caught) == 1


def test_a_full_chart_counts_catalan_trees():
    n = 400
    g = cfg.parse("S -> S S [0.01] | 'a' [0.99]")
    trees = math.comb(2 * n - 2, n - 1) // n
    expected = math.log2(trees) + (n - 1) * math.log2(0.01) + n * math.log2(0.99)
    assert cfg.log2p(g, [np.ones(n, int)])[0] == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(
    "call",
    [cfg.log2p, exact.next_rows, exact.next_symbols, exact.parse, exact.parse_labels, exact.posteriors]
    + [exact.masked_rows, exact.substitutions, lambda g, strings: cfg.Chart(g, strings).logp],
)
def test_calls_take_text(call):
    g = cfg.parse("S -> A A\nA -> '10' '2' | '2'")  # the tokens are not their ids
    expected = call(g, helpers.arrays([[2, 1, 1], [1, 2]]))
    np.testing.assert_equal(call(g, ["10 2 2", "2 10"]), expected)
    np.testing.assert_equal(call(g, [["10", "2", "2"], [1, 2]]), expected)
    for one in ("10 2 2", np.array([2, 1, 1])):
        with pytest.raises(cfg.GrammarError, match="a list of strings"):
            call(g, one)


def test_a_mistyped_token_is_no_mask():
    g = cfg.parse("S -> a b | b a")
    assert exact.masked_rows(g, ["a <mask>"])[0] == pytest.approx(np.array([[0, 0, 1]]))
    with pytest.raises(cfg.GrammarError, match="string 2: c is neither"):
        exact.masked_rows(g, ["a <mask>", "a c"])


# ------------------------------------------------------------------------------------------ cliffs


def test_a_chart_beyond_float64_stays_dense_and_exact(monkeypatch):
    """Each level halves or doubles, and all but one derivation in 1e40 takes the short rule."""
    rules = "\n".join(
        f"N{k} -> N{k + 1} [1] | N{k + 1} N{k + 1} [1e-20] | N{k + 1} N{k + 1} N{k + 1} [1e-20]" for k in range(4)
    )
    g = cfg.parse(rules + "\nN4 -> 'a' | 'b'")
    strings = ["a b " * 30]
    with mock.patch.object(cfg, "over_charts", lambda g, xs, read, mode="sum": read(cfg.Chart(g, xs, mode))):
        expected = [call(g, strings) for call in CALLS]
    assert expected[0][0] < -1500
    if np.finfo(np.longdouble).minexp > -2000:
        pytest.skip("a long double is a float64 here")
    monkeypatch.setattr(cfg, "over_charts", lambda g, xs, read, mode="sum": read(cfg.WideDense(g, xs, mode)))
    for call, theirs in zip(CALLS, expected, strict=True):
        np.testing.assert_allclose(np.array(call(g, strings), float), np.array(theirs, float), rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("seed", range(3))
def test_the_closure_of_many_nodes_is_the_inverse_of_a_matrix(seed):
    rng = np.random.default_rng(seed)
    source, target = rng.integers(0, 260, 700), rng.integers(40, 300, 700)  # some nodes only begin paths, or end them
    weight = rng.random(700) / np.bincount(source)[source]
    w = np.zeros((310, 310))
    np.add.at(w, (source, target), weight)
    owner, reached, logw = cfg.closure(source, target, np.log(weight), 310).follow(np.arange(310), np.zeros(310))
    found = np.zeros_like(w)
    found[owner, reached] = np.exp(logw)
    np.testing.assert_allclose(found, np.linalg.inv(np.eye(310) - w), atol=1e-12)


def test_a_long_left_recursive_chain_loses_no_path_to_underflow():
    rules = "\n".join(f"N{k} -> N{k + 1} 'a' [0.001] | 'a' [0.999]" for k in range(300))
    g = cfg.parse(rules + "\nN300 -> 'b'")  # b comes first with a chance of 1e-900
    (rows,) = exact.next_rows(g, ["b a"])
    assert rows[1:].tolist() == [[0, 1, 0]] * 2


def test_a_cycle_whose_probability_rounds_to_1_is_parsed():
    assert exact.parse(cfg.parse("S -> A [1] | 'a' [1e-20]\nA -> S"), ["a"]) == [["S", "a"]]


def test_a_long_wait_is_announced_whatever_the_number_of_tokens(tmp_path, monkeypatch):
    (tmp_path / "g").write_text("S -> " + " | ".join(f"'w{k}'" for k in range(100)))
    (tmp_path / "x").write_text("w1\n" * 300)
    monkeypatch.setattr("time.perf_counter", iter([0, 32]).__next__)
    with pytest.warns(UserWarning, match="about 5 minutes"):
        exact.main(["next", "--grammar", str(tmp_path / "g"), "--input", str(tmp_path / "x")])
