"""Spatially correlated noise (`grain` > 1): low-resolution white noise, upsampled per axis.

A large sample stores only its low-resolution noise, and upsamples that one *band* at a time. A band
is a range of *layers* of one frame, with all their planes: rows of an image, or slices of a volume.
"""

import functools
import itertools
import math
from typing import NamedTuple

from numpy import float32, int32

from normaug.kernels import common
from normaug.kernels.cpu.compiler import simd
from normaug.kernels.cpu.compiler.jit import compile_cfunc, jit_internal, register_record
from normaug.kernels.cpu.compiler.memory import make_indirect_call, make_pointer
from normaug.kernels.cpu.compiler.shuffles import gather_lanes
from normaug.kernels.cpu.compiler.simd import LANE_COUNT, load_vector, store_vector
from normaug.kernels.cpu.rng import (
    NORMALS_PER_STEP,
    PrefetchTarget,
    fill_normal,
    hash_counter,
    sample_uniform,
    seed_streams,
)
from normaug.kernels.interface import KernelPlan

_compute_upsampling_weights = jit_internal(common.compute_upsampling_weights)


class UpsamplingAxis(NamedTuple):
    length: int
    coarse_length: int
    grain_size: float  # correlation length in pixels; 1 disables upsampling


@register_record
class UpsamplingPlan(NamedTuple):
    frame_count: int
    plane_count: int
    depth: UpsamplingAxis  # has length 1 unless the sample is a volume
    height: UpsamplingAxis
    width: UpsamplingAxis
    is_volume: bool
    layers_per_band: int
    overlap_count: (
        int  # further layers in a band, so that it contains every block that starts in it
    )
    bands_per_frame: int
    pixels_per_band: int  # without the overlap
    plane_stride: int  # in floats, within a band
    band_stride: int  # in floats; 0 if the bands share one buffer and must be upsampled again
    coarse_stride: int  # in floats, between low-resolution planes
    # Byte offsets in the scratch memory, which starts with the bands.
    coarse_offset: int
    buffer_offset: int
    second_buffer_offset: int
    weights_offset: int
    scratch_bytes: int


# In values. A sample up to the first size keeps all its bands, and so is upsampled only once.
_MAX_RETAINED_SIZE, _BAND_SIZE = 2**22, 2**18
_UNIT_AXIS = UpsamplingAxis(1, 1, 1.0)
_NO_UPSAMPLING = UpsamplingPlan(0, 0, _UNIT_AXIS, _UNIT_AXIS, _UNIT_AXIS, False, *[0] * 12)


def plan_upsampling(plan: KernelPlan, pixels_per_block: int) -> UpsamplingPlan:
    """Divide the noise of `plan` into bands, for blocks of up to `pixels_per_block` pixels."""
    if plan.grain is None:
        return _NO_UPSAMPLING
    lengths, sizes = plan.grain
    depth, height, width = (
        UpsamplingAxis(
            length, length if size == 1 else common.compute_grid_size(length, size), size
        )
        for length, size in zip((1, *lengths)[-3:], (1.0, *sizes)[-3:], strict=True)
    )
    is_volume = depth != _UNIT_AXIS
    layers = depth if is_volume else height
    pixel_count = math.prod(lengths)
    layer_size = pixel_count // layers.length
    overlap_count = math.ceil(min(pixels_per_block, pixel_count) / layer_size)
    layers_per_band = max(_BAND_SIZE // (plan.plane_count * layer_size), 16 * overlap_count)
    is_retained = plan.batch.frame_count * plan.plane_count * pixel_count <= _MAX_RETAINED_SIZE
    if is_retained:
        layers_per_band = layers.length
    plane_stride = min(layers_per_band + overlap_count, layers.length) * layer_size
    band_stride = plan.plane_count * plane_stride + LANE_COUNT
    coarse_stride = depth.coarse_length * height.coarse_length * width.coarse_length

    cell_count = min(layers.coarse_length, int(layers_per_band / layers.grain_size) + 4)
    sizes_in_floats = (
        band_stride * (plan.batch.frame_count if is_retained else 1),
        plan.batch.frame_count * plan.plane_count * coarse_stride,
        cell_count * (height.coarse_length if is_volume else 1) * width.length,
        cell_count * layer_size if depth.grain_size > 1 else 0,
        3 * (width.length + LANE_COUNT),
    )
    # The padding is for vector accesses past the end of each buffer.
    offsets = itertools.accumulate(4 * (size + 2 * NORMALS_PER_STEP) for size in sizes_in_floats)
    return UpsamplingPlan(
        plan.batch.frame_count,
        plan.plane_count,
        depth,
        height,
        width,
        is_volume,
        layers_per_band,
        overlap_count,
        math.ceil(layers.length / layers_per_band),
        layers_per_band * layer_size,
        plane_stride,
        band_stride if is_retained else 0,
        coarse_stride,
        *offsets,
    )


def sample_coarse_grain(key: int, upsampling: UpsamplingPlan, state: int, address: int) -> None:
    """Write the low-resolution noise for `key` to the scratch memory at `address`.

    `state` is scratch memory for the generator.
    """
    phase = _sample_phase(key, 0)
    _fill_column_weights(upsampling.width, phase, address + upsampling.weights_offset)
    seed_streams(hash_counter(key, common.DIRECTION_STREAM), state)
    for index in range(upsampling.frame_count * upsampling.plane_count):
        coarse = address + upsampling.coarse_offset + 4 * index * upsampling.coarse_stride
        fill_normal(state, coarse, upsampling.coarse_stride, PrefetchTarget(coarse, coarse, 0))


def upsample_band(key: int, upsampling: UpsamplingPlan, band_index: int, address: int) -> float:
    """Write the sample's band `band_index` to `address`, after `sample_coarse_grain`.

    Return its sum of squares, without the overlap.
    """
    frame_index, band_in_frame = divmod(band_index, upsampling.bands_per_frame)
    layer_count = upsampling.depth.length if upsampling.is_volume else upsampling.height.length
    layer_size = upsampling.pixels_per_band // upsampling.layers_per_band
    start = band_in_frame * upsampling.layers_per_band
    stop = min(start + upsampling.layers_per_band, layer_count)
    overlap_stop = min(stop + upsampling.overlap_count, layer_count)
    energy = 0.0
    for plane_index in range(upsampling.plane_count):
        coarse_index = frame_index * upsampling.plane_count + plane_index
        coarse = address + upsampling.coarse_offset + 4 * coarse_index * upsampling.coarse_stride
        target = address + 4 * (
            band_index * upsampling.band_stride + plane_index * upsampling.plane_stride
        )
        energy += _upsample_layers(key, upsampling, coarse, target, start, stop, address)
        if overlap_stop > stop:
            target += 4 * (stop - start) * layer_size
            _upsample_layers(key, upsampling, coarse, target, stop, overlap_stop, address)
    return energy


call_sample_coarse_grain = make_indirect_call(sample_coarse_grain)
call_upsample_band = make_indirect_call(upsample_band)


@functools.cache
def compile_grain_functions() -> tuple[int, int]:
    return compile_cfunc(sample_coarse_grain), compile_cfunc(upsample_band)


@jit_internal
def _sample_phase(key: int, axis_index: int) -> float:
    """Return the grid's offset along an axis, counted from the last. It makes grain stationary."""
    return sample_uniform(hash_counter(key, common.PHASE_STREAM), axis_index)


@jit_internal
def _upsample_layers(
    key: int,
    upsampling: UpsamplingPlan,
    coarse: int,
    target: int,
    start: int,
    stop: int,
    address: int,
) -> float:
    """Write layers [`start`, `stop`) of the plane at `coarse` to `target`. Return their energy."""
    depth, height, width = upsampling.depth, upsampling.height, upsampling.width
    is_volume, row_phase = upsampling.is_volume, _sample_phase(key, 1)
    layers, phase = (depth, _sample_phase(key, 2)) if is_volume else (height, row_phase)
    first_cell = _get_cell_weights(layers, phase, start)[0]
    last_cell = _get_cell_weights(layers, phase, stop - 1)[0] + (layers.grain_size > 1)
    cell_count, rows_per_cell = last_cell + 1 - first_cell, height.coarse_length if is_volume else 1

    source = coarse + 4 * first_cell * rows_per_cell * width.coarse_length
    buffer, weights = address + upsampling.buffer_offset, address + upsampling.weights_offset
    _upsample_columns(source, buffer, cell_count * rows_per_cell, width, weights)
    layer_size = width.length
    if is_volume:
        slices = address + upsampling.second_buffer_offset if depth.grain_size > 1 else target
        layer_size, energy = height.length * width.length, 0.0
        for index in range(cell_count):
            source = buffer + 4 * index * rows_per_cell * width.length
            slice_target = slices + 4 * index * layer_size
            energy += _upsample_rows(
                source, slice_target, height, row_phase, 0, height.length, width.length
            )
        if depth.grain_size == 1:
            return energy
        buffer = slices
    source = buffer - 4 * first_cell * layer_size  # where cell 0 would be
    return _upsample_rows(source, target, layers, phase, start, stop, layer_size)


@jit_internal
def _get_cell_weights(axis: UpsamplingAxis, phase: float, index: int) -> tuple[int, float, float]:
    """Return the grid cell at or before pixel `index`, its weight, and the next cell's weight."""
    if axis.grain_size == 1:
        return index, 1.0, 0.0
    cell, lower_weight, upper_weight = _compute_upsampling_weights(phase + index / axis.grain_size)
    return int(cell), lower_weight, upper_weight


@jit_internal
def _fill_column_weights(axis: UpsamplingAxis, phase: float, address: int) -> None:
    """Write three rows to `address`: each column's cell index, lower weight and upper weight."""
    row_length = axis.length + LANE_COUNT
    cells, weights = make_pointer(address, int32), make_pointer(address + 4 * row_length, float32)
    for column in range(row_length):
        cells[column], weights[column], weights[row_length + column] = _get_cell_weights(
            axis, phase, column
        )


@jit_internal
def _upsample_columns(
    source: int, target: int, row_count: int, axis: UpsamplingAxis, weights_address: int
) -> None:
    """Upsample the last axis of `source`, which has `row_count` rows, into `target`."""
    coarse, out = make_pointer(source, float32), make_pointer(target, float32)
    row_length = axis.length + LANE_COUNT
    cells = make_pointer(weights_address, int32)
    weights = make_pointer(weights_address + 4 * row_length, float32)
    for row in range(row_count):
        for offset in range(0, axis.length, LANE_COUNT):
            # 16 columns span at most 16 cells, so one vector load covers them.
            start = row * axis.coarse_length + cells[offset]
            offsets = load_vector(cells, offset) - cells[offset]
            upsampled = gather_lanes(load_vector(coarse, start), offsets) * load_vector(
                weights, offset
            )
            if axis.grain_size > 1:
                upsampled += gather_lanes(load_vector(coarse, start + 1), offsets) * load_vector(
                    weights, row_length + offset
                )
            store_vector(out, row * axis.length + offset, upsampled)


@jit_internal
def _upsample_rows(
    source: int,
    target: int,
    axis: UpsamplingAxis,
    phase: float,
    start: int,
    stop: int,
    row_length: int,
) -> float:
    """Interpolate rows [`start`, `stop`) of `axis` from the low-resolution rows at `source`.

    Write them to `target`, and return their sum of squares.
    """
    coarse, out = make_pointer(source, float32), make_pointer(target, float32)
    next_row_offset = row_length if axis.grain_size > 1 else 0
    energy = 0.0
    for row in range(start, stop):
        cell, lower_weight, upper_weight = _get_cell_weights(axis, phase, row)
        lower_row = cell * row_length
        squares = simd.broadcast_scalar(float32(0))
        for offset in range(0, row_length, LANE_COUNT):
            upsampled = lower_weight * load_vector(coarse, lower_row + offset)
            upsampled += upper_weight * load_vector(coarse, lower_row + next_row_offset + offset)
            store_vector(out, (row - start) * row_length + offset, upsampled)
            if offset + LANE_COUNT > row_length:
                upsampled = simd.where(simd.get_lane_indices() < row_length - offset, upsampled, 0)
            squares += upsampled * upsampled
        energy += simd.reduce_sum(squares)
    return energy
