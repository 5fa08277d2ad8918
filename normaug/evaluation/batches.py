"""Unpacks a loader's batches, and generates per-sample seeds that are independent of batching."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from normaug.adapters.input_selection import INPUT_KEYS

_TARGET_KEYS = {"label", "labels", "target", "targets", "y", "mask", "masks"}
_UNPACK_HINT = (
    "Select (images, targets) with unpack=, such as lambda batch: (batch['a'], batch['b'])."
)


def unpack_batch(batch: object) -> tuple[object, object]:
    """Return `(images, targets)` from `batch`. Without targets, the images are the targets."""
    if isinstance(batch, Tensor):
        return batch, batch
    if isinstance(batch, Mapping):
        return _get_unique_value(batch, INPUT_KEYS, "images"), _get_unique_value(
            batch, _TARGET_KEYS, "targets"
        )
    if isinstance(batch, Sequence) and len(batch) in (1, 2):
        return batch[0], batch[-1]
    raise ValueError(
        f"a batch must be a pair or a mapping, got {type(batch).__name__}. {_UNPACK_HINT}"
    )


def _get_unique_value(batch: Mapping[object, object], accepted_keys: set[str], role: str) -> object:
    """Return the only value of `batch` under `accepted_keys`. `role` names it in the error."""
    keys = [key for key in batch if str(key).lower() in accepted_keys]
    if len(keys) != 1:
        raise ValueError(
            f"Ambiguous batch: expected exactly one key for the {role}, got keys {list(batch)}. "
            f"{_UNPACK_HINT}"
        )
    return batch[keys[0]]


class SampleSeedGenerator:
    """Derives each sample's seed from a hash of its values, since shuffling changes its index."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._occurrence_counts: Counter[bytes] = Counter()  # duplicates get distinct seeds

    def generate_batch_seeds(self, images: Tensor) -> Tensor:
        rows = images.flatten(1).contiguous().view(torch.uint8).numpy()
        return torch.tensor([self._generate_seed(hashlib.sha256(row).digest()) for row in rows])

    def _generate_seed(self, digest: bytes) -> int:
        self._occurrence_counts[digest] += 1
        key = digest + f"{self._seed} {self._occurrence_counts[digest]}".encode()
        return int.from_bytes(hashlib.sha256(key).digest()[:8]) >> 1  # 63 bits fit in int64
