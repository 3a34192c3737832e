"""From sheets to a table: find the labels, set identifiers aside, and make features of the rest.

The sheets are the chunks of one input. Every decision is taken over all of them before any is applied.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import Protocol

import numpy as np
import polars as pl
from numpy.typing import NDArray

from redan.core.arrays import take_columns, to_dense
from redan.core.errors import InputError, listing
from redan.core.progress import Progress, silent
from redan.core.spool import Spool
from redan.core.text import counted
from redan.data import families
from redan.data.columns import Column
from redan.data.features import Features
from redan.data.flows.layouts import Layout, recognise
from redan.data.gaps import Gaps
from redan.data.label_column import Labelling, family_column, find_label, label_sample, with_labels_loose
from redan.data.labels import Labels
from redan.data.raw_table import RawTable
from redan.data.table import Table, Whole, indicator, numbered

# A note that counts rows, or that names the first row of some kind.
_TALLY = re.compile(r"(.*: )([\d,]+) rows?\.|(Times are not used).*", re.DOTALL)


class Sheets(Protocol):
    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[RawTable]: ...


def assemble(
    sheets: Sheets,
    labels: Labels,
    *,
    need_labels: bool,
    from_file: bool,
    y: pl.Series | None = None,
    progress: Progress = silent,
) -> Table:
    """The table of the sheets. `y` gives a lone sheet's labels where they are not among its columns.

    Only a file's cells are tidied (text trimmed, infinities made missing); a caller's stay as they are.
    """
    first = next((sheet for sheet in sheets if len(sheet)), None)
    if first is None:
        raise InputError(f"{next(iter(sheets)).source} has no rows. Give data with at least one row.")
    if odd := [name for name in first.frame.columns if name[:1] + name[-1:] == "^$"]:
        raise InputError(
            f"{first.source} has a column {odd[0]!r}, which Polars takes for a pattern. Rename it."
        )
    layout, many = recognise(first), len(sheets) > 1
    sample = label_sample(sheets, labels) if many else with_labels_loose(first, labels)
    label, aside = find_label(sample, labels, need_labels and y is None, y, from_file)
    family = family_column(sample, labels) or families.column_among([n for n in aside if n != label]) or label
    aside += [family] if family and family not in aside else []
    labelling = Labelling(sample.frame[label] if label else y, labels, sample.source, layout, need_labels)
    notes = list(labelling.notes)
    if others := [name for name in aside if name != label]:
        notes.append(f"Not features, since they describe the label: {listing(others)}.")

    survey, prepared = (
        _Survey(layout, aside, from_file),
        Spool[tuple[RawTable, NDArray[np.int8] | None]](share=4),
    )
    for at, sheet in enumerate(sheets if many else [sample]):
        if len(sheets) > 2:
            progress("Preparing", at, len(sheets))
        sheet, codes = labelling.applied(with_labels_loose(sheet, labels) if many else sheet, many)
        survey.skipped.update(sheet.skipped)
        if len(sheet):
            prepared.append((survey.see(sheet.noting(*notes)), codes))
    survey.settle()

    def built(at: int) -> Table:
        sheet, codes = prepared[at]
        table = replace(survey.table(sheet), y=codes, label=label, family=family)
        return _renumbered(table) if not sheet.named and sheet.frame.width and not table.categories else table

    gaps = Gaps(from_file)
    table = gaps.count(built(0))
    if len(prepared) > 1:
        rest = (gaps.count(built(at)) for at in range(1, len(prepared)))
        table = table.over(Whole(chain([table], rest), lambda at: built(at).side))
    return replace(table, notes=(*table.notes, *gaps.notes(survey.names)))


def _renumbered(table: Table) -> Table:
    """Count the features of a file with no header from f0, whatever was set aside before them."""
    names = numbered(len(table.names))
    if names == table.names or table.side is None:
        return table
    new = {name: f"column {name[1:]}" for name in table.side.columns}
    order = new | dict(zip(table.names, names, strict=True))
    columns = tuple(order[name] for name in table.columns)
    label, family = new.get(table.label or ""), new.get(table.family or "")
    side = table.side.rename(new)
    dtypes = {order[name]: dtype for name, dtype in table.dtypes.items()}
    return replace(table, names=names, side=side, label=label, family=family, columns=columns, dtypes=dtypes)


class _Survey:
    """Which columns are features, and of what kind. It must `see` every sheet before it makes a `table`."""

    def __init__(self, layout: Layout | None, aside: list[str], from_file: bool) -> None:
        self.layout, self.aside, self.from_file = layout, aside, from_file
        self.kinds: dict[str, Column] = {}
        self.skipped, self.tallies = Counter[str](), Counter[str]()
        self.notes: dict[str, str] = {}
        # How far the first column is from each row's position, while it may be numbering the rows.
        self.offsets: set[float] = set()
        self.rows = 0
        self.common: set[str] = set()

    def see(self, sheet: RawTable) -> RawTable:
        """The sheet, with a flow layout's own columns added."""
        layout, self.columns = self.layout, sheet.columns
        if layout:
            sheet, wanted = layout.prepare(sheet)
            self.wanted = tuple(name for name in wanted if name not in self.aside)
            chosen = set(self.wanted)
            sheet = sheet.spill(set(sheet.block_names) - chosen)
            if unused := [name for name in self.columns if name not in chosen and name not in self.aside]:
                sheet = sheet.noting(f"Not features: {listing(unused, 12)}.")
        else:
            self.wanted, chosen = self.columns, set(sheet.frame.columns) - set(self.aside)
            self.offsets |= (
                _offsets(sheet) if sheet.named and self.from_file and len(self.offsets) < 2 else {-1}
            )
        for column in sheet.frame:
            if (name := column.name) in chosen:
                text = layout is not None and name in layout.text
                kind = self.kinds.setdefault(name, Column(layout is not None, text, self.from_file))
                kind.see(column, sheet.where)
        for note in sheet.notes:
            found = _TALLY.fullmatch(note) if layout else None
            self.notes.setdefault((found[1] or found[3]) if found else note, note)
            if found and found[2]:
                self.tallies[found[1]] += int(found[2].replace(",", ""))
        self.common = self.common & {*sheet.frame.columns} if self.rows else {*sheet.frame.columns}
        self.rows += len(sheet)
        return sheet

    def settle(self) -> None:
        for kind in self.kinds.values():
            kind.settle()
        self.notes |= {start: f"{start}{counted(count, 'row')}." for start, count in self.tallies.items()}
        self.counter = self.columns[:1] if self.rows >= 20 and self.offsets in ({0}, {1}) else ()
        for name in self.counter:
            self.notes[name] = f"Not a feature, since it numbers the rows: {name!r}."

    def table(self, sheet: RawTable) -> Table:
        sheet, features, side, identifiers = sheet.spill(self.counter), Features(len(sheet)), [], []
        features.add_matrix(sheet.block, sheet.block_names)
        for column in sheet.frame:
            kind = self.kinds.get(column.name)
            if kind and not kind.identifier:
                kind.add(features, column)
            elif column.name in self.common or column.name in self.counter:
                side.append(column)
                identifiers += [column.name] if kind else []
        names = self.names = _ordered(self.wanted, features, side, sheet.source)
        X = features.join(names) if sheet.frame.width or names != sheet.block_names else sheet.block
        notes = list(self.notes.values())
        if identifiers:
            notes.append(f"Not features, since they look like identifiers: {listing(identifiers, 12)}.")
        if features.categories:
            notes.append(f"Text, with one 0/1 feature for each value: {listing(features.categories)}.")
        if twins := _case_twins(features.categories):
            notes.append(f"These differ only in case, and are kept apart: {listing(twins)}.")
        return Table(
            names,
            X,
            None,
            sheet.rows,
            sheet.source,
            named=sheet.named and names != numbered(len(names)),
            categories=features.categories,
            side=pl.DataFrame(side) if side else None,
            layout=self.layout.name if self.layout else None,
            notes=tuple(notes),
            skipped=dict(self.skipped),
            columns=self.columns,
            open_ended=sheet.open_ended,
            dtypes=sheet.dtypes,
            parsed=sheet.parsed,
        )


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


def _offsets(sheet: RawTable) -> set[float]:
    """The first column less the rows' positions, if that is one number; otherwise -1."""
    if sheet.columns[:1] != sheet.block_names[:1] or sheet.block.dtype == np.uint8:
        return {-1}
    offsets = to_dense(take_columns(sheet.block, np.array([0])))[:, 0] - sheet.rows
    return {float(offsets[0]) if (offsets == offsets[0]).all() else -1}
