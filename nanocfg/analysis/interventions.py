"""What a model needs of its attention, for attention.py. The paper has neither of these tests.

Blocking hides a level's NT-ends from one layer, and its control hides as many other tokens, exactly as far back.
Silencing sets one head's weights to 0. Both measure the rise in KL from the grammar's rows.
"""

from collections.abc import Sequence
from functools import partial
from itertools import product

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from nanocfg import cfg, checkpoint, exact, judge, measures, model
from nanocfg.analysis import tables
from nanocfg.analysis.tables import Row

Array = np.ndarray


def blocked_pairs(labels: Sequence[cfg.Labels], level: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Two masks (B, j, i) over i < j: pairs whose key has b# = level, and as many others at the same distances.

    Each pair is matched by moving its query and its key together, to the nearest free pair whose key is no NT-end
    of that level. The side to try first is drawn for each string. A pair with no match within 8 steps is in neither.
    """
    deepest = pad_sequence([torch.tensor(x.deepest) for x in labels], True, -1)  # (B, T)
    queries = deepest[:, :, None] >= 0
    blocked = (queries & (deepest == level)[:, None]).tril(-1)
    free = (queries & ((deepest == 0) | (deepest > level))[:, None]).tril(-1)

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


def block(mask: Tensor, target: int | str, layer: int, weights: Tensor) -> Tensor:
    """The same as a logit of -inf on the masked pairs, in every head of the target layer, or of "all"."""
    if target not in (layer + 1, "all"):
        return weights
    kept = weights * ~F.pad(mask, (1, 0, 1, 0))[:, None]
    return kept / kept.sum(-1, keepdim=True).clamp(min=1e-37)


def knock_out(target: int, head: int, layer: int, weights: Tensor) -> Tensor:
    return weights.index_fill(1, torch.tensor([head], device=weights.device), 0) if layer == target else weights


def _cross_entropy(run: checkpoint.Run, x: Tensor, true: Tensor, hook: model.Hook | None) -> Array:
    """(B, T) against the grammar's rows, (B, T, vocab_size). It rises by just as much as the KL does."""
    return -torch.linalg.vecdot(true, run.gpt(x, hook=hook).log_softmax(-1)).cpu().double().numpy()


@torch.inference_mode()
def measure(run: checkpoint.Run, strings: Sequence[Array], labels: Sequence[cfg.Labels], seed: int) -> list[Row]:
    g = run.g
    c = run.gpt.config
    rng = cfg.random_stream(seed, "control")
    levels = range(2, g.levels)
    targets: list[int | str] = [*range(1, c.n_layer + 1), "all"]
    passed = [measures.passed(tree) for tree in labels]

    blocked = np.zeros((len(strings), 2, len(targets), len(levels)))  # with the NT-ends hidden, and with the control
    pairs = np.zeros(len(levels))
    silenced = np.zeros((len(strings), c.n_layer, c.n_head, g.levels))  # summed by the boundary just passed
    for batch, x in judge.batches(run, strings, "interventions"):
        lengths = np.array([len(strings[k]) + 1 for k in batch])
        true = torch.zeros(*x.shape, c.vocab_size)  # padding has rows of zeros
        for padded, exact_rows in zip(true.numpy(), exact.next_rows(g, [strings[k] for k in batch]), strict=True):
            padded[: len(exact_rows), run.vocabulary.to_model] = exact_rows
        loss_with = partial(_cross_entropy, run, x, true.to(x.device))
        before = loss_with(None)

        for row, level in enumerate(levels):
            masks = blocked_pairs([labels[k] for k in batch], level, rng)
            pairs[row] += int(masks[0].sum())
            for (side, mask), (where, target) in product(enumerate(masks), enumerate(targets)):
                rise = loss_with(partial(block, mask.to(x.device), target)) - before
                blocked[batch, side, where, row] = rise.sum(1) / lengths

        for layer, head in np.ndindex(c.n_layer, c.n_head):
            for k, n, rise in zip(batch, lengths, loss_with(partial(knock_out, layer, head)) - before, strict=True):
                silenced[k, layer, head] = np.bincount(passed[k], rise[:n], g.levels)

    # Average over the strings. A level at which nothing could be blocked has no rows.
    blocked[..., pairs == 0] = np.nan
    ends, control = blocked[:, 0], blocked[:, 1]
    rows = []
    for name, rises in {"difference": ends - control, "ends": ends, "control": control}.items():
        means, errors = measures.ratio(rises, np.ones_like(rises))
        rows += tables.grid(f"blocking_{name}", means, errors, layer=targets, level=levels)
    for level, count in zip(levels, pairs, strict=True):
        eligible = sum(np.flatnonzero(tree.deepest[::-1] == level).sum() for tree in labels)  # queries after each
        rows.append(Row("blocked_share", count / eligible if eligible else np.nan, level=level, n=int(count)))
    counts = np.array([np.bincount(boundaries, minlength=g.levels) for boundaries in passed])
    means, errors = measures.ratio(silenced, counts[:, None, None])
    heads = {"layer": range(1, c.n_layer + 1), "head": range(1, c.n_head + 1)}
    return rows + tables.grid("silencing", means, errors, **heads, level=measures.level_names(g))


def affordable(run: checkpoint.Run) -> int:
    """How many strings the interventions can take in under a minute on a CPU, or a few minutes on a GPU."""
    c = run.gpt.config
    passes = c.n_layer * c.n_head + 2 * (run.g.levels - 2) * (1 + c.n_layer)
    work = passes * run.g.mean_length * sum(p.numel() for p in run.gpt.parameters())
    return min(300, int((5e11 if run.gpt.device.type == "cpu" else 3e15) / work))
