"""The rows to train on and to judge on, as `--test`, `--time`, `--family` and `--weight` describe them."""

import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self, TypeAlias

import numpy as np
import polars as pl
from numpy.typing import ArrayLike, NDArray

from redan.core.arrays import Bools, Floats, Ints, Matrix, take_columns
from redan.core.errors import InputError, listing, suggestion
from redan.core.spool import join_rows
from redan.data import TIME, align, indicator
from redan.data.cells import to_numbers, to_text
from redan.data.families import family_cells, family_names
from redan.data.features import to_frame
from redan.data.table import Table
from redan.training.splits import Split, SplitMethod, labels_of, row_groups, split
from redan.training.traffic import Traffic

# A column's name or, from Python, one value for each row.
Column: TypeAlias = str | ArrayLike | None
# The side columns for the families and the weights, where they come as values.
_FAMILY = "redan.family"
_WEIGHT = "redan.weight"


@dataclass(frozen=True)
class Holdout:
    """Labelled rows with their weights, and the user's choice of those to hold out."""

    # Any rows of `--test` come last.
    table: Table
    weights: Floats
    # The rows to hold out and a phrase for them, unless `splits.split` is to choose.
    held: tuple[Bools, str] | None = None
    # The position of the first row of `--test`, if that was given.
    test_start: int | None = None

    @classmethod
    def of(
        cls,
        table: Table,
        test: Table | None = None,
        *,
        time: Column = None,
        family: Column = None,
        weight: Column = None,
        share: float = 0.25,
        by: SplitMethod = "auto",
    ) -> Self:
        """`share` and `by` are as in `splits.split`. The named columns cease to be features."""
        if test is not None and by != "auto":
            raise InputError("--test and --split both choose the held-out rows. Give one of them.")
        table, weights = _with_roles(table, time, family, weight)
        if test is not None:
            named = (column if isinstance(column, str) else None for column in (family, weight))
            test, test_weights = _with_roles(test, None, *named)
            held = np.arange(len(table) + len(test)) >= len(table)
            phrase = f"those of {test.source} that are not in {table.source}"
            return cls(_stacked(table, test), np.r_[weights, test_weights], (held, phrase), len(table))
        if time is not None and by in ("auto", "time"):
            # One moment divides both classes, so that the model learns nothing from the future.
            times = table.side_column(TIME).to_numpy()
            last = np.quantile(times, np.clip(1 - share, 0, 1), method="lower")
            held = times > last if last < times.max() else times == last
            return cls(table, weights, (held, f"the latest {held.mean():.0%} by --time"))
        return cls(table, weights)

    @cached_property
    def families(self) -> NDArray[np.object_]:
        return family_names(family_cells(self.table), self.table.layout)

    @property
    def has_families(self) -> bool:
        """Whether the malicious rows are of more than one family."""
        return len(set(self.families[labels_of(self.table) == 1])) > 1

    def split(self, visible: Table, share: float, seed: int, by: SplitMethod) -> Split:
        """Split the table, of which `visible` has the columns that the model reads. No row has weight 0."""
        parts = split(visible, share, seed, by, self.held)
        test = parts.held[self.traffic(visible.X, parts.held)[0]]
        parts = replace(parts, train=parts.train[self.weights[parts.train] > 0], test=test)
        if min(len(np.unique(labels_of(visible)[rows])) for rows in (parts.train, test)) < 2:
            raise InputError("--weight is 0 for a whole class on one side of the split. Check its values.")
        return parts

    def traffic(self, X: Matrix, rows: Ints) -> tuple[Ints, Traffic]:
        """The places in `rows` of the distinct ones, and their traffic. `X` is what the model reads."""
        y = labels_of(self.table)[rows]
        return Traffic.of(row_groups(X[rows]), y, self.weights[rows], self.families[rows])


def _with_roles(table: Table, time: Column, family: Column, weight: Column) -> tuple[Table, Floats]:
    """The table with its times and families as side columns, and the weight of each row."""
    labels_of(table)
    weights = np.ones(len(table))
    if family is not None:
        table, cells = _set_aside(table, family, "--family", _FAMILY)
        table = replace(table, family=cells.name)
    if time is not None:
        table, cells = _set_aside(table, time, "--time", TIME)
        table = _with_side(table, pl.Series(TIME, _as_times(cells, table)))
    if weight is not None:
        table, cells = _set_aside(table, weight, "--weight", _WEIGHT)
        weights = to_numbers(cells)[0].cast(pl.Float64).to_numpy()
        if not (valid := np.isfinite(weights) & (weights >= 0)).all():
            at = int(valid.argmin())
            raise InputError(
                f"{table.source}, row {table.rows[at]}: its --weight is {cells[at]!r}. "
                "Give each row a number, 0 or more."
            )
    return table, weights


def _set_aside(table: Table, given: Column, option: str, name: str) -> tuple[Table, pl.Series]:
    """The table with a column among its side columns, and that column. Values are given the `name`."""
    if not isinstance(given, str):
        values, rows = np.asarray(given), len(table) + sum(table.skipped.values())
        if values.shape != (rows,):
            raise InputError(f"{option} is no column's name, nor one value for each of the {rows:,} rows.")
        cells = pl.Series(name, values.tolist() if values.dtype == object else values, strict=False)
        return _with_side(table, cells[table.rows]), cells[table.rows]
    if given in table.side_names:
        return table, table.side_column(given)
    features = tuple(indicator(given, text) for text in table.categories.get(given, ())) or (given,)
    if features[0] not in table.position:
        columns = [*table.side_names, *table.categories, *table.names]
        hint = suggestion(given, columns) or f" Its columns are {listing(columns)}."
        raise InputError(f"{option} {given!r} is not a column of {table.source}.{hint}")
    alone = table.keep(features)
    cells = to_frame(alone.X, features, alone.categories).fill_nan(None)[given]
    rest = table.keep(tuple(name for name in table.names if name not in features))
    # Columns without names are known by position, so this one stays in place, as zeros.
    rest = rest if table.named else rest.keep(table.names)
    return _with_side(rest, cells).noting(f"Not a feature, since {option} names it: {given!r}."), cells


def _with_side(table: Table, cells: pl.Series) -> Table:
    return replace(table, side=cells.to_frame() if table.side is None else table.side.with_columns(cells))


def _as_times(cells: pl.Series, table: Table) -> Floats:
    """Numbers, or dates that start with the year, as numbers in the same order."""
    numbers, is_text = to_numbers(cells.to_physical() if cells.dtype.is_temporal() else cells)
    remedy = "Give numbers, or dates that start with the year, such as 2020-03-01 14:30."
    if table.side is not None and table.layout and TIME in table.side.columns:
        remedy = "Leave it out: flow records are split by their own times."
    times = numbers.cast(pl.Float64).to_numpy()
    if is_text.any():
        texts = to_text(cells).str.strip_chars().str.replace_all("/", "-").fill_null("NaT")
        if (odd := texts.filter(~texts.str.contains(r"^(\d{4}-|NaT$)"))).len():
            raise InputError(f"--time holds {odd[0]!r} in {table.source}. {remedy}")
        try:
            # NumPy moves a time with a zone to UTC, and warns that it does.
            with warnings.catch_warnings(action="ignore"):
                moments = np.array(texts.to_list(), "datetime64[us]")
        except ValueError as error:
            raise InputError(f"--time cannot be read in {table.source} ({error}). {remedy}") from None
        times = (moments - np.datetime64(0, "s")) / np.timedelta64(1, "s")
    if np.isnan(times).any():
        row = table.rows[np.isnan(times).argmax()]
        raise InputError(f"{table.source}, row {row}: its --time is empty. Fill it, or leave the row out.")
    return times


def _stacked(table: Table, test: Table) -> Table:
    """The rows of `test` under those of `table`, over the columns of `table`."""
    aligned, source = align(test, table.names if table.named else None, len(table.names), own_model=True)
    sides = [
        pl.DataFrame({_FAMILY: family_cells(part).cast(pl.String)}).hstack(
            [] if part.side is None else part.side.drop(_FAMILY, strict=False)
        )
        for part in (table, test)
    ]
    return replace(
        table,
        X=join_rows([table.X, take_columns(aligned.X, source)]),
        y=np.concatenate([labels_of(table), labels_of(test)]),
        rows=np.concatenate([table.rows, test.rows + table.rows[-1] + 1]),
        side=pl.concat(sides, how="diagonal_relaxed"),
        family=_FAMILY,
        label=table.label if table.label == test.label else None,
    )
