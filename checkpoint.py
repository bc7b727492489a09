"""Saving and opening a run. A checkpoint holds all that any stage needs, and only tensors and plain values."""

import copy
import io
import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

if TYPE_CHECKING or not __package__:
    import adapter, cfg, conditional, configurator, data, model
else:
    from . import adapter, cfg, conditional, configurator, data, model

FORMAT = 3  # 2 adds a user's own model and untied embeddings, and 3 grams. A run gets the lowest that holds it
_SHIPPED = Path(__file__).parent / "pretrained"


@dataclass
class Run:
    g: cfg.Grammar
    vocabulary: data.Vocabulary
    gpt: Any  # a model.GPT, or an adapter.Adapter round the user's own model
    settings: dict[str, Any]  # as train.py was given them; the model's own shape is gpt.config
    step: int
    log: list[dict[str, Any]]
    optimizer: list[dict[str, Any]] | None = None  # the states that resuming needs; snapshots have none
    folder: Path = Path()  # where results go
    seconds: float = 0.0  # spent on steps so far
    losses: list[tuple[float, float]] = field(default_factory=list)  # (sum, targets) of each step since an evaluation
    extended: list[tuple[int, int]] = field(default_factory=list)  # (step, the old max_iters) whenever that rose
    job: str | None = None  # what Slurm or torchrun called the job that began the run
    batch_mb: float | None = None  # for analyses, and not saved: see judge.at_once
    corpus: list[np.ndarray] = field(default_factory=list)  # the strings of train_file
    parent: str | None = None  # a checksum of the weights of init_from

    @property
    def variant(self) -> str:
        if isinstance(self.gpt, adapter.Adapter):
            return type(self.gpt.net).__name__
        return self.gpt.config.attention if self.gpt.config.causal else "encoder"

    @cached_property
    def source(self) -> conditional.Source | None:
        """What the run trains on, unless that is fresh strings from the whole grammar."""
        length, depth, n = (self.settings.get(key) for key in ("max_length", "max_depth", "train_strings"))
        if length is None and depth is None and not n and not self.corpus:
            return None
        source = conditional.Source(self.g, length, depth)
        source.corpus = self.corpus
        if n:
            source.fix(n, self.settings["seed"])
        return source

    def untrained(self) -> "Run":
        """GPT_rand: the same architecture with fresh weights."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(self.settings.get("seed", 0))
            fresh = self.gpt.fresh() if isinstance(self.gpt, adapter.Adapter) else model.GPT(self.gpt.config)
        return replace(self, gpt=fresh.to(self.gpt.device).eval(), step=0)

    def snapshots(self) -> list[Path]:
        return sorted((self.folder / "snapshots").glob("step*.pt"), key=lambda path: cfg.natural(path.name))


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
        "CUDA 13 needs driver 580, and CUDA 12 driver 525. For the latter: pip install --force-reinstall "
        f"torch=={torch.__version__.partition('+')[0]} --index-url https://download.pytorch.org/whl/cu126"
    )


def pick_device(name: str = "auto") -> torch.device:
    found = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    present = [kind for kind in found if found[kind]]  # the best first
    if name.startswith(("auto", "cuda")) and "cuda" not in present and (cause := _unusable_gpu()):
        raise configurator.Mistake(f"{cause} (or go ahead with --device cpu)")
    if name == "auto":
        return torch.device(present[0])
    numbered = [f"cuda:{k}" for k in range(torch.cuda.device_count())] if "cuda" in present else []
    if name not in present + numbered:
        raise configurator.Mistake(f"no device {name!r} here: use auto or {' or '.join(present + numbered)}")
    return torch.device(name)


@torch.no_grad()
def require_finite(run: Run) -> None:
    """Weights can be finite and still so large that the outputs are not."""
    training = run.gpt.training
    logits = run.gpt.eval()(torch.tensor([[run.vocabulary.bos, run.vocabulary.ids[-1]]], device=run.gpt.device))
    run.gpt.train(training)
    if not all(x.isfinite().all() for x in (logits, *run.gpt.parameters())):
        raise configurator.Mistake(f"step {run.step} diverged; the last checkpoint is kept: lower the learning rate")


def save(run: Run, path: Path, half: bool = False) -> None:
    """Write the whole file or none of it: whatever happens, an older one stays good.

    With `half` it is a file to publish: the weights in float16, and no optimizer.
    """
    path = Path(path)
    require_finite(run)
    own = isinstance(run.gpt, adapter.Adapter)
    net = run.gpt.net if own else run.gpt
    config = asdict(run.gpt.config)
    for key, granted in (("tied", True), ("grams", 1)):  # what format 1 takes for granted
        if config.get(key) == granted:
            del config[key]
    version = 2 if own or "tied" in config else 1
    contents = {
        "format": 3 if "grams" in config else version,
        "grammar": cfg.to_text(run.g),
        "grammar_name": run.g.name,
        "vocabulary": asdict(run.vocabulary),
        "config": config,
        "model": (copy.deepcopy(net).half() if half else net).state_dict(),
        "optimizer": None if half else run.optimizer,
        "settings": run.settings,
        "step": run.step,
        "log": run.log,
        "seconds": run.seconds,
        "losses": run.losses,
        "extended": run.extended,
        "job": run.job,
        "parent": run.parent,
    }
    if run.corpus:  # end to end, with a 0 after each
        contents["corpus"] = torch.from_numpy(np.concatenate([np.append(x, 0) for x in run.corpus], dtype=np.int32))
    if own:  # the class's name and a few of its outputs, never its code
        contents |= {"architecture": run.gpt.name, "fingerprint": run.gpt.fingerprint()}

    buffer = io.BytesIO()  # so that a full disk is a plain OSError from our own write
    torch.save(contents, buffer)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    try:
        with open(partial, "wb") as file:
            file.write(buffer.getbuffer())
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        advice = "The last checkpoint is intact: run again to resume"
        raise OSError(f"cannot write {path}: {error.strerror}. {advice}") from None


def _locate(given: Path) -> tuple[Path, Path]:
    """The checkpoint's file, and the folder for its results."""
    file = given / "ckpt.pt" if given.is_dir() else given
    if file.is_file():
        return file, file.parent

    # Away from a checkout, pretrained/NAME is the model that came with the package.
    parts = given.parent.parts if given.name == "ckpt.pt" else given.parts
    names = sorted(path.parent.name for path in _SHIPPED.glob("*/ckpt.pt"))
    if len(parts) == 2 and parts[0] == "pretrained" and names:
        if parts[1] in names:
            return _SHIPPED / parts[1] / "ckpt.pt", Path("out", *parts)
        raise configurator.Mistake(f"no checkpoint at {given}: pretrained/ has {', '.join(names)}")
    advice = f"did you mean pretrained/{given}?" if str(given) in names else "give the --out_dir of a run of train.py"
    raise configurator.Mistake(f"no checkpoint at {file}: {advice}")


def load(path: str | Path, device: str = "cpu", causal: bool = False, models: Sequence[str] = ()) -> Run:
    """Open a run's folder or one checkpoint file. With `causal`, refuse an encoder.

    `models` are the values of --model: files that we may run if the checkpoint needs a class of theirs.
    """
    path, folder = _locate(Path(path))
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
        version = int(saved["format"])
    except Exception:  # torch raises half a dozen kinds for a damaged file
        raise configurator.Mistake(f"{path} is damaged, or is not a nanoCFG checkpoint") from None
    if version > FORMAT:
        raise configurator.Mistake(f"{path} has format {version}, and this nanoCFG reads up to {FORMAT}: update it")
    if causal and not saved["config"]["causal"]:
        raise configurator.Mistake(
            f"{path} is a masked encoder, which predicts no next token: only probe.py and implicit.py read it"
        )

    gpt: model.LanguageModel
    with torch.random.fork_rng(devices=[]):  # opening a run must not use up the caller's random numbers
        if "architecture" in saved:
            gpt = adapter.restore(saved, models, path)
        else:
            gpt = model.GPT(model.GPTConfig(**saved["config"]))
            gpt.load_state_dict(saved["model"])
    gpt.to(pick_device(device)).eval()

    g = cfg.parse(saved["grammar"], saved["grammar_name"])
    vocabulary = data.Vocabulary(**saved["vocabulary"])
    keys = ("settings", "step", "log", "optimizer", "seconds", "losses", "extended", "job", "parent")
    run = Run(g, vocabulary, gpt, folder=folder, **{key: saved[key] for key in keys if key in saved})
    if "corpus" in saved:
        tokens = saved["corpus"].long().numpy()
        run.corpus = cfg.pieces(tokens[tokens > 0], np.diff(np.flatnonzero(tokens == 0), prepend=-1) - 1)
    return run


def load_all(
    paths: Sequence[str], causal: bool = False, models: Sequence[str] = (), batch_mb: float | None = None
) -> list[Run]:
    """The runs that a stage is to analyse, on the CPU. All are opened now, so that a bad one is refused at once."""
    return [replace(load(path, "cpu", causal, models), optimizer=None, batch_mb=batch_mb) for path in paths]


def in_turn(runs: Sequence[Run], device: str) -> Iterator[Run]:
    """Each run on the device, one at a time."""
    for run in runs:
        run.gpt.to(pick_device(device))
        yield run
        run.gpt.cpu()


def require_our_gpt(run: Run, stage: str) -> None:
    if isinstance(run.gpt, adapter.Adapter):
        raise configurator.Mistake(
            f"{stage} reaches inside our GPT, and {run.folder} is a run of {run.gpt.name}: "
            "add your attention to model.py as a variant (docs/models.md)"
        )
