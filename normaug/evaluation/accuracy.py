"""Compares a model's logits with class labels."""

from collections.abc import Mapping

import torch
from torch import Tensor


def get_logits(outputs: object) -> object:
    """Return the entry "logits" or "out" of a mapping that has one, and otherwise `outputs`."""
    if isinstance(outputs, Mapping):
        return outputs.get("logits", outputs.get("out", outputs))
    return outputs


def has_single_logit(logits: Tensor) -> bool:
    return logits.is_floating_point() and logits.shape[1:2] in ((), (1,))


def compare_with_labels(
    logits: object, labels: object, ignore_index: int | None
) -> tuple[Tensor, Tensor]:
    """Return two masks over `labels`: is predicted correctly, and is not `ignore_index`.

    A prediction with NaN is incorrect. A single logit predicts class 1 if it is positive.
    """
    if not (isinstance(logits, Tensor) and isinstance(labels, Tensor)):
        raise _make_accuracy_error(f"a {type(logits).__name__} and a {type(labels).__name__}")
    shapes = f"shapes {tuple(logits.shape)} and {tuple(labels.shape)}"
    if logits.ndim and has_single_logit(logits):
        logits = logits[:, None] if logits.ndim == 1 else logits
        logits = torch.cat([torch.zeros_like(logits), logits], dim=1)
    if labels.ndim == logits.ndim > 1 and labels.shape[1] == 1:
        labels = labels[:, 0]
    class_count = logits.shape[1] if logits.ndim > 1 else 1
    if class_count < 2 or labels.shape != logits.shape[:1] + logits.shape[2:]:
        raise _make_accuracy_error(f"{logits.dtype} outputs, with {shapes}")
    labels = labels.to(logits.device)
    class_indices = labels.to(torch.int64)
    is_labeled = torch.ones_like(labels, dtype=torch.bool)
    if ignore_index is not None:
        is_labeled = class_indices != ignore_index
    is_in_range = (class_indices >= 0) & (class_indices < class_count)
    if not ((class_indices == labels) & (is_in_range | ~is_labeled)).all():
        raise _make_accuracy_error(
            f"{class_count} classes and the labels {labels.unique().tolist()[:20]}. "
            "To exclude a label such as 255, pass it as ignore_index"
        )
    return (logits.argmax(1) == class_indices) & ~logits.isnan().any(1) & is_labeled, is_labeled


def _make_accuracy_error(description: str) -> ValueError:
    return ValueError(
        "accuracy requires logits (N, classes, ...), or (N, 1, ...) for two classes, and integer "
        f"labels (N, ...) in [0, classes), got {description}. For anything else, pass "
        "score=lambda outputs, targets: ..."
    )
