"""Whether a model gets the unset cells of a flow file as missing values or as 0.

Zeek writes `-` for the duration and bytes of a connection for which no time elapsed, and a rate that Redan
adds to an Argus flow has no value then. One owner makes that NaN, and another 0. `--unset` settles it. So
does a model that Redan trained, one that cannot score a missing cell, and trees that show how they were
fitted. Otherwise both readings are covered. The caller's own cells in memory are never in doubt.
"""

from dataclasses import replace

import numpy as np

from redan.core.arrays import Bools, Ints, Matrix, take_columns, to_dense
from redan.core.errors import InputError
from redan.data import align
from redan.data.flows import argus, zeek
from redan.data.table import BaseTable, TableT
from redan.models.detector import Ambiguity, Detector, NotLowerable, Options, Unset
from redan.models.forms import Forest, Lowered
from redan.models.forms.base import filled

_AMBIGUITY = Ambiguity(
    option="unset",
    values=("missing", "zero"),
    question="whether the model gets the unset cells of a flow of no duration as missing or as 0",
)
# The rows with unset cells that a model is asked to score, to learn whether it can.
_PROBE_ROWS = 16
# A threshold beyond this parts missing cells from all others. Libraries write infinity, 1e300 or -3e38.
_BEYOND_DATA = 1e30
# Chance makes one reading seem better by this much about once in a thousand tables.
_STANDARD_ERRORS = 3
# So many different splits do not all keep their default direction by chance.
_MANY_SPLITS = 16


def table_for(detector: Detector, table: TableT, options: Options) -> TableT:
    """The table with its unset cells as this unaligned model may get them; `table` itself if unchanged."""
    if detector.native or options.unset == "zero":
        return zeek.with_unset_as_zero(table)
    with_missing = zeek.with_unset_as_missing(table)
    if with_missing is table or options.unset == "missing":
        return with_missing
    return with_missing if _scores_missing_cells(detector, with_missing) else table


def read_unset(detector: Detector, table: BaseTable, source: Ints, options: Options) -> Detector:
    """The aligned detector under `options.unset`, or with an `Ambiguity` if nothing settles that option.

    `table` comes from `table_for`, and the model reads its columns `source`.
    """
    columns = _unset_columns(table, source)
    if not len(columns) or detector.native:
        return detector
    if options.unset == "zero":
        return _filling_with_zero(detector, columns, len(table.names))
    if (
        options.unset is None
        and not detector.stateful
        and (table.layout == "argus" or zeek.is_from_file(table))
    ):
        return replace(detector, ambiguities=(*detector.ambiguities, _AMBIGUITY))
    return detector


def shown_by_model(detector: Detector, table: BaseTable, source: Ints) -> Unset | None:
    """The reading that the aligned detector was fitted under, if it is in doubt and the trees show it.

    The table's labels must not contradict them, and must bear them out where they are few.
    """
    if _AMBIGUITY not in detector.ambiguities:
        return None
    try:
        lowered = detector.lower()
    except NotLowerable:
        return None
    columns = _unset_columns(table, source)
    forest = lowered.form
    is_imputed = lowered.fill is not None and not np.isnan(lowered.fill[columns]).all()
    if is_imputed or not isinstance(forest, Forest):
        return None
    splits = np.isin(forest.feature, columns)
    threshold, missing_left = forest.threshold[splits], forest.missing_left[splits]
    # Where a missing cell goes wherever 0 does, the two readings are one function.
    if (np.abs(threshold) > _BEYOND_DATA).any() or np.array_equal(missing_left, threshold >= 0):
        return "missing"
    saw_missing = _has_learnt_directions(detector, missing_left)
    if saw_missing is None:
        return None
    lead = _lead_in_brier_score(detector, table, columns)
    if saw_missing:
        # The trees may have seen them only in some other column.
        other_gaps = table.gaps.intersection(table.names[column] for column in np.setdiff1d(source, columns))
        return "missing" if lead > (_STANDARD_ERRORS if other_gaps else -_STANDARD_ERRORS) else None
    # Trees that never saw a missing rate may have been given 0 or a huge one, so that stays in doubt.
    if table.layout == "argus" or not all(table.counts):
        return None
    has_many_splits = len(np.unique(threshold)) >= _MANY_SPLITS
    return "zero" if lead < (_STANDARD_ERRORS if has_many_splits else -_STANDARD_ERRORS) else None


def _has_learnt_directions(detector: Detector, missing_left: Bools) -> bool | None:
    """Whether splits send missing cells otherwise than by their library's default. None if unknown."""
    if detector.kind == "lightgbm":
        # By default it reads them as 0, which the caller has ruled out.
        return True
    if detector.kind == "xgboost":
        # By default they all go one way.
        return bool(missing_left.any() and not missing_left.all())
    return detector.parameters.fitted_with_missing_cells() if detector.parameters else None


def _lead_in_brier_score(detector: Detector, table: BaseTable, columns: Ints) -> float:
    """By how many standard errors "missing" fits the labels better than "zero". 0 without both classes."""
    readings = detector, _filling_with_zero(detector, columns, len(table.names))
    gain = spread = 0.0
    for chunk in table.chunks() if all(table.counts) else ():
        # The two agree on every other row.
        rows = _rows_with_gaps(chunk.X, columns)
        malicious = np.asarray(chunk.y)[rows] == 1
        errors = [(each.probabilities(chunk.X[rows]) - malicious) ** 2 for each in readings]
        gain += np.nansum(errors[1] - errors[0])
        spread += np.nansum((errors[1] - errors[0]) ** 2)
    return gain / np.sqrt(spread) if spread else 0.0


def _rows_with_gaps(X: Matrix, columns: Ints) -> Ints:
    return np.unique(np.flatnonzero(np.isnan(to_dense(take_columns(X, columns)))) // max(len(columns), 1))


def _unset_columns(table: BaseTable, source: Ints) -> Ints:
    """Those of the columns `source` in which the table holds unset cells as missing."""
    return np.intersect1d([*zeek.unset_columns(table), *argus.unset_columns(table)], source).astype(np.int64)


def _scores_missing_cells(detector: Detector, table: BaseTable) -> bool:
    """Whether the model reads a column with unset cells, and can score rows in which they are missing."""
    if detector.stateful:
        # A live service is never probed, and nothing is proven about it.
        return False
    table, source = align(table, detector.names, detector.width)
    columns = _unset_columns(table, source)
    for chunk in table.chunks():
        rows = _rows_with_gaps(chunk.X, columns)
        if len(rows):
            try:
                scores = detector.score(take_columns(chunk.X[rows[:_PROBE_ROWS]], source))
            except InputError:
                return False
            return not np.isnan(scores).all()
    return False


def _filling_with_zero(detector: Detector, columns: Ints, width: int) -> Detector:
    """The detector behind a step that sets the missing cells of `columns` to 0."""
    zeros = np.full(width, np.nan)
    zeros[columns] = 0

    def lower() -> Lowered:
        lowered = detector.lower()
        fill = zeros if lowered.fill is None else np.where(np.isnan(zeros), lowered.fill, zeros)
        return replace(lowered, fill=fill)

    # The user's own object knows nothing of this step. It is checked under the reading "missing".
    return replace(detector, score=lambda X: detector.score(filled(X, zeros)), lower=lower, public=None)
