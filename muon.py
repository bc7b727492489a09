"""Muon (Jordan et al., 2024): momentum, then each matrix's update is made nearly orthogonal.

torch.optim.Muon takes one matrix at a time, in bfloat16. On a CPU, and for small models anywhere,
it is much faster to stack the matrices of one shape, and on many CPUs to stay in float32.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


def orthogonalise(x: Tensor) -> Tensor:
    """Five Newton-Schulz steps that move the singular values of each x[k] close to 1."""
    tall = x.size(1) > x.size(2)
    x = x.mT if tall else x
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return x.mT if tall else x


class Muon(torch.optim.Optimizer):
    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float,
        weight_decay: float = 0.0,
        momentum: float = 0.95,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})
        self.dtype = dtype  # of the orthogonalisation

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for shape in dict.fromkeys(p.shape for p in group["params"]):
                params = [p for p in group["params"] if p.shape == shape]
                grad = torch.stack([p.grad for p in params])
                state = self.state[params[0]]  # the whole stack's momentum is kept with its first matrix
                if not state:
                    state["momentum"] = torch.zeros_like(grad)
                ahead = grad.lerp(state["momentum"].lerp_(grad, 1 - group["momentum"]), group["momentum"])  # Nesterov
                update = orthogonalise(ahead.to(self.dtype))
                rate = group["lr"] * max(1, shape[0] / shape[1]) ** 0.5
                for p, change in zip(params, update, strict=True):
                    p.mul_(1 - group["lr"] * group["weight_decay"]).sub_(change, alpha=rate)
