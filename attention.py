"""Section 5: does attention look like dynamic programming (Figure 6), and does the model depend on it?

python attention.py --ckpt out/demo
python attention.py --ckpt out/a out/b                the verdicts side by side
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

if TYPE_CHECKING or not __package__:
    import cfg, checkpoint, configurator, data, exact, figures, judge, measures, model, patterns, report
else:
    from . import cfg, checkpoint, configurator, data, exact, figures, judge, measures, model, patterns, report


@dataclass(frozen=True)
class Settings:
    ckpt: tuple[str, ...] = ("out/demo",)  # runs to look into
    num_samples: int = 1000  # strings for the statistics
    r_level: Literal["key", "query"] = "key"  # whose level measures the distance r: key is the paper's formula
    r_max: int = 6  # the greatest r in panel (c)
    intervene_samples: int | None = None  # strings for interventions; by default 300, or fewer for a large model
    out_dir: str | None = None  # for the results; by default the run's folder
    seed: int = 0  # for the strings
    device: str = "auto"  # cpu, cuda or mps

    def __post_init__(self) -> None:
        configurator.require(self, "num_samples", 2)
        configurator.require(self, "intervene_samples seed", 0)
        configurator.require(self, "r_max", 2, 100)


Array = np.ndarray
Results = dict[str, Any]
CLAIMS = {
    "a": "(a) keys at NT-ends draw more than their neighbours",
    "b": "(b) pairs of NT-ends draw more than neighbouring pairs",
    "b_query": "    and also if only the query moves (stricter, ours)",
    "c": "(c) the nearest NT-end draws more than farther ones",
}

# --------------------------------------------------------------------------------------- measuring


def batches(run: checkpoint.Run, strings: Sequence[Array]) -> Iterator[tuple[list[int], Tensor]]:
    """(which strings, BOS and their tokens), few enough that one layer's weights are small."""
    budget = (3e6 if run.gpt.device.type == "cpu" else 1e8) / run.gpt.config.n_head / (max(map(len, strings)) + 1)
    for batch in judge.by_length(strings, min(judge.pass_size(run.gpt), int(budget))):
        yield batch, run.vocabulary.pad([strings[k] for k in batch])[:, :-1].to(run.gpt.device)


def watch(gpt: model.GPT, x: Tensor, read: Callable[[int, Tensor], Any]) -> list[Any]:
    """What `read` makes of each layer's weights, which are dropped at once."""
    found = []

    def hook(layer: int, weights: Tensor) -> Tensor:
        found.append(read(layer, weights))
        return weights

    for _ in gpt.states(x, hook=hook):
        pass
    return found


def mean_by_distance(run: checkpoint.Run, strings: Sequence[Array]) -> tuple[Array, Array]:
    """The mean weight at each distance, (layers, heads, distances), and the mean weight on BOS, (layers, heads)."""
    c, lengths = run.gpt.config, np.array([len(string) for string in strings])
    total, bos = np.zeros((c.n_layer, c.n_head, lengths.max())), np.zeros((c.n_layer, c.n_head))

    def add(real: Tensor, layer: int, weights: Tensor) -> None:
        total[layer, :, : real.size(1)] += patterns.distance_sums(weights[:, :, 1:, 1:], real).cpu().numpy()
        bos[layer] += (weights[:, :, 1:, 0] * real[:, None]).sum((0, 2)).cpu().numpy()

    for batch, x in tqdm(list(batches(run, strings)), "by distance", leave=False, disable=None):
        real = torch.tensor(np.arange(x.size(1) - 1) < lengths[batch, None], device=x.device)
        watch(run.gpt, x, partial(add, real))
    pairs = np.bincount(lengths)[::-1].cumsum().cumsum()[::-1][1:]  # at distance p, the sum of max(0, length - p)
    return total / pairs, bos / lengths.sum()


@torch.inference_mode()
def statistics(s: Settings, run: checkpoint.Run, strings: Sequence[Array], labels: Sequence[cfg.Labels]) -> Results:
    """Two passes: the mean weight at each distance, then Figure 6's means of what is left."""
    by_distance, bos = mean_by_distance(run, strings)
    mean = torch.tensor(by_distance, dtype=torch.float32, device=run.gpt.device)
    panels = {name: patterns.Statistic() for name in "abc"}

    def by_cell(cells: patterns.Cells, layer: int, weights: Tensor) -> dict[str, Array]:
        return cells.sums(patterns.centre(weights[:, :, 1:, 1:], mean[layer]))

    for batch, x in tqdm(list(batches(run, strings)), "by boundary", leave=False, disable=None):
        cells = patterns.Cells([labels[k] for k in batch], s.r_max, s.r_level == "query", x.device)
        layers = watch(run.gpt, x, partial(by_cell, cells))
        for name, panel in panels.items():
            panel.add(np.stack([sums[name] for sums in layers], 1), cells.counts[name][:, 0])

    r: Results = {"by_distance": by_distance, "bos_share": bos}
    for name, panel in panels.items():
        found = r[name] = {"pairs": np.sum(panel.counts, 0)}
        peak = patterns.peak(name, found["pairs"])
        found["mean"], found["error"] = panel.averaged()
        found["by_head"], found["by_head_error"] = panel.by_head()
        found["effect"], found["effect_error"] = panel.effect(peak, ~peak)
    # (a) alone gives (b) an effect, but not if the key stays at its NT-end and only the query moves.
    effect, error = panels["b"].effect(patterns.peak("b", r["b"]["pairs"]), np.isin(np.arange(9), (3, 5)))
    return r | {"b_query": {"effect": effect, "effect_error": error}}


def head_names(run: checkpoint.Run) -> list[str]:
    return [f"{layer + 1}.{head + 1}" for layer, head in np.ndindex(run.gpt.config.n_layer, run.gpt.config.n_head)]


def block(mask: Tensor, _: int, weights: Tensor) -> Tensor:
    """The same as a logit of -inf on the masked pairs, in every head."""
    kept = weights * ~F.pad(mask, (1, 0, 1, 0))[:, None]
    return kept / kept.sum(-1, keepdim=True).clamp(min=1e-37)


def knock_out(target: int, head: int, layer: int, weights: Tensor) -> Tensor:
    return weights.index_fill(1, torch.tensor([head], device=weights.device), 0) if layer == target else weights


@torch.inference_mode()
def intervene(s: Settings, run: checkpoint.Run, strings: Sequence[Array], labels: Sequence[cfg.Labels]) -> Results:
    """The rise in KL when a level's NT-ends are hidden, or one head is silenced."""
    gpt, g, rng = run.gpt, run.g, data.random_stream(s.seed, "control")
    true, levels = exact.next_rows(g, strings), range(2, g.levels)
    heads = list(np.ndindex(gpt.config.n_layer, gpt.config.n_head))
    rises, by_level, counts, pairs = [], [], [], np.zeros(len(levels), int)
    for batch, x in tqdm(list(batches(run, strings)), "interventions", leave=False, disable=None):
        masks = [
            mask.to(x.device)
            for level in levels
            for mask in patterns.blocked_pairs([labels[k] for k in batch], level, rng)
        ]
        pairs += [int(mask.sum()) for mask in masks[::2]]
        hooks = [None, *(partial(block, mask) for mask in masks), *(partial(knock_out, *head) for head in heads)]
        columns = list(run.vocabulary.ids)
        logp = torch.stack([gpt(x, hook=hook).log_softmax(-1)[..., columns] for hook in hooks], 1).cpu().numpy()
        for k, rows in zip(batch, logp, strict=True):
            kl = judge.divergence(true[k], rows[:, : len(true[k])])  # (hooks, positions)
            rise, level = kl[1:] - kl[0], measures.passed(labels[k])[:, None] == np.arange(g.levels)
            rises.append([kl[0].mean(), *rise[: len(masks)].mean(1)])
            by_level.append(rise[len(masks) :] @ level)
            counts.append(level.sum(0)[None])
    means, blocking = np.array(rises), dict[int, Results]()
    for k, level in enumerate(levels):
        ends, control = means[:, 1 + 2 * k], means[:, 2 + 2 * k]
        found = {"ends": ends, "control": control, "difference": ends - control}
        eligible = sum(np.flatnonzero(tree.deepest[::-1] == level).sum() for tree in labels)  # queries after each
        blocking[level] = {name: judge.mean_error(values) for name, values in found.items()}
        blocking[level] |= {"pairs": pairs[k], "eligible": eligible}
    mean, error = measures.ratio(np.array(by_level), np.array(counts))
    knocked = {"heads": head_names(run), "after": measures.level_names(g), "mean": mean, "error": error}
    return {"strings": len(strings), "kl": means[:, 0].mean(), "blocking": blocking, "knock_out": knocked}


def verdict(variant: str, ours: Results, untrained: Results) -> str:
    if variant in ("pos", "uni"):
        return "control: no content"
    if math.isnan(ours["effect"]):
        return "no such pairs"
    beyond = ours["effect"] - untrained["effect"] > 3 * math.hypot(ours["effect_error"], untrained["effect_error"])
    return "shown" if beyond and ours["effect"] > 3 * ours["effect_error"] else "not shown"


# --------------------------------------------------------------------------------------- reporting


def pm(mean: float, error: float) -> str:
    return f"{mean:+.2e} ± {error:.1e}"


def effect(r: Results, who: str, claim: str) -> str:
    return pm(r[who][claim]["effect"], r[who][claim]["effect_error"])


def summary(r: Results) -> str:
    bos = report.percent(r["model"]["bos_share"].mean())
    text = f"BOS draws {bos}% of attention and is left out, as are pairs with i = j.\n"
    if r["cut_short"]:
        text += f"{r['cut_short']} strings were longer than the block, and are cut to it.\n"
    rows = [["claim", "effect ± standard error", "untrained", "verdict"]]
    rows += [[CLAIMS[k], effect(r, "model", k), effect(r, "untrained", k), r["verdicts"][k]] for k in CLAIMS]
    text += "\n" + report.table(rows)

    rows = [["level", "the heads that follow its NT-ends most, as layer.head (B)"]]
    for level, at_ends in enumerate(r["model"]["a"]["by_head"][..., 2].reshape(len(r["heads"]), -1).T, 2):
        best = [k for k in np.argsort(-at_ends)[:3] if at_ends[k] > 0]
        rows.append([str(level), ", ".join(f"{r['heads'][k]} ({at_ends[k]:+.3f})" for k in best) or "none"])
    text += "\n" + report.table(rows)

    if found := r.get("interventions"):
        rows = [["level", "its NT-ends", "matched other tokens", "difference", "pairs matched and blocked"]]
        for level, x in found["blocking"].items():
            rises = [pm(*x[name]) if x["pairs"] else "-" for name in ("ends", "control", "difference")]
            rows.append([level, *rises, f"{x['pairs']} of {x['eligible']}"])
        text += f"\nThe rise in KL, from {found['kl']:.5f} on {found['strings']} strings, when we block attention to:\n"
        text += report.table(rows)
    return text


@torch.inference_mode()
def strongest_links(run: checkpoint.Run, string: Array, by_distance: Array) -> list[tuple[int, int, float]]:
    """(query, key, excess) for the half of the queries whose strongest link, in any head, stands out most."""
    mean = torch.tensor(by_distance, dtype=torch.float32, device=run.gpt.device)
    even = 1 / torch.arange(2, len(string) + 2, device=mean.device)[:, None]  # early queries give much to every key
    x = run.vocabulary.pad([string])[:, :-1].to(mean.device)
    excess = watch(run.gpt, x, lambda layer, w: patterns.centre(w[:, :, 1:, 1:] - even, mean[layer])[0].amax(0))
    strengths, keys = torch.stack(excess).amax(0).tril(-2).cpu().max(1)
    queries = strengths.topk((len(string) + 1) // 2).indices.tolist()
    return [(j, int(keys[j]), float(strengths[j])) for j in queries if strengths[j] > 0]


def affordable(run: checkpoint.Run) -> int:
    """How many strings the interventions can take in a few seconds on a CPU, or a few minutes on a GPU."""
    passes = len(head_names(run)) + 2 * run.g.levels
    work = passes * run.g.mean_length * sum(p.numel() for p in run.gpt.parameters())
    return min(300, int((3e11 if run.gpt.device.type == "cpu" else 3e15) / work))


def study(s: Settings, run: checkpoint.Run, folder: Path) -> Results:
    g, room = run.g, run.gpt.config.block_size - 1
    whole, trees = cfg.sample_trees(g, s.num_samples, data.random_stream(s.seed, "test"))
    strings = [string[:room] for string in whole if len(string)]
    labels = [cfg.Labels(*(x[..., :room] for x in tree)) for tree in trees.labels(g).split(trees.lengths)]
    labels = [tree for tree in labels if len(tree.deepest)]
    if g.levels < 3 or len(strings) < 2:
        raise ValueError(f"{g.name} needs a level between the root and the terminals, and samples that are not empty")

    r: Results = {"grammar": g.name, "variant": run.variant, "step": run.step, "heads": head_names(run)}
    r["cut_short"] = int((trees.lengths > room).sum())
    r["model"] = statistics(s, run, strings, labels)
    r["untrained"] = statistics(s, run.untrained(), strings, labels)
    r["verdicts"] = {name: verdict(run.variant, r["model"][name], r["untrained"][name]) for name in CLAIMS}
    n = affordable(run) if s.intervene_samples is None else s.intervene_samples
    if n >= 2:
        r["interventions"] = intervene(s, run, strings[:n], labels[:n])
    elif s.intervene_samples is None:
        report.say("note: the interventions would be slow on this device: ask for them with --intervene_samples")

    title = f"{run.variant} on {g.name}, step {run.step}"
    print(f"{title}, {len(strings)} strings\n{summary(r)}")
    report.write_json(folder / "attention.json", s, r)
    figures.distances(folder / "attention_distance.png", title, r["model"]["by_distance"])
    figures.nt_ends(folder / "attention.png", title, r, s.r_level)
    figures.heads(folder / "attention_heads.png", title, r)
    if "interventions" in r:
        figures.interventions(folder / "attention_interventions.png", title, r["interventions"])
    if fitting := [string for string in whole if 0 < len(string) <= room]:
        string = min(fitting, key=lambda x: abs(len(x) - 60))
        tree, tokens = exact.parse(g, [string])[0] or [], [g.columns[t] for t in string]
        links = strongest_links(run, string, r["model"]["by_distance"])
        figures.links(folder / "attention_string.png", title, tree, tokens, links)
    return r


def attention(s: Settings) -> None:
    folders, _ = report.folders([checkpoint.load(path, causal=True).folder for path in s.ckpt], s.out_dir)
    rows = [["run", "variant", *CLAIMS]]
    for path, folder in zip(s.ckpt, folders, strict=True):
        r = study(s, checkpoint.load(path, s.device), folder)
        rows.append([path, r["variant"], *(f"{effect(r, 'model', k)} {r['verdicts'][k]}" for k in CLAIMS)])
    if len(s.ckpt) > 1:
        print(report.table(rows))


def main(argv: Sequence[str] | None = None) -> None:
    configurator.run(Settings, attention, argv)


if __name__ == "__main__":
    main()
