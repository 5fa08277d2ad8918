"""Preview grids of noisy copies of an image, sorted by RMS noise level."""

from normaug.preview.samples import (
    DEFAULT_COUNT,
    DEFAULT_NORMS,
    DEFAULT_SIZE,
    MAX_COUNT,
    sorted_samples,
)

__all__ = ["DEFAULT_COUNT", "DEFAULT_NORMS", "DEFAULT_SIZE", "MAX_COUNT", "sorted_samples"]
