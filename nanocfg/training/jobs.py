"""Several commands at once, for sweep.py: one on each GPU, or else on each core."""

import os
import subprocess
import time
from pathlib import Path

import torch
from tqdm import tqdm

from nanocfg import console, devices
from nanocfg.training import processes

OUTPUT = "train.txt"  # in each run's folder: all that it has printed


def _slots(device: str, jobs: int | None) -> list[dict[str, str]]:
    """What each of the commands that run at once adds to its environment."""
    if devices.pick(device) == torch.device("cuda"):
        gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        gpus = gpus if gpus[0] else [str(k) for k in range(torch.cuda.device_count())]
        return [{"CUDA_VISIBLE_DEVICES": gpus[k % len(gpus)]} for k in range(jobs or len(gpus))]

    # One thread each, however many there are, since the number of threads changes the rounding.
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    is_one_device = devices.pick(device).type != "cpu"
    return [{"OMP_NUM_THREADS": "1"} for _ in range(jobs or (1 if is_one_device else cores))]


def _last_line(folder: Path) -> str:
    return (folder / OUTPUT).read_text("utf-8", "replace").strip().rpartition("\n")[2]


def run(commands: dict[Path, list[str]], device: str, jobs: int | None) -> dict[Path, str]:
    """Run each folder's command. Returns the last line of each that failed. A signal is passed on, and ends them all."""
    waiting = list(commands)
    free = _slots(device, jobs)
    running: dict[Path, tuple[subprocess.Popen[bytes], dict[str, str]]] = {}
    failed = {}
    with (
        processes.deferred_signals() as signals,
        tqdm(total=len(waiting), unit="run", leave=False, disable=None) as bar,
    ):
        while (waiting or running) and not signals:
            while waiting and free:
                folder, slot = waiting.pop(0), free.pop()
                folder.mkdir(parents=True, exist_ok=True)
                with open(folder / OUTPUT, "ab") as output:
                    process = subprocess.Popen(commands[folder], stdout=output, stderr=output, env=os.environ | slot)
                running[folder] = process, slot

            time.sleep(0.2)
            for folder in [folder for folder, (process, _) in running.items() if process.poll() is not None]:
                process, slot = running.pop(folder)
                free.append(slot)
                if process.returncode:
                    failed[folder] = _last_line(folder)
                ended = len(commands) - len(waiting) - len(running)
                console.say(f"{ended}/{len(commands)} {folder.name}: {_last_line(folder)}")
                bar.update()
            steps = [_last_line(folder).partition(",")[0] for folder in running]
            bar.set_postfix_str("; ".join(step for step in steps if step.startswith("step ")))

        for process, _ in running.values():
            process.terminate()
        for process, _ in running.values():
            process.wait()
    if signals:
        raise SystemExit("stopped, and every run is saved: the same command, without any --overwrite, resumes")
    return failed
