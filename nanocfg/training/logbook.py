"""Where a run's log goes: to log.jsonl, to a figure, and perhaps to Weights & Biases."""

import contextlib
import json
import math
import os
import re
import tempfile
import uuid
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from nanocfg import checkpoint, console, folders
from nanocfg.analysis import figures

LEVEL_KL = re.compile(r"kl_(\d+)")
_LOSS, _KL, _VALID = "loss, nats a token", "KL, nats a token", "share of valid samples"
_LINES = {  # a key of the log -> its axis, label and colour
    "train_loss": (_LOSS, "training", "C0"),
    "loss": (_LOSS, "held out", "C1"),
    "floor": (_LOSS, "floor", "black"),
    "grammar_loss": (_LOSS, "the grammar's", "grey"),
    "kl": (_KL, "all tokens", "black"),
    "accuracy": (_VALID, "", "black"),
    "masked_accuracy": ("share of masked tokens right", "", "black"),
}


def write(run: checkpoint.Run, figure_format: str) -> None:
    """Both files are made whole from the checkpoint's log, so a killed run never repeats a line."""
    lines = [json.dumps(entry) + "\n" for entry in run.log]
    folders.write(folders.claim(run.folder, "train", "log.jsonl"), "".join(lines).encode())
    if run.log and not run.sums:  # straight after an evaluation
        with tempfile.TemporaryDirectory() as temporary:
            drawn = Path(temporary, f"log.{figure_format}")
            draw(drawn, run)
            folders.write(folders.claim(run.folder, "train", drawn.name), drawn.read_bytes())


def draw(path: Path, run: checkpoint.Run) -> None:
    """A panel each for the loss, the KL and the accuracy, and one for every other number in the log."""
    panels: dict[str, dict[str, dict[str, str]]] = {}  # the axis -> each line's key and style
    for key in dict.fromkeys(key for entry in run.log for key, x in entry.items() if isinstance(x, int | float)):
        if level := LEVEL_KL.fullmatch(key):
            style = {"label": f"after NT{level[1]}", "color": figures.level_colour(int(level[1]))}
            panels.setdefault(_KL, {})[key] = style
        elif key not in ("step", "tokens", "seconds"):
            axis, label, colour = _LINES.get(key, (key, "", "black"))
            panels.setdefault(axis, {})[key] = {"label": label, "color": colour}

    tokens = [entry.get("tokens", entry["step"]) for entry in run.log]
    with figures.Page(path, f"{run.variant} on {run.g.name}").panels(len(panels), (2.3, 2.2)) as axes:
        for ax, (axis, lines) in zip(axes, panels.items(), strict=True):
            for key, style in lines.items():
                ax.plot(tokens, [entry.get(key, math.nan) for entry in run.log], marker=".", **style)
            ax.set_ylabel(axis)
            figures.token_axis(ax)
            if axis == _KL:
                figures.log_scale(ax, "y")
            if axis.startswith("share"):
                ax.set_ylim(0, 1)
                ax.lines[0].set_clip_on(False)
            if len(lines) > 1:
                ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, columnspacing=0.8, handlelength=1)


@contextlib.contextmanager
def _harmless() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = 'pip install ".[wandb]"' if isinstance(error, ImportError) else error
        console.say(f"note: wandb failed, and log.jsonl has everything: {cause}")


@contextlib.contextmanager
def weights_and_biases(s: Any, run: checkpoint.Run) -> Iterator[Callable[[], None]]:
    """Yields a function that sends the lines of the log which its record lacks. `s` is train.py's settings."""
    wanted = os.environ.get("WANDB_RUN_ID") or run.wandb_id or uuid.uuid4().hex[:12]
    if wanted != run.wandb_id:
        run.wandb_id = wanted
        run.wandb_sent = 0
    record = None
    with _harmless():
        import wandb

        project = s.wandb_project or os.environ.get("WANDB_PROJECT") or "nanocfg"
        name = s.wandb_run_name or os.environ.get("WANDB_NAME") or run.folder.name
        record = wandb.init(project=project, name=name, id=wanted, config=asdict(s), dir=run.folder, resume="allow")

    def send() -> None:
        with _harmless():
            for entry in run.log[run.wandb_sent :] if record else ():
                record.log(entry, step=entry["step"], commit=True)
                run.wandb_sent += 1

    has_failed = True
    try:
        yield send
        has_failed = run.step < s.max_iters
    finally:
        if record:
            with _harmless():
                record.finish(exit_code=int(has_failed))
