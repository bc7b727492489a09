"""What every analysis does round its measurement: open the runs, go through their snapshots, write, and compare.

driver.Stage("mine", measure).run(settings)     where measure(settings, run) returns a list of rows
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any, Literal

from nanocfg import checkpoint, configurator, console, devices, folders, judge
from nanocfg.analysis import compare, figures, tables
from nanocfg.analysis.tables import Row, Table


@dataclass(frozen=True)
class Settings:
    # Of every analysis
    ckpt: tuple[str, ...] = ("out/demo",)  # a run's folder or checkpoint; several are compared
    snapshots: bool = False  # also measure each of the run's snapshots
    out_dir: str | None = None  # for the results; by default the run's folder
    figures: Literal["png", "pdf", "svg"] = "png"  # the format of the figures
    seed: int = 0  # for all that is drawn at random
    device: str = "auto"  # cpu, cuda or mps; auto takes cuda if it is there
    batch_mb: float | None = None  # memory for one batch; by default 200 to 500 on a CPU, and a quarter of a GPU's
    model: tuple[str, ...] = ()  # where a run's own class is, as my_net.py:Net; needed once for a run from elsewhere

    def __post_init__(self) -> None:
        configurator.require(self, "seed", 0)
        configurator.require(self, "batch_mb", 1)


@dataclass
class Result:
    """The rows of a measurement, and whatever travels beside them."""

    rows: list[Row]
    details: dict[str, Any] = field(default_factory=dict)  # more for the JSON file
    extras: dict[str, Any] = field(default_factory=dict)  # what only a figure or the screen needs
    notes: list[str] = field(default_factory=list)  # sentences to go under the tables
    files: dict[str, str] = field(default_factory=dict)  # further files: name -> text
    title: str = ""  # by default the run's
    caveat: str = ""  # what no reader of these rows may miss. It goes under every title, a comparison's too

    def __post_init__(self) -> None:
        self.rows = [row for row in self.rows if not math.isnan(row.value)]  # what is undefined has no row

    def absorb(self, other: "Result") -> None:
        self.rows += other.rows
        self.notes += other.notes
        self.files |= other.files
        self.caveat = self.caveat or other.caveat


def title_of(run: checkpoint.Run) -> str:
    tested = ", tested on training strings" if judge.has_seen_all(run) else ""
    return f"{run.variant} on {run.g.name}{' with bags' * bool(run.g.bags)}, step {run.step}{tested}"


def _by_measure(rows: list[Row]) -> list[Table]:
    return [Table(name, tables.pick(rows, measure=name)) for name in tables.distinct(rows, "measure")]


@dataclass(frozen=True)
class Stage:
    name: str  # of its files
    measure: Callable[[Any, checkpoint.Run], Result | list[Row]]  # from the settings and one run. It prints nothing
    all_tables: Callable[[list[Row]], list[Table]] = _by_measure  # for NAME.txt
    headline: Callable[[list[Row]], list[Table]] = _by_measure  # to compare runs by, and to follow through snapshots
    summary: Callable[[Result], str] | None = None  # for the screen; by default the headline
    draw: Callable[[figures.Page, Result], None] | None = None  # by default the headline, as points
    check: Callable[[Any, checkpoint.Run], object] = lambda s, run: None  # refuses a run, before any work is done
    takes_encoders: bool = False
    subfolder: str = ""  # of a run's folder, for its results

    def run(self, s: Settings) -> None:
        runs = self.open(s)
        places, top = _places([run.folder / self.subfolder for run in runs], s.out_dir)
        for folder in places:
            folders.require_writable(folder)

        results = []
        curves = []  # each run's headline over its snapshots
        for run, folder in zip(runs, places, strict=True):
            run.gpt.to(devices.pick(s.device))
            result = self._measured(s, run)
            result.title = "\n".join(filter(None, (result.title or title_of(run), result.caveat)))
            over_time = self._follow(s, run, result) if s.snapshots else []
            run.gpt.cpu()
            self.report(s, result, folder, _about(run), over_time)
            results.append(result)
            curves.append(over_time)
        if len(runs) > 1:
            self._compare(s, runs, results, curves, top)

    def open(self, s: Settings) -> list[checkpoint.Run]:
        """All the runs are opened and checked at the start, so that a bad one is refused at once."""
        checkpoint.require_no_stray_model(s)
        devices.pick(s.device)
        runs = [replace(checkpoint.load(path, models=s.model), optimizer=None, batch_mb=s.batch_mb) for path in s.ckpt]
        for path, run in zip(s.ckpt, runs, strict=True):
            if not run.gpt.config.causal and not self.takes_encoders:
                readers = "only probe.py and implicit.py read it"
                raise configurator.Mistake(f"{path} is a masked encoder, which predicts no next token: {readers}")
            if s.snapshots and not run.snapshots():
                raise configurator.Mistake(f"{path} has no snapshots: train with --snapshot_interval")
            self.check(s, run)
        return runs

    def _measured(self, s: Settings, run: checkpoint.Run) -> Result:
        with devices.if_out_of_memory("lower --batch_mb, or take fewer strings or layers"):
            found = self.measure(s, run)
        return found if isinstance(found, Result) else Result(found)

    def _follow(self, s: Settings, run: checkpoint.Run, result: Result) -> list[Table]:
        """Add the rows of the untrained twin, of each snapshot and of the run itself. Returns the headline over them."""
        _, *twin = run.with_twin().values()
        found: dict[int, dict[str, Any]] = {}
        curves: dict[str, Table] = {}
        for earlier in chain(twin, run.earlier(s.model), [run]):
            if earlier.step in found:
                continue
            console.say(f"{self.name}: step {earlier.step}")
            then = self._measured(s, replace(earlier, is_snapshot=True))
            when: dict[str, Any] = {"step": earlier.step, "tokens": earlier.tokens}
            found[earlier.step] = when | then.details
            rows = [row._replace(**when) for row in tables.pick(then.rows, who="model")]
            result.rows += [row._replace(who="snapshot") for row in rows]
            for table in self.headline(rows):
                so_far = curves[table.title].rows if table.title in curves else []
                curves[table.title] = table._replace(rows=[*so_far, *table.rows], across="tokens")
        result.details["snapshots"] = list(found.values())
        return list(curves.values())

    def report(
        self, s: Settings, result: Result, folder: Path, about: dict[str, Any], over_time: Sequence[Table] = ()
    ) -> None:
        """Replace the stage's files, and then print the summary."""
        rows = [row for row in result.rows if row.who != "snapshot"]
        notes = "".join(note + "\n" for note in result.notes)
        contents = {"settings": asdict(s), "title": result.title, **about, **result.details}
        with folders.results(
            folder, self.name, tables.plain(contents | {"rows": list(map(_filled, result.rows))})
        ) as new:
            path = new / self.name
            every = tables.text([*self.all_tables(rows), *over_time])
            path.with_suffix(".txt").write_text(f"{result.title}\n\n{every}\n{notes}", encoding="utf-8")
            tables.write_csv(path.with_suffix(".csv"), [about | _filled(row) for row in result.rows])
            for name, text in result.files.items():
                (new / name).write_text(text, encoding="utf-8")

            page = figures.Page(path.with_suffix(f".{s.figures}"), result.title)
            if self.draw:
                self.draw(page, result)
            else:
                figures.points(page, self.headline(rows))
            figures.curves(page.also("_snapshots", "At 0 tokens: the untrained twin"), over_time)

        shown = self.summary(result) if self.summary else tables.text(self.headline(rows))
        console.show(f"{result.title}\n{shown}{notes}")
        console.say(f"every table is in {folder / self.name}.txt, .csv and .json; the figures are beside them")

    def _compare(
        self, s: Settings, runs: list[checkpoint.Run], results: list[Result], curves: list[list[Table]], folder: Path
    ) -> None:
        """The headline, with a line for each group of seeds; and all the rows of all the runs in one CSV."""
        groups = compare.groups(runs)
        headlines = [self.headline([row for row in result.rows if row.who != "snapshot"]) for result in results]
        names = compare.labels(groups, runs)
        merged = compare.side_by_side(groups, names, headlines)
        over_time = compare.by_level(compare.side_by_side(groups, names, curves))
        along = [table for table in merged if table.is_curve]
        others = [table for table in merged if not table.is_curve]

        title = f"Runs compared, in {self.subfolder}" if self.subfolder else "Runs compared"
        if any(map(judge.has_seen_all, runs)):
            title += ", some on training strings"
        title = "\n".join(dict.fromkeys([title, *(result.caveat for result in results if result.caveat)]))
        if len(groups) < len(runs):
            title += f"\n{compare.SPREAD}"

        records = []
        for group in groups:
            for k in group.members:
                which = _about(runs[k]) | {"grammar": group.grammar, "variant": group.variant}
                differing = {key: x for key, x in group.settings.items() if key not in tables.COLUMNS}
                records += [which | _filled(row) | differing for row in results[k].rows]

        name = f"{self.name}_compare"
        with folders.results(folder, name, {"settings": tables.plain(asdict(s)), "title": title}) as new:
            (new / f"{name}.txt").write_text(f"{title}\n\n{tables.text(merged + over_time)}", encoding="utf-8")
            tables.write_csv(new / f"{self.name}_runs.csv", records)
            page = figures.Page(new / f"{name}.{s.figures}", title)
            compare.draw(page, groups, runs, others)
            figures.curves(page.also("_snapshots", "At 0 tokens: the untrained twin"), over_time)
            for axis in dict.fromkeys(table.x for table in along):
                figures.curves(page.also(f"_{axis}"), [table for table in along if table.x == axis])
        console.show(f"{title}\n{tables.text(others)}")
        console.say(f"the comparison is in {folder / name}* and {self.name}_runs.csv")


def _about(run: checkpoint.Run) -> dict[str, Any]:
    """The columns that say which run a row is of."""
    which = {"run": str(run.folder), "grammar": run.g.name, "variant": run.variant, "seed": run.settings.get("seed")}
    return which | {"step": run.step, "tokens": run.tokens}


def _filled(row: Row) -> dict[str, Any]:
    """The fields that apply. A twin has not been trained."""
    if row.who == "untrained":
        row = row._replace(step=0, tokens=0)
    return {key: x for key, x in row._asdict().items() if x is not None and x == x}


def _places(own: Sequence[Path], out_dir: str | None) -> tuple[list[Path], Path]:
    """Where each run's results go, and where their comparison goes: by default each run's folder, and the first's."""
    if out_dir is None and len({folder.resolve() for folder in own}) == len(own):
        return list(own), own[0]
    top = Path(out_dir) if out_dir else own[0]
    if len(own) == 1:
        return [top], top
    return [top / f"{k}_{folder.resolve().name}" for k, folder in enumerate(own, 1)], top
