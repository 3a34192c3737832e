"""What an audit's bounds do not cover, in sentences for the user."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from redan.core.arrays import Floats, Matrix
from redan.core.errors import listing
from redan.data import Table, indicator
from redan.rules.threat import Threat


@dataclass
class NanTrackingScorer:
    """A model's scores, with a note for the user once one of them has been NaN."""

    score: Callable[[Matrix], Floats]
    notes: tuple[str, ...] = ()

    def __call__(self, X: Matrix) -> Floats:
        scores = self.score(X)
        if np.isnan(scores).any():
            self.note()
        return scores

    def note(self) -> None:
        self.notes = (
            "The model gives no score (NaN) for some edited rows, as after a root or logarithm of a "
            "negative number, or an unknown category. These do not count as evasions: make sure that "
            "your system flags such rows.",
        )


def text_notes(table: Table, threat: Threat) -> list[str]:
    """A proof about a text column holds for the values that were tried, and for no new one."""
    free = threat.free
    return [
        f"The text column {column!r} may change only to a value known from the data or the model: "
        f"{listing(values)}."
        for column, values in table.categories.items()
        if any(free[table.position[indicator(column, value)]] for value in values)
    ]
