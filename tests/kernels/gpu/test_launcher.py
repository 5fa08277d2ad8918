"""Tests that a cached launch equals Triton's own. They run on a mock CUDA driver."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")

from triton_cases import EDGE_CASES, REPORTED_CASES

pytestmark = [
    pytest.mark.skipif(shutil.which("gcc") is None, reason="needs gcc"),
    pytest.mark.skipif(torch.cuda.is_available(), reason="the mock cannot replace a loaded driver"),
]

ROOT = Path(__file__).parents[3]
# For each scenario in `launch_comparison.py`: its launches, and the distinct kernels among them.
EXPECTED_COUNTS = {
    "vary_alignment": (6, 4),
    "vary_batch_size": (8, 2),
    "vary_device": (6, 4),
    "vary_optional_tensors": (9, 8),
}


def run_script(path, *arguments):
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, ROOT / path, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.fixture(scope="module")
def results():
    scenarios = [*EXPECTED_COUNTS, "vary_alignment_without_key", "run_variants"]
    process = run_script("tests/support/launch_comparison.py", *scenarios)
    assert process.returncode == 0, process.stderr[-3000:]  # after the IR of a compiler error
    return json.loads(process.stdout)


def test_every_variant_launches_as_in_triton_dispatch(results):
    result = results["run_variants"]
    assert result["mismatches"] == []
    assert result["kernel_count"] > len(REPORTED_CASES + EDGE_CASES)


@pytest.mark.parametrize("scenario", EXPECTED_COUNTS)
def test_cached_launch_equals_triton_dispatch(results, scenario):
    result = results[scenario]
    assert result["mismatches"] == []
    assert (result["launch_count"], result["kernel_count"]) == EXPECTED_COUNTS[scenario]


def test_triton_dispatch_differs_if_cache_key_omits_alignment(results):
    assert results["vary_alignment_without_key"]["mismatches"] == ["function"]
