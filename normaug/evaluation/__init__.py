"""Evaluation of a model's robustness to Gaussian noise."""

from normaug.evaluation.curve import NoiseCurve
from normaug.evaluation.sweep import noise_curve

__all__ = ["NoiseCurve", "noise_curve"]
