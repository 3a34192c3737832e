"""Rows of features, with what is known about where they came from."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy import sparse

from redan.core.arrays import Bools, Ints, Matrix, stored, take_columns, to_csr, zero_one
from redan.core.spool import Spool, join_rows

# Columns that a flow layout adds to `Table.side` where the records allow: the flow's start in
# seconds since 1970 (Float64; a time with no zone is taken as UTC), and its source address.
TIME = "redan.time"
HOST = "redan.host"


def indicator(column: str, value: str) -> str:
    """The name of the 0/1 feature which says that a text column holds `value`."""
    return f"{column}={value}"


@lru_cache(maxsize=4)
def numbered(width: int) -> tuple[str, ...]:
    """The names of columns that came without any."""
    return tuple(f"f{column}" for column in range(width))


@dataclass(frozen=True)
class Table:
    """Features and labels. Nothing in it is ever written to: `X` may be the caller's own array.

    Where `whole` is set, `X`, `y`, `rows`, `side` and the length are only those of the input's first chunk.
    Everything else speaks for all of it, and `chunks` gives its rows.
    """

    names: tuple[str, ...]
    # uint8 where every cell is 0 or 1, float32 only where the caller's data was, otherwise float64.
    # NaN is a missing cell.
    X: Matrix
    # 1 malicious, 0 benign; None where the input has no labels.
    y: NDArray[np.int8] | None
    # Each row's position in the input, from 0, skipped rows included.
    rows: Ints
    # What to call the input in messages.
    source: str = "the data"
    # False where the input gave no names, so that they are f0, f1, ...
    named: bool = True
    # Text columns and their values. Each value is one feature, named by `indicator`; "" is an empty cell.
    categories: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # The columns that are not features (labels as written, identifiers, times, addresses), row for row.
    side: pl.DataFrame | None = None
    # The column of `side` that `y` came from.
    label: str | None = None
    # A recognised layout, which is also the name of its rules preset.
    layout: str | None = None
    # Sentences for the user: what was recognised, assumed or left out.
    notes: tuple[str, ...] = ()
    # Rows of the input that are not here, counted by reason.
    skipped: Mapping[str, int] = field(default_factory=dict)
    # The input's own columns, features or not, in its order. Empty where they are just `names`.
    columns: tuple[str, ...] = ()
    # True where the input lists only what a row has, so that any feature it never names is 0.
    open_ended: bool = False
    # The type of each numeric column in the caller's array or frame, or in a Parquet or NPZ file. A nullable
    # integer or boolean has its plain type, even if it has gaps. Columns that Redan derives are not listed.
    dtypes: Mapping[str, np.dtype[Any]] = field(default_factory=dict)
    # Whether the numbers were parsed from text, so that nothing states their precision.
    parsed: bool = False
    # The column of `side` that names each malicious row's family or attack class.
    family: str | None = None
    # All the chunks, for an input from `stream_table` that has more than one.
    whole: "Whole | None" = None

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def dtype(self) -> type[np.floating[Any]]:
        """The type in which a model is to be handed these rows."""
        if self.X.dtype != np.uint8:
            return np.float32 if self.X.dtype == np.float32 else np.float64
        # 0/1 cells are stored as bytes, whatever their type was.
        stated = {self.dtypes[name] for name in self.names if name in self.dtypes}
        return np.float32 if stated and np.result_type(*stated) == np.float32 else np.float64

    @cached_property
    def position(self) -> dict[str, int]:
        """The column of each feature name."""
        return {name: column for column, name in enumerate(self.names)}

    @cached_property
    def zero_one(self) -> Bools:
        """For each column, whether all its cells are 0, 1 or missing."""
        return zero_one(self.X) if self.whole is None else self.whole.zero_one

    @cached_property
    def gaps(self) -> frozenset[str]:
        """The features that have missing cells."""
        gaps = _gaps(self.X) if self.whole is None else self.whole.gaps
        return frozenset(self.names[column] for column in np.flatnonzero(gaps))

    @property
    def length(self) -> int:
        """The rows of all the chunks."""
        return len(self) if self.whole is None else self.whole.length

    @cached_property
    def counts(self) -> tuple[int, int]:
        """The benign rows and the malicious rows."""
        return _counts(self.y) if self.whole is None else (self.whole.counts[0], self.whole.counts[1])

    def chunks(self, side: bool = False) -> Iterator[Self]:
        """All the rows, in tables that fit in memory. Without `side`, they may have only its `family`."""
        if self.whole is None:
            yield self
            return
        for at, (X, y, rows, brief) in enumerate(self.whole.chunks):
            X = to_csr(X, self.whole.dtype) if self.whole.sparse else X.astype(self.whole.dtype, copy=False)
            yield replace(self, X=X, y=y, rows=rows, side=self.whole.side(at) if side else brief, whole=None)

    def over(self, whole: "Whole") -> Self:
        """This table's description, for those rows."""
        first = next(replace(self, whole=whole).chunks(side=True))
        return replace(first, whole=whole) if len(whole.chunks) > 1 else first

    def remade(self, make: Callable[["Table"], Matrix], side: bool = False, **changes: Any) -> Self:
        """The same rows, with the features that `make` gives for each chunk."""
        if self.whole is None:
            return replace(self, X=make(self), **changes)
        chunks = (replace(chunk, X=make(chunk)) for chunk in self.chunks(side))
        return replace(self, **changes).over(Whole(chunks, self.whole.side))

    def gather(self, benign: Ints | None = None, malicious: Ints | None = None, side: bool = False) -> Self:
        """In memory, the rows of each class that have these sorted places in it. None takes them all."""
        parts = [chunk.take(index) for chunk, index in self.picks(benign, malicious, side)]
        X, y, rows = (join_rows([getattr(part, name) for part in parts]) for name in ("X", "y", "rows"))
        sides = [part.side for part in parts if part.side is not None]
        return replace(parts[0], X=X, y=y, rows=rows, side=join_rows(sides) if sides else None)

    def picks(
        self, benign: Ints | None, malicious: Ints | None, side: bool = False
    ) -> Iterator[tuple[Self, Ints]]:
        """Each chunk, with the positions in it of the rows that `gather` would take."""
        seen = [0, 0]
        for chunk in self.chunks(side):
            taken = np.ones(len(chunk), bool)
            for label, places in enumerate((benign, malicious)):
                if places is not None:
                    own = np.flatnonzero(chunk.y == label)
                    first, end = np.searchsorted(places, [seen[label], seen[label] + len(own)])
                    taken[own] = False
                    taken[own[places[first:end] - seen[label]]] = True
                    seen[label] += len(own)
            yield chunk, np.flatnonzero(taken)

    def take(self, index: Ints) -> Self:
        """The rows at these positions of the table."""
        assert self.whole is None, "only a table in memory has positions"
        return replace(
            self,
            X=self.X[index],
            y=None if self.y is None else self.y[index],
            rows=self.rows[index],
            side=None if self.side is None else self.side[index],
        )

    def keep(self, names: tuple[str, ...]) -> Self:
        """These features, in this order. One that the table lacks is 0 in every row."""
        source = np.array([self.position.get(name, -1) for name in names], np.int64)
        kept = set(names)
        categories = {
            column: left
            for column, values in self.categories.items()
            if (left := tuple(value for value in values if indicator(column, value) in kept))
        }
        return self.remade(lambda chunk: take_columns(chunk.X, source), names=names, categories=categories)


class Whole:
    """The chunks of a table, kept on disk, and what holds over all of them.

    `side` gives a chunk's other columns, by its number. They are seldom read, and so are kept apart.
    """

    def __init__(self, chunks: Iterable[Table], side: Callable[[int], pl.DataFrame | None]) -> None:
        self.chunks, self.side = Spool[tuple[Matrix, Any, Ints, pl.DataFrame | None]](), side
        self.dtype, self.sparse, self.length, self.counts = np.dtype(np.uint8), False, 0, [0, 0]
        self.zero_one: Any = True
        self.gaps: Any = False
        for chunk in chunks:
            family = None if chunk.side is None or chunk.family is None else chunk.side[chunk.family]
            self.chunks.append((chunk.X, chunk.y, chunk.rows, None if family is None else family.to_frame()))
            self.dtype = np.result_type(self.dtype, chunk.X.dtype)
            self.sparse |= sparse.issparse(chunk.X)
            self.length += len(chunk)
            self.counts = np.add(self.counts, _counts(chunk.y)).tolist()
            self.zero_one, self.gaps = self.zero_one & zero_one(chunk.X), self.gaps | _gaps(chunk.X)


def _counts(y: NDArray[np.int8] | None) -> tuple[int, int]:
    return (0, 0) if y is None else (len(y) - (ones := int(np.count_nonzero(y))), ones)


def _gaps(X: Matrix) -> Bools:
    gaps = np.zeros(X.shape[1], bool)
    if X.dtype.kind != "f" or not X.shape[0]:
        return gaps
    if stored(X) is X:
        return np.isnan(X.min(axis=0))
    gaps[X.indices[np.isnan(X.data)]] = True
    return gaps
