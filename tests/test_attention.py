import itertools
import json
from collections import defaultdict

import numpy as np
import pytest
import torch

import attention
import cfg
import patterns

import helpers

G = cfg.load("demo")


def examples(n):
    strings, trees = cfg.sample_trees(G, n, 1)
    return strings, trees.labels(G).split(trees.lengths)


@pytest.mark.parametrize("r_level", ["key", "query"])
@torch.no_grad()
def test_every_statistic_against_the_papers_formula(r_level):
    run, (strings, labels) = helpers.run_of(G, helpers.random_gpt("rot", block_size=80, n_head=2)), examples(5)
    found = attention.statistics(attention.Settings(r_level=r_level, r_max=4), run, strings, labels)
    weights = [
        run.gpt.attention_weights(run.vocabulary.pad([x])[:, :-1])[:, 0, :, 1:, 1:].double().numpy() for x in strings
    ]
    by_distance, cells = defaultdict(list), defaultdict(lambda: defaultdict(list))
    for A in weights:
        for i, j in itertools.combinations_with_replacement(range(A.shape[-1]), 2):
            by_distance[j - i].append(A[..., j, i])
    mean = np.stack([np.mean(by_distance[p], 0) for p in sorted(by_distance)], -1)
    np.testing.assert_allclose(found["by_distance"], mean, atol=1e-6)
    for n, (A, (_, p, b, deepest)) in enumerate(zip(weights, labels, strict=True)):
        inside = range(len(deepest))
        for i, j in itertools.combinations(inside, 2):
            keys = [("a", deepest[i + d] - 2, d + 2) for d in range(-2, 3) if i + d in inside and deepest[i + d]]
            for level, d1, d2 in itertools.product((2, 3, 4), (-1, 0, 1), (-1, 0, 1)):
                if i + d1 in inside and j + d2 in inside and b[level - 1, i + d1] and b[level - 1, j + d2]:
                    keys.append(("b", level - 2, d1 + 1, d2 + 1))
            row = deepest[i if r_level == "key" else j] - 1
            if deepest[i] and deepest[j] and p[row, j] - p[row, i] <= 4:
                keys.append(("c", deepest[j] - 2, deepest[i] - 2, p[row, j] - p[row, i]))
            for key in keys:
                cells[key][n].append(A[..., j, i] - mean[..., j - i])
    assert len(cells) == sum(np.isfinite(found[name]["mean"]).sum() for name in "abc")
    assert np.isfinite(found["c"]["mean"][..., 0]).any() == (r_level == "query")
    for (name, *cell), by_string in cells.items():
        values = np.concatenate(list(by_string.values()))
        error = np.sqrt(sum(np.sum(x - values.mean(0), 0) ** 2 for x in by_string.values()) * 5 / 4) / len(values)
        np.testing.assert_allclose(found[name]["by_head"][..., *cell], values.mean(0), atol=1e-6)
        np.testing.assert_allclose(found[name]["by_head_error"][..., *cell], error, atol=1e-6)
        assert found[name]["mean"][*cell] == pytest.approx(values.mean(), abs=1e-6)


def planted(pattern, n):
    """The statistics of a model whose every head has the weights pattern(labels, j, i)."""
    run, (strings, labels) = helpers.run_of(G, helpers.random_gpt("abs", block_size=80, n_layer=1)), examples(n)
    by_string = {tuple(x): tree for x, tree in zip(strings, labels, strict=True)}

    def states(x, hook):
        weights = torch.zeros(len(x), 4, x.size(1), x.size(1))
        for w, row in zip(weights, x.numpy(), strict=True):
            tree = by_string[tuple(row[1:][row[1:] > 0])]
            T = len(tree.deepest)
            w[:, 1 : T + 1, 1 : T + 1] = torch.tensor(
                [[pattern(tree, j, i) if i <= j else 0.0 for i in range(T)] for j in range(T)]
            )
        yield hook(0, weights)

    run.gpt.states = states
    return attention.statistics(attention.Settings(), run, strings, labels)


def test_attention_to_the_nearest_nt_end_shows_all_three_effects():
    def nearest(tree, j, i):  # a third of the weight goes to the last NT-end of each level
        return (
            sum(tree.boundaries[row, i] and tree.indices[row, j] - tree.indices[row, i] == 1 for row in (1, 2, 3)) / 3
        )

    found, flat = planted(nearest, 40), {"effect": 0, "effect_error": 0}
    assert [attention.verdict("rot", found[name], flat) for name in "abc"] == ["shown"] * 3


def test_favouring_nt_ends_as_keys_fails_the_stricter_b():
    found, flat = planted(lambda tree, j, i: 0.02 * (tree.deepest[i] > 0), 40), {"effect": 0, "effect_error": 0}
    assert (
        attention.verdict("rot", found["a"], flat) == "shown"
        and abs(found["b_query"]["effect"]) < found["a"]["effect"] / 4
    )


def test_attention_by_distance_alone_leaves_nothing():
    found = planted(lambda _, j, i: 0.5 ** (j - i + 1), 10)
    assert all(np.nanmax(np.abs(found[name]["by_head"])) < 1e-6 for name in "abc")


CROWDED = cfg.parse("S -> A A A [1] | A 'x' S [3]\nA -> 'a' | 'b'")  # most tokens end a subtree


@pytest.mark.parametrize(("g", "level", "share"), [(G, 2, 0.99), (G, 4, 0.99), (CROWDED, 4, 0.1)])
def test_the_control_blocks_as_many_at_the_same_distances(g, level, share):
    _, trees = cfg.sample_trees(g, 30, 1)
    labels = trees.labels(g).split(trees.lengths)
    eligible = sum(tree.deepest[i] == level for tree in labels for j in range(len(tree.deepest)) for i in range(j))
    blocked, control = patterns.blocked_pairs(labels, level, np.random.default_rng(0))
    ours, theirs = (np.bincount(j - i, minlength=80) for _, j, i in (blocked.nonzero().T, control.nonzero().T))
    assert np.array_equal(ours, theirs) and share * eligible < ours.sum() <= eligible
    for tree, ends, others in zip(labels, blocked, control, strict=True):
        assert (
            set(tree.deepest[ends.nonzero()[:, 1].numpy()]) <= {level}
            and not tree.boundaries[level - 1][others.nonzero()[:, 1]].any()
        )


def test_hooks_block_and_silence():
    gpt, x = helpers.random_gpt("rot", n_layer=1), torch.tensor([[4, 1, 2, 3], [4, 2, 2, 3]])
    first = torch.tensor([[0, 0, 0], [1, 0, 0], [1, 0, 0]], dtype=torch.bool).expand(2, 3, 3)
    hidden = gpt(x, hook=lambda layer, w: attention.block(first, layer, w))
    torch.testing.assert_close(hidden[0, 2:], hidden[1, 2:])
    silenced = gpt(x, hook=lambda layer, w: attention.knock_out(0, 1, layer, w))
    gpt.transformer.h[0].attn.c_proj.weight.data[:, 8:16] = 0
    torch.testing.assert_close(silenced, gpt(x))


@pytest.mark.parametrize("variant", helpers.VARIANTS)
def test_every_variant(variant):
    run, (strings, labels) = helpers.run_of(G, helpers.random_gpt(variant, block_size=80)), examples(4)
    assert np.isfinite(attention.statistics(attention.Settings(), run, strings, labels)["a"]["mean"]).all()
    assert np.isfinite(attention.intervene(attention.Settings(), run, strings, labels)["knock_out"]["mean"]).all()


def test_the_stage(trained, tmp_path):
    attention.main(["--ckpt", str(trained), "--num_samples", "100", "--out_dir", str(tmp_path)])
    r = json.loads((tmp_path / "attention.json").read_text())
    assert set(r["verdicts"]) == {"a", "b", "b_query", "c"} and r["interventions"]["blocking"]["3"]["ends"][0] > 0
    assert len(list(tmp_path.glob("*.png"))) == 5
