"""Your own model in one file: `python train.py --model my_net.py:Net`. See docs/models.md.

    class Net(nn.Module):
        def __init__(self, config): ...   # a Config
        def forward(self, idx): ...       # (B, T) ids to (B, T, vocab_size) logits
        def states(self, idx): ...        # optional: yields (B, T, C) for each layer, from the embeddings up
        def step(self, idx, cache): ...   # optional: (logits, cache) for the tokens that follow a cache, or None
        def attention_weights(self, idx): ...   # optional: (B, heads, T, T) for each layer

A dataclass NetConfig beside it gives the class settings of its own, which are flags of train.py.
A checkpoint names the class, and holds none of its code. The file is run only if you have given it to --model.
"""

import contextlib
import copy
import dataclasses
import hashlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nanocfg import ROOT, configurator, contract, data, devices, model


@dataclass(frozen=True)
class Config:
    vocab_size: int
    block_size: int  # no sequence is longer
    n_layer: int
    n_head: int
    n_embd: int
    dropout: float = 0.0
    causal: bool = True  # always


class Wrapper(model.LanguageModel):
    """The user's `net`, with what the stages ask of our GPT."""

    def __init__(self, make: Callable[[Any], nn.Module], config: Any, name: str) -> None:
        super().__init__()
        self.make = make
        self.net: Any = make(config)
        self.config = config
        self.name = name
        self.drop_at = getattr(self.net, "drop_at", 0.8)  # seldom, since its cache must then be made again
        self.file = str(_split(name)[0]) if ".py:" in name else None

    @property
    def variant(self) -> str:
        return self.name.rpartition(":")[2]

    def rebuilt(self, config: Any) -> "Wrapper":
        return type(self)(self.make, config, self.name)

    def fresh(self) -> "Wrapper":
        """The same class with random weights, even if it loads trained ones as it is made."""
        twin = self.rebuilt(self.config)

        # A matrix that is the same twice was loaded, unless it is a plain pattern, such as a ramp along one axis.
        repeated = _same_in_both(twin, self.rebuilt(self.config))
        if not any(len(p.unique()) > min(max(p.shape), 1000) for p in repeated.values()):
            return twin

        before = copy.deepcopy(twin)
        for module in twin.modules():
            if reset := getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None):
                reset()
        if kept := _same_in_both(twin, before).keys() & repeated.keys():
            cause = f"{self.name} gives {min(kept)} the same values whatever the seed, so it has no untrained twin"
            raise configurator.Mistake(f"{cause}: give that module a method reset_parameters")
        return twin

    def record(self) -> dict[str, Any]:
        """What a checkpoint needs to make the model again."""
        return {"architecture": self.name}

    def forward(self, idx: Tensor, lengths: Tensor | None = None) -> Tensor:
        return self.net(idx) if self.config.causal else self.net(idx, lengths)

    def states(self, idx: Tensor, lengths: Tensor | None = None) -> Iterator[Tensor]:
        if not callable(getattr(self.net, "states", None)):
            cure = "add a method states(self, idx) that yields (B, T, C) for each layer, from the embeddings up"
            raise configurator.Mistake(f"{self.name} shows no hidden states: {cure}. It need not be trained again")
        states = self.net.states(idx) if self.config.causal else self.net.states(idx, lengths)
        return (x.clone() for x in states)  # the net may go on to change them in place

    def edited(self, idx: Tensor, edit: model.Edit) -> Tensor:
        if callable(getattr(self.net, "edited", None)):
            return self.net.edited(idx, edit)

        # The net knows nothing of edits. So change each state in place, while its pass is paused at the `yield`.
        states = self.net.states

        def edited_states(*arguments: Any, **options: Any) -> Iterator[Tensor]:
            for layer, x in enumerate(states(*arguments, **options)):
                new = edit(layer, x.clone())
                if new is not None:
                    x.copy_(new)
                yield x

        self.net.states = edited_states
        try:
            return self.net(idx)
        finally:
            del self.net.states

    @cached_property
    def state_shape(self) -> tuple[int, int]:
        idx = contract.some_tokens(self.config.vocab_size, 2).to(self.device)
        with torch.no_grad():
            shapes = [tuple(x.shape) for x in self.states(idx)]
        if len(set(shapes)) != 1 or shapes[0][:-1] != idx.shape:
            raise configurator.Mistake(f"{self.name}: states must all be (B, T, C) = (2, 2, C), but are {shapes}")
        return len(shapes), shapes[0][-1]

    def cache_bytes(self, tokens: int) -> int:
        """A copy of our GPT knows, and so draws the same batches as ours. For any other, assume keys and values."""
        if hasattr(self.net, "cache_bytes"):
            return self.net.cache_bytes(tokens)
        return 8 * self.config.n_layer * self.config.n_embd * min(self.config.block_size, tokens)

    def next_logits(self, idx: Tensor, cache: model.Cache) -> Tensor:
        context = cache.append(idx[:, None, :, None])[:, 0, :, 0].contiguous()  # (B, all tokens so far)
        cache.advance(idx.size(1))
        if not callable(getattr(self.net, "step", None)):
            return self.net(context)[:, -1]
        logits, cache.own = self.net.step(context if cache.own is None else idx, cache.own)
        return logits[:, -1]


class Copy(Wrapper):
    """Our GPT, from another model.py than today's. Its run is still one of our GPT."""

    @property
    def variant(self) -> str:
        return self.config.attention if self.config.causal else "encoder"

    def record(self) -> dict[str, Any]:
        return {}


class Hooked(nn.Module):
    """A model that has no method `states`. Each state is what goes into one of its `readers`: a block, or the output layer."""

    def readers(self) -> tuple[list[nn.Module], int]:
        """Those modules, and the width of the widest state."""
        raise NotImplementedError

    def edited(self, idx: Tensor, edit: model.Edit) -> Tensor:
        readers, width = self.readers()

        def before(layer: int, _: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
            x, *others = inputs
            new = edit(layer, nn.functional.pad(x, (0, width - x.size(-1))))  # zeros make up any difference
            return None if new is None else (new[..., : x.size(-1)], *others)

        hooks = [m.register_forward_pre_hook(partial(before, layer)) for layer, m in enumerate(readers)]
        try:
            return self(idx)
        finally:
            for hook in hooks:
                hook.remove()

    def states(self, idx: Tensor) -> Iterator[Tensor]:
        found: list[Tensor] = []
        self.edited(idx, lambda _, x: found.append(x.clone()))
        return iter(found)


class _NanoGPT(Hooked):
    """nanoGPT's GPT, or a fork's. It returns (logits, loss), and the logits of all positions only if it has targets."""

    def __init__(self, inner: Any) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, idx: Tensor) -> Tensor:
        return self.inner(idx, targets=idx.new_zeros(idx.shape))[0]

    def readers(self) -> tuple[list[nn.Module], int]:
        try:
            return [*self.inner.transformer.h, self.inner.lm_head], self.inner.lm_head.in_features
        except AttributeError:
            raise configurator.Mistake(
                "this fork has no transformer.h and lm_head to read hidden states from"
            ) from None


class _Function(nn.Module):
    def __init__(self, logits: Callable[[Tensor], Tensor], device: torch.device) -> None:
        super().__init__()
        self.place = nn.Parameter(torch.zeros(0, device=device))  # it says where the ids go
        self.logits = logits

    def forward(self, idx: Tensor) -> Tensor:
        return self.logits(idx)


@contextlib.contextmanager
def of_function(
    logits: Callable[[Tensor], Tensor], v: data.Vocabulary, block_size: int, device: str
) -> Iterator[Wrapper]:
    """Any function from ids to logits as a model, to be judged. A module says its own device, and gets its mode back."""
    modes = {part: part.training for part in logits.modules()} if isinstance(logits, nn.Module) else {}
    weights = [p for part in modes for p in part.parameters(recurse=False)]
    net = _Function(logits, weights[0].device if weights else devices.pick(device))
    try:
        size = contract.check_function(net.eval(), v, min(block_size, 32), net.place.device)
        yield Wrapper(lambda _: net, Config(size, block_size, 4, 4, 128), "the function")  # a shape to size batches by
    finally:
        for part, mode in modes.items():
            part.training = mode


def _same_in_both(a: Wrapper, b: Wrapper) -> dict[str, Tensor]:
    """The weights that are equal in two models, but for constants such as the ones of a norm."""
    pairs = zip(a.net.named_parameters(), b.net.parameters(), strict=True)
    return {name: p for (name, p), q in pairs if torch.equal(p, q) and len(p.unique()) > 1}


# ------------------------------------------------------------------------------- finding the class


def _split(name: str) -> tuple[Path, str]:
    file, _, cls = name.rpartition(":")
    if not file.endswith(".py") or not cls.isidentifier():
        raise configurator.Mistake(f"--model takes a file and a class in it, as in my_net.py:Net; got {name!r}")
    shipped = ROOT / file  # an installed package carries examples/ with it
    if not Path(file).exists() and file.startswith("examples/") and shipped.exists():
        return shipped, cls
    return Path(file), cls


def _approval(name: str) -> Path:
    """An empty file in the user's cache folder, which says that they once gave this class to --model.

    It lies outside every run, so nothing that comes with a run can forge it.
    """
    file, cls = _split(name)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "nanocfg" / "models" / hashlib.sha256(os.fsencode(f"{file.resolve()}:{cls}")).hexdigest()


@contextlib.contextmanager
def _imports_from(folder: Path, theirs: dict[str, Any]) -> Iterator[None]:
    """Inside, `import model` gives this folder's model.py, even if ours is loaded. Such modules are kept in `theirs`."""
    names = [path.stem for path in folder.glob("*.py") if not path.stem.startswith("__")]
    loaded = {name: sys.modules[name] for name in names if name in sys.modules}
    hidden = {name: x for name, x in loaded.items() if Path(getattr(x, "__file__", None) or "").parent != folder}
    for name in hidden:
        del sys.modules[name]
    sys.modules.update(theirs)
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        sys.path.append(str(folder))  # for what the model imports later: last, so that it hides nothing
        theirs.update({name: sys.modules.pop(name) for name in hidden if name in sys.modules})
        sys.modules.update(hidden)


def find_class(name: str) -> tuple[Any, Callable[[], contextlib.AbstractContextManager[None]]]:
    """Run the user's file. Returns its class, and a context within which it imports from its own folder."""
    file, cls = _split(name)
    if not file.is_file():
        raise configurator.Mistake(f"no file {file}: give --model as file.py:{cls}, from the working folder")
    approval = _approval(name)
    with contextlib.suppress(OSError):  # then later stages ask for --model again
        approval.parent.mkdir(parents=True, exist_ok=True)
        approval.touch()

    folder = file.resolve().parent
    beside = [str(folder)]  # so that `from .configuration import ...` works, as in a folder of Transformers
    spec: Any = importlib.util.spec_from_file_location(
        f"_model_{approval.name[:12]}", file, submodule_search_locations=beside
    )
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    at_home = partial(_imports_from, folder, {})
    with at_home():
        spec.loader.exec_module(module)

    classes = {key: x for key, x in vars(module).items() if isinstance(x, type) and issubclass(x, nn.Module)}
    if cls not in classes:
        raise configurator.Mistake(f"{file} has no nn.Module named {cls}; it has {', '.join(classes) or 'none'}")
    return classes[cls], at_home


def config_class(cls: type) -> Any:
    """What a class is built from: our Config, with any fields of a dataclass NetConfig that stands beside its Net."""
    found = [getattr(sys.modules.get(base.__module__), f"{base.__name__}Config", None) for base in cls.__mro__]
    own: Any = next(filter(dataclasses.is_dataclass, found), None)
    if own is None:
        return Config
    names = {field.name for field in dataclasses.fields(own)}
    ours = [
        (x.name, x.type, dataclasses.field(default=x.default))
        for x in dataclasses.fields(Config)
        if x.name not in names
    ]
    is_frozen = own.__dataclass_params__.frozen
    return dataclasses.make_dataclass(own.__name__, ours, bases=(own,), frozen=is_frozen, kw_only=True)


def build(name: str, values: dict[str, Any], wrapper: type[Wrapper] = Wrapper) -> Wrapper:
    """The user's class with fresh weights, from those of the `values` that its config has a field for."""
    cls, at_home = find_class(name)
    kind = config_class(cls)
    config = kind(**{field.name: values[field.name] for field in dataclasses.fields(kind) if field.name in values})
    has_targets = "targets" in inspect.signature(cls.forward).parameters

    def make(config: Any) -> nn.Module:
        with at_home(), contextlib.redirect_stdout(sys.stderr):  # stdout is for results
            net = cls(config)
        return _NanoGPT(net) if has_targets and hasattr(net, "transformer") else net

    return wrapper(make, config, name)


def candidates(name: str, given: Sequence[str], path: Path) -> list[str]:
    """Where the class that a checkpoint names may be now. `given` are the values of --model."""
    file, cls = _split(name)
    names = [name] if name in given or (_approval(name).exists() and file.is_file()) else []
    names += [other for other in given if other != name and _split(other)[1] == cls]
    if not names:
        cure = "if you trust that file, give it once with --model"
        raise configurator.Mistake(f"{path} needs the class {name!r}, and may not choose code to run: {cure}")
    return names
