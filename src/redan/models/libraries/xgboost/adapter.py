"""The `Detector` for an XGBoost model. It scores with a private copy of the booster."""

import re
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from redan.core.arrays import Bools, Floats, Matrix, blocks, stored_cells, take_columns, to_dense
from redan.core.errors import InputError, require
from redan.core.startup import booster_library
from redan.models.classes import class_notes, malicious_classes
from redan.models.coding import Coding, holds_codes
from redan.models.containers import Batch
from redan.models.detector import Ambiguity, Detector, NotLowerable, Options, PublicInterface
from redan.models.forms import SINGLE, Lowered
from redan.models.function import from_object, overrides
from redan.models.heads import Head, describe, softmax_rows
from redan.models.libraries.xgboost import dump, lowering
from redan.models.libraries.xgboost.document import BoosterDocument
from redan.models.libraries.xgboost.zeros import Splits, ZeroReading, gap_columns, read_zeros
from redan.models.parameters import LibraryParameters, StoredTrees
from redan.models.precision import CellRounding, input_types
from redan.models.public_rows import as_matrix, with_categoricals
from redan.models.training_rows import TrainingRows
from redan.models.trees import Nodes

_PURPOSE = "An XGBoost model"
# An object of the library, which is imported only once a model calls for it.
Native = Any

_ROUNDS_DOUBT = Ambiguity(
    "rounds",
    ("all", "best"),
    "whether the XGBoost model stops at its best round, as XGBClassifier does and Booster does not",
    coverable=False,
)


def adapt(model: Native, options: Options) -> Detector:
    """The detector for a fitted wrapper, which stops at its best round, or a booster, which does not."""
    xgboost = require("xgboost", _PURPOSE)
    is_wrapper = isinstance(model, xgboost.XGBModel)
    if not is_wrapper and not isinstance(model, xgboost.Booster):
        raise InputError(f"The model is an XGBoost {type(model).__name__}. Pass a classifier or a booster.")
    if overrides(model, "xgboost"):
        return from_object(model, options)
    raw = raw_model(model)
    missing = getattr(model, "missing", None)
    reading = _BoosterReading(
        document=BoosterDocument.parse(bytes(raw)),
        raw=raw,
        options=options,
        stops_early=options.rounds == "best" if options.rounds else is_wrapper,
        missing=np.nan if missing is None else float(missing),
        labels=model.classes_ if isinstance(model, xgboost.XGBClassifier) else None,
    )
    return reading.detector(_object_interface(model, is_wrapper, reading))


def raw_model(model: Native) -> bytearray:
    """A wrapper's or a booster's document, as UBJSON."""
    try:
        return (model.get_booster() if hasattr(model, "get_booster") else model).save_raw("ubj")
    except ValueError as error:
        raise InputError(f"The {type(model).__name__} is not fitted. Fit it first.") from error


def open_bytes(data: bytes, options: Options) -> Detector:
    """The detector for a saved model or a dump. Raises ValueError if it is damaged."""
    document = dump.document_of(data, options) if re.match(dump.START, data) else BoosterDocument.parse(data)
    from_wrapper = "scikit_learn" in document.attributes
    stops_early = options.rounds == "best" if options.rounds else from_wrapper
    reading = _BoosterReading(
        document=document, raw=document.vetted(), options=options, stops_early=stops_early
    )
    if "classifier" in document.attributes.get("scikit_learn", "").lower():
        reading = replace(reading, labels=reading.classes)
    detector = reading.detector(_booster_interface(reading.booster, reading))
    if options.rounds or from_wrapper or document.trees_in(document.best_rounds) == len(document.trees):
        return detector
    return replace(detector, ambiguities=(*detector.ambiguities, _ROUNDS_DOUBT))


def splits_of(document: BoosterDocument) -> Splits:
    inner = document.nodes.left >= 0
    return Splits(
        document.nodes.feature[inner], document.conditions[inner], document.nodes.missing_left[inner]
    )


@dataclass(frozen=True, kw_only=True)
class _BoosterReading:
    """A model with the choices that make it one function: its rounds, its zeros and its classes."""

    document: BoosterDocument
    raw: bytearray
    options: Options
    stops_early: bool
    # The wrapper's `missing`: a number that stands for a missing cell.
    missing: float = np.nan
    # A classifier's classes. Other models have no threshold of their own.
    labels: Sequence[object] | None = None

    def __post_init__(self) -> None:
        outputs = self.document.outputs
        if outputs > 1 and not self.document.objective.startswith("multi:"):
            raise InputError(f"The XGBoost model has {outputs} targets. Audit a model with one.")
        names = self.document.names
        data = self.options.data
        if self.document.omits_categories and names and data.names and not holds_codes(names, self.options):
            raise InputError(
                "XGBoost before 3.1 did not save the categories behind the model's codes. Fit it with a "
                "newer version, or pass an array without column names that holds the codes."
            )

    @property
    def classes(self) -> Sequence[object]:
        return range(max(2, self.document.outputs)) if self.labels is None else self.labels

    @property
    def rounds(self) -> int | None:
        """The rounds that count. None stands for all."""
        return self.document.best_rounds if self.stops_early else None

    @property
    def marker(self) -> float:
        """A number other than 0 that stands for a missing cell, or NaN."""
        return np.nan if self.missing == 0 else self.missing

    @cached_property
    def head(self) -> Head:
        malicious = malicious_classes(self.classes, self.options)
        return Head.of(malicious, self.options, step=lowering.output_step(self.document), precision=SINGLE)

    @cached_property
    def coding(self) -> Coding:
        return Coding.of(self.document.names, self.document.width, self.document.categories, self.options)

    @cached_property
    def rounding(self) -> CellRounding:
        """The library itself casts to float32, so only float16 adds a rounding."""
        return CellRounding(input_types(self.coding.names, self.coding.width, self.options), (np.float16,))

    @cached_property
    def zeros(self) -> ZeroReading:
        document = self.document
        options = self.options
        if document.is_linear:
            return ZeroReading(True, "neither adds to a linear model")
        if options.zeros is None:
            if self.missing == 0:
                return ZeroReading(True, "the model has missing=0")
            if document.attributes.get("zeros") in ("missing", "value"):
                return ZeroReading(document.attributes["zeros"] == "missing", "the model says so")
            if document.categories or (document.sets and options.data.container != "sparse"):
                return ZeroReading(False, "it has categorical columns")
        gaps = gap_columns(document.names, document.width, options.data)
        return read_zeros(options, lambda: splits_of(document), gaps)

    @cached_property
    def zero_is_missing(self) -> Bools:
        """For each of the model's columns."""
        columns = np.full(self.document.width, self.zeros.missing)
        columns[[column for column in self.zeros.stored if column < len(columns)]] = False
        return columns

    @cached_property
    def booster(self) -> Native:
        """A copy of the booster, whose threads and device are Redan's to set."""
        xgboost = booster_library("xgboost", _PURPOSE)
        with warnings.catch_warnings(action="ignore"):
            booster = xgboost.Booster({"nthread": self.options.jobs}, model_file=self.raw)
            booster.set_param({"nthread": self.options.jobs, "device": "cpu"})
            # This settles the configuration before any threads share the booster.
            booster.num_features()
        return booster

    def detector(self, public: PublicInterface) -> Detector:
        document = self.document
        trees = document.trees_in(self.rounds)
        # The classifier cuts at 0.5 even where its objective answers with a margin.
        tie = 0.5 if self.head.probability or self.head.malicious[-1] else -0.5
        return Detector(
            description="XGBoost, linear" if document.is_linear else describe("XGBoost", trees),
            score=self._scorer(),
            lower=self._lower,
            threshold=self.head.threshold(None if self.labels is None else tie),
            probability=self.head.probability,
            names=self.coding.names,
            width=self.coding.width,
            notes=tuple(self._notes()),
            parameters=_parameters(document, trees, self.zeros.missing),
            unknown_values=self.coding.unknown_values,
            ambiguities=self.zeros.ambiguities,
            public=public,
            kind="linear" if document.is_linear else "xgboost",
            training_rows=TrainingRows.from_metadata(document.attributes),
        )

    def _notes(self) -> Iterator[str]:
        yield from class_notes(self.classes, self.head.malicious)
        if self.document.trees_in(self.rounds) < len(self.document.trees):
            yield f"XGBoost stopped early: as its classifier does, Redan uses the first {self.rounds} rounds."
        if not self.document.is_linear:
            yield self.zeros.note

    def _scorer(self) -> Callable[[Matrix], Floats]:
        booster = self.booster
        gives_margins = self.document.objective == "multi:softmax"
        lock = threading.Lock()

        def predict(X: Matrix, missing: float) -> Floats:
            if self.document.is_linear:
                with lock:
                    return _predict_linear(booster, X, gives_margins, self.options.jobs)
            return booster.inplace_predict(
                sparse.csr_matrix(X) if sparse.issparse(X) else X,
                iteration_range=(0, self.rounds or 0),
                predict_type="margin" if gives_margins else "value",
                missing=missing,
                validate_features=False,
            )

        def score(X: Matrix) -> Floats:
            X = _in_float32(self.coding.encode(self.rounding.rows(X)), self.marker)
            answers = (predict(*batch) for batch in self._batches(X))
            scores = (self.head.score(softmax_rows(each) if gives_margins else each) for each in answers)
            return np.concatenate([np.empty(0), *scores])

        return score

    def _batches(self, X: Matrix) -> Iterator[tuple[Matrix, float]]:
        """The rows, with the `missing` under which the library reads their zeros as `zeros` says."""
        if not X.shape[0]:
            return
        if self.zero_is_missing.all():
            yield X, 0.0
        elif not self.zero_is_missing.any() and not sparse.issparse(X):
            yield X, np.nan
        else:
            # Store every cell of the columns that the trees read, and nothing of the others.
            used = self.document.used_columns
            for block in blocks(X.shape[0], len(used)):
                cells = to_dense(take_columns(X[block], used), np.float32)
                if self.zeros.missing:
                    cells = np.where((cells == 0) & self.zero_is_missing[used], np.float32(np.nan), cells)
                starts = np.arange(len(cells) + 1, dtype=np.int32) * len(used)
                columns = np.tile(used.astype(np.int32), len(cells))
                yield sparse.csr_array((cells.ravel(), columns, starts), (len(cells), X.shape[1])), np.nan

    def _lower(self) -> Lowered:
        document = self.document
        if not document.is_linear:
            trees = document.trees_in(self.rounds)
            form_of = lowering.forests(document, trees, self.coding, self.zero_is_missing, self.marker)
            return self.rounding.lowered(self.head.lower(document.outputs, form_of))
        if not np.isnan(self.marker) or self.coding.has_categories:
            raise NotLowerable("it is a linear booster with categorical columns or a `missing` value")
        lowered = self.head.lower(document.outputs, lowering.linear_models(document))
        return self.rounding.lowered(replace(lowered, fill=np.zeros(self.coding.width)))


def _in_float32(X: Matrix, marker: float) -> Matrix:
    """The rows as the library casts them, with NaN in place of `marker`."""
    with np.errstate(over="ignore"):
        X = X.astype(np.float32, copy=not np.isnan(marker))
    if not np.isnan(marker):
        stored_cells(X)[stored_cells(X) == np.float32(marker)] = np.nan
    return X


def _predict_linear(booster: Native, X: Matrix, margins: bool, jobs: int) -> Floats:
    """Only a DMatrix reaches a linear booster, and it refuses infinite cells. Their rows get NaN."""
    rows = sparse.csr_matrix(X, copy=True)
    infinite = np.flatnonzero(np.isinf(rows.data))
    rows.data[infinite] = 0
    matrix = booster_library("xgboost", _PURPOSE).DMatrix(rows, nthread=jobs)
    answer = booster.predict(matrix, output_margin=margins, validate_features=False)
    answer[np.searchsorted(rows.indptr, infinite, "right") - 1] = np.nan
    return answer


def _object_interface(model: Native, is_wrapper: bool, reading: _BoosterReading) -> PublicInterface:
    """The user's own wrapper or booster, called on the user's own frame or matrix."""
    if not is_wrapper:
        return _booster_interface(model, reading)
    settings: dict[str, object] = {"validate_features": False}
    if reading.options.rounds == "all" and not reading.document.is_linear:
        settings["iteration_range"] = (0, model.get_booster().num_boosted_rounds())

    def calling(method: Callable[..., Floats]) -> Callable[[Batch], Floats]:
        def call(rows: Batch) -> Floats:
            if not reading.document.is_linear:
                rows = reading.zeros.public_rows(rows)
            return method(with_categoricals(rows, reading.document.categories), **settings)

        return call

    if reading.labels is None:
        return reading.head.public(reading.classes, reading.document.names, calling(model.predict))
    answer, predict = calling(model.predict_proba), calling(model.predict)
    return reading.head.public(reading.classes, reading.document.names, answer, predict)


def _booster_interface(booster: Native, reading: _BoosterReading) -> PublicInterface:
    """A booster's own prediction, on a matrix in which each category stands as its code."""
    document = reading.document
    margins = document.objective == "multi:softmax"

    def answer(rows: Batch) -> Floats:
        rows = as_matrix(rows, document.categories)
        if document.is_linear:
            matrix = booster_library("xgboost", _PURPOSE).DMatrix(rows)
            values = booster.predict(matrix, output_margin=margins, validate_features=False)
        else:
            values = booster.inplace_predict(
                reading.zeros.public_rows(rows),
                iteration_range=(0, reading.rounds or 0),
                predict_type="margin" if margins else "value",
                validate_features=False,
            )
        return softmax_rows(values) if margins else values

    return reading.head.public(reading.classes, document.names, answer)


def _parameters(document: BoosterDocument, trees: int, zeros_missing: bool) -> LibraryParameters:
    """The leaves and thresholds of its first `trees` trees, as the saved document holds them."""

    def stored_trees() -> list[StoredTrees]:
        nodes = replace(document.nodes, threshold=document.conditions)
        end = [*nodes.roots, len(nodes.left)][trees]
        used = Nodes(
            **{name: array[: trees if name == "roots" else end] for name, array in vars(nodes).items()}
        )
        found = StoredTrees(used, ties_go_right=True, casts_to_float32=True, zeros_missing=zeros_missing)
        return found.either_sign()

    return LibraryParameters(trees=stored_trees)
