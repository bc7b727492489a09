"""Figure 7: do the token embeddings of a model trained on an implicit grammar show which bags a token is in?

python train.py config/implicit_cpu.py
python implicit.py --ckpt out/implicit_cpu
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING or not __package__:
    import checkpoint, configurator, figures, report
else:
    from . import checkpoint, configurator, figures, report


@dataclass(frozen=True)
class Settings:
    ckpt: tuple[str, ...] = ("out/implicit_cpu",)  # runs that were trained with bags
    out_dir: str | None = None  # for the results; by default the run's folder
    seed: int = 0  # for the clustering

    def __post_init__(self) -> None:
        configurator.require(self, "seed", 0)


Array = np.ndarray
MAX_TOKENS = 10_000  # the correlations are a dense square
MEASURES = {
    "within": "correlation within groups",
    "between": "between groups",
    "neighbour": "nearest token in same group",
    "neighbour_chance": "by chance",
    "clustering": "clusters match groups (ARI)",
}


def cluster(correlation: Array, k: int, rng: np.random.Generator) -> Array:
    """Average each cluster's correlations and move every token to the best (k-means); the best of 20 starts."""
    tries = []
    for _ in range(20):
        centres = [int(rng.integers(len(correlation)))]
        while len(centres) < k:  # k-means++: start the next cluster far from the others
            far = (1 - correlation[centres].max(0)).clip(1e-12)
            centres.append(int(rng.choice(len(far), p=far / far.sum())))
        found = correlation[centres].argmax(0)
        for _ in range(30):
            member = found == np.arange(k)[:, None]
            member = member / member.sum(1, keepdims=True).clip(1)
            close = member @ correlation
            close -= (close * member).sum(1, keepdims=True) / 2  # minus half the squared distance, but for a constant
            found = close.argmax(0)
        tries.append((close.max(0).sum(), found))
    return max(tries, key=lambda attempt: attempt[0])[1]


def adjusted_rand(a: Array, b: Array) -> float:
    """1 if two partitions are the same, and near 0 if they are unrelated."""
    both, in_a, in_b = (sum(math.comb(n, 2) for n in np.bincount(x).tolist()) for x in (a * (b.max() + 1) + b, a, b))
    chance = in_a * in_b / math.comb(len(a), 2)
    return (both - chance) / ((in_a + in_b) / 2 - chance)


def measure(correlation: Array, group: Array, seed: int) -> dict[str, float]:
    """A group is the tokens that are in the same set of bags. The clustering sees the embeddings alone."""
    other = ~np.eye(len(group), dtype=bool)
    same = (group[:, None] == group) & other
    return {
        "within": float(correlation[same].mean()),
        "between": float(correlation[other & ~same].mean()),
        "neighbour": float((group[np.where(other, correlation, -np.inf).argmax(1)] == group).mean()),
        "neighbour_chance": float(same.sum() / other.sum()),
        "clustering": adjusted_rand(cluster(correlation, group.max() + 1, np.random.default_rng(seed)), group),
    }


def study(s: Settings, run: checkpoint.Run, folder: Path) -> dict[str, Any]:
    g = run.g
    if not g.bags or len(g.tokens) > MAX_TOKENS:
        raise ValueError(f"{run.folder} must be trained with bags (see --bags) of at most {MAX_TOKENS:,} tokens in all")
    bags = [tuple(t for t in g.terminals if token in g.bags[t]) for token in g.tokens]
    sets = sorted(set(bags), key=lambda terminals: (len(terminals), terminals))
    if not 1 < len(sets) < len(bags):
        raise ValueError(f"{run.folder}: the bags must split the tokens into two groups or more, not all of one token")
    group = np.array([sets.index(terminals) for terminals in bags])
    order, sizes, names = group.argsort(kind="stable"), np.bincount(group), ["+".join(terminals) for terminals in sets]
    r: dict[str, Any] = {"grammar": g.name, "step": run.step, "groups": dict(zip(names, sizes, strict=True))}
    matrices = {}
    for who, subject in (("model", run), ("untrained", run.untrained())):
        correlation = np.corrcoef(subject.gpt.transformer.wte.weight.detach().numpy()[list(run.vocabulary.ids[1:])])
        r[who], matrices[who] = measure(correlation, group, s.seed), correlation[np.ix_(order, order)]
    title = f"{run.variant} on {g.name} with {len(g.tokens)} tokens"
    figures.correlations(folder / "implicit.png", title, matrices, r["groups"])
    report.write_json(folder / "implicit.json", s, r)
    return r


def implicit(s: Settings) -> None:
    folders, _ = report.folders([checkpoint.load(path).folder for path in s.ckpt], s.out_dir)
    rows = [["run", "", *MEASURES.values()]]
    for path, folder in zip(s.ckpt, folders, strict=True):
        r = study(s, checkpoint.load(path), folder)
        rows += [[path, who, *(f"{r[who][key]:.3f}" for key in MEASURES)] for who in ("model", "untrained")]
    print(report.table(rows))


def main(argv: Sequence[str] | None = None) -> None:
    configurator.run(Settings, implicit, argv)


if __name__ == "__main__":
    main()
