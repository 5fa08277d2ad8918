"""Reads a dataset in torchvision's `ImageFolder` layout, optionally with split directories."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from harness.training.data.conversion import DatasetSplit
from harness.training.data.image_io import list_image_files, read_images
from harness.training.data.splits import (
    check_test_classes,
    format_names,
    get_split_role,
    select_splits,
)

# subdirectory name -> image paths relative to that subdirectory
DirectoryTree = Mapping[str, Sequence[Path]]


def read_image_directory(directory: Path, size: int, needs_classes: bool) -> list[DatasetSplit]:
    """Return the training split in `directory`, then the test split if it has one.

    Images are cropped and resized to `size`×`size`. With `needs_classes`, raise ValueError if an
    image has no class or the classes are ambiguous.
    """
    files = [file.relative_to(directory) for file in list_image_files(directory)]
    tree = _group_by_subdirectory(files)
    if _has_split_directories(tree):
        names = _select_split_directories(directory, tree)
        splits = {directory / name: tree[name] for name in names}
    else:
        names = list(tree)
        splits = {directory: files}
        if needs_classes:
            _check_unambiguous_classes(directory, tree)
    subdirectories = sorted(path.name for path in directory.glob("[!.]*") if path.is_dir())
    if unused := [name for name in subdirectories if name not in names]:
        print(f"Not used: {format_names(unused)}")

    classes = [_get_class_names(split, files, needs_classes) for split, files in splits.items()]
    origins = [repr(str(split)) for split in splits]
    if needs_classes and len(splits) > 1:  # check first: decoding can take minutes
        training, test = map(_group_by_subdirectory, splits.values())
        check_test_classes(training, test, origins[1])
    paths = [split / file for split, files in splits.items() for file in files]
    images = torch.stack(read_images(paths, size=size)).split(list(map(len, splits.values())))
    return [DatasetSplit(*fields) for fields in zip(origins, images, classes, strict=True)]


def _group_by_subdirectory(files: Sequence[Path]) -> DirectoryTree:
    tree = defaultdict(list)
    for file in files:
        subdirectory, *rest = file.parts
        if rest:
            tree[subdirectory].append(Path(*rest))
    return tree


def _has_split_directories(tree: DirectoryTree) -> bool:
    """Return whether the keys of `tree` are splits, not classes such as `train` or `test_tube`."""
    split_names = [name for name in tree if get_split_role(name)]
    if any(
        get_split_role(name) == "training" and _group_by_subdirectory(tree[name])
        for name in split_names
    ):
        return True
    return 2 * len(split_names) > len(tree)


def _select_split_directories(directory: Path, tree: DirectoryTree) -> list[str]:
    names = select_splits(tree, str(directory))
    if len(names.selected) == 1 and names.unused:
        raise ValueError(
            f"{str(directory)!r} has {names.selected[0]!r} beside "
            f"{format_names(names.unused)}, which may be splits or classes; "
            "name the test split test, or move all classes into train/"
        )
    return names.selected


def _check_unambiguous_classes(directory: Path, tree: DirectoryTree) -> None:
    """Raise ValueError if the entries of `tree` have two or more subdirectory names in common.

    The entries could then be either classes or splits.
    """
    child_names = [set(_group_by_subdirectory(files)) for files in tree.values()]
    common = set.intersection(*child_names) if child_names else set()
    if len(common) > 1:
        raise ValueError(
            f"in {str(directory)!r}, the classes may be {format_names(tree)} or "
            f"{format_names(sorted(common))}; "
            "move the class directories into train/, and those for testing into test/"
        )


def _get_class_names(split: Path, files: Sequence[Path], needs_classes: bool) -> np.ndarray | None:
    unlabeled_files = [file for file in files if len(file.parts) == 1]
    if unlabeled_files and needs_classes:
        raise ValueError(f"{str(split / unlabeled_files[0])!r} is not in a class directory")
    return None if unlabeled_files else np.array([file.parts[0] for file in files])
