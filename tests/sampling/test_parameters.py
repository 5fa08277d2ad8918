"""The parameters of the norm distributions, against 60-digit mpmath references."""

import math

import mpmath
import pytest

from normaug.distributions import chi, gamma_distance, max_entropy
from normaug.sampling import parameters

DIMENSION_COUNTS = [1, 2, 3, 10, 100, 784, 3072, 150_528, 24_883_200, 10**9]


def compute_exact_beta(alpha, eta, n):
    return mpmath.sqrt(n * mpmath.exp(mpmath.loggamma(alpha) - mpmath.loggamma(alpha + 2 / eta)))


def compute_exact_entropy(alpha, eta, n):
    """Return the entropy of `n`-dimensional unit-variance noise (paper: Theorem 2, Lemma 1)."""
    alpha, eta, n = map(mpmath.mpf, (alpha, eta, n))
    log_beta, psi = mpmath.log(compute_exact_beta(alpha, eta, n)), mpmath.digamma(alpha)
    norm_entropy = (
        (1 / eta - alpha) * psi + log_beta + mpmath.loggamma(alpha) - mpmath.log(eta) + alpha
    )
    log_area = mpmath.log(2) + n / 2 * mpmath.log(mpmath.pi) - mpmath.loggamma(n / 2)
    return norm_entropy + log_area + (n - 1) * (log_beta + psi / eta)


def compute_exact_eta(n):
    """Return the eta that maximizes the entropy in `n` dimensions, with alpha = 1 / eta."""

    def compute_derivative(ratio):
        return mpmath.diff(lambda x: compute_exact_entropy(1 / (n * x), n * x, n), ratio)

    return n * mpmath.findroot(compute_derivative, (1.9, 3.4), solver="anderson", tol=1e-40)


@pytest.fixture(autouse=True)
def _set_precision():
    with mpmath.workdps(60):
        yield


@pytest.mark.parametrize("n", DIMENSION_COUNTS)
def test_named_distributions_match_paper_formulas(n):
    eta = compute_exact_eta(n)
    distribution = max_entropy(n)
    assert float(distribution.norm.eta) == pytest.approx(float(eta), rel=1e-10)
    assert float(distribution.norm.beta) == pytest.approx(
        float(compute_exact_beta(1 / eta, eta, n)), rel=1e-10
    )
    shape_parameters = {max_entropy: (1 / eta, eta), gamma_distance: (0.5, 2), chi: (n / 2, 2)}
    for make_distribution, alpha_and_eta in shape_parameters.items():
        expected = float(compute_exact_entropy(*alpha_and_eta, n))
        assert float(make_distribution(n).entropy()) == pytest.approx(expected, rel=2e-7)


def test_max_entropy_eta_matches_known_limits():
    assert parameters.compute_max_entropy_eta(1) == pytest.approx(2, rel=1e-10)
    assert parameters.compute_max_entropy_eta(10**6) == pytest.approx(
        math.pi**2 * 10**6 / 3 - 2.00888, abs=1e-4
    )


@pytest.mark.parametrize("a", [1e-10, 0.01, 0.5, 7, 1e3, 5e8])
@pytest.mark.parametrize("step", [-0.5, 1e-9, 1, 40])
def test_log_gamma_ratio_matches_mpmath(a, step):
    step *= min(a, 1) if step < 0 else 1
    expected = mpmath.loggamma(mpmath.mpf(a) + step) - mpmath.loggamma(a)
    assert parameters.compute_log_gamma_ratio(a, step) == pytest.approx(
        float(expected), rel=1e-12, abs=1e-13
    )
