"""A run among others: torchrun's processes, signals, restarts, and the folder's lock."""

import contextlib
import gc
import os
import shutil
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.nn  # noqa: F401 (DDP would import it later, and its default arguments would then hold the group)

from nanocfg import configurator, devices

# --------------------------------------------------------------------------------------- processes


def launched() -> int:
    """How many processes torchrun has started for this run. Several that anything else has started are refused."""
    cure = "start them with torchrun, as docs/cluster.md does"
    is_one_of_several = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 or int(os.environ.get("SLURM_PROCID", 0))
    if "WORLD_SIZE" not in os.environ and is_one_of_several:
        unless = "If each is to train a run of its own, set WORLD_SIZE=1"
        raise configurator.Mistake(f"srun has started several tasks, which would not train together: {cure}. {unless}")
    size = int(os.environ.get("WORLD_SIZE", 1))
    if size > 1 and (unset := {"RANK", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT"} - os.environ.keys()):
        raise configurator.Mistake(f"WORLD_SIZE asks for {size} processes, but {min(unset)} is not set: {cure}")
    return size


def own_device(name: str) -> torch.device:
    """This process's device. Of several, each takes the GPU of its local rank."""
    device = devices.pick(name)
    if launched() == 1:
        return device
    if device.type != "cuda":
        return torch.device("cpu")  # MPS cannot take part
    device = devices.pick(f"cuda:{os.environ['LOCAL_RANK']}")
    torch.cuda.set_device(device)
    return device


@contextlib.contextmanager
def leaving_together(device: torch.device) -> Iterator[None]:
    """Round all the work of a process group, if there is one. It ends the group however that work ends."""
    if not dist.is_initialized():
        yield
        return
    try:
        yield
        summed([0], device)  # nobody leaves before rank 0 has saved
    except BaseException as error:
        # Under NCCL even tearing down waits for the other ranks, and they are waiting for us in some other
        # collective. So say why and leave, with no clean-up. torchrun then ends the rest.
        cause = configurator.one_line(error) or traceback.format_exc()
        print(f"rank {rank()}: {cause}", file=sys.stderr, flush=True)
        os._exit(1)

    # The group's threads stop only when nothing holds it any more. One that outlives Python aborts the process.
    gc.collect()
    dist.destroy_process_group()


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def summed(values: Sequence[float], device: torch.device) -> list[float]:
    """Each value, added up over the processes."""
    if not dist.is_initialized():
        return list(values)
    total = torch.tensor(values, dtype=torch.float64, device=device)
    dist.all_reduce(total)
    return total.tolist()


# ----------------------------------------------------------------------------------------- signals


@contextlib.contextmanager
def _on_signal(action: Callable[[int], None]) -> Iterator[None]:
    before = {}
    names = [
        "SIGINT",
        "SIGTERM",
        "SIGHUP",
        "SIGQUIT",
        "SIGUSR1",
        "SIGUSR2",
    ]  # Slurm and submitit warn with the last two
    for name in names if threading.current_thread() is threading.main_thread() else ():  # no other thread gets any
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
    """Note Ctrl-C, a scheduler's signal or a closed terminal in a list, so that the step can end and the run be saved."""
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


def job_names() -> list[str]:
    """What tells this job from others: Slurm's id, and each node's torchrun. torchrun's own id is often shared."""
    name = os.environ.get("SLURM_JOB_ID")
    log = os.environ.get("TORCHELASTIC_ERROR_FILE")  # in a folder that each torchrun names at random
    launchers = [log and f"torchrun {Path(log).parents[2].name}"] * count()
    if dist.is_initialized():
        dist.all_gather_object(launchers, launchers[0])
    return sorted({x for x in (name, *launchers) if x})


def is_restart(before: Sequence[str], now: Sequence[str]) -> bool:
    """Whether this is a job that has been started again, from its `job_names` then and now."""
    common = set(before) & set(now)
    is_requeued = os.environ.get("SLURM_RESTART_COUNT") not in (None, "", "0")
    return any(is_requeued or name.startswith("torchrun ") for name in common)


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
    if rank():  # rank 0 alone writes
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
