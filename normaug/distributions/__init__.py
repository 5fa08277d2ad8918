"""The noise distributions as `torch.distributions` classes, and a sampler of spread directions."""

from normaug.distributions.decoupled import Decoupled, chi, gamma_distance, max_entropy
from normaug.distributions.generalized_gamma import GeneralizedGamma
from normaug.distributions.spread_directions import sample_spread_directions

__all__ = [
    "Decoupled",
    "GeneralizedGamma",
    "chi",
    "gamma_distance",
    "max_entropy",
    "sample_spread_directions",
]
