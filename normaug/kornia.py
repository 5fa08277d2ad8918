"""The augmentation for kornia.

Pickles name this module, so its path is part of the stored format.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from normaug.adapters.base import NoiseAttributes
from normaug.adapters.dependencies import parse_version, require_dependency
from normaug.core.dispatch import dispatch_by_type
from normaug.core.options import Options
from normaug.core.validation import (
    Clip,
    GrainArgument,
    NoiseTypeArgument,
    NormArgument,
    RangeArgument,
    SigmaArgument,
)
from normaug.kernels.interface import CallParameters, NoiseParameters
from normaug.kernels.seeds import sample_seeds
from normaug.kernels.worker_seeds import get_torch_multiplier

with require_dependency("kornia"):
    from kornia import __version__ as _framework_version
    from kornia.augmentation import IntensityAugmentationBase2D

if (
    (0,) <= parse_version(_framework_version) < (0, 9)
):  # older versions sample parameters for a sub-batch
    raise ImportError(
        f"normaug.kornia supports kornia 0.9 and later, but found {_framework_version}. "
        "Upgrade it: pip install --upgrade kornia"
    )

__all__ = ["RandomDecoupledNoise"]

Params = dict[str, Tensor]


class RandomDecoupledNoise(NoiseAttributes, IntensityAugmentationBase2D):
    """Add noise with a uniformly random direction and a norm from a chosen distribution.

    Accepts a float tensor `(B, C, H, W)`, `(C, H, W)` or `(H, W)` on any device. Each image gets
    its own Bernoulli draw and level. In a kornia container, masks, boxes and keypoints are returned
    unchanged. `torch.manual_seed` seeds the noise, and `params=` replays it from per-image seeds.

    Each argument is also a writable attribute. A new value propagates to DataLoader workers that
    are already running.

    Args:
        sigma: The per-element standard deviation of the noise, in input units, or as a fraction of
            `value_range` if that is given. After Normalize, the input units are the normalized
            ones. With `(low, high)`, sigma is sampled uniformly per image, which requires
            `norm="chi"` or `"fixed"`.
        norm: The distribution of the noise's norm: "max_entropy", "gamma_distance", "chi" (Gaussian
            noise), "fixed", or the shape parameters `(alpha, eta)` of a generalized gamma.
        same_on_batch: Whether all images get one Bernoulli draw and the same noise.
        p: The probability that an image gets noise.
        keepdim: Whether to return the input's shape instead of `(B, C, H, W)`.
        noise_type: `"additive"`, `"shot"` (Poisson), `"speckle"`, `"rician"` or `"impulse"` (salt
            and pepper); or a tuple of them, from which each sample draws one.
            Without `value_range`, shot and speckle noise have the deviation `sigma` at an input of
            1, shot and Rician noise need non-negative input, and impulse noise needs [0, 1].
        read_noise: For `"shot"`, the standard deviation of a Gaussian term, in multiples of
            the level.
        clip: True clamps the output to `value_range`, or to (0, 1) if that is None. "auto" also
            exempts outliers, and raises ValueError for data clearly outside [0, 1] with no
            `value_range`.
        value_range: `(min, max)`, per-channel `(mins, maxes)`, `normaug.normalized(mean, std)`, or
            "own" for each sample's minimum and maximum.
        channels: The indices of the channels that get noise. The default is all.
        monochrome: Whether those channels get the same noise, or the probability that they do.
        mean: The mean of the noise, in the units of `sigma`.
        grain: The correlation length of the noise in pixels, at least 1.

    Example:
        >>> import torch
        >>> from kornia.augmentation import AugmentationSequential
        >>> from normaug.kornia import RandomDecoupledNoise
        >>> augment = AugmentationSequential(RandomDecoupledNoise(sigma=0.1, p=1))
        >>> batch = torch.rand(8, 3, 32, 32)
        >>> params = augment.forward_parameters(batch.shape)
        >>> torch.equal(augment(batch, params=params), augment(batch, params=params))
        True
    """

    _shared_attributes = ("same_on_batch", "keepdim", "p_batch")

    def __init__(
        self,
        sigma: SigmaArgument = 0.1,
        norm: NormArgument = "max_entropy",
        same_on_batch: bool = False,
        p: float = 0.5,
        keepdim: bool = False,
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
        self._init_arguments({**locals(), "channel_axis": -3})
        super().__init__(p=self.p, same_on_batch=same_on_batch, keepdim=keepdim)

    def forward_parameters(self, batch_shape: tuple[int, ...]) -> Params:
        self._prepare_call()
        params: Params = super().forward_parameters(batch_shape)
        if (multiplier := get_torch_multiplier()) != 1:  # workers have identical generator states
            params["seed"] = params["seed"] * multiplier
            if self.p_batch == 1:
                # Repeat the Bernoulli draw, with the seed's top 24 bits as the uniform variate.
                is_selected = (params["seed"] >> 40) + 2**23 < self.p * 2**24
                params["batch_prob"] = is_selected.to(params["batch_prob"])
        return params

    def generate_parameters(self, batch_shape: tuple[int, ...]) -> Params:
        seed_count = 1 if self.same_on_batch else batch_shape[0]
        if torch.device(self.device).type == "mps":
            seeds = sample_seeds((seed_count,), self.device)
        else:
            seeds = torch.randint(-(2**63), 2**63 - 1, (seed_count,), device=self.device)
        return {"seed": seeds.expand(batch_shape[0])}

    def apply_transform(
        self,
        input: Tensor,
        params: Params,
        flags: dict[str, object],
        transform: Tensor | None = None,
    ) -> Tensor:
        self._prepare_call()
        sigma_min, sigma_max, p = self._noise_parameters
        apply_mask = None if p == 1 else params["batch_prob"] > 0.5  # kornia's Bernoulli draws
        call_parameters = CallParameters(
            NoiseParameters(sigma_min, sigma_max, 1.0), params["seed"], apply_mask=apply_mask
        )
        return dispatch_by_type(input, self._options, call_parameters).values

    def transform_inputs(
        self,
        input: Tensor,
        params: Params,
        flags: dict[str, object],
        transform: Tensor | None = None,
        **kwargs: object,
    ) -> Tensor:
        """Transform `input`, without kornia's copy of skipped images, which are unchanged."""
        if self.p_batch == 1 and input.ndim == 4 and not kwargs:
            return self.apply_transform(input, params, flags, transform)
        return super().transform_inputs(input, params, flags, transform, **kwargs)

    def __repr__(self) -> str:
        defaults = Options(clip=False, channel_axis=-3).as_dict()
        non_default_names = [
            name for name, value in defaults.items() if getattr(self, name) != value
        ]
        names = dict.fromkeys(["sigma", "norm", "same_on_batch", "p", *non_default_names])
        arguments = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return f"{type(self).__name__}({arguments})"
