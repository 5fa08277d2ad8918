"""Resolves `value_range` for a dtype, and rejects magnitudes in the wrong units."""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from normaug.core.options import Options
from normaug.core.validation import ChannelRanges, Numbers, to_finite_floats
from normaug.kernels.interface import DTypeInfo, Range

DType = torch.dtype | np.dtype

_FLOATS = ("float16", "bfloat16", "float32", "float64")
_INTEGERS = ("uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64")
_MIN_INTEGER_WIDTH = 10  # an integer image's range is wider, and a normalized float image's is not


def normalized(mean: float | Numbers, std: float | Numbers) -> ChannelRanges:
    """Return the `value_range` of images in [0, 1] after `Normalize(mean, std)`.

    With it, noise after Normalize equals noise before it, clipping included.

    Args:
        mean: Normalize's mean: one for each channel, or one for all.
        std: Normalize's standard deviation: one for each channel, or one for all.

    Example:
        >>> import normaug
        >>> normaug.normalized(mean=(0.5, 0.25), std=(0.5, 0.25))
        ((-1.0, -1.0), (1.0, 3.0))
    """
    means, stds = (
        to_finite_floats(x.flatten() if isinstance(x, (Tensor, np.ndarray)) else x)
        for x in (mean, std)
    )
    count = max(len(means), len(stds), 1)
    if not ({len(means), len(stds)} <= {1, count} and all(scale > 0 for scale in stds)):
        raise ValueError(
            f"mean and std must be finite numbers, as many of each, with std > 0, got {mean!r} and "
            f"{std!r}. Use the values that you passed to Normalize."
        )
    if max(means) > 1:
        raise ValueError(
            f"mean={mean!r} is not that of images in [0, 1]. Divide mean and std by the maximum, "
            "such as 255."
        )
    pairs = [(means[index % len(means)], stds[index % len(stds)]) for index in range(count)]
    return tuple(-offset / scale for offset, scale in pairs), tuple(
        (1 - offset) / scale for offset, scale in pairs
    )


@functools.cache
def get_dtype_info(dtype: DType) -> DTypeInfo:
    """Describe a torch or NumPy `dtype`, or raise if it is not supported."""
    name = dtype.name if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")
    if name in _FLOATS:
        max_value = torch.finfo(getattr(torch, name)).max
        min_value = -max_value
    elif name in _INTEGERS:
        limits = np.iinfo(name)
        min_value, max_value = float(limits.min), float(limits.max)
        if max_value > limits.max:  # the largest 64-bit integer rounds up, and would then wrap
            max_value = math.nextafter(max_value, 0)
    else:
        raise TypeError(
            f"image must hold integers or floats of 16 to 64 bits, got dtype {name}. "
            "Convert it to uint8 or float32."
        )
    needs_float64 = name.endswith(("int32", "64"))
    return DTypeInfo(name, dtype.itemsize, name in _INTEGERS, needs_float64, min_value, max_value)


def get_default_range(dtype: DTypeInfo) -> tuple[float, float]:
    """Return the range of `dtype` when `value_range` is None, or raise if it has none."""
    if not dtype.is_integer:
        return 0.0, 1.0
    if dtype.name == "uint8":
        return 0.0, 255.0
    examples = "(-1024, 3071) for a CT scan"
    if dtype.name == "uint16":
        examples = "(0, 4095) for 12 bits or (0, 65535) for all 16"
    raise ValueError(
        f"value_range has no default for {dtype.name} images, which seldom fill their dtype. Pass "
        f"value_range=(min, max), such as {examples}, or value_range='own'."
    )


@functools.lru_cache(maxsize=64)
def resolve_range(options: Options, dtype: DTypeInfo, channel_count: int) -> Range | None:
    """Return the bounds for `dtype` and `channel_count`, or None for `value_range="own"`."""
    if options.value_range == "own":
        return None
    range_min, range_max = options.value_range or get_default_range(dtype)
    if isinstance(range_min, tuple) and isinstance(range_max, tuple):
        bounds = _expand_to_channels(
            list(zip(range_min, range_max, strict=True)), options.channels, channel_count
        )
    else:
        bounds = [(range_min, range_max)]  # type: ignore[list-item]  # both are numbers here
    if (
        dtype.is_integer
        and max(range_max - range_min for range_min, range_max in bounds) <= _MIN_INTEGER_WIDTH
    ):
        raise ValueError(
            f"value_range={options.value_range} is a range for floats, but the image is "
            f"{dtype.name}, and rounding would undo the noise. Put the noise after the conversion "
            "to floats, or pass value_range in input units."
        )
    if len(set(bounds)) == 1:
        bounds = bounds[:1]
    rounded = bounds if options.clip is False else [_round_inward(*pair, dtype) for pair in bounds]
    channel_mins, channel_maxes = zip(*rounded, strict=True)
    origins = tuple(float(range_min) for range_min, _ in bounds)
    return Range(
        tuple(range_max - range_min for range_min, range_max in bounds),
        channel_mins,
        channel_maxes,
        origins,
    )


def _expand_to_channels(
    bounds: list[tuple[float, float]], channels: tuple[int, ...] | None, channel_count: int
) -> list[tuple[float, float]]:
    """Return a (min, max) for every channel, from `bounds` for all or for only `channels`."""
    if len(bounds) == channel_count:
        return bounds
    if channels is not None and len(bounds) == len(channels):
        selected = {
            channel % channel_count: pair for channel, pair in zip(channels, bounds, strict=True)
        }
        return [selected.get(channel, bounds[0]) for channel in range(channel_count)]
    raise ValueError(
        f"value_range is for {len(bounds)} channels, but the image has {channel_count}. Pass a "
        "min and a max for each channel, or pass channel_axis."
    )


@functools.lru_cache(maxsize=1024)
def _round_inward(range_min: float, range_max: float, dtype: DTypeInfo) -> tuple[float, float]:
    """Return the bounds as values of `dtype`, so that rounding a result cannot exceed them."""
    lower, upper = max(range_min, dtype.min_value), min(range_max, dtype.max_value)
    if dtype.is_integer:
        lower, upper = math.ceil(lower), math.floor(upper)
    else:
        torch_dtype = getattr(torch, dtype.name)
        lower, upper = torch.tensor([lower, upper], dtype=torch_dtype, device="cpu").tolist()
    if lower >= upper:
        raise ValueError(
            f"value_range=({range_min:g}, {range_max:g}) holds fewer than two {dtype.name} values. "
            "Pass value_range in input units."
        )
    return float(lower), float(upper)


def get_max_magnitude(options: Options, dtype: DType) -> float:
    """Return the limit on sigma and mean for `dtype`: above 1, clipping saturates most values."""
    is_float = dtype.is_floating_point if isinstance(dtype, torch.dtype) else dtype.kind == "f"
    return math.inf if is_float and options.clip is False else 1.0


def check_magnitude(name: str, value: float, options: Options, dtype: DType) -> None:
    """Raise if `value`, the argument `name`, looks like gray levels rather than a fraction."""
    if abs(value) <= get_max_magnitude(options, dtype):
        return
    dtype_info = get_dtype_info(dtype)
    width = 255.0
    if isinstance(options.value_range, tuple):
        width = float(np.max(np.subtract(options.value_range[1], options.value_range[0])))
    message = (
        f"{name} is a fraction of the value range, at most 1, got {value:g} for a "
        f"{dtype_info.name} image. For {value:g} gray levels, use {name}={value:g} / {width:g}"
    )
    if not dtype_info.is_integer and options.value_range is None:
        message += ", with value_range=(0, 255) if its maximum is 255"
    if not dtype_info.is_integer:
        message += ". For noise of that magnitude, pass clip=False"
    raise ValueError(message + ".")
