"""The Triton kernels. For each element of a sample they compute

    noisy = clip(FORMULA(clean, level, z, z2) + width * mean)

`FORMULA` is the noise type (see `noise_types.py`), `width` is the width of the value range, `level`
is the sample's random RMS noise level, and `z` and `z2` are normal values. For additive noise `z`
has an exact norm: it is uniform on the sphere of radius sqrt(n), for n = `dimension_count`.

Normalizing n normal values would take two passes over the sample. Instead, split it into blocks of
`BLOCK_SIZE` elements. The squared norms ("energies") of the blocks follow a Dirichlet distribution,
and the direction within each block is again uniform. So the energies are sampled first. Each
program (Triton's term for a CUDA thread block) then generates the normal values of its block,
rescales them to the block's energy and adds them to the input, without writing the noise to memory.

In launch order:

    min_max_kernel       the min and max of each block; only for value_range="own"
    block_energy_kernel  each sample's level and block energies; skipped if a sample is one block
    add_noise_kernel     load, sample the noise, apply `FORMULA`, clip, store

A program processes `ROW_COUNT` rows (usually 1), where a row is a block or a sample, not an image
row. `arguments.py` describes the arguments, including the compile-time constants in `SPEC`. An `if`
on `SPEC`, or on whether an argument is None, is resolved at compile time.
"""

# mypy: disable-error-code="no-untyped-def"
# Triton interprets annotations as its own types, so JIT-compiled functions have none.

from typing import NamedTuple

import triton
import triton.language as tl

from normaug.kernels.gpu import blocks, clipping, rng
from normaug.kernels.gpu.clipping import INFINITY
from normaug.kernels.gpu.reductions import get_row_indices, reduce_row_max, sum_deterministically
from normaug.kernels.gpu.rng import (
    BLOCK_ENERGY_STREAM,
    DIRECTION_STREAM,
    SECOND_NORMAL_STREAM,
    TO_UNIT_VARIANCE,
)

# Do not specialize on `sample_count`, or a smaller last batch could trigger a recompilation.
_jit_kernel = triton.jit(do_not_specialize=["sample_count"])


class _BlockNoise(NamedTuple):
    z: tl.tensor
    z2: tl.tensor  # equal to `z` if the noise type needs only one
    level: tl.tensor  # per row; includes the factor that gives `z` an exact norm
    apply_mask: tl.tensor  # per row: False if the sample is skipped


@_jit_kernel
def min_max_kernel(
    buffers, random_parameters, config, sample_count, SPEC: tl.constexpr, ROW_COUNT: tl.constexpr
):
    """Store (-min, max) of each block's finite elements in `buffers.sample_ranges`.

    The minimum is negated so that one `amax` over the blocks reduces both.
    """
    layout = config.layout
    row_index = get_row_indices(sample_count * layout.block_count, ROW_COUNT)
    sample_index, block_index = row_index // layout.block_count, row_index % layout.block_count
    block = blocks.locate_block(sample_index, block_index, random_parameters, layout, SPEC)
    negated_min = tl.full(row_index.shape, -INFINITY, tl.float32)
    max_value = negated_min
    for copy_index in range(SPEC.copy_count):
        clean = blocks.load_block(buffers.source, block, copy_index, layout, SPEC).to(tl.float32)
        mask = blocks.compute_mask(block, blocks.make_offsets(SPEC))
        mask &= tl.abs(clean) < INFINITY
        negated_min = tl.maximum(negated_min, reduce_row_max(tl.where(mask, -clean, -INFINITY)))
        max_value = tl.maximum(max_value, reduce_row_max(tl.where(mask, clean, -INFINITY)))
    pair_pointer = buffers.sample_ranges + 2 * row_index.to(tl.int64)
    tl.store(pair_pointer, negated_min)
    tl.store(pair_pointer + 1, max_value)


@_jit_kernel
def block_energy_kernel(
    buffers,
    random_parameters,
    config,
    sample_count,
    SPEC: tl.constexpr,
    ROW_COUNT: tl.constexpr,
    CHUNK_SIZE: tl.constexpr,
):
    """Sample the level and the block energies of each sample into `buffers.statistics`.

    Each row is a sample, whose blocks are processed `CHUNK_SIZE` at a time. A noise type
    without an exact norm needs only the level.
    """
    layout, sample_index = config.layout, get_row_indices(sample_count, ROW_COUNT)
    _, energy_scale_pointer, energy_pointer = locate_statistics(buffers, sample_index, layout, SPEC)
    energy_scale = 1.0
    if SPEC.has_exact_norm:  # not a loop of zero iterations, which Triton 3.6 fails to compile
        total_energy = _sample_block_energies(
            energy_pointer, sample_index, random_parameters, layout, SPEC, CHUNK_SIZE
        )
        energy_scale = layout.dimension_count / total_energy
    _, apply_mask = _sample_and_store_level(sample_index, buffers, random_parameters, config, SPEC)
    tl.store(energy_scale_pointer, tl.where(apply_mask, energy_scale, 0.0))


@triton.jit
def _sample_block_energies(
    energy_pointer,
    sample_index,
    random_parameters,
    layout,
    SPEC: tl.constexpr,
    CHUNK_SIZE: tl.constexpr,
):
    """Store a Gamma variate for each block at `energy_pointer`, and return their sum.

    Divided by that sum, the variates are Dirichlet distributed.
    """
    key = rng.load_sample_key(random_parameters, sample_index)
    total_energy, chunk_start = tl.zeros(sample_index.shape, tl.float32), 0
    while chunk_start < layout.block_count:
        block_index = chunk_start + tl.arange(0, CHUNK_SIZE)
        block = blocks.locate_block(sample_index, block_index, random_parameters, layout, SPEC)
        element_count = block.mask_stop - block.mask_start
        # The squared norm of k normal values is 2 * Gamma(k / 2). The factor 2 cancels later.
        alpha = tl.maximum(element_count, 1).to(tl.float32) / 2
        log_energy = rng.sample_log_gamma_power(key, BLOCK_ENERGY_STREAM, block_index, alpha, 1.0)
        block_energy = tl.where(element_count > 0, (alpha + 1) * tl.exp(log_energy), 0.0)
        tl.store(energy_pointer + block_index, block_energy, block_index < layout.block_count)
        total_energy += sum_deterministically(block_energy)
        chunk_start += CHUNK_SIZE
    return total_energy


@_jit_kernel
def add_noise_kernel(
    buffers,
    random_parameters,
    config,
    sample_count,
    SPEC: tl.constexpr,
    ROW_COUNT: tl.constexpr,
    FORMULA: tl.constexpr,
):
    """Add noise to `buffers.source` and store it in `buffers.output`. Each row is a block."""
    layout = config.layout
    row_index = get_row_indices(sample_count * layout.block_count, ROW_COUNT)
    sample_index, block_index = row_index // layout.block_count, row_index % layout.block_count
    block = blocks.locate_block(sample_index, block_index, random_parameters, layout, SPEC)
    # Both branches inline the same function. The second has no masks, and is faster.
    if SPEC.is_single_block or not blocks.is_full_block(block, layout, SPEC):
        _add_noise_to_block(block, buffers, random_parameters, config, SPEC, FORMULA)
    else:
        _add_noise_to_block(
            blocks.mark_full_block(block, SPEC), buffers, random_parameters, config, SPEC, FORMULA
        )


@triton.jit
def _add_noise_to_block(
    block, buffers, random_parameters, config, SPEC: tl.constexpr, FORMULA: tl.constexpr
):
    """Sample the noise of `block` once, and add it to each of `SPEC.copy_count` channels."""
    # The first channel is loaded before the sampling, which hides the load's latency.
    elements = blocks.load_block(buffers.source, block, 0, config.layout, SPEC)
    noise = _sample_block_noise(block, buffers, random_parameters, config, SPEC)
    _apply_and_store(elements, 0, noise, block, buffers, config, SPEC, FORMULA)
    for copy_index in range(1, SPEC.copy_count):
        elements = blocks.load_block(buffers.source, block, copy_index, config.layout, SPEC)
        _apply_and_store(elements, copy_index, noise, block, buffers, config, SPEC, FORMULA)


@triton.jit
def _sample_and_store_level(sample_index, buffers, random_parameters, config, SPEC: tl.constexpr):
    """Sample and store the level of sample `sample_index`. Return `(level, apply_mask)`."""
    apply_mask, level = rng.sample_level(random_parameters, config.distribution, sample_index)
    if buffers.sample_ranges is not None:  # a constant sample has no range to scale the noise by
        apply_mask &= clipping.load_sample_range(buffers.sample_ranges, sample_index).width > 0
    level = tl.where(apply_mask, level, 0.0)
    if buffers.statistics is not None:
        tl.store(locate_statistics(buffers, sample_index, config.layout, SPEC)[0], level)
    if config.value_range.mean is None:  # a mean is added even at level 0
        apply_mask &= level > 0
    return level, apply_mask


@triton.jit
def locate_statistics(buffers, sample_index, layout, SPEC: tl.constexpr):
    """Return pointers to a sample's level, its energy scale, and its first block energy.

    The scale converts a block energy to a squared norm at level 1, and is 0 if the sample is
    skipped. A sample of one block has only a level.
    """
    row_size = 1 if SPEC.is_single_block else layout.block_count + 2
    row_pointer = buffers.statistics + sample_index * row_size
    return row_pointer, row_pointer + 1, row_pointer + 2


@triton.jit
def _sample_block_noise(block, buffers, random_parameters, config, SPEC: tl.constexpr):
    """Return the `_BlockNoise` of `block`."""
    layout = config.layout
    if SPEC.is_single_block:
        level, apply_mask = _sample_and_store_level(
            block.sample_index, buffers, random_parameters, config, SPEC
        )
        target_energy = layout.dimension_count  # the block holds the sample's entire energy
    else:
        level_pointer, energy_scale_pointer, energy_pointer = locate_statistics(
            buffers, block.sample_index, layout, SPEC
        )
        level, energy_scale = tl.load(level_pointer), tl.load(energy_scale_pointer)
        apply_mask = energy_scale > 0
        if SPEC.has_exact_norm:
            target_energy = energy_scale * tl.load(energy_pointer + block.block_index)

    if buffers.grain_z is not None:
        z = _load_grain(buffers.grain_z, block, layout, SPEC)
        z2 = _load_grain(buffers.grain_z2, block, layout, SPEC) if SPEC.normal_count == 2 else z
    else:
        key = rng.load_sample_key(random_parameters, block.sample_index)
        z, energy = _sample_normals(block, key, DIRECTION_STREAM, SPEC)
        if SPEC.has_exact_norm:
            level *= tl.sqrt(target_energy / energy)
        else:  # the compiler removes the unused `energy`
            z *= TO_UNIT_VARIANCE
        z2 = z
        if SPEC.normal_count == 2:
            z2 = _sample_normals(block, key, SECOND_NORMAL_STREAM, SPEC)[0] * TO_UNIT_VARIANCE
    return _BlockNoise(z, z2, level, apply_mask)


@triton.jit
def _load_grain(grain_pointer, block, layout, SPEC: tl.constexpr):
    """Load the correlated normal values of `block`, which torch has computed."""
    offsets = blocks.make_offsets(SPEC)
    block_offset = block.sample_index.to(tl.int64) * layout.dimension_count + block.noise_offset
    return tl.load(grain_pointer + block_offset + offsets, blocks.compute_mask(block, offsets), 0.0)


@triton.jit
def _sample_normals(block, key, STREAM: tl.constexpr, SPEC: tl.constexpr):
    """Return `BLOCK_SIZE` normal values for `block`, 0 where masked, and their sum of squares.

    Multiplying the values by `TO_UNIT_VARIANCE` makes them standard.
    """
    group_index = tl.arange(0, SPEC.BLOCK_SIZE // 4)
    words = rng.generate_random_words(key, STREAM, block.block_index, group_index)
    first, second = rng.sample_normal_pair(words[0], words[1])
    third, fourth = rng.sample_normal_pair(words[2], words[3])
    first = tl.where(blocks.compute_mask(block, 4 * group_index), first, 0.0)
    second = tl.where(blocks.compute_mask(block, 4 * group_index + 1), second, 0.0)
    third = tl.where(blocks.compute_mask(block, 4 * group_index + 2), third, 0.0)
    fourth = tl.where(blocks.compute_mask(block, 4 * group_index + 3), fourth, 0.0)
    squares = tl.fma(first, first, tl.fma(second, second, tl.fma(third, third, fourth * fourth)))
    # Interleave so that each group's 4 values are adjacent and in order.
    values = tl.interleave(tl.interleave(first, third), tl.interleave(second, fourth))
    return values, sum_deterministically(squares)


@triton.jit
def _apply_and_store(
    elements, copy_index, noise, block, buffers, config, SPEC: tl.constexpr, FORMULA: tl.constexpr
):
    """Apply `FORMULA` to the loaded `elements`, clip, and store the result.

    Non-finite elements, skipped samples and elements with a sigma of 0 keep their bits.
    """
    layout, value_range = config.layout, config.value_range
    bounds = clipping.get_block_range(block, copy_index, buffers, config, SPEC)
    clean, level, update_mask = elements.to(tl.float32), noise.level, noise.apply_mask
    if elements.dtype.is_floating():  # one comparison excludes NaN, infinity and skipped samples
        update_mask = tl.abs(clean) <= tl.where(update_mask, value_range.dtype_max, -1.0)
    if buffers.value_sigmas is not None:
        sigma = blocks.load_block(buffers.value_sigmas, block, copy_index, layout, SPEC)
        level, update_mask = level * sigma, tl.where(update_mask, sigma, 0.0) > 0

    noisy, derivative = FORMULA(
        clean, bounds.origin, bounds.width, level, noise.z, noise.z2, config.read_noise
    )
    if value_range.mean is not None:
        noisy += value_range.mean * bounds.width
    clipped = clipping.clip_values(noisy, clean, bounds, value_range, SPEC)

    output = tl.where(update_mask, clipping.convert_to_dtype(clipped, elements.dtype), elements)
    blocks.store_block(buffers.output, output, block, copy_index, layout, SPEC)
    if buffers.derivative is not None:
        derivative = clipping.clip_derivative(
            derivative, noisy, clipped, bounds.range_min, bounds.range_max
        )
        blocks.store_block(
            buffers.derivative,
            derivative.to(elements.dtype),
            block,
            copy_index,
            layout,
            SPEC,
            update_mask,
        )
