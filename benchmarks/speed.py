"""Time normaug against each installed library's Gaussian noise, in one interleaved run."""

import os

# Without huge pages, page faults dominate the time of torch's noise on large images.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

import argparse
import statistics
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from harness import results as store
from harness.timing import calls, cases, gpu, overheads, report
from harness.timing.calls import BenchmarkCase, TimedCall
from harness.training import experiment
from tqdm import tqdm

SECONDS_PER_ROUND = 0.02
PARTS = ("calls", "scaling", "memory", "start", "loader")
# Prefixes of the environment variables that affect timings. They are saved with the results.
ENVIRONMENT_PREFIXES = (
    "THP_MEM",
    "MALLOC_",
    "GLIBC_",
    "NUMBA_CPU",
    "ATEN_CPU",
    "NPY_DISABLE",
    "OPENCV_CPU",
)


def measure_case(case: BenchmarkCase, round_count: int, device: torch.device) -> dict[str, object]:
    """Time `case` in ns per value over `round_count` rounds, interleaved to cancel drift."""

    def time_call(call: TimedCall, repeat_count: int) -> float:
        start = time.perf_counter()
        for _ in range(repeat_count):
            call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return (time.perf_counter() - start) / repeat_count

    repeat_counts = {}
    for name, call in case.calls.items():
        time_call(call, 5 if device.type == "cuda" else 1)  # compiles, and validates the range
        repeat_counts[name] = max(1, round(SECONDS_PER_ROUND / time_call(call, 1)))
    times: dict[str, list[float]] = {name: [] for name in case.calls}
    for _ in range(round_count):
        for name, call in case.calls.items():
            times[name].append(time_call(call, repeat_counts[name]) * 1e9 / case.value_count)
    ns = {name: summarize_times(values) for name, values in times.items()}
    result: dict[str, object] = {"name": case.name, "values": case.value_count, "ns": ns}
    if device.type == "cuda":
        with torch.cuda.device(device):
            result["us"] = {
                name: gpu.measure_device_and_host(call, round_count)
                for name, call in case.calls.items()
            }
    return result


def summarize_times(times: list[float]) -> dict[str, float]:
    summary = {"median": statistics.median(times), "min": min(times), "max": max(times)}
    return {name: float(f"{value:.4g}") for name, value in summary.items()}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", type=experiment.parse_device, default="cpu", help="e.g. cuda (default: cpu)")
    add("--parts", nargs="+", choices=PARTS, default=PARTS, help="what to measure (default: all)")
    add("--groups", nargs="+", choices=cases.CPU_GROUPS, help="case groups (default: all)")
    add("--match", default="", help="time only the cases whose group and name contain this text")
    add(
        "--rounds",
        type=experiment.parse_positive_int,
        default=9,
        help="timings per call (default: 9)",
    )
    add(
        "--out",
        type=Path,
        default=Path("runs/speed.json"),
        dest="output_path",
        metavar="FILE",
        help="results file (default: runs/speed.json)",
    )
    options = parser.parse_args(arguments)
    device, parts, thread_count = options.device, set(options.parts), torch.get_num_threads()
    if device.type not in ("cpu", "cuda"):
        parser.error(f"--device must be cpu or cuda, got {device}")
    on_cpu = device.type == "cpu"
    options.output_path.parent.mkdir(parents=True, exist_ok=True)

    torch.set_num_threads(1)
    if calls.get_albumentations_package():
        import cv2

        cv2.setNumThreads(1)
    environment_variables = {
        name: value for name, value in os.environ.items() if name.startswith(ENVIRONMENT_PREFIXES)
    }
    settings = {"device": device.type, "rounds": options.rounds, "switches": environment_variables}
    results: store.Results = {
        "settings": {"benchmark": "speed", **settings},
        "environments": [store.get_environment(device, *calls.get_installed_libraries())],
    }
    # Measure memory first, before the allocator caches freed blocks that would hide allocations.
    if "memory" in parts:
        results["memory"] = overheads.measure_peak_memory(device)
    if "loader" in parts and on_cpu:
        results["loader"] = overheads.measure_data_loader(image_count=200 * options.rounds)
    if "start" in parts and on_cpu:
        results |= overheads.measure_first_call()
    groups: dict[str, cases.CaseIterator] = {}
    if "calls" in parts and on_cpu:
        groups |= {name: generate_cases() for name, generate_cases in cases.CPU_GROUPS.items()}
    elif "calls" in parts:
        groups["gpu"] = cases.generate_gpu_cases(device)
    if "scaling" in parts and on_cpu and thread_count > 1:
        groups[f"{thread_count} threads"] = cases.generate_scaling_cases(thread_count)
    results["cases"] = [
        {"group": group, **measure_case(case, options.rounds, device)}
        for group, group_cases in groups.items()
        if group not in cases.CPU_GROUPS or group in (options.groups or groups)
        for case in tqdm(group_cases, group, leave=False)
        if options.match in f"{group} {case.name}"
    ]
    torch.set_num_threads(thread_count)

    store.save_results(options.output_path, results)
    print("\nTimes are in ns per value, and memory is in MB, excluding the output.")
    for name, section in report.format_sections(results).items():
        print(f"\n{name}\n\n{section}")
    print(f"\nSaved in {options.output_path}")


if __name__ == "__main__":
    main()
