"""The functional interface."""

from collections.abc import Sequence
from typing import Literal, TypedDict, TypeVar, Unpack, overload

import numpy as np
import PIL.Image
from torch import Tensor

from normaug.core.call_parameters import make_call_parameters
from normaug.core.dispatch import AnyImage, ImageT, dispatch_by_type
from normaug.core.options import get_options
from normaug.core.validation import (
    Clip,
    GrainArgument,
    NoiseTypeArgument,
    NormArgument,
    RangeArgument,
    SigmaArgument,
)

_Tensor = TypeVar("_Tensor", bound=Tensor)
_ArrayOrPil = TypeVar("_ArrayOrPil", bound=np.ndarray | PIL.Image.Image)
_Sigma = SigmaArgument | Tensor | np.ndarray


class _Keywords(TypedDict, total=False):
    noise_type: NoiseTypeArgument
    read_noise: float
    clip: Clip
    value_range: RangeArgument
    channels: Sequence[int] | None
    monochrome: bool | float
    sample_ndim: int | None
    mean: float
    grain: GrainArgument
    channel_axis: int | None
    seed: int | Tensor | np.ndarray | None


@overload
def decoupled_noise(
    image: ImageT,
    sigma: _Sigma = ...,
    norm: NormArgument = ...,
    p: float = ...,
    *,
    return_level: Literal[False] = ...,
    **keywords: Unpack[_Keywords],
) -> ImageT: ...


@overload
def decoupled_noise(
    image: _Tensor,
    sigma: _Sigma = ...,
    norm: NormArgument = ...,
    p: float = ...,
    *,
    return_level: Literal[True],
    **keywords: Unpack[_Keywords],
) -> tuple[_Tensor, Tensor]: ...


@overload
def decoupled_noise(
    image: _ArrayOrPil,
    sigma: _Sigma = ...,
    norm: NormArgument = ...,
    p: float = ...,
    *,
    return_level: Literal[True],
    **keywords: Unpack[_Keywords],
) -> tuple[_ArrayOrPil, np.ndarray]: ...


@overload
def decoupled_noise(
    image: ImageT,
    sigma: _Sigma = ...,
    norm: NormArgument = ...,
    p: float = ...,
    *,
    return_level: bool,
    **keywords: Unpack[_Keywords],
) -> ImageT | tuple[ImageT, Tensor | np.ndarray]: ...


def decoupled_noise(
    image: AnyImage,
    sigma: _Sigma = 0.1,
    norm: NormArgument = "max_entropy",
    p: float = 1.0,
    *,
    noise_type: NoiseTypeArgument = "additive",
    read_noise: float = 0.0,
    clip: Clip = "auto",
    value_range: RangeArgument = None,
    channels: Sequence[int] | None = None,
    monochrome: bool | float = False,
    sample_ndim: int | None = None,
    mean: float = 0.0,
    grain: GrainArgument = 1.0,
    channel_axis: int | None = None,
    seed: int | Tensor | np.ndarray | None = None,
    return_level: bool = False,
) -> object:
    """Add noise whose norm follows a chosen distribution and whose direction is uniform.

    Takes a tensor `(..., C, H, W)`, an array `(..., H, W, C)`, either as `(H, W)`, or a PIL
    image, with integer or float values. Leading axes are a batch: each sample gets its own norm,
    direction and Bernoulli draw for `p`. Returns a new image of the same type, shape, dtype,
    device and memory format.

    Args:
        image: The image, batch, video or volume. It is never modified.
        sigma: The standard deviation of each value's noise, as a fraction of the value range;
            for other types than `"additive"`, that of a value at the maximum of the range.
            With `(low, high)` each sample draws its own, which needs `norm="chi"` or `"fixed"`.
            A tensor or array has one for each sample, shaped `(N,)` or `(N, 1, 1, 1)`; or, with as
            many axes as the image, one for each value, where 0 leaves the value unchanged.
        norm: The distribution of the norm: `"max_entropy"`, `"gamma_distance"`, `"chi"` (Gaussian
            noise), `"fixed"`, or the shape `(alpha, eta)` of a generalized gamma.
        p: The probability that a sample gets noise.
        noise_type: `"additive"`, `"shot"` (Poisson), `"speckle"`, `"rician"` or `"impulse"` (salt
            and pepper); or a tuple of them, from which each sample draws one.
        read_noise: For `"shot"`, the standard deviation of a Gaussian term, in multiples of
            the level.
        clip: `"auto"` clips to the value range, except for outliers. `True` always clips. `False`
            never does, and skips the range validation, except for the bounds that shot, Rician and
            impulse noise depend on. Integers round to nearest and saturate.
        value_range: `(min, max)`; `(mins, maxes)` with an entry for every channel, as from
            `normaug.normalized`; or `"own"` for each sample's minimum and maximum. The default is
            (0, 255) for uint8 and (0, 1) for floats; other dtypes have none. Floats that are
            clearly outside the default raise `ValueError`.
        channels: The channels that get noise. The default is all but a PIL image's alpha.
        monochrome: Whether those channels get the same noise, or the probability that they do.
        sample_ndim: The number of trailing axes in one sample. The default is 3, or 4 for a
            `Video` and with `channel_axis=-4`.
        mean: An offset for each value that gets noise, in the units of `sigma`. The level
            excludes it.
        grain: The noise's correlation length in pixels, 1 or more; or one for each spatial axis.
        channel_axis: The channel axis, as a negative index, if it is not the default.
        seed: Up to 64 bits that determine the noise, or a tensor or array with a seed for each
            sample. By default the noise follows `torch.manual_seed`.
        return_level: Whether to also return each sample's level: the RMS of its noise before
            clipping and rounding, in the units of `sigma`, and 0 if it was skipped. With a sigma
            for each value, it is the drawn factor times their RMS.

    Example:
        >>> import torch
        >>> from normaug import decoupled_noise
        >>> batch = torch.rand(8, 3, 32, 32)
        >>> noisy, level = decoupled_noise(batch, sigma=0.1, return_level=True)
        >>> noisy.shape, level.shape
        (torch.Size([8, 3, 32, 32]), torch.Size([8]))
    """
    options = get_options(
        norm=norm,
        noise_type=noise_type,
        read_noise=read_noise,
        clip=clip,
        value_range=value_range,
        channels=channels,
        monochrome=monochrome,
        sample_ndim=sample_ndim,
        mean=mean,
        grain=grain,
        channel_axis=channel_axis,
    )
    values, levels = dispatch_by_type(
        image, options, make_call_parameters(sigma, options.norm, p, seed, return_level)
    )
    return (values, levels) if return_level else values
