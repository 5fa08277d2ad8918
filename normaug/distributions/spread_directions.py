"""Samples unit vectors that are individually uniform and jointly as far apart as possible."""

import contextlib
import math
import reprlib

import torch
from torch import Tensor

from normaug.core.validation import is_integer
from normaug.distributions.sphere_packing import optimize_packing

# Limits of the numerical search, whose time is proportional to count ** 2 * dimension.
MAX_SEARCH_COUNT = 2**14
MAX_SEARCH_ELEMENT_COUNT = 2**22

SUPPORTED_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def sample_spread_directions(
    count: int,
    dimension: int,
    *,
    generator: torch.Generator | None = None,
    dtype: torch.dtype | None = None,
    device: torch.device | str | int | None = None,
) -> Tensor:
    """Sample `count` unit vectors that maximize the minimum distance between any two.

    The result has shape `(count, dimension)`. It is a fixed configuration under a uniformly random
    orthogonal transform, in random order, so each row is uniform on the sphere.

    The configuration is a regular simplex for `count <= dimension + 1`, vertices of a
    cross-polytope for `count <= 2 * dimension`, and a regular polygon for `dimension == 2`. These
    are optimal. For `dimension == 1`, the rows are split evenly between 1 and -1. Any other size
    uses a cached numerical search on the CPU, which may return a local optimum, and requires
    `count <= 16_384` and `count * dimension <= 4_194_304`.

    Args:
        count: The number of directions, 0 or more.
        dimension: The number of coordinates of each direction, 1 or more.
        generator: The random number generator, on `device`. Defaults to torch's global one.
        dtype: float16, bfloat16, float32 or float64. Defaults to torch's default dtype. Half
            precision is computed in float32 and then rounded.
        device: The device of the result. Defaults to torch's default device.

    Example:
        >>> import torch
        >>> from normaug.distributions import sample_spread_directions
        >>> icosahedron = sample_spread_directions(12, 3)
        >>> round(torch.pdist(icosahedron).min().item(), 2)
        1.05
    """
    count, dimension = _check_size(count, "count", 0), _check_size(dimension, "dimension", 1)
    _check_search_limits(count, dimension)
    dtype = torch.get_default_dtype() if dtype is None else dtype
    if dtype not in SUPPORTED_DTYPES:
        raise TypeError(f"dtype must be one of {SUPPORTED_DTYPES}, got {dtype!r}.")
    if not (generator is None or isinstance(generator, torch.Generator)):
        raise TypeError(
            f"generator must be a torch.Generator or None, got {reprlib.repr(generator)}. "
            "Use torch.Generator().manual_seed(seed)."
        )
    if count == 0:
        return torch.empty(0, dimension, dtype=dtype, device=device)

    # Sample only the axes that the configuration spans: the basis has at most `count` rows.
    rank = min(max(count - 1, 1), dimension)
    compute_dtype = torch.promote_types(dtype, torch.float32)  # QR has no half-precision kernel
    normal = torch.randn(rank, dimension, generator=generator, dtype=compute_dtype, device=device)
    with _disable_autocast(normal.device):
        directions = _build_configuration(count, _orthonormalize_rows(normal))
    permutation = torch.randperm(count, generator=generator, device=normal.device)
    return directions[permutation].to(dtype).contiguous()


def _orthonormalize_rows(normal: Tensor) -> Tensor:
    """Return uniformly distributed orthonormal rows, given the Gaussian matrix `normal`."""
    q, r = torch.linalg.qr(normal.T)
    # QR chooses the sign of each column from the data, which biases q. The factorization with a
    # positive diagonal in r is unique, so it inherits the rotation invariance of `normal`.
    return torch.where(r.diagonal() < 0, -q, q).T


def _build_configuration(count: int, basis: Tensor) -> Tensor:
    """Return `count` separated unit vectors in the span of the orthonormal rows of `basis`."""
    dimension = basis.shape[1]
    if count == 1:
        return basis
    if count <= dimension + 1:
        return _build_simplex(basis)
    if count <= 2 * dimension:
        return torch.cat([basis, -basis[: count - dimension]])
    if dimension == 1:
        return torch.cat([basis, -basis]).repeat((count + 1) // 2, 1)[:count]
    if dimension == 2:
        angles = torch.arange(count, dtype=torch.float64, device="cpu") * (math.tau / count)
        points = torch.stack([angles.cos(), angles.sin()], dim=1)
    else:
        points = torch.tensor(optimize_packing(count, dimension), device="cpu")
    return points.to(basis.dtype).to(basis.device) @ basis


def _build_simplex(basis: Tensor) -> Tensor:
    """Return the `len(basis) + 1` unit vertices of a regular simplex in the span of `basis`."""
    rank = len(basis)
    # The rows of `basis` are sqrt(2) apart, and this point is at that distance from each of them.
    last_vertex = basis.sum(dim=0, keepdim=True) * ((1 - math.sqrt(rank + 1)) / rank)
    vertices = torch.cat([basis, last_vertex])
    circumradius = math.sqrt(rank / (rank + 1))
    return vertices.sub_(vertices.mean(dim=0)).div_(circumradius)


def _disable_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    if torch.amp.is_autocast_available(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


def _check_size(value: object, name: str, min_value: int) -> int:
    if not is_integer(value):
        raise TypeError(f"{name} must be an integer, got {reprlib.repr(value)}.")
    if value < min_value:
        raise ValueError(f"{name} must be >= {min_value}, got {value}.")
    return int(value)


def _check_search_limits(count: int, dimension: int) -> None:
    if count <= 2 * dimension or dimension <= 2:
        return
    max_count = max(min(MAX_SEARCH_COUNT, MAX_SEARCH_ELEMENT_COUNT // dimension), 2 * dimension)
    if count > max_count:
        raise ValueError(
            f"count must be <= {max_count} for dimension={dimension}, got {count}. Above "
            f"2 * dimension, the numerical search requires count <= {MAX_SEARCH_COUNT} and "
            f"count * dimension <= {MAX_SEARCH_ELEMENT_COUNT}. For more directions, normalize the "
            "rows of torch.randn(count, dimension), which are uniform but independent."
        )
