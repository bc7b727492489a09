"""Strings to token batches: vocabulary, perturbation, packing, masking and exact targets.

A batch is a function of the seed and the step: `Stream.get_batch(step)`. Every process draws the same strings and keeps its share.
"""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cached_property, partial
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nanocfg import cfg, conditional, configurator, exact

Array = np.ndarray
IGNORE = -1  # a target that carries no loss
MASK_RATE = 0.15
NOISE = {"terminal": 0.15, "random_nt": 0.10, "fixed_nt": 0.05}  # the chance that a symbol of a perturbed string is hit
_ROWS_AT_ONCE = 5_000_000  # entries of exact targets in one job of a worker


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
        if masked:
            return cls(size=n + 2, ids=tuple(range(n)), bos=n, mask=n + 1)
        return cls(size=n + 1, ids=tuple(range(n)), bos=n)

    @cached_property
    def to_model(self) -> Array:
        return np.array(self.ids)

    @cached_property
    def to_grammar(self) -> Array:
        """The column for each model id; 0 for EOS and for all that is no token of the grammar."""
        columns = np.zeros(self.size, np.int64)
        columns[self.to_model] = np.arange(len(self.ids))
        return columns

    @property
    def in_strings(self) -> Tensor:
        """The ids that a model reads. It may give others a meaning of their own, as RoBERTa does its padding."""
        return torch.tensor([self.bos, *self.ids[1:]])

    @property
    def wrapping(self) -> int:
        """The tokens between two strings that are laid end to end. GPT-2 has one, where we have EOS and BOS."""
        return 1 if self.bos == self.ids[0] else 2

    def log_rows(self, logits: Tensor) -> Array:
        """A model's log probabilities over the grammar's columns. What it gives to other tokens is lost to it."""
        return logits.float().log_softmax(-1).cpu().numpy()[..., self.to_model].astype(float)

    def pad(self, strings: Sequence[Array]) -> Tensor:
        """BOS, a string and EOS in each sequence, filled up with more EOS: (strings, longest + 2)."""
        strings = cfg.token_ids(strings, len(self.ids) - 1)
        idx = np.full((len(strings), max(map(len, strings)) + 2), self.ids[0])
        idx[:, 0] = self.bos
        for sequence, string in zip(idx, strings, strict=True):
            sequence[1 : len(string) + 1] = self.to_model[string]
        return torch.from_numpy(idx)


def randomise(string: Array, g: cfg.Grammar, rate: float, rng: np.random.Generator) -> Array:
    """Each token is redrawn with probability `rate`, uniformly from all tokens, itself included."""
    hit = rng.random(len(string)) < rate
    return np.where(hit, rng.integers(1, len(g.columns), len(string)), string)


def perturbed(g: cfg.Grammar, kind: str, n: int, rng: np.random.Generator) -> list[Array]:
    """n strings with one of the three kinds of error. The fixed permutation sends each symbol to the next."""
    if kind == "terminal":
        return [randomise(string, g, NOISE[kind], rng) for string in cfg.sample(g, n, rng)]
    return cfg.sample(with_swaps(g, kind), n, rng)


def with_swaps(g: cfg.Grammar, kind: str) -> cfg.Grammar:
    """The grammar of the strings with errors at level L - 1."""
    rate = NOISE[kind]
    if not g.layered:
        raise configurator.Mistake(f"{kind} perturbs level L - 1, and {g.name} has no levels: use --perturb terminal")

    # To swap a symbol and then expand it is to borrow the other's rules.
    level = [g.symbols[a] for a in np.flatnonzero(g.level == g.levels - 1)]
    rules = dict(g.rules)
    for k, a in enumerate(level):
        others = level if kind == "random_nt" else [level[(k + 1) % len(level)]]
        shares = [(a, 1 - rate)] + [(b, rate / len(others)) for b in others]
        rules[a] = {}
        for b, share in shares:
            for rhs, p in g.rules[b].items():
                rules[a][rhs] = rules[a].get(rhs, 0) + share * p
    return cfg.Grammar(rules, g.start, g.bags, g.name)


def training_grammar(g: cfg.Grammar, perturb: str, gamma: float) -> cfg.Grammar:
    """The grammar of a run's data. Its root chooses between a clean copy of g and a perturbed one."""
    if not gamma:
        return g
    bags = g.bags or {t: {t: 1.0} for t in g.terminals}
    if perturb == "terminal":  # to redraw tokens is to put every token in every bag
        rate = NOISE[perturb]
        stray = rate / len(g.tokens)
        noisy = g.rules, {t: {x: stray + (1 - rate) * bag.get(x, 0) for x in g.tokens} for t, bag in bags.items()}
    else:
        noisy = with_swaps(g, perturb).rules, bags

    # A digit after each symbol keeps the copies apart.
    both_rules: cfg.Rules = {"root": {}}
    both_bags: dict[str, dict[str, float]] = {}
    for digit, share, (its_rules, its_bags) in (("0", 1 - gamma, (g.rules, bags)), ("1", gamma, noisy)):
        if not share:
            continue
        for a, sides in its_rules.items():
            both_rules[a + digit] = {tuple(b + digit for b in rhs): p for rhs, p in sides.items()}
        both_rules["root"] |= {rhs: share * p for rhs, p in both_rules[g.start + digit].items()}
        both_bags |= {t + digit: bag for t, bag in its_bags.items()}
    return cfg.Grammar(both_rules, "root", both_bags, g.name)


class Batch(NamedTuple):
    x: Tensor  # (B, T) inputs
    y: Tensor  # (B, T) targets, or IGNORE
    rows: Tensor | None  # (B, T, columns) exact targets; all 0 where y is IGNORE
    lengths: Tensor  # (B,) without padding
    # With Stream(labels=True), the true tree over each input token. BOS, EOS and padding have zeros.
    ancestors: Any = None  # (B, T, levels) indices into Grammar.symbols; level l is column l - 1
    boundaries: Any = None  # (B, T, levels) the token is the last under that ancestor

    def share(self, k: int, parts: int, device: torch.device) -> "Batch":
        """Every `parts`-th sequence from the k-th, on a device."""

        def moved(x: Tensor) -> Tensor:
            if torch.device(device).type == "cuda" and torch.cuda.is_initialized():
                return x.contiguous().pin_memory().to(device, non_blocking=True)  # so the host need not wait
            return x.to(device)

        return Batch._make(None if field is None else moved(field[k::parts]) for field in self)

    @property
    def targets(self) -> int:
        """How many tokens carry a loss."""
        return int((self.y != IGNORE).sum())

    def loss(self, logits: Tensor, columns: Tensor | None = None) -> Tensor:
        """The cross-entropy, summed. Exact targets need `columns`, the vocabulary's `ids` as a tensor."""
        logits = logits.float()
        if self.rows is None:
            return F.cross_entropy(logits.flatten(0, 1), self.y.flatten(), ignore_index=IGNORE, reduction="sum")
        assert columns is not None
        logp = logits.log_softmax(-1).index_select(-1, columns)  # (B, T, columns)
        return -(self.rows * logp).sum()

    def root_loss(self, logits: Tensor, columns: Tensor) -> Tensor:
        """The sum over positions of sqrt(KL + 0.001), which favours those that the model nearly has right."""
        assert self.rows is not None
        logp = logits.float().log_softmax(-1).index_select(-1, columns)  # (B, T, columns)
        kl = (torch.xlogy(self.rows, self.rows) - self.rows * logp).sum(-1)  # (B, T)
        return (kl + 0.001).sqrt().sum()


class _Text(NamedTuple):
    """Strings laid end to end, each from its BOS on."""

    strings: list[Array]
    firsts: Array  # (strings,) where each BOS is
    spans: Array  # (strings,) how many places each takes
    x: Array  # (places,) inputs
    y: Array  # (places,) targets, or IGNORE
    tree: Array | None  # (places, 2, levels) ancestors and boundaries


_NextRows = Callable[[Sequence[Array]], list[Array]]  # exact.next_rows, for one grammar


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
    source: conditional.Source | None = None  # where the strings come from, if not from the whole grammar
    labels: bool = False  # give each batch its trees
    max_length: int | None = None  # only strings of at most this many tokens; it makes the `source`

    def __post_init__(self) -> None:
        if self.max_length is not None:
            source = self.source or conditional.Source(self.g, self.max_length)
            if self.gamma or source.max_length != self.max_length:
                raise configurator.Mistake("max_length goes with neither gamma nor a source of your own")
            object.__setattr__(self, "source", source)
        if self.exact_targets and self.gamma:
            raise configurator.Mistake("exact targets are undefined after an error: set --exact_targets false")
        if self.exact_targets and self.vocabulary.mask is not None:
            raise configurator.Mistake("an encoder does not predict next-token rows: set --exact_targets false")
        if self.labels and (self.gamma or self.source):
            raise configurator.Mistake("only clean strings from the whole grammar come with their trees")
        self.draw(1, cfg.random_stream(self.seed, "check"))  # refuse now what cannot be sampled

    @property
    def mean_length(self) -> float:
        return (self.source or self.g).mean_length

    @property
    def tokens(self) -> float:
        """The mean number of tokens in a batch."""
        length = self.block_size if self.packed else self.mean_length + 1
        return self.batch_size * length

    @property
    def scale(self) -> float:
        """What to divide the summed loss by. A constant: a batch's own count would favour short strings."""
        return self.tokens * (1 if self.vocabulary.mask is None else MASK_RATE)

    @property
    def pool(self) -> int:
        """How many steps are drawn together, which gives the DP its batch and the sort its choice."""
        least = 1 if self.packed else 8
        return max(least, int(50_000 / self.tokens))

    def get_batch(self, step: int, rank: int = 0, world: int = 1) -> Batch:
        """One process's share of the batch of a step. `batches` gives the same, faster."""
        index, place = divmod(step, self.pool)
        return self._make(index, slice(place, place + 1), rank, world, partial(exact.next_rows, self.g))[0]

    def _make(self, index: int, steps: slice, rank: int, world: int, next_rows: _NextRows) -> list[Batch]:
        """One process's share of some of the steps of a pool."""
        rng = cfg.random_stream(self.seed, self.purpose, index)
        text, starts, ends = self._windows(index, rng) if self.packed else self._whole_strings(index, rng)
        starts = starts[steps, rank::world]  # (steps, this process's sequences)
        ends = ends[steps, rank::world]
        targets = _exact_targets(text, starts, ends, next_rows) if self.exact_targets else None
        return [self._batch(text, *step, targets) for step in zip(starts, ends, strict=True)]

    def draw(self, n: int, rng: np.random.Generator) -> list[Array]:
        strings = self.source.fresh(n, rng) if self.source else cfg.sample(self.g, n, rng)
        if self.gamma:
            chosen = np.flatnonzero(rng.random(n) < self.gamma)
            for k, string in zip(chosen, perturbed(self.g, self.perturb, len(chosen), rng), strict=True):
                strings[k] = string
        return strings

    def _strings(self, first: int, n: int, rng: np.random.Generator) -> tuple[list[Array], list[cfg.Labels]]:
        """n strings, and their labels if we give them. From a finite set they are its draws from number `first` on."""
        if self.source and self.source.corpus:
            return self.source.in_passes(first, n, self.seed), []
        if self.labels:
            strings, trees = cfg.sample_trees(self.g, n, rng)
            return strings, [trees.labels(self.g)]
        return self.draw(n, rng), []

    @property
    def _wrapping(self) -> int:
        return self.vocabulary.wrapping if self.packed else 2

    def _windows(self, index: int, rng: np.random.Generator) -> tuple[_Text, Array, Array]:
        """A text, and where its windows start and end: each (pool, batch_size)."""
        n = self.pool * self.batch_size
        first = 0
        skip = int(rng.integers(8 * int(self.mean_length + 2)))  # so that the first too starts anywhere in a string
        if self.source and self.source.corpus:  # go on from where the last pool ended
            first, skip = self.source.locate(index * n * self.block_size, self._wrapping, self.seed)

        strings: list[Array] = []
        labels = []
        missing = skip + n * self.block_size + 1
        while missing > 0:
            more, more_labels = self._strings(first + len(strings), int(missing / (self.mean_length + 1)) + 2, rng)
            missing -= sum(len(string) + 1 for string in more)
            strings += more
            labels += more_labels
        starts = skip + self.block_size * np.arange(n).reshape(self.pool, -1)
        return self._text(strings, labels, rng), starts, starts + self.block_size

    def _whole_strings(self, index: int, rng: np.random.Generator) -> tuple[_Text, Array, Array]:
        """A text, and where its strings start and end. A step gets strings of like length, which need little padding."""
        n = self.pool * self.batch_size
        text = self._text(*self._strings(index * n, n, rng), rng)
        size = len(self.source.corpus) if self.source else 0
        if 0 < size < n:  # sorting so small a set would make the same batches in every pass
            order = np.arange(n).reshape(self.pool, -1)
        else:
            passes = (index * n + np.arange(n)) // size if size else np.zeros(n, int)
            order = rng.permutation(np.lexsort((text.spans, passes)).reshape(self.pool, -1))  # (pool, batch_size)
            order = order[passes[order].sum(1).argsort(kind="stable")]  # one pass ends before the next begins

        ends = text.firsts + text.spans
        if self.vocabulary.mask is None:  # nothing is predicted from EOS
            ends -= 1
        return text, text.firsts[order], ends[order]

    def _text(self, strings: list[Array], labels: list[cfg.Labels], rng: np.random.Generator) -> _Text:
        v = self.vocabulary
        eos = self.vocabulary.ids[0]

        # Wrap each string in BOS and EOS.
        lengths = np.array([len(string) for string in strings])
        spans = lengths + self._wrapping
        firsts = spans.cumsum() - spans
        x = np.full(spans.sum(), eos)
        x[firsts] = v.bos
        _, inside = cfg.ranges(firsts + 1, lengths)
        x[inside] = v.to_model[np.concatenate(strings)]

        if v.mask is None:  # the target is the next token
            y = np.append(x[1:], eos)
            if self._wrapping == 2:
                y[firsts + spans - 1] = IGNORE  # BOS always follows EOS
        else:  # BERT's recipe: of the chosen tokens 80% become MASK, 10% a random token, and 10% stay
            chosen = (rng.random(len(x)) < MASK_RATE) & (v.to_grammar[x] > 0)
            fate = rng.random(len(x))
            stand_in = np.where(fate < 0.8, v.mask, rng.choice(v.to_model[1:], len(x)))
            y = np.where(chosen, x, IGNORE)
            x = np.where(chosen & (fate < 0.9), stand_in, x)

        tree = None
        if labels:
            joined = cfg.Labels.joined(labels)
            tree = np.zeros((len(x), 2, self.g.levels), np.int64)
            tree[inside] = np.stack([joined.symbols.T, joined.boundaries.T], 1)
        return _Text(strings, firsts, spans, x, y, tree)

    def _batch(self, text: _Text, starts: Array, ends: Array, targets: tuple[Array, Array] | None) -> Batch:
        # A string that is longer than the block goes on in further sequences.
        size = self.block_size
        spans = zip(starts, ends, strict=True)
        pieces = [(at, min(size, end - at)) for start, end in spans for at in range(start, end, size)]
        first, lengths = np.array(pieces).T  # each (B,)

        # Pad to a multiple of 8: some kernels are cached by shape.
        T = min(size, 8 * math.ceil(lengths.max() / 8))
        real = np.arange(T) < lengths[:, None]  # (B, T)
        at = np.where(real, first[:, None] + np.arange(T), 0)  # (B, T) places in the text
        x = torch.from_numpy(text.x[at])
        y = torch.from_numpy(np.where(real, text.y[at], IGNORE))
        rows = None
        if targets:
            table, row_at = targets
            rows = torch.from_numpy(table[np.where(real, row_at[at], 0)])
        if text.tree is None:
            return Batch(x, y, rows, torch.tensor(lengths))
        tree = torch.from_numpy(text.tree[at] * real[..., None, None])  # (B, T, 2, levels)
        return Batch(x, y, rows, torch.tensor(lengths), tree[:, :, 0], tree[:, :, 1].bool())

    # ------------------------------------------------------------------ the same batches, ahead of need

    def _jobs(self, step: int, until: float) -> Iterator[tuple[int, slice]]:
        """(a pool, some of its steps): a whole pool at once, unless its exact targets would take too much memory."""
        most = self.pool
        if self.exact_targets:
            most = max(1, int(_ROWS_AT_ONCE / self.tokens / len(self.g.columns)))
        while step < until:
            index, first = divmod(step, self.pool)
            count = int(min(most, self.pool - first, until - step))
            yield index, slice(first, first + count)
            step += count

    def batches(
        self,
        step: int = 0,
        rank: int = 0,
        world: int = 1,
        workers: int = 1,
        until: float = math.inf,
        stopped: Callable[[], bool] = lambda: False,
    ) -> Generator[Batch, None, None]:
        """`get_batch` from `step` up to `until`. They end early if `stopped()` during a wait.

        Each worker is a thread. For exact targets it has a process too, which does not hold up the caller's Python.
        """
        jobs = self._jobs(step, until)
        with ExitStack() as stack:
            threads = stack.enter_context(ThreadPool(workers))
            ahead: deque[tuple[AsyncResult[list[Batch]], _NextRows]] = deque()

            def start_next(next_rows: _NextRows) -> None:
                if job := next(jobs, None):
                    ahead.append((threads.apply_async(self._make, (*job, rank, world, next_rows)), next_rows))

            for _ in range(workers):
                start_next(stack.enter_context(closing(exact.Worker(self.g))).next_rows)
            while ahead:
                result, next_rows = ahead.popleft()
                while not result.ready() and not stopped():
                    result.wait(0.1)
                if stopped():
                    return
                start_next(next_rows)
                yield from result.get()


def _exact_targets(text: _Text, starts: Array, ends: Array, next_rows: _NextRows) -> tuple[Array, Array]:
    """The rows of the strings that these spans touch, after one of zeros; and for each place of the text, its row."""
    lows = text.firsts.searchsorted(starts.ravel(), side="right") - 1
    highs = text.firsts.searchsorted(ends.ravel())
    needed = sorted({k for low, high in zip(lows, highs, strict=True) for k in range(low, high)})
    found = next_rows([text.strings[k] for k in needed])
    _, places = cfg.ranges(text.firsts[needed], np.array([len(rows) for rows in found]))
    row_at = np.zeros(len(text.x), np.int64)
    row_at[places] = 1 + np.arange(len(places))
    return np.concatenate([np.zeros_like(found[0][:1]), *found], dtype=np.float32), row_at
