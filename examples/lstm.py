"""python train.py --model examples/lstm.py:LSTM --out_dir out/lstm"""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn


class LSTM(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        C = config.n_embd
        self.embed = nn.Embedding(config.vocab_size, C)
        self.layers = nn.ModuleList(nn.LSTM(C, C, batch_first=True) for _ in range(config.n_layer))
        self.head = nn.Linear(C, config.vocab_size)

    def forward(self, idx: Tensor) -> Tensor:
        *_, x = self.states(idx)
        return self.head(x)  # (B, T, vocab_size)

    def states(self, idx: Tensor) -> Iterator[Tensor]:  # optional: for probe.py
        x = self.embed(idx)  # (B, T, C)
        yield x
        for layer in self.layers:
            x = x + layer(x)[0]
            yield x

    def step(self, idx: Tensor, cache: list[Any] | None) -> tuple[Tensor, list[Any]]:  # optional: faster generation
        cache = cache or [None] * len(self.layers)
        x = self.embed(idx)
        for k, layer in enumerate(self.layers):
            y, cache[k] = layer(x, cache[k])
            x = x + y
        return self.head(x), cache
