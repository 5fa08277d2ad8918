"""Passes tensors and arrays of any strides to a kernel, and returns the same memory format."""

import numpy as np
import torch
from torch import Tensor

from normaug import kernels
from normaug.core import call_parameters
from normaug.core.axes import ARRAY_CHANNEL_AXIS, TENSOR_CHANNEL_AXIS
from normaug.core.options import Options
from normaug.core.planning import LayoutPlan, has_dense_strides, plan_layout
from normaug.kernels.interface import ArrayT, CallParameters, NoiseParameters, NoiseResult
from normaug.kernels.seeds import generate_seed, make_seed_tensor

_CPU = torch.device("cpu")


def get_tensor_layout(image: Tensor, options: Options) -> LayoutPlan:
    return plan_layout(options, image.shape, image.stride(), 1, image.dtype, TENSOR_CHANNEL_AXIS)


def get_array_layout(image: np.ndarray, options: Options) -> LayoutPlan:
    return plan_layout(
        options, image.shape, image.strides, image.itemsize, image.dtype, ARRAY_CHANNEL_AXIS
    )


def add_noise_to_tensor(
    image: Tensor, options: Options, parameters: CallParameters
) -> NoiseResult[Tensor]:
    if image.is_neg():  # a lazy sign, as on the imaginary part of a conjugate, is not in memory
        image = image.resolve_neg()
    layout = get_tensor_layout(image, options)
    if layout.is_dense:
        return _call_kernel(image, layout, options, parameters)
    output = torch.empty_like(image)
    samples = output
    if not has_dense_strides(output.shape, output.stride(), 1, layout.order):
        samples = torch.empty_permuted(
            output.shape, layout.order, dtype=output.dtype, device=output.device
        )
    return _call_kernel_on_copy(image, samples, output, layout, options, parameters)


def add_noise_to_array(
    image: np.ndarray, options: Options, parameters: CallParameters
) -> NoiseResult[np.ndarray]:
    """Add noise to `image`, an aligned `ndarray` in native byte order."""
    layout = get_array_layout(image, options)
    if layout.is_dense:
        return _call_kernel(image, layout, options, parameters)
    # A flipped or rotated view has no memory format to preserve.
    output = (
        np.empty_like(image) if min(image.strides) >= 0 else _allocate_in_order(image, layout.order)
    )
    samples = output
    if not has_dense_strides(output.shape, output.strides, output.itemsize, layout.order):
        samples = _allocate_in_order(image, layout.order)
    return _call_kernel_on_copy(image, samples, output, layout, options, parameters)


def _allocate_in_order(image: np.ndarray, order: tuple[int, ...]) -> np.ndarray:
    """Return an array like `image` that is contiguous in the axis `order`."""
    permuted = np.empty([image.shape[axis] for axis in order], image.dtype)
    if order == tuple(range(image.ndim)):
        return permuted
    return permuted.transpose([order.index(axis) for axis in range(image.ndim)])


def _call_kernel_on_copy(
    image: ArrayT,
    samples: ArrayT,
    output: ArrayT,
    layout: LayoutPlan,
    options: Options,
    parameters: CallParameters,
) -> NoiseResult[ArrayT]:
    """Copy `image` to `samples`, a buffer in the plan's layout, and add noise in place.

    `samples` is `output` itself unless `image` is transposed.
    """
    kernels.copy_strided(image, samples)
    result = _call_kernel(samples, layout, options, parameters, overwrite=True)
    if samples is output:
        return result
    kernels.copy_strided(result.values, output)
    return NoiseResult(output, result.levels)


def _call_kernel(
    samples: ArrayT,
    layout: LayoutPlan,
    options: Options,
    parameters: CallParameters,
    overwrite: bool = False,
) -> NoiseResult[ArrayT]:
    """Validate the values of `parameters` and of dense `samples`, and run the kernel."""
    strength, seed, sigmas, _, apply_mask, _, _ = parameters
    if sigmas is not None or (type(strength) is NoiseParameters and strength.sigma_max > 1):
        call_parameters.check_sigma_magnitude(parameters, options, samples.dtype)
    if not (sigmas is None and apply_mask is None and (seed is None or type(seed) is int)):
        device = samples.device if isinstance(samples, Tensor) else _CPU
        parameters = call_parameters.extract_value_sigmas(parameters, samples.shape, layout, device)
        parameters = call_parameters.broadcast_to_batch(
            parameters, samples.shape, len(layout.axes.batch), device
        )
    if layout.is_empty:
        copy = samples.clone() if isinstance(samples, Tensor) else samples.copy()
        return NoiseResult(copy, np.zeros(layout.plan.batch.sample_count, np.float32))
    if layout.validator is not None:
        layout.validator.validate_samples(samples)
    if layout.other_plans or parameters.value_sigmas is not None:
        return _run_all_plans(samples, layout, parameters, overwrite)
    return kernels.add_noise(samples, layout.plan, parameters, overwrite)


def _run_all_plans(
    samples: ArrayT, layout: LayoutPlan, parameters: CallParameters, overwrite: bool
) -> NoiseResult[ArrayT]:
    """Run each plan of `layout` on the last one's output, and return the combined levels.

    With one seed for all plans, at most one of them selects a given sample.
    """
    device = samples.device if isinstance(samples, Tensor) else _CPU
    if parameters.seed is None:
        seed = generate_seed() if device.type == "cpu" else make_seed_tensor(None, device)
        parameters = parameters._replace(seed=seed)
    all_levels = []
    for plan in (layout.plan, *layout.other_plans):
        samples, levels = kernels.add_noise(samples, plan, parameters, overwrite)
        all_levels.append(levels)
        overwrite = True
    if not parameters.return_levels:
        return NoiseResult(samples, None)
    total = torch.stack([torch.as_tensor(levels) for levels in all_levels]).sum(0)
    if parameters.value_sigmas is not None:
        channels = kernels.reference.get_selected_channels(parameters.value_sigmas, layout.plan)
        mean_squares = [channel.square().mean((1, 2, 3)) for channel in channels]
        total *= torch.stack(mean_squares).mean(0).sqrt()
    return NoiseResult(samples, total)
