"""Grouped train/test splits: no held-out row equals a training row, and none is counted twice."""

from dataclasses import dataclass
from typing import Literal, Self, TypeAlias, get_args

import numpy as np
import polars as pl
from numpy.typing import NDArray

from redan.core.arrays import Bools, Floats, Ints, Matrix
from redan.core.errors import InputError
from redan.core.hashing import row_hashes
from redan.core.text import plural
from redan.data import HOST, TIME
from redan.data.families import family_cells
from redan.data.table import Table

SplitMethod: TypeAlias = Literal["auto", "time", "host", "random", "family"]
CLASS_NAMES = ("benign", "malicious")
# The fewest distinct rows, times or hosts in a class that can be split by them.
MIN_PER_CLASS = 4
# With fewer held-out rows of a class, its rate is mostly chance.
MIN_RELIABLE_ROWS = 10


@dataclass(frozen=True)
class RowCounts:
    """How often a labelled table's rows repeat, judged by their features alone."""

    rows: int
    # Distinct feature vectors, and those of them that occur under both labels.
    vectors: int
    conflicts: int

    @classmethod
    def of(cls, groups: Ints, y: NDArray[np.int8]) -> Self:
        """Count rows with these `row_groups` and labels."""
        vectors = len(np.unique(groups))
        return cls(rows=len(y), vectors=vectors, conflicts=len(distinct_rows(groups, y)) - vectors)

    @property
    def repeats(self) -> int:
        """The rows that equal an earlier row in features and label."""
        return self.rows - self.vectors - self.conflicts

    def __str__(self) -> str:
        return (
            f"Of {self.rows:,} rows, {self.repeats:,} repeat an earlier row and its label. There are "
            f"{self.vectors:,} distinct feature vectors, {self.conflicts:,} of them under both labels."
        )


@dataclass(frozen=True)
class Split:
    """The training rows and the held-out rows of a table."""

    # Positions in the table, in order. Rows in neither repeat a row that is in one.
    train: Ints
    test: Ints
    # The held-out rows with their repeats.
    held: Ints
    # Of the whole table.
    counts: RowCounts
    # Sentences for the user.
    notes: tuple[str, ...]


class _CannotSplit(Exception):
    """The table cannot be split by this method. The message says why."""


def row_groups(X: Matrix) -> Ints:
    """A number for each row, the same for equal rows. Missing cells are equal to each other."""
    return np.unique(row_hashes(X), return_inverse=True)[1]


def distinct_rows(groups: Ints, y: NDArray[np.int8]) -> Ints:
    """The position of the first row of each group and label, in order."""
    return np.sort(np.unique(2 * groups + y, return_index=True)[1])


def labels_of(table: Table) -> NDArray[np.int8]:
    """The labels of a table that a detector can be trained on."""
    if table.y is None:
        raise InputError(f"{table.source} has no labels. Name their column with --label.")
    if len(np.unique(table.y)) < 2:
        lacking = "benign" if table.y.any() else "malicious"
        raise InputError(
            f"{table.source} has no {lacking} rows, and training or judging a model needs both classes. "
            f"Add a file of {lacking} rows, or check --label, --malicious and --benign."
        )
    return table.y


def split(
    table: Table,
    share: float = 0.25,
    seed: int = 0,
    by: SplitMethod = "auto",
    given: tuple[Bools, str] | None = None,
) -> Split:
    """Hold out about `share` of each class: its latest rows, else whole hosts, else rows at random.

    The table must have only the features that the model will read: another could make equal rows differ.
    `given` overrules `by` with the rows to hold out, and a phrase for them.
    """
    if not 0 < share < 1:
        raise InputError(f"The held-out share {share} is not between 0 and 1. For a quarter, give 0.25.")
    if by not in get_args(SplitMethod):
        raise InputError(f"--split is {by!r}. Give 'auto', 'time', 'host', 'random' or 'family'.")
    y = labels_of(table)
    groups = row_groups(table.X)
    class_sizes = np.bincount(y[distinct_rows(groups, y)], minlength=2)
    if class_sizes.min() < MIN_PER_CLASS:
        raise InputError(
            f"{table.source} has too few rows to train on: {class_sizes[1]:,} distinct malicious and "
            f"{class_sizes[0]:,} distinct benign. Give at least {MIN_PER_CLASS} of each."
        )
    counts = RowCounts.of(groups, y)
    notes = [str(counts)] if counts.vectors < counts.rows else []
    methods = {"time": _by_time, "host": _by_host, "random": _at_random, "family": _by_family}
    for name in ("time", "host", "random") if by == "auto" else [by]:
        try:
            chosen, description = given or methods[name](table, groups, share, np.random.default_rng(seed))
            # A row stays in training if any row equal to it does.
            held = ~np.isin(groups, groups[~chosen])
            if min(len(np.unique(y[side])) for side in (held, ~held)) < 2:
                raise _CannotSplit("that leaves one side with one class")
        except _CannotSplit as reason:
            if given:
                raise InputError(
                    f"Cannot hold out {description}: {reason}, once the rows that equal a training row are "
                    "left out. Give new rows of both classes."
                ) from None
            if name in (by, "random"):
                raise InputError(
                    f"Cannot split {table.source} by {name}: {reason}. Give more rows, or another --split."
                ) from None
            if table.side is not None and {"time": TIME, "host": HOST}[name] in table.side.columns:
                notes.append(f"Not split by {name}: {reason}.")
        else:
            break
    test = np.flatnonzero(held)[distinct_rows(groups[held], y[held])]
    repeats = int(held.sum()) - len(test)
    left_out = f", less their {plural(repeats, 'repeat')}" if repeats else ""
    notes.append(
        f"Held out {len(test):,} distinct rows: {description}{left_out}. None equals a training row."
    )
    if class_sizes.min() * share < MIN_RELIABLE_ROWS:
        scarce = f"{class_sizes.min()} distinct {CLASS_NAMES[class_sizes.argmin()]} rows"
        notes.append(f"The data has only {scarce}, so these figures say little.")
    # Copies of a training row are not learnt from if they are of a time or a family that is held out.
    train = ~chosen if given or by == "family" else ~held
    return Split(np.flatnonzero(train), test, np.flatnonzero(held), counts=counts, notes=tuple(notes))


def _by_time(table: Table, groups: Ints, share: float, rng: np.random.Generator) -> tuple[Bools, str]:
    order = np.lexsort((rng.random(len(table)), _ranks(table, TIME, "time")))
    return _last_groups(table, groups, order, share), f"the latest {share:.0%} of each label"


def _at_random(table: Table, groups: Ints, share: float, rng: np.random.Generator) -> tuple[Bools, str]:
    order = rng.permutation(len(table))
    return _last_groups(table, groups, order, share), f"a random {share:.0%} of each label"


def _by_host(table: Table, groups: Ints, share: float, rng: np.random.Generator) -> tuple[Bools, str]:
    hosts = _ranks(table, HOST, "host")
    y = labels_of(table)
    shares = np.column_stack([np.bincount(hosts, y == label) / (y == label).sum() for label in (0, 1)])
    chosen = _filling_share(rng.permutation(np.unique(hosts)), shares, share)
    if shares[chosen].sum(axis=0).min() < share / 3:
        raise _CannotSplit("a few hosts send nearly all the rows")
    return np.isin(hosts, chosen), f"those of {len(chosen):,} hosts"


def _by_family(table: Table, groups: Ints, share: float, rng: np.random.Generator) -> tuple[Bools, str]:
    """Whole families of the malicious rows, and benign rows at random."""
    malicious = labels_of(table) == 1
    families = _dense_rank(family_cells(table))
    present = np.unique(families[malicious])
    if len(present) < 2:
        raise _CannotSplit("its malicious rows are of one family, unless --family names their column")
    shares = np.bincount(families, malicious)[:, None] / malicious.sum()
    chosen = _filling_share(rng.permutation(present), shares, share) or [present[shares[present].argmin()]]
    held = np.where(malicious, np.isin(families, chosen), _at_random(table, groups, share, rng)[0])
    return held, f"{len(chosen):,} of {len(present):,} families, and a random {share:.0%} of the benign rows"


def _filling_share(order: Ints, shares: Floats, share: float) -> list[int]:
    """Greedily take each group whose `shares` of the classes bring those that are held nearer to `share`."""
    chosen = []
    taken = np.zeros(shares.shape[1])
    for group in order:
        if np.square(taken + shares[group] - share).sum() < np.square(taken - share).sum():
            chosen.append(group)
            taken += shares[group]
    return chosen


def _last_groups(table: Table, groups: Ints, order: Ints, share: float) -> Bools:
    """The rows whose group is among the last of its label to appear, when the rows come in `order`.

    The split is stratified by the labels as written, so that every kind of attack is on both sides.
    """
    y = labels_of(table)
    strata = _dense_rank(table.side[table.label]) if table.side is not None and table.label else y
    first_rows = order[np.sort(np.unique(groups[order], return_index=True)[1])]
    held = np.zeros(groups.max() + 1, bool)
    for label in (0, 1):
        rows = first_rows[y[first_rows] == label]
        rows = rows[np.argsort(strata[rows], kind="stable")]
        sizes = np.unique(strata[rows], return_counts=True)[1]
        ends = np.cumsum(sizes)
        # Rounding the running total gives rare labels their share between them.
        taken = np.diff(np.floor(np.concatenate([[0], ends]) * share + 0.5))
        held[groups[rows]] = np.arange(len(rows)) >= np.repeat(ends - taken, sizes)
    return held[groups]


def _ranks(table: Table, column: str, noun: str) -> Ints:
    """The ranks of a side column's values, which must vary enough in each class to split by."""
    if table.side is None or column not in table.side.columns:
        raise _CannotSplit(f"it records no {noun}")
    if table.side[column].null_count() > len(table) / 2:
        raise _CannotSplit(f"most rows have no {noun}")
    ranks = _dense_rank(table.side[column])
    for label, name in enumerate(CLASS_NAMES):
        count = len(np.unique(ranks[table.y == label]))
        if count < MIN_PER_CLASS:
            sources = f"one {noun}" if count == 1 else f"{count} {noun}s"
            raise _CannotSplit(f"the {name} rows come from {sources}")
    return ranks


def _dense_rank(column: pl.Series) -> Ints:
    """Ranks from 1, and 0 for an empty cell."""
    return column.rank("dense").fill_null(0).to_numpy().astype(np.int64)
