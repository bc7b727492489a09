"""Section 4's instrument: fit linear probes to a run's hidden states, and score them on other strings.

`solved` fixes the probe's weights over positions and finds the optimum of what is left.
`learned` trains all of equation 4.2 with AdamW, as the paper does. Both return layer -> mask -> scores.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

if TYPE_CHECKING or not __package__:
    import cfg, checkpoint, configurator, data, exact, judge, measures, readout
else:
    from . import cfg, checkpoint, configurator, data, exact, judge, measures, readout

Array = np.ndarray
Results = dict[Any, Any]
Settings = Any  # those of probe.py
MASKS = ("diagonal", "tridiagonal", "full")  # each contains the one before
MEASURES = {
    "ancestor": "ancestors at all positions (Figure 4)",
    "ancestor_at_boundary": "ancestors at boundaries (Figure 5)",
    "boundary": "boundaries: accuracy",
    "precision": "boundaries: precision",
    "recall": "boundaries: recall",
}
WINDOW = 100  # steps over which accuracy is averaged to see whether it has settled

# ------------------------------------------------------------------------------- labels and scores


class Examples(NamedTuple):
    strings: list[Array]
    labels: list[cfg.Labels]


def draw(g: cfg.Grammar, n: int, rng: np.random.Generator) -> Examples:
    strings, trees = cfg.sample_trees(g, n, rng)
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


def scores(tallies: Sequence[Array]) -> Results:
    """measure -> level -> fraction, and the same for the standard errors over strings."""
    hits, chances = np.stack(tallies, 1)
    results = {}
    for name, mean, error in zip(MEASURES, *measures.ratio(hits, chances), strict=True):
        results[name] = dict(enumerate(mean.tolist(), 2))
        results[name + "_error"] = dict(enumerate(error.tolist(), 2))
    return results


class _Guess(NamedTuple):
    """What the three probes of one layer and mask say of one string, each (levels, tokens)."""

    ancestor: Array
    boundary: Array
    at_boundary: Array  # the ancestor again, by the probe that was fitted at boundaries


def _scored(labels: Sequence[cfg.Labels], guesses: Sequence[_Guess]) -> Results:
    """The scores, and beside them how the probe that was fitted on all positions does at boundaries."""
    pairs = list(zip(labels, guesses, strict=True))
    results = scores([tally(tree, *guess) for tree, guess in pairs])
    general = scores([tally(tree, guess.ancestor, guess.boundary) for tree, guess in pairs])
    results["fitted_everywhere"] = general["ancestor_at_boundary"]
    results["fitted_everywhere_error"] = general["ancestor_at_boundary_error"]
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


@torch.no_grad()
def states(run: checkpoint.Run, strings: Sequence[Array], layers: Sequence[int]) -> tuple[Tensor, Tensor]:
    """(layers, B, T, C) at the strings' own tokens, without BOS and EOS, and the strings' lengths."""
    lengths = torch.tensor([len(string) for string in strings], device=run.gpt.device)
    idx = run.vocabulary.pad(strings).to(run.gpt.device)
    return run.gpt.hidden(idx, layers, lengths + 2)[:, :, 1:-1], lengths


def _passes(run: checkpoint.Run, strings: Sequence[Array]) -> Iterator[list[int]]:
    return judge.by_length(strings, judge.pass_size(run.gpt, run.batch_mb, logits=False))


def _end_to_end(run: checkpoint.Run, strings: Sequence[Array], layers: Sequence[int]) -> Tensor:
    """The states of all the strings, in their order and without padding: (layers, tokens, C)."""
    edges = np.cumsum([0, *map(len, strings)]).tolist()
    found = None
    for batch in tqdm(list(_passes(run, strings)), "states", leave=False, disable=None):
        hidden, _ = states(run, [strings[k] for k in batch], layers)
        if found is None:
            found = hidden.new_empty(len(layers), edges[-1], hidden.size(-1))
        for row, k in enumerate(batch):
            found[:, edges[k] : edges[k + 1]] = hidden[:, row, : len(strings[k])]
    assert found is not None
    return found


# ------------------------------------------------------------------------------- the solved probe

_STATES_KEPT = 1.2e9  # bytes
_CHECKED = 0.15  # the share of the fitting strings that only choose the penalty
_FLOOR = 1e-9  # whitening lifts directions down to this share of the mean variance; float32's own noise is 1e-14


class _Tokens:
    """The labels of strings laid end to end, as classes counted from 0 within each level."""

    def __init__(self, g: cfg.Grammar, examples: Examples, device: torch.device) -> None:
        labels = cfg.Labels.joined(examples.labels)
        lengths = np.array([len(string) for string in examples.strings])
        self.lengths = torch.tensor(lengths, device=device)
        self.sizes = [len(level) for level in classes(g)]
        self.base = np.array([level[:1] for level in classes(g)])  # (levels, 1) the symbol of class 0
        self.ancestors = labels.symbols[1:-1] - self.base  # (levels, tokens)
        self.ends = labels.boundaries[1:-1]  # (levels, tokens)
        kept_back = math.ceil(_CHECKED * len(lengths))
        self.checks = np.arange(lengths.sum()) >= lengths[:-kept_back].sum()  # (tokens,) whole strings


def _sampled(windows: readout.Windows, spans: Any, y: Array, chance: Array, seed: int) -> readout.Cases:
    """Take each token with its `chance`, weighted by 1 / chance so that the loss is that of all of them."""
    chosen = np.flatnonzero(data.random_stream(seed, "positions").random(len(chance)) < chance)
    weight = 1 / chance[chosen]
    device = windows.states.device
    return readout.Cases(
        windows.at(torch.tensor(chosen, device=device), spans),
        torch.tensor(y[:, chosen], dtype=torch.long, device=device),
        torch.tensor(weight / weight.sum(), dtype=torch.float32, device=device),
    )


class _Fitter:
    """Solves the probes of one layer."""

    def __init__(self, hidden: Tensor, tokens: _Tokens, masks: Sequence[str], length: float, seed: int) -> None:
        self.tokens = tokens
        self.seed = seed
        self.width = hidden.size(1)
        self.mean, self.matrix = readout.whitener(hidden[:: 1 + len(hidden) // 50_000], _FLOOR)
        self.windows = self.whitened(hidden, tokens.lengths)
        widest = max(map(MASKS.index, masks))  # narrower masks are solved on the way to it
        self.heads = {mask: len(readout.spans(mask, length)) for mask in MASKS[: widest + 1]}
        self.spans = readout.spans(MASKS[widest], length)
        features = self.width * len(readout.spans("full", length))
        self.budget = min(max(20_000, 32 * features), 1_000_000_000 // features)  # cases in a fit: 4 GB at most

    def whitened(self, hidden: Tensor, lengths: Tensor) -> readout.Windows:
        return readout.Windows((hidden - self.mean) @ self.matrix, lengths)

    def solve(self, y: Array, sizes: Sequence[int], chance: Array) -> dict[str, readout.Linear]:
        """For each mask, the regression of y (questions, tokens) on the tokens that `chance` allows."""
        checks = self.tokens.checks
        fit = _sampled(self.windows, self.spans, y, chance * ~checks, self.seed)
        check = _sampled(self.windows, self.spans, y, (2 * chance).clip(max=1) * checks, self.seed)
        if not len(fit.x) or not len(check.x):
            raise configurator.Mistake("too few of the fitting strings have tokens: raise --fit_samples")
        found = {}
        narrower = None
        for mask, heads in self.heads.items():
            fit_part, check_part = (c._replace(x=c.x[:, : heads * self.width].contiguous()) for c in (fit, check))
            found[mask] = narrower = readout.solve(fit_part, check_part, sizes, narrower)
        return found

    def everywhere(self) -> dict[str, readout.Linear]:
        """Each level's ancestor and then each level's boundary, at all positions."""
        t = self.tokens
        chance = np.full(len(t.checks), self.budget / len(t.checks))
        for ends in t.ends:  # high boundaries are rare, so take more than their share
            chance[ends] = np.maximum(chance[ends], self.budget / 10 / ends.sum())
        return self.solve(np.concatenate([t.ancestors, t.ends]), t.sizes + [2] * len(t.sizes), chance.clip(max=1))

    def at_boundaries(self, row: int) -> dict[str, readout.Linear]:
        """One level's ancestor, at that level's boundaries."""
        t = self.tokens
        chance = t.ends[row] * min(1, self.budget / 4 / t.ends[row].sum())
        return self.solve(t.ancestors[[row]], [t.sizes[row]], chance)


def _read_layer(fitter: _Fitter, hidden: Tensor, masks: Sequence[str], test: Examples) -> Results:
    """Solve one layer's probes, and score them on the test strings, whose states are `hidden`."""
    levels = len(fitter.tokens.sizes)
    probes = [fitter.everywhere(), *map(fitter.at_boundaries, range(levels))]
    by_mask = {mask: readout.joined([probe[mask] for probe in probes]) for mask in masks}

    lengths = np.array([len(string) for string in test.strings])
    windows = fitter.whitened(hidden, torch.tensor(lengths, device=hidden.device))
    answers = defaultdict(list)
    for positions in torch.arange(len(hidden), device=hidden.device).split(1024):
        x = windows.at(positions, fitter.spans)
        for mask in masks:
            answers[mask].append(by_mask[mask].predict(x))

    results = {}
    for mask in masks:
        ancestor, boundary, at_boundary = np.split(torch.cat(answers[mask], 1).cpu().numpy(), 3)
        whole = (ancestor + fitter.tokens.base, boundary > 0, at_boundary + fitter.tokens.base)
        by_string = [np.split(x, lengths.cumsum()[:-1], axis=1) for x in whole]
        results[mask] = _scored(test.labels, [_Guess(*parts) for parts in zip(*by_string, strict=True)])
    return results


def _fitting_strings(s: Settings, run: checkpoint.Run) -> Examples:
    n = s.fit_samples or (6000 if run.gpt.state_shape[1] >= 512 else 2000)
    return draw(run.g, n, data.random_stream(s.seed, "probe"))


def solved(s: Settings, run: checkpoint.Run, layers: Sequence[int], masks: Sequence[str], test: Examples) -> Results:
    fit = _fitting_strings(s, run)
    tokens = _Tokens(run.g, fit, run.gpt.device)
    count = len(tokens.checks)
    layer_bytes = 4 * max(1, count) * run.gpt.state_shape[1]
    together = max(1, int(_STATES_KEPT / layer_bytes))  # layers that share a pass
    results = {}
    for first in range(0, len(layers), together):
        some = layers[first : first + together]
        all_states = _end_to_end(run, fit.strings + test.strings, some)
        for layer, hidden in zip(tqdm(some, "solving", leave=False, disable=None), all_states, strict=True):
            fitter = _Fitter(hidden[:count], tokens, masks, run.g.mean_length, s.seed)
            results[layer] = _read_layer(fitter, hidden[count:], masks, test)
    return results


def best_layer(s: Settings, run: checkpoint.Run) -> int:
    """The layer whose diagonal probe errs least at boundaries, over all levels. No test string has a say in it."""
    fit = draw(run.g, min(400, s.fit_samples or 400), data.random_stream(s.seed, "best layer"))
    tokens = _Tokens(run.g, fit, run.gpt.device)
    layers = range(run.gpt.state_shape[0])
    errors = {}
    for layer, hidden in zip(layers, _end_to_end(run, fit.strings, layers), strict=True):
        fitter = _Fitter(hidden, tokens, ["diagonal"], run.g.mean_length, s.seed)
        fitter.budget = min(fitter.budget, 100 * fitter.width)
        errors[layer] = 0.0
        for row, ends in enumerate(tokens.ends):
            check = _sampled(fitter.windows, fitter.spans, tokens.ancestors[[row]], 1.0 * (ends & tokens.checks), 0)
            ((wrong, _),) = fitter.at_boundaries(row)["diagonal"].faults(check)
            errors[layer] += wrong
    return min(reversed(layers), key=errors.__getitem__)  # a tie goes to the later layer


# ------------------------------------------------------------------------------ the learned probe


def whiteners(s: Settings, run: checkpoint.Run, layers: Sequence[int]) -> dict[int, tuple[Tensor, Tensor]]:
    n = math.ceil(max(4000, 10 * run.gpt.state_shape[1]) / run.g.mean_length)
    strings = cfg.sample(run.g, n, data.random_stream(s.seed, "whiten"))
    return {layer: readout.whitener(x) for layer, x in zip(layers, _end_to_end(run, strings, layers), strict=True)}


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
        heads = s.heads or (16 if width >= 512 else 8)
        shape = (judge.length_limit(run.g), heads, s.position_size or 4 * heads)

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


@contextmanager
def _tf32(device: torch.device) -> Iterator[None]:
    """Let CUDA multiply with 10 bits of mantissa, which is several times faster."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if device.type == "cuda" else before)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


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
    with nullcontext() if s.whiten else _tf32(run.gpt.device):  # whitening would magnify the rounding
        steps, settled = train_probes(s, probes, f"probes at step {run.step}")

    labels, guesses = defaultdict(list), defaultdict(list)
    with torch.no_grad():
        for reading in probes(test):
            answers = [x.cpu().numpy() for x in (reading.ancestors, reading.boundaries, reading.at_boundary)]
            for row, k in enumerate(reading.batch):
                labels[reading.key].append(test.labels[k])
                guesses[reading.key].append(_Guess(*(x[row, : len(test.strings[k])].T for x in answers)))
    results = {layer: {mask: _scored(labels[layer, mask], guesses[layer, mask]) for mask in masks} for layer in layers}
    return results, steps, settled
