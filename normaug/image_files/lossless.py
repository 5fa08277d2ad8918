"""Encodes a `StoredImage` as PNG or TIFF, with fast lossless settings."""

import io
import zlib

import imagecodecs
import numpy as np
import PIL.ExifTags
import PIL.Image
import PIL.PngImagePlugin
import tifffile
from tifffile import EXTRASAMPLE

from normaug.image_files.stored_image import StoredImage

_PNG_HEADER_SIZE = 33  # the signature and the IHDR chunk
_ORIENTATION_TAG = PIL.ExifTags.Base.Orientation
_NON_DEFAULT_ORIENTATIONS = range(2, 9)
_ICC_COLOR_SPACE_FIELD = slice(16, 20)


def encode_png(image: StoredImage) -> bytes:
    """Encode `image` with its orientation and ICC profile. Raise if PNG cannot represent it."""
    values = image.values
    has_png_channels = image.extra_types in ((), (EXTRASAMPLE.UNASSALPHA,))
    if values.dtype not in (np.uint8, np.uint16) or not has_png_channels:
        raise ValueError(
            f"PNG cannot store its {values.shape[2]} channels of {values.dtype}; "
            "if it is a TIFF, give it the suffix .tif"
        )
    # Noise has no repeated strings, so a search for them costs time and saves no space.
    content = imagecodecs.png_encode(
        np.ascontiguousarray(values if values.shape[2] > 1 else values[..., 0]),
        level=1,
        strategy=imagecodecs.PNG.STRATEGY.RLE,
        filter=imagecodecs.PNG.FILTER.SUB,
    )
    # imagecodecs writes no metadata, and Pillow writes no 16-bit color.
    chunks = io.BytesIO()
    if profile := _get_valid_profile(image):
        PIL.PngImagePlugin.putchunk(chunks, b"iCCP", b"ICC profile\0\0", zlib.compress(profile))
    if image.orientation in _NON_DEFAULT_ORIENTATIONS:
        exif = PIL.Image.Exif()
        exif[_ORIENTATION_TAG] = image.orientation
        PIL.PngImagePlugin.putchunk(chunks, b"eXIf", exif.tobytes().removeprefix(b"Exif\0\0"))
    return b"".join([content[:_PNG_HEADER_SIZE], chunks.getvalue(), content[_PNG_HEADER_SIZE:]])


def encode_tiff(image: StoredImage) -> bytes:
    """Encode `image` with its orientation, ICC profile and planar configuration."""
    values, planar_configuration = image.values, "contig"
    if values.shape[2] == 1:
        values = values[..., 0]
    elif image.is_planar:
        values, planar_configuration = np.moveaxis(values, 2, 0), "separate"
    tags = []
    if image.orientation in _NON_DEFAULT_ORIENTATIONS:
        tags.append((_ORIENTATION_TAG, "H", 1, image.orientation, True))
    if profile := _get_valid_profile(image):
        tags.append((PIL.ExifTags.Base.InterColorProfile, "B", len(profile), profile, True))
    file = io.BytesIO()
    tifffile.imwrite(
        file,
        values,
        photometric="rgb" if image.is_rgb else "minisblack",
        planarconfig=planar_configuration if values.ndim == 3 else None,
        extrasamples=image.extra_types or None,
        compression="zlib",
        compressionargs={"level": 1},
        extratags=tags,
        metadata=None,
        maxworkers=1,
    )
    return file.getvalue()


def _get_valid_profile(image: StoredImage) -> bytes | None:
    """Return the ICC profile of `image`, unless it is for another color space, such as CMYK."""
    profile = image.icc_profile or b""
    expected = b"RGB " if image.is_rgb else b"GRAY"
    return profile if profile[_ICC_COLOR_SPACE_FIELD] == expected else None
