"""What surrounds a job: Slurm, torchrun, a log file, and too little memory."""

import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import helpers
import pytest
import torch
from helpers import after_step, fit, refused
from torch.optim.optimizer import register_optimizer_step_post_hook

import model
import sample
from nanocfg import checkpoint, devices, folders, judge
from nanocfg.training import processes

STAND_INS = {
    # A task on each node. scancel signals the tasks, and not the batch script.
    "srun": """
        for ((node = 0; node < SLURM_JOB_NUM_NODES; node++)); do
            SLURM_NODEID=$node SLURM_PROCID=$node SLURM_STEP_NUM_TASKS=$SLURM_JOB_NUM_NODES "$@" &
            echo $! >> "$STATE/tasks"
        done
        status=0
        for task in $(cat "$STATE/tasks"); do wait $task || status=1; done
        rm "$STATE/tasks"
        exit $status""",
    "scancel": 'kill -s "${1#--signal=}" $(cat "$STATE/tasks")',
    "scontrol": 'if [ "$1" = show ]; then echo 127.0.0.1; else echo "$@" > "$STATE/requeued"; fi',
    "torchrun": f'exec "{sys.executable}" -m torch.distributed.run "$@"',
}


def free_port(low, high):
    for port in range(low + os.getpid() % 5000, high):
        with socket.socket() as trial:
            if trial.connect_ex(("127.0.0.1", port)):
                return port


def wait_for(path, text):
    for _ in range(3000):
        if text in path.read_text():
            return
        time.sleep(0.05)
    raise AssertionError(path.read_text())


@pytest.mark.slow
@pytest.mark.parametrize("nodes", [1, 2])
def test_the_slurm_script_survives_its_time_limit(nodes, tmp_path):
    for name, code in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{code}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {"JOB_ID": free_port(20000, 30000), "JOB_NUM_NODES": nodes, "GPUS_ON_NODE": 2 // nodes, "JOB_NODELIST": "x"}
    env = os.environ | {f"SLURM_{key}": str(x) for key, x in slurm.items()}
    env |= {"PATH": f"{tmp_path}:{os.environ['PATH']}", "STATE": str(tmp_path), "OMP_NUM_THREADS": "1"}
    flags = [*helpers.TINY, *"--max_iters 250 --eval_interval 100 --dropout 0.1 --overwrite true --out_dir".split()]
    log = tmp_path / "slurm.out"

    def batch(name, restarts=0):
        command = ["bash", "examples/slurm.sh", *flags, tmp_path / name]
        with open(log, "a") as output:
            counted = env | {"SLURM_RESTART_COUNT": str(restarts)}
            return subprocess.Popen(command, cwd=helpers.ROOT, env=counted, stdout=output, stderr=output)

    job = batch("run")
    wait_for(log, "step 10/250")
    job.send_signal(signal.SIGUSR1)
    job.wait(150)
    assert 10 <= checkpoint.load(tmp_path / "run").step < 250, log.read_text()
    assert (tmp_path / "requeued").read_text() == f"requeue {slurm['JOB_ID']}\n"
    (tmp_path / "requeued").unlink()

    assert batch("run", restarts=1).wait(300) == 0 and batch("whole").wait(300) == 0, log.read_text()
    resumed, whole = checkpoint.load(tmp_path / "run"), checkpoint.load(tmp_path / "whole")
    torch.testing.assert_close(resumed.gpt.state_dict(), whole.gpt.state_dict(), atol=0, rtol=0)
    assert [x["train_loss"] for x in resumed.log] == [x["train_loss"] for x in whole.log]
    assert "resuming at step" in log.read_text() and "on 2 x cpu" in log.read_text()
    assert not (tmp_path / "requeued").exists() and not (tmp_path / "run/earlier").exists()


@pytest.mark.slow
def test_the_manuals_nohup_outlives_the_terminal(tmp_path):
    (flag,) = re.findall(r"^nohup torchrun (\S+)", (helpers.ROOT / "docs/cluster.md").read_text("utf-8"), re.M)
    words = [*helpers.TORCHRUN, flag, "train.py", *helpers.TINY, "--max_iters", "200", "--out_dir", tmp_path / "run"]
    with open(tmp_path / "log", "w") as log:
        job = subprocess.Popen(
            ["nohup", sys.executable, *words], cwd=helpers.ROOT, stdout=log, stderr=log, start_new_session=True
        )
    wait_for(tmp_path / "log", "step 2/200")
    os.killpg(job.pid, signal.SIGHUP)
    assert job.wait(200) == 0 and checkpoint.load(tmp_path / "run").step == 200


def test_tasks_that_torchrun_did_not_start_are_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "8")
    assert "torchrun" in refused(tmp_path)
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "torchrun" in refused(tmp_path)
    monkeypatch.setenv("WORLD_SIZE", "1")
    assert fit(tmp_path).step == 4


def test_a_new_job_that_restarts_early_does_not_adopt_the_old_run(tmp_path, monkeypatch):
    def job(launcher, restarts):
        monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
        monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", f"/tmp/{launcher}/attempt_{restarts}/0/error.json")
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", str(restarts))
        return fit(tmp_path, "--overwrite").id

    plain = fit(tmp_path).id
    first = job("none_a", 1)
    second = job("none_b", 1)
    assert len({plain, first, second}) == 3 and job("none_b", 2) == second


def test_training_in_a_side_thread(tmp_path):
    thread = threading.Thread(target=fit, args=[tmp_path])
    thread.start()
    thread.join()
    assert checkpoint.load(tmp_path).step == 4


def test_running_out_of_memory_names_the_flag(tmp_path, monkeypatch):
    def too_much(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    with after_step(2, too_much):
        assert "--gradient_accumulation_steps" in refused(tmp_path)
    fit(tmp_path)
    monkeypatch.setattr(judge, "log_rows", lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    assert "--batch_mb" in helpers.refusal(sample.main, "--ckpt", tmp_path, "--num_samples", 2)


def test_an_evaluation_that_fails_loses_no_step(tmp_path, monkeypatch):
    monkeypatch.setattr(judge, "evaluator", lambda *_: lambda: torch.empty(1 << 60, dtype=torch.uint8))
    assert "out of memory" in refused(tmp_path) and checkpoint.load(tmp_path).step == 4


def test_a_mac_takes_its_cpu_unless_told_otherwise(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert (devices.pick().type, devices.pick("mps").type) == ("cpu", "mps")


def test_a_log_file_shows_how_it_goes(tmp_path, capsys):
    run = fit(tmp_path, "--grammar", "cfg3f", "--max_iters", 30, "--log_interval", 15, "--snapshot_interval", 10)
    said = capsys.readouterr().err
    lines = re.findall(r"step (\d+)/30, \S+ left: loss (\S+), rate (\S+), gradient norm \S+, [\d,]+ tokens/s", said)
    assert [int(step) for step, _, _ in lines] == [2, 10, 15, 30]
    assert [float(rate) for _, _, rate in lines] == pytest.approx([0.003, 0.003, 0.003 * 16 / 21, 0.003 / 21], rel=0.01)
    losses = [float(loss) for _, loss, _ in lines]
    assert min(losses) < run.log[0]["train_loss"] < max(losses)
    assert "97.6% valid samples" in said and "snapshots: 3, which will take" in said


def test_the_time_left_leaves_out_compiling(tmp_path, monkeypatch, capsys):
    clock = [0.0]

    def slow_to_compile(graph, _):
        clock[0] += 1000
        return graph

    def a_second_a_step(*_):
        clock[0] += 0.5  # for each optimizer

    compile_with = torch.compile
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda net: compile_with(net, backend=slow_to_compile, dynamic=False))
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(devices, "require_compiler", lambda _: None)
    monkeypatch.setattr(torch._dynamo, "maybe_mark_dynamic", lambda *_: None)  # so that each new length compiles
    with register_optimizer_step_post_hook(a_second_a_step):
        fit(tmp_path, "--compile", "--max_iters", 20)
    assert clock[0] > 2000 and "step 10/20, 0:00:10 left" in capsys.readouterr().err


def test_the_host_reads_the_losses_only_every_few_steps(tmp_path, monkeypatch):
    looks = []
    monkeypatch.setattr(time, "perf_counter", lambda: 0.0)  # as on a fast device
    monkeypatch.setattr(processes, "count", lambda: 2)  # a lone process may look at its own signals for free
    monkeypatch.setattr("train.DistributedDataParallel", lambda gpt, **_: gpt)
    monkeypatch.setattr(processes, "summed", lambda values, _: looks.append(1) or [2 * x for x in values])
    fit(tmp_path, "--max_iters", 100)
    assert 10 < len(looks) < 30


def test_an_evaluation_writes_the_checkpoint_once(tmp_path, monkeypatch):
    written = []
    write = folders.write_in_place
    monkeypatch.setattr(folders, "write_in_place", lambda path, x: written.append(Path(path).name) or write(path, x))
    fit(tmp_path, "--eval_interval", 2, "--eval_samples", 2)
    assert written.count("ckpt.pt") == 3  # at steps 0, 2 and 4


@pytest.mark.slow
def test_rel_compiles_once_for_all_lengths():
    graphs = []
    gpt = model.GPT(model.GPTConfig(block_size=400, n_layer=1, n_head=4, n_embd=16, attention="rel"))
    torch.compiler.reset()
    compiled = torch.compile(gpt, backend=lambda graph, _: graphs.append(graph) or graph)
    for length in range(16, 392, 40):
        idx = torch.randint(5, (4, length))
        torch._dynamo.maybe_mark_dynamic(idx, 1)
        torch.testing.assert_close(compiled(idx), gpt(idx), atol=1e-5, rtol=0)
    assert len(graphs) == 1


def test_a_run_resumes_under_a_config_that_has_gained_snapshots(tmp_path):
    flags = ["config/paper.py", "--n_head", 2, "--block_size", 32]
    with (
        after_step(2, lambda _: signal.raise_signal(signal.SIGUSR2)),
        pytest.raises(SystemExit, match="saved at step 2"),
    ):
        fit(tmp_path, *flags, "--snapshot_interval", 0)
    assert [path.name for path in fit(tmp_path, *flags).snapshots()] == ["step4.pt"]
