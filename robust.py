"""Figure 8: can a model finish a prefix that has errors in it, and does training on perturbed strings help?

    python robust.py --ckpt out/clean out/gamma0.1 out/gamma0.5

A completion is right if the clean prefix followed by it is in the language.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from tqdm import tqdm

if TYPE_CHECKING or not __package__:
    import cfg, checkpoint, configurator, data, judge, report
else:
    from . import cfg, checkpoint, configurator, data, judge, report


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
    for kind, temperature in tqdm(
        [(kind, t) for kind in prompts for t in s.temperatures], str(run.folder), leave=False, disable=None
    ):
        samples = judge.complete(run, prompts[kind], limit, temperature, rng)
        restored = [
            np.concatenate([x[: len(prompt)], y[len(prompt) :]])
            for x, prompt, y in zip(clean, prompts[kind], samples.strings, strict=True)
        ]
        hits = int(samples._replace(strings=restored).correct(g).sum())
        r["accuracy"][kind][temperature] = hits / len(clean)
        r["accuracy_interval"][kind][temperature] = judge.interval(hits, len(clean))
    r["unchanged_prefixes"] = np.mean([np.array_equal(*pair) for pair in zip(clean, prompts["corrupted"], strict=True)])
    if (
        gamma
    ):  # an error can leave a string valid, so a perfect copy of the training data is invalid less often than gamma
        r["invalid_in_training"] = gamma * float(1 - cfg.valid(g, data.perturbed(g, r["perturb"], 2000, rng)).mean())
    return r


def show(folder: Path, s: Settings, results: list[Results]) -> None:
    cells = [(kind, t) for kind in results[0]["accuracy"] for t in s.temperatures]
    rows = [f"{'no' if kind == 'none' else kind} prefix, τ = {t:g}" for kind, t in cells]
    names = [r["perturb"] + (f" γ={r['gamma']:g}" if r["gamma"] else "") for r in results]
    grid = 100 * np.array([[r["accuracy"][kind][t] for r in results] for kind, t in cells])
    spans = np.array(
        [
            ["{:.1f} to {:.1f}".format(*100 * np.array(r["accuracy_interval"][kind][t])) for r in results]
            for kind, t in cells
        ],
        object,
    )
    body = [
        [row, *(f"{x:.1f} ({span})" for x, span in zip(grid[k], spans[k], strict=True))] for k, row in enumerate(rows)
    ]
    print(
        report.table(
            [
                ["accuracy, % (95% interval)", *s.ckpt],
                ["trained on", *names],
                ["prefix length", *(r["cut"] for r in results)],
                ["corrupted but unchanged, %", *(report.percent(r["unchanged_prefixes"]) for r in results)],
                *body,
            ]
        )
    )
    title = f"Figure 8: accuracy on {', '.join(dict.fromkeys(r['grammar'] for r in results))} after training on clean or perturbed strings"
    width = 2 + 0.95 * len(results)
    with report.figure(folder / "robust.png", title, 1, 2, ((width + 4) / 2, 4.5), width_ratios=[width - 2, 3.4]) as (
        (left, right),
    ):
        report.heat_map(left, grid, rows, names, notes="\n" + spans, vmin=0, vmax=100)
        left.set_xticks(range(len(names)), [name.replace(" ", "\n") for name in names])
        left.set(title="Accuracy in %, over its 95% interval", xlabel="training data")
        right.set(
            title="The mode switch: no prefix, τ = 1",
            xlabel="γ, the share of perturbed training strings",
            ylabel="share of invalid strings",
            visible=1.0 in s.temperatures,
        )
        for k, kind in enumerate(dict.fromkeys(r["perturb"] for r in results) if 1.0 in s.temperatures else ()):
            runs = sorted((r for r in results if r["perturb"] == kind), key=lambda r: r["gamma"])
            gammas, accuracy = [r["gamma"] for r in runs], np.array([r["accuracy"]["none"][1.0] for r in runs])
            spread = np.abs(np.array([r["accuracy_interval"]["none"][1.0][::-1] for r in runs]).T - accuracy)
            right.errorbar(gammas, 1 - accuracy, spread, marker="o", color=f"C{k}", label=kind)
            right.plot(
                gammas,
                [r.get("invalid_in_training", 0) for r in runs],
                "x:",
                color=f"C{k}",
                label=None if k else "in the training data",
            )
            right.legend()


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
