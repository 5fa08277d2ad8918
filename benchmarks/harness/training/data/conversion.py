"""The common representation of dataset splits, and conversion to uint8 on one shared scale."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from normaug.image_files.scale import Scale, find_scale, sample_values


class DatasetSplit(NamedTuple):
    """A split as uint8 `images` (N, C, H, W). `origin` describes its source in messages."""

    origin: str
    images: Tensor
    classes: np.ndarray | None


class RawSplit(NamedTuple):
    """A split as stored: `images` of any dtype, with the channel axis first, last or absent."""

    origin: str
    images: np.ndarray
    classes: np.ndarray | None


def convert_splits(splits: Sequence[RawSplit]) -> list[DatasetSplit]:
    """Convert `splits` to channels-first uint8, using one scale for all non-uint8 splits."""
    images = {split.origin: _move_channels_first(split) for split in splits}
    samples = {
        name: sample_values(array) for name, array in images.items() if array.dtype != np.uint8
    }
    if samples:
        _check_units(samples)
        scale = compute_shared_scale(samples.values())
        images |= {name: _convert_to_uint8(images[name], scale) for name in samples}
    return [
        DatasetSplit(
            split.origin, torch.from_numpy(images[split.origin].copy()), _flatten_classes(split)
        )
        for split in splits
    ]


def compute_shared_scale(samples: Iterable[np.ndarray]) -> Scale:
    """Compute and print one scale for all high-bit-depth files or splits from their `samples`."""
    scale = find_scale(list(samples))
    print(f"Scaled to 8 bits, from the value range {scale}")
    return scale


def _check_units(samples: Mapping[str, np.ndarray]) -> None:
    """Raise ValueError if the value ranges of `samples` differ over 100-fold in width.

    With ranges such as [0, 1] and [0, 255], a shared scale would map one split to almost 0.
    """
    scales = {name: find_scale([sample]) for name, sample in samples.items()}
    widths = [scale.range_max - scale.range_min for scale in scales.values()]
    if max(widths) > 100 * min(widths):
        ranges = " and ".join(f"{name} from {scale}" for name, scale in scales.items())
        raise ValueError(f"the splits differ in units, with {ranges}; save them on one scale")


def _convert_to_uint8(images: np.ndarray, scale: Scale) -> np.ndarray:
    """Apply `scale` to `images` in chunks, to avoid a float copy of the whole dataset."""
    return np.concatenate([scale.to_bytes(chunk) for chunk in np.array_split(images, 16)])


def _move_channels_first(split: RawSplit) -> np.ndarray:
    images = split.images
    if images.size and images.dtype.kind in "biuf":
        if images.ndim == 3:
            return images[:, None]
        if images.ndim == 4:
            _, first, middle, last = images.shape
            if last <= 4 or last < min(first, middle):
                return np.moveaxis(images, -1, 1)
            if first <= 4 or first < min(middle, last):
                return images
    raise ValueError(
        f"{split.origin} must be a numeric array (N, H, W), (N, H, W, C) or (N, C, H, W), "
        f"with C the shortest axis; got {images.dtype} of shape {images.shape}"
    )


def _flatten_classes(split: RawSplit) -> np.ndarray | None:
    classes, image_count = split.classes, len(split.images)
    if classes is None:
        return None
    if classes.size != image_count:
        raise ValueError(
            f"{split.origin} has {image_count} images but labels of shape {classes.shape}; "
            "provide one label per image, using argmax(1) if they are one-hot"
        )
    if classes.dtype.kind == "S":
        classes = np.char.decode(classes, "utf-8", "backslashreplace")
    return classes.ravel()
