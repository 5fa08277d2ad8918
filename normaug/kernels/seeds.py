"""Seeds, in the forms that kernels take them."""

import threading

import torch
from torch import Tensor

from normaug.kernels.interface import Seed
from normaug.kernels.worker_seeds import get_torch_multiplier

_SEED_BOUND = 2**62  # the largest power of two that randint takes


class _SeedBuffer(threading.local):
    """A thread's reusable tensor for seeds. Allocating one per call would slow small calls."""

    def __init__(self) -> None:
        with torch.inference_mode(False):  # or it could be written only in that mode
            tensor = torch.zeros((), dtype=torch.int64, device="cpu")
        self.draw, self.read = tensor.random_, tensor.numpy().item


_buffer = _SeedBuffer()


def sample_seeds(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Return 62-bit seeds from torch's generator for `device`."""
    if device.type in ("cpu", "cuda"):
        return torch.randint(_SEED_BOUND, shape, device=device)
    high, low = torch.randint(2**31 - 1, (2, *shape), device=device)  # MPS generates only 32 bits
    return high * 2**31 + low


def make_seed_tensor(seed: Seed, device: torch.device) -> Tensor:
    """Return `seed` on `device`. Drawing it there avoids a sync, and lets graph replays differ."""
    if seed is not None:
        if isinstance(seed, Tensor):
            return seed
        return torch.full((), seed, dtype=torch.int64, device=device)
    bits = sample_seeds((), device)
    multiplier = get_torch_multiplier()
    return bits if multiplier == 1 else bits * multiplier % _SEED_BOUND


def generate_seed() -> int:
    """Return the seed that `make_seed_tensor` would draw on the CPU."""
    _buffer.draw()  # with no bounds, which would take a third longer
    return _buffer.read() * get_torch_multiplier() % _SEED_BOUND
