"""A model's hidden states at the tokens of many strings, within the memory that there is."""

import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nanocfg import cfg, checkpoint, console, exact, judge

Array = np.ndarray
KEPT = 1.2e9  # bytes: layers share a pass of the model while their states fit in this


def classes(g: cfg.Grammar) -> list[Array]:
    """The symbols that an ancestor can be, for each level 2 ... L - 1."""
    inner = np.arange(g.root, len(g.symbols))
    return [inner[g.level[inner] == level] if g.layered else inner for level in range(2, g.levels)]


@torch.no_grad()
def padded(run: checkpoint.Run, strings: Sequence[Array], layers: Sequence[int]) -> tuple[Tensor, Tensor]:
    """(layers, B, T, C) at the strings' own tokens, without BOS and EOS, and the strings' lengths."""
    lengths = torch.tensor([len(string) for string in strings], device=run.gpt.device)
    idx = run.vocabulary.pad(strings).to(run.gpt.device)
    return run.gpt.hidden(idx, layers, lengths + 2)[:, :, 1:-1], lengths


def passes(run: checkpoint.Run, strings: Sequence[Array]) -> Iterable[list[int]]:
    """The strings' numbers, in batches of like length."""
    return judge.by_length(strings, judge.pass_size(run.gpt, run.batch_mb, logits=False))


def each(run: checkpoint.Run, strings: Sequence[Array], layers: Sequence[int]) -> Iterator[tuple[int, Tensor]]:
    """Each string's number and its states (layers, tokens, C), in no set order."""
    for batch in console.progress(passes(run, strings), "states"):
        hidden, _ = padded(run, [strings[k] for k in batch], layers)
        for row, k in enumerate(batch):
            yield k, hidden[:, row, : len(strings[k])]


def end_to_end(run: checkpoint.Run, strings: Sequence[Array], layers: Sequence[int]) -> dict[int, Tensor]:
    """For each layer, the states of all the strings: (tokens, C)."""
    edges = np.cumsum([0, *map(len, strings)]).tolist()
    found = {layer: torch.empty(edges[-1], run.gpt.state_shape[1], device=run.gpt.device) for layer in layers}
    for k, hidden in each(run, strings, layers):
        for layer, x in zip(layers, hidden, strict=True):
            found[layer][edges[k] : edges[k + 1]] = x
    return found


def layer_by_layer(run: checkpoint.Run, strings: Sequence[Array], layers: Sequence[int]) -> Iterator[Tensor]:
    """Each layer's `end_to_end` states in turn. It keeps none that it has handed over, so the caller can free them."""
    layer_bytes = 4 * sum(map(len, strings)) * run.gpt.state_shape[1]
    together = max(1, int(KEPT / max(1, layer_bytes)))
    for first in range(0, len(layers), together):
        some = layers[first : first + together]
        found = end_to_end(run, strings, some)
        for layer in some:
            yield found.pop(layer)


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
