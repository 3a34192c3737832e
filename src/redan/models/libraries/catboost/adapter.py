"""The `Detector` for a CatBoost model."""

import hashlib
import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

import numpy as np
from scipy import sparse

from redan.core import cache, limits
from redan.core.arrays import BLOCK_CELLS, Floats, Matrix, blocks, to_dense
from redan.core.errors import InputError, require
from redan.core.startup import blocking_imports
from redan.data.values import cells_by_value
from redan.models.classes import class_notes, malicious_classes
from redan.models.coding import OTHER, Coding
from redan.models.containers import Batch
from redan.models.detector import Detector, NotLowerable, Options
from redan.models.forms import Lowered, Step
from redan.models.function import from_object, overrides
from redan.models.heads import Head, describe
from redan.models.libraries.catboost.export import PURPOSE, Native
from redan.models.libraries.catboost.lowering import forests
from redan.models.precision import CellRounding, input_types
from redan.models.public_rows import Method, as_dense, is_frame

_CLASSIFIER_LOSSES = ("Logloss", "CrossEntropy", "MultiClass", "MultiClassOneVsAll", "Focal")
_MULTI_LABEL_LOSSES = ("MultiLogloss", "MultiCrossEntropy")
# CatBoost's exponential is an approximation, good to about this much.
_EXP_PRECISION = 2.0**-40

# CatBoost's files have no public layout to vet, so a process that is free to crash tries them first.
# It does without the optional libraries that take a third of its time to import.
_TRIAL = """
import sys
class Blocker:
    def find_spec(self, name, *_):
        if name in ("polars", "pyarrow"):
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, Blocker())
import contextlib, catboost, numpy
model = catboost.CatBoost().load_model(sys.argv[1], sys.argv[2])
if len(model.feature_names_) <= int(sys.argv[3]) and not model.get_text_feature_indices():
    with contextlib.suppress(catboost.CatBoostError):
        model.save_model(sys.argv[1] + ".json", "json")
    rows = numpy.random.default_rng(0).integers(-2, 3, (16, len(model.feature_names_))) ** 15
    model.predict(rows, thread_count=1)
"""
# The trial gets this long, and a second more for each MiB of the file.
_TRIAL_SECONDS = 60


def adapt(model: Native, options: Options) -> Detector:
    """The detector for a fitted model. One that stopped early holds only the rounds that it uses."""
    catboost = require("catboost", PURPOSE)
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

    metadata = dict(model.get_metadata())
    loss = json.loads(metadata.get("params", "{}")).get("loss_function", {}).get("type", "")
    outputs = np.size(model.get_scale_and_bias()[1])
    is_classifier = loss in _CLASSIFIER_LOSSES or isinstance(model, catboost.CatBoostClassifier)
    if outputs > 1 and (not is_classifier or loss in _MULTI_LABEL_LOSSES):
        raise InputError(f"The CatBoost model has {outputs} targets. Audit a model with one.")
    labels = model.classes_ if is_classifier and len(model.classes_) else (0, 1)
    prediction_type, step = _output(loss, is_classifier)
    malicious = malicious_classes(labels, options)
    one_vs_rest = loss == "MultiClassOneVsAll"
    head = Head.of(malicious, options, step=step, precision=_EXP_PRECISION, one_vs_rest=one_vs_rest)
    inputs = _Inputs(model, options)

    def score(X: Matrix) -> Floats:
        if not X.shape[0]:
            return np.empty(0)
        rows = inputs.rows(X)
        return head.score(catboost.CatBoost.predict(model, rows, prediction_type, thread_count=options.jobs))

    def lower() -> Lowered:
        if outputs > 1 and outputs != len(labels):
            raise NotLowerable("some of its classes had no rows in training")
        return inputs.rounding.lowered(
            head.lower(outputs, forests(model, outputs, inputs.coding, inputs.rows))
        )

    tie = None
    if is_classifier and not one_vs_rest:
        cut = float(metadata.get("binclass_probability_threshold", 0.5)) if outputs == 1 else 0.5
        tie = cut if malicious[-1] else 1 - cut
    return Detector(
        description=describe("CatBoost", model.tree_count_),
        score=score,
        lower=lower,
        threshold=head.threshold(tie),
        probability=head.probability,
        names=inputs.coding.names,
        width=inputs.coding.width,
        notes=class_notes(labels, malicious),
        hashed_numbers=lambda: [
            inputs.coding.starts[column] for column in inputs.categories if column not in inputs.coding.texts
        ],
        public=head.public(
            labels,
            inputs.names,
            _predict_method(model, prediction_type),
            _predict_method(model, "Class") if is_classifier else None,
        ),
    )


def _output(loss: str, is_classifier: bool) -> tuple[str, Step]:
    """The `prediction_type` that gives the model's score, and that score as a function of its margin."""
    if is_classifier:
        return "Probability", Step("sigmoid")
    if loss in ("Poisson", "Tweedie"):
        return "Exponent", Step("exp")
    return "RawFormulaVal", Step("affine")


def open_bytes(data: bytes, options: Options) -> Detector:
    """The detector for a saved model. Raises ValueError if it is damaged."""
    file_format = "cbm" if data.startswith(b"CBM1") else "json"
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model")
        path.write_bytes(data)
        # The two processes import the library at the same time.
        with ThreadPoolExecutor(1) as executor:
            trial = executor.submit(_try_out, data, path, file_format)
            with blocking_imports("pyarrow"):
                catboost = require("catboost", PURPOSE)
        trial.result()
        return adapt(catboost.CatBoost().load_model(str(path), file_format), options)


def _try_out(data: bytes, path: Path, file_format: str) -> None:
    """Raise ValueError unless the file of this `data` passes `_TRIAL`. A pass is kept for later runs."""
    setup = f"{_TRIAL} {version('catboost')} {limits.COLUMNS.most} ".encode()
    key = f"catboost-{hashlib.sha256(setup + data).hexdigest()}.trial"
    if cache.load(key):
        return
    command = [sys.executable, "-P", "-c", _TRIAL, str(path), file_format, str(limits.COLUMNS.most)]
    try:
        subprocess.run(command, capture_output=True, check=True, timeout=_TRIAL_SECONDS + len(data) / 2**20)
    except subprocess.SubprocessError as error:
        raise ValueError("CatBoost cannot read it") from error
    cache.store(key, b"passed")


def _predict_method(model: Native, prediction_type: str) -> Method:
    def call(rows: Batch) -> Floats:
        # The library matches a frame by the names that it stores, which are numbers if it was given none.
        if is_frame(rows):
            rows.columns = model.feature_names_
        if categorical := model.get_cat_feature_indices():
            # It refuses a category that a file's reader or an edit has made a float.
            rows = np.array(rows.rows() if hasattr(rows, "iter_rows") else as_dense(rows), object)
            rows[:, categorical] = np.frompyfunc(_as_category, 1, 1)(rows[:, categorical])
        return model.predict(rows, prediction_type=prediction_type, thread_count=1)

    return call


def _as_category(cell: object) -> object:
    return f"{cell + 0.0:.17g}" if isinstance(cell, float | np.floating) else cell


class _Inputs:
    """The model's columns. CatBoost takes a category as text, so each is coded and then spelt out again."""

    def __init__(self, model: Native, options: Options) -> None:
        stored = model.feature_names_
        self.names = None if stored == [str(column) for column in range(len(stored))] else stored
        data = options.data
        self.categories: dict[int, list[object]] = {}
        for column in model.get_cat_feature_indices():
            if data.parsed and stored[column] in data.gaps:
                raise InputError(
                    f"The model reads {stored[column]!r} as a category, and the file has numbers there "
                    "beside empty cells or placeholders such as `-`, which CatBoost tells apart. Pass the "
                    "frame as you load it, or save it as Parquet."
                )
            originals = data.originals.get(stored[column], {})
            # The model stores no values, so only the data shows them.
            values = data.categories.get(stored[column]) or data.numeric_strings.get(stored[column], ())
            cells = cells_by_value(values, originals)
            self.categories[column] = [cell for cell in cells.values() if isinstance(cell, str | int)]
        self.coding = Coding.of(self.names, len(stored), self.categories, options)
        # The library itself casts to float32, so only float16 adds a rounding.
        self.rounding = CellRounding(
            input_types(self.coding.names, self.coding.width, options), (np.float16,)
        )

    def rows(self, X: Matrix) -> Batch:
        """A copy of the rows as the library takes them. It locks the array that it is given."""
        X = self.coding.encode(self.rounding.rows(X))
        if self.categories:
            return self._with_text(to_dense(X))
        with np.errstate(over="ignore"):
            if sparse.issparse(X):
                # Built from its parts, a sparse matrix gets the int32 indices that the library insists on.
                return sparse.csr_matrix(
                    (X.data.astype(np.float32), X.indices.copy(), X.indptr.copy()), X.shape
                )
            # It reads columns twice as fast as rows. Rows are transposed quickest while in the cache.
            columns = np.empty(X.shape, np.float32, order="F")
            for block in blocks(len(X), min(64 * X.shape[1], BLOCK_CELLS // 64)):
                columns[block] = X[block]
            return columns

    def _with_text(self, numbers: Floats) -> Batch:
        rows = numbers.astype(object)
        for column, categories in self.categories.items():
            cells = numbers[:, column]
            if column not in self.coding.texts:
                rows[:, column] = [_as_category(cell) for cell in cells]
                continue
            # No code stands for a missing cell if the data has one, and otherwise for an unknown value.
            no_code = "nan" if np.isnan(self.coding.texts[column]).any() else OTHER
            rows[:, column] = np.array([*categories, no_code], object)[
                np.nan_to_num(cells, nan=-1).astype(int)
            ]
        return rows
