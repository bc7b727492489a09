"""Section 3: has this model learned this grammar? Accuracy, diversity, KL, and where it goes wrong.

    python sample.py --ckpt out/demo
    python sample.py --ckpt out/demo --prompt "1 2 3"
    python sample.py --ckpt out/demo --snapshots true         when each level is learned
    python sample.py --ckpt out/a out/b out/c                 runs compared
    python sample.py --ckpt out/demo --grammar other.cfg      out of distribution; or --input strings.txt
    python sample.py --grammar cfg3f --input strings.txt      any other model's samples

The three measures are those of Figure 3. With p* the grammar's next-token probabilities and p the model's:

    accuracy   the share of true prefixes of c tokens whose completion is in the language; c is the cut
    entropy    the mean over the model's own samples of -sum over i of log2 p(x_i | the tokens before it)
    KL         the mean over true strings, and within each over its positions, of sum over t of p*(t) log(p*(t) / p(t))
"""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from nanocfg import cfg, checkpoint, configurator, console, devices, exact, folders, judge, measures
from nanocfg.analysis import driver, extrapolation, figures, given_strings, one_string, pictures, scorecard_rows
from nanocfg.analysis.tables import Row

Array = np.ndarray


@dataclass(frozen=True)
class Settings(driver.Settings):
    ckpt: tuple[str, ...] = ()  # runs to judge; out/demo if there is no --input
    num_samples: int | None = None  # 2000; 200 for a snapshot, and 10 with --prompt; the paper takes 20000
    cuts: tuple[int, ...] = ()  # prefix lengths beside 0; by default 50, or less on a short grammar
    temperature: float = 1.0  # of generation; 0 is greedy
    prompt: str | None = None  # only print completions of this prefix
    show: int = 3  # samples to print above the report
    edits: bool = False  # also find the fewest substitutions that mend each invalid sample (slow)
    max_length: int | None = None  # a longer sample is wrong; by default see judge.length_limit

    # Beyond the run's own strings
    grammar: str | None = None  # the grammar to hold --input against, or to judge a run by in place of its own
    notation: str | None = None  # of that grammar's file, where it could be read in two ways
    mean_length: float | None = None  # tilt that grammar's weights so that its strings have this mean length
    input: str | None = None  # another model's samples or, with --ckpt, the test strings; - is standard input
    blank_lines: Literal["refuse", "empty", "skip"] = "refuse"  # in that file: they may be empty strings
    probs: str | None = None  # with --input: an .npz of that model's next-token rows on those strings
    whose: Literal["model", "grammar"] | None = None  # with --probs: the model's strings, or the grammar's for KL
    lengths: tuple[int, ...] = ()  # also score strings of these lengths; by default up to twice a run's max_length
    depths: tuple[int, ...] = ()  # also score strings of these depths; by default up to twice a run's max_depth
    block_size: int | None = None  # another context than in training, if no weight depends on it

    def __post_init__(self) -> None:
        super().__post_init__()
        configurator.require(self, "temperature show cuts lengths depths", 0)
        configurator.require(self, "num_samples", 1)
        configurator.require(self, "max_length", 1, cfg.MAX_LENGTH - 1)
        configurator.require(self, "block_size", 2, cfg.MAX_LENGTH + 2)
        if (not self.ckpt and bool(self.input) != bool(self.grammar)) or (self.probs and (self.ckpt or not self.input)):
            raise configurator.Mistake("give either --ckpt, or both --grammar and --input (and perhaps --probs)")
        if bool(self.probs) != bool(self.whose) and (self.probs or self.whose == "grammar"):
            raise configurator.Mistake("--probs goes with --whose: model if it wrote the strings, or grammar for KL")
        if (self.notation or self.mean_length) and not self.grammar:
            raise configurator.Mistake("--notation and --mean_length are those of --grammar")
        if self.snapshots and (self.grammar or self.input or self.block_size):
            raise configurator.Mistake("--snapshots follows a run on its own data: give one snapshot as --ckpt instead")
        for key in ("prompt", "cuts", "num_samples", "temperature", "lengths", "depths", "block_size"):
            if self.input and not self.ckpt and getattr(self, key) not in (getattr(Settings, key), (0,)):
                raise configurator.Mistake(f"--{key} needs a --ckpt: every line of --input is scored as it is")


# --------------------------------------------------------------------------------- the measurement


def measure(s: Settings, trained: checkpoint.Run, lines: Sequence[str] = ()) -> driver.Result:
    """Score a run. Any `lines` are those of --input, and stand in for the grammar's strings."""
    run = extrapolation.as_judged(s, trained)
    g = run.g
    card = measures.Scorecard(g, s.seed, s.edits)
    result = driver.Result([], title=title(s, trained, run))
    given = given_strings.to_test_on(s, trained, run, lines, result) if s.input else []
    total = s.num_samples or len(given) or (200 if run.is_snapshot else 2000)
    cuts = [] if run.is_snapshot else sorted(set(s.cuts or [judge.default_cut(g)]) - {0})
    limit = s.max_length or judge.length_limit(g)
    rng = cfg.random_stream(s.seed, "sample")
    complete = partial(judge.complete, run, limit=limit, temperature=s.temperature, rng=rng)

    samples: list[Array] = []
    ended: list[bool] = []
    faults: dict[int, dict[str, Any]] = {}  # by the sample's number
    strays: Counter[int] = Counter()
    past_known: list[bool] = []
    size = judge.strings_at_once(g)  # not from batch_mb, which must not change the strings
    for done in console.progress(range(0, max(total, len(given)), size), "strings"):
        count = max(0, min(size, total - done))
        strings, labels = given[done : done + size], None
        if not given:
            strings, labels = judge.test_strings(run, count, cfg.random_stream(s.seed, "test", done))

        # KL, from the model's rows on true strings.
        logp = judge.log_rows(run, strings)
        card.add_checked_rows(strings, logp, labels)
        if not done:
            result.extras["examples"] = list(zip(strings[:50], logp, strict=False))

        # Accuracy, from its completions of their prefixes.
        for cut in cuts:
            card.add_verdicts(cut, complete([string[:cut] for string in strings]).correct(g))
        if g != trained.g:
            past_known += complete(extrapolation.past_the_known(trained.g, g, strings)).correct(g).tolist()

        # Accuracy at cut 0, entropy and diversity, from its own strings.
        own = complete([np.zeros(0, np.int64)] * count)
        for fault in card.add_samples(own.strings, own.ended, own.bits) if count else ():
            faults[done + fault.pop("index")] = fault
        samples += own.strings
        ended += own.ended.tolist()
        strays.update(own.strays)

    r = card.results()
    if run.is_snapshot:
        kept = ("accuracy", "accuracy_interval", "kl", "kl_error", "kl_by_level")
        return driver.Result(scorecard_rows.rows_of(r), {key: r[key] for key in kept})
    errors = [{"sample": k + 1, **fault, "string": g.decode(samples[k])} for k, fault in faults.items()]
    conclude(result, g, r, [json.dumps(error, ensure_ascii=False) for error in errors])
    shown = enumerate(samples[: s.show])
    result.extras["shown"] = [("invalid " if k in faults else "valid   ") + g.decode(x) for k, x in shown]
    if strays:
        ((token, times),) = strays.most_common(1)
        name = f"id {token}" + ", BOS" * (token == run.vocabulary.bos)
        result.notes.append(f"{strays.total()} samples drew a token outside the grammar: most often {name} ({times})")

    # What to hold those scores against.
    if past_known:
        result.rows.append(Row("accuracy_past_known", **measures.share(sum(past_known), len(past_known))))
    if s.temperature == 1 and not (s.grammar or s.input):  # the paper tests on what it trains on
        result.rows += scorecard_rows.paper_rows(g, run.variant)
    logged = [entry for entry in run.log if "kl" in entry and "tokens" in entry]
    result.rows += [Row("training_kl", x["kl"], step=x["step"], tokens=x["tokens"]) for x in logged]
    extrapolation.measure(s, run, [x for x, has_ended in zip(samples, ended, strict=True) if has_ended], result)
    return result


def conclude(result: driver.Result, g: cfg.Grammar, r: dict[str, Any], errors: list[str]) -> None:
    """Add a scorecard's results, and a line of JSON for each invalid sample."""
    result.rows += driver.Result(scorecard_rows.rows_of(r)).rows
    result.details |= r
    result.extras["g"] = g
    result.files["sample_errors.jsonl"] = "".join(line + "\n" for line in errors)
    if errors:
        result.notes.append("invalid samples: " + ", ".join(f"{n} {cause}" for cause, n in r["error_causes"].items()))
    if r["edits"]:
        result.notes.append("substitutions (samples): " + ", ".join(f"{cost} ({n})" for cost, n in r["edits"].items()))


def title(s: Settings, trained: checkpoint.Run, judged: checkpoint.Run) -> str:
    words = [driver.title_of(judged)]
    if judged.g != trained.g:
        words[0] = words[0].replace(" on ", f", trained on {trained.g.name}, judged by ", 1)
    if s.temperature != 1:
        words.append(f"temperature {s.temperature:g}")
    return ", ".join(words)


def check(s: Settings, run: checkpoint.Run, lines: Sequence[str] = ()) -> None:
    run = extrapolation.as_judged(s, run)
    extrapolation.require_sizes(s, run)
    charts = 12 if run.g.layered else 6  # a sample takes six; with levels, the two best parses count fourfold
    cfg.warn_if_slow(run.g, charts * (s.num_samples or 2000), "lower --num_samples")
    if s.input and not any(cfg.valid(run.g, [string])[0] for _, _, string in given_strings.read(s, run.g, lines)):
        raise configurator.Mistake(f"none of the strings is valid under {run.g.name}, so they have no KL")


# ---------------------------------------------------------------------------------- what is shown


def summary(result: driver.Result) -> str:
    rows = [row for row in result.rows if row.who != "snapshot"]
    return "\n".join([*result.extras.get("shown", ()), scorecard_rows.summary(rows)])


def draw(page: figures.Page, result: driver.Result) -> None:
    pictures.scorecard(page, result.details)
    if result.details["marginals"]["by_level"]:
        about = "How often the token at each position lies under each symbol"
        pictures.marginals(page.also("_marginals", about), result.details["marginals"])
    if examples := result.extras["examples"]:
        string, logp = min(examples, key=lambda example: abs(len(example[0]) - one_string.FITS))
        about = "A string under its most probable tree, and the probability of each next token"
        one_string.draw_rows(page.also("_string", about), result.extras["g"], string, logp)
    for kind in ("length", "depth"):
        figures.curves(page.also(f"_{kind}"), extrapolation.tables_by(kind, result.rows))


STAGE = driver.Stage("sample", measure, scorecard_rows.all_tables, scorecard_rows.headline, summary, draw, check)

# ------------------------------------------------------------------------------------ the commands


def complete_prompt(s: Settings, run: checkpoint.Run) -> None:
    run = extrapolation.as_judged(s, run)
    g = run.g
    prefix = judge.typed_string(g, s.prompt or "")
    possible = len(exact.next_rows(g, [prefix])[0])
    if possible <= len(prefix):
        console.say(f"note: no valid string begins with the prompt's first {possible} tokens")
    limit = s.max_length or judge.length_limit(g)
    rng = cfg.random_stream(s.seed, "sample")
    samples = judge.complete(run, [prefix] * (s.num_samples or 10), limit, s.temperature, rng)
    print("\n".join(map(g.decode, samples.strings)))
    console.say(f"{samples.correct(g).sum()} of {len(samples.strings)} completions are valid")


def judge_file(s: Settings, path: str, g: cfg.Grammar) -> None:
    """Another model's samples."""
    folder = Path(s.out_dir or f"out/{_stem(path)}_scores")
    folders.require_writable(folder)
    card = measures.Scorecard(g, s.seed, s.edits)
    errors, examples = given_strings.score_file(s, card)
    result = driver.Result([], extras={"examples": examples}, title=f"{path} against {g.name}")
    conclude(result, g, card.results(), errors)
    STAGE.report(s, result, folder, {"run": path, "grammar": g.name})


def _stem(path: str) -> str:
    return Path(path).stem.strip("-") or "stdin"


def sample(s: Settings) -> None:
    if s.input and s.grammar and not s.ckpt:
        judge_file(s, s.input, cfg.load(s.grammar, s.mean_length, s.notation))
        return
    s = replace(s, ckpt=s.ckpt or ("out/demo",))
    if s.prompt is not None:
        for run in STAGE.open(s):
            run.gpt.to(devices.pick(s.device))
            complete_prompt(s, run)
        return

    # Results on other strings, or with another context, get a folder of their own.
    names = [_stem(path) for path in (s.grammar, s.input) if path] + [f"block{s.block_size}"] * bool(s.block_size)
    subfolder = "on_" + "_".join(names) if names else ""
    lines = list(cfg.read_lines(s.input)) if s.input else []  # once, since it may be standard input
    replace(STAGE, measure=partial(measure, lines=lines), check=partial(check, lines=lines), subfolder=subfolder).run(s)


def main(argv: Sequence[str] | None = None) -> None:
    configurator.run(Settings, sample, argv)


if __name__ == "__main__":
    main()
