"""Strings in a file, for sample.py: another model's samples with its rows, or strings to test a run on."""

import math
import zipfile
from collections.abc import Sequence
from typing import Any

import numpy as np

from nanocfg import cfg, checkpoint, configurator, console, exact, history, judge, measures
from nanocfg.analysis import driver, tables
from nanocfg.analysis.tables import Row

Array = np.ndarray
Given = list[tuple[int, str, Array]]  # (line number, text, ids) for each string of a file


def read(g: cfg.Grammar, path: str, blank_lines: str, lines: Sequence[str] | None = None) -> Given:
    """The strings of a file, whose `lines` may have been read already."""
    found = list(cfg.read_strings(g, path, blank_lines, lines))
    if not found:
        raise configurator.Mistake(f"{path} holds no strings")
    texts = [text for _, text, _ in found]
    if texts[-1].strip() == "-" * 15:
        cause = "is the whole output of nanoGPT's sample.py, with its banners and its cut-off ends"
        raise configurator.Mistake(f"{path} {cause}: docs/models.md shows how to score that")
    cfg.require_bare_strings(g, texts, path)
    measures.require_bare_samples(g, texts, path)
    return found


def read_rows(path: str, g: cfg.Grammar, strings: Sequence[Array]) -> list[Array]:
    """Another model's log rows over `g.columns`, for these strings; see docs/analyses.md."""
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
    counts = np.array([len(string) + 1 for string in strings])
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
        advice = "save logits as `logits`, keep every column, and pad on the right and not on the left"
        raise configurator.Mistake(f"{path}: a row of `probs` does not sum to 1: {advice}")
    if not np.isfinite(total).all():
        raise configurator.Mistake(f"{path}: a row of `logits` is not finite: pad on the right and not on the left")
    if kind == "logits" and table.min() >= 0 and (np.abs(table.sum(1) - 1) <= 0.01).all():
        raise configurator.Mistake(f"{path}: every row of `logits` sums to 1: save probabilities as `probs`")
    ours = [names.index(column) for column in g.columns]
    return measures.checked_rows(g, strings, cfg.pieces((logp - total)[:, ours], counts), path)


def _what_training_drew(trained: checkpoint.Run, seen: int, draws: Array) -> str:
    """A sentence on the valid strings, of which some are in a training set. `draws` are expected, for the others."""
    if start := history.unrecorded(trained.legs):
        unknown = f" What {start} was trained on is not recorded."
    elif draws.any():
        unknown = ""
    else:
        return f"{len(draws)} are valid and new; {seen} were trained on."
    sentence = f"{seen + len(draws)} are valid" + (f", and {seen} of those are in a training set." if seen else ".")
    if draws.any():
        most = f"{draws.max():,.0f}" if draws.max() >= 10 else f"{draws.max():.2g}"
        often = f"{(draws >= 1).sum()} of them once or more, and the likeliest {most} times"
        sentence += f" Training drew fresh strings: it is expected to have drawn {often}."
    return sentence + unknown


def to_test_on(given: Given, trained: checkpoint.Run, run: checkpoint.Run) -> tuple[list[Array], driver.Result]:
    """The valid strings that are in no training set, if there are any; and a report on each line, with the others' KL.

    `run` is the `trained` one as it is to be judged, perhaps by another grammar.
    """
    g = run.g
    legs = trained.legs
    size = judge.strings_at_once(g)
    seen, seen_kl, others, their_draws, verdicts = [], [], [], [], []
    for first in range(0, len(given), size):
        chunk = given[first : first + size]
        strings = [string for _, _, string in chunk]
        expected = sum(leg.expected_draws(g, strings) for leg in legs) * np.array([x.all() for x in strings])
        scored = zip(chunk, cfg.log2p(g, strings), judge.log_rows(run, strings), expected.tolist(), strict=True)
        for (number, line, string), true, logp, draws in scored:
            is_valid = bool(true > -math.inf)
            trained_on: bool | None = bool(string.all()) and string in run.seen
            if not trained_on and (draws or history.unrecorded(legs)):
                trained_on = None  # it may have been
            found = {"valid": is_valid, "trained_on": trained_on, "expected_draws": draws}
            model_log2p = measures.log_probability(string, logp) / math.log(2)
            found |= {"log2p": true if is_valid else None, "model_log2p": tables.plain(model_log2p)}
            verdicts.append(cfg.verdict(g, number, line, string, **found) + "\n")
            if is_valid and trained_on:
                seen.append(string)
                seen_kl += measures.kl(exact.next_rows(g, [string]), [logp]).by_string.tolist()
            elif is_valid:
                others.append(string)
                their_draws.append(draws)

    result = driver.Result([], files={"sample_strings.jsonl": "".join(verdicts)})
    result.notes.append(
        f"Of {len(given)} given strings, {_what_training_drew(trained, len(seen), np.array(their_draws))}"
    )
    if seen and others:
        result.rows.append(Row("kl", *measures.mean_error(seen_kl), case="on training strings", n=len(seen)))
    elif seen:
        result.caveat = "Not held out: it is tested on training strings"
    return others or seen, result


def score_file(
    card: measures.Scorecard, given: Given, path: str, probs: str | None, whose: str | None
) -> tuple[list[str], list[tuple[Array, Any]]]:
    """Fill the scorecard from a file's strings and any rows. Returns a line of JSON for each invalid sample, and some valid ones.

    A model's own strings give its accuracy and entropy. Only the grammar's give the paper's KL.
    """
    g = card.g
    rows: list[Any] = read_rows(probs, g, [string for _, _, string in given]) if probs else [None] * len(given)
    size = judge.strings_at_once(g)
    errors, examples = [], []
    for first in console.progress(range(0, len(given), size), path):
        chunk, logp = given[first : first + size], rows[first : first + size]
        strings = [string for _, _, string in chunk]
        if whose == "grammar":
            if not (is_valid := cfg.valid(g, strings)).all():
                number = chunk[is_valid.argmin()][0]
                raise configurator.Mistake(f"{path}:{number}: this is no string of {g.name}: is it --whose model?")
            card.add_rows(strings, logp)
            faults = {}
        else:
            bits = measures.entropy(np.array(list(map(measures.log_probability, strings, logp)))) if probs else None
            faults = {fault.pop("index"): fault for fault in card.add_samples(strings, bits=bits)}
        errors += [cfg.verdict(g, *chunk[k], **fault, string=chunk[k][1].strip()) for k, fault in faults.items()]
        examples += [(strings[k], logp[k]) for k in range(min(50, len(chunk))) if k not in faults]
    return errors, examples
