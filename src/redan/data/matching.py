"""Matching a table's columns to a model's inputs: by name where both have names, otherwise by position."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import Generic

import numpy as np

from redan.core.arrays import Ints, Matrix, stored_cells, take_columns
from redan.core.errors import InputError, listing, suggestion
from redan.core.text import plural
from redan.data import roles
from redan.data.features import FeatureBuilder, as_numbers
from redan.data.flows import cicflowmeter
from redan.data.positional import by_position, is_numeric, shares_names
from redan.data.table import BaseTable, Table, TableT, indicator
from redan.data.text_inputs import TextInput

# From here on, float64 cannot hold every integer.
_FIRST_INEXACT_INTEGER = 2.0**53
# A misspelt name is compared with at most this many columns, since each comparison is slow.
_MAX_SUGGESTIONS = 5000

# Reduces a name to what counts in a comparison, or to None if it must match nothing.
NameKey = Callable[[str], str | None]


def align(
    table: TableT,
    names: tuple[str, ...] | None,
    width: int | None,
    also: Iterable[str] = (),
    *,
    own_model: bool = False,
    unknown: Collection[str] = (),
) -> tuple[TableT, Ints]:
    """Cut a table down to what a model reads. Every value of a text column that it reads is kept.

    Args:
        table: The rows.
        names: The model's inputs, or None if it has no names for them.
        width: The number of its inputs, where it has no names. None for a function, which is handed all
            the features as they are.
        also: Other columns to keep, if they exist.
        own_model: Whether Redan built the model. See `values.Vocabulary`.
        unknown: The indicators among `names` whose values the model never saw.

    Returns:
        The table, and the place in it of each of the model's inputs.
    """
    is_function = names is None and width is None
    if names is None or not shares_names(table, names):
        table, names = by_position(table, names, width)
    also = tuple(also)
    if names == table.names and not unknown and all(name in table.position for name in also):
        inputs = names
        source = np.arange(len(names))
    else:
        matcher = _Matcher(table, own_model=own_model, unknown=unknown)
        inputs = matcher.match_inputs(names)
        table = matcher.table_with([*inputs, *matcher.match_existing(also)])
        source = np.array([table.position[name] for name in inputs], np.int64)
    if not own_model:
        _require_exact_cells(table, inputs, is_function=is_function)
    return table, source


def _require_exact_cells(table: BaseTable, inputs: Sequence[str], *, is_function: bool) -> None:
    """Refuse cells that a matrix of float64 cannot hand to the model as the caller holds them."""
    if is_function and table.numeric_strings:
        raise InputError(
            f"{table.source} holds numbers as strings in {listing(sorted(table.numeric_strings), 4)}, which "
            "the model may read either way. Convert them to numbers, or to a categorical type if they are "
            "text to it."
        )
    stated = set(table.dtypes.values())
    long_doubles = {dtype for dtype in stated if dtype.itemsize > 8}
    if long_doubles and (columns := [name for name in inputs if table.dtypes.get(name) in long_doubles]):
        raise InputError(
            f"{table.source} has long doubles in {listing(columns, 4)}. Convert them to float64."
        )
    long_integers = {dtype for dtype in stated if dtype.kind in "iu" and dtype.itemsize == 8}
    for chunk in table.chunks() if long_integers else ():
        large = {table.names[column] for column in _columns_past_exact_integers(chunk.X)}
        if large and (columns := [n for n in inputs if n in large and table.dtypes.get(n) in long_integers]):
            raise InputError(
                f"{table.source} has integers of 2**53 or more in {columns[0]!r}, which Redan cannot hold "
                "exactly. Convert the column to float64 if the model reads it as a number, and otherwise to "
                "categories of text."
            )


def _columns_past_exact_integers(X: Matrix) -> list[int]:
    values = stored_cells(X)
    if values.dtype != np.float64 or not values.size:
        return []
    # Two reductions, which skip NaN, clear nearly every table without a copy of it.
    if max(np.fmax.reduce(values, axis=None), -np.fmin.reduce(values, axis=None)) < _FIRST_INEXACT_INTEGER:
        return []
    return np.unique((abs(X) >= _FIRST_INEXACT_INTEGER).nonzero()[1]).tolist()


class _Matcher(Generic[TableT]):
    """Finds the feature that each name means. It may have to make one from a side column, or as text."""

    def __init__(self, table: TableT, *, own_model: bool, unknown: Collection[str]) -> None:
        self._table = table
        self._own_model = own_model
        self._unknown = frozenset(unknown)
        self._side = table.side_names
        self._columns = list(dict.fromkeys([*table.names, *table.categories, *self._side]))
        # The columns whose values a name may spell out. An open-ended table's names are never taken apart.
        text = [*table.categories, *(() if table.implicit_zeros else self._side)]
        self._text_columns = _by_unique_key(
            [name for name in dict.fromkeys(text) if name != table.label], _loose_name
        )
        # The columns that are read as text, and the side columns that are read as numbers.
        self._texts: dict[str, TextInput] = {}
        self._numbers: list[str] = []
        # The inputs that are 0 in every row, since the data never has them.
        self._absent: list[str] = []

    def match_inputs(self, names: Sequence[str]) -> tuple[str, ...]:
        """The feature for each of the model's inputs."""
        table = self._table
        indicators = {
            indicator(column, value): (column, value)
            for column, values in table.categories.items()
            for value in values
        }
        found = self._pair([name for name in names if name not in indicators], exclude=indicators)
        for column in found.values():
            if column not in table.position:
                self._add_number(column)
        values_by_column: dict[str, dict[str, str]] = {}
        for name in names:
            if name not in found and (split := indicators.get(name) or self._split(name)):
                values_by_column.setdefault(split[0], {})[name] = split[1]
        for column, values in values_by_column.items():
            text = TextInput(table, column, values, own_model=self._own_model, unknown=self._unknown)
            # `proto_tcp` is taken for a value of `proto` only if the model names a value that occurs.
            if text.has_known_value or any(name.endswith(f"={value}") for name, value in values.items()):
                self._texts[column] = text
                found |= text.features
                self._absent += text.absent
        missing = [name for name in names if name not in found]
        if missing and not (table.implicit_zeros and found):
            taken = set(found.values())
            free = [column for column in self._columns if column not in taken]
            raise InputError(
                f"{table.source} lacks {len(missing):,} of the model's columns: {listing(missing)}."
                f"{suggestion(missing[0], free[:_MAX_SUGGESTIONS])} "
                "Give data with the columns that the model was fitted on."
            )
        self._absent += missing
        return tuple(found.get(name, name) for name in names)

    def match_existing(self, names: Sequence[str]) -> list[str]:
        """The features that these names mean. Nothing is invented, so a slip in the rules stays a slip."""
        table = self._table
        features = []
        found = self._pair(names)
        for column in found.values():
            if column in table.position:
                features.append(column)
            elif column == table.label:
                continue
            elif column in self._texts or column in table.categories or not is_numeric(table, column):
                features += [indicator(column, value) for value in self._text(column).values]
            else:
                self._add_number(column)
                features.append(column)
        for name in names:
            if name not in found and "=" in name and (split := self._split(name)):
                column, value = split
                if (spelled := self._text(column).find(value)) is not None:
                    features.append(indicator(column, spelled))
        return features

    def table_with(self, features: list[str]) -> TableT:
        """The table of these features, and of the other values of their text columns."""
        table = self._table
        kept = dict.fromkeys(features)
        categories = {}
        for column, values in {
            **table.categories,
            **{c: text.values for c, text in self._texts.items()},
        }.items():
            indicators = dict.fromkeys(indicator(column, value) for value in values)
            if not kept.keys().isdisjoint(indicators):
                categories[column] = values
                kept |= indicators
        names = tuple(kept)
        rebuilt = [text for column, text in self._texts.items() if column in categories and text.is_rebuilt]
        promoted = [name for name in (*self._numbers, *categories) if name in self._side]
        if names != table.names or rebuilt:
            replaced = {name for text in rebuilt for name in text.replaced}
            lists = {
                "Features after all, since the model or the rules read them": promoted,
                "Read by the model but never in the data, so 0": self._absent,
                "Not read by the model": [n for n in table.names if n not in kept and n not in replaced],
            }
            table = table.remade(lambda chunk: self._build(chunk, names, rebuilt), side=promoted, names=names)
            notes = [f"{heading}: {listing(which, 4)}." for heading, which in lists.items() if which]
            table = replace(table, categories=categories).noting(*notes)
        return _counting_unseen(table, [name for text in self._texts.values() for name in text.unseen])

    def _build(self, chunk: Table, names: tuple[str, ...], texts: list[TextInput]) -> Matrix:
        features = FeatureBuilder(len(chunk))
        features.add_matrix(chunk.X, chunk.names)
        for name in self._numbers:
            cells = chunk.side_column(name)
            features.add_numbers(as_numbers(cells, lambda at: f"{chunk.source}, row {chunk.rows[at]}"))
        for text in texts:
            features.add_text(text.cells(chunk), text.values)
        return features.join(names)

    def _text(self, column: str) -> TextInput:
        """A column as text, where only the rules read it so."""
        if column not in self._texts:
            self._texts[column] = TextInput(self._table, column, {})
        return self._texts[column]

    def _add_number(self, name: str) -> None:
        """Make a feature of a side column."""
        table = self._table
        if name == table.label:
            raise InputError(
                f"The model reads {name!r}, the label column of {table.source}. Fit it without its label, "
                "or name the true label column with --label."
            )
        if name in table.categories:
            raise InputError(
                f"The model reads {name!r} as a number, but in {table.source} it holds text "
                f"({listing(table.categories[name], 3)}). Encode it as you did for training."
            )
        if name not in self._numbers:
            self._numbers.append(name)

    def _pair(self, names: Sequence[str], exclude: Collection[str] = ()) -> dict[str, str]:
        """Names and columns that match one to one, each under the strictest key that pairs them."""
        keys: list[NameKey] = [_lightgbm_name, str.strip]
        if not self._table.implicit_zeros:
            keys += [lambda name: name.strip().casefold(), _loose_name]
        if self._table.layout:
            keys.append(cicflowmeter.canonical_key if self._table.layout == "cicflowmeter" else roles.key)
        columns = dict.fromkeys(column for column in self._columns if column not in exclude)
        pairs = {name: name for name in names if name in columns}
        # A loose key would take `service=-` or `proto=` for the column itself.
        rest = [name for name in dict.fromkeys(names) if name not in pairs and not self._names_a_value(name)]
        for key in keys:
            if not (rest := [name for name in rest if name not in pairs]):
                break
            taken = set(pairs.values())
            free = _by_unique_key([column for column in columns if column not in taken], key)
            pairs |= {
                name: free[shared] for shared, name in _by_unique_key(rest, key).items() if shared in free
            }
        return pairs

    def _names_a_value(self, name: str) -> bool:
        """Whether a name is that of a text column, followed by a value with no letter or digit."""
        split = self._split(name)
        if split is None or any(map(str.isalnum, split[1])):
            return False
        # LightGBM writes the padded name `Port ` as `Port_`.
        return "=" in name or split[0] in self._table.categories or not is_numeric(self._table, split[0])

    def _split(self, name: str) -> tuple[str, str] | None:
        """The column and the value of `column=value`, or of pandas' `column_value`."""
        if self._table.implicit_zeros and not self._text_columns:
            return None
        marks = re.finditer("[=_]", name)
        # The longest column first. A mark right after another comes last, since it may start the value.
        for mark in sorted(marks, key=lambda mark: (name[mark.start() - 1] in "=_", -mark.start())):
            prefix, value = name[: mark.start()], name[mark.end() :]
            if column := self._text_columns.get(_loose_name(prefix)):
                return column, value
            if mark[0] == "=" and prefix in self._table.position and not self._table.implicit_zeros:
                return prefix, value
        return None


def _counting_unseen(table: TableT, indicators: list[str]) -> TableT:
    """The table, with the rows counted that have these values, which the model never saw."""
    if not indicators:
        return table
    places = np.array([table.position[name] for name in indicators], np.int64)
    counts = sum(take_columns(chunk.X, places).sum(axis=0, dtype=np.float64) for chunk in table.chunks())
    unseen = {name: int(count) for name, count in zip(indicators, np.ravel(counts), strict=True) if count}
    if not unseen:
        return table
    commonest = sorted(unseen, key=lambda name: -unseen[name])
    cells = plural(sum(unseen.values()), "cell")
    return replace(table, unseen=unseen).noting(
        f"Text values that the model does not know, in {cells}: {listing(commonest, 4)}."
    )


def _lightgbm_name(name: str) -> str:
    """LightGBM stores a space as an underscore."""
    return name.replace(" ", "_")


def _loose_name(name: str) -> str:
    return _lightgbm_name(name).strip("_").casefold()


def _by_unique_key(names: Iterable[str], key: NameKey) -> dict[str, str]:
    """The names by their keys, without those that share a key."""
    groups: dict[str | None, list[str]] = {}
    for name in names:
        groups.setdefault(key(name), []).append(name)
    return {shared: group[0] for shared, group in groups.items() if shared is not None and len(group) == 1}
