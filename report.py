"""How results are shown: tables, JSON, CSV and the figures that several stages share."""

import csv
import json
import math
import sys
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

Array = np.ndarray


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


@contextmanager
def figure(
    path: Path, title: str, rows: int = 1, columns: int = 1, size: tuple[float, float] = (4.2, 3.2), **options: Any
) -> Iterator[Any]:
    """A grid of axes, each of `size` inches, saved on leaving. Text is drawn as typed: $ starts no formula."""
    import matplotlib  # late: it takes half a second
    from matplotlib.figure import Figure

    with (
        matplotlib.rc_context({"text.parse_math": False, "font.size": 9, "axes.titlesize": 9}),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph .* missing")
        width = max(6, size[0] * columns)
        lines = [part for line in title.splitlines() for part in textwrap.wrap(line, int(12.5 * width))]
        page = Figure(figsize=(width, size[1] * rows + 0.25 * len(lines)), layout="constrained")
        page.suptitle("\n".join(lines), fontsize=10)
        yield page.subplots(rows, columns, squeeze=False, **options)
        path.parent.mkdir(parents=True, exist_ok=True)
        page.savefig(path, dpi=100)


def log_scale(ax: Any, axis: str = "y") -> None:
    """A logarithmic axis whose ticks need no formula."""
    ax.set(**{f"{axis}scale": "log"})
    getattr(ax, f"{axis}axis").set_major_formatter("{x:g}")
    getattr(ax, f"{axis}axis").set_minor_formatter("")


def heat_map(
    ax: Any,
    values: Array,
    rows: Sequence[object],
    columns: Sequence[object],
    form: str | None = "{:.1f}",
    centred: bool = False,
    notes: Array | None = None,
    **options: Any,
) -> Any:
    """A labelled grid with empty cells crossed. `centred` gives a diverging scale that is white at 0."""
    if centred:
        reach = options.pop("reach", None) or float(np.abs(values[np.isfinite(values)]).max(initial=1e-12))
        options = {"cmap": "RdBu_r", "vmin": -reach, "vmax": reach, **options}
    image = ax.imshow(values, aspect="auto", interpolation="nearest", **options)
    for labels, place in ((rows, ax.set_yticks), (columns, ax.set_xticks)):
        every = 1 + len(labels) // (33 if labels is rows else 13)
        place(range(0, len(labels), every), [str(label) for label in labels[::every]])
    for (i, j), value in np.ndenumerate(values if values.size <= 1000 else np.zeros((0, 0))):
        if math.isnan(value):
            ax.text(j, i, "×", ha="center", va="center", color="grey")
        elif form:
            dark = np.dot(image.cmap(image.norm(value))[:3], (0.3, 0.6, 0.1)) < 0.5
            ax.text(
                j,
                i,
                form.format(value) + ("" if notes is None else notes[i, j]),
                ha="center",
                va="center",
                fontsize=7,
                color="white" if dark else "black",
            )
    return image


def draw_tree(ax: Any, tree: list[Any], tokens: Sequence[str]) -> None:
    """A nested tree from `exact.parse`, over its tokens at x = 0, 1, ... and y = 0."""
    nodes, parents, stack = list[Any](), [], [(tree, -1)]
    while stack:
        node, parent = stack.pop()
        stack += [(child, len(nodes)) for child in node[:0:-1]] if isinstance(node, list) else []
        nodes.append(node)
        parents.append(parent)
    leaf = np.array([isinstance(node, str) for node in nodes])
    low = np.where(leaf, leaf.cumsum() - 1, np.inf)  # the first and last token under each node
    high, height = np.where(leaf, low, -np.inf), np.zeros(len(nodes))
    for k in range(len(nodes) - 1, 0, -1):
        if low[k] <= high[k]:  # empty subtrees are not drawn
            up = parents[k]
            low[up], high[up], height[up] = min(low[up], low[k]), max(high[up], high[k]), max(height[up], height[k] + 1)
    size = 8 if len(tokens) <= 120 else 5
    for k in np.flatnonzero(low <= high).tolist():
        x, up, colour = (low[k] + high[k]) / 2, parents[k], f"C{int(height[k] - 1) % 10}"
        if up >= 0:
            ax.plot([x, (low[up] + high[up]) / 2], [height[k], height[up]], color="0.7", linewidth=0.6, zorder=1)
        box = {"facecolor": "white", "edgecolor": "none" if leaf[k] else colour, "pad": 1, "linewidth": 0.6}
        text = tokens[int(x)] if leaf[k] else nodes[k][0]
        ax.text(
            x,
            height[k],
            text,
            ha="center",
            va="center",
            fontsize=size,
            color="black" if leaf[k] else colour,
            bbox=box,
            rotation=90 * (leaf[k] and len(text) > 2),
        )
    ax.set(xlim=(-0.5, len(tokens) + 0.5), ylim=(-0.5, height[0] + 0.5))
    ax.axis("off")


def draw_curves(path: Path, title: str, log: Sequence[dict[str, Any]]) -> None:
    """A training log: loss against its floor, KL and accuracy."""
    steps, causal = [entry["step"] for entry in log], "masked_accuracy" not in log[0]
    panels = [{"train_loss": "training batches", "loss": "fresh strings", "floor": "the grammar's floor"}]
    panels += [{"kl": "KL"}, {"accuracy": "valid samples"}] if causal else [{"masked_accuracy": "masked tokens"}]
    with figure(path, title, 1, len(panels), (3.6, 2.8)) as axes:
        for ax, panel in zip(axes[0], panels, strict=True):
            for key in (key for key in panel if key in log[0]):
                ax.plot(steps, [entry.get(key) for entry in log], "k--" if key == "floor" else ".-", label=panel[key])
            ax.set(xlabel="step", ylabel="accuracy" if "accuracy" in next(iter(panel)) else "nats a token")
            if ax.lines:
                ax.legend()
        if "kl" in log[0]:
            log_scale(axes[0, 1])
        axes[0, -1].set_ylim(-0.02, 1.02)
