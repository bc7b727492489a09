"""Starting from what exists: the weights of another run, of nanoGPT or of Transformers; and a file of strings."""

import io
import math
import pickle
import zlib
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

if TYPE_CHECKING or not __package__:
    import cfg, checkpoint, configurator, data, model, report
else:
    from . import cfg, checkpoint, configurator, data, model, report

Settings = Any  # those of train.py
_GPT2_TOKENS = 50257
__getattr__ = report._moved(train="SHAPES new_run open_run", checkpoint="STAGES RESULTS FREE clear keep_copy Keeper")

# ----------------------------------------------------------------------------------------- weights


def _own_config(s: Settings, shape: dict[str, Any], gpt_only: list[str]) -> Any:
    """The config of a model of one's own, which gets the shape and none of our GPT's options."""
    if s.objective == "masked":
        raise configurator.Mistake("a model of your own predicts the next token: leave out --objective masked")
    if ignored := [key for key in gpt_only if getattr(s, key) != getattr(type(s), key)]:
        report.say(f"note: {s.model} is not told of {', '.join(ignored)}")
    return cfg._beside("adapter").Config(**shape)


def inherited(s: Settings, asked: Any, source: Any) -> Any:
    """The architecture of init_from. A setting that asks for another is refused, not ignored."""
    for key in "n_layer n_head n_embd attention rotary_fraction canon activation bias grams".split():
        if not hasattr(source, key) or (key == "rotary_fraction" and source.attention != "rot"):
            continue
        kept = getattr(source, key)
        if getattr(s, key) not in (getattr(type(s), key), kept):
            raise configurator.Mistake(
                f"{s.init_from} has {key} {kept!r}, and init_from keeps the architecture: set --{key} to that"
            )
    if source.causal != asked.causal:
        raise configurator.Mistake(f"{s.init_from} was trained with the other --objective")

    attention = getattr(source, "attention", None)
    if attention in ("rot", "uni"):  # no weight depends on the context's length
        return replace(source, block_size=asked.block_size, dropout=s.dropout)
    size = s.block_size or source.block_size
    can_shorten = attention == "abs" and size < source.block_size
    if size != source.block_size and not can_shorten:
        raise configurator.Mistake(
            f"{s.init_from} has weights for a block_size of {source.block_size}: set --block_size to that"
        )
    return replace(source, block_size=size, dropout=s.dropout)


def _inherit(s: Settings, g: cfg.Grammar, asked: Any) -> tuple[data.Vocabulary, Any, str]:
    """What init_from gives a new run: its vocabulary, its model, and a checksum of the weights that it came from."""
    path = Path(s.init_from)
    file = path / "ckpt.pt" if path.is_dir() else path
    is_elsewhere = not (path.exists() or path.is_absolute() or path.parts[0] in ("pretrained", "out"))
    is_on_the_hub = is_elsewhere and len(path.parts) <= 2 and path.suffix != ".pt"
    if file.is_file() and "model_args" in (saved := checkpoint._read(file)):
        source, vocabulary = _from_nanogpt(s, g, saved, file)
    elif is_on_the_hub or ((path / "config.json").is_file() and not file.is_file()):
        source, vocabulary = cfg._beside("gpt2")._from_transformers(s, g, asked.block_size)
    else:
        return _from_run(s, g, asked)

    config = _config(s, asked, source)
    gpt = _copy(source, config) if isinstance(source, model.GPT) else source
    return vocabulary, gpt, _checksum(source)


def _config(s: Settings, asked: Any, source: Any) -> Any:
    if s.model and s.model != getattr(source, "name", None):
        raise configurator.Mistake(f"{s.init_from} is not a run of {s.model}, and init_from keeps the architecture")
    config = inherited(s, asked, source.config)
    report.say(f"the architecture is that of {s.init_from}: {config}")
    return config


def _checksum(source: torch.nn.Module) -> str:
    parts = [zlib.crc32(p.detach().numpy().tobytes()) for p in source.parameters()]
    return f"{sum(parts) % 2**32:08x}"


def _copy(source: model.GPT, config: model.GPTConfig, moves: list[tuple[int, int]] | None = None) -> model.GPT:
    """A GPT of this config with the source's weights. With `moves`, only those (new id, old id) keep their embeddings."""
    gpt = model.GPT(config)
    weights = source.state_dict()
    if moves:
        for name in ("transformer.wte.weight", "lm_head.weight"):
            table = gpt.state_dict()[name].clone()
            for new_id, old_id in moves:
                table[new_id] = weights[name][old_id]
            weights[name] = table
    if config.attention == "abs":
        weights["transformer.wpe.weight"] = weights["transformer.wpe.weight"][: config.block_size]
    gpt.load_state_dict(weights)
    return gpt


def _gpt2_vocabulary(s: Settings, g: cfg.Grammar) -> data.Vocabulary:
    if s.objective == "masked":
        raise configurator.Mistake("GPT-2's vocabulary has no MASK token: an encoder needs --tokenizer compact")
    return cfg._beside("gpt2").vocabulary(g)


def _from_run(s: Settings, g: cfg.Grammar, asked: Any) -> tuple[data.Vocabulary, Any, str]:
    old = checkpoint.load(s.init_from, models=[s.model] if s.model else [])
    config = _config(s, asked, old.gpt)

    # Choose the vocabulary. A model that came with one of its own keeps it.
    has_gpt2s = (old.vocabulary.size, old.vocabulary.bos) == (_GPT2_TOKENS, _GPT2_TOKENS - 1)
    if old.g.columns == g.columns and s.tokenizer == "compact":
        v = old.vocabulary
    elif s.tokenizer == "gpt2" or has_gpt2s:
        v = _gpt2_vocabulary(s, g)
    else:
        v = data.Vocabulary.compact(g, masked=not config.causal)
    is_same = (old.g.columns, old.vocabulary) == (g.columns, v)
    if not is_same and (old.is_own or config.grams > 1):
        cause = f"we cannot tell where {old.gpt.name} embeds them" if old.is_own else "its grams are made of those"
        raise configurator.Mistake(f"{s.init_from} has other tokens, and {cause}")

    torch.manual_seed(s.seed)
    if old.is_own:
        gpt = old.gpt.rebuilt(config)
        gpt.load_state_dict(old.gpt.state_dict())
        return v, gpt, _checksum(old.gpt)

    # A token that both grammars have keeps its embedding, and so do BOS and MASK.
    old_ids = dict(zip(old.g.columns, old.vocabulary.ids, strict=True))
    moves = [(i, old_ids[token]) for token, i in zip(g.columns, v.ids, strict=True) if token in old_ids]
    moves.append((v.bos, old.vocabulary.bos))
    if v.mask is not None and old.vocabulary.mask is not None:
        moves.append((v.mask, old.vocabulary.mask))
    gpt = _copy(old.gpt, replace(config, vocab_size=v.size), None if is_same or has_gpt2s else moves)
    return v, gpt, _checksum(old.gpt)


# ----------------------------------------------------------------------------------------- nanoGPT


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise configurator.Mistake(f"meta.pkl asks to run {module}.{name}, and we read only plain values from it")


def _find_meta(saved: dict[str, Any], file: Path) -> Path | None:
    """The vocabulary is beside the checkpoint or, as nanoGPT has it, in data/ of a folder above."""
    dataset = saved.get("config", {}).get("dataset")
    places = [file.with_name("meta.pkl")]
    if dataset:
        places += [folder / "data" / dataset / "meta.pkl" for folder in file.resolve().parents]
    return next((place for place in places if place.is_file()), None)


def _listed_vocabulary(g: cfg.Grammar, meta: Path, size: int) -> data.Vocabulary:
    """From a meta.pkl: that of `cfg.py prepare`, or of characters with a string on each line."""
    try:
        listed = _PlainUnpickler(io.BytesIO(meta.read_bytes())).load()
        ids = dict(listed["stoi"])
    except (pickle.UnpicklingError, EOFError, KeyError, TypeError):
        raise configurator.Mistake(f"{meta} is damaged, or has no stoi with the id of each token") from None

    if max(ids.values(), default=0) >= size:
        raise configurator.Mistake(f"{meta} lists more tokens than the model's {size}: it is another run's")
    if " " in ids and " " not in g.tokens:
        raise configurator.Mistake(f"{meta} has the space as a token, and our strings have none: use cfg.py prepare")
    for token in (*g.tokens, "\n"):
        if token not in ids:
            raise configurator.Mistake(f"{meta} has no token {token!r}, which the strings of {g.name} need")
    if "grammar" in listed and listed["grammar"] != cfg.to_text(g):
        report.say(f"note: {meta} was prepared from another grammar than {g.name}")

    bos = ids["\n"]  # as in nanoGPT's prompts
    return data.Vocabulary(size, (ids.get(cfg.EOS, bos), *(ids[token] for token in g.tokens)), bos)


def _from_nanogpt(s: Settings, g: cfg.Grammar, saved: dict[str, Any], file: Path) -> tuple[model.GPT, data.Vocabulary]:
    """nanoGPT's model is our `abs`, with the same names for its weights."""
    keys = "vocab_size block_size n_layer n_head n_embd bias".split()
    if odd := sorted(saved["model_args"].keys() ^ {*keys, "dropout"}):  # a fork's option may change no weight's shape
        raise configurator.Mistake(f"{file} is from a fork whose model_args differ in {odd[0]}, which needs --model")
    shape = {key: saved["model_args"][key] for key in keys}
    weights = {name.removeprefix("_orig_mod."): w for name, w in saved["model"].items()}  # as torch.compile saves them
    weights = {name: w for name, w in weights.items() if not name.endswith(".attn.bias")}  # its causal mask
    try:
        tied = torch.equal(weights["lm_head.weight"], weights["transformer.wte.weight"])
        gpt = model.GPT(model.GPTConfig(**shape, tied=tied)).eval()
        gpt.load_state_dict(weights)
    except (KeyError, RuntimeError) as error:
        detail = " ".join(str(error).split())[:300]
        raise configurator.Mistake(f"{file} is from a fork with other layers, which needs --model: {detail}") from None

    size = shape["vocab_size"]
    if meta := _find_meta(saved, file):
        return gpt, _listed_vocabulary(g, meta, size)

    # Without that file, only the user knows the ids. The model shows whether they are likely to be right.
    v = _gpt2_vocabulary(s, g) if s.tokenizer == "gpt2" else data.Vocabulary.compact(g)
    if v.size > size:
        raise configurator.Mistake(f"{file} has {size} tokens, and {g.name} needs {v.size}: put its meta.pkl beside it")
    x = v.pad(cfg.sample(g, 1, data.random_stream(s.seed, "check")))[:, :-1]
    with torch.no_grad():
        share = gpt.logits(x).softmax(-1)[..., list(v.ids)].sum(-1).mean()
    ids = "GPT-2's" if s.tokenizer == "gpt2" else "those of cfg.py prepare"
    report.say(
        f"note: {file} has no meta.pkl, so its ids are taken to be {ids}. It gives them {share:.1%} of its "
        "probability: if that is low, put its meta.pkl beside it, or change --tokenizer"
    )
    return gpt, replace(v, size=size)


# ----------------------------------------------------------------------------------------- strings


def _read_corpus(path: str, g: cfg.Grammar) -> list[np.ndarray]:
    """The strings of train_file. They need not be valid, but must be made of the grammar's tokens."""
    limit = cfg._beside("conditional").MAX_TRAINING_TOKENS
    strings = []
    tokens = 0
    for number, line, string in chain.from_iterable(cfg.read_strings(g, path)):
        if not string.all():
            stranger = g.split(line)[string.argmin()]
            raise configurator.Mistake(f"{path}:{number}: {stranger} is no token of {g.name}: give its --grammar")
        tokens += len(string) + 1
        if tokens > limit:
            raise configurator.Mistake(f"{path} passes the limit of {limit:,} tokens")
        strings.append(string)
    if not strings:
        raise configurator.Mistake(f"{path} holds no strings")
    if invalid := int((~cfg.valid(g, strings[:200])).sum()):
        report.say(f"note: {invalid} of the first {len(strings[:200])} training strings are not valid under {g.name}")
    return strings


def require_short_strings(s: Settings, stream: data.Stream, steps: int) -> None:
    """Refuse a run that may well draw a string past the limit: it would draw the same one on every resume."""
    if stream.source and (stream.source.corpus or s.max_length):
        return
    g = stream.source.shallow if stream.source else stream.g
    strings_a_step = stream.tokens / (g.mean_length + 1)
    drawn = math.ceil(steps / stream.pool) * stream.pool * strings_a_step
    parsed = s.eval_samples + (steps * strings_a_step if s.exact_targets else 0)
    for count, limit in ((parsed, g.max_length), (drawn, cfg.MAX_LENGTH)):
        chance = -math.expm1(-count * cfg._beside("lengths").tail(g, limit))
        if chance > 0.01:
            raise configurator.Mistake(
                f"{g.name} has a heavy tail: with a chance of {chance:.0%}, this run would draw a string past the limit "
                f"of {limit:,} tokens and could never finish. Give a --mean_length below its {stream.g.mean_length:.3g}, or a --max_length"
            )
