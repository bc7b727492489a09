"""Reading, writing, building and sampling grammars."""

import importlib
import json
import pickle
import random
import re
import shutil
import sys
import warnings
from collections import Counter

import helpers
import nltk
import numpy as np
import pytest

import cfg
import exact
from nanocfg.grammar import families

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


def test_a_bare_arrow_above_alternatives_is_refused():
    with pytest.raises(cfg.GrammarError, match="2: the arrow above would be an empty rule"):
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
    assert cfg.load("demo").split("1 23") == ["1", "2", "3"] and cfg.load("demo").split("ε") == []


def test_writing_and_reading_back():
    odd = {
        "Σ": {
            ("'" + t,): 1 + k
            for k, t in enumerate([",", "''", "#", '"', "'\"", '"\'"', "|", "->", "[1]", "\\", "ε", "Σ", "猫"])
        }
    }
    with_bags = cfg.Grammar(cfg.load("demo").rules, bags=families.bags("123", "overlap", 30, "rank", 0))
    for g in [
        cfg.Grammar(odd),
        with_bags,
        cfg.parse("%start E'\nT -> 'a'\nE' -> T E' |"),
        *map(helpers.random_general, range(30)),
    ]:
        assert cfg.parse(cfg.to_text(g)) == g


@pytest.mark.slow
def test_mutated_text_gives_a_grammar_or_our_error(tmp_path):
    rng, outcomes = random.Random(0), Counter()
    spec = {"depth": 1, "idx": [[3], [1, 2]], "all": [[{"children": [[0, 1], [1]]}]]}
    sources = [
        CLEAN,
        json.dumps(spec),
        "S -> 'a' S | 'b'\n%bag 'a' -> 'x' | 'y'\n%bag 'b' -> 'y'",
        (helpers.DATA / "unary_cycle.pcfg").read_text(),
    ]
    for _ in range(600):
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
    assert min(outcomes["grammar"], outcomes["error"]) > 20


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
    with pytest.raises(cfg.GrammarError, match="a sample passes the limit"):
        cfg.sample(cfg.load("parentheses"), 1000)


@pytest.mark.parametrize("text", ["S -> A A\nA -> a | b | a b | b b b", "S -> '(' S ')' S [0.4] | ε [0.6]"])
def test_strings_that_are_too_long_are_replaced(text):
    g = cfg.parse(text)
    n = 2000
    with pytest.warns(UserWarning, match="over 4 tokens are left out"):
        strings, trees = cfg.sample_trees(g, n, 1, longest=4)
    with pytest.warns(UserWarning, match="over 4 tokens are left out"):
        assert list(map(list, cfg.sample(g, n, 1, longest=4))) == list(map(list, strings))
    assert trees.labels(g).symbols[-1].tolist() == np.concatenate(strings).tolist() and len(strings) == n

    # The others keep their odds.
    language = helpers.bounded_language(g, 4)
    seen = Counter(tuple(x.tolist()) for x in strings)
    p = np.array(list(language.values())) / sum(language.values())
    assert seen.keys() == language.keys()
    assert (np.abs([seen[x] for x in language] - n * p) < 4 * np.sqrt(n * p * (1 - p))).all()


def test_a_bound_on_length_changes_nothing_unless_it_is_passed():
    g = cfg.load("parentheses")
    np.testing.assert_equal(cfg.sample(g, 50, 1, longest=cfg.MAX_LENGTH), cfg.sample(g, 50, 1))
    with pytest.raises(cfg.GrammarError, match="too few of its strings"):
        cfg.sample(cfg.load("demo"), 5, longest=3)


@pytest.mark.slow
def test_a_run_on_a_heavy_tail_can_be_analysed(tmp_path, monkeypatch):
    monkeypatch.setattr(cfg, "MAX_LENGTH", 60)  # one string in eleven is longer
    monkeypatch.setattr(cfg, "MAX_CELLS", 50**2)
    (tmp_path / "g").write_text("S -> '(' S ')' S [0.49] | ε [0.51]")
    helpers.fit(tmp_path, "--grammar", tmp_path / "g", "--max_length", 10)
    stages = {
        "sample": "--num_samples 100",
        "probe": "--num_samples 100 --fit_samples 100 --layers last --masks diagonal",
        "attention": "--num_samples 100 --intervene_samples 0",
        "patch": "--num_samples 2 --levels 4",
        "robust": "--num_samples 100 --temperatures 1",
    }
    for stage, flags in stages.items():
        with pytest.warns(UserWarning, match="tokens are left out"):
            importlib.import_module(stage).main(["--ckpt", str(tmp_path), *flags.split()])
    lengths = json.loads((tmp_path / "sample.json").read_text())["length_counts"]["truth"]
    assert sum(lengths) == 100 and len(lengths) <= 51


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


def test_trees_of_empty_nodes_are_bounded(monkeypatch):
    with pytest.raises(cfg.GrammarError, match="50,000 nodes.*less weight"):
        cfg.sample(cfg.parse("S -> S S [0.49999] | ε [0.50001]"), 1)
    monkeypatch.setattr(cfg, "MAX_NODES", 1000)
    with pytest.raises(cfg.GrammarError, match="limit of 1,000 nodes"):
        cfg.sample(cfg.parse("S -> S S [0.499] | ε [0.501]"), 100)


@pytest.mark.parametrize("p", [0.1, 0.3, 0.7, 0.9, 0.999])
def test_no_probability_is_above_1(p):
    assert -1e-9 < cfg.log2p(cfg.parse(f"S -> S [{p}] | 'a' [{1 - p}]"), [np.array([1])])[0] <= 0


def test_prepare(tmp_path, capsys):
    (tmp_path / "g").write_text("S -> 'up' S '10' | ε")
    flags = ["--grammar", str(tmp_path / "g"), "--num_samples", "50", "--seed", "3"]
    cfg.main(["prepare", *flags, "--out_dir", str(tmp_path / "data")])
    meta = pickle.loads((tmp_path / "data/meta.pkl").read_bytes())
    assert meta["vocab_size"] == 4 and meta["stoi"] == {"<eos>": 0, "10": 1, "up": 2, "\n": 3}
    assert cfg.parse(meta["grammar"]) == cfg.load(tmp_path / "g")

    train, val = (np.fromfile(tmp_path / f"data/{name}.bin", np.uint16) for name in ("train", "val"))
    assert (train[0], train[-1], (val == 3).sum()) == (3, 0, 1000) and train.tolist() != val[: len(train)].tolist()
    printed = "".join(meta["itos"][i] for i in train)  # as nanoGPT's sample.py does
    assert cfg.valid(cfg.load(tmp_path / "g"), printed.splitlines()).tolist() == [True] * 50
    assert "--out_dir" in helpers.refusal(cfg.main, "prepare")


def test_our_own_notation_needs_no_other_file(monkeypatch):
    files = [*sorted((helpers.ROOT / "grammars").glob("*.cfg")), helpers.DATA / "files/eisner.gr"]
    grammars = [cfg.load(path.stem if path.suffix == ".cfg" else path) for path in files]
    grammars.append(cfg.parse("<a b> ::= '::=' <a b> | '[01]' | '#' <c> | 'e'\n<c> ::= ε\n"))
    monkeypatch.setitem(sys.modules, "nanocfg.grammar", None)
    assert [cfg.load(path.stem) for path in files[:-1]] == grammars[: len(files) - 1]
    assert [cfg.parse(cfg.to_text(g)) for g in grammars] == grammars
    assert cfg.parse("S -> A B | B A A\nA -> 1 2 | 2 2 1  # two ways\nB -> 2 1 | 1 2 2").terminals == ["1", "2"]
    for text in ("S -> a S | epsilon", "S -> a S 1 | b 3", "S -> 'a' # 0.5", "S -> X Y\nX -> a", 's ::= "a" [12]'):
        with pytest.raises(cfg.GrammarError, match="grammar:1: .*nanocfg/"):
            cfg.parse(text)


@pytest.mark.slow
@pytest.mark.parametrize("configurator", [None, "raise SystemExit('it was run')"])
def test_copies_work_beside_any_configurator(configurator, tmp_path):
    for name in ("cfg.py", "exact.py"):
        shutil.copy(helpers.ROOT / name, tmp_path)
    shutil.copytree(helpers.ROOT / "grammars", tmp_path / "grammars")
    if configurator:
        (tmp_path / "configurator.py").write_text(configurator)

    def run(command, **options):
        return helpers.script("-E", *command.split(), cwd=tmp_path, **options)

    strings = run("cfg.py sample --grammar=json --num_samples 3 --labels false").stdout
    assert run("cfg.py check --grammar json --input -", input=strings).stdout.count('"valid": true') == 3
    assert run("exact.py parse --grammar json", input=strings).stdout.count('"valid": true') == 3
    for flags, cause in (
        ("--mean_length 9", "copy nanoCFG's folder nanocfg/"),
        ("--sed 1", "--sed"),
        ("--labels maybe", "maybe"),
    ):
        done = run(f"cfg.py sample {flags}")
        assert done.returncode and cause in done.stderr and done.stderr.count("\n") == 1, done.stderr

    code = "import cfg, exact; w = exact.Worker(cfg.load('parentheses')); print(len(w.next_rows(['( ) ' * 20])[0]))"
    assert helpers.script("-E", "-c", code, cwd=tmp_path).stdout == "41\n"


def test_a_command_shows_its_own_flags_and_the_file_shows_all(capsys):
    def shown(*words):
        with pytest.raises(SystemExit):
            cfg.main([*words, "--help"])
        return set(re.findall(r"^  --(\w+)", capsys.readouterr().out, re.M))

    assert shown() == set(vars(cfg.Settings()))
    assert shown("check") == {"grammar", "notation", "mean_length", "input"}
    assert shown("induce") == {"input", "words", "min_count", "mean_length"}
    assert shown() == set().union(*map(shown, "show sample check prepare random induce bags".split()))


def test_flags(capsys):
    cfg.main(["sample", "--num_samples=3e0", "--mean_length", "6e1", "--labels", "no"])
    assert len(capsys.readouterr().out.splitlines()) == 3
    assert "did you mean --seed" in helpers.refusal(cfg.main, "sample", "--sed", 1)
    assert "1.5" in helpers.refusal(cfg.main, "sample", "--seed", 1.5)


def test_prepare_loses_no_data_set(tmp_path):
    def prepare(*flags):
        cfg.main(["prepare", "--num_samples", "5", "--out_dir", str(tmp_path), *flags])

    prepare()
    first = helpers.contents(tmp_path)
    prepare()
    assert "no string of 3" in helpers.refusal(lambda _: prepare("--length", "3"))
    assert helpers.contents(tmp_path) == first
    prepare("--seed", "1")
    assert {(tmp_path / "earlier/data1" / path.name).read_bytes() for path in first} == set(first.values())
    prepare("--seed", "2")
    shutil.rmtree(tmp_path / "earlier/data1")  # the user tidies up
    (tmp_path / "meta.pkl").write_text("another trainer's")
    prepare()
    assert (tmp_path / "earlier/data1/meta.pkl").read_text() == "another trainer's"


def test_blank_lines_are_never_dropped_unsaid(tmp_path):
    g = cfg.parse("S -> a S | ε")
    (tmp_path / "x").write_text("a\n\na a\n\n")

    def lengths(choice):
        return [len(x) for _, _, x in cfg.read_strings(g, tmp_path / "x", choice)]

    assert lengths("empty") == [1, 0, 2, 0] and lengths("skip") == [1, 2]
    with pytest.warns(UserWarning, match="2 blank lines are skipped"):
        assert lengths("warn") == [1, 2]
    with pytest.raises(cfg.GrammarError, match="x:2: the line is blank: give --blank_lines"):
        lengths("refuse")
