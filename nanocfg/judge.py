"""Drawing test strings, and running a model on them: its samples, its next-token rows, and its scores as it trains."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from nanocfg import cfg, checkpoint, conditional, configurator, console, contract, data, exact, measures, model
from nanocfg.conditional import StringSet

Array = np.ndarray


def default_cut(g: cfg.Grammar) -> int:
    """The paper's 50 tokens or, where strings can be shorter, at most a quarter of the mean length."""
    if g.length_range[0] > 50:
        return 50
    return min(50, max(1, int(g.mean_length / 4)))


def length_limit(g: cfg.Grammar) -> int:
    """Where to give up on a sample: past the longest valid string, or at twice the longest of 10,000."""
    if g.length_range[1] < g.max_length:
        return int(g.length_range[1])
    rng = cfg.random_stream(0, "limit")
    longest = max(cfg.assemble(g, cfg.derive(g, 500, rng)).lengths.max() for _ in range(20))
    return min(g.max_length - 1, 2 * int(longest))


# ------------------------------------------------------------------------------------ test strings


class Examples(NamedTuple):
    strings: list[Array]
    labels: list[Any]  # from the trees that made them: cfg.Labels or, if some `symbols` were asked for, cfg.Spans


def draw(
    g: cfg.Grammar, n: int, rng: np.random.Generator, without: StringSet | None = None, symbols: Sequence[int] = ()
) -> Examples:
    """n fresh strings, within the length that the chart can take. With a set to do `without`, it may find fewer."""

    def some(count: int) -> Examples:
        strings, trees = cfg.sample_trees(g, count, rng, g.max_length)
        labels = trees.spans(symbols) if symbols else trees.labels(g)
        return Examples(strings, labels.split(trees.lengths))

    if not without:
        return some(n)
    pairs, _ = conditional.draw_outside(without, n, lambda: zip(*some(n), strict=True))
    return Examples([string for string, _ in pairs[:n]], [labels for _, labels in pairs[:n]])


def by_count(g: cfg.Grammar) -> list[int]:
    """The nonterminals as indices into g.symbols, the commonest first."""
    return (g.root + np.argsort(-g.counts[g.root :], kind="stable")).tolist()


def typed_string(g: cfg.Grammar, text: str) -> Array:
    """A string from the command line. It need not be valid, but the model must be able to read it."""
    string = g.encode(text)
    if not string.all():
        raise configurator.Mistake(f"{g.split(text)[string.argmin()]!r} is not a token of {g.name}")
    if len(string) > g.max_length:
        raise configurator.Mistake(f"the string has {len(string):,} tokens; for {g.name} the limit is {g.max_length:,}")
    return string


def _unseen(run: checkpoint.Run, n: int, rng: np.random.Generator, symbols: Sequence[int] = ()) -> Examples:
    strings, labels = draw(run.g, max(n, 500), rng, run.seen, symbols)  # many at a time, since they may be rare
    return Examples(strings[:n], labels[:n])


def has_seen_all(run: checkpoint.Run) -> bool:
    """Whether the language is so small that the training set leaves nothing to test on."""
    return bool(run.seen) and not _unseen(run, 1, cfg.random_stream(0, "unseen")).strings


def test_strings(run: checkpoint.Run, n: int, rng: np.random.Generator, symbols: Sequence[int] = ()) -> Examples:
    """What every stage tests on: up to n strings of the whole grammar that are in no training set, if it has any."""
    if not run.seen or has_seen_all(run):
        return draw(run.g, n, rng, None, symbols)
    found = _unseen(run, n, rng, symbols)
    if not found.strings:
        found = _unseen(run, 1, cfg.random_stream(0, "unseen"), symbols)
    if len(found.strings) < n:
        cause = f"the training set holds nearly all of {run.g.name}"
        console.say(f"note: {cause}: found {len(found.strings)} of {n} test strings")
    return found


def kept_from_fit(g: cfg.Grammar, test: Sequence[Array]) -> StringSet | None:
    """The test strings, for a probe to be fitted without. None if they make up over 95% of what the grammar draws."""
    kept = StringSet(test)
    fresh = cfg.sample(g, 1000, cfg.random_stream(0, "room to fit"), g.max_length)
    return kept if sum(string not in kept for string in fresh) >= 50 else None


# ------------------------------------------------------------------------------------- batch sizes


def at_once(size: float, device: torch.device, batch_mb: float | None = None) -> int:
    """The rule for every batch of an analysis: as many things of `size` bytes as fit in `batch_mb` megabytes.

    By default that is a quarter of a CUDA device's memory, 2000 on MPS, and 200 on a CPU, whose caches favour less.
    """
    if batch_mb is None and device.type == "cuda":
        batch_mb = torch.cuda.get_device_properties(device).total_memory / 4e6
    elif batch_mb is None:
        batch_mb = 200 if device.type == "cpu" else 2000
    return max(1, int(batch_mb * 1e6 / size))


def pass_size(gpt: model.LanguageModel, batch_mb: float | None = None, logits: bool = True) -> int:
    """Tokens in one forward pass. Each has activations, a few copies of a layer's attention, and perhaps logits."""
    c = gpt.config
    floats = 64 * c.n_embd + 8 * c.n_head * c.block_size
    if logits:
        floats += 4 * c.vocab_size
    return at_once(4 * floats, gpt.device, batch_mb)


def strings_at_once(g: cfg.Grammar, batch_mb: float | None = None) -> int:
    """How many strings have their next-token rows in memory together. The DP gains nothing from over 1000."""
    size = 20 * (g.mean_length + 1) * len(g.columns)
    return min(1000, at_once(size, torch.device("cpu"), batch_mb))


def by_length(strings: Sequence[Array], tokens: int) -> Iterator[list[int]]:
    """The strings' numbers in batches of like length, each of about `tokens` tokens with its padding."""
    order = sorted(range(len(strings)), key=lambda k: -len(strings[k]))
    while order:
        rows = max(1, tokens // (len(strings[order[0]]) + 2))
        yield order[:rows]
        order = order[rows:]


def batches(run: checkpoint.Run, strings: Sequence[Array], name: str) -> Iterator[tuple[list[int], torch.Tensor]]:
    """(which strings, BOS and their tokens), a pass of the model at a time, under a progress bar of this name."""
    for batch in console.progress(by_length(strings, pass_size(run.gpt, run.batch_mb)), name):
        yield batch, run.vocabulary.pad([strings[k] for k in batch])[:, :-1].to(run.gpt.device)


# ---------------------------------------------------------------------------- predicting and drawing


@torch.inference_mode()
def log_rows(run: checkpoint.Run, strings: Sequence[Array]) -> list[Array]:
    """The model's log probabilities over `g.columns`, (length + 1, columns) for each string.

    They are not renormalised: what the model gives to other tokens is lost to it.
    """
    strings = cfg.encoded(run.g, strings)
    found = {}
    for batch, x in batches(run, strings, "rows"):
        for k, rows in zip(batch, run.vocabulary.log_rows(run.gpt.logits(x)), strict=True):
            found[k] = rows[: len(strings[k]) + 1]
    return [found[k] for k in range(len(strings))]


class Samples(NamedTuple):
    strings: list[Array]  # prefix and completion, without the token that ended it
    ended: Array  # (samples,) by EOS, and not by a special token or the length limit
    logp: Array  # (samples,) the natural log of the probability with which the model drew the completion
    strays: Sequence[int] = ()  # the model's ids, outside the grammar, that ended some of them

    def correct(self, g: cfg.Grammar) -> Array:
        return measures.accuracy(g, self.strings, self.ended).valid


def complete(
    run: checkpoint.Run, prefixes: Sequence[Array], limit: int, temperature: float, rng: np.random.Generator
) -> Samples:
    """Let the model finish each prefix, with up to `limit` tokens in all."""
    v = run.vocabulary
    generator = torch.Generator(run.gpt.device).manual_seed(int(rng.integers(1 << 62)))
    stop = np.flatnonzero(v.to_grammar == 0).tolist()  # EOS, and all that is no token of the grammar
    prompts = [[v.bos, *v.to_model[prefix].tolist()] for prefix in cfg.encoded(run.g, prefixes)]

    # A sample needs its cache, its logits, and the activations of the longest pass: the prompts, or a whole block if that moves on.
    c = run.gpt.config
    longest = c.block_size if limit + 1 > c.block_size else max(map(len, prompts), default=0)
    batch_mb = run.batch_mb
    if (
        batch_mb is None and run.gpt.device.type == "cpu"
    ):  # a step has one token a sample, so take more than a pass does
        batch_mb = 500
    floats = 64 * c.n_embd * longest + 4 * v.size  # as in `pass_size`
    size = at_once(run.gpt.cache_bytes(limit + 2) + 4 * floats, run.gpt.device, batch_mb)
    rows, logp = run.gpt.generate(prompts, limit + 2, stop, temperature, generator, size)

    strings = [v.to_grammar[row[1:]] for row in rows]
    ended = np.array([len(row) > 1 and row[-1] == v.ids[0] for row in rows], bool)
    strays = [row[-1] for row in rows if len(row) > 1 and not v.to_grammar[row[-1]] and row[-1] != v.ids[0]]
    return Samples([string[string > 0] for string in strings], ended, np.array(logp), strays)


@torch.no_grad()
def check_layer_0(run: checkpoint.Run) -> None:
    """Layer 0 should be the embeddings, which depend on no other token. Otherwise layers do not compare across models."""
    _ = run.gpt.state_shape  # a model that shows no states is refused here
    eos, token = run.vocabulary.ids[0], run.vocabulary.ids[-1]
    ours, other = run.gpt.hidden(torch.tensor([[token, token], [eos, token]], device=run.gpt.device), [0])[0, :, 1]
    if not torch.allclose(ours, other, rtol=1e-4, atol=1e-6):
        cause = contract.advice(run.gpt, "let `states` yield the embeddings first") if run.is_own else "it has grams"
        warnings.warn(f"layer 0 of {run.variant} depends on earlier tokens: {cause}", stacklevel=2)


def require_levels(g: cfg.Grammar) -> None:
    if g.levels < 3 or not g.mean_length:
        raise configurator.Mistake(f"this needs a level between the root and the terminals, and {g.name} has none")


# --------------------------------------------------------------------------------- during training


def _masked_evaluator(run: checkpoint.Run, n: int, seed: int) -> Callable[[], dict[str, float]]:
    """An encoder's scores on the masked tokens of n strings."""
    stream = data.Stream(run.g, run.vocabulary, 4, run.gpt.config.block_size, False, seed=seed, purpose="evaluate")
    if run.source:
        unseen = conditional.Source(run.g)
        unseen.corpus, _ = run.source.held_out(n, cfg.random_stream(seed, "evaluate"), run.seen)
        stream = replace(stream, source=unseen)
    batches = list(stream.batches(until=math.ceil(n / 4)))
    exactly = None if run.source else masked_scorer(run, n, seed)

    @torch.inference_mode()
    def score() -> dict[str, float]:
        losses, hits = [], []
        for batch in batches:
            x, y, _, lengths, *_ = batch.share(0, 1, run.gpt.device)
            masked = y != data.IGNORE
            logits = run.gpt(x, lengths)[masked]  # (masked tokens, vocab_size)
            losses += torch.nn.functional.cross_entropy(logits, y[masked], reduction="none").tolist()
            hits += (logits.argmax(-1) == y[masked]).tolist()
        count = max(1, len(hits))
        scores = {"loss": sum(losses) / count, "masked_accuracy": sum(hits) / count}
        if exactly:
            scores["kl"] = exactly()["kl"]
        return scores

    return score


def masked_scorer(run: checkpoint.Run, n: int, seed: int) -> Callable[[], dict[str, float]] | None:
    """A function that gives an encoder's KL at masked tokens, with the floor under its loss there, in nats a token.

    It masks 15% of the tokens of n strings, and replaces none. None if the exact rows would be too large.
    """
    g = run.g
    v = run.vocabulary
    if g.root * len(g.columns) > 1e7:
        return None
    rng = cfg.random_stream(seed, "masked")
    fitting = [x for x in cfg.sample(g, n, rng) if len(x) <= min(run.gpt.config.block_size - 2, g.max_length)]
    strings = [np.where(rng.random(len(x)) < data.MASK_RATE, 0, x) for x in fitting]
    strings = [x for x in strings if not x.all()]
    if not strings:
        return None
    true = exact.masked_rows(g, strings)

    @torch.inference_mode()
    def score() -> dict[str, float]:
        totals = np.zeros((len(strings), 2))
        for batch in by_length(strings, pass_size(run.gpt, run.batch_mb)):
            x = v.pad([strings[k] for k in batch])
            lengths = torch.tensor([len(strings[k]) + 2 for k in batch])
            places = [1 + np.flatnonzero(strings[k] == 0) for k in batch]
            for row, at in zip(x, places, strict=True):
                row[at] = int(v.mask or 0)
            logits = run.gpt(x.to(run.gpt.device), lengths.to(run.gpt.device))
            for k, rows, at in zip(batch, v.log_rows(logits), places, strict=True):
                totals[k] = exact.divergence(true[k], rows[at]).sum(), -exact.divergence(true[k], np.zeros(1)).sum()
        (kl, floor), (error, _) = measures.ratio(totals, np.array([[len(rows)] for rows in true]))
        return {"kl": float(kl), "kl_error": float(error), "masked_floor": float(floor)}

    return score


def _accuracy(run: checkpoint.Run, n: int, limit: int, seed: int) -> float:
    """The share of n samples that are valid."""
    samples = complete(run, [np.zeros(0, np.int64)] * n, limit, 1.0, cfg.random_stream(seed, "evaluate", 1))
    return float(samples.correct(run.g).mean())


def _held_out_evaluator(
    run: checkpoint.Run, source: conditional.Source, n: int, seed: int
) -> Callable[[], dict[str, float]]:
    """For limited data the grammar's rows are not the truth, so the loss is that of the tokens drawn."""
    strings, share = source.held_out(n, cfg.random_stream(seed, "evaluate"), run.seen)
    if share < 0.1:
        different = len({string.tobytes() for string in strings})
        console.say(f"note: the training set covers {1 - share:.2%} of draws; different strings held out: {different}")
    targets = sum(len(string) + 1 for string in strings)
    logp = source.log2p(strings) * math.log(2)
    limit = length_limit(run.g)

    # The best model for these strings would give nothing to the training set, and so beats the grammar itself.
    floor = max(0.0, float((math.log(share) - logp).sum() / targets))
    known = {"floor": floor, "grammar_loss": float(-logp.sum() / targets)}

    def score() -> dict[str, float]:
        loss = -sum(map(measures.log_probability, strings, log_rows(run, strings))) / targets
        return {"loss": float(loss), **known, "accuracy": _accuracy(run, n, limit, seed)}

    return score


def evaluator(run: checkpoint.Run, n: int, seed: int) -> Callable[[], dict[str, float]]:
    """A function that scores a run as it trains: on the same n clean strings each time, from a stream of their own.

    The strings are drawn now, so that whatever is wrong with them shows before the run begins.
    """
    if n == 0:
        return lambda: {}
    if not run.gpt.config.causal:
        return _masked_evaluator(run, n, seed)
    if run.source:
        return _held_out_evaluator(run, run.source, n, seed)
    g = run.g
    strings, labels = test_strings(run, n, cfg.random_stream(seed, "evaluate"))
    passed = np.concatenate([[0, *tree.deepest] for tree in labels])  # before each row
    limit = length_limit(g)
    size = strings_at_once(g)

    @lru_cache(maxsize=1)  # mostly one chunk holds them all, and the DP runs once
    def true_rows(first: int) -> list[Array]:
        return exact.next_rows(g, strings[first : first + size])

    def score() -> dict[str, float]:
        by_string, by_position, entropy = [], [], []
        for first in range(0, len(strings), size):
            true = true_rows(first)
            kl = measures.kl(true, log_rows(run, strings[first : first + size]))
            by_string += kl.by_string.tolist()
            by_position += kl.by_position
            entropy += [-exact.divergence(rows, np.zeros(1)) for rows in true]  # the grammar's own loss
        floor = np.concatenate(entropy).mean()
        everywhere = np.concatenate(by_position)
        scores = {"loss": floor + everywhere.mean(), "floor": floor, "kl": np.mean(by_string)}
        scores["accuracy"] = _accuracy(run, n, limit, seed)
        for level in np.unique(passed[passed > 0]):
            scores[f"kl_{level}"] = everywhere[passed == level].mean()
        return {key: float(x) for key, x in scores.items()}

    true_rows(0)
    return score
