"""A model under test: its parameters, its labelled rows, and the evaluation behind every figure."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from redan.core.arrays import Bools, Floats, Ints
from redan.faults.engines.base import Engine, Pass
from redan.faults.words import Memory, Storage, Words


class Errors(NamedTuple):
    missed: int
    false_alarms: int


@dataclass(frozen=True)
class Subject:
    engine: Engine
    # The engine's rows are distinct. Each stands for this many malicious, and this many benign, given rows.
    malicious: Ints
    benign: Ints
    # A row is flagged when its margin is above this.
    cut: float
    # The names of the engine's columns.
    names: Sequence[str]
    # Whose tensors these are: "library" or "redan".
    layout: str = "redan"

    @cached_property
    def totals(self) -> tuple[int, int]:
        return int(self.malicious.sum()), int(self.benign.sum())

    @property
    def constant_guess(self) -> float:
        """The accuracy of always answering with the larger class."""
        return max(self.totals) / sum(self.totals)

    def only(self, rows: Bools) -> Self:
        """The same model, with only these of the engine's rows counted."""
        return replace(self, malicious=self.malicious * rows, benign=self.benign * rows)

    def stored(self, storage: Storage) -> Memory:
        """The parameters as words. Thresholds become int8 only if every row still goes its way."""
        tensors = self.engine.tensors
        exact: list[Words | None] = [None] * len(tensors)
        memory = exact.copy()
        for at, tensor in enumerate(tensors):
            if tensor.values.size and (storage == "float32" or np.isfinite(tensor.values).all()):
                memory[at] = Words.of(tensor, storage)
            if tensor.role == "thresholds" and storage == "int8":
                alone = self.run([*exact[:at], memory[at], *exact[at + 1 :]])
                memory[at] = memory[at] if np.array_equal(alone.margin, self.original.margin) else None
        return tuple(memory)

    @cached_property
    def original(self) -> Pass:
        return self.run([None] * len(self.engine.tensors))

    def run(self, memory: Memory, near: Pass | None = None) -> Pass:
        pairs = zip(self.engine.tensors, memory, strict=True)
        values: list[Floats] = [tensor.values if words is None else words.values for tensor, words in pairs]
        with np.errstate(all="ignore"):
            return self.engine.run(values, near)

    def errors(self, margin: Floats) -> Errors:
        """A row whose margin is not a number is wrong, whatever its label."""
        return Errors(int(self.malicious @ ~(margin > self.cut)), int(self.benign @ ~(margin <= self.cut)))

    def accuracy(self, errors: Errors) -> float:
        return (sum(self.totals) - sum(errors)) / sum(self.totals)

    def rates(self, errors: Errors) -> dict[str, Any]:
        """As a result holds them. The rate of a class with no rows is None."""
        malicious, benign = self.totals
        return {
            "accuracy": self.accuracy(errors),
            "detection": (malicious - errors.missed) / malicious if malicious else None,
            "false_positives": errors.false_alarms / benign if benign else None,
        }

    def place(self, at: int, index: int) -> dict[str, Any]:
        place: dict[str, Any] = self.engine.place(at, index)
        return place | {"feature": self.names[place["feature"]] if "feature" in place else None}
