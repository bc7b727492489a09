"""Batches: their targets, their noise, their trees, and passes over a finite set."""

import math
from collections import Counter
from contextlib import closing
from itertools import islice

import numpy as np
import pytest
import torch

import cfg
import configurator
import exact
from nanocfg import conditional, data

G = cfg.load("demo")


COMPACT, MASKED, SHARED = (
    data.Vocabulary.compact(G),
    data.Vocabulary.compact(G, True),
    data.Vocabulary(10, (9, 2, 7, 5), 9),
)


def take(stream, n, **options):
    with closing(stream.batches(**options)) as batches:
        return list(islice(batches, n))


@pytest.mark.parametrize("packed", [True, False])
def test_a_batch_is_a_function_of_seed_and_step(packed):
    stream = data.Stream(G, COMPACT, 64, 80, packed)
    batches = take(stream, 40)
    assert len({batch.x.numpy().tobytes() for batch in batches}) == 40
    assert torch.equal(take(stream, 1, step=33, workers=2)[0].x, batches[33].x)
    assert torch.equal(
        take(data.Stream(G, COMPACT, 64, 80, packed, perturb="random_nt", gamma=0), 1)[0].x, batches[0].x
    )
    assert not torch.equal(take(data.Stream(G, COMPACT, 64, 80, packed, seed=1), 1)[0].x[:, :30], batches[0].x[:, :30])


def test_get_batch_is_the_batch_that_workers_make():
    stream = data.Stream(G, COMPACT, 200, 80, packed=False, exact_targets=True)
    ahead = take(stream, 2, step=stream.pool - 1, rank=1, world=20)
    torch.testing.assert_close([stream.get_batch(stream.pool + k, 1, 20) for k in (-1, 0)], ahead)


@pytest.mark.parametrize("v", [COMPACT, SHARED])
@pytest.mark.parametrize(("packed", "block"), [(True, 32), (False, 80), (False, 24)])
def test_targets_belong_to_their_tokens(v, packed, block):
    (batch,) = take(data.Stream(G, v, 16, block, packed, exact_targets=True), 1)
    real = torch.arange(batch.x.size(1)) < batch.lengths[:, None]
    x, y, rows = batch.x[real].numpy(), batch.y[real].numpy(), batch.rows[real].numpy()
    assert (batch.y[~real] == data.IGNORE).all() and not batch.rows[batch.y == data.IGNORE].any()
    starts = np.flatnonzero(x == v.bos)
    assert len(starts) == 16 or packed
    for a, b in zip(starts, starts[1:], strict=False):
        string = v.to_grammar[x[a:b]][v.to_grammar[x[a:b]] > 0]
        assert cfg.valid(G, [string])[0] and y[a : a + len(string) + 1].tolist() == [*v.to_model[string], v.ids[0]]
        np.testing.assert_allclose(rows[a : a + len(string) + 1], exact.next_rows(G, [string])[0], atol=1e-6)
    known = y != data.IGNORE  # also where a window starts in the middle of a string
    assert (rows[known, v.to_grammar[y[known]]] > 0).all()


def test_masking_rates():
    (batch,) = take(data.Stream(G, MASKED, 400, 512), 1)
    chosen = batch.y != data.IGNORE
    assert set(batch.y[chosen].tolist()) == {1, 2, 3}
    assert chosen.sum() / (chosen | (batch.x > 0) & (batch.x < 4)).sum() == pytest.approx(0.15, abs=0.004)
    assert (batch.x[chosen] == MASKED.mask).float().mean() == pytest.approx(0.8, abs=0.01)
    assert (batch.x[chosen] == batch.y[chosen]).float().mean() == pytest.approx(0.1 + 0.1 / 3, abs=0.01)


@pytest.mark.parametrize(
    ("kind", "expected"), [("terminal", (0.1, 0.1)), ("random_nt", (0.1 / 3 * 2, 0)), ("fixed_nt", (0.05, 0))]
)
def test_perturbation_rates_and_levels(kind, expected):
    g = cfg.parse("S -> A B C\nA -> a a\nB -> b b\nC -> c c")
    strings = np.array(data.perturbed(g, kind, 20_000, np.random.default_rng(0)))
    assert (strings != [1, 1, 2, 2, 3, 3]).mean() == pytest.approx(expected[0], abs=0.004)
    assert (strings[:, ::2] != strings[:, 1::2]).any() == bool(expected[1])  # a swapped nonterminal stays whole
    assert len(set(strings[:, 0])) == (2 if kind == "fixed_nt" else 3)


@pytest.mark.slow
def test_gamma_is_the_share_of_perturbed_strings():
    g = cfg.load("cfg3b")  # long enough that noise in terminals never leaves a string valid
    strings = data.Stream(g, COMPACT, 1, 8, gamma=0.3).draw(2000, np.random.default_rng(0))
    assert 1 - cfg.valid(g, strings).mean() == pytest.approx(0.3, abs=0.035)
    with pytest.raises(ValueError, match="exact_targets false"):
        data.Stream(g, COMPACT, 1, 8, exact_targets=True, gamma=0.1)


def test_root_loss_is_the_formula_and_is_flat_at_the_truth():
    g = cfg.load("demo")
    vocabulary = data.Vocabulary.compact(g)
    columns = torch.tensor(vocabulary.ids)
    batch = data.Stream(g, vocabulary, 4, 200, packed=False, exact_targets=True).get_batch(0)

    even = torch.zeros(*batch.x.shape, vocabulary.size)
    kls = [sum(p * math.log(p * vocabulary.size) for p in row if p) for row in batch.rows.flatten(0, 1).tolist()]
    assert batch.root_loss(even, columns).item() == pytest.approx(sum(math.sqrt(kl + 0.001) for kl in kls), rel=1e-5)

    truth = torch.full_like(even, -40.0)
    truth[..., columns] = batch.rows.log().clamp(min=-40)
    batch.root_loss(truth.requires_grad_(), columns).backward()
    assert truth.grad.abs().max() < 1e-4


@pytest.mark.parametrize("packed", [True, False])
def test_labels_are_the_true_trees(packed):
    g = cfg.parse("S -> A B | B A A\nA -> a | a x\nB -> b y y")
    v = data.Vocabulary.compact(g)
    batch = data.Stream(g, v, 8, 16, packed, labels=True).get_batch(3).share(1, 2, "cpu")
    plain = data.Stream(g, v, 8, 16, packed).get_batch(3).share(1, 2, "cpu")
    torch.testing.assert_close(batch[:4], plain[:4])

    # Here a token and the next one tell the tree.
    names = [*g.columns, "<bos>"]
    for b, t in np.ndindex(*batch.x.shape):
        token, following = names[batch.x[b, t]], names[batch.y[b, t]]
        if t >= batch.lengths[b] or token not in g.tokens:
            assert not batch.ancestors[b, t].any() and not batch.boundaries[b, t].any()
            continue
        assert [g.symbols[a] for a in batch.ancestors[b, t]] == ["S", "A" if token in "ax" else "B", token]
        assert batch.boundaries[b, t].tolist() == [following == cfg.EOS, following not in "xy", True]
    with pytest.raises(configurator.Mistake, match="only clean strings"):
        data.Stream(g, v, 8, 16, gamma=0.1, labels=True)


@pytest.mark.parametrize(("packed", "size"), [(False, 6), (False, 700), (True, 6), (True, 700)])
def test_a_finite_set_is_gone_through_in_passes(packed, size, monkeypatch):
    """Across pools, processes and a resume."""
    monkeypatch.setattr(data.Stream, "pool", 8)
    source = conditional.Source(G)
    source.corpus = cfg.sample(G, size, 1)
    corpus = Counter(tuple(x.tolist()) for x in source.corpus)
    assert len(corpus) > 0.99 * size
    stream = data.Stream(G, COMPACT, 10 if size > 10 else 2, 80, packed, source=source)

    steps = 3 * size // stream.batch_size
    shares = [
        take(stream, 5, rank=rank, world=2) + take(stream, steps - 5, step=5, rank=rank, world=2) for rank in (0, 1)
    ]
    text = []
    for first, second in zip(*shares, strict=True):
        for row in range(len(first.x)):
            text += [t for batch in (first, second) for t in batch.x[row, : batch.lengths[row]].tolist() if t]
    seen = [tuple(x[1:].tolist()) for x in np.split(np.array(text), np.flatnonzero(np.array(text) == COMPACT.bos))[1:]]
    assert Counter(seen[:size]) == Counter(seen[size : 2 * size]) == corpus
    assert seen[:size] != seen[size : 2 * size]
