"""From a booster's margins, one an output, to the score of the malicious classes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from redan.core.arrays import Bools, Floats
from redan.models.classes import flagged_share, softmax, sole_benign
from redan.models.detector import NotLowerable
from redan.models.forms import DOUBLE, Blend, Form, Link, Lowered, Step
from redan.models.trees import below


@dataclass(frozen=True)
class Head:
    flagged: Bools
    # The library's function of a single margin, which stands for the second of two classes.
    step: Step
    precision: float = DOUBLE
    # Whether each of several classes has a sigmoid of its own, in place of one softmax.
    one_vs_rest: bool = False

    @property
    def probability(self) -> bool:
        return self.step.kind in ("sigmoid", "above")

    def score(self, answer: Any) -> Floats:
        """The score, from the library's answer: one column a class, or one column in all."""
        answer = answer.reshape(len(answer), -1)
        if answer.shape[1] > 1:
            return flagged_share(answer, self.flagged)
        return np.array(answer[:, 0] if self.flagged[1] else self.probability - answer[:, 0], np.float64)

    def lower(self, outputs: int, form: Callable[[Floats], Form]) -> Lowered:
        """`form` gives the sum of the model's margins, each multiplied by -1, 0 or 1."""
        link = Link((self.step,), 16 * self.precision)
        if outputs > 1 and self.one_vs_rest:
            members = tuple(Lowered(form(row), link) for row in np.eye(outputs)[self.flagged])
            return members[0] if len(members) == 1 else Lowered(Blend(members, np.ones(len(members))))
        if outputs > 1:
            signs = np.eye(outputs) - np.eye(1, outputs, sole_benign(self.flagged))
            return softmax([form(row) for row in signs[self.flagged]], self.precision)
        step = self.step
        if not self.flagged[1]:
            if step.kind not in ("sigmoid", "affine", "above"):
                raise NotLowerable("its score falls as rows grow more malicious")
            step = replace(step, shift=float(below(0)) if step.kind == "above" else -step.shift)
        steps = () if step == Step("affine") else (step,)
        return Lowered(form(np.array([1.0 if self.flagged[1] else -1.0])), replace(link, steps=steps))


def describe(library: str, trees: int) -> str:
    return f"{library}, {trees:,} tree{'s' * (trees != 1)}"


def softmax_rows(logits: Any) -> Any:
    """Probabilities from logits, in the precision of the logits."""
    powers = np.exp(logits - logits.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)
