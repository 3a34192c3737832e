"""What the bit search needs of a model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np

from redan.core.arrays import Floats, Ints

Role = Literal["weights", "leaves", "thresholds", "transitions", "emissions"]


@dataclass(frozen=True)
class Tensor:
    """Parameters that are stored, and quantised, together. A flip's index counts them in C order."""

    name: str
    values: Floats
    role: Role = "weights"


@dataclass(frozen=True)
class Pass:
    """One plain evaluation on every row, with whatever its engine keeps of the way there."""

    values: Sequence[Floats]
    margin: Floats
    kept: Any = None


@dataclass(frozen=True)
class Changes:
    """A tensor's parameters by candidates: each new value, and its distance from the old one.

    Equal distances are equal to the last bit, so that engines can share work between them. A distance of 0
    marks a candidate that need not be looked at.
    """

    new: Floats
    step: Floats


@dataclass(frozen=True)
class Stakes:
    # A row is flagged when its margin is above its cut.
    cut: Floats
    # What to add to a candidate's total if it turns the row's verdict; 0 for a row that does not count.
    worth: Ints
    # How much the search would like each row's margin to rise. It only breaks ties, and is mostly 0.
    pull: Floats
    # The damage that candidates with these totals do.
    damage: Callable[[Ints], Ints]


@dataclass(frozen=True)
class Effects:
    """Parameters by candidates, as in `Changes`."""

    # The total worth of the rows whose verdict turns.
    turned: Ints
    # An estimate of the sum of pull * change of margin.
    drift: Floats

    @classmethod
    def none(cls, changes: Changes) -> "Effects":
        return cls(np.zeros(changes.step.shape, np.int64), np.zeros(changes.step.shape))


class Engine(Protocol):
    """A model joined to its rows."""

    @property
    def tensors(self) -> Sequence[Tensor]: ...

    def run(self, values: Sequence[Floats], near: Pass | None = None) -> Pass:
        """Evaluate plainly. Work of `near` is reused only where it rests on the very same arrays."""

    def scan(self, now: Pass, at: int, changes: Changes, stakes: Stakes) -> Effects:
        """The effect of each candidate for tensor `at`, taken alone."""

    def place(self, at: int, index: int) -> dict[str, int]:
        """Where a parameter stands in the model. The key "feature" is the column that it reads."""


def shared(values: Sequence[Floats], near: Pass | None) -> list[bool]:
    """For each tensor, whether `near` was run on this very array."""
    return [near is not None and own is near.values[at] for at, own in enumerate(values)]
