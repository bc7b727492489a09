"""Strings in a file, for sample.py: another model's samples with its rows, or strings to test a run on.

Here `s` is sample.py's settings.
"""

import math
import zipfile
from collections.abc import Sequence
from typing import Any

import numpy as np

from nanocfg import cfg, checkpoint, configurator, console, exact, judge, measures
from nanocfg.analysis import driver, tables
from nanocfg.analysis.tables import Row

Array = np.ndarray


def read(s: Any, g: cfg.Grammar, lines: Sequence[str] | None = None) -> list[tuple[int, str, Array]]:
    """(line number, text, ids) for each string of --input."""
    found = list(cfg.read_strings(g, s.input, s.blank_lines, lines))
    if not found:
        raise configurator.Mistake(f"{s.input} holds no strings")
    return found


def read_rows(path: str, g: cfg.Grammar, lengths: Sequence[int]) -> list[Array]:
    """Another model's log rows over `g.columns`, for strings of these lengths; see docs/analyses.md."""
    try:
        with np.load(path) as file:
            (kind,) = {"probs", "logits"} & set(file)
            names = file["columns"].astype(str).tolist()
            table = file[kind].astype(np.float64)
    except (KeyError, ValueError, TypeError, EOFError, zipfile.BadZipFile):
        expected = "`columns` (an array of text) and either `probs` or `logits` (one array of numbers)"
        raise configurator.Mistake(f"{path}: expected an .npz with {expected}") from None
    if odd := [column for column in g.columns if names.count(column) != 1]:
        raise configurator.Mistake(f"{path}: `columns` must name {odd[0]!r} exactly once")

    # Drop any padding.
    counts = np.array(lengths) + 1
    if table.ndim == 3 and len(table) == len(counts) and table.shape[1] >= counts.max():
        table = table[np.arange(table.shape[1]) < counts[:, None]]
    shape = (int(counts.sum()), len(names))
    if table.shape != shape:
        raise configurator.Mistake(f"{path}: `{kind}` is {table.shape}, not {shape}: a row for each token and each end")

    # Normalise over all the model's columns, and then keep the grammar's.
    with np.errstate(divide="ignore", invalid="ignore"):
        logp = np.log(table) if kind == "probs" else table
        total = np.logaddexp.reduce(logp, axis=1, keepdims=True)
    if kind == "probs" and not (np.abs(total) <= 0.01).all():
        advice = "save logits as `logits`, and keep every column"
        raise configurator.Mistake(f"{path}: a row of `probs` does not sum to 1: {advice}")
    if not np.isfinite(total).all():
        raise configurator.Mistake(f"{path}: a row of `logits` is not finite")
    ours = [names.index(column) for column in g.columns]
    return cfg.pieces((logp - total)[:, ours], counts)


def _bits(string: Array, logp: Array) -> float:
    """Minus the log2 probability of a string and its end, under these rows."""
    if not string.all():  # it has a symbol that the grammar lacks
        return math.nan
    return judge.nats(string, logp) / math.log(2)


def to_test_on(s: Any, run: checkpoint.Run, lines: Sequence[str], result: driver.Result) -> list[Array]:
    """The valid strings that the run was not trained on, if there are any. The others' scores are added to `result`."""
    g = run.g
    given = read(s, g, lines)
    size = judge.strings_at_once(g)
    seen, unseen, verdicts, seen_kl = [], [], [], []
    for first in range(0, len(given), size):
        chunk = given[first : first + size]
        strings = [string for _, _, string in chunk]
        for row, true, logp in zip(chunk, cfg.log2p(g, strings), judge.log_rows(run, strings), strict=True):
            string = row[2]
            is_valid, is_seen = bool(true > -math.inf), judge.is_seen(run, string)
            scores = {"log2p": true if is_valid else None, "model_log2p": tables.plain(-_bits(string, logp))}
            verdicts.append(cfg.verdict(g, *row, valid=is_valid, trained_on=is_seen, **scores) + "\n")
            if is_valid and is_seen:
                seen.append(string)
                seen_kl.append(exact.divergence(exact.next_rows(g, [string])[0], logp).mean())
            elif is_valid:
                unseen.append(string)

    result.files["sample_strings.jsonl"] = "".join(verdicts)
    result.notes.append(f"Of {len(given)} given strings, {len(unseen)} are valid and new; {len(seen)} were trained on.")
    if seen and unseen:
        result.rows.append(Row("kl", *measures.mean_error(seen_kl), case="on training strings", n=len(seen)))
    elif seen and "training strings" not in result.title:
        result.title += ", tested on training strings"
    return unseen or seen


def score_file(s: Any, card: measures.Scorecard) -> tuple[list[str], list[tuple[Array, Any]]]:
    """Fill the scorecard from --input and --probs. Returns a line of JSON for each invalid sample, and some valid ones.

    A model's own strings give its accuracy and entropy. Only the grammar's give the paper's KL.
    """
    g = card.g
    given = read(s, g)
    rows: list[Any] = [None] * len(given)
    if s.probs:
        rows = read_rows(s.probs, g, [len(string) for _, _, string in given])

    size = judge.strings_at_once(g)
    errors, examples = [], []
    for first in console.progress(range(0, len(given), size), s.input):
        chunk, logp = given[first : first + size], rows[first : first + size]
        strings = [string for _, _, string in chunk]
        if s.whose == "grammar":
            if not (is_valid := cfg.valid(g, strings)).all():
                number = chunk[is_valid.argmin()][0]
                raise configurator.Mistake(f"{s.input}:{number}: this is no string of {g.name}: is it --whose model?")
            card.add_rows(strings, logp)
            faults = {}
        else:
            bits = np.array(list(map(_bits, strings, logp)) if s.probs else [])
            faults = {fault.pop("index"): fault for fault in card.add_samples(strings, bits=bits)}
        errors += [cfg.verdict(g, *chunk[k], **fault, string=chunk[k][1].strip()) for k, fault in faults.items()]
        examples += [(strings[k], logp[k]) for k in range(min(50, len(chunk))) if k not in faults]
    return errors, examples
