"""Kernel arguments, grouped in named tuples whose fields the kernels access by name.

A *block* is a run of up to `MAX_BLOCK_SIZE` noise elements of one sample, not a CUDA thread block.
A *plane* is one channel of the noise: monochrome noise has one plane for all selected channels.

When adding a field, note that Triton's tuple type reserves the names `values` and `type`, and that
an integer equal to 1 becomes a `tl.constexpr`, which has no tensor methods.
"""

import math
from typing import NamedTuple

from torch import Tensor

from normaug.kernels.interface import CallParameters, KernelPlan, NoiseParameters, Range, SampleSize

MAX_BLOCK_SIZE = 4096
ALIGNMENT = 16  # in elements; see `blocks.locate_block`


class GpuSpecialization(NamedTuple):
    """Compile-time constants, passed as `SPEC`. Each distinct value compiles separate kernels."""

    BLOCK_SIZE: int  # noise elements per block, a power of 2
    # A bound on a block's unmasked elements. The compiler removes the work for offsets beyond it.
    max_mask_stop: int
    is_single_block: bool  # each sample fits in one block
    use_int64_index: bool  # an index within a sample can overflow int32
    has_exact_norm: bool  # the noise type rescales `z` to the sampled norm
    normal_count: int  # normal values per element: 1, or 2 if the noise type uses `z2`
    clip_mode: int  # a `ClipMode` value
    is_dense: bool  # noise element i belongs to input element i: no channel subset or monochrome
    # These describe a single channel if the noise is dense and all channels have the same range.
    interleaved: bool  # channels-last memory format
    channel_count: int
    plane_count: int  # independent noise planes per frame
    copy_count: int  # channels that receive each noise plane; above 1 only for monochrome noise


class SampleLayout(NamedTuple):
    """The memory layout of one sample and of its noise.

    The sample has shape (..., channel_count, channel_stride) and the noise has shape
    (..., plane_count, channel_stride). Both counts are in `GpuSpecialization`.
    """

    sample_size: int  # elements in memory
    dimension_count: int  # noise elements
    channel_stride: int  # elements between adjacent channels; 1 if interleaved
    block_count: int  # per sample
    channels: tuple[int, ...]  # indices of the selected channels; empty for all channels
    end_marker: None = None  # see `GpuConfig`


class LevelArguments(NamedTuple):
    """A `LevelDistribution` with `log_scale` adjusted for a Gamma(alpha) / (alpha + 1) variate."""

    alpha: float
    power: float
    log_scale: float
    # A sample gets noise if its uniform variate lies between these fractions of `p`. They are 0 and
    # 1 unless a call has several plans, such as one for each noise type.
    selection_start: float
    selection_stop: float


class RangeArguments(NamedTuple):
    """The value range. Each tuple has one entry per selected channel, or one for all channels."""

    widths: tuple[float, ...]
    channel_mins: tuple[float, ...]
    channel_maxes: tuple[float, ...]
    origins: tuple[float, ...]  # `channel_mins` before rounding to the dtype
    dtype_min: float  # the output saturates at `dtype_min` and `dtype_max`
    dtype_max: float
    mean: float | None  # None for 0, which saves one addition per element


class GpuConfig(NamedTuple):
    """Runtime arguments that are constant for a `KernelPlan`."""

    layout: SampleLayout
    distribution: LevelArguments
    value_range: RangeArguments
    read_noise: float
    # Triton 3.6 reads a 1 in a nested tuple as None inside loops and branches, unless every
    # enclosing tuple has a later constant, whose assignment updates that tuple's type.
    end_marker: None = None


class RandomParameters(NamedTuple):
    """`CallParameters` in the form that the kernels take.

    Exactly one of `seed` and `sample_seeds` is set, and one of `strength` and `strength_tensor`.
    """

    seed: Tensor | None
    sample_seeds: Tensor | None
    strength_tensor: Tensor | None  # `strength` as three float32 values
    sigmas: Tensor | None  # per-sample multipliers of sigma
    apply_mask: Tensor | None  # per sample: False skips it
    strength: NoiseParameters | None


class Buffers(NamedTuple):
    """The tensors of one call, which are pointers inside a kernel. Unused ones are None.

    All except the first three are float32.
    """

    source: Tensor
    output: Tensor
    derivative: Tensor | None  # d output / d source
    value_sigmas: Tensor | None  # per-element multipliers of sigma, in the layout of `source`
    # A row for each sample: its level and, unless it is a single block, what `block_energy_kernel`
    # computes. They share one allocation, which saves host time. See `kernels.locate_statistics`.
    statistics: Tensor | None  # None for single blocks, unless the levels are returned
    # (-min, max) of the finite elements, for value_range="own". The shape is
    # (sample_count, block_count, 2) in `min_max_kernel`, and (sample_count, 2) afterwards.
    sample_ranges: Tensor | None
    grain_z: Tensor | None  # (sample_count, dimension_count): correlated `z` and `z2`, from torch
    grain_z2: Tensor | None


def make_random_parameters(parameters: CallParameters, seeds: Tensor) -> RandomParameters:
    """Convert `parameters`. `seeds` holds one seed for the batch, or one per sample."""
    seed, sample_seeds = (seeds, None) if seeds.numel() == 1 else (None, seeds)
    strength, sigmas, apply_mask = parameters.strength, parameters.sigmas, parameters.apply_mask
    if isinstance(strength, NoiseParameters):
        return RandomParameters(seed, sample_seeds, None, sigmas, apply_mask, strength)
    return RandomParameters(seed, sample_seeds, strength, sigmas, apply_mask, None)


def build_config(plan: KernelPlan, size: SampleSize) -> tuple[GpuSpecialization, GpuConfig]:
    """Return the compile-time constants and the runtime arguments for `plan` and `size`."""
    batch, dimension_count = plan.batch, size.dimension_count
    selected_channels = plan.channels or range(batch.channel_count)
    value_range = _build_range_arguments(plan)
    is_dense = plan.plane_count == batch.channel_count
    is_per_channel = not is_dense or len(value_range.widths) > 1
    is_single_block = dimension_count <= MAX_BLOCK_SIZE
    next_power_of_2 = 1 << (dimension_count - 1).bit_length()
    block_size = min(max(next_power_of_2, 4), MAX_BLOCK_SIZE)  # Philox generates 4 values per call
    # `blocks.locate_block` starts the first block of an unaligned sample up to this much early.
    max_padding = 0 if is_single_block or dimension_count % ALIGNMENT == 0 else ALIGNMENT - 1
    three_quarters = 3 * block_size // 4  # such as 3×32×32; finer steps would compile more kernels
    specialization = GpuSpecialization(
        BLOCK_SIZE=block_size,
        max_mask_stop=three_quarters if dimension_count <= three_quarters else block_size,
        is_single_block=is_single_block,
        use_int64_index=size.value_count > 2**30,
        has_exact_norm=plan.has_exact_norm,
        normal_count=plan.normal_count,
        clip_mode=plan.clip.value,
        is_dense=is_dense,
        interleaved=is_per_channel and batch.interleaved,
        channel_count=batch.channel_count if is_per_channel else 1,
        plane_count=plan.plane_count if is_per_channel else 1,
        copy_count=len(selected_channels) // plan.plane_count,
    )
    is_planar = is_per_channel and not batch.interleaved
    layout = SampleLayout(
        sample_size=size.value_count,
        dimension_count=dimension_count,
        channel_stride=size.pixel_count if is_planar else 1,
        block_count=-(-(max_padding + dimension_count) // block_size),
        channels=plan.channels or (),
    )
    alpha, power, log_scale = map(float, size.level_distribution)
    distribution = LevelArguments(
        alpha, power, log_scale + power * math.log1p(alpha), *plan.selection
    )
    return specialization, GpuConfig(layout, distribution, value_range, plan.read_noise)


def _build_range_arguments(plan: KernelPlan) -> RangeArguments:
    def select_channels(entries: tuple[float, ...]) -> tuple[float, ...]:
        if len(entries) > 1 and plan.channels is not None:
            entries = tuple(entries[channel] for channel in plan.channels)
        return tuple(map(float, entries))

    widths, channel_mins, channel_maxes, origins = map(
        select_channels, plan.value_range or Range((), (), (), ())
    )
    dtype_min, dtype_max = plan.dtype.min_value, plan.dtype.max_value
    return RangeArguments(
        widths, channel_mins, channel_maxes, origins, dtype_min, dtype_max, plan.mean or None
    )
