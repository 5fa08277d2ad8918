"""Raises `ValueError` for floats that have no `value_range` and are clearly not in [0, 1].

It tests a fixed subsample, so that its cost does not grow with the image, and confirms a failure
on the whole sample, so that valid input never raises by sampling error.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from normaug import kernels
from normaug.core.options import Options
from normaug.kernels import common, reference
from normaug.kernels.interface import KernelPlan, RangeRule, RangeTest
from normaug.kernels.noise_types import NOISE_TYPES
from normaug.sampling.binding import bind_backend

SUBSAMPLE_SIZE = 512  # a multiple of the SIMD width
MAX_SAMPLE_COUNT = 32  # of a batch
# Validation synchronizes with an accelerator, so there it runs on only some calls.
INITIAL_CALL_COUNT, CALL_INTERVAL = 4, 128

# Standardized data has at most 1 / 256 of its values beyond a magnitude of 16 (Chebyshev).
_UNIT_RANGE_RULE = RangeRule(-0.5, 16.0, max_outlier_percent=2, tests_sign=True)
_MAGNITUDE_RULE = RangeRule(-16.0, 16.0, max_outlier_percent=2, tests_sign=False)  # for clip=True
# For intensities in any unit. The percentage allows for the ringing of a resampled scan.
_NONNEGATIVE_RULE = RangeRule(-0.05, 1e38, max_outlier_percent=20, tests_sign=False)
_CHUNK_SIZE = 2**20  # bounds the temporary memory of a confirmation
# A subsample has one random position in each of equal intervals. A regular stride would alias.
_POSITIONS = np.arange(SUBSAMPLE_SIZE) + np.random.default_rng(0).random(SUBSAMPLE_SIZE)
_compute_range_terms = bind_backend(torch, common.compute_range_terms)


class RangeValidator:
    """Validates dense, non-empty batches that have the layout of `plan`."""

    def __init__(self, plan: KernelPlan, options: Options, rule: RangeRule) -> None:
        self._plan, self._options, self._test = plan, options, _make_range_test(plan, rule)
        self._scan_on_cpu: Callable[[Tensor | np.ndarray], bool] | None = None

    def validate_samples(self, samples: Tensor | np.ndarray) -> None:
        if not isinstance(samples, Tensor) or samples.is_cpu:
            if (self._scan_on_cpu or self._compile_scan())(samples):
                self._validate_in_torch(samples)
        elif not (samples.is_cuda and torch.cuda.is_current_stream_capturing()):
            later_call_count = next(_get_call_counter(self._options)) - INITIAL_CALL_COUNT
            if later_call_count <= 0 or later_call_count % CALL_INTERVAL == 0:
                self._validate_in_torch(samples)

    def _compile_scan(self) -> Callable[[Tensor | np.ndarray], bool]:
        cpu_kernel = kernels.load_cpu_kernel()
        if not (cpu_kernel and cpu_kernel.supports_plan(self._plan)):
            return lambda samples: True  # leaves the subsample to torch
        self._scan_on_cpu = scan = cpu_kernel.make_range_scan(self._plan, self._test)
        return scan

    def _validate_in_torch(self, samples: Tensor | np.ndarray) -> None:
        if isinstance(samples, np.ndarray):  # torch warns about a read-only array
            samples = torch.from_numpy(np.require(samples.ravel("K"), requirements="W"))
        if samples.is_meta:
            return
        indices, positions, stride, shifts, rule = self._test
        pixel_count, sample_size, *_ = self._plan.compute_sample_size(samples.numel())
        offsets = (positions * pixel_count).astype(np.int64) * stride + shifts
        rows = samples.as_strided((len(indices), sample_size), (indices.step * sample_size, 1))
        subsamples = rows[:, torch.from_numpy(offsets).to(samples.device)]
        if _is_clearly_valid(subsamples, rule):
            return
        failed = _test_chunks([subsamples], rule)
        channels = reference.get_selected_channels(samples, self._plan)
        for index in itertools.compress(indices, failed.tolist()):
            values = torch.cat([channel[index].flatten() for channel in channels])
            if is_outside_unit_range(values, rule):
                _get_call_counter.cache_clear()  # a caller that retries gets the error again
                raise _make_range_error(values, self._options, rule)


def is_outside_unit_range(values: Tensor, rule: RangeRule = _UNIT_RANGE_RULE) -> bool:
    """Return whether `values`, taken as one sample, fail the validation."""
    if values.numel() == 0 or _is_clearly_valid(values, rule):
        return False
    return bool(_test_chunks(values.flatten().split(_CHUNK_SIZE), rule))


def _is_clearly_valid(values: Tensor, rule: RangeRule) -> bool:
    """Detect the common case, in a tenth of the time of `_test_chunks`."""
    return bool((values.amin() >= 0) & (values.amax() <= rule.outlier_max))


def select_rule(options: Options) -> RangeRule | None:
    """Return the rule for floats, or None if the result depends on no bound of [0, 1]."""
    if options.value_range:
        return None
    if options.clip is False and not options.writes_bounds:
        needs_nonnegative = any(NOISE_TYPES[name].needs_nonnegative for name in options.noise_types)
        return _NONNEGATIVE_RULE if needs_nonnegative else None
    return _MAGNITUDE_RULE if options.clip is True else _UNIT_RANGE_RULE


def _test_chunks(chunks: Iterable[Tensor], rule: RangeRule) -> Tensor:
    """Return whether each row is invalid. `chunks` are the parts of the rows."""
    sums = []
    for chunk in chunks:
        is_finite = chunk.isfinite()
        values = chunk.where(is_finite, 0).float()
        terms = (is_finite, *_compute_range_terms(values, rule.outlier_min, rule.outlier_max))
        sums.append(torch.stack([term.sum(-1, dtype=torch.float32) for term in terms]))
    return common.is_range_invalid(
        torch.stack(sums).sum(0), rule.max_outlier_percent, rule.tests_sign
    )


def _make_range_test(plan: KernelPlan, rule: RangeRule) -> RangeTest:
    """Spread a subsample over the frames, selected channels and pixels of `plan`."""
    sample_count, frame_count, channel_count, interleaved = plan.batch
    sample_indices = range(0, sample_count, -(-sample_count // MAX_SAMPLE_COUNT))
    fractions, no_shifts = _POSITIONS / SUBSAMPLE_SIZE, np.zeros(SUBSAMPLE_SIZE, np.int64)
    if plan.channels is None:
        positions = fractions * frame_count * channel_count
        return RangeTest(sample_indices, positions, 1, no_shifts, rule)
    channels = np.array(plan.channels, np.int64)
    if interleaved:
        shifts = np.resize(channels[:: -(-len(channels) // SUBSAMPLE_SIZE)], SUBSAMPLE_SIZE)
        return RangeTest(sample_indices, fractions * frame_count, channel_count, shifts, rule)
    plane_indices, within_plane = np.divmod(fractions * frame_count * len(channels), 1)
    frame_indices, ranks = np.divmod(plane_indices.astype(np.int64), len(channels))
    positions = frame_indices * channel_count + channels[ranks] + within_plane
    return RangeTest(sample_indices, positions, 1, no_shifts, rule)


@functools.lru_cache(maxsize=256)
def _get_call_counter(options: Options) -> Iterator[int]:
    return itertools.count(1)


def _make_range_error(values: Tensor, options: Options, rule: RangeRule) -> ValueError:
    min_value, max_value = values[values.isfinite()].aminmax()
    if rule is _NONNEGATIVE_RULE:
        return ValueError(
            f"image has float values from {min_value:.4g} to {max_value:.4g}, but noise_type="
            f"{options.noise_type!r} needs non-negative intensities. Add the noise before "
            "normalization, or pass a value_range whose minimum means no signal, or "
            "value_range='own'."
        )
    consequence, alternative = "sigma and clipping", "; or pass clip=False for sigma in input units"
    if options.writes_bounds:
        consequence, alternative = "the replacement values of impulse noise", ""
    return ValueError(
        f"image has float values from {min_value:.4g} to {max_value:.4g}, but floats default to "
        f"the range [0, 1], so {consequence} would be wrong. Add the noise before Normalize; "
        "or pass value_range=normaug.normalized(mean, std), or the data's range, such as "
        f"value_range=(-1, 1), value_range=(0, 255) or value_range='own'{alternative}."
    )
