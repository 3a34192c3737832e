"""The check that stands between a converted model and any proof about it."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from redan.core.arrays import Bools, Floats, Matrix, cells_at, with_cells, zero_one
from redan.core.errors import InputError
from redan.core.spool import join_rows
from redan.models.detector import Detector, NotLowerable
from redan.models.forms import Forest, Form, Lowered
from redan.models.forms.composite import simple_forms

PROBES = 256
_MOST_EDITS = 12


def checked(detector: Detector, X: Matrix, scores: Floats, editable: Bools, seed: int = 0) -> Lowered:
    """The lowered model, once it agrees with its library on these rows and on random edits of them.

    `scores` are the library's for `X`, and `editable` marks the columns that an attacker may change.
    """
    return checked_in_chunks(detector, lambda: [(X, scores)], editable, seed)


def checked_in_chunks(
    detector: Detector, chunks: Callable[[], Iterable[tuple[Matrix, Floats]]], editable: Bools, seed: int
) -> Lowered:
    """As `checked`, for rows and scores that come in chunks. How they are cut changes no probe."""
    try:
        lowered = detector.lower()
    except InputError:
        raise
    except ValueError as error:
        raise NotLowerable(f"its conversion failed: {error}") from error
    if lowered.form.width != len(editable):
        raise NotLowerable(f"its conversion reads {lowered.form.width:,} columns, not {len(editable):,}")
    count, plain = 0, np.ones(len(editable), bool)
    for X, scores in chunks():
        compare(lowered, X, scores, "audited")
        count, plain = count + len(scores), plain & zero_one(X)
    if count and editable.any():
        rng = np.random.default_rng(seed)
        wanted, back = np.unique(rng.integers(count, size=PROBES), return_inverse=True)
        parts = []
        for X, scores in chunks():
            parts.append(X[wanted[(wanted >= 0) & (wanted < len(scores))]])
            wanted = wanted - len(scores)
        edited = _edit(lowered.form, join_rows(parts)[back], plain, editable, rng)
        compare(lowered, edited, detector.score(edited), "edited")
    return lowered


def compare(lowered: Lowered, X: Matrix, scores: Floats, kind: str) -> None:
    # A comparison with NaN is false, which passes over rows that either side cannot score.
    low, high = lowered.score_range(X)
    wrong = np.flatnonzero((scores < low) | (scores > high))
    if len(wrong):
        row = wrong[0]
        raise NotLowerable(
            f"its conversion disagrees with its own library on {len(wrong):,} of {len(scores):,} {kind} rows "
            f"({lowered.score(X[[row]])[0]:.9g} against {scores[row]:.9g})"
        )


def _forests(form: Form) -> Iterator[Forest]:
    return (member for member in simple_forms(form) if isinstance(member, Forest))


def _edit(form: Form, X: Matrix, plain: Bools, editable: Bools, rng: np.random.Generator) -> Matrix:
    """`X` with a few cells a row changed: `plain` cells flipped, others moved onto or beside a split."""
    row = np.repeat(np.arange(PROBES), rng.integers(1, _MOST_EDITS + 1, PROBES))
    column = rng.choice(np.flatnonzero(editable), len(row))
    cut = np.full(len(row), np.nan)
    splits = [(forest.feature, forest.threshold) for forest in _forests(form)]
    if splits:
        feature, threshold = map(np.concatenate, zip(*splits, strict=True))
        usable = np.flatnonzero((feature >= 0) & editable[feature] & (np.abs(threshold) < 1e38))
        if len(usable):
            # One edit in eight stays anywhere, to catch a column that the conversion has lost.
            aimed = rng.random(len(row)) < 7 / 8
            node = rng.choice(usable, aimed.sum())
            column[aimed], cut[aimed] = feature[node], threshold[node]
    once = np.unique(row * X.shape[1] + column, return_index=True)[1]
    row, column, cut = row[once], column[once], cut[once]

    old = cells_at(X, row, column)
    new = (old == 0).astype(X.dtype)
    if X.dtype.kind == "f":
        new = np.where(plain[column], new, _moved(old, cut, X.dtype, rng))
    return with_cells(X, row, column, new)


def _moved(old: Floats, cut: Floats, dtype: np.dtype, rng: np.random.Generator) -> Floats:
    """Values on each cut or a step beside it, in both precisions; without a cut, near the old value."""
    old = np.clip(np.nan_to_num(old), -1e30, 1e30)
    on = np.where(np.isnan(cut), old * rng.uniform(0.5, 2, len(old)) + rng.random(len(old)), cut)
    choices = [
        near
        for value in (on.astype(dtype), on.astype(np.float32))
        for near in (value, np.nextafter(value, np.inf), np.nextafter(value, -np.inf))
    ]
    return np.array(choices, dtype)[rng.integers(len(choices), size=len(on)), np.arange(len(on))]
