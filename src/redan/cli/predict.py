from pathlib import Path
from typing import Annotated

from typer import Option

from redan.cli.common import (
    Benign,
    DataFiles,
    IndexBase,
    Jobs,
    Label,
    Malicious,
    ModelFile,
    Threshold,
    TrustPickle,
    Zeros,
    labels_of,
    say,
)


def predict(
    model: ModelFile,
    data: DataFiles,
    out: Annotated[Path, Option(metavar="FILE.csv", help="Where to write row, score and flagged.")],
    threshold: Threshold = None,
    label: Label = None,
    malicious: Malicious = None,
    benign: Benign = None,
    zeros: Zeros = None,
    index_base: IndexBase = None,
    trust_pickle: TrustPickle = False,
    jobs: Jobs = None,
) -> None:
    """Score every row with a model."""
    import math
    from dataclasses import replace

    import numpy as np
    import polars as pl

    from redan.api import settle_base
    from redan.auditor.binding import bind, own_threshold
    from redan.core.atomic import check_outputs, replacing
    from redan.core.errors import InputError
    from redan.core.text import counted, percent
    from redan.core.threads import thread_count
    from redan.data import read_table
    from redan.data.reading import files_in
    from redan.data.writing import csv_opener
    from redan.models.detector import Options
    from redan.training.metrics import Metrics

    if threshold is not None and not math.isfinite(threshold):
        raise InputError(f"--threshold is {threshold}. Give a finite score.")
    check_outputs(out, inputs=(model, *files_in(data)))
    opener = csv_opener(out)
    labels = labels_of(label, malicious, benign)
    table = read_table(data, labels, need_labels=False, index_base=index_base)
    options = Options(
        labels.malicious, labels.benign, zeros, trust_pickle, threshold is not None, jobs=thread_count(jobs)
    )
    bound = bind(*settle_base(model, table, options), options)
    scores = bound.detector.score(bound.table.X)
    unscored = np.isnan(scores)
    if unscored.all():
        raise InputError(f"The model can score no row of {table.source}. Fill missing cells as for training.")
    threshold, origin = own_threshold(bound.detector) if threshold is None else (threshold, "given")
    flagged = scores > threshold
    # A row without a score gets no verdict either, so that nothing downstream takes it for benign.
    columns = {"row": table.rows, "score": scores, "flagged": np.where(unscored, np.nan, flagged)}
    with replacing(out) as (scratch,), opener(scratch, "wb") as file:
        file.write(pl.DataFrame(columns).fill_nan(None).cast({"flagged": pl.Int8}).write_csv().encode())

    assumed = " (assumed: the model has none)" if origin == "assumed" else ""
    say(
        f"{bound.detector.description} flags {flagged.sum():,} of {counted(len(table), 'row')} "
        f"({percent(flagged.sum(), len(table))}) at the threshold {threshold:.6g}{assumed}."
    )
    if table.y is not None:
        metrics = Metrics.of(table.y, scores, threshold)
        if bound.detector.session:
            # As in an audit: a benign row that few draws flag still raises alarms.
            metrics = replace(metrics, false_alarms=round(float(np.nansum(scores[table.y == 0]))))
        say(*metrics.lines())
    say("", *bound.detector.notes, *bound.table.notes)
    say(*(f"Left out {counted(count, 'row')}: {reason}." for reason, count in table.skipped.items()))
    if unscored.any():
        say(f"The model cannot score {counted(unscored.sum(), 'row')}; score and flagged are empty there.")
    say(f"Wrote {out}.")
