"""The transforms for MONAI, in array and dictionary form.

Pickles and bundle configurations name this module, so its path is part of the stored format.
"""

import functools
import os
import threading
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from torch import Tensor

from normaug.adapters.base import NoiseAttributes
from normaug.adapters.dependencies import require_dependency
from normaug.core.dispatch import dispatch_by_type, validate_range
from normaug.core.options import fill_defaults
from normaug.core.validation import (
    Clip,
    GrainArgument,
    NoiseTypeArgument,
    NormArgument,
    RangeArgument,
    SigmaArgument,
    check_p,
)
from normaug.kernels.interface import CallParameters, NoiseParameters
from normaug.kernels.worker_seeds import Origin, get_origin, mix_seed

with require_dependency("monai"):
    from monai.config import KeysCollection
    from monai.data import MetaTensor, get_track_meta
    from monai.transforms import MapTransform, RandomizableTransform
    from monai.utils import TransformBackends, convert_to_tensor

__all__ = ["RandDecoupledNoise", "RandDecoupledNoised"]

# `randomize` stores its results on the transform, which several threads may call concurrently.
_get_randomize_lock = functools.cache(threading.RLock)
if hasattr(os, "register_at_fork"):  # the thread that holds the lock does not exist in a child
    os.register_at_fork(after_in_child=_get_randomize_lock.cache_clear)


class _RandomNoiseBase(NoiseAttributes, RandomizableTransform):
    """The base of both transforms. `randomize` stores a Bernoulli draw and a seed."""

    backend = [TransformBackends.TORCH]  # noqa: RUF012  # as MONAI declares it
    _seed: int | None = None
    _seed_origin: Origin = ()

    def _init_transform(self, arguments: Mapping[str, object]) -> None:
        self._init_arguments({**arguments, "p": check_p(arguments["prob"], "prob")})
        RandomizableTransform.__init__(self, self.p)

    @property
    def prob(self) -> float:
        return self.p

    @prob.setter
    def prob(self, prob: float) -> None:
        self.p = check_p(prob, "prob")

    def set_random_state(
        self, seed: int | None = None, state: np.random.RandomState | None = None
    ) -> Self:
        self._seed_origin = get_origin()
        super().set_random_state(seed, state)
        return self

    def randomize(self, data: object = None) -> None:
        super().randomize(None)
        seed = int(self.R.randint(-(2**63), 2**63, dtype=np.int64))
        self._seed = mix_seed(seed, self._seed_origin)
        if self._seed != seed:  # other workers have made the same Bernoulli draw
            self._do_transform = self._seed + 2**63 < self.p * 2**64

    def _add_noise_to_images(
        self, images: list[Tensor | np.ndarray], randomize: bool = True
    ) -> list[Tensor]:
        """Add noise to `images` with one seed and Bernoulli draw, resampled if `randomize`."""
        self._prepare_call()
        with _get_randomize_lock():
            if randomize:
                self.randomize()
            is_selected, seed, noise_parameters = (
                self._do_transform,
                self._seed,
                self._noise_parameters,
            )
        if seed is None:
            raise RuntimeError("randomize=False reuses the last seed. Call randomize() first.")
        return [
            self._add_noise_to_image(image, noise_parameters, seed, is_selected) for image in images
        ]

    def _add_noise_to_image(
        self,
        image: Tensor | np.ndarray,
        noise_parameters: NoiseParameters,
        seed: int,
        is_selected: bool,
    ) -> Tensor:
        """Return `image` as float32, with noise if `is_selected`, which a batch ignores."""
        values = _convert_to_float32(image)
        is_batch = isinstance(image, MetaTensor) and image.is_batch
        ndim = values.ndim - is_batch
        options = fill_defaults(self._options, sample_ndim=ndim, channel_axis=-ndim)
        if is_batch:  # the kernel makes a Bernoulli draw for each image
            values = dispatch_by_type(
                values, options, CallParameters(noise_parameters, seed)
            ).values
        elif is_selected:
            call_parameters = CallParameters(noise_parameters._replace(probability=1.0), seed)
            values = dispatch_by_type(values, options, call_parameters).values
        else:
            validate_range(values, options)
        result = values if isinstance(values, Tensor) else convert_to_tensor(np.asarray(values))
        if not get_track_meta():
            return result
        if isinstance(image, MetaTensor):
            return result.as_subclass(type(image)).copy_meta_from(image)
        return MetaTensor(result)


def _convert_to_float32(image: object) -> Tensor | np.ndarray:
    if isinstance(image, np.ndarray) and image.dtype.kind in "biuf":
        return image.astype(np.float32, copy=False)  # keeps a mask, and converts the byte order
    if isinstance(image, Tensor) and not image.is_complex():
        # Not a MetaTensor, which copies its metadata in each operation.
        return image.as_subclass(Tensor).float()
    if isinstance(image, (Tensor, np.ndarray)):
        raise TypeError(
            f"the image must have real values, got dtype {image.dtype}. For complex values, "
            "stack the real and imaginary parts as channels."
        )
    raise TypeError(
        f"the image must be a tensor or a NumPy array, got {type(image).__name__}. "
        "Put LoadImage and EnsureChannelFirst before the noise."
    )


class RandDecoupledNoise(_RandomNoiseBase):
    """Add noise with a uniformly random direction and a norm from a chosen distribution.

    Accepts one channel-first tensor or array, such as `(C, H, W)` or `(C, H, W, D)`, which gets one
    level. Returns float32 even if no noise is applied, and preserves a `MetaTensor`'s affine and
    metadata. In a collated batch (`is_batch`), each image gets its own level and Bernoulli draw.
    `set_random_state` seeds the noise, which differs between workers and epochs.

    Each argument is also a writable attribute. A new value propagates to DataLoader workers that
    are already running.

    Args:
        prob: The probability of adding noise.
        sigma: The per-element standard deviation of the noise, in input units, or as a fraction of
            `value_range` if that is given. With `(low, high)`, sigma is sampled uniformly per call,
            which requires `norm="chi"` or `"fixed"`.
        norm: The distribution of the noise's norm: "max_entropy", "gamma_distance", "chi" (Gaussian
            noise), "fixed", or the shape parameters `(alpha, eta)` of a generalized gamma.
        noise_type: `"additive"`, `"shot"` (Poisson), `"speckle"`, `"rician"` or `"impulse"` (salt
            and pepper); or a tuple of them, from which each sample draws one.
            Without `value_range`, shot and speckle noise have the deviation `sigma` at an input of
            1, shot and Rician noise need non-negative input, and impulse noise needs [0, 1].
        read_noise: For `"shot"`, the standard deviation of a Gaussian term, in multiples of
            the level.
        clip: True clamps the output to `value_range`, or to (0, 1) if that is None. "auto" also
            exempts outliers, and raises ValueError for data clearly outside [0, 1] with no
            `value_range`.
        value_range: `(min, max)`, per-channel `(mins, maxes)`, or "own" for the image's minimum and
            maximum.
        channels: The indices of the channels that get noise. The default is all.
        monochrome: Whether those channels get the same noise, or the probability that they do.
        mean: The mean of the noise, in the units of `sigma`.
        grain: The correlation length of the noise in voxels, at least 1, or one length per spatial
            axis.

    Example:
        >>> import torch
        >>> from normaug.monai import RandDecoupledNoise
        >>> scan = torch.zeros(1, 32, 32, 32, dtype=torch.int16)
        >>> noisy = RandDecoupledNoise(prob=1, sigma=20, norm="fixed")(scan)
        >>> noisy.dtype, round(float(noisy.std()))
        (torch.float32, 20)
    """

    def __init__(
        self,
        prob: float = 0.1,
        sigma: SigmaArgument = 0.1,
        norm: NormArgument = "max_entropy",
        *,
        noise_type: NoiseTypeArgument = "additive",
        read_noise: float = 0.0,
        clip: Clip = False,
        value_range: RangeArgument = None,
        channels: Sequence[int] | None = None,
        monochrome: bool | float = False,
        mean: float = 0.0,
        grain: GrainArgument = 1.0,
    ) -> None:
        self._init_transform(locals())

    def __call__(self, img: Tensor | np.ndarray, randomize: bool = True) -> Tensor:
        """Add noise to `img`. `randomize=False` reuses the last seed and Bernoulli draw."""
        return self._add_noise_to_images([img], randomize)[0]


class RandDecoupledNoised(_RandomNoiseBase, MapTransform):
    """The dictionary form of `RandDecoupledNoise`. All keys use one Bernoulli draw and seed.

    Args:
        keys: The keys of the images. For independent noise, use one transform per key.
        prob: The probability of adding noise.
        sigma: The per-element standard deviation of the noise, in input units, or as a fraction of
            `value_range` if that is given. With `(low, high)`, sigma is sampled uniformly per call,
            which requires `norm="chi"` or `"fixed"`.
        norm: The distribution of the noise's norm: "max_entropy", "gamma_distance", "chi" (Gaussian
            noise), "fixed", or the shape parameters `(alpha, eta)` of a generalized gamma.
        noise_type: `"additive"`, `"shot"` (Poisson), `"speckle"`, `"rician"` or `"impulse"` (salt
            and pepper); or a tuple of them, from which each sample draws one.
            Without `value_range`, shot and speckle noise have the deviation `sigma` at an input of
            1, shot and Rician noise need non-negative input, and impulse noise needs [0, 1].
        read_noise: For `"shot"`, the standard deviation of a Gaussian term, in multiples of
            the level.
        clip: True clamps the output to `value_range`, or to (0, 1) if that is None. "auto" also
            exempts outliers, and raises ValueError for data clearly outside [0, 1] with no
            `value_range`.
        value_range: `(min, max)`, per-channel `(mins, maxes)`, or "own" for the image's minimum and
            maximum.
        channels: The indices of the channels that get noise. The default is all.
        monochrome: Whether those channels get the same noise, or the probability that they do.
        mean: The mean of the noise, in the units of `sigma`.
        grain: The correlation length of the noise in voxels, at least 1, or one length per spatial
            axis.
        allow_missing_keys: Whether to skip a missing key instead of raising KeyError.

    Example:
        >>> import torch
        >>> from normaug.monai import RandDecoupledNoised
        >>> data = {"image": torch.zeros(1, 8, 8, 8), "label": torch.zeros(1, 8, 8, 8)}
        >>> noisy = RandDecoupledNoised("image", prob=1)(data)
        >>> bool(noisy["image"].any()), bool(noisy["label"].any())
        (True, False)
    """

    _shared_attributes = ("keys", "allow_missing_keys")

    def __init__(
        self,
        keys: KeysCollection,
        prob: float = 0.1,
        sigma: SigmaArgument = 0.1,
        norm: NormArgument = "max_entropy",
        *,
        noise_type: NoiseTypeArgument = "additive",
        read_noise: float = 0.0,
        clip: Clip = False,
        value_range: RangeArgument = None,
        channels: Sequence[int] | None = None,
        monochrome: bool | float = False,
        mean: float = 0.0,
        grain: GrainArgument = 1.0,
        allow_missing_keys: bool = False,
    ) -> None:
        MapTransform.__init__(self, keys, allow_missing_keys)
        self._init_transform(locals())

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        self._prepare_call()
        keys = list(self.key_iterator(data))
        return {
            **data,
            **dict(zip(keys, self._add_noise_to_images([data[key] for key in keys]), strict=True)),
        }
