"""Lowered forms as JSON and arrays, written from their dataclass fields and read back by their types.

Kernels index a form's arrays unchecked and proofs trust its error terms, so reading refuses whatever a
converter could not have made. Every refusal is a ValueError.
"""

import dataclasses
import math
from collections.abc import Mapping
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from redan.core import limits
from redan.core.arrays import Bools, Floats, Ints, Matrix
from redan.core.errors import InputError
from redan.models.forms import (
    DOUBLE,
    Argmax,
    Argument,
    Blend,
    Chain,
    Dense,
    Forest,
    Form,
    Hmm,
    Kernel,
    Layer,
    Likeness,
    Linear,
    Link,
    Lowered,
    Lstm,
    Neighbours,
    Pool,
    Preprocessed,
    Stage,
    Step,
)
from redan.rules.expressions import Polyline

# These names and the classes' field names are the file format. A field added later needs a default.
FORMS: dict[str, type] = {
    "linear": Linear,
    "forest": Forest,
    "dense": Dense,
    "blend": Blend,
    "argmax": Argmax,
    "kernel": Kernel,
    "neighbours": Neighbours,
    "pool": Pool,
    "hmm": Hmm,
    "lstm": Lstm,
    "preprocessed": Preprocessed,
}
PARTS: dict[str, type] = {
    "lowered": Lowered,
    "link": Link,
    "step": Step,
    "layer": Layer,
    "likeness": Likeness,
    "chain": Chain,
    "stage": Stage,
    "argument": Argument,
    "polyline": Polyline,
}
_CLASSES = FORMS | PARTS
_NAMES = {kind: name for name, kind in _CLASSES.items()}
_DTYPES = {Floats: ("<f8",), Ints: ("<i4", "<i8"), Bools: ("|b1",)}
# The least value of each field of these names. A smaller error term would let a file forge a proof.
_LEAST = {"precision": DOUBLE, "error": 0.0, "extra_slack": 0.0, "roundings": 0, "width": 1}


def encode(value: Any, arrays: dict[str, NDArray[Any]], path: str = "model") -> Any:
    """`value` as JSON. Its arrays go into `arrays`, named by their path."""
    if dataclasses.is_dataclass(value):
        if type(value) not in _NAMES:
            raise InputError(f"A .redan file cannot hold this model's {type(value).__name__}. Keep its own.")
        names = [field.name for field in dataclasses.fields(value) if field.init]
        fields = {name: encode(getattr(value, name), arrays, f"{path}.{name}") for name in names}
        return {"type": _NAMES[type(value)], "fields": fields}
    if isinstance(value, tuple):
        return [encode(item, arrays, f"{path}.{index}") for index, item in enumerate(value)]
    if sparse.issparse(value):
        value = value.sorted_indices()
        parts = (value.data, value.indices, value.indptr)
        return {"csr": encode(parts, arrays, path), "shape": list(value.shape)}
    if isinstance(value, np.ndarray):
        arrays[path] = value
        return {"array": path}
    return value.item() if isinstance(value, np.generic) else value


def decode(node: Any, arrays: Mapping[str, NDArray[Any]]) -> Lowered:
    """The form that `encode` wrote."""
    try:
        return _Reader(dict(arrays)).read(node, Lowered, 0)
    except (TypeError, LookupError, AttributeError, OverflowError) as error:
        raise ValueError("a part is missing or of the wrong kind") from error


@cache
def _hints(kind: type) -> dict[str, Any]:
    return get_type_hints(kind)


@dataclasses.dataclass(frozen=True)
class _Reader:
    # Each array is taken once, so that a small file cannot name a large one a million times.
    arrays: dict[str, NDArray[Any]]

    def read(self, node: Any, hint: Any, depth: int) -> Any:
        if depth > limits.NESTING.most:
            raise ValueError("its parts are nested too deeply")
        origin, options = get_origin(hint), get_args(hint)
        if hint in _DTYPES:
            return self._array(node, hint)
        if hint is Matrix:
            return self._csr(node)
        if origin in (UnionType, Union):
            if node is None and NoneType in options:
                return None
            # Of `X | tuple[X, ...]`, a list is the second.
            kinds = [option for option in options if option is not NoneType]
            return self.read(node, kinds[-1 if isinstance(node, list) else 0], depth)
        if origin is tuple and isinstance(node, list):
            return tuple(self.read(item, options[0], depth + 1) for item in node)
        if origin is Literal and node in options:
            return node
        if hint is float and type(node) in (int, float) and math.isfinite(node):
            return float(node)
        if hint in (int, bool, str) and type(node) is hint and (hint is not int or abs(node) < 2**31):
            return node
        if hint is Form or hint in _NAMES:
            return self._record(node, hint, depth)
        raise ValueError(f"it holds {str(node)[:40]!r} where that cannot stand")

    def _array(self, node: Any, hint: Any) -> NDArray[Any]:
        array = self.arrays.pop(node["array"])
        if array.dtype.str not in _DTYPES[hint] or array.ndim not in (1, 2):
            raise ValueError(f"the array {node['array'][:40]!r} has the wrong type or shape")
        return array.view(np.uint8) != 0 if hint == Bools else array

    def _csr(self, node: Any) -> Any:
        data, indices, starts = map(self._array, node["csr"], (Floats, Ints, Ints))
        rows, width = self.read(node["shape"], tuple[int, ...], 0)
        matrix = sparse.csr_array((data, indices, starts), shape=(rows, width))
        matrix.check_format(full_check=True)
        return matrix

    def _record(self, node: Any, hint: Any, depth: int) -> Any:
        kind = _CLASSES.get(node["type"])
        if kind is None or not set(node["fields"]) <= set(_hints(kind)):
            raise ValueError(f"this release does not know its {str(node['type'])[:40]!r} part")
        if kind is not hint and not (hint is Form and kind in FORMS.values()):
            raise ValueError(f"a {node['type']} stands in the wrong place")
        hints = _hints(kind)
        fields = {name: self.read(item, hints[name], depth + 1) for name, item in node["fields"].items()}
        for name in _LEAST.keys() & fields.keys():
            if fields[name] < _LEAST[name]:
                raise ValueError(f"the {name} of a {node['type']} is too small")
        record = kind(**fields)
        if not _is_sound(record):
            raise ValueError(f"a {node['type']} is malformed")
        return record


def _is_sound(record: Any) -> bool:
    """What the forms take for granted beyond their own checks."""
    match record:
        case Step():
            rising = (np.diff(record.xs) >= 0).all() and (np.diff(record.ys) >= 0).all()
            points = len(record.xs) == len(record.ys) >= (1 if record.kind == "table" else 0)
            return bool(record.scale > 0 and rising and points)
        case Layer():
            pairs = ((record.sizes, record.weights), (record.bias_sizes, record.bias))
            covers = all(a.shape == b.shape and (a >= np.abs(b) * (1 - 1e-9)).all() for a, b in pairs)
            return record.weights.size > 0 and covers
        case Linear() | Dense():
            return record.centre is None or record.centre.shape == (record.width,)
        case Forest():
            indices = (record.roots, record.feature, record.left, record.right)
            return all(part.dtype == np.int32 for part in indices) and _tree_by_tree(record)
        case Kernel():
            return record.degree <= 1024
        case Blend():
            unbounded = any(isinstance(member.form, Argmax | Pool | Hmm | Lstm) for member in record.members)
            return bool(np.isfinite(record.weights).all()) and not unbounded
        case Argmax():
            return not any(isinstance(lead.form, Pool | Hmm | Lstm) for lead in record.members)
        case Preprocessed():
            return isinstance(record.inner, Forest | Linear | Dense | Kernel | Neighbours)
        case Lowered(form=Pool()) if record.link.steps:
            return False
        case Lowered():
            return record.fill is None or record.fill.shape == (record.form.width,)
    return True


def _tree_by_tree(forest: Forest) -> bool:
    """Whether each tree's nodes stand together, root first, so that no node is in two trees."""
    sizes = np.diff(np.append(forest.roots, len(forest.feature)))
    if (sizes < 1).any() or sizes.sum() != len(forest.feature) or (forest.feature < -1).any():
        return False
    ends = np.repeat(forest.roots + sizes, sizes)
    return bool(((forest.feature < 0) | (np.maximum(forest.left, forest.right) < ends)).all())
