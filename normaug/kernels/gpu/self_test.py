"""A self-test of the Triton kernels, run once per device and dtype before their first use."""

import torch
from torch import Tensor

from normaug.kernels.gpu import launch
from normaug.kernels.gpu.arguments import MAX_BLOCK_SIZE
from normaug.kernels.interface import (
    BatchLayout,
    CallParameters,
    ClipMode,
    DTypeInfo,
    KernelPlan,
    NoiseParameters,
    NoiseResult,
    Range,
)

# Representable in every dtype, with headroom for the noise.
_RANGE_MIN, _MIDPOINT, _RANGE_MAX, _OUTLIER = 20.0, 40.0, 60.0, 90.0
_SIGMA = 0.1
_SAMPLE_SIZE = 3 * MAX_BLOCK_SIZE + 5  # full and partial blocks, and unaligned samples


def check_kernel(device: torch.device, dtype: DTypeInfo) -> None:
    """Raise unless the kernels compile, run and give correct results for `dtype` on `device`."""
    result = run_kernel(device, dtype)
    noisy, levels = result.values.cpu().float(), torch.as_tensor(result.levels).cpu()
    noise = (noisy - _make_input()) / (_RANGE_MAX - _RANGE_MIN)
    measured_levels = noise.square().mean(dim=1).sqrt()
    direction, clipped = noise[0] / levels[0], noisy[1]
    # The tolerances allow for rounding and for 5 standard deviations of sampling error.
    checks = {
        "level": ((levels / _SIGMA - 1).abs() < 0.04).all() & (levels[0] != levels[1]),
        # Sample 1 is clipped, which changes its norm.
        "norm": ((measured_levels / levels - 1)[[0, 2]].abs() < 0.01).all(),
        # A standard normal has mean 0 and fourth moment 3.
        "direction": (direction.mean().abs() < 0.05) & ((direction.pow(4).mean() - 3).abs() < 0.5),
        "range": (clipped.max() == _RANGE_MAX)
        & (clipped.min() >= _RANGE_MIN)
        & (clipped.min() < _RANGE_MAX),
    }
    if failed_checks := [name for name, passed in checks.items() if not passed]:
        raise RuntimeError(f"Self-test failed: incorrect {' and '.join(failed_checks)}.")


def run_kernel(device: torch.device, dtype: DTypeInfo) -> NoiseResult[Tensor]:
    """Add noise to the test input twice, so that the result comes from a cached launch."""
    samples, plan = _make_input().to(getattr(torch, dtype.name)).to(device), _make_plan(dtype)
    parameters = CallParameters(NoiseParameters(_SIGMA, _SIGMA, 1.0), seed=0, return_levels=True)
    launch.launch_kernels(samples.flip(0), plan, parameters._replace(seed=1))
    return launch.launch_kernels(samples, plan, parameters)


def _make_input() -> Tensor:
    """Return 3 samples: at the range midpoint, at its maximum, and with unclipped outliers."""
    clean = torch.empty(3, _SAMPLE_SIZE, dtype=torch.float32, device="cpu")
    clean[0], clean[1], clean[2] = _MIDPOINT, _RANGE_MAX, _OUTLIER
    return clean


def _make_plan(dtype: DTypeInfo) -> KernelPlan:
    return KernelPlan(
        batch=BatchLayout(sample_count=3, frame_count=1, channel_count=1, interleaved=False),
        dtype=dtype,
        plane_count=1,
        norm="chi",
        value_range=Range(
            widths=(_RANGE_MAX - _RANGE_MIN,),
            channel_mins=(_RANGE_MIN,),
            origins=(_RANGE_MIN,),
            channel_maxes=(_RANGE_MAX,),
        ),
        clip=ClipMode.AUTO,
    )
