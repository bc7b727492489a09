"""Race architectures: train a grid of runs, choose each entrant's rate, and make one table and one figure.

    python sweep.py config/race.py --attention rot rel --seed 0 1 2 --muon_rate 0.003 0.006 0.012

It takes the config files and flags of train.py. A flag that is given several values is an axis, and every combination
is a run. An entrant is a combination of the axes other than the seed and the two rates. The same command resumes.
"""

import csv
import math
import shlex
import sys
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import product
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple, get_origin, get_type_hints
from urllib.parse import quote

from nanocfg import ROOT, cfg, checkpoint, configurator, console, contract, folders, measures, sample, train
from nanocfg.analysis import compare, figures, scorecard_rows, tables
from nanocfg.analysis.tables import Row, Table, pick
from nanocfg.training import jobs, logbook


@dataclass(frozen=True)
class Settings:
    # Beside those of train.py, whose --out_dir holds the runs and the results
    jobs: int | None = None  # runs at once; by default one for each GPU, or else for each core
    commands: bool = False  # only print the command of each run, one a line
    num_samples: int = 2000  # strings for the reported scores
    shipped: bool = True  # also show the entrants of config/race.csv, if this sweep has the terms of that race

    def __post_init__(self) -> None:
        configurator.require(self, "jobs num_samples", 1)


RATES = ("muon_rate", "learning_rate")
# With the grammar, these are the terms of a race: its batch, its budget and its targets.
TERMS = """batch_size packed block_size max_iters init_from objective exact_targets root_loss gamma
train_strings train_file max_length max_depth""".split()
# These say where a run goes and how it is logged, and so are no part of its name.
UNNAMED = """out_dir overwrite eval_interval eval_samples log_interval snapshot_interval figures device compile
gradient_accumulation_steps data_workers wandb_log wandb_project wandb_run_name""".split()

# ---------------------------------------------------------------------------------------- the grid


class Point(NamedTuple):
    """One run of the grid."""

    flags: dict[str, Any]  # those that it is named after
    settings: train.Settings
    folder: Path
    command: list[str]


def split(words: Sequence[str]) -> tuple[list[str], dict[str, list[str]]]:
    """A command line as its config files, and each flag's values."""
    configs: list[str] = []
    flags: dict[str, list[str]] = {}
    values = configs
    for word in words:
        if word.startswith("--"):
            key, equals, value = word[2:].partition("=")
            values = flags[key.replace("-", "_")] = [value] if equals else []
        else:
            (configs if word.endswith(".py") else values).append(word)
    return configs, flags


def grid(configs: list[str], flags: dict[str, list[str]]) -> list[Point]:
    """Every combination. All are parsed now, so that a mistake shows before any training."""
    kinds = get_type_hints(train.Settings)
    options = []  # for each flag, the ways to give it
    for key, values in flags.items():
        if key in UNNAMED and len(values) > 1:
            raise configurator.Mistake(f"--{key} changes no result, so it cannot be an axis: give it one value")
        if values and get_origin(kinds.get(key)) is not tuple:
            options.append([[f"--{key}={x}"] for x in values])
        else:  # a switch, or a flag that takes several values anyway
            options.append([[f"--{key}", *values]])

    points = {}
    for chosen in product(*options):
        words = [*configs, *(word for flag in chosen for word in flag)]
        s = configurator.parse(train.settings_for(words), words)
        if s.objective == "masked" or not (s.eval_samples and s.max_iters):
            raise configurator.Mistake(
                "a sweep reads the KL in each run's log: it needs steps, --eval_samples, and no encoder"
            )
        named = {key: getattr(s, key) for key in sorted(flags) if key not in UNNAMED}
        name = ",".join(f"{key}={quote(as_text(x), safe='')}" for key, x in named.items()) or "default"
        if len(name) > 200:  # for the file system
            name = f"{name[:190]}~{zlib.crc32(name.encode()):08x}"
        folder = Path(s.out_dir or "out/sweep") / name
        words = [word for word in words if not word.startswith("--out_dir=")]
        points[folder] = Point(named, s, folder, [sys.executable, train.__file__, *words, f"--out_dir={folder}"])
    return list(points.values())


def as_text(value: Any) -> str:
    if isinstance(value, tuple):
        return " ".join(map(str, value))
    return "none" if value in ("", None) else str(value)


def grouped(points: Sequence[Point], but_for: Sequence[str]) -> list[list[Point]]:
    """The runs that differ only in these flags."""
    groups = defaultdict(list)
    for point in points:
        groups[tuple(x for key, x in point.flags.items() if key not in but_for)].append(point)
    return list(groups.values())


# ----------------------------------------------------------------------------- each entrant's rate


def last_score(point: Point) -> float:
    """The last KL in its log, or its held-out loss where there is no KL."""
    entry = checkpoint.read(point.folder / "ckpt.pt", lazily=True)["log"][-1]
    return entry.get("kl", entry["loss"])


def best_seeds(entrant: Sequence[Point], diverged: set[Path]) -> list[Point]:
    """The seeds of the rate with the best mean score. A rate at which any seed diverged is out."""
    scores = []
    for seeds in grouped(entrant, ["seed"]):
        if not any(point.folder in diverged for point in seeds):
            scores.append((mean(map(last_score, seeds)), seeds))
    finite = [(score, seeds) for score, seeds in scores if math.isfinite(score)]
    return min(finite, key=lambda pair: pair[0])[1] if finite else []


def edges(entrant: Sequence[Point], best: Point) -> list[str]:
    """Each rate of which a better one may lie beyond those tried."""
    found = []
    for key in RATES:
        tried = {getattr(point.settings, key) for point in entrant}
        rate = getattr(best.settings, key)
        if len(tried) > 1 and rate in (min(tried), max(tried)):
            found.append(f"its best {key} is the {'lowest' if rate == min(tried) else 'highest'} tried")
    return found


# -------------------------------------------------------------------------------------- the scores


def measure(s: Settings, run: checkpoint.Run) -> list[Row]:
    """Figure 3, on other strings than those that chose the rate. Then what the run cost, and its log."""
    card, _ = sample.figure_3(sample.Settings(num_samples=s.num_samples, cuts=(0,)), run)
    rows = pick(scorecard_rows.rows_of(card.results()), measure=["kl", "accuracy", "kl_by_level"])
    rows = [row for row in rows if row.level not in ("none", "start")]
    rows += [Row("parameters", sum(p.numel() for p in run.gpt.parameters())), Row("seconds", run.seconds)]
    rows += [Row(key, run.settings[key]) for key in RATES]
    for entry in run.log:
        when = {"step": entry["step"], "tokens": entry["tokens"]}
        rows.append(Row("training_kl", entry["kl"], **when) if "kl" in entry else Row("loss", entry["loss"], **when))
        for level in filter(None, map(logbook.LEVEL_KL.fullmatch, entry)):
            rows.append(Row("training_kl_by_level", entry[level[0]], level=int(level[1]), **when))
    return [row._replace(level=measures.level_name(run.g, row.level)) for row in rows if not math.isnan(row.value)]


class Entrant(NamedTuple):
    name: str
    runs: list[checkpoint.Run]  # the seeds of its best rate
    notes: list[str]


def name_of(point: Point, variant: str, points: Sequence[Point]) -> str:
    """Such as "rot, canon=AC". It leaves out what the variant says, and the terms that all the runs share."""
    words = [variant]
    for key, value in point.flags.items():
        values = {other.flags[key] for other in points}
        is_shared_term = key in ("grammar", *TERMS) and len(values) == 1
        is_said = key == "attention" and value == variant
        if key == "model":  # unless two files have a class of this name
            is_said = value is None or sum(str(x).endswith(f":{variant}") for x in values) == 1
        if key not in ("seed", *RATES) and not is_shared_term and not is_said:
            words.append(f"{key}={as_text(value)}")
    return ", ".join(words)


def entrant_of(own: Sequence[Point], points: Sequence[Point], diverged: set[Path]) -> Entrant:
    """From its `own` runs among all the `points`. It has no runs if some seed diverged at every rate."""
    best = best_seeds(own, diverged)
    runs = [checkpoint.load(point.folder, point.settings.device) for point in best or own[:1]]
    name = name_of(own[0], runs[0].variant, points)
    notes = edges(own, best[0]) if best else []
    if lost := [point.folder.name for point in own if point.folder in diverged]:
        notes.append(f"these diverged, so their rates are out: {'; '.join(lost)}")
    if any(run.code != [contract.code_hash(train.__file__, run.gpt.file)] for run in runs):
        notes.append("it was trained by another train.py or file of the model than today's")
    if any(run.extended for run in runs):
        notes.append("it was extended from fewer steps, so its rates fell and rose again")
    if len(compare.groups(runs)) > 1:
        cause = f"the seeds of {name} differ in more than the seed ({'; '.join(notes)})"
        raise configurator.Mistake(f"{cause}: give another --out_dir")
    return Entrant(name, runs if best else [], notes)


def over_seeds(s: Settings, entrant: Entrant) -> list[Row]:
    """The mean of each number and its spread, by the comparison that the stages have."""
    by_run = [[Table("", measure(s, run))] for run in entrant.runs]
    (table,) = compare.side_by_side(compare.groups(entrant.runs), [entrant.name], by_run)
    return [row._replace(n=len(entrant.runs)) for row in table.rows]


def terms_of(run: checkpoint.Run) -> str:
    """A checksum of what must be the same for two runs to be in one race."""
    terms = [cfg.to_text(run.g), run.extended, *(run.settings[key] for key in TERMS)]
    return f"terms {zlib.crc32(repr(terms).encode()):08x}"


def shipped_rows(terms: set[str]) -> list[Row]:
    """The race that ships, if it had these terms. Its seconds are left out, since they were another machine's."""
    with open(ROOT / "config/race.csv", encoding="utf-8") as file:
        records = [x for x in csv.DictReader(file) if terms == {x["terms"]} and x["measure"] != "seconds"]
    rows = []
    for x in records:
        numbers: dict[str, Any] = {key: float(x[key]) for key in ("value", "error", "low", "high") if x[key]}
        numbers |= {key: int(x[key]) for key in ("level", "n", "step", "tokens") if x[key]}
        rows.append(Row(x["measure"], run=f"{x['run']} (shipped)", **numbers))
    return rows


# ---------------------------------------------------------------------------------- what is shown


def the_table(rows: list[Row]) -> str:
    """A line for each entrant, the lowest KL first."""
    by_level = Table("", pick(rows, measure="kl_by_level"))
    columns = [Table("KL", pick(rows, measure="kl"), digits=5), Table("valid", pick(rows, measure="accuracy"), "%", 1)]
    columns += [
        Table(f"KL after {tables.spelt(x)}", pick(by_level.rows, level=x), digits=5) for x in by_level.columns()
    ]
    columns += [Table("seconds", pick(rows, measure="seconds"), digits=0)]
    lines = [["entrant", "seeds", "parameters", *RATES, *(column.heading for column in columns)]]
    for kl in sorted(columns[0].rows, key=lambda row: row.value):
        size, *rates = (pick(rows, run=kl.run, measure=key)[0].value for key in ("parameters", *RATES))
        cells = [column.cell(next(iter(pick(column.rows, run=kl.run)), None)) for column in columns]
        lines.append([str(kl.run), str(kl.n), f"{size:,.0f}", *(f"{x:g}" for x in rates), *cells])
    return tables.aligned(lines)


def the_curves(rows: list[Row]) -> list[Table]:
    titles = {"training_kl": "KL", "loss": "held-out loss", "training_kl_by_level": "KL just after a boundary"}
    curves = [Table(title, pick(rows, measure=key), "nats a token", across="tokens") for key, title in titles.items()]
    return compare.by_level(curves)


def report(s: Settings, entrants: Sequence[Entrant], folder: Path, kind: str) -> None:
    """Write the table and the figure, whose format is `kind`."""
    scored = [entrant for entrant in entrants if entrant.runs]
    if not scored:
        raise configurator.Mistake("every entrant diverged at every rate: try lower ones")
    terms = {entrant.name: terms_of(entrant.runs[0]) for entrant in scored}
    own = [row for entrant in scored for row in over_seeds(s, entrant)]
    rows = own + (shipped_rows(set(terms.values())) if s.shipped else [])

    lines = [
        the_table(rows),
        f"KL is in nats a token. Each of this sweep's runs is scored on {s.num_samples:,} strings.",
    ]
    lines.append(f"{compare.SPREAD}. With one, ± is the standard error over strings.")
    lines += [f"{entrant.name}: {note}" for entrant in entrants for note in entrant.notes]
    title = "Each entrant at its best rate: the mean and range of its seeds"
    chosen = [str(run.folder) for entrant in scored for run in entrant.runs]
    with folders.results(folder, "sweep", {"settings": asdict(s) | {"ckpt": chosen}}) as new:
        (new / "sweep.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")
        tables.write_csv(new / "sweep.csv", [row._asdict() | {"terms": terms[str(row.run)]} for row in own])
        figures.curves(figures.Page(new / f"sweep.{kind}", title if kind == "png" else ""), the_curves(rows))
    console.show("\n".join(lines))
    console.say(f"the table and the figure are in {folder / 'sweep'}.txt, .csv and .{kind}")


def sweep(configs: list[str], flags: dict[str, list[str]], s: Settings) -> None:
    points = grid(configs, flags)
    if s.commands:
        print("\n".join(shlex.join(point.command) for point in points))
        return
    folders.require_writable(points[0].folder.parent)
    failed = jobs.run({point.folder: point.command for point in points}, points[0].settings.device, s.jobs)
    diverged = {folder for folder, line in failed.items() if line.endswith(checkpoint.DIVERGED)}
    if broken := [folder for folder in failed if folder not in diverged]:
        raise configurator.Mistake(
            f"{len(broken)} of {len(points)} runs failed. {broken[0]} ended with: {failed[broken[0]]}"
        )
    entrants = [entrant_of(own, points, diverged) for own in grouped(points, ["seed", *RATES])]
    report(s, entrants, points[0].folder.parent, points[0].settings.figures)


def main(argv: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if argv is None else argv)
    configs, flags = split(words)
    own = ["--help"] if "-h" in words or "--help" in words else []
    for key in vars(Settings()).keys() & flags.keys():
        own += [f"--{key}", *flags.pop(key)]
    configurator.run(Settings, partial(sweep, configs, flags), own)


if __name__ == "__main__":
    main()
