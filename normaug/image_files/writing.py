"""Writes files atomically."""

import contextlib
import errno
import io
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import PIL.Image


def write_atomically(path: Path, content: bytes) -> None:
    """Write `content` to `path`, following symlinks. A failure leaves the old file intact."""
    with open_atomically(path) as file:
        file.write(content)


@contextlib.contextmanager
def open_atomically(path: Path, temporary_directory: Path | None = None) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path`, or its symlink target, if the block succeeds.

    `temporary_directory` must be on the file system of `path`, and defaults to its directory.
    """
    target_path = Path(os.path.realpath(path))
    temporary_path = (temporary_directory or target_path.parent) / f".{uuid.uuid4().hex}.partial"
    try:
        if path.exists() and not path.is_file():  # a device or a pipe must not be replaced
            with path.open("wb") as file:
                yield file
            return
        if path.exists() and not os.access(path, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        with temporary_path.open("xb") as file:
            if path.exists():
                shutil.copymode(path, temporary_path)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target_path)
    except OSError as error:
        raise OSError(f"cannot write {str(path)!r}: {error.strerror}") from error
    finally:
        if os.path.exists(temporary_path):
            temporary_path.unlink()


def encode_image(image: PIL.Image.Image, path: Path, **options: Any) -> bytes:
    """Encode `image` in the format given by the suffix of `path`, passing `options` to `save`."""
    file = io.BytesIO()
    file.name = path.name
    try:
        image.save(file, **options)
    except (KeyError, OSError, ValueError) as error:
        raise ValueError(f"cannot write {str(path)!r} ({error}); use the suffix .png") from error
    return file.getvalue()
