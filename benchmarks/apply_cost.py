"""Measure the fraction of CPU time that `normaug apply` spends on noise, and its peak memory.

Each measurement runs the command in a new process. CPU time is summed over that process and its
workers. It excludes the imports and the loading of the kernel, which would lower the fraction.
The exit status is nonzero if a result exceeds its limit. It needs Linux.
"""

import argparse
import contextlib
import io
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import imagecodecs
import numpy as np
import skimage.data

from normaug import cli, decoupled_noise

MAX_NOISE_FRACTION = 0.1
MAX_MEMORY_GROWTH_MIB = 8  # SQLite's page caches fill up to a fixed size


class Measurement(NamedTuple):
    cpu_seconds: float
    noise_seconds: float
    main_peak_mib: float
    worker_peak_mib: float


def get_cpu_seconds() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def measure_command(arguments: list[str]) -> Measurement:
    """Run the command with `arguments`, and time every call of `decoupled_noise` in its workers."""
    multiprocessing.set_start_method("fork", force=True)  # so that the workers inherit the timer
    noise_seconds = multiprocessing.Value("d")

    def add_timed_noise(*args: Any, **kwargs: Any) -> Any:
        start_time = time.process_time()
        result = decoupled_noise(*args, **kwargs)
        elapsed_seconds = time.process_time() - start_time
        with noise_seconds.get_lock():
            noise_seconds.value += elapsed_seconds
        return result

    for dtype in (np.uint8, np.uint16, np.float32):
        decoupled_noise(np.zeros((8, 8, 3), dtype), value_range=(0, 255))
    start_seconds = get_cpu_seconds()
    with (
        mock.patch("normaug.apply.file_noise.decoupled_noise", add_timed_noise),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        cli.main(arguments)
    return Measurement(
        get_cpu_seconds() - start_seconds,
        noise_seconds.value,
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
        resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024,
    )


def measure_dataset(
    content: bytes | bytearray, suffix: str, file_count: int, flags: list[str]
) -> Measurement:
    """Measure the command on one directory that has `file_count` files of `content`."""
    with tempfile.TemporaryDirectory() as directory:
        input_directory = Path(directory, "input")
        input_directory.mkdir()
        for index in range(file_count):
            (input_directory / f"{index:08}{suffix}").write_bytes(content)
        arguments = ["apply", str(input_directory), f"{directory}/output", "--value-range=full"]
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(measure_command, arguments + flags).result()


def make_photo_files() -> dict[str, tuple[bytes | bytearray, str]]:
    """Return the content and suffix of a photograph in each format, by description."""
    photo = np.ascontiguousarray(skimage.data.astronaut()[:375, :500])
    return {
        "500×375 JPEG": (imagecodecs.jpeg8_encode(photo, level=90), ".jpg"),
        "500×375 PNG": (imagecodecs.png_encode(photo), ".png"),
        "500×375 16-bit PNG": (imagecodecs.png_encode(photo * np.uint16(257)), ".png"),
        "500×375 float TIFF": (
            imagecodecs.tiff_encode(photo / np.float32(255), photometric="rgb"),
            ".tif",
        ),
        "32×32 PNG": (imagecodecs.png_encode(photo[:320:10, :320:10].copy()), ".png"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--time-files", type=int, default=1000, help="files of each format")
    parser.add_argument(
        "--memory-files",
        type=int,
        nargs="+",
        default=[2_000, 20_000, 200_000],
        help="ascending file counts at which to measure memory",
    )
    parser.add_argument("--workers", help="passed to the command")
    options = parser.parse_args()
    flags = ["--workers", options.workers] if options.workers else []
    files, failures = make_photo_files(), []

    print("| Input | CPU time per file | Noise | Fraction |\n| --- | --- | --- | --- |")
    for name, (content, suffix) in files.items():
        result = measure_dataset(content, suffix, options.time_files, flags)
        total_ms, noise_ms = (1000 * seconds / options.time_files for seconds in result[:2])
        print(f"| {name} | {total_ms:.2f} ms | {noise_ms:.2f} ms | {noise_ms / total_ms:.1%} |")
        if noise_ms / total_ms >= MAX_NOISE_FRACTION:
            failures.append(f"the noise fraction for {name}")

    print("\n| Files | Peak RSS, main process | Peak RSS, largest worker |\n| --- | --- | --- |")
    peaks = []
    for file_count in options.memory_files:
        result = measure_dataset(*files["32×32 PNG"], file_count, flags)
        peaks.append((result.main_peak_mib, result.worker_peak_mib))
        print(f"| {file_count:,} | {peaks[-1][0]:.1f} MiB | {peaks[-1][1]:.1f} MiB |")
    if np.subtract(peaks[-1], peaks[0]).max() > MAX_MEMORY_GROWTH_MIB:
        failures.append("the memory growth")
    if failures:
        sys.exit(f"Above the limit: {', '.join(failures)}")


if __name__ == "__main__":
    main()
