"""Checks that a run's output directory is outside its input directories."""

from collections.abc import Iterable
from pathlib import Path

from harness.training.data.npz_files import find_split_files

DEFAULT_OUTPUT_DIRECTORY = Path("runs")


def check_output_directory(output_directory: Path | None, sources: Iterable[Path | None]) -> None:
    """Raise ValueError if `output_directory` is inside any of `sources`.

    Otherwise the next run would load the saved plots as training images.
    """
    directory = output_directory or DEFAULT_OUTPUT_DIRECTORY
    for source in filter(None, sources):
        if _is_inside_source(directory.resolve(), source):
            raise ValueError(
                f"{str(directory)!r} is inside {str(source)!r}, so its plots would be read "
                "as input; choose another --out"
            )


def get_image_directory(source: str) -> Path | None:
    """Return `source`, the value of `--data`, as a path if it is an image directory, else None."""
    path = Path(source)
    return path if path.is_dir() and not find_split_files(path) else None


def _is_inside_source(directory: Path, source: Path) -> bool:
    """Return whether `directory` is under `source` or under the target of a symlink in it."""
    links = (path for path in source.rglob("*") if path.is_symlink())
    return any(directory.is_relative_to(root.resolve()) for root in (source, *links))
