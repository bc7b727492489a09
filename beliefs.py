"""Is the ideal predictor's belief in the hidden states? Linear regressions, for `probe.py --target belief`.

To add a target, write a function from a grammar and strings to {level: (tokens, k)}, and list it in TARGETS.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from tqdm import tqdm

if TYPE_CHECKING or not __package__:
    import cfg, checkpoint, exact, judge, measures, probing
else:
    from . import cfg, checkpoint, exact, judge, measures, probing

Array = np.ndarray
Results = dict[Any, Any]
Target = Callable[[cfg.Grammar, Sequence[Array]], dict[int, Array]]  # for the strings laid end to end


def belief(g: cfg.Grammar, strings: Sequence[Array]) -> dict[int, Array]:
    """For each level, the probability that a token lies under each of its symbols, given the tokens up to it."""
    p = np.concatenate([found.ancestor for found in exact.posteriors(g, strings, prefix=True)])
    return {level: p[:, g.level == level] for level in range(2, g.levels)}


def ending(g: cfg.Grammar, strings: Sequence[Array]) -> dict[int, Array]:
    """For each level, the probability that a token ends each of its symbols, given the tokens up to it."""
    p = np.concatenate([found.boundary for found in exact.posteriors(g, strings, prefix=True)])
    return {level: p[:, g.level == level] for level in range(2, g.levels)}


TARGETS: dict[str, Target] = {"belief": belief, "ending": ending}

# Gives the features (readers, tokens, C) of some strings. A reader is a layer, or a control.
_Features = Callable[[Sequence[Array]], Array]


def _hidden(run: checkpoint.Run, layers: Sequence[int]) -> _Features:
    def features(strings: Sequence[Array]) -> Array:
        states, lengths = probing.states(run, strings, layers)  # (layers, B, T, C)
        real = torch.arange(states.size(2), device=states.device) < lengths[:, None]
        return states[:, real].cpu().double().numpy()

    return features


def _next_rows(g: cfg.Grammar) -> _Features:
    """The exact row after each token: all that a model must know to predict the next one."""
    return lambda strings: np.concatenate([rows[1:] for rows in exact.next_rows(g, strings)])[None]


class _Cases:
    """Strings in batches of like length, with the target's values."""

    def __init__(self, run: checkpoint.Run, strings: Sequence[Array], target: Target) -> None:
        tokens = judge.pass_size(run.gpt, run.batch_mb, logits=False)
        self.batches = [[strings[k] for k in batch] for batch in judge.by_length(strings, tokens)]
        by_level = [target(run.g, batch) for batch in self.batches]
        self.sizes = {level: y.shape[1] for level, y in by_level[0].items()}
        self.values = [np.hstack(list(found.values())) for found in by_level]  # each (tokens, all levels' k)

    def read(self, features: _Features) -> Iterator[tuple[Array, Array]]:
        for batch, y in zip(tqdm(self.batches, "regression", leave=False, disable=None), self.values, strict=True):
            x = features(batch)
            yield np.concatenate([x, np.ones((*x.shape[:2], 1))], 2), y  # with a constant

    def by_level(self, y: Array) -> dict[int, Array]:
        return dict(zip(self.sizes, np.split(y, np.cumsum(list(self.sizes.values()))[:-1], -1), strict=True))


def _regress(features: _Features, fit: _Cases, test: _Cases) -> Array:
    """Least squares on `fit`, solved exactly. Returns the predictions on `test`: (readers, tokens, k)."""
    xx, xy = np.zeros(()), np.zeros(())
    for x, y in fit.read(features):
        xx = xx + x.mT @ x
        xy = xy + x.mT @ y
    weights = np.linalg.pinv(xx, 1e-12, hermitian=True) @ xy  # what is fainter is float32's rounding
    return np.concatenate([x @ weights for x, _ in test.read(features)], 1)


def _r_squared(test: _Cases, predicted: Array) -> Results:
    """The share of each level's variance that is explained, with its standard error over strings."""
    lengths = np.array([len(string) for batch in test.batches for string in batch])
    string = np.repeat(np.arange(len(lengths)), lengths)
    guesses = test.by_level(predicted)
    found: Results = {"r2": {}, "r2_error": {}}
    for level, y in test.by_level(np.concatenate(test.values)).items():
        missed = np.bincount(string, ((y - guesses[level]) ** 2).sum(1))
        variance = np.bincount(string, ((y - y.mean(0)) ** 2).sum(1))
        share, error = measures.ratio(missed, variance) if variance.mean() > 1e-12 else (np.nan, np.nan)
        found["r2"][level] = 1 - float(share)
        found["r2_error"][level] = float(error)
    return found


def measure(
    run: checkpoint.Run, target: Target, layers: Sequence[int], fit: Sequence[Array], test: Sequence[Array]
) -> tuple[Results, dict[int, tuple[int, Array, Array]]]:
    """R² on `test`, for the model and both controls; and for each level (its best layer, true values, recovered ones)."""
    fitting, testing = _Cases(run, fit, target), _Cases(run, test, target)
    predicted = dict(zip(layers, _regress(_hidden(run, layers), fitting, testing), strict=True))
    twin = _regress(_hidden(run.untrained(), layers), fitting, testing)
    r: Results = {"model": {layer: _r_squared(testing, y) for layer, y in predicted.items()}}
    r["untrained"] = {layer: _r_squared(testing, y) for layer, y in zip(layers, twin, strict=True)}
    if len(run.g.columns) <= 2000:  # a regression on more columns would cost more than all the rest
        r["next_row"] = _r_squared(testing, _regress(_next_rows(run.g), fitting, testing)[0])

    points = {}
    for level, true in testing.by_level(np.concatenate(testing.values)).items():
        best = max(layers, key=lambda layer: r["model"][layer]["r2"][level])  # noqa: B023 (called at once)
        points[level] = (best, true, testing.by_level(predicted[best])[level])
    return r, points
