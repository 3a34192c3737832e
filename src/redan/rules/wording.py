"""Describing proposals in the words of their rules."""

import numpy as np

from redan.core.arrays import Matrix, cells_at
from redan.core.phrases import change_in_words
from redan.rules.edits import Proposals
from redan.rules.threat import Threat


def word(threat: Threat, column: int, old: float, new: float) -> str:
    """One change to a free column."""
    return change_in_words(
        threat.names[column],
        old,
        new,
        binary=threat.binary[column],
        phrases=threat.phrases.get(column, ()),
        only_falls=not threat.increase[column],
    )


def sentences(threat: Threat, X: Matrix, edits: Proposals) -> list[str]:
    """What the attacker does in each candidate, whose rows are those of `X`. Derived columns go unsaid."""
    owner = edits.owner
    old = cells_at(X, edits.row[owner], edits.column)
    parts: list[list[str]] = [[] for _ in edits.row]
    for k in np.flatnonzero(threat.free[edits.column]):
        parts[owner[k]].append(word(threat, int(edits.column[k]), old[k], edits.value[k]))
    return [", ".join(part) for part in parts]
