"""Quantiles of the RMS noise level, which the rows of a preview display."""

import numpy as np
import torch

from normaug.core.validation import Sigma
from normaug.distributions.matched_norm import MatchedNorm
from normaug.sampling.parameters import Norm

_FACTOR_QUANTILE_COUNT = 512  # per factor, when the level is a random sigma times a random norm


def compute_bin_midpoints(bin_count: int) -> np.ndarray:
    """Return the midpoints of `bin_count` equal bins of the interval [0, 1]."""
    return (np.arange(bin_count) + 0.5) / bin_count


def compute_level_quantiles(
    sigma: Sigma, norm: Norm, n: int, probabilities: np.ndarray
) -> np.ndarray:
    """Return the quantiles at `probabilities` of the RMS level of `n`-dimensional noise.

    `norm` is the norm distribution. A tuple `sigma` is the range of a uniform distribution.
    """
    if isinstance(sigma, tuple):
        sigma_min, sigma_max = sigma
        midpoints = compute_bin_midpoints(_FACTOR_QUANTILE_COUNT)
        sigmas = sigma_min + (sigma_max - sigma_min) * midpoints
        levels = np.outer(sigmas, compute_level_quantiles(1.0, norm, n, midpoints))
        # The "hazen" method also treats the sorted values as bin midpoints.
        return np.quantile(levels, probabilities, method="hazen")
    if norm == "fixed":
        return np.full(len(probabilities), sigma)
    norm_quantiles = MatchedNorm(norm, n, 1.0).icdf(torch.from_numpy(probabilities))
    return sigma * norm_quantiles.numpy() / n**0.5
