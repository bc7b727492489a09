"""Muon against torch's own."""

import torch

from nanocfg import muon


def test_muon_follows_torchs():
    torch.manual_seed(0)
    ours = [torch.zeros(shape, requires_grad=True) for shape in [(8, 24), (8, 24), (24, 8)]]
    theirs = [p.detach().clone().requires_grad_() for p in ours]
    optimizers = muon.Muon(ours, 0.1, 0.5), torch.optim.Muon(theirs, 0.1, weight_decay=0.5)
    for _ in range(3):
        for p, q in zip(ours, theirs, strict=True):
            p.grad = q.grad = torch.randn_like(p)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs, atol=0.01, rtol=0)


def test_muon_leaves_a_weight_without_a_gradient_alone():
    used, unused = (torch.ones(4, 4, requires_grad=True) for _ in range(2))
    used.grad = torch.zeros(4, 4)
    muon.Muon([unused, used], 0.1, weight_decay=0.5).step()
    assert (unused == 1).all() and (used == 0.95).all()
