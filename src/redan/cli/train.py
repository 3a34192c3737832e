"""`redan train`: training an ordinary detector."""

from pathlib import Path
from typing import Annotated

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
KINDS = "linear, forest, xgboost, lightgbm, mlp, knn, svm, nystrom, rbf, hmm or lstm."


def train(
    data: common.DataFiles,
    out: ModelOut,
    model: Annotated[str, Option(metavar="KIND", help=KINDS)] = "forest",
    test_out: common.TestOut = None,
    test_share: common.TestShare = 0.25,
    split: common.SplitBy = "auto",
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
    if test_out is None:
        rows = trained.split.counts.rows
        say(f"Saved {out}, fitted again on all {rows:,} rows. To audit unseen rows, add --test-out.")
    else:
        say(f"Saved {out}, and the held-out rows that it never saw as {test_out}.")
