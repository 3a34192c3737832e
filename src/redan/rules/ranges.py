"""Edits whose consequences the record does not settle: an evasion must not depend on a lucky value."""

from collections.abc import Callable
from dataclasses import replace
from itertools import count

import numpy as np

from redan.core.arrays import Floats, Matrix, blocks
from redan.rules.edits import Applied, Proposals, apply
from redan.rules.threat import Threat

DRAWS = 32


def worst_scores(
    threat: Threat, X: Matrix, proposals: Proposals, score: Callable[[Matrix], Floats], draws: int = DRAWS
) -> tuple[Applied, Floats]:
    """The edits with every range at its middle, and each one's highest score; NaN if invalid or unscorable.

    Ranges are also tried all low, all high, and at `draws` - 2 mixtures of corners and inner points, which
    are the same for every edit. An edit is valid only if it is in all of them.
    """
    asked = count()
    middle = apply(threat, X, proposals, lambda: 0.5 + 0 * next(asked))
    worst, valid, edits = _scores(middle, score), middle.valid, len(proposals.row)
    if not threat.ranged or not edits:
        return middle, worst
    shares = _shares(draws, next(asked))
    # The formulas cost as much for one row as for a thousand, so several draws go through them together.
    for block in blocks(draws, 4 * edits * X.shape[1]):
        together = len(shares[block])
        luck = (np.repeat(own, edits) for own in shares[block].T).__next__
        other = apply(threat, X, proposals.take(np.tile(np.arange(edits), together)), luck)
        worst = np.maximum(worst, _scores(other, score).reshape(together, edits).max(axis=0))
        valid = valid & other.valid.reshape(together, edits).all(axis=0)
    return replace(middle, valid=valid), worst


def _shares(draws: int, ranges: int) -> Floats:
    """Where each range falls in each draw."""
    rng, shares = np.random.default_rng(0), np.empty((draws, ranges))
    for draw in range(draws):
        shares[draw] = (
            draw if draw < 2 else rng.random(ranges) if draw % 4 == 3 else rng.integers(2, size=ranges)
        )
    return shares


def _scores(applied: Applied, score: Callable[[Matrix], Floats]) -> Floats:
    scores = np.full(len(applied.valid), np.nan)
    if applied.valid.any():
        scores[applied.valid] = score(
            applied.X if applied.valid.all() else applied.X[np.flatnonzero(applied.valid)]
        )
    return scores
