"""Decides from a file's relative path whether it gets noise, and names its output."""

import fnmatch
import posixpath
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

TIFF_SUFFIXES = (".tif", ".tiff")
IMAGE_SUFFIXES = (
    *TIFF_SUFFIXES,
    *".png .jpg .jpeg .jpe .jfif .bmp .gif .webp .pbm .pgm .ppm .pnm".split(),
)


class PathRules(NamedTuple):
    """The glob patterns of `--copy` and `--exclude`, and the flag `--append-suffix`."""

    copy: Sequence[str] = ()
    exclude: Sequence[str] = ()
    append_suffix: bool = False

    def is_excluded(self, path: str) -> bool:
        return posixpath.basename(path).startswith(".") or matches_any(path, self.exclude)

    def gets_noise(self, path: str) -> bool:
        return path.lower().endswith(IMAGE_SUFFIXES) and not matches_any(path, self.copy)

    def get_output_path(self, path: str) -> str:
        if not self.gets_noise(path) or path.lower().endswith((".png", *TIFF_SUFFIXES)):
            return path
        return (path if self.append_suffix else posixpath.splitext(path)[0]) + ".png"


def normalize_path(path: str) -> str:
    """Return `path` in Unicode form NFC. File systems differ in the form that they report."""
    return unicodedata.normalize("NFC", path)


def matches_any(path: str, patterns: Sequence[str]) -> bool:
    """Return whether `path` or one of its parent directories matches one of `patterns`."""
    return any(
        fnmatch.fnmatchcase(
            normalize_path(path), normalize_path(posixpath.normpath(pattern)) + tail
        )
        for pattern in patterns
        for tail in ("", "/*")
    )
