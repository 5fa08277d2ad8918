"""Raw memory access for compiled code.

The kernel takes addresses instead of arrays. One signature then handles tensors and arrays of any
dtype, each call is a microsecond faster, and compilation is several times faster.
"""

# mypy: disable-error-code="no-untyped-def"
# An intrinsic takes Numba types, and returns a signature and a function that emits LLVM IR.

import ctypes
from collections.abc import Callable
from typing import Any, TypeVar

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from normaug.kernels.cpu.compiler.jit import get_signature, intrinsic, make_record_dtype

Result = TypeVar("Result")

CACHE_LINE_BYTES = 64  # bytes in a cache line
_read_word, _HEADER_SIZE = ctypes.c_ssize_t.from_address, object.__basicsize__
_BYTE_POINTER = ir.IntType(8).as_pointer()

# Neither function requires the GIL. `allocate_memory` returns 0 on failure.
allocate_memory: Any = types.ExternalFunction("PyMem_RawMalloc", types.intp(types.intp))
free_memory: Any = types.ExternalFunction("PyMem_RawFree", types.void(types.intp))


def get_address(array: np.ndarray) -> int:
    """Return `array.ctypes.data` 5 times faster, from the field after the object header."""
    return _read_word(id(array) + _HEADER_SIZE).value


@intrinsic
def make_pointer(typing_context, address, element):
    """Cast `address` to an indexable pointer to values of the NumPy type `element`."""

    def generate_ir(context, builder, signature, arguments):
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return types.CPointer(element.instance_type)(types.intp, element), generate_ir


@intrinsic
def copy_bytes(typing_context, source, target, byte_count):
    def generate_ir(context, builder, signature, arguments):
        source, target = (builder.inttoptr(address, _BYTE_POINTER) for address in arguments[:2])
        cgutils.raw_memmove(builder, target, source, arguments[2], 1)

    return types.void(types.intp, types.intp, types.intp), generate_ir


@intrinsic
def prefetch_address(typing_context, address):
    """Prefetch `address` into the L2 cache. This is only a hint and cannot fault."""

    def generate_ir(context, builder, signature, arguments):
        int32_type = ir.IntType(32)
        function_type = ir.FunctionType(
            ir.VoidType(), [_BYTE_POINTER, int32_type, int32_type, int32_type]
        )
        function = builder.module.declare_intrinsic("llvm.prefetch", [_BYTE_POINTER], function_type)
        read, into_l2, data = int32_type(0), int32_type(2), int32_type(1)
        builder.call(function, [builder.inttoptr(arguments[0], _BYTE_POINTER), read, into_l2, data])

    return types.void(types.intp), generate_ir


def make_record_reader(named_tuple: type[Result]) -> Callable[[int], Result]:
    """Return an intrinsic that casts an address to a record with the fields of `named_tuple`."""

    def generate_ir(context, builder, signature, arguments):
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    record_type = numba.from_dtype(make_record_dtype(named_tuple))
    return intrinsic(lambda typing_context, address: (record_type(types.intp), generate_ir))


def make_indirect_call(
    prototype: Callable[..., Result],
) -> Callable[[int, tuple[object, ...]], Result]:
    """Return an intrinsic `(address, arguments)` that calls a cfunc typed like `prototype`."""
    prototype_signature = get_signature(prototype)

    def generate_ir(context, builder, signature, arguments):
        address, packed = arguments
        values = cgutils.unpack_tuple(builder, packed)
        function_type = ir.FunctionType(
            context.get_value_type(prototype_signature.return_type),
            [value.type for value in values],
        )
        return builder.call(builder.inttoptr(address, function_type.as_pointer()), values)

    def call_address(typing_context, address, arguments):
        return prototype_signature.return_type(
            types.intp, types.BaseTuple.from_types(prototype_signature.args)
        ), generate_ir

    return intrinsic(call_address)
