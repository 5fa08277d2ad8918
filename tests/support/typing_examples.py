"""Type assertions for the public API. mypy checks this file, which is never executed."""

from typing import assert_type

import numpy as np
import PIL.Image
from torch import Tensor

import normaug
from normaug import DecoupledNoise, decoupled_noise


def check_return_types(tensor: Tensor, array: np.ndarray, pil_image: PIL.Image.Image) -> None:
    assert_type(decoupled_noise(tensor, (0.1, 0.2), "chi", grain=2), Tensor)
    assert_type(decoupled_noise(pil_image, value_range="own"), PIL.Image.Image)
    assert_type(decoupled_noise(tensor, seed=tensor, return_level=True), tuple[Tensor, Tensor])
    assert_type(decoupled_noise(array, return_level=True), tuple[np.ndarray, np.ndarray])
    decoupled_noise(tensor, sigam=0.1)  # type: ignore[call-overload]

    noise = DecoupledNoise(value_range=normaug.normalized([0.5], [0.2]))
    assert_type(noise(tensor), Tensor)
    assert_type(noise({"image": tensor}), dict[str, Tensor])
    assert_type(noise(pil_image, int(tensor)), tuple[PIL.Image.Image, int])
    assert_type(DecoupledNoise(return_level=True)(tensor), tuple[Tensor, Tensor])
    assert_type(noise.p, float)
    assert_type(noise.monochrome, bool | float)
    assert_type(normaug.sorted_samples(pil_image), PIL.Image.Image)
