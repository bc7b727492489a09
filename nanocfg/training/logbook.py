"""Where a run's log goes: to log.jsonl, to a figure, and perhaps to Weights & Biases."""

import contextlib
import json
import os
import re
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from nanocfg import checkpoint, console, folders
from nanocfg.analysis import figures
from nanocfg.analysis.tables import Row, Table

LEVEL_KL = re.compile(r"kl_(\d+)")
_LOSSES = {"loss": "model", "train_loss": "in_training", "floor": "floor", "grammar_loss": "grammar"}
_KL = ("KL, and just after a boundary", "nats a token")
_SHARES = {"accuracy": "valid samples", "masked_accuracy": "masked tokens right"}


def write(run: checkpoint.Run, folder: Path, figure_format: str) -> None:
    """Both files are made anew from the run's log, so a killed run never repeats a line."""
    lines = [json.dumps(entry) + "\n" for entry in run.log]
    folders.write_in_place(folder / "log.jsonl", "".join(lines).encode())
    if run.log:
        draw(folder / f"log.{figure_format}", run)


def draw(path: Path, run: checkpoint.Run) -> None:
    """A panel each for the loss, the KL and the accuracy, and one for every other number in the log."""
    panels = defaultdict(list)
    for entry in run.log:
        for key in [key for key in entry if key not in ("step", "tokens", "seconds")]:
            row = Row(key, entry[key], tokens=entry.get("tokens", entry["step"]))
            if key in _LOSSES:
                panels["loss", "nats a token"].append(row._replace(measure="loss", who=_LOSSES[key]))
            elif level := LEVEL_KL.fullmatch(key):
                panels[_KL].append(row._replace(measure="kl", level=int(level[1])))
            else:
                panels[_KL if key == "kl" else (_SHARES.get(key, key), "%" * (key in _SHARES))].append(row)
    tables = [Table(title, rows, unit, across="tokens") for (title, unit), rows in panels.items()]
    figures.curves(figures.Page(path, f"{run.variant} on {run.g.name}"), tables)


@contextlib.contextmanager
def _harmless() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = 'pip install ".[wandb]"' if isinstance(error, ImportError) else error
        console.say(f"note: wandb failed, and log.jsonl has everything: {cause}")


@contextlib.contextmanager
def weights_and_biases(
    run: checkpoint.Run, project: str | None, name: str | None
) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Yields a function that sends the entries of the log which its record lacks, and any line of progress it is given."""
    wanted = os.environ.get("WANDB_RUN_ID") or run.wandb_id or uuid.uuid4().hex[:12]
    if wanted != run.wandb_id:
        run.wandb_id = wanted
        run.wandb_sent = 0
    record = None
    with _harmless():
        import wandb

        project = project or os.environ.get("WANDB_PROJECT") or "nanocfg"
        name = name or os.environ.get("WANDB_NAME") or run.folder.name
        record = wandb.init(project=project, name=name, id=wanted, config=run.settings, dir=run.folder, resume="allow")

    def send(line: dict[str, Any]) -> None:
        if not record:
            return
        with _harmless():
            for entry in run.log[run.wandb_sent :]:
                if entry["step"] == line.get("step"):  # a step can be sent only once
                    entry, line = line | entry, {}
                record.log(entry, step=entry["step"], commit=True)
                run.wandb_sent += 1
            if line:
                record.log(line, step=line["step"], commit=True)

    has_failed = True
    try:
        yield send
        has_failed = run.step < run.settings["max_iters"]
    finally:
        if record:
            with _harmless():
                record.finish(exit_code=int(has_failed))
