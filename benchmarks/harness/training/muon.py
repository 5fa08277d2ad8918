"""Muon (Jordan et al. 2024) for convolution weights; `torch.optim.Muon` accepts only matrices."""

from collections.abc import Iterable

import torch
from torch import Tensor


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, with each update replaced by a nearby orthogonal matrix.

    `iteration_count` Newton-Schulz iterations in `dtype` compute that matrix. `fixed_norm` rescales
    each weight before its update to a mean norm of 1 per filter, which replaces weight decay when a
    batch norm follows.
    """

    def __init__(
        self,
        weights: Iterable[Tensor],
        lr: float,
        dtype: torch.dtype,
        *,
        weight_decay: float = 0.0,
        momentum: float = 0.95,
        iteration_count: int = 5,
        fixed_norm: bool = False,
    ) -> None:
        super().__init__(weights, {"lr": lr, "weight_decay": weight_decay})
        self.dtype = dtype
        self.momentum = momentum
        self.iteration_count = iteration_count
        self.fixed_norm = fixed_norm

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                state = self.state[weight]
                if not state:
                    state["momentum"] = torch.zeros_like(weight)
                average = state["momentum"].lerp_(weight.grad, 1 - self.momentum)
                update = weight.grad.lerp(average, self.momentum)
                rows = update.movedim(1, -1)  # contiguous, for channels-last weights
                update = self._orthogonalize_matrix(rows.flatten(1).to(self.dtype)).view(rows.shape)
                if self.fixed_norm:
                    weight.mul_(len(weight) ** 0.5 / weight.norm())
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(update.movedim(-1, 1), alpha=group["lr"])

    def _orthogonalize_matrix(self, x: Tensor) -> Tensor:
        """Apply Newton-Schulz iterations, which move the singular values of `x` toward 1."""
        x = x / (x.norm() + 1e-12)
        for _ in range(self.iteration_count):
            gram = x @ x.T
            polynomial = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
            x = torch.addmm(x, polynomial, x, beta=3.4445)
        return x
