"""`RawTable`: the cells of an input before labels and features are chosen. Every reader gives one."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import polars as pl

from redan.core import limits
from redan.core.arrays import Bools, Ints, Matrix, blocks, take_columns, to_dense
from redan.core.spool import join_rows
from redan.data import roles
from redan.data.cells import compact, is_number, numpy_type
from redan.data.table import WrittenColumn


@dataclass(frozen=True, kw_only=True)
class RawTable:
    """Columns in two parts: the plainly numeric ones in a matrix, which is quick and small, and a frame."""

    source: str
    # Every column, in the input's order. Each is either in `block` or in `frame`.
    columns: tuple[str, ...]
    block: Matrix
    block_names: tuple[str, ...]
    # Text, and the columns that may be labels or identifiers.
    frame: pl.DataFrame
    # Each row's position in the input, and its line in its file (0 where files have no lines).
    rows: Ints
    lines: Ints
    # For several files: the position at which each starts, and its name.
    files: tuple[tuple[int, str], ...] = ()
    # For svmlight, the first indices that the rows allow: 0, 1 or both. None for other formats.
    index_bases: frozenset[int] | None = None
    # The rest are as in `BaseTable`.
    named: bool = True
    implicit_zeros: bool = False
    lost_repeats: bool = False
    originals: Mapping[str, Mapping[str, object]] = field(default_factory=dict)
    dtypes: Mapping[str, np.dtype] = field(default_factory=dict)
    parsed: bool = False
    from_csv: bool = False
    notes: tuple[str, ...] = ()
    skipped: Mapping[str, int] = field(default_factory=dict)

    @classmethod
    def of_matrix(
        cls, source: str, X: Matrix, names: Sequence[str], frame: pl.DataFrame | None = None
    ) -> Self:
        """The columns of `X`, called `names`, followed by those of `frame`."""
        frame = pl.DataFrame() if frame is None else frame
        return cls(
            source=source,
            columns=(*names, *frame.columns),
            block=X,
            block_names=tuple(names),
            frame=frame,
            rows=np.arange(X.shape[0]),
            lines=np.zeros(X.shape[0], np.int64),
        )

    @classmethod
    def of_frame(cls, source: str, frame: pl.DataFrame) -> Self:
        """The columns of a frame, whose numeric ones go to the block."""
        schema = frame.schema
        numpy_types = {dtype: numpy_type(dtype) for dtype in set(schema.values()) if is_number(dtype)}
        dtypes = {name: numpy_types[dtype] for name, dtype in schema.items() if dtype in numpy_types}
        names = [name for name in dtypes if not roles.names_label_or_identifier(name)]
        # Polars reads some names, such as `*`, as patterns, so columns are selected by position.
        in_block = positions(frame.columns, names)
        block = _to_matrix(frame.select(pl.nth(in_block))) if names else np.empty((frame.height, 0), np.uint8)
        rest = pl.DataFrame([frame.to_series(at) for at in sorted(set(range(frame.width)) - set(in_block))])
        return replace(cls.of_matrix(source, block, names, rest), columns=tuple(schema), dtypes=dtypes)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def span(self) -> int:
        """How many positions of the input it covers: its rows, and those that were skipped."""
        return len(self) + sum(self.skipped.values())

    def where(self, index: int) -> str:
        """The place of a row, as a user would look it up."""
        row = int(self.rows[index])
        files = self.files or ((0, self.source),)
        start, name = files[bisect_right(files, row, key=lambda file: file[0]) - 1]
        return f"{name}, line {self.lines[index]}" if self.lines[index] else f"{name}, row {row - start}"

    def filter(self, keep: Bools) -> Self:
        """The rows that the mask `keep` marks."""
        if keep.all():
            return self
        frame = self.frame.filter(keep) if self.frame.width else self.frame
        return replace(
            self, block=self.block[keep], frame=frame, rows=self.rows[keep], lines=self.lines[keep]
        )

    def head(self, count: int) -> Self:
        """The first `count` rows, sharing no memory with the others."""
        return self.filter(np.arange(len(self)) < count)

    def noting(self, *notes: str) -> Self:
        """The same cells, with more notes."""
        return replace(self, notes=(*self.notes, *notes))

    def spill(self, names: Iterable[str]) -> Self:
        """Move these columns, if they are in the block, to the frame."""
        wanted = set(names)
        if not wanted or wanted.isdisjoint(self.block_names):
            return self
        moves = np.array([name in wanted for name in self.block_names])
        moved = [name for name in self.block_names if name in wanted]
        limits.DENSE_CELLS.check(len(self) * len(moved), self.source)
        cells = to_dense(take_columns(self.block, np.flatnonzero(moves)), self.block.dtype)
        frame = pl.from_numpy(cells, moved, orient="row").fill_nan(None)
        return replace(
            self,
            block=take_columns(self.block, np.flatnonzero(~moves)),
            block_names=tuple(name for name in self.block_names if name not in wanted),
            frame=frame.hstack(self.frame.get_columns()),
        )

    def renamed(self, new: Mapping[str, str]) -> Self:
        """The same cells, with columns renamed as `new` says."""
        if not new:
            return self
        return replace(
            self,
            columns=tuple(new.get(name, name) for name in self.columns),
            block_names=tuple(new.get(name, name) for name in self.block_names),
            frame=pl.DataFrame([column.alias(new.get(column.name, column.name)) for column in self.frame]),
            originals={new.get(name, name): cells for name, cells in self.originals.items()},
            dtypes={new.get(name, name): dtype for name, dtype in self.dtypes.items()},
        )

    def written_column(self, position: int) -> WrittenColumn:
        """The cells of one of `columns`."""
        name = self.columns[position]
        return WrittenColumn(self.rows, self.spill([name]).frame[name])


def _to_matrix(numbers: pl.DataFrame) -> Matrix:
    """A frame of numbers as a compact matrix, converted a block of rows at a time."""
    dtypes = set(numbers.dtypes)
    needs_no_cast = len(dtypes) == 1 and all(
        dtype.is_float() or dtype in (pl.UInt8, pl.Int8, pl.Int64) for dtype in dtypes
    )
    pieces = []
    for block in blocks(*numbers.shape):
        part = numbers[block] if needs_no_cast else numbers[block].cast(pl.Float64)
        pieces.append(compact(part.to_numpy(order="c", writable=True)))
    return join_rows(pieces) if pieces else np.empty(numbers.shape)


def positions(among: Sequence[str], names: Iterable[str]) -> list[int]:
    """The place of each of `names` in `among`, or -1."""
    position = {name: at for at, name in enumerate(among)}
    return [position.get(name, -1) for name in names]


def clean_names(raw: Sequence[str]) -> tuple[str, ...]:
    """Column names trimmed, and made distinct as pandas does it: `x`, `x.1`, `Unnamed: 3`.

    Names that differ only in their padding keep it, since a model may know both.
    """
    spellings = Counter(name.strip() for name in set(raw))
    names = []
    for at, name in enumerate(raw):
        if not name.strip():
            names.append(f"Unnamed: {at}")
        else:
            names.append(name.strip() if spellings[name.strip()] == 1 else name)
    taken = set(names)
    copies = Counter[str]()
    for at, name in enumerate(names):
        while copies[name] and names[at] in taken:
            names[at] = f"{name}.{copies[name]}"
            copies[name] += 1
        copies[name] = max(copies[name], 1)
        taken.add(names[at])
    return tuple(names)
