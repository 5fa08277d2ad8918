"""Loads pairs of a real noisy photograph and its clean reference."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from harness.training.data.image_io import index_by_name, list_image_files, read_images
from harness.training.data.splits import format_names

# `real` and `mean` are the suffixes of the PolyU and Nam datasets.
_ROLES = {"noisy": "noisy", "real": "noisy", "clean": "clean", "mean": "clean"}
_ROLE_SUFFIX = re.compile(rf"(.+)[_-]({'|'.join(_ROLES)})", re.IGNORECASE)


class ImagePair(NamedTuple):
    noisy: Tensor
    clean: Tensor


def load_pair_sets(directories: Sequence[Path], min_size: int = 1) -> dict[str, list[ImagePair]]:
    """Return the uint8 pairs in each of `directories`, by directory name."""
    by_name = index_by_name(directories, "--pairs")
    pair_sets = {name: _read_pairs(directory, min_size) for name, directory in by_name.items()}
    for name, pairs in pair_sets.items():
        print(f"Test: {len(pairs):,} noisy and clean pairs, as {name!r}")
    return pair_sets


def _read_pairs(directory: Path, min_size: int) -> list[ImagePair]:
    files = [file for pair in _match_files(directory) for file in pair]
    images = read_images(files, min_size=min_size)
    pairs = list(map(ImagePair, images[::2], images[1::2]))
    for file, (noisy, clean) in zip(files[::2], pairs, strict=True):
        if noisy.shape != clean.shape:
            raise ValueError(
                f"{str(file)!r} has shape {tuple(noisy.shape)}, "
                f"but its clean image has {tuple(clean.shape)}"
            )
    return pairs


def _match_files(directory: Path) -> list[tuple[Path, Path]]:
    """Return the paths of each noisy image in `directory` and of its clean image."""
    files_by_name: dict[Path, dict[str, Path]] = {}
    unused = []
    for file in list_image_files(directory):
        role, name = _split_role(file.relative_to(directory).with_suffix(""))
        if role is None:
            unused.append(file.name)
        elif (first := files_by_name.setdefault(name, {}).setdefault(role, file)) != file:
            raise ValueError(f"{str(first)!r} and {str(file)!r} are both the {role} image")
    if not files_by_name:
        raise ValueError(
            f"{str(directory)!r} has no pairs; expected noisy/NAME and clean/NAME, NAME_noisy and "
            "NAME_clean, or NAME_real and NAME_mean"
        )
    for files in files_by_name.values():
        if len(files) == 1:
            [(role, file)] = files.items()
            raise ValueError(f"{str(file)!r} is a {role} image with no counterpart")
    if unused:
        print(f"Not used: {format_names(unused, max_count=3)}")
    return [(files["noisy"], files["clean"]) for files in files_by_name.values()]


def _split_role(path: Path) -> tuple[str | None, Path]:
    """Return whether the relative `path` is "noisy" or "clean", and the name of its pair."""
    subdirectory, *rest = path.parts
    if rest and subdirectory.lower() in ("noisy", "clean"):
        return subdirectory.lower(), Path(*rest)
    if match := _ROLE_SUFFIX.fullmatch(path.name):
        return _ROLES[match[2].lower()], path.with_name(match[1])
    return None, path
