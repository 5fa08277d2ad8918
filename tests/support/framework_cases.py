"""Option cases and noise statistics shared by the tests of the framework adapters."""

import importlib.util
import runpy
import sys
from unittest import mock

import numpy as np
import pytest

from normaug import normalized

# Each case gives different noise from the defaults on an RGB image in [0, 1].
OPTION_CASES = [
    {"sigma": 0.3},
    {"sigma": (0.2, 0.4), "norm": "fixed"},
    {"norm": "gamma_distance"},
    {"norm": (1.5, 3.0)},
    {"value_range": (-1.0, 1.0)},
    {"value_range": normalized((0.5, 0.4, 0.3), (0.2, 0.3, 0.4))},
    {"value_range": "own"},
    {"channels": (0, 2)},
    {"monochrome": True},
    {"monochrome": 0.999},
    *[{"noise_type": name} for name in ("shot", "speckle", "rician", "impulse")],
    {"read_noise": 0.5, "noise_type": "shot"},
    {"mean": 0.05},
    {"grain": 2.5},
    {"grain": (1.0, 3.0)},
]
# Every option, with a value that is not the default in any framework.
ALL_OPTIONS = {
    "sigma": (0.1, 0.3),
    "norm": "chi",
    "clip": True,
    "value_range": ((-1.0, -2.0, -3.0), (1.0, 2.0, 3.0)),
    "channels": (0, 2),
    "noise_type": ("rician", "shot"),
    "read_noise": 0.3,
    "monochrome": 0.5,
    "mean": 0.05,
    "grain": 2.0,
}


def parametrize_options(*extra_cases):
    return pytest.mark.parametrize("options", [*OPTION_CASES, *extra_cases, ALL_OPTIONS], ids=str)


def make_random_image(*shape):
    """Return floats in [0, 0.9], so that `clip` and `value_range="own"` both have an effect."""
    return np.random.default_rng(0).uniform(0, 0.9, shape).astype(np.float32)


def compute_levels(noise, batch_ndim=0):
    """Return the RMS of each sample in `noise`, whose first `batch_ndim` axes are batch axes."""
    noise = np.asarray(noise, float)
    return np.sqrt(np.square(noise).reshape(*noise.shape[:batch_ndim], -1).mean(-1))


def compute_neighbor_correlation(noise, axis):
    noise = np.moveaxis(np.asarray(noise, float), axis, 0)
    return np.corrcoef(noise[1:].ravel(), noise[:-1].ravel())[0, 1]


def reimport_adapter(framework):
    runpy.run_path(importlib.util.find_spec(f"normaug.{framework}").origin)


def import_without_framework(framework):
    """Import the adapter as if the package `framework` were not installed."""

    def find_spec(name, *_):
        if name == framework:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)

    other_modules = {
        name: module for name, module in sys.modules.items() if name.split(".")[0] != framework
    }
    finders = [mock.Mock(find_spec=find_spec), *sys.meta_path]
    with (
        mock.patch.dict(sys.modules, other_modules, clear=True),
        mock.patch("sys.meta_path", finders),
    ):
        reimport_adapter(framework)
