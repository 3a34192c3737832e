"""`redan.harden` and `redan.api.flow_filter`: building detectors that cost more to evade."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from redan.api.arguments import (
    LabelValues,
    PathLike,
    files_of,
    label_texts,
    labelled_table,
    model_options,
    paths_in,
    recorded_inputs,
)
from redan.api.training import column_name, dump_model, model_outputs, reading_notes, test_table
from redan.core.output_kinds import EXPORT, result_outputs
from redan.core.outputs import Output, atomic_write, check_outputs
from redan.core.progress import Progress, no_progress
from redan.data import Labels
from redan.models.detector import Options, Precision, Rounds, Unset, Zeros
from redan.report import commands, folder
from redan.rules.choose import RulesSource, rules_argument

if TYPE_CHECKING:
    from redan.defenses.filtering import Filtered
    from redan.defenses.flow_filter import Fusion
    from redan.defenses.harden import Hardened
    from redan.defenses.record import HardeningSetting
    from redan.training.holdout import Column
    from redan.training.leakage import Patterns
    from redan.training.splits import SplitMethod


def harden(
    X: object,
    y: object = None,
    *,
    rules: RulesSource = None,
    budget: float | Sequence[float] | None = None,
    fpr: float = 0.01,
    method: str | None = None,
    like: object = None,
    refit: bool = True,
    test_share: float = 0.3,
    split: "SplitMethod" = "auto",
    test: object = None,
    time: "Column" = None,
    family: "Column" = None,
    weight: "Column" = None,
    drop: "Patterns" = None,
    keep: "Patterns" = None,
    out: PathLike | None = None,
    export: PathLike | None = None,
    report: PathLike | None = None,
    test_out: PathLike | None = None,
    label: str | None = None,
    malicious: LabelValues = None,
    benign: LabelValues = None,
    seed: int = 0,
    jobs: int | None = None,
    trust_pickle: bool = False,
    zeros: Zeros | None = None,
    rounds: Rounds | None = None,
    objective: str | None = None,
    base_score: float | None = None,
    precision: Precision | None = None,
    unset: Unset | None = None,
    index_base: int | None = None,
    progress: Progress = no_progress,
) -> "Hardened":
    """Train a detector that is proven to hold against the rules, and judge it on held-out rows.

    Args:
        X: The rows: an array, a sparse matrix, a pandas or Polars frame, or the paths of data files.
        y: Their labels, 1 for malicious. Not needed where `X` has a label column.
        rules: What the attacker may change: a preset's name, the path of a rules file, or its contents.
        budget: The most that the attacker spends; by default the rules' own, or 10 on 0/1 data.
            With a list, which may hold `math.inf`, one detector is trained for all of them.
        fpr: The false-positive rate to keep on new benign rows.
        method: The hardening method. By default, validation rows choose among several.
        like: A model or its file, whose kind, settings and columns to keep, and to compare with.
        refit: Whether the model is fitted again on all rows once it is judged, unless it then falls short
            of the report. Never with `test` or `test_out`.
        test_share: The share of each class to hold out.
        split: How rows are held out: "time", "host", "random", or by whole "family". "auto" takes the first
            that the data allows.
        test: Rows to judge on, in place of a split: paths, a frame with its labels, or a pair (X, y).
        time: A column of times. The latest rows are held out.
        family: A column of families, for results by family. None of 50 rows is given up.
        weight: A column that says how much each row counts. Each of these three may also be its values.
        drop: Columns to leave out, as names or patterns such as "vt_*". Those that give the label away are
            left out in any case.
        keep: Columns to learn from even if they seem to give the label away, or `drop` matches them.
        out: Where to save the model.
        export: Where to write it as ONNX (.onnx), for XGBoost (.json, .ubj) or for LightGBM (.txt).
        report: The folder for result.json and report.html.
        test_out: Where to write the held-out rows.
        label: The label column, where it is not recognised automatically.
        malicious: The labels that mean malicious.
        benign: The labels that mean benign.
        seed: Decides the split and the model.
        jobs: Threads, which never change the result; by default, one for each core.
        trust_pickle: Whether `like` may be a pickle, which can run any code.
        zeros: Whether an XGBoost `like` reads a zero as "missing" or as a "value".
        rounds: Whether a booster `like` is used up to its "best" round, or with "all".
        objective: The objective of an XGBoost dump `like`, such as "binary:logistic".
        base_score: The base score of that dump.
        precision: Whether `like` gets a file's numbers as "float32" or "float64".
        unset: Whether `like` gets a flow log's unset counts as "missing" or as "zero".
        index_base: The first feature index of an svmlight file, 0 or 1.
        progress: Called with a stage, the steps done and the steps in all.

    Returns:
        The detector. It has scikit-learn's interface, `save`, `export`, the columns `left_out`, and a
        `report` on the rows `held_out`, which with `test` are positions there.
    """
    from redan.defenses.harden import HardenOptions, harden_table
    from redan.training.holdout import Holdout

    outputs = model_outputs(out, test_out)
    if export is not None:
        outputs["export"] = Output(Path(export), EXPORT)
    if report is not None:
        outputs["page"], outputs["record"] = result_outputs(report, "hardening")
    check_outputs(*outputs.values(), inputs=[*files_of(like, X, rules), *files_of(None, test)])
    settings = HardenOptions(
        budget=budget,
        fpr=fpr,
        method=method,
        like=like,
        refit=refit and test_out is None and test is None,
        test_share=test_share,
        split=split,
        seed=seed,
        export=None if export is None else Path(export),
        drop=drop,
        keep=keep,
    )
    labels = Labels(label, label_texts(malicious), label_texts(benign), column_name(family))
    chosen = Options(
        zeros=zeros,
        rounds=rounds,
        objective=objective,
        base_score=base_score,
        precision=precision,
        unset=unset,
    )
    options = model_options(X, labels, chosen, trust_pickle, jobs)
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
    model = harden_table(holdout, rules, settings, options, progress)

    inputs = recorded_inputs(out, X, labels, options, index_base)
    inputs["rules"] = rules_argument(rules, table)
    inputs["held_out"] = commands.path_of(test_out)
    test_files = [commands.path_of(path) or "" for path in paths_in(test)]
    wishes = model.setting["wishes"] + commands.flags(
        test=None if test is None else test_files or "DATA",
        time=column_name(time),
        family=column_name(family),
        weight=column_name(weight),
    )
    setting: HardeningSetting = {**model.setting, "inputs": inputs, "wishes": wishes, "test": test_files}
    model = replace(model, setting=setting, notes=reading_notes(table))
    with atomic_write(*outputs.values()) as opened:
        files = dict(zip(outputs, opened, strict=True))
        dump_model(files, model, table, model.held_out + (holdout.test_start or 0), test_out)
        if export is not None:
            files["export"].write(model.exported(export))
        if report is not None:
            folder.dump(files["page"], files["record"], model.report.result, model.report.document())
    return model


def flow_filter(
    model: object,
    X: object,
    y: object = None,
    *,
    rules: RulesSource = None,
    fusion: "Fusion" = "weighted",
    threshold: float | None = None,
    out: PathLike | None = None,
    test_out: PathLike | None = None,
    label: str | None = None,
    malicious: LabelValues = None,
    benign: LabelValues = None,
    seed: int = 0,
    trust_pickle: bool = False,
    zeros: Zeros | None = None,
    rounds: Rounds | None = None,
    precision: Precision | None = None,
    unset: Unset | None = None,
    progress: Progress = no_progress,
) -> "Filtered":
    """Put Adv-Bot's filter in front of a flow detector, and judge the pair on held-out flows.

    Args:
        model: The detector: a fitted object, or the path of its file.
        X: The flows: an array, a pandas or Polars frame, or the paths of data files.
        y: Their labels, 1 for malicious. Not needed where `X` has a label column.
        rules: What the attacker may change: a preset's name, the path of a rules file, or its contents.
        fusion: How the filter's three networks are fused: "weighted" or "dempster-shafer".
        threshold: The score above which the detector flags a flow; by default its own.
        out: Where to save filter and detector as one model.
        test_out: Where to write the flows that were held out from the filter.
        label: The label column, where it is not recognised automatically.
        malicious: The labels that mean malicious.
        benign: The labels that mean benign.
        seed: Decides the split and the filter.
        trust_pickle: Whether `model` may be a pickle, which can run any code.
        zeros: Whether an XGBoost model reads a zero as "missing" or as a "value".
        rounds: Whether a booster is used up to its "best" round, or with "all".
        precision: Whether the model gets a file's numbers as "float32" or "float64".
        unset: Whether the model gets a flow log's unset counts as "missing" or as "zero".
        progress: Called with a stage, the steps done and the steps in all.

    Returns:
        The pair as one `model`, with the `split` and the held-out flows that each part `flagged`.
    """
    from redan.defenses.filtering import add_filter

    outputs = model_outputs(out, test_out)
    check_outputs(*outputs.values(), inputs=files_of(model, X, rules))
    labels = Labels(label, label_texts(malicious), label_texts(benign))
    chosen = Options(threshold=threshold, zeros=zeros, rounds=rounds, precision=precision, unset=unset)
    options = model_options(X, labels, chosen, trust_pickle, jobs=1)
    table = labelled_table(X, y, labels)
    built = add_filter(model, table, rules, fusion, options=options, seed=seed, progress=progress)
    with atomic_write(*outputs.values()) as files:
        dump_model(dict(zip(outputs, files, strict=True)), built.model, table, built.split.test, test_out)
    return replace(built, notes=(*reading_notes(table), *built.notes))
