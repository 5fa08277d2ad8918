"""Converts the input of a preview to the small 8-bit image that receives the noise."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import PIL.Image
import torch

from normaug.core.options import Options
from normaug.image_files.conversion import to_image
from normaug.image_files.decoding import apply_exif_orientation, convert_pil_image, decode_file
from normaug.image_files.scale import Scale, find_display_scale
from normaug.image_files.selection import resolve_bands


class Thumbnail(NamedTuple):
    image: PIL.Image.Image
    channels: tuple[int, ...]  # indices of the channels that receive noise
    inferred_range: Scale | None  # None if `value_range` was passed as explicit bounds
    page_label: str  # such as "page index 2 of 40"; empty unless the file has several pages


def make_thumbnail(
    image: object, options: Options, size: int, page: int | None, bands: Sequence[int] | None
) -> Thumbnail:
    """Scale `image` to 8 bits by `options.value_range`, and downsample it to at most `size`.

    `options` describes all channels of `image`, including those that `bands` omits.
    """
    page_label = ""
    if isinstance(image, (str, os.PathLike)):
        decoded = decode_file(image, 2 * size, page, all_bands=bands is not None)
        image = decoded.values
        if decoded.page_count > 1:
            page_label = f"page index {decoded.page_index} of {decoded.page_count}"
    elif page is not None:
        raise ValueError(
            f"page requires image to be a path, got {type(image).__name__}. "
            "Pass the path, or index the stack, as in image[page]."
        )
    elif bands is not None:
        _check_channel_axis(image)
    values = _to_array(image, has_bands=bands is not None)
    channel_count = values.shape[2]
    if bands is None:
        color_indices = [0] if channel_count < 3 else [0, 1, 2]
        channels = _resolve_channels(options.channels or color_indices, channel_count)
    else:
        color_indices = resolve_bands(bands, channel_count)
        channels = _resolve_channels(options.channels or range(channel_count), channel_count)
    scales = _resolve_scales(values, options, channels, color_indices)
    if bands is not None:
        values = values[..., color_indices]
        channels = tuple(index for index, band in enumerate(color_indices) if band in channels)
        if not channels:
            raise ValueError(
                f"channels={options.channels} includes none of bands={bands}, so no noise would be "
                "visible. Both are indices into all bands of image."
            )
    is_unscaled = values.dtype == np.uint8 and options.value_range is None
    converted = to_image(values, () if is_unscaled else scales)
    # Compute the size here, since Image.thumbnail can round the width or height to 0.
    factor = min(size / max(converted.size), 1)
    width, height = (max(round(factor * length), 1) for length in converted.size)
    resized = converted.resize((width, height), reducing_gap=2)
    inferred_range = None if isinstance(options.value_range, tuple) else scales[0]
    return Thumbnail(resized, channels, inferred_range, page_label)


def _check_channel_axis(image: object) -> None:
    """Raise if the shape of `image` suggests an array (C, H, W) or a tensor (H, W, C)."""
    if isinstance(image, (torch.Tensor, np.ndarray)) and image.ndim == 3:
        shape = tuple(image.shape)
        outer_length, middle_length, channel_count = (
            shape[::-1] if isinstance(image, torch.Tensor) else shape
        )
        if channel_count > 4 and 2 * outer_length < min(middle_length, channel_count):
            raise ValueError(
                f"bands is ambiguous for shape {shape}: expected (C, H, W) for a tensor or "
                "(H, W, C) for an array. Move the channel axis, or index the bands yourself."
            )


def _to_array(image: object, has_bands: bool) -> np.ndarray:
    """Convert `image` to (H, W, C), with C <= 4 unless `has_bands`. Masked values become NaN."""
    if isinstance(image, PIL.Image.Image):
        image = apply_exif_orientation(convert_pil_image(image), image)
    if isinstance(image, torch.Tensor):
        # NumPy has no bfloat16.
        tensor = image.float() if image.dtype == torch.bfloat16 else image
        values = (tensor.movedim(0, -1) if tensor.ndim == 3 else tensor).numpy(force=True)
    elif isinstance(image, np.ma.MaskedArray):
        values = np.ma.filled(image.astype(np.result_type(image, np.float32)), np.nan)
    elif isinstance(image, np.ndarray):
        values = np.asarray(image)
    else:
        raise TypeError(
            f"image must be a Tensor, ndarray, PIL.Image or path, got {type(image).__name__}."
        )
    has_extra_channels = values.ndim == 3 and values.shape[2] > 4 and not has_bands
    if values.ndim not in (2, 3) or not values.size or has_extra_channels:
        raise ValueError(
            f"image must be one image with 1 to 4 channels, got shape {tuple(image.shape)}. "
            "Expected (C, H, W) for a tensor or (H, W, C) for an array. For a batch, pass "
            "image[0]; for more channels, select three, such as bands=(3, 2, 1)."
        )
    return np.atleast_3d(values)


def _resolve_channels(channels: Sequence[int], channel_count: int) -> tuple[int, ...]:
    """Return `channels` as nonnegative indices."""
    if not all(-channel_count <= channel < channel_count for channel in channels):
        raise ValueError(
            f"channels must be from 0 to {channel_count - 1} for this image, got {channels}."
        )
    return tuple(channel % channel_count for channel in channels)


def _resolve_scales(
    values: np.ndarray, options: Options, channels: tuple[int, ...], color_indices: list[int]
) -> list[Scale]:
    """Return one range for the channels `color_indices` of `values` (H, W, C), or one for each.

    `channels` selects the values that determine the range if `options.value_range` is "own".
    """
    if options.value_range is None:
        is_all_channels = color_indices == list(range(values.shape[2]))  # avoids a copy
        return [find_display_scale(values if is_all_channels else values[..., color_indices])]
    if options.value_range == "own":
        selected_values = values[..., list(channels)]
        finite_values = selected_values[np.isfinite(selected_values)]
        if not finite_values.size or finite_values.min() == finite_values.max():
            raise ValueError(
                "value_range='own' is empty for a constant image, so the noise would be 0. "
                "Pass value_range=(min, max)."
            )
        return [Scale(float(finite_values.min()), float(finite_values.max()))]
    channel_mins, channel_maxes = np.atleast_1d(*options.value_range)
    if len(channel_mins) not in (1, len(color_indices), values.shape[2]):
        raise ValueError(
            f"value_range has bounds for {len(channel_mins)} channels, "
            f"but image has {values.shape[2]}. Pass one minimum and maximum, or a pair per channel."
        )
    scales = [
        Scale(*bounds) for bounds in zip(channel_mins.tolist(), channel_maxes.tolist(), strict=True)
    ]
    return [scales[i] for i in color_indices] if len(scales) == values.shape[2] else scales
