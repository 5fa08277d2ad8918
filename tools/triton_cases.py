"""The calls that reach each variant of the Triton kernels, for tools and tests with no GPU."""

from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch

from normaug import decoupled_noise, kernels, normalized
from normaug.core.value_range import get_dtype_info
from normaug.kernels.gpu import launch, self_test
from normaug.kernels.noise_types import NOISE_TYPES

INSTRUCTION_BUDGET, SMALL_SAMPLE_BUDGET = 45, 65  # instructions per element on sm_90
LARGE_SHAPE, UNALIGNED_SHAPE, SMALL_SHAPE = (256, 3, 224, 224), (256, 3, 299, 299), (512, 3, 32, 32)
INT64_SHAPE = (2, 3, 2**15, 2**15)
PER_CHANNEL_RANGE = {"value_range": normalized((0.5, 0.4, 0.3), (0.2, 0.3, 0.4))}
CHANNEL_SUBSET, MONOCHROME, PER_SAMPLE_RANGE = (
    {"channels": (0, 2)},
    {"monochrome": True},
    {"value_range": "own"},
)
SEEDS = {"seed": torch.arange(256)}
COMBINED_OPTIONS = (
    PER_CHANNEL_RANGE
    | CHANNEL_SUBSET
    | MONOCHROME
    | SEEDS
    | {"mean": 0.1, "sigma": torch.ones(256)}
)


class BuildCase(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: tuple
    options: dict
    budget: int | None = None
    channels_last: bool = False
    requires_grad: bool = False  # if true, sigma and p are passed in a tensor


REPORTED_CASES = [
    BuildCase("default", torch.float32, LARGE_SHAPE, {}, INSTRUCTION_BUDGET),
    BuildCase("default", torch.uint8, LARGE_SHAPE, {}, INSTRUCTION_BUDGET),
    BuildCase("default", torch.bfloat16, LARGE_SHAPE, {}),
    BuildCase("default", torch.float32, UNALIGNED_SHAPE, {}, INSTRUCTION_BUDGET),
    BuildCase("default", torch.uint8, UNALIGNED_SHAPE, {}, INSTRUCTION_BUDGET),
    BuildCase("default", torch.float32, SMALL_SHAPE, {}, SMALL_SAMPLE_BUDGET),
    BuildCase("clip=False", torch.float32, LARGE_SHAPE, {"clip": False}),
    BuildCase("range by channel", torch.float32, LARGE_SHAPE, PER_CHANNEL_RANGE),
    BuildCase(
        "range by channel, interleaved",
        torch.float32,
        LARGE_SHAPE,
        PER_CHANNEL_RANGE,
        channels_last=True,
    ),
    BuildCase("shot", torch.uint8, LARGE_SHAPE, {"noise_type": "shot"}),
    BuildCase("speckle", torch.uint8, LARGE_SHAPE, {"noise_type": "speckle"}),
    BuildCase("rician", torch.float32, LARGE_SHAPE, {"noise_type": "rician"}),
    BuildCase("impulse", torch.uint8, LARGE_SHAPE, {"noise_type": "impulse"}),
    BuildCase("own range", torch.float16, LARGE_SHAPE, PER_SAMPLE_RANGE),
    BuildCase("own seeds", torch.uint8, UNALIGNED_SHAPE, SEEDS),
    BuildCase("monochrome", torch.uint8, LARGE_SHAPE, MONOCHROME),
    BuildCase(
        "channels, interleaved", torch.uint8, LARGE_SHAPE, CHANNEL_SUBSET, channels_last=True
    ),
]
# These reach other code paths in Triton, such as an integer argument specialized to 1.
EDGE_CASES = [
    BuildCase("many options", torch.float16, UNALIGNED_SHAPE, COMBINED_OPTIONS, requires_grad=True),
    BuildCase("grain", torch.int16, (2, 3, 50, 50), PER_SAMPLE_RANGE | {"grain": 2}),
    BuildCase(
        "64-bit indices", torch.uint16, INT64_SHAPE, {"value_range": (0, 4095)} | CHANNEL_SUBSET
    ),
    BuildCase(
        "every type, with a sigma for each value",
        torch.bfloat16,
        (2, 3, 50, 50),
        {"noise_type": tuple(NOISE_TYPES), "read_noise": 0.2, "sigma": torch.ones(1, 1, 50, 50)},
        requires_grad=True,
    ),
    BuildCase("small shot", torch.float32, (64, 9), {"noise_type": "shot", "sample_ndim": 1}),
    BuildCase("rician grain", torch.float32, (3, 20, 20), {"noise_type": "rician", "grain": 2}),
    BuildCase(
        "channel 1 and a stride of 1",
        torch.uint8,
        (2, 3, 70, 70),
        MONOCHROME | {"channels": (1, 2)},
        channels_last=True,
    ),
    BuildCase("one pixel", torch.float32, (8, 3, 1, 1), MONOCHROME | PER_SAMPLE_RANGE),
    BuildCase("one value", torch.float32, (1, 1), {}),
    BuildCase("vectors", torch.int8, (4096, 16), PER_SAMPLE_RANGE | {"sample_ndim": 1}),
    BuildCase("digits", torch.float32, (512, 1, 28, 28), {}),
]


def run_case(case):
    """Call `decoupled_noise` for `case` on a meta tensor, forcing the Triton backend."""

    def launch_case(samples, plan, parameters, overwrite):
        if case.requires_grad:
            parameters = parameters._replace(
                strength=torch.empty(3, device="meta"), derivative=torch.empty_like(samples)
            )
        return launch.launch_kernels(samples, plan, parameters)

    layout = torch.channels_last if case.channels_last else torch.contiguous_format
    image = torch.empty(case.shape, dtype=case.dtype, device="meta", memory_format=layout)
    with mock.patch.object(
        kernels, "select_kernel", return_value=SimpleNamespace(add_noise=launch_case)
    ):
        decoupled_noise(image, **case.options)


def run_self_test():
    self_test.run_kernel(torch.device("meta"), get_dtype_info(torch.bfloat16))
