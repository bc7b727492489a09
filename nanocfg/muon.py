"""Muon (Jordan et al., 2024): momentum, then each matrix's update is made nearly orthogonal.

torch.optim.Muon takes one matrix at a time, in bfloat16. On a CPU, and for small models anywhere,
it is much faster to stack the matrices of one shape, and on many CPUs to stay in float32.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn


def orthogonalise(x: Tensor) -> Tensor:
    """Five Newton-Schulz steps that move the singular values of each x[k] close to 1."""
    if x.size(1) > x.size(2):  # the wide form has the smaller Gram matrix
        return orthogonalise(x.mT).mT
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315)
        x = torch.baddbmm(x, polynomial, x, beta=3.4445)
    return x


def roles(net: nn.Module, vocab_size: int, block_size: int, n_embd: int) -> dict[str, list[Tensor]]:
    """Sort any model's weights by what they do.

    matrices  hidden linear maps, or stacks of them: for Muon
    filters   convolutions that mix channels: for Muon too, each as (out, in * width)
    tables    embeddings and output layers: for AdamW
    rest      biases, gains, filters of one channel, and whatever is indexed by position: for AdamW, without decay
    """
    linears = [m for m in net.modules() if isinstance(m, nn.Linear)]
    outputs = [m for m in linears if m.out_features == vocab_size]
    if vocab_size % n_embd == 0 or any(m.in_features == vocab_size for m in linears):  # hidden layers may be as wide
        outputs = [m for name, m in net.named_modules() if name.endswith("lm_head") and m in outputs] or outputs[-1:]
    tables = [m for m in net.modules() if isinstance(m, nn.Embedding)] + outputs
    table_weights = {id(m.weight) for m in tables}

    def role(module: nn.Module, p: Tensor) -> str:
        if id(p) in table_weights:
            return "tables"
        if p.dim() < 2:
            return "rest"
        if isinstance(module, nn.Linear | nn.RNNBase | nn.RNNCellBase):
            return "matrices"
        if isinstance(module, nn.Conv1d | nn.Conv2d):
            return "filters" if p.size(1) > 1 else "rest"
        # A bare parameter is a linear map if it is about as wide as the model both ways, and is no table.
        wide = min(p.shape[-2:]) > max(4, n_embd // 2)
        is_table = bool({vocab_size, block_size} & (set(p.shape) - {n_embd}))
        return "matrices" if wide and not is_table else "rest"

    found: dict[str, list[Tensor]] = {"matrices": [], "filters": [], "tables": [], "rest": []}
    for name, p in net.named_parameters():
        if p.requires_grad:
            found[role(net.get_submodule(name.rpartition(".")[0]), p)].append(p)
    return found


class Muon(torch.optim.Optimizer):
    """A weight of three dimensions or more is a stack of matrices, unless its group has "filters": True."""

    def __init__(
        self,
        params: Iterable[Any],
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
                self._update([p for p in group["params"] if p.shape == shape], group)

    def _update(self, params: list[Tensor], group: dict[str, Any]) -> None:
        """One step for weights of one shape."""
        grad = torch.stack([torch.zeros_like(p) if p.grad is None else p.grad for p in params])

        # Nesterov momentum. The whole stack's is kept with its first weight.
        state = self.state[params[0]]
        if not state:
            state["momentum"] = torch.zeros_like(grad)
        state["momentum"].lerp_(grad, 1 - group["momentum"])
        ahead = grad.lerp(state["momentum"], group["momentum"])

        matrices = ahead.flatten(2) if group.get("filters") else ahead.flatten(0, -3)  # (n, out, in)
        update = orthogonalise(matrices.to(self.dtype)).reshape(grad.shape)
        rate = group["lr"] * max(1, matrices.size(1) / matrices.size(2)) ** 0.5
        for p, change in zip(params, update, strict=True):
            if p.grad is None:  # it took no part, and must not decay
                continue
            p.mul_(1 - group["lr"] * group["weight_decay"])
            p.sub_(change, alpha=rate)
