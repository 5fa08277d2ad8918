"""Closed forms for the generalized gamma distribution, all in float64."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import Gamma

from normaug.distributions.gamma_terms import (
    compute_digamma_gap,
    compute_jensen_gap,
    compute_log_density_of_log,
    compute_log_moment,
    compute_log_quantile,
    compute_peak_log_density,
    compute_tail_probabilities,
)
from normaug.sampling.gamma_sampler import compute_log_norm


class Formulas(NamedTuple):
    """The distribution of r = beta * G ** (1 / eta), where G ~ Gamma(alpha, 1)."""

    alpha: Tensor
    beta: Tensor
    eta: Tensor

    def rsample(self, sample_shape: torch.Size) -> Tensor:
        # G = Gamma(alpha + 1) * U ** (1 / alpha), in log space since G underflows for tiny alpha.
        gamma = Gamma(self.alpha + 1, 1.0, validate_args=False).rsample(sample_shape)
        log_uniform = torch.log1p(-torch.rand_like(gamma))
        return (
            self.beta * compute_log_norm(gamma.log(), log_uniform, self.alpha, 1 / self.eta).exp()
        )

    def compute_log_prob_over_power(self, r: Tensor, power: int) -> Tensor:
        """Return log(density(r) / r ** power), or its limit where `r` is 0 or infinite."""
        alpha, beta, eta = self
        log_r = r.where((r != 0) & ~r.isinf(), beta.detach()).log()
        log_density = compute_log_density_of_log(alpha, self._compute_log_g(log_r))
        interior_value = eta.abs().log() + log_density - (power + 1) * log_r

        exponent = self._compute_exponent_of_r(power)
        finite_limit = eta.abs().log() - alpha.lgamma() - (power + 1) * beta.log()
        infinite_limit = torch.where((exponent < 0) & (eta > 0), math.inf, -math.inf)
        limit_at_zero = finite_limit.where(exponent == 0, infinite_limit)
        return torch.where(r == 0, limit_at_zero, interior_value.masked_fill(r.isinf(), -math.inf))

    def cdf(self, r: Tensor) -> Tensor:
        lower, upper = compute_tail_probabilities(self.alpha, self._compute_log_g(r.log()))
        return lower.where(self.eta > 0, upper)  # r decreases with G if eta < 0

    def icdf(self, probability: Tensor) -> Tensor:
        is_interior = (probability > 0) & (probability < 1)
        cdf = probability.where(is_interior, 0.5)
        lower, upper = cdf.where(self.eta > 0, 1 - cdf), cdf.where(self.eta < 0, 1 - cdf)
        r = self.beta * (compute_log_quantile(self.alpha, lower, upper) / self.eta).exp()
        r = r.masked_fill(~is_interior, math.nan)
        return r.masked_fill(probability == 0, 0).masked_fill(probability == 1, math.inf)

    def compute_mode(self) -> Tensor:
        g = self._compute_exponent_of_r(0) / self.eta
        is_positive = g > 0  # otherwise the density is decreasing, and the mode is 0
        return (self.beta * g.where(is_positive, 1) ** (1 / self.eta)).where(is_positive, 0)

    def compute_moment(self, order: float | Tensor) -> Tensor:
        """Return E[r ** order], which may be infinite."""
        log_moment, is_finite = compute_log_moment(self.alpha, order / self.eta)
        return (order * self.beta.log() + log_moment).exp().where(is_finite, math.inf)

    def compute_variance(self) -> Tensor:
        """Return Var[r], computed as E[r ** 2] times the fraction 1 - E[r] ** 2 / E[r ** 2].

        The difference E[r ** 2] - E[r] ** 2 would cancel for a concentrated distribution.
        """
        power = 1 / self.eta
        log_moment, is_finite = compute_log_moment(self.alpha, 2 * power)
        log_squared_mean_gap = 2 * compute_jensen_gap(self.alpha, power)
        fraction = -(log_squared_mean_gap - compute_jensen_gap(self.alpha, 2 * power)).expm1()
        return (self.beta**2 * log_moment.exp() * fraction).where(is_finite, math.inf)

    def compute_radial_entropy(self, n: int) -> Tensor:
        """Return H[r] + (n - 1) E[log r]."""
        return self._compute_entropy_of_log() + n * self._compute_mean_log()

    def compute_kl_divergence(self, other: "Formulas") -> Tensor:
        """Return KL(self || other), computed for log r since KL is invariant under bijections."""
        order = other.eta / self.eta
        # With the alpha and G of `other` and u = log(G / alpha), the log density of `other` is
        # its maximum minus the deficit alpha * (exp(u) - 1 - u). Average that over `self`.
        mean_u = other._compute_log_g(self._compute_mean_log()) - other.alpha.log()
        log_mean_exp_u = mean_u + compute_jensen_gap(self.alpha, order)
        mean_deficit = other.alpha * (log_mean_exp_u.expm1() - mean_u)
        cross_entropy = mean_deficit - compute_peak_log_density(other.alpha) - other.eta.abs().log()
        divergence = cross_entropy - self._compute_entropy_of_log()
        return divergence.where(self.alpha + order > 0, math.inf)

    def _compute_log_g(self, log_r: Tensor) -> Tensor:
        """Return the value of log G that corresponds to `log_r`."""
        return self.eta * (log_r - self.beta.log())

    def _compute_exponent_of_r(self, power: int) -> Tensor:
        """Return the exponent of r in density(r) / r ** power, or 0 if within rounding of 0."""
        exponent = self.alpha * self.eta - (power + 1)
        return exponent.masked_fill(exponent.abs() < 1e-14 * (power + 1), 0)

    def _compute_mean_log(self) -> Tensor:
        """Return E[log r]."""
        return self.beta.log() + self.alpha.digamma() / self.eta

    def _compute_entropy_of_log(self) -> Tensor:
        """Return H[log r]."""
        alpha, _, eta = self
        entropy_of_log_g = alpha * compute_digamma_gap(alpha) - compute_peak_log_density(alpha)
        return entropy_of_log_g - eta.abs().log()
