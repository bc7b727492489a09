"""Comparing runs: which differ only by their seed, what to call them, and their tables side by side."""

import math
import statistics
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from itertools import product
from typing import Any, NamedTuple

from nanocfg import checkpoint, model
from nanocfg.analysis import figures
from nanocfg.analysis.tables import Row, Table, pick

SPREAD = "With several seeds, ± is their standard deviation, and a figure shows their range"
# These change no result, or a label gives them in another way. The model's own config says what its shape is.
_INCIDENTAL = {*checkpoint.FREE, "seed", "model", "size", "objective", "attention"} - {"bags", "train_file", "dtype"}


class Group(NamedTuple):
    """Runs that differ only by their seed."""

    grammar: str
    variant: str
    settings: dict[str, Any]  # those in which the runs being compared differ
    members: list[int]  # places among those runs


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


def _recipe(run: checkpoint.Run) -> dict[str, Any]:
    """What made this run what it is, its seed aside. What does not apply to its model is left out."""
    c = asdict(run.gpt.config)
    recipe = {key: x for key, x in run.settings.items() if key not in _INCIDENTAL and not hasattr(model.GPTConfig, key)}
    recipe |= {key: x for key, x in c.items() if key not in ("vocab_size", "causal", "attention")}
    recipe["block_size"] = run.settings.get("block_size")  # by default it comes with the grammar
    if c.get("attention") != "rot":
        recipe.pop("rotary_fraction", None)
    if not c["causal"]:
        recipe["attention"] = c["attention"]
    if run.corpus:  # one path may have held other strings
        checksum = zlib.crc32(b"|".join(x.tobytes() for x in run.corpus))
        recipe["train_file"] = f"{recipe.get('train_file')} ({checksum:08x})"
    if run.parent:  # and other weights
        recipe["init_from"] = f"{recipe['init_from']} ({run.parent})"
    recipe["code"] = " ".join(run.code)
    recipe["stopped_at"] = None if run.step == run.settings.get("max_iters") else run.step
    recipe["extended_at"] = ",".join(f"{step}/{planned}" for step, planned in run.extended)
    return recipe


def _agree(a: dict[str, Any], b: dict[str, Any]) -> bool:
    """A run from before a setting existed lacks it, and is like one that leaves it empty."""
    return all(a.get(key) == b.get(key) or not (a.get(key) or b.get(key)) for key in a.keys() | b.keys())


def groups(runs: Sequence[checkpoint.Run]) -> list[Group]:
    """The rows of a comparison between these runs. No two different models ever share one."""
    grammars = _distinct_names([run.g for run in runs], [run.g.name + " with bags" * bool(run.g.bags) for run in runs])
    classes = [run.gpt.record().get("architecture") if run.is_own else None for run in runs]  # None for our GPT
    names = [run.variant for run in runs]
    variants = _distinct_names(list(zip(classes, names, strict=True)), names)
    recipes = list(map(_recipe, runs))

    # A field that only some versions of a class have is a difference too.
    for j, k in product(range(len(runs)), repeat=2):
        if classes[j] == classes[k] and runs[j].gpt.file and runs[k].gpt.file:
            recipes[k] |= dict.fromkeys(asdict(runs[j].gpt.config).keys() - asdict(runs[k].gpt.config).keys())

    found: list[Group] = []
    for k, recipe in enumerate(recipes):
        differing = {key: x for key, x in recipe.items() if any(other.get(key, x) != x for other in recipes)}
        kin = [other for j, other in enumerate(recipes) if classes[j] == classes[k] or names[j] == names[k]]
        if all(other["code"] == recipe["code"] for other in kin):  # that an LSTM's is not a GPT's goes without saying
            differing.pop("code", None)
        seed = runs[k].settings.get("seed")
        twins = [group for group in found if (group.grammar, group.variant) == (grammars[k], variants[k])]
        twins = [group for group in twins if _agree(recipes[group.members[0]], recipe)]
        if not twins:
            found.append(Group(grammars[k], variants[k], differing, [k]))
        elif any(runs[j].settings.get("seed") == seed for j in twins[0].members):  # no new draw, so no part of a spread
            found.append(Group(grammars[k], variants[k], differing | {"repeat": len(twins)}, [k]))
        else:
            twins[0].members.append(k)
    return found


def labels(found: Sequence[Group], runs: Sequence[checkpoint.Run]) -> list[str]:
    """Names with all that sets these groups apart, such as "rel", or "rot on cfg3h, n_embd=64, 2 seeds"."""
    several_grammars = len({group.grammar for group in found}) > 1
    names = []
    for group in found:
        words = [f"{group.variant} on {group.grammar}" if several_grammars else group.variant]
        words += [f"{key}={'none' if x in ('', None) else x}" for key, x in group.settings.items() if key != "code"]
        if "code" in group.settings:  # a hash would say nothing
            words.append(str(runs[group.members[0]].folder))
        if len(group.members) > 1:
            words.append(f"{len(group.members)} seeds")
        names.append(", ".join(words))
    return _distinct_names(range(len(names)), names)


def swept(found: Sequence[Group], runs: Sequence[checkpoint.Run]) -> tuple[str, list[Any]] | None:
    """If these groups differ in one number and no other setting: its name, and its value in each group."""
    keys = {key for group in found for key in group.settings}  # "code" among them is no number
    if len(keys) != 1 or len({group[:2] for group in found}) == len(found):  # uni's heads come with the variant
        return None
    (key,) = keys
    values = [runs[group.members[0]].step if key == "stopped_at" else group.settings.get(key) for group in found]
    if key == "repeat" or not all(type(x) in (int, float) for x in values):
        return None
    return key, values


def _over_seeds(seeds: Sequence[Sequence[Row]]) -> list[Row]:
    """The mean of each number that all the seeds have, with their standard deviation for tables, and their range for figures.

    The mean minus a standard deviation can be below 0, where a logarithmic axis cannot draw it.
    """
    if len(seeds) == 1:
        return list(seeds[0])
    values = defaultdict(list)
    for row in (row for rows in seeds for row in rows):
        values[row._replace(value=0, error=0, low=math.nan, high=math.nan, n=None)].append(float(row.value))
    found = []
    for row, xs in values.items():
        if len(xs) == len(seeds):
            mean = sum(xs) / len(xs)
            if math.isfinite(mean):
                found.append(row._replace(value=mean, error=statistics.stdev(xs), low=min(xs), high=max(xs)))
            else:
                found.append(row._replace(value=mean, error=math.nan))
    return found


def side_by_side(found: Sequence[Group], names: Sequence[str], by_run: Sequence[Sequence[Table]]) -> list[Table]:
    """From each run's tables, one of each title, in which every row names its group."""
    merged = []
    for title in dict.fromkeys(table.title for tables in by_run for table in tables):
        versions = [[table for table in tables if table.title == title] for tables in by_run]
        rows = []
        for group, name in zip(found, names, strict=True):
            seeds = [[row for table in versions[k] for row in table.rows] for k in group.members]
            rows += [row._replace(run=name) for row in _over_seeds(seeds)]
        first, *others = sum(versions, [])
        merged.append(first._replace(rows=rows, mark=first.mark if all(t.mark == first.mark for t in others) else None))
    return [table for table in merged if table.rows]


def by_level(curves: Sequence[Table]) -> list[Table]:
    """A panel for each level of each table, so that colours are free to tell the runs apart."""
    panels = []
    for table in curves:
        for level in table._replace(across="level").columns():
            title = table.title if level is None else f"{table.title}: {table.name('level', level)}"
            panels.append(
                table._replace(title=title, rows=[row._replace(level=None) for row in pick(table.rows, level=level)])
            )
    return panels


def draw(page: figures.Page, found: Sequence[Group], runs: Sequence[checkpoint.Run], tables: Sequence[Table]) -> None:
    """Curves along the one number in which the runs differ, with a row of panels for each kind of model. Or else points."""
    if not (sweep := swept(found, runs)):
        figures.points(page, tables)
        return
    axis, values = sweep
    kinds = dict.fromkeys(group[:2] for group in found)
    panels = []
    for (grammar, variant), table in product(kinds, tables):
        rows = []
        for group, name, x in zip(found, labels(found, runs), values, strict=True):
            for row in pick(table.rows, run=name) if group[:2] == (grammar, variant) else ():
                case = ", ".join(filter(None, (row.case, table.name("x", row.x))))
                rows.append(row._replace(run=None, case=case or None, x=x))
        title = table.title + f": {variant} on {grammar}" * (len(kinds) > 1)
        panels.append(table._replace(title=title, rows=rows, across="x", x=axis))
    figures.curves(page, panels, len(tables))
