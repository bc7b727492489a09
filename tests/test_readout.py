import numpy as np
import pytest
import torch
import torch.nn.functional as F

import probe
from nanocfg import readout

masks = pytest.mark.parametrize("mask", probe.REACH)


def random_probe(mask):
    torch.manual_seed(0)
    p = probe.Probe(6, 3, 12, 4, 8, probe.REACH[mask])
    for weight in p.parameters():
        torch.nn.init.normal_(weight, std=0.4)
    return p, torch.randn(2, 12, 6), torch.tensor([12, 7])


@masks
def test_equation_4_2(mask):
    p, x, lengths = random_probe(mask)
    for row, found, n in zip(x, p(x, lengths), lengths, strict=True):
        for i in range(n):
            ks = [k for k in range(n) if abs(i - k) <= p.reach]
            heads = [
                (p.P[r, ks] @ p.P[r, i]).softmax(0) @ p.f(row[ks]).view(len(ks), p.heads, 3)[:, r]
                for r in range(p.heads)
            ]
            torch.testing.assert_close(found[i], sum(heads))


@masks
def test_linear_masked_and_blind_to_padding(mask):
    p, x, lengths = random_probe(mask)
    y = torch.randn_like(x)
    torch.testing.assert_close(p(3 * x - 2 * y, lengths), 3 * p(x, lengths) - 2 * p(y, lengths))
    torch.testing.assert_close(p(x, lengths)[1, :7], p(x[1:, :7], lengths[1:])[0])
    (gradient,) = torch.autograd.grad(p(x.requires_grad_(), lengths)[1, 3].sum(), x)
    assert (
        gradient[1].any(-1).nonzero().flatten().tolist()
        == {"full": list(range(7)), "tridiagonal": [2, 3, 4], "diagonal": [3]}[mask]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mask", "offset", "found"),
    [
        ("full", 3, True),
        ("tridiagonal", 3, False),
        ("tridiagonal", 1, True),
        ("diagonal", 3, False),
        ("full", None, False),
    ],
)
def test_planted_and_shuffled_labels(mask, offset, found):
    torch.manual_seed(0)
    p = probe.Probe(4, 4, 12, 8, 32, probe.REACH[mask])
    optimizer = torch.optim.Adam(p.parameters(), 0.02)
    for n in [32] * 400 + [500]:
        tokens = torch.randint(4, (n, 12))
        labels = torch.randint(4, (n, 9)) if offset is None else tokens[:, offset : offset + 9]
        logits = p(F.one_hot(tokens).float(), torch.full((n,), 12))[:, :9]
        optimizer.zero_grad()
        F.cross_entropy(logits.mT, labels).backward()
        optimizer.step()
    assert (logits.argmax(-1) == labels).float().mean() == pytest.approx(1 if found else 0.25, abs=0.04)


# ----------------------------------------------------------------------------------- fixed weights


def test_windows_are_means_within_each_string():
    torch.manual_seed(0)
    lengths = [9, 0, 1, 20]
    x = torch.randn(30, 3)
    spans = probe.fixed_windows(["full"], 20)["full"]
    expected = []
    for string in x.split(lengths):
        for i in range(len(string)):
            places = torch.arange(len(string))
            for a, b in spans:
                inside = (i + a <= places) & (places < i + b)
                expected.append(string[inside].mean(0) if inside.any() else string[0 if a < 0 else -1])
    found = readout.Windows(x, torch.tensor(lengths)).at(torch.arange(30), spans)
    torch.testing.assert_close(found, torch.cat(expected).view(30, -1))


def test_fit_has_the_windows_of_the_stage():
    states, labels, _ = planted(noise=1)
    for mask, windows in probe.fixed_windows(["full"], np.mean(list(map(len, states[:20])))).items():
        assert readout.fit(states[:20], labels[:20], mask).windows == windows


# ---------------------------------------------------------------------------------- anyone's states


def planted(noise, scale=1.0):
    """200 strings with labels 3 and 7, which lie at -scale and +scale along one direction; and that direction."""
    rng = np.random.default_rng(0)
    basis = np.linalg.qr(rng.normal(size=(8, 8)))[0]
    labels = [rng.choice([3, 7], rng.integers(30, 70), p=[0.5, 0.5]) for _ in range(200)]
    states = []
    for y in labels:
        x = rng.normal(size=(len(y), 8))
        x[:, 0] = scale * rng.normal((y - 5) / 2, noise)
        states.append(5 + x @ basis)
    return states, labels, basis[0]


def test_fit_finds_a_noisy_label_at_its_true_rate_and_its_direction():
    states, labels, direction = planted(noise=1)
    found = readout.fit(states, labels)
    assert [found.accuracy, found.majority] == pytest.approx([0.8413, 0.5], abs=0.025)  # Phi(1)
    assert found.classes.tolist() == [3, 7]
    log_odds = (found.directions[1, 0] - found.directions[0, 0]).numpy()
    assert log_odds == pytest.approx(2 * direction, abs=0.25)


@pytest.mark.parametrize(("mask", "accuracy"), [("diagonal", 0.5), ("tridiagonal", 1), ("full", 1)])
def test_fit_reads_a_faint_neighbour_and_predicts_as_it_scored(mask, accuracy):
    states, labels, _ = planted(noise=0, scale=1e-3)
    labels = [np.append(y[1:], -1) for y in labels]  # the next token's, and none for the last
    found = readout.fit(states[:150], labels[:150], mask)
    hits = [found.predict(x).numpy()[:-1] == y[:-1] for x, y in zip(states[150:], labels[150:], strict=True)]
    assert [found.accuracy, np.concatenate(hits).mean()] == pytest.approx([accuracy] * 2, abs=0.04 * (accuracy < 1))


def test_fit_holds_out_whole_strings():
    """Each string has one state and one random label throughout, which could only be memorised."""
    torch.manual_seed(0)
    states = torch.randn(200, 1, 200).expand(-1, 5, -1)
    labels = torch.randint(2, (200, 1)).expand(-1, 5)
    assert readout.fit(states, labels, held_out=0.5).accuracy == pytest.approx(0.5, abs=0.12)


@pytest.mark.parametrize(
    ("states", "labels", "cause"),
    [
        (torch.ones(50, 4), torch.ones(50), "for each string"),
        (torch.ones(9, 5, 4), torch.ones(9, 6), "as many labels"),
        (torch.ones(9, 5, 4), torch.ones(9, 5) / 2, "whole numbers"),
        (torch.ones(9, 5, 4) / 0, torch.ones(9, 5), "finite"),
        (torch.ones(2, 2, 4), torch.eye(2), "too few different strings"),
    ],
)
def test_fit_refuses(states, labels, cause):
    with pytest.raises(ValueError, match=cause):
        readout.fit(states, labels)


def test_copies_of_a_string_are_never_on_both_sides_of_the_split():
    rng = np.random.default_rng(0)
    states, labels = rng.normal(size=(40, 10, 256)), rng.integers(2, size=(40, 10))
    which = rng.integers(40, size=400)
    rounded = states[which] * (1 + 1e-6 * rng.normal(size=(400, 10, 256)))  # as batches of another shape give
    assert readout.fit(rounded, labels[which]).accuracy == pytest.approx(0.5, abs=0.2)
    with pytest.raises(ValueError, match="too few different strings, 8"):
        readout.fit(states[which % 8], labels[which % 8])
    with pytest.raises(ValueError, match="negative ones are left out"):
        readout.fit(states, 2 * labels - 1)


def test_each_classs_recall_and_mean_state():
    """Classes 3 and 5 have the same states, so the rarer of them is never named."""
    rng = np.random.default_rng(0)
    labels = rng.choice([3, 5, 9], (200, 20), p=[0.5, 0.1, 0.4])
    found = readout.fit(rng.normal(size=(200, 20, 4)) + 10 * (labels == 9)[..., None], labels)
    assert found.classes.tolist() == [3, 5, 9] and found.recall.tolist() == pytest.approx([1, 0, 1], abs=0.02)
    np.testing.assert_allclose(found.class_means, [[0] * 4, [0] * 4, [10] * 4], atol=0.2)
