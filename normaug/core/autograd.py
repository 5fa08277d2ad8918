"""The gradient. The kernel returns its elementwise derivative, so backward is one product."""

from typing import Any

import torch
from torch import Tensor

from normaug.core.layout import add_noise_to_tensor, get_tensor_layout
from normaug.core.options import Options
from normaug.kernels.interface import CallParameters, NoiseResult


def has_unit_derivative(options: Options) -> bool:
    return options.clip is False and options.noise_type == "additive"


def add_noise_with_derivative(
    image: Tensor, options: Options, parameters: CallParameters
) -> tuple[NoiseResult[Tensor], Tensor]:
    """Return the result of `add_noise_to_tensor`, and its derivative with respect to `image`."""
    order = get_tensor_layout(image, options).order
    derivative = torch.empty_permuted(image.shape, order, dtype=image.dtype, device=image.device)
    parameters = parameters._replace(derivative=derivative.fill_(1))
    return add_noise_to_tensor(image, options, parameters), derivative


def compute_gradient(ctx: Any, gradient: Tensor | None, *_: object) -> tuple[Tensor | None, ...]:
    """Multiply `gradient` by the derivative saved in `ctx`. A derivative of 1 is not saved."""
    for derivative in ctx.saved_tensors:
        gradient = None if gradient is None else gradient * derivative
    return gradient, *[None] * (len(ctx.needs_input_grad) - 1)


class NoiseFunction(torch.autograd.Function):
    """The noise for eager autograd, with a tenth of the operator's overhead."""

    @staticmethod
    def forward(
        ctx: Any, image: Tensor, options: Options, parameters: CallParameters
    ) -> tuple[Tensor, Tensor | None]:
        image = image.detach()
        if has_unit_derivative(options):
            values, levels = add_noise_to_tensor(image, options, parameters)
        else:
            (values, levels), derivative = add_noise_with_derivative(image, options, parameters)
            ctx.save_for_backward(derivative)
        if levels is not None:
            levels = torch.as_tensor(levels)
            ctx.mark_non_differentiable(levels)
        return values, levels

    backward = staticmethod(compute_gradient)
