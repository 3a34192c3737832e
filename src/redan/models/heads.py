"""A booster's output layer: from its margins, one for each output, to Redan's score."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from redan.core.arrays import Bools, Floats
from redan.core.text import plural
from redan.models import classes
from redan.models.containers import Batch
from redan.models.detector import NotLowerable, Options, PublicInterface
from redan.models.forms import DOUBLE, Argmax, Blend, Form, Link, Lowered, Step
from redan.models.public_rows import Method, public_interface
from redan.models.trees import just_below

# Gives the form of `margins @ signs`, where each sign is -1, 0 or 1.
FormOfSigns = Callable[[Floats], Form]


@dataclass(frozen=True, kw_only=True)
class Head:
    """How a booster's answer becomes a score, and its margins a lowered form of that score."""

    # For each class, whether it is malicious.
    malicious: Bools
    # The library's function of a single margin, which stands for the second of two classes.
    step: Step
    # The relative error of one rounding in that function.
    precision: float
    # Whether each of several classes has a sigmoid of its own, in place of one softmax.
    one_vs_rest: bool
    # Whether a row is flagged by its top class, and not by the malicious classes' total probability.
    top_class: bool

    @classmethod
    def of(
        cls,
        malicious: Bools,
        options: Options,
        *,
        step: Step,
        precision: float = DOUBLE,
        one_vs_rest: bool = False,
    ) -> Self:
        # Two classes may have a sigmoid each, too, and then the larger one wins.
        top_class = (len(malicious) > 2 or one_vs_rest) and classes.follows_predict(options)
        return cls(
            malicious=malicious, step=step, precision=precision, one_vs_rest=one_vs_rest, top_class=top_class
        )

    @property
    def probability(self) -> bool:
        return self.step.kind in ("sigmoid", "above") and not (self.top_class and self.one_vs_rest)

    def threshold(self, tie: float | None) -> float | None:
        """The model's own threshold. `tie` is that of its `predict` on two classes, if it has one."""
        if self.top_class:
            return 0.5 if self.probability else 0.0
        return None if tie is None else classes.own_threshold(self.malicious, tie)

    def score(self, answer: ArrayLike) -> Floats:
        """The score, from the library's answer: one column for each class, or one column in all."""
        answer = np.reshape(answer, (np.shape(answer)[0], -1))
        if self.top_class:
            top_class_score = classes.top_class_vote if self.one_vs_rest else classes.top_class_share
            return top_class_score(answer, self.malicious)
        if answer.shape[1] > 1:
            return classes.malicious_share(answer, self.malicious)
        second = answer[:, 0].astype(np.float64)
        if self.malicious[1]:
            return second
        return 1 - second if self.probability else -second

    def public(
        self,
        labels: Sequence[object],
        columns: Sequence[str] | None,
        answer: Method,
        predict: Method | None = None,
    ) -> PublicInterface:
        """The interface of a model with these methods. A bare booster's top class stands in for `predict`."""

        def top_label(rows: Batch) -> ArrayLike:
            return np.asarray(labels)[np.argmax(answer(rows), axis=1)]

        return public_interface(
            self.malicious,
            labels,
            columns,
            predict=predict or (top_label if self.top_class else None),
            values=None if self.top_class else answer,
            are_probabilities=self.probability,
        )

    def lower(self, outputs: int, form_of: FormOfSigns) -> Lowered:
        """The lowered form of `score`, for a model with this many margins."""
        if outputs == 1:
            return self._lower_binary(form_of)
        if self.one_vs_rest:
            return self._lower_one_vs_rest(form_of)
        lower = classes.lower_top_class if self.top_class else classes.total_probability
        return lower(form_of, self.malicious, self.precision)

    @property
    def _link(self) -> Link:
        return Link((self.step,), 16 * self.precision)

    def _lower_binary(self, form_of: FormOfSigns) -> Lowered:
        step = self.step
        if not self.malicious[1]:
            if step.kind not in ("sigmoid", "affine", "above"):
                raise NotLowerable("its score falls as rows grow more malicious")
            step = replace(step, shift=float(just_below(0)) if step.kind == "above" else -step.shift)
        steps = () if step == Step("affine") else (step,)
        sign = 1.0 if self.malicious[1] else -1.0
        return Lowered(form_of(np.array([sign])), replace(self._link, steps=steps))

    def _lower_one_vs_rest(self, form_of: FormOfSigns) -> Lowered:
        one_hot = np.eye(len(self.malicious))
        members = [Lowered(form_of(signs), self._link) for signs in one_hot[self.malicious]]
        if not self.top_class:
            total = Blend(tuple(members), np.ones(len(members)))
            return members[0] if len(members) == 1 else Lowered(total)
        # sigmoid(m) - sigmoid(b) is sigmoid(m) + sigmoid(-b) - 1, in which both terms have positive weights.
        not_benign = [Lowered(form_of(-signs), self._link) for signs in one_hot[~self.malicious]]
        less_one = Link((Step("affine", shift=-1.0),), len(self.malicious) * classes.TIE_BREAK)
        leads = tuple(
            tuple(Lowered(Blend((first, second), np.ones(2)), less_one) for first in members)
            for second in not_benign
        )
        return Lowered(Argmax(leads))


def describe(library: str, trees: int) -> str:
    return f"{library}, {plural(trees, 'tree')}"


def softmax_rows(logits: ArrayLike) -> Floats:
    """Probabilities from logits. They are in float64, so that unequal float32 logits do not tie."""
    logits = np.asarray(logits, np.float64)
    powers = np.exp(logits - logits.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)
