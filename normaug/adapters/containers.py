"""Traverses nested mappings, sequences and dataclasses, and rebuilds them with new leaves."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Iterable, Mapping, MutableMapping, MutableSequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.compiler import is_compiling

Path = tuple[object, ...]  # the keys and indices from a container to an item within it

_LEAF_TYPES = (Tensor, int, str, float, np.ndarray, bytearray)


def get_children(node: object) -> Iterable[tuple[object, Any]]:
    """Return the (key, child) pairs of `node`, which are empty if it is not a container."""
    if type(node) is not tuple and isinstance(node, (dict, Mapping)):  # an ABC check is slow
        return node.items()
    if isinstance(node, (tuple, list, MutableSequence)):
        if hasattr(node, "_fields"):  # torch 2.6 cannot trace `_fields` of the instance
            return zip(type(node)._fields, node, strict=True)
        return enumerate(node)
    if not isinstance(node, _LEAF_TYPES) and dataclasses.is_dataclass(node):
        return [(field.name, getattr(node, field.name)) for field in dataclasses.fields(node)]
    return ()


def flatten_with_paths(node: object, path: Path = ()) -> list[tuple[Path, Any]]:
    """Return each leaf of `node` with its path, in order. An empty container is a leaf."""
    leaves: list[tuple[Path, Any]] = []
    for key, child in get_children(node):
        if type(child) is not dict and isinstance(child, _LEAF_TYPES):
            leaves.append(((*path, key), child))
        else:
            leaves += flatten_with_paths(child, (*path, key))
    return leaves or [(path, node)]


def replace_leaves(node: Any, leaves: list[tuple[Path, Any]], depth: int = 0) -> object:
    """Return a copy of `node` with each (path, value) pair of `leaves` stored at its path.

    Only containers along those paths are copied. `depth` is the recursion depth, so `path[depth]`
    is a key of `node`.
    """
    if not leaves or not leaves[0][0]:
        return leaves[0][1] if leaves else node
    children = dict(node if type(node) is dict else get_children(node))
    groups: dict[object, list[tuple[Path, Any]]] = {}
    for entry in leaves:
        groups.setdefault(entry[0][depth], []).append(entry)
    for key, group in groups.items():
        is_leaf = len(group[0][0]) == depth + 1
        children[key] = group[0][1] if is_leaf else replace_leaves(children[key], group, depth + 1)
    if type(node) is dict:
        return children
    if isinstance(node, tuple) or type(node) is list:
        if hasattr(node, "_make") and is_compiling():  # torch 2.6 cannot trace `_make`
            return type(node)(*children.values())
        return getattr(node, "_make", type(node))(list(children.values()))
    if isinstance(node, Mapping) and not isinstance(node, (dict, UserDict)):
        # A shallow copy of such a mapping could share its storage with the original.
        try:
            return type(node)(children)  # type: ignore[call-arg]
        except (TypeError, AttributeError):  # a view of other storage, such as a Hugging Face row
            return children
    node = copy.copy(node)
    is_container = isinstance(node, (MutableMapping, MutableSequence))
    set_child: Callable[..., None] = type(node).__setitem__ if is_container else object.__setattr__
    for key in groups:
        set_child(node, key, children[key])
    return node
