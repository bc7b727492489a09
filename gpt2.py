"""Exchange with Hugging Face: GPT-2's vocabulary and any causal model's weights come in, and runs go out.

    python train.py --init_from distilbert/distilgpt2 --max_iters 0 --out_dir out/theirs
    python gpt2.py --ckpt out/demo --out_dir out/demo_hf

An `abs` run becomes a GPT-2 folder and a `rot` run a GPT-NeoX folder. This needs the extra: pip install ".[hf]"
"""

import importlib
import inspect
import json
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tiktoken
import torch
from tiktoken.load import data_gym_to_mergeable_bpe_ranks
from tiktoken_ext.openai_public import r50k_pat_str
from torch import Tensor, nn

if TYPE_CHECKING or not __package__:
    import adapter, cfg, checkpoint, configurator, data, model
else:
    from . import adapter, cfg, checkpoint, configurator, data, model


@dataclass(frozen=True)
class Settings:
    ckpt: str = "out/demo"  # the run to export
    out_dir: str | None = None  # a new or empty folder; by default hf/ in the run's


NAMES = ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl")
END_OF_TEXT = 50256
TRANSPOSED = ("c_attn.weight", "c_proj.weight", "c_fc.weight")  # GPT-2 stores these as (in, out)


def extra(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise configurator.Mistake(f'this needs {name}: run pip install ".[hf]" in the checkout') from None


def encoding() -> tiktoken.Encoding:
    """GPT-2's tokenizer, built from the two files of openai-community/gpt2."""
    download = extra("huggingface_hub").hf_hub_download
    merges = download("openai-community/gpt2", "merges.txt")
    vocab = download("openai-community/gpt2", "vocab.json")
    ranks = data_gym_to_mergeable_bpe_ranks(merges, vocab)
    special = {"<|endoftext|>": END_OF_TEXT}
    return tiktoken.Encoding("gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens=special)


def vocabulary(g: cfg.Grammar) -> data.Vocabulary:
    """Each token of the grammar as its GPT-2 token, with no space in front. End-of-text is both BOS and EOS."""
    encoded = encoding().encode_ordinary_batch(g.tokens)
    for token, ids in zip(g.tokens, encoded, strict=True):
        if len(ids) != 1:
            raise configurator.Mistake(
                f"{token!r} is {len(ids)} GPT-2 tokens, not one: rename it, or use --tokenizer compact"
            )
    return data.Vocabulary(END_OF_TEXT + 1, (END_OF_TEXT, *(ids[0] for ids in encoded)), END_OF_TEXT)


def transposed(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: w.T if name.endswith(TRANSPOSED) else w for name, w in weights.items()}


# --------------------------------------------------------------------------------------- coming in


class Causal(nn.Module):
    """A causal model of `transformers`, with the methods that adapter.py asks for."""

    def __init__(self, inner: Any) -> None:
        super().__init__()
        self.inner = inner
        arguments = inspect.signature(inner.forward).parameters
        names = ("cache", "past_key_values", "cache_params")  # not RWKV's `state`, which mixes up the rows of a batch
        self.cache_name = next((name for name in names if name in arguments), "")

    def forward(self, idx: Tensor) -> Tensor:
        return self.inner(idx, use_cache=False).logits

    def step(self, idx: Tensor, cache: Any) -> tuple[Tensor, Any]:
        """A cache of None makes the adapter give the whole row again."""
        if not self.cache_name:
            return self(idx), None
        out = self.inner(idx, use_cache=True, **{self.cache_name: cache})
        return out.logits, out.get(self.cache_name)

    def edited(self, idx: Tensor, edit: model.Edit) -> Tensor:
        """A state is what goes into a block, or into the output layer. Their `hidden_states` differ from model to model."""
        depth = self.inner.config.get_text_config().num_hidden_layers
        blocks = next((m for m in self.inner.modules() if isinstance(m, nn.ModuleList) and len(m) == depth), None)
        if blocks is None:
            raise configurator.Mistake(f"{type(self.inner).__name__} has no list of {depth} blocks to read states from")

        def before(layer: int, _: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
            new = edit(layer, inputs[0])
            return None if new is None else (new, *inputs[1:])

        readers = [*blocks, self.inner.get_output_embeddings()]
        hooks = [m.register_forward_pre_hook(partial(before, layer)) for layer, m in enumerate(readers)]
        try:
            return self(idx)
        finally:
            for hook in hooks:
                hook.remove()

    def states(self, idx: Tensor) -> Iterator[Tensor]:
        found: list[Tensor] = []
        self.edited(idx, lambda _, x: found.append(x.clone()))
        return iter(found)


def configured(config: Any, dropout: float) -> Any:
    """A config of `transformers`, with this dropout wherever it has one."""
    keys = [key for key in config.to_dict() if key.endswith(("dropout", "pdrop", "dropout_prob", "dropout_rate"))]
    if dropout and not keys:
        raise configurator.Mistake(f"{config.model_type} has no dropout: leave out --dropout")
    config.update(dict.fromkeys(keys, dropout))
    if hasattr(config, "rescale_every"):  # RWKV would change its weights each time that it is evaluated
        config.rescale_every = 0
    config._attn_implementation = None  # a config could name code on the hub for it
    return config


class _Imported(adapter.Adapter):
    """A model that is made from its config alone, so that its run needs neither the network nor --model."""

    def __init__(self, inner: Any, config: adapter.Config) -> None:
        super().__init__(Causal(inner), config, f"transformers:{inner.config.model_type}")

    @property
    def variant(self) -> str:
        return self.net.inner.config.model_type

    def rebuilt(self, config: adapter.Config) -> "_Imported":
        return _from_config(self._description(), config)

    def fresh(self) -> adapter.Adapter:
        return self.rebuilt(self.config)

    def record(self) -> dict[str, Any]:
        return {"format": 4, "transformers": self._description(), "fingerprint": self.fingerprint()}

    def _description(self) -> str:
        return json.dumps(self.net.inner.config.to_dict())


def _from_config(text: str, config: adapter.Config) -> _Imported:
    """With random weights."""
    transformers = extra("transformers")
    options = json.loads(text)
    theirs = configured(transformers.CONFIG_MAPPING[options["model_type"]].from_dict(options), config.dropout)
    _require_room(theirs, config.block_size)
    inner = transformers.AutoModelForCausalLM.from_config(theirs, dtype=torch.float32, trust_remote_code=False)
    return _Imported(inner, config)


def _restore(saved: dict[str, Any]) -> _Imported:
    """A checkpoint's model. Another version of `transformers` may lack it, or build it in another way."""
    made_by = f"transformers {json.loads(saved['transformers']).get('transformers_version')}"
    try:
        gpt = _from_config(saved["transformers"], adapter.Config(**saved["config"]))
        gpt.net.load_state_dict(saved["model"])
    except (KeyError, RuntimeError):
        raise configurator.Mistake(f"this run's model cannot be built here: install {made_by}, which made it") from None
    if not gpt._computes(saved["fingerprint"]):
        warnings.warn(f"{gpt.name} does not compute what it did when it was saved, by {made_by}", stacklevel=2)
    return gpt


def _room(config: Any) -> int:
    """The longest row that a model takes."""
    return max(0, getattr(config, "max_position_embeddings", 0) or 0) or cfg.MAX_LENGTH + 2


def _require_room(config: Any, block_size: int) -> None:
    if block_size > _room(config):
        raise configurator.Mistake(f"this {config.model_type} takes at most {_room(config)} tokens: lower --block_size")


def _download(name: str, dropout: float = 0.0) -> Any:
    """A model by its name on the hub, or from its folder. No code that comes with it is ever run."""
    transformers = extra("transformers")
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        theirs, found = transformers.AutoModelForCausalLM.from_pretrained(
            name,
            config=configured(config, dropout),
            dtype=torch.float32,
            trust_remote_code=False,
            output_loading_info=True,
        )
    except configurator.Mistake:
        raise
    except (OSError, ValueError, ImportError, RuntimeError) as error:
        cause = "it needs code of its own, which we never run" if "custom code" in str(error) else str(error)
        raise configurator.Mistake(
            f"{name} is no run, and no causal model of Transformers: {cause.strip().splitlines()[0]}"
        ) from None
    if found["missing_keys"]:  # they would be random
        raise configurator.Mistake(f"{name} has no weights for {min(found['missing_keys'])}: it is no causal model")
    return theirs


def _as_ours(theirs: Any) -> model.GPT | None:
    """Our GPT with the same logits, if this is GPT-2's kind."""
    c = theirs.config
    if c.model_type != "gpt2" or c.activation_function not in model.ACTIVATIONS:
        return None
    has_our_layers = c.n_inner in (None, 4 * c.n_embd) and c.layer_norm_epsilon == 1e-5
    has_our_scale = c.scale_attn_weights and not c.scale_attn_by_inverse_layer_idx
    if not (has_our_layers and has_our_scale):
        return None
    shape = (c.vocab_size, c.n_positions, c.n_layer, c.n_head, c.n_embd)
    tied = torch.equal(theirs.lm_head.weight, theirs.transformer.wte.weight) and c.tie_word_embeddings
    gpt = model.GPT(model.GPTConfig(*shape, activation=c.activation_function, tied=tied))
    gpt.load_state_dict(transposed(theirs.state_dict()))
    return gpt.eval()


def _full_name(name: str) -> str:
    return f"openai-community/{name}" if name in NAMES else name


def pretrained(name: str) -> model.GPT:
    """Our GPT with the weights of one of NAMES, or of another model of GPT-2's kind."""
    gpt = _as_ours(_download(_full_name(name)))
    if gpt is None:
        raise configurator.Mistake(f"{name} is not of GPT-2's kind: give it to train.py as --init_from")
    return gpt


def _spelling(name: str, tokens: Sequence[str]) -> tuple[list[list[int]], Any, Any]:
    """The ids of each token with no space in front, and those of EOS and BOS: by a model's tokenizer, or `export`'s list."""
    listed = Path(name, "grammar_ids.json")
    if listed.is_file():
        saved = json.loads(listed.read_text(encoding="utf-8"))
        columns = saved["columns"]
        return [[columns[x]] if x in columns else [] for x in tokens], columns[cfg.EOS], saved["bos"]

    try:
        tokenizer = extra("transformers").AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        known = tokenizer.get_vocab()
    except (OSError, ValueError, ImportError, TypeError):
        known = {}
    if not known or known.keys() <= set(tokenizer.all_special_tokens):  # without files, some kinds make an empty one
        raise configurator.Mistake(f"{name} has no tokenizer that we can read: save one beside it")

    spelt = []
    for x in tokens:
        is_listed = x in known and tokenizer.decode([known[x]]) == x  # some tokenizers would encode a space before it
        ids = [known[x]] if is_listed else tokenizer.encode(x, add_special_tokens=False)
        spelt.append([] if set(ids) & set(tokenizer.all_special_ids) else ids)
    eos, bos = tokenizer.eos_token_id, tokenizer.bos_token_id
    return spelt, eos, eos if bos is None else bos


def _own_vocabulary(name: str, g: cfg.Grammar, size: int) -> data.Vocabulary:
    spelt, eos, bos = _spelling(name, g.tokens)
    uses = Counter(map(tuple, spelt))
    for token, ids in zip(g.tokens, spelt, strict=True):
        if len(ids) != 1 or uses[tuple(ids)] > 1 or ids[0] >= size:
            found = f"{len(ids)} tokens" if len(ids) > 1 else "no token of its own"
            raise configurator.Mistake(f"the terminal {token!r} is {found} in the tokenizer of {name}: rename it")
    if eos is None or max(eos, bos) >= size:
        raise configurator.Mistake(f"the tokenizer of {name} has no token for the end of a text that the model knows")
    return data.Vocabulary(size, (eos, *(ids[0] for ids in spelt)), bos)


def _from_transformers(s: Any, g: cfg.Grammar, block_size: int) -> tuple[model.LanguageModel, data.Vocabulary]:
    """The model that train.py's settings name as init_from."""
    if s.init_from in NAMES:
        return pretrained(s.init_from), vocabulary(g)
    theirs = _download(s.init_from, s.dropout)
    c = theirs.config.get_text_config()
    v = _own_vocabulary(s.init_from, g, c.vocab_size)
    if ours := _as_ours(theirs):
        return ours, v

    size = s.block_size or min(block_size, _room(c))
    _require_room(c, size)
    heads = getattr(c, "num_attention_heads", 1)
    config = adapter.Config(c.vocab_size, size, c.num_hidden_layers, heads, c.hidden_size, s.dropout)
    return _Imported(theirs, config), v


# --------------------------------------------------------------------------------------- going out

_NEOX_NAMES = {
    "transformer.h": "gpt_neox.layers",
    "transformer.wte": "gpt_neox.embed_in",
    "transformer.ln_f": "gpt_neox.final_layer_norm",
    "ln_1": "input_layernorm",
    "ln_2": "post_attention_layernorm",
    "attn.c_attn": "attention.query_key_value",
    "attn.c_proj": "attention.dense",
    "mlp.c_fc": "mlp.dense_h_to_4h",
    "mlp.c_proj": "mlp.dense_4h_to_h",
}


def _as_gpt2(c: model.GPTConfig, shape: dict[str, int], weights: dict[str, Tensor]) -> Any:
    transformers = extra("transformers")
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), c.dropout)
    config = transformers.GPT2Config(**shape, **dropouts, activation_function=c.activation, tie_word_embeddings=c.tied)
    theirs = transformers.GPT2LMHeadModel(config)
    theirs.load_state_dict(transposed(weights))
    return theirs.eval()


def _as_neox(c: model.GPTConfig, shape: dict[str, int], weights: dict[str, Tensor]) -> Any:
    transformers = extra("transformers")
    config = transformers.GPTNeoXConfig(
        **shape,
        intermediate_size=4 * c.n_embd,
        hidden_act=c.activation,
        use_parallel_residual=False,
        tie_word_embeddings=False,
        rotary_pct=min(1.0, (c.rotary_size + 0.5) / c.head_size),  # NeoX rounds down
    )
    theirs = transformers.GPTNeoXForCausalLM(config)
    theirs.get_output_embeddings().weight.data.copy_(weights.pop("lm_head.weight"))
    for name, w in weights.items():
        if "c_attn" in name:  # ours are all queries, all keys, all values; NeoX goes head by head
            w = w.unflatten(0, (3, c.n_head, -1)).transpose(0, 1).flatten(0, 2)
        for old, new in _NEOX_NAMES.items():
            name = name.replace(old, new)
        theirs.get_parameter(name).data.copy_(w)
    return theirs.eval()


def convert(gpt: model.GPT, v: data.Vocabulary) -> Any:
    """The `transformers` model with the same logits."""
    c = gpt.config
    lacking = {
        "Canon layers": bool(c.canon),
        "grams": c.grams > 1,
        "encoder": not c.causal,
        f"{c.attention} attention": c.attention not in ("abs", "rot"),
    }
    for feature, needed in lacking.items():
        if needed:
            raise configurator.Mistake(
                f"GPT-2 and GPT-NeoX have no {feature}: only causal abs and rot runs with --canon '' and --grams 1 can be exported"
            )

    # Theirs always have biases.
    weights = dict(gpt.state_dict())
    for name, module in gpt.transformer.named_modules(prefix="transformer"):
        if isinstance(module, nn.Linear | nn.LayerNorm):
            weights.setdefault(f"{name}.bias", torch.zeros(len(module.weight)))
    shape = {
        "vocab_size": c.vocab_size,
        "max_position_embeddings": c.block_size,
        "hidden_size": c.n_embd,
        "num_hidden_layers": c.n_layer,
        "num_attention_heads": c.n_head,
        "bos_token_id": v.bos,
        "eos_token_id": v.ids[0],
    }
    return _as_gpt2(c, shape, weights) if c.attention == "abs" else _as_neox(c, shape, weights)


def export(s: Settings) -> None:
    run = checkpoint.load(s.ckpt)
    checkpoint.require_our_gpt(run, "gpt2.py")
    folder = Path(s.out_dir) if s.out_dir else run.folder / "hf"
    if folder.exists() and any(folder.iterdir()):
        raise configurator.Mistake(f"{folder} is not empty: remove it, or give another --out_dir")
    convert(run.gpt, run.vocabulary).save_pretrained(folder)
    ids = {"bos": run.vocabulary.bos, "columns": dict(zip(run.g.columns, run.vocabulary.ids, strict=True))}
    (folder / "grammar_ids.json").write_text(json.dumps(ids) + "\n", encoding="utf-8")
    print(folder)


def main(argv: Sequence[str] | None = None) -> None:
    configurator.run(Settings, export, argv)


if __name__ == "__main__":
    main()
