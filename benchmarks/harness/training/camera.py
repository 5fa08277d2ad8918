"""The steps of the `camera` recipe that make training patches resemble a camera's output."""

import numpy as np
import PIL.Image
import torch
from torch import Tensor
from torch.nn import functional

from harness.training.corruptions import compress_jpeg, map_pil_images

MAX_ZOOM = 4
JPEG_PROBABILITY = 0.5
JPEG_QUALITIES = range(75, 100)


def vary_clean_patches(patches: Tensor, rng: np.random.Generator) -> Tensor:
    """Enlarge the center of each of the float `patches` by up to `MAX_ZOOM`, and permute colors.

    Datasets hold downscaled images, which have more detail per pixel than a camera's output. The
    permutation lets a few images cover all hues.
    """
    zooms = torch.from_numpy(MAX_ZOOM ** rng.random(len(patches))).to(patches)
    matrices = torch.eye(2, 3).to(patches) / zooms.view(-1, 1, 1)
    grid = functional.affine_grid(matrices, list(patches.shape), align_corners=False)
    zoomed = functional.grid_sample(patches, grid, "bicubic", "reflection", align_corners=False)
    return torch.stack([patch[rng.permutation(len(patch))] for patch in zoomed.clamp(0, 1)])


def encode_noisy_patches(patches: Tensor, rng: np.random.Generator) -> Tensor:
    """Round the float `patches` to 8 bits, and compress a random subset as JPEG."""

    def compress_randomly(image: PIL.Image.Image) -> PIL.Image.Image:
        if rng.random() >= JPEG_PROBABILITY:
            return image
        return compress_jpeg(image, int(rng.choice(JPEG_QUALITIES)), int(rng.integers(3)))

    pixels = (255 * patches.clamp(0, 1)).round().byte().cpu()
    return map_pil_images(compress_randomly, pixels).to(patches.device) / 255
