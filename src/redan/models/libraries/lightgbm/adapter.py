"""The `Detector` for a LightGBM model, and its trees as a lowered form."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from redan.core.arrays import Floats, Ints, Matrix
from redan.core.errors import InputError, listing, require
from redan.core.startup import booster_library
from redan.data.table import default_names
from redan.models import precision
from redan.models.classes import class_notes, malicious_classes
from redan.models.coding import Coding, holds_codes
from redan.models.containers import Batch
from redan.models.detector import Ambiguity, Detector, NotLowerable, Options
from redan.models.forms import Form, Layer, Linear, LinearForest, Lowered, Step
from redan.models.function import from_object, overrides
from redan.models.heads import Head, describe, softmax_rows
from redan.models.libraries.lightgbm.text import ZERO, ModelText
from redan.models.parameters import LibraryParameters, StoredTrees
from redan.models.public_rows import Categories, as_matrix, with_categoricals
from redan.models.training_rows import TrainingRows
from redan.models.trees import Nodes, float32_at_most, just_below

_PURPOSE = "A LightGBM model"
# An object of the library, which is imported only once a model calls for it.
Native = Any
# Linear leaves are held as a dense matrix, of at most this many cells.
_MOST_LEAF_WEIGHTS = 2**25
# A model of this size reaches the library through a file. As a string it would be in memory twice more.
LARGE_BYTES = 2**25


def adapt(model: Native, options: Options) -> Detector:
    """The detector for a fitted wrapper or a booster. Both stop at their best round."""
    lightgbm = require("lightgbm", _PURPOSE)
    if isinstance(model, lightgbm.Booster):
        return _detector(model, options)
    if not isinstance(model, lightgbm.LGBMModel):
        raise InputError(f"The model is a LightGBM {type(model).__name__}. Pass a classifier or a booster.")
    if not model.__sklearn_is_fitted__():
        raise InputError(f"The {type(model).__name__} is not fitted. Fit it first.")
    if overrides(model, "lightgbm") or getattr(model, "pred_early_stop", False):
        return from_object(model, options)
    classifier = model if isinstance(model, lightgbm.LGBMClassifier) else None
    return _detector(model.booster_, options, classifier=classifier)


def open_bytes(data: bytes, options: Options) -> Detector:
    """The detector for a saved model, which holds only the rounds to use. Raises ValueError if damaged."""
    lightgbm = booster_library("lightgbm", _PURPOSE)
    text = ModelText.read(data)
    if len(data) < LARGE_BYTES:
        return _detector(lightgbm.Booster(model_str="".join(text.vetted())), options, text=text)
    del data
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model")
        with path.open("wb") as file:
            file.writelines(piece.encode() for piece in text.vetted())
        return _detector(lightgbm.Booster(model_file=path), options, text=text)


def _detector(
    booster: Native, options: Options, *, text: ModelText | None = None, classifier: Native = None
) -> Detector:
    # The library's own default is the best round, and -1 stands for all.
    settings = {"num_iteration": -1 if options.rounds == "all" else None}
    text = text or ModelText.read(booster.model_to_string(**settings))
    settings["num_threads"] = options.jobs
    labels = range(max(2, text.outputs)) if classifier is None else classifier.classes_
    head = _head(text, labels, options)
    names = column_names(text, options)
    categories = categories_of(text, names, options)
    coding = Coding.of(names, text.width, categories, options)
    rounding = precision.CellRounding(_cell_types(coding, options))
    # With a custom objective, even the classifier answers with margins.
    is_custom = text.objective == "custom"
    gives_logits = is_custom and text.outputs > 1

    def score(X: Matrix) -> Floats:
        X = coding.encode(rounding.rows(X))
        if not X.shape[0]:
            return np.empty(0)
        answer = booster.predict(_as_floats(X), **settings)
        return head.score(softmax_rows(answer) if gives_logits else answer)

    def public_answer(rows: Batch) -> Floats:
        answer = booster.predict(as_matrix(rows, categories), **settings)
        return softmax_rows(answer) if gives_logits else answer

    def calling(method: Callable[..., Floats]) -> Callable[[Batch], Floats]:
        return lambda rows: method(with_categoricals(rows, categories), **settings)

    predicts_labels = classifier is not None and not is_custom
    public = head.public(labels, names, public_answer)
    if predicts_labels:
        public = head.public(labels, names, calling(classifier.predict_proba), calling(classifier.predict))
    # The classifier compares its answer with 1 less that answer, whatever the objective.
    tie = 0.5 if head.probability or head.malicious[-1] else -0.5
    return Detector(
        description=describe("LightGBM", len(text.trees)),
        score=score,
        lower=lambda: rounding.lowered(_lower(text, coding, head)),
        threshold=head.threshold(tie if predicts_labels else None),
        probability=head.probability,
        names=coding.names,
        width=coding.width,
        notes=class_notes(labels, head.malicious),
        parameters=_parameters(text),
        unknown_values=coding.unknown_values,
        ambiguities=_precision_doubts(text, options),
        public=public,
        kind="lightgbm",
        training_rows=TrainingRows.from_metadata(text.metadata),
    )


def _head(text: ModelText, labels: Sequence[object], options: Options) -> Head:
    malicious = malicious_classes(labels, options)
    step = Step("affine")
    if text.objective in ("binary", "cross_entropy") or text.outputs > 1:
        step = Step("sigmoid", float(text.objective_settings.get("sigmoid", 1)))
    elif text.objective in ("poisson", "gamma", "tweedie"):
        step = Step("exp")
    elif text.objective == "cross_entropy_lambda":
        step = Step("softplus")
    one_vs_rest = text.objective == "multiclassova"
    return Head.of(malicious, options, step=step, one_vs_rest=one_vs_rest)


def _cell_types(coding: Coding, options: Options) -> list[np.dtype]:
    """LightGBM compares in float64, so only the caller's types round a cell."""
    types = precision.input_types(coding.names, coding.width, options)
    if options.data.container == "array" and options.data.names == default_names(coding.width):
        # It casts an array of whole numbers to float32, but not a frame of them.
        return [
            np.dtype(np.float32) if dtype.kind in "iu" and dtype.itemsize > 2 else dtype for dtype in types
        ]
    return types


def _as_floats(X: Matrix) -> Matrix:
    """The rows in a type that the library takes without rounding them."""
    if sparse.issparse(X):
        # The library drops tiny cells from dense rows only.
        cells = np.where(np.abs(X.data) <= ZERO, 0, X.data).astype(np.float64)
        return sparse.csr_matrix((cells, X.indices, X.indptr), X.shape)
    return X.astype(np.result_type(X.dtype, np.float32), copy=False)


def _precision_doubts(text: ModelText, options: Options) -> tuple[Ambiguity, ...]:
    if not precision.precision_unstated(options):
        return ()
    thresholds = text.nodes.threshold[text.nodes.left >= 0]
    differ = precision.part_at_round_value(thresholds, float32_at_most(thresholds)).any()
    return (precision.PRECISION_DOUBT,) if differ and precision.between_float32(thresholds) else ()


def _lower(text: ModelText, coding: Coding, head: Head) -> Lowered:
    if "sqrt" in text.objective_settings:
        raise NotLowerable("its output is squared (reg_sqrt)")
    if (text.zero_as_missing & np.isin(text.nodes.feature, [*coding.texts, *coding.numbers])).any():
        raise NotLowerable("it reads the first of an ordered column's categories as missing")
    nodes = text.nodes.as_missing(-ZERO, ZERO, where=text.zero_as_missing)
    nodes = coding.rewrite(nodes, text.sets, _cells_of_codes)
    rounds = len(text.trees) // text.outputs
    tree_weight = 1 / rounds if "average_output" in text.header else 1

    def form_of(signs: Floats) -> Form:
        weights = tree_weight * np.tile(signs, rounds)
        if text.is_linear:
            return _linear_forest(text, coding, nodes, weights)
        return nodes.forest(coding.width, weights=weights)

    return head.lower(text.outputs, form_of)


def _linear_forest(text: ModelText, coding: Coding, nodes: Nodes, weights: Floats) -> LinearForest:
    """The trees `nodes`, which are the model's with more nodes at their end, each times its weight."""
    constants, leaf, column, slopes = text.linear_leaves()
    if np.isin(column, [*coding.texts, *coding.numbers]).any():
        raise NotLowerable("its linear leaves read the codes of a categorical column")
    if coding.width * len(constants) > _MOST_LEAF_WEIGHTS:
        raise NotLowerable("it has too many columns and linear leaves")
    leaves = np.flatnonzero(text.nodes.left < 0)
    scale = weights[np.searchsorted(text.nodes.roots, leaves, "right") - 1]
    matrix, gross = np.zeros((2, coding.width, len(leaves)))
    np.add.at(matrix, (coding.starts[column], leaf), slopes * scale[leaf])
    # A leaf reads a column even if its coefficient is 0.
    np.add.at(gross, (coding.starts[column], leaf), (np.abs(slopes) + ZERO) * np.abs(scale[leaf]))
    numbered = nodes.copy()
    numbered.value[leaves] = np.arange(len(leaves))
    return LinearForest(
        trees=numbered.forest(coding.width, weights=weights != 0),
        leaves=Linear(Layer(matrix, constants * scale, gross=gross)),
        if_missing=text.nodes.value[leaves] * scale,
    )


def _cells_of_codes(codes: Ints) -> tuple[Floats, Floats]:
    """The least and the greatest cell that the library reads as each code: it truncates toward 0."""
    return np.where(codes == 0, np.nextafter(-1, 0), codes), just_below(codes + 1)


def column_names(text: ModelText, options: Options) -> list[str] | None:
    """The columns as the data spells them: LightGBM stores a space in a name as an underscore."""
    stored = text.names
    if all(name == f"Column_{column}" for column, name in enumerate(stored)):
        return None
    given = {*options.data.names, *options.data.categories}
    spellings: dict[str, list[str]] = {}
    for name in given.difference(stored):
        spellings.setdefault(name.replace(" ", "_").strip("_"), []).append(name)

    def as_in_data(name: str) -> str:
        found = spellings.get(name.strip("_"), [])
        return found[0] if name not in given and len(found) == 1 else name

    return [as_in_data(name) for name in stored]


def categories_of(text: ModelText, names: Sequence[str] | None, options: Options) -> Categories:
    """LightGBM stores a frame's lists of categories in order, but not the columns that they belong to."""
    lists = text.frame_categories
    declared = text.categorical
    if not lists or names is None or holds_codes(names, options):
        return {}
    # Ordered categories are coded without being declared, and declared columns may have been plain numbers.
    texts = [column for column, name in enumerate(names) if name in options.data.categories]
    for columns in (declared, sorted({*declared, *texts}), texts):
        if len(columns) == len(lists):
            return dict(zip(columns, lists, strict=True))
    raise InputError(
        f"Cannot tell which of the LightGBM model's columns have the categories {listing(lists, 3)}. "
        "Pass a function that builds the frame and calls the model."
    )


def _parameters(text: ModelText) -> LibraryParameters:
    """The leaves and thresholds, as the saved text holds them."""

    def stored_trees() -> list[StoredTrees]:
        threshold = text.nodes.threshold.copy()
        threshold[text.nodes.left >= 0] = text.per_split("threshold", np.float64)
        return StoredTrees(
            replace(text.nodes, threshold=threshold),
            divisor=len(text.trees) if "average_output" in text.header else 1,
            zeros_missing=bool(text.zero_as_missing.any()),
            leaves_apart=True,
        ).either_sign()

    return LibraryParameters(trees=stored_trees)
