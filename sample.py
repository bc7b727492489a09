"""Section 3: has this model learned this grammar? Accuracy, diversity, KL, and where it goes wrong.

    python sample.py --ckpt out/demo
    python sample.py --ckpt out/demo --prompt "1 2 3"
    python sample.py --ckpt out/demo --snapshots true         when each level is learned
    python sample.py --ckpt out/a out/b out/c                 runs compared
    python sample.py --ckpt out/demo --grammar other.cfg      out of distribution; or --input strings.txt
    python sample.py --grammar cfg3f --input strings.txt      any other model's samples

The three measures are those of Figure 3, and stand at the top of nanocfg/measures.py, since training logs them too.
With p* the grammar's next-token probabilities and p the model's:

    accuracy   the share of true prefixes of c tokens whose completion is in the language; c is the cut
    entropy    the mean over the model's own samples of -sum over i of log2 p(x_i | the tokens before it)
    KL         the mean over true strings, and within each over its positions, of sum over t of p*(t) log(p*(t) / p(t))

For a model of your own that has no checkpoint, call `on_logits`.
"""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any, Literal

import numpy as np

from nanocfg import cfg, checkpoint, configurator, console, data, devices, exact, folders, judge, measures
from nanocfg.analysis import driver, extrapolation, figures, given_strings, one_string, pictures, scorecard_rows
from nanocfg.analysis.tables import Row

Array = np.ndarray
Drawn = list[tuple[judge.Samples, list[Any]]]  # each chunk's samples, and the faults of the invalid ones


@dataclass(frozen=True)
class Settings(driver.Settings):
    ckpt: tuple[str, ...] = ()  # runs to judge; out/demo if there is no --input
    num_samples: int | None = None  # 2000; 200 for a snapshot, and 10 with --prompt; the paper takes 20000
    cuts: tuple[int, ...] = ()  # prefix lengths beside 0; by default 50, or less on a short grammar
    temperature: float = 1.0  # of generation; 0 is greedy
    prompt: configurator.Text | None = None  # only print completions of this prefix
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


# ---------------------------------------------------------------------------------------- Figure 3


def completer(s: Settings, run: checkpoint.Run, purpose: str = "sample") -> Callable[[Sequence[Array]], judge.Samples]:
    """The paper's F: it finishes each prefix by multinomial sampling, with no beam search."""
    limit = s.max_length or judge.length_limit(run.g)
    return partial(judge.complete, run, limit=limit, temperature=s.temperature, rng=cfg.random_stream(s.seed, purpose))


def chunks(s: Settings, run: checkpoint.Run, given: Sequence[Array]) -> Iterator[tuple[Sequence[Array], Any, int]]:
    """A chunk at a time: true strings, their labels, and how many samples to draw. Any `given` strings are the true ones."""
    total = s.num_samples or len(given) or (200 if run.is_snapshot else 2000)
    size = judge.strings_at_once(run.g)  # not from batch_mb, which must not change the strings
    for done in console.progress(range(0, max(total, len(given)), size), "strings"):
        count = max(0, min(size, total - done))
        if given:
            yield given[done : done + size], None, count
        else:
            yield *judge.test_strings(run, count, cfg.random_stream(s.seed, "test", done)), count


def figure_3(s: Settings, run: checkpoint.Run, given: Sequence[Array] = ()) -> tuple[measures.Scorecard, Drawn]:
    g = run.g
    complete = completer(s, run)
    cuts = [] if run.is_snapshot else sorted(set(s.cuts or [judge.default_cut(g)]) - {0})
    card = measures.Scorecard(g, s.seed, s.edits)
    drawn = []
    for strings, labels, count in chunks(s, run, given):
        # KL: the model's rows against the grammar's, along true strings.
        card.add_kl(strings, measures.kl(exact.next_rows(g, strings), judge.log_rows(run, strings)), labels)

        # Accuracy: its completions of their first tokens.
        for cut in cuts:
            completions = complete([string[:cut] for string in strings])
            card.add_accuracy(cut, measures.accuracy(g, completions.strings, completions.ended))

        # Accuracy at cut 0, and entropy: its own strings.
        own = complete([np.zeros(0, np.int64)] * count)
        judged = measures.accuracy(g, own.strings, own.ended)
        card.add_accuracy(0, judged)
        card.add_entropy(measures.entropy(own.logp))

        # Their trees, for measures.birthday and measures.marginals; and where each invalid one went wrong.
        drawn.append((own, card.describe(own.strings, own.ended, judged)))
    return card, drawn


def on_logits(
    g: cfg.Grammar,
    logits: Callable[[Any], Any],
    vocabulary: data.Vocabulary | None = None,
    block_size: int | None = None,
    num_samples: int = 200,
    **settings: Any,
) -> dict[str, float]:
    """Figure 3's scores for any function from ids (B, T) to logits (B, T, ids), with `settings` from those above.

    It suits a hook in a training loop: it takes no gradient, uses none of torch's random numbers, and leaves a module in its mode.
    """
    from nanocfg.training import own_model

    allowed = "num_samples cuts temperature max_length seed device batch_mb"
    s = configurator.from_python(Settings, settings | {"num_samples": num_samples}, allowed)
    v = vocabulary or data.Vocabulary.compact(g)
    with own_model.of_function(logits, v, block_size or judge.length_limit(g) + 2, s.device) as gpt:
        run = checkpoint.Run(g, replace(v, size=gpt.config.vocab_size), gpt, {}, 0, [], batch_mb=s.batch_mb)
        r = figure_3(s, run)[0].results()
    scores = {f"accuracy_{cut}" if cut else "accuracy": x for cut, x in r["accuracy"].items()}
    scores |= {"kl": r["kl"], "kl_error": r["kl_error"]}
    scores |= {f"kl_{level}": x["mean"] for level, x in r["kl_by_level"].items() if level.isdigit()}
    scores |= {"entropy": r["entropy"]["model"]["mean"], "grammar_entropy": r["entropy"]["truth"]["mean"]}
    return {key: float(x) for key, x in scores.items()}


def measure(s: Settings, run: checkpoint.Run, given: Sequence[Array] = ()) -> driver.Result:
    card, drawn = figure_3(s, run, given)
    if run.is_snapshot:
        r = card.results()
        kept = ("accuracy", "accuracy_interval", "kl", "kl_error", "kl_by_level")
        return driver.Result(scorecard_rows.rows_of(r), {key: r[key] for key in kept})
    result = with_samples(card, drawn, s.show, run.vocabulary.bos)
    add_context(s, run, given, [x for own, _ in drawn for x in compress(own.strings, own.ended)], result)
    return result


def with_samples(card: measures.Scorecard, drawn: Drawn, show: int, bos: int) -> driver.Result:
    """The scores, with the first few samples and a line for each invalid one."""
    samples: list[Array] = []
    faults: dict[int, Any] = {}  # by the sample's number
    for own, found in drawn:
        for fault in found:
            k = fault.pop("index")
            faults[len(samples) + k] = fault | {"ended": bool(own.ended[k])}
        samples += own.strings
    errors = [{"sample": k + 1, **fault, "string": card.g.decode(samples[k])} for k, fault in faults.items()]
    result = scorecard_rows.result_of(card, [json.dumps(error, ensure_ascii=False) for error in errors])
    verdicts = ["invalid " if k in faults else "valid   " for k in range(show)]
    result.extras["shown"] = [verdict + card.g.decode(x) for verdict, x in zip(verdicts, samples, strict=False)]

    if strays := Counter(token for own, _ in drawn for token in own.strays):
        ((token, times),) = strays.most_common(1)
        name = f"id {token}, BOS" if token == bos else f"id {token}"
        result.notes.append(f"{strays.total()} samples drew a token outside the grammar: most often {name} ({times})")
    return result


def add_context(
    s: Settings, run: checkpoint.Run, given: Sequence[Array], samples: list[Array], result: driver.Result
) -> None:
    """What to hold the scores against: the paper, the run's own log, and whatever its training data left out."""
    result.title = driver.title_of(run) + (f", temperature {s.temperature:g}" if s.temperature != 1 else "")
    some = given[:50] or judge.test_strings(run, 50, cfg.random_stream(s.seed, "example")).strings
    result.extras["examples"] = list(zip(some, judge.log_rows(run, some), strict=True))
    if s.temperature == 1 and not (s.grammar or s.input):  # the paper tests on what it trains on
        result.rows += scorecard_rows.paper_rows(run.g, run.variant)
    if any(row.who == "paper" for row in result.rows):
        recipe = "85M parameters or more and no Canon layers or grams, and AdamW trained it on 4.9B sampled tokens"
        result.notes.append(f"The paper's {run.variant} has {recipe}.")
    logged = [entry for entry in run.log if "kl" in entry and "tokens" in entry]
    result.rows += [Row("training_kl", x["kl"], step=x["step"], tokens=x["tokens"]) for x in logged]

    extrapolation.add_novelty(result, run, samples, s.seed)
    for kind, sizes in (("length", s.lengths), ("depth", s.depths)):
        extrapolation.add_sizes(result, run, kind, sizes, min(200, s.num_samples or 200), s.temperature, s.seed)


def check(s: Settings, run: checkpoint.Run) -> None:
    if (s.max_length or 0) >= run.g.max_length:
        raise configurator.Mistake(f"--max_length must be below {run.g.max_length:,}, the limit for {run.g.name}")
    extrapolation.require_sizes(run, s.lengths, s.depths)
    charts = 12 if run.g.layered else 6  # a sample takes six; with levels, the two best parses count fourfold
    cfg.warn_if_slow(run.g, charts * (s.num_samples or 2000), "lower --num_samples")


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

# --------------------------------------------------- other grammars, given strings and other contexts


def as_judged(s: Settings, run: checkpoint.Run) -> checkpoint.Run:
    """The run with the context and the grammar that the settings ask for."""
    if s.block_size:
        run = extrapolation.with_context(run, s.block_size)
    if s.grammar:
        run = extrapolation.on_grammar(run, cfg.load(s.grammar, s.mean_length, s.notation))
    return run


def check_elsewhere(lines: Sequence[str], s: Settings, trained: checkpoint.Run) -> None:
    run = as_judged(s, trained)
    check(s, run)
    given = given_strings.read(run.g, s.input, s.blank_lines, lines) if s.input else []
    if given and not any(cfg.valid(run.g, [string])[0] for _, _, string in given):
        raise configurator.Mistake(f"none of the strings is valid under {run.g.name}, so they have no KL")


def measure_elsewhere(lines: Sequence[str], s: Settings, trained: checkpoint.Run) -> driver.Result:
    """`measure` under --grammar, --block_size or --input, whose `lines` these are."""
    run = as_judged(s, trained)
    g = run.g
    if s.input:
        given, by_line = given_strings.to_test_on(given_strings.read(g, s.input, s.blank_lines, lines), trained, run)
        result = measure(s, run, given)
        result.absorb(by_line)
    else:
        given = []
        result = measure(s, run)
    if g == trained.g:
        return result

    # At a fixed cut, the model can mostly finish a string without the rules that it never saw.
    result.title = result.title.replace(" on ", f", trained on {trained.g.name}, judged by ", 1)
    complete = completer(s, run, "past the known")
    valid = []
    for strings, _, _ in chunks(s, run, given):
        valid += complete(extrapolation.past_the_known(trained.g, g, strings)).correct(g).tolist()
    if valid:
        result.rows.append(Row("accuracy_past_known", **measures.share(sum(valid), len(valid))))
    return result


# ------------------------------------------------------------------------------------ the commands


def complete_prompt(s: Settings, run: checkpoint.Run) -> None:
    g = run.g
    prefix = judge.typed_string(g, s.prompt or "")
    possible = len(exact.next_rows(g, [prefix])[0])
    if possible <= len(prefix):
        console.say(f"note: no valid string begins with the prompt's first {possible} tokens")
    samples = completer(s, run)([prefix] * (s.num_samples or 10))
    print("\n".join(map(g.decode, samples.strings)))
    console.say(f"{samples.correct(g).sum()} of {len(samples.strings)} completions are valid")


def judge_file(s: Settings, path: str, g: cfg.Grammar) -> None:
    """Another model's samples."""
    folder = Path(s.out_dir or f"out/{_stem(path)}_scores")
    folders.require_writable(folder)
    card = measures.Scorecard(g, s.seed, s.edits)
    given = given_strings.read(g, path, s.blank_lines)
    errors, examples = given_strings.score_file(card, given, path, s.probs, s.whose)
    result = scorecard_rows.result_of(card, errors)
    result.title = f"{path} against {g.name}"
    result.extras["examples"] = examples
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
            complete_prompt(s, as_judged(s, run))
    elif s.grammar or s.input or s.block_size:  # such results get a folder of their own
        names = [_stem(path) for path in (s.grammar, s.input) if path]
        if s.block_size:
            names.append(f"block{s.block_size}")
        lines = list(cfg.read_lines(s.input)) if s.input else []  # once, since it may be standard input
        measuring, checking = partial(measure_elsewhere, lines), partial(check_elsewhere, lines)
        replace(STAGE, measure=measuring, check=checking, subfolder="on_" + "_".join(names)).run(s)
    else:
        STAGE.run(s)


def main(argv: Sequence[str] | None = None) -> None:
    configurator.run(Settings, sample, argv)


if __name__ == "__main__":
    main()
