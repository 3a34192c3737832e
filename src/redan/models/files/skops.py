"""skops files, opened so that they run none of their author's code.

skops trusts a type by name, whatever the file does with it: a name trusted as an object could be
called as a function. So each type beyond skops' own list is allowed in one role only.
"""

import io
import json
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import skops.io

from redan.core import limits
from redan.core.errors import InputError, listing
from redan.models.adapt import adapt_object
from redan.models.detector import Detector, Options
from redan.models.files.estimators import BOOSTERS, make_safe
from redan.models.files.packed import ZIP_MAGIC, check_archive

Node = dict[str, Any]

# Each of these only stores what it is given. Those that native code indexes are vetted by `make_safe`.
_OBJECTS = (
    "sklearn.calibration._CalibratedClassifier",
    "sklearn.calibration._SigmoidCalibration",
    "sklearn.calibration._TemperatureScaling",
    "sklearn.compose._column_transformer._RemainderColsList",
    "sklearn.compose._column_transformer.make_column_selector",
    "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor",
    "sklearn.multiclass._ConstantPredictor",
    *(f"xgboost.sklearn.XGB{kind}" for kind in ("Classifier", "Regressor", "RFClassifier", "RFRegressor")),
    *(f"lightgbm.sklearn.LGBM{kind}" for kind in ("Classifier", "Regressor")),
    *BOOSTERS,
)
_ROLES = {
    **dict.fromkeys(_OBJECTS, "ObjectNode"),
    **dict.fromkeys(("builtins.object", "numpy.number"), "TypeNode"),
    "functools.partial": "PartialNode",
    "numpy.dtype": "DTypeNode",
    "sklearn.tree._tree.Tree": "TreeNode",
    "sklearn.utils._bunch.Bunch": "DictNode",
    "sklearn.utils.validation.check_array": "FunctionNode",
    **{f"scipy.sparse._{k}.{k}_{a}": "SparseMatrixNode" for k in ("csr", "csc") for a in ("matrix", "array")},
}
# Attributes that scoring never reads, or that `make_safe` builds again. They are dropped, not trusted.
_UNREAD = {
    *("cv", "cv_results_", "param_distributions", "param_grid", "scoring", "scorer_", "_scorer", "refit"),
    *("score_func", "callbacks", "eval_metric", "_best_score", "_evals_result"),
    *("best_params_", "_checked_cv_orig", "_optimizer", "_tree"),
}


def open_file(path: Path, options: Options) -> Detector:
    with zipfile.ZipFile(path) as archive:
        schema = json.loads(archive.read("schema.json"))
        if schema["protocol"] < 1:
            raise InputError(f"{path} is in the first skops format. Save it again with a current skops.")
        _measure(schema, {}, 0, path)
        unknown = set(skops.io.get_untrusted_types(file=path))
        if refused := _screen(schema, unknown):
            raise InputError(
                f"{path} holds types that Redan does not trust, since they could run code: "
                f"{listing(sorted(refused))}. Load it in Python and pass the model to redan.audit."
            )
        screened, unpacked = io.BytesIO(), 0
        with zipfile.ZipFile(screened, "w") as copy:
            copy.writestr("schema.json", json.dumps(schema))
            for name in set(archive.namelist()) - {"schema.json"}:
                copy.writestr(name, entry := archive.read(name))
                # A sparse matrix is an archive of its own.
                if entry.startswith(ZIP_MAGIC):
                    unpacked = check_archive(zipfile.ZipFile(io.BytesIO(entry)), path, unpacked)
    model = skops.io.loads(screened.getvalue(), trusted=sorted(unknown & _ROLES.keys()))
    if not hasattr(model, "predict"):
        raise InputError(f"{path} holds a {type(model).__name__}, not a model. Save the model itself.")
    make_safe(model)
    return adapt_object(model, options)


def _children(holder: Any) -> Iterator[tuple[Any, Any, Node]]:
    """The nodes directly under this one, each with the container and the key that hold it."""
    for key, item in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
        if isinstance(item, dict) and isinstance(item.get("__loader__"), str):
            yield holder, key, item
        elif isinstance(item, dict | list):
            yield from _children(item)


def _measure(node: Node, sizes: dict[Any, int], depth: int, path: Path) -> int:
    """The number of nodes that skops will visit. One that repeats an id stands for all of the first."""
    limits.NESTING.check(depth, path)
    size = 1 + sum(_measure(child, sizes, depth + 1, path) for _, _, child in _children(node))
    if identity := node.get("__id__"):
        size = sizes[identity] = max(size, sizes.get(identity, 0))
    limits.SAVED_OBJECTS.check(size, path)
    return size


def _screen(node: Node, unknown: set[str]) -> set[str]:
    """Take out of the schema what is not to be built, and give the types that remain untrusted."""
    name = f"{node['__module__']}.{node['__class__']}"
    if name in BOOSTERS and node["__loader__"] == "ObjectNode":
        _disarm(node, BOOSTERS[name])
    if node["__loader__"] == "TreeNode":
        # A tree's constructor reads one number of classes for each output, unchecked.
        arguments = node["__reduce__"]["args"]
        del arguments["__id__"]
        arguments["content"][2] = _plain(1)
    # A vectorizer can be set to read the files that its input names.
    unwanted = name.startswith("sklearn.feature_extraction.text.") and name.endswith("Vectorizer")
    refused = {name} if unwanted or (name in unknown and _ROLES.get(name) != node["__loader__"]) else set()
    for holder, key, child in _children(node):
        if (found := _screen(child, unknown)) and key in _UNREAD:
            holder[key] = _plain(True if key == "refit" else None)
        else:
            refused |= found
    return refused


def _disarm(node: Node, handle: str) -> None:
    """A booster would hand its saved bytes to native code as it is built. Set them aside for vetting."""
    state = node["content"]["content"]
    fields = {handle: _plain(None), "saved": state[handle], "best": state.get("best_iteration", _plain(0))}
    keys = [_node("str", "TypeNode") for _ in fields]
    node["content"] = _node(
        "dict", "DictNode", content=fields, key_types=_node("list", "ListNode", content=keys)
    )


def _node(kind: str, loader: str, **fields: Any) -> Node:
    return {"__class__": kind, "__module__": "builtins", "__loader__": loader, **fields}


def _plain(value: Any) -> Node:
    return _node("str", "JsonNode", content=json.dumps(value), is_json=True)
