"""Section 5: does attention look like dynamic programming, and does the model depend on it?

    python attention.py --ckpt out/demo
    python attention.py --ckpt out/a out/b      runs compared

A parser that has finished a subtree looks back to where earlier subtrees ended. Such a last token is an NT-end.
As in section 5.2, A[j, i] is one head's weight from query j to key i. It depends mostly on the distance j - i, so the
paper studies what is left:

    B[j, i] = A[j, i] - the mean of A over all pairs at that distance

b_l(i) = 1 if token i is an NT-end at level l, b#(i) is the least such l, and p_l(i) counts the subtrees up to its own.
Positions are a string's own tokens: BOS is neither key nor query, and A is not renormalised without it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from nanocfg import cfg, checkpoint, configurator, judge, measures, model
from nanocfg.analysis import driver, figures, interventions, one_string, pictures, tables
from nanocfg.analysis.tables import Row, Table, distinct, pick

Array = np.ndarray


@dataclass(frozen=True)
class Settings(driver.Settings):
    num_samples: int = 1000  # strings for the statistics
    r_level: Literal["key", "query"] = "key"  # whose level measures the distance r: key is the paper's formula
    r_max: int = 6  # the greatest r in panel (c)
    intervene_samples: int | None = None  # strings for interventions; by default 300, or fewer for a large model

    def __post_init__(self) -> None:
        super().__post_init__()
        configurator.require(self, "num_samples", 2)
        configurator.require(self, "intervene_samples", 0)
        configurator.require(self, "r_max", 2, 100)


CLAIMS = {
    "a": "(a) keys at NT-ends draw more than their neighbours",
    "b": "(b) pairs of NT-ends draw more than neighbouring pairs",
    "b_query": "    and also if only the query moves (stricter, ours)",
    "c": "(c) the nearest NT-end draws more than farther ones",
}

# ------------------------------------------------------------------------ 5.1 attention by distance


def mean_by_distance(run: checkpoint.Run, strings: Sequence[Array]) -> tuple[Array, Array]:
    """The mean of A at each distance, (layers, heads, distances), and the mean weight on BOS, (layers, heads)."""
    c = run.gpt.config
    lengths = np.array([len(string) for string in strings])
    total = np.zeros((c.n_layer, c.n_head, lengths.max()))
    bos = np.zeros((c.n_layer, c.n_head))

    def add(real: Tensor, layer: int, weights: Tensor) -> None:
        summed = (weights[:, :, 1:] * real[:, None, :, None]).sum(0).cpu().numpy()  # (heads, j, BOS and i)
        bos[layer] += summed[:, :, 0].sum(1)
        for distance in range(real.size(1)):  # the pairs at one distance lie on one diagonal
            total[layer, :, distance] += np.trace(summed[:, :, 1:], -distance, 1, 2)

    for batch, x in judge.batches(run, strings, "by distance"):
        real = torch.tensor(np.arange(x.size(1) - 1) < lengths[batch, None], device=x.device)  # (strings, j)
        watch(run.gpt, x, partial(add, real))
    pairs = np.array([(lengths - distance).clip(0).sum() for distance in range(lengths.max())])
    return total / pairs, bos / lengths.sum()


def watch(gpt: model.GPT, x: Tensor, read: Callable[[int, Tensor], Any]) -> list[Any]:
    """What `read` makes of each layer's weights, which are dropped at once."""
    found = []

    def hook(layer: int, weights: Tensor) -> Tensor:
        found.append(read(layer, weights))
        return weights

    for _ in gpt.states(x, hook=hook):
        pass
    return found


def has_weights(run: checkpoint.Run) -> bool:
    """Whether the model is our GPT, with a mixer that shows its weights. A recurrence has none."""
    with torch.no_grad():
        return not run.is_own and bool(
            watch(run.gpt, torch.tensor([[run.vocabulary.bos]], device=run.gpt.device), lambda *_: None)
        )


def centre(weights: Tensor, mean: Tensor) -> Tensor:
    """B = A - its mean at that distance, for i < j, and 0 elsewhere. `mean` is (heads, distances)."""
    places = torch.arange(weights.size(-1), device=weights.device)
    return (weights - mean[:, (places[:, None] - places).clamp(min=0)]).tril_(-1)


# ------------------------------------------------------------------------ 5.2 attention by boundary


def _padded(arrays: Sequence[Array]) -> Tensor:
    return pad_sequence([torch.tensor(x) for x in arrays], batch_first=True)


def shifted(marks: Tensor, reach: int) -> Tensor:
    """marks (B, T, levels) at position i + offset, for offsets -reach ... reach: (B, T, levels, offsets)."""
    return F.pad(marks, (0, 0, reach, reach)).unfold(1, 2 * reach + 1, 1)


class Cells:
    """Which pairs i < j of a batch fall in which cell of Figure 6. Levels run from 2 to L - 1.

    a[l, d]:       b#(i + d) = l, for d = -2 ... 2
    b[l, d1, d2]:  b_l(i + d1) = b_l(j + d2) = 1, for d1 and d2 = -1 ... 1
    c[l', l, r]:   b#(j) = l' and b#(i) = l, and p_l(j) - p_l(i) = r. With `by_query`, p is taken at l' instead
    """

    def __init__(self, labels: Sequence[cfg.Labels], r_max: int, by_query: bool, device: torch.device) -> None:
        indices = _padded([x.indices.T for x in labels]).to(device).long()  # (strings, T, L)
        ends = _padded([x.boundaries[1:-1].T for x in labels]).to(device)  # (strings, T, levels)
        deepest = _padded([x.deepest for x in labels]).to(device).long()  # (strings, T)
        self.real = _padded([np.ones(len(x.deepest), np.float32) for x in labels]).to(device)  # (strings, T)
        n, T, levels = ends.shape

        # (a) and (b) are products with marks that are shifted by each offset.
        is_deepest = deepest[..., None] == torch.arange(2, levels + 2, device=device)
        self.near = shifted(is_deepest.float(), 2).flatten(2)
        self.both = (shifted(ends.float(), 1) * self.real[..., None, None]).flatten(2)

        # (c) goes through the pairs of NT-ends.
        is_end = deepest > 0
        string, j, i = (is_end[:, :, None] & is_end[:, None]).tril(-1).nonzero().T
        query, key = deepest[string, j], deepest[string, i]
        row = (query if by_query else key) - 1
        r = indices[string, j, row] - indices[string, i, row]
        cell = ((string * levels + query - 2) * levels + key - 2) * (r_max + 1) + r  # a place in `shape`, flattened
        self.string, self.j, self.i, self.cell = (x[r <= r_max] for x in (string, j, i, cell))
        self.shape = (n, levels, levels, r_max + 1)
        self.counts = self.sums(torch.ones(T, T, device=device).tril(-1).expand(n, 1, T, T))

    def sums(self, centred: Tensor) -> dict[str, Array]:
        """The sum of B (strings, heads, j, i) over each cell, for each string and head."""
        n, levels, _, _ = self.shape
        heads = centred.size(1)

        # Sum over the queries first: all of them for (a), and those near NT-ends for (b).
        queries = torch.cat([self.real[..., None], self.both], 2)  # (n, j, 1 + 3 levels)
        by_key = queries.mT[:, None] @ centred  # (n, heads, 1 + 3 levels, i)
        a = (by_key[:, :, 0] @ self.near).view(n, heads, levels, 5)
        by_query_offset = by_key[:, :, 1:].unflatten(2, (levels, 3))
        b = torch.einsum("nhlqi,nilk->nhlkq", by_query_offset, self.both.unflatten(2, (levels, 3)))

        c = centred.new_zeros(int(np.prod(self.shape)), heads)
        c.index_add_(0, self.cell, centred[self.string, :, self.j, self.i])
        c = c.view(*self.shape, heads).permute(0, 4, 1, 2, 3)
        return {name: x.cpu().double().numpy() for name, x in {"a": a, "b": b, "c": c}.items()}


def peak(name: str, counts: Array) -> Array:
    """Marks where the paper finds a panel's peak: at offset 0, or in (c) at the least r that occurs."""
    if name == "c":
        return (counts > 0) & ((counts > 0).cumsum(-1) == 1)
    cells = counts[0].size  # for one level
    return np.broadcast_to(np.arange(cells) == cells // 2, (len(counts), cells))


def effect(sums: Array, counts: Array, at_peak: Array, beside: Array) -> tuple[float, float]:
    """The mean of B at a panel's peak, minus its mean beside it, averaged over the panel's lines; and the error of that.

    `sums` and `counts` are each string's, by cell. A mean is m = sum(S) / sum(C) over the strings. To first order, one
    string moves it by (S - m C) / sum(C), so the variance of the effect is the sum of the squares of these pulls.
    """

    def in_both(by_string: Array) -> Array:  # (strings, lines, 2)
        x = by_string.reshape(len(by_string), *at_peak.shape)
        return np.stack([(x * at_peak).sum(-1), (x * beside).sum(-1)], -1).reshape(len(x), -1, 2)

    S, C = in_both(sums), in_both(counts)
    usable = (C.sum(0) > 0).all(-1)  # the lines that have pairs in both places
    if not usable.any():
        return math.nan, math.nan
    S, C = S[:, usable], C[:, usable]
    m = S.sum(0) / C.sum(0)
    pulls = ((S - m * C) / C.sum(0) @ [1, -1]).mean(1)  # (strings,)
    return float((m @ [1, -1]).mean()), math.sqrt((pulls**2).sum() * len(S) / (len(S) - 1))


@torch.inference_mode()
def statistics(s: Settings, run: checkpoint.Run, test: judge.Examples, who: str) -> tuple[list[Row], dict[str, Any]]:
    """Two passes: the mean of A at each distance, then the mean of B in each cell. Returns rows, and the same as arrays."""
    by_distance, bos = mean_by_distance(run, test.strings)
    mean = torch.tensor(by_distance, dtype=torch.float32, device=run.gpt.device)
    by_head: dict[str, Any] = dict.fromkeys("abc", 0)  # summed over the strings
    at_ends = []  # for each string, each head's sum in panel (a) at d = 0
    sums: dict[str, list[Array]] = {name: [] for name in "abc"}  # for each string, averaged over layers and heads
    counts: dict[str, list[Array]] = {name: [] for name in "abc"}

    def by_cell(cells: Cells, layer: int, weights: Tensor) -> dict[str, Array]:
        return cells.sums(centre(weights[:, :, 1:, 1:], mean[layer]))

    for batch, x in judge.batches(run, test.strings, "by boundary"):
        cells = Cells([test.labels[k] for k in batch], s.r_max, s.r_level == "query", x.device)
        layers = watch(run.gpt, x, partial(by_cell, cells))
        for name in "abc":
            found = np.stack([layer[name] for layer in layers], 1)  # (strings, layers, heads, cells...)
            by_head[name] += found.sum(0)
            sums[name] += list(found.mean((1, 2)))
            counts[name] += list(cells.counts[name][:, 0])
        at_ends += list(np.stack([layer["a"][..., 2] for layer in layers], 1))

    # Each panel's cells, and its effect.
    levels = range(2, run.g.levels)
    axes: dict[str, dict[str, Any]] = {
        "a": {"level": levels, "x": range(-2, 3)},
        "b": {"level": levels, "case": ["key -1", "key 0", "key 1"], "x": range(-1, 2)},
        "c": {"case": [f"query NT{level}" for level in levels], "level": levels, "x": range(s.r_max + 1)},
    }
    rows = []
    arrays: dict[str, Any] = {"by_distance": by_distance, "bos_share": bos}
    for name in "abc":
        S, C = np.array(sums[name]), np.array(counts[name])
        means, errors = measures.ratio(S, C)
        head_means = by_head[name] / np.where(C.any(0), C.sum(0), np.nan)
        arrays[name] = {"mean": means, "pairs": C.sum(0), "by_head": head_means}
        rows += tables.grid(f"panel_{name}", means, errors, who=who, **axes[name])

        at_peak = peak(name, C.sum(0))
        rows.append(Row("effect", *effect(S, C, at_peak, ~at_peak), who, name))

        # (a) alone gives (b) an effect, but not if the key stays at its NT-end and only the query moves.
        if name == "b":
            query_moved = np.array([[0, 0, 0], [1, 0, 1], [0, 0, 0]], bool).ravel()
            rows.append(Row("effect", *effect(S, C, at_peak, query_moved), who, "b_query"))

    # Each head's B toward the NT-ends of each level is panel (a) at d = 0.
    if who == "model":
        means, errors = measures.ratio(np.array(at_ends), np.array(counts["a"])[:, None, None, :, 2])
        heads = {"layer": range(1, len(bos) + 1), "head": range(1, bos.shape[1] + 1)}
        rows += tables.grid("head_at_ends", means, errors, **heads, level=levels)
    return rows, arrays


def verdict(variant: str, ours: Row, twin: Row) -> str:
    """An effect is shown if it is three standard errors above both 0 and the untrained twin's."""
    if not model.VARIANTS[variant].content:
        return "control: no content"
    if math.isnan(ours.value):
        return "no such pairs"
    beats_twin = ours.value - twin.value > 3 * math.hypot(ours.error, twin.error)
    return "shown" if beats_twin and ours.value > 3 * ours.error else "not shown"


# --------------------------------------------------------------------------------- the measurement


@torch.inference_mode()
def strongest_links(run: checkpoint.Run, string: Array, by_distance: Array) -> Array:
    """For one string, the greatest B[j, i] of any head, less the weight that even attention would give."""
    mean = torch.tensor(by_distance, dtype=torch.float32, device=run.gpt.device)
    even = 1 / torch.arange(2, len(string) + 2, device=mean.device)[:, None]  # early queries give much to every key
    x = run.vocabulary.pad([string])[:, :-1].to(mean.device)
    by_layer = watch(run.gpt, x, lambda layer, w: centre(w[:, :, 1:, 1:] - even, mean[layer])[0].amax(0))
    return torch.stack(by_layer).amax(0).cpu().numpy()


def cut_to_block(run: checkpoint.Run, whole: judge.Examples) -> judge.Examples:
    room = run.gpt.config.block_size - 1
    test = judge.Examples([], [])
    for string, labels in zip(*whole, strict=True):
        if len(string):
            test.strings.append(string[:room])
            test.labels.append(cfg.Labels(*(field[..., :room] for field in labels)))
    if len(test.strings) < 2:
        raise configurator.Mistake(f"under two of the test strings of {run.g.name} have tokens: raise --num_samples")
    return test


def measure(s: Settings, run: checkpoint.Run) -> driver.Result:
    room = run.gpt.config.block_size - 1
    whole = judge.test_strings(run, s.num_samples, cfg.random_stream(s.seed, "test"))
    test = cut_to_block(run, whole)

    # The paper's statistics. Even uniform attention has a B that is not 0, so the untrained twin is the control.
    rows = []
    details: dict[str, Any] = {"strings": len(test.strings)}
    for who, subject in run.with_twin().items():
        more, details[who] = statistics(s, subject, test, who)
        rows += more
    if run.is_snapshot:
        return driver.Result(rows)
    details["verdicts"] = {claim: verdict(run.variant, *pick(rows, measure="effect", case=claim)) for claim in CLAIMS}
    notes = [f"On {len(test.strings)} strings. BOS draws {details['model']['bos_share'].mean():.1%}, and is left out."]
    if cut_short := sum(len(string) > room for string in whole.strings):
        notes.append(f"{cut_short} strings were longer than the block, and are cut to it.")

    # Ours: attention may go to NT-ends, and yet the model may not need it to.
    n = interventions.affordable(run) if s.intervene_samples is None else s.intervene_samples
    if n >= 2:
        rows += interventions.measure(run, test.strings[:n], test.labels[:n], s.seed)
        notes.append(f"Blocking is on {len(test.strings[:n])} strings. Above 0, a layer needs the NT-ends more.")
    elif s.intervene_samples != 0:
        notes.append("No interventions, which are slow on a large model: ask with --intervene_samples 2 or more.")

    extras = {}
    if fitting := [string for string in whole.strings if 0 < len(string) <= room]:
        string = min(fitting, key=lambda x: abs(len(x) - one_string.FITS))
        extras["links"] = (run.g, string, strongest_links(run, string, details["model"]["by_distance"]))
    return driver.Result(rows, details, extras, notes)


def check(s: Settings, run: checkpoint.Run) -> None:
    checkpoint.require_our_gpt(run, "attention.py")
    if not has_weights(run):
        raise configurator.Mistake(f"{run.variant} has no attention weights to read: its mixer never calls `_average`")
    judge.require_levels(run.g)


# ---------------------------------------------------------------------------------- what is shown


def headline(rows: list[Row]) -> list[Table]:
    return [Table("effect on attention", pick(rows, measure="effect"), "%", across="case")]


def table_of(rows: list[Row], measure: str) -> Table:
    title, unit, digits = {
        "panel_a": ("(a) B at an offset d from NT-ends", "%", 3),
        "panel_b": ("(b) B at offsets from two NT-ends", "%", 3),
        "panel_c": ("(c) B between NT-ends", "%", 3),
        "head_at_ends": ("B toward NT-ends", "%", 2),
        "blocking_difference": ("rise in KL: NT-ends hidden minus others", "nats a token", 4),
        "blocking_ends": ("rise in KL with NT-ends hidden", "nats a token", 4),
        "blocking_control": ("rise in KL with others hidden", "nats a token", 4),
        "blocked_share": ("pairs with a control, and so blocked", "%", 1),
        "silencing": ("rise in KL with one head silenced, by the boundary just passed", "nats a token", 4),
    }[measure]
    return Table(title, pick(rows, measure=measure), unit, digits, x="r" if measure == "panel_c" else "d")


def all_tables(rows: list[Row]) -> list[Table]:
    return headline(rows) + [table_of(rows, measure) for measure in distinct(rows, "measure") if measure != "effect"]


def summary(result: driver.Result) -> str:
    (effects,) = headline(result.rows)
    lines = [["claim", "effect, % of attention", "untrained", "verdict"]]
    for claim, text in CLAIMS.items():
        sizes = [effects.cell(effects.lines().get(who, {}).get(claim)) for who in ("model", "untrained")]
        lines.append([text, *sizes, result.details["verdicts"][claim]])
    return tables.aligned(lines) + "\n" + tables.text([table_of(result.rows, "blocking_difference")])


def draw(page: figures.Page, result: driver.Result) -> None:
    rows, details = pick(result.rows, who="model"), result.details
    panels = {who: {name: details[who][name]["mean"] for name in "abc"} for who in ("model", "untrained")}
    pictures.nt_ends(page.also("", "B: attention above its mean at that distance"), panels)
    pictures.by_distance(page.also("_distance", "Mean attention by distance"), details["model"]["by_distance"])
    pictures.by_head(page.also("_heads"), table_of(rows, "head_at_ends"))
    pictures.by_head(page.also("_silencing"), table_of(rows, "silencing"))
    if "links" in result.extras:
        one_string.draw_links(page.also("_string", "The strongest links of any head"), *result.extras["links"])
    figures.points(page.also("_interventions"), [table_of(rows, "blocking_difference")._replace(across="layer")])


STAGE = driver.Stage("attention", measure, all_tables, headline, summary, draw, check)


def main(argv: Sequence[str] | None = None) -> None:
    configurator.run(Settings, STAGE.run, argv)


if __name__ == "__main__":
    main()
