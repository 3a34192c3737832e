"""The check that stands between a converted model and any proof about it."""

from collections.abc import Iterator

import numpy as np

from redan.core.arrays import Bools, Floats, Matrix, cells_at, with_cells, zero_one
from redan.core.errors import InputError
from redan.models.detector import Detector, NotLowerable
from redan.models.forms import Blend, Forest, Form, Lowered

PROBES = 256
_MOST_EDITS = 12


def checked(detector: Detector, X: Matrix, scores: Floats, editable: Bools, seed: int = 0) -> Lowered:
    """The lowered model, once it agrees with its library on these rows and on random edits of them.

    `scores` are the library's for `X`, and `editable` marks the columns that an attacker may change.
    """
    try:
        lowered = detector.lower()
    except InputError:
        raise
    except ValueError as error:
        raise NotLowerable(f"its conversion failed: {error}") from error
    if lowered.form.width != X.shape[1]:
        raise NotLowerable(f"its conversion reads {lowered.form.width:,} columns, not {X.shape[1]:,}")
    compare(lowered, X, scores, "audited")
    if X.shape[0] and editable.any():
        edited = _edit(lowered.form, X, editable, np.random.default_rng(seed))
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
    members = [member.form for member in form.members] if isinstance(form, Blend) else [form]
    return (member for member in members if isinstance(member, Forest))


def _edit(form: Form, X: Matrix, editable: Bools, rng: np.random.Generator) -> Matrix:
    """Rows of `X` with a few cells changed: 0/1 cells flipped, others moved onto or beside a split."""
    rows = X[rng.integers(X.shape[0], size=PROBES)]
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

    old = cells_at(rows, row, column)
    new = (old == 0).astype(X.dtype)
    if X.dtype.kind == "f":
        new = np.where(zero_one(X)[column], new, _moved(old, cut, X.dtype, rng))
    return with_cells(rows, row, column, new)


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
