"""The noise level has the requested distribution and the direction is uniform, on every kernel.

Seeds are fixed. Each statistical test has a false positive rate of about `SIGNIFICANCE`, so a
change of seeds or generator fails this module with a probability of about 1 / 5,000. Each also has
a negative control: an incorrect sampler that it must reject.
"""

import dataclasses
import math
from unittest import mock

import mpmath
import numpy as np
import pytest
import torch
from scipy import stats

from normaug import decoupled_noise, kernels
from normaug.core.layout import get_tensor_layout
from normaug.core.options import Options
from normaug.kernels import interface
from normaug.kernels.interface import CallParameters, NoiseParameters
from normaug.sampling.parameters import compute_level_distribution, get_shape_parameters

SIGNIFICANCE = 1e-6
SHAPES = [(1, 28, 28), (3, 32, 32), (3, 224, 224)]


def make_level_cdf(norm, n):
    """Return the level's CDF for `norm` in `n` dimensions, without using the sampler."""
    alpha, eta = get_shape_parameters(norm, n)
    with mpmath.workdps(40):
        a = mpmath.mpf(alpha)
        log_beta = float(mpmath.loggamma(a) - mpmath.loggamma(a + 2 / mpmath.mpf(eta))) / 2
    if alpha >= 0.5:
        return stats.gengamma(alpha, eta, scale=math.exp(log_beta)).cdf

    def compute_cdf(level):
        log_x = eta * (math.log(level) - log_beta) if level > 0 else -math.inf
        return (
            1.0 if log_x > 5 else float(mpmath.gammainc(a, 0, mpmath.exp(log_x), regularized=True))
        )

    return np.vectorize(compute_cdf)


def matches_distribution(levels, norm, n):
    """Return whether `levels` pass a Kolmogorov-Smirnov test for `norm` in `n` dimensions."""
    return stats.kstest(np.asarray(levels, float), make_level_cdf(norm, n)).pvalue > SIGNIFICANCE


def sample_kernel_levels(norm, n, sample_count):
    """Sample `sample_count` levels for `n` dimensions, on 1-element samples to save memory."""
    values = torch.zeros(sample_count, 1)
    plan = get_tensor_layout(values, Options(norm=norm, clip=False, sample_ndim=1)).plan
    plan = dataclasses.replace(plan)  # a new plan, so no kernel has cached its distribution
    parameters = CallParameters(NoiseParameters(1.0, 1.0, 1.0), seed=11, return_levels=True)
    distribution = compute_level_distribution(norm, n)
    with mock.patch.object(interface, "compute_level_distribution", return_value=distribution):
        return np.asarray(kernels.add_noise(values, plan, parameters).levels, float)


@pytest.mark.parametrize("norm", ["max_entropy", "gamma_distance", "chi"])
@pytest.mark.parametrize("shape", SHAPES)
def test_image_noise_has_expected_level_distribution_and_variance(kernel, norm, shape):
    n = math.prod(shape)
    sample_count = 200 if n > 10_000 else 2000
    if kernel.interpreted:
        sample_count //= 2
    noise = decoupled_noise(torch.zeros(sample_count, *shape), 0.25, norm, clip=False, seed=n)
    squares = noise.square().mean((1, 2, 3)).double().numpy() / 0.25**2
    assert matches_distribution(np.sqrt(squares), norm, n)
    assert abs(squares.mean() - 1) < 5.5 * math.sqrt(2 / sample_count / (n if norm == "chi" else 1))


@pytest.mark.parametrize(
    ("norm", "n"),
    [
        *[("max_entropy", n) for n in (1, 3, 100, 150_528, 10**9)],
        *[("chi", n) for n in (1, 2, 150_528, 10**9)],
        *[(norm, 784) for norm in ("gamma_distance", (0.7, 0.5), (3.0, -1.0), (1e-4, 3e4))],
    ],
)
def test_level_matches_distribution_in_any_dimension(kernel, norm, n):
    sample_count = 3000 if get_shape_parameters(norm, n)[0] < 0.5 else 20_000
    assert matches_distribution(
        sample_kernel_levels(norm, n, min(sample_count, 1000) if n == 10**9 else sample_count),
        norm,
        n,
    )


@pytest.mark.parametrize("shape", SHAPES)
def test_naive_gamma_sampler_fails_distribution_test(shape):
    n = math.prod(shape)
    alpha, power, log_scale = compute_level_distribution("max_entropy", n)
    from_torch = torch.distributions.Gamma(alpha, 1.0).sample((25,)).numpy()
    from_numpy = np.random.default_rng(0).gamma(alpha, size=25)
    for gamma in (from_torch, from_numpy):
        assert not matches_distribution(math.exp(log_scale) * gamma**power, "max_entropy", n)


def sample_levels(sample_count, *arguments):
    """Return `sample_count` levels of `decoupled_noise(values, *arguments)`, at a fixed seed."""
    values = torch.zeros(sample_count, 1)
    options = {"clip": False, "sample_ndim": 1, "seed": 4, "return_level": True}
    return decoupled_noise(values, *arguments, **options)[1].numpy()


def test_gamma_sampler_applies_rejection_step(kernel):
    """Accepting every proposal would change the CDF by under 1%, so this needs 10^6 samples."""
    assert matches_distribution(sample_levels(1_000_000, 1.0, (1.0, 1.0)), (1.0, 1.0), 1)


def matches_probability(p, is_selected):
    return stats.binomtest(int(is_selected.sum()), is_selected.size, p).pvalue > SIGNIFICANCE


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_selection_has_probability_p_and_does_not_bias_level(kernel, p):
    levels = sample_levels(20_000, 1.0, "max_entropy", p)
    assert matches_probability(p, levels > 0)
    assert matches_distribution(levels[levels > 0][:1000], "max_entropy", 1)


def test_biased_selection_fails_binomial_test():
    assert not matches_probability(0.5, np.random.default_rng(0).random(20_000) < 0.5**0.9)


def is_uniform(levels, sigma_min, sigma_max):
    return (
        stats.kstest(levels, stats.uniform(sigma_min, sigma_max - sigma_min).cdf).pvalue
        > SIGNIFICANCE
    )


def test_sigma_from_range_is_uniform_among_selected_samples(kernel):
    levels = sample_levels(20_000, (0.2, 0.6), "fixed", 0.5)
    assert is_uniform(levels[levels > 0], 0.2, 0.6)
    assert not is_uniform(levels[levels > 0], 0.0, 0.6)


def test_sigma_from_range_is_independent_of_norm(kernel):
    """Both calls use one seed and so sample the same norm. The ratio of their levels is sigma."""
    norms = sample_levels(20_000, 1.0, "chi")
    sigmas = sample_levels(20_000, (0.2, 0.6), "chi") / norms
    assert is_uniform(sigmas[norms > np.median(norms)], 0.2, 0.6)


# Each function in `UNIFORMITY_TESTS` returns a p-value for the hypothesis that `rows`, of shape
# (sample_count, n), are independent and uniform on the sphere of radius sqrt(n).


def compute_marginal_pvalue(rows):
    beta_shape = (rows.shape[1] - 1) / 2
    values = (rows.ravel()[:: max(rows.size // 100_000, 1) | 1] / math.sqrt(rows.shape[1]) + 1) / 2
    return stats.kstest(values, stats.beta(beta_shape, beta_shape).cdf).pvalue


def compute_tail_pvalue(rows):
    n = rows.shape[1]
    probabilities = {t: stats.beta.sf(t * t / n, 0.5, (n - 1) / 2) / 2 for t in (2, 3, 4, 4.5)}
    tail_counts = [
        (int((sign * rows > t).sum()), probability)
        for t, probability in probabilities.items()
        for sign in (1, -1)
    ]
    return len(tail_counts) * min(
        stats.binomtest(k, rows.size, probability).pvalue for k, probability in tail_counts
    )


def _compute_correlation_pvalue(first, second, is_autocorrelation):
    """Return the Bonferroni-corrected p-value of the largest correlation of `first` and `second`.

    It covers all circular lags, for both the values and their magnitudes. `is_autocorrelation`
    excludes lag 0 and the symmetric duplicates.
    """
    scores = []
    for feature in (lambda x: x, np.abs):
        a, b = (np.fft.rfft(stats.zscore(feature(x), axis=1)) for x in (first, second))
        correlations = np.fft.irfft((a * b.conj()).sum(0), first.shape[1]) / math.sqrt(first.size)
        scores.append(
            correlations[1 : (len(correlations) + 1) // 2] if is_autocorrelation else correlations
        )
    scores = np.abs(np.concatenate(scores))
    return 2 * scores.size * stats.norm.sf(scores.max())


def compute_autocorrelation_pvalue(rows):
    return _compute_correlation_pvalue(rows, rows, is_autocorrelation=True)


def compute_cross_sample_pvalue(rows):
    return _compute_correlation_pvalue(rows[1:], rows[:-1], is_autocorrelation=False)


def compute_energy_fraction_pvalue(rows):
    n = rows.shape[1]
    parts = [
        slice(0, 1024),
        slice(0, n // 3),
        slice(n // 3, n // 2),
        slice(-100, None),
        slice(0, n, 2),
    ]
    pvalues = []
    for part in parts:
        k = rows[:, part].shape[1]
        distribution = stats.beta(k / 2, (n - k) / 2)
        pvalues.append(stats.kstest((rows[:, part] ** 2).sum(1) / n, distribution.cdf).pvalue)
    return len(parts) * min(pvalues)


def compute_position_mean_pvalue(rows):
    scores = np.abs(rows.sum(0)) / math.sqrt(len(rows))
    return 2 * scores.size * stats.norm.sf(scores.max())


UNIFORMITY_TESTS = [
    compute_marginal_pvalue,
    compute_tail_pvalue,
    compute_autocorrelation_pvalue,
    compute_cross_sample_pvalue,
    compute_energy_fraction_pvalue,
    compute_position_mean_pvalue,
]


def sample_directions(sample_count, shape, seed=5):
    noise = decoupled_noise(torch.zeros(sample_count, *shape), 1, "fixed", clip=False, seed=seed)
    return noise.flatten(1).double().numpy()


@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 77, 91), (3, 224, 224)])
def test_direction_is_uniform(kernel, shape):
    n = math.prod(shape)
    rows = sample_directions(4_000_000 // n, shape)
    failures = [test.__name__ for test in UNIFORMITY_TESTS if not test(rows) > SIGNIFICANCE]
    assert failures == []


@pytest.mark.parametrize("n", [2, 3, 5])
def test_direction_is_uniform_in_low_dimensions(kernel, n):
    rows = sample_directions(50_000, (1, 1, n))
    distribution = stats.beta((n - 1) / 2, (n - 1) / 2, loc=-math.sqrt(n), scale=2 * math.sqrt(n))
    assert stats.kstest(rows, distribution.cdf, axis=0).pvalue.min() > SIGNIFICANCE / n


@pytest.mark.parametrize("n", [4097, 8192])
def test_block_energy_fraction_is_beta_distributed_and_independent_of_level(kernel, n):
    """The fused kernels sample an energy per power-of-two block. The last may have 1 element."""
    zeros = torch.zeros(1000, 1, 1, n)
    noise, levels = decoupled_noise(zeros, 1, "chi", clip=False, seed=2, return_level=True)
    squares = (noise.flatten(1) / levels[:, None]).double().square().numpy() / n
    for part in (squares[:, :4096], squares[:, -1:], squares[:, -8:]):
        distribution = stats.beta(part.shape[1] / 2, (n - part.shape[1]) / 2)
        assert stats.kstest(part.sum(1), distribution.cdf).pvalue > SIGNIFICANCE
        assert stats.spearmanr(part.sum(1), levels).pvalue > SIGNIFICANCE


@pytest.mark.parametrize("pixel_count", [1, 2, 40])
def test_frame_energy_fraction_is_beta_distributed(kernel, pixel_count):
    """On the CPU each frame is a block, so many small videos test the block energies."""
    videos = torch.zeros(1000 if kernel.interpreted else 5000, 3, 1, 1, pixel_count)
    noise = decoupled_noise(videos, 1, "fixed", clip=False, sample_ndim=4, seed=3)
    energy_fractions = noise[:, 0].double().square().mean((1, 2, 3)) / 3
    assert (
        stats.kstest(energy_fractions, stats.beta(pixel_count / 2, pixel_count).cdf).pvalue
        > SIGNIFICANCE
    )
    assert (
        stats.kstest(energy_fractions, stats.beta(2 * pixel_count, 4 * pixel_count).cdf).pvalue
        < SIGNIFICANCE
    )


def test_consecutive_seeds_are_uncorrelated(kernel):
    rows = np.concatenate([sample_directions(2, (3, 32, 32), seed) for seed in range(4)])
    assert compute_cross_sample_pvalue(rows) > SIGNIFICANCE
    assert compute_cross_sample_pvalue(rows[::2]) > SIGNIFICANCE


def _normalize_rows(rows):
    return rows / np.sqrt((rows**2).mean(-1, keepdims=True))


NONUNIFORM_SAMPLERS = {
    "uniform in a cube": (compute_marginal_pvalue, lambda z: stats.norm.cdf(z) - 0.5),
    "truncated tails": (compute_tail_pvalue, lambda z: z.clip(-3.9, 3.9)),
    "long-lag correlation": (
        compute_autocorrelation_pvalue,
        lambda z: z + 0.02 * np.roll(z, 1537, 1),
    ),
    "correlated magnitudes": (
        compute_autocorrelation_pvalue,
        lambda z: z * np.abs(np.roll(z, 64, 1)) ** 0.05,
    ),
    "shifted copies of one sample": (
        compute_cross_sample_pvalue,
        lambda z: np.stack([np.roll(z[0], 9 * k) for k in range(len(z))]),
    ),
    "equal block energies": (
        compute_energy_fraction_pvalue,
        lambda z: _normalize_rows(z.reshape(len(z), -1, 1024)).reshape(z.shape),
    ),
    "biased SIMD lane": (
        compute_position_mean_pvalue,
        lambda z: z + 0.5 * (np.arange(z.shape[1]) % 64 == 0),
    ),
}


@pytest.mark.parametrize(
    ("compute_pvalue", "corrupt"), NONUNIFORM_SAMPLERS.values(), ids=NONUNIFORM_SAMPLERS
)
def test_nonuniform_directions_fail_uniformity_test(compute_pvalue, corrupt):
    normal = np.random.default_rng(0).standard_normal((300, 6144))
    assert compute_pvalue(_normalize_rows(normal)) > SIGNIFICANCE
    assert compute_pvalue(_normalize_rows(corrupt(normal))) < SIGNIFICANCE
