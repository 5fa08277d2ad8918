"""Numerical fallbacks that `Decoupled` uses for a norm distribution with no closed forms."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import (
    Distribution,
    Transform,
    TransformedDistribution,
    biject_to,
    constraints,
)

_INTERVAL_COUNT = 2048
# Bound on the integration variable t, which is log r for most norms. r ** 3 still fits in float64.
_MAX_ABS_T = 200


def is_norm_distribution(norm: object) -> bool:
    """Return whether `norm` is a continuous, scalar distribution with nonnegative support."""
    if not isinstance(norm, Distribution) or norm.event_shape or _get_support(norm).is_discrete:
        return False
    # A mixture wraps the constraint of its components.
    support = getattr(norm.support, "base_constraint", norm.support)
    lower_bound = getattr(support, "lower_bound", None)
    if lower_bound is not None:
        return bool((torch.as_tensor(lower_bound) >= 0).all())
    # An affine transform reports the real line as its support, so check samples instead.
    if not isinstance(norm, TransformedDistribution):
        return False
    return bool((_draw_pilot_samples(norm) >= 0).all())


def compute_log_prob_over_power(norm: Distribution, r: Tensor, power: int) -> Tensor:
    """Return log(density(r) / r ** power) for `norm`: the limit at 0, -inf outside the support."""

    def evaluate_at_nonzero(r: Tensor) -> Tensor:
        is_in_support = _get_support(norm).check(r)
        placeholder_r = _get_support_transform(norm)(torch.zeros_like(r))
        r = r.where(is_in_support, placeholder_r)
        return (norm.log_prob(r) - power * r.log()).where(is_in_support, -math.inf)

    is_zero = r == 0
    log_ratio = evaluate_at_nonzero(r.masked_fill(is_zero, 1e-15))
    if not is_zero.any():
        return log_ratio
    # The limit is infinite if the value differs at r = 1e-15 and 1e-30, which both fit in float32.
    difference = (evaluate_at_nonzero(r.masked_fill(is_zero, 1e-30)) - log_ratio).detach()
    is_divergent = is_zero & (difference.abs() > 1e-3)
    return torch.where(is_divergent, difference.sign() * math.inf, log_ratio)


def compute_mean_square(norm: Distribution) -> tuple[Tensor, torch.dtype]:
    """Return E[r ** 2] in float64 for r ~ `norm`, and the dtype of `norm`."""
    try:
        mean, variance = norm.mean, norm.variance
    except NotImplementedError:
        rule = _build_quadrature_rule(norm)
        terms = rule.weights * rule.r**2
        is_divergent = terms[-1] > 1e-6 * terms.sum(0)
        return terms.sum(0).masked_fill(is_divergent, math.inf), rule.dtype
    mean_square = variance.double() + mean.double() ** 2
    # torch reports some infinite moments as NaN.
    return mean_square.masked_fill(mean_square.isnan(), math.inf), mean.dtype


def compute_radial_entropy(norm: Distribution, n: int) -> tuple[Tensor, torch.dtype]:
    """Return H[r] + (n - 1) E[log r] in float64 for r ~ `norm`, and the dtype of `norm`."""
    rule = _build_quadrature_rule(norm)
    return (rule.weights * ((n - 1) * rule.r.log() - rule.log_density)).sum(0), rule.dtype


class _QuadratureRule(NamedTuple):
    """Nodes `r` and normalized `weights` on axis 0, so that E[f(r)] = sum(weights * f(r))."""

    r: Tensor
    log_density: Tensor
    weights: Tensor
    dtype: torch.dtype  # of the distribution's samples


def _build_quadrature_rule(norm: Distribution) -> _QuadratureRule:
    """Build a trapezoid rule for `norm`, which converges quickly if the density is smooth.

    The nodes are sinh-spaced: dense at the mean of a pilot sample, and increasingly sparse out to
    27 standard deviations.
    """
    support_transform, samples = _get_support_transform(norm), _draw_pilot_samples(norm)
    # Integrate over t, where r = support_transform(t) maps the real line onto the support.
    sampled_t = support_transform.inv(samples.double()).clamp(-_MAX_ABS_T, _MAX_ABS_T).detach()
    t_std, t_mean = torch.std_mean(sampled_t, dim=0)
    grid = torch.linspace(-4, 4, _INTERVAL_COUNT + 1, dtype=torch.float64, device=samples.device)
    grid = grid.view(-1, *[1] * t_mean.ndim)
    t = t_mean + t_std * grid.sinh()
    dt = (t.abs() < _MAX_ABS_T) * t_std * grid.cosh() * (grid[1] - grid[0])
    t = t.clamp(-_MAX_ABS_T, _MAX_ABS_T)

    r = support_transform(t)
    log_density = norm.log_prob(r)
    is_finite = log_density.isfinite()
    log_density = log_density.where(is_finite, 0)
    weights = is_finite * dt * (log_density + support_transform.log_abs_det_jacobian(t, r)).exp()
    if not ((weights.sum(0) - 1).abs() < 1e-4).all():
        raise NotImplementedError(
            f"Quadrature failed for norm={norm!r}: its density does not integrate to 1 within "
            "1e-4, so it is not smooth enough or its tails are too heavy. "
            "Use a Monte Carlo estimate or a GeneralizedGamma norm."
        )
    return _QuadratureRule(r, log_density, weights / weights.sum(0), samples.dtype)


def _draw_pilot_samples(norm: Distribution) -> Tensor:
    """Draw 256 samples from `norm` without advancing the global CPU generator."""
    with torch.random.fork_rng(devices=[]):
        return norm.sample(torch.Size([256]))


def _get_support(norm: Distribution) -> constraints.Constraint:
    assert norm.support is not None
    return norm.support


def _get_support_transform(norm: Distribution) -> Transform:
    """Return a smooth bijection from the real line onto the support of `norm`."""
    return biject_to(norm.support if hasattr(norm.support, "lower_bound") else constraints.positive)
