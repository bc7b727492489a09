"""The paper's findings, with blocking, patching and beliefs, from the models that ship. It trains nothing.

    python -m examples.paper        writes out/paper/README.md

The stages run side by side, one to a core. The page is made from the JSON files that they write.
"""

import json
import math
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

import checkpoint, configurator, report, sample


@dataclass(frozen=True)
class Settings:
    out_dir: str = "out/paper"  # for the page, its figures and each stage's output
    models: str = "pretrained"  # the folder that holds the runs
    scale: float = 1.0  # multiplies every number of strings: 4 halves the errors

    def __post_init__(self) -> None:
        configurator.require(self, "scale", 0.001)


Results = dict[str, Any]
VARIANTS = [f"plain_{variant}" for variant in sample.VARIANTS]  # one shape and one token budget
ROBUST = ["plain_uni", "plain_gamma10", "plain_gamma50"]  # a clean run, and the same going on with errors
_BAGS = {"overlapping": "plain_bags", "disjoint": "cfg3b_implicit"}
LEVELS = ["6", "5", "4", "3", "2"]
# The paper's figures for NT6 to NT2, in %. Those at boundaries are second-hand, as replications quote them.
FIGURE_4 = {
    "`rel` on cfg3f": (100, 97.5, 94.8, 92.9, 93.5),
    "encoder on cfg3f": (100, 99.6, 96.3, 84.0, 77.5),
    "untrained on cfg3f": (71.3, 49.9, 44.6, 59.1, 68.6),
}
FIGURE_5 = {"`rel` on cfg3b, diagonal": (100, 100, 99.6, 99.8, 100)}

# ----------------------------------------------------------------------------------------- running


def jobs(s: Settings) -> dict[str, list[str]]:
    """The folder of each result -> its stage and flags. The longest come first."""

    def runs(*names: str) -> list[str]:
        return ["--ckpt", *(f"{s.models}/{name}" for name in names)]

    def count(n: int, flag: str = "num_samples") -> list[str]:
        return [f"--{flag}", str(max(10, round(n * s.scale)))]

    probe = ["--layers", "last", *count(300), *count(800, "fit_samples")]
    snapshots = ["--snapshots", "true"]
    local_probe = ["--layers", "last", "--masks", "diagonal", *count(200), *count(400, "fit_samples")]
    return {
        "figure8": ["robust", *runs(*ROBUST), *count(200), "--temperatures", "0.1", "1", "--ideal", "true"],
        "figure3": ["sample", *runs(*VARIANTS), *count(400)],
        "figure4": ["probe", *runs("plain_rel", "cfg3b_encoder"), *probe],
        "probe_over_time": ["probe", *runs("plain_rel"), *snapshots, *local_probe],
        "patch": ["patch", *runs("plain_rel"), *count(50), "--levels", "6", "5", "4", "3"],
        "figure6": ["attention", *runs("plain_rel"), *count(300), *count(20, "intervene_samples")],
        "figure3_cfg3i": ["sample", *runs("cfg3i_rot"), *count(300)],
        "kl_over_time": ["sample", *runs("plain_rel"), *snapshots, *count(50)],
        "canon": ["attention", *runs("cfg3b_rel"), *count(10), *count(10, "intervene_samples")],
        "belief": ["probe", *runs("plain_rel"), "--target", "belief", *count(200), *count(300, "fit_samples")],
        "overlapping_samples": ["sample", *runs(_BAGS["overlapping"]), *count(100)],
        "disjoint_samples": ["sample", *runs(_BAGS["disjoint"]), *count(100)],
        "figure7": ["implicit", *runs(*_BAGS.values())],
        "figure3_untrained": ["sample", "--ckpt", f"{s.out_dir}/untrained", *count(50)],
    }


def run_stage(folder: Path, stage: str, *flags: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    script = Path(checkpoint.__file__).with_name(f"{stage}.py")
    command = [sys.executable, str(script), *flags, "--out_dir", str(folder)]
    one_thread = os.environ | {"OMP_NUM_THREADS": "1"}
    with open(folder / "output.txt", "w", encoding="utf-8") as log:
        done = subprocess.run(command, stdout=log, stderr=log, env=one_thread, check=False)
    if done.returncode:
        raise configurator.Mistake(f"{stage}.py failed: see {folder / 'output.txt'}")
    report.say(f"finished {folder}")


# ---------------------------------------------------------------------------------------- the page


def read(path: Path) -> Results:
    return json.loads(path.read_text(encoding="utf-8"))


def table(rows: Sequence[Sequence[object]]) -> str:
    lines = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def pm(mean: float | None, error: float | None, form: str = ".1f", times: float = 100) -> str:
    """JSON has null where a figure could not be measured."""
    mean, error = (math.nan if x is None else times * x for x in (mean, error))
    return report.plus_minus(mean, error, "z" + form)


def within(share: float, interval: Sequence[float]) -> str:
    return f"{100 * share:.1f} ({100 * interval[0]:.1f}–{100 * interval[1]:.1f})"


def by_level(scores: Results, key: str) -> list[str]:
    return [pm(scores[key][level], scores[key + "_error"][level]) for level in LEVELS]


def figure_3(s: Settings, out: Path) -> list[str]:
    rows = [["Model", "Tokens", "Accuracy, %", "From 50 tokens", "KL, 10⁻³ nats", "Entropy, bits", "The grammar's"]]
    rows[0] += ["Paper: accuracy", "Paper: KL"]
    sources = {name: out / "figure3" / f"{k}_{name}" for k, name in enumerate(VARIANTS, 1)}
    sources |= {"cfg3i_rot": out / "figure3_cfg3i", "untrained": out / "figure3_untrained"}
    for name, folder in sources.items():
        r = read(folder / "sample.json")
        cells = [within(r["accuracy"][cut], r["accuracy_interval"][cut]) for cut in ("0", "50")]
        cells.append(pm(r["kl"], r["kl_error"], ".3f", 1000))
        cells += [pm(**r["entropy"][side], times=1) for side in ("model", "truth")]
        if name == "untrained":
            rows.append(["Untrained, on cfg3b", "0", *cells, "", ""])
            continue
        run = checkpoint.load(f"{s.models}/{name}")
        accuracy, kl = (figures[sample.VARIANTS.index(run.variant)] for figures in sample.PAPER[run.g.name])
        tokens = f"{run.log[-1]['tokens'] / 1e6:.1f}M" + " more" * bool(run.parent)
        rows.append([f"`{name}`", tokens, *cells, str(accuracy), f"{1000 * kl:.2f}"])
    return ["## Generation", "![](figure3/sample_compare.png)", "![](figure3/sample_compare_log.png)", table(rows)]


def _over_time(out: Path) -> list[str]:
    samples = read(out / "kl_over_time" / "sample.json")["snapshots"]
    r = read(out / "probe_over_time" / "probe.json")
    first, last = (r[who]["layers"][str(r["layer"])]["diagonal"] for who in ("untrained", "model"))
    probes = {"0": first, **r["snapshots"], str(r["step"]): last}

    rows = [["Tokens", "Valid, %", *(f"KL after NT{x}" for x in LEVELS), *(f"NT{x} read, %" for x in LEVELS)]]
    for x in samples:
        kl = [f"{x['kl_by_level'][level]['mean']:.4f}" for level in LEVELS]
        read_off = [report.percent(probes[str(x["step"])]["ancestor_at_boundary"][level]) for level in LEVELS]
        rows.append([f"{x['tokens'] / 1e6:.1f}M", f"{100 * x['accuracy']['0']:.0f}", *kl, *read_off])
    figures = ["![](kl_over_time/sample_snapshots.png)", "![](probe_over_time/probe_snapshots.png)"]
    return ["## When each level is learned, by `rel` on cfg3b", *figures, table(rows)]


def figures_4_and_5(out: Path) -> list[str]:
    four: list[list[Any]] = [["Ancestors at all positions, %", *(f"NT{level}" for level in LEVELS)]]
    five: list[list[Any]] = [["Ancestors at boundaries, %", *four[0][1:]]]
    for folder in ("1_plain_rel", "2_cfg3b_encoder"):
        r = read(out / "figure4" / folder / "probe.json")
        for who, suffix in (("model", ""), ("untrained", ", untrained")):
            masks = r[who]["layers"][str(r["layer"])]
            name = f"`{r['variant']}`{suffix}"
            four.append([name, *by_level(masks["full"], "ancestor")])
            for mask in ("tridiagonal", "diagonal"):
                five.append([f"{name}, {mask}", *by_level(masks[mask], "ancestor_at_boundary")])
    four += [[f"Paper: {name}", *figures] for name, figures in FIGURE_4.items()]
    five += [[f"Paper: {name}", *figures] for name, figures in FIGURE_5.items()]
    heading = "## Linear probes of the last layer, on cfg3b"
    return [heading, "![](figure4/probe_compare.png)", table(four), table(five)]


def figure_6(out: Path) -> list[str]:
    r = read(out / "figure6" / "attention.json")
    rows = [["Effect, in points of attention", "`rel`", "Untrained", "Verdict", "Paper"]]
    claims = {"a": "(a) toward NT-ends", "b": "(b) between NT-ends", "c": "(c) the nearest NT-end"}
    for claim, name in claims.items():
        effects = [pm(r[who][claim]["effect"], r[who][claim]["effect_error"], ".3f") for who in ("model", "untrained")]
        rows.append([name, *effects, r["verdicts"][claim], "above 0, shown as a heat map"])
    return ["## Attention, on cfg3b", "![](figure6/attention.png)", table(rows)]


def blocking(out: Path) -> list[str]:
    plain, canon = (read(out / name / "attention.json")["interventions"]["blocking"] for name in ("figure6", "canon"))
    last = list(plain["2"]["by_layer"])[-1]
    found = {f"Layer {k}": [plain[level]["by_layer"][k] for level in LEVELS] for k in plain["2"]["by_layer"]}
    found["All layers"] = [plain[level] for level in LEVELS]
    found[f"Layer {last}, in a model with Canon layers"] = [canon[level]["by_layer"][last] for level in LEVELS]

    rows = [["Rise in KL above the control, 10⁻³ nats a token", *(f"NT{level}" for level in LEVELS)]]
    for name, by_level in found.items():
        rows.append([name, *(pm(x["difference"][0], x["difference"][1], ".2f", 1000) for x in by_level)])
    heading = "## Blocking attention, on cfg3b (not in the paper)"
    return [heading, "![](figure6/attention_interventions.png)", table(rows)]


def figure_7(out: Path) -> list[str]:
    keys = ("within", "between", "neighbour", "neighbour_chance")
    rows = [["Bags", "Groups", "Correlation within groups", "Between groups", "Nearest token in its group"]]
    rows[0] += ["By chance", "Valid samples, %"]
    figures = []
    for k, (bags, name) in enumerate(_BAGS.items(), 1):
        r = read(out / "figure7" / f"{k}_{name}" / "implicit.json")
        samples = read(out / f"{bags}_samples" / "sample.json")
        valid = within(samples["accuracy"]["0"], samples["accuracy_interval"]["0"])
        groups = str(len(r["groups"]))
        rows.append([bags, groups, *(f"{r['model'][key]:z.2f}" for key in keys), valid])
        rows.append([f"{bags}, untrained", groups, *(f"{r['untrained'][key]:z.2f}" for key in keys), ""])
        figures.append(f"![](figure7/{k}_{name}/implicit.png)")
    note = "The correlations are of one run's weights, so they have no error. The paper shows blocks alone."
    return ["## Embeddings, on cfg3b with bags", *figures, table(rows), note]


def figure_8(out: Path) -> list[str]:
    clean, *perturbed = (read(out / "figure8" / f"{k}_{name}" / "robust.json") for k, name in enumerate(ROBUST, 1))
    columns = {"Clean data": clean}
    columns |= {f"γ = {r['gamma']:g}": r for r in perturbed}
    columns |= {f"Ideal, γ = {r['gamma']:g}": r["ideal"] for r in perturbed}

    rows = [["Accuracy, %", *columns, "Paper, second-hand: clean, and γ = 0.1"]]
    paper = {("corrupted", "0.1"): "about 30, and 80", ("none", "1.0"): "about 100, and 90"}
    for kind, by_temperature in clean["accuracy"].items():
        for t in by_temperature:
            cells = [within(r["accuracy"][kind][t], r["accuracy_interval"][kind][t]) for r in columns.values()]
            rows.append([f"{'no' if kind == 'none' else kind} prefix, τ = {t}", *cells, paper.get((kind, t), "")])
    return ["## Robustness, on cfg3b", "![](figure8/robust.png)", table(rows)]


def patching(out: Path) -> list[str]:
    r = read(out / "patch" / "patch.json")
    places = ("last token", "last two", "the rest")
    rows = [["Share of a swap's effect, at the best layer (untrained)", *places]]
    for level, found in r["another"].items():
        ours, twin = found["model"]["moved"], found["untrained"]["moved"]
        cells = []
        for place in places:
            means = [-math.inf if x is None else x for x in ours["mean"][place]]
            layer = means.index(max(means))
            control = pm(twin["mean"][place][layer], None, ".2f", 1)
            cells.append(f"{pm(ours['mean'][place][layer], ours['error'][place][layer], '.2f', 1)} ({control})")
        rows.append([f"NT{level}", *cells])
    return ["## Patching, on cfg3b (not in the paper)", "![](patch/patch.png)", table(rows)]


def beliefs(out: Path) -> list[str]:
    r = read(out / "belief" / "probe_belief.json")
    rows = [["R² of the exact belief at the best layer, %", *(f"NT{level}" for level in LEVELS)]]
    for who, name in (("model", "`rel`"), ("untrained", "Untrained")):
        best = [max((x["r2"][level], x["r2_error"][level]) for x in r[who].values()) for level in LEVELS]
        rows.append([name, *(pm(*pair) for pair in best)])
    rows.append(["From the exact next-token row alone", *by_level(r["next_row"], "r2")])
    figures = ["![](belief/probe_belief.png)", "![](belief/probe_belief_simplex.png)"]
    return ["## Beliefs, on cfg3b (not in the paper)", *figures, table(rows)]


def page(s: Settings) -> str:
    out = Path(s.out_dir)
    intro = (
        "`±` is one standard error over test strings, and ranges are 95% intervals. Each model is one seed. "
        "The paper's models have 85M parameters and saw 4.9B tokens. Each folder here has its stage's `output.txt`."
    )
    parts = ["# The paper's figures, from the models that ship", intro, *figure_3(s, out)]
    for section in (figures_4_and_5, _over_time, figure_6, blocking, patching, beliefs, figure_7, figure_8):
        parts += section(out)
    return "\n\n".join(parts) + "\n"


def paper(s: Settings) -> None:
    out = Path(s.out_dir)
    (out / "README.md").unlink(missing_ok=True)  # it must not outlive the figures that it describes
    checkpoint.save(checkpoint.load(f"{s.models}/plain_rot").untrained(), out / "untrained" / "ckpt.pt")
    with ThreadPool(min(4, os.cpu_count() or 1)) as pool:
        for _ in pool.imap_unordered(lambda job: run_stage(out / job[0], *job[1]), jobs(s).items()):
            pass
    (out / "README.md").write_text(page(s), encoding="utf-8")
    print(out / "README.md")


if __name__ == "__main__":
    configurator.run(Settings, paper, None)
