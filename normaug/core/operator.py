"""The noise as a torch operator, for torch.compile, tracers and tensor subclasses.

It is a pure function of a seed tensor that is drawn outside it. If it drew its own seed, the
compiler would merge two of its calls in one graph.
"""

from typing import Any

import torch
from torch import Tensor

from normaug.core.autograd import add_noise_with_derivative, compute_gradient, has_unit_derivative
from normaug.core.axes import get_batch_ndim
from normaug.core.layout import add_noise_to_tensor
from normaug.core.operator_schema import OPTIONS_SCHEMA, decode_options, encode_options
from normaug.core.options import Options
from normaug.core.value_range import check_magnitude
from normaug.kernels.interface import CallParameters, NoiseParameters, NoiseResult
from normaug.kernels.seeds import make_seed_tensor

_SCHEMA = (
    "(Tensor image, Tensor strength, Tensor seed, Tensor? sigmas, Tensor? apply_mask, "
    f"bool return_derivative, {OPTIONS_SCHEMA}) "
    "-> (Tensor values, Tensor levels, Tensor derivative)"
)


def call_operator(
    image: Tensor, options: Options, parameters: CallParameters
) -> NoiseResult[Tensor]:
    """Like `add_noise_to_tensor`, in a form that autograd and tracers can record."""
    assert isinstance(parameters.strength, NoiseParameters)
    if parameters.strength.sigma_max > 1:  # once it is on a GPU, reading it would synchronize
        check_magnitude("sigma", parameters.strength.sigma_max, options, image.dtype)
    # As a tensor, a sigma or p that follows a schedule does not recompile the graph.
    one = torch.ones(
        (), dtype=torch.float64 if image.is_cpu else torch.float32, device=image.device
    )
    strength = torch.stack([one * number for number in parameters.strength])
    seed = make_seed_tensor(parameters.seed, image.device)
    tensors = [seed, parameters.sigmas, parameters.apply_mask]
    if torch.compiler.is_compiling():  # the operator may be captured, and then cannot copy them
        tensors = [None if tensor is None else tensor.to(image.device) for tensor in tensors]
    return_derivative = (
        image.requires_grad and torch.is_grad_enabled() and not has_unit_derivative(options)
    )
    values, levels, _ = _run_operator(
        image, strength, *tensors, return_derivative, *encode_options(options)
    )
    return NoiseResult(values, levels)


@torch.library.custom_op("normaug::decoupled_noise", mutates_args=(), schema=_SCHEMA)
def _run_operator(
    image: Tensor,
    strength: Tensor,
    seed: Tensor,
    sigmas: Tensor | None,
    apply_mask: Tensor | None,
    return_derivative: bool,
    *encoded_options: object,
) -> tuple[Tensor, Tensor, Tensor]:
    image, options = image.detach(), decode_options(encoded_options)
    readable = NoiseParameters(*strength.tolist()) if strength.is_cpu else strength
    parameters = CallParameters(readable, seed, sigmas, return_levels=True, apply_mask=apply_mask)
    if return_derivative:
        (values, levels), derivative = add_noise_with_derivative(image, options, parameters)
        if derivative.stride() != values.stride():  # the strides must match `_make_fake_outputs`
            derivative = torch.empty_like(image).copy_(derivative)
    else:
        values, levels = add_noise_to_tensor(image, options, parameters)
        derivative = image.new_empty(0)
    # A copy, as autograd forbids modifying an operator's result in place if that is a view.
    return values, torch.as_tensor(levels, device=image.device).clone(), derivative


@_run_operator.register_fake
def _make_fake_outputs(
    image: Tensor,
    strength: Tensor,
    seed: Tensor,
    sigmas: Tensor | None,
    apply_mask: Tensor | None,
    return_derivative: bool,
    *encoded_options: object,
) -> tuple[Tensor, Tensor, Tensor]:
    batch_shape = image.shape[: get_batch_ndim(decode_options(encoded_options), image.shape)]
    levels = image.new_empty(batch_shape, dtype=torch.float32).flatten()
    derivative = torch.empty_like(image) if return_derivative else image.new_empty(0)
    return torch.empty_like(image), levels, derivative


def _save_derivative(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    image, strength, seed, sigmas, apply_mask, return_derivative, *options = inputs
    _, levels, derivative = output
    ctx.mark_non_differentiable(levels, derivative)
    ctx.set_materialize_grads(False)  # avoids a tensor of zeros for `derivative`
    if return_derivative:
        ctx.save_for_backward(derivative)
    elif not has_unit_derivative(decode_options(options)):  # traced without a gradient
        outputs = _run_operator(image.detach(), strength, seed, sigmas, apply_mask, True, *options)
        ctx.save_for_backward(outputs[2])


_run_operator.register_autograd(compute_gradient, setup_context=_save_derivative)
