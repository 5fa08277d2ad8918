"""Batches of clean training patches for denoisers."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def sample_patches(
    images: Sequence[Tensor], patch_count: int, patch_size: int, rng: np.random.Generator
) -> Tensor:
    """Sample `patch_count` square crops of `images`, each randomly rotated and flipped."""
    patches = []
    for index in rng.integers(len(images), size=patch_count):
        image = images[index].numpy()
        top, left = (rng.integers(max(length - patch_size, 0) + 1) for length in image.shape[1:])
        patch = image[:, top : top + patch_size, left : left + patch_size]
        if patch.shape[1:] != (patch_size, patch_size):  # the image is smaller than a patch
            padding = [(0, patch_size - length) for length in patch.shape[1:]]
            patch = np.pad(patch, [(0, 0), *padding], "symmetric")
        patch = np.rot90(patch, int(rng.integers(4)), axes=(1, 2))
        patches.append(patch[..., ::-1] if rng.random() < 0.5 else patch)
    return torch.from_numpy(np.stack(patches)).contiguous()
