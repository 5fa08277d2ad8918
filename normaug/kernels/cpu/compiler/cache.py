"""A disk cache for compiled code. Any cache failure only causes a recompilation.

Numba's cache is insufficient: it detects changes only in the file that defines a function, not in
those of its callees, and it raises on a corrupt file or a full disk.
"""

import contextlib
import hashlib
import os
import pickle
import secrets
import sys
from collections.abc import Callable
from importlib import resources
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core import caching, serialize

# Every package that has a function or a constant which is compiled into the kernel.
_PACKAGES = (
    "normaug.kernels.cpu.compiler",
    "normaug.kernels.cpu",
    "normaug.kernels",
    "normaug.sampling",
)
_CHECKSUM_BYTES = 32


def _compute_digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def _hash_sources() -> str:
    files = [file for package in _PACKAGES for file in resources.files(package).iterdir()]
    code = sorted(file.read_bytes() for file in files if file.name.endswith((".py", ".pyc")))
    return _compute_digest(b"".join(map(_compute_digest, code))).hex()[:16]


# Computed at import, since this process does not compile later edits to the files.
SOURCE_HASH = _hash_sources()


class _CacheFiles:
    """One checksummed file per function and CPU, with no index file that could become stale."""

    def __init__(self, directory: str, name: str) -> None:
        self.directory, self.name = Path(directory), name

    def _get_path(self, key: str) -> Path:
        versions = (numba.__version__, llvmlite.__version__, sys.version)
        key_hash = _compute_digest(repr((key, versions)).encode()).hex()[:16]
        return self.directory / f"{self.name}.{key_hash}.{SOURCE_HASH}.nbc"

    def load(self, key: str) -> object:
        contents = self._get_path(key).read_bytes()
        checksum, data = contents[:_CHECKSUM_BYTES], contents[_CHECKSUM_BYTES:]
        return pickle.loads(data) if checksum == _compute_digest(data) else None

    def save(self, key: str, compiled: object) -> None:
        """Write `compiled` atomically under `key`, and delete entries for other source versions."""
        path, data = self._get_path(key), serialize.dumps(compiled)
        temporary_path = path.with_suffix(f".{secrets.token_hex(8)}")
        try:
            temporary_path.write_bytes(_compute_digest(data) + data)
            os.replace(temporary_path, path)
        finally:
            temporary_path.unlink(missing_ok=True)
        for cached_path in self.directory.glob(f"{self.name}.*.nbc"):
            if SOURCE_HASH not in cached_path.name:
                cached_path.unlink()


class _DiskCache(caching.FunctionCache):
    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__(function)
        self._cache_file = _CacheFiles(self.cache_path, function.__qualname__)

    def _index_key(self, signature: object, codegen: Any) -> str:
        return repr((signature, codegen.magic_tuple()))

    def load_overload(self, signature: object, target_context: object) -> object:
        with contextlib.suppress(Exception):
            return super().load_overload(signature, target_context)
        return None

    def save_overload(self, signature: object, compiled: object) -> None:
        with contextlib.suppress(Exception):
            super().save_overload(signature, compiled)


def enable_disk_cache(dispatcher: Any) -> None:
    """Cache `dispatcher` on disk. Each specialization must have a unique `__qualname__`."""
    with contextlib.suppress(RuntimeError, OSError):  # no cache directory is writable
        dispatcher._cache = _DiskCache(dispatcher.py_func)
