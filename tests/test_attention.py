import copy
import itertools
import json
import math
import re
from collections import defaultdict


import helpers
import numpy as np
import pytest
import torch

import attention
import cfg
import exact
from nanocfg import checkpoint, judge
from nanocfg.analysis import interventions, tables
from nanocfg.analysis.tables import Row

G = cfg.load("demo")


def examples(n):
    strings, trees = cfg.sample_trees(G, n, 1)
    return strings, trees.labels(G).split(trees.lengths)


def statistics(run, strings, labels, **settings):
    """The arrays, and under "effects" a row for each claim."""
    test = judge.Examples(strings, labels)
    rows, found = attention.statistics(attention.Settings(**settings), run.g, attention.weights_of(run), test, "model")
    return found | {"rows": rows, "effects": {row.case: row for row in tables.pick(rows, measure="effect")}}


@pytest.mark.parametrize("r_level", ["key", "query"])
@torch.no_grad()
def test_every_statistic_against_the_papers_formula(r_level):
    run, (strings, labels) = helpers.run_of(G, helpers.random_gpt("rot", block_size=80, n_head=2)), examples(5)
    found = statistics(run, strings, labels, r_level=r_level, r_max=4)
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
        if name == "a" and cell[1] == 2:
            errors = [row.error for row in tables.pick(found["rows"], measure="head_at_ends", level=cell[0] + 2)]
            np.testing.assert_allclose(errors, error.ravel(), atol=1e-6)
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
    return statistics(run, strings, labels)


def test_attention_to_the_nearest_nt_end_shows_all_three_effects():
    def nearest(tree, j, i):  # a third of the weight goes to the last NT-end of each level
        return (
            sum(tree.boundaries[row, i] and tree.indices[row, j] - tree.indices[row, i] == 1 for row in (1, 2, 3)) / 3
        )

    found, flat = planted(nearest, 40), Row("effect", 0, 0)
    assert [attention.verdict("rot", found["effects"][name], flat) for name in "abc"] == ["shown"] * 3


def test_an_effect_is_found_at_the_level_where_it_is_planted():
    def nearest(tree, j, i):  # all the weight goes to the last NT-end of level 3, if it ends nothing larger
        return tree.deepest[i] == 3 and tree.indices[2, j] - tree.indices[2, i] == 1

    found = planted(nearest, 40)
    for claim in "ac":
        effects = helpers.values(found["rows"], "level", measure="effect_by_level", case=claim)
        assert effects[3] > 0.1 and effects[4] < effects[3] / 5

    # Each level weighs the same in the pooled effect of (a), and its own is the peak of its line minus the rest.
    effects = helpers.values(found["rows"], "level", measure="effect_by_level", case="a")
    assert found["effects"]["a"].value == pytest.approx(np.mean(list(effects.values())))
    means, pairs = found["a"]["mean"][1], found["a"]["pairs"][1]
    assert effects[3] == pytest.approx(means[2] - np.average(np.delete(means, 2), weights=np.delete(pairs, 2)))


def test_the_summary_names_the_levels_at_which_a_claim_fails(tmp_path, capsys, no_pixels):
    flags = "--num_samples 20 --intervene_samples 0".split()
    attention.main(["--ckpt", str(helpers.ROOT / "pretrained/plain_rel"), "--out_dir", str(tmp_path), *flags])
    (line,) = [x for x in capsys.readouterr().out.splitlines() if x.startswith("(c)")]
    assert re.split(r"\s{2,}", line)[-3:] == ["shown", "NT5 NT4 NT3", "NT6"]


def test_favouring_nt_ends_as_keys_fails_the_stricter_b():
    found, flat = planted(lambda tree, j, i: 0.02 * (tree.deepest[i] > 0), 40), Row("effect", 0, 0)
    assert (
        attention.verdict("rot", found["effects"]["a"], flat) == "shown"
        and abs(found["effects"]["b_query"].value) < found["effects"]["a"].value / 4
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
    blocked, control = interventions.blocked_pairs(labels, level, np.random.default_rng(0))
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
    hidden = gpt(x, hook=lambda layer, w: interventions.block(first, "all", layer, w))
    torch.testing.assert_close(hidden[0, 2:], hidden[1, 2:])
    silenced = gpt(x, hook=lambda layer, w: interventions.knock_out(0, 1, layer, w))
    gpt.transformer.h[0].attn.c_proj.weight.data[:, 8:16] = 0
    torch.testing.assert_close(silenced, gpt(x))


@torch.no_grad()
def naive_kl(gpt, string, hidden=None, layers=()):
    """The KL at each position of one string, with logits of -inf on the `hidden` pairs (j, i) in these layers."""
    x = torch.tensor([[len(G.columns), *string]])
    mask = torch.full((x.size(1), x.size(1)), -torch.inf).triu(1)
    if hidden is not None:
        mask[1:, 1:][hidden[: len(string), : len(string)]] = -torch.inf
    gpt = copy.deepcopy(gpt)
    for layer in layers:
        gpt.transformer.h[layer].attn.register_forward_pre_hook(
            lambda _, given: (given[0], given[1]._replace(mask=mask))
        )
    q = gpt(x, hook=lambda _, weights: weights)[0].softmax(-1)[:, :-1].double()  # the fused kernel would take no mask
    p = torch.tensor(exact.next_rows(G, [string])[0])
    return torch.xlogy(p, p / q).sum(1).numpy()


@pytest.mark.parametrize("variant", helpers.VARIANTS)
def test_interventions_against_masked_logits_and_zeroed_weights(variant, monkeypatch):
    gpt = helpers.random_gpt(variant, block_size=80)
    strings, labels = examples(3)
    controls = {}

    def recorded(some, level, rng, real=interventions.blocked_pairs):
        masks = real(some, level, rng)
        controls.update({(id(tree), level): pair for tree, *pair in zip(some, *masks, strict=True)})
        return masks

    monkeypatch.setattr(interventions, "blocked_pairs", recorded)
    found = interventions.measure(helpers.run_of(G, gpt), strings, labels, 0)
    intact = [naive_kl(gpt, x) for x in strings]
    for layers, target in (([0], 1), ([1], 2), ([0, 1], "all")):
        rises = [
            [(naive_kl(gpt, x, mask, layers) - kl).mean() for mask in controls[id(tree), 3]]
            for x, tree, kl in zip(strings, labels, intact, strict=True)
        ]
        ends, control = np.transpose(rises)
        assert np.abs(ends - control).mean() > 1e-4
        for side, values in (("ends", ends), ("control", control), ("difference", ends - control)):
            (ours,) = tables.pick(found, measure=f"blocking_{side}", layer=target, level=3)
            assert (ours.value, ours.error) == pytest.approx((values.mean(), values.std(ddof=1) / np.sqrt(3)), abs=2e-6)
    eligible = sum(len(x.deepest) - 1 - i for x in labels for i in np.flatnonzero(x.deepest == 3))
    pairs = sum(int(controls[id(tree), 3][0].sum()) for tree in labels)
    assert helpers.values(found, "level", measure="blocked_share")[3] == pairs / eligible

    gpt.transformer.h[1].attn.c_proj.weight.data[:, 16:24] = 0  # all that head 3 of layer 2 writes
    rise = np.concatenate([naive_kl(gpt, x) - kl for x, kl in zip(strings, intact, strict=True)])
    passed = np.concatenate([[1, *tree.deepest] for tree in labels])
    expected = [rise[passed == level].mean() for level in range(G.levels)]
    assert list(helpers.values(found, "level", layer=2, head=3).values()) == pytest.approx(expected, abs=2e-6)


@pytest.mark.slow
def test_the_stage(trained, tmp_path, capsys):
    attention.main(
        f"--ckpt {trained} --num_samples 100 --intervene_samples 30 --figures svg --out_dir {tmp_path}".split()
    )
    assert len(list(tmp_path.glob("*.svg"))) == 6 and not list(tmp_path.glob("*.png"))

    # The screen and the rows say what the arrays say.
    path = tmp_path / "attention.json"
    r = json.loads(path.read_text())
    assert helpers.values(path, "x", measure="panel_b", level=3, case="key -1")[1] == r["model"]["b"]["mean"][1][0][2]
    assert (
        helpers.values(path, "x", measure="panel_c", level=3, case="query NT2")[2] == r["model"]["c"]["mean"][0][1][2]
    )
    assert (
        helpers.values(path, "level", measure="head_at_ends", layer=2, head=1)[3]
        == r["model"]["a"]["by_head"][1][0][1][2]
    )
    out = capsys.readouterr().out
    assert f"{100 * helpers.values(path, 'case', measure='effect')['c']:.3f} ± " in out
    rise = helpers.values(path, "layer", measure="blocking_difference", level=3)["all"]
    assert re.search(rf"all layers +{rise:z.4f} ± ", out)


def saved(folder, g, seed=0, **shape):
    run = helpers.run_of(g, helpers.random_gpt("rot", vocab_size=len(g.columns) + 1, block_size=80, **shape))
    run.settings["seed"] = seed
    run.gpt.transformer.wte.weight.data *= 1 + seed
    checkpoint.save(run, folder / "ckpt.pt")
    return str(folder)


def test_a_grammar_without_nt_ends_is_refused_before_any_write(tmp_path):
    runs = [saved(tmp_path / "good", G), saved(tmp_path / "flat", cfg.parse("S -> a b | b"))]
    assert "needs a level" in helpers.refusal(attention.main, "--ckpt", *runs)
    assert [path.name for path in (tmp_path / "good").iterdir()] == ["ckpt.pt"]


# ---------------------------------------------------------------------------------- planted effects

# NT-ends are 4 tokens apart or more, so no neighbour of an NT-end is one too.
SPACED = cfg.parse(
    """
    S -> A B A B A B | B A B A B A B | A A B B A B
    A -> C D C D C | D C C D | C C D D C C
    B -> D D C C | D C D C D | C D D C D D
    C -> a b a c | a c c b a | a a b b c c
    D -> b b a c | c a b b a | b c a c a a b
    """
)


def with_weights(pattern, n, n_layer=1):
    """A run whose every head has the weights pattern(labels), (j, i); its strings; and their labels."""
    strings, trees = cfg.sample_trees(SPACED, n, 1)
    labels = trees.labels(SPACED).split(trees.lengths)
    by_string = {tuple(x): tree for x, tree in zip(strings, labels, strict=True)}
    run = helpers.run_of(SPACED, helpers.random_gpt("rot", block_size=320, n_layer=n_layer, n_head=2))

    def weights(x):
        found = torch.zeros(len(x), 2, x.size(1), x.size(1))
        for w, row in zip(found, x.numpy(), strict=True):
            tree = by_string[tuple(row[1:][row[1:] > 0])]
            T = len(tree.deepest)
            w[:, 1 : T + 1, 1 : T + 1] = torch.tensor(np.tril(pattern(tree) * np.ones((T, T)), -1))
        found[..., 0] = 1 - found.sum(-1)  # BOS takes the rest
        return found

    run.gpt.states = lambda x, hook: (hook(layer, weights(x)) for layer in range(n_layer))
    return run, strings, labels


def effects(pattern):
    found = statistics(*with_weights(pattern, 60))
    return {name: row.value for name, row in found["effects"].items()}


def test_effect_a_has_its_true_size():
    found = effects(lambda tree: 0.01 * (tree.deepest > 0))
    assert found["a"] == pytest.approx(0.01, rel=0.05)
    assert found["b_query"] == pytest.approx(0, abs=0.001) and found["c"] == pytest.approx(0, abs=0.001)


def test_effect_b_has_its_true_size():
    found = effects(lambda tree: 0.01 * np.outer(tree.deepest > 0, tree.deepest > 0))
    assert [found["b"], found["b_query"]] == pytest.approx([0.01, 0.01], rel=0.1)


def test_effect_c_has_its_true_size():
    def nearest(tree):  # from each NT-end to the last one of the key's own level
        keys = np.arange(len(tree.deepest))
        index = tree.indices[tree.deepest - 1]  # (i, j): the subtree that j is in, at the level of i
        r = index.T - index[keys, keys]
        return 0.01 * np.outer(tree.deepest > 0, tree.deepest > 0) * (r == 1)

    assert effects(nearest)["c"] == pytest.approx(0.01, rel=0.1)


@pytest.mark.slow
def test_blocking_is_found_in_the_layer_and_at_the_level_that_matter():
    """The model is exact until layer 2 loses its attention to level 2's NT-ends. Then it is off by log 2 nats."""
    run, strings, labels = with_weights(lambda tree: 0.01 * (tree.deepest == 2), 6, n_layer=3)
    rows = dict(zip(map(tuple, strings), helpers.exact_log_rows(SPACED, strings), strict=True))

    def forward(x, hook):
        given = list(run.gpt.states(x, lambda _, weights: weights))[1]
        used = list(run.gpt.states(x, hook or (lambda _, weights: weights)))[1]
        lost = (given[:, 0, :, 1:].sum(-1) > 0) & (used[:, 0, :, 1:].sum(-1) == 0)  # (B, T), in the first head
        logits = torch.full((*x.shape, run.vocabulary.size), -99.0)
        for out, row in zip(logits, x.numpy(), strict=True):
            true = rows[tuple(row[1:][row[1:] > 0])]
            out[: len(true), :-1] = torch.tensor(true)
        logits[..., -1] = torch.where(lost, 0.0, -99.0)  # half of the probability goes to BOS
        return logits

    run.gpt.forward = forward
    found = interventions.measure(run, strings, labels, 0)
    after_first_end = [1 - (np.argmax(tree.deepest == 2) + 2) / (len(tree.deepest) + 1) for tree in labels]
    true_rise = math.log(2) * np.mean(after_first_end)
    assert helpers.values(found, "layer", measure="blocking_difference", level=2)["all"] == pytest.approx(
        true_rise, rel=0.02
    )
    for level, size in ((2, true_rise), (3, 0)):
        by_layer = helpers.values(found, "layer", measure="blocking_ends", level=level)
        assert list(by_layer.values()) == pytest.approx([0, size, 0, size], rel=0.02, abs=1e-6)
    assert helpers.values(found, "layer", measure="blocking_control", level=2)["all"] == pytest.approx(0, abs=1e-6)

    after_low_boundary = {
        f"{row.layer}.{row.head}": row.value for row in tables.pick(found, measure="silencing", level=3)
    }
    low_ends = np.concatenate([(np.cumsum(tree.deepest == 2) > 0)[tree.deepest == 3] for tree in labels])
    assert after_low_boundary.pop("2.1") == pytest.approx(math.log(2) * low_ends.mean(), rel=1e-4)
    assert list(after_low_boundary.values()) == pytest.approx([0] * 5, abs=1e-6)


@pytest.mark.slow
def test_attention_prints_no_nan(tmp_path, capsys):
    (tmp_path / "g").write_text("S -> A | A A\nA -> 'a' | 'a' 'b'")
    helpers.fit(tmp_path, "--grammar", tmp_path / "g")
    for n in ("2", "20"):
        attention.main(["--ckpt", str(tmp_path), "--num_samples", n])
        assert "nan" not in capsys.readouterr().out.replace(str(tmp_path), "")


# ------------------------------------------------------------------------- other grammars and models


def test_attention_to_the_ends_of_one_symbol_has_its_true_size():
    g = cfg.parse("S -> A S [3] | B S [3] | e e e [1]\nA -> x x x a x x\nB -> x x x b x x | x x x A x x x")

    def weights(strings):  # an A ends two tokens after its a
        for k, string in enumerate(strings):
            keys = 0.01 * np.roll(np.pad(string, 1) == g.ids["a"], 2)
            yield [k], [torch.tensor(keys).expand(1, 2, len(keys), -1).tril(-1)]

    rows = attention.on_weights(g, weights, num_samples=100)
    found = helpers.values(rows, "level", measure="effect_at_symbol")
    assert found["A"] == pytest.approx(0.01, rel=0.1) and found["B"] == pytest.approx(0, abs=0.001)
    assert tables.distinct(tables.pick(rows, measure="panel_a"), "level")[-1] == "parent"


@pytest.mark.parametrize(
    ("change", "cause"), [(lambda A: A.mT, "0 on later tokens"), (lambda A: A[..., 1:, 1:], "position 0 is BOS")]
)
def test_a_function_gets_the_rows_of_the_stage_or_a_refusal(change, cause):
    run = helpers.run_of(G, helpers.random_gpt("rot", block_size=80))

    def weights(strings, change=lambda A: A):
        yield range(len(strings)), change(run.gpt.attention_weights(run.vocabulary.pad(strings)))

    staged = attention.measure(attention.Settings(num_samples=5, intervene_samples=0), run).rows
    values = [row.value for row in attention.on_weights(G, weights, num_samples=5)]
    assert values == pytest.approx([row.value for row in tables.pick(staged, who="model")], abs=1e-6)
    with pytest.raises(ValueError, match=cause):
        attention.on_weights(G, lambda strings: weights(strings, change), num_samples=5)


@pytest.mark.slow
def test_a_class_that_gives_its_weights(tmp_path, capsys, no_pixels):
    helpers.fit(tmp_path, "--model", "examples/transformer.py:Transformer", "--grammar", "agreement")
    attention.main(["--ckpt", str(tmp_path), "--num_samples", "20"])
    out = capsys.readouterr().out
    assert "ObjectRel" in out and "No interventions" in out and "agreement has none" in out
    assert helpers.values(tmp_path / "attention.json", "case", measure="effect", who="untrained").keys() >= {"a", "b"}
    assert "inside our GPT" in helpers.refusal(attention.main, "--ckpt", tmp_path, "--intervene_samples", 5)
