import math

import helpers
import numpy as np
import pytest
import torch

import cfg
import implicit
from nanocfg import checkpoint
from nanocfg.grammar import families

# ---------------------------------------------------------------------------------------- the bags


def test_dealt_bags():
    disjoint, overlap = (families.bags("123", kind, 300, "uniform", 0) for kind in ("disjoint", "overlap"))
    assert [len(bag) for bag in disjoint.values()] == [100] * 3 and all(
        125 < len(bag) < 175 for bag in overlap.values()
    )
    assert len(set().union(*disjoint.values())) == len(set().union(*overlap.values())) == 300


def test_the_authors_bags():
    bags = families.bags("123", "drawn", 30_000, "linear", 0)
    for bag in bags.values():
        assert len(bag) / 30_000 == pytest.approx(1 - np.exp(-0.5), abs=0.01)
        assert list(bag.values()) == list(range(1, len(bag) + 1))
    assert len(set().union(*bags.values())) / 30_000 == pytest.approx(1 - np.exp(-1.5), abs=0.01)


@pytest.mark.parametrize(
    "words",
    ["cat dog # pets", "'cat' 'dog'", '"barn owl"', "cat [2] dog [1]", "cat 0.7 dog 0.3", "cat:2 dog:1", "cat 2 dog 1"],
)
def test_notation_in_a_file_of_bags_is_not_taken_for_tokens(words, tmp_path):
    (tmp_path / "bags").write_text(f"# by hand\n1: it's 7 ?\n2: {words}")
    with pytest.raises(cfg.GrammarError, match="bags:3: .* may be no token.*%bag"):
        families.bags("12", str(tmp_path / "bags"), 0, "uniform", 0)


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
    ours, twin = (helpers.values(tmp_path / "implicit.json", "measure", who=who) for who in ("model", "untrained"))
    assert ours["within"] > 0.9 > ours["between"] and ours["clustering"] == pytest.approx(1)
    assert abs(twin["clustering"]) < 0.1 and abs(twin["within"]) < 0.05
    assert f"{ours['within']:.3f}" in capsys.readouterr().out
    assert ">correlation<" in (tmp_path / "implicit.svg").read_text("utf-8")


def test_bags_that_the_targets_wrote_into_the_embeddings_are_no_result(tmp_path):
    bags = ["--bags", "overlap", "--bag_tokens", 30]
    assert not helpers.fit(tmp_path / "default", *bags).settings["exact_targets"]
    helpers.fit(tmp_path / "tied", *bags, "--exact_targets", "true")
    assert "exact targets wrote the bags" in helpers.refusal(implicit.main, "--ckpt", tmp_path / "tied")
    helpers.fit(tmp_path / "untied", *bags, "--exact_targets", "true", "--tied", "false")
    implicit.main(["--ckpt", str(tmp_path / "untied")])
    assert (tmp_path / "untied/implicit.json").exists()


def test_a_run_without_bags_is_refused_before_any_write(tmp_path):
    helpers.fit(tmp_path / "plain", "--max_iters", 0)
    assert "with bags" in helpers.refusal(implicit.main, "--ckpt", planted(tmp_path / "bags"), tmp_path / "plain")
    assert not list(tmp_path.glob("*/implicit*"))


@pytest.mark.slow
@pytest.mark.parametrize("rho", [0.15, 0.6])
def test_a_planted_correlation_has_its_true_size(rho, tmp_path):
    demo = cfg.load("demo")
    g = cfg.Grammar(demo.rules, demo.start, families.bags(demo.terminals, "disjoint", 90, "uniform", 0))
    run = helpers.run_of(g, helpers.random_gpt("rot", vocab_size=92, n_embd=512, n_layer=1))
    shared = torch.linalg.qr(torch.randn(512, 4)).Q.T * math.sqrt(512)  # one direction a bag, at right angles
    in_bag = torch.tensor(g.emission.T > 0).float()
    run.gpt.lm_head.weight.data[:-1] = math.sqrt(rho) * in_bag @ shared + math.sqrt(1 - rho) * torch.randn(91, 512)
    r = {row.measure: row.value for row in implicit.measure(implicit.Settings(), run).rows if row.who == "model"}
    assert [r["within"], r["between"]] == pytest.approx([rho, 0], abs=0.015)
    assert r["neighbour"] > 0.95 and r["clustering"] > 0.95
