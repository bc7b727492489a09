"""Section 3's report on a model, ours or anyone's, summed a chunk of strings at a time.

card = measures.Scorecard(g)
card.add_samples(strings)                  # what the model generated
card.add_rows(true_strings, log_probs)     # what it predicts on strings drawn from the grammar
card.results()
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING or not __package__:
    import cfg, data, exact, judge
else:
    from . import cfg, data, exact, judge

Array = np.ndarray


def added(total: Array, values: Array) -> Array:
    """The sum of two arrays whose last axes differ in length, as if both went on with zeros."""
    longer, shorter = sorted((total, values), key=lambda x: -x.shape[-1])
    longer = longer.astype(float)
    longer[..., : shorter.shape[-1]] += shorter
    return longer


def fingerprints(symbols: Array, group: Array) -> Array:
    """A 64-bit hash of each run of symbols with the same `group`, which ascends."""
    firsts = np.flatnonzero(np.diff(group, prepend=-1))
    place = np.arange(len(group)) - np.repeat(firsts, np.diff(firsts, append=len(group)))
    x = (symbols.astype(np.uint64) << np.uint64(32)) + place.astype(np.uint64)
    for _ in range(3):  # multiply and fold, so that a sum of these depends on the order too
        x *= np.uint64(0x9E3779B97F4A7C15)
        x ^= x >> np.uint64(31)
    return np.add.reduceat(x, firsts)


class Census:
    """What the most probable trees of some valid strings hold."""

    def __init__(self, g: cfg.Grammar) -> None:
        self.g, self.strings = g, 0
        self.expansions: dict[tuple[int, int], list[int]] = defaultdict(list)  # (symbol, deeper level) -> hashes
        self.places: dict[tuple[int, int], Array] = defaultdict(
            lambda: np.zeros(0)
        )  # (level, symbol) -> count by position

    def add(self, strings: Sequence[Array], parsed: Sequence[cfg.Labels]) -> None:
        g, lengths = self.g, np.array([len(string) for string in strings], int)
        self.strings += len(strings)
        if not g.layered or g.bags:  # whole strings, as the tokens show them
            self.expansions[g.root, 0] += [hash(tuple(string.tolist())) for string in strings]
        if not lengths.sum():
            return
        symbols, _, ends, _ = (np.concatenate(parts, -1) for parts in zip(*parsed, strict=True))
        string, position = cfg.ranges(np.zeros_like(lengths), lengths)
        for row in range(1, g.levels):
            for a in np.unique(symbols[row]).tolist():
                self.places[row + 1, a] = added(self.places[row + 1, a], np.bincount(position[symbols[row] == a]))
        for row in range(g.levels - 1 if g.layered else 0):
            node, names = ends[row].cumsum() - ends[row], symbols[row, ends[row]]
            _, first = np.unique(names * len(strings) + string[ends[row]], return_index=True)  # once a string
            for deeper in range(row + 1, g.levels):
                hashes = fingerprints(symbols[deeper, ends[deeper]], node[ends[deeper]])[first]
                for a in np.unique(names).tolist():
                    self.expansions[a, deeper + 1] += hashes[names[first] == a].tolist()


def birthday(ours: Census, truth: Census) -> list[dict[str, Any]]:
    """Distinct expansions and collisions among equally many of each. The error is the jackknife's."""
    rows = []
    for a, level in sorted(truth.expansions):
        n = min(len(census.expansions[a, level]) for census in (ours, truth))
        row: dict[str, Any] = {
            "symbol": truth.g.symbols[a],
            "level": int(truth.g.level[a]),
            "to_level": level or "tokens",
            "samples": n,
        }
        for side, census in (("model", ours), ("truth", truth)):
            seen = Counter(census.expansions[a, level][:n])
            once = sum(times == 1 for times in seen.values())
            row[side] = {
                "distinct": len(seen),
                "collisions": n - len(seen),
                "error": math.sqrt(once * (1 - once / max(1, n))),
            }
        rows.append(row)
    return rows


def marginals(ours: Census, truth: Census) -> dict[str, Any]:
    """p(a, i) for both, and by level their mean absolute gap beside the gap that sampling alone would give."""
    keys = sorted(ours.places.keys() | truth.places.keys())
    blank = np.zeros(max((len(counts) for census in (ours, truth) for counts in census.places.values()), default=0))
    p, q = (
        np.array([added(blank, c.places[key]) for key in keys]).reshape(len(keys), len(blank)) / max(1, c.strings)
        for c in (ours, truth)
    )
    m, n, gaps = ours.strings, truth.strings, {}
    for level in sorted({level for level, _ in keys}) if m else []:
        rows = [k for k, key in enumerate(keys) if key[0] == level]
        pooled = (m * p[rows] + n * q[rows]) / (m + n)
        chance = np.sqrt(2 / math.pi * pooled * (1 - pooled) * (1 / m + 1 / n))  # the mean size of a normal deviate
        gaps[level] = {"gap": np.abs(p[rows] - q[rows]).sum() / pooled.sum(), "chance": chance.sum() / pooled.sum()}
    return {"rows": [(level, truth.g.symbols[a]) for level, a in keys], "model": p, "truth": q, "by_level": gaps}


def passed(labels: cfg.Labels) -> Array:
    """For each row of a string, the b# of the token before it: 0 for no boundary, and 1 for the string's start."""
    return np.concatenate([[1], labels.deepest])


def level_names(g: cfg.Grammar) -> list[str]:
    return ["none", "start", *map(str, range(2, g.levels))]


def ratio(sums: Array, counts: Array) -> tuple[Array, Array]:
    """A mean over tokens from each string's sum and count (axis 0), with its standard error over strings."""
    with np.errstate(divide="ignore", invalid="ignore"):
        n, mean = len(sums), sums.sum(0) / counts.sum(0)
        return mean, np.sqrt(((sums - mean * counts) ** 2).sum(0) * n / np.float64(n - 1)) / counts.sum(0)


class Scorecard:
    def __init__(self, g: cfg.Grammar, seed: int = 0, edits: bool = False) -> None:
        self.g, self.edits, self.rng = g, edits, data.random_stream(seed, "truth")
        self.census = {"model": Census(g), "truth": Census(g)}
        self.values: dict[str, list[float]] = defaultdict(list)  # a number for each string
        self.hits: dict[int, list[int]] = defaultdict(lambda: [0, 0])  # cut -> [valid, all]
        self.causes: Counter[str] = Counter()
        self.by_position, self.by_level = np.zeros((2, 0)), list[Array]()  # sums and counts of KL

    def add_verdicts(self, cut: int, correct: Array) -> None:
        self.hits[cut][0] += int(correct.sum())
        self.hits[cut][1] += len(correct)

    def add_samples(
        self, strings: Sequence[Array], ended: Array | None = None, bits: Array | None = None
    ) -> list[dict[str, Any]]:
        """Strings generated from no prefix, with the bits that the model spent on each. Returns what is wrong with each invalid one."""
        g, values, ended = self.g, self.values, np.ones(len(strings), bool) if ended is None else ended
        log2p = cfg.log2p(g, strings)
        correct = ended & np.isfinite(log2p)
        self.add_verdicts(0, correct)
        true = cfg.sample(g, len(strings), self.rng)
        for side, found, good in (
            ("model", strings, [strings[k] for k in np.flatnonzero(correct).tolist()]),
            ("truth", true, true),
        ):
            self.census[side].add(good, [labels for labels in exact.parse_labels(g, good) if labels])
            values[f"{side} length"] += map(len, found)
        values["model bits"] += [] if bits is None else bits.tolist()
        values["grammar bits"] += (-log2p[correct]).tolist()
        values["truth bits"] += (-cfg.log2p(g, true)).tolist()

        wrong = np.flatnonzero(~correct).tolist()
        errors: list[dict[str, Any]] = []
        for k, rows in zip(wrong, exact.next_rows(g, [strings[k] for k in wrong]), strict=True):
            if len(rows) > len(strings[k]):
                cause = "ended too soon" if ended[k] else "special token or no end"
            else:
                cause = "impossible token" if strings[k][len(rows) - 1] else "unknown symbol"
            errors.append({"index": k, "position": len(rows), "cause": cause})  # positions count from 1
            self.causes[cause] += 1
            values["error position"].append(len(rows))
        if self.edits:
            finished = [error for error in errors if ended[error["index"]]]
            for error, cost in zip(
                finished, exact.substitutions(g, [strings[e["index"]] for e in finished]), strict=True
            ):
                error["edits"] = int(cost) if cost < math.inf else None
                values["edits"].append(cost)
        return errors

    def add_rows(
        self, strings: Sequence[Array], logp: Sequence[Array], labels: Sequence[cfg.Labels | None] | None = None
    ) -> None:
        """The model's natural-log rows, (length + 1, columns), on true strings. Without labels, the best parse gives them."""
        g = self.g
        for true, rows, tree in zip(
            exact.next_rows(g, strings), logp, labels or exact.parse_labels(g, strings), strict=True
        ):
            if tree is None or true.shape != rows.shape:
                raise ValueError(
                    "KL needs strings of the grammar, each with one row more than it has tokens and the grammar's columns"
                )
            kl, level = judge.divergence(true, rows), passed(tree)
            self.values["kl"].append(kl.mean())
            self.by_position = added(self.by_position, np.stack([kl, np.ones(len(kl))]))
            self.by_level.append(np.stack([np.bincount(level, weights, max(2, g.levels)) for weights in (kl, None)]))

    def results(self) -> dict[str, Any]:
        values, ours, truth = self.values, self.census["model"], self.census["truth"]

        def estimates(**keys: str) -> dict[str, dict[str, float]]:
            return {
                name: dict(zip(("mean", "error"), judge.mean_error(values[key]), strict=True))
                for name, key in keys.items()
            }

        kl, kl_error = judge.mean_error(values["kl"])
        by_level = zip(level_names(self.g), *ratio(*np.stack(self.by_level, 1)), strict=True) if self.by_level else []
        return {
            "grammar": self.g.name,
            "samples": self.hits[0][1],
            "accuracy": {cut: good / n for cut, (good, n) in sorted(self.hits.items()) if n},
            "accuracy_interval": {cut: judge.interval(good, n) for cut, (good, n) in sorted(self.hits.items()) if n},
            "kl": kl,
            "kl_error": kl_error,
            "kl_strings": len(values["kl"]),
            "kl_by_position": self.by_position[0] / self.by_position[1],
            "kl_by_level": {name: {"mean": mean, "error": error} for name, mean, error in by_level},
            "entropy": estimates(model="model bits", truth="truth bits", valid_under_grammar="grammar bits"),
            "length": estimates(model="model length", truth="truth length"),
            "length_counts": {side: np.bincount(np.array(values[f"{side} length"], int)) for side in self.census},
            "first_error_counts": np.bincount(np.array(values["error position"], int)),
            "error_causes": dict(self.causes),
            "edits": {
                ("none" if n == math.inf else int(n)): times for n, times in sorted(Counter(values["edits"]).items())
            },
            "birthday": birthday(ours, truth),
            "marginals": marginals(ours, truth),
        }
