"""Compares each launch with that of Triton's own dispatch, at a mock CUDA driver.

Run it as a script: it patches torch and Triton, and needs Triton's interpreter to be off. It prints
a JSON object with the result of each scenario named on the command line.
"""

import json
import sys
from unittest import mock

import torch
import triton
from harness.mock_cuda import MockDriver
from triton_cases import EDGE_CASES, REPORTED_CASES, run_case, run_self_test

from normaug.core.layout import get_tensor_layout
from normaug.core.options import Options
from normaug.kernels.gpu import launch, launcher
from normaug.kernels.interface import CallParameters, NoiseParameters

DEFAULT_PARAMETERS = CallParameters(NoiseParameters(0.1, 0.1, 1.0))


def compare_launches(driver, scenario):
    """Run `scenario`. Return its launch count, its kernel count and the fields that differed."""
    launch_kernel, expected_records, mismatches = launcher.KernelLauncher.launch_kernel, [], set()

    def launch_and_compare(self, arguments):
        [expected] = driver.record_launches(lambda: self.dispatch_kernel(arguments))
        # This launch may hit an entry from an earlier call, and the next must hit one.
        [first] = driver.record_launches(lambda: launch_kernel(self, arguments))
        with mock.patch.object(triton.JITFunction, "run", side_effect=AssertionError("cache miss")):
            [second] = driver.record_launches(lambda: launch_kernel(self, arguments))
        assert expected.stream == arguments.buffers.source.get_device()
        assert arguments.buffers.output.data_ptr().to_bytes(8, sys.byteorder) in expected.parameters
        expected_records.append(expected)
        for actual in (first, second):
            mismatches.update(
                name for name in actual._fields if getattr(actual, name) != getattr(expected, name)
            )

    launch.plan_launches.cache_clear()
    with mock.patch.object(launcher.KernelLauncher, "launch_kernel", launch_and_compare):
        scenario()
    return {
        "launch_count": len(expected_records),
        "kernel_count": len({record.function for record in expected_records}),
        "mismatches": sorted(mismatches),
    }


def make_tensor(*shape, dtype=torch.float32, offset=0):
    """Return a meta tensor that starts `offset` elements after an aligned address."""
    size = torch.Size(shape).numel()
    return torch.empty(offset + size, dtype=dtype, device="meta")[offset:].view(shape)


def add_noise(samples, **parameters):
    plan = get_tensor_layout(samples, Options()).plan
    launch.launch_kernels(samples, plan, DEFAULT_PARAMETERS._replace(**parameters))


def run_variants():
    run_self_test()
    for case in REPORTED_CASES + EDGE_CASES:
        run_case(case)


def vary_alignment():
    for offset in (0, 1, 2, 4):
        add_noise(make_tensor(4, 1, 8, 8, offset=offset))
    for offset in (0, 1):
        add_noise(make_tensor(4, 1, 8, 8), sigmas=make_tensor(4, offset=offset))


def vary_alignment_without_key():
    with mock.patch.object(launcher, "_POINTER_ALIGNMENT", 1):  # every address counts as aligned
        vary_alignment()


def vary_batch_size():
    for sample_count in (256, 1, 16, 17):
        add_noise(make_tensor(sample_count, 3, 224, 224))


def vary_device():
    samples = make_tensor(4, 3, 224, 224)
    for index in (0, 1, 0):
        with mock.patch.object(torch.Tensor, "get_device", return_value=index):
            add_noise(samples)


def vary_optional_tensors():
    samples = make_tensor(4, 1, 8, 8)
    for parameters in (
        {},
        {"strength": NoiseParameters(0.0, 1.0, 0.5), "seed": 1},
        {"return_levels": True},
        {"strength": make_tensor(3)},
        {"seed": make_tensor(4, dtype=torch.int64)},
        {"sigmas": make_tensor(4)},
        {"apply_mask": make_tensor(4, dtype=torch.bool)},
        {"value_sigmas": torch.empty_like(samples)},
        {"derivative": torch.empty_like(samples)},
    ):
        add_noise(samples, **parameters)


def main():
    driver = MockDriver()
    # Meta tensors need no memory. These patches give each one a device and a distinct address.
    torch.Tensor.is_cuda = True
    torch.Tensor.get_device = lambda self: 0
    torch.Tensor.data_ptr = lambda self: 256 * id(self) + self.storage_offset() * self.itemsize
    print(json.dumps({name: compare_launches(driver, globals()[name]) for name in sys.argv[1:]}))


if __name__ == "__main__":
    main()
