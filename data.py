"""Strings to token batches: vocabulary, perturbation, packing, masking and exact targets.

A batch is a function of the seed and the step. Every process draws the same strings and keeps its share.
"""

import zlib
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

if TYPE_CHECKING or not __package__:
    import cfg, exact
else:
    from . import cfg, exact

Array = np.ndarray
IGNORE = -1  # a target that carries no loss
MASK_RATE = 0.15
NOISE = {"terminal": 0.15, "random_nt": 0.10, "fixed_nt": 0.05}  # the chance that a symbol of a perturbed string is hit


def random_stream(seed: int, purpose: str, index: int = 0) -> np.random.Generator:
    """Random numbers that are independent of those for any other purpose, so no test string was trained on."""
    return np.random.default_rng([zlib.crc32(purpose.encode()), index, seed])


@dataclass(frozen=True)
class Vocabulary:
    """Where a grammar's tokens sit among a model's."""

    size: int
    ids: tuple[int, ...]  # the model's id for each of the grammar's columns: EOS, then the tokens
    bos: int
    mask: int | None = None

    @classmethod
    def compact(cls, g: cfg.Grammar, masked: bool = False) -> "Vocabulary":
        """EOS is 0, the tokens keep their ids, then come BOS and, for an encoder, MASK."""
        n = len(g.columns)
        return cls(n + 1 + masked, tuple(range(n)), n, n + 1 if masked else None)

    @cached_property
    def to_model(self) -> Array:
        return np.array(self.ids)

    @cached_property
    def to_grammar(self) -> Array:
        """The column for each model id; 0 for EOS and for all that is no token of the grammar."""
        columns = np.zeros(self.size, np.int64)
        columns[self.to_model] = np.arange(len(self.ids))
        return columns

    def pad(self, strings: Sequence[Array]) -> Tensor:
        """BOS, a string and EOS on each row, filled up with more EOS: (strings, longest + 2)."""
        rows = np.full((len(strings), max(map(len, strings)) + 2), self.ids[0])
        rows[:, 0] = self.bos
        for row, string in zip(rows, strings, strict=True):
            row[1 : len(string) + 1] = self.to_model[string]
        return torch.from_numpy(rows)


def randomise(string: Array, g: cfg.Grammar, rate: float, rng: np.random.Generator) -> Array:
    """Each token is redrawn with probability `rate`, uniformly from all tokens, itself included."""
    return np.where(rng.random(len(string)) < rate, rng.integers(1, len(g.columns), len(string)), string)


def perturbed(g: cfg.Grammar, kind: str, n: int, rng: np.random.Generator) -> list[Array]:
    """n strings with one of the three kinds of error. The fixed permutation sends each symbol to the next."""
    rate = NOISE[kind]
    if kind == "terminal":
        return [randomise(string, g, rate, rng) for string in cfg.sample(g, n, rng)]
    if not g.layered:
        raise ValueError(f"{kind} perturbs level L - 1, and {g.name} has no levels: use --perturb terminal")
    level = [g.symbols[a] for a in np.flatnonzero(g.level == g.levels - 1)]
    rules = dict(g.rules)
    for k, a in enumerate(level):  # to swap a symbol and expand it is to borrow the other's rules
        others = level if kind == "random_nt" else [level[(k + 1) % len(level)]]
        rules[a] = {}
        for b, share in [(a, 1 - rate), *((b, rate / len(others)) for b in others)]:
            for rhs, p in g.rules[b].items():
                rules[a][rhs] = rules[a].get(rhs, 0) + share * p
    return cfg.sample(cfg.Grammar(rules, g.start, g.bags, g.name), n, rng)


class Batch(NamedTuple):
    x: Tensor  # (B, T) inputs
    y: Tensor  # (B, T) targets, or IGNORE
    rows: Tensor | None  # (B, T, columns) exact targets; all 0 where y is IGNORE
    lengths: Tensor  # (B,) without padding

    def share(self, k: int, parts: int, device: torch.device) -> "Batch":
        x, y, rows, lengths = self
        return Batch(*(t if t is None else t[k::parts].to(device) for t in (x, y, rows, lengths)))  # type: ignore[arg-type]

    def loss(self, logits: Tensor, columns: Tensor) -> Tensor:
        """The cross-entropy, summed. `columns` is the vocabulary's `ids` as a tensor."""
        if self.rows is None:
            return F.cross_entropy(logits.float().flatten(0, 1), self.y.flatten(), ignore_index=IGNORE, reduction="sum")
        return -(self.rows * logits.float().log_softmax(-1).index_select(-1, columns)).sum()


@dataclass(frozen=True)
class Stream:
    """Fresh batches for ever. With a MASK in the vocabulary they are for filling in masked tokens."""

    g: cfg.Grammar
    vocabulary: Vocabulary
    batch_size: int
    block_size: int
    packed: bool = True  # windows cut from strings laid end to end; otherwise whole strings of like length
    exact_targets: bool = False
    perturb: str = "terminal"
    gamma: float = 0.0  # the fraction of strings that are perturbed
    seed: int = 0
    purpose: str = "train"  # streams for different purposes share no random numbers

    def __post_init__(self) -> None:
        if self.exact_targets and self.gamma:
            raise ValueError(
                "exact targets are the clean grammar's, and undefined after an error: with --gamma, set --exact_targets false"
            )
        if self.exact_targets and self.vocabulary.mask is not None:
            raise ValueError(
                "exact targets are next-token rows, which an encoder does not predict: set --exact_targets false"
            )
        self.draw(1, random_stream(self.seed, "check"))  # refuse now what cannot be sampled

    @property
    def tokens(self) -> float:
        """The mean number of tokens in a batch."""
        return self.batch_size * (self.block_size if self.packed else self.g.mean_length + 1)

    @property
    def scale(self) -> float:
        """What to divide the summed loss by. A constant: a batch's own count would favour short strings."""
        return self.tokens * (1 if self.vocabulary.mask is None else MASK_RATE)

    @property
    def pool(self) -> int:
        """How many steps are made together, which gives the DP its batch and the sort its choice."""
        return max(1 if self.packed else 8, int(50_000 / self.tokens))

    def draw(self, n: int, rng: np.random.Generator) -> list[Array]:
        strings = cfg.sample(self.g, n, rng)
        if self.gamma:
            chosen = np.flatnonzero(rng.random(n) < self.gamma)
            for k, string in zip(chosen, perturbed(self.g, self.perturb, len(chosen), rng), strict=True):
                strings[k] = string
        return strings

    def make(self, index: int, rank: int = 0, world: int = 1) -> list[Batch]:
        """One process's share of the batches of steps index * pool up to (index + 1) * pool."""
        rng, v, size = random_stream(self.seed, self.purpose, index), self.vocabulary, self.block_size
        masked, n = v.mask is not None, self.pool * self.batch_size
        joint = v.bos == v.ids[0] and self.packed  # GPT-2 has one token between two texts
        if self.packed:  # skip a random stretch, so that the first window too starts anywhere in a string
            skip = int(rng.integers(8 * int(self.g.mean_length + 2)))
            strings: list[Array] = []
            while (missing := skip + n * size + 1 - sum(len(s) + 1 for s in strings)) > 0:
                strings += self.draw(int(missing / (self.g.mean_length + 1)) + 2, rng)
        else:
            strings = self.draw(n, rng)
        spans = np.array([len(string) + 2 - joint for string in strings])
        firsts = spans.cumsum() - spans  # where each BOS is
        x = np.append(v.to_model, v.bos)[np.concatenate([p for s in strings for p in ((-1,), s, (0,))[: 3 - joint]])]
        if v.mask is None:
            y = np.append(x[1:], v.ids[0])
            if not joint:
                y[firsts + spans - 1] = IGNORE  # BOS always follows EOS
        else:  # BERT's recipe: of the chosen tokens 80% become MASK, 10% a random token, and 10% stay
            chosen, fate = (rng.random(len(x)) < MASK_RATE) & (v.to_grammar[x] > 0), rng.random(len(x))
            y, other = np.where(chosen, x, IGNORE), rng.choice(v.to_model[1:], len(x))
            x = np.where(chosen & (fate < 0.9), np.where(fate < 0.8, v.mask, other), x)

        if self.packed:  # (steps, batch_size) spans of x
            starts = skip + size * np.arange(n).reshape(self.pool, -1)
            ends = starts + size
        else:
            order = rng.permutation(spans.argsort(kind="stable").reshape(self.pool, -1))
            starts, ends = firsts[order], (firsts + spans - 1 + masked)[order]
        starts, ends = starts[:, rank::world], ends[:, rank::world]

        rows = np.zeros((len(x), len(v.ids)), np.float32) if self.exact_targets else None
        if rows is not None:
            touched = zip(
                firsts.searchsorted(starts.ravel(), side="right") - 1, firsts.searchsorted(ends.ravel()), strict=True
            )
            needed = sorted({k for a, b in touched for k in range(a, b)})
            for k, found in zip(needed, exact.next_rows(self.g, [strings[k] for k in needed]), strict=True):
                rows[firsts[k] : firsts[k] + len(found)] = found

        batches = []
        for step in zip(starts, ends, strict=True):  # a string longer than the block goes on in further rows
            start, length = np.array(
                [(at, min(size, b - at)) for a, b in zip(*step, strict=True) for at in range(a, b, size)]
            ).T
            places = np.arange(min(size, -(-length.max() // 8) * 8))  # few shapes, for kernels that are cached by shape
            real = places < length[:, None]
            at = np.where(real, start[:, None] + places, 0)
            targets = None if rows is None else torch.from_numpy(rows[at] * real[..., None])
            batches.append(
                Batch(
                    torch.from_numpy(x[at]),
                    torch.from_numpy(np.where(real, y[at], IGNORE)),
                    targets,
                    torch.tensor(length),
                )
            )
        return batches

    def batches(self, step: int = 0, rank: int = 0, world: int = 1, workers: int = 1) -> Generator[Batch, None, None]:
        """The batches from `step` on, made ahead of need on `workers` threads."""
        first, skip = divmod(step, self.pool)
        with ThreadPoolExecutor(workers) as threads:
            ahead = deque(threads.submit(self.make, first + k, rank, world) for k in range(workers))
            for index in count(first + workers):
                ready = ahead.popleft().result()
                ahead.append(threads.submit(self.make, index, rank, world))
                yield from ready[skip:]
                skip = 0
