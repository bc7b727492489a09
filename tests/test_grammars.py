"""Reading, writing, building and sampling grammars."""

import json
import random
import re
import warnings
from collections import Counter

import nltk
import numpy as np
import pytest

import cfg
import exact
import families

import helpers

PUBLISHED = {  # rules, least, mean and greatest length, derivation entropy
    "cfg3b": (32, 138, 275.62, 432, 169.25),
    "cfg3i": (32, 114, 308.09, 564, 186.94),
    "cfg3h": (39, 97, 236.38, 459, 204.78),
    "cfg3g": (48, 80, 252.43, 729, 269.92),
    "cfg3f": (54, 64, 249.86, 729, 268.66),
    "cfg3e1": (444, 66, 198.58, 557, 215.99),
    "cfg3e2": (228, 82, 246.36, 645, 256.35),
    "cfg3j": (57, 128, 543.93, 2052, 618.59),
    "cfg3k": (68, 132, 516.31, 1458, 608.33),
}
CLEAN = "S -> A 'b' | 'c' |\nA -> 'a' S [0.25] | 'é' [0.75]\n"


@pytest.mark.parametrize("name", PUBLISHED)
def test_built_in(name):
    g = cfg.load(name.upper())
    found = sum(map(len, g.rules.values())), g.length_range[0], g.mean_length, g.length_range[1], g.entropy
    assert g.layered and found == pytest.approx(PUBLISHED[name], abs=0.006)
    assert len(nltk.CFG.fromstring((helpers.ROOT / "grammars" / f"{name}.cfg").read_text()).productions()) == found[0]


@pytest.mark.filterwarnings("ignore:.*never reaches")
@pytest.mark.parametrize("name", PUBLISHED)
def test_built_in_equals_the_authors_file(name):
    assert cfg.load(helpers.outside("grammars/lano") / f"{name}.json") == cfg.load(name)


@pytest.mark.parametrize(
    "text",
    [
        *(CLEAN.replace("->", arrow) for arrow in ("→", "|->", "::=")),
        *(CLEAN.replace("|\n", f"| {empty}\n") for empty in ("ε", "''", '""')),
        *(CLEAN.replace("'", quote) for quote in ('"', "")),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(" ", "\t"),
        CLEAN.replace(" ", ""),
        CLEAN.replace("é", "e\u0301"),
        CLEAN.replace("'b'", "‘b’"),
        CLEAN.replace("0.25", "1").replace("0.75", "3"),
        CLEAN.replace("0.25", "1/4"),
        "\ufeff# it's a comment\n\n" + CLEAN.replace("\n", " # so's this\n"),
        "%start S\nA -> 'a' S [1]\n  | 'é' [3]\nS -> A 'b'\nS -> 'c'\nS ->",
    ],
)
def test_files_as_people_save_them(text, tmp_path):
    (tmp_path / "g").write_bytes(text.encode())
    assert cfg.load(tmp_path / "g") == cfg.parse(CLEAN)


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("S -> 'a' A\nA -> 'b' | Typo", 2, "Typo has no rule"),
        ("<s> ::= a <t>", 1, "<t> has no rule"),
        ("S -> 'a' [1]\nS -> 'b'", 2, "only some rules"),
        ("S -> 'a' [-1] | 'b' [2]", 1, "negative"),
        ("S -> 'a' [0,5] | 'b' [0,5]", 1, "decimal comma"),
        ("S -> a [0,5] | b [0,5]", 1, "decimal comma"),
        ("S -> a S 0.3 | b 0.7", 1, "a weight"),
        ("S -> 'a' S (0.3) | 'b' (0.7)", 1, "a weight"),
        ("S -> 'a' [0]", 1, "every weight"),
        ("S -> 'a' | A\nA -> A 'b'", 2, "A can never finish"),
        ("S -> A\nA -> B\nB -> B 'b'", 3, "B can never finish"),
        ("S -> aSb | ab", 1, "spaces between symbols"),
        ("S -> 'a", 1, "quote is not closed"),
        ("S -> 'New York'", 1, "holds a space"),
        ("S -> 'a'\n'b' 'c'", 2, "expected a rule"),
        ("%start T\nS -> 'a'", 1, "start symbol"),
        ("S -> 'a'\nS -> 'é'".encode("latin-1"), 2, "not UTF-8"),
        ("S -> 'a'".encode("utf-16"), 1, "not UTF-8"),
        ('{"depth": 2}', 1, "wrong shape"),
        ('{\n"depth": }', 2, "not valid JSON"),
    ],
)
def test_mistakes_name_file_line_and_cause(text, line, cause, tmp_path):
    (tmp_path / "g").write_bytes(text if isinstance(text, bytes) else text.encode())
    assert re.search(f"{tmp_path}/g:{line}: .*{cause}", helpers.refusal(cfg.main, "show", "--grammar", tmp_path / "g"))


def test_a_bare_arrow_above_alternatives_warns():
    with pytest.warns(UserWarning, match="2: nothing after the arrow"):
        assert cfg.parse("S ->\n | 'a'") == cfg.parse("S -> ε | 'a'")


def test_unreachable_symbols_warn(tmp_path):
    (tmp_path / "g").write_text("S -> 'a'\nLost -> 'b'")
    with pytest.warns(UserWarning, match="never reaches Lost"):
        assert cfg.load(tmp_path / "g").tokens == ["a"]


@pytest.mark.parametrize(
    "line",
    ["1 2 3", "1\t2\t3\r\n", "1,2,3", "1, 2, 3,", "[1, 2, 3]", "['1', '2', '3']", "[1 2 3]", "123", '"1","2","3"'],
)
def test_strings_as_people_type_them(line):
    assert cfg.load("demo").encode(line).tolist() == [1, 2, 3]


def test_loose_spellings_give_way_to_the_grammars_own_terminals():
    g = cfg.parse("S -> '[' | ']' | ',' | '1' | 'ε'")
    assert g.split("[1,1]") == g.split("[ 1 , 1 ]") == g.split("['[', '1', ',', '1', ']']") == list("[1,1]")
    assert g.split("ε") == ["ε"] and g.split(g.decode(np.array([], int))) == []
    assert cfg.parse("S -> '1' | '2' | '12'").split("12") == ["12"]
    assert cfg.load("demo").split("1 23") == ["1", "23"] and cfg.load("demo").split("ε") == []


def test_writing_and_reading_back():
    odd = {
        "Σ": {
            ("'" + t,): 1 + k
            for k, t in enumerate([",", "''", "#", '"', "'\"", '"\'"', "|", "->", "[1]", "\\", "ε", "Σ", "猫"])
        }
    }
    with_bags = cfg.Grammar(cfg.load("demo").rules, bags=families.bags("123", "overlap", 30, "rank", 0, cfg.read_lines))
    for g in [
        cfg.Grammar(odd),
        with_bags,
        cfg.parse("%start E'\nT -> 'a'\nE' -> T E' |"),
        *map(helpers.random_general, range(30)),
    ]:
        assert cfg.parse(cfg.to_text(g)) == g


def test_mutated_text_gives_a_grammar_or_our_error(tmp_path):
    rng, outcomes = random.Random(0), Counter()
    spec = {"depth": 1, "idx": [[3], [1, 2]], "all": [[{"children": [[0, 1], [1]]}]]}
    sources = [
        CLEAN,
        json.dumps(spec),
        "S -> 'a' S | 'b'\n%bag 'a' -> 'x' | 'y'\n%bag 'b' -> 'y'",
        (helpers.DATA / "unary_cycle.pcfg").read_text(),
    ]
    for _ in range(1500):
        text = list(rng.choice(sources))
        for _ in range(rng.randint(1, 3)):
            text[rng.randrange(len(text))] = rng.choice([*"'\"|[]#\n 0S-.,ε<>{}%", "", "->", "e9", "%start ", "null"])
        (tmp_path / "g").write_text("".join(text), encoding="utf-8")
        try:
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                g = cfg.load(tmp_path / "g")
            assert cfg.parse(cfg.to_text(g)) == g
            assert cfg.valid(g, cfg.sample(g, 2)).all() if g.growth < 0.9 else True
            outcomes["grammar"] += 1
        except cfg.GrammarError:
            outcomes["error"] += 1
    assert min(outcomes["grammar"], outcomes["error"]) > 50


@pytest.mark.parametrize(
    "g",
    [
        helpers.small_layered(1),
        helpers.random_general(0),
        cfg.parse("S -> A A | A\nA -> a | b | a b"),
        cfg.load("parentheses"),
    ],
)
def test_sampled_frequencies(g):
    n = 40_000
    common = Counter(tuple(x.tolist()) for x in cfg.sample(g, n, 1)).most_common(15)
    p = 2 ** cfg.log2p(g, helpers.arrays(x for x, _ in common))
    assert (np.abs([count for _, count in common] - n * p) < 4.5 * np.sqrt(n * p * (1 - p))).all()


@pytest.mark.parametrize(
    ("text", "cause"), [("S -> S S | 'a'", "mean length is infinite"), ("S -> S S [2] | 'a' [1]", "may never end")]
)
def test_endless_grammars_check_but_do_not_sample(text, cause):
    g = cfg.parse(text)
    assert cfg.valid(g, [g.encode("aaa")])[0]
    with pytest.raises(cfg.GrammarError, match=f"{cause}.*less weight"):
        cfg.sample(g, 1)


def test_a_long_sample_is_refused_not_dropped(monkeypatch):
    monkeypatch.setattr(cfg, "MAX_LENGTH", 30)
    with pytest.raises(cfg.GrammarError, match="a sample has"):
        cfg.sample(cfg.load("parentheses"), 1000)


def test_labels_follow_definition_2_1():
    g = cfg.load("cfg3f")
    strings, trees = cfg.sample_trees(g, 5, 3)
    for x, y, (s, p, b, deepest) in zip(
        strings, cfg.sample(g, 5, 3), trees.labels(g).split(trees.lengths), strict=True
    ):
        assert x.tolist() == y.tolist() == s[-1].tolist() and (p[:, 0] == 1).all() and set(np.diff(p).flat) == {0, 1}
        for i in range(len(x)):
            assert b[:, i].tolist() == [i == len(x) - 1 or p[row, i] != p[row, i + 1] for row in range(7)]
            assert deepest[i] == min((level for level in range(2, 7) if b[level - 1, i]), default=0)
        for row in range(6):
            for index in set(p[row]):
                under = p[row] == index
                (a,) = set(s[row, under])
                assert s[row + 1, under & b[row + 1]].tolist() in [g.rhs[r] for r in np.flatnonzero(g.lhs == a)]


def test_labels_without_levels_count_up_from_the_token():
    g = cfg.parse("S -> 'x' A\nA -> 'y' B\nB -> 'z'")
    (labels,) = exact.parse_labels(g, [g.encode("xyz")])
    assert ["".join(g.symbols[a] for a in row) for row in labels.symbols] == ["SSS", "SSS", "SSA", "SAB", "xyz"]
    assert labels.deepest.tolist() == [0, 0, 2]


@pytest.mark.parametrize(
    ("sizes", "degrees", "lengths", "distinct"),
    [
        ((1, 3, 3, 3), (2,), (2, 3), True),
        ((1, 3, 9, 27, 81, 27, 9), (3,), (2, 3), False),
        ((1, *[4] * 11), (2, 3), (1, 2), False),
    ],
)
def test_random_grammars(sizes, degrees, lengths, distinct):
    g = cfg.Grammar(families.layered(sizes, degrees, lengths, True, distinct, 5))
    assert g.layered and tuple(np.bincount(g.level)[1:]) == sizes and set(g.arity) == set(lengths)
    assert {len(sides) for sides in g.rules.values()} <= set(degrees) and len(set(map(tuple, g.rhs))) == len(g.rhs)
    assert not distinct or all(len(set(rhs)) == len(rhs) for rhs in g.rhs)
    assert cfg.valid(g, cfg.sample(g, 5)).all()


def test_impossible_random_grammars_are_refused():
    assert "distinct right sides" in helpers.refusal(cfg.main, *"random --sizes 1 3 1 --degrees 2".split())
    assert "cannot use all" in helpers.refusal(cfg.main, *"random --sizes 1 30 3".split())


def test_sample_command(tmp_path, capsys):
    def lines(*flags):
        cfg.main(["sample", "--seed", "4", *flags])
        return capsys.readouterr().out.splitlines()

    strings = lines("--num_samples", "3")
    assert (
        strings
        == lines("--num_samples", "2000")[:3]
        == [json.loads(line)["string"] for line in lines("--num_samples", "3", "--labels", "true")]
    )
    lines("--num_samples", "3", "--tokens", str(tmp_path / "train.bin"))
    assert " ".join(map(str, np.memmap(tmp_path / "train.bin", np.uint16))) == " ".join(f"4 {x} 0" for x in strings)


def test_bags_from_a_file(tmp_path, capsys):
    (tmp_path / "bags").write_text("# animals\r\n1: cat, dog\r\n2: dog don't\r\n\r\n3: =owl", encoding="utf-8-sig")
    cfg.main(["bags", "--bags", str(tmp_path / "bags"), "--bag_weights", "rank"])
    assert cfg.parse(capsys.readouterr().out).bags == {
        "1": {"cat": 2 / 3, "dog": 1 / 3},
        "2": {"dog": 2 / 3, "don't": 1 / 3},
        "3": {"=owl": 1},
    }
    (tmp_path / "bags").write_text("1: cat\n2: dog")
    assert "'3' has no bag" in helpers.refusal(cfg.main, "bags", "--bags", tmp_path / "bags")


def test_induce(tmp_path, capsys):
    def induce(*flags):
        cfg.main(["induce", "--input", str(tmp_path / "trees"), *flags])
        return cfg.parse(capsys.readouterr().out)

    (tmp_path / "trees").write_text(
        "( (S (NP-SBJ-1 (PRP$ my) (# #)) (, ,)\n (VP (-LRB- -LRB-) (NP (-NONE- *T*)) ('' \"))) )\n"
        + "(ROOT (S (NP=2 (NN it's))))" * 2
    )
    expected = "ROOT -> S\nS -> NP ',' VP [1] | NP [2]\nNP -> 'PRP$' '#' [1] | 'NN' [2]\nVP -> '-LRB-' \"''\""
    assert induce() == cfg.parse(expected)
    assert induce("--min_count", "2") == cfg.parse("ROOT -> S\nS -> NP\nNP -> 'NN'")
    g = induce("--words", "true")
    assert cfg.valid(g, [g.encode('my # , -LRB- "'), g.encode("it's")]).all()
    (tmp_path / "trees").write_text("(S (NN a))\n(S (NN b)")
    assert "trees:2: this tree is never closed" in helpers.refusal(cfg.main, "induce", "--input", tmp_path / "trees")


def test_a_real_treebank_accepts_its_own_sentences(capsys):
    files = sorted(helpers.outside("treebank").glob("*.ptb"))
    cfg.main(["induce", "--input", *map(str, files)])
    g = cfg.parse(capsys.readouterr().out)
    trees = [tree for path in files[:4] for tree in nltk.Tree.fromstring(f"(ALL {path.read_text('utf-8')})")]
    assert len(g.nonterminals) == 25 and g.arity.max() == 12
    assert cfg.valid(g, [g.encode(" ".join(tag for _, tag in tree.pos())) for tree in trees]).all()
