"""Random numbers for the reference kernel, as pure functions of a tensor of keys.

torch's generators take one seed, from the CPU. These take a key for each sample, on the device,
so nothing synchronizes and each replay of a CUDA graph can have new noise.
"""

import math

import torch
from torch import Tensor

from normaug.sampling import gamma_sampler
from normaug.sampling.binding import bind_backend

# Looping until acceptance would synchronize. All of these trials fail with probability below 4e-11.
_GAMMA_TRIAL_COUNT = 8
_propose_gamma = bind_backend(torch, gamma_sampler.propose_gamma)


def _to_signed(bits: int) -> int:
    return bits - 2**64


def _shift_right(words: Tensor, bit_count: int) -> Tensor:
    """Shift `words` by `bit_count` as unsigned integers, for which torch has no shift."""
    return (words >> bit_count) & (2 ** (64 - bit_count) - 1)


def hash_counter(keys: Tensor, counters: Tensor | int) -> Tensor:
    """Return the outputs at `counters` of the SplitMix64 sequences seeded with `keys`."""
    steps = torch.full_like(keys, counters) if isinstance(counters, int) else counters
    z = keys + (steps + 1) * _to_signed(0x9E3779B97F4A7C15)
    z = (z ^ _shift_right(z, 30)) * _to_signed(0xBF58476D1CE4E5B9)
    z = (z ^ _shift_right(z, 27)) * _to_signed(0x94D049BB133111EB)
    return z ^ _shift_right(z, 31)


def _sample_words(keys: Tensor, count: int) -> Tensor:
    return hash_counter(keys[:, None], torch.arange(count, device=keys.device))


def _convert_to_uniform(words: Tensor) -> Tensor:
    """Map the upper 32 bits of `words` to (0, 1]."""
    return (_shift_right(words, 32).float() + 0.5) / 2**32


def sample_uniform(keys: Tensor, count: int) -> Tensor:
    """Return a row of `count` values in (0, 1] for each of `keys`."""
    return _convert_to_uniform(_sample_words(keys, count))


def sample_normal(keys: Tensor, count: int) -> Tensor:
    """Return a row of `count` standard normal values for each of `keys`, by Box-Muller."""
    words = _sample_words(keys, (count + 1) // 2)
    # The epsilon keeps the norm nonzero even for a single value.
    radius = (1e-12 - 2 * _convert_to_uniform(words).log()).sqrt()
    angle = 2 * math.pi * _convert_to_uniform(words << 32)
    return torch.cat([radius * angle.cos(), radius * angle.sin()], dim=1)[:, :count]


def sample_log_gamma(keys: Tensor, alpha: float, power: float) -> Tensor:
    """Return the logarithm of Gamma(`alpha`) ** `power`, for each of `keys`."""
    uniforms = sample_uniform(hash_counter(keys, 0), _GAMMA_TRIAL_COUNT + 1)
    normals = sample_normal(hash_counter(keys, 1), _GAMMA_TRIAL_COUNT)
    concentration = torch.full_like(normals, alpha + 1)
    proposals, is_accepted = _propose_gamma(concentration, normals, uniforms[:, 1:])
    first_accepted = is_accepted.byte().argmax(dim=1, keepdim=True)
    gamma = proposals.gather(1, first_accepted)[:, 0].abs()
    return gamma_sampler.compute_log_norm(gamma.log(), uniforms[:, 0].log(), alpha, power)
