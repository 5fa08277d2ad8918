"""Results storage: one JSON file per set of settings, with one record per completed run."""

import hashlib
import json
import os
import platform
from importlib import metadata
from pathlib import Path
from typing import Any

import cpuinfo
import torch
from filelock import FileLock

import normaug
from normaug.image_files.writing import write_atomically

FORMAT_VERSION = 1
FILE_NAME = "results.json"

Results = dict[str, Any]


def get_environment(device: torch.device, *packages: str) -> dict[str, Any]:
    """Return a description of the hardware, and the versions of the libraries and `packages`."""
    cpu = cpuinfo.get_cpu_info()
    simd_flags = [
        flag for flag in ("avx2", "avx512f", "avx512_bf16") if flag in cpu.get("flags", ())
    ]
    names = ("torch", "torchvision", "numpy", "numba", *packages)
    return {
        "cpu": " ".join([cpu.get("brand_raw", platform.machine()), *simd_flags]),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        "python": platform.python_version(),
        "normaug": normaug.__version__,
        **{name: metadata.version(name) for name in names},
    }


def hash_settings(settings: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:6]


def load_results(path: Path) -> Results:
    """Read the results file at `path`. Raise ValueError if it is corrupt or unsupported."""
    try:
        results = json.loads(path.read_text(encoding="utf-8"))
        version = results["format_version"]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f"{str(path)!r} is corrupt or is not a results file; move it or change --out"
        ) from error
    if version != FORMAT_VERSION:
        raise ValueError(
            f"{str(path)!r} has format {version}, expected {FORMAT_VERSION}; upgrade normaug"
        )
    return results


def save_results(path: Path, results: Results) -> None:
    text = json.dumps({"format_version": FORMAT_VERSION} | results, indent=1)
    write_atomically(path, f"{text}\n".encode())


def make_lock(directory: Path) -> FileLock:
    """Return the inter-process lock to hold while modifying the results in `directory`."""
    return FileLock(directory / ".lock")


def update_results(
    directory: Path,
    settings: dict[str, Any],
    run: dict[str, Any] | None = None,
    environment: Any = None,
) -> Results:
    """Load or create the results in `directory`, and append `run` if it is given and new.

    `environment` is recorded with `run`. Raise ValueError if the stored settings differ from
    `settings`.
    """
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / FILE_NAME
    with make_lock(directory):
        empty_results: Results = {"settings": settings, "environments": [], "runs": []}
        results = load_results(path) if path.exists() else empty_results
        if not results.keys() >= empty_results.keys():
            raise ValueError(f"{str(path)!r} contains no training runs; choose another --out")
        stored_settings = results["settings"]
        changes = [
            f"{name} was {stored_settings.get(name)}, now {settings.get(name)}"
            for name in stored_settings | settings
            if stored_settings.get(name) != settings.get(name)
        ]
        if changes:
            raise ValueError(
                f"{str(directory)!r} contains results for other settings ({'; '.join(changes)}). "
                "Choose another --out."
            )
        if run is not None and find_run(results, run["arm"], run["sigma"], run["seed"]) is None:
            if environment not in results["environments"]:
                results["environments"].append(environment)
            results["runs"].append(
                run | {"environment": results["environments"].index(environment)}
            )
        if run is not None or results is empty_results:
            save_results(path, results)
    return results


def find_run(results: Results, condition: str, sigma: float, seed: int) -> dict[str, Any] | None:
    key = (condition, sigma, seed)
    return next((r for r in results["runs"] if (r["arm"], r["sigma"], r["seed"]) == key), None)
