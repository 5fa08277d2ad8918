"""The formula and derivative of each noise type, written once for Numba, Triton and torch.

To add a type, write its formula and list it in `NOISE_TYPES`. A formula takes:

    clean       the input value, in input units
    origin      the minimum of the value range, so that u = (clean - origin) / width
    width       the width of the value range
    level       the RMS error at u = 1, as a fraction of `width`
    z, z2       independent standard normal values; `z2` needs `normal_count=2`
    read_noise  the option of that name

It returns the noisy value in input units, and its derivative with respect to `clean`. It may use
arithmetic, `<`, `>`, `&`, `|`, numeric literals, the other functions here, and `xp.where` (with at
least one non-literal branch), `abs`, `sqrt`, `floor`, `exp2` and `log2`.
"""

# mypy: disable-error-code="no-untyped-def"
# Triton would read annotations as its own types, so the functions that it compiles have none.

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as xp  # `bind_formulas` replaces it with torch, Triton or the SIMD functions

from normaug.sampling.binding import bind_module


def apply_additive(clean, origin, width, level, z, z2, read_noise):
    """u + level * z"""
    return multiply_add(level * width, z, clean), 1.0


def apply_speckle(clean, origin, width, level, z, z2, read_noise):
    """u + level * u * z"""
    return multiply_add(level * z, clean - origin, clean), 1 + level * z


def apply_rician(clean, origin, width, level, z, z2, read_noise):
    """sqrt((u + level * z) ** 2 + (level * z2) ** 2)"""
    u = (clean - origin) * (1 / width)
    real = multiply_add(level, z, u)
    imaginary = level * z2
    magnitude = xp.sqrt(real * real + imaginary * imaginary)
    magnitude = xp.where(u < -0.5 - 8 * level, real, magnitude)  # a no-data value keeps its sign
    return multiply_add(magnitude, width, origin), real / (magnitude + 1e-30)


def apply_impulse(clean, origin, width, level, z, z2, read_noise):
    """0 with probability level ** 2, 1 with the same probability, and otherwise u"""
    is_replaced = xp.abs(z) > invert_normal_tail(level * level)
    replacement = xp.where(z > 0, origin + width, origin)
    return xp.where(is_replaced, replacement, clean), xp.where(is_replaced, 0 * z, 1.0)


def apply_shot(clean, origin, width, level, z, z2, read_noise):
    """level ** 2 * Poisson(u / level ** 2) + read_noise * level * z2"""
    gain = xp.where(level > 1e-10, level * level, 1e-20) * width  # the floor keeps `rate` finite
    rate = (clean - origin) * (1 / gain)
    has_photons = rate > 0
    photon_count = compute_poisson_quantile(xp.where(has_photons, rate, 0.0), z)
    signal = xp.where(has_photons, multiply_add(photon_count, gain, origin), clean)
    return multiply_add(read_noise * level * width, z2, signal), 1.0


def compute_poisson_quantile(rate, z):
    """Return the Poisson(`rate`) count at the quantile of the standard normal value `z`.

    Its distribution is within 0.001 of the exact one in total variation.
    """
    count = 0 * z * rate
    if reduce_any(rate > 8):
        # An asymptotic expansion (Giles 2016). Its error is 0.0008 at a rate of 8, and then falls.
        root = xp.sqrt(rate)
        square = z * z
        correction = (1 / 3 + square * (1 / 6)) - z * (1 / 36 + square * (1 / 72)) / root
        count = xp.floor(rate + multiply_add(root, z, correction))
        count = xp.where(count > 0, count, 0.0)
    is_small = rate < 8.001
    if reduce_any(is_small):
        count = xp.where(is_small, invert_poisson_cdf(xp.where(is_small, rate, 0.0), z), count)
    return count


def invert_poisson_cdf(rate, z):
    """Count the terms of the Poisson(`rate`) CDF below the quantile of `z`, for rates up to 8."""
    tail = compute_normal_tail(xp.abs(z))
    # The quantile stays below the rounding error of the summed terms, so that the loop ends.
    quantile = xp.where(z > 0, 0.999998 - tail, tail)
    term = xp.exp2(rate * -1.4426950408889634)  # exp(-rate)
    remainder = quantile - term
    count = 0 * remainder
    index, coefficient = 0.0, -1.0  # `term` is exp(-rate) * rate ** index; this is -1 / index!
    while reduce_any(remainder > 0) & (index < 32):
        for _ in range(8):  # several terms for each reduction, which is slow
            index += 1.0
            coefficient *= 1 / index
            count += xp.where(remainder > 0, 1.0, 0 * z)
            term = term * rate
            remainder = multiply_add(coefficient, term, remainder)
    return count


def compute_normal_tail(x):
    """Return P(Z > `x`) for `x` >= 0, within 1e-6, and within 0.01% of its value up to `x` = 7."""
    # A minimax fit of its base-2 logarithm. Estrin's scheme has a lower latency than Horner's.
    square = x * x
    low = multiply_add(
        multiply_add(x, -0.0537244447, -0.458647077),
        square,
        multiply_add(x, -1.15120107, -0.999997378),
    )
    high = multiply_add(
        multiply_add(x, -1.56963008e-06, 5.6381689e-05),
        square,
        multiply_add(x, -0.000891699262, 0.00837096875),
    )
    return xp.exp2(multiply_add(high, square * square, low))


def invert_normal_tail(probability):
    """Return the x at which P(Z > x) is `probability`, within 0.01%, or -1 from 0.5 upward."""
    t = xp.sqrt(xp.abs(xp.log2(probability + 1e-30)))
    r = 1 / t
    # A minimax fit of x / t, for probabilities down to 1e-12.
    ratio = -2.33630632 + r * (1.35846984 - r * 0.344350525)
    ratio = 1.18114772 + r * (-0.128438116 + r * (-2.19665763 + r * (2.46605722 + r * ratio)))
    return xp.where(probability < 0.5, ratio * t, -1.0)


def multiply_add(left, right, addend):
    """Triton replaces this with `tl.fma`, as it is compiled without automatic fusion."""
    return left * right + addend


def reduce_any(condition):
    """Return False only if no element of `condition` is true. Each backend replaces this."""
    return xp.any(condition)


class NoiseType(NamedTuple):
    formula: Callable[..., Any]
    normal_count: int = 1
    has_exact_norm: bool = False  # `z` is rescaled to a mean square of exactly 1 in each sample
    uses_read_noise: bool = False  # a nonzero `read_noise` needs `z2`
    writes_bounds: bool = False  # the output includes the bounds of the range, even unclipped
    needs_nonnegative: bool = False  # the formula has no meaning for u < 0


NOISE_TYPES = {
    "additive": NoiseType(apply_additive, has_exact_norm=True),
    "shot": NoiseType(apply_shot, uses_read_noise=True, needs_nonnegative=True),
    "speckle": NoiseType(apply_speckle),
    "rician": NoiseType(apply_rician, normal_count=2, needs_nonnegative=True),
    "impulse": NoiseType(apply_impulse, writes_bounds=True),
}


def bind_formulas(jit: Callable[[Any], Any], **replacements: object) -> dict[str, Any]:
    """Return each type's formula for a backend, which supplies `jit`, `xp` and `reduce_any`."""
    namespace = bind_module(sys.modules[__name__], jit, **replacements)
    return {name: namespace[each.formula.__name__] for name, each in NOISE_TYPES.items()}
