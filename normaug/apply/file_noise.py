"""Adds noise to the content of one image file."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from normaug.apply.ambiguity import check_is_not_label
from normaug.apply.paths import TIFF_SUFFIXES, PathRules, matches_any, normalize_path
from normaug.core import validation
from normaug.core.options import Options
from normaug.core.validation import (
    GrainArgument,
    NoiseTypeArgument,
    NormArgument,
    RangeArgument,
    SigmaArgument,
)
from normaug.core.value_range import check_magnitude
from normaug.functional import decoupled_noise
from normaug.image_files.lossless import encode_png, encode_tiff
from normaug.image_files.stored_image import StoredImage, decode_stored_image


class NoisyFile(NamedTuple):
    path: str  # relative, with the suffix of the output format
    content: bytes
    level: float


def derive_seed(seed: int, path: str) -> int:
    """Return the 64-bit seed of the file at the relative POSIX `path`."""
    digest = hashlib.sha256(f"{seed}:{normalize_path(path)}".encode()).digest()
    return int.from_bytes(digest[:8], "big")


class FileNoise:
    """The step of `normaug apply` that converts one image file, for use in other schedulers.

    The result depends only on these arguments, and on the file's relative path and content.

    Args:
        sigma: The standard deviation as a fraction of the value range, or a range `(low, high)`.
        norm: The norm distribution. Defaults to "max_entropy", or to "chi" for a range of sigma.
        seed: The seed of the data set, from which each file's seed is derived.
        noise_type: A noise type of `decoupled_noise`, or several, of which each file draws one.
        read_noise: The Gaussian term of "shot" noise, as in `decoupled_noise`.
        value_range: As in `decoupled_noise`, or "full" for the range of each file's bit depth.
        channels: The channels that get noise, as indices that skip alpha. Defaults to all.
        monochrome: Whether to add the same noise to each selected channel, or its probability.
        mean: The mean of the noise, in the units of `sigma`.
        grain: The correlation length of the noise, in pixels.
        images: Glob patterns of paths that get noise even if they resemble labels.

    Example:
        >>> import io
        >>> import PIL.Image
        >>> from normaug.apply import FileNoise
        >>> file = io.BytesIO()
        >>> PIL.Image.radial_gradient("L").save(file, "JPEG")
        >>> noisy = FileNoise(0.1, "fixed", seed=7).convert_file("test/1.jpg", file.getvalue())
        >>> noisy.path, noisy.level
        ('test/1.png', 0.1)
    """

    def __init__(
        self,
        sigma: SigmaArgument = 0.1,
        norm: NormArgument | None = None,
        seed: int = 0,
        *,
        noise_type: NoiseTypeArgument = "additive",
        read_noise: float = 0.0,
        value_range: RangeArgument | str = None,
        channels: Sequence[int] | None = None,
        monochrome: bool | float = False,
        mean: float = 0.0,
        grain: GrainArgument = 1.0,
        images: Sequence[str] = (),
    ) -> None:
        if norm is None:
            norm = "chi" if isinstance(sigma, Sequence) else "max_entropy"
        self._has_full_range = isinstance(value_range, str) and value_range == "full"
        self._options = Options(
            norm=norm,
            noise_type=noise_type,
            read_noise=read_noise,
            value_range=None if self._has_full_range else value_range,
            channels=channels,
            monochrome=monochrome,
            mean=mean,
            grain=grain,
            channel_axis=-1,
        )
        self._sigma = validation.check_sigma_or_range(sigma, self._options.norm)
        for name, value in [("sigma", np.max(self._sigma)), ("mean", self._options.mean)]:
            check_magnitude(name, value, self._options, np.dtype(np.uint8))
        validation.check_seed(seed)
        self._seed = int(seed)
        self._images = (images,) if isinstance(images, str) else tuple(images)

    def convert_file(self, path: str | os.PathLike[str], content: bytes) -> NoisyFile:
        """Return the `path`, `content` and `level` of the noisy copy of an image file.

        Args:
            path: The path of the file, relative to the root of the data set.
            content: The bytes of the file.

        Raises:
            ValueError: If the file is corrupt, unsupported or ambiguous. The message names `path`.
        """
        if PurePath(path).anchor:
            raise ValueError(f"path must be relative to the data set, got {os.fspath(path)!r}.")
        path = PurePath(path).as_posix()
        image = decode_stored_image(content, path)
        encode = encode_tiff if path.lower().endswith(TIFF_SUFFIXES) else encode_png
        try:
            if not matches_any(path, self._images):
                check_is_not_label(path, image)
            values, level = self._add_noise(image, derive_seed(self._seed, path))
            noisy_content = encode(image._replace(values=values))
        except (TypeError, ValueError) as error:
            raise ValueError(f"cannot add noise to {path!r}: {error}") from error
        return NoisyFile(PathRules().get_output_path(path), noisy_content, level)

    def get_settings(self) -> dict[str, Any]:
        """Return the values that determine the noise, including a checksum of the generator."""
        # "full" is stored as None: every file that has a default range gets the same noise.
        settings = {"sigma": self._sigma, "seed": self._seed, **self._options.as_dict()}
        # The random stream of a seed may differ between releases and between kernels.
        probe = np.full((8, 8, 3), 128, np.uint8)
        noisy = decoupled_noise(probe, 0.1, "chi", seed=0)
        return settings | {"generator checksum": hashlib.sha256(noisy.tobytes()).hexdigest()[:8]}

    def _add_noise(self, image: StoredImage, seed: int) -> tuple[np.ndarray, float]:
        """Return the values of `image` with noise on every channel but alpha, and the level."""
        arguments: dict[str, Any] = self._options.as_dict()
        arguments["value_range"] = self._resolve_range(image)
        alpha_indices = image.alpha_indices
        colors = np.delete(image.values, alpha_indices, 2) if alpha_indices else image.values
        values, level = decoupled_noise(
            colors, self._sigma, seed=seed, return_level=True, **arguments
        )
        if alpha_indices:
            color_indices = np.delete(np.arange(image.values.shape[2]), alpha_indices)
            noisy_colors, values = values, image.values.copy()
            values[..., color_indices] = noisy_colors
        return values, float(str(level))  # the shortest decimal that identifies the float32

    def _resolve_range(self, image: StoredImage) -> RangeArgument:
        """Return the `value_range` for `image`. Raise if it is missing or exceeds the dtype."""
        value_range, dtype = self._options.value_range, image.values.dtype
        if dtype.kind == "f" or value_range == "own":
            return value_range
        dtype_min = -(2 ** (image.bit_depth - 1)) if dtype.kind == "i" else 0
        dtype_max = dtype_min + 2**image.bit_depth - 1
        if self._has_full_range:
            return dtype_min, dtype_max
        if value_range is None and dtype != np.uint8:
            raise ValueError(
                f"{dtype} images seldom fill their dtype, so sigma has no default unit; "
                f"pass --value-range MIN,MAX, or --value-range full for {dtype_min} to {dtype_max}"
            )
        if value_range and (np.min(value_range) < dtype_min or np.max(value_range) > dtype_max):
            raise ValueError(
                f"--value-range exceeds its {image.bit_depth}-bit range, {dtype_min} to "
                f"{dtype_max}; for mixed bit depths, pass --value-range full"
            )
        return value_range
