"""Linear probes that are solved, and not trained: softmax regressions on the means of states over fixed windows.

That is equation 4.2 with its weights over positions fixed. It is convex, and `solve` finds its optimum.
To probe states of your own, call `fit`, at the end of the file. The file needs torch alone.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Window = tuple[int, int]  # (a, b) stands for the positions i + a ... i + b - 1
_FAR = 1 << 30  # to the string's end
_PENALTIES = (1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-7, 1e-8)  # on the variance of the logits, tried in this order
_ITERATIONS = 20  # of L-BFGS at each penalty; each goes on from the last
FLOOR = 1e-9  # whitening lifts directions down to this share of the mean variance; float32's own noise is 1e-14
CHECKED = 0.15  # the share of the fitting strings that only choose the penalty


def whitener(states: Tensor, floor: float = 1e-3) -> tuple[Tensor, Tensor]:
    """(mean, matrix) such that (states - mean) @ matrix has unit covariance. It is affine, so a probe stays linear.

    A direction with less than `floor` times the mean variance stays faint.
    """
    x = states.cpu().double()
    covariance = x.T.cov(correction=0).reshape(x.size(1), -1)
    variance, axes = torch.linalg.eigh(covariance)
    matrix = axes / (variance.clamp(min=0) + floor * variance.mean() + 1e-20).sqrt()
    return x.mean(0).to(states), matrix.to(states)


def widening(edge: int, growth: int, length: float) -> list[Window]:
    """Windows that each end `growth` times as far out as they begin, from `edge` to the end of a string of about this length.

    With a negative edge they look back.
    """
    if abs(edge) * growth >= length / 2:
        return [(edge, _FAR) if edge > 0 else (-_FAR, edge)]
    outer = edge * growth
    return [(min(edge, outer), max(edge, outer)), *widening(outer, growth, length)]


class Windows:
    """The means of hidden states (tokens, width) over windows, for strings of these `lengths` laid end to end.

    With `overwrite` it works in the states' own memory, and they are lost.
    """

    def __init__(self, states: Tensor, lengths: Tensor, overwrite: bool = False) -> None:
        self.sums = states if overwrite else states.clone()  # a row is the sum of its string's states up to it
        for string in self.sums.split(lengths.tolist()):
            string.cumsum_(0)
        ends = lengths.cumsum(0)
        self.first = (ends - lengths).repeat_interleave(lengths)  # (tokens,) where each token's string begins
        self.end = ends.repeat_interleave(lengths)  # and where it ends

    def at(self, positions: Tensor, windows: Sequence[Window]) -> Tensor:
        """(positions, windows * width). A window that lies outside the string gives the string's nearest state."""
        i = positions[:, None]
        first, end = self.first[i], self.end[i]
        a, b = torch.tensor(windows, device=i.device).T
        low = (i + a).clamp(first, end - 1)  # (positions, windows)
        high = (i + b).clamp(low + 1, end)

        # A mean is (sums[high - 1] - sums[low - 1]) / (high - low). `embedding_bag` takes it without copying the rows.
        rows = torch.stack([high - 1, (low - 1).clamp(min=first)], -1).view(-1, 2)
        share = 1 / (high - low).to(self.sums.dtype)
        factors = torch.stack([share, -share * (low > first)], -1).view(-1, 2)
        means = F.embedding_bag(rows, self.sums, mode="sum", per_sample_weights=factors)
        return means.view(len(positions), len(windows) * self.sums.size(1))


def features_of(states: Tensor, windows: Sequence[Window]) -> Tensor:
    """(tokens, windows * width), for every token of one string."""
    length = torch.tensor([len(states)], device=states.device)
    return Windows(states, length).at(torch.arange(len(states), device=states.device), windows)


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
        return self.weight @ x[:, : self.weight.size(1)].T + self.bias

    def predict(self, x: Tensor) -> Tensor:
        """(questions, cases)."""
        return torch.stack([part.max(0).indices for part in self.logits(x).split(list(self.sizes))])

    def losses(self, cases: Cases) -> Tensor:
        """Each question's mean cross-entropy."""
        parts = zip(self.logits(cases.x).split(list(self.sizes)), cases.y, strict=True)
        return torch.cat([-logits.log_softmax(0).gather(0, y[None]) @ cases.weight for logits, y in parts])

    def faults(self, cases: Cases) -> list[tuple[float, float]]:
        """For each question, the share of wrong answers and then the cross-entropy."""
        wrong = (self.predict(cases.x) != cases.y).float() @ cases.weight
        return list(zip(wrong.tolist(), self.losses(cases).tolist(), strict=True))


def joined(parts: Sequence[Linear]) -> Linear:
    """One regression that answers all their questions, so that the features are read once."""
    sizes = [size for part in parts for size in part.sizes]
    return Linear(torch.cat([part.weight for part in parts]), torch.cat([part.bias for part in parts]), sizes)


def _covariance_root(x: Tensor, mean: Tensor) -> Tensor:
    """The lower triangular root of the covariance of x (cases, features), after a little is added to its diagonal."""
    features = x.size(1)
    some = x[:: max(1, len(x) // max(10_000, 8 * features))]
    covariance = x.new_zeros(features, features)
    for block in some.split(1024):
        centred = block - mean
        covariance.addmm_(centred.T, centred, alpha=1 / len(some))
    variances = covariance.diagonal()
    variances += 1e-3 * max(1, variances.mean().item())
    root, failed = torch.linalg.cholesky_ex(covariance)
    if failed:  # float32 is enough unless thousands of features are nearly the same
        root = torch.linalg.cholesky(covariance.cpu().double()).to(x)
    return root


@torch.no_grad()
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
    root = _covariance_root(fit.x, mean)  # (features, features)
    change = fit.x.new_zeros(classes, features).requires_grad_()
    shift = fit.x.new_zeros(classes, 1).requires_grad_()

    def moved() -> Linear:
        weight = torch.linalg.solve_triangular(root, change, upper=False, left=False)  # change @ inverse of root
        return Linear(start.weight + weight, start.bias + shift - weight @ mean[:, None], sizes)

    def objective() -> Tensor:
        loss = moved().losses(fit).sum() + penalty * change.square().sum()
        change.grad, shift.grad = (x.contiguous() for x in torch.autograd.grad(loss, (change, shift)))
        return loss.detach()

    # Relax the penalty step by step, and keep each question's best.
    rows = torch.arange(classes, device=mean.device).split(list(sizes))
    for penalty in _PENALTIES:  # noqa: B007 (the objective reads it)
        optimizer = torch.optim.LBFGS([change, shift], max_iter=_ITERATIONS, line_search_fn="strong_wolfe")
        optimizer.step(objective)
        found = moved()
        faults = found.faults(check)
        for question, own in enumerate(rows):
            if faults[question] < least[question]:
                least[question] = faults[question]
                best.weight[own] = found.weight[own]
                best.bias[own] = found.bias[own]
        if not any(wrong for wrong, _ in least):
            break
    return best


def solve_nested(fit: Cases, check: Cases, sizes: Sequence[int], counts: Sequence[int]) -> list[Linear]:
    """A regression on the first features, for each of these rising counts of them. Each starts from the one before."""
    found: list[Linear] = []
    for count in counts:
        fit_part = fit._replace(x=fit.x[:, :count].contiguous())
        check_part = check._replace(x=check.x[:, :count].contiguous())
        found.append(solve(fit_part, check_part, sizes, found[-1] if found else None))
    return found


# ---------------------------------------------------------------------------------- anyone's states


class Fitted(NamedTuple):
    """What `fit` returns. The logits are the sum over windows of (the window's mean state - mean) @ directions + bias."""

    classes: Tensor  # (classes,) the labels that occur, in rising order
    directions: Tensor  # (classes, windows, width) in the states' own coordinates; window 0 is the token itself
    bias: Tensor  # (classes,)
    mean: Tensor  # (width,)
    windows: list[Window]
    accuracy: float  # on the held-out strings
    majority: float  # the accuracy there of always giving the label that is commonest in the others
    recall: Tensor  # (classes,) the accuracy there on each class's tokens; NaN if it has none
    class_means: Tensor  # (classes, width) each class's mean state, on the other strings. Steer with their differences

    @torch.no_grad()
    def predict(self, states: Any) -> Tensor:
        """The label of each token of one string, from its states (tokens, width)."""
        x = torch.as_tensor(states).to(self.mean) - self.mean
        if x.dim() != 2:
            raise ValueError(f"predict takes one string's states, (tokens, width), not {tuple(x.shape)}")
        logits = self.bias
        for k, window in enumerate(self.windows):  # project first: running sums would round a faint direction away
            logits = logits + features_of(x @ self.directions[:, k].T, [window])
        return self.classes[logits.argmax(1)]


def _distinct(states: Sequence[Tensor], mean: Tensor) -> Tensor:
    """A number for each string, counting from 0. Strings whose states are the same, but for rounding, share one."""
    generator = torch.Generator().manual_seed(0)
    direction = torch.randn(max(map(len, states)), len(mean), generator=generator).to(mean)
    marks = [float(((x - mean) * direction[: len(x)]).sum()) for x in states]  # sorting by these brings copies together
    first = list(range(len(states)))
    for j, k in pairwise(sorted(range(len(states)), key=marks.__getitem__)):
        if states[j].shape == states[k].shape and (states[j] - states[k]).norm() <= 1e-3 * (states[j] - mean).norm():
            first[k] = first[j]
    numbers: dict[int, int] = {}
    return torch.tensor([numbers.setdefault(k, len(numbers)) for k in first])


@torch.no_grad()
def fit(states: Any, labels: Any, mask: str = "diagonal", held_out: float = 0.2, seed: int = 0) -> Fitted:
    """Fit the probe of probe.py to any model's states. Both are tensors, arrays or lists, with an entry for each string.

    A string's states are (tokens, width), and its labels (tokens,) whole numbers. A negative label is left out.
    A share `held_out` of the different strings, drawn by `seed`, gives the accuracy and has no part in the fit.
    """
    masks = ["diagonal", "tridiagonal", "full"]
    if mask not in masks or not 0 < held_out < 1:
        raise ValueError(f"mask must be one of {', '.join(masks)}, and held_out between 0 and 1")
    xs = [torch.as_tensor(x) for x in states]
    ys = [torch.as_tensor(y) for y in labels]
    if not xs or [x.shape[:-1] for x in xs] != [y.shape for y in ys] or xs[0].dim() != 2:
        raise ValueError("give for each string its states (tokens, width), and as many labels (tokens,)")
    x = torch.cat(xs).float()  # (tokens, width)
    y = torch.cat(ys).to(x.device)  # (tokens,)
    if not x.isfinite().all() or (y != y.long()).any():
        raise ValueError("the states must be finite, and the labels whole numbers")
    y = y.long()
    lengths = torch.tensor([len(string) for string in xs], device=x.device)
    classes = y[y >= 0].unique()
    if len(classes) < 2:
        raise ValueError(
            f"the labels must have two classes or more from 0 up, since negative ones are left out: {classes.tolist()}"
        )

    # Split by whole strings, since the tokens of one string give each other away. So do its copies.
    which = _distinct(x.split(lengths.tolist()), x.mean(0))  # (strings,)
    count = int(which.max()) + 1
    if count < 10:
        raise ValueError(f"too few different strings, {count}: it takes 10 to fit on some and hold others out")
    order = torch.randperm(count, generator=torch.Generator().manual_seed(seed))[which].to(x.device)
    place = ((order + 0.5) / count).repeat_interleave(lengths)  # (tokens,) from 0 to 1
    tests = (y >= 0) & (place < held_out)
    fits = (y >= 0) & (place >= held_out + CHECKED * (1 - held_out))
    checks = (y >= 0) & ~tests & ~fits
    if not (tests.any() and fits.any() and checks.any()):
        raise ValueError("too few strings have labels: some must be fitted, some choose the penalty, and some test")

    # Solve on whitened states.
    mean, matrix = whitener(x[place >= held_out], FLOOR)
    whitened = Windows((x - mean) @ matrix, lengths, overwrite=True)
    length = len(x) / len(xs)
    windows = [(0, 1), (-1, 0), (1, 2), *widening(2, 2, length), *widening(-1, 4, length)]  # as in probe.py
    nested = [1, 3, len(windows)][: masks.index(mask) + 1]  # how many of them this mask has, and each narrower one
    windows = windows[: nested[-1]]

    def cases(chosen: Tensor) -> Cases:
        positions = chosen.nonzero()[:, 0]
        weight = x.new_full(positions.shape, 1 / len(positions))
        return Cases(whitened.at(positions, windows), torch.searchsorted(classes, y[positions])[None], weight)

    linear = solve_nested(cases(fits), cases(checks), [len(classes)], [n * x.size(1) for n in nested])[-1]
    directions = linear.weight.view(len(classes), len(windows), -1) @ matrix.T
    test = cases(tests)
    is_right = (linear.predict(test.x) == test.y).float()
    commonest = torch.searchsorted(classes, y[fits]).bincount().argmax()
    majority = (test.y == commonest).float().mean().item()
    recall = torch.stack([is_right[test.y == k].mean() for k in range(len(classes))])
    class_means = torch.stack([x[(y == label) & ~tests].mean(0) for label in classes])
    scores = (is_right.mean().item(), majority, recall)
    return Fitted(classes, directions, linear.bias[:, 0], mean, windows, *scores, class_means)
