"""Counter-based random number generation: each value is a pure function of a key and a counter."""

# mypy: disable-error-code="no-untyped-def"
# Triton interprets annotations as its own types, so JIT-compiled functions have none.

import math
from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra import libdevice

from normaug.kernels import common
from normaug.kernels.gpu.reductions import reduce_any
from normaug.sampling import gamma_sampler
from normaug.sampling.binding import bind_backend

BERNOULLI_STREAM, SIGMA_STREAM, LEVEL_STREAM = map(
    tl.constexpr, (common.BERNOULLI_STREAM, common.SIGMA_STREAM, common.LEVEL_STREAM)
)
BLOCK_ENERGY_STREAM, DIRECTION_STREAM = map(
    tl.constexpr, (common.BLOCK_ENERGY_STREAM, common.DIRECTION_STREAM)
)
SECOND_NORMAL_STREAM = tl.constexpr(common.SECOND_NORMAL_STREAM)
_RADIANS_PER_STEP = tl.constexpr(math.pi / 2**31)  # maps int32 to [-pi, pi)
# The factor that `sample_normal_pair` omits, since rescaling to an exact norm would cancel it.
TO_UNIT_VARIANCE = tl.constexpr(math.sqrt(2 * math.log(2)))

# The CPU kernels share these formulas. `bind_backend` makes them call `tl` instead of NumPy.
_propose_gamma = triton.jit(bind_backend(tl, gamma_sampler.propose_gamma))
_compute_log_norm = triton.jit(bind_backend(tl, gamma_sampler.compute_log_norm))


class PhiloxKey(NamedTuple):
    """The seed and index that determine all random numbers of one sample."""

    seed: tl.tensor
    batch_index: tl.tensor


@triton.jit
def load_sample_key(random_parameters, sample_index):
    """Return the key of sample `sample_index`. With per-sample seeds, `batch_index` is 0."""
    if random_parameters.sample_seeds is not None:
        key = PhiloxKey(
            tl.load(random_parameters.sample_seeds + sample_index), tl.zeros_like(sample_index)
        )
    else:
        key = PhiloxKey(tl.load(random_parameters.seed), sample_index)
    return key


@triton.jit
def compute_philox(seed, a, b, c, d):
    """Return 4 random uint32 words for `seed` and the counter (a, b, c, d).

    This is Philox4x32-10 (Salmon et al. 2011). `tl.philox` returns the same words, but uses two
    32-bit multiplications for each 64-bit product.
    """
    low_key, high_key = seed.to(tl.uint32), (seed >> 32).to(tl.uint32)
    a, b = tl.cast(a, tl.uint32), tl.cast(b, tl.uint32)
    c, d = tl.cast(c, tl.uint32), tl.cast(d, tl.uint32)
    for _ in tl.static_range(10):
        product_a, product_c = a.to(tl.uint64) * 0xD2511F53, c.to(tl.uint64) * 0xCD9E8D57
        a, b = (product_c >> 32).to(tl.uint32) ^ b ^ low_key, product_c.to(tl.uint32)
        c, d = (product_a >> 32).to(tl.uint32) ^ d ^ high_key, product_a.to(tl.uint32)
        low_key = tl.add(low_key, 0x9E3779B9, sanitize_overflow=False)
        high_key = tl.add(high_key, 0xBB67AE85, sanitize_overflow=False)
    return a, b, c, d


@triton.jit
def generate_random_words(key, STREAM: tl.constexpr, block_index, counter):
    """Return 4 random uint32 words for each (`key`, `STREAM`, `block_index`, `counter`).

    `STREAM` identifies an independent sequence of random numbers, not a CUDA stream.
    """
    # torch also uses Philox, possibly with the same seed. Its last counter word is always 0, so
    # STREAM + 1 keeps the sequences disjoint.
    return compute_philox(key.seed, counter, block_index, key.batch_index, STREAM + 1)


@triton.jit
def convert_to_uniform(word):
    """Map a uint32 `word` to (0, 1]. The minimum, 1e-10, gives normal tails up to 6.7 sigma."""
    return tl.fma(word.to(tl.float32), 2.0**-32, 2.0**-33)


@triton.jit
def sample_normal_pair(first_word, second_word):
    """Convert two uint32 words to two normal values of variance 1 / (2 ln 2), by Box-Muller.

    Each math function is one GPU instruction, with an error below 1e-6 for these arguments.
    """
    radius = tl.sqrt(tl.abs(libdevice.fast_log2f(convert_to_uniform(first_word))))
    angle = second_word.to(tl.int32, bitcast=True).to(tl.float32) * _RADIANS_PER_STEP
    # Adding 1e-15 keeps the norm nonzero, even for a block of one element.
    return tl.fma(radius, libdevice.fast_cosf(angle), 1e-15), radius * libdevice.fast_sinf(angle)


@triton.jit
def sample_log_gamma_power(key, STREAM: tl.constexpr, block_index, alpha, power):
    """Sample log((Gamma(alpha) / (alpha + 1)) ** power) for each `key` and `block_index`.

    Gamma(alpha) is Gamma(alpha + 1) * uniform ** (1 / alpha), which also covers `alpha` below 1.
    Rejection sampling repeats until every element is accepted. The division keeps the logarithm
    small, and therefore precise, for large `alpha`.
    """
    zeros = tl.zeros_like(key.batch_index + block_index)
    result, pending, attempt_index = zeros.to(tl.float32), zeros == 0, 0
    while reduce_any(pending):
        a, b, c, d = generate_random_words(key, STREAM, block_index, attempt_index)
        normal, _ = sample_normal_pair(a, b)
        gamma, accepted = _propose_gamma(
            alpha + 1, normal * TO_UNIT_VARIANCE, convert_to_uniform(c)
        )
        candidate = _compute_log_norm(
            tl.log(gamma / (alpha + 1)), tl.log(convert_to_uniform(d)), alpha, power
        )
        result = tl.where(pending, candidate, result)
        pending &= ~accepted
        attempt_index += 1
    return result


@triton.jit
def sample_level(random_parameters, distribution, sample_index):
    """Return `(is_selected, level)` for sample `sample_index`.

    `is_selected` is true with probability `p`. `level` is a uniformly sampled sigma times a
    variate of `distribution`.
    """
    if random_parameters.strength is not None:
        sigma_min = random_parameters.strength.sigma_min
        sigma_max = random_parameters.strength.sigma_max
        probability = random_parameters.strength.probability
    else:
        strength_pointer = random_parameters.strength_tensor
        sigma_min, sigma_max, probability = (
            tl.load(strength_pointer),
            tl.load(strength_pointer + 1),
            tl.load(strength_pointer + 2),
        )
    key = load_sample_key(random_parameters, sample_index)
    variate = convert_to_uniform(generate_random_words(key, BERNOULLI_STREAM, 0, 0)[0])
    is_selected = variate > probability * distribution.selection_start
    is_selected &= variate <= probability * distribution.selection_stop
    if random_parameters.apply_mask is not None:
        is_selected &= tl.load(random_parameters.apply_mask + sample_index) != 0
    sigma = sigma_min + (sigma_max - sigma_min) * convert_to_uniform(
        generate_random_words(key, SIGMA_STREAM, 0, 0)[0]
    )
    if random_parameters.sigmas is not None:
        sigma *= tl.load(random_parameters.sigmas + sample_index)
    log_norm = sample_log_gamma_power(
        key, LEVEL_STREAM, 0, tl.cast(distribution.alpha, tl.float32), distribution.power
    )
    return is_selected, sigma * tl.exp(distribution.log_scale + log_norm)
