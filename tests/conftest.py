"""Global seeding, and the `kernel` fixture that runs a test on each kernel."""

import importlib.util
import os
from types import SimpleNamespace

import numpy as np
import pytest
import torch

HAS_CUDA = torch.cuda.is_available()
HAS_TRITON = importlib.util.find_spec("triton") is not None

os.environ |= {"NO_ALBUMENTATIONS_UPDATE": "1", "ALBUMENTATIONS_NO_TELEMETRY": "1"}
if not HAS_CUDA:
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported

from normaug import kernels  # noqa: E402
from normaug.kernels.interface import NoiseResult  # noqa: E402

KERNELS = ["numba", "torch"]
if HAS_CUDA:
    KERNELS += [
        pytest.param(name, marks=pytest.mark.cuda) for name in ("cuda-triton", "cuda-torch")
    ]
elif HAS_TRITON:
    KERNELS += ["triton"]


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


@pytest.fixture(params=KERNELS)
def kernel(request, monkeypatch):
    """Dispatch every call to one kernel, for any input type, and assert that only it ran.

    Yields the kernel's `name`, and `interpreted`, which is True under Triton's CPU interpreter.
    """
    name = request.param
    device = "cuda" if name.startswith("cuda") else "cpu"
    module_names = {"numba": "cpu.launch", "torch": "reference", "triton": "gpu.launch"}
    expected_kernel = importlib.import_module(
        "normaug.kernels." + module_names[name.removeprefix("cuda-")]
    )
    select_default_kernel, called_kernels = kernels.select_kernel, []

    def move_to_device(value):
        return value.to(device) if torch.is_tensor(value) else value

    def add_noise(samples, plan, parameters, overwrite=False):
        if name.endswith("triton") and not expected_kernel.supports_plan(plan):
            assert plan.dtype.needs_float64 or plan.batch.channel_count > 16, (
                "the Triton kernel must support float32 arithmetic on up to 16 channels"
            )
            called_kernels.append(expected_kernel)
            pytest.skip("this input falls back to the reference kernel")
        derivative, samples = parameters.derivative, move_to_device(samples)
        parameters = parameters._make(map(move_to_device, parameters))
        called_kernels.append(
            select_default_kernel(samples, plan) if name == "cuda-triton" else expected_kernel
        )
        with np.errstate(all="ignore"):  # the interpreter computes with NumPy
            values, levels = called_kernels[-1].add_noise(samples, plan, parameters, overwrite)
        if derivative is not None:
            derivative.copy_(parameters.derivative)
        return NoiseResult(values.cpu(), None if levels is None else levels.cpu())

    def select_expected_kernel(samples, plan):
        if name != "numba":
            return SimpleNamespace(add_noise=add_noise)
        called_kernels.append(select_default_kernel(samples, plan))
        return called_kernels[-1]

    if name == "triton":
        importlib.import_module("triton_interpreter").tune_for_interpreter(monkeypatch)
    monkeypatch.setattr(kernels, "select_kernel", select_expected_kernel)
    yield SimpleNamespace(name=name, interpreted=name == "triton")
    assert set(called_kernels) == {expected_kernel}
