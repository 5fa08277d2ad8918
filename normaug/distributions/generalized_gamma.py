"""The generalized gamma distribution."""

import functools
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor
from torch.distributions import Distribution, Gamma, constraints, register_kl

from normaug.distributions.formulas import Formulas


class _NonZero(constraints.Constraint):
    def check(self, value: Tensor) -> Tensor:
        return value.abs() > 0


class LiveParameter:
    """A descriptor that stores the caller's tensor and reads it as float64 in `batch_shape`.

    It converts on every read: a cached copy would not reflect optimizer steps, and `deepcopy`
    raises on a non-leaf tensor that requires gradients.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __set__(self, distribution: Distribution, value: Tensor) -> None:
        vars(distribution)[self.name] = value

    def __get__(self, distribution: Distribution | None, owner: type) -> Tensor:
        if distribution is None:  # class attribute access, as in `help()`
            return self  # type: ignore[return-value]
        return vars(distribution)[self.name].double().expand(distribution.batch_shape)


class GeneralizedGamma(Distribution):
    """The distribution of `beta * Gamma(alpha) ** (1 / eta)`.

    Its density is proportional to `r ** (alpha * eta - 1) * exp(-(r / beta) ** eta)`. It computes
    in float64, which the parameters for image dimensions require. In-place updates of parameter
    tensors, such as optimizer steps, take effect immediately.

    Args:
        alpha: The shape parameter, > 0.
        beta: The scale parameter, > 0.
        eta: The power parameter, positive or negative but not 0.
        validate_args: Whether to validate arguments, as in `torch.distributions`.
        dtype: The dtype of the results. Defaults to the promoted dtype of the floating-point
            parameter tensors, or to `torch.get_default_dtype()` if there are none. Log densities,
            entropies, divergences and `moment` are at least float32.

    Example:
        >>> import torch
        >>> from normaug.distributions import GeneralizedGamma
        >>> half_normal = GeneralizedGamma(alpha=0.5, beta=2**0.5, eta=2)
        >>> half_normal.icdf(torch.tensor([0.5, 0.95]))
        tensor([0.6745, 1.9600])
    """

    arg_constraints = {  # noqa: RUF012
        "alpha": constraints.positive,
        "beta": constraints.positive,
        "eta": _NonZero(),
    }
    support = constraints.nonnegative
    has_rsample = True

    alpha = LiveParameter()
    beta = LiveParameter()
    eta = LiveParameter()

    def __init__(
        self,
        alpha: float | Tensor,
        beta: float | Tensor,
        eta: float | Tensor,
        validate_args: bool | None = None,
        *,
        dtype: torch.dtype | None = None,
    ) -> None:
        self._init_parameters({"alpha": alpha, "beta": beta, "eta": eta}, validate_args, dtype)

    def _init_parameters(
        self,
        parameters: dict[str, float | Tensor],
        validate_args: bool | None,
        dtype: torch.dtype | None,
    ) -> None:
        """Store `parameters` as tensors, and infer `batch_shape` and the default `dtype`."""
        tensors = [value for value in parameters.values() if isinstance(value, Tensor)]
        dtypes = [tensor.dtype for tensor in tensors if tensor.is_floating_point()]
        self.dtype = dtype or functools.reduce(
            torch.promote_types, dtypes or [torch.get_default_dtype()]
        )
        device = tensors[0].device if tensors else None
        shapes = []
        for name, value in parameters.items():
            if not isinstance(value, Tensor):
                value = torch.tensor(value, dtype=torch.float64, device=device)
            setattr(self, name, value)
            shapes.append(value.shape)
        super().__init__(torch.broadcast_shapes(*shapes), validate_args=validate_args)

    @property
    def formulas(self) -> Formulas:
        """The float64 closed forms at the current parameter values."""
        return Formulas(self.alpha, self.beta, self.eta)

    def expand(self, batch_shape: Sequence[int], _instance: Self | None = None) -> Self:
        expanded = _instance or object.__new__(type(self))
        vars(expanded).update(vars(self), _batch_shape=self.alpha.expand(batch_shape).shape)
        return expanded

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        r = self.formulas.rsample(torch.Size(sample_shape))
        return r.to(self.dtype).clamp_min(torch.finfo(self.dtype).tiny)

    def log_prob(self, value: Tensor) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        log_prob = self.formulas.compute_log_prob_over_power(value.double(), 0)
        return log_prob.to(promote_to_float32(self.dtype, value.dtype))

    def cdf(self, value: Tensor) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        return self.formulas.cdf(value.double()).to(torch.promote_types(self.dtype, value.dtype))

    def icdf(self, value: Tensor) -> Tensor:
        if self._validate_args and not constraints.unit_interval.check(value).all():
            raise ValueError(f"value must contain probabilities from 0 to 1, got {value!r}.")
        return self.formulas.icdf(value.double()).to(torch.promote_types(self.dtype, value.dtype))

    def moment(self, order: float | Tensor) -> Tensor:
        """Return the raw moment E[r ** order].

        Args:
            order: Any real number. The moment is infinite unless `alpha + order / eta > 0`.

        Example:
            >>> from normaug.distributions import GeneralizedGamma
            >>> GeneralizedGamma(alpha=1, beta=1, eta=1).moment(3)
            tensor(6.)
        """
        return self.formulas.compute_moment(order).to(promote_to_float32(self.dtype))

    @property
    def mean(self) -> Tensor:
        return self.formulas.compute_moment(1).to(self.dtype)

    @property
    def mode(self) -> Tensor:
        return self.formulas.compute_mode().to(self.dtype)

    @property
    def variance(self) -> Tensor:
        return self.formulas.compute_variance().to(self.dtype)

    def entropy(self) -> Tensor:
        return self.formulas.compute_radial_entropy(n=1).to(promote_to_float32(self.dtype))


def promote_to_float32(*dtypes: torch.dtype) -> torch.dtype:
    """Return the promoted type of `dtypes` and float32.

    Quantities that grow with the dimension would exceed the float16 maximum of 65,504.
    """
    return functools.reduce(torch.promote_types, dtypes, torch.float32)


def to_generalized_gamma(distribution: GeneralizedGamma | Gamma) -> GeneralizedGamma:
    """Convert `distribution` to a `GeneralizedGamma`. A `Gamma` is the case `eta` = 1."""
    if isinstance(distribution, GeneralizedGamma):
        return distribution
    dtype = torch.promote_types(distribution.concentration.dtype, distribution.rate.dtype)
    return GeneralizedGamma(
        distribution.concentration,
        1 / distribution.rate.double(),
        1,
        validate_args=False,
        dtype=dtype,
    )


@register_kl(GeneralizedGamma, GeneralizedGamma)
@register_kl(GeneralizedGamma, Gamma)
@register_kl(Gamma, GeneralizedGamma)
def _compute_kl_divergence(p: GeneralizedGamma | Gamma, q: GeneralizedGamma | Gamma) -> Tensor:
    p, q = to_generalized_gamma(p), to_generalized_gamma(q)
    return p.formulas.compute_kl_divergence(q.formulas).to(promote_to_float32(p.dtype, q.dtype))
