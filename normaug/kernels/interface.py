"""The types that every kernel takes and returns."""

import dataclasses
import enum
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from torch import Tensor

from normaug.kernels.noise_types import NOISE_TYPES
from normaug.sampling.parameters import LevelDistribution, Norm, compute_level_distribution

ArrayT = TypeVar("ArrayT", Tensor, np.ndarray)
ResultT = TypeVar("ResultT", covariant=True)


class BatchLayout(NamedTuple):
    """The shape of a contiguous batch (samples, frames, channels, pixels), but for the last axis.

    If `interleaved`, the memory order is (samples, frames, pixels, channels).
    """

    sample_count: int
    frame_count: int
    channel_count: int
    interleaved: bool


class SampleSize(NamedTuple):
    """The quantities that depend on an image's size, and so are not in its `KernelPlan`."""

    pixel_count: int  # per frame
    value_count: int
    dimension_count: int  # noise values: the n of the norm's distribution
    level_distribution: LevelDistribution


class DTypeInfo(NamedTuple):
    name: str  # such as "uint8" or "bfloat16"
    size: int  # in bytes
    is_integer: bool
    needs_float64: bool  # float32 cannot represent every value
    min_value: float  # results saturate at these two
    max_value: float


class ClipMode(enum.IntEnum):
    NEVER = 0
    AUTO = 1  # see `common.compute_auto_bounds`
    ALWAYS = 2


class Range(NamedTuple):
    """The value range. Each tuple has an entry for each channel, or one for all."""

    widths: tuple[float, ...]  # max - min: the unit of the level and of the mean
    channel_mins: tuple[float, ...]  # these two are rounded to values of the dtype
    channel_maxes: tuple[float, ...]
    origins: tuple[float, ...]  # the minima before rounding


class Grain(NamedTuple):
    """The lengths of a frame's spatial axes, and the correlation length along each."""

    lengths: tuple[int, ...]
    sizes: tuple[float, ...]


@dataclass(frozen=True, eq=False, slots=True)
class KernelPlan:
    """What is constant between calls on images of one layout and dtype.

    Without `grain`, one plan serves every height and width, as these may differ on each call.

    Each field with a default is a *feature*. A plan that sets one runs only on a kernel that lists
    the field's name in `FEATURES`, so that no kernel can ignore a new field.
    """

    batch: BatchLayout
    dtype: DTypeInfo
    plane_count: int  # noise fields per frame: 1 if monochrome, else one per selected channel
    norm: Norm
    value_range: Range | None  # None for each sample's finite minimum and maximum
    clip: ClipMode
    noise_type: str = "additive"  # a key of `NOISE_TYPES`
    read_noise: float = 0.0
    # The plan applies to a sample whose Bernoulli variate lies between these fractions of `p`.
    selection: tuple[float, float] = (0.0, 1.0)
    channels: tuple[int, ...] | None = None  # those that get noise, ascending; None for all
    mean: float = 0.0
    grain: Grain | None = None  # None for white noise
    features: frozenset[str] = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        features = [
            name for name, default in FEATURE_DEFAULTS.items() if getattr(self, name) != default
        ]
        object.__setattr__(self, "features", frozenset(features))

    @property
    def has_exact_norm(self) -> bool:
        return NOISE_TYPES[self.noise_type].has_exact_norm

    @property
    def normal_count(self) -> int:
        """The number of independent normal values that the noise type needs for each value."""
        return 2 if self.read_noise else NOISE_TYPES[self.noise_type].normal_count

    def compute_sample_size(self, batch_value_count: int) -> SampleSize:
        """Return the size of a sample in a non-empty batch of `batch_value_count` values."""
        sample_count, frame_count, channel_count, _ = self.batch
        value_count = batch_value_count // sample_count
        pixel_count = value_count // (frame_count * channel_count)
        dimension_count = frame_count * self.plane_count * pixel_count
        distribution = compute_level_distribution(self.norm, dimension_count)
        return SampleSize(pixel_count, value_count, dimension_count, distribution)


FEATURE_DEFAULTS = {
    field.name: field.default
    for field in dataclasses.fields(KernelPlan)
    if field.default is not dataclasses.MISSING
}


class RangeRule(NamedTuple):
    """The arguments of the range validation's formulas."""

    outlier_min: float
    outlier_max: float
    max_outlier_percent: int
    tests_sign: bool


class RangeTest(NamedTuple):
    """The values that the range validation reads, and the rule that it applies.

    In a sample of `pixel_count` pixels per frame, the subsample is at the memory offsets
    `floor(positions * pixel_count) * stride + shifts`. Its length is a multiple of 16.
    """

    sample_indices: range  # starts at 0
    positions: np.ndarray  # float64
    stride: int
    shifts: np.ndarray  # int64
    rule: RangeRule


class NoiseParameters(NamedTuple):
    """A sample gets noise with `probability`, and a sigma that is uniform between the bounds."""

    sigma_min: float
    sigma_max: float
    probability: float


# 64 bits as a signed integer, or an int64 tensor: one seed, or one for each sample. A sample's
# noise is a function of the shared seed and the sample's index, or of its own seed and index 0.
# None requests a seed from torch's generator for the device.
Seed = int | Tensor | None


class CallParameters(NamedTuple):
    """What may change on every call. A kernel gets dense tensors on its own device."""

    strength: NoiseParameters | Tensor  # on a GPU, it may be a float32 tensor of the three numbers
    seed: Seed = None
    sigmas: Tensor | None = None  # float32: a factor on sigma for each sample
    return_levels: bool = False
    apply_mask: Tensor | None = None  # bool: False skips a sample, whatever its Bernoulli draw
    # These two have the shape and memory layout of the samples.
    value_sigmas: Tensor | None = None  # float32: a factor on sigma; 0 leaves the value unchanged
    derivative: Tensor | None = None  # an output, filled with 1; has the dtype of the samples


class NoiseResult(NamedTuple, Generic[ResultT]):
    values: ResultT
    # float32, and 0 for a skipped sample. It may be None unless `return_levels` is set.
    levels: Tensor | np.ndarray | None


class Kernel(Protocol):
    """A backend module. If it declines a plan, the reference kernel is the fallback."""

    FEATURES: frozenset[str]  # the optional fields of `KernelPlan` that it implements

    def supports_plan(self, plan: KernelPlan) -> bool:
        """Return whether the dtype and sizes of `plan` are within this kernel's limits."""

    def add_noise(
        self, samples: Tensor, plan: KernelPlan, parameters: CallParameters, overwrite: bool = False
    ) -> NoiseResult[Tensor]:
        """Draw each sample's level, then load its values, apply the noise type, clip and store.

        `samples` is not empty, and has the memory layout of `plan` in any shape. The result has
        its shape and strides, and is not a view. With `overwrite` it may be `samples` itself.
        """
