"""Section 3's basic measures: draw from a model, read its next-token rows, and hold both against the grammar."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

if TYPE_CHECKING or not __package__:
    import cfg, checkpoint, data, exact, model
else:
    from . import cfg, checkpoint, data, exact, model

Array = np.ndarray


def interval(hits: int, n: int) -> tuple[float, float]:
    """Wilson's 95% interval for a proportion."""
    z = 1.959964
    middle, half = hits + z * z / 2, z * math.sqrt(hits * (n - hits) / n + z * z / 4)
    return max(0.0, (middle - half) / (n + z * z)), min(1.0, (middle + half) / (n + z * z))


def mean_error(values: Sequence[float] | Array) -> tuple[float, float]:
    """A mean and its standard error; NaN for what too few values leave undefined."""
    x = np.asarray(values, float)
    mean = float(x.mean()) if len(x) else math.nan
    return mean, float(x.std(ddof=1)) / math.sqrt(len(x)) if len(x) > 1 and math.isfinite(mean) else math.nan


def default_cut(g: cfg.Grammar) -> int:
    """The paper's 50 tokens or, where strings can be shorter, at most a quarter of the mean length."""
    return 50 if g.length_range[0] > 50 else min(50, max(1, int(g.mean_length / 4)))


def length_limit(g: cfg.Grammar) -> int:
    """Where to give up on a sample: past the longest valid string, or at twice the longest of 10,000."""
    if g.length_range[1] < g.max_length:
        return int(g.length_range[1])
    rng = data.random_stream(0, "limit")
    return min(g.max_length - 1, 2 * max(len(string) for _ in range(20) for string in cfg.sample(g, 500, rng)))


def by_length(strings: Sequence[Array], tokens: int) -> Iterator[list[int]]:
    """The strings' numbers in batches of like length, each of about `tokens` tokens with its padding."""
    order = sorted(range(len(strings)), key=lambda k: -len(strings[k]))
    while order:
        rows = max(1, tokens // (len(strings[order[0]]) + 2))
        yield order[:rows]
        order = order[rows:]


def pass_size(gpt: model.GPT) -> int:
    """Tokens in one forward pass: few enough for a CPU's cache, and for the logits of a large vocabulary."""
    return min(4096 if gpt.device.type == "cpu" else 32768, 50_000_000 // gpt.config.vocab_size)


@torch.inference_mode()
def log_rows(run: checkpoint.Run, strings: Sequence[Array]) -> list[Array]:
    """The model's log probabilities over `g.columns`, (length + 1, columns) for each string.

    They are not renormalised: what the model gives to other tokens is lost to it.
    """
    gpt, found = run.gpt, {}
    for batch in by_length(strings, pass_size(gpt)):
        x = run.vocabulary.pad([strings[k] for k in batch])[:, :-1].to(gpt.device)
        logp = gpt.lm_head(gpt.hidden(x, [-1])[0]).log_softmax(-1)[..., list(run.vocabulary.ids)].cpu().double().numpy()
        found.update({k: rows[: len(strings[k]) + 1] for k, rows in zip(batch, logp, strict=True)})
    return [found[k] for k in range(len(strings))]


def divergence(true_rows: Array, logp: Array) -> Array:
    """KL(truth || model) in nats at each position. The paper's KL is the mean over strings of its mean."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(true_rows > 0, true_rows * (np.log(true_rows) - logp), 0).sum(-1)


class Samples(NamedTuple):
    strings: list[Array]  # prefix and completion, without the token that ended it
    ended: Array  # (samples,) by EOS, and not by a special token or the length limit
    bits: Array  # (samples,) minus the log2 probability with which the model drew the completion

    def correct(self, g: cfg.Grammar) -> Array:
        good = self.ended.copy()
        good[self.ended] = cfg.valid(g, [s for s, ended in zip(self.strings, self.ended, strict=True) if ended])
        return good


def complete(
    run: checkpoint.Run, prefixes: Sequence[Array], limit: int, temperature: float, rng: np.random.Generator
) -> Samples:
    """Let the model finish each prefix, with up to `limit` tokens in all."""
    c, v = run.gpt.config, run.vocabulary
    generator = torch.Generator(run.gpt.device).manual_seed(int(rng.integers(1 << 62)))
    stop = np.flatnonzero(v.to_grammar == 0).tolist()
    cache = 8 * c.n_layer * c.n_embd * min(c.block_size, limit + 2) + 16 * v.size  # bytes for one row
    size = max(1, min(2000, int((2e8 if run.gpt.device.type == "cpu" else 4e9) / cache)))
    rows, logp = [], []
    for first in range(0, len(prefixes), size):
        prompts = [[v.bos, *v.to_model[prefix].tolist()] for prefix in prefixes[first : first + size]]
        drawn = run.gpt.generate(prompts, limit + 2, stop, temperature, generator)
        rows += drawn[0]
        logp += drawn[1]
    strings = [v.to_grammar[row[1:]] for row in rows]
    ended = np.array([len(row) > 1 and row[-1] == v.ids[0] for row in rows], bool)
    return Samples([string[string > 0] for string in strings], ended, -np.array(logp) / math.log(2))


def evaluator(run: checkpoint.Run, n: int, seed: int) -> Callable[[], dict[str, float]]:
    """A function that scores a run as it trains: on the same n clean strings each time, which training never sees."""
    g, gpt = run.g, run.gpt

    @torch.inference_mode()
    def fill_in() -> dict[str, float]:
        stream = data.Stream(g, run.vocabulary, 4, gpt.config.block_size, packed=False, seed=seed, purpose="evaluate")
        losses, hits = [], []
        with closing(stream.batches()) as batches:
            for batch in islice(batches, -(-n // 4)):
                x, y, _, lengths = batch.share(0, 1, gpt.device)
                logits, y = gpt(x, lengths)[y != data.IGNORE], y[y != data.IGNORE]
                losses += torch.nn.functional.cross_entropy(logits, y, reduction="none").tolist()
                hits += (logits.argmax(-1) == y).tolist()
        return {"loss": sum(losses) / max(1, len(hits)), "masked_accuracy": sum(hits) / max(1, len(hits))}

    if not gpt.config.causal:
        return fill_in
    strings = cfg.sample(g, n, data.random_stream(seed, "evaluate"))
    rows, limit = exact.next_rows(g, strings), length_limit(g)
    floor = -float(divergence(np.concatenate(rows), np.zeros(1)).mean())  # the rows' entropy

    def predict() -> dict[str, float]:
        kl = [divergence(*pair) for pair in zip(rows, log_rows(run, strings), strict=True)]
        samples = complete(run, [x[:0] for x in strings], limit, 1.0, data.random_stream(seed, "evaluate", 1))
        return {
            "loss": floor + float(np.concatenate(kl).mean()),
            "floor": floor,
            "kl": float(np.mean([positions.mean() for positions in kl])),
            "accuracy": float(samples.correct(g).mean()),
        }

    return predict
