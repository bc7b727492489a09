"""Export a run for Hugging Face Transformers.

    python gpt2.py --ckpt out/demo --out_dir out/demo_hf

An `abs` run becomes a GPT-2 folder and a `rot` run a GPT-NeoX folder. This needs the extra: pip install ".[hf]"
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nanocfg import cfg, checkpoint, configurator, data, model
from nanocfg.training import huggingface


@dataclass(frozen=True)
class Settings:
    ckpt: str = "out/demo"  # the run to export
    out_dir: str | None = None  # for the model's files; by default hf/ in the run's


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
    transformers = huggingface.extra("transformers")
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), c.dropout)
    config = transformers.GPT2Config(**shape, **dropouts, activation_function=c.activation, tie_word_embeddings=c.tied)
    theirs = transformers.GPT2LMHeadModel(config)
    theirs.load_state_dict(huggingface.transposed(weights))
    return theirs.eval()


def _as_neox(c: model.GPTConfig, shape: dict[str, int], weights: dict[str, Tensor]) -> Any:
    transformers = huggingface.extra("transformers")
    config = transformers.GPTNeoXConfig(
        **shape,
        intermediate_size=4 * c.n_embd,
        hidden_act=c.activation,
        hidden_dropout=c.dropout,
        attention_dropout=c.dropout,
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
    if c.attention not in ("abs", "rot") or c.canon or c.grams > 1 or not c.causal:
        raise configurator.Mistake("only causal abs and rot runs, with no Canon layers or grams, can be exported")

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
    theirs = _as_gpt2(c, shape, weights) if c.attention == "abs" else _as_neox(c, shape, weights)

    # By default `generate` would be greedy, or else draw from the 50 likeliest tokens, and stop after 20.
    theirs.generation_config.update(do_sample=True, top_k=0, max_length=c.block_size, pad_token_id=v.ids[0])
    return theirs


def export(s: Settings) -> None:
    checkpoint.require_no_stray_model(s)
    run = checkpoint.load(s.ckpt)
    checkpoint.require_our_gpt(run, "gpt2.py")
    folder = Path(s.out_dir) if s.out_dir else run.folder / "hf"
    theirs = convert(run.gpt, run.vocabulary)
    ids = {"bos": run.vocabulary.bos, "columns": dict(zip(run.g.columns, run.vocabulary.ids, strict=True))}
    with cfg.replacing(folder, "export") as new:
        theirs.save_pretrained(new)
        (new / "grammar_ids.json").write_text(json.dumps(ids) + "\n", encoding="utf-8")
    print(folder)


def main(argv: Sequence[str] | None = None) -> None:
    configurator.run(Settings, export, argv)


if __name__ == "__main__":
    main()
