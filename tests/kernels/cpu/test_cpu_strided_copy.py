"""Copies of non-contiguous views on the CPU."""

import numpy as np
import pytest
import torch

from normaug import decoupled_noise, kernels

VIEWS = {
    "BGR": lambda x: x[..., ::-1],
    "mirrored": lambda x: x[:, :, ::-1],
    "rotated": lambda x: np.rot90(x, axes=(1, 2)),
    "plane rotated clockwise": lambda x: np.rot90(x[..., 0].copy(), -1, axes=(1, 2)),
    "plane rotated counterclockwise": lambda x: np.rot90(x[..., 0].copy(), axes=(1, 2)),
    "Fortran": np.asfortranarray,
    "without alpha": lambda x: x[..., :3],
    "strided crop": lambda x: x[:, 1::2, 3:40:3],
    "planar": lambda x: np.moveaxis(np.moveaxis(x, -1, 0).copy(), 0, -1),
    "broadcast grayscale": lambda x: np.broadcast_to(x[..., :1], x.shape),
}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *[(name, "u1") for name in VIEWS],
        ("Fortran", "f8"),
        ("rotated", "u2"),
        ("without alpha", "f4"),
    ],
)
def test_copy_strided_copies_view_exactly_within_bounds(name, dtype):
    view = VIEWS[name](np.random.default_rng(0).integers(256, size=(2, 37, 50, 4)).astype(dtype))
    for order in "CF":
        buffer = np.full(view.size + 64, 7, dtype)
        target = buffer[32:-32].reshape(view.shape, order=order)
        kernels.copy_strided(view, target)
        assert np.array_equal(target, view)
        assert (buffer[:32] == 7).all()
        assert (buffer[-32:] == 7).all()


def test_rotated_view_gives_same_output_as_contiguous_copy():
    rotated = np.rot90(torch.rand(20, 30, 3).numpy())
    out = decoupled_noise(rotated, seed=1)
    assert out.flags.c_contiguous
    assert np.array_equal(out, decoupled_noise(rotated.copy(), seed=1))
