"""Numerically stable formulas for G ~ Gamma(alpha, 1), with `alpha` from 1e-10 to 1e9.

The standard formulas underflow for small `alpha`, and lose precision to cancellation for large.
"""

import math

import torch
from torch import Tensor

from normaug.sampling.parameters import compute_log_gamma_ratio, compute_stirling_remainder

_MAX_EXP_ARGUMENT = 700.0  # exp(700) still fits in float64
_SERIES_MIN_ALPHA = 100.0  # asymptotic series are used above this alpha
# For log x below this, P(G < x) equals x ** alpha / Gamma(alpha + 1) to float64 precision.
_SMALL_LOG_X = -40.0


def compute_peak_log_density(alpha: Tensor) -> Tensor:
    """Return the log density of log G at its mode: alpha log alpha - alpha - lgamma(alpha)."""
    series_alpha = alpha.clamp_min(_SERIES_MIN_ALPHA)
    series = (series_alpha / (2 * math.pi)).log() / 2 - compute_stirling_remainder(series_alpha)
    return series.where(alpha > _SERIES_MIN_ALPHA, alpha * (alpha.log() - 1) - alpha.lgamma())


def compute_log_density_of_log(alpha: Tensor, log_x: Tensor) -> Tensor:
    """Return the log density of log G at `log_x`, relative to its peak to avoid cancellation."""
    offset = log_x - alpha.log()
    # An overflow at one element would make the gradients of shared parameters NaN.
    clamped = offset.clamp_max(_MAX_EXP_ARGUMENT)
    log_density = compute_peak_log_density(alpha) - alpha * (clamped.expm1() - clamped)
    return log_density.masked_fill(offset > _MAX_EXP_ARGUMENT, -math.inf)


def compute_digamma_gap(alpha: Tensor) -> Tensor:
    """Return log(alpha) - digamma(alpha), which equals log E[G] - E[log G]."""
    x = 1 / alpha.clamp_min(_SERIES_MIN_ALPHA)
    series = x / 2 + x**2 / 12 - x**4 / 120 + x**6 / 252
    return series.where(alpha > _SERIES_MIN_ALPHA, alpha.log() - alpha.digamma())


def compute_log_moment(alpha: Tensor, order: Tensor) -> tuple[Tensor, Tensor]:
    """Return log E[G ** order] and a mask of finite moments. The others are 0, to avoid NaN."""
    is_finite = alpha + order > 0
    return compute_log_gamma_ratio(alpha, order.where(is_finite, 0), torch), is_finite


def compute_jensen_gap(alpha: Tensor, order: Tensor) -> Tensor:
    """Return log E[G ** order] - E[log(G ** order)], or 0 where the moment is infinite."""
    taylor_gap = order**2 * (alpha.polygamma(1) / 2 + order * alpha.polygamma(2) / 6)
    log_moment, is_finite = compute_log_moment(alpha, order)
    direct_gap = (log_moment - order * alpha.digamma()).where(is_finite, 0)
    return taylor_gap.where(order.abs() < 1e-4 * alpha, direct_gap)


def compute_tail_probabilities(alpha: Tensor, log_x: Tensor) -> tuple[Tensor, Tensor]:
    """Return P(G < x) and P(G > x) for x = exp(`log_x`), each accurate when close to 0."""
    is_small, x = log_x < _SMALL_LOG_X, log_x.clamp(_SMALL_LOG_X, _MAX_EXP_ARGUMENT).exp()
    log_lower = alpha * log_x.clamp_max(0) - (alpha + 1).lgamma()
    lower = log_lower.exp().where(is_small, torch.special.gammainc(alpha, x))
    upper = (-log_lower.expm1()).where(is_small, torch.special.gammaincc(alpha, x))
    return lower, upper


def compute_log_quantile(alpha: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    """Return log x such that P(G < x) = `lower` and P(G > x) = `upper`.

    `lower` and `upper` sum to 1. The smaller one is used, since it has more significant digits.
    """
    uses_lower = lower < upper

    def compute_residual(log_x: Tensor) -> Tensor:
        actual_lower, actual_upper = compute_tail_probabilities(alpha, log_x)
        return (actual_lower - lower).where(uses_lower, upper - actual_upper)

    with torch.no_grad():
        # Bisect. The initial `high` exceeds the log quantile of every float64 probability.
        low, high = torch.full_like(lower, _SMALL_LOG_X), (2 * alpha + 2000).log()
        for _ in range(60):
            midpoint = (low + high) / 2
            is_above_root = compute_residual(midpoint) > 0
            low, high = low.where(is_above_root, midpoint), midpoint.where(is_above_root, high)
        derivative = compute_log_density_of_log(alpha, high).clamp_min(-_MAX_EXP_ARGUMENT).exp()
    # A Newton step of length 0 keeps the value of the root and attaches its implicit gradient.
    residual = compute_residual(high)
    root = high - (residual - residual.detach()) / derivative

    log_lower = lower.where(uses_lower, 1).log() + (-upper.where(~uses_lower, 0)).log1p()
    asymptotic_root = (log_lower + (alpha + 1).lgamma()) / alpha
    return asymptotic_root.where(asymptotic_root < _SMALL_LOG_X, root)
