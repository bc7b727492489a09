"""Section 3: has this model learned this grammar? Accuracy, diversity, KL, and where it goes wrong.

python sample.py --ckpt out/demo
python sample.py --ckpt out/demo --prompt "1 2 3"
python sample.py --ckpt out/demo --snapshots true                  when each level is learned
python sample.py --ckpt out/a out/b out/c                          runs compared
python sample.py --ckpt out/demo --grammar other.cfg               out of distribution; or --input strings.txt
python sample.py --grammar cfg3f --input strings.txt [--probs rows.npz]   any other model
"""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from tqdm import tqdm

if TYPE_CHECKING or not __package__:
    import cfg, checkpoint, configurator, data, exact, judge, measures, report
else:
    from . import cfg, checkpoint, configurator, data, exact, judge, measures, report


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
    snapshots: bool = False  # also score each of the run's snapshots, on num_samples strings or 200
    figures: report.Format = "png"  # the format of the figures

    def __post_init__(self) -> None:
        configurator.require(self, "batch_mb", 1)
        configurator.require(self, "temperature show seed cuts", 0)
        configurator.require(self, "num_samples", 1)
        configurator.require(self, "max_length", 1, cfg.MAX_LENGTH - 1)
        configurator.require(self, "lengths depths", 0)
        configurator.require(self, "block_size", 2, cfg.MAX_LENGTH + 2)
        if (not self.ckpt and bool(self.input) != bool(self.grammar)) or (self.probs and (self.ckpt or not self.input)):
            raise configurator.Mistake("give either --ckpt, or both --grammar and --input (and perhaps --probs)")
        if self.snapshots and (self.grammar or self.input or self.block_size):
            raise configurator.Mistake("--snapshots follows a run on its own data: give one snapshot as --ckpt instead")
        for key in ("prompt", "cuts", "num_samples", "temperature", "lengths", "depths", "block_size"):
            if self.input and not self.ckpt and getattr(self, key) not in (getattr(Settings, key), (0,)):
                raise configurator.Mistake(
                    f"--{key} and the like need a --ckpt: every line of --input is scored as it is"
                )


Array = np.ndarray
Results = dict[str, Any]
Example = tuple[Array, Array | None]  # a valid string, and the model's log rows on it
_NO_PREFIX = np.zeros(0, np.int64)
__getattr__ = report._moved(generalise="read_rows score_file", figures="VARIANTS PAPER comparison compare")

# --------------------------------------------------------------------------------------- measuring


def chunk_size(g: cfg.Grammar) -> int:
    return judge.strings_at_once(g)


def _test_strings(s: Settings, run: checkpoint.Run, given: Sequence[Array]) -> Iterator[tuple[int, list[Array], Any]]:
    """In chunks: how many samples to draw, the strings to test on, and their labels if they are known."""
    size = chunk_size(run.g)  # not from batch_mb, which must not change the strings
    total = s.num_samples or len(given) or 2000
    for done in range(0, max(total, len(given)), size):
        count = max(0, min(size, total - done))
        rng = data.random_stream(s.seed, "test", done)
        if given:
            yield count, list(given[done : done + size]), None
        elif run.source and run.source.corpus:
            yield count, cfg._beside("generalise")._held_out(run, count, rng), None
        else:
            strings, trees = cfg.sample_trees(run.g, count, rng, run.g.max_length)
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
            samples = judge.complete(run, [_NO_PREFIX] * count, limit, s.temperature, rng)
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


def _over_training(s: Settings, run: checkpoint.Run) -> list[Results]:
    """KL and accuracy for the untrained twin, each snapshot and the run itself, all on the same strings."""
    s = replace(s, num_samples=s.num_samples or 200)
    tests = list(_test_strings(s, run, ()))
    limit = s.max_length or judge.length_limit(run.g)
    twin = [other for name, other in run.with_twin().items() if name == "untrained"]

    found = {}
    for stage in tqdm(chain(twin, run.earlier(s.model), [run]), desc="snapshots", disable=None):
        if stage.step in found:
            continue
        card = measures.Scorecard(run.g)
        rng = data.random_stream(s.seed, "sample")
        for count, strings, labels in tests:
            card.add_rows(strings, judge.log_rows(stage, strings), labels)
            card.add_verdicts(0, judge.complete(stage, [_NO_PREFIX] * count, limit, s.temperature, rng).correct(run.g))
        r = card.results()
        scores = {key: r[key] for key in ("accuracy", "accuracy_interval", "kl", "kl_error", "kl_by_level")}
        found[stage.step] = {"step": stage.step, "tokens": stage.tokens, **scores}
    return list(found.values())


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


# ------------------------------------------------------------------------------------------ tables

_HEADING = ["measure (± one standard error)", "model", "grammar"]


def _shown(estimate: dict[str, float], digits: int) -> str:
    return report.plus_minus(estimate["mean"], estimate["error"], f"z.{digits}f")


def _main_lines(r: Results) -> list[list[str]]:
    """Are the samples valid, are the predictions right, and are the samples as varied as the grammar's?"""
    lines = []
    for cut, (low, high) in r["accuracy_interval"].items():
        shown = f"{100 * r['accuracy'][cut]:.2f} ({100 * low:.2f} to {100 * high:.2f})"
        lines.append([f"accuracy at cut {cut}, % (95% interval)", shown, "100"])
    if r["kl_strings"]:
        kl = report.plus_minus(r["kl"], r["kl_error"], "z.5f")
        lines.append([f"KL on {r['kl_strings']} strings, nats a token", kl, "0"])
    lines.append(["entropy, bits", _shown(r["entropy"]["model"], 1), _shown(r["entropy"]["truth"], 1)])
    return lines


def summary(r: Results) -> str:
    """Every measure, as a table."""
    lines = [_HEADING, *_main_lines(r)]
    valid_bits, true_bits = r["entropy"]["valid_under_grammar"], r["entropy"]["truth"]
    lines.append(["bits of valid samples under the grammar", _shown(valid_bits, 1), _shown(true_bits, 1)])
    lines.append(["length", _shown(r["length"]["model"], 1), _shown(r["length"]["truth"], 1)])
    for name, kl in r["kl_by_level"].items():
        place = {"none": "after no boundary", "start": "at the start"}.get(name, f"after a level-{name} boundary")
        lines.append([f"KL {place}", _shown(kl, 5), "0"])
    for level, x in r["marginals"]["by_level"].items():
        lines.append([f"relative gap in p(a, i) at level {level}", f"{x['gap']:.3f}", f"{x['chance']:.3f} by chance"])
    for row in r["birthday"]:
        if row["level"] == 1 and row["samples"]:
            counts = [f"{row[side]['distinct']} ± {row[side]['error']:.0f}" for side in ("model", "truth")]
            below = "whole strings" if row["to_level"] == "tokens" else f"root's expansions to level {row['to_level']}"
            lines.append([f"distinct {below}, of {row['samples']}", *counts])

    text = report.table(lines)
    if r["error_causes"]:
        positions = np.repeat(np.arange(len(r["first_error_counts"])), r["first_error_counts"])
        text += "invalid samples: " + ", ".join(f"{n} {cause}" for cause, n in r["error_causes"].items()) + "\n"
        quartiles = ", ".join(f"{x:.0f}" for x in np.percentile(positions, (25, 50, 75)))
        text += f"quartiles of the first error's position: {quartiles}\n"
    if r["edits"]:
        text += "substitutions needed (samples): " + ", ".join(f"{cost} ({n})" for cost, n in r["edits"].items()) + "\n"
    return text


def _snapshot_table(snapshots: list[Results]) -> str:
    levels = [name for name in snapshots[0]["kl_by_level"] if name.isdigit()]
    lines = [["step", "tokens", "accuracy, %", "KL", *(f"after NT{level}" for level in levels)]]
    for x in snapshots:
        by_level = [f"{x['kl_by_level'][level]['mean']:.5f}" for level in levels]
        lines.append([x["step"], f"{x['tokens']:,}", report.percent(x["accuracy"][0]), f"{x['kl']:.5f}", *by_level])
    return report.table(lines)


def _tidy_scores(r: Results) -> list[Results]:
    """The rows for accuracy and KL, which a snapshot has too."""
    rows = []
    for cut, (low, high) in r["accuracy_interval"].items():
        rows.append({"measure": "accuracy", "cut": cut, "value": r["accuracy"][cut], "low": low, "high": high})
    rows.append({"measure": "kl", "level": "all", "value": r["kl"], "error": r["kl_error"]})
    for level, kl in r["kl_by_level"].items():
        rows.append({"measure": "kl", "level": level, "value": kl["mean"], "error": kl["error"]})
    return rows


def _tidy(r: Results) -> list[Results]:
    """The tables again, with one number to a row."""
    rows = _tidy_scores(r)
    for measure in ("entropy", "length"):
        for side, x in r[measure].items():
            rows.append({"measure": measure, "of": side, "value": x["mean"], "error": x["error"]})
    for level, x in r["marginals"]["by_level"].items():
        rows.append({"measure": "marginal_gap", "of": "model", "level": level, "value": x["gap"]})
        rows.append({"measure": "marginal_gap", "of": "chance", "level": level, "value": x["chance"]})
    for x in r["birthday"]:
        place = {key: x[key] for key in ("level", "symbol", "to_level", "samples")}
        for side in ("model", "truth"):
            counted = {"value": x[side]["distinct"], "error": x[side]["error"]}
            rows.append({"measure": "distinct", "of": side, **place, **counted})
    return rows


# ----------------------------------------------------------------------------------------- figures


def _draw_scorecard(path: Path, title: str, r: Results) -> None:
    """Lengths; where invalid samples went wrong, if any did; and KL by position and by level, if it is known."""
    first_errors = r["first_error_counts"]
    kl = {name: x for name, x in r["kl_by_level"].items() if math.isfinite(x["mean"])}
    panels = 1 + bool(first_errors.sum()) + 2 * bool(kl)
    with report.page(path, title, (2, 2) if panels == 4 else (1, panels), (2.3, 2)) as grid:
        axes = iter(grid.flat)
        ax = next(axes)
        shortest = min(np.flatnonzero(counts)[0] for counts in r["length_counts"].values())
        top = max(map(len, r["length_counts"].values()))
        width = 1 + (top - shortest) // 30
        for side, label in (("model", "model"), ("truth", "grammar")):
            counts = r["length_counts"][side]
            edges = np.arange(shortest, top + width + 1, width) - 0.5
            ax.hist(np.arange(len(counts)), edges, weights=counts, histtype="step", label=label)
        ax.set(xlabel="length", ylabel="strings")
        ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)

        if first_errors.sum():
            ax = next(axes)
            bins = np.arange(0, top + 3 + top // 30, 1 + top // 30) - 0.5
            ax.hist(np.arange(len(first_errors)), bins, weights=first_errors, color="C3")
            ax.set(xlabel="position of the first error", ylabel="invalid samples")
            ax.locator_params(axis="y", integer=True)

        if kl:
            ax = next(axes)
            ax.plot(1 + np.arange(len(r["kl_by_position"])), r["kl_by_position"], linewidth=0.7)
            ax.set(xlabel="position", ylabel="KL, nats a token")
            ax = next(axes)
            ax.bar(list(kl), [x["mean"] for x in kl.values()], yerr=[x["error"] for x in kl.values()])
            ax.set(xlabel="boundary just passed", ylabel="KL, nats a token")


def _draw_marginals(path: Path, title: str, m: Results) -> None:
    """p(a, i) for the 32 commonest symbols, at the positions that 2% of strings reach."""
    shown = np.sort(np.argsort(-m["truth"].sum(1), kind="stable")[:32])
    reached = m["truth"].sum(0)
    width = int((reached >= 0.02 * reached.max()).sum())
    p = m["model"][shown, :width]
    q = m["truth"][shown, :width]
    names = ["level {}: {}".format(*m["rows"][k]) for k in shown]

    title += "\nHow often the token at each position lies under each symbol"
    if len(shown) < len(m["rows"]):
        title += f" (the {len(shown)} commonest of {len(m['rows'])})"
    scale = {"vmin": 0, "vmax": max(p.max(), q.max())}
    panels = [("model", p, scale), ("grammar", q, scale), ("model − grammar", p - q, report.centred(p - q))]
    with report.page(path, title, (1, 3), (2.3, 1.2 + 0.12 * len(shown)), sharey=True) as axes:
        for ax, (name, values, options) in zip(axes[0], panels, strict=True):
            image = report.heat_map(ax, values, names, range(1, width + 1), **options)
            ax.figure.colorbar(image, location="bottom", aspect=25)
            ax.set(title=name, xlabel="position")


def _draw_string(
    path: Path, title: str, tree: list[Any], columns: Sequence[str], string: Array, true: Array, logp: Array | None
) -> None:
    """A string under its tree, and the 12 likeliest columns of the next-token rows under the tokens they predict."""
    shown = np.sort(np.argsort(-true.sum(0), kind="stable")[:12])
    names = [columns[t] for t in shown]
    grey: dict[str, Any] = {"vmin": 0, "vmax": 1, "cmap": "Greys"}
    panels = [("grammar", true, grey)]
    if logp is not None:
        gap = np.exp(logp) - true
        panels += [("model", np.exp(logp), grey), ("difference", gap, report.centred(gap))]

    title += "\nA string under its most probable tree, and the probability of each next token"
    if len(shown) < len(columns):
        title += f" (the {len(shown)} likeliest of {len(columns)})"
    size = (6.9, 0.65 + 0.08 * len(shown))
    ratios = [1.6] + [1] * len(panels)
    seen = 70  # tokens that fit across a page
    with report.page(path, title, (len(ratios), 1), size, sharex=True, height_ratios=ratios) as axes:
        for ax, (name, rows, options) in zip(axes[1:, 0], panels, strict=True):
            rows = rows[: seen + 1, shown]
            image = report.heat_map(ax, rows.T, names, range(1, len(rows) + 1), **options)
            ax.figure.colorbar(image, label=name, pad=0.01, aspect=8)
        report.tree(axes[0, 0], tree, [columns[t] for t in string[:seen]])
        axes[-1, 0].set_xlabel("position" if len(string) <= seen else f"position, in a string of {len(string)}")


def _draw_snapshots(path: Path, title: str, snapshots: list[Results]) -> None:
    tokens = [x["tokens"] for x in snapshots]
    with report.page(path, title, (1, 2), (2.8, 2.2)) as ((left, right),):
        report.curve(left, tokens, [x["kl"] for x in snapshots], color="black", label="all tokens")
        for level in filter(str.isdigit, snapshots[0]["kl_by_level"]):
            kl = [x["kl_by_level"][level] for x in snapshots]
            style = report.level_style(level) | {"label": f"after NT{level}"}
            report.curve(left, tokens, [x["mean"] for x in kl], [x["error"] for x in kl], **style)
        left.set_ylabel("KL, nats a token")
        report.log_scale(left, "y")

        low, high = 100 * np.array([x["accuracy_interval"][0] for x in snapshots]).T
        report.curve(right, tokens, [100 * x["accuracy"][0] for x in snapshots], color="black")
        right.fill_between(tokens, low, high, color="black", alpha=0.2, linewidth=0)
        right.set(ylabel="valid samples, %", ylim=(-3, 103))
        report.token_axis(left)
        report.token_axis(right)
        report.legend(left)


def _draw(s: Settings, g: cfg.Grammar, folder: Path, title: str, r: Results, examples: list[Example]) -> None:
    _draw_scorecard(folder / f"sample.{s.figures}", title, r)
    if r["marginals"]["by_level"]:
        _draw_marginals(folder / f"sample_marginals.{s.figures}", title, r["marginals"])
    if examples:
        string, logp = min(examples, key=lambda example: abs(len(example[0]) - 60))
        (tree,) = exact.parse(g, [string])
        (true,) = exact.next_rows(g, [string])
        _draw_string(folder / f"sample_string.{s.figures}", title, tree or [], g.columns, string, true, logp)


# ------------------------------------------------------------------------------------- the command


def _goes_beyond(s: Settings, run: checkpoint.Run) -> bool:
    """Whether generalise.py has work: the run's data was limited, or the settings ask for other strings."""
    return bool(run.source or s.lengths or s.depths or s.input)


def _judge_file(s: Settings, g: cfg.Grammar, folder: Path) -> Results:
    """Another model's samples, in --input."""
    title = f"{s.input} against {g.name}"
    card = measures.Scorecard(g, s.seed, s.edits)
    examples: list[Example] = []
    errors = list(cfg._beside("generalise").score_file(s, card, examples))
    r = card.results()
    print(title)
    print(report.table([_HEADING, *_main_lines(r)]))

    report._write_lines(folder / "sample_errors.jsonl", errors)
    _draw(s, g, folder, title, r, examples)
    report.conclude(folder / "sample", s, r, _tidy(r), f"{title}\n{summary(r)}")
    return r


def _judge_run(s: Settings, run: checkpoint.Run, folder: Path, lines: Sequence[str]) -> tuple[Results, list[Results]]:
    """A run's results, and its tidy rows. Any `lines` are the strings to test it on."""
    title = f"{run.variant} on {run.g.name}"
    if s.temperature != 1:
        title += f", temperature {s.temperature:g}"
    print(f"{title}, step {run.step}")

    # Measure.
    card = measures.Scorecard(run.g, s.seed, s.edits)
    examples: list[Example] = []
    drawn: list[Array] = []
    given = cfg._beside("generalise")._score_given(run, lines, folder / "sample_strings.jsonl") if s.input else []
    errors = list(score_run(s, run, card, examples, given, drawn))
    r: Results = card.results() | {"step": run.step, "variant": run.variant}
    rows = _tidy(r)
    print(report.table([_HEADING, *_main_lines(r)]))

    # Add what the run or the settings call for.
    tables = []
    if _goes_beyond(s, run):
        more, more_rows, tables = cfg._beside("generalise")._beyond(s, run, drawn, folder, title)
        r |= more
        rows += more_rows
    if s.snapshots:
        r["snapshots"] = _over_training(s, run)
        for x in r["snapshots"]:
            rows += [{"step": x["step"], "tokens": x["tokens"], "of": "snapshot", **row} for row in _tidy_scores(x)]
        tables.append(_snapshot_table(r["snapshots"]))
        _draw_snapshots(folder / f"sample_snapshots.{s.figures}", title, r["snapshots"])
    for table in tables:
        print(table)

    report._write_lines(folder / "sample_errors.jsonl", errors)
    _draw(s, run.g, folder, title, r, examples)
    report.conclude(folder / "sample", s, r, rows, "\n".join([f"{title}, step {run.step}", summary(r), *tables]))
    return r, rows


def judge_one(
    s: Settings, g: cfg.Grammar, run: checkpoint.Run | None, folder: Path, lines: Sequence[str] = ()
) -> Results:
    """Judge a run, perhaps on these `lines` of --input; or without one, the file itself."""
    return _judge_run(s, run, folder, lines)[0] if run else _judge_file(s, g, folder)


def _name(path: str) -> str:
    return Path(path).stem.strip("-") or "stdin"


def _subfolder(s: Settings) -> str:
    """Results on other strings or with another context must not replace the run's own."""
    names = [_name(path) for path in (s.grammar, s.input) if path]
    if s.block_size:
        names.append(f"block{s.block_size}")
    return "on_" + "_".join(names) if names else ""


def sample(s: Settings) -> None:
    if s.input and s.grammar and not s.ckpt:
        _judge_file(s, cfg.load(s.grammar), Path(s.out_dir or f"out/{_name(s.input)}_scores"))
        return

    # Open the runs, and refuse now whatever cannot be done.
    runs = checkpoint.load_all(s.ckpt or ("out/demo",), True, s.model, s.batch_mb)
    lines = list(cfg.read_lines(s.input)) if s.input else []
    judged = []
    for run in runs:
        if s.snapshots:
            checkpoint.require_snapshots(run)
        if s.grammar or s.block_size or _goes_beyond(s, run):
            run = cfg._beside("generalise")._prepared(s, run, lines)
        judged.append(run)

    if s.prompt is not None:
        for run in checkpoint.in_turn(judged, s.device):
            complete_prompt(s, run)
        return

    folders, top = report.folders([run.folder / _subfolder(s) for run in runs], s.out_dir)
    found = []
    for run, folder in zip(checkpoint.in_turn(judged, s.device), folders, strict=True):
        found.append(_judge_run(s, run, folder, lines))
    if len(runs) > 1:
        cfg._beside("figures")._compare_samples(s, top, runs, judged, *zip(*found, strict=True))


def main(argv: Sequence[str] | None = None) -> None:
    configurator.run(Settings, sample, argv)


if __name__ == "__main__":
    main()
