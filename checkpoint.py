"""Saving and opening a run. A checkpoint holds all that any stage needs, and only tensors and plain values."""

import copy
import io
import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING or not __package__:
    import cfg, data, model
else:
    from . import cfg, data, model

FORMAT = 1
_SHIPPED = Path(__file__).parent / "pretrained"


@dataclass
class Run:
    g: cfg.Grammar
    vocabulary: data.Vocabulary
    gpt: model.GPT
    settings: dict[str, Any]  # as train.py was given them; the model's own shape is gpt.config
    step: int
    log: list[dict[str, Any]]
    optimizer: list[dict[str, Any]] | None = None  # the states that resuming needs; snapshots have none
    folder: Path = Path()  # where results go
    seconds: float = 0.0  # spent on steps so far
    losses: list[tuple[float, float]] = field(default_factory=list)  # (sum, targets) of each step since an evaluation

    @property
    def variant(self) -> str:
        return self.gpt.config.attention if self.gpt.config.causal else "encoder"

    def untrained(self) -> "Run":
        """GPT_rand: the same architecture with fresh weights."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(self.settings.get("seed", 0))
            return replace(self, gpt=model.GPT(self.gpt.config).to(self.gpt.device).eval(), step=0)

    def snapshots(self) -> list[Path]:
        return sorted((self.folder / "snapshots").glob("step*.pt"), key=lambda path: cfg.natural(path.name))


def pick_device(name: str = "auto") -> torch.device:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    name = next(kind for kind in present if present[kind]) if name == "auto" else name
    kind, _, number = name.partition(":")
    if not present.get(kind) or (
        number and (kind != "cuda" or number not in map(str, range(torch.cuda.device_count())))
    ):
        raise ValueError(
            f"no device {name!r} here: use auto or {' or '.join(kind for kind in present if present[kind])}"
        )
    return torch.device(name)


@torch.no_grad()
def require_finite(run: Run) -> None:
    """Weights can be finite and still so large that the outputs are not."""
    logits = run.gpt(torch.tensor([[run.vocabulary.bos, run.vocabulary.ids[-1]]], device=run.gpt.device))
    if not all(x.isfinite().all() for x in (logits, *run.gpt.parameters())):
        raise ValueError(f"step {run.step} diverged; the last good checkpoint is kept: lower the learning rate")


def save(run: Run, path: Path, half: bool = False) -> None:
    """Write the whole file or none of it: whatever happens, an older one stays good.

    With `half` it is a file to publish: the weights in float16, and no optimizer.
    """
    path = Path(path)
    if half:
        run = replace(run, gpt=copy.deepcopy(run.gpt).half(), optimizer=None)
    contents = {
        "format": FORMAT,
        "grammar": cfg.to_text(run.g),
        "grammar_name": run.g.name,
        "vocabulary": asdict(run.vocabulary),
        "config": asdict(run.gpt.config),
        "model": run.gpt.state_dict(),
        "optimizer": run.optimizer,
        "settings": run.settings,
        "step": run.step,
        "log": run.log,
        "seconds": run.seconds,
        "losses": run.losses,
    }
    require_finite(run)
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
        raise OSError(
            f"cannot write {path}: {error.strerror}. The last checkpoint is intact: run again to resume"
        ) from None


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
        raise ValueError(f"no checkpoint at {given}: pretrained/ has {', '.join(names)}")
    advice = f"did you mean pretrained/{given}?" if str(given) in names else "give the --out_dir of a run of train.py"
    raise ValueError(f"no checkpoint at {file}: {advice}")


def load(path: str | Path, device: str = "cpu", causal: bool = False) -> Run:
    """Open a run's folder or one checkpoint file. With `causal`, refuse an encoder."""
    path, folder = _locate(Path(path))
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
        version = int(saved["format"])
    except Exception:  # torch raises half a dozen kinds for a damaged file
        raise ValueError(f"{path} is damaged, or is not a nanoCFG checkpoint") from None
    if version > FORMAT:
        raise ValueError(f"{path} has format {version}, and this nanoCFG reads up to {FORMAT}: update it")
    with torch.random.fork_rng(devices=[]):
        gpt = model.GPT(model.GPTConfig(**saved["config"]))
    if causal and not gpt.config.causal:
        raise ValueError(
            f"{path} is a masked encoder, which does not predict the next token: only probe.py and implicit.py read it"
        )
    gpt.load_state_dict(saved["model"])
    g, vocabulary = cfg.parse(saved["grammar"], saved["grammar_name"]), data.Vocabulary(**saved["vocabulary"])
    gpt.to(pick_device(device)).eval()
    progress = {key: saved[key] for key in ("settings", "step", "log", "optimizer", "seconds", "losses")}
    return Run(g, vocabulary, gpt, folder=folder, **progress)
