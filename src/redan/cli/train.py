from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from redan.cli.common import (
    Benign,
    DataFiles,
    IndexBase,
    Jobs,
    Label,
    Malicious,
    Seed,
    SplitBy,
    TestOut,
    TestShare,
    labels_of,
    left_out,
    progress_bar,
    say,
)

if TYPE_CHECKING:
    from redan.training.fit import Trained


def train(
    data: DataFiles,
    out: Annotated[Path, Option(metavar="FILE.redan", help="Where to save the model.")],
    model: Annotated[
        str,
        Option(
            metavar="KIND",
            help="linear, forest, xgboost, lightgbm, mlp, knn, svm, nystrom, rbf, hmm or lstm.",
        ),
    ] = "forest",
    test_out: TestOut = None,
    test_share: TestShare = 0.25,
    split: SplitBy = "auto",
    label: Label = None,
    malicious: Malicious = None,
    benign: Benign = None,
    index_base: IndexBase = None,
    seed: Seed = 0,
    jobs: Jobs = None,
) -> None:
    """Train a detector, judge it on held-out rows, and save it."""
    from redan.core.atomic import check_outputs, replacing
    from redan.core.threads import thread_count
    from redan.data import read_table, write_table
    from redan.data.reading import files_in
    from redan.data.writing import writer_for
    from redan.training import fit
    from redan.training.kinds import kind_named

    outputs = (out,) if test_out is None else (out, test_out)
    check_outputs(*outputs, inputs=files_in(data))
    if test_out is not None:
        writer_for(test_out)
    kind_named(model)
    table = read_table(data, labels_of(label, malicious, benign), index_base=index_base)
    with progress_bar() as progress:
        trained = fit.train(
            table,
            model,
            refit=test_out is None,
            share=test_share,
            by=split,
            seed=seed,
            jobs=thread_count(jobs),
            progress=progress,
        )
    with replacing(*outputs) as scratch:
        scratch[0].write_bytes(trained.model.pack())
        if test_out is not None:
            write_table(table.take(trained.split.test), scratch[1])
    say(*summary(trained), "", *table.notes, *trained.split.notes)
    say(*left_out(table), "")
    if test_out is None:
        say(f"Saved {out}, fitted again on all {len(table):,} rows. To audit unseen rows, add --test-out.")
    else:
        say(f"Saved {out}, and the held-out rows that it never saw as {test_out}.")


def summary(trained: "Trained") -> list[str]:
    """The model and its held-out figures."""
    from redan.core.text import counted

    model, rows = trained.model, counted(len(trained.split.train), "row")
    return [
        f"{model.description}: trained on {rows} of {counted(model.n_features_in_, 'feature')}. Held out:",
        *trained.metrics.lines(),
    ]
