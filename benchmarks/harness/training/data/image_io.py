"""Finds and reads image files."""

import os
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

import numpy as np
import PIL.Image
import PIL.ImageOps
from torch import Tensor
from torchvision.datasets.folder import make_dataset
from torchvision.transforms.v2.functional import pil_to_tensor
from tqdm import tqdm

from harness.training.data.conversion import compute_shared_scale
from normaug.image_files.conversion import get_color_bands, to_image
from normaug.image_files.decoding import decode_file
from normaug.image_files.scale import SAMPLE_SIZE, find_scale, sample_values

# CC0 and public-domain images in scikit-image's wheel.
BUNDLED_TRAIN = (
    *("astronaut.png", "brick.png", "coffee.png", "grass.png", "gravel.png"),
    *("hubble_deep_field.jpg", "ihc.png", "rocket.jpg", "text.png"),
)
BUNDLED_TEST = ("chelsea.png", "camera.png", "coins.png")
BUNDLED_COLOR = (
    *("astronaut.png", "chelsea.png", "coffee.png", "ihc.png", "motorcycle_left.png", "rocket.jpg"),
)

# Extensions that Pillow registers but cannot decode as images.
_NON_IMAGE_EXTENSIONS = {".pdf", ".h5", ".hdf", ".mpg", ".mpeg", ".bufr", ".grib", ".ps", ".eps"}


def get_bundled_files(names: Sequence[str]) -> list[Path]:
    return [Path(str(resources.files("skimage") / "data" / name)) for name in names]


def index_by_name(directories: Sequence[Path], option: str) -> dict[str, Path]:
    """Return the `directories` of `option` by name. Raise ValueError if two share a name."""
    by_name = {directory.resolve().name: directory for directory in directories}
    if len(by_name) < len(directories):
        raise ValueError(f"two {option} directories have the same name; rename one")
    return by_name


def list_image_files(directory: Path) -> list[Path]:
    """Return `find_images(directory)`. Raise ValueError if it is empty."""
    files = find_images(directory)
    if not files:
        raise ValueError(f"{str(directory)!r} contains no images")
    return files


def find_images(directory: Path) -> list[Path]:
    """Return the image paths under `directory`, sorted.

    Follow symlinks, as `ImageFolder` does, and skip hidden files such as macOS's `._` files.
    """
    if not directory.is_dir():
        raise ValueError(f"{str(directory)!r} is not a directory")
    suffixes = PIL.Image.registered_extensions().keys() - _NON_IMAGE_EXTENSIONS
    _check_links(directory)

    def is_image(name: str) -> bool:
        path = Path(name).relative_to(directory.absolute())
        return path.suffix.lower() in suffixes and not any(map(_is_hidden, path.parts))

    # Reuse ImageFolder's traversal, treating `directory` as a single class.
    entries = make_dataset(directory.absolute(), {"": 0}, is_valid_file=is_image, allow_empty=True)
    return sorted(directory / Path(name).relative_to(directory.absolute()) for name, _ in entries)


def _is_hidden(name: str) -> bool:
    return name.startswith(".")


def _check_links(directory: Path) -> None:
    """Raise ValueError for paths in `directory` that ImageFolder skips, repeats or loops on."""

    def raise_read_error(error: OSError) -> None:
        raise ValueError(f"cannot read {error.filename!r}: {error.strerror}")

    visited: dict[str, str] = {}
    for parent, subdirectories, files in os.walk(
        directory, onerror=raise_read_error, followlinks=True
    ):
        subdirectories[:] = sorted(name for name in subdirectories if not _is_hidden(name))
        first = visited.setdefault(os.path.realpath(parent), parent)
        if first != parent:
            raise ValueError(f"{parent!r} and {first!r} are the same directory; remove the link")
        for path in (Path(parent, name) for name in files if not _is_hidden(name)):
            if not path.exists():
                raise ValueError(f"{str(path)!r} is a broken link; fix or remove it")


def read_images(
    files: Sequence[Path], mode: str | None = None, size: int | None = None, min_size: int = 1
) -> list[Tensor]:
    """Read `files` as uint8 tensors (C, H, W) in the PIL `mode`.

    If `mode` is None, use RGB if any image has color and grayscale otherwise. `size` crops and
    resizes to a square, and a side shorter than `min_size` raises ValueError. All high-bit-depth
    files use one scale, so read all splits of a dataset in one call.
    """

    def convert_to_tensor(image: PIL.Image.Image, path: Path) -> Tensor:
        if min(image.size) < min_size:
            raise ValueError(f"{str(path)!r} has a side shorter than {min_size} pixels")
        image = image.convert(mode or ("L" if image.mode[0] == "L" else "RGB"))
        tensor = pil_to_tensor(PIL.ImageOps.fit(image, (size, size)) if size else image)
        # Grayscale images are often stored as RGB.
        return tensor[:1].clone() if not mode and (tensor == tensor[0]).all() else tensor

    tensors: dict[Path, Tensor] = {}
    samples: dict[Path, np.ndarray] = {}
    for path in tqdm(files, "reading", leave=False, delay=1):
        values = decode_file(path, size).values
        if values.dtype != np.uint8:
            samples[path] = sample_values(
                get_color_bands(values), max(SAMPLE_SIZE // len(files), 64)
            )
        else:
            tensors[path] = convert_to_tensor(to_image(values), path)
    if samples:  # decode again: caching them could take far more memory than the uint8 dataset
        _check_units(samples)
        scale = compute_shared_scale(samples.values())
        for path in tqdm(samples, "scaling", leave=False, delay=1):
            tensors[path] = convert_to_tensor(to_image(decode_file(path).values, [scale]), path)
    channel_count = max(len(tensor) for tensor in tensors.values())
    return [tensors[path].expand(channel_count, -1, -1) for path in files]


def _check_units(samples: dict[Path, np.ndarray]) -> None:
    """Raise ValueError if `samples` differ in units; one scale would map some to almost 0."""
    path_by_units = {}
    for path, sample in samples.items():
        if sample.dtype.kind != "f":
            path_by_units["integers of more than 8 bits"] = path
        elif (sample != sample[0]).any() and (scale := find_scale([sample])) in [(0, 1), (0, 255)]:
            path_by_units[f"floats from {scale}"] = path
    if len(path_by_units) > 1:
        description = " and ".join(
            f"{str(path)!r} has {units}" for units, path in path_by_units.items()
        )
        raise ValueError(f"the images differ in units: {description}; save them on one scale")
