"""Training an ordinary detector: a library fits it, and it is converted and checked against that library."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace

import numpy as np
from numpy.typing import DTypeLike
from scipy import sparse

from redan.core.arrays import Floats, Ints, Matrix, stored_cells, take_columns, to_csr
from redan.core.errors import InputError
from redan.core.progress import Progress, no_progress
from redan.core.text import percent, plural
from redan.data.table import Table
from redan.models.detector import NotLowerable, Options
from redan.models.forms import DOUBLE, Lowered
from redan.models.forms.base import filled
from redan.models.load import as_detector
from redan.models.missing import as_trained, filling_unset
from redan.models.parity import checked_form
from redan.models.saved import Model
from redan.report.displayable import Displayable
from redan.report.document import Block, Document, TerminalBlock, TextTable
from redan.training.estimators import fit_estimator, library_csr
from redan.training.holdout import Holdout
from redan.training.kinds import WIDE_COLUMNS, kind_named
from redan.training.leakage import Patterns, select_columns
from redan.training.metrics import SHOWN_FAMILIES, Metrics
from redan.training.prepare import NoScaling, clip_huge_cells, fill_values, informative_columns
from redan.training.splits import Split, SplitMethod, labels_of

# Training rows on which a model is compared with its library, before edits of them.
CHECKED_ROWS = 2_000
# Libraries are far quicker on a wide 0/1 table as a sparse matrix, if at most this share of its cells are 1.
SPARSE_DENSITY = 0.1


@dataclass(frozen=True, repr=False)
class Trained(Displayable):
    """A model, and how it did on held-out rows."""

    model: Model
    # Of the model fitted on `split.train`, on the rows `split.test`.
    metrics: Metrics
    split: Split
    # The columns that the model does not read, each with the reason.
    left_out: dict[str, str]
    # Sentences for the user about the data, the columns and the split.
    notes: tuple[str, ...]
    # Detection and false positives with repeats and weights counted, if any row has them.
    as_they_occur: tuple[float, float] | None = None
    # Detection by family, counted likewise, if there are several.
    families: dict[str, float] = field(default_factory=dict)

    def document(self) -> Document:
        rows = plural(len(self.split.train), "row")
        features = plural(self.model.n_features_in_, "feature")
        verdict = f"{self.model.description}: trained on {rows} of {features}. Held out:"
        more: list[Block] = []
        if self.as_they_occur:
            detected, alarms = map(percent, self.as_they_occur)
            more.append(f"As the rows occur: detection {detected}, false positives {alarms}.")
        if self.families:
            worst = sorted(self.families.items(), key=lambda item: item[1])[:SHOWN_FAMILIES]
            caption = f"The least detected of {len(self.families):,} held-out families, as the rows occur."
            more.append(TextTable(("family", "detected"), [(name, percent(f)) for name, f in worst], caption))
        lead: list[Block] = [self.metrics.table(), *more, *self.notes]
        terminal: list[TerminalBlock] = [[verdict, self.metrics.table(headed=False)], *more]
        return Document("Training", verdict, lead, terminal=terminal)


def train(
    table: Table | Holdout,
    kind: str,
    *,
    refit: bool = True,
    share: float = 0.25,
    by: SplitMethod = "auto",
    drop: Patterns = (),
    keep: Patterns = (),
    seed: int = 0,
    jobs: int = 1,
    progress: Progress = no_progress,
) -> Trained:
    """Fit a detector without the columns that give the label away, and judge it on held-out rows.

    `share` of each class is held out, in the way `by`. With `refit`, the model is then fitted again on all
    rows. The other arguments are those of `redan.api.train`.
    """
    holdout = table if isinstance(table, Holdout) else Holdout.of(table)
    table = as_trained(holdout.table)
    selection = select_columns(table, drop, keep)
    # Columns without names are known by position, so those that are left out stay in place, as zeros.
    as_zeros = bool(selection.left_out) and not table.named
    usable = selection.table.keep(table.names) if as_zeros else selection.table
    parts = holdout.split(usable, share, seed, by)
    if refit and (row_limit := kind_named(kind).row_limit):
        row_limit.check(len(table), table.source)

    def fit_rows(rows: Ints) -> Model:
        whole = len(rows) == len(table)
        weights = holdout.weights[rows]
        model = fit(usable if whole else usable.take(rows), kind, seed=seed, jobs=jobs, weights=weights)
        return model.fitted_on(table if whole else table.take(rows)) if as_zeros else model

    fits = 2 if refit else 1
    progress("Training", 0, fits)
    model = fit_rows(parts.train)
    y, scores = labels_of(table)[parts.test], model.lowered.score(usable.X[parts.test])
    flagged = (scores > model.threshold).astype(float)
    traffic = holdout.traffic(usable.X, parts.held)[1]
    detected, alarms = (
        float(np.average(flagged, weights=traffic.weights * (y == label))) for label in (1, 0)
    )
    shares = zip(traffic.families, traffic.family_shares(flagged).tolist(), strict=True)
    trained = Trained(
        model=model,
        metrics=Metrics.of(y, scores, model.threshold),
        split=parts,
        left_out=selection.left_out,
        notes=(*selection.notes, *parts.notes),
        as_they_occur=None if traffic.is_even else (detected, alarms),
        families={name: f for name, f in shares if not np.isnan(f)} if holdout.has_families else {},
    )
    progress("Training", 1, fits)
    if refit:
        trained = replace(trained, model=fit_rows(np.flatnonzero(holdout.weights)))
        progress("Training", 2, fits)
    return trained


def fit(
    table: Table,
    kind: str,
    settings: Mapping[str, object] | None = None,
    *,
    seed: int = 0,
    jobs: int = 1,
    fill: Floats | None = None,
    weights: Floats | None = None,
) -> Model:
    """Fit a detector on every row and column.

    `fit(table, model.recipe["kind"], model.recipe["settings"])` builds a model like `model`.

    Args:
        table: Labelled rows, in memory.
        kind: A key of `redan.training.kinds.KINDS`.
        settings: Parameters of the library's classifier, over those of the kind.
        seed: Decides the model.
        jobs: The threads that the library may use.
        fill: What stands for a missing cell in each column. By default it is worked out from the rows.
        weights: How much each row counts. By default, all the same.
    """
    recipe = kind_named(kind)
    settings = {**recipe.settings, **(settings or {})}
    table = as_trained(table)
    y = labels_of(table)
    width = len(table.names)
    zero_one = table.zero_one
    if recipe.binary_only and not zero_one.all():
        raise InputError(
            f"The {kind} kind reads 0/1 features, and {table.names[zero_one.argmin()]!r} of {table.source} "
            "holds other numbers. Choose another kind."
        )
    if recipe.row_limit is not None:
        recipe.row_limit.check(len(y), table.source)

    as_sparse = sparse.issparse(table.X) or (
        width >= WIDE_COLUMNS and zero_one.all() and (table.X != 0).mean() < SPARSE_DENSITY
    )
    if fill is None:
        fill = fill_values(table.X, zero_one, apart=recipe.scaling is None)
    X = clip_huge_cells(filled(to_csr(table.X, table.X.dtype) if as_sparse else table.X, fill))
    kept = informative_columns(X, recipe.min_nonzero if width >= WIDE_COLUMNS else 1)
    if not len(kept):
        raise InputError(f"{table.source} has no feature that tells rows apart. Check its columns.")
    scaling = (recipe.scaling or NoScaling.of)(take_columns(X, kept), zero_one[kept])

    def prepared(rows: Matrix, dtype: DTypeLike = np.float64) -> Matrix:
        """Raw rows as the library's classifier takes them."""
        rows = scaling(take_columns(filled(rows, fill), kept))
        return library_csr(rows, dtype) if as_sparse else rows.astype(dtype, copy=False)

    binary = bool(zero_one[kept].all())
    rows = prepared(X, np.float32 if binary else np.float64)
    if recipe.clip is not None and not binary:
        rows = rows.copy()
        np.clip(stored_cells(rows), -recipe.clip, recipe.clip, out=stored_cells(rows))
    estimator = fit_estimator(recipe.build(rows, binary, settings, seed, jobs), rows, y, weights)
    del rows

    # XGBoost reads what a sparse matrix leaves out as missing. The form keeps that reading on any rows.
    inner = as_detector(estimator, Options(zeros="missing" if as_sparse else "value", jobs=jobs))

    def convert() -> Lowered:
        """The classifier with its preparation folded in, so that it reads raw rows."""
        lowered = recipe.restate(inner.lower())
        return Lowered(scaling.fold(lowered.form).remap(kept, width), lowered.link, fill)

    library = replace(inner, score=lambda rows: inner.score(prepared(rows)), lower=convert)
    sample = X[np.random.default_rng(seed).permutation(len(y))[:CHECKED_ROWS]]
    try:
        lowered = in_double(checked_form(library, sample, library.score(sample), np.ones(width, bool), seed))
    except NotLowerable as reason:
        raise InputError(
            f"Cannot save the {kind} model of {table.source}: {reason}. Try another kind."
        ) from None
    return Model(
        lowered=filling_unset(lowered, table.names) if table.layout == "zeek" else lowered,
        names=table.names if table.named else None,
        threshold=0.5 if inner.probability else 0.0,
        description=inner.description,
        recipe={"kind": kind, "settings": settings, "seed": seed, "rows": len(y)},
        probability=inner.probability,
    ).fitted_on(table)


def in_double(lowered: Lowered) -> Lowered:
    """The form without the allowance for its library's float32: from here on it is the model itself."""
    form = lowered.form
    exact = {"precision": DOUBLE, "extra_slack": 0.0}
    if is_dataclass(form) and not isinstance(form, type):
        form = replace(form, **{each.name: exact[each.name] for each in fields(form) if each.name in exact})
    return replace(lowered, form=form, link=replace(lowered.link, error=16 * DOUBLE))
