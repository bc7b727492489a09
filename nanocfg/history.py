"""What a model has been trained on: by its own run, and by each run before it that --init_from named."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from nanocfg import cfg, conditional, data

Array = np.ndarray


def packed(strings: Sequence[Array]) -> torch.Tensor:
    """For a checkpoint: end to end, with a 0 after each."""
    return torch.from_numpy(np.concatenate([np.zeros(0, int), *(np.append(x, 0) for x in strings)], dtype=np.int32))


def unpacked(tensor: torch.Tensor) -> list[Array]:
    tokens = tensor.long().numpy()
    return cfg.pieces(tokens[tokens > 0], np.diff(np.flatnonzero(tokens == 0), prepend=-1) - 1)


@dataclass
class Leg:
    """One run's part in the training of a model."""

    g: cfg.Grammar
    settings: dict[str, Any]  # train.py's
    corpus: list[Array]  # the strings of train_file
    draws: float  # how many strings it went through, in expectation

    def saved(self) -> dict[str, Any]:
        grammar = cfg.to_text(self.g)
        return {"grammar": grammar, "settings": self.settings, "corpus": packed(self.corpus), "draws": self.draws}

    @classmethod
    def restored(cls, saved: dict[str, Any]) -> "Leg":
        return cls(cfg.parse(saved["grammar"]), saved["settings"], unpacked(saved["corpus"]), saved["draws"])

    @cached_property
    def source(self) -> conditional.Source | None:
        return conditional.source_of(self.g, self.settings, self.corpus)

    def training_set(self, g: cfg.Grammar) -> list[Array]:
        """Its strings in the ids of g, without those that have other tokens. Endless data has none."""
        strings = conditional.in_tokens_of(g, self.g, self.source.corpus if self.source else [])
        return [string for string in strings if string.all()]

    def expected_draws(self, g: cfg.Grammar, strings: Sequence[Array]) -> Array:
        """How often it is expected to have drawn each of these strings of g."""
        strings = conditional.in_tokens_of(self.g, g, strings)
        if self.source and self.source.corpus:
            known = conditional.StringSet(self.source.corpus)
            return self.draws / len(known) * np.array([known.count(string) for string in strings])
        if self.source:
            return self.draws * np.exp2(self.source.log2p(strings))
        mixture = data.training_grammar(self.g, self.settings.get("perturb", ""), self.settings.get("gamma", 0))
        return self.draws * np.exp2(cfg.log2p(mixture, conditional.in_tokens_of(mixture, self.g, strings)))


def unrecorded(legs: Sequence[Leg]) -> str | None:
    """The model that the first of these began from, if we have no record of what it was trained on."""
    start = legs[0].settings.get("init_from", "scratch")
    return None if start == "scratch" else start
