"""From raw tables to a table: find the labels, set identifiers aside, and make features of the rest.

The raw tables are the chunks of one input. A first pass over them takes every decision, and a second
applies it, so the result does not depend on where the chunks are cut.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Protocol

import numpy as np
import polars as pl
from numpy.typing import NDArray

from redan.core.arrays import take_columns, to_dense
from redan.core.errors import InputError, listing
from redan.core.progress import Progress, no_progress
from redan.core.spool import Spool
from redan.data import families, roles
from redan.data.chunked import ChunkedTable, flag_columns
from redan.data.columns import ColumnProfile
from redan.data.features import FeatureBuilder
from redan.data.flows.layouts import FlowSummary, Layout, recognise
from redan.data.flows.records import PreparedFlows
from redan.data.gaps import NonFiniteCells
from redan.data.label_column import (
    LabelMapping,
    family_column,
    find_label,
    label_sample,
    with_labels_in_frame,
)
from redan.data.labels import Labels
from redan.data.raw_table import RawTable
from redan.data.streams import map_ahead, prefetch
from redan.data.table import Table, TableT, WrittenColumn, default_names, indicator

# With fewer rows than this, a first column of 0, 1, 2, ... may well be a feature.
_MIN_NUMBERED_ROWS = 20


class RawChunks(Protocol):
    """The chunks of one input, which can be read more than once."""

    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[RawTable]: ...
    def __getitem__(self, number: int, /) -> RawTable: ...


def assemble(
    chunks: RawChunks,
    labels: Labels,
    *,
    need_labels: bool,
    from_file: bool,
    y: pl.Series | None = None,
    reread: Callable[[int], WrittenColumn] | None = None,
    progress: Progress = no_progress,
) -> Table | ChunkedTable:
    """The table of an input. It is a `Table` if only one chunk has rows that are kept.

    With `need_labels`, there must be labels, and unlabelled rows are left out. `y` labels a single chunk
    whose columns do not. For `reread`, see `BaseTable.reread`.
    """
    first = _first_with_rows(chunks)
    layout = recognise(first)
    several = len(chunks) > 1
    sample = label_sample(prefetch(chunks), labels) if several else with_labels_in_frame(first, labels)
    label, label_columns = find_label(
        sample, labels, needed=need_labels and y is None, y=y, from_file=from_file
    )
    second_labels = [name for name in label_columns if name != label]
    family = family_column(sample, labels) or families.column_among(second_labels) or label
    if family and family not in label_columns:
        second_labels.append(family)
    mapping = LabelMapping(
        sample.frame[label] if label else y, labels, sample.source, layout, needed=need_labels
    )
    label_notes = list(mapping.notes)
    if second_labels:
        label_notes.append(f"Not features, since they describe the label: {listing(second_labels)}.")

    plan = _ColumnPlan(layout, excluded={*label_columns, *second_labels}, from_file=from_file)
    prepared = Spool[tuple[RawTable, NDArray[np.int8] | None]](share=4)
    skipped = Counter[str]()
    # For each prepared chunk, its number among `chunks`.
    origins: list[int] = []

    def labelled(raw: RawTable) -> tuple[RawTable, NDArray[np.int8] | None]:
        return mapping.apply(with_labels_in_frame(raw, labels) if several else raw, sampled=several)

    def read(raw: RawTable) -> tuple[RawTable, NDArray[np.int8] | None, PreparedFlows | None]:
        raw, classes = labelled(raw)
        raw = raw.noting(*label_notes)
        return raw, classes, layout.read(raw, from_file) if layout and len(raw) else None

    for number, (raw, classes, flows) in enumerate(map_ahead(read, chunks) if several else [read(sample)]):
        if len(chunks) > 2:
            progress("Preparing", number, len(chunks))
        skipped.update(raw.skipped)
        if len(raw):
            observed = plan.observe(raw, flows)
            # The first may be the whole table. The others' side columns are seldom read, and slow to store.
            prepared.append((plan.narrowed(observed, family) if origins else observed, classes))
            origins.append(number)
    plan.decide()

    def build(number: int) -> Table:
        raw, classes = prepared[number]
        return replace(
            plan.table(raw), y=classes, label=label, family=family, skipped=dict(skipped), reread=reread
        )

    non_finite = NonFiniteCells()
    first_table = non_finite.count(build(0))
    table: Table | ChunkedTable = first_table
    if len(prepared) > 1:
        rest = (non_finite.count(build(number)) for number in range(1, len(prepared)))
        table = ChunkedTable.of(
            first_table,
            prefetch(rest),
            side_of=lambda number: plan.side(labelled(chunks[origins[number]])[0]),
        )
    table = replace(table, malicious_sorts_first=mapping.malicious_sorts_first)
    table = table.noting(*non_finite.notes(table.names))
    if not plan.may_have_documents:
        table.require_features()
    return table if first.named else _named_by_position(table)


def _first_with_rows(chunks: RawChunks) -> RawTable:
    first = next((raw for raw in chunks if len(raw)), None)
    if first is None:
        raise InputError(f"{next(iter(chunks)).source} has no rows. Give data with at least one row.")
    for name in first.frame.columns:
        if name.startswith("^") and name.endswith("$"):
            raise InputError(
                f"{first.source} has a column {name!r}, which Polars takes for a pattern. Rename it."
            )
    return first


def _named_by_position(table: TableT) -> TableT:
    """Name the features of an input that has no header.

    Numbers alone are counted from f0, whatever was set aside before them. With a text column, positions
    depend on the values that occur, so the features need names: those of their columns, as in `f1=http`.
    """
    if table.categories:
        return replace(table, named=True)
    names = default_names(len(table.names))
    if names == table.names:
        return table
    set_aside = {name: f"column {name[1:]}" for name in table.columns if name not in table.position}
    return table.renamed(set_aside | dict(zip(table.names, names, strict=True)))


class _ColumnPlan:
    """Which columns are features, and of what kind.

    Call `observe` on each chunk, then `decide`, and then `table` on each chunk that `observe` gave back.
    """

    def __init__(self, layout: Layout | None, *, excluded: set[str], from_file: bool) -> None:
        self._flows = FlowSummary(layout) if layout else None
        self._excluded = excluded
        self._from_file = from_file
        # The input's own columns, and the columns that may be features, which a layout chooses and derives.
        self._columns: tuple[str, ...] = ()
        self._candidates: tuple[str, ...] = ()
        self._profiles: dict[str, ColumnProfile] = {}
        self._in_every_frame: set[str] = set()
        self._rows = 0
        self._lost_repeats = False
        # What the first column adds to each row's position, in each chunk. None where that varies.
        self._row_offsets: set[float | None] = set()
        self._row_number_column: str | None = None
        self._notes: list[str] = []

    def observe(self, raw: RawTable, flows: PreparedFlows | None) -> RawTable:
        """Take in one chunk, and give it back with the columns that a layout has added in `flows`."""
        self._columns = self._candidates = raw.columns
        if self._flows and flows:
            self._flows.add(flows)
            self._candidates = tuple(name for name in flows.features if name not in self._excluded)
            wanted = set(self._candidates)
            raw = self._with_candidates_in_block(flows.raw)
        else:
            wanted = set(raw.frame.columns) - self._excluded
            if raw.named and self._from_file and None not in self._row_offsets:
                self._row_offsets.add(_row_offset(raw))
        for column in raw.frame:
            if column.name in wanted:
                self._profile(column.name, raw).observe(column, raw.where)
        self._notes += [note for note in raw.notes if note not in self._notes]
        in_frame = set(raw.frame.columns)
        self._in_every_frame = self._in_every_frame & in_frame if self._rows else in_frame
        self._rows += len(raw)
        self._lost_repeats |= raw.lost_repeats
        return raw

    def narrowed(self, observed: RawTable, family: str | None) -> RawTable:
        """A chunk that `observe` gave back, with only its `family`, flags and what may be features."""
        flags = (cells.name for cells in flag_columns(observed.frame, self._columns))
        kept = {*self._candidates, *flags, family}
        return replace(
            observed, frame=pl.DataFrame([cells for cells in observed.frame if cells.name in kept])
        )

    @property
    def may_have_documents(self) -> bool:
        """Whether some column that is no feature may hold text that a model splits into tokens."""
        return any(
            own.is_identifier and not roles.names_identifier(name) for name, own in self._profiles.items()
        )

    def decide(self) -> None:
        """Settle the kind of every column."""
        for profile in self._profiles.values():
            profile.decide()
        if self._flows:
            self._notes += self._flows.notes()
            used = {*self._candidates, *self._excluded}
            if unused := [name for name in self._columns if name not in used]:
                self._notes.append(f"Not features: {listing(unused, 12)}.")
        if self._rows >= _MIN_NUMBERED_ROWS and self._row_offsets in ({0}, {1}):
            self._row_number_column = self._columns[0]
            self._notes.append(f"Not a feature, since it numbers the rows: {self._columns[0]!r}.")
        if identifiers := [name for name, profile in self._profiles.items() if profile.is_identifier]:
            self._notes.append(f"Not features, since they look like identifiers: {listing(identifiers, 12)}.")

    def table(self, raw: RawTable) -> Table:
        """One chunk's features and side columns, without labels."""
        raw, side = self._split(raw)
        features = FeatureBuilder(len(raw))
        features.add_matrix(raw.block, raw.block_names)
        for column in raw.frame:
            if self._is_feature(column.name):
                self._profiles[column.name].add_to(features, column)
        categories = features.categories
        names = self._feature_names(categories, set(side.columns), raw.source)
        originals = {name: self._profiles[name].originals(raw.originals.get(name, {})) for name in categories}
        return Table(
            names=names,
            X=features.join(names) if raw.frame.width or names != raw.block_names else raw.block,
            y=None,
            rows=raw.rows,
            side=side if side.width else None,
            source=raw.source,
            named=raw.named and names != default_names(len(names)),
            columns=self._columns,
            categories=categories,
            originals={name: cells for name, cells in originals.items() if cells},
            dtypes=raw.dtypes,
            numeric_strings=frozenset(
                name for name, profile in self._profiles.items() if profile.holds_numeric_strings
            ),
            parsed=raw.parsed,
            from_csv=raw.from_csv,
            implicit_zeros=raw.implicit_zeros,
            lost_repeats=self._lost_repeats,
            index_base_open=raw.index_bases == {0, 1},
            zero_based=raw.index_bases == {0},
            layout=self._flows.layout.name if self._flows else None,
            notes=(*self._notes, *_text_notes(categories)),
        )

    def side(self, raw: RawTable) -> pl.DataFrame | None:
        """The side columns of a chunk, given as it was to `observe`."""
        if self._flows:
            raw = self._with_candidates_in_block(self._flows.layout.read(raw, self._from_file).raw)
        side = self._split(raw)[1]
        return side if side.width else None

    def _with_candidates_in_block(self, raw: RawTable) -> RawTable:
        return raw.spill(set(raw.block_names) - set(self._candidates))

    def _split(self, raw: RawTable) -> tuple[RawTable, pl.DataFrame]:
        """The chunk with any row numbers out of its block, and its side columns."""
        numbering = {self._row_number_column} if self._row_number_column is not None else set()
        raw = raw.spill(numbering)
        shared = self._in_every_frame | numbering
        side = [cells for cells in raw.frame if cells.name in shared and not self._is_feature(cells.name)]
        return raw, pl.DataFrame(side)

    def _is_feature(self, name: str) -> bool:
        """Whether a column of the frame gives features."""
        return name in self._profiles and not self._profiles[name].is_identifier

    def _profile(self, name: str, raw: RawTable) -> ColumnProfile:
        if name not in self._profiles:
            self._profiles[name] = ColumnProfile(
                in_layout=self._flows is not None,
                is_text=self._flows is not None and name in self._flows.layout.text,
                parsed=raw.parsed,
                from_csv=raw.from_csv,
            )
        return self._profiles[name]

    def _feature_names(
        self, categories: dict[str, tuple[str, ...]], side: set[str], source: str
    ) -> tuple[str, ...]:
        """The features' names, in the order of their columns."""
        names: list[str] = []
        for column in self._candidates:
            if column in categories:
                names += (indicator(column, value) for value in categories[column])
            elif column not in side:
                names.append(column)
        if categories and (twice := [name for name, seen in Counter(names).items() if seen > 1]):
            raise InputError(
                f"{source} has both a column {twice[0]!r} and a text value of that name. Rename it."
            )
        return tuple(names)


def _text_notes(categories: dict[str, tuple[str, ...]]) -> list[str]:
    if not categories:
        return []
    notes = [f"Text, with one 0/1 feature for each value: {listing(categories)}."]
    folded = {
        indicator(column, value): (column, value.strip().casefold())
        for column, values in categories.items()
        for value in values
    }
    spellings = Counter(folded.values())
    if twins := [name for name, key in folded.items() if spellings[key] > 1]:
        notes.append(f"These differ only in case or padding, and are kept apart: {listing(twins)}.")
    return notes


def _row_offset(raw: RawTable) -> float | None:
    """The first column less the rows' positions, if that is the same number in every row."""
    if raw.columns[:1] != raw.block_names[:1] or raw.block.dtype == np.uint8:
        return None
    offsets = to_dense(take_columns(raw.block, np.array([0])))[:, 0] - raw.rows
    return float(offsets[0]) if (offsets == offsets[0]).all() else None
