"""The arguments and inputs from which release 0.2.0 wrote `stored/*-2.*`."""

import math

import numpy as np

OPTIONS = {
    "sigma": (0.1, 0.3),
    "norm": "chi",
    "clip": True,
    "value_range": ((-1.0, -2.0, -3.0), (1.0, 2.0, 3.0)),
    "channels": (0, 2),
    "monochrome": True,
    "mean": 0.05,
    "grain": (1.5, 2.0),
}
TORCH_ARGUMENTS = OPTIONS | {
    "p": 0.9,
    "sample_ndim": 4,
    "channel_axis": -3,
    "keys": ("left", "right"),
    "train_only": True,
    "return_level": True,
}
ALBUMENTATIONS_ARGUMENTS = OPTIONS | {"p": 0.9, "channel_axis": -1, "level_key": "level"}
MONAI_ARGUMENTS = OPTIONS | {"prob": 0.9}
MONAI_DICTIONARY_ARGUMENTS = MONAI_ARGUMENTS | {"keys": ("t1", "t2"), "allow_missing_keys": True}
KORNIA_ARGUMENTS = OPTIONS | {"p": 0.9, "same_on_batch": True, "keepdim": True}


def make_image(shape, dtype="float32"):
    """Return values that span the default range of `dtype`, computed without a generator."""
    values = (np.arange(math.prod(shape)) * 37 % 256).reshape(shape)
    return (values if dtype == "uint8" else values / 255).astype(dtype)
