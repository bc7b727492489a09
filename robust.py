"""Figure 8: can a model finish a prefix that has errors in it, and does training on perturbed strings help?

    python robust.py --ckpt out/clean out/gamma0.1 out/gamma0.5

A completion is right if the clean prefix followed by it is in the language.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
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
    batch_mb: float | None = None  # memory for one batch; by default 200 on a CPU, and a quarter of a GPU's
    model: tuple[str, ...] = ()  # where a run's own class is, as my_net.py:Net; needed once for a run from elsewhere

    def __post_init__(self) -> None:
        configurator.require(self, "batch_mb", 1)
        configurator.require(self, "num_samples cut", 1)
        configurator.require(self, "temperatures seed", 0)
        configurator.require(self, "noise", 0, 1)


Results = dict[str, Any]


def measure(s: Settings, run: checkpoint.Run) -> Results:
    """Accuracy and its interval, as prefix -> temperature -> value. All runs on a grammar get the same prefixes."""
    g = run.g
    rng = data.random_stream(s.seed, "robust")
    cut = s.cut or judge.default_cut(g)
    limit = judge.length_limit(g)
    clean = [string[:cut] for string in cfg.sample(g, s.num_samples, rng)]
    corrupted = [data.randomise(prefix, g, s.noise, rng) for prefix in clean]
    prompts = {"none": [prefix[:0] for prefix in clean], "clean": clean, "corrupted": corrupted}

    gamma = run.settings.get("gamma", 0.0)
    r: Results = {"grammar": g.name, "variant": run.variant, "step": run.step, "cut": cut, "gamma": gamma}
    r["perturb"] = run.settings["perturb"] if gamma else "clean"
    r["accuracy"] = {kind: {} for kind in prompts}
    r["accuracy_interval"] = {kind: {} for kind in prompts}
    for kind, temperature in tqdm(list(product(prompts, s.temperatures)), str(run.folder), leave=False, disable=None):
        samples = judge.complete(run, prompts[kind], limit, temperature, rng)
        restored = []  # each completion after the clean prefix
        for prefix, prompt, string in zip(clean, prompts[kind], samples.strings, strict=True):
            restored.append(np.concatenate([prefix[: len(prompt)], string[len(prompt) :]]))
        hits = int(samples._replace(strings=restored).correct(g).sum())
        r["accuracy"][kind][temperature] = hits / len(clean)
        r["accuracy_interval"][kind][temperature] = judge.interval(hits, len(clean))

    r["unchanged_prefixes"] = np.mean(list(map(np.array_equal, clean, corrupted)))
    if gamma:  # an error can leave a string valid, so fewer than gamma of the training strings are invalid
        still_valid = cfg.valid(g, data.perturbed(g, r["perturb"], 2000, rng)).mean()
        r["invalid_in_training"] = gamma * float(1 - still_valid)
    return r


def _over_seeds(group: report.Group, runs: list[Results]) -> Results:
    """One column from a group's results. With several seeds, its intervals are the mean ± their spread."""
    r = copy.deepcopy(runs[0])
    r["seeds"] = len(runs)
    r["model"] = f"{group.model(without=('gamma', 'perturb'))} on {group.grammar}"
    for kind, by_temperature in r["accuracy"].items() if len(runs) > 1 else ():
        for temperature in by_temperature:
            mean, spread = report.spread([other["accuracy"][kind][temperature] for other in runs])
            by_temperature[temperature] = mean
            r["accuracy_interval"][kind][temperature] = (mean - spread, mean + spread)
    return r


def _error(r: Results, kind: str, temperature: float) -> str:
    low, high = 100 * np.array(r["accuracy_interval"][kind][temperature])
    return f"± {(high - low) / 2:.1f}" if r.get("seeds", 1) > 1 else f"{low:.1f} to {high:.1f}"


def show(folder: Path, s: Settings, runs: list[Results]) -> None:
    cells = list(product(runs[0]["accuracy"], s.temperatures))
    names = [f"{'no' if kind == 'none' else kind} prefix, τ = {t:g}" for kind, t in cells]
    grid = 100 * np.array([[r["accuracy"][kind][t] for r in runs] for kind, t in cells])  # (cells, runs)
    errors = np.array([[_error(r, *cell) for r in runs] for cell in cells], object)
    rows = [
        ["accuracy, % (95% interval)", *s.ckpt],
        ["trained on", *(r["perturb"] + (f", γ = {r['gamma']:g}" if r["gamma"] else "") for r in runs)],
        ["prefix length", *(r["cut"] for r in runs)],
        ["corrupted but unchanged, %", *(report.percent(r["unchanged_prefixes"]) for r in runs)],
    ]
    for name, values, texts in zip(names, grid, errors, strict=True):
        rows.append([name, *(f"{value:.1f} ({text})" for value, text in zip(values, texts, strict=True))])
    print(report.table(rows))
    if len({r.get("model") for r in runs}) > 1:
        print("\n".join(f"{column}: {r['model']}" for column, r in zip(s.ckpt, runs, strict=True)))
    if any(r.get("seeds", 1) > 1 for r in runs):
        print(report.SPREAD)
    figures.robustness(folder / "robust.png", runs, names, grid, errors)


def robust(s: Settings) -> None:
    runs = checkpoint.load_all(s.ckpt, True, s.model, s.batch_mb)
    folders, top = report.folders([run.folder for run in runs], s.out_dir)
    results = []
    for run, folder in zip(checkpoint.in_turn(runs, s.device), folders, strict=True):
        results.append(measure(s, run))
        report.write_json(folder / "robust.json", s, results[-1])

    groups = report.groups(runs)
    headings = tuple(" ".join(s.ckpt[k] for k in group.members) for group in groups)
    columns = [_over_seeds(group, [results[k] for k in group.members]) for group in groups]
    show(top, replace(s, ckpt=headings), columns)


def main(argv: Sequence[str] | None = None) -> None:
    configurator.run(Settings, robust, argv)


if __name__ == "__main__":
    main()
