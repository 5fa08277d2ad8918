"""Infers the value range of image data, and scales that range to 8 bits."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

SAMPLE_SIZE = 2**20  # the number of values from which the range of an image or dataset is inferred

_FLOAT_MAXES = (1, 255)
_INTEGER_MAXES = tuple(2**bits - 1 for bits in (1, 8, 10, 12, 14, 16))


class Scale(NamedTuple):
    """A value range, which `to_bytes` maps linearly to 0 to 255."""

    range_min: float
    range_max: float

    def __str__(self) -> str:
        return f"{self.range_min:g} to {self.range_max:g}"

    def to_bytes(self, values: np.ndarray) -> np.ndarray:
        """Scale `values` to uint8. Out-of-range values are clipped, and NaN becomes 0."""
        scaled = values.astype(np.result_type(values, np.float32))
        scaled.clip(self.range_min, self.range_max, out=scaled)
        scaled -= self.range_min
        scaled *= 255 / (self.range_max - self.range_min)
        scaled[np.isnan(scaled)] = 0
        return np.rint(scaled, out=scaled).astype(np.uint8)


def sample_values(values: np.ndarray, size: int = SAMPLE_SIZE) -> np.ndarray:
    """Return a deterministic subsample of `size` elements of `values`, plus the min and max.

    If `values` has at most `size` elements, return all of them, flattened.
    """
    if values.dtype.kind not in "biuf":
        raise ValueError(f"image must have an integer or floating-point dtype, got {values.dtype}")
    if values.size <= size:
        return values.flatten()
    # A golden-ratio sequence is aperiodic, so it does not alias with rows or channels.
    indices = np.arange(size) * (5**0.5 - 1) / 2 % 1 * values.size
    extrema = [np.fmin.reduce(values, axis=None), np.fmax.reduce(values, axis=None)]
    return np.append(values.flat[indices.astype(np.int64)], extrema)


def find_scale(samples: Sequence[np.ndarray]) -> Scale:
    """Return one range for all `samples`: a standard range that fits, or their min-max range.

    Non-finite values and outliers are ignored.
    """
    values = np.concatenate(samples)
    is_float = values.dtype.kind == "f"
    unique_values = np.unique(values[np.isfinite(values)]).astype(np.float64)
    if not unique_values.size:
        return Scale(0, 1)
    unique_values = _remove_outliers(unique_values)
    min_value, max_value = float(unique_values[0]), float(unique_values[-1])
    for range_max in _FLOAT_MAXES if is_float else _INTEGER_MAXES:
        tolerance = range_max / 10 if is_float else 0  # resampling filters overshoot the range
        is_outside = (unique_values < -tolerance) | (unique_values > range_max + tolerance)
        is_zero_centered = min_value < -max_value / 2
        if np.count_nonzero(is_outside) > len(unique_values) // 100 or is_zero_centered:
            continue
        is_underexposed = range_max > 1 and max_value < range_max / 4
        is_low_contrast = max_value - min_value < range_max / 16
        if min_value == max_value or not (is_underexposed or is_low_contrast):
            return Scale(0, range_max)
    if min_value == max_value:
        return Scale(min(min_value, 0), max(max_value, 0))
    return Scale(min_value, max_value)


def find_display_scale(values: np.ndarray) -> Scale:
    """Return a range for displaying the image `values`.

    This is the result of `find_scale`, unless over 95% of the foreground lies in its lowest eighth.
    Then the range is narrowed to those values, and the highlights are clipped.
    """
    if values.dtype == np.uint8:
        return Scale(0, 255)
    sample = sample_values(values)
    range_min, range_max = scale = find_scale([sample])
    sample = sample[(sample >= range_min) & (sample <= range_max)].astype(np.float64)
    # Exclude the constant background (the minimum), or sparse line art would be saturated.
    foreground = sample[sample > sample.min(initial=range_max)]
    low_values = foreground[foreground < range_min + (range_max - range_min) / 8]
    if low_values.size > 0.95 * foreground.size:
        return Scale(float(sample.min()), float(np.quantile(low_values, 0.99, method="lower")))
    return scale


def get_alpha_max(alpha: np.ndarray) -> float:
    """Return the value of `alpha` that means opaque."""
    max_value = round(float(np.nan_to_num(alpha, posinf=0).max()))
    # uint16 also stores smaller bit depths, which are detectable only from an opaque pixel.
    if alpha.dtype == np.uint8 or (alpha.dtype == np.uint16 and max_value not in _INTEGER_MAXES):
        return np.iinfo(alpha.dtype).max
    return next((limit for limit in _INTEGER_MAXES if max_value <= limit), max_value)


def _remove_outliers(unique_values: np.ndarray) -> np.ndarray:
    """Remove hot pixels and no-data sentinels, such as -9999, from sorted `unique_values`.

    Each value counts once, so a sentinel that fills half of the image is still one outlier.
    """
    # Find the narrowest interval that contains about 99% of the values, and always over half.
    value_count = len(unique_values)
    inlier_count = max(value_count - max(2, value_count // 100), value_count // 2 + 1)
    widths = unique_values[inlier_count - 1 :] - unique_values[: value_count - inlier_count + 1]
    start_index = widths.argmin()
    start, width = unique_values[start_index], widths[start_index]
    # With under 100 values the interval is a poor estimate, so widen the margin around it.
    margin = width * max(1, 100 / inlier_count)
    is_inlier = (unique_values >= start - margin) & (unique_values <= start + width + margin)
    return unique_values[is_inlier]
