"""Results as text: tables, JSON and CSV, and the folders that they go to."""

import csv
import json
import math
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any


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
    path.write_text(
        json.dumps(plain({"settings": asdict(settings), **results}), ensure_ascii=False) + "\n", encoding="utf-8"
    )
    say(f"wrote {path}")


def write_csv(path: Path, rows: Sequence[Sequence[object]]) -> None:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(
            ["'" + cell if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell for cell in row]
            for row in rows
        )
    say(f"wrote {path}")


def folders(runs: Sequence[Path], out_dir: str | None) -> tuple[list[Path], Path]:
    """Where each run's results go, and where their comparison goes: by default each run's folder, and the first's."""
    if out_dir is None and len({run.resolve() for run in runs}) == len(runs):
        return list(runs), runs[0]
    top = Path(out_dir) if out_dir else runs[0]
    return [top] if len(runs) == 1 else [top / f"{k}_{run.resolve().name}" for k, run in enumerate(runs, 1)], top
