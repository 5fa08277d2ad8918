"""Compares each row of "Other noise types and libraries" in docs/migrating.md with its original.

Each statistic has one value per image, so its values are independent. "distribution" rows use
two-sample Kolmogorov-Smirnov tests, and "variance" rows use z-tests. With a Bonferroni correction,
the false-alarm rate is at most 1e-6 per row (asymptotically, for the z-tests). Seeds are fixed.
"""

import functools
import importlib
import math
import random
import re
import sys
import warnings
from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import torch
from scipy import stats
from test_migration import FRAMEWORKS, PAGE, import_reference_module, parse_table

from normaug import decoupled_noise

ROWS = parse_table("Other noise types and libraries")
FALSE_ALARM_RATE = 1e-6
IMAGE_COUNT = 500
BAND_COUNT = 4
# All 256 gray levels, as scikit-image and BasicSR derive the Poisson gain from their number.
RAMP = (torch.arange(64 * 64) // 16 / 255).reshape(64, 64).repeat(3, 1, 1)
# albumentations rounds its salt count down, and clipping depends on more than the variance.
MOMENT_TOLERANCE = 0.02
SIGMA_ARGUMENT_INDICES = {
    "decoupled_noise": 1,
    "DecoupledNoise": 0,
    "RandDecoupledNoise": 1,
    "RandomDecoupledNoise": 0,
}


def apply_to_tensors(function):
    return np.stack([function(RAMP.clone()) for _ in range(IMAGE_COUNT)])


def apply_to_batches(function):
    # Batches of one image, as BasicSR shares a field between the monochrome images of a batch.
    return apply_to_tensors(lambda image: function(image[None])[0])


def apply_to_arrays(function):
    return apply_to_tensors(
        lambda image: function(image.movedim(0, -1).contiguous().numpy()).transpose(2, 0, 1)
    )


def apply_to_uint8_arrays(function):
    return apply_to_arrays(lambda image: function(np.rint(255 * image).astype(np.uint8)) / 255)


def apply_in_dali_pipeline(function):
    from nvidia.dali import Pipeline, types

    with Pipeline(batch_size=IMAGE_COUNT, num_threads=1, device_id=None, seed=0) as pipeline:
        image = types.Constant(RAMP.movedim(0, -1).contiguous().numpy(), layout="HWC", device="cpu")
        pipeline.set_outputs(function(image))
    return pipeline.run()[0].as_array().transpose(0, 3, 1, 2).copy()


class Library(NamedTuple):
    module_names: list[str]
    apply_function: Callable


LIBRARIES = {
    "albumentations": Library(["albumentations"], apply_to_arrays),
    "AlbumentationsX": Library(["albumentations"], apply_to_arrays),
    "kornia": Library(["kornia.augmentation"], apply_to_batches),
    "MONAI": Library(["monai.transforms"], apply_to_tensors),
    "scikit-image": Library(["skimage.util"], apply_to_arrays),
    "deepinv": Library(["deepinv.physics"], apply_to_batches),
    "batchgeneratorsv2": Library(
        [
            "batchgeneratorsv2.transforms.intensity.gaussian_noise",
            "batchgeneratorsv2.transforms.noise.rician",
        ],
        apply_to_tensors,
    ),
    "ImageNet-C": Library(["imagecorruptions.corruptions"], apply_to_uint8_arrays),
    "BasicSR": Library(["basicsr.data.degradations"], apply_to_batches),
    "Keras": Library(["keras.layers"], apply_to_batches),
    "DALI": Library(["nvidia.dali.fn"], apply_in_dali_pipeline),
}


def build_namespace(library_name, monkeypatch):
    """Return the names that the rows of `library_name` use, or skip if it is not installed."""
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    # These two libraries import modules that current setuptools and torchvision have removed.
    if library_name == "ImageNet-C":
        monkeypatch.setitem(sys.modules, "pkg_resources", SimpleNamespace(resource_filename=None))
    if library_name == "BasicSR":
        functional = pytest.importorskip("torchvision.transforms.functional")
        monkeypatch.setitem(sys.modules, "torchvision.transforms.functional_tensor", functional)
    namespace = {}
    for module_name in LIBRARIES[library_name].module_names:
        namespace |= vars(import_reference_module(library_name, module_name))
    if library_name in FRAMEWORKS:
        namespace |= vars(importlib.import_module(FRAMEWORKS[library_name].normaug_module))
    exec(re.search(r"^def restore_moments.*?(?=^```)", PAGE, re.M | re.S)[0], namespace)
    return namespace | {
        "decoupled_noise": decoupled_noise,
        "sqrt": math.sqrt,
        "uniform": random.uniform,
    }


def sample_images(library_name, expression, namespace, seed):
    """Return `IMAGE_COUNT` noisy copies of `RAMP`, from a transform or an expression in `x`."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    if not re.search(r"\bx\b", expression):
        batch = RAMP.repeat(IMAGE_COUNT, 1, 1, 1)
        return FRAMEWORKS[library_name].call_transform(eval(expression, namespace), batch)
    apply_function = LIBRARIES[library_name].apply_function
    if library_name == "DALI" and "decoupled_noise" in expression:
        apply_function = apply_to_arrays
    with pytest.MonkeyPatch.context() as monkeypatch:
        # scikit-image creates an unseeded generator in each call.
        generator = np.random.default_rng(seed)
        monkeypatch.setattr(np.random, "default_rng", lambda seed=None: generator)
        return apply_function(eval(f"lambda x: {expression}", namespace))


def compute_statistics(images, match, seed):
    """Return each statistic's value for every image, in each band of gray levels."""
    noise = (images - RAMP.numpy()).astype(np.float32).reshape(IMAGE_COUNT, 3, BAND_COUNT, -1)
    squared_noise = noise * noise
    statistics = {
        "mean": noise.mean(axis=(1, 3)),
        "mean square": squared_noise.mean(axis=(1, 3)),
        "channel product": (noise[:, 0] * noise[:, 1]).mean(axis=-1),
    }
    if match == "distribution":
        statistics |= {
            "third moment": (squared_noise * noise).mean(axis=(1, 3)),
            "mean magnitude": np.abs(noise).mean(axis=(1, 3)),
            "neighbor product": (noise[..., 1:] * noise[..., :-1]).mean(axis=(1, 3)),
            "single value": noise[:, 0, :, 500],
        }
    # Jitter above the rounding error keeps it from separating equal values of a discrete statistic.
    generator = np.random.default_rng(seed)
    return {
        name: values + generator.normal(0, 1e-3 * values.std(axis=0) + 1e-9, values.shape)
        for name, values in statistics.items()
    }


def compute_p_values(expected, actual, match):
    if match == "distribution":
        return stats.ks_2samp(expected, actual).pvalue
    difference = np.abs(expected.mean(axis=0) - actual.mean(axis=0))
    tolerance = MOMENT_TOLERANCE * np.abs(expected.mean(axis=0))
    standard_error = np.hypot(stats.sem(expected), stats.sem(actual))
    return 2 * stats.norm.sf((difference - tolerance) / standard_error)


def scale_sigma(function, sigma_index, factor):
    def call_with_scaled_sigma(*arguments, **options):
        arguments = list(arguments)
        sigma = arguments[sigma_index]
        arguments[sigma_index] = (
            tuple(factor * bound for bound in sigma) if isinstance(sigma, tuple) else factor * sigma
        )
        return function(*arguments, **options)

    return call_with_scaled_sigma


@functools.cache
def compute_reference_statistics(library_name, reference, match):
    """Return the namespace of `library_name`, and the statistics of the expression `reference`."""
    with pytest.MonkeyPatch.context() as monkeypatch, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # only the other library runs here
        namespace = build_namespace(library_name, monkeypatch)
        images = sample_images(library_name, reference, namespace, seed=1)
    return namespace, compute_statistics(images, match, seed=1)


def find_mismatched_statistics(library_name, reference, replacement, match, sigma_factor=1):
    """Return the names of the statistics that differ between `reference` and `replacement`."""
    namespace, expected = compute_reference_statistics(library_name, reference, match)
    namespace = namespace | {
        name: scale_sigma(namespace[name], index, sigma_factor)
        for name, index in SIGMA_ARGUMENT_INDICES.items()
        if name in namespace
    }
    images = sample_images(library_name, replacement, namespace, seed=2)
    actual = compute_statistics(images, match, seed=2)
    threshold = FALSE_ALARM_RATE / (len(expected) * BAND_COUNT)
    return [
        name
        for name in expected
        if not (compute_p_values(expected[name], actual[name], match) > threshold).all()
    ]


def format_row_id(row):
    return f"{row[0]}-{row[1]}"


def test_table_covers_every_library():
    assert {row[0] for row in ROWS} == set(LIBRARIES)
    assert {row[3] for row in ROWS} == {"distribution", "variance"}


@pytest.mark.parametrize("row", ROWS, ids=format_row_id)
def test_replacement_matches_reference_noise(row):
    assert find_mismatched_statistics(*row) == []


@pytest.mark.parametrize("row", ROWS, ids=format_row_id)
def test_incorrect_sigma_is_detected(row):
    assert "mean square" in find_mismatched_statistics(*row, sigma_factor=1.5)


@pytest.mark.parametrize(
    ("mode", "arguments", "statistic"),
    [
        ("speckle", "0.102, 'fixed', noise_type='speckle'", "mean square"),
        ("speckle", "0.1, noise_type='speckle'", "mean square"),
        ("speckle", "0.1, 'fixed', noise_type='shot'", "mean square"),
        ("speckle", "0.1, 'fixed', noise_type='speckle', grain=2", "neighbor product"),
        ("gaussian", "0.1, 'fixed', noise_type='rician'", "mean"),
        ("s&p", "sqrt(0.025), 'fixed', noise_type='impulse', monochrome=True", "channel product"),
        ("poisson", "(x / 256) ** 0.5, 'chi'", "third moment"),
    ],
)
def test_incorrect_setting_is_detected(mode, arguments, statistic):
    assert statistic in find_mismatched_statistics(
        "scikit-image",
        f"random_noise(x, {mode!r})",
        f"decoupled_noise(x, {arguments})",
        "distribution",
    )
