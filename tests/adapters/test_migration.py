"""Compares each Gaussian transform in docs/migrating.md with its normaug replacement.

Means may differ by 5 standard errors, for a false failure rate of 1e-6 per comparison.
"""

import importlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch

PAGE = (Path(__file__).parents[2] / "docs/migrating.md").read_text("utf-8")
GRAY_VALUE = 0.5


def parse_table(heading):
    """Return the cells of each body row of the first table under `heading`, without backticks."""
    table = re.search(rf"^## {heading}\n.*?^\| ---.*?\n(.*?)\n\n", PAGE, re.M | re.S)[1]
    return [tuple(cell.strip(" `") for cell in row.split("|")[1:-1]) for row in table.splitlines()]


ROWS = [(label.split()[0], *expressions) for label, *expressions in parse_table("Gaussian noise")]


def import_reference_module(framework_name, module_name):
    """Import `module_name`, or skip the test if `framework_name` is not installed."""
    module = pytest.importorskip(module_name)
    if module_name == "albumentations":
        is_albumentationsx = hasattr(module.BasicTransform, "sample_parameters")
        if is_albumentationsx != (framework_name == "AlbumentationsX"):
            pytest.skip("requires the other of albumentations and AlbumentationsX")
    return module


def call_albumentations(transform, batch):
    transform.set_random_seed(0)
    images = batch.movedim(1, -1).contiguous().numpy()
    return np.moveaxis(np.stack([transform(image=image)["image"] for image in images]), -1, 1)


def call_monai(transform, batch):
    transform.set_random_state(0)
    if hasattr(transform, "keys"):
        return np.stack([transform({"image": image})["image"] for image in batch])
    return np.stack([transform(image) for image in batch])


def call_torchio(transform, batch):
    import torchio as tio

    # Each image of a subject gets its own noise, and one call is much faster than many.
    images = {f"scan{index}": tio.ScalarImage(tensor=x[..., None]) for index, x in enumerate(batch)}
    subject = transform(tio.Subject(images))
    return np.stack([subject[name].data[..., 0] for name in images])


def call_module(transform, batch):
    return transform(batch).numpy()


class Framework(NamedTuple):
    reference_module: str
    normaug_module: str
    call_transform: Callable


FRAMEWORKS = {
    "torchvision": Framework("torchvision.transforms.v2", "normaug", call_module),
    "albumentations": Framework("albumentations", "normaug.albumentations", call_albumentations),
    "AlbumentationsX": Framework("albumentations", "normaug.albumentations", call_albumentations),
    "kornia": Framework("kornia.augmentation", "normaug.kornia", call_module),
    "MONAI": Framework("monai.transforms", "normaug.monai", call_monai),
    "TorchIO": Framework("torchio", "normaug", call_torchio),
}


def sample_noise(framework_name, expression, image_count, image_size, dtype):
    framework = FRAMEWORKS[framework_name]
    reference_module = import_reference_module(framework_name, framework.reference_module)
    transform = eval(
        expression, vars(reference_module) | vars(importlib.import_module(framework.normaug_module))
    )
    value = GRAY_VALUE if dtype.is_floating_point else 128
    return (
        framework.call_transform(
            transform, torch.full((image_count, 3, image_size, image_size), value, dtype=dtype)
        )
        - value
    )


def compute_statistics(noise):
    """Return per-image statistics of the images in `noise` that are not all zero."""
    has_noise = noise.any(axis=(1, 2, 3))
    noise = noise[has_noise]
    centered = noise - noise.mean(axis=(1, 2, 3), keepdims=True)

    def compute_mean_product(first, second):
        return (first * second).mean(axis=(1, 2, 3), dtype=float)

    variance = compute_mean_product(centered, centered)
    return {
        "noisy fraction": has_noise,
        "mean": noise.mean(axis=(1, 2, 3), dtype=float),
        "variance": variance,
        "level": np.sqrt(variance),
        "channel correlation": compute_mean_product(centered[:, 1:], centered[:, :-1]) / variance,
        "row correlation": compute_mean_product(centered[:, :, 1:], centered[:, :, :-1]) / variance,
        "column correlation": compute_mean_product(centered[..., 1:], centered[..., :-1])
        / variance,
    }


def find_mismatched_statistics(framework, reference, replacement, dtype=torch.float32):
    """Return the names of the statistics that differ between `reference` and `replacement`."""
    # `grain` only approximates `noise_scale_factor`, which has more variance at an image's edges.
    image_count, image_size, relative_tolerance = (
        (60, 160, 0.04) if "noise_scale_factor" in reference else (600, 24, 1e-6)
    )
    expected, actual = (
        compute_statistics(sample_noise(framework, expression, image_count, image_size, dtype))
        for expression in (reference, replacement)
    )
    mismatches = []
    for name in expected:
        expected_values, actual_values = expected[name], actual[name]
        standard_error = np.sqrt(
            expected_values.var() / len(expected_values) + actual_values.var() / len(actual_values)
        )
        if abs(
            expected_values.mean() - actual_values.mean()
        ) > 5 * standard_error + relative_tolerance * abs(expected_values.mean()):
            mismatches.append(name)
    expected_bounds, actual_bounds = (
        np.quantile(statistics["level"], [0, 1]) for statistics in (expected, actual)
    )
    if np.abs(expected_bounds - actual_bounds).max() > 0.08 * expected_bounds[1]:
        mismatches.append("range of levels")
    return mismatches


def test_table_covers_every_framework():
    assert {framework for framework, _, _ in ROWS} == set(FRAMEWORKS)


@pytest.mark.parametrize(("framework", "reference", "replacement"), ROWS)
def test_replacement_matches_reference_noise(framework, reference, replacement):
    assert find_mismatched_statistics(framework, reference, replacement) == []


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16])
@pytest.mark.parametrize("row", [row for row in ROWS if row[0] in ("MONAI", "TorchIO")], ids=str)
def test_replacement_in_input_units_matches_on_integers(row, dtype):
    assert find_mismatched_statistics(*row, dtype) == []


FIXED_SIGMA_REFERENCE = "GaussNoise(std_range=(0.1, 0.1), p=1)"
CORRELATED_REFERENCE = "GaussNoise(std_range=(0.1, 0.1), noise_scale_factor=0.5, p=1)"


@pytest.mark.parametrize(
    ("reference", "replacement", "statistic"),
    [
        ("GaussNoise()", "DecoupledNoise(0.327, p=0.5)", "range of levels"),
        (FIXED_SIGMA_REFERENCE, "DecoupledNoise(0.1, 'chi', p=0.9)", "noisy fraction"),
        (FIXED_SIGMA_REFERENCE, "DecoupledNoise(0.102, 'chi')", "variance"),
        (FIXED_SIGMA_REFERENCE, "DecoupledNoise(0.1, 'chi', mean=0.002)", "mean"),
        (
            FIXED_SIGMA_REFERENCE,
            "DecoupledNoise(0.1, 'chi', monochrome=True)",
            "channel correlation",
        ),
        (CORRELATED_REFERENCE, "DecoupledNoise(0.07, 'chi', grain=2)", "variance"),
        (CORRELATED_REFERENCE, "DecoupledNoise(0.063, 'chi', grain=3)", "row correlation"),
    ],
)
def test_incorrect_replacement_is_detected(reference, replacement, statistic):
    assert statistic in find_mismatched_statistics("albumentations", reference, replacement)
