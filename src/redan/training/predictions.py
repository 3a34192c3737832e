"""Every row's score and verdict, a chunk at a time: the work of `redan predict`."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import polars as pl

from redan.core.errors import InputError
from redan.core.progress import Progress
from redan.core.spool import Values, recut
from redan.core.text import percent, plural
from redan.models.inputs import AlignedModel, rows_per_call
from redan.report.displayable import Displayable
from redan.report.document import Block, Document
from redan.training.metrics import Metrics, auc

# The scores of each class that are ranked against each other at once, for the AUC.
RANKED = 2**21


@dataclass(frozen=True, repr=False)
class Predictions(Displayable):
    """What a model made of a table."""

    # The model, and the threshold above which it flags a score.
    description: str
    threshold: float
    threshold_assumed: bool
    # The rows, those that are flagged, and those that have no score.
    count: int
    flagged: int
    unscored: int
    # None unless every row has a label.
    metrics: Metrics | None
    # How the model and the data were read.
    notes: tuple[str, ...]
    # The columns `row`, `score` and `flagged`. None where they were written to a file instead.
    rows: pl.DataFrame | None = None

    def document(self) -> Document:
        assumed = " (assumed: the model has none)" if self.threshold_assumed else ""
        verdict = (
            f"{self.description} flags {self.flagged:,} of {plural(self.count, 'row')} "
            f"({percent(self.flagged, self.count)}) at the threshold {self.threshold:.6g}{assumed}."
        )
        notes = list(self.notes)
        if self.unscored:
            rows = plural(self.unscored, "row")
            notes.append(f"The model cannot score {rows}; score and flagged are empty there.")
        if self.metrics is None:
            return Document("Predictions", verdict, notes, terminal=[[verdict, "", *notes]])
        terminal: list[Block] = [verdict, self.metrics.table(headed=False), "", *notes]
        return Document("Predictions", verdict, [self.metrics.table(), *notes], terminal=[terminal])


def predict_table(
    aligned: AlignedModel, on_chunk: Callable[[pl.DataFrame], object], progress: Progress
) -> Predictions:
    """Score every row of the model's table, and pass each chunk's rows, scores and verdicts to `on_chunk`."""
    table, detector = aligned.table, aligned.detector
    threshold = aligned.threshold
    benign, malicious = Values(), Values()
    pieces = (
        (chunk.X, chunk.rows, np.zeros(len(chunk), np.int8) if chunk.y is None else chunk.y)
        for chunk in table.chunks()
    )
    done = 0
    size = rows_per_call(table)
    for X, rows, y in recut(pieces, size):
        if table.length > size:
            progress("Scoring", done, table.length)
        scores = detector.score(X)
        benign.add(scores[y == 0])
        malicious.add(scores[y == 1])
        # A row without a score gets no verdict either, so that nothing downstream takes it for benign.
        flagged = np.where(np.isnan(scores), np.nan, scores > threshold)
        frame = pl.DataFrame({"row": rows, "score": scores, "flagged": flagged}).fill_nan(None)
        on_chunk(frame.cast({"flagged": pl.Int8}))
        done += len(rows)
    scored = benign.count + malicious.count
    if not scored:
        raise InputError(f"The model can score no row of {table.source}. Fill missing cells as for training.")
    caught, alarms = malicious.above(threshold), benign.above(threshold)
    metrics = None
    if any(table.counts):
        # As in an audit: a benign row that few draws of a moving model flag still raises alarms.
        expected = round(benign.total) if detector.session else alarms
        metrics = Metrics(table.counts[1], caught, table.counts[0], expected, _auc(benign, malicious))
    left_out = [f"Left out {plural(count, 'row')}: {reason}." for reason, count in table.skipped.items()]
    return Predictions(
        description=detector.description,
        threshold=threshold,
        threshold_assumed=aligned.threshold_origin == "assumed",
        count=done,
        flagged=caught + alarms,
        unscored=done - scored,
        metrics=metrics,
        notes=(*detector.notes, *table.notes, *left_out),
    )


def _auc(benign: Values, malicious: Values) -> float:
    """The area under the ROC curve, as the weighted mean of those of each pair of blocks."""
    wins = pairs = 0.0
    for (low,) in recut(zip(benign), RANKED):
        for (high,) in recut(zip(malicious), RANKED):
            y = np.arange(len(low) + len(high)) >= len(low)
            wins += auc(y, np.r_[low, np.sort(high)]) * len(low) * len(high)
            pairs += len(low) * len(high)
    return wins / pairs if pairs else math.nan
