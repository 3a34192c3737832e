"""Whether a model gets the unset durations and byte counts of a Zeek log as missing values or as 0.

Zeek writes `-` for them in a connection for which no time elapsed. One owner loads that as NaN, and another
fills it with 0. `--unset` settles it. So does a model that Redan trained, which knows only 0, and a model
that cannot score a missing cell. Otherwise both readings are covered. Cells in memory are never in doubt.
"""

from dataclasses import replace

import numpy as np

from redan.core.arrays import Ints, take_columns, to_dense
from redan.core.errors import InputError
from redan.data import align
from redan.data.flows import zeek
from redan.data.table import BaseTable, TableT
from redan.models.detector import Ambiguity, Detector, Options
from redan.models.forms import Lowered
from redan.models.forms.base import filled

_AMBIGUITY = Ambiguity(
    option="unset",
    values=("missing", "zero"),
    question="whether the model gets Zeek's unset durations and byte counts as missing or as 0",
)
# The rows with unset cells that a model is asked to score, to learn whether it can.
_PROBE_ROWS = 16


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
    columns = np.intersect1d(zeek.unset_columns(table), source).astype(np.int64)
    if not len(columns):
        return detector
    if options.unset == "zero":
        return _filling_with_zero(detector, columns, len(table.names))
    if options.unset is None and zeek.is_from_file(table):
        return replace(detector, ambiguities=(*detector.ambiguities, _AMBIGUITY))
    return detector


def _scores_missing_cells(detector: Detector, table: BaseTable) -> bool:
    """Whether the model reads a column with unset cells, and can score rows in which they are missing."""
    if detector.stateful:
        # A live service is never probed, and nothing is proven about it.
        return False
    table, source = align(table, detector.names, detector.width)
    columns = np.intersect1d(zeek.unset_columns(table), source).astype(np.int64)
    for chunk in table.chunks():
        rows = np.flatnonzero(np.isnan(to_dense(take_columns(chunk.X, columns))).any(axis=1))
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
