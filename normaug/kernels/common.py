"""Formulas that all kernels use. They take scalars, SIMD vectors, or torch or Triton tensors."""

# mypy: disable-error-code="no-untyped-def"
# Triton would read annotations as its own types, so the functions that it compiles have none.

import numpy as xp  # `bind_backend` replaces it with torch, Triton or SIMD

# Adding this rounds a small float32 to an integer, which ends up in the lowest bits.
ROUNDING_OFFSET = 1.5 * 2**23

# A sample's key seeds an independent random stream for each of these indices.
BERNOULLI_STREAM, LEVEL_STREAM, BLOCK_ENERGY_STREAM, DIRECTION_STREAM = range(4)
SIGMA_STREAM, PHASE_STREAM, SECOND_NORMAL_STREAM = range(4, 7)


def compute_auto_bounds(clean, range_min, range_max, width, dtype_min, dtype_max):
    """Return the lower and upper bound that `clip="auto"` sets on the noisy version of `clean`.

    A value within 0.5 * `width` of the range, which covers bicubic overshoot, is bounded by the
    range. Any other is bounded by the dtype. The bounds always include `clean` itself.
    """
    center = 0.5 * range_min + 0.5 * range_max
    is_near = xp.abs(clean - center) <= range_max - center + 0.5 * width
    lower = xp.minimum(clean, xp.where(is_near, range_min, dtype_min))
    upper = xp.maximum(clean, xp.where(is_near, range_max, dtype_max))
    return lower, upper


def clip_derivative(derivative, noisy, clipped, range_min, range_max):
    """Return the `derivative` of `noisy` after clipping has turned it into `clipped`.

    It is 0 at a bound of the range. A value clamped outside the range equals the input, and has 1.
    """
    is_clamped = (noisy < clipped) | (noisy > clipped)
    is_outside = (clipped < range_min) | (clipped > range_max)
    return xp.where(is_clamped, xp.where(is_outside, 1.0, 0 * clipped), derivative)


def compute_range_terms(values, outlier_min, outlier_max):
    """Return four terms for `is_range_invalid`, of finite `values`. Each is 0 for a value of 0."""
    is_outlier = (values < outlier_min) | (values > outlier_max)
    # Its sum is positive for zero-mean data, and negative for a dark image with unclipped noise.
    imbalance = xp.where(values < 0, 0 - values, -0.7 * xp.where(values > 1, 1, values))
    return is_outlier, values < 0, values > 0, xp.where(is_outlier, 0, imbalance)


def is_range_invalid(sums, max_outlier_percent, tests_sign):
    """Return whether a sample is clearly not in [0, 1].

    `sums` has the number of its finite values, and the sum of each of `compute_range_terms`.
    It is if it has too many outliers or, with `tests_sign`, if it is signed data: either
    zero-mean or clearly negative. A crop that holds only the ringing of a resize is neither.
    """
    finite_count, outlier_count, negative_count, positive_count, imbalance = sums
    has_both_signs = (3 * negative_count > finite_count) & (3 * positive_count > finite_count)
    is_zero_mean = has_both_signs & (imbalance > 0.001 * finite_count)
    is_signed = is_zero_mean | (imbalance > 0.1 * finite_count)
    return (100 * outlier_count > max_outlier_percent * finite_count) | (is_signed & tests_sign)


def compute_grid_size(pixel_count, grain):
    """Return the number of low-resolution cells that upsample to `pixel_count` by `grain`."""
    return int((pixel_count - 1) / grain) + 3


def compute_upsampling_weights(position):
    """Return the grid cell to the left of `position`, its weight, and that of the next cell.

    These are linear interpolation weights, scaled so that their squares sum to 1. Otherwise
    the variance would dip between cells, and the grid would be visible.
    """
    cell = xp.floor(position)
    right_weight = position - cell
    left_weight = 1 - right_weight
    norm = xp.sqrt(left_weight * left_weight + right_weight * right_weight)
    return cell, left_weight / norm, right_weight / norm
