"""Each noise type has its exact distribution, on every kernel.

Every statistical assertion has a false-alarm rate of at most 1e-6, so the file has one below 1e-3.
"""

import numpy as np
import pytest
import torch
from scipy import stats

from normaug import decoupled_noise

pytestmark = pytest.mark.usefixtures("kernel")

SIGNIFICANCE = 1e-6
VALUE_COUNT = 200_000


def sample_outputs(noise_type, u, level, shape=(1, 400, 500), **options):
    image = torch.full(shape, float(u))
    noisy = decoupled_noise(
        image, level, "fixed", noise_type=noise_type, clip=False, seed=1, **options
    )
    return noisy.double().numpy()


def matches_cdf(values, cdf):
    return stats.kstest(values.ravel(), cdf).pvalue > SIGNIFICANCE


def matches_counts(counts, distribution):
    """Run a chi-squared test of integer `counts` on up to 50 bins of similar probability."""
    edges = np.unique(distribution.ppf(np.r_[np.linspace(0.02, 0.98, 49), 0.999]))
    expected = np.diff(distribution.cdf(edges), prepend=0, append=1) * counts.size
    observed = np.bincount(np.searchsorted(edges, counts.ravel()), minlength=len(expected))
    return stats.chisquare(observed, expected).pvalue > SIGNIFICANCE


@pytest.mark.parametrize("rate", [0.01, 0.3, 1, 4, 7.99, 8, 12, 100, 1e4, 1e6])
def test_shot_noise_is_poisson(rate):
    level = 2.0**-10  # a power of 2, so that the counts are exact
    counts = sample_outputs("shot", rate * level**2, level) / level**2
    assert np.abs(counts - counts.round()).max() <= 2e-6 * counts.max()
    assert matches_counts(counts.round(), stats.poisson(rate))
    assert not matches_counts(counts.round(), stats.poisson(rate + 0.05 * rate**0.5))
    assert counts.max() <= stats.poisson(rate).isf(SIGNIFICANCE / VALUE_COUNT)


@pytest.mark.parametrize("rate", [1, 30])
def test_the_poisson_test_rejects_a_rounded_gaussian(rate):
    counts = sample_outputs("additive", rate, rate**0.5).round().clip(0)
    assert not matches_counts(counts, stats.poisson(rate))


@pytest.mark.parametrize("u", [0.02, 0.5])
def test_read_noise_adds_an_independent_gaussian(u):
    def make_cdf(read_noise):
        counts = np.arange(60)
        weights = stats.poisson(u / 0.04).pmf(counts)
        return lambda x: stats.norm.cdf(x[:, None], 0.04 * counts, 0.2 * read_noise) @ weights

    values = sample_outputs("shot", u, 0.2, (1, 200, 500), read_noise=0.5)
    assert matches_cdf(values, make_cdf(0.5))
    assert not matches_cdf(values, make_cdf(0.7))


def test_a_negative_value_gets_only_read_noise():
    assert (sample_outputs("shot", -0.25, 0.2, (1, 8, 8), value_range=(0, 1)) == -0.25).all()
    values = sample_outputs("shot", -0.25, 0.2, read_noise=0.5, value_range=(0, 1))
    assert matches_cdf(values, stats.norm(-0.25, 0.1).cdf)


@pytest.mark.parametrize("level", [1e-30, 1e-12, 1e-6])
def test_shot_noise_vanishes_with_the_level(level):
    assert np.abs(sample_outputs("shot", 0.5, level, (1, 8, 8)) - 0.5).max() < 5 * level + 2e-7


@pytest.mark.parametrize("u", [0.1, 1])
def test_speckle_is_proportional_to_the_value(u):
    values = sample_outputs("speckle", u, 0.2)
    assert matches_cdf(values, stats.norm(u, 0.2 * u).cdf)
    assert not matches_cdf(values, stats.norm(u, 0.21 * u).cdf)


@pytest.mark.parametrize("u", [0, 0.1, 0.9])
def test_rician_noise_has_the_rice_distribution(u):
    values = sample_outputs("rician", u, 0.2)
    assert matches_cdf(values, stats.rice(u / 0.2, scale=0.2).cdf)
    assert not matches_cdf(values, stats.foldnorm(u / 0.2, scale=0.2).cdf)


@pytest.mark.parametrize("level", [0.03, 0.2, 0.7, 1])
def test_impulse_noise_replaces_values_with_probability_level_squared(level):
    values = sample_outputs("impulse", 0.25, level)
    assert set(np.unique(values)) <= {0, 0.25, 1}
    probability = min(level**2, 0.5)
    for replacement in (0, 1):
        count = int((values == replacement).sum())
        assert stats.binomtest(count, VALUE_COUNT, probability).pvalue > SIGNIFICANCE
        assert stats.binomtest(count, VALUE_COUNT, probability / 2).pvalue < SIGNIFICANCE


@pytest.mark.parametrize("options", [{}, {"grain": 2.5}, {"monochrome": True}])
def test_the_distribution_holds_in_tiny_samples_and_with_correlation(options):
    """One value from each sample is independent of the others, and shows any normalization."""
    values = sample_outputs("rician", 0.1, 0.2, (20_000, 2, 2, 2), **options)
    assert matches_cdf(values[:, 1, 0, 1], stats.rice(0.5, scale=0.2).cdf)


@pytest.mark.parametrize("noise_type", ["shot", "speckle"])
def test_the_returned_level_is_the_rms_error_at_the_maximum(noise_type):
    image = torch.ones(8, 1, 200, 200)
    noisy, level = decoupled_noise(
        image, noise_type=noise_type, clip=False, seed=1, return_level=True
    )
    measured = (noisy - image).square().mean((1, 2, 3)).sqrt()
    assert level.std() > 0.01
    torch.testing.assert_close(measured, level, rtol=0.02, atol=0)  # 5.6 standard deviations
