"""Classifier accuracy, in percent, on clean and corrupted images."""

import functools
import statistics
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from harness.training.corruptions import DISTORTIONS, NOISES, corrupt_images
from harness.training.data import LabeledImages

PredictFunction = Callable[[Tensor], Tensor]  # uint8 batch -> class indices, on the CPU
ScoreGroups = dict[str, dict[str, float]]

BATCH_SIZE = 250
SEVERITY_COUNT = 5
CACHE_BYTES = 2**31
# The 15 corruptions in the CIFAR-10-C score, which excludes the dataset's four extra ones.
CIFAR_10_C = (
    *("gaussian_noise", "shot_noise", "impulse_noise"),
    *("defocus_blur", "glass_blur", "motion_blur", "zoom_blur"),
    *("snow", "frost", "fog", "brightness"),
    *("contrast", "elastic_transform", "pixelate", "jpeg_compression"),
)


def compute_accuracy(predict: PredictFunction, examples: LabeledImages) -> float:
    predictions = torch.cat([predict(images) for images in examples.images.split(BATCH_SIZE)])
    return round(100 * int((predictions == examples.labels).sum()) / len(predictions), 3)


def shuffle_examples(examples: LabeledImages) -> LabeledImages:
    """Return `examples` in a fixed random order, since a dataset may be sorted by class."""
    generator = torch.Generator().manual_seed(0)
    return examples.select_subset(torch.randperm(len(examples.labels), generator=generator))


def _compute_mean(scores: dict[str, float]) -> float:
    return round(statistics.fmean(scores.values()), 3)


class GeneratedCorruptions:
    """The `test` set under each of the eight generated corruptions, at each severity.

    With `per_severity`, consecutive severities use consecutive subsets of that many images. A value
    of 20% of the test set therefore evaluates each image once per corruption.
    """

    def __init__(self, test: LabeledImages, per_severity: int | None) -> None:
        image_count, channel_count, height, width = test.images.shape
        is_small = max(height, width) <= 32
        # Small grayscale images use the stronger noise, as in MNIST-C.
        self.noise_source = "cifar-10-c" if is_small and channel_count > 1 else "imagenet-c"
        self.noises = NOISES[self.noise_source]
        self.strengths = self.noises | DISTORTIONS["cifar-10-c" if is_small else "imagenet-c"]
        self.subset_size = min(per_severity or image_count, image_count)
        self.test = shuffle_examples(test) if self.subset_size < image_count else test
        total_bytes = (
            len(self.strengths) * SEVERITY_COUNT * self.subset_size * channel_count * height * width
        )
        # All runs use the same corrupted images, so cache them if they fit in CACHE_BYTES.
        self.get_examples = (
            functools.cache(self._corrupt_subset)
            if total_bytes <= CACHE_BYTES
            else self._corrupt_subset
        )

    def _corrupt_subset(self, corruption: str, severity: int) -> LabeledImages:
        indices = (severity * self.subset_size + torch.arange(self.subset_size)) % len(
            self.test.labels
        )
        images, labels = self.test.select_subset(indices)
        strength = self.strengths[corruption][severity]
        batches = enumerate(images.split(BATCH_SIZE))
        corrupted = [corrupt_images(batch, corruption, strength, seed) for seed, batch in batches]
        return LabeledImages(torch.cat(corrupted), labels)

    def compute_scores(self, predict: PredictFunction) -> ScoreGroups:
        """Score `predict`. `corrupted` averages the four noise types, `all` all corruptions."""
        by_severity = {
            corruption: {
                str(severity + 1): compute_accuracy(
                    predict, self.get_examples(corruption, severity)
                )
                for severity in range(SEVERITY_COUNT)
            }
            for corruption in tqdm(self.strengths, "testing", leave=False)
        }
        means = {corruption: _compute_mean(row) for corruption, row in by_severity.items()}
        noise_means = {corruption: means[corruption] for corruption in self.noises}
        summary = {"corrupted": _compute_mean(noise_means), "all": _compute_mean(means)}
        return {"summary": summary, "mean over severities": means, **by_severity}


class PublishedCorruptions:
    """A CIFAR-10-C `directory`: `labels.npy` and one file per corruption, with all severities."""

    def __init__(self, directory: Path, test: LabeledImages, class_count: int) -> None:
        files = {name: directory / f"{name}.npy" for name in CIFAR_10_C}
        self.arrays = {name: _open_array(file) for name, file in files.items() if file.exists()}
        if not self.arrays:
            raise ValueError(f"{str(directory)!r} has no CIFAR-10-C file, such as shot_noise.npy")
        labels = _open_array(directory / "labels.npy")
        if labels.ndim != 1 or not labels.size or not np.isin(labels, range(class_count)).all():
            raise ValueError(
                f"{str(directory / 'labels.npy')!r} must contain class indices below "
                f"{class_count}, matching --data"
            )
        self.labels = torch.from_numpy(labels.astype(np.int64))
        _, channel_count, height, width = test.images.shape
        shape = (len(labels), height, width, channel_count)
        for name, array in self.arrays.items():
            if array.shape != shape or array.dtype != np.uint8:
                raise ValueError(
                    f"{str(files[name])!r} contains {array.dtype} {array.shape}, "
                    f"but labels.npy and --data require uint8 {shape}"
                )

    def get_examples(self, name: str) -> LabeledImages:
        images = torch.from_numpy(np.array(self.arrays[name]))
        return LabeledImages(images.permute(0, 3, 1, 2), self.labels)

    def compute_scores(self, predict: PredictFunction) -> ScoreGroups:
        names = tqdm(self.arrays, "testing on CIFAR-10-C", leave=False)
        means = {name: compute_accuracy(predict, self.get_examples(name)) for name in names}
        column = "CIFAR-10-C"
        if len(means) < len(CIFAR_10_C):  # not comparable with published scores
            column = f"{len(means)} of CIFAR-10-C's {len(CIFAR_10_C)}"
        return {"summary": {column: _compute_mean(means)}, "CIFAR-10-C": means}


def _open_array(path: Path) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read {str(path)!r} as an .npy file: {error}") from error
