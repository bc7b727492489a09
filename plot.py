"""What every figure is made of: a page of axes, heat maps and parse trees."""

import math
import re
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

Array = np.ndarray


@contextmanager
def page(path: Path, title: str, grid: tuple[int, int], size: tuple[float, float], **options: Any) -> Iterator[Any]:
    """A (rows, columns) grid of axes, each of `size` inches, saved on leaving. Text is drawn as typed, $ included."""
    import matplotlib  # late: it takes half a second
    from matplotlib.figure import Figure

    style: Any = {"text.parse_math": False, "font.size": 9, "axes.titlesize": 9}
    with matplotlib.rc_context(style):
        width = max(6, size[0] * grid[1])
        lines = [part for line in title.splitlines() for part in textwrap.wrap(line, int(12.5 * width))]
        figure = Figure(figsize=(width, size[1] * grid[0] + 0.25 * len(lines)), layout="constrained")
        figure.suptitle("\n".join(lines), fontsize=10)
        yield figure.subplots(*grid, squeeze=False, **options)
        path.parent.mkdir(parents=True, exist_ok=True)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            figure.savefig(path, dpi=100)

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
    """A logarithmic axis whose ticks need no formula."""
    ax.set(**{f"{axis}scale": "log"})
    getattr(ax, f"{axis}axis").set_major_formatter("{x:g}")
    getattr(ax, f"{axis}axis").set_minor_formatter("")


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
    for labels, place, room in ((rows, ax.set_yticks, 33), (columns, ax.set_xticks, 13 if len(columns) < 100 else 7)):
        every = 1 + len(labels) // room
        place(range(0, len(labels), every), [str(label) for label in labels[::every]])
    for (i, j), value in np.ndenumerate(values) if form else ():
        dark = not math.isnan(value) and np.dot(image.cmap(image.norm(value))[:3], (0.3, 0.6, 0.1)) < 0.5
        text = "×" if math.isnan(value) else format(value, "z" + form) + notes[i, j]
        ax.text(j, i, text, ha="center", va="center", fontsize=7, color="white" if dark else "black")
    return image


def tree(ax: Any, root: list[Any], tokens: Sequence[str]) -> None:
    """A nested tree from `exact.parse`, over its tokens at x = 0, 1, ... and y = 0. The page grows if it must."""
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
    low = np.where(leaf, leaf.cumsum() - 1, np.inf)  # the first and last token under each node
    high = np.where(leaf, low, -np.inf)
    height = np.zeros(len(nodes))
    for k in range(len(nodes) - 1, 0, -1):
        if low[k] <= high[k]:  # empty subtrees are not drawn
            up = parents[k]
            low[up], high[up] = min(low[up], low[k]), max(high[up], high[k])
            height[up] = max(height[up], height[k] + 1)

    # Turn the labels that are wider than their span, and make each row as tall as its labels. Sizes are in points.
    size = 8 if len(tokens) <= 120 else 5
    drawn = np.flatnonzero(low <= high).tolist()
    names = {k: tokens[int(low[k])] if leaf[k] else nodes[k][0] for k in drawn}
    widths = {k: _points_wide(name, size) for k, name in names.items()}
    margins = 130 + max((widths[k] for k in drawn if leaf[k]), default=0)  # other panels have tokens as their ticks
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
        box = {"facecolor": "white", "edgecolor": "none" if leaf[k] else colour, "pad": 1, "linewidth": 0.6}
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
