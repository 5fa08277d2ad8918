"""Applies noise to albumentations' targets. Shared by all supported versions."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from normaug.adapters.base import NoiseAttributes
from normaug.core.dispatch import dispatch_by_type, validate_range
from normaug.core.options import Options
from normaug.core.validation import check_seed
from normaug.kernels.interface import CallParameters
from normaug.kernels.worker_seeds import get_origin

CallData = dict[str, Any]  # a call's keyword arguments, and its result

_call_levels: ContextVar[list[object]] = ContextVar("levels")  # one level per target
SAMPLE_PROBABILITY_KEY = "normaug_p_each"  # passes `p` in the call data to the sampling hook

_RESERVED_KEYS = frozenset(
    "image images volume volumes mask masks mask3d masks3d bboxes keypoints labels instances "
    "user_data replay applied_transforms force_apply".split()
)


class _AxisCounts(NamedTuple):
    """A target's number of axes of each type, in order. The channel axis follows them."""

    batch_ndim: int
    frame_ndim: int
    spatial_ndim: int


_TARGET_AXES = {
    "image": _AxisCounts(batch_ndim=0, frame_ndim=0, spatial_ndim=2),
    "images": _AxisCounts(batch_ndim=0, frame_ndim=1, spatial_ndim=2),
    "volume": _AxisCounts(batch_ndim=0, frame_ndim=0, spatial_ndim=3),
    "volumes": _AxisCounts(batch_ndim=1, frame_ndim=0, spatial_ndim=3),
}
_IMAGE_BATCH_AXES = _AxisCounts(batch_ndim=1, frame_ndim=0, spatial_ndim=2)


class TargetNoiseMixin(NoiseAttributes):
    """Implements albumentations' `apply*` methods, whose `params` are stored in replay records.

    `params["noise_seed"]` determines the noise. `params["p_each"]` is the per-sample probability of
    applying it, which is 1 if the framework made one Bernoulli draw for the call.
    """

    _level_key: str | None = None
    _is_user_subclass = False
    _shared_attributes = ("_level_key",)

    # Defined by the framework's base class.
    _additional_targets: dict[str, str]
    _key2func: dict[str, Callable[..., object]]  # target name -> apply method
    replay_mode: bool
    deterministic: bool  # whether a replay is being recorded
    get_transform_init_args_names: Callable[[], tuple[str, ...]]

    def __init_subclass__(cls, **keywords: object) -> None:
        super().__init_subclass__(**keywords)
        cls._is_user_subclass = not cls.__module__.startswith("normaug.")

    def _init_arguments(self, arguments: Mapping[str, object]) -> None:
        """Store `arguments` with the `sample_ndim` of an `image` target, (H, W, C)."""
        self._seed_origin = get_origin()
        super()._init_arguments({**arguments, "sample_ndim": 3})

    @property
    def level_key(self) -> str | None:
        return self._level_key

    @level_key.setter
    def level_key(self, key: str | None) -> None:
        if key is not None and (not isinstance(key, str) or not key or key in _RESERVED_KEYS):
            raise ValueError(
                "level_key must be a non-empty string that albumentations does not reserve, "
                f"got {key!r}. Use a key such as 'noise_level'."
            )
        self._level_key = key

    @property
    def available_keys(self) -> set[str]:
        """The input keys, including `level_key` so that a strict Compose accepts it as input."""
        keys: set[str] = super().available_keys  # type: ignore[misc]  # defined by the framework
        return keys if self._level_key is None else keys | {self._level_key}

    # AlbumentationsX would pass tensors on unconverted if these hints named Tensor.
    def apply(self, img: np.ndarray, **params: object) -> np.ndarray:
        return self._add_noise_to_target(img, _TARGET_AXES["image"], params)

    def apply_to_images(self, images: np.ndarray, **params: object) -> np.ndarray:
        return self._add_noise_to_target(images, _TARGET_AXES["images"], params)

    def apply_to_volume(self, volume: np.ndarray, **params: object) -> np.ndarray:
        return self._add_noise_to_target(volume, _TARGET_AXES["volume"], params)

    def apply_to_volumes(self, volumes: np.ndarray, **params: object) -> np.ndarray:
        return self._add_noise_to_target(volumes, _TARGET_AXES["volumes"], params)

    def get_transform_init_args(self) -> dict[str, object]:
        """Return the constructor arguments, except None defaults, which cannot be collated."""
        if self._is_user_subclass:  # its defaults may differ from None
            return super().get_transform_init_args()  # type: ignore[misc]  # framework method
        names = self.get_transform_init_args_names()
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def _can_use_fast_path(self, data: CallData) -> bool:
        """Return whether `data` has one `image` array as its only target, with nothing to record.

        The framework's dispatch takes longer than adding noise to a small image, so this common
        case bypasses it. A user's subclass may override any hook, so it never takes the fast path.
        """
        image = data.get("image")
        return (
            type(image) is np.ndarray
            and image.ndim == 3
            and not (self._level_key or self.deterministic or self.replay_mode)
            and not self._is_user_subclass
            and (len(data) == 1 or len(self._key2func.keys() & data.keys()) == 1)
            and type(self._options.grain) is float
        )

    def _add_noise_to_target(self, data: Any, axes: _AxisCounts, params: CallData) -> Any:
        """Return `data`, laid out as `axes`, with noise. If `params` is empty, only validate it."""
        if "chance" in params:
            return self._replay_legacy_record(data, axes, params["noise_seed"], params["chance"])
        if isinstance(data, (list, tuple)):
            return (
                list(self._add_noise_to_target(_stack_items(data), axes, params)) if data else data
            )
        # A tensor, as after ToTensorV2, has its channel axis before its spatial axes.
        channel_axis = (
            -axes.spatial_ndim - 1 if isinstance(data, Tensor) else self._options.channel_axis
        )
        if data.ndim == axes.batch_ndim + axes.frame_ndim + axes.spatial_ndim:  # grayscale
            shape = list(data.shape)
            shape.insert(data.ndim + 1 + (channel_axis or -1), 1)
            return self._add_noise_to_target(data.reshape(shape), axes, params).reshape(data.shape)
        options = _adapt_options(self._options, axes, channel_axis)
        if not params:
            validate_range(data, options)
            return data
        return_levels = self._level_key is not None
        noise_parameters = self._noise_parameters._replace(probability=params["p_each"])
        call_parameters = CallParameters(
            noise_parameters, params["noise_seed"], None, return_levels
        )
        values, levels = dispatch_by_type(data, options, call_parameters)
        if return_levels:
            _call_levels.get([]).append(np.asarray(levels)[()])
        return values

    def _replay_legacy_record(
        self, data: Any, axes: _AxisCounts, seed: int, probability: float
    ) -> Any:
        """Replay a normaug 0.1 record: `seed` is unsigned, and `images` are separate samples."""
        if isinstance(data, (list, tuple)) and (axes.frame_ndim or axes.batch_ndim):
            item_axes = axes._replace(batch_ndim=0, frame_ndim=0)
            return [
                self._replay_legacy_record(item, item_axes, seed ^ index, probability)
                for index, item in enumerate(data)
            ]
        params = {"noise_seed": check_seed(seed), "p_each": probability}
        return self._add_noise_to_target(
            data, _IMAGE_BATCH_AXES if axes.frame_ndim else axes, params
        )

    def _call_framework(
        self, call: Callable[..., CallData], force_apply: bool, data: CallData
    ) -> CallData:
        """Run the framework's `call` on `data`, and store the level under `level_key`.

        `call` makes the Bernoulli draw unless `force_apply` is set, then samples, records and
        applies the parameters.
        """
        if self._level_key is not None:
            data[self._level_key] = self._make_zero_level(data)  # kept if the call is skipped
        if self.p < 1 and not (force_apply or self.replay_mode):  # validate even if skipped
            for value, axes in self._iterate_targets(data):
                self._add_noise_to_target(value, axes, {})
        levels: list[object] = []
        _call_levels.set(levels)
        if force_apply or data.get("volumes") is None or not 0 < self.p < 1:
            result = call(force_apply=force_apply, **data)
        else:  # the framework would make one Bernoulli draw for the whole batch
            result = call(force_apply=True, **data, **{SAMPLE_PROBABILITY_KEY: self.p})
            del result[SAMPLE_PROBABILITY_KEY]
        return result | {self._level_key: levels[0]} if self._level_key and levels else result

    def _make_zero_level(self, data: CallData) -> np.ndarray | np.float32:
        """Return zeros in the shape of the level of the first target in `data`."""
        for value, axes in self._iterate_targets(data):
            return np.zeros(len(value), np.float32) if axes.batch_ndim else np.float32(0)
        return np.float32(0)

    def _iterate_targets(self, data: CallData) -> Iterator[tuple[Any, _AxisCounts]]:
        for key, value in data.items():
            axes = _TARGET_AXES.get(self._additional_targets.get(key, key))
            if axes is not None and value is not None:
                yield value, axes


@functools.lru_cache(maxsize=256)
def _adapt_options(options: Options, axes: _AxisCounts, channel_axis: int | None) -> Options:
    """Return `options` adjusted for a target with the given `axes` and `channel_axis`."""
    grain = options.grain
    if grain != 1:  # one size per spatial axis, which includes a volume's depth but not frames
        grain = (
            grain[-axes.spatial_ndim :]
            if isinstance(grain, tuple)
            else (grain,) * axes.spatial_ndim
        )
    return options.replace(
        grain=grain, sample_ndim=axes.frame_ndim + axes.spatial_ndim + 1, channel_axis=channel_axis
    )


def has_mask(data: object) -> bool:
    return any(map(np.ma.isMaskedArray, data if isinstance(data, (list, tuple)) else [data]))


def _stack_items(items: Sequence[Any]) -> Tensor | np.ndarray:
    signatures = {f"{item.dtype} {tuple(item.shape)}" for item in items}
    if len(signatures) > 1:
        raise ValueError(
            f"a list of frames or volumes must have one dtype and shape, got {sorted(signatures)}. "
            "Pass independent images one at a time, as image=."
        )
    if isinstance(items[0], Tensor):
        return torch.stack(list(items))
    return np.ma.stack(items) if has_mask(items) else np.stack(items)
