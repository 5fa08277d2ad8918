"""A thread pool for the CPU kernel, in which the calling thread also processes items."""

import collections
import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
from torch.utils.data import get_worker_info

Item = TypeVar("Item")
Result = TypeVar("Result")


def get_thread_count() -> int:
    """Return torch's thread count, or 1 in a DataLoader worker, since workers fill the cores."""
    return torch.get_num_threads() if get_worker_info() is None else 1


def map_on_threads(
    function: Callable[[Item], Result], items: Sequence[Item], thread_count: int
) -> list[Result]:
    """Apply `function` to `items` on up to `thread_count` threads, including the calling one.

    Threads take items from one queue, so a slow or unavailable worker causes little delay.
    """
    pending = collections.deque(enumerate(items))  # thread-safe without the GIL
    results: dict[int, Result] = {}

    def process_items() -> None:
        while True:
            try:
                index, item = pending.popleft()
            except IndexError:
                return
            results[index] = function(item)

    pool = _get_pool(os.getpid(), torch.get_num_threads() - 1)
    futures = []
    with contextlib.suppress(RuntimeError):  # submit() raises after the main thread exits
        for _ in range(thread_count - 1):
            futures.append(pool.submit(process_items))
    try:
        process_items()
    finally:  # wait even on KeyboardInterrupt: workers write to the caller's memory
        pending.clear()
        for future in futures:
            if not future.cancel():
                future.result()
    return [results[index] for index in range(len(items))]


@functools.lru_cache(maxsize=1)
def _get_pool(pid: int, thread_count: int) -> ThreadPoolExecutor:
    """Return the pool for `pid`. A forked child inherits its parent's pool without the threads."""
    return ThreadPoolExecutor(thread_count, thread_name_prefix="normaug")
