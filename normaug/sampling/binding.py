"""Binds a formula that is written once, against `xp`, to torch, Triton or the SIMD functions."""

from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any


def bind_backend(library: ModuleType, function: Any) -> Any:
    """Return a copy of `function` in which `xp` is `library` instead of NumPy."""
    return FunctionType(function.__code__, {**function.__globals__, "xp": library})


def bind_module(module: ModuleType, jit: Callable[[Any], Any], **replacements: object) -> Any:
    """Return the globals of `module` with `replacements`, and `jit` applied to each function.

    Unlike the results of `bind_backend`, these functions may call each other. Annotated functions
    are not formulas, and are left as they are.
    """
    namespace = {**vars(module), **replacements}
    for name, value in vars(module).items():
        if (
            isinstance(value, FunctionType)
            and name not in replacements
            and not value.__annotations__
        ):
            namespace[name] = jit(FunctionType(value.__code__, namespace))
    return namespace
