"""Section 4: is the parse tree in the hidden states? Linear probes for ancestors and boundaries (Figures 4 and 5).

python probe.py --ckpt out/demo
python probe.py --ckpt out/demo --layers all --snapshots true
python probe.py --ckpt out/a out/b                    the comparison table
python probe.py config/probe_paper.py --ckpt out/cfg3f
"""

import math
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

if TYPE_CHECKING or not __package__:
    import cfg, checkpoint, configurator, data, exact, figures, judge, measures, readout, report
else:
    from . import cfg, checkpoint, configurator, data, exact, figures, judge, measures, readout, report


Mask = Literal["full", "tridiagonal", "diagonal"]


@dataclass(frozen=True)
class Settings:
    ckpt: tuple[str, ...] = ("out/demo",)  # runs to probe
    layers: tuple[str, ...] = ("last",)  # last, all, or numbers: 0 is the embeddings; the tables show the highest
    masks: tuple[Mask, ...] = ("full", "tridiagonal", "diagonal")  # any of these three
    snapshots: bool = False  # also probe each of the run's snapshots, with the first mask
    num_samples: int = 1000  # test strings, which no probe trains on
    save: str | None = None  # also write the test strings' hidden states and labels to this .npz
    heads: int | None = None  # H; by default 8, or 16 for a model of width 512 or more
    position_size: int | None = None  # d'; by default 4 H
    batch_size: int | None = None  # strings in a step; by default about 1300 tokens on a CPU, and 60 strings on a GPU
    max_iters: int = 3000  # the most steps
    settle: bool = True  # stop early: once accuracy has settled, let the rate fall over half as many steps again
    whiten: bool = False  # decorrelate the states first: probes then find fainter traces, in the untrained model too
    learning_rate: float = 0.01  # AdamW's, falling linearly to 0 over the last third
    weight_decay: float = 0.001  # AdamW's
    out_dir: str | None = None  # for the results; by default the run's folder
    seed: int = 0  # for the probes and their strings
    device: str = "auto"  # cpu, cuda or mps

    def __post_init__(self) -> None:
        configurator.require(self, "num_samples heads position_size batch_size max_iters", 1)
        configurator.require(self, "learning_rate weight_decay seed", 0)
        if self.save and len(self.ckpt) > 1:
            raise ValueError("--save takes one run at a time")


Array = np.ndarray
Results = dict[str, Any]
MEASURES = {
    "ancestor": "ancestors at all positions (Figure 4)",
    "ancestor_at_boundary": "ancestors at boundaries (Figure 5)",
    "boundary": "boundaries: accuracy",
    "precision": "boundaries: precision",
    "recall": "boundaries: recall",
}
WINDOW = 100  # steps over which accuracy is averaged to see whether it has settled


class Examples(NamedTuple):
    strings: list[Array]
    labels: list[cfg.Labels]


def draw(g: cfg.Grammar, n: int, rng: np.random.Generator) -> Examples:
    strings, trees = cfg.sample_trees(g, n, rng)
    return Examples(strings, trees.labels(g).split(trees.lengths))


def classes(g: cfg.Grammar) -> list[Array]:
    """The symbols that an ancestor can be, for each level 2 ... L - 1."""
    inner = np.arange(g.root, len(g.symbols))
    return [inner[g.level[inner] == level] if g.layered else inner for level in range(2, g.levels)]


def tally(labels: cfg.Labels, ancestor: Array, boundary: Array, at_boundary: Array | None = None) -> Array:
    """One string's (hits, chances) for each measure and level, from predictions of shape (levels, tokens)."""
    symbols, ends = labels.symbols[1:-1], labels.boundaries[1:-1]
    every, right = np.ones_like(ends), (ancestor if at_boundary is None else at_boundary) == symbols
    hits = [ancestor == symbols, right & ends, boundary == ends, boundary & ends, boundary & ends]
    return np.array([hits, [every, ends, every, boundary & every, ends]]).sum(-1)


def scores(tallies: Sequence[Array]) -> Results:
    """measure -> level -> fraction, and the same for the standard errors over strings."""
    mean, error = measures.ratio(*np.stack(tallies, 1))
    return {
        name + suffix: dict(enumerate(values[m].tolist(), 2))
        for m, name in enumerate(MEASURES)
        for suffix, values in (("", mean), ("_error", error))
    }


def baselines(s: Settings, g: cfg.Grammar, test: Examples) -> Results:
    """The majority class and, from the exact posteriors, the predictions that no probe can beat."""
    seen = draw(g, 500, data.random_stream(s.seed, "majority")).labels
    symbols, ends = (np.concatenate([labels[k][1:-1] for labels in seen], 1) for k in (0, 2))
    usual = np.array(
        [
            [np.bincount(x, minlength=1).argmax() for x in (row, row[end])]
            for row, end in zip(symbols, ends, strict=True)
        ]
    )
    tallies = {
        "majority": [
            tally(labels, usual[:, :1], ends.mean(1, keepdims=True) > 0.5, usual[:, 1:]) for labels in test.labels
        ]
    }
    for name, prefix in (("ceiling", False), ("prefix_ceiling", True)) if g.layered else ():
        tallies[name], levels = [], classes(g)
        for first in range(0, len(test.strings), 200):
            for k, p in enumerate(exact.posteriors(g, test.strings[first : first + 200], prefix), first):
                ancestor, at_boundary = (np.array([level[x[:, level].argmax(1)] for level in levels]) for x in p)
                boundary = np.array([p.boundary[:, level].sum(1) > 0.5 for level in levels])
                tallies[name].append(tally(test.labels[k], ancestor, boundary, at_boundary))
    results = {name: scores(found) for name, found in tallies.items()}
    for name in results.keys() - {"majority"}:  # precision and recall trade against each other: neither has a ceiling
        results[name] = {key: x for key, x in results[name].items() if not key.startswith(("precision", "recall"))}
    return results


@torch.no_grad()
def states(run: checkpoint.Run, strings: Sequence[Array], layers: Sequence[int]) -> tuple[Tensor, Tensor]:
    """(layers, B, T, C) at the strings' own tokens, without BOS and EOS, and the strings' lengths."""
    lengths = torch.tensor([len(string) for string in strings], device=run.gpt.device)
    return run.gpt.hidden(run.vocabulary.pad(strings).to(run.gpt.device), layers, lengths + 2)[:, :, 1:-1], lengths


def whiteners(s: Settings, run: checkpoint.Run, layers: Sequence[int]) -> dict[int, tuple[Tensor, Tensor]]:
    n = math.ceil(max(4000, 10 * run.gpt.config.n_embd) / run.g.mean_length)
    strings, found = cfg.sample(run.g, n, data.random_stream(s.seed, "whiten")), []
    for batch in judge.by_length(strings, judge.pass_size(run.gpt)):
        hidden, lengths = states(run, [strings[k] for k in batch], layers)
        found.append(hidden[:, torch.arange(hidden.size(2), device=hidden.device) < lengths[:, None]])
    return {layer: readout.whitener(x) for layer, x in zip(layers, torch.cat(found, 1), strict=True)}


class Reading(NamedTuple):
    """What the probes of one layer and mask make of some strings."""

    key: tuple[int, str]
    batch: list[int]  # which strings
    loss: Tensor  # summed over tokens and levels
    ancestors: Tensor  # (B, T, levels) symbols
    boundaries: Tensor  # (B, T, levels)
    hits: Tensor  # the ancestors that are right, averaged over levels


class Probes(torch.nn.Module):
    """For each layer and mask, the paper's two probes: G for ancestors and G' for boundaries."""

    def __init__(self, s: Settings, run: checkpoint.Run, layers: Sequence[int], masks: Sequence[str]) -> None:
        super().__init__()
        self.run, self.layers, self.keys = run, layers, list(product(layers, masks))
        self.sizes = [len(level) for level in classes(run.g)]
        self.base = torch.tensor([level[0] for level in classes(run.g)], device=run.gpt.device)  # each level's class 0
        self.white = whiteners(s, run, layers) if s.whiten else {}
        width, heads = run.gpt.config.n_embd, s.heads or (16 if run.gpt.config.n_embd >= 512 else 8)
        shape = (judge.length_limit(run.g), heads, s.position_size or 4 * heads)
        self.ancestor = torch.nn.ModuleList(readout.Probe(width, sum(self.sizes), *shape, m) for _, m in self.keys)
        self.boundary = torch.nn.ModuleList(readout.Probe(width, len(self.sizes), *shape, m) for _, m in self.keys)

    def forward(self, examples: Examples) -> Iterator[Reading]:
        """One pass of the model serves all the probes. They come one at a time, so that memory stays bounded."""
        device = self.run.gpt.device
        for batch in judge.by_length(examples.strings, judge.pass_size(self.run.gpt)):
            hidden, lengths = states(self.run, [examples.strings[k] for k in batch], self.layers)
            if not hidden.size(2):
                continue
            by_layer = dict(zip(self.layers, hidden, strict=True))
            for layer, (mean, matrix) in self.white.items():
                by_layer[layer] = (by_layer[layer] - mean) @ matrix
            labels = [examples.labels[k] for k in batch]
            symbols = pad_sequence([torch.tensor(x.symbols[1:-1].T) for x in labels], True).to(device)  # 0 pads
            ends = pad_sequence([torch.tensor(x.boundaries[1:-1].T) for x in labels], True).to(device)
            targets = torch.where(symbols > 0, symbols - self.base, data.IGNORE)  # (B, T, levels)
            for key, ancestor, boundary in zip(self.keys, self.ancestor, self.boundary, strict=True):
                logits = ancestor(by_layer[key[0]], lengths).mT.contiguous().split(self.sizes, 1)
                odds = boundary(by_layer[key[0]], lengths)
                loss = F.binary_cross_entropy_with_logits(odds, ends.float(), (symbols > 0).float(), reduction="sum")
                for x, y in zip(logits, targets.unbind(-1), strict=True):
                    loss = loss + F.cross_entropy(x, y, ignore_index=data.IGNORE, reduction="sum")
                guess = torch.stack([x.max(1).indices for x in logits], -1) + self.base
                yield Reading(key, batch, loss, guess, odds > 0, (guess == symbols).sum() / len(self.sizes))


def train_probes(s: Settings, probes: Probes, name: str) -> tuple[int, bool]:
    """Every batch is fresh, so accuracy on it is already held out. Returns the steps taken, and whether it settled."""
    g, end, settled = probes.run.g, s.max_iters, False
    size = s.batch_size or (max(4, round(1300 / g.mean_length)) if probes.run.gpt.device.type == "cpu" else 60)
    optimizer = torch.optim.AdamW(
        probes.parameters(), s.learning_rate, (0.9, 0.98), weight_decay=s.weight_decay, fused=True
    )
    hits, tokens, history = 0.0, 0, [0.0]
    window = WINDOW * math.ceil(math.sqrt(max(1, 24 / size)))  # fewer strings a step need more steps for a steady mean
    for step in tqdm(range(s.max_iters), name, leave=False, disable=None):
        if step == end:
            break
        examples = draw(g, size, data.random_stream(s.seed, "probe", step))
        for reading in probes(examples):
            (reading.loss / (size * g.mean_length)).backward()
            hits += float(reading.hits) / len(probes.keys)
        tokens += sum(map(len, examples.strings))
        optimizer.param_groups[0]["lr"] = s.learning_rate * min(1, 3 * (end - step) / end)
        optimizer.step()
        optimizer.zero_grad()
        if (step + 1) % window == 0:
            history.append(hits / max(1, tokens))
            hits, tokens = 0.0, 0
            if s.settle and not settled and history[-1] - history[-2] < 0.002:
                end, settled = min(end, (step + 1) * 3 // 2), True
    return end, settled


def measure(s: Settings, run: checkpoint.Run, layers: Sequence[int], masks: Sequence[str], test: Examples) -> Results:
    """Train probes on one model, and score them: {"layers": layer -> mask -> scores}."""
    torch.manual_seed(s.seed)
    probes = Probes(s, run, layers, masks).to(run.gpt.device)
    steps, settled = train_probes(s, probes, f"probes at step {run.step}")
    if s.settle and not settled:
        report.say(f"note: the probes of step {run.step} had not settled after {steps} steps: raise --max_iters")
    tallies = defaultdict(list)
    with torch.no_grad():
        for key, batch, _, ancestors, boundaries, _ in probes(test):
            for k, ancestor, boundary in zip(batch, ancestors.cpu().numpy(), boundaries.cpu().numpy(), strict=True):
                n = len(test.strings[k])
                tallies[key].append(tally(test.labels[k], ancestor[:n].T, boundary[:n].T))
    return {
        "probe_steps": steps,
        "settled": settled,
        "layers": {layer: {mask: scores(tallies[layer, mask]) for mask in masks} for layer in layers},
    }


def save_states(path: Path, run: checkpoint.Run, layers: Sequence[int], test: Examples) -> None:
    """An .npz with the strings end to end. The states are streamed into it, since they may not fit in memory."""
    g, lengths = run.g, np.array([len(string) for string in test.strings])
    labels = cfg.Labels(*(np.concatenate(parts, -1) for parts in zip(*test.labels, strict=True)))
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "wb") as file:
        np.savez(
            file, layers=layers, lengths=lengths, tokens=np.concatenate(test.strings), columns=g.columns, symbols=g.symbols,
            ancestors=labels.symbols.T, indices=labels.indices.T, boundaries=labels.boundaries.T, deepest=labels.deepest,
        )  # fmt: skip
    with zipfile.ZipFile(path, "a") as archive, archive.open("hidden.npy", "w", force_zip64=True) as entry:
        shape = (int(lengths.sum()), len(layers), run.gpt.config.n_embd)
        np.lib.format.write_array_header_1_0(entry, {"descr": "<f4", "fortran_order": False, "shape": shape})
        for first in range(0, len(lengths), 8):
            hidden, _ = states(run, test.strings[first : first + 8], layers)
            for x, n in zip(hidden.permute(1, 2, 0, 3).cpu().numpy(), lengths[first:], strict=False):
                entry.write(x[:n].astype("<f4").tobytes())
    report.say(f"wrote {path}")


# --------------------------------------------------------------------------------------- reporting


def lines(r: Results) -> dict[str, Results]:
    """The rows of a run's tables, at the highest layer probed."""
    rows = {
        f"{mask}{suffix}": found
        for who, suffix in (("model", ""), ("untrained", ", untrained"))
        for mask, found in r[who]["layers"][r["layer"]].items()
    }
    names = {
        "majority": "majority class",
        "ceiling": "ceiling given the string",
        "prefix_ceiling": "ceiling given the prefix",
    }
    return rows | {label: r[key] for key, label in names.items() if key in r}


def show(path: Path, title: str, panels: dict[str, dict[str, dict[int, float]]]) -> None:
    """Each panel (row -> level -> fraction) as a table and a heat map. Levels run from the leaves, as in the paper."""
    print(title)
    grids = {}
    for name, rows in panels.items():
        levels = sorted({level for row in rows.values() for level in row}, reverse=True)
        grid = np.array([[row.get(level, np.nan) for level in levels] for row in rows.values()])
        grids[name] = (grid, list(rows), [f"NT{level}" for level in levels])
        body = [[label, *map(report.percent, values)] for label, values in zip(rows, grid, strict=True)]
        print(report.table([[f"{name}, %", *grids[name][2]], *body]))
    figures.percentages(path, title, grids)


def probe_run(s: Settings, run: checkpoint.Run, folder: Path) -> Results:
    g, depth, first = run.g, run.gpt.config.n_layer, s.masks[0]
    choices = {"all": range(depth + 1), "last": [depth], "-1": [depth]} | {
        str(layer): [layer] for layer in range(depth + 1)
    }
    words = " ".join(s.layers).replace(",", " ").split()
    if not words or set(words) - choices.keys():
        raise ValueError(f"--layers takes last, all, or numbers from 0 to {depth}")
    if g.levels < 3 or not g.mean_length:
        raise ValueError(f"{g.name} has no level between the root and the terminals, so there is nothing to probe")
    if s.snapshots and not run.snapshots():
        raise ValueError(f"{run.folder} has no snapshots: train with --snapshot_interval")
    layers, test = (
        sorted({layer for word in words for layer in choices[word]}),
        draw(g, s.num_samples, data.random_stream(s.seed, "test")),
    )
    if s.save:
        save_states(Path(s.save), run, layers, test)
    r = {"grammar": g.name, "variant": run.variant, "step": run.step, "layer": layers[-1], **baselines(s, g, test)}
    r |= {
        who: measure(s, subject, layers, s.masks, test)
        for who, subject in (("model", run), ("untrained", run.untrained()))
    }
    if s.snapshots:
        earlier = (checkpoint.load(path, s.device) for path in run.snapshots())
        r["snapshots"] = {
            old.step: measure(s, old, layers[-1:], [first], test)["layers"][layers[-1]][first] for old in earlier
        }
    report.write_json(folder / "probe.json", s, r)

    title, rows = f"Probes of {run.variant} on {g.name}", lines(r)
    error = np.nanmax([list(row["ancestor_error"].values()) for row in rows.values()], initial=0)
    panels = {label: {name: row[key] for name, row in rows.items() if key in row} for key, label in MEASURES.items()}
    show(
        folder / "probe.png",
        f"{title}, layer {layers[-1]}, step {run.step}; standard errors in Figure 4 are at most {100 * error:.1f}",
        panels,
    )
    if not s.whiten:
        report.say("note: a probe may leave faint traces unread, most of all in the untrained model: try --whiten true")
    if len(layers) > 1:
        panels = {
            f"{who}, {mask}": {f"layer {k}": x[mask]["ancestor"] for k, x in r[who]["layers"].items()}
            for who in ("model", "untrained")
            for mask in s.masks
        }
        show(folder / "probe_layers.png", f"{title}: ancestors by layer", panels)
    if s.snapshots:
        times = {"untrained": rows[f"{first}, untrained"]} | {
            f"step {step}": found for step, found in r["snapshots"].items()
        }
        panels = {
            MEASURES[key]: {name: row[key] for name, row in times.items()}
            for key in ("ancestor", "ancestor_at_boundary")
        }
        show(folder / "probe_snapshots.png", f"{title} during training, with the {first} probe", panels)
    return r


def probe(s: Settings) -> None:
    folders, top = report.folders([checkpoint.load(path).folder for path in s.ckpt], s.out_dir)
    results = [
        probe_run(s, checkpoint.load(path, s.device), folder) for path, folder in zip(s.ckpt, folders, strict=True)
    ]
    if len(results) > 1:
        panels: dict[str, Results] = defaultdict(dict)
        for key, mask in [("ancestor", s.masks[0]), *product(["ancestor_at_boundary"], s.masks[1:] or s.masks)]:
            for path, r in zip(s.ckpt, results, strict=True):
                for row, label in ((mask, f"{r['variant']} on {r['grammar']}"), (f"{mask}, untrained", "untrained")):
                    panels[f"{MEASURES[key]}, {mask}"][f"{path}: {label}"] = lines(r)[row][key]
        show(top / "probe_compare.png", "Probes compared", panels)


def main(argv: Sequence[str] | None = None) -> None:
    configurator.run(Settings, probe, argv)


if __name__ == "__main__":
    main()
