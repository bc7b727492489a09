"""Whether a command goes on with the run in its folder or starts a new one, and whether either can succeed."""

import contextlib
import copy
import math
import uuid
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from nanocfg import cfg, checkpoint, conditional, configurator, console, contract, data, devices
from nanocfg.grammar import lengths
from nanocfg.training import processes


class Request(NamedTuple):
    """The run that a command asks for."""

    g: cfg.Grammar
    corpus: list[np.ndarray]  # the strings of train_file
    settings: dict[str, Any]  # all of train.py's, to compare with a saved run's
    defaults: dict[str, Any]  # which stand in for those that an older run lacks
    typed: set[str]  # those that were given as flags
    new: Callable[[], checkpoint.Run]  # makes it from the start


# ------------------------------------------------------------------------------------- which run?


def open_run(folder: Path, asked: Request, overwrite: bool, models: list[str]) -> checkpoint.Run:
    """The run in the folder if it is the one asked for, or a new one. Another run there is refused."""
    job = processes.job_names()
    must_resume = asked.settings["init_from"] == "resume"
    run = None
    if overwrite and not must_resume:
        run = _own_after_restart(folder, asked, models, job)
    elif (folder / "ckpt.pt").exists() or must_resume:
        run = checkpoint.load(folder.resolve(), models=models)
        if differences := _differences(run, asked) or _newer_source(run, asked):
            cure = "give another --out_dir, or --overwrite true"
            raise configurator.Mistake(f"{folder} holds a different run ({'; '.join(differences)}): {cure}")
    run = run or replace(asked.new(), id=uuid.uuid4().hex)
    return replace(run, folder=folder, corpus=asked.corpus, job=sorted({*run.job, *job}))


def _own_after_restart(folder: Path, asked: Request, models: list[str], job: list[str]) -> checkpoint.Run | None:
    """In spite of --overwrite, a job that is started again goes on with its own run, if it got as far as saving it."""
    if not job or not (folder / "ckpt.pt").exists():
        return None
    with contextlib.suppress(configurator.Mistake):  # what does not open is not this job's
        run = checkpoint.load(folder.resolve(), models=models)
        is_same = not _differences(run, asked) and run.settings["max_iters"] == asked.settings["max_iters"]
        if is_same and processes.is_restart(run.job, job):
            return run
    return None


def _differences(run: checkpoint.Run, asked: Request) -> list[str]:
    """Why that is not the run asked for. It may be asked to be longer."""
    g = asked.g
    same = run.g == g
    if (g.symbols, g.rhs, g.bags) == (run.g.symbols, run.g.rhs, run.g.bags):  # at most the weights differ
        if "grammar" in run.kept and g.name == run.g.name:  # a built-in one, as it was when the run began
            same = True
        elif asked.settings["mean_length"]:
            same = np.allclose(g.prob, run.g.prob, rtol=1e-5)  # a tilt's last digits depend on the machine
    found = [] if same else ["another grammar"]
    if len(asked.corpus) != len(run.corpus) or not all(map(np.array_equal, asked.corpus, run.corpus)):
        found.append("other training strings")

    before = asked.defaults | run.settings
    free = {*checkpoint.FREE, *(set(run.kept) - asked.typed)}
    if not before["model"] and str(asked.settings["model"]).endswith("model.py:GPT"):
        file = Path(asked.settings["model"].removesuffix(":GPT"))
        if file.resolve() == (run.folder / "model.py").resolve():  # our GPT, by the run's own copy of it
            free.add("model")
    for key, value in asked.settings.items():
        goes_on = (key, value) == ("init_from", "resume") or (key == "max_iters" and value > before[key])
        if value != before[key] and key not in free and not goes_on:
            found.append(f"{key} {before[key]!r}, not {value!r}")
    if not found and run.optimizer is None and run.step < asked.settings["max_iters"]:
        found.append("weights only, which --init_from takes")
    return found


def note_code(run: checkpoint.Run, today: str, has_work: bool) -> None:
    """Add today's hash of the code to a run that is to be trained, and say if other code has trained it so far."""
    if run.code and run.code[-1] != today and processes.rank() == 0:
        then = "To train today's, give another --out_dir"
        if has_work:
            then = "It goes on with today's, and is pooled with no other seed"
        console.say(f"note: another train.py or another file of the model has trained {run.folder}. {then}")
    if has_work and run.step and not run.code:
        run.code = ["unrecorded"]
    if (has_work or run.is_new) and run.code[-1:] != [today]:
        run.code = [*run.code, today]


def _newer_source(run: checkpoint.Run, asked: Request) -> list[str]:
    """Whether init_from has changed since. A run that is under way goes on regardless, as does one whose source is gone."""
    source = asked.settings["init_from"]
    if run.parent and source != "resume" and not 0 < run.step < asked.settings["max_iters"]:
        with contextlib.suppress(configurator.Mistake, OSError):
            if asked.new().parent != run.parent:
                return [f"from older weights of {source}"]
    return []


def read_corpus(path: str, g: cfg.Grammar, blank_lines: str) -> list[np.ndarray]:
    """The strings of train_file. They need not be valid, but must be made of the grammar's tokens."""
    strings = []
    lines: list[str] = []
    tokens = 0
    for number, line, string in cfg.read_strings(g, path, blank_lines):
        if not string.all():
            stranger = g.split(line)[string.argmin()]
            raise configurator.Mistake(f"{path}:{number}: {stranger} is no token of {g.name}: give its --grammar")
        tokens += len(string) + 1
        if tokens > conditional.MAX_TRAINING_TOKENS:
            raise configurator.Mistake(f"{path} passes the limit of {conditional.MAX_TRAINING_TOKENS:,} tokens")
        strings.append(string)
        if len(lines) < 200:
            lines.append(line)
    if not strings:
        raise configurator.Mistake(f"{path} holds no strings")
    cfg.require_bare_strings(g, lines, path)
    if invalid := int((~cfg.valid(g, strings[:200])).sum()):
        console.say(f"note: {invalid} of the first {len(strings[:200])} training strings are not valid under {g.name}")
    return strings


# --------------------------------------------------------------------------------- can it succeed?


def check(
    run: checkpoint.Run, stream: data.Stream, steps: int, eval_samples: int, workers: int, dtype: torch.dtype
) -> None:
    """Refuse a run that would fail in this many more steps. Nothing has been written yet."""
    if run.gpt.config.causal and (steps or run.is_new):
        contract.check(run.gpt, run.vocabulary.in_strings)
    if steps:
        _require_short_strings(stream, steps, eval_samples)
        strings = steps * stream.tokens / (stream.mean_length + 1) / processes.count()
        if stream.exact_targets:
            cfg.warn_if_slow(run.g, strings / workers, "raise --data_workers, or set --exact_targets false")
        _try_a_step(run, stream, dtype)

    # This also makes rank 0 wait for the others' checks.
    if processes.summed([run.step], run.gpt.device) != [processes.count() * run.step]:
        raise configurator.Mistake(f"the nodes see different checkpoints in {run.folder}: put it on a shared disk")


def _try_a_step(run: checkpoint.Run, stream: data.Stream, dtype: torch.dtype) -> None:
    """Make the first batch, and take a copy of the model forward and backward on one sequence of it."""
    (batch,) = stream.batches(run.step, processes.rank(), processes.count(), until=run.step + 1)
    device = run.gpt.device
    row = batch.share(0, len(batch.x), device)
    try:
        with devices.if_out_of_memory("even one sequence is too much: lower --block_size, or take a smaller model"):
            with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                logits = copy.deepcopy(run.gpt).train()(row.x, row.lengths)
            logits.float().mean().backward()
    except RuntimeError as error:
        if dtype == torch.float32:
            raise
        cause = f"{run.variant} cannot train in {dtype} on {device.type} ({str(error)[:100]})"
        raise configurator.Mistake(f"{cause}: give --dtype float32") from None


def _require_short_strings(stream: data.Stream, steps: int, eval_samples: int) -> None:
    """Refuse a run that may well draw a string past the limit: it would draw the same one on every resume."""
    if stream.source and (stream.source.corpus or stream.source.max_length):
        return
    g = stream.source.shallow if stream.source else stream.g
    strings_a_step = stream.tokens / (g.mean_length + 1)
    drawn = math.ceil(steps / stream.pool) * stream.pool * strings_a_step
    parsed = eval_samples + (steps * strings_a_step if stream.exact_targets else 0)
    for count, limit in ((parsed, g.max_length), (drawn, cfg.MAX_LENGTH)):
        chance = -math.expm1(-count * lengths.tail(g, limit))
        if chance > 0.01:
            cause = f"with a chance of {chance:.0%}, this run would draw a string past the limit of {limit:,} tokens"
            cure = f"give a --mean_length below its {stream.g.mean_length:.3g}, or a --max_length"
            raise configurator.Mistake(f"{g.name} has a heavy tail: {cause}: {cure}")
