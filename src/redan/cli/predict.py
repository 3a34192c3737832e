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
    left_out,
    progress_bar,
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

    from redan.auditor.predictions import write_predictions
    from redan.core.atomic import check_outputs, replacing
    from redan.core.errors import InputError
    from redan.core.text import counted, percent
    from redan.core.threads import thread_count
    from redan.data import stream_table
    from redan.data.reading import files_in
    from redan.data.writing import csv_opener
    from redan.models.detector import Options
    from redan.models.inputs import bind, settle_base, threshold_in_force

    if threshold is not None and not math.isfinite(threshold):
        raise InputError(f"--threshold is {threshold}. Give a finite score.")
    check_outputs(out, inputs=(model, *files_in(data)))
    opener = csv_opener(out)
    labels = labels_of(label, malicious, benign)
    options = Options(
        malicious=labels.malicious,
        benign=labels.benign,
        zeros=zeros,
        trust_pickle=trust_pickle,
        threshold=threshold,
        jobs=thread_count(jobs),
    )
    with progress_bar() as progress:
        table = stream_table(data, labels, need_labels=False, index_base=index_base, progress=progress)
        bound = bind(*settle_base(model, table, options), options)
        threshold, origin = threshold_in_force(bound.detector, threshold)
        with replacing(out) as (scratch,), opener(scratch, "wb") as file:
            found = write_predictions(bound, threshold, file, progress)

    assumed = " (assumed: the model has none)" if origin == "assumed" else ""
    say(
        f"{bound.detector.description} flags {found.flagged:,} of {counted(found.rows, 'row')} "
        f"({percent(found.flagged, found.rows)}) at the threshold {threshold:.6g}{assumed}."
    )
    if found.metrics is not None:
        say(*found.metrics.lines())
    say("", *bound.detector.notes, *bound.table.notes)
    say(*left_out(table))
    if found.unscored:
        say(f"The model cannot score {counted(found.unscored, 'row')}; score and flagged are empty there.")
    say(f"Wrote {out}.")
