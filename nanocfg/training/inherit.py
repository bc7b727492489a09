"""A new run that is not simply our GPT from scratch: with other weights, another class, or GPT-2's vocabulary.

Here `s` is train.py's settings, and `asked` the fields of GPTConfig that they ask for.
"""

import zlib
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import torch

from nanocfg import cfg, checkpoint, configurator, console, data, history, model
from nanocfg.training import huggingface, nanogpt, own_model, token_ids


def from_elsewhere(s: Any, g: cfg.Grammar, asked: dict[str, Any]) -> checkpoint.Run:
    if s.objective == "masked" and (s.model or s.tokenizer == "gpt2"):
        raise configurator.Mistake("an encoder is our GPT with a MASK token: leave out --model and --tokenizer")

    parent = None
    before: list[history.Leg] = []
    if s.init_from == "scratch":
        gpt, v = _fresh(s, g, asked)
    else:
        source, v, moves, before = _source(s, g, asked)
        parent = f"{sum(zlib.crc32(p.detach().numpy().tobytes()) for p in source.parameters()) % 2**32:08x}"
        gpt = _copy(s, source, replace(_config(s, asked, source), vocab_size=v.size), moves)

    # A flag that the model does not obey is refused. Any other setting gives way, and the run records what is true.
    built = asdict(gpt.config)
    typed = configurator.typed(s)
    true = {}
    for key in asked.keys() & asdict(s).keys():
        is_typed = key in typed or ("size" in typed and key in ("n_layer", "n_head", "n_embd") and not getattr(s, key))
        if built.get(key) != asked[key]:
            if is_typed:
                has = f"has {key} {built[key]!r}" if key in built else f"takes no {key}"
                flag = key if key in typed else "size"
                raise configurator.Mistake(f"{s.model or s.init_from} {has}, and keeps its architecture: drop --{flag}")
            true[key] = built.get(key, getattr(type(s), key))
    if true.keys() & {"n_layer", "n_head", "n_embd"}:
        true["size"] = type(s).size
    if parent:
        console.say(f"the architecture is that of {s.init_from}: {gpt.config}")
    return checkpoint.Run(g, v, gpt, asdict(s) | true, 0, [], kept=sorted(true), parent=parent, before=before)


def _fresh(s: Any, g: cfg.Grammar, asked: dict[str, Any]) -> tuple[Any, data.Vocabulary]:
    if s.ids:
        raise configurator.Mistake("--ids are those of someone else's model: give its --init_from")
    v = huggingface.vocabulary(g) if s.tokenizer == "gpt2" else data.Vocabulary.compact(g)
    asked["vocab_size"] = v.size
    torch.manual_seed(s.seed)
    if not s.model:
        return model.GPT(model.GPTConfig(**asked)), v
    shape = {field.name: asked[field.name] for field in fields(own_model.Config)}
    return own_model.build(s.model, own_model.Config(**shape)), v


def _source(
    s: Any, g: cfg.Grammar, asked: dict[str, Any]
) -> tuple[Any, data.Vocabulary, dict[int, int], list[history.Leg]]:
    """The model of init_from; the new run's vocabulary; if that is another, new id -> old id; and its training so far."""
    path = Path(s.init_from)
    file = path / "ckpt.pt" if path.is_dir() else path
    is_elsewhere = not (path.exists() or path.is_absolute() or path.parts[0] in ("pretrained", "out"))
    is_on_the_hub = is_elsewhere and len(path.parts) <= 2 and path.suffix != ".pt"
    if file.is_file() and "model_args" in (saved := checkpoint.read(file)):
        gpt, declared = nanogpt.source(s, g, saved, file)
    elif is_on_the_hub or (any(path.glob("*config.json")) and not file.is_file()):
        for weights in [*path.glob("*.safetensors"), *path.glob("pytorch_model*.bin")]:
            checkpoint.require_whole(weights)
        gpt, declared = huggingface.source(s, g, asked["block_size"])
    else:
        old = checkpoint.load(s.init_from, models=[s.model] if s.model else [], edited=True)
        return old.gpt, *_carried_over(s, g, old), old.legs
    v = token_ids.checked(g, gpt, declared, s.ids, s.init_from)
    if s.tokenizer == "gpt2" and v.size <= huggingface.END_OF_TEXT:
        raise configurator.Mistake(f"{s.init_from} keeps its own tokenizer: drop --tokenizer")
    return gpt, v, {}, []


def _carried_over(s: Any, g: cfg.Grammar, old: checkpoint.Run) -> tuple[data.Vocabulary, dict[int, int]]:
    was = old.vocabulary
    if s.ids:
        raise configurator.Mistake(f"{s.init_from} is a run, which knows its ids: drop --ids")

    # A model that came with a vocabulary of its own keeps it.
    has_gpt2s = (was.size, was.bos) == (huggingface.END_OF_TEXT + 1, huggingface.END_OF_TEXT)
    if old.g.columns == g.columns and (s.tokenizer == "compact" or has_gpt2s):
        return was, {}
    if old.is_own or old.gpt.config.grams > 1:
        cause = f"we cannot tell where {old.gpt.name} embeds them" if old.is_own else "its grams are made of those"
        raise configurator.Mistake(f"{s.init_from} has other tokens, and {cause}")
    if has_gpt2s:
        return huggingface.vocabulary(g), {}

    # A token that both grammars have keeps its embedding, and so do BOS and MASK.
    v = huggingface.vocabulary(g) if s.tokenizer == "gpt2" else data.Vocabulary.compact(g, was.mask is not None)
    old_ids = dict(zip(old.g.columns, was.ids, strict=True))
    moves = {i: old_ids[token] for token, i in zip(g.columns, v.ids, strict=True) if token in old_ids}
    moves[v.bos] = was.bos
    if v.mask is not None and was.mask is not None:
        moves[v.mask] = was.mask
    return v, moves


def _config(s: Any, asked: dict[str, Any], source: Any) -> Any:
    """The source's config, with our dropout, and with our context as far as its weights allow."""
    c = source.config
    if s.model and s.model != getattr(source, "name", None):
        raise configurator.Mistake(f"{s.init_from} is not a run of {s.model}, and keeps its architecture")
    if c.causal != asked["causal"]:
        raise configurator.Mistake(f"{s.init_from} was trained with the other --objective")
    attention = getattr(c, "attention", None)
    size = c.block_size
    if attention in ("rot", "uni"):  # no weight depends on it
        size = asked["block_size"]
    if attention == "abs":
        size = min(size, s.block_size or size)
    return replace(c, block_size=size, dropout=s.dropout)


def _copy(s: Any, source: Any, config: Any, moves: dict[int, int]) -> Any:
    """A model of this config with the source's weights. With `moves`, only those ids keep their embeddings."""
    torch.manual_seed(s.seed)
    if config == source.config and not moves:
        return source
    gpt = model.GPT(config) if isinstance(source, model.GPT) else source.rebuilt(config)
    weights = source.state_dict()
    for name in ("transformer.wte.weight", "lm_head.weight") if moves else ():
        table = gpt.state_dict()[name].clone()
        table[list(moves)] = weights[name][list(moves.values())]
        weights[name] = table
    if "transformer.wpe.weight" in weights:
        weights["transformer.wpe.weight"] = weights["transformer.wpe.weight"][: config.block_size]
    gpt.load_state_dict(weights)
    return gpt
