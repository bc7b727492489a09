"""Section 5: does attention look like dynamic programming (Figure 6), and does the model depend on it?

python attention.py --ckpt out/demo
python attention.py --ckpt out/a out/b                the verdicts side by side
"""

import math
from collections import Counter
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
    batch_mb: float | None = None  # memory for one batch; by default 200 on a CPU, and a quarter of a GPU's

    def __post_init__(self) -> None:
        configurator.require(self, "batch_mb", 1)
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
    """(which strings, BOS and their tokens), a pass at a time."""
    for batch in judge.by_length(strings, judge.pass_size(run.gpt, run.batch_mb)):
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
    c = run.gpt.config
    lengths = np.array([len(string) for string in strings])
    total = np.zeros((c.n_layer, c.n_head, lengths.max()))
    bos = np.zeros((c.n_layer, c.n_head))

    def add(real: Tensor, layer: int, weights: Tensor) -> None:
        total[layer, :, : real.size(1)] += patterns.distance_sums(weights[:, :, 1:, 1:], real).cpu().numpy()
        bos[layer] += (weights[:, :, 1:, 0] * real[:, None]).sum((0, 2)).cpu().numpy()

    for batch, x in tqdm(list(batches(run, strings)), "by distance", leave=False, disable=None):
        real = torch.tensor(np.arange(x.size(1) - 1) < lengths[batch, None], device=x.device)
        watch(run.gpt, x, partial(add, real))
    pairs = np.array([(lengths - distance).clip(0).sum() for distance in range(lengths.max())])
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
    query_moved = np.zeros((3, 3), bool)  # (the key's offset, the query's), each -1, 0 or 1
    query_moved[1, [0, 2]] = True
    effect, error = panels["b"].effect(patterns.peak("b", r["b"]["pairs"]), query_moved.ravel())
    return r | {"b_query": {"effect": effect, "effect_error": error}}


def head_names(run: checkpoint.Run) -> list[str]:
    return [f"{layer + 1}.{head + 1}" for layer, head in np.ndindex(run.gpt.config.n_layer, run.gpt.config.n_head)]


def block(mask: Tensor, _: int, weights: Tensor) -> Tensor:
    """The same as a logit of -inf on the masked pairs, in every head."""
    kept = weights * ~F.pad(mask, (1, 0, 1, 0))[:, None]
    return kept / kept.sum(-1, keepdim=True).clamp(min=1e-37)


def knock_out(target: int, head: int, layer: int, weights: Tensor) -> Tensor:
    return weights.index_fill(1, torch.tensor([head], device=weights.device), 0) if layer == target else weights


def _in_layer(target: int, hook: model.Hook) -> model.Hook:
    return lambda layer, weights: hook(layer, weights) if layer == target else weights


def _contrast(rises: Array) -> Results:
    """Means and errors, from each string's rise in KL with the NT-ends blocked and with the control: (strings, 2)."""
    ends, control = rises.T
    found = {"ends": ends, "control": control, "difference": ends - control}
    return {name: judge.mean_error(values) for name, values in found.items()}


def _kl_by_position(run: checkpoint.Run, x: Tensor, true: Sequence[Array], hook: model.Hook | None) -> list[Array]:
    logp = run.gpt(x, hook=hook).log_softmax(-1)[..., list(run.vocabulary.ids)].cpu().numpy()
    return [judge.divergence(rows, ours[: len(rows)]) for rows, ours in zip(true, logp, strict=True)]


@torch.inference_mode()
def intervene(s: Settings, run: checkpoint.Run, strings: Sequence[Array], labels: Sequence[cfg.Labels]) -> Results:
    """The rise in KL when a level's NT-ends are hidden, from all layers or from one; or when one head is silenced."""
    g = run.g
    n_layer = run.gpt.config.n_layer
    rng = data.random_stream(s.seed, "control")
    true = exact.next_rows(g, strings)
    levels = range(2, g.levels)
    heads = list(np.ndindex(n_layer, run.gpt.config.n_head))
    passed = [measures.passed(tree) for tree in labels]

    intact = np.zeros(len(strings))
    blocked = {level: np.zeros((1 + n_layer, len(strings), 2)) for level in levels}  # all layers first, then each
    pairs = dict.fromkeys(levels, 0)
    silenced = np.zeros((len(strings), len(heads), g.levels))  # summed by the boundary just passed
    for batch, x in tqdm(list(batches(run, strings)), "interventions", leave=False, disable=None):
        kl_with = partial(_kl_by_position, run, x, [true[k] for k in batch])
        before = kl_with(None)
        intact[batch] = [kl.mean() for kl in before]

        # Block each level's NT-ends, and then its control.
        for level in levels:
            masks = patterns.blocked_pairs([labels[k] for k in batch], level, rng)
            pairs[level] += int(masks[0].sum())
            for side, mask in enumerate(masks):
                everywhere = partial(block, mask.to(x.device))
                hooks: list[model.Hook] = [everywhere, *(_in_layer(layer, everywhere) for layer in range(n_layer))]
                for where, hook in enumerate(hooks):
                    blocked[level][where, batch, side] = [kl.mean() for kl in kl_with(hook)] - intact[batch]

        # Silence each head.
        for h, head in enumerate(heads):
            for k, old, new in zip(batch, before, kl_with(partial(knock_out, *head)), strict=True):
                silenced[k, h] = np.bincount(passed[k], new - old, g.levels)

    blocking = {}
    for level, rises in blocked.items():
        eligible = sum(np.flatnonzero(tree.deepest[::-1] == level).sum() for tree in labels)  # queries after each
        by_layer = {layer: _contrast(rises[layer]) for layer in range(1, n_layer + 1)}
        blocking[level] = _contrast(rises[0]) | {"pairs": pairs[level], "eligible": eligible, "by_layer": by_layer}
    counts = np.array([np.bincount(boundaries, minlength=g.levels) for boundaries in passed])
    mean, error = measures.ratio(silenced, counts[:, None])
    knocked = {"heads": head_names(run), "after": measures.level_names(g), "mean": mean, "error": error}
    return {"strings": len(strings), "kl": intact.mean(), "blocking": blocking, "knock_out": knocked}


def verdict(variant: str, ours: Results, untrained: Results) -> str:
    if variant in model.VARIANTS and not model.VARIANTS[variant].content:
        return "control: no content"
    if math.isnan(ours["effect"]):
        return "no such pairs"
    if math.isnan(ours["effect_error"]):
        return "too few strings"
    beyond = ours["effect"] - untrained["effect"] > 3 * math.hypot(ours["effect_error"], untrained["effect_error"])
    return "shown" if beyond and ours["effect"] > 3 * ours["effect_error"] else "not shown"


# --------------------------------------------------------------------------------------- reporting


def pm(mean: float, error: float) -> str:
    return report.plus_minus(mean, error, "+.2e", ".1e")


def effect(r: Results, who: str, claim: str) -> str:
    return pm(r[who][claim]["effect"], r[who][claim]["effect_error"])


def _best_heads(r: Results) -> str:
    rows = [["level", "the heads that follow its NT-ends most, as layer.head (B)"]]
    at_ends = r["model"]["a"]["by_head"][..., 2].reshape(len(r["heads"]), -1)  # (heads, levels) at offset 0
    for level, excess in enumerate(at_ends.T, 2):
        best = [k for k in np.argsort(-excess)[:3] if excess[k] > 0]
        rows.append([str(level), ", ".join(f"{r['heads'][k]} ({excess[k]:+.3f})" for k in best) or "none"])
    return report.table(rows)


def _blocking_tables(found: Results) -> str:
    text = f"The rise in KL, from {found['kl']:.5f} on {found['strings']} strings, when we block attention to:\n"
    rows = [["level", "its NT-ends", "matched other tokens", "difference", "pairs matched and blocked"]]
    for level, x in found["blocking"].items():
        rises = [pm(*x[name]) if x["pairs"] else "-" for name in ("ends", "control", "difference")]
        rows.append([level, *rises, f"{x['pairs']} of {x['eligible']}"])
    text += report.table(rows)

    text += "\nThe difference when they are blocked in one layer alone:\n"
    by_level = list(found["blocking"].values())
    rows = [["layer", *(f"level {level}" for level in found["blocking"])]]
    for layer in by_level[0]["by_layer"]:
        rows.append([layer, *(pm(*x["by_layer"][layer]["difference"]) if x["pairs"] else "-" for x in by_level)])
    return text + report.table(rows)


def summary(r: Results) -> str:
    bos = report.percent(r["model"]["bos_share"].mean())
    notes = f"BOS draws {bos}% of attention and is left out, as are pairs with i = j.\n"
    if r["cut_short"]:
        notes += f"{r['cut_short']} strings were longer than the block, and are cut to it.\n"
    rows = [["claim", "effect ± standard error", "untrained", "verdict"]]
    rows += [[CLAIMS[k], effect(r, "model", k), effect(r, "untrained", k), r["verdicts"][k]] for k in CLAIMS]
    parts = [notes, report.table(rows), _best_heads(r)]
    if "interventions" in r:
        parts.append(_blocking_tables(r["interventions"]))
    return "\n".join(parts)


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
    """How many strings the interventions can take in under a minute on a CPU, or a few minutes on a GPU."""
    passes = len(head_names(run)) + 2 * (run.g.levels - 2) * (1 + run.gpt.config.n_layer)
    work = passes * run.g.mean_length * sum(p.numel() for p in run.gpt.parameters())
    return min(300, int((5e11 if run.gpt.device.type == "cpu" else 3e15) / work))


def study(s: Settings, run: checkpoint.Run, folder: Path) -> Results:
    g = run.g
    room = run.gpt.config.block_size - 1
    whole, trees = cfg.sample_trees(g, s.num_samples, data.random_stream(s.seed, "test"))
    strings, labels = [], []
    for string, tree in zip(whole, trees.labels(g).split(trees.lengths), strict=True):
        if len(string):
            strings.append(string[:room])
            labels.append(cfg.Labels(*(field[..., :room] for field in tree)))
    if g.levels < 3 or len(strings) < 2:
        raise configurator.Mistake(
            f"{g.name} needs a level between the root and the terminals, and samples that are not empty"
        )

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
        (parsed,) = exact.parse(g, [string])
        tokens = [g.columns[t] for t in string]
        links = strongest_links(run, string, r["model"]["by_distance"])
        figures.links(folder / "attention_string.png", title, parsed or [], tokens, links)
    return r


def _over_seeds(results: Sequence[Results], claim: str) -> str:
    if len(results) == 1:
        return f"{effect(results[0], 'model', claim)} {results[0]['verdicts'][claim]}"
    mean, spread = report.spread([r["model"][claim]["effect"] for r in results])
    verdicts = Counter(r["verdicts"][claim] for r in results)
    return pm(mean, spread) + " " + ", ".join(f"{name} ({count})" for name, count in verdicts.items())


def attention(s: Settings) -> None:
    runs = checkpoint.load_all(s.ckpt, True, batch_mb=s.batch_mb)
    for run in runs:
        checkpoint.require_our_gpt(run, "attention.py")
    folders, _ = report.folders([run.folder for run in runs], s.out_dir)
    results = [study(s, run, folder) for run, folder in zip(checkpoint.in_turn(runs, s.device), folders, strict=True)]
    if len(runs) > 1:
        groups = report.groups(runs)
        rows = [["model", *CLAIMS]]
        for group in groups:
            rows.append([group.label, *(_over_seeds([results[k] for k in group.members], claim) for claim in CLAIMS)])
        print(report.table(rows) + (f"With several seeds, {report.SPREAD}" if len(groups) < len(runs) else ""))


def main(argv: Sequence[str] | None = None) -> None:
    configurator.run(Settings, attention, argv)


if __name__ == "__main__":
    main()
