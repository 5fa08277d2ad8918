"""The compiled loop over samples, which adds noise of an exact norm in one pass.

If a uniform direction is split into blocks, their energies (squared norms) are Dirichlet
distributed and each block has an independent uniform direction. The energies are therefore sampled
first. Each block is then generated, normalized and added while it is in the cache.
"""

import math
from typing import NamedTuple

from numpy import float32, float64, int64, uint8

from normaug.kernels import common
from normaug.kernels.cpu import blocks
from normaug.kernels.cpu.blocks import NoiseBuffer
from normaug.kernels.cpu.compiler.jit import jit_internal
from normaug.kernels.cpu.compiler.memory import (
    CACHE_LINE_BYTES,
    allocate_memory,
    copy_bytes,
    free_memory,
    make_pointer,
)
from normaug.kernels.cpu.config import (
    CONFIG_BYTES,
    CpuConfig,
    count_blocks,
    read_config,
    set_pixel_count,
)
from normaug.kernels.cpu.elementwise import MinMax, NoiseScaling
from normaug.kernels.cpu.grain import call_sample_coarse_grain, call_upsample_band
from normaug.kernels.cpu.rng import hash_counter, sample_gamma, sample_log_gamma, sample_uniform
from normaug.kernels.interface import NoiseParameters, SampleSize


class KernelArguments(NamedTuple):
    """The addresses and the seed of one call. Those after `seed` are 0 if absent."""

    config: int
    source: int
    out: int
    seed: int
    seeds: int  # int64 per sample
    sigmas: int  # float32 per sample
    apply_mask: int  # bool per sample
    levels: int  # float32 per sample, an output
    value_sigmas: int  # float32 per value
    derivative: int  # per value, an output


class Partition(NamedTuple):
    """A unit of work: part `part_index` of `part_count` of each sample in [`start`, `stop`)."""

    start: int
    stop: int
    part_index: int
    part_count: int


class _SampleParameters(NamedTuple):
    source: int
    out: int
    sigmas: int
    derivative: int
    key: int
    scaling: NoiseScaling


def add_noise_to_samples(
    arguments: KernelArguments,
    size: SampleSize,
    noise_parameters: NoiseParameters,
    partition: Partition,
) -> bool:
    """Add noise to `partition` of the batch. Return False if scratch allocation fails."""
    shared_config = read_config(arguments.config)
    block_count = shared_config.batch.frame_count * count_blocks(shared_config, size.pixel_count)
    scratch_bytes = shared_config.scratch.block_energies + 8 * block_count
    memory = allocate_memory(CONFIG_BYTES + CACHE_LINE_BYTES + scratch_bytes)
    if memory == 0:
        return False
    copy_bytes(arguments.config, memory, CONFIG_BYTES)
    config = read_config(memory)
    set_pixel_count(config, size.pixel_count)
    scratch = (memory + CONFIG_BYTES + CACHE_LINE_BYTES) // CACHE_LINE_BYTES * CACHE_LINE_BYTES
    clipping, sample_size = config.clipping, size.value_count
    sample_bytes = sample_size * config.value_size

    for index in range(partition.start, partition.stop):
        source, out = arguments.source + index * sample_bytes, arguments.out + index * sample_bytes
        if arguments.seeds:
            key = hash_counter(hash_counter(make_pointer(arguments.seeds, int64)[index], 0), 0)
        else:
            key = hash_counter(hash_counter(arguments.seed, 0), index)
        level, is_selected = _sample_level(config, arguments, size, noise_parameters, key, index)

        origin, width, range_min, range_max = 0.0, 1.0, clipping.dtype_min, clipping.dtype_max
        if is_selected and clipping.uses_sample_range:
            min_value, max_value = _find_sample_min_max(config, source, scratch)
            origin, width = min_value, max_value - min_value
            is_selected = width > 0
            if clipping.clips_to_sample_range:
                range_min, range_max = min_value, max_value
        if arguments.levels:
            make_pointer(arguments.levels, float32)[index] = level if is_selected else 0
        if not is_selected:
            if out != source:
                begin, end = _get_part_bounds(sample_bytes, partition)
                copy_bytes(source + begin, out + begin, end - begin)
            continue

        mean = config.mean
        if config.has_exact_norm:  # this type is linear, so scale it once, in float64
            level, mean, width = level * width, mean * width, 1.0
        level *= _prepare_noise(config, key, scratch)
        scaling = NoiseScaling(level, mean, config.read_noise, width, range_min, range_max, origin)
        sigmas, derivative = arguments.value_sigmas, arguments.derivative
        sample = _SampleParameters(
            source,
            out,
            sigmas + 4 * index * sample_size if sigmas else 0,
            derivative + index * sample_bytes if derivative else 0,
            key,
            scaling,
        )
        _add_noise_to_blocks(config, sample, partition, scratch)

    free_memory(memory)
    return True


@jit_internal
def _get_part_bounds(count: int, partition: Partition) -> tuple[int, int]:
    """Return the start and stop index of `partition`'s part of `count` elements."""
    start = count * partition.part_index // partition.part_count
    stop = count * (partition.part_index + 1) // partition.part_count
    return start, stop


@jit_internal
def _sample_level(
    config: CpuConfig,
    arguments: KernelArguments,
    size: SampleSize,
    noise_parameters: NoiseParameters,
    key: int,
    index: int,
) -> tuple[float, bool]:
    """Return the noise level of the sample at `index`, and whether that sample is modified."""
    variate, probability = (
        sample_uniform(key, common.BERNOULLI_STREAM),
        noise_parameters.probability,
    )
    if not probability * config.selection_start <= variate < probability * config.selection_stop:
        return 0.0, False
    if arguments.apply_mask and not make_pointer(arguments.apply_mask, uint8)[index]:
        return 0.0, False
    sigma_min, sigma_max = noise_parameters.sigma_min, noise_parameters.sigma_max
    sigma = sigma_min + (sigma_max - sigma_min) * sample_uniform(key, common.SIGMA_STREAM)
    if arguments.sigmas:
        sigma *= make_pointer(arguments.sigmas, float32)[index]
    level_distribution = size.level_distribution
    log_norm = sample_log_gamma(
        hash_counter(key, common.LEVEL_STREAM), level_distribution.alpha, level_distribution.power
    )
    level = sigma * math.exp(level_distribution.log_scale + log_norm)
    return level, float(float32(level)) > 0 or config.mean != 0


@jit_internal
def _find_sample_min_max(config: CpuConfig, source: int, scratch: int) -> MinMax:
    """Return the finite minimum and maximum of the sample at address `source`."""
    min_max = MinMax(math.inf, -math.inf)
    for index in range(config.batch.frame_count * config.blocks.blocks_per_frame):
        block = blocks.locate_block(config, source, source, index)
        min_max = blocks.find_min_max(config, block, min_max, scratch)
    return min_max


@jit_internal
def _prepare_noise(config: CpuConfig, key: int, scratch: int) -> float:
    """Write the sample's first band of grain, or for white noise its block energies, to `scratch`.

    Return the factor on the level that makes the norm exact, or 1 if it need not be.
    """
    batch, partitioning = config.batch, config.blocks
    dimension_count = batch.frame_count * partitioning.plane_count * config.pixel_count
    if config.cfuncs.upsample_band:
        upsampling, address = config.upsampling, scratch + config.scratch.grain
        call_sample_coarse_grain(
            config.cfuncs.sample_coarse_grain, (key, upsampling, scratch, address)
        )
        if config.scratch.z2_offset:
            z2_key, z2_address = (
                hash_counter(key, common.SECOND_NORMAL_STREAM),
                address + config.scratch.z2_offset,
            )
            call_sample_coarse_grain(
                config.cfuncs.sample_coarse_grain, (z2_key, upsampling, scratch, z2_address)
            )
        # An exact norm needs the energy of every band. The first is upsampled last, and so is kept.
        band_count = batch.frame_count * upsampling.bands_per_frame
        needs_all_bands, energy = config.has_exact_norm or upsampling.band_stride > 0, 0.0
        for band_index in range(band_count - 1 if needs_all_bands else 0, -1, -1):
            energy += _upsample_grain(config, key, band_index, scratch)
        return math.sqrt(dimension_count / energy) if config.has_exact_norm else 1.0
    if not config.has_exact_norm:
        return 1.0

    block_energies = make_pointer(scratch + config.scratch.block_energies, float64)
    block_count = batch.frame_count * partitioning.blocks_per_frame
    total_energy = 0.0
    for index in range(block_count):
        value_count = partitioning.plane_count * min(
            partitioning.pixels_per_block,
            config.pixel_count
            - index % partitioning.blocks_per_frame * partitioning.pixels_per_block,
        )
        energy_key = hash_counter(hash_counter(key, common.BLOCK_ENERGY_STREAM), index)
        if block_count == 1:
            block_energies[index] = 1.0
        elif value_count == 1:  # sample_gamma requires concentration >= 1
            block_energies[index] = math.exp(sample_log_gamma(energy_key, 0.5, 1.0))
        else:
            block_energies[index] = sample_gamma(energy_key, value_count / 2)
        total_energy += block_energies[index]
    return math.sqrt(dimension_count / total_energy)


@jit_internal
def _upsample_grain(config: CpuConfig, key: int, band_index: int, scratch: int) -> float:
    """Write band `band_index` of `z`, and of `z2` if needed. Return the energy of the former."""
    upsample_band, address = config.cfuncs.upsample_band, scratch + config.scratch.grain
    if config.scratch.z2_offset:
        z2_key, z2_address = (
            hash_counter(key, common.SECOND_NORMAL_STREAM),
            address + config.scratch.z2_offset,
        )
        call_upsample_band(upsample_band, (z2_key, config.upsampling, band_index, z2_address))
    return call_upsample_band(upsample_band, (key, config.upsampling, band_index, address))


@jit_internal
def _add_noise_to_blocks(
    config: CpuConfig, sample: _SampleParameters, partition: Partition, scratch: int
) -> None:
    """Add noise to the blocks of `sample` that belong to `partition`."""
    upsampling, current_band = config.upsampling, 0
    start_block, stop_block = _get_part_bounds(
        config.batch.frame_count * config.blocks.blocks_per_frame, partition
    )
    level, mean, read_noise, width, range_min, range_max, origin = sample.scaling
    for index in range(start_block, stop_block):
        block = blocks.locate_block(config, sample.source, sample.out, index)
        block_level = level
        if config.cfuncs.upsample_band:
            band_in_frame, start = divmod(block.first_pixel, upsampling.pixels_per_band)
            band_index = block.frame_index * upsampling.bands_per_frame + band_in_frame
            if band_index != current_band and upsampling.band_stride == 0:
                current_band = band_index
                _upsample_grain(config, sample.key, band_index, scratch)
            start += band_index * upsampling.band_stride
            noise = NoiseBuffer(scratch + config.scratch.grain + 4 * start, upsampling.plane_stride)
        else:
            noise = NoiseBuffer(scratch + config.scratch.noise, block.pixel_count)
            key = hash_counter(hash_counter(sample.key, common.DIRECTION_STREAM), index)
            energy = blocks.fill_white_noise(config, block, key, scratch, noise.address)
            if config.has_exact_norm:
                block_energies = make_pointer(scratch + config.scratch.block_energies, float64)
                block_level *= math.sqrt(block_energies[index] / energy)
            if config.scratch.z2_offset:
                key = hash_counter(hash_counter(sample.key, common.SECOND_NORMAL_STREAM), index)
                z2_address = noise.address + config.scratch.z2_offset
                blocks.fill_white_noise(config, block, key, scratch, z2_address)
        scaling = NoiseScaling(block_level, mean, read_noise, width, range_min, range_max, origin)
        blocks.add_noise_to_block(
            config, block, noise, scaling, sample.sigmas, sample.derivative, scratch
        )
