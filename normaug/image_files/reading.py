"""The public functions that convert a file, a PIL image or an array to 8 bits."""

import os
from collections.abc import Sequence

import numpy as np
import PIL.Image

from normaug.image_files.conversion import to_image
from normaug.image_files.decoding import convert_pil_image, decode_file
from normaug.image_files.scale import find_display_scale
from normaug.image_files.selection import resolve_bands


def read_image(
    path: str | os.PathLike[str],
    at_least: int | None = None,
    *,
    page: int | None = None,
    bands: Sequence[int] | None = None,
) -> PIL.Image.Image:
    """Read one frame of an image file as 8 bits, and apply its EXIF orientation.

    Args:
        path: A file in any format that Pillow reads, or a TIFF of any real dtype. Values of more
            than 8 bits are scaled as in `scale_to_bytes`.
        at_least: A minimum width and height in pixels. If set, a JPEG may be decoded at a reduced
            resolution that is at least this large.
        page: The zero-based index of a page or frame. Defaults to the first nonempty page of a
            TIFF stack, or the first frame of an animation.
        bands: The zero-based indices of three bands to read as RGB, or of one to read as gray.
            Required for a grayscale TIFF with more than four bands.

    Returns:
        An image in mode L, LA, RGB or RGBA.

    Raises:
        ValueError: If the file is missing, corrupt or above Pillow's size limit, in which case
            the message includes `path`, or if `page` or `bands` is invalid.

    Example:
        >>> import PIL.Image
        >>> from normaug.image_files import read_image
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     path = pathlib.Path(directory, "palette.gif")
        ...     PIL.Image.new("RGB", (4, 3), "red").save(path)
        ...     read_image(path).getpixel((0, 0))
        (255, 0, 0)
    """
    decoded = decode_file(path, at_least, page, all_bands=bands is not None)
    if bands is not None:  # the ICC profile does not describe a selection of bands
        return to_image(decoded.values[..., resolve_bands(bands, decoded.values.shape[2])])
    image = to_image(decoded.values)
    if decoded.icc_profile:
        image.info["icc_profile"] = decoded.icc_profile
    return image


def to_8_bits(image: PIL.Image.Image) -> PIL.Image.Image:
    """Return a copy of `image` in mode L, LA, RGB or RGBA.

    High-bit-depth values are scaled as in `scale_to_bytes`, whereas `PIL.Image.Image.convert`
    clips them to 255.

    Args:
        image: A PIL image of any mode.

    Example:
        >>> import numpy as np
        >>> import PIL.Image
        >>> from normaug.image_files import to_8_bits
        >>> image_12_bit = PIL.Image.fromarray(np.array([[0, 2048, 4095]], np.uint16))
        >>> np.asarray(to_8_bits(image_12_bit)).tolist()
        [[0, 128, 255]]
    """
    converted = to_image(convert_pil_image(image))
    converted.info = {key: value for key, value in image.info.items() if key != "transparency"}
    return converted


def scale_to_bytes(values: np.ndarray) -> np.ndarray:
    """Scale `values` to uint8 from a standard range that fits them, or from their min-max range.

    The standard ranges are 0 to 1 and 0 to 255 for floats, and 1, 8, 10, 12, 14 and 16 bits for
    integers. Outliers, such as hot pixels and no-data sentinels, are excluded from the range and
    clipped. NaN becomes 0. If over 95% of the values above the minimum lie in the lowest eighth of
    the range, the range is narrowed to those values.

    Args:
        values: An integer or floating-point array of any shape. One range applies to all elements.

    Example:
        >>> import numpy as np
        >>> from normaug.image_files import scale_to_bytes
        >>> scale_to_bytes(np.array([-9999, 0.0, 0.2, 0.6, 1.0])).tolist()
        [0, 0, 51, 153, 255]
    """
    return values if values.dtype == np.uint8 else find_display_scale(values).to_bytes(values)
