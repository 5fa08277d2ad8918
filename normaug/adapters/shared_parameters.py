"""Propagates changes of a transform's attributes to DataLoader workers that are already running.

Each worker has its own copy of the transform. Just before a process forks or spawns, the
transform's `ParameterPublisher` allocates a buffer in shared memory, and from then on writes every
change to it. The worker's `ParameterSubscriber` polls the buffer on each call. Only the publisher
writes, so values propagate from parent to worker and never back.
"""

import contextlib
import ctypes
import itertools
import os
import pickle
import weakref
import zlib
from collections.abc import Callable
from multiprocessing import context, reduction, sharedctypes
from typing import Any

import torch
from torch.utils.data import get_worker_info

# A buffer holds a checksum, which detects a partial write, and a pickle of its owner's ID and the
# changes. The ID detects freed memory that another publisher reuses while a worker polls it.
SharedBuffer = ctypes.Array[ctypes.c_char]
_CHECKSUM_SIZE, _PAYLOAD_SIZE = 4, 8188

_publisher_ids = itertools.count(1)
_publishers: "weakref.WeakValueDictionary[int, ParameterPublisher]" = weakref.WeakValueDictionary()


@torch.compiler.assume_constant_result  # lets a child process compile its transform
def _is_in_worker() -> bool:
    return get_worker_info() is not None


class ParameterPublisher:
    """Writes one transform's attribute changes to shared memory.

    In a child process, `subscriber` reads the changes of the parent process's transform.
    """

    def __init__(self, subscriber: "ParameterSubscriber | None" = None) -> None:
        self.subscriber = subscriber
        self._id, self._version = next(_publisher_ids), 0
        self._buffer: SharedBuffer | None = None
        self._changes: dict[str, tuple[int, object]] = {}  # attribute name -> (version, value)
        _publishers[self._id] = self

    def publish_change(self, name: str, value: object) -> None:
        """Publish `value` for the attribute `name`, if a child process has been started."""
        if self._buffer is None:
            return
        self._version += 1
        changes = self._changes | {name: (self._version, value)}
        payload = pickle.dumps((self._id, changes)).ljust(_PAYLOAD_SIZE)
        if len(payload) > _PAYLOAD_SIZE:
            raise ValueError(
                f"{name} is too large to send to running DataLoader workers: the limit is "
                f"{_PAYLOAD_SIZE} bytes. Pass it to the constructor of a new transform."
            )
        self._buffer.raw, self._changes = _compute_checksum(payload) + payload, changes

    def make_subscriber_if_spawning(self) -> "ParameterSubscriber | None":
        """Return a subscriber if the transform is being pickled to spawn a process, else None."""
        if context.get_spawning_popen() is None:
            return None
        self._allocate_buffer()
        return self._make_subscriber()

    def _allocate_buffer(self) -> None:
        if self._buffer is None:
            # Without shared memory, a worker keeps the values that it started with.
            with contextlib.suppress(OSError):
                self._buffer = sharedctypes.RawArray(ctypes.c_char, _CHECKSUM_SIZE + _PAYLOAD_SIZE)

    def _make_subscriber(self) -> "ParameterSubscriber | None":
        return (
            None
            if self._buffer is None
            else ParameterSubscriber(self._buffer, self._id, self._version)
        )


class ParameterSubscriber:
    """Reads the changes newer than `version` that publisher `owner_id` writes to `buffer`."""

    def __init__(self, buffer: SharedBuffer, owner_id: int, version: int) -> None:
        self.buffer, self.owner_id, self.version = buffer, owner_id, version
        self._checksum = bytes(_CHECKSUM_SIZE)  # a buffer is all zeros before its first write

    def poll_changes(self) -> dict[str, Any]:
        """In a DataLoader worker, return the values that were published since the last call."""
        if not _is_in_worker() or self.buffer[:_CHECKSUM_SIZE] == self._checksum:
            return {}
        content = self.buffer.raw
        checksum, payload = content[:_CHECKSUM_SIZE], content[_CHECKSUM_SIZE:]
        if checksum != _compute_checksum(payload):
            return {}
        self._checksum = checksum
        owner_id, changes = pickle.loads(payload)
        if owner_id != self.owner_id:
            return {}
        values = {
            name: value for name, (version, value) in changes.items() if version > self.version
        }
        self.version = max(version for version, _ in changes.values())
        return values

    def __reduce__(self) -> tuple[Callable[[], None], tuple[()]]:
        """Pickle as None: only multiprocessing's ForkingPickler can transfer shared memory."""
        return type(None), ()


def _compute_checksum(payload: bytes) -> bytes:
    return zlib.crc32(payload).to_bytes(_CHECKSUM_SIZE)


def _reduce_for_child(
    subscriber: ParameterSubscriber,
) -> tuple[type[ParameterSubscriber], tuple[SharedBuffer, int, int]]:
    return ParameterSubscriber, (subscriber.buffer, subscriber.owner_id, subscriber.version)


def _allocate_buffers() -> None:
    """Before a fork, allocate each publisher's buffer so that the child inherits it."""
    for reference in _publishers.valuerefs():
        if (publisher := reference()) is not None:
            publisher._allocate_buffer()


def _attach_to_parents() -> None:
    """After a fork, subscribe to each inherited buffer, and stop publishing to it."""
    for publisher in list(_publishers.values()):
        publisher.subscriber, publisher._buffer = publisher._make_subscriber(), None


reduction.ForkingPickler.register(ParameterSubscriber, _reduce_for_child)
if hasattr(os, "register_at_fork"):  # Windows only spawns
    os.register_at_fork(before=_allocate_buffers, after_in_child=_attach_to_parents)
