"""PSNR and SSIM of a denoiser, under synthetic noise and on real noisy photographs."""

import statistics
from collections.abc import Callable, Iterable, Sequence

from torch import Tensor
from tqdm import tqdm

from harness.training import metrics
from harness.training.corruptions import add_test_noise
from harness.training.data import ImagePair
from harness.training.evaluation import ScoreGroups

DenoiseFunction = Callable[[Tensor], Tensor]  # on one image (C, H, W)

GAUSSIAN_LEVELS = (2, 5, 15, 25, 50, 75)  # in 8-bit gray levels
OTHER_NOISE_STRENGTHS = {"shot": (500, 25, 3), "impulse": (0.003, 0.03, 0.27)}
PAIRS_GROUP = "pairs"


def score_synthetic_noise(
    denoise: DenoiseFunction, test_sets: dict[str, list[Tensor]], sigmas: Sequence[float]
) -> ScoreGroups:
    """Score `denoise`, a function of floats, per test set, noise type and strength.

    Gaussian noise is also tested at each of the training `sigmas`, and at twice that or more.
    """
    training_levels = [round(255 * sigma, 2) for sigma in sigmas]
    higher_levels = [max(2 * level, GAUSSIAN_LEVELS[-1]) for level in training_levels]
    strengths = {
        "gaussian": sorted({*GAUSSIAN_LEVELS, *training_levels, *higher_levels}),
        **OTHER_NOISE_STRENGTHS,
    }
    noises = [
        (noise_type, strength) for noise_type in strengths for strength in strengths[noise_type]
    ]
    scores: ScoreGroups = {}
    for name, images in test_sets.items():
        for noise_type, strength in tqdm(noises, f"testing on {name}", leave=False):
            scaled_strength = strength / (255 if noise_type == "gaussian" else 1)
            outputs = (
                (denoise(add_test_noise(clean, noise_type, scaled_strength, seed)), clean)
                for seed, clean in enumerate(image / 255 for image in images)
            )
            for metric, mean in _compute_mean_metrics(outputs).items():
                scores.setdefault(f"{name}/{noise_type}/{metric}", {})[f"{strength:g}"] = mean
    return scores


def score_pairs(denoise: DenoiseFunction, pair_sets: dict[str, list[ImagePair]]) -> ScoreGroups:
    """Score `denoise`, a function of uint8 images, with a column for each of `pair_sets`."""
    scores: ScoreGroups = {}
    for name, pairs in pair_sets.items():
        outputs = (
            (denoise(noisy) / 255, clean / 255)
            for noisy, clean in tqdm(pairs, f"testing on {name}", leave=False)
        )
        for metric, mean in _compute_mean_metrics(outputs).items():
            scores.setdefault(f"{PAIRS_GROUP}/{metric}", {})[name] = mean
    return scores


def _compute_mean_metrics(outputs: Iterable[tuple[Tensor, Tensor]]) -> dict[str, float]:
    """Return the mean of each metric over `outputs`, which are (restored, clean) in [0, 1]."""
    values = [(metrics.compute_psnr(*pair), metrics.compute_ssim(*pair)) for pair in outputs]
    means = [round(statistics.fmean(column), 5) for column in zip(*values, strict=True)]
    return dict(zip(("PSNR", "SSIM"), means, strict=True))
