"""The multi-head linear probe of equation 4.2. The file needs torch alone."""

import math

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


def whitener(states: Tensor) -> tuple[Tensor, Tensor]:
    """(mean, matrix) such that (states - mean) @ matrix has unit covariance. It is affine, so a probe stays linear."""
    x = states.cpu().double()
    variance, axes = torch.linalg.eigh(x.T.cov(correction=0).reshape(x.size(1), -1))
    matrix = axes / (variance.clamp(min=0) + 1e-3 * variance.mean() + 1e-12).sqrt()
    return x.mean(0).to(states), matrix.to(states)
