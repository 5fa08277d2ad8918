"""Noise augmentation with a chosen distribution for the norm and a uniform direction."""

from normaug import distributions
from normaug.core.value_range import normalized
from normaug.evaluation import noise_curve
from normaug.functional import decoupled_noise
from normaug.preview import sorted_samples
from normaug.transform import DecoupledNoise

__version__ = "0.3.0"
__all__ = [
    "DecoupledNoise",
    "decoupled_noise",
    "distributions",
    "noise_curve",
    "normalized",
    "sorted_samples",
]
