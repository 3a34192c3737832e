"""Matching a table's columns to a model's inputs."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from redan.core import limits
from redan.core.arrays import Ints, take_columns, to_dense
from redan.core.errors import InputError, listing, suggestion
from redan.data import cicflowmeter
from redan.data.cells import to_numbers, to_text
from redan.data.features import Features, numbers_or_none
from redan.data.labels import fold, label_columns
from redan.data.table import Table, indicator, numbered

# Ever looser ways to compare names. LightGBM stores a space as an underscore.
_KEYS: tuple[Callable[[str], str | None], ...] = (
    lambda name: name.replace(" ", "_"),
    str.strip,
    lambda name: name.strip().casefold(),
    lambda name: name.replace(" ", "_").strip("_").casefold(),
)


def align(
    table: Table, names: tuple[str, ...] | None, width: int | None, also: Iterable[str] = ()
) -> tuple[Table, Ints]:
    """The table cut down to what a model reads, and the place in it of each of the model's inputs.

    It also keeps the columns of `also` that exist, and every value of a text column that is kept.
    """
    if (
        names is not None
        and table.named
        and not (names == numbered(len(names)) and names[0] not in table.position)
    ):
        return _by_name(table, names, also)
    width = len(names) if names is not None else len(table.names) if width is None else width
    table, inputs = _by_position(table, width)
    if names is not None and not table.named:
        table = replace(table, names=names, named=names != numbered(width), categories={}, columns=())
        inputs = names
    return _by_name(table, inputs, also)


def _by_position(table: Table, width: int) -> tuple[Table, tuple[str, ...]]:
    """The table, and its columns that a model of this width reads."""
    have = len(table.names)
    if table.open_ended and not table.named and have <= width:
        limits.COLUMNS.check(width, "The model")
        table = table.keep(numbered(width)) if have < width else table
        return table, table.names
    if table.open_ended and table.named:
        raise InputError(
            f"{table.source} lists features by name, but the model has no names to match them to. Fit it on "
            "named columns, or give the data as svmlight or NPZ in the model's column order."
        )
    if have == width:
        return table, table.names
    numeric = _numeric_columns(table)
    if len(numeric) == width:
        note = f"The model has no column names; its {width:,} inputs are taken to be the input's numeric columns."
        return replace(table, notes=(*table.notes, note)), numeric
    aside = [
        name
        for name in table.columns
        if table.side is not None and name in table.side and name != table.label
    ]
    if table.open_ended:
        hint = "Check the index base (--index-base), and that model and data belong together."
    elif aside:
        hint = f"Set aside, and not counted: {listing(aside, 12)}. Give exactly the model's columns, in its order."
    else:
        hint = "Give exactly the model's columns, in its order."
    raise InputError(f"The model takes {width:,} columns, but {table.source} has {have:,} features. {hint}")


def _numeric_columns(table: Table) -> tuple[str, ...]:
    """The input's own numeric columns, identifiers included and labels not."""
    side = pl.DataFrame() if table.side is None else table.side
    labels = {table.label, *label_columns(side)[1]}
    usable = {column.name for column in side if column.name not in labels and not to_numbers(column)[1].any()}
    return tuple(name for name in table.columns if name in table.position or name in usable)


def _by_name(table: Table, names: tuple[str, ...], also: Iterable[str]) -> tuple[Table, Ints]:
    also = tuple(also)
    if names == table.names and all(name in table.position for name in also):
        return table, np.arange(len(names))
    matcher = _Matcher(table)
    inputs = matcher.resolve(names, required=True)
    extra = matcher.resolve([name for name in also if name not in inputs], required=False)
    table = matcher.finish([*(inputs[name] for name in names), *extra.values()])
    return table, np.array([table.position[inputs[name]] for name in names], np.int64)


class _Matcher:
    """Finds the feature that each name means, making it from a text or side column if need be."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self.side = {} if table.side is None else {column.name: column for column in table.side}
        self.added = Features(len(table))
        self.added.add_matrix(table.X, table.names)
        self.categories = {column: set(values) for column, values in table.categories.items()}
        self.promoted: list[str] = []

    def resolve(self, names: Sequence[str], required: bool) -> dict[str, str]:
        table = self.table
        found = {name: name for name in names if name in table.position}
        if len(found) == len(names):
            return found
        columns = [name for name in (*table.names, *self.side, *table.categories) if name not in found]
        rest = [name for name in names if name not in found]
        for name, column in self._pair(rest, columns).items():
            if column in table.position or self._promote(column, required):
                found[name] = column
        for name in rest:
            if name not in found and (feature := self._indicator(name)):
                found[name] = feature
        missing = [name for name in rest if name not in found]
        if missing and required:
            self._check_absent(missing, found, columns)
            found |= {name: name for name in missing}
        return found

    def _pair(self, names: Sequence[str], columns: Sequence[str]) -> dict[str, str]:
        """Names and columns that match one to one under the strictest key that pairs them."""
        loose = () if self.table.open_ended else _KEYS[2:]
        spelled = (cicflowmeter.canonical,) if self.table.layout == "cicflowmeter" else ()
        pairs: dict[str, str] = {}
        for key in (str, *_KEYS[:2], *loose, *spelled):
            taken = set(pairs.values())
            left = _unique([name for name in names if name not in pairs], key)
            if left:
                right = _unique([column for column in columns if column not in taken], key)
                pairs |= {name: right[shared] for shared, name in left.items() if shared in right}
        return pairs

    def _promote(self, name: str, required: bool) -> bool:
        """Make a numeric feature of a side column."""
        table = self.table
        if name in self.promoted:
            return name not in self.categories
        if name == table.label and required:
            raise InputError(
                f"The model reads {name!r}, the label column of {table.source}. Fit it without its label, "
                "or name the true label column with --label."
            )
        if name == table.label:
            return False
        if name in table.categories or (not required and to_numbers(self.side[name])[1].any()):
            if required:
                raise InputError(
                    f"The model reads {name!r} as a number, but in {table.source} it holds text "
                    f"({listing(table.categories[name], 3)}). Encode it as you did for training."
                )
            if name in self.side:
                self._promote_text(name)
            return False
        numbers = numbers_or_none(
            self.side[name], lambda at: f"{table.source}, row {table.rows[at]}", required=True
        )
        assert numbers is not None
        self.added.add_numbers(numbers)
        self.promoted.append(name)
        return True

    def _promote_text(self, name: str) -> None:
        if name in self.side:
            column = to_text(self.side[name]).str.strip_chars()
            self.promoted.append(name)
        else:
            at = np.array([self.table.position[name]])
            column = pl.Series(name, to_dense(take_columns(self.table.X, at))[:, 0])
        self.added.add_text(column)
        self.categories[name] = set(self.added.categories[name])

    def _indicator(self, name: str) -> str | None:
        """The feature for `column=value`, or for pandas' `column_value`."""
        table = self.table
        for mark in reversed(list(re.finditer("[=_]", name))):
            prefix, value = name[: mark.start()], name[mark.end() :]
            columns = [*self.categories, *(other for other in self.side if other not in self.categories)]
            column = self._pair([prefix], columns).get(prefix)
            if column is None and mark[0] == "=" and prefix in table.position and not table.open_ended:
                column = prefix
            if column is None or column == table.label:
                continue
            if column not in self.categories:
                if mark[0] == "_" and not to_numbers(self.side[column])[1].any():
                    continue
                self._promote_text(column)
            values = self.categories[column]
            if value not in values:
                same = [known for known in values if fold(known) == fold(value)]
                value = same[0] if len(same) == 1 else value
            values.add(value)
            return indicator(column, value)
        return None

    def _check_absent(self, missing: list[str], found: dict[str, str], columns: list[str]) -> None:
        table = self.table
        if table.open_ended and found:
            return
        taken = set(found.values())
        hint = suggestion(missing[0], [column for column in columns if column not in taken][:5000])
        raise InputError(
            f"{table.source} lacks {len(missing):,} of the model's columns: {listing(missing)}.{hint} "
            "Give data with the columns that the model was fitted on."
        )

    def finish(self, wanted: list[str]) -> Table:
        table, kept = self.table, dict.fromkeys(wanted)
        categories = {}
        for column, values in self.categories.items():
            group = {indicator(column, value): None for value in sorted(values)}
            if column in self.promoted or not kept.keys().isdisjoint(group):
                categories[column] = tuple(sorted(values))
                kept |= group
        names = tuple(kept)
        if names == table.names:
            return table
        notes = list(table.notes)
        if self.promoted:
            notes.append(
                f"Features after all, since the model or the rules read them: {listing(self.promoted, 12)}."
            )
        if unused := [name for name in table.names if name not in kept]:
            notes.append(f"Not read by the model: {listing(unused, 4)}.")
        return replace(
            table, names=names, X=self.added.join(names), categories=categories, notes=tuple(notes)
        )


def _unique(names: Iterable[str], key: Callable[[str], str | None]) -> dict[str, str]:
    """The names by their keys, without those that share a key."""
    groups: dict[str | None, list[str]] = {}
    for name in names:
        groups.setdefault(key(name), []).append(name)
    return {shared: group[0] for shared, group in groups.items() if shared is not None and len(group) == 1}
