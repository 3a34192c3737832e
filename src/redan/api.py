"""Redan from Python."""

import os
import warnings
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import polars as pl
from scipy import sparse

from redan.auditor import journal
from redan.auditor.audit import audit_table
from redan.auditor.binding import settle_base
from redan.auditor.census import granted
from redan.auditor.result import FILES, Result
from redan.auditor.searching import Site
from redan.auditor.settings import Settings
from redan.auditor.stateful import within_cap
from redan.core import container
from redan.core.atomic import check_outputs
from redan.core.errors import InputError
from redan.core.progress import Progress, silent
from redan.core.threads import thread_count
from redan.data import Labels, Table, read_table, stream_table, table_from
from redan.defenses.guard import Guard, GuardSettings
from redan.defenses.guard.audited import behind_guard
from redan.defenses.guard.guarded import Guarded
from redan.models.detector import Options
from redan.models.remote import MAX_QUERIES, RATE, TIMEOUT, Remote, is_url
from redan.models.saved import SCAN_KIND, Model, model_from
from redan.report.commands import inputs
from redan.rules.choose import RulesSource

if TYPE_CHECKING:
    from redan.defenses.harden import Hardened
    from redan.faults.bitflip import Bitflips
    from redan.report.comparison import Comparison
    from redan.scan.detector import ScanDetector

LabelValues = str | int | Iterable[str | int] | None


def load(path: str | os.PathLike[str]) -> "Model | ScanDetector":
    """Open a `.redan` file: a model with scikit-learn's interface, or a scan detector. A repair warns."""
    contents = container.unpack(Path(path))
    for note in contents.protection.notes if contents.protection else ():
        warnings.warn(note, stacklevel=2)
    if contents.kind == SCAN_KIND:
        from redan.scan.detector import detector_from

        return detector_from(contents, Path(path))
    return model_from(contents, Path(path))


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
    settings = Settings(
        budget, threshold, fpr, attack, limit, require, effort, seed, access, queries, fingerprint
    )
    if out is not None:
        check_outputs(*(Path(out, name) for name in FILES))
    labels = Labels(label, _texts(malicious), _texts(benign), family)
    options = _options(X, labels, zeros, trust_pickle, jobs)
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
        site = Site(stack.enter_context(_cluster(scheduler, model, settings)), folder)
        table = _table(X, y, labels, index_base, partial(stream_table, progress=progress))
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


def guard(
    model: Any,
    *,
    threshold: float | None = None,
    known_bad: Any = None,
    memory: int = 100_000,
    reach: float = 1.0,
    period: float = 3600.0,
    secret: str | bytes | None = None,
    malicious: LabelValues = None,
    benign: LabelValues = None,
    trust_pickle: bool = False,
    zeros: Literal["missing", "value"] | None = None,
) -> Guarded:
    """Put a detector behind the guard of `redan serve`, which flags walks away from rows that it flagged.

    `predict(X, client)` gives the verdicts, `answer` adds alerts for your log, and `audit` measures it.
    `model` and rows are as in `audit`. `known_bad` holds rows to preload. Without a `secret`, one is drawn.
    """
    labels, settings = Labels(None, _texts(malicious), _texts(benign)), GuardSettings(memory, reach, period)
    given = Settings(threshold=threshold).threshold is not None

    def read(X: Any) -> tuple[Table, Options]:
        options = replace(_options(X, labels, zeros, trust_pickle, 1), given_threshold=given)
        return X if isinstance(X, Table) else table_from(X), options

    key = secret.encode() if isinstance(secret, str) else secret
    guarded = Guarded(model, partial(Guard, threshold=threshold, settings=settings, secret=key), read)
    if known_bad is not None:
        guarded.preload(known_bad)
    return guarded


def harden(
    X: Any,
    y: Any = None,
    *,
    rules: RulesSource = None,
    budget: float | None = None,
    fpr: float = 0.01,
    method: str | None = None,
    like: Any = None,
    refit: bool = True,
    test_share: float = 0.3,
    split: Literal["auto", "time", "host", "random"] = "auto",
    label: str | None = None,
    malicious: LabelValues = None,
    benign: LabelValues = None,
    seed: int = 0,
    jobs: int | None = None,
    trust_pickle: bool = False,
    zeros: Literal["missing", "value"] | None = None,
    index_base: int | None = None,
    progress: Progress = silent,
) -> "Hardened":
    """Train a detector that is proven to hold against `rules` within `budget`, at `fpr` false positives.

    It has scikit-learn's interface, `save`, `export`, and a `report` on the rows `held_out`. With `refit`
    it is then fitted again on all rows, unless that falls short of the report. `like` is a model whose kind
    and settings to keep. The data and the other keywords are as in `audit` and `redan harden`.
    """
    from redan.defenses.harden import Wishes, harden_table

    wishes = Wishes(budget, fpr, method, like, refit, test_share, split, seed)
    labels = Labels(label, _texts(malicious), _texts(benign))
    options = _options(X, labels, zeros, trust_pickle, jobs)
    return harden_table(_table(X, y, labels, index_base), rules, wishes, options, progress)


def bitflip(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    flips: int | None = None,
    storage: Literal["int8", "float32"] = "int8",
    aim: Literal["accuracy", "quiet"] = "accuracy",
    sign_bit: bool = False,
    beam: int = 1,
    tensor: str | Iterable[str] | None = None,
    by_tensor: bool = False,
    ber: float | Iterable[float] | None = None,
    trials: int | None = None,
    threshold: float | None = None,
    limit: int | None = None,
    out: str | os.PathLike[str] | None = None,
    label: str | None = None,
    malicious: LabelValues = None,
    benign: LabelValues = None,
    seed: int = 0,
    jobs: int | None = None,
    trust_pickle: bool = False,
    zeros: Literal["missing", "value"] | None = None,
    index_base: int | None = None,
    progress: Progress = silent,
) -> "Bitflips":
    """Find the bits of the model's parameters whose flips do the most damage, and how many are spare.

    The model and data are as in `audit`, and the keywords are the options of `redan bitflip`. The result has
    `baseline`, `flips`, `record` and `save`. Neither the model nor the data is altered.
    """
    from redan.faults import settings as faults
    from redan.faults.bitflip import bitflip_table
    from redan.report import folder

    rates = faults.RATES if ber is None else tuple(map(float, ber if isinstance(ber, Iterable) else [ber]))
    settings = faults.Settings(
        flips, storage, aim, sign_bit, beam, _texts(tensor), by_tensor, rates, trials, threshold, limit, seed
    )
    if out is not None:
        check_outputs(*(Path(out, name) for name in folder.FILES))
    labels = Labels(label, _texts(malicious), _texts(benign))
    options = _options(X, labels, zeros, trust_pickle, jobs)
    reading = {"label": label, "malicious": labels.malicious, "benign": labels.benign, "zeros": zeros}
    given = inputs(model, X, None, **reading, trust_pickle=trust_pickle, index_base=index_base)
    model, table = settle_base(model, _table(X, y, labels, index_base), options)
    result = bitflip_table(model, table, settings, options, progress)
    result.record["inputs"] = given
    if out is not None:
        result.save(out)
    return result


def compare(*runs: Any) -> "Comparison":
    """Set audits side by side. Each run is a folder or a Result; one dict of such runs gives them names.

    Its `ranking()` is refused where their data, sample, rules, budget or attacker differ.
    """
    from redan.report import comparison

    return comparison.compare(*runs)


def _cluster(address: str | None, model: Any, settings: Settings) -> AbstractContextManager[Any]:
    if address is None:
        return nullcontext()
    if settings.access != "full" or settings.attack is not None:
        raise InputError(
            "--scheduler shares out the full search only. Leave it out, or --access and --attack."
        )
    from redan.auditor.cluster import Cluster

    return closing(Cluster(address, Path(model) if isinstance(model, str | os.PathLike) else model))


def _texts(values: LabelValues) -> tuple[str, ...]:
    if values is None:
        return ()
    return tuple(
        map(str, values if isinstance(values, Iterable) and not isinstance(values, str) else [values])
    )


def _options(
    X: Any, labels: Labels, zeros: Literal["missing", "value"] | None, trust_pickle: bool, jobs: int | None
) -> Options:
    if zeros not in (None, "missing", "value"):
        raise InputError(f"zeros is {zeros!r}. Give 'missing' or 'value'.")
    return Options(
        labels.malicious, labels.benign, zeros, trust_pickle, container=_container(X), jobs=thread_count(jobs)
    )


def _container(X: Any) -> Literal["array", "sparse", "pandas", "polars"]:
    if isinstance(X, pl.DataFrame | pl.LazyFrame):
        return "polars"
    return "sparse" if sparse.issparse(X) else "pandas" if hasattr(X, "iloc") else "array"


def _table(
    X: Any, y: Any, labels: Labels, index_base: int | None = None, read: Callable[..., Table] = read_table
) -> Table:
    if isinstance(X, Table):
        return X
    paths = X if isinstance(X, list | tuple) else [X]
    if paths and all(isinstance(path, str | os.PathLike) for path in paths):
        if y is not None:
            raise InputError(
                "X is a file, which brings its own labels. Leave y out, or name them with label=."
            )
        return read([Path(path) for path in paths], labels, index_base=index_base)
    table = table_from(X, y, labels)
    if table.y is None and not table.named:
        raise InputError("X comes with no labels. Give y: one for each row, 1 for malicious.")
    # A frame's label column is read as a file's is: unlabelled rows are left out, and a doubt is named.
    return table if table.y is not None else table_from(X, y, labels, need_labels=True)
