"""Probabilistic context-free grammars: read one, sample it with trees, verify strings by DP.

    python cfg.py show    --grammar cfg3f
    python cfg.py sample  --grammar cfg3f --num_samples 10 [--labels true]
    python cfg.py check   --grammar cfg3f --input strings.txt
    python cfg.py prepare --grammar cfg3f --out_dir data/cfg3f     training data for nanoGPT
    python cfg.py random  --sizes 1 3 3 3 3 --degrees 2 3 --seed 1
    python cfg.py induce  --input treebank/*.ptb
    python cfg.py bags    --grammar cfg3b --bags overlap

This file needs numpy alone, and grammars/ for the built-in names. Other notations and new grammars need nanocfg/.
A string is an array of token ids that count from 1. So id t is also column t of a next-token row, whose column 0
is the end of the string.

    section        what to call
    grammars       Grammar, with its encode, decode, mean_length and entropy
    strings        encoded
    sampling       sample, sample_within, sample_trees, Trees.labels, Trees.spans
    chart          log2p, valid; Chart and over_charts for more, as in exact.py
    files          load, parse, to_text, read_strings; replacing, to write
    command line   main
"""

import argparse
import ast
import difflib
import filecmp
import glob
import inspect
import io
import json
import math
import os
import pickle
import re
import shutil
import sys
import time
import unicodedata
import warnings
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields
from functools import cache, cached_property, partial
from itertools import islice, pairwise, repeat
from multiprocessing.pool import ThreadPool
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, Literal, NamedTuple, NoReturn, get_args, get_origin

import numpy as np


@dataclass(frozen=True)
class Settings:
    # A comment begins with the commands that take the setting, unless all do. A command's --help goes by that.
    grammar: str = "demo"  # show, sample, check, prepare, bags: a built-in name, or the path of a grammar file
    input: tuple[str, ...] = ("-",)  # check, induce: a file of strings, or treebank files; - is standard input
    seed: int = 0  # sample, prepare, random, bags: the same seed gives the same output
    num_samples: int | None = None  # sample, prepare: how many strings; by default 10, or 100,000 for `cfg.py prepare`
    labels: bool = False  # sample: JSON Lines with each string's ancestors and boundaries
    tokens: str | None = None  # sample: write BOS, string, EOS, ... to this file as uint16
    sizes: tuple[int, ...] = (1, 3, 3, 3, 3, 3, 3)  # random: symbols at each level, from root to terminals
    degrees: tuple[int, ...] = (2, 3)  # random: a symbol's number of rules is drawn from these
    rule_lengths: tuple[int, ...] = (2, 3)  # random: a rule's length is drawn from these
    distinct_rules: bool = True  # random: no right side repeats within a level
    distinct_symbols: bool = False  # random: no symbol repeats within a rule
    words: bool = False  # induce: the terminals are words, not part-of-speech tags
    min_count: int = 1  # induce: drop rules seen fewer times than this
    bags: str = "disjoint"  # bags: disjoint, overlap, drawn, or a file with lines such as `1: cat dog`
    bag_tokens: int = 300  # bags: how many tokens to deal out
    bag_weights: Literal["uniform", "rank", "linear"] = "uniform"  # bags: uniform, rank (1/k for the k-th), linear (k)
    mean_length: float | None = None  # tilt the grammar's weights so that its strings have this mean length
    length: int | None = None  # sample, prepare: only strings of this many tokens, whatever the mean length
    max_length: int | None = None  # sample, prepare: only strings of at most this many tokens; the others are left out
    rhm: tuple[int, ...] = ()  # random: the Random Hierarchy Model's v m s L: symbols, rules each, their length, levels
    notation: str | None = None  # show, sample, check, prepare, bags: the grammar file's, if it has two readings
    out_dir: str | None = None  # prepare: the folder for train.bin, val.bin and meta.pkl

    def __post_init__(self) -> None:
        if min(self.seed, self.num_samples or 0) < 0:
            raise GrammarError("--seed and --num_samples must be at least 0")
        if self.max_length is not None and (self.length is not None or not 0 <= self.max_length <= MAX_LENGTH):
            raise GrammarError(f"--max_length must be between 0 and {MAX_LENGTH:,}, and does not go with --length")


MAX_RULES = 200_000
MAX_NONTERMINALS = 2_000
MAX_LENGTH = 10_000  # tokens in a string
MAX_NODES = 20_000_000  # in trees that are drawn together, beyond 20 for each token expected
MAX_CHART = 100_000_000  # entries in the chart of one string
MAX_CELLS = 40_000_000  # for a grammar without levels: a string's length squared, times the nonterminals
FEW = 5  # fewer strings than this may have the same fault by chance
EOS = "<eos>"
NOTATIONS = "The notations that we read are nltk, plain, gbnf, lark, iso, w3c and ebnf: see docs/grammars.md"
_GET_PACKAGE = "copy nanoCFG's folder nanocfg/ beside cfg.py, or install it"

Array = np.ndarray
Strings = Sequence[Array | str]  # each as token ids, or as text
Rules = dict[str, dict[tuple[str, ...], float]]  # symbol -> right side -> weight; 'x is the terminal x
Bags = dict[str, dict[str, float]]  # terminal -> token -> weight
Mode = Literal["sum", "best", "edits"]


class GrammarError(ValueError):
    """A grammar, or a string, that cannot be used as asked."""

    is_mistake = True  # so that a command shows it as one line


class ChartTooLarge(GrammarError):
    pass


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
        self.longest_token = max(map(len, self.tokens), default=0)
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

    def encode(self, line: str) -> Array:
        """Token ids for a line of text. A symbol that the grammar lacks gets 0, which no string holds."""
        words = self.split(line)
        return np.fromiter(map(self.ids.get, words, repeat(0)), np.int64, len(words))

    def decode(self, string: Array) -> str:
        (ids,) = token_ids([string], len(self.tokens))
        return " ".join([self.columns[i] for i in ids.tolist()]) or (EOS if "ε" in self.ids else "ε")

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
        words = [word[1:-1] if word not in self.ids and self._is_quoted(word) else word for word in words]
        if self.longest_token > 1:
            return words

        # Tokens of one character may be run together. Among spaces, a word that has any other stays whole.
        found: list[str] = []
        for word in words:
            if self.ids.keys() >= set(word):
                found += word
            elif len(words) == 1:
                found += re.findall(r"<[^<>]+>|.", word)  # a mark, as in 12<eos>
            else:
                found.append(word)
        return found

    def _is_quoted(self, word: str) -> bool:
        return word[0] == word[-1] and word[0] in "'\"" and word[1:-1] in self.ids


# ----------------------------------------------------------------------------------------- strings


def as_array(values: Any) -> Array:
    """From a list, a tensor on any device, or an array of any type. An array of objects takes the type of those."""
    if hasattr(values, "detach") or getattr(values, "dtype", None) == np.dtype(object):
        values = values.tolist()
    return np.asarray(values)


def token_ids(strings: Iterable[Any], last: int) -> list[Array]:
    """Rows of ids as arrays. The tokens are 1 ... `last`, and 0 stands for any other symbol."""
    arrays = [as_array(string) for string in strings]
    if any(array.ndim != 1 or array.dtype.kind not in "iuf" for array in arrays):
        raise GrammarError("expected a list of strings, each text or a row of token ids: for one, write [string]")
    ids = np.concatenate([np.zeros(0, np.int8), *arrays])
    is_odd = (ids < 0) | (ids > last)
    if ids.dtype.kind == "f":
        is_odd |= ids != ids.round()
    if is_odd.any():
        cure = "leave out BOS, EOS and padding, and write 0 for a symbol that the grammar lacks"
        raise GrammarError(f"no token has the id {ids[is_odd][0]}, since they count from 1 to {last}: {cure}")
    return [array.astype(np.int64, copy=False) for array in arrays]


def encoded(g: Grammar, strings: Strings) -> list[Array]:
    """Strings as arrays of token ids. Each may be given as ids, as a line of text, or as a list of its tokens."""
    if isinstance(strings, str):
        raise GrammarError(f"expected a list of strings, got one: write [{strings[:40]!r}]")
    found: list[Array] = []
    lines = []
    for string in strings:
        if isinstance(string, str):
            lines.append(string)
            found.append(g.encode(string))
        elif (array := as_array(string)).dtype.kind == "U" and array.ndim == 1:
            tokens = [unicodedata.normalize("NFC", token) for token in array.tolist()]
            found.append(np.array([g.ids.get(token, 0) for token in tokens], np.int64))
        else:
            found.append(array)
    if len(lines) >= FEW:
        require_bare_strings(g, lines, "the strings")
    return token_ids(found, len(g.tokens))


def _is_run_together(g: Grammar, word: str) -> bool:
    """Whether a word can be cut into tokens."""
    cuts = {0}
    for end in range(1, len(word) + 1):
        starts = range(max(0, end - g.longest_token), end)
        if any(start in cuts and word[start:end] in g.ids for start in starts):
            cuts.add(end)
    return len(word) in cuts


def _foreign_shape(g: Grammar, line: str) -> str | None:
    """What a line seems to be, if not one string in tokens of the grammar."""
    words = g.split(line)
    strangers = [word for word in words if word not in g.ids]
    if strangers and re.fullmatch(r'\s*\{\s*"[^"]*"\s*:.*\}\s*', line):
        return "are JSON records: keep only the field that has the string"
    if any(_is_run_together(g, word) for word in strangers):
        return "have tokens that are run together: put spaces between them"
    fields = [field for field in re.split("\t" if "," in g.ids else "[\t,]", line) if field.strip()]
    if 1 < len(fields) < len(words):  # tabs or commas, but not between all tokens
        return f"have {len(fields)} columns: keep only the one that has the string"
    return None


def require_bare_strings(g: Grammar, lines: Sequence[str], name: str) -> None:
    """Refuse lines of which most have one foreign shape. They would all be called invalid, whatever their strings."""
    some = lines[:: 1 + len(lines) // 200]
    shapes = [_foreign_shape(g, line) for line in some]
    for shape, count in Counter(filter(None, shapes)).items():
        if count > len(some) / 2:
            raise GrammarError(f"{name}: most lines, such as {some[shapes.index(shape)].strip()[:60]!r}, {shape}")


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


class Spans(NamedTuple):
    """Labels that need no levels, for strings laid end to end. Each row is one nonterminal."""

    depths: Array  # (symbols, tokens) how many of it the token lies inside. A list counts once, however long
    ends: Array  # (symbols, tokens) the token is the last under one

    def split(self, lengths: Array) -> list["Spans"]:
        return [Spans(*(x[:, a:b] for x in self)) for a, b in pairwise([0, *lengths.cumsum().tolist()])]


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
        ends = boundaries[1:-1].sum(0, dtype=np.int32)  # a boundary at one level is one at all below it
        return Labels(symbols, indices, boundaries, deepest=(g.levels - ends) * (ends > 0))

    def spans(self, symbols: Sequence[int]) -> Spans:
        """For these indices into Grammar.symbols. A node that begins or ends with a like one above it only goes on with that."""
        steps = np.zeros((len(symbols), self.lengths.sum() + 1), np.int16)
        ends = np.zeros(steps.shape, bool)
        for row, a in enumerate(symbols):
            nodes = np.flatnonzero((self.symbol == a) & (self.start < self.end))  # those above come first
            start, end = self.start[nodes], self.end[nodes]
            outermost = np.intersect1d(np.unique(start, return_index=True)[1], np.unique(end, return_index=True)[1])
            steps[row, start[outermost]] += 1
            steps[row, end[outermost]] -= 1
            ends[row, end] = True
        return Spans(steps.cumsum(1, np.int16)[:, :-1], ends[:, 1:])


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
        cure = "give a --max_length, or a lower --mean_length"
        raise GrammarError(f"{g.name}: a sample passes the limit of {MAX_LENGTH:,} tokens: {cure}")
    tokens = terminals.copy() if g.bags else terminals
    for t in range(1, len(g.emission)):
        where = np.flatnonzero(terminals == t)
        tokens[where] = rng.choice(len(g.columns), len(where), p=g.emission[t])
    return pieces(tokens, lengths)


def _redraw_short(g: Grammar, n: int, rng: np.random.Generator, longest: int) -> Trees:
    """n trees of at most `longest` tokens: the first that fit, of more than are needed."""
    for spare in (n // 10 + 10, 10 * n + 100):
        generations = derive(g, n + spare, rng)
        keep = assemble(g, generations).lengths <= longest
        if keep.sum() >= n:
            break
    else:
        raise GrammarError(f"{g.name}: too few of its strings have {longest:,} tokens or fewer")
    warnings.warn(f"{g.name}: strings of over {longest:,} tokens are left out, and others drawn", stacklevel=1)

    # A node stays if its parent does.
    keep &= keep.cumsum() <= n
    kept = []
    for symbols, parent in generations:
        place = keep.cumsum() - 1
        keep = keep.take(parent)
        kept.append((symbols[keep], place.take(parent[keep])))
    return assemble(g, kept)


def sample_trees(
    g: Grammar, n: int, seed: int | np.random.Generator = 0, longest: int | None = None
) -> tuple[list[Array], Trees]:
    """n strings and their trees. The strings are those of `sample` for the same seed."""
    rng = np.random.default_rng(seed)
    trees = assemble(g, derive(g, n, rng))
    if longest is not None and trees.lengths.max(initial=0) > longest:
        trees = _redraw_short(g, n, rng, longest)
    return emit(g, _terminals(g, trees), trees.lengths, rng), trees


def _terminals(g: Grammar, trees: Trees) -> Array:
    """The trees' leaves from left to right."""
    if g.layered:
        return trees.symbol[len(trees.symbol) - trees.lengths.sum() :]
    leaves = np.flatnonzero(trees.symbol < g.root)  # they may be in any generation, and not only in the last
    terminals = np.empty_like(leaves)
    terminals[trees.start[leaves]] = trees.symbol[leaves]
    return terminals


def _derive_terminals(g: Grammar, n: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """The terminals of n derivations end to end, and how many each has."""
    generations = derive(g, n, rng)
    if not g.layered:
        trees = assemble(g, generations)
        return _terminals(g, trees), trees.lengths
    ends = np.arange(n + 1)
    for _, parent in generations[1:]:  # the last generation is the strings, in order
        ends = parent.searchsorted(ends)
    return generations[-1][0], np.diff(ends)


def sample(g: Grammar, n: int, seed: int | np.random.Generator = 0, longest: int | None = None) -> list[Array]:
    """n strings, each an array of token ids. Any of over `longest` tokens are replaced, with a warning."""
    rng = np.random.default_rng(seed)
    if not g.layered:
        nodes = g.counts.sum()
        chunk = max(1, n if nodes <= 20 * (g.mean_length + 1) else int(1_000_000 / nodes))  # most nodes may be empty
        sizes = [min(chunk, n - done) for done in range(0, n, chunk)]
        return [string for size in sizes for string in sample_trees(g, size, rng, longest)[0]]
    if longest is not None and g.length_range[1] > longest:
        return sample_trees(g, n, rng, longest)[0]
    return emit(g, *_derive_terminals(g, n, rng), rng)


def fits_often(g: Grammar, longest: int) -> bool:
    """Whether `sample_within` will do: the strings within this length have a twentieth of all tokens, or more."""
    if g.growth > 0.995:  # now and then one tree would pass MAX_NODES
        return False
    try:
        _, lengths = _derive_terminals(g, 4 * _chunk_size(g), random_stream(0, "fits often"))
    except GrammarError:  # it cannot be sampled as it is
        return False
    return bool((lengths + 1)[lengths <= longest].sum() > (lengths + 1).sum() / 20)


def sample_within(g: Grammar, longest: int, n: int, rng: np.random.Generator) -> list[Array]:
    """n strings of at most `longest` tokens. The longer ones are dropped, so these keep their odds."""
    found: list[Array] = []
    drawn = 0
    while len(found) < n:
        enough = 1.05 * (n - len(found)) * (drawn + 1) / (len(found) + 1) + 10  # by the share that has fitted so far
        terminals, lengths = _derive_terminals(g, min(int(enough), 10 * _chunk_size(g)), rng)
        drawn += len(lengths)
        fits = lengths <= longest
        found += emit(g, terminals[fits.repeat(lengths)], lengths[fits], rng)
    return found[:n]


def _chunk_size(g: Grammar) -> int:
    """How many strings to draw together. It is bounded in tokens and in nodes."""
    return max(1, int(min(50_000 / (g.mean_length + 1), 1_000_000 / g.counts.sum())))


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
    """The total weight of all paths, empty ones and loops included.

    This is Kleene's elimination: for each node k in turn, add the paths into k, round it any number of times, and out.
    """
    keys, logw = merge((source * size + target)[logw > -np.inf], logw[logw > -np.inf], best)
    inner = np.intersect1d(keys // size, keys % size)  # the nodes that a path can pass through
    if not best and 100 < len(inner) <= MAX_NONTERMINALS:
        with suppress(FloatingPointError), np.errstate(under="raise", over="raise"):
            return _dense_closure(*np.divmod(keys, size), logw, inner, size)
    for k in inner:
        source, target = np.divmod(keys, size)
        into, out = target == k, source == k
        loop = 0.0 if best else float(np.exp(logw[into & out]).sum())
        through = (source[into, None] * size + target[out]).ravel()
        weight = (logw[into, None] + math.log(_repeated(loop)) + logw[out]).ravel()
        keys, logw = merge(np.concatenate([keys, through]), np.concatenate([logw, weight]), best)
    itself = np.arange(size) * (size + 1)
    keys, logw = merge(np.append(keys, itself), np.append(logw, np.zeros(size)), best)
    return Links(keys // size, keys % size, logw, size)


def _repeated(loop: Any) -> Any:
    """1 + loop + loop^2 + ..."""
    if loop >= 1 - 1e-12:
        raise GrammarError("a cycle of rules is repeated with probability 1, or too nearly so: give it less weight")
    return 1 / (1 - loop)


def _all_paths(w: Array) -> Array:
    """1 + w + w^2 + ... for a square matrix, by halves. Nothing is subtracted, so the smallest entries are right too."""
    if len(w) == 1:
        return _repeated(w)
    half = len(w) // 2
    first = _all_paths(w[:half, :half])  # within the first half
    there = product(first, w[:half, half:])
    back = product(w[half:, :half], first)
    second = _all_paths(w[half:, half:] + product(w[half:, :half], there))  # from the second half to itself, by any way
    across = product(there, second)
    return np.block([[first + product(across, back), across], [product(second, back), second]])


def _dense_closure(source: Array, target: Array, logw: Array, inner: Array, size: int) -> Links:
    """`closure` where there are many `inner` nodes: the paths among those are a matrix."""
    starts_inside, ends_inside = np.isin(source, inner), np.isin(target, inner)
    within = starts_inside & ends_inside
    w = np.zeros((len(inner), len(inner)), np.longdouble)
    w[inner.searchsorted(source[within]), inner.searchsorted(target[within])] = np.exp(logw[within].astype(w.dtype))
    paths = _all_paths(w)
    i, j = np.nonzero(paths)
    among = Links(inner[i], inner[j], np.log(paths[i, j]).astype(float), size)

    # Any path is perhaps a link into those nodes, a path among them, and perhaps a link out. Or it passes them by.
    enters, leaves = ends_inside & ~within, starts_inside & ~within
    first = np.append(inner, source[enters])
    owner, middle, logp = among.follow(np.append(inner, target[enters]), np.append(0.0 * inner, logw[enters]))
    exits = Links(source[leaves], target[leaves], logw[leaves], size)
    path, last, longer = exits.follow(middle, logp)
    passes_by = ~starts_inside & ~ends_inside
    others = np.setdiff1d(np.arange(size), inner)
    sources = np.concatenate([first[owner], first[owner[path]], source[passes_by], others])
    targets = np.concatenate([middle, last, target[passes_by], others])
    keys, logw = merge(sources * size + targets, np.concatenate([logp, longer, logw[passes_by], 0.0 * others]))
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
        # A cycle must always cost something, even if its probability rounds to 1.
        if mode == "best" and not g.layered:
            logw = logw.clip(max=-1e-9)
        self.rules = Links(g.lhs, whole, logw, self.size)

        # step[row[node] + column[symbol]] is the prefix that they make together, or 0
        rows, columns = np.unique(left), np.unique(right)
        if len(rows) * len(columns) > 3 * MAX_CHART:
            raise GrammarError(f"{g.name}: too many long rules: {len(rows):,} prefixes by {len(columns):,} symbols")
        self.row, self.column = np.zeros((2, self.size), np.int64)
        self.row[rows] = np.arange(1, len(rows) + 1) * (len(columns) + 1)
        self.column[columns] = np.arange(1, len(columns) + 1)
        self.step = np.zeros((len(rows) + 1) * (len(columns) + 1), np.int32)
        self.step[self.row[left] + self.column[right]] = pairs

        self.empty = np.concatenate([[0], empty_weights(g, logw, mode != "sum")[1:], np.zeros(len(pairs))])
        for node in pairs:
            self.empty[node] = self.empty[self.left[node]] + self.empty[self.right[node]]
        self.completes = Links(whole, g.lhs, logw, self.size)
        if g.layered:
            self.lift = self.completes
        else:  # everything that an item becomes without growing: by whole rules, and beside empty symbols
            weights = np.concatenate([logw, self.empty[right], self.empty[left]])
            sources = np.concatenate([whole, left, right])
            targets = np.concatenate([g.lhs, pairs, pairs])
            self.lift = closure(sources, targets, weights, self.size, mode != "sum")

        # A prefix, and the longer ones that it makes with a nonterminal.
        inner = right >= g.root
        self.waits = Links(left[inner], pairs[inner], np.zeros(inner.sum()), self.size)


class Waiting:
    """For a grammar without levels: the prefixes that wait for a nonterminal, and the nonterminals found so far.

    `inside` is the table [width, start, nonterminal], flattened. A prefix over i ... k that waits for B makes an item of
    width w together with inside[w - (k - i), k, B]:

        i           k             i + w
        |--prefix---|------B------|

    That cell moves by one row for each width. So each prefix keeps the `cell` for w = 0, and all move by one addition.
    """

    def __init__(self, nodes: Binarised, room: Array, best: bool) -> None:
        self.nodes = nodes
        self.room = room  # (positions,) the tokens left in each one's string
        self.best = best
        self.kinds = len(nodes.g.nonterminals)
        self.row = len(room) * self.kinds  # the cells of one width
        self.inside = np.full((room.max() + 1) * self.row, -np.inf)

        # For each prefix: its cell, the start and node that it would make, the tokens left in its string, and its value.
        self.cell, self.target, self.reach = np.zeros((3, 0), np.int64)
        self.logp: Array = np.zeros(0)

    def file(self, items: Items, width: int) -> None:
        """Take in all the items of one width."""
        nodes, g = self.nodes, self.nodes.g
        done = items.take(np.flatnonzero((items.node >= g.root) & (items.node < len(g.symbols))))
        self.inside[width * self.row + done.start * self.kinds + done.node - g.root] = done.logp

        owner, node, logp = nodes.waits.follow(items.node, items.logp)
        start = items.start.take(owner)
        cell = -width * self.row + (start + width) * self.kinds + nodes.right[node] - g.root
        self.cell = np.append(self.cell, cell)
        self.target = np.append(self.target, start * nodes.size + node)
        self.reach = np.append(self.reach, self.room.take(start))
        self.logp = np.append(self.logp, logp)

    def joined(self, width: int) -> Items:
        """The items of this width that end in a nonterminal."""
        if width % 4 == 0:  # now and then, drop those whose string has run out: they only find empty cells
            alive = np.flatnonzero(self.reach >= width)
            self.cell, self.target = self.cell.take(alive), self.target.take(alive)
            self.reach, self.logp = self.reach.take(alive), self.logp.take(alive)
        logp = self.logp + self.inside.take(self.cell + width * self.row)
        hit = np.flatnonzero(logp > -np.inf)
        keys, logp = merge(self.target.take(hit), logp.take(hit), self.best)
        start, node = np.divmod(keys, self.nodes.size)
        return Items(start, start + width, node, logp)


class Chart:
    """The items over a batch of strings; `logp` holds each whole string's value.

    Mode `sum` adds up derivations and `best` keeps the likeliest. In `edits` any terminal may stand for
    any token at a cost of 1, and values are minus the least cost; items that cost over `budget` are dropped.
    With `gives_up` it is left unfilled, and `is_full`, if so many spans have items that `Dense` would be faster.
    """

    def __init__(
        self, g: Grammar, strings: Strings, mode: Mode = "sum", budget: float = math.inf, gives_up: bool = False
    ) -> None:
        strings = encoded(g, strings)
        if mode not in g.binarised:
            g.binarised[mode] = Binarised(g, mode)
        self.g = g
        self.nodes = g.binarised[mode]
        self.best = mode != "sum"
        self.budget = budget
        self.lengths = np.array([len(s) for s in strings])
        if self.lengths.max() > g.max_length:
            raise GrammarError(f"a string has {self.lengths.max():,} tokens; {g.name}'s limit is {g.max_length:,}")
        self.last = (self.lengths + 1).cumsum() - 1  # (strings,) the spare position after each
        self.first = self.last - self.lengths
        self.string = np.repeat(np.arange(len(strings)), self.lengths + 1)  # (positions,)
        self.tokens = np.concatenate([part for s in strings for part in (s, (0,))]).astype(np.int64)
        self.node_bits = self.nodes.size.bit_length()
        self.width_bits = int(self.lengths.max()).bit_length()
        self.entries = 0

        # With `gives_up`, one step may join as many pairs as take a quarter of the time of `Dense`, as measured.
        n = self.lengths + 1.0
        self.patience = self.nodes.size * (n**3 / 30_000 + n**2 / 200 + 200).sum() if gives_up else math.inf
        self.is_full = False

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
        row = self.nodes.row.take(items.node)
        many = count.take(items.end) * (row > 0)
        first = (count.cumsum() - count).take(items.end)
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
            layer = [symbols]
            for _ in range(self.g.arity[self.g.level[self.g.lhs] == level - 1].max() - 1):
                if self.patience < count.take(layer[-1].end) @ (self.nodes.row.take(layer[-1].node) > 0):
                    self.is_full = True
                    return [[]]
                layer.append(self.extend(layer[-1], symbols, count))
            layers.append(layer)
            symbols = self.lifted(concat(layer))
        return [[symbols], *reversed(layers)]

    def by_width(self, leaves: Items) -> list[Items]:
        """Any other grammar takes spans from short to long. Returns the items of each width, from 1."""
        longest = int(self.lengths.max())
        positions = len(self.tokens)
        self.reserve(longest * positions * len(self.g.nonterminals) // 4)  # a cell takes a quarter of an item's bytes
        waiting = Waiting(self.nodes, self.last[self.string] - np.arange(positions), self.best)
        count = np.bincount(leaves.start, minlength=positions)
        found = [self.lifted(leaves)]
        for width in range(2, longest + 1):  # an item ends in a nonterminal or in a token
            waiting.file(found[-1], width - 1)
            prefixes = concat([waiting.joined(width), self.extend(found[-1], leaves, count)])
            self.reserve(len(found[-1].node))
            found.append(self._with_nonterminals(prefixes, width))
        return found

    def _with_nonterminals(self, prefixes: Items, width: int) -> Items:
        """`lifted` for distinct prefixes of one width, less the whole rules that nothing will read again."""
        if not self.g.arity.all() or self.budget < math.inf:  # beside an empty symbol, any prefix may be lifted
            return self.lifted(prefixes)
        size = len(self.g.symbols)
        owner, node, logp = self.nodes.completes.follow(prefixes.node, prefixes.logp)
        cells = prefixes.start.take(owner) * size + node
        distinct, total = merge(cells, logp, self.best)
        start, node = np.divmod(distinct, size)

        is_kept = (self.nodes.row > 0).take(prefixes.node)  # it can go on
        if self.best:  # or it is a symbol's best rule, which the tree is read from
            is_kept[owner[logp == total.take(distinct.searchsorted(cells))]] = True
        return concat([prefixes.take(np.flatnonzero(is_kept)), self.lifted(Items(start, start + width, node, total))])


# In a deep, ambiguous grammar nearly every span has items, and matrices beat lists. They hold plain probabilities,
# scaled by their width. Where float64 is too narrow for those, they take long doubles, which reach 1e-4932 on x86.
# Where even one of those would underflow, the lists take over again.


def _filled(x: Array) -> slice:
    """The columns from the first that is not all 0 to the last."""
    filled: Any = x.any(0)
    return slice(filled.argmax(), len(filled) - filled[::-1].argmax())


def _by_magnitude(x: Array) -> Iterator[tuple[Any, Array]]:
    """(scale, part) such that x is the sum of scale * part. A part is float64 within 1e±150, so its products are safe."""
    top = x.max()
    if top <= 1e150 and np.count_nonzero(x) == np.count_nonzero(x > 1e-150):
        yield 1, x.astype(float, copy=False)
        return
    if x.dtype == np.float64:
        raise FloatingPointError
    while top > 0:
        scale = top / 1e150
        is_in = (x <= top) & (x > scale / 1e150)
        part = np.zeros(x.shape)
        part[is_in] = x[is_in] / scale
        yield scale, part
        top = x.max(initial=0, where=x <= scale / 1e150)


def product(x: Array, y: Array) -> Array:
    """x @ y, with no term lost to underflow. Both are mostly triangles or bands, so go by strips of rows."""
    found = np.zeros((len(x), y.shape[1]), x.dtype)
    right = list(_by_magnitude(y))
    for left_scale, a in _by_magnitude(x):
        for right_scale, b in right:
            for first in range(0, len(x), 64):
                i = slice(first, first + 64)
                k = _filled(a[i])
                j = _filled(b[k])
                found[i, j] += a[i, k] @ b[k, j] * (left_scale * right_scale)
    return found


def _best_product(x: Array, y: Array) -> Array:
    """The same for logarithms, with the best split in place of the sum."""
    best = np.full_like(x, -np.inf)
    for k in range(1, len(x) - 1):
        np.maximum(best[:k, k:], x[:k, k, None] + y[k, k:], out=best[:k, k:])
    return best


class Dense(Chart):
    """One string of a layered grammar. `inside[node][i, j]` is a matrix, so a rule is a product of matrices."""

    dtype: Any = np.float64

    def by_level(self, leaves: Items) -> list[list[Items]]:
        g, nodes, n = self.g, self.nodes, len(self.tokens)
        self.reserve(nodes.size * n * n // 3)
        nats = math.log(2) * g.entropy / g.mean_length
        rate = self.rate = min(nats, math.log(len(g.tokens)))  # about what a token costs
        symbols = np.full((len(g.symbols), n, n), -np.inf if self.best else 0.0, self.dtype)
        symbols[leaves.node, leaves.start, leaves.end] = leaves.logp if self.best else np.exp(leaves.logp + rate)
        inside = self.inside = dict(enumerate(symbols))

        # Go through the rules from the lowest level up.
        join = _best_product if self.best else product
        for a, path, p in zip(g.lhs[::-1], nodes.prefixes[::-1], g.prob[::-1], strict=True):
            for node in path[2:]:
                if node not in inside:
                    inside[node] = join(inside[nodes.left[node]], inside[nodes.right[node]])
            if self.best:
                np.maximum(inside[a], inside[path[-1]] + np.log(p), out=inside[a])
            else:
                inside[a] += p * inside[path[-1]]

        # `best_trees` reads every item. Of the sums, only the root's are needed as items.
        if self.best:
            spans = {node: np.nonzero(x > -np.inf) for node, x in inside.items()}
            return [[Items(i, j, np.full(len(i), node), inside[node][i, j]) for node, (i, j) in spans.items()]]
        (end,) = np.nonzero(inside[g.root][0])
        logp = np.log(inside[g.root][0, end]).astype(float) - rate * end
        return [[Items(0 * end, end, np.full(len(end), g.root), logp)]]


class WideDense(Dense):
    dtype = np.longdouble


def read_full(g: Grammar, string: Array | str, read: Callable[[Chart], Any], mode: Mode) -> Any:
    """What `read` makes of the chart of one string, which is known to be full."""
    for kind in (Dense, WideDense):
        with suppress(FloatingPointError, ChartTooLarge), np.errstate(under="raise", over="raise"):
            return read(kind(g, [string], mode))[0]
    return read(Chart(g, [string], mode))[0]


def over_charts(
    g: Grammar, strings: Strings, read: Callable[[Chart], Iterable[Any]], mode: Mode = "sum", budget: float = math.inf
) -> list[Any]:
    """One result a string, from `read` on the charts of batches of like length."""

    def work(batch: list[int]) -> list[Any]:
        try:
            chart = Chart(g, [strings[k] for k in batch], mode, budget, gives_up=mode != "edits")
            return [read_full(g, strings[k], read, mode) for k in batch] if chart.is_full else list(read(chart))
        except ChartTooLarge:
            if len(batch) == 1:
                raise
        return work(batch[: len(batch) // 2]) + work(batch[len(batch) // 2 :])

    keep_heap()
    strings = encoded(g, strings)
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
    if g.layered and len(batches) > 1:  # `by_width` makes small calls, which would fight for the GIL
        # Unlike concurrent.futures, this pool lets Ctrl-C through at once.
        with ThreadPool(min(4, os.cpu_count() or 1)) as pool:
            found = [result for part in pool.imap(work, batches) for result in part]
    else:
        found = [result for batch in batches for result in work(batch)]
    results = dict(zip(order, found, strict=True))
    return [results[k] for k in range(len(strings))]


def log2p(g: Grammar, strings: Strings) -> Array:
    """Each string's log2 probability, summed over its trees; -inf if it is not in the language."""
    logp = np.array(over_charts(g, strings, lambda chart: chart.logp))
    return logp.clip(max=0) / math.log(2)  # a sum that should be 1 can round to more


def valid(g: Grammar, strings: Strings) -> Array:
    return np.isfinite(log2p(g, strings))


def warn_if_slow(g: Grammar, charts: float, cure: str, like: Strings = ()) -> None:
    """Before this many charts are filled, say if that will take minutes. It times a few samples, or strings `like` them."""
    if charts < 200:
        return
    strings = like[:32] or sample(g, 32, random_stream(0, "timing"), g.max_length)
    began = time.perf_counter()
    log2p(g, strings)
    each = (time.perf_counter() - began) / len(strings)
    if each > 0.005 and each * charts > 120:
        warnings.warn(f"parsing {g.name} will take about {each * charts / 60:,.0f} minutes: {cure}", stacklevel=2)


# ------------------------------------------------------------------------------------------- files

TOKEN = re.compile(
    r"""(?P<comment>\#.*) | (?P<arrow>\|->|-->|->|→|↦|::=) | (?P<bar>\|)
    | \[\s*(?P<weight>[-+−]?[\d.,][-+\deE.,/%]*)\s*\]
    | (?P<quoted>\"\"\".+?\"\"\"(?!") | '[^']*' | "[^"]*" | ‘[^’]*’ | “[^”]*”)
    | (?P<bare><[^\s<>|][^<>|]*(?<!\s-)> | (?:(?!-?->|→|↦|::=)[^\s|'"‘“\[\#])+ (?:'+(?=[\s|\[→]|->|$))? | \[)
    | (?P<stray>\S)""",
    re.X,
)
Tokens = list[tuple[str, str]]  # each is (its group in TOKEN, its text)


class Line(NamedTuple):
    where: str
    tokens: Tokens
    text: str  # without the comment
    comment: str | None


class Rule(NamedTuple):
    """One alternative, as it is written."""

    lhs: str  # 'x in the bag of the terminal x
    rhs: tuple[str, ...]  # 'x was quoted
    weight: float | None
    where: str


def read_lines(path: str | Path) -> Iterator[str]:
    """The lines of a UTF-8 file, or of standard input for `-`."""
    source = sys.stdin.fileno() if path == "-" else path
    with open(source, encoding="utf-8-sig", errors="surrogateescape", closefd=path != "-") as file:
        for number, line in enumerate(file, 1):
            if "\0" in line or (not line.isascii() and re.search("[\udc80-\udcff]", line)):
                raise GrammarError(f"{path}:{number}: the file is not UTF-8: save it as UTF-8")
            yield line


def read_strings(
    g: Grammar, path: str | Path, blank_lines: str = "warn", lines: Iterable[str] | None = None
) -> Iterator[tuple[int, str, Array]]:
    """The strings in a file, or in its `lines`, as (line number, text, ids).

    A blank line may be the empty string or mean nothing. `blank_lines` is empty, skip, refuse, or warn (and skip).
    """
    blank = re.compile(r"\s*" if "," in g.ids else r"[\s,]*")  # a spreadsheet saves an empty row as commas
    skipped = []
    for number, line in enumerate(read_lines(path) if lines is None else lines, 1):
        if blank.fullmatch(line) and blank_lines != "empty":
            skipped.append(number)
            continue
        if skipped and blank_lines == "refuse":  # those at the end of a file are the editor's
            cure = "give --blank_lines empty if it is the empty string, or --blank_lines skip"
            raise GrammarError(f"{path}:{skipped[0]}: the line is blank: {cure}")
        string = g.encode("" if blank.fullmatch(line) else line)
        if len(string) > g.max_length:
            raise GrammarError(f"{path}:{number}: it has {len(string):,} tokens; the limit is {g.max_length:,}")
        yield number, line, string
    if skipped and skipped != [number] and blank_lines != "skip":
        warnings.warn(f"{path}: {len(skipped)} blank lines are skipped: write ε for an empty string", stacklevel=2)


def tokenised(text: str, name: str) -> list[Line]:
    lines = []
    for number, line in enumerate(text.split("\n"), 1):
        found = list(TOKEN.finditer(line))
        comment = found.pop()[0][1:] if found and found[-1].lastgroup == "comment" else None
        if tokens := [(str(m.lastgroup), m[str(m.lastgroup)]) for m in found]:
            lines.append(Line(f"{name}:{number}", tokens, line[: found[-1].end()], comment))
    return lines


def alternatives(tokens: Tokens, where: str) -> Iterator[tuple[tuple[str, ...], float | None]]:
    """The right sides in what follows an arrow, each with its weight if it has one."""
    rhs: list[str] = []
    weight = None
    for kind, text in [*tokens, ("bar", "|")]:
        if kind == "bar":
            yield tuple(rhs), weight
            rhs = []
            weight = None
        elif kind in ("arrow", "stray"):
            cause = "a second arrow: write one rule a line" if kind == "arrow" else "a quote is not closed"
            raise GrammarError(f"{where}: {cause}")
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


def written_rules(lines: list[Line]) -> tuple[list[Rule], tuple[str, str] | None]:
    """The alternatives in these lines, and any start symbol with its place."""
    rules: list[Rule] = []
    start = None
    for where, tokens, text, _ in lines:
        kinds, words = zip(*tokens, strict=True)
        if words[:-1] in (("%start",), ("%", "start")) and kinds[-1] == "bare":
            start = (words[-1], where)
            continue
        if words[0] == "%bag" and kinds[1:3] == ("quoted", "arrow") and len(words[1]) > 2:
            (lhs,), _ = next(alternatives(tokens[1:2], where))
        elif kinds[:2] == ("bare", "arrow") and words[0] not in ("ε", "ϵ", "%bag"):
            lhs = words[0]
        elif not rules or kinds[0] != "bar":  # a bar goes on with the symbol above
            expected = "a rule such as S -> A 'b' | 'c', a line that starts with |, or %start S"
            raise GrammarError(f"{where}: expected {expected}; got {text.strip()[:40]!r}. {NOTATIONS}")
        body = tokens[1:] if kinds[0] == "bar" else tokens[kinds.index("arrow") + 1 :]
        for rhs, weight in alternatives(body, where):
            if lhs[0] == "'" and [b[0] for b in rhs] != ["'"]:
                raise GrammarError(f"{where}: each alternative of a bag is one quoted token")
            rules.append(Rule(lhs, rhs, weight, where))
    return rules, start


def build(written: list[Rule], start: tuple[str, str] | None, name: str) -> Grammar:
    """The grammar of these rules, in which whatever has no rule is a terminal."""
    first = {rule.lhs: rule for rule in reversed(written)}
    table: Rules = {}
    for a, rhs, weight, where in written:
        if (weight is None) != (first[a].weight is None):
            raise GrammarError(f"{where}: only some rules of {a} have weights: weight all of them or none")
        rhs = tuple(b if b[0] == "'" or b in first else "'" + b for b in rhs)
        weights = table.setdefault(a, {})
        weights[rhs] = weights.get(rhs, 0) + (1 if weight is None else weight)
    if idle := [a for a in table if not any(table[a].values())]:
        raise GrammarError(f"{first[idle[0]].where}: every weight of {idle[0]} is 0")

    rules = {a: normalised(table[a]) for a in table if a[0] != "'"}
    bags = {a[1:]: {rhs[0][1:]: weight for rhs, weight in table[a].items()} for a in table if a[0] == "'"}
    if not rules:
        raise GrammarError(f"{name}:1: no rules found")
    if start and start[0] not in rules:
        raise GrammarError(f"{start[1]}: the start symbol {start[0]} has no rule")
    if len(rules) <= MAX_NONTERMINALS and (stuck := rules.keys() - finishing(rules)):
        a = [a for a in rules if a in stuck][-1]  # symbols are mostly defined top down, so the last is the cause
        raise GrammarError(f"{first[a].where}: {a} can never finish: give it a rule that ends in terminals")
    return Grammar(rules, start[0] if start else None, bags, name)


def _parse_own(text: str, name: str) -> Grammar:
    """Our own notation. Whatever means something else in another is refused."""
    lines = tokenised(text, name)
    written, start = written_rules(lines)
    rules = [rule for rule in written if rule.lhs[0] != "'"]
    defined = {rule.lhs for rule in rules}
    symbols = defined.union(*(rule.rhs for rule in rules))
    for where, tokens, _, comment in lines:
        is_class = any(kind == "weight" and re.match(r"0\d", word) for kind, word in tokens)  # EBNF's [01]
        is_remark = comment is None or ("|" not in comment and any(map(str.isalpha, set(comment.split()) - symbols)))
        if is_class or not is_remark or ("arrow", "::=") in tokens or tokens[-1][0] == "arrow":
            raise GrammarError(f"{where}: this line has two readings: write it as in S -> A 'b' [3] | ε [1]  # remark")

    # Terminals need no quotes if they are small words or numbers, and the nonterminals have capitals.
    is_quoted = any(b[0] == "'" for b in symbols)
    has_capitals = all(re.fullmatch(r"[A-Z]\w*", rule.lhs) and rule.rhs != (rule.lhs,) for rule in rules)
    has_numbers = any(b.isdigit() for rule in rules for b in rule.rhs[:-1] or rule.rhs)  # where no weight can stand
    for a, rhs, weight, where in rules:
        if not rhs and (weight or 0) >= 10 and [rule.lhs for rule in rules].count(a) == 1:
            raise GrammarError(f"{where}: [{weight:g}] alone may be a class of digits: write ε for the empty string")
        for b in (b for b in rhs if b[0] != "'" and b not in defined):
            is_plain = re.fullmatch("[a-z][a-z0-9]*", b) or (has_numbers and b.isdecimal())
            is_empty = len(rhs) == 1 and re.fullmatch("e|eps|(var)?epsilon|empty|lambda|nil|null|none|nothing", b)
            if is_quoted or not has_capitals or not is_plain or is_empty:
                raise GrammarError(f"{where}: {b} has no rule: mend its spelling, or quote the terminals")
    g = build(written, start, name)
    if g.unreachable and not is_quoted and not start:  # a terminal may be its name, misspelt
        raise GrammarError(f"{lines[0].where}: {g.start} never reaches {g.unreachable[0]}: quote the terminals")
    return g


def parse(text: str, name: str = "grammar", notation: str | None = None) -> Grammar:
    """Read a grammar. Our notation is NLTK's, and the package reads the others; see docs/grammars.md."""
    text = re.sub(r"\r\n?", "\n", unicodedata.normalize("NFC", text)).lstrip("\ufeff")
    doubt = f"{name} is in {notation}'s notation"
    try:
        if notation in (None, "nltk"):
            return _parse_own(text, name)
    except GrammarError as error:
        doubt = str(error)
    try:
        from nanocfg.grammar import formats
    except ImportError:
        raise GrammarError(f"{doubt}. For other notations, {_GET_PACKAGE}") from None
    return formats.read(text, name, notation)


def load(name: str | Path, mean_length: float | None = None, notation: str | None = None) -> Grammar:
    """A built-in grammar, in any letter case, or a grammar file. With `mean_length`, its weights are tilted to that."""
    built_in = {path.stem: path for path in sorted((Path(__file__).parent / "grammars").glob("*.cfg"))}
    key = str(name).lower()
    if key in built_in and isinstance(name, str) and Path(name).is_file():
        cure = f"give ./{name} for the file, or rename the file to have the built-in one"
        raise GrammarError(f"{name} is both a built-in grammar and a file in this folder: {cure}")
    if key in built_in and not Path(name).is_file():
        g = parse("".join(read_lines(built_in[key])), key, notation)
    elif name != "-" and (not Path(name).exists() or Path(name).is_dir()):
        known = ", ".join(built_in) or "those in nanoCFG's grammars/, copied beside cfg.py"
        raise GrammarError(f"no grammar {str(name)!r}: give a file, or one of {known}")
    else:
        by_extension = {".gbnf": "gbnf", ".lark": "lark", ".g4": "antlr"}.get(Path(key).suffix)
        g = parse("".join(read_lines(name)), str(name), notation or by_extension)
        if g.unreachable:
            cure = f"if {g.start} is not the root, name that in a line such as %start {g.unreachable[-1]}"
            warnings.warn(f"{name}: {g.start} never reaches {', '.join(g.unreachable)}: {cure}", stacklevel=2)
    return _tilted(g, mean_length)


def _tilted(g: Grammar, mean_length: float | None) -> Grammar:
    if mean_length is None:
        return g
    from nanocfg.grammar import lengths

    return lengths.tilt(g, mean_length)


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


def vacant(folder: Path, stem: str) -> Path:
    """A place in the folder's earlier/ that is not taken: run1, or else run2, and so on."""
    number = 1
    while (folder / "earlier" / f"{stem}{number}").exists():
        number += 1
    return folder / "earlier" / f"{stem}{number}"


def set_aside(folder: Path, names: Iterable[str], stem: str) -> Path:
    """Move these files to a new place in earlier/, which may be on another disk. Returns that place."""
    place = vacant(folder, stem)
    for name in dict.fromkeys(names):
        (place / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(folder / name, place / name)
    return place


@contextmanager
def replacing(folder: Path, stem: str, older: Sequence[str] = ()) -> Iterator[Path]:
    """Yields an empty folder to fill. If that succeeds, its files go into `folder`, and no file there is lost.

    Those of the same names, and the `older` ones that they replace, go to earlier/ together, unless nothing differs.
    """
    folder.mkdir(parents=True, exist_ok=True)
    for left in folder.glob(f".{glob.escape(stem)}.*.partial"):  # by a command that was killed
        shutil.rmtree(left, ignore_errors=True)
    new = Path(mkdtemp(".partial", f".{stem}.", folder))
    try:
        yield new
    except BaseException:
        shutil.rmtree(new, ignore_errors=True)
        raise

    names = sorted(path.name for path in new.iterdir())
    old = sorted({*older, *(name for name in names if (folder / name).exists())})
    try:
        if filecmp.cmpfiles(folder, new, old, shallow=False)[0] != old:
            print(f"the earlier {', '.join(old)}: now in {set_aside(folder, old, stem)}", file=sys.stderr)
        for name in names:
            (new / name).replace(folder / name)
    except OSError as error:
        raise OSError(f"cannot make room in {folder} ({error}). Take the new files from {new}") from None
    new.rmdir()


@contextmanager
def replacing_file(path: Path) -> Iterator[Path]:
    """The same for one file, which a flag names. Yields the path to write to."""
    if path.exists() and not path.is_file():
        raise GrammarError(f"{path} is a folder or a device: give the name of a file")
    with replacing(path.parent, path.stem + "_") as new:
        yield new / path.name


# ------------------------------------------------------------------------------------ command line


def verdict(g: Grammar, number: int, line: str, ids: Array, /, **results: Any) -> str:
    """One line of JSON about a line of input, which names any symbols that the grammar lacks."""
    if not ids.all():
        results["unknown"] = list(dict.fromkeys(word for word in g.split(line) if word not in g.ids))
    return json.dumps({"line": number, **results}, ensure_ascii=False)


def show_command(s: Settings) -> None:
    g = load(s.grammar, s.mean_length, s.notation)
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


def _chunks(s: Settings, g: Grammar, n: int, rng: np.random.Generator) -> Iterator[list[Array]]:
    """n strings in chunks. Whole chunks are drawn, so that more samples extend fewer."""
    if s.length is None and s.max_length is None:
        size = _chunk_size(g)
        draw = partial(sample, g, size, rng)
    elif s.max_length is not None and fits_often(g, s.max_length):
        size = _chunk_size(g)
        draw = partial(sample_within, g, s.max_length, size, rng)
    else:
        from nanocfg import conditional

        size = max(1, 20_000 // (max(s.length or s.max_length or 0, 0) + 1))
        if s.length is None:
            draw = partial(conditional.Source(g, s.max_length).fresh, size, rng)
        else:
            draw = partial(conditional.ByLength(g, s.length).sample, [s.length] * size, rng)
    return (draw()[: n - done] for done in range(0, n, size))


def _write_ids(g: Grammar, chunks: Iterator[list[Array]], path: Path) -> None:
    """BOS, a string, EOS and so on, as the uint16 that nanoGPT reads."""
    bos = len(g.columns)
    if bos >= 1 << 16:
        raise GrammarError(f"{path.name}: uint16 holds at most 65,534 distinct tokens")
    with open(path, "wb") as file:
        for strings in chunks:
            parts = [part for string in strings for part in ([bos], string, [0])]
            file.write(np.concatenate(parts).astype("<u2").tobytes())
        print(f"{path.name}: {file.tell() // 2:,} ids; vocab_size {bos + 1}, EOS is 0, BOS is {bos}", file=sys.stderr)


def sample_command(s: Settings) -> None:
    g = load(s.grammar, s.mean_length, s.notation)
    rng = random_stream(s.seed, "cfg.py sample")
    n = 10 if s.num_samples is None else s.num_samples
    if s.labels and (s.tokens or s.length is not None or s.max_length is not None):
        raise GrammarError("--tokens, --length and --max_length give no trees: exact.py parse finds the likeliest")
    if s.labels:
        for done in range(0, n, size := _chunk_size(g)):
            strings, trees = sample_trees(g, size, rng)
            for string, labels in zip(strings[: n - done], trees.labels(g).split(trees.lengths), strict=False):
                print(_labelled(g, string, labels))
    elif s.tokens:
        with replacing_file(Path(s.tokens)) as path:
            _write_ids(g, _chunks(s, g, n, rng), path)
    else:
        for strings in _chunks(s, g, n, rng):
            print("\n".join(map(g.decode, strings)))


def prepare_command(s: Settings) -> None:
    if not s.out_dir or s.num_samples == 0:
        raise GrammarError("prepare needs a folder and some strings, as in --out_dir data/mine --num_samples 100000")
    g = load(s.grammar, s.mean_length, s.notation)
    n = s.num_samples or 100_000
    train = _chunks(s, g, n, random_stream(s.seed, "train.bin"))
    val = _chunks(s, g, max(n // 10, 1000), random_stream(s.seed, "val.bin"))

    # nanoGPT's sample.py prompts with a newline, and prints the `itos` of each id. So it writes a string a line.
    bos = len(g.columns)
    stoi = {EOS: 0, **g.ids, "\n": bos}
    itos = {0: "\n", **{i: token + " " for token, i in g.ids.items()}, bos: ""}
    meta = {"vocab_size": bos + 1, "stoi": stoi, "itos": itos, "grammar": to_text(g)}

    with replacing(Path(s.out_dir), "data") as new:
        _write_ids(g, train, new / "train.bin")
        _write_ids(g, val, new / "val.bin")
        (new / "meta.pkl").write_bytes(pickle.dumps(meta))


def in_chunks(g: Grammar, path: str, size: int) -> Iterator[list[tuple[int, str, Array]]]:
    """A file's strings, as `read_strings` gives them, at most `size` at a time. It looks ahead, to warn of a long wait."""
    lines = read_strings(g, path)
    is_first = True
    while rows := list(islice(lines, 4096)):
        if is_first:
            require_bare_strings(g, [line for _, line, _ in rows], path)
            is_first = False
        warn_if_slow(g, len(rows), f"that is up to line {rows[-1][0]}; give fewer lines", [ids for _, _, ids in rows])
        yield from (rows[first : first + size] for first in range(0, len(rows), size))


def answer_lines(g: Grammar, path: str, chunk: int, results: Callable[[list[Array]], list[dict[str, Any]]]) -> None:
    """Print a verdict on each string of a file, from the `results` for a chunk of them at a time."""
    for rows in in_chunks(g, path, chunk):
        found = results([string for _, _, string in rows])
        print("\n".join(verdict(g, *row, **result) for row, result in zip(rows, found, strict=True)))


def check_command(s: Settings) -> None:
    if len(s.input) != 1:
        raise GrammarError("check takes one --input file, since its results are numbered by line")
    g = load(s.grammar, s.mean_length, s.notation)
    counts: Counter[bool] = Counter()

    def results(strings: list[Array]) -> list[dict[str, Any]]:
        values = [x if x > -math.inf else None for x in log2p(g, strings).tolist()]
        counts.update(x is not None for x in values)
        return [{"valid": x is not None, "log2p": x} for x in values]

    answer_lines(g, s.input[0], 4096, results)
    print(f"{counts[True]:,} of {counts.total():,} strings are valid", file=sys.stderr)


def random_command(s: Settings) -> None:
    from nanocfg.grammar import families

    if not s.rhm:
        rules = families.layered(s.sizes, s.degrees, s.rule_lengths, s.distinct_rules, s.distinct_symbols, s.seed)
    elif len(s.rhm) == 4:
        rules = families.random_hierarchy(*s.rhm, s.seed)
    else:
        raise GrammarError("--rhm takes four numbers, v m s L, as in --rhm 16 4 2 3")
    print(to_text(_tilted(Grammar(rules), s.mean_length)), end="")


def induce_command(s: Settings) -> None:
    from nanocfg.grammar import treebank

    g = treebank.induce(s.input, s.words, s.min_count)
    print(to_text(_tilted(g, s.mean_length)), end="")


def bags_command(s: Settings) -> None:
    from nanocfg.grammar import families

    g = load(s.grammar, s.mean_length, s.notation)
    print(to_text(families.with_bags(g, s.bags, s.bag_tokens, s.bag_weights, s.seed)), end="")


# This file reads its own flags, since it must work in nanoGPT's folder, where configurator.py is another's.


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise GrammarError(message)


def _whole(word: str) -> int:
    """Also 1e4."""
    if word.isdecimal():
        return int(word)
    if not float(word).is_integer():
        raise ValueError
    return int(float(word))


def _switch(word: str) -> bool:
    return ["false", "true", "no", "yes", "0", "1"].index(word.lower()) % 2 == 1


def _help(settings: Any, commands: Iterable[str], command: str | None) -> str:
    """The file's docstring and every flag. For one command, only its example and its flags."""
    lines = str(sys.modules[settings.__module__].__doc__).strip().splitlines()
    if command:
        lines = [line.strip() for line in lines if f".py {command} " in line]
    lines += ["", "Settings, with their defaults:"]
    for key, comment in re.findall(r"(\w+): .*?  # (.*)", inspect.getsource(settings)):
        head, _, rest = comment.partition(": ")
        takers = head.split(", ")
        if command and set(takers) <= set(commands):
            if command not in takers:
                continue
            comment = rest
        default = getattr(settings, key)
        flag = f"--{key} {' '.join(map(str, default)) if isinstance(default, tuple) else default}"
        lines.append(f"  {flag:26} {comment}")
    return "\n".join(lines)


def _flags(settings: Any, commands: Iterable[str], argv: Sequence[str] | None) -> dict[str, Any]:
    """The command, and a value for each field of the dataclass."""
    words = sys.argv[1:] if argv is None else argv
    if "--help" in words or "-h" in words:
        print(_help(settings, commands, words[0] if words[0] in commands else None))
        raise SystemExit(0)

    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("command", choices=list(commands))
    for field in fields(settings):
        kind = (get_args(field.type) or [field.type])[0]  # int for int | None, and for tuple[int, ...]
        options: dict[str, Any] = {"type": _whole if kind is int else kind}
        if kind is bool:
            options = {"type": _switch, "nargs": "?", "const": True}
        elif get_origin(field.type) is Literal:
            options = {"choices": get_args(field.type)}
        elif get_origin(field.type) is tuple:
            options["nargs"] = "+"
        parser.add_argument(f"--{field.name}", default=field.default, **options)

    flags, unknown = parser.parse_known_args(words)
    if unknown:
        nearest = difflib.get_close_matches(unknown[0].strip("-").partition("=")[0], vars(flags), 1, 0.75)
        parser.error(f"unknown setting {unknown[0]}: " + (f"did you mean --{nearest[0]}?" if nearest else "see --help"))
    return {key: tuple(x) if isinstance(x, list) else x for key, x in vars(flags).items()}


def run(settings: type, commands: dict[str, Any], argv: Sequence[str] | None) -> None:
    """Run the command that the first word names. A mistake gets one line."""
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    if isinstance(sys.stdout, io.TextIOWrapper):  # results are often sent to a file that we must read back
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        flags = _flags(settings, commands, argv)
        commands[flags.pop("command")](settings(**flags))
        sys.stdout.flush()
    except BrokenPipeError:  # as in `cfg.py sample | head`
        os._exit(0)
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    except ModuleNotFoundError:
        raise SystemExit(f"error: this needs more than cfg.py: {_GET_PACKAGE}") from None
    except (GrammarError, OSError) as error:
        if os.environ.get("NANOCFG_DEBUG"):
            raise
        raise SystemExit(f"error: {error}") from None


def main(argv: Sequence[str] | None = None) -> None:
    commands = {
        "show": show_command,
        "sample": sample_command,
        "check": check_command,
        "prepare": prepare_command,
        "random": random_command,
        "induce": induce_command,
        "bags": bags_command,
    }
    run(Settings, commands, argv)


if __name__ == "__main__":
    sys.modules["cfg"] = sys.modules["nanocfg.cfg"] = sys.modules[__name__]  # so that nothing loads a second copy
    main()
