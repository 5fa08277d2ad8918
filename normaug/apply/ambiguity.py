"""Detects labels that would get noise, and images that would be copied without it."""

import re
from pathlib import Path

import numpy as np
import PIL.Image

from normaug.image_files.decoding import TIFF_SIGNATURES
from normaug.image_files.stored_image import PILLOW_FORMATS, StoredImage

_LABEL_WORD = re.compile(
    r"(mask|label|annotation|seg|segmentation|trimap|gt|groundtruth|truth|depth|disparity)s?"
)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")  # splits "gtFine_labelIds" into four words
_MAX_CLASS_COUNT = 64
_MIN_PIXELS_PER_CLASS = 100  # excludes small antialiased drawings, such as handwritten digits
_MAX_BOUNDARY_FRACTION = 0.1
_SAMPLED_ROW_COUNT = 16
_UNSUPPORTED_SUFFIXES = tuple(
    ".avif .heic .heif .jxl .jp2 .j2k .tga .psd .exr .hdr .pfm .dng .cr2 .cr3 .nef .arw .raw .dcm "
    ".nii .nii.gz .nrrd .mha .fits .svs .czi .npy .npz .h5 .hdf5 .mat .mp4 .avi .mov .mkv".split()
)
_DICOM_SIGNATURE_OFFSET = 128


def check_is_not_label(path: str, image: StoredImage) -> None:
    """Raise ValueError if `image`, at the relative `path`, may be a label such as a mask."""
    label_words = [word for word in _WORD.findall(path) if _LABEL_WORD.fullmatch(word.lower())]
    if label_words:
        cause = f"its path contains the word {label_words[0]!r}"
    elif image.is_indexed:
        cause = "it has a palette or fewer than 8 bits"
    elif _is_piecewise_constant(image.values):
        cause = "it consists of constant regions with few distinct values"
    else:
        return
    raise ValueError(
        f"it may be a label, such as a segmentation mask, because {cause}; "
        "pass --copy PATTERN to copy it unchanged, or --images PATTERN to add noise"
    )


def _is_piecewise_constant(values: np.ndarray) -> bool:
    """Return whether `values` (H, W, C) has few colors, and few changes along its rows."""
    height, width, _ = values.shape
    # A subset of the rows rejects a photograph at a small fraction of the cost of decoding it.
    rows = values[:: max(height // _SAMPLED_ROW_COUNT, 1)]
    if np.count_nonzero(rows[:, 1:] != rows[:, :-1]) > _MAX_BOUNDARY_FRACTION * rows.size:
        return False
    is_boundary = (values[:, 1:] != values[:, :-1]).any(axis=2)
    colors = np.unique(np.concatenate([values[:, 0], values[:, 1:][is_boundary]]), axis=0)
    return len(colors) <= min(_MAX_CLASS_COUNT, height * width / _MIN_PIXELS_PER_CLASS)


def check_is_not_image(path: Path) -> None:
    """Raise ValueError if the file at `path`, which has no supported suffix, may hold images."""
    if path.name.lower().endswith(_UNSUPPORTED_SUFFIXES):
        cause = "its format may hold images, but is unsupported; convert it to PNG or TIFF"
    elif _has_image_header(path):
        cause = "it is an image without a supported suffix; rename or convert it"
    else:
        return
    raise ValueError(f"{cause}, or pass --copy PATTERN or --exclude PATTERN")


def _has_image_header(path: Path) -> bool:
    with path.open("rb") as file:
        header = file.read(_DICOM_SIGNATURE_OFFSET + 4)
        if header.startswith(TIFF_SIGNATURES) or header[_DICOM_SIGNATURE_OFFSET:] == b"DICM":
            return True
        try:
            PIL.Image.open(file, formats=PILLOW_FORMATS)
        except (OSError, ValueError):
            return False
        return True
