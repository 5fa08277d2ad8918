"""Numerically maximizes the minimum distance between unit vectors (the Tammes problem).

The search minimizes the energy sum(exp(beta * cosine)) over all pairs. As beta increases, the
closest pairs dominate the sum, so its minima approach those of the maximum cosine. The code uses
NumPy, so torch's gradient mode, autocast, default device and random state do not affect it.
"""

import functools
from collections.abc import Iterator

import numpy as np

from normaug.distributions.symmetric_codes import select_symmetric_code

MAX_START_COUNT = 64
# The number of cosines that are computed at once, across all starts.
BLOCK_SIZE = 2**21
# The number of cosines per step up to which the search adds starts.
MULTI_START_SIZE = 2**17
# The step count decreases from the maximum once the search would exceed MAX_TOTAL_COSINE_COUNT.
MIN_STEP_COUNT, MAX_STEP_COUNT = 200, 800
MAX_TOTAL_COSINE_COUNT = 2**31

# Sharpness is beta times (1 - the mean nearest-neighbor cosine), which makes it independent of the
# point density. Each start has its own initial value: 24 points in 4-D need a low one to reach
# their optimum, and 13 points in 3-D a high one.
MIN_INITIAL_SHARPNESS, MAX_INITIAL_SHARPNESS = 2.0, 20.0
INTERMEDIATE_SHARPNESS, FINAL_SHARPNESS = 50.0, 2000.0
# The learning rate is proportional to sqrt(dimension): the gradient averages over more neighbors in
# higher dimensions, which lowers the curvature. In 3-D, a rate above about 1 oscillates.
LEARNING_RATE_SCALE, MAX_LEARNING_RATE = 0.4, 3.0
# Momentum is 1 - DAMPING / step_count, so that oscillations also decay within a short search.
DAMPING, MAX_MOMENTUM = 24.0, 0.95
# Lower exponents add nothing to a float32 sum, and would produce slow subnormal numbers.
MIN_EXPONENT = -30.0


@functools.lru_cache(maxsize=16)
def optimize_packing(count: int, dimension: int) -> np.ndarray:
    """Return the best-separated `count` unit vectors found, as a read-only float64 array.

    The candidates are the results of descent from random starts, and a subset of a symmetric code.
    The search has a constant seed, so its quality does not depend on the caller's seed, and the
    result can be cached.
    """
    rng = np.random.default_rng(0)
    start_count = min(max(MULTI_START_SIZE // count**2, 1), MAX_START_COUNT)
    starts = rng.standard_normal((start_count, count, dimension), dtype=np.float32)
    # The midpoints of `start_count` equal intervals on a log scale.
    sharpness = np.geomspace(MIN_INITIAL_SHARPNESS, MAX_INITIAL_SHARPNESS, 2 * start_count + 1)
    candidates = _minimize_energy(starts, sharpness[1::2])

    code = select_symmetric_code(count, dimension)
    if code is not None:
        subset = np.zeros((1, count, dimension), dtype=np.float32)
        subset[0, :, : code.shape[1]] = rng.permutation(code)[:count]
        candidates = np.concatenate([candidates, subset])

    best_index = _compute_min_distances(candidates).argmax()
    points = _normalize_rows(candidates[best_index].astype(np.float64))
    points.flags.writeable = False
    return points


def _minimize_energy(starts: np.ndarray, initial_sharpness: np.ndarray) -> np.ndarray:
    """Run momentum descent on the sphere from `starts`, of shape `(start, count, dimension)`."""
    _, count, dimension = starts.shape
    step_count = min(max(MAX_TOTAL_COSINE_COUNT // count**2, MIN_STEP_COUNT), MAX_STEP_COUNT)
    intermediate_sharpness = np.full_like(initial_sharpness, INTERMEDIATE_SHARPNESS)
    schedule = np.concatenate(
        [
            np.geomspace(initial_sharpness, intermediate_sharpness, step_count // 2),
            np.geomspace(intermediate_sharpness, FINAL_SHARPNESS, step_count // 2),
        ],
        dtype=np.float32,
    )[:, :, None, None]
    learning_rate = min(LEARNING_RATE_SCALE * dimension**0.5, MAX_LEARNING_RATE)
    momentum = min(1 - DAMPING / step_count, MAX_MOMENTUM)

    points = _normalize_rows(starts)
    velocity = np.zeros_like(points)
    nearest_cosines = _compute_nearest_cosines(points)
    for sharpness in schedule:
        beta = sharpness / (1 - nearest_cosines.mean(axis=1, keepdims=True))
        gradient, nearest_cosines = _compute_gradient(points, beta)
        # The curvature of the energy is proportional to the sharpness.
        velocity = momentum * velocity - learning_rate / sharpness * gradient
        velocity -= points * (velocity * points).sum(axis=-1, keepdims=True)
        points = _normalize_rows(points + velocity)
    return points


def _compute_gradient(points: np.ndarray, beta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the preconditioned energy gradient and the nearest-neighbor cosine of each point.

    Each point's gradient is divided by its own energy, which gives the softmax-weighted mean of
    the other points. That preserves the equilibria, and lets all points converge at similar rates.
    """
    gradients, nearest_cosines = [], []
    for block in _iterate_cosine_blocks(points):
        nearest_cosines.append(block.max(axis=-1, keepdims=True))
        block -= nearest_cosines[-1]
        block *= beta
        weights = np.exp(np.maximum(block, MIN_EXPONENT, out=block), out=block)
        gradients.append(weights @ points / weights.sum(axis=-1, keepdims=True))
    return np.concatenate(gradients, axis=1), np.concatenate(nearest_cosines, axis=1)


def _iterate_cosine_blocks(points: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the Gram matrices of `points` in blocks of rows, with -inf on the diagonal."""
    start_count, count, _ = points.shape
    transposed = np.ascontiguousarray(points.swapaxes(1, 2))
    row_count = max(BLOCK_SIZE // (start_count * count), 1)
    for offset in range(0, count, row_count):
        block = points[:, offset : offset + row_count] @ transposed
        row_indices = np.arange(block.shape[1])
        block[:, row_indices, offset + row_indices] = -np.inf
        yield block


def _compute_nearest_cosines(points: np.ndarray) -> np.ndarray:
    maxima = [block.max(axis=-1, keepdims=True) for block in _iterate_cosine_blocks(points)]
    return np.concatenate(maxima, axis=1)


def _compute_min_distances(points: np.ndarray) -> np.ndarray:
    """Return the minimum pairwise distance of each configuration in the batch `points`."""
    max_cosines = _compute_nearest_cosines(points).max(axis=(1, 2))
    return np.sqrt(np.maximum(2 - 2 * max_cosines, 0))


def _normalize_rows(points: np.ndarray) -> np.ndarray:
    return points / np.linalg.norm(points, axis=-1, keepdims=True)
