"""Test-time corruptions.

The noise comes from torch, so no condition is tested on the kernel that it trained with. The
corruptions and strengths follow Hendrycks and Dietterich (2019), but the images are generated here,
so scores are not comparable with those on the published CIFAR-10-C or ImageNet-C.
"""

import io
from collections.abc import Callable
from functools import partial

import numpy as np
import PIL.Image
import skimage.filters
import torch
from torch import Tensor
from torchvision.transforms.v2.functional import adjust_contrast

Strengths = dict[str, tuple[float, ...]]

# Strengths at five severities, keyed by the published dataset that defines them.
NOISES: dict[str, Strengths] = {
    "imagenet-c": {
        "gaussian": (0.08, 0.12, 0.18, 0.26, 0.38),
        "shot": (60, 25, 12, 5, 3),
        "impulse": (0.03, 0.06, 0.09, 0.17, 0.27),
        "speckle": (0.15, 0.2, 0.35, 0.45, 0.6),
    },
    "cifar-10-c": {
        "gaussian": (0.04, 0.06, 0.08, 0.09, 0.10),
        "shot": (500, 250, 100, 75, 50),
        "impulse": (0.01, 0.02, 0.03, 0.05, 0.07),
        "speckle": (0.06, 0.1, 0.12, 0.16, 0.2),
    },
}
DISTORTIONS: dict[str, Strengths] = {
    "imagenet-c": {
        "blur": (1, 2, 3, 4, 6),
        "jpeg": (25, 18, 15, 10, 7),
        "contrast": (0.4, 0.3, 0.2, 0.1, 0.05),
        "pixelate": (0.6, 0.5, 0.4, 0.3, 0.25),
    },
    "cifar-10-c": {
        "blur": (0.4, 0.6, 0.7, 0.8, 1),
        "jpeg": (80, 65, 58, 50, 40),
        "contrast": (0.75, 0.5, 0.4, 0.3, 0.15),
        "pixelate": (0.95, 0.9, 0.85, 0.75, 0.65),
    },
}


def add_test_noise(clean: Tensor, corruption: str, strength: float, seed: int = 0) -> Tensor:
    """Add the noise type `corruption`, a key in `NOISES`, at `strength` to `clean`.

    `clean` holds CPU images in [0, 1]. The result is neither clipped nor rounded.
    """
    generator = torch.Generator().manual_seed(seed)
    if corruption == "shot":
        return torch.poisson(clean * strength, generator) / strength
    if corruption == "impulse":
        uniform = torch.rand(clean.shape, generator=generator)
        return torch.where(uniform < strength, (uniform < strength / 2).float(), clean)
    normal = strength * torch.randn(clean.shape, generator=generator)
    return clean + {"gaussian": normal, "speckle": clean * normal}[corruption]


def corrupt_images(images: Tensor, corruption: str, strength: float, seed: int = 0) -> Tensor:
    """Apply `corruption`, from `NOISES` or `DISTORTIONS`, to uint8 `images` (N, C, H, W)."""
    if corruption == "jpeg":
        return map_pil_images(partial(compress_jpeg, quality=int(strength)), images)
    if corruption == "pixelate":
        return map_pil_images(partial(_pixelate_image, scale_factor=strength), images)
    clean = images / 255
    if corruption == "blur":
        sigmas = (0, 0, strength, strength)
        transformed = torch.from_numpy(skimage.filters.gaussian(clean.numpy(), sigmas))
    elif corruption == "contrast":  # treat channels as grayscale images, so each keeps its mean
        transformed = adjust_contrast(clean.unsqueeze(2), strength).squeeze(2)
    else:
        transformed = add_test_noise(clean, corruption, strength, seed)
    return (255 * transformed).round().clamp(0, 255).to(torch.uint8)


def map_pil_images(
    transform: Callable[[PIL.Image.Image], PIL.Image.Image], images: Tensor
) -> Tensor:
    """Apply the PIL `transform` to each of the grayscale or RGB uint8 `images` (N, C, H, W)."""
    arrays = images.permute(0, 2, 3, 1).squeeze(3).contiguous().numpy()
    transformed = [
        np.atleast_3d(np.asarray(transform(PIL.Image.fromarray(array)))) for array in arrays
    ]
    return torch.from_numpy(np.stack(transformed)).permute(0, 3, 1, 2)


def compress_jpeg(image: PIL.Image.Image, quality: int, subsampling: int = -1) -> PIL.Image.Image:
    """Encode and decode `image`. `subsampling` is 0 for 4:4:4, 1 for 4:2:2, or 2 for 4:2:0."""
    file = io.BytesIO()
    image.save(file, "JPEG", quality=quality, subsampling=subsampling)
    return PIL.Image.open(file)


def _pixelate_image(image: PIL.Image.Image, scale_factor: float) -> PIL.Image.Image:
    reduced_size = int(scale_factor * image.width), int(scale_factor * image.height)
    box = PIL.Image.Resampling.BOX
    return image.resize(reduced_size, box).resize(image.size, box)
