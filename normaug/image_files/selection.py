"""Validates the `page` and `bands` arguments, which select part of an image file or array."""

from collections.abc import Sequence

import numpy as np

from normaug.core.validation import is_integer


def resolve_page(page: int, page_count: int) -> int:
    """Return `page` as a nonnegative index into `page_count` pages."""
    if not (is_integer(page) and -page_count <= page < page_count):
        raise ValueError(f"page must be an index from 0 to {page_count - 1}, got {page!r}.")
    return int(page) % page_count


def resolve_bands(bands: Sequence[int], band_count: int) -> list[int]:
    """Return `bands` as one or three distinct nonnegative indices into `band_count` bands."""
    items = np.atleast_1d(np.asarray(bands, object)).tolist()
    if all(is_integer(item) and -band_count <= item < band_count for item in items):
        indices = [int(item) % band_count for item in items]
        if len(set(indices)) == len(indices) in (1, 3):
            return indices
    raise ValueError(
        "bands must be one index (gray) or three distinct indices (red, green, blue) "
        f"from 0 to {band_count - 1}, got {bands!r}."
    )
