"""sample.py beyond a run's own strings: other grammars, files, longer and deeper strings, and what is new in samples.

Here `s` is always sample.py's settings.
"""

import math
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from tqdm import tqdm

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


def _prepared(s: Any, run: checkpoint.Run, lines: Sequence[str]) -> checkpoint.Run:
    """The run as the settings would have it judged. What would fail later is refused now."""
    if s.block_size:
        run = with_context(run, s.block_size)
    if s.grammar:
        run = on_grammar(run, cfg.load(s.grammar))
    g = run.g

    strings = [g.encode(line) for line in lines if line.strip()]
    longest = max([*s.lengths, *map(len, strings)], default=0)
    if longest > g.max_length:
        raise configurator.Mistake(f"cannot score {longest:,} tokens: for {g.name} the limit is {g.max_length:,}")
    if s.input and not any(cfg.valid(g, [string])[0] for string in strings):
        raise configurator.Mistake(f"none of the strings is valid under {g.name}, so they have no KL")
    if s.lengths:
        conditional.ByLength(run.source.shallow if run.source else g, max(s.lengths)).sample(s.lengths)
    if s.depths:
        conditional.with_depth(g, max(s.depths), exactly=True)
    return run


# ------------------------------------------------------------------------------------ strings in a file


def _score_given(run: checkpoint.Run, lines: Sequence[str], path: Path) -> list[Array]:
    """Write each line's probability under the model and under the grammar. Returns the valid strings."""
    g = run.g
    rows = [(number, line, g.encode(line)) for number, line in enumerate(lines, 1) if line.strip()]
    size = judge.strings_at_once(g)
    valid, verdicts = [], []
    for first in range(0, len(rows), size):
        chunk = rows[first : first + size]
        strings = [string for _, _, string in chunk]
        for row, true, logp in zip(chunk, cfg.log2p(g, strings), judge.log_rows(run, strings), strict=True):
            is_valid = bool(true > -math.inf)
            scores = {"log2p": true if is_valid else None, "model_log2p": report.plain(-_bits(row[2], logp))}
            verdicts.append(cfg.verdict(g, *row, valid=is_valid, **scores))
            if is_valid:
                valid.append(row[2])
    report._write_lines(path, verdicts)
    report.say(f"wrote {path}. The other scores are on the {len(valid)} of its {len(rows)} strings that are valid")
    return valid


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
        raise configurator.Mistake(
            f"{path}: `{kind}` has shape {table.shape}, but a row before each token and one after the last make {shape}"
        )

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


def score_file(s: Any, card: measures.Scorecard, examples: list[Any]) -> Iterator[str]:
    """Fill the scorecard from a file of strings, and yield a line of JSON for each invalid sample."""
    g = card.g
    chunks: Any = cfg.read_strings(g, str(s.input), judge.strings_at_once(g))
    rows = None
    if s.probs and (chunks := list(chunks)):
        rows = iter(read_rows(s.probs, g, [len(string) for chunk in chunks for _, _, string in chunk]))
        report.say(
            "note: the entropy is the model's only if it generated these strings, "
            "and KL is the paper's only if the grammar did"
        )
    for chunk in tqdm(chunks, desc=s.input, unit="chunk", disable=None):
        strings = [string for _, _, string in chunk]
        logp: list[Any] = [next(rows) if rows else None for _ in strings]
        bits = list(map(_bits, strings, logp)) if rows else []
        errors = {error.pop("index"): error for error in card.add_samples(strings, bits=np.array(bits))}
        good = [k for k in range(len(strings)) if k not in errors]
        if not examples:
            examples += [(strings[k], logp[k]) for k in good[:50]]
        if rows:
            card.add_rows([strings[k] for k in good], [logp[k] for k in good])
        for k, error in errors.items():
            number, line, string = chunk[k]
            yield cfg.verdict(g, number, line, string, **error, string=line.strip())
    if not card.hits[0][1]:
        raise configurator.Mistake(f"{s.input} holds no strings")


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


def _bound(run: checkpoint.Run, kind: str) -> int | None:
    """The greatest length or depth in training. It says nothing of another grammar's strings."""
    return run.settings.get(f"max_{kind}") if run.source else None


def by_length(run: checkpoint.Run, sizes: Sequence[int], n: int, temperature: float, seed: int) -> Results:
    """length -> scores on n strings of that length, completed from their middle. By default, up to twice the bound.

    The strings keep within any bound on depth, so that only their length is new.
    """
    bound = _bound(run, "length") or 0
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
    for depth in sorted(set(depths or range(1, 2 * max(2, _bound(run, "depth") or 0) + 1))):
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


def _draw_by_size(path: Path, title: str, kind: str, curves: dict[str, tuple[int | None, list[Results]]]) -> None:
    """KL and accuracy by length or depth. A curve is (the bound in training, each seed's size -> scores)."""
    with report.page(path, title, (1, 2), (2.8, 2.2)) as ((left, right),):
        for k, (label, (_, seeds)) in enumerate(curves.items()):
            sizes = [size for size in seeds[0] if all(size in r for r in seeds)]
            kl = np.array([[r[size]["kl"] for size in sizes] for r in seeds])  # (seeds, sizes)
            accuracy = 100 * np.array([[r[size]["accuracy"] for size in sizes] for r in seeds])

            # The bands are the spread of seeds, or one run's sampling error.
            if len(seeds) > 1:
                kl_error = kl.std(0, ddof=1)
                low = accuracy.mean(0) - accuracy.std(0, ddof=1)
                high = accuracy.mean(0) + accuracy.std(0, ddof=1)
            else:
                kl_error = [x["kl_error"] for x in seeds[0].values()]
                low, high = 100 * np.array([x["accuracy_interval"] for x in seeds[0].values()]).T
            report.curve(left, sizes, kl.mean(0), kl_error, label=label, color=f"C{k}")
            report.curve(right, sizes, accuracy.mean(0), color=f"C{k}")
            right.fill_between(sizes, low, high, color=f"C{k}", alpha=0.2, linewidth=0)

        for bound in sorted({bound for bound, _ in curves.values() if bound is not None}):
            for ax in (left, right):
                ax.axvspan(0, bound, color="black", alpha=0.08, linewidth=0, label=f"trained on, up to {bound}")
        left.set(xlabel=kind, ylabel="KL, nats a token")
        right.set(xlabel=kind, ylabel="valid completions, %", ylim=(-3, 103))
        report.legend(left)


# ------------------------------------------------------------------------------------------ novelty


def _held_out(run: checkpoint.Run, n: int, rng: np.random.Generator) -> list[Array]:
    """Up to n strings that the run never saw. They are from the whole grammar, whatever bounds its training set had."""
    whole = conditional.Source(run.g)
    whole.corpus = run.source.corpus
    new = whole._sifted(n, rng)[0][:n]
    if len(new) < n:
        report.say(f"note: the training set holds nearly all of {run.g.name}: found {len(new)} of {n} test strings")
    return new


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


def _beyond(
    s: Any, run: checkpoint.Run, drawn: list[Array], folder: Path, title: str
) -> tuple[Results, list[Results], list[str]]:
    """Novelty, and scores by length and depth, where the run or the settings call for them: (JSON, tidy rows, tables)."""
    r: Results = {}
    rows = []
    tables = []
    if run.source and run.source.corpus:
        r["novelty"] = novelty(run.source, drawn, s.seed)
        tables.append(novelty_table(r["novelty"]))
        for side, name in (("model", "model"), ("grammar", "truth")):
            x = r["novelty"][side]
            rows.append({"measure": "copies", "of": name, "samples": x["strings"], "value": x["copies"]})
            for level, share in x["new_subtrees"].items():
                rows.append({"measure": "new_subtrees", "of": name, "level": level, "value": share})

    n = min(200, s.num_samples or 200)
    for kind, sizes, score in (("length", s.lengths, by_length), ("depth", s.depths, by_depth)):
        bound = _bound(run, kind)
        found = score(run, sizes, n, s.temperature, s.seed) if sizes or bound is not None else {}
        if not found:
            continue
        r[f"by_{kind}"] = found
        tables.append(size_table(kind, bound, found))
        for size, x in found.items():
            low, high = x["accuracy_interval"]
            rows.append({"measure": f"kl_by_{kind}", kind: size, "value": x["kl"], "error": x["kl_error"]})
            rows.append(
                {"measure": f"accuracy_by_{kind}", kind: size, "value": x["accuracy"], "low": low, "high": high}
            )
        _draw_by_size(folder / f"sample_{kind}.{s.figures}", title, kind, {run.variant: (bound, [found])})
    return r, rows, tables
