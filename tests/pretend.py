"""A pretend accelerator. Its tensors are on the CPU, but carry a mark, and must obey a real device's rules."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from nanocfg import devices

MAY_MIX = {"copy_", "__set__", "_has_compatible_shallow_copy_type"}


def is_marked(tensor):
    return hasattr(tensor.untyped_storage(), "on_pretend_device")  # views share their storage, and so the mark


def tensors_in(*things):
    return [leaf for leaf in tree_leaves(things) if isinstance(leaf, torch.Tensor)]


def is_remote(device):
    return torch.device(device).type != "cpu"


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.remote = is_remote(device)


class Device(TorchFunctionMode):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        self.operations = 0

    def __torch_function__(self, function, _, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = getattr(function, "__name__", "")
        inputs = tensors_in(args, kwargs)
        remote = any(map(is_marked, inputs))

        if name == "__get__" and remote:
            answers = {"device": torch.device(self.kind, 0), "is_cpu": False, f"is_{self.kind}": True}
            if function.__self__.__name__ in answers:
                return answers[function.__self__.__name__]
        if name in ("to", "cpu"):
            return self.moved(args[0], ["cpu"] if name == "cpu" else [*args[1:], *kwargs.values()])

        if kwargs.get("device") is not None:
            remote = is_remote(kwargs["device"])
            kwargs["device"] = "cpu"
        elif remote:
            self.check(name, args, inputs)
        if kwargs.get("generator") is not None and getattr(kwargs["generator"], "remote", False) != remote:
            raise RuntimeError(f"{name}: the generator is on another device")
        result = function(*args, **kwargs)
        return self.marked(result) if remote and name != "copy_" else result

    def check(self, name, args, inputs):
        if name in ("numpy", "__array__"):
            raise TypeError(f"a {self.kind} tensor must go to the CPU before it goes to numpy")
        if name in ("__getitem__", "__setitem__"):  # an index may come from the CPU
            if not is_marked(args[0]):
                raise RuntimeError(f"a CPU tensor meets a {self.kind} one in {name}")
        elif name not in MAY_MIX and any(x.dim() > 0 and not is_marked(x) for x in inputs):
            raise RuntimeError(f"{name}: tensors on two devices")

    def moved(self, tensor, targets):
        remote, dtype = is_marked(tensor), tensor.dtype
        for target in targets:
            if isinstance(target, torch.Tensor):
                remote, dtype = is_marked(target), target.dtype
            elif isinstance(target, torch.dtype):
                dtype = target
            elif isinstance(target, str | torch.device):
                remote = is_remote(target)
        result = tensor.to(dtype, copy=remote != is_marked(tensor))
        return self.marked(result) if remote else result

    def marked(self, result):
        self.operations += 1
        for tensor in tensors_in(result):
            if self.kind == "mps" and tensor.dtype == torch.float64:
                raise TypeError("MPS has no float64")
            tensor.untyped_storage().on_pretend_device = True
        return result


@contextmanager
def device(kind):
    """Inside, `--device auto` finds a device of this kind."""

    def pick(name="auto"):
        return torch.device("cpu" if name == "cpu" else kind)

    with (
        mock.patch.object(devices, "pick", pick),
        mock.patch("torch.Generator", Generator),
        mock.patch("torch.cuda.get_device_properties", lambda _: mock.Mock(total_memory=2e9)),
        Device(kind) as mode,
    ):
        yield mode
