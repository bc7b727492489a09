"""Figures of one string under its tree: its next-token rows, and its strongest links of attention."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from nanocfg import cfg, exact
from nanocfg.analysis import figures

Array = np.ndarray
FITS = 70  # tokens across a page


def nearest_to_a_page(strings: Sequence[Array]) -> Array:
    return min(strings, key=lambda string: abs(len(string) - 60))


def _draw_tree(ax: Any, g: cfg.Grammar, string: Array) -> None:
    tokens = [g.columns[t] for t in string.tolist()]
    (parsed,) = exact.parse(g, [string])
    tree(ax, parsed or ["no tree", *tokens], tokens[:FITS], g.levels if parsed else 1)
    if len(tokens) > FITS:
        ax.set_title(f"the first {FITS} of its {len(tokens)} tokens", loc="right")


def draw_rows(page: figures.Page, g: cfg.Grammar, string: Array, logp: Array | None) -> None:
    """The 12 likeliest columns of the rows, each under the token that it predicts. `logp` are the model's rows."""
    true = np.full((len(string) + 1, len(g.columns)), math.nan)  # they stop where the string becomes impossible
    (rows,) = exact.next_rows(g, [string])
    true[: len(rows)] = rows
    shown = np.sort(np.argsort(-rows.sum(0), kind="stable")[:12])
    names = [g.columns[t] for t in shown]
    grey: dict[str, Any] = {"vmin": 0, "vmax": 1, "cmap": "Greys"}
    panels = [("grammar", true, grey)]
    if logp is not None:
        gap = np.exp(logp) - true
        panels += [("model", np.exp(logp), grey), ("difference", gap, figures.centred(gap))]

    ratios = [1.6] + [1] * len(panels)
    with page.grid((len(ratios), 1), (6.9, 0.65 + 0.08 * len(shown)), sharex=True, height_ratios=ratios) as axes:
        for ax, (name, values, options) in zip(axes[1:, 0], panels, strict=True):
            values = values[: FITS + 1, shown].T
            image = figures.heat_map(ax, values, names, range(1, values.shape[1] + 1), **options)
            ax.figure.colorbar(image, label=name, pad=0.01, aspect=8)
        ax.set_xlabel("position")
        _draw_tree(axes[0, 0], g, string)


def draw_links(page: figures.Page, g: cfg.Grammar, string: Array, strength: Array) -> None:
    """An arrow from query j to its strongest key i, for the half of the queries where strength[j, i] is greatest."""
    strength = np.tril(strength[:FITS, :FITS], -2)  # a link to the token just before says little
    with page.grid((1, 1), (7.7, 1.6)) as ((ax,),):
        _draw_tree(ax, g, string)
        for j in np.argsort(-strength.max(1))[: (len(strength) + 1) // 2]:
            i = strength[j].argmax()
            if strength[j, i] > 0:
                bend = -min(0.7, 2 / math.sqrt(j - i), 16 / (j - i))
                arrow = {"arrowstyle": "->", "connectionstyle": f"arc3,rad={bend}", "color": "0.2", "alpha": 0.7}
                ax.annotate("", (i, -0.4), (j, -0.4), arrowprops=arrow | {"lw": 1.2 * strength[j, i] / strength.max()})
        inches = ax.figure.get_figheight()  # the tree keeps these, and the arrows get 1 more below it
        ax.figure.set_figheight(inches + 1)
        ax.set_ylim(bottom=-0.5 - 1.3 / inches * (ax.get_ylim()[1] + 0.5))


def tree(ax: Any, root: list[Any], tokens: Sequence[str], levels: int) -> None:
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
        colour = "black" if leaf[k] else figures.level_colour(levels - int(height[k]))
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

    with warnings.catch_warnings(action="ignore"):  # the page tells of missing glyphs
        return text_to_path.get_text_width_height_descent(text, FontProperties(size=size), ismath=False)[0] + 3
