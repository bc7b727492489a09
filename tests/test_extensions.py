"""Figures 7 and 8."""

import json

import numpy as np
import pytest
import torch

import cfg
import checkpoint
import families
import implicit
import robust
import train

import helpers


def test_dealt_bags():
    disjoint, overlap = (
        families.bags("123", kind, 300, "uniform", 0, cfg.read_lines) for kind in ("disjoint", "overlap")
    )
    assert [len(bag) for bag in disjoint.values()] == [100] * 3 and all(
        125 < len(bag) < 175 for bag in overlap.values()
    )
    assert len(set().union(*disjoint.values())) == len(set().union(*overlap.values())) == 300


def test_tokens_are_drawn_by_their_weights():
    g = cfg.parse("S -> 'a'\n%bag 'a' -> 'x' [3] | 'y' [1]")
    assert np.mean(np.concatenate(cfg.sample(g, 10_000)) == g.ids["x"]) == pytest.approx(0.75, abs=0.02)


def test_planted_embeddings_give_their_bags_away(trained, tmp_path):
    train.main(
        [*helpers.TINY, "--max_iters", "1", "--bags", "overlap", "--bag_tokens", "90", "--out_dir", str(tmp_path)]
    )
    run = checkpoint.load(tmp_path)
    assert run.g == cfg.load(tmp_path / "with_bags.cfg")
    run.gpt.lm_head.weight.data[:-1] += torch.tensor(run.g.emission.T > 0).float() @ torch.randn(4, 32)
    checkpoint.save(run, tmp_path / "ckpt.pt")
    implicit.main(["--ckpt", str(tmp_path)])
    r = json.loads((tmp_path / "implicit.json").read_text())
    assert r["model"]["within"] > 0.9 > r["model"]["between"] and r["model"]["clustering"] == pytest.approx(1)
    assert abs(r["untrained"]["clustering"]) < 0.1 and abs(r["untrained"]["within"]) < 0.05
    assert "with bags" in helpers.refusal(implicit.main, "--ckpt", trained)


def test_adjusted_rand():
    assert implicit.adjusted_rand(np.array([0, 0, 1, 1]), np.array([0, 0, 1, 2])) == pytest.approx(4 / 7)


@pytest.mark.parametrize("repairs", [True, False])
def test_a_model_that_repairs_its_prefix_scores_100(repairs):
    g = cfg.parse(f"S -> {'a ' * 25} | {'b ' * 25}")
    run = helpers.run_of(g, helpers.random_gpt("rot"))

    def generate(prompts, *_):  # go on with the commonest token, or with the last
        tokens = [np.bincount(prompt[1:] or [1]).argmax() if repairs else (prompt[1:] or [1])[-1] for prompt in prompts]
        return [[*prompt, *[t] * (26 - len(prompt)), 0] for prompt, t in zip(prompts, tokens, strict=True)], [
            0.0
        ] * len(prompts)

    run.gpt.generate = generate
    accuracy = robust.measure(robust.Settings(num_samples=1000, cut=19, temperatures=(1.0,)), run)["accuracy"]
    assert accuracy["none"][1] == accuracy["clean"][1] == 1
    assert accuracy["corrupted"][1] == (1 if repairs else pytest.approx(1 - 0.15 / 2, abs=0.025))


def test_the_robust_stage(trained, tmp_path):
    train.main(["config/robust_cpu.py", *helpers.TINY, "--max_iters", "2", "--out_dir", str(tmp_path / "noisy")])
    robust.main(["--ckpt", str(trained), str(tmp_path / "noisy"), "--num_samples", "50", "--out_dir", str(tmp_path)])
    clean, noisy = (json.loads(path.read_text()) for path in sorted(tmp_path.glob("*/robust.json")))
    assert (
        clean["accuracy"]["clean"]["0.1"] > 0.9
        and 0.09 < noisy["invalid_in_training"] <= 0.1
        and (tmp_path / "robust.png").exists()
    )


def test_the_authors_bags():
    bags = families.bags("123", "drawn", 30_000, "linear", 0, cfg.read_lines)
    for bag in bags.values():
        assert len(bag) / 30_000 == pytest.approx(1 - np.exp(-0.5), abs=0.01)
        assert list(bag.values()) == list(range(1, len(bag) + 1))
    assert len(set().union(*bags.values())) / 30_000 == pytest.approx(1 - np.exp(-1.5), abs=0.01)
