"""`Decoupled` and the `max_entropy`, `gamma_distance` and `chi` constructors."""

import copy
import math
import pickle
from pathlib import Path

import pytest
import torch
from distribution_helpers import (
    assert_sample_mean,
    make_generalized_gamma,
    scale_by_half,
    to_float64,
)
from scipy import stats
from torch import distributions as D
from torch.distributions import kl_divergence

from normaug.distributions import Decoupled, GeneralizedGamma, chi, gamma_distance, max_entropy


@pytest.fixture(autouse=True)
def enable_validation():
    """Restore torch's default, which any earlier call to `torch.compile` disables."""
    D.Distribution.set_default_validate_args(True)


def test_infinite_results_are_not_nan():
    levy, endpoints = make_generalized_gamma(0.5, 1, -1), to_float64([0, math.inf])
    assert levy.mean == levy.variance == Decoupled(levy, 3).variance[0] == math.inf
    assert Decoupled(D.HalfCauchy(1.0), 3).variance[0] == math.inf
    assert Decoupled(D.FisherSnedecor(3.0, 1.0), 3).variance[0] == math.inf
    assert Decoupled(scale_by_half(D.HalfCauchy(1.0)), 3).variance[0] == math.inf
    assert kl_divergence(levy, make_generalized_gamma(1, 1, 1)) == math.inf
    assert kl_divergence(gamma_distance(150_528), max_entropy(150_528)) == math.inf
    assert levy.log_prob(endpoints).tolist() == [-math.inf, -math.inf]
    assert make_generalized_gamma(0.5, 1, 1).log_prob(endpoints).tolist() == [math.inf, -math.inf]
    assert (
        levy.cdf(endpoints).tolist()
        == make_generalized_gamma(0.5, 1, 1).cdf(endpoints).tolist()
        == [0, 1]
    )
    assert max_entropy(784).log_prob(torch.zeros(784)) == math.inf
    assert max_entropy(784).log_prob(torch.full((784,), 9.0)) == -math.inf
    assert Decoupled(D.Pareto(1.0, 3.0), 3).log_prob(torch.zeros(3)) == -math.inf


@pytest.mark.parametrize("n", [1, 2, 100, 150_528])
def test_chi_matches_the_normal_distribution(n):
    p, q = (chi(n, to_float64(sigma)) for sigma in (0.3, 0.31))
    normal_p, normal_q = (
        D.Independent(D.Normal(to_float64([0.0] * n), sigma), 1) for sigma in (0.3, 0.31)
    )
    x = torch.cat([normal_p.sample((3,)), torch.zeros(1, n)])
    torch.testing.assert_close(p.log_prob(x), normal_p.log_prob(x))
    torch.testing.assert_close(p.entropy(), normal_p.entropy())
    torch.testing.assert_close(p.variance, normal_p.variance)
    torch.testing.assert_close(kl_divergence(p, q), kl_divergence(normal_p, normal_q))


@pytest.mark.parametrize("factory", [max_entropy, gamma_distance, chi])
def test_self_kl_divergence_is_zero_in_high_dimensions(factory):
    distribution = factory(10**9, to_float64(1.0))
    assert abs(kl_divergence(distribution, distribution)) < 1e-8


NORMS = {
    "max entropy": max_entropy(3, to_float64(0.5)).norm,
    "negative eta": make_generalized_gamma(6, 2, -1),
    "Gamma": D.Gamma(to_float64(3.0), 2.0),
    "LogNormal": D.LogNormal(to_float64(0.0), 0.5),
    "Uniform": D.Uniform(to_float64(0.5), 2.0),
    "Beta": D.Beta(to_float64(2.0), 3.0),
    "Weibull": D.Weibull(to_float64(1.0), 2.0),
    "HalfNormal": D.HalfNormal(to_float64(1.0)),
    "scaled": scale_by_half(D.Exponential(to_float64(1.0))),
}


@pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)
def test_moments_density_and_entropy_match_monte_carlo(norm):
    distribution = Decoupled(norm, 3)
    x = distribution.sample((40_000,))
    assert_sample_mean(x, distribution.mean)
    assert_sample_mean(x**2, distribution.variance)
    assert_sample_mean(x[:, 0] * x[:, 1], 0)
    assert_sample_mean(-distribution.log_prob(x), distribution.entropy())
    # E[in_shell / density] equals the volume of the shell.
    in_shell = (x.norm(dim=1) - 0.7).abs() < 0.1
    assert_sample_mean(
        in_shell * (-distribution.log_prob(x)).clamp_max(50).exp(),
        4 / 3 * math.pi * (0.8**3 - 0.6**3),
    )


@pytest.mark.parametrize(
    ("p", "q"),
    [
        (max_entropy(5).norm, gamma_distance(5).norm),
        (max_entropy(3072).norm, chi(3072).norm),
        (make_generalized_gamma(6, 2, -1), make_generalized_gamma(2, 1, 1.5)),
        (make_generalized_gamma(3, 2, 1), make_generalized_gamma(0.5, 1, -1)),
        (D.Gamma(2.0, 1.0), D.Gamma(3.0, 2.0)),
        (D.Gamma(4.0, 3.0), make_generalized_gamma(2, 1, -1.5)),
        (make_generalized_gamma(2, 1, 1.5), D.Gamma(4.0, 3.0)),
    ],
)
def test_kl_divergence_matches_monte_carlo(p, q):
    p, q = Decoupled(p, 5), Decoupled(q, 5)
    x = p.sample((40_000,))
    assert_sample_mean(p.log_prob(x) - q.log_prob(x), kl_divergence(p, q))


@pytest.mark.parametrize("factory", [max_entropy, gamma_distance, chi])
def test_rsample_and_entropy_are_differentiable_in_sigma(factory):
    sigma = torch.tensor(0.5, requires_grad=True)
    x = factory(3072, sigma).rsample((4,))
    assert x.dtype == torch.float32
    torch.testing.assert_close(torch.autograd.grad(x.norm(), sigma)[0], x.norm() / 0.5)
    assert float(torch.autograd.grad(factory(3072, sigma).entropy(), sigma)[0]) == pytest.approx(
        6144
    )


LEARNABLE_FACTORIES = {
    "alpha": lambda x: GeneralizedGamma(x, 0.7, 1.5),
    "beta, in a batch": lambda x: GeneralizedGamma(torch.ones(3), x, 1.5),
    "eta, expanded": lambda x: GeneralizedGamma(2, 0.7, x).expand((3,)),
    "a norm": lambda x: Decoupled(GeneralizedGamma(2, x, 1.5), 4),
    "sigma": lambda x: max_entropy(4, x),
    "sigma, expanded": lambda x: chi(4, x).expand((3,)),
}


@pytest.mark.parametrize("factory", LEARNABLE_FACTORIES.values(), ids=LEARNABLE_FACTORIES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_optimizer_steps_update_the_distribution_but_not_its_copies(factory, dtype):
    parameter = torch.nn.Parameter(torch.tensor(2.0, dtype=dtype))
    trained = factory(parameter)
    initial_entropy = trained.entropy().detach()
    copies = [copy.deepcopy(trained), pickle.loads(pickle.dumps(trained))]
    optimizer = torch.optim.SGD([parameter], 0.01)
    for _ in range(2):
        optimizer.zero_grad()
        trained.entropy().sum().backward()
        optimizer.step()
    rebuilt = factory(parameter.detach().clone())
    assert not torch.equal(rebuilt.entropy(), initial_entropy)
    assert torch.equal(trained.entropy(), rebuilt.entropy())
    assert torch.equal(trained.variance, rebuilt.variance)
    assert not trained.sample().requires_grad
    assert all(torch.equal(snapshot.entropy(), initial_entropy) for snapshot in copies)


@pytest.mark.parametrize("factory", [max_entropy, gamma_distance, chi])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("sigma", [1, 200])
def test_half_precision_does_not_overflow_at_image_dimensions(factory, dtype, sigma):
    half, reference = (
        factory(150_528, torch.tensor(sigma, dtype=sigma_dtype))
        for sigma_dtype in (dtype, torch.float64)
    )
    torch.testing.assert_close(half.variance, reference.variance.to(dtype))
    x = half.sample((4,))
    assert x.dtype == dtype
    assert x.isfinite().all()
    torch.testing.assert_close(half.entropy(), reference.entropy().float())
    torch.testing.assert_close(half.log_prob(x), reference.log_prob(x).float())
    torch.testing.assert_close(half.norm.moment(2), reference.norm.moment(2).float())
    other = chi(150_528, torch.tensor(0.5, dtype=dtype))
    torch.testing.assert_close(kl_divergence(half, other), kl_divergence(reference, other).float())


def test_variance_of_a_float16_torch_norm_does_not_overflow():
    norm = D.Uniform(*torch.tensor([299, 301], dtype=torch.float16))
    assert Decoupled(norm, 90_000).variance[0] == 1


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("generalized-gamma", GeneralizedGamma(torch.tensor([2.5, 4.0]), 0.7, 1.5)),
        ("max-entropy", max_entropy(100, torch.tensor(0.5)).expand((2,))),
        ("log-normal", Decoupled(D.LogNormal(0.0, 0.5), 3)),
    ],
)
def test_first_release_pickles_restore_equivalent_distributions(name, expected):
    path = Path(__file__).parents[1] / "stored" / f"distribution-{name}-1.pickle"
    stored = pickle.loads(path.read_bytes())

    def compute_statistics(distribution):
        torch.manual_seed(0)
        x = distribution.expand((3, 2)).rsample()
        moments = distribution.entropy(), distribution.variance
        return x, distribution.log_prob(x), *moments, kl_divergence(distribution, expected)

    torch.testing.assert_close(compute_statistics(stored), compute_statistics(expected))


def test_zero_density_element_does_not_affect_other_gradients():
    sigma = torch.tensor(1.0, requires_grad=True)
    finite_log_prob, infinite_log_prob = max_entropy(3072, sigma).log_prob(
        torch.tensor([[1.0], [3.0]]).expand(2, 3072)
    )
    assert infinite_log_prob == -math.inf
    assert float(torch.autograd.grad(finite_log_prob, sigma)[0]) == pytest.approx(-1)


def test_expand_broadcasts_samples_and_statistics():
    batch = max_entropy(5, torch.tensor([0.1, 0.2])).expand((3, 2))
    x = batch.sample((4,))
    assert (x.shape, x.dtype) == ((4, 3, 2, 5), torch.float32)
    assert batch.log_prob(x).shape == (4, 3, 2)
    assert batch.entropy().shape == batch.norm.mean.shape == (3, 2)
    torch.testing.assert_close(batch.variance[0, :, 0], torch.tensor([0.01, 0.04]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Decoupled(D.Normal(0.0, 1.0), 3), "norm must be"),
        (lambda: Decoupled(D.Poisson(1.0), 3), "norm must be"),
        (lambda: Decoupled(scale_by_half(D.Normal(0.0, 1.0)), 3), "norm must be"),
        (lambda: chi(0), "n must be"),
        (lambda: chi(3, 0.0), "sigma must be"),
        (lambda: kl_divergence(chi(3), chi(4)), "same n"),
    ],
)
def test_invalid_decoupled_argument_raises_value_error(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_large_samples_have_exact_norms_gradients_and_gaussian_coordinates():
    """These take their directions from the CPU kernel. The false-alarm rate is 1e-6."""
    sigma = torch.tensor([0.5, 2.0], requires_grad=True)
    samples = chi(40_000, sigma).rsample((3,))
    assert samples.shape == (3, 2, 40_000)
    standardized = (samples / sigma[:, None]).detach().flatten()
    assert stats.kstest(standardized, "norm").pvalue > 1e-6
    assert stats.kstest(standardized.clamp_min(0) * 2, "norm").pvalue < 1e-6
    samples.square().mean((0, 2)).sum().backward()
    torch.testing.assert_close(sigma.grad, 2 * sigma.detach(), rtol=0.03, atol=0)
    norms = Decoupled(D.Uniform(7.0, 7.00001), 2**16).sample((4,)).double().norm(dim=1)
    torch.testing.assert_close(norms, to_float64(7.0).expand(4), rtol=1e-5, atol=0)


@pytest.mark.filterwarnings("ignore:There is a performance drop")  # in torch's Gamma
def test_large_samples_work_under_vmap():
    def sample_noise(sigma):
        return sigma * chi(2**17).sample()

    first, second = torch.vmap(sample_noise, randomness="different")(torch.ones(2))
    assert not torch.equal(first, second)
