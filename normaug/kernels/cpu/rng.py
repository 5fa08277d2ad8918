"""Random number generation for the CPU kernel.

Keys and scalar variates come from SplitMix64, a pure function of a key and a position, so any
thread can generate any block. Within a block, SplitMix64 seeds eight streams of SFC64 (as in
`numpy.random.SFC64`), which avoids the 64-bit multiplication that AVX2 lacks.
"""

import math
from typing import NamedTuple

from numpy import float32, int32, int64, uint32, uint64

from normaug.kernels.cpu.compiler import simd
from normaug.kernels.cpu.compiler.jit import jit_inline, jit_internal
from normaug.kernels.cpu.compiler.memory import make_pointer, prefetch_address
from normaug.kernels.cpu.compiler.simd import (
    LANE_COUNT,
    SimdValue,
    bitcast_vector,
    convert_vector,
    load_vector,
    store_vector,
)
from normaug.sampling import gamma_sampler

Streams = tuple[
    SimdValue, SimdValue, SimdValue, SimdValue
]  # SFC64's a, b, c and counter, for eight streams

NORMALS_PER_STEP = 2 * LANE_COUNT  # a sine and a cosine per lane
_STATE_WORD_COUNT = 8 * 4  # eight streams, of four words each
STATE_BYTES = 8 * _STATE_WORD_COUNT + 4 * LANE_COUNT  # plus a sum of squares per lane

_propose_gamma = jit_internal(gamma_sampler.propose_gamma)
_compute_log_norm = jit_internal(gamma_sampler.compute_log_norm)

# Minimax fits on [-pi/2, pi/2] with error < 6e-7: coefficients of x, x³, ... and 1, x², ...
_SIN = (0.999996616, -0.166648284, 0.0083063251, -0.000183636505)
_COS = (0.999999953, -0.499999053, 0.0416635847, -0.00138537042, 2.31539282e-05)
_SQRT_HALF_BITS = 0x3F3504F3  # bit pattern of float32 sqrt(0.5)
_MANTISSA_BITS = 23


class PrefetchTarget(NamedTuple):
    """The input and output addresses that `fill_normal` prefetches for its caller."""

    source: int
    out: int
    value_size: int


@jit_internal
def hash_counter(key: int, position: int) -> int:
    """Return output `position` of the SplitMix64 sequence seeded with `key`, as an int64."""
    z = uint64(key) + uint64(position + 1) * uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> uint64(27))) * uint64(0x94D049BB133111EB)
    return int(int64(z ^ (z >> uint64(31))))


@jit_internal
def sample_uniform(key: int, position: int) -> float:
    """Return the uniform variate on (0, 1) at `position` of the sequence for `key`."""
    return (float(uint64(hash_counter(key, position)) >> uint64(12)) + 0.5) * 2.0**-52


@jit_internal
def sample_gamma(key: int, concentration: float) -> float:
    """Sample Gamma(`concentration`) by rejection. Requires `concentration` >= 1."""
    position = 1
    while True:
        word = hash_counter(key, position)
        radius = math.sqrt(-2 * math.log((((word >> 33) & 0x7FFFFFFF) + 0.5) * 2.0**-31))
        normal = radius * math.sin(int32(word | 1) * (math.pi / 2**32))
        gamma, accepted = _propose_gamma(concentration, normal, sample_uniform(key, position + 1))
        if accepted:
            return gamma
        position += 2


@jit_internal
def sample_log_gamma(key: int, alpha: float, power: float) -> float:
    """Sample log(Gamma(`alpha`) ** `power`), for any `alpha` > 0."""
    log_gamma = math.log(sample_gamma(key, alpha + 1))
    return _compute_log_norm(log_gamma, math.log(sample_uniform(key, 0)), alpha, power)


@jit_internal
def seed_streams(key: int, state_address: int) -> None:
    """Initialize the state at `state_address` from `key`. SplitMix64 seeds need no warm-up."""
    words = make_pointer(state_address, int64)
    for index in range(STATE_BYTES // 8):
        words[index] = hash_counter(key, index) if index < _STATE_WORD_COUNT else 0


@jit_inline
def _load_streams(address: int) -> Streams:
    words = make_pointer(address, uint32)
    a = bitcast_vector(load_vector(words, 0), uint64)
    b = bitcast_vector(load_vector(words, LANE_COUNT), uint64)
    return (
        a,
        b,
        bitcast_vector(load_vector(words, 2 * LANE_COUNT), uint64),
        bitcast_vector(load_vector(words, 3 * LANE_COUNT), uint64),
    )


@jit_inline
def _store_streams(address: int, streams: Streams) -> None:
    for index in range(4):
        store_vector(
            make_pointer(address, uint32),
            index * LANE_COUNT,
            bitcast_vector(streams[index], uint32),
        )


@jit_inline
def _advance_sfc64(streams: Streams) -> tuple[SimdValue, Streams]:
    """Return one output of each of `streams`, as 32 bits per lane, and the next state."""
    a, b, c, counter = streams
    word = a + counter + b
    rotated = (c << 24) | (c >> 40)
    return bitcast_vector(word, uint32), (b ^ (b >> 11), c + (c << 3), rotated + word, counter + 1)


@jit_inline
def compute_squared_radius(bits: SimdValue) -> SimdValue:
    """Return the squared Box-Muller radius, -2 log(u), for the uniform u given by `bits`."""
    u = convert_vector(bitcast_vector(bits >> 1, int32), float32) * 2.0**-31 + 2.0**-32
    # Write u as mantissa * 2 ** exponent, with the mantissa within a factor sqrt(2) of 1.
    exponent = (bitcast_vector(u, int32) - _SQRT_HALF_BITS) >> _MANTISSA_BITS
    mantissa = bitcast_vector(bitcast_vector(u, int32) - (exponent << _MANTISSA_BITS), float32)
    # log(mantissa) = 2 artanh(t). The 1e-12 keeps the norm nonzero even for a single value.
    t = (mantissa - 1) / (mantissa + 1)
    t2 = t * t
    series = 4 + t2 * (4 / 3 + t2 * (4 / 5 + t2 * (4 / 7)))
    return convert_vector(exponent, float32) * (-2 * math.log(2)) + 1e-12 - t * series


@jit_inline
def _store_points(out: SimdValue, offset: int, radius: SimdValue, bits: SimdValue) -> None:
    """Store `radius` * sin(angle) and then `radius` * cos(angle) at `out[offset]`.

    `bits` gives an angle in [-pi/2, pi/2], and its lowest bit gives the sign of the cosine.
    """
    x = convert_vector(bitcast_vector(bits, int32), float32) * (math.pi / 2**32)
    y = x * x
    sin = x * (_SIN[0] + y * (_SIN[1] + y * (_SIN[2] + y * _SIN[3])))
    cos = _COS[0] + y * (_COS[1] + y * (_COS[2] + y * (_COS[3] + y * _COS[4])))
    store_vector(out, offset, radius * sin)
    store_vector(
        out,
        offset + LANE_COUNT,
        bitcast_vector(bitcast_vector(radius * cos, uint32) ^ (bits << 31), float32),
    )


@jit_inline
def _sample_polar(streams: Streams) -> tuple[SimdValue, SimdValue, Streams]:
    """Return Box-Muller radii, random bits for their angles, and the next state of `streams`."""
    radius_bits, streams = _advance_sfc64(streams)
    angle_bits, streams = _advance_sfc64(streams)
    return simd.sqrt(compute_squared_radius(radius_bits)), angle_bits, streams


@jit_internal
def fill_normal(
    state_address: int, address: int, count: int, prefetch_target: PrefetchTarget
) -> float:
    """Write `count` > 0 standard normal floats to `address`.

    Return the sum of squares of all values since `seed_streams`. The write extends to the next
    multiple of NORMALS_PER_STEP. If `count` is such a multiple, the next call continues exactly as
    one longer call would.
    """
    out = make_pointer(address, float32)
    running_sums = make_pointer(state_address + 8 * _STATE_WORD_COUNT, float32)
    energy = load_vector(running_sums, 0)
    radius, angle_bits, streams = _sample_polar(_load_streams(state_address))
    last_offset = (count - 1) // NORMALS_PER_STEP * NORMALS_PER_STEP
    # Sampling one step ahead hides the latency of the square root.
    for offset in range(0, last_offset, NORMALS_PER_STEP):
        next_radius, next_angle_bits, streams = _sample_polar(streams)
        _store_points(out, offset, radius, angle_bits)
        energy += radius * radius
        radius, angle_bits = next_radius, next_angle_bits
        for lane in range(0, NORMALS_PER_STEP, LANE_COUNT):
            prefetch_address(prefetch_target.source + (offset + lane) * prefetch_target.value_size)
            prefetch_address(prefetch_target.out + (offset + lane) * prefetch_target.value_size)
    _store_points(out, last_offset, radius, angle_bits)
    _store_streams(state_address, streams)

    if count % NORMALS_PER_STEP == 0:
        energy += radius * radius
    else:  # exclude the values past `count`
        for offset in range(last_offset, count, LANE_COUNT):
            values = simd.where(
                simd.get_lane_indices() < count - offset, load_vector(out, offset), 0
            )
            energy += values * values
    store_vector(running_sums, 0, energy)
    return float(simd.reduce_sum(energy))
