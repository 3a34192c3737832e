from pathlib import Path
from typing import Annotated

from typer import Option

from redan.cli.common import (
    Benign,
    Budget,
    DataFiles,
    IndexBase,
    Jobs,
    Label,
    Malicious,
    ReportFolder,
    RulesFile,
    Seed,
    SplitBy,
    TestOut,
    TestShare,
    TrustPickle,
    Zeros,
    labels_of,
    left_out,
    progress_bar,
    report_line,
    say,
)

METHODS = (
    "Such as pieces, sec-svm, min-max or adaptive on 0/1 data; boosting on numeric data; monotone, xgboost, "
    "lightgbm, mlp or forest on either. To compare, on 0/1 data: deepmtd, morphence, mtdeep, stratdef, "
    "majority, veto, nn-at.  [default: auto, which chooses on validation rows]"
)


def harden(
    data: DataFiles,
    out: Annotated[Path, Option(metavar="FILE.redan", help="Where to save the model.")],
    rules: RulesFile = None,
    budget: Budget = None,
    fpr: Annotated[float, Option(metavar="F", help="The false-positive rate to keep on new rows.")] = 0.01,
    method: Annotated[str | None, Option(metavar="NAME", help=METHODS)] = None,
    like: Annotated[
        Path | None, Option(metavar="MODEL", help="Keep this model's kind and settings, and compare with it.")
    ] = None,
    export: Annotated[
        Path | None, Option(metavar="FILE", help="Also write ONNX (.onnx) or native XGBoost (.json, .ubj).")
    ] = None,
    report: ReportFolder = None,
    test_out: TestOut = None,
    test_share: TestShare = 0.3,
    split: SplitBy = "auto",
    label: Label = None,
    malicious: Malicious = None,
    benign: Benign = None,
    trust_pickle: TrustPickle = False,
    zeros: Zeros = None,
    index_base: IndexBase = None,
    seed: Seed = 0,
    jobs: Jobs = None,
) -> None:
    """Train a detector that is proven to hold against the rules.

    Held-out rows show what that gains and costs.
    """
    from redan.core.atomic import check_outputs, replacing
    from redan.core.threads import thread_count
    from redan.data import read_table, write_table
    from redan.data.reading import files_in
    from redan.data.writing import writer_for
    from redan.defenses.harden import HardenOptions, harden_table
    from redan.models.detector import Options
    from redan.report import commands, folder

    pages = [] if report is None else [report / name for name in folder.FILES]
    outputs = [path for path in (out, export, *pages, test_out) if path is not None]
    check_outputs(*outputs, inputs=(*files_in(data), *(Path(path) for path in (rules, like) if path)))
    if test_out is not None:
        writer_for(test_out)
    wishes = HardenOptions(budget, fpr, method, like, test_out is None, test_share, split, seed, export)
    labels = labels_of(label, malicious, benign)
    options = Options(
        malicious=labels.malicious,
        benign=labels.benign,
        zeros=zeros,
        trust_pickle=trust_pickle,
        jobs=thread_count(jobs),
    )
    table = read_table(data, labels, index_base=index_base)
    with progress_bar() as progress:
        model = harden_table(table, rules, wishes, options, progress)
    given = commands.inputs(
        out,
        data,
        label=label,
        malicious=malicious,
        benign=benign,
        index_base=index_base,
        trust_pickle=trust_pickle,
        zeros=zeros,
    )
    model.setting["inputs"] = given | {"held_out": commands.path_of(test_out)}
    with replacing(*outputs) as scratch:
        scratch[0].write_bytes(model.pack())
        if export is not None:
            scratch[1].write_bytes(model.exported(export))
        if report is not None:
            page, record = (scratch[outputs.index(path)] for path in pages)
            folder.write(page, record, model.report.result, model.report.document())
        if test_out is not None:
            write_table(table.take(model.held_out), scratch[-1])
    say(*model.report.lines(), *table.notes)
    say(*left_out(table), "")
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
