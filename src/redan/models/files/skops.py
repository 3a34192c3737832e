"""Opening skops files so that they run none of their author's code.

A skops file is a ZIP archive of arrays, with a schema: a JSON tree in which each node names a type, and the
loader that builds it. skops trusts a type by its name, whatever the loader, so a class that is trusted as an
object could be called as a function. Redan therefore allows each type beyond skops' own list with one loader
only. It edits the schema before skops builds anything, and validates the built estimator before it is used.
"""

import io
import json
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import skops.io
from scipy.sparse import csc_array, csc_matrix, csr_array, csr_matrix
from sklearn.compose import make_column_selector
from sklearn.utils import Bunch, check_array

from redan.core import limits
from redan.core.errors import InputError, listing
from redan.models.adapt import adapt_object
from redan.models.detector import Detector, Options
from redan.models.files.estimators import BOOSTERS, make_safe
from redan.models.files.packed import ZIP_MAGIC, check_archive
from redan.models.libraries.lightgbm import _compat as lightgbm_compat
from redan.models.libraries.scikit import _compat

SchemaNode: TypeAlias = dict[str, Any]
# A dictionary or a list within a node.
_Holder: TypeAlias = Any

# Each of these only stores what it is given. Those that native code indexes are validated by `make_safe`.
_PLAIN_CLASSES = (
    *_compat.PLAIN_CLASSES,
    *(f"xgboost.sklearn.XGB{kind}" for kind in ("Classifier", "Regressor", "RFClassifier", "RFRegressor")),
    *(f"lightgbm.sklearn.LGBM{kind}" for kind in ("Classifier", "Regressor")),
    *BOOSTERS,
)
# A file names each of these by the module that defines it, which is private.
_PUBLIC_LOADERS: dict[Callable[..., object], str] = {
    **dict.fromkeys((csr_matrix, csr_array, csc_matrix, csc_array), "SparseMatrixNode"),
    make_column_selector: "ObjectNode",
    Bunch: "DictNode",
    check_array: "FunctionNode",
}
# The one loader with which each type may be built.
_ALLOWED_LOADER = {
    **dict.fromkeys(_PLAIN_CLASSES, "ObjectNode"),
    **dict.fromkeys(("builtins.object", "numpy.number"), "TypeNode"),
    "functools.partial": "PartialNode",
    "numpy.dtype": "DTypeNode",
    _compat.NATIVE_TREE: "TreeNode",
    **{f"{public.__module__}.{public.__name__}": loader for public, loader in _PUBLIC_LOADERS.items()},
}
# Attributes that scoring never reads, or that `make_safe` builds again. They are dropped if untrusted.
_DROPPABLE = {
    *("cv", "cv_results_", "param_distributions", "param_grid", "scoring", "scorer_", "refit"),
    *("score_func", "callbacks", "eval_metric", "best_params_"),
    *(*_compat.FITTING_STATE, *lightgbm_compat.FITTING_STATE, _compat.search_index.name),
}


def open_file(path: Path, options: Options) -> Detector:
    """The detector for the estimator in a skops file."""
    with zipfile.ZipFile(path) as archive:
        schema = json.loads(archive.read("schema.json"))
        if schema["protocol"] < 1:
            raise InputError(f"{path} is in the first skops format. Save it again with a current skops.")
        _check_size(schema, path, size_by_id={}, depth=0)
        unknown_types = set(skops.io.get_untrusted_types(file=path))
        if refused := _sanitise(schema, unknown_types):
            raise InputError(
                f"{path} holds types that Redan does not trust, since they could run code: "
                f"{listing(sorted(refused))}. Load it in Python and pass the model to redan.audit."
            )
        sanitised = _with_schema(archive, schema, path)
    model = skops.io.loads(sanitised, trusted=sorted(unknown_types & _ALLOWED_LOADER.keys()))
    if not hasattr(model, "predict"):
        raise InputError(f"{path} holds a {type(model).__name__}, not a model. Save the model itself.")
    make_safe(model)
    return adapt_object(model, options)


def _with_schema(archive: zipfile.ZipFile, schema: SchemaNode, path: Path) -> bytes:
    """A copy of the archive, with this schema in place of its own."""
    buffer = io.BytesIO()
    unpacked = 0
    with zipfile.ZipFile(buffer, "w") as copy:
        copy.writestr("schema.json", json.dumps(schema))
        for name in set(archive.namelist()) - {"schema.json"}:
            content = archive.read(name)
            copy.writestr(name, content)
            # A sparse matrix is an archive of its own.
            if content.startswith(ZIP_MAGIC):
                unpacked = check_archive(zipfile.ZipFile(io.BytesIO(content)), path, unpacked)
    return buffer.getvalue()


def _children(holder: _Holder) -> Iterator[tuple[_Holder, str | int, SchemaNode]]:
    """The nodes directly under a node, each with the dictionary or list that holds it and its key there."""
    for key, item in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
        if isinstance(item, dict) and isinstance(item.get("__loader__"), str):
            yield holder, key, item
        elif isinstance(item, dict | list):
            yield from _children(item)


def _check_size(node: SchemaNode, path: Path, size_by_id: dict[object, int], depth: int) -> int:
    """Refuse a schema that is too deep or too large, and otherwise give the nodes that skops will visit.

    A node that repeats an earlier id stands for all of that node, so a small file can ask for many visits.
    """
    limits.NESTING.check(depth, path)
    size = 1 + sum(_check_size(child, path, size_by_id, depth + 1) for _, _, child in _children(node))
    if identity := node.get("__id__"):
        size = max(size, size_by_id.get(identity, 0))
        size_by_id[identity] = size
    limits.SAVED_OBJECTS.check(size, path)
    return size


def _sanitise(node: SchemaNode, unknown_types: set[str]) -> set[str]:
    """Take out of the schema what must not be built, and give the types that remain untrusted."""
    name = f"{node['__module__']}.{node['__class__']}"
    loader = node["__loader__"]
    if name in BOOSTERS and loader == "ObjectNode":
        _set_aside_model_bytes(node, BOOSTERS[name])
    if loader == "TreeNode":
        # Tree(n_features, n_classes, n_outputs) reads n_outputs items of n_classes, unchecked. So it gets 1.
        arguments = node["__reduce__"]["args"]
        del arguments["__id__"]
        arguments["content"][2] = _json_node(1)
    # A text vectorizer can be set to read the files that its input names.
    reads_files = name.startswith("sklearn.feature_extraction.text.") and name.endswith("Vectorizer")
    is_untrusted = name in unknown_types and _ALLOWED_LOADER.get(name) != loader
    refused = {name} if reads_files or is_untrusted else set()
    for holder, key, child in _children(node):
        refused_below = _sanitise(child, unknown_types)
        if refused_below and key in _DROPPABLE:
            # A search predicts only if its `refit` is true.
            holder[key] = _json_node(True if key == "refit" else None)
        else:
            refused |= refused_below
    return refused


def _set_aside_model_bytes(booster: SchemaNode, handle: str) -> None:
    """Move a booster's bytes from its attribute `handle` to `saved`, where `make_safe` validates them.

    Otherwise the booster would hand them to native code as it is built.
    """
    state = booster["content"]["content"]
    fields = {
        handle: _json_node(None),
        "saved": state[handle],
        "best": state.get("best_iteration", _json_node(0)),
    }
    key_types = _builtin_node("list", "ListNode", content=[_builtin_node("str", "TypeNode") for _ in fields])
    booster["content"] = _builtin_node("dict", "DictNode", content=fields, key_types=key_types)


def _builtin_node(type_name: str, loader: str, **fields: object) -> SchemaNode:
    return {"__class__": type_name, "__module__": "builtins", "__loader__": loader, **fields}


def _json_node(value: int | None) -> SchemaNode:
    return _builtin_node("str", "JsonNode", content=json.dumps(value), is_json=True)
