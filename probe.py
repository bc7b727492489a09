"""Section 4: is the parse tree in the hidden states? Linear probes for ancestors and boundaries.

python probe.py --ckpt out/demo
python probe.py --ckpt out/demo --layers all --snapshots true
python probe.py --ckpt out/demo --target belief       regress the exact posterior instead
python probe.py --ckpt out/a out/b                    the comparison table
python probe.py config/probe_paper.py --ckpt out/cfg3f
"""

import math
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, product
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

if TYPE_CHECKING or not __package__:
    import cfg, checkpoint, configurator, data, exact, judge, measures, readout, report
else:
    from . import cfg, checkpoint, configurator, data, exact, judge, measures, readout, report

__getattr__ = report._moved(figures="show=_show_levels")
Mask = Literal["full", "tridiagonal", "diagonal"]


@dataclass(frozen=True)
class Settings:
    ckpt: tuple[str, ...] = ("out/demo",)  # runs to probe
    layers: tuple[str, ...] = ("best", "last")  # best, last, all, or numbers: 0 is the embeddings
    masks: tuple[Mask, ...] = ("full", "tridiagonal", "diagonal")  # any of these three
    snapshots: bool = False  # also probe each of the run's snapshots, with the first mask
    num_samples: int = 1000  # test strings, which no probe is fitted on
    save: str | None = None  # also write the test strings' hidden states and labels to this .npz
    solver: Literal["auto", "lbfgs", "adamw"] = "auto"  # auto is lbfgs, unless a setting of adamw is changed
    fit_samples: int | None = None  # lbfgs: strings to fit on; by default 2000, or 6000 from width 512
    heads: int | None = None  # adamw: H; by default 8, or 16 for a model of width 512 or more
    position_size: int | None = None  # adamw: d'; by default 4 H
    batch_size: int | None = None  # adamw: strings in a step; by default about 1300 tokens on a CPU, and 60 on a GPU
    max_iters: int = 3000  # adamw: the most steps
    settle: bool = True  # adamw: once accuracy has settled, let the rate fall over half as many steps again
    whiten: bool = False  # decorrelate the states before adamw; lbfgs always does
    learning_rate: float = 0.01  # adamw: it falls linearly to 0 over the last third
    weight_decay: float = 0.001  # adamw: its weight decay
    out_dir: str | None = None  # for the results; by default the run's folder
    seed: int = 0  # for the probes and their strings
    device: str = "auto"  # cpu, cuda or mps
    batch_mb: float | None = None  # memory for one batch; by default 200 on a CPU, and a quarter of a GPU's
    model: tuple[str, ...] = ()  # where a run's own class is, as my_net.py:Net; needed once for a run from elsewhere
    target: str = "tree"  # the true ancestors and boundaries; or belief or ending, which beliefs.py regresses
    figures: report.Format = "png"  # the format of the figures

    def __post_init__(self) -> None:
        configurator.require(self, "batch_mb", 1)
        configurator.require(self, "num_samples heads position_size batch_size max_iters", 1)
        configurator.require(self, "fit_samples", 10)
        configurator.require(self, "learning_rate weight_decay seed", 0)
        if self.save and len(self.ckpt) > 1:
            raise configurator.Mistake("--save takes one run at a time")
        if self.target != "tree" and self.target not in cfg._beside("beliefs").TARGETS:
            raise configurator.Mistake(f"--target is one of tree, {', '.join(cfg._beside('beliefs').TARGETS)}")
        if self.target != "tree" and (_solver(self) == "adamw" or self.masks != Settings.masks):
            raise configurator.Mistake(f"--target {self.target} is solved on one state: it takes no --masks or adamw")
        if self.solver == "lbfgs" and (changed := _for_adamw(self)):
            raise configurator.Mistake(f"--{changed[0]} is a setting of --solver adamw: leave one of the two out")
        if self.fit_samples and _solver(self) == "adamw":
            raise configurator.Mistake("--fit_samples is a setting of --solver lbfgs: adamw always draws fresh strings")


def _for_adamw(s: Settings) -> list[str]:
    """The settings of the learned probe that are not at their defaults."""
    keys = "heads position_size batch_size max_iters settle learning_rate weight_decay".split()
    return [key for key in keys if getattr(s, key) != getattr(Settings, key)]


def _solver(s: Settings) -> str:
    if s.solver == "auto":
        return "adamw" if _for_adamw(s) else "lbfgs"
    return s.solver


Array = np.ndarray
Results = dict[Any, Any]
MASKS = ("diagonal", "tridiagonal", "full")  # each contains the one before
MEASURES = {
    "ancestor": "ancestors at all positions",
    "ancestor_at_boundary": "ancestors at boundaries",
    "boundary": "boundaries: accuracy",
    "precision": "boundaries: precision",
    "recall": "boundaries: recall",
}
_MEASURES = MEASURES | {"fitted_everywhere": "at boundaries, if fitted on all positions"}
_BASELINES = {
    "majority": "majority class",
    "ceiling": "ceiling given the string",
    "prefix_ceiling": "ceiling given the prefix",
}

# ------------------------------------------------------------------------------- labels and scores


class Examples(NamedTuple):
    strings: list[Array]
    labels: list[cfg.Labels]


def draw(g: cfg.Grammar, n: int, rng: np.random.Generator) -> Examples:
    strings, trees = cfg.sample_trees(g, n, rng, g.max_length)
    return Examples(strings, trees.labels(g).split(trees.lengths))


def classes(g: cfg.Grammar) -> list[Array]:
    """The symbols that an ancestor can be, for each level 2 ... L - 1."""
    inner = np.arange(g.root, len(g.symbols))
    return [inner[g.level[inner] == level] if g.layered else inner for level in range(2, g.levels)]


def tally(labels: cfg.Labels, ancestor: Array, boundary: Array, at_boundary: Array | None = None) -> Array:
    """One string's (hits, chances) for each measure and level, from predictions of shape (levels, tokens)."""
    symbols = labels.symbols[1:-1]
    ends = labels.boundaries[1:-1]
    everywhere = np.ones_like(ends)
    if at_boundary is None:
        at_boundary = ancestor
    pairs = [  # in the order of MEASURES
        (ancestor == symbols, everywhere),
        ((at_boundary == symbols) & ends, ends),
        (boundary == ends, everywhere),
        (boundary & ends, boundary & everywhere),
        (boundary & ends, ends),
    ]
    return np.array(pairs).sum(-1).swapaxes(0, 1)  # (2, measures, levels)


def _tally_probes(labels: cfg.Labels, ancestor: Array, boundary: Array, at_boundary: Array) -> Array:
    """The tally with one more measure: how the probe that was fitted on all positions does at boundaries."""
    fitted_everywhere = tally(labels, ancestor, boundary)[:, 1:2]
    return np.concatenate([tally(labels, ancestor, boundary, at_boundary), fitted_everywhere], 1)


def scores(tallies: Sequence[Array]) -> Results:
    """measure -> level -> fraction, and the same for the standard errors over strings."""
    hits, chances = np.stack(tallies, 1)
    results = {}
    for name, mean, error in zip(_MEASURES, *measures.ratio(hits, chances), strict=False):
        results[name] = dict(enumerate(mean.tolist(), 2))
        results[name + "_error"] = dict(enumerate(error.tolist(), 2))
    return results


def _majority(g: cfg.Grammar, seed: int, test: Examples) -> Results:
    """The scores of always giving each level's commonest answer."""
    seen = cfg.Labels.joined(draw(g, 500, data.random_stream(seed, "majority")).labels)
    symbols, ends = seen.symbols[1:-1], seen.boundaries[1:-1]
    ancestor = np.array([[np.bincount(row, minlength=1).argmax()] for row in symbols])
    boundary = ends.mean(1, keepdims=True) > 0.5
    at_ends = [row[end] for row, end in zip(symbols, ends, strict=True)]
    at_boundary = np.array([[np.bincount(row, minlength=1).argmax()] for row in at_ends])
    return scores([tally(labels, ancestor, boundary, at_boundary) for labels in test.labels])


def _ceiling(g: cfg.Grammar, test: Examples, prefix: bool) -> Results:
    """The scores of the exact posterior's best guess, given the whole string or the tokens so far."""
    levels = classes(g)
    tallies = []
    for first in range(0, len(test.strings), 200):
        posteriors = exact.posteriors(g, test.strings[first : first + 200], prefix)
        for labels, p in zip(test.labels[first:], posteriors, strict=False):
            ancestor = np.array([level[p.ancestor[:, level].argmax(1)] for level in levels])
            boundary = np.array([p.boundary[:, level].sum(1) > 0.5 for level in levels])
            at_boundary = np.array([level[p.boundary[:, level].argmax(1)] for level in levels])
            tallies.append(tally(labels, ancestor, boundary, at_boundary))
    # Precision and recall trade against each other, so neither has a ceiling.
    return {key: x for key, x in scores(tallies).items() if not key.startswith(("precision", "recall"))}


def baselines(s: Settings, g: cfg.Grammar, test: Examples) -> Results:
    """The majority class and, from the exact posteriors, the predictions that no probe can beat."""
    results = {"majority": _majority(g, s.seed, test)}
    if g.layered:
        results["ceiling"] = _ceiling(g, test, prefix=False)
        results["prefix_ceiling"] = _ceiling(g, test, prefix=True)
    return results


# ----------------------------------------------------------------------------------- hidden states

_STATES_KEPT = 1.2e9  # bytes: layers share a pass of the model while their states fit in this


@torch.no_grad()
def states(run: checkpoint.Run, strings: Sequence[Array], layers: Sequence[int]) -> tuple[Tensor, Tensor]:
    """(layers, B, T, C) at the strings' own tokens, without BOS and EOS, and the strings' lengths."""
    lengths = torch.tensor([len(string) for string in strings], device=run.gpt.device)
    idx = run.vocabulary.pad(strings).to(run.gpt.device)
    return run.gpt.hidden(idx, layers, lengths + 2)[:, :, 1:-1], lengths


def _passes(run: checkpoint.Run, strings: Sequence[Array]) -> Iterator[list[int]]:
    return judge.by_length(strings, judge.pass_size(run.gpt, run.batch_mb, logits=False))


def _unpadded(run: checkpoint.Run, strings: Sequence[Array], layers: Sequence[int]) -> dict[int, Tensor]:
    """For each layer, the states of all the strings end to end: (tokens, C)."""
    edges = np.cumsum([0, *map(len, strings)]).tolist()
    found = {layer: torch.empty(edges[-1], run.gpt.state_shape[1], device=run.gpt.device) for layer in layers}
    for batch in tqdm(list(_passes(run, strings)), "states", leave=False, disable=None):
        hidden, _ = states(run, [strings[k] for k in batch], layers)
        for layer, padded in zip(layers, hidden, strict=True):
            for k, x in zip(batch, padded, strict=True):
                found[layer][edges[k] : edges[k + 1]] = x[: len(strings[k])]
    return found


def _layer_by_layer(run: checkpoint.Run, strings: Sequence[Array], layers: Sequence[int]) -> Iterator[Tensor]:
    """Each layer's `_unpadded` states in turn. It keeps none that it has handed over, so the caller can free them."""
    layer_bytes = 4 * sum(map(len, strings)) * run.gpt.state_shape[1]
    together = max(1, int(_STATES_KEPT / max(1, layer_bytes)))
    for first in range(0, len(layers), together):
        some = layers[first : first + together]
        found = _unpadded(run, strings, some)
        for layer in some:
            yield found.pop(layer)


def save_states(path: Path, run: checkpoint.Run, layers: Sequence[int], test: Examples) -> None:
    """An .npz with the strings end to end. The states are streamed into it, since they may not fit in memory."""
    lengths = np.array([len(string) for string in test.strings])
    labels = cfg.Labels.joined(test.labels)
    arrays: Results = {"layers": layers, "lengths": lengths, "tokens": np.concatenate(test.strings)}
    arrays |= {"columns": run.g.columns, "symbols": run.g.symbols, "deepest": labels.deepest}
    arrays |= {"ancestors": labels.symbols.T, "indices": labels.indices.T, "boundaries": labels.boundaries.T}
    if run.g.layered:
        found = exact.posteriors(run.g, test.strings, prefix=True)
        arrays["posteriors"] = np.concatenate([p.ancestor for p in found], dtype=np.float32)
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "wb") as file:
        np.savez(file, **arrays)

    rows = max(1, judge.pass_size(run.gpt, run.batch_mb, logits=False) // (lengths.max() + 2))
    with zipfile.ZipFile(path, "a") as archive, archive.open("hidden.npy", "w", force_zip64=True) as entry:
        shape = (int(lengths.sum()), len(layers), run.gpt.state_shape[1])
        np.lib.format.write_array_header_1_0(entry, {"descr": "<f4", "fortran_order": False, "shape": shape})
        for first in range(0, len(lengths), rows):
            hidden, _ = states(run, test.strings[first : first + rows], layers)
            by_string = hidden.permute(1, 2, 0, 3).cpu().numpy()  # (B, T, layers, C)
            for x, n in zip(by_string, lengths[first:], strict=False):
                entry.write(x[:n].astype("<f4").tobytes())
    report.say(f"wrote {path}")


# ------------------------------------------------------------------------------- the solved probe
# The weights over positions are fixed windows. What is left is a softmax regression, which L-BFGS solves.


class _Tokens:
    """The labels of strings laid end to end, as classes counted from 0 within each level."""

    def __init__(self, g: cfg.Grammar, examples: Examples) -> None:
        labels = cfg.Labels.joined(examples.labels)
        lengths = np.array([len(string) for string in examples.strings])
        self.lengths = torch.tensor(lengths)
        self.sizes = [len(level) for level in classes(g)]
        self.base = np.array([level[:1] for level in classes(g)])  # (levels, 1) the symbol of class 0
        self.ancestors = labels.symbols[1:-1] - self.base  # (levels, tokens)
        self.ends = labels.boundaries[1:-1]  # (levels, tokens)
        kept_back = math.ceil(readout._CHECKED * len(lengths))
        self.checks = np.arange(lengths.sum()) >= lengths[:-kept_back].sum()  # (tokens,) whole strings


def _fit_samples(s: Settings, run: checkpoint.Run) -> int:
    return s.fit_samples or (6000 if run.gpt.state_shape[1] >= 512 else 2000)


def _budget(run: checkpoint.Run) -> int:
    """About how many tokens a fit is given: 32 for each feature, if they fit in 4 GB."""
    features = run.gpt.state_shape[1] * len(readout.spans("full", run.g.mean_length))
    return min(max(20_000, 32 * features), 1_000_000_000 // features)


class _Layer:
    """The probes of one layer. Its states of the fitting strings are large, so they are whitened and summed in place."""

    def __init__(self, hidden: Tensor, tokens: _Tokens, spans: Sequence[tuple[int, int]], seed: int) -> None:
        self.tokens = tokens
        self.spans = spans
        self.seed = seed
        self.mean, self.matrix = readout.whitener(hidden[:: 1 + len(hidden) // 50_000], readout._FLOOR)
        for block in hidden.split(4096):
            block[:] = (block - self.mean) @ self.matrix
        self.windows = readout.Windows(hidden, tokens.lengths.to(hidden.device), overwrite=True)

    def sampled(self, y: Array, chance: Array) -> readout.Cases:
        """Take each token with its `chance`, weighted by 1 / chance so that the loss is that of all of them."""
        chosen = np.flatnonzero(data.random_stream(self.seed, "positions").random(len(chance)) < chance)
        if not len(chosen):
            raise configurator.Mistake("too few of the fitting strings have tokens: raise --fit_samples")
        weight = 1 / chance[chosen]
        device = self.mean.device
        return readout.Cases(
            self.windows.at(torch.tensor(chosen, device=device), self.spans),
            torch.tensor(y[:, chosen], dtype=torch.long, device=device),
            torch.tensor(weight / weight.sum(), dtype=torch.float32, device=device),
        )

    def split(self, y: Array, chance: Array) -> tuple[readout.Cases, readout.Cases]:
        """The cases to fit and those that choose the penalty, for the answers y (questions, tokens)."""
        checks = self.tokens.checks
        return self.sampled(y, chance * ~checks), self.sampled(y, (2 * chance).clip(max=1) * checks)

    def everywhere(self, budget: int) -> tuple[readout.Cases, readout.Cases]:
        """Each level's ancestor and then each level's boundary, at all positions."""
        t = self.tokens
        chance = np.full(len(t.checks), budget / len(t.checks))
        for ends in t.ends:  # high boundaries are rare, so take more than their share
            chance[ends] = np.maximum(chance[ends], budget / 10 / ends.sum())
        return self.split(np.concatenate([t.ancestors, t.ends]), chance.clip(max=1))

    def at_boundaries(self, row: int, budget: int) -> tuple[readout.Cases, readout.Cases]:
        """One level's ancestor, at that level's boundaries."""
        ends = self.tokens.ends[row]
        return self.split(self.tokens.ancestors[[row]], ends * min(1, budget / 4 / max(1, ends.sum())))

    def solve(self, widest: str, budget: int) -> None:
        """For this mask and the narrower ones: each level's ancestor, then boundary, then ancestor at boundaries."""
        sizes = self.tokens.sizes
        width = len(self.mean)
        parts = []
        for row, size in enumerate(sizes):
            parts.append(readout._solve_nested(*self.at_boundaries(row, budget), [size], widest, width))

        # The largest fit comes last, when the states can be freed.
        fit, check = self.everywhere(budget)
        del self.windows
        parts.insert(0, readout._solve_nested(fit, check, sizes + [2] * len(sizes), widest, width))
        self.by_mask = {mask: readout.joined([part[mask] for part in parts]) for mask in parts[0]}


def solved(s: Settings, run: checkpoint.Run, layers: Sequence[int], masks: Sequence[str], test: Examples) -> Results:
    """layer -> mask -> scores."""
    fit = draw(run.g, _fit_samples(s, run), data.random_stream(s.seed, "probe"))
    tokens = _Tokens(run.g, fit)
    widest = max(masks, key=MASKS.index)
    spans = readout.spans(widest, run.g.mean_length)
    hidden = _layer_by_layer(run, fit.strings, layers)
    probes = {}
    for layer in tqdm(layers, "solving", leave=False, disable=None):
        probes[layer] = _Layer(next(hidden), tokens, spans, s.seed)
        probes[layer].solve(widest, _budget(run))

    # Score the test strings as they come, so that their number costs no memory.
    tallies = defaultdict(list)
    for batch in tqdm(list(_passes(run, test.strings)), "scoring", leave=False, disable=None):
        padded, _ = states(run, [test.strings[k] for k in batch], layers)  # (layers, B, T, C)
        for (layer, fitted), (row, k) in product(probes.items(), enumerate(batch)):
            x = padded[layers.index(layer), row, : len(test.strings[k])]  # (tokens, C)
            features = readout._features((x - fitted.mean) @ fitted.matrix, spans)
            for mask in masks:
                ancestor, boundary, at_boundary = np.split(fitted.by_mask[mask].predict(features).cpu().numpy(), 3)
                guesses = (ancestor + tokens.base, boundary > 0, at_boundary + tokens.base)
                tallies[layer, mask].append(_tally_probes(test.labels[k], *guesses))
    return {layer: {mask: scores(tallies[layer, mask]) for mask in masks} for layer in layers}


def best_layer(s: Settings, run: checkpoint.Run) -> int:
    """The layer whose diagonal probe errs least at boundaries, over all levels. No test string has a say in it."""
    fit = draw(run.g, min(400, s.fit_samples or 400), data.random_stream(s.seed, "best layer"))
    tokens = _Tokens(run.g, fit)
    depth, width = run.gpt.state_shape
    budget = min(_budget(run), 100 * width)
    errors = [0.0] * depth
    for number, hidden in enumerate(_layer_by_layer(run, fit.strings, range(depth))):
        layer = _Layer(hidden, tokens, readout.spans("diagonal", 0), s.seed)
        for row, size in enumerate(tokens.sizes):
            linear = readout.solve(*layer.at_boundaries(row, budget), [size])
            ((wrong, _),) = linear.faults(layer.sampled(tokens.ancestors[[row]], tokens.ends[row] * tokens.checks))
            errors[number] += wrong
    return min(reversed(range(depth)), key=errors.__getitem__)  # a tie goes to the later layer


# ------------------------------------------------------------------------------ the learned probe
# All of equation 4.2 is trained with AdamW, as in the paper.

WINDOW = 100  # steps over which accuracy is averaged to see whether it has settled


def whiteners(s: Settings, run: checkpoint.Run, layers: Sequence[int]) -> dict[int, tuple[Tensor, Tensor]]:
    n = math.ceil(max(4000, 10 * run.gpt.state_shape[1]) / run.g.mean_length)
    strings = cfg.sample(run.g, n, data.random_stream(s.seed, "whiten"), run.g.max_length)
    return {layer: readout.whitener(x) for layer, x in _unpadded(run, strings, layers).items()}


def _learned_shape(s: Settings, run: checkpoint.Run) -> tuple[int, int, int]:
    """A probe's positions, heads H and position size d'."""
    heads = s.heads or (16 if run.gpt.state_shape[1] >= 512 else 8)
    return judge.length_limit(run.g), heads, s.position_size or 4 * heads


class Reading(NamedTuple):
    """What the probes of one layer and mask make of some strings."""

    key: tuple[int, str]
    batch: list[int]  # which strings
    loss: Tensor  # summed over tokens and levels
    ancestors: Tensor  # (B, T, levels) symbols
    boundaries: Tensor  # (B, T, levels)
    hits: Tensor  # the ancestors that are right, averaged over levels
    at_boundary: Tensor | None = None  # (B, T, levels) symbols, from the probe that is fitted at boundaries


class Probes(torch.nn.Module):
    """For each layer and mask: the paper's G for ancestors, its G' for boundaries, and a G fitted at boundaries."""

    def __init__(self, s: Settings, run: checkpoint.Run, layers: Sequence[int], masks: Sequence[str]) -> None:
        super().__init__()
        self.run = run
        self.layers = layers
        self.keys = list(product(layers, masks))
        self.sizes = [len(level) for level in classes(run.g)]
        self.base = torch.tensor([level[0] for level in classes(run.g)], device=run.gpt.device)  # each level's class 0
        self.white = whiteners(s, run, layers) if s.whiten else {}

        width = run.gpt.state_shape[1]
        shape = _learned_shape(s, run)

        def one_each(outputs: int) -> torch.nn.ModuleList:
            return torch.nn.ModuleList(readout.Probe(width, outputs, *shape, mask) for _, mask in self.keys)

        self.ancestor = one_each(sum(self.sizes))
        self.boundary = one_each(len(self.sizes))
        self.at_boundary = one_each(sum(self.sizes))

    def _classify(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """From logits (B, T, classes): each level's summed loss, and the likeliest symbols (B, T, levels)."""
        by_level = logits.mT.contiguous().split(self.sizes, 1)
        pairs = zip(by_level, targets.unbind(-1), strict=True)
        losses = [F.cross_entropy(x, y, ignore_index=data.IGNORE, reduction="sum") for x, y in pairs]
        return torch.stack(losses), torch.stack([x.max(1).indices for x in by_level], -1) + self.base

    def forward(self, examples: Examples) -> Iterator[Reading]:
        """One pass of the model serves all the probes. They come one at a time, so that memory stays bounded."""
        device = self.run.gpt.device
        for batch in _passes(self.run, examples.strings):
            hidden, lengths = states(self.run, [examples.strings[k] for k in batch], self.layers)
            if not hidden.size(2):
                continue
            by_layer = dict(zip(self.layers, hidden, strict=True))
            for layer, (mean, matrix) in self.white.items():
                by_layer[layer] = (by_layer[layer] - mean) @ matrix

            # The labels, each (B, T, levels). Symbol 0 pads.
            labels = [examples.labels[k] for k in batch]
            symbols = pad_sequence([torch.tensor(x.symbols[1:-1].T) for x in labels], True).to(device)
            ends = pad_sequence([torch.tensor(x.boundaries[1:-1].T) for x in labels], True).to(device)
            real = symbols > 0
            targets = torch.where(real, symbols - self.base, data.IGNORE)
            end_targets = torch.where(ends, targets, data.IGNORE)
            rarity = lengths.sum() / ends.sum((0, 1)).clamp(min=1)  # so that every level's boundaries weigh the same

            for k, key in enumerate(self.keys):
                x = by_layer[key[0]]
                losses, guess = self._classify(self.ancestor[k](x, lengths), targets)
                end_losses, end_guess = self._classify(self.at_boundary[k](x, lengths), end_targets)
                odds = self.boundary[k](x, lengths)
                loss = F.binary_cross_entropy_with_logits(odds, ends.float(), real.float(), reduction="sum")
                loss = loss + losses.sum() + end_losses @ rarity
                hits = (guess == symbols).sum() / len(self.sizes)
                yield Reading(key, batch, loss, guess, odds > 0, hits, end_guess)


def train_probes(s: Settings, probes: Probes, name: str) -> tuple[int, bool]:
    """Every batch is fresh, so accuracy on it is already held out. Returns the steps taken, and whether it settled."""
    g = probes.run.g
    on_cpu = probes.run.gpt.device.type == "cpu"
    size = s.batch_size or (max(4, round(1300 / g.mean_length)) if on_cpu else 60)
    window = WINDOW * math.ceil(math.sqrt(max(1, 24 / size)))  # fewer strings a step need more steps for a steady mean
    optimizer = torch.optim.AdamW(
        probes.parameters(), s.learning_rate, (0.9, 0.98), weight_decay=s.weight_decay, fused=True
    )
    end = s.max_iters
    settled = False
    hits, before = np.zeros((2, len(probes.keys)))  # for each layer and mask
    tokens = 0
    for step in tqdm(range(s.max_iters), name, leave=False, disable=None):
        if step == end:
            break
        examples = draw(g, size, data.random_stream(s.seed, "probe", step))
        for reading in probes(examples):
            (reading.loss / (size * g.mean_length)).backward()
            hits[probes.keys.index(reading.key)] += float(reading.hits)
        tokens += sum(map(len, examples.strings))
        optimizer.param_groups[0]["lr"] = s.learning_rate * min(1, 3 * (end - step) / end)
        optimizer.step()
        optimizer.zero_grad()

        # Once no probe gains any more, go on for half as long again while the rate falls.
        if (step + 1) % window == 0:
            accuracy = hits / max(1, tokens)
            if s.settle and not settled and (accuracy - before).max() < 0.002:
                end = min(end, (step + 1) * 3 // 2)
                settled = True
            before = accuracy
            hits = np.zeros_like(hits)
            tokens = 0
    return end, settled


def learned(
    s: Settings, run: checkpoint.Run, layers: Sequence[int], masks: Sequence[str], test: Examples
) -> tuple[Results, int, bool]:
    """The scores, the steps taken, and whether accuracy had settled."""
    torch.manual_seed(s.seed)
    probes = Probes(s, run, layers, masks).to(run.gpt.device)
    precision = torch.get_float32_matmul_precision()
    if run.gpt.device.type == "cuda" and not s.whiten:  # TF32 is faster, but whitening would magnify its rounding
        torch.set_float32_matmul_precision("high")
    try:
        steps, settled = train_probes(s, probes, f"probes at step {run.step}")
    finally:
        torch.set_float32_matmul_precision(precision)

    tallies = defaultdict(list)
    with torch.no_grad():
        for reading in probes(test):
            answers = [x.cpu().numpy() for x in (reading.ancestors, reading.boundaries, reading.at_boundary)]
            for row, k in enumerate(reading.batch):
                guesses = [x[row, : len(test.strings[k])].T for x in answers]  # each (levels, tokens)
                tallies[reading.key].append(_tally_probes(test.labels[k], *guesses))
    results = {layer: {mask: scores(tallies[layer, mask]) for mask in masks} for layer in layers}
    return results, steps, settled


# --------------------------------------------------------------------------------------- measuring


def _shortfalls(by_layer: Results) -> list[str]:
    """Where a mask reads less than a narrower one, which it contains, by over two standard errors."""
    found = []
    for layer, by_mask in by_layer.items():
        masks = [mask for mask in MASKS if mask in by_mask]
        for (narrow, wide), key in product(combinations(masks, 2), ("ancestor", "ancestor_at_boundary", "boundary")):
            for level, reached in by_mask[narrow][key].items():
                gap = reached - by_mask[wide][key][level]
                error = math.hypot(*(by_mask[mask][key + "_error"][level] for mask in (narrow, wide)))
                if gap > max(2 * error, 0.001):
                    found.append(f"layer {layer}, {key} at NT{level}: {wide} is {100 * gap:.1f} points below {narrow}")
    return found


def measure(s: Settings, run: checkpoint.Run, layers: Sequence[int], masks: Sequence[str], test: Examples) -> Results:
    """Fit probes to one model, and score them. Under "layers" is layer -> mask -> scores."""
    if _solver(s) == "lbfgs":
        by_layer, steps, settled = solved(s, run, layers, masks, test), 0, True
    else:
        by_layer, steps, settled = learned(s, run, layers, masks, test)
    if s.settle and not settled:
        report.say(f"note: the probes of step {run.step} had not settled after {steps} steps: raise --max_iters")
    return {"probe_steps": steps, "settled": settled, "not_converged": _shortfalls(by_layer), "layers": by_layer}


def _margins(model: Results, untrained: Results) -> Results:
    """layer -> mask -> measure -> level -> the model's score minus its twin's, with errors as if independent."""
    margins: Results = {layer: {mask: {} for mask in model[layer]} for layer in model}
    for layer in model:
        for mask, key in product(model[layer], _MEASURES):
            ours, twin, margin = model[layer][mask], untrained[layer][mask], margins[layer][mask]
            errors = key + "_error"
            margin[key] = {level: ours[key][level] - twin[key][level] for level in ours[key]}
            margin[errors] = {level: math.hypot(ours[errors][level], twin[errors][level]) for level in ours[key]}
    return margins


def _named_layers(s: Settings, run: checkpoint.Run) -> tuple[set[int], bool]:
    """The layers that the settings name, and whether they ask for the best one too."""
    depth = run.gpt.state_shape[0] - 1
    choices = {str(layer): [layer] for layer in range(depth + 1)}
    choices |= {"all": list(range(depth + 1)), "last": [depth], "-1": [depth], "best": []}
    words = " ".join(s.layers).replace(",", " ").split()
    if not words or set(words) - choices.keys():
        raise configurator.Mistake(f"--layers takes best, last, all, or numbers from 0 to {depth}")
    return {layer for word in words for layer in choices[word]}, "best" in words


def _chosen_layers(s: Settings, run: checkpoint.Run) -> tuple[list[int], int | None]:
    """The layers to probe, and the best layer if it is asked for."""
    layers, with_best = _named_layers(s, run)
    if not with_best:
        return sorted(layers), None
    best = best_layer(s, run)
    return sorted(layers | {best}), best


def _require_probeable(s: Settings, run: checkpoint.Run) -> None:
    g = run.g
    if s.target != "tree" and not g.layered:
        raise configurator.Mistake(f"beliefs are by level, and {g.name} has no levels")
    if g.levels < 3 or not g.mean_length:
        raise configurator.Mistake(f"{g.name} has no level between the root and the terminals: nothing to probe")
    if s.snapshots:
        checkpoint.require_snapshots(run)
    _named_layers(s, run)


def _memory(s: Settings, run: checkpoint.Run) -> float:
    """About how many bytes the device must hold at the peak."""
    width = run.gpt.state_shape[1]
    named, with_best = _named_layers(s, run)
    layers = len(named) + with_best
    models = 2 * sum(p.nbytes for p in run.gpt.parameters())
    batch = judge.at_once(1, run.gpt.device, run.batch_mb)
    if _solver(s) == "adamw":  # three probes for each layer and mask; each weight has a gradient and two moments
        return models + batch + 3 * layers * len(s.masks) * 16 * math.prod(_learned_shape(s, run))

    tokens = _fit_samples(s, run) * run.g.mean_length
    held = max(4 * tokens * width, min(4 * tokens * width * layers, _STATES_KEPT))
    features = width * len(readout.spans(max(s.masks, key=MASKS.index), run.g.mean_length))
    cases = min(tokens, 1.35 * _budget(run))  # rare boundaries and the checks come on top of the budget
    return models + held + max(batch, 4 * cases * features + 8 * features**2)


def _measure_run(s: Settings, run: checkpoint.Run) -> Results:
    """The contents of probe.json."""
    layers, best = _chosen_layers(s, run)
    top = layers[-1]
    test = draw(run.g, s.num_samples, data.random_stream(s.seed, "test"))
    if s.save:  # the best layer is our choice, so it is saved only if it is asked for
        save_states(Path(s.save), run, [top] if s.layers == Settings.layers else layers, test)

    # The model and its untrained twin get the same probes, on the same strings.
    r: Results = {"grammar": run.g.name, "variant": run.variant, "step": run.step}
    r |= {"solver": _solver(s), "layer": top, "best_layer": best}
    r |= baselines(s, run.g, test)
    for who, subject in run.with_twin().items():
        r[who] = measure(s, subject, layers, s.masks, test)
    if "untrained" in r:
        r["margin"] = _margins(r["model"]["layers"], r["untrained"]["layers"])
    if not run.gpt.config.causal and (scorer := judge.masked_scorer(run, min(200, s.num_samples), s.seed)):
        r["masked"] = scorer()

    # So does each snapshot, at one layer and with one mask.
    if s.snapshots:
        r["snapshots"] = {}
        r["tokens"] = {run.step: run.tokens}
        for earlier in run.earlier(s.model):
            r["snapshots"][earlier.step] = measure(s, earlier, [top], s.masks[:1], test)["layers"][top][s.masks[0]]
            r["tokens"][earlier.step] = earlier.tokens
    return r


# ------------------------------------------------------------------------------------------ tables

_Rows = dict[str, dict[int, float]]  # name -> level -> fraction


def lines(r: Results) -> dict[str, Results]:
    """The scores of each mask, of the twin and of the baselines, at the highest layer probed."""
    rows = dict(r["model"]["layers"][r["layer"]])
    if "untrained" in r:
        rows |= {f"{mask}, untrained": found for mask, found in r["untrained"]["layers"][r["layer"]].items()}
    return rows | {label: r[key] for key, label in _BASELINES.items() if key in r}


def _findings(masks: Sequence[str]) -> dict[str, tuple[str, str]]:
    """The paper's two findings as title -> (measure, mask): one mask reads everywhere, and the others at boundaries."""
    pairs = [("ancestor", masks[0]), *product(["ancestor_at_boundary"], masks[1:] or masks)]
    return {f"{MEASURES[key]}, {mask}": (key, mask) for key, mask in pairs}


def _pick(lines: Results, key: str) -> Results:
    return {name: found[key] for name, found in lines.items() if key in found}


def _grid(rows: _Rows) -> tuple[Array, list[str], list[str]]:
    """The values, the rows' names and the columns'. Levels run from the leaves up, as in the paper."""
    levels = sorted({level for row in rows.values() for level in row}, reverse=True)
    values = np.array([[row.get(level, np.nan) for level in levels] for row in rows.values()])
    return values, list(rows), [f"NT{level}" for level in levels]


def _table(title: str, rows: _Rows, errors: _Rows | None = None) -> str:
    values, names, levels = _grid(rows)
    deviations = _grid(errors)[0] if errors else np.full(values.shape, np.nan)
    table = [[f"{title}, %", *levels]]
    for name, xs, es in zip(names, 100 * values, 100 * deviations, strict=True):
        table.append([name, *(report.plus_minus(x, error, "z.1f") for x, error in zip(xs, es, strict=True))])
    return report.table(table)


def _summary(s: Settings, r: Results) -> str:
    """The main result: the two findings at each layer, over the twin and the majority class."""
    texts = [f"Probes of {r['variant']} on {r['grammar']}, step {r['step']}; ± is one standard error"]
    for title, (key, mask) in list(_findings(s.masks).items())[:2]:
        rows = {}
        for layer, by_mask in r["model"]["layers"].items():
            rows[f"layer {layer}" + " (best)" * (layer == r["best_layer"])] = by_mask[mask]
        if "untrained" in r:
            rows[f"layer {r['layer']}, untrained"] = r["untrained"]["layers"][r["layer"]][mask]
        rows["majority class"] = r["majority"]
        texts.append(_table(title, _pick(rows, key), _pick(rows, key + "_error")))
    if masked := r.get("masked"):
        kl = report.plus_minus(masked["kl"], masked["kl_error"], ".4f")
        texts.append(f"At masked tokens this encoder's KL is {kl} nats, over a floor of {masked['masked_floor']:.4f}")
    for who in ("model", "untrained"):
        texts += [f"The probe has not converged: {who}, {gap}" for gap in r.get(who, {}).get("not_converged", ())]
    return "\n".join(texts)


def _tidy(s: Settings, r: Results) -> list[Results]:
    """Every score, one to a row."""
    sources: list[tuple[Results, Results]] = []  # (the columns that say whose scores they are, the scores)
    by_layers = {who: r[who]["layers"] for who in ("model", "untrained") if who in r} | {"margin": r.get("margin", {})}
    for who, by_layer in by_layers.items():
        step = 0 if who == "untrained" else r["step"]
        for layer, mask in product(by_layer, s.masks):
            sources.append(({"step": step, "who": who, "layer": layer, "mask": mask}, by_layer[layer][mask]))
    sources += [({"who": who}, r[who]) for who in _BASELINES if who in r]
    for step, found in r.get("snapshots", {}).items():
        columns = {"step": step, "tokens": r["tokens"][step], "who": "snapshot", "layer": r["layer"]}
        sources.append((columns | {"mask": s.masks[0]}, found))
    return _one_to_a_row(sources, _MEASURES)


def _one_to_a_row(sources: Sequence[tuple[Results, Results]], keys: Iterable[str]) -> list[Results]:
    rows = []
    for (columns, found), key in product(sources, keys):
        for level, value in found.get(key, {}).items():
            error = found[key + "_error"][level]
            rows.append(columns | {"measure": key, "level": level, "value": value, "error": error})
    return rows


def _all_tables(tidy: Sequence[Results], titles: dict[str, str]) -> str:
    """The same rows to read, in a table for each measure."""
    lines: Results = defaultdict(lambda: defaultdict(dict))
    for row in tidy:
        who: str = row["who"]
        words = [_BASELINES.get(who, who)]
        words += [f"{key} {row[key]}" for key in ("step", "layer", "mask") if key in row]
        found = lines[", ".join(words)]
        found[row["measure"]][row["level"]] = row["value"]
        found[row["measure"] + "_error"][row["level"]] = row["error"]
    return "\n".join(_table(title, _pick(lines, key), _pick(lines, key + "_error")) for key, title in titles.items())


# ----------------------------------------------------------------------------------------- figures

_TWIN = {"linestyle": ":", "marker": "", "label": ""}  # how its curves are drawn


def _percentages(path: Path, title: str, panels: Results, notes: Results | None = None, signed: bool = False) -> None:
    """A heat map for each panel, which is a `_grid`, perhaps with `notes` to put after its figures."""
    grids, row_names, column_names = zip(*panels.values(), strict=True)
    scale = report.centred(100 * np.concatenate(grids, None)) if signed else {"vmin": 0, "vmax": 100}
    width = 0.3 + 0.055 * max(len(name) for names in row_names for name in names) + 0.36 * max(map(len, column_names))
    height = 0.5 + (0.27 if notes else 0.16) * max(map(len, row_names))
    with report.page(path, title, (len(panels), 1), (width, height)) as axes:
        for ax, (name, (grid, rows, levels)) in zip(axes.flat, panels.items(), strict=True):
            options = scale | {"notes": notes[name]} if notes else scale
            report.heat_map(ax, 100 * grid, rows, levels, ".1f", **options)
            ax.set_title(name, loc="right")


def _level_curves(ax: Any, points: Results, key: str, **style: str) -> None:
    """A curve for each level through `points`, which map x to scores. The band is one standard error."""
    for level in next(iter(points.values()))[key]:
        values = [100 * found[key][level] for found in points.values()]
        errors = [100 * found[key + "_error"][level] for found in points.values()]
        report.curve(ax, list(points), values, errors, **report.level_style(level) | style)


def _draw_layers(path: Path, title: str, s: Settings, r: Results) -> None:
    findings = _findings(s.masks)
    title += ", by layer" + "\nDotted: untrained" * ("untrained" in r)
    with report.page(path, title, (len(findings), 1), (3.3, 1.6), sharex=True) as axes:
        for ax, (name, (key, mask)) in zip(axes.flat, findings.items(), strict=True):
            _level_curves(ax, _pick(r["model"]["layers"], mask), key)
            if "untrained" in r:
                _level_curves(ax, _pick(r["untrained"]["layers"], mask), key, **_TWIN)
            ax.set(title=name, ylabel="accuracy, %")
        ax.set_xlabel("layer")
        ax.locator_params("x", integer=True)
        report.legend(ax)


def _draw_snapshots(path: Path, title: str, by_tokens: Results, twin: Results | None, units: dict[str, str]) -> None:
    """A panel for each measure in `units`, from the scores after each number of training tokens."""
    if twin and 0 not in by_tokens:
        by_tokens = {0: twin} | by_tokens
        title += "\nAt 0 tokens: the untrained twin"
    with report.page(path, title, (len(units), 1), (3.3, 1.9), sharex=True) as axes:
        for ax, (key, unit) in zip(axes.flat, units.items(), strict=True):
            _level_curves(ax, dict(sorted(by_tokens.items())), key)
            ax.set_ylabel(f"{unit}, %")
        report.token_axis(ax)
        report.legend(ax)


def _draw(s: Settings, folder: Path, r: Results) -> None:
    title = f"{r['variant']} on {r['grammar']}"
    ancestors = {key: MEASURES[key] for key in ("ancestor", "ancestor_at_boundary")}
    rows = lines(r)
    panels = {name: _grid(_pick(rows, key)) for key, name in ancestors.items()}
    _percentages(folder / f"probe.{s.figures}", f"{title}, layer {r['layer']}: probe accuracy, %", panels)
    if "margin" in r:
        panels = {}
        for name, (key, mask) in _findings(s.masks).items():
            panels[name] = _grid({f"layer {layer}": by_mask[mask][key] for layer, by_mask in r["margin"].items()})
        path = folder / f"probe_margin.{s.figures}"
        _percentages(path, f"{title}: points above the untrained twin", panels, signed=True)
    if len(r["model"]["layers"]) > 1 and s.layers != Settings.layers:
        _draw_layers(folder / f"probe_layers.{s.figures}", title, s, r)
    if s.snapshots:
        mask = s.masks[0]
        by_tokens = {r["tokens"][step]: found for step, found in (r["snapshots"] | {r["step"]: rows[mask]}).items()}
        path = folder / f"probe_snapshots.{s.figures}"
        title += f", layer {r['layer']}, {mask} probe"
        _draw_snapshots(path, title, by_tokens, rows.get(f"{mask}, untrained"), ancestors)


# --------------------------------------------------------------------------------------- the stage


def probe_run(s: Settings, run: checkpoint.Run, folder: Path) -> Results:
    _require_probeable(s, run)
    report.say(f"probing {run.folder} needs about {_memory(s, run) / 1e9:.1f} GB of tensors on {run.gpt.device.type}")
    if _solver(s) == "adamw":
        report.say("note: AdamW can stop far short of what a linear probe reads: check a low figure with the defaults")
    r = _measure_run(s, run)
    print(_summary(s, r))
    tidy = _tidy(s, r)
    report.conclude(folder / "probe", s, r, tidy, _all_tables(tidy, _MEASURES))
    _draw(s, folder, r)
    return r


def probe(s: Settings) -> None:
    # Refuse before any slow work.
    runs = checkpoint.load_all(s.ckpt, False, s.model, s.batch_mb)
    for run in runs:
        judge.check_layer_0(run)
        _require_probeable(s, run)
    figures = cfg._beside("figures") if len(runs) > 1 else None
    analyse = probe_run if s.target == "tree" else cfg._beside("beliefs")._regress_run

    folders, top = report.folders([run.folder for run in runs], s.out_dir)
    results = [analyse(s, run, to) for run, to in zip(checkpoint.in_turn(runs, s.device), folders, strict=True)]
    if figures:
        figures._compare_probes(s, top, runs, results)


def main(argv: Sequence[str] | None = None) -> None:
    configurator.run(Settings, probe, argv)


if __name__ == "__main__":
    main()
