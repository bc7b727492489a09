import csv
import json
import math

import numpy as np
import pytest
import torch

import cfg
import checkpoint
import families
import implicit

import helpers

# ---------------------------------------------------------------------------------------- the bags


def test_dealt_bags():
    disjoint, overlap = (
        families.bags("123", kind, 300, "uniform", 0, cfg.read_lines) for kind in ("disjoint", "overlap")
    )
    assert [len(bag) for bag in disjoint.values()] == [100] * 3 and all(
        125 < len(bag) < 175 for bag in overlap.values()
    )
    assert len(set().union(*disjoint.values())) == len(set().union(*overlap.values())) == 300


def test_the_authors_bags():
    bags = families.bags("123", "drawn", 30_000, "linear", 0, cfg.read_lines)
    for bag in bags.values():
        assert len(bag) / 30_000 == pytest.approx(1 - np.exp(-0.5), abs=0.01)
        assert list(bag.values()) == list(range(1, len(bag) + 1))
    assert len(set().union(*bags.values())) / 30_000 == pytest.approx(1 - np.exp(-1.5), abs=0.01)


def test_tokens_are_drawn_by_their_weights():
    g = cfg.parse("S -> 'a'\n%bag 'a' -> 'x' [3] | 'y' [1]")
    assert np.mean(np.concatenate(cfg.sample(g, 10_000)) == g.ids["x"]) == pytest.approx(0.75, abs=0.02)


# --------------------------------------------------------------------------------------- the stage


def test_adjusted_rand():
    assert implicit.adjusted_rand(np.array([0, 0, 1, 1]), np.array([0, 0, 1, 2])) == pytest.approx(4 / 7)


def planted(folder, *flags):
    """A run whose embeddings show their bags."""
    run = helpers.fit(folder, "--max_iters", 0, "--bags", "overlap", "--bag_tokens", 90, *flags)
    assert run.g == cfg.load(folder / "with_bags.cfg")
    directions = torch.randn(4, run.gpt.config.n_embd, generator=torch.Generator().manual_seed(0))
    run.gpt.lm_head.weight.data[:-1] += torch.tensor(run.g.emission.T > 0).float() @ directions
    checkpoint.save(run, folder / "ckpt.pt")
    return folder


@pytest.mark.slow
def test_planted_embeddings_give_their_bags_away(tmp_path, capsys):
    implicit.main(["--ckpt", str(planted(tmp_path)), "--figures", "svg"])
    r = json.loads((tmp_path / "implicit.json").read_text())
    assert r["model"]["within"] > 0.9 > r["model"]["between"] and r["model"]["clustering"] == pytest.approx(1)
    assert abs(r["untrained"]["clustering"]) < 0.1 and abs(r["untrained"]["within"]) < 0.05

    rows = list(csv.DictReader((tmp_path / "implicit.csv").read_text().splitlines()))
    assert len(rows) == 10 and all(float(row["value"]) == r[row["who"]][row["measure"]] for row in rows)
    assert capsys.readouterr().out.splitlines()[3].startswith("rot, untrained")
    assert ">correlation<" in (tmp_path / "implicit.svg").read_text("utf-8")


@pytest.mark.slow
def test_a_sweep_of_widths_and_seeds(tmp_path, capsys):
    folders = [planted(tmp_path / f"{C}_{seed}", "--n_embd", C, "--seed", seed) for C in (16, 32) for seed in (0, 1)]
    implicit.main(["--ckpt", *map(str, folders)])
    within = [json.loads((folder / "implicit.json").read_text())["model"]["within"] for folder in folders]
    row = capsys.readouterr().out.splitlines()[2]
    assert row.startswith("rot n_embd=16") and f"{np.mean(within[:2]):.3f} ± {np.std(within[:2], ddof=1):.3f}" in row
    assert len((folders[0] / "implicit_runs.csv").read_text().splitlines()) == 1 + 4 * 10
    assert (folders[0] / "implicit_sweep.png").exists()


def test_a_run_without_bags_is_refused_before_any_write(tmp_path):
    helpers.fit(tmp_path / "plain", "--max_iters", 0)
    assert "with bags" in helpers.refusal(implicit.main, "--ckpt", planted(tmp_path / "bags"), tmp_path / "plain")
    assert not list(tmp_path.glob("*/implicit*"))


@pytest.mark.slow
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
