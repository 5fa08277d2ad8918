"""Resolves the options for images of one shape, memory layout and dtype, and caches the result."""

import functools
import itertools
import math
from typing import NamedTuple

from normaug.core.axes import Axes, find_axes, has_range_per_channel
from normaug.core.options import Options
from normaug.core.range_validation import RangeValidator, select_rule
from normaug.core.value_range import DType, check_magnitude, get_dtype_info, resolve_range
from normaug.kernels.interface import BatchLayout, ClipMode, DTypeInfo, Grain, KernelPlan, Range
from normaug.kernels.noise_types import NOISE_TYPES

# A longer axis is probably a signal. It is treated as channels only if an option requires that.
_MAX_CHANNEL_COUNT = 4096


class LayoutPlan(NamedTuple):
    """A kernel plan, and how an image maps to the memory layout that it expects."""

    plan: KernelPlan
    # With a per-sample choice of type or monochrome, a plan for each further alternative.
    other_plans: tuple[KernelPlan, ...]
    axes: Axes
    order: tuple[int, ...]  # the image's axes in that layout, from largest stride to smallest
    is_dense: bool  # the image is contiguous in that order
    is_empty: bool
    validator: RangeValidator | None


@functools.lru_cache(maxsize=512)
def plan_layout(
    options: Options,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    unit_stride: int,
    dtype: DType,
    default_channel_axis: int,
) -> LayoutPlan:
    """Plan the noise for images of `shape`, `strides` and `dtype`, or raise if `options` conflict.

    `unit_stride` is the stride of adjacent values: 1 for a tensor, the item size for an array.
    """
    shape = tuple(shape)  # faster to index than a torch.Size
    axes = find_axes(options, shape, default_channel_axis)
    channel_count = shape[axes.channel[0]] if axes.channel else 1
    channels = None
    if options.channels is not None:
        channels = _resolve_channels(options.channels, channel_count, shape)
    grain = None
    if options.grain != 1:
        grain = _resolve_grain(options, tuple([shape[axis] for axis in axes.pixels]))
    if channel_count > _MAX_CHANNEL_COUNT and not (
        channels or grain or options.monochrome or has_range_per_channel(options)
    ):
        axes, channel_count = Axes(axes.batch, (), (), tuple(range(len(axes.batch), len(shape)))), 1

    # A dense planar image, the common case, needs no comparison of its strides.
    interleaved = False
    is_dense = has_dense_strides(shape, strides, unit_stride, axes.get_memory_order(False))
    if not is_dense and _is_interleaved(axes, shape, strides):
        interleaved = True
        is_dense = has_dense_strides(shape, strides, unit_stride, axes.get_memory_order(True))
    outer_shape = shape[: len(axes.batch) + len(axes.frames)]
    return _plan_any_size(
        options,
        dtype,
        axes,
        outer_shape,
        channel_count,
        channels,
        grain,
        interleaved,
        is_dense,
        0 in shape,
    )


@functools.lru_cache(maxsize=512)
def _plan_any_size(
    options: Options,
    dtype: DType,
    axes: Axes,
    outer_shape: tuple[int, ...],
    channel_count: int,
    channels: tuple[int, ...] | None,
    grain: Grain | None,
    interleaved: bool,
    is_dense: bool,
    is_empty: bool,
) -> LayoutPlan:
    """Build the plan that images of all sizes share. `outer_shape` has the batch and frame axes."""
    dtype_info = get_dtype_info(dtype)
    check_magnitude("mean", options.mean, options, dtype)
    value_range = resolve_range(options, dtype_info, channel_count)
    batch = BatchLayout(
        sample_count=_compute_size(outer_shape, axes.batch),
        frame_count=_compute_size(outer_shape, axes.frames),
        channel_count=channel_count,
        interleaved=interleaved,
    )
    selected_count = len(channels or range(channel_count))

    def make_plan(
        noise_type: str, is_monochrome: bool, selection: tuple[float, float]
    ) -> KernelPlan:
        return KernelPlan(
            batch=batch,
            dtype=dtype_info,
            plane_count=min(selected_count, 1) if is_monochrome else selected_count,
            norm=options.norm,
            value_range=value_range,
            clip=_resolve_clip_mode(options, value_range, dtype_info),
            noise_type=noise_type,
            read_noise=options.read_noise if NOISE_TYPES[noise_type].uses_read_noise else 0.0,
            selection=selection,
            channels=channels,
            mean=options.mean,
            grain=grain,
        )

    plan, *other_plans = itertools.starmap(make_plan, _list_alternatives(options))
    order = axes.get_memory_order(interleaved)
    rule = None if dtype_info.is_integer or is_empty else select_rule(options)
    validator = None if rule is None else RangeValidator(plan, options, rule)
    return LayoutPlan(plan, tuple(other_plans), axes, order, is_dense, is_empty, validator)


def _list_alternatives(options: Options) -> list[tuple[str, bool, tuple[float, float]]]:
    """Return each (noise type, is monochrome, interval) that a sample may draw.

    The intervals partition [0, 1] by probability, so one uniform variate selects an alternative.
    """
    alternatives = []
    type_count = len(options.noise_types)
    for index, noise_type in enumerate(options.noise_types):
        start, split, stop = ((index + x) / type_count for x in (0, options.monochrome, 1))
        alternatives += [(noise_type, True, (start, split)), (noise_type, False, (split, stop))]
    return [each for each in alternatives if each[2][0] < each[2][1]]


def has_dense_strides(
    shape: tuple[int, ...], strides: tuple[int, ...], stride: int, order: tuple[int, ...]
) -> bool:
    """Return whether `strides` are contiguous in the axis `order`, with innermost `stride`."""
    for axis in reversed(order):
        if shape[axis] > 1 and strides[axis] != stride:
            return False
        stride *= shape[axis]
    return True


def _compute_size(shape: tuple[int, ...], axes: tuple[int, ...]) -> int:
    return math.prod([shape[axis] for axis in axes])


def _is_interleaved(axes: Axes, shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """Return whether the channel axis has a smaller stride than every pixel axis."""
    pixel_strides = [abs(strides[axis]) for axis in axes.pixels if shape[axis] > 1]
    if _compute_size(shape, axes.channel) <= 1 or not pixel_strides:
        return False
    channel_stride = abs(strides[axes.channel[0]])
    if 0 in (
        channel_stride,
        *pixel_strides,
    ):  # a broadcast axis has no stride, so use the axis order
        return axes.channel[0] > axes.pixels[-1]
    return channel_stride < min(pixel_strides)


def _resolve_channels(
    channels: tuple[int, ...], channel_count: int, shape: tuple[int, ...]
) -> tuple[int, ...] | None:
    """Return `channels` as sorted non-negative indices, or None if all are selected."""
    selected = {
        channel % channel_count for channel in channels if -channel_count <= channel < channel_count
    }
    if len(selected) < len(channels):
        raise ValueError(
            f"channels={channels} is out of range or names a channel twice: an image of shape "
            f"{tuple(shape)} has {channel_count}. Use distinct indices from 0 to "
            f"{channel_count - 1}. Tensors are (C, H, W) and arrays are (H, W, C), unless you pass "
            "channel_axis."
        )
    return tuple(sorted(selected)) if len(selected) < channel_count else None


def _resolve_grain(options: Options, lengths: tuple[int, ...]) -> Grain | None:
    """Return the grain for pixel axes of `lengths`, or None for white noise."""
    sizes = options.grain if isinstance(options.grain, tuple) else (options.grain,) * len(lengths)
    if len(lengths) not in (2, 3) or len(sizes) > len(lengths):
        raise ValueError(
            f"grain={options.grain} does not fit a sample whose pixels have the axes {lengths}. "
            "Grain needs a height and a width, so use grain=1 for vectors. For a volume "
            "(C, H, W, D), pass channel_axis=-4."
        )
    sizes = (1.0,) * (len(lengths) - len(sizes)) + sizes
    return Grain(lengths, sizes) if max(sizes) > 1 else None


def _resolve_clip_mode(options: Options, value_range: Range | None, dtype: DTypeInfo) -> ClipMode:
    if options.clip is False:
        return ClipMode.NEVER
    # No value can lie outside its own range, or outside its dtype's, so the two modes agree.
    covers_all_values = value_range is None or (
        max(value_range.channel_mins) <= dtype.min_value
        and min(value_range.channel_maxes) >= dtype.max_value
    )
    return ClipMode.ALWAYS if options.clip is True or covers_all_values else ClipMode.AUTO
