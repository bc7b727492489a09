"""Devices, processes, signals and Weights & Biases. test_cuda.py has what needs a real GPU."""

import contextlib
import json
import os
import pty
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import helpers
import numpy as np
import pretend
import pytest
import torch
from helpers import after_step, fit, refused
from torch.optim.optimizer import register_optimizer_step_post_hook

import attention
import configurator
import exact
import implicit
import model
import patch
import probe
import robust
import sample
import train
from nanocfg import checkpoint, devices, judge
from nanocfg.training import resume

# ---------------------------------------------------------------------------------------- devices


SMALL = "S -> A B | B A A\nA -> C D | D C\nB -> D D | C D\nC -> a b | c\nD -> b c | a"
MODELS = {name: f"--attention {name} --canon ABCD" for name in model.VARIANTS}
MODELS["encoder"] = "--attention rel --objective masked --exact_targets false"
MODELS["own"] = "--model examples/lstm.py:LSTM"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*(CUDA is not available|autocast|without cuDNN)")
@pytest.mark.parametrize(("name", "kind"), list(zip(MODELS, "cuda mps mps cuda mps cuda cuda".split(), strict=True)))
def test_every_stage_on_a_pretend_device(kind, name, tmp_path, monkeypatch):
    (tmp_path / "g").write_text(SMALL)
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda _, path, **__: path.touch())  # it has no tensors
    words = [
        *helpers.TINY,
        *MODELS[name].split(),
        "--grammar",
        tmp_path / "g",
        "--out_dir",
        tmp_path,
        "--device",
        "auto",
    ]
    words += "--bags disjoint --bag_tokens 6 --eval_samples 2 --dropout 0.1 --snapshot_interval 2".split()
    commands = [
        (train, [*words, "--max_iters", 2]),
        (train, [*words, "--max_iters", 3]),
        (probe, f"--num_samples 10 --fit_samples 20 --masks tridiagonal --save {tmp_path}/states.npz"),
    ]
    if name in ("rot", "own"):
        commands += [(probe, "--num_samples 5 --solver adamw --max_iters 2 --whiten --layers last --snapshots")]
        commands += [(probe, "--num_samples 5 --fit_samples 10 --target belief")]
    if name != "encoder":
        commands += [
            (sample, "--num_samples 4"),
            (robust, "--num_samples 2 --temperatures 1"),
            (patch, "--num_samples 2"),
        ]
    if name in model.VARIANTS:
        commands += [(attention, "--num_samples 4")]
    with pretend.device(kind) as device:
        for stage, flags in commands:
            before = device.operations
            stage.main(list(map(str, flags if stage is train else ["--ckpt", tmp_path, *flags.split()])))
            assert device.operations > before
        implicit.main(["--ckpt", str(tmp_path)])


@pytest.mark.parametrize(
    ("kind", "mistake", "message"),
    [
        ("cuda", lambda q, past: torch.arange(q.size(2))[:, None] - torch.arange(q.size(2)), "two devices"),
        ("mps", lambda q, past: q.double(), "no float64"),
        ("cuda", lambda q, past: np.asarray(q.detach()), "go to the CPU"),
    ],
)
def test_a_planted_mistake_is_caught(kind, mistake, message, monkeypatch):
    monkeypatch.setattr(model, "_distances", mistake)
    with pretend.device(kind), pytest.raises((RuntimeError, TypeError), match=message):
        helpers.random_gpt("uni").to(kind).attention_weights(torch.zeros(1, 4, dtype=torch.long, device=kind))


def test_a_gpu_that_torch_cannot_use_is_not_passed_over(monkeypatch):
    answer = subprocess.CompletedProcess([], 0, "NVIDIA H100, 550.54.15\n")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("shutil.which", lambda name: name)
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: answer)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(configurator.Mistake, match="H100 here: the driver is 550.54.15.*pip install.*--device cpu"):
        devices.pick()
    assert devices.pick("cpu").type == "cpu"
    monkeypatch.setitem(os.environ, "CUDA_VISIBLE_DEVICES", "")
    assert devices.pick().type != "cuda"


@pytest.mark.parametrize(
    ("built", "capability", "runs"),
    [
        ("sm_75 sm_80 sm_86 sm_90 sm_100 sm_120 compute_120", (7, 0), False),  # a V100 under CUDA 13
        ("sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90", (10, 0), False),  # Blackwell under CUDA 12.6
        ("sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90", (8, 9), True),  # sm_86 serves its generation
        ("sm_75 sm_80 sm_86 sm_90 sm_100 sm_120 compute_120", (12, 0), True),
        ("sm_80 compute_90", (10, 0), True),
        ("gfx90a gfx942", (9, 4), True),
    ],
)
def test_a_gpu_needs_kernels_that_were_built_for_it(built, capability, runs, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_arch_list", built.split)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Some GPU")
    if runs:
        assert devices.pick().type == "cuda"
    else:
        with pytest.raises(configurator.Mistake, match="no kernels for the Some GPU.*--device cpu"):
            devices.pick()


@pytest.mark.slow
def test_float32_means_float32_on_a_gpu():
    code = """import torch
from unittest import mock
from nanocfg import devices
with mock.patch("torch.cuda.is_available", lambda: True), mock.patch("torch.cuda.get_arch_list", list):
    devices.pick("cuda")
print(torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32)"""
    done = helpers.script("-c", code, env=os.environ | {"TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "1"})
    assert done.stdout == "False False\n", done.stderr


def test_recurrent_layers_on_a_gpu_never_take_float16_unscaled():
    with pretend.device("cuda"):
        net = torch.nn.Sequential(torch.nn.Linear(2, 2).to("cuda"), torch.nn.LSTM(2, 2))
        assert devices.pick_dtype("auto", net) == torch.float32
        with pytest.raises(configurator.Mistake, match="recurrent layers in float16"):
            devices.pick_dtype("bfloat16", net)


def test_a_token_of_probability_0_is_never_drawn(monkeypatch):
    """On MPS the random wait that decides a draw can be exactly 0."""
    gpt = helpers.random_gpt("rot")
    gpt.lm_head.register_forward_hook(lambda _, __, logits: logits.index_fill(-1, torch.tensor(0), -torch.inf))
    monkeypatch.setattr(torch.Tensor, "exponential_", lambda x, generator: x.zero_())
    assert 0 not in gpt.generate([[4]], 9)[0][0]


# -------------------------------------------------------------------------------------- processes


LISTING_THREADS = """
import glob, os, sys
sys.path.insert(0, os.getcwd())
import train

train.main()
print("threads:", *(open(path).read().strip() for path in glob.glob("/proc/self/task/*/comm")))
"""


@pytest.mark.slow
def test_two_nodes_equal_one_process_and_leave_no_threads(tmp_path, offline):
    """A thread of the process group that is still there when Python ends can abort a job that has succeeded."""
    (tmp_path / "job.py").write_text(LISTING_THREADS)
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    torchrun = f"-m torch.distributed.run --nnodes=2 --master_addr=127.0.0.1 --master_port={port}".split()
    flags = "--batch_size 7 --max_iters 5 --eval_samples 2".split()
    job = [tmp_path / "job.py", *helpers.TINY, *flags, "--gradient_accumulation_steps", 2, "--wandb_log"]

    def node(rank):
        return helpers.script(*torchrun, f"--node_rank={rank}", *job, "--out_dir", tmp_path / "two")

    with ThreadPoolExecutor(2) as pool:
        for done in pool.map(node, (0, 1)):
            assert done.returncode == 0, done.stderr
            assert "threads:" in done.stdout and "gloo" not in done.stdout
    one, two = fit(tmp_path / "one", *flags), checkpoint.load(tmp_path / "two")
    torch.testing.assert_close(one.gpt.state_dict(), two.gpt.state_dict(), atol=2e-5, rtol=0)
    assert one.log[0]["train_loss"] == pytest.approx(two.log[0]["train_loss"], abs=1e-5)
    assert len(list(tmp_path.glob("two/wandb/offline-run-*"))) == 1  # rank 0's


FAILING_RANK = """
import os, sys
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook
sys.path.insert(0, os.getcwd())
import train

def note(name, real):
    def noted(*arguments, **options):
        if failed:
            print("entered", name, flush=True)
        return real(*arguments, **options)
    setattr(dist, name, noted)

def fail(*_):
    if os.environ["RANK"] == "1":
        failed.append(True)
        raise OSError("No space left on device")

failed = []
for name in ("destroy_process_group", "all_reduce", "barrier"):
    note(name, getattr(dist, name))
register_optimizer_step_post_hook(fail)
train.main()
"""


@pytest.mark.slow
def test_a_rank_that_fails_says_why_and_enters_no_collective(tmp_path):
    (tmp_path / "job.py").write_text(FAILING_RANK)
    done = helpers.script(*helpers.TORCHRUN, tmp_path / "job.py", *helpers.TINY, "--out_dir", tmp_path / "run")
    assert done.returncode and "rank 1: error: No space left on device" in done.stderr and "entered" not in done.stdout


# ---------------------------------------------------------------------------------------- signals


LONG = "--max_iters 12 --eval_interval 5 --dropout 0.1 --snapshot_interval 2".split()


def assert_resumes_as_if_unbroken(folder, *flags):
    resumed, whole = fit(folder, *flags), fit(folder.with_name("whole"), *flags)
    torch.testing.assert_close(resumed.gpt.state_dict(), whole.gpt.state_dict(), atol=0, rtol=0)
    assert [(e["step"], e["train_loss"]) for e in resumed.log] == [(e["step"], e["train_loss"]) for e in whole.log]


@pytest.mark.slow
def test_each_signal_saves_the_run(tmp_path):
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # in case the tests run under nohup
    kinds = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
    for step, kind in zip((2, 5, 7, 8, 9, 11), kinds, strict=True):
        stop = pytest.raises(SystemExit, match=f"stopped and saved at step {step}: the same command resumes")
        with after_step(step, lambda _: signal.raise_signal(kind)), stop:  # noqa: B023
            fit(tmp_path / "run", *LONG)
        assert checkpoint.load(tmp_path / "run").step == step
    signal.signal(signal.SIGHUP, before)
    assert_resumes_as_if_unbroken(tmp_path / "run", *LONG)


def test_under_nohup_the_run_goes_on(tmp_path):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with after_step(2, lambda _: signal.raise_signal(signal.SIGHUP)):
        assert fit(tmp_path).step == 4
    signal.signal(signal.SIGHUP, before)


PAUSING = """
import os, signal, sys
sys.path.append("tests")
import helpers, train

def pause(_):
    woken, waker = os.pipe2(0)
    os.set_blocking(waker, False)
    signal.set_wakeup_fd(waker)
    print("paused", flush=True)
    os.read(woken, 1)  # until a signal comes

signal.signal(signal.SIGHUP, signal.SIG_DFL)
open(os.ttyname(2)).close()  # this makes it the session's terminal
with helpers.after_step(7, pause):
    train.main()
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="takes a terminal as Linux does")
@pytest.mark.parametrize(("event", "saved"), [("the terminal closes", 7), ("kill -9", 5)])
def test_a_job_holds_its_folder_until_it_ends_and_then_resumes(event, saved, tmp_path):
    folder = tmp_path / "run"
    window, terminal = pty.openpty()
    command = [sys.executable, "-c", PAUSING, *helpers.TINY, *LONG, "--out_dir", folder]
    options = {"cwd": helpers.ROOT, "stdout": subprocess.PIPE, "stderr": terminal, "start_new_session": True}
    with subprocess.Popen(command, **options) as job:
        try:
            assert job.stdout.readline() == b"paused\n"
            assert "another run is training" in refused(folder, "--overwrite")
            if event == "kill -9":
                job.kill()
            os.close(window)
            assert job.wait(60) != 0
        finally:
            job.kill()
            os.close(terminal)
    run = checkpoint.load(folder)
    assert run.step == saved and [path.stem for path in run.snapshots()] == [f"step{k}" for k in range(2, saved + 1, 2)]
    assert_resumes_as_if_unbroken(folder, *LONG)
    assert [path.name for path in folder.glob("earlier/killed1/*/*")] == ["step6.pt"] * (event == "kill -9")


def test_a_signal_cuts_an_evaluation_short_and_the_run_is_saved(tmp_path, monkeypatch):
    saved = []

    def endless():
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(100)
        saved.append("the evaluation went on")

    flags = ["--eval_interval", 2, "--eval_samples", 2]
    with monkeypatch.context() as patched:
        patched.setattr(judge, "evaluator", lambda *_: endless)
        with pytest.raises(SystemExit, match="stopped and saved at step 2"):
            fit(tmp_path, *flags)
    assert (
        not saved
        and checkpoint.load(tmp_path).step == 2
        and [entry["step"] for entry in fit(tmp_path, *flags).log] == [2, 4]
    )


@pytest.mark.slow
def test_a_stop_does_not_wait_for_the_data(tmp_path, monkeypatch):
    def next_rows(self, strings, real=exact.Worker.next_rows):
        os.kill(os.getpid(), signal.SIGTERM)
        return real(self, strings)  # this would take many minutes

    (tmp_path / "g").write_text("R -> " + "S " * 10 + "\nS -> S S [0.001] | 'a' S [0.985] | 'a' [0.015]")
    monkeypatch.setattr(exact.Worker, "next_rows", next_rows)
    monkeypatch.setattr(resume, "check", lambda *_: None)  # it makes the first batch
    with pytest.raises(SystemExit, match="stopped and saved at step 0"):
        train.main([*helpers.TINY, "--grammar", str(tmp_path / "g"), "--out_dir", str(tmp_path), "--max_iters", "100"])


# --------------------------------------------------------------------------------------- progress


def test_the_time_left_is_at_this_machines_pace(tmp_path, monkeypatch, capsys):
    flags = ["--max_iters", 100_000, "--eval_interval", 4]
    for last, seconds in ((2, 0), (9, 100)):  # the second start has a clock that gains 100 s a step
        slept = []
        monkeypatch.setattr(time, "perf_counter", lambda: seconds * sum(slept))  # noqa: B023
        hook = register_optimizer_step_post_hook(lambda *_: slept.append(0.5))  # noqa: B023
        with hook, after_step(last, lambda _: signal.raise_signal(signal.SIGINT)), pytest.raises(SystemExit):
            fit(tmp_path, *flags)
    err = capsys.readouterr().err
    assert f"step 8/100000, {timedelta(seconds=100 * 99_992)} left" in err and "will take 2,778 hours on a CPU" in err


@pytest.fixture
def offline(tmp_path, monkeypatch):
    """The real client, which sends nothing anywhere and writes only under tmp_path."""
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for kind in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{kind}_DIR", str(tmp_path / "home"))
    yield
    if sys.modules.get("wandb"):
        with contextlib.suppress(ConnectionError):  # one test kills its service
            sys.modules["wandb"].teardown()


def records_in(path):
    """An offline file is a header, then messages with 7 bytes before each."""
    from wandb.proto.wandb_internal_pb2 import Record

    rest = path.read_bytes()[7:]
    assert len(rest) < 32_000  # a longer file is cut into blocks
    records = []
    while rest:
        end = 7 + int.from_bytes(rest[4:6], "little")
        records.append(Record.FromString(rest[7:end]))
        rest = rest[end:]
    return records


def sent(path):
    """Its run, and its rows."""
    records = records_in(path)
    rows = [{item.nested_key[0]: json.loads(item.value_json) for item in r.history.item} for r in records]
    return next(r.run for r in records if r.HasField("run")), [row for row in rows if row]


def exit_code(path):
    (code,) = (record.exit.exit_code for record in records_in(path) if record.HasField("exit"))
    return code


@pytest.mark.slow
def test_wandb_gets_the_log_and_a_resumed_run_keeps_its_record(tmp_path, offline):
    flags = "--wandb_log --wandb_project mine --wandb_run_name first --eval_interval 2 --eval_samples 2".split()
    found = []
    for steps in (4, 6):
        run = fit(tmp_path / "run", *flags, "--max_iters", steps)
        (path,) = tmp_path.glob("run/wandb/offline-run-*/*.wandb")
        record, rows = sent(path)
        shutil.rmtree(path.parent)
        assert (record.run_id, record.project, record.display_name) == (run.wandb_id, "mine", "first")
        found.append((record.run_id, rows))
    (first_id, before), (second_id, after) = found
    assert first_id == second_id and [row["_step"] for row in before + after] == [2, 4, 6]
    assert before[0].keys() >= {"recent_loss", "learning_rate", "grad_norm", "tokens_per_second", "seconds_left"}
    assert all(row.items() >= entry.items() for row, entry in zip(before + after, run.log, strict=True))
    assert fit(tmp_path / "run", *flags, "--overwrite").wandb_id != first_id


@pytest.mark.slow
def test_wandb_obeys_its_variables_catches_up_and_hears_of_a_failure(tmp_path, offline, monkeypatch):
    for key, value in {"PROJECT": "theirs", "NAME": "named", "RUN_ID": "abc123"}.items():
        monkeypatch.setenv(f"WANDB_{key}", value)
    fit(tmp_path / "run", "--eval_interval", 2)
    with after_step(7, lambda weights: weights[0].data.fill_(torch.nan)):
        assert "lower the learning rate" in refused(
            tmp_path / "run", "--eval_interval", 2, "--max_iters", 9, "--wandb_log"
        )
    (path,) = tmp_path.glob("run/wandb/offline-run-*/*.wandb")
    record, rows = sent(path)
    assert (record.run_id, record.project, record.display_name) == ("abc123", "theirs", "named")
    assert [row["_step"] for row in rows] == [2, 4, 6] and exit_code(path) == 1


@pytest.mark.slow
def test_losing_wandb_does_not_stop_the_run(tmp_path, offline, monkeypatch, capsys):
    started = []

    class Noted(subprocess.Popen):
        def __init__(self, words, *others, **options):
            super().__init__(words, *others, **options)
            if "wandb-core" in str(words[0]):
                started.append(self)

    def kill_its_service(_):
        (service,) = started
        service.kill()
        service.wait()

    monkeypatch.setattr(subprocess, "Popen", Noted)
    with after_step(2, kill_its_service):
        assert len(fit(tmp_path / "run", "--wandb_log", "--eval_interval", 1).log) == 4
    assert "wandb failed, and log.jsonl has everything" in capsys.readouterr().err


def test_without_wandb_the_run_goes_on(tmp_path, offline, monkeypatch, capsys):
    with monkeypatch.context() as without:
        without.setitem(sys.modules, "wandb", None)
        assert fit(tmp_path, "--wandb_log").step == 4
    assert 'pip install ".[wandb]"' in capsys.readouterr().err
