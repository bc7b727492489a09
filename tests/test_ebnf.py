"""Each notation of EBNF against its own rules: Lark itself, regular expressions, and plain enumeration."""

import itertools
import random
import re
from collections import Counter

import helpers
import lark
import numpy as np
import pytest
from test_formats import FILES, accepts, complaint, quietly

import cfg

WORDS = ["".join(word) for n in range(5) for word in itertools.product("a1e", repeat=n)]
NAMES = ["e", "tail"]  # the first is spelt like a terminal
SEEDS = [*range(10), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(10, 25))]


def expression(rng, depth, names):
    """A tree of tuples, each with its kind first."""
    kind = rng.choice(["text", "class", "name", *(["or", "then", "then", "?", "*", "+", "count"] if depth else [])])
    if kind in ("or", "then"):
        return (kind, *(expression(rng, depth - 1, names) for _ in range(rng.randint(2, 3))))
    if kind in ("?", "*", "+", "count"):
        least = rng.randint(0, 2)
        return (kind, expression(rng, depth - 1, names), least, least + rng.randint(0 if least else 1, 1))
    if kind == "name" and names:
        return (kind, rng.choice(names))
    return ("class", *rng.sample("a1e", rng.randint(1, 3))) if kind == "class" else ("text", rng.choice("a1e"))


def spell(x, notation, rng, outermost=False):
    """An expression as text, with its alternatives shuffled."""
    kind, *parts = x
    if kind == "class" and notation in ("lark", "iso"):
        kind, parts = "or", [("text", c) for c in parts]
    if kind in ("text", "class", "name"):
        return {"text": '"{}"', "class": "[{}]", "name": "{}"}[kind].format("".join(parts))
    if kind in ("or", "then"):
        glue = " | " if kind == "or" else ", " if notation == "iso" else " "
        parts = rng.sample(parts, len(parts)) if kind == "or" else parts
        text = glue.join(spell(part, notation, rng) for part in parts)
        return text if outermost else f"({text})"
    inner, least, most = spell(parts[0], notation, rng), *parts[1:]
    if notation == "iso":
        counts = " | ".join(f"{n}*({inner})" for n in range(least, most + 1))
        return {"?": f"[{inner}]", "*": f"{{{inner}}}", "+": f"({{{inner}}}-)", "count": f"({counts})"}[kind]
    if kind == "?" and notation == "lark" and rng.random() < 0.5:
        return f"[{inner}]"
    if kind == "count" and notation == "w3c":
        return "(" + " | ".join(" ".join([inner] * n) or '""' for n in range(least, most + 1)) + ")"
    count = f"~{least}..{most}" if notation == "lark" else f"{{{least},{most}}}"
    inner = inner if parts[0][0] in ("text", "class", "or", "then") else f"({inner})"
    return inner + (count if kind == "count" else kind)


def mixture(tables):
    mixed = Counter()
    for table in tables:
        mixed.update({word: p / len(tables) for word, p in table.items()})
    return mixed


def product(tables):
    found = Counter({"": 1.0})
    for table in tables:
        pairs = itertools.product(found.items(), table.items())
        found = Counter()
        for (x, p), (y, q) in pairs:
            if len(x + y) <= 4:
                found[x + y] += p * q
    return found


def enumerated(x, rules):
    """The probability of each word of up to 4 tokens, with the weights that the manual gives."""
    kind, *parts = x
    if kind in ("text", "class"):
        return mixture([{c: 1.0} for c in parts])
    if kind == "name":
        return enumerated(rules[parts[0]], rules)
    if kind in ("or", "then"):
        return (mixture if kind == "or" else product)([enumerated(part, rules) for part in parts])
    inner = enumerated(parts[0], rules)
    if kind in ("?", "count"):
        return mixture([product([inner] * n) for n in ((0, 1) if kind == "?" else range(parts[1], parts[2] + 1))])
    star = {}
    for _ in range(45):
        star = mixture([{"": 1.0}, product([inner, star])])
    return star if kind == "*" else product([inner, star])


def random_file(notation, seed, order):
    rng = random.Random(seed)
    root = "start" if notation == "lark" else "root"
    rules = {a: expression(rng, 2, NAMES[k:]) for k, a in enumerate([root, *NAMES])}
    rules[root] = ("or", rules[root], *(("name", a) for a in NAMES))
    form = {"lark": "{}: {}\n", "iso": "{} = {} ;\n"}.get(notation, "{} ::= {}\n")
    text = "".join(form.format(a, spell(x, notation, random.Random(order), True)) for a, x in rules.items())
    return text, enumerated(rules[root], rules)


@pytest.mark.parametrize("notation", ["gbnf", "lark", "iso", "w3c"])
@pytest.mark.parametrize("seed", SEEDS)
def test_random_grammars_against_enumeration(notation, seed):
    for order in range(2):
        text, table = random_file(notation, seed, order)
        g = cfg.parse(text, notation=notation)
        found = 2 ** cfg.log2p(g, [" ".join(word) for word in WORDS])
        np.testing.assert_allclose(found, [table[word] for word in WORDS], rtol=1e-8, err_msg=text)

    # With no notation given, it is read the same or refused with that cure.
    try:
        assert quietly(cfg.parse, text) == g, text
    except cfg.GrammarError as error:
        assert "--notation" in str(error), text


@pytest.mark.parametrize("seed", SEEDS)
def test_random_grammars_against_lark(seed):
    text, _ = random_file("lark", seed, 0)
    parser = lark.Lark(text, ambiguity="forest")

    def is_valid(word):
        try:
            return parser.parse(word) is not None
        except lark.UnexpectedInput:
            return False

    assert accepts(cfg.parse(text, notation="lark"), map(" ".join, WORDS[:40])) == list(map(is_valid, WORDS[:40])), text


@pytest.mark.parametrize("literal", [r"\x41", r"\u03b1", r"\\", r"\"", r"\d", r"\/", r"\'", "#", "//", "[1]"])
def test_literals_against_lark(literal):
    text = f'start: "{literal}"'
    (terminal,) = lark.Lark(text).terminals
    assert cfg.parse(text, notation="lark").terminals == [terminal.pattern.value]


@pytest.mark.parametrize(
    ("text", "readings"),
    [
        ('root ::= "1" [e] e\ne ::= "2"', {"gbnf": "1 e 2", "ebnf": "1 2 2"}),
        ('s ::= "a" [12] | "b" [34]', {"w3c": "a 2", "nltk": "a"}),
        ('root ::= "a" [1]\nroot ::= "b" [3]', {"w3c": "b 3", "nltk": "b"}),
        ('s = "\\x41", {"b"} ;', {"iso": "\\x41 b", "ebnf": "A b"}),
    ],
)
def test_the_notation_chooses_between_two_readings(text, readings, tmp_path, capsys):
    (tmp_path / "g").write_text(text)
    refusal = helpers.refusal(cfg.main, "show", "--grammar", tmp_path / "g")
    assert "--notation" in refusal and all(notation in refusal for notation in readings)
    for notation, line in readings.items():
        cfg.main(["show", "--grammar", str(tmp_path / "g"), "--notation", notation])
        assert accepts(cfg.parse(capsys.readouterr().out), readings.values()) == [x == line for x in readings.values()]
    assert "one of nltk, plain, gbnf" in helpers.refusal(cfg.main, "show", "--notation", "yacc")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('root ::= a .\na ::= "b" .', "any character"),
        ('root ::= "a".."c"', "any character"),
        ('root ::= "a"\nroot ::= "b"', "defined twice"),
        ('root ::= {"a"}', "not understood"),
        ("root -> 'a'", "expected a rule of gbnf"),
    ],
)
def test_gbnf_borrows_no_meaning_from_other_notations(text, cause):
    assert cause in complaint(cfg.parse, text, "g", "gbnf")


def test_a_checkpoint_keeps_the_name_of_a_file_but_not_its_notation():
    g = cfg.load(FILES / "digit_classes.gbnf")
    assert cfg.parse(cfg.to_text(g), g.name) == g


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
        ('s ::= [a-b] ["c" [dD]]', "[ab](cd)?"),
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
        ("root ::= [a-c-e]", "abc-e"),
        ("bit ::= [01]", "01"),
        ('root ::= "x" d\nd ::= [12]', "12x"),
    ],
)
def test_signs_as_terminals_in_ebnf(text, terminals):
    assert sorted(cfg.parse(text).terminals) == sorted(terminals)
