"""The Numba kernel's interface: conversion of tensors and arrays to addresses, and threading."""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from normaug.kernels.cpu import driver, range_scan, strided, threads
from normaug.kernels.cpu.compiler.jit import compile_entry_point, has_float16_instructions
from normaug.kernels.cpu.compiler.memory import CACHE_LINE_BYTES, get_address
from normaug.kernels.cpu.config import CpuConfig, PackedConfig, build_config
from normaug.kernels.cpu.driver import KernelArguments, Partition
from normaug.kernels.interface import (
    ArrayT,
    CallParameters,
    KernelPlan,
    NoiseParameters,
    NoiseResult,
    SampleSize,
)
from normaug.kernels.seeds import generate_seed

FEATURES = frozenset({"noise_type", "read_noise", "selection", "channels", "mean", "grain"})

# Waking a thread takes about as long as adding noise to a third of this many values.
VALUES_PER_THREAD = 2**19
# From this size NumPy requests huge pages, whose page faults cost far less than torch's.
_HUGE_PAGE_THRESHOLD_BYTES = 2**22
_NO_STORAGE_MESSAGE = (
    "image is a tensor with no storage, as inside a torch.func transform, which is not supported. "
    "Add the noise outside the transformed function."
)


make_range_scan = range_scan.make_range_scan


def supports_plan(plan: KernelPlan) -> bool:
    """Return whether this CPU can run `plan`. float16 requires conversion instructions."""
    return plan.dtype.name != "float16" or has_float16_instructions()


class _CpuLauncher(NamedTuple):
    """The values derived from a `KernelPlan`, cached because they would slow down small calls."""

    run_driver: Callable[..., bool]
    packed_config: PackedConfig
    full_batch: Partition
    get_sample_size: Callable[[int], SampleSize]


@functools.cache
def _compile_driver() -> Callable[[KernelArguments, SampleSize, NoiseParameters, Partition], bool]:
    return compile_entry_point(driver.add_noise_to_samples)


@functools.lru_cache(maxsize=512)
def _get_launcher(
    plan: KernelPlan, has_value_sigmas: bool, stores_derivative: bool
) -> _CpuLauncher:
    return _CpuLauncher(
        _compile_driver(),
        build_config(plan, has_value_sigmas, stores_derivative),
        Partition(0, plan.batch.sample_count, 0, 1),
        functools.lru_cache(maxsize=8)(plan.compute_sample_size),
    )


def add_noise(
    samples: ArrayT, plan: KernelPlan, parameters: CallParameters, overwrite: bool = False
) -> NoiseResult[ArrayT]:
    """Implement `Kernel.add_noise` for arrays and tensors. The levels are an array for both."""
    noise_parameters, seed, sigmas, return_levels, apply_mask, value_sigmas, derivative = parameters
    # Bypass the cache for 1024 or more channels, whose tables would retain too much memory.
    get_launcher = _get_launcher if plan.batch.channel_count < 1024 else _get_launcher.__wrapped__
    run_driver, packed_config, full_batch, get_sample_size = get_launcher(
        plan, value_sigmas is not None, derivative is not None
    )
    if isinstance(samples, np.ndarray):
        value_count = samples.size
        out = samples if overwrite else np.empty_like(samples)
        source_address, out_address = get_address(samples), get_address(out)
    else:
        value_count = samples.numel()
        make_empty = (
            torch.empty_like
            if value_count * plan.dtype.size < _HUGE_PAGE_THRESHOLD_BYTES
            else _allocate_huge_pages_like
        )
        out = samples if overwrite else make_empty(samples)
        source_address, out_address = samples.data_ptr(), out.data_ptr()
        if not (source_address and out_address):
            raise TypeError(_NO_STORAGE_MESSAGE)

    assert isinstance(noise_parameters, NoiseParameters)  # it is a tensor only on a GPU
    seeds_address = 0
    if seed is None:
        seed = generate_seed()
    elif not isinstance(seed, int):
        seed, seeds_address = (int(seed), 0) if seed.numel() == 1 else (0, seed.data_ptr())
    levels = np.empty(full_batch.stop, np.float32) if return_levels else None
    arguments = (  # a builtin tuple: constructing `KernelArguments` costs 3% of a small call
        packed_config.address,
        source_address,
        out_address,
        seed,
        seeds_address,
        0 if sigmas is None else sigmas.data_ptr(),
        0 if apply_mask is None else apply_mask.data_ptr(),
        0 if levels is None else get_address(levels),
        0 if value_sigmas is None else value_sigmas.data_ptr(),
        0 if derivative is None else derivative.data_ptr(),
    )

    size = get_sample_size(value_count)
    if value_count >= 2 * VALUES_PER_THREAD and threads.get_thread_count() > 1:
        run_partition = functools.partial(run_driver, arguments, size, noise_parameters)
        succeeded = _run_on_threads(
            run_partition, packed_config.config, size.value_count, full_batch, overwrite
        )
    else:
        succeeded = run_driver(arguments, size, noise_parameters, full_batch)
    if not succeeded:
        raise MemoryError(
            f"cannot allocate {packed_config.config.scratch.block_energies} bytes of scratch memory"
        )
    return NoiseResult(out, levels)


def _allocate_huge_pages_like(tensor: Tensor) -> Tensor:
    """Return `empty_like` of a dense `tensor` in NumPy's memory, cache-aligned as in torch."""
    buffer = np.empty(tensor.nbytes + CACHE_LINE_BYTES, np.uint8)
    start = -get_address(buffer) % CACHE_LINE_BYTES
    storage = torch.from_numpy(buffer[start : start + tensor.nbytes]).untyped_storage()
    return tensor.new_empty(0).set_(storage, 0, tensor.shape, tensor.stride())


def _run_on_threads(
    run_partition: Callable[[Partition], bool],
    config: CpuConfig,
    sample_size: int,
    full_batch: Partition,
    in_place: bool,
) -> bool:
    """Split `full_batch` across threads, and return whether every `run_partition` succeeded.

    The split is by sample, or within each sample if there are few large ones.
    """
    sample_count = config.batch.sample_count
    thread_count = min(threads.get_thread_count(), sample_count * sample_size // VALUES_PER_THREAD)
    part_count = min(thread_count, sample_size // VALUES_PER_THREAD)
    # Each part would regenerate all the grain, or scan values that another part overwrites.
    is_indivisible = config.cfuncs.upsample_band or (config.cfuncs.find_min_max and in_place)
    if (
        is_indivisible
        or sample_count >= 4 * thread_count
        or part_count <= min(sample_count, thread_count - 1)
    ):
        # Small partitions balance the load: page faults can make one thread 10 times slower.
        size_in_bytes = sample_count * sample_size * config.value_size
        partition_count = min(
            sample_count, max(4 * thread_count, size_in_bytes // _HUGE_PAGE_THRESHOLD_BYTES)
        )
        boundaries = [
            sample_count * index // partition_count for index in range(partition_count + 1)
        ]
        partitions = [
            full_batch._replace(start=start, stop=stop)
            for start, stop in itertools.pairwise(boundaries)
        ]
    else:
        partitions = [
            Partition(index, index + 1, part_index, part_count)
            for index in range(sample_count)
            for part_index in range(part_count)
        ]
    return all(threads.map_on_threads(run_partition, partitions, thread_count))


def copy_strided(source: ArrayT, target: ArrayT) -> None:
    """Copy `source`, which has any strides, into the dense, non-empty `target`."""
    if isinstance(source, Tensor):
        if not (source.data_ptr() and target.data_ptr()):
            raise TypeError(_NO_STORAGE_MESSAGE)
        axes = tuple(zip(source.shape, source.stride(), target.stride(), strict=True))
        strided.copy_strided(source.data_ptr(), target.data_ptr(), axes, source.itemsize)
    else:
        value_size = source.itemsize
        strides = zip(source.shape, source.strides, target.strides, strict=True)
        axes = tuple(
            [
                (length, source_stride // value_size, target_stride // value_size)
                for length, source_stride, target_stride in strides
            ]
        )
        strided.copy_strided(get_address(source), get_address(target), axes, value_size)
