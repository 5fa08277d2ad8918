"""Patches that run the kernels in Triton's interpreter, fast enough for statistical tests."""

import dataclasses
import types

import triton
import triton.language as tl
from triton.runtime import interpreter

from normaug.kernels.gpu import launch, rng

_ELEMENTS_PER_PROGRAM = 2**19


@triton.jit
def _compute_log2(x):
    return tl.log2(x)


@triton.jit
def _compute_sin(x):
    return tl.sin(x)


@triton.jit
def _compute_cos(x):
    return tl.cos(x)


def _get_max_rows_per_program(row_count, row_size):
    return min(triton.next_power_of_2(row_count), _ELEMENTS_PER_PROGRAM // row_size)


def _patch_for_all_calls(function, patch=interpreter._patch_lang):
    return patch(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))


def _call_without_patching(function, *arguments, **keywords):
    return function.rewrite()(*arguments, **keywords)


def tune_for_interpreter(monkeypatch):
    """Apply the patches with `monkeypatch`.

    `BLOCK_SIZE` is unchanged, so the noise matches a GPU's up to rounding.
    """
    # The interpreter does not implement libdevice's fast approximations.
    exact_functions = types.SimpleNamespace(
        fast_log2f=_compute_log2, fast_sinf=_compute_sin, fast_cosf=_compute_cos
    )
    monkeypatch.setattr(rng, "libdevice", exact_functions)
    # Its cost is per operation, not per element, so assign many blocks to each program.
    monkeypatch.setattr(launch, "get_rows_per_program", _get_max_rows_per_program)
    # By default it patches triton.language on every nested call, which dominates the run time.
    monkeypatch.setattr(interpreter, "_patch_lang", _patch_for_all_calls)
    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", _call_without_patching)
    # By default it computes an overflow check for each integer operation and discards the result.
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(
        builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False)
    )
