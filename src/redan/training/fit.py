"""From a labelled table to a `Model`, checked against the library that trained it."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from redan.core.arrays import Floats, Matrix, stored, take_columns, to_csr
from redan.core.errors import InputError
from redan.core.progress import Progress, silent
from redan.data.table import Table
from redan.models.detector import NotLowerable, Options
from redan.models.forms import DOUBLE, Lowered
from redan.models.forms.base import filled
from redan.models.load import as_detector
from redan.models.parity import checked
from redan.models.saved import Model
from redan.training.kinds import WIDE, kind_named
from redan.training.metrics import Metrics
from redan.training.prepare import Raw, bounded, fill_values, informative
from redan.training.splits import By, Split, labels_of, split

# Training rows on which a model is compared with its library, before edits of them.
CHECKED_ROWS = 2_000


@dataclass(frozen=True)
class Trained:
    model: Model
    # Of the model fitted on `split.train`, on the rows `split.test`.
    metrics: Metrics
    split: Split


def train(
    table: Table,
    kind: str,
    *,
    refit: bool = True,
    share: float = 0.25,
    by: By = "auto",
    seed: int = 0,
    jobs: int = 1,
    progress: Progress = silent,
) -> Trained:
    """Fit a detector and judge it on held-out rows. With `refit`, the model returned has seen all rows."""
    parts = split(table, share, seed, by)
    if refit and (most := kind_named(kind).rows):
        most.check(len(table), table.source)
    progress("Training", 0, 1 + refit)
    model = fit(table.take(parts.train), kind, seed=seed, jobs=jobs)
    metrics = evaluate(model, table.take(parts.test))
    progress("Training", 1, 1 + refit)
    if refit:
        model = fit(table, kind, seed=seed, jobs=jobs)
        progress("Training", 2, 2)
    return Trained(model, metrics, parts)


def evaluate(model: Model, table: Table) -> Metrics:
    """How a model does on labelled rows that have its columns, in its order."""
    return Metrics.of(table.y, model.lowered.score(table.X), model.threshold)


def fit(
    table: Table,
    kind: str,
    settings: Mapping[str, Any] | None = None,
    *,
    seed: int = 0,
    jobs: int = 1,
    fill: Floats | None = None,
) -> Model:
    """Fit on every row. `settings` go to the library's classifier, over those of the kind.

    `fit(table, model.recipe["kind"], model.recipe["settings"])` builds a model like `model`.
    `fill` is what stands for a missing cell in each column, where that is already settled.
    """
    recipe, y = kind_named(kind), labels_of(table)
    settings = {**recipe.settings, **(settings or {})}
    width, zero_one = len(table.names), table.zero_one
    if recipe.binary and not zero_one.all():
        raise InputError(
            f"The {kind} kind reads 0/1 features, and {table.names[zero_one.argmin()]!r} of {table.source} "
            "holds other numbers. Choose another kind."
        )
    if recipe.rows is not None:
        recipe.rows.check(len(y), table.source)
    # Libraries are far quicker on a wide table of few ones when it is sparse.
    thin = sparse.issparse(table.X) or (width >= WIDE and zero_one.all() and (table.X != 0).mean() < 0.1)
    if fill is None:
        fill = fill_values(table.X, zero_one, apart=recipe.scaling is None)
    X = bounded(filled(to_csr(table.X, table.X.dtype) if thin else table.X, fill))
    kept = informative(X, recipe.fewest if width >= WIDE else 1)
    if not len(kept):
        raise InputError(f"{table.source} has no feature that tells rows apart. Check its columns.")
    scaling = (recipe.scaling or Raw.of)(take_columns(X, kept), zero_one[kept])

    def prepared(rows: Matrix, dtype: Any = np.float64) -> Matrix:
        rows = scaling(take_columns(filled(rows, fill), kept))
        return library_csr(rows, dtype) if thin else rows.astype(dtype, copy=False)

    binary = bool(zero_one[kept].all())
    rows = prepared(X, np.float32 if binary else np.float64)
    if recipe.reach is not None and not binary:
        rows = rows.copy()
        np.clip(stored(rows), -recipe.reach, recipe.reach, out=stored(rows))
    estimator = recipe.build(rows, binary, settings, seed, jobs)
    fitted(estimator, rows, y)
    del rows

    # XGBoost reads what a sparse matrix leaves out as missing. The form keeps that reading on any rows.
    inner = as_detector(estimator, Options(zeros="missing" if thin else "value", jobs=jobs))

    def lower() -> Lowered:
        lowered = recipe.restate(inner.lower())
        return Lowered(scaling.fold(lowered.form).remap(kept, width), lowered.link, fill)

    library = replace(inner, score=lambda rows: inner.score(prepared(rows)), lower=lower)
    sample = X[np.random.default_rng(seed).permutation(len(y))[:CHECKED_ROWS]]
    try:
        lowered = checked(library, sample, library.score(sample), np.ones(width, bool), seed)
    except NotLowerable as reason:
        raise InputError(
            f"Cannot save the {kind} model of {table.source}: {reason}. Try another kind."
        ) from None
    names = table.names if table.named else None
    record = {"kind": kind, "settings": settings, "seed": seed, "rows": len(y)}
    threshold = 0.5 if inner.probability else 0.0
    return Model(in_double(lowered), names, threshold, inner.description, record, inner.probability)


def fitted(estimator: Any, X: Matrix, y: Any) -> Any:
    """The estimator, fitted to the end: scikit-learn's networks take Ctrl-C for a wish to stop early."""
    # The limits on iterations are deliberate, and the held-out figures say whether they were enough.
    with warnings.catch_warnings(action="ignore"):
        warnings.filterwarnings("error", "Training interrupted")
        try:
            return estimator.fit(X, y)
        except UserWarning:
            raise KeyboardInterrupt from None


def library_csr(X: Matrix, dtype: Any) -> Matrix:
    """CSR with the 32-bit indices that scikit-learn's trees insist on."""
    X = to_csr(X, dtype)
    return sparse.csr_matrix((X.data, X.indices.astype(np.int32), X.indptr.astype(np.int32)), shape=X.shape)


def in_double(lowered: Lowered) -> Lowered:
    """The form without the allowance for its library's float32: from here on it is the model itself."""
    form = lowered.form
    own = {"precision": DOUBLE, "extra_slack": 0.0}
    if is_dataclass(form) and not isinstance(form, type):
        form = replace(form, **{field.name: own[field.name] for field in fields(form) if field.name in own})
    return replace(lowered, form=form, link=replace(lowered.link, error=16 * DOUBLE))
