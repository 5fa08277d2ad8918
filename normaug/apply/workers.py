"""Processes files in a process pool, with a bounded number of them in flight."""

import itertools
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait

import torch

from normaug.apply.file_writer import FileResult, FileWriter
from normaug.apply.manifest import Record
from normaug.image_files.decoding import silence_decoders

Task = tuple[str, Record | None]  # the arguments of `FileWriter.process_file`

_MAX_BATCH_SIZE = 16  # amortizes the inter-process communication for small images


def process_files(
    writer: FileWriter, tasks: Iterator[Task], task_count: int, worker_count: int
) -> Iterator[list[FileResult]]:
    """Yield the results of `tasks` in batches, in order of completion."""
    worker_count = min(worker_count, task_count)
    # Each worker gets at least 8 batches, so that a few large files are also distributed evenly.
    batch_size = max(min(task_count // (8 * worker_count), _MAX_BATCH_SIZE), 1)
    batches = iter(lambda: list(itertools.islice(tasks, batch_size)), [])
    pending: set[Future[list[FileResult]]] = set()
    with ProcessPoolExecutor(worker_count, initializer=_initialize_worker) as pool:
        while True:
            # `pool.map` would submit every batch at once, and so hold all paths in memory.
            for batch in itertools.islice(batches, 2 * worker_count - len(pending)):
                pending.add(pool.submit(_process_batch, writer, batch))
            if not pending:
                return
            completed, pending = wait(pending, return_when=FIRST_COMPLETED)
            yield from (future.result() for future in completed)


def _process_batch(writer: FileWriter, batch: list[Task]) -> list[FileResult]:
    return [writer.process_file(*task) for task in batch]


def _initialize_worker() -> None:
    torch.set_num_threads(1)  # the processes already occupy every core
    silence_decoders()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # on Ctrl-C, exit at once with no traceback
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """Exit when the parent process does. After its SIGKILL, a worker would block forever."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
