"""Whether XGBoost gets a zero as a value or as a missing cell.

XGBoost reads a cell that a sparse matrix leaves out as missing, and any stored zero as a value, so one model
is two functions. The user's container says which is meant, unless the splits plainly show the other.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from redan.core.arrays import Bools, Floats, Ints, storing_zeros
from redan.core.errors import InputError
from redan.models.containers import Batch
from redan.models.detector import Ambiguity, DataFacts, Options, Zeros
from redan.models.public_rows import as_dense, as_matrix

# To part present cells from missing ones, XGBoost cuts just below 0, or just above twice the largest value.
# It steps over by 1e-5 or 1e-6, which a scaler may shrink.
_LARGEST_STEP = 2e-5
# A cut that has been taken back through a scaler is this close to the raw value, and closer at 0.
_ROUNDING = 5e-7
_ZERO_ROUNDING = 1e-20
# A column of fractions that is cut at 0.5 or 1 passes for one with zeros, so a few such prove little.
_OUTNUMBERS = 4


@dataclass(frozen=True)
class Splits:
    """A model's splits, in the units of the user's columns. A cell below `cut` goes left."""

    column: Ints
    cut: Floats
    missing_left: Bools


@dataclass(frozen=True)
class ZeroReading:
    """How zeros reach the model."""

    missing: bool
    # What says so, for the user.
    reason: str
    # Where zeros are `missing`, the columns whose zeros are stored, and so are values after all.
    stored: tuple[int, ...] = ()
    # Whether the caller's sparse matrix goes to the model as it is.
    as_given: bool = False
    ambiguities: tuple[Ambiguity, ...] = ()

    @property
    def note(self) -> str:
        meaning = "missing, as in a sparse matrix" if self.missing else "a value, as in a dense array"
        return f"XGBoost reads a zero as {meaning} ({self.reason})."

    def public_rows(self, rows: Batch) -> Batch:
        """The caller's rows, in the container that this reading stands for."""
        if not self.missing:
            return as_dense(rows)
        if self.as_given:
            # An edit to 0 leaves its cell stored in a column that stores every zero.
            return storing_zeros(rows, self.stored)
        matrix = sparse.csr_matrix(as_matrix(rows, {}), copy=True)
        matrix.eliminate_zeros()
        return matrix


def read_zeros(options: Options, splits: Callable[[], Splits], gaps: Collection[int]) -> ZeroReading:
    """How zeros reach a model that does not state it. The data has missing cells in the columns `gaps`."""
    data = options.data
    if options.zeros is not None:
        return ZeroReading(options.zeros == "missing", "set by --zeros")
    if data.container == "sparse" and not data.from_file:
        stored = _stored_columns(data, splits)
        return ZeroReading(True, "the rows are one; --zeros value overrides", stored, as_given=True)
    first, *others = plausible_zeros(splits(), gaps, data)
    other = "value" if first == "missing" else "missing"
    doubts = (zeros_doubt((first, *others)),) if others else ()
    return ZeroReading(
        first == "missing", f"from its splits and the data; --zeros {other} overrides", ambiguities=doubts
    )


def zeros_doubt(values: tuple[Zeros, ...]) -> Ambiguity:
    return Ambiguity("zeros", values, "whether XGBoost gets a zero as missing, as from a sparse matrix")


def _stored_columns(data: DataFacts, splits: Callable[[], Splits]) -> tuple[int, ...]:
    """The columns of the caller's sparse matrix that store every zero."""
    partly = [column for column, every_row in data.stored_zeros.items() if not every_row]
    if partly and len(read := np.intersect1d(partly, splits().column)):
        raise InputError(
            f"Column {read[0]} of the sparse matrix stores some of its zeros and leaves others out, and "
            "XGBoost reads only the second kind as missing. Give --zeros missing or --zeros value to read "
            "them all alike, or pass `X.toarray()` with NaN for the cells left out, and --zeros value."
        )
    return tuple(column for column, every_row in data.stored_zeros.items() if every_row)


def plausible_zeros(splits: Splits, gaps: Collection[int], data: DataFacts) -> tuple[Zeros, ...]:
    """The readings that fit the splits and the data, the likeliest first."""
    if not len(splits.cut):
        return ("value",)
    cut, missing_left = splits.cut, splits.missing_left
    used, column = np.unique(splits.column, return_inverse=True)

    def has(marked: Bools) -> Bools:
        """For each used column, whether any of its splits is marked."""
        return np.bincount(column, marked) > 0

    def at(value: Floats | float) -> Bools:
        return np.abs(cut - value) <= _ROUNDING * np.maximum(1, np.abs(cut))

    # A presence split parts missing cells from all others. Without missing cells in training there is none,
    # and every split sends them the same way.
    at_zero = np.abs(cut) < _ZERO_ROUNDING
    excess = cut - 2 * np.round(cut / 2)
    under_all = missing_left & (cut < 0) & (cut > -_LARGEST_STEP) & ~at_zero
    over_all = ~missing_left & (cut > 1) & (excess > 0) & (excess < _LARGEST_STEP)
    presence = under_all | over_all
    saw_missing = presence.any() or missing_left.min() != missing_left.max()

    # Only a zero lies below 1 in a column of counts, and only a zero in the data puts a cut at 0.
    counts = ~has(~presence & ((cut < -_ROUNDING) | ~at(np.round(2 * cut) / 2)))
    saw_zero = (counts & has(at(1) | at(0.5))) | has(at_zero)

    # A column that held only ones and missing cells, and has none missing now, had its zeros left out.
    complete = ~np.isin(used, list(gaps))
    ones_only = complete & ~has(~presence | (cut > 3))
    if 2 * ones_only.sum() > len(used):
        return ("missing",) if ones_only.sum() > _OUTNUMBERS * saw_zero.sum() else ("missing", "value")
    if data.container == "sparse":
        if saw_missing != saw_zero.any():
            return ("missing",) if saw_missing else ("value",)
        return ("missing", "value")
    if saw_zero.any() or not saw_missing:
        return ("value",)
    # Weaker signs of a sparse fit. A file, unlike an array, may well be loaded into a sparse matrix.
    some_bits = (ones_only & has(over_all)).any()
    counts_from_file = data.from_file and 2 * (counts & complete).sum() > len(used)
    return ("missing", "value") if some_bits or counts_from_file else ("value",)


def gap_columns(names: Collection[str] | None, width: int, data: DataFacts) -> list[int]:
    """The inputs of a model for which the data has missing cells: all of them, if there is no telling."""
    if names is None or not set(names) <= set(data.names):
        names = data.names
    if len(names) != width:
        return list(range(width)) if data.gaps else []
    return [column for column, name in enumerate(names) if name in data.gaps]
