"""What a search is asked, and what it answers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np

from redan.core.arrays import Floats, Ints, Matrix
from redan.models.forms import Lowered
from redan.rules.threat import Threat


@dataclass(frozen=True)
class Problem:
    threat: Threat
    # The model's own scores, over the threat's columns.
    score: Callable[[Matrix], Floats]
    # The same model as arrays, if it has a form that passed the parity check.
    lowered: Lowered | None
    threshold: float
    budget: float
    # Multiplies the work that a row may take. Work is counted in steps, never in time.
    effort: float = 1.0
    seed: int = 0


@dataclass(frozen=True)
class Proposals:
    """Candidate evasions, any number for each row. Only the referee can accept one.

    Candidate i belongs to row `row[i]` of the batch, and sets `column[k]` to `value[k]` for k in
    range(start[i], start[i + 1]). It lists free columns only: the referee derives the others.
    """

    row: Ints
    start: Ints
    column: Ints
    value: Floats

    @classmethod
    def none(cls) -> Self:
        return cls(np.empty(0, np.int64), np.zeros(1, np.int64), np.empty(0, np.int64), np.empty(0))

    @classmethod
    def joined(cls, *parts: "Proposals") -> Self:
        sizes = np.concatenate([[0], *(np.diff(part.start) for part in parts)])
        row, column, value = (
            np.concatenate([getattr(part, name) for part in parts]) for name in ("row", "column", "value")
        )
        return cls(row, np.cumsum(sizes), column, value)

    @property
    def owner(self) -> Ints:
        """The candidate that each entry of `column` and `value` belongs to."""
        return np.repeat(np.arange(len(self.row)), np.diff(self.start))


@dataclass(frozen=True)
class Findings:
    # For each row, a finite cost below which no valid evasion exists.
    lower: Floats
    proposals: Proposals


class Search(Protocol):
    """Built once from a Problem, then called on batches of flagged rows, from several threads at once.

    A row's findings depend on that row and the problem alone, never on the rest of its batch.
    """

    # Shown as `attack` in the results.
    name: str
    # Rows a call, enough to hide the call's overhead.
    batch: int

    def __call__(self, X: Matrix) -> Findings: ...
