"""CatBoost: fitted objects, and its binary and JSON files."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from redan.core import limits
from redan.core.arrays import Floats, Matrix, to_dense
from redan.core.errors import InputError, require
from redan.models.classes import class_notes, malicious_classes, own_threshold
from redan.models.coding import Coding
from redan.models.detector import Detector, NotLowerable, Options
from redan.models.forms import DOUBLE, Form, Lowered, Step
from redan.models.function import from_object, overrides
from redan.models.heads import Head, describe
from redan.models.trees import Nodes, Tree, float32_at_most

_CLASSIFIERS = ("Logloss", "CrossEntropy", "MultiClass", "MultiClassOneVsAll", "Focal")
# CatBoost's exponential is an approximation, good to about this much.
_EXP_PRECISION = 2.0**-40

# CatBoost's files have no public layout to vet, so a process that is free to crash tries them first.
_TRIAL = """
import sys, catboost, numpy
model = catboost.CatBoost().load_model(sys.argv[1], sys.argv[2])
if len(model.feature_names_) <= int(sys.argv[3]) and not model.get_text_feature_indices():
    model.save_model(sys.argv[1] + ".json", "json")
    rows = numpy.random.default_rng(0).integers(-2, 3, (16, len(model.feature_names_))) ** 15
    model.predict(rows, thread_count=1)
"""


def adapt(model: Any, options: Options) -> Detector:
    catboost = require("catboost", "A CatBoost model")
    if not isinstance(model, catboost.CatBoost):
        raise InputError(f"The model is a CatBoost {type(model).__name__}. Pass a fitted classifier.")
    if not model.is_fitted():
        raise InputError(f"The {type(model).__name__} is not fitted. Fit it first.")
    if overrides(model, "catboost"):
        return from_object(model, options)
    if model.get_text_feature_indices() or model.get_embedding_feature_indices():
        raise InputError("The CatBoost model reads free text or embeddings. Redan audits feature vectors.")
    limits.TREES.check(model.tree_count_, "The model")
    limits.COLUMNS.check(len(model.feature_names_), "The model")

    settings = json.loads(dict(model.get_metadata()).get("params", "{}"))
    loss = settings.get("loss_function", {}).get("type", "")
    outputs = np.size(model.get_scale_and_bias()[1])
    classifier = loss in _CLASSIFIERS or isinstance(model, catboost.CatBoostClassifier)
    if outputs > 1 and (not classifier or loss in ("MultiLogloss", "MultiCrossEntropy")):
        raise InputError(f"The CatBoost model has {outputs} targets. Audit a model with one.")
    labels = model.classes_ if classifier and len(model.classes_) else (0, 1)
    kind, step = "RawFormulaVal", Step("affine")
    if classifier:
        kind, step = "Probability", Step("sigmoid")
    elif loss in ("Poisson", "Tweedie"):
        kind, step = "Exponent", Step("exp")
    head = Head(malicious_classes(labels, options), step, _EXP_PRECISION, loss == "MultiClassOneVsAll")
    coding, cells = _columns(model, options)

    def score(X: Matrix) -> Floats:
        X = coding.encode(X)
        if not X.shape[0]:
            return np.empty(0)
        answer = catboost.CatBoost.predict(model, cells(X), kind, thread_count=options.jobs)
        return head.score(answer)

    def lower() -> Lowered:
        if outputs > 1 and outputs != len(labels):
            raise NotLowerable("some of its classes had no rows in training")
        return head.lower(outputs, _forests(model, outputs, coding))

    threshold = None
    if classifier and not head.one_vs_rest:
        cut = model.get_probability_threshold() if isinstance(model, catboost.CatBoostClassifier) else 0.5
        cut = float(dict(model.get_metadata()).get("binclass_probability_threshold", cut))
        threshold = own_threshold(head.flagged, cut if head.flagged[-1] else 1 - cut)
    description, notes = describe("CatBoost", model.tree_count_), class_notes(labels, head.flagged)
    return Detector(description, score, lower, threshold, classifier, coding.names, coding.width, notes)


def open_bytes(data: bytes, options: Options) -> Detector:
    """A saved model. Raises ValueError if it is damaged."""
    layout = "cbm" if data.startswith(b"CBM1") else "json"
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model")
        path.write_bytes(data)
        command = [sys.executable, "-P", "-c", _TRIAL, str(path), layout, str(limits.COLUMNS.most)]
        # The two processes import the library at the same time.
        with ThreadPoolExecutor(1) as beside:
            timeout = 60 + len(data) / 2**20
            trial = beside.submit(subprocess.run, command, capture_output=True, check=True, timeout=timeout)
            catboost = require("catboost", "A CatBoost model")
        try:
            trial.result()
        except subprocess.SubprocessError as error:
            raise ValueError("CatBoost cannot read it") from error
        return adapt(catboost.CatBoost().load_model(str(path), layout), options)


def _columns(model: Any, options: Options) -> tuple[Coding, Callable[[Matrix], Any]]:
    """CatBoost takes a category as text, so each is coded on the way in and spelt out again."""
    stored, categorical = model.feature_names_, model.get_cat_feature_indices()
    names = None if stored == [str(column) for column in range(len(stored))] else stored
    known = {column: options.data.categories.get(stored[column], ()) for column in categorical}
    coding = Coding.of(names, len(stored), known, options)

    def cells(X: Matrix) -> Any:
        # Always a copy: the library locks the array that it is given.
        if not categorical:
            with np.errstate(over="ignore"):
                # It reads columns twice as fast as rows.
                X = X.astype(np.float32) if sparse.issparse(X) else X.astype(np.float32, order="F")
            # Built from its parts, a sparse matrix gets the int32 indices that the library insists on.
            return sparse.csr_matrix((X.data, X.indices, X.indptr), X.shape) if sparse.issparse(X) else X
        numbers = to_dense(X)
        rows = numbers.astype(object)
        for column in categorical:
            spelling = dict(enumerate(known[column])) if column in coding.texts else {}
            rows[:, column] = [spelling.get(cell, f"{cell:.17g}") for cell in numbers[:, column]]
        return rows

    return coding, cells


def _forests(model: Any, outputs: int, coding: Coding) -> Callable[[Floats], Form]:
    with tempfile.TemporaryDirectory() as folder:
        model.save_model(str(Path(folder, "model")), "json")
        saved = json.loads(Path(folder, "model").read_bytes().decode(errors="replace"))
    columns = {
        feature["feature_index"]: feature for feature in saved["features_info"].get("float_features", ())
    }

    def question(split: dict[str, Any]) -> tuple[int, float, bool]:
        if split["split_type"] != "FloatFeature":
            names = ", ".join(model.feature_names_[column] for column in model.get_cat_feature_indices()[:6])
            raise NotLowerable(f"it splits on hashes or statistics of its categorical columns ({names})")
        column = columns[split["float_feature_index"]]
        missing_right = column["has_nans"] and column["nan_value_treatment"] == "AsTrue"
        return coding.starts[column["flat_feature_index"]], split["border"], not missing_right

    trees = [_symmetric(tree, question, outputs) for tree in saved.get("oblivious_trees", ())]
    trees += [_lopsided(tree, question, outputs) for tree in saved.get("trees", ())]
    leaves = np.concatenate([tree.value for tree in trees])
    nodes = Nodes.of(tree._replace(value=tree.value[:, 0]) for tree in trees)
    nodes = replace(nodes, threshold=float32_at_most(nodes.threshold.astype(np.float32)))
    scale, bias = model.get_scale_and_bias()
    bias = np.broadcast_to(bias, outputs)

    def form(signs: Floats) -> Form:
        # Each class is rounded apart, and its terms can be larger than their difference.
        largest = np.maximum.reduceat(np.abs(leaves) @ np.abs(signs), nodes.roots)
        error = (len(trees) + 16) * DOUBLE * (abs(scale) * largest.sum() + np.abs(bias) @ np.abs(signs))
        return replace(nodes, value=leaves @ signs).forest(coding.width, bias @ signs, DOUBLE, error, scale)

    return form


def _symmetric(tree: dict[str, Any], question: Callable[[Any], Any], outputs: int) -> Tree:
    """Every node of a level asks one question, and the last question gives a leaf number's highest bit."""
    levels = np.array([*map(question, reversed(tree["splits"] or [])), (0, 0, 0)], np.float64)
    widths = 2 ** np.arange(len(levels))
    feature, border, missing_left = np.repeat(levels, widths, axis=0).T
    splits = widths[-1] - 1
    left = np.append(2 * np.arange(splits) + 1, np.full(splits + 1, -1))
    value = np.vstack([np.zeros((splits, outputs)), np.reshape(tree["leaf_values"], (-1, outputs))])
    return Tree(feature, border, missing_left, left, left + 1, value)


def _lopsided(root: dict[str, Any], question: Callable[[Any], Any], outputs: int) -> Tree:
    queue, rows, values = [root], [], []
    for node in queue:
        if "split" in node:
            rows.append((*question(node["split"]), len(queue), len(queue) + 1))
            queue += [node["left"], node["right"]]
        else:
            rows.append((0, 0, 0, -1, -1))
        values.append(np.broadcast_to(node.get("value", 0.0), outputs))
    feature, border, missing_left, left, right = np.array(rows, np.float64).T
    return Tree(feature, border, missing_left, left, right, np.array(values))
