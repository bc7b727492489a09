"""What else the chart gives: next-token rows, the best parse, posteriors, masked tokens and the fewest substitutions.

python exact.py next  --grammar cfg3f --input prefixes.txt
python exact.py parse --grammar cfg3f --input strings.txt
python exact.py edits --grammar cfg3f --input strings.txt
python exact.py masked --grammar cfg3f --input strings.txt     where some tokens are <mask>
"""

import contextlib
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
from itertools import islice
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
    if isinstance(chart, Dense):
        with np.errstate(divide="ignore"):
            return [(np.log(chart.ahead(1)[1:, 0]) - chart.rate * np.arange(len(chart.tokens))).T]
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
        if isinstance(chart, Dense):
            return [chart.given_prefix() if prefix else chart.given_string()]
        ancestor, boundary = given_prefix(chart) if prefix else given_string(chart)
        return [Posterior(ancestor[a:b], boundary[a:b]) for a, b in zip(chart.first, chart.last, strict=True)]

    return cfg.over_charts(g, strings, read)


# ----------------------------------------------------------------------------------- masked tokens

MASK = "<mask>"


def _require_tokens_or_masks(g: cfg.Grammar, line: str, where: str) -> None:
    """A mistyped token would get id 0, as a mask does."""
    if strangers := [word for word in g.split(line) if word not in g.ids and word != MASK]:
        raise cfg.GrammarError(f"{where}: {strangers[0]} is neither a token nor {MASK}")


def masked_rows(g: cfg.Grammar, strings: cfg.Strings) -> list[Array]:
    """For each masked token, its distribution given all that are not masked. A mask is id 0, or <mask> in text.

    Each result is (masked tokens, columns), and all 0 if no valid string fits. With levels it takes one chart a string,
    and without them one for each masked token and terminal.
    """
    ids = cfg.encoded(g, strings)
    for number, string in enumerate(strings, 1):
        if cfg.as_array(string).dtype.kind == "U":
            _require_tokens_or_masks(g, string if isinstance(string, str) else " ".join(string), f"string {number}")

    # An implicit grammar does the work: each terminal may also show as a mask, or as its own name.
    bags = {t: g.bags.get(t, {t: 1.0}) | {" mask": 1.0, f" {t} itself": 1.0} for t in g.terminals}
    hidden = cfg.Grammar(g.rules, g.start, bags, g.name)
    translate = np.array([hidden.ids[token] for token in (" mask", *g.tokens)])
    seen = [translate[string] for string in ids]
    places = [np.flatnonzero(string == 0) for string in ids]

    if g.layered:
        by_terminal = [p.ancestor[at, : g.root] for p, at in zip(posteriors(hidden, seen), places, strict=True)]
    else:
        by_terminal = []
        names = [hidden.ids[f" {t} itself"] for t in g.terminals]
        for string, at in zip(seen, places, strict=True):
            guesses = [np.concatenate([string[:i], [name], string[i + 1 :]]) for i in at for name in names]
            whole, *parts = cfg.log2p(hidden, [string, *guesses])
            shares = np.exp2(np.array(parts) - whole) if whole > -np.inf else np.zeros(len(parts))
            by_terminal.append(np.pad(shares.reshape(len(at), len(names)), ((0, 0), (1, 0))))
    return [rows @ g.emission if g.bags else rows for rows in by_terminal]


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
# In a deep, ambiguous grammar or a treebank's, nearly every span has items, and tables beat cfg.py's lists.
# They hold plain probabilities, scaled by their width. Where one could underflow, the lists take over again.


def _filled(x: Array) -> slice:
    """The columns from the first that is not all 0 to the last."""
    filled: Any = x.any(0)
    return slice(filled.argmax(), len(filled) - filled[::-1].argmax())


def _product(x: Array, y: Array) -> Array:
    """x @ y, unless a term could leave the range of a float. Both are triangles or bands, so go by strips of rows."""
    for z in (x, y):
        if z.max() > 1e150 or np.count_nonzero(z > 0) > np.count_nonzero(z > 1e-150):
            raise FloatingPointError
    found = np.zeros(x.shape)
    for first in range(0, len(x), 64):
        i = slice(first, first + 64)
        k = _filled(x[i])
        j = _filled(y[k])
        found[i, j] = x[i, k] @ y[k, j]
    return found


def _best_product(x: Array, y: Array) -> Array:
    """The same for logarithms, with the best split in place of the sum."""
    best = np.full_like(x, -np.inf)
    for k in range(1, len(x) - 1):
        np.maximum(best[:k, k:], x[:k, k, None] + y[k, k:], out=best[:k, k:])
    return best


class Dense(cfg.Chart):
    """One string of a layered grammar. `inside[node][i, j]` is a matrix, so a rule is a product of matrices."""

    def by_level(self, leaves: cfg.Items) -> list[list[cfg.Items]]:
        g, nodes, n = self.g, self.nodes, len(self.tokens)
        self.reserve(nodes.size * n * n // 3)
        nats = math.log(2) * g.entropy / g.mean_length
        rate = self.rate = min(nats, math.log(len(g.tokens)))  # about what a token costs
        symbols = np.full((len(g.symbols), n, n), -np.inf if self.best else 0.0)
        symbols[leaves.node, leaves.start, leaves.end] = leaves.logp if self.best else np.exp(leaves.logp + rate)
        inside = self.inside = dict(enumerate(symbols))

        # Go through the rules from the lowest level up.
        product = _best_product if self.best else _product
        for a, path, p in zip(g.lhs[::-1], nodes.prefixes[::-1], g.prob[::-1], strict=True):
            for node in path[2:]:
                if node not in inside:
                    inside[node] = product(inside[nodes.left[node]], inside[nodes.right[node]])
            if self.best:
                np.maximum(inside[a], inside[path[-1]] + np.log(p), out=inside[a])
            else:
                inside[a] += p * inside[path[-1]]

        # `best_trees` reads every item. Of the sums, only the root's are needed as items.
        if self.best:
            spans = {node: np.nonzero(x > -np.inf) for node, x in inside.items()}
            return [[cfg.Items(i, j, np.full(len(i), node), inside[node][i, j]) for node, (i, j) in spans.items()]]
        (end,) = np.nonzero(inside[g.root][0])
        return [[cfg.Items(0 * end, end, np.full(len(end), g.root), np.log(inside[g.root][0, end]) - rate * end)]]

    def ahead(self, shares: int) -> Array:
        """`ahead` as scaled probabilities, (symbols, shares, positions), with 1 share or one for each symbol.

        Share 0 is the whole, and share a is the part that lies under an a.
        """
        g = self.g
        ahead = np.zeros((len(g.symbols), shares, len(self.tokens)))
        ahead[g.root, 0, 0] = 1
        for a, rhs, p in zip(g.lhs, g.rhs, g.prob, strict=True):
            ahead[a, a : a + 1] = ahead[a, 0]  # with 1 share, that slice is empty
            expected = p * ahead[a]
            for b in rhs[:-1]:
                ahead[b] += expected
                expected = _product(expected, self.inside[b])
            ahead[rhs[-1]] += expected
        return ahead

    def given_prefix(self) -> Posterior:
        symbols = range(len(self.g.symbols))
        ahead = self.ahead(len(symbols))
        boundary = np.array([_product(ahead[a, :1], self.inside[a])[0, 1:] for a in symbols])  # (symbols, tokens)
        ancestor = np.sum([ahead[t, :, :-1] * self.inside[t].diagonal(1) for t in range(self.g.root)], 0)
        ancestor[: self.g.root] = boundary[: self.g.root]  # a terminal ends where it is
        total = np.where(boundary.any(0), ancestor[self.g.root], 1)
        return Posterior((ancestor / total).T, (boundary / total).T)

    def given_string(self) -> Posterior:
        g, inside = self.g, self.inside
        outside = np.zeros((len(g.symbols), *inside[0].shape))  # over the string's probability
        outside[g.root, 0, -1] = 1 / (inside[g.root][0, -1] or math.inf)
        for a, rhs, p in zip(g.lhs, g.rhs, g.prob, strict=True):
            for k, b in enumerate(rhs):  # take the siblings away from both sides
                part = p * outside[a]
                for c in rhs[:k]:
                    part = _product(inside[c].T, part)
                for c in rhs[:k:-1]:
                    part = _product(part, inside[c].T)
                outside[b] += part * (inside[b] > 0)
        mass = outside * [inside[a] for a in range(len(outside))]  # (symbols, start, end)
        opens, closes = mass.sum(2).T, mass.sum(1).T
        return Posterior((opens - closes).cumsum(0)[:-1].clip(0, 1), closes[1:])


def read_full(g: cfg.Grammar, string: Array, read: Callable[[cfg.Chart], Any], mode: cfg.Mode) -> Any:
    try:
        with np.errstate(under="raise", over="raise"):
            (result,) = read(Dense(g, [string], mode))
    except (FloatingPointError, cfg.ChartTooLarge):
        (result,) = read(cfg.Chart(g, [string], mode))
    return result


_TRIAL = 12  # the widths that show whether a chart is full


class _Table:
    """For a grammar without levels: `cfg.Waiting` as a table, in which a sum over splits is the dot product of two rows.

    A join is a start and a node that a prefix there may make with a nonterminal.
    Sums are of plain probabilities over exp(rate * width). `_scaled` refuses any whose products could underflow.
    """

    def __init__(self, chart: cfg.Chart, room: Array, rate: float) -> None:
        self.nodes = nodes = chart.nodes
        self.room = room
        self.best = chart.best
        self.rate = rate
        self.filed = 0
        self.zero = -np.inf if self.best else 0.0
        self.longest = int(room.max())
        self.kinds = len(chart.g.nonterminals)
        self.left = np.full((1, self.longest + 1), self.zero)  # [row, the prefix's width]
        self.right = np.full((len(room), self.kinds, self.longest + 1), self.zero)  # [end, kind, longest - its width]
        self.first_join = np.full((len(room), nodes.size), -1, np.int32)  # by a prefix's start and node
        self.row, self.start, self.node = np.zeros((3, 0), np.int64)  # (joins,)

        # A prefix that ends in a rare token would leave its row nearly empty. It has row 0, and goes in a list.
        last = np.where(nodes.right > 0, nodes.right, np.arange(nodes.size))
        is_rare = np.bincount(chart.tokens, minlength=nodes.size).take(last) < len(room) / 5
        self.has_row = ~is_rare | (last >= chart.g.root) | bool(chart.g.bags)
        self.inside = np.full((self.longest + 1, len(room), self.kinds), self.zero)  # `right` by [width, start, kind]
        self.cell, self.join = np.zeros((2, 0), np.int64)
        self.value: Array = np.zeros(0)

    def _scaled(self, logp: Array, width: int) -> Array:
        if self.best:
            return logp
        if np.abs(logp - self.rate * width).max(initial=0) > 330:
            raise FloatingPointError
        return np.exp(logp - self.rate * width)

    def _add_joins(self, start: Array, node: Array) -> None:
        """Few prefixes can begin at any one position, so rows and joins are handed out as they turn up."""
        count = self.nodes.waits.count.take(node)
        self.first_join[start, node] = len(self.start) + count.cumsum() - count
        has_row = self.has_row.take(node)
        row = has_row * (len(self.left) - 1 + has_row.cumsum())
        self.left.resize((len(self.left) + has_row.sum(), self.longest + 1), refcheck=False)  # nothing has a view of it
        self.left[row] = self.zero
        owner, made, _ = self.nodes.waits.follow(node, np.zeros(len(node)))
        self.row = np.append(self.row, row.take(owner))
        self.start = np.append(self.start, start.take(owner))
        self.node = np.append(self.node, made)

    def file(self, done: cfg.Items, items: cfg.Items) -> None:
        width = self.filed = self.filed + 1
        value = self._scaled(done.logp, width)
        self.right[done.end, done.node, self.longest - width] = self.inside[width, done.start, done.node] = value

        start, end, node, logp = items.take(np.flatnonzero(self.nodes.waits.count.take(items.node) > 0))
        value = self._scaled(logp, width)
        place = start * self.nodes.size + node
        fresh = np.flatnonzero(self.first_join.take(place) < 0)
        self._add_joins(start.take(fresh), node.take(fresh))
        first = self.first_join.take(place)
        row = self.row.take(first)
        self.left[row, width] = value

        listed = np.flatnonzero(row == 0)
        owner, join = cfg.ranges(first.take(listed), self.nodes.waits.count.take(node.take(listed)))
        kind = self.nodes.right.take(self.node.take(join)) - self.nodes.g.root
        self.cell = np.append(self.cell, (end.take(listed[owner]) - width * len(self.room)) * self.kinds + kind)
        self.join = np.append(self.join, join)
        self.value = np.append(self.value, value.take(listed[owner]))

    def _from_list(self, width: int, alive: Array) -> Array:
        """The value of each join, as far as the list gives it."""
        if width % 8 == 0:
            keep = np.flatnonzero(alive.take(self.join))
            self.cell, self.join, self.value = self.cell.take(keep), self.join.take(keep), self.value.take(keep)
        right = self.inside.take(self.cell + width * self.inside[0].size)
        values = np.full(len(alive), self.zero)
        if self.best:
            np.maximum.at(values, self.join, self.value + right)
        else:
            np.add.at(values, self.join, self.value * right)
        return values

    def joined(self, width: int) -> cfg.Items:
        alive = self.room.take(self.start) >= width
        values = self._from_list(width, alive)

        joins = np.flatnonzero(alive & (self.row > 0))
        rows = self.row.take(joins)
        kind = self.nodes.right.take(self.node.take(joins)) - self.nodes.g.root
        needs = (self.start.take(joins) + width) * self.kinds + kind
        lefts = self.left[:, 1:width]
        rights = self.right.reshape(-1, self.longest + 1)[:, self.longest - width + 1 : self.longest]
        step = 1 + 40_000 // width  # as many rows as the processor's cache holds
        for first in range(0, len(joins), step):
            part = slice(first, first + step)
            left, right = lefts[rows[part]], rights[needs[part]]  # each (step, splits)
            if self.best:
                left += right
                values[joins[part]] = left[np.arange(len(left)), left.argmax(1)]  # numpy's max is slower
            else:
                values[joins[part]] = np.vecdot(left, right)

        found = np.flatnonzero(values > self.zero)
        start = self.start.take(found)
        logp = values.take(found) if self.best else np.log(values.take(found)) + self.rate * width
        return cfg.Items(start, start + width, self.node.take(found), logp)


def widen_if_full(chart: cfg.Chart, found: list[cfg.Items], leaves: cfg.Items, waiting: cfg.Waiting) -> None:
    """Take `Chart.by_width` as far as a table pays and is safe. The list does whatever is left."""
    longest = int(chart.lengths.max())
    if longest <= 2 * _TRIAL:
        return
    chart.widen(found, leaves, waiting, _TRIAL)

    # The table must fit, and its rows must be a quarter full.
    rows = len(np.unique(waiting.target))
    fits = max(4 * rows * longest, len(chart.tokens) * chart.nodes.size) < cfg.MAX_CHART
    is_full = len(waiting.target) > rows * _TRIAL / 4
    half = _TRIAL // 2
    shorter, longer = found[half - 1].logp, found[_TRIAL - 1].logp
    if fits and is_full and len(shorter) and len(longer):
        rate = (np.median(longer) - np.median(shorter)) / half  # what one more token costs
        with contextlib.suppress(FloatingPointError):
            chart.widen(found, leaves, _Table(chart, waiting.room, rate), longest)


# ------------------------------------------------------------------------------------ command line


def _next(g: cfg.Grammar, strings: list[Array]) -> list[dict[str, Any]]:
    return [{"columns": g.columns, "probs": rows.tolist()} for rows in next_rows(g, strings)]


def _parse(g: cfg.Grammar, strings: list[Array]) -> list[dict[str, Any]]:
    return [{"valid": bool(tree), "tree": tree and brackets(tree)} for tree in parse(g, strings)]


def _edits(g: cfg.Grammar, strings: list[Array]) -> list[dict[str, Any]]:
    return [{"edits": int(n) if n < math.inf else None} for n in substitutions(g, strings)]


def _command(results: Callable[..., list[dict[str, Any]]], s: Settings) -> None:
    g = cfg.load(s.grammar, s.mean_length, s.notation)
    cfg.answer_lines(g, s.input, max(16, 4096 // len(g.columns)), partial(results, g))


def _masked_command(s: Settings) -> None:
    g = cfg.load(s.grammar, s.mean_length, s.notation)
    lines = cfg.read_strings(g, s.input)
    while rows := list(islice(lines, 64)):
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
