"""The numerical fallbacks for norm distributions that have no closed forms."""

import math

import pytest
import torch
from distribution_helpers import scale_by_half, to_float64
from torch import distributions as D

from normaug.distributions import Decoupled, GeneralizedGamma


def test_quadrature_entropy_matches_the_closed_form():
    shapes = to_float64([0.5, 3, 5000])
    quadrature_entropy = Decoupled(scale_by_half(D.Gamma(shapes, 1.0)), 784).entropy()
    torch.testing.assert_close(
        quadrature_entropy,
        Decoupled(GeneralizedGamma(shapes, 0.5, 1), 784).entropy(),
        rtol=1e-7,
        atol=0,
    )


@pytest.mark.parametrize(
    "factory", [lambda shape: D.Gamma(shape, 1.0), lambda shape: scale_by_half(D.Gamma(shape, 0.5))]
)
def test_log_prob_at_the_origin_equals_the_limit(factory):
    at_origin = Decoupled(factory(torch.tensor([2.0, 3.0, 4.0])), 3).log_prob(torch.zeros(3))
    assert at_origin.tolist() == pytest.approx(
        [math.inf, -math.log(8 * math.pi), -math.inf], abs=1e-4
    )


def test_entropy_is_accurate_for_a_gamma_norm_with_small_shape():
    assert float(Decoupled(D.Gamma(0.02, 1.0), 100).entropy()) == pytest.approx(-5136, abs=1)


def test_entropy_raises_if_quadrature_fails():
    with pytest.raises(NotImplementedError, match="Quadrature failed"):
        Decoupled(D.Beta(0.1, 0.1), 3).entropy()
