"""The transform for albumentations and AlbumentationsX.

Saved pipelines name this module, so its path is part of the stored format.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from normaug.adapters.dependencies import parse_version, require_dependency
from normaug.core.validation import (
    Clip,
    GrainArgument,
    NoiseTypeArgument,
    NormArgument,
    RangeArgument,
    SigmaArgument,
)

with require_dependency("albumentations"):
    from albumentations import __version__ as _framework_version

# AlbumentationsX has the same import name, and continues the version numbers from 2.0.9.
_version = parse_version(_framework_version)
if (0,) <= _version < (2, 0, 8) or (2, 4, 0) <= _version < (2, 4, 3):
    raise ImportError(
        "normaug.albumentations supports albumentations 2.0.8, and AlbumentationsX 2.0.9 and later "
        f"except 2.4.0 to 2.4.2, but found {_framework_version}. Upgrade it: pip install --upgrade "
        + ("albumentations" if _version < (2, 0, 8) else "albumentationsx")
    )
if TYPE_CHECKING or _version < (2, 4, 0):
    from normaug.adapters.albumentations_classic import AlbumentationsTransform
else:
    from normaug.adapters.albumentations_x import AlbumentationsTransform

__all__ = ["DecoupledNoise"]


class DecoupledNoise(AlbumentationsTransform):
    """Add noise with a uniformly random direction and a norm from a chosen distribution.

    Accepts the targets `image`, `images`, `volume` and `volumes`: integer or float arrays,
    channels-last or with no channel axis. `images` are the frames of one video, with one Bernoulli
    draw, one level and different noise per frame. Each item of `volumes` gets its own Bernoulli
    draw and level. Masks, boxes and keypoints are returned unchanged. The noise is reproducible
    with `Compose(seed=)` and `ReplayCompose`, and differs between DataLoader workers and epochs.

    Each argument is also a writable attribute. A new value propagates to DataLoader workers that
    are already running.

    Args:
        sigma: The per-element standard deviation of the noise, as a fraction of the value range.
            For floats with `clip=False` and no `value_range`, it is in input units. `(low, high)`
            corresponds to GaussNoise's `std_range`, and requires `norm="chi"` or `"fixed"`.
        norm: The distribution of the noise's norm: "max_entropy", "gamma_distance", "chi" (Gaussian
            noise), "fixed", or the shape parameters `(alpha, eta)` of a generalized gamma.
        p: The probability of adding noise.
        noise_type: `"additive"`, `"shot"` (Poisson), `"speckle"`, `"rician"` or `"impulse"` (salt
            and pepper); or a tuple of them, from which each sample draws one.
        read_noise: For `"shot"`, the standard deviation of a Gaussian term, in multiples of
            the level.
        clip: "auto" clamps the output to the value range, except where the input is an outlier.
            True always clamps. False never clamps, and disables range validation, which otherwise
            raises ValueError for floats clearly outside [0, 1] that have no `value_range`. Shot,
            Rician and impulse noise still validate the bounds that they depend on.
        value_range: `(min, max)`, per-channel `(mins, maxes)`, `normaug.normalized(mean, std)`, or
            "own" for each sample's minimum and maximum. The default is (0, 255) for uint8 and (0,
            1) for floats; other dtypes have no default.
        channels: The indices of the channels that get noise. The default is all.
        monochrome: Whether those channels get the same noise, or the probability that they do.
        mean: The mean of the noise, in the units of `sigma`.
        grain: The correlation length of the noise in pixels, at least 1: the inverse of
            GaussNoise's `noise_scale_factor`.
        channel_axis: -3 for channels-first arrays.
        level_key: The key under which the result stores the RMS noise level, which is 0 if the
            transform is skipped.
        strict: Accepted for compatibility with albumentations. An unknown argument always raises.

    Example:
        >>> import albumentations as A
        >>> import numpy as np
        >>> from normaug.albumentations import DecoupledNoise
        >>> pipeline = A.Compose([DecoupledNoise(0.1, "fixed", level_key="level")], seed=0)
        >>> result = pipeline(image=np.full((32, 32, 3), 128, np.uint8))
        >>> print(result["image"].dtype, f"{result['level']:.2f}")
        uint8 0.10
    """

    def __init__(
        self,
        sigma: SigmaArgument = 0.1,
        norm: NormArgument = "max_entropy",
        p: float = 1.0,
        *,
        noise_type: NoiseTypeArgument = "additive",
        read_noise: float = 0.0,
        clip: Clip = "auto",
        value_range: RangeArgument = None,
        channels: Sequence[int] | None = None,
        monochrome: bool | float = False,
        mean: float = 0.0,
        grain: GrainArgument = 1.0,
        channel_axis: int | None = None,
        level_key: str | None = None,
        strict: bool = False,
    ) -> None:
        self._init_arguments(locals())
        super().__init__(p=self.p)
        self.level_key, self.strict = level_key, strict
