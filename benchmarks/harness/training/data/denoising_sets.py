"""Loads the training and test images of the denoising benchmark."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor
from torchvision.transforms.v2.functional import pil_to_tensor, to_pil_image

from harness.training.data.image_io import (
    BUNDLED_COLOR,
    BUNDLED_TEST,
    BUNDLED_TRAIN,
    get_bundled_files,
    index_by_name,
    list_image_files,
    read_images,
)


def load_denoising_sets(
    train_directory: Path | None,
    test_directories: Sequence[Path] | None,
    min_size: int = 1,
    prefer_color: bool = False,
) -> tuple[list[Tensor], dict[str, list[Tensor]]]:
    """Return the training images and the test sets by name, with one scale and channel count.

    If `train_directory` is None, use scikit-image's sample images, in grayscale unless
    `prefer_color`. If `test_directories` is None, hold out every tenth image. Raise ValueError if a
    test image has a side shorter than `min_size` pixels.
    """
    train, test_sets = _select_files(train_directory, test_directories, prefer_color)
    files = [*train, *itertools.chain(*test_sets.values())]
    mode = None if train_directory or prefer_color else "L"
    images = dict(zip(files, read_images(files, mode), strict=True))
    is_grayscale = all((images[file] == images[file][0]).all() for file in train)
    if is_grayscale:
        images = {file: _convert_to_grayscale(image) for file, image in images.items()}
    for file in files[len(train) :]:
        if min(images[file].shape[1:]) < min_size:
            raise ValueError(f"{str(file)!r} has a side shorter than {min_size} pixels")

    origin = repr(str(train_directory)) if train_directory else "scikit-image"
    print(
        f"Training: {len(train):,} {'grayscale' if is_grayscale else 'color'} images, from {origin}"
    )
    for name, test in test_sets.items():
        print(f"Test: {len(test):,} images, as {name!r}")
    return [images[file] for file in train], {
        name: [images[file] for file in test] for name, test in test_sets.items()
    }


def _select_files(
    train_directory: Path | None, test_directories: Sequence[Path] | None, prefer_color: bool
) -> tuple[list[Path], dict[str, list[Path]]]:
    if train_directory:
        files = list_image_files(train_directory)
        held_out = files[::10]
    else:
        files = get_bundled_files(BUNDLED_COLOR if prefer_color else BUNDLED_TRAIN)
        held_out = get_bundled_files(BUNDLED_TEST)
    if test_directories is None:
        test_sets = {"held-out": held_out}
    else:
        by_name = index_by_name(test_directories, "--test")
        test_sets = {name: list_image_files(directory) for name, directory in by_name.items()}
    test_files = {file.resolve() for test in test_sets.values() for file in test}
    train = [file for file in files if file.resolve() not in test_files]
    if not train:
        raise ValueError(f"{str(train_directory or files[0].parent)!r} contains only test images")
    return train, test_sets


def _convert_to_grayscale(image: Tensor) -> Tensor:
    """Convert `image` with Pillow, so the rounding matches files that are read as grayscale."""
    return pil_to_tensor(to_pil_image(image).convert("L"))
