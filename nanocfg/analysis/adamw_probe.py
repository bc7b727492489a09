"""The probe as the paper fits it: all of equation 4.2 is trained with AdamW. Here `s` is probe.py's settings."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from nanocfg import cfg, checkpoint, console, data, judge, readout
from nanocfg.analysis import states

_WINDOW = 100  # steps over which accuracy is averaged to see whether it has settled


class Reading(NamedTuple):
    """What the probes of one layer and mask make of some strings."""

    key: tuple[int, str]
    batch: list[int]  # which strings
    loss: Tensor  # summed over tokens and levels
    hits: Tensor  # the ancestors that are right, averaged over levels
    guesses: tuple[Tensor, Tensor, Tensor]  # each (B, T, levels): ancestors, boundaries, and ancestors at boundaries


class Probes(torch.nn.Module):
    """For each layer and mask: the paper's G for ancestors, its G' for boundaries, and a G fitted at boundaries."""

    def __init__(self, s: Any, run: checkpoint.Run, layers: Sequence[int], masks: Sequence[str]) -> None:
        super().__init__()
        self.run = run
        self.layers = layers
        self.keys = list(product(layers, masks))
        classes = states.classes(run.g)
        self.sizes = [len(level) for level in classes]
        self.base = torch.tensor([level[0] for level in classes], device=run.gpt.device)  # each level's class 0
        width = run.gpt.state_shape[1]
        self.white = {}
        if s.whiten:
            n = math.ceil(max(4000, 10 * width) / run.g.mean_length)
            strings = cfg.sample(run.g, n, cfg.random_stream(s.seed, "whiten"), run.g.max_length)
            self.white = {layer: readout.whitener(x) for layer, x in states.end_to_end(run, strings, layers).items()}

        heads = s.heads or (16 if width >= 512 else 8)
        shape = (judge.length_limit(run.g), heads, s.position_size or 4 * heads)  # positions, H and d'

        def one_each(outputs: int) -> torch.nn.ModuleList:
            return torch.nn.ModuleList(readout.Probe(width, outputs, *shape, mask) for _, mask in self.keys)

        self.ancestor = one_each(sum(self.sizes))
        self.boundary = one_each(len(self.sizes))
        self.at_boundary = one_each(sum(self.sizes))

    def _classify(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """From logits (B, T, classes): each level's summed loss, and the likeliest symbols (B, T, levels)."""
        by_level = logits.mT.contiguous().split(self.sizes, 1)
        pairs = zip(by_level, targets.unbind(-1), strict=True)
        losses = [F.cross_entropy(x, y, ignore_index=data.IGNORE, reduction="sum") for x, y in pairs]
        return torch.stack(losses), torch.stack([x.max(1).indices for x in by_level], -1) + self.base

    def forward(self, examples: judge.Examples) -> Iterator[Reading]:
        """One pass of the model serves all the probes. They come one at a time, so that memory stays bounded."""
        device = self.run.gpt.device
        for batch in states.passes(self.run, examples.strings):
            hidden, lengths = states.padded(self.run, [examples.strings[k] for k in batch], self.layers)
            if not hidden.size(2):
                continue
            by_layer = dict(zip(self.layers, hidden, strict=True))
            for layer, (mean, matrix) in self.white.items():
                by_layer[layer] = (by_layer[layer] - mean) @ matrix

            # The labels, each (B, T, levels). Symbol 0 pads.
            labels = [examples.labels[k] for k in batch]
            symbols = pad_sequence([torch.tensor(x.symbols[1:-1].T) for x in labels], True).to(device)
            ends = pad_sequence([torch.tensor(x.boundaries[1:-1].T) for x in labels], True).to(device)
            real = symbols > 0
            targets = torch.where(real, symbols - self.base, data.IGNORE)
            end_targets = torch.where(ends, targets, data.IGNORE)
            rarity = lengths.sum() / ends.sum((0, 1)).clamp(min=1)  # so that every level's boundaries weigh the same

            for k, key in enumerate(self.keys):
                x = by_layer[key[0]]
                losses, guess = self._classify(self.ancestor[k](x, lengths), targets)
                end_losses, end_guess = self._classify(self.at_boundary[k](x, lengths), end_targets)
                odds = self.boundary[k](x, lengths)
                loss = F.binary_cross_entropy_with_logits(odds, ends.float(), real.float(), reduction="sum")
                loss = loss + losses.sum() + end_losses @ rarity
                hits = (guess == symbols).sum() / len(self.sizes)
                yield Reading(key, batch, loss, hits, (guess, odds > 0, end_guess))


def _train(s: Any, probes: Probes, without: Any) -> None:
    """Every batch is fresh, so accuracy on it is already held out."""
    g = probes.run.g
    on_cpu = probes.run.gpt.device.type == "cpu"
    size = s.batch_size or (max(4, round(1300 / g.mean_length)) if on_cpu else 60)
    window = _WINDOW * math.ceil(math.sqrt(max(1, 24 / size)))  # fewer strings a step need more steps for a steady mean
    optimizer = torch.optim.AdamW(probes.parameters(), betas=(0.9, 0.98), weight_decay=s.weight_decay, fused=True)
    end = s.max_iters
    settled = False
    hits, before = np.zeros((2, len(probes.keys)))  # for each layer and mask
    tokens = 0
    for step in console.progress(range(s.max_iters), "probes"):
        if step == end:
            break
        examples = judge.draw(g, size, cfg.random_stream(s.seed, "probe", step), without)
        for reading in probes(examples):
            (reading.loss / (size * g.mean_length)).backward()
            hits[probes.keys.index(reading.key)] += float(reading.hits)
        tokens += sum(map(len, examples.strings))
        optimizer.param_groups[0]["lr"] = s.learning_rate * min(1, 3 * (end - step) / end)
        optimizer.step()
        optimizer.zero_grad()

        # Once no probe gains any more, go on for half as long again while the rate falls.
        if (step + 1) % window == 0:
            accuracy = hits / max(1, tokens)
            if s.settle and not settled and (accuracy - before).max() < 0.002:
                end = min(end, (step + 1) * 3 // 2)
                settled = True
            before = accuracy
            hits = np.zeros_like(hits)
            tokens = 0
    if s.settle and not settled:
        console.say(f"note: the probes of step {probes.run.step} had not settled after {end} steps: raise --max_iters")


def guesses(
    s: Any, run: checkpoint.Run, layers: Sequence[int], masks: Sequence[str], test: judge.Examples, without: Any
) -> Iterator[tuple[int, str, int, list[np.ndarray]]]:
    """As solved_probe.guesses."""
    torch.manual_seed(s.seed)
    probes = Probes(s, run, layers, masks).to(run.gpt.device)
    precision = torch.get_float32_matmul_precision()
    if run.gpt.device.type == "cuda" and not s.whiten:  # TF32 is faster, but whitening would magnify its rounding
        torch.set_float32_matmul_precision("high")
    try:
        _train(s, probes, without)
    finally:
        torch.set_float32_matmul_precision(precision)

    probes.requires_grad_(False)
    for reading in probes(test):
        answers = [x.cpu().numpy() for x in reading.guesses]
        for row, k in enumerate(reading.batch):
            yield reading.key[0], reading.key[1], k, [x[row, : len(test.strings[k])].T for x in answers]
