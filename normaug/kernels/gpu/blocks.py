"""Block addressing: offsets, masks, loads and stores.

The flattened noise of a sample is split into blocks of `BLOCK_SIZE` elements. `offsets` is
`tl.arange(0, BLOCK_SIZE)`. The mask excludes the offsets that fall outside the sample, which
occur only in its first and last block.
"""

# mypy: disable-error-code="no-untyped-def"
# Triton interprets annotations as its own types, so JIT-compiled functions have none.

from typing import NamedTuple

import triton
import triton.language as tl

from normaug.kernels.gpu import arguments
from normaug.kernels.gpu.reductions import reduce_any

ALIGNMENT = tl.constexpr(arguments.ALIGNMENT)
# Consecutive groups of 4 offsets are assigned round-robin to 128 threads.
_THREAD_BITMASK = tl.constexpr(127 * 4)  # the bits of an offset that identify its thread


class Block(NamedTuple):
    """The position of a block. Each field has one row per block of the program."""

    sample_index: tl.tensor
    block_index: tl.tensor  # within the sample
    noise_offset: tl.tensor  # index of offset 0 in the sample's noise; negative if padded
    memory_offset: tl.tensor  # index of offset 0 in the batch, not counting skipped channels
    mask_start: tl.tensor  # the mask is mask_start <= offsets < mask_stop
    mask_stop: tl.tensor
    is_full: bool  # see `mark_full_block`


@triton.jit
def locate_block(sample_index, block_index, random_parameters, layout, SPEC: tl.constexpr):
    """Return the `Block` with index `block_index` in sample `sample_index`."""
    index_type: tl.constexpr = tl.int64 if SPEC.use_int64_index else tl.int32
    noise_offset = block_index.to(index_type) * SPEC.BLOCK_SIZE
    sample_offset = sample_index.to(tl.int64) * layout.sample_size
    memory_offset = sample_offset + noise_offset
    # Vectorized loads require alignment, so the first block of an unaligned sample starts early,
    # with masked padding. The padding depends on `sample_index`, so it is disabled for per-sample
    # seeds, whose noise must not depend on the position in the batch.
    if SPEC.is_dense and not SPEC.is_single_block and random_parameters.sample_seeds is None:
        aligned_offset = sample_offset // ALIGNMENT * ALIGNMENT
        memory_offset = aligned_offset + noise_offset
        noise_offset -= (sample_offset - aligned_offset).to(index_type)
        mask_start = tl.maximum(-noise_offset, 0).to(tl.int32)
    else:
        mask_start = tl.zeros_like(sample_index)
    mask_stop = tl.minimum(layout.dimension_count - noise_offset, SPEC.max_mask_stop).to(tl.int32)
    return Block(
        sample_index, block_index, noise_offset, memory_offset, mask_start, mask_stop, False
    )


@triton.jit
def is_full_block(block, layout, SPEC: tl.constexpr):
    """Return whether the mask of `block` is all true, for every row of the program.

    If the kernel distinguishes planar channels, the block must also lie within one channel.
    """
    needs_mask = block.mask_stop - block.mask_start < SPEC.BLOCK_SIZE
    if SPEC.channel_count > 1 and not SPEC.interleaved:
        needs_mask |= (
            block.noise_offset % layout.channel_stride + SPEC.BLOCK_SIZE > layout.channel_stride
        )
    return not reduce_any(needs_mask)


@triton.jit
def mark_full_block(block, SPEC: tl.constexpr):
    """Return `block` with a constant mask, which the compiler removes to vectorize the loads."""
    return Block(
        block.sample_index,
        block.block_index,
        block.noise_offset,
        block.memory_offset,
        0,
        SPEC.BLOCK_SIZE,
        True,
    )


@triton.jit
def make_offsets(SPEC: tl.constexpr):
    """Return `tl.arange(0, BLOCK_SIZE)`, with hints that assign 4 adjacent offsets to a thread."""
    # Philox generates 4 values per call. Wider loads would require moving them between threads.
    return tl.max_contiguous(tl.multiple_of(tl.arange(0, SPEC.BLOCK_SIZE), 4), 4)


@triton.jit
def compute_mask(block, offsets):
    """Return which `offsets` of `block` lie inside the sample."""
    return ((offsets >= block.mask_start) & (offsets < block.mask_stop)) | block.is_full


@triton.jit
def _compute_plane_index(block, layout, SPEC: tl.constexpr):
    """Return each element's first index in the noise, viewed with shape (-1, channel_stride)."""
    if SPEC.interleaved:
        plane_index = block.noise_offset + make_offsets(SPEC)
    else:  # a full block lies in one plane, so one scalar division suffices
        plane_index = (
            block.noise_offset + tl.where(block.is_full, 0, make_offsets(SPEC))
        ) // layout.channel_stride
    return plane_index


@triton.jit
def compute_channel_position(block, copy_index, layout, SPEC: tl.constexpr):
    """Return each element's position among the selected channels: 1 for channel 2 of (0, 2).

    For monochrome noise this is `copy_index`.
    """
    if SPEC.plane_count == 1:
        channel_position = copy_index
    elif SPEC.interleaved:
        # Equal to (noise_offset + offsets) % plane_count. This form lets the compiler see that a
        # thread has few distinct indices, and look up each of them once.
        offsets = make_offsets(SPEC)
        thread_term = (
            block.noise_offset + (offsets & _THREAD_BITMASK)
        ) % SPEC.plane_count + SPEC.plane_count
        channel_position = (
            thread_term + (offsets & ~_THREAD_BITMASK) % SPEC.plane_count
        ) % SPEC.plane_count
    else:
        channel_position = _compute_plane_index(block, layout, SPEC) % SPEC.plane_count
    return channel_position


@triton.jit
def select_entry(entries, channel_position):
    """Return `entries[channel_position]`. Triton cannot index a tuple with a tensor."""
    selected = entries[0]
    for entry_index in tl.static_range(1, len(entries)):
        selected = tl.where(channel_position == entry_index, entries[entry_index], selected)
    return selected


@triton.jit
def compute_pointers(base_pointer, block, copy_index, layout, SPEC: tl.constexpr):
    """Return a pointer to each element of `block` in the batch at `base_pointer`.

    Monochrome noise is added to every selected channel, and `copy_index` specifies which one.
    """
    if SPEC.is_dense:
        pointer = base_pointer + block.memory_offset + make_offsets(SPEC)
    else:
        channel = compute_channel_position(block, copy_index, layout, SPEC)
        if len(layout.channels) > 0:
            channel = select_entry(layout.channels, channel)
        plane_index = _compute_plane_index(block, layout, SPEC)
        channel_index = plane_index // SPEC.plane_count * SPEC.channel_count + channel
        # The elements of unselected channels that precede each element in its sample.
        skipped_count = (channel_index - plane_index) * layout.channel_stride
        pointer = base_pointer + block.memory_offset + skipped_count + make_offsets(SPEC)
    return pointer


@triton.jit
def load_block(source, block, copy_index, layout, SPEC: tl.constexpr):
    pointers = compute_pointers(source, block, copy_index, layout, SPEC)
    return tl.load(pointers, mask=compute_mask(block, make_offsets(SPEC)))


@triton.jit
def store_block(output, values, block, copy_index, layout, SPEC: tl.constexpr, mask=True):
    pointers = compute_pointers(output, block, copy_index, layout, SPEC)
    tl.store(pointers, values, mask=compute_mask(block, make_offsets(SPEC)) & mask)
