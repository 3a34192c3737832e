"""The `Detector` for a fitted scikit-learn estimator, with all its wrappers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property

import joblib
import numpy as np
from scipy import sparse
from sklearn.base import is_classifier, is_outlier_detector, is_regressor
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

from redan.core.arrays import Bools, Floats
from redan.core.errors import InputError, first_line
from redan.core.text import plural
from redan.models.adapt import adapt_object
from redan.models.classes import class_notes, follows_predict, malicious_classes
from redan.models.containers import Batch
from redan.models.detector import (
    Ambiguity,
    Detector,
    NotLowerable,
    Options,
    Precision,
    PublicInterface,
    Zeros,
)
from redan.models.forms import Lowered
from redan.models.libraries.scikit import _compat, boosters, kinds
from redan.models.libraries.scikit._compat import Estimator
from redan.models.libraries.scikit.kinds import chain, is_hard_vote, library, sklearn_name
from redan.models.libraries.scikit.layout import DOCUMENTS, InputLayout
from redan.models.libraries.scikit.lowering import lower_model
from redan.models.libraries.scikit.parameters import parameters_of
from redan.models.libraries.scikit.precision_doubt import precision_is_in_doubt
from redan.models.libraries.scikit.scorer import Scorer, silence
from redan.models.libraries.scikit.scoring_copy import scoring_copy
from redan.models.libraries.scikit.tokens import VECTORIZERS
from redan.models.libraries.scikit.verdict import verdict_of
from redan.models.libraries.xgboost.zeros import (
    Splits,
    ZeroReading,
    gap_columns,
    plausible_zeros,
    read_zeros,
    zeros_doubt,
)
from redan.models.precision import PRECISION_DOUBT, precision_unstated
from redan.models.public_rows import Method, as_dense, is_frame, public_interface, with_categoricals

# These treat sparse rows as they treat dense ones, but for rounding.
_SPARSE_ALIKE = {
    *kinds.SELECTORS,
    *("Pipeline", "FeatureUnion", "ColumnTransformer", "FrozenEstimator", _compat.CALIBRATED_MEMBER),
    *("MaxAbsScaler", "StandardScaler", "SimpleImputer", "Binarizer", "Normalizer", "TfidfTransformer"),
    *("TruncatedSVD", "GaussianRandomProjection", "SparseRandomProjection", "OneClassSVM"),
}
# What an outlier detector's `predict` calls an outlier and an inlier.
_OUTLIER_LABELS = (-1, 1)
# The values of `Detector.kind`.
_FAMILIES = {
    **dict.fromkeys(kinds.LINEAR, "linear"),
    **dict.fromkeys(kinds.FORESTS, "forest"),
    "MLPClassifier": "mlp",
    "KNeighborsClassifier": "knn",
}


def adapt(model: Estimator, options: Options) -> Detector:
    """The detector for a classifier, a regressor or an outlier detector. Raises InputError for others."""
    _require_detector(model)
    *wrappers, final = chain(model)
    if library(final) in kinds.BOOSTERS and all(map(_only_passes_on, wrappers)):
        return replace(adapt_object(final, options), description=_describe(model))
    if sklearn_name(model) == "Pipeline" and sklearn_name(model.steps[0][1]) == "DictVectorizer":
        return _adapt_dictionaries(model, options)
    return _EstimatorReading(model, options).detector()


def _only_passes_on(wrapper: Estimator) -> bool:
    """Whether a wrapper changes neither the rows nor the verdict."""
    is_bare_pipeline = kinds.without_samplers(wrapper) is not wrapper
    return is_bare_pipeline or sklearn_name(wrapper) in {*kinds.SEARCHES, "FrozenEstimator"}


class _EstimatorReading:
    """A model with the choices that make it one function: its score, and the form of its rows."""

    def __init__(self, model: Estimator, options: Options) -> None:
        self.model = model
        self.options = options
        self.labels: Sequence[object] = _OUTLIER_LABELS
        malicious: Bools = np.array([True, False])
        if not is_outlier_detector(model):
            self.labels = [0, 1] if is_regressor(model) else list(model.classes_)
            malicious = malicious_classes(self.labels, options)
        self.verdict = verdict_of(model, malicious, options)
        self.quiet_model, self.parts = scoring_copy(model, options.jobs)
        self.layout = InputLayout.of(model, self.parts, options)
        self.xgboost_parts = [part for part in self.parts if library(part) == "xgboost"]
        self._hashed: set[int] = set()
        self.lower = cache(self._lower)

    def detector(self) -> Detector:
        scorer = self.scorer
        layout = self.layout
        final = chain(self.model)[-1]
        columns = None if layout.fitted is None else tuple(layout.features)
        return Detector(
            description=scorer.description,
            score=scorer,
            lower=lambda: self.lower(is_sparse=scorer.needs_sparse),
            threshold=self.verdict.threshold,
            probability=self.verdict.is_probability,
            names=layout.names,
            width=layout.width,
            notes=tuple(self._notes()),
            parameters=None if layout.tokens else parameters_of(self.model, scorer),
            unknown_values=layout.unknown_values,
            tokenizers=tuple(column.tokenizer for column in layout.tokens.values()),
            hashed_numbers=lambda: self._hashed,
            ambiguities=tuple(self._ambiguities()),
            public=self.public(self.model, self._public_rows, columns),
            kind=library(final)
            if library(final) in ("xgboost", "lightgbm")
            else _FAMILIES.get(sklearn_name(final)),
        )

    def _lower(self, *, is_sparse: bool) -> Lowered:
        with silence():
            columns = self.layout.columns(in_frame=self._needs_frame, is_sparse=is_sparse)
            if self._has_sparse_xgboost(is_sparse):
                columns = columns.through(lambda _, cells: boosters.without_tiny_cells(cells))
            try:
                lowered = lower_model(self.model, columns, self.verdict, self.options)
            except AttributeError as error:
                raise NotLowerable(f"Redan does not know this version of scikit-learn: {error}") from error
        self._hashed = columns.features.hashed
        if self.verdict.rule == "unknown" and follows_predict(self.options):
            raise NotLowerable("its `predict` has a rule of its own")
        return self.layout.rounding.lowered(lowered)

    def _has_sparse_xgboost(self, rows_are_sparse: bool) -> bool:
        return bool(self.xgboost_parts) and (rows_are_sparse or any(map(_makes_sparse_output, self.parts)))

    @cached_property
    def _stands_alone(self) -> bool:
        """Whether it is one of scikit-learn's estimators, in no wrapper and with no text columns."""
        only_trees_inside = all(hasattr(part, "tree_") for part in self.parts[1:])
        return bool(sklearn_name(self.model)) and only_trees_inside and not self.layout.text

    @property
    def _needs_frame(self) -> bool:
        """A lone estimator only checks its columns' names, and a frame is slow to make."""
        return (self.layout.fitted is not None or self.layout.frame_matters) and not self._stands_alone

    @cached_property
    def scorer(self) -> Scorer:
        if self._stands_alone and self.quiet_model is not self.model:
            self.quiet_model.__dict__.pop("feature_names_in_", None)
        takes_sparse = not self._needs_frame and _treats_sparse_as_dense(self.parts)
        scorer = Scorer(
            model=self.quiet_model,
            description=_describe(self.model),
            layout=self.layout,
            verdict=self.verdict,
            follow_predict=follows_predict(self.options) and hasattr(self.model, "predict"),
            labels=self.labels,
            needs_frame=self._needs_frame,
            may_write=not self._stands_alone,
            takes_sparse=takes_sparse,
            drops_tiny_cells=self._has_sparse_xgboost(False),
        )
        if takes_sparse:
            # Which of several equally near neighbours is taken depends on how distances are worked out.
            return replace(scorer, needs_sparse=any(map(kinds.is_neighbours, self.parts)))
        wants_sparse = self.options.data.container == "sparse" if self.zeros is None else self.zeros.missing
        # RobustScaler leaves sparse rows uncentred, and one that centres was fitted on dense ones.
        centres = any(getattr(part, "with_centering", False) for part in self.parts)
        if wants_sparse and not centres and not self.layout.text and scorer.accepts_sparse():
            stored = self.zeros.stored if self.zeros else ()
            return replace(
                scorer, needs_sparse=True, stored_zeros=stored, drops_tiny_cells=bool(self.xgboost_parts)
            )
        if self.zeros is not None and self.options.zeros == "missing":
            raise InputError(
                f"The model ({scorer.description}) takes no sparse rows, so XGBoost gets zeros as values. "
                "Leave out --zeros."
            )
        return scorer

    @cached_property
    def zeros(self) -> ZeroReading | None:
        """How XGBoost gets zeros. None without it, or where an encoder's sparse output settles that."""
        if not self.xgboost_parts or any(map(_makes_sparse_output, self.parts)):
            return None
        gaps = gap_columns(self.layout.names, self.layout.width or 0, self.options.data)
        return read_zeros(self.options, self.xgboost_splits, gaps)

    def xgboost_splits(self) -> Splits:
        is_transformed = any(hasattr(part, "transform") for part in self.parts[1:])
        lower = (lambda: self.lower(is_sparse=False)) if is_transformed else None
        return boosters.raw_splits(self.xgboost_parts, lower)

    def public(
        self, model: Estimator, prepare: Callable[[Batch], object], columns: Sequence[str] | None
    ) -> PublicInterface:
        """The methods of the user's own `model`, on what `prepare` makes of the user's own rows."""

        def calling(name: str) -> Method | None:
            def call(rows: Batch) -> Floats:
                # A forest that adds its trees on several threads breaks a tie differently from call to call.
                with joblib.parallel_config(backend="sequential"):
                    return getattr(model, name)(prepare(rows))

            return call if hasattr(model, name) else None

        verdict = self.verdict
        values = calling("predict_proba" if verdict.from_probabilities else verdict.method)
        return public_interface(
            verdict.malicious,
            self.labels,
            columns,
            predict=None if verdict.method == "predict" else calling("predict"),
            values=None if verdict.top_class else values,
            are_probabilities=verdict.from_probabilities,
        )

    def _public_rows(self, rows: Batch) -> Batch:
        if self.layout.tokens:
            return self.layout.frame(
                rows if DOCUMENTS in self.layout.tokens else as_dense(rows), self.layout.dtypes
            )
        if self.scorer.needs_sparse:
            return self.zeros.public_rows(rows) if self.zeros else rows
        if sparse.issparse(rows):
            return rows if self.scorer.takes_sparse and self.scorer.accepts_sparse() else as_dense(rows)
        positions = {name: position for position, name in enumerate(self.layout.features)}
        categories = {positions[name]: known for name, known in self.layout.categoricals.items()}
        return with_categoricals(rows, categories)

    def _ambiguities(self) -> Iterator[Ambiguity]:
        if self.zeros is not None and self.scorer.needs_sparse:
            yield from self.zeros.ambiguities
        if precision_unstated(self.options) and precision_is_in_doubt(self.parts, self._lower_in):
            yield PRECISION_DOUBT

    def _lower_in(self, precision: Precision) -> Lowered:
        options = replace(self.options, precision=precision).with_data(dtype=np.dtype(precision).type)
        return _EstimatorReading(self.model, options).lower(is_sparse=self.scorer.needs_sparse)

    def _notes(self) -> Iterator[str]:
        if is_outlier_detector(self.model):
            yield "The model detects outliers, which count as flagged. Its score is minus its decision value."
        else:
            yield from class_notes(self.labels, self.verdict.malicious)
        if self.zeros is not None and self.zeros.missing == self.scorer.needs_sparse:
            yield self.zeros.note
        if is_hard_vote(chain(self.model)[-1]) and not self.verdict.top_class:
            yield "The model's score is the share of its voters that flag a row."
        elif not self.verdict.from_probabilities and hasattr(self.model, "predict_proba"):
            yield "The model's score is its decision value, which its `predict` follows, not its probability."


def _adapt_dictionaries(model: Estimator, options: Options) -> Detector:
    """A pipeline that takes a dict for each row is the rest of it, on the columns that the keys name."""
    vectorizer, rest = model[0], model[1:]
    names = tuple(map(str, vectorizer.feature_names_))
    # The other features each stand for one text value of a key, as in `proto=tcp`.
    numeric = [column for column, name in enumerate(names) if vectorizer.separator not in name]
    vectorized = replace(options, zeros=None, precision=None).with_data(
        container="sparse" if vectorizer.sparse else "array",
        from_file=False,
        dtype=np.float32 if vectorizer.dtype == np.float32 else np.float64,
        names=names,
        categories={},
        dtypes={},
        parsed=False,
        stored_zeros={},
    )
    # A sparse vectorizer stores the zeros that a dict has, and XGBoost reads only absent keys as missing.
    readings: tuple[Zeros, ...] = (options.zeros or "value",)
    reading = _EstimatorReading(rest, vectorized)
    if vectorizer.sparse and reading.xgboost_parts and options.zeros is None:
        splits = reading.xgboost_splits()
        is_numeric = np.isin(splits.column, numeric)
        on_keys = Splits(splits.column[is_numeric], splits.cut[is_numeric], splits.missing_left[is_numeric])
        readings = plausible_zeros(on_keys, gap_columns(names, len(names), options.data), vectorized.data)
    kept = numeric if readings[0] == "value" else []
    if not vectorizer.sparse:
        vectorized = replace(vectorized, zeros="value")
    reading = _EstimatorReading(rest, vectorized.with_data(stored_zeros=dict.fromkeys(kept, True)))
    detector = reading.detector()
    keys = {name: name.partition(vectorizer.separator)[0] for name in names}
    columns = tuple(
        dict.fromkeys(key if key in options.data.categories else name for name, key in keys.items())
    )
    keep_zeros = {names[column] for column in kept}

    def as_dictionaries(rows: Batch) -> list[dict[str, object]]:
        cells = zip(*(rows[name] for name in rows.columns), strict=True) if is_frame(rows) else as_dense(rows)
        pairs = (zip(columns, row, strict=True) for row in cells)
        return [{name: cell for name, cell in row if name in keep_zeros or cell != 0} for row in pairs]

    return replace(
        detector,
        names=names,
        notes=class_notes(reading.labels, reading.verdict.malicious),
        ambiguities=(zeros_doubt(readings),) if len(readings) > 1 else (),
        public=reading.public(model, as_dictionaries, columns),
    )


def _require_detector(model: Estimator) -> None:
    """Refuse a model that is not a fitted classifier or outlier detector with one score for each class."""
    name = type(model).__name__
    try:
        if hasattr(model, "fit"):
            check_is_fitted(model)
        final = chain(model)[-1]
    except NotFittedError as error:
        raise InputError(f"The model ({name}) is not fitted. Call its `fit` first.") from error
    except AttributeError as error:
        raise InputError(
            f"The model ({name}) holds no fitted estimator: {first_line(error)}. Fit it, with refit=True."
        ) from error
    has_scores = is_hard_vote(final) or hasattr(model, "predict_proba") or hasattr(model, "decision_function")
    if is_regressor(model) or (has_scores and is_outlier_detector(model)):
        return
    if not has_scores or not hasattr(model, "classes_"):
        problem = "gives no scores" if is_classifier(model) else "is not a classifier"
        raise InputError(
            f"The model ({name}) {problem}. Pass a fitted classifier that has `predict_proba` or "
            "`decision_function`, or a function from a batch of rows to scores."
        )
    target_type = str(getattr(_compat.label_binarizer(final), "y_type_", ""))
    if np.ndim(model.classes_[0]) or target_type.startswith("multilabel"):
        raise InputError(
            f"The model ({name}) gives several labels a row. Pass a function that gives one score."
        )
    if len(model.classes_) > 2 and getattr(final, "decision_function_shape", None) == "ovo":
        raise InputError(
            f"The model ({name}) scores pairs of classes. Set its decision_function_shape to 'ovr'."
        )


def _makes_sparse_output(part: Estimator) -> bool:
    """Whether a transformer can make sparse columns of dense ones."""
    is_one_hot = getattr(part, "sparse_output", False) or getattr(part, "encode", None) == "onehot"
    return bool(is_one_hot or sklearn_name(part) in VECTORIZERS or getattr(part, "sparse_output_", False))


def _treats_sparse_as_dense(parts: Sequence[Estimator]) -> bool:
    """Whether sparse rows are sure to get the scores of dense ones, but for the rounding of a sum."""
    for part in parts:
        is_own_classifier = bool(sklearn_name(part)) and hasattr(part, "classes_")
        if not (
            sklearn_name(part) in _SPARSE_ALIKE
            or is_own_classifier
            or library(part) in ("lightgbm", "catboost")
        ):
            return False
        if kinds.is_neighbours(part) and not _has_sparse_points(part):
            return False
    # A scaler divides dense rows and multiplies sparse ones, and a tree can tell the results apart.
    return not (any(map(kinds.is_scaler, parts)) and any(map(kinds.is_stepwise, parts)))


def _has_sparse_points(neighbours: Estimator) -> bool:
    with suppress(NotLowerable):
        return bool(sparse.issparse(_compat.training_rows(neighbours)))
    return False


def _describe(model: Estimator) -> str:
    """For people: "RandomForestClassifier, 100 trees, in a Pipeline"."""
    *wrappers, final = chain(model)
    phrases = [type(final).__name__]
    members: Sequence[Estimator] = getattr(final, "estimators_", ())
    if sklearn_name(final) == "HistGradientBoostingClassifier":
        phrases.append(plural(final.n_iter_ * final.n_trees_per_iteration_, "tree"))
    elif isinstance(members, np.ndarray):
        phrases.append(plural(members.size, "tree"))
    elif len(members):
        phrases.append(plural(len(members), "tree" if hasattr(members[0], "tree_") else "member"))
    elif len(getattr(final, "intercepts_", ())) > 1:
        phrases.append("-".join(str(len(bias)) for bias in final.intercepts_[:-1]))
    if wrappers:
        phrases.append(f"in a {type(model).__name__}")
    return ", ".join(phrases)
