"""A run among others: torchrun's processes, signals, restarts, and the folder's lock."""

import contextlib
import gc
import importlib
import os
import shutil
import signal
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from nanocfg import configurator, devices

# --------------------------------------------------------------------------------------- processes


@contextlib.contextmanager
def joined(name: str) -> Iterator[torch.device]:
    """Join torchrun's other processes, if there are any. Yields this one's device."""
    device = devices.pick(name)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield device
        return

    if device.type == "cuda":
        device = devices.pick(f"cuda:{os.environ['LOCAL_RANK']}")
        torch.cuda.set_device(device)
    else:
        device = torch.device("cpu")  # MPS cannot take part
    importlib.import_module("torch.distributed.nn")  # DDP would, later, and its default arguments would hold the group
    patience = timedelta(hours=1)  # the others wait while rank 0 evaluates
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=patience)
    try:
        yield device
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


def shared(gpt: torch.nn.Module, is_own: bool) -> Any:
    """The model, such that a backward pass averages its gradients over the processes."""
    if not dist.is_initialized():
        return gpt
    # Our GPT uses all its weights and never changes a buffer. We cannot know that of anyone else's model.
    net = DistributedDataParallel(gpt, find_unused_parameters=is_own)
    net.broadcast_buffers = is_own
    return net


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


def job_names() -> list[str]:
    """What tells this job from others: the name that Slurm or torchrun gave it, and then each node's torchrun."""
    name = os.environ.get("SLURM_JOB_ID") or os.environ.get("TORCHELASTIC_RUN_ID")
    log = os.environ.get("TORCHELASTIC_ERROR_FILE")  # in a folder that each torchrun names at random
    launchers = [log and f"torchrun {Path(log).parents[2].name}"] * count()
    if dist.is_initialized():
        dist.all_gather_object(launchers, launchers[0])
    return sorted({x for x in (name, *launchers) if x})


def is_restart(before: Sequence[str], now: Sequence[str]) -> bool:
    """Whether this is a job that has been started again, from its `job_names` then and now."""
    common = set(before) & set(now)
    counts = [os.environ.get(name) for name in ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT")]
    is_counted = any(count not in (None, "", "0") for count in counts)
    has_grown = any(name.startswith("torchrun ") for name in common)  # a node that joins is not counted
    return has_grown or (is_counted and bool(common or not before))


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
