"""Pages of figures in one style, and the two ways to draw a table: as points, and as curves."""

import contextlib
import math
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.figure import Figure

from nanocfg.analysis.tables import Row, Table

Array = np.ndarray
LEVEL_COLOURS = ("#5b1a7a", "#2f6bb0", "#1a9c8c", "#6fbf3a", "#e0a800", "#e4701e", "#c0392b")  # of NT2, NT3, ...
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
    "svg.hashsalt": "nanocfg",  # the same figure is the same file
}
_UNDATED = {".pdf": {"CreationDate": None}, ".svg": {"Date": None}}  # likewise


class Page(NamedTuple):
    """A figure that is yet to be drawn. It is saved in the format of its suffix."""

    path: Path
    title: str

    def also(self, ending: str, about: str = "") -> "Page":
        """Another figure of the same results: probe_layers.png beside probe.png."""
        return Page(self.path.with_stem(self.path.stem + ending), f"{self.title}\n{about}".strip())

    @contextlib.contextmanager
    def grid(self, shape: tuple[int, int], size: tuple[float, float], **options: Any) -> Iterator[Any]:
        """(rows, columns) of axes, each of `size` inches."""
        with matplotlib.rc_context(_STYLE):
            width = max(3.3, size[0] * shape[1])
            lines = [part for line in self.title.splitlines() for part in textwrap.wrap(line, int(14.5 * width))]
            figure = Figure(figsize=(width, size[1] * shape[0] + 0.2 * len(lines)), dpi=150, layout="constrained")
            if lines:
                figure.suptitle("\n".join(lines), fontsize=9)
            yield figure.subplots(*shape, squeeze=False, **options)
            figure.savefig(self.path, metadata=_UNDATED.get(self.path.suffix))

    @contextlib.contextmanager
    def panels(self, n: int, size: tuple[float, float], columns: int = 3, **options: Any) -> Iterator[list[Any]]:
        """A list of n axes, in as many rows as they need."""
        columns = min(n, 2 if n == 4 and columns == 3 else columns)
        with self.grid((math.ceil(n / columns), columns), size, **options) as axes:
            for ax in axes.flat[n:]:
                ax.axis("off")
            yield list(axes.flat[:n])


# -------------------------------------------------------------------------------------- the pieces


def level_colour(level: int) -> str:
    """A level has the same colour in every figure. The root is grey."""
    return LEVEL_COLOURS[(level - 2) % len(LEVEL_COLOURS)] if level >= 2 else "#666666"


def log_scale(ax: Any, axis: str) -> None:
    """Make an axis logarithmic, after its data are drawn. However short its range, it gets several labels."""
    ax.set(**{f"{axis}scale": "log"})
    scale = getattr(ax, f"{axis}axis")
    low, high = scale.get_view_interval()
    if high < 8 * low:
        scale.set_major_locator(ticker.MaxNLocator(4))
    elif high < 200 * low:
        scale.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    scale.set_major_formatter("{x:g}")
    scale.set_minor_formatter("")


def legend(axes: Sequence[Any]) -> None:
    """One legend for these axes, under the whole page, where it hides no data."""
    entries: dict[str, Any] = {}
    for handle, label in (pair for ax in axes for pair in zip(*ax.get_legend_handles_labels(), strict=True)):
        entries.setdefault(label, handle)
    if len(entries) > 1:
        figure = axes[0].figure
        room = int(15 * figure.get_figwidth())  # in characters
        labels = [textwrap.fill(label, room - 7) for label in entries]
        columns = max(1, room // (7 + max(map(len, entries))))
        lines = math.ceil(sum(1 + label.count("\n") for label in labels) / columns)
        figure.legend(entries.values(), labels, loc="outside lower center", ncols=columns)
        figure.set_figheight(figure.get_figheight() + 0.17 * lines)


def centred(values: Array) -> dict[str, Any]:
    """The options of `heat_map` for a diverging scale that is white at 0 and covers the values."""
    reach = float(np.abs(values[np.isfinite(values)]).max(initial=1e-12))
    return {"cmap": "RdBu_r", "vmin": -reach, "vmax": reach}


def heat_map(ax: Any, values: Array, rows: Sequence[Any], columns: Sequence[Any], **options: Any) -> Any:
    """A labelled grid. An empty cell is grey."""
    ax.set_facecolor("0.85")
    for labels, place, room in ((rows, ax.set_yticks, 33), (columns, ax.set_xticks, 26 if len(columns) < 40 else 7)):
        every = 1 + len(labels) // room
        place(range(0, len(labels), every), [str(label) for label in labels[::every]])
    return ax.imshow(values, aspect="auto", interpolation="nearest", **options)


# ------------------------------------------------------------------------------ a table as a figure


class _Styles:
    """On one page each model has a colour, which its twin shares. Each other thing to hold it against has a marker."""

    def __init__(self) -> None:
        self.colours: dict[Any, str] = {}
        self.markers = {"model": "o", "untrained": "o"}

    def of(self, label: str, row: Row, across: str) -> dict[str, Any]:
        """The style of a table's line, by its label, so that it is the same in every panel."""
        who = row.who.replace("_", " ")
        model = label.removesuffix(who).rstrip(", ")
        if across != "level" and isinstance(row.level, int):
            colour = level_colour(row.level)
        elif not model:
            colour = "black" if row.who == "model" else "0.45"
        else:
            colour = self.colours.setdefault(model, f"C{len(self.colours) % 10}")
        marker = self.markers.setdefault(row.who, "sD^vPX"[(len(self.markers) - 2) % 6])
        style = {"color": colour, "marker": marker, "label": label}
        if model in list(self.colours)[10:]:  # the colours have come round again
            style["linestyle"] = "--"
        if row.who != "model":  # in a comparison, the legend names it once for all the runs
            style |= {"markerfacecolor": "white", "linestyle": ":", "label": who if row.run else label}
        return style


def _spans(table: Table, rows: Sequence[Row]) -> Array:
    """(3, rows): the values, and the lower and upper ends of their intervals, or else of one standard error."""
    value, error, low, high = table.scale * np.array([(row.value, row.error, row.low, row.high) for row in rows]).T
    value[np.isinf(value)] = math.nan
    return np.array([value, np.where(np.isnan(low), value - error, low), np.where(np.isnan(high), value + error, high)])


def _finish(axes: Sequence[Any], tables: Sequence[Table]) -> None:
    """Titles, scales and the legend. A shared axis must first have seen all the data."""
    for ax, table in zip(axes, tables, strict=True):
        ax.set(title=textwrap.fill(table.title, 38), ylabel=table.unit)
        if table.title.startswith("KL") and min(row.value for row in table.rows) > 0:
            log_scale(ax, "y")
        low, high = ax.get_ylim()
        if low < 0 < high and table.unit != "%":
            ax.axhline(0, color="0.6", linewidth=0.5, zorder=0)
        if table.unit == "%" and all(row.value >= 0 for other in tables for row in other.rows):  # so it is a share
            margin = 0.03 * (high - low)
            ax.set_ylim(max(low, -margin), min(high, 100 + margin))
    legend(axes)


def points(page: Page, tables: Sequence[Table], columns: int = 3) -> None:
    """A panel for each table, with its lines side by side over each column, as points with error bars."""
    tables = [table for table in tables if table.rows]
    styles = _Styles()
    if not tables:
        return
    size = (min(7, max(2.5, 0.1 * max(len(table.rows) for table in tables))), 2.2)
    columns = min(columns, int(9 / size[0]))
    with page.panels(len(tables), size, columns, sharey=all(table.unit == "%" for table in tables)) as axes:
        for ax, table in zip(axes, tables, strict=True):
            places = table.columns()
            lines = table.lines()
            for k, (label, line) in enumerate(lines.items()):
                value, low, high = _spans(table, list(line.values()))
                at = np.array([places.index(x) for x in line]) + 0.7 * ((k + 0.5) / len(lines) - 0.5)
                style = styles.of(label, next(iter(line.values())), table.across) | {"linestyle": ""}
                ax.errorbar(at, value, np.abs([value - low, high - value]), elinewidth=0.8, **style)
            ax.set_xticks(range(len(places)), [textwrap.fill(table.name(table.across, x), 9) for x in places])
            ax.set_xticks(np.arange(len(places) + 1) - 0.5, minor=True)
            ax.tick_params("x", which="both", length=0)
            ax.grid(axis="x", which="minor", color="0.9")
        _finish(axes, tables)


def _curves(ax: Any, table: Table, styles: _Styles) -> None:
    """A curve for each line of the table, in a band of its errors."""
    for label, line in table.lines().items():
        xs = sorted(line)
        value, low, high = _spans(table, [line[x] for x in xs])
        style = styles.of(label, line[xs[0]], table.across) | {"markersize": 3}
        ax.plot(xs, value, **style)
        ax.fill_between(xs, low, high, color=style["color"], alpha=0.2, linewidth=0)
    if table.mark is not None:
        ax.axvspan(0, table.mark, color="black", alpha=0.08, linewidth=0, label="trained on")

    xs = table.columns()
    ax.set_xlabel({"x": table.x, "tokens": "training tokens"}.get(table.across, table.across))
    if table.across == "tokens":
        ax.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
        ax.locator_params("x", nbins=4)
    elif xs[0] > 0 and xs[-1] > 10 * xs[0]:
        log_scale(ax, "x")
    elif all(isinstance(x, int) for x in xs):
        ax.locator_params("x", integer=True)


def curves(page: Page, tables: Sequence[Table], columns: int = 3, **options: Any) -> None:
    """A panel of curves for each table that has rows."""
    tables = [table for table in tables if table.rows]
    styles = _Styles()
    if tables:
        with page.panels(len(tables), (2.5, 2.1), columns, **options) as axes:
            for ax, table in zip(axes, tables, strict=True):
                _curves(ax, table, styles)
            _finish(axes, tables)
