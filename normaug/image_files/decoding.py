"""Decodes image files at their full bit depth, with one library for each format."""

import contextlib
import logging
import math
import os
import warnings
from collections.abc import Iterator, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np
import PIL.ExifTags
import PIL.Image
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffFrame, TiffPage

from normaug.image_files.scale import get_alpha_max, sample_values
from normaug.image_files.selection import resolve_page

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PNG_BIT_DEPTH_OFFSET = 24
_FAX_COMPRESSIONS = (2, 3, 4)  # CCITT RLE, Group 3 and Group 4
UNCONVERTED_COLOR_SPACES = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB)


class DecodedImage(NamedTuple):
    values: np.ndarray  # (H, W, C): L, LA, RGB or RGBA, with straight alpha; or all bands
    bit_depth: int = 8
    icc_profile: bytes | None = None
    page_index: int = 0
    page_count: int = 1


def decode_file(
    path: str | os.PathLike[str],
    at_least: int | None = None,
    page: int | None = None,
    all_bands: bool = False,
) -> DecodedImage:
    """Decode one frame of the file at `path`, and apply its orientation.

    If `all_bands` is True, return every band of a grayscale or RGB TIFF, as stored.
    See `read_image` for `at_least`, `page` and the conditions that raise `ValueError`.
    """
    with translate_decoder_errors(path), open(path, "rb") as file:
        if file.read(4).startswith(TIFF_SIGNATURES):
            return _decode_tiff(path, page, all_bands)
        return _decode_with_pillow(path, page, at_least)


@contextlib.contextmanager
def translate_decoder_errors(path: str | os.PathLike[str]) -> Iterator[None]:
    """Convert any exception to a `ValueError` whose message names `path` and the cause."""
    try:
        yield
    except (PIL.UnidentifiedImageError, tifffile.TiffFileError) as error:
        raise ValueError(
            f"cannot read {os.fspath(path)!r}: the file is corrupt or not an image in a supported "
            "format: TIFF, PNG, JPEG, WebP, GIF, BMP or another format that Pillow reads"
        ) from error
    except Exception as error:  # each codec raises its own exception types
        cause = getattr(error, "strerror", None) or error
        raise ValueError(f"cannot read {os.fspath(path)!r}: {cause}") from error


def silence_decoders() -> None:
    """Suppress the decoders' log records and warnings in this process."""
    # The log records duplicate the exceptions that the decoders raise.
    for decoder in ("PIL", "imagecodecs", "tifffile"):
        logging.getLogger(decoder).addHandler(logging.NullHandler())
    # Pillow warns about malformed metadata and large images, neither of which affects the pixels.
    warnings.filterwarnings("ignore", module="PIL")


def get_png_bit_depth(file: BinaryIO) -> int:
    """Return the bits per sample in the header of the PNG `file`."""
    file.seek(_PNG_BIT_DEPTH_OFFSET)
    return file.read(1)[0]


def read_pillow_frame(image: PIL.Image.Image, file: BinaryIO) -> np.ndarray:
    """Decode the current frame of `image`, which was opened from `file`, as (H, W, C)."""
    if image.format == "PNG" and not image.tell() and get_png_bit_depth(file) == 16:
        # Pillow would truncate 16-bit color to 8 bits.
        import imagecodecs  # only this format needs it directly

        file.seek(0)
        return np.atleast_3d(imagecodecs.png_decode(file.read()))
    return convert_pil_image(image)


def check_tiff_size(page: TiffPage) -> None:
    """Raise if `page` exceeds the limit that Pillow applies to the other formats."""
    pixel_count = page.size // page.samplesperpixel
    if (limit := PIL.Image.MAX_IMAGE_PIXELS) and pixel_count > 2 * limit:
        raise ValueError(f"pixel count {pixel_count} exceeds limit of {2 * limit} pixels")


def requires_pillow(page: TiffPage) -> bool:
    """Return whether tifffile cannot decode `page`."""
    # tifffile decodes chroma subsampling only in JPEG, and its fax codecs need NumPy 2.
    is_subsampled = page.is_subsampled and page.compression != COMPRESSION.JPEG
    return is_subsampled or page.compression in _FAX_COMPRESSIONS


def read_tiff_bands(pages: Sequence[TiffPage | TiffFrame]) -> np.ndarray:
    """Decode the bands of all `pages` as one array (H, W, C)."""
    # The axes are separate planes, depth, height, width and interleaved samples.
    planes = [plane for page in pages for plane in page.asarray(squeeze=False)[:, 0]]
    values = planes[0] if len(planes) == 1 else np.dstack(planes)
    if values.dtype.kind == "c":
        raise ValueError(f"complex numbers ({values.dtype}) are unsupported; save their magnitudes")
    return values


def get_extra_sample_types(page: TiffPage) -> tuple[int, ...]:
    """Return the `EXTRASAMPLE` type of each band of `page` that follows its color bands."""
    # An extra sample is alpha unless it is declared as other data (0), such as infrared.
    is_rgba = page.photometric == PHOTOMETRIC.RGB and page.samplesperpixel == 4
    return page.extrasamples or (EXTRASAMPLE.UNASSALPHA,) * is_rgba


def convert_pil_image(image: PIL.Image.Image) -> np.ndarray:
    """Convert `image` of any mode to an array (H, W, C), without applying its orientation."""
    if not image.mode.startswith(("I", "F")):
        mode = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
        return np.atleast_3d(np.asarray(image.convert(mode + "A" * image.has_transparency_data)))
    values = np.atleast_3d(np.asarray(image))
    if "transparency" in image.info:
        return np.dstack([values, values != image.info["transparency"]])
    return values


def apply_exif_orientation(values: np.ndarray, image: PIL.Image.Image) -> np.ndarray:
    """Rotate and flip `values` (H, W, C) according to the EXIF orientation of `image`."""
    # ImageOps.exif_transpose also serializes the other tags, and raises on a malformed one.
    return _apply_orientation(values, image.getexif().get(PIL.ExifTags.Base.Orientation))


def _apply_orientation(values: np.ndarray, orientation: object) -> np.ndarray:
    """Rotate and flip `values` for the EXIF `orientation` 2 to 8. Other values have no effect."""
    if orientation in (5, 6, 7, 8):
        values = values.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        values = values[:, ::-1]
    return values[::-1] if orientation in (3, 4, 7, 8) else values


def _decode_with_pillow(
    path: str | os.PathLike[str], page: int | None, at_least: int | None = None
) -> DecodedImage:
    """Decode frame `page` (default: 0)."""
    with open(path, "rb") as file, PIL.Image.open(file) as image:
        page_index, page_count = 0, 1
        if page is not None:  # counting the frames of a GIF reads the whole file
            page_count = getattr(image, "n_frames", 1)
            page_index = resolve_page(page, page_count)
        if page_index:
            image.seek(page_index)
        image.draft(None, (at_least, at_least) if at_least else None)
        values = read_pillow_frame(image, file)
        bit_depth = 16 if image.format == "PPM" and image.mode == "I" else 8 * values.itemsize
        values = apply_exif_orientation(values, image)
        return DecodedImage(
            values, bit_depth, image.info.get("icc_profile"), page_index, page_count
        )


def _decode_tiff(path: str | os.PathLike[str], page: int | None, all_bands: bool) -> DecodedImage:
    """Decode `page`, or if None, the first nonempty page with the same shape as the first page."""
    with tifffile.TiffFile(path) as file:
        if not (file.pages and file.pages.first.imagewidth):
            raise tifffile.TiffFileError("no image data")
        page_groups = _group_pages(file, all_bands)
        if page and len(page_groups) == 1 < len(page_groups[0]):
            raise ValueError(
                "each page has one band, so bands indexes the pages; omit page or bands"
            )
        page_index = 0 if page is None else resolve_page(page, len(page_groups))
        keyframe = file.pages[page_groups[page_index][0]].aspage()
        check_tiff_size(keyframe)
        if requires_pillow(keyframe):
            return _decode_with_pillow(path, page)
        if page is None:
            frames = {index: file.pages[group[0]] for index, group in enumerate(page_groups)}
            page_index = _select_page(
                {index: frame for index, frame in frames.items() if frame.shape == keyframe.shape}
            )
            keyframe = frames[page_index].keyframe or keyframe
        values = read_tiff_bands([file.pages[index] for index in page_groups[page_index]])
        if not (all_bands and keyframe.photometric in UNCONVERTED_COLOR_SPACES):
            values = convert_tiff_bands(values, keyframe)
        values = _apply_orientation(values, keyframe.tags.valueof("Orientation"))
        icc_profile = keyframe.tags.valueof("InterColorProfile")
        bit_depth = keyframe.bitspersample
        return DecodedImage(values, bit_depth, icc_profile, page_index, len(page_groups))


def _group_pages(file: tifffile.TiffFile, all_bands: bool) -> list[list[int]]:
    """Return the page indices of each image in `file`.

    Each page is an image, unless `all_bands` is True and the pages have one band each. Then the
    bands are the channel axis of an ImageJ or OME hyperstack, or else all pages.
    """
    indices = np.arange(len(file.pages))
    first_page = file.pages.first
    is_single_band = first_page.ndim == 2 and first_page.photometric == PHOTOMETRIC.MINISBLACK
    if not (all_bands and is_single_band):
        return indices[:, None].tolist()
    series = file.series[0]
    stack_axes, stack_shape = series.axes[:-2], series.shape[:-2]
    if "C" in stack_axes and math.prod(stack_shape) <= len(indices):
        indices = indices[: math.prod(stack_shape)].reshape(stack_shape)
        indices = np.moveaxis(indices, stack_axes.index("C"), -1)
        return indices.reshape(-1, indices.shape[-1]).tolist()
    # By default, tifffile writes an array (H, W, C) as H pages (W, C).
    if series.axes == "QYX" and series.shape[2] < min(series.shape[:2]):
        raise ValueError(
            f"bands is ambiguous for shape {series.shape}, as the file does not name its axes; "
            "save an array (H, W, C) with tifffile.imwrite(..., planarconfig='contig')"
        )
    return [[index for index, page in enumerate(file.pages) if page.shape == first_page.shape]]


def _select_page(pages: dict[int, TiffPage | TiffFrame]) -> int:
    """Return the key of the first nonempty page in `pages`, or 0 if all are empty.

    A page is nonempty if its standard deviation exceeds 1/8 of the maximum in a subset of `pages`.
    """

    def compute_contrast(page: TiffPage | TiffFrame) -> float:
        values = sample_values(page.asarray(), 2**16)
        return float(np.ma.masked_invalid(values).std(dtype=np.float64) or 0)

    if len(pages) == 1:
        return 0
    threshold = max(map(compute_contrast, [*pages.values()][:: max(len(pages) // 16, 1)])) / 8
    return next((index for index, page in pages.items() if compute_contrast(page) > threshold), 0)


def convert_tiff_bands(values: np.ndarray, page: TiffPage) -> np.ndarray:
    """Convert `values` (H, W, C) from the color space of `page` to L, LA, RGB or RGBA."""
    color_space, band_count = PHOTOMETRIC(page.photometric).name, values.shape[2]
    if color_space == "YCBCR" and page.compression == COMPRESSION.JPEG and page.planarconfig == 1:
        color_space = "RGB"  # the JPEG codec has already converted the values
    extra_types = get_extra_sample_types(page)
    alpha_index = next((i for i in range(-len(extra_types), 0) if extra_types[i]), None)
    alpha = None if alpha_index is None else values[..., [alpha_index]]
    colors = values[..., :alpha_index]
    max_value = 1 if values.dtype.kind == "f" else 2**page.bitspersample - 1
    if alpha is not None and EXTRASAMPLE.ASSOCALPHA in extra_types:
        divisor = np.where(alpha > 0, alpha / np.float32(get_alpha_max(alpha)), np.inf)
        unpremultiplied = colors / divisor
        if values.dtype.kind != "f":
            unpremultiplied = unpremultiplied.round().clip(max=np.iinfo(values.dtype).max)
        colors = unpremultiplied.astype(values.dtype)

    if color_space in ("MINISBLACK", "MINISWHITE") and band_count <= 4:
        colors = colors[..., : 1 if colors.shape[2] < 3 else 3]
        if color_space == "MINISWHITE":
            colors = max_value - colors if values.dtype.kind in "uf" else ~colors
        if page.bitspersample < 8:
            colors = np.rint(colors * np.float32(255 / max_value)).astype(np.uint8)
    elif color_space == "RGB":
        colors = colors[..., :3]
    elif color_space == "PALETTE" and page.colormap is not None:
        # The TIFF standard specifies 16-bit palettes, but some files store 8-bit values.
        palette = page.colormap.T >> (8 if page.colormap.max() > 255 else 0)
        colors = palette.astype(np.uint8)[colors[..., 0].astype(np.uint16)]
    elif color_space == "SEPARATED" and band_count >= 4:  # CMYK
        rgb = (max_value - colors[..., :3]) * (1 - colors[..., 3:4] / np.float32(max_value))
        colors = (rgb if values.dtype.kind == "f" else rgb.round()).astype(values.dtype)
    elif color_space in ("CIELAB", "YCBCR") and page.bitspersample == 8 and band_count >= 3:
        mode, data = "LAB" if color_space == "CIELAB" else "YCbCr", colors[..., :3].tobytes()
        colors = convert_pil_image(PIL.Image.frombytes(mode, values.shape[1::-1], data))
    elif color_space == "MINISBLACK":
        raise ValueError(
            f"cannot display {band_count} bands; select one or three, "
            "such as bands=(3, 2, 1) or --bands 3 2 1"
        )
    else:
        raise ValueError(
            f"{band_count} bands in color space {color_space} are unsupported; "
            "save the image as grayscale or RGB"
        )
    return colors if alpha is None else np.dstack([colors, alpha])
