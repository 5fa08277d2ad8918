"""Makes seeds distinct in worker processes whose generators are copies of their parent's.

A generator's origin is the path of the process that seeded it, plus that process's fork count at
the time. Other processes mix in their path relative to the origin. So seeds differ between workers
and between pools, repeat once the parent reseeds, and no generator's state is changed.
"""

import functools
import itertools
import multiprocessing
import os
import random
import zlib

import torch
from torch.utils.data import get_worker_info

Origin = tuple[int, ...]

# The index of each fork that led to this process. A spawned process starts a path from its name.
_name = multiprocessing.current_process().name
_process_path: Origin = () if _name == "MainProcess" else (zlib.crc32(_name.encode()),)
_fork_count = 0
_draw_counter = itertools.count()
_torch_seeding: object = None  # the result of `_identify_torch_seeding` at the last fork
_torch_origin: Origin = ()


def get_origin() -> Origin:
    """Return the origin of a generator that is seeded now."""
    return (*_process_path, _fork_count)


def mix_seed(seed: int, origin: Origin) -> int:
    """Return a signed 64-bit `seed` from a framework's generator, changed if that is a copy."""
    if not _process_path or origin[:-1] == _process_path:
        return seed
    worker = get_worker_info()
    # A pool may unpickle the same generator state for every task, hence the counter.
    key = worker.seed if worker else (_compute_relative_path(origin), next(_draw_counter))
    return random.Random(f"{key} {seed}").getrandbits(64) - 2**63


def get_torch_multiplier() -> int:
    """Return an odd factor for seeds from torch's generator, which is 1 unless that is a copy."""
    return _compute_torch_multiplier() if _process_path else 1


@functools.lru_cache(maxsize=1024, typed=True)
def make_multiplier(*keys: object) -> int:
    """Return a random odd number. Its products with a uniform stream are an unrelated stream."""
    return random.Random(" ".join(map(str, keys))).getrandbits(64) | 1


@torch.compiler.assume_constant_result
def _compute_torch_multiplier() -> int:
    if _identify_torch_seeding() != _torch_seeding or _torch_origin[:-1] == _process_path:
        return 1
    return make_multiplier(_compute_relative_path(_torch_origin)) % 2**63


def _compute_relative_path(origin: Origin) -> Origin:
    return tuple(a - b for a, b in itertools.zip_longest(_process_path, origin, fillvalue=0))


def _identify_torch_seeding() -> object:
    """Return a value that every `torch.manual_seed` changes, even with the same seed.

    Such a call can leave the generator's state unchanged, but it queues a new callback for XPUs.
    """
    tracker = getattr(torch.xpu, "_lazy_seed_tracker", None)
    return torch.default_generator.initial_seed(), getattr(tracker, "manual_seed_all_cb", None)


def _count_fork() -> None:
    global _fork_count, _torch_seeding, _torch_origin
    if (seeding := _identify_torch_seeding()) != _torch_seeding:
        _torch_seeding, _torch_origin = seeding, get_origin()
    _fork_count += 1


def _extend_process_path() -> None:
    global _process_path, _fork_count, _draw_counter
    _process_path, _fork_count, _draw_counter = get_origin(), 0, itertools.count()


if hasattr(os, "register_at_fork"):  # Windows only spawns
    os.register_at_fork(before=_count_fork, after_in_child=_extend_process_path)
