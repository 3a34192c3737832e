"""From a sheet to a table: find the labels, set identifiers aside, and make features of the rest."""

from collections import Counter
from dataclasses import replace

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy import sparse

from redan.core.arrays import Matrix, blocks, stored, take_columns, to_dense
from redan.core.errors import InputError, listing
from redan.core.text import counted
from redan.data import roles
from redan.data.cells import to_numbers, to_text
from redan.data.features import Features, numbers_or_none
from redan.data.label_column import find_label
from redan.data.labels import REASONS, Labels, classify
from redan.data.layouts import Layout, recognise
from redan.data.sheet import Sheet
from redan.data.table import Table, indicator, numbered


def assemble(
    sheet: Sheet, labels: Labels, *, need_labels: bool, from_file: bool, y: pl.Series | None = None
) -> Table:
    """The table of a sheet. `y` gives the labels where they are not among its columns.

    Only a file's cells are tidied (text trimmed, infinities made missing); a caller's stay as they are.
    """
    if not len(sheet):
        raise InputError(f"{sheet.source} has no rows. Give data with at least one row.")
    if odd := [name for name in sheet.frame.columns if name[:1] + name[-1:] == "^$"]:
        raise InputError(
            f"{sheet.source} has a column {odd[0]!r}, which Polars takes for a pattern. Rename it."
        )
    layout = recognise(sheet)
    sheet, label, aside = find_label(sheet, labels, need_labels and y is None, y, from_file)
    written = sheet.frame[label] if label else y
    codes = None
    if written is not None:
        sheet, codes = _labelled(sheet, written, labels, layout, need_labels)
    if others := [name for name in aside if name != label]:
        sheet = sheet.noting(f"Not features, since they describe the label: {listing(others)}.")
    table = replace(_with_features(sheet, layout, aside, from_file), y=codes, label=label)
    return _renumbered(table) if not sheet.named and sheet.frame.width and not table.categories else table


def _renumbered(table: Table) -> Table:
    """Count the features of a file with no header from f0, whatever was set aside before them."""
    names = numbered(len(table.names))
    if names == table.names or table.side is None:
        return table
    new = {name: f"column {name[1:]}" for name in table.side.columns}
    order = new | dict(zip(table.names, names, strict=True))
    columns = tuple(order[name] for name in table.columns)
    return replace(
        table, names=names, side=table.side.rename(new), label=new.get(table.label or ""), columns=columns
    )


def _labelled(
    sheet: Sheet, written: pl.Series, labels: Labels, layout: Layout | None, needed: bool
) -> tuple[Sheet, NDArray[np.int8] | None]:
    family = layout.family if layout else str
    try:
        y, note = classify(written, labels, sheet.source, family=family, attack_names=layout is not None)
    except InputError:
        if needed:
            raise
        return sheet, None
    keep = y >= 0
    if keep.all():
        return sheet.noting(note), y
    if not needed:
        return sheet, None
    if not keep.any():
        raise InputError(
            f"{sheet.source} has no malicious or benign row. {note} Choose with --malicious and --benign."
        )
    left_out = Counter({reason: int((y == code).sum()) for code, reason in REASONS.items()})
    sheet = replace(sheet.filter(keep), skipped=dict(Counter(sheet.skipped) + left_out))
    return sheet.noting(note), y[keep]


def _with_features(sheet: Sheet, layout: Layout | None, aside: list[str], from_file: bool) -> Table:
    columns = sheet.columns
    if layout:
        sheet, wanted = layout.prepare(sheet)
        wanted = tuple(name for name in wanted if name not in aside)
        sheet = sheet.spill(set(sheet.block_names) - set(wanted))
        chosen = set(wanted)
        if unused := [name for name in columns if name not in chosen and name not in aside]:
            sheet = sheet.noting(f"Not features: {listing(unused, 12)}.")
    else:
        if sheet.named and from_file and _starts_with_row_numbers(sheet):
            aside = [*aside, columns[0]]
            sheet = sheet.spill(columns[:1]).noting(
                f"Not a feature, since it numbers the rows: {columns[0]!r}."
            )
        wanted, chosen = columns, set(sheet.frame.columns) - set(aside)
    features, side, identifiers = Features(len(sheet)), [], []
    features.add_matrix(sheet.block, sheet.block_names)
    for column in sheet.frame:
        if column.name not in chosen:
            side.append(column)
        elif not _add(features, column, sheet, layout, from_file):
            side.append(column)
            identifiers.append(column.name)
    names = _ordered(wanted, features, side, sheet.source)
    X = features.join(names) if sheet.frame.width or names != sheet.block_names else sheet.block
    notes = list(sheet.notes)
    if identifiers:
        notes.append(f"Not features, since they look like identifiers: {listing(identifiers, 12)}.")
    if features.categories:
        notes.append(f"Text, with one 0/1 feature for each value: {listing(features.categories)}.")
    if twins := _case_twins(features.categories):
        notes.append(f"These differ only in case, and are kept apart: {listing(twins)}.")
    notes += _missing_cells(X, names, from_file)
    return Table(
        names,
        X,
        None,
        sheet.rows,
        sheet.source,
        named=sheet.named and names != numbered(len(names)),
        categories=features.categories,
        side=pl.DataFrame(side) if side else None,
        layout=layout.name if layout else None,
        notes=tuple(notes),
        skipped=sheet.skipped,
        columns=columns,
        open_ended=sheet.open_ended,
        single=sheet.single,
    )


def _add(features: Features, column: pl.Series, sheet: Sheet, layout: Layout | None, trim: bool) -> bool:
    """Make features of a column, unless it is an identifier."""
    if not layout and roles.is_identifier(column):
        return False
    declared = column.dtype in (pl.Categorical, pl.Enum) and to_numbers(column)[1].any()
    is_text = declared or (layout is not None and column.name in layout.text)
    numbers = None if is_text else numbers_or_none(column, sheet.where)
    if numbers is not None:
        features.add_numbers(numbers.cast(pl.Float32) if column.dtype == pl.Float32 else numbers)
        return True
    text = to_text(column).str.strip_chars() if trim else to_text(column)
    if not is_text and roles.too_varied(text):
        return False
    features.add_text(text)
    return True


def _ordered(
    wanted: tuple[str, ...], features: Features, side: list[pl.Series], source: str
) -> tuple[str, ...]:
    """The features' names in the order of their columns."""
    aside = {column.name for column in side}
    names: list[str] = []
    for column in wanted:
        if column in features.categories:
            names += (indicator(column, value) for value in features.categories[column])
        elif column not in aside:
            names.append(column)
    if not names:
        raise InputError(
            f"{source} has no feature columns, only labels and identifiers: {listing(wanted)}. "
            "Check that it is the data file, with one column for each feature."
        )
    if features.categories and (twice := [name for name, seen in Counter(names).items() if seen > 1]):
        raise InputError(f"{source} has both a column {twice[0]!r} and a text value of that name. Rename it.")
    return tuple(names)


def _case_twins(categories: dict[str, tuple[str, ...]]) -> list[str]:
    names = [indicator(column, value) for column, values in categories.items() for value in values]
    seen = Counter(map(str.casefold, names))
    return [name for name in names if seen[name.casefold()] > 1]


def _starts_with_row_numbers(sheet: Sheet) -> bool:
    if len(sheet) < 20 or sheet.columns[:1] != sheet.block_names[:1] or sheet.block.dtype == np.uint8:
        return False
    first = to_dense(take_columns(sheet.block, np.array([0])))[:, 0]
    return first[0] - sheet.rows[0] in (0, 1) and np.array_equal(np.diff(first), np.diff(sheet.rows))


def _missing_cells(X: Matrix, names: tuple[str, ...], from_file: bool) -> list[str]:
    """Count the missing cells, after making a file's infinite ones missing in place."""
    if X.dtype == np.uint8:
        return []
    values, width = stored(X), len(names)
    found, infinite = [], 0
    for block in blocks(len(values), 16 * values.size // max(1, len(values))):
        piece = values[block]
        finite = np.isfinite(piece)
        if finite.all():
            continue
        if from_file and (endless := np.isinf(piece)).any():
            infinite += int(endless.sum())
            piece[endless] = np.nan
        found.append(np.flatnonzero(np.isnan(piece)) + block.start * (piece.size // len(piece)))
    if not found or not len(at := np.concatenate(found)):
        return []
    if sparse.issparse(X):
        rows, columns = np.searchsorted(X.indptr, at, side="right"), X.indices[at]
    else:
        rows, columns = np.divmod(at, width)
    affected = listing((names[column] for column in np.flatnonzero(np.bincount(columns))), 4)
    were = f" ({infinite:,} infinite in the file)" if infinite else ""
    return [
        f"Kept as missing values: {counted(len(at), 'cell')}{were} of "
        f"{counted(int(np.count_nonzero(np.diff(rows))) + 1, 'row')}, in {affected}."
    ]
