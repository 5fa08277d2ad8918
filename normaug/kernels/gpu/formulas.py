"""The formulas of `noise_types`, as Triton functions."""

# mypy: disable-error-code="no-untyped-def"
# Triton interprets annotations as its own types, so JIT-compiled functions have none.

import triton
import triton.language as tl

from normaug.kernels import noise_types
from normaug.kernels.gpu.reductions import reduce_any


@triton.jit
def _multiply_add(left, right, addend):
    return tl.fma(left, right, addend)


FORMULAS = noise_types.bind_formulas(
    triton.jit, xp=tl, multiply_add=_multiply_add, reduce_any=reduce_any
)
