"""examples/minimal.py stands alone, and measures what the stages do."""

import json
import re
import shutil

import helpers
import pytest
import torch

import attention
import cfg
import probe
import sample
from examples import minimal
from nanocfg import checkpoint, judge

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The example's model after a part of its training, so that its accuracy is neither 0 nor 100%."""
    g = cfg.parse(minimal.GRAMMAR)
    torch.manual_seed(0)
    gpt = minimal.new_gpt(g)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(minimal, "MAX_ITERS", 400)
        minimal.train(g, gpt, cfg.random_stream(0, "minimal"))
    folder = tmp_path_factory.mktemp("minimal")
    checkpoint.save(helpers.run_of(g, gpt.eval()), folder / "ckpt.pt")
    return checkpoint.load(folder)


def test_the_inside_algorithm_is_that_of_cfg():
    for g in (cfg.parse(minimal.GRAMMAR), cfg.load("cfg3f_mini")):  # the second is ambiguous
        strings = cfg.sample(g, 10)
        strings += [strings[0][:-1], strings[1][::-1], strings[2][:0]]
        ours = [minimal.probability(g, string) for string in strings]
        assert ours == pytest.approx(2 ** cfg.log2p(g, strings), rel=1e-9, abs=0) and min(ours[:10]) > 0


def test_accuracy_is_that_of_sample(run):
    sample.main(["--ckpt", str(run.folder), "--num_samples", "1000"])
    theirs = json.loads((run.folder / "sample.json").read_text("utf-8"))["accuracy"]["0"]
    torch.manual_seed(0)
    error = (2 * theirs * (1 - theirs) / 1000) ** 0.5  # of the difference between two sets of samples
    assert theirs > 6 * error and minimal.accuracy(run.g, run.gpt) == pytest.approx(theirs, abs=3 * error)


def test_ancestors_are_those_of_probe(run):
    flags = "--layers last --masks diagonal --fit_samples 500 --num_samples 500"
    probe.main(["--ckpt", str(run.folder), *flags.split()])
    strings, trees = cfg.sample_trees(run.g, 1000, 0)
    for key, at_ends in (("ancestor", False), ("ancestor_at_boundary", True)):
        ours = minimal.ancestors(run.g, run.gpt, strings, trees.labels(run.g), at_ends)
        assert ours == pytest.approx(helpers.values(run.folder / "probe.json", "level", measure=key), abs=0.03)


def test_attention_to_ends_is_panel_a_of_attention(run):
    strings, trees = cfg.sample_trees(run.g, 30, 0)
    labels = trees.labels(run.g)
    test = judge.Examples(strings, labels.split(trees.lengths))
    panel = attention.statistics(attention.Settings(), run.g, attention.weights_of(run), test, "model")[1]["a"]["mean"]
    ours = minimal.attention_to_ends(run.g, run.gpt, strings, labels)
    assert list(ours.values()) == pytest.approx(panel[:, 2], abs=1e-6)


def test_it_needs_only_cfg_and_model(tmp_path):
    for name in ("cfg.py", "model.py", "examples/minimal.py"):
        shutil.copy(helpers.ROOT / name, tmp_path)
    code = "import minimal; minimal.MAX_ITERS = 2; minimal.NUM_SAMPLES = 100; minimal.main()"
    done = helpers.script("-E", "-c", code, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert len(re.findall(r"trained .*\d%", done.stdout)) == 8
