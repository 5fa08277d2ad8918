"""95% confidence intervals for a mean over independent samples."""

import math
from statistics import NormalDist

from torch import Tensor

Interval = tuple[float, float]

_QUANTILE = 0.975
_Z = NormalDist().inv_cdf(_QUANTILE)


def compute_interval(scores: Tensor, weights: Tensor, is_proportion: bool) -> Interval:
    """Return the interval for the weighted mean of `scores`, or NaNs if it is undefined.

    `is_proportion` states that no score can be outside [0, 1].
    """
    count = len(scores)
    mean = float((scores * weights).sum() / weights.sum())
    # The variance of `mean` as a ratio of two sums, without Bessel's correction.
    variance = float((weights * (scores - mean)).square().sum() / weights.sum() ** 2)
    if is_proportion and (is_binary(scores) or count < 2):
        return _compute_wilson_interval(mean, float(weights.sum() ** 2 / weights.square().sum()))
    if count < 2 or not math.isfinite(variance):
        return math.nan, math.nan
    half_width = _compute_t_quantile(count - 1) * math.sqrt(variance * count / (count - 1))
    if is_proportion and half_width:
        # An image's pixels are correlated, so use the number of Bernoulli trials that gives the
        # same standard error.
        return _compute_wilson_interval(mean, mean * (1 - mean) * (_Z / half_width) ** 2)
    return mean - half_width, mean + half_width


def is_binary(scores: Tensor) -> bool:
    return bool(((scores == 0) | (scores == 1)).all())


def _compute_wilson_interval(proportion: float, trial_count: float) -> Interval:
    """Unlike mean ± z * standard error, this stays in [0, 1] and has a width at 0 and 1."""
    center = proportion * trial_count + _Z**2 / 2
    half_width = _Z * math.sqrt(proportion * (1 - proportion) * trial_count + _Z**2 / 4)
    lower, upper = ((center + sign * half_width) / (trial_count + _Z**2) for sign in (-1, 1))
    return (lower if proportion > 0 else 0.0), (upper if proportion < 1 else 1.0)


def _compute_t_quantile(degrees_of_freedom: int) -> float:
    """Return the `_QUANTILE` of Student's t within 0.2%. SciPy is not a dependency."""
    if degrees_of_freedom == 1:
        return math.tan(math.pi * (_QUANTILE - 0.5))
    if degrees_of_freedom == 2:
        return (2 * _QUANTILE - 1) / math.sqrt(2 * _QUANTILE * (1 - _QUANTILE))
    coefficients = (  # of the Cornish-Fisher expansion in 1 / degrees_of_freedom
        _Z,
        (_Z**3 + _Z) / 4,
        (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96,
        (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384,
        (79 * _Z**9 + 776 * _Z**7 + 1482 * _Z**5 - 1920 * _Z**3 - 945 * _Z) / 92160,
    )
    return sum(value / degrees_of_freedom**power for power, value in enumerate(coefficients))
