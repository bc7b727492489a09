"""Whether a command goes on with the run in its folder or starts a new one, and whether either can succeed.

Here `s` is train.py's settings.
"""

import contextlib
import copy
import math
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nanocfg import cfg, checkpoint, conditional, configurator, console, data, devices
from nanocfg.grammar import families, lengths
from nanocfg.training import own_model, processes

# These change no weight, so they may change when a run is resumed. The first five are compared by their contents.
FREE = """grammar notation bags train_file blank_lines out_dir overwrite eval_interval eval_samples snapshot_interval
figures gradient_accumulation_steps data_workers device dtype compile wandb_log wandb_project wandb_run_name""".split()
NewRun = Callable[[Any, cfg.Grammar], checkpoint.Run]

# ------------------------------------------------------------------------------------- which run?


def open_run(s: Any, folder: Path, new_run: NewRun) -> checkpoint.Run:
    """The run in the folder if these settings made it, or a new one. Another run there is refused."""
    g = cfg.load(s.grammar, s.mean_length, s.notation)
    if s.bags:
        g = families.with_bags(g, s.bags, s.bag_tokens, s.bag_weights, s.bag_seed)
    g.require_finite()
    corpus = _read_corpus(s.train_file, g, s.blank_lines) if s.train_file else []
    job = processes.job_names()

    run = None
    if s.overwrite and s.init_from != "resume":
        run = _own_after_restart(s, folder, g, corpus, job)
    elif (folder / "ckpt.pt").exists() or s.init_from == "resume":
        run = checkpoint.load(folder.resolve(), models=[s.model] if s.model else [])
        if differences := _differences(s, run, g, corpus) or _newer_source(s, run, new_run):
            cure = "give another --out_dir, or --overwrite true"
            raise configurator.Mistake(f"{folder} holds a different run ({'; '.join(differences)}): {cure}")
    run = run or new_run(s, g)
    return replace(run, folder=folder, corpus=corpus, job=sorted({*run.job, *job}))


def _own_after_restart(s: Any, folder: Path, g: cfg.Grammar, corpus: list[Any], job: list[str]) -> Any:
    """In spite of --overwrite, a job that is started again goes on with its own run, if it got as far as saving it."""
    if not job or not (folder / "ckpt.pt").exists():
        return None
    with contextlib.suppress(configurator.Mistake):  # what does not open is not this job's
        run = checkpoint.load(folder.resolve(), models=[s.model] if s.model else [])
        is_same = not _differences(s, run, g, corpus) and run.settings["max_iters"] == s.max_iters
        if is_same and processes.is_restart(run.job, job):
            return run
    return None


def _differences(s: Any, run: checkpoint.Run, g: cfg.Grammar, corpus: list[np.ndarray]) -> list[str]:
    """Why these settings are not that run's. They may make it longer."""
    same = run.g == g
    if s.mean_length and (g.symbols, g.rhs, g.bags) == (run.g.symbols, run.g.rhs, run.g.bags):
        same = np.allclose(g.prob, run.g.prob, rtol=1e-5)  # a tilt's last digits depend on the machine
    found = [] if same else ["another grammar"]
    if len(corpus) != len(run.corpus) or not all(map(np.array_equal, corpus, run.corpus)):
        found.append("other training strings")

    before = asdict(type(s)()) | run.settings
    free = {*FREE, *(set(run.kept) - configurator.typed(s))}
    for key, value in asdict(s).items():
        goes_on = (key, value) == ("init_from", "resume") or (key == "max_iters" and value > before[key])
        if value != before[key] and key not in free and not goes_on:
            found.append(f"{key} {before[key]!r}, not {value!r}")
    if not found and run.optimizer is None and run.step < s.max_iters:
        found.append("weights only, which --init_from takes")
    return found


def _newer_source(s: Any, run: checkpoint.Run, new_run: NewRun) -> list[str]:
    """Whether init_from has changed since. A run that is under way goes on regardless, as does one whose source is gone."""
    if run.parent and s.init_from != "resume" and not 0 < run.step < s.max_iters:
        with contextlib.suppress(configurator.Mistake, OSError):
            if new_run(s, run.g).parent != run.parent:
                return [f"from older weights of {s.init_from}"]
    return []


def _read_corpus(path: str, g: cfg.Grammar, blank_lines: str) -> list[np.ndarray]:
    """The strings of train_file. They need not be valid, but must be made of the grammar's tokens."""
    strings = []
    tokens = 0
    for number, line, string in cfg.read_strings(g, path, blank_lines):
        if not string.all():
            stranger = g.split(line)[string.argmin()]
            raise configurator.Mistake(f"{path}:{number}: {stranger} is no token of {g.name}: give its --grammar")
        tokens += len(string) + 1
        if tokens > conditional.MAX_TRAINING_TOKENS:
            raise configurator.Mistake(f"{path} passes the limit of {conditional.MAX_TRAINING_TOKENS:,} tokens")
        strings.append(string)
    if not strings:
        raise configurator.Mistake(f"{path} holds no strings")
    if invalid := int((~cfg.valid(g, strings[:200])).sum()):
        console.say(f"note: {invalid} of the first {len(strings[:200])} training strings are not valid under {g.name}")
    return strings


# --------------------------------------------------------------------------------- can it succeed?


def check(s: Any, run: checkpoint.Run, stream: data.Stream) -> None:
    """Refuse a run that would fail once it had begun. Nothing has been written yet."""
    shares = processes.count() * s.gradient_accumulation_steps
    if s.batch_size < shares:
        cause = "the processes times gradient_accumulation_steps"
        raise configurator.Mistake(f"batch_size must be at least {shares}: {cause}")
    if run.is_own:
        own_model.check(run.gpt, run.vocabulary.in_strings)
    if s.compile:
        devices.require_compiler(run.gpt.device)
    if run.step < s.max_iters:
        _require_short_strings(s, stream, s.max_iters - run.step)
        strings = (s.max_iters - run.step) * stream.tokens / (stream.mean_length + 1) / processes.count()
        if s.exact_targets:
            cfg.warn_if_slow(run.g, strings / s.data_workers, "raise --data_workers, or set --exact_targets false")
        _try_a_step(s, run, stream)

    # This also makes rank 0 wait for the others' checks.
    if processes.summed([run.step], run.gpt.device) != [processes.count() * run.step]:
        raise configurator.Mistake(f"the nodes see different checkpoints in {run.folder}: put it on a shared disk")


def _try_a_step(s: Any, run: checkpoint.Run, stream: data.Stream) -> None:
    """Make the first batch, and take a copy of the model forward and backward on one row of it."""
    (batch,) = stream.batches(run.step, processes.rank(), processes.count(), until=run.step + 1)
    device = run.gpt.device
    dtype = devices.pick_dtype(s.dtype, run.gpt)
    row = batch.share(0, len(batch.x), device)
    try:
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            logits = copy.deepcopy(run.gpt).train()(row.x, row.lengths)
        logits.float().mean().backward()
    except RuntimeError as error:
        if dtype == torch.float32:
            raise
        cause = f"{run.variant} cannot train in {dtype} on {device.type} ({str(error)[:100]})"
        raise configurator.Mistake(f"{cause}: give --dtype float32") from None


def _require_short_strings(s: Any, stream: data.Stream, steps: int) -> None:
    """Refuse a run that may well draw a string past the limit: it would draw the same one on every resume."""
    if stream.source and (stream.source.corpus or s.max_length):
        return
    g = stream.source.shallow if stream.source else stream.g
    strings_a_step = stream.tokens / (g.mean_length + 1)
    drawn = math.ceil(steps / stream.pool) * stream.pool * strings_a_step
    parsed = s.eval_samples + (steps * strings_a_step if s.exact_targets else 0)
    for count, limit in ((parsed, g.max_length), (drawn, cfg.MAX_LENGTH)):
        chance = -math.expm1(-count * lengths.tail(g, limit))
        if chance > 0.01:
            cause = f"with a chance of {chance:.0%}, this run would draw a string past the limit of {limit:,} tokens"
            cure = f"give a --mean_length below its {stream.g.mean_length:.3g}, or a --max_length"
            raise configurator.Mistake(f"{g.name} has a heavy tail: {cause}: {cure}")
