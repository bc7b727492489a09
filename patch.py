"""Does the model use the tree? Swap a subtree, and carry the hidden states of one string into the other.

    python patch.py --ckpt out/demo

A receiver and a donor differ only in their last subtree. The model reads the receiver, with the donor's states at one
layer and some positions. The grammar says exactly what a reader who believed the donor would predict.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nanocfg import cfg, checkpoint, configurator, console, contract, exact, judge, measures
from nanocfg.analysis import driver, figures, tables
from nanocfg.analysis.tables import Row, Table, distinct, pick


@dataclass(frozen=True)
class Settings(driver.Settings):
    num_samples: int = 100  # pairs for each level, with the same symbol and with another
    levels: tuple[int, ...] = ()  # of the subtrees; by default all between the root and the terminals
    max_start: int = 64  # a subtree has at most this many tokens before it, which keeps the passes short
    horizon: int = 20  # the most predictions that are scored after it

    def __post_init__(self) -> None:
        super().__post_init__()
        configurator.require(self, "num_samples levels", 2)
        configurator.require(self, "horizon", 1)
        configurator.require(self, "max_start", 0)


Array = np.ndarray
PLACES: dict[str, Callable[[int, int], range]] = {  # the tokens to patch, for a subtree from `start` up to `end`
    "last token": lambda start, end: range(end - 1, end),
    "last two": lambda start, end: range(max(start, end - 2), end),
    "the rest": lambda start, end: range(start, max(start, end - 2)),
    "all of it": lambda start, end: range(start, end),
    "before it": lambda start, end: range(max(0, 2 * start - end), start),
}
SAME_ROWS = 0.01  # rows count as the same within this total variation

# ----------------------------------------------------------------------------------- minimal pairs


class Pair(NamedTuple):
    """Two valid prefixes of one length. They end in different subtrees, over the tokens from `start` on."""

    receiver: Array
    donor: Array
    start: int
    symbols: tuple[str, str]  # at the top of the two subtrees
    continuation: Array  # the rest of the receiver's string


def _subtrees(g: cfg.Grammar, level: int, n: int, rng: np.random.Generator) -> list[tuple[int, Array, int, int]]:
    """(symbol, string, start, end) for each node of this level in n fresh trees. Levels are those of Trees.labels."""
    strings, trees = cfg.sample_trees(g, n, rng, cfg.MAX_LENGTH)
    leaves = np.flatnonzero(trees.symbol < g.root)
    nodes = leaves
    for _ in range(g.levels - level):
        nodes = trees.parent[nodes]
    nodes = nodes[(trees.end[nodes] == trees.end[leaves]) & (nodes >= n)]  # once each, and no root
    ends = trees.lengths.cumsum()
    owners = ends.searchsorted(trees.start[nodes], side="right")
    offsets = (ends - trees.lengths)[owners]
    columns = (trees.symbol[nodes], owners, trees.start[nodes] - offsets, trees.end[nodes] - offsets)
    return [(a, strings[k], start, end) for a, k, start, end in np.stack(columns, 1).tolist()]


def _require_level(g: cfg.Grammar, level: int) -> None:
    if not 1 < level < g.levels:
        raise configurator.Mistake(f"{g.name} has no level {level} between its root (1) and its terminals ({g.levels})")


def minimal_pairs(
    g: cfg.Grammar,
    level: int,
    n: int,
    same_symbol: bool,
    seed: int | np.random.Generator = 0,
    max_start: float = math.inf,
    max_length: float = math.inf,
    skip: Callable[[Array], bool] | None = None,
) -> list[Pair]:
    """Up to n pairs. There may be none: a symbol may have one subtree of each length, or no rival of its length.

    Each receiver comes from a string of its own, but for those to `skip`. Its donor's subtree comes from another tree,
    and the grammar allows that subtree's symbol in that place.
    """
    _require_level(g, level)
    rng = np.random.default_rng(seed)
    stock = defaultdict(list)  # (symbol, length) -> the tokens of such subtrees
    for a, string, start, end in _subtrees(g, level, max(100, min(2000, int(2e5 / (g.mean_length + 1)))), rng):
        stock[a, end - start].append(string[start:end])

    pairs: list[Pair] = []
    for _ in range(10):
        # One subtree at random from each of some fresh strings.
        found = [node for node in _subtrees(g, level, 2 * n, rng) if node[2] <= max_start and node[3] <= max_length]
        found = [node for node in found if not (skip and skip(node[1]))]
        receivers = list({id(found[k][1]): found[k] for k in rng.permutation(len(found))}.values())
        expected = exact.next_symbols(g, [string[:start] for _, string, start, _ in receivers])
        for (a, string, start, end), allowed in zip(receivers, expected, strict=True):
            symbols = [b for b in np.flatnonzero(allowed[-1]).tolist() if (b == a) == same_symbol]
            options = [(b, tokens) for b in symbols for tokens in stock[b, end - start][:200]]
            for k in rng.permutation(len(options)):
                b, tokens = options[k]
                if not np.array_equal(tokens, string[start:end]):
                    donor = np.concatenate([string[:start], tokens])
                    pairs.append(Pair(string[:end], donor, start, (g.symbols[a], g.symbols[b]), string[end:]))
                    break
        if len(pairs) >= n:
            break
    return pairs[:n]


# --------------------------------------------------------------------------------------- measuring


class Trial(NamedTuple):
    """A pair, with as much of the continuation as both prefixes allow, and the grammar's rows along it."""

    pair: Pair
    receiver: Array
    donor: Array
    receiver_rows: Array  # (predictions, columns) the first is made at the subtree's last token
    donor_rows: Array


def trials(g: cfg.Grammar, pairs: Sequence[Pair], horizon: int, max_length: int = cfg.MAX_LENGTH) -> list[Trial]:
    receivers = [np.concatenate([p.receiver, p.continuation[: horizon - 1]])[:max_length] for p in pairs]
    donors = [np.concatenate([p.donor, p.continuation[: horizon - 1]])[:max_length] for p in pairs]
    found = []
    rows = zip(exact.next_rows(g, receivers), exact.next_rows(g, donors), strict=True)
    for pair, x, y, (ours, theirs) in zip(pairs, receivers, donors, rows, strict=True):
        scored = slice(len(pair.donor), len(theirs))  # the donor's rows stop where it can go no further
        found.append(Trial(pair, x[: len(theirs) - 1], y[: len(theirs) - 1], ours[scored], theirs[scored]))
    return found


def _moved(trial: Trial, before: Array, after: Array) -> tuple[float, float]:
    """The prediction's move along the line from the receiver's rows to the donor's, and the whole way."""
    way = trial.donor_rows - trial.receiver_rows
    return ((np.exp(after) - np.exp(before)) * way).sum(), (way * way).sum()


def _added_kl(trial: Trial, before: Array, after: Array) -> tuple[float, float]:
    """The KL that the patch adds where the two have the same rows, and how many such rows there are."""
    same = np.abs(trial.donor_rows - trial.receiver_rows).sum(1) / 2 < SAME_ROWS
    rise = exact.divergence(trial.receiver_rows, after) - exact.divergence(trial.receiver_rows, before)
    return rise[same].sum(), same.sum()


def _scored_rows(run: checkpoint.Run, batch: Sequence[Trial], logits: Tensor) -> list[Array]:
    scored = [rows[len(t.pair.donor) : len(t.donor) + 1] for t, rows in zip(batch, logits, strict=True)]
    return [run.vocabulary.log_rows(rows) for rows in scored]


def _swap(target: int, new: Tensor, layer: int, x: Tensor) -> Tensor | None:
    return new if layer == target else None


def _patches(run: checkpoint.Run, batch: Sequence[Trial]) -> Iterator[tuple[int, str, list[Array], list[Array]]]:
    """(layer, place, the model's log rows on each receiver, and the same with the patch)."""
    gpt = run.gpt
    receivers = run.vocabulary.pad([t.receiver for t in batch])[:, :-1].to(gpt.device)  # (B, T) with BOS
    donors = run.vocabulary.pad([t.donor for t in batch])[:, :-1].to(gpt.device)
    layers = range(gpt.state_shape[0])
    own, theirs = gpt.hidden(receivers, layers), gpt.hidden(donors, layers)  # (layers, B, T, C)
    before = _scored_rows(run, batch, gpt(receivers))
    for place, tokens in PLACES.items():
        where = torch.zeros(*receivers.shape, 1, dtype=torch.bool)
        for row, trial in zip(where, batch, strict=True):
            row[[1 + k for k in tokens(trial.pair.start, len(trial.pair.donor))]] = True
        for layer in layers:
            mixed = torch.where(where.to(gpt.device), theirs[layer], own[layer])
            after = before
            if not torch.equal(mixed, own[layer]):  # otherwise the pass would give the same again
                after = _scored_rows(run, batch, gpt.edited(receivers, partial(_swap, layer, mixed)))
            yield layer, place, before, after


@torch.inference_mode()
def tally(run: checkpoint.Run, some: Sequence[Trial], same_symbol: bool) -> Array:
    """Sums and their divisors, (2, trials, places, layers): of the KL that a subtree of the same symbol adds, or else of
    how far one of another symbol moves the rows."""
    scorer = _added_kl if same_symbol else _moved
    tallies = np.zeros((2, len(some), len(PLACES), run.gpt.state_shape[0]))
    for numbers in judge.by_length([t.receiver for t in some], judge.pass_size(run.gpt, run.batch_mb)):
        batch = [some[k] for k in numbers]
        for layer, place, before, after in _patches(run, batch):
            for k, trial, old, new in zip(numbers, batch, before, after, strict=True):
                if PLACES[place](trial.pair.start, len(trial.pair.donor)):  # a pair with nothing there has no say
                    tallies[:, k, list(PLACES).index(place), layer] = scorer(trial, old, new)
    return tallies


def scores(tallies: Array, same_symbol: bool, **fields: Any) -> list[Row]:
    """A row for each place and layer."""
    _, n, _, layers = tallies.shape
    tallies = tallies * (tallies[1].sum(0) > 1e-9 * n)  # rows that never differ leave no way to go
    name = "added_kl" if same_symbol else "moved"
    return tables.grid(name, *measures.ratio(*tallies), case=list(PLACES), layer=range(layers), n=n, **fields)


def measure(s: Settings, run: checkpoint.Run) -> list[Row]:
    g = run.g
    room = min(run.gpt.config.block_size - 1, g.max_length)
    models = run.with_twin()
    skip = None if judge.has_seen_all(run) else run.seen.__contains__
    rows = []
    for same, level in console.progress(product((False, True), s.levels or range(g.levels - 1, 1, -1)), "patching"):
        rng = cfg.random_stream(s.seed, f"pairs with {'same' if same else 'another'} symbol", level)
        pairs = minimal_pairs(g, level, s.num_samples, same, rng, s.max_start, room, skip)
        tallies = defaultdict(list)
        longest = max((len(pair.donor) + s.horizon for pair in pairs), default=1)
        size = judge.at_once(16 * longest * len(g.columns), torch.device("cpu"), run.batch_mb)  # two sets of rows each
        for first in range(0, len(pairs), size):
            some = trials(g, pairs[first : first + size], s.horizon, room)
            for who, subject in models.items():
                tallies[who].append(tally(subject, some, same))
        for who, found in tallies.items():
            rows += scores(np.concatenate(found, 1), same, who=who, level=level)
    return rows


@torch.inference_mode()
def check(s: Settings, run: checkpoint.Run) -> None:
    judge.require_levels(run.g)
    judge.check_layer_0(run)
    for level in s.levels:
        _require_level(run.g, level)

    # With all of another string's states at one layer, a model must give its logits. Else it goes round the patch.
    gpt = run.gpt
    v = run.vocabulary
    receiver, donor = torch.tensor([[[v.bos, v.ids[-1]]], [[v.bos, v.ids[0]]]], device=gpt.device)
    wanted = gpt(donor)
    for layer, state in enumerate(gpt.hidden(donor, range(gpt.state_shape[0])) if run.is_own else ()):
        miss = gpt.edited(receiver, partial(_swap, layer, state)) - wanted
        if miss.abs().max() > 0.01 * (gpt(receiver) - wanted).abs().max():
            cure = contract.advice(
                gpt, "let forward read self.states(idx), which goes on from each tensor that it yields"
            )
            raise configurator.Mistake(f"a change to state {layer} of {run.variant} does not decide its output: {cure}")


# ---------------------------------------------------------------------------------- what is shown


def all_tables(rows: list[Row]) -> list[Table]:
    return [
        Table("another symbol: share of the swap's effect", pick(rows, measure="moved"), digits=2),
        Table("same symbol: KL added", pick(rows, measure="added_kl"), "nats a token", 4),
    ]


def headline(rows: list[Row]) -> list[Table]:
    last = pick(rows, measure="moved", who="model", case="last token")
    peaks = [max(pick(last, level=level), key=lambda row: row.value) for level in distinct(last, "level")]
    title = "share of a swap's effect at the last token, in the layer where it is largest"
    return [Table(title, [row._replace(layer=None) for row in peaks], digits=2)]


def summary(result: driver.Result) -> str:
    """Where the symbol is, layer by layer: at the subtree's last token, or in the rest of it."""
    moved = pick(result.rows, measure="moved", who="model")
    found = [Table(f"share of a swap's effect: {x}", pick(moved, case=x), digits=2) for x in ("last token", "the rest")]
    return tables.text(found) or "There are no pairs with another symbol.\n"


def draw(page: figures.Page, result: driver.Result) -> None:
    """A row of panels for each kind of pair, and a column for each place but the check, "before it"."""
    panels = []
    for table, place in product(all_tables(pick(result.rows, who="model")), list(PLACES)[:-1]):
        kind, unit = table.title.split(": ")
        panels.append(Table(f"{kind}: {place}", pick(table.rows, case=place), unit, across="layer"))
    figures.curves(page.also("", "The donor's states at one layer, and at some tokens"), panels, 4, sharey="row")


STAGE = driver.Stage("patch", measure, all_tables, headline, summary, draw, check)


def main(argv: Sequence[str] | None = None) -> None:
    configurator.run(Settings, STAGE.run, argv)


if __name__ == "__main__":
    main()
