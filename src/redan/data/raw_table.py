"""The cells of an input before anything is decided about them. Every reader gives a `RawTable`."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import polars as pl

from redan.core import limits
from redan.core.arrays import Bools, Ints, Matrix, blocks, take_columns, to_dense
from redan.core.spool import join_rows
from redan.data import roles
from redan.data.cells import compact, is_number, numpy_type


@dataclass(frozen=True)
class RawTable:
    source: str
    # Every column, in the input's order. Each is either in `block` or in `frame`.
    columns: tuple[str, ...]
    # The bulk of the numbers, under `block_names`.
    block: Matrix
    block_names: tuple[str, ...]
    # Text, and the columns that may be labels or identifiers.
    frame: pl.DataFrame
    # Each row's position in the input, and its line in its file (0 where files have no lines).
    rows: Ints
    lines: Ints
    # For several files: the position at which each starts, and its name.
    files: tuple[tuple[int, str], ...] = ()
    named: bool = True
    open_ended: bool = False
    # As in `Table`.
    dtypes: Mapping[str, np.dtype[Any]] = field(default_factory=dict)
    parsed: bool = False
    notes: tuple[str, ...] = ()
    skipped: Mapping[str, int] = field(default_factory=dict)

    @classmethod
    def of_matrix(
        cls, source: str, X: Matrix, names: Sequence[str], frame: pl.DataFrame | None = None
    ) -> Self:
        frame = pl.DataFrame() if frame is None else frame
        height = X.shape[0]
        columns = (*names, *frame.columns)
        return cls(source, columns, X, tuple(names), frame, np.arange(height), np.zeros(height, np.int64))

    @classmethod
    def of_frame(cls, source: str, frame: pl.DataFrame) -> Self:
        schema = frame.schema
        names = [name for name, dtype in schema.items() if is_number(dtype) and not stands_apart(name)]
        block = matrix(frame.select(pl.nth(positions(frame.columns, names)))) if names else None
        rest = _without(frame, names)
        sheet = cls.of_matrix(
            source, np.empty((frame.height, 0), np.uint8) if block is None else block, names, rest
        )
        types = {dtype: numpy_type(dtype) for dtype in set(schema.values()) if is_number(dtype)}
        dtypes = {name: types[dtype] for name, dtype in schema.items() if dtype in types}
        return replace(sheet, columns=tuple(schema), dtypes=dtypes)

    def __len__(self) -> int:
        return len(self.rows)

    def where(self, index: int) -> str:
        """The place of a row, as a user would look it up."""
        row, files = int(self.rows[index]), self.files or ((0, self.source),)
        start, name = files[bisect_right(files, row, key=lambda file: file[0]) - 1]
        return f"{name}, line {self.lines[index]}" if self.lines[index] else f"{name}, row {row - start}"

    def filter(self, keep: Bools) -> Self:
        if keep.all():
            return self
        frame = self.frame.filter(keep) if self.frame.width else self.frame
        return replace(
            self, block=self.block[keep], frame=frame, rows=self.rows[keep], lines=self.lines[keep]
        )

    def noting(self, *notes: str) -> Self:
        return replace(self, notes=(*self.notes, *notes))

    def spill(self, names: Iterable[str]) -> Self:
        """Move these columns, if they are in the block, to the frame."""
        wanted = set(names)
        moves = np.array([name in wanted for name in self.block_names] if wanted else [], bool)
        if not moves.any():
            return self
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
        frame = pl.DataFrame([column.alias(new.get(column.name, column.name)) for column in self.frame])
        return replace(
            self,
            columns=tuple(new.get(name, name) for name in self.columns),
            block_names=tuple(new.get(name, name) for name in self.block_names),
            frame=frame,
            dtypes={new.get(name, name): dtype for name, dtype in self.dtypes.items()},
        )


def stands_apart(name: str) -> bool:
    """Whether a column is kept as written even if it holds numbers."""
    return roles.names_label(name) or roles.names_identifier(name)


def matrix(numbers: pl.DataFrame) -> Matrix:
    """A frame of numbers as a compact matrix, converted a block of rows at a time."""
    kinds = set(numbers.dtypes)
    plain = len(kinds) == 1 and all(
        kind.is_float() or kind in (pl.UInt8, pl.Int8, pl.Int64) for kind in kinds
    )
    pieces = []
    for block in blocks(*numbers.shape):
        part = numbers[block] if plain else numbers[block].cast(pl.Float64)
        pieces.append(compact(part.to_numpy(order="c", writable=True)))
    return join_rows(pieces) if pieces else np.empty(numbers.shape)


def positions(among: Sequence[str], names: Iterable[str]) -> list[int]:
    position = {name: at for at, name in enumerate(among)}
    return [position.get(name, -1) for name in names]


def _without(frame: pl.DataFrame, names: Iterable[str]) -> pl.DataFrame:
    """Polars reads some names, such as `*`, as patterns, so columns are never selected by name."""
    dropped = set(names)
    return pl.DataFrame([frame.to_series(at) for at, name in enumerate(frame.columns) if name not in dropped])


def clean_names(raw: Sequence[str]) -> tuple[str, ...]:
    """Names trimmed and made distinct as pandas does it: `x`, `x.1`, `Unnamed: 3`.

    Names that differ only in their padding keep it, since a model may know both.
    """
    spellings = Counter(name.strip() for name in set(raw))
    kept = [
        f"Unnamed: {at}" if not name.strip() else name.strip() if spellings[name.strip()] == 1 else name
        for at, name in enumerate(raw)
    ]
    taken, copies = set(kept), Counter[str]()
    for at, name in enumerate(kept):
        while copies[name] and kept[at] in taken:
            kept[at] = f"{name}.{copies[name]}"
            copies[name] += 1
        copies[name] = max(copies[name], 1)
        taken.add(kept[at])
    return tuple(kept)
