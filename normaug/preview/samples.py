"""Noisy copies of an image, sorted by RMS noise level, as in Figure 7 of the paper."""

import math
import os
from collections.abc import Sequence

import numpy as np
import PIL.Image
import torch

from normaug.core import validation
from normaug.core.options import Options
from normaug.core.validation import (
    GrainArgument,
    NoiseTypeArgument,
    NormArgument,
    RangeArgument,
    Sigma,
    SigmaArgument,
)
from normaug.functional import decoupled_noise
from normaug.preview.grid import Panel, render_grid
from normaug.preview.quantiles import compute_bin_midpoints, compute_level_quantiles
from normaug.preview.thumbnail import Thumbnail, make_thumbnail
from normaug.sampling.parameters import Norm

DEFAULT_NORMS = ("max_entropy", "gamma_distance", "chi")
DEFAULT_COUNT, MAX_COUNT = 8, 256
DEFAULT_SIZE = 168  # the maximum width and height of a tile, in pixels

_MAX_PIXEL_COUNT = 2**28  # of all tiles, so that a mistyped size raises before memory is exhausted


def sorted_samples(
    image: torch.Tensor | np.ndarray | PIL.Image.Image | str | os.PathLike[str],
    sigma: float | Sequence[SigmaArgument] = 0.1,
    norms: Sequence[NormArgument] | None = None,
    count: int | None = None,
    seed: int | None = None,
    *,
    noise_type: NoiseTypeArgument = "additive",
    read_noise: float = 0.0,
    value_range: RangeArgument = None,
    channels: Sequence[int] | None = None,
    monochrome: bool | float = False,
    mean: float = 0.0,
    grain: GrainArgument = 1.0,
    size: int = DEFAULT_SIZE,
    page: int | None = None,
    bands: Sequence[int] | None = None,
) -> PIL.Image.Image:
    """Render a grid of noisy copies of `image`, with a row for each sigma and norm distribution.

    Each row starts with the clean image. The other samples are at evenly spaced quantiles of the
    level (for additive noise, the RMS of a sample's noise). With several noise types, each quantile
    has its own row, which shows the types side by side at the same level.

    A large image is downsampled to `size` pixels before noise is added, and a small one is
    upsampled afterward, so that resizing never attenuates the noise.

    Args:
        image: A file path, a PIL image of any mode, a tensor `(C, H, W)` or an array `(H, W, C)`
            or a tensor or array `(H, W)`. Without `bands`, it has up to four channels, and the last
            of two or four is alpha.
        sigma: The standard deviation of the noise as a fraction of the value range, or a sequence
            of them to compare. An item `(low, high)` in the sequence is a range of sigma.
        norms: The norm distributions to compare, each a valid `norm` for `decoupled_noise`.
            Defaults to "max_entropy", "gamma_distance" and "chi"; to "fixed" for several noise
            types; and to "chi" for a range of sigma.
        count: The number of quantiles for each sigma and distribution, from 1 to 256. Defaults to
            8. For several noise types, it defaults to 3, or to 1 if the level is constant.
        seed: The random seed. If None, the noise depends on `torch.manual_seed`.
        noise_type: A noise type of `decoupled_noise`, or a sequence of them to compare.
        read_noise: The Gaussian term of "shot" noise, as in `decoupled_noise`.
        value_range: The minimum and maximum values, as in `decoupled_noise`. If None, the range is
            inferred from `image`, and the titles state it unless it is 0 to 1, 255 or 65535.
        channels: The indices of the channels that receive noise. Defaults to all except alpha.
        monochrome: Whether to add the same noise to each selected channel, or its probability.
        mean: The mean of the noise, in the units of `sigma`.
        grain: The correlation length of the noise, in pixels of the downsampled image.
        size: The maximum width and height of a tile, in pixels.
        page: The zero-based index of a page or frame, if `image` is a path. Defaults to the first
            nonempty page of a TIFF stack, or the first frame of an animation.
        bands: The zero-based indices of three channels to display as RGB, or of one to display as
            gray. `channels` and `value_range` still refer to all channels of `image`.

    Returns:
        The grid as an RGB image.

    Example:
        >>> import torch
        >>> from normaug import sorted_samples
        >>> grid = sorted_samples(torch.rand(3, 32, 32), sigma=[0.05, 0.2], grain=2, seed=0)
        >>> grid.mode
        'RGB'
    """
    options = Options(
        noise_type=noise_type,
        read_noise=read_noise,
        value_range=value_range,
        channels=channels,
        monochrome=monochrome,
        mean=mean,
        grain=grain,
    )
    noise_types = list(dict.fromkeys(options.noise_types))
    is_comparison = len(noise_types) > 1
    distributions = _check_distributions(sigma, norms, is_comparison)
    _check_fraction("mean", options.mean)
    if not (count is None or (validation.is_integer(count) and 1 <= count <= MAX_COUNT)):
        raise ValueError(f"count must be an integer from 1 to {MAX_COUNT}, got {count!r}.")
    counts = [count or _get_default_count(*pair, is_comparison) for pair in distributions]
    _check_size(size, tile_count=sum(counts) * len(noise_types))
    if seed is not None:
        validation.check_seed(seed)

    thumbnail = make_thumbnail(image, options, size, page, bands)
    field_count = 1 if options.monochrome == 1 else len(thumbnail.channels)
    n = thumbnail.image.width * thumbnail.image.height * field_count
    panels = []
    for (row_sigma, norm), quantile_count in zip(distributions, counts, strict=True):
        probabilities = compute_bin_midpoints(quantile_count)
        levels = compute_level_quantiles(row_sigma, norm, n, probabilities)
        samples_by_type = [
            _make_noisy_copies(thumbnail, levels, name, options, seed) for name in noise_types
        ]
        level_labels = [
            f"{probability:.0%}: level {level:.3f}"
            for probability, level in zip(probabilities, levels, strict=True)
        ]
        title = _format_title(row_sigma, norm, noise_types, options, thumbnail, bands)
        if not is_comparison:
            panels.append(Panel(title, samples_by_type[0], level_labels))
            continue
        for level_label, *samples in zip(level_labels, *samples_by_type, strict=True):
            suffix = "" if _is_level_constant(row_sigma, norm) else f", {level_label}"
            panels.append(Panel(title + suffix, samples, noise_types))
    return render_grid(thumbnail.image, panels, size)


def _is_level_constant(sigma: Sigma, norm: Norm) -> bool:
    return norm == "fixed" and not isinstance(sigma, tuple)


def _get_default_count(sigma: Sigma, norm: Norm, is_comparison: bool) -> int:
    if not is_comparison:
        return DEFAULT_COUNT
    return 1 if _is_level_constant(sigma, norm) else 3


def _check_size(size: object, tile_count: int) -> None:
    max_size = math.isqrt(_MAX_PIXEL_COUNT // tile_count)
    if not (validation.is_integer(size) and 1 <= size <= max_size):
        raise ValueError(
            f"size must be an integer from 1 to {max_size} for a grid of {tile_count} samples, "
            f"got {size!r}. A lower count allows a larger size."
        )


def _check_distributions(
    sigma: object, norms: Sequence[NormArgument] | None, is_comparison: bool
) -> list[tuple[Sigma, Norm]]:
    """Validate `sigma` and `norms`, and return each (sigma, norm) pair."""
    if isinstance(sigma, (torch.Tensor, np.ndarray)):
        sigma = sigma.tolist()
    sigmas = sigma if isinstance(sigma, Sequence) and not isinstance(sigma, str) else [sigma]
    if not sigmas:
        raise ValueError("sigma must contain at least one value, such as 0.1 or [0.05, 0.1].")
    rows = []
    for row_sigma in sigmas:
        scalar_norms = ["fixed"] if is_comparison else DEFAULT_NORMS
        default_norms = ["chi"] if isinstance(row_sigma, Sequence) else scalar_norms
        row_norms = default_norms if norms is None else [norms] if isinstance(norms, str) else norms
        if not row_norms:
            raise ValueError(
                f"norms must contain at least one distribution, such as {DEFAULT_NORMS}."
            )
        for norm in map(validation.check_norm, row_norms):
            checked_sigma = validation.check_sigma_or_range(row_sigma, norm)
            _check_fraction("sigma", np.max(checked_sigma))
            rows.append((checked_sigma, norm))
    return rows


def _check_fraction(name: str, value: float) -> None:
    if abs(value) > 1:
        raise ValueError(
            f"{name} is a fraction of the value range, so abs({name}) must be <= 1, got {value:g}. "
            f"For {value:g} in 8-bit units, use {value:g} / 255."
        )


def _make_noisy_copies(
    thumbnail: Thumbnail, levels: np.ndarray, noise_type: str, options: Options, seed: int | None
) -> list[PIL.Image.Image]:
    """Return one copy of `thumbnail.image` with `noise_type` for each level in `levels`."""
    clean = np.atleast_3d(np.asarray(thumbnail.image, np.float32)) / 255
    # Use unclipped floats, since the upper quantiles in `levels` may exceed the limit on sigma.
    noisy = decoupled_noise(
        np.broadcast_to(clean, (len(levels), *clean.shape)),
        levels,
        "fixed",
        noise_type=noise_type,
        read_noise=options.read_noise if noise_type == "shot" else 0.0,
        clip=False,
        channels=thumbnail.channels,
        monochrome=options.monochrome,
        mean=options.mean,
        grain=options.grain,
        channel_axis=-1,
        seed=seed,
    )
    copies = np.rint(255 * noisy.clip(0, 1)).astype(np.uint8)
    mode, size = thumbnail.image.mode, thumbnail.image.size
    return [PIL.Image.frombytes(mode, size, copy.tobytes()) for copy in copies]


def _format_title(
    sigma: Sigma,
    norm: Norm,
    noise_types: list[str],
    options: Options,
    thumbnail: Thumbnail,
    bands: Sequence[int] | None,
) -> str:
    """Return the title of the row for `sigma` and `norm`, listing non-default `options`."""
    norm_label = norm if isinstance(norm, str) else "alpha {:g}, eta {:g}".format(*norm)
    if noise_types == ["additive"]:
        parts = ["chi (Gaussian)" if norm == "chi" else norm_label]
    else:  # several types are named in the captions
        parts = [*noise_types, norm_label] if len(noise_types) == 1 else [norm_label]
    parts.append("sigma " + " to ".join(f"{bound:.3g}" for bound in np.atleast_1d(sigma)))
    is_common_range = thumbnail.inferred_range in ((0, 1), (0, 255), (0, 65535))
    if thumbnail.inferred_range and (thumbnail.page_label or not is_common_range):
        parts[-1] += f" of the range {thumbnail.inferred_range}"
    if thumbnail.page_label:
        parts.append(thumbnail.page_label)
    if bands is not None:
        parts.append("bands " + " ".join(map(str, np.atleast_1d(bands))))
    if options.read_noise:
        parts.append(f"read noise {options.read_noise:.3g}")
    if options.mean:
        parts.append(f"mean {options.mean:.3g}")
    if options.grain != 1:
        parts.append("grain " + " by ".join(f"{size:g}" for size in np.atleast_1d(options.grain)))
    if options.channels is not None:
        parts.append("channels " + " ".join(map(str, options.channels)))
    if options.monochrome:
        suffix = "" if options.monochrome == 1 else f" with probability {options.monochrome:g}"
        parts.append("monochrome" + suffix)
    return ", ".join(parts)
