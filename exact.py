"""What else the chart gives: next-token rows, the best parse, posteriors, masked tokens and the fewest substitutions.

python exact.py next  --grammar cfg3f --input prefixes.txt
python exact.py parse --grammar cfg3f --input strings.txt
python exact.py edits --grammar cfg3f --input strings.txt
python exact.py masked --grammar cfg3f --input strings.txt     where some tokens are <mask>
"""

import json
import math
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING or not __package__:
    import cfg
else:
    from . import cfg


@dataclass(frozen=True)
class Settings:
    grammar: str = "demo"  # a built-in name, or the path of a grammar file
    input: str = "-"  # a file with a string on each line; - is standard input
    mean_length: float | None = None  # tilt the grammar's weights so that its strings have this mean length
    notation: str | None = None  # of the grammar file, if that is in doubt: nltk, plain, gbnf, lark, iso, w3c or ebnf


Array = np.ndarray

# --------------------------------------------------------------------------------- next-token rows
# ahead[i, a] is the log probability that a string's first i tokens are followed by the start of an a.


@lru_cache(maxsize=8)
def predictions(nodes: cfg.Binarised) -> tuple[cfg.Links, cfg.Links]:
    """(prefix -> the pairs a * symbols + b such that a rule of a goes on with b; a -> what can begin it)."""
    g = nodes.g
    size = len(nodes.g.symbols)
    prefix = np.array([node for path in nodes.prefixes for node in path[:-1]], dtype=np.int64)
    a = g.lhs[g.child_rule]
    logw = np.log(g.prob[g.child_rule])
    keys, mass = cfg.merge((prefix * size + a) * size + g.children, logw)
    after = cfg.Links(keys // size**2, keys % size**2, mass, nodes.size)
    logw = logw + nodes.empty[prefix]
    if not g.layered:
        return after, cfg.closure(a, g.children, logw, size)
    keys, mass = cfg.merge((a * size + g.children)[prefix == 0], logw[prefix == 0])
    return after, cfg.Links(keys // size, keys % size, mass, size)


def continuations(chart: cfg.Chart, items: cfg.Items, ahead: Array, base: int) -> tuple[Array, Array, Array]:
    """What the items lead one to expect where they end: (position, symbol, logp). Column 0 of `ahead` is `base`."""
    owner, pair, logp = predictions(chart.nodes)[0].follow(items.node, items.logp)
    a = pair // len(chart.g.symbols)
    logp += ahead.take(items.start.take(owner) * ahead.shape[1] + a - base)
    keep = np.flatnonzero(logp > -np.inf)
    return items.end.take(owner.take(keep)), (pair - a * len(chart.g.symbols)).take(keep), logp.take(keep)


def descend(chart: cfg.Chart, level: int = 1, ahead: Any = None) -> Iterator[Array]:
    """`ahead` at one level of a layered grammar, (positions, the level's symbols), and then at each level below."""
    g = chart.g
    if ahead is None:  # the root begins each string
        ahead = np.full((len(chart.tokens), 1), -np.inf)
        ahead[chart.first] = 0
    yield ahead
    corners = predictions(chart.nodes)[1]
    for upper in range(level, g.levels):
        base = int(np.argmax(g.level == upper))
        below = np.flatnonzero(g.level == upper + 1)

        # A symbol is expected as the first of a rule, or as a later one.
        known = np.flatnonzero(ahead > -np.inf)
        at = known // ahead.shape[1]
        owner, b, logp = corners.follow(known - at * ahead.shape[1] + base, ahead.take(known))
        found = [(at.take(owner), b, logp)]
        expected = np.bincount(at, minlength=len(ahead)) > 0
        for items in chart.layers[upper][:-1]:  # the longest prefixes are whole rules
            found.append(continuations(chart, items.take(np.flatnonzero(expected.take(items.start))), ahead, base))

        at, b, logp = map(np.concatenate, zip(*found, strict=True))
        keys, logp = cfg.merge(at * len(below) + b - below[0], logp)
        ahead = np.full((len(ahead), len(below)), -np.inf)
        ahead.ravel()[keys] = logp
        yield ahead


def sweep(chart: cfg.Chart) -> Array:
    """`ahead` for every symbol of a grammar without levels, one position at a time from the left."""
    g = chart.g
    after, corners = predictions(chart.nodes)
    items = cfg.concat([part.take(np.flatnonzero(after.count.take(part.node))) for part in chart.layers[0]])
    size = len(g.symbols)
    offset = (np.arange(len(chart.tokens)) - chart.first[chart.string]).astype(np.int16).take(items.end)
    ahead = np.full((len(chart.tokens), size), -np.inf)
    at = chart.first
    b = np.full(len(chart.first), g.root)
    logp = np.zeros(len(chart.first))
    for i, index in enumerate(cfg.pieces(offset.argsort(kind="stable"), np.bincount(offset, minlength=1))):
        if i:
            at, b, logp = continuations(chart, items.take(index), ahead, 0)
        keys, logp = cfg.merge(at * size + b, logp)
        owner, b, logp = corners.follow(keys % size, logp)
        keys, logp = cfg.merge(keys.take(owner) // size * size + b, logp)
        ahead.ravel()[keys] = logp
    return ahead


def ahead_of(chart: cfg.Chart) -> list[Array]:
    """`ahead` for the symbols from 1 on, in parts that stand side by side. The first holds the terminals."""
    if isinstance(chart, cfg.Dense):
        with np.errstate(divide="ignore"):
            return [(np.log(dense_ahead(chart, 1)[1:, 0]).astype(float) - chart.rate * np.arange(len(chart.tokens))).T]
    if not chart.g.layered:
        return [sweep(chart)[:, 1:]]
    *above, terminals = descend(chart)
    return [terminals, *above]


def read_rows(chart: cfg.Chart) -> list[Array]:
    g = chart.g
    terminals = ahead_of(chart)[0][:, : g.root - 1].T.copy()  # numpy is slow along short rows
    logs = np.vstack([chart.whole, terminals])  # (1 + terminals, positions)
    top = logs.max(0)
    possible = top > -np.inf
    weights = np.exp(logs - np.where(possible, top, 0))
    rows = (weights / np.where(possible, weights.sum(0), 1)).T
    rows = rows @ g.emission if g.bags else rows.copy()
    counts = np.add.reduceat(possible, chart.first)
    return [rows[first : first + count] for first, count in zip(chart.first.tolist(), counts.tolist(), strict=True)]


def next_rows(g: cfg.Grammar, strings: cfg.Strings) -> list[Array]:
    """For each string or prefix, P(next token | the first i tokens) for i = 0 ... length, over `g.columns`.

    The rows stop with the one that gives the next token probability 0.
    """
    if g.growth > 1:  # the rows take it that whatever has begun will end
        g.require_finite()
    return cfg.over_charts(g, strings, read_rows)


def next_symbols(g: cfg.Grammar, strings: cfg.Strings) -> list[Array]:
    """For each string or prefix, whether each symbol can begin after its first i tokens: (length + 1, symbols)."""

    def read(chart: cfg.Chart) -> list[Array]:
        return cfg.pieces(np.column_stack([chart.whole, *ahead_of(chart)]) > -np.inf, chart.lengths + 1)

    return cfg.over_charts(g, strings, read)


def divergence(true_rows: Array, logp: Array) -> Array:
    """KL(truth || model) in nats at each position. The paper's KL is the mean over strings of its mean."""
    with np.errstate(divide="ignore", invalid="ignore"):
        terms = true_rows * (np.log(true_rows) - logp)
    return np.where(true_rows > 0, terms, 0).sum(-1)


class Worker:
    """`next_rows` in float32, from a process of its own: it shares no GIL with us, and `close` ends it at once."""

    def __init__(self, g: cfg.Grammar) -> None:
        self.g = g
        self._process: Any = None  # started by the first request
        self._closed = False

    def next_rows(self, strings: cfg.Strings) -> list[Array]:
        strings = cfg.encoded(self.g, strings)
        try:
            if self._process is None:
                self._start()
            if self._closed:
                self.close()
            pickle.dump(strings, self._process.stdin)
            self._process.stdin.flush()
            answer = pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            raise OSError("the process that makes exact targets has died, perhaps for lack of memory") from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _start(self) -> None:
        # Not multiprocessing, which would run the caller's script again, and import torch.
        command = [sys.executable, "-P", "-c", f"import {__name__}; {__name__}.serve()"]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment, start_new_session=True)
        pickle.dump((self.g.rules, self.g.start, self.g.bags, self.g.name), self._process.stdin)

    def close(self) -> None:
        self._closed = True
        if self._process:
            self._process.kill()
            self._process.wait()


def serve() -> None:
    """The other end of a Worker."""
    for name in ("SIGTERM", "SIGUSR1", "SIGUSR2"):  # a scheduler signals every process; the parent must first save
        signal.signal(getattr(signal, name, signal.SIGTERM), signal.SIG_IGN)
    try:
        g = cfg.Grammar(*pickle.load(sys.stdin.buffer))
        while True:
            strings = pickle.load(sys.stdin.buffer)
            try:
                answer: Any = [rows.astype(np.float32) for rows in next_rows(g, strings)]
            except cfg.GrammarError as error:
                answer = error
            pickle.dump(answer, sys.stdout.buffer)
            sys.stdout.buffer.flush()
    except (EOFError, BrokenPipeError, pickle.UnpicklingError):  # the parent has gone
        os._exit(0)


# ------------------------------------------------------------------------------ from the root down


class Lookup:
    """A chart indexed for the way back down: by which rules, and at which splits, was an item made?"""

    def __init__(self, chart: cfg.Chart) -> None:
        self.chart = chart
        self.nodes = chart.nodes
        parts = [items for layer in chart.layers for items in layer]
        symbols = cfg.concat([items.take(np.flatnonzero(items.node < len(chart.g.symbols))) for items in parts])
        parts = [cfg.concat(parts)] if chart.g.layered else parts  # without levels, each part is one width
        keys, logp = zip(*(cfg.merge(self._key(*items[:3]), items.logp) for items in parts), strict=True)
        self.keys = np.concatenate([*keys, [np.iinfo(np.int64).max]])  # so that every search lands on an entry
        self.logp = np.concatenate(logp)
        endings = symbols.end * self.nodes.size + symbols.node
        order = endings.argsort(kind="stable")
        self.endings = endings.take(order)
        self.starts = symbols.start.take(order)

    def _key(self, start: Array, end: Array, node: Array) -> Array:
        if self.chart.g.layered:
            return self.chart.key(start, end, node)
        return ((end - start) * len(self.chart.tokens) + start) * self.nodes.size + node

    def inside(self, start: Array, end: Array, node: Array) -> Array:
        keys = self._key(start, end, node)
        at = self.keys.searchsorted(keys)
        found = self.keys.take(at) == keys
        logp = np.where(start == end, self.nodes.empty.take(node), -np.inf)
        logp[found] = self.logp.take(at[found])
        return logp

    def rules(self, items: cfg.Items) -> tuple[Array, cfg.Items, Array]:
        """For nonterminals: (whose, the right side with the rule's weight added to logp, its inside value)."""
        owner, node, logp = self.nodes.rules.follow(items.node, items.logp)
        sides = cfg.Items(items.start.take(owner), items.end.take(owner), node, logp)
        return owner, sides, self.inside(*sides[:3])

    def splits(self, items: cfg.Items) -> tuple[Array, cfg.Items, cfg.Items]:
        """For prefixes: (whose, the left part, the right part), with their inside values."""
        endings = items.end * self.nodes.size + self.nodes.right.take(items.node)
        first = self.endings.searchsorted(endings)
        owner, index = cfg.ranges(first, self.endings.searchsorted(endings, side="right") - first)
        middle = self.starts.take(index)
        keep = np.flatnonzero(middle >= items.start.take(owner))
        owner = np.concatenate([owner.take(keep), np.arange(len(endings))])  # the right part may also be empty
        middle = np.concatenate([middle.take(keep), items.end])
        start, end, node, _ = items.take(owner)
        left, right = (start, middle, self.nodes.left.take(node)), (middle, end, self.nodes.right.take(node))
        return owner, cfg.Items(*left, self.inside(*left)), cfg.Items(*right, self.inside(*right))


def argmax_by(owner: Array, score: Array) -> Array:
    """The place of each owner's first highest score, in order of owner."""
    order = np.lexsort((-score, owner))
    return order[np.flatnonzero(np.diff(owner[order], prepend=-1))]


def roots(chart: cfg.Chart) -> cfg.Items:
    """The root's item over each valid string."""
    ok = chart.logp > -np.inf
    return cfg.Items(chart.first[ok], chart.last[ok], np.full(ok.sum(), chart.g.root), chart.logp[ok])


def best_trees(chart: cfg.Chart) -> cfg.Trees:
    """The most probable tree of each valid string in a chart of mode `best`."""
    g = chart.g
    lookup = Lookup(chart)
    items = roots(chart)
    generations = [(items.node, np.arange(len(items.node)))]
    while len(parent := np.flatnonzero(items.node >= g.root)):
        owner, sides, inside = lookup.rules(items.take(parent)._replace(logp=np.zeros(len(parent))))
        items = sides.take(argmax_by(owner, sides.logp + inside))
        children = []
        parents = []
        while True:  # take the right sides apart from their ends
            single = np.flatnonzero((items.node > 0) & (items.node < len(g.symbols)))
            longer = np.flatnonzero(items.node >= len(g.symbols))
            children.append(items.take(single))
            parents.append(parent[single])
            if not len(longer):
                break
            owner, left, right = lookup.splits(items.take(longer))
            best = argmax_by(owner, left.logp + right.logp)
            items = left.take(best)
            parent = parent[longer]
            children.append(right.take(best))
            parents.append(parent)
        parent = np.concatenate(parents[::-1])
        order = parent.argsort(kind="stable")
        items = cfg.concat(children[::-1]).take(order)
        generations.append((items.node, parent[order]))
    return cfg.assemble(g, generations)


def over_trees(g: cfg.Grammar, strings: cfg.Strings, read: Callable[[cfg.Trees], Iterator[Any]]) -> list[Any]:
    def spread(chart: cfg.Chart) -> list[Any]:
        results = read(best_trees(chart))
        return [next(results) if logp > -np.inf else None for logp in chart.logp]

    return cfg.over_charts(g, strings, spread, "best")


def parse(g: cfg.Grammar, strings: cfg.Strings) -> list[list[Any] | None]:
    """Each string's most probable tree as nested lists, [symbol, child, ...], or None if it is invalid."""

    def nest(trees: cfg.Trees) -> Iterator[list[Any]]:
        nodes: list[Any] = [[g.symbols[a]] if a >= g.root else g.symbols[a] for a in trees.symbol.tolist()]
        for node, parent in list(zip(nodes, trees.parent.tolist(), strict=True))[len(trees.lengths) :]:
            nodes[parent].append(node)
        return iter(nodes)

    return over_trees(g, strings, nest)


def parse_labels(g: cfg.Grammar, strings: cfg.Strings) -> list[cfg.Labels | None]:
    """Each token's ancestors and boundaries in its string's most probable tree; None for an invalid string."""
    return over_trees(g, strings, lambda trees: iter(trees.labels(g).split(trees.lengths)))


def brackets(tree: list[Any]) -> str:
    """A nested tree in the Penn notation, where brackets within symbols are -LRB- and -RRB-."""
    words = []
    stack = list[Any]([tree])
    while stack:  # not by recursion: a tree can be thousands of nodes deep
        node = stack.pop()
        if node is None:
            words.append(")")
            continue
        name = node[0] if isinstance(node, list) else node
        words.append((" (" if isinstance(node, list) else " ") + name.replace("(", "-LRB-").replace(")", "-RRB-"))
        stack += [None, *node[:0:-1]] if isinstance(node, list) else []
    return "".join(words)[1:]


# -------------------------------------------------------------------------------------- posteriors


class Posterior(NamedTuple):
    """For one string. Sum `boundary` over a level's symbols for the probability of a boundary at that level."""

    ancestor: Array  # (tokens, symbols) P(the token lies under an a)
    boundary: Array  # (tokens, symbols) P(it is the last token under an a)


def given_string(chart: cfg.Chart) -> tuple[Array, Array]:
    """The outside pass. Here an item's logp is its outside value over the string's probability."""
    g = chart.g
    lookup = Lookup(chart)
    items = roots(chart)
    items = items._replace(logp=-items.logp)
    opens, closes = np.zeros((2, len(chart.tokens) + 1, len(g.symbols)))
    for level in range(1, g.levels + 1):
        mass = np.exp(items.logp + lookup.inside(*items[:3]))
        np.add.at(opens, (items.start, items.node), mass)
        np.add.at(closes, (items.end, items.node), mass)
        if level == g.levels:
            break
        _, sides, inside = lookup.rules(items)
        items, children = sides.take(np.flatnonzero(inside > -np.inf)), [items.take(np.arange(0))]
        while len(items.node):
            children.append(items.take(np.flatnonzero(items.node < len(g.symbols))))
            items = chart.merged(items.take(np.flatnonzero(items.node >= len(g.symbols))))
            owner, left, right = lookup.splits(items)
            keep = np.flatnonzero(left.logp + right.logp > -np.inf)
            outside = items.logp.take(owner)
            children.append(right._replace(logp=outside + left.logp).take(keep))
            items = left._replace(logp=outside + right.logp).take(keep)
        items = chart.merged(cfg.concat(children))
    return (opens - closes).cumsum(0)[:-1].clip(0, 1), closes[1:]


def given_prefix(chart: cfg.Chart) -> tuple[Array, Array]:
    """The pass down is linear, so the share of it that starts from one symbol is that symbol's posterior."""
    g = chart.g
    leaves = chart.layers[-1][0]

    def reached(ahead: Array) -> Array:  # log P(the tokens up to and including each position)
        total = np.full(len(chart.tokens), -np.inf)
        np.logaddexp.at(total, leaves.start, ahead[leaves.start, leaves.node - 1] + leaves.logp)
        return total

    aheads = list(descend(chart))
    total = np.nan_to_num(reached(aheads[-1]), neginf=0)
    ancestor, boundary = np.zeros((2, len(chart.tokens), len(g.symbols)))
    for level, ahead in enumerate(aheads, 1):
        symbols = np.flatnonzero(g.level == level)
        items = chart.layers[level - 1][0]
        for k, a in enumerate(symbols):
            alone = np.where(np.arange(len(symbols)) == k, ahead, -np.inf)
            ancestor[:, a] = np.exp(reached(list(descend(chart, level, alone))[-1]) - total)
        logp = ahead[items.start, items.node - symbols[0]] + items.logp
        np.add.at(boundary, (items.end - 1, items.node), np.exp(logp - total[items.end - 1]))
    return ancestor, boundary


def posteriors(g: cfg.Grammar, strings: cfg.Strings, prefix: bool = False) -> list[Posterior]:
    """Each token's ancestors and boundaries given the whole string or, with `prefix`, the tokens up to it.

    Where what is given is impossible, every probability is 0.
    """
    if not g.layered:
        raise cfg.GrammarError(f"{g.name}: posteriors are by level, and the grammar is not layered")

    def read(chart: cfg.Chart) -> list[Posterior]:
        if isinstance(chart, cfg.Dense):
            return [dense_given_prefix(chart) if prefix else dense_given_string(chart)]
        ancestor, boundary = given_prefix(chart) if prefix else given_string(chart)
        return [Posterior(ancestor[a:b], boundary[a:b]) for a, b in zip(chart.first, chart.last, strict=True)]

    return cfg.over_charts(g, strings, read)


# ----------------------------------------------------------------------------------- masked tokens

MASK = "<mask>"


def _require_tokens_or_masks(g: cfg.Grammar, line: str, where: str) -> None:
    """A mistyped token would get id 0, as a mask does."""
    if strangers := [word for word in g.split(line) if word not in g.ids and word != MASK]:
        raise cfg.GrammarError(f"{where}: {strangers[0]} is neither a token nor {MASK}")


def terminals_given_string(chart: cfg.Chart) -> list[Array]:
    """For a grammar without levels: each token's posterior over the terminals, (tokens, 1 + terminals) for each string.

    It is the outside pass of `given_string`, from wide spans to narrow ones: Chart.by_width backwards.
    """
    g, nodes = chart.g, chart.nodes
    lookup = Lookup(chart)
    lifted_from = cfg.Links(
        nodes.lift.target, np.arange(nodes.size).repeat(nodes.lift.count), nodes.lift.logw, nodes.size
    )
    waiting = roots(chart)
    waiting = waiting._replace(logp=-waiting.logp)
    found = np.zeros((len(chart.tokens), g.root))
    for width in range(chart.lengths.max(), 0, -1):
        is_due = waiting.end - waiting.start == width
        items = chart.merged(waiting.take(np.flatnonzero(is_due)))

        # Go down to all that they can have been lifted from, over the same span.
        owner, node, logp = lifted_from.follow(items.node, items.logp)
        items = chart.merged(cfg.Items(items.start.take(owner), items.end.take(owner), node, logp))
        leaves = items.take(np.flatnonzero(items.node < g.root))
        np.add.at(found, (leaves.start, leaves.node), np.exp(leaves.logp + lookup.inside(*leaves[:3])))

        # Split the prefixes. A split with an empty side was a lift.
        items = items.take(np.flatnonzero(items.node >= len(g.symbols)))
        owner, left, right = lookup.splits(items)
        keep = np.flatnonzero((left.logp + right.logp > -np.inf) & (left.start < left.end) & (right.start < right.end))
        outside = items.logp.take(owner)
        parts = [left._replace(logp=outside + right.logp), right._replace(logp=outside + left.logp)]
        waiting = cfg.concat([waiting.take(np.flatnonzero(~is_due)), *(part.take(keep) for part in parts)])
    return [found[a:b] for a, b in zip(chart.first, chart.last, strict=True)]


def masked_rows(g: cfg.Grammar, strings: cfg.Strings) -> list[Array]:
    """For each masked token, its distribution given all that are not masked. A mask is id 0, or <mask> in text.

    Each result is (masked tokens, columns), and all 0 if no valid string fits.
    """
    ids = cfg.encoded(g, strings)
    for number, string in enumerate(strings, 1):
        if cfg.as_array(string).dtype.kind == "U":
            _require_tokens_or_masks(g, string if isinstance(string, str) else " ".join(string), f"string {number}")

    # An implicit grammar does the work: each terminal may also show as a mask.
    bags = {t: g.bags.get(t, {t: 1.0}) | {" mask": 1.0} for t in g.terminals}
    hidden = cfg.Grammar(g.rules, g.start, bags, g.name)
    translate = np.array([hidden.ids[token] for token in (" mask", *g.tokens)])
    seen = [translate[string] for string in ids]
    if g.layered:
        by_terminal = [p.ancestor[:, : g.root] for p in posteriors(hidden, seen)]
    else:
        by_terminal = cfg.over_charts(hidden, seen, terminals_given_string)
    masked = [rows[string == 0] for rows, string in zip(by_terminal, ids, strict=True)]
    return [rows @ g.emission if g.bags else rows for rows in masked]


# ----------------------------------------------------------------------------------- substitutions


def substitutions(g: cfg.Grammar, strings: cfg.Strings) -> Array:
    """The fewest tokens to replace so that each string is valid; infinite if none of its length is."""
    strings = cfg.encoded(g, strings)
    lengths = np.array([len(string) for string in strings])
    cost = np.where(cfg.valid(g, strings), 0, np.inf)
    budget = 1
    todo = np.flatnonzero((cost > 0) & (lengths >= g.length_range[0]) & (lengths <= g.length_range[1]))
    while len(todo):  # a small budget keeps the chart sparse, and most strings need little
        found = cfg.over_charts(g, [strings[k] for k in todo.tolist()], lambda chart: chart.logp, "edits", budget)
        cost[todo] = np.abs(found)
        todo = todo[np.isinf(cost[todo]) & (lengths[todo] > budget)]
        budget = budget * 2
    return cost


# ------------------------------------------------------------------------------------- full charts
# The same three passes over a cfg.Dense, whose matrices hold scaled probabilities.


def dense_ahead(chart: cfg.Dense, shares: int) -> Array:
    """`ahead` as scaled probabilities, (symbols, shares, positions), with 1 share or one for each symbol.

    Share 0 is the whole, and share a is the part that lies under an a.
    """
    g = chart.g
    ahead = np.zeros((len(g.symbols), shares, len(chart.tokens)), chart.dtype)
    ahead[g.root, 0, 0] = 1
    for a, rhs, p in zip(g.lhs, g.rhs, g.prob, strict=True):
        ahead[a, a : a + 1] = ahead[a, 0]  # with 1 share, that slice is empty
        expected = p * ahead[a]
        for b in rhs[:-1]:
            ahead[b] += expected
            expected = cfg.product(expected, chart.inside[b])
        ahead[rhs[-1]] += expected
    return ahead


def _rounded(ancestor: Array, boundary: Array) -> Posterior:
    """From arrays (symbols, tokens), which may be of long doubles. Here at last, what is too small may become 0."""
    with np.errstate(under="ignore"):
        return Posterior(ancestor.T.astype(float), boundary.T.astype(float))


def dense_given_prefix(chart: cfg.Dense) -> Posterior:
    symbols = range(len(chart.g.symbols))
    ahead = dense_ahead(chart, len(symbols))
    boundary = np.array([cfg.product(ahead[a, :1], chart.inside[a])[0, 1:] for a in symbols])  # (symbols, tokens)
    ancestor = np.sum([ahead[t, :, :-1] * chart.inside[t].diagonal(1) for t in range(chart.g.root)], 0)
    ancestor[: chart.g.root] = boundary[: chart.g.root]  # a terminal ends where it is
    total = np.where(boundary.any(0), ancestor[chart.g.root], 1)
    return _rounded(ancestor / total, boundary / total)


def dense_given_string(chart: cfg.Dense) -> Posterior:
    g, inside = chart.g, chart.inside
    outside = np.zeros((len(g.symbols), *inside[0].shape), chart.dtype)  # over the string's probability
    outside[g.root, 0, -1] = 1 / (inside[g.root][0, -1] or math.inf)
    for a, rhs, p in zip(g.lhs, g.rhs, g.prob, strict=True):
        for k, b in enumerate(rhs):  # take the siblings away from both sides
            part = p * outside[a]
            for c in rhs[:k]:
                part = cfg.product(inside[c].T, part)
            for c in rhs[:k:-1]:
                part = cfg.product(part, inside[c].T)
            outside[b] += part * (inside[b] > 0)
    mass = outside * [inside[a] for a in range(len(outside))]  # (symbols, start, end)
    opens, closes = mass.sum(2), mass.sum(1)
    return _rounded((opens - closes).cumsum(1)[:, :-1].clip(0, 1), closes[:, 1:])


# ------------------------------------------------------------------------------------ command line


def _next(g: cfg.Grammar, strings: list[Array]) -> list[dict[str, Any]]:
    return [{"columns": g.columns, "probs": rows.tolist()} for rows in next_rows(g, strings)]


def _parse(g: cfg.Grammar, strings: list[Array]) -> list[dict[str, Any]]:
    return [{"valid": bool(tree), "tree": tree and brackets(tree)} for tree in parse(g, strings)]


def _edits(g: cfg.Grammar, strings: list[Array]) -> list[dict[str, Any]]:
    return [{"edits": int(n) if n < math.inf else None} for n in substitutions(g, strings)]


def _lines_at_once(g: cfg.Grammar) -> int:
    return max(16, 4096 // len(g.columns))


def _command(results: Callable[..., list[dict[str, Any]]], s: Settings) -> None:
    g = cfg.load(s.grammar, s.mean_length, s.notation)
    cfg.answer_lines(g, s.input, _lines_at_once(g), partial(results, g))


def _masked_command(s: Settings) -> None:
    g = cfg.load(s.grammar, s.mean_length, s.notation)
    for rows in cfg.in_chunks(g, s.input, _lines_at_once(g)):
        for (number, line, string), probs in zip(rows, masked_rows(g, [x for _, _, x in rows]), strict=True):
            _require_tokens_or_masks(g, line, f"{s.input}:{number}")
            places = (1 + np.flatnonzero(string == 0)).tolist()
            result = {"line": number, "positions": places, "columns": g.columns, "probs": probs.tolist()}
            print(json.dumps(result, ensure_ascii=False))


def main(argv: Sequence[str] | None = None) -> None:
    jobs = {"next": partial(_command, _next), "parse": partial(_command, _parse), "edits": partial(_command, _edits)}
    cfg.run(Settings, jobs | {"masked": _masked_command}, argv)


if __name__ == "__main__":
    main()
