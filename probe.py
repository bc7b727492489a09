"""Section 4: is the parse tree in the hidden states? Linear probes for ancestors and boundaries.

    python probe.py --ckpt out/demo
    python probe.py --ckpt out/demo --layers all --snapshots true
    python probe.py --ckpt out/demo --target belief        regress the exact posterior instead
    python probe.py --ckpt out/a out/b                     runs compared
    python probe.py config/probe_paper.py --ckpt out/cfg3f

At level l, token i has an ancestor s_l(i), and is a boundary, b_l(i) = 1, if it is the last token under it.
Together these give every subtree, and so all that a parser has to find (equation 4.1). E_k is the state at token k.
The probe is equation 4.2, which is linear in the states, since its weights w depend on position alone.

Finding 1 (Figure 4): with all k, the probe reads the ancestors at every position.
Finding 2 (Figure 5): at a boundary, k = i (diagonal) or i - 1 ... i + 1 (tridiagonal) is enough.

A grammar without levels has other questions (ours): is the token inside each nonterminal, and in how many of it?

For a model of your own that has no checkpoint, call `on_states`.

There are two ways to fit the probe. The paper trains all of it by AdamW. By default we fix w, and solve for the rest.
"""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, product
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from nanocfg import beliefs, cfg, checkpoint, configurator, console, data, devices, exact, judge, measures, readout
from nanocfg.analysis import driver, figures, states, tables
from nanocfg.analysis.states import States
from nanocfg.analysis.tables import Row, Table, distinct, pick

Array = np.ndarray
Mask = Literal["full", "tridiagonal", "diagonal"]
REACH = {"diagonal": 0, "tridiagonal": 1, "full": math.inf}  # how far k may lie from i, under each mask


@dataclass(frozen=True)
class Settings(driver.Settings):
    # What to probe
    layers: tuple[str, ...] = ()  # best, last, all, or numbers: 0 is the embeddings; by default best and last
    masks: tuple[Mask, ...] = ()  # full, tridiagonal, diagonal; by default all, or for symbols the last
    target: str | None = None  # tree or symbols, by default as the grammar has levels or none; or belief or ending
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
        if self.target not in (None, "tree", "symbols", *beliefs.TARGETS):
            raise configurator.Mistake(f"--target is one of tree, symbols, {', '.join(beliefs.TARGETS)}")
        if self.target in beliefs.TARGETS and (self.solver == "adamw" or self.masks):
            raise configurator.Mistake(f"--target {self.target} is solved on one state: it takes no --masks or adamw")
        for key in "heads position_size batch_size max_iters settle learning_rate weight_decay".split():
            if self.solver == "lbfgs" and getattr(self, key) != getattr(Settings, key):
                raise configurator.Mistake(f"--{key} is a setting of another method: add --solver adamw, or drop it")
        if self.solver == "adamw" and self.fit_samples:
            raise configurator.Mistake("--fit_samples is a setting of --solver lbfgs: adamw always draws fresh strings")


# ------------------------------------------------------------------------------------ the questions

# Each question has two answers at every token: a class s, and a yes or no b.
#
#                  s                                         b
#   at a level     the ancestor                              the token is a boundary
#   of a symbol    how many of it the token lies inside      that is not 0
#
# The code speaks of the first kind, which is the paper's.

Draw = Callable[[int, str, int], judge.Examples]  # from (how many, what for, an index): fresh strings to fit on
MAX_DEPTH = 5  # it stands for this or more
MAX_SYMBOLS = 30  # the commonest are asked about


class Questions(NamedTuple):
    g: cfg.Grammar
    names: list[Any]  # what each is about: a level, or a symbol
    sizes: list[int]  # how many classes its s has
    asked: dict[str, Any]  # each measure -> the names of the questions that have it
    symbols: Sequence[int] = ()  # if they are of symbols: those, as indices into g.symbols

    def answers(self, labels: Any) -> tuple[Array, Array]:
        """s and b for one string. Each is (questions, tokens)."""
        if self.symbols:
            return np.minimum(labels.depths, np.array(self.sizes)[:, None] - 1), labels.depths > 0
        return labels.symbols[1:-1] - first_symbols(self.g), labels.boundaries[1:-1]

    def all_answers(self, examples: judge.Examples) -> tuple[Array, Array]:
        """The same for strings laid end to end."""
        s, b = zip(*map(self.answers, examples.labels), strict=True)
        return np.concatenate(s, 1), np.concatenate(b, 1)


class Guess(NamedTuple):
    """What the probes of one layer and mask make of one test string. The answers are each (questions, tokens)."""

    layer: int
    mask: str
    string: int  # its number
    ancestor: Array  # s, at every token
    boundary: Array  # b
    at_boundary: Array  # s, on being told that b = 1


def classes(g: cfg.Grammar) -> list[Array]:
    """The symbols that an ancestor can be, for each level 2 ... L - 1. The root and the terminals need no probe."""
    inner = np.arange(g.root, len(g.symbols))
    return [inner[g.level[inner] == level] if g.layered else inner for level in range(2, g.levels)]


def first_symbols(g: cfg.Grammar) -> Array:
    """(levels, 1): the symbol that is each level's class 0."""
    return np.array([level[:1] for level in classes(g)])


def by_level(g: cfg.Grammar) -> Questions:
    judge.require_levels(g)
    names = measures.inner_levels(g)
    return Questions(g, names, [len(level) for level in classes(g)], dict.fromkeys(OF_LEVELS, names))


def by_symbol(g: cfg.Grammar) -> Questions:
    """What a parser has to remember. Whatever the token alone gives away, such as its part of speech, is left out."""
    n = min(5000, math.ceil(100_000 / (g.mean_length + 1)))
    strings, trees = cfg.sample_trees(g, n, cfg.random_stream(0, "symbols"), g.max_length)
    tokens = np.concatenate(strings)

    def is_hidden(tokens: Array, answers: Array) -> bool:
        return bool((commonest(tokens, answers, len(g.columns))[tokens] != answers).any())

    sizes: dict[int, int] = {}
    asks_inside, asks_depth = set(), set()
    for a in judge.by_count(g):
        (depth,) = trees.spans([a]).depths.clip(max=MAX_DEPTH)
        if is_hidden(tokens, depth > 0):
            asks_inside.add(g.symbols[a])
        if is_hidden(tokens[depth > 0], depth[depth > 0]):
            asks_depth.add(g.symbols[a])
        if g.symbols[a] in asks_inside | asks_depth and len(sizes) < MAX_SYMBOLS:
            sizes[a] = int(depth.max()) + 1

    symbols = sorted(sizes)
    asked = dict.fromkeys(OF_SYMBOLS, asks_inside) | {"depth": asks_depth}
    return Questions(g, [g.symbols[a] for a in symbols], [sizes[a] for a in symbols], asked, symbols)


def questions(target: str | None, g: cfg.Grammar) -> Questions:
    if target == "tree" or (target is None and g.layered):
        return by_level(g)
    q = by_symbol(g)
    if not q.symbols and target:
        raise configurator.Mistake(f"in {g.name} a token alone says which symbols it lies inside: give --target tree")
    return q if q.symbols else by_level(g)


def with_masks(s: Settings, q: Questions) -> Settings:
    """By default a symbol is read from the token's own state. A wider mask could work it out from the tokens."""
    default: Any = ("diagonal",) if q.symbols else ("full", "tridiagonal", "diagonal")
    return replace(s, masks=s.masks or default)


def commonest(keys: Array, answers: Array, size: int) -> Array:
    """For each key below `size`, the answer that most often goes with it. One that never came gets the commonest of all."""
    counts = np.zeros((size, 1 + int(answers.max(initial=0))))
    np.add.at(counts, (keys, answers.astype(int)), 1)
    return (counts + counts.sum(0) / (1 + len(keys))).argmax(1)


# ------------------------------------------------------------------- equation 4.2, as the paper fits it


class Probe(nn.Module):
    """G_i = sum over heads r and positions k of w[r, i, k] f_r(E_k)        (equation 4.2)

    Each f_r is linear, and w[r, i, k] = exp <P[r, i], P[r, k]> / the sum of the same over k'.
    Both k and k' lie in the string, and within `reach` of i. The paper masks w only after that softmax, which would
    tell a diagonal probe the string's length.
    """

    def __init__(self, width: int, outputs: int, positions: int, heads: int, size: int, reach: float) -> None:
        super().__init__()
        self.reach = reach
        self.heads = 1 if reach == 0 else heads  # with w = 1 the heads add up to one linear function
        self.f = nn.Linear(width, self.heads * outputs)
        nn.init.zeros_(self.f.weight)
        nn.init.zeros_(self.f.bias)

        # Random waves make <P_i, P_k> a bell of height 6 around i, from narrow in the first head to wide in the last.
        # Independent normal entries would give <P_i, P_i> = size, and a softmax too sharp to learn.
        widest = 4 if reach == 1 else max(2, positions)
        spread = torch.logspace(0, math.log2(widest), self.heads, base=2)[:, None, None]
        angle = torch.arange(positions)[:, None] * torch.randn(self.heads, 1, size) / spread
        phase = 2 * math.pi * torch.rand(self.heads, 1, size)
        self.P = nn.Parameter((angle + phase).cos() * math.sqrt(12 / size))  # (heads, positions, d')

    def forward(self, E: Tensor, lengths: Tensor) -> Tensor:
        """G (B, T, outputs) from hidden states E (B, T, width), of which each string's first `lengths` are real."""
        if self.reach == 0:
            return self.f(E)
        places = torch.arange(E.size(1), device=E.device)
        real = (places < lengths[:, None]).to(E.dtype)  # (B, T)
        f = self.f(E).unflatten(2, (self.heads, -1)) * real[..., None, None]  # (B, k, heads, outputs)

        # The numerators of w are the same for all strings. Taking <P_i, P_i> off each exponent keeps them in range.
        P = self.P[:, places.clamp(max=self.P.size(1) - 1)]  # (heads, T, d')
        exponents = P @ P.mT - P.square().sum(-1, keepdim=True)  # (heads, i, k)
        numerators = exponents.clamp(-60, 60).exp() * ((places[:, None] - places).abs() <= self.reach)

        # The denominators depend on the string's length. Padding gets a 1, so as not to divide by 0.
        denominators = torch.einsum("rik,bk->bir", numerators, real) + (1 - real)[..., None]
        by_head = torch.einsum("rik,bkro->biro", numerators, f) / denominators[..., None]
        return by_head.sum(2)


class Probes(nn.Module):
    """For one layer and mask: the paper's G for ancestors, its G' for boundaries, and our third, a G fitted at boundaries."""

    def __init__(self, sizes: list[int], G: Probe, G_prime: Probe, G_at_boundaries: Probe) -> None:
        super().__init__()
        self.sizes = sizes  # each level's number of classes
        self.G, self.G_prime, self.G_at_boundaries = G, G_prime, G_at_boundaries

    def forward(self, E: Tensor, lengths: Tensor, s: Tensor, b: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The summed loss against the true s and b, and the three answers of a Guess. All are (B, T, levels)."""
        is_real = s != data.IGNORE
        losses, ancestor = self._classify(self.G(E, lengths), s)
        odds = self.G_prime(E, lengths)
        logistic_loss = F.binary_cross_entropy_with_logits(odds, b.float(), is_real.float(), reduction="sum")
        end_losses, at_boundary = self._classify(self.G_at_boundaries(E, lengths), torch.where(b, s, data.IGNORE))
        rarity = lengths.sum() / b.sum((0, 1)).clamp(min=1)  # so that every level's boundaries weigh the same
        return logistic_loss + losses.sum() + end_losses @ rarity, [ancestor, odds > 0, at_boundary]

    def _classify(self, logits: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
        """From logits (B, T, all levels' classes): each level's summed cross-entropy, and the likeliest classes."""
        by_level = logits.mT.contiguous().split(self.sizes, 1)
        pairs = zip(by_level, s.unbind(-1), strict=True)
        losses = [F.cross_entropy(x, y, ignore_index=data.IGNORE, reduction="sum") for x, y in pairs]
        return torch.stack(losses), torch.stack([x.max(1).indices for x in by_level], -1)


def labelled_batches(
    q: Questions,
    hidden: States,
    examples: judge.Examples,
    layers: Sequence[int],
    white: dict[int, tuple[Tensor, Tensor]],
) -> Iterator[tuple[list[int], dict[int, Tensor], Tensor, Tensor, Tensor]]:
    """(which strings, each layer's states, and the other three arguments of Probes). `white` has any whiteners."""
    for batch, stacked in hidden(examples.strings, layers):
        if not stacked.size(2):
            continue
        E = dict(zip(layers, stacked, strict=True))
        for layer, (mean, matrix) in white.items():
            E[layer] = (E[layer] - mean) @ matrix
        true = [q.answers(examples.labels[k]) for k in batch]
        s = pad_sequence([torch.tensor(x.T) for x, _ in true], True, data.IGNORE).to(stacked.device)
        b = pad_sequence([torch.tensor(x.T) for _, x in true], True).to(stacked.device)
        yield batch, E, (s[..., 0] != data.IGNORE).sum(1), s, b


def learned_guesses(
    s: Settings, q: Questions, hidden: States, layers: Sequence[int], draw: Draw, test: judge.Examples
) -> Iterator[Guess]:
    """Train probes for each layer and mask by AdamW, on fresh strings at every step. One pass of the model serves all."""
    g, sizes = q.g, q.sizes
    like = states.example(hidden, layers)
    white = {}
    if s.whiten:
        strings = draw(math.ceil(max(4000, 10 * len(like)) / g.mean_length), "whiten", 0).strings
        white = {layer: readout.whitener(x) for layer, x in states.end_to_end(hidden, strings, layers).items()}

    torch.manual_seed(s.seed)
    heads = s.heads or (16 if len(like) >= 512 else 8)
    shape = (judge.length_limit(g), heads, s.position_size or 4 * heads)  # positions, H and d'
    keys = list(product(layers, s.masks))
    outputs = (sum(sizes), len(sizes), sum(sizes))
    kinds = [[Probe(len(like), n, *shape, REACH[mask]) for _, mask in keys] for n in outputs]
    probes = nn.ModuleList(Probes(sizes, *three) for three in zip(*kinds, strict=True)).to(like.device)

    def train_on(examples: judge.Examples) -> Array:
        """Add to the gradients. Returns the ancestors that each probe has right, averaged over the levels."""
        hits = np.zeros(len(keys))
        for _, E, lengths, true_s, true_b in labelled_batches(q, hidden, examples, layers, white):
            for k, (layer, _) in enumerate(keys):  # one at a time, so that memory stays bounded
                loss, (ancestor, _, _) = probes[k](E[layer], lengths, true_s, true_b)
                (loss / (len(examples.strings) * g.mean_length)).backward()
                hits[k] += float((ancestor == true_s).sum() / len(sizes))
        return hits

    size = s.batch_size or (max(4, round(1300 / g.mean_length)) if like.is_cpu else 60)
    with devices.tf32(like.is_cuda and not s.whiten):  # whitening would magnify its rounding
        descend(s, probes, size, draw, train_on)

    probes.requires_grad_(False)
    for batch, E, *truth in labelled_batches(q, hidden, test, layers, white):
        for (layer, mask), one in zip(keys, probes, strict=True):
            found = [x.cpu().numpy() for x in one(E[layer], *truth)[1]]
            for row, k in enumerate(batch):
                yield Guess(layer, mask, k, *(x[row, : len(test.strings[k])].T for x in found))


def descend(
    s: Settings, probes: nn.ModuleList, size: int, draw: Draw, train_on: Callable[[judge.Examples], Array]
) -> None:
    """The steps of AdamW. Every batch is fresh, so accuracy on it is already held out, and tells when to stop."""
    optimizer = torch.optim.AdamW(probes.parameters(), betas=(0.9, 0.98), weight_decay=s.weight_decay, fused=True)
    period = 100 * math.ceil(math.sqrt(max(1, 24 / size)))  # fewer strings a step need more steps for a steady mean
    end = s.max_iters
    has_settled = False
    hits, before = np.zeros((2, len(probes)))
    tokens = 0
    for step in console.progress(range(s.max_iters), "probes"):
        if step == end:
            break
        examples = draw(size, "probe", step)
        hits += train_on(examples)
        tokens += sum(map(len, examples.strings))
        optimizer.param_groups[0]["lr"] = s.learning_rate * min(1, 3 * (end - step) / end)
        optimizer.step()
        optimizer.zero_grad()

        # Once no probe gains any more, go on for half as long again while the rate falls.
        if (step + 1) % period == 0:
            accuracy = hits / max(1, tokens)
            if s.settle and not has_settled and (accuracy - before).max() < 0.002:
                end = min(end, (step + 1) * 3 // 2)
                has_settled = True
            before = accuracy
            hits = np.zeros_like(hits)
            tokens = 0
    if s.settle and not has_settled:
        console.say(f"note: the probes had not settled after {end} steps: raise --max_iters")


# ------------------------------------------------------------------ equation 4.2, with w fixed (ours)
# Let each head's w be uniform over one window. G is then a softmax regression on the mean states of those windows,
# which is convex, and readout.py finds its optimum. So a low score cannot be put down to the optimizer.


def fixed_windows(masks: Sequence[str], length: float) -> dict[str, list[readout.Window]]:
    """The heads of each mask, up to the widest of `masks`. The window (a, b) is the positions i + a ... i + b - 1.

    Each list begins with the one before. Looking ahead takes more heads, since a causal state holds the past.
    """
    diagonal = [(0, 1)]
    tridiagonal = [*diagonal, (-1, 0), (1, 2)]
    ahead = readout.widening(2, 2, length)  # (2, 4), (4, 8), ... to the end of a string of about this length
    behind = readout.widening(-1, 4, length)  # (-4, -1), (-16, -4), ... to its start
    windows = {"diagonal": diagonal, "tridiagonal": tridiagonal, "full": [*tridiagonal, *ahead, *behind]}
    return {mask: windows[mask] for mask in windows if REACH[mask] <= max(map(REACH.__getitem__, masks))}


def token_budget(g: cfg.Grammar, width: int) -> int:
    """About how many tokens a fit is given: 32 for each feature of the full probe, if they fit in 4 GB."""
    features = width * len(fixed_windows(["full"], g.mean_length)["full"])
    return min(max(20_000, 32 * features), 1_000_000_000 // features)


def chance_at_boundaries(b: Array, budget: int) -> Array:
    """For a fit at one level's boundaries: each token's chance to be in it. A quarter of the budget is enough there."""
    return b * min(1, budget / 4 / max(1, b.sum()))


def chance_everywhere(b: Array, budget: int) -> Array:
    """The same for the fit at all positions. High boundaries are rare, so each level's get a tenth of the budget."""
    chance = np.full(b.shape[1], budget / b.shape[1])
    for ends in b:
        chance[ends] = np.maximum(chance[ends], budget / 10 / max(1, ends.sum()))
    return chance.clip(max=1)


def solve(q: Questions, pool: states.Pool, fit: judge.Examples, counts: list[int], budget: int) -> list[readout.Linear]:
    """For each count of features, one regression that gives the three answers of a Guess to every question."""
    s, b = q.all_answers(fit)
    sizes = q.sizes
    at_boundaries = []
    for row, size in enumerate(sizes):
        where = b[row] if pool.is_on_both_sides(b[row]) else np.ones_like(b[row])  # a symbol may be too rare
        cases = pool.split(s[[row]], chance_at_boundaries(where, budget))
        at_boundaries.append(readout.solve_nested(*cases, [size], counts))

    cases = pool.split(np.concatenate([s, b]), chance_everywhere(b, budget))
    del pool.means  # the largest fit comes last, when the states can be freed
    everywhere = readout.solve_nested(*cases, sizes + [2] * len(sizes), counts)
    return [readout.joined(parts) for parts in zip(everywhere, *at_boundaries, strict=True)]


def solved_guesses(
    s: Settings,
    q: Questions,
    hidden: States,
    layers: Sequence[int],
    fit: judge.Examples,
    test: Sequence[Array],
    budget: int = 0,
) -> Iterator[Guess]:
    """Solve the probes of each layer and mask on `fit`. A `budget` of tokens below the usual one is weaker, and sooner."""
    width = len(states.example(hidden, layers))
    by_mask = fixed_windows(s.masks, q.g.mean_length)
    *_, windows = by_mask.values()
    counts = [width * len(heads) for heads in by_mask.values()]
    fitting = states.layer_by_layer(hidden, fit.strings, layers)
    solved = []
    for _ in console.progress(layers, "solving"):
        pool = states.Pool(next(fitting), fit.strings, windows, s.seed)
        linears = solve(q, pool, fit, counts, budget or token_budget(q.g, width))
        solved.append((pool.mean, pool.matrix, dict(zip(by_mask, linears, strict=True))))

    # The test strings are read as they come, so that their number costs no memory.
    for k, by_layer in states.each(hidden, test, layers):
        for layer, E, (mean, matrix, linear) in zip(layers, by_layer, solved, strict=True):
            features = readout.features_of((E - mean) @ matrix, windows)
            for mask in s.masks:
                ancestor, boundary, at_boundary = np.split(linear[mask].predict(features).cpu().numpy(), 3)
                yield Guess(layer, mask, k, ancestor, boundary > 0, at_boundary)


def best_layer(q: Questions, hidden: States, layers: Sequence[int], fit: judge.Examples, seed: int) -> int:
    """The layer whose diagonal probe errs least on the part of `fit` that is kept back. By level, only boundaries count."""
    s, b = q.all_answers(fit)
    if q.symbols:
        b = np.ones_like(b)
    errors = dict.fromkeys(layers, 0.0)
    for layer, E in zip(layers, states.layer_by_layer(hidden, fit.strings, layers), strict=True):
        pool = states.Pool(E, fit.strings, [(0, 1)], seed)
        budget = min(token_budget(q.g, E.size(1)), 100 * E.size(1))
        for row, size in enumerate(q.sizes):
            linear = readout.solve(*pool.split(s[[row]], chance_at_boundaries(b[row], budget)), [size])
            ((wrong, _),) = linear.faults(pool.sampled(s[[row]], b[row] * pool.checks))
            errors[layer] += wrong
    return min(reversed(layers), key=errors.__getitem__)  # a tie goes to the later layer


# -------------------------------------------------------------------------------------- the scores

OF_LEVELS = {
    "ancestor": "ancestors at all positions",
    "ancestor_at_boundary": "ancestors at boundaries",
    "boundary": "boundaries: accuracy",
    "precision": "boundaries: precision",
    "recall": "boundaries: recall",
    "fitted_everywhere": "ancestors at boundaries, if fitted on all positions",
}
OF_SYMBOLS = {  # the middle four of those, by other names
    "depth": "its depth, where it is inside",
    "inside": "whether a token is inside",
    "inside_precision": "inside: precision",
    "inside_recall": "inside: recall",
}
MEASURES = OF_LEVELS | OF_SYMBOLS
ACCURACIES = ["ancestor", "ancestor_at_boundary", "boundary", "depth", "inside"]  # of the three answers of a Guess


def tally(s: Array, b: Array, ancestor: Array, boundary: Array, at_boundary: Array) -> Array:
    """One string's hits and chances, (2, measures, questions), from the truth and the three answers of a Guess."""
    everywhere = np.ones_like(b)
    pairs = [  # in the order of OF_LEVELS
        (ancestor == s, everywhere),
        ((at_boundary == s) & b, b),
        (boundary == b, everywhere),
        (boundary & b, boundary),
        (boundary & b, b),
        ((ancestor == s) & b, b),
    ]
    return np.array(pairs).sum(-1).swapaxes(0, 1)


def scored(q: Questions, guesses: Iterable[Guess], test: judge.Examples, who: str) -> list[Row]:
    """The rows of each layer and mask."""
    tallies = defaultdict(list)
    for layer, mask, k, *three in guesses:
        tallies[layer, mask].append(tally(*q.answers(test.labels[k]), *three))
    rows = []
    for (layer, mask), found in tallies.items():
        rows += scores(q, found, who=who, case=mask, layer=layer)
    return rows


def scores(q: Questions, tallies: Sequence[Array], **fields: object) -> list[Row]:
    """The share of hits over all tokens. Its error is taken over strings, since the tokens of one are not independent."""
    hits, chances = np.stack(tallies, 1)  # each (strings, measures, questions)
    if q.symbols:
        hits, chances = hits[:, 1:-1], chances[:, 1:-1]
    rows = []
    for (measure, names), means, errors in zip(q.asked.items(), *measures.ratio(hits, chances), strict=True):
        rows += [row for row in tables.grid(measure, means, errors, level=q.names, **fields) if row.level in names]
    return rows


# ------------------------------------------------------------------------------------ the controls
# A score means little alone. The floor is the commonest answer, the ceiling is what the grammar itself can tell,
# and in between is the untrained twin, the paper's GPT_rand: a probe can read much of the tree from the tokens alone.
# Its other control, DeBERTa, is a run of its own, trained with --objective masked.


def majority(q: Questions, test: judge.Examples, draw: Draw, by_token: bool = False) -> list[Row]:
    """The scores of always giving the commonest answer; or, `by_token`, the commonest at tokens like this one."""
    fit = draw(2000 if by_token else 500, "majority", 0)

    def keys_of(string: Array) -> Array:
        return string if by_token else np.zeros_like(string)

    keys = keys_of(np.concatenate(fit.strings))
    size = len(q.g.columns)
    best = []  # (questions, the three answers, keys)
    for s, b in zip(*q.all_answers(fit), strict=True):
        best.append([commonest(keys, s, size), commonest(keys, b, size), commonest(keys[b], s[b], size)])
    ancestor, boundary, at_boundary = np.swapaxes(best, 0, 1)

    tallies = []
    for string, labels in zip(*test, strict=True):
        keys = keys_of(string)
        tallies.append(tally(*q.answers(labels), ancestor[:, keys], boundary[:, keys] > 0, at_boundary[:, keys]))
    rows = scores(q, tallies, who="token_alone" if by_token else "majority")
    return [row for row in rows if row.measure != "fitted_everywhere"]


def best_guesses(g: cfg.Grammar, p: exact.Posterior) -> tuple[Array, Array, Array]:
    """The three answers of a Guess, by the exact posterior."""
    levels = classes(g)
    ancestor = np.array([p.ancestor[:, level].argmax(1) for level in levels])
    boundary = np.array([p.boundary[:, level].sum(1) > 0.5 for level in levels])
    at_boundary = np.array([p.boundary[:, level].argmax(1) for level in levels])
    return ancestor, boundary, at_boundary


def ceiling(q: Questions, test: judge.Examples, prefix: bool) -> list[Row]:
    """The scores of those guesses: given the whole string, or given the tokens so far."""
    tallies = []
    for first in range(0, len(test.strings), 200):
        posteriors = exact.posteriors(q.g, test.strings[first : first + 200], prefix)
        for labels, p in zip(test.labels[first:], posteriors, strict=False):
            tallies.append(tally(*q.answers(labels), *best_guesses(q.g, p)))
    rows = scores(q, tallies, who="prefix_ceiling" if prefix else "ceiling")
    return pick(rows, measure=ACCURACIES)  # precision and recall trade against each other, so have none


def baselines(q: Questions, test: judge.Examples, draw: Draw) -> list[Row]:
    """The controls that need no model."""
    rows = majority(q, test, draw)
    if q.g.layered and not q.symbols:
        return rows + ceiling(q, test, prefix=False) + ceiling(q, test, prefix=True)
    return rows + majority(q, test, draw, by_token=True)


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
    for row in pick(rows, who=["model", "untrained"], measure=ACCURACIES):
        alike[f"{row.who}, layer {row.layer}, {row.measure} at {tables.spelt(row.level)}"].append(row)
    notes = []
    for name, by_mask in alike.items():
        for narrow, wide in combinations(sorted(by_mask, key=lambda row: REACH[str(row.case)]), 2):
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


def drawing(q: Questions, seed: int, tested: Sequence[Array]) -> tuple[Draw, str]:
    """A way to draw strings that never gives those `tested`; and a caveat if the language has too few for that."""
    without = judge.kept_from_fit(q.g, tested)

    def draw(count: int, purpose: str, index: int) -> judge.Examples:
        return judge.draw(q.g, count, cfg.random_stream(seed, purpose, index), without, q.symbols)

    caveat = "Not held out: the language is so small that the probes were fitted on test strings too"
    return draw, "" if without else caveat


def chosen_layers(s: Settings, run: checkpoint.Run, q: Questions, draw: Draw) -> tuple[list[int], int | None]:
    """The layers to probe, and which is the best if that is asked for. The paper reads the last."""
    layers, with_best = named_layers(s.layers or ("best", "last"), run)
    if not with_best or (layers and run.is_snapshot):
        return layers, None
    fit = draw(min(400, s.fit_samples or 400), "best layer", 0)
    best = best_layer(q, states.of_run(run), range(run.gpt.state_shape[0]), fit, s.seed)
    return sorted({*layers, best}), best


def fit_samples(s: Settings, width: int) -> int:
    return s.fit_samples or (6000 if width >= 512 else 2000)


def probed(
    s: Settings, q: Questions, hidden: States, layers: Sequence[int], test: judge.Examples, draw: Draw, who: str
) -> list[Row]:
    """Fit a probe for each layer and mask on fresh strings, and score it on the test strings."""
    if s.solver == "adamw":
        return scored(q, learned_guesses(s, q, hidden, layers, draw, test), test, who)
    fit = draw(fit_samples(s, len(states.example(hidden, layers))), "probe", 0)
    return scored(q, solved_guesses(s, q, hidden, layers, fit, test.strings), test, who)


def on_states(g: cfg.Grammar, hidden: States, layers: Sequence[int], **settings: Any) -> list[Row]:
    """The probe on any model, with the baselines. `settings` are those above. For the twin, call it on an untrained copy."""
    of_adamw = "heads position_size batch_size max_iters settle whiten learning_rate weight_decay"
    s = configurator.from_python(Settings, settings, f"masks target num_samples seed solver fit_samples {of_adamw}")
    if s.target in beliefs.TARGETS:
        raise configurator.Mistake(f"the target {s.target} needs a run: give tree or symbols")
    q = questions(s.target, g)
    s = with_masks(s, q)
    test = judge.draw(g, s.num_samples, cfg.random_stream(s.seed, "test"), None, q.symbols)
    draw, caveat = drawing(q, s.seed, test.strings)
    rows = probed(s, q, states.checked(hidden), list(layers), test, draw, "model") + baselines(q, test, draw)
    for note in filter(None, (caveat, *shortfalls(rows))):
        warnings.warn(note, stacklevel=2)
    return driver.Result(rows).rows


def measure(s: Settings, run: checkpoint.Run) -> driver.Result:
    q = questions(s.target, run.g)
    s = with_masks(s, q)
    test = judge.test_strings(run, s.num_samples, cfg.random_stream(s.seed, "test"), q.symbols)
    draw, caveat = drawing(q, s.seed, test.strings)
    layers, best = chosen_layers(s, run, q, draw)
    if run.is_snapshot:  # one of many, so one layer and one mask
        s = replace(s, masks=s.masks[:1])
        return driver.Result(probed(s, q, states.of_run(run), layers[-1:], test, draw, "model"))
    if s.save:  # the best layer is our choice, so it is saved only if it is asked for
        with_trees = judge.test_strings(run, s.num_samples, cfg.random_stream(s.seed, "test"))
        states.save(Path(s.save), run, layers if s.layers else layers[-1:], with_trees)

    # The model and its untrained twin get the same probes, on the same strings.
    rows = []
    for who, subject in run.with_twin().items():
        rows += probed(s, q, states.of_run(subject), layers, test, draw, who)
    rows += margins(rows) + baselines(q, test, draw)
    result = driver.Result(rows, {"best_layer": best}, notes=shortfalls(rows), caveat=caveat)
    if pick(rows, who="token_alone") and pick(rows, who="untrained"):
        result.notes += what_is_held(main_findings(result))
    if not (run.g.layered or q.symbols or s.target):
        result.notes.append("Nothing to ask of its symbols: a token alone says which of them it lies inside.")

    # An encoder has no sample.py to say how well it has learned.
    if not run.gpt.config.causal and (scorer := judge.masked_scorer(run, min(200, s.num_samples), s.seed)):
        kl, error, floor = scorer().values()
        result.rows += [Row("masked_kl", kl, error), Row("masked_floor", floor, who="grammar")]
        result.notes.append(f"At masked tokens its KL is {kl:.4f} ± {error:.4f}, over a floor of {floor:.4f}")
    return result


def measure_beliefs(s: Settings, run: checkpoint.Run) -> driver.Result:
    """Not in the paper: see beliefs.py. A regression is cheap, so by default it takes every layer."""
    q = by_level(run.g)
    test = judge.test_strings(run, s.num_samples, cfg.random_stream(s.seed, "test"))
    draw, caveat = drawing(q, s.seed, test.strings)
    layers, _ = chosen_layers(replace(s, layers=s.layers or ("all",)), run, q, draw)
    if s.save and not run.is_snapshot:
        states.save(Path(s.save), run, layers, test)
    enough = max(500, math.ceil(200 * run.gpt.state_shape[1] / run.g.mean_length))  # 200 tokens for each weight
    fit = draw(s.fit_samples or enough, "probe", 0)
    return replace(
        beliefs.measure(run, beliefs.TARGETS[str(s.target)], layers, fit.strings, test.strings), caveat=caveat
    )


def memory(s: Settings, run: checkpoint.Run, layers: int) -> float:
    """About how many bytes the solved probe holds at the peak: two models, the states, and one batch or regression."""
    g, width = run.g, run.gpt.state_shape[1]
    models = 2 * sum(p.nbytes for p in run.gpt.parameters())
    tokens = fit_samples(s, width) * g.mean_length
    held = max(4 * tokens * width, min(4 * tokens * width * layers, states.KEPT))
    features = width * max(map(len, fixed_windows(s.masks, g.mean_length).values()))
    cases = min(tokens, 1.35 * token_budget(g, width))  # rare boundaries and the checks come on top of the budget
    batch = judge.at_once(1, run.gpt.device, run.batch_mb)
    return models + held + max(batch, 4 * cases * features + 8 * features**2)


def check(s: Settings, run: checkpoint.Run) -> None:
    q = questions("tree" if s.target in beliefs.TARGETS else s.target, run.g)
    judge.check_layer_0(run)
    layers, with_best = named_layers(s.layers or ("best", "last"), run)
    if s.target in beliefs.TARGETS and not run.g.layered:
        raise configurator.Mistake(f"beliefs are by level, and {run.g.name} has no levels")
    if run.g.layered:
        cfg.warn_if_slow(run.g, 5 * s.num_samples, "lower --num_samples")  # for the ceilings
    if s.solver == "adamw":
        console.say("note: AdamW can stop far short of what a linear probe reads: check a low figure with the defaults")
    elif s.target not in beliefs.TARGETS:
        size = memory(with_masks(s, q), run, len(layers) + with_best)
        console.say(f"probing {run.folder} needs about {size / 1e9:.1f} GB of tensors")


# ---------------------------------------------------------------------------------- what is shown


def findings(rows: list[Row]) -> list[Table]:
    """Figure 4 by the first mask, and Figure 5 by each of the others. The baselines have no mask, and stand in all."""
    masks = distinct(rows, "case")
    shown = [("ancestor", masks[0]), *(("ancestor_at_boundary", mask) for mask in masks[1:] or masks)]
    if not pick(rows, measure="ancestor"):
        shown = [(key, mask) for mask in masks for key in ("inside", "depth")]
    found = []
    for key, mask in shown:
        some = [row._replace(case=None) for row in pick(rows, measure=key, case=[mask, None])]
        found.append(Table(f"{MEASURES[key]}, {mask}", some, "%", 1))
    return found


def main_findings(result: driver.Result) -> list[Table]:
    """For a grammar without levels: at the best layer alone, with a line for each question."""
    best = result.details["best_layer"]
    layer = max(distinct(result.rows, "layer")) if best is None else best
    found = []
    for table in only(findings(result.rows)[:2], layer=[None, layer], who=["model", "untrained", "token_alone"]):
        rows = [row._replace(layer=None) for row in table.rows]
        found.append(table._replace(title=f"{table.title}, layer {layer}", rows=rows, across="who"))
    return found


def what_is_held(found: list[Table]) -> list[str]:
    """Where the model beats both its twin and the token alone, by two points and by three standard errors."""
    notes = []
    for table in found:
        held = []
        for name in distinct(table.rows, "level"):
            ours, *others = pick(table.rows, level=name)
            if all(ours.value - x.value > max(0.02, 3 * math.hypot(ours.error, x.error)) for x in others):
                held.append(name)
        if held:
            notes.append(f"The model beats its twin and the token alone at {', '.join(held)} ({table.title}).")
    return notes or ["Nothing here shows learning: nowhere does the model beat both its twin and the token alone."]


def only(tables: list[Table], **wanted: object) -> list[Table]:
    return [table._replace(rows=pick(table.rows, **wanted)) for table in tables]


def all_tables(rows: list[Row]) -> list[Table]:
    return [Table(title, pick(rows, measure=key), "%", 1) for key, title in MEASURES.items()]


def headline(rows: list[Row]) -> list[Table]:
    """The findings at the highest layer probed, whose number may differ from run to run."""
    top = pick(rows, who=["model", "untrained"], layer=max(distinct(rows, "layer")))
    return findings([row._replace(layer=None) for row in top])


def summary(result: driver.Result) -> str:
    rows = [row for row in result.rows if row.who != "snapshot"]
    shown = only(findings(rows)[:2], who=["model", "untrained", "majority"])
    if pick(rows, who="token_alone"):
        shown = main_findings(result)
    best = result.details["best_layer"]
    return tables.text(shown) + ("" if best is None else f"The best layer is {best}; ± is one standard error\n")


def draw(page: figures.Page, result: driver.Result) -> None:
    layers = distinct(result.rows, "layer")
    main = only(findings(result.rows), layer=[None, result.details["best_layer"], max(layers)])
    figures.points(page, only(main, who=["model", "untrained", "majority", "token_alone", "ceiling"]))
    figures.points(page.also("_margin", "The model's accuracy minus its twin's"), only(main, who="margin"))
    if len(layers) > 2:
        by_layer = only(findings(result.rows), who=["model", "untrained"])
        figures.curves(page.also("_layers"), [table._replace(across="layer") for table in by_layer])


def probe(s: Settings) -> None:
    stage = driver.Stage("probe", measure, all_tables, headline, summary, draw, check, takes_encoders=True)
    if s.target in beliefs.TARGETS:
        shown = (beliefs.all_tables, beliefs.headline, beliefs.summary, beliefs.draw)
        stage = driver.Stage(f"probe_{s.target}", measure_beliefs, *shown, check, takes_encoders=True)
    stage.run(s)


def main(argv: Sequence[str] | None = None) -> None:
    configurator.run(Settings, probe, argv)


if __name__ == "__main__":
    main()
