"""Section 5: does attention look like dynamic programming, and does the model depend on it?

    python attention.py --ckpt out/demo
    python attention.py --ckpt out/a out/b      runs compared

A parser that has finished a subtree looks back to where earlier subtrees ended. Such a last token is an NT-end.
As in section 5.2, A[j, i] is one head's weight from query j to key i. It depends mostly on the distance j - i, so the
paper studies what is left:

    B[j, i] = A[j, i] - the mean of A over all pairs at that distance

b_l(i) = 1 if token i is an NT-end at level l, b#(i) is the least such l, and p_l(i) counts the subtrees up to its own.
Positions are a string's own tokens: BOS is neither key nor query, and A is not renormalised without it.

A grammar without levels also gets the attention to the ends of each symbol (ours).
For a model of your own that has no checkpoint, call `on_weights`.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from nanocfg import cfg, checkpoint, configurator, contract, judge, measures, model
from nanocfg.analysis import driver, figures, interventions, one_string, pictures, states, tables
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

MAX_SYMBOLS = 30  # the commonest get a line of their own

# All that the statistics need of a model. For some strings it yields a batch at a time: which of them, and each layer's
# weights (B, heads, queries, keys). Position 0 is BOS, and the strings are padded on the right to the batch's longest.
Weights = Callable[[Sequence[Array]], Iterable[tuple[list[int], Iterable[Tensor]]]]

# ------------------------------------------------------------------------ 5.1 attention by distance


def mean_by_distance(weights: Weights, strings: Sequence[Array]) -> tuple[Array, Array]:
    """The mean of A at each distance, (layers, heads, distances), and the mean weight on BOS, (layers, heads)."""
    lengths = np.array([len(string) for string in strings])
    total: dict[int, Array] = {}
    bos: dict[int, Array] = {}
    for batch, layers in weights(strings):
        T = lengths[batch].max()
        real = torch.tensor(np.arange(T) < lengths[batch, None])  # (strings, j)
        for layer, A in enumerate(layers):
            summed = (A[:, :, 1:] * real.to(A.device)[:, None, :, None]).sum(0).cpu().numpy()  # (heads, j, BOS and i)
            bos[layer] = bos.get(layer, 0.0) + summed[:, :, 0].sum(1, float)
            by_distance = total.setdefault(layer, np.zeros((len(summed), lengths.max())))
            for distance in range(T):  # the pairs at one distance lie on one diagonal
                by_distance[:, distance] += np.trace(summed[:, :, 1:], -distance, 1, 2)
    pairs = np.array([(lengths - distance).clip(0).sum() for distance in range(lengths.max())])
    return np.stack(list(total.values())) / pairs, np.stack(list(bos.values())) / lengths.sum()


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
    ends[a, d]:    token i + d is the last under the symbol a (ours)
    """

    def __init__(
        self, labels: Sequence[cfg.Labels], spans: Sequence[cfg.Spans], r_max: int, by_query: bool, device: torch.device
    ) -> None:
        indices = _padded([x.indices.T for x in labels]).to(device).long()  # (strings, T, L)
        ends = _padded([x.boundaries[1:-1].T for x in labels]).to(device)  # (strings, T, levels)
        deepest = _padded([x.deepest for x in labels]).to(device).long()  # (strings, T)
        self.real = _padded([np.ones(len(x.deepest), np.float32) for x in labels]).to(device)  # (strings, T)
        n, T, levels = ends.shape

        # (a) and (b) are products with marks that are shifted by each offset.
        is_deepest = deepest[..., None] == torch.arange(2, levels + 2, device=device)
        self.near = shifted(is_deepest.float(), 2).flatten(2)
        symbol_ends = _padded([x.ends.T for x in spans]).to(device) if spans else ends[..., :0]
        self.near_symbols = shifted(symbol_ends.float(), 2).flatten(2)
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
        ends = (by_key[:, :, 0] @ self.near_symbols).unflatten(2, (self.near_symbols.size(2) // 5, 5))
        by_query_offset = by_key[:, :, 1:].unflatten(2, (levels, 3))
        b = torch.einsum("nhlqi,nilk->nhlkq", by_query_offset, self.both.unflatten(2, (levels, 3)))

        c = centred.new_zeros(int(np.prod(self.shape)), heads)
        c.index_add_(0, self.cell, centred[self.string, :, self.j, self.i])
        c = c.view(*self.shape, heads).permute(0, 4, 1, 2, 3)
        return {name: x.cpu().double().numpy() for name, x in {"a": a, "b": b, "c": c, "ends": ends}.items()}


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
def statistics(
    s: Settings, g: cfg.Grammar, weights: Weights, test: judge.Examples, who: str, spans: Sequence[cfg.Spans] = ()
) -> tuple[list[Row], dict[str, Any]]:
    """Two passes: the mean of A at each distance, then the mean of B in each cell. Returns rows, and the same as arrays.

    `spans` are the test strings' labels by symbol, for the `common_symbols`.
    """
    by_distance, bos = mean_by_distance(weights, test.strings)
    by_head: dict[str, Any] = dict.fromkeys(("a", "b", "c", "ends"), 0)  # summed over the strings
    sums: dict[str, list[Array]] = {name: [] for name in by_head}  # for each string, averaged over layers and heads
    counts: dict[str, list[Array]] = {name: [] for name in by_head}
    at_ends: dict[str, list[Array]] = {"a": [], "ends": []}  # for each string, each head's sum at d = 0

    for batch, layers in weights(test.strings):
        by_layer = []
        for layer, A in enumerate(layers):
            if layer == 0:
                labels, its_spans = [test.labels[k] for k in batch], [spans[k] for k in batch if spans]
                cells = Cells(labels, its_spans, s.r_max, s.r_level == "query", A.device)
            by_layer.append(cells.sums(centre(A[:, :, 1:, 1:], torch.tensor(by_distance[layer]).to(A))))
        for name in by_head:
            found = np.stack([x[name] for x in by_layer], 1)  # (strings, layers, heads, cells...)
            by_head[name] += found.sum(0)
            sums[name] += list(found.mean((1, 2)))
            counts[name] += list(cells.counts[name][:, 0])
            if name in at_ends:
                at_ends[name] += list(found[..., 2].copy())

    # Each panel's cells, and its effect.
    levels = measures.inner_levels(g)
    axes: dict[str, dict[str, Any]] = {
        "a": {"level": levels, "x": range(-2, 3)},
        "b": {"level": levels, "case": ["key -1", "key 0", "key 1"], "x": range(-1, 2)},
        "c": {"case": [f"query {tables.spelt(level)}" for level in levels], "level": levels, "x": range(s.r_max + 1)},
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
        controls = {name: ~at_peak}
        if (
            name == "b"
        ):  # (a) alone gives (b) an effect, but not if the key stays at its NT-end and only the query moves
            controls["b_query"] = np.array([[0, 0, 0], [1, 0, 1], [0, 0, 0]], bool).ravel()
        for claim, beside in controls.items():
            rows.append(Row("effect", *effect(S, C, at_peak, beside), who, claim))
            for k, level in enumerate(levels):  # the key's level is each panel's last axis but one
                only = np.arange(len(levels))[:, None] == k
                rows.append(Row("effect_by_level", *effect(S, C, at_peak & only, beside), who, claim, level=level))

    # The effect of (a) again, for each symbol.
    symbols = [g.symbols[a] for a in common_symbols(g)] if spans else []
    S, C = np.array(sums["ends"]), np.array(counts["ends"])
    is_end = np.arange(5)[None] == 2
    for k, symbol in enumerate(symbols):
        rows.append(Row("effect_at_symbol", *effect(S[:, [k]], C[:, [k]], is_end, ~is_end), who, level=symbol))

    # Each head's B toward the ends of each level, and of each symbol.
    heads = {"layer": range(1, len(bos) + 1), "head": range(1, bos.shape[1] + 1)}
    for name, measure, lines in (("a", "head_at_ends", levels), ("ends", "head_at_symbol", symbols)):
        means, errors = measures.ratio(np.array(at_ends[name]), np.array(counts[name])[:, None, None, :, 2])
        rows += tables.grid(measure, means, errors, **heads, level=lines) if who == "model" else []
    return rows, arrays


def common_symbols(g: cfg.Grammar) -> list[int]:
    """Those whose ends are measured, as indices into g.symbols. A grammar with levels has its NT-ends in their place."""
    return [] if g.layered else sorted(judge.by_count(g)[:MAX_SYMBOLS])


def verdict(variant: str, ours: Row, twin: Row | None = None) -> str:
    """An effect is shown if it is three standard errors above both 0 and the untrained twin's."""
    if not sees_content(variant):
        return "control: no content"
    if math.isnan(ours.value):
        return "no such pairs"
    if twin is None:
        return "no twin to judge by"
    beats_twin = ours.value - twin.value > 3 * math.hypot(ours.error, twin.error)
    return "shown" if beats_twin and ours.value > 3 * ours.error else "not shown"


def verdicts(variant: str, rows: list[Row]) -> dict[Any, str]:
    """For each level or symbol that these effects have."""
    return {level: verdict(variant, *pick(rows, level=level)) for level in distinct(rows, "level")}


# --------------------------------------------------------------------------------- the measurement


def layers_of(run: checkpoint.Run, x: Tensor) -> Iterator[Tensor]:
    """Each layer's weights on the ids x. Our GPT, or a copy of it, holds only one layer's at a time."""
    net = getattr(run.gpt, "net", run.gpt)
    if not hasattr(net, "next_logits"):
        yield from net.attention_weights(x) if hasattr(net, "attention_weights") else ()
        return
    seen = []

    def hook(_: int, weights: Tensor) -> Tensor:
        seen.append(weights)
        return weights

    for _ in net.states(x, hook=hook):
        while seen:
            yield seen.pop(0)


@torch.inference_mode()
def has_weights(run: checkpoint.Run) -> bool:
    """A recurrence has none, and a class of your own may not show them."""
    return any(True for _ in layers_of(run, torch.tensor([[run.vocabulary.bos]], device=run.gpt.device)))


def sees_content(variant: str) -> bool:
    return variant not in model.VARIANTS or model.VARIANTS[variant].content


def checked(theirs: Weights, marks: int) -> Weights:
    """Someone else's weights, held to our form. Beside a string's tokens they cover 1 mark, BOS, or 2 with EOS."""

    def cut(layers: Iterable[Tensor], B: int, longest: int) -> Iterator[Tensor]:
        T = longest + marks
        for A in layers:
            if A.dim() != 4 or len(A) != B or A.shape[2:] != (T, T):
                form = f"(B, heads, T, T) = ({B}, heads, {T}, {T}), over all the ids, where position 0 is BOS"
                raise configurator.Mistake(f"each layer's attention must be {form}, and not {tuple(A.shape)}")
            if not A.isfinite().all() or A.triu(1).abs().max() > 1e-6:
                cure = "give them after the mask and the softmax, as (B, heads, queries, keys)"
                raise configurator.Mistake(f"the attention weights must be finite, and 0 on later tokens: {cure}")
            yield A[:, :, : longest + 1, : longest + 1].float()

    def weights(strings: Sequence[Array]) -> Iterator[tuple[list[int], Iterator[Tensor]]]:
        for batch, layers in states.each_once(theirs(strings), len(strings)):
            yield batch, cut(layers, len(batch), max(len(strings[k]) for k in batch))

    return weights


def weights_of(run: checkpoint.Run) -> Weights:
    def weights(strings: Sequence[Array]) -> Iterator[tuple[list[int], Iterator[Tensor]]]:
        for batch, x in judge.batches(run, strings, "attention"):
            yield batch, layers_of(run, x)

    return checked(weights, marks=1) if run.is_own else weights


@torch.inference_mode()
def strongest_links(run: checkpoint.Run, string: Array, by_distance: Array) -> Array:
    """For one string, the greatest B[j, i] of any head, less the weight that even attention would give."""
    means = torch.tensor(by_distance, dtype=torch.float32, device=run.gpt.device)
    even = 1 / torch.arange(2, len(string) + 2, device=means.device)[:, None]  # early queries give much to every key
    ((_, layers),) = weights_of(run)([string])
    by_layer = [centre(A[:, :, 1:, 1:] - even, mean)[0].amax(0) for A, mean in zip(layers, means, strict=True)]
    return torch.stack(by_layer).amax(0).cpu().numpy()


def cut_to(room: int, whole: judge.Examples) -> judge.Examples:
    """The strings that have tokens, each with at most `room` of them."""
    test = judge.Examples([], [])
    for string, labels in zip(*whole, strict=True):
        if len(string):
            test.strings.append(string[:room])
            test.labels.append(labels._make(field[..., :room] for field in labels))
    if len(test.strings) < 2:
        raise configurator.Mistake("under two of the test strings have tokens: raise --num_samples")
    return test


def on_weights(g: cfg.Grammar, weights: Weights, block_size: int | None = None, **settings: Any) -> list[Row]:
    """The statistics of any causal model. `settings` are those above. For the twin, call it on an untrained copy.

    Its weights are on the ids of Vocabulary.pad, so they cover EOS too.
    """
    s = configurator.from_python(Settings, settings, "num_samples r_level r_max seed")
    judge.require_levels(g)

    def test(symbols: Sequence[int] = ()) -> judge.Examples:
        whole = judge.draw(g, s.num_samples, cfg.random_stream(s.seed, "test"), None, symbols)
        return cut_to(block_size - 2 if block_size else g.max_length, whole)  # room for BOS and EOS

    spans = () if g.layered else test(common_symbols(g)).labels
    rows, _ = statistics(s, g, checked(weights, marks=2), test(), "model", spans)
    return driver.Result(rows).rows


def measure(s: Settings, run: checkpoint.Run) -> driver.Result:
    g = run.g
    room = run.gpt.config.block_size - 1

    def drawn(symbols: Sequence[int] = ()) -> judge.Examples:
        return judge.test_strings(run, s.num_samples, cfg.random_stream(s.seed, "test"), symbols)

    whole = drawn()
    test = cut_to(room, whole)
    spans = () if g.layered else cut_to(room, drawn(common_symbols(g))).labels

    # The paper's statistics. Even uniform attention has a B that is not 0, so the untrained twin is the control.
    rows = []
    details: dict[str, Any] = {"strings": len(test.strings)}
    for who, subject in run.with_twin().items():
        more, details[who] = statistics(s, g, weights_of(subject), test, who, spans)
        rows += more
    if run.is_snapshot:
        return driver.Result(rows)
    details["verdicts"] = {claim: verdict(run.variant, *pick(rows, measure="effect", case=claim)) for claim in CLAIMS}
    by_level = pick(rows, measure="effect_by_level")
    details["by_level"] = {claim: verdicts(run.variant, pick(by_level, case=claim)) for claim in CLAIMS}
    details["symbols"] = verdicts(run.variant, pick(rows, measure="effect_at_symbol"))
    notes = [f"On {len(test.strings)} strings. BOS draws {details['model']['bos_share'].mean():.1%}, and is left out."]
    if not g.layered:
        stand_in = "the ends of each token's parent, grandparent and great-grandparent stand in for NT-ends"
        notes.append(f"The paper's claims need levels, and {g.name} has none: {stand_in}. Read the symbols first.")
    if cut_short := sum(len(string) > room for string in whole.strings):
        notes.append(f"{cut_short} strings were longer than the block, and are cut to it.")

    # Ours: attention may go to NT-ends, and yet the model may not need it to.
    n = interventions.affordable(run) if s.intervene_samples is None else s.intervene_samples
    if run.is_own:
        notes.append("No interventions: they reach inside today's GPT.")
    elif n >= 2:
        found = interventions.measure(run, test.strings[:n], test.labels[:n], s.seed)
        rows += [row._replace(level=measures.level_name(g, row.level)) for row in found]
        notes.append(f"Blocking is on {len(test.strings[:n])} strings. Above 0, a layer needs the NT-ends more.")
    elif s.intervene_samples != 0:
        notes.append("No interventions, which are slow on a large model: ask with --intervene_samples 2 or more.")

    extras: dict[str, Any] = {"levels": measures.inner_levels(g)}
    if fitting := [string for string in whole.strings if 0 < len(string) <= room]:
        string = min(fitting, key=lambda x: abs(len(x) - one_string.FITS))
        extras["links"] = (run.g, string, strongest_links(run, string, details["model"]["by_distance"]))
    return driver.Result(rows, details, extras, notes)


def check(s: Settings, run: checkpoint.Run) -> None:
    if not has_weights(run):
        cause = "its mixer never calls `_average`"
        if run.is_own:
            cause = contract.advice(run.gpt, "add a method attention_weights(self, idx), as in docs/models.md")
        raise configurator.Mistake(f"{run.variant} has no attention weights to read: {cause}")
    if run.is_own and s.intervene_samples:
        checkpoint.require_our_gpt(run, "--intervene_samples")
    judge.require_levels(run.g)


# ---------------------------------------------------------------------------------- what is shown


def headline(rows: list[Row]) -> list[Table]:
    effects = Table("effect on attention", pick(rows, measure="effect"), "%", across="case")
    return [effects, Table("effect at the ends of each symbol", pick(rows, measure="effect_at_symbol"), "%")]


def table_of(rows: list[Row], measure: str) -> Table:
    title, unit, digits = {
        "effect_by_level": ("effect on attention, by the key's level", "%", 3),
        "panel_a": ("(a) B at an offset d from NT-ends", "%", 3),
        "panel_b": ("(b) B at offsets from two NT-ends", "%", 3),
        "panel_c": ("(c) B between NT-ends", "%", 3),
        "head_at_ends": ("B toward NT-ends", "%", 2),
        "head_at_symbol": ("B toward the ends of each symbol", "%", 2),
        "blocking_difference": ("rise in KL: NT-ends blocked minus others", "nats a token", 4),
        "blocking_ends": ("rise in KL with NT-ends blocked", "nats a token", 4),
        "blocking_control": ("rise in KL with others blocked", "nats a token", 4),
        "blocked_share": ("pairs with a control, and so blocked", "%", 1),
        "silencing": ("rise in KL with one head silenced, by the boundary just passed", "nats a token", 4),
    }[measure]
    return Table(title, pick(rows, measure=measure), unit, digits, x="r" if measure == "panel_c" else "d")


def all_tables(rows: list[Row]) -> list[Table]:
    others = [measure for measure in distinct(rows, "measure") if measure not in ("effect", "effect_at_symbol")]
    return headline(rows) + [table_of(rows, measure) for measure in others]


def summary(result: driver.Result) -> str:
    claims, symbols = headline(result.rows)

    def sizes(table: Table, key: str) -> list[str]:
        return [table.cell(table.lines().get(who, {}).get(key)) for who in ("model", "untrained")]

    parts = []
    if result.details["symbols"]:
        lines = [[a, *sizes(symbols, a), word] for a, word in result.details["symbols"].items()]
        parts.append(tables.aligned([["the ends of", "effect, % of attention", "untrained", "verdict"], *lines]))

    lines = [["claim", "effect, % of attention", "untrained", "all levels pooled", "shown at", "not shown at"]]
    for claim, text in CLAIMS.items():
        line = [text, *sizes(claims, claim), result.details["verdicts"][claim]]
        for wanted in ("shown", "not shown"):
            levels = [level for level, word in result.details["by_level"][claim].items() if word == wanted]
            line.append(" ".join(map(tables.spelt, reversed(levels))) or "-")
        lines.append(line)
    return "\n".join([*parts, tables.aligned(lines), tables.text([table_of(result.rows, "blocking_difference")])])


def draw(page: figures.Page, result: driver.Result) -> None:
    rows, details = pick(result.rows, who="model"), result.details
    both: list[str] = [who for who in ("model", "untrained") if who in details]
    panels = {who: {name: details[who][name]["mean"] for name in "abc"} for who in both}
    pictures.nt_ends(page.also("", "B: attention above its mean at that distance"), panels, result.extras["levels"])
    pictures.by_head(page.also("_symbols"), table_of(rows, "head_at_symbol"))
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
