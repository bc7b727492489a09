"""What can be known of GPUs without one. test_cuda.py needs a real one."""

import os
import subprocess

import numpy as np
import pytest
import torch

import attention
import checkpoint
import configurator
import implicit
import judge
import model
import patch
import probe
import robust
import sample
import train

import helpers
import pretend

SMALL = "S -> A B | B A A\nA -> C D | D C\nB -> D D | C D\nC -> a b | c\nD -> b c | a"
MODELS = {name: f"--attention {name} --canon ABCD" for name in model.VARIANTS}
MODELS["encoder"] = "--attention rel --objective masked --exact_targets false"
MODELS["own"] = "--model examples/lstm.py:LSTM"


@pytest.mark.filterwarnings("ignore:.*(CUDA is not available|autocast|without cuDNN)")
@pytest.mark.parametrize("kind", ["cuda", "mps"])
@pytest.mark.parametrize("name", MODELS)
def test_every_stage_on_a_pretend_device(kind, name, tmp_path, monkeypatch):
    (tmp_path / "g").write_text(SMALL)
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)  # most of the time, and no tensors
    fit = [*helpers.TINY, *MODELS[name].split(), "--grammar", tmp_path / "g", "--out_dir", tmp_path, "--device", "auto"]
    fit += "--bags disjoint --bag_tokens 6 --eval_samples 2 --dropout 0.1 --snapshot_interval 2".split()
    commands = [
        (train, [*fit, "--max_iters", 2]),
        (train, [*fit, "--max_iters", 3]),
        (probe, f"--num_samples 10 --fit_samples 20 --masks tridiagonal --save {tmp_path}/states.npz"),
    ]
    if name in ("rot", "own"):
        commands += [(probe, "--num_samples 5 --max_iters 2 --whiten --layers last --snapshots")]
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


FAILING_RANK = """
import os, sys
import torch.distributed as dist
sys.path.insert(0, os.getcwd())
import train

def note(name, real):
    def noted(*arguments, **options):
        if failed:
            print("entered", name, flush=True)
        return real(*arguments, **options)
    setattr(dist, name, noted)

def step(self, batch, number, real=train.Learner.step):
    if os.environ["RANK"] == "1" and number == 1:
        failed.append(number)
        raise OSError("No space left on device")
    return real(self, batch, number)

failed = []
for name in ("destroy_process_group", "all_reduce", "barrier"):
    note(name, getattr(dist, name))
train.Learner.step = step
train.main()
"""


def test_a_rank_that_fails_says_why_and_enters_no_collective(tmp_path):
    (tmp_path / "job.py").write_text(FAILING_RANK)
    done = helpers.script(*helpers.TORCHRUN, tmp_path / "job.py", *helpers.TINY, "--out_dir", tmp_path / "run")
    assert done.returncode and "rank 1: error: No space left on device" in done.stderr and "entered" not in done.stdout


def test_a_gpu_that_torch_cannot_use_is_not_passed_over(monkeypatch):
    answer = subprocess.CompletedProcess([], 0, "NVIDIA H100, 550.54.15\n")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("shutil.which", lambda name: name)
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: answer)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(configurator.Mistake, match="H100: the driver is 550.54.15.*pip install.*--device cpu"):
        checkpoint.pick_device()
    assert checkpoint.pick_device("cpu").type == "cpu"
    monkeypatch.setitem(os.environ, "CUDA_VISIBLE_DEVICES", "")
    assert checkpoint.pick_device().type != "cuda"


def test_a_long_run_on_a_cpu_and_slow_data_are_pointed_out(trained):
    s, run = train.Settings(max_iters=100_400), checkpoint.load(trained)
    assert "5,556 hours on a CPU. config/cfg3b_cpu.py" in train._advice(s, run, [(0, 200)] * 3)
    assert "50% of the time goes on waiting" in train._advice(s, run, [(0.05, 0.1)] * 100)
    assert train._advice(s, run, [(0, 0.01)] * 3) is train._advice(s, run, [(0.001, 0.1)] * 100) is None


def test_batches_grow_with_the_device(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: type("H100", (), {"total_memory": 80e9}))
    row = 8 * 12 * 768 * 512  # the paper's model's keys and values
    assert judge.at_once(row, torch.device("cuda")) > 500 and judge.at_once(row, torch.device("cuda"), 100) == 2
