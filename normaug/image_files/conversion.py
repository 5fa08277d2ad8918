"""Converts decoded values to an 8-bit PIL image."""

from collections.abc import Sequence

import numpy as np
import PIL.Image

from normaug.image_files.scale import Scale, find_display_scale, get_alpha_max

_CHUNK_PIXEL_COUNT = 2**16  # keeps the floating-point intermediate values in the CPU cache


def get_color_bands(values: np.ndarray) -> np.ndarray:
    """Return `values` (H, W, C) without alpha, which is the last of two or four channels."""
    return values[..., : 1 if values.shape[2] < 3 else 3]


def to_image(values: np.ndarray, scales: Sequence[Scale] = ()) -> PIL.Image.Image:
    """Convert `values` (H, W, C) to a PIL image in mode L, LA, RGB or RGBA.

    `scales` has one range for all color channels, or one for each. If it is empty, uint8 values
    are unchanged and the range of any other dtype is inferred. Alpha is scaled separately.
    """
    if scales or values.dtype != np.uint8:
        colors = get_color_bands(values)
        scales = [*(scales or [find_display_scale(colors)])] * 3
        if colors.shape != values.shape:
            scales[colors.shape[2] :] = [Scale(0, get_alpha_max(values[..., -1]))]
        values = _scale_channels(values, scales)
    image = PIL.Image.fromarray(values[..., 0] if values.shape[2] == 1 else values)
    return image.copy() if image.readonly else image  # a read-only image shares `values`


def _scale_channels(values: np.ndarray, scales: Sequence[Scale]) -> np.ndarray:
    """Scale each channel of `values` (H, W, C) to uint8 with the corresponding item of `scales`."""
    height, width, channel_count = values.shape
    output = np.empty(values.shape, np.uint8)
    row_count = max(_CHUNK_PIXEL_COUNT // max(width, 1), 1)
    for start in range(0, height, row_count):
        for channel in range(channel_count):
            chunk = np.s_[start : start + row_count, :, channel]
            output[chunk] = scales[channel].to_bytes(values[chunk])
    return output
