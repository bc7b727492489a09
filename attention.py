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
    import cfg, checkpoint, configurator, data, exact, judge, measures, model, patterns, report
else:
    from . import cfg, checkpoint, configurator, data, exact, judge, measures, model, patterns, report


@dataclass(frozen=True)
class Settings:
    ckpt: tuple[str, ...] = ("out/demo",)  # runs to look into
    num_samples: int = 1000  # strings for the statistics
    r_level: Literal["key", "query"] = "key"  # whose level measures the distance r: key is the paper's formula
    max_r: int = 6  # the greatest r in panel (c)
    intervene_samples: int | None = None  # strings for interventions; by default 300, or fewer for a large model
    out_dir: str | None = None  # for the results; by default the run's folder
    seed: int = 0  # for the strings
    device: str = "auto"  # cpu, cuda or mps

    def __post_init__(self) -> None:
        configurator.require(self, "num_samples", 2)
        configurator.require(self, "intervene_samples seed", 0)
        configurator.require(self, "max_r", 2, 100)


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


@torch.inference_mode()
def statistics(s: Settings, run: checkpoint.Run, strings: Sequence[Array], labels: Sequence[cfg.Labels]) -> Results:
    """Two passes: the mean weight at each distance, then Figure 6's means of what is left."""
    gpt, lengths = run.gpt, np.array([len(string) for string in strings])
    total = np.zeros((gpt.config.n_layer, gpt.config.n_head, lengths.max()))
    bos = np.zeros(total.shape[:2])

    def by_distance(n: Tensor, _: int, weights: Tensor) -> tuple[Array, Array]:
        on_bos = weights[:, :, 1:, 0] * (torch.arange(weights.size(2) - 1, device=n.device) < n[:, None, None])
        return patterns.distance_sums(weights[:, :, 1:, 1:], n).cpu().numpy(), on_bos.sum((0, 2)).cpu().numpy()

    for batch, x in tqdm(list(batches(run, strings)), "by distance", leave=False, disable=None):
        for layer, (sums, on_bos) in enumerate(
            watch(gpt, x, partial(by_distance, torch.tensor(lengths[batch], device=x.device)))
        ):
            total[layer, :, : sums.shape[1]] += sums
            bos[layer] += on_bos
    pairs = np.bincount(lengths)[::-1].cumsum().cumsum()[::-1][1:]  # at distance p, the sum of max(0, length - p)
    mean, panels = (
        torch.tensor(total / pairs, dtype=torch.float32, device=gpt.device),
        {name: patterns.Statistic() for name in "abc"},
    )

    def by_cell(cells: patterns.Cells, layer: int, weights: Tensor) -> dict[str, Array]:
        return cells.sums(patterns.centre(weights[:, :, 1:, 1:], mean[layer]))

    for batch, x in tqdm(list(batches(run, strings)), "by boundary", leave=False, disable=None):
        cells = patterns.Cells([labels[k] for k in batch], s.max_r, s.r_level == "query", gpt.device)
        layers = watch(gpt, x, partial(by_cell, cells))
        for name, panel in panels.items():
            panel.add(np.stack([sums[name] for sums in layers], 1), cells.counts[name][:, 0])
    r: Results = {"by_distance": total / pairs, "bos_share": bos / lengths.sum()}
    for name, panel in panels.items():
        counts = np.sum(panel.counts, 0)
        peak, keys = (
            patterns.peak(name, counts),
            ("effect", "effect_error", "mean", "error", "by_head", "by_head_error"),
        )
        values = (*panel.effect(peak, ~peak), *panel.averaged(), *panel.by_head())
        r[name] = dict(zip(keys, values, strict=True), pairs=counts)
        if (
            name == "b"
        ):  # (a) alone gives (b) an effect, but not if the key stays at its NT-end and only the query moves
            r["b_query"] = dict(zip(keys, panel.effect(peak, np.isin(np.arange(9), (3, 5))), strict=False))
    return r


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
    rises, by_level, counts, pairs = [], [], [], np.zeros((len(levels), 2), int)
    for batch, x in tqdm(list(batches(run, strings)), "interventions", leave=False, disable=None):
        masks = [
            mask.to(x.device)
            for level in levels
            for mask in patterns.blocked_pairs([labels[k] for k in batch], level, rng)
        ]
        pairs += np.reshape([int(mask.sum()) for mask in masks], pairs.shape)
        hooks = [None, *(partial(block, mask) for mask in masks), *(partial(knock_out, *head) for head in heads)]
        logp = (
            torch.stack([gpt(x, hook=hook).log_softmax(-1)[..., list(run.vocabulary.ids)].cpu() for hook in hooks], 1)
            .double()
            .numpy()
        )
        for k, rows in zip(batch, logp, strict=True):
            kl = judge.divergence(true[k], rows[:, : len(true[k])])  # (hooks, positions)
            rise, level = kl[1:] - kl[0], measures.passed(labels[k])[:, None] == np.arange(g.levels)
            rises.append([kl[0].mean(), *rise[: len(masks)].mean(1)])
            by_level.append(rise[len(masks) :] @ level)
            counts.append(level.sum(0)[None])
    means, blocking = np.array(rises), {}
    for k, level in enumerate(levels):
        ends, control = means[:, 1 + 2 * k], means[:, 2 + 2 * k]
        found = {"ends": ends, "control": control, "difference": ends - control}
        blocking[level] = {name: judge.mean_error(values) for name, values in found.items()} | {"pairs": pairs[k]}
    mean, error = measures.ratio(np.array(by_level), np.array(counts))
    knocked = {
        "heads": [f"{layer + 1}.{head + 1}" for layer, head in heads],
        "after": measures.level_names(g),
        "mean": mean,
        "error": error,
    }
    return {"strings": len(strings), "kl": means[:, 0].mean(), "blocking": blocking, "knock_out": knocked}


def verdict(variant: str, ours: Results, untrained: Results) -> str:
    if variant in ("pos", "uni"):
        return "control: no content"
    if math.isnan(ours["effect"]):
        return "no such pairs"
    beyond = ours["effect"] - untrained["effect"] > 3 * math.hypot(ours["effect_error"], untrained["effect_error"])
    return "shown" if beyond and ours["effect"] > 3 * ours["effect_error"] else "not shown"


# ----------------------------------------------------------------------------------------- showing


def pm(mean: float, error: float) -> str:
    return f"{mean:+.2e} ± {error:.1e}"


def draw_statistics(folder: Path, title: str, s: Settings, r: Results) -> None:
    layers, heads, distances = r["model"]["by_distance"].shape
    levels, names = (
        range(2, 2 + len(r["model"]["a"]["mean"])),
        [f"{layer + 1}.{head + 1}" for layer, head in np.ndindex(layers, heads)],
    )
    columns = min(4, layers)
    with report.figure(
        folder / "attention_distance.png",
        f"{title}: mean attention by distance",
        -(-layers // columns),
        columns,
        (3.2, 2.6),
        sharey=True,
    ) as axes:
        for ax in axes.flat[layers:]:
            ax.axis("off")
        for layer, (ax, means) in enumerate(zip(axes.flat, r["model"]["by_distance"], strict=False), 1):
            for head, mean in enumerate(means, 1):
                ax.plot(
                    np.arange(distances) + 1,
                    mean.clip(1e-6),
                    linewidth=1,
                    label=f"head {head}",
                    color=f"C{head - 1}",
                    linestyle="-" if head <= 10 else "--",
                )
            ax.set(
                title=f"layer {layer}", xlabel="1 + tokens from query back to key", ylabel="weight", ylim=(1e-4, 1.2)
            )
            report.log_scale(ax, "x")
            report.log_scale(ax, "y")
        axes[0, 0].legend(fontsize=6, ncols=1 + heads // 7)

    heading = f"{title}: attention above (red) or below (blue) its mean at that distance, in %, averaged over heads\nAn NT-end is the last token of a subtree; level 2 is next to the root; × marks no such pairs"
    with report.figure(
        folder / "attention.png", heading, 2, 3, (3.6 + 0.25 * len(levels), 1.6 + 0.17 * len(levels) ** 2), sharex="col"
    ) as axes:
        grids = {
            "a": (levels, range(-2, 3), "(a) toward NT-ends", "the NT-end's offset from the key", "its level"),
            "b": (
                [f"{level}, {k:+d}" for level in levels for k in (-1, 0, 1)],
                range(-1, 2),
                "(b) between NT-ends",
                "an NT-end's offset from the query",
                "level, an NT-end's offset from the key",
            ),
            "c": (
                [f"{q} → {k}" for q in levels for k in levels],
                range(s.max_r + 1),
                "(c) from NT-end to NT-end",
                f"distance r, in subtrees of the {s.r_level}'s level",
                "query's level → key's level",
            ),
        }
        for column, (name, (rows, ticks, label, x, y)) in enumerate(grids.items()):
            both = {who: 100 * r[who][name]["mean"].reshape(len(rows), -1) for who in ("model", "untrained")}
            reach = np.nanmax(np.abs(list(both.values())), initial=1e-9)
            for ax, (who, values) in zip(axes[:, column], both.items(), strict=True):
                ax.figure.colorbar(report.heat_map(ax, values, rows, ticks, "{:.2f}", centred=True, reach=reach))
                ax.set(title=f"{label}: {who}", xlabel=x, ylabel=y)

    with report.figure(
        folder / "attention_heads.png",
        f"{title}: each head's attention to NT-ends, above its mean at that distance",
        1,
        1,
        (6, 1.2 + 0.2 * min(33, len(names))),
    ) as ((ax,),):
        values = 100 * r["model"]["a"]["by_head"][..., 2].reshape(len(names), -1)
        ax.figure.colorbar(
            report.heat_map(ax, values, names, levels, "{:.1f}" if len(names) < 34 else None, centred=True), label="%"
        )
        ax.set(xlabel="the NT-end's level (2 is next to the root)", ylabel="layer.head")


def draw_interventions(folder: Path, title: str, r: Results) -> None:
    knocked = r["knock_out"]
    with report.figure(
        folder / "attention_interventions.png",
        f"{title}: the rise in KL, from {r['kl']:.4f} nats a token",
        1,
        2,
        (5, 1.6 + 0.18 * min(33, len(knocked["heads"]))),
    ) as ((left, right),):
        for shift, name, label in (
            (-0.2, "ends", "NT-ends of that level"),
            (0.2, "control", "other tokens at the same distances"),
        ):
            mean, error = np.array([found[name] for found in r["blocking"].values()]).T
            left.bar(np.array(list(r["blocking"])) + shift, mean, 0.4, yerr=error, label=label)
        left.set(
            title="Attention to some tokens is blocked",
            xlabel="level (2 is next to the root)",
            ylabel="nats a token",
            xticks=list(r["blocking"]),
        )
        left.legend()
        form = "{:.3f}" if len(knocked["heads"]) < 34 else None
        right.figure.colorbar(
            report.heat_map(right, knocked["mean"], knocked["heads"], knocked["after"], form, centred=True),
            label="nats a token",
        )
        right.set(title="One head is silenced", xlabel="the level of the boundary just passed", ylabel="layer.head")


@torch.inference_mode()
def draw_links(folder: Path, title: str, run: checkpoint.Run, string: Array, by_distance: Array) -> None:
    g, mean = run.g, torch.tensor(by_distance, dtype=torch.float32, device=run.gpt.device)
    x = run.vocabulary.pad([string])[:, :-1].to(run.gpt.device)
    even = 1 / torch.arange(2, len(string) + 2, device=x.device)[:, None]  # early queries give much to every key
    excess = watch(run.gpt, x, lambda layer, w: patterns.centre(w[:, :, 1:, 1:] - even, mean[layer])[0].amax(0))
    strongest, keys = torch.stack(excess).amax(0).tril(-2).cpu().max(1)
    heading = f"{title}: a string under its most probable tree\nArrows run from query to key: the strongest links of any head, above its mean at that distance"
    with report.figure(
        folder / "attention_string.png", heading, 1, 1, (max(9, min(30, 2 + 0.16 * len(string))), 5)
    ) as ((ax,),):
        report.draw_tree(ax, exact.parse(g, [string])[0] or [], [g.columns[t] for t in string])
        strengths, queries = strongest.topk((len(string) + 1) // 2)
        for strength, j in zip(strengths[strengths > 0].tolist(), queries.tolist(), strict=False):
            i, style = int(keys[j]), {"color": "C3", "linewidth": 2 * strength / float(strengths[0]), "alpha": 0.7}
            ax.annotate(
                "",
                (i, -0.15),
                (j, -0.15),
                arrowprops={
                    "arrowstyle": "->",
                    "connectionstyle": f"arc3,rad={-min(0.9, 2.5 / math.sqrt(j - i))}",
                    **style,
                },
            )
        ax.set_ylim(bottom=-0.7 * ax.get_ylim()[1])


def study(s: Settings, run: checkpoint.Run, folder: Path) -> Results:
    g, c = run.g, run.gpt.config
    whole, trees = cfg.sample_trees(g, s.num_samples, data.random_stream(s.seed, "test"))
    kept = [
        (string[: c.block_size - 1], tree)
        for string, tree in zip(whole, trees.labels(g).split(trees.lengths), strict=True)
        if len(string)
    ]
    if g.levels < 3 or len(kept) < 2:
        raise ValueError(
            f"{g.name} needs a level between the root and the terminals, and two samples that are not empty"
        )
    strings, labels = (
        [string for string, _ in kept],
        [cfg.Labels(*(x[..., : len(string)] for x in tree)) for string, tree in kept],
    )
    r: Results = {
        "grammar": g.name,
        "variant": run.variant,
        "step": run.step,
        "cut_short": int((trees.lengths >= c.block_size).sum()),
    }
    r |= {
        who: statistics(s, subject, strings, labels)
        for who, subject in (("model", run), ("untrained", run.untrained()))
    }
    r["verdicts"] = {name: verdict(run.variant, r["model"][name], r["untrained"][name]) for name in CLAIMS}

    title = f"{run.variant} on {g.name}, step {run.step}"
    print(
        f"{title}, {len(strings)} strings"
        + (f", of which {r['cut_short']} are cut to the block" if r["cut_short"] else "")
    )
    print(
        f"BOS draws {report.percent(r['model']['bos_share'].mean())}% of attention and is left out, as are pairs with i = j.\n"
    )
    rows = [
        [
            claim,
            *(pm(r[who][name]["effect"], r[who][name]["effect_error"]) for who in ("model", "untrained")),
            r["verdicts"][name],
        ]
        for name, claim in CLAIMS.items()
    ]
    print(report.table([["claim", "effect ± standard error", "untrained", "verdict"], *rows]))
    rows = []
    for level, at_ends in enumerate(np.moveaxis(r["model"]["a"]["by_head"][..., 2], 2, 0), 2):
        best = sorted(np.ndindex(at_ends.shape), key=lambda head, x=at_ends: -x[head])[:3]  # type: ignore[misc]
        rows.append(
            [
                str(level),
                ", ".join(
                    f"{layer + 1}.{head + 1} ({at_ends[layer, head]:+.3f})"
                    for layer, head in best
                    if at_ends[layer, head] > 0
                ),
            ]
        )
    print(report.table([["level", "the heads that follow its NT-ends most, as layer.head (B)"], *rows]))

    work = (c.n_layer * c.n_head + 2 * g.levels) * g.mean_length * sum(p.numel() for p in run.gpt.parameters())
    n = (
        min(300, int((3e11 if run.gpt.device.type == "cpu" else 3e15) / work))
        if s.intervene_samples is None
        else s.intervene_samples
    )
    if n >= 2:
        found = r["interventions"] = intervene(s, run, strings[:n], labels[:n])
        rows = [
            [level, *(pm(*x[name]) for name in ("ends", "control", "difference")), "{} / {}".format(*x["pairs"])]
            for level, x in found["blocking"].items()
        ]
        print(f"The rise in KL, from {found['kl']:.5f}, on {found['strings']} strings, when attention is blocked to:")
        print(report.table([["level", "its NT-ends", "matched other tokens", "difference", "pairs blocked"], *rows]))
        draw_interventions(folder, title, found)
    elif s.intervene_samples is None:
        report.say(
            "note: the interventions are skipped, as this model is large for this device: ask for them with --intervene_samples"
        )
    report.write_json(folder / "attention.json", s, r)
    draw_statistics(folder, title, s, r)
    if fitting := [string for string in whole if 0 < len(string) < c.block_size]:
        draw_links(
            folder, title, run, min(fitting, key=lambda string: abs(len(string) - 60)), r["model"]["by_distance"]
        )
    return r


def attention(s: Settings) -> None:
    folders, _ = report.folders([checkpoint.load(path, causal=True).folder for path in s.ckpt], s.out_dir)
    rows = []
    for path, folder in zip(s.ckpt, folders, strict=True):
        r = study(s, checkpoint.load(path, s.device), folder)
        rows.append(
            [
                path,
                r["variant"],
                *(f"{pm(r['model'][k]['effect'], r['model'][k]['effect_error'])} {r['verdicts'][k]}" for k in CLAIMS),
            ]
        )
    if len(rows) > 1:
        print(report.table([["run", "variant", *(f"({name})" for name in CLAIMS)], *rows]))


def main(argv: Sequence[str] | None = None) -> None:
    configurator.run(Settings, attention, argv)


if __name__ == "__main__":
    main()
