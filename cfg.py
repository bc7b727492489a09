"""Probabilistic context-free grammars: read one, sample it with trees, verify strings by DP.

    python cfg.py show   --grammar cfg3f
    python cfg.py sample --grammar cfg3f --num_samples 10 [--labels true | --tokens train.bin]
    python cfg.py check  --grammar cfg3f --input strings.txt
    python cfg.py random --sizes 1 3 3 3 3 --degrees 2 3 --seed 1
    python cfg.py induce --input treebank/*.ptb
    python cfg.py bags   --grammar cfg3b --bags overlap

As a library this file needs numpy alone. A string is an array of token ids that count from 1,
so that id t is also column t of a next-token row, whose column 0 is the end of the string.

    section        what to call
    grammars       Grammar, with its encode, decode, mean_length and entropy
    files          load, parse, to_text, read_strings
    sampling       sample, sample_trees, Trees.labels
    chart          log2p, valid; Chart and over_charts for more, as in exact.py
    command line   main, which also needs configurator.py

What is not needed for these has a file of its own, which is imported only when it is used: formats.py and ebnf.py
for other notations, lengths.py for --mean_length, conditional.py for --length, families.py for random and bags,
and treebank.py for induce.
"""

import ast
import importlib
import json
import math
import os
import re
import sys
import unicodedata
import warnings
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import islice, pairwise, repeat, takewhile, zip_longest
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np


@dataclass(frozen=True)
class Settings:
    grammar: str = "demo"  # a built-in name, or the path of a grammar file
    input: tuple[str, ...] = ("-",)  # check: a file of strings; induce: treebank files; - is standard input
    seed: int = 0  # sample, random, bags: the same seed gives the same output
    num_samples: int = 10  # sample: how many strings
    labels: bool = False  # sample: JSON Lines with each string's ancestors and boundaries
    tokens: str | None = None  # sample: write BOS, string, EOS, ... to this file as uint16, for nanoGPT
    sizes: tuple[int, ...] = (1, 3, 3, 3, 3, 3, 3)  # random: symbols at each level, from root to terminals
    degrees: tuple[int, ...] = (2, 3)  # random: a symbol's number of rules is drawn from these
    rule_lengths: tuple[int, ...] = (2, 3)  # random: a rule's length is drawn from these
    distinct_rules: bool = True  # random: no right side repeats within a level
    distinct_symbols: bool = False  # random: no symbol repeats within a rule
    words: bool = False  # induce: the terminals are words, not part-of-speech tags
    min_count: int = 1  # induce: drop rules seen fewer times than this
    bags: str = "disjoint"  # bags: disjoint, overlap, drawn, or a file with lines such as `1: cat dog`
    bag_tokens: int = 300  # bags: how many tokens to deal out
    bag_weights: Literal["uniform", "rank", "linear"] = "uniform"  # bags: the k-th token has weight 1, 1/k or k
    mean_length: float | None = None  # tilt the grammar's weights so that its strings have this mean length
    length: int | None = None  # sample: only strings of this many tokens, drawn exactly; any mean length will do
    rhm: tuple[int, ...] = ()  # random: the Random Hierarchy Model's v m s L: symbols, rules each, their length, levels

    def __post_init__(self) -> None:
        if min(self.seed, self.num_samples) < 0:
            raise GrammarError("--seed and --num_samples must be at least 0")


MAX_RULES = 200_000
MAX_NONTERMINALS = 2_000
MAX_LENGTH = 10_000  # tokens in a string
MAX_NODES = 20_000_000  # in trees that are drawn together, beyond 20 for each token expected
MAX_CHART = 100_000_000  # entries in the chart of one string
MAX_CELLS = 40_000_000  # for a grammar without levels: a string's length squared, times the nonterminals
EOS = "<eos>"

Array = np.ndarray
Rules = dict[str, dict[tuple[str, ...], float]]  # symbol -> right side -> weight; 'x is the terminal x
Bags = dict[str, dict[str, float]]  # terminal -> token -> weight
Mode = Literal["sum", "best", "edits"]


class GrammarError(ValueError):
    """A grammar, or a string, that cannot be used as asked."""

    is_mistake = True  # so that a command shows it as one line


class ChartTooLarge(GrammarError):
    pass


def _beside(name: str) -> Any:
    """A file of the project, imported late so that a copy of this one needs only those that it uses."""
    return importlib.import_module(f"{__package__}.{name}" if __package__ else name)


# ---------------------------------------------------------------------------------------- grammars


def natural(name: str) -> tuple[str, str]:
    """A sort key that puts 2 before 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), name), name


def normalised(weights: dict[Any, float]) -> dict[Any, float]:
    total = sum(weights.values())
    total = 1.0 if abs(total - 1) < 1e-12 else total  # so that writing and reading changes no digit
    return {key: weight / total for key, weight in weights.items() if weight > 0 and weight / total > 0}


def finishing(rules: Rules) -> set[str]:
    """The nonterminals that derive at least one string."""
    done: set[str] = set()

    def can_finish(rhs: tuple[str, ...]) -> bool:
        return all(b[0] == "'" or b in done for b in rhs)

    while new := {a for a in rules.keys() - done if any(map(can_finish, rules[a]))}:
        done |= new
    return done


class Grammar:
    """A PCFG. With `bags` it is implicit: each terminal shows as a token drawn from its bag.

    Symbol 0 is EOS, then come the terminals, then the nonterminals. The arrays hold what the root can reach.
    """

    def __init__(self, rules: Rules, start: str | None = None, bags: Bags | None = None, name: str = "grammar") -> None:
        if sum(map(len, rules.values())) > MAX_RULES or len(rules) > MAX_NONTERMINALS:
            raise GrammarError(f"{name}: the limit is {MAX_RULES:,} rules and {MAX_NONTERMINALS:,} nonterminals")
        self.name = name
        self.start = start or next(iter(rules))
        self.rules: Rules = {a: normalised(rules[a]) for a in rules}

        # Find what the root can reach, breadth first.
        depth = {self.start: 1}
        queue = [self.start]
        done = finishing(self.rules)
        for a in queue:
            if a[0] != "'" and a not in done:
                raise GrammarError(f"{name}: {a} can never finish: give it a rule that ends in terminals")
            for b in (b for rhs in self.rules.get(a, ()) for b in rhs if b not in depth):
                depth[b] = depth[a] + 1
                queue.append(b)

        # Number the symbols and the rules.
        self.terminals = sorted((b[1:] for b in depth if b[0] == "'"), key=natural)
        self.nonterminals = sorted((a for a in depth if a[0] != "'"), key=lambda a: (depth[a], natural(a)))
        self.unreachable = [a for a in rules if a not in depth]
        self.symbols = [EOS, *self.terminals, *self.nonterminals]
        self.root = 1 + len(self.terminals)
        ids = {b: i for i, b in enumerate(["'" + t for t in self.terminals] + self.nonterminals, 1)}
        flat = [(a, rhs, p) for a in self.nonterminals for rhs, p in self.rules[a].items()]
        self.lhs = np.array([ids[a] for a, _, _ in flat])  # (rules,) ascending
        self.rhs = [[ids[b] for b in rhs] for _, rhs, _ in flat]
        self.prob = np.array([p for _, _, p in flat])  # (rules,)
        self.arity = np.array([len(rhs) for rhs in self.rhs])  # (rules,)
        self.children = np.array([b for rhs in self.rhs for b in rhs], dtype=np.int64)  # right sides, end to end
        self.child_rule = np.repeat(np.arange(len(flat)), self.arity)

        # The paper's grammars are layered: each rule leads one level down, and the terminals are level L.
        self.level = np.array([0, *(depth[b] for b in ids)])  # (symbols,) 1 is the root
        self.layered = bool(
            self.arity.all()
            and (self.level[self.children] == self.level[self.lhs[self.child_rule]] + 1).all()
            and (self.level[1 : self.root] == self.level.max()).all()
        )
        self.levels = int(self.level.max()) if self.layered else 5  # L; see Trees.labels
        self.max_length = MAX_LENGTH if self.layered else math.isqrt(MAX_CELLS // len(self.nonterminals))  # for the DP

        # The tokens are the terminals, or what is in their bags.
        if bags and (odd := sorted(bags.keys() ^ set(self.terminals))):
            problem = "has a bag but is not a terminal" if odd[0] in bags else "has no bag"
            raise GrammarError(f"{name}: {odd[0]!r} {problem}: give one bag to each terminal")
        self.bags: Bags = {t: normalised(bags[t]) for t in self.terminals} if bags else {}
        self.tokens = sorted({o for bag in self.bags.values() for o in bag}, key=natural) or self.terminals
        self.columns = [EOS, *self.tokens]
        self.ids = {token: i for i, token in enumerate(self.tokens, 1)}
        if EOS in self.ids:
            raise GrammarError(f"{name}: {EOS} is reserved for the end of a string: rename that terminal")
        self.emission = np.zeros((self.root, len(self.columns)) if bags else (0, 0))  # P(token | terminal)
        for t, bag in enumerate(self.bags.values(), 1):
            self.emission[0, 0] = 1  # EOS
            self.emission[t, [self.ids[o] for o in bag]] = list(bag.values())
        self.binarised: dict[Mode, Binarised] = {}

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Grammar):
            return False
        return self.rules == other.rules and self.start == other.start and self.bags == other.bags

    @cached_property
    def offspring(self) -> Array:
        """The mean number of each symbol among each nonterminal's children: (nonterminals, symbols)."""
        mean = np.zeros((len(self.nonterminals), len(self.symbols)))
        np.add.at(mean, (self.lhs[self.child_rule] - self.root, self.children), self.prob[self.child_rule])
        return mean

    @cached_property
    def growth(self) -> float:
        """By how much a generation of nonterminals grows. Above 1 derivations may never end."""
        rate = 0.0 if self.layered else float(np.abs(np.linalg.eigvals(self.offspring[:, self.root :])).max())
        return 1.0 if abs(rate - 1) < 1e-9 else rate

    def require_finite(self) -> None:
        if self.growth >= 1:
            cause = "its mean length is infinite" if self.growth == 1 else "its derivations may never end"
            raise GrammarError(
                f"{self.name}: {cause} (nonterminals multiply by {self.growth:.3g} a generation): "
                "give --mean_length, or give the recursive rules less weight, as in S -> S S [0.4] | 'a' [0.6]"
            )

    @cached_property
    def counts(self) -> Array:
        """The mean number of times that each symbol occurs in a tree: (symbols,)."""
        self.require_finite()
        identity = np.eye(len(self.nonterminals))
        inner = np.linalg.solve((identity - self.offspring[:, self.root :]).T, identity[0])
        return np.concatenate([inner @ self.offspring[:, : self.root], inner])

    @property
    def mean_length(self) -> float:
        return float(self.counts[: self.root].sum())

    @property
    def entropy(self) -> float:
        """Bits in a derivation: an upper bound on the bits in a string, equal to it without ambiguity."""
        bags = [sum(p * math.log2(p) for p in bag.values()) for bag in self.bags.values()]
        rules = self.counts[self.lhs] @ (self.prob * np.log2(self.prob))
        return abs(float(rules + self.counts[1 : 1 + len(bags)] @ bags))

    @cached_property
    def length_range(self) -> tuple[float, float]:
        """The lengths of the shortest and the longest string; the latter may be infinite."""
        found = []
        for pick, unset in ((np.minimum, np.inf), (np.maximum, -np.inf)):
            length = np.where(np.arange(len(self.symbols)) < self.root, 1.0, unset)
            for _ in range(len(self.nonterminals) + 2):  # lengths that still change after this grow for ever
                before = length.copy()
                pick.at(length, self.lhs, np.bincount(self.child_rule, length[self.children], len(self.lhs)))
                if settled := np.array_equal(before, length):
                    break
            found.append(float(length[self.root]) if settled else math.inf)
        return found[0], found[1]

    @cached_property
    def _ascii_ids(self) -> Array:
        return np.array([0 if chr(code).isspace() else self.ids.get(chr(code), 0) for code in range(128)])

    def encode(self, line: str) -> Array:
        """Token ids for a line of text. A symbol that the grammar lacks gets 0, which no string holds."""
        raw = line.strip().encode(errors="replace")
        if line.isascii() and not raw[1::2].strip(b" "):  # single characters with spaces between, as the paper's are
            ids = self._ascii_ids.take(np.frombuffer(raw[::2], np.uint8))
            if ids.all():
                return ids
        words = self.split(line)
        return np.fromiter(map(self.ids.get, words, repeat(0)), np.int64, len(words))

    def decode(self, string: Array) -> str:
        return " ".join([self.columns[i] for i in string.tolist()]) or (EOS if "ε" in self.ids else "ε")

    def split(self, line: str) -> list[str]:
        """The symbols of a line. Looser spellings are tried only if spaces do not give the grammar's tokens."""
        line = unicodedata.normalize("NFC", line).strip()
        words = line.split()
        if self.ids.keys() >= set(words):
            return words
        if line in ("ε", EOS):
            return []
        if line[0] + line[-1] == "[]" and not self.ids.keys() >= set(line) - {" "}:
            try:
                return [str(word) for word in ast.literal_eval(line)]
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                line = line if "[" in self.ids else line[1:-1]  # [a, b] or numpy's [1 2]
        words = line.split()
        if "," not in self.ids:
            words = [part for word in words for part in ([word] if word in self.ids else word.split(",")) if part]
        words = [
            w[1:-1] if w not in self.ids and w[0] + w[-1] in ("''", '""') and w[1:-1] in self.ids else w for w in words
        ]
        if all(len(token) == 1 for token in self.tokens):  # 123 and (x + 1) are run together; 1 23 is a slip
            loose = [len(words) == 1 or (not word.isalnum() and self.ids.keys() >= set(word)) for word in words]
            words = [part for word, apart in zip(words, loose, strict=True) for part in (word if apart else [word])]
        return words


# ------------------------------------------------------------------------------------------- files

TOKEN = re.compile(
    r"""(?P<comment>\#.*) | (?P<arrow>\|->|-->|->|→|↦|::=) | (?P<bar>\|)
    | \[\s*(?P<weight>[-+−]?[\d.,][-+\deE.,/%]*)\s*\]
    | (?P<quoted>\"\"\".+?\"\"\"(?!") | '[^']*' | "[^"]*" | ‘[^’]*’ | “[^”]*”)
    | (?P<bare><[^\s<>|][^<>|]*(?<!\s-)> | (?:(?!-?->|→|↦|::=)[^\s|'"‘“\[\#])+ (?:'+(?=[\s|\[→]|->|$))? | \[)
    | (?P<stray>\S)""",
    re.X,
)
LOOSE_WEIGHT = re.compile(r"[({]?(0?\.\d+|1\.0+)[)}]?")  # a probability without its square brackets


def read_lines(path: str | Path) -> Iterator[str]:
    """The lines of a UTF-8 file, or of standard input for `-`."""
    source = sys.stdin.fileno() if path == "-" else path
    with open(source, encoding="utf-8-sig", errors="surrogateescape", closefd=path != "-") as file:
        for number, line in enumerate(file, 1):
            if "\0" in line or (not line.isascii() and re.search("[\udc80-\udcff]", line)):
                raise GrammarError(f"{path}:{number}: the file is not UTF-8: save it as UTF-8")
            yield line


def read_strings(g: Grammar, path: str | Path, chunk: int = 4096) -> Iterator[list[tuple[int, str, Array]]]:
    """A file's strings as (line number, text, ids), a chunk at a time. Blank lines are skipped."""

    def read(number: int, line: str) -> tuple[int, str, Array]:
        if len(string := g.encode(line)) > g.max_length:
            raise GrammarError(f"{path}:{number}: the string has {len(string):,} tokens; the limit is {g.max_length:,}")
        return number, line, string

    blank = re.compile(r"\s*" if "," in g.ids else r"[\s,]*")  # a spreadsheet saves an empty row as commas
    rows = (read(number, line) for number, line in enumerate(read_lines(path), 1) if not blank.fullmatch(line))
    while part := list(islice(rows, chunk)):
        yield part


def alternatives(tokens: list[tuple[str, str]], where: str) -> Iterator[tuple[tuple[str, ...], float | None]]:
    """The right sides in what follows an arrow, each with its weight if it has one."""
    rhs: list[str] = []
    weight = None
    for kind, text in [*tokens, ("bar", "|")]:
        if kind == "bar":
            yield tuple(rhs), weight
            rhs = []
            weight = None
        elif kind in ("arrow", "stray"):
            raise GrammarError(
                f"{where}: " + ("a second arrow: write one rule a line" if kind == "arrow" else "a quote is not closed")
            )
        elif weight is not None:
            raise GrammarError(f"{where}: {text} follows a weight: a weight ends its alternative")
        elif kind == "weight":
            top, slash, bottom = text.replace("−", "-").partition("/")
            try:
                weight = float(top) / float(bottom if slash else 1)
            except (ValueError, ZeroDivisionError):
                cause = "has a decimal comma: write a point" if "," in text else "is not a number"
                raise GrammarError(f"{where}: the weight [{text}] {cause}") from None
            if not 0 <= weight < 1e300:
                raise GrammarError(f"{where}: the weight [{text}] is {'negative' if weight < 0 else 'too large'}")
        elif kind == "quoted":
            terminal = text[3:-3] if text.startswith('"""') else text[1:-1]
            if re.search(r"\s", terminal):
                raise GrammarError(f"{where}: {text} holds a space, which separates symbols: split it or use _")
            rhs += ["'" + terminal] if terminal else []
        elif text not in ("ε", "ϵ"):
            rhs.append(text)


class _Rule(NamedTuple):
    """One alternative, as it is written."""

    lhs: str
    rhs: tuple[str, ...]  # 'x was quoted
    weight: float | None
    where: str
    is_bag: bool = False
    comment: str | None = None  # what follows a # after it


class _Line(NamedTuple):
    where: str
    tokens: list[tuple[str, str]]  # (its group in TOKEN, its text)
    text: str  # without the comment
    comment: str | None

    @property
    def opens(self) -> bool:
        """Whether it begins a rule or a directive."""
        return self.tokens[0][1].startswith("%") or "arrow" in [kind for kind, _ in self.tokens[1:]]


def _lines(text: str, name: str) -> tuple[list[_Line], bool]:
    """The lines that say something, with continued ones joined; and whether they quote their terminals."""
    lines = []
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        found = list(TOKEN.finditer(line))
        comment = found.pop() if found and found[-1].lastgroup == "comment" else None
        tokens = [(str(m.lastgroup), m[str(m.lastgroup)]) for m in found]
        is_remark = line.lstrip().startswith("//") and [kind for kind, _ in tokens[1:2]] != ["arrow"]
        if tokens and not is_remark:
            lines.append(_Line(f"{name}:{number}", tokens, line[: found[-1].end()], comment and comment[0][1:]))
    heads = {line.tokens[0][1] for line in lines}

    def before_remark(tokens: list[tuple[str, str]]) -> list[tuple[str, str]]:
        return list(takewhile(lambda token: not token[1].startswith("//") or token[1] in heads, tokens))

    quotes = in_bag = False
    for line in lines:
        in_bag = line.tokens[0][1] == "%bag" if line.opens else in_bag
        quotes |= not in_bag and any(kind == "quoted" and len(word) > 2 for kind, word in before_remark(line.tokens))

    # Where terminals are quoted, a bare // or \\ or ; can only be notation.
    joined: list[_Line] = []
    for line in lines:
        if quotes:
            line = line._replace(tokens=before_remark(line.tokens))
        above = joined[-1].tokens if joined else [("", "")]
        goes_on = not line.opens and line.tokens[0][0] != "bar"
        if above[-1][1].endswith("\\") and above[-1][1] not in heads and not line.opens:
            goes_on = goes_on or quotes or above[-2:-1] != [("bar", "|")]
            above[-1:] = _without_last(above[-1]) if goes_on else above[-1:]
        elif above[-1][0] not in ("bar", "arrow"):
            goes_on = False
        if goes_on:
            joined[-1] = _Line(joined[-1].where, above + line.tokens, f"{joined[-1].text} {line.text}", line.comment)
        else:
            joined.append(line)

    ends = [line.tokens for line, below in zip_longest(joined, joined[1:]) if not below or below.opens]
    ends = [tokens for tokens in ends if tokens[0][1] not in ("%", "%start")]
    for mark in "\\;":
        marked = [t for t in ends if t[-1][0] == "bare" and t[-1][1].endswith(mark) and t[-1][1] not in heads]
        if mark == ";" and marked and len(marked) == len(ends) and not quotes:
            raise GrammarError(f"{joined[0].where}: does ; end each rule? Drop it, or quote the terminals")
        for tokens in marked if quotes and (mark != ";" or len(marked) == len(ends)) else ():
            tokens[-1:] = _without_last(tokens[-1])
    return [line for line in joined if line.tokens], quotes


def _without_last(token: tuple[str, str]) -> list[tuple[str, str]]:
    """A token without the sign that ends it."""
    return [(token[0], token[1][:-1])] if len(token[1]) > 1 else []


def _rules(lines: list[_Line]) -> tuple[list[_Rule], tuple[str, str] | None]:
    """The alternatives in these lines, and any start symbol with its place."""
    rules: list[_Rule] = []
    start = None
    hanging = False  # the line above ended with its arrow
    for where, tokens, _, comment in lines:
        words = [word for _, word in tokens]
        if words[:-1] in (["%start"], ["%", "start"]) and tokens[-1][0] == "bare":
            start = (words[-1], where)
            continue
        is_bag = words[0] == "%bag" and len(words) > 1
        head, *rest = tokens[1:] if is_bag else tokens
        if rest and (head[0], rest[0][0]) == ("quoted" if is_bag else "bare", "arrow") and head[1] not in ("ε", "ϵ"):
            lhs = "".join(next(alternatives([head], where))[0])
            rest = rest[1:]
        elif rules and head[0] == "bar":
            lhs = rules[-1].lhs
            is_bag = rules[-1].is_bag
            if hanging:
                _warn(f"{where}: nothing after the arrow above is an empty rule; write ε if you mean one")
        else:
            expected = "a rule such as S -> A 'b' | 'c', a line that starts with |, or %start S"
            raise GrammarError(f"{where}: expected {expected}; got {' '.join(words)[:40]!r}")
        hanging = not rest
        rules += [_Rule(lhs, rhs, weight, where, is_bag) for rhs, weight in alternatives(rest, where)]
        rules[-1] = rules[-1]._replace(comment=comment)
    return rules, start


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=3)


# In a file without quotes, whatever has no rule is a terminal. These would be so too, but may well be notation.
_SIGNS = {
    r"[\w)\]}>][*+?](?=[\s|)]|$)(?<!\+\+)|\) [*+?]\s*$": "a repetition, which is read if the terminals are quoted",
    r"(?<!\S)[({]\w\S*|\S*\w[)}](?!\S)|\[[^\s\d\].,+−-][^\s\]]*\]": "a group or class, which is read if the terminals are quoted",
    r"(?<!\S)(/\*|\(\*|//\s*[^\W\dA-Z]\w*(?=\s+\w|\s*$))": "a comment, which begins with #",
    r"(?<=\|)\s*(\.\.\.?|…)\s*\||(?<!\S)(\w\.\.\w|[aA]-[zZ]|[01]-9)(?!\S)": "a range, which must be written out with |",
    r"^\s*[\d.]+:(?=[^\W\d])": "a weight, which needs a space after it",
}
_EMPTY = re.compile(r"(?i)[<\\%$_*]*(eps|epsilon|varepsilon|[λ𝜀𝜖ɛєԑ∈∊∅])[>$_*]*|[<\\%](empty|lambda)>?")
_MAYBE_EMPTY = re.compile(r"(?i)empty|lambda|nil|null|none|nothing|[&_^]")
_NUMBER = re.compile(r"[(<{@:]?(p=)?(?P<number>-?(\d+\.?\d*|\.\d+)([eE]-?\d+)?(/\d+|%)?)[)>}]?")


def _doubt_signs(lines: list[_Line], defined: set[str]) -> None:
    for line in lines:
        words = line.text.split()
        indexed = {
            w for x in words if re.match(r"\(\w", x) for y in (f"){x[1:]}", f"{x[1:]})") if y in words for w in (x, y)
        }
        for sign, meaning in _SIGNS.items():
            for found in re.finditer(sign, line.text):
                word = next(w[0] for w in re.finditer(r"\S+", line.text) if w.end() > found.start())
                if found[0].endswith(":") or word not in defined | indexed:  # as in the brackets (1 S )1
                    advice = "If it is a terminal, quote the terminals"
                    raise GrammarError(f"{line.where}: {word} may be {meaning}. {advice}")

        # Spaced brackets are terminals, but in these two cases more often meant as EBNF.
        spans_a_bar = re.search(r" [(\[{] [^|()\[\]{}]+ \| [^()\[\]{}]+ [)\]}]", line.text)
        if spans_a_bar or ("::=" in words and re.search(r" [\[{] .*[\w>] [\]}]", line.text)):
            _warn(f"{line.where}: these brackets are read as terminals. Quote the terminals to have them read as EBNF")


def _doubt_words(rules: list[_Rule]) -> None:
    """Terminals that had no quotes, and that may have been meant as the empty string or stand after a #."""
    words = {b.removeprefix("'") for rule in rules for b in (rule.lhs, *rule.rhs)}
    for rule in rules:
        alone = rule.rhs[0][1:] if len(rule.rhs) == 1 and rule.rhs[0][0] == "'" else ""
        if rule.rhs == (rule.lhs,):
            _warn(f"{rule.where}: {rule.lhs} has a rule, so this is a loop. If a word is meant, quote the terminals")
        question = f"{rule.where}: is {alone} the empty string? Write ε for that, or quote the terminals"
        if _EMPTY.fullmatch(alone):
            raise GrammarError(question)
        if _MAYBE_EMPTY.fullmatch(alone) or (alone == "e" and not words & {"d", "f", "i"}):
            _warn(f"{question}. It is read as a terminal")
        if rule.comment is not None and (
            set(rule.comment.split()) <= words | {"|", "#"} or "|" in rule.comment.split()
        ):
            _warn(f"{rule.where}: # begins a comment. If it is a terminal, quote the terminals: '#'")


def _doubt_weights(rules: list[_Rule], defined: set[str]) -> None:
    """Numbers that may be weights, in rules that have none."""

    def number(b: str) -> str:
        found = _NUMBER.fullmatch(b) if b not in defined else None
        return found["number"] if found else ""

    by_symbol = defaultdict(list)
    for rule in rules:
        if rule.weight is None and not rule.is_bag:
            by_symbol[rule.lhs].append(rule)
    is_word = any(number(b) for rule in rules for b in (rule.rhs[:-1] or rule.rhs))  # a number where no weight can be
    for own in by_symbol.values():
        numbered = len(own) > 1 and all(len(rule.rhs) > 1 and number(rule.rhs[-1]) for rule in own)
        for rule in own:
            for b in (rule.rhs[0], rule.rhs[-1]) if len(rule.rhs) > 1 else ():
                is_share = number(b) and (LOOSE_WEIGHT.fullmatch(number(b)) or b.endswith("%"))
                if is_share or (numbered and number(b) and not b.isdigit()):
                    advice = f"Write [{number(b).rstrip('%')}] at the end, or quote the terminals"
                    raise GrammarError(f"{rule.where}: is {b} a weight? {advice}")
            if remark := number((rule.comment or "").strip()):
                question = (
                    f"{rule.where}: is # {remark} a weight? Write [{remark.rstrip('%')}], or put a word in the comment"
                )
                if not remark.isdigit():
                    raise GrammarError(question)
                if rule is own[-1] and len(own) > 1:
                    _warn(f"{question}. It is read as a comment")
        if numbered and not is_word:
            last = own[0].rhs[-1]
            _warn(
                f"{own[0].where}: is {last} a weight? Write [{last}], or quote the terminals. It is read as a terminal"
            )


def _doubt_classes(lines: list[_Line], rules: list[_Rule]) -> None:
    """[01] and [12] are EBNF's classes of digits, unless they can well be weights."""
    sizes = Counter(rule.lhs for rule in rules)
    by_place = {rule.where: rule for rule in rules}
    is_counted = len(rules) > 1 and all(rule.weight is not None for rule in rules)
    for line in lines:
        for digits in (word for kind, word in line.tokens if kind == "weight" and len(word) > 1 and word.isdigit()):
            rule = by_place[line.where]
            is_idle = sizes[rule.lhs] == 1 and (not rule.rhs or ("::=" in line.text and not is_counted))
            if digits[0] == "0" or is_idle:
                ways = f"write [{int(digits)}.0] for a weight; for a class, quote the terminals and give no weights"
                raise GrammarError(f"{line.where}: [{digits}] has two readings: {ways}")


def _build(written: list[_Rule], start: tuple[str, str] | None, name: str) -> Grammar:
    """The grammar of rules whose terminals are all marked. A fault is reported with its line."""
    rules: Rules = {}
    bags: Bags = {}
    first: dict[tuple[bool, str], _Rule] = {}
    for rule in written:
        if (rule.weight is None) != (first.setdefault((rule.is_bag, rule.lhs), rule).weight is None):
            raise GrammarError(f"{rule.where}: only some rules of {rule.lhs} have weights: weight all of them or none")
        weights: dict[Any, float] = bags.setdefault(rule.lhs[1:], {}) if rule.is_bag else rules.setdefault(rule.lhs, {})
        key = rule.rhs[0][1:] if rule.is_bag else rule.rhs
        weights[key] = weights.get(key, 0) + (1 if rule.weight is None else rule.weight)

    for (is_bag, a), rule in first.items():
        if not any((bags[a[1:]] if is_bag else rules[a]).values()):
            raise GrammarError(f"{rule.where}: every weight of {a} is 0")
    if not rules:
        raise GrammarError(f"{name}:1: no rules found")
    if start and start[0] not in rules:
        raise GrammarError(f"{start[1]}: the start symbol {start[0]} has no rule")
    rules = {a: normalised(weights) for a, weights in rules.items()}
    if len(rules) <= MAX_NONTERMINALS and (stuck := rules.keys() - finishing(rules)):
        a = [a for a in rules if a in stuck][-1]  # symbols are mostly defined top down, so the last is the cause
        raise GrammarError(f"{first[False, a].where}: {a} can never finish: give it a rule that ends in terminals")
    return Grammar(rules, start[0] if start else None, bags, name)


def _parse_plain(text: str, name: str) -> Grammar:
    lines, quotes = _lines(text, name)
    rules, start = _rules(lines)
    defined = {rule.lhs for rule in rules if not rule.is_bag}
    if rules and "::=" in lines[0].text and not any(rule.weight for rule in rules):
        # Plain rules, but for one of W3C's character codes, or GBNF's escapes or its root.
        is_gbnf = quotes and "root" in defined and not start
        has_escapes = any("\\" in line.text for line in lines)
        has_codes = any(re.match(r"x[0-9A-Fa-f]+\b", line.comment or "") for line in lines)
        if has_codes or (is_gbnf and (has_escapes or rules[0].lhs != "root")):
            raise GrammarError(f"{lines[0].where}: this is EBNF, which needs quoted terminals, formats.py and ebnf.py")
    _doubt_classes(lines, rules)
    _doubt_weights(rules, defined)
    if not quotes:
        _doubt_signs(lines, defined)

    letters = all(len(a) == 1 for a in defined)
    in_angles = bool(rules) and rules[0].lhs.startswith("<")

    def resolve(b: str, where: str) -> str:
        if b[0] == "'" or b in defined:
            return b
        if quotes or (in_angles and b[0] + b[-1] == "<>"):
            cure = "write ε for the empty string" if _EMPTY.fullmatch(b) else "mend its spelling"
            raise GrammarError(f"{where}: {b} has no rule: {cure}, or quote it if it is a terminal")
        parts = filter(str.isupper, b) if letters else re.findall(r"<[^<>]+>|\w+", b) + re.findall(r"\w+", b)
        if defined.intersection(parts) and not _EMPTY.fullmatch(b):  # aSb, (Expr), +<sum>
            raise GrammarError(f"{where}: is {b} one terminal? Put spaces between symbols, or quote the terminals")
        return "'" + b

    for k, rule in enumerate(rules):
        if rule.is_bag and [b[0] for b in rule.rhs] != ["'"]:
            raise GrammarError(f"{rule.where}: each alternative of a bag is one quoted token")
        rules[k] = rule._replace(rhs=tuple(resolve(b, rule.where) for b in rule.rhs))
    if not quotes:
        _doubt_words([rule for rule in rules if not rule.is_bag])
    return _build(rules, start, name)


def _or_another_format(read: Callable[[str, str], Grammar], text: str, name: str) -> Grammar:
    """What `read` makes of a text or, if it refuses it, what formats.py does."""
    try:
        return read(text, name)
    except GrammarError as error:
        refusal = error
    if not Path(__file__).with_name("formats.py").exists():  # this file was copied alone
        raise refusal
    return _beside("formats").read(text, name, refusal)


def parse(text: str, name: str = "grammar") -> Grammar:
    """Read a grammar in NLTK's notation or one of its common variants; see docs/grammars.md."""
    return _or_another_format(_parse_plain, unicodedata.normalize("NFC", text).lstrip("\ufeff"), name)


def parse_json(text: str, name: str) -> Grammar:
    """Read the authors' JSON: `all[level][k].children` index the next level, and `idx` names the symbols."""
    try:
        spec = json.loads(text)
        names = [dict(enumerate(map(int, level))) for level in spec["idx"]]
        lines = []
        for level in range(spec["depth"]):
            quote = "'" if level == spec["depth"] - 1 else ""
            for a, node in zip(names[level].values(), spec["all"][level], strict=True):
                for rule in node["children"]:
                    lines.append(f"{a} -> " + " ".join(f"{quote}{names[level + 1][c]}{quote}" for c in rule))
    except json.JSONDecodeError as error:
        raise GrammarError(f"{name}:{error.lineno}: not valid JSON: {error.msg}") from None
    except (LookupError, TypeError, ValueError, OverflowError):
        raise GrammarError(f"{name}:1: JSON of the wrong shape: expected the authors' depth, idx and all") from None
    return parse("\n".join(lines), name)


def load(name: str | Path, mean_length: float | None = None) -> Grammar:
    """A built-in grammar, in any letter case, or a grammar file. With `mean_length`, its weights are tilted to that."""
    built_in = {path.stem: path for path in sorted((Path(__file__).parent / "grammars").glob("*.cfg"))}
    key = str(name).lower()
    if key in built_in:
        g = parse("".join(read_lines(built_in[key])), key)
    elif name != "-" and (not Path(name).exists() or Path(name).is_dir()):
        raise GrammarError(
            f"no grammar {str(name)!r}: give a file, or one of {', '.join(built_in) or 'those in grammars/'}"
        )
    else:
        text = "".join(read_lines(name))
        is_json = re.match(r'\s*(\{|\[\s*[\[{"\]])', text)
        g = _or_another_format(parse_json, text, str(name)) if is_json else parse(text, str(name))
        if g.unreachable:
            _warn(f"{name}: {g.start} never reaches {', '.join(g.unreachable)}")
    return g if mean_length is None else _beside("lengths").tilt(g, mean_length)


def to_text(g: Grammar) -> str:
    """The grammar as a file that `parse` reads back to an equal grammar."""

    def spell(b: str) -> str:
        quote = "'" if "'" not in b[1:] else '"' if '"' not in b else '"""'
        return quote + b[1:] + quote if b[0] == "'" else b

    def lines(left: str, options: dict[tuple[str, ...], float]) -> str:
        uniform = set(options.values()) == {1 / len(options)}
        parts = []
        for rhs, p in options.items():
            weight = [] if uniform else [f"[{np.format_float_positional(p)}]"]
            parts.append(" ".join([*map(spell, rhs), *weight]) or "ε")
        return f"{left} -> " + (" | " if len(parts) <= 8 else f"\n{left} -> ").join(parts) + "\n"

    start = "" if g.start == next(iter(g.rules)) else f"%start {g.start}\n"
    bags = [lines("%bag " + spell("'" + t), {("'" + o,): p for o, p in bag.items()}) for t, bag in g.bags.items()]
    return "".join([start, *(lines(a, options) for a, options in g.rules.items()), *bags])


# ---------------------------------------------------------------------------------------- sampling


def random_stream(seed: int, purpose: str, index: int = 0) -> np.random.Generator:
    """Random numbers that are independent of those for any other purpose, so no test string was trained on."""
    return np.random.default_rng([zlib.crc32(purpose.encode()), index, seed])


@cache
def keep_heap() -> None:
    """Once it has freed one large block, glibc stops returning smaller ones to the system. That saves page faults."""
    np.empty(32_000_000, np.uint8)


def ranges(first: Array, count: Array) -> tuple[Array, Array]:
    """All of first[k] ... first[k] + count[k] - 1, end to end: (the k of each, the value of each)."""
    ends = count.cumsum()
    owner = np.bincount(ends, minlength=1)[:-1].cumsum()
    return owner, (first - ends + count).take(owner) + np.arange(len(owner))


def pieces(flat: Array, lengths: Array) -> list[Array]:
    return [flat[a:b] for a, b in pairwise([0, *lengths.cumsum().tolist()])]


class Labels(NamedTuple):
    """Definition 2.1 for strings laid end to end. Row l - 1 is level l, from the root to the terminals."""

    symbols: Array  # (L, tokens) the ancestor's symbol s, an index into Grammar.symbols
    indices: Array  # (L, tokens) its index p within its level and string, from 1
    boundaries: Array  # (L, tokens) b: the token is the last under that ancestor
    deepest: Array  # (tokens,) b#: the least level in 2 ... L - 1 with a boundary, or 0 for none

    @staticmethod
    def joined(parts: Sequence["Labels"]) -> "Labels":
        return Labels(*(np.concatenate(field, -1) for field in zip(*parts, strict=True)))

    def split(self, lengths: Array) -> list["Labels"]:
        return [Labels(*(x[..., a:b] for x in self)) for a, b in pairwise([0, *lengths.cumsum().tolist()])]


class Trees(NamedTuple):
    """Parse trees as one table of nodes. The roots come first, and are their own parents."""

    symbol: Array  # (nodes,)
    parent: Array  # (nodes,) siblings stand in their order from left to right
    start: Array  # (nodes,) the node covers tokens start ... end - 1 of the strings laid end to end
    end: Array  # (nodes,)
    lengths: Array  # (strings,)

    def labels(self, g: Grammar) -> Labels:
        """A token's level-l ancestor is the node L - l steps above it, or the root if that comes sooner.

        For a layered grammar that is the paper's definition. For any other L is 5, and level 1 is the root.
        """
        if g.layered and (np.diff(self.parent[len(self.lengths) :]) >= 0).all():
            return self._layered_labels(g.levels)
        leaves = np.flatnonzero(self.symbol < g.root)
        node = np.empty_like(leaves)
        position = np.arange(1, len(leaves) + 1)
        node[self.start[leaves]] = leaves
        symbols, indices = np.empty((2, g.levels, len(node)), np.int32)
        boundaries = np.empty(symbols.shape, bool)
        string = np.repeat(np.arange(len(self.lengths)), self.lengths)
        first = (self.lengths.cumsum() - self.lengths).take(string)
        for row in reversed(range(g.levels)):
            symbols[row] = self.symbol.take(node)
            boundaries[row] = self.end.take(node) == position
            ended = boundaries[row].cumsum(dtype=np.int32) - boundaries[row]
            indices[row] = ended - ended.take(first) + 1
            node = self.parent.take(node) if row > 1 else string
        return Labels(symbols, indices, boundaries, _deepest(boundaries))

    def _layered_labels(self, levels: int) -> Labels:
        """The same, faster, where the table runs level by level from left to right: there a node's place is its index."""
        tokens = int(self.lengths.sum())
        first = self.lengths.cumsum() - self.lengths
        symbols, indices = np.empty((2, levels, tokens), np.int32)
        boundaries = np.zeros((levels, tokens), bool)
        low = 0
        for row in range(levels):
            high = len(first) + int(self.parent[len(first) :].searchsorted(low))  # this level is nodes low ... high - 1
            start, end = self.start[low:high], self.end[low:high]

            # Label the nodes, and copy each one's labels to its tokens.
            leftmost = start.searchsorted(first).astype(np.int32)
            counts = np.diff(leftmost, append=high - low)
            index = np.arange(1, high - low + 1, dtype=np.int32) - leftmost.repeat(counts)
            sizes = end - start
            for table, values in ((symbols, self.symbol[low:high].astype(np.int32)), (indices, index)):
                table[row] = values if row == levels - 1 else values.repeat(sizes)
            boundaries[row][end - 1] = True
            low = high
        return Labels(symbols, indices, boundaries, _deepest(boundaries))


def _deepest(boundaries: Array) -> Array:
    ends = boundaries[1:-1].sum(0, dtype=np.int32)  # a boundary at one level is one at all below it
    return (len(boundaries) - ends) * (ends > 0)


def derive(g: Grammar, n: int, rng: np.random.Generator) -> list[tuple[Array, Array]]:
    """Expand n roots a generation at a time. For each generation: (symbols, each one's parent in the last)."""
    if g.mean_length > MAX_LENGTH:
        raise GrammarError(f"{g.name}: its mean length is {g.mean_length:,.0f} tokens; the limit is {MAX_LENGTH:,}")
    if g.counts.sum() > 2000 + 100 * g.mean_length:
        sizes = f"{g.counts.sum():,.0f} nodes for {g.mean_length:.3g} tokens"
        raise GrammarError(f"{g.name}: its mean tree has {sizes}: give the rules that add no token less weight")
    room = math.inf if g.layered else MAX_NODES + 20 * n * (g.mean_length + 1)
    keep_heap()
    degree = np.bincount(g.lhs)
    first_rule = degree.cumsum() - degree
    first_child = g.arity.cumsum() - g.arity
    uniform = np.array_equal(g.prob, 1 / degree[g.lhs])
    cumulative = g.prob.cumsum()  # the k-th nonterminal's rules share the interval from k to k + 1
    generations = [(np.full(n, g.root), np.arange(n))]
    while (inner := generations[-1][0] >= g.root).any():
        a = generations[-1][0] if g.layered else generations[-1][0][inner]
        if uniform:
            rule = first_rule.take(a) + (rng.random(len(a)) * degree.take(a)).astype(np.int64)
        else:
            rule = cumulative.searchsorted(a - g.root + rng.random(len(a)), side="right")
            rule = rule.clip(first_rule[a], first_rule[a] + degree[a] - 1)  # rounding must not change the symbol
        parent, child = ranges(first_child.take(rule), g.arity.take(rule))
        generations.append((g.children.take(child), parent if g.layered else np.flatnonzero(inner)[parent]))
        room -= len(child)
        if room < 0:
            raise GrammarError(f"{g.name}: its trees pass the limit of {MAX_NODES:,} nodes: weight the recursion less")
    return generations


def assemble(g: Grammar, generations: list[tuple[Array, Array]]) -> Trees:
    """Place the nodes of each generation among the tokens."""
    symbols = [symbol for symbol, _ in generations]
    parents = [parent for _, parent in generations]

    # How many tokens each node covers, from the bottom up.
    sizes = [np.ones(len(symbols[-1]), np.int64)]
    for k in reversed(range(len(generations) - 1)):
        under = np.bincount(parents[k + 1], sizes[-1], len(symbols[k])).astype(np.int64)
        sizes.append(under + (symbols[k] < g.root))
    sizes.reverse()

    # Where each starts, from the top down: at its parent's start, after its elder siblings.
    starts = [sizes[0].cumsum() - sizes[0]]
    offset = 0  # the nodes above the parents' generation
    for k in range(1, len(generations)):
        starts.append(sizes[k].cumsum() - sizes[k])
        if not g.layered:  # make room for the tokens of earlier generations
            below = sizes[k - 1] * (symbols[k - 1] >= g.root)  # tokens that the parents still have to place
            shift = starts[k - 1] - (below.cumsum() - below)
            starts[k] += shift.take(parents[k])
        parents[k] = parents[k] + offset
        offset += len(symbols[k - 1])
    start = np.concatenate(starts)
    return Trees(np.concatenate(symbols), np.concatenate(parents), start, start + np.concatenate(sizes), sizes[0])


def emit(g: Grammar, terminals: Array, lengths: Array, rng: np.random.Generator) -> list[Array]:
    """Cut terminals into strings, drawing a token for each if the grammar has bags."""
    if lengths.max(initial=0) > MAX_LENGTH:  # to drop it would change the distribution
        raise GrammarError(
            f"{g.name}: a sample has {lengths.max():,} tokens; the limit is {MAX_LENGTH:,}: give a lower --mean_length"
        )
    tokens = terminals.copy() if g.bags else terminals
    for t in range(1, len(g.emission)):
        where = np.flatnonzero(terminals == t)
        tokens[where] = rng.choice(len(g.columns), len(where), p=g.emission[t])
    return pieces(tokens, lengths)


def sample_trees(g: Grammar, n: int, seed: int | np.random.Generator = 0) -> tuple[list[Array], Trees]:
    """n strings and their trees. The strings are those of `sample` for the same seed."""
    rng = np.random.default_rng(seed)
    generations = derive(g, n, rng)
    trees = assemble(g, generations)
    terminals = generations[-1][0]
    if not g.layered:  # they may be in any generation
        leaves = np.flatnonzero(trees.symbol < g.root)
        terminals = np.empty_like(leaves)
        terminals[trees.start[leaves]] = trees.symbol[leaves]
    return emit(g, terminals, trees.lengths, rng), trees


def sample(g: Grammar, n: int, seed: int | np.random.Generator = 0) -> list[Array]:
    """n strings, each an array of token ids."""
    rng = np.random.default_rng(seed)
    if not g.layered:
        nodes = g.counts.sum()
        chunk = max(1, n if nodes <= 20 * (g.mean_length + 1) else int(1_000_000 / nodes))  # most nodes may be empty
        return [string for done in range(0, n, chunk) for string in sample_trees(g, min(chunk, n - done), rng)[0]]
    generations = derive(g, n, rng)
    ends = np.arange(n + 1)
    for _, parent in generations[1:]:  # the last generation is the strings, in order
        ends = parent.searchsorted(ends)
    return emit(g, generations[-1][0], np.diff(ends), rng)


# ------------------------------------------------------------------------------------------- chart
# The chart holds inside[start, end, node]: the probability that `node` yields exactly the tokens from `start` up to
# `end`. A node is a symbol, or the first few symbols of a right side. With i < k < j,
#
#     inside[i, i + 1, t]  = 1 if token i is the terminal t
#     inside[i, j, α B]    = sum over k of inside[i, k, α] * inside[k, j, B]          Chart.extend
#     inside[i, j, A]      = sum over rules A -> α of p(A -> α) * inside[i, j, α]     Chart.lifted
#
# and a string's probability is inside[0, length, root]. For example, with
#
#     S -> A B [1]      A -> a b [0.5] | a b a [0.5]      B -> a b c [0.25] | b c [0.75]
#
# the five tokens a b a b c give these symbols, from prefixes such as `a b` over 0-2 and over 2-4:
#
#     0   1   2   3   4   5
#       a   b   a   b   c
#     |--A----|---B-------|      0.5 * 0.25
#     |--A--------|---B---|      0.5 * 0.75      so inside[0, 5, S] = 0.5
#             |--A----|          0.5, which nothing uses
#
# That is the inside pass of CKY, with three changes. Rules need no normal form, since their prefixes make them
# binary, and unary and empty rules are summed in advance (`closure`, `empty_weights`). Only entries above 0 are kept,
# as Items: a few for each token on the paper's grammars, where CKY fills a square. And a whole batch goes through
# each numpy call, with its strings end to end and one spare position after each.
#
# A prefix node is an Earley item without the top-down filter. exact.py adds that direction afterwards, and so gets
# Stolcke's (1995) forward and prefix probabilities, whose ratios are the next-token rows.
# Values are logarithms throughout, so that nothing underflows.


class Items(NamedTuple):
    start: Array
    end: Array
    node: Array
    logp: Array

    def take(self, index: Array) -> "Items":
        return Items(*(column.take(index) for column in self))


def concat(parts: Sequence[Items]) -> Items:
    return parts[0] if len(parts) == 1 else Items(*map(np.concatenate, zip(*parts, strict=True)))


def merge(keys: Array, logp: Array, best: bool = False) -> tuple[Array, Array]:
    """The distinct keys in order, each with the log-sum of its finite values, or with their maximum."""
    if not len(keys):
        return keys, logp
    if (size := int(keys.max()) + 1) <= 4 * len(keys):  # dense enough to need no sort
        distinct = np.arange(size)
        group = keys
    else:
        order = keys.argsort(kind="stable")  # fast on keys that come in sorted runs
        keys, logp = keys.take(order), logp.take(order)
        new = np.concatenate([[True], keys[1:] != keys[:-1]])
        if new.all():
            return keys, logp
        distinct = keys.compress(new)
        group = new.cumsum() - 1
    top = np.full(len(distinct), -np.inf)
    np.maximum.at(top, group, logp)
    if not best:  # each group's largest term is exp(0), so the clip touches empty groups only
        top += np.log(np.bincount(group, np.exp(logp - top.take(group))).clip(1))
    seen = np.flatnonzero(top > -np.inf)
    return distinct.take(seen), top.take(seen)


class Links:
    """Weighted links between numbered things, found by their source."""

    def __init__(self, source: Array, target: Array, logw: Array, size: int) -> None:
        order = source.argsort(kind="stable")
        self.target, self.logw = target[order], logw[order]
        self.count = np.bincount(source, minlength=size)
        self.first = self.count.cumsum() - self.count
        self.forks = self.count.max() > 1

    def follow(self, source: Array, logp: Array) -> tuple[Array, Array, Array]:
        """Every link out of each source: (the source's place in `source`, the target, logp + its weight)."""
        if self.forks:
            owner, link = ranges(self.first.take(source), self.count.take(source))
        else:
            owner = np.flatnonzero((self.count > 0).take(source))
            link = self.first.take(source.take(owner))
        return owner, self.target.take(link), logp.take(owner) + self.logw.take(link)


def closure(source: Array, target: Array, logw: Array, size: int, best: bool = False) -> Links:
    """The total weight of all paths, empty ones and loops included (Kleene's elimination)."""
    keys, logw = merge((source * size + target)[logw > -np.inf], logw[logw > -np.inf], best)
    for k in np.intersect1d(keys // size, keys % size):
        source, target = np.divmod(keys, size)
        into, out = target == k, source == k
        loop = 0.0 if best else float(np.exp(logw[into & out]).sum())
        if loop >= 1 - 1e-12:
            raise GrammarError("a cycle of rules is repeated with probability 1, or too nearly so: give it less weight")
        through = (source[into, None] * size + target[out]).ravel()
        weight = (logw[into, None] - math.log1p(-loop) + logw[out]).ravel()
        keys, logw = merge(np.concatenate([keys, through]), np.concatenate([logw, weight]), best)
    keys, logw = merge(
        np.concatenate([keys, np.arange(size) * (size + 1)]), np.concatenate([logw, np.zeros(size)]), best
    )
    return Links(keys // size, keys % size, logw, size)


def empty_weights(g: Grammar, logw: Array, best: bool) -> Array:
    """For each symbol, the log probability of yielding the empty string, or that of the best way to."""
    empty = np.full(len(g.symbols), -np.inf)
    before = None
    while before is None or not np.array_equal(empty, before):
        before = empty.copy()
        ways = logw + np.bincount(g.child_rule, empty[g.children], len(logw))
        np.maximum.at(empty, g.lhs, ways)
    if best or not len(nullable := np.flatnonzero(empty > -np.inf)):
        return empty
    x = np.zeros(len(nullable))  # Newton's method from 0 finds the least solution of x = F(x)
    rules = [
        (nullable.searchsorted(g.lhs[r]), nullable.searchsorted(g.rhs[r]), g.prob[r])
        for r in np.flatnonzero(ways > -np.inf)
    ]
    for _ in range(100):
        gap = -x
        slope = np.eye(len(x))
        for a, rhs, p in rules:
            gap[a] += p * x[rhs].prod()
            for k, b in enumerate(rhs):
                slope[a, b] -= p * np.delete(x[rhs], k).prod()
        if (np.abs(gap) <= 1e-15 * x).all():
            break
        x = x + np.linalg.lstsq(slope, gap, rcond=None)[0]
    with np.errstate(divide="ignore"):
        empty[nullable] = np.maximum(empty[nullable], np.log(x.clip(0)))
    return empty


class Binarised:
    """A grammar as the chart reads it. A node is a symbol or a prefix of right sides, which rules share.

    A prefix of two or more symbols is a `left` node followed by a `right` symbol. Node 0 is the empty prefix.
    """

    def __init__(self, g: Grammar, mode: Mode) -> None:
        nodes: dict[tuple[int, int], int] = {}
        self.prefixes = [[0, *rhs[:1]] for rhs in g.rhs]  # for each rule, its node after 0, 1, 2 ... symbols
        for path, rhs in zip(self.prefixes, g.rhs, strict=True):
            for b in rhs[1:]:
                path.append(nodes.setdefault((path[-1], b), len(g.symbols) + len(nodes)))
        self.g = g
        self.size = len(g.symbols) + len(nodes)
        self.left, self.right = np.array([(0, 0)] * len(g.symbols) + list(nodes)).T.copy()
        pairs = np.arange(len(g.symbols), self.size)
        left, right = self.left[pairs], self.right[pairs]
        whole = np.array([path[-1] for path in self.prefixes])
        logw = np.zeros(len(g.prob)) if mode == "edits" else np.log(g.prob)
        self.rules = Links(g.lhs, whole, logw, self.size)

        # step[row[node] + column[symbol]] is the prefix that they make together, or 0
        rows, columns = np.unique(left), np.unique(right)
        if len(rows) * len(columns) > 3 * MAX_CHART:
            raise GrammarError(
                f"{g.name}: too many distinct long rules: {len(rows):,} prefixes by {len(columns):,} symbols"
            )
        self.row, self.column = np.zeros((2, self.size), np.int64)
        self.row[rows] = np.arange(1, len(rows) + 1) * (len(columns) + 1)
        self.column[columns] = np.arange(1, len(columns) + 1)
        self.step = np.zeros((len(rows) + 1) * (len(columns) + 1), np.int32)
        self.step[self.row[left] + self.column[right]] = pairs

        self.empty = np.concatenate([[0], empty_weights(g, logw, mode != "sum")[1:], np.zeros(len(pairs))])
        for node in pairs:
            self.empty[node] = self.empty[self.left[node]] + self.empty[self.right[node]]
        if g.layered:
            self.lift = Links(whole, g.lhs, logw, self.size)
        else:  # everything that an item becomes without growing: by whole rules, and beside empty symbols
            weights = np.concatenate([logw, self.empty[right], self.empty[left]])
            sources = np.concatenate([whole, left, right])
            targets = np.concatenate([g.lhs, pairs, pairs])
            self.lift = closure(sources, targets, weights, self.size, mode != "sum")

        # What `Chart.by_width` reads. Where nothing is empty, it needs only the links of `lift` that end at a symbol.
        self.completes = None
        if g.arity.all():
            source = np.repeat(np.arange(self.size), self.lift.count)
            done = self.lift.target < len(g.symbols)
            self.completes = Links(source[done], self.lift.target[done], self.lift.logw[done], self.size)
        inner = right >= g.root
        self.waits = Links(left[inner], pairs[inner], np.zeros(inner.sum()), self.size)

    def _nonterminals(self, items: Items) -> Items:
        """Those of the items that are nonterminals, which are here numbered from 0."""
        done = items.take(np.flatnonzero((items.node >= self.g.root) & (items.node < len(self.g.symbols))))
        return done._replace(node=done.node - self.g.root)


class _Sparse:
    """The prefixes that wait for a nonterminal, as a list. `file` takes each width's items in turn."""

    def __init__(self, nodes: Binarised, room: Array, best: bool) -> None:
        self.nodes = nodes
        self.room = room  # (positions,) the tokens left in each one's string
        self.best = best
        self.kinds = len(nodes.g.nonterminals)
        self.inside = np.full((room.max() + 1) * len(room) * self.kinds, -np.inf)  # [width, start, nonterminal], flat
        # For each prefix: where in `inside` to look, but for the width; the start and node that it would make;
        # the tokens left in its string; and its value.
        self.cell, self.target, self.reach = np.zeros((3, 0), np.int64)
        self.logp: Array = np.zeros(0)

    def file(self, items: Items, width: int) -> bool:
        nodes = self.nodes
        positions = len(self.room)
        done = nodes._nonterminals(items)
        self.inside[(width * positions + done.start) * self.kinds + done.node] = done.logp
        owner, node, logp = nodes.waits.follow(items.node, items.logp)
        start = items.start.take(owner)
        cell = (start + width - width * positions) * self.kinds + nodes.right[node] - nodes.g.root
        self.cell = np.append(self.cell, cell)
        self.target = np.append(self.target, start * nodes.size + node)
        self.reach = np.append(self.reach, self.room.take(start))
        self.logp = np.append(self.logp, logp)
        return True

    def joined(self, width: int) -> Items:
        """The items of this width that end in a nonterminal."""
        if width % 4 == 0:  # those whose string has run out only find empty cells
            alive = np.flatnonzero(self.reach >= width)
            self.cell, self.target, self.reach, self.logp = (
                x.take(alive) for x in (self.cell, self.target, self.reach, self.logp)
            )
        logp = self.logp + self.inside.take(self.cell + width * len(self.room) * self.kinds)
        hit = np.flatnonzero(logp > -np.inf)
        keys, logp = merge(self.target.take(hit), logp.take(hit), self.best)
        start, node = np.divmod(keys, self.nodes.size)
        return Items(start, start + width, node, logp)


class _Dense:
    """The same for a full chart, such as a treebank grammar's: a sum over splits is the dot product of two rows.

    Sums are of plain probabilities over exp(rate * width). `file` returns False if their products could underflow.
    """

    def __init__(self, nodes: Binarised, room: Array, best: bool, rate: float) -> None:
        self.nodes = nodes
        self.room = room
        self.best = best
        self.rate = rate
        self.zero = -np.inf if best else 0.0
        self.longest = int(room.max())
        self.row_of = np.zeros((len(room), nodes.size), np.int32)  # by the start and node to be made; 0 for none yet
        self.start, self.node = np.zeros((2, 1), np.int64)  # (rows,)
        self.left = np.full((1, self.longest + 1), self.zero)  # [row, the prefix's width]
        shape = (len(room), len(nodes.g.nonterminals), self.longest + 1)
        self.right = np.full(shape, self.zero)  # [end, nonterminal, longest - its width]

    def file(self, items: Items, width: int) -> bool:
        if not self.best:
            scaled = items.logp - self.rate * width
            if np.abs(scaled).max(initial=0) > 330:
                return False
            items = items._replace(logp=np.exp(scaled))
        done = self.nodes._nonterminals(items)
        self.right[done.end, done.node, self.longest - width] = done.logp

        # Few prefixes can begin at any one position, so rows are handed out as they turn up.
        owner, node, value = self.nodes.waits.follow(items.node, items.logp)
        start = items.start.take(owner)
        fresh = np.flatnonzero(self.row_of[start, node] == 0)
        self.row_of[start[fresh], node[fresh]] = len(self.start) + np.arange(len(fresh))
        self.start = np.append(self.start, start[fresh])
        self.node = np.append(self.node, node[fresh])
        if len(self.start) > len(self.left):
            more = 2 * len(self.start) - len(self.left)
            self.left = np.pad(self.left, ((0, more), (0, 0)), constant_values=self.zero)
        self.left[self.row_of[start, node], width] = value
        return True

    def joined(self, width: int) -> Items:
        rows = 1 + np.flatnonzero(self.room.take(self.start[1:]) >= width)
        start, node = self.start.take(rows), self.node.take(rows)
        needs = (start + width) * self.right.shape[1] + self.nodes.right.take(node) - self.nodes.g.root
        rights = self.right.reshape(-1, self.longest + 1)[:, self.longest - width + 1 : self.longest]
        values = np.empty(len(rows))
        step = 1 + 60_000 // width  # as many rows as the processor's cache holds
        for first in range(0, len(rows), step):
            part = slice(first, first + step)
            left, right = self.left[rows[part], 1:width], rights[needs[part]]  # each (step, splits)
            values[part] = np.add(left, right, out=left).max(1) if self.best else np.vecdot(left, right)
        items = Items(start, start + width, node, values).take(np.flatnonzero(values > self.zero))
        return items if self.best else items._replace(logp=np.log(items.logp) + self.rate * width)


class Chart:
    """Every item over a batch of strings; `logp` holds each whole string's value.

    Mode `sum` adds up derivations and `best` keeps the likeliest. In `edits` any terminal may stand for
    any token at a cost of 1, and values are minus the least cost; items that cost over `budget` are dropped.
    """

    def __init__(self, g: Grammar, strings: Sequence[Array], mode: Mode = "sum", budget: float = math.inf) -> None:
        if mode not in g.binarised:
            g.binarised[mode] = Binarised(g, mode)
        self.g = g
        self.nodes = g.binarised[mode]
        self.best = mode != "sum"
        self.budget = budget
        self.lengths = np.array([len(s) for s in strings])
        if self.lengths.max() > g.max_length:
            raise GrammarError(
                f"a string has {self.lengths.max():,} tokens; for {g.name} the limit is {g.max_length:,}"
            )
        self.last = (self.lengths + 1).cumsum() - 1  # (strings,) the spare position after each
        self.first = self.last - self.lengths
        self.string = np.repeat(np.arange(len(strings)), self.lengths + 1)  # (positions,)
        self.tokens = np.concatenate([part for s in strings for part in (s, (0,))]).astype(np.int64)
        self.tokens[(self.tokens < 0) | (self.tokens >= len(g.columns))] = 0
        self.node_bits = self.nodes.size.bit_length()
        self.width_bits = int(self.lengths.max()).bit_length()
        self.entries = 0

        if mode == "edits":
            self.reserve(len(self.tokens) * g.root)
            fits = g.emission.T[self.tokens] > 0 if g.bags else self.tokens[:, None] == np.arange(g.root)
            at, node = np.nonzero((self.last[self.string] > np.arange(len(fits)))[:, None] & (np.arange(g.root) > 0))
            logp = fits[at, node] - 1.0
        elif g.bags:
            at, node = np.nonzero(g.emission.T[self.tokens] * (np.arange(g.root) > 0))
            logp = np.log(g.emission[node, self.tokens[at]])
        else:
            at = np.flatnonzero(self.tokens)
            node = self.tokens.take(at)
            logp = np.zeros(len(at))
        leaves = Items(at, at + 1, node, logp)
        self.layers = self.by_level(leaves) if g.layered else [self.by_width(leaves)]

        self.whole = np.full(len(self.tokens), -np.inf)  # (positions,) the root's value over the tokens so far
        self.whole[self.first] = self.nodes.empty[g.root]
        for items in self.layers[0]:
            roots = (items.node == g.root) & (items.start == self.first[self.string[items.start]])
            self.whole[items.end[roots]] = items.logp[roots]
        self.logp = self.whole[self.last]

    def reserve(self, entries: int) -> None:
        self.entries += entries
        if self.entries > (MAX_CHART if len(self.lengths) == 1 else MAX_CHART // 25):  # `over_charts` halves a batch
            raise ChartTooLarge(f"a chart over {self.lengths.max():,} tokens passes the limit of {MAX_CHART:,} entries")

    def key(self, start: Array, end: Array, node: Array) -> Array:
        return (((start << self.width_bits) + end - start) << self.node_bits) + node

    def merged(self, items: Items) -> Items:
        """One item for each node and span, in order of start."""
        if self.budget < math.inf:
            items = items.take(np.flatnonzero(items.logp >= -self.budget))
        keys, logp = merge(self.key(items.start, items.end, items.node), items.logp, self.best)
        start = keys >> (self.node_bits + self.width_bits)
        width = (keys >> self.node_bits) & ((1 << self.width_bits) - 1)
        return Items(start, start + width, keys & ((1 << self.node_bits) - 1), logp)

    def extend(self, items: Items, symbols: Items, count: Array) -> Items:
        """Each item joined to each of the `symbols` that start where it ends; `count` tallies their starts."""
        return self._extend(items, symbols, count, count.cumsum() - count)

    def _extend(self, items: Items, symbols: Items, count: Array, before: Array) -> Items:
        row = self.nodes.row.take(items.node)
        many = count.take(items.end) * (row > 0)
        first = before.take(items.end)
        column = self.nodes.column.take(symbols.node)
        cuts = np.arange(1 << 20, many.sum(), 1 << 20)  # a million pairs at a time
        if len(cuts):
            cuts = many.cumsum().searchsorted(cuts)
        parts = []
        for lo, hi in pairwise([0, *cuts, len(row)]):
            a, b = ranges(first[lo:hi], many[lo:hi])
            node = self.nodes.step.take(row[lo:hi].take(a) + column.take(b))
            keep = np.flatnonzero(node > 0)
            a = a.take(keep) + lo
            b = b.take(keep)
            logp = items.logp.take(a) + symbols.logp.take(b)
            parts.append(self.merged(Items(items.start.take(a), symbols.end.take(b), node.take(keep), logp)))
            self.reserve(len(parts[-1].node))
        return self.merged(concat(parts)) if len(cuts) else parts[0]

    def lifted(self, items: Items) -> Items:
        owner, node, logp = self.nodes.lift.follow(items.node, items.logp)
        return self.merged(Items(items.start.take(owner), items.end.take(owner), node, logp))

    def by_level(self, symbols: Items) -> list[list[Items]]:
        """A layered grammar takes one pass up. For each level from the root: its symbols, then their prefixes."""
        layers = []
        for level in range(self.g.levels, 1, -1):
            count = np.bincount(symbols.start, minlength=len(self.tokens))
            before = count.cumsum() - count
            layer = [symbols]
            for _ in range(self.g.arity[self.g.level[self.g.lhs] == level - 1].max() - 1):
                layer.append(self._extend(layer[-1], symbols, count, before))
            layers.append(layer)
            symbols = self.lifted(concat(layer))
        return [[symbols], *reversed(layers)]

    def by_width(self, leaves: Items) -> list[Items]:
        """Any other grammar takes spans from short to long. Prefixes wait for the nonterminal they need next."""
        longest = int(self.lengths.max())
        positions = len(self.tokens)
        self.reserve(longest * positions * len(self.g.nonterminals) // 4)  # a cell takes a quarter of an item's bytes
        room = self.last[self.string] - np.arange(positions)
        count = np.bincount(leaves.start, minlength=positions)
        before = count.cumsum() - count
        waiting: _Sparse | _Dense = _Sparse(self.nodes, room, self.best)
        found = [self.lifted(leaves)]
        filed = 0
        for width in range(2, longest + 1):
            self.reserve(len(found[-1].node))

            # Short spans show whether the chart is full. A change of tables files all the items again.
            if width == 13 and isinstance(waiting, _Sparse) and self._is_full(waiting, found):
                rate = (np.median(found[11].logp) - np.median(found[5].logp)) / 6
                waiting, filed = _Dense(self.nodes, room, self.best, rate), 0
            while filed < len(found):
                filed += 1
                if not waiting.file(found[filed - 1], filed):
                    waiting, filed = _Sparse(self.nodes, room, self.best), 0

            # An item of this width ends in a nonterminal or in a token.
            prefixes = concat([waiting.joined(width), self._extend(found[-1], leaves, count, before)])
            found.append(self._with_nonterminals(prefixes, width))
        return found

    def _is_full(self, waiting: _Sparse, found: list[Items]) -> bool:
        """Whether dense rows would be a quarter full, with a guess at their size within the limit."""
        longest = int(self.lengths.max())
        rows = len(np.unique(waiting.target))
        fits = max(4 * rows * longest, len(self.tokens) * self.nodes.size) < MAX_CHART
        has_rate = len(found[5].node) > 0 and len(found[11].node) > 0
        return longest > 24 and fits and has_rate and len(waiting.target) > rows * len(found) / 4

    def _with_nonterminals(self, prefixes: Items, width: int) -> Items:
        """`lifted`, for distinct prefixes of one width. Unless something can be empty, that needs no sort."""
        if self.nodes.completes is None or self.budget < math.inf:
            return self.lifted(prefixes)
        size = len(self.g.symbols)
        owner, node, logp = self.nodes.completes.follow(prefixes.node, prefixes.logp)
        keys, logp = merge((prefixes.start * size).take(owner) + node, logp, self.best)
        start, node = np.divmod(keys, size)
        return concat([prefixes, Items(start, start + width, node, logp)])


def over_charts(
    g: Grammar,
    strings: Sequence[Array],
    read: Callable[[Chart], Iterable[Any]],
    mode: Mode = "sum",
    budget: float = math.inf,
) -> list[Any]:
    """One result a string, from `read` on the charts of batches of like length, on several threads."""

    def work(batch: list[int]) -> list[Any]:
        try:
            return list(read(Chart(g, [strings[k] for k in batch], mode, budget)))
        except ChartTooLarge:
            if len(batch) == 1:
                raise
        return work(batch[: len(batch) // 2]) + work(batch[len(batch) // 2 :])

    keep_heap()
    order = sorted(range(len(strings)), key=lambda k: -len(strings[k]))  # the longest first: a refusal comes at once
    batches: list[list[int]] = []
    load = math.inf
    for k in order:
        if load > 1:
            batches.append([])
            load = 0
        batches[-1].append(k)
        n = len(strings[k]) + 1  # a batch should fit the processor's cache: guess at its entries for each position
        entries = len(g.symbols) + (0 if g.layered else n * min(len(g.rhs), 500) // 8)
        load += n * max(20, entries) / 1_000_000
    with ThreadPool(min(4, os.cpu_count() or 1)) as pool:  # unlike concurrent.futures, it lets Ctrl-C through at once
        found = [result for part in pool.imap(work, batches) for result in part]
    results = dict(zip(order, found, strict=True))
    return [results[k] for k in range(len(strings))]


def log2p(g: Grammar, strings: Sequence[Array]) -> Array:
    """Each string's log2 probability, summed over its trees; -inf if it is not in the language."""
    logp = np.array(over_charts(g, strings, lambda chart: chart.logp))
    return logp.clip(max=0) / math.log(2)  # a sum that should be 1 can round to more


def valid(g: Grammar, strings: Sequence[Array]) -> Array:
    return np.isfinite(log2p(g, strings))


# ------------------------------------------------------------------------------------ command line


def verdict(g: Grammar, number: int, line: str, ids: Array, /, **results: Any) -> str:
    """One line of JSON about a line of input, which names any symbols that the grammar lacks."""
    if not ids.all():
        results["unknown"] = list(dict.fromkeys(word for word in g.split(line) if word not in g.ids))
    return json.dumps({"line": number, **results}, ensure_ascii=False)


def show_command(s: Settings) -> None:
    g = load(s.grammar, s.mean_length)
    print(to_text(g), end="")
    print(f"# rules: {sum(map(len, g.rules.values()))}; nonterminals: {len(g.rules)}; terminals: {len(g.terminals)}")
    shape = f"sizes by level: {' '.join(map(str, np.bincount(g.level)[1:]))}" if g.layered else "not layered"
    if g.unreachable:
        shape += f", without the unreachable {' '.join(g.unreachable)}"
    print(f"# {shape}")
    low, high = g.length_range
    if g.growth < 1:
        print(f"# length: min {low:.0f}, mean {g.mean_length:.2f}, max {high:.0f}")
        print(f"# derivation entropy: {g.entropy:.2f} bits")
    else:
        print(f"# length: min {low:.0f}, mean inf, max {high:.0f}")
        print(f"# cannot be sampled without --mean_length: growth is {g.growth:.3g}, not below 1")


def _labelled(g: Grammar, string: Array, labels: Labels) -> str:
    row = {
        "string": g.decode(string),
        "ancestors": [[g.symbols[a] for a in level] for level in labels.symbols.tolist()],
        "indices": labels.indices.tolist(),
        "boundaries": labels.boundaries.astype(int).tolist(),
        "deepest": [level or None for level in labels.deepest.tolist()],
    }
    return json.dumps(row, ensure_ascii=False)


def sample_command(s: Settings) -> None:
    g = load(s.grammar, s.mean_length)
    rng = np.random.default_rng(s.seed)

    # Always draw whole chunks, so that more samples extend fewer. A chunk is bounded in tokens and in nodes.
    if s.length is None:
        chunk = max(1, int(min(50_000 / (g.mean_length + 1), 1_000_000 / g.counts.sum())))
        draw = partial(sample, g, chunk, rng)
    elif s.labels:
        raise GrammarError("--length gives strings without trees: exact.py parse finds their likeliest")
    else:
        sampler = _beside("conditional").ByLength(g, s.length)
        chunk = max(1, 20_000 // (s.length + 1))
        draw = partial(sampler.sample, [s.length] * chunk, rng)
    counts = [min(chunk, s.num_samples - done) for done in range(0, s.num_samples, chunk)]
    if s.tokens:
        bos = len(g.columns)
        if s.labels or bos >= 1 << 16:
            raise GrammarError("--tokens writes no labels, and at most 65,534 distinct tokens")
        with open(s.tokens, "wb") as file:
            for n in counts:
                parts = [part for string in draw()[:n] for part in ([bos], string, [0])]
                file.write(np.concatenate(parts).astype("<u2").tobytes())
        print(f"{s.tokens}: vocab_size {bos + 1}, EOS is 0, BOS is {bos}", file=sys.stderr)
    elif s.labels:
        for n in counts:
            strings, trees = sample_trees(g, chunk, rng)
            for string, labels in zip(strings[:n], trees.labels(g).split(trees.lengths), strict=False):
                print(_labelled(g, string, labels))
    else:
        for n in counts:
            print("\n".join(map(g.decode, draw()[:n])))


def check_command(s: Settings) -> None:
    if len(s.input) != 1:
        raise GrammarError("check takes one --input file, since its results are numbered by line")
    g = load(s.grammar, s.mean_length)
    good = total = 0
    for rows in read_strings(g, s.input[0]):
        verdicts = []
        for row, value in zip(rows, log2p(g, [string for _, _, string in rows]).tolist(), strict=True):
            is_valid = value > -math.inf
            verdicts.append(verdict(g, *row, valid=is_valid, log2p=value if is_valid else None))
            good += is_valid
        print("\n".join(verdicts))
        total += len(rows)
    print(f"{good:,} of {total:,} strings are valid", file=sys.stderr)


def _print_new(g: Grammar, s: Settings) -> None:
    print(to_text(g if s.mean_length is None else _beside("lengths").tilt(g, s.mean_length)), end="")


def _random_command(s: Settings) -> None:
    if s.rhm:
        if len(s.rhm) != 4:
            raise GrammarError("--rhm takes four numbers, v m s L, as in --rhm 16 4 2 3")
        _print_new(Grammar(_beside("families").random_hierarchy(*s.rhm, s.seed)), s)
        return
    shape = (s.sizes, s.degrees, s.rule_lengths, s.distinct_rules, s.distinct_symbols)
    _print_new(Grammar(_beside("families").layered(*shape, s.seed)), s)


def _induce_command(s: Settings) -> None:
    treebank = _beside("treebank")
    rules = treebank.count_rules({path: read_lines(path) for path in s.input}, s.words)
    _print_new(Grammar(treebank.prune(rules, s.min_count, finishing)), s)


def _bags_command(s: Settings) -> None:
    g = load(s.grammar)
    bags = _beside("families").bags(g.terminals, s.bags, s.bag_tokens, s.bag_weights, s.seed, read_lines)
    _print_new(Grammar(g.rules, g.start, bags, g.name), s)


def main(argv: Sequence[str] | None = None) -> None:
    commands = {"show": show_command, "sample": sample_command, "check": check_command}
    commands |= {"random": _random_command, "induce": _induce_command, "bags": _bags_command}
    _beside("configurator").run(Settings, commands, argv)


if __name__ == "__main__":
    sys.modules.setdefault(
        "cfg" if not __package__ else f"{__package__}.cfg", sys.modules[__name__]
    )  # not a second copy
    main()
