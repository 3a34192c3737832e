"""`redan.audit` and `redan.compare`."""

import os
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from redan.api.arguments import LabelValues, label_texts, labelled_table, model_options
from redan.auditor import journal
from redan.auditor.audit import audit_table
from redan.auditor.baseline import granted
from redan.auditor.result import FILES, Result
from redan.auditor.searching import RunContext
from redan.auditor.settings import AuditSettings
from redan.auditor.stateful import within_cap
from redan.core.atomic import check_outputs
from redan.core.errors import InputError
from redan.core.progress import Progress, silent
from redan.data import Labels, stream_table
from redan.models.inputs import settle_base
from redan.models.remote import MAX_QUERIES, RATE, TIMEOUT, Remote, is_url
from redan.report.commands import inputs
from redan.rules.choose import RulesSource
from redan.stateful.audited import behind_guard
from redan.stateful.guarded import Guarded

if TYPE_CHECKING:
    from redan.report.comparison import Comparison


def audit(
    model: Any,
    X: Any,
    y: Any = None,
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
    limit: int | None = None,
    require: float | None = None,
    effort: float = 1.0,
    out: str | os.PathLike[str] | None = None,
    label: str | None = None,
    malicious: LabelValues = None,
    benign: LabelValues = None,
    seed: int = 0,
    jobs: int | None = None,
    trust_pickle: bool = False,
    zeros: Literal["missing", "value"] | None = None,
    index_base: int | None = None,
    family: str | None = None,
    api_key: str | None = None,
    rate: float = RATE,
    timeout: float = TIMEOUT,
    max_queries: int = MAX_QUERIES,
    scheduler: str | None = None,
    progress: Progress = silent,
) -> Result:
    """Find the cheapest evasion of each malicious row, and prove that none is cheaper.

    `model` is a fitted object, a path, or a function from a batch of rows to scores. `X` is a NumPy
    array, a SciPy sparse matrix, a pandas or Polars frame, or the path of labelled data; `y` is 1 for
    malicious. `rules` is a file, a preset's name, or a dict shaped like the file. The other keywords
    are the options of `redan audit`. Neither the model nor the data is altered. Files are read in chunks,
    and with `out` a stopped search resumes.

    `model` may also be the URL of a service that you run, which `api_key` to `max_queries` apply to.
    It may be what `redan.guard` returns, of which a copy is attacked; `guard` puts a new one round the model.
    """
    guard = guard or isinstance(model, Guarded)
    if is_url(model):
        if guard:
            raise InputError("A service has its own guard, if any. Leave out --guard.")
        model = Remote(model, api_key, rate, timeout, max_queries)
    if guard or isinstance(model, Remote):
        access = "labels" if access == "full" and attack is None else access
    settings = AuditSettings(
        budget, threshold, fpr, attack, limit, require, effort, seed, access, queries, fingerprint
    )
    if out is not None:
        check_outputs(*(Path(out, name) for name in FILES))
    labels = Labels(label, label_texts(malicious), label_texts(benign), family)
    options = model_options(X, labels, zeros, trust_pickle, jobs)
    reading = {"label": label, "malicious": labels.malicious, "benign": labels.benign, "zeros": zeros}
    given = inputs(
        model.url if isinstance(model, Remote) else model,
        X,
        **reading,
        trust_pickle=trust_pickle,
        index_base=index_base,
        family=family,
    )
    with ExitStack() as stack:
        folder = None if out is None else Path(out)
        if folder is not None:
            stack.enter_context(journal.holding(folder))
        site = RunContext(stack.enter_context(_cluster(scheduler, model, settings)), folder)
        table = labelled_table(X, y, labels, index_base, partial(stream_table, progress=progress))
        behind: dict[str, Any] = {}
        if not isinstance(model, Guarded):
            model, table = settle_base(model, table, settings.shown_in(options))
        if guard:
            table = granted(table, seed, side=True)
            model, settings, behind = behind_guard(model, table, settings, options)
        if isinstance(model, Remote):
            table, settings = within_cap(model, granted(table, seed, side=True), settings)
        result = audit_table(model, table, rules, settings, options, progress, site)
        result.record.update(behind, inputs=given)
        if folder is not None:
            result.write(folder)
            journal.forget(folder)
    return result


def compare(*runs: Any) -> "Comparison":
    """Set audits side by side. Each run is a folder or a Result; one dict of such runs gives them names.

    Its `ranking()` is refused where their data, sample, rules, budget or attacker differ.
    """
    from redan.report import comparison

    return comparison.compare(*runs)


def _cluster(address: str | None, model: Any, settings: AuditSettings) -> AbstractContextManager[Any]:
    if address is None:
        return nullcontext()
    if settings.access != "full" or settings.attack is not None:
        raise InputError(
            "--scheduler shares out the full search only. Leave it out, or --access and --attack."
        )
    from redan.auditor.cluster import Cluster

    return closing(Cluster(address, Path(model) if isinstance(model, str | os.PathLike) else model))
