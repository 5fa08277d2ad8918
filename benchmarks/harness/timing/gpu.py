"""Separates a CUDA call's device time from its host time, and checks the GPU speed targets."""

import time
from typing import NamedTuple

import torch

from harness.results import Results
from harness.timing.calls import TimedCall
from harness.training.tables import format_markdown

_CALL_COUNT = 20
_DELAY_CYCLES = 50_000_000  # about 25 ms, in which the host enqueues all calls


class SpeedTarget(NamedTuple):
    case_name: str
    reference: str
    max_ratio: float  # of normaug's time to that of `reference`


TARGETS = [
    SpeedTarget("256×3×224×224 float32", "copy", 1.3),
    SpeedTarget("256×3×224×224 bfloat16", "compiled", 1.0),
    SpeedTarget("256×3×224×224 uint8", "compiled", 1.0),
    SpeedTarget("512×3×32×32 float32", "torchvision", 1.0),
]


def measure_device_and_host(call: TimedCall, round_count: int) -> dict[str, float]:
    """Return the microseconds of `call` on each side, as the minimum of `round_count` rounds."""
    device_times, host_times = [], []
    for _ in range(round_count):
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda.synchronize()
        torch.cuda._sleep(_DELAY_CYCLES)  # so that neither side waits for the other
        start.record()
        host_start = time.perf_counter()
        for _ in range(_CALL_COUNT):
            call()
        host_times.append(1e6 * (time.perf_counter() - host_start) / _CALL_COUNT)
        stop.record()
        stop.synchronize()
        device_times.append(1e3 * start.elapsed_time(stop) / _CALL_COUNT)
    return {"device": round(min(device_times), 1), "host": round(min(host_times), 1)}


def format_split_table(results: Results) -> str:
    """Format each library's device and host microseconds."""
    cases = results["cases"]
    names = list(dict.fromkeys(name for case in cases for name in case["us"]))

    def format_cell(times: dict[str, float] | None) -> str:
        return f"{times['device']:.0f} / {times['host']:.0f}" if times else "-"

    rows = [
        [case["name"], *(format_cell(case["us"].get(name)) for name in names)] for case in cases
    ]
    return format_markdown(["device / host µs", *names], rows)


def format_target_table(results: Results) -> str:
    """Compare the time of back-to-back calls, which includes both sides, with `TARGETS`."""
    times = {case["name"]: case["ns"] for case in results["cases"]}
    rows = []
    for name, reference, max_ratio in TARGETS:
        if name in times:
            ratio = times[name]["normaug"]["min"] / times[name][reference]["min"]
            outcome = "met" if ratio <= max_ratio else "missed"
            rows.append([name, reference, f"{ratio:.2f}x", f"{max_ratio:g}x", outcome])
    return format_markdown(["input", "against", "time taken", "target", "result"], rows)
