"""`sample_spread_directions`: separation, uniformity, torch conventions and validation.

Seeds are fixed. Each uniformity check requires p > 1e-6 in at most 20 Kolmogorov-Smirnov tests, so
a correct sampler fails one of the 14 cases with probability below 3e-4 under a new seed.
"""

import functools
import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch.utils._python_dispatch import TorchDispatchMode

from normaug.distributions import sample_spread_directions, sphere_packing, spread_directions
from normaug.distributions.symmetric_codes import select_symmetric_code

MIN_P_VALUE = 1e-6
SAMPLE_COUNT = 600
# (count, dimension) of a single direction, a simplex, a cross-polytope, a polygon and a search.
SIZES = [(1, 3), (4, 3), (5, 3), (7, 2), (12, 3)]
UNIFORMITY_SIZES = [*SIZES, (3, 9), (16, 5)]
# The optimal minimum angle in degrees, by count, in 3 dimensions.
TAMMES_ANGLES = {
    7: 77.8695,
    8: 74.8585,
    9: 70.5288,
    10: 66.1468,
    11: 63.4349,
    12: 63.4349,
    13: 57.1367,
    14: 55.6706,
    24: 43.6908,
}
# (count, dimension, optimal maximum cosine). The search reaches these from random points.
SEARCHED_OPTIMA = [
    *[(count, 3, math.cos(math.radians(angle))) for count, angle in TAMMES_ANGLES.items()],
    (10, 4, 1 / 6),
    (120, 4, math.cos(math.pi / 5)),
    (16, 5, 1 / 5),
    (27, 6, 1 / 4),
]
# The optimal or best known maximum cosine of each size that has a symmetric code.
SYMMETRIC_OPTIMA = [
    *[(count, dimension, 1 / 2) for dimension, count in enumerate([24, 40, 72, 126, 240], 4)],
    (56, 7, 1 / 3),
    (64, 14, 1 / 7),
    (128, 15, 1 / 5),
    (288, 16, 1 / 4),
    (56, 20, 1 / 15),
    (77, 21, 1 / 12),
    (112, 21, 1 / 9),
    (162, 21, 1 / 7),
    (336, 21, 1 / 5),
    (100, 22, 1 / 11),
    (275, 22, 1 / 6),
    (891, 22, 1 / 4),
    (552, 23, 1 / 5),
    (4600, 23, 1 / 3),
]


def make_generator(seed=0):
    return torch.Generator().manual_seed(seed)


def compute_min_distance(directions):
    return torch.pdist(directions.double()).min().item()


def convert_to_distance(cosine):
    return math.sqrt(2 - 2 * cosine)


def assert_unit_norm(directions, tolerance=1e-5):
    assert (directions.double().norm(dim=1) - 1).abs().max() <= tolerance


def compute_uniformity_p_value(count, dimension):
    """Return the minimum KS p-value of the first and last row, on each axis and the diagonal."""
    sample = functools.partial(sample_spread_directions, generator=make_generator())
    samples = torch.stack([sample(count, dimension) for _ in range(SAMPLE_COUNT)])
    axes = torch.cat([torch.eye(dimension), torch.full((1, dimension), dimension**-0.5)])
    projections = (samples[:, [0, -1]] @ axes.T).flatten(1).numpy()
    # The projection of a uniform direction on a unit vector is a symmetric beta on [-1, 1].
    expected = stats.beta((dimension - 1) / 2, (dimension - 1) / 2, loc=-1, scale=2)
    return min(stats.kstest(column, expected.cdf).pvalue for column in projections.T)


@pytest.fixture
def disable_shuffle(monkeypatch):
    """Keep the rows in order, because shuffling dilutes a bias in one of them."""
    monkeypatch.setattr(torch, "randperm", lambda count, **_: torch.arange(count))


class TensorSizeRecorder(TorchDispatchMode):
    """Records the maximum element count of the tensors that torch operators return."""

    max_element_count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        for output in result if isinstance(result, tuple) else [result]:
            if torch.is_tensor(output):
                self.max_element_count = max(self.max_element_count, output.numel())
        return result


@pytest.mark.parametrize(("count", "dimension"), [(2, 1), (2, 5), (3, 2), (4, 3), (65, 64)])
def test_simplex_has_equal_cosines(count, dimension):
    directions = sample_spread_directions(count, dimension, dtype=torch.float64)
    expected = (count * torch.eye(count, dtype=torch.float64) - 1) / (count - 1)
    torch.testing.assert_close(directions @ directions.T, expected, atol=1e-12, rtol=0)


@pytest.mark.parametrize(("count", "dimension"), [(4, 2), (5, 3), (6, 3), (66, 64), (128, 64)])
def test_cross_polytope_attains_the_optimal_distance(count, dimension):
    directions = sample_spread_directions(count, dimension, dtype=torch.float64)
    assert directions.shape == (count, dimension)
    assert_unit_norm(directions, 1e-12)
    assert compute_min_distance(directions) == pytest.approx(math.sqrt(2), abs=1e-12)


@pytest.mark.parametrize("count", [2, 3, 4, 5, 6, 17, 1000])
def test_polygon_is_regular(count):
    directions = sample_spread_directions(count, 2, dtype=torch.float64)
    assert_unit_norm(directions, 1e-12)
    assert compute_min_distance(directions) == pytest.approx(2 * math.sin(math.pi / count))


@pytest.mark.parametrize(
    ("count", "dimension", "cosine"),
    [*SEARCHED_OPTIMA, (240, 8, 1 / 2), (256, 16, 1 / 4), (100, 22, 1 / 11)],
)
def test_min_distance_is_within_1_percent_of_the_optimum_for_any_seed(count, dimension, cosine):
    distances = []
    for seed in range(5):
        directions = sample_spread_directions(count, dimension, generator=make_generator(seed))
        assert directions.shape == (count, dimension)
        assert_unit_norm(directions)
        distances.append(compute_min_distance(directions))
    assert max(distances) - min(distances) < 1e-5
    assert 0.99 < min(distances) / convert_to_distance(cosine) < 1.0001


@pytest.mark.parametrize(("count", "dimension", "cosine"), SYMMETRIC_OPTIMA)
def test_symmetric_code_has_the_known_max_cosine(count, dimension, cosine):
    code = torch.tensor(select_symmetric_code(count, dimension))
    assert code.shape == (count, dimension)
    assert_unit_norm(code, 1e-12)
    assert compute_min_distance(code) == pytest.approx(convert_to_distance(cosine))


def test_symmetric_code_is_used_only_if_the_search_is_worse():
    """The symmetric codes for both sizes have distance 1, and fewer columns than `dimension`."""
    assert compute_min_distance(sample_spread_directions(230, 9)) > 0.9999
    assert compute_min_distance(sample_spread_directions(130, 9)) > 1.03


def test_shortest_search_is_close_to_the_known_optimum(monkeypatch):
    """Use the step count of the largest sizes. The best known angle for 100 points is 21.03°."""
    monkeypatch.setattr(sphere_packing, "MAX_TOTAL_COSINE_COUNT", 0)
    points = torch.tensor(sphere_packing.optimize_packing.__wrapped__(100, 3))
    assert compute_min_distance(points) > 0.99 * 2 * math.sin(math.radians(21.0312) / 2)


def test_gradient_is_independent_of_block_size(monkeypatch):
    points = sample_spread_directions(26, 3).numpy().reshape(2, 13, 3)
    beta = np.array([3.0, 9.0]).reshape(2, 1, 1)
    expected = sphere_packing._compute_gradient(points, beta)
    monkeypatch.setattr(sphere_packing, "BLOCK_SIZE", 2 * 13 * 5)
    actual = sphere_packing._compute_gradient(points, beta)
    torch.testing.assert_close(actual, expected)


def test_memory_is_linear_at_image_dimensions():
    count, dimension = 64, 150_528
    with TensorSizeRecorder() as recorder:
        directions = sample_spread_directions(count, dimension)
    assert recorder.max_element_count == count * dimension
    expected = (count * torch.eye(count) - 1) / (count - 1)
    torch.testing.assert_close(directions @ directions.T, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("is_shuffled", [True, False])
@pytest.mark.parametrize(("count", "dimension"), UNIFORMITY_SIZES)
def test_each_direction_is_uniform(count, dimension, is_shuffled, request):
    if not is_shuffled:
        request.getfixturevalue("disable_shuffle")
    assert compute_uniformity_p_value(count, dimension) > MIN_P_VALUE


@pytest.mark.usefixtures("disable_shuffle")
@pytest.mark.parametrize(("count", "dimension"), UNIFORMITY_SIZES)
def test_uniformity_check_rejects_qr_without_sign_correction(count, dimension, monkeypatch):
    def orthonormalize_without_correction(normal):
        return torch.linalg.qr(normal.T).Q.T

    monkeypatch.setattr(
        spread_directions, "_orthonormalize_rows", orthonormalize_without_correction
    )
    p_value = compute_uniformity_p_value(count, dimension)
    assert p_value < MIN_P_VALUE


def test_uniformity_check_rejects_an_unrotated_configuration(monkeypatch):
    monkeypatch.setattr(spread_directions, "_orthonormalize_rows", lambda normal: torch.eye(3))
    assert compute_uniformity_p_value(12, 3) < MIN_P_VALUE


def test_row_order_is_random():
    """Two random vertices of an octahedron are opposite with probability 1/5. False alarm: 1e-6."""
    samples = torch.stack([sample_spread_directions(6, 3) for _ in range(SAMPLE_COUNT)])
    opposite_count = ((samples[:, 0] * samples[:, 1]).sum(dim=1) < -0.5).sum().item()
    assert stats.binomtest(opposite_count, SAMPLE_COUNT, 1 / 5).pvalue > MIN_P_VALUE


@pytest.mark.parametrize("count", [1, 2, 5, 20_000])
def test_dimension_1_is_split_evenly_between_signs(count):
    directions = sample_spread_directions(count, 1)
    assert directions.shape == (count, 1)
    assert_unit_norm(directions)
    assert directions.sign().sum().abs() == count % 2


def test_dimension_1_has_a_uniform_sign():
    """False alarm: 1e-6."""
    positive_count = sum(sample_spread_directions(1, 1).item() > 0 for _ in range(SAMPLE_COUNT))
    assert stats.binomtest(positive_count, SAMPLE_COUNT).pvalue > MIN_P_VALUE


def test_count_0_returns_an_empty_tensor():
    directions = sample_spread_directions(0, 7, dtype=torch.float16)
    assert (directions.shape, directions.dtype) == ((0, 7), torch.float16)


@pytest.mark.parametrize(("count", "dimension"), SIZES)
class TestTorchConventions:
    @pytest.fixture
    def sample(self, count, dimension):
        return functools.partial(sample_spread_directions, count, dimension)

    def test_generator_is_the_only_random_state(self, sample):
        global_state, generator = torch.get_rng_state(), make_generator(3)
        first, second = sample(generator=generator), sample(generator=generator)
        assert torch.equal(torch.get_rng_state(), global_state)
        assert not torch.equal(first, second)
        torch.manual_seed(3)
        assert torch.equal(sample(), first)

    @pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
    def test_half_precision_is_the_rounded_float32_result(self, sample, dtype):
        expected = sample(generator=make_generator()).to(dtype)
        actual = sample(generator=make_generator(), dtype=dtype)
        torch.testing.assert_close(actual, expected, atol=0, rtol=0)

    def test_default_dtype_is_used(self, sample):
        torch.set_default_dtype(torch.float64)
        try:
            assert_unit_norm(sample(), 1e-12)
        finally:
            torch.set_default_dtype(torch.float32)

    def test_device_argument_overrides_the_default_device(self, sample):
        assert sample(device="meta").is_meta
        with torch.device("meta"):
            assert sample().is_meta
            directions = sample(device="cpu")
        assert_unit_norm(directions)

    @pytest.mark.parametrize(
        "make_context",
        [torch.no_grad, torch.inference_mode, functools.partial(torch.autocast, "cpu")],
        ids=["no_grad", "inference_mode", "autocast"],
    )
    def test_context_does_not_affect_this_or_later_calls(self, sample, make_context):
        with make_context():
            actual = sample(generator=make_generator())
        expected = sample(generator=make_generator())
        torch.testing.assert_close(actual, expected, atol=0, rtol=0)
        assert expected.is_contiguous()
        assert not expected.is_inference()

    def test_modifying_the_result_does_not_affect_later_calls(self, sample):
        sample(dtype=torch.float64).zero_()
        assert_unit_norm(sample(dtype=torch.float64))


def test_uncached_search_is_reproducible_in_inference_mode():
    expected = sample_spread_directions(9, 3, generator=make_generator())
    sphere_packing.optimize_packing.cache_clear()
    with torch.inference_mode():
        actual = sample_spread_directions(np.int64(9), np.int32(3), generator=make_generator())
    assert torch.equal(actual, expected)


@pytest.mark.parametrize(
    ("arguments", "error_type", "message"),
    [
        ({"count": -1}, ValueError, "count must be >= 0, got -1"),
        ({"count": 3.0}, TypeError, "count must be an integer, got 3.0"),
        ({"count": True}, TypeError, "count must be an integer, got True"),
        ({"dimension": 0}, ValueError, "dimension must be >= 1, got 0"),
        ({"dimension": (3, 8)}, TypeError, r"dimension must be an integer, got \(3, 8\)"),
        ({"dtype": torch.int64}, TypeError, "dtype must be one of .* got torch.int64"),
        ({"dtype": torch.complex64}, TypeError, "dtype must be one of"),
        ({"generator": 0}, TypeError, "generator must be a torch.Generator"),
        ({"device": "nonexistent"}, RuntimeError, "nonexistent"),
        ({"count": 16_385}, ValueError, "count must be <= 16384 for dimension=3,"),
        ({"count": 8193, "dimension": 512}, ValueError, "count must be <= 8192 for"),
        ({"count": 10_001, "dimension": 5000}, ValueError, "count must be <= 10000 for"),
    ],
)
def test_invalid_argument_raises_before_the_search(arguments, error_type, message, monkeypatch):
    monkeypatch.setattr(spread_directions, "optimize_packing", lambda *_: pytest.fail("searched"))
    with pytest.raises(error_type, match=message):
        sample_spread_directions(**{"count": 100, "dimension": 3} | arguments)


@pytest.mark.parametrize(("count", "dimension"), [(40_000, 20_000), (100_000, 2)])
def test_search_limits_do_not_apply_to_closed_forms(count, dimension):
    assert sample_spread_directions(count, dimension, device="meta").shape == (count, dimension)
