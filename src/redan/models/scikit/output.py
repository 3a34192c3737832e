"""Which of a classifier's answers is to be lowered."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from redan.core.arrays import Bools, Floats
from redan.models.detector import Options


@dataclass(frozen=True, kw_only=True)
class OutputSpec:
    # For each class, whether it is malicious.
    flagged: Bools
    # The malicious classes' total probability, or else the decision value, signed to rise towards them.
    probability: bool
    # In place of that total, the model's top-class score (see `redan.models.classes`).
    top_class: bool = False
    # In place of that total, `probabilities @ signs`: the lead of one class over another.
    signs: Floats | None = None
    options: Options

    @property
    def class_weights(self) -> Floats:
        """What each class's probability is multiplied by."""
        return self.flagged.astype(np.float64) if self.signs is None else self.signs

    def with_probability(self, probability: bool) -> Self:
        return replace(self, probability=probability)
