"""A grammar under a condition: strings of one length or depth, bounds on both, and a finite training set.

Depth is centre-embedding: how often a path from the root goes round a recursion that has tokens on both sides, as S does
in ( S ). So a list does not deepen as it grows, whichever way its rule recurses. `nesting_places` has the rule.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from nanocfg import cfg
from nanocfg.grammar import lengths

Array = np.ndarray
MAX_TRAINING_TOKENS = 100_000_000

# ------------------------------------------------------------------------------------------ length


def _pick(owner: Array, logw: Array, rng: np.random.Generator) -> Array:
    """For each owner, in order, the place of one of its options, drawn by weight (the Gumbel trick)."""
    score = logw + rng.gumbel(size=len(logw))
    firsts = np.flatnonzero(np.diff(owner, prepend=-1))
    winners = np.flatnonzero(score == np.maximum.reduceat(score, firsts)[owner])
    return winners[np.diff(owner[winners], prepend=-1) > 0]


class ByLength:
    """Draws strings of given lengths up to `longest`, from the exact conditional distribution. The mean may be infinite.

    `logp[n, node]` is the chart's inside value when any token fits anywhere: the probability of yielding n tokens.
    """

    def __init__(self, g: cfg.Grammar, longest: int) -> None:
        self.g = g
        self.nodes = nodes = cfg.Binarised(g, "sum")

        # Prefixes that differ only in their terminals have the same lengths. So one of each shape is worked out.
        pairs = np.arange(len(g.symbols), nodes.size)
        shape = [1 if a < g.root else a for a in range(len(g.symbols))]
        first_of: dict[tuple[int, int], int] = {}
        for node in pairs.tolist():
            shape.append(first_of.setdefault((shape[nodes.left[node]], shape[nodes.right[node]]), node))
        distinct, which = np.unique(np.array(shape)[pairs], return_inverse=True)
        limit = min(cfg.MAX_LENGTH, math.isqrt(2_000_000_000 // (1 + len(distinct))), 50_000_000 // nodes.size)
        if not 0 <= longest <= limit:
            raise cfg.GrammarError(f"{g.name}: strings of a given length can have from 0 to {limit:,} tokens")

        # What a node becomes without growing. The chart of a layered grammar takes that one step at a time.
        lift = nodes.lift
        if g.layered:
            lift = cfg.closure(np.repeat(np.arange(nodes.size), lift.count), lift.target, lift.logw, nodes.size)
        self.logp = np.full((longest + 1, nodes.size), -np.inf)
        self.logp[0] = nodes.empty
        for n in range(1, longest + 1):
            if n == 1:
                made = np.arange(1, g.root)
                logp = np.zeros(g.root - 1)
            else:
                splits = self.logp[1:n, nodes.left[distinct]] + self.logp[n - 1 : 0 : -1, nodes.right[distinct]]
                made = pairs
                logp = np.logaddexp.reduce(splits, 0)[which]
            _, lifted, logp = lift.follow(made, logp)
            np.logaddexp.at(self.logp[n], lifted, logp)

    @property
    def log_chances(self) -> Array:
        """(longest + 1,) the log probability of each length."""
        return self.logp[:, self.g.root]

    def sample(self, sizes: Sequence[int] | Array, seed: int | np.random.Generator = 0) -> list[Array]:
        """A string for each of these lengths."""
        g = self.g
        nodes = self.nodes
        rng = np.random.default_rng(seed)
        sizes = np.array(sizes, np.int64)
        if len(impossible := sizes[self.log_chances[sizes] == -np.inf]):
            raise cfg.GrammarError(f"{g.name} has no string of {impossible[0]} tokens")

        # Each open item is a node that must yield `width` tokens from `start` on.
        terminals = np.zeros(sizes.sum(), np.int64)
        node = np.full(len(sizes), g.root)
        start = sizes.cumsum() - sizes
        width = sizes
        while len(node):
            is_leaf = (node < g.root) & (width > 0)
            terminals[start[is_leaf]] = node[is_leaf]

            # A nonterminal takes a rule.
            a = np.flatnonzero((node >= g.root) & (node < len(g.symbols)) & (width > 0))
            owner, sides, logw = nodes.rules.follow(node[a], np.zeros(len(a)))
            sides = sides[_pick(owner, logw + self.logp[width[a][owner], sides], rng)]

            # A prefix takes a split.
            b = np.flatnonzero((node >= len(g.symbols)) & (width > 0))
            left, right = nodes.left[node[b]], nodes.right[node[b]]
            owner, cuts = cfg.ranges(np.zeros_like(b), width[b] + 1)
            logw = self.logp[cuts, left[owner]] + self.logp[width[b][owner] - cuts, right[owner]]
            cuts = cuts[_pick(owner, logw, rng)]

            node = np.concatenate([sides, left, right])
            start = np.concatenate([start[a], start[b], start[b] + cuts])
            width = np.concatenate([width[a], cuts, width[b] - cuts])
        return cfg.emit(g, terminals, sizes, rng)


# ------------------------------------------------------------------------------------------- depth


Place = tuple[str, tuple[str, ...], int]  # a rule, and the position of a nonterminal in its right side


def _reached(links: dict[str, Counter[str]], start: str) -> set[str]:
    """All that the links lead to from `start`, itself included."""
    found = {start}
    queue = [start]
    for a in queue:
        new = {b for b, count in links[a].items() if count} - found
        found |= new
        queue += new
    return found


def _links(places: Iterable[Place]) -> dict[str, Counter[str]]:
    links: dict[str, Counter[str]] = defaultdict(Counter)
    for a, rhs, i in places:
        links[a][rhs[i]] += 1
    return links


def nesting_places(g: cfg.Grammar, old_depth: bool = False) -> set[Place]:
    """Where a tree gets one deeper: at a B in a rule of A, if something follows it and it can lead back to A after a token.

    In S -> a T, T -> S b, that is the S before b. A place is left out if every way round from it passes one that counts.
    Runs of version 0.2 and before have `old_depth`: there it was every nonterminal in the middle of a rule.
    """
    places = [(a, rhs, i) for a in g.nonterminals for rhs in g.rules[a] for i, b in enumerate(rhs) if b[0] != "'"]
    followed = [(a, rhs, i) for a, rhs, i in places if i < len(rhs) - 1]
    if old_depth:
        return {(a, rhs, i) for a, rhs, i in followed if i > 0}
    links = _links(places)
    first_links = _links(place for place in places if place[2] == 0)
    under = {a: _reached(links, a) for a in g.nonterminals}
    begins_with = {a: _reached(first_links, a) for a in g.nonterminals}

    # A way round may pass several such places. Count it at a bracket, sooner than at an item that more of a list follows.
    def order(place: Place) -> tuple[bool, bool]:
        a, rhs, i = place
        return any(a in under.get(b, ()) for b in rhs[i + 1 :]), i == 0

    found = set()
    for a, rhs, i in sorted(followed, key=order):
        is_list = i == 0 and a in begins_with[rhs[i]]  # as in Sum -> Sum + Product
        if not is_list and a in under[rhs[i]] and a in _reached(links, rhs[i]):
            found.add((a, rhs, i))
            links[a][rhs[i]] -= 1  # the ways round that pass here are now counted

    # The outermost brackets may have a rule of their own, to which nothing leads back.
    nested = {rhs[i] for _, rhs, i in found}
    return found | {(a, rhs, i) for a, rhs, i in followed if i > 0 and rhs[i] in nested and a not in under[rhs[i]]}


def about_depth(g: cfg.Grammar, old_depth: bool = False) -> str:
    """Which places those are, since a grammar may nest in ways that its author did not mean."""
    rules = []
    for a, rhs, i in sorted(nesting_places(g, old_depth)):
        rules.append(" ".join([a, "->", *(f"*{b}*" if k == i else b.removeprefix("'") for k, b in enumerate(rhs))]))
    more = f"; and {len(rules) - 4} more" if len(rules) > 4 else ""
    return f"depth rises at the starred symbol of {'; '.join(rules[:4]) or 'no rule'}{more}"


def with_depth(g: cfg.Grammar, depth: int, exactly: bool = False, old_depth: bool = False) -> cfg.Grammar | None:
    """The grammar of g's trees of at most this depth, or of exactly this depth, at the same odds. None if it has none.

    Its symbols are A<=k and A=k, for an A under which the depth rises by at most k, or by exactly k.
    """
    if len(g.nonterminals) * (depth + 1) * (1 + exactly) > cfg.MAX_NONTERMINALS:
        most = cfg.MAX_NONTERMINALS // len(g.nonterminals) // (1 + exactly) - 1
        raise cfg.GrammarError(f"{g.name}: with {len(g.nonterminals)} nonterminals, the limit on depth is {most}")

    nests = nesting_places(g, old_depth)

    def marked(a: str, rhs: tuple[str, ...], i: int, sign: str, k: int) -> str:
        return rhs[i] if rhs[i][0] == "'" else f"{rhs[i]}{sign}{k - ((a, rhs, i) in nests)}"

    rules: cfg.Rules = {}
    for a, k in ((a, k) for a in g.nonterminals for k in range(depth + 1)):
        at_most = rules[f"{a}<={k}"] = {}
        for rhs, p in g.rules[a].items():
            at_most[tuple(marked(a, rhs, i, "<=", k) for i in range(len(rhs)))] = p
        if not exactly:
            continue
        rules[f"{a}={k}"] = dict(at_most) if k == 0 else {}
        for rhs, p in g.rules[a].items() if k else ():
            for first in (i for i, b in enumerate(rhs) if b[0] != "'"):  # the first child to get that deep
                before = [marked(a, rhs, i, "<=", k - 1) for i in range(first)]
                after = [marked(a, rhs, i, "<=", k) for i in range(first + 1, len(rhs))]
                rules[f"{a}={k}"][(*before, marked(a, rhs, first, "=", k), *after)] = p
    return lengths.conditioned(rules, f"{g.start}{'=' if exactly else '<='}{depth}", g)


def in_tokens_of(g: cfg.Grammar, part: cfg.Grammar, strings: Sequence[Array]) -> list[Array]:
    """Strings of `part` in the ids of g. A token that g lacks gets 0."""
    ids = np.array([g.ids.get(token, 0) for token in part.columns])
    return [ids[string] for string in strings]


def of_depth(
    g: cfg.Grammar, depth: int, n: int, seed: int | np.random.Generator = 0, old_depth: bool = False
) -> tuple[list[Array], Array]:
    """n strings with a tree of exactly this depth, or none; and how many tokens of each come before it is that deep."""
    deep = with_depth(g, depth, exactly=True, old_depth=old_depth)
    if deep is None:
        return [], np.zeros(0, np.int64)
    strings, trees = cfg.sample_trees(deep, n, seed)

    # A tree has one A=0, which is its first node of that depth.
    marks = [a for a, name in enumerate(deep.symbols) if a >= deep.root and re.search("(?<!<)=0$", name)]
    (node,) = np.isin(trees.symbol, marks).nonzero()
    start = trees.start[node]
    opens_itself = (start == trees.start[trees.parent[node]]) & (start < trees.end[node]) & (depth > 0)  # as S in S b
    reached = np.sort(start + opens_itself)
    return in_tokens_of(g, deep, strings), reached - trees.start[:n]


# ----------------------------------------------------------------------------- what a run trains on


class StringSet:
    """Strings of token ids, which may repeat, to look others up in."""

    def __init__(self, strings: Sequence[Array] = ()) -> None:
        self.strings = strings
        self._counts = Counter(string.astype(np.int32).tobytes() for string in strings)

    def __len__(self) -> int:
        return len(self.strings)

    def __contains__(self, string: Array) -> bool:
        return self.count(string) > 0

    def count(self, string: Array) -> int:
        return self._counts[string.astype(np.int32).tobytes()]


def draw_outside(
    known: StringSet, n: int, draw: Callable[[], Iterable[tuple[Array, Any]]]
) -> tuple[list[tuple[Array, Any]], list[Array]]:
    """Call `draw` until n of its strings are not `known`, or 100 times. It gives each string with whatever goes with it.

    Returns all those pairs, which may be more or fewer than n, and then the known strings that were drawn.
    """
    new = []
    copies = []
    for _ in range(100):
        for string, more in draw():
            if string in known:
                copies.append(string)
            else:
                new.append((string, more))
        if len(new) >= n:
            break
    return new, copies


@lru_cache(maxsize=4)
def _shuffled(size: int, seed: int, number: int) -> Array:
    """The order of one pass over a training set."""
    return cfg.random_stream(seed, "pass", number).permutation(size)


class Source:
    """A grammar's strings within any bounds. With a `corpus`, training draws from those strings alone."""

    def __init__(
        self, g: cfg.Grammar, max_length: int | None = None, max_depth: int | None = None, old_depth: bool = False
    ) -> None:
        self.g = g
        self.max_length = max_length
        self.corpus: list[Array] = []
        self.shallow = g
        if max_depth is not None:
            if not nesting_places(g, old_depth):
                raise cfg.GrammarError(f"{g.name} never nests: no recursion has tokens on both sides, as in S -> ( S )")
            if not (shallow := with_depth(g, max_depth, old_depth=old_depth)):
                raise cfg.GrammarError(f"{g.name} has no tree of depth {max_depth} or less")
            self.shallow = shallow

        self.log_share = 0.0  # of the strings that are short enough
        if max_length is not None:
            self.by_length = ByLength(self.shallow, max_length)
            self.log_share = np.logaddexp.reduce(self.by_length.log_chances)
            if self.log_share == -np.inf:
                raise cfg.GrammarError(f"{g.name} has no string of {max_length} tokens or fewer")
            self.chances = np.exp(self.by_length.log_chances - self.log_share)

    @cached_property
    def can_redraw(self) -> bool:
        """It takes a trial draw, which a run that is only opened does not need."""
        return self.max_length is not None and cfg.fits_often(self.shallow, self.max_length)

    def fix(self, n: int, seed: int) -> None:
        """Draw the training set. A run does that again whenever it is opened, so these draws must never change."""
        if n * (self.mean_length + 1) > MAX_TRAINING_TOKENS:
            raise cfg.GrammarError(f"{n:,} strings pass the limit of {MAX_TRAINING_TOKENS:,} tokens in a training set")
        rng = cfg.random_stream(seed, "training set")
        chunk = max(1, int(100_000 / (self.mean_length + 1)))  # always whole, so that a larger set extends a smaller
        self.corpus = [string for _ in range(0, n, chunk) for string in self.fresh(chunk, rng, may_redraw=False)][:n]
        del self.mean_length

    @cached_property
    def mean_length(self) -> float:
        """Of the strings that training draws."""
        if self.corpus:
            return float(np.mean([len(string) for string in self.corpus]))
        if self.max_length is not None:
            return float(self.chances @ np.arange(len(self.chances)))
        return self.shallow.mean_length

    def fresh(self, n: int, rng: np.random.Generator, may_redraw: bool = True) -> list[Array]:
        """Both ways to keep within `max_length` are exact. To redraw the longer strings is mostly far faster."""
        if self.max_length is None:
            strings = cfg.sample(self.shallow, n, rng)
        elif may_redraw and self.can_redraw:
            strings = cfg.sample_within(self.shallow, self.max_length, n, rng)
        else:
            strings = self.by_length.sample(rng.choice(len(self.chances), n, p=self.chances), rng)
        return in_tokens_of(self.g, self.shallow, strings)

    def in_passes(self, first: int, n: int, seed: int) -> list[Array]:
        """Training goes through the corpus again and again, shuffled each time. These are n strings from the `first`."""
        size = len(self.corpus)
        found: list[Array] = []
        while len(found) < n:
            number, place = divmod(first + len(found), size)
            found += [self.corpus[k] for k in _shuffled(size, seed, number)[place : place + n - len(found)]]
        return found

    @cached_property
    def _lengths(self) -> Array:
        return np.array([len(string) for string in self.corpus])

    def locate(self, token: int, wrapping: int, seed: int) -> tuple[int, int]:
        """With those strings end to end, each `wrapping` tokens longer: which one holds a token, and how far in."""
        spans = self._lengths + wrapping
        number, token = divmod(token, int(spans.sum()))
        spans = spans[_shuffled(len(spans), seed, number)]
        starts = spans.cumsum() - spans
        place = int(starts.searchsorted(token, side="right")) - 1
        return number * len(spans) + place, token - int(starts[place])

    def held_out(self, n: int, rng: np.random.Generator, seen: StringSet) -> tuple[list[Array], float]:
        """Up to n fresh strings that are not among those `seen`, and the chance that a fresh string is not."""
        pairs, copies = draw_outside(seen, n, lambda: ((string, None) for string in self.fresh(n, rng)))
        new = [string for string, _ in pairs]
        if not new:
            cure = "train on fewer strings, or set --eval_samples 0"
            raise cfg.GrammarError(f"the training set holds nearly all of {self.g.name}, so none is held out: {cure}")
        if not copies:
            return new[:n], 1.0

        # A count of few strings is a poor estimate. The exact chances of those that we met bound it from both sides.
        def chance(strings: list[Array]) -> float:
            distinct = {string.tobytes(): string for string in strings}
            return float(np.exp2(self.log2p(list(distinct.values()))).sum())

        counted = len(new) / (len(new) + len(copies))
        return new[:n], max(chance(new), min(counted, 1 - chance(copies)))

    def log2p(self, strings: Sequence[Array]) -> Array:
        """The log2 probability that `fresh` gives each of these strings."""
        log2p = cfg.log2p(self.shallow, in_tokens_of(self.shallow, self.g, strings)) - self.log_share / math.log(2)
        fits = [len(string) <= (self.max_length or math.inf) for string in strings]
        return np.where(fits, log2p, -np.inf)


def source_of(g: cfg.Grammar, settings: dict[str, Any], corpus: list[Array]) -> Source | None:
    """What a run with these settings of train.py trains on, or None if that is fresh strings from the whole grammar."""
    length, depth, n = (settings.get(key) for key in ("max_length", "max_depth", "train_strings"))
    if length is None and depth is None and not n and not corpus:
        return None
    source = Source(g, length, depth, settings.get("old_depth", False))
    source.corpus = corpus
    if n:
        source.fix(n, settings["seed"])
    return source
