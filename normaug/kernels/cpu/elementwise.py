"""The two functions that process an image's values, one contiguous segment at a time.

Each is specialized for one dtype and for the features that the plan uses. A segment's length is
either a multiple of 16, or less than 16 in a buffer with room for 16 values.
"""

import functools
import math
from typing import NamedTuple

from numpy import float32, float64

from normaug.kernels import common, noise_types
from normaug.kernels.cpu.compiler import simd
from normaug.kernels.cpu.compiler.jit import compile_cfunc, jit_inline, register_record
from normaug.kernels.cpu.compiler.memory import make_indirect_call, make_pointer
from normaug.kernels.cpu.compiler.simd import (
    LANE_COUNT,
    SimdValue,
    broadcast_scalar,
    convert_vector,
    load_vector,
    maximum,
    minimum,
    store_vector,
    where,
)
from normaug.kernels.cpu.dtypes import get_codec
from normaug.kernels.interface import DTypeInfo
from normaug.sampling.binding import bind_backend

_RowPointers = tuple[SimdValue, SimdValue, SimdValue, SimdValue]

_FORMULAS = noise_types.bind_formulas(jit_inline, xp=simd, reduce_any=simd.reduce_any)
_clip_derivative = jit_inline(bind_backend(simd, common.clip_derivative))
_compute_auto_bounds = jit_inline(bind_backend(simd, common.compute_auto_bounds))


@register_record
class ChannelRangeTable(NamedTuple):
    """The addresses of four rows in the compute type, with one column per channel.

    For interleaved data the columns repeat, so a vector loaded from a row aligns with the values.
    """

    widths: int  # 0 for a skipped channel
    channel_mins: int
    channel_maxes: int
    origins: int
    period: int  # column + period is the same channel as column


class Segment(NamedTuple):
    source: int
    out: int
    length: int
    column: int  # table column of the first value's channel


class SegmentOperands(NamedTuple):
    """The addresses of arrays with an element for each value of a segment."""

    z: int  # float32
    z2: int  # float32; equal to `z` if the noise type needs only one
    sigmas: int  # float32; read only with `has_value_sigmas`
    derivative: int  # in the storage type; written only with `stores_derivative`


class NoiseScaling(NamedTuple):
    """The scalar arguments for one block."""

    level: float  # includes the factor that gives `z` an exact norm
    mean: float
    read_noise: float
    # For value_range="own": a factor on the table's width, and replacements for its other rows.
    width: float
    range_min: float
    range_max: float
    origin: float


class MinMax(NamedTuple):
    """The minimum and maximum of a sample's finite values, over the selected channels."""

    min_value: float
    max_value: float


class CpuSpecialization(NamedTuple):
    """The compile-time constants of `add_noise_to_segment`."""

    dtype: DTypeInfo
    noise_type: str
    has_mixed_channels: bool  # a segment interleaves channels whose table columns differ
    has_skipped_channels: bool  # `channels` excludes at least one channel
    uses_sample_range: bool
    has_mean: bool  # mean != 0
    clamps_input: bool  # input values outside the range are clamped to it
    is_auto: bool  # clip="auto"
    has_value_sigmas: bool
    stores_derivative: bool

    def get_label(self) -> str:
        return "_".join(
            [
                self.dtype.name,
                self.noise_type,
                *(name for name, value in self._asdict().items() if value is True),
            ]
        )


# Prototypes for `make_indirect_call`. The `compile_*` functions define the implementations.
def add_noise_to_segment(
    segment: Segment, table: ChannelRangeTable, operands: SegmentOperands, scaling: NoiseScaling
) -> None:
    """Load `segment`, apply the noise type to it and `operands`, then clip, round and store."""


def find_min_max(segment: Segment, table: ChannelRangeTable, min_max: MinMax) -> MinMax:  # type: ignore[empty-body]
    """Return `min_max`, extended to include the values of `segment`."""


call_add_noise_to_segment = make_indirect_call(add_noise_to_segment)
call_find_min_max = make_indirect_call(find_min_max)


@jit_inline
def _get_row_pointers(table: ChannelRangeTable, compute_type: type) -> _RowPointers:
    """Return pointers to the rows of `table`.

    Call this before a loop, since LLVM must assume that any store may modify `table`.
    """
    return (
        make_pointer(table.widths, compute_type),
        make_pointer(table.channel_mins, compute_type),
        make_pointer(table.channel_maxes, compute_type),
        make_pointer(table.origins, compute_type),
    )


@jit_inline
def _load_ranges(
    rows: _RowPointers, column: int, has_mixed_channels: bool
) -> tuple[SimdValue, SimdValue, SimdValue, SimdValue]:
    """Return each lane's range width, minimum, maximum and origin, from `column` of `rows`."""
    widths, channel_mins, channel_maxes, origins = rows
    if has_mixed_channels:
        return (
            load_vector(widths, column),
            load_vector(channel_mins, column),
            load_vector(channel_maxes, column),
            load_vector(origins, column),
        )
    return (
        broadcast_scalar(widths[column]),
        broadcast_scalar(channel_mins[column]),
        broadcast_scalar(channel_maxes[column]),
        broadcast_scalar(origins[column]),
    )


@jit_inline
def _load_floats(address: int, offset: int, compute_type: type) -> SimdValue:
    return convert_vector(load_vector(make_pointer(address, float32), offset), compute_type)


@jit_inline
def _advance_column(column: int, period: int) -> int:
    return column + LANE_COUNT - (period if column + LANE_COUNT >= period else 0)


@functools.cache
def compile_add_noise(specialization: CpuSpecialization) -> int:
    """Compile `add_noise_to_segment` for `specialization`, and return its address."""
    (
        dtype,
        noise_type,
        has_mixed_channels,
        has_skipped_channels,
        uses_sample_range,
        has_mean,
        clamps_input,
        is_auto,
        has_value_sigmas,
        stores_derivative,
    ) = specialization
    storage_type, compute_type, read, write = get_codec(dtype)
    formula = _FORMULAS[noise_type]
    dtype_min, dtype_max = dtype.min_value, dtype.max_value
    # The maximum 64-bit integer rounds up as a float, and would overflow when converted back.
    needs_int64_clamp = dtype.is_integer and dtype.size == 8
    # NaN and infinity propagate through an unclamped float32 or float64 sum, and need no mask.
    is_plain_sum = noise_type == "additive" and dtype.size > 2 and not clamps_input
    preserves_nonfinite = not dtype.is_integer and (stores_derivative or not is_plain_sum)
    has_mask = preserves_nonfinite or has_skipped_channels or has_value_sigmas

    def add_noise_to_segment(
        segment: Segment, table: ChannelRangeTable, operands: SegmentOperands, scaling: NoiseScaling
    ) -> None:
        source = make_pointer(segment.source, storage_type)
        out = make_pointer(segment.out, storage_type)
        rows, period, column = _get_row_pointers(table, compute_type), table.period, segment.column
        table_width, range_min, range_max, origin = _load_ranges(rows, column, has_mixed_channels)
        sample_level = broadcast_scalar(compute_type(scaling.level))

        for offset in range(0, segment.length, LANE_COUNT):
            if has_mixed_channels:
                table_width, range_min, range_max, origin = _load_ranges(rows, column, True)
                column = _advance_column(column, period)
            width, level = table_width, sample_level
            if uses_sample_range:
                width = table_width * scaling.width
                range_min = broadcast_scalar(compute_type(scaling.range_min))
                range_max = broadcast_scalar(compute_type(scaling.range_max))
                origin = broadcast_scalar(compute_type(scaling.origin))
            raw_input = load_vector(source, offset)
            clean = read(raw_input, compute_type)
            mask = simd.abs(clean) <= (dtype_max if preserves_nonfinite else math.inf)
            if has_skipped_channels:
                mask &= width > 0
            if has_value_sigmas:
                sigma = _load_floats(operands.sigmas, offset, compute_type)
                level, mask = level * sigma, mask & (sigma > 0)

            z = _load_floats(operands.z, offset, compute_type)
            z2 = _load_floats(operands.z2, offset, compute_type)
            noisy, derivative = formula(clean, origin, width, level, z, z2, scaling.read_noise)
            if has_mean:
                noisy += scaling.mean * width

            if is_auto:
                lower_bound, upper_bound = range_min, range_max
                if simd.reduce_any((clean < range_min) | (clean > range_max)):  # this is rare
                    lower_bound, upper_bound = _compute_auto_bounds(
                        clean, range_min, range_max, width, dtype_min, dtype_max
                    )
            else:
                lower_bound, upper_bound = minimum(clean, range_min), maximum(clean, range_max)
            if needs_int64_clamp:
                upper_bound = minimum(upper_bound, dtype_max)
            if clamps_input:
                lower_bound, upper_bound = range_min, range_max
            clipped = minimum(upper_bound, maximum(lower_bound, noisy))

            raw_output = write(clipped, storage_type)
            store_vector(
                out, offset, where(mask, raw_output, raw_input) if has_mask else raw_output
            )
            if stores_derivative:
                slope = _clip_derivative(derivative, noisy, clipped, range_min, range_max)
                target = make_pointer(operands.derivative, storage_type)
                store_vector(target, offset, write(where(mask, slope, 1.0), storage_type))

    return compile_cfunc(add_noise_to_segment, specialization.get_label())


@functools.cache
def compile_find_min_max(dtype: DTypeInfo, has_mixed_channels: bool) -> int:
    """Compile `find_min_max` for `dtype`, and return its address."""
    storage_type, compute_type, read, _ = get_codec(dtype)
    # Integers need no finiteness test, and abs() of the int64 minimum would exceed `max_value`.
    dtype_max = math.inf if dtype.is_integer else dtype.max_value

    def find_min_max(segment: Segment, table: ChannelRangeTable, min_max: MinMax) -> MinMax:
        source = make_pointer(segment.source, storage_type)
        rows, period, column = _get_row_pointers(table, compute_type), table.period, segment.column
        minima = broadcast_scalar(compute_type(min_max.min_value))
        maxima = broadcast_scalar(compute_type(min_max.max_value))
        is_in_bounds = simd.get_lane_indices() < segment.length

        for index in range(0, segment.length, LANE_COUNT):
            width = _load_ranges(rows, column, has_mixed_channels)[0]
            if has_mixed_channels:
                column = _advance_column(column, period)
            value = read(load_vector(source, index), compute_type)
            mask = is_in_bounds & (width > 0) & (simd.abs(value) <= dtype_max)
            minima = minimum(where(mask, value, math.inf), minima)
            maxima = maximum(where(mask, value, -math.inf), maxima)
        return MinMax(float64(simd.reduce_min(minima)), float64(simd.reduce_max(maxima)))

    return compile_cfunc(find_min_max, f"{dtype.name}_{has_mixed_channels}")
