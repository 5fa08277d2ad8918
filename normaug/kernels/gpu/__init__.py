"""The fused Triton backend. See `kernels.py` for the algorithm.

Triton is optional and slow to import, so only `load_kernel` imports it.
"""

import importlib.util
import warnings

import torch

from normaug.kernels.interface import DTypeInfo, Kernel

# By device and dtype name: the `launch` module, which implements `Kernel`, or None if unusable.
_kernel_cache: dict[tuple[torch.device, str], Kernel | None] = {}


def load_kernel(device: torch.device, dtype: DTypeInfo) -> Kernel | None:
    """Return the Triton backend if it passes its self-test for `dtype` on `device`, else None.

    The first call runs the self-test, which synchronizes. That is not allowed during CUDA graph
    capture, so a call during capture returns None and defers the self-test to a later call.
    """
    key = device, dtype.name
    if key not in _kernel_cache:
        if _is_capturing(device):
            return None
        _kernel_cache[key] = _load_and_test_kernel(device, dtype)
    return _kernel_cache[key]


def warn_about_fallback(device: torch.device, dtype: DTypeInfo, error: Exception) -> None:
    """Warn that `error` has disabled the Triton backend for `dtype` on `device`."""
    warnings.warn(
        f"normaug's Triton kernel failed for {dtype.name} on {device}; falling back to the slower "
        "torch kernel. The Triton kernel requires an NVIDIA GPU, Triton 3.6 or newer and a C "
        f"compiler. Cause: {error!r}",
        RuntimeWarning,
        stacklevel=2,
    )


def _is_capturing(device: torch.device) -> bool:
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def _load_and_test_kernel(device: torch.device, dtype: DTypeInfo) -> Kernel | None:
    if dtype.needs_float64 or importlib.util.find_spec("triton") is None:
        return None
    try:
        from normaug.kernels.gpu import launch, self_test

        self_test.check_kernel(device, dtype)
    except torch.OutOfMemoryError:  # not a kernel failure, so a later call retries
        raise
    except Exception as error:  # an old or broken Triton can raise any exception type
        warn_about_fallback(device, dtype, error)
        return None
    return launch
