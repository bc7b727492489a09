"""Can a model finish a prefix that has errors in it, and does training on perturbed strings help?

    python robust.py --ckpt out/clean out/gamma0.1 out/gamma0.5 --ideal true

A completion is right if the clean prefix followed by it is in the language.
"""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

if TYPE_CHECKING or not __package__:
    import cfg, checkpoint, configurator, data, exact, figures, judge, measures, model, report
else:
    from . import cfg, checkpoint, configurator, data, exact, figures, judge, measures, model, report


@dataclass(frozen=True)
class Settings:
    ckpt: tuple[str, ...] = ("out/demo",)  # one run, or several to compare
    num_samples: int = 500  # for each kind of prefix and each temperature
    cut: int | None = None  # the prefix's length; by default 50, or less on a short grammar
    noise: float = 0.15  # the chance that a token of a corrupted prefix is redrawn
    temperatures: tuple[float, ...] = (0.1, 0.2, 1.0)  # of generation
    out_dir: str | None = None  # for the results; by default each run's folder, and the first's for the figure
    seed: int = 0  # for prefixes, errors and samples
    device: str = "auto"  # cpu, cuda or mps
    batch_mb: float | None = None  # memory for one batch; by default 200 on a CPU, and a quarter of a GPU's
    model: tuple[str, ...] = ()  # where a run's own class is, as my_net.py:Net; needed once for a run from elsewhere
    ideal: bool = False  # also score the exact predictor of each run's training data, on the same prefixes
    figures: report.Format = "png"  # the format of the figures

    def __post_init__(self) -> None:
        configurator.require(self, "batch_mb", 1)
        configurator.require(self, "num_samples cut", 1)
        configurator.require(self, "temperatures seed", 0)
        configurator.require(self, "noise", 0, 1)


Array = np.ndarray
Results = dict[str, Any]
_PREFIXES = {"none": "no prefix", "clean": "clean prefix", "corrupted": "corrupted prefix"}
_IDEAL = "ideal predictor"
_zeros = partial(torch.zeros, dtype=torch.float64)

# --------------------------------------------------------------------------------------- measuring


def _prefixes(s: Settings, g: cfg.Grammar) -> tuple[dict[str, list[Array]], np.random.Generator]:
    """The prefixes of each kind, and the random stream that goes on from them."""
    rng = data.random_stream(s.seed, "robust")
    cut = s.cut or judge.default_cut(g)
    clean = [string[:cut] for string in cfg.sample(g, s.num_samples, rng, cfg.MAX_LENGTH)]
    corrupted = [data.randomise(prefix, g, s.noise, rng) for prefix in clean]
    return {"none": [prefix[:0] for prefix in clean], "clean": clean, "corrupted": corrupted}, rng


def _scores(s: Settings, run: checkpoint.Run, prompts: dict[str, list[Array]], rng: np.random.Generator) -> Results:
    limit = judge.length_limit(run.g)
    accuracy: Results = {kind: {} for kind in prompts}
    interval: Results = {kind: {} for kind in prompts}
    for kind, temperature in tqdm(list(product(prompts, s.temperatures)), leave=False, disable=None):
        samples = judge.complete(run, prompts[kind], limit, temperature, rng)
        restored = []  # each completion after the clean prefix
        for prefix, prompt, string in zip(prompts["clean"], prompts[kind], samples.strings, strict=True):
            restored.append(np.concatenate([prefix[: len(prompt)], string[len(prompt) :]]))
        hits = int(samples._replace(strings=restored).correct(run.g).sum())
        accuracy[kind][temperature] = hits / s.num_samples
        interval[kind][temperature] = measures.interval(hits, s.num_samples)
    return {"accuracy": accuracy, "accuracy_interval": interval}


def measure(s: Settings, run: checkpoint.Run) -> Results:
    """Accuracy and its interval, as prefix -> temperature -> value. All runs on a grammar get the same prefixes."""
    g = run.g
    cut = s.cut or judge.default_cut(g)
    gamma = run.settings.get("gamma", 0.0)
    r: Results = {"grammar": g.name, "variant": run.variant, "step": run.step, "cut": cut, "gamma": gamma}
    r["perturb"] = run.settings["perturb"] if gamma else "clean"

    prompts, rng = _prefixes(s, g)
    r |= _scores(s, run, prompts, rng)
    r["unchanged_prefixes"] = np.mean(list(map(np.array_equal, prompts["clean"], prompts["corrupted"])))
    if gamma:  # an error can leave a string valid, so fewer than gamma of the training strings are invalid
        still_valid = cfg.valid(g, data.perturbed(g, r["perturb"], 2000, rng)).mean()
        r["invalid_in_training"] = gamma * float(1 - still_valid)
    return r


def _measure_ideal(s: Settings, g: cfg.Grammar, perturb: str, gamma: float) -> Results:
    """The same scores for the ideal predictor. It has none for corrupted prefixes if its data rules some out."""
    source = _training_grammar(g, perturb, gamma)
    ideal = checkpoint.Run(g, data.Vocabulary.compact(g), _Ideal(source), {}, 0, [], batch_mb=s.batch_mb)
    prompts, rng = _prefixes(s, g)

    corrupted = prompts["corrupted"]
    rows = exact.next_rows(source, corrupted)  # they stop where a prefix becomes impossible
    impossible = np.mean([len(found) <= len(x) for found, x in zip(rows, corrupted, strict=True)])
    if impossible:
        del prompts["corrupted"]

    r = _scores(s, ideal, prompts, rng)
    r["accuracy"].setdefault("corrupted", dict.fromkeys(s.temperatures, math.nan))
    r["accuracy_interval"].setdefault("corrupted", dict.fromkeys(s.temperatures, (math.nan, math.nan)))
    return r | {"impossible_prefixes": impossible}


# ----------------------------------------------------------------------------- the ideal predictor
# Data with errors in it comes from a PCFG too, and the best model of that data gives that grammar's next-token rows.
# exact.next_rows would parse the whole prefix again for each token drawn. So this chart grows by a column instead.
# With α the start of a right side, and j tokens read:
#
#     inside[i, j, α B] = sum over k of inside[i, k, α] * inside[k, j, B]                                  _Level.read
#     ahead[j, B]       = sum over i, A, α of ahead[i, A] * inside[i, j, α] * p(A -> α B ...)              _Level.predict
#
# ahead[j, B] is the probability of the j tokens and then the start of a B. For the terminals that is the next row.


def _training_grammar(g: cfg.Grammar, perturb: str, gamma: float) -> cfg.Grammar:
    """The grammar of a run's data. Its root chooses between a clean copy of g and a perturbed one."""
    if not gamma:
        return g
    bags = g.bags or {t: {t: 1.0} for t in g.terminals}
    if perturb == "terminal":  # to redraw tokens is to put every token in every bag
        rate = data.NOISE[perturb]
        stray = rate / len(g.tokens)
        noisy = g.rules, {t: {x: stray + (1 - rate) * bag.get(x, 0) for x in g.tokens} for t, bag in bags.items()}
    else:
        noisy = data._with_swaps(g, perturb).rules, bags

    # A digit after each symbol keeps the copies apart.
    both_rules: cfg.Rules = {"root": {}}
    both_bags: dict[str, dict[str, float]] = {}
    for digit, share, (its_rules, its_bags) in (("0", 1 - gamma, (g.rules, bags)), ("1", gamma, noisy)):
        if not share:
            continue
        for a, sides in its_rules.items():
            both_rules[a + digit] = {tuple(b + digit for b in rhs): p for rhs, p in sides.items()}
        both_rules["root"] |= {rhs: share * p for rhs, p in both_rules[g.start + digit].items()}
        both_bags |= {t + digit: bag for t, bag in its_bags.items()}
    return cfg.Grammar(both_rules, "root", both_bags, g.name)


class _Level:
    """The rules of one level. Its part of the chart is in a cache's `store`, under (self, name).

    No subtree of this level is longer than `width`, so position i is kept in slot i % width. What a slot held before
    does no harm: it could only be part of a longer subtree.
    """

    def __init__(self, g: cfg.Grammar, level: int, longest: Array) -> None:
        heads = np.flatnonzero(g.level == level).tolist()
        below = np.flatnonzero(g.level == level + 1).tolist()
        self.width = 1 if level == 1 else int(longest[heads].max())  # the root starts at 0 alone
        self.width_below = int(longest[below].max())
        rules = []
        for k in np.flatnonzero(g.level[g.lhs] == level):
            rules.append((heads.index(g.lhs[k]), tuple(map(below.index, g.rhs[k])), g.prob[k]))

        # A node is the start of a right side. Those that can go on come first, from the empty one.
        unfinished = sorted({rhs[:n] for _, rhs, _ in rules for n in range(len(rhs))})
        nodes = list(dict.fromkeys([*unfinished, *(rhs for _, rhs, _ in rules)]))
        number = {node: k for k, node in enumerate(nodes)}
        self.unfinished = len(unfinished)
        self.parent = torch.tensor([number[node[:-1]] for node in nodes])  # (nodes,) α, for the node α B
        self.last = torch.tensor([node[-1] if node else len(below) for node in nodes])  # (nodes,) B; none if empty

        self.ends = _zeros(len(heads), len(nodes))  # p(A -> α)
        self.goes_on = _zeros(len(heads), len(unfinished), len(below))  # p(A -> α B ...)
        for a, rhs, p in rules:
            self.ends[a, number[rhs]] = p
            for n, b in enumerate(rhs):
                self.goes_on[a, number[rhs[:n]], b] += p

    def begin(self, store: dict[Any, Tensor], B: int) -> None:
        store[self, "inside"] = _zeros(B, self.width_below, self.unfinished, self.width)  # (B, end, node, start)
        store[self, "ahead"] = _zeros(B, len(self.ends), self.width)  # (B, symbol, start)

    def read(self, store: dict[Any, Tensor], j: int, below: Tensor) -> Tensor:
        """From the subtrees one level down that end at j, ours: each (B, symbols, start)."""
        inside = store[self, "inside"]
        B, nodes = len(below), len(self.parent)

        # Most of them have probability 0, so sum over the others alone.
        weights = F.pad(below, (0, 0, 0, 1))[:, self.last]  # (B, nodes, k)
        string, node, k = weights.nonzero(as_tuple=True)
        terms = (string * self.width_below + k) * self.unfinished + self.parent[node]
        firsts = torch.searchsorted(string * nodes + node, torch.arange(B * nodes))  # where each sum's terms begin
        table = inside.view(-1, self.width)
        sums = F.embedding_bag(terms, table, firsts, mode="sum", per_sample_weights=weights[string, node, k])

        column = sums.view(B, nodes, self.width)
        inside[:, j % self.width_below] = column[:, : self.unfinished]
        return self.ends @ column

    def predict(self, store: dict[Any, Tensor], j: int, above: Tensor | None) -> Tensor:
        """From `ahead` at j for our symbols, the same one level down: each (B, symbols)."""
        ahead = store[self, "ahead"]
        column = store[self, "inside"][:, j % self.width_below]  # (B, nodes, start)
        if above is not None:
            ahead[:, :, j % self.width] = above
            column[:, 0, j % self.width] = above.any(1)  # the empty node, where a subtree can start
        reached = ahead @ column.mT  # (B, symbols, nodes)
        return reached.flatten(1) @ self.goes_on.flatten(0, 1)


class _Ideal(model.LanguageModel):
    """A layered grammar as a model that generates, with the compact vocabulary. Its cache is the chart."""

    device = torch.device("cpu")

    def __init__(self, g: cfg.Grammar) -> None:
        super().__init__()
        longest = np.where(np.arange(len(g.symbols)) < g.root, 1, 0)  # (symbols,) the most tokens under each
        for a, rhs in zip(g.lhs[::-1], g.rhs[::-1], strict=True):
            longest[a] = max(longest[a], longest[rhs].sum())
        self.levels = [_Level(g, level, longest) for level in range(1, g.levels)]
        self.emission = torch.from_numpy(g.emission if g.bags else np.eye(g.root))[1:]  # (terminals, columns)

        # Batches are sized by a GPT's keys and values. So this is the shape of a GPT that needs as much memory.
        block_size = int(longest[g.root]) + 2
        entries = sum(level.width_below * level.unfinished * level.width for level in self.levels)
        self.config = model.GPTConfig(len(g.columns) + 1, block_size, 1, 1, math.ceil(entries / block_size))

    def _next_logits(self, idx: Tensor, cache: model.Cache) -> Tensor:
        for tokens in idx.T:
            self._read(tokens, cache.length, cache.store)
            cache.length += 1
        return F.pad(cache.store["row"], (0, 1)).log()  # BOS never comes next

    def _read(self, tokens: Tensor, j: int, store: dict[Any, Tensor]) -> None:
        """Take each string's token j, and store the row that follows it. Token 0 is BOS."""
        B = len(tokens)
        ahead: Any = None

        # Go up, to the subtrees that end here.
        if j == 0:
            for level in self.levels:
                level.begin(store, B)
            subtrees = _zeros(B, 1, 1)
            ahead = _zeros(B, 1) + 1  # the root
        else:
            chance = store["row"].gather(1, tokens[:, None])  # (B, 1)
            scale = torch.where(chance > 0, 1 / chance, 0)  # the prefix keeps probability 1, and never underflows
            subtrees = (self.emission.T[tokens] * scale)[..., None]  # (B, terminals, 1)
            for level in reversed(self.levels):
                subtrees = level.read(store, j, subtrees)

        # Go down, to the terminals that can come next.
        for level in self.levels:
            ahead = level.predict(store, j, ahead)
        row = ahead @ self.emission  # (B, columns)
        row[:, 0] = subtrees[:, 0, 0]  # EOS follows a whole tree
        row[~row.any(1), 0] = 1  # and a prefix that is impossible
        store["row"] = row


# ------------------------------------------------------------------------------ tables and figures


def _over_seeds(label: str, runs: list[Results]) -> Results:
    """One column from a group's results. With several seeds, its intervals are the mean ± their spread."""
    r = copy.deepcopy(runs[0])
    r["seeds"] = len(runs)
    r["model"] = label
    for kind, by_temperature in r["accuracy"].items() if len(runs) > 1 else ():
        for temperature in by_temperature:
            mean, spread = figures.spread([other["accuracy"][kind][temperature] for other in runs])
            by_temperature[temperature] = mean
            r["accuracy_interval"][kind][temperature] = (mean - spread, mean + spread)
    return r


def _columns(s: Settings, runs: Sequence[checkpoint.Run], results: list[Results]) -> list[tuple[str, Results]]:
    """A heading and results for each group of seeds, and then for each different ideal predictor."""
    groups = figures.groups(runs)
    data_aside = [{k: x for k, x in group.settings.items() if k not in ("gamma", "perturb")} for group in groups]
    labels = figures.labels([group._replace(settings=rest) for group, rest in zip(groups, data_aside, strict=True)])
    several_grammars = len({group.grammar for group in groups}) > 1

    columns = []
    ideals = {}
    for group, label in zip(groups, labels, strict=True):
        heading = " ".join(s.ckpt[k] for k in group.members)
        column = _over_seeds(label, [results[k] for k in group.members])
        column["folders"] = [runs[k].folder.resolve().name for k in group.members]
        columns.append((heading, column))
        r = results[group.members[0]]
        if "ideal" in r:
            name = f"{_IDEAL} on {group.grammar}" if several_grammars else _IDEAL
            ideals[name, r["perturb"], r["gamma"]] = (name, r | r["ideal"] | {"model": name})
    return columns + list(ideals.values())


def _tidy(r: Results) -> list[Results]:
    rows = []
    for who, found in (("model", r), ("ideal", r.get("ideal", {}))):
        for kind, by_temperature in found.get("accuracy", {}).items():
            for temperature, value in by_temperature.items():
                low, high = found["accuracy_interval"][kind][temperature]
                row = {"step": r["step"], "perturb": r["perturb"], "gamma": r["gamma"], "who": who, "prefix": kind}
                rows.append(row | {"temperature": temperature, "low": low, "high": high, "value": value})
    return rows


def _error(r: Results, kind: str, temperature: float) -> str:
    low, high = 100 * np.array(r["accuracy_interval"][kind][temperature])
    if math.isnan(low):
        return ""
    return f"± {(high - low) / 2:.1f}" if r.get("seeds", 1) > 1 else f"{low:.1f} to {high:.1f}"


def _data(r: Results) -> str:
    return f"{r['perturb']}, γ = {r['gamma']:g}" if r["gamma"] else r["perturb"]


def _notes(s: Settings, runs: list[Results]) -> str:
    lines = []
    for cut, unchanged in dict.fromkeys((r["cut"], r["unchanged_prefixes"]) for r in runs):
        lines.append(f"prefixes have {cut} tokens; {unchanged:.1%} of the corrupted ones came through unchanged")
    for r in runs:
        if share := r.get("impossible_prefixes"):
            lines.append(
                f"no score for the {r['model']} ({_data(r)}): {share:.1%} of corrupted prefixes are impossible"
            )

    # If the runs differ in more than their data, say how.
    named = [(heading, r.get("model", heading)) for heading, r in zip(s.ckpt, runs, strict=True)]
    models = {heading: name for heading, name in named if name != heading}
    if len(set(models.values())) > 1:
        lines += [f"{heading}: {name}" for heading, name in models.items()]
    return "".join(line + "\n" for line in lines)


def show(folder: Path, s: Settings, runs: list[Results]) -> None:
    """Print the accuracies, write them with their intervals, and draw them. `s.ckpt` has a heading for each result."""
    cells = list(product(runs[0]["accuracy"], s.temperatures))
    names = [f"{_PREFIXES[kind]}, τ = {t:g}" for kind, t in cells]
    grid = 100 * np.array([[r["accuracy"][kind][t] for r in runs] for kind, t in cells])  # (cells, runs)
    errors = np.array([[_error(r, *cell) for r in runs] for cell in cells], object)

    brief = [["accuracy, %", *s.ckpt], ["trained on", *map(_data, runs)]]
    full = [["accuracy, % (95% interval)", *s.ckpt], brief[1]]
    for name, values, texts in zip(names, grid, errors, strict=True):
        shown = [report.percent(value / 100) for value in values]
        brief.append([name, *shown])
        full.append([name, *(f"{x} ({text})" if text else x for x, text in zip(shown, texts, strict=True))])
    notes = _notes(s, runs)
    spread = figures.SPREAD + "\n" if any(r.get("seeds", 1) > 1 for r in runs) else ""
    print(report.table(brief) + notes, end="")

    _draw_robustness(folder / f"robust.{s.figures}", runs, names, grid, errors)
    if len({r["gamma"] for r in runs}) > 1:
        _draw_by_gamma(folder / f"robust_gamma.{s.figures}", runs)
    (folder / "robust.txt").write_text(report.table(full) + notes + spread, encoding="utf-8")
    report.say(f"the intervals are in {folder / 'robust.txt'}; the figures are {folder / 'robust'}*.{s.figures}")


def _model(r: Results) -> str:
    return str(r.get("model", r["variant"]))


def _short_names(runs: Sequence[Results]) -> tuple[dict[str, str], str]:
    """A short name for each model, and the lines of a title that explain the letters: by settings or by folders."""
    models = dict.fromkeys(map(_model, runs))
    names = {name: "ideal" if name == _IDEAL else name for name in models}
    too_long = [name for name in models if len(names[name]) > 10]
    key = ""
    for k, name in enumerate(too_long):
        names[name] = chr(ord("A") + k)
        folders = [folder for r in runs if r.get("model") == name for folder in r.get("folders", ())]
        key += f"\n{names[name]}: {', '.join(folders) if folders and len(name) > 40 else name}"
    return names, key


def _along_gamma(ax: Any, runs: Sequence[Results], kind: str, temperature: float, **style: Any) -> None:
    """Accuracy against γ, with a bar for its interval."""
    runs = sorted(runs, key=lambda r: r["gamma"])
    accuracy = 100 * np.array([r["accuracy"][kind][temperature] for r in runs])
    interval = 100 * np.array([r["accuracy_interval"][kind][temperature] for r in runs]).T  # (2, runs)
    ax.errorbar([r["gamma"] for r in runs], accuracy, np.abs(interval - accuracy), elinewidth=0.6, **style)
    ax.set(xlabel="γ, the share of perturbed strings", ylim=(-4, 104))


def _series(runs: Sequence[Results]) -> dict[tuple[str, str], list[Results]]:
    """The results for each kind of error and each model. A clean run is γ = 0 of every kind."""
    kinds = dict.fromkeys(r["perturb"] for r in runs if r["gamma"]) or ["clean"]
    found: dict[tuple[str, str], list[Results]] = {}
    for kind, r in product(kinds, runs):
        if r["perturb"] in (kind, "clean"):
            found.setdefault((kind, _model(r)), []).append(r)
    return found


def _draw_robustness(path: Path, runs: Sequence[Results], rows: Sequence[str], grid: Array, intervals: Array) -> None:
    """Accuracies in % and their errors as text, each (rows, runs)."""
    names, key = _short_names(runs)
    grammars = ", ".join(dict.fromkeys(r["grammar"] for r in runs))
    below = "its 95% interval" + (", or ± between seeds" if any(r.get("seeds", 1) > 1 for r in runs) else "")
    columns = [names[_model(r)] + "\n" + _data(r).replace(", ", "\n") for r in runs]
    size = (1.5 + 0.75 * len(runs), 0.7 + 0.3 * len(rows))
    with report.page(path, f"Accuracy on {grammars} in %, over {below}{key}", (1, 1), size) as ((ax,),):
        report.heat_map(ax, grid, rows, columns, ".1f", notes="\n" + intervals, vmin=0, vmax=100)
        ax.set_xticks(range(len(columns)), columns)
        ax.set_xlabel("model and training data")


def _draw_by_gamma(path: Path, runs: Sequence[Results]) -> None:
    """A row of panels for each kind of error. With no prefix at τ = 1, a model should be as valid as its data."""
    names, key = _short_names(runs)
    series = _series(runs)
    perturbs = list(dict.fromkeys(perturb for perturb, _ in series))
    grammars = ", ".join(dict.fromkeys(r["grammar"] for r in runs))
    with report.page(path, f"Accuracy on {grammars}{key}", (len(perturbs), 3), (2.3, 2.0), sharey=True) as axes:
        for (perturb, name), alike in series.items():
            row = axes[perturbs.index(perturb)]
            look = {"marker": "os^vD"[list(names).index(name) % 5]}
            if name.startswith(_IDEAL):
                look |= {"linestyle": "--", "markerfacecolor": "white"}
            for ax, kind in zip(row, _PREFIXES, strict=True):
                for k, temperature in enumerate(runs[0]["accuracy"][kind]):
                    label = f"{names[name]}, τ = {temperature:g}"
                    _along_gamma(ax, alike, kind, temperature, label=label, color=f"C{k}", **look)
                ax.set_title(_PREFIXES[kind])
            row[0].set_ylabel(f"accuracy, %\n({perturb} errors)")

        for row, perturb in zip(axes, perturbs, strict=True):
            alike = [r for r in runs if r["perturb"] in (perturb, "clean")]
            valid = [100 * (1 - r.get("invalid_in_training", 0)) for r in alike]
            row[0].plot([r["gamma"] for r in alike], valid, "kx", zorder=3, label="valid training strings")
        report.legend(axes[0, 0])


def robust(s: Settings) -> None:
    runs = checkpoint.load_all(s.ckpt, True, s.model, s.batch_mb)
    for run in runs:
        if s.ideal and not run.g.layered:
            raise configurator.Mistake(f"the {_IDEAL} needs a layered grammar, and {run.g.name} is not: drop --ideal")

    folders, top = report.folders([run.folder for run in runs], s.out_dir)
    results = []
    ideals: dict[tuple[str, str, float], Results] = {}  # runs on the same data share one
    for run, folder in zip(checkpoint.in_turn(runs, s.device), folders, strict=True):
        r = measure(s, run)
        if s.ideal:
            key = (cfg.to_text(run.g), r["perturb"], r["gamma"])
            if key not in ideals:
                ideals[key] = _measure_ideal(s, run.g, r["perturb"], r["gamma"])
            r["ideal"] = ideals[key]
        report.write_json(folder / "robust.json", s, r)
        report.write_tidy(folder / "robust.csv", _tidy(r))
        results.append(r)

    headings, columns = zip(*_columns(s, runs, results), strict=True)
    show(top, replace(s, ckpt=headings), list(columns))
    if len(runs) > 1:
        figures.write_runs(top / "robust_runs.csv", runs, [_tidy(r) for r in results])
    if len({r["gamma"] for r in results}) == 1:  # the runs may differ in another number
        panels: Results = {
            f"accuracy, % ({name})": [{f"τ = {t:g}": 100 * x for t, x in r["accuracy"][kind].items()} for r in results]
            for kind, name in _PREFIXES.items()
        }
        figures.sweep(top / f"robust_sweep.{s.figures}", "Completing a prefix", runs, panels)


def main(argv: Sequence[str] | None = None) -> None:
    configurator.run(Settings, robust, argv)


if __name__ == "__main__":
    main()
