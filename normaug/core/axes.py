"""Assigns the axes of an image to batch, frames, channels and pixels."""

import functools
from typing import NamedTuple

from normaug.core.options import Options

TENSOR_CHANNEL_AXIS, ARRAY_CHANNEL_AXIS = -3, -1
_MAX_BAND_COUNT = 16  # Sentinel-2 has 13; a longer axis is as likely to be a width or a batch


class Axes(NamedTuple):
    """Axis indices in each group. Any group except `pixels` may be empty."""

    batch: tuple[int, ...]
    frames: tuple[int, ...]
    channel: tuple[int, ...]  # one axis at most
    pixels: tuple[int, ...]

    def get_memory_order(self, interleaved: bool) -> tuple[int, ...]:
        """Return the axes in the order that a kernel expects, from largest stride to smallest."""
        frame = self.pixels + self.channel if interleaved else self.channel + self.pixels
        return self.batch + self.frames + frame


def get_batch_ndim(options: Options, shape: tuple[int, ...]) -> int:
    """Return the number of leading axes of `shape` that are not part of a sample."""
    default_ndim = 2 if len(shape) <= 2 else 3
    sample_ndim = options.sample_ndim or max(default_ndim, -(options.channel_axis or 0))
    if len(shape) < sample_ndim:
        raise ValueError(
            f"image has shape {tuple(shape)}, but a sample needs at least {sample_ndim} axes. "
            "Check sample_ndim and channel_axis; for vectors, set sample_ndim=1. If this is a "
            "label, select the image with keys=."
        )
    return len(shape) - sample_ndim


def find_axes(options: Options, shape: tuple[int, ...], default_channel_axis: int) -> Axes:
    """Group the axes of `shape`, with `default_channel_axis` unless `options` names one."""
    batch_ndim = get_batch_ndim(options, shape)
    if options.channel_axis is None:
        sample_ndim = len(shape) - batch_ndim
        if sample_ndim < 3:
            _check_without_channel_axis(options, shape, sample_ndim)
        elif shape[default_channel_axis] > 4:
            _check_default_channel_axis(options, shape, default_channel_axis, sample_ndim)
    # With the channels last, only a three-axis `grain` distinguishes a volume from a video.
    pixel_ndim = len(options.grain) if type(options.grain) is tuple else 2
    return _group_axes(
        len(shape), batch_ndim, options.channel_axis, default_channel_axis, pixel_ndim
    )


@functools.lru_cache(maxsize=256)
def _group_axes(
    ndim: int, batch_ndim: int, channel_axis: int | None, default_channel_axis: int, pixel_ndim: int
) -> Axes:
    all_axes = tuple(range(ndim))
    batch, sample = all_axes[:batch_ndim], all_axes[batch_ndim:]
    if channel_axis is None and len(sample) < 3:
        return Axes(batch, (), (), sample)
    channel = all_axes[channel_axis or default_channel_axis]
    before, after = all_axes[len(batch) : channel], all_axes[channel + 1 :]
    if after:
        return Axes(batch, before, (channel,), after)
    return Axes(batch, before[:-pixel_ndim], (channel,), before[-pixel_ndim:])


def has_range_per_channel(options: Options) -> bool:
    return options.value_range is not None and isinstance(options.value_range[0], tuple)


def _depends_on_channels(options: Options) -> bool:
    selects_channels = options.channels is not None or bool(options.monochrome)
    return selects_channels or has_range_per_channel(options)


def _check_without_channel_axis(options: Options, shape: tuple[int, ...], ndim: int) -> None:
    if len(shape) > 2 and _depends_on_channels(options):
        raise ValueError(
            "channels, monochrome and a value_range for each channel need a channel axis, but "
            f"sample_ndim={ndim} leaves none in a sample. Use sample_ndim=3 or more, or pass "
            "channel_axis."
        )


def _check_default_channel_axis(
    options: Options, shape: tuple[int, ...], default_axis: int, sample_ndim: int
) -> None:
    """Raise if `default_axis` may be a spatial or batch axis, and that would change the noise."""
    channel_count = shape[default_axis]
    if not (_depends_on_channels(options) or options.grain != 1):
        return

    def is_shortest(axis: int) -> bool:
        return all(2 * shape[axis] <= shape[other] for other in (-3, -2, -1) if other != axis)

    axes = [axis for axis in (-1, -3, -4) if axis >= -sample_ndim and is_shortest(axis)]
    # In a tensor (N, H, W), grain and channels still treat each image separately.
    may_be_stack = options.monochrome and len(shape) == 3
    if default_axis == ARRAY_CHANNEL_AXIS:
        may_be_stack = options.monochrome or options.grain != 1 or options.channels is not None
    is_multispectral = channel_count <= _MAX_BAND_COUNT and default_axis in axes
    alternatives = "".join(f", or channel_axis={axis}" for axis in axes if axis != default_axis)
    if alternatives or (may_be_stack and not is_multispectral and options.sample_ndim is None):
        raise ValueError(
            f"image has the ambiguous shape {tuple(shape)}. Pass channel_axis={default_axis} if it "
            f"has {channel_count} channels{alternatives}. For a stack of grayscale images, pass "
            "sample_ndim=2, without channels or monochrome."
        )
