"""The distribution of the noise's norm, scaled to match a given variance."""

import math

import torch
from torch import Tensor

from normaug.distributions.generalized_gamma import GeneralizedGamma, LiveParameter
from normaug.sampling import parameters


class MatchedNorm(GeneralizedGamma):
    """The generalized gamma that `norm` specifies, scaled so that E[r ** 2] = n * sigma ** 2."""

    sigma = LiveParameter()

    def __init__(self, norm: parameters.Norm, n: int, sigma: float | Tensor) -> None:
        sigmas = torch.as_tensor(sigma, dtype=torch.float64)
        if not ((sigmas > 0) & sigmas.isfinite()).all():
            raise ValueError(f"sigma must be finite and > 0, got {sigma!r}.")
        alpha, eta = parameters.get_shape_parameters(norm, n)
        self._beta_per_sigma = math.sqrt(n) * math.exp(
            parameters.compute_level_distribution(norm, n).log_scale
        )
        self._init_parameters(
            {"alpha": alpha, "sigma": sigma, "eta": eta}, validate_args=None, dtype=None
        )

    def __repr__(self) -> str:
        return repr(GeneralizedGamma(self.alpha, self.beta, self.eta, validate_args=False))

    @property
    def beta(self) -> Tensor:  # type: ignore[override]  # derived from sigma, so read-only
        return self.sigma * self._beta_per_sigma
