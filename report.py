"""Results as tables, JSON, CSV and figures, and the folders that they go to."""

import contextlib
import csv
import json
import math
import re
import sys
import textwrap
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from tqdm import tqdm

if TYPE_CHECKING or not __package__:
    import cfg
else:
    from . import cfg

Array = np.ndarray
Format = Literal["png", "pdf", "svg"]


def _moved(**homes: str) -> Callable[[str], Any]:
    """A module's `__getattr__`, for names that live in other files. `file="a b=c"` finds a, and c as b, in file.py."""

    def find(name: str) -> Any:
        for file, words in homes.items():
            for word in words.split():
                old, _, new = word.partition("=")
                if old == name:
                    return getattr(cfg._beside(file), new or old)
        raise AttributeError(name)

    return find


__getattr__ = _moved(figures="Group groups spread SPREAD")

# -------------------------------------------------------------------------------------------- text


def say(text: str) -> None:
    """Progress and summaries go to stderr, so that stdout holds results only."""
    with contextlib.suppress(OSError):  # a terminal that has closed must not stop a run from being saved
        tqdm.write(text, file=sys.stderr)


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


def _write_lines(path: Path, lines: Sequence[str]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(line + "\n" for line in lines), encoding="utf-8")


def _inert(cell: object) -> object:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    is_formula = isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r"))
    return f"'{cell}" if is_formula else cell


def write_csv(path: Path, rows: Sequence[Sequence[object]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(map(_inert, row) for row in rows)


def write_tidy(path: Path, rows: Sequence[dict[str, Any]]) -> None:
    """A CSV with one measurement to a row. A column that does not apply to a row is left empty."""
    keys = dict.fromkeys(key for row in rows for key in row)
    columns = sorted(keys, key=lambda key: key in ("value", "error"))  # those two come last
    write_csv(path, [columns, *([plain(row.get(key)) for key in columns] for row in rows)])


def conclude(path: Path, settings: Any, results: dict[str, Any], rows: Sequence[dict[str, Any]], tables: str) -> None:
    """Write a stage's results three ways: all of them as JSON, its tables as a tidy CSV, and the same as text."""
    write_json(path.with_suffix(".json"), settings, results)
    write_tidy(path.with_suffix(".csv"), [{"step": results.get("step"), **row} for row in rows])
    path.with_suffix(".txt").write_text(tables, encoding="utf-8")
    say(f"every table is in {path}.txt, .csv and .json; the figures are {path}*.{settings.figures}")


def folders(runs: Sequence[Path], out_dir: str | None) -> tuple[list[Path], Path]:
    """Where each run's results go, and where their comparison goes: by default each run's folder, and the first's."""
    if out_dir is None and len({run.resolve() for run in runs}) == len(runs):
        return list(runs), runs[0]
    top = Path(out_dir) if out_dir else runs[0]
    if len(runs) == 1:
        return [top], top
    return [top / f"{k}_{run.resolve().name}" for k, run in enumerate(runs, 1)], top


def plus_minus(mean: float, error: float, form: str, error_form: str | None = None) -> str:
    """A figure with its error, if it has one."""
    if math.isnan(mean):
        return "-"
    if math.isnan(error):
        return format(mean, form)
    return f"{mean:{form}} ± {error:{error_form or form}}"


# ----------------------------------------------------------------------------------------- figures

_STYLE: Any = {
    "font.size": 8,
    "axes.titlesize": 8,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "legend.fontsize": 7,
    "legend.frameon": False,
    "lines.linewidth": 1.2,
    "lines.markersize": 4,
    "text.parse_math": False,  # text is drawn as typed, $ included
    "pdf.fonttype": 42,  # and stays text in a PDF
    "svg.fonttype": "none",  # and in an SVG
}


@contextlib.contextmanager
def page(path: Path, title: str, grid: tuple[int, int], size: tuple[float, float], **options: Any) -> Iterator[Any]:
    """A (rows, columns) grid of axes, each of `size` inches. On leaving, it is saved in the format of its suffix."""
    import matplotlib  # late: it takes half a second
    from matplotlib.figure import Figure

    with matplotlib.rc_context(_STYLE):
        width = max(3.3, size[0] * grid[1])
        lines = [part for line in title.splitlines() for part in textwrap.wrap(line, int(14.5 * width))]
        figure = Figure(figsize=(width, size[1] * grid[0] + 0.2 * len(lines)), dpi=150, layout="constrained")
        figure.suptitle("\n".join(lines), fontsize=9)
        yield figure.subplots(*grid, squeeze=False, **options)
        path.parent.mkdir(parents=True, exist_ok=True)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            figure.savefig(path)

    # Pass matplotlib's warnings on, but those for missing glyphs as one.
    missing = set()
    for warning in caught:
        if glyph := re.match(r"Glyph (\d+) ", str(warning.message)):
            missing.add(chr(int(glyph[1])))
        else:
            warnings.warn(warning.message, stacklevel=3)
    if missing:
        advice = "name a font that has them under font.family in a file matplotlibrc"
        warnings.warn(f"{path} shows boxes for {' '.join(sorted(missing)[:10])}: {advice}", stacklevel=3)


def log_scale(ax: Any, axis: str) -> None:
    """Make an axis logarithmic, after its data are drawn. However short its range, it gets several labels."""
    from matplotlib import ticker

    ax.set(**{f"{axis}scale": "log"})
    scale = getattr(ax, f"{axis}axis")
    low, high = scale.get_view_interval()
    if high < 8 * low:
        scale.set_major_locator(ticker.MaxNLocator(4))
    elif high < 200 * low:
        scale.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    scale.set_major_formatter("{x:g}")
    scale.set_minor_formatter("")


def token_axis(ax: Any) -> None:
    from matplotlib import ticker

    ax.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    ax.xaxis.set_major_locator(ticker.MaxNLocator(4))
    ax.set_xlabel("training tokens")


def curve(ax: Any, x: Sequence[Any], y: Any, error: Any = None, **style: Any) -> None:
    """A line, in a band that reaches `error` above and below it."""
    y = np.array(y, float)
    (line,) = ax.plot(x, y, **{"marker": "."} | style)
    if error is not None:
        error = np.array(error, float)
        ax.fill_between(x, y - error, y + error, color=line.get_color(), alpha=0.2, linewidth=0)


def level_style(level: int | str) -> dict[str, str]:
    """A level has the same name and colour in every figure."""
    return {"label": f"NT{level}", "color": f"C{(int(level) - 2) % 10}"}


def legend(ax: Any) -> None:
    """The legend of these axes, under the whole page, where it hides no data."""
    handles, labels = ax.get_legend_handles_labels()
    if labels:
        columns = max(1, int(14 * ax.figure.get_figwidth() / (6 + max(map(len, labels)))))
        ax.figure.legend(handles, labels, loc="outside lower center", ncols=columns)
        ax.figure.set_figheight(ax.figure.get_figheight() + 0.17 * math.ceil(len(labels) / columns))


def centred(values: Array) -> dict[str, Any]:
    """The options of `heat_map` for a diverging scale that is white at 0 and covers the values."""
    reach = float(np.abs(values[np.isfinite(values)]).max(initial=1e-12))
    return {"cmap": "RdBu_r", "vmin": -reach, "vmax": reach}


def heat_map(
    ax: Any, values: Array, rows: Sequence[Any], columns: Sequence[Any], form: str = "", **options: Any
) -> Any:
    """A labelled grid. With a `form`, each cell shows its value, then its text in `notes`, or × if it is empty."""
    notes = options.pop("notes", np.full(values.shape, ""))
    image = ax.imshow(values, aspect="auto", interpolation="nearest", **options)
    for labels, place, room in ((rows, ax.set_yticks, 33), (columns, ax.set_xticks, 13 if len(columns) < 40 else 7)):
        every = 1 + len(labels) // room
        place(range(0, len(labels), every), [str(label) for label in labels[::every]])
    for (i, j), value in np.ndenumerate(values) if form else ():
        dark = not math.isnan(value) and np.dot(image.cmap(image.norm(value))[:3], (0.3, 0.6, 0.1)) < 0.5
        text = "×" if math.isnan(value) else format(value, "z" + form) + notes[i, j]
        ax.text(j, i, text, ha="center", va="center", fontsize=6.5, color="white" if dark else "black")
    return image


def tree(ax: Any, root: list[Any], tokens: Sequence[str]) -> None:
    """A nested tree from `exact.parse`, over its tokens at x = 0, 1, ... and y = 0.

    Give fewer tokens to draw only the part above them. The page grows if it must.
    """
    # List the nodes from left to right, each before those below it.
    nodes: list[Any] = []
    parents = []
    stack = [(root, -1)]
    while stack:
        node, parent = stack.pop()
        if isinstance(node, list):
            stack += [(child, len(nodes)) for child in reversed(node[1:])]
        nodes.append(node)
        parents.append(parent)

    # Find each one's span and height.
    leaf = np.array([isinstance(node, str) for node in nodes])
    leaf &= leaf.cumsum() <= len(tokens)
    low = np.where(leaf, leaf.cumsum() - 1, np.inf)  # the first and last token under each node
    high = np.where(leaf, low, -np.inf)
    height = np.zeros(len(nodes))
    for k in range(len(nodes) - 1, 0, -1):
        if low[k] <= high[k]:  # empty subtrees are not drawn
            up = parents[k]
            low[up], high[up] = min(low[up], low[k]), max(high[up], high[k])
            height[up] = max(height[up], height[k] + 1)

    # Turn the labels that are wider than their span, and make each row as tall as its labels. Sizes are in points.
    size = 6
    drawn = np.flatnonzero(low <= high).tolist()
    names = {k: tokens[int(low[k])] if leaf[k] else nodes[k][0] for k in drawn}
    widths = {k: _points_wide(name, size) for k, name in names.items()}
    margins = 80 + max((widths[k] for k in drawn if leaf[k]), default=0)  # other panels have tokens as their ticks
    per_token = (72 * ax.figure.get_figwidth() - margins) / (len(tokens) + 1)
    turned = {k: len(names[k]) > 2 and widths[k] > per_token * (high[k] - low[k] + 1) for k in drawn}
    tall = np.full(int(height[0]) + 1, 2.0 * size)
    for k in drawn:
        if turned[k]:
            tall[int(height[k])] = max(tall[int(height[k])], widths[k] + size)
    middles = tall.cumsum() - tall / 2
    y = middles[height.astype(int)] / (2 * size) - 0.5  # a row of plain labels is 1 high
    _heighten(ax, tall.sum() / 72)

    for k in drawn:
        x = (low[k] + high[k]) / 2
        up = parents[k]
        if up >= 0:
            ax.plot([x, (low[up] + high[up]) / 2], [y[k], y[up]], color="0.7", linewidth=0.6, zorder=1)
        colour = "black" if leaf[k] else f"C{int(height[k] - 1) % 10}"
        box = {"facecolor": "white", "edgecolor": "none" if leaf[k] else colour, "pad": 0.5, "linewidth": 0.5}
        font = {"ha": "center", "va": "center", "fontsize": size, "rotation": 90 * turned[k]}
        ax.text(x, y[k], names[k], color=colour, bbox=box, **font)
    ax.set(xlim=(-0.5, len(tokens) + 0.5), ylim=(-0.5, tall.sum() / (2 * size) - 0.5))
    ax.axis("off")


def _heighten(ax: Any, inches: float) -> None:
    """Give the first row of a page at least this height, and leave the others theirs."""
    grid = ax.get_gridspec()
    ratios = np.array(grid.get_height_ratios(), float)
    heights = max(0.5, ax.figure.get_figheight() - 0.7 - 0.15 * len(ratios)) * ratios / ratios.sum()  # less the titles
    lacking = min(30, inches - heights[0])
    if lacking > 0:
        heights[0] += lacking
        grid.set_height_ratios(heights)
        ax.figure.set_figheight(ax.figure.get_figheight() + lacking)


def _points_wide(text: str, size: float) -> float:
    from matplotlib.font_manager import FontProperties
    from matplotlib.textpath import text_to_path

    with warnings.catch_warnings(action="ignore"):  # `page` tells of missing glyphs
        return text_to_path.get_text_width_height_descent(text, FontProperties(size=size), ismath=False)[0] + 3
