"""A reader for Universal Binary JSON as XGBoost writes it. Typed arrays become NumPy views."""

import struct
from typing import Any

import numpy as np

from redan.core import limits

_TYPES = {"i": "b", "U": "B", "I": "h", "l": "i", "L": "q", "d": "f", "D": "d"}
_NUMBERS = {ord(marker): struct.Struct(f">{kind}") for marker, kind in _TYPES.items()}
_ARRAYS = {ord(marker): np.dtype(f">{kind}") for marker, kind in _TYPES.items()}
_CONSTANTS = {ord("T"): True, ord("F"): False, ord("Z"): None}
_OBJECT, _END_OBJECT, _ARRAY, _END_ARRAY, _STRING, _TYPED, _COUNTED = b"{}[]S$#"


def loads(data: bytes) -> Any:
    """The value that `data` holds. Raises ValueError if it is damaged."""
    total = len(data)

    def length(at: int) -> tuple[int, int]:
        number = _NUMBERS[data[at]]
        (count,) = number.unpack_from(data, at + 1)
        if not 0 <= count <= total - at:
            raise IndexError
        return count, at + 1 + number.size

    def value(at: int, depth: int) -> tuple[Any, int]:
        marker = data[at]
        if marker == _ARRAY and data[at + 1] == _TYPED:
            kind = _ARRAYS[data[at + 2]]
            count, at = length(at + 4)
            return np.ndarray((count,), kind, data, at), at + count * kind.itemsize
        if marker == _STRING:
            count, at = length(at + 1)
            return data[at : at + count].decode(errors="replace"), at + count
        if marker in _NUMBERS:
            return _NUMBERS[marker].unpack_from(data, at + 1)[0], at + 1 + _NUMBERS[marker].size
        limits.NESTING.check(depth, "The model")
        at += 1
        if marker == _OBJECT:
            fields = {}
            while data[at] != _END_OBJECT:
                count, at = length(at)
                key = data[at : at + count].decode()
                fields[key], at = value(at + count, depth + 1)
            return fields, at + 1
        if marker == _ARRAY:
            items: list[Any] = []
            count, at = length(at + 1) if data[at] == _COUNTED else (-1, at)
            while len(items) < count or (count < 0 and data[at] != _END_ARRAY):
                item, at = value(at, depth + 1)
                items.append(item)
            return items, at + (count < 0)
        return _CONSTANTS[marker], at

    try:
        return value(0, 0)[0]
    except (IndexError, KeyError, TypeError, struct.error) as error:
        raise ValueError("it is cut short, or is not UBJSON") from error
