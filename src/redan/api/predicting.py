"""`redan.predict`: scoring rows with any model that Redan reads."""

from dataclasses import replace
from pathlib import Path

import polars as pl

from redan.api.arguments import LabelValues, PathLike, files_of, label_texts, model_options, paths_in
from redan.core.output_kinds import PREDICTIONS
from redan.core.outputs import Output, atomic_write, check_outputs
from redan.core.progress import Progress, no_progress
from redan.data import Labels, stream_table, table_from
from redan.data.writing import open_compressed, require_csv_name
from redan.models.detector import Options, Precision, Rounds, Unset, Zeros
from redan.models.inputs import open_inputs
from redan.training.predictions import Predictions, predict_table


def predict(
    model: object,
    X: object,
    y: object = None,
    *,
    out: PathLike | None = None,
    threshold: float | None = None,
    label: str | None = None,
    malicious: LabelValues = None,
    benign: LabelValues = None,
    zeros: Zeros | None = None,
    rounds: Rounds | None = None,
    objective: str | None = None,
    base_score: float | None = None,
    precision: Precision | None = None,
    unset: Unset | None = None,
    index_base: int | None = None,
    trust_pickle: bool = False,
    jobs: int | None = None,
    progress: Progress = no_progress,
) -> Predictions:
    """Score every row with a model, as `redan predict` does.

    Args:
        model: A fitted object, the path of a model file, or a function from a batch of rows to scores.
        X: An array, a sparse matrix, a pandas or Polars frame, or one or more paths. Labels are optional.
        y: 1 for each malicious row and 0 for each benign one, where `X` is in memory.
        out: A CSV file for each row's score and verdict. Without it, they are the result's `rows`.
        threshold: Flag scores above it. By default, flag what the model's own `predict` flags.
        label: The label column, where it is not recognised automatically.
        malicious: The labels of malicious rows.
        benign: The labels of benign rows.
        zeros: Whether an XGBoost model reads a zero as "missing" or as a "value".
        rounds: Whether a booster that records a best round is used up to the "best" one, or with "all".
        objective: The objective of an XGBoost dump, such as "binary:logistic".
        base_score: The base score of that dump.
        precision: The type, "float32" or "float64", in which the deployed model gets a text file's numbers.
        unset: Whether the deployed model gets a Zeek log's unset cells as "missing" or as "zero".
        index_base: The first feature index of an svmlight file, 0 or 1.
        trust_pickle: Whether to open a pickled model, which can run any code.
        jobs: Threads. By default, one for each core.
        progress: Called with the stage, the rows done and the total.

    Returns:
        The counts of flagged rows, with metrics if every row has a label.
    """
    labels = Labels(label, label_texts(malicious), label_texts(benign))
    chosen = Options(
        threshold=threshold,
        zeros=zeros,
        rounds=rounds,
        objective=objective,
        base_score=base_score,
        precision=precision,
        unset=unset,
    )
    options = model_options(X, labels, chosen, trust_pickle, jobs)
    if out is not None:
        output = Output(Path(out), PREDICTIONS)
        require_csv_name(output.path)
        check_outputs(output, inputs=files_of(model, X))
    if paths := paths_in(X):
        table = stream_table(paths, labels, need_labels=False, index_base=index_base, progress=progress)
    else:
        table = table_from(X, y, labels, need_labels=False)
    aligned = open_inputs(model, table, options)
    if out is None:
        chunks: list[pl.DataFrame] = []
        return replace(predict_table(aligned, chunks.append, progress), rows=pl.concat(chunks))
    with atomic_write(output) as (file,), open_compressed(file, output.path) as stream:
        stream.write(b"row,score,flagged\n")
        return predict_table(
            aligned, lambda rows: stream.write(rows.write_csv(include_header=False).encode()), progress
        )
