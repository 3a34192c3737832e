"""A table on disk."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import chain
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from redan.core.arrays import Bools, Ints, Matrix, to_csr
from redan.core.spool import Spool
from redan.data.streams import prefetch
from redan.data.table import BaseTable, MakeFeatures, RowSummary, Side, Table, has_gaps, rename_frame

# The stored name of the `family` column, whose own may change.
_FAMILY = "redan.family"


@dataclass(frozen=True, kw_only=True)
class ChunkedTable(BaseTable):
    """A table whose rows are kept in a temporary file. Only one chunk of them is in memory at a time."""

    store: "_ChunkStore" = field(repr=False)
    # A chunk's side columns, by its number. They are seldom read, and slow to get, so the store has only
    # `family` and the `flags`.
    side_of: Callable[[int], pl.DataFrame | None] = field(repr=False)
    flags: frozenset[str]

    @classmethod
    def of(cls, first: Table, rest: Iterable[Table], side_of: Callable[[int], pl.DataFrame | None]) -> Self:
        """The table of these chunks, which have the same features. `first` describes them all."""
        store = _ChunkStore(chain([first], rest))
        return cls(**first._description(), store=store, side_of=side_of, flags=store.flags)

    def chunks(self, side: Side = False) -> Iterator[Table]:
        description = self._description()
        dtype = self._summary.dtype
        is_stored = not side if isinstance(side, bool) else self.flags.issuperset(side)
        for number, (X, y, rows, stored) in enumerate(prefetch(self.store.chunks)):
            X = to_csr(X, dtype) if self.is_sparse else X.astype(dtype, copy=False)
            if is_stored:
                kept = pl.DataFrame([cells for cells in stored if cells.name in {*self.flags, _FAMILY}])
                kept = kept.rename({_FAMILY: self.family or ""}, strict=False)
                columns = kept.cast({pl.Enum: pl.String}) if kept.width else None
            else:
                columns = self.side_of(number)
            yield Table(**description, X=X, y=y, rows=rows, side=columns)

    def remade(self, make: MakeFeatures, side: Side = False, names: tuple[str, ...] | None = None) -> Self:
        store = _ChunkStore(prefetch(chunk.remade(make, names=names) for chunk in self.chunks(side)))
        return replace(self, names=self.names if names is None else names, store=store, flags=store.flags)

    def _with_side_renamed(self, new: Mapping[str, str]) -> Self:
        flags = self.flags.difference(new)
        return replace(self, side_of=lambda number: rename_frame(self.side_of(number), new), flags=flags)

    def _columns_with_gaps(self) -> Bools:
        return reduce(np.logical_or, self.store.gaps)

    @property
    def _summary(self) -> "RowSummary":
        return self.store.summary


class _ChunkStore:
    """The features, labels, row positions, families and flags of each chunk."""

    def __init__(self, chunks: Iterable[Table]) -> None:
        self.chunks = Spool[tuple[Matrix, NDArray[np.int8] | None, Ints, pl.DataFrame]]()
        self.summary = RowSummary()
        # Each chunk's columns with missing cells. Nearly every command asks, so this saves a pass.
        self.gaps: list[Bools] = []
        # The flags that every chunk has.
        self.flags = frozenset[str]()
        for chunk in chunks:
            stored = [] if chunk.side is None else flag_columns(chunk.side, chunk.columns)
            names = frozenset(cells.name for cells in stored)
            self.flags = self.flags & names if self.gaps else names
            if chunk.side is not None and chunk.family is not None:
                cells = chunk.side[chunk.family].alias(_FAMILY)
                # Every pass reads these back, and codes are many times quicker to read than text.
                is_text = cells.dtype == pl.String
                stored.append(cells.cast(pl.Enum(cells.unique().drop_nulls())) if is_text else cells)
            self.chunks.append((chunk.X, chunk.y, chunk.rows, pl.DataFrame(stored)))
            self.summary = self.summary.including(chunk)
            self.gaps.append(has_gaps(chunk.X))


def flag_columns(frame: pl.DataFrame, own: Collection[str]) -> list[pl.Series]:
    """The columns of one byte a row that a flow layout has added to the input's `own`, such as `IsTcp`."""
    return [cells for cells in frame if cells.dtype == pl.UInt8 and cells.name not in own]
