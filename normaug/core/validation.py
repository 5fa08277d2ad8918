"""Validates each argument, as far as that is possible without an image.

Each `check_*` function returns its argument as hashable builtin values, or raises.
"""

import math
import reprlib
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Literal, TypeGuard

import numpy as np
import torch
from torch import Tensor

from normaug.kernels.noise_types import NOISE_TYPES
from normaug.sampling.parameters import NAMES, Norm, compute_mean_level

Numbers = Sequence[float] | Tensor | np.ndarray

SigmaArgument = float | Sequence[float]
NormArgument = str | Sequence[float]
RangeArgument = Numbers | Sequence[float | Numbers] | Literal["own"] | None
NoiseTypeArgument = str | Sequence[str]
GrainArgument = float | Sequence[float]

Sigma = float | tuple[float, float]
Clip = bool | Literal["auto"]
ChannelRanges = tuple[tuple[float, ...], tuple[float, ...]]
ValueRange = tuple[float, float] | ChannelRanges | Literal["own"] | None
NoiseTypes = str | tuple[str, ...]
GrainSize = float | tuple[float, ...]


def is_integer(value: object) -> TypeGuard[int]:
    return isinstance(value, (int, Integral)) and not isinstance(value, bool)


def _is_number(value: object) -> TypeGuard[float]:
    # float comes first because the check against Real alone takes ten times as long.
    return isinstance(value, (float, int, Real)) and not isinstance(value, bool)


def _to_builtin(value: object) -> object:
    """Convert a tensor, array or NumPy scalar `value` to a list or a number."""
    return value.tolist() if isinstance(value, (Tensor, np.ndarray, np.generic)) else value


def _to_list(value: object) -> list[object]:
    """Return the items of `value` if it is a sequence, and otherwise an empty list."""
    value = _to_builtin(value)
    is_sequence = isinstance(value, Sequence) and not isinstance(value, (str, bytes))
    return [_to_builtin(item) for item in value] if is_sequence else []  # type: ignore[attr-defined]


def to_finite_floats(value: object) -> tuple[float, ...]:
    """Return `value`, a number or a sequence, as a tuple; it is empty unless all are finite."""
    items = _to_list(value) or [_to_builtin(value)]
    numbers = [float(item) for item in items if _is_number(item) and -math.inf < item < math.inf]
    return tuple(numbers) if len(numbers) == len(items) else ()


def reject_gradient(value: object, name: str) -> None:
    if isinstance(value, Tensor) and value.requires_grad:
        raise ValueError(
            f"{name} requires a gradient, which the noise does not compute. Pass {name}.detach(), "
            "or learn sigma through normaug.distributions.max_entropy(n, sigma).rsample()."
        )


def check_sigma(sigma: object) -> float:
    if type(sigma) is not float:
        reject_gradient(sigma, "sigma")
        sigma = _to_builtin(sigma)
    if not _is_number(sigma):
        raise TypeError(
            f"sigma must be one number, or a pair (low, high), got {reprlib.repr(sigma)[:80]}. "
            "For a sigma per sample or value, pass a tensor or array to normaug.decoupled_noise."
        )
    if not 0 <= sigma < math.inf:
        raise ValueError(
            f"sigma must be finite and not negative, got {sigma!r}. "
            "Use a fraction of the value range, such as 0.1 or 25 / 255."
        )
    return float(sigma)


def check_sigma_or_range(sigma: object, norm: Norm) -> Sigma:
    """Return `sigma` as a number, or as a (min, max) pair if `norm` allows a range."""
    if type(sigma) is float or not isinstance(sigma, Sequence) or len(_to_list(sigma)) != 2:
        return check_sigma(sigma)
    sigma_min, sigma_max = check_sigma(sigma[0]), check_sigma(sigma[1])
    if sigma_min > sigma_max:
        raise ValueError(f"sigma=(low, high) needs low <= high, got {sigma!r}. Swap the bounds.")
    if norm not in ("chi", "fixed"):
        equivalent_sigma = math.sqrt(
            (sigma_min * sigma_min + sigma_min * sigma_max + sigma_max * sigma_max) / 3
        )
        raise ValueError(
            f"sigma={sigma!r} is a range, but norm={norm!r} already varies the level, which would "
            "then leave that range. Add norm='chi' for Gaussian noise within it, or use "
            f"sigma={equivalent_sigma:.3g} for this distribution at the same variance."
        )
    return sigma_min, sigma_max


def check_p(p: object, name: str = "p") -> float:
    if type(p) is not float:
        reject_gradient(p, name)
        p = _to_builtin(p)
    if not (_is_number(p) and 0 <= p <= 1):
        raise ValueError(
            f"{name} must be a probability in [0, 1], got {p!r}. "
            "Use 0.5 to add noise to half of the samples."
        )
    return float(p)


def check_seed(seed: object) -> int:
    """Return the 64 bits of `seed` as a signed integer, as tensors and kernels store them."""
    if not (is_integer(seed) and 0 <= seed < 2**64):
        raise ValueError(
            f"seed must be an integer from 0 to 2**64 - 1, or a tensor or array with one for "
            f"each sample, got {seed!r}. Omit it to follow torch.manual_seed."
        )
    return int(seed) if seed < 2**63 else int(seed) - 2**64


def check_norm(norm: object) -> Norm:
    if isinstance(norm, str) and norm in NAMES:
        return str(norm)
    shape = to_finite_floats(norm)
    if len(shape) != 2:
        raise ValueError(
            f"norm must name a distribution or be a finite pair (alpha, eta), got {norm!r}. "
            f"Use one of {', '.join(NAMES)}; 'chi' is Gaussian noise."
        )
    alpha, eta = shape
    if alpha <= 0 or eta == 0 or alpha + 2 / eta <= 0:
        raise ValueError(
            f"norm={norm!r} has no finite variance. "
            "Use (alpha, eta) with alpha > 0, eta != 0 and alpha + 2 / eta > 0."
        )
    if not (1e-15 <= alpha <= 1e15 and 1e-3 <= abs(eta) <= 1e15):
        raise ValueError(
            f"norm={norm!r} is too extreme to sample accurately. "
            "Use (alpha, eta) with alpha from 1e-15 to 1e15, and |eta| from 1e-3 to 1e15."
        )
    # torch.compile cannot trace this arithmetic. The operator validates again at run time.
    if not torch.compiler.is_compiling() and compute_mean_level(alpha, eta) < 1e-3:
        raise ValueError(
            f"norm={norm!r} puts its variance into about one sample in a million or fewer, and "
            "leaves the rest clean. Use a larger alpha or |eta|."
        )
    return alpha, eta


def check_clip(clip: object) -> Clip:
    if isinstance(clip, bool):
        return clip
    if isinstance(clip, str) and clip == "auto":
        return "auto"
    raise ValueError(
        f"clip must be 'auto', True or False, got {clip!r}. Pass bounds as value_range."
    )


def check_value_range(value_range: object) -> ValueRange:
    """Return None, "own", a (min, max) pair, or a pair of tuples with an entry per channel."""
    if value_range is None:
        return None
    if isinstance(value_range, str) and value_range == "own":
        return "own"
    bounds = [to_finite_floats(bound) for bound in _to_list(value_range)]
    if len(bounds) == 2 and bounds[0] and bounds[1]:
        # A scalar bound is broadcast to all channels.
        channel_mins = bounds[0] * len(bounds[1]) if len(bounds[0]) == 1 else bounds[0]
        channel_maxes = bounds[1] * len(bounds[0]) if len(bounds[1]) == 1 else bounds[1]
        if len(channel_mins) == len(channel_maxes) and all(
            channel_mins[index] < channel_maxes[index] for index in range(len(channel_mins))
        ):
            return (
                (channel_mins[0], channel_maxes[0])
                if len(channel_mins) == 1
                else (channel_mins, channel_maxes)
            )
    raise ValueError(
        f"value_range must be two finite numbers with min < max, got {value_range!r}. "
        "Use (min, max), such as (0, 4095); (mins, maxes), with an entry for every "
        "channel; normaug.normalized(mean, std); or 'own'."
    )


def check_channels(channels: object) -> tuple[int, ...] | None:
    if channels is None:
        return None
    items = _to_list(channels)
    indices = [int(item) for item in items if is_integer(item)]
    if not items or len(indices) < len(items):
        raise ValueError(
            f"channels must be a sequence of one or more channel indices, got {channels!r}. "
            "Use (0, 1, 2) for the first three, or None for all."
        )
    return tuple(indices)


def check_flag(value: object, name: str) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r}.")
    return value


def check_monochrome(monochrome: object) -> bool | float:
    """Return True, False, or a probability strictly between 0 and 1."""
    reject_gradient(monochrome, "monochrome")
    probability = _to_builtin(monochrome)
    if not (isinstance(probability, bool) or (_is_number(probability) and 0 <= probability <= 1)):
        error_type = ValueError if _is_number(probability) else TypeError
        raise error_type(
            f"monochrome must be True or False, or a probability in [0, 1], got {monochrome!r}. "
            "Use 0.4 to make 40% of the samples monochrome."
        )
    return float(probability) if 0 < probability < 1 else bool(probability)


def check_noise_type(noise_type: object) -> NoiseTypes:
    """Return one name, or a tuple of the names from which each sample draws one."""
    items = _to_list(noise_type) or [noise_type]
    names = tuple([str(item) for item in items if isinstance(item, str) and item in NOISE_TYPES])
    if len(names) < len(items):
        raise ValueError(
            f"noise_type must be one of {', '.join(NOISE_TYPES)}, or a tuple of them, got "
            f"{noise_type!r}. Use 'additive' for Gaussian noise, 'shot' for Poisson noise, and "
            "'impulse' for salt and pepper."
        )
    return names[0] if len(names) == 1 else names


def check_read_noise(read_noise: object) -> float:
    reject_gradient(read_noise, "read_noise")
    numbers = to_finite_floats(read_noise)
    if len(numbers) != 1 or numbers[0] < 0:
        raise ValueError(
            f"read_noise must be one finite number, 0 or more, got {read_noise!r}. Use the "
            "standard deviation of the Gaussian term as a multiple of the level, such as 0.2."
        )
    return numbers[0]


def check_sample_ndim(sample_ndim: object) -> int | None:
    if sample_ndim is None:
        return None
    if not (is_integer(sample_ndim) and sample_ndim >= 1):
        raise ValueError(
            f"sample_ndim must be an integer, 1 or more, got {sample_ndim!r}. "
            "Use 1 for vectors, 3 for images and 4 for videos or volumes."
        )
    return int(sample_ndim)


def check_mean(mean: object) -> float:
    reject_gradient(mean, "mean")
    numbers = to_finite_floats(mean)
    if len(numbers) != 1:
        raise ValueError(
            f"mean must be one finite number, got {mean!r}. Use the units of sigma, such as 0.02. "
            "For Normalize's mean, use value_range=normaug.normalized(mean, std)."
        )
    return numbers[0]


def check_grain(grain: object) -> GrainSize:
    sizes = to_finite_floats(grain)
    if not (1 <= len(sizes) <= 3 and all(size >= 1 for size in sizes)):
        raise ValueError(
            f"grain must be a correlation length in pixels, 1 or more, got {grain!r}. Use a number "
            "such as 2, which is a noise_scale_factor of 0.5, or one for each of 2 or 3 axes."
        )
    return sizes[0] if len(sizes) == 1 else sizes


def check_channel_axis(channel_axis: object) -> int | None:
    if channel_axis is None:
        return None
    if not (is_integer(channel_axis) and channel_axis < 0):
        raise ValueError(
            f"channel_axis must be a negative integer, got {channel_axis!r}. It counts from "
            "the end: use -1 for (H, W, C), -3 for (C, H, W) and -4 for (C, H, W, D)."
        )
    return int(channel_axis)
