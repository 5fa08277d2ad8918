"""Operations on one block of a sample: addressing, noise generation and min-max search.

Noise is generated plane by plane in every layout, so a seed gives the same noise in all layouts.
"""

from typing import NamedTuple

from numpy import float32, int64

from normaug.kernels.cpu.compiler.jit import jit_inline, jit_internal
from normaug.kernels.cpu.compiler.memory import copy_bytes, make_pointer
from normaug.kernels.cpu.compiler.shuffles import store_interleaved, transpose_tile
from normaug.kernels.cpu.compiler.simd import LANE_COUNT, load_vector
from normaug.kernels.cpu.config import CpuConfig
from normaug.kernels.cpu.elementwise import (
    MinMax,
    NoiseScaling,
    Segment,
    SegmentOperands,
    call_add_noise_to_segment,
    call_find_min_max,
)
from normaug.kernels.cpu.rng import NORMALS_PER_STEP, PrefetchTarget, fill_normal, seed_streams


class PixelBlock(NamedTuple):
    """`segment_count` contiguous segments of `length` values, `segment_stride` bytes apart."""

    source: int
    out: int
    segment_count: int
    length: int
    segment_stride: int
    frame_index: int
    first_pixel: int
    pixel_count: int
    value_offset: int  # from the start of the sample


class NoiseBuffer(NamedTuple):
    address: int
    plane_stride: int  # in floats


@jit_internal
def locate_block(config: CpuConfig, source: int, out: int, index: int) -> PixelBlock:
    """Return block `index` of the sample whose addresses are `source` and `out`."""
    batch, blocks = config.batch, config.blocks
    frame_index = index // blocks.blocks_per_frame
    first_pixel = index % blocks.blocks_per_frame * blocks.pixels_per_block
    pixel_count = min(blocks.pixels_per_block, config.pixel_count - first_pixel)
    start = first_pixel * (batch.channel_count if batch.interleaved else 1)
    value_offset = frame_index * batch.channel_count * config.pixel_count + start
    offset = value_offset * config.value_size
    segment_count = 1 if blocks.is_single_segment else batch.channel_count
    length = pixel_count * batch.channel_count // segment_count
    segment_stride = config.pixel_count * config.value_size
    return PixelBlock(
        source + offset,
        out + offset,
        segment_count,
        length,
        segment_stride,
        frame_index,
        first_pixel,
        pixel_count,
        value_offset,
    )


@jit_internal
def fill_white_noise(
    config: CpuConfig, block: PixelBlock, key: int, scratch: int, target: int
) -> float:
    """Write standard normal values for `block` to `target`, and return their sum of squares."""
    seed_streams(key, scratch)
    count = config.blocks.plane_count * block.pixel_count
    energy, start = 0.0, 0
    # Generate the noise in one call per segment, so that each call prefetches its segment.
    for segment_index in range(block.segment_count):
        stop = count * (segment_index + 1) // block.segment_count
        if segment_index < block.segment_count - 1:
            stop = stop // NORMALS_PER_STEP * NORMALS_PER_STEP
        offset = segment_index * block.segment_stride
        prefetch_target = PrefetchTarget(
            block.source + offset, block.out + offset, config.value_size
        )
        address = target + 4 * start
        if stop > start:
            energy = fill_normal(scratch, address, stop - start, prefetch_target)  # cumulative
        start = stop
    return energy


@jit_internal
def add_noise_to_block(
    config: CpuConfig,
    block: PixelBlock,
    noise: NoiseBuffer,
    scaling: NoiseScaling,
    sigmas: int,
    derivative: int,
    scratch: int,
) -> None:
    """Apply the noise type to each segment of `block`.

    `noise` locates `z`. `sigmas` and `derivative` are the sample's addresses, or 0 if absent.
    """
    z2_offset, value_size = config.scratch.z2_offset, config.value_size
    if config.batch.interleaved:
        target = scratch + config.scratch.interleaved_noise
        if z2_offset:
            second_noise = NoiseBuffer(noise.address + z2_offset, noise.plane_stride)
            _interleave_planes(config, block, second_noise, target + z2_offset)
        noise = _interleave_planes(config, block, noise, target)
    plane_indices = make_pointer(config.blocks.plane_indices, int64)
    cfunc_address, table = config.cfuncs.add_noise_to_segment, config.clipping.table
    tail_sigmas, tail_derivative = (
        scratch + config.scratch.tail_sigmas,
        scratch + config.scratch.tail_derivative,
    )
    for channel in range(block.segment_count):
        z = noise.address + 4 * noise.plane_stride * plane_indices[channel]
        index = block.value_offset + channel * config.pixel_count
        body, tail = _split_remainder(config, block, channel, scratch)
        operands = SegmentOperands(
            z, z + z2_offset, sigmas + 4 * index, derivative + value_size * index
        )
        call_add_noise_to_segment(cfunc_address, (body, table, operands, scaling))
        if tail.length == 0:
            continue
        z, index = z + 4 * body.length, index + body.length
        if sigmas:
            copy_bytes(sigmas + 4 * index, tail_sigmas, 4 * tail.length)
        operands = SegmentOperands(z, z + z2_offset, tail_sigmas, tail_derivative)
        call_add_noise_to_segment(cfunc_address, (tail, table, operands, scaling))
        copy_bytes(tail.out, body.out + body.length * value_size, tail.length * value_size)
        if derivative:
            copy_bytes(tail_derivative, derivative + value_size * index, tail.length * value_size)


@jit_internal
def find_min_max(config: CpuConfig, block: PixelBlock, min_max: MinMax, scratch: int) -> MinMax:
    """Return `min_max`, extended to include the values of `block`."""
    table, cfunc_address = config.clipping.table, config.cfuncs.find_min_max
    for channel in range(block.segment_count):
        body, tail = _split_remainder(config, block, channel, scratch)
        min_max = call_find_min_max(cfunc_address, (body, table, min_max))
        if tail.length > 0:
            min_max = call_find_min_max(cfunc_address, (tail, table, min_max))
    return min_max


@jit_inline
def _split_remainder(
    config: CpuConfig, block: PixelBlock, channel: int, scratch: int
) -> tuple[Segment, Segment]:
    """Split segment `channel` of `block` into its full vectors and the remainder.

    The remainder is copied to `scratch`, since a vector access in place would overrun the image.
    """
    source = block.source + channel * block.segment_stride
    out = block.out + channel * block.segment_stride
    body_length, value_size = block.length // LANE_COUNT * LANE_COUNT, config.value_size
    tail_buffer = scratch + config.scratch.tail
    if body_length < block.length:
        # Pad with the first value: uninitialized memory could hold subnormals, which are slow.
        for lane in range(LANE_COUNT):
            copy_bytes(
                source + body_length * value_size, tail_buffer + lane * value_size, value_size
            )
        copy_bytes(
            source + body_length * value_size,
            tail_buffer,
            (block.length - body_length) * value_size,
        )
    column = body_length % config.clipping.table.period if config.batch.interleaved else channel
    body = Segment(source, out, body_length, channel)
    tail = Segment(tail_buffer, tail_buffer, block.length - body_length, column)
    return body, tail


@jit_internal
def _interleave_planes(
    config: CpuConfig, block: PixelBlock, noise: NoiseBuffer, address: int
) -> NoiseBuffer:
    """Copy the planar `noise` to `address` in channels-last order."""
    channel_count, stride = config.batch.channel_count, noise.plane_stride
    values, out = make_pointer(noise.address, float32), make_pointer(address, float32)
    plane_indices = make_pointer(config.blocks.plane_indices, int64)
    a, b, c, d = (
        plane_indices[0] * stride,
        plane_indices[1] * stride,
        plane_indices[2] * stride,
        plane_indices[3] * stride,
    )
    for offset in range(0, block.pixel_count, LANE_COUNT):
        first, second = load_vector(values, a + offset), load_vector(values, b + offset)
        if channel_count == 2:
            store_interleaved(out, 2 * offset, (first, second))
        elif channel_count == 3:
            store_interleaved(out, 3 * offset, (first, second, load_vector(values, c + offset)))
        elif channel_count == 4:
            store_interleaved(
                out,
                4 * offset,
                (first, second, load_vector(values, c + offset), load_vector(values, d + offset)),
            )
        else:
            # The last tile overruns into the next pixel, so it must be written first.
            for channel in range((channel_count - 1) // LANE_COUNT * LANE_COUNT, -1, -LANE_COUNT):
                rows = make_pointer(config.blocks.plane_indices + 8 * channel, int64)
                target = make_pointer(address + 4 * (offset * channel_count + channel), float32)
                transpose_tile(
                    make_pointer(noise.address + 4 * offset, float32),
                    rows,
                    stride,
                    target,
                    channel_count,
                )
    return NoiseBuffer(address, 0)
