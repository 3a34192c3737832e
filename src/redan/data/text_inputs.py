"""A column that a model reads as text: which of the model's one-hot inputs each of its cells sets."""

from collections.abc import Collection, Mapping
from functools import cached_property

import numpy as np
import polars as pl

from redan.core.arrays import take_columns, to_dense
from redan.core.errors import InputError, listing
from redan.data.cells import missing_as_null, to_text
from redan.data.features import to_frame
from redan.data.table import BaseTable, Table, WrittenColumn, indicator
from redan.data.values import MISSING, PANDAS_NA, Vocabulary, value_key

# How pandas and scikit-learn spell a missing cell in the name of a one-hot column, as in `proto_nan`.
_MISSING_IN_NAMES = ("nan", "None", "<NA>")
# Zeek's TSV logs write this where its JSON logs leave the field out.
_ZEEK_UNSET = "-"


class TextInput:
    """One column as text, with each cell spelled as the model spells it.

    The column may be a text feature, a side column, or a numeric feature whose numbers are categories.

    `inputs` has the value that each of the model's inputs for it stands for, and `unknown` those whose values
    the model never saw. `own_model` says that Redan built the model.
    """

    def __init__(
        self,
        table: BaseTable,
        column: str,
        inputs: Mapping[str, str],
        *,
        own_model: bool = False,
        unknown: Collection[str] = (),
    ) -> None:
        self._table = table
        self._column = column
        self._is_numeric = column in table.position
        self._own_model = own_model
        self._vocabulary = Vocabulary(inputs.values(), own_model=own_model)
        self._written = self._reread() if self._needs_spelling() else None
        texts = self._distinct_texts
        value_of = {name: self._value_in_name(name, value) for name, value in inputs.items()}
        known = [value for name, value in value_of.items() if name not in unknown]
        self._vocabulary = Vocabulary(known, own_model=own_model)
        matches = {text: self._match(text) for text in texts}
        # The value that each text becomes: the model's, or else its own.
        self._spelling = {text: (text or "") if match is None else match for text, match in matches.items()}
        occurring = set(self._spelling.values())

        self.has_known_value = any(match is not None for match in matches.values())
        if not self.has_known_value:
            self._refuse_padding()
        self.values = tuple(sorted({*occurring, *value_of.values()}))
        # The feature for each of the model's inputs.
        self.features = {name: indicator(column, value) for name, value in value_of.items()}
        # The model's inputs that no row sets, and the features that rows set and the model never saw.
        self.absent = [name for name, value in value_of.items() if value not in occurring]
        self.unseen = [indicator(column, value) for value in sorted(occurring - set(known))] if known else []
        # Whether its features must be made anew from `cells`, and the table's features that they replace.
        respelled = any((text or "") != value for text, value in self._spelling.items())
        self.is_rebuilt = respelled or self._written is not None or column not in table.categories
        self.replaced = [column, *self._indicators]

    def cells(self, chunk: Table) -> pl.Series:
        """One of `values` for each row of a chunk."""
        texts = pl.Series(list(self._spelling), dtype=pl.String)
        values = pl.Series(list(self._spelling.values()), dtype=pl.String)
        return self._texts(chunk).replace_strict(texts, values, return_dtype=pl.String).alias(self._column)

    def find(self, value: str) -> str | None:
        """The one of `values` that the rules mean by `value`, if there is one."""
        if value in self.values:
            return value
        close = [other for other in self.values if value_key(other) == value_key(value)]
        return close[0] if len(close) == 1 else None

    @property
    def _indicators(self) -> list[str]:
        return [indicator(self._column, value) for value in self._table.categories.get(self._column, ())]

    def _needs_spelling(self) -> bool:
        """Whether the model tells apart cells that the table's features do not."""
        table = self._table
        known = self._vocabulary.values
        if self._is_numeric and self._column in table.numeric_strings:
            return bool(known)
        if self._is_numeric and table.parsed:
            knows_placeholder = any(value.strip().lower() in MISSING for value in known - {""})
            return self._vocabulary.has_twins or (knows_placeholder and self._column in table.gaps)
        # Release 0.2.0 trained on a file's `NA` as a value like any other.
        has_missing = table.from_csv and "" in table.categories.get(self._column, ())
        return self._own_model and has_missing and not PANDAS_NA.isdisjoint(known - {""})

    def _reread(self) -> WrittenColumn | None:
        table = self._table
        if table.reread is None or self._column not in table.columns:
            return None
        return table.reread(table.columns.index(self._column))

    @cached_property
    def _distinct_texts(self) -> set[str | None]:
        table = self._table
        if self._column in table.categories and self._written is None:
            return {value or None for value in table.categories[self._column]}
        chunks = table.chunks(side=self._column in table.side_names)
        return {text for chunk in chunks for text in self._texts(chunk).unique()}

    def _texts(self, chunk: Table) -> pl.Series:
        """A chunk's cells as text, null where they are missing."""
        if self._written is not None:
            texts = to_text(self._written.cells.gather(np.searchsorted(self._written.rows, chunk.rows)))
        elif self._is_numeric:
            numbers = take_columns(chunk.X, np.array([chunk.position[self._column]]))
            return to_text(pl.Series(to_dense(numbers)[:, 0]))
        elif self._column in chunk.categories:
            marks = take_columns(chunk.X, np.array([chunk.position[name] for name in self._indicators]))
            return to_frame(marks, self._indicators, chunk.categories).to_series()
        else:
            texts = to_text(chunk.side_column(self._column))
        return missing_as_null(texts) if chunk.from_csv and not self._own_model else texts

    def _value_in_name(self, name: str, value: str) -> str:
        """The value that an input stands for, where a library has respelled it to make the input's name."""
        texts = self._distinct_texts
        if value in texts or name.endswith(f"={value}"):
            return value
        if value in _MISSING_IN_NAMES and "" not in self._vocabulary.values:
            return ""
        # LightGBM stores a space as an underscore.
        spaced = [text for text in texts if text and text.replace(" ", "_") == value]
        return spaced[0] if len(spaced) == 1 else value

    def _match(self, text: str | None) -> str | None:
        match = self._vocabulary.match(text)
        if match is not None:
            return match
        if self._table.layout == "zeek" and self._table.parsed and text in (None, _ZEEK_UNSET):
            return self._vocabulary.match(_ZEEK_UNSET if text is None else None)
        # A number is the same category however it is spelled, unless its container says that it is text.
        if text is not None and self._holds_numbers and isinstance(number := value_key(text), float):
            return self._vocabulary.match(number)
        return None

    @cached_property
    def _holds_numbers(self) -> bool:
        if not self._table.parsed:
            return self._column in self._table.dtypes or (self._is_numeric and self._written is None)
        keys = (value_key(text) for text in self._distinct_texts if text is not None)
        return self._is_numeric or all(isinstance(key, float) for key in keys)

    def _refuse_padding(self) -> None:
        """If no cell is known as it stands, and some are once trimmed, the owner's loading may trim them."""
        trimmed = {value.strip() for value in self._vocabulary.values} - {""}
        padded = sorted(text for text in self._distinct_texts if text and text.strip() in trimmed)
        if padded and self._table.from_csv:
            raise InputError(
                f"{self._table.source} has {listing(padded, 3)} in {self._column!r}, which the model knows "
                f"only with other padding: {listing(sorted(self._vocabulary.values), 3)}. "
                "Save the file with the text as the model gets it."
            )
