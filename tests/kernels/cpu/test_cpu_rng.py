"""The CPU kernel's random number generators."""

import math

import numpy as np
import pytest
import torch

from normaug import decoupled_noise
from normaug.kernels.cpu import rng
from normaug.kernels.cpu.compiler.jit import compile_entry_point
from normaug.kernels.cpu.rng import PrefetchTarget, fill_normal, hash_counter, seed_streams
from normaug.kernels.reference import rng as reference_rng


@pytest.fixture(scope="module")
def compiled_rng():
    """Python entry points for the generator functions, which only compiled code can call."""

    def get_word(key: int, position: int) -> int:
        return hash_counter(key, position)

    def seed_state(key: int, state: int) -> None:
        seed_streams(key, state)

    def fill_buffer(state: int, out: int, count: int) -> float:
        return fill_normal(state, out, count, PrefetchTarget(0, 0, 0))

    return [compile_entry_point(function) for function in (get_word, seed_state, fill_buffer)]


def test_splitmix64_matches_reference_vectors(compiled_rng):
    expected = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert [compiled_rng[0](1234567, position) % 2**64 for position in range(3)] == expected
    reference_words = reference_rng.hash_counter(torch.tensor(1234567), torch.arange(3))
    assert [word % 2**64 for word in reference_words.tolist()] == expected


def test_normal_values_match_box_muller_of_numpy_sfc64(compiled_rng):
    get_word, seed_state, fill_buffer = compiled_rng
    step_count, state = 600, np.empty((5, 8), np.uint64)
    seed_state(99, state.ctypes.data)
    assert list(state[:4].flat) == [get_word(99, k) % 2**64 for k in range(32)]
    generator, columns = np.random.SFC64(0), []
    for stream in state[:4].T:
        generator.state |= {"state": {"state": stream}}
        columns.append(generator.random_raw(4 * step_count))
    bits = np.stack(columns, axis=1).view(np.uint32).reshape(2 * step_count, 2, 16)[step_count:]

    normal = np.empty((step_count, 2, 16), np.float32)
    energy = 0
    for count in (normal.size, normal.size - 21):  # the second call continues the streams
        actual_energy = fill_buffer(state.ctypes.data, normal.ctypes.data, count)
        energy += np.square(normal.ravel()[:count], dtype=float).sum()
        assert actual_energy == pytest.approx(energy, rel=3e-6)
    radius = np.sqrt(-2 * np.log(((bits[:, 0] >> 1) + 0.5) / 2**31))
    angle, mirror = bits[:, 1].astype(np.int32) * math.pi / 2**32, np.where(bits[:, 1] & 1, -1, 1)
    tolerance = 3e-6 + 1e-7 / radius  # float32 has few values of u near 1
    assert (abs(normal[:, 0] - radius * np.sin(angle)) < tolerance).all()
    assert (abs(normal[:, 1] - radius * np.cos(angle) * mirror) < tolerance).all()


@pytest.mark.parametrize(("bits", "radius"), [(0, math.sqrt(64 * math.log(2))), (2**64 - 1, 1e-6)])
def test_extreme_bits_give_finite_nonzero_radius(compiled_rng, bits, radius):
    state, normal = np.zeros((5, 8), np.uint64), np.empty(rng.NORMALS_PER_STEP, np.float32)
    state[0] = bits  # the other state words are 0, so this is the first output
    compiled_rng[2](state.ctypes.data, normal.ctypes.data, normal.size)
    assert math.hypot(normal[0], normal[16]) == pytest.approx(radius, rel=1e-5)


def test_seed_reproduces_recorded_selection_and_levels():
    _, level = decoupled_noise(torch.zeros(4, 3, 8, 8), p=0.7, seed=5, return_level=True)
    assert level.tolist() == pytest.approx([0.13573752, 0.14688654, 0.15902752, 0], rel=1e-5)
