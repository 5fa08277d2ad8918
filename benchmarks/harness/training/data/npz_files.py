"""Reads labeled datasets from NumPy .npz files."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from harness.training.data.conversion import RawSplit
from harness.training.data.splits import format_names, get_split_role, select_splits

_EXPECTED_ARRAYS = "x and y, or x_train, y_train, x_test and y_test"


def find_split_files(directory: Path) -> list[str]:
    """Return the names of the .npz files in `directory` that denote a split."""
    names = [path.name for path in directory.glob("[!.]*") if path.suffix.lower() == ".npz"]
    return [name for name in names if get_split_role(name)]


def read_npz_directory(directory: Path) -> list[RawSplit]:
    names = select_splits(find_split_files(directory), str(directory))
    if names.unused:
        print(f"Not used: {format_names(names.unused)}")
    splits: list[RawSplit] = []
    for path in (directory / name for name in names.selected):
        pairs = _read_pairs(path)
        if len(pairs) > 1:
            raise ValueError(f"{str(path)!r} contains several splits; pass it as --data")
        splits += pairs.values()
    return splits


def read_npz(path: Path) -> list[RawSplit]:
    pairs = _read_pairs(path)
    if list(pairs) == ["x"]:
        return [pairs["x"]]
    if "x" in pairs:
        raise ValueError(
            f"{str(path)!r} contains {format_names(pairs)}; expected either {_EXPECTED_ARRAYS}"
        )
    names = select_splits(pairs, str(path))
    if names.unused:
        print(f"Not used: {format_names(names.unused)}")
    return [pairs[name] for name in names.selected]


def _read_pairs(path: Path) -> dict[str, RawSplit]:
    """Map each image array name in `path`, such as `x_test`, to its images and any labels."""
    try:
        with path.open("rb") as file:
            arrays = {name.lower(): array for name, array in np.lib.npyio.NpzFile(file).items()}
    except (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        hint = "; save labels with astype(str)" if "allow_pickle" in str(error) else ""
        raise ValueError(f"cannot read {str(path)!r} as an .npz file: {error}{hint}") from error
    image_names = [
        name for name in arrays if name == "x" or (name[:2] == "x_" and get_split_role(name))
    ]
    label_names = {name: "y" + name[1:] for name in image_names}
    unpaired_names = [name for name in arrays if name not in (*image_names, *label_names.values())]
    # An unpaired array whose name denotes a split is probably a typo.
    if not image_names or any(map(get_split_role, unpaired_names)):
        raise ValueError(
            f"{str(path)!r} must contain {_EXPECTED_ARRAYS}; got {format_names(arrays)}"
        )
    if unpaired_names:
        print(f"Not used: {format_names(unpaired_names)}")
    return {
        name: RawSplit(f"{name} in {str(path)!r}", arrays[name], arrays.get(label_names[name]))
        for name in image_names
    }
