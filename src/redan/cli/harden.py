"""`redan harden`: training a detector that costs more to evade."""

from pathlib import Path
from typing import Annotated

from typer import Option

from redan import api
from redan.cli import common
from redan.cli.common import keywords_of, progress_bar, report_line, say
from redan.cli.train import Drop, Family, Keep, ModelOut, SplitBy, Test, Time, Weight

METHODS = (
    "Such as pieces, sec-svm, min-max or adaptive on 0/1 data; boosting on numeric data; monotone, xgboost, "
    "lightgbm, mlp or forest on either. To compare, on 0/1 data: deepmtd, morphence, mtdeep, stratdef, "
    "majority, veto, nn-at.  [default: auto, which chooses on validation rows]"
)


def harden(
    data: common.DataFiles,
    out: ModelOut,
    rules: common.RulesFile = None,
    budget: Annotated[
        list[float] | None,
        Option(
            metavar="COST",
            help="The most that the attacker spends, or inf. Repeatable.  [default: 10 on 0/1 data]",
        ),
    ] = None,
    fpr: Annotated[float, Option(metavar="F", help="The false-positive rate to keep on new rows.")] = 0.01,
    method: Annotated[str | None, Option(metavar="NAME", help=METHODS)] = None,
    like: Annotated[
        Path | None, Option(metavar="MODEL", help="Keep this model's kind and settings, and compare with it.")
    ] = None,
    export: Annotated[
        Path | None,
        Option(metavar="FILE", help="Also write ONNX (.onnx), XGBoost (.json, .ubj) or LightGBM (.txt)."),
    ] = None,
    report: common.ReportFolder = None,
    test_out: common.TestOut = None,
    test_share: common.TestShare = 0.3,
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
    trust_pickle: common.TrustPickle = False,
    zeros: common.Zeros = None,
    rounds: common.Rounds = None,
    objective: common.Objective = None,
    base_score: common.BaseScore = None,
    precision: common.Precision = None,
    unset: common.Unset = None,
    index_base: common.IndexBase = None,
    seed: common.Seed = 0,
    jobs: common.Jobs = None,
) -> None:
    """Train a detector that is proven to hold against the rules.

    Held-out rows show what that gains and costs.
    """
    keywords = keywords_of(locals(), "data")
    with progress_bar() as progress:
        model = api.harden(data, progress=progress, **keywords)
    say(*model.report.lines(), *model.notes, "")
    if model.recipe["refit"]:
        say(f"Saved {out}, fitted again on all rows. To keep the very model judged above, add --test-out.")
    elif test_out is None:
        say(f"Saved {out}, the very model judged above.")
    else:
        say(f"Saved {out}, and the held-out rows that it never saw as {test_out}.")
    if export is not None:
        say(f"Exported {export}, which gives the same scores. It flags a row whose score is above 0.5.")
    if report is not None:
        say(report_line(report))
