"""Your own model in one file: `python train.py --model my_net.py:Net`. See docs/models.md.

    class Net(nn.Module):
        def __init__(self, config): ...   # a Config
        def forward(self, idx): ...       # (B, T) ids to (B, T, vocab_size) logits
        def states(self, idx): ...        # optional: yields (B, T, C) for each layer, from the embeddings up
        def step(self, idx, cache): ...   # optional: (logits, cache) for the tokens that follow a cache, or None

A checkpoint names the class, and holds none of its code. The file is run only if you have given it to --model.
"""

import contextlib
import copy
import hashlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nanocfg import ROOT, configurator, model


@dataclass(frozen=True)
class Config:
    vocab_size: int
    block_size: int  # no row is longer
    n_layer: int
    n_head: int
    n_embd: int
    dropout: float = 0.0
    causal: bool = True  # always


class Wrapper(model.LanguageModel):
    """The user's `net`, with what the stages ask of our GPT."""

    how_to_undo = "undo the edits to its file"  # if it no longer computes what it did

    def __init__(self, make: Callable[[Config], nn.Module], config: Config, name: str) -> None:
        super().__init__()
        self.make = make
        self.net: Any = make(config)
        self.config = config
        self.name = name  # file.py:Class

    @property
    def variant(self) -> str:
        return type(self.net).__name__

    def rebuilt(self, config: Config) -> "Wrapper":
        """The same class, made again from this config."""
        return Wrapper(self.make, config, self.name)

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
        return {"architecture": self.name, "fingerprint": self.fingerprint()}

    def advise(self, cure: str) -> str:
        """A cure that only the author of the class can apply."""
        return cure

    def forward(self, idx: Tensor, lengths: Tensor | None = None) -> Tensor:
        return self.net(idx)

    def states(self, idx: Tensor, lengths: Tensor | None = None) -> Iterator[Tensor]:
        if not callable(getattr(self.net, "states", None)):
            cure = "add a method states(self, idx) that yields (B, T, C) for each layer, from the embeddings up"
            raise configurator.Mistake(f"{self.name} shows no hidden states: {cure}. It need not be trained again")
        return (x.clone() for x in self.net.states(idx))  # the net may go on to change them in place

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
        idx = _some_tokens(self.config, 2).to(self.device)
        with torch.no_grad():
            shapes = [tuple(x.shape) for x in self.states(idx)]
        if len(set(shapes)) != 1 or shapes[0][:-1] != idx.shape:
            raise configurator.Mistake(f"{self.name}: states must all be (B, T, C) = (2, 2, C), but are {shapes}")
        return len(shapes), shapes[0][-1]

    def next_logits(self, idx: Tensor, cache: model.Cache) -> Tensor:
        context = cache.append(idx[:, None, :, None])[:, 0, :, 0].contiguous()  # (B, all tokens so far)
        cache.advance(idx.size(1))
        if not callable(getattr(self.net, "step", None)):
            return self.net(context)[:, -1]
        logits, cache.own = self.net.step(context if cache.own is None else idx, cache.own)
        return logits[:, -1]

    @torch.no_grad()
    def fingerprint(self) -> Tensor:
        """A few outputs, by which we can tell later whether the class still computes what it did."""
        training = self.training
        logp = self.eval()(_some_tokens(self.config, 8).to(self.device)).log_softmax(-1)
        self.train(training)
        return logp[..., :16].float().cpu().clone()

    def computes(self, fingerprint: Tensor) -> bool:
        return torch.allclose(self.fingerprint(), fingerprint, rtol=0.02, atol=0.02)


def _same_in_both(a: Wrapper, b: Wrapper) -> dict[str, Tensor]:
    """The weights that are equal in two models, but for constants such as the ones of a norm."""
    pairs = zip(a.net.named_parameters(), b.net.parameters(), strict=True)
    return {name: p for (name, p), q in pairs if torch.equal(p, q) and len(p.unique()) > 1}


def _some_tokens(config: Config, length: int) -> Tensor:
    """Two rows of arbitrary ids, the same on every machine."""
    places = torch.arange(2 * min(length, config.block_size)).view(2, -1)
    return places * (places + 3) // 2 % config.vocab_size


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


def build(name: str, config: Config) -> Wrapper:
    """The user's class, with fresh weights."""
    cls, at_home = find_class(name)

    def make(config: Config) -> nn.Module:
        with at_home():
            return cls(config)

    return Wrapper(make, config, name)


def restore(
    saved: dict[str, Any], given: Sequence[str], path: Path, build: Callable[[str, Config], Wrapper] = build
) -> Wrapper:
    """A checkpoint's model. `given` are the values of --model, which say where its class may be now."""
    name = str(saved["architecture"])
    file, cls = _split(name)
    names = [name] if name in given or (_approval(name).exists() and file.is_file()) else []
    names += [other for other in given if other != name and _split(other)[1] == cls]
    if not names:
        cure = "if you trust that file, give it once with --model"
        raise configurator.Mistake(f"{path} needs the class {name!r}, and may not choose code to run: {cure}")

    # Several files may have a class of this name. Take the one that computes what the saved one did.
    misses = {}
    for candidate in names:
        gpt = build(candidate, Config(**saved["config"]))
        try:
            gpt.net.load_state_dict(saved["model"])
        except RuntimeError as error:
            detail = f"{candidate} as it is now: {' '.join(str(error).split())[:300]}"
        else:
            misses[gpt] = float((gpt.fingerprint() - saved["fingerprint"]).abs().nan_to_num().max())
    if not misses:
        raise configurator.Mistake(f"the weights in {path} do not fit {detail}")
    return min(misses, key=misses.__getitem__)


# ------------------------------------------------------------------------------------- checking it


def _close(a: Tensor, b: Tensor, tolerance: float) -> bool:
    """Whether two sets of logits agree, as a share of their spread."""
    a, b = a.log_softmax(-1).clamp(min=-30), b.log_softmax(-1).clamp(min=-30)
    return not bool((a - b).abs().max() > tolerance * (a.std() + 1e-2))


@torch.no_grad()
def check(gpt: Wrapper, ids: Tensor) -> None:
    """Refuse a model whose outputs have the wrong shape, or depend on tokens that it should not see. It is fed `ids`."""
    c = gpt.config
    choices = _some_tokens(c, c.block_size) % len(ids)
    idx, others = ids[choices].to(gpt.device), ids.roll(1)[choices].to(gpt.device)
    logits = gpt.eval()(idx)
    if not isinstance(logits, Tensor) or logits.shape != (*idx.shape, c.vocab_size):
        found = f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
        raise configurator.Mistake(f"{gpt.name}: forward must return logits alone, (B, T, {c.vocab_size}), not {found}")

    with torch.random.fork_rng(devices=[]):
        # Weights that start at 0 would hide a leak, so shake a copy's.
        gpt = copy.deepcopy(gpt)
        torch.manual_seed(0)
        for p in gpt.parameters():
            p.add_(torch.randn_like(p), alpha=0.05)

        def outputs(tokens: Tensor) -> Tensor:
            torch.manual_seed(0)  # the same dropout each time
            return copy.deepcopy(gpt)(tokens)

        for mode in ("eval", "train"):  # batch norm leaks only in training
            gpt.train(mode == "train")
            whole = outputs(idx)
            for cut in sorted({1, min(c.block_size // 2 | 1, c.block_size - 1), c.block_size - 1}):
                changed = torch.cat([idx[:, :cut], others[:, cut:]], 1)
                leaks = not _close(whole[:, :cut], outputs(changed)[:, :cut], 1e-4)
                if mode == "eval":  # a row's length would give away when its string ends
                    leaks = leaks or not _close(whole[:, :cut], outputs(idx[:, :cut].contiguous()), 3e-3)
                if leaks:
                    cause = f"in {mode} mode, its first {cut} of {c.block_size} outputs depend on the tokens after them"
                    cure = "mask its attention, pad convolutions on the left, and normalise each position alone"
                    raise configurator.Mistake(f"{gpt.name} can see the future: {cause}: {gpt.advise(cure)}")
    check_step(gpt.eval(), ids)


@torch.no_grad()
def check_step(gpt: Wrapper, ids: Tensor) -> None:
    """A cache that is wrong would lower the accuracy without a sign."""
    if not callable(getattr(gpt.net, "step", None)):
        return
    idx = ids[_some_tokens(gpt.config, 12) % len(ids)].to(gpt.device)
    first = min(3, idx.size(1) - 1)
    cache = model.Cache(idx.size(1))
    stepped = [gpt.next_logits(part, cache) for part in (idx[:, :first], *idx[:, first:].split(1, 1))]
    if not _close(gpt(idx)[:, first - 1 :], torch.stack(stepped, 1), 3e-3):
        cure = gpt.advise("mend it, or remove it")
        raise configurator.Mistake(f"{gpt.name}: a cached step gives other logits than forward: {cure}")
