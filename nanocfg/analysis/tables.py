"""A measurement is a list of rows. Every table, CSV and comparison is a pivot of those."""

import csv
import json
import math
from collections.abc import Iterable, Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np


class Row(NamedTuple):
    """One number. A field that does not apply is None. A share is a fraction here, and in % only when it is shown."""

    measure: str
    value: float
    error: float = math.nan  # one standard error
    who: str = "model"  # or untrained, or some other thing to hold it against
    case: str | None = None  # which variant of the measure: a probe's mask, a kind of prefix
    x: Any = None  # a number that the measure depends on: a cut, a temperature, an offset
    layer: Any = None
    head: int | None = None
    level: Any = None  # a number, or a name such as that of a symbol
    low: float = math.nan  # a 95% interval, in place of the error; or beside it, the range of some seeds
    high: float = math.nan
    n: int | None = None  # how many strings or pairs it rests on
    step: int | None = None  # these two are a snapshot's
    tokens: int | None = None
    run: str | None = None  # and this is a comparison's


def grid(measure: str, values: Any, errors: Any, **fields: Any) -> list[Row]:
    """A row for each entry of an array. Each field that is given as a list or a range is one of its axes, in order."""
    axes = [x if isinstance(x, list | range) else [x] for x in fields.values()]
    places: Any = (dict(zip(fields, place, strict=True)) for place in product(*axes))
    entries = zip(np.ravel(values).tolist(), np.ravel(errors).tolist(), places, strict=True)
    return [Row(measure, value, error, **place) for value, error, place in entries]


def pick(rows: Iterable[Row], **wanted: Any) -> list[Row]:
    """The rows whose fields have these values. A list stands for any of its entries."""
    options = {key: x if isinstance(x, list) else [x] for key, x in wanted.items()}
    return [row for row in rows if all(getattr(row, key) in options[key] for key in options)]


def distinct(rows: Iterable[Row], field: str) -> list[Any]:
    """The values that a field takes, in order of appearance."""
    return [x for x in dict.fromkeys(getattr(row, field) for row in rows) if x is not None]


# ------------------------------------------------------------------------------------------ tables


def spelt(level: int | str) -> str:
    """NT2 for level 2. A name stays as it is."""
    return f"NT{level}" if isinstance(level, int) else level


NO_ROOM = "* The untrained twin is within two points of 100%, so the model's score there cannot show learning.\n"


class Table(NamedTuple):
    """Rows to show together, as text or as a figure. It has a line for each way in which they differ, `across` aside."""

    title: str
    rows: Sequence[Row]
    unit: str = ""  # with %, values are multiplied by 100
    digits: int = 3
    across: str = "level"  # the field that makes the columns, or the x-axis
    x: str = "x"  # what the field x stands for
    is_curve: bool = False  # in a comparison it stays a curve, in a figure that is named after x
    mark: float | None = None  # on an x-axis: where the training data ends

    @property
    def scale(self) -> float:
        return 100 if self.unit == "%" else 1

    @property
    def heading(self) -> str:
        return f"{self.title}, {self.unit}" if self.unit else self.title

    def name(self, field: str, value: Any) -> str:
        if value is None:
            return "all" if field == "level" else ""
        if field == "level":
            return spelt(value)
        if (field, value) == ("layer", "all"):
            return "all layers"
        if field in ("x", "layer", "head", "step"):
            return f"{self.x if field == 'x' else field} {format(value, 'g' if isinstance(value, float) else '')}"
        return f"{value:,} tokens" if field == "tokens" else str(value).replace("_", " ")

    def columns(self) -> list[Any]:
        """Levels run from the leaves up, as in the paper. Other numbers rise, and words keep their order."""
        values = list(dict.fromkeys(getattr(row, self.across) for row in self.rows))
        numbers = sorted((x for x in values if isinstance(x, int | float)), reverse=self.across == "level")
        return numbers + [x for x in values if x not in numbers]

    def lines(self) -> dict[str, dict[Any, Row]]:
        """label -> column -> row."""
        fields = [key for key in ("run", "measure", "case", "x", "layer", "head", "level", "who") if key != self.across]
        varying = [key for key in fields if len({getattr(row, key) for row in self.rows}) > 1]
        if "layer" in fields and "layer" not in varying:  # which layer always matters
            varying.insert(0, "layer")
        found: dict[str, dict[Any, Row]] = {}
        for row in self.rows:
            named = [key for key in varying if getattr(row, key) not in (None, "model")]
            words = [row.run if key == "run" else self.name(key, getattr(row, key)) for key in named]
            found.setdefault(", ".join(map(str, words)) or "model", {})[getattr(row, self.across)] = row
        return found

    def cell(self, row: Row | None) -> str:
        if row is None:
            return "-"
        numbers = (row.value, row.error, row.low, row.high)
        value, error, low, high = (f"{self.scale * x:z.{self.digits}f}" for x in numbers)
        if math.isnan(row.error) and not math.isnan(row.low):
            return f"{value} ({low} to {high})"
        text = value if math.isnan(row.error) else f"{value} ± {error}"
        return text + " *" if self.leaves_no_room(row) else text

    def leaves_no_room(self, row: Row) -> bool:
        return self.unit == "%" and row.who == "untrained" and row.value >= 0.98

    def cells(self) -> list[list[str]]:
        """The heading, and then each line."""
        columns = self.columns()
        found = [[self.heading, *(self.name(self.across, x) for x in columns)]]
        for label, line in self.lines().items():
            found.append([label, *(self.cell(line.get(x)) for x in columns)])
        return found


def aligned(cells: Sequence[Sequence[object]]) -> str:
    """Columns of text under the first line, which is the heading."""
    lines = [[str(cell) for cell in line] for line in cells]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines) + "\n"


def text(tables: Iterable[Table]) -> str:
    parts = []
    for table in tables:
        if any(map(table.leaves_no_room, table.rows)):
            parts.append(aligned(table.cells()) + NO_ROOM)
        elif table.rows:
            parts.append(aligned(table.cells()))
    return "\n".join(parts)


# ------------------------------------------------------------------------------------------- files

COLUMNS = "run grammar variant seed step tokens who measure case x layer head level value error low high n".split()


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


def write_json(path: Path, contents: dict[str, Any]) -> None:
    path.write_text(json.dumps(plain(contents), ensure_ascii=False) + "\n", encoding="utf-8")


def write_csv(path: Path, records: Sequence[dict[str, Any]]) -> None:
    """Any keys beyond COLUMNS come after them. Text that a spreadsheet would run gets an apostrophe in front."""
    columns = list(dict.fromkeys([*COLUMNS, *(key for record in records for key in record)]))
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(columns)
        for record in records:
            cells = [plain(record.get(key)) for key in columns]
            writer.writerow(f"'{x}" if isinstance(x, str) and x.startswith(tuple("=+-@\t\r")) else x for x in cells)


def read_rows(path: Path) -> list[Row]:
    """The rows in a stage's JSON file."""
    records = json.loads(path.read_text(encoding="utf-8"))["rows"]
    return [Row(**record | {"value": float(record["value"])}) for record in records]
