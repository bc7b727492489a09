"""The multi-head linear probe of equation 4.2, in two forms. The file needs torch alone.

    G_i = sum over heads r and positions k of w[r, i, k] f_r(E_k)

Each f_r is linear, and the weights w depend on position alone. `Probe` learns them, as the paper does.
`Windows` fixes them, which leaves a softmax regression: that is convex, and `solve` finds its optimum.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

REACH = {"full": None, "tridiagonal": 1, "diagonal": 0}


class Probe(nn.Module):
    """G_i = sum over heads r and positions k of w[r, i, k] f_r(E_k), where w[r, i] = softmax over k of <P[r, i], P[r, k]>.

    The softmax runs over the k that lie in the string and within the mask's reach of i.
    """

    def __init__(self, width: int, outputs: int, positions: int, heads: int, size: int, mask: str = "full") -> None:
        super().__init__()
        self.reach = REACH[mask]
        self.heads = 1 if self.reach == 0 else heads  # with w = 1 the heads add up to one linear function
        self.f = nn.Linear(width, self.heads * outputs)
        nn.init.zeros_(self.f.weight)
        nn.init.zeros_(self.f.bias)
        # Random waves make <P_i, P_k> a bell of height 6 around i, from narrow in the first head to wide in the last.
        # Independent normal entries would give <P_i, P_i> = size, and a softmax too sharp to learn.
        spread = torch.logspace(0, math.log2(4 if self.reach else max(2, positions)), self.heads, base=2)
        angle = torch.arange(positions)[:, None] * torch.randn(self.heads, 1, size) / spread[:, None, None]
        self.P = nn.Parameter((angle + 2 * math.pi * torch.rand(self.heads, 1, size)).cos() * math.sqrt(12 / size))

    def forward(self, states: Tensor, lengths: Tensor) -> Tensor:
        """(B, T, outputs) from hidden states (B, T, width), of which each row's first `lengths` are real."""
        B, T, _ = states.shape
        if self.reach == 0:
            return self.f(states)
        places = torch.arange(T, device=states.device)
        real = (places < lengths[:, None]).T[None, :, :, None].to(states.dtype)  # (1, T, B, 1)
        values = self.f(states).view(B, T, self.heads, -1).permute(2, 1, 0, 3)  # (heads, T, B, outputs)
        values = (F.pad(values, (0, 1), value=1) * real).flatten(2)  # the extra 1 sums up to the softmax's denominator
        P = self.P[:, places.clamp(max=self.P.size(1) - 1)]  # (heads, T, size)
        own = P.square().sum(-1, keepdim=True)  # taking this off every logit keeps each real denominator at 1 or more
        if self.reach is None:
            total = (P @ P.mT - own).clamp(-60, 60).exp() @ values
        else:
            pair = (P[:, 1:] * P[:, :-1]).sum(-1, keepdim=True)  # (heads, T - 1, 1)
            before, after = ((pair - own[:, part]).clamp(-60, 60).exp() for part in (slice(1, None), slice(-1)))
            total = values + F.pad(before * values[:, :-1], (0, 0, 1, 0)) + F.pad(after * values[:, 1:], (0, 0, 0, 1))
        sums, weight = total.view(self.heads, T, B, -1).split([self.f.out_features // self.heads, 1], -1)
        return (sums * (real / (weight + 1 - real))).sum(0).transpose(0, 1)


def whitener(states: Tensor, floor: float = 1e-3) -> tuple[Tensor, Tensor]:
    """(mean, matrix) such that (states - mean) @ matrix has unit covariance. It is affine, so a probe stays linear.

    A direction with less than `floor` times the mean variance stays faint.
    """
    x = states.cpu().double()
    covariance = x.T.cov(correction=0).reshape(x.size(1), -1)
    variance, axes = torch.linalg.eigh(covariance)
    matrix = axes / (variance.clamp(min=0) + floor * variance.mean() + 1e-20).sqrt()
    return x.mean(0).to(states), matrix.to(states)


# ----------------------------------------------------------------------------------- fixed weights

_FAR = 1 << 30  # to the string's end
_PENALTIES = (1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-7, 1e-8)  # on the variance of the logits, tried in this order
_ITERATIONS = 20  # of L-BFGS at each penalty; each goes on from the last


def spans(mask: str, length: float) -> list[tuple[int, int]]:
    """Each head's window (a, b), which is the positions i + a ... i + b - 1, for strings of about this length.

    A wider mask's list begins with the narrower's. Looking ahead takes more heads: a causal state holds the past.
    """
    if mask == "diagonal":
        return [(0, 1)]
    windows = [(0, 1), (-1, 0), (1, 2)]
    if mask == "tridiagonal":
        return windows
    for growth, sign, edge in ((2, 1, 2), (4, -1, 1)):
        while edge < _FAR:
            outer = edge * growth if edge * growth < length / 2 else _FAR
            windows.append((edge, outer) if sign > 0 else (-outer, -edge))
            edge = outer
    return windows


class Windows:
    """The means of hidden states (tokens, width) over windows, for strings of these `lengths` laid end to end."""

    def __init__(self, states: Tensor, lengths: Tensor) -> None:
        self.states = states
        self.sums = F.pad(states, (0, 0, 1, 0)).cumsum_(0)  # row k is the sum of the first k states
        ends = lengths.cumsum(0)
        self.first = (ends - lengths).repeat_interleave(lengths)  # (tokens,) where each token's string begins
        self.end = ends.repeat_interleave(lengths)  # and where it ends

    def at(self, positions: Tensor, windows: Sequence[tuple[int, int]]) -> Tensor:
        """(positions, windows * width). A window that lies outside the string gives the string's nearest state."""
        first, end = self.first[positions], self.end[positions]
        means = self.states.new_empty(len(positions), len(windows), self.states.size(1))
        for head, (a, b) in enumerate(windows):
            low = (positions + a).clamp(first, end - 1)
            high = (positions + b).clamp(low + 1, end)
            if b - a == 1:
                means[:, head] = self.states.index_select(0, low)
            else:
                total = self.sums.index_select(0, high) - self.sums.index_select(0, low)
                means[:, head] = total / (high - low)[:, None]
        return means.flatten(1)


class Cases(NamedTuple):
    """What a regression is fitted on, or checked on."""

    x: Tensor  # (cases, features)
    y: Tensor  # (questions, cases) the right class for each of several questions
    weight: Tensor  # (cases,) summing to 1


class Linear(NamedTuple):
    """A softmax regression for each of several questions, which have `sizes` classes."""

    weight: Tensor  # (classes of all questions, features)
    bias: Tensor  # (classes of all questions, 1)
    sizes: Sequence[int]

    def logits(self, x: Tensor) -> Tensor:
        """(classes, cases), from as many of the first features of x as the weights have."""
        return (x[:, : self.weight.size(1)] @ self.weight.T).T.contiguous() + self.bias

    def predict(self, x: Tensor) -> Tensor:
        """(questions, cases)."""
        return torch.stack([part.max(0).indices for part in self.logits(x).split(list(self.sizes))])

    def faults(self, cases: Cases) -> list[tuple[float, float]]:
        """For each question, the share of wrong answers and then the cross-entropy."""
        wrong = (self.predict(cases.x) != cases.y).float() @ cases.weight
        loss = _losses(self.logits(cases.x), cases, self.sizes)
        return list(zip(wrong.tolist(), loss.tolist(), strict=True))


def joined(parts: Sequence[Linear]) -> Linear:
    """One regression that answers all their questions, so that the features are read once."""
    sizes = [size for part in parts for size in part.sizes]
    return Linear(torch.cat([part.weight for part in parts]), torch.cat([part.bias for part in parts]), sizes)


def _losses(logits: Tensor, cases: Cases, sizes: Sequence[int]) -> Tensor:
    """Each question's mean cross-entropy."""
    parts = zip(logits.split(list(sizes)), cases.y, strict=True)
    return -torch.cat([part.log_softmax(0).gather(0, y[None]) for part, y in parts]) @ cases.weight


def _gained(before: tuple[float, float], after: tuple[float, float]) -> bool:
    """Whether a question's faults fell enough to go on: its errors by a tenth, or its cross-entropy by 0.02."""
    return after[0] < 0.9 * before[0] - 5e-4 or after[1] < before[1] - 0.02


def solve(fit: Cases, check: Cases, sizes: Sequence[int], narrower: Linear | None = None) -> Linear:
    """Softmax regressions by L-BFGS, each with the L2 penalty under which it does best on `check`.

    With `narrower`, a solution on the first features alone, the penalty pulls towards that and not towards 0.
    It is also a candidate, so more features never do worse on `check`.
    """
    classes = sum(sizes)
    features = fit.x.size(1)
    start = Linear(fit.x.new_zeros(classes, features), fit.x.new_zeros(classes, 1), sizes)
    if narrower:
        start.weight[:, : narrower.weight.size(1)] = narrower.weight
        start.bias[:] = narrower.bias
    best = Linear(start.weight.clone(), start.bias.clone(), sizes)
    least = best.faults(check)
    if narrower and not any(wrong for wrong, _ in least):
        return best

    # Search in coordinates where the features have unit covariance. L-BFGS then needs few steps.
    mean = fit.x.mean(0)
    some = fit.x[:: max(1, len(fit.x) // max(10_000, 8 * features))] - mean
    covariance = (some.T @ some / len(some)).cpu().double()
    identity = torch.eye(features, dtype=torch.float64)
    root = torch.linalg.cholesky(covariance + 1e-3 * max(1, covariance.diagonal().mean().item()) * identity)
    whiten = torch.linalg.solve_triangular(root, identity, upper=False).to(mean)  # (features, features)
    change = fit.x.new_zeros(classes, features, requires_grad=True)
    shift = fit.x.new_zeros(classes, 1, requires_grad=True)

    def moved() -> Linear:
        weight = change @ whiten
        return Linear(start.weight + weight, start.bias + shift - weight @ mean[:, None], sizes)

    def objective() -> Tensor:
        change.grad = shift.grad = None
        loss = _losses(moved().logits(fit.x), fit, sizes).sum() + penalty * change.square().sum()
        loss.backward()
        return loss

    # Relax the penalty for as long as some question gains by it.
    rows = torch.arange(classes, device=mean.device).split(list(sizes))
    before = [(math.inf, math.inf)] * len(sizes)
    for penalty in _PENALTIES:  # noqa: B007 (the objective reads it)
        optimizer = torch.optim.LBFGS([change, shift], max_iter=_ITERATIONS, line_search_fn="strong_wolfe")
        optimizer.step(objective)
        with torch.no_grad():
            found = moved()
        faults = found.faults(check)
        for question, own in enumerate(rows):
            if faults[question] < least[question]:
                least[question] = faults[question]
                best.weight[own] = found.weight[own]
                best.bias[own] = found.bias[own]
        if not any(map(_gained, before, faults)) or not any(wrong for wrong, _ in least):
            break
        before = faults
    return best
