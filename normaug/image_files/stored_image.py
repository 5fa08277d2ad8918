"""Decodes a single-frame file with the metadata that a lossless copy of it needs."""

import io
from typing import NamedTuple

import numpy as np
import PIL.ExifTags
import PIL.Image
import PIL.ImageFile
import tifffile
from tifffile import EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG

from normaug.image_files import decoding

# Pillow reduces some files of other formats, such as JPEG 2000 and AVIF, to 8 bits with no warning.
PILLOW_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "WEBP", "PPM")


class StoredImage(NamedTuple):
    """The pixels of a file in their stored orientation, and the metadata that describes them."""

    values: np.ndarray  # (H, W, C): one gray or three RGB channels, then `extra_types`
    extra_types: tuple[int, ...]  # EXTRASAMPLE.UNASSALPHA, or UNSPECIFIED for other data
    bit_depth: int  # of `values`; less than that of their dtype for a packed TIFF
    is_indexed: bool  # whether `values` were expanded from a palette or from under 8 bits
    orientation: object = None  # the EXIF tag, which may be malformed
    icc_profile: bytes | None = None
    is_planar: bool = False  # whether a TIFF stores each channel separately

    @property
    def is_rgb(self) -> bool:
        return self.values.shape[2] - len(self.extra_types) == 3

    @property
    def alpha_indices(self) -> list[int]:
        first_index = self.values.shape[2] - len(self.extra_types)
        return [i for i, extra_type in enumerate(self.extra_types, first_index) if extra_type]


def decode_stored_image(content: bytes, path: str) -> StoredImage:
    """Decode `content`. Raise a ValueError that names `path` if frames or bits would be lost."""
    with decoding.translate_decoder_errors(path):
        is_tiff = content.startswith(decoding.TIFF_SIGNATURES)
        return _decode_tiff(content) if is_tiff else _decode_with_pillow(content)


def _check_frame_count(frame_count: int) -> None:
    if frame_count > 1:
        raise ValueError(
            f"it has {frame_count} frames or pages, which may be one sample or several; "
            "save each as a file"
        )


def _get_alpha_types(values: np.ndarray) -> tuple[int, ...]:
    """Return the `extra_types` of `values` in the layout L, LA, RGB or RGBA."""
    return (EXTRASAMPLE.UNASSALPHA,) if values.shape[2] in (2, 4) else ()


def _decode_with_pillow(content: bytes) -> StoredImage:
    file = io.BytesIO(content)
    with PIL.Image.open(file) as image:
        # In a camera's multi-picture JPEG, the other frames are thumbnails or auxiliary maps.
        if image.format != "MPO":
            if image.format not in (*PILLOW_FORMATS, "TIFF"):
                raise ValueError(f"format {image.format} is unsupported; convert it to PNG or TIFF")
            _check_frame_count(getattr(image, "n_frames", 1))
        if image.format == "PPM":
            _check_netpbm_range(image)
        is_packed = image.format == "PNG" and decoding.get_png_bit_depth(file) < 8
        is_indexed = is_packed or image.mode in ("1", "P", "PA")
        values = decoding.read_pillow_frame(image, file)
        if image.format == "PPM" and image.mode == "I":
            values = values.astype(np.uint16)
        # For a TIFF, Pillow has now applied the orientation and removed its tag.
        orientation = image.getexif().get(PIL.ExifTags.Base.Orientation)
        return StoredImage(
            values,
            _get_alpha_types(values),
            8 * values.itemsize,
            is_indexed,
            orientation,
            image.info.get("icc_profile"),
        )


def _check_netpbm_range(image: PIL.ImageFile.ImageFile) -> None:
    """Raise if Pillow would rescale the values of the Netpbm `image`."""
    codec_name, _, _, codec_arguments = image.tile[0]
    if codec_name != "raw" and image.mode != "1" and isinstance(codec_arguments, tuple):
        max_value = codec_arguments[-1]
        if max_value != (65535 if image.mode == "I" else 255):
            raise ValueError(
                f"the Netpbm maximum value {max_value} is unsupported; convert it to PNG or TIFF"
            )


def _decode_tiff(content: bytes) -> StoredImage:
    with tifffile.TiffFile(io.BytesIO(content)) as file:
        # Reduced pages are thumbnails or pyramid levels.
        pages = [page.aspage() for page in file.pages]
        pages = [page for page in pages if page.imagewidth and not page.is_reduced]
        if not pages:
            raise tifffile.TiffFileError("no full-resolution image data")
        page = pages[0]
        # A large ImageJ stack has one page entry, and its length only in the series.
        page_count = max(len(pages), file.series[0].size // page.size)
        _check_frame_count(page_count * page.imagedepth)
        decoding.check_tiff_size(page)
        if decoding.requires_pillow(page):
            return _decode_with_pillow(content)

        values = decoding.read_tiff_bands([page])
        extra_types = decoding.get_extra_sample_types(page)
        is_indexed = page.photometric == PHOTOMETRIC.PALETTE or page.bitspersample < 8
        is_unconverted = page.photometric in decoding.UNCONVERTED_COLOR_SPACES
        if is_unconverted and not is_indexed and EXTRASAMPLE.ASSOCALPHA not in extra_types:
            color_count = 3 if page.photometric == PHOTOMETRIC.RGB else 1
            undeclared_count = values.shape[2] - color_count - len(extra_types)
            extra_types = (EXTRASAMPLE.UNSPECIFIED,) * undeclared_count + extra_types
        elif len(extra_types) > 1 or EXTRASAMPLE.UNSPECIFIED in extra_types:
            raise ValueError(
                "converting it to grayscale or RGB with straight alpha would drop its extra bands"
            )
        else:
            values = decoding.convert_tiff_bands(values, page)
            extra_types = _get_alpha_types(values)
        return StoredImage(
            values,
            extra_types,
            8 if is_indexed else page.bitspersample,
            is_indexed,
            page.tags.valueof("Orientation"),
            page.tags.valueof("InterColorProfile"),
            page.planarconfig == PLANARCONFIG.SEPARATE,
        )
