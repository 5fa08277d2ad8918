"""Distributions on R^n with a uniform direction that is independent of the norm."""

import math
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor
from torch.distributions import Distribution, Gamma, constraints, kl_divergence, register_kl

from normaug.core.validation import is_integer
from normaug.distributions import quadrature
from normaug.distributions.generalized_gamma import (
    GeneralizedGamma,
    promote_to_float32,
    to_generalized_gamma,
)
from normaug.distributions.matched_norm import MatchedNorm
from normaug.functional import decoupled_noise

# Smaller samples would not repay the half second that loading the kernel takes.
_MIN_KERNEL_VALUE_COUNT = 2**17


class Decoupled(Distribution):
    """The distribution of `r * s`, where r ~ `norm` and s is uniform on the unit sphere in R^n.

    Args:
        norm: The distribution of the Euclidean norm: any continuous distribution on the positive
            reals. It determines `batch_shape`.
        n: The number of dimensions. `event_shape` is `(n,)`.
        validate_args: Whether to validate arguments, as in `torch.distributions`.

    Example:
        >>> import torch
        >>> from normaug.distributions import Decoupled
        >>> shell = Decoupled(torch.distributions.Uniform(2.0, 2.1), n=100)
        >>> shell.sample((3,)).norm(dim=1).round()
        tensor([2., 2., 2.])
    """

    arg_constraints = {}  # noqa: RUF012
    support = constraints.real_vector

    def __init__(self, norm: Distribution, n: int, validate_args: bool | None = None) -> None:
        if not quadrature.is_norm_distribution(norm):
            raise ValueError(
                "norm must be a continuous scalar distribution on the positive reals, "
                f"got {norm!r}. Use GeneralizedGamma, or a torch distribution such as Gamma or "
                "LogNormal."
            )
        self.norm, self.n = norm, _check_dimensions(n)
        self.has_rsample = norm.has_rsample
        super().__init__(norm.batch_shape, torch.Size([self.n]), validate_args)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.norm!r}, n={self.n})"

    def expand(self, batch_shape: Sequence[int], _instance: Self | None = None) -> Self:
        expanded = self._get_checked_instance(Decoupled, _instance)
        norm = self.norm.expand(torch.Size(batch_shape))
        Decoupled.__init__(expanded, norm, self.n, self._validate_args)
        return expanded

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        if isinstance(self.norm, GeneralizedGamma):
            return self.rsample(sample_shape).detach()
        r = self.norm.sample(torch.Size(sample_shape))
        return self._sample_on_sphere(r, r.dtype)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        if isinstance(self.norm, GeneralizedGamma):
            # Keep r in float64: in half precision it can overflow even if no coordinate does.
            r = self.norm.formulas.rsample(torch.Size(sample_shape))
            r = r.clamp_min(torch.finfo(self.norm.dtype).tiny)
            return self._sample_on_sphere(r, self.norm.dtype)
        r = self.norm.rsample(torch.Size(sample_shape))
        return self._sample_on_sphere(r, r.dtype)

    def _sample_on_sphere(self, r: Tensor, dtype: torch.dtype) -> Tensor:
        """Sample a uniform point of type `dtype` on the sphere of each radius in `r`."""
        r = r.to(promote_to_float32(dtype))
        if _is_kernel_faster(r, self.n):
            zeros = torch.zeros(r.numel(), self.n, dtype=r.dtype, device=r.device)
            directions = decoupled_noise(zeros, self.n**-0.5, "fixed", clip=False, sample_ndim=1)
            return (directions.view(*r.shape, self.n) * r[..., None]).to(dtype)
        normal = torch.randn(*r.shape, self.n, dtype=r.dtype, device=r.device)
        length = normal.square().sum(-1, keepdim=True).sqrt().clamp_min(1e-30)
        return (normal / length * r[..., None]).to(dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        """Return the log density at `value`, of shape `(..., n)`.

        The density is that of `norm` at r = |value|, divided by the area of the sphere of radius r
        (Theorem 1 of the paper).
        """
        if self._validate_args:
            self._validate_sample(value)
        r = torch.linalg.vector_norm(value, dim=-1, dtype=torch.float64)
        if norm := self._closed_form_norm:
            radial_term = norm.formulas.compute_log_prob_over_power(r, self.n - 1)
            dtype = promote_to_float32(norm.dtype, value.dtype)
        else:
            radial_term = quadrature.compute_log_prob_over_power(self.norm, r, self.n - 1)
            dtype = promote_to_float32(value.dtype)
        return (radial_term - self._log_sphere_area).to(dtype)

    @property
    def mean(self) -> Tensor:
        return torch.zeros_like(self.variance)

    @property
    def variance(self) -> Tensor:
        if norm := self._closed_form_norm:
            mean_square, dtype = norm.formulas.compute_moment(2), norm.dtype
        else:
            mean_square, dtype = quadrature.compute_mean_square(self.norm)
        return (mean_square / self.n).to(dtype)[..., None].expand(*self.batch_shape, self.n)

    def entropy(self) -> Tensor:
        """Return the differential entropy (Theorem 2 of the paper).

        It has a closed form if `norm` is a gamma or generalized gamma, and uses quadrature
        otherwise.
        """
        if norm := self._closed_form_norm:
            radial_term, dtype = norm.formulas.compute_radial_entropy(self.n), norm.dtype
        else:
            radial_term, dtype = quadrature.compute_radial_entropy(self.norm, self.n)
        return (radial_term + self._log_sphere_area).to(promote_to_float32(dtype))

    @property
    def _closed_form_norm(self) -> GeneralizedGamma | None:
        """`norm` as a `GeneralizedGamma`, or None if it is not in that family."""
        if isinstance(self.norm, (GeneralizedGamma, Gamma)):
            return to_generalized_gamma(self.norm)
        return None

    @property
    def _log_sphere_area(self) -> float:
        """The log surface area of the unit sphere in R^n."""
        return math.log(2) + self.n / 2 * math.log(math.pi) - math.lgamma(self.n / 2)


def _is_kernel_faster(r: Tensor, n: int) -> bool:
    """Return whether to draw the directions for `r` with the CPU kernel, which is float32."""
    return (
        r.is_cpu
        and r.dtype == torch.float32
        and r.numel() * n >= _MIN_KERNEL_VALUE_COUNT
        and not torch._C._are_functorch_transforms_active()  # their tensors have no storage
    )


@register_kl(Decoupled, Decoupled)
def _compute_kl_divergence(p: Decoupled, q: Decoupled) -> Tensor:
    """Return KL(p || q), which equals that of the norms as both directions are uniform.

    This is Theorem 3 of the paper.
    """
    if p.n != q.n:
        raise ValueError(f"KL divergence requires the same n, got p.n={p.n} and q.n={q.n}.")
    return kl_divergence(p.norm, q.norm)


def max_entropy(n: int, sigma: float | Tensor = 1.0) -> Decoupled:
    """Return the maximum-entropy distribution with variance `sigma ** 2` per coordinate.

    The maximum is over generalized gamma norms whose density is nonincreasing.

    Args:
        n: The number of dimensions.
        sigma: The standard deviation of each coordinate. A tensor sets `batch_shape`, and may
            require gradients.

    Example:
        >>> import torch
        >>> from normaug.distributions import max_entropy
        >>> samples = max_entropy(100).sample((64,))
        >>> samples.shape
        torch.Size([64, 100])
    """
    return Decoupled(MatchedNorm("max_entropy", _check_dimensions(n), sigma), n)


def gamma_distance(n: int, sigma: float | Tensor = 1.0) -> Decoupled:
    """Return the distribution with a half-normal norm (Kilcher et al. 2018).

    Args:
        n: The number of dimensions.
        sigma: The standard deviation of each coordinate. A tensor sets `batch_shape`, and may
            require gradients.

    Example:
        >>> from normaug.distributions import gamma_distance
        >>> gamma_distance(3, sigma=0.5).variance
        tensor([0.2500, 0.2500, 0.2500])
    """
    return Decoupled(MatchedNorm("gamma_distance", _check_dimensions(n), sigma), n)


def chi(n: int, sigma: float | Tensor = 1.0) -> Decoupled:
    """Return the isotropic Gaussian distribution, whose norm has a scaled chi distribution.

    Args:
        n: The number of dimensions.
        sigma: The standard deviation of each coordinate. A tensor sets `batch_shape`, and may
            require gradients.

    Example:
        >>> from normaug.distributions import chi
        >>> chi(101).norm.mode
        tensor(10.)
    """
    return Decoupled(MatchedNorm("chi", _check_dimensions(n), sigma), n)


def _check_dimensions(n: int) -> int:
    if not (is_integer(n) and n >= 1):
        raise ValueError(f"n must be an integer >= 1, got {n!r}.")
    return int(n)
