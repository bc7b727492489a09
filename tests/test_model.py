"""The model against naive loops."""

import math
from dataclasses import replace

import helpers
import pytest
import torch
import torch.nn.functional as F

import model

variants = pytest.mark.parametrize("attention", helpers.VARIANTS)


def rotate(x, position, size):
    out = x.clone()
    for d in range(size // 2):
        angle, e = position * 10000 ** (-2 * d / size), d + size // 2
        out[d], out[e] = (
            x[d] * math.cos(angle) - x[e] * math.sin(angle),
            x[e] * math.cos(angle) + x[d] * math.sin(angle),
        )
    return out


def naive_attention(gpt, x):
    """The first layer's attention, one pair of positions at a time: (weights, output)."""
    c, layer, T = gpt.config, gpt.transformer.h[0].attn, len(x)
    size = c.n_embd // c.n_head
    parts = layer.c_attn(x).view(T, -1, c.n_head, size)
    scores = torch.full((c.n_head, T, T), -math.inf)
    for h in range(c.n_head):
        for j in range(T):
            for i in range(j + 1 if c.causal else T):
                if c.attention == "pos":
                    scores[h, j, i] = layer.by_distance[h, j - i]
                elif c.attention == "uni":
                    scores[h, j, i] = 0 if j - i < 2 ** (h + 1) - 1 else -math.inf
                elif c.attention == "rel":
                    embedding = F.layer_norm(gpt.transformer.wre.weight[c.block_size + j - i], (c.n_embd,))
                    q_rel, k_rel = layer.c_rel(embedding).view(2, c.n_head, size)[:, h]
                    q, k = parts[j, 0, h], parts[i, 1, h]
                    scores[h, j, i] = (q @ k + q @ k_rel + q_rel @ k) / math.sqrt(3 * size)
                else:
                    turned = int(size * c.rotary_fraction) if c.attention == "rot" else 0
                    scores[h, j, i] = (
                        rotate(parts[j, 0, h], j, turned) @ rotate(parts[i, 1, h], i, turned) / math.sqrt(size)
                    )
    weights = scores.softmax(-1)
    return weights, layer.c_proj(torch.einsum("hji,ihd->jhd", weights, parts[:, -1]).flatten(1))


@pytest.mark.parametrize(
    ("attention", "causal"), [*((a, True) for a in helpers.VARIANTS), ("rel", False), ("rot", False)]
)
@torch.no_grad()
def test_against_a_naive_loop(attention, causal):
    gpt, idx, seen = helpers.random_gpt(attention, causal=causal, rotary_fraction=0.5), torch.randint(5, (1, 18)), []
    gpt.transformer.h[0].attn.register_forward_hook(lambda _, inputs, output: seen.append((inputs[0][0], output[0])))
    gpt(idx)
    weights, output = naive_attention(gpt, seen[0][0])
    torch.testing.assert_close(gpt.attention_weights(idx)[0, 0], weights)
    for _, found in seen:  # the fused path, and the one that shows its weights
        torch.testing.assert_close(found, output)


def test_rel_in_blocks_has_the_logits_and_gradients_of_the_whole_square():
    gpt = helpers.random_gpt("rel", block_size=300, n_layer=1).double()
    x = torch.randint(5, (6, 277))  # so large that a CPU takes it 64 queries at a time
    found = []
    for hook in (None, lambda _, weights: weights):
        logits = gpt(x, hook=hook)
        found.append([logits, *torch.autograd.grad(logits.square().mean(), gpt.parameters())])
    torch.testing.assert_close(*found)


def test_rel_obeys_a_mask_that_sees_ahead():
    class SeesAll(model.GPT):
        def _mask(self, j, i):
            return i + j >= 0

    encoder = helpers.random_gpt("rel", causal=False)
    edited = SeesAll(replace(encoder.config, causal=True))
    edited.load_state_dict(encoder.state_dict())
    x = torch.randint(5, (2, 12))
    torch.testing.assert_close(edited(x), encoder(x))


def test_a_long_prompt_leaves_the_others_their_limit():
    rows, _ = helpers.random_gpt("rot").generate([[4], [4] * 20], 5)
    assert list(map(len, rows)) == [5, 20]


def test_canon():
    layer, x = model.Canon(6), torch.randn(2, 9, 6)
    expected = [
        x[:, t] + sum(layer.weight[3 - back] * x[:, t - back] for back in range(min(4, t + 1))) for t in range(9)
    ]
    torch.testing.assert_close(layer(x, None), torch.stack(expected, 1))


@variants
def test_no_variant_sees_the_future(attention):
    gpt, idx = helpers.random_gpt(attention, canon="ABCD"), torch.randint(5, (2, 24))
    other = torch.cat([idx[:, :10], (idx[:, 10:] + 1) % 5], 1)
    assert torch.equal(gpt(idx)[:, :10], gpt(other)[:, :10]) and not torch.allclose(gpt(idx)[:, 10], gpt(other)[:, 10])


@pytest.mark.slow
@variants
def test_bfloat16_and_tracing_agree_with_float32(attention):
    gpt, idx = helpers.random_gpt(attention, canon="AB"), torch.randint(5, (2, 24))
    with torch.autocast("cpu", torch.bfloat16):
        low = gpt(idx)
    torch.testing.assert_close(low.float(), gpt(idx), atol=0.1, rtol=0)
    torch.testing.assert_close(torch.compile(gpt, backend="eager", fullgraph=True)(idx), gpt(idx))


def test_an_encoder_sees_the_future_but_not_padding():
    gpt, idx = helpers.random_gpt("rel", causal=False), torch.randint(5, (1, 20))
    torch.testing.assert_close(gpt(idx, torch.tensor([12]))[:, :12], gpt(idx[:, :12]))
    assert not torch.allclose(gpt(idx)[:, :12], gpt(idx[:, :12]), atol=1e-3)


@variants
@pytest.mark.parametrize("canon", ["", "ABCD"])
def test_cached_equals_uncached_past_the_block(attention, canon):
    gpt = helpers.random_gpt(attention, canon=canon, vocab_size=30)
    prompts = [[4], [4, 1, 2], [4] + [3] * 30] * 5
    rows, logp = gpt.generate(prompts, 60, [0], 2.0, torch.Generator().manual_seed(0))
    assert len({len(row) for row in rows}) > 5 and max(map(len, rows)) > 48  # rows were dropped, and the context moved
    for prompt, row, value in zip(prompts, rows, logp, strict=True):
        assert row[: len(prompt)] == prompt and 0 not in row[:-1] and (row[-1] == 0 or len(row) == 60)
        logits = gpt.lm_head(gpt.hidden(torch.tensor([row[:-1]]), [-1]))[0, 0]
        assert (logits / 2).log_softmax(-1)[range(len(row) - 1), row[1:]][
            len(prompt) - 1 :
        ].sum().item() == pytest.approx(value, abs=1e-3)


def test_greedy_generation():
    gpt = helpers.random_gpt("rot")
    (row,), _ = gpt.generate([[4]], 20, temperature=0)
    assert gpt(torch.tensor([row[:-1]]))[0].argmax(-1).tolist() == row[1:]


def test_generation_in_batches():
    gpt = helpers.random_gpt("rot")
    prompts = [[4, token] for token in range(4)] + [[4]]
    sizes = []
    gpt.lm_head.register_forward_hook(lambda _, inputs, output: sizes.append(len(output)))
    rows, _ = gpt.generate(prompts, 12, temperature=0, batch_size=2)
    assert max(sizes) == 2
    assert rows == gpt.generate(prompts, 12, temperature=0)[0]


def gpt_with_grams(**options):
    torch.manual_seed(0)
    gpt = model.GPT(model.GPTConfig(block_size=12, n_layer=1, n_head=2, n_embd=16, grams=3, **options)).eval()
    for weight in gpt.transformer.grams.parameters():
        torch.nn.init.normal_(weight)
    return gpt


def test_grams_start_as_the_model_without_them():
    idx = torch.randint(5, (2, 9))
    logits = []
    for grams in (1, 4):
        torch.manual_seed(0)
        logits.append(model.GPT(model.GPTConfig(n_layer=1, n_head=2, n_embd=16, grams=grams))(idx))
    assert torch.equal(*logits)


def test_each_run_of_tokens_has_its_own_row():
    gpt = gpt_with_grams(attention="rot")
    pairs, triples = gpt.transformer.grams.parameters()
    tokens = [4, 1, 3, 3, 2]
    embedded = next(gpt.states(torch.tensor([tokens])))[0]
    padded = [0, 0, *tokens]
    for t, found in enumerate(embedded):
        a, b, c = padded[t : t + 3]
        torch.testing.assert_close(
            found, gpt.transformer.wte.weight[c] + pairs[5 * c + b] + triples[25 * c + 5 * b + a]
        )


def test_cached_generation_has_the_probabilities_of_a_whole_pass():
    gpt = gpt_with_grams(attention="rot", canon="AC")
    prompts = [[4], [4, 1, 2, 3]] * 100
    rows, logp = gpt.generate(prompts, 30, stop=[0], generator=torch.Generator().manual_seed(0))
    assert min(map(len, rows)) < 12 < max(map(len, rows))  # rows are dropped, and the context moves on
    for prompt, row, found in zip(prompts, rows, logp, strict=True):
        whole = gpt.logits(torch.tensor([row]))[0].log_softmax(-1)
        assert found == pytest.approx(sum(whole[t - 1, row[t]].item() for t in range(len(prompt), len(row))), abs=1e-3)


def test_the_cache_of_uni_does_not_grow_with_the_string():
    gpt = helpers.random_gpt("uni", block_size=500)
    assert gpt.cache_bytes(30) == gpt.cache_bytes(500) == 2 * (1 + 3 + 7 + 15) * 8 * 4


def test_dropping_rows_makes_no_second_cache():
    gpt, cache = helpers.random_gpt("rot", canon="A"), model.Cache(24)
    idx = torch.randint(5, (4, 9))
    with torch.no_grad():
        gpt.next_logits(idx[:, :8], cache)
        places = {key: x.data_ptr() for key, x in cache.store.items()}
        cache.keep(torch.tensor([0, 3, 2]))
        torch.testing.assert_close(gpt.next_logits(idx[[0, 3, 2], 8:], cache), gpt(idx)[[0, 3, 2], -1])
    assert places == {key: x.data_ptr() for key, x in cache.store.items()}
