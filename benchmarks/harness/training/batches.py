"""Batches of uint8 training images for classifiers, and the augmentations that precede noise."""

import functools

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torchvision.transforms import v2

from harness.training.corruptions import map_pil_images
from harness.training.data import LabeledImages

MAX_SHIFT = 2  # in pixels; random translation reduces overfitting on small datasets


def sample_random_batch(
    examples: LabeledImages, batch_size: int, rng: np.random.Generator
) -> LabeledImages:
    """Sample `batch_size` of `examples` with replacement, and translate all by one offset.

    This is sufficient for runs of a few hundred steps.
    """
    indices = rng.integers(len(examples.labels), size=batch_size)
    images, labels = examples.select_subset(torch.from_numpy(indices))
    height, width = images.shape[2:]
    top, left = rng.integers(2 * MAX_SHIFT + 1, size=2)
    padded = functional.pad(images, [MAX_SHIFT] * 4, mode="replicate")
    return LabeledImages(padded[..., top : top + height, left : left + width], labels)


def get_epoch_batch(
    examples: LabeledImages, batch_size: int, seed: int, step: int, rng: np.random.Generator
) -> LabeledImages:
    """Return batch number `step` of `examples`, reshuffled from `seed` in each epoch.

    Each image is translated by an independent offset sampled from `rng`.
    """
    example_count = len(examples.labels)
    batch_size = min(batch_size, example_count)
    epoch, batch_index = divmod(step, example_count // batch_size)
    indices = _get_permutation(example_count, seed, epoch)[
        batch_index * batch_size : (batch_index + 1) * batch_size
    ]
    images, labels = examples.select_subset(indices)
    height, width = images.shape[2:]
    padded = functional.pad(images, [MAX_SHIFT] * 4, mode="reflect")
    offsets = rng.integers(2 * MAX_SHIFT + 1, size=(batch_size, 2)).tolist()
    crops = [
        image[:, top : top + height, left : left + width]
        for image, (top, left) in zip(padded, offsets, strict=True)
    ]
    return LabeledImages(torch.stack(crops), labels)


@functools.lru_cache(maxsize=1)
def _get_permutation(example_count: int, seed: int, epoch: int) -> Tensor:
    stream = np.random.SeedSequence(seed, spawn_key=[epoch])  # independent of per-step streams
    return torch.from_numpy(np.random.default_rng(stream).permutation(example_count))


def flip_randomly(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Flip each of `images` horizontally with probability 0.5."""
    flip_mask = torch.from_numpy(rng.random(len(images)) < 0.5)
    return torch.where(flip_mask.view(-1, 1, 1, 1), images.flip(3), images)


def apply_trivial_augment(images: Tensor) -> Tensor:
    """Apply TrivialAugment (Müller and Hutter 2021) to each of `images` independently."""
    return map_pil_images(
        v2.TrivialAugmentWide(interpolation=v2.InterpolationMode.BILINEAR), images
    )
