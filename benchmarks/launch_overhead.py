"""Measure the host time of a CUDA call with no GPU, against a mock driver. These are not GPU times.

The call takes the CUDA path from `DecoupledNoise` down to Triton's C launcher, including kernel
selection and the accelerator's range validation schedule. It differs from a real call as follows:

- The tensors are CPU tensors that report `is_cuda`. So allocation, the seed and the periodic range
  validation run on the CPU, and nothing synchronizes.
- The driver returns immediately. A real one adds its own time to each launch, and to the seed's.
- Python stubs replace torch's queries for the current device, the stream and graph capture.
- The self-test, which runs once and needs real results, is skipped.

The unit is one launch of a trivial Triton kernel with 11 arguments, through Triton's dispatch. The
exit status is nonzero if a call exceeds its budget. It needs Linux, gcc and Triton.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import triton
import triton.language as tl
from harness.mock_cuda import MockDriver

from normaug import DecoupledNoise
from normaug.core.range_validation import CALL_INTERVAL
from normaug.kernels import gpu
from normaug.kernels.gpu import launch

# In trivial launches, by shape. The batches are small, since malloc would map a large output on
# every call, unlike the CUDA caching allocator. Before Triton 3.8, nested arguments cost more.
BUDGETS = {(4, 3, 224, 224): 4, (64, 3, 32, 32): 3}
OLD_TRITON_BUDGETS = {(4, 3, 224, 224): 6, (64, 3, 32, 32): 4}
ROUND_COUNT = 100


@triton.jit
def copy_kernel(source, output, count, seed, a, b, c, d, e, f, SIZE: tl.constexpr):  # type: ignore[no-untyped-def]
    offsets = tl.arange(0, SIZE)
    tl.store(output + offsets, tl.load(source + offsets))


def route_cpu_tensors_to_cuda(driver: MockDriver) -> None:
    """Make normaug treat CPU tensors as CUDA tensors whose self-test has passed."""
    torch.Tensor.is_cuda, torch.Tensor.is_cpu = True, False
    driver.current_device = torch.empty(0).get_device()
    gpu._kernel_cache[torch.device("cpu"), "float32"] = launch


def measure_microseconds(functions: list[Callable[[], object]]) -> list[float]:
    """Return each function's CPU time per call in its fastest round. The rounds are interleaved."""
    best_seconds = [float("inf")] * len(functions)
    for _ in range(ROUND_COUNT):
        for index, function in enumerate(functions):
            start = time.thread_time()
            for _ in range(CALL_INTERVAL):  # so each round includes one range validation
                function()
            best_seconds[index] = min(best_seconds[index], time.thread_time() - start)
    return [seconds / CALL_INTERVAL * 1e6 for seconds in best_seconds]


def measure_shape(driver: MockDriver, noise: DecoupledNoise, shape: tuple[int, ...]) -> dict:
    image, values = torch.rand(shape), torch.rand(128)
    arguments = values, values, 1000, 12345, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, len(values)
    launch_count = len(driver.record_launches(lambda: noise(image)))
    if launch_count == 0:
        sys.exit(f"The call on shape {shape} launched no Triton kernel.")
    call_time, trivial_time = measure_microseconds(
        [lambda: noise(image), lambda: copy_kernel[(1,)](*arguments)]
    )
    return {
        "shape": shape,
        "launch_count": launch_count,
        "host_microseconds": round(call_time, 1),
        "trivial_launch_microseconds": round(trivial_time, 1),
        "trivial_launches": round(call_time / trivial_time, 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, help="a JSON file for the results")
    output_path = parser.parse_args().out
    torch.set_num_threads(1)
    driver, noise = MockDriver(), DecoupledNoise()
    route_cpu_tensors_to_cuda(driver)

    is_old_triton = tuple(map(int, triton.__version__.split(".")[:2])) < (3, 8)
    title = f"Host time with a mock CUDA driver and Triton {triton.__version__}; not GPU time"
    print(title)
    rows = []
    for shape, budget in (OLD_TRITON_BUDGETS if is_old_triton else BUDGETS).items():
        rows.append(row := measure_shape(driver, noise, shape) | {"budget": budget})
        print(
            f"{'×'.join(map(str, shape))} float32: {row['host_microseconds']} µs, or "
            f"{row['trivial_launches']} trivial launches of {row['trivial_launch_microseconds']} "
            f"µs (budget {budget})"
        )
    if output_path:
        output_path.parent.mkdir(parents=True, exist_ok=True)
        results = {"title": title, "torch": torch.__version__, "rows": rows}
        output_path.write_text(json.dumps(results, indent=1) + "\n")
    if failed_shapes := [row["shape"] for row in rows if row["trivial_launches"] > row["budget"]]:
        sys.exit(f"The host time exceeds the budget for the shapes {failed_shapes}.")


if __name__ == "__main__":
    main()
