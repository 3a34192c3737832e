"""Tables of features: `Table` in memory, and `BaseTable`, which it shares with `ChunkedTable`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from functools import cached_property, lru_cache, reduce
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy import sparse

from redan.core.arrays import Bools, Ints, Matrix, blocks, take_columns, zero_one
from redan.core.errors import InputError, listing
from redan.core.spool import join_rows

# The side columns that Redan adds for its own use start with this.
INTERNAL_PREFIX = "redan."
# A flow layout adds these where the records allow: the flow's start in seconds since 1970 (Float64; a
# time with no zone is taken as UTC), and its source address.
TIME = "redan.time"
HOST = "redan.host"

MakeFeatures = Callable[["Table"], Matrix]
# The side columns that a pass over the rows reads, or True for all.
Side = bool | Collection[str]


def indicator(column: str, value: str) -> str:
    """The name of the 0/1 feature which says that a text column holds `value`."""
    return f"{column}={value}"


@lru_cache(maxsize=4)
def default_names(width: int) -> tuple[str, ...]:
    """The names of columns that came without any: f0, f1, ..."""
    return tuple(f"f{column}" for column in range(width))


class WrittenColumn(NamedTuple):
    """A whole column of the input, as it is written there."""

    # Each cell's position in the input, in increasing order.
    rows: Ints
    cells: pl.Series


@dataclass(frozen=True)
class BaseTable(ABC):
    """The description of a table's columns, and access to its rows a chunk at a time.

    Code that must work on inputs larger than memory takes a `BaseTable`, and reads `chunks` or `gather`.
    """

    # The features. A text column stands as one `indicator` feature for each of its values.
    names: tuple[str, ...]
    _: KW_ONLY
    # What to call the input in messages.
    source: str = "the data"
    # False where the features are known only by position, so that their names are f0, f1, ...
    named: bool = True
    # The input's own columns, features or not, in its order. Empty where they are just `names`.
    columns: tuple[str, ...] = ()
    # Text columns and their values. The value "" is a missing cell.
    categories: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # By column and value, the caller's own cell where that is not the value's text: None, NaN, "", a number.
    originals: Mapping[str, Mapping[str, object]] = field(default_factory=dict)
    # The type of each numeric column in the caller's array or frame, or in a Parquet or NPZ file. A nullable
    # integer or boolean has its plain type, even if it has gaps. Columns that Redan derives are not listed.
    dtypes: Mapping[str, np.dtype] = field(default_factory=dict)
    # The numeric features that a frame or a Parquet file holds as strings.
    numeric_strings: frozenset[str] = frozenset()
    # Whether the numbers were parsed from text, so that nothing states their precision.
    parsed: bool = False
    # Whether the input is CSV, in which `NA` and pandas' other spellings make a text cell missing.
    from_csv: bool = False
    # True where the input lists only what a row has, so that any feature it never names is 0.
    implicit_zeros: bool = False
    # True where a list of strings had one of them twice, which its 0/1 feature does not show.
    lost_repeats: bool = False
    # The columns of documents whose tokens have become features.
    tokenised: frozenset[str] = frozenset()
    # True for an svmlight file that does not show whether its indices start at 0 or 1. It is read as 1.
    index_base_open: bool = False
    # True for one whose indices are known to start at 0.
    zero_based: bool = False
    # True once a model without names is known to take `names` in their order.
    in_model_order: bool = False
    # The side columns that hold the labels, and each malicious row's family or attack class.
    label: str | None = None
    family: str | None = None
    # Whether the labels are words of which a malicious one sorts first, as `attack` does before `normal`.
    malicious_sorts_first: bool = False
    # A recognised flow layout, which is also the name of its rules preset.
    layout: str | None = None
    # Rows of the input that are not here, counted by reason.
    skipped: Mapping[str, int] = field(default_factory=dict)
    # After `align`: the rows that have each text value unknown to the model, by its indicator's name.
    unseen: Mapping[str, int] = field(default_factory=dict)
    # Sentences for the user: what was recognised or left out. No code reads them.
    notes: tuple[str, ...] = ()
    # Reads one of `columns` again, by its position, for the spellings that the features have lost.
    reread: Callable[[int], WrittenColumn] | None = field(default=None, repr=False, compare=False)

    @abstractmethod
    def chunks(self, side: Side = False) -> Iterator["Table"]:
        """All the rows, in tables that fit in memory. They may lack side columns but `side` and `family`."""

    @abstractmethod
    def remade(self, make: MakeFeatures, side: Side = False, names: tuple[str, ...] | None = None) -> Self:
        """The same rows, with the matrix that `make` gives for each of `chunks(side)`, under any `names`."""

    @abstractmethod
    def _with_side_renamed(self, new: Mapping[str, str]) -> Self: ...

    @abstractmethod
    def _columns_with_gaps(self) -> Bools: ...

    @property
    @abstractmethod
    def _summary(self) -> "RowSummary": ...

    @property
    def length(self) -> int:
        """The number of rows."""
        return self._summary.length

    @property
    def counts(self) -> tuple[int, int]:
        """The benign rows and the malicious rows. Both are 0 where the input has no labels."""
        return self._summary.benign, self._summary.malicious

    @property
    def is_sparse(self) -> bool:
        """Whether the rows are held as a sparse matrix."""
        return self._summary.is_sparse

    @cached_property
    def dtype(self) -> type[np.float32] | type[np.float64]:
        """The floating-point type that holds every cell exactly, in which a model is handed these rows."""
        held = self._summary.dtype
        if held == np.uint8:
            # 0/1 cells are stored as bytes, whatever their type was.
            held = np.result_type(held, *{self.dtypes[name] for name in self.names if name in self.dtypes})
        return np.float32 if held == np.float32 else np.float64

    @cached_property
    def position(self) -> dict[str, int]:
        """The column of each feature name."""
        return {name: column for column, name in enumerate(self.names)}

    @cached_property
    def zero_one(self) -> Bools:
        """For each feature, whether all its cells are 0, 1 or missing."""
        if self._summary.dtype == np.uint8:
            return np.ones(len(self.names), bool)
        return reduce(np.logical_and, (zero_one(chunk.X) for chunk in self.chunks()))

    @cached_property
    def gaps(self) -> frozenset[str]:
        """The features that have missing cells."""
        if self._summary.dtype == np.uint8:
            return frozenset()
        return frozenset(self.names[column] for column in np.flatnonzero(self._columns_with_gaps()))

    @cached_property
    def side_names(self) -> tuple[str, ...]:
        """The input's own columns that are not features."""
        side = self.first_chunk().side
        return () if side is None else tuple(n for n in side.columns if not n.startswith(INTERNAL_PREFIX))

    def first_chunk(self) -> "Table":
        """The first of `chunks`, with its side columns."""
        return next(self.chunks(side=True))

    def require_features(self) -> None:
        """Refuse a table of documents alone, where no model has split them into tokens."""
        if not self.names:
            raise InputError(
                f"{self.source} has no feature columns, only labels and identifiers: "
                f"{listing(self.columns)}. Check that it is the data file, with one column for each feature."
            )

    def noting(self, *notes: str) -> Self:
        """The same table, with more notes."""
        return replace(self, notes=(*self.notes, *notes)) if notes else self

    def gather(
        self, benign: Ints | None = None, malicious: Ints | None = None, side: bool = False
    ) -> "Table":
        """Some of the rows, in memory.

        Args:
            benign: The sorted places, among the benign rows, of those to take. None takes them all.
            malicious: Likewise for the malicious rows.
            side: Whether to keep all the side columns.
        """
        parts = [chunk.take(index) for chunk, index in self.picks(benign, malicious, side)]
        sides = [part.side for part in parts if part.side is not None]
        return replace(
            parts[0],
            X=join_rows([part.X for part in parts]),
            y=None if parts[0].y is None else join_rows([part.y for part in parts]),
            rows=join_rows([part.rows for part in parts]),
            side=join_rows(sides) if sides else None,
        )

    def picks(
        self, benign: Ints | None, malicious: Ints | None, side: bool = False
    ) -> Iterator[tuple["Table", Ints]]:
        """Each chunk, with the positions in it of the rows that `gather` would take."""
        seen = [0, 0]
        for chunk in self.chunks(side):
            taken = np.ones(len(chunk), bool)
            for label, places in enumerate((benign, malicious)):
                if places is not None:
                    of_class = np.flatnonzero(chunk.y == label)
                    first, end = np.searchsorted(places, [seen[label], seen[label] + len(of_class)])
                    taken[of_class] = False
                    taken[of_class[places[first:end] - seen[label]]] = True
                    seen[label] += len(of_class)
            yield chunk, np.flatnonzero(taken)

    def keep(self, names: tuple[str, ...]) -> Self:
        """These features, in this order. One that the table lacks is 0 in every row."""
        source = np.array([self.position.get(name, -1) for name in names], np.int64)
        kept = set(names)
        categories = {
            column: left
            for column, values in self.categories.items()
            if (left := tuple(value for value in values if indicator(column, value) in kept))
        }
        table = self.remade(lambda chunk: take_columns(chunk.X, source), names=names)
        return replace(table, categories=categories)

    def renamed(self, new: Mapping[str, str]) -> Self:
        """The same table, with the input's columns renamed as `new` says."""

        def rename(column: str) -> str:
            return new.get(column, column)

        indicators = {
            indicator(column, value): indicator(rename(column), value)
            for column, values in self.categories.items()
            for value in values
        }
        return replace(
            self._with_side_renamed(new),
            names=tuple(indicators.get(name) or rename(name) for name in self.names),
            columns=tuple(map(rename, self.columns)),
            categories={rename(column): values for column, values in self.categories.items()},
            originals={rename(column): cells for column, cells in self.originals.items()},
            dtypes={rename(column): dtype for column, dtype in self.dtypes.items()},
            numeric_strings=frozenset(map(rename, self.numeric_strings)),
            label=self.label and rename(self.label),
            family=self.family and rename(self.family),
        )

    def _description(self) -> dict[str, Any]:
        return {shared.name: getattr(self, shared.name) for shared in fields(BaseTable)}


# For a function that gives back the kind of table that it was given.
TableT = TypeVar("TableT", bound=BaseTable)


@dataclass(frozen=True)
class Table(BaseTable):
    """Features and labels in memory. Nothing in it is ever written to: `X` may be the caller's own array."""

    # uint8 where every cell is 0 or 1, float32 only where the caller's data was, otherwise float64.
    # NaN is a missing cell.
    X: Matrix
    # 1 malicious, 0 benign; None where the input has no labels.
    y: NDArray[np.int8] | None
    # Each row's position in the input, from 0, skipped rows included.
    rows: Ints
    _: KW_ONLY
    # The columns that are not features (labels as written, identifiers, times, addresses), row for row.
    side: pl.DataFrame | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def chunks(self, side: Side = False) -> Iterator[Self]:
        yield self

    def remade(self, make: MakeFeatures, side: Side = False, names: tuple[str, ...] | None = None) -> Self:
        return replace(self, names=self.names if names is None else names, X=make(self))

    def side_column(self, name: str) -> pl.Series:
        """One of `side_names`."""
        assert self.side is not None
        return self.side[name]

    def take(self, index: Ints) -> Self:
        """The rows at these positions of the table."""
        return replace(
            self,
            X=self.X[index],
            y=None if self.y is None else self.y[index],
            rows=self.rows[index],
            side=None if self.side is None else self.side[index],
        )

    def _with_side_renamed(self, new: Mapping[str, str]) -> Self:
        return replace(self, side=rename_frame(self.side, new))

    def _columns_with_gaps(self) -> Bools:
        return has_gaps(self.X)

    @cached_property
    def _summary(self) -> "RowSummary":
        return RowSummary().including(self)


class RowSummary(NamedTuple):
    """What holds over all the rows of a table."""

    length: int = 0
    benign: int = 0
    malicious: int = 0
    # The form of matrix that holds every chunk.
    dtype: np.dtype = np.dtype(np.uint8)
    is_sparse: bool = False

    def including(self, chunk: Table) -> "RowSummary":
        malicious = 0 if chunk.y is None else int(np.count_nonzero(chunk.y))
        benign = 0 if chunk.y is None else len(chunk) - malicious
        return RowSummary(
            length=self.length + len(chunk),
            benign=self.benign + benign,
            malicious=self.malicious + malicious,
            dtype=np.result_type(self.dtype, chunk.X.dtype),
            is_sparse=self.is_sparse or sparse.issparse(chunk.X),
        )


def rename_frame(frame: pl.DataFrame | None, new: Mapping[str, str]) -> pl.DataFrame | None:
    return None if frame is None else frame.rename(lambda name: new.get(name, name))


def has_gaps(X: Matrix) -> Bools:
    """For each column, whether it has a NaN."""
    gaps = np.zeros(X.shape[1], bool)
    if X.dtype.kind != "f" or not X.shape[0]:
        return gaps
    if not sparse.issparse(X):
        # NumPy is slow to reduce along the rows of a narrow array.
        for block in blocks(*X.shape):
            gaps[np.flatnonzero(np.isnan(X[block])) % X.shape[1]] = True
        return gaps
    gaps[X.indices[np.isnan(X.data)]] = True
    return gaps
