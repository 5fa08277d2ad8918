"""Converts `Options` to and from the typed arguments of a torch operator.

A schema has no unions, so an option with several forms becomes several arguments. Any other option
needs no entry here: its annotation determines its type.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from normaug.core.options import Options


class _Codec(NamedTuple):
    arguments: tuple[str, ...]  # declarations in the schema
    encode: Callable[[Any], tuple[object, ...]] = lambda value: (value,)
    decode: Callable[..., object] = lambda value: value


def _to_list(value: object) -> list[Any]:
    return list(value) if isinstance(value, tuple) else [value]


def _encode_value_range(value_range: Any) -> tuple[object, ...]:
    if isinstance(value_range, tuple):
        return False, _to_list(value_range[0]), _to_list(value_range[1])
    return value_range == "own", None, None


_UNION_CODECS = {
    "norm": _Codec(
        ("str? norm_name", "float[]? norm_shape"),
        lambda norm: (norm, None) if isinstance(norm, str) else (None, norm),
        lambda name, shape: name or shape,
    ),
    "clip": _Codec(
        ("bool? clip",),
        lambda clip: (None if clip == "auto" else clip,),
        lambda clip: "auto" if clip is None else clip,
    ),
    "value_range": _Codec(
        ("bool own_range", "float[]? range_mins", "float[]? range_maxes"),
        _encode_value_range,
        lambda is_own, mins, maxes: "own" if is_own else mins and (mins, maxes),
    ),
    "monochrome": _Codec(("float monochrome",), lambda monochrome: (float(monochrome),)),
    "noise_type": _Codec(
        ("str noise_type",),
        lambda names: (",".join(_to_list(names)),),
        lambda text: text.split(","),
    ),
    "grain": _Codec(("float[] grain",), lambda grain: (_to_list(grain),)),
}
_SCHEMA_TYPES: dict[object, str] = {
    bool: "bool",
    float: "float",
    int | None: "int?",
    tuple[int, ...] | None: "int[]?",
}
_CODECS = {
    field.name: _UNION_CODECS.get(field.name)
    or _Codec((f"{_SCHEMA_TYPES[field.type]} {field.name}",))
    for field in dataclasses.fields(Options)
}
OPTIONS_SCHEMA = ", ".join(argument for codec in _CODECS.values() for argument in codec.arguments)


def encode_options(options: Options) -> list[object]:
    """Return `options` as the arguments that `OPTIONS_SCHEMA` declares."""
    return [
        argument
        for name, codec in _CODECS.items()
        for argument in codec.encode(getattr(options, name))
    ]


def decode_options(arguments: Sequence[object]) -> Options:
    """Invert `encode_options`."""
    return _decode_hashable(*[tuple(x) if isinstance(x, list) else x for x in arguments])


@functools.lru_cache(maxsize=256)
def _decode_hashable(*arguments: object) -> Options:
    remaining = iter(arguments)
    return Options(
        **{
            name: codec.decode(*itertools.islice(remaining, len(codec.arguments)))
            for name, codec in _CODECS.items()
        }
    )
