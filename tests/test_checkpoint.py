"""A run is never lost, old results never pass for new ones, and every format opens."""

import errno
import json
import os
import shutil

import helpers
import pytest
import torch
from helpers import fit, refused

import sample
import train
from nanocfg import checkpoint, judge


def spoiled(step, factor):
    """Inside, the last norm's gains are multiplied after that step."""
    return helpers.after_step(step, lambda weights: weights[-1].data.mul_(factor))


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
    assert "lower the learning rate" in refused(tmp_path, "--learning_rate", 1e30, "--eval_interval", 1)
    run = checkpoint.load(tmp_path)
    torch.testing.assert_close(run.gpt.state_dict(), run.untrained().gpt.state_dict(), atol=0, rtol=0)


def test_a_finite_explosion_does_not_replace_the_checkpoint(tmp_path):
    with spoiled(4, -1000):
        assert "the checkpoint of step 2 is kept" in refused(tmp_path, "--eval_interval", 2)
    assert checkpoint.load(tmp_path).step == 2


def test_first_steps_that_overshoot_are_saved_with_a_note(tmp_path, capsys):
    with spoiled(2, -1000):
        assert fit(tmp_path, "--max_iters", 2).step == 2
    assert "If it stays high" in capsys.readouterr().err


def test_a_resumed_log_does_not_mix_two_kinds_of_floor(tmp_path):
    flags = ["--train_strings", 20, "--eval_samples", 4]
    run = fit(tmp_path, *flags)
    grammar_loss = run.log[0]["floor"] = run.log[0].pop("grammar_loss")
    torch.save(torch.load(tmp_path / "ckpt.pt") | {"format": 1, "log": run.log}, tmp_path / "ckpt.pt")
    old, new = fit(tmp_path, *flags, "--max_iters", 5).log
    assert "floor" not in old and old["grammar_loss"] == new["grammar_loss"] == grammar_loss


def test_a_spike_keeps_a_copy(tmp_path):
    with spoiled(60, -0.3):
        assert fit(tmp_path, "--eval_interval", 30, "--max_iters", 60).step == 60
    assert checkpoint.load(tmp_path / "earlier/step30_1").step == 30


def test_another_run_is_never_overwritten_unasked(tmp_path):
    fit(tmp_path)
    before = (tmp_path / "ckpt.pt").read_bytes()
    for flags, cause in (
        ("--seed 1", "seed 0, not 1"),
        ("--grammar cfg3b", "another grammar"),
        ("--overwrite --n_head 5", "multiple"),
    ):
        assert cause in refused(tmp_path, *flags.split())
    assert (tmp_path / "ckpt.pt").read_bytes() == before
    assert fit(tmp_path, "--seed", 1, "--overwrite").settings["seed"] == 1
    torch.save({"model": {}}, tmp_path / "ckpt.pt")
    assert "of neither nanoCFG nor nanoGPT" in refused(tmp_path)


def test_a_restart_resumes_in_spite_of_overwrite(tmp_path, monkeypatch):
    def starts_afresh(*flags):
        before = len(list(tmp_path.glob("earlier/*")))
        fit(tmp_path, "--overwrite", *flags)
        return len(list(tmp_path.glob("earlier/*"))) > before

    fit(tmp_path)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "0")
    assert starts_afresh() and starts_afresh()
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert not starts_afresh()
    assert starts_afresh("--seed", 1)  # it was restarted before it had replaced the old run
    monkeypatch.setenv("SLURM_JOB_ID", "8")
    assert starts_afresh("--seed", 1)


# ------------------------------------------------------------------------------ older checkpoints


@pytest.mark.slow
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


def test_a_format_3_checkpoint_opens_whole_and_resumes(tmp_path):
    shutil.copy(helpers.DATA / "format3.pt", tmp_path / "ckpt.pt")
    old = checkpoint.load(tmp_path)
    rows = judge.log_rows(old, [old.g.encode("3 1 2")])[0]
    assert rows.ravel() == pytest.approx(json.loads((helpers.DATA / "format3.json").read_text()), abs=1e-5)
    assert fit(tmp_path, "--grams", 3, "--n_embd", 8, "--max_iters", 6).log[0] == old.log[0]
    assert torch.load(tmp_path / "ckpt.pt")["format"] == checkpoint.FORMAT


def test_a_run_from_before_tied_and_adam_eps_resumes_as_it_was(tmp_path):
    flags = ["config/paper.py", "--n_head", 2, "--block_size", 32]
    as_it_was = ["--tied", "true", "--adam_eps", 1e-8]
    fit(tmp_path / "old", *flags, *as_it_was)
    fit(tmp_path / "new", *flags, *as_it_was)
    saved = torch.load(tmp_path / "old/ckpt.pt")
    del saved["settings"]["tied"], saved["settings"]["adam_eps"], saved["config"]["tied"]
    torch.save(saved | {"format": 1}, tmp_path / "old/ckpt.pt")

    old = fit(tmp_path / "old", *flags, "--max_iters", 8)
    new = fit(tmp_path / "new", *flags, *as_it_was, "--max_iters", 8)
    torch.testing.assert_close(old.gpt.state_dict(), new.gpt.state_dict(), rtol=0, atol=0)
    with pytest.raises(SystemExit, match="tied True, not False"):
        fit(tmp_path / "new", *flags, "--max_iters", 9)


def test_a_run_with_bags_from_when_they_had_exact_targets_resumes_with_them(tmp_path):
    bags = ["--bags", "overlap", "--bag_tokens", 9]
    for name in ("old", "new"):
        fit(tmp_path / name, *bags, "--exact_targets", "true")
    torch.save(torch.load(tmp_path / "old/ckpt.pt") | {"format": 4}, tmp_path / "old/ckpt.pt")
    old = fit(tmp_path / "old", *bags, "--max_iters", 6)
    new = fit(tmp_path / "new", *bags, "--max_iters", 6, "--exact_targets", "true")
    torch.testing.assert_close(old.gpt.state_dict(), new.gpt.state_dict(), rtol=0, atol=0)


def test_a_format_5_checkpoint_opens_whole_and_resumes(tmp_path):
    shutil.copy(helpers.DATA / "format5.pt", tmp_path / "ckpt.pt")
    old = checkpoint.load(tmp_path)
    rows = judge.log_rows(old, [old.g.encode("3 1 2")])[0]
    assert rows.ravel() == pytest.approx(json.loads((helpers.DATA / "format5.json").read_text()), abs=1e-5)
    assert old.sums["targets"] > 0 and fit(tmp_path, "--n_embd", 8).step == 4


def test_a_missing_run_is_not_taken_for_the_shipped_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    message = helpers.refusal(sample.main, "--ckpt", "out/cfg3f")
    assert "there is no run at out/cfg3f" in message and message.endswith("--ckpt pretrained/cfg3f")


@pytest.mark.parametrize(("part", "cause"), [("config", "has the setting window"), ("model", "the weight window")])
def test_a_forks_checkpoint_names_what_is_unknown(part, cause, tmp_path):
    saved = torch.load(helpers.DATA / "format5.pt")
    saved[part]["window"] = torch.tensor(4)
    torch.save(saved, tmp_path / "ckpt.pt")
    assert cause in helpers.refusal(sample.main, "--ckpt", tmp_path)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda x: x[:500_000] + bytes(4096) + x[504_096:], "a checksum is wrong"),
        (lambda x: x[:-5000], "cut short"),
        (lambda x: x[:40], "cut short"),
        (lambda x: b"", "damaged"),
        (lambda x: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 85000\n", "Git LFS pointer"),
    ],
)
def test_a_damaged_checkpoint_is_never_scored(damage, cause, tmp_path):
    (tmp_path / "ckpt.pt").write_bytes(damage((helpers.ROOT / "pretrained/plain_rot/ckpt.pt").read_bytes()))
    assert cause in helpers.refusal(sample.main, "--ckpt", tmp_path)
