"""One GPT with the paper's five kinds of attention, optional Canon layers, and cached generation.

    abs  GPT-2: learned absolute positions
    rel  DeBERTa's disentangled attention (He et al., 2020)
    rot  rotary positions as in GPT-NeoX (Su et al., 2021; Black et al., 2022)
    pos  learned attention that depends on distance alone
    uni  head h = 1, 2, ... averages the last 2^h - 1 tokens

The file needs torch alone. Its weights are named as in nanoGPT.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True)
class GPTConfig:
    vocab_size: int = 5
    block_size: int = 512
    n_layer: int = 12
    n_head: int = 12
    n_embd: int = 768
    attention: str = "abs"
    rotary_fraction: float = 0.25  # the part of each head that `rot` rotates
    canon: str = ""  # Canon layers: A after the attention norm, B on Q/K/V, C after the MLP norm, D inside the MLP
    activation: str = "gelu"
    dropout: float = 0.0
    bias: bool = True  # in linear layers and norms
    causal: bool = True  # False makes it an encoder

    def __post_init__(self) -> None:
        if self.attention not in ("abs", "rel", "rot", "pos", "uni"):
            raise ValueError(f"attention must be abs, rel, rot, pos or uni, got {self.attention!r}")
        if self.n_embd % self.n_head:
            raise ValueError(f"n_embd ({self.n_embd}) must be a multiple of n_head ({self.n_head})")
        if set(self.canon) - set("ABCD"):
            raise ValueError(f"canon must be letters from ABCD, or empty for none, got {self.canon!r}")
        if self.attention == "rot" and not 2 <= self.rotary_size <= self.n_embd // self.n_head:
            raise ValueError(
                "rot must rotate between 2 and all of a head's dimensions: change rotary_fraction or widen the heads"
            )
        if self.attention in ("pos", "uni") and not self.causal:
            raise ValueError(f"{self.attention} attention looks only backwards: an encoder needs abs, rel or rot")

    @property
    def rotary_size(self) -> int:
        return int(self.n_embd // self.n_head * self.rotary_fraction) // 2 * 2


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {  # under their Hugging Face names
    "gelu": F.gelu,
    "gelu_new": lambda x: F.gelu(x, approximate="tanh"),
    "relu2": lambda x: F.relu(x).square(),
}

# Called with a layer's number and its attention weights (B, heads, queries, keys); returns the weights to use.
Hook = Callable[[int, Tensor], Tensor]


class Cache:
    """What the layers remember of `length` earlier tokens. It is filled by one pass, then grows a token at a time."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.length = capacity, 0
        self.store: dict[Any, Tensor] = {}

    def append(self, key: Any, x: Tensor) -> Tensor:
        """Add x (B, heads, T, size) to a preallocated buffer, and return all that the buffer holds."""
        if key not in self.store:
            self.store[key] = x.new_empty(*x.shape[:2], self.capacity, x.size(3))
        self.store[key][:, :, self.length : self.length + x.size(2)] = x
        return self.store[key][:, :, : self.length + x.size(2)]

    def keep(self, rows: Tensor) -> None:
        self.store = {key: x.index_select(0, rows) for key, x in self.store.items()}


class Canon(nn.Module):
    """h + conv(h): a causal depthwise convolution of width 4 (Physics of Language Models, Part 4.1)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(4, width).uniform_(-0.5, 0.5))  # the last row meets the token itself

    def forward(self, x: Tensor, cache: Cache | None) -> Tensor:
        T = x.size(1)
        if cache or torch.compiler.is_compiling():  # compiled sums fuse, and need no new code for each length
            past = torch.cat([cache.store[self], x], 1) if cache and cache.length else F.pad(x, (0, 0, 3, 0))
            if cache:
                cache.store[self] = past[:, -3:]
            for k in range(4):
                x = x.addcmul(past[:, k : k + T], self.weight[k].to(x.dtype))
            return x
        with torch.autocast(x.device.type, enabled=False):  # on a CPU its backward pass is faster in float32
            image = x.float().unsqueeze(1).permute(0, 3, 1, 2)  # (B, C, 1, T) with channels last, which needs no copy
            kernel = F.pad(self.weight, (0, 0, 0, 3)).T[:, None, None]  # zeros for the 3 tokens ahead
            return x + F.conv2d(image, kernel, padding=(0, 3), groups=x.size(2)).squeeze(2).mT.to(x.dtype)


def skew(x: Tensor, first: int) -> Tensor:
    """For x of shape (..., T, R) with R > T, the view out[..., a, b] = x[..., a, first + b - a]."""
    T, R = x.shape[-2:]
    return x.flatten(-2)[..., first : first + T * (R - 1)].unflatten(-1, (T, R - 1))[..., :T]


class Attention(nn.Module):
    cos: Tensor
    sin: Tensor
    swap: Tensor
    window: Tensor

    def __init__(self, config: GPTConfig, layer: int) -> None:
        super().__init__()
        self.config, self.layer, C = config, layer, config.n_embd
        width = C if config.attention in ("pos", "uni") else 3 * C  # those two have values only
        self.c_attn = nn.Linear(C, width, bias=config.bias)
        self.c_proj = nn.Linear(C, C, bias=config.bias)
        self.canon_b = Canon(width) if "B" in config.canon else None
        if config.attention == "rel":
            self.c_rel = nn.Linear(C, 2 * C, bias=config.bias)  # a distance's query and key
        if config.attention == "uni":
            windows = [min(2 ** (h + 1) - 1, config.block_size) for h in range(config.n_head)]
            self.register_buffer("window", torch.tensor(windows), persistent=False)
        if config.attention == "pos":  # heads start out fading with distance, at rates from 1 down to 1/256
            rates = torch.logspace(0, -8, config.n_head, base=2)
            self.by_distance = nn.Parameter(
                -rates[:, None] * torch.arange(config.block_size).clamp(max=8 / rates[:, None])
            )
        if config.attention == "rot":  # x cos + (x @ swap) sin turns dimension d with d + half, and leaves the rest
            size, half = C // config.n_head, config.rotary_size // 2
            angle = torch.outer(torch.arange(config.block_size).float(), 10000 ** (-torch.arange(half) / half))
            angle = F.pad(angle.repeat(1, 2), (0, size - 2 * half))  # (block_size, size)
            angle = torch.stack([angle, angle, 0 * angle], 1)[:, :, None]  # queries and keys turn, and values do not
            swap = F.pad(torch.kron(torch.tensor([[0.0, 1], [-1, 0]]), torch.eye(half)), (0, size - 2 * half) * 2)
            for name, value in (("cos", angle.cos()), ("sin", angle.sin()), ("swap", swap)):
                self.register_buffer(name, value, persistent=False)

    def forward(
        self, x: Tensor, relative: Tensor | None, mask: Tensor | None, cache: Cache | None, hook: Hook | None
    ) -> Tensor:
        c, (B, T, C) = self.config, x.shape
        past = cache.length if cache else 0
        x = self.c_attn(x)
        x = (self.canon_b(x, cache) if self.canon_b else x).view(B, T, -1, c.n_head, C // c.n_head)
        if c.attention == "rot":
            x = torch.addcmul(
                x * self.cos[past : past + T].to(x.dtype), x @ self.swap, self.sin[past : past + T].to(x.dtype)
            )
        parts = [part.transpose(1, 2) for part in x.unbind(2)]  # q, k and v, or v alone: (B, heads, T, size)
        q, k, v = parts if len(parts) == 3 else parts * 3
        dropout = c.dropout if self.training else 0.0

        if c.attention == "uni" and not hook:
            y = self.running_mean(v, cache)
        else:
            if cache:
                k, v = cache.append((self, "k"), k) if len(parts) == 3 else k, cache.append((self, "v"), v)
            # On a CPU plain products beat the fused kernel for a single query, and 3 times over in bfloat16's backward pass.
            slow = x.is_cpu and (T == 1 or (x.dtype == torch.bfloat16 and x.requires_grad))
            if c.attention in ("abs", "rot") and not hook and not slow:
                y = F.scaled_dot_product_attention(
                    q, k, v, None if c.causal else mask, dropout, is_causal=c.causal and T > 1
                )
            else:
                weights = self.scores(q, k, relative, past)
                weights = (weights if mask is None else weights.add_(mask)).softmax(-1)
                if hook:
                    weights = hook(self.layer, weights.expand(B, -1, -1, -1))
                weights = F.dropout(weights, dropout).to(v.dtype)
                y = weights @ v if weights.dim() == 4 else torch.einsum("hji,bhid->bhjd", weights, v)
        return F.dropout(self.c_proj(y.transpose(1, 2).reshape(B, T, C)), dropout)

    def scores(self, q: Tensor, k: Tensor, relative: Tensor | None, past: int) -> Tensor:
        """The logit from query j to key i: (B, heads, T, past + T), without the B if content plays no part."""
        c, (_, heads, T, size) = self.config, q.shape
        if c.attention in ("pos", "uni"):
            places = torch.arange(past + T, device=q.device)
            distance = (places[past:, None] - places).clamp(min=0)
            if c.attention == "pos":
                return self.by_distance[:, distance]
            return torch.where(distance < self.window[:, None, None], 0.0, -math.inf)
        if relative is None:
            return q / math.sqrt(size) @ k.mT
        # rel: (q_j . k_i + q_j . k_(j-i) + q_(j-i) . k_i) / sqrt(3 size). `relative` lists distances upwards to past + T - 1.
        q_rel, k_rel = self.c_rel(relative).view(-1, 2, heads, size).permute(1, 2, 0, 3)  # (heads, distances, size)
        q, q_rel = q / math.sqrt(3 * size), q_rel / math.sqrt(3 * size)
        if T == 1:
            q_rel, k_rel = q_rel[:, -past - 1 :].flip(1), k_rel[:, -past - 1 :].flip(1)
            return q @ k.mT + torch.einsum("bhjd,hid->bhji", q, k_rel) + (k * q_rel).sum(-1)[:, :, None]
        logits = (q @ k.mT).add_(skew(q @ k_rel.flip(1).mT, T - 1))
        return logits.add_(skew(k @ q_rel.mT, len(relative) - T).mT)

    def running_mean(self, v: Tensor, cache: Cache | None) -> Tensor:
        """`uni` in linear time: a window's sum is the difference of two running sums, kept in float32."""
        past, (B, heads, T, size) = cache.length if cache else 0, v.shape
        sums = v.transpose(1, 2).reshape(B, 1, T, -1).float().cumsum(2)  # (B, 1, T, C)
        if cache and past:
            sums = sums + cache.store[self][:, :, past - 1 : past]
        earlier = cache.append(self, sums) if cache else sums
        seen, window = (
            torch.arange(past + 1, past + T + 1, device=v.device)[:, None],
            self.window.repeat_interleave(size),
        )
        before = earlier.gather(2, (seen - window - 1).clamp(min=0).expand(B, 1, -1, -1))  # the sum up to the window
        means = sums.addcmul(before, (seen > window).float(), value=-1) / seen.minimum(window)
        return means.to(v.dtype).view(B, T, heads, size).transpose(1, 2)


class MLP(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        self.c_fc = nn.Linear(config.n_embd, 4 * config.n_embd, bias=config.bias)
        self.c_proj = nn.Linear(4 * config.n_embd, config.n_embd, bias=config.bias)
        self.canon_d = Canon(4 * config.n_embd) if "D" in config.canon else None

    def forward(self, x: Tensor, cache: Cache | None) -> Tensor:
        x = self.c_fc(x)
        x = ACTIVATIONS[self.config.activation](self.canon_d(x, cache) if self.canon_d else x)
        return F.dropout(self.c_proj(x), self.config.dropout, self.training)


class Block(nn.Module):
    def __init__(self, config: GPTConfig, layer: int) -> None:
        super().__init__()
        self.ln_1, self.attn = nn.LayerNorm(config.n_embd, bias=config.bias), Attention(config, layer)
        self.ln_2, self.mlp = nn.LayerNorm(config.n_embd, bias=config.bias), MLP(config)
        self.canon_a = Canon(config.n_embd) if "A" in config.canon else None
        self.canon_c = Canon(config.n_embd) if "C" in config.canon else None

    def forward(
        self, x: Tensor, relative: Tensor | None, mask: Tensor | None, cache: Cache | None, hook: Hook | None
    ) -> Tensor:
        h = self.ln_1(x)
        x = x + self.attn(self.canon_a(h, cache) if self.canon_a else h, relative, mask, cache, hook)
        h = self.ln_2(x)
        return x + self.mlp(self.canon_c(h, cache) if self.canon_c else h, cache)


class GPT(nn.Module):
    transformer: Any

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        self.transformer = nn.ModuleDict({"wte": nn.Embedding(config.vocab_size, config.n_embd)})
        if config.attention == "abs":
            self.transformer["wpe"] = nn.Embedding(config.block_size, config.n_embd)
        if config.attention == "rel":  # row block_size + d embeds the distance d, for all layers
            self.transformer["wre"] = nn.Embedding(2 * config.block_size, config.n_embd)
        self.transformer["h"] = nn.ModuleList(Block(config, layer) for layer in range(config.n_layer))
        self.transformer["ln_f"] = nn.LayerNorm(config.n_embd, bias=config.bias)
        self.lm_head = nn.Linear(config.n_embd, config.vocab_size, bias=False)
        self.lm_head.weight = self.get_parameter("transformer.wte.weight")
        std = 0.02 * math.sqrt(768 / min(768, config.n_embd))  # GPT-2's, kept in proportion for narrower models
        for name, module in self.named_modules():  # what writes to the residual stream starts smaller
            if isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(
                    module.weight, std=std / math.sqrt(2 * config.n_layer if name.endswith("c_proj") else 1)
                )
            if isinstance(module, nn.Linear) and module.bias is not None:
                nn.init.zeros_(module.bias)

    @property
    def device(self) -> torch.device:
        return self.lm_head.weight.device

    def states(
        self, idx: Tensor, lengths: Tensor | None = None, hook: Hook | None = None, cache: Cache | None = None
    ) -> Iterator[Tensor]:
        """The hidden states (B, T, C) of layers 0 ... n_layer: the embeddings first, and the last after the final norm.

        Rows are padded on the right. Only an encoder needs their `lengths`.
        """
        c, T = self.config, idx.size(1)
        past = cache.length if cache else 0
        if past + T > c.block_size or (past and T > 1):
            raise ValueError(
                f"cannot take {T} tokens after {past}: block_size is {c.block_size}, and a cache grows by one"
            )
        x, relative, mask = self.transformer.wte(idx), None, None
        if c.attention == "abs":
            x = x + self.transformer.wpe.weight[past : past + T]
        if c.attention == "rel":  # a causal model needs no negative distance, but `skew` needs one spare column
            relative = self.transformer.wre.weight[c.block_size - (1 if c.causal else T) : c.block_size + past + T]
            relative = F.layer_norm(relative, (c.n_embd,))
        kind = idx.device.type  # a mask is added to the logits, which is fastest in their own type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
        if c.causal and T > 1:
            mask = torch.full((T, T), -math.inf, dtype=dtype, device=idx.device).triu(1)
        elif lengths is not None and not c.causal:
            real = torch.arange(T, device=idx.device) < lengths.clamp(min=1)[:, None]
            mask = real.to(dtype).log()[:, None, None]  # (B, 1, 1, T)
        x = F.dropout(x, c.dropout, self.training)
        for block in self.transformer.h:
            yield x
            x = block(x, relative, mask, cache, hook)
        if cache:
            cache.length += T
        yield self.transformer.ln_f(x)

    def forward(
        self, idx: Tensor, lengths: Tensor | None = None, hook: Hook | None = None, cache: Cache | None = None
    ) -> Tensor:
        """Logits (B, T, vocab_size) for idx (B, T)."""
        for x in self.states(idx, lengths, hook, cache):  # noqa: B007 (the last is the one we want)
            pass
        return self.lm_head(x)

    def attention_weights(self, idx: Tensor, lengths: Tensor | None = None) -> Tensor:
        """All the weights at once, (n_layer, B, heads, queries, keys). A hook sees them a layer at a time."""
        seen = []

        def keep(layer: int, weights: Tensor) -> Tensor:
            seen.append(weights)
            return weights

        self(idx, lengths, keep)
        return torch.stack(seen)

    def context_start(self, position: int) -> int:
        """Where the context of a position begins. Each time that it is full, its oldest quarter is dropped."""
        size = self.config.block_size
        hop = max(1, size // 4)
        return 0 if position < size else ((position - size) // hop + 1) * hop

    def hidden(self, idx: Tensor, layers: Sequence[int], lengths: Tensor | None = None) -> Tensor:
        """Hidden states (layers, B, T, C) for rows of any length, each from the context that `generate` would give it."""
        wanted = [range(self.config.n_layer + 1)[layer] for layer in layers]
        parts, done = [], 0
        while done < idx.size(1):
            start = self.context_start(done)
            window = idx[:, start : start + self.config.block_size]
            states = enumerate(self.states(window, None if lengths is None else lengths - start))
            kept = {layer: x[:, done - start :] for layer, x in states if layer in wanted}
            parts.append(torch.stack([kept[layer] for layer in wanted]))
            done = start + window.size(1)
        return torch.cat(parts, 2)

    @torch.inference_mode()
    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        max_length: int,
        stop: Sequence[int] = (),
        temperature: float = 1.0,
        generator: torch.Generator | None = None,
    ) -> tuple[list[list[int]], list[float]]:
        """Continue each prompt until it draws a token in `stop`, which is kept, or has `max_length` tokens.

        Returns the rows, prompts included, and the log probability of what was drawn. Temperature 0 is greedy.
        """
        if not self.config.causal:
            raise ValueError("an encoder cannot generate")
        given = torch.tensor([len(prompt) for prompt in prompts], device=self.device)
        max_length = max(max_length, int(given.max()))
        tokens = nn.utils.rnn.pad_sequence([torch.tensor(prompt) for prompt in prompts], batch_first=True)
        tokens = F.pad(tokens, (0, max_length - tokens.size(1))).to(self.device)  # (B, max_length)
        stops = torch.zeros(self.config.vocab_size, dtype=torch.bool, device=self.device)
        stops[list(stop)] = True
        lengths, logp = torch.full_like(given, max_length), torch.zeros(len(given), device=self.device)
        rows, cache = torch.arange(len(given), device=self.device), None
        for t in range(int(given.min()), max_length):
            start = self.context_start(t - 1)
            if cache is None or start + cache.length != t - 1:
                cache = Cache(min(self.config.block_size, max_length))
            *_, x = self.states(tokens[rows, start + cache.length : t], cache=cache)
            logits = self.lm_head(x[:, -1]).float()
            logprobs = (logits / max(temperature, 1e-10)).log_softmax(-1)  # (rows, vocab_size)
            drawn = torch.multinomial(logprobs.exp(), 1, generator=generator)[:, 0]
            free = (given[rows] <= t) & (lengths[rows] > t)  # past its prompt, and not finished
            tokens[rows, t] = torch.where(free, drawn, tokens[rows, t])
            logp[rows] += torch.where(free, logprobs.gather(1, drawn[:, None])[:, 0], 0)
            lengths[rows] = torch.where(free & stops[drawn], t + 1, lengths[rows])
            alive = (lengths[rows] > t + 1).nonzero()[:, 0]
            if not len(alive):
                break
            if len(alive) <= 0.8 * len(rows):  # dropping rows copies the cache, so wait until it pays
                rows = rows[alive]
                cache.keep(alive)
        return [row[:n] for row, n in zip(tokens.tolist(), lengths.tolist(), strict=True)], logp.tolist()
