"""Scoring edits whose derived columns are ranges (`between`), which the record does not settle.

The attacker does not choose where such a column falls, so an evasion must pass wherever it does.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from redan.core.arrays import Floats, Matrix, blocks, take_columns, to_dense
from redan.rules.edits import Applied, Proposals, apply
from redan.rules.threat import Threat

# The values of its ranges at which the referee asks the model about an edit, besides their middles.
DRAWS = 32


def worst_scores(
    threat: Threat, X: Matrix, proposals: Proposals, score: Callable[[Matrix], Floats], draws: int = DRAWS
) -> tuple[Applied, Floats]:
    """The edits with every range at its middle, and each one's highest score over `draws` other values.

    An edit is valid only if it is in every draw. Its score is NaN if it is invalid, or the model gave none.
    """
    n_ranges = 0

    def counting_middle() -> float:
        nonlocal n_ranges
        n_ranges += 1
        return 0.5

    middle = apply(threat, X, proposals, counting_middle)
    worst = _scores(middle, score)
    valid = middle.valid
    n_edits = len(proposals.row)
    if not threat.ranged or not n_edits:
        return middle, worst
    shares = _shares(draws, n_ranges)
    derived = np.flatnonzero(~threat.free & ~threat.frozen)
    at_middle = to_dense(take_columns(middle.X, derived))
    # The formulas cost as much for one row as for a thousand, so several draws go through them together.
    for block in blocks(draws, 4 * n_edits * X.shape[1]):
        n_draws = len(shares[block])
        by_range = (np.repeat(own, n_edits) for own in shares[block].T)
        drawn = apply(threat, X, proposals.take(np.tile(np.arange(n_edits), n_draws)), by_range.__next__)
        # Most edits leave most ranges empty, so that a draw gives the row that is scored already.
        cells = to_dense(take_columns(drawn.X, derived)).reshape(n_draws, n_edits, len(derived))
        is_new = (cells.view(np.int64) != at_middle.view(np.int64)).any(axis=2).ravel()
        scores = _scores(replace(drawn, valid=drawn.valid & is_new), score)
        scores[drawn.valid & ~is_new] = -np.inf
        worst = np.maximum(worst, scores.reshape(n_draws, n_edits).max(axis=0))
        valid = valid & drawn.valid.reshape(n_draws, n_edits).all(axis=0)
    return replace(middle, valid=valid), worst


def _shares(draws: int, ranges: int) -> Floats:
    """Where each range falls in each draw: all low, all high, then three corners to each inner point."""
    rng = np.random.default_rng(0)
    shares = np.empty((draws, ranges))
    for draw in range(draws):
        if draw < 2:
            shares[draw] = draw
        elif draw % 4 == 3:
            shares[draw] = rng.random(ranges)
        else:
            shares[draw] = rng.integers(2, size=ranges)
    return shares


def _scores(applied: Applied, score: Callable[[Matrix], Floats]) -> Floats:
    """The model's score for each valid edit, and NaN for the others."""
    scores = np.full(len(applied.valid), np.nan)
    if applied.valid.any():
        scores[applied.valid] = score(
            applied.X if applied.valid.all() else applied.X[np.flatnonzero(applied.valid)]
        )
    return scores
