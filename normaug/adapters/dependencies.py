"""Helpers for importing a framework that is an optional dependency."""

import contextlib
import re
from collections.abc import Iterator


@contextlib.contextmanager
def require_dependency(name: str) -> Iterator[None]:
    """Add an installation hint to the ModuleNotFoundError if package `name` is missing."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name != name:  # `name` is installed, but one of its dependencies is not
            raise
        message = f"normaug.{name} needs {name}. Install it: pip install {name}"
        raise ModuleNotFoundError(message, name=name) from error


def parse_version(version: str) -> tuple[int, ...]:
    """Parse `version`: "2.0.8rc1" gives (2, 0, 8), and "unknown" (a frozen application) ()."""
    return tuple(int(number) for number in re.findall(r"\d+", version)[:3])
