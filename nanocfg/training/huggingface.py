"""Models of Hugging Face Transformers as ours, and GPT-2's vocabulary. They need the extra `hf`."""

import importlib
import inspect
import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import tiktoken
import torch
from tiktoken.load import data_gym_to_mergeable_bpe_ranks
from tiktoken_ext.openai_public import r50k_pat_str
from torch import Tensor, nn

from nanocfg import cfg, configurator, data, model
from nanocfg.training import own_model, token_ids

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
            raise configurator.Mistake(f"{token!r} is {len(ids)} GPT-2 tokens: rename it, or use --tokenizer compact")
    return data.Vocabulary(END_OF_TEXT + 1, (END_OF_TEXT, *(ids[0] for ids in encoded)), END_OF_TEXT)


def transposed(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: w.T if name.endswith(TRANSPOSED) else w for name, w in weights.items()}


class Causal(own_model.Hooked):
    """A causal model of `transformers`, with the methods that own_model.py asks for."""

    def __init__(self, inner: Any) -> None:
        super().__init__()
        self.inner = inner
        arguments = inspect.signature(inner.forward).parameters
        names = (
            "cache",
            "past_key_values",
            "cache_params",
        )  # not RWKV's `state`, which mixes up the sequences of a batch
        self.cache_name = next((name for name in names if name in arguments), "")

    def forward(self, idx: Tensor) -> Tensor:
        return self.inner(idx, use_cache=False).logits

    def step(self, idx: Tensor, cache: Any) -> tuple[Tensor, Any]:
        """A cache of None makes the wrapper give the whole sequence again."""
        if not self.cache_name:
            return self(idx), None
        out = self.inner(idx, use_cache=True, **{self.cache_name: cache})
        return out.logits, out.get(self.cache_name)

    def readers(self) -> tuple[list[nn.Module], int]:
        """Their own `hidden_states` differ from model to model."""
        depth = self.inner.config.get_text_config().num_hidden_layers
        blocks = next((m for m in self.inner.modules() if isinstance(m, nn.ModuleList) and len(m) == depth), None)
        if blocks is None:
            raise configurator.Mistake(f"{type(self.inner).__name__} has no list of {depth} blocks to read states from")

        # The output layer may be of another width than the blocks, as in OPT-350m.
        output = self.inner.get_output_embeddings()
        return [*blocks, output], max(
            self.inner.config.get_text_config().hidden_size, getattr(output, "in_features", 0)
        )


def _set_dropout(config: Any, dropout: float) -> bool:
    """In a config and those within it. Whole layers are never dropped, nor is noise added. Returns whether it has any."""
    has_any = False
    for key, value in list(vars(config).items()):
        if hasattr(value, "to_dict"):
            has_any |= _set_dropout(value, dropout)
        elif key.endswith(("dropout", "pdrop", "dropout_prob", "dropout_rate", "dropout_p")):
            try:
                setattr(config, key, dropout or type(value)())  # a config checks types, and some of these are ints
            except extra("huggingface_hub").errors.StrictDataclassError:
                raise configurator.Mistake(f"Transformers takes no fraction for {key}: leave out --dropout") from None
            has_any = True
        elif isinstance(value, float) and re.search("layerdrop|drop_?path|jitter", key):
            setattr(config, key, 0.0)
    return has_any


def configured(config: Any, dropout: float) -> Any:
    """A config of `transformers`, with this dropout wherever it has one."""
    if not _set_dropout(config, dropout) and dropout:
        raise configurator.Mistake(f"{config.model_type} has no dropout: leave out --dropout")
    if hasattr(config, "rescale_every"):  # RWKV would change its weights each time that it is evaluated
        config.rescale_every = 0
    config._attn_implementation = None  # a config could name code on the hub for it
    return config


class _Imported(own_model.Wrapper):
    """A model that is made from its config, so that its run needs no network. `own` is --model, for a user's class."""

    def __init__(self, inner: Any, config: own_model.Config, own: str | None) -> None:
        super().__init__(lambda _: Causal(inner), config, own or f"transformers:{inner.config.model_type}")
        self.own = own

    def rebuilt(self, config: own_model.Config) -> "_Imported":
        return from_config(self._description(), self.own, asdict(config))

    def fresh(self) -> own_model.Wrapper:
        return self.rebuilt(self.config)

    def record(self) -> dict[str, Any]:
        return {"transformers": self._description()} | (super().record() if self.own else {})

    def _description(self) -> str:
        return json.dumps(self.net.inner.config.to_dict())


def _own_class(name: str) -> Any:
    cls, _ = own_model.find_class(name)
    if not issubclass(cls, extra("transformers").PreTrainedModel):
        raise configurator.Mistake(f"{name} is no model of Transformers: give --model the class that saved the folder")
    return cls


def from_config(text: str, own: str | None, shape: dict[str, Any]) -> _Imported:
    """With random weights, from the text of its config, and the fields of our Config."""
    config = own_model.Config(**shape)
    transformers = extra("transformers")
    options = json.loads(text)
    cls = own and _own_class(own)
    kind = cls.config_class if cls else transformers.CONFIG_MAPPING[options["model_type"]]
    theirs = configured(kind.from_dict(options), config.dropout)
    _require_room(theirs, config.block_size)
    if cls:
        return _Imported(cls(theirs), config, own)
    inner = transformers.AutoModelForCausalLM.from_config(theirs, dtype=torch.float32, trust_remote_code=False)
    return _Imported(inner, config, None)


def _room(config: Any) -> int:
    """The longest sequence that a model takes."""
    skipped = config.pad_token_id + 1 if "roberta" in config.model_type else 0  # its positions count from there
    return (max(0, getattr(config, "max_position_embeddings", 0) or 0) or cfg.MAX_LENGTH + 2) - skipped


def _require_room(config: Any, block_size: int) -> None:
    if block_size > _room(config):
        raise configurator.Mistake(f"this {config.model_type} takes at most {_room(config)} tokens: lower --block_size")


def _require_their_class(name: str) -> None:
    """Refuse a model whose config says that some other class than those of `transformers` computes it."""
    transformers = extra("transformers")
    declared, _ = transformers.PreTrainedConfig.get_config_dict(name)
    if code := declared.get("auto_map", {}).get("AutoModelForCausalLM"):
        cure = f"read that file, and if you trust it give --model {name}/{code.replace('.', '.py:')}"
        raise configurator.Mistake(f"{name} needs code of its own, {code}, which we never run unasked: {cure}")
    for cls in declared.get("architectures") or []:
        if not hasattr(transformers, cls):
            cure = f"give that class, as in --model my_net.py:{cls}"
            raise configurator.Mistake(f"{name} was saved by {cls}, which is no class of Transformers: {cure}")


def _download(name: str, dropout: float = 0.0, own: str | None = None) -> Any:
    """A model by its name on the hub, or from its folder. No code is run but that of `own`, which is --model."""
    transformers = extra("transformers")
    if Path(name, "adapter_config.json").is_file():
        cure = "merge it into its base with PEFT's merge_and_unload(), and save that with its tokenizer"
        raise configurator.Mistake(f"{name} is an adapter, and no whole model: {cure}")
    cls = _own_class(own) if own else transformers.AutoModelForCausalLM
    compiled = {r"_orig_mod\.": ""}  # as torch.compile renames the weights
    try:
        if own:
            config = cls.config_class.from_pretrained(name)
        else:
            _require_their_class(name)
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        options = {"dtype": torch.float32, "trust_remote_code": False, "output_loading_info": True}
        theirs, found = cls.from_pretrained(name, config=configured(config, dropout), key_mapping=compiled, **options)
    except configurator.Mistake:
        raise
    except extra("safetensors").SafetensorError as error:
        raise configurator.Mistake(f"the weights in {name} are damaged ({error}): copy them again") from None
    except (OSError, ValueError, ImportError, RuntimeError) as error:
        cause = str(error).strip().splitlines()[0]
        if "custom code" in str(error):
            cause = "it needs code of its own, which we never run unasked: give its class to --model"
        raise configurator.Mistake(f"{name} is no run, and no causal model of Transformers: {cause}") from None

    if found["missing_keys"]:  # they would be random
        raise configurator.Mistake(f"{name} has no weights for {min(found['missing_keys'])}: it is no causal model")
    if found["unexpected_keys"]:
        cause = f"has the weight {min(found['unexpected_keys'])}, which {type(theirs).__name__} would leave out"
        raise configurator.Mistake(f"{name} {cause}: give the class that saved it, as in --model my_net.py:Net")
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


def _declared(name: str, g: cfg.Grammar, config: Any) -> token_ids.Declared:
    """The ids by a model's tokenizer, its template and its config; or by the list that gpt2.py exports."""
    if (listed := Path(name, "grammar_ids.json")).is_file():
        saved = json.loads(listed.read_text(encoding="utf-8"))
        return token_ids.Declared(saved["columns"], [saved["bos"]], [saved["columns"][cfg.EOS]])

    transformers = extra("transformers")
    try:
        if Path(name, "tokenizer.json").is_file() and not Path(name, "tokenizer_config.json").is_file():
            # AutoTokenizer would take it for that of the model's kind, and make up that one's special tokens.
            tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(Path(name, "tokenizer.json")))
        else:
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        known = tokenizer.get_vocab()
    except (OSError, ValueError, ImportError, TypeError):
        return token_ids.Declared({}, [], [], "has no tokenizer that we can read")

    # A terminal's spelling in the vocabulary may not be its text. One that takes several tokens has no id.
    for x in g.tokens:
        if x not in known or tokenizer.decode([known[x]]) != x:
            ids = tokenizer.encode(x, add_special_tokens=False)
            known[x] = ids[0] if len(ids) == 1 and ids[0] != tokenizer.unk_token_id else None

    template = tokenizer.encode(g.tokens[0])
    marks = set(template) - set(tokenizer.encode(g.tokens[0], add_special_tokens=False))
    starts = [tokenizer.bos_token_id, *marks.intersection(template[:1])]
    ends = [tokenizer.eos_token_id, *marks.intersection(template[-1:])]
    for ids, key in ((starts, "bos_token_id"), (ends, "eos_token_id")):
        ids += np.ravel(getattr(config, key, [])).tolist()  # a config may list several
    return token_ids.Declared(known, starts, ends)


def source(
    name: str, own: str | None, g: cfg.Grammar, dropout: float, block_size: int, is_firm: bool
) -> tuple[model.LanguageModel, token_ids.Declared]:
    """The model of --init_from, as the class of --model if that is given. A `block_size` that is not firm gives way."""
    name = f"openai-community/{name}" if name in NAMES else name
    theirs = _download(name, dropout, own)
    c = theirs.config.get_text_config()
    declared = _declared(name, g, c)
    if not own and (ours := _as_ours(theirs)):
        return ours, declared

    size = block_size if is_firm else min(block_size, _room(c))
    _require_room(c, size)
    heads = getattr(c, "num_attention_heads", 1)
    config = own_model.Config(c.vocab_size, size, c.num_hidden_layers, heads, c.hidden_size, dropout)
    return _Imported(theirs, config, own).eval(), declared
