"""XGBoost: its scikit-learn wrappers, bare boosters, and JSON or UBJSON files."""

import json
import threading
import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from redan.core import limits
from redan.core.arrays import Floats, Ints, Matrix, blocks, stored, take_columns, to_dense
from redan.core.errors import InputError, require
from redan.core.startup import booster_library
from redan.models.classes import class_notes, malicious_classes, own_threshold
from redan.models.coding import Coding
from redan.models.detector import Detector, NotLowerable, Options
from redan.models.forms import SINGLE, Form, Layer, Linear, Lowered, Step
from redan.models.function import from_object, overrides
from redan.models.heads import Head, describe, softmax_rows
from redan.models.trees import Nodes, float32_at_most, float32_below
from redan.models.xgboost import ubjson
from redan.models.xgboost.document import Document
from redan.models.xgboost.zeros import zeros_missing

# Every other objective answers with the margin itself.
_STEPS = {
    **dict.fromkeys(("binary:logistic", "reg:logistic", "multi:softprob", "multi:softmax"), Step("sigmoid")),
    **dict.fromkeys(
        ("count:poisson", "reg:gamma", "reg:tweedie", "survival:cox", "survival:aft"), Step("exp")
    ),
    "binary:hinge": Step("above"),
}


def adapt(model: Any, options: Options) -> Detector:
    """A wrapper stops at its best round and has a threshold; a bare booster uses every round."""
    xgboost = require("xgboost", "An XGBoost model")
    wrapper = isinstance(model, xgboost.XGBModel)
    if not wrapper and not isinstance(model, xgboost.Booster):
        raise InputError(f"The model is an XGBoost {type(model).__name__}. Pass a classifier or a booster.")
    if overrides(model, "xgboost"):
        return from_object(model, options)
    try:
        raw = (model.get_booster() if wrapper else model).save_raw("ubj")
    except ValueError as error:
        raise InputError(f"The {type(model).__name__} is not fitted. Fit it first.") from error
    document = Document(ubjson.loads(bytes(raw)))
    marker = np.nan if getattr(model, "missing", None) is None else float(model.missing)
    labels = model.classes_ if isinstance(model, xgboost.XGBClassifier) else None
    return _detector(document, raw, options, wrapper, marker, labels)


def open_bytes(data: bytes, options: Options) -> Detector:
    """A saved model, which stops at its best round if a wrapper saved it. Raises ValueError if damaged."""
    document = read(data)
    wrapper = "scikit_learn" in document.learner.get("attributes", ())
    return _detector(document, document.vetted(), options, wrapper, np.nan, None)


def read(data: bytes) -> Document:
    limits.TREES.check(data.count(b"left_children"), "The model")
    return Document(json.loads(data) if data[1:2] not in b"iUIlL" else ubjson.loads(data))


def _detector(
    document: Document, raw: bytearray, options: Options, wrapper: bool, marker: float, labels: Any
) -> Detector:
    if document.outputs > 1 and not document.objective.startswith("multi:"):
        raise InputError(f"The XGBoost model has {document.outputs} targets. Audit a model with one.")
    classes = range(max(2, document.outputs)) if labels is None else labels
    head = Head(malicious_classes(classes, options), _STEPS.get(document.objective, Step("affine")), SINGLE)
    notes = class_notes(classes, head.flagged)

    best = document.learner.get("attributes", {}).get("best_iteration")
    rounds = int(best) + 1 if wrapper and best is not None and not document.is_linear else None
    count = document.trees_in(rounds)
    if count < len(document.trees):
        notes += (f"XGBoost stopped early: as its classifier does, Redan uses the first {rounds} rounds.",)
    absent = True
    if not document.is_linear:
        absent, note = zeros_missing(document, marker, options)
        notes += (note,)
    marker = np.nan if marker == 0 else marker
    names = [str(name) for name in document.learner.get("feature_names", ())] or None
    coding = Coding.of(names, document.width, document.categories, options)
    if names and document.sets and not document.categories:
        notes += (
            "The model does not store its categories, so its categorical columns must hold their codes.",
        )
    predict = _predictor(document, raw, rounds, options.jobs)

    def score(X: Matrix) -> Floats:
        X = _marked(coding.encode(X), marker)
        parts: Iterable[Matrix]
        if absent or not sparse.issparse(X):
            parts = [X] if X.shape[0] else []
        else:
            used = np.unique(document.nodes.feature[document.nodes.left >= 0])
            parts = (_with_zeros(X[block], used) for block in blocks(X.shape[0], len(used)))
        return np.concatenate([np.empty(0), *(head.score(predict(part, absent)) for part in parts)])

    def lower() -> Lowered:
        if not document.is_linear:
            return head.lower(document.outputs, _forests(document, count, coding, absent, marker))
        if not np.isnan(marker) or coding.texts or coding.numbers:
            raise NotLowerable("it is a linear booster with categorical columns or a `missing` value")
        return replace(head.lower(document.outputs, _lines(document)), fill=np.zeros(coding.width))

    description = "XGBoost, linear" if document.is_linear else describe("XGBoost", count)
    # The classifier cuts at 0.5 even where its objective answers with a margin.
    tie = 0.5 if head.probability or head.flagged[-1] else -0.5
    threshold = None if labels is None else own_threshold(head.flagged, tie)
    found = Detector(
        description, score, lower, threshold, head.probability, coding.names, coding.width, notes
    )
    return replace(found, source=(document, count, absent))


def _predictor(
    document: Document, raw: bytearray, rounds: int | None, jobs: int
) -> Callable[[Any, bool], Any]:
    """The library at work on a copy of the booster, whose threads and device are Redan's to set."""
    xgboost = booster_library("xgboost", "An XGBoost model")
    with warnings.catch_warnings(action="ignore"):
        booster = xgboost.Booster({"nthread": jobs}, model_file=raw)
        booster.set_param({"nthread": jobs, "device": "cpu"})
        booster.num_features()  # Settles the configuration before any threads share the booster.
    margins = document.objective == "multi:softmax"
    lock = threading.Lock()

    def predict(X: Matrix, absent: bool) -> Any:
        if sparse.issparse(X):
            X = sparse.csr_matrix(X)
        if document.is_linear:
            # Only a DMatrix reaches a linear booster, and it refuses infinite cells.
            with lock:
                rows, endless = _finite(X)
                matrix = xgboost.DMatrix(rows, nthread=jobs)
                answer = booster.predict(matrix, output_margin=margins, validate_features=False)
            answer[endless] = np.nan
        else:
            answer = booster.inplace_predict(
                X,
                iteration_range=(0, rounds or 0),
                predict_type="margin" if margins else "value",
                missing=0.0 if absent else np.nan,
                validate_features=False,
            )
        return softmax_rows(answer) if margins else answer

    return predict


def _marked(X: Matrix, marker: float) -> Matrix:
    """The rows in float32, as the library casts them, with NaN for the `missing` value."""
    with np.errstate(over="ignore"):
        X = X.astype(np.float32, copy=not np.isnan(marker))
    if not np.isnan(marker):
        stored(X)[stored(X) == np.float32(marker)] = np.nan
    return X


def _finite(X: Matrix) -> tuple[Matrix, Ints]:
    """A copy with 0 for each infinite cell, and the rows that had one."""
    X = sparse.csr_matrix(X, copy=True)
    at = np.flatnonzero(np.isinf(X.data))
    X.data[at] = 0
    return X, np.searchsorted(X.indptr, at, "right") - 1


def _with_zeros(X: Matrix, used: Ints) -> Matrix:
    """A sparse matrix that stores the zeros of the columns `used`, and nothing of the others."""
    cells = to_dense(take_columns(X, used), np.float32)
    starts = np.arange(len(cells) + 1, dtype=np.int32) * len(used)
    return sparse.csr_array((cells.ravel(), np.tile(used.astype(np.int32), len(cells)), starts), X.shape)


def _base_margin(document: Document) -> Floats:
    step = _STEPS.get(document.objective, Step("affine"))
    if document.outputs > 1 or step.kind not in ("sigmoid", "exp"):
        return document.base_score
    if step.kind == "exp":
        return np.log(document.base_score)
    # In float32, as in the library: near 1 its rounding shows.
    share = np.clip(document.base_score, 1e-6, 1 - 1e-6).astype(np.float32)
    return -np.log((1 / share - 1).astype(np.float64))


def _lines(document: Document) -> Callable[[Floats], Form]:
    table = np.asarray(document.model["weights"], np.float32).astype(np.float64).reshape(-1, document.outputs)
    # A linear booster adds the first class's base margin to every class.
    weights, base = table[:-1], _base_margin(document)[0]

    def form(signs: Floats) -> Form:
        column, size = signs[:, None], np.abs(signs)[:, None]
        gross, gross_bias = np.abs(weights) @ size, (np.abs(table[-1]) + abs(base)) @ size
        return Linear(
            Layer(weights @ column, (table[-1] + base) @ column, gross=gross, gross_bias=gross_bias), SINGLE
        )

    return form


def _forests(
    document: Document, count: int, coding: Coding, absent: bool, marker: float
) -> Callable[[Floats], Form]:
    markers = [0.0] * absent + [marker] * (not np.isnan(marker))
    if markers and (document.sets or coding.texts or coding.numbers):
        raise NotLowerable("it has categorical columns, and reads a number as missing")
    base, drops = _base_margin(document), document.drop_weights
    scale = (np.arange(len(document.trees)) < count) * (1.0 if drops is None else drops)
    # DART adds the base margin to each tree and takes it away again.
    roundings = count + 8 + (0 if drops is None else 2 * np.abs(scale).sum())

    def exact(nodes: Nodes) -> Nodes:
        # A categorical split sends its set to the right, and `Coding` expects it on the left.
        swap = np.isin(np.arange(len(nodes.left)), list(document.sets))
        left, right = np.where(swap, nodes.right, nodes.left), np.where(swap, nodes.left, nodes.right)
        nodes = replace(nodes, left=left, right=right, missing_left=nodes.missing_left ^ swap)
        for value in np.array(markers, np.float32):
            nodes = nodes.as_missing(float(_from(value)), float(float32_at_most(value)))
        return coding.rewrite(nodes, document.sets, lambda codes: (_from(codes), float32_below(codes + 1)))

    shared = exact(document.nodes)
    leaves = document.vector_leaves() if document.has_vector_leaves else None

    def form(signs: Floats) -> Form:
        size = np.abs(base) @ np.abs(signs)
        if leaves is None:
            nodes, weights = shared, scale * signs[np.asarray(document.model["tree_info"], np.int64)]
        else:
            nodes, weights = exact(replace(document.nodes, value=leaves @ signs)), scale
            size += np.maximum.reduceat(np.abs(leaves) @ np.abs(signs), nodes.roots).sum()
        return nodes.forest(coding.width, float(base @ signs), SINGLE, roundings * SINGLE * size, weights)

    return form


def _from(value: Any) -> Floats:
    """The least cell that is at least `value` once it is a float32."""
    return np.nextafter(float32_below(value), np.inf)
