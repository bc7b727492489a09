"""Do the token embeddings of a model trained on an implicit grammar show which bags a token is in?

    python train.py config/implicit_cpu.py
    python implicit.py --ckpt out/implicit_cpu

A group is the tokens that are in the same set of bags.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import nn

if TYPE_CHECKING or not __package__:
    import checkpoint, configurator, figures, report
else:
    from . import checkpoint, configurator, figures, report


@dataclass(frozen=True)
class Settings:
    ckpt: tuple[str, ...] = ("out/implicit_cpu",)  # runs that were trained with bags
    out_dir: str | None = None  # for the results; by default the run's folder
    seed: int = 0  # for the clustering
    model: tuple[str, ...] = ()  # where a run's own class is, as my_net.py:Net; needed once for a run from elsewhere
    figures: report.Format = "png"  # the format of the figures

    def __post_init__(self) -> None:
        configurator.require(self, "seed", 0)


Array = np.ndarray
MAX_TOKENS = 10_000  # the correlations are a dense square
MEASURES = {
    "within": "correlation within",
    "between": "between",
    "neighbour": "nearest in group",
    "neighbour_chance": "by chance",
    "clustering": "clusters (ARI)",
}
_WHO = ("model", "untrained")

# --------------------------------------------------------------------------------------- measuring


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


def _pairs(labels: Array) -> int:
    """How many pairs of things have the same label."""
    return sum(math.comb(n, 2) for n in np.bincount(labels).tolist())


def adjusted_rand(a: Array, b: Array) -> float:
    """1 if two partitions are the same, and near 0 if they are unrelated."""
    in_both = _pairs(a * (b.max() + 1) + b)
    chance = _pairs(a) * _pairs(b) / math.comb(len(a), 2)
    return (in_both - chance) / ((_pairs(a) + _pairs(b)) / 2 - chance)


def measure(correlation: Array, group: Array, seed: int) -> dict[str, float]:
    """From the correlations (tokens, tokens) and each token's group. The clustering sees the embeddings alone."""
    other = ~np.eye(len(group), dtype=bool)
    same = (group[:, None] == group) & other
    return {
        "within": float(correlation[same].mean()),
        "between": float(correlation[other & ~same].mean()),
        "neighbour": float((group[np.where(other, correlation, -np.inf).argmax(1)] == group).mean()),
        "neighbour_chance": float(same.sum() / other.sum()),
        "clustering": adjusted_rand(cluster(correlation, group.max() + 1, np.random.default_rng(seed)), group),
    }


def _embeddings(run: checkpoint.Run) -> Array:
    """(the grammar's tokens, C), from the model's first table with a row for each id."""
    for module in run.gpt.modules():
        if isinstance(module, nn.Embedding) and module.num_embeddings == run.vocabulary.size:
            return module.weight.detach().cpu().numpy()[list(run.vocabulary.ids[1:])]
    raise configurator.Mistake(f"{run.variant} has no token embeddings to compare: add an nn.Embedding(vocab_size, C)")


def _groups(run: checkpoint.Run) -> tuple[Array, dict[str, int]]:
    """Each token's group, and each group's name and size. Those in the fewest bags come first."""
    g = run.g
    if not g.bags or len(g.tokens) > MAX_TOKENS:
        raise configurator.Mistake(
            f"{run.folder} must be trained with bags (see --bags) of at most {MAX_TOKENS:,} tokens in all"
        )
    bags = [tuple(t for t in g.terminals if token in g.bags[t]) for token in g.tokens]
    sets = sorted(set(bags), key=lambda terminals: (len(terminals), terminals))
    if not 1 < len(sets) < len(bags):
        raise configurator.Mistake(
            f"{run.folder}: the bags must split the tokens into two groups or more, not all of one token"
        )
    group = np.array([sets.index(terminals) for terminals in bags])  # (tokens,)
    return group, dict(zip(map("+".join, sets), np.bincount(group).tolist(), strict=True))


def study(s: Settings, run: checkpoint.Run, folder: Path) -> dict[str, Any]:
    """Measure a run and its untrained twin, and write their results and figure."""
    group, sizes = _groups(run)
    order = group.argsort(kind="stable")
    r: dict[str, Any] = {"grammar": run.g.name, "step": run.step, "groups": sizes}
    matrices = {}
    for who, subject in run.with_twin().items():
        correlation = np.corrcoef(_embeddings(subject))
        r[who] = measure(correlation, group, s.seed)
        matrices[who] = correlation[np.ix_(order, order)]

    _draw_correlations(folder / f"implicit.{s.figures}", f"{run.variant} on {run.g.name}", matrices, sizes)
    report.conclude(folder / "implicit", s, r, _tidy(r), _table({run.variant: [r]}))
    return r


# ------------------------------------------------------------------------------ tables and figures


def _tidy(r: dict[str, Any]) -> list[dict[str, Any]]:
    rows = []
    for who, step in zip(_WHO, (r["step"], 0), strict=True):
        rows += [{"step": step, "who": who, "measure": key, "value": x} for key, x in r.get(who, {}).items()]
    return rows


def _table(by_label: dict[str, list[dict[str, Any]]]) -> str:
    """A row for each group of seeds, and one for their untrained twins."""
    rows = [["run", *MEASURES.values()]]
    for label, seeds in by_label.items():
        for who in (who for who in _WHO if all(who in r for r in seeds)):
            spreads = [figures.spread([r[who][key] for r in seeds]) for key in MEASURES]
            name = label if who == "model" else f"{label}, untrained"
            rows.append([name, *(report.plus_minus(mean, spread, "z.3f") for mean, spread in spreads)])
    has_seeds = any(len(seeds) > 1 for seeds in by_label.values())
    return report.table(rows) + (figures.SPREAD + "\n" if has_seeds else "")


def _draw_correlations(path: Path, title: str, matrices: dict[str, Array], groups: dict[str, int]) -> None:
    """From matrices whose tokens are ordered by group, and each group's size."""
    sizes = np.array(list(groups.values()))
    middles = sizes.cumsum() - sizes / 2 - 0.5
    named = sizes >= sizes.sum() / 40  # the names of smaller groups would overlap
    names = np.array(list(groups))[named]
    with report.page(path, f"Token embeddings of {title}", (1, len(matrices)), (3.0, 2.7), sharey=True) as (axes,):
        for ax, (who, matrix) in zip(axes, matrices.items(), strict=True):
            image = ax.imshow(matrix, cmap="RdBu_r", vmin=-1, vmax=1, aspect="auto")
            ax.set_xticks(middles[named], names, rotation=90 if max(map(len, names), default=0) > 1 else 0)
            ax.set_yticks(middles[named], names)
            ax.set(title=who, xlabel="tokens, by the bags that they are in")
        axes[0].figure.colorbar(image, ax=axes, label="correlation")


def implicit(s: Settings) -> None:
    runs = checkpoint.load_all(s.ckpt, models=s.model)
    for run in runs:  # refuse any before the first write
        _groups(run)
        _embeddings(run)
    folders, top = report.folders([run.folder for run in runs], s.out_dir)
    results = [study(s, run, folder) for run, folder in zip(runs, folders, strict=True)]

    groups = figures.groups(runs)
    seeds = [[results[k] for k in group.members] for group in groups]
    print(_table(dict(zip(figures.labels(groups), seeds, strict=True))), end="")
    if len(runs) > 1:
        figures.write_runs(top / "implicit_runs.csv", runs, [_tidy(r) for r in results])
        means = [{"within groups": r["model"]["within"], "between groups": r["model"]["between"]} for r in results]
        figures.sweep(top / f"implicit_sweep.{s.figures}", "Token embeddings", runs, {"mean correlation": means})


def main(argv: Sequence[str] | None = None) -> None:
    configurator.run(Settings, implicit, argv)


if __name__ == "__main__":
    main()
