"""Infers training, validation and test splits from directory, file and array names."""

import re
from collections.abc import Iterable
from typing import NamedTuple

_ROLES = {
    **dict.fromkeys(("train", "training", "trainset", "trainval", "trn"), "training"),
    **dict.fromkeys(("test", "testing", "testset", "tst"), "test"),
    **dict.fromkeys(("val", "valid", "validation", "valset", "dev", "eval"), "validation"),
}


class SplitSelection(NamedTuple):
    """`selected` has the name of the training split, then that of the test split, if any."""

    selected: list[str]
    unused: list[str]


def get_split_role(name: str) -> str | None:
    """Return the split that `name` denotes, as in `Train`, `seg_test` or `val2017`, or None."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    return next((_ROLES[word] for word in map(str.lower, words) if word in _ROLES), None)


def select_splits(names: Iterable[str], source: str) -> SplitSelection:
    """Select the training and test splits from `names`; `source` is named in errors.

    The validation split is the fallback if there is no test split.
    """
    names = sorted(names)
    training, tests, validations = (
        [name for name in names if get_split_role(name) == role]
        for role in ("training", "test", "validation")
    )
    tests = tests or validations
    if not training:
        raise ValueError(
            f"{source!r} has no training split among {format_names(names)}; name one train"
        )
    for candidates in (training, tests):
        if len(candidates) > 1:
            raise ValueError(
                f"{source!r} has {format_names(candidates)} for one split; keep only one"
            )
    selected = training + tests
    return SplitSelection(selected, [name for name in names if name not in selected])


def check_test_classes(training: Iterable[object], test: Iterable[object], origin: str) -> None:
    known = set(training)
    if unknown := set(test) - known:
        raise ValueError(
            f"{origin} has the classes {format_names(sorted(unknown, key=str))}, but training has "
            f"only {format_names(sorted(known, key=str))}; use the same classes in both splits"
        )


def format_names(names: Iterable[object], max_count: int = 8) -> str:
    quoted = [repr(name) for name in names]
    rest = f" and {len(quoted) - max_count:,} more" if len(quoted) > max_count else ""
    return ", ".join(quoted[:max_count]) + rest
