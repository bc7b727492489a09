"""One GPT with the paper's five kinds of attention, optional Canon layers, and cached generation.

The file needs torch alone. Its weights are named as in nanoGPT.
To add a kind of attention, give it an entry in VARIANTS and a method `_NAME_scores` in Attention.
A method `_NAME_mix` in its place also gets the states and the cache, as a gate or a recurrence needs.
To change what a token may see, edit `GPT._mask`. A new field of GPTConfig is a flag of train.py.
Shapes: B sequences, T tokens, C = n_embd = heads * size. A query is at position j, and a key at i.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Variant(NamedTuple):
    content: bool = True  # it has queries and keys; otherwise its scores depend on position alone
    fused: bool = False  # its scores are q . k / sqrt(size), so torch's fused kernel can stand in for them


VARIANTS = {
    "abs": Variant(fused=True),  # GPT-2: learned absolute positions
    "rel": Variant(),  # DeBERTa's disentangled attention (He et al., 2020)
    "rot": Variant(fused=True),  # rotary positions as in GPT-NeoX (Su et al., 2021; Black et al., 2022)
    "pos": Variant(content=False),  # learned attention that depends on distance alone
    "uni": Variant(content=False),  # head h = 1, 2, ... averages the last 2^h - 1 tokens
}

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {  # under their Hugging Face names
    "gelu": F.gelu,
    "gelu_new": lambda x: F.gelu(x, approximate="tanh"),
    "relu2": lambda x: F.relu(x).square(),
}


class ConfigError(ValueError):
    """A model that cannot be built as asked."""

    is_mistake = True  # so that a command shows it as one line


@dataclass(frozen=True)
class GPTConfig:
    vocab_size: int = 5
    block_size: int = 512
    n_layer: int = 12
    n_head: int = 12
    n_embd: int = 768
    attention: str = "abs"  # one of VARIANTS
    rotary_fraction: float = 0.25  # the part of each head that `rot` rotates
    canon: str = ""  # Canon layers: A after the attention norm, B on Q/K/V, C after the MLP norm, D inside the MLP
    activation: str = "gelu"
    dropout: float = 0.0
    bias: bool = True  # in linear layers and norms
    causal: bool = True  # False makes it an encoder
    tied: bool = True  # the output layer shares the embeddings' weights
    grams: int = 1  # each position embeds its last 1, 2, ... and this many tokens

    def __post_init__(self) -> None:
        if self.attention not in VARIANTS:
            raise ConfigError(f"this model.py has no attention {self.attention!r}, only {', '.join(VARIANTS)}")
        if self.n_embd % self.n_head:
            raise ConfigError(f"n_embd ({self.n_embd}) must be a multiple of n_head ({self.n_head})")
        if set(self.canon) - set("ABCD"):
            raise ConfigError(f"canon must be letters from ABCD, or empty for none, got {self.canon!r}")
        if self.attention == "rot" and not 2 <= self.rotary_size <= self.head_size:
            raise ConfigError("rot must rotate from 2 to all of a head's dimensions: change rotary_fraction or n_head")
        if not self.causal and not VARIANTS[self.attention].content:
            raise ConfigError(f"{self.attention} attention looks only backwards: an encoder needs queries and keys")
        if self.grams > 1 and self.vocab_size**self.grams > 100_000:
            raise ConfigError(f"{self.vocab_size} tokens make over 100,000 runs of {self.grams}: lower grams")

    @property
    def head_size(self) -> int:
        return self.n_embd // self.n_head

    @property
    def rotary_size(self) -> int:
        return int(self.head_size * self.rotary_fraction) // 2 * 2


# Called with a layer's number and its attention weights (B, heads, queries, keys); returns the weights to use.
Hook = Callable[[int, Tensor], Tensor]
# Called with a layer's number and its residual stream (B, T, C); returns the stream to go on with, or None to keep it.
Edit = Callable[[int, Tensor], Tensor | None]


class Cache:
    """What the layers remember of `length` earlier tokens. It is filled by one pass, then grows a token at a time.

    Every pass asks for the same things in the same order, so each is known by its turn. A block may thus run twice.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0
        self.turn = 0
        self.store: dict[Any, Tensor] = {}
        self.buffers: set[int] = set()  # the turns of `append`, whose tensors are filled only up to `length`
        self.own: Any = None  # another model's cache. If we cannot pick out its sequences, it is made again

    def append(self, x: Tensor) -> Tensor:
        """Add x (B, heads, T, size) to a preallocated buffer, and return all that the buffer holds."""
        B, heads, T, size = x.shape
        self.turn += 1
        if self.turn not in self.store:
            self.store[self.turn] = x.new_empty(B, heads, self.capacity, size)
            self.buffers.add(self.turn)
        end = self.length + T
        self.store[self.turn][:, :, self.length : end] = x
        return self.store[self.turn][:, :, :end]

    def state(self, initial: Tensor) -> Tensor:
        """What a layer carries from one pass to the next, (B, ...). It starts as `initial`. Update it in place."""
        self.turn += 1
        return self.store.setdefault(self.turn, initial)

    def advance(self, tokens: int) -> None:
        """End a pass."""
        self.length += tokens
        self.turn = 0

    def keep(self, kept: Tensor) -> None:
        """Go on with these sequences alone. It works in place, and one that keeps its place is not copied."""
        moved = (kept != torch.arange(len(kept), device=kept.device)).nonzero()[:, 0]
        for key, x in self.store.items():
            filled = x[:, :, : self.length] if key in self.buffers else x
            filled.index_copy_(0, moved, filled[kept[moved]])
            self.store[key] = x[: len(kept)]
        if type(self.own).__name__ == "Cache" and hasattr(self.own, "keep"):  # that of a copy of this file
            self.own.keep(kept)
        else:
            self.own = None


# ------------------------------------------------------------------------------------------ layers


class Pass(NamedTuple):
    """What a layer needs to know of the forward pass, beside the states."""

    layer: int
    mask: Tensor | None  # to add to the scores: -inf where a query may not see a key
    is_causal: bool  # each query sees itself and all before it, and so shortcuts can do without the mask
    relative: Tensor | None  # for `rel`: an embedding of each distance
    cache: Cache | None
    hook: Hook | None


def _after_earlier(x: Tensor, n: int, cache: Cache | None) -> Tensor:
    """x (B, T, ...) after the n positions that came before it, which are zeros at the start."""
    earlier = x.new_zeros(x.size(0), n, *x.shape[2:])
    if not cache:
        return torch.cat([earlier, x], 1)
    earlier = cache.state(earlier)
    padded = torch.cat([earlier, x], 1)
    earlier.copy_(padded[:, -n:])
    return padded


class Canon(nn.Module):
    """h + conv(h): a causal depthwise convolution of width 4 (Physics of Language Models, Part 4.1)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(4, width).uniform_(-0.5, 0.5))  # the last row meets the token itself

    def forward(self, x: Tensor, cache: Cache | None) -> Tensor:
        T = x.size(1)
        padded = _after_earlier(x, 3, cache)  # (B, 3 + T, C)
        for k in range(4):
            x = x.addcmul(padded[:, k : k + T], self.weight[k].to(x.dtype))
        return x


class _Grams(nn.Module):
    """The sum of an embedding of the last 2 tokens, one of the last 3, and so on (arXiv 2501.16975). All start at 0."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.vocab_size = config.vocab_size
        sizes = [config.vocab_size**n for n in range(2, config.grams + 1)]
        self.tables = nn.ModuleList(nn.Embedding(size, config.n_embd) for size in sizes)
        for weight in self.parameters():
            nn.init.zeros_(weight)

    def forward(self, idx: Tensor, cache: Cache | None) -> Tensor:
        T, reach = idx.size(1), len(self.tables)
        padded = _after_earlier(idx, reach, cache)  # (B, reach + T)

        row = idx  # the last tokens, as the digits of a number
        parts = []
        for back, table in enumerate(self.tables, 1):
            row = row * self.vocab_size + padded[:, reach - back : reach - back + T]
            parts.append(table(row))
        return torch.stack(parts).sum(0)


def skew(x: Tensor, first: int, width: int) -> Tensor:
    """For x of shape (..., T, R) with R > T, the view out[..., a, b] = x[..., a, first + b - a], for b below `width`.

    It turns columns by distance into columns by position. With T = 3, first = 2 and width = 3:

        x = 0 1 2 3      out = 2 3 .      the dots are filled from the next row, so they must be masked
            0 1 2 3            1 2 3
            0 1 2 3            0 1 2
    """
    T, R = x.shape[-2:]
    flat = x.flatten(-2)[..., first : first + T * (R - 1)]
    return flat.unflatten(-1, (T, R - 1))[..., :width]  # rows that are one shorter each start further left


def _distances(q: Tensor, past: int) -> Tensor:
    """j - i from each of the T queries to each key: (T, past + T). It is negative for keys that are yet to come."""
    places = torch.arange(past + q.size(2), device=q.device)
    return places[past:, None] - places


def _rotary_tables(config: GPTConfig) -> dict[str, Tensor]:
    """x * cos + (x @ swap) * sin turns dimension d together with d + half, and leaves those past 2 * half alone."""
    half = config.rotary_size // 2
    speed = 10000 ** (-torch.arange(half) / half)
    angle = torch.zeros(config.block_size, config.head_size)  # the same for every head
    angle[:, : 2 * half] = torch.arange(config.block_size)[:, None] * speed.repeat(2)
    swap = torch.zeros(config.head_size, config.head_size)
    swap[:half, half : 2 * half] = torch.eye(half)
    swap[half : 2 * half, :half] = -torch.eye(half)
    return {"cos": angle.cos(), "sin": angle.sin(), "swap": swap}


class Attention(nn.Module):
    cos: Tensor
    sin: Tensor
    swap: Tensor
    window: Tensor

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        self.variant = VARIANTS[config.attention]
        C = config.n_embd
        width = 3 * C if self.variant.content else C  # queries, keys and values, or values alone
        self.c_attn = nn.Linear(C, width, bias=config.bias)
        self.c_proj = nn.Linear(C, C, bias=config.bias)
        self.canon_b = Canon(width) if "B" in config.canon else None

        # What one variant alone needs.
        if config.attention == "rel":
            self.c_rel = nn.Linear(C, 2 * C, bias=config.bias)  # a distance's query and key
        if config.attention == "rot":
            for name, table in _rotary_tables(config).items():
                self.register_buffer(name, table, persistent=False)
        if config.attention == "pos":  # heads start out fading with distance, at rates from 1 down to 1/256
            rates = torch.logspace(0, -8, config.n_head, base=2)[:, None]
            fade = rates * torch.arange(config.block_size)  # (heads, distances)
            self.by_distance = nn.Parameter(-fade.clamp(max=8))
        if config.attention == "uni":
            windows = [min(2**h - 1, config.block_size) for h in range(1, config.n_head + 1)]
            self.register_buffer("window", torch.tensor(windows), persistent=False)

    def forward(self, x: Tensor, now: Pass) -> Tensor:
        B, T, C = x.shape
        past = now.cache.length if now.cache else 0
        dropout = self.config.dropout if self.training else 0.0
        q, k, v = self._project(x, now.cache)  # each (B, heads, T, size)
        # On a CPU the fused kernel is slower than two products for one query, and 3 times as slow backward in bfloat16.
        fused_is_slow = q.is_cpu and (past > 0 or (q.dtype == torch.bfloat16 and q.requires_grad))
        outgrows_cpu_cache = not torch.compiler.is_compiling() and q.is_cpu and B * q.size(1) * T * T > 1_500_000

        # Average the values. A hook needs all the weights; otherwise three shortcuts give the same without them.
        if mix := getattr(self, f"_{self.config.attention}_mix", None):  # a variant that does this in its own way
            y = mix(x, q, k, v, now)
        elif self.config.attention == "uni" and now.is_causal and not now.hook:
            y = self.running_mean(v, now.cache)
        elif self.variant.fused and not now.hook and not fused_is_slow:
            k, v = self._remember(k, v, now.cache)
            mask = None if now.is_causal else now.mask
            y = F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal=now.is_causal and not past)
        elif self.config.attention == "rel" and now.is_causal and not now.hook and not now.cache and outgrows_cpu_cache:
            y = self.rel_in_blocks(q, k, v, now)
        else:
            k, v = self._remember(k, v, now.cache)
            y = self._average(self.scores(q, k, now.relative, past), v, now)

        y = y.transpose(1, 2).reshape(B, T, C)  # the heads side by side
        return F.dropout(self.c_proj(y), dropout)

    def _average(self, scores: Tensor, v: Tensor, now: Pass, first: int = 0) -> Tensor:
        """The values, weighted by the softmax of the scores (B, heads, queries, keys) of the queries from `first` on."""
        queries, keys = scores.shape[-2:]
        if now.mask is not None:
            scores += now.mask[..., first : first + queries, :keys]
        weights = scores.softmax(-1)
        if now.hook:
            weights = now.hook(now.layer, weights.expand(len(v), -1, -1, -1))
        drops = self.training and self.config.attention != "uni"  # as in `running_mean`
        weights = F.dropout(weights, self.config.dropout, drops).to(v.dtype)
        if weights.dim() == 3:  # all sequences share them, so make one product and no copies
            return torch.einsum("hji,bhid->bhjd", weights, v)
        return weights @ v[:, :, :keys]

    def _project(self, x: Tensor, cache: Cache | None) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values. A variant without content gets the values in all three places, for their shape."""
        B, T, _ = x.shape
        x = self.c_attn(x)
        if self.canon_b:
            x = self.canon_b(x, cache)
        if not self.variant.content:
            v = x.view(B, T, self.config.n_head, -1).transpose(1, 2)
            return v, v, v
        parts = x.view(B, T, 3, self.config.n_head, -1).unbind(2)
        q, k, v = (part.transpose(1, 2) for part in parts)
        if self.config.attention == "rot":
            past = cache.length if cache else 0
            q, k = self._rotate(q, past), self._rotate(k, past)
        return q, k, v

    def _rotate(self, x: Tensor, past: int) -> Tensor:
        places = slice(past, past + x.size(2))
        x = x.contiguous()
        return torch.addcmul(x * self.cos[places].to(x.dtype), x @ self.swap, self.sin[places].to(x.dtype))

    def _remember(self, k: Tensor, v: Tensor, cache: Cache | None) -> tuple[Tensor, Tensor]:
        """The keys and values of this pass, after those of earlier ones: each (B, heads, past + T, size)."""
        if cache:
            v = cache.append(v)
            k = cache.append(k) if self.variant.content else v
        return k, v

    def scores(self, q: Tensor, k: Tensor, relative: Tensor | None, past: int) -> Tensor:
        """The logit from query j to key i: (B, heads, T, past + T), without the B if content plays no part.

        Each variant's method returns a new tensor. The mask comes afterwards.
        """
        return getattr(self, f"_{self.config.attention}_scores")(q, k, relative, past)

    def _abs_scores(self, q: Tensor, k: Tensor, relative: Tensor | None, past: int) -> Tensor:
        return q / math.sqrt(q.size(-1)) @ k.mT

    _rot_scores = _abs_scores  # its queries and keys are already rotated

    def _rel_scores(self, q: Tensor, k: Tensor, relative: Tensor | None, past: int) -> Tensor:
        """(q_j . k_i + q_j . k_(j-i) + q_(j-i) . k_i) / sqrt(3 size), where a distance has a query and a key too.

        A term with a distance is taken at every distance, and `skew` then picks that of each pair.
        """
        T, size = q.shape[2:]
        q_rel, k_rel, zero = self._project_distances(relative, past + T)
        if past:
            return self.rel_for_one_query(q, k, q_rel[:, zero:], k_rel[:, zero:])
        content_content = q @ k.mT
        content_position = skew(q @ k_rel.flip(1).mT, T - 1, T)
        position_content = skew(k @ q_rel.mT, zero, T).mT
        return (content_content + content_position + position_content) / math.sqrt(3 * size)

    def _project_distances(self, relative: Any, tokens: int) -> tuple[Tensor, Tensor, int]:
        """Each distance's query and key, (heads, distances, size), rising up to tokens - 1; and the row of distance 0."""
        both = self.c_rel(relative).view(len(relative), 2, self.config.n_head, -1)
        q_rel, k_rel = both.permute(1, 2, 0, 3)
        return q_rel, k_rel, len(relative) - tokens

    def _pos_scores(self, q: Tensor, k: Tensor, relative: Tensor | None, past: int) -> Tensor:
        # Negative distances are masked anyway. Clamping them to 0 would make CUDA sum half of the gradient serially.
        return self.by_distance[:, _distances(q, past) % self.config.block_size]

    def _uni_scores(self, q: Tensor, k: Tensor, relative: Tensor | None, past: int) -> Tensor:
        return torch.where(_distances(q, past) < self.window[:, None, None], 0.0, -math.inf)

    # Shortcuts. Each gives what the scores above would, and the tests hold it to that.

    def rel_for_one_query(self, q: Tensor, k: Tensor, q_rel: Tensor, k_rel: Tensor) -> Tensor:
        """The scores of a cached step, whose keys lie at the distances past ... 0. It reads each key only once."""
        q_rel, k_rel = q_rel.flip(1), k_rel.flip(1)
        n = 16 if q.is_cpu else len(q)  # as many sequences as a CPU's cache holds
        pieces = zip(q.split(n), k.split(n), strict=True)
        with_keys = torch.cat([(query + q_rel).mul_(keys).sum(-1) for query, keys in pieces])  # (B, heads, keys)
        return (with_keys[:, :, None] + torch.einsum("bhjd,hid->bhji", q, k_rel)) / math.sqrt(3 * q.size(3))

    def rel_in_blocks(self, q: Tensor, k: Tensor, v: Tensor, now: Pass, n: int = 64) -> Tensor:
        """Causal `rel`, n queries at a time with the keys up to them. That halves the work, and fits a CPU's cache."""
        T, size = q.shape[2:]
        q_rel, k_rel, zero = self._project_distances(now.relative, T)
        q, q_rel = q.contiguous() / math.sqrt(3 * size), q_rel / math.sqrt(3 * size)
        k, v = k.contiguous(), v.contiguous()

        averages = []
        tiles = []  # tiles[a][b] is position_content for the keys of block a and the queries of block a + b
        for block, (queries, keys) in enumerate(zip(q.split(n, 2), k.split(n, 2), strict=True)):
            first = block * n
            end = first + queries.size(2)
            tiles.append(skew(keys @ q_rel[:, : zero + T - first].mT, zero, T - first).split(n, 3))
            scores = queries @ k[:, :, :end].mT  # (B, heads, n, end)
            scores += skew(queries @ k_rel[:, : zero + end].flip(1).mT, queries.size(2) - 1, end)
            scores += torch.cat([tiles[a][block - a] for a in range(block + 1)], 2).mT
            averages.append(self._average(scores, v, now, first))
        return torch.cat(averages, 2)

    def running_mean(self, v: Tensor, cache: Cache | None) -> Tensor:
        """`uni` in linear time: a window's sum is the difference of two running sums, kept in float32."""
        B, heads, T, size = v.shape
        if cache and cache.length:
            return self._next_mean(v, cache)
        sums = v.transpose(1, 2).reshape(B, T, -1).float().cumsum(1).view(B, T * heads, size)

        # For each position and head, look up the sum of all that lies before its window.
        seen = torch.arange(1, T + 1, device=v.device)[:, None]  # (T, 1) tokens so far
        outside = seen - self.window  # (T, heads) how many of them lie before the window, if above 0
        before = sums[:, (outside - 1).clamp(min=0) * heads + torch.arange(heads, device=v.device)]
        sums = sums.view(B, T, heads, size)
        inside = sums.addcmul(before, (outside > 0)[..., None].float(), value=-1)
        if cache:  # a head has a slot for each place in its window, and position t takes slot t % window
            ring = cache.state(sums.new_zeros(B, int(self.window.sum()), size))
            t, head = (seen > T - self.window).nonzero().T
            ring[:, self._slots(t, head)] = sums[:, t, head]
        return (inside / seen.minimum(self.window)[..., None]).to(v.dtype).transpose(1, 2)

    def _slots(self, t: Tensor | int, head: Any = slice(None)) -> Tensor:
        return (self.window.cumsum(0) - self.window)[head] + t % self.window[head]

    def _next_mean(self, v: Tensor, cache: Cache) -> Tensor:
        """The same for one more token. Its slot still holds the sum from just before its window."""
        t = cache.length
        ring = cache.state(v)  # (B, slots, size)
        slots = self._slots(t)
        sums = ring.index_select(1, self._slots(t - 1)) + v[:, :, 0]  # (B, heads, size)
        inside = sums - ring.index_select(1, slots)
        ring.index_copy_(1, slots, sums)
        return (inside / self.window.clamp(max=t + 1)[:, None]).to(v.dtype)[:, :, None]


class MLP(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        self.c_fc = nn.Linear(config.n_embd, 4 * config.n_embd, bias=config.bias)
        self.c_proj = nn.Linear(4 * config.n_embd, config.n_embd, bias=config.bias)
        self.canon_d = Canon(4 * config.n_embd) if "D" in config.canon else None

    def forward(self, x: Tensor, cache: Cache | None) -> Tensor:
        x = self.c_fc(x)  # (B, T, 4 C)
        if self.canon_d:
            x = self.canon_d(x, cache)
        x = ACTIVATIONS[self.config.activation](x)
        return F.dropout(self.c_proj(x), self.config.dropout, self.training)


class Block(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.ln_1 = nn.LayerNorm(config.n_embd, bias=config.bias)
        self.attn = Attention(config)
        self.ln_2 = nn.LayerNorm(config.n_embd, bias=config.bias)
        self.mlp = MLP(config)
        self.canon_a = Canon(config.n_embd) if "A" in config.canon else None
        self.canon_c = Canon(config.n_embd) if "C" in config.canon else None

    def forward(self, x: Tensor, now: Pass) -> Tensor:
        h = self.ln_1(x)
        if self.canon_a:
            h = self.canon_a(h, now.cache)
        x = x + self.attn(h, now)

        h = self.ln_2(x)
        if self.canon_c:
            h = self.canon_c(h, now.cache)
        return x + self.mlp(h, now.cache)


# ------------------------------------------------------------------ what any language model can do


class LanguageModel(nn.Module):
    """Generation, and passes over sequences of any length. A subclass gives `forward`, `states` and `next_logits`."""

    config: Any  # with vocab_size, block_size, n_layer, n_head, n_embd and causal
    name: str  # as --model would give it
    file: str | None  # that has its code
    drop_at = 0.97  # `generate` drops the finished sequences when this share is left
    states: Callable[..., Iterator[Tensor]]
    next_logits: Callable[[Tensor, Cache], Tensor]

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def rebuilt(self, config: Any) -> "LanguageModel":
        """The same architecture, made again from this config."""
        return type(self)(config)

    def fresh(self) -> "LanguageModel":
        """The same with random weights."""
        return self.rebuilt(self.config)

    @property
    def state_shape(self) -> tuple[int, int]:
        """How many hidden states a token has, the embedding included, and their width."""
        return self.config.n_layer + 1, self.config.n_embd

    @torch.inference_mode()
    def cache_bytes(self, tokens: int) -> int:
        """What one sequence takes in a cache with room for this many tokens."""
        cache = Cache(min(self.config.block_size, tokens))
        self.next_logits(torch.zeros(1, 1, dtype=torch.long, device=self.device), cache)
        return sum(x.nbytes for x in cache.store.values())

    def context_start(self, position: int) -> int:
        """Where the context of a position begins. Each time that it is full, its oldest quarter is dropped."""
        size = self.config.block_size
        if position < size:
            return 0
        hop = max(1, size // 4)
        return ((position - size) // hop + 1) * hop

    def _contexts(self, idx: Tensor) -> Iterator[tuple[int, int, Tensor]]:
        """Cover sequences of any length: (where a context starts, how much of it is covered already, its tokens)."""
        done = 0
        while done < idx.size(1):
            start = self.context_start(done)
            window = idx[:, start : start + self.config.block_size]
            yield start, done - start, window
            done = start + window.size(1)

    def logits(self, idx: Tensor) -> Tensor:
        """Logits (B, T, vocab_size) for sequences of any length, each from the context that `generate` would give it."""
        return torch.cat([self(window)[:, covered:] for _, covered, window in self._contexts(idx)], 1)

    def hidden(self, idx: Tensor, layers: Sequence[int], lengths: Tensor | None = None) -> Tensor:
        """Hidden states (layers, B, T, C), from the same contexts. Negative layers count from the last."""
        count = self.state_shape[0]
        if not all(-count <= layer < count for layer in layers):
            raise IndexError(f"the layers are 0 to {count - 1}, or -1 for the last, not {list(layers)}")
        wanted = [layer % count for layer in layers]
        parts = []
        for start, covered, window in self._contexts(idx):
            states = self.states(window, None if lengths is None else lengths - start)
            states = islice(states, max(wanted) + 1)  # the layers above are never run
            kept = {layer: x[:, covered:] for layer, x in enumerate(states) if layer in wanted}
            parts.append(torch.stack([kept[layer] for layer in wanted]))
        return torch.cat(parts, 2)

    def edited(self, idx: Tensor, edit: Edit) -> Tensor:
        """Logits (B, T, vocab_size), while `edit` reads or replaces each of the states that `states` yields."""
        return self(idx, edit=edit)

    @torch.inference_mode()
    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        max_length: int,
        stop: Sequence[int] = (),
        temperature: float = 1.0,
        generator: torch.Generator | None = None,
        batch_size: int | None = None,
    ) -> tuple[list[list[int]], list[float]]:
        """Continue each prompt until it draws a token in `stop`, which is kept, or has `max_length` tokens.

        Returns the sequences, prompts included, and the log probability of what was drawn. Temperature 0 is greedy.
        `batch_size` prompts are run at a time, which sets the memory; by default all are.
        """
        if not self.config.causal:
            raise ValueError("an encoder cannot generate")
        if batch_size and len(prompts) > batch_size:
            size = math.ceil(len(prompts) / math.ceil(len(prompts) / batch_size))  # even, since a small batch is slow
            batches = [prompts[first : first + size] for first in range(0, len(prompts), size)]
            parts = [self.generate(batch, max_length, stop, temperature, generator) for batch in batches]
            return [ids for sequences, _ in parts for ids in sequences], [x for _, logp in parts for x in logp]
        if not len(prompts):
            return [], []
        device = self.device
        is_stop = torch.zeros(self.config.vocab_size, dtype=torch.bool, device=device)
        is_stop[list(stop)] = True

        # One sequence a prompt.
        tokens = nn.utils.rnn.pad_sequence([torch.tensor(prompt) for prompt in prompts], batch_first=True)
        tokens = F.pad(tokens, (0, max(0, max_length - tokens.size(1)))).to(device)  # (B, max_length or more)
        given = torch.tensor([len(prompt) for prompt in prompts], device=device)  # (B,)
        lengths = given.clamp(min=max_length)  # (B,) until a sequence stops
        logp = torch.zeros(len(prompts), device=device)  # (B,)
        live = torch.arange(len(prompts), device=device)  # those that the model is still run on

        cache = None
        for t in range(min(map(len, prompts)), max_length):
            # Predict token t. When the context moves on, the cache starts again.
            start = self.context_start(t - 1)
            if cache is None or start + cache.length != t - 1:
                cache = Cache(min(self.config.block_size, max_length))
            logits = self.next_logits(tokens[live, start + cache.length : t], cache).float()  # (live, vocab_size)

            # Draw it, for the sequences that are past their prompt and have not stopped.
            logprobs = (logits / max(temperature, 1e-10)).log_softmax(-1)
            waits = torch.empty_like(logprobs).exponential_(generator=generator)  # the first of a race wins
            drawn = (logprobs.exp() / waits.clamp(min=1e-30)).argmax(1)  # multinomial has no clamp, and a wait can be 0
            free = (given[live] <= t) & (lengths[live] > t)
            tokens[live, t] = torch.where(free, drawn, tokens[live, t])
            logp[live] += torch.where(free, logprobs.gather(1, drawn[:, None])[:, 0], 0)
            lengths[live] = torch.where(free & is_stop[drawn], t + 1, lengths[live])

            # Drop the finished ones, once there are enough. The last live ones take their places, so that few move.
            is_alive = lengths[live] > t + 1
            count = int(is_alive.sum())
            if count == 0:
                break
            if count <= self.drop_at * len(live):
                kept = torch.arange(count, device=device)
                kept[~is_alive[:count]] = count + is_alive[count:].nonzero()[:, 0]
                live = live[kept]
                cache.keep(kept)
        return [ids[:n] for ids, n in zip(tokens.tolist(), lengths.tolist(), strict=True)], logp.tolist()


# ----------------------------------------------------------------------------------------- the GPT


def _edited(x: Tensor, layer: int, edit: Edit | None) -> Tensor:
    new = edit(layer, x) if edit else None
    return x if new is None else new.to(x.dtype).expand_as(x)


class GPT(LanguageModel):
    config: GPTConfig
    transformer: Any
    name = "model.py:GPT"
    file = __file__

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        self.transformer = nn.ModuleDict({"wte": nn.Embedding(config.vocab_size, config.n_embd)})
        if config.attention == "abs":
            self.transformer["wpe"] = nn.Embedding(config.block_size, config.n_embd)
        if config.attention == "rel":  # row block_size + d embeds the distance d, for all layers
            self.transformer["wre"] = nn.Embedding(2 * config.block_size, config.n_embd)
        self.transformer["h"] = nn.ModuleList(Block(config) for _ in range(config.n_layer))
        self.transformer["ln_f"] = nn.LayerNorm(config.n_embd, bias=config.bias)
        self.lm_head = nn.Linear(config.n_embd, config.vocab_size, bias=False)
        if config.tied:
            self.lm_head.weight = self.get_parameter("transformer.wte.weight")

        # GPT-2's initial weights, kept in proportion for narrower models.
        std = 0.02 * math.sqrt(768 / min(768, config.n_embd))
        for name, module in self.named_modules():
            if name.endswith("c_proj"):  # what writes to the residual stream starts smaller
                nn.init.normal_(module.weight, std=std / math.sqrt(2 * config.n_layer))
            elif isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=std)
            if isinstance(module, nn.Linear) and module.bias is not None:
                nn.init.zeros_(module.bias)
        if config.grams > 1:  # last, so that they leave the other weights as they would be
            self.transformer["grams"] = _Grams(config)

        # Shortcuts are allowed only if `_mask` is the usual one.
        places = torch.arange(config.block_size, device="cpu")
        self.is_causal = bool((self._mask(places[:, None], places) == (places[:, None] >= places)).all())

    @property
    def variant(self) -> str:
        return self.config.attention if self.config.causal else "encoder"

    def _mask(self, j: Tensor, i: Tensor) -> Tensor:
        """What a token may see: True where the query at j may attend to the key at i. Every route obeys this."""
        return (i <= j) | (not self.config.causal)

    def forward(
        self,
        idx: Tensor,
        lengths: Tensor | None = None,
        hook: Hook | None = None,
        cache: Cache | None = None,
        edit: Edit | None = None,
    ) -> Tensor:
        """Logits (B, T, vocab_size) for idx (B, T)."""
        *_, x = self.states(idx, lengths, hook, cache, edit)
        return self.lm_head(x)

    def states(
        self,
        idx: Tensor,
        lengths: Tensor | None = None,
        hook: Hook | None = None,
        cache: Cache | None = None,
        edit: Edit | None = None,
    ) -> Iterator[Tensor]:
        """The hidden states (B, T, C) of layers 0 ... n_layer: the embeddings first, and the last after the final norm.

        Sequences are padded on the right. Only an encoder needs their `lengths`.
        """
        c = self.config
        T = idx.size(1)
        past = cache.length if cache else 0
        if past + T > c.block_size or (past and T > 1):
            raise ValueError(f"cannot take {T} tokens after {past}: the block is {c.block_size}; a cache grows by one")

        # Embed the tokens, and their positions or the distances between them.
        x = self.transformer.wte(idx)  # (B, T, C)
        if c.grams > 1:
            x = x + self.transformer.grams(idx, cache)
        if c.attention == "abs":
            x = x + self.transformer.wpe.weight[past : past + T]
        x = F.dropout(x, c.dropout, self.training)
        relative = None
        if c.attention == "rel":
            lowest = -1 if self.is_causal else -T  # one below the lowest distance, since `skew` needs a spare column
            relative = self.transformer.wre.weight[c.block_size + lowest : c.block_size + past + T]
            relative = F.layer_norm(relative, (c.n_embd,))

        # Go up through the blocks.
        mask = self._as_scores(x, past, lengths)
        for layer, block in enumerate(self.transformer.h):
            x = _edited(x, layer, edit)
            yield x
            x = block(x, Pass(layer, mask, self.is_causal, relative, cache, hook))
        if cache:
            cache.advance(T)
        yield _edited(self.transformer.ln_f(x), c.n_layer, edit)

    def _as_scores(self, x: Tensor, past: int, lengths: Tensor | None) -> Tensor | None:
        """The mask as 0 and -inf, (T, past + T). An encoder's also hides the padding, and is (B, 1, T, T)."""
        if self.is_causal and past:  # the one new token sees all
            return None
        places = torch.arange(past + x.size(1), device=x.device)
        j, i = places[past:, None], places
        seen = self._mask(j, i)
        if not self.config.causal and lengths is not None:
            ends = lengths[:, None, None, None]
            seen = (seen & (i < ends)) | ((j >= ends) & (i == 0))  # padding must see something too
        kind = x.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype  # that of the scores
        return torch.where(seen, 0.0, -math.inf).to(dtype)

    def next_logits(self, idx: Tensor, cache: Cache) -> Tensor:
        """(B, vocab_size) for the token after idx, which follows what the cache holds."""
        *_, x = self.states(idx, cache=cache)
        return self.lm_head(x[:, -1])

    def step(self, idx: Tensor, cache: Cache | None) -> tuple[Tensor, Cache]:
        """The cached step, in the form that --model asks of a class. So a run can be opened by its copy of this file."""
        cache = cache or Cache(self.config.block_size)
        return self(idx, cache=cache), cache

    def attention_weights(self, idx: Tensor, lengths: Tensor | None = None) -> Tensor:
        """All the weights at once, (n_layer, B, heads, queries, keys). A hook sees them a layer at a time."""
        seen = []

        def keep(layer: int, weights: Tensor) -> Tensor:
            seen.append(weights)
            return weights

        self(idx, lengths, keep)
        return torch.stack(seen)
