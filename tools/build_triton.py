"""Compile the Triton kernels without a GPU, and report the cost of their machine code.

The specializations are those that the launcher requests. docs/gpu.md explains the columns. The
exit status is nonzero if compilation fails, or if a case with an instruction budget exceeds it,
spills registers, or loads or stores fewer than 4 elements per instruction.
"""

import argparse
import sys
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
import triton
from machine_code import MachineCode
from triton.backends.compiler import GPUTarget
from triton_cases import EDGE_CASES, REPORTED_CASES, SMALL_SHAPE, BuildCase, run_case, run_self_test

from normaug.core.value_range import get_dtype_info
from normaug.kernels.gpu import arguments


class CompiledLaunch(NamedTuple):
    name: str
    thread_count: int
    cubin: bytes
    launch_arguments: dict


def compile_kernels(call, capability):
    """Compile the kernels that `call` launches, specialized for compute `capability`."""
    launches, original_run = [], triton.JITFunction.run

    def compile_without_launch(function, *, grid, warmup, **launch_arguments):
        kernel = original_run(function, grid=grid, warmup=True, **launch_arguments)
        thread_count = grid[0] * 32 * launch_arguments["num_warps"]
        launches.append(
            CompiledLaunch(kernel.name, thread_count, kernel.asm["cubin"], launch_arguments)
        )

    driver = SimpleNamespace(
        get_current_device=lambda: capability,  # Triton keeps a cache for each device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    with mock.patch.object(triton.JITFunction, "run", compile_without_launch):
        call()
    return launches


def estimate_masked_fraction(launch_arguments):
    """Return an upper bound on the fraction of blocks that fail `blocks.is_full_block`."""
    layout, specialization = launch_arguments["config"].layout, launch_arguments["SPEC"]
    if specialization.is_single_block:
        return 1
    segment_count = (
        layout.dimension_count // layout.channel_stride
        if specialization.channel_count > 1 and not specialization.interleaved
        else 1
    )
    unaligned_block_count = 2 * (layout.dimension_count % arguments.ALIGNMENT > 0)
    return min((segment_count + unaligned_block_count) / layout.block_count, 1)


def count_instructions(compiled, code):
    """Return one thread's typical and worst-case instruction counts in `code`."""
    specialization = compiled.launch_arguments["SPEC"]
    # Two iterations is conservative for a rejection sampler with 95% acceptance.
    worst_count = code.count_max_instructions(
        sampling_iteration_count=2, other_iteration_count=specialization.copy_count
    )
    if compiled.name != "add_noise_kernel":
        return worst_count, worst_count
    masked_fraction = estimate_masked_fraction(compiled.launch_arguments)
    best_count = code.count_min_instructions(2, specialization.copy_count)
    return masked_fraction * worst_count + (1 - masked_fraction) * best_count, worst_count


def report_case(case):
    """Print the table row for `case`, and return its failure messages."""
    launches = compile_kernels(lambda: run_case(case), 90)
    machine_codes = {compiled.name: MachineCode.from_cubin(compiled.cubin) for compiled in launches}
    typical_count = worst_count = 0
    for compiled in launches:
        threads_per_value = compiled.thread_count / torch.Size(case.shape).numel()
        counts = count_instructions(compiled, machine_codes[compiled.name])
        typical_count += threads_per_value * counts[0]
        worst_count += threads_per_value * counts[1]
    main_code = machine_codes["add_noise_kernel"]
    vector_width = min(
        main_code.get_max_access_bits("LDG"), main_code.get_max_access_bits("STG")
    ) // (8 * case.dtype.itemsize)
    spilled_bytes = max(code.spilled_bytes for code in machine_codes.values())
    shape, dtype = "×".join(map(str, case.shape)), get_dtype_info(case.dtype).name
    cells = [
        case.name,
        shape,
        dtype,
        len(launches),
        f"{typical_count:.1f}",
        f"{worst_count:.0f}",
        vector_width,
    ]
    print_row(*cells, main_code.register_count, spilled_bytes)
    if case.budget and (typical_count > case.budget or vector_width < 4 or spilled_bytes):
        return [f"{case.name} on {shape} {dtype} exceeds its budget, spills or is not vectorized"]
    return []


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--all", action="store_true", help="compile all cases, and also for sm_75 and sm_80"
    )
    build_all = parser.parse_args().all
    headers = "Call, Shape, Dtype, Launches, Usual, Worst, Load, Registers, Spills".split(", ")
    print_row(*headers)
    print_row(*["---"] * len(headers))
    failures = [
        failure
        for case in (REPORTED_CASES if build_all else REPORTED_CASES[:1])
        for failure in report_case(case)
    ]
    if build_all:
        for case in EDGE_CASES:
            compile_kernels(lambda case=case: run_case(case), 90)
        for capability in (75, 80):
            compile_kernels(run_self_test, capability)
            compile_kernels(
                lambda: run_case(BuildCase("default", torch.uint8, SMALL_SHAPE, {})), capability
            )
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
