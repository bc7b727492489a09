"""Section 3: has this model learned this grammar? Accuracy, diversity, KL, and where it goes wrong.

python sample.py --ckpt out/demo
python sample.py --ckpt out/demo --prompt "1 2 3"
python sample.py --ckpt out/a out/b out/c                          Figure 3
python sample.py --ckpt out/demo --grammar other.cfg               out of distribution; or --input strings.txt
python sample.py --grammar cfg3f --input strings.txt [--probs rows.npz]   any other model
"""

import json
import math
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from tqdm import tqdm

if TYPE_CHECKING or not __package__:
    import cfg, checkpoint, conditional, configurator, data, exact, figures, generalise, judge, measures, report
else:
    from . import cfg, checkpoint, conditional, configurator, data, exact, figures, generalise, judge, measures, report


@dataclass(frozen=True)
class Settings:
    ckpt: tuple[str, ...] = ()  # runs to judge; out/demo if there is no --input
    num_samples: int | None = None  # for each cut and for KL: 2000, or 10 with --prompt; the paper takes 20000
    cuts: tuple[int, ...] = ()  # prefix lengths beside 0; by default 50, or less on a short grammar
    temperature: float = 1.0  # of generation; 0 is greedy
    prompt: str | None = None  # only print completions of this prefix
    show: int = 3  # samples to print above the report
    edits: bool = False  # also find the fewest substitutions that mend each invalid sample (slow)
    max_length: int | None = None  # a longer sample is wrong; by default see judge.length_limit
    grammar: str | None = None  # the grammar to hold --input against, or to judge a run by in place of its own
    input: str | None = None  # another model's samples or, with --ckpt, the test strings; - is standard input
    probs: str | None = None  # with --input: an .npz of that model's next-token rows on those strings
    out_dir: str | None = None  # for the results; by default the run's folder, or out/ and the input's name
    seed: int = 0  # for samples and test strings
    device: str = "auto"  # cpu, cuda or mps
    batch_mb: float | None = None  # memory for one batch; by default 200 on a CPU, and a quarter of a GPU's
    model: tuple[str, ...] = ()  # where a run's own class is, as my_net.py:Net; needed once for a run from elsewhere
    lengths: tuple[int, ...] = ()  # also score strings of these lengths; by default up to twice a run's max_length
    depths: tuple[int, ...] = ()  # also score strings of these depths; by default up to twice a run's max_depth
    block_size: int | None = None  # another context than in training, if no weight depends on it

    def __post_init__(self) -> None:
        configurator.require(self, "batch_mb", 1)
        configurator.require(self, "temperature show seed cuts", 0)
        configurator.require(self, "num_samples", 1)
        configurator.require(self, "max_length", 1, cfg.MAX_LENGTH - 1)
        configurator.require(self, "lengths depths", 0)
        configurator.require(self, "block_size", 2, cfg.MAX_LENGTH + 2)
        if (not self.ckpt and bool(self.input) != bool(self.grammar)) or (self.probs and (self.ckpt or not self.input)):
            raise configurator.Mistake("give either --ckpt, or both --grammar and --input (and perhaps --probs)")
        for key in ("prompt", "cuts", "num_samples", "temperature", "lengths", "depths", "block_size"):
            if self.input and not self.ckpt and getattr(self, key) not in (getattr(Settings, key), (0,)):
                raise configurator.Mistake(
                    f"--{key} and the like need a --ckpt: every line of --input is scored as it is"
                )


Array = np.ndarray
Results = dict[str, Any]
Example = tuple[Array, Array | None]  # a valid string, and the model's log rows on it
_AVERAGED = {"accuracy": ".2f", "accuracy_at_cut": ".2f", "entropy": ".1f", "kl": ".5f"}  # over seeds, and how shown
VARIANTS = ("abs", "rel", "rot", "pos", "uni")  # the paper's
PAPER = {  # Figure 3, for each variant: accuracy in % at cut 0 and temperature 1, and KL
    "cfg3b": ((99.8, 99.8, 99.8, 99.9, 99.9), (0.00008, 0.00011, 0.00009, 0.00009, 0.00004)),
    "cfg3i": ((99.5, 99.8, 99.4, 99.8, 99.6), (0.00025, 0.00014, 0.00029, 0.00015, 0.00021)),
    "cfg3h": ((96.8, 99.7, 99.6, 99.0, 98.9), (0.00079, 0.00023, 0.00024, 0.00027, 0.00036)),
    "cfg3g": ((64.1, 99.1, 98.6, 97.0, 96.7), (0.00452, 0.00034, 0.00047, 0.00058, 0.00070)),
    "cfg3f": ((57.1, 98.8, 97.6, 93.9, 92.8), (0.00486, 0.00043, 0.00060, 0.00094, 0.00113)),
}

# --------------------------------------------------------------------------------------- measuring


def chunk_size(g: cfg.Grammar) -> int:
    return judge.strings_at_once(g)


def _test_strings(s: Settings, run: checkpoint.Run, given: Sequence[Array]) -> Iterator[tuple[int, list[Array], Any]]:
    """In chunks: how many samples to draw, the strings to test on, and their labels if they are known."""
    size = chunk_size(run.g)  # not from batch_mb, which must not change the strings
    total = s.num_samples or len(given) or 2000
    for done in range(0, max(total, len(given)), size):
        count = max(0, min(size, total - done))
        if given:
            yield count, list(given[done : done + size]), None
            continue
        rng = data.random_stream(s.seed, "test", done)
        if run.source and run.source.corpus:  # from the whole grammar, whatever bounds the training set had
            whole = conditional.Source(run.g)
            whole.corpus = run.source.corpus
            yield count, whole.held_out(count, rng), None
        else:
            strings, trees = cfg.sample_trees(run.g, count, rng)
            yield count, strings, trees.labels(run.g).split(trees.lengths)


def score_run(
    s: Settings,
    run: checkpoint.Run,
    card: measures.Scorecard,
    examples: list[Example],
    given: Sequence[Array] = (),
    drawn: list[Array] | None = None,
) -> Iterator[str]:
    """Fill the scorecard from one of our runs, and yield a line of JSON for each invalid sample.

    `given` strings stand in for the grammar's. The samples that ended are added to `drawn`.
    """
    g = run.g
    rng = data.random_stream(s.seed, "sample")
    limit = s.max_length or judge.length_limit(g)
    cuts = sorted(set(s.cuts or [judge.default_cut(g)]) - {0})
    done = 0
    with tqdm(total=s.num_samples or len(given) or 2000, desc=str(run.folder), unit="string", disable=None) as bar:
        for count, strings, labels in _test_strings(s, run, given):
            # The model's rows on the test strings.
            logp = judge.log_rows(run, strings)
            card.add_rows(strings, logp, labels)
            if not examples:
                examples += zip(strings[:50], logp, strict=False)

            # Its completions of their prefixes.
            for cut in cuts:
                completed = judge.complete(run, [x[:cut] for x in strings], limit, s.temperature, rng)
                card.add_verdicts(cut, completed.correct(g))

            # Its own strings.
            samples = judge.complete(run, [np.zeros(0, np.int64)] * count, limit, s.temperature, rng)
            errors = {error.pop("index"): error for error in card.add_samples(*samples)} if count else {}
            for k, string in enumerate(samples.strings[: max(0, s.show - done)]):
                print("invalid" if k in errors else "valid  ", g.decode(string))
            for k, error in errors.items():
                line = {"sample": done + k + 1, **error, "string": g.decode(samples.strings[k])}
                yield json.dumps(line, ensure_ascii=False)
            if drawn is not None:
                drawn += [string for string, ended in zip(samples.strings, samples.ended, strict=True) if ended]
            done += count
            bar.update(count)


def _score_given(run: checkpoint.Run, lines: Sequence[str], path: Path) -> list[Array]:
    """Write each line's probability under the model and under the grammar. Returns the valid strings."""
    g = run.g
    rows = [(number, line, g.encode(line)) for number, line in enumerate(lines, 1) if line.strip()]
    valid = []
    with open(path, "w", encoding="utf-8") as file:
        for first in range(0, len(rows), chunk_size(g)):
            chunk = rows[first : first + chunk_size(g)]
            strings = [string for _, _, string in chunk]
            for row, true, logp in zip(chunk, cfg.log2p(g, strings), judge.log_rows(run, strings), strict=True):
                is_valid = bool(true > -math.inf)
                scores = {"log2p": true if is_valid else None, "model_log2p": report.plain(-_bits(row[2], logp))}
                print(cfg.verdict(g, *row, valid=is_valid, **scores), file=file)
                if is_valid:
                    valid.append(row[2])
    report.say(
        f"wrote {path}. KL and completions are scored on the {len(valid)} of its {len(rows)} strings that are valid"
    )
    if not valid:
        raise configurator.Mistake(f"none of the strings is valid under {g.name}, so they have no KL")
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


def score_file(s: Settings, card: measures.Scorecard, examples: list[Example]) -> Iterator[str]:
    """Fill the scorecard from a file of strings, and yield a line of JSON for each invalid sample."""
    g = card.g
    chunks: Any = cfg.read_strings(g, str(s.input), chunk_size(g))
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


def complete_prompt(s: Settings, run: checkpoint.Run) -> None:
    g = run.g
    prefix = g.encode(s.prompt or "")
    if not prefix.all():
        stranger = g.split(s.prompt or "")[prefix.argmin()]
        raise configurator.Mistake(f"the prompt holds {stranger!r}, which is not a token of {g.name}")
    possible = len(exact.next_rows(g, [prefix])[0])
    if possible <= len(prefix):
        report.say(f"note: no valid string begins with the prompt's first {possible} tokens")
    limit = s.max_length or judge.length_limit(g)
    rng = data.random_stream(s.seed, "sample")
    samples = judge.complete(run, [prefix] * (s.num_samples or 10), limit, s.temperature, rng)
    print("\n".join(map(g.decode, samples.strings)))
    report.say(f"{samples.correct(g).sum()} of {len(samples.strings)} completions are valid")


# --------------------------------------------------------------------------------------- reporting


def summary(r: Results) -> str:
    def pm(estimate: dict[str, float], digits: int) -> str:
        return report.plus_minus(estimate["mean"], estimate["error"], f"z.{digits}f")

    rows = [["measure (± one standard error)", "model", "grammar"]]
    for cut, (low, high) in r["accuracy_interval"].items():
        shown = f"{100 * r['accuracy'][cut]:.2f} ({100 * low:.2f} to {100 * high:.2f})"
        rows.append([f"accuracy at cut {cut}, % (95% interval)", shown, "100"])
    if r["kl_strings"]:
        overall = {"mean": r["kl"], "error": r["kl_error"]}
        rows.append([f"KL on {r['kl_strings']} strings, nats a token", pm(overall, 5), "0"])
    for name, kl in r["kl_by_level"].items():
        place = {"none": "after no boundary", "start": "at the start"}.get(name, f"after a level-{name} boundary")
        rows.append([f"  {place}", pm(kl, 5), "0"])
    for key, label in (("model", "entropy, bits"), ("valid_under_grammar", "bits of valid samples under the grammar")):
        rows.append([label, pm(r["entropy"][key], 1), pm(r["entropy"]["truth"], 1)])
    rows.append(["length", pm(r["length"]["model"], 1), pm(r["length"]["truth"], 1)])
    for level, x in r["marginals"]["by_level"].items():
        rows.append([f"relative gap in p(a, i) at level {level}", f"{x['gap']:.3f}", f"{x['chance']:.3f} by chance"])
    for row in (row for row in r["birthday"] if row["level"] == 1 and row["samples"]):
        counts = [f"{row[side]['distinct']} ± {row[side]['error']:.0f}" for side in ("model", "truth")]
        below = "whole strings" if row["to_level"] == "tokens" else f"root's expansions to level {row['to_level']}"
        rows.append([f"distinct {below}, of {row['samples']}", *counts])

    text = report.table(rows)
    if r["error_causes"]:
        positions = np.repeat(np.arange(len(r["first_error_counts"])), r["first_error_counts"])
        text += "invalid samples: " + ", ".join(f"{n} {cause}" for cause, n in r["error_causes"].items()) + "\n"
        quartiles = ", ".join(f"{x:.0f}" for x in np.percentile(positions, (25, 50, 75)))
        text += f"quartiles of the first error's position: {quartiles}\n"
    if r["edits"]:
        text += "substitutions needed (samples): " + ", ".join(f"{cost} ({n})" for cost, n in r["edits"].items()) + "\n"
    return text


def comparison(name: str, variant: str, g: cfg.Grammar, r: Results, temperature: float) -> Results:
    """One run's line in a comparison, with the paper's figures if it has this variant on this grammar."""
    paper_accuracy: float | str = ""
    paper_kl: float | str = ""
    for known, (accuracies, kls) in PAPER.items():
        if variant in VARIANTS and cfg.load(known) == g:
            paper_accuracy = accuracies[VARIANTS.index(variant)] if temperature == 1 else ""
            paper_kl = kls[VARIANTS.index(variant)]
    cut = max(r["accuracy"])
    low, high = r["accuracy_interval"][0]
    return {
        "run": name,
        "grammar": g.name + (" with bags" if g.bags else ""),
        "variant": variant,
        "temperature": temperature,
        "accuracy": 100 * r["accuracy"][0],
        "low": 100 * low,
        "high": 100 * high,
        "cut": cut,
        "accuracy_at_cut": 100 * r["accuracy"][cut],
        "entropy": r["entropy"]["model"]["mean"],
        "true_entropy": r["entropy"]["truth"]["mean"],
        "kl": r["kl"],
        "kl_error": r["kl_error"],
        "paper_accuracy": paper_accuracy,
        "paper_kl": paper_kl,
    }


def _over_seeds(group: report.Group, lines: list[Results]) -> Results:
    """One line from those of a group's runs."""
    line = lines[0] | {"run": " ".join(line["run"] for line in lines), "grammar": group.grammar}
    line |= {"model": group.model(), "seeds": len(lines)}
    for key in _AVERAGED:
        line[key], spread = report.spread([other[key] for other in lines])
        line[key + "_spread"] = "" if math.isnan(spread) else spread
    if len(lines) > 1:  # these are one run's sampling errors, and say nothing of a mean over seeds
        line |= {"low": "", "high": "", "kl_error": ""}
    return line


def compare(folder: Path, runs: list[tuple[cfg.Grammar, Results]], groups: Sequence[report.Group] = ()) -> None:
    """Figure 3, from each run's grammar and `comparison`: a line for each group, and heat maps of grammars by models."""
    if not groups:
        groups = [report.Group(x["grammar"], x["variant"], {"run": x["run"]}, [k]) for k, (_, x) in enumerate(runs)]
    lines = [_over_seeds(group, [runs[k][1] for k in group.members]) for group in groups]

    rows = [
        ["grammar", "model", "seeds", "accuracy, %", "from a prefix", "entropy", "KL", "paper, %", "paper, KL", "runs"]
    ]
    for line in lines:
        spreads = {key: math.nan if line[key + "_spread"] == "" else line[key + "_spread"] for key in _AVERAGED}
        cells = [report.plus_minus(line[key], spreads[key], form) for key, form in _AVERAGED.items()]
        rows.append(
            [
                line["grammar"],
                line["model"],
                line["seeds"],
                *cells,
                line["paper_accuracy"],
                line["paper_kl"],
                line["run"],
            ]
        )
    print(report.table(rows) + (report.SPREAD if len(lines) < len(runs) else ""))
    report.write_csv(folder / "sample_compare.csv", [list(lines[0]), *(list(line.values()) for line in lines)])

    grammars = dict.fromkeys(line["grammar"] for line in lines)
    by_grammar = [[line for line in lines if line["grammar"] == name] for name in grammars]
    models = list(dict.fromkeys(line["model"] for line in lines))
    figures.grammars_by_variants(folder / "sample_compare.png", by_grammar, models)


def _beyond(s: Settings, run: checkpoint.Run, drawn: list[Array], folder: Path, title: str) -> Results:
    """What limited training data calls for, or the settings do: novelty, and scores by length and by depth."""
    r: Results = {}
    if run.source and run.source.corpus:
        r["novelty"] = generalise.novelty(run.source, drawn, s.seed)
        print(generalise.novelty_table(r["novelty"]))
    n = min(200, s.num_samples or 200)
    for kind, sizes, score in (("length", s.lengths, generalise.by_length), ("depth", s.depths, generalise.by_depth)):
        bound = run.settings.get(f"max_{kind}")
        if (sizes or bound is not None) and (found := score(run, sizes, n, s.temperature, s.seed)):
            r[f"by_{kind}"] = found
            print(generalise.size_table(kind, bound, found))
            figures.by_size(folder / f"sample_{kind}.png", title, kind, {run.variant: (bound, [found])})
    return r


def judge_one(
    s: Settings, g: cfg.Grammar, run: checkpoint.Run | None, folder: Path, lines: Sequence[str] = ()
) -> Results:
    """Judge a run, perhaps on these `lines` of --input; or without one, the file itself."""
    title = f"{s.input} against {g.name}"
    if run:
        title = f"{run.variant} on {g.name}, step {run.step}, temperature {s.temperature:g}"
    print(title)

    # Score it. The invalid samples go to disk as they are found.
    card = measures.Scorecard(g, s.seed, s.edits)
    examples: list[Example] = []
    drawn: list[Array] = []
    folder.mkdir(parents=True, exist_ok=True)
    given = _score_given(run, lines, folder / "sample_strings.jsonl") if run and s.input else []
    errors = score_run(s, run, card, examples, given, drawn) if run else score_file(s, card, examples)
    partial = folder / "sample_errors.partial"
    with open(partial, "w", encoding="utf-8") as file:
        file.writelines(error + "\n" for error in errors)
    partial.replace(folder / "sample_errors.jsonl")
    r: Results = card.results()
    if run:
        r |= {"step": run.step, "variant": run.variant}
    print(summary(r))
    if run:
        r |= _beyond(s, run, drawn, folder, title)

    # Keep it.
    report.write_json(folder / "sample.json", s, r)
    figures.scorecard(folder / "sample.png", title, r)
    if r["marginals"]["by_level"]:
        figures.marginals(folder / "sample_marginals.png", title, r["marginals"])
    if examples:
        string, logp = min(examples, key=lambda example: abs(len(example[0]) - 60))
        (tree,) = exact.parse(g, [string])
        (true,) = exact.next_rows(g, [string])
        figures.string_with_rows(folder / "sample_string.png", title, tree or [], g.columns, string, true, logp)
    return r


def _compare_sizes(folder: Path, runs: Sequence[checkpoint.Run], results: Sequence[Results]) -> None:
    for kind in ("length", "depth"):
        curves = {}
        for group in report.groups(runs):
            seeds = [results[k][f"by_{kind}"] for k in group.members if f"by_{kind}" in results[k]]
            if seeds:
                curves[group.label] = (runs[group.members[0]].settings.get(f"max_{kind}"), seeds)
        if curves:
            figures.by_size(folder / f"sample_compare_{kind}.png", "Models compared", kind, curves)


def _name(path: str) -> str:
    return Path(path).stem.strip("-") or "stdin"


def sample(s: Settings) -> None:
    if s.input and s.grammar and not s.ckpt:
        judge_one(s, cfg.load(s.grammar), None, Path(s.out_dir or f"out/{_name(s.input)}_scores"))
        return

    paths = s.ckpt or ("out/demo",)
    runs = checkpoint.load_all(paths, True, s.model, s.batch_mb)
    groups = report.groups(runs)
    if s.block_size:
        runs = [generalise.with_context(run, s.block_size) for run in runs]
    judged = runs
    if s.grammar:
        other = cfg.load(s.grammar)
        judged = [generalise.on_grammar(run, other) for run in runs]
    if s.grammar or s.input:
        tested = " and ".join(filter(None, (s.grammar, s.input)))
        groups = [group._replace(grammar=f"{group.grammar}, tested on {tested}") for group in groups]
    given = list(cfg.read_lines(s.input)) if s.input else []

    # Results on other strings than the run's own go to a folder within its folder.
    within = "on_" + "_".join(_name(path) for path in (s.grammar, s.input) if path) if s.grammar or s.input else ""
    folders, top = report.folders([run.folder / within for run in runs], s.out_dir)
    results, lines = [], []
    for run, path, folder in zip(checkpoint.in_turn(judged, s.device), paths, folders, strict=True):
        if s.prompt is not None:
            complete_prompt(s, run)
            continue
        results.append(judge_one(s, run.g, run, folder, given))
        line = comparison(path, run.variant, run.g, results[-1], s.temperature)
        if within:  # the paper tests on what it trains on
            line |= {"paper_accuracy": "", "paper_kl": ""}
        lines.append((run.g, line))
    if len(lines) > 1:
        compare(top, lines, groups)
        _compare_sizes(top, runs, results)


def main(argv: Sequence[str] | None = None) -> None:
    configurator.run(Settings, sample, argv)


if __name__ == "__main__":
    main()
