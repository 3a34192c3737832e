"""Matching a table's columns to a model's inputs."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl

from redan.core import limits
from redan.core.arrays import Ints, Matrix, take_columns, to_dense
from redan.core.errors import InputError, listing, suggestion
from redan.data import roles
from redan.data.cells import to_numbers, to_text
from redan.data.features import Features, as_numbers
from redan.data.flows import cicflowmeter
from redan.data.label_column import label_columns
from redan.data.labels import fold
from redan.data.table import Table, indicator, numbered

Key = Callable[[str], str | None]


def _underscored(name: str) -> str:
    """LightGBM stores a space as an underscore."""
    return name.replace(" ", "_")


def _loose(name: str) -> str:
    return _underscored(name).strip("_").casefold()


def align(
    table: Table, names: tuple[str, ...] | None, width: int | None, also: Iterable[str] = ()
) -> tuple[Table, Ints]:
    """The table cut down to what a model reads, and the place in it of each of the model's inputs.

    It also keeps the columns of `also` that exist, and every value of a text column that is kept.
    """
    if names is not None and _share_names(table, names):
        return _by_name(table, names, also)
    # A function has no width, and is handed the columns as they are.
    unchecked = (names is not None or width is not None) and table.named
    width = len(names) if names is not None else len(table.names) if width is None else width
    table, inputs = _by_position(table, width)
    if unchecked and inputs == table.names:
        note = "The model has no column names, so the data's columns are taken to be in its order."
        table = replace(table, notes=(*table.notes, note))
    if names is not None and not table.named and names != inputs:
        table = table.keep(inputs)
        dtypes = {
            new: table.dtypes[old] for old, new in zip(inputs, names, strict=True) if old in table.dtypes
        }
        named = names != numbered(width)
        table = replace(table, names=names, named=named, categories={}, columns=(), dtypes=dtypes)
        inputs = names
    return _by_name(table, inputs, also)


def _share_names(table: Table, names: tuple[str, ...]) -> bool:
    """f0, f1, ... in order are no names. In any other order or selection they are."""
    if names == numbered(len(names)):
        return table.named and bool(names) and names[0] in table.position
    return table.named or all(name in table.position for name in names)


def _by_position(table: Table, width: int) -> tuple[Table, tuple[str, ...]]:
    """The table, and its columns that a model of this width reads."""
    have = len(table.names)
    if table.open_ended and table.named:
        raise InputError(
            f"{table.source} lists features by name, but the model has no names to match them to. Fit it on "
            "named columns, or give the data as svmlight or NPZ in the model's column order."
        )
    if table.open_ended and have < width:
        limits.COLUMNS.check(width, "The model")
        table = table.keep(numbered(width))
    if len(table.names) == width:
        return table, table.names
    numeric = _numeric_columns(table)
    if len(numeric) == width:
        note = f"The model has no column names; its {width:,} inputs are taken to be the numeric columns."
        return replace(table, notes=(*table.notes, note)), numeric
    side = () if table.side is None else table.side.columns
    aside = [name for name in side if name != table.label and name in table.columns]
    hint = "Give exactly the model's columns, in its order."
    if table.open_ended:
        hint = (
            "Check --index-base, and that model and data belong together. If the model never saw the "
            "last features, train it on both files as one table, with --test-out."
        )
    elif aside:
        hint = f"Set aside, and not counted: {listing(aside, 12)}. {hint}"
    raise InputError(f"The model takes {width:,} columns, but {table.source} has {have:,} features. {hint}")


def _numeric_columns(table: Table) -> tuple[str, ...]:
    """The input's own numeric columns, identifiers included and labels not."""
    side = pl.DataFrame() if table.side is None else table.side
    labels = {table.label, *label_columns(side)[1]}
    usable = {column.name for column in side if column.name not in labels and _is_numeric(table, column.name)}
    return tuple(name for name in table.columns if name in table.position or name in usable)


def _is_numeric(table: Table, name: str) -> bool:
    return not any(to_numbers(_side(chunk, name))[1].any() for chunk in table.chunks(side=True))


def _side(table: Table, name: str) -> pl.Series:
    assert table.side is not None
    return table.side[name]


def _as_text(table: Table, name: str) -> pl.Series:
    """A numeric feature or a side column."""
    if name not in table.position:
        return to_text(_side(table, name)).str.strip_chars().fill_null("")
    cells = take_columns(table.X, np.array([table.position[name]]))
    return to_text(pl.Series(name, to_dense(cells)[:, 0])).fill_null("")


def _by_name(table: Table, names: tuple[str, ...], also: Iterable[str]) -> tuple[Table, Ints]:
    also = tuple(also)
    if names == table.names and all(name in table.position for name in also):
        return table, np.arange(len(names))
    matcher = _Matcher(table)
    inputs = matcher.inputs(names)
    table = matcher.finish([*inputs, *matcher.existing(also)])
    return table, np.array([table.position[name] for name in inputs], np.int64)


class _Matcher:
    """Finds the feature that each name means, making it from a text or side column if need be."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self.side = [] if table.side is None else table.side.columns
        # The columns that become features here: text ones with their values, numeric ones with None.
        self.made: list[tuple[str, set[str] | None]] = []
        self.values = {column: set(values) for column, values in table.categories.items()}
        self.columns = list(dict.fromkeys([*table.names, *self.values, *self.side]))
        # Columns whose values a name may spell out. An open-ended table's names are never taken apart.
        text = [*self.values, *(() if table.open_ended else self.side)]
        self.owners = _unique({name: None for name in text if name != table.label}, _loose)
        self.promoted: list[str] = []
        self.absent: list[str] = []

    def inputs(self, names: Sequence[str]) -> list[str]:
        """The feature for each of the model's inputs."""
        table, found = self.table, self._pair(names)
        for column in found.values():
            if column not in table.position and column not in self.promoted:
                self._promote_number(column)
        spelled = {name: split for name in names if name not in found and (split := self._split(name))}
        # `proto_tcp` is taken for a value of `proto` only if the model names a value that occurs.
        sure = {
            column
            for name, (column, value) in spelled.items()
            if name.endswith(f"={value}") or self._known(column, value) is not None
        }
        for name, (column, value) in spelled.items():
            if column in sure:
                if (known := self._known(column, value)) is None:
                    self.values[column].add(value)
                    self.absent.append(name)
                found[name] = indicator(column, value if known is None else known)
        missing = [name for name in names if name not in found]
        if missing and not (table.open_ended and found):
            taken = set(found.values())
            hint = suggestion(missing[0], [column for column in self.columns if column not in taken][:5000])
            raise InputError(
                f"{table.source} lacks {len(missing):,} of the model's columns: {listing(missing)}.{hint} "
                "Give data with the columns that the model was fitted on."
            )
        self.absent += missing
        return [found.get(name, name) for name in names]

    def existing(self, names: Sequence[str]) -> list[str]:
        """The features that these names mean. Nothing is invented, so a slip in the rules stays a slip."""
        table, kept = self.table, []
        found = self._pair(names)
        for column in found.values():
            if column in self.side and column != table.label and column not in table.position:
                if column in self.values or not _is_numeric(table, column):
                    self._known(column, "")
                elif column not in self.promoted:
                    self._promote_number(column)
            if column in self.values:
                kept += [indicator(column, value) for value in sorted(self.values[column])]
            if column in table.position or (column in self.promoted and column not in self.values):
                kept.append(column)
        for name in names:
            split = self._split(name) if name not in found and "=" in name else None
            if split and (value := self._known(*split)) is not None:
                kept.append(indicator(split[0], value))
        return kept

    def _pair(self, names: Sequence[str]) -> dict[str, str]:
        """Names and columns that match one to one, under the strictest key that pairs them."""
        keys: list[Key] = [str, _underscored, str.strip]
        if not self.table.open_ended:
            keys += [lambda name: name.strip().casefold(), _loose]
        if self.table.layout:
            keys.append(cicflowmeter.canonical if self.table.layout == "cicflowmeter" else roles.key)
        pairs: dict[str, str] = {}
        for key in keys:
            # `proto=` is the empty cell of a text column, which a loose key would take for `proto` itself.
            rest = (name for name in names if name not in pairs and (key is str or not name.endswith("=")))
            left = _unique(dict.fromkeys(rest), key)
            if left:
                taken = set(pairs.values())
                right = _unique([column for column in self.columns if column not in taken], key)
                pairs |= {name: right[shared] for shared, name in left.items() if shared in right}
        return pairs

    def _promote_number(self, name: str) -> None:
        table = self.table
        if name == table.label:
            raise InputError(
                f"The model reads {name!r}, the label column of {table.source}. Fit it without its label, "
                "or name the true label column with --label."
            )
        if name in self.values:
            raise InputError(
                f"The model reads {name!r} as a number, but in {table.source} it holds text "
                f"({listing(sorted(self.values[name]), 3)}). Encode it as you did for training."
            )
        self.made.append((name, None))
        self.promoted.append(name)

    def _split(self, name: str) -> tuple[str, str] | None:
        """The column and value of `column=value`, or of pandas' `column_value`."""
        if self.table.open_ended and not self.owners:
            return None
        for mark in reversed(list(re.finditer("[=_]", name))):
            prefix, value = name[: mark.start()], name[mark.end() :]
            if column := self.owners.get(_loose(prefix)):
                return column, value
            if mark[0] == "=" and prefix in self.table.position and not self.table.open_ended:
                return prefix, value
        return None

    def _known(self, column: str, value: str) -> str | None:
        """The column's spelling of a value, if it occurs. The column becomes text here if it was not."""
        if column not in self.values:
            side = column not in self.table.position
            seen = {text for chunk in self.table.chunks(side) for text in _as_text(chunk, column).unique()}
            self.made.append((column, seen))
            self.promoted += [column] if side else []
            self.values[column] = set(seen)
        values = self.values[column]
        if value in values:
            return value
        same = [known for known in values if _plain_value(known) == _plain_value(value)]
        return same[0] if len(same) == 1 else None

    def finish(self, wanted: list[str]) -> Table:
        table, kept = self.table, dict.fromkeys(wanted)
        categories = {}
        for column, values in self.values.items():
            group = dict.fromkeys(indicator(column, value) for value in sorted(values))
            if not kept.keys().isdisjoint(group):
                categories[column] = tuple(sorted(values))
                kept |= group
        names = tuple(kept)
        if names == table.names:
            return table
        promoted = [name for name in self.promoted if name in kept or name in categories]
        told = {
            "Features after all, since the model or the rules read them": promoted,
            "Read by the model but never in the data, so 0": self.absent,
            "Not read by the model": [name for name in table.names if name not in kept],
        }
        notes = (*table.notes, *(f"{what}: {listing(which, 4)}." for what, which in told.items() if which))
        return table.remade(
            partial(self._features, names),
            bool(self.promoted),
            names=names,
            categories=categories,
            notes=notes,
        )

    def _features(self, names: tuple[str, ...], chunk: Table) -> Matrix:
        features = Features(len(chunk))
        features.add_matrix(chunk.X, chunk.names)
        for name, values in self.made:
            if values is None:
                features.add_numbers(
                    as_numbers(_side(chunk, name), lambda at: f"{chunk.source}, row {chunk.rows[at]}")
                )
            else:
                features.add_text(_as_text(chunk, name), values)
        return features.join(names)


def _plain_value(value: str) -> str:
    """A value without its padding, and a number in one spelling. Case counts: Zeek's `S` is not its `s`."""
    folded = fold(value)
    return {"true": "1", "false": "0"}.get(
        folded, folded if folded.lstrip("-")[:1].isdigit() else value.strip()
    )


def _unique(names: Iterable[str], key: Key) -> dict[str, str]:
    """The names by their keys, without those that share a key."""
    groups: dict[str | None, list[str]] = {}
    for name in names:
        groups.setdefault(key(name), []).append(name)
    return {shared: group[0] for shared, group in groups.items() if shared is not None and len(group) == 1}
