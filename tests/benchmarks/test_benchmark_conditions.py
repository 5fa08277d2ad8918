"""Each condition adds the noise that its name specifies.

Seeds are fixed, and each tolerance is about 5 standard errors: a false-positive rate below 1 in
100,000.
"""

import math

import numpy as np
import pytest
import scipy.stats
import torch
from harness.training import conditions

IMAGE_COUNT = 20_000


def sample_levels(name, overall_sigma=0.2, image_count=IMAGE_COUNT, size=8):
    rng = np.random.default_rng(0)
    noise = conditions.add_training_noise(
        torch.zeros(image_count, 1, size, size), name, overall_sigma, rng
    )
    return noise.square().mean((1, 2, 3)).sqrt().double().numpy()


@pytest.mark.parametrize(
    "name", [*conditions.NOISY_CONDITION_NAMES, "chi,p=0.4", "alpha=2,eta=3,p=0.6"]
)
def test_scaled_conditions_have_equal_variance(name):
    assert np.mean(sample_levels(name) ** 2) == pytest.approx(0.04, rel=0.05)


def test_uniform_sigma_levels_are_uniformly_distributed():
    uniform = scipy.stats.uniform(0, math.sqrt(3) * 0.2).cdf
    assert (
        scipy.stats.kstest(
            sample_levels("uniform_sigma", image_count=1000, size=64), uniform
        ).pvalue
        > 1e-5
    )
    assert (
        scipy.stats.kstest(sample_levels("chi", image_count=1000, size=64), uniform).pvalue < 1e-50
    )


@pytest.mark.parametrize(
    ("name", "p", "sigma"),
    [
        ("half_clean", 0.5, 0.2 * math.sqrt(2)),
        ("half_clean,sigma=0.1", 0.5, 0.1),
        ("chi,sigma=0.1,p=0.25", 0.25, 0.1),
        ("uniform_sigma,p=0.25,sigma=0.1", 0.25, 0.1),
    ],
)
def test_sigma_applies_to_the_selected_images(name, p, sigma):
    levels = sample_levels(name)
    assert np.mean(levels > 0) == pytest.approx(p, abs=0.018)
    assert math.sqrt(np.mean(levels[levels > 0] ** 2)) == pytest.approx(sigma, rel=0.035)
    assert conditions.compute_overall_sigma(name, 0.2) == pytest.approx(
        sigma * math.sqrt(p), abs=1e-6
    )


def test_alpha_and_eta_parameterize_the_generalized_gamma():
    scale = 0.1 / math.sqrt(scipy.stats.gengamma(0.7, 3).moment(2))
    expected_cdf = scipy.stats.gengamma(0.7, 3, scale=scale).cdf
    assert (
        scipy.stats.kstest(sample_levels("alpha=0.7,eta=3,sigma=0.1"), expected_cdf).pvalue > 1e-5
    )
    assert (
        scipy.stats.kstest(sample_levels("alpha=3,eta=0.7,sigma=0.1"), expected_cdf).pvalue < 1e-50
    )


def test_joined_components_use_independent_p_sigma_and_monochrome():
    name = "chi,sigma=0.1,p=0.3,monochrome+chi,sigma=0.2,p=0.1"
    noise = conditions.add_training_noise(
        torch.zeros(IMAGE_COUNT, 3, 4, 4), name, 1, np.random.default_rng(0)
    )
    is_noisy = noise.flatten(1).any(1)
    has_color_noise = (noise != noise[:, :1]).flatten(1).any(1)
    has_monochrome_noise = is_noisy & ~has_color_noise
    assert has_color_noise.double().mean() == pytest.approx(0.1, abs=0.011)
    assert has_monochrome_noise.double().mean() == pytest.approx(0.3 * 0.9, abs=0.016)
    assert noise[has_monochrome_noise].std() == pytest.approx(0.1, rel=0.013)
    assert noise.std() == pytest.approx(conditions.compute_overall_sigma(name, 1), rel=0.04)


def test_grain_range_gives_each_image_its_own_correlation():
    def compute_correlations(name):
        noise = conditions.add_training_noise(
            torch.zeros(100, 1, 64, 64), name, 0.1, np.random.default_rng(0)
        )
        return (noise[..., 1:] * noise[..., :-1]).mean((1, 2, 3)) / noise.var((1, 2, 3))

    assert compute_correlations("chi").abs().max() < 0.1
    assert compute_correlations("chi,grain=4").min() > 0.8
    varying = compute_correlations("chi,grain=1-4")
    assert varying.min() < 0.5
    assert varying.max() > 0.8


def test_each_image_draws_a_noise_type_and_accepts_earlier_noise():
    black, rng = torch.zeros(2000, 1, 8, 8), np.random.default_rng(0)
    noise = conditions.add_training_noise(black, "chi,noise_type=additive-speckle", 0.1, rng)
    assert noise.flatten(1).any(1).double().mean() == pytest.approx(0.5, abs=0.056)
    name = "chi,sigma=0.3+chi,sigma=0.1,noise_type=shot"
    assert conditions.add_training_noise(black, name, 0.1, rng).min() == 0


def test_sort_key_orders_all_condition_forms():
    names = [
        *("max_entropy", "max_entropy,sigma=0.1", "max_entropy,sigma=0.1+chi,sigma=0.1"),
        *("max_entropy,monochrome", "chi", "half_clean", "alpha=1e+2,eta=2", "none"),
    ]
    reversed_names = names[::-1]
    assert sorted(reversed_names, key=conditions.get_sort_key) == names


def test_small_p_allows_sigma_above_1():
    assert sample_levels("chi,p=0.1", overall_sigma=0.5, image_count=200).max() > 1.5


def test_none_condition_adds_no_noise():
    assert not sample_levels("none", image_count=10).any()
    assert conditions.compute_overall_sigma("none", 0.2) == 0


@pytest.mark.parametrize(
    "name",
    [
        *("", "gauss", "chi,", "chi,p", "chi,p=0", "chi,p=2", "chi,sigma=25", "chi,p=nan"),
        *("chi,p=.1,p=.2", "chi,alpha=1", "alpha=1", "alpha=1,eta=-1", "alpha=1,eta=1,beta=1"),
        *("none,p=0.5", "half_clean,p=0.1", "sigma=0.1", "monochrome", "chi,monochrome=1"),
        *("chi+max_entropy", "chi,sigma=0.1+chi", "chi,sigma=0.1+", "chi,sigma=0.1+none"),
        *("chi,grain=0.5", "chi,grain=3-2", "chi,grain=1-2-3", "chi,grain=inf", "chi,grain=nan"),
        *("chi,noise_type=pink", "chi,noise_type=shot-", "chi,grain=2,grain=2"),
    ],
)
def test_invalid_condition_raises(name):
    with pytest.raises(ValueError, match="invalid condition"):
        conditions.parse_condition(name)
