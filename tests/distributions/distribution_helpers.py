"""Constructors and assertions shared by the distribution tests.

The seed is fixed. Monte Carlo checks allow 5 standard errors, and KS tests require p > 1e-6.
"""

import math

import torch
from torch.distributions import AffineTransform, TransformedDistribution

from normaug.distributions import GeneralizedGamma


def to_float64(value):
    return torch.tensor(value, dtype=torch.float64)


def make_generalized_gamma(alpha, beta, eta):
    return GeneralizedGamma(*map(to_float64, (alpha, beta, eta)))


def scale_by_half(distribution):
    """Return `distribution` scaled by 0.5, a wrapper that has no closed forms in `Decoupled`."""
    return TransformedDistribution(distribution, AffineTransform(0.0, 0.5))


def assert_sample_mean(samples, expected):
    """Assert that the mean of `samples` on axis 0 is within 5 standard errors of `expected`."""
    error = (samples.mean(0) - expected).abs()
    assert (error <= 5 * samples.std(0) / math.sqrt(len(samples))).all()
