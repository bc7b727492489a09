"""A model beyond what it was trained on, for sample.py: another grammar, longer or deeper strings, and new samples."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from nanocfg import cfg, checkpoint, conditional, configurator, console, exact, judge, measures
from nanocfg.analysis import driver, tables
from nanocfg.analysis.tables import Row

Array = np.ndarray
Results = dict[Any, Any]
Cases = list[tuple[Array, int]]  # strings, each with its cut

# ---------------------------------------------------------------------- another grammar or context


def on_grammar(run: checkpoint.Run, g: cfg.Grammar) -> checkpoint.Run:
    """The run's model, to be judged by another grammar over its tokens."""
    if strangers := [token for token in g.tokens if token not in run.g.ids]:
        raise configurator.Mistake(f"{g.name} has the token {strangers[0]!r}, which {run.folder} does not know")
    ids = (run.vocabulary.ids[0], *(run.vocabulary.ids[run.g.ids[token]] for token in g.tokens))
    corpus = conditional.in_tokens_of(g, run.g, run.source.corpus) if run.source else []
    unbounded = run.settings | dict.fromkeys(("max_length", "max_depth", "train_strings"))  # those were of its own
    return replace(run, g=g, vocabulary=replace(run.vocabulary, ids=ids), settings=unbounded, corpus=corpus)


def with_context(run: checkpoint.Run, block_size: int) -> checkpoint.Run:
    """The same weights with another context, if none of them depends on its length."""
    config = replace(run.gpt.config, block_size=block_size)
    gpt = run.gpt.rebuilt(config)
    try:
        gpt.load_state_dict(run.gpt.state_dict())
    except RuntimeError:
        size = run.gpt.config.block_size
        raise configurator.Mistake(f"{run.variant} has weights for a context of {size}: drop --block_size") from None
    return replace(run, gpt=gpt.to(run.gpt.device).eval())


def require_sizes(run: checkpoint.Run, lengths: Sequence[int], depths: Sequence[int]) -> None:
    g = run.g
    if max(lengths, default=0) > g.max_length:
        raise configurator.Mistake(f"cannot score {max(lengths):,} tokens: {g.name}'s limit is {g.max_length:,}")
    if lengths:
        conditional.ByLength(run.source.shallow if run.source else g, max(lengths)).sample(lengths)
    if depths:
        conditional.with_depth(g, max(depths), exactly=True)


def past_the_known(trained_on: cfg.Grammar, g: cfg.Grammar, strings: Sequence[Array]) -> list[Array]:
    """Strings of g, each cut just after the first token that the training grammar rules out, if it rules out any.

    At a fixed cut most prefixes have not yet met a withheld rule, and the model can finish them without it.
    """
    rows = exact.next_rows(trained_on, conditional.in_tokens_of(trained_on, g, strings))  # they stop at that token
    return [string[: len(found)] for string, found in zip(strings, rows, strict=True) if len(found) <= len(string)]


# ---------------------------------------------------------------------------------- length and depth


def _scores(run: checkpoint.Run, cases: Cases, temperature: float, seed: int) -> Results:
    """KL on these strings, and the accuracy of completions from their cuts."""
    g = run.g
    strings = [string for string, _ in cases]
    kl, error = measures.mean_error(measures.kl(exact.next_rows(g, strings), judge.log_rows(run, strings)).by_string)
    limit = min(g.max_length - 1, judge.length_limit(g) + 2 * max(map(len, strings)))
    prefixes = [string[:cut] for string, cut in cases]
    hits = int(judge.complete(run, prefixes, limit, temperature, cfg.random_stream(seed, "complete")).correct(g).sum())
    found: Results = {"strings": len(strings), "kl": kl, "kl_error": error, "accuracy": hits / len(strings)}
    return found | {"accuracy_interval": measures.interval(hits, len(strings))}


def by_length(run: checkpoint.Run, sizes: Sequence[int], n: int, temperature: float, seed: int) -> Results:
    """length -> scores on n strings of that length, completed from their middle. By default, up to twice the bound.

    The strings keep within any bound on depth, so that only their length is new.
    """
    bound = run.settings.get("max_length") or 0
    longest = max(sizes, default=min(2 * bound, run.g.max_length - 1))
    shallow = run.source.shallow if run.source else run.g
    sampler = conditional.ByLength(shallow, longest)
    possible = np.flatnonzero(sampler.log_chances > -np.inf)
    if not sizes and len(possible):
        sizes = [int(possible[np.abs(possible - longest * k / 8).argmin()]) for k in range(1, 9)]

    def draw(size: int, rng: np.random.Generator) -> Cases:
        strings = conditional.in_tokens_of(run.g, shallow, sampler.sample([size] * n, rng))
        return [(string, size // 2) for string in strings]

    found = {}
    for size in sorted(set(sizes)):
        cases, _ = conditional.draw_outside(run.seen, n, partial(draw, size, cfg.random_stream(seed, "length", size)))
        if cases:
            found[size] = _scores(run, cases[:n], temperature, seed)
    return found


def by_depth(run: checkpoint.Run, depths: Sequence[int], n: int, temperature: float, seed: int) -> Results:
    """depth -> scores on n strings of that depth, completed from their deepest point. By default, up to twice the bound.

    The strings keep within any bound on length. A depth at which we find none is left out.
    """
    longest = (run.source and run.source.max_length) or run.g.max_length - 1

    def draw(depth: int, rng: np.random.Generator) -> Cases:
        strings, cuts = conditional.of_depth(run.g, depth, n, rng, run.settings.get("old_depth", False))
        return [(string, cut) for string, cut in zip(strings, cuts, strict=True) if len(string) <= longest]

    found = {}
    for depth in sorted(set(depths or range(1, 2 * max(2, run.settings.get("max_depth") or 0) + 1))):
        cases, _ = conditional.draw_outside(run.seen, n, partial(draw, depth, cfg.random_stream(seed, "depth", depth)))
        if cases:
            found[depth] = _scores(run, cases[:n], temperature, seed)
        elif depths:
            console.say(f"note: found no string of depth {depth} to test on")
    return found


# ------------------------------------------------------------------------------------------ novelty


def _subtrees(g: cfg.Grammar, strings: Sequence[Array]) -> dict[int, Array]:
    """level -> a hash of the symbol and the tokens of each subtree, in the best parses of the valid strings."""
    hashes: dict[int, list[Array]] = {level: [np.zeros(0, np.uint64)] for level in range(2, g.levels)}
    for first in range(0, len(strings), 1000):
        chunk = strings[first : first + 1000]
        parsed = [(x, labels) for x, labels in zip(chunk, exact.parse_labels(g, chunk), strict=True) if labels]
        if not parsed:
            continue
        tokens = np.concatenate([x for x, _ in parsed])
        symbols, _, ends, _ = cfg.Labels.joined([labels for _, labels in parsed])
        for level, found in hashes.items():
            node = ends[level - 1].cumsum() - ends[level - 1]
            found.append(measures.fingerprints(tokens, node) + symbols[level - 1, ends[level - 1]].astype(np.uint64))
    return {level: np.concatenate(found) for level, found in hashes.items()}


def novelty(source: conditional.Source, seen: conditional.StringSet, samples: Sequence[Array], seed: int) -> Results:
    """For a model's samples and as many of the grammar's: the share of copies, and by level the share of new subtrees."""
    g = source.g
    sides = {"model": samples, "grammar": source.fresh(max(1, len(samples)), cfg.random_stream(seed, "novelty"))}
    known = _subtrees(g, seen.strings) if g.layered else {}
    r: Results = {"training_strings": len(seen)}
    for side, strings in sides.items():
        copies = sum(string in seen for string in strings)
        r[side] = {"strings": len(strings), "copies": copies, "new_subtrees": {}}
        for level, hashes in _subtrees(g, strings).items() if known else ():
            r[side]["new_subtrees"][level] = 1 - np.isin(hashes, known[level]).mean() if len(hashes) else math.nan
    return r


def add_novelty(result: driver.Result, run: checkpoint.Run, samples: Sequence[Array], seed: int) -> None:
    """For a run on a finite training set."""
    if not (run.source and run.source.corpus):
        return
    result.details["novelty"] = novelty(run.source, run.seen, samples, seed)
    for who in ("model", "grammar"):
        x = result.details["novelty"][who]
        if x["strings"]:
            result.rows.append(Row("copies", who=who, **measures.share(x["copies"], x["strings"])))
        shares = {level: share for level, share in x["new_subtrees"].items() if not math.isnan(share)}
        result.rows += [Row("new_subtrees", share, who=who, level=level) for level, share in shares.items()]


def add_sizes(
    result: driver.Result, run: checkpoint.Run, kind: str, sizes: Sequence[int], n: int, temperature: float, seed: int
) -> None:
    """The scores by "length" or by "depth", if any sizes are asked for or the run has a bound on that."""
    bound = run.settings.get(f"max_{kind}")
    if not sizes and bound is None:
        return
    score = by_length if kind == "length" else by_depth
    found = result.details[f"by_{kind}"] = score(run, sizes, n, temperature, seed)
    if kind == "depth":
        result.notes.append(conditional.about_depth(run.g, run.settings.get("old_depth", False)))
    if bound is not None:
        result.rows.append(Row(f"max_{kind}", bound, who="training_strings"))
    for size, x in found.items():
        low, high = x["accuracy_interval"]
        result.rows.append(Row(f"kl_by_{kind}", x["kl"], x["kl_error"], x=size, n=x["strings"]))
        result.rows.append(Row(f"accuracy_by_{kind}", x["accuracy"], x=size, low=low, high=high, n=x["strings"]))


def tables_by(kind: str, rows: list[Row]) -> list[tables.Table]:
    """KL and accuracy along the length or the depth."""
    bound = next((row.value for row in rows if row.measure == f"max_{kind}"), None)
    along: dict[str, Any] = {"across": "x", "x": kind, "is_curve": True, "mark": bound}
    return [
        tables.Table(f"KL by {kind}", tables.pick(rows, measure=f"kl_by_{kind}"), "nats a token", 4, **along),
        tables.Table(f"valid completions by {kind}", tables.pick(rows, measure=f"accuracy_by_{kind}"), "%", 1, **along),
    ]
