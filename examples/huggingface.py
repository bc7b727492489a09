"""Any causal model of `transformers`, with fresh weights. To add one, subclass Causal and give its config.

python train.py --model examples/huggingface.py:Llama --out_dir out/llama
"""

from typing import Any

import transformers

from nanocfg.training import huggingface


class Causal(huggingface.Causal):
    def __init__(self, config: Any, kind: str, **options: Any) -> None:
        shape = {"vocab_size": config.vocab_size, "hidden_size": config.n_embd, "num_hidden_layers": config.n_layer}
        no_special = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))  # a pad's embedding would stay 0
        theirs = transformers.AutoConfig.for_model(kind, **shape, **no_special, **options)
        huggingface.configured(theirs, config.dropout).update(options)  # a dropout among the options wins
        super().__init__(transformers.AutoModelForCausalLM.from_config(theirs))


class Llama(Causal):
    def __init__(self, config: Any) -> None:
        sizes = {"num_attention_heads": config.n_head, "intermediate_size": 8 * config.n_embd // 3}
        super().__init__(config, "llama", max_position_embeddings=config.block_size, **sizes)


class Mamba(Causal):
    def __init__(self, config: Any) -> None:
        super().__init__(config, "mamba")
