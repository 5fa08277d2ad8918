"""The options that all interfaces share. Each is declared here once, with its validator."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch.compiler import is_compiling

from normaug.core import validation
from normaug.core.validation import Clip, GrainSize, NoiseTypes, ValueRange
from normaug.kernels.noise_types import NOISE_TYPES
from normaug.sampling.parameters import Norm


def _declare_option(default: object, validator: Callable[[object], object]) -> Any:
    return dataclasses.field(default=default, metadata={"validator": validator})


@dataclass(frozen=True, init=False)
class Options:
    """Every argument except sigma, p and the seed, which may change on each call.

    The constructor takes users' values by name, and stores them validated and hashable.
    `normaug.decoupled_noise` documents each field.
    """

    norm: Norm = _declare_option("max_entropy", validation.check_norm)
    clip: Clip = _declare_option("auto", validation.check_clip)
    value_range: ValueRange = _declare_option(None, validation.check_value_range)
    channels: tuple[int, ...] | None = _declare_option(None, validation.check_channels)
    monochrome: bool | float = _declare_option(False, validation.check_monochrome)
    sample_ndim: int | None = _declare_option(None, validation.check_sample_ndim)
    mean: float = _declare_option(0.0, validation.check_mean)
    grain: GrainSize = _declare_option(1.0, validation.check_grain)
    channel_axis: int | None = _declare_option(None, validation.check_channel_axis)
    noise_type: NoiseTypes = _declare_option("additive", validation.check_noise_type)
    read_noise: float = _declare_option(0.0, validation.check_read_noise)
    _hash = None

    def __init__(self, **arguments: object) -> None:
        for name, value in arguments.items():
            default = _DEFAULTS[name]
            # A default needs no validation, and the class attribute supplies it.
            if type(value) is not type(default) or value != default:
                object.__setattr__(self, name, _VALIDATORS[name](value))
        if self.sample_ndim and self.channel_axis and -self.channel_axis > self.sample_ndim:
            raise ValueError(
                f"channel_axis={self.channel_axis} lies outside a sample of sample_ndim="
                f"{self.sample_ndim} axes. Use sample_ndim={-self.channel_axis} or more."
            )
        if self.read_noise and not any(
            NOISE_TYPES[name].uses_read_noise for name in self.noise_types
        ):
            raise ValueError(
                f"read_noise={self.read_noise} is a term of shot noise, but noise_type is "
                f"{self.noise_type!r}. Pass noise_type='shot', or omit read_noise."
            )

    @property
    def noise_types(self) -> tuple[str, ...]:
        return (self.noise_type,) if isinstance(self.noise_type, str) else self.noise_type

    @property
    def writes_bounds(self) -> bool:
        return any(NOISE_TYPES[name].writes_bounds for name in self.noise_types)

    def __hash__(self) -> int:
        # Every call looks up its plan by this. `cached_property` takes a lock, unsafe in a fork.
        if self._hash is None:
            object.__setattr__(self, "_hash", hash(_get_values(self)))
        return self._hash  # type: ignore[return-value]

    @classmethod
    def from_mapping(cls, arguments: Mapping[str, object]) -> "Options":
        """Take the options in `arguments`, ignore its other keys, and default the rest."""
        return cls(**{name: arguments[name] for name in NAMES if name in arguments})

    def as_dict(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in NAMES}

    def replace(self, **changes: object) -> "Options":
        return Options(**{**self.as_dict(), **changes})


_DEFAULTS = {field.name: field.default for field in dataclasses.fields(Options)}
_VALIDATORS = {field.name: field.metadata["validator"] for field in dataclasses.fields(Options)}
NAMES = tuple(_DEFAULTS)
_get_values = operator.attrgetter(*NAMES)
_SCALAR_TYPES = frozenset({str, float, int, bool, type(None)})
_get_cached_options = functools.lru_cache(maxsize=256, typed=True)(Options)


def get_options(**arguments: object) -> Options:
    """Return `Options(**arguments)`, from a cache if every argument is an immutable scalar.

    Validating, hashing and comparing new options would take a third of a small call.
    """
    if is_compiling() or not _SCALAR_TYPES.issuperset(map(type, arguments.values())):
        return Options(**arguments)
    return _get_cached_options(**arguments)


@functools.lru_cache(maxsize=256)
def fill_defaults(options: Options, **defaults: object) -> Options:
    """Return `options` with `defaults`, which an image's type implies, in place of each None."""
    unset = {name: value for name, value in defaults.items() if getattr(options, name) is None}
    return options.replace(**unset)
