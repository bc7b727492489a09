"""Saving and opening a run, and guarding what is in its folder.

A checkpoint holds all that any stage needs, and only tensors and plain values.
"""

import copy
import io
import math
import os
import shlex
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

if TYPE_CHECKING or not __package__:
    import cfg, configurator, data, launch, model, report
else:
    from . import cfg, configurator, data, launch, model, report

FORMAT = 4  # 2 adds own models and untied embeddings, 3 grams, 4 Transformers. A run gets the lowest that holds it
STAGES = ("sample", "probe", "attention", "implicit", "robust", "patch")
_FIGURES = ("png", "pdf", "svg")
_ANALYSES = [f"{stage}{part}.{kind}" for stage in STAGES for part in ("", "_*") for kind in _FIGURES]
_ANALYSES += [stage + ending for stage in STAGES for ending in (".json", ".csv", ".txt", "_compare.csv", "_runs.csv")]
_ANALYSES += [
    "probe_*.json",
    "probe_*.csv",
    "probe_*.txt",
    "sample_errors.jsonl",
    "sample_strings.jsonl",
    "on_*/sample*",
]
RESULTS = ["log.jsonl", *(f"log.{kind}" for kind in _FIGURES), "with_bags.cfg", "snapshots/step*.pt", *_ANALYSES]
FREE = """out_dir overwrite grammar bags train_file eval_interval eval_samples snapshot_interval gradient_accumulation_steps
data_workers device dtype compile notation figures wandb_log wandb_project wandb_run_name""".split()  # on resuming
_KEPT = ("tied", "adam_eps")  # a run that has no record of these keeps their defaults, though its config sets them
pick_device = launch.pick_device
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
    wandb_id: str | None = None  # its record in Weights & Biases

    @property
    def is_own(self) -> bool:
        """Whether the model is someone else's, and not our GPT."""
        return not isinstance(self.gpt, model.GPT)

    @property
    def variant(self) -> str:
        if self.is_own:
            return self.gpt.variant
        return self.gpt.config.attention if self.gpt.config.causal else "encoder"

    @property
    def tokens(self) -> int:
        """How many tokens it has trained on, in expectation."""
        row = self.gpt.config.block_size if self.settings.get("packed") else (self.source or self.g).mean_length + 1
        return round(self.step * self.settings.get("batch_size", 0) * row)

    @cached_property
    def source(self) -> Any:
        """A conditional.Source of what the run trains on, or None if that is fresh strings from the whole grammar."""
        length, depth, n = (self.settings.get(key) for key in ("max_length", "max_depth", "train_strings"))
        if length is None and depth is None and not n and not self.corpus:
            return None
        source = cfg._beside("conditional").Source(self.g, length, depth)
        source.corpus = self.corpus
        if n:
            source.fix(n, self.settings["seed"])
        return source

    def untrained(self) -> "Run":
        """GPT_rand: the same architecture with fresh weights."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(self.settings.get("seed", 0))
            fresh = self.gpt.fresh() if self.is_own else model.GPT(self.gpt.config)
        return replace(self, gpt=fresh.to(self.gpt.device).eval(), step=0)

    def with_twin(self) -> dict[str, "Run"]:
        """The run as "model" and, if random weights can be made for it, its twin as "untrained"."""
        try:
            return {"model": self, "untrained": self.untrained()}
        except configurator.Mistake as error:
            report.say(f"note: {error}")
            return {"model": self}

    def snapshots(self) -> list[Path]:
        return sorted((self.folder / "snapshots").glob("step*.pt"), key=lambda path: cfg.natural(path.name))

    def earlier(self, models: Sequence[str] = ()) -> Iterator["Run"]:
        """The run at each of its snapshots, one at a time."""
        for path in self.snapshots():
            snapshot = load(path, models=models)
            yield replace(self, gpt=snapshot.gpt.to(self.gpt.device), step=snapshot.step)


# ------------------------------------------------------------------------------ saving and opening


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
    net = run.gpt.net if run.is_own else run.gpt
    config = asdict(run.gpt.config)
    for key, granted in (("tied", True), ("grams", 1)):  # what format 1 takes for granted
        if config.get(key) == granted:
            del config[key]
    version = 2 if run.is_own or "tied" in config else 1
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
        "wandb_id": run.wandb_id,
    }
    if run.corpus:  # end to end, with a 0 after each
        contents["corpus"] = torch.from_numpy(np.concatenate([np.append(x, 0) for x in run.corpus], dtype=np.int32))
    if run.is_own:  # what it is, never its code
        contents |= run.gpt.record()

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


def _how_to_import(source: Path) -> str:
    command = shlex.join(["python", "train.py", "--init_from", str(source), "--grammar", "YOUR_GRAMMAR"])
    return f"make a run of it with {command} --max_iters 0 --out_dir out/theirs"


def _locate(given: Path) -> tuple[Path, Path]:
    """The checkpoint's file, and the folder for its results."""
    file = given / "ckpt.pt" if given.is_dir() else given
    if file.is_file():
        return file, file.parent
    if (given / "config.json").is_file():
        raise configurator.Mistake(f"{given} is a model of Transformers: {_how_to_import(given)}")

    # Away from a checkout, pretrained/NAME is the model that came with the package.
    parts = given.parent.parts if given.name == "ckpt.pt" else given.parts
    names = sorted(path.parent.name for path in _SHIPPED.glob("*/ckpt.pt"))
    if len(parts) == 2 and parts[0] == "pretrained" and names:
        if parts[1] in names:
            return _SHIPPED / parts[1] / "ckpt.pt", Path("out", *parts)
        raise configurator.Mistake(f"no checkpoint at {given}: pretrained/ has {', '.join(names)}")
    if str(given) in names:
        raise configurator.Mistake(f"no checkpoint at {file}: did you mean pretrained/{given}?")
    advice = "give the --out_dir of a run of train.py"
    if not given.exists() and len(given.parts) <= 2 and not given.is_absolute() and given.parts[0] != "out":
        advice += f". If it names a model on the Hugging Face hub, {_how_to_import(given)}"
    raise configurator.Mistake(f"no checkpoint at {file}: {advice}")


def _read(path: Path) -> dict[str, Any]:
    """What one of our checkpoints holds, or one of nanoGPT's."""
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
        if isinstance(saved.get("format"), int) or "model_args" in saved:
            return saved
    except Exception:  # torch raises half a dozen kinds for a damaged file
        pass
    raise configurator.Mistake(f"{path} is damaged, or is not a nanoCFG checkpoint")


def load(path: str | Path, device: str = "cpu", causal: bool = False, models: Sequence[str] = ()) -> Run:
    """Open a run's folder or one checkpoint file. With `causal`, refuse an encoder.

    `models` are the values of --model: files that we may run if the checkpoint needs a class of theirs.
    """
    path, folder = _locate(Path(path))
    saved = _read(path)
    if "model_args" in saved:
        raise configurator.Mistake(f"{path} is nanoGPT's: {_how_to_import(path)}")
    version = saved["format"]
    if version > FORMAT:
        raise configurator.Mistake(f"{path} has format {version}, and this nanoCFG reads up to {FORMAT}: update it")
    if causal and not saved["config"]["causal"]:
        raise configurator.Mistake(
            f"{path} is a masked encoder, which predicts no next token: only probe.py and implicit.py read it"
        )

    gpt: model.LanguageModel
    with torch.random.fork_rng(devices=[]):  # opening a run must not use up the caller's random numbers
        if "transformers" in saved:
            gpt = cfg._beside("gpt2")._restore(saved)
        elif "architecture" in saved:
            gpt = cfg._beside("adapter").restore(saved, models, path)
        else:
            gpt = model.GPT(model.GPTConfig(**saved["config"]))
            gpt.load_state_dict(saved["model"])
    gpt.to(pick_device(device)).eval()

    g = cfg.parse(saved["grammar"], saved["grammar_name"])
    vocabulary = data.Vocabulary(**saved["vocabulary"])
    keys = ("settings", "step", "log", "optimizer", "seconds", "losses", "extended", "job", "parent", "wandb_id")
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


def require_snapshots(run: Run) -> None:
    if not run.snapshots():
        raise configurator.Mistake(f"{run.folder} has no snapshots: train with --snapshot_interval")


def require_our_gpt(run: Run, stage: str) -> None:
    if run.is_own:
        raise configurator.Mistake(
            f"{stage} reaches inside our GPT, and {run.folder} is a run of {run.gpt.name}: "
            "add your attention to model.py as a variant (docs/models.md)"
        )


# ---------------------------------------------------------------------------- what is in the folder


def _differences(run: Run, s: Any, g: cfg.Grammar) -> list[str]:
    """Why these settings are not that run's. They may make it longer."""
    same = run.g == g
    if s.mean_length and (g.symbols, g.rhs, g.bags) == (run.g.symbols, run.g.rhs, run.g.bags):
        same = np.allclose(g.prob, run.g.prob, rtol=1e-5)  # a tilt's last digits depend on the machine
    found = [] if same else ["another grammar"]
    corpus = cfg._beside("start")._read_corpus(s.train_file, g) if s.train_file else []
    if len(corpus) != len(run.corpus) or not all(map(np.array_equal, corpus, run.corpus)):
        found.append("other training strings")

    before = asdict(type(s)()) | run.settings
    for key, value in asdict(s).items():
        allowed = key in FREE or (key, value) == ("init_from", "resume") or (key == "max_iters" and value > before[key])
        if key in _KEPT and key not in run.settings:
            if value != before[key]:
                report.say(f"note: the run in {run.folder} keeps {key} {before[key]!r}")
        elif value != before[key] and not allowed:
            found.append(f"{key} {before[key]!r}, not {value!r}")
    if not found and run.optimizer is None and run.step < s.max_iters:
        found.append("weights only, which --init_from takes")
    return found


def _to_resume(folder: Path, s: Any, g: cfg.Grammar) -> Run | None:
    """The run with which train.py's settings `s` go on, or None if they start afresh. Another run there is refused."""
    discard = s.overwrite and s.init_from != "resume"
    is_there = (folder / "ckpt.pt").exists() or s.init_from == "resume"
    if not is_there or (discard and not launch.is_restart()):
        return None

    run = load(folder.resolve(), models=[s.model] if s.model else [])
    differences = _differences(run, s, g)
    if discard:  # a job that is restarted goes on with its own run, unless it never got as far as saving it
        another_job = None not in (run.job, launch.job()) and run.job != launch.job()
        return None if differences or another_job or run.settings["max_iters"] != s.max_iters else run
    if differences:
        cure = "give another --out_dir, or --overwrite true"
        raise configurator.Mistake(f"{folder} holds a different run ({'; '.join(differences)}): {cure}")

    for entry in run.log:  # limited data has no `kl`, and there a lone `floor` is the grammar's loss
        if entry.keys() & {"floor", "kl", "grammar_loss"} == {"floor"}:
            entry["grammar_loss"] = entry.pop("floor")
    return run


def _set_aside(folder: Path, patterns: list[str], name: str) -> None:
    target = folder / "earlier" / name
    paths = sorted({path for pattern in patterns for path in folder.glob(pattern)})
    for path in paths:
        moved = target / path.relative_to(folder)
        moved.parent.mkdir(parents=True, exist_ok=True)
        path.replace(moved)
    if paths:
        report.say(f"earlier results are now in {target}")


def clear(folder: Path, overwrite: bool) -> None:
    """Before a new run. What another left in the folder must not pass for this one's."""
    if overwrite:
        for pattern in RESULTS:
            for path in [*folder.glob(pattern), *folder.glob(f"earlier/step*/{pattern}")]:
                path.unlink()
    number = 1
    while (folder / "earlier" / f"run{number}").exists():
        number += 1
    _set_aside(folder, [*RESULTS, "hf/*", "earlier/step*/*"], f"run{number}")


def keep_copy(folder: Path, step: int) -> Path:
    """Copy the checkpoint, which is of this step, to where that step's results go."""
    kept = folder / "earlier" / f"step{step}" / "ckpt.pt"
    kept.parent.mkdir(parents=True, exist_ok=True)
    return Path(shutil.copy(folder / "ckpt.pt", kept))


class Keeper:
    """Decides whether the checkpoint on disk may be replaced, by the loss on one fixed batch."""

    def __init__(self, run: Run, stream: data.Stream) -> None:
        self.run = run
        rows = min(stream.batch_size, max(2, int(2000 * stream.batch_size / stream.tokens)))
        check = replace(stream, batch_size=rows, exact_targets=False, purpose="check")
        self.batch = check.make(0)[0].share(0, 1, run.gpt.device)
        self.step = run.step  # of the checkpoint on disk
        self.loss = self._loss()

    @torch.no_grad()
    def _loss(self) -> float:
        gpt = self.run.gpt
        batch = self.batch
        logits = gpt.eval()(batch.x, batch.lengths)
        gpt.train()
        targets = int((batch.y != data.IGNORE).sum())
        return float(batch.loss(logits)) / max(1, targets)

    def make_way(self) -> None:
        """Call before each save. It refuses weights that have exploded, and moves the old step's results away."""
        run = self.run
        if run.step == self.step:
            return
        loss = self._loss()
        rise = f"the loss went from {self.loss:.3g} at step {self.step} to {loss:.3g} at step {run.step}"
        guessing = math.log(run.vocabulary.size)
        exploded = loss > 2 * max(guessing, self.loss)
        if not math.isfinite(loss) or (exploded and self.step):
            raise configurator.Mistake(f"{rise}; the checkpoint of step {self.step} is kept: lower the learning rate")
        if exploded:  # step 0 can be made again, and without a warm-up the first steps do overshoot
            report.say(f"note: {rise}. If it stays high, lower the learning rate")
        if self.step and loss > 1.25 * self.loss + 0.1:  # it may yet recover
            report.say(f"note: {rise}, so the older checkpoint is kept as {keep_copy(run.folder, self.step)}")
        _set_aside(run.folder, [*_ANALYSES, "hf/*"], f"step{self.step}")
        self.step = run.step
        self.loss = loss
