"""The interface between the bit search and a model. A candidate is one bit of one parameter, flipped."""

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
class ForwardPass:
    """The model evaluated on every row with these tensors. `cache` holds its engine's intermediate values."""

    values: Sequence[Floats]
    margin: Floats
    cache: Any = None


@dataclass(frozen=True)
class Changes:
    """Parameters by bits: each candidate's new value, and its step from the old one.

    Equal steps are equal to the last bit, so that engines can share work. A step of 0 needs no evaluation.
    """

    new: Floats
    step: Floats


@dataclass(frozen=True)
class Objective:
    """What the search wants of each row: exactly, by its verdict, and smoothly, by its margin."""

    # A row is flagged when its margin is above its cutoff.
    cutoff: Floats
    # What a candidate earns if it changes the row's verdict. 0 for a row that does not count.
    payoff: Ints
    # The gradient, by each row's margin, of a smooth stand-in for the damage. It is mostly 0.
    grad: Floats
    # From candidates' total payoffs to the damage that they do.
    damage: Callable[[Ints], Ints]


@dataclass(frozen=True)
class Effects:
    """Parameters by bits: each candidate's total payoff, and an estimate of grad @ its change of margins."""

    totals: Ints
    soft_gain: Floats

    @classmethod
    def none(cls, changes: Changes) -> "Effects":
        return cls(np.zeros(changes.step.shape, np.int64), np.zeros(changes.step.shape))


class FaultEngine(Protocol):
    """A model bound to its rows. A `tensor_id` is a position in `tensors`."""

    @property
    def tensors(self) -> Sequence[Tensor]: ...

    def run(self, values: Sequence[Floats], previous: ForwardPass | None = None) -> ForwardPass:
        """Evaluate the model. Work of `previous` is reused only where it rests on the very same arrays."""

    def scan(self, forward: ForwardPass, tensor_id: int, changes: Changes, objective: Objective) -> Effects:
        """The effect of each of a tensor's candidates, taken alone."""

    def place(self, tensor_id: int, index: int) -> dict[str, int]:
        """Where a parameter stands in the model. The key "feature" is the column that it reads."""


def unchanged_tensors(values: Sequence[Floats], previous: ForwardPass | None) -> list[bool]:
    """For each tensor, whether `previous` was run on this very array."""
    return [previous is not None and array is previous.values[k] for k, array in enumerate(values)]
