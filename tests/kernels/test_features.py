"""Backends declare their features, and skipped samples are a mask."""

import pytest
import torch

from normaug import kernels
from normaug.core.dispatch import dispatch_by_type
from normaug.core.layout import get_tensor_layout
from normaug.core.options import Options
from normaug.kernels.interface import CallParameters, NoiseParameters


@pytest.mark.parametrize("options", [{"mean": 0.1}, {"grain": 2}, {"channels": (0,)}])
def test_plan_falls_back_from_a_kernel_that_lacks_its_feature(monkeypatch, options):
    image, cpu_kernel = torch.zeros(3, 8, 8), kernels.load_cpu_kernel()
    plan = get_tensor_layout(image, Options(**options)).plan
    assert kernels.select_kernel(image, plan) is cpu_kernel
    monkeypatch.setattr(cpu_kernel, "FEATURES", cpu_kernel.FEATURES - set(options))
    assert kernels.select_kernel(image, plan) is kernels.reference


@pytest.mark.usefixtures("kernel")
@pytest.mark.parametrize("side", [8, 64])
def test_apply_mask_skips_samples_and_leaves_the_others_unchanged(side):
    batch, apply_mask = torch.rand(4, 3, side, side), torch.tensor([True, False, False, True])
    parameters = CallParameters(NoiseParameters(0.1, 0.1, 1.0), seed=1, return_levels=True)
    unmasked = dispatch_by_type(batch, Options(mean=0.1), parameters)
    masked = dispatch_by_type(batch, Options(mean=0.1), parameters._replace(apply_mask=apply_mask))
    assert torch.equal(masked.values, unmasked.values.where(apply_mask.view(4, 1, 1, 1), batch))
    assert torch.equal(masked.levels, unmasked.levels * apply_mask)
