"""Other people's notations are read rightly, or refused with the cause. Nothing is guessed in silence."""

import itertools
import json
import math
import random
import re
import warnings

import helpers
import nltk
import numpy as np
import pytest

import cfg
from nanocfg.grammar import formats, treebank

FILES = helpers.DATA / "files"
EXPECTED = json.loads((FILES / "expected.json").read_text("utf-8"))
CAUSES = {
    "all_tabs.gr": "tabs",
    "labelled_rules.cf": "notations that we read",
    "lazy_plus.g4": "ANTLR",
    "lexicon_first.cfg": "%start S",
    "lexicon_names.gr": "--notation plain",
    "lexicon_none.gr": "--notation plain",
    "licence_comment.g4": "ANTLR",
    "template.irtg": "notations that we read",
    "bare_star.txt": "repetition",
    "binarised.pcfg": r"\| parts alternatives",
    "cdec.txt": "cdec",
    "dict.json": "dict of rules",
    "earleyx.grammar": "EarleyX",
    "epsilon_word.txt": "empty string",
    "features.fcfg": "feature grammar",
    "glued_angle.bnf": "one terminal",
    "hash_terminal.txt": "# begins a comment",
    "hash_weight.txt": "a weight",
    "missing_rule.cfg": "Y2 has no rule",
    "mixed_quotes.bnf": "every terminal must be quoted",
    "nested_counts.gbnf": "the limit is 10,000",
    "no_arrow.cnf": "no arrow",
    "optional_parens.txt": "optional",
    "pydict.txt": "dict of rules",
    "shorthand_literal.gbnf": "no escape",
    "start_line.txt": "%start",
    "template.lark": "templates",
    "tree_empty_bracket.mrg": "empty",
    "tree_one_stray_word.mrg": "too stands beside",
    "weights_in_alternatives.txt": "a weight",
    "tree_empty_tag.mrg": "HYPH",
    "tree_lemma.psd": "lemma",
    "tree_numbered.mrg": "outside any tree",
    "tree_roles.cgel": ":Subj .* roles",
    "weight_bare.txt": "a weight",
    "yacc.y": "yacc",
}


def quietly(read, *arguments):
    with warnings.catch_warnings(action="ignore"):
        return read(*arguments)


def complaint(read, *arguments):
    """The error or the first warning, or None."""
    with warnings.catch_warnings(action="error"):
        try:
            read(*arguments)
        except (cfg.GrammarError, UserWarning) as error:
            return str(error)


def refusal(read, *arguments):
    with pytest.raises(cfg.GrammarError) as error:
        quietly(read, *arguments)
    return str(error.value)


def induced(text, words=False):
    rules = treebank.count_rules({"trees": text.splitlines()}, words)
    return cfg.parse(cfg.to_text(cfg.Grammar(treebank.prune(rules, 1))))


def read(path, flags=None):
    return cfg.load(path) if flags is None else induced("".join(cfg.read_lines(path)), bool(flags))


def accepts(g, lines):
    return cfg.valid(g, [g.encode(line) for line in lines]).tolist()


@pytest.mark.parametrize("name", sorted(EXPECTED.keys() - {"text_of_literals.lark"}))  # see test_strings.py
def test_each_kind_of_file(name, tmp_path):
    must = EXPECTED[name]
    if name in CAUSES:
        assert must["must"] != "read"
        found = (complaint if must["must"].startswith("warn") else refusal)(read, FILES / name, must.get("induce"))
        assert re.search(rf"(:[123]|cfg): .*{CAUSES[name]}", found)
        return
    g = quietly(read, FILES / name, must.get("induce"))
    assert all(accepts(g, must["accepts"])) and not any(accepts(g, must["rejects"]))
    for line, value in must.get("log2p", {}).items():
        assert cfg.log2p(g, [g.encode(line)])[0] == pytest.approx(value)
    assert cfg.parse(cfg.to_text(g)) == g

    text = (FILES / name).read_text("utf-8")
    for messy in (
        "\ufeff" + text.replace("\n", "\r\n"),
        "\n \n" + text.replace("\n", "  \n\n "),
        text.replace(" ", "  "),
    ):
        (tmp_path / name).write_bytes(messy.encode())
        assert quietly(read, tmp_path / name, must.get("induce")) == g


@pytest.mark.parametrize(
    ("text", "plain"),
    [
        (
            "1\tS\tNP ran\tintransitive\n2\tNP\tit 's ?\n1 ROOT S .",
            "%start ROOT\nS -> NP 'ran'\nNP -> 'it' \"'s\" '?'\nROOT -> S '.'",
        ),
        ("1 S NP .\n1 NP dog\n3 . .\n1 . ?", "S -> NP .\nNP -> 'dog'\n. -> '.' [3] | '?' [1]"),
        ("3 S --> a S\nS --> b", "S -> 'a' S [3] | 'b' [1]"),
        ("sign ::= '+' | #x2D", "sign -> '+' | '-'"),
        ('a ::= "\\x41" | "b" root\nroot ::= a "!"', "%start root\na -> 'A' | 'b' root\nroot -> a '!'"),
        ("0.3:S -> a\n0.7:S -> b", "S -> 'a' [0.3] | 'b' [0.7]"),
        ("0.2 S -> 'a' S\n.8 S -> 'b'", "S -> 'a' S [0.2] | 'b' [0.8]"),
        ("1e-1 S --> '' , \n0.3 S -->\n1 '' --> x", "S -> <''> ',' [1] | [3]\n<''> -> 'x'"),
        ("1: A → a S\n0.5 : S → A\n0.5: S →", "%start S\nA -> 'a' S\nS -> A | ε"),
        ("1\t9\t1 2\n3\t9\t2", "9 -> '1' '2' [1] | '2' [3]"),
        ("S -> a |\n b |\n c", "S -> 'a' | 'b' | 'c'"),
        ("S ->\n 'a' S |\nS -> 'b'", "S -> 'a' S | ε | 'b'"),
        ("S -> 'a' S [1] // it's rare\n | 'b' [3];", "S -> 'a' S [1] | 'b' [3]"),
        ("S -> a \\\n b \\\n | c", "S -> 'a' 'b' | 'c'"),
    ],
)
def test_notations(text, plain):
    found, expected = quietly(cfg.parse, text), cfg.parse(plain)
    assert (found.symbols, found.rhs) == (expected.symbols, expected.rhs) and np.allclose(found.prob, expected.prob)


@pytest.mark.parametrize(
    "text",
    [
        "% start B\nA -> 'a' \\\n  | \"b'\" B\nB -> A A\\\n 'c' |",
        "S \\\n -> S/NP NP^<S>\nS/NP -> 'x''y'\n# a comment \\\nNP^<S> -> '#' | '//' | ';' \\\n\nNP^<S> -> '[0.5]'",
        "S -> A [.25]| 'b' \\\n [0.75]\nA -> [1.0]",
        "1 -> 2 'epsilon' | '30%'\n2 -> '\\' | '0.5'",
    ],
)
def test_what_nltk_reads(text):
    weighted = bool(re.search(r"[^']\[", text))
    theirs = (nltk.PCFG if weighted else nltk.CFG).fromstring(text)
    g = cfg.parse(text)
    assert g.start == str(theirs.start()) and sum(map(len, g.rules.values())) == len(theirs.productions())
    for rule in theirs.productions():
        ours = g.rules[str(rule.lhs())][tuple("'" + b if isinstance(b, str) else str(b) for b in rule.rhs())]
        assert ours == (rule.prob() if weighted else 1 / len(theirs.productions(lhs=rule.lhs())))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("S -> NP\nNP -> time # 0.05\nNP -> fruit # 0.95", "2: is # 0.05 a weight"),
        *((f"S -> a S b | {word}", "the empty string") for word in "λ EPS <epsilon> \\epsilon lambda e nil".split()),
        *((f"S -> a S {w} | b {w}", "a weight") for w in "30% 1/2 2.5 1e-3 -0.7 <0.5> p=0.5 7".split()),
        ("S -> 0.3 a S | 0.7 b", "a weight"),
        ("S -> a S ;\nS -> b ;", "does ; end each rule"),
        ("S -> a S // more of them\nS -> b", "a comment"),
        ("S -> a /* one */", "a comment"),
        *((f"<s> ::= {x}\n<t> ::= a", "a repetition") for x in ("<t>+", "a?", "( a <t> ) *", "b*|c")),
        *((f"S -> {x} owl", "a group or class") for x in ("(the)", "{big}", "[old]", "(a|b)")),
        ("D -> 0 | 1 | ... | 9", "a range"),
        ("S -> NP VP\nNP -> owls | elk", "1: VP has no rule"),
        ("expr -> term | 0 | 1", "term has no rule"),
        ("1 S Noun Verb\n1 Noun owls", "Verb has no rule"),
        ("s ::= [abc] '\\n'", "an escape"),
        ("S -> a | #", "# begins a comment"),
        ("E -> E + E | 'x'", "two readings"),
        ("E ::= E+E | 'x'", "two readings"),
        ("F ::= ( F ) | 'x'", "group nothing"),
        ("S -> { 'a' | 'b' }", "three readings"),
        ("s ::= 'a' [10] | 'b'", "class of digits"),
        ("s ::= 'a'+ [0.5] | 'b' [0.5]", "is a weight"),
        ("s ::= t ; \nt ::= 'a'\nu ::= 'b'", "is ; a terminal"),
        ("s ::= 'a' [tail]\ntale ::= 'b' ['c']", "tail has no rule"),
        ('start: "a" /b+/', "regular expression"),
        ('start: "a" WORD\n%import common.WORD', "2: %import"),
        ('start: "a"i', "letter case"),
        ('root ::= [^"]*  "a"', "negated class"),
        ("s ::= [a-z] - 'e'", "exception"),
        ("s = ? any letter ? | 'a';", "special sequence"),
        ('root ::= "a" .', "any character"),
        ('root ::= "a" [\\d]', "shorthand"),
        ('root ::= "a"{1,999}', "the limit is 200"),
        ('root ::= ("a" | "b"', "not closed"),
        ('{"origin": ["#a# b"], "a": ["c"]}', "Tracery"),
        ("s <- 'a' s / 'b'", "PEG"),
        ("(S (NP (NN owl)))", "induce"),
        ("0.5 S -> a | b", "several alternatives"),
        ("0.5 S -> a\nS -> b", "2: expected one weight"),
        ("1\tS\tA\tA\n1\tA\ta", "fourth column"),
        ("9 8 7\n8 1 2", "is the first number a weight"),
        ("-1 S -> a", "negative"),
        ("to -> to | unto", "a loop"),
        ("S -> owl ( runs | sleeps )", "terminals or EBNF"),
        ("<if> ::= if x [ else y ]", "terminals or EBNF"),
        ("stmt:\n | 'pass'\n | 'del'", "2: nothing before this |"),
        ("1\tNP\tthe\tdog", "would be a label"),
        ("1. S -> NP\n2. NP -> dog\n3. NP -> cat", "only number the rules"),
        ("S -> NP vp\nNP -> owls\nVP -> hoot", "never reaches VP"),
        ("s -> np vq\nnp -> owls\nvp -> hoot", "never reaches vp"),
        ("S -> a S 3 | b 1", "a weight"),
        ('list = "a" *( "," "a" )', "ABNF"),
        ('id = "a" 1*"b"', "ABNF"),
        ("S -> 'a' 'c'* [1.0] | 'b' [3.0]", "EBNF has none"),
    ],
)
def test_two_readings_are_refused(text, cause, tmp_path):
    (tmp_path / "g").write_text(text, "utf-8")
    assert cause in refusal(cfg.load, tmp_path / "g")


@pytest.mark.parametrize(
    ("text", "terminals"),
    [
        ("S -> ( S ) S | [ S ] | { S } |", "( ) [ ] { }"),
        ("E -> E + E | E * E | ( E ) * E | E // E | E ++ | x  # sums and so on", "+ * ( ) // ++ x"),
        ("S -> 0 S 1 | 0 1", "0 1"),
        ("9 -> 7 8\n7 -> 1 2\n8 -> 2 1", "1 2"),
        ("expr -> x | y | ( expr + expr )", "x y ( ) +"),
        ("<s> ::= if <s> | 0 | 1", "if 0 1"),
        ("S -> (1 S )1 S | (a S a) | ε", "(1 )1 (a a)"),
        ("T -> λ x . T | x", "λ x ."),
        ("S -> id = E ; | S S\nE -> id", "id = ;"),
        ("Op -> / | S | \\\nS -> d | e", "/ \\ d e"),
        ("S -> 'a' S [12] | [34]  # 0.5", "a"),
        ("S -> 'epsilon' '30%' ')*' A* x;\nA* -> ';'\nx; -> '//'", "epsilon 30% )* ; //"),
    ],
)
def test_signs_that_are_plainly_terminals_make_no_noise(text, terminals):
    assert complaint(cfg.parse, text) is None and set(cfg.parse(text).terminals) == set(terminals.split())


def test_the_advice_for_yacc_works():
    assert cfg.parse('s: "up" s "down"\n | "rest"\n ;') == cfg.parse("s -> 'up' s 'down' | 'rest'")


@pytest.mark.slow
def test_mutated_files_give_a_grammar_or_our_error(tmp_path):
    rng, read = random.Random(0), 0
    sources = [path.read_text("utf-8") for path in sorted(FILES.iterdir()) if path.name != "expected.json"]
    for _ in range(600):
        text = list(rng.choice(sources))
        for _ in range(rng.randint(1, 3)):
            text[rng.randrange(len(text))] = rng.choice([*"'\"|[](){}#\n\t 0-.,;:=*+?\\/%<>~", "", "..", "::="])
        (tmp_path / "g").write_text("".join(text), "utf-8")
        for reader in (cfg.load, lambda path: induced(path.read_text("utf-8"))):
            try:
                g = quietly(reader, tmp_path / "g")
            except cfg.GrammarError:
                continue
            assert cfg.parse(cfg.to_text(g)) == g, "".join(text)
            read += 1
    assert read > 60


@pytest.mark.parametrize("seed", range(20))
def test_random_grammars_against_nltk(seed):
    rng = random.Random(seed)
    weights = {a: rng.choice([[1.0], [0.25, 0.75], [0.5, 0.125, 0.375]]) for a in ("S", "NP/x", "B^2")}
    rules = []
    for a, shares in weights.items():
        symbols = ["'a'", '"#"', *weights]
        sides = [rng.choice(symbols[:2]), *(" ".join(rng.choices(symbols, k=k)) for k in (2, 3))]
        rules += [f"{a} -> {side} [{p}]" for side, p in zip(sides, shares, strict=False)]
    rng.shuffle(rules)
    theirs = nltk.PCFG.fromstring(["%start S", *rules])
    words = [word for n in range(1, 5) for word in itertools.product("a#", repeat=n)]
    parser = nltk.ChartParser(theirs)
    shares = {(rule.lhs(), rule.rhs()): rule.prob() for rule in theirs.productions()}
    known = {b for _, rhs in shares for b in rhs}
    trees = [parser.parse(word) if known.issuperset(word) else [] for word in words]
    expected = [sum(math.prod(shares[r.lhs(), r.rhs()] for r in tree.productions()) for tree in x) for x in trees]
    for _ in range(2):
        np.testing.assert_allclose(2 ** cfg.log2p(cfg.parse("\n".join(["%start S", *rules])), words), expected)
        rng.shuffle(rules)


@pytest.mark.slow
def test_what_cfg_is_sure_of_raises_no_doubt():
    rng, sure = random.Random(0), 0
    sources = ["S -> A B | B A A\nA -> 1 2 | 2 2 1\nB -> b | e S # some", "S -> 'a' B [12] | [3]\nB -> 'b' # x"]
    for _ in range(4000):
        words = rng.choice(sources).split(" ")
        for _ in range(rng.randint(1, 2)):
            words[rng.randrange(len(words))] = rng.choice("S B C a e nil 7 0.5 [01] [12] | # ; ::= ε 'c' aB \\".split())
        try:
            g = cfg._parse_own(text := " ".join(words), "g")
        except cfg.GrammarError:
            continue
        assert complaint(formats.read, text, "g") is None and formats.read(text, "g") == g, text
        sure += 1
    assert sure > 200


@pytest.mark.parametrize(
    ("text", "quoted"),
    [
        (
            "S -> Name Verb\nName -> Mira | Tobin\nVerb -> hums | naps | rows",
            "S -> Name Verb\nName -> 'Mira' | 'Tobin'\nVerb -> 'hums' | 'naps' | 'rows'",
        ),
        (
            "S -> der Hund | die kleine Katze | Nomen\nNomen -> es",
            "S -> 'der' 'Hund' | 'die' 'kleine' 'Katze' | Nomen\nNomen -> 'es'",
        ),
        ("S -> all | none | ε", "S -> 'all' | 'none' | ε"),
        ("S -> aSb | xy | 'y' z", "S -> 'aSb' | 'xy' | 'y' 'z'"),
        ("1 S 'y' z\n3 S none", "S -> 'y' 'z' [1] | 'none' [3]"),
    ],
)
def test_in_plain_notation_whatever_has_no_rule_is_a_terminal(text, quoted):
    assert "--notation plain" in refusal(cfg.parse, text)
    assert cfg.parse(text, notation="plain") == cfg.parse(quoted)


@pytest.mark.parametrize("name", ["lexicon_names.gr", "lexicon_none.gr"])
def test_lexicons_are_read_as_plain(name):
    ((line, value),) = EXPECTED[name]["log2p"].items()
    assert cfg.log2p(cfg.load(FILES / name, notation="plain"), [line])[0] == pytest.approx(value)


def test_antlrs_rules_are_not_misread_without_their_first_line():
    assert "+? is a lazy repetition" in refusal(cfg.parse, (FILES / "lazy_plus.g4").read_text())
    assert "label" in refusal(cfg.parse, "box : '<' 'o'* '>' # Full | 'x' # Empty ;")
    assert "EOF has no rule" in refusal(cfg.parse, (FILES / "licence_comment.g4").read_text())
    assert "keep the rules" not in refusal(cfg.parse, "grammar Box;\nbox : 'o' ;")


def test_a_file_with_a_built_in_name_never_loses_in_silence(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "arithmetic").write_text("S -> 'mine'")
    assert "give ./arithmetic" in refusal(cfg.load, "arithmetic")
    assert cfg.load("./arithmetic").tokens == cfg.load(type(tmp_path)("arithmetic")).tokens == ["mine"]
