"""Conversions between each storage dtype and the floating-point type used for arithmetic."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy import float32, float64, int32, uint16, uint32

from normaug.kernels.common import ROUNDING_OFFSET
from normaug.kernels.cpu.compiler.jit import jit_inline
from normaug.kernels.cpu.compiler.simd import (
    SimdValue,
    bitcast_vector,
    convert_vector,
    decode_float16,
    encode_float16,
    round_to_nearest,
)
from normaug.kernels.interface import DTypeInfo


class DTypeCodec(NamedTuple):
    storage_type: type  # the NumPy type of the values in memory
    compute_type: type  # the floating-point type in which noise is added
    read: Callable[[SimdValue, type], SimdValue]  # (values, compute_type)
    write: Callable[[SimdValue, type], SimdValue]  # (values, storage_type)


def get_codec(dtype: DTypeInfo) -> DTypeCodec:
    """Return the types and the vector conversion functions for `dtype`."""
    # Numba has no 16-bit floats, so these are loaded and stored as uint16.
    if dtype.name == "float16":
        return DTypeCodec(uint16, float32, _read_float16, _write_float16)
    if dtype.name == "bfloat16":
        return DTypeCodec(uint16, float32, _read_bfloat16, _write_bfloat16)
    write = convert_vector
    if dtype.is_integer:
        write = _write_wide_integer if dtype.needs_float64 else _write_narrow_integer
    return DTypeCodec(
        np.dtype(dtype.name).type,
        float64 if dtype.needs_float64 else float32,
        convert_vector,
        write,
    )


@jit_inline
def _write_narrow_integer(values: SimdValue, storage_type: type) -> SimdValue:
    return convert_vector(bitcast_vector(values + ROUNDING_OFFSET, int32), storage_type)


@jit_inline
def _write_wide_integer(values: SimdValue, storage_type: type) -> SimdValue:
    return convert_vector(round_to_nearest(values), storage_type)


@jit_inline
def _read_bfloat16(bits: SimdValue, compute_type: type) -> SimdValue:
    return bitcast_vector(convert_vector(bits, uint32) << 16, compute_type)


@jit_inline
def _write_bfloat16(values: SimdValue, storage_type: type) -> SimdValue:
    bits = bitcast_vector(values, uint32)
    return convert_vector((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, storage_type)  # ties to even


@jit_inline
def _read_float16(bits: SimdValue, compute_type: type) -> SimdValue:
    return decode_float16(bits)


@jit_inline
def _write_float16(values: SimdValue, storage_type: type) -> SimdValue:
    return encode_float16(values)
