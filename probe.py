"""Section 4: is the parse tree in the hidden states? Linear probes for ancestors and boundaries.

    python probe.py --ckpt out/demo
    python probe.py --ckpt out/demo --layers all --snapshots true
    python probe.py --ckpt out/demo --target belief        regress the exact posterior instead
    python probe.py --ckpt out/a out/b                     runs compared
    python probe.py config/probe_paper.py --ckpt out/cfg3f

At level l, token i has an ancestor s_l(i), and is a boundary, b_l(i) = 1, if it is the last token under it.
Together these give every subtree, and so all that a parser has to find (equation 4.1). E_k is the state at token k.
The probe is equation 4.2, which is linear in the states, since its weights w depend on position alone:

    G_i = sum over heads r and positions k of w[r, i, k] f_r(E_k)

Finding 1 (Figure 4): with all k, G reads the ancestors at every position.
Finding 2 (Figure 5): at a boundary, k = i (diagonal) or i - 1 ... i + 1 (tridiagonal) is enough.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path
from typing import Literal

import numpy as np

from nanocfg import beliefs, cfg, checkpoint, configurator, console, exact, judge, measures
from nanocfg.analysis import adamw_probe, driver, figures, solved_probe, states, tables
from nanocfg.analysis.tables import Row, Table, distinct, pick
from nanocfg.conditional import StringSet

Array = np.ndarray
Mask = Literal["full", "tridiagonal", "diagonal"]


@dataclass(frozen=True)
class Settings(driver.Settings):
    # What to probe
    layers: tuple[str, ...] = ("best", "last")  # best, last, all, or numbers: 0 is the embeddings
    masks: tuple[Mask, ...] = ("full", "tridiagonal", "diagonal")  # any of these three; snapshots take the first
    target: str = "tree"  # the true ancestors and boundaries; or belief or ending, which are regressed
    num_samples: int = 1000  # test strings, which no probe is fitted on
    save: str | None = None  # also write the test strings' hidden states and labels to this .npz

    # How to fit it
    solver: Literal["lbfgs", "adamw"] = "lbfgs"  # lbfgs fixes the weights w and solves for the rest; adamw learns all
    fit_samples: int | None = None  # lbfgs: strings to fit on; by default 2000, or 6000 from width 512
    heads: int | None = None  # adamw: H; by default 8, or 16 for a model of width 512 or more
    position_size: int | None = None  # adamw: d'; by default 4 H
    batch_size: int | None = None  # adamw: strings in a step; by default about 1300 tokens on a CPU, and 60 on a GPU
    max_iters: int = 3000  # adamw: the most steps
    settle: bool = True  # adamw: once accuracy has settled, let the rate fall over half as many steps again
    whiten: bool = False  # decorrelate the states before adamw; lbfgs always does
    learning_rate: float = 0.01  # adamw: it falls linearly to 0 over the last third
    weight_decay: float = 0.001  # adamw: its weight decay

    def __post_init__(self) -> None:
        super().__post_init__()
        configurator.require(self, "num_samples heads position_size batch_size max_iters", 1)
        configurator.require(self, "fit_samples", 10)
        configurator.require(self, "learning_rate weight_decay", 0)
        if self.save and len(self.ckpt) > 1:
            raise configurator.Mistake("--save takes one run at a time")
        if self.target not in ("tree", *beliefs.TARGETS):
            raise configurator.Mistake(f"--target is one of tree, {', '.join(beliefs.TARGETS)}")
        if self.target != "tree" and (self.solver == "adamw" or self.masks != Settings.masks):
            raise configurator.Mistake(f"--target {self.target} is solved on one state: it takes no --masks or adamw")
        for key in "heads position_size batch_size max_iters settle learning_rate weight_decay".split():
            if self.solver == "lbfgs" and getattr(self, key) != getattr(Settings, key):
                raise configurator.Mistake(f"--{key} is a setting of another method: add --solver adamw, or drop it")
        if self.solver == "adamw" and self.fit_samples:
            raise configurator.Mistake("--fit_samples is a setting of --solver lbfgs: adamw always draws fresh strings")


# -------------------------------------------------------------------------------------- the scores

MEASURES = {
    "ancestor": "ancestors at all positions",
    "ancestor_at_boundary": "ancestors at boundaries",
    "boundary": "boundaries: accuracy",
    "precision": "boundaries: precision",
    "recall": "boundaries: recall",
    "fitted_everywhere": "ancestors at boundaries, if fitted on all positions",
}


def tally(labels: cfg.Labels, ancestor: Array, boundary: Array, at_boundary: Array) -> Array:
    """One string's hits and chances, (2, measures, levels), from guesses that are each (levels, tokens).

    `ancestor` guesses s everywhere, and `boundary` guesses b. `at_boundary` guesses s on being told that b = 1.
    """
    s = labels.symbols[1:-1]  # the root and the terminals need no probe
    b = labels.boundaries[1:-1]
    everywhere = np.ones_like(b)
    pairs = [  # in the order of MEASURES
        (ancestor == s, everywhere),
        ((at_boundary == s) & b, b),
        (boundary == b, everywhere),
        (boundary & b, boundary & everywhere),  # a control's guess may be one column wide
        (boundary & b, b),
        ((ancestor == s) & b, b),
    ]
    return np.array(pairs).sum(-1).swapaxes(0, 1)


def scores(tallies: Sequence[Array], **fields: object) -> list[Row]:
    """The share of hits over all tokens. Its error is taken over strings, since the tokens of one are not independent."""
    hits, chances = np.stack(tallies, 1)  # each (strings, measures, levels)
    levels = range(2, 2 + hits.shape[-1])
    rows = []
    for name, means, errors in zip(MEASURES, *measures.ratio(hits, chances), strict=True):
        rows += tables.grid(name, means, errors, level=levels, **fields)
    return rows


# ------------------------------------------------------------------------------------ the controls
# A score means little alone. The floor is the commonest answer, the ceiling is what the grammar itself can tell,
# and in between is the untrained twin: a probe can read much of the tree from the tokens, with no learning at all.


def majority(g: cfg.Grammar, test: judge.Examples, without: StringSet | None, seed: int) -> list[Row]:
    """The scores of always giving each level's commonest answer."""
    seen = cfg.Labels.joined(judge.draw(g, 500, cfg.random_stream(seed, "majority"), without).labels)
    s, b = seen.symbols[1:-1], seen.boundaries[1:-1]  # each (levels, tokens)
    ancestor = np.array([[np.bincount(row, minlength=1).argmax()] for row in s])
    boundary = b.mean(1, keepdims=True) > 0.5
    at_boundary = np.array([[np.bincount(row[ends], minlength=1).argmax()] for row, ends in zip(s, b, strict=True)])
    rows = scores([tally(labels, ancestor, boundary, at_boundary) for labels in test.labels], who="majority")
    return pick(rows, measure=list(MEASURES)[:5])


def best_guesses(g: cfg.Grammar, p: exact.Posterior) -> tuple[Array, Array, Array]:
    """The three guesses of `tally`, by the exact posterior."""
    classes = states.classes(g)
    ancestor = np.array([level[p.ancestor[:, level].argmax(1)] for level in classes])
    boundary = np.array([p.boundary[:, level].sum(1) > 0.5 for level in classes])
    at_boundary = np.array([level[p.boundary[:, level].argmax(1)] for level in classes])
    return ancestor, boundary, at_boundary


def ceiling(g: cfg.Grammar, test: judge.Examples, prefix: bool) -> list[Row]:
    """The scores of those guesses: given the whole string, or given the tokens so far."""
    tallies = []
    for first in range(0, len(test.strings), 200):
        posteriors = exact.posteriors(g, test.strings[first : first + 200], prefix)
        for labels, p in zip(test.labels[first:], posteriors, strict=False):
            tallies.append(tally(labels, *best_guesses(g, p)))
    rows = scores(tallies, who="prefix_ceiling" if prefix else "ceiling")
    return pick(rows, measure=list(MEASURES)[:3])  # precision and recall trade against each other, so have none


def margins(rows: list[Row]) -> list[Row]:
    """What training added: the model's score minus its twin's, with errors as if they were independent."""
    found = []
    for ours, twin in zip(pick(rows, who="model"), pick(rows, who="untrained"), strict=False):
        error = math.hypot(ours.error, twin.error)
        found.append(ours._replace(who="margin", value=ours.value - twin.value, error=error))
    return found


def shortfalls(rows: list[Row]) -> list[str]:
    """A mask contains the narrower ones. If it reads less than they do, its fit has gone wrong."""
    alike = defaultdict(list)
    for row in pick(rows, who=["model", "untrained"], measure=list(MEASURES)[:3]):
        alike[f"{row.who}, layer {row.layer}, {row.measure} at NT{row.level}"].append(row)
    notes = []
    for name, by_mask in alike.items():
        for narrow, wide in combinations(sorted(by_mask, key=lambda row: solved_probe.MASKS.index(row.case)), 2):
            gap = narrow.value - wide.value
            if gap > max(2 * math.hypot(narrow.error, wide.error), 0.001):
                notes.append(f"The probe has not converged: {name}: {wide.case} is {100 * gap:.1f} below {narrow.case}")
    return notes


# --------------------------------------------------------------------------------- the measurement


def named_layers(names: Sequence[str], run: checkpoint.Run) -> tuple[list[int], bool]:
    """The layers that --layers names, and whether it asks for the best one too."""
    depth = run.gpt.state_shape[0] - 1
    choices = {str(layer): [layer] for layer in range(depth + 1)}
    choices |= {"all": list(range(depth + 1)), "last": [depth], "-1": [depth], "best": []}
    words = " ".join(names).replace(",", " ").split()
    if not words or set(words) - choices.keys():
        raise configurator.Mistake(f"--layers takes best, last, all, or numbers from 0 to {depth}")
    return sorted({layer for word in words for layer in choices[word]}), "best" in words


def chosen_layers(s: Settings, run: checkpoint.Run, without: StringSet | None) -> tuple[list[int], int | None]:
    """The layers to probe, and which is the best if that is asked for. The paper reads the last."""
    layers, with_best = named_layers(s.layers, run)
    if not with_best or (layers and run.is_snapshot):
        return layers, None

    # The best is the one whose diagonal probe errs least at boundaries. No test string has a say in that.
    fit = judge.draw(run.g, min(400, s.fit_samples or 400), cfg.random_stream(s.seed, "best layer"), without)
    errors = solved_probe.errors_by_layer(run, fit, s.seed)
    best = min(reversed(range(len(errors))), key=errors.__getitem__)  # a tie goes to the later layer
    return sorted({*layers, best}), best


def fit_samples(s: Settings, run: checkpoint.Run) -> int:
    return s.fit_samples or (6000 if run.gpt.state_shape[1] >= 512 else 2000)


def probed(
    s: Settings, run: checkpoint.Run, layers: list[int], test: judge.Examples, without: StringSet | None, who: str
) -> list[Row]:
    """Fit a probe for each layer and mask on fresh strings, and score it on the test strings."""
    if s.solver == "lbfgs":
        fit = judge.draw(run.g, fit_samples(s, run), cfg.random_stream(s.seed, "probe"), without)
        guesses = solved_probe.guesses(run, fit, layers, s.masks, test.strings, s.seed)
    else:
        guesses = adamw_probe.guesses(s, run, layers, s.masks, test, without)
    tallies = defaultdict(list)
    for layer, mask, k, guess in guesses:
        tallies[layer, mask].append(tally(test.labels[k], *guess))
    return [row for (layer, mask), found in tallies.items() for row in scores(found, who=who, case=mask, layer=layer)]


def measure(s: Settings, run: checkpoint.Run) -> driver.Result:
    g = run.g
    test = judge.test_strings(run, s.num_samples, cfg.random_stream(s.seed, "test"))
    without = judge.kept_from_fit(g, test.strings)
    layers, best = chosen_layers(s, run, without)
    if run.is_snapshot:  # one of many, so one layer and one mask
        return driver.Result(probed(replace(s, masks=s.masks[:1]), run, layers[-1:], test, without, "model"))
    if s.save:  # the best layer is our choice, so it is saved only if it is asked for
        states.save(Path(s.save), run, layers[-1:] if s.layers is Settings.layers else layers, test)

    # The model and its untrained twin get the same probes, on the same strings.
    rows = []
    for who, subject in run.with_twin().items():
        rows += probed(s, subject, layers, test, without, who)
    rows += margins(rows) + majority(g, test, without, s.seed)
    if g.layered:
        rows += ceiling(g, test, prefix=False) + ceiling(g, test, prefix=True)
    result = driver.Result(rows, {"best_layer": best}, notes=shortfalls(rows))
    result.caveat = "" if without else judge.FITTED_ON_TEST

    # An encoder has no sample.py to say how well it has learned.
    if not run.gpt.config.causal and (scorer := judge.masked_scorer(run, min(200, s.num_samples), s.seed)):
        kl, error, floor = scorer().values()
        result.rows += [Row("masked_kl", kl, error), Row("masked_floor", floor, who="grammar")]
        result.notes.append(f"At masked tokens its KL is {kl:.4f} ± {error:.4f}, over a floor of {floor:.4f}")
    return result


def measure_beliefs(s: Settings, run: checkpoint.Run) -> driver.Result:
    """Not in the paper: see beliefs.py. A regression is cheap, so by default it takes every layer."""
    test = judge.test_strings(run, s.num_samples, cfg.random_stream(s.seed, "test"))
    without = judge.kept_from_fit(run.g, test.strings)
    layers = list(range(run.gpt.state_shape[0])) if s.layers is Settings.layers else chosen_layers(s, run, without)[0]
    if s.save and not run.is_snapshot:
        states.save(Path(s.save), run, layers, test)
    enough = max(500, math.ceil(200 * run.gpt.state_shape[1] / run.g.mean_length))  # 200 tokens for each weight
    fit = judge.draw(run.g, s.fit_samples or enough, cfg.random_stream(s.seed, "probe"), without)
    result = beliefs.measure(run, beliefs.TARGETS[s.target], layers, fit.strings, test.strings)
    result.caveat = "" if without else judge.FITTED_ON_TEST
    return result


def check(s: Settings, run: checkpoint.Run) -> None:
    judge.require_levels(run.g)
    judge.check_layer_0(run)
    layers, with_best = named_layers(s.layers, run)
    if s.target != "tree" and not run.g.layered:
        raise configurator.Mistake(f"beliefs are by level, and {run.g.name} has no levels")
    if run.g.layered:
        cfg.warn_if_slow(run.g, 5 * s.num_samples, "lower --num_samples")  # for the ceilings
    if s.solver == "adamw":
        console.say("note: AdamW can stop far short of what a linear probe reads: check a low figure with the defaults")
    elif s.target == "tree":
        size = solved_probe.memory(run, fit_samples(s, run), len(layers) + with_best, s.masks)
        console.say(f"probing {run.folder} needs about {size / 1e9:.1f} GB of tensors")


# ---------------------------------------------------------------------------------- what is shown


def findings(rows: list[Row]) -> list[Table]:
    """Figure 4 by the first mask, and Figure 5 by each of the others. The baselines have no mask, and stand in all."""
    masks = distinct(rows, "case")
    found = []
    for key, mask in [("ancestor", masks[0]), *(("ancestor_at_boundary", mask) for mask in masks[1:] or masks)]:
        some = [row._replace(case=None) for row in pick(rows, measure=key, case=[mask, None])]
        found.append(Table(f"{MEASURES[key]}, {mask}", some, "%", 1))
    return found


def only(tables: list[Table], **wanted: object) -> list[Table]:
    return [table._replace(rows=pick(table.rows, **wanted)) for table in tables]


def all_tables(rows: list[Row]) -> list[Table]:
    return [Table(title, pick(rows, measure=key), "%", 1) for key, title in MEASURES.items()]


def headline(rows: list[Row]) -> list[Table]:
    """The findings at the highest layer probed, whose number may differ from run to run."""
    top = pick(rows, who=["model", "untrained"], layer=max(distinct(rows, "layer")))
    return findings([row._replace(layer=None) for row in top])


def summary(result: driver.Result) -> str:
    shown = only(findings(result.rows)[:2], who=["model", "untrained", "majority"])
    best = result.details["best_layer"]
    return tables.text(shown) + ("" if best is None else f"The best layer is {best}; ± is one standard error\n")


def draw(page: figures.Page, result: driver.Result) -> None:
    layers = distinct(result.rows, "layer")
    main = only(findings(result.rows), layer=[None, result.details["best_layer"], max(layers)])
    figures.points(page, only(main, who=["model", "untrained", "majority", "ceiling"]))
    figures.points(page.also("_margin", "The model's accuracy minus its twin's"), only(main, who="margin"))
    if len(layers) > 2:
        by_layer = only(findings(result.rows), who=["model", "untrained"])
        figures.curves(page.also("_layers"), [table._replace(across="layer") for table in by_layer])


def probe(s: Settings) -> None:
    stage = driver.Stage("probe", measure, all_tables, headline, summary, draw, check, takes_encoders=True)
    if s.target != "tree":
        shown = (beliefs.all_tables, beliefs.headline, beliefs.summary, beliefs.draw)
        stage = driver.Stage(f"probe_{s.target}", measure_beliefs, *shown, check, takes_encoders=True)
    stage.run(s)


def main(argv: Sequence[str] | None = None) -> None:
    configurator.run(Settings, probe, argv)


if __name__ == "__main__":
    main()
