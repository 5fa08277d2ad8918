"""The host side of the Triton backend: buffer allocation, launch grids and kernel launches."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from normaug.kernels import reference
from normaug.kernels.gpu import kernels, warn_about_fallback
from normaug.kernels.gpu.arguments import (
    Buffers,
    build_config,
    make_random_parameters,
)
from normaug.kernels.gpu.formulas import FORMULAS
from normaug.kernels.gpu.launcher import CallArguments, KernelLauncher, LaunchError
from normaug.kernels.interface import CallParameters, KernelPlan, NoiseResult, SampleSize
from normaug.kernels.seeds import make_seed_tensor

FEATURES = frozenset({"noise_type", "read_noise", "selection", "channels", "mean", "grain"})
MAX_CHANNEL_ENTRY_COUNT = 32  # channel indices or ranges; each one is a kernel argument
# `Buffers.statistics` has an entry per full block and 4 more per sample. With this many samples,
# its indices stay below 2**30 for any batch of less than 2**41 values.
MAX_SAMPLE_COUNT = 2**27
_WARP_SIZE = 32

# The (device, dtype name) pairs with a `LaunchError`. All their plans use the reference kernel.
_failed_keys: set[tuple[torch.device, str]] = set()


@functools.lru_cache(maxsize=512)
def supports_plan(plan: KernelPlan) -> bool:
    """Return whether the kernels can run `plan`.

    They compute in float32, take per-channel entries as arguments, and index blocks in int32.
    """
    range_count = 1 if plan.value_range is None else len(plan.value_range.widths)
    entry_count = range_count if plan.channels is None else len(plan.channels)
    return (
        not plan.dtype.needs_float64
        and entry_count <= MAX_CHANNEL_ENTRY_COUNT
        and plan.batch.sample_count <= MAX_SAMPLE_COUNT
    )


def add_noise(
    samples: Tensor, plan: KernelPlan, parameters: CallParameters, overwrite: bool = False
) -> NoiseResult[Tensor]:
    """Implement `Kernel.add_noise`, falling back to the reference kernel on a `LaunchError`."""
    if not _failed_keys or (samples.device, plan.dtype.name) not in _failed_keys:
        try:
            return launch_kernels(samples, plan, parameters)
        except LaunchError as error:
            warn_about_fallback(samples.device, plan.dtype, error)
            _failed_keys.add((samples.device, plan.dtype.name))
    return reference.add_noise(samples, plan, parameters, overwrite)


def launch_kernels(
    samples: Tensor, plan: KernelPlan, parameters: CallParameters
) -> NoiseResult[Tensor]:
    """Add noise to `samples` according to `plan` and `parameters`, or raise `LaunchError`."""
    if samples.is_cuda and samples.get_device() != torch.cuda.current_device():
        with torch.cuda.device_of(samples):  # Triton launches on the current device
            return launch_kernels(samples, plan, parameters)
    derivative, value_sigmas = parameters.derivative, parameters.value_sigmas
    block_count, min_max, block_energy, add_noise = plan_launches(
        plan, samples.numel(), derivative is not None or value_sigmas is not None
    )
    sample_count = plan.batch.sample_count
    # A seed tensor, unlike a scalar argument, can change between replays of a CUDA graph.
    seeds = make_seed_tensor(parameters.seed, samples.device)
    random_parameters = make_random_parameters(parameters, seeds)
    # The kernel writes only the selected channels.
    output = torch.empty_like(samples) if plan.channels is None else samples.clone()
    row_size = block_count + 2 if block_energy else 1  # see `kernels.locate_statistics`
    statistics = None
    if block_energy or parameters.return_levels:
        statistics = samples.new_empty(sample_count * row_size, dtype=torch.float32)
    grain_z = grain_z2 = None
    if plan.grain:
        size = plan.compute_sample_size(samples.numel())
        grain_z, grain_z2 = _sample_grain(plan, size, parameters, seeds)
    buffers = Buffers(
        samples, output, derivative, value_sigmas, statistics, None, grain_z, grain_z2
    )

    if min_max:
        block_ranges = samples.new_empty((sample_count, block_count, 2), dtype=torch.float32)
        buffers = buffers._replace(sample_ranges=block_ranges)
        min_max.launch_kernel(CallArguments(buffers, random_parameters))
        buffers = buffers._replace(sample_ranges=block_ranges.amax(dim=1))
    arguments = CallArguments(buffers, random_parameters)
    if block_energy:
        block_energy.launch_kernel(arguments)
    add_noise.launch_kernel(arguments)
    if statistics is None or not parameters.return_levels:
        return NoiseResult(output, None)
    return NoiseResult(output, statistics[::row_size].clone() if block_energy else statistics)


class LaunchPlan(NamedTuple):
    """The launchers of one `KernelPlan`, in launch order. Those that it does not need are None."""

    block_count: int  # per sample
    min_max: KernelLauncher | None
    block_energy: KernelLauncher | None
    add_noise: KernelLauncher


@functools.lru_cache(maxsize=512)
def plan_launches(
    plan: KernelPlan, batch_value_count: int, has_elementwise_buffers: bool
) -> LaunchPlan:
    """Choose the kernels and grids for `plan`, on a batch of `batch_value_count` values.

    `has_elementwise_buffers` is whether the call has a `derivative` or `value_sigmas`.
    """
    specialization, config = build_config(plan, plan.compute_sample_size(batch_value_count))
    sample_count, block_count = plan.batch.sample_count, config.layout.block_count
    constants = {"config": config, "sample_count": sample_count, "SPEC": specialization}

    # More elements amortize a thread's fixed cost, but only the simplest case has the registers.
    is_simple = specialization.is_dense and plan.has_exact_norm and not has_elementwise_buffers
    elements_per_thread, register_count = (32, 168) if is_simple else (16, 128)
    warp_count = max(specialization.BLOCK_SIZE // (_WARP_SIZE * elements_per_thread), 1)
    options = {"num_warps": warp_count, "maxnreg": register_count}
    row_count = get_rows_per_program(sample_count * block_count, specialization.BLOCK_SIZE)
    program_count = -(-sample_count * block_count // row_count)
    add_noise = KernelLauncher(
        kernels.add_noise_kernel,
        program_count,
        options,
        **constants,
        ROW_COUNT=row_count,
        FORMULA=FORMULAS[plan.noise_type],
    )
    min_max = block_energy = None
    if plan.value_range is None:
        min_max = KernelLauncher(
            kernels.min_max_kernel, program_count, options, **constants, ROW_COUNT=row_count
        )
    if not specialization.is_single_block:
        # A program samples this many block energies at a time, two per thread.
        chunk_size = 64 if block_count <= 256 else 1024
        row_count = get_rows_per_program(sample_count, chunk_size)
        block_energy = KernelLauncher(
            kernels.block_energy_kernel,
            -(-sample_count // row_count),
            {"num_warps": chunk_size // 64},
            **constants,
            ROW_COUNT=row_count,
            CHUNK_SIZE=chunk_size,
        )
    return LaunchPlan(block_count, min_max, block_energy, add_noise)


def get_rows_per_program(row_count: int, row_size: int) -> int:
    """Return `ROW_COUNT` for `row_count` rows of `row_size` elements.

    Rows too short to occupy a warp get one thread each. `row_count` is for the tests, which
    replace this function because Triton's interpreter is faster with many rows per program.
    """
    return _WARP_SIZE if row_size <= 16 else 1


def _sample_grain(
    plan: KernelPlan, size: SampleSize, parameters: CallParameters, seeds: Tensor
) -> tuple[Tensor, Tensor]:
    """Sample `z` and `z2` for `plan.grain` with torch, in the memory order of the input."""
    keys = reference.derive_sample_keys(
        parameters._replace(seed=seeds), plan.batch.sample_count, seeds.device
    )
    fields = [
        (field.mT if plan.batch.interleaved else field).contiguous()
        for field in reference.sample_normal_fields(keys, plan, size)
    ]
    return fields[0], fields[-1]
