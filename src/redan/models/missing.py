"""The cells that Redan's own models read as missing or as zero, whichever way the row reaches them.

An infinite cell is a missing one. A count that Zeek leaves unset is 0: the connection never got going.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import numpy as np

from redan.core.arrays import Bools, Matrix, stored_cells
from redan.data.flows.zeek import UNSET_IS_ZERO, with_unset_as_zero
from redan.data.table import Table
from redan.models.forms import Lowered

# Names that only Zeek's conn.log gives its columns.
_ZEEK_NAMES = frozenset(
    {"orig_bytes", "resp_bytes", "orig_pkts", "resp_pkts", "orig_ip_bytes", "resp_ip_bytes"}
)


def infinite_as_missing(X: Matrix) -> Matrix:
    """`X` with NaN for each infinite cell. It is copied only if it has one."""
    if X.dtype.kind != "f" or not np.isinf(stored_cells(X)).any():
        return X
    X = X.copy()
    stored_cells(X)[np.isinf(stored_cells(X))] = np.nan
    return X


def as_trained(table: Table) -> Table:
    """A table in memory, with its cells as a model that is trained on it will read them."""
    table.require_features()
    X = infinite_as_missing(table.X)
    return with_unset_as_zero(table if X is table.X else replace(table, X=X))


def filling_unset(lowered: Lowered, names: Sequence[str]) -> Lowered:
    """A model of Zeek's records, with the columns `names`, that reads an unset count as 0."""
    return _filling_with_zero(lowered, np.isin(names, UNSET_IS_ZERO))


def with_zeek_fill(lowered: Lowered, names: Sequence[str] | None) -> Lowered:
    """A model from a file of release 0.2.0, whose reader turned Zeek's unset counts into 0 for it."""
    if names is None or _ZEEK_NAMES.isdisjoint(names):
        return lowered
    # A negative fill shows that the column had missing cells in training, so it was no Zeek log.
    learnt = np.zeros(len(names), bool) if lowered.fill is None else lowered.fill < 0
    return _filling_with_zero(lowered, np.isin(names, UNSET_IS_ZERO) & ~learnt)


def _filling_with_zero(lowered: Lowered, columns: Bools) -> Lowered:
    return replace(lowered, fill=np.where(columns, 0.0, np.nan if lowered.fill is None else lowered.fill))


@dataclass(frozen=True)
class InfiniteAsMissing(Lowered):
    """A converted model that fills an infinite cell as it does a missing one."""

    def filled(self, X: Matrix) -> Matrix:
        return super().filled(infinite_as_missing(X))


def recast(lowered: Lowered, kind: type[Lowered]) -> Lowered:
    """The same arrays as a `Lowered`, which a file can hold, or as an `InfiniteAsMissing`."""
    return kind(**{field.name: getattr(lowered, field.name) for field in fields(lowered)})
