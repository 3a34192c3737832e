"""`redan predict`: every row's score and verdict."""

from pathlib import Path
from typing import Annotated

from typer import Option

from redan import api
from redan.cli import common
from redan.cli.common import keywords_of, progress_bar, say


def predict(
    model: common.ModelFile,
    data: common.DataFiles,
    out: Annotated[Path, Option(metavar="FILE.csv", help="Where to write row, score and flagged.")],
    threshold: common.Threshold = None,
    label: common.Label = None,
    malicious: common.Malicious = None,
    benign: common.Benign = None,
    zeros: common.Zeros = None,
    rounds: common.Rounds = None,
    objective: common.Objective = None,
    base_score: common.BaseScore = None,
    precision: common.Precision = None,
    unset: common.Unset = None,
    index_base: common.IndexBase = None,
    trust_pickle: common.TrustPickle = False,
    jobs: common.Jobs = None,
) -> None:
    """Score every row with a model."""
    keywords = keywords_of(locals(), "model", "data")
    with progress_bar() as progress:
        predictions = api.predict(model, data, progress=progress, **keywords)
    say(*predictions.lines(), f"Wrote {out}.")
