"""Section 5's statistics of attention weights, and masks that block attention, without a loop over token pairs.

Positions are a string's own tokens. BOS is neither key nor query, and the weights are not renormalised without it.
"""

from collections.abc import Sequence
from itertools import product
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

if TYPE_CHECKING or not __package__:
    import cfg, measures
else:
    from . import cfg, measures

Array = np.ndarray


def _padded(arrays: Sequence[Array]) -> Tensor:
    return pad_sequence([torch.tensor(x) for x in arrays], batch_first=True)


def distance_sums(weights: Tensor, real: Tensor) -> Tensor:
    """From A (B, heads, j, i), the sum over the `real` (B, j) queries for each distance j - i: (heads, T)."""
    T = weights.size(-1)
    total = (weights * real[:, None, :, None]).sum(0).tril()
    return F.pad(total.mT, (0, T)).flatten(1).unfold(1, T, 2 * T + 1).sum(1)  # row i, moved left by i


def centre(weights: Tensor, mean: Tensor) -> Tensor:
    """B = A - its mean at that distance, for i < j, and 0 elsewhere. `mean` is (heads, distances)."""
    places = torch.arange(weights.size(-1), device=weights.device)
    return (weights - mean[:, (places[:, None] - places).clamp(min=0)]).tril_(-1)


def shifted(marks: Tensor, reach: int) -> Tensor:
    """marks (B, T, levels) at position i + offset, for offsets -reach ... reach: (B, T, levels, offsets)."""
    return F.pad(marks, (0, 0, reach, reach)).unfold(1, 2 * reach + 1, 1)


class Cells:
    """Which pairs i < j of a batch fall in which cell of Figure 6. Levels run from 2 to L - 1.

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
        (s, c, ss, sc, cc) = self.moments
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
    return np.broadcast_to(np.arange(counts[0].size) == counts[0].size // 2, (len(counts), counts[0].size))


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
