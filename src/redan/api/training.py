"""`redan.train`, and the saving of a model with its held-out rows."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, cast

from redan.api.arguments import LabelValues, PathLike, files_of, label_texts, labelled_table, paths_in
from redan.core.arrays import Ints
from redan.core.output_kinds import MODEL, TABLE, held_out_table
from redan.core.outputs import Output, atomic_write, check_outputs
from redan.core.progress import Progress, no_progress
from redan.core.text import plural
from redan.core.threads import thread_count
from redan.data import Labels, Table
from redan.data.writing import dump_table, writer_for

if TYPE_CHECKING:
    from redan.models.saved import Model
    from redan.training.fit import Trained
    from redan.training.holdout import Column
    from redan.training.leakage import Patterns
    from redan.training.splits import SplitMethod


def train(
    X: object,
    y: object = None,
    *,
    model: str = "forest",
    refit: bool = True,
    test_share: float = 0.25,
    split: "SplitMethod" = "auto",
    test: object = None,
    time: "Column" = None,
    family: "Column" = None,
    weight: "Column" = None,
    drop: "Patterns" = None,
    keep: "Patterns" = None,
    out: PathLike | None = None,
    test_out: PathLike | None = None,
    label: str | None = None,
    malicious: LabelValues = None,
    benign: LabelValues = None,
    index_base: int | None = None,
    seed: int = 0,
    jobs: int | None = None,
    progress: Progress = no_progress,
) -> "Trained":
    """Train an ordinary detector, and judge it on held-out rows.

    Args:
        X: The rows: an array, a sparse matrix, a pandas or Polars frame, or the paths of data files.
        y: Their labels, 1 for malicious. Not needed where `X` has a label column.
        model: The kind: linear, forest, xgboost, lightgbm, mlp, knn, svm, nystrom, rbf, hmm or lstm.
        refit: Whether the model is fitted again on all rows once it is judged. Never with `test` or
            `test_out`.
        test_share: The share of each class to hold out.
        split: How rows are held out: "time", "host", "random", or by whole "family". "auto" takes the first
            that the data allows.
        test: Rows to judge on, in place of a split: paths, a frame with its labels, or a pair (X, y).
        time: A column of times. The latest rows are held out.
        family: A column of families, for results by family.
        weight: A column that says how much each row counts. Each of these three may also be its values.
        drop: Columns to leave out, as names or patterns such as "vt_*". Those that give the label away are
            left out in any case.
        keep: Columns to learn from even if they seem to give the label away, or `drop` matches them.
        out: Where to save the model.
        test_out: Where to write the held-out rows.
        label: The label column, where it is not recognised automatically.
        malicious: The labels that mean malicious.
        benign: The labels that mean benign.
        index_base: The first feature index of an svmlight file, 0 or 1.
        seed: Decides the split and the model.
        jobs: Threads; by default, one for each core.
        progress: Called with a stage, the steps done and the steps in all.

    Returns:
        The `model`, which has scikit-learn's interface, with its held-out `metrics`, the `split`, and the
        columns `left_out`.
    """
    from redan.training import fit
    from redan.training.holdout import Holdout
    from redan.training.kinds import kind_named

    outputs = model_outputs(out, test_out)
    check_outputs(*outputs.values(), inputs=[*files_of(None, X), *files_of(None, test)])
    kind_named(model)
    labels = Labels(label, label_texts(malicious), label_texts(benign), column_name(family))
    holdout = Holdout.of(
        labelled_table(X, y, labels, index_base),
        test_table(test, labels, index_base),
        time=time,
        family=family,
        weight=weight,
        share=test_share,
        by=split,
    )
    table = holdout.table
    trained = fit.train(
        holdout,
        model,
        refit=refit and test_out is None and test is None,
        share=test_share,
        by=split,
        drop=drop,
        keep=keep,
        seed=seed,
        jobs=thread_count(jobs),
        progress=progress,
    )
    with atomic_write(*outputs.values()) as files:
        dump_model(dict(zip(outputs, files, strict=True)), trained.model, table, trained.split.test, test_out)
    return replace(trained, notes=(*reading_notes(table), *trained.notes))


def column_name(given: object) -> str | None:
    """The name of a column, or None if its values were given."""
    return given if isinstance(given, str) else None


def test_table(test: object, labels: Labels, index_base: int | None) -> Table | None:
    """The rows that `test` gives."""
    if test is None:
        return None
    is_pair = isinstance(test, tuple) and len(test) == 2 and not paths_in(test)
    X, y = cast(tuple[object, object], test) if is_pair else (test, None)
    return labelled_table(X, y, labels, index_base)


def model_outputs(out: PathLike | None, test_out: PathLike | None) -> dict[str, Output]:
    """The files for a model and its held-out rows, by their keywords. Those not asked for are absent."""
    outputs = {}
    if out is not None:
        outputs["out"] = Output(Path(out), MODEL)
    if test_out is not None:
        # Refuses a suffix that names no format.
        writer_for(Path(test_out))
        outputs["test_out"] = Output(Path(test_out), TABLE if out is None else held_out_table(Path(out)))
    return outputs


def dump_model(
    files: Mapping[str, BinaryIO], model: "Model", table: Table, held_out: Ints, test_out: PathLike | None
) -> None:
    """Write to the open files of `model_outputs`."""
    if "out" in files:
        files["out"].write(model.pack())
    if test_out is not None:
        dump_table(table.take(held_out), files["test_out"], Path(test_out))


def reading_notes(table: Table) -> tuple[str, ...]:
    """What the reader recognised and left out, as sentences."""
    skipped = (f"Left out {plural(count, 'row')}: {reason}." for reason, count in table.skipped.items())
    return (*table.notes, *skipped)
