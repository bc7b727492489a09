"""Comparing several runs: which differ only by their seed, what to call them, and curves along a sweep.

A stage comes here only when it is given more than one run. Its own figures are in its own file.
"""

import math
import statistics
import textwrap
import zlib
from collections.abc import Sequence
from dataclasses import asdict
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING or not __package__:
    import cfg, report
else:
    from . import cfg, report

Array = np.ndarray
Results = dict[str, Any]
LEVEL = "level (2 is the highest)"
SPREAD = "± is the standard deviation between seeds"
_SHAPE = "n_layer n_head n_embd rotary_fraction canon activation bias dropout tied grams".split()
_INCIDENTAL = """seed out_dir overwrite eval_interval eval_samples snapshot_interval gradient_accumulation_steps
data_workers device compile notation figures wandb_log wandb_project wandb_run_name grammar model size objective
attention""".split()  # settings that change no result, or that a label gives in another way
_AXES = {
    "n_embd": "width",
    "n_layer": "layers",
    "train_strings": "training strings",
    "gamma": "γ",
    "stopped_at": "step",
}
__getattr__ = report._moved(
    train="curves=_draw_log",
    sample="scorecard=_draw_scorecard marginals=_draw_marginals string_with_rows=_draw_string",
    generalise="by_size=_draw_by_size",
    probe="percentages=_percentages",
    beliefs="simplices=_simplices",
    attention="""distances=_draw_distances nt_ends=_draw_nt_ends head_map=_draw_head_map heads=_draw_heads
    interventions=_draw_interventions links=_draw_links""",
    patch="patches=_draw_patches",
    robust="robustness=_draw_robustness",
    implicit="correlations=_draw_correlations",
)

# ------------------------------------------------------------------------------------ groups of runs


class Group(NamedTuple):
    """Runs that differ only by their seed."""

    grammar: str
    variant: str
    settings: dict[str, Any]  # those in which the runs being compared differ
    members: list[int]  # places among those runs

    def model(self, without: Sequence[str] = ()) -> str:
        words = [f"{key}={'none' if x in ('', None) else x}" for key, x in self.settings.items() if key not in without]
        return " ".join([self.variant, *words])

    @property
    def label(self) -> str:
        seeds = f", {len(self.members)} seeds" if len(self.members) > 1 else ""
        return self._replace(variant=f"{self.variant} on {self.grammar}").model() + seeds


def _distinct_names(things: Sequence[Any], names: Sequence[str]) -> list[str]:
    """Equal things take the first one's name. Unequal things of one name are numbered."""
    found: list[str] = []
    for k, thing in enumerate(things):
        first = things.index(thing)
        if first < k:
            found.append(found[first])
            continue
        namesakes = {found[j] for j in range(k) if names[j] == names[k]}
        found.append(f"{names[k]} ({len(namesakes) + 1})" if names[k] in found else names[k])
    return found


def _recipe(run: Any, keys: Sequence[str]) -> dict[str, Any]:
    """What made this run what it is, its seed aside. What does not apply to its model is left out."""
    c = asdict(run.gpt.config)
    recipe = {key: c[key] for key in _SHAPE if key in c}
    if c.get("attention") != "rot":
        recipe.pop("rotary_fraction", None)
    if not c["causal"]:
        recipe["attention"] = c["attention"]
    settings = {"adam_eps": 1e-8, "root_loss": False} | run.settings  # as in a run that has no record of them
    recipe |= {key: settings.get(key) for key in keys}
    if run.corpus:  # one path may have held other strings
        recipe["train_file"] = f"{recipe['train_file']} ({zlib.crc32(b'|'.join(x.tobytes() for x in run.corpus)):08x})"
    if run.parent:  # and other weights
        recipe["init_from"] = f"{recipe['init_from']} ({run.parent})"
    recipe["stopped_at"] = None if run.step == run.settings.get("max_iters") else run.step
    recipe["extended_at"] = ",".join(f"{step}/{planned}" for step, planned in run.extended)
    return recipe


def groups(runs: Sequence[Any]) -> list[Group]:
    """The rows of a comparison between these checkpoint.Runs. No two different models ever share one."""
    grammars = _distinct_names([run.g for run in runs], [run.g.name + " with bags" * bool(run.g.bags) for run in runs])
    classes = [getattr(run.gpt, "name", run.variant) for run in runs]
    variants = _distinct_names(classes, [run.variant for run in runs])
    keys = list(dict.fromkeys(key for run in runs for key in run.settings if key not in _INCIDENTAL + _SHAPE))
    recipes = [_recipe(run, keys) for run in runs]

    found: list[Group] = []
    for k, recipe in enumerate(recipes):
        differing = {key: x for key, x in recipe.items() if any(other.get(key, x) != x for other in recipes)}
        seed = runs[k].settings.get("seed")
        twins = [group for group in found if (group.grammar, group.variant) == (grammars[k], variants[k])]
        twins = [group for group in twins if recipes[group.members[0]] == recipe]
        if not twins:
            found.append(Group(grammars[k], variants[k], differing, [k]))
        elif any(runs[j].settings.get("seed") == seed for j in twins[0].members):  # no new draw, so no part of a spread
            found.append(Group(grammars[k], variants[k], differing | {"repeat": len(twins)}, [k]))
        else:
            twins[0].members.append(k)
    return found


def spread(values: Sequence[float]) -> tuple[float, float]:
    """The mean over seeds, and their standard deviation. One seed has none."""
    mean = sum(values) / len(values)
    if len(values) == 1 or not math.isfinite(mean):
        return mean, math.nan
    return mean, statistics.stdev(map(float, values))


def labels(found: Sequence[Group]) -> list[str]:
    """The shortest names that tell these groups apart, such as "rel", or "rot on cfg3h n_embd=64"."""
    several_grammars = len({group.grammar for group in found}) > 1
    names = []
    for group in found:
        namesakes = [other for other in found if (other.grammar, other.variant) == (group.grammar, group.variant)]
        shared = [key for key, x in group.settings.items() if all(g.settings.get(key) == x for g in namesakes)]
        variant = f"{group.variant} on {group.grammar}" if several_grammars else group.variant
        names.append(group._replace(variant=variant).model(without=shared))
    return names


# ------------------------------------------------------------------------------------------ sweeps


def write_runs(path: Path, runs: Sequence[Any], rows: Sequence[Sequence[Results]]) -> None:
    """One tidy CSV from each run's tidy rows. What sets the runs apart becomes columns."""
    found = groups(runs)
    table = []
    for group in found:
        for k in group.members:
            run = runs[k]
            which = {"run": str(run.folder), "grammar": group.grammar, "variant": group.variant, **group.settings}
            which |= {"seed": run.settings.get("seed"), "step": run.step}
            table += [which | row for row in rows[k]]
    report.write_tidy(path, table)


def swept(runs: Sequence[Any]) -> tuple[str, list[float]] | None:
    """If the groups of these runs differ in one number and no other setting: its name, and its value in each group."""
    found = groups(runs)
    keys = {key for group in found for key in group.settings}
    kinds = {(group.grammar, group.variant) for group in found}
    if len(keys) != 1 or len(kinds) == len(
        found
    ):  # a number that comes with the variant, as uni's heads do, is no sweep
        return None
    (key,) = keys
    values = [runs[group.members[0]].step if key == "stopped_at" else group.settings.get(key) for group in found]
    if key == "repeat" or not all(type(x) in (int, float) for x in values):
        return None
    return _AXES.get(key, key), values  # type: ignore[return-value]


def sweep(path: Path, title: str, runs: Sequence[Any], panels: dict[str, Sequence[dict[str, float]]]) -> bool:
    """Curves against the one number in which the runs differ, with the spread of seeds as a band. False if none does.

    `panels` maps a y-axis to each run's values, by the name of their line. A KL gets a logarithmic axis.
    """
    if not (found := swept(runs)):
        return False
    axis, xs = found
    cells = groups(runs)
    kinds = dict.fromkeys((group.grammar, group.variant) for group in cells)
    names = labels([Group(grammar, variant, {}, []) for grammar, variant in kinds])
    if any(len(group.members) > 1 for group in cells):
        title += "\nBands: the standard deviation between seeds"

    # A row of panels for each grammar and variant.
    with report.page(path, title, (len(kinds), len(panels)), (2.3, 2.3), sharey="col") as axes:
        for row, kind, name in zip(axes, kinds, names, strict=True):
            along = sorted((j for j, group in enumerate(cells) if group[:2] == kind), key=xs.__getitem__)
            for ax, (unit, values) in zip(row, panels.items(), strict=True):
                for colour, line in enumerate(dict.fromkeys(line for by_line in values for line in by_line)):
                    points = [spread([values[i].get(line, math.nan) for i in cells[j].members]) for j in along]
                    style = {"label": line, "color": "black" if line == "all tokens" else f"C{colour}"}
                    report.curve(ax, [xs[j] for j in along], *zip(*points, strict=True), **style)
                ax.set(xlabel=axis, ylabel=f"{name}\n{unit}" if len(kinds) > 1 else unit)
                _sweep_axis(ax, sorted(set(xs)))

        for ax, unit in zip(axes[0], panels, strict=True):
            if unit.startswith("KL"):
                report.log_scale(ax, "y")
            if len(ax.lines) > 1:
                ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, columnspacing=0.8, handlelength=1.5)
    return True


def _sweep_axis(ax: Any, xs: Sequence[float]) -> None:
    if xs[0] > 0 and xs[-1] >= 8 * xs[0]:
        report.log_scale(ax, "x")
    if len(xs) <= 5:
        ax.set_xticks(xs, [f"{x:g}" for x in xs])


# ---------------------------------------------------------------------------------- probes compared


def _show_levels(path: Path, title: str, panels: Results, spreads: Results | None = None) -> None:
    """Each panel (row -> level -> fraction) as a table and a heat map."""
    probe = cfg._beside("probe")
    print(title)
    notes = {}
    for name, rows in panels.items():
        print(probe._table(name, rows, spreads[name] if spreads else None))
        if spreads:
            errors = probe._grid(spreads[name])[0]
            cells = ["" if math.isnan(error) else f"\n± {100 * error:.1f}" for error in errors.flat]
            notes[name] = np.array(cells, object).reshape(errors.shape)
    probe._percentages(path, title, {name: probe._grid(rows) for name, rows in panels.items()}, notes)


def _compare_probes(s: Any, folder: Path, runs: Sequence[Any], results: Sequence[Results]) -> None:
    """For probe.py: a row for each group of seeds and one for its twins, and curves if one number sets them apart."""
    probe = cfg._beside("probe")
    panels: Results = {}  # title -> for each run, "model" or "untrained" -> level -> fraction
    if s.target == "tree":
        stem = "probe"
        tidy = [probe._tidy(s, r) for r in results]
        tops = [{who: r[who]["layers"][r["layer"]] for who in ("model", "untrained") if who in r} for r in results]
        for name, (key, mask) in probe._findings(s.masks).items():
            panels[name] = [{who: by_mask[mask][key] for who, by_mask in top.items()} for top in tops]
    else:
        beliefs = cfg._beside("beliefs")
        stem = f"probe_{s.target}"
        tidy = [beliefs._tidy(r) for r in results]
        best = [{who: beliefs._at_best(r[who])["r2"] for who in ("model", "untrained") if who in r} for r in results]
        panels[f"R² of the {s.target}, best layer"] = best
    write_runs(folder / f"{stem}_runs.csv", runs, tidy)

    # Average over seeds.
    found = groups(runs)
    means: Results = {name: {} for name in panels}
    spreads: Results = {name: {} for name in panels}
    for name, (group, label), who in product(panels, zip(found, labels(found), strict=True), ("model", "untrained")):
        seeds = [panels[name][k].get(who) for k in group.members]
        if all(seeds):
            row = label if who == "model" else f"{label}, untrained"
            pairs = {level: spread([seed[level] for seed in seeds]) for level in seeds[0]}
            means[name][row] = {level: mean for level, (mean, _) in pairs.items()}
            spreads[name][row] = {level: deviation for level, (_, deviation) in pairs.items()}
    path = folder / f"{stem}_compare.{s.figures}"
    if len(found) < len(runs):
        _show_levels(path, f"Probes compared, in %; {SPREAD}", means, spreads)
    else:
        _show_levels(path, "Probes compared, in %", means)

    curves: Results = {}
    for name, by_run in panels.items():
        unit = name.replace(", ", ",\n") + ", %"
        curves[unit] = [{f"NT{level}": 100 * x for level, x in rows["model"].items()} for rows in by_run]
    sweep(folder / f"{stem}_sweep.{s.figures}", "Probes compared", runs, curves)
    report.say(f"the comparison is in {folder / stem}_runs.csv and {path}")


# --------------------------------------------------------------------------------------- sample.py

_AVERAGED = {"accuracy": ".2f", "accuracy_at_cut": ".2f", "entropy": ".1f", "kl": ".5f"}  # over seeds, and how shown
VARIANTS = ("abs", "rel", "rot", "pos", "uni")  # the paper's
PAPER = {  # the paper's table of accuracy, for each variant: accuracy in % at cut 0 and temperature 1, and KL
    "cfg3b": ((99.8, 99.8, 99.8, 99.9, 99.9), (0.00008, 0.00011, 0.00009, 0.00009, 0.00004)),
    "cfg3i": ((99.5, 99.8, 99.4, 99.8, 99.6), (0.00025, 0.00014, 0.00029, 0.00015, 0.00021)),
    "cfg3h": ((96.8, 99.7, 99.6, 99.0, 98.9), (0.00079, 0.00023, 0.00024, 0.00027, 0.00036)),
    "cfg3g": ((64.1, 99.1, 98.6, 97.0, 96.7), (0.00452, 0.00034, 0.00047, 0.00058, 0.00070)),
    "cfg3f": ((57.1, 98.8, 97.6, 93.9, 92.8), (0.00486, 0.00043, 0.00060, 0.00094, 0.00113)),
}


def comparison(name: str, variant: str, g: cfg.Grammar, r: Results, temperature: float) -> Results:
    """One run's line in a comparison, with the paper's figures if it has this variant on this grammar."""
    paper_accuracy: float | str = ""
    paper_kl: float | str = ""
    for known, (accuracies, kls) in PAPER.items():
        if variant in VARIANTS and cfg.load(known) == g:
            paper_accuracy = accuracies[VARIANTS.index(variant)] if temperature == 1 else ""
            paper_kl = kls[VARIANTS.index(variant)]
    cut = max(r["accuracy"])
    low, high = r["accuracy_interval"][0]
    return {
        "run": name,
        "grammar": g.name + (" with bags" if g.bags else ""),
        "variant": variant,
        "temperature": temperature,
        "accuracy": 100 * r["accuracy"][0],
        "low": 100 * low,
        "high": 100 * high,
        "cut": cut,
        "accuracy_at_cut": 100 * r["accuracy"][cut],
        "entropy": r["entropy"]["model"]["mean"],
        "true_entropy": r["entropy"]["truth"]["mean"],
        "kl": r["kl"],
        "kl_error": r["kl_error"],
        "paper_accuracy": paper_accuracy,
        "paper_kl": paper_kl,
    }


def _over_seeds(group: Group, lines: list[Results]) -> Results:
    """One line from those of a group's runs."""
    line = lines[0] | {"run": " ".join(line["run"] for line in lines), "grammar": group.grammar}
    line |= {"model": group.model(), "seeds": len(lines)}
    for key in _AVERAGED:
        line[key], deviation = spread([other[key] for other in lines])
        line[key + "_spread"] = "" if math.isnan(deviation) else deviation
    if len(lines) > 1:  # these are one run's sampling errors, and say nothing of a mean over seeds
        line |= {"low": "", "high": "", "kl_error": ""}
    return line


def _cell(line: Results, key: str) -> str:
    deviation = line[key + "_spread"]
    return report.plus_minus(line[key], math.nan if deviation == "" else deviation, _AVERAGED[key])


def _tabulate(folder: Path, runs: Sequence[Results], found: Sequence[Group]) -> list[Results]:
    """Print and write a line for each group, from each run's `comparison`."""
    lines = [_over_seeds(group, [runs[k] for k in group.members]) for group in found]
    rows = [["grammar", "model", "seeds", "accuracy, %", "from a prefix", "entropy", "KL", "paper, %", "paper, KL"]]
    for line in lines:
        cells = [_cell(line, key) for key in _AVERAGED]
        paper_kl = line["paper_kl"] and f"{line['paper_kl']:.5f}"
        rows.append([line["grammar"], line["model"], line["seeds"], *cells, line["paper_accuracy"], paper_kl])
    print(report.table(rows) + (SPREAD if len(lines) < len(runs) else ""))
    report.write_csv(folder / "sample_compare.csv", [list(lines[0]), *(list(line.values()) for line in lines)])
    return lines


def _draw_lines(path: Path, lines: Sequence[Results], found: Sequence[Group]) -> None:
    models = labels([group._replace(grammar="") for group in found])
    by_grammar: dict[str, list[Results]] = {}
    for line, name in zip(lines, models, strict=True):
        by_grammar.setdefault(line["grammar"], []).append(line | {"model": name})
    grammars_by_variants(path, list(by_grammar.values()), list(dict.fromkeys(models)))


def compare(folder: Path, runs: list[tuple[cfg.Grammar, Results]], groups: Sequence[Group] = ()) -> None:
    """From each run's grammar and `comparison`: a line for each group, and heat maps of grammars by models."""
    if not groups:
        groups = [Group(x["grammar"], x["variant"], {"run": x["run"]}, [k]) for k, (_, x) in enumerate(runs)]
    _draw_lines(folder / "sample_compare.png", _tabulate(folder, [line for _, line in runs], groups), groups)


def grammars_by_variants(path: Path, by_grammar: Sequence[Sequence[Results]], variants: Sequence[str]) -> None:
    """Accuracy, entropy and KL, from the lines of `compare`. A cell shows one line, never a mean of several."""
    panels = [
        ("accuracy", "paper_accuracy", "valid samples, %", ".1f", "viridis"),
        ("entropy", "true_entropy", "entropy, bits", ".1f", "Blues"),
        ("kl", "paper_kl", "KL, nats a token", ".5f", "viridis_r"),
    ]
    cells = {}
    for column, lines in enumerate(by_grammar):
        for line in lines:
            cells[variants.index(line.get("model", line["variant"])), column] = line
    grammars = [lines[0]["grammar"] for lines in by_grammar]
    models = [textwrap.fill(name, 36) for name in variants]
    shape = (len(models), len(grammars))
    width = 0.9 + 0.55 * len(grammars) + min(36, max(map(len, variants))) / 45
    height = 0.6 + len(models) * max(0.4, 0.17 * max(name.count("\n") + 1 for name in models))
    title = "In brackets, the grammar's entropy or the paper's figure"
    if any(line.get("kl_spread", "") != "" for line in cells.values()):
        title += ". ± is the spread between seeds"
    with report.page(path, title, (1, 3), (width, height), sharey=True) as axes:
        for ax, (key, beside, label, form, colours) in zip(axes[0], panels, strict=True):
            grid = np.full(shape, np.nan)
            notes = np.full(shape, "", object)
            for place, line in cells.items():
                grid[place] = line[key]
                if line.get(key + "_spread", "") != "":
                    notes[place] += f"\n± {line[key + '_spread']:{form}}"
                if line[beside] != "":
                    notes[place] += f"\n({line[beside]:{form}})"

            # The colours cover a least range, so that a gap within the error does not look like a failure.
            low = np.nanmin(grid, initial=90 if key == "accuracy" else 0)
            high = np.nanmax(grid, initial=100 if key == "accuracy" else 0.002)
            report.heat_map(ax, grid, models, grammars, form, notes=notes, cmap=colours, vmin=low, vmax=high)
            ax.set_title(label)


def _draw_logs(path: Path, runs: Sequence[Any], found: Sequence[Group]) -> None:
    """The KL that each group's runs logged as they trained, at the token counts that they share."""
    curves = {}
    for group, label in zip(found, labels(found), strict=True):
        logs = [{x["tokens"]: x["kl"] for x in runs[k].log if "kl" in x and "tokens" in x} for k in group.members]
        tokens = [n for n in logs[0] if all(n in log for log in logs)]
        if tokens:
            curves[label] = (tokens, [spread([log[n] for log in logs]) for n in tokens])
    if not curves:
        return
    with report.page(path, "KL during training", (1, 1), (3.3, 2.3)) as ((ax,),):
        for label, (tokens, points) in curves.items():
            report.curve(ax, tokens, *zip(*points, strict=True), label=label)
        ax.set_ylabel("KL, nats a token")
        report.log_scale(ax, "y")
        report.token_axis(ax)
        report.legend(ax)


def _compare_samples(
    s: Any, folder: Path, runs: Sequence[Any], judged: Sequence[Any], results: Sequence[Results], rows: Sequence[Any]
) -> None:
    """All that sample.py says of several runs. `judged` are the same runs with the grammar that they were tested on."""
    found = groups(runs)
    lines = []
    for path, run, r in zip(s.ckpt, judged, results, strict=True):
        lines.append(comparison(path, run.variant, run.g, r, s.temperature))
    if tested := " and ".join(filter(None, (s.grammar, s.input))):  # the paper tests on what it trains on
        found = [group._replace(grammar=f"{group.grammar}, tested on {tested}") for group in found]
        lines = [line | {"paper_accuracy": "", "paper_kl": ""} for line in lines]
    lines = _tabulate(folder, lines, found)
    write_runs(folder / "sample_runs.csv", runs, rows)

    # Curves if the runs differ in one number, and otherwise heat maps.
    accuracy, kl = [], []
    for r in results:
        accuracy.append({f"cut {cut}": 100 * x for cut, x in r["accuracy"].items()})
        by_level = {f"after NT{level}": x["mean"] for level, x in r["kl_by_level"].items() if level.isdigit()}
        kl.append(by_level | {"all tokens": r["kl"]})
    path = folder / f"sample_compare.{s.figures}"
    if not sweep(path, "Runs compared", runs, {"valid samples, %": accuracy, "KL, nats a token": kl}):
        _draw_lines(path, lines, found)
    _draw_logs(folder / f"sample_compare_log.{s.figures}", runs, found)

    for kind in ("length", "depth"):
        curves = {}
        for group, label in zip(found, labels(found), strict=True):
            if seeds := [results[k][f"by_{kind}"] for k in group.members if f"by_{kind}" in results[k]]:
                curves[label] = (cfg._beside("generalise")._bound(judged[group.members[0]], kind), seeds)
        if curves:
            path = folder / f"sample_compare_{kind}.{s.figures}"
            cfg._beside("generalise")._draw_by_size(path, "Runs compared", kind, curves)
    report.say(f"the comparison is in {folder / 'sample_compare'}* and sample_runs.csv")
