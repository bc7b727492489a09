import json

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
