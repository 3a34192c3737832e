"""The parity check: a lowered form must agree with its library before any proof rests on it.

It is a differential test, on the audited rows and on seeded edits that aim at the trees' thresholds.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from redan.core.arrays import (
    Bools,
    Floats,
    Ints,
    Matrix,
    cells_at,
    stored_cells,
    take_columns,
    with_cells,
    zero_one,
)
from redan.core.errors import InputError
from redan.core.spool import join_rows
from redan.models.codes import last_codes
from redan.models.detector import Detector, NotLowerable
from redan.models.forms import Dense, Forest, Form, Linear, Lowered
from redan.models.forms.composite import map_forms, simple_forms

# The edited rows, and the most cells that change in each.
PROBES = 256
_MOST_EDITS = 12
# The other edits land anywhere, to catch a column that the conversion has lost.
_AIMED_SHARE = 7 / 8


def checked_form(detector: Detector, X: Matrix, scores: Floats, editable: Bools, seed: int = 0) -> Lowered:
    """The lowered model, once it agrees with its library on these rows and on random edits of them.

    `scores` are the library's for `X`, and `editable` marks the columns that an attacker may change.
    """
    return checked_in_chunks(detector, lambda: [(X, scores)], editable, seed)


def checked_in_chunks(
    detector: Detector, chunks: Callable[[], Iterable[tuple[Matrix, Floats]]], editable: Bools, seed: int
) -> Lowered:
    """As `checked_form`, for rows and scores that come in chunks. How they are cut changes no probe."""
    try:
        lowered = detector.lower()
    except InputError:
        raise
    except ValueError as error:
        raise NotLowerable(f"its conversion failed: {error}") from error
    if lowered.form.width != len(editable):
        raise NotLowerable(f"its conversion reads {lowered.form.width:,} columns, not {len(editable):,}")
    count = 0
    is_binary = np.ones(len(editable), bool)
    for X, scores in chunks():
        compare(lowered, X, scores, "audited")
        count += len(scores)
        is_binary &= zero_one(X)
    if count and editable.any():
        rng = np.random.default_rng(seed)
        wanted, row_of_probe = np.unique(rng.integers(count, size=PROBES), return_inverse=True)
        parts = []
        for X, scores in chunks():
            parts.append(X[wanted[(wanted >= 0) & (wanted < len(scores))]])
            wanted = wanted - len(scores)
        edited = _mutate(lowered.form, join_rows(parts)[row_of_probe], is_binary, editable, rng)
        compare(lowered, edited, detector.score(edited), "edited")
    return lowered


def compare(lowered: Lowered, X: Matrix, scores: Floats, kind: str) -> None:
    """Raise NotLowerable if a library's score is outside the form's range. `kind` names the rows.

    NaN on either side is passed over, and no proof rests on it: a row that the library cannot score is
    neither searched nor an evasion, and the referee drops the bound of a row that is `unscorable`.
    """
    low, high = _score_range(lowered, X)
    wrong = np.flatnonzero((scores < low) | (scores > high))
    if len(wrong):
        row = wrong[0]
        raise NotLowerable(
            f"its conversion disagrees with its own library on {len(wrong):,} of {len(scores):,} {kind} rows "
            f"({lowered.score(X[[row]])[0]:.9g} against {scores[row]:.9g})"
        )


def unscorable(lowered: Lowered, X: Matrix) -> Bools:
    """The rows whose missing or infinite cells leave the form no margin, so that it cannot be checked."""
    found = np.zeros(X.shape[0], bool)
    if X.dtype.kind == "f" and not np.isfinite(stored_cells(X)).all():
        with np.errstate(invalid="ignore", over="ignore"):
            rows = np.flatnonzero(~np.isfinite(X @ np.ones(X.shape[1])))
        found[rows] = np.isnan(_score_range(lowered, X[rows])).any(axis=0)
    return found


def _score_range(lowered: Lowered, X: Matrix) -> tuple[Floats, Floats]:
    low, high = lowered.score_range(X)
    if len(unchecked := np.flatnonzero(np.isnan(low + high))):
        skipping = replace(lowered, form=map_forms(_skipping_unread, lowered.form))
        low[unchecked], high[unchecked] = skipping.score_range(X[unchecked])
    return low, high


@dataclass(frozen=True)
class _OnReadColumns:
    """A sum as the searches see it: NaN or infinity in a column of weight 0 does not spoil its margin."""

    form: Form
    source: Ints

    @property
    def width(self) -> int:
        return self.form.width

    def margin(self, X: Matrix) -> Floats:
        return self.form.margin(take_columns(X, self.source))

    def slack(self, X: Matrix, flips: int = 0) -> Floats:
        return self.form.slack(take_columns(X, self.source), flips)


def _skipping_unread(form: Form) -> Form:
    if not isinstance(form, Linear | Dense):
        return form
    is_read = (form.layer if isinstance(form, Linear) else form.layers[0]).sizes.any(axis=1)
    return cast(Form, _OnReadColumns(form, np.where(is_read, np.arange(form.width), -1)))


def _mutate(form: Form, X: Matrix, is_binary: Bools, editable: Bools, rng: np.random.Generator) -> Matrix:
    """`X` with a few cells a row changed: 0/1 cells flipped, and others moved onto or beside a split."""
    row = np.repeat(np.arange(PROBES), rng.integers(1, _MOST_EDITS + 1, PROBES))
    column = rng.choice(np.flatnonzero(editable), len(row))
    cut = np.full(len(row), np.nan)
    splits = [(part.feature, part.threshold) for part in simple_forms(form) if isinstance(part, Forest)]
    if splits:
        feature, threshold = map(np.concatenate, zip(*splits, strict=True))
        usable = np.flatnonzero((feature >= 0) & editable[feature] & (np.abs(threshold) < 1e38))
        if len(usable):
            aimed = rng.random(len(row)) < _AIMED_SHARE
            node = rng.choice(usable, aimed.sum())
            column[aimed], cut[aimed] = feature[node], threshold[node]
    distinct = np.unique(row * X.shape[1] + column, return_index=True)[1]
    row, column, cut = row[distinct], column[distinct], cut[distinct]

    old = cells_at(X, row, column)
    new = (old == 0).astype(X.dtype)
    if X.dtype.kind == "f":
        new = np.where(is_binary[column], new, _values_near(old, cut, X.dtype, rng))
        new = np.where(last_codes(form)[column] >= 0, np.round(np.abs(new)), new)
    return with_cells(X, row, column, new)


def _values_near(old: Floats, cut: Floats, dtype: np.dtype, rng: np.random.Generator) -> Floats:
    """Values on each cut or a step beside it, in both precisions; without a cut, near the old value."""
    old = np.clip(np.nan_to_num(old), -1e30, 1e30)
    on = np.where(np.isnan(cut), old * rng.uniform(0.5, 2, len(old)) + rng.random(len(old)), cut)
    choices = [
        near
        for value in (on.astype(dtype), on.astype(np.float32))
        for near in (value, np.nextafter(value, np.inf), np.nextafter(value, -np.inf))
    ]
    return np.array(choices, dtype)[rng.integers(len(choices), size=len(on)), np.arange(len(on))]
