"""Figures of one string under its tree: its next-token rows, and its strongest links of attention."""

import math
from typing import Any

import numpy as np

from nanocfg import cfg, exact
from nanocfg.analysis import figures

Array = np.ndarray
FITS = 70  # tokens across a page


def likeliest_tree(g: cfg.Grammar, string: Array) -> cfg.Trees | None:
    return exact.over_trees(g, [string], lambda trees: iter([trees]))[0]


def in_lines(g: cfg.Grammar, sets: list[Array], most: int) -> tuple[list[str], list[Array]]:
    """Sets of rows for a picture: the names of at most so many lines, and the probability on each, (rows, lines).

    A line is a token or, with bags, all the tokens that are in the same ones. The least likely share the last line.
    """
    names = g.columns
    if g.bags:
        names = [cfg.EOS, *("bag " + " & ".join(t for t in g.bags if token in g.bags[t]) for token in g.tokens)]
    lines = list(dict.fromkeys(names))
    if g.bags:
        lines[1:] = sorted(lines[1:], key=cfg.natural)
    number = {name: k for k, name in enumerate(lines)}
    line_of = np.array([number[name] for name in names])
    sets = [np.array([np.bincount(line_of, row) for row in rows]) for rows in sets]
    if len(lines) <= most:
        return lines, sets

    order = np.argsort(-sum(rows.sum(0) for rows in sets), kind="stable")
    kept, others = np.sort(order[: most - 1]), order[most - 1 :]
    sets = [np.column_stack([rows[:, kept], rows[:, others].sum(1)]) for rows in sets]
    return [*(lines[k] for k in kept), f"{len(others):,} others"], sets


def draw_rows(page: figures.Page, g: cfg.Grammar, string: Array, logp: Array | None) -> None:
    """Each row under the token that it predicts. `logp` are the model's rows."""
    names, (rows, *model) = in_lines(g, exact.next_rows(g, [string]) + ([] if logp is None else [np.exp(logp)]), 12)
    true = np.full((len(string) + 1, len(names)), math.nan)  # they stop where the string becomes impossible
    true[: len(rows)] = rows
    grey: dict[str, Any] = {"vmin": 0, "vmax": 1, "cmap": "Greys"}
    panels = [("grammar", true, grey)]
    for p in model:
        panels += [("model", p, grey), ("difference", p - true, figures.centred(p - true))]

    ratios = [1.6] + [1] * len(panels)
    with page.grid((len(ratios), 1), (6.9, 0.65 + 0.08 * len(names)), sharex=True, height_ratios=ratios) as axes:
        for ax, (name, values, options) in zip(axes[1:, 0], panels, strict=True):
            values = values[: FITS + 1].T
            image = figures.heat_map(ax, values, names, range(1, values.shape[1] + 1), **options)
            ax.figure.colorbar(image, label=name, pad=0.01, aspect=8)
        ax.set_xlabel("position")
        draw_tree(axes[0, 0], g, string)


def draw_links(page: figures.Page, g: cfg.Grammar, string: Array, strength: Array) -> None:
    """An arrow from query j to its strongest key i, for the half of the queries where strength[j, i] is greatest."""
    strength = np.tril(strength[:FITS, :FITS], -2)  # a link to the token just before says little
    with page.grid((1, 1), (7.7, 1.6)) as ((ax,),):
        draw_tree(ax, g, string)
        for j in np.argsort(-strength.max(1))[: (len(strength) + 1) // 2]:
            i = strength[j].argmax()
            if strength[j, i] > 0:
                bend = -min(0.7, 2 / math.sqrt(j - i), 0.22 * len(strength) / (j - i))  # at most an inch deep
                arrow = {"arrowstyle": "->", "connectionstyle": f"arc3,rad={bend}", "color": "0.2", "alpha": 0.7}
                ax.annotate("", (i, -0.4), (j, -0.4), arrowprops=arrow | {"lw": 1.2 * strength[j, i] / strength.max()})
        inches = ax.figure.get_figheight()  # the tree keeps these, and the arrows get 1 more below it
        ax.figure.set_figheight(inches + 1)
        ax.set_ylim(bottom=-0.5 - 1.3 / inches * (ax.get_ylim()[1] + 0.5))


def draw_tree(ax: Any, g: cfg.Grammar, string: Array) -> None:
    """The likeliest tree, with a bar for each node, over the first tokens at x = 0, 1, ... and y = 0."""
    n = min(len(string), FITS)
    nodes = [(g.columns[t], k, k + 1, 0) for k, t in enumerate(string[:n])]  # (name, start, end, height)
    if tree := likeliest_tree(g, string):
        height = np.zeros(len(tree.symbol), int)
        for k in np.flatnonzero(tree.end > tree.start)[:0:-1]:  # children come after their parents
            height[tree.parent[k]] = max(height[tree.parent[k]], height[k] + 1)
        for k in np.flatnonzero((height > 0) & (tree.start < n)):
            nodes.append((g.symbols[tree.symbol[k]], tree.start[k], min(n, tree.end[k]), height[k]))

    # Turn the names that are wider than their span, and make each row as tall as its names. Sizes are in characters.
    per_token = 0.75 * 72 / 3.6 * ax.figure.get_figwidth() / (n + 1)
    turned = [len(name) > max(2, per_token * (end - start)) for name, start, end, _ in nodes]
    tall = np.ones(1 + max((row for *_, row in nodes), default=0))  # a plain row is 3 characters high
    for (name, _, _, row), is_turned in zip(nodes, turned, strict=True):
        tall[row] = max(tall[row], is_turned * (len(name) + 1) / 3)
    bottom = tall.cumsum() - tall - 0.5
    _heighten(ax, 3 * 3.6 / 72 * tall.sum())

    for (name, start, end, row), is_turned in zip(nodes, turned, strict=True):
        x = (start + end - 1) / 2
        if row:
            colour = figures.level_colour(g.levels - row)
            ax.bar(x, tall[row], end - start, bottom[row], color=colour, alpha=0.4, ec="w")
        font = {"family": "monospace", "size": 6, "rotation": 90 * is_turned}
        ax.text(x, bottom[row] + tall[row] / 2, name, ha="center", va="center", **font)
    ax.set(xlim=(-0.5, n + 0.5), ylim=(-0.5, tall.sum() - 0.5))
    ax.set_title(f"the first {n} of its {len(string)} tokens" * (n < len(string)), loc="right")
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
