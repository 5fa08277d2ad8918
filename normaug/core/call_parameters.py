"""Converts sigma, p and seed to the `CallParameters` that a kernel takes."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from normaug import kernels
from normaug.core import validation
from normaug.core.options import Options
from normaug.core.planning import LayoutPlan, has_dense_strides
from normaug.core.validation import Sigma, check_p, check_seed, check_sigma, check_sigma_or_range
from normaug.core.value_range import DType, check_magnitude, get_max_magnitude
from normaug.kernels.interface import CallParameters, NoiseParameters, Seed
from normaug.sampling.parameters import Norm


def make_noise_parameters(sigma: Sigma, p: float) -> NoiseParameters:
    """Combine a validated `sigma` and `p`."""
    return (
        NoiseParameters(sigma[0], sigma[1], p)
        if isinstance(sigma, tuple)
        else NoiseParameters(sigma, sigma, p)
    )


def make_call_parameters(
    sigma: object, norm: Norm, p: object, seed: object, return_levels: bool
) -> CallParameters:
    """Validate `sigma`, `p` and `seed`. `check_sigma_magnitude` checks the values in a tensor."""
    sigmas = None
    if type(sigma) is not float and isinstance(sigma, (Tensor, np.ndarray)):
        sigmas = _convert_sigmas(sigma)
        sigma = 1.0
    strength = make_noise_parameters(check_sigma_or_range(sigma, norm), check_p(p))
    return CallParameters(strength, make_seed(seed), sigmas, return_levels)


def make_seed(seed: object) -> Seed:
    if seed is None:
        return None
    if not isinstance(seed, (Tensor, np.ndarray)):
        return check_seed(seed)
    if isinstance(seed, np.ndarray) and seed.dtype.kind in "iu":
        return torch.from_numpy(seed.astype(np.int64))
    if isinstance(seed, Tensor) and not (seed.is_floating_point() or seed.dtype == torch.bool):
        return seed.long()
    raise TypeError(
        f"seed must hold integers, got dtype {seed.dtype}. "
        "Use, for example, each sample's index in the data set."
    )


def _convert_sigmas(sigma: Tensor | np.ndarray) -> Tensor:
    if isinstance(sigma, np.ndarray):
        values = np.require(np.ma.filled(sigma, 0), np.float32, ["ALIGNED", "WRITEABLE"]).ravel()
        return torch.from_numpy(values).view(sigma.shape)
    validation.reject_gradient(sigma, "sigma")
    return sigma.float().resolve_neg()


def check_sigma_magnitude(parameters: CallParameters, options: Options, dtype: DType) -> None:
    """Raise if a sigma in `parameters` exceeds the limit for `dtype`."""
    if isinstance(parameters.strength, NoiseParameters):
        check_magnitude("sigma", parameters.strength.sigma_max, options, dtype)
    if parameters.sigmas is not None:
        max_sigma = _validate_sigmas(parameters.sigmas, get_max_magnitude(options, dtype))
        check_magnitude("sigma", max_sigma, options, dtype)


def _validate_sigmas(sigmas: Tensor, limit: float) -> float:
    """Return the maximum of `sigmas`. On CUDA, assert `limit` on the device and return 0."""
    if sigmas.is_meta or sigmas.numel() == 0:
        return 0.0
    min_sigma, max_sigma = sigmas.aminmax()
    if sigmas.is_cuda:  # reading the result would synchronize
        is_valid = (min_sigma >= 0) & (max_sigma <= limit) & max_sigma.isfinite()
        torch._assert_async(is_valid, f"sigma must be finite, and from 0 to {limit:g}")
        return 0.0
    check_sigma(min_sigma)
    return check_sigma(max_sigma)


def broadcast_to_batch(
    parameters: CallParameters, shape: tuple[int, ...], batch_ndim: int, device: torch.device
) -> CallParameters:
    """Return `parameters` with flat tensors on `device`, one entry per sample of `shape`."""
    tensors = {
        "seed": parameters.seed,
        "sigmas": parameters.sigmas,
        "apply_mask": parameters.apply_mask,
    }
    changes: dict[str, Any] = {}
    for name, values in tensors.items():
        if isinstance(values, Tensor):
            values = _move_to_device(values, device)
            if name != "seed" or values.ndim > 0:  # a scalar seed is shared, not repeated
                values = _broadcast_per_sample(values, name.removesuffix("s"), shape, batch_ndim)
            changes[name] = values
    return parameters._replace(**changes)


def extract_value_sigmas(
    parameters: CallParameters, shape: tuple[int, ...], layout: LayoutPlan, device: torch.device
) -> CallParameters:
    """If `parameters.sigmas` varies within a sample, move it to `value_sigmas`, in `layout`."""
    sigmas, batch_ndim = parameters.sigmas, len(layout.axes.batch)
    if sigmas is None or sigmas.ndim != len(shape) or math.prod(sigmas.shape[batch_ndim:]) == 1:
        return parameters
    if any(length not in (1, full) for length, full in zip(sigmas.shape, shape, strict=True)):
        raise ValueError(
            f"sigma has shape {tuple(sigmas.shape)}, which does not broadcast to the image's "
            f"{tuple(shape)}. Give each axis the image's length, or 1."
        )
    sigmas = _move_to_device(sigmas, device).expand(shape)
    if not has_dense_strides(shape, sigmas.stride(), 1, layout.order):
        dense = torch.empty_permuted(shape, layout.order, dtype=torch.float32, device=device)
        kernels.copy_strided(sigmas, dense)
        sigmas = dense
    return parameters._replace(sigmas=None, value_sigmas=sigmas)


def _move_to_device(values: Tensor, device: torch.device) -> Tensor:
    if values.device == device:
        return values
    if device.type != "cuda" or not values.is_cpu:
        return values.to(device)
    if torch.cuda.is_current_stream_capturing():
        raise ValueError(
            "a CUDA graph cannot read seed or sigma from the host. "
            "Keep that tensor on the GPU, and copy new values into it."
        )
    # Pin a copy, as the caller may overwrite `values` before the transfer completes.
    return values.clone().pin_memory().to(device, non_blocking=True)


def _broadcast_per_sample(
    values: Tensor, name: str, shape: tuple[int, ...], batch_ndim: int
) -> Tensor:
    """Broadcast `values`, the argument `name`, to the first `batch_ndim` axes of `shape`."""
    batch_shape, actual_shape = tuple(shape[:batch_ndim]), tuple(values.shape)
    if actual_shape == batch_shape and len(actual_shape) == 1:  # the common case, ten times faster
        return values.contiguous()
    if not actual_shape:
        values = values.reshape([1] * batch_ndim)
    elif (
        len(actual_shape) in (len(shape), batch_ndim) and math.prod(actual_shape[batch_ndim:]) == 1
    ):
        values = values.reshape(actual_shape[:batch_ndim])
    is_broadcastable = values.ndim == batch_ndim and all(
        length in (1, expected) for length, expected in zip(values.shape, batch_shape, strict=True)
    )
    if not is_broadcastable:
        raise ValueError(
            f"{name} must have one value per sample, got shape {actual_shape}. "
            f"Use a number, or the shape of the batch axes, {batch_shape}."
            + f" For a sigma per value, use {len(shape)} axes that broadcast."
            * (name == "sigma")
        )
    return values.expand(batch_shape).flatten().contiguous()
