"""The loop, the log, resuming, and refusals that leave a folder as it was."""

import json
import os
import re
import resource
import sys

import helpers
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import contents, fit, refused

import cfg
import configurator
import exact
import train
from nanocfg import checkpoint, data, judge

MINE = "S -> A B | B A A\nA -> 1 2 | 2 2 1\nB -> 2 1 | 1 2 2"  # the README's, which has 12 strings


def assert_log_has_the_kl(run, n):
    """The last entry, against one plain pass of the saved model over each string."""
    strings = cfg.sample_trees(run.g, n, cfg.random_stream(0, "evaluate"))[0]
    means = []
    for string, true in zip(strings, exact.next_rows(run.g, strings), strict=True):
        logp = run.gpt.logits(run.vocabulary.pad([string])[:, :-1])[0].log_softmax(-1)[:, : true.shape[1]]
        means.append(F.kl_div(logp.double(), torch.tensor(true), reduction="batchmean").item())
    assert run.log[-1]["kl"] == pytest.approx(np.mean(means), rel=1e-4)


# --------------------------------------------------------------------------------------- the loop


@pytest.mark.slow
def test_a_short_run_learns(trained):
    log = [json.loads(line) for line in (trained / "log.jsonl").read_text().splitlines()]
    assert [entry["step"] for entry in log] == [200, 400] and (trained / "log.png").exists()
    assert log[-1]["accuracy"] > 0.85 and log[-1]["kl"] < 0.01 and 0 < log[-1]["loss"] - log[-1]["floor"] < 0.01
    assert "transformer.h.0.attn.c_attn.weight" in torch.load(trained / "ckpt.pt", weights_only=True)["model"]


@pytest.mark.parametrize("packed", ["true", "false"])
def test_train_loss_is_per_target(packed, tmp_path):
    (tmp_path / "g.cfg").write_text("S -> 'a' S | 'b'")
    flags = ["--grammar", tmp_path / "g.cfg", "--block_size", 16, "--packed", packed, "--learning_rate", 0]
    run = fit(tmp_path / "run", *flags, "--muon_rate", 0, "--exact_targets", "false", "--dtype", "float32")
    stream = data.Stream(run.g, run.vocabulary, run.settings["batch_size"], 16, packed == "true")
    batches = list(map(stream.get_batch, range(4)))
    logits, y = torch.cat([run.gpt(b.x).flatten(0, 1) for b in batches]), torch.cat([b.y.flatten() for b in batches])
    expected = torch.nn.functional.cross_entropy(logits, y, ignore_index=data.IGNORE).item()
    assert run.log[-1]["train_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("attention", helpers.VARIANTS)
def test_every_variant_learns(attention, tmp_path):
    flags = "--max_iters 20 --eval_interval 10 --eval_samples 4 --packed --block_size 32".split()
    run = fit(tmp_path, "--attention", attention, *flags)
    assert run.log[1]["loss"] < run.log[0]["loss"]
    assert_log_has_the_kl(run, 4)


@pytest.mark.parametrize(
    "flags",
    [
        "--grammar parentheses",
        "--bags overlap",
        "--dtype float16",
        "--gamma 0.5 --perturb fixed_nt --exact_targets false",
    ],
)
def test_other_kinds_of_run(flags, tmp_path):
    run = fit(tmp_path, *flags.split(), "--eval_samples", 3)
    assert run.step == 4
    assert_log_has_the_kl(run, 3)


def test_root_loss_changes_the_step_but_not_what_is_logged(tmp_path):
    plain = fit(tmp_path / "plain", "--max_iters", 1)
    root = fit(tmp_path / "root", "--max_iters", 1, "--root_loss", "true")
    assert root.log[0]["train_loss"] == plain.log[0]["train_loss"]
    assert not torch.equal(root.gpt.transformer.h[0].mlp.c_fc.weight, plain.gpt.transformer.h[0].mlp.c_fc.weight)


def test_the_papers_configs():
    s = configurator.parse(train.Settings, ["config/cfg3f.py"])
    assert (s.grammar, s.batch_size, s.block_size, s.max_iters, s.learning_rate) == ("cfg3f", 96, 512, 100_000, 3e-4)
    assert s.packed and not (s.exact_targets or s.muon_rate or s.canon)
    assert [train.schedule(s, step) for step in (0, 50_000, 99_999)] == [1, 0.5, 1e-5]
    for attention, shape in (("abs", (12, 12, 768)), ("uni", (12, 8, 1024))):
        with torch.device("meta"):
            c = train.new_run(
                configurator.parse(train.Settings, ["config/cfg3f.py", "--attention", attention]), cfg.load("cfg3f")
            ).gpt.config
        assert (c.n_layer, c.n_head, c.n_embd) == shape


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="limits memory as Linux does")
def test_exact_targets_fit_a_large_vocabulary(tmp_path):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))

    (tmp_path / "wide.cfg").write_text("S -> W W W\nW -> " + " | ".join(f"'w{k}'" for k in range(50_000)))
    flags = [*helpers.TINY, "--max_iters", "30", "--eval_samples", "4"]
    code = f"""import train
train.main({flags} + "--bags overlap --bag_tokens 3000 --exact_targets true".split())
train.main({flags} + "--grammar wide.cfg".split())"""
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(helpers.ROOT)}
    done = helpers.script("-c", code, cwd=tmp_path, preexec_fn=cap, env=environment)
    assert done.returncode == 0, done.stderr


# ---------------------------------------------------------------------------------------- the log


@pytest.mark.slow
def test_the_figure_has_each_level_and_a_number_of_ones_own(tmp_path, monkeypatch):
    evaluator = judge.evaluator

    def with_norm(run, *others):
        evaluate = evaluator(run, *others)
        return lambda: evaluate() | {"my norm": run.gpt.transformer.ln_f.weight.detach().norm()}

    monkeypatch.setattr(judge, "evaluator", with_norm)
    flags = "--max_iters 2 --eval_interval 1 --eval_samples 4 --figures svg".split()
    train.main([*helpers.TINY, *flags, "--out_dir", str(tmp_path)])
    last = json.loads((tmp_path / "log.jsonl").read_text().splitlines()[-1])
    assert last["my norm"] == checkpoint.load(tmp_path).gpt.transformer.ln_f.weight.norm().item()

    panels = [re.findall(r">([^<>]+)</text>", part) for part in (tmp_path / "log.svg").read_text().split('"axes_')[1:]]
    (kl,) = (texts for texts in panels if "KL, and just after a boundary" in texts)
    ticks = kl[kl.index("training tokens") + 1 : kl.index("nats a token")]
    assert len(ticks) >= 2  # though the range is under a decade
    assert {"NT2", "NT3", "NT4"} <= set(panels[-1]) and any("my norm" in texts for texts in panels)


# -------------------------------------------------------------------------- starting and resuming


def test_no_steps_make_a_run_that_more_steps_go_on_from(tmp_path):
    made = fit(tmp_path / "a", "--max_iters", 0, "--eval_samples", 2)
    assert (made.step, made.log) == (0, [])
    torch.testing.assert_close(made.gpt.state_dict(), made.untrained().gpt.state_dict(), atol=0, rtol=0)

    resumed, whole = fit(tmp_path / "a"), fit(tmp_path / "whole")
    torch.testing.assert_close(resumed.gpt.state_dict(), whole.gpt.state_dict(), atol=0, rtol=0)
    assert resumed.extended == [] and resumed.settings["max_iters"] == 4

    copied = fit(tmp_path / "b", "--init_from", tmp_path / "a", "--max_iters", 0)
    torch.testing.assert_close(copied.gpt.state_dict(), whole.gpt.state_dict(), atol=0, rtol=0)


def test_a_finished_run_goes_on(tmp_path, capsys):
    flat = ["--decay_fraction", 0, "--eval_interval", 4]
    fit(tmp_path / "raised", *flat)
    raised, whole = fit(tmp_path / "raised", *flat, "--max_iters", 8), fit(tmp_path / "whole", *flat, "--max_iters", 8)
    torch.testing.assert_close(raised.gpt.state_dict(), whole.gpt.state_dict(), atol=0, rtol=0)
    assert raised.extended == [(4, 4)] and raised.settings["max_iters"] == 8 and len(raised.log) == 2
    assert "max_iters 8, not 4" in refused(tmp_path / "raised", *flat)

    fit(tmp_path / "decayed")
    fit(tmp_path / "decayed", "--max_iters", 8)
    assert "rates that had fallen rise again" in capsys.readouterr().err


# --------------------------------------------------------------------------------------- refusals


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--train_strings 300 --eval_samples 5", "--eval_samples 0"),  # by the evaluation's strings
        ("--gamma 0.5 --exact_targets true", "--exact_targets false"),  # by the stream
        ("--grammar brackets --gamma 0.0001 --perturb fixed_nt --exact_targets false", "has no levels"),
        ("--max_length 2", "no string of 2 tokens"),
        ("--n_head 5", "multiple"),
        ("--gradient_accumulation_steps 5", "batch_size must be at least 5"),
        ("--compile", "needs a compiler"),
        ("--root_loss true --packed true", "--packed false"),
        ("--root_loss true --train_strings 10", "--exact_targets true"),
        ("--train_strings 10 --exact_targets true", "would tell the model"),
        ("--grams 9", "lower grams"),
        ("--grams 0", "--grams must be between 1 and 16"),
    ],
)
def test_a_refusal_changes_no_folder(flags, cause, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    (tmp_path / "mine.cfg").write_text(MINE)
    mine = ["--grammar", tmp_path / "mine.cfg"]
    fit(tmp_path / "old", *mine, "--max_iters", 1)
    before = contents(tmp_path)
    assert cause in refused(tmp_path / "old", *mine, *flags.split(), "--overwrite")
    assert cause in refused(tmp_path / "new", *mine, *flags.split())
    assert contents(tmp_path) == before and not (tmp_path / "new").exists()


def test_a_first_batch_that_fails_changes_no_folder(tmp_path, monkeypatch):
    def out_of_memory(*_):
        raise OSError("no memory for exact targets")

    fit(tmp_path)
    before = contents(tmp_path)
    monkeypatch.setattr(data, "_exact_targets", out_of_memory)
    assert "no memory" in refused(tmp_path, "--overwrite") and contents(tmp_path) == before


@pytest.mark.slow
@pytest.mark.parametrize("exact", ["true", "false"])
def test_a_heavy_tail_is_refused_with_a_cure_that_works(exact, tmp_path):
    (tmp_path / "g").write_text("S -> S S [0.49] | 'a' [0.51]")
    flags = ["--grammar", tmp_path / "g", "--exact_targets", exact]
    assert "--mean_length below its 25.5" in refused(tmp_path / "run", *flags, "--max_iters", 2400)
    assert fit(tmp_path / "run", *flags, "--mean_length", 5).g.mean_length == pytest.approx(5)
    assert fit(tmp_path / "run", *flags, "--mean_length", 5, "--max_iters", 5).step == 5
