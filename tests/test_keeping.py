"""A run is never lost, a stop is quick, and work that cannot finish is refused at the start."""

import os
import resource
import signal
import subprocess
import sys
import time

import pytest
import torch

import attention
import checkpoint
import judge
import plot
import sample
import train

import helpers
from helpers import fit


def refusal(folder, *flags):
    return helpers.refusal(lambda words: fit(folder, *words), *flags)


def launched(folder, *flags):
    command = [sys.executable, "train.py", *helpers.TINY, "--out_dir", *map(str, (folder, *flags))]
    process = subprocess.Popen(command, cwd=helpers.ROOT, stderr=subprocess.PIPE, text=True)
    while process.poll() is None and not (folder / "log.jsonl").exists():
        time.sleep(0.05)
    return process


def test_one_run_to_a_folder_and_no_stale_lock(tmp_path):
    with launched(tmp_path, "--max_iters", 10**6) as first:
        try:
            assert "another run is training" in refusal(tmp_path, "--overwrite")
        finally:
            first.kill()
    assert fit(tmp_path, "--overwrite").step == 4
    assert "multiple" in refusal(tmp_path / "refused", "--n_head", 5) and not (tmp_path / "refused").exists()


def test_a_finished_run_goes_on(tmp_path, capsys):
    flat = ["--decay_fraction", 0, "--eval_interval", 4]
    fit(tmp_path / "raised", *flat)
    raised, whole = fit(tmp_path / "raised", *flat, "--max_iters", 8), fit(tmp_path / "whole", *flat, "--max_iters", 8)
    torch.testing.assert_close(raised.gpt.state_dict(), whole.gpt.state_dict(), atol=0, rtol=0)
    assert raised.extended == [(4, 4)] and raised.settings["max_iters"] == 8 and len(raised.log) == 2
    assert "max_iters 8, not 4" in refusal(tmp_path / "raised", *flat)

    fit(tmp_path / "decayed")
    fit(tmp_path / "decayed", "--max_iters", 8)
    assert "the rates go from 0% to 71% of their peak" in capsys.readouterr().err


@pytest.mark.parametrize("count", ["SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT"])
def test_a_restart_resumes_in_spite_of_overwrite(count, tmp_path, monkeypatch):
    def starts_afresh(*flags):
        (tmp_path / "sample.json").write_text("{}")
        fit(tmp_path, "--overwrite", *flags)
        return not (tmp_path / "sample.json").exists()

    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv(count, "0")
    assert starts_afresh() and starts_afresh()
    monkeypatch.setenv(count, "1")
    assert not starts_afresh()
    assert starts_afresh("--seed", 1)  # it was restarted before it had replaced the old run
    monkeypatch.setenv("SLURM_JOB_ID", "8")
    assert starts_afresh("--seed", 1)


def spoil_at(monkeypatch, when, factor):
    step = train.Learner.step

    def spoiled(self, batch, number):
        loss = step(self, batch, number)
        if number == when:
            self.gpt.transformer.ln_f.weight.data *= factor
        return loss

    monkeypatch.setattr(train.Learner, "step", spoiled)


def test_a_finite_explosion_does_not_replace_the_checkpoint(tmp_path, monkeypatch):
    spoil_at(monkeypatch, 3, -1000)
    assert "the checkpoint of step 2 is kept" in refusal(tmp_path, "--eval_interval", 2)
    assert checkpoint.load(tmp_path).step == 2


def test_a_spike_keeps_a_copy(tmp_path, monkeypatch):
    spoil_at(monkeypatch, 59, -0.3)
    assert fit(tmp_path, "--eval_interval", 30, "--max_iters", 60).step == 60
    assert checkpoint.load(tmp_path / "earlier/step30").step == 30


def test_old_results_do_not_stay_beside_a_new_checkpoint(tmp_path):
    fit(tmp_path, "--snapshot_interval", 2)
    for name in ("probe.json", "probe_margin.png", "notes.txt"):
        (tmp_path / name).write_text("of step 4")
    fit(tmp_path)
    assert (tmp_path / "probe.json").exists()
    fit(tmp_path, "--max_iters", 6)
    assert {path.name for path in (tmp_path / "earlier/step4").iterdir()} == {
        "probe.json",
        "probe_margin.png",
        "ckpt.pt",
    }
    assert not (tmp_path / "probe.json").exists() and (tmp_path / "notes.txt").exists()

    (tmp_path / "ckpt.pt").unlink()
    (tmp_path / "sample.json").write_text("of another run")
    assert not fit(tmp_path, "--seed", 1).snapshots() and not (tmp_path / "sample.json").exists()
    assert (tmp_path / "earlier/run1/sample.json").exists() and (tmp_path / "earlier/run1/snapshots/step2.pt").exists()


def test_the_run_is_saved_before_an_evaluation_which_a_signal_cuts_short(tmp_path, monkeypatch):
    saved = []

    def endless():
        saved.append(checkpoint.load(tmp_path).step)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(100)
        saved.append("the evaluation went on")

    flags = ["--eval_interval", 2, "--eval_samples", 2]
    with monkeypatch.context() as patch:
        patch.setattr(judge, "evaluator", lambda *_: endless)
        with pytest.raises(SystemExit, match="stopped and saved at step 2"):
            fit(tmp_path, *flags)
    assert saved == [2] and [entry["step"] for entry in fit(tmp_path, *flags).log] == [2, 4]


@pytest.mark.parametrize("kind", [signal.SIGTERM, signal.SIGINT])
def test_a_stop_does_not_wait_for_the_data(kind, tmp_path):
    (tmp_path / "g").write_text("R -> " + "S " * 10 + "\nS -> S S [0.001] | 'a' S [0.985] | 'a' [0.015]")
    with launched(tmp_path / "run", "--grammar", tmp_path / "g", "--max_iters", 100) as process:
        time.sleep(2)  # the first targets would take many minutes
        process.send_signal(kind)
        try:
            assert "stopped and saved at step 0" in process.communicate(timeout=60)[1]
        finally:
            process.kill()


@pytest.mark.parametrize("exact", ["true", "false"])
def test_a_heavy_tail_is_refused_with_a_cure_that_works(exact, tmp_path):
    (tmp_path / "g").write_text("S -> S S [0.49] | 'a' [0.51]")
    flags = ["--grammar", tmp_path / "g", "--exact_targets", exact]
    assert "--mean_length below its 25.5" in refusal(tmp_path / "run", *flags, "--max_iters", 2400)
    assert fit(tmp_path / "run", *flags, "--mean_length", 5).g.mean_length == pytest.approx(5)
    assert fit(tmp_path / "run", *flags, "--mean_length", 5, "--max_iters", 5).step == 5


@pytest.mark.skipif(sys.platform != "linux", reason="limits memory as Linux does")
@pytest.mark.parametrize("flags", ["--bags overlap --bag_tokens 3000", "--grammar wide.cfg"])
def test_exact_targets_fit_a_large_vocabulary(flags, tmp_path):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))

    (tmp_path / "wide.cfg").write_text("S -> W W W\nW -> " + " | ".join(f"'w{k}'" for k in range(50_000)))
    words = [helpers.ROOT / "train.py", *helpers.TINY, *flags.split(), "--max_iters", 30, "--eval_samples", 4]
    done = helpers.script(*words, cwd=tmp_path, preexec_fn=cap, env=os.environ | {"OMP_NUM_THREADS": "1"})
    assert done.returncode == 0, done.stderr


def test_compile_without_a_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "needs a C++ compiler" in refusal(tmp_path, "--compile")


def test_a_bug_keeps_its_traceback(trained, monkeypatch):
    monkeypatch.setattr(judge, "log_rows", lambda *_: int("a bug"))
    with pytest.raises(ValueError, match="a bug"):
        sample.main(["--ckpt", str(trained), "--num_samples", "2"])


def test_missing_glyphs_get_one_warning(tmp_path):
    with pytest.warns(UserWarning, match="shows boxes for 犬 猫") as caught:
        with plot.page(tmp_path / "x.png", "猫 and 犬", (1, 1), (2, 2)):
            pass
    assert len(caught) == 1


def test_attention_prints_no_nan(tmp_path, capsys):
    (tmp_path / "g").write_text("S -> A | A A\nA -> 'a' | 'a' 'b'")
    fit(tmp_path, "--grammar", tmp_path / "g")
    for n in ("2", "20"):
        attention.main(["--ckpt", str(tmp_path), "--num_samples", n])
        assert "nan" not in capsys.readouterr().out.replace(str(tmp_path), "")
