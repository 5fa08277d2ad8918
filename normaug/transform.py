"""The torchvision transform.

Pickles name this module, so its path is part of the stored format.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVarTuple, overload

import numpy as np
import PIL.Image
from torch import Tensor, nn
from torchvision import tv_tensors
from torchvision.transforms import v2
from typing_extensions import TypeVar

from normaug.adapters import containers, input_selection
from normaug.adapters.base import NoiseAttributes
from normaug.adapters.input_selection import Key
from normaug.core.dispatch import AnyImage, ImageT, dispatch_by_type, make_zero_levels
from normaug.core.options import Options
from normaug.core.validation import (
    Clip,
    GrainArgument,
    NoiseTypeArgument,
    NormArgument,
    RangeArgument,
    SigmaArgument,
    check_flag,
)
from normaug.kernels.interface import CallParameters

_IMAGE_TYPES = (Tensor, np.ndarray, tv_tensors.Image, tv_tensors.Video, PIL.Image.Image)
# The first attribute that Compose reads from a transform, in albumentations and AlbumentationsX.
_ALBUMENTATIONS_ATTRIBUTES = ("available_keys", "_requires_frame_binding_params")
_LEVELS_KEY = "normaug_levels"  # `transform` appends each level to this entry of `params`

_Sample = TypeVar("_Sample")
_Tensor = TypeVar("_Tensor", bound=Tensor)
_Others = TypeVarTuple("_Others")
_ReturnsLevel = TypeVar(
    "_ReturnsLevel", Literal[False], Literal[True], bool, default=Literal[False]
)
Levels = Tensor | np.ndarray | tuple[Tensor | np.ndarray, ...]

if TYPE_CHECKING:  # torchvision is untyped, so every call would return Any

    class _Transform(nn.Module):
        def check_inputs(self, flat_inputs: list[AnyImage]) -> None: ...
        def make_params(self, flat_inputs: list[AnyImage]) -> dict[str, object]: ...
else:
    _Transform = v2.Transform


class DecoupledNoise(NoiseAttributes, _Transform, Generic[_ReturnsLevel]):
    """Add noise with a uniformly random direction and a norm from a chosen distribution.

    Accepts a tensor `(..., C, H, W)` on any device, an array `(..., H, W, C)` or a PIL image, alone
    or nested in a sample. Leading axes are batch axes: each image gets its own norm and Bernoulli
    draw. Masks, boxes and labels are returned unchanged. `torch.manual_seed` seeds the noise.

    Each argument is also a writable attribute. A new value propagates to DataLoader workers that
    are already running.

    Args:
        sigma: The per-element standard deviation of the noise, as a fraction of the value range.
            For floats with `clip=False` and no `value_range`, it is in input units. With `(low,
            high)`, sigma is sampled uniformly per image, which requires `norm="chi"` or `"fixed"`.
        norm: The distribution of the noise's norm: "max_entropy", "gamma_distance", "chi" (Gaussian
            noise), "fixed", or the shape parameters `(alpha, eta)` of a generalized gamma.
        p: The probability that an image gets noise.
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
        channels: The indices of the channels that get noise. The default is all except a PIL
            image's alpha channel.
        monochrome: Whether those channels get the same noise, or the probability that they do.
        sample_ndim: The number of trailing axes that form one sample, with one norm. The default is
            3, or 4 for a `Video`.
        mean: The mean of the noise, in the units of `sigma`.
        grain: The correlation length of the noise in pixels, at least 1.
        channel_axis: The channel axis as a negative index, such as -4 for volumes.
        keys: The keys or indices of the images in a sample whose structure is ambiguous.
        train_only: Whether to return the input unchanged in `eval()` mode.
        return_level: Whether to return `(output, level)`, where `level` is the RMS noise level.
            With several images, `level` is a tuple.

    Example:
        >>> import torch
        >>> from normaug import DecoupledNoise
        >>> sample = {"image": torch.rand(3, 32, 32), "mask": torch.zeros(32, 32)}
        >>> noisy = DecoupledNoise(sigma=0.1)(sample)
        >>> noisy["mask"] is sample["mask"], torch.equal(noisy["image"], sample["image"])
        (True, False)
    """

    # Defaults for pickles that lack these attributes.
    keys: tuple[Key, ...] | None = None
    train_only = False
    return_level = False
    _shared_attributes = ("keys", "train_only", "return_level", "training")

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
        sample_ndim: int | None = None,
        mean: float = 0.0,
        grain: GrainArgument = 1.0,
        channel_axis: int | None = None,
        keys: Key | Sequence[Key] | None = None,
        train_only: bool = False,
        return_level: _ReturnsLevel = False,  # type: ignore[assignment]
    ) -> None:
        super().__init__()
        self._init_arguments(locals())
        self.keys = input_selection.check_keys(keys)
        self.train_only, self.return_level = train_only, return_level

    if TYPE_CHECKING:  # nn.Module.__call__ returns Any

        @overload
        def __call__(self: "DecoupledNoise[Literal[False]]", sample: _Sample, /) -> _Sample: ...
        @overload
        def __call__(
            self: "DecoupledNoise[Literal[False]]", first: _Sample, /, *others: *_Others
        ) -> tuple[_Sample, *_Others]: ...
        @overload
        def __call__(
            self: "DecoupledNoise[Literal[True]]", sample: _Tensor, /
        ) -> tuple[_Tensor, Tensor]: ...
        @overload
        def __call__(
            self: "DecoupledNoise[Literal[True]]", sample: _Sample, /
        ) -> tuple[_Sample, Levels]: ...
        @overload
        def __call__(self, *inputs: object) -> Any: ...
        def __call__(self, *inputs: object) -> Any: ...

    def forward(self, *inputs: object) -> object:
        self._prepare_call()
        sample: Any = inputs[0] if len(inputs) == 1 else inputs
        is_disabled = self.train_only and not self.training
        if not (self.keys or self.return_level or is_disabled):
            # Fast paths: the full selection and the hooks cost as much as a small image's noise.
            if type(self) is DecoupledNoise:
                options, parameters = self._options, self._default_call_parameters
                if type(sample) in _IMAGE_TYPES:
                    return dispatch_by_type(sample, options, parameters).values
                key = input_selection.find_only_image(sample, _get_min_ndim(options))
                if key is not None:
                    noisy = dispatch_by_type(sample[key], options, parameters).values
                    return {**sample, key: noisy} if key else (noisy, *sample[1:])
            elif type(sample) in _IMAGE_TYPES:
                self.check_inputs([sample])
                return self.transform(sample, self.make_params([sample]))
        if is_disabled and not self.return_level:
            return sample

        entries = input_selection.select_images(sample, self.keys, _get_min_ndim(self._options))
        images = [image for _, image in entries]
        if is_disabled:
            return sample, _pack_levels(
                [make_zero_levels(image, self._options) for image in images]
            )
        self.check_inputs(images)
        params = self.make_params(images)
        levels: list[Tensor | np.ndarray] = []
        if self.return_level:
            params = {**params, _LEVELS_KEY: levels}
        noisy_entries = [(path, self.transform(image, params)) for path, image in entries]
        output = containers.replace_leaves(sample, noisy_entries)
        return (output, _pack_levels(levels)) if self.return_level else output

    def transform(self, inpt: ImageT, params: dict[str, Any]) -> ImageT:
        """Add noise to the image `inpt`. This is torchvision's hook for subclasses."""
        self._prepare_call()
        call_parameters = self._default_call_parameters
        if _LEVELS_KEY not in params:
            return dispatch_by_type(inpt, self._options, call_parameters).values
        values, levels = dispatch_by_type(
            inpt, self._options, CallParameters(call_parameters.strength, return_levels=True)
        )
        params[_LEVELS_KEY].append(levels)
        return values

    def extra_repr(self) -> str:
        defaults = {**Options().as_dict(), "keys": None, "train_only": False, "return_level": False}
        non_default_names: list[str] = [
            key for key, value in defaults.items() if getattr(self, key) != value
        ]
        displayed_names = dict.fromkeys(["sigma", "norm", "p", *non_default_names])
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in displayed_names)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "keys":
            value = input_selection.check_keys(value)
        elif name in ("train_only", "return_level"):
            value = check_flag(value, name)
        super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        if name in _ALBUMENTATIONS_ATTRIBUTES:
            raise AttributeError(
                "normaug.DecoupledNoise is for torchvision. In an albumentations pipeline, use "
                "`from normaug.albumentations import DecoupledNoise`."
            )
        return super().__getattr__(name)


def _get_min_ndim(options: Options) -> int:
    return 1 if options.sample_ndim == 1 else 2  # sample_ndim=1 also selects vectors


def _pack_levels(levels: list[Tensor | np.ndarray]) -> Levels:
    return levels[0] if len(levels) == 1 else tuple(levels)
