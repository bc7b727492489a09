"""The paper's findings, with patching and beliefs, from the models that ship. It trains nothing.

    python -m examples.paper        writes out/paper/README.md

The stages run side by side, one to a core. The page is made from the rows that they write.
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

from nanocfg import ROOT, configurator, console
from nanocfg.analysis import tables
from nanocfg.analysis.tables import Row, Table, pick


@dataclass(frozen=True)
class Settings:
    out_dir: str = "out/paper"  # for the page, its figures and each stage's output
    models: str = "pretrained"  # the folder that holds the runs
    scale: float = 1.0  # multiplies every number of strings: 4 halves the errors
    device: str = "auto"  # cpu, cuda or mps

    def __post_init__(self) -> None:
        configurator.require(self, "scale", 0.001)


VARIANTS = "plain_abs plain_rel plain_rot plain_pos plain_uni"  # one shape and one token budget
JOBS = {  # the folder of each result -> its stage, its models, and its flags. The longest come first
    "cfg3f_probe": ("probe", "cfg3f", "--masks full diagonal --num_samples 300 --fit_samples 800"),
    "robust": (
        "robust",
        "plain_uni plain_gamma10 plain_gamma50",
        "--num_samples 200 --temperatures 0.1 1 --ideal true",
    ),
    "variants": ("sample", VARIANTS, "--num_samples 400 --cuts 0"),
    "cfg3b_probe": ("probe", "plain_rel cfg3b_encoder", "--layers last --num_samples 300 --fit_samples 800"),
    "hard": ("sample", "cfg3f cfg3h", "--num_samples 300"),
    "over_time": (
        "probe",
        "plain_rel",
        "--snapshots true --layers last --masks diagonal --num_samples 200 --fit_samples 400",
    ),
    "patch": ("patch", "plain_rel", "--num_samples 50 --levels 6 5 4 3"),
    "attention": ("attention", "plain_rel", "--intervene_samples 0 --num_samples 300"),
    "kl_over_time": ("sample", "plain_rel", "--snapshots true --num_samples 50"),
    "belief": ("probe", "plain_rel", "--target belief --num_samples 200 --fit_samples 300"),
    "implicit": ("implicit", "plain_bags cfg3b_implicit", ""),
}

# The paper's probes, for NT6 to NT2, in %. Those at boundaries are second-hand, as replications quote them.
FIGURE_4 = {
    "the paper's rel": (100, 97.5, 94.8, 92.9, 93.5),
    "the paper's uni": (100, 98.2, 95.8, 93.2, 93.5),
    "the paper's untrained GPT": (71.3, 49.9, 44.6, 59.1, 68.6),
}
FIGURE_5 = {"the paper's rel, about": (100, 99.2, 99.2, 98.9, 98.4)}
RECIPE = (
    "Our models of cfg3f and cfg3h are `uni` with Canon layers, grams, exact targets, the root loss and Muon. "
    "The last 5 tokens are in their embeddings, so the low levels prove little. The untrained twin's grams are still 0."
)


def command(s: Settings, stage: str, models: str, flags: str) -> list[str]:
    words = flags.split()
    for k, word in enumerate(words):
        if word in ("--num_samples", "--fit_samples"):
            words[k + 1] = str(max(10, round(int(words[k + 1]) * s.scale)))
    return [stage, "--ckpt", *(f"{s.models}/{name}" for name in models.split()), *words, "--device", s.device]


def run_stage(folder: Path, stage: str, *flags: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    words = [sys.executable, str(ROOT / f"{stage}.py"), *flags, "--out_dir", str(folder)]
    done = subprocess.run(words, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=False)
    if done.returncode:
        raise configurator.Mistake(f"{stage}.py failed for {folder}: {done.stderr.strip().splitlines()[-1]}")
    console.say(f"finished {folder}")


# ---------------------------------------------------------------------------------------- the page


def markdown(table: Table) -> str:
    heading, *lines = table.cells()
    return "\n".join("| " + " | ".join(line) + " |" for line in [heading, ["---"] * len(heading), *lines])


def rows_in(folder: Path) -> list[Row]:
    """A job's rows. If it had several runs, each row names its own."""
    if paths := sorted(folder.glob("[0-9]*_*/*.json")):
        return [
            row._replace(run=path.parent.name.partition("_")[2]) for path in paths for row in tables.read_rows(path)
        ]
    return tables.read_rows(next(folder.glob("*.json")))


def figure_3(rows: list[Row]) -> list[str]:
    return [
        markdown(Table("Valid samples", pick(rows, measure="accuracy"), "%", 1, "who", "cut")),
        markdown(Table("KL", pick(rows, measure="kl"), "nats a token", 5, "who")),
        markdown(Table("Entropy", pick(rows, measure="entropy"), "bits", 1, "who")),
    ]


def probes(rows: list[Row], measure: str, masks: list[str], paper: dict[str, Sequence[float]]) -> str:
    ours = pick(rows, measure=measure, case=masks, who=["model", "untrained"])
    table = Table("Ancestors at all positions" if measure == "ancestor" else "Ancestors at boundaries", ours, "%", 1)
    return markdown(table) + "".join(f"\n| {name} | {' | '.join(map(str, x))} |" for name, x in paper.items())


def page(out: Path) -> str:
    rows = {job: rows_in(out / job) for job in JOBS}
    best = json.loads((out / "cfg3f_probe/probe.json").read_text(encoding="utf-8"))["best_layer"]
    read_off = pick(rows["over_time"], who="snapshot", measure="ancestor_at_boundary")
    moved = pick(rows["patch"], who="model", measure="moved", case=["last token", "the rest"])
    parts = [
        "# The paper's figures, from the models that ship",
        "`±` is one standard error over test strings, and ranges are 95% intervals. Each model is one seed. "
        "The paper's models have 85M parameters or more, and saw 4.9B tokens. Each folder here has all of its stage's tables.",
        "## cfg3f and cfg3h: generation (Figure 3)",
        RECIPE,
        *figure_3(rows["hard"]),
        "## cfg3f: probes (Figures 4 and 5)",
        f"The paper reads the last layer. Our best is layer {best}. "
        "Our probes are fitted in another way than the paper's, and those that are scored at boundaries are fitted there.",
        "![](cfg3f_probe/probe.png)",
        probes(rows["cfg3f_probe"], "ancestor", ["full"], dict(FIGURE_4)),
        probes(rows["cfg3f_probe"], "ancestor_at_boundary", ["diagonal"], dict(FIGURE_5)),
        "## cfg3b: generation (Figure 3)",
        "These have the paper's kinds of attention. Unlike its models, they have exact targets, the root loss and Muon.",
        "![](variants/sample_compare.png)\n![](variants/sample_compare_log.png)",
        *figure_3(rows["variants"]),
        "## cfg3b: probes of `rel` and of an encoder",
        "The encoder also differs in its training: it has Canon layers and twice the tokens, and no exact targets.",
        "![](cfg3b_probe/probe_compare.png)",
        probes(rows["cfg3b_probe"], "ancestor", ["full"], {}),
        probes(rows["cfg3b_probe"], "ancestor_at_boundary", ["tridiagonal", "diagonal"], {}),
        "## cfg3b: when `rel` learns each level",
        "![](kl_over_time/sample_snapshots.png)\n![](over_time/probe_snapshots.png)",
        markdown(
            Table("Ancestors at boundaries", [row._replace(error=math.nan) for row in read_off], "%", 1, "tokens")
        ),
        "## cfg3b: attention (Figure 6)",
        "![](attention/attention.png)",
        markdown(Table("Effect on attention", pick(rows["attention"], measure="effect"), "%", 3, "case")),
        markdown(Table("By the key's level", pick(rows["attention"], measure="effect_by_level"), "%", 3)),
        "## cfg3b with bags: embeddings (Figure 7)",
        "![](implicit/1_plain_bags/implicit.png)",
        markdown(Table("Token embeddings", rows["implicit"], "", 2, "measure")),
        "## cfg3b: robustness (Figure 8)",
        "The models with errors in their data go on from the clean one, so they have also trained for longer.",
        "![](robust/robust_compare.png)",
        markdown(Table("Accuracy, by the prefix", rows["robust"], "%", 1, "case", "τ =")),
        "The paper's model completes about 30% of corrupted prefixes after clean data, and 80% with γ = 0.1 (second-hand).",
        "## cfg3b: patching (not in the paper)",
        "![](patch/patch.png)",
        markdown(Table("Share of a swap's effect", moved, "", 2, "layer")),
        "## cfg3b: beliefs (not in the paper)",
        "![](belief/probe_belief.png)\n![](belief/probe_belief_simplex.png)",
        markdown(
            Table(
                "R² at the best layer",
                [row._replace(layer=None) for row in pick(rows["belief"], measure="best_r2")],
                "%",
                1,
            )
        ),
    ]
    return "\n\n".join(parts) + "\n"


def paper(s: Settings) -> None:
    out = Path(s.out_dir)
    (out / "README.md").unlink(missing_ok=True)  # it must not outlive the figures that it describes
    with ThreadPool(min(4, os.cpu_count() or 1)) as pool:
        for _ in pool.imap_unordered(lambda job: run_stage(out / job, *command(s, *JOBS[job])), JOBS):
            pass
    (out / "README.md").write_text(page(out), encoding="utf-8")
    print(out / "README.md")


if __name__ == "__main__":
    configurator.run(Settings, paper)
