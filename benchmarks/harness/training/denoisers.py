"""The denoiser architectures and training hyperparameters that `--recipe` selects."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.optim import Optimizer

from harness.training.muon import Muon
from harness.training.networks import Denoiser


def compute_mse_loss(restored: Tensor, clean: Tensor) -> Tensor:
    return 100 * functional.mse_loss(restored, clean)


def compute_rms_loss(restored: Tensor, clean: Tensor) -> Tensor:
    """Average the per-patch RMS errors, so the noisiest patches do not dominate the loss."""
    squared = (restored - clean).square().mean((1, 2, 3))
    return 7 * (squared + 1e-5).sqrt().mean()  # epsilon: sqrt is not differentiable at 0


class DenoiserRecipe(NamedTuple):
    loss: Callable[[Tensor, Tensor], Tensor]  # scaled so that gradient clipping is rare
    momentum: float
    weight_decay: float
    max_coarse_block_count: int | None = None
    uses_high_pass_init: bool = False
    imitates_camera: bool = False  # applies the steps in `camera.py`

    def build_network(
        self, channel_count: int, width: int, block_count: int, bias: bool
    ) -> Denoiser:
        coarse_block_count = min(block_count, self.max_coarse_block_count or block_count)
        network = Denoiser(channel_count, width, block_count, coarse_block_count, bias)
        if self.uses_high_pass_init:
            # Mean brightness varies far more between patches than detail and noise do, so filters
            # with a near-zero mean converge faster.
            filters = network.head.weight.data
            filters.sub_(0.95 * filters.mean((1, 2, 3), keepdim=True)).mul_(2)
        return network

    def build_optimizers(self, network: Denoiser, lr: float, dtype: torch.dtype) -> list[Optimizer]:
        """Return Muon for the hidden convolutions of `network` and Adam for the rest."""
        hidden_filters: list[Tensor] = []
        other_parameters: list[Tensor] = []
        for name, parameter in network.named_parameters():
            is_hidden_filter = parameter.ndim == 4 and not name.startswith(("head", "tail"))
            (hidden_filters if is_hidden_filter else other_parameters).append(parameter)
        return [
            Muon(hidden_filters, lr, dtype, weight_decay=self.weight_decay, momentum=self.momentum),
            torch.optim.Adam(other_parameters, 1e-3, betas=(0.9, 0.99), fused=True),
        ]


_TUNED = DenoiserRecipe(
    compute_rms_loss,
    momentum=0.9,
    weight_decay=0.05,
    max_coarse_block_count=2,
    uses_high_pass_init=True,
)
RECIPES = {
    "plain": DenoiserRecipe(compute_mse_loss, momentum=0.95, weight_decay=0.02),
    "tuned": _TUNED,
    "camera": _TUNED._replace(imitates_camera=True),
}
