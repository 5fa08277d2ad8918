"""`GeneralizedGamma` against SciPy, mpmath and torch's `Gamma`."""

import math

import mpmath
import numpy as np
import pytest
import torch
from distribution_helpers import assert_sample_mean, make_generalized_gamma, to_float64
from scipy import stats
from torch import distributions as D
from torch.distributions import kl_divergence

from normaug.distributions import GeneralizedGamma, chi, gamma_distance, max_entropy


@pytest.fixture(autouse=True)
def enable_validation():
    """Restore torch's default, which any earlier call to `torch.compile` disables."""
    D.Distribution.set_default_validate_args(True)


# The special cases in Table 1 of the paper.
SCIPY_EQUIVALENTS = {
    "chi": (make_generalized_gamma(3.5, math.sqrt(2), 2), stats.chi(7)),
    "gamma": (make_generalized_gamma(2.5, 0.7, 1), stats.gamma(2.5, scale=0.7)),
    "folded generalized normal": (
        make_generalized_gamma(1 / 3, 1.5, 3),
        stats.halfgennorm(3, scale=1.5),
    ),
    "power of a gamma": (
        make_generalized_gamma(2.5, 0.7**2, 1 / 2),
        stats.gengamma(2.5, 0.5, scale=0.49),
    ),
    "Lévy": (make_generalized_gamma(0.5, 1.5, -1), stats.levy(scale=3)),
    "inverse gamma": (make_generalized_gamma(4.5, 2, -1), stats.invgamma(4.5, scale=2)),
    "large shape": (make_generalized_gamma(300, 0.1, 1), stats.gamma(300, scale=0.1)),
}


@pytest.mark.parametrize(
    ("distribution", "reference"), SCIPY_EQUIVALENTS.values(), ids=SCIPY_EQUIVALENTS
)
def test_special_cases_match_scipy(distribution, reference):
    probabilities = [1e-6, 0.1, 0.5, 0.9, 1 - 1e-6]
    r = reference.ppf(probabilities)
    np.testing.assert_allclose(distribution.log_prob(to_float64(r)), reference.logpdf(r), rtol=1e-9)
    np.testing.assert_allclose(distribution.cdf(to_float64(r)), reference.cdf(r), rtol=1e-7)
    np.testing.assert_allclose(distribution.icdf(to_float64(probabilities)), r, rtol=1e-7)
    np.testing.assert_allclose(
        [distribution.mean, distribution.variance, distribution.entropy()],
        [*reference.stats(), reference.entropy()],
        rtol=1e-7,
    )
    assert stats.kstest(distribution.sample((5000,)), reference.cdf).pvalue > 1e-6
    assert stats.kstest(1.5 * distribution.sample((5000,)), reference.cdf).pvalue < 1e-6


@pytest.mark.parametrize(
    ("distribution", "reference"), SCIPY_EQUIVALENTS.values(), ids=SCIPY_EQUIVALENTS
)
def test_mode_maximizes_the_density(distribution, reference):
    r = reference.ppf(np.linspace(1e-6, 0.99, 2000))
    assert reference.pdf(float(distribution.mode)) >= reference.pdf(r).max() * (1 - 1e-12)


def test_nonincreasing_density_has_mode_zero():
    assert make_generalized_gamma(0.5, 1, 1).mode == 0
    assert [float(max_entropy(n).norm.mode) for n in range(1, 60)] == [0] * 59


def test_icdf_is_accurate_at_extreme_probabilities():
    extremes = to_float64([1e-300, 1e-20, 1 - 1e-15])
    exponential, inverse_exponential = (
        make_generalized_gamma(1, 1, 1),
        make_generalized_gamma(1, 1, -1),
    )
    torch.testing.assert_close(exponential.icdf(extremes), -(-extremes).log1p(), rtol=1e-9, atol=0)
    torch.testing.assert_close(
        inverse_exponential.icdf(extremes), -1 / extremes.log(), rtol=1e-9, atol=0
    )
    endpoints = make_generalized_gamma(2, 1, [1, -1]).icdf(to_float64([[0], [1]]))
    assert endpoints.tolist() == [[0, 0], [math.inf, math.inf]]


@pytest.mark.parametrize(("alpha", "eta"), [(2.5, 1.5), (2.5, -1.5), (1e-3, 1e3)])
def test_icdf_gradients_match_finite_differences(alpha, eta):
    inputs = [to_float64(value).requires_grad_() for value in (0.7, eta, [0.1, 0.5, 0.99])]
    assert torch.autograd.gradcheck(
        lambda beta, eta, probability: GeneralizedGamma(alpha, beta, eta).icdf(probability), inputs
    )


def test_kl_divergence_with_torch_gamma_matches_torch():
    shape, rate = to_float64([0.5, 3.0]).requires_grad_(), to_float64(2.0)
    gamma, equivalent, other = (
        D.Gamma(shape, rate),
        GeneralizedGamma(shape, 1 / rate, 1),
        D.Chi2(to_float64(5.0)),
    )
    for actual_pair, expected_pair in [
        ((equivalent, other), (gamma, other)),
        ((other, equivalent), (other, gamma)),
    ]:
        actual, expected = kl_divergence(*actual_pair), kl_divergence(*expected_pair)
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(
            *(torch.autograd.grad(kl.sum(), shape) for kl in (actual, expected))
        )
    assert kl_divergence(chi(3).norm, D.Gamma(2.0, 1.0)).dtype == torch.float32


def test_kl_divergence_is_accurate_for_a_concentrated_float32_gamma():
    assert abs(kl_divergence(D.Gamma(2.0**40, 3.0), make_generalized_gamma(2**40, 1 / 3, 1))) < 1e-8


def test_moment_supports_positive_and_negative_orders():
    gamma = make_generalized_gamma(2.5, 0.7, 1)
    assert float(gamma.moment(3)) == pytest.approx(stats.gamma(2.5, scale=0.7).moment(3))
    assert float(gamma.moment(-1)) == pytest.approx(1 / (1.5 * 0.7))
    assert gamma.moment(-2.5) == math.inf


@pytest.mark.parametrize("factory", [max_entropy, gamma_distance, chi])
@pytest.mark.parametrize("n", [784, 150_528, 10**9])
def test_statistics_are_accurate_at_image_dimensions(factory, n):
    norm = factory(n, to_float64(0.1)).norm
    r = norm.sample((2000,))
    assert stats.kstest(norm.cdf(r), "uniform").pvalue > 1e-6
    torch.testing.assert_close(norm.icdf(norm.cdf(r)), r, rtol=1e-9, atol=0)
    assert float(norm.moment(2)) == pytest.approx(0.01 * n, rel=1e-10)
    with mpmath.workdps(60):
        a, b, e, x = (mpmath.mpf(float(v)) for v in (norm.alpha, norm.beta, norm.eta, r[0]))
        density = mpmath.log(e / x) - mpmath.loggamma(a) + a * e * mpmath.log(x / b) - (x / b) ** e
        mean, mean_square = (b**k * mpmath.rf(a, k / e) for k in (1, 2))
        assert float(norm.log_prob(r[0])) == pytest.approx(float(density), abs=1e-8)
        entropy = (1 / e - a) * mpmath.digamma(a) + mpmath.log(b / e) + mpmath.loggamma(a) + a
        assert float(norm.entropy()) == pytest.approx(float(entropy), rel=1e-9)
        assert float(norm.variance) == pytest.approx(float(mean_square - mean**2), rel=1e-7)
        if a < 1:
            cdf = mpmath.gammainc(a, 0, (x / b) ** e, regularized=True)
            assert float(norm.cdf(r[0])) == pytest.approx(float(cdf), rel=1e-9)


def test_gradients_are_correct_for_every_parameter():
    parameters = [to_float64(value).requires_grad_() for value in (2.5, 0.7, 1.5)]

    def compute_statistics(*parameters):
        p = GeneralizedGamma(*parameters)
        kl = kl_divergence(p, make_generalized_gamma(2, 1, 1))
        return p.log_prob(to_float64(0.9)), p.entropy(), p.variance, p.mode, kl

    assert torch.autograd.gradcheck(compute_statistics, parameters)
    expected = torch.autograd.grad(GeneralizedGamma(*parameters).mean, parameters)
    batched_parameters = [value.detach().expand(20_000).requires_grad_() for value in parameters]
    sample_gradients = torch.autograd.grad(
        GeneralizedGamma(*batched_parameters).rsample().sum(), batched_parameters
    )
    assert_sample_mean(torch.stack(sample_gradients, 1), torch.stack(expected))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: GeneralizedGamma(-1, 1, 1), "alpha"),
        (lambda: GeneralizedGamma(1, 0, 1), "beta"),
        (lambda: GeneralizedGamma(1, 1, 0), "eta"),
        (lambda: make_generalized_gamma(1, 1, 1).log_prob(to_float64(-1.0)), "support"),
        (
            lambda: make_generalized_gamma(1, 1, 1).icdf(to_float64(1.5)),
            "probabilities from 0 to 1",
        ),
    ],
)
def test_invalid_generalized_gamma_argument_raises_value_error(call, message):
    with pytest.raises(ValueError, match=message):
        call()
