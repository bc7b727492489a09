"""What every model is held to, ours as much as anyone's.

It must not see the future, and its cached step must give what its full pass gives. And when a run is opened,
today's code must compute what the run's did: a fingerprint of its outputs tells.
"""

import ast
import copy
import hashlib
import math
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nanocfg import cfg, configurator, data, model

# ------------------------------------------------------------------------------------ what it computes


def some_tokens(vocab_size: int, length: int) -> Tensor:
    """Two sequences of arbitrary ids, the same on every machine."""
    places = torch.arange(2 * length).view(2, -1)
    return places * (places + 3) // 2 % vocab_size


@torch.no_grad()
def _outputs(gpt: model.LanguageModel, tokens: Tensor, columns: list[int], is_rounded: bool = True) -> Tensor:
    """Log probabilities, from the weights as a file in float16 would hold them. So such a file gives the very same."""
    gpt = copy.deepcopy(gpt).eval()
    for weight in gpt.state_dict().values():
        if is_rounded and weight.is_floating_point():
            weight.copy_(weight.clamp(-65504, 65504).half())
    return gpt(tokens.long().to(gpt.device)).log_softmax(-1)[..., columns].float().cpu()


def fingerprint(gpt: model.LanguageModel, g: cfg.Grammar, v: data.Vocabulary) -> dict[str, Any]:
    """The model's outputs along whole blocks of the grammar's strings, and those blocks."""
    size = gpt.config.block_size
    rng = cfg.random_stream(0, "fingerprint")
    rows = []
    for _ in range(min(8, math.ceil(256 / size))):
        strings = cfg.sample(g, math.ceil(size / (g.mean_length + 1)), rng, cfg.MAX_LENGTH)
        text = np.concatenate([[v.bos, *v.to_model[string]] for string in strings])
        rows.append(np.resize(text, size))  # repeated, if it falls short
    tokens = torch.tensor(np.array(rows), dtype=torch.int32)
    columns = list(v.ids[:16])
    return {"tokens": tokens, "columns": columns, "logp": _outputs(gpt, tokens, columns), "tolerance": 1e-3}


def mismatch(gpt: model.LanguageModel, saved: dict[str, Any]) -> float:
    """How far the model is from a fingerprint. Up to 1, that is the rounding of another CPU or a GPU."""
    logp = _outputs(gpt, saved["tokens"], saved["columns"], saved.get("is_rounded", True)).clamp(min=-30)
    expected = saved["logp"].float().clamp(min=-30)
    gaps = (logp - expected).abs() / (1 + expected.abs())
    return float(gaps.nan_to_num(math.inf).max()) / saved["tolerance"]


def checksum(weights: Iterable[Tensor]) -> str:
    return f"{sum(zlib.crc32(w.detach().float().numpy().tobytes()) for w in weights) % 2**32:08x}"


def _syntax(node: Any) -> Any:
    """A syntax tree as plain lists, without docstrings, and without the empty fields that later Pythons add."""
    if isinstance(node, list):
        return [_syntax(x) for x in node if not (isinstance(x, ast.Expr) and isinstance(x.value, ast.Constant))]
    if isinstance(node, ast.AST):
        return [type(node).__name__, *([name, _syntax(x)] for name, x in ast.iter_fields(node) if x not in (None, []))]
    return node


def code_hash(*files: str | Path | None) -> str:
    """Of what these files say, comments and docstrings aside. It sees edits that change no output, as to the loop."""
    trees = [_syntax(ast.parse(Path(file).read_bytes())) for file in files if file]
    return hashlib.sha256(repr(trees).encode()).hexdigest()[:12]


# ------------------------------------------------------------------------------------- checking it


def _close(a: Tensor, b: Tensor, tolerance: float) -> bool:
    """Whether two sets of logits agree, as a share of their spread."""
    a, b = a.log_softmax(-1).clamp(min=-30), b.log_softmax(-1).clamp(min=-30)
    return not bool((a - b).abs().max() > tolerance * (a.std() + 1e-2))


@torch.no_grad()
def check(gpt: model.LanguageModel, ids: Tensor) -> None:
    """Refuse a causal model whose outputs have the wrong shape, or depend on what it should not see. It is fed `ids`."""
    c = gpt.config
    choices = some_tokens(c.vocab_size, c.block_size) % len(ids)
    idx, others = ids[choices].to(gpt.device), ids.roll(1)[choices].to(gpt.device)
    gpt = copy.deepcopy(gpt).eval()
    logits = gpt(idx)
    if not isinstance(logits, Tensor) or logits.shape != (*idx.shape, c.vocab_size):
        found = f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
        raise configurator.Mistake(f"{gpt.name}: forward must return logits alone, (B, T, {c.vocab_size}), not {found}")

    with torch.random.fork_rng(devices=[]):
        # Weights that start at 0 would hide a fault, so shake them.
        torch.manual_seed(0)
        for p in gpt.parameters():
            p.add_(torch.randn_like(p), alpha=0.05)

        def outputs(tokens: Tensor) -> Tensor:
            torch.manual_seed(0)  # the same dropout each time
            return copy.deepcopy(gpt)(tokens)

        for mode in ("eval", "train"):  # batch norm leaks only in training
            gpt.train(mode == "train")
            whole = outputs(idx)
            for cut in sorted({1, min(c.block_size // 2 | 1, c.block_size - 1), c.block_size - 1}):
                changed = torch.cat([idx[:, :cut], others[:, cut:]], 1)
                leaks = not _close(whole[:, :cut], outputs(changed)[:, :cut], 1e-4)
                if mode == "eval":  # a sequence's length would give away when its string ends
                    leaks = leaks or not _close(whole[:, :cut], outputs(idx[:, :cut].contiguous()), 3e-3)
                if leaks:
                    cause = f"in {mode} mode, its first {cut} of {c.block_size} outputs depend on the tokens after them"
                    cure = "mask its attention, pad convolutions on the left, and normalise each position alone"
                    raise configurator.Mistake(f"{gpt.name} can see the future: {cause}: {advice(gpt, cure)}")
    check_step(gpt.eval(), ids)


@torch.no_grad()
def check_step(gpt: model.LanguageModel, ids: Tensor) -> None:
    """A cache that is wrong would lower the accuracy without a sign. Try a few steps at each end of the block."""
    if not callable(getattr(getattr(gpt, "net", gpt), "step", None)):
        return
    size = gpt.config.block_size
    idx = ids[some_tokens(gpt.config.vocab_size, size) % len(ids)].to(gpt.device)
    whole = gpt(idx)
    for first in {min(3, size - 1), max(1, size - 4)}:
        end = min(size, first + 9)
        cache = model.Cache(end)
        stepped = [gpt.next_logits(part, cache) for part in (idx[:, :first], *idx[:, first:end].split(1, 1))]
        if not _close(whole[:, first - 1 : end], torch.stack(stepped, 1), 3e-3):
            cure = "whatever a layer reads of earlier tokens must come from the cache. docs/forking.md shows how"
            if not isinstance(gpt, model.GPT):
                cure = advice(gpt, "mend it, or generate without a cache (docs/models.md)")
            raise configurator.Mistake(f"{gpt.name}: a cached step gives other logits than forward: {cure}")


@torch.no_grad()
def check_function(logits: torch.nn.Module, v: data.Vocabulary, length: int, device: torch.device) -> int:
    """What `check` can ask of a function that cannot be copied, and may run in bfloat16. Returns its number of ids."""
    idx = v.in_strings[some_tokens(len(v.in_strings), length)].to(device)
    whole = logits(idx)
    if not isinstance(whole, Tensor) or whole.shape[:-1] != idx.shape or whole.size(-1) < v.size:
        found = f"shape {tuple(whole.shape)}" if isinstance(whole, Tensor) else f"a {type(whole).__name__}"
        raise configurator.Mistake(f"the function must return logits alone, (B, T, {v.size} or more), not {found}")
    if whole.min() >= 0 and (whole.sum(-1) - 1).abs().max() < 0.01:
        raise configurator.Mistake("the function returns probabilities: return the logits, or their logarithms")
    if not _close(whole.float(), logits(idx).float(), 1e-2):
        raise configurator.Mistake("the function gives other logits each time: turn dropout off, by model.eval()")
    cut = length // 2
    if not _close(whole[:, :cut].float(), logits(idx[:, :cut].contiguous()).float(), 0.1):
        raise configurator.Mistake("the function can see the future: its logits depend on the tokens after them")
    return whole.size(-1)


def advice(gpt: model.LanguageModel, cure: str) -> str:
    """A cure that only the author of the model's code can apply."""
    return cure if gpt.file else "nanoCFG cannot do this with that architecture"
