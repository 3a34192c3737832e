"""Edits whose consequences the record does not settle: an evasion must not depend on a lucky value."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from redan.core.arrays import Floats, Matrix
from redan.rules.edits import Applied, Proposals, apply
from redan.rules.expressions import Luck
from redan.rules.threat import Threat

DRAWS = 32


def worst_scores(
    threat: Threat, X: Matrix, proposals: Proposals, score: Callable[[Matrix], Floats], draws: int = DRAWS
) -> tuple[Applied, Floats]:
    """The edits with every range at its middle, and each one's highest score; NaN if invalid or unscorable.

    Ranges are also tried all low, all high, and at `draws` - 2 mixtures of corners and inner points, which
    are the same for every edit. An edit is valid only if it is in all of them.
    """
    middle = apply(threat, X, proposals)
    worst = _scores(middle, score)
    rng = np.random.default_rng(0)
    lucks: list[Luck] = [lambda: 0.0, lambda: 1.0, lambda: float(rng.integers(2)), rng.random]
    for draw in range(draws if threat.ranged else 0):
        luck = lucks[draw if draw < 2 else 2 + (draw % 4 == 3)]
        other = apply(threat, X, proposals, luck)
        worst = np.maximum(worst, _scores(other, score))
        middle = replace(middle, valid=middle.valid & other.valid)
    return middle, worst


def _scores(applied: Applied, score: Callable[[Matrix], Floats]) -> Floats:
    scores = np.full(len(applied.valid), np.nan)
    if applied.valid.any():
        scores[applied.valid] = score(
            applied.X if applied.valid.all() else applied.X[np.flatnonzero(applied.valid)]
        )
    return scores
