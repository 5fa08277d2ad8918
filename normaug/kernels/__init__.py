"""Selects among three kernels with one interface: Numba, Triton and the torch reference."""

import functools
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from normaug.kernels import gpu, reference
from normaug.kernels.fork_safety import compile_lock
from normaug.kernels.interface import ArrayT, CallParameters, Kernel, KernelPlan, NoiseResult


@functools.cache
def load_cpu_kernel() -> ModuleType | None:
    """Import the Numba kernel, or return None if NUMBA_DISABLE_JIT is set."""
    with compile_lock:
        import numba

        if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
            return None
        from normaug.kernels.cpu import launch

    return launch


def select_kernel(samples: Tensor | np.ndarray, plan: KernelPlan) -> Kernel:
    """Return the fastest kernel for the device of `samples` that implements `plan`."""
    fused: Kernel | None = None
    if not isinstance(samples, Tensor) or samples.is_cpu:
        fused = load_cpu_kernel()
    elif samples.is_cuda:
        fused = gpu.load_kernel(samples.device, plan.dtype)
    if fused and plan.features <= fused.FEATURES and fused.supports_plan(plan):
        return fused
    return reference


def add_noise(
    samples: ArrayT, plan: KernelPlan, parameters: CallParameters, overwrite: bool = False
) -> NoiseResult[ArrayT]:
    """Call `Kernel.add_noise` of the selected kernel. `samples` may also be an array."""
    kernel = select_kernel(samples, plan)
    if isinstance(samples, Tensor) or kernel is load_cpu_kernel():
        return kernel.add_noise(samples, plan, parameters, overwrite)
    # torch warns about a read-only array, so it gets a copy.
    tensor = torch.from_numpy(samples if overwrite else samples.copy("K"))
    values, levels = kernel.add_noise(tensor, plan, parameters, overwrite=True)
    return NoiseResult(values.numpy(), levels)


def copy_strided(source: ArrayT, target: ArrayT) -> None:
    """Copy `source`, which has any strides, to the contiguous `target`."""
    cpu = load_cpu_kernel() if isinstance(source, np.ndarray) or source.is_cpu else None
    if cpu and 0 not in source.shape:
        cpu.copy_strided(source, target)
    else:
        target[...] = source
