"""What a search is asked, and what it answers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from redan.core.arrays import Floats, Matrix
from redan.models.forms import Lowered
from redan.rules.edits import Proposals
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
    # Whether the runner may size batches by the clock. Not for a search that steers by the model's own
    # scores, since a library may round a row differently in another batch.
    elastic: bool

    def __call__(self, X: Matrix) -> Findings: ...
