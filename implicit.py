"""Do the token embeddings of a model trained on an implicit grammar show which bags a token is in?

    python train.py config/implicit_cpu.py
    python implicit.py --ckpt out/implicit_cpu

A group is the tokens that are in the same set of bags.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import nn

from nanocfg import checkpoint, configurator, contract
from nanocfg.analysis import driver, figures, pictures
from nanocfg.analysis.tables import Row, Table, pick


@dataclass(frozen=True)
class Settings(driver.Settings):
    ckpt: tuple[str, ...] = ("out/implicit_cpu",)  # runs that were trained with bags


Array = np.ndarray
MAX_TOKENS = 10_000  # each token's neighbour is sought among all the others


def cluster(points: Array, k: int, rng: np.random.Generator) -> Array:
    """k-means on points (tokens, C) of length 1, whose dot products are the correlations; the best of 20 starts."""
    tries = []
    for _ in range(20):
        centres = points[[rng.integers(len(points))]]
        while len(centres) < k:  # k-means++: start the next cluster far from the others
            far = (1 - (centres @ points.T).max(0)).clip(1e-12)
            centres = np.vstack([centres, points[rng.choice(len(far), p=far / far.sum())]])
        found = (centres @ points.T).argmax(0)
        for _ in range(30):
            member = found == np.arange(k)[:, None]
            centres = member @ points / member.sum(1, keepdims=True).clip(1)
            close = (
                centres @ points.T - (centres**2).sum(1, keepdims=True) / 2
            )  # minus half the squared distance, + 1/2
            before, found = found, close.argmax(0)
            if np.array_equal(before, found):
                break
        tries.append((close.max(0).sum(), found))
    return max(tries, key=lambda attempt: attempt[0])[1]


def _pairs(labels: Array) -> int:
    """How many pairs of things have the same label."""
    return sum(math.comb(n, 2) for n in np.bincount(labels).tolist())


def adjusted_rand(a: Array, b: Array) -> float:
    """1 if two partitions are the same, and near 0 if they are unrelated."""
    in_both = _pairs(a * (b.max() + 1) + b)
    chance = _pairs(a) * _pairs(b) / math.comb(len(a), 2)
    return (in_both - chance) / ((_pairs(a) + _pairs(b)) / 2 - chance)


def standardised(embeddings: Array) -> Array:
    """Each row centred and of length 1, so that the dot product of two is their correlation."""
    centred = embeddings - embeddings.mean(1, keepdims=True, dtype=float)
    return centred / np.linalg.norm(centred, axis=1, keepdims=True)


def scores(points: Array, group: Array, seed: int) -> dict[str, float]:
    """From the standardised embeddings (tokens, C) and each token's group. The clustering sees the embeddings alone."""
    n = len(group)
    same_pairs, all_pairs = 2 * _pairs(group), n * (n - 1)

    # The correlations of all pairs in a set add up to the square of its sum. n of them are of a token with itself.
    within = sum((points[group == k].sum(0) ** 2).sum() for k in range(group.max() + 1)) - n
    overall = (points.sum(0) ** 2).sum() - n

    neighbours = []
    for first in range(0, n, 500):
        correlation = points[first : first + 500] @ points.T
        np.fill_diagonal(correlation[:, first:], -np.inf)
        neighbours += correlation.argmax(1).tolist()
    return {
        "within": float(within / same_pairs),
        "between": float((overall - within) / (all_pairs - same_pairs)),
        "neighbour": float((group[neighbours] == group).mean()),
        "neighbour_chance": same_pairs / all_pairs,
        "clustering": adjusted_rand(cluster(points, group.max() + 1, np.random.default_rng(seed)), group),
    }


def _table(run: checkpoint.Run) -> nn.Embedding:
    """The model's first table with a row for each id."""
    for module in run.gpt.modules():
        if isinstance(module, nn.Embedding) and module.num_embeddings == run.vocabulary.size:
            return module
    cure = contract.advice(run.gpt, "add an nn.Embedding(vocab_size, C)")
    raise configurator.Mistake(f"{run.variant} has no token embeddings to compare: {cure}")


def _groups(run: checkpoint.Run) -> tuple[Array, dict[str, int]]:
    """Each token's group, and each group's name and size. Those in the fewest bags come first."""
    g = run.g
    if not g.bags or len(g.tokens) > MAX_TOKENS:
        raise configurator.Mistake(f"{run.folder} must be trained with bags (--bags) of up to {MAX_TOKENS:,} tokens")
    bags = [tuple(t for t in g.terminals if token in g.bags[t]) for token in g.tokens]
    sets = sorted(set(bags), key=lambda terminals: (len(terminals), terminals))
    if not 1 < len(sets) < len(bags):
        raise configurator.Mistake(f"{run.folder}: the bags must make two groups or more, not all of one token")
    group = np.array([sets.index(terminals) for terminals in bags])  # (tokens,)
    return group, dict(zip(map("+".join, sets), np.bincount(group).tolist(), strict=True))


def measure(s: Settings, run: checkpoint.Run) -> driver.Result:
    """Figure 7: the correlations between the embeddings of the grammar's tokens, for the model and its twin."""
    group, sizes = _groups(run)
    drawn = group.argsort(kind="stable")[:: math.ceil(len(group) / 1000)]  # the figure has no more pixels than that
    rows = []
    matrices = {}
    for who, subject in run.with_twin().items():
        embeddings = _table(subject).weight.detach().cpu().numpy()[list(run.vocabulary.ids[1:])]  # (tokens, C)
        points = standardised(embeddings)
        rows += [Row(name, value, who=who) for name, value in scores(points, group, s.seed).items()]
        matrices[who] = points[drawn] @ points[drawn].T
    return driver.Result(rows, {"groups": sizes}, {"matrices": matrices})


def check(s: Settings, run: checkpoint.Run) -> None:
    _groups(run)

    # Exact targets give all the tokens of a group one gradient in the output layer. If that is also the embeddings,
    # they show the bags whatever the model has learned.
    weight = _table(run).weight
    is_tied = sum(p is weight for _, p in run.gpt.named_parameters(remove_duplicate=False)) > 1
    if is_tied and run.step and run.settings.get("exact_targets"):
        cure = "train with --exact_targets false, or with --tied false"
        raise configurator.Mistake(f"exact targets wrote the bags into the embeddings of {run.folder}: {cure}")


def all_tables(rows: list[Row]) -> list[Table]:
    return [
        Table("mean correlation of two tokens", pick(rows, measure=["within", "between"]), across="measure"),
        Table("groups found", pick(rows, measure=["neighbour", "neighbour_chance", "clustering"]), across="measure"),
    ]


def draw(page: figures.Page, result: driver.Result) -> None:
    pictures.correlations(page.also("", "Token embeddings"), result.extras["matrices"], result.details["groups"])


STAGE = driver.Stage("implicit", measure, all_tables, all_tables, draw=draw, check=check, takes_encoders=True)


def main(argv: Sequence[str] | None = None) -> None:
    configurator.run(Settings, STAGE.run, argv)


if __name__ == "__main__":
    main()
