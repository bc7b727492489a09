"""The distribution of a grammar's lengths: how heavy its tail is, and weights that give it another mean.

Both come from the generating function x_A(z), the sum over the trees of A of their probability times z^length.
It solves x_A = sum over rules A -> B C ... of p x_B x_C ..., in which a terminal's x is z.
"""

import math

import numpy as np

from nanocfg import cfg

Array = np.ndarray


class _System:
    """Those equations. The rules' right sides are padded with symbol 0, whose x is 1."""

    def __init__(self, g: cfg.Grammar) -> None:
        self.g = g
        self.n = len(g.nonterminals)
        self.lhs = g.lhs - g.root
        self.rhs = np.zeros((len(g.rhs), max(1, g.arity.max())), np.int64)  # (rules, longest)
        self.rhs[np.arange(self.rhs.shape[1]) < g.arity[:, None]] = g.children
        self.inner = self.rhs >= g.root

    def terms(self, p: Array, z: complex, x: Array) -> tuple[Array, Array]:
        """Each rule's term, and the derivative of each nonterminal's sum by each x: (rules,) and (n, n)."""
        factors = np.concatenate([[1], np.full(self.g.root - 1, z), x])[self.rhs]
        ones = np.ones((len(factors), 1))
        before = np.cumprod(np.hstack([ones, factors[:, :-1]]), 1)
        after = np.cumprod(np.hstack([ones, factors[:, :0:-1]]), 1)[:, ::-1]
        rule, _ = np.nonzero(self.inner)
        slope = np.zeros((self.n, self.n), factors.dtype)
        others = p[:, None] * before * after  # a term without one of its factors
        np.add.at(slope, (self.lhs[rule], self.rhs[self.inner] - self.g.root), others[self.inner])
        return p * factors.prod(1), slope

    def solve(self, p: Array, z: complex) -> Array | None:
        """The least solution, by Newton's method from 0. None if z lies past the point where the sums diverge."""
        x = np.zeros(self.n, type(z))
        for _ in range(100 + self.n):
            terms, slope = self.terms(p, z, x)
            gap = -x
            np.add.at(gap, self.lhs, terms)
            try:
                step = np.linalg.solve(np.eye(self.n) - slope, gap)
            except np.linalg.LinAlgError:
                return None
            x = x + step
            if not np.isfinite(x).all() or (np.isrealobj(x) and (step < -1e-8 * np.abs(x) - 1e-14).any()):
                return None
            if (np.abs(step) <= 1e-9 * np.abs(x) + 1e-300).all():  # what is left is about the square of this
                return x
        return None

    def tilted(self, p: Array, log_z: float) -> Array | None:
        """The rules' probabilities under which each tree is likelier by the factor z^length."""
        with np.errstate(all="ignore"):
            x = self.solve(p, math.exp(log_z))
            if x is None or not (x > 0).all():
                return None
            terms, _ = self.terms(p, math.exp(log_z), x)
        return terms / np.bincount(self.lhs, terms)[self.lhs]

    def mean(self, p: Array) -> float:
        _, offspring = self.terms(p, 1.0, np.ones(self.n))
        tokens = np.bincount(self.lhs, p * ((self.rhs > 0) & ~self.inner).sum(1))
        means = np.linalg.lstsq(np.eye(self.n) - offspring, tokens, rcond=1e-15)[0]
        return float(means[0]) if (means > -1e-9).all() else math.inf


def tail(g: cfg.Grammar, n: int) -> float:
    """The chance that a sample has more than n tokens, for n in the hundreds or more. Under 1e-11 it is given as 0."""
    g.require_finite()
    if g.length_range[1] <= n:
        return 0.0

    # Invert the Laplace transform of the tail, (1 - x(e^-s)) / s, by Abate and Whitt's Euler method (1995).
    system = _System(g)
    t = n + 0.5
    damping = 8.0
    terms = []
    for k in range(41):
        s = complex(damping / 2, k * math.pi) / t
        x = system.solve(g.prob, complex(np.exp(-s)))
        if x is None:
            return min(1.0, g.mean_length / n)  # Markov's bound
        terms.append((-1) ** k * ((1 - x[0]) / s).real)
    sums = (np.cumsum(terms) - terms[0] / 2) * math.exp(damping / 2) / t
    chance = float(sums[20:] @ [math.comb(20, k) for k in range(21)]) / 2**20
    return min(1.0, chance) if chance > 1e-11 else 0.0


def conditioned(rules: cfg.Rules, start: str, g: cfg.Grammar) -> cfg.Grammar | None:
    """`rules` are some of g's, renamed and with its weights. This is the PCFG of their trees, or None if they have none."""
    alive = cfg.finishing(rules)
    if start not in alive:
        return None
    kept = {a: {rhs: p for rhs, p in rules[a].items() if all(b[0] == "'" or b in alive for b in rhs)} for a in rules}
    part = cfg.Grammar({a: kept[a] for a in kept if a in alive}, start, name=g.name)
    weights = np.array([kept[a][rhs] for a in part.nonterminals for rhs in part.rules[a]])
    p = _System(part).tilted(weights, 0.0)
    if p is None:
        raise cfg.GrammarError(f"{g.name}: these trees are too rare, or too long, to be weighed")
    return cfg.Grammar(_reweighted(part, p), start, {t: g.bags[t] for t in part.terminals if g.bags}, g.name)


def _reweighted(g: cfg.Grammar, p: Array) -> cfg.Rules:
    weights = iter(p.tolist())
    return {a: {rhs: next(weights) for rhs in g.rules[a]} for a in g.nonterminals}


def tilt(g: cfg.Grammar, mean_length: float) -> cfg.Grammar:
    """The same rules with weights that give this mean, as in a Boltzmann sampler (Duchon et al., 2004).

    Every tree's probability is multiplied by z^length, so strings of one length keep their odds against each other.
    """
    low, high = g.length_range
    if g.growth < 1 and math.isclose(g.mean_length, mean_length, rel_tol=1e-9):
        return g
    if not low < mean_length < min(high, cfg.MAX_LENGTH):
        raise cfg.GrammarError(f"{g.name}: --mean_length must be above {low:g} and below {min(high, cfg.MAX_LENGTH):g}")

    # Begin with a finite mean. Then tilt in steps, halving any that would pass the target.
    system = _System(g)
    step = 1 / mean_length
    p = g.prob if g.growth < 1 else system.tilted(g.prob, -min(1, step))
    mean = math.inf if p is None else system.mean(p)
    for _ in range(300):
        if p is None or math.isclose(mean, mean_length, rel_tol=1e-7):
            break
        sign = 1 if mean < mean_length else -1
        tried = system.tilted(p, sign * step)
        reached = math.inf if tried is None else system.mean(tried)
        if tried is None or sign * (reached - mean_length) > 0:
            step /= 2
        else:
            p = tried
            mean = reached
            step = min(1, 1.3 * step)
    if p is None or not math.isclose(mean, mean_length, rel_tol=1e-4):
        raise cfg.GrammarError(f"{g.name}: no tilt of its weights gives a mean length of {mean_length:g}")

    return cfg.Grammar(g.rules | _reweighted(g, p), g.start, g.bags, g.name)
