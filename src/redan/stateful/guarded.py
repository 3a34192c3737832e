"""A guard round whatever model the user holds, for rows in whatever form."""

import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from redan.core.arrays import Floats, Ints, Matrix
from redan.data import Table, align
from redan.data.memory import inputs_from
from redan.models.detector import Detector, Options
from redan.models.function import unlowerable
from redan.models.inputs import open_for
from redan.stateful.guard import Answer, Guard

REMEMBERS = "The guard is sent the unedited rows first, in the data's order, and remembers them."


class Guarded:
    """What `redan.guard` returns. The model is opened on the first rows, which show how to call it."""

    def __init__(
        self, model: Any, start: Callable[[Detector], Guard], read: Callable[[Any], tuple[Table, Options]]
    ) -> None:
        self._model, self._start, self._read = model, start, read
        self._guard: Guard | None = None
        self._opening = threading.Lock()

    def predict(self, X: Any, client: str = "") -> Ints:
        """1 for each row that is flagged, otherwise 0. Each row is one query."""
        return self.answer(X, client).flagged.astype(np.int64)

    def answer(self, X: Any, client: str = "") -> Answer:
        """The verdicts, with alerts for your log."""
        guard, rows = self._rows(X)
        return guard.answer(rows, str(client))

    def preload(self, X: Any) -> None:
        """Flag these known-bad rows, and suspect their neighbours, for good."""
        guard, rows = self._rows(X)
        guard.preload(rows)

    def fork(self, table: Table, shown: Options) -> Guard:
        """A copy for an audit to question, which leaves no trace in this guard."""
        if self._guard:
            return self._guard.copy()
        options = self._read(table)[1].with_data(container=shown.data.container)
        return self._start(open_for(self._model, table, options))

    def _rows(self, X: Any) -> tuple[Guard, Matrix]:
        with self._opening:
            if self._guard is None:
                table, options = self._read(X)
                detector = open_for(self._model, table, options)
                first, inputs = align(table, detector.names, detector.width)
                # A model without names is held to these, so that a row has one sketch in any column order.
                names = tuple(first.names[column] for column in inputs) if first.named else None
                self._guard = self._start(replace(detector, names=detector.names or names, width=len(inputs)))
        model = self._guard.model
        return self._guard, inputs_from(X, model.names, model.width)


def as_target(guard: Guard) -> Detector:
    """A stateful detector, whose scores are 1 for flagged and 0 otherwise."""

    def score(X: Matrix) -> Floats:
        answer = guard.answer(X)
        return np.where(answer.unscored, np.nan, answer.flagged)

    model = guard.model
    return Detector(
        f"{model.description}, behind a guard",
        score,
        unlowerable("its guard gives verdicts only"),
        0.5,
        names=model.names,
        width=model.width,
        notes=(*(() if model.session else model.notes), REMEMBERS),
        digest=model.digest,
        stateful=True,
    )
