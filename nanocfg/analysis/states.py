"""A model's hidden states at the tokens of many strings, within the memory that there is."""

import math
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nanocfg import cfg, checkpoint, configurator, console, exact, judge, readout

Array = np.ndarray
KEPT = 1.2e9  # bytes: layers share a pass of the model while their states fit in this

# All that a probe needs of a model. For strings and layers it yields a batch at a time: which of the strings,
# and their states (layers, B, T, C), from each string's first token on and padded on the right.
States = Callable[[Sequence[Array], Sequence[int]], Iterable[tuple[list[int], Tensor]]]


@torch.no_grad()
def padded(run: checkpoint.Run, strings: Sequence[Array], layers: Sequence[int]) -> tuple[Tensor, Tensor]:
    """(layers, B, T, C) at the strings' own tokens, without BOS and EOS, and the strings' lengths."""
    lengths = torch.tensor([len(string) for string in strings], device=run.gpt.device)
    idx = run.vocabulary.pad(strings).to(run.gpt.device)
    return run.gpt.hidden(idx, layers, lengths + 2)[:, :, 1:-1], lengths


def passes(run: checkpoint.Run, strings: Sequence[Array]) -> Iterable[list[int]]:
    """The strings' numbers, in batches of like length."""
    return judge.by_length(strings, judge.pass_size(run.gpt, run.batch_mb, logits=False))


def of_run(run: checkpoint.Run) -> States:
    def states(strings: Sequence[Array], layers: Sequence[int]) -> Iterator[tuple[list[int], Tensor]]:
        batches = list(passes(run, strings))
        for batch in console.progress(batches, "states") if len(batches) > 3 else batches:
            yield batch, padded(run, [strings[k] for k in batch], layers)[0]

    return states


def each_once(batches: Iterable[tuple[Any, Any]], n: int) -> Iterator[tuple[list[int], Any]]:
    """Someone else's batches, which must cover n strings."""
    given = []
    for which, found in batches:
        batch = [int(k) for k in which]
        given += batch
        yield batch, found
    if sorted(given) != list(range(n)):
        raise configurator.Mistake("the function must yield each string once, by its number among those it was given")


def checked(theirs: States) -> States:
    """Someone else's function, held to that form. States that are one token off would give a wrong score in silence."""

    @torch.no_grad()
    def states(strings: Sequence[Array], layers: Sequence[int]) -> Iterator[tuple[list[int], Tensor]]:
        for batch, hidden in each_once(theirs(strings, list(layers)), len(strings)):
            shape = (len(layers), len(batch), max(len(strings[k]) for k in batch))
            if hidden.dim() != 4 or hidden.shape[:3] != shape:
                cause = f"states gave the shape {tuple(hidden.shape)} where (layers, B, T) is {shape}"
                raise configurator.Mistake(f"{cause}: give (layers, B, T, C), without the states of BOS and EOS")
            yield batch, hidden.detach().float()

    return states


def example(states: States, layers: Sequence[int]) -> Tensor:
    """One state, which shows their width and their device."""
    ((_, hidden),) = states([np.ones(1, np.int64)], layers[:1])
    return hidden[0, 0, 0]


def each(states: States, strings: Sequence[Array], layers: Sequence[int]) -> Iterator[tuple[int, Tensor]]:
    """Each string's number and its states (layers, tokens, C), in no set order."""
    for batch, hidden in states(strings, layers):
        for row, k in enumerate(batch):
            yield k, hidden[:, row, : len(strings[k])]


def end_to_end(states: States, strings: Sequence[Array], layers: Sequence[int]) -> dict[int, Tensor]:
    """For each layer, the states of all the strings: (tokens, C)."""
    edges = np.cumsum([0, *map(len, strings)]).tolist()
    like = example(states, layers)
    found = {layer: like.new_empty(edges[-1], len(like), dtype=torch.float32) for layer in layers}
    for k, hidden in each(states, strings, layers):
        for layer, x in zip(layers, hidden, strict=True):
            found[layer][edges[k] : edges[k + 1]] = x
    return found


def layer_by_layer(states: States, strings: Sequence[Array], layers: Sequence[int]) -> Iterator[Tensor]:
    """Each layer's `end_to_end` states in turn. It keeps none that it has handed over, so the caller can free them."""
    layer_bytes = 4 * sum(map(len, strings)) * len(example(states, layers))
    together = max(1, int(KEPT / max(1, layer_bytes)))
    for first in range(0, len(layers), together):
        some = layers[first : first + together]
        found = end_to_end(states, strings, some)
        for layer in some:
            yield found.pop(layer)


class Pool:
    """One layer's states of some strings, to take a regression's cases from. They are large, so it whitens them in place."""

    def __init__(self, hidden: Tensor, strings: Sequence[Array], windows: list[readout.Window], seed: int) -> None:
        lengths = np.array([len(string) for string in strings])
        self.windows = windows
        self.luck = cfg.random_stream(seed, "positions").random(len(hidden))
        kept_back = math.ceil(readout.CHECKED * len(lengths))
        self.checks = np.arange(len(hidden)) >= lengths[:-kept_back].sum()  # (tokens,) the last strings

        self.mean, self.matrix = readout.whitener(hidden[:: 1 + len(hidden) // 50_000], readout.FLOOR)
        for block in hidden.split(4096):
            block[:] = (block - self.mean) @ self.matrix
        self.means = readout.Windows(hidden, torch.tensor(lengths, device=hidden.device), overwrite=True)

    def sampled(self, y: Array, chance: Array) -> readout.Cases:
        """Take each token with its `chance`, weighted by 1 / chance so that the loss is that of all of them."""
        chosen = np.flatnonzero(self.luck < chance)
        if not len(chosen):
            raise configurator.Mistake("too few of the fitting strings have tokens: raise --fit_samples")
        weight = 1 / chance[chosen]
        device = self.mean.device
        return readout.Cases(
            self.means.at(torch.tensor(chosen, device=device), self.windows),
            torch.tensor(y[:, chosen], dtype=torch.long, device=device),
            torch.tensor(weight / weight.sum(), dtype=torch.float32, device=device),
        )

    def is_on_both_sides(self, marks: Array) -> bool:
        """Whether some of these tokens are among those to fit, and some among the checks."""
        return bool(marks[self.checks].any() and marks[~self.checks].any())

    def split(self, y: Array, chance: Array) -> tuple[readout.Cases, readout.Cases]:
        """The cases to fit and those that choose the penalty, for the answers y (questions, tokens)."""
        return self.sampled(y, chance * ~self.checks), self.sampled(y, (2 * chance).clip(max=1) * self.checks)


def save(path: Path, run: checkpoint.Run, layers: Sequence[int], test: judge.Examples) -> None:
    """An .npz with the strings end to end. The states are streamed into it, since they may not fit in memory."""
    lengths = np.array([len(string) for string in test.strings])
    labels = cfg.Labels.joined(test.labels)
    arrays: dict[str, Any] = {"layers": layers, "lengths": lengths, "tokens": np.concatenate(test.strings)}
    arrays |= {"columns": run.g.columns, "symbols": run.g.symbols, "deepest": labels.deepest}
    arrays |= {"ancestors": labels.symbols.T, "indices": labels.indices.T, "boundaries": labels.boundaries.T}
    if run.g.layered:
        found = exact.posteriors(run.g, test.strings, prefix=True)
        arrays["posteriors"] = np.concatenate([p.ancestor for p in found], dtype=np.float32)

    rows = max(1, judge.pass_size(run.gpt, run.batch_mb, logits=False) // (lengths.max() + 2))
    with cfg.replacing_file(path) as new:
        with open(new, "wb") as file:
            np.savez(file, **arrays)
        with zipfile.ZipFile(new, "a") as archive, archive.open("hidden.npy", "w", force_zip64=True) as entry:
            shape = (int(lengths.sum()), len(layers), run.gpt.state_shape[1])
            np.lib.format.write_array_header_1_0(entry, {"descr": "<f4", "fortran_order": False, "shape": shape})
            for first in range(0, len(lengths), rows):
                hidden, _ = padded(run, test.strings[first : first + rows], layers)
                by_string = hidden.permute(1, 2, 0, 3).cpu().numpy()  # (B, T, layers, C)
                for x, n in zip(by_string, lengths[first:], strict=False):
                    entry.write(x[:n].astype("<f4").tobytes())
    console.say(f"wrote {path}")
