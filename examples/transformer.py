"""python train.py --model examples/transformer.py:Transformer --out_dir out/transformer"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn


class Transformer(nn.Module):
    """Made of torch's own layers."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        C = config.n_embd
        self.embed = nn.Embedding(config.vocab_size, C)
        self.place = nn.Embedding(config.block_size, C)
        shape: Any = {"dim_feedforward": 4 * C, "dropout": config.dropout, "batch_first": True, "norm_first": True}
        self.layers: Any = nn.ModuleList(
            nn.TransformerEncoderLayer(C, config.n_head, **shape) for _ in range(config.n_layer)
        )
        self.head = nn.Linear(C, config.vocab_size)

    def forward(self, idx: Tensor) -> Tensor:
        *_, x = self.states(idx)
        return self.head(x)

    def states(self, idx: Tensor) -> Iterator[Tensor]:  # optional: for probe.py
        x = self.embed(idx) + self.place.weight[: idx.size(1)]
        yield x
        for layer in self.layers:
            x = layer(x, later(idx))
            yield x

    def attention_weights(self, idx: Tensor) -> Iterator[Tensor]:  # optional: for attention.py and view.py
        for layer, x in zip(self.layers, self.states(idx), strict=False):
            x = layer.norm1(x)
            yield layer.self_attn(x, x, x, attn_mask=later(idx), average_attn_weights=False)[1]  # (B, heads, T, T)


def later(idx: Tensor) -> Tensor:
    """(T, T): the keys that come after each query."""
    return torch.ones(idx.size(1), idx.size(1), dtype=torch.bool, device=idx.device).triu(1)
