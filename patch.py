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
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

if TYPE_CHECKING or not __package__:
    import cfg, checkpoint, configurator, exact, figures, judge, measures, report
else:
    from . import cfg, checkpoint, configurator, exact, figures, judge, measures, report


@dataclass(frozen=True)
class Settings:
    ckpt: tuple[str, ...] = ("out/demo",)  # runs to test
    num_samples: int = 100  # pairs for each level, with the same symbol and with another
    levels: tuple[int, ...] = ()  # of the subtrees; by default all between the root and the terminals
    max_start: int = 64  # a subtree has at most this many tokens before it, which keeps the passes short
    horizon: int = 20  # the most predictions that are scored after it
    out_dir: str | None = None  # for the results; by default the run's folder
    seed: int = 0  # for the pairs
    device: str = "auto"  # cpu, cuda or mps
    batch_mb: float | None = None  # memory for one batch; by default 200 on a CPU, and a quarter of a GPU's
    model: tuple[str, ...] = ()  # where a run's own class is, as my_net.py:Net; needed once for a run from elsewhere
    figures: report.Format = "png"  # png, pdf or svg

    def __post_init__(self) -> None:
        configurator.require(self, "num_samples levels", 2)
        configurator.require(self, "horizon batch_mb", 1)
        configurator.require(self, "max_start seed", 0)


Array = np.ndarray
Results = dict[Any, Any]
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
) -> list[Pair]:
    """Up to n pairs. There may be none: a symbol may have one subtree of each length, or no rival of its length.

    Each receiver comes from a string of its own. Its donor's subtree comes from another tree, and the grammar allows
    that subtree's symbol in that place.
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
    for pair, x, y, ours, theirs in zip(
        pairs, receivers, donors, exact.next_rows(g, receivers), exact.next_rows(g, donors), strict=True
    ):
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
    rise = measures.divergence(trial.receiver_rows, after) - measures.divergence(trial.receiver_rows, before)
    return rise[same].sum(), same.sum()


def _scored_rows(run: checkpoint.Run, batch: Sequence[Trial], logits: Tensor) -> list[Array]:
    logp = logits.float().log_softmax(-1)[..., list(run.vocabulary.ids)].cpu().double().numpy()
    return [rows[len(t.pair.donor) : len(t.donor) + 1] for t, rows in zip(batch, logp, strict=True)]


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
def measure(run: checkpoint.Run, some: Sequence[Trial]) -> Results:
    """score -> "mean" or "error" -> place -> (layers,). The scores are "moved", a share of the way, and "added_kl"."""
    scorers = {"moved": _moved, "added_kl": _added_kl}
    tallies = np.zeros((2, len(some), len(scorers), len(PLACES), run.gpt.state_shape[0]))  # sums, and their divisors
    for numbers in judge.by_length([t.receiver for t in some], judge.pass_size(run.gpt, run.batch_mb)):
        batch = [some[k] for k in numbers]
        for layer, place, before, after in _patches(run, batch):
            for (score, scorer), row in product(enumerate(scorers.values()), range(len(batch))):
                pair = batch[row].pair
                if PLACES[place](pair.start, len(pair.donor)):  # a pair with nothing to patch there has no say
                    cell = (numbers[row], score, list(PLACES).index(place), layer)
                    tallies[:, *cell] = scorer(batch[row], before[row], after[row])
    tallies[:, :, 0] *= tallies[1, :, 0].sum(0) > 1e-9 * len(some)  # rows that never differ leave no way to go
    found: Results = {}
    for name, means, errors in zip(scorers, *measures.ratio(*tallies), strict=True):
        found[name] = {"mean": dict(zip(PLACES, means, strict=True)), "error": dict(zip(PLACES, errors, strict=True))}
    return found


@torch.inference_mode()
def _require_editable(run: checkpoint.Run) -> None:
    """With all of another row's states at one layer, a model must give that row's logits. Else it goes round the patch."""
    gpt = run.gpt
    v = run.vocabulary
    receiver, donor = torch.tensor([[[v.bos, v.ids[-1]]], [[v.bos, v.ids[0]]]], device=gpt.device)
    wanted = gpt(donor)
    for layer, state in enumerate(gpt.hidden(donor, range(gpt.state_shape[0]))):
        miss = gpt.edited(receiver, partial(_swap, layer, state)) - wanted
        if miss.abs().max() > 0.01 * (gpt(receiver) - wanted).abs().max():
            raise configurator.Mistake(
                f"a change to state {layer} of {run.variant} does not decide its output: let forward take its last "
                "state from self.states(idx), and let that go on from each tensor that it yields, as examples/lstm.py does"
            )


def _levels(s: Settings, g: cfg.Grammar) -> Sequence[int]:
    if g.levels < 3 or not g.mean_length:
        raise configurator.Mistake(f"{g.name} has no level between the root and the terminals, so no subtree to swap")
    for level in s.levels:
        _require_level(g, level)
    return s.levels or range(g.levels - 1, 1, -1)


def study(s: Settings, run: checkpoint.Run) -> Results:
    """Under "another" and "same", for the donor's symbol: level -> the pairs, and `measure` for the model and its twin."""
    g = run.g
    room = min(run.gpt.config.block_size - 1, g.max_length)
    cases = list(product(("another", "same"), _levels(s, g)))
    models = run.with_twin()
    r: Results = {"grammar": g.name, "variant": run.variant, "step": run.step, "another": {}, "same": {}}
    for kind, level in tqdm(cases, str(run.folder), leave=False, disable=None):
        rng = cfg.random_stream(s.seed, f"pairs with {kind} symbol", level)
        pairs = minimal_pairs(g, level, s.num_samples, kind == "same", rng, s.max_start, room)
        some = trials(g, pairs, s.horizon, room)
        r[kind][level] = {"pairs": len(pairs)} | {who: measure(net, some) for who, net in models.items()}
    return r


# ------------------------------------------------------------------------------------------ tables

_SHOWN = {  # the score that answers each kind of pair
    "another": ("moved", "z.2f", "A subtree with another symbol: the share of the way to the donor's rows"),
    "same": ("added_kl", "z.4f", "A subtree with the same symbol: the KL added, in nats a token"),
}


def _summary(r: Results) -> str:
    """Where the symbol is, layer by layer: at the subtree's last token, or in the rest of it."""
    layers = len(next(iter(r["another"].values()))["model"]["moved"]["mean"]["all of it"])
    rows = [["level", "pairs", "tokens", "layer 0", *range(1, layers), "largest ±"]]
    for (level, found), place in product(r["another"].items(), ("last token", "the rest")):
        moved = found["model"]["moved"]
        values = [*moved["mean"][place], np.fmax.reduce(moved["error"][place])]
        rows.append([f"NT{level}", found["pairs"], place, *(report.plus_minus(x, math.nan, "z.2f") for x in values)])
    return "The share of a swap's effect that the donor's states carry, from 0 to 1\n" + report.table(rows)


def _table(kind: str, r: Results) -> str:
    """Every layer and place, with its standard error, and the twin's figure in brackets if there is a twin."""
    score, form, title = _SHOWN[kind]
    rows: list[list[Any]] = [["level", "pairs", "layer", *PLACES]]
    for level, found in r[kind].items():
        ours = found["model"][score]
        if "untrained" in found:
            rows[0][3:] = [f"{place} (untrained)" for place in PLACES]
        for layer in range(len(ours["mean"]["all of it"])):
            rows.append([f"NT{level}", found["pairs"], layer])
            for place in PLACES:
                cell = report.plus_minus(ours["mean"][place][layer], ours["error"][place][layer], form)
                if "untrained" in found and cell != "-":
                    cell += f" ({found['untrained'][score]['mean'][place][layer]:{form}})"
                rows[-1].append(cell)
    return f"{title}\n{report.table(rows)}"


def _tidy(r: Results) -> list[Results]:
    """Both tables, with one measurement to a row. What is undefined has no row."""
    rows = []
    for kind, (score, _, _) in _SHOWN.items():
        for (level, found), who, place in product(r[kind].items(), ("model", "untrained"), PLACES):
            if who not in found:
                continue
            case = {"model": who, "symbol": kind, "measure": score, "level": level, "pairs": found["pairs"]}
            if who == "untrained":
                case["step"] = 0
            means, errors = (found[who][score][part][place] for part in ("mean", "error"))
            for layer in np.flatnonzero(~np.isnan(means)):
                rows.append(case | {"tokens": place, "layer": layer, "value": means[layer], "error": errors[layer]})
    return rows


# ------------------------------------------------------------------------------------------ figure


def _draw_patches(path: Path, title: str, r: Results) -> None:
    """Curves by layer: a row for each kind of pair, and a column for each place but the check, "before it"."""
    places = [place for place in PLACES if place != "before it"]
    units = {"another": "another symbol:\nshare of the swap's effect", "same": "same symbol:\nKL added, nats a token"}
    title += ": the donor's states at one layer and some tokens of a subtree"
    with report.page(path, title, (2, len(places)), (1.75, 1.8), sharex=True, sharey="row") as axes:
        for row, (kind, unit) in zip(axes, units.items(), strict=True):
            score = _SHOWN[kind][0]
            for (ax, place), (level, found) in product(zip(row, places, strict=True), sorted(r[kind].items())):
                mean, error = (found["model"][score][part][place] for part in ("mean", "error"))
                report.curve(ax, range(len(mean)), mean, error, **report.level_style(level))
                if "untrained" in found:
                    ax.plot(found["untrained"][score]["mean"][place], ":", color="0.5", linewidth=0.8, zorder=1)
                ax.set_xticks(range(0, len(mean), 1 + len(mean) // 7))
            row[0].set_ylabel(unit)
        for top, bottom, place in zip(*axes, places, strict=True):
            top.set_title(place)
            bottom.set_xlabel("layer")
        if "untrained" in found:
            axes[0, 0].plot([], ":", color="0.5", label="untrained")
        report.legend(axes[0, 0])


# --------------------------------------------------------------------------------------- the stage


def _compare(s: Settings, runs: Sequence[checkpoint.Run], results: Sequence[Results], folder: Path) -> None:
    """One number a level for each group of seeds; and curves, if the runs differ in one number."""
    peaks = []
    for r in results:
        by_level = {level: found["model"]["moved"]["mean"]["last token"] for level, found in r["another"].items()}
        peaks.append({f"NT{level}": np.fmax.reduce(by_level[level]) for level in sorted(by_level)})

    names = sorted({name for peak in peaks for name in peak}, key=cfg.natural)
    groups = figures.groups(runs)
    rows = [["model", *names]]
    for group in groups:
        spreads = [figures.spread([peaks[k].get(name, math.nan) for k in group.members]) for name in names]
        rows.append([group.label, *(report.plus_minus(mean, spread, "z.2f") for mean, spread in spreads)])
    title = "The share of a swap's effect at the last token, in the layer where it is largest"
    print(f"{title}\n{report.table(rows)}" + (figures.SPREAD if len(groups) < len(runs) else ""))

    figures.write_runs(folder / "patch_runs.csv", runs, [_tidy(r) for r in results])
    figures.sweep(folder / f"patch_compare.{s.figures}", title, runs, {"share": peaks})
    report.say(f"the comparison is in {folder / 'patch_runs.csv'}")


def patch(s: Settings) -> None:
    runs = checkpoint.load_all(s.ckpt, True, s.model, s.batch_mb)
    for run in runs:
        _levels(s, run.g)
        judge.check_layer_0(run)
        _require_editable(run)

    folders, top = report.folders([run.folder for run in runs], s.out_dir)
    results = []
    for run, folder in zip(checkpoint.in_turn(runs, s.device), folders, strict=True):
        r = study(s, run)
        results.append(r)
        title = f"{run.variant} on {run.g.name}, step {run.step}"
        tables = [f"{title}. Layer 0 is the embeddings; ± is one standard error", *(_table(kind, r) for kind in _SHOWN)]
        report.conclude(folder / "patch", s, r, _tidy(r), "\n".join(tables))
        _draw_patches(folder / f"patch.{s.figures}", title, r)
        if len(runs) == 1:
            print(f"{title}\n{_summary(r)}")
    if len(runs) > 1:
        _compare(s, runs, results, top)


def main(argv: Sequence[str] | None = None) -> None:
    configurator.run(Settings, patch, argv)


if __name__ == "__main__":
    main()
