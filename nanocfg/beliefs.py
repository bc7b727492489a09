"""Is the ideal predictor's belief in the hidden states? Linear regressions, for `probe.py --target belief`.

To add a target, write a function from a grammar and strings to {level: (tokens, k)}, and list it in TARGETS.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from nanocfg import cfg, checkpoint, console, exact, measures
from nanocfg.analysis import driver, figures, pictures, states, tables
from nanocfg.analysis.tables import Row, Table, pick

Array = np.ndarray
Target = Callable[[cfg.Grammar, Sequence[Array]], dict[int, Array]]  # for the strings laid end to end


def _posterior(field: str, g: cfg.Grammar, strings: Sequence[Array]) -> dict[int, Array]:
    p = np.concatenate([getattr(found, field) for found in exact.posteriors(g, strings, prefix=True)])
    return {level: p[:, g.level == level] for level in range(2, g.levels)}


TARGETS: dict[str, Target] = {  # given the tokens up to it, the probability that a token ...
    "belief": partial(_posterior, "ancestor"),  # lies under each symbol
    "ending": partial(_posterior, "boundary"),  # is the last under each symbol
}

# Gives the features (readers, tokens, C) of some strings. A reader is a layer, or a control.
_Features = Callable[[Sequence[Array]], Array]


def _hidden(run: checkpoint.Run, layers: Sequence[int]) -> _Features:
    def features(strings: Sequence[Array]) -> Array:
        return torch.stack(list(states.end_to_end(states.of_run(run), strings, layers).values())).cpu().double().numpy()

    return features


def _next_rows(g: cfg.Grammar) -> _Features:
    """The exact row after each token: all that a model must know to predict the next one."""
    return lambda strings: np.concatenate([rows[1:] for rows in exact.next_rows(g, strings)])[None]


class _Cases:
    """Strings in batches of like length, with the target's values."""

    def __init__(self, run: checkpoint.Run, strings: Sequence[Array], target: Target) -> None:
        self.batches = [[strings[k] for k in batch] for batch in states.passes(run, strings)]
        by_level = [target(run.g, batch) for batch in self.batches]
        self.sizes = {level: y.shape[1] for level, y in by_level[0].items()}
        self.values = [np.hstack(list(found.values())) for found in by_level]  # each (tokens, all levels' k)

    def read(self, features: _Features) -> Iterator[tuple[Array, Array]]:
        for batch, y in zip(console.progress(self.batches, "regression"), self.values, strict=True):
            x = features(batch)
            yield np.concatenate([x, np.ones((*x.shape[:2], 1))], 2), y  # with a constant

    def by_level(self, y: Array) -> dict[int, Array]:
        return dict(zip(self.sizes, np.split(y, np.cumsum(list(self.sizes.values()))[:-1], -1), strict=True))


def _regress(features: _Features, fit: _Cases, test: _Cases) -> tuple[Array, dict[int, int]]:
    """Least squares on `fit`. Returns the predictions on `test`, (readers, tokens, k), and each level's best reader.

    The best is the one that explains most of `fit`, so no test string has a say in it.
    """
    xx, xy = np.zeros(()), np.zeros(())
    for x, y in fit.read(features):
        xx = xx + x.mT @ x
        xy = xy + x.mT @ y
    weights = np.linalg.pinv(xx, 1e-12, hermitian=True) @ xy  # what is fainter is float32's rounding
    explained = fit.by_level((weights * xy).sum(1))  # each (readers, k)
    best = {level: int(x.sum(1).argmax()) for level, x in explained.items()}
    return np.concatenate([x @ weights for x, _ in test.read(features)], 1), best


def _r_squared(test: _Cases, predicted: Array, **fields: Any) -> list[Row]:
    """The share of each level's variance that is explained, with its standard error over strings."""
    lengths = np.array([len(string) for batch in test.batches for string in batch])
    string = np.repeat(np.arange(len(lengths)), lengths)
    guesses = test.by_level(predicted)
    rows = []
    for level, y in test.by_level(np.concatenate(test.values)).items():
        missed = np.bincount(string, ((y - guesses[level]) ** 2).sum(1))
        variance = np.bincount(string, ((y - y.mean(0)) ** 2).sum(1))
        if variance.mean() > 1e-12:
            share, error = measures.ratio(missed, variance)
            rows.append(Row("r2", 1 - float(share), float(error), level=level, **fields))
    return rows


def measure(
    run: checkpoint.Run, target: Target, layers: Sequence[int], fit: Sequence[Array], test: Sequence[Array]
) -> driver.Result:
    """R² on `test`, by layer and at each level's best layer. The controls are the twin, and the next-token row."""
    fitting, testing = _Cases(run, fit, target), _Cases(run, test, target)
    true = testing.by_level(np.concatenate(testing.values))
    rows = []
    points: dict[int, Any] = {}  # level -> its best layer, its symbols, the true values and the recovered ones
    for who, subject in run.with_twin().items():
        predicted, best = _regress(_hidden(subject, layers), fitting, testing)
        for layer, y in zip(layers, predicted, strict=True):
            rows += _r_squared(testing, y, who=who, layer=layer)
        for level, k in best.items():
            rows += [row._replace(measure="best_r2") for row in pick(rows, who=who, layer=layers[k], level=level)]
            symbols = [run.g.symbols[a] for a in np.flatnonzero(run.g.level == level)]
            points.setdefault(level, (layers[k], symbols, true[level], testing.by_level(predicted[k])[level]))
    if len(run.g.columns) <= 2000 and not run.is_snapshot:  # more columns would cost more than all the rest
        rows += _r_squared(testing, _regress(_next_rows(run.g), fitting, testing)[0][0], who="next_row")
    return driver.Result(rows, extras={"points": points})


# ----------------------------------------------------------------------------------- what is shown


def headline(rows: list[Row]) -> list[Table]:
    best = pick(rows, measure="best_r2") + pick(rows, who="next_row")
    return [Table("R² at the best layer", [row._replace(measure="r2", layer=None) for row in best], "%", 1)]


def all_tables(rows: list[Row]) -> list[Table]:
    return [Table("R²", pick(rows, measure="r2"), "%", 1), *headline(rows)]


def summary(result: driver.Result) -> str:
    rows = pick(result.rows, who=["model", "untrained", "next_row"])
    return tables.text([Table("R²", pick(rows, measure="r2", who="model"), "%", 1), *headline(rows)])


def draw(page: figures.Page, result: driver.Result) -> None:
    rows = pick(result.rows, measure="r2")
    panels = [Table(f"R², {who}", pick(rows, who=who), "%", across="layer") for who in ("model", "untrained")]
    figures.curves(page, panels, sharey=True)
    pictures.simplices(page.also("_simplex", "Tokens, coloured by their true belief"), result.extras["points"])
