"""The default probe: which tokens it is fitted on, and in what memory. readout.py has the regression itself."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nanocfg import cfg, checkpoint, configurator, console, judge, readout
from nanocfg.analysis import states

Array = np.ndarray
MASKS = ("diagonal", "tridiagonal", "full")  # each contains the one before


class _Tokens:
    """The labels of strings laid end to end, as classes counted from 0 within each level."""

    def __init__(self, g: cfg.Grammar, examples: judge.Examples) -> None:
        labels = cfg.Labels.joined(examples.labels)
        lengths = np.array([len(string) for string in examples.strings])
        self.lengths = torch.tensor(lengths)
        self.sizes = [len(level) for level in states.classes(g)]
        self.base = np.array([level[:1] for level in states.classes(g)])  # (levels, 1) the symbol of class 0
        self.ancestors = labels.symbols[1:-1] - self.base  # (levels, tokens)
        self.ends = labels.boundaries[1:-1]  # (levels, tokens)
        kept_back = math.ceil(readout.CHECKED * len(lengths))
        self.checks = np.arange(lengths.sum()) >= lengths[:-kept_back].sum()  # (tokens,) whole strings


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
        self.mean, self.matrix = readout.whitener(hidden[:: 1 + len(hidden) // 50_000], readout.FLOOR)
        for block in hidden.split(4096):
            block[:] = (block - self.mean) @ self.matrix
        self.windows = readout.Windows(hidden, tokens.lengths.to(hidden.device), overwrite=True)

    def sampled(self, y: Array, chance: Array) -> readout.Cases:
        """Take each token with its `chance`, weighted by 1 / chance so that the loss is that of all of them."""
        chosen = np.flatnonzero(cfg.random_stream(self.seed, "positions").random(len(chance)) < chance)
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
            parts.append(readout.solve_nested(*self.at_boundaries(row, budget), [size], widest, width))

        # The largest fit comes last, when the states can be freed.
        fit, check = self.everywhere(budget)
        del self.windows
        parts.insert(0, readout.solve_nested(fit, check, sizes + [2] * len(sizes), widest, width))
        self.by_mask = {mask: readout.joined([part[mask] for part in parts]) for mask in parts[0]}


def guesses(
    run: checkpoint.Run, fit: judge.Examples, layers: Any, masks: Any, test: Sequence[Array], seed: int, budget: int = 0
) -> Iterator[tuple[int, str, int, list[Array]]]:
    """For each layer, mask and test string's number: its ancestors, its boundaries, and its ancestors at boundaries.

    Each is (levels, tokens). The test strings are read as they come, so that their number costs no memory.
    A `budget` of tokens to fit on, below the usual one, gives a weaker probe sooner.
    """
    tokens = _Tokens(run.g, fit)
    widest = max(masks, key=MASKS.index)
    spans = readout.spans(widest, run.g.mean_length)
    hidden = states.layer_by_layer(run, fit.strings, layers)
    probes = {}
    for layer in console.progress(layers, "solving"):
        probes[layer] = _Layer(next(hidden), tokens, spans, seed)
        probes[layer].solve(widest, budget or _budget(run))

    for k, by_layer in states.each(run, test, layers):
        for (layer, fitted), x in zip(probes.items(), by_layer, strict=True):
            features = readout.features_of((x - fitted.mean) @ fitted.matrix, spans)
            for mask in masks:
                ancestor, boundary, at_boundary = np.split(fitted.by_mask[mask].predict(features).cpu().numpy(), 3)
                yield layer, mask, k, [ancestor + tokens.base, boundary > 0, at_boundary + tokens.base]


def errors_by_layer(run: checkpoint.Run, fit: judge.Examples, seed: int) -> list[float]:
    """How often each layer's diagonal probe errs at boundaries, summed over the levels, on strings that it kept back."""
    tokens = _Tokens(run.g, fit)
    depth, width = run.gpt.state_shape
    budget = min(_budget(run), 100 * width)
    errors = [0.0] * depth
    for number, hidden in enumerate(states.layer_by_layer(run, fit.strings, range(depth))):
        layer = _Layer(hidden, tokens, readout.spans("diagonal", 0), seed)
        for row, size in enumerate(tokens.sizes):
            linear = readout.solve(*layer.at_boundaries(row, budget), [size])
            ((wrong, _),) = linear.faults(layer.sampled(tokens.ancestors[[row]], tokens.ends[row] * tokens.checks))
            errors[number] += wrong
    return errors


def memory(run: checkpoint.Run, strings: int, layers: int, masks: Sequence[str]) -> float:
    """About how many bytes the device must hold at the peak: two models, the states, and one batch or regression."""
    width = run.gpt.state_shape[1]
    models = 2 * sum(p.nbytes for p in run.gpt.parameters())
    tokens = strings * run.g.mean_length
    held = max(4 * tokens * width, min(4 * tokens * width * layers, states.KEPT))
    features = width * len(readout.spans(max(masks, key=MASKS.index), run.g.mean_length))
    cases = min(tokens, 1.35 * _budget(run))  # rare boundaries and the checks come on top of the budget
    batch = judge.at_once(1, run.gpt.device, run.batch_mb)
    return models + held + max(batch, 4 * cases * features + 8 * features**2)
