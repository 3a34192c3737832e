"""`redan.audit`: each malicious row's cheapest evasion, and a proven lower bound on its cost."""

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal, cast

from redan.api.arguments import (
    LabelValues,
    documents_or,
    files_of,
    label_texts,
    labelled_table,
    model_options,
    recorded_inputs,
)
from redan.api.reports import saved_audit
from redan.auditor import journal
from redan.auditor.answers import resuming
from redan.auditor.audit import audit_table
from redan.auditor.baseline import granted_rows
from redan.auditor.query_cap import within_cap
from redan.auditor.result import Result
from redan.auditor.searching import RunContext
from redan.auditor.settings import AuditSettings
from redan.core.deadline import Deadline
from redan.core.errors import InputError
from redan.core.output_kinds import result_outputs
from redan.core.outputs import check_outputs
from redan.core.progress import Progress, no_progress
from redan.data import Labels, stream_table
from redan.models.detector import Options, Precision, Rounds, Unset, Zeros
from redan.models.inputs import open_readings
from redan.models.remote import MAX_QUERIES, RATE, TIMEOUT, Remote, is_url
from redan.report.commands import NO_INPUTS, path_of
from redan.report.records import AuditRecord
from redan.rules.choose import RulesSource, rules_argument
from redan.stateful.audited import behind_guard
from redan.stateful.guarded import Guarded
from redan.stateful.settings import Block

if TYPE_CHECKING:
    from redan.auditor.cluster import Cluster


def audit(
    model: object,
    X: object,
    y: object = None,
    *,
    rules: RulesSource = None,
    budget: float | None = None,
    threshold: float | None = None,
    fpr: float | None = None,
    access: Literal["full", "scores", "labels", "transfer"] = "full",
    queries: int | None = None,
    attack: str | None = None,
    fingerprint: bool = False,
    guard: bool = False,
    block: Block = "none",
    limit: int | None = None,
    require: float | None = None,
    require_detected: float | None = None,
    require_fpr: float | None = None,
    baseline: str | os.PathLike[str] | Result | None = None,
    tolerance: float = 0.0,
    time_limit: float | None = None,
    effort: float = 1.0,
    out: str | os.PathLike[str] | None = None,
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
    family: str | None = None,
    api_key: str | None = None,
    rate: float = RATE,
    timeout: float = TIMEOUT,
    max_queries: int = MAX_QUERIES,
    scheduler: str | None = None,
    progress: Progress = no_progress,
) -> Result:
    """Find the cheapest evasion of each malicious row, and prove that none is cheaper.

    Neither the model nor the data is altered. Files are read in chunks.

    Args:
        model: A fitted object, the path of a model file, or a function from a batch of rows to scores. It
            may also be the URL of a service that you run, or what `redan.guard` returns, which is copied.
        X: A NumPy array, a SciPy sparse matrix, a pandas or Polars frame, or one or more paths.
        y: 1 for each malicious row and 0 for each benign one. Leave it out where `X` has a label column.
        rules: What the attacker may change: a file, a preset's name, or a dict shaped like the file.
        budget: The most that the attacker spends on a row. By default the rules' own, or 10 on 0/1 data.
            With `math.inf`, every edit that the rules allow.
        threshold: Flag scores above it. By default, flag what the model's own `predict` flags.
        fpr: Take the lowest threshold that flags at most this share of the benign rows.
        access: What the attacker sees: the "full" model, its "scores", its "labels", or for "transfer"
            only substitutes. Only "full" gives proofs.
        queries: With limited access, the attacker's queries for each row. By default 100, or 0 for transfer.
        attack: A published attack to run in place of Redan's own.
        fingerprint: Whether to spend 10,000 more queries on finding out if the model changes over time.
        guard: Whether to attack the model behind the guard of `redan serve`.
        block: Which of the rows that it suspects that guard flags. "none" only alerts; see `redan.guard`.
        limit: Audit a seeded sample of this many malicious rows.
        require: The share of malicious rows that must be proven for the result's `passed` to be true.
        require_detected: Likewise, the share that must be flagged unedited. No family may be far below it.
        require_fpr: Likewise, the largest share of benign rows that may be flagged.
        baseline: An earlier audit of the same rows, or its folder. The result has not `passed` if detection,
            the proven share or false positives are clearly worse than there, overall or for a family.
        tolerance: The percentage points by which each of those may be worse.
        time_limit: Stop searching after this many seconds, and leave the undecided rows open.
        effort: A factor on the work that a row may take.
        out: A folder for result.json, rows.jsonl and report.html. With it, a stopped audit resumes.
        label: The label column, where it is not recognised automatically.
        malicious: The labels of malicious rows.
        benign: The labels of benign rows.
        seed: One seed gives one result, on any number of threads.
        jobs: Threads. By default, one for each core.
        trust_pickle: Whether to open a pickled model, which can run any code.
        zeros: Whether an XGBoost model reads a zero as "missing" or as a "value".
        rounds: Whether a booster that records a best round is used up to the "best" one, or with "all".
        objective: The objective of an XGBoost dump, such as "binary:logistic".
        base_score: The base score of that dump.
        precision: The type, "float32" or "float64", in which the deployed model gets a text file's numbers.
        unset: Whether the deployed model gets a Zeek log's unset cells as "missing" or as "zero".
        index_base: The first feature index of an svmlight file, 0 or 1.
        family: A column to break the results down by. It is no feature. By default, the baseline's.
        api_key: For a URL, the service's key. By default, $REDAN_API_KEY.
        rate: For a URL, the most queries a second.
        timeout: For a URL, the longest wait for an answer, in seconds.
        max_queries: For a URL, the most queries in all.
        scheduler: The address of a Dask scheduler, on whose cluster to search.
        progress: Called with the stage, the rows done and the total.

    Returns:
        Each row's bounds and evasion, and their summary.
    """
    guard = guard or block != "none" or isinstance(model, Guarded)
    X = documents_or(X, y)
    shown_model = model
    if isinstance(model, str) and is_url(model):
        if guard:
            raise InputError("A service has its own guard, if any. Leave out --guard and --block.")
        model = Remote(model, api_key, rate, timeout, max_queries)
        shown_model = model.url
    if (guard or isinstance(model, Remote)) and access == "full" and attack is None:
        access = "labels"
    settings = AuditSettings(
        budget=budget,
        threshold=threshold,
        fpr=fpr,
        attack=attack,
        limit=limit,
        require=require,
        require_detected=require_detected,
        require_fpr=require_fpr,
        baseline=path_of(baseline),
        tolerance=tolerance,
        time_limit=time_limit,
        effort=effort,
        seed=seed,
        access=access,
        queries=queries,
        fingerprint=fingerprint,
    )
    deadline = Deadline(settings.time_limit)
    earlier = _earlier_audit(baseline, settings, out)
    if earlier is not None and family is None:
        # A gate that forgot the baseline's families would pass a model that lost one.
        family = earlier.record.get("inputs", NO_INPUTS)["family"]
    labels = Labels(label, label_texts(malicious), label_texts(benign), family)
    chosen = Options(
        zeros=zeros,
        rounds=rounds,
        objective=objective,
        base_score=base_score,
        precision=precision,
        unset=unset,
    )
    options = model_options(X, labels, chosen, trust_pickle, jobs)
    given = recorded_inputs(shown_model, X, labels, options, index_base)
    folder = None if out is None else Path(out)
    with ExitStack() as stack:
        if folder is not None:
            check_outputs(*result_outputs(folder, "audit"), inputs=files_of(model, X, rules))
            stack.enter_context(journal.folder_lock(folder))
        context = RunContext(stack.enter_context(_cluster(scheduler, model, settings)), folder, deadline)
        table = labelled_table(X, y, labels, index_base, partial(stream_table, progress=progress))
        given["rules"] = rules_argument(rules, table)
        guard_fields: Mapping[str, object] = {}
        if guard:
            if not isinstance(model, Guarded):
                table = open_readings(model, table, settings.shown_in(options)).full_table
            table = granted_rows(table, seed, side=True)
            model, settings, guard_fields = behind_guard(model, table, settings, options, block)
        if isinstance(model, Remote):
            table, settings = within_cap(model, granted_rows(table, seed, side=True), settings)
        run = partial(
            audit_table, model, table, rules, settings, options, progress, context, X, earlier, given
        )
        if folder is None or settings.access == "full":
            result = run(with_reliance=True)
        else:
            result = resuming(run, folder, model, settings, progress)
        result.record = cast(AuditRecord, {**result.record, **guard_fields, "inputs": given})
        if folder is not None:
            result.write(folder)
            if not result.record["stopped_early"]:
                journal.forget(folder)
    return result


def _earlier_audit(
    baseline: object, settings: AuditSettings, out: str | os.PathLike[str] | None
) -> Result | None:
    if baseline is None:
        if settings.tolerance:
            raise InputError("--tolerance is about an earlier audit. Name its folder with --baseline.")
        return None
    if settings.baseline and out is not None and Path(settings.baseline).resolve() == Path(out).resolve():
        raise InputError("This audit would replace its own baseline. Give another --out.")
    earlier = saved_audit(baseline, "The baseline is not an audit. Give the --out folder of an earlier one.")
    if earlier.record.get("stopped_early"):
        raise InputError(
            "The baseline was cut short, so it does not show what the earlier model holds. "
            "Repeat that audit without --time-limit."
        )
    return earlier


def _cluster(
    address: str | None, model: object, settings: AuditSettings
) -> AbstractContextManager["Cluster | None"]:
    if address is None:
        return nullcontext()
    if settings.access != "full" or settings.attack is not None:
        raise InputError(
            "--scheduler shares out the full search only. Leave it out, or --access and --attack."
        )
    from redan.auditor.cluster import Cluster

    return closing(Cluster(address, Path(model) if isinstance(model, str | os.PathLike) else model))
