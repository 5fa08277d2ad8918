"""Measurements and comparisons that several test modules use."""

import torch


def compute_rms(noise, sample_ndim=3):
    """Return the root mean square of `noise` over its last `sample_ndim` axes, as float32."""
    noise = torch.as_tensor(noise).double()
    return noise.flatten(noise.ndim - sample_ndim).square().mean(-1).sqrt().float()


def assert_levels(actual, expected, rtol=1e-4):
    """Assert that the RMS noise levels `actual` equal `expected` to a relative error of `rtol`."""
    expected = torch.as_tensor(expected, dtype=torch.float32)
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=0)


def have_same_bits(first, second):
    """Return whether two tensors are bitwise equal, so that NaN matches NaN but -0.0 not 0.0."""
    return torch.equal(first.contiguous().view(torch.uint8), second.contiguous().view(torch.uint8))
