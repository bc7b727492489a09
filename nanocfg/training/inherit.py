"""A new run that is not simply our GPT from scratch: with other weights, another class, or GPT-2's vocabulary.

Here `asked` is the fields of the model's config that the command asks for.
"""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from nanocfg import cfg, checkpoint, configurator, console, contract, data, history, model
from nanocfg.training import huggingface, nanogpt, own_model, token_ids


class Origin(NamedTuple):
    """Each is the setting of that name in train.py."""

    init_from: str
    model: str | None
    ids: tuple[str, ...]
    tokenizer: str
    block_size: int | None
    seed: int


def new_run(origin: Origin, g: cfg.Grammar, asked: dict[str, Any], typed: set[str]) -> checkpoint.Run:
    """A run at step 0, as yet with no settings. `typed` are the settings that were given as flags."""
    if not asked["causal"] and (origin.model or origin.tokenizer == "gpt2"):
        raise configurator.Mistake("an encoder is our GPT with a MASK token: leave out --model and --tokenizer")
    if origin.init_from == "scratch":
        gpt, v = _fresh(origin, g, asked)
        return checkpoint.Run(g, v, gpt, {}, 0, [])

    source, v, moves, before = _source(origin, g, asked, "block_size" in typed)
    parent = contract.checksum(source.parameters())
    gpt = _copy(source, replace(_config(origin, asked, source), vocab_size=v.size), moves, origin.seed)
    console.say(f"the architecture is that of {origin.init_from}: {gpt.config}")
    return checkpoint.Run(g, v, gpt, {}, 0, [], parent=parent, before=before)


def true_settings(
    run: checkpoint.Run, settings: dict[str, Any], defaults: dict[str, Any], typed: set[str], asked: dict[str, Any]
) -> dict[str, Any]:
    """The settings that the model does not obey, each with the value that is true of it. A flag among them is refused."""
    built = asdict(run.gpt.config)
    shape = ("n_layer", "n_head", "n_embd")
    true = {}
    for key in sorted(asked.keys() & settings.keys()):
        if built.get(key) == asked[key]:
            continue
        if key in typed or ("size" in typed and key in shape and not settings[key]):
            has = f"has {key} {built[key]!r}" if key in built else f"takes no {key}"
            name, flag = settings["model"] or settings["init_from"], key if key in typed else "size"
            raise configurator.Mistake(f"{name} {has}, and keeps its architecture: drop --{flag}")
        true[key] = built.get(key, defaults[key])
    if true.keys() & set(shape):
        true["size"] = defaults["size"]
    return true


def _fresh(origin: Origin, g: cfg.Grammar, asked: dict[str, Any]) -> tuple[Any, data.Vocabulary]:
    if origin.ids:
        raise configurator.Mistake("--ids are those of someone else's model: give its --init_from")
    v = huggingface.vocabulary(g) if origin.tokenizer == "gpt2" else data.Vocabulary.compact(g)
    asked = asked | {"vocab_size": v.size}
    torch.manual_seed(origin.seed)
    return own_model.build(origin.model, asked) if origin.model else model.GPT(model.GPTConfig(**asked)), v


def _source(
    origin: Origin, g: cfg.Grammar, asked: dict[str, Any], is_firm: bool
) -> tuple[Any, data.Vocabulary, dict[int, int], list[history.Leg]]:
    """The model of init_from; the new run's vocabulary; if that is another, new id -> old id; and its training so far."""
    name = origin.init_from
    path = Path(name)
    file = path / "ckpt.pt" if path.is_dir() else path
    is_elsewhere = not (path.exists() or path.is_absolute() or path.parts[0] in ("pretrained", "out"))
    is_on_the_hub = is_elsewhere and len(path.parts) <= 2 and path.suffix != ".pt"
    if file.is_file() and "model_args" in (saved := checkpoint.read(file)):
        gpt, declared = nanogpt.source(
            file, saved, origin.model, g, asked["dropout"], origin.tokenizer, bool(origin.ids)
        )
    elif is_on_the_hub or (any(path.glob("*config.json")) and not file.is_file()):
        for weights in [*path.glob("*.safetensors"), *path.glob("pytorch_model*.bin")]:
            checkpoint.require_whole(weights)
        gpt, declared = huggingface.source(name, origin.model, g, asked["dropout"], asked["block_size"], is_firm)
    else:
        old = checkpoint.load(name, models=[origin.model] if origin.model else [], edited=True)
        return old.gpt, *_carried_over(origin, g, old), old.legs
    v = token_ids.checked(g, gpt, declared, nanogpt.spelt_out(g, origin.ids), name)
    if origin.tokenizer == "gpt2" and v.size <= huggingface.END_OF_TEXT:
        raise configurator.Mistake(f"{name} keeps its own tokenizer: drop --tokenizer")
    return gpt, v, {}, []


def _carried_over(origin: Origin, g: cfg.Grammar, old: checkpoint.Run) -> tuple[data.Vocabulary, dict[int, int]]:
    was = old.vocabulary
    if origin.ids:
        raise configurator.Mistake(f"{origin.init_from} is a run, which knows its ids: drop --ids")

    # A model that came with a vocabulary of its own keeps it.
    has_gpt2s = (was.size, was.bos) == (huggingface.END_OF_TEXT + 1, huggingface.END_OF_TEXT)
    if old.g.columns == g.columns and (origin.tokenizer == "compact" or has_gpt2s):
        return was, {}
    if old.is_own or old.gpt.config.grams > 1:
        cause = f"we cannot tell where {old.gpt.name} embeds them" if old.is_own else "its grams are made of those"
        raise configurator.Mistake(f"{origin.init_from} has other tokens, and {cause}")
    if has_gpt2s:
        return huggingface.vocabulary(g), {}

    # A token that both grammars have keeps its embedding, and so do BOS and MASK.
    v = huggingface.vocabulary(g) if origin.tokenizer == "gpt2" else data.Vocabulary.compact(g, was.mask is not None)
    old_ids = dict(zip(old.g.columns, was.ids, strict=True))
    moves = {i: old_ids[token] for token, i in zip(g.columns, v.ids, strict=True) if token in old_ids}
    moves[v.bos] = was.bos
    if v.mask is not None and was.mask is not None:
        moves[v.mask] = was.mask
    return v, moves


def _config(origin: Origin, asked: dict[str, Any], source: Any) -> Any:
    """The source's config, with our dropout, and with our context as far as its weights allow."""
    c = source.config
    if origin.model and origin.model != source.name:
        raise configurator.Mistake(f"{origin.init_from} is not a run of {origin.model}, and keeps its architecture")
    if c.causal != asked["causal"]:
        raise configurator.Mistake(f"{origin.init_from} was trained with the other --objective")
    attention = c.attention if isinstance(source, model.GPT) else None
    size = c.block_size
    if attention in ("rot", "uni"):  # no weight depends on it
        size = asked["block_size"]
    if attention == "abs":
        size = min(size, origin.block_size or size)
    return replace(c, block_size=size, dropout=asked["dropout"])


def _copy(source: Any, config: Any, moves: dict[int, int], seed: int) -> Any:
    """A model of this config with the source's weights. With `moves`, only those ids keep their embeddings."""
    torch.manual_seed(seed)
    if config == source.config and not moves:
        return source
    gpt = source.rebuilt(config)
    weights = source.state_dict()
    for name in ("transformer.wte.weight", "lm_head.weight") if moves else ():
        table = gpt.state_dict()[name].clone()
        table[list(moves)] = weights[name][list(moves.values())]
        weights[name] = table
    if "transformer.wpe.weight" in weights:
        weights["transformer.wpe.weight"] = weights["transformer.wpe.weight"][: config.block_size]
    gpt.load_state_dict(weights)
    return gpt
