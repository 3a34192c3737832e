"""A model's parameters as its own library holds them, so that its owner can replay a bit flip.

Each adapter fills `Detector.parameters`. Nothing here is trusted: `redan.faults` uses these arrays only once
they reproduce the model's margins.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from redan.core.arrays import Floats, Matrix
from redan.models.forms import Lowered
from redan.models.trees import Nodes


@dataclass(frozen=True)
class StoredTrees:
    """Trees whose margin is `bias` plus the sum of their leaves, times `gain`, over `divisor`."""

    nodes: Nodes
    gain: float = 1.0
    divisor: int = 1
    bias: float = 0.0
    ties_go_right: bool = False
    casts_to_float32: bool = False
    zeros_missing: bool = False
    # Whether a tree numbers its leaves apart from its splits, which then come first.
    leaves_apart: bool = False

    def either_sign(self) -> list["StoredTrees"]:
        """These trees and their negative, which is the margin where the first class is the malicious one."""
        return [self, replace(self, gain=-self.gain)]


class FinalStep(NamedTuple):
    """The estimator inside a pipeline or another wrapper, with the rows and column names that reach it."""

    estimator: object
    X: Matrix
    names: Sequence[str] | None
    # Whether the earlier steps hand it a sparse matrix.
    is_sparse: bool


@dataclass(frozen=True, kw_only=True)
class LibraryParameters:
    # The model's arrays, under the names that its library gives them.
    arrays: Callable[[], Mapping[str, Floats]] = dict
    # The readings of its trees, of which one should give the margin.
    trees: Callable[[], Sequence[StoredTrees]] = list
    # In place of `Detector.lower`, where that would multiply stored matrices together.
    lower: Callable[[], Lowered] | None = None
    # Whether its trees show that some training row had a missing cell. None where nothing can show it.
    fitted_with_missing_cells: Callable[[], bool | None] = lambda: None
    # For a wrapper, from its own rows and column names.
    final_step: Callable[[Matrix, Sequence[str] | None], FinalStep] | None = None
