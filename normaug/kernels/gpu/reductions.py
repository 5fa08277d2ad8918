"""Row indexing and row-wise reductions. A row is one block or sample that a program processes.

A per-row value has shape (ROW_COUNT, 1), or is a scalar if `ROW_COUNT` is 1. With shape (1, 1),
Triton may replicate the entire row in every thread.
"""

# mypy: disable-error-code="no-untyped-def"
# Triton interprets annotations as its own types, so JIT-compiled functions have none.

import triton
import triton.language as tl

_QUANTIZATION_STEP_COUNT = tl.constexpr(2.0**20)  # the sum of 1,024 such terms fits in int32


@triton.jit
def get_row_indices(total_row_count, ROW_COUNT: tl.constexpr):
    """Return this program's row indices, clamped below `total_row_count` so they need no mask."""
    row_indices = tl.program_id(0)
    if ROW_COUNT > 1:
        row_indices = tl.minimum(
            row_indices * ROW_COUNT + tl.arange(0, ROW_COUNT)[:, None], total_row_count - 1
        )
    return row_indices


@triton.jit
def reduce_any(condition):
    """Return whether any element of `condition`, a scalar or a tensor, is true."""
    if len(condition.shape) > 0:
        condition = tl.max(condition.to(tl.int32)) > 0
    return condition


@triton.jit
def reduce_row_sum(terms):
    return tl.sum(terms, axis=-1, keep_dims=len(terms.shape) > 1)


@triton.jit
def reduce_row_max(terms):
    return tl.max(terms, axis=-1, keep_dims=len(terms.shape) > 1)


@triton.jit
def sum_deterministically(terms):
    """Sum each row of up to 1,024 non-negative `terms`, independently of the reduction order.

    Triton chooses the order to match the loads, so a floating-point sum, and hence the noise, could
    vary with the input's alignment or the clip mode. This fixed-point sum is associative.
    """
    # Non-negative floats sort like their bit patterns, and an integer warp max is one instruction.
    max_term = reduce_row_max(terms.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)
    step_size = tl.maximum(max_term / _QUANTIZATION_STEP_COUNT, 1e-37)
    quantized_terms = tl.fma(terms, 1 / step_size, 0.5).to(tl.int32)
    return reduce_row_sum(quantized_terms).to(tl.float32) * step_size
