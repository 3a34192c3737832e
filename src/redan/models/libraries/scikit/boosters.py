"""XGBoost, LightGBM and CatBoost classifiers inside scikit-learn's wrappers."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

import numpy as np
from scipy import sparse

from redan.core.arrays import Matrix, stored_cells
from redan.data.table import default_names
from redan.models.adapt import adapt_object
from redan.models.detector import NotLowerable, Options
from redan.models.forms import SINGLE, Forest, Lowered
from redan.models.forms.composite import simple_forms
from redan.models.function import overrides
from redan.models.libraries.lightgbm import adapter as lightgbm
from redan.models.libraries.lightgbm.text import ModelText
from redan.models.libraries.scikit._compat import Estimator
from redan.models.libraries.scikit.columns import Columns
from redan.models.libraries.scikit.encoders import category_codes, is_raw
from redan.models.libraries.scikit.fold import fold
from redan.models.libraries.scikit.kinds import OutputSpec, library, transformers_of
from redan.models.libraries.xgboost import adapter as xgboost
from redan.models.libraries.xgboost.document import BoosterDocument
from redan.models.libraries.xgboost.zeros import Splits
from redan.models.public_rows import Categories

# XGBoost casts a stored cell below about 1e-45 to a stored 0, which no threshold can tell from an absent
# one. So Redan reads cells up to this size as 0, which leaves room for a scaler to shrink them.
_TINY = 1e-30


def without_tiny_cells(X: Matrix) -> Matrix:
    X = X.copy()
    stored_cells(X)[np.abs(stored_cells(X)) < _TINY] = 0
    if sparse.issparse(X):
        X.eliminate_zeros()
    return X


def probability_cut(booster: Estimator) -> float | None:
    """The probability above which `predict` gives the second of two classes; None if it has another rule."""
    if overrides(booster, library(booster)) or callable(getattr(booster, "objective", None)):
        return None
    if library(booster) == "catboost":
        if is_one_vs_rest(booster) and len(booster.classes_) == 2:
            return None
        return float(dict(booster.get_metadata()).get("binclass_probability_threshold", 0.5))
    return 0.5


def is_one_vs_rest(booster: Estimator) -> bool:
    """Whether each class has a sigmoid of its own, in place of one softmax."""
    if library(booster) == "catboost":
        return bool(booster.get_all_params().get("loss_function") == "MultiClassOneVsAll")
    return library(booster) == "lightgbm" and _text(booster).objective == "multiclassova"


def _text(booster: Estimator) -> ModelText:
    return ModelText.read(booster.booster_.model_to_string(num_iteration=1))


def _document(booster: Estimator) -> BoosterDocument:
    return BoosterDocument.parse(bytes(xgboost.raw_model(booster)))


def _stored_categories(booster: Estimator, options: Options) -> tuple[Sequence[str], Categories]:
    """The booster's column names, and the categories of those that were categorical in its training frame."""
    if library(booster) == "xgboost":
        document = _document(booster)
        return document.names or (), document.categories
    if library(booster) == "lightgbm":
        text = _text(booster)
        names = lightgbm.column_names(text, options)
        return names or (), lightgbm.categories_of(text, names, options)
    return (), {}


def unshared_names(parts: Sequence[Estimator]) -> Sequence[str] | None:
    """The columns of a CatBoost member that reads the model's own rows. It does not tell its wrappers."""
    if any(transformers_of(part) or hasattr(part, "estimators_features_") for part in parts):
        return None
    stored = (part.feature_names_ for part in parts if library(part) == "catboost")
    return next((names for names in stored if names and names != list(map(str, range(len(names))))), None)


def spelled_columns(parts: Iterable[Estimator]) -> frozenset[str]:
    """The columns that CatBoost reads as categories, in which it refuses floating-point numbers."""
    boosters = (part for part in parts if library(part) == "catboost")
    return frozenset(part.feature_names_[k] for part in boosters for k in part.get_cat_feature_indices())


def frame_categories(parts: Iterable[Estimator], options: Options) -> dict[str, Sequence[object]]:
    """The categories of each column that some booster among `parts` takes as a categorical."""
    found = {}
    for part in parts:
        names, categories = _stored_categories(part, options)
        for column, known in categories.items():
            # A ColumnTransformer puts its step's name before the column's.
            found[names[column]] = found[names[column].partition("__")[2]] = known
    return found


def lower_booster(booster: Estimator, columns: Columns, spec: OutputSpec) -> Lowered:
    """The booster's answer, as a form over the raw features."""
    columns = category_codes(columns, _stored_categories(booster, spec.options)[1])
    options = _member_options(booster, columns, spec)
    if library(booster) == "catboost" and columns.text():
        columns, options = _with_indicators(booster.feature_names_, columns, options)
    detector = adapt_object(booster, options)
    for column in (column for column in detector.hashed_numbers() if columns.coded[column] is None):
        if not (is_raw(columns, column) and columns.source[column] < len(columns.features.types)):
            raise NotLowerable(
                f"its categorical column {columns.names[column]!r} is not that column as it was"
            )
        columns.features.hashed.add(int(columns.source[column]))
    lowered = detector.lower()
    if not spec.probability and hasattr(booster, "predict_proba"):
        if len(spec.malicious) > 2 or [step.kind for step in lowered.link.steps] != ["sigmoid"]:
            raise NotLowerable(f"it reads the decision values of a {type(booster).__name__}")
        lowered = Lowered(lowered.form, fill=lowered.fill)
    return fold(lowered, columns)


def _with_indicators(names: Sequence[str], columns: Columns, options: Options) -> tuple[Columns, Options]:
    """Each text column as its raw indicators, and the options under which a booster reads those."""
    parts = [columns.take([column]) for column in range(len(columns))]
    categories = {}
    for column in columns.text():
        features, values = columns.coded[column]
        parts[column] = Columns.raw(
            [names[column]] * len(features), features, columns.features, columns.dtype
        )
        categories[names[column]] = tuple(map(str, values[:-1]))
    return Columns.joined(parts), options.with_data(names=tuple(names), categories=categories, dtypes={})


def _member_options(booster: Estimator, columns: Columns, spec: OutputSpec) -> Options:
    """Options that leave the booster's own adapter nothing to guess."""
    data = spec.options.data
    labels = np.array(
        [str(label) for label in (booster.classes_ if hasattr(booster, "predict_proba") else (0, 1))]
    )
    names = default_names(len(columns))
    with_zeros = (
        np.flatnonzero(np.isin(columns.source, list(data.stored_zeros))) if spec.options.zeros is None else ()
    )
    container = "array" if data.names == default_names(len(data.names)) else "pandas"
    return Options(
        malicious=tuple(labels[spec.malicious].tolist()),
        benign=tuple(labels[~spec.malicious].tolist()),
        # Any threshold asks for the total probability.
        threshold=None if spec.top_class else 0.5,
        zeros=None if columns.sparse else "value",
        jobs=spec.options.jobs,
    ).with_data(
        container="sparse" if columns.sparse else container,
        from_file=False,
        names=names,
        dtypes=dict.fromkeys(names, columns.dtype if columns.dtype.kind in "iuf" else np.dtype(np.float64)),
        stored_zeros=dict.fromkeys(map(int, with_zeros), True),
    )


def raw_splits(boosters: Sequence[Estimator], lower: Callable[[], Lowered] | None) -> Splits:
    """The splits of a model's XGBoost members: in the user's units if `lower` works, else in their own."""
    splits = []
    if lower is not None:
        with suppress(NotLowerable, ValueError):
            splits = [_forest_splits(forest) for forest in xgboost_forests(lower())]
    splits = splits or [xgboost.splits_of(_document(booster)) for booster in boosters]
    return Splits(
        column=np.concatenate([part.column for part in splits]),
        cut=np.concatenate([part.cut for part in splits]),
        missing_left=np.concatenate([part.missing_left for part in splits]),
    )


def xgboost_forests(lowered: Lowered) -> list[Forest]:
    """Of all the libraries, only XGBoost adds its leaves in float32."""
    return [
        form for form in simple_forms(lowered.form) if isinstance(form, Forest) and form.precision == SINGLE
    ]


def _forest_splits(forest: Forest) -> Splits:
    inner = forest.feature >= 0
    return Splits(forest.feature[inner], forest.threshold[inner], forest.missing_left[inner])
