"""Section 4: is the parse tree in the hidden states? Linear probes for ancestors and boundaries (Figures 4 and 5).

python probe.py --ckpt out/demo
python probe.py --ckpt out/demo --layers all --snapshots true
python probe.py --ckpt out/demo --target belief       regress the exact posterior instead
python probe.py --ckpt out/a out/b                    the comparison table
python probe.py config/probe_paper.py --ckpt out/cfg3f
"""

import math
import zipfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations, product
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

if TYPE_CHECKING or not __package__:
    import beliefs, cfg, checkpoint, configurator, data, exact, figures, judge, probing, report
else:
    from . import beliefs, cfg, checkpoint, configurator, data, exact, figures, judge, probing, report


Mask = Literal["full", "tridiagonal", "diagonal"]
_Target: Any = Literal[("tree", *beliefs.TARGETS)]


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
    target: _Target = (
        "tree"  # the true ancestors and boundaries, or a quantity from beliefs.py to regress at each layer
    )

    def __post_init__(self) -> None:
        configurator.require(self, "batch_mb", 1)
        configurator.require(self, "num_samples heads position_size batch_size max_iters", 1)
        configurator.require(self, "fit_samples", 10)
        configurator.require(self, "learning_rate weight_decay seed", 0)
        if self.save and len(self.ckpt) > 1:
            raise configurator.Mistake("--save takes one run at a time")
        if self.target != "tree" and (self.snapshots or _solver(self) == "adamw" or self.masks != Settings.masks):
            raise configurator.Mistake(
                f"--target {self.target} is solved on one state: it takes no --snapshots, --masks or adamw"
            )
        if self.solver == "lbfgs" and _for_adamw(self):
            raise configurator.Mistake(
                f"--{_for_adamw(self)[0]} is a setting of --solver adamw: leave one of the two out"
            )
        if self.fit_samples and _solver(self) == "adamw":
            raise configurator.Mistake(
                "--fit_samples is a setting of --solver lbfgs: adamw draws fresh strings at each step"
            )


Array = np.ndarray
Results = dict[Any, Any]
_PANELS = {
    "ancestor": probing.MEASURES["ancestor"],
    "ancestor_at_boundary": probing.MEASURES["ancestor_at_boundary"],
    "fitted_everywhere": "at boundaries, if fitted on all positions",
} | probing.MEASURES

# The instrument is in probing.py. These of its names are public here too.
MEASURES, WINDOW = probing.MEASURES, probing.WINDOW
Examples, Reading, Probes = probing.Examples, probing.Reading, probing.Probes
draw, classes, tally, scores = probing.draw, probing.classes, probing.tally, probing.scores
baselines, states, whiteners, train_probes = probing.baselines, probing.states, probing.whiteners, probing.train_probes

# --------------------------------------------------------------------------------------- measuring


def _for_adamw(s: Settings) -> list[str]:
    """The settings of the learned probe that are not at their defaults."""
    keys = "heads position_size batch_size max_iters settle learning_rate weight_decay".split()
    return [key for key in keys if getattr(s, key) != getattr(Settings, key)]


def _solver(s: Settings) -> str:
    if s.solver == "auto":
        return "adamw" if _for_adamw(s) else "lbfgs"
    return s.solver


def _shortfalls(by_layer: Results) -> list[str]:
    """Where a mask reads less than a narrower one, which it contains, by over two standard errors."""
    found = []
    for layer, by_mask in by_layer.items():
        masks = [mask for mask in probing.MASKS if mask in by_mask]
        for (narrow, wide), key in product(combinations(masks, 2), ("ancestor", "ancestor_at_boundary", "boundary")):
            for level, reached in by_mask[narrow][key].items():
                gap = reached - by_mask[wide][key][level]
                error = math.hypot(*(by_mask[mask][key + "_error"][level] for mask in (narrow, wide)))
                if gap > max(2 * error, 0.001):
                    found.append(f"layer {layer}, {key} at NT{level}: {wide} is {100 * gap:.1f} points below {narrow}")
    return found


def measure(
    s: Settings, run: checkpoint.Run, layers: Sequence[int], masks: Sequence[str], test: probing.Examples
) -> Results:
    """Fit probes to one model, and score them. Under "layers" is layer -> mask -> scores."""
    if _solver(s) == "lbfgs":
        by_layer = probing.solved(s, run, layers, masks, test)
        steps = 0
        settled = True
    else:
        by_layer, steps, settled = probing.learned(s, run, layers, masks, test)
        if s.settle and not settled:
            report.say(f"note: the probes of step {run.step} had not settled after {steps} steps: raise --max_iters")
    return {"probe_steps": steps, "settled": settled, "not_converged": _shortfalls(by_layer), "layers": by_layer}


def _margins(model: Results, untrained: Results) -> Results:
    """layer -> mask -> measure -> level -> the model's score minus its twin's, with errors as if independent."""
    margins: Results = {layer: {mask: {} for mask in model[layer]} for layer in model}
    for layer in model:
        for mask, key in product(model[layer], _PANELS):
            ours, twin, margin = model[layer][mask], untrained[layer][mask], margins[layer][mask]
            errors = key + "_error"
            margin[key] = {level: ours[key][level] - twin[key][level] for level in ours[key]}
            margin[errors] = {level: math.hypot(ours[errors][level], twin[errors][level]) for level in ours[key]}
    return margins


def _chosen_layers(s: Settings, run: checkpoint.Run) -> tuple[list[int], int | None]:
    """The layers that the settings ask for, and the best layer if it is among them."""
    depth = run.gpt.state_shape[0] - 1
    choices = {str(layer): [layer] for layer in range(depth + 1)}
    choices |= {"all": list(range(depth + 1)), "last": [depth], "-1": [depth], "best": []}
    words = " ".join(s.layers).replace(",", " ").split()
    if not words or set(words) - choices.keys():
        raise configurator.Mistake(f"--layers takes best, last, all, or numbers from 0 to {depth}")
    best = None
    if "best" in words:
        best = probing.best_layer(s, run)
        choices["best"] = [best]
    return sorted({layer for word in words for layer in choices[word]}), best


def save_states(path: Path, run: checkpoint.Run, layers: Sequence[int], test: probing.Examples) -> None:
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


# --------------------------------------------------------------------------------------- reporting


def lines(r: Results) -> dict[str, Results]:
    """The rows of a run's tables, at the highest layer probed."""
    rows = {
        f"{mask}{suffix}": found
        for who, suffix in (("model", ""), ("untrained", ", untrained"))
        for mask, found in r[who]["layers"][r["layer"]].items()
    }
    names = {
        "majority": "majority class",
        "ceiling": "ceiling given the string",
        "prefix_ceiling": "ceiling given the prefix",
    }
    return rows | {label: r[key] for key, label in names.items() if key in r}


def show(
    path: Path, title: str, panels: dict[str, dict[str, dict[int, float]]], spreads: Results | None = None
) -> None:
    """Each panel (row -> level -> fraction) as a table and a heat map. Levels run from the leaves, as in the paper."""
    print(title)
    grids, notes = {}, {}
    for name, rows in panels.items():
        levels = sorted({level for row in rows.values() for level in row}, reverse=True)
        headings = [f"NT{level}" for level in levels]
        grid = np.array([[row.get(level, np.nan) for level in levels] for row in rows.values()])
        grids[name] = (grid, list(rows), headings)

        table = [[f"{name}, %", *headings]]
        beside = []
        for label, values in zip(rows, grid, strict=True):
            errors = [spreads[name][label].get(level, math.nan) if spreads else math.nan for level in levels]
            beside.append(["" if math.isnan(error) else f"\n± {100 * error:.1f}" for error in errors])
            table.append(
                [label, *(report.plus_minus(100 * x, 100 * e, "z.1f") for x, e in zip(values, errors, strict=True))]
            )
        notes[name] = np.array(beside, object)
        print(report.table(table))
    figures.percentages(path, title, grids, notes if spreads else None)


def _show_layer(folder: Path, title: str, r: Results) -> None:
    """Every measure at the highest layer probed."""
    rows = lines(r)
    panels = {}
    for key, label in _PANELS.items():
        panels[label] = {name: row[key] for name, row in rows.items() if key in row}
    errors = [list(row[key + "_error"].values()) for row in rows.values() for key in list(_PANELS)[:2]]
    title += f", layer {r['layer']}, step {r['step']}"
    title += f"; standard errors in Figures 4 and 5 are at most {100 * np.nanmax(errors, initial=0):.1f}"
    show(folder / "probe.png", title, panels)


def _show_margins(folder: Path, title: str, r: Results) -> None:
    """Figures 4 and 5 at the best layer and the highest, each with its margin over the untrained twin."""
    names = {r["layer"]: f"layer {r['layer']}"}
    if r["best_layer"] is not None:
        names[r["best_layer"]] = f"layer {r['best_layer']} (best)"
    masks = list(r["margin"][r["layer"]])
    figure_4 = [("ancestor", "Figure 4", masks[0])]
    figure_5 = [("ancestor_at_boundary", "Figure 5", mask) for mask in masks[1:] or masks]
    panels: Results = defaultdict(dict)
    for (key, figure, mask), layer in product(figure_4 + figure_5, sorted(names)):
        rows = panels[f"{figure}, {mask}"]
        rows[names[layer]] = r["model"]["layers"][layer][mask][key]
        rows[f"layer {layer}, untrained"] = r["untrained"]["layers"][layer][mask][key]
        rows[f"layer {layer}, margin"] = r["margin"][layer][mask][key]
    show(folder / "probe_margin.png", f"{title}: ancestors, and the margin over the untrained twin", panels)


def _show_layers(folder: Path, title: str, r: Results) -> None:
    panels: Results = defaultdict(dict)
    for who in ("model", "untrained"):
        for layer, by_mask in r[who]["layers"].items():
            for mask, found in by_mask.items():
                panels[f"{who}, {mask}"][f"layer {layer}"] = found["ancestor"]
    show(folder / "probe_layers.png", f"{title}: ancestors at all positions, by layer", panels)


def _show_snapshots(folder: Path, title: str, r: Results, mask: str) -> None:
    times = {"untrained": lines(r)[f"{mask}, untrained"]}
    times |= {f"step {step}": found for step, found in r["snapshots"].items()}
    panels = {}
    for key in ("ancestor", "ancestor_at_boundary"):
        panels[MEASURES[key]] = {name: row[key] for name, row in times.items()}
    show(folder / "probe_snapshots.png", f"{title} during training, with the {mask} probe", panels)


def probe_run(s: Settings, run: checkpoint.Run, folder: Path) -> Results:
    g = run.g
    if g.levels < 3 or not g.mean_length:
        raise configurator.Mistake(
            f"{g.name} has no level between the root and the terminals, so there is nothing to probe"
        )
    if s.snapshots and not run.snapshots():
        raise configurator.Mistake(f"{run.folder} has no snapshots: train with --snapshot_interval")
    if _solver(s) == "adamw":
        report.say("note: AdamW can stop far short of what a linear probe reads: check a low figure with the defaults")

    # Choose what to read.
    layers, best = _chosen_layers(s, run)
    top = layers[-1]
    test = draw(g, s.num_samples, data.random_stream(s.seed, "test"))
    if s.save:  # the best layer is our choice, so it is saved only if it is asked for
        save_states(Path(s.save), run, [top] if s.layers == Settings.layers else layers, test)

    # The model and its untrained twin get the same probes, on the same strings.
    r: Results = {"grammar": g.name, "variant": run.variant, "step": run.step}
    r |= {"solver": _solver(s), "layer": top, "best_layer": best}
    r |= baselines(s, g, test)
    r["model"] = measure(s, run, layers, s.masks, test)
    r["untrained"] = measure(s, run.untrained(), layers, s.masks, test)
    r["margin"] = _margins(r["model"]["layers"], r["untrained"]["layers"])
    if not run.gpt.config.causal and (scorer := judge.masked_scorer(run, min(200, s.num_samples), s.seed)):
        masked = r["masked"] = scorer()
        kl = report.plus_minus(masked["kl"], masked["kl_error"], ".4f")
        print(f"At masked tokens this encoder's KL is {kl} nats, over a floor of {masked['masked_floor']:.4f}")
    if s.snapshots:
        r["snapshots"] = {}
        for path in run.snapshots():
            earlier = replace(checkpoint.load(path, s.device, models=s.model), batch_mb=s.batch_mb)
            r["snapshots"][earlier.step] = measure(s, earlier, [top], s.masks[:1], test)["layers"][top][s.masks[0]]
    report.write_json(folder / "probe.json", s, r)

    # Tables and figures.
    title = f"Probes of {run.variant} on {g.name}"
    _show_layer(folder, title, r)
    if len(layers) > 1 and s.layers != Settings.layers:
        _show_layers(folder, title, r)
    if s.snapshots:
        _show_snapshots(folder, title, r, s.masks[0])
    _show_margins(folder, title, r)
    for who in ("model", "untrained"):
        for shortfall in r[who]["not_converged"]:
            print(f"The probe has not converged: {who}, {shortfall}")
    return r


def _regress_run(s: Settings, run: checkpoint.Run, folder: Path) -> Results:
    g = run.g
    if not g.layered or g.levels < 3:
        raise configurator.Mistake(
            f"beliefs are by level, and {g.name} has no levels between its root and its terminals"
        )
    layers = list(range(run.gpt.state_shape[0])) if s.layers == Settings.layers else _chosen_layers(s, run)[0]
    test = draw(g, s.num_samples, data.random_stream(s.seed, "test"))
    if s.save:
        save_states(Path(s.save), run, layers, test)
    enough = max(500, math.ceil(200 * run.gpt.state_shape[1] / g.mean_length))  # 200 tokens for each weight
    fit = cfg.sample(g, s.fit_samples or enough, data.random_stream(s.seed, "probe"))
    found, points = beliefs.measure(run, beliefs.TARGETS[s.target], layers, fit, test.strings)
    r = {"grammar": g.name, "variant": run.variant, "step": run.step, **found}
    report.write_json(folder / f"probe_{s.target}.json", s, r)
    title = f"The {s.target} of an ideal predictor, and what {run.variant} on {g.name} holds of it"
    figures.simplices(folder / f"probe_{s.target}_simplex.png", title, g, points)
    return r


def _show_regressions(path: Path, title: str, seeds: Sequence[Results]) -> None:
    """R² by layer and level: one run with its standard errors, or several with their spread."""
    means: Results = defaultdict(dict)
    errors: Results = defaultdict(dict)
    for who in ("model", "untrained"):
        rows = {f"layer {layer}": [r[who][layer] for r in seeds] for layer in seeds[0][who]}
        if "next_row" in seeds[0]:
            rows["next-token row alone"] = [r["next_row"] for r in seeds]
        for row, found in rows.items():
            spreads = {level: report.spread([x["r2"][level] for x in found]) for level in found[0]["r2"]}
            means[f"R², {who}"][row] = {level: mean for level, (mean, _) in spreads.items()}
            between = {level: spread for level, (_, spread) in spreads.items()}
            errors[f"R², {who}"][row] = between if len(seeds) > 1 else found[0]["r2_error"]
    show(path, f"{title}; {report.SPREAD if len(seeds) > 1 else '± is one standard error'}", means, errors)


def _compare(s: Settings, folder: Path, groups: Sequence[report.Group], results: Sequence[Results]) -> None:
    """Figures 4 and 5 with a row for each group of seeds, and one for their untrained twins."""
    wanted = [("ancestor", s.masks[0]), *product(["ancestor_at_boundary"], s.masks[1:] or s.masks)]
    means: Results = defaultdict(dict)
    spreads: Results = defaultdict(dict)
    for (key, mask), group, suffix in product(wanted, groups, ("", ", untrained")):
        seeds = [lines(results[k])[mask + suffix][key] for k in group.members]
        by_level = {level: report.spread([seed[level] for seed in seeds]) for level in seeds[0]}
        panel = f"{MEASURES[key]}, {mask}"
        row = group.label + suffix
        means[panel][row] = {level: mean for level, (mean, _) in by_level.items()}
        spreads[panel][row] = {level: spread for level, (_, spread) in by_level.items()}
    title = "Probes compared, at the highest layer probed"
    if len(groups) < len(results):
        show(folder / "probe_compare.png", f"{title}; {report.SPREAD}", means, spreads)
    else:
        show(folder / "probe_compare.png", title, means)


def probe(s: Settings) -> None:
    runs = checkpoint.load_all(s.ckpt, False, s.model, s.batch_mb)
    for run in runs:
        _ = run.gpt.state_shape  # a model that shows no states is refused now
    folders, top = report.folders([run.folder for run in runs], s.out_dir)
    analyse = probe_run if s.target == "tree" else _regress_run
    results = [analyse(s, run, folder) for run, folder in zip(checkpoint.in_turn(runs, s.device), folders, strict=True)]
    groups = report.groups(runs)
    if s.target != "tree":
        for group in groups:
            path = folders[group.members[0]] / f"probe_{s.target}.png"
            _show_regressions(path, f"{s.target} in {group.label}", [results[k] for k in group.members])
    elif len(runs) > 1:
        _compare(s, top, groups, results)


def main(argv: Sequence[str] | None = None) -> None:
    configurator.run(Settings, probe, argv)


if __name__ == "__main__":
    main()
