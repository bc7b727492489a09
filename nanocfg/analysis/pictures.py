"""The stages' figures that are more than a table drawn as points or curves."""

import math
from typing import Any

import numpy as np

from nanocfg.analysis import figures, tables

Array = np.ndarray

# --------------------------------------------------------------------------------------- sample.py


def scorecard(page: figures.Page, r: dict[str, Any]) -> None:
    """From Scorecard.results: lengths, first errors, and KL by position and by level, as far as each is known."""
    kl = {name: x for name, x in r["kl_by_level"].items() if math.isfinite(x["mean"])}
    first_errors = r["first_error_counts"]
    top = max(map(len, r["length_counts"].values()))
    with page.panels(bool(top) + bool(first_errors.sum()) + 2 * bool(kl), (2.5, 2)) as panels:
        axes = iter(panels)
        if top:
            ax = next(axes)
            shortest = min(np.flatnonzero(counts)[0] for counts in r["length_counts"].values())
            width = 1 + (top - shortest) // 30
            edges = np.arange(shortest, top + width + 1, width) - 0.5
            for counts, label in zip(r["length_counts"].values(), ("model", "grammar"), strict=True):
                ax.hist(np.arange(len(counts)), edges, weights=counts, histtype="step", label=label)
            ax.set(xlabel="length", ylabel="strings")
            ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)

        if first_errors.sum():
            ax = next(axes)
            bins = np.arange(0, top + 3 + top // 30, 1 + top // 30) - 0.5
            ax.hist(np.arange(len(first_errors)), bins, weights=first_errors, color="0.4")
            ax.set(xlabel="position of the first error", ylabel="invalid samples")
            ax.locator_params(axis="y", integer=True)

        if kl:  # the last positions rest on a string or two, and would dwarf the others
            ax = next(axes)
            reached = r["kl_position_counts"] >= 0.05 * r["kl_strings"]
            ax.plot(1 + np.flatnonzero(reached), r["kl_by_position"][reached], linewidth=0.7, color="black")
            ax.set(xlabel="position, as far as 5% of strings go", ylabel="KL, nats a token")

            ax = next(axes)
            names = sorted(kl, key=lambda name: -int(name) if name.isdigit() else 0)
            colours = [figures.level_colour(int(name) if name.isdigit() else 0) for name in names]
            means, errors = zip(*(kl[name].values() for name in names), strict=True)
            ax.bar([f"NT{name}" if name.isdigit() else name for name in names], means, yerr=errors, color=colours)
            ax.set(xlabel="boundary just passed", ylabel="KL, nats a token")
            ax.tick_params("x", labelsize=6)


def marginals(page: figures.Page, m: dict[str, Any]) -> None:
    """p(a, i) for the 32 commonest symbols, at the positions that 2% of strings reach."""
    shown = np.sort(np.argsort(-m["truth"].sum(1), kind="stable")[:32])
    reached = m["truth"].sum(0)
    width = int((reached >= 0.02 * reached.max()).sum())
    p = m["model"][shown, :width]
    q = m["truth"][shown, :width]
    lowest = m["rows"][-1][0]  # the level of the tokens
    names = [f"token {a}" if level == lowest else f"NT{level}: {a}" for level, a in (m["rows"][k] for k in shown)]

    scale = {"vmin": 0, "vmax": max(p.max(), q.max())}
    panels = [("model", p, scale), ("grammar", q, scale), ("model − grammar", p - q, figures.centred(p - q))]
    with page.grid((1, 3), (2.3, 1.2 + 0.12 * len(shown)), sharey=True) as axes:
        for ax, (name, values, options) in zip(axes[0], panels, strict=True):
            image = figures.heat_map(ax, values, names, range(1, width + 1), **options)
            ax.figure.colorbar(image, location="bottom", aspect=25)
            ax.set(title=name, xlabel="position")


# ---------------------------------------------------------------------------------------- probe.py


def simplices(page: figures.Page, points: dict[int, tuple[int, list[str], Array, Array]]) -> None:
    """True and recovered distributions, at each level where they are over three symbols."""
    levels = [level for level, (*_, true, _) in points.items() if true.shape[1] == 3 and np.allclose(true.sum(1), 1)]
    if not levels:
        return
    corners = np.array([[0, 0], [1, 0], [0.5, math.sqrt(0.75)]])
    with page.grid((2, len(levels)), (1.6, 1.7)) as axes:
        for pair, level in zip(axes.T, sorted(levels, reverse=True), strict=True):
            layer, symbols, true, recovered = points[level]
            some = np.random.default_rng(0).permutation(len(true))[:3000]
            for ax, name, p, size in zip(pair, ("true", f"layer {layer}"), (true, recovered), (5, 1), strict=True):
                ax.fill(*corners.T, fill=False, color="0.3", linewidth=0.6, zorder=2)
                ax.scatter(*(p[some] @ corners).T, s=size, c=true[some].clip(0, 1), linewidths=0, alpha=0.6)
                ax.set(title=f"NT{level}: {name}", xlim=(-0.3, 1.3), ylim=(-0.3, 1.15), aspect="equal")
                ax.axis("off")
            for place, symbol in zip(corners + 0.25 * (corners - corners.mean(0)), symbols, strict=True):
                pair[0].text(*place, symbol, ha="center", va="center")  # only here, where no point can cover it


# ------------------------------------------------------------------------------------ attention.py


def nt_ends(page: figures.Page, panels: dict[str, dict[str, Array]], levels: list[Any]) -> None:
    """Figure 6, from who -> panel -> the mean B in its cells. Each panel has one scale for the model and its twin."""
    levels = levels[::-1]
    offsets = ["−1", "0", "+1"]
    values: dict[str, list[Array]] = {"a": [], "b": [], "c": []}
    for cells in panels.values():
        values["a"].append(100 * cells["a"][::-1])
        values["b"].append(100 * np.ma.masked_invalid(cells["b"]).mean(0).filled(math.nan))
        values["c"].append(100 * cells["c"][::-1, ::-1].reshape(len(levels) ** 2, -1).T)
    first_r = int(np.isnan(values["c"][0][0]).all())  # at the key's level r is never 0
    values["c"] = [x[first_r:] for x in values["c"]]
    distances = range(first_r, first_r + len(values["c"][0]))
    short = [{"parent": "p", "grandparent": "gp", "great-grandparent": "ggp"}.get(level, level) for level in levels]
    pairs = [f"{query}→{key}" for query in short for key in short]
    layouts = {  # the title, the rows' labels, the columns', and the names of the y-axis and the x-axis
        "a": ("to NT-ends", list(map(tables.spelt, levels)), range(-2, 3), "", "NT-end − key"),
        "b": ("between NT-ends", offsets, offsets, "NT-end − key", "NT-end − query"),
        "c": ("to the nearest NT-end", distances, pairs, "r", "query's → key's level"),
    }
    with page.grid((len(panels), 3), (2.8, 2.2), width_ratios=[5, 4, 3 + len(pairs) / 2.5]) as axes:
        for column, (name, (title, rows, columns, y, x)) in zip(axes.T, layouts.items(), strict=True):
            for ax, who, means in zip(column, panels, values[name], strict=True):
                image = figures.heat_map(ax, means, rows, columns, **figures.centred(np.array(values[name])))
                ax.set(title=f"({name}) {title}" if who == "model" else who, xlabel=x, ylabel=y)
                ax.tick_params("x", rotation=90 * (name == "c"))
            ax.figure.colorbar(image, ax=column, location="bottom", label="B, % of attention")


def by_distance(page: figures.Page, means: Array) -> None:
    """From the mean weights, (layers, heads, distances)."""
    with page.panels(len(means), (1.7, 1.6), 4, sharey=True) as axes:
        for layer, (ax, heads) in enumerate(zip(axes, means, strict=True), 1):
            for head, mean in enumerate(heads, 1):
                ax.plot(range(1, len(mean) + 1), mean.clip(1e-6), "-" if head <= 10 else "--", label=f"head {head}")
            ax.set(title=f"layer {layer}", xlabel="1 + distance", ylabel="weight" * (layer % 4 == 1), ylim=(1e-4, 1.5))
            figures.log_scale(ax, "x")
            figures.log_scale(ax, "y")
        figures.legend(axes)


def by_head(page: figures.Page, table: Any) -> None:
    """A table with a line for each head, as a heat map."""
    columns = table.columns()
    lines = list(table.lines().values())
    if not lines:
        return
    values = table.scale * np.array([[line[x].value if x in line else math.nan for x in columns] for line in lines])
    names = ["{0.layer}.{0.head}".format(next(iter(line.values()))) for line in lines]
    with page.also("", table.title).grid((1, 1), (3.6, 1.2 + 0.12 * min(33, len(names)))) as ((ax,),):
        levels = [table.name("level", x) for x in columns]
        image = figures.heat_map(ax, values, names, levels, **figures.centred(values))
        ax.figure.colorbar(image, label=table.unit, aspect=30)
        ax.set_ylabel("layer.head")
        ax.tick_params("x", rotation=90 if sum(map(len, levels)) > 36 else 0)


# ------------------------------------------------------------------------------------- implicit.py


def correlations(page: figures.Page, matrices: dict[str, Array], groups: dict[str, int]) -> None:
    """From matrices whose tokens are ordered by group, and each group's size."""
    sizes = np.array(list(groups.values()))
    middles = sizes.cumsum() - sizes / 2 - 0.5
    named = sizes >= sizes.sum() / 40  # the names of smaller groups would overlap
    names = np.array(list(groups))[named]
    end = sizes.sum() - 0.5  # a matrix may hold only every few tokens
    with page.grid((1, len(matrices)), (3.0, 2.7), sharey=True) as (axes,):
        for ax, (who, matrix) in zip(axes, matrices.items(), strict=True):
            image = ax.imshow(matrix, cmap="RdBu_r", vmin=-1, vmax=1, aspect="auto", extent=(-0.5, end, end, -0.5))
            ax.set_xticks(middles[named], names, rotation=90 if max(map(len, names), default=0) > 1 else 0)
            ax.set_yticks(middles[named], names)
            ax.set(title=who, xlabel="tokens, by the bags that they are in")
        axes[0].figure.colorbar(image, ax=axes, label="correlation")
