"""`redan train`: training an ordinary detector."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from redan import api
from redan.cli import common
from redan.cli.common import keywords_of, progress_bar, say

ModelOut = Annotated[Path, Option(metavar="FILE.redan", help="Where to save the model.")]
Drop = Annotated[
    list[str] | None, Option(metavar="PATTERN", help="Leave out these columns, such as 'vt_*'. Repeatable.")
]
Keep = Annotated[
    list[str] | None,
    Option(
        metavar="PATTERN", help="Keep these columns, though they seem to give the label away. Repeatable."
    ),
]
SplitBy = Annotated[
    Literal["auto", "time", "host", "random", "family"],
    Option(help="How rows are held out. auto takes the first of the others that the data allows."),
]
Test = Annotated[
    list[Path] | None, Option(metavar="FILE", help="Judge on these rows, and train on all DATA.")
]
Time = Annotated[str | None, Option(metavar="COLUMN", help="Hold out the rows that are latest by this.")]
Family = Annotated[str | None, Option(metavar="COLUMN", help="Give results for each of its families.")]
Weight = Annotated[str | None, Option(metavar="COLUMN", help="How much each row counts.")]
KINDS = "linear, forest, xgboost, lightgbm, mlp, knn, svm, nystrom, rbf, hmm or lstm."


def train(
    data: common.DataFiles,
    out: ModelOut,
    model: Annotated[str, Option(metavar="KIND", help=KINDS)] = "forest",
    test_out: common.TestOut = None,
    test_share: common.TestShare = 0.25,
    split: SplitBy = "auto",
    test: Test = None,
    time: Time = None,
    family: Family = None,
    weight: Weight = None,
    drop: Drop = None,
    keep: Keep = None,
    label: common.Label = None,
    malicious: common.Malicious = None,
    benign: common.Benign = None,
    index_base: common.IndexBase = None,
    seed: common.Seed = 0,
    jobs: common.Jobs = None,
) -> None:
    """Train a detector, judge it on held-out rows, and save it."""
    keywords = keywords_of(locals(), "data")
    with progress_bar() as progress:
        trained = api.train(data, progress=progress, **keywords)
    say(*trained.lines(), "", *trained.notes, "")
    if test and test_out is None:
        say(f"Saved {out}, the very model judged above.")
    elif test_out is None:
        rows = trained.split.counts.rows
        say(f"Saved {out}, fitted again on all {rows:,} rows. To audit unseen rows, add --test-out.")
    else:
        say(f"Saved {out}, and the held-out rows that it never saw as {test_out}.")
