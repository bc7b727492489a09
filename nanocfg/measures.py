"""Section 3's three measures, and a report on any model that sums them a chunk of strings at a time. It needs no torch.

card = measures.Scorecard(g)
card.add_samples(strings)                  # what the model generated
card.add_rows(true_strings, log_probs)     # what it predicts on strings drawn from the grammar
card.results()
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import compress, pairwise
from typing import Any, NamedTuple

import numpy as np

from nanocfg import ROOT, cfg, exact

Array = np.ndarray

# ------------------------------------------------------------------------------ the three measures
# Each gives a number for each string. The paper's figure is their mean.


class Accuracy(NamedTuple):
    valid: Array  # (samples,)
    log2p: Array  # (samples,) under the grammar, which the same parse gives; -inf for the others


class KL(NamedTuple):
    by_string: Array  # (strings,) nats a token
    by_position: list[Array]  # each (length + 1,)


def accuracy(g: cfg.Grammar, samples: Sequence[Array], ended: Array) -> Accuracy:
    """Whether each sample, with any prefix that it was given, is in the language. One that never `ended` is not."""
    log2p = np.full(len(samples), -np.inf)
    log2p[ended] = cfg.log2p(g, list(compress(samples, ended)))
    return Accuracy(log2p > -np.inf, log2p)


def entropy(logp: Array) -> Array:
    """-sum over i of log2 p(x_i | the tokens before it), from the model's natural-log probability of each own sample."""
    return -logp / math.log(2)


def kl(true: Sequence[Array], logp: Sequence[Array]) -> KL:
    """The mean over a true string's positions, its end included, of sum over t of p*(t) log(p*(t) / p(t)).

    `true` has the grammar's rows p* along each string, and `logp` the logarithms of the model's rows p.
    """
    by_position = [exact.divergence(p_star, log_p) for p_star, log_p in zip(true, logp, strict=True)]
    return KL(np.array([x.mean() for x in by_position]), by_position)


def log_probability(string: Array, logp: Array) -> float:
    """Of a string and its end, under these rows. It is NaN if the string has a symbol that the grammar lacks."""
    return logp[np.arange(len(logp)), np.append(string, 0)].sum() if string.all() else math.nan


VARIANTS = ("abs", "rel", "rot", "pos", "uni")
PAPER = {  # Figure 3, for each variant: accuracy in % at cut 0 and temperature 1, and KL
    "cfg3b": ((99.8, 99.8, 99.8, 99.9, 99.9), (0.00008, 0.00011, 0.00009, 0.00009, 0.00004)),
    "cfg3i": ((99.5, 99.8, 99.4, 99.8, 99.6), (0.00025, 0.00014, 0.00029, 0.00015, 0.00021)),
    "cfg3h": ((96.8, 99.7, 99.6, 99.0, 98.9), (0.00079, 0.00023, 0.00024, 0.00027, 0.00036)),
    "cfg3g": ((64.1, 99.1, 98.6, 97.0, 96.7), (0.00452, 0.00034, 0.00047, 0.00058, 0.00070)),
    "cfg3f": ((57.1, 98.8, 97.6, 93.9, 92.8), (0.00486, 0.00043, 0.00060, 0.00094, 0.00113)),
}


def in_the_paper(g: cfg.Grammar, variant: str) -> tuple[float, float] | None:
    """Figure 3's accuracy, as a share, and its KL, if it has this variant on this grammar."""
    for name, (accuracies, kls) in PAPER.items():
        if variant in VARIANTS and cfg.load(ROOT / "grammars" / f"{name}.cfg") == g:
            return accuracies[VARIANTS.index(variant)] / 100, kls[VARIANTS.index(variant)]
    return None


# -------------------------------------------------------------------------------------- statistics


def interval(hits: int, n: int) -> tuple[float, float]:
    """Wilson's 95% interval for a proportion."""
    z = 1.959964
    middle = (hits + z * z / 2) / (n + z * z)
    half = z * math.sqrt(hits * (n - hits) / n + z * z / 4) / (n + z * z)
    return max(0.0, middle - half), min(1.0, middle + half)


def share(hits: int, n: int) -> dict[str, Any]:
    """A proportion with its interval, as the fields of a Row."""
    low, high = interval(hits, n)
    return {"value": hits / n, "low": low, "high": high, "n": n}


def mean_error(values: Sequence[float] | Array) -> tuple[float, float]:
    """A mean and its standard error; NaN for what too few values leave undefined."""
    x = np.asarray(values, float)
    mean = float(x.mean()) if len(x) else math.nan
    if len(x) < 2 or not math.isfinite(mean):
        return mean, math.nan
    return mean, float(x.std(ddof=1)) / math.sqrt(len(x))


def ratio(sums: Array, counts: Array) -> tuple[Array, Array]:
    """A mean over tokens from each string's sum and count (axis 0), with its standard error over strings."""
    n = np.float64(len(sums))
    with np.errstate(divide="ignore", invalid="ignore"):
        mean = sums.sum(0) / counts.sum(0)
        residuals = sums - mean * counts
        return mean, np.sqrt((residuals**2).sum(0) * n / (n - 1)) / counts.sum(0)


def added(total: Array, values: Array) -> Array:
    """The sum of two arrays whose last axes differ in length, as if both went on with zeros."""
    longer, shorter = sorted((total, values), key=lambda x: -x.shape[-1])
    longer = longer.astype(float)
    longer[..., : shorter.shape[-1]] += shorter
    return longer


# --------------------------------------------------------------------------------------- diversity


def fingerprints(symbols: Array, group: Array) -> Array:
    """A 64-bit hash of each run of symbols with the same `group`, which ascends."""
    firsts = np.flatnonzero(np.diff(group, prepend=-1))
    sizes = np.diff(firsts, append=len(group))
    place = np.arange(len(group)) - np.repeat(firsts, sizes)  # within its run
    x = (symbols.astype(np.uint64) << np.uint64(32)) + place.astype(np.uint64)
    for _ in range(3):  # multiply and fold, so that a sum of these depends on the order too
        x *= np.uint64(0x9E3779B97F4A7C15)
        x ^= x >> np.uint64(31)
    return np.add.reduceat(x, firsts)


class Census:
    """What the most probable trees of some valid strings hold."""

    def __init__(self, g: cfg.Grammar) -> None:
        self.g = g
        self.strings = 0
        self.expansions: dict[tuple[int, int], list[int]] = defaultdict(list)  # (symbol, deeper level) -> hashes
        self.places: dict[tuple[int, int], Array] = defaultdict(lambda: np.zeros(0))  # (level, symbol) -> by position

    def add(self, strings: Sequence[Array], parsed: Sequence[cfg.Labels]) -> None:
        g = self.g
        lengths = np.array([len(string) for string in strings], int)
        self.strings += len(strings)
        if not g.layered or g.bags:  # whole strings, as the tokens show them
            self.expansions[g.root, 0] += [hash(tuple(string.tolist())) for string in strings]
        if not lengths.sum():
            return
        symbols, _, ends, _ = cfg.Labels.joined(parsed)  # each (levels, tokens)
        string, position = cfg.ranges(np.zeros_like(lengths), lengths)  # each (tokens,)

        # Count the positions that lie under each symbol.
        for row in range(1, g.levels):
            for a in np.unique(symbols[row]).tolist():
                counts = np.bincount(position[symbols[row] == a])
                self.places[row + 1, a] = added(self.places[row + 1, a], counts)
        if not g.layered:
            return

        # Hash what each symbol's first node in a string expands to, at each deeper level.
        for row in range(g.levels - 1):
            node = ends[row].cumsum() - ends[row]  # (tokens,) which of this level's nodes it lies under
            names = symbols[row, ends[row]]  # (nodes,)
            _, first = np.unique(names * len(strings) + string[ends[row]], return_index=True)
            for deeper in range(row + 1, g.levels):
                hashes = fingerprints(symbols[deeper, ends[deeper]], node[ends[deeper]])[first]
                for a in np.unique(names).tolist():
                    self.expansions[a, deeper + 1] += hashes[names[first] == a].tolist()


def _collisions(hashes: Sequence[int]) -> dict[str, float]:
    """The error is the jackknife's."""
    seen = Counter(hashes)
    once = sum(times == 1 for times in seen.values())
    error = math.sqrt(once * (1 - once / max(1, len(hashes))))
    return {"distinct": len(seen), "collisions": len(hashes) - len(seen), "error": error}


def birthday(ours: Census, truth: Census) -> list[dict[str, Any]]:
    """Distinct expansions and collisions among equally many of each."""
    rows = []
    for a, level in sorted(truth.expansions):
        generated, true = ours.expansions[a, level], truth.expansions[a, level]
        n = min(len(generated), len(true))
        row = {"symbol": truth.g.symbols[a], "level": int(truth.g.level[a]), "to_level": level or "tokens"}
        rows.append(row | {"samples": n, "model": _collisions(generated[:n]), "truth": _collisions(true[:n])})
    return rows


def marginals(ours: Census, truth: Census) -> dict[str, Any]:
    """p(a, i) for both, and by level their mean absolute gap beside the gap that sampling alone would give."""
    keys = sorted(ours.places.keys() | truth.places.keys())
    longest = max(map(len, [*ours.places.values(), *truth.places.values()]), default=0)

    def shares(census: Census) -> Array:  # (keys, positions)
        counts = [added(np.zeros(longest), census.places[key]) for key in keys]
        return np.reshape(counts, (len(keys), longest)) / max(1, census.strings)

    p, q = shares(ours), shares(truth)
    m = ours.strings
    n = truth.strings
    levels = sorted({level for level, _ in keys}) if m else []
    gaps = {}
    for level in levels:
        rows = [k for k, key in enumerate(keys) if key[0] == level]
        pooled = (m * p[rows] + n * q[rows]) / (m + n)
        chance = np.sqrt(2 / math.pi * pooled * (1 - pooled) * (1 / m + 1 / n))  # the mean size of a normal deviate
        gaps[level] = {"gap": np.abs(p[rows] - q[rows]).sum() / pooled.sum(), "chance": chance.sum() / pooled.sum()}
    names = [(level, truth.g.symbols[a]) for level, a in keys]
    return {"rows": names, "model": p, "truth": q, "by_level": gaps}


# ---------------------------------------------------------------------------- other people's numbers


def require_bare_samples(g: cfg.Grammar, samples: cfg.Strings, name: str) -> None:
    """Refuse samples of which nearly all have the same unknown symbol, or have one at the same end.

    That is a mark or a label, and would make them all invalid. A few unknown symbols are the model's own errors.
    """
    counts: Counter[str] = Counter()
    for sample in samples:
        words = g.split(sample) if isinstance(sample, str) else cfg.as_array(sample).tolist()
        strangers = [
            word for word in dict.fromkeys(words) if word == 0 or (isinstance(word, str) and word not in g.ids)
        ]
        counts.update(f"have {'the id 0' if word == 0 else repr(word)}" for word in strangers)
        if strangers and words[0] in strangers:
            counts["begin with a symbol"] += 1
        if strangers and words[-1] in strangers:
            counts["end with a symbol"] += 1
    for fault, count in counts.most_common(1):
        if count > 1 and count >= 0.75 * len(samples):
            cause = f"{count} of {len(samples)} samples {fault}, which is no token of {g.name}"
            raise cfg.GrammarError(f"{name}: {cause}: take off BOS, EOS, padding and any column of labels")


def checked_rows(g: cfg.Grammar, strings: Sequence[Array], logp: Sequence[Any], name: str) -> list[Array]:
    """A model's natural-log rows on these strings, as arrays. Whatever cannot be that is refused."""
    found = [cfg.as_array(rows).astype(np.float64, copy=False) for rows in logp]
    if [rows.shape for rows in found] != [(len(string) + 1, len(g.columns)) for string in strings]:
        shape = f"(its length + 1, {len(g.columns)}): a row before each token and one after the last, with EOS first"
        raise cfg.GrammarError(f"{name}: give for each string its rows, without padding, in the shape {shape}")

    # A row may sum to less than 1, since a model can have more tokens than the grammar.
    with np.errstate(over="ignore"):
        most = np.max([np.exp(rows).sum(1).max() for rows in found], initial=0)
    if found and not 1e-9 < most < 1.02:
        cause = f"these are no natural-log probabilities, since the most that a row then sums to is {most:.3g}"
        raise cfg.GrammarError(f"{name}: {cause}: take log_softmax of logits, or log of probabilities")

    # A row depends only on the tokens before it. So two strings have the same rows for as long as they are the same.
    order = sorted(range(len(strings)), key=lambda k: strings[k].tobytes())
    for j, k in pairwise(order):
        shared = 0
        for a, b in zip(strings[j], strings[k], strict=False):
            if a != b or a == 0:
                break
            shared += 1
        gaps = np.abs(np.exp(found[j][: shared + 1]) - np.exp(found[k][: shared + 1])).sum(1) / 2
        if gaps.max() > 0.1:  # far more than rounding to bfloat16 does
            cause = f"two strings differ in their row {gaps.argmax()}, though the tokens before it are the same"
            cure = (
                "pad on the right and not on the left, start each string with its row after BOS, and turn dropout off"
            )
            raise cfg.GrammarError(f"{name}: {cause}: {cure}")
    return found


# -------------------------------------------------------------------------------------- the report


def passed(labels: cfg.Labels) -> Array:
    """For each row of a string, the b# of the token before it: 0 for no boundary, and 1 for the string's start."""
    return np.concatenate([[1], labels.deepest])


def level_name(g: cfg.Grammar, level: Any) -> Any:
    """What a Row calls a level. In a grammar that has none, Trees.labels counts up from the token."""
    return level if g.layered else {4: "parent", 3: "grandparent", 2: "great-grandparent"}.get(level, level)


def inner_levels(g: cfg.Grammar) -> list[Any]:
    """Those between the root and the terminals, by that name."""
    return [level_name(g, level) for level in range(2, g.levels)]


def level_names(g: cfg.Grammar) -> list[Any]:
    """What each value of `passed` stands for."""
    return ["none", "start", *range(2, g.levels)]


def _cause(string: Array, position: int, ended: bool) -> str:
    """Why a string became impossible at this position, which counts from 1."""
    if position > len(string):
        return "ended too soon" if ended else "special token or no end"
    return "impossible token" if string[position - 1] else "unknown symbol"


class Scorecard:
    def __init__(self, g: cfg.Grammar, seed: int = 0, edits: bool = False) -> None:
        self.g = g
        self.edits = edits
        self.rng = cfg.random_stream(seed, "truth")
        self.census = {"model": Census(g), "truth": Census(g)}
        self.values: dict[str, list[float]] = defaultdict(list)  # a number for each string
        self.hits: dict[int, list[int]] = defaultdict(lambda: [0, 0])  # cut -> [valid, all]
        self.tested: set[bytes] = set()  # a few of the test strings, to know whether they differ
        self.causes: Counter[str] = Counter()
        self.by_position = np.zeros((2, 0))  # sums and counts of KL
        self.by_level: list[Array] = []  # the same, for each string

    # Someone else's samples and rows, which are checked and then measured.

    def add_samples(self, strings: cfg.Strings, ended: Any = None, bits: Any = None) -> list[dict[str, Any]]:
        """Strings generated from no prefix, without BOS and EOS. Returns the invalid ones' faults.

        `ended` says of each whether the model drew EOS after it, and `bits` is what the model spent on it.
        """
        given, strings = strings, cfg.encoded(self.g, strings)
        ended = np.ones(len(strings)) if ended is None else cfg.as_array(ended)
        if ended.shape != (len(strings),) or not np.isin(ended, (0, 1)).all():
            raise cfg.GrammarError("add_samples: `ended` takes True or False for each string")
        ended = ended.astype(bool)
        if len(strings) >= cfg.FEW and not all(string.all() for string in strings):
            require_bare_samples(self.g, list(compress(given, ended)), "add_samples")

        judged = accuracy(self.g, strings, ended)
        self.add_accuracy(0, judged)
        if bits is not None:
            self.add_entropy(cfg.as_array(bits))
        return self.describe(strings, ended, judged)

    def add_rows(
        self, strings: cfg.Strings, logp: Sequence[Any], labels: Sequence[cfg.Labels | None] | None = None
    ) -> None:
        """The model's natural-log rows, (length + 1, columns), on true strings. The labels default to the best parse's."""
        strings = cfg.encoded(self.g, strings)
        logp = checked_rows(self.g, strings, logp, "add_rows")
        true = exact.next_rows(self.g, strings)
        if not all(len(rows) > len(string) and rows[-1, 0] for string, rows in zip(strings, true, strict=True)):
            raise cfg.GrammarError("add_rows: KL is taken on whole strings of the grammar, without BOS and EOS")
        self.add_kl(strings, kl(true, logp), labels)

    # The results of the three measures.

    def add_accuracy(self, cut: int, judged: Accuracy) -> None:
        self.hits[cut][0] += int(judged.valid.sum())
        self.hits[cut][1] += len(judged.valid)

    def add_entropy(self, bits: Array) -> None:
        self.values["model bits"] += bits.tolist()

    def add_kl(self, strings: Sequence[Array], found: KL, labels: Sequence[Any] | None = None) -> None:
        self.values["kl"] += found.by_string.tolist()
        if len(self.tested) < 2:
            self.tested |= {string.tobytes() for string in strings}
        levels = max(2, self.g.levels)
        trees: Sequence[Any] = labels or exact.parse_labels(self.g, strings)
        for nats, tree in zip(found.by_position, trees, strict=True):
            self.by_position = added(self.by_position, np.stack([nats, np.ones(len(nats))]))
            level = passed(tree)
            self.by_level.append(np.stack([np.bincount(level, nats, levels), np.bincount(level, None, levels)]))

    def describe(self, samples: Sequence[Array], ended: Array, judged: Accuracy) -> list[dict[str, Any]]:
        """Note the lengths and the trees of samples from no prefix. Returns where each invalid one went wrong."""
        true = cfg.sample(self.g, len(samples), self.rng, self.g.max_length)  # as many, through the same parser
        self._survey("model", samples, list(compress(samples, judged.valid)))
        self._survey("truth", true, true)
        self.values["grammar bits"] += (-judged.log2p[judged.valid]).tolist()
        self.values["truth bits"] += (-cfg.log2p(self.g, true)).tolist()
        return self._diagnose(samples, ended, np.flatnonzero(~judged.valid).tolist())

    def _survey(self, side: str, strings: Sequence[Array], valid: Sequence[Array]) -> None:
        self.values[f"{side} length"] += map(len, strings)
        self.census[side].add(valid, [labels for labels in exact.parse_labels(self.g, valid) if labels])

    def _diagnose(self, strings: Sequence[Array], ended: Array, wrong: Sequence[int]) -> list[dict[str, Any]]:
        errors: list[dict[str, Any]] = []
        for k, rows in zip(wrong, exact.next_rows(self.g, [strings[k] for k in wrong]), strict=True):
            cause = _cause(strings[k], len(rows), ended[k])
            errors.append({"index": k, "position": len(rows), "cause": cause})
            self.causes[cause] += 1
            self.values["error position"].append(len(rows))
        if self.edits:
            finished = [error for error in errors if ended[error["index"]]]
            costs = exact.substitutions(self.g, [strings[error["index"]] for error in finished])
            for error, cost in zip(finished, costs, strict=True):
                error["edits"] = int(cost) if cost < math.inf else None
                self.values["edits"].append(cost)
        return errors

    def _estimate(self, key: str) -> dict[str, float]:
        mean, error = mean_error(self.values[key])
        return {"mean": mean, "error": error}

    def _histogram(self, key: str) -> Array:
        return np.bincount(np.array(self.values[key], int))

    def _kl_by_level(self) -> dict[str, dict[str, float]]:
        if not self.by_level:
            return {}
        sums, counts = np.stack(self.by_level, 1)
        means, errors = ratio(sums, counts)
        if len(self.tested) < 2:
            errors[:] = math.nan
        rows = zip(level_names(self.g), means, errors, strict=True)
        return {str(name): {"mean": mean, "error": error} for name, mean, error in rows}

    def results(self) -> dict[str, Any]:
        cuts = {cut: (good, n) for cut, (good, n) in sorted(self.hits.items()) if n}
        mean_kl, kl_error = mean_error(self.values["kl"])
        if len(self.tested) < 2:  # one string, however often it is taken, shows no spread
            kl_error = math.nan
        edits = sorted(Counter(self.values["edits"]).items())
        return {
            "grammar": self.g.name,
            "samples": self.hits[0][1],
            "accuracy": {cut: good / n for cut, (good, n) in cuts.items()},
            "accuracy_interval": {cut: interval(good, n) for cut, (good, n) in cuts.items()},
            "kl": mean_kl,
            "kl_error": kl_error,
            "kl_strings": len(self.values["kl"]),
            "kl_by_position": self.by_position[0] / self.by_position[1],
            "kl_position_counts": self.by_position[1],
            "kl_by_level": self._kl_by_level(),
            "entropy": {
                "model": self._estimate("model bits"),
                "truth": self._estimate("truth bits"),
                "valid_under_grammar": self._estimate("grammar bits"),
            },
            "length": {side: self._estimate(f"{side} length") for side in self.census},
            "length_counts": {side: self._histogram(f"{side} length") for side in self.census},
            "first_error_counts": self._histogram("error position"),
            "error_causes": dict(self.causes),
            "edits": {("none" if cost == math.inf else int(cost)): times for cost, times in edits},
            "birthday": birthday(self.census["model"], self.census["truth"]),
            "marginals": marginals(self.census["model"], self.census["truth"]),
        }
