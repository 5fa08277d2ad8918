"""Delays a fork until no other thread imports or compiles the CPU kernel.

A child inherits locks but not the threads that hold them, so it would deadlock on its first call.
"""

import os
import threading
from typing import Any

compile_lock = threading.RLock()
# In acquisition order. Numba's compiler lock is appended on import, under `compile_lock`.
locks: list[Any] = [compile_lock]


def _acquire_locks() -> None:
    for lock in locks:
        lock.acquire()


def _release_locks() -> None:
    for lock in reversed(locks):
        lock.release()


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(
        before=_acquire_locks, after_in_parent=_release_locks, after_in_child=_release_locks
    )
