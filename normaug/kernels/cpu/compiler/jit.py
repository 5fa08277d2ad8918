"""Compilation of the CPU kernel.

One driver handles all images and calls small specialized functions by address. A new dtype or
option therefore compiles only one such function, in a fraction of a second.
"""

import contextlib
import functools
import gc
import logging
import typing
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numba
import numpy as np
from numba import extending, types
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.typing import Signature

from normaug.kernels import fork_safety
from normaug.kernels.cpu.compiler.cache import enable_disk_cache

Function = TypeVar("Function", bound=Callable[..., object])
Class = TypeVar("Class", bound=type)

# Typed as Any: an intrinsic's call signature differs from that of its Python function.
intrinsic: Any = extending.intrinsic

_OPTIONS = {
    "error_model": "numpy",  # no checks for division by zero
    "_nrt": False,  # no reference counts, as the kernel has no arrays
    "no_cfunc_wrapper": True,
    "no_cpython_wrapper": True,
}
_SCALARS = {int: types.int64, float: types.float64, bool: types.boolean, type(None): types.void}
_RECORDS: set[type] = set()
_compile_results: list[CompileResult] = []  # references that keep the machine code alive
fork_safety.locks.append(global_compiler_lock)  # user code that uses Numba also acquires it


@functools.cache
def has_float16_instructions() -> bool:
    triple, _, features = cpu_target.target_context.codegen().magic_tuple()
    return triple.startswith(("aarch64", "arm64")) or "+f16c" in features


def jit_internal(function: Function) -> Function:
    """Decorate a `function` that is called only from compiled code."""
    return numba.njit(function, **_OPTIONS)  # type: ignore[call-overload]


def jit_inline(function: Function) -> Function:
    """Like `jit_internal`, but force LLVM to inline `function`, for use in hot loops."""
    return numba.njit(function, forceinline=True, **_OPTIONS)  # type: ignore[call-overload]


def jit_always_inline(function: Function) -> Function:
    """Inline a closure in Numba's IR, so its specializations emit no conflicting symbols."""
    return numba.njit(function, inline="always", **_OPTIONS)  # type: ignore[call-overload]


def compile_entry_point(function: Function, label: str = "") -> Function:
    """Compile `function` for calls from Python with exactly its annotated types.

    The result releases the GIL, for our own thread pool: Numba's threads crash forked DataLoader
    workers. For a closure, `label` must identify every captured value.
    """
    return _compile_function(function, label, no_cpython_wrapper=False, nogil=True).entry_point


def compile_cfunc(function: Callable[..., object], label: str = "") -> int:
    """Compile `function`, and return its address for `memory.make_indirect_call`.

    For a closure, `label` must identify every captured value.
    """
    compiled = _compile_function(function, label, no_cfunc_wrapper=False)
    return compiled.library.get_pointer_to_function(compiled.fndesc.llvm_cfunc_wrapper_name)


def register_record(named_tuple: Class) -> Class:
    """Mark `named_tuple` as passed by reference in compiled code, as part of a NumPy record."""
    _RECORDS.add(named_tuple)
    return named_tuple


def make_record_dtype(annotation: type) -> np.dtype:
    """Return the aligned NumPy dtype for `annotation`, a scalar type or nested named tuple."""
    if annotation in _SCALARS:
        return np.dtype(_SCALARS[annotation].name)
    fields = typing.get_type_hints(annotation).items()
    return np.dtype([(name, make_record_dtype(field)) for name, field in fields], align=True)


def get_signature(function: Callable[..., object]) -> Signature:
    """Return the Numba signature given by the annotations of `function`."""
    *arguments, result = map(_get_numba_type, typing.get_type_hints(function).values())
    return result(*arguments)


@functools.cache
def _get_numba_type(annotation: Any) -> types.Type:
    """Return the Numba type for `annotation`, a scalar type or nested named tuple."""
    if annotation in _SCALARS:
        return _SCALARS[annotation]
    if annotation in _RECORDS:
        return numba.from_dtype(make_record_dtype(annotation))
    fields = [_get_numba_type(field) for field in typing.get_type_hints(annotation).values()]
    return types.BaseTuple.from_types(fields, annotation)


def _compile_function(function: Callable[..., object], label: str, **options: bool) -> Any:
    # `__qualname__` is both the cache key and the symbol name in the machine code.
    function.__qualname__ = f"{function.__name__}_{label}"
    with fork_safety.compile_lock, _suppress_compiler_logs(), _disable_gc():
        dispatcher = numba.njit(function, **_OPTIONS | options)  # type: ignore[call-overload]
        enable_disk_cache(dispatcher)
        dispatcher.compile(get_signature(function))
    _compile_results.extend(dispatcher.overloads.values())
    return next(iter(dispatcher.overloads.values()))


@contextlib.contextmanager
def _suppress_compiler_logs() -> Iterator[None]:
    """Suppress Numba's very verbose DEBUG logs, unless its own logger has an explicit level."""
    logger = logging.getLogger("numba")
    level = logger.level
    logger.setLevel(level or logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(level)


@contextlib.contextmanager
def _disable_gc() -> Iterator[None]:
    """Disable garbage collection: compiling triggers full passes over all of torch's objects."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
