"""Figure 8: can a model finish a prefix that has errors in it, and does training on perturbed strings help?

    python robust.py --ckpt out/clean out/gamma0.1 out/gamma0.5

A completion is right if the clean prefix followed by it is in the language.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from tqdm import tqdm

if TYPE_CHECKING or not __package__:
    import cfg, checkpoint, configurator, data, figures, judge, report
else:
    from . import cfg, checkpoint, configurator, data, figures, judge, report


@dataclass(frozen=True)
class Settings:
    ckpt: tuple[str, ...] = ("out/demo",)  # runs, one column each
    num_samples: int = 500  # for each kind of prefix and each temperature
    cut: int | None = None  # the prefix's length; by default 50, or less on a short grammar
    noise: float = 0.15  # the chance that a token of a corrupted prefix is redrawn
    temperatures: tuple[float, ...] = (0.1, 0.2, 1.0)  # of generation
    out_dir: str | None = None  # for the results; by default each run's folder, and the first's for the figure
    seed: int = 0  # for prefixes, errors and samples
    device: str = "auto"  # cpu, cuda or mps

    def __post_init__(self) -> None:
        configurator.require(self, "num_samples cut", 1)
        configurator.require(self, "temperatures seed", 0)
        configurator.require(self, "noise", 0, 1)


Results = dict[str, Any]


def measure(s: Settings, run: checkpoint.Run) -> Results:
    """Accuracy and its interval, as prefix -> temperature -> value. All runs on a grammar get the same prefixes."""
    g, rng = run.g, data.random_stream(s.seed, "robust")
    cut, limit = s.cut or judge.default_cut(g), judge.length_limit(g)
    clean = [string[:cut] for string in cfg.sample(g, s.num_samples, rng)]
    prompts = {
        "none": [x[:0] for x in clean],
        "clean": clean,
        "corrupted": [data.randomise(x, g, s.noise, rng) for x in clean],
    }
    gamma = run.settings.get("gamma", 0.0)
    r: Results = {
        "grammar": g.name,
        "cut": cut,
        "gamma": gamma,
        "perturb": run.settings["perturb"] if gamma else "clean",
    }
    r |= {key: {kind: {} for kind in prompts} for key in ("accuracy", "accuracy_interval")}
    for kind, temperature in tqdm(list(product(prompts, s.temperatures)), str(run.folder), leave=False, disable=None):
        samples = judge.complete(run, prompts[kind], limit, temperature, rng)
        restored = [
            np.concatenate([x[: len(prompt)], y[len(prompt) :]])
            for x, prompt, y in zip(clean, prompts[kind], samples.strings, strict=True)
        ]
        hits = int(samples._replace(strings=restored).correct(g).sum())
        r["accuracy"][kind][temperature] = hits / len(clean)
        r["accuracy_interval"][kind][temperature] = judge.interval(hits, len(clean))
    r["unchanged_prefixes"] = np.mean([np.array_equal(*pair) for pair in zip(clean, prompts["corrupted"], strict=True)])
    if gamma:  # an error can leave a string valid, so fewer than gamma of the training strings are invalid
        r["invalid_in_training"] = gamma * float(1 - cfg.valid(g, data.perturbed(g, r["perturb"], 2000, rng)).mean())
    return r


def show(folder: Path, s: Settings, runs: list[Results]) -> None:
    cells = list(product(runs[0]["accuracy"], s.temperatures))
    names = [f"{'no' if kind == 'none' else kind} prefix, τ = {t:g}" for kind, t in cells]
    grid = 100 * np.array([[r["accuracy"][kind][t] for r in runs] for kind, t in cells])
    bounds = 100 * np.array([[r["accuracy_interval"][kind][t] for r in runs] for kind, t in cells])
    intervals = np.array([[f"{low:.1f} to {high:.1f}" for low, high in row] for row in bounds], object)
    rows = [
        ["accuracy, % (95% interval)", *s.ckpt],
        ["trained on", *(r["perturb"] + (f", γ = {r['gamma']:g}" if r["gamma"] else "") for r in runs)],
        ["prefix length", *(r["cut"] for r in runs)],
        ["corrupted but unchanged, %", *(report.percent(r["unchanged_prefixes"]) for r in runs)],
    ]
    for name, values, texts in zip(names, grid, intervals, strict=True):
        rows.append([name, *(f"{value:.1f} ({text})" for value, text in zip(values, texts, strict=True))])
    print(report.table(rows))
    figures.robustness(folder / "robust.png", runs, names, grid, intervals)


def robust(s: Settings) -> None:
    folders, top = report.folders([checkpoint.load(path, causal=True).folder for path in s.ckpt], s.out_dir)
    results = []
    for path, folder in zip(s.ckpt, folders, strict=True):
        results.append(measure(s, checkpoint.load(path, s.device)))
        report.write_json(folder / "robust.json", s, results[-1])
    show(top, s, results)


def main(argv: Sequence[str] | None = None) -> None:
    configurator.run(Settings, robust, argv)


if __name__ == "__main__":
    main()
