"""Experimental conditions: the training noise configurations that `--arms` selects.

A condition is a name from `CONDITION_NAMES`, or `alpha=A,eta=E` for a generalized gamma
distribution. The optional suffixes `,sigma=S`, `,p=P`, `,grain=G`, `,noise_type=T` and
`,monochrome` set the `DecoupledNoise` arguments of the same names: `chi,sigma=0.1,p=0.25` applies
Gaussian noise with sigma 0.1 to 25% of the images. With `grain=1-2.5` or
`noise_type=additive-shot`, each image draws from that range or from those types.

A condition without `sigma=` is scaled to the run's overall sigma, which includes the clean images,
so all such conditions have equal variance. Components joined by `+` are applied in sequence, like
transforms in a pipeline. `NAME,sigma=S,camera_grain` is short for the four components of
`CAMERA_GRAIN`, each with that distribution, whose total deviation is S.
"""

import functools
import math
import re
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from normaug import decoupled_noise
from normaug.kernels.noise_types import NOISE_TYPES

DISTRIBUTIONS = ("max_entropy", "gamma_distance", "chi")
NOISY_CONDITION_NAMES = (*DISTRIBUTIONS, "uniform_sigma", "half_clean")
CONDITION_NAMES = (*NOISY_CONDITION_NAMES, "none")
BASELINE = "chi"
# Each component's fraction of sigma, and its suffixes. A camera's luminance noise is mostly fine,
# and its color noise much coarser. With one scale, a network learns to keep noise of any other.
CAMERA_GRAIN = (
    (0.77, "grain=1-2,monochrome"),
    (0.26, "grain=2-5,monochrome"),
    (0.39, "grain=1-3"),
    (0.43, "grain=3-10"),
)
_CAMERA_GRAIN_PATTERN = re.compile(r"(\w+),sigma=(\d*\.?\d+),camera_grain")
_PARAMETER_NAMES = ("alpha", "eta", "sigma", "p")


class NoiseComponent(NamedTuple):
    distribution: str | tuple[float, float]
    sigma: float | None
    p: float
    monochrome: bool
    grain_range: tuple[float, float]
    noise_types: tuple[str, ...]


def parse_condition(name: str) -> list[NoiseComponent]:
    """Return the noise components of the condition `name`. Raise ValueError if it is invalid."""
    if name == "none":
        return []
    if match := _CAMERA_GRAIN_PATTERN.fullmatch(name):
        name = "+".join(
            f"{match[1]},sigma={fraction * float(match[2])},{suffixes}"
            for fraction, suffixes in CAMERA_GRAIN
        )
    # The lookahead skips the + in a number such as 1e+2.
    components = [_parse_component(part) for part in re.split(r"\+(?!\d)", name)]
    if len(components) > 1 and any(component.sigma is None for component in components):
        raise ValueError(f"invalid condition {name!r}: each component joined by + needs ,sigma=S")
    return components


def _parse_component(name: str) -> NoiseComponent:
    syntax_error = ValueError(
        f"invalid condition {name!r}: expected one of {', '.join(CONDITION_NAMES)} or "
        "alpha=A,eta=E, optionally followed by ,sigma=S and ,p=P in (0, 1], ,grain=G or "
        f",grain=MIN-MAX of at least 1, ,noise_type=T or ,noise_type=T-T from "
        f"{', '.join(NOISE_TYPES)}, and ,monochrome; for example "
        "chi,sigma=0.1,p=0.25. The suffix ,camera_grain follows only NAME,sigma=S"
    )
    parts = name.split(",")
    distribution_name = parts.pop(0) if parts[0] in NOISY_CONDITION_NAMES else None
    if monochrome := "monochrome" in parts:
        parts.remove("monochrome")
    try:
        texts = dict(part.split("=") for part in parts)
        has_duplicate_key = len(texts) < len(parts)
        noise_types = texts.pop("noise_type", "additive").split("-")
        grains = [float(text) for text in texts.pop("grain", "1").split("-", 1)]
        values = {key: float(text) for key, text in texts.items()}
        distribution = distribution_name or (values["alpha"], values["eta"])
    except (ValueError, KeyError):
        raise syntax_error from None
    allowed_keys = {"sigma", "p"} if distribution_name else set(_PARAMETER_NAMES)
    if has_duplicate_key or not values.keys() <= allowed_keys:
        raise syntax_error
    if not all(0 < value < math.inf for value in values.values()):
        raise syntax_error
    if max(values.get("sigma", 0), values.get("p", 0)) > 1:
        raise syntax_error
    if not 1 <= grains[0] <= grains[-1] < math.inf or set(noise_types) - set(NOISE_TYPES):
        raise syntax_error
    if distribution == "half_clean":
        if "p" in values:
            raise ValueError(
                f"invalid condition {name!r}: half_clean fixes p=0.5; use chi to set p"
            )
        distribution, values["p"] = "chi", 0.5
    return NoiseComponent(
        distribution,
        values.get("sigma"),
        values.get("p", 1.0),
        monochrome,
        (grains[0], grains[-1]),
        tuple(noise_types),
    )


def is_scaled(name: str) -> bool:
    """Return whether the condition `name` omits `sigma=`, and so is scaled to `--sigma`."""
    return any(component.sigma is None for component in parse_condition(name))


def compute_overall_sigma(name: str, default: float) -> float:
    """Return the noise standard deviation of condition `name` over all images, clean or noisy.

    A condition that omits `sigma=` returns `default`.
    """
    if is_scaled(name):
        return default
    deviations = [
        component.sigma * math.sqrt(component.p)
        for component in parse_condition(name)
        if component.sigma
    ]
    return round(math.hypot(*deviations), 6)


def add_training_noise(
    batch: Tensor, name: str, overall_sigma: float, rng: np.random.Generator
) -> Tensor:
    """Return `batch` plus the unclipped noise of condition `name`, seeded from `rng`.

    A component that omits `sigma=` is scaled to `overall_sigma`.
    """
    for component in parse_condition(name):
        batch = _add_component(batch, component, overall_sigma, rng)
    return batch


def _add_component(
    batch: Tensor, component: NoiseComponent, overall_sigma: float, rng: np.random.Generator
) -> Tensor:
    seed = int(rng.integers(2**63))
    distribution = component.distribution
    sigma: float | np.ndarray = component.sigma or overall_sigma / math.sqrt(component.p)
    if distribution == "uniform_sigma":
        distribution, sigma = "chi", rng.uniform(0, math.sqrt(3) * sigma, len(batch))
    if component.noise_types != ("additive",):
        batch = batch.clamp(0, 1)  # an earlier component may have left the types' domain
    add_noise = functools.partial(
        decoupled_noise,
        norm=distribution,
        p=component.p,
        noise_type=component.noise_types,
        monochrome=component.monochrome,
        clip=False,
    )
    min_grain, max_grain = component.grain_range
    if min_grain == max_grain:
        return add_noise(batch, sigma, grain=min_grain, seed=seed)
    # A call has one grain, so each image needs its own call.
    grains = rng.uniform(min_grain, max_grain, len(batch)).round(1)
    sigmas = np.broadcast_to(sigma, len(batch))
    seeds = rng.integers(2**63, size=len(batch))
    return torch.stack(
        [
            add_noise(image, float(sigma), grain=float(grain), seed=int(image_seed))
            for image, sigma, grain, image_seed in zip(batch, sigmas, grains, seeds, strict=True)
        ]
    )


def get_sort_key(name: str) -> tuple[int, list[tuple[object, ...]]]:
    """Return a key that sorts `name` by its index in `CONDITION_NAMES`, then by its parameters."""
    first_word = name.split(",")[0]
    index = (
        CONDITION_NAMES.index(first_word)
        if first_word in CONDITION_NAMES
        else len(NOISY_CONDITION_NAMES) - 1
    )
    return index, [
        (() if isinstance(distribution, str) else distribution, monochrome, *shape, sigma or 0, p)
        for distribution, sigma, p, monochrome, *shape in parse_condition(name)
    ]
