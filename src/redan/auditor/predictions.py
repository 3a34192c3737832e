"""Every row's score and verdict, written a chunk at a time."""

import math
from dataclasses import dataclass
from typing import IO

import numpy as np
import polars as pl

from redan.auditor.baseline import scored_rows
from redan.core.errors import InputError
from redan.core.progress import Progress
from redan.core.spool import Values, recut
from redan.models.inputs import AlignedModel
from redan.training.metrics import Metrics, auc

# The scores of each class that are ranked against each other at once.
RANKED = 2**21


@dataclass(frozen=True)
class Predictions:
    rows: int
    flagged: int
    unscored: int
    # None unless every row has a label.
    metrics: Metrics | None


def write_predictions(
    bound: AlignedModel, threshold: float, file: IO[bytes], progress: Progress
) -> Predictions:
    """Write the CSV of `redan predict`."""
    table, benign, malicious = bound.table, Values(), Values()
    pieces = ((c.X, c.rows, np.zeros(len(c), np.int8) if c.y is None else c.y) for c in table.chunks())
    done, size = 0, scored_rows(table)
    for X, rows, y in recut(pieces, size):
        if table.length > size:
            progress("Scoring", done, table.length)
        scores = bound.detector.score(X)
        benign.add(scores[y == 0])
        malicious.add(scores[y == 1])
        # A row without a score gets no verdict either, so that nothing downstream takes it for benign.
        flagged = np.where(np.isnan(scores), np.nan, scores > threshold)
        frame = pl.DataFrame({"row": rows, "score": scores, "flagged": flagged}).fill_nan(None)
        file.write(frame.cast({"flagged": pl.Int8}).write_csv(include_header=not done).encode())
        done += len(rows)
    if not (scored := benign.count + malicious.count):
        raise InputError(f"The model can score no row of {table.source}. Fill missing cells as for training.")
    caught, alarms = malicious.above(threshold), benign.above(threshold)
    # As in an audit: a benign row that few draws of a moving model flag still raises alarms.
    expected = round(benign.total) if bound.detector.session else alarms
    metrics = Metrics(table.counts[1], caught, table.counts[0], expected, _auc(benign, malicious))
    return Predictions(done, caught + alarms, done - scored, None if table.y is None else metrics)


def _auc(benign: Values, malicious: Values) -> float:
    wins = pairs = 0.0
    for (low,) in recut(zip(benign), RANKED):
        for (high,) in recut(zip(malicious), RANKED):
            y = np.arange(len(low) + len(high)) >= len(low)
            wins += auc(y, np.r_[low, np.sort(high)]) * len(low) * len(high)
            pairs += len(low) * len(high)
    return wins / pairs if pairs else math.nan
