"""Conversion of a `KernelPlan` to the scalars and addresses that the compiled driver reads.

A configuration serves images of every size. On each call, the driver copies it and fills in the
fields that depend on the size with `set_pixel_count`, which takes far less time than Python would.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from normaug.kernels.cpu import elementwise, grain
from normaug.kernels.cpu.compiler.jit import jit_internal, make_record_dtype
from normaug.kernels.cpu.compiler.memory import CACHE_LINE_BYTES, get_address, make_record_reader
from normaug.kernels.cpu.compiler.simd import LANE_COUNT
from normaug.kernels.cpu.dtypes import get_codec
from normaug.kernels.cpu.elementwise import ChannelRangeTable, CpuSpecialization
from normaug.kernels.cpu.grain import UpsamplingPlan
from normaug.kernels.cpu.rng import NORMALS_PER_STEP, STATE_BYTES
from normaug.kernels.interface import BatchLayout, ClipMode, KernelPlan, Range

BLOCK_SIZE = 6144  # in values; their float32 noise fills half of a typical L1 cache


class BlockPartitioning(NamedTuple):
    """The division of a frame into blocks: ranges of consecutive pixels with all their channels."""

    pixels_per_block: int  # the last block of a frame may have fewer
    blocks_per_frame: int
    plane_count: int  # noise planes per frame
    plane_indices: int  # address of one int64 per channel
    is_single_segment: bool  # if False, each channel is a separate segment
    can_join_planes: bool  # a frame that fits in one block is a single segment


class ScratchLayout(NamedTuple):
    """Byte offsets of the buffers in a thread's scratch memory."""

    generator: int  # always 0, so the scratch address is also the generator state's
    tail: int  # a segment's values after its last full vector
    tail_sigmas: int
    tail_derivative: int
    noise: int
    interleaved_noise: int
    grain: int
    z2_offset: int  # from each of the last three buffers to its copy for `z2`; 0 if there is none
    block_energies: int  # last, as only its length depends on the image's size


class CfuncAddresses(NamedTuple):
    """Addresses of compiled functions. All but the first are 0 if unused."""

    add_noise_to_segment: int
    find_min_max: int
    sample_coarse_grain: int
    upsample_band: int


class ClipConfig(NamedTuple):
    table: ChannelRangeTable
    uses_sample_range: bool
    clips_to_sample_range: bool
    dtype_min: float
    dtype_max: float


class CpuConfig(NamedTuple):
    batch: BatchLayout
    pixel_count: int  # per frame
    value_size: int
    mean: float
    read_noise: float
    has_exact_norm: bool
    selection_start: float
    selection_stop: float
    upsampling: UpsamplingPlan
    clipping: ClipConfig
    blocks: BlockPartitioning
    scratch: ScratchLayout
    cfuncs: CfuncAddresses


class PackedConfig(NamedTuple):
    config: CpuConfig
    address: int  # of `config` as a NumPy record
    buffers: tuple[np.ndarray, ...]  # keeps the record and the tables that it points to alive


class _ChannelLayout(NamedTuple):
    channel_count: int
    plane_count: int
    selected: tuple[int, ...] | None


_CONFIG_DTYPE = make_record_dtype(CpuConfig)
CONFIG_BYTES = _CONFIG_DTYPE.itemsize
read_config = make_record_reader(CpuConfig)


def build_config(plan: KernelPlan, has_value_sigmas: bool, stores_derivative: bool) -> PackedConfig:
    """Compile the functions that `plan` needs, and pack its configuration into a NumPy record."""
    batch, dtype = plan.batch, plan.dtype
    has_skipped_channels = plan.channels is not None
    channels_differ = has_skipped_channels or (
        plan.value_range is not None and len(plan.value_range.widths) > 1
    )
    # Tables for thousands of channels would retain too much memory in a cache.
    build_tables = _build_tables if batch.channel_count < 1024 else _build_tables.__wrapped__
    is_auto = plan.clip == ClipMode.AUTO
    specialization = CpuSpecialization(
        dtype=dtype,
        noise_type=plan.noise_type,
        has_mixed_channels=channels_differ and batch.interleaved,
        has_skipped_channels=has_skipped_channels,
        uses_sample_range=plan.value_range is None,
        has_mean=plan.mean != 0,
        clamps_input=plan.clip == ClipMode.ALWAYS or (dtype.is_integer and not is_auto),
        is_auto=is_auto,
        has_value_sigmas=has_value_sigmas,
        stores_derivative=stores_derivative,
    )
    channels = _ChannelLayout(batch.channel_count, plan.plane_count, plan.channels)
    cfuncs, clipping, rows, plane_indices = build_tables(
        specialization, channels, plan.value_range, plan.clip, plan.grain is not None
    )

    # With many channels, let a block spill into the L2 cache rather than have tiny segments.
    pixels_per_block = (
        max(BLOCK_SIZE // plan.plane_count, min(256, 2**16 // plan.plane_count), NORMALS_PER_STEP)
        // NORMALS_PER_STEP
        * NORMALS_PER_STEP
    )
    blocks = BlockPartitioning(
        pixels_per_block=pixels_per_block,
        blocks_per_frame=0,
        plane_count=plan.plane_count,
        plane_indices=get_address(plane_indices),
        is_single_segment=batch.interleaved,
        can_join_planes=plan.plane_count == batch.channel_count
        and not (channels_differ or plan.grain),
    )
    upsampling = grain.plan_upsampling(plan, pixels_per_block)
    scratch = _compute_scratch_layout(plan, blocks, upsampling.scratch_bytes)
    config = CpuConfig(
        batch,
        0,
        dtype.size,
        plan.mean,
        plan.read_noise,
        plan.has_exact_norm,
        *plan.selection,
        upsampling,
        clipping,
        blocks,
        scratch,
        cfuncs,
    )
    config_record = np.array(config, _CONFIG_DTYPE)
    return PackedConfig(config, get_address(config_record), (config_record, rows, plane_indices))


@jit_internal
def set_pixel_count(config: CpuConfig, pixel_count: int) -> None:
    """Complete `config`, a private copy of the record, for frames of `pixel_count` pixels."""
    record: Any = config  # unlike a named tuple, it is mutable
    blocks = record.blocks
    record.pixel_count = pixel_count
    blocks.pixels_per_block = min(blocks.pixels_per_block, pixel_count)
    blocks.blocks_per_frame = count_blocks(config, pixel_count)
    blocks.is_single_segment |= blocks.can_join_planes and blocks.blocks_per_frame == 1


@jit_internal
def count_blocks(config: CpuConfig, pixel_count: int) -> int:
    """Return the number of blocks in a frame of `pixel_count` pixels."""
    return -(-pixel_count // config.blocks.pixels_per_block)


@functools.lru_cache(maxsize=64)
def _build_tables(
    specialization: CpuSpecialization,
    channels: _ChannelLayout,
    value_range: Range | None,
    clip: ClipMode,
    has_grain: bool,
) -> tuple[CfuncAddresses, ClipConfig, np.ndarray, np.ndarray]:
    """Return the parts of a configuration that images of all sizes share.

    These are its functions, its clipping, the range table's rows, and the plane indices.
    """
    dtype = specialization.dtype
    cfuncs = CfuncAddresses(
        elementwise.compile_add_noise(specialization),
        elementwise.compile_find_min_max(dtype, specialization.has_mixed_channels)
        if specialization.uses_sample_range
        else 0,
        *(grain.compile_grain_functions() if has_grain else (0, 0)),
    )
    rows, period = _build_range_table(specialization, channels, value_range, clip)
    widths, channel_mins, channel_maxes, origins = map(get_address, rows)
    clipping = ClipConfig(
        table=ChannelRangeTable(widths, channel_mins, channel_maxes, origins, period),
        uses_sample_range=specialization.uses_sample_range,
        clips_to_sample_range=clip != ClipMode.NEVER,
        dtype_min=dtype.min_value,
        dtype_max=dtype.max_value,
    )
    return cfuncs, clipping, rows, _build_plane_indices(channels)


def _build_range_table(
    specialization: CpuSpecialization,
    channels: _ChannelLayout,
    value_range: Range | None,
    clip: ClipMode,
) -> tuple[np.ndarray, int]:
    """Return the four rows of the `ChannelRangeTable`, and its period."""
    channel_count, dtype = channels.channel_count, specialization.dtype
    limits = (dtype.min_value, dtype.max_value)
    rows: np.ndarray = np.empty((4, channel_count), get_codec(dtype).compute_type)
    widths, *bounds, origins = value_range or (1, *limits, 0)
    columns = (widths, *(limits if clip == ClipMode.NEVER else bounds), origins)
    with np.errstate(over="ignore"):  # an unclipped range may overflow the compute type
        for row, values in zip(rows, columns, strict=True):
            row[:] = values
    if channels.selected is not None:
        skipped_channels = np.setdiff1d(np.arange(channel_count), channels.selected)
        rows[:, skipped_channels] = np.array([0, *limits, 0])[:, None]
    if not specialization.has_mixed_channels:
        return rows, channel_count
    # If `period` is a multiple of LANE_COUNT, no vector load straddles two cache lines.
    period = math.lcm(channel_count, LANE_COUNT) if channel_count < 256 else channel_count
    repeated = rows[:, np.arange(period + LANE_COUNT) % channel_count]
    buffer = np.empty(repeated.nbytes + CACHE_LINE_BYTES, np.uint8)
    aligned = np.ndarray(repeated.shape, rows.dtype, buffer, -buffer.ctypes.data % CACHE_LINE_BYTES)
    aligned[:] = repeated
    return aligned, period


def _build_plane_indices(channels: _ChannelLayout) -> np.ndarray:
    """Return each channel's noise plane index, padded by one vector. Skipped channels have 0."""
    indices = np.zeros(channels.channel_count + LANE_COUNT, np.int64)
    if channels.plane_count > 1:
        indices[list(channels.selected or range(channels.plane_count))] = np.arange(
            channels.plane_count
        )
    return indices


def _compute_scratch_layout(
    plan: KernelPlan, blocks: BlockPartitioning, grain_bytes: int
) -> ScratchLayout:
    """Return cache-aligned buffer offsets, with padding for vector accesses past each end."""
    batch = plan.batch
    padded_block = (
        (batch.channel_count * (blocks.pixels_per_block + LANE_COUNT) + LANE_COUNT)
        if batch.interleaved
        else 0
    )
    sizes = {
        "generator": STATE_BYTES,
        "tail": 8 * LANE_COUNT,
        "tail_sigmas": 4 * LANE_COUNT,
        "tail_derivative": 8 * LANE_COUNT,
        "noise": 4 * (plan.plane_count * blocks.pixels_per_block + 2 * NORMALS_PER_STEP),
        "interleaved_noise": 4 * padded_block,
        "grain": grain_bytes,
    }
    offsets, end = {}, 0
    for name, size in sizes.items():
        offsets[name] = end
        end += math.ceil(size / CACHE_LINE_BYTES) * CACHE_LINE_BYTES
    z2_offset = end - offsets["noise"] if plan.normal_count == 2 else 0
    return ScratchLayout(**offsets, z2_offset=z2_offset, block_energies=end + z2_offset)
