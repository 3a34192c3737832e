"""A model's input columns, and the features of the table that they are made of."""

import importlib.util
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from redan.core.arrays import Bools, Floats
from redan.data.table import indicator
from redan.models.detector import Options
from redan.models.scikit.columns import Columns, Text
from redan.models.scikit.kinds import chain, kind, stages

# What a text cell holds when none of its indicators is set: a value that no model knows.
OTHER = "\x00other"


@dataclass(frozen=True)
class Layout:
    # The names that the model was fitted on; None for arrays.
    fitted: tuple[str, ...] | None
    # The number of its columns, where it knows.
    inputs: int | None
    # For each text column, its values as the table writes them and as the model knows them.
    text: dict[str, dict[str, Any]]
    # The columns that the data lacks and the model drops unread.
    unread: frozenset[str]
    dtype: Any

    @classmethod
    def of(cls, model: Any, parts: Sequence[Any], options: Options) -> Self:
        """`parts` are the estimators that the model is made of."""
        entry = _entry(model)
        names = getattr(model, "feature_names_in_", getattr(entry, "feature_names_in_", None))
        if names is None:
            inputs = getattr(model, "n_features_in_", getattr(entry, "n_features_in_", None))
            return cls(None, inputs or len(options.data.names) or None, {}, frozenset(), options.data.dtype)
        fitted, known, text = tuple(map(str, names)), _vocabulary(parts, options.data.categories), {}
        for name in fitted:
            seen = options.data.categories.get(name, options.data.categories.get(name.strip()))
            if seen is not None or any(isinstance(value, str) for value in known.get(name, ())):
                text[name] = _values(known.get(name, ()), ("",) if seen is None else seen)
        unread: set[str] = set()
        if kind(entry) == "ColumnTransformer" and options.data.names:
            inputs, present = (
                entry._transformer_to_input_indices,
                {name.strip() for name in options.data.names},
            )
            read = {
                fitted[k] for name, part, _ in entry.transformers_ if part != "drop" for k in inputs[name]
            }
            unread = {name for name in {*fitted} - read - {*text} if name.strip() not in present}
        return cls(fitted, len(fitted), text, frozenset(unread), options.data.dtype)

    @cached_property
    def features(self) -> dict[str, list[str]]:
        """Each column's features, in order."""
        return {
            name: [indicator(name.strip(), value) for value in self.text[name]]
            if name in self.text
            else [name]
            for name in self.fitted or ()
            if name not in self.unread
        }

    @cached_property
    def names(self) -> tuple[str, ...] | None:
        return self.fitted and tuple(name for names in self.features.values() for name in names)

    @property
    def width(self) -> int | None:
        return self.inputs if self.names is None else len(self.names)

    @cached_property
    def first(self) -> dict[str, int]:
        """The position of each column's first feature."""
        starts = np.cumsum([0, *map(len, self.features.values())]).tolist()
        return dict(zip(self.features, starts, strict=False))

    @cached_property
    def groups(self) -> dict[str, Text]:
        return {
            name: Text(self.first[name] + np.arange(len(values)), np.array([*values.values(), OTHER], object))
            for name, values in self.text.items()
        }

    def columns(self) -> Columns:
        width = self.width or 0
        if self.fitted is None:
            return Columns.raw([f"f{k}" for k in range(width)], np.arange(width), width, self.dtype)
        source = np.array([-1 if name in self.text else self.first.get(name, -1) for name in self.fitted])
        coded = np.full(len(source), None)
        for name, group in self.groups.items():
            coded[self.fitted.index(name)] = group
        return replace(Columns.raw(self.fitted, source, width, self.dtype), coded=coded)

    def valid(self, cells: Floats) -> Bools:
        """Whether each row gives every text column one value: it sets one indicator, or none."""
        valid = np.ones(len(cells), bool)
        for group in self.groups.values():
            marks = cells[:, group.features]
            valid &= ((marks == 0) | (marks == 1)).all(axis=1) & (marks.sum(axis=1) <= 1)
        return valid

    def frame(self, cells: Floats) -> Any:
        """The rows as a pandas frame, or without pandas as a Polars one."""
        if self._header is not None and not self.text and not self.unread:
            return importlib.import_module("pandas").DataFrame(cells, columns=self._header, copy=False)
        columns = {name: self._column(name, cells) for name in self.fitted or ()}
        if self._header is not None:
            pandas = importlib.import_module("pandas")
            return pandas.DataFrame({name: pandas.Series(c, dtype=c.dtype) for name, c in columns.items()})
        for name in self.text:
            columns[name] = [value if value == value else None for value in columns[name]]
        return importlib.import_module("polars").DataFrame(columns, strict=False)

    @cached_property
    def _header(self) -> Any:
        if not importlib.util.find_spec("pandas"):
            return None
        return importlib.import_module("pandas").Index(self.fitted)

    def _column(self, name: str, cells: Floats) -> Any:
        if name not in self.text:
            return np.zeros(len(cells)) if name in self.unread else cells[:, self.first[name]]
        marks = cells[:, self.groups[name].features]
        return self.groups[name].values[np.where(marks.any(axis=1), marks.argmax(axis=1), -1)]


def _entry(model: Any) -> Any:
    """The first estimator to see the rows."""
    layers = chain(model)
    for layer in layers:
        if kind(layer) == "Pipeline" and len(stages(layer)) > 1:
            return _entry(stages(layer)[0])
    return layers[-1]


def _vocabulary(parts: Sequence[Any], seen: Mapping[str, Sequence[str]]) -> dict[str, list[Any]]:
    """The categories that the model's encoders know, by the name of the column."""
    known: dict[str, list[Any]] = {}
    for part in parts:
        steps = stages(part) if kind(part) == "Pipeline" else [part]
        encoder = next((step for step in steps if kind(step) != "SimpleImputer"), None)
        names = getattr(part, "feature_names_in_", ())
        if len(names) and len(names) == len(getattr(encoder, "categories_", ())):
            for name, values in zip(names, encoder.categories_, strict=True):  # type: ignore[union-attr]
                known.setdefault(name, []).extend(values.tolist())
    # An encoder that was handed an array has no names, so its columns are told by their values.
    nameless = (part for part in parts if not hasattr(part, "feature_names_in_"))
    lists = [values.tolist() for part in nameless for values in getattr(part, "categories_", ())]
    for name in seen.keys() - known.keys():
        shared = [len({*seen[name]} & {*values}) for values in lists]
        if most := max(shared, default=0):
            known[name] = [v for values, n in zip(lists, shared, strict=True) if n == most for v in values]
    return known


def _values(known: Sequence[Any], seen: Sequence[str]) -> dict[str, Any]:
    """The data's values and the model's: an attacker can use one that no audited row has."""
    values: dict[str, Any] = {value: value or np.nan for value in seen}
    folded = {value.casefold(): value for value in seen}
    # Tables trim their text, so a value as it was written comes last and overrules a trimmed one.
    for value in sorted(known, key=lambda value: value in values):
        if value is None or value != value:
            values[""] = value
        elif isinstance(value, str):
            values[value if value in values else value.strip()] = value
        else:
            values[folded.get(str(value).casefold(), str(value))] = value
    return dict(sorted(values.items()))
