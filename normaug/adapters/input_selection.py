"""Selects the images in a nested sample, so that labels such as masks get no noise.

Terms, for the sample `{"frames": [{"rgb": x, "depth": d}], "id": 7}`:

- A *leaf* is an item that is not a container, or is an empty one: `x`, `d` and `7`.
- A *path* is the keys and indices that lead to a leaf: `("frames", 0, "rgb")`. The fields of
  dataclasses and named tuples count as string keys.
- A leaf is *image-like* if its type and number of axes allow it to be an image: `x` and `d`.
- A *label key* names a label, like "depth" (`_LABEL_WORDS`), and an *image key* names an image,
  like "frames" or "rgb" (`IMAGE_KEYS`).
- A *candidate* is an image-like leaf with no label key in its path: only `x`.

`select_images` lists the rules. Noise on a label would corrupt training silently, so an ambiguous
sample raises ValueError. List lengths vary between samples, so lists of images are accepted or
rejected by their key and not by their length.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import PIL.Image
import torch
from torch import Tensor
from torchvision import tv_tensors

from normaug.adapters.containers import Path, flatten_with_paths, get_children
from normaug.core.validation import is_integer

Key = str | int
LeafEntry = tuple[Path, Any]  # (path, leaf)

# Keys that identify their value as an image or a list of images.
IMAGE_KEYS = {
    *("image", "images", "img", "imgs", "rgb", "pixel_values", "pixel_values_videos"),
    *("video", "videos", "frame", "frames", "volume", "volumes"),
}
# Keys that identify their value as the model's input, whether or not that is an image.
INPUT_KEYS = IMAGE_KEYS | {"input", "inputs", "x"}
# Words that mark a key as a label key; see `_contains_label_key`.
_LABEL_WORDS = {
    *("label", "labels", "target", "targets", "gt", "annotation", "annotations", "ids"),
    *("mask", "masks", "seg", "segmentation", "depth", "flow", "meta", "metadata", "affine"),
    *("box", "boxes", "bbox", "bboxes", "keypoints", "landmarks", "points", "polygons"),
}
_TV_IMAGE_TYPES = (tv_tensors.Image, tv_tensors.Video)
_MAX_PATHS_IN_ERROR = 6


def check_keys(keys: object) -> tuple[Key, ...] | None:
    """Validate the user's `keys`, one key or a sequence of them, and return a tuple or None."""
    if keys is None:
        return None
    items = list(keys) if isinstance(keys, Sequence) and not isinstance(keys, str) else [keys]
    converted: list[Any] = [  # NumPy integers become `int`
        int(key) if is_integer(key) else key for key in items if type(key) is not bool
    ]
    # Shorter than `items` if any item is a duplicate, a bool or of another type.
    unique_keys = {key for key in converted if isinstance(key, (str, int))}
    if not items or len(unique_keys) < len(items):
        raise ValueError(
            f"keys must be distinct strings or indices, such as ('left', 'right'), got {keys!r}."
        )
    return tuple(converted)


def select_images(sample: Any, keys: tuple[Key, ...] | None, min_ndim: int) -> list[LeafEntry]:
    """Return the (path, image) pairs in `sample` that get noise, by the first rule that applies.

    1. If `keys` is given: the image-like leaves under those keys.
    2. Every `tv_tensors.Image` and `tv_tensors.Video`, as in torchvision.
    3. The first item of a sequence such as `(image, target)`, if it is a candidate.
    4. All candidates, which must have the same path apart from list indices.

    A tensor or array is image-like only with `min_ndim` or more axes. Raise ValueError if the
    selection is ambiguous, or if it is empty for any reason but an empty list of images.
    """
    leaves = flatten_with_paths(sample)
    image_like = [
        (path, leaf)
        for path, leaf in leaves
        if type(leaf) is not int and _is_image_like(leaf, min_ndim)  # fast exit for class labels
    ]

    # Rule 1. The dict removes duplicates, since two keys may match the same leaf.
    if keys is not None:
        images_by_path = {
            path: image for key in keys for path, image in _select_by_key(sample, image_like, key)
        }
        return list(images_by_path.items())

    # Rule 2. The early return skips the key checks if no other leaf could be the image.
    tv_images = [(path, leaf) for path, leaf in image_like if isinstance(leaf, _TV_IMAGE_TYPES)]
    if tv_images and len(tv_images) == len(image_like):
        return tv_images
    candidates = [(path, leaf) for path, leaf in image_like if not _contains_label_key(path)]
    if tv_images:
        # Types and keys must agree: {"image": pil_image, "depth": tv_tensors.Image} raises.
        image_key_leaves = [leaf for path, leaf in candidates if _contains_key(path, IMAGE_KEYS)]
        if image_key_leaves and not any(
            isinstance(leaf, _TV_IMAGE_TYPES) for leaf in image_key_leaves
        ):
            reason = "the tv_tensors.Image is not under the image key"
            raise _make_selection_error(reason, image_like)
        return tv_images

    # Rule 3. `tuple` is listed first because the Sequence check is slow.
    starts_with_candidate = candidates and candidates[0][0] == (0,)  # the path of sample[0]
    if starts_with_candidate and isinstance(sample, (tuple, Sequence)):
        _check_first_item_is_only_image(sample, candidates)
        return candidates[:1]

    # Rule 4. Having no candidates is valid only for a sample such as {"images": []}.
    if candidates:
        _check_candidates_are_unambiguous(sample, leaves, candidates)
    elif not _contains_key(_get_empty_list_keys(leaves), IMAGE_KEYS):
        reason = f"found no PIL image, or tensor or array of {min_ndim} or more axes, except labels"
        raise _make_selection_error(reason, image_like)
    return candidates


def find_only_image(sample: Any, min_ndim: int) -> Key | None:
    """Return the key of the image in `{"image": x, ...}` or `(x, ...)`, or None for other samples.

    This is a shortcut for `select_images`, whose rules agree when `x` is the only image-like leaf.
    """
    if type(sample) is tuple:
        is_match = sample and _is_image_like(sample[0], min_ndim)
        return 0 if is_match and not _has_image_like(sample[1:], min_ndim) else None
    if type(sample) is dict and _is_image_like(sample.get("image"), min_ndim):
        others = sample.copy()
        del others["image"]
        return None if _has_image_like(others.values(), min_ndim) else "image"
    return None


def _has_image_like(nodes: Iterable[Any], min_ndim: int) -> bool:
    for node in nodes:
        if type(node) is int:  # a class label
            continue
        if type(node) is dict:
            children: Iterable[Any] = node.values()
        elif _is_image_like(node, min_ndim):
            return True
        elif isinstance(node, Tensor):
            continue
        else:
            children = [child for _, child in get_children(node)]
        if _has_image_like(children, min_ndim):
            return True
    return False


def _is_image_like(leaf: object, min_ndim: int) -> bool:
    # Masks and bounding boxes are TVTensors too. A bool tensor or array is a mask. The `type` test
    # only skips a slow `isinstance` for plain tensors.
    if type(leaf) is not Tensor and isinstance(leaf, tv_tensors.TVTensor):
        return isinstance(leaf, _TV_IMAGE_TYPES)
    if isinstance(leaf, Tensor):
        return leaf.ndim >= min_ndim and leaf.dtype != torch.bool
    if isinstance(leaf, np.ndarray):
        return leaf.ndim >= min_ndim and leaf.dtype.kind in "iufc"  # int, uint, float, complex
    return isinstance(leaf, PIL.Image.Image)


def _get_empty_list_keys(leaves: list[LeafEntry]) -> tuple[object, ...]:
    """Return the keys whose value in `leaves` is an empty list or tuple."""
    # A list or tuple is a leaf only if it is empty.
    return tuple([path[-1] for path, leaf in leaves if path and type(leaf) in (list, tuple)])


def _strip_indices(path: Path) -> Path:
    """Return `path` without indices: ("frames", 0, "rgb") gives ("frames", "rgb")."""
    return tuple([key for key in path if type(key) is not int])


def _contains_key(keys: tuple[object, ...], lowercase_keys: set[str]) -> bool:
    """Return whether any of `keys` is in `lowercase_keys`, ignoring case."""
    return any(isinstance(key, str) and key.lower() in lowercase_keys for key in keys)


def _contains_label_key(path: Path) -> bool:
    """Return whether a key in `path` has one of `_LABEL_WORDS` between its underscores.

    Trailing digits are ignored, so "gt_boxes" and "mask2" match. A key that ends in an image key
    does not match: "target_image" may be an input.
    """
    for key in path:
        if isinstance(key, str) and key not in IMAGE_KEYS:  # skips the split for common keys
            words = key.lower().rstrip("0123456789_").split("_")
            if words[-1] not in IMAGE_KEYS and not _LABEL_WORDS.isdisjoint(words):
                return True
    return False


def _check_first_item_is_only_image(sample: Sequence[object], candidates: list[LeafEntry]) -> None:
    """Raise ValueError unless the `candidates` after `sample[0]` can be assumed to be labels."""
    for path, leaf in candidates[1:]:
        # Only a pair is assumed to be (image, target). A PIL target could be a second view.
        if len(sample) > 2 or isinstance(leaf, PIL.Image.Image) or _contains_key(path, IMAGE_KEYS):
            raise _make_selection_error("a later item may be an image or a label", candidates)
        # An image tensor has a channel axis even if grayscale, so this suggests (mask, image).
        if isinstance(sample[0], Tensor) and sample[0].ndim == 2 and leaf.ndim > 2:
            raise _make_selection_error("sample[0] may be the mask or the boxes", candidates)
    # A DataLoader collates (image, mask) into a list. If a list ends in a candidate, accept it as
    # such a pair only if the dtypes differ. Otherwise it may be a list of images.
    may_be_image_list = not isinstance(sample, tuple) and candidates[-1][0] == (len(sample) - 1,)
    if may_be_image_list and len({getattr(item, "dtype", None) for item in sample}) == 1:
        raise _make_selection_error("a list may hold images, or an image and its label", candidates)


def _check_candidates_are_unambiguous(
    sample: Any, leaves: list[LeafEntry], candidates: list[LeafEntry]
) -> None:
    """Raise ValueError unless `candidates` have one path, ignoring indices, and are not labels."""
    first_path = candidates[0][0]
    # Fast path for a bare image, whose path is empty, and for {"image": x, ...}.
    if len(candidates) == 1 and (not first_path or first_path[-1] in INPUT_KEYS):
        return
    key_path = _strip_indices(first_path)
    for path, _ in candidates:
        # Unlike a list's items, a tuple's have different roles, such as (input, target).
        is_in_other_tuple_item = type(sample) is tuple and path[0] != first_path[0]
        if _strip_indices(path) != key_path or is_in_other_tuple_item:
            raise _make_selection_error("several items may be images or labels", candidates)
        # A sequence holds only images if it is directly under an image key: {"images": [x, y]}.
        is_sequence_item = type(path[-1]) is int
        parent_keys = path[-2:-1]  # the sequence's own key, or () if it is `sample`
        if is_sequence_item and not _contains_key(parent_keys, IMAGE_KEYS):
            raise _make_selection_error("an item of a sequence may be a label", candidates)
    # An innermost key such as "image" or "x" confirms the selection; "normals" does not.
    if not _contains_key(key_path[-1:], INPUT_KEYS):
        _check_no_undecoded_image(leaves, candidates)


def _check_no_undecoded_image(leaves: list[LeafEntry], candidates: list[LeafEntry]) -> None:
    """Raise ValueError if `candidates` may be the labels of an undecoded image in `leaves`.

    Examples are `("a.jpg", {"normals": n})` and `{"image": "a.jpg", "normals": n}`.
    """
    first_path = candidates[0][0]
    if type(first_path[0]) is int and first_path[0] > 0:
        raise _make_selection_error("sample[0] is not an image", candidates)
    for path, leaf in leaves:
        # An integer under an image key, as in {"frame": 3}, is an index and not an image.
        is_frame_index = isinstance(leaf, (int, np.integer)) and isinstance(path[-1], str)
        # Ignore the candidates' own keys, such as "frames" in {"frames": [{"left": x, "id": "a"}]}.
        other_keys = tuple([key for key in path if key not in first_path])
        if _contains_key(other_keys, IMAGE_KEYS) and not is_frame_index:
            raise _make_selection_error(f"{_format_path(path)} is not an image", candidates)


def _select_by_key(sample: object, image_like: list[LeafEntry], key: Any) -> list[LeafEntry]:
    """Return the entries of `image_like` under `key`.

    A string matches at any depth of `sample`, and an index only in its outermost container. Raise
    ValueError if nothing matches, unless `key` holds an empty list.
    """
    if isinstance(key, str):
        matches = [(path, leaf) for path, leaf in image_like if key in path]
    else:
        if isinstance(sample, Sequence) and -len(sample) <= key < len(sample):
            # Convert to the form in paths: a named tuple's field, or a non-negative index.
            path_keys = getattr(sample, "_fields", range(len(sample)))
            key = path_keys[key]
        # A bare image has an empty path, and counts as index 0.
        matches = [(path, leaf) for path, leaf in image_like if (path[0] if path else 0) == key]
    if not matches and key not in _get_empty_list_keys(flatten_with_paths(sample)):
        raise _make_selection_error(f"there is no image under {key!r}", image_like)
    # Reject a mix of matrices and images, such as {"t1": {"data": volume, "affine": matrix}}.
    # PIL images, and everything with more than 3 axes, count as having 3.
    ndim_by_key_path = {
        _strip_indices(path): min(getattr(image, "ndim", 3), 3) for path, image in matches
    }
    if len(set(ndim_by_key_path.values())) > 1:
        raise _make_selection_error(f"{key!r} covers different numbers of axes", matches)
    return matches


def _format_path(path: Path) -> str:
    return "sample" + "".join(f"[{key!r}]" for key in path)


def _make_selection_error(reason: str, entries: list[LeafEntry]) -> ValueError:
    """Return a ValueError that states `reason` and lists the paths of `entries`."""
    paths = ", ".join(_format_path(path) for path, _ in entries[:_MAX_PATHS_IN_ERROR])
    if len(entries) > _MAX_PATHS_IN_ERROR:
        paths += ", ..."
    return ValueError(
        f"Cannot select the images in the sample: {reason}. Pass keys=, or wrap each image in "
        f"tv_tensors.Image. Image-like items: {paths or 'none'}."
    )
