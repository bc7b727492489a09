"""Each instrument must find what is planted, at its true size, and nothing where nothing is."""

import json
import math
import zlib

import numpy as np
import pytest
import torch

import attention
import cfg
import checkpoint
import families
import implicit
import probe
import robust

import helpers

# --------------------------------------------------------------------------------------- the probe

# Every token is x or y by a fair coin, so the text says nothing of the tree. A and B end at 1 token in 100.
HIDDEN = cfg.parse(
    f"""
    S -> A A | A B | B A | B B
    A -> {"C " * 10} | {"D " * 10}
    B -> {"C D " * 5} | {"D C " * 5}
    C -> {"'t' " * 10}
    D -> {"'t' " * 10}
    %bag 't' -> 'x' | 'y'
    """
)


def probed(signal, monkeypatch, tmp_path, *flags):
    """probe.py's results, for a model whose states are loud noise plus signal(labels, rng), in a random basis."""
    width, trees, draw = 16, {}, probe.draw
    basis = np.linalg.qr(np.random.default_rng(0).normal(size=(width, width)))[0]

    def noting(*arguments):
        examples = draw(*arguments)
        trees.update(zip(map(np.ndarray.tobytes, examples.strings), examples.labels, strict=True))
        return examples

    def states(run, strings, layers):
        rows = []
        for string in strings:
            rng = np.random.default_rng(zlib.crc32(string.tobytes()))
            x = rng.normal(size=(len(string), width))
            if run.step:  # the untrained twin has the noise alone
                x[:, 0] = signal(trees[string.tobytes()], rng)
            rows.append(x @ basis)
        return torch.tensor(np.array([rows] * len(layers)), dtype=torch.float32), None

    monkeypatch.setattr(probe, "draw", noting)
    monkeypatch.setattr(probe, "states", states)
    run = helpers.run_of(HIDDEN, helpers.random_gpt("rot", n_layer=1, n_embd=width, n_head=2))
    run.step = 1
    checkpoint.save(run, tmp_path / "ckpt.pt")
    probe.main(["--ckpt", str(tmp_path), "--num_samples", "400", "--fit_samples", "400", "--layers", "last", *flags])
    return json.loads((tmp_path / "probe.json").read_text())


def is_a(labels):
    """+1 under A and -1 under B."""
    return np.where(labels.symbols[1] == HIDDEN.symbols.index("A"), 1.0, -1.0)


def nt2(r, who, measure):
    return [scores[measure]["2"] for scores in r[who]["layers"]["1"].values()]


def test_labels_in_a_direction_1000_times_fainter_are_read(monkeypatch, tmp_path):
    r = probed(lambda labels, rng: 1e-3 * is_a(labels), monkeypatch, tmp_path)
    assert min(nt2(r, "model", "ancestor") + nt2(r, "model", "ancestor_at_boundary")) >= 0.99
    assert nt2(r, "untrained", "ancestor") == pytest.approx([0.5] * 3, abs=0.05)
    assert r["margin"]["1"]["diagonal"]["ancestor"]["2"] == pytest.approx(0.5, abs=0.05)
    assert r["model"]["not_converged"] == []


def test_labels_at_1_token_in_100_are_read(monkeypatch, tmp_path):
    def at_ends(labels, rng):  # elsewhere the same direction says the opposite, so a fit on all positions misleads
        assert labels.boundaries[1].mean() == 0.01
        return np.where(labels.boundaries[1], is_a(labels), rng.normal(-0.3 * is_a(labels)))

    r = probed(at_ends, monkeypatch, tmp_path)
    assert min(nt2(r, "model", "ancestor_at_boundary")) >= 0.99
    assert r["model"]["layers"]["1"]["diagonal"]["fitted_everywhere"]["2"] < 0.5


def test_shuffled_labels_give_the_majority_class(monkeypatch, tmp_path):
    r = probed(lambda labels, rng: np.repeat(rng.choice([-1.0, 1.0], 2), 100), monkeypatch, tmp_path)
    for measure, tolerance in (("ancestor", 0.06), ("ancestor_at_boundary", 0.06), ("boundary", 0.005)):
        assert nt2(r, "model", measure) == pytest.approx([r["majority"][measure]["2"]] * 3, abs=tolerance)


def test_a_noisy_label_is_read_at_its_true_rate(monkeypatch, tmp_path):
    """One state at 1 standard deviation gives Phi(1), and three give Phi(sqrt 3)."""
    r = probed(lambda labels, rng: rng.normal(is_a(labels)), monkeypatch, tmp_path)
    full, three, one = nt2(r, "model", "ancestor")
    assert [one, three] == pytest.approx([0.8413, 0.9584], abs=0.01) and full > 0.98


def test_a_wider_mask_that_reads_less_is_reported(monkeypatch, tmp_path, capsys):
    solved = probe.solved

    def spoiled(*arguments):
        found = solved(*arguments)
        found[1]["tridiagonal"]["ancestor"][2] -= 0.2
        return found

    monkeypatch.setattr(probe, "solved", spoiled)
    probed(lambda labels, rng: is_a(labels), monkeypatch, tmp_path, "--masks", "tridiagonal", "diagonal")
    assert "has not converged: model, layer 1, ancestor at NT2: tridiagonal is 20.0" in capsys.readouterr().out


def test_the_best_layer_is_the_one_that_holds_the_labels(trained):
    run = checkpoint.load(trained)
    hidden = run.gpt.hidden

    def noisy_but_for_layer_1(idx, layers, lengths):
        x = hidden(idx, layers, lengths)
        return torch.stack([x[k] if layer == 1 else torch.randn_like(x[k]) for k, layer in enumerate(layers)])

    run.gpt.hidden = noisy_but_for_layer_1
    assert probe.best_layer(probe.Settings(), run) == 1


# --------------------------------------------------------------------------------------- attention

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
    found = attention.statistics(attention.Settings(), *with_weights(pattern, 60))
    return {name: found[name]["effect"] for name in attention.CLAIMS}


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
    found = attention.intervene(attention.Settings(), run, strings, labels)
    after_first_end = [1 - (np.argmax(tree.deepest == 2) + 2) / (len(tree.deepest) + 1) for tree in labels]
    true_rise = math.log(2) * np.mean(after_first_end)
    assert found["kl"] == pytest.approx(0, abs=1e-6)
    assert found["blocking"][2]["difference"][0] == pytest.approx(true_rise, rel=0.02)
    for level, size in ((2, true_rise), (3, 0)):
        by_layer = [x["ends"][0] for x in found["blocking"][level]["by_layer"].values()]
        assert by_layer == pytest.approx([0, size, 0], rel=0.02, abs=1e-6)
    assert found["blocking"][2]["control"][0] == pytest.approx(0, abs=1e-6)

    knocked = found["knock_out"]
    after_low_boundary = dict(zip(knocked["heads"], knocked["mean"][:, knocked["after"].index("3")], strict=True))
    low_ends = np.concatenate([(np.cumsum(tree.deepest == 2) > 0)[tree.deepest == 3] for tree in labels])
    assert after_low_boundary.pop("2.1") == pytest.approx(math.log(2) * low_ends.mean(), rel=1e-4)
    assert list(after_low_boundary.values()) == pytest.approx([0] * 5, abs=1e-6)


# ----------------------------------------------------------------------------- Figures 7 and 8


@pytest.mark.parametrize("rho", [0.15, 0.6])
def test_a_planted_correlation_has_its_true_size(rho, tmp_path):
    demo = cfg.load("demo")
    g = cfg.Grammar(demo.rules, demo.start, families.bags(demo.terminals, "disjoint", 90, "uniform", 0, cfg.read_lines))
    run = helpers.run_of(g, helpers.random_gpt("rot", vocab_size=92, n_embd=512, n_layer=1))
    shared = torch.linalg.qr(torch.randn(512, 4)).Q.T * math.sqrt(512)  # one direction a bag, at right angles
    in_bag = torch.tensor(g.emission.T > 0).float()
    run.gpt.lm_head.weight.data[:-1] = math.sqrt(rho) * in_bag @ shared + math.sqrt(1 - rho) * torch.randn(91, 512)
    r = implicit.study(implicit.Settings(), run, tmp_path)
    assert [r["model"]["within"], r["model"]["between"]] == pytest.approx([rho, 0], abs=0.015)
    assert r["model"]["neighbour"] > 0.95 and r["model"]["clustering"] > 0.95


def test_robust_accuracy_has_its_true_size():
    """A real GPT that copies its last token with odds of e^(3 / temperature), and ends after 8 tokens."""
    g = cfg.parse(f"S -> {'a ' * 8} | {'b ' * 8}")
    gpt = helpers.random_gpt("abs", vocab_size=4, n_layer=1, n_embd=8, n_head=1, block_size=12)
    gpt.lm_head = torch.nn.Linear(8, 4, bias=False)
    for weight in gpt.parameters():
        weight.data.zero_()
    gpt.transformer.ln_f = torch.nn.Identity()
    gpt.transformer.wte.weight.data[:, :4] = torch.eye(4)
    gpt.transformer.wpe.weight.data[:, 4] = torch.where(torch.arange(12) < 8, -99.0, 99.0)
    gpt.lm_head.weight.data[:] = torch.tensor(
        [[0, 0, 0, 0, 1, 0, 0, 0], [0, 3, 0, 0, 0, 0, 0, 0], [0, 0, 3, 0, 0, 0, 0, 0], [-99] * 4 + [0] * 4]
    )

    s = robust.Settings(num_samples=6000, cut=4, noise=0.3, temperatures=(0.1, 1.0, 2.0))
    found = robust.measure(s, helpers.run_of(g, gpt))["accuracy"]
    for temperature in s.temperatures:
        copies = 1 / (1 + math.exp(-3 / temperature))
        first = 0.85 * copies + 0.15 * (1 - copies)  # the prefix's last token is wrong with chance noise / 2
        true = {"none": copies**7, "clean": copies**4, "corrupted": first * copies**3}
        assert {kind: found[kind][temperature] for kind in true} == pytest.approx(true, abs=0.02)
