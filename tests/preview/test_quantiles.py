"""Quantiles of the RMS noise level."""

import pytest
import torch

from normaug import decoupled_noise
from normaug.preview.quantiles import compute_bin_midpoints, compute_level_quantiles


@pytest.mark.parametrize(
    ("sigma", "norm"),
    [
        (0.1, "max_entropy"),
        (0.1, "chi"),
        (0.1, (3.0, -1.0)),
        ((0.1, 0.3), "chi"),
        ((0.1, 0.3), "fixed"),
    ],
)
def test_level_quantiles_match_sampled_levels(sigma, norm):
    zeros = torch.zeros(40_000, 1, 2, 2)
    _, sampled_levels = decoupled_noise(zeros, sigma, norm, seed=0, return_level=True)
    probabilities = compute_bin_midpoints(8)
    empirical_cdf = (
        sampled_levels.numpy()[:, None] < compute_level_quantiles(sigma, norm, 4, probabilities)
    ).mean(0)
    assert empirical_cdf == pytest.approx(probabilities, abs=0.0125)  # 5 standard errors
