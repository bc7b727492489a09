"""Results as text: tables, JSON and CSV, the folders that they go to, and which runs share a row."""

import csv
import json
import math
import statistics
import sys
import zlib
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple


def say(text: str) -> None:
    """Progress and summaries go to stderr, so that stdout holds results only."""
    print(text, file=sys.stderr, flush=True)


def table(rows: Sequence[Sequence[object]]) -> str:
    """Aligned columns under the first row, which is the heading."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells) + "\n"


def percent(fraction: float | None) -> str:
    return "-" if fraction is None or math.isnan(fraction) else f"{100 * fraction:.1f}"


def plain(value: Any) -> Any:
    """A value in JSON's own types. JSON has no NaN or infinity: the first becomes null, the second "inf"."""
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value


def write_json(path: Path, settings: Any, results: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    contents = plain({"settings": asdict(settings), **results})
    path.write_text(json.dumps(contents, ensure_ascii=False) + "\n", encoding="utf-8")
    say(f"wrote {path}")


def _inert(cell: object) -> object:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    is_formula = isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r"))
    return f"'{cell}" if is_formula else cell


def write_csv(path: Path, rows: Sequence[Sequence[object]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(map(_inert, row) for row in rows)
    say(f"wrote {path}")


def folders(runs: Sequence[Path], out_dir: str | None) -> tuple[list[Path], Path]:
    """Where each run's results go, and where their comparison goes: by default each run's folder, and the first's."""
    if out_dir is None and len({run.resolve() for run in runs}) == len(runs):
        return list(runs), runs[0]
    top = Path(out_dir) if out_dir else runs[0]
    if len(runs) == 1:
        return [top], top
    return [top / f"{k}_{run.resolve().name}" for k, run in enumerate(runs, 1)], top


# ---------------------------------------------------------------------------------- comparing runs

# Settings that change no result, or for which the grammar and the model's own config speak.
_INCIDENTAL = """seed out_dir overwrite eval_interval eval_samples snapshot_interval gradient_accumulation_steps
data_workers device compile grammar model size objective attention n_layer n_head n_embd rotary_fraction canon
activation bias dropout tied grams""".split()
_SHAPE = "n_layer n_head n_embd rotary_fraction canon activation bias dropout tied grams".split()
SPREAD = "± is the standard deviation between seeds"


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
    keys = list(dict.fromkeys(key for run in runs for key in run.settings if key not in _INCIDENTAL))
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


def plus_minus(mean: float, error: float, form: str, error_form: str | None = None) -> str:
    """A figure with its error, if it has one."""
    if math.isnan(mean):
        return "-"
    if math.isnan(error):
        return format(mean, form)
    return f"{mean:{form}} ± {error:{error_form or form}}"
