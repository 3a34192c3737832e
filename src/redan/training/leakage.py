"""Target leakage: finding the columns that give the label away, from their values.

Each column is scored by the balanced accuracy of the best one-column classifier of several simple kinds.
A column leaks if it predicts the label almost perfectly, if it is empty for one class only, or if it is a
noisy copy of the label. Honest features can be nearly as accurate, so `find_leaks` lists its exceptions.
"""

import fnmatch
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.special import rel_entr

from redan.core.arrays import BLOCK_CELLS, Bools, Floats, Matrix, take_columns, to_dense
from redan.core.errors import InputError, listing, suggestion
from redan.data.table import Table, indicator
from redan.training.splits import distinct_rows, row_groups

# Balanced accuracies. The best honest columns of the public malware sets reach 0.94, and of flow sets 0.98.
PERFECT = 0.99
NOISY_COPY = 0.93
STRONG = 0.9
# A column of just two values is what a copy of the label looks like, so it is suspected from here on.
NOISY_FLAG = 0.87
# It must err in this many rows, or an honest flag's errors may not show in the other columns.
MIN_FLAG_ERRORS = 60
# A column is empty for one class if at most the first share of it is filled, and the second of the other.
EMPTY_SHARE = 0.01
FILLED_SHARE = 0.5
# Analysts name the family of only some malware, so this share is enough where no benign row has a value.
ANNOTATED_SHARE = 0.1
# With this many values in malware, and one in benign rows, that one is a placeholder such as "none" or 0.
MIN_FAMILIES = 5
# In smaller tables, and smaller classes, honest columns separate the classes by chance.
MIN_ROWS = 40
MIN_CLASS_ROWS = 10
# In smaller ones, noise cannot be told from an honest column's errors.
MIN_ROWS_FOR_NOISE = 100
MIN_CLASS_ROWS_FOR_NOISE = 20
# The rows of each class that are examined.
SAMPLE_ROWS = 2_500
# Values that occur less often are pooled, so that a classifier by value cannot memorise rows.
MIN_VALUE_ROWS = 10
# The chance that a test finds dependence among independent columns.
SIGNIFICANCE = 1e-3
# Fields of VirusTotal's reports, from which labels are made. Some follow the label too weakly for any test.
_REPORT_FIELD = re.compile(
    r"(?i)(vt_?)?(times_?submitted|unique_?sources|scanners|positives|detection_?ratio)"
)

Patterns = str | Iterable[str] | None


@dataclass(frozen=True)
class ColumnSelection:
    """A table's columns, divided into those to learn from and those to leave out."""

    # The table with only the columns to learn from.
    table: Table
    # The columns that were dropped by name, and those that give the label away, each with the reason.
    dropped: tuple[str, ...]
    leaks: dict[str, str]

    @property
    def left_out(self) -> dict[str, str]:
        """Every column that is left out, with the reason."""
        return dict.fromkeys(self.dropped, "--drop names it") | self.leaks

    @property
    def notes(self) -> list[str]:
        """What was left out and why, as sentences."""
        notes = [f"Left out, as asked: {listing(self.dropped)}."] if self.dropped else []
        notes += [
            f"Left out {name!r}, which gives the label away: {why}." for name, why in self.leaks.items()
        ]
        if self.leaks:
            notes.append("If such a column is known at scan time, before the label is, name it with --keep.")
        return notes


def select_columns(table: Table, drop: Patterns = (), keep: Patterns = ()) -> ColumnSelection:
    """Leave out the columns that match `drop` or give the label away, unless they match `keep`.

    A pattern is a column's name, or a shell-style pattern such as `vt_*`. Each must match some column.
    """
    features = features_by_column(table)
    kept = _matching(keep, "--keep", list(features), table.source)
    # It is no mistake to drop an identifier, though the reader has set it aside already.
    aside = [] if table.side is None else table.side.columns
    unwanted = _matching(drop, "--drop", [*features, *aside], table.source) - kept

    def without(columns: Iterable[str]) -> Table:
        positions = {position for name in columns for position in features[name]}
        if len(positions) == len(table.names):
            raise InputError(
                f"{table.source} has no feature left to learn from without {listing(columns)}. "
                "Give data with other features, or name a column with --keep."
            )
        names = tuple(name for position, name in enumerate(table.names) if position not in positions)
        return table.keep(names) if positions else table

    dropped = tuple(name for name in features if name in unwanted)
    leaks = {name: why for name, why in find_leaks(without(dropped)).items() if name not in kept}
    return ColumnSelection(without([*dropped, *leaks]), dropped, leaks)


def _matching(patterns: Patterns, option: str, columns: list[str], source: str) -> set[str]:
    matched: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else map(str, patterns or ()):
        found = [name for name in columns if name == pattern or fnmatch.fnmatchcase(name, pattern)]
        if not found:
            hint = suggestion(pattern, columns) or " Check its spelling and its case."
            raise InputError(f"{option} {pattern!r} matches no feature column of {source}.{hint}")
        matched.update(found)
    return matched


@dataclass(frozen=True)
class _Stump:
    """A classifier on one column."""

    # Its verdict on each row, and its balanced accuracy.
    malicious: Bools
    accuracy: float
    # What it shows, as a clause for the user.
    reason: str
    # Whether the column has just two values.
    is_flag: bool


def find_leaks(table: Table) -> dict[str, str]:
    """The columns that give the label away, each with the reason. A text column goes by its own name.

    Accuracy is no evidence in three cases: in a recognised flow layout, whose features a flow meter
    measured; where half of the columns are strong, unless all those look like copies of the label; and
    where no other column says anything of the label.
    """
    features = features_by_column(table)
    from_report = "it is a field of a VirusTotal report, which a new file does not have"
    leaks = dict.fromkeys(filter(_REPORT_FIELD.fullmatch, features), from_report)
    if table.y is None or table.layout or len(table) < MIN_ROWS or min(table.counts) < MIN_CLASS_ROWS:
        return leaks
    rng = np.random.default_rng(0)
    rows = np.concatenate([rng.permutation(np.flatnonzero(table.y == y))[:SAMPLE_ROWS] for y in (0, 1)])
    # One flow that an attack repeats thousands of times would make any of its columns look perfect.
    rows = rows[distinct_rows(row_groups(table.X[rows]), table.y[rows])]
    X, y = table.X[rows], table.y[rows] == 1

    leaks |= {name: why for name, why in _one_hot_families(table, X, y).items() if name in features}
    strong: dict[str, _Stump] = {}
    for name, cells in _candidates(table, features, X, y):
        if reason := _empty_for_one_class(cells, y) or leaks.get(name):
            leaks[name] = reason
            continue
        stumps = _stumps(cells, y, ordered=name not in table.categories)
        best = max(stumps, key=lambda stump: stump.accuracy)
        if best.accuracy >= (NOISY_FLAG if best.is_flag else STRONG):
            strong[name] = best
    if not strong:
        return leaks

    flagged = {*leaks, *strong}
    ordinary = [at for name, own in features.items() if name not in flagged for at in own]
    others = take_columns(X, np.array(ordinary, np.int64))
    suspects = {name: stump for name, stump in strong.items() if _leaks(stump, y, others)}
    honest = len(strong) - len(suspects)
    only_copies = not honest and all(stump.is_flag for stump in suspects.values())
    if (2 * len(strong) > len(features) and not only_copies) or not (honest or _depends(y, others)):
        return leaks
    leaks |= {name: stump.reason for name, stump in suspects.items()}
    return {name: leaks[name] for name in features if name in leaks}


def features_by_column(table: Table) -> dict[str, list[int]]:
    """The positions of each column's features: one if it is numeric, and one for each value if it is text."""
    owners = {indicator(name, value): name for name, values in table.categories.items() for value in values}
    features: dict[str, list[int]] = {}
    for position, name in enumerate(table.names):
        features.setdefault(owners.get(name, name), []).append(position)
    return features


def _candidates(
    table: Table, features: dict[str, list[int]], X: Matrix, y: Bools
) -> Iterator[tuple[str, Floats]]:
    """The cells of each column that could leak: text as codes, and NaN where empty."""
    benign, malicious = (np.ravel((X[np.flatnonzero(y == label)] != 0).mean(axis=0)) for label in (0, 1))
    # Most columns of a wide table are ruled out at once: they are mostly zero, or 0/1 and weak.
    possible = np.maximum(benign, malicious) >= FILLED_SHARE
    weak = (1 + np.abs(malicious - benign)) / 2 < NOISY_FLAG
    possible &= ~(weak & table.zero_one & np.array([name not in table.gaps for name in table.names]))
    numeric = [name for name, own in features.items() if name not in table.categories and possible[own[0]]]
    step = BLOCK_CELLS // len(y)
    for start in range(0, len(numeric), step):
        names = numeric[start : start + step]
        cells = to_dense(take_columns(X, np.array([table.position[name] for name in names])))
        yield from zip(names, cells.T, strict=True)
    for name in table.categories:
        codes = to_dense(take_columns(X, np.array(features[name]))).argmax(axis=1)
        empty = np.array([table.names[at] == indicator(name, "") for at in features[name]])
        yield name, np.where(empty[codes], np.nan, codes)


def _one_hot_families(table: Table, X: Matrix, y: Bools) -> dict[str, str]:
    """0/1 columns with one prefix, of which benign rows have none and nearly every other row has just one."""
    groups: dict[str, list[int]] = {}
    for position in np.flatnonzero(table.zero_one & (np.ravel((X[~y] != 0).sum(axis=0)) == 0)):
        groups.setdefault(table.names[position].partition("_")[0], []).append(int(position))
    leaks: dict[str, str] = {}
    for group in (group for group in groups.values() if len(group) > 1):
        counts = np.ravel(take_columns(X, np.array(group))[y].sum(axis=1))
        if counts.max() == 1 and counts.mean() >= STRONG:
            why = "it is one of a one-hot group that only malicious rows have"
            leaks |= {table.names[position]: why for position in group}
    return leaks


def _empty_for_one_class(cells: Floats, y: Bools) -> str | None:
    filled = ~np.isnan(cells)
    named = y & filled & (cells != cells[~y][0])
    if len(np.unique(cells[~y])) == 1 and len(np.unique(cells[named])) >= MIN_FAMILIES:
        share = named[y].mean()
        if share >= (FILLED_SHARE if filled[~y][0] else ANNOTATED_SHARE):
            return f"it is the same in every benign row, and has other values in {share:.0%} of the others"
    for name, own in (("benign", ~y), ("malicious", y)):
        here, there = filled[own].mean(), filled[~own].mean()
        if here <= EMPTY_SHARE and there >= FILLED_SHARE:
            return (
                f"it is empty in {1 - here:.0%} of the {name} rows, and filled in {there:.0%} of the others"
            )
    return None


def _stumps(cells: Floats, y: Bools, ordered: bool) -> Iterator[_Stump]:
    """Classifiers by value and, for an `ordered` column, by a threshold and by ranges."""
    values, codes, counts = np.unique(cells, return_inverse=True, return_counts=True)
    # For each value, its share of the malicious rows less its share of the benign rows.
    excess = np.bincount(codes, np.where(y, 1 / y.sum(), -1 / (~y).sum()))

    def stump(verdicts: Bools, how: str) -> _Stump:
        accuracy = (1 + float(excess[verdicts].sum())) / 2
        reason = f"{how} the label with {accuracy:.1%} balanced accuracy"
        return _Stump(verdicts[codes], accuracy, reason, is_flag=len(values) == 2)

    rare = counts < MIN_VALUE_ROWS
    yield stump(np.where(rare, excess[rare].sum(), excess) > 0, "its value gives")
    if not ordered or len(values) < 3:
        return
    # Missing cells sort last, and go to whichever class has more of them.
    missing = np.isnan(values)
    below = np.cumsum(excess[~missing])
    for sign in (1, -1):
        cut = int(np.argmin(sign * below))
        verdicts = (np.arange(len(values)) > cut) == (sign == 1)
        yield stump(np.where(missing, excess > 0, verdicts), "one threshold on it gives")
    # Each value takes the class of the one before it. That succeeds only where the classes lie in a few long
    # runs, as they do along a row number or a time.
    yield stump(np.append(excess[0], excess[:-1]) > 0, "a few ranges of it give")


def _leaks(stump: _Stump, y: Bools, others: Matrix) -> bool:
    """Whether the column is near perfect, or is the label with noise.

    Rows on which an honest feature errs are unusual in other columns too. Noise falls on any row.
    """
    if stump.accuracy >= PERFECT:
        return True
    classes = (np.flatnonzero(y), np.flatnonzero(~y))
    if min(map(len, classes)) < MIN_CLASS_ROWS_FOR_NOISE or len(y) < MIN_ROWS_FOR_NOISE:
        return False
    is_testable_flag = stump.is_flag and np.sum(stump.malicious != y) >= MIN_FLAG_ERRORS
    return (is_testable_flag or stump.accuracy >= NOISY_COPY) and not any(
        _depends(stump.malicious[rows], others[rows]) for rows in classes
    )


def _depends(marks: Bools, X: Matrix) -> bool:
    """Whether the marks depend on any column being above its median: G-tests, Bonferroni-corrected."""
    if marks.all() or not marks.any() or not X.shape[1]:
        return False
    high = (0 if sparse.issparse(X) or X.dtype == np.uint8 else _upper_half_cuts(X)) < X
    overall = np.ravel(high.sum(axis=0)) / len(marks)
    log_ratio = np.zeros(X.shape[1])
    for rows in (np.flatnonzero(marks), np.flatnonzero(~marks)):
        share = np.ravel(high[rows].sum(axis=0)) / len(rows)
        log_ratio += len(rows) * (rel_entr(share, overall) + rel_entr(1 - share, 1 - overall))
    return bool(log_ratio.max() > np.log(X.shape[1] / SIGNIFICANCE))


def _upper_half_cuts(X: Matrix) -> Floats:
    """Each column's median, or just below it where no cell is greater."""
    ordered = np.sort(np.nan_to_num(X), axis=0)
    median = ordered[len(X) // 2]
    return np.where(median < ordered[-1], median, np.nextafter(median, -np.inf))
