"""Which device and precision to use, and why this machine cannot."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator

import torch

from nanocfg import configurator

_OTHER_BUILD = (
    "CUDA 12.6 serves GPUs from the V100 to the H100, and CUDA 13 those from the T4 to Blackwell. To change the build: "
    "pip install --force-reinstall torch --index-url https://download.pytorch.org/whl/cu126 (or cu130)"
)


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
    cause = f"the driver is {driver}, and torch {torch.__version__} {build}"
    return f"torch cannot use the {name} here: {cause}. CUDA 12 needs driver 525, and 13 needs 580. {_OTHER_BUILD}"


def _require_kernels(device: torch.device) -> None:
    """torch finds any GPU that the driver knows, but runs only on those that it was built for."""
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if not built:  # as under ROCm
        return
    has = torch.cuda.get_device_capability(device)
    for kind, major, minor in built:  # machine code serves its own generation, and `compute` all later ones too
        if (int(major), int(minor)) <= has and (kind == "compute" or int(major) == has[0]):
            return
    cause = f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(device)}"
    raise configurator.Mistake(f"{cause}. {_OTHER_BUILD}. Or go ahead with --device cpu")


def pick(name: str = "auto") -> torch.device:
    """`auto` never takes MPS, whose matrix product is reported to be silently wrong (pytorch issues 195163 and 193487)."""
    found = {"cuda": torch.cuda.is_available(), "cpu": True, "mps": torch.backends.mps.is_available()}
    present = [kind for kind in found if found[kind]]  # the best first
    if name.startswith(("auto", "cuda")) and "cuda" not in present and (cause := _unusable_gpu()):
        raise configurator.Mistake(f"{cause}. Or go ahead with --device cpu")
    if name == "auto":
        name = present[0]
    numbered = [f"cuda:{k}" for k in range(torch.cuda.device_count())] if "cuda" in present else []
    if name not in present + numbered:
        raise configurator.Mistake(f"no device {name!r} here: use auto or {' or '.join(present + numbered)}")
    if name.startswith("cuda"):
        _require_kernels(torch.device(name))
        # Float32 must mean float32. cuDNN would take TF32 by default, and so would cuBLAS if the environment said so.
        torch.backends.cudnn.allow_tf32 = False
        torch.set_float32_matmul_precision("highest")
    return torch.device(name)


def pick_dtype(name: str, net: torch.nn.Module) -> torch.dtype:
    """The precision in which a model is to train, on the device that it is on."""
    device = next(net.parameters()).device
    if device.type == "cuda" and any(isinstance(module, torch.nn.RNNBase) for module in net.modules()):
        if name == "bfloat16":  # and only float16 gets a loss scale
            raise configurator.Mistake("cuDNN would run recurrent layers in float16: give --dtype float32 or float16")
        name = "float32" if name == "auto" else name
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    native = device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16")  # without it, 11 times slower
    return torch.bfloat16 if native else torch.float32


def require_compiler(device: torch.device) -> None:
    """torch.compile builds C++ for a CPU, and for CUDA a little C."""
    variable, names = "CXX", [{"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")]
    if device.type == "cuda":
        variable, names = "CC", ["gcc", "clang"]
    if not any(map(shutil.which, [os.environ[variable]] if variable in os.environ else names)):
        cure = f"install {names[0]}, name another in {variable}, or set --compile false"
        raise configurator.Mistake(f"--compile needs a compiler: {cure}")


@contextlib.contextmanager
def if_out_of_memory(cure: str) -> Iterator[None]:
    """Inside, to run out of memory is a mistake with this cure."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        is_said = re.search("out of memory|can't allocate memory|not enough memory", str(error))  # by MPS and the CPU
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or is_said:
            raise configurator.Mistake(f"out of memory: {cure}") from error
        raise


@contextlib.contextmanager
def tf32(is_wanted: bool) -> Iterator[None]:
    """Inside, a GPU may multiply float32 matrices in TF32, which is faster and has three digits."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if is_wanted else before)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)
