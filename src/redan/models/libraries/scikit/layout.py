"""A model's input columns, and the features of the table that they are made of."""

import importlib.util
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import repeat
from typing import Self

import numpy as np
from scipy import sparse

from redan.core.arrays import Bools, Floats, Matrix, to_dense
from redan.data.table import indicator
from redan.data.values import cells_by_value
from redan.models.coding import OTHER, is_text, unseen_values
from redan.models.containers import Batch, Cells, cast_cells, holds
from redan.models.detector import DataFacts, NotLowerable, Options
from redan.models.libraries.scikit import _compat, boosters, kinds
from redan.models.libraries.scikit._compat import Estimator
from redan.models.libraries.scikit.columns import Columns, FeatureList, TextColumn
from redan.models.libraries.scikit.kinds import chain, library, sklearn_name, stages
from redan.models.libraries.scikit.tokens import VECTORIZERS, TokenColumn
from redan.models.precision import CellRounding, input_types

DOCUMENTS = "\x00documents"
_FLOAT64 = np.dtype(np.float64)


@dataclass(frozen=True, kw_only=True)
class InputLayout:
    """A *column* is an input of the model. A numeric one is one *feature*, and a text one has one a value."""

    # The names that the model was fitted on; None for arrays.
    fitted: tuple[str, ...] | None
    # The number of its columns, where it knows.
    inputs: int | None
    # For each text column, its values as the table writes them, and the cell that the model gets for each.
    text: Mapping[str, Mapping[str, object]]
    # The categories that its encoders and boosters know, for each column that has any.
    known: Mapping[str, Sequence[object]]
    # The columns that a booster takes as pandas categoricals, with their categories.
    categoricals: Mapping[str, Sequence[object]]
    # The columns that the data lacks and the model drops unread.
    unread: frozenset[str]
    # The columns of documents. A model that takes nothing else has one, called DOCUMENTS.
    tokens: Mapping[str, TokenColumn] = field(default_factory=dict)
    # The columns whose whole numbers must never become floating-point ones.
    spelled: frozenset[str] = frozenset()
    # The type of each feature.
    dtypes: Sequence[np.dtype] = ()
    # The library of its frames.
    frames: str = "pandas"
    # Whether the caller's frame has narrow floats, which scikit-learn treats otherwise than in an array.
    frame_matters: bool = False

    @classmethod
    def of(cls, model: Estimator, parts: Sequence[Estimator], options: Options) -> Self:
        """The layout of a model that is made of the estimators `parts`."""
        data = options.data
        entry = _first_estimator(model)
        names = getattr(model, "feature_names_in_", getattr(entry, "feature_names_in_", None))
        names = boosters.unshared_names(parts) if names is None else names
        if sklearn_name(entry) in VECTORIZERS:
            tokens = {DOCUMENTS: TokenColumn.of(entry, None, data.names)}
            layout = cls(
                fitted=(DOCUMENTS,),
                inputs=1,
                text={},
                known={},
                categoricals={},
                unread=frozenset(),
                tokens=tokens,
            )
        elif names is None:
            inputs = getattr(model, "n_features_in_", getattr(entry, "n_features_in_", None))
            inputs = inputs or len(data.names) or None
            layout = cls(fitted=None, inputs=inputs, text={}, known={}, categoricals={}, unread=frozenset())
        else:
            layout = cls._named(tuple(map(str, names)), entry, parts, options)
        dtypes = input_types(layout.names, layout.width or 1, options)
        if not _tells_integers_from_floats(parts, dtypes):
            dtypes = [dtype if dtype.kind == "f" else _FLOAT64 for dtype in dtypes]
        is_mixed_or_polars = data.container == "polars" or (
            data.container == "pandas" and len(set(dtypes)) > 1
        )
        frame_matters = is_mixed_or_polars and _has_narrow_float(dtypes)
        own_polars = data.container == "polars" and (frame_matters or any(map(kinds.runs_user_code, parts)))
        frames = "pandas" if importlib.util.find_spec("pandas") and not own_polars else "polars"
        return replace(layout, dtypes=dtypes, frames=frames, frame_matters=frame_matters)

    @classmethod
    def _named(
        cls, fitted: tuple[str, ...], entry: Estimator, parts: Sequence[Estimator], options: Options
    ) -> Self:
        data = options.data
        found = boosters.frame_categories(parts, options)
        categoricals = {name: found[name] for name in fitted if name in found}
        encoded = _encoder_categories(parts, data.categories)
        known = {
            name: [*encoded.get(name, ()), *categoricals.get(name, ())] for name in {*encoded, *categoricals}
        }
        text = {}
        for name in fitted:
            in_data = name if name in data.categories else name.strip()
            encodes_text = any(isinstance(value, str) for value in encoded.get(name, ()))
            if encodes_text or is_text(in_data, categoricals.get(name, ()), options):
                values = data.categories.get(in_data, ("",) if in_data in data.gaps or not data.names else ())
                text[name] = cells_by_value(values, data.originals.get(in_data, {}), known.get(name, ()))
        tokens = {name: TokenColumn.of(part, name, data.names) for name, part in _vectorizers(entry, fitted)}
        text = {name: cells for name, cells in text.items() if name not in tokens}
        unread = _dropped_and_absent(entry, fitted, data) - text.keys()
        return cls(
            fitted=fitted,
            inputs=len(fitted),
            text=text,
            known=known,
            categoricals=categoricals,
            unread=frozenset(unread),
            tokens=tokens,
            spelled=boosters.spelled_columns(parts),
        )

    @cached_property
    def features(self) -> dict[str, list[str]]:
        """Each column's features, in order."""
        features = {name: [name] for name in self.fitted or () if name not in self.unread}
        for name, cells in self.text.items():
            features[name] = [indicator(name.strip(), value) for value in cells]
        for name, column in self.tokens.items():
            features[name] = [column.tokenizer.prefix + word for word in column.words]
        return features

    @cached_property
    def names(self) -> tuple[str, ...] | None:
        """All the features, for a model that was fitted on names."""
        return self.fitted and tuple(name for names in self.features.values() for name in names)

    @property
    def width(self) -> int | None:
        return self.inputs if self.names is None else len(self.names)

    @property
    def unknown_values(self) -> frozenset[str]:
        """The indicators of the text values that the model never saw."""
        return frozenset(
            indicator(name.strip(), value)
            for name, cells in self.text.items()
            if name in self.known
            for value in unseen_values(cells, self.known[name])
        )

    @cached_property
    def _first_feature(self) -> dict[str, int]:
        starts = np.cumsum([0, *map(len, self.features.values())]).tolist()
        return dict(zip(self.features, starts, strict=False))

    @cached_property
    def _text_columns(self) -> dict[str, TextColumn]:
        return {
            name: TextColumn(
                self._first_feature[name] + np.arange(len(cells)), np.array([*cells.values(), OTHER], object)
            )
            for name, cells in self.text.items()
        }

    @cached_property
    def token_columns(self) -> dict[str, TokenColumn]:
        return {name: column.starting_at(self._first_feature[name]) for name, column in self.tokens.items()}

    @cached_property
    def rounding(self) -> CellRounding:
        return CellRounding(self.dtypes)

    @cached_property
    def _distinct_types(self) -> set[np.dtype]:
        return set(self.dtypes)

    @cached_property
    def float_dtypes(self) -> list[np.dtype]:
        """The types for a row with a fraction or a missing cell in a column of whole numbers."""
        common = self.common_type(self.dtypes)
        widened = common if common.kind == "f" else _FLOAT64
        pairs = zip(self.names or repeat(""), self.dtypes, strict=False)
        return [dtype if dtype.kind == "f" or name in self.spelled else widened for name, dtype in pairs]

    def common_type(self, dtypes: Sequence[np.dtype]) -> np.dtype:
        """The type of an array made of columns of these types."""
        return np.result_type(*(self._distinct_types if dtypes is self.dtypes else set(dtypes)))

    def fits_types(self, X: Matrix) -> Bools:
        """Whether each row's integer and boolean columns can hold its cells."""
        fits = np.ones(X.shape[0], bool)
        for dtype in self._distinct_types:
            if dtype.kind == "f" or np.can_cast(X.dtype, dtype):
                continue
            cells = X if len(self._distinct_types) == 1 else X[:, [own == dtype for own in self.dtypes]]
            if sparse.issparse(cells):
                fits[cells.tocoo().row[~holds(dtype, cells.data)]] = False
            else:
                fits &= holds(dtype, to_dense(cells)).all(axis=1)
        return fits

    def valid(self, cells: Matrix) -> Bools:
        """Whether each row has documents, and gives every text column one value: one indicator, or none."""
        valid = np.ones(cells.shape[0], bool)
        for documents in self.token_columns.values():
            valid &= documents.valid(cells)
        for column in self._text_columns.values():
            indicators = cells[:, column.features]
            valid &= ((indicators == 0) | (indicators == 1)).all(axis=1) & (indicators.sum(axis=1) <= 1)
        return valid

    def columns(self, *, in_frame: bool, is_sparse: bool) -> Columns:
        """The model's columns as functions of the features, from which lowering starts."""
        width = self.width or 0
        common = self.common_type(self.dtypes)
        features = FeatureList(self.dtypes)
        if self.fitted is None:
            columns = Columns.raw([f"f{k}" for k in range(width)], np.arange(width), features, common)
        else:
            texts = self._text_columns | self.token_columns
            source = np.array(
                [-1 if name in texts else self._first_feature.get(name, -1) for name in self.fitted]
            )
            coded = np.full(len(source), None)
            for name, column in texts.items():
                coded[self.fitted.index(name)] = column
            columns = replace(Columns.raw(self.fitted, source, features, common), coded=coded)
        if in_frame:
            dtypes = np.array([*self.dtypes, common], object)[columns.source]
            columns = replace(columns, dtypes=dtypes, polars=self.frames == "polars")
        return replace(columns, sparse=is_sparse, single=bool(self.rounding.columns))

    def frame(self, cells: Matrix, dtypes: Sequence[np.dtype]) -> Batch:
        """The rows as the frame that the model was fitted on. For documents alone, they may be sparse."""
        if DOCUMENTS in self.tokens:
            return self.tokens[DOCUMENTS].documents(cells)
        library = importlib.import_module(self.frames)
        if self.fitted is None:
            return library.DataFrame(
                {f"f{k}": cast_cells(cells[:, k], dtype) for k, dtype in enumerate(dtypes)}
            )
        is_one_block = len(self._distinct_types) == 1 and not (
            self.text or self.tokens or self.unread or self.categoricals
        )
        if self.frames == "pandas" and is_one_block:
            return library.DataFrame(cells, columns=self._pandas_header, copy=False)
        columns = {name: self._column(name, cells, dtypes) for name in self.fitted}
        if self.frames == "polars":
            # Only NaN differs from itself.
            nulled = {name: [None if cell != cell else cell for cell in columns[name]] for name in self.text}
            return library.DataFrame(columns | nulled, strict=False)
        series = {name: library.Series(column, dtype=column.dtype) for name, column in columns.items()}
        for name, categories in self.categoricals.items():
            keys = categories if name in self.text else np.array(categories, np.float64)
            codes = library.Index(keys).get_indexer(columns[name])
            series[name] = library.Categorical.from_codes(codes, list(categories))
        return library.DataFrame(series)

    @cached_property
    def _pandas_header(self) -> object:
        return importlib.import_module("pandas").Index(self.fitted)

    def _column(self, name: str, cells: Floats, dtypes: Sequence[np.dtype]) -> Cells:
        if name in self.unread:
            return np.zeros(len(cells))
        if name in self.tokens:
            return np.fromiter(self.token_columns[name].documents(cells), object)
        if name not in self.text:
            feature = self._first_feature[name]
            return cast_cells(cells[:, feature], dtypes[feature])
        column = self._text_columns[name]
        indicators = cells[:, column.features]
        return column.values[np.where(indicators.any(axis=1), indicators.argmax(axis=1), -1)]


def _has_narrow_float(dtypes: Sequence[np.dtype]) -> bool:
    return any(dtype.kind == "f" and dtype != _FLOAT64 for dtype in set(dtypes))


def _tells_integers_from_floats(parts: Sequence[Estimator], dtypes: Sequence[np.dtype]) -> bool:
    """Whether whole-number columns must keep their types. Most of scikit-learn casts them to float64."""
    # Beside a narrow float, the integer type decides in which type the two are joined.
    if _has_narrow_float(dtypes):
        return True
    return any(
        kinds.runs_user_code(part) or kinds.is_neighbours(part) or library(part) in ("lightgbm", "catboost")
        for part in parts
    )


def _first_estimator(model: Estimator) -> Estimator:
    """The first estimator to see the rows."""
    layers = chain(model)
    for layer in layers:
        if sklearn_name(layer) == "Pipeline" and len(stages(layer)) > 1:
            return _first_estimator(stages(layer)[0])
        if sklearn_name(layer) in kinds.ELIMINATORS:
            return layer
    return layers[-1]


def _vectorizers(entry: Estimator, fitted: Sequence[str]) -> Iterator[tuple[str, Estimator]]:
    """Each column that a leading ColumnTransformer hands to a vectorizer, with that vectorizer."""
    for _, part, column in entry.transformers_ if sklearn_name(entry) == "ColumnTransformer" else ():
        first = None if isinstance(part, str) else _first_estimator(part)
        if sklearn_name(first) in VECTORIZERS and isinstance(column, str | int):
            yield (column if isinstance(column, str) else fitted[column]), first


def _dropped_and_absent(entry: Estimator, fitted: Sequence[str], data: DataFacts) -> set[str]:
    """The columns that a leading ColumnTransformer drops, and that the data lacks."""
    if sklearn_name(entry) == "ColumnTransformer" and data.names:
        with suppress(NotLowerable):
            inputs = _compat.transformer_inputs(entry)
            read = {
                fitted[k] for name, part, _ in entry.transformers_ if part != "drop" for k in inputs[name]
            }
            present = {name.strip() for name in data.names}
            return {name for name in fitted if name not in read and name.strip() not in present}
    return set()


def _encoder_categories(
    parts: Sequence[Estimator], in_data: Mapping[str, Sequence[str]]
) -> dict[str, list[object]]:
    """The categories that the model's encoders know, by the name of the column."""
    known: dict[str, list[object]] = {}
    for part in parts:
        steps = stages(part) if sklearn_name(part) == "Pipeline" else [part]
        encoder = next((step for step in steps if sklearn_name(step) != "SimpleImputer"), None)
        names = getattr(part, "feature_names_in_", ())
        categories = getattr(encoder, "categories_", ())
        if len(names) == len(categories):
            for name, values in zip(names, categories, strict=True):
                known.setdefault(name, []).extend(values.tolist())
    # An encoder that was handed an array has no names, so its columns are told by their values.
    nameless = (part for part in parts if not hasattr(part, "feature_names_in_"))
    lists = [values.tolist() for part in nameless for values in getattr(part, "categories_", ())]
    for name in in_data.keys() - known.keys():
        overlaps = [len({*in_data[name]} & {*values}) for values in lists]
        if largest := max(overlaps, default=0):
            best = (values for values, overlap in zip(lists, overlaps, strict=True) if overlap == largest)
            known[name] = [value for values in best for value in values]
    return known
