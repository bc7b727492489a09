"""Saving and opening a run. A checkpoint holds all that any stage needs, and only tensors and plain values."""

import copy
import io
import json
import pickle
import re
import shlex
import sys
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nanocfg import ROOT, cfg, conditional, configurator, console, contract, data, devices, folders, history, model

FORMAT = 6  # `_migrated` brings the older ones up to it
DIVERGED = "lower the learning rate"  # the last words of a run that has, by which sweep.py knows it
# The fields of a Run that are saved as they are.
_PLAIN = "id code settings kept step log optimizer seconds sums extended job parent wandb_id wandb_sent".split()
# These change no weight, so they may change when a run is resumed. The first five are compared by their contents.
FREE = """grammar notation bags train_file blank_lines out_dir overwrite eval_interval eval_samples log_interval
snapshot_interval figures gradient_accumulation_steps data_workers device dtype compile wandb_log wandb_project
wandb_run_name""".split()


@dataclass
class Run:
    g: cfg.Grammar
    vocabulary: data.Vocabulary
    gpt: Any  # a model.GPT, or an own_model.Wrapper round the user's own model
    settings: dict[str, Any]  # train.py's; the model's own shape is gpt.config
    step: int
    log: list[dict[str, Any]]
    optimizer: list[dict[str, Any]] | None = None  # the states that resuming needs; snapshots have none
    folder: Path = Path()  # where results go
    id: str | None = None  # random, and in its snapshots too. Runs from before format 6 have none
    code: list[str] = field(default_factory=list)  # a contract.code_hash for each version of the code that trained it
    seconds: float = 0.0  # spent on steps so far
    sums: dict[str, float] = field(default_factory=dict)  # of each loss, and of "targets", since the last evaluation
    kept: list[str] = field(default_factory=list)  # settings that hold on resuming, whatever a config or default says
    extended: list[tuple[int, int]] = field(default_factory=list)  # (step, the old max_iters) whenever that rose
    job: list[str] = field(default_factory=list)  # see processes.job_names
    batch_mb: float | None = None  # for analyses, and not saved: see judge.at_once
    is_snapshot: bool = False  # likewise: it is measured as one of a series, so without controls
    corpus: list[np.ndarray] = field(default_factory=list)  # the strings of train_file
    parent: str | None = None  # a checksum of the weights of init_from
    before: list[history.Leg] = field(default_factory=list)  # what those weights were trained on, the oldest first
    wandb_id: str | None = None  # its record in Weights & Biases
    wandb_sent: int = 0  # how many entries of the log that has

    @property
    def is_own(self) -> bool:
        """Whether the model is a class from elsewhere, and not today's GPT, whose insides we know."""
        return not isinstance(self.gpt, model.GPT)

    @property
    def is_new(self) -> bool:
        """Whether it has yet to be saved."""
        return self.optimizer is None and not self.step

    @property
    def variant(self) -> str:
        return self.gpt.variant

    @property
    def tokens(self) -> int:
        """How many tokens it has trained on, in expectation."""
        row = self.gpt.config.block_size if self.settings.get("packed") else (self.source or self.g).mean_length + 1
        return round(self.step * self.settings.get("batch_size", 0) * row)

    @cached_property
    def source(self) -> conditional.Source | None:
        """What the run trains on, or None if that is fresh strings from the whole grammar."""
        return conditional.source_of(self.g, self.settings, self.corpus)

    @property
    def legs(self) -> list[history.Leg]:
        """All that the model has been trained on, as far as we know. This run's own part is the last."""
        draws = self.step * self.settings.get("batch_size", 0)
        if self.settings.get("packed"):
            draws = self.tokens / ((self.source or self.g).mean_length + self.vocabulary.wrapping)
        return [*self.before, history.Leg(self.g, self.settings, self.corpus, draws)]

    @cached_property
    def seen(self) -> conditional.StringSet:
        """The strings of its training set, and of those before it. Endless data adds none."""
        inherited = [string for leg in self.before for string in leg.training_set(self.g)]
        return conditional.StringSet(inherited + (self.source.corpus if self.source else []))

    def untrained(self) -> "Run":
        """GPT_rand: the same architecture with fresh weights."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(self.settings.get("seed", 0))
            fresh = self.gpt.fresh()
        return replace(self, gpt=fresh.to(self.gpt.device).eval(), step=0)

    def with_twin(self) -> dict[str, "Run"]:
        """The run as "model" and, if random weights can be made for it, its twin as "untrained"."""
        if self.is_snapshot:
            return {"model": self}
        try:
            return {"model": self, "untrained": self.untrained()}
        except configurator.Mistake as error:
            console.say(f"note: {error}")
            return {"model": self}

    def snapshots(self) -> list[Path]:
        """Its own, in order and up to this step. A run that was killed may have left later ones."""
        found = _snapshot_files(self.folder)
        return [
            path for step, path in found.items() if step <= self.step and read(path, lazily=True).get("id") == self.id
        ]

    def earlier(self, models: Sequence[str] = ()) -> Iterator["Run"]:
        """The run at each of its snapshots, one at a time."""
        for path in self.snapshots():
            snapshot = load(path, models=models)
            yield replace(self, gpt=snapshot.gpt.to(self.gpt.device), step=snapshot.step)


def _snapshot_files(folder: Path) -> dict[int, Path]:
    """step -> file, in order."""
    names = [re.fullmatch(r"step(\d+)\.pt", path.name) for path in folder.glob("snapshots/*")]
    return dict(sorted((int(name[1]), folder / "snapshots" / name[0]) for name in names if name))


def has_copy_of_model(folder: Path) -> bool:
    """Whether the model.py in a folder is the copy that the run there made, and not a file that someone works on."""
    try:
        saved = read(folder / "ckpt.pt", lazily=True)
        is_of_our_gpt = bool(saved.get("code")) and not saved.keys() & {"architecture", "transformers"}
        return is_of_our_gpt and not (folder / "model.py").samefile(model.__file__)
    except (configurator.Mistake, OSError):
        return False


def snapshots_in(folder: Path) -> dict[int, Path]:
    """step -> snapshot, for whichever run is saved in a folder. Those of any other, and what does not open, are left out."""

    def id_of(path: Path) -> str | None:
        try:
            return read(path, lazily=True).get("id")
        except (configurator.Mistake, OSError):
            return str(path)  # which is no other's

    own = id_of(folder / "ckpt.pt")
    return {step: path for step, path in _snapshot_files(folder).items() if id_of(path) == own}


# ------------------------------------------------------------------------------ saving and opening


@torch.no_grad()
def require_finite(run: Run) -> None:
    """Weights can be finite and still so large that the outputs are not."""
    training = run.gpt.training
    logits = run.gpt.eval()(torch.tensor([[run.vocabulary.bos, run.vocabulary.ids[-1]]], device=run.gpt.device))
    run.gpt.train(training)
    if not all(x.isfinite().all() for x in (logits, *run.gpt.parameters())):
        raise configurator.Mistake(f"step {run.step} diverged; the last checkpoint is kept: {DIVERGED}")


def save(run: Run, path: Path, half: bool = False) -> None:
    """With `half` it is a file to publish: the weights in float16, and no optimizer."""
    require_finite(run)
    net = run.gpt.net if run.is_own else run.gpt
    contents = {
        "format": FORMAT,
        "grammar": cfg.to_text(run.g),
        "grammar_name": run.g.name,
        "vocabulary": asdict(run.vocabulary),
        "config": asdict(run.gpt.config),
        "model": (copy.deepcopy(net).half() if half else net).state_dict(),
    }
    contents |= {key: getattr(run, key) for key in _PLAIN}
    contents["fingerprint"] = contract.fingerprint(run.gpt, run.g, run.vocabulary)
    if half:
        contents["optimizer"] = None
    if run.corpus:
        contents["corpus"] = history.packed(run.corpus)
    contents["before"] = [leg.saved() for leg in run.before]
    if run.is_own:  # what it is, never its code
        contents |= run.gpt.record()

    buffer = io.BytesIO()  # so that a full disk is a plain OSError from our own write
    torch.save(contents, buffer)
    folders.write_in_place(Path(path), buffer.getbuffer())


def _migrated(saved: dict[str, Any]) -> dict[str, Any]:
    """The contents of a checkpoint of any format, in today's."""
    saved = {"before": [], "id": None, "code": []} | saved  # format 6 added these
    if isinstance(logp := saved.get("fingerprint"), torch.Tensor):  # only other classes had one, of 8 tokens
        tokens = contract.some_tokens(saved["config"]["vocab_size"], logp.size(1))
        rough = {"tolerance": 0.02, "is_rounded": False}
        saved["fingerprint"] = {"tokens": tokens, "columns": list(range(logp.size(2))), "logp": logp, **rough}
    if saved["format"] < 5:
        saved = _to_format_5(saved)

    # Since then depth is counted in another way, and json has other weights. A run keeps what it was trained on.
    if saved["format"] < 6 and saved["settings"].get("max_depth") is not None:
        saved["settings"]["old_depth"] = True
    if saved["format"] < 6 and str(saved["settings"].get("grammar")).lower() == "json":
        saved["kept"] = [*saved["kept"], "grammar"]
    return saved


def _to_format_5(saved: dict[str, Any]) -> dict[str, Any]:
    # Formats 1 to 3 lack the settings that came later. These values are what such a run did.
    then = {"tied": True, "adam_eps": 1e-8, "grams": 1, "root_loss": False}
    kept = [key for key in ("tied", "adam_eps") if key not in saved["settings"]]  # config/paper.py has set them since
    if saved["settings"].get("bags"):  # bags had exact targets by default
        kept.append("exact_targets")

    # Limited data has no `kl`, and there a lone `floor` was the grammar's loss.
    for entry in saved["log"]:
        if entry.keys() & {"floor", "kl", "grammar_loss"} == {"floor"}:
            entry["grammar_loss"] = entry.pop("floor")

    steps = saved.get("losses")  # (loss, targets) for each step since the last evaluation
    sums = dict(zip(("train_loss", "targets"), np.sum(steps, 0).tolist(), strict=True)) if steps else {}
    changed = {"settings": then | saved["settings"], "kept": kept, "sums": sums}
    changed["job"] = [saved["job"]] if saved.get("job") else []
    sent = len(saved["log"]) if saved.get("wandb_id") else 0
    return {"seconds": 0.0, "extended": [], "parent": None, "wandb_id": None, "wandb_sent": sent} | saved | changed


def _how_to_import(source: Path) -> str:
    command = shlex.join(["python", "train.py", "--init_from", str(source), "--grammar", "YOUR_GRAMMAR"])
    return f"make a run of it with {command} --max_iters 0 --out_dir out/theirs"


def _locate(given: Path) -> tuple[Path, Path]:
    """The checkpoint's file, and the folder for its results."""
    file = given / "ckpt.pt" if given.is_dir() else given
    if file.is_file():
        return file, file.parent
    if (given / "config.json").is_file() or (given / "adapter_config.json").is_file():
        raise configurator.Mistake(f"{given} is a model of Transformers: {_how_to_import(given)}")

    # Away from a checkout, pretrained/NAME is the model that came with the package. Any other path is only told of it.
    folder = given.parent if given.name == "ckpt.pt" else given
    shipped = sorted(path.parent.name for path in ROOT.glob("pretrained/*/ckpt.pt"))
    if folder.parent == Path("pretrained") and folder.name in shipped:
        return ROOT / folder / "ckpt.pt", "out" / folder
    if folder.name in shipped:
        advice = f"train it first, or give the model that ships: --ckpt pretrained/{folder.name}"
    elif folder.parent == Path("pretrained"):
        advice = f"pretrained/ has {', '.join(shipped)}"
    else:
        advice = "give the --out_dir of a run of train.py"
        if not given.exists() and len(given.parts) <= 2 and not given.is_absolute() and given.parts[0] != "out":
            advice += f". If it names a model on the Hugging Face hub, {_how_to_import(given)}"
    raise configurator.Mistake(f"there is no run at {given}: {advice}")


def require_whole(path: Path) -> None:
    """Refuse a file of weights that is not what was saved. torch's files are zips, whose checksums it never reads."""
    with open(path, "rb") as file:
        start = file.read(30)
    if start.startswith(b"version https://git-lfs"):
        raise configurator.Mistake(f"{path} is a Git LFS pointer, and not the weights: fetch them with git lfs pull")
    if not start.startswith(b"PK"):
        return
    try:
        with zipfile.ZipFile(path) as archive:
            fault = archive.testzip() and "a checksum is wrong"
    except (zipfile.BadZipFile, OSError, EOFError, ValueError, RuntimeError):
        fault = "it is cut short, or its index is lost"
    if fault:
        raise configurator.Mistake(f"{path} is damaged, since {fault}: copy it again, or take a snapshot in its place")


def read(path: Path, lazily: bool = False) -> dict[str, Any]:
    """What one of our checkpoints holds, or one of nanoGPT's. No code in it is run. `lazily` leaves its tensors unread."""
    if not lazily:
        require_whole(path)
    scalar: Any = np.float64(0).__reduce__()[0]  # some trainers save their loss as a number of numpy's
    numbers = [scalar, (scalar, "numpy.core.multiarray.scalar"), np.dtype, *(type(np.dtype(x)) for x in "efdil")]
    with torch.serialization.safe_globals(numbers):
        try:
            objects = torch.serialization.get_unsafe_globals_in_checkpoint(path)
            saved = None if objects else torch.load(path, map_location="cpu", weights_only=True, mmap=lazily)
        except (RuntimeError, OSError, ValueError, EOFError, pickle.UnpicklingError) as error:
            cause = str(error).split(". ")[0].splitlines()[0]
            raise configurator.Mistake(f"{path} is damaged, or is no checkpoint of torch ({cause})") from None

    cure = 'torch.save({"model": model.state_dict(), "model_args": dataclasses.asdict(model.config)}, path)'
    if objects:
        cause = f"holds a {objects[0]}, and to open that would run its code"
        raise configurator.Mistake(f"{path} {cause}: where it was made, save plain values with {cure}")
    if not isinstance(saved, dict) or not (isinstance(saved.get("format"), int) or {"model", "model_args"} <= {*saved}):
        raise configurator.Mistake(f"{path} is a checkpoint of neither nanoCFG nor nanoGPT: save it with {cure}")
    return saved


# ------------------------------------------------------------------- which code computes the model?


def _todays_gpt(config: dict[str, Any]) -> model.GPT:
    if odd := sorted(config.keys() - {field.name for field in fields(model.GPTConfig)}):
        raise model.ConfigError(f"it has the setting {odd[0]}, which this model.py lacks")
    return model.GPT(model.GPTConfig(**config))


def _makers(saved: dict[str, Any], given: Sequence[str], path: Path) -> Iterator[Callable[[dict[str, Any]], Any]]:
    """The ways to make a checkpoint's model from its config, the preferred one first. `given` is --model."""
    is_ours = not saved.keys() & {"architecture", "transformers"}
    if is_ours:
        yield _todays_gpt
        if not given:
            return

    from nanocfg.training import own_model

    if is_ours:  # its own copy of model.py may be among those given
        yield from (partial(own_model.build, name, wrapper=own_model.Copy) for name in given if name.endswith(":GPT"))
    elif "transformers" not in saved:
        yield from (partial(own_model.build, name) for name in own_model.candidates(saved["architecture"], given, path))
    else:
        from nanocfg.training import huggingface

        names: Any = own_model.candidates(saved["architecture"], given, path) if "architecture" in saved else [None]
        yield from (partial(huggingface.from_config, saved["transformers"], name) for name in names)


def _cure(saved: dict[str, Any], path: Path, is_shipped: bool) -> str:
    """For a checkpoint whose model no code at hand computes."""
    if "architecture" in saved:
        return f"undo the edits to its file. To take the weights all the same, {_how_to_import(path)}"
    if "transformers" in saved:
        return f"install transformers {json.loads(saved['transformers']).get('transformers_version')}, which made it"
    copy = (path.parent.parent if path.parent.name == "snapshots" else path.parent) / "model.py"
    if saved["code"] and copy.is_file():
        return f"open it with its own copy of that file, by --model {shlex.quote(f'{copy}:GPT')}"
    if is_shipped:
        return "put your edit behind a field of GPTConfig, whose default is what model.py did before"
    return "give the model.py that trained it, as in --model old/model.py:GPT"


def _restored(saved: dict[str, Any], given: Sequence[str], path: Path, edited: bool) -> Any:
    """The checkpoint's model, from the first code at hand that computes what it did when it was saved."""
    faults = []
    fitting = []
    is_shipped = False
    for make in _makers(saved, given, path):
        try:
            gpt = make(saved["config"])
        except (ValueError, KeyError) as error:  # it has no such setting or variant
            faults.append(str(error))
            continue
        net = getattr(gpt, "net", gpt)
        shapes = [{name: w.shape for name, w in weights.items()} for weights in (net.state_dict(), saved["model"])]
        if odd := sorted(shapes[0].items() ^ shapes[1].items()):
            faults.append(f"it and {gpt.name} differ in the weight {odd[0][0]}")
            continue
        net.load_state_dict(saved["model"])

        # The models that shipped before format 6 have their fingerprints in one file, by the checksum of their weights.
        expected = saved.get("fingerprint")
        if not expected:
            expected = torch.load(Path(__file__).with_name("shipped.pt")).get(
                contract.checksum(saved["model"].values())
            )
            is_shipped = bool(expected)
        if not expected or contract.mismatch(gpt, expected) <= 1:
            return gpt
        faults.append(f"{gpt.name} does not compute what it did when that was saved")
        fitting.append(gpt)

    if edited and fitting:
        console.say(f"note: {path} is taken all the same, though {fitting[-1].name} computes something else from it")
        return fitting[-1]
    is_shipped = is_shipped or "pretrained" in path.parts
    raise configurator.Mistake(
        f"cannot open {path}: {'; '.join(dict.fromkeys(faults))}: {_cure(saved, path, is_shipped)}"
    )


def load(path: str | Path, device: str = "cpu", models: Sequence[str] = (), edited: bool = False) -> Run:
    """Open a run's folder, or one checkpoint file.

    `models` are the values of --model: files that we may run if the checkpoint needs a class of theirs.
    Only with `edited` may the model compute something else than it did when the run was saved.
    """
    path, folder = _locate(Path(path))
    saved = read(path)
    if "model_args" in saved:
        raise configurator.Mistake(f"{path} is nanoGPT's: {_how_to_import(path)}")
    if saved["format"] > FORMAT:
        raise configurator.Mistake(f"{path} has format {saved['format']}, and this nanoCFG reads {FORMAT}: update it")
    saved = _migrated(saved)

    vocabulary = data.Vocabulary(**saved["vocabulary"])
    with torch.random.fork_rng(devices=[]):  # opening a run must not use up the caller's random numbers
        gpt = _restored(saved, models, path, edited).eval()
        if gpt.config.causal and gpt.file:  # an edit may have spoilt the cached step alone
            contract.check_step(gpt, vocabulary.in_strings)
    gpt.to(devices.pick(device)).eval()

    g = cfg.parse(saved["grammar"], saved["grammar_name"])
    run = Run(g, vocabulary, gpt, folder=folder, **{key: saved[key] for key in _PLAIN})
    if "corpus" in saved:
        run.corpus = history.unpacked(saved["corpus"])
    run.before = [history.Leg.restored(leg) for leg in saved["before"]]
    return run


def require_our_gpt(run: Run, stage: str) -> None:
    if run.is_own:
        cure = contract.advice(run.gpt, "add your attention to model.py as a variant (docs/forking.md)")
        raise configurator.Mistake(f"{stage} reaches inside our GPT, and {run.folder} is {run.gpt.name}: {cure}")


def require_no_stray_model(settings: object) -> None:
    """A script that was copied out with model.py, and without nanocfg/, would use the installed model in silence."""
    script = getattr(sys.modules[type(settings).__module__], "__file__", model.__file__)
    beside = Path(script).with_name("model.py")
    if beside.exists() and not beside.samefile(model.__file__):
        cure = "copy nanoCFG's folder nanocfg/ and its other scripts there too"
        raise configurator.Mistake(f"{beside} would be ignored, for the installed model.py: {cure}")
