"""Describing edits in words, as an analyst would: "hold 2.1 s longer, send 3 more packets"."""

import re

import numpy as np

from redan.core.arrays import Matrix, cells_at
from redan.rules.edits import Proposals
from redan.rules.threat import Threat


def word(threat: Threat, column: int, old: float, new: float) -> str:
    """One change to a free column. In a phrase, {} is the amount and (s) a plural ending."""
    name = threat.names[column]
    rises = new > 0 if np.isnan(old) else new > old
    amount = _amount(1 if np.isnan(old) else abs(new - old))
    phrases = threat.phrases.get(column, ())
    # A lone phrase is for the increase, unless the column can only decrease.
    only_decreases = len(phrases) <= 1 and not threat.increase[column]
    index = 0 if rises or only_decreases else 1
    if index < len(phrases):
        return re.sub(r"\(s\)", "" if amount == "1" else "s", phrases[index]).replace("{}", amount)
    if threat.binary[column]:
        return f"{'add' if rises else 'remove'} {name}"
    return f"{'raise' if rises else 'lower'} {name} by {amount}"


def sentences(threat: Threat, X: Matrix, edits: Proposals) -> list[str]:
    """What the attacker does in each candidate, whose rows are those of `X`. Derived columns go unsaid."""
    owner = edits.owner
    old = cells_at(X, edits.row[owner], edits.column)
    parts: list[list[str]] = [[] for _ in edits.row]
    for k in np.flatnonzero(threat.free[edits.column]):
        parts[owner[k]].append(word(threat, int(edits.column[k]), old[k], edits.value[k]))
    return [", ".join(part) for part in parts]


def _amount(change: float) -> str:
    """Six digits, which hides the rounding of a subtraction; whole numbers in full."""
    if change >= 1e5:
        return f"{np.ceil(change):,.0f}" if change < 1e15 else f"{change:.6g}"
    return np.format_float_positional(change, 6, fractional=False, trim="-")
