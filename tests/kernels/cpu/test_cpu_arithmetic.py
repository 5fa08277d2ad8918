"""The CPU kernel's arithmetic across dtypes and memory layouts."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from normaug import decoupled_noise


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
@pytest.mark.parametrize("flush_denormal", [False, True])
def test_half_precision_output_matches_rounded_float32_output(name, flush_denormal):
    dtype = getattr(torch, name)
    image = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(256, 256)
    for sigma in (1e-12, 1e-6, 0.1):
        expected = decoupled_noise(image.float(), sigma, "fixed", clip=False, seed=1).to(dtype)
        torch.set_flush_denormal(flush_denormal)
        try:
            out = decoupled_noise(image, sigma, "fixed", clip=False, seed=1)
        finally:
            torch.set_flush_denormal(False)
        torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    shape=st.tuples(*(st.integers(1, max_length) for max_length in (3, 3, 20, 70, 70))),
    monochrome=st.booleans(),
    data=st.data(),
)
def test_planar_and_interleaved_inputs_get_identical_noise_of_exact_norm(shape, monochrome, data):
    channels = sorted(data.draw(st.sets(st.integers(0, shape[2] - 1), min_size=1)))
    options = {"channels": channels, "monochrome": monochrome, "sample_ndim": 4, "seed": 3}
    planar = decoupled_noise(torch.zeros(shape), 2, "fixed", clip=False, channel_axis=-3, **options)
    array = np.zeros((*shape[:2], *shape[3:], shape[2]), np.float32)
    interleaved = decoupled_noise(array, 2, "fixed", clip=False, channel_axis=-1, **options)
    assert np.array_equal(planar.movedim(2, -1), interleaved)
    mean_square = planar.double().square().sum((1, 2, 3, 4)) / planar[0, :, channels].numel()
    assert mean_square.tolist() == pytest.approx([4] * shape[0], rel=1e-5)
