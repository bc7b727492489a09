"""The ideal predictor of robust.py: the best possible model of a run's training data."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nanocfg import cfg, model

_zeros = partial(torch.zeros, dtype=torch.float64)

# Data with errors in it comes from a PCFG too, and the best model of that data gives that grammar's next-token rows.
# exact.next_rows would parse the whole prefix again for each token drawn. So this chart grows by a column instead.
# With α the start of a right side, and j tokens read:
#
#     inside[i, j, α B] = sum over k of inside[i, k, α] * inside[k, j, B]                                  _Level.read
#     ahead[j, B]       = sum over i, A, α of ahead[i, A] * inside[i, j, α] * p(A -> α B ...)              _Level.predict
#
# ahead[j, B] is the probability of the j tokens and then the start of a B. For the terminals that is the next row.


class _Level:
    """The rules of one level. Its part of the chart is in a cache's `store`, under (self, name).

    No subtree of this level is longer than `width`, so position i is kept in slot i % width. What a slot held before
    does no harm: it could only be part of a longer subtree.
    """

    def __init__(self, g: cfg.Grammar, level: int, longest: np.ndarray) -> None:
        heads = np.flatnonzero(g.level == level).tolist()
        below = np.flatnonzero(g.level == level + 1).tolist()
        self.width = 1 if level == 1 else int(longest[heads].max())  # the root starts at 0 alone
        self.width_below = int(longest[below].max())
        rules = []
        for k in np.flatnonzero(g.level[g.lhs] == level):
            rules.append((heads.index(g.lhs[k]), tuple(map(below.index, g.rhs[k])), g.prob[k]))

        # A node is the start of a right side. Those that can go on come first, from the empty one.
        unfinished = sorted({rhs[:n] for _, rhs, _ in rules for n in range(len(rhs))})
        nodes = list(dict.fromkeys([*unfinished, *(rhs for _, rhs, _ in rules)]))
        number = {node: k for k, node in enumerate(nodes)}
        self.unfinished = len(unfinished)
        self.parent = torch.tensor([number[node[:-1]] for node in nodes])  # (nodes,) α, for the node α B
        self.last = torch.tensor([node[-1] if node else len(below) for node in nodes])  # (nodes,) B; none if empty

        self.ends = _zeros(len(heads), len(nodes))  # p(A -> α)
        self.goes_on = _zeros(len(heads), len(unfinished), len(below))  # p(A -> α B ...)
        for a, rhs, p in rules:
            self.ends[a, number[rhs]] = p
            for n, b in enumerate(rhs):
                self.goes_on[a, number[rhs[:n]], b] += p

    def begin(self, store: dict[Any, Tensor], B: int) -> None:
        store[self, "inside"] = _zeros(B, self.width_below, self.unfinished, self.width)  # (B, end, node, start)
        store[self, "ahead"] = _zeros(B, len(self.ends), self.width)  # (B, symbol, start)

    def read(self, store: dict[Any, Tensor], j: int, below: Tensor) -> Tensor:
        """From the subtrees one level down that end at j, ours: each (B, symbols, start)."""
        inside = store[self, "inside"]
        B, nodes = len(below), len(self.parent)

        # Most of them have probability 0, so sum over the others alone.
        weights = F.pad(below, (0, 0, 0, 1))[:, self.last]  # (B, nodes, k)
        string, node, k = weights.nonzero(as_tuple=True)
        terms = (string * self.width_below + k) * self.unfinished + self.parent[node]
        firsts = torch.searchsorted(string * nodes + node, torch.arange(B * nodes))  # where each sum's terms begin
        table = inside.view(-1, self.width)
        sums = F.embedding_bag(terms, table, firsts, mode="sum", per_sample_weights=weights[string, node, k])

        column = sums.view(B, nodes, self.width)
        inside[:, j % self.width_below] = column[:, : self.unfinished]
        return self.ends @ column

    def predict(self, store: dict[Any, Tensor], j: int, above: Tensor | None) -> Tensor:
        """From `ahead` at j for our symbols, the same one level down: each (B, symbols)."""
        ahead = store[self, "ahead"]
        column = store[self, "inside"][:, j % self.width_below]  # (B, nodes, start)
        if above is not None:
            ahead[:, :, j % self.width] = above
            column[:, 0, j % self.width] = above.any(1)  # the empty node, where a subtree can start
        reached = ahead @ column.mT  # (B, symbols, nodes)
        return reached.flatten(1) @ self.goes_on.flatten(0, 1)


class Predictor(model.LanguageModel):
    """A layered grammar as a model that generates, with the compact vocabulary. Its cache is the chart."""

    device = torch.device("cpu")

    def __init__(self, g: cfg.Grammar) -> None:
        super().__init__()
        longest = np.where(np.arange(len(g.symbols)) < g.root, 1, 0)  # (symbols,) the most tokens under each
        for a, rhs in zip(g.lhs[::-1], g.rhs[::-1], strict=True):
            longest[a] = max(longest[a], longest[rhs].sum())
        self.levels = [_Level(g, level, longest) for level in range(1, g.levels)]
        self.emission = torch.from_numpy(g.emission if g.bags else np.eye(g.root))[1:]  # (terminals, columns)
        self.config = SimpleNamespace(
            vocab_size=len(g.columns) + 1, block_size=int(longest[g.root]) + 2, n_embd=0, causal=True
        )

    def next_logits(self, idx: Tensor, cache: model.Cache) -> Tensor:
        for tokens in idx.T:
            self._read(tokens, cache.length, cache.store)
            cache.advance(1)
        return F.pad(cache.store["row"], (0, 1)).log()  # BOS never comes next

    def _read(self, tokens: Tensor, j: int, store: dict[Any, Tensor]) -> None:
        """Take each string's token j, and store the row that follows it. Token 0 is BOS."""
        B = len(tokens)
        ahead: Any = None

        # Go up, to the subtrees that end here.
        if j == 0:
            for level in self.levels:
                level.begin(store, B)
            subtrees = _zeros(B, 1, 1)
            ahead = _zeros(B, 1) + 1  # the root
        else:
            chance = store["row"].gather(1, tokens[:, None])  # (B, 1)
            scale = torch.where(chance > 0, 1 / chance, 0)  # the prefix keeps probability 1, and never underflows
            subtrees = (self.emission.T[tokens] * scale)[..., None]  # (B, terminals, 1)
            for level in reversed(self.levels):
                subtrees = level.read(store, j, subtrees)

        # Go down, to the terminals that can come next.
        for level in self.levels:
            ahead = level.predict(store, j, ahead)
        row = ahead @ self.emission  # (B, columns)
        row[:, 0] = subtrees[:, 0, 0]  # EOS follows a whole tree
        row[~row.any(1), 0] = 1  # and a prefix that is impossible
        store["row"] = row
