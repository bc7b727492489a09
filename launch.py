"""A run as a job: its device, torchrun's processes, signals, restarts, the folder's lock, and its progress."""

import contextlib
import gc
import importlib
import os
import re
import shutil
import signal
import subprocess
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from tqdm import tqdm

if TYPE_CHECKING or not __package__:
    import configurator, report
else:
    from . import configurator, report

_BUILDS = "CUDA 12.6 serves GPUs from the V100 to the H100, and CUDA 13 those from the T4 to Blackwell"

# ----------------------------------------------------------------------------------------- devices


def _unusable_gpu() -> str | None:
    """Why torch cannot use this machine's NVIDIA GPU, if it has one that nobody has hidden."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")
    if hidden or not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True, check=False)
    if "mismatch" in answer.stdout:
        return "this machine's NVIDIA driver and its library differ in version: reboot it"
    if answer.returncode or not answer.stdout.strip():  # the tool without a GPU, as on a login node
        return None
    name, _, driver = answer.stdout.splitlines()[0].rpartition(", ")
    build = f"is built for CUDA {torch.version.cuda}" if torch.version.cuda else "is built without CUDA"
    return (
        f"torch cannot use this machine's {name}: the driver is {driver}, and torch {torch.__version__} {build}. "
        f"CUDA 12 needs driver 525, and CUDA 13 driver 580. {_BUILDS}. Update the driver, or pip install "
        "another build from https://pytorch.org"
    )


def _require_kernels(device: torch.device) -> None:
    """torch finds any GPU that the driver knows, but runs only on those that it was built for."""
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if not built:  # as under ROCm
        return
    has = torch.cuda.get_device_capability(device)
    for kind, major, minor in built:  # machine code serves its own generation, and `compute` all later ones too
        if (int(major), int(minor)) <= has and (kind == "compute" or int(major) == has[0]):
            return
    raise configurator.Mistake(
        f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(device)}. {_BUILDS}: "
        "pip install another build from https://pytorch.org (or go ahead with --device cpu)"
    )


def pick_device(name: str = "auto") -> torch.device:
    found = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    present = [kind for kind in found if found[kind]]  # the best first
    if name.startswith(("auto", "cuda")) and "cuda" not in present and (cause := _unusable_gpu()):
        raise configurator.Mistake(f"{cause} (or go ahead with --device cpu)")
    if name == "auto":
        name = present[0]
    numbered = [f"cuda:{k}" for k in range(torch.cuda.device_count())] if "cuda" in present else []
    if name not in present + numbered:
        raise configurator.Mistake(f"no device {name!r} here: use auto or {' or '.join(present + numbered)}")
    if name.startswith("cuda"):
        _require_kernels(torch.device(name))
    return torch.device(name)


def pick_dtype(name: str, device: torch.device) -> torch.dtype:
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    native = device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16")  # without it, 11 times slower
    return torch.bfloat16 if native else torch.float32


# --------------------------------------------------------------------------------------- processes


@contextlib.contextmanager
def processes(name: str) -> Iterator[tuple[torch.device, int, int]]:
    """Join torchrun's other processes, if there are any. Yields (device, rank, their number)."""
    device = pick_device(name)
    world = int(os.environ.get("WORLD_SIZE", 1))
    if world == 1:
        yield device, 0, 1
        return

    if device.type == "cuda":
        device = pick_device(f"cuda:{os.environ['LOCAL_RANK']}")
        torch.cuda.set_device(device)
    else:
        device = torch.device("cpu")  # MPS cannot take part
    importlib.import_module("torch.distributed.nn")  # DDP would, later, and its default arguments would hold the group
    patience = timedelta(hours=1)  # the others wait while rank 0 evaluates
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=patience)
    rank = dist.get_rank()
    try:
        yield device, rank, world
    except BaseException as error:
        # Under NCCL even tearing down waits for the other ranks, and they are waiting for us in some other
        # collective. So say why and leave, with no clean-up. torchrun then ends the rest.
        cause = configurator.one_line(error) or traceback.format_exc()
        print(f"rank {rank}: {cause}", file=sys.stderr, flush=True)
        os._exit(1)

    # The group's threads stop only when nothing holds it any more. One that outlives Python aborts the process.
    gc.collect()
    dist.destroy_process_group()


def summed(values: Sequence[float], device: torch.device) -> list[float]:
    """Each value, added up over the processes."""
    if not dist.is_initialized():
        return list(values)
    total = torch.tensor(values, dtype=torch.float64, device=device)
    dist.all_reduce(total)
    return total.tolist()


def require_compiler(device: torch.device) -> None:
    """torch.compile builds C++ for a CPU, and for CUDA a little C."""
    if device.type == "cuda":
        language = "C"
        variable = "CC"
        names = ["gcc", "clang"]
    else:
        usual = {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
        language = "C++"
        variable = "CXX"
        names = [usual]
    if variable in os.environ:
        names = [os.environ[variable]]
    if not any(map(shutil.which, names)):
        raise configurator.Mistake(
            f"--compile needs a {language} compiler, and there is no {' or '.join(names)}: "
            f"install one, name it in {variable}, or set --compile false"
        )


# ----------------------------------------------------------------------------------------- signals


@contextlib.contextmanager
def _on_signal(action: Callable[[int], None]) -> Iterator[None]:
    before = {}
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT"):  # those that torchrun passes on; Windows has two
        kind = getattr(signal, name, None)
        is_nohup = name == "SIGHUP" and kind and signal.getsignal(kind) == signal.SIG_IGN
        if kind and not is_nohup:
            before[kind] = signal.signal(kind, lambda number, _: action(number))
    try:
        yield
    finally:
        for kind, handler in before.items():
            signal.signal(kind, handler)


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Note Ctrl-C, SIGTERM or a closed terminal in a list, so that the step can end and the run be saved."""
    received: list[int] = []
    with _on_signal(received.append):
        yield received


@contextlib.contextmanager
def until_signal(received: list[int]) -> Iterator[None]:
    """Within `deferred_signals`, for work that can be dropped: a signal ends it at once."""

    def interrupt(number: int) -> None:
        received.append(number)
        if len(received) == 1:
            raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt), _on_signal(interrupt):
        yield


# ------------------------------------------------------------------------------ restarts and locks


def job() -> str | None:
    """A name that Slurm or torchrun keeps when it restarts this job."""
    return os.environ.get("SLURM_JOB_ID") or os.environ.get("TORCHELASTIC_RUN_ID")


def is_restart() -> bool:
    counts = [os.environ.get(name) for name in ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT")]
    return any(count not in (None, "", "0") for count in counts)


def _lock(descriptor: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


@contextlib.contextmanager
def sole_use(folder: Path) -> Iterator[None]:
    """Keep other runs out of the folder. The system lifts the lock when this process ends, however it ends."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and os.environ.get("RANK") != "0":  # rank 0 alone writes
        yield
        return
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / ".lock"
    with open(path, "a") as file:
        try:
            _lock(file.fileno())
        except (BlockingIOError, PermissionError):
            raise configurator.Mistake(f"another run is training in {folder}: give each its own --out_dir") from None
        except OSError as error:
            warnings.warn(f"cannot lock {folder} ({error.strerror}): start no other run there", stacklevel=2)
        try:
            yield
        finally:
            if is_new and list(folder.iterdir()) == [path]:  # a run that was refused leaves nothing
                shutil.rmtree(folder, ignore_errors=True)


# ---------------------------------------------------------------------------------------- progress


@contextlib.contextmanager
def _progress(step: int, steps: int, device: torch.device, leads: bool) -> Iterator[Callable[[float, float], None]]:
    """A progress bar. Yields a function to call after each step, with its seconds of waiting for data and in all."""
    waits: list[float] = []
    times: list[float] = []

    def advance(waited: float, seconds: float) -> None:
        bar.update()
        waits.append(waited)
        times.append(seconds)
        if leads and len(times) == 3 and device.type == "cpu":
            hours = min(times) * (steps - step) / 3600
            if hours > 3:
                report.say(f"note: this run will take {hours:,.0f} hours on a CPU. config/cfg3b_cpu.py suits one")
        if leads and len(times) in (100, 1000, 10_000):
            share = sum(waits[1:]) / sum(times[1:])  # the first step is warm-up
            if share > 0.15 and sum(waits[1:]) > 1:
                report.say(
                    f"note: {share:.0%} of the time goes on waiting for data: raise --data_workers if cores are free"
                )

    with tqdm(total=steps, initial=step, disable=None if leads else True, unit="step", smoothing=0.05) as bar:
        yield advance


@contextlib.contextmanager
def _wandb(s: Any, run: Any, leads: bool) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Yields a function that sends an entry of the log to Weights & Biases, if train.py's settings `s` ask for that."""

    @contextlib.contextmanager
    def harmless() -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = 'pip install ".[wandb]"' if isinstance(error, ImportError) else error
            report.say(f"note: wandb failed, and log.jsonl has everything: {cause}")

    record = None
    if s.wandb_log and leads:
        with harmless():
            import wandb

            names = {"project": s.wandb_project, "name": s.wandb_run_name or run.folder.name, "id": run.wandb_id}
            record = wandb.init(**names, config=asdict(s), dir=run.folder, resume="allow")

    def send(entry: dict[str, Any]) -> None:
        if record:
            with harmless():
                record.log(entry, step=entry["step"], commit=True)

    try:
        yield send
    finally:
        if record:
            with harmless():
                record.finish()
