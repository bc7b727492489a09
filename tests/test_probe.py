import json
import zlib

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import attention
import cfg
import checkpoint
import probe
import readout
import robust
import sample
import train

import helpers

masks = pytest.mark.parametrize("mask", readout.REACH)


def random_probe(mask):
    torch.manual_seed(0)
    p = readout.Probe(6, 3, 12, 4, 8, mask)
    for weight in p.parameters():
        torch.nn.init.normal_(weight, std=0.4)
    return p, torch.randn(2, 12, 6), torch.tensor([12, 7])


@masks
def test_equation_4_2(mask):
    p, x, lengths = random_probe(mask)
    for row, found, n in zip(x, p(x, lengths), lengths, strict=True):
        for i in range(n):
            ks = [k for k in range(n) if p.reach is None or abs(i - k) <= p.reach]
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
    p = readout.Probe(4, 4, 12, 8, 32, mask)
    optimizer = torch.optim.Adam(p.parameters(), 0.02)
    for n in [32] * 400 + [500]:
        tokens = torch.randint(4, (n, 12))
        labels = torch.randint(4, (n, 9)) if offset is None else tokens[:, offset : offset + 9]
        logits = p(F.one_hot(tokens).float(), torch.full((n,), 12))[:, :9]
        optimizer.zero_grad()
        F.cross_entropy(logits.mT, labels).backward()
        optimizer.step()
    assert (logits.argmax(-1) == labels).float().mean() == pytest.approx(1 if found else 0.25, abs=0.04)


def test_tally():
    labels = cfg.Labels(
        np.array([[9] * 4, [5, 5, 6, 6], [1] * 4]), None, np.array([[0, 0, 0, 1], [0, 1, 0, 1], [1] * 4], bool), None
    )
    hits, chances = probe.tally(labels, np.array([[5, 6, 6, 6]]), np.array([[True, True, True, False]]))[..., 0]
    assert dict(zip(probe.MEASURES, hits / chances, strict=True)) == {
        "ancestor": 3 / 4,
        "ancestor_at_boundary": 1 / 2,
        "boundary": 1 / 4,
        "precision": 1 / 3,
        "recall": 1 / 2,
    }


def test_the_stage(trained, tmp_path):
    flags = "--layers 0 last --masks full diagonal --snapshots --max_iters 150 --batch_size 16 --num_samples 200 --whiten".split()
    probe.main(["--ckpt", str(trained), "--out_dir", str(tmp_path), "--save", str(tmp_path / "s.npz"), *flags])
    r = json.loads((tmp_path / "probe.json").read_text())
    last, first = r["model"]["layers"]["2"], r["model"]["layers"]["0"]
    assert (
        r["majority"]["ancestor"]["2"]
        < first["full"]["ancestor"]["2"]
        < last["full"]["ancestor"]["2"]
        <= r["ceiling"]["ancestor"]["2"]
    )
    assert (
        first["diagonal"]["ancestor"]["2"]
        < last["diagonal"]["ancestor"]["2"]
        < r["prefix_ceiling"]["ancestor"]["2"] + 0.01
    )
    assert list(r["snapshots"]) == ["200", "400"] and len(list(tmp_path.glob("*.png"))) == 4
    saved, run = np.load(tmp_path / "s.npz"), checkpoint.load(trained)
    np.testing.assert_allclose(saved["hidden"][:, 0], run.gpt.transformer.wte.weight.detach()[saved["tokens"]])
    assert (saved["ancestors"][:, -1] == saved["tokens"]).all()


def test_an_encoder_is_probed_and_refused_elsewhere(trained, tmp_path, capsys):
    train.main(
        ["config/encoder.py", *helpers.TINY, "--max_iters", "5", "--eval_samples", "8", "--out_dir", str(tmp_path)]
    )
    assert 0 <= checkpoint.load(tmp_path).log[-1]["masked_accuracy"] <= 1
    probe.main(
        [
            "--ckpt",
            str(tmp_path),
            str(trained),
            "--out_dir",
            str(tmp_path),
            *"--max_iters 2 --num_samples 5 --masks full".split(),
        ]
    )
    assert "encoder on demo" in capsys.readouterr().out.split("Probes compared")[1]
    for stage in (sample, attention, robust):
        assert "masked encoder" in helpers.refusal(stage.main, "--ckpt", tmp_path)


@pytest.mark.parametrize("flags", ["--grammar parentheses --block_size 16", "--bags overlap"])
def test_every_stage_takes_grammars_without_levels_or_with_bags(flags, tmp_path):
    train.main([*helpers.TINY, "--max_iters", "30", "--out_dir", str(tmp_path), *flags.split()])
    for stage, more in ((sample, []), (probe, ["--fit_samples", "40"]), (attention, [])):
        stage.main(["--ckpt", str(tmp_path), "--num_samples", "30", *more])
        assert json.loads((tmp_path / f"{stage.__name__}.json").read_text())["step"] == 30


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
