"""Copies between arbitrary memory layouts, for non-contiguous views.

NumPy and torch copy a view such as BGR element by element, which takes ten times as long as adding
its noise. Here small strides are compile-time constants, so LLVM can vectorize the copy.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy import int64

from normaug.kernels.cpu.compiler.jit import compile_entry_point, jit_always_inline
from normaug.kernels.cpu.compiler.memory import copy_bytes, make_pointer
from normaug.kernels.cpu.compiler.shuffles import transpose_tile
from normaug.kernels.cpu.compiler.simd import LANE_COUNT

_MAX_UNROLL_LENGTH = 4  # strides up to twice this are compile-time constants
# If the column stride is large, copy blocks of this many rows and columns for cache locality.
_BAND_HEIGHT, _STRIP_WIDTH = 32, LANE_COUNT
_LANE_INDICES = np.arange(LANE_COUNT, dtype=int64)


class CopyAxis(NamedTuple):
    length: int
    source_stride: int  # in values
    target_stride: int


CopyAxes = tuple[
    tuple[int, int, int], ...
]  # builtin tuples are faster to construct than `CopyAxis`


class _CopyPattern(NamedTuple):
    """The compile-time constants of one copy function."""

    value_size: int
    cell: CopyAxis  # the target's innermost axis if it is short, such as a pixel's channels
    column_stride: int | None  # source stride between the cells of a target row; None if large
    transposes: bool  # the source is contiguous along the target's columns


class LoopNest(NamedTuple):
    """The loops of a copy, which treats the target as a stack of matrices of cells."""

    columns: CopyAxis
    rows: CopyAxis
    matrix_count: int
    stack: int  # address of the remaining axes, as rows of three int64
    stack_ndim: int
    lane_indices: int  # address of `_LANE_INDICES`


class CopyPlan(NamedTuple):
    copy_matrices: Callable[[int, int, LoopNest], None]
    loop_nest: LoopNest
    stack: np.ndarray  # keeps the memory at `loop_nest.stack` alive


def copy_strided(source: int, target: int, axes: CopyAxes, value_size: int) -> None:
    """Copy from address `source` to the dense, non-empty array at address `target`.

    `axes` has a (length, source stride, target stride) per axis, in values of `value_size` bytes.
    """
    copy_plan = _plan_copy(axes, value_size)
    copy_plan.copy_matrices(source, target, copy_plan.loop_nest)


@functools.lru_cache(maxsize=512)
def _plan_copy(axes: CopyAxes, value_size: int) -> CopyPlan:
    """Assign `axes` to the cell, column, row and stack loops, and compile the copy function."""
    outer_axes, unit_axis = _merge_axes(axes), CopyAxis(1, 0, 0)
    cell = (
        outer_axes.pop(0)
        if len(outer_axes) > 1 and outer_axes[0].length <= _MAX_UNROLL_LENGTH
        else unit_axis
    )
    columns = outer_axes.pop(0) if outer_axes else CopyAxis(1, 1, 1)
    is_scattered = abs(columns.source_stride) > 2 * _MAX_UNROLL_LENGTH
    if is_scattered:
        outer_axes.sort(key=lambda axis: abs(axis.source_stride))
    rows = outer_axes.pop(0) if outer_axes else unit_axis
    pattern = _CopyPattern(
        value_size,
        cell
        if abs(cell.source_stride) <= 2 * _MAX_UNROLL_LENGTH
        else cell._replace(source_stride=0),
        None if is_scattered else columns.source_stride,
        transposes=is_scattered and cell == unit_axis and abs(rows.source_stride) == 1,
    )
    if pattern.cell != cell:  # the cell's source stride is too large, so make it an outer axis
        pattern, outer_axes = _CopyPattern(value_size, unit_axis, None, False), [cell, *outer_axes]
    stack = np.array(outer_axes, int64)
    matrix_count = math.prod(axis.length for axis in outer_axes)
    loop_nest = LoopNest(
        columns, rows, matrix_count, stack.ctypes.data, len(outer_axes), _LANE_INDICES.ctypes.data
    )
    return CopyPlan(_compile_copy(pattern), loop_nest, stack)


def _merge_axes(axes: CopyAxes) -> list[CopyAxis]:
    """Return `axes` by ascending target stride, merging those that are contiguous in the source."""
    merged: list[CopyAxis] = []
    for axis in sorted(map(CopyAxis._make, axes), key=lambda axis: axis.target_stride):
        if axis.length == 1:
            continue
        if merged and axis.source_stride == merged[-1].length * merged[-1].source_stride:
            merged[-1] = merged[-1]._replace(length=merged[-1].length * axis.length)
        else:
            merged.append(axis)
    return merged


@functools.cache
def _compile_copy(pattern: _CopyPattern) -> Callable[[int, int, LoopNest], None]:
    """Compile a function of (source, target, loop_nest) that is specialized for `pattern`."""
    value_size, (cell_length, cell_stride, _), column_stride, transposes = pattern
    value_type = np.dtype(f"u{value_size}").type
    is_scattered, column_stride = column_stride is None, column_stride or 0
    copies_full_rows = not is_scattered and column_stride == cell_length == 1
    # Vectorization is slower than a copy per cell for large, non-contiguous values.
    copies_full_cells = cell_stride == 1 and (
        is_scattered or (value_size >= 4 and abs(column_stride) > cell_length)
    )

    @jit_always_inline
    def copy_row(source: int, target: int, count: int, columns: CopyAxis) -> None:
        source_stride = columns.source_stride if is_scattered else column_stride
        target_stride = columns.target_stride if is_scattered else cell_length
        source_values = make_pointer(source, value_type)
        target_values = make_pointer(target, value_type)
        if copies_full_rows:
            copy_bytes(source, target, count * value_size)
            return
        for column in range(count):
            source_position, target_position = column * source_stride, column * target_stride
            if copies_full_cells:
                copy_bytes(
                    source + source_position * value_size,
                    target + target_position * value_size,
                    cell_length * value_size,
                )
            else:
                for k in range(cell_length):
                    target_values[target_position + k] = source_values[
                        source_position + k * cell_stride
                    ]

    @jit_always_inline
    def copy_tile(source: int, target: int, loop_nest: LoopNest, top: int, left: int) -> None:
        columns, rows = loop_nest.columns, loop_nest.rows
        # Shift an edge tile back inside the matrix, where it overlaps the previous tile.
        top, left = min(top, rows.length - LANE_COUNT), min(left, columns.length - LANE_COUNT)
        if rows.source_stride < 0:  # start at the lowest address, the tile's last row
            top += LANE_COUNT - 1
        source_values = make_pointer(
            source + (top * rows.source_stride + left * columns.source_stride) * value_size,
            value_type,
        )
        target_values = make_pointer(
            target + (top * rows.target_stride + left) * value_size, value_type
        )
        row_indices = make_pointer(loop_nest.lane_indices, int64)
        transpose_tile(
            source_values,
            row_indices,
            columns.source_stride,
            target_values,
            rows.target_stride * rows.source_stride,
        )

    @jit_always_inline
    def copy_matrix(source: int, target: int, loop_nest: LoopNest) -> None:
        columns, rows = loop_nest.columns, loop_nest.rows
        uses_tiles = transposes and min(rows.length, columns.length) >= LANE_COUNT
        strip_width = _STRIP_WIDTH if is_scattered else columns.length
        for band_start in range(0, rows.length, _BAND_HEIGHT):
            for left in range(0, columns.length, strip_width):
                for row in range(
                    band_start,
                    min(band_start + _BAND_HEIGHT, rows.length),
                    LANE_COUNT if uses_tiles else 1,
                ):
                    if uses_tiles:
                        copy_tile(source, target, loop_nest, row, left)
                        continue
                    source_position = (
                        source
                        + (row * rows.source_stride + left * columns.source_stride) * value_size
                    )
                    target_position = (
                        target
                        + (row * rows.target_stride + left * columns.target_stride) * value_size
                    )
                    copy_row(
                        source_position,
                        target_position,
                        min(strip_width, columns.length - left),
                        columns,
                    )

    def copy_matrices(source: int, target: int, loop_nest: LoopNest) -> None:
        stack = make_pointer(loop_nest.stack, int64)
        for matrix_index in range(loop_nest.matrix_count):
            source_position, target_position, remainder = source, target, matrix_index
            for axis in range(loop_nest.stack_ndim):
                length = stack[3 * axis]
                source_stride = stack[3 * axis + 1]
                target_stride = stack[3 * axis + 2]
                source_position += remainder % length * source_stride * value_size
                target_position += remainder % length * target_stride * value_size
                remainder //= length
            copy_matrix(source_position, target_position, loop_nest)

    label = "_".join(
        map(str, (value_size, cell_length, cell_stride, pattern.column_stride, transposes))
    )
    return compile_entry_point(copy_matrices, label.replace("-", "minus"))
