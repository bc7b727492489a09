"""Is the ideal predictor's belief in the hidden states? Linear regressions, for `probe.py --target belief`.

To add a target, write a function from a grammar and strings to {level: (tokens, k)}, and list it in TARGETS.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from tqdm import tqdm

if TYPE_CHECKING or not __package__:
    import cfg, checkpoint, data, exact, judge, measures, probe, report
else:
    from . import cfg, checkpoint, data, exact, judge, measures, probe, report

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
        states, lengths = probe.states(run, strings, layers)  # (layers, B, T, C)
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
    run: checkpoint.Run,
    target: Target,
    layers: Sequence[int],
    fit: Sequence[Array],
    test: Sequence[Array],
    snapshots: Iterable[checkpoint.Run] = (),
) -> tuple[Results, dict[int, tuple[int, Array, Array]]]:
    """R² on `test`, for the model and both controls; and for each level (its best layer, true values, recovered ones)."""
    fitting, testing = _Cases(run, fit, target), _Cases(run, test, target)

    def read(subject: checkpoint.Run) -> dict[int, Array]:
        return dict(zip(layers, _regress(_hidden(subject, layers), fitting, testing), strict=True))

    def scored(predicted: dict[int, Array]) -> Results:
        return {layer: _r_squared(testing, y) for layer, y in predicted.items()}

    predicted = read(run)
    r: Results = {"model": scored(predicted)}
    if twin := run.with_twin().get("untrained"):
        r["untrained"] = scored(read(twin))
    if len(run.g.columns) <= 2000:  # a regression on more columns would cost more than all the rest
        r["next_row"] = _r_squared(testing, _regress(_next_rows(run.g), fitting, testing)[0])
    for earlier in snapshots:
        r.setdefault("snapshots", {})[earlier.step] = scored(read(earlier))
        r.setdefault("tokens", {run.step: run.tokens})[earlier.step] = earlier.tokens

    points = {}
    for level, true in testing.by_level(np.concatenate(testing.values)).items():
        best = max(layers, key=lambda layer: r["model"][layer]["r2"][level])  # noqa: B023 (called at once)
        points[level] = (best, true, testing.by_level(predicted[best])[level])
    return r, points


# ------------------------------------------------------------------------------ tables and figures


def _at_best(by_layer: Results) -> Results:
    """Each level's R² at the layer where it is highest."""
    best: Results = {"r2": {}, "r2_error": {}}
    for level in next(iter(by_layer.values()))["r2"]:
        pairs = [(found["r2"][level], found["r2_error"][level]) for found in by_layer.values()]
        best["r2"][level], best["r2_error"][level] = max(pairs)
    return best


def _summary(r: Results) -> str:
    """The model's layers, and then the controls."""
    rows = {f"layer {layer}": found for layer, found in r["model"].items()}
    if "untrained" in r:
        rows["untrained, best layer"] = _at_best(r["untrained"])
    if "next_row" in r:
        rows["next-token row alone"] = r["next_row"]
    return probe._table("R²", probe._pick(rows, "r2"), probe._pick(rows, "r2_error"))


def _tidy(r: Results) -> list[Results]:
    sources = []
    for who, step in (("model", r["step"]), ("untrained", 0)):
        sources += [({"step": step, "who": who, "layer": layer}, found) for layer, found in r.get(who, {}).items()]
    if "next_row" in r:
        sources.append(({"who": "next_row"}, r["next_row"]))
    for step, by_layer in r.get("snapshots", {}).items():
        columns = {"step": step, "tokens": r["tokens"][step], "who": "snapshot"}
        sources += [(columns | {"layer": layer}, found) for layer, found in by_layer.items()]
    return probe._one_to_a_row(sources, ["r2"])


def _draw_layers(path: Path, title: str, r: Results) -> None:
    """R² against the layer, with a curve for each level."""
    with report.page(path, title, (1, 1), (3.3, 2.2)) as ((ax,),):
        probe._level_curves(ax, r["model"], "r2")
        if "untrained" in r:
            probe._level_curves(ax, r["untrained"], "r2", **probe._TWIN)
            ax.plot([], [], ":", color="0.3", label="untrained")
        if "next_row" in r:  # at the right edge, since it belongs to no layer
            for level, value in r["next_row"]["r2"].items():
                colour = report.level_style(level)["color"]
                ax.plot(1, 100 * value, "<", color=colour, transform=ax.get_yaxis_transform(), clip_on=False)
            ax.plot([], [], "<", color="0.3", label="next token")
        ax.set(xlabel="layer", ylabel="R², %", ylim=(min(0, ax.get_ylim()[0]), 103))
        ax.locator_params("x", integer=True)
        report.legend(ax)


def _simplices(path: Path, title: str, g: cfg.Grammar, points: dict[int, tuple[int, Array, Array]]) -> None:
    """True and recovered distributions, at each level where they are over three symbols. From (layer, true, recovered)."""
    levels = [level for level, (_, true, _) in points.items() if true.shape[1] == 3 and np.allclose(true.sum(1), 1)]
    if not levels:
        return
    corners = np.array([[0, 0], [1, 0], [0.5, math.sqrt(0.75)]])
    name_places = corners + 0.3 * (corners - corners.mean(0))
    label = {"ha": "center", "va": "center", "bbox": {"facecolor": "white", "edgecolor": "none", "pad": 1}}
    title += "\nA point is a token, coloured by its true belief"
    with report.page(path, title, (2, len(levels)), (1.5, 1.5)) as axes:
        for pair, level in zip(axes.T, sorted(levels, reverse=True), strict=True):
            layer, true, recovered = points[level]
            some = np.random.default_rng(0).permutation(len(true))[:6000]
            colours = true[some].clip(0, 1)
            for ax, name, p, size in zip(pair, ("true", f"layer {layer}"), (true, recovered), (6, 1), strict=True):
                ax.fill(*corners.T, fill=False, color="0.3", linewidth=0.6, zorder=2)
                ax.scatter(*(p[some] @ corners).T, s=size, c=colours, linewidths=0)
                for place, a in zip(name_places, np.flatnonzero(g.level == level), strict=False):
                    ax.text(*place, g.symbols[a], **label)
                ax.set(title=f"NT{level}: {name}", xlim=(-0.3, 1.3), ylim=(-0.3, 1.15), aspect="equal")
                ax.axis("off")


# --------------------------------------------------------------------------------- for probe.py


def _regress_run(s: probe.Settings, run: checkpoint.Run, folder: Path) -> Results:
    g = run.g
    depth, width = run.gpt.state_shape
    layers = list(range(depth)) if s.layers == probe.Settings.layers else probe._chosen_layers(s, run)[0]
    test = probe.draw(g, s.num_samples, data.random_stream(s.seed, "test"))
    if s.save:
        probe.save_states(Path(s.save), run, layers, test)
    enough = max(500, math.ceil(200 * width / g.mean_length))  # 200 tokens for each weight
    fit = cfg.sample(g, s.fit_samples or enough, data.random_stream(s.seed, "probe"), g.max_length)
    snapshots = run.earlier(s.model) if s.snapshots else ()
    found, points = measure(run, TARGETS[s.target], layers, fit, test.strings, snapshots)
    r = {"grammar": g.name, "variant": run.variant, "step": run.step, **found}

    name = f"probe_{s.target}"
    title = f"The ideal {s.target} in {run.variant} on {g.name}"
    print(f"{title}; ± is one standard error\n{_summary(r)}")
    tidy = _tidy(r)
    report.conclude(folder / name, s, r, tidy, probe._all_tables(tidy, {"r2": "R²"}))
    _draw_layers(folder / f"{name}.{s.figures}", title, r)
    _simplices(folder / f"{name}_simplex.{s.figures}", title, g, points)
    if s.snapshots:
        by_step = r["snapshots"] | {run.step: r["model"]}
        by_tokens = {r["tokens"][step]: _at_best(by_layer) for step, by_layer in by_step.items()}
        twin = _at_best(r["untrained"]) if "untrained" in r else None
        path = folder / f"{name}_snapshots.{s.figures}"
        probe._draw_snapshots(path, title, by_tokens, twin, {"r2": "R² at the best layer"})
    return r
