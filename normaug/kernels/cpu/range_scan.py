"""Range validation of a subsample, compiled because it takes 50 times as long in torch."""

import functools
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor

from normaug.kernels import common
from normaug.kernels.cpu.compiler import simd
from normaug.kernels.cpu.compiler.jit import compile_entry_point, jit_inline, make_record_dtype
from normaug.kernels.cpu.compiler.memory import (
    allocate_memory,
    free_memory,
    get_address,
    make_pointer,
    make_record_reader,
)
from normaug.kernels.cpu.compiler.simd import LANE_COUNT, reduce_sum, where
from normaug.kernels.cpu.dtypes import get_codec
from normaug.kernels.interface import BatchLayout, DTypeInfo, KernelPlan, RangeRule, RangeTest
from normaug.sampling.binding import bind_backend

_compute_range_terms = jit_inline(bind_backend(simd, common.compute_range_terms))
_is_range_invalid = jit_inline(common.is_range_invalid)


class _ScanConfig(NamedTuple):
    """A `RangeTest`, with addresses in place of its arrays of `length` entries."""

    batch: BatchLayout
    sample_step: int
    positions: int
    stride: int
    shifts: int
    length: int


_CONFIG_DTYPE = make_record_dtype(_ScanConfig)
_read_config = make_record_reader(_ScanConfig)


def make_range_scan(plan: KernelPlan, test: RangeTest) -> Callable[[Tensor | np.ndarray], bool]:
    """Return a function that tells whether a dense batch has a subsample that fails `test`.

    It holds the addresses of the arrays in `test`, so the caller must keep `test` alive.
    """
    scan_samples = _compile_scan(plan.dtype, test.rule)
    record = np.array(
        _ScanConfig(
            batch=plan.batch,
            sample_step=test.sample_indices.step,
            positions=get_address(test.positions),
            stride=test.stride,
            shifts=get_address(test.shifts),
            length=len(test.positions),
        ),
        _CONFIG_DTYPE,
    )

    def has_invalid_subsample(samples: Tensor | np.ndarray) -> bool:
        if isinstance(samples, np.ndarray):
            return scan_samples(config_address, get_address(samples), samples.size)
        return scan_samples(config_address, samples.data_ptr(), samples.numel())

    config_address = get_address(record)
    vars(has_invalid_subsample)["record"] = record  # keeps it alive
    return has_invalid_subsample


@jit_inline
def _write_offsets(config: _ScanConfig, pixel_count: int, address: int) -> None:
    """Write the subsample's memory offsets, as `RangeTest` defines them, to `address`."""
    positions = make_pointer(config.positions, np.float64)
    shifts, offsets = make_pointer(config.shifts, np.int64), make_pointer(address, np.int64)
    stride = config.stride
    for index in range(config.length):
        offsets[index] = int(positions[index] * pixel_count) * stride + shifts[index]


@functools.cache
def _compile_scan(dtype: DTypeInfo, rule: RangeRule) -> Callable[..., bool]:
    outlier_min, outlier_max, max_outlier_percent, tests_sign = rule
    storage_type, compute_type, read, _ = get_codec(dtype)
    dtype_max, value_size = dtype.max_value, dtype.size

    def scan_samples(config_address: int, address: int, batch_value_count: int) -> bool:
        if address == 0:  # a tensor with no storage; the kernel raises the error for it
            return False
        config = _read_config(config_address)
        batch, value_count = config.batch, config.length
        offsets = allocate_memory(8 * value_count)
        if offsets == 0:
            return True  # leaves the subsample to torch
        sample_size = batch_value_count // batch.sample_count
        _write_offsets(config, sample_size // (batch.frame_count * batch.channel_count), offsets)
        one, is_invalid = simd.broadcast_scalar(compute_type(1)), False
        for sample_index in range(0, batch.sample_count, config.sample_step):
            sample = make_pointer(address + sample_index * sample_size * value_size, storage_type)
            offset_pointer, minima, maxima = make_pointer(offsets, np.int64), one, one
            for index in range(0, value_count, LANE_COUNT):
                values = read(simd.gather_vector(sample, offset_pointer, index), compute_type)
                minima, maxima = simd.minimum(values, minima), simd.maximum(values, maxima)
            if not simd.reduce_any((minima < 0) | (maxima > outlier_max)):
                continue  # the common case, in half the time of the full test
            finite_count = outlier_count = negative_count = positive_count = imbalance = 0 * one
            for index in range(0, value_count, LANE_COUNT):
                values = read(simd.gather_vector(sample, offset_pointer, index), compute_type)
                mask = simd.abs(values) <= dtype_max
                terms = _compute_range_terms(where(mask, values, 0), outlier_min, outlier_max)
                finite_count += where(mask, one, 0)
                outlier_count += where(terms[0], one, 0)
                negative_count += where(terms[1], one, 0)
                positive_count += where(terms[2], one, 0)
                imbalance += terms[3]
            sums = (
                reduce_sum(finite_count),
                reduce_sum(outlier_count),
                reduce_sum(negative_count),
                reduce_sum(positive_count),
                reduce_sum(imbalance),
            )
            is_invalid |= _is_range_invalid(sums, max_outlier_percent, tests_sign)
        free_memory(offsets)
        return is_invalid

    variant_name = re.sub(r"\W", "_", f"{dtype.name}_{tuple(rule)}")
    return compile_entry_point(scan_samples, variant_name)
