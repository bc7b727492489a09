import errno
import json
import os
import signal
import subprocess
import sys
import time

import pytest
import torch

import cfg
import checkpoint
import configurator
import data
import judge
import sample
import start
import train

import helpers
from helpers import fit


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
    batches = stream.make(0)[:4]
    logits, y = torch.cat([run.gpt(b.x).flatten(0, 1) for b in batches]), torch.cat([b.y.flatten() for b in batches])
    expected = torch.nn.functional.cross_entropy(logits, y, ignore_index=data.IGNORE).item()
    assert run.log[-1]["train_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("attention", helpers.VARIANTS)
def test_every_variant_trains_and_generates(attention, tmp_path):
    first, *_, last = fit(
        tmp_path,
        "--attention",
        attention,
        "--max_iters",
        20,
        "--eval_interval",
        10,
        "--eval_samples",
        4,
        "--packed",
        "--block_size",
        32,
    ).log
    assert last["loss"] < first["loss"] < 1.7 and 0 <= last["accuracy"] <= 1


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
    assert run.step == 4 and run.log[-1]["kl"] > 0


def test_two_processes_equal_one(tmp_path):
    flags = ["--batch_size", "7", "--max_iters", "5", "--eval_samples", "2"]
    halves = ["--gradient_accumulation_steps", 2, "--out_dir", tmp_path / "two"]
    done = helpers.script(*helpers.TORCHRUN, "train.py", *helpers.TINY, *flags, *halves)
    assert done.returncode == 0, done.stderr
    one, two = fit(tmp_path / "one", *flags), checkpoint.load(tmp_path / "two")
    torch.testing.assert_close(one.gpt.state_dict(), two.gpt.state_dict(), atol=2e-5, rtol=0)
    assert one.log[0]["train_loss"] == pytest.approx(two.log[0]["train_loss"], abs=1e-5)


def test_killed_and_resumed_equals_uninterrupted(tmp_path):
    flags = [*helpers.TINY, *"--max_iters 200 --eval_interval 50 --dropout 0.1 --snapshot_interval 20".split()]
    folder, steps = tmp_path / "killed", []
    for step, kind in ((20, signal.SIGINT), (80, signal.SIGKILL), (120, signal.SIGTERM)):
        command = [sys.executable, "train.py", *flags, "--out_dir", folder]
        with subprocess.Popen(
            command, cwd=helpers.ROOT, stderr=subprocess.PIPE, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"}
        ) as process:
            while process.poll() is None and not (folder / "snapshots" / f"step{step}.pt").exists():
                time.sleep(0.002)
            process.send_signal(kind)
            assert "Traceback" not in process.communicate()[1] and process.returncode != 0
        steps.append(checkpoint.load(folder).step)
    assert 20 <= steps[0] and 50 <= steps[1] and 120 <= steps[2] < 200
    resumed, whole = fit(folder, *flags), fit(tmp_path / "whole", *flags)
    torch.testing.assert_close(resumed.gpt.state_dict(), whole.gpt.state_dict(), atol=0, rtol=0)
    assert [(e["step"], e["train_loss"]) for e in resumed.log] == [(e["step"], e["train_loss"]) for e in whole.log]


def test_a_full_disk_keeps_the_last_checkpoint(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    run = fit(tmp_path)
    before, run.step = (tmp_path / "ckpt.pt").read_bytes(), 5
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space left"):
        checkpoint.save(run, tmp_path / "ckpt.pt")
    assert (tmp_path / "ckpt.pt").read_bytes() == before and not list(tmp_path.glob("*.partial"))


def test_a_nan_keeps_the_last_good_checkpoint(tmp_path):
    assert "lower the learning rate" in helpers.refusal(
        train.main, *helpers.TINY, "--out_dir", tmp_path, "--learning_rate", 1e30, "--eval_interval", 1
    )
    run = checkpoint.load(tmp_path)
    assert run.gpt(torch.tensor([[4, 1, 2]])).isfinite().all()


def test_another_run_is_never_overwritten_unasked(tmp_path):
    fit(tmp_path)
    before = (tmp_path / "ckpt.pt").read_bytes()
    for flags, cause in (
        ("--seed 1", "seed 0, not 1"),
        ("--grammar cfg3b", "another grammar"),
        ("--overwrite --n_head 5", "multiple"),
    ):
        assert cause in helpers.refusal(fit_main(tmp_path), *flags.split())
    assert (tmp_path / "ckpt.pt").read_bytes() == before
    (tmp_path / "sample.json").write_text("{}")
    assert fit(tmp_path, "--seed", 1, "--overwrite").settings["seed"] == 1 and not (tmp_path / "sample.json").exists()
    torch.save({"model": {}}, tmp_path / "ckpt.pt")
    assert "not a nanoCFG checkpoint" in helpers.refusal(fit_main(tmp_path))


def fit_main(folder):
    return lambda flags: fit(folder, *flags)


def test_init_from_keeps_the_tokens_that_grammars_share(tmp_path):
    old = fit(tmp_path / "old", "--attention", "abs")
    (tmp_path / "g").write_text("S -> '3' 'x' | '0' 'y' '3'")
    new = fit(
        tmp_path / "new",
        "--init_from",
        tmp_path / "old",
        "--grammar",
        tmp_path / "g",
        "--learning_rate",
        0,
        "--muon_rate",
        0,
    )
    assert new.variant == "abs" and torch.equal(
        new.gpt.transformer.h[0].mlp.c_fc.weight, old.gpt.transformer.h[0].mlp.c_fc.weight
    )
    assert torch.equal(new.gpt.lm_head.weight[[0, new.g.ids["3"], 5]], old.gpt.lm_head.weight[[0, 3, 4]])
    assert "keeps the architecture" in helpers.refusal(
        fit_main(tmp_path / "bad"), "--init_from", tmp_path / "old", "--attention", "pos"
    )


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


def test_a_format_1_checkpoint_opens_whole_and_resumes(tmp_path):
    run = checkpoint.load(helpers.DATA / "format1.pt")
    rows = judge.log_rows(run, [run.g.encode("3 1 2")])[0]
    torch.testing.assert_close(
        torch.tensor(rows),
        torch.tensor(json.loads((helpers.DATA / "format1.json").read_text())).double(),
        atol=1e-5,
        rtol=0,
    )
    checkpoint.save(run, tmp_path / "ckpt.pt")
    assert run.step < train.train(train.Settings(**run.settings | {"out_dir": str(tmp_path)})).step
    torch.save({"format": checkpoint.FORMAT + 1}, tmp_path / "ckpt.pt")
    assert "update it" in helpers.refusal(sample.main, "--ckpt", tmp_path)


def test_the_papers_config_unties_the_embeddings_and_init_from_keeps_both(tmp_path):
    run = helpers.fit(tmp_path / "a", "config/paper.py", "--n_head", 2, "--block_size", 32)
    assert run.optimizer[0]["param_groups"][0]["eps"] == 1e-6
    assert not torch.equal(run.gpt.lm_head.weight, run.gpt.transformer.wte.weight)
    child = start.new_run(train.Settings(init_from=str(tmp_path / "a")), run.g)
    torch.testing.assert_close(child.gpt.state_dict(), run.gpt.state_dict())


def test_a_run_from_before_tied_and_adam_eps_resumes_as_it_was(tmp_path):
    flags = ["config/paper.py", "--n_head", 2, "--block_size", 32]
    as_it_was = ["--tied", "true", "--adam_eps", 1e-8]
    helpers.fit(tmp_path / "old", *flags, *as_it_was)
    helpers.fit(tmp_path / "new", *flags, *as_it_was)
    saved = torch.load(tmp_path / "old/ckpt.pt")
    assert saved["format"] == 1 and "tied" not in saved["config"]
    del saved["settings"]["tied"], saved["settings"]["adam_eps"]
    torch.save(saved, tmp_path / "old/ckpt.pt")

    old = helpers.fit(tmp_path / "old", *flags, "--max_iters", 8)
    new = helpers.fit(tmp_path / "new", *flags, *as_it_was, "--max_iters", 8)
    torch.testing.assert_close(old.gpt.state_dict(), new.gpt.state_dict(), rtol=0, atol=0)
    with pytest.raises(SystemExit, match="tied True, not False"):
        helpers.fit(tmp_path / "new", *flags, "--max_iters", 9)
