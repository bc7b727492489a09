"""Section 5: does attention look like dynamic programming, and does the model depend on it?

    python attention.py --ckpt out/demo
    python attention.py --ckpt out/a out/b      the verdicts side by side

An NT-end is the last token of a subtree. A is the weight from query j to key i, and B is A minus its mean at that
distance. Positions are a string's own tokens: BOS is neither key nor query, and A is not renormalised without it.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

if TYPE_CHECKING or not __package__:
    import cfg, checkpoint, configurator, data, exact, judge, measures, model, report
else:
    from . import cfg, checkpoint, configurator, data, exact, judge, measures, model, report


@dataclass(frozen=True)
class Settings:
    ckpt: tuple[str, ...] = ("out/demo",)  # runs to look into
    num_samples: int = 1000  # strings for the statistics
    r_level: Literal["key", "query"] = "key"  # whose level measures the distance r: key is the paper's formula
    r_max: int = 6  # the greatest r in panel (c)
    intervene_samples: int | None = None  # strings for interventions; by default 300, or fewer for a large model
    out_dir: str | None = None  # for the results; by default the run's folder
    seed: int = 0  # for the strings
    device: str = "auto"  # cpu, cuda or mps
    batch_mb: float | None = None  # memory for one batch; by default 200 on a CPU, and a quarter of a GPU's
    figures: report.Format = "png"  # png, pdf or svg

    def __post_init__(self) -> None:
        configurator.require(self, "batch_mb", 1)
        configurator.require(self, "num_samples", 2)
        configurator.require(self, "intervene_samples seed", 0)
        configurator.require(self, "r_max", 2, 100)


Array = np.ndarray
Results = dict[str, Any]
CLAIMS = {
    "a": "(a) keys at NT-ends draw more than their neighbours",
    "b": "(b) pairs of NT-ends draw more than neighbouring pairs",
    "b_query": "    and also if only the query moves (stricter, ours)",
    "c": "(c) the nearest NT-end draws more than farther ones",
}

# ------------------------------------------------------------------------------- where attention goes


def batches(run: checkpoint.Run, strings: Sequence[Array]) -> Iterator[tuple[list[int], Tensor]]:
    """(which strings, BOS and their tokens), a pass at a time."""
    for batch in judge.by_length(strings, judge.pass_size(run.gpt, run.batch_mb)):
        yield batch, run.vocabulary.pad([strings[k] for k in batch])[:, :-1].to(run.gpt.device)


def _progress(run: checkpoint.Run, strings: Sequence[Array], name: str) -> Any:
    return tqdm(list(batches(run, strings)), name, leave=False, disable=None)


def watch(gpt: model.GPT, x: Tensor, read: Callable[[int, Tensor], Any]) -> list[Any]:
    """What `read` makes of each layer's weights, which are dropped at once."""
    found = []

    def hook(layer: int, weights: Tensor) -> Tensor:
        found.append(read(layer, weights))
        return weights

    for _ in gpt.states(x, hook=hook):
        pass
    return found


def distance_sums(weights: Tensor, real: Tensor) -> Tensor:
    """From A (B, heads, j, i), the sum over the `real` (B, j) queries for each distance j - i: (heads, T)."""
    T = weights.size(-1)
    total = (weights * real[:, None, :, None]).sum(0).tril()
    return F.pad(total.mT, (0, T)).flatten(1).unfold(1, T, 2 * T + 1).sum(1)  # row i, moved left by i


def mean_by_distance(run: checkpoint.Run, strings: Sequence[Array]) -> tuple[Array, Array]:
    """The mean weight at each distance, (layers, heads, distances), and the mean weight on BOS, (layers, heads)."""
    c = run.gpt.config
    lengths = np.array([len(string) for string in strings])
    total = np.zeros((c.n_layer, c.n_head, lengths.max()))
    bos = np.zeros((c.n_layer, c.n_head))

    def add(real: Tensor, layer: int, weights: Tensor) -> None:
        total[layer, :, : real.size(1)] += distance_sums(weights[:, :, 1:, 1:], real).cpu().numpy()
        bos[layer] += (weights[:, :, 1:, 0] * real[:, None]).sum((0, 2)).cpu().numpy()

    for batch, x in _progress(run, strings, "by distance"):
        real = torch.tensor(np.arange(x.size(1) - 1) < lengths[batch, None], device=x.device)
        watch(run.gpt, x, partial(add, real))
    pairs = np.array([(lengths - distance).clip(0).sum() for distance in range(lengths.max())])
    return total / pairs, bos / lengths.sum()


def centre(weights: Tensor, mean: Tensor) -> Tensor:
    """B = A - its mean at that distance, for i < j, and 0 elsewhere. `mean` is (heads, distances)."""
    places = torch.arange(weights.size(-1), device=weights.device)
    return (weights - mean[:, (places[:, None] - places).clamp(min=0)]).tril_(-1)


def _padded(arrays: Sequence[Array]) -> Tensor:
    return pad_sequence([torch.tensor(x) for x in arrays], batch_first=True)


def shifted(marks: Tensor, reach: int) -> Tensor:
    """marks (B, T, levels) at position i + offset, for offsets -reach ... reach: (B, T, levels, offsets)."""
    return F.pad(marks, (0, 0, reach, reach)).unfold(1, 2 * reach + 1, 1)


class Cells:
    """Which pairs i < j of a batch fall in which cell of the three panels. Levels run from 2 to L - 1.

    a[level, offset]: b#(i + offset) = level, for offsets -2 ... 2
    b[level, key's offset, query's offset]: b_level is 1 at both, for offsets -1 ... 1
    c[query's level, key's level, r]: b#(j) and b#(i) are those levels, and p(j) - p(i) = r at the key's level,
        or with `by_query` at the query's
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


class Statistic:
    """The means of one panel's cells, for every head and averaged over heads, with standard errors over strings."""

    def __init__(self) -> None:
        self.moments: Array = np.zeros(1)
        self.sums: list[Array] = []  # for each string, averaged over heads
        self.counts: list[Array] = []

    def add(self, sums: Array, counts: Array) -> None:
        """sums (strings, layers, heads, cells...) and counts (strings, cells...)."""
        c = np.broadcast_to(counts[:, None, None], sums.shape)
        self.moments = self.moments + np.stack([x.sum(0) for x in (sums, c, sums * sums, sums * c, c * c)])
        self.sums += list(sums.mean((1, 2)))
        self.counts += list(counts)

    def by_head(self) -> tuple[Array, Array]:
        """As measures.ratio, from running totals: every string's cells for every head would not fit in memory."""
        s, c, ss, sc, cc = self.moments
        n = np.float64(len(self.sums))
        with np.errstate(divide="ignore", invalid="ignore"):
            mean = s / c
            return mean, np.sqrt((ss - 2 * mean * sc + mean * mean * cc).clip(0) * n / (n - 1)) / c

    def averaged(self) -> tuple[Array, Array]:
        return measures.ratio(np.array(self.sums), np.array(self.counts))

    def effect(self, peak: Array, rest: Array) -> tuple[float, float]:
        """The mean over `peak` minus that over `rest`, taken along the last axis and then averaged; and its error."""

        def in_both(by_string: list[Array]) -> Array:  # (strings, rows of the panel, 2)
            x = np.reshape(by_string, (len(by_string), *peak.shape))
            return np.stack([(x * peak).sum(-1), (x * rest).sum(-1)], -1).reshape(len(x), -1, 2)

        s, c = in_both(self.sums), in_both(self.counts)
        usable = (c.sum(0) > 0).all(-1)
        s, c = s[:, usable], c[:, usable]
        n = len(s)
        if not usable.any() or n < 2:
            return np.nan, np.nan
        mean = s.sum(0) / c.sum(0)
        influence = ((s - mean * c) / c.sum(0) @ [1, -1]).mean(1)  # each string's pull on the effect
        return float((mean @ [1, -1]).mean()), float(np.sqrt((influence**2).sum() * n / (n - 1)))


def peak(name: str, counts: Array) -> Array:
    """Marks where the paper finds a panel's peak: at offset 0, or in (c) at the least r that occurs."""
    if name == "c":
        return (counts > 0) & ((counts > 0).cumsum(-1) == 1)
    cells = counts[0].size  # for one level
    return np.broadcast_to(np.arange(cells) == cells // 2, (len(counts), cells))


@torch.inference_mode()
def statistics(s: Settings, run: checkpoint.Run, strings: Sequence[Array], labels: Sequence[cfg.Labels]) -> Results:
    """Two passes: the mean weight at each distance, then the mean of B in each cell."""
    by_distance, bos = mean_by_distance(run, strings)
    mean = torch.tensor(by_distance, dtype=torch.float32, device=run.gpt.device)
    panels = {name: Statistic() for name in "abc"}

    def by_cell(cells: Cells, layer: int, weights: Tensor) -> dict[str, Array]:
        return cells.sums(centre(weights[:, :, 1:, 1:], mean[layer]))

    for batch, x in _progress(run, strings, "by boundary"):
        cells = Cells([labels[k] for k in batch], s.r_max, s.r_level == "query", x.device)
        layers = watch(run.gpt, x, partial(by_cell, cells))
        for name, panel in panels.items():
            panel.add(np.stack([sums[name] for sums in layers], 1), cells.counts[name][:, 0])

    r: Results = {"by_distance": by_distance, "bos_share": bos}
    for name, panel in panels.items():
        found = r[name] = {"pairs": np.sum(panel.counts, 0)}
        at_peak = peak(name, found["pairs"])
        found["mean"], found["error"] = panel.averaged()
        found["by_head"], found["by_head_error"] = panel.by_head()
        found["effect"], found["effect_error"] = panel.effect(at_peak, ~at_peak)

    # (a) alone gives (b) an effect, but not if the key stays at its NT-end and only the query moves.
    query_moved = np.zeros((3, 3), bool)  # (the key's offset, the query's), each -1, 0 or 1
    query_moved[1, [0, 2]] = True
    effect, error = panels["b"].effect(peak("b", r["b"]["pairs"]), query_moved.ravel())
    return r | {"b_query": {"effect": effect, "effect_error": error}}


def verdict(variant: str, ours: Results, untrained: Results) -> str:
    """An effect is shown if it is three standard errors above both 0 and the untrained twin's."""
    if variant in model.VARIANTS and not model.VARIANTS[variant].content:
        return "control: no content"
    if math.isnan(ours["effect"]):
        return "no such pairs"
    if math.isnan(ours["effect_error"]):
        return "too few strings"
    beyond = ours["effect"] - untrained["effect"] > 3 * math.hypot(ours["effect_error"], untrained["effect_error"])
    return "shown" if beyond and ours["effect"] > 3 * ours["effect_error"] else "not shown"


@torch.inference_mode()
def strongest_links(run: checkpoint.Run, string: Array, by_distance: Array) -> list[tuple[int, int, float]]:
    """(query, key, excess) for the half of the queries whose strongest link, in any head, stands out most."""
    mean = torch.tensor(by_distance, dtype=torch.float32, device=run.gpt.device)
    even = 1 / torch.arange(2, len(string) + 2, device=mean.device)[:, None]  # early queries give much to every key
    x = run.vocabulary.pad([string])[:, :-1].to(mean.device)
    by_layer = watch(run.gpt, x, lambda layer, w: centre(w[:, :, 1:, 1:] - even, mean[layer])[0].amax(0))
    excess = torch.stack(by_layer).amax(0).cpu()  # (j, i)
    strengths, keys = excess.tril(-2).max(1)  # a link to the token just before says little
    queries = strengths.topk((len(string) + 1) // 2).indices.tolist()
    return [(j, int(keys[j]), float(strengths[j])) for j in queries if strengths[j] > 0]


# ------------------------------------------------------------------------- what the model needs of it


def blocked_pairs(labels: Sequence[cfg.Labels], level: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Two masks (B, j, i) over i < j: pairs whose key has b# = level, and as many others at the same distances.

    Each pair is matched by moving its query and its key together, to the nearest free pair whose key is no NT-end
    of that level. The side to try first is drawn for each string. A pair with no match within 8 steps is in neither.
    """
    queries = _padded([np.ones(len(x.deepest), bool) for x in labels])[:, :, None]
    blocked = (queries & _padded([x.deepest == level for x in labels])[:, None]).tril(-1)
    free = (queries & _padded([~x.boundaries[level - 1] for x in labels])[:, None]).tril(-1)

    # Pad them, so that a roll never wraps round.
    unmatched = F.pad(blocked, (0, 8, 0, 8))
    free = F.pad(free, (0, 8, 0, 8))
    control = torch.zeros_like(free)
    right_first = torch.tensor(rng.random((len(labels), 1, 1)) < 0.5)
    for step in range(1, 9):
        for strings, shift in product((right_first, ~right_first), (step, -step)):
            moving = unmatched & (strings if shift > 0 else ~strings)
            found = moving.roll((shift, shift), (1, 2)) & free & ~control
            control |= found
            unmatched &= ~found.roll((-shift, -shift), (1, 2))
    return blocked & ~unmatched[:, :-8, :-8], control[:, :-8, :-8]


def block(mask: Tensor, _: int, weights: Tensor) -> Tensor:
    """The same as a logit of -inf on the masked pairs, in every head."""
    kept = weights * ~F.pad(mask, (1, 0, 1, 0))[:, None]
    return kept / kept.sum(-1, keepdim=True).clamp(min=1e-37)


def knock_out(target: int, head: int, layer: int, weights: Tensor) -> Tensor:
    return weights.index_fill(1, torch.tensor([head], device=weights.device), 0) if layer == target else weights


def head_names(run: checkpoint.Run) -> list[str]:
    return [f"{layer + 1}.{head + 1}" for layer, head in np.ndindex(run.gpt.config.n_layer, run.gpt.config.n_head)]


def _in_layer(target: int, hook: model.Hook) -> model.Hook:
    return lambda layer, weights: hook(layer, weights) if layer == target else weights


def _contrast(rises: Array) -> Results:
    """Means and errors, from each string's rise in KL with the NT-ends blocked and with the control: (strings, 2)."""
    ends, control = rises.T
    found = {"ends": ends, "control": control, "difference": ends - control}
    return {name: measures.mean_error(values) for name, values in found.items()}


def _kl_by_position(run: checkpoint.Run, x: Tensor, true: Sequence[Array], hook: model.Hook | None) -> list[Array]:
    logp = run.gpt(x, hook=hook).log_softmax(-1)[..., list(run.vocabulary.ids)].cpu().numpy()
    return [exact.divergence(rows, ours[: len(rows)]) for rows, ours in zip(true, logp, strict=True)]


@torch.inference_mode()
def intervene(s: Settings, run: checkpoint.Run, strings: Sequence[Array], labels: Sequence[cfg.Labels]) -> Results:
    """The rise in KL when a level's NT-ends are hidden, from one layer or from all; or when one head is silenced."""
    g = run.g
    n_layer = run.gpt.config.n_layer
    rng = data.random_stream(s.seed, "control")
    true = exact.next_rows(g, strings)
    levels = range(2, g.levels)
    heads = list(np.ndindex(n_layer, run.gpt.config.n_head))
    passed = [measures.passed(tree) for tree in labels]

    intact = np.zeros(len(strings))
    blocked = {level: np.zeros((1 + n_layer, len(strings), 2)) for level in levels}  # all layers first, then each
    pairs = dict.fromkeys(levels, 0)
    silenced = np.zeros((len(strings), len(heads), g.levels))  # summed by the boundary just passed
    for batch, x in _progress(run, strings, "interventions"):
        kl_with = partial(_kl_by_position, run, x, [true[k] for k in batch])
        before = kl_with(None)
        intact[batch] = [kl.mean() for kl in before]

        # Block each level's NT-ends, and then its control.
        for level in levels:
            masks = blocked_pairs([labels[k] for k in batch], level, rng)
            pairs[level] += int(masks[0].sum())
            for side, mask in enumerate(masks):
                everywhere = partial(block, mask.to(x.device))
                hooks: list[model.Hook] = [everywhere, *(_in_layer(layer, everywhere) for layer in range(n_layer))]
                for where, hook in enumerate(hooks):
                    blocked[level][where, batch, side] = [kl.mean() for kl in kl_with(hook)] - intact[batch]

        # Silence each head.
        for h, head in enumerate(heads):
            for k, old, new in zip(batch, before, kl_with(partial(knock_out, *head)), strict=True):
                silenced[k, h] = np.bincount(passed[k], new - old, g.levels)

    # Average over the strings.
    blocking = {}
    for level, rises in blocked.items():
        eligible = sum(np.flatnonzero(tree.deepest[::-1] == level).sum() for tree in labels)  # queries after each
        by_layer = {layer: _contrast(rises[layer]) for layer in range(1, n_layer + 1)}
        blocking[level] = _contrast(rises[0]) | {"pairs": pairs[level], "eligible": eligible, "by_layer": by_layer}
    counts = np.array([np.bincount(boundaries, minlength=g.levels) for boundaries in passed])
    mean, error = measures.ratio(silenced, counts[:, None])
    knocked = {"heads": head_names(run), "after": measures.level_names(g), "mean": mean, "error": error}
    return {"strings": len(strings), "kl": intact.mean(), "blocking": blocking, "knock_out": knocked}


def affordable(run: checkpoint.Run) -> int:
    """How many strings the interventions can take in under a minute on a CPU, or a few minutes on a GPU."""
    passes = len(head_names(run)) + 2 * (run.g.levels - 2) * (1 + run.gpt.config.n_layer)
    work = passes * run.g.mean_length * sum(p.numel() for p in run.gpt.parameters())
    return min(300, int((5e11 if run.gpt.device.type == "cpu" else 3e15) / work))


# --------------------------------------------------------------------------------------------- tables


def pm(mean: float, error: float) -> str:
    return report.plus_minus(mean, error, "+.2e", ".1e")


def effect(r: Results, who: str, claim: str) -> str:
    return pm(r[who][claim]["effect"], r[who][claim]["effect_error"])


def _at_ends(r: Results, key: str = "by_head") -> Array:
    """Each head's B toward the NT-ends of each level, which is panel (a) at offset 0: (heads, levels)."""
    return r["model"]["a"][key][..., 2].reshape(len(r["heads"]), -1)


def _rises(found: Results, side: str) -> dict[int | str, Array]:
    """For each blocked layer, and then "all": the rise in KL with its error, (levels, 2). NaN if nothing was blocked."""
    rises: dict[int | str, list[Any]] = {}
    for x in found["blocking"].values():
        for layer, contrast in (x.get("by_layer", {}) | {"all": x}).items():
            rises.setdefault(layer, []).append(contrast[side] if x["pairs"] else (math.nan, math.nan))
    return {layer: np.array(by_level) for layer, by_level in rises.items()}


def _blocking_table(found: Results, side: str) -> str:
    rises = _rises(found, side)
    largest = np.fmax.reduce(np.abs(list(rises.values()))[..., 0], None, initial=1e-5)
    digits = max(4, 2 - math.floor(math.log10(min(largest, 1))))  # a model may hardly notice any of it
    rows = [["blocked in layer", *(f"NT{level}" for level in found["blocking"])]]
    for layer, by_level in rises.items():
        cells = [report.plus_minus(mean, error, f"+z.{digits}f", f".{digits}f") for mean, error in by_level]
        rows.append([str(layer), *cells])
    return report.table(rows)


def summary(r: Results) -> str:
    """The verdicts, and blocking layer by layer: with all layers blocked at once, the first can hide the rest."""
    rows = [["claim", "effect ± standard error", "untrained", "verdict"]]
    rows += [[CLAIMS[k], effect(r, "model", k), effect(r, "untrained", k), r["verdicts"][k]] for k in CLAIMS]
    text = report.table(rows)
    if r["cut_short"]:
        text += f"{r['cut_short']} strings were longer than the block, and are cut to it.\n"
    if found := r.get("interventions"):
        text += "\nThe rise in KL from hiding a level's NT-ends, minus that from hiding other tokens as far back\n"
        text += f"(nats a token, on {found['strings']} strings; above 0, the layer needs the NT-ends more)\n"
        text += _blocking_table(found, "difference")
    return text


def _details(r: Results) -> str:
    """The tables that go to attention.txt alone."""
    parts = []
    if found := r.get("interventions"):
        for side, name in (("ends", "the NT-ends"), ("control", "the other tokens")):
            parts.append(f"The rise in KL, from {found['kl']:.3g}, from hiding {name}\n{_blocking_table(found, side)}")
        matched = [[f"NT{level}", f"{x['pairs']} of {x['eligible']}"] for level, x in found["blocking"].items()]
        parts.append(report.table([["level", "pairs matched and blocked"], *matched]))

    rows = [["level", "the heads that follow its NT-ends most, as layer.head (B)"]]
    for level, excess in enumerate(_at_ends(r).T, 2):
        best = [k for k in np.argsort(-excess)[:3] if excess[k] > 0]
        rows.append([f"NT{level}", ", ".join(f"{r['heads'][k]} ({excess[k]:+.3f})" for k in best) or "none"])
    bos = report.percent(r["model"]["bos_share"].mean())
    note = f"BOS draws {bos}% of attention and is left out, as are pairs with i = j.\n"
    return "\n".join([*parts, report.table(rows), note])


def _tidy(r: Results) -> list[Results]:
    """The tables and the three panels, with one measurement to a row. What is undefined has no row."""
    rows = []

    def add(who: str, measure: str, means: Any, errors: Any, **axes: Any) -> None:
        step = 0 if who == "untrained" else r["step"]
        for place, value, error in zip(product(*axes.values()), np.ravel(means), np.ravel(errors), strict=True):
            where = dict(zip(axes, place, strict=True))
            rows.append({"step": step, "model": who, "measure": measure, **where, "value": value, "error": error})

    n_layer, n_head, n_levels, _ = r["model"]["a"]["by_head"].shape
    levels = range(2, 2 + n_levels)
    heads = {"layer": range(1, n_layer + 1), "head": range(1, n_head + 1)}
    panels: Results = {
        "a": {"level": levels, "end_from_key": range(-2, 3)},
        "b": {"level": levels, "end_from_key": range(-1, 2), "end_from_query": range(-1, 2)},
        "c": {"query_level": levels, "level": levels, "r": range(r["model"]["c"]["mean"].shape[-1])},
    }
    for who in ("model", "untrained"):
        for claim in CLAIMS:
            add(who, f"effect_{claim}", r[who][claim]["effect"], r[who][claim]["effect_error"])
        for name, axes in panels.items():
            add(who, f"panel_{name}", r[who][name]["mean"], r[who][name]["error"], **axes)
    add("model", "head_at_ends", _at_ends(r), _at_ends(r, "by_head_error"), **heads, level=levels)
    if found := r.get("interventions"):
        for side in ("difference", "ends", "control"):
            for layer, rises in _rises(found, side).items():
                add("model", f"blocking_{side}", rises[:, 0], rises[:, 1], layer=[layer], level=levels)
        knocked = found["knock_out"]
        add("model", "silencing", knocked["mean"], knocked["error"], **heads, level=knocked["after"])
    return [row for row in rows if not math.isnan(row["value"])]


# -------------------------------------------------------------------------------------------- figures


def _draw_nt_ends(path: Path, title: str, r: Results, r_level: str) -> None:
    """The three panels, for the model and under it for its twin."""
    levels = range(2, 2 + len(r["model"]["a"]["mean"]))
    first_r = int(r_level == "key")  # at the key's level r is never 0
    rows = {
        "a": [f"NT{level}" for level in levels],
        "b": [f"NT{level}, {offset}" for level in levels for offset in ("−1", "0", "+1")],
        "c": [f"{query} → {key}" for query in levels for key in levels],
    }
    columns = {"a": range(-2, 3), "b": range(-1, 2), "c": range(first_r, r["model"]["c"]["mean"].shape[-1])}
    labels = {
        "a": ("to NT-ends", "NT-end − key", ""),
        "b": ("between NT-ends", "NT-end − query", "level, NT-end − key"),
        "c": ("to the nearest", f"r, in subtrees of the {r_level}'s level", "query's → key's level"),
    }
    title += ": attention above its mean at that distance, in %"
    size = (2.35, min(6, 1.2 + 0.1 * len(rows["c"])))
    with report.page(path, title, (2, 3), size, width_ratios=[5, 3.3, 6]) as axes:
        for pair, (name, (label, x, y)) in zip(axes.T, labels.items(), strict=True):
            both = 100 * np.array([r[who][name]["mean"].reshape(len(rows[name]), -1) for who in ("model", "untrained")])
            both = both[..., -len(columns[name]) :]  # (2, rows, columns)
            fits = len(rows[name]) <= 36 and len(columns[name]) <= 7
            form = ".2f" if np.all(~(np.abs(both) >= 10)) else ".1f"
            for ax, values in zip(pair, both, strict=True):
                image = report.heat_map(ax, values, rows[name], columns[name], form * fits, **report.centred(both))
                ax.set_ylabel(y)
            pair[0].set_title(f"({name}) {label}")
            pair[1].set(title="untrained", xlabel=x)
            pair[1].figure.colorbar(image, ax=pair[1], location="bottom", pad=0.02, aspect=15)


def _draw_distances(path: Path, title: str, by_distance: Array) -> None:
    layers = len(by_distance)
    columns = min(4, layers)
    title += ": mean attention by distance"
    with report.page(path, title, (math.ceil(layers / columns), columns), (1.7, 1.6), sharey=True) as axes:
        for ax in axes.flat[layers:]:
            ax.axis("off")
        for layer, (ax, means) in enumerate(zip(axes.flat, by_distance, strict=False), 1):
            for head, mean in enumerate(means, 1):
                ax.plot(range(1, len(mean) + 1), mean.clip(1e-6), "-" if head <= 10 else "--", label=f"head {head}")
            ax.set(title=f"layer {layer}", xlabel="1 + distance", ylim=(1e-4, 1.5))
            report.log_scale(ax, "x")
            report.log_scale(ax, "y")
        for ax in axes[:, 0]:
            ax.set_ylabel("weight")
        report.legend(axes[0, 0])


def _draw_head_map(ax: Any, values: Array, names: Sequence[str], columns: Sequence[Any], form: str, unit: str) -> None:
    fits = len(names) < 33 and len(columns) < 8
    image = report.heat_map(ax, values, names, columns, form * fits, **report.centred(values))
    ax.figure.colorbar(image, label=unit, aspect=30)
    ax.figure.set_figheight(1.5 + 0.12 * min(33, len(names)))
    ax.set_ylabel("layer.head")


def _draw_heads(path: Path, title: str, r: Results) -> None:
    values = 100 * _at_ends(r)
    with report.page(path, f"{title}\nEach head's attention to NT-ends", (1, 1), (3.3, 2)) as ((ax,),):
        _draw_head_map(
            ax, values, r["heads"], range(2, 2 + values.shape[1]), ".1f", "% above its mean at that distance"
        )
        ax.set_xlabel("level of the NT-end")


def _draw_silencing(path: Path, title: str, knocked: Results) -> None:
    with report.page(path, f"{title}\nOne head is silenced", (1, 1), (3.3, 2)) as ((ax,),):
        _draw_head_map(ax, knocked["mean"], knocked["heads"], knocked["after"], "", "rise in KL, nats a token")
        ax.set_xlabel("level of the boundary just passed")


def _draw_interventions(path: Path, title: str, r: Results) -> None:
    """Blocking by layer: the difference, and then its two sides. All layers at once stand apart, on the right."""
    sides = {"difference": "NT-ends minus others", "ends": "NT-ends hidden", "control": "others hidden, as far back"}
    layers = list(_rises(r, "ends"))
    title += ": attention to some tokens is blocked"
    with report.page(path, title, (1, 3), (2.3, 2.3), sharey=True) as (axes,):
        for ax, (side, name) in zip(axes, sides.items(), strict=True):
            rises = np.array(list(_rises(r, side).values()))  # (layers + 1, levels, 2)
            for k, level in enumerate(r["blocking"]):
                style = report.level_style(level)
                mean, error = rises[:, k].T
                report.curve(ax, range(len(layers) - 1), mean[:-1], error[:-1], **style)
                ax.errorbar(len(layers) - 0.5, mean[-1], error[-1], marker=".", color=style["color"])
            ax.axhline(0, color="black", linewidth=0.5)
            ax.set_xticks([*range(len(layers) - 1), len(layers) - 0.5], map(str, layers))
            ax.set(title=name, xlabel="blocked in layer")

        # The first layer can dwarf the others, so the scale is logarithmic but for a linear part about 0.
        reach = 1.5 * max(1e-9, *np.abs(axes[0].get_ylim()))
        axes[0].set_yscale("symlog", linthresh=10 ** (math.floor(math.log10(reach)) - 2))
        axes[0].yaxis.set_major_formatter("{x:g}")
        axes[0].set(ylim=(-reach, reach), ylabel="rise in KL, nats a token")
        report.legend(axes[0])


def _draw_links(
    path: Path, title: str, tree: list[Any], tokens: list[str], found: list[tuple[int, int, float]]
) -> None:
    title += ": the strongest links of any head, from query to key"
    with report.page(path, title, (1, 1), (min(30, max(7, 0.11 * len(tokens))), 1.6)) as ((ax,),):
        report.tree(ax, tree, tokens)
        for j, i, strength in found:
            arc = {"arrowstyle": "->", "connectionstyle": f"arc3,rad={-min(0.7, 2 / math.sqrt(j - i), 16 / (j - i))}"}
            line = {"color": "C3", "alpha": 0.7, "linewidth": 1.2 * strength / found[0][2]}
            ax.annotate("", (i, -0.4), (j, -0.4), arrowprops=arc | line)
        inches = ax.figure.get_figheight()  # the tree keeps these, and the arrows get 1 more below it
        ax.figure.set_figheight(inches + 1)
        ax.set_ylim(bottom=-0.5 - 1.3 / inches * (ax.get_ylim()[1] + 0.5))


# ------------------------------------------------------------------------------------------ the stage


def _require_levels(g: cfg.Grammar) -> None:
    if g.levels < 3 or not g.mean_length:
        raise configurator.Mistake(f"{g.name} needs a level between the root and the terminals, so that it has NT-ends")


def _title(r: Results) -> str:
    return f"{r['variant']} on {r['grammar']}, step {r['step']}"


def study(s: Settings, run: checkpoint.Run, folder: Path) -> Results:
    """Measure one run, and write its tables and figures."""
    g = run.g
    _require_levels(g)

    # Fresh strings with the trees that made them, cut to the block.
    room = run.gpt.config.block_size - 1
    whole, trees = cfg.sample_trees(g, s.num_samples, data.random_stream(s.seed, "test"), cfg.MAX_LENGTH)
    strings, labels = [], []
    for string, tree in zip(whole, trees.labels(g).split(trees.lengths), strict=True):
        if len(string):
            strings.append(string[:room])
            labels.append(cfg.Labels(*(field[..., :room] for field in tree)))
    if len(strings) < 2:
        raise configurator.Mistake(f"under two of the samples of {g.name} are not empty: raise --num_samples")

    # Measure.
    r: Results = {"grammar": g.name, "variant": run.variant, "step": run.step, "heads": head_names(run)}
    r |= {"strings": len(strings), "cut_short": int((trees.lengths > room).sum())}
    for who, twin in run.with_twin().items():  # our GPT always has one
        r[who] = statistics(s, twin, strings, labels)
    r["verdicts"] = {name: verdict(run.variant, r["model"][name], r["untrained"][name]) for name in CLAIMS}
    n = affordable(run) if s.intervene_samples is None else s.intervene_samples
    if n >= 2:
        r["interventions"] = intervene(s, run, strings[:n], labels[:n])
    elif s.intervene_samples != 0:
        report.say("note: no interventions, which are slow on a large model: ask with --intervene_samples 2 or more")

    # Write and draw.
    title = _title(r)
    report.conclude(folder / "attention", s, r, _tidy(r), f"{title}\n{summary(r)}\n{_details(r)}")
    _draw_nt_ends(folder / f"attention.{s.figures}", title, r, s.r_level)
    _draw_distances(folder / f"attention_distance.{s.figures}", title, r["model"]["by_distance"])
    _draw_heads(folder / f"attention_heads.{s.figures}", title, r)
    if found := r.get("interventions"):
        _draw_interventions(folder / f"attention_interventions.{s.figures}", title, found)
        _draw_silencing(folder / f"attention_silencing.{s.figures}", title, found["knock_out"])
    if fitting := [string for string in whole if 0 < len(string) <= room]:
        string = min(fitting, key=lambda x: abs(len(x) - 60))  # a page has room for about 60 tokens
        (parsed,) = exact.parse(g, [string])
        tokens = [g.columns[t] for t in string[:64]]
        links = strongest_links(run, string[:64], r["model"]["by_distance"])
        title += f", first 64 of {len(string)} tokens" if len(string) > 64 else ""
        _draw_links(folder / f"attention_string.{s.figures}", title, parsed or [], tokens, links)
    return r


def _compare(s: Settings, runs: Sequence[checkpoint.Run], results: Sequence[Results], folder: Path) -> None:
    """Effects over their verdicts, for each group of seeds; and curves, if the runs differ in one number."""
    figures = cfg._beside("figures")
    names = {"a": "(a) to NT-ends", "b": "(b) between them", "b_query": "(b) stricter", "c": "(c) to the nearest"}
    groups = figures.groups(runs)
    rows = [["model", *names.values()]]
    for group in groups:
        seeds = [results[k] for k in group.members]
        sizes, verdicts = [], []
        for claim in names:
            if len(seeds) == 1:
                sizes.append(effect(seeds[0], "model", claim))
                verdicts.append(seeds[0]["verdicts"][claim])
            else:
                sizes.append(pm(*figures.spread([r["model"][claim]["effect"] for r in seeds])))
                counts = Counter(r["verdicts"][claim] for r in seeds)
                verdicts.append(", ".join(f"{name} ({count})" for name, count in counts.items()))
        rows += [[group.label, *sizes], ["", *verdicts]]
    print(report.table(rows) + (f"With several seeds, {figures.SPREAD}" if len(groups) < len(runs) else ""))

    figures.write_runs(folder / "attention_runs.csv", runs, [_tidy(r) for r in results])
    effects = [{name: 100 * r["model"][claim]["effect"] for claim, name in names.items()} for r in results]
    figures.sweep(folder / f"attention_compare.{s.figures}", "Attention to NT-ends", runs, {"effect, %": effects})
    report.say(f"the comparison is in {folder / 'attention_runs.csv'}")


def attention(s: Settings) -> None:
    runs = checkpoint.load_all(s.ckpt, True, batch_mb=s.batch_mb)
    for run in runs:
        checkpoint.require_our_gpt(run, "attention.py")
        _require_levels(run.g)
    if len(runs) > 1:
        cfg._beside("figures")  # if it is missing, say so now
    folders, top = report.folders([run.folder for run in runs], s.out_dir)
    results = [study(s, run, folder) for run, folder in zip(checkpoint.in_turn(runs, s.device), folders, strict=True)]
    if len(runs) > 1:
        _compare(s, runs, results, top)
    else:
        print(f"{_title(results[0])}, {results[0]['strings']} strings\n{summary(results[0])}")


def main(argv: Sequence[str] | None = None) -> None:
    configurator.run(Settings, attention, argv)


if __name__ == "__main__":
    main()
