"""Value range lookup, clipping, and conversion to the output dtype."""

# mypy: disable-error-code="no-untyped-def"
# Triton interprets annotations as its own types, so JIT-compiled functions have none.

import math
from typing import NamedTuple

import triton
import triton.language as tl

from normaug.kernels import common
from normaug.kernels.gpu.blocks import compute_channel_position, select_entry
from normaug.kernels.interface import ClipMode
from normaug.sampling.binding import bind_backend

AUTO, ALWAYS = tl.constexpr(ClipMode.AUTO.value), tl.constexpr(ClipMode.ALWAYS.value)
INFINITY = tl.constexpr(math.inf)
_ROUNDING_OFFSET = tl.constexpr(common.ROUNDING_OFFSET)

clip_derivative = triton.jit(bind_backend(tl, common.clip_derivative))
_compute_auto_bounds = triton.jit(bind_backend(tl, common.compute_auto_bounds))


class RangeBounds(NamedTuple):
    width: tl.tensor
    range_min: tl.tensor
    range_max: tl.tensor
    origin: tl.tensor  # `range_min` before rounding to the dtype


@triton.jit
def load_sample_range(sample_ranges, sample_index):
    """Load the min-max range of sample `sample_index`, stored as (-min, max)."""
    pair_pointer = sample_ranges + 2 * sample_index.to(tl.int64)
    range_min, range_max = -tl.load(pair_pointer), tl.load(pair_pointer + 1)
    return RangeBounds(range_max - range_min, range_min, range_max, range_min)


@triton.jit
def get_block_range(block, copy_index, buffers, config, SPEC: tl.constexpr):
    """Return the `RangeBounds` of each element of `block`: per sample, per channel or global."""
    if buffers.sample_ranges is not None:
        bounds = load_sample_range(buffers.sample_ranges, block.sample_index)
    else:
        value_range = config.value_range
        channel_position = compute_channel_position(block, copy_index, config.layout, SPEC)
        bounds = RangeBounds(
            select_entry(value_range.widths, channel_position),
            select_entry(value_range.channel_mins, channel_position),
            select_entry(value_range.channel_maxes, channel_position),
            select_entry(value_range.origins, channel_position),
        )
    return bounds


@triton.jit
def clip_values(noisy, clean, bounds, value_range, SPEC: tl.constexpr):
    """Clamp `noisy`, which was computed from `clean`, as `SPEC.clip_mode` specifies."""
    if SPEC.clip_mode == AUTO:
        lower, upper = _compute_auto_bounds(
            clean,
            bounds.range_min,
            bounds.range_max,
            bounds.width,
            value_range.dtype_min,
            value_range.dtype_max,
        )
    elif SPEC.clip_mode == ALWAYS:
        lower, upper = bounds.range_min, bounds.range_max
    else:
        lower, upper = value_range.dtype_min, value_range.dtype_max
    return tl.minimum(tl.maximum(noisy, lower), upper)


@triton.jit
def convert_to_dtype(values, dtype: tl.constexpr):
    """Round float32 `values`, which are within the limits of `dtype`, to the nearest."""
    if dtype.is_int():  # the addition leaves the integer in the low bits of the mantissa
        values = (values + _ROUNDING_OFFSET).to(tl.int32, bitcast=True)
    return values.to(dtype)
