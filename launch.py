"""Training as a job: torchrun's processes, signals, restarts, and one run to a folder."""

import contextlib
import os
import shutil
import signal
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

if TYPE_CHECKING or not __package__:
    import checkpoint, configurator
else:
    from . import checkpoint, configurator

# --------------------------------------------------------------------------------------- processes


@contextlib.contextmanager
def processes(name: str) -> Iterator[tuple[torch.device, int, int]]:
    """Join torchrun's other processes, if there are any. Yields (device, rank, their number)."""
    device = checkpoint.pick_device(name)
    world = int(os.environ.get("WORLD_SIZE", 1))
    if world == 1:
        yield device, 0, 1
        return

    if device.type == "cuda":
        device = checkpoint.pick_device(f"cuda:{os.environ['LOCAL_RANK']}")
        torch.cuda.set_device(device)
    else:
        device = torch.device("cpu")  # MPS cannot take part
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
    for kind in (signal.SIGINT, signal.SIGTERM):
        before[kind] = signal.signal(kind, lambda number, _: action(number))
    try:
        yield
    finally:
        for kind, handler in before.items():
            signal.signal(kind, handler)


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Note Ctrl-C and SIGTERM in a list, so that the step can end and the run be saved."""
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
