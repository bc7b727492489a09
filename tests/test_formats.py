"""Other people's notations are read rightly, or refused with the cause. Nothing is guessed in silence."""

import json
import math
import random
import re
import warnings

import nltk
import numpy as np
import pytest

import cfg
import exact
import lengths
import treebank

import helpers

FILES = helpers.DATA / "files"
EXPECTED = json.loads((FILES / "expected.json").read_text("utf-8"))
CAUSES = {
    "bare_star.txt": "repetition",
    "cdec.txt": "cdec",
    "dict.json": "dict of rules",
    "earleyx.grammar": "EarleyX",
    "epsilon_word.txt": "empty string",
    "features.fcfg": "feature grammar",
    "glued_angle.bnf": "one terminal",
    "hash_terminal.txt": "# begins a comment",
    "hash_weight.txt": "a weight",
    "no_arrow.cnf": "no arrow",
    "optional_parens.txt": "optional",
    "pydict.txt": "dict of rules",
    "start_line.txt": "%start",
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


def induced(text, words=False):
    rules = treebank.count_rules({"trees": text.splitlines()}, words)
    return cfg.parse(cfg.to_text(cfg.Grammar(treebank.prune(rules, 1, cfg.finishing))))


def read(path, flags=None):
    return cfg.load(path) if flags is None else induced("".join(cfg.read_lines(path)), bool(flags))


def accepts(g, lines):
    return cfg.valid(g, [g.encode(line) for line in lines]).tolist()


@pytest.mark.parametrize("name", EXPECTED)
def test_each_kind_of_file(name, tmp_path):
    must = EXPECTED[name]
    if name in CAUSES:
        assert must["must"] != "read" and re.search(rf":1: .*{CAUSES[name]}", complaint(read, FILES / name))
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
        (tmp_path / "g").write_bytes(messy.encode())
        assert quietly(read, tmp_path / "g", must.get("induce")) == g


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
        ('root ::= "n" [12]', "root -> 'n' root.1\nroot.1 -> '1' | '2'"),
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
    ("text", "pattern"),
    [
        ('root ::= ("a" | [b-c])+ "d"?  # GBNF', "[a-c]+d?"),
        ('x ::= "a"\nroot ::= (\n  x{2} |\n  "b"{1,3} "c"{2,}\n)', "aa|b{1,3}c{2,}"),
        ("root ::= [ab] ws [\\x63] ws\nws ::= [ \\t\\n]*", "[ab]c"),
        ("[1] doc ::= #x61 [#x62-#x63]* /* W3C */ end?\n[2] end ::= 'd'\n   'a'", "a[bc]*(da)?"),
        ('two letters = 2 * letter, ["d"];\nletter = "a" | "b" (* ISO *);', "[ab]{2}d?"),
        ('l = "a" | "b" .\nw = l { l | "c" } { "d" }- .', "[ab][abc]*d+"),
        (
            '?start: X~2 [Y] -> pair\n  | "d"~1..2\nX: "a".."b"\nY.2: "c"\n%import common.WS\n%ignore WS',
            "[ab]{2}c?|dd?",
        ),
        ("<s> ::= 'a' [ <t> [ 'c' ] ] { 'd' }\n<t> ::= 'b'", "a(bc?)?d*"),
        ("S -> 'a'* (B | 'c')+\nB -> 'b' 'd'?", "a*(bd?|c)+"),
        ("s ::= [a-b]+ | [cd]", "[ab]+|c|d"),
        ('s ::= ("a"?)* "b"', "a*b"),
    ],
)
def test_ebnf_against_a_regular_expression(text, pattern):
    g = quietly(cfg.parse, text)
    words = ["".join(word) for n in range(1, 6) for word in np.array(list("abcd"))[list(np.ndindex(*[4] * n)),]]
    assert accepts(g, map(" ".join, words)) == [bool(re.fullmatch(pattern, word)) for word in words]
    assert cfg.parse(cfg.to_text(g)) == g


def test_what_repetitions_weigh():
    means = [cfg.parse(f's ::= "b" "a"{sign}').mean_length - 1 for sign in ("?", "*", "+", "{2,4}")]
    assert means == pytest.approx([0.5, 1, 2, 3])


@pytest.mark.parametrize(
    ("text", "terminals"),
    [
        (r"""root ::= ["\\/] | "\"" | [']""", "\"'/\\"),
        (r"""s = "\" | "/" | [ "]" ];""", "/\\]"),
        ("s ::= [-+] | [()] | [.]", "()+-."),
        ("bit ::= [01]", "01"),
        ('root ::= "x" d\nd ::= [12]', "12x"),
    ],
)
def test_signs_as_terminals_in_ebnf(text, terminals):
    assert sorted(cfg.parse(text).terminals) == sorted(terminals)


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
        ("S -> owl ( runs | sleeps )", "read as terminals"),
        ("<if> ::= if x [ else y ]", "read as terminals"),
        ("stmt:\n | 'pass'\n | 'del'", "2: nothing before this |"),
        ("1\tNP\tthe\tdog", "read as a label"),
        ("1. S -> NP\n2. NP -> dog\n3. NP -> cat", "only number the rules"),
        ("1 1 S --> a", "the others are left out"),
        ('list = "a" *( "," "a" )', "ABNF"),
        ('id = "a" 1*"b"', "ABNF"),
        ("S -> 'a' 'c'* [1.0] | 'b' [3.0]", "EBNF has none"),
    ],
)
def test_two_readings_are_never_settled_in_silence(text, cause, tmp_path):
    (tmp_path / "g").write_text(text, "utf-8")
    assert cause in (complaint(cfg.load, tmp_path / "g") or "silence")


@pytest.mark.parametrize(
    ("text", "terminals"),
    [
        ("S -> ( S ) S | [ S ] | { S } |", "( ) [ ] { }"),
        ("E -> E + E | E * E | ( E ) * E | E // E | E ++ | x  # sums and so on", "+ * ( ) // ++ x"),
        ("S -> 0 S 1 | 0 1", "0 1"),
        ("S -> (1 S )1 S | (a S a) | ε", "(1 )1 (a a)"),
        ("T -> λ x . T | x", "λ x ."),
        ("S -> id = E ; | S S\nE -> id", "id = ;"),
        ("Op -> / | \\\nS -> d | e", "/ \\"),
        ("S -> 'a' S [12] | [34]  # 0.5", "a"),
        ("S -> 'epsilon' '30%' ')*' A* x;\nA* -> ';'\nx; -> '//'", "epsilon 30% )* ; //"),
    ],
)
def test_signs_that_are_plainly_terminals_make_no_noise(text, terminals):
    assert complaint(cfg.parse, text) is None and set(cfg.parse(text).terminals) == set(terminals.split())


def test_the_advice_for_yacc_works():
    assert cfg.parse('s: "up" s "down"\n | "rest"\n ;') == cfg.parse("s -> 'up' s 'down' | 'rest'")


def test_mutated_files_give_a_grammar_or_our_error(tmp_path):
    rng, read = random.Random(0), 0
    sources = [path.read_text("utf-8") for path in sorted(FILES.iterdir()) if path.name != "expected.json"]
    for _ in range(3000):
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
    assert read > 300


# ---------------------------------------------------------------------------------------- treebanks


def test_our_own_parses_give_the_grammar_back(tmp_path, capsys):
    g = cfg.parse("S -> '(' S ')' S [1] | ε [3]")
    (tmp_path / "g").write_text(cfg.to_text(g))
    (tmp_path / "x").write_text("\n".join(map(g.decode, cfg.sample(g, 3000))) + "\n)", "utf-8")
    exact.main(["parse", "--grammar", str(tmp_path / "g"), "--input", str(tmp_path / "x")])
    assert induced(capsys.readouterr().out, True).rules["S"] == pytest.approx(g.rules["S"], abs=0.02)


@pytest.mark.parametrize(
    ("trees", "words", "rules"),
    [
        ("/~*\nowls (hoot\n*~/\n<S ID=1>\n(())\n( (CODE (SYM A1)) )\n(S (N owls))", False, "S -> 'N'"),
        ("(S (NNP New York) (V is))", False, "S -> 'NNP' 'V'"),
        ("(S (NNP New York) (V is))", True, "S -> NNP V\nNNP -> 'New' 'York'\nV -> 'is'"),
        ("(S (N (big) (owls)) (V hoot) (NP))", True, "S -> N V\nN -> 'big' 'owls'\nV -> 'hoot'"),
        (r"(S (L \() (W a\)b))", True, "S -> L W\nL -> '('\nW -> 'a)b'"),
        (r"(S (SYM \) (ID x) (CD 0) (NFP *))", False, "S -> 'SYM' 'ID' 'CD' 'NFP'"),
        ("( (CODE <P_1>)) ( (CP (C 0) (NP *T*-1) (NUM 0) (X *)) (ID A,1))", False, "CP -> 'NUM'"),
    ],
)
def test_shapes_of_trees(trees, words, rules):
    assert induced(trees, words) == cfg.parse(f"ROOT -> {rules.split()[0]}\n{rules}")


# ------------------------------------------------------------------------------------------ lengths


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


def test_trees_of_empty_nodes_are_bounded(monkeypatch):
    with pytest.raises(cfg.GrammarError, match="50,000 nodes.*less weight"):
        cfg.sample(cfg.parse("S -> S S [0.49999] | ε [0.50001]"), 1)
    monkeypatch.setattr(cfg, "MAX_NODES", 1000)
    with pytest.raises(cfg.GrammarError, match="limit of 1,000 nodes"):
        cfg.sample(cfg.parse("S -> S S [0.499] | ε [0.501]"), 100)


@pytest.mark.parametrize("p", [0.1, 0.3, 0.7, 0.9, 0.999])
def test_no_probability_is_above_1(p):
    assert -1e-9 < cfg.log2p(cfg.parse(f"S -> S [{p}] | 'a' [{1 - p}]"), [np.array([1])])[0] <= 0
