"""Exchange with Hugging Face: GPT-2's vocabulary and weights come in, and runs go out.

    python gpt2.py --ckpt out/demo --out_dir out/demo_hf

An `abs` run becomes a GPT-2 folder and a `rot` run a GPT-NeoX folder. This needs the extra: pip install ".[hf]"
"""

import importlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tiktoken
import torch
from tiktoken.load import data_gym_to_mergeable_bpe_ranks
from tiktoken_ext.openai_public import r50k_pat_str

if TYPE_CHECKING or not __package__:
    import cfg, checkpoint, configurator, data, model
else:
    from . import cfg, checkpoint, configurator, data, model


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


def transposed(weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: w.T if name.endswith(TRANSPOSED) else w for name, w in weights.items()}


def pretrained(name: str) -> model.GPT:
    """Our GPT with the weights of one of NAMES, or of a GPT-2 folder."""
    source = f"openai-community/{name}" if name in NAMES else name
    theirs = extra("transformers").GPT2LMHeadModel.from_pretrained(source)
    c = theirs.config
    shape = (c.vocab_size, c.n_positions, c.n_layer, c.n_head, c.n_embd)
    gpt = model.GPT(model.GPTConfig(*shape, activation=c.activation_function))
    gpt.load_state_dict(transposed(theirs.state_dict()))
    return gpt.eval()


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


def _as_gpt2(c: model.GPTConfig, shape: dict[str, int], weights: dict[str, torch.Tensor]) -> Any:
    transformers = extra("transformers")
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), c.dropout)
    config = transformers.GPT2Config(**shape, **dropouts, activation_function=c.activation, tie_word_embeddings=c.tied)
    theirs = transformers.GPT2LMHeadModel(config)
    theirs.load_state_dict(transposed(weights))
    return theirs.eval()


def _as_neox(c: model.GPTConfig, shape: dict[str, int], weights: dict[str, torch.Tensor]) -> Any:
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
        if isinstance(module, torch.nn.Linear | torch.nn.LayerNorm):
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
