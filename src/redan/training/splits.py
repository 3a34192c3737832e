"""Held-out rows that tell the truth: none equals a training row, and none counts twice."""

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy import sparse

from redan.core.arrays import Bools, Ints, Matrix, blocks
from redan.core.errors import InputError
from redan.data import HOST, TIME
from redan.data.table import Table

By: TypeAlias = Literal["auto", "time", "host", "random"]
# The fewest distinct rows, times or hosts in a class that can be split by them.
FEWEST = 4
# Held-out rows of a class below which a rate is mostly chance.
ENOUGH = 10


@dataclass(frozen=True)
class Split:
    # Positions in the table, in order. Rows in neither are repeats of a held-out row.
    train: Ints
    test: Ints
    # Sentences for the user.
    notes: tuple[str, ...]


def row_groups(X: Matrix) -> Ints:
    """A number for each row, the same for equal rows. Missing cells are equal to each other."""
    keys = np.random.default_rng(0).integers(2**64, size=X.shape[1], dtype=np.uint64) | np.uint64(1)
    if sparse.issparse(X):
        sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(_hashed(X.data, keys[X.indices]))])
        hashes = np.diff(sums[X.indptr])
    else:
        hashes = np.empty(X.shape[0], np.uint64)
        for block in blocks(*X.shape):
            hashes[block] = _hashed(X[block], keys).sum(axis=1)
    return np.unique(hashes, return_inverse=True)[1]


def _hashed(cells: NDArray[Any], keys: NDArray[np.uint64]) -> NDArray[np.uint64]:
    # Zero hashes to zero, so that sparse and dense rows agree. Adding 0.0 turns -0.0 into it.
    bits = (np.where(np.isnan(cells), np.nan, cells.astype(np.float64)) + 0.0).view(np.uint64)
    for _ in range(2):
        bits ^= bits >> np.uint64(31)
        bits *= keys
    return bits ^ (bits >> np.uint64(29))


def distinct(groups: Ints, y: NDArray[np.int8]) -> Ints:
    """The position of the first row of each group and label, in order."""
    return np.sort(np.unique(2 * groups + y, return_index=True)[1])


def labels_of(table: Table) -> NDArray[np.int8]:
    """The labels of a table that a detector can be trained on."""
    if table.y is None:
        raise InputError(f"{table.source} has no labels. Name their column with --label.")
    if len(np.unique(table.y)) < 2:
        lacking = "benign" if table.y.any() else "malicious"
        raise InputError(
            f"{table.source} has no {lacking} rows, and training needs both classes. "
            f"Add a file of {lacking} rows, or check --label, --malicious and --benign."
        )
    return table.y


def split(table: Table, share: float = 0.25, seed: int = 0, by: By = "auto") -> Split:
    """Hold out about `share` of each class: its latest rows, else whole hosts, else rows at random."""
    if not 0 < share < 1:
        raise InputError(f"The held-out share {share} is not between 0 and 1. For a quarter, give 0.25.")
    y, groups = labels_of(table), row_groups(table.X)
    counts = np.bincount(y[distinct(groups, y)], minlength=2)
    if counts.min() < FEWEST:
        raise InputError(
            f"{table.source} has too few rows to train on: {counts[1]:,} distinct malicious and "
            f"{counts[0]:,} distinct benign. Give at least {FEWEST} of each."
        )
    ways = {"time": _by_time, "host": _by_host, "random": _at_random}
    passed = []
    for name in ways if by == "auto" else [by]:
        try:
            held, how = ways[name](table, groups, share, np.random.default_rng(seed))
            # A row stays in training if any row equal to it does.
            held = ~np.isin(groups, groups[~held])
            if min(len(np.unique(y[side])) for side in (held, ~held)) < 2:
                raise _Unfit("that leaves one side with one class")
        except _Unfit as reason:
            if name in (by, "random"):
                raise InputError(
                    f"Cannot split {table.source} by {name}: {reason}. Give more rows, or another --split."
                ) from None
            if not isinstance(reason, _Absent):
                passed.append(f"Not split by {name}: {reason}.")
            continue
        break
    test = np.flatnonzero(held)[distinct(groups[held], y[held])]
    repeats = f", and {held.sum() - len(test):,} repeats are left out" if held.sum() > len(test) else ""
    note = f"Held out {len(test):,} distinct rows: {how}. None equals a training row{repeats}."
    passed.append(note)
    if counts.min() * share < ENOUGH:
        scarce = f"{counts.min()} distinct {('benign', 'malicious')[counts.argmin()]} rows"
        passed.append(f"The data has only {scarce}, so these figures say little.")
    return Split(np.flatnonzero(~held), test, tuple(passed))


class _Unfit(Exception):
    """The table cannot be split this way. The message says why."""


class _Absent(_Unfit):
    """The table does not have the column."""


def _ranks(table: Table, column: str, what: str) -> Ints:
    """A side column's values as ranks from 0."""
    if table.side is None or column not in table.side.columns:
        raise _Absent(f"it records no {what}")
    if table.side[column].null_count() > len(table) / 2:
        raise _Unfit(f"most rows have no {what}")
    ranks = _dense_rank(table.side[column])
    for label, name in enumerate(("benign", "malicious")):
        if (count := len(np.unique(ranks[table.y == label]))) < FEWEST:
            raise _Unfit(f"the {name} rows come from {f'one {what}' if count == 1 else f'{count} {what}s'}")
    return ranks


def _dense_rank(column: pl.Series) -> Ints:
    return column.rank("dense").fill_null(0).to_numpy().astype(np.int64)


def _last(table: Table, groups: Ints, order: Ints, share: float) -> Bools:
    """The rows whose group is among the last of its label to appear, when the rows come in `order`.

    Labels count as written, so that every kind of attack is on both sides.
    """
    y = labels_of(table)
    written = _dense_rank(table.side[table.label]) if table.side is not None and table.label else y
    firsts = order[np.sort(np.unique(groups[order], return_index=True)[1])]
    held = np.zeros(groups.max() + 1, bool)
    for label in (0, 1):
        own = firsts[y[firsts] == label]
        own = own[np.argsort(written[own], kind="stable")]
        sizes = np.unique(written[own], return_counts=True)[1]
        ends = np.cumsum(sizes)
        # Rounding the running total gives rare labels their share between them.
        taken = np.diff(np.floor(np.concatenate([[0], ends]) * share + 0.5))
        held[groups[own]] = np.arange(len(own)) >= np.repeat(ends - taken, sizes)
    return held[groups]


def _by_time(table: Table, groups: Ints, share: float, rng: np.random.Generator) -> tuple[Bools, str]:
    order = np.lexsort((rng.random(len(table)), _ranks(table, TIME, "time")))
    return _last(table, groups, order, share), f"the latest {share:.0%} of each label"


def _at_random(table: Table, groups: Ints, share: float, rng: np.random.Generator) -> tuple[Bools, str]:
    return _last(table, groups, rng.permutation(len(table)), share), f"a random {share:.0%} of each label"


def _by_host(table: Table, groups: Ints, share: float, rng: np.random.Generator) -> tuple[Bools, str]:
    hosts, y = _ranks(table, HOST, "host"), labels_of(table)
    # What each host holds of each class.
    parts = np.column_stack([np.bincount(hosts, y == label) / (y == label).sum() for label in (0, 1)])
    chosen, taken = [], np.zeros(2)
    for host in rng.permutation(np.unique(hosts)):
        if np.square(taken + parts[host] - share).sum() < np.square(taken - share).sum():
            chosen.append(host)
            taken += parts[host]
    if taken.min() < share / 3:
        raise _Unfit("a few hosts send nearly all the rows")
    return np.isin(hosts, chosen), f"those of {len(chosen):,} hosts"
