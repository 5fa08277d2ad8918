"""The reference kernel: the definition to read first, and the fallback for any plan.

It works on tensors (samples, frames, channels, pixels), and never synchronizes with a GPU.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from normaug.kernels import common, noise_types
from normaug.kernels.interface import (
    FEATURE_DEFAULTS,
    BatchLayout,
    CallParameters,
    ClipMode,
    Grain,
    KernelPlan,
    NoiseResult,
    SampleSize,
)
from normaug.kernels.reference.rng import (
    hash_counter,
    sample_log_gamma,
    sample_normal,
    sample_uniform,
)
from normaug.kernels.seeds import make_seed_tensor
from normaug.sampling.binding import bind_backend
from normaug.sampling.parameters import LevelDistribution

FEATURES = frozenset(FEATURE_DEFAULTS)

_clip_derivative = bind_backend(torch, common.clip_derivative)
# On an accelerator `reduce_any` is always True, as reading the mask would synchronize.
_FORMULAS = noise_types.bind_formulas(
    lambda function: function, xp=torch, reduce_any=lambda mask: not mask.is_cpu or bool(mask.any())
)
_SAMPLE_AXES = (1, 2, 3)  # the axes of one sample
_compute_auto_bounds = bind_backend(torch, common.compute_auto_bounds)
_compute_upsampling_weights = bind_backend(torch, common.compute_upsampling_weights)


class _Bounds(NamedTuple):
    width: Tensor
    range_min: Tensor
    range_max: Tensor
    origin: Tensor


def supports_plan(plan: KernelPlan) -> bool:
    return True


def add_noise(
    samples: Tensor, plan: KernelPlan, parameters: CallParameters, overwrite: bool = False
) -> NoiseResult[Tensor]:
    output = samples if overwrite else samples.clone()
    targets = get_selected_channels(output, plan)
    clean = torch.cat(targets, dim=2).to(
        torch.float64 if plan.dtype.needs_float64 else torch.float32
    )
    value_range = _resolve_bounds(clean, plan)

    size = plan.compute_sample_size(samples.numel())
    keys = derive_sample_keys(parameters, plan.batch.sample_count, samples.device)
    is_selected, levels = _sample_levels(keys, plan, size.level_distribution, parameters)
    apply_mask = is_selected & (value_range.width > 0).all(dim=2, keepdim=True)
    levels = levels.where(apply_mask, 0)
    apply_mask &= (levels > 0) | (plan.mean != 0)

    apply_mask = apply_mask & clean.isfinite()
    level = levels.to(clean.dtype)
    if parameters.value_sigmas is not None:
        value_sigmas = torch.cat(get_selected_channels(parameters.value_sigmas, plan), dim=2)
        level, apply_mask = level * value_sigmas, apply_mask & (value_sigmas > 0)

    width, range_min, range_max, origin = value_range
    normals = [normal.to(clean.dtype) for normal in sample_normal_fields(keys, plan, size)]
    noisy, derivative = _FORMULAS[plan.noise_type](
        clean, origin, width, level, normals[0], normals[-1], plan.read_noise
    )
    noisy = noisy + plan.mean * width
    clipped = _clip_values(noisy, clean, value_range, plan)
    if parameters.derivative is not None:
        derivative = _clip_derivative(derivative, noisy, clipped, range_min, range_max)
        derivative_targets = get_selected_channels(parameters.derivative, plan)
        _store_masked(derivative.to(output.dtype), apply_mask, derivative_targets)
    if plan.dtype.is_integer:
        clipped = clipped.round()
    _store_masked(clipped.to(output.dtype), apply_mask, targets)
    return NoiseResult(output, levels.flatten())


def derive_sample_keys(parameters: CallParameters, count: int, device: torch.device) -> Tensor:
    """Return the 64-bit key of each of `count` samples, which determines all its random numbers."""
    seeds = make_seed_tensor(parameters.seed, device).flatten()
    positions = torch.arange(count, device=device) if len(seeds) == 1 else 0
    return hash_counter(hash_counter(seeds, 0), positions)


def sample_normal_fields(keys: Tensor, plan: KernelPlan, size: SampleSize) -> list[Tensor]:
    """Return `z`, and `z2` if `plan` needs it, each shaped (samples, frames, planes, pixels)."""
    fields = [_sample_normal_field(keys, plan, size)]
    if plan.normal_count == 2:
        second_keys = hash_counter(keys, common.SECOND_NORMAL_STREAM)
        fields.append(_sample_normal_field(second_keys, plan, size))
    return fields


def _sample_normal_field(keys: Tensor, plan: KernelPlan, size: SampleSize) -> Tensor:
    if plan.grain is None:
        field = sample_normal(hash_counter(keys, common.DIRECTION_STREAM), size.dimension_count)
    else:
        field = _sample_grain(keys, plan.batch.frame_count * plan.plane_count, plan.grain).flatten(
            1
        )
    if plan.has_exact_norm:
        field = field / field.square().mean(dim=1, keepdim=True).sqrt().clamp_min(1e-30)
    return field.reshape(len(keys), plan.batch.frame_count, plan.plane_count, size.pixel_count)


def _view_as_planes(samples: Tensor, batch: BatchLayout) -> Tensor:
    count, frame_count, channel_count, interleaved = batch
    memory = samples.as_strided([samples.numel()], [1])
    if interleaved:
        return memory.view(count, frame_count, -1, channel_count).mT
    return memory.view(count, frame_count, channel_count, -1)


def get_selected_channels(samples: Tensor, plan: KernelPlan) -> list[Tensor]:
    """Return views of the channels that get noise. An index tensor would need a transfer."""
    planes = _view_as_planes(samples, plan.batch)
    if plan.channels is None:
        return [planes]
    return [planes.narrow(2, channel, 1) for channel in plan.channels]


def _resolve_bounds(clean: Tensor, plan: KernelPlan) -> _Bounds:
    """Return the value range as tensors that broadcast to `clean`."""
    if plan.value_range is None:
        finite = clean.isfinite()
        range_min = clean.where(finite, torch.inf).amin(_SAMPLE_AXES, keepdim=True)
        range_max = clean.where(finite, -torch.inf).amax(_SAMPLE_AXES, keepdim=True)
        return _Bounds(range_max - range_min, range_min, range_max, range_min)

    def to_channel_tensor(values: Sequence[float]) -> Tensor:
        if len(values) > 1 and plan.channels is not None:
            values = [values[channel] for channel in plan.channels]
        return torch.cat([clean.new_full((1, 1, 1, 1), value) for value in values], dim=2)

    return _Bounds(*map(to_channel_tensor, plan.value_range))


def _sample_levels(
    keys: Tensor, plan: KernelPlan, distribution: LevelDistribution, parameters: CallParameters
) -> tuple[Tensor, Tensor]:
    """Return for each of `keys` whether the Bernoulli draw selects its sample, and its level."""
    low, high, p = parameters.strength
    variate = sample_uniform(hash_counter(keys, common.BERNOULLI_STREAM), 1)[:, 0]
    is_selected = (variate > p * plan.selection[0]) & (variate <= p * plan.selection[1])
    sigma = low + (high - low) * sample_uniform(hash_counter(keys, common.SIGMA_STREAM), 1)[:, 0]
    if parameters.sigmas is not None:
        sigma = sigma * parameters.sigmas
    if parameters.apply_mask is not None:
        is_selected &= parameters.apply_mask
    log_norm = sample_log_gamma(
        hash_counter(keys, common.LEVEL_STREAM), distribution.alpha, distribution.power
    )
    levels = sigma * (distribution.log_scale + log_norm).exp()
    return is_selected.view(-1, 1, 1, 1), levels.view(-1, 1, 1, 1)


def _sample_grain(keys: Tensor, planes: int, grain: Grain) -> Tensor:
    """Return a low-resolution white field (samples, planes, ...), upsampled along each axis."""
    axes = list(zip(grain.lengths, grain.sizes, strict=True))
    coarse = torch.Size(n if size == 1 else common.compute_grid_size(n, size) for n, size in axes)
    field = sample_normal(hash_counter(keys, common.DIRECTION_STREAM), planes * coarse.numel())
    field = field.reshape(len(keys), planes, *coarse)
    # A random phase of the grid makes the noise stationary.
    phases = sample_uniform(hash_counter(keys, common.PHASE_STREAM), len(axes))
    for axis, (length, size) in enumerate(axes):
        if size > 1:
            positions = phases[:, axis, None] + torch.arange(length, device=keys.device) / size
            field = _upsample_axis(field.movedim(2 + axis, -1), positions).movedim(-1, 2 + axis)
    return field


def _upsample_axis(field: Tensor, positions: Tensor) -> Tensor:
    """Interpolate the last axis of `field` at `positions`, which has a row for each sample."""
    positions = positions.view(len(field), *[1] * (field.ndim - 2), -1)
    cells, left_weight, right_weight = _compute_upsampling_weights(positions)
    cells = cells.long().clamp_max(field.shape[-1] - 2).expand(*field.shape[:-1], -1)
    return left_weight * field.gather(-1, cells) + right_weight * field[..., 1:].gather(-1, cells)


def _clip_values(noisy: Tensor, clean: Tensor, value_range: _Bounds, plan: KernelPlan) -> Tensor:
    width, range_min, range_max, _ = value_range
    dtype_min, dtype_max = plan.dtype.min_value, plan.dtype.max_value
    if plan.clip == ClipMode.ALWAYS:
        return noisy.clamp(range_min, range_max)
    if plan.clip == ClipMode.NEVER:
        return noisy.clamp(dtype_min, dtype_max)
    bounds = _compute_auto_bounds(clean, range_min, range_max, width, dtype_min, dtype_max)
    return noisy.clamp(*bounds).clamp_max(dtype_max)  # `clean` may round above an int64's maximum


def _store_masked(noisy: Tensor, changed: Tensor, targets: list[Tensor]) -> None:
    """Write `noisy` to `targets` where `changed` is set."""
    # torch.where lacks some unsigned types, so select the bits. That also preserves NaN payloads.
    bits = getattr(torch, f"int{8 * noisy.element_size()}")
    part_count = len(targets)
    parts = zip(
        targets, changed.chunk(part_count, 2), noisy.view(bits).chunk(part_count, 2), strict=True
    )
    for target, mask, new in parts:
        torch.where(mask, new, target.view(bits), out=target.view(bits))
