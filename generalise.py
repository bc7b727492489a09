"""Beyond the training data, for sample.py: longer and deeper strings, other grammars, and what is new in samples."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING or not __package__:
    import cfg, checkpoint, conditional, configurator, data, exact, judge, measures, model, report
else:
    from . import cfg, checkpoint, conditional, configurator, data, exact, judge, measures, model, report

Array = np.ndarray
Results = dict[Any, Any]

# ---------------------------------------------------------------------- another grammar or context


def on_grammar(run: checkpoint.Run, g: cfg.Grammar) -> checkpoint.Run:
    """The run's model, to be judged by another grammar over its tokens."""
    if strangers := [token for token in g.tokens if token not in run.g.ids]:
        raise configurator.Mistake(f"{g.name} has the token {strangers[0]!r}, which {run.folder} does not know")
    ids = (run.vocabulary.ids[0], *(run.vocabulary.ids[run.g.ids[token]] for token in g.tokens))
    judged = replace(run, g=g, vocabulary=replace(run.vocabulary, ids=ids))
    judged.source = None  # nothing of g was trained on
    return judged


def with_context(run: checkpoint.Run, block_size: int) -> checkpoint.Run:
    """The same weights with another context, if none of them depends on its length."""
    config = replace(run.gpt.config, block_size=block_size)
    gpt = run.gpt.rebuilt(config) if run.is_own else model.GPT(config)
    try:
        gpt.load_state_dict(run.gpt.state_dict())
    except RuntimeError:
        size = run.gpt.config.block_size
        raise configurator.Mistake(
            f"{run.variant} has weights for a context of {size}: leave out --block_size"
        ) from None
    return replace(run, gpt=gpt.eval())


# ---------------------------------------------------------------------------------- length and depth


def _scores(run: checkpoint.Run, strings: list[Array], cuts: Sequence[int], temperature: float, seed: int) -> Results:
    """KL on these strings, and the accuracy of completions from their first `cuts` tokens."""
    g = run.g
    rows = zip(exact.next_rows(g, strings), judge.log_rows(run, strings), strict=True)
    kl, error = measures.mean_error([measures.divergence(true, logp).mean() for true, logp in rows])
    limit = min(g.max_length - 1, judge.length_limit(g) + 2 * max(map(len, strings)))
    prefixes = [string[:cut] for string, cut in zip(strings, cuts, strict=True)]
    hits = int(judge.complete(run, prefixes, limit, temperature, data.random_stream(seed, "complete")).correct(g).sum())
    found: Results = {"strings": len(strings), "kl": kl, "kl_error": error, "accuracy": hits / len(strings)}
    return found | {"accuracy_interval": measures.interval(hits, len(strings))}


def _unseen(
    draw: Callable[[], tuple[list[Array], Array]], n: int, source: conditional.Source | None, longest: float
) -> tuple[list[Array], list[int]]:
    """Up to n strings with their cuts, leaving out those that were trained on, and any over `longest`."""
    kept: list[tuple[Array, int]] = []
    for _ in range(20):
        for string, cut in zip(*draw(), strict=True):
            if len(string) <= longest and not (source and source.is_copy(string)):
                kept.append((string, cut))
        if len(kept) >= n:
            break
    return [string for string, _ in kept[:n]], [cut for _, cut in kept[:n]]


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

    def draw(size: int, rng: np.random.Generator) -> tuple[list[Array], Array]:
        return conditional.in_tokens_of(run.g, shallow, sampler.sample([size] * n, rng)), np.full(n, size // 2)

    found = {}
    for size in sorted(set(sizes)):
        strings, cuts = _unseen(partial(draw, size, data.random_stream(seed, "length", size)), n, run.source, size)
        if strings:
            found[size] = _scores(run, strings, cuts, temperature, seed)
    return found


def by_depth(run: checkpoint.Run, depths: Sequence[int], n: int, temperature: float, seed: int) -> Results:
    """depth -> scores on n strings of that depth, completed from their deepest point. By default, up to twice the bound.

    The strings keep within any bound on length. A depth at which we find none is left out.
    """
    longest = (run.source and run.source.max_length) or run.g.max_length - 1
    found = {}
    for depth in sorted(set(depths or range(1, 2 * max(2, run.settings["max_depth"]) + 1))):
        draw = partial(conditional.of_depth, run.g, depth, n, data.random_stream(seed, "depth", depth))
        strings, cuts = _unseen(draw, n, run.source, longest)
        if strings:
            found[depth] = _scores(run, strings, cuts, temperature, seed)
        elif depths:
            report.say(f"note: found no string of depth {depth} to test on")
    return found


def size_table(kind: str, bound: int | None, found: Results) -> str:
    rows: list[list[Any]] = [[kind, "", "strings", "KL, nats a token", "completed, % (95% interval)"]]
    for size, x in found.items():
        low, high = x["accuracy_interval"]
        place = "" if bound is None else "trained on" if size <= bound else "beyond"
        kl = report.plus_minus(x["kl"], x["kl_error"], ".4f")
        rows.append([size, place, x["strings"], kl, f"{100 * x['accuracy']:.1f} ({100 * low:.1f} to {100 * high:.1f})"])
    return report.table(rows)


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


def novelty(source: conditional.Source, samples: Sequence[Array], seed: int) -> Results:
    """For a model's samples and as many of the grammar's: the share of copies, and by level the share of new subtrees."""
    g = source.g
    sides = {"model": samples, "grammar": source.fresh(max(1, len(samples)), data.random_stream(seed, "novelty"))}
    known = _subtrees(g, source.corpus) if g.layered else {}
    r: Results = {"training_strings": len(source.corpus)}
    for side, strings in sides.items():
        copies = sum(map(source.is_copy, strings))
        r[side] = {"strings": len(strings), "copies": copies, "new_subtrees": {}}
        for level, hashes in _subtrees(g, strings).items() if known else ():
            r[side]["new_subtrees"][level] = 1 - np.isin(hashes, known[level]).mean() if len(hashes) else math.nan
    return r


def novelty_table(r: Results) -> str:
    sides = (r["model"], r["grammar"])
    rows = [[f"against the {r['training_strings']:,} training strings", "model", "grammar"]]
    rows.append(["finished samples that are copies", *(f"{x['copies']} of {x['strings']}" for x in sides)])
    for level in r["grammar"]["new_subtrees"]:
        rows.append([f"new subtrees at level {level}, %", *(report.percent(x["new_subtrees"][level]) for x in sides)])
    return report.table(rows)
