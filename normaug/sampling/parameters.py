"""Shape parameters of the norm's distributions, and their scale at matched variance."""

import math
from typing import Any, NamedTuple

Number = Any  # a float, or a tensor with `xp=torch`
Norm = str | tuple[float, float]

NAMES = ("max_entropy", "gamma_distance", "chi", "fixed")
# The expansion of the maximum-entropy eta - pi² n / 3 in powers of 1 / n.
_ETA_SERIES = (-2.008880780158966, 0.6381207298473196, 0.21853434460000104)
_SERIES_MIN_DIMENSION = 2000


class LevelDistribution(NamedTuple):
    """The distribution of the level r / sqrt(n) at sigma 1, as the sampler takes it."""

    alpha: float
    power: float  # 1 / eta; 0 makes a point mass
    log_scale: float


def compute_level_distribution(norm: Norm, n: int) -> LevelDistribution:
    """Return the distribution `norm` in `n` dimensions, scaled to a mean square of 1."""
    if norm == "fixed":
        return LevelDistribution(1.0, 0.0, 0.0)
    alpha, eta = get_shape_parameters(norm, n)
    if alpha < 10:  # lgamma is small here, so the difference does not cancel
        log_mean_square = math.lgamma(alpha + 2 / eta) - math.lgamma(alpha)
    else:
        log_mean_square = compute_log_gamma_ratio(alpha, 2 / eta)
    return LevelDistribution(alpha, 1 / eta, -log_mean_square / 2)


def compute_mean_level(alpha: float, eta: float) -> float:
    """Return the mean level of the shape (`alpha`, `eta`) at sigma 1.

    Its square is roughly the fraction of samples that carry the variance.
    """
    return math.exp(
        compute_log_gamma_ratio(alpha, 1 / eta) - compute_log_gamma_ratio(alpha, 2 / eta) / 2
    )


def get_shape_parameters(norm: Norm, n: int) -> tuple[float, float]:
    """Return (alpha, eta) of the generalized gamma `norm` in `n` dimensions."""
    if not isinstance(norm, str):
        return norm
    if norm == "max_entropy":
        eta = compute_max_entropy_eta(n)
        return 1 / eta, eta
    return {"gamma_distance": (0.5, 2.0), "chi": (n / 2, 2.0)}[norm]


def compute_max_entropy_eta(n: int) -> float:
    """Return the eta at which the shape (1 / eta, eta) has maximum entropy in `n` dimensions.

    The entropy is too flat to maximize in float64. Its derivative vanishes at the fixed point
    of the map below, which is a contraction and has no cancellation (see docs/mathematics.md).
    """
    if n >= _SERIES_MIN_DIMENSION:  # the same value to 1e-13, in a fiftieth of the time
        return math.pi**2 * n / 3 + _ETA_SERIES[0] + (_ETA_SERIES[1] + _ETA_SERIES[2] / n) / n
    eta, previous = math.pi**2 * n / 3 - 2, 0.0
    while abs(eta - previous) > 1e-13 * eta:
        previous, argument = eta, 1 / eta
        eta = 3 * n * _sum_reciprocals(2 * argument, argument) - (n - 1) * _sum_reciprocals(
            argument, 0.0
        )
    return eta


def _sum_reciprocals(shift: float, gap: float) -> float:
    """Sum 1 / ((k + shift)² - gap²) over k >= 1, as 24 terms and an Euler-Maclaurin tail."""
    squared_gap, x = gap * gap, 24.5 + shift
    tail = (
        1 / x
        + (squared_gap / 3 - 1 / 12) / x**3
        + (squared_gap * squared_gap / 5 - squared_gap / 6 + 7 / 240) / x**5
    )
    return sum(1 / ((k + shift) ** 2 - squared_gap) for k in range(1, 25)) + tail


def compute_log_gamma_ratio(argument: Number, step: Number, xp: Any = math) -> Number:
    """Return log(Gamma(argument + step) / Gamma(argument)), with no cancellation of lgammas."""
    # Gamma's recurrence moves both arguments to where Stirling's series has converged.
    recurrence = sum(xp.log1p(step / (argument + k)) for k in range(10))
    x = argument + 10
    leading = (x - 0.5) * xp.log1p(step / x) + step * (xp.log(x + step) - 1)
    return (
        leading + compute_stirling_remainder(x + step) - compute_stirling_remainder(x) - recurrence
    )


def compute_stirling_remainder(x: Number) -> Number:
    """Return lgamma(x) - ((x - 1/2) log x - x + log(2 pi) / 2), to 2e-14 for x >= 10."""
    y = 1 / (x * x)
    return (1 / 12 - y * (1 / 360 - y * (1 / 1260 - y * (1 / 1680 - y / 1188)))) / x
