"""A checkpoint of nanoGPT as a model of ours, and the ids that its meta.pkl declares."""

import contextlib
import io
import pickle
import re
import sys
from pathlib import Path
from typing import Any

import torch

from nanocfg import cfg, configurator, console, data, model
from nanocfg.training import huggingface, own_model, token_ids

_SHAPE = ("vocab_size", "block_size", "n_layer", "n_head", "n_embd")


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}, and we read only plain values")


def _model(saved: dict[str, Any], file: Path, own: str | None, dropout: float) -> Any:
    """nanoGPT's model is our `abs`, with the same names for its weights. A fork's is the class of --model."""
    arguments = saved["model_args"]
    if lacking := [key for key in _SHAPE if key not in arguments]:
        raise configurator.Mistake(f"{file} has no {lacking[0]} in its model_args: add it")
    shape = {key: arguments[key] for key in _SHAPE}
    weights = {}
    for name, w in saved["model"].items():  # as torch.compile and DistributedDataParallel save them, too
        weights[name.removeprefix("_orig_mod.").removeprefix("module.").removeprefix("_orig_mod.")] = w

    if own:  # the class may be the fork's GPT, or hold it
        gpt = own_model.build(own, arguments | {"dropout": dropout})
        shapes = {name: w.shape for name, w in weights.items()}
        for module in gpt.net.modules():
            if {name: w.shape for name, w in module.state_dict().items()} == shapes:
                module.load_state_dict(weights)
                return gpt.eval()
        raise configurator.Mistake(f"no part of {own} has the weights of {file}: build it with {arguments}")

    cure = "give the fork's class too, as in --model fork/model.py:GPT"
    if odd := sorted(arguments.keys() - {*_SHAPE, "bias", "dropout"}):  # an option may change no weight's shape
        raise configurator.Mistake(f"{file} is from a fork, with {odd[0]} in its model_args: {cure}")
    weights = {name: w for name, w in weights.items() if not name.endswith(".attn.bias")}  # its causal mask
    try:
        tied = torch.equal(weights["lm_head.weight"], weights["transformer.wte.weight"])
        ours = model.GPT(model.GPTConfig(**shape, bias=arguments["bias"], tied=tied))
        ours.load_state_dict(weights)
    except (KeyError, RuntimeError) as error:
        detail = " ".join(str(error).split())[:300]
        raise configurator.Mistake(f"{file} is from a fork with other layers ({detail}): {cure}") from None
    return ours.eval()


def _listed(g: cfg.Grammar, meta: Path, size: int | None = None) -> token_ids.Declared:
    """From a meta.pkl: that of `cfg.py prepare`, or one of characters or words. It must suit a model of this `size`."""
    try:
        listed = _PlainUnpickler(io.BytesIO(meta.read_bytes())).load()
        ids = dict(listed["stoi"])
    except (pickle.UnpicklingError, EOFError, KeyError, TypeError) as error:
        return token_ids.Declared({}, [], [], f"has a {meta} with no stoi that we can read ({error})")
    if size is not None and not 0 <= size - len(ids) < 128:  # some trainers round the size up
        lack = f"has {size} tokens, so the {len(ids)} of {meta} are another run's. Remove it, give --tokenizer gpt2"
        return token_ids.Declared({}, [], [], lack + ", or else")
    if "grammar" in listed and listed["grammar"] != cfg.to_text(g):
        console.say(f"note: {meta} was prepared from another grammar than {g.name}")

    marks = {str(x).lower(): i for x, i in ids.items() if x not in g.ids}
    starts = [marks.get(x) for x in ("<bos>", "<s>", "<sos>", "<start>", "[bos]", "\n")]
    ends = [marks.get(x) for x in ("<eos>", "</s>", "<|endoftext|>", "<end>", "[eos]", "\n")]
    return token_ids.Declared(ids, starts, ends)


def spelt_out(g: cfg.Grammar, ids: tuple[str, ...]) -> tuple[str, ...]:
    """The values of --ids, with the pairs that a folder of `cfg.py prepare` declares in place of that folder."""
    pairs = []
    for word in ids:
        if re.fullmatch(r".+=\d+", word) and not Path(word).exists():
            pairs.append(word)
            continue
        meta = Path(word) if word.endswith(".pkl") else Path(word, "meta.pkl")
        if not meta.is_file():
            raise configurator.Mistake(f"--ids takes pairs such as BOS=4, or a folder with a meta.pkl: got {word!r}")
        v = token_ids.table(g, _listed(g, meta), (), sys.maxsize, word)
        pairs += map("{}={}".format, ["BOS", "EOS", *g.tokens], [v.bos, *v.ids])
    return tuple(pairs)


def _declaring(g: cfg.Grammar, v: data.Vocabulary) -> token_ids.Declared:
    return token_ids.Declared(dict(zip(g.tokens, v.ids[1:], strict=True)), [v.bos], [v.ids[0]])


def _gpt2s(g: cfg.Grammar) -> token_ids.Declared:
    """GPT-2's ids, with the other tokens that it has for the same places."""
    declared = _declaring(g, huggingface.vocabulary(g))
    texts = ["\n", " ", *(" " + x for x in g.tokens)]
    for text, ids in zip(texts, huggingface.encoding().encode_ordinary_batch(texts), strict=True):
        if len(ids) == 1:
            declared.tokens[text] = ids[0]
    return declared


def source(
    file: Path, saved: dict[str, Any], own: str | None, g: cfg.Grammar, dropout: float, tokenizer: str, has_ids: bool
) -> tuple[Any, token_ids.Declared]:
    """The model in a checkpoint, as the class of --model if that is given. `has_ids` says that --ids is."""
    gpt = _model(saved, file, own, dropout)
    size = gpt.config.vocab_size
    if tokenizer == "gpt2":
        return gpt, _gpt2s(g)

    # The vocabulary is beside the checkpoint or, as nanoGPT has it, in data/ of a folder above.
    places = [file.with_name("meta.pkl")]
    if dataset := saved.get("config", {}).get("dataset"):
        places += [folder / "data" / dataset / "meta.pkl" for folder in file.resolve().parents]
    if meta := next((place for place in places if place.is_file()), None):
        return gpt, _listed(g, meta, size)

    # Without one, the ids are those of `cfg.py prepare`. But nanoGPT then makes room for GPT-2's, which may suit it better.
    compact = data.Vocabulary.compact(g)
    if size > huggingface.END_OF_TEXT and not has_ids:
        with contextlib.suppress(configurator.Mistake):  # GPT-2 has no token for some terminal
            if token_ids.loss(g, gpt, huggingface.vocabulary(g)) < token_ids.loss(g, gpt, compact):
                return gpt, _gpt2s(g)._replace(is_assumed=True)
    if compact.size > size:
        return gpt, token_ids.Declared({}, [], [], f"has no meta.pkl, and {size} tokens where we need {compact.size}")
    return gpt, _declaring(g, compact)._replace(is_assumed=True)
