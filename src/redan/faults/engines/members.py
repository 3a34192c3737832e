"""Margins made of several models' scores. With the others fixed, each member has its own cut on each row."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from redan.core.arrays import Bools, Floats, last_float
from redan.faults.engines.base import Changes, Effects, Engine, Pass, Stakes
from redan.models.forms import Link


class Members:
    """`combine` makes the margin of the members' scores, members by rows. It never falls as one rises."""

    def __init__(
        self, engines: Sequence[Engine], links: Sequence[Link], combine: Callable[[Floats], Floats]
    ) -> None:
        self.engines = engines
        self.links = links
        self.combine = combine
        self.owners = [(k, at) for k, engine in enumerate(engines) for at in range(len(engine.tensors))]
        self.tensors = tuple(
            replace(tensor, name=f"members.{k}.{tensor.name}")
            for k, engine in enumerate(engines)
            for tensor in engine.tensors
        )

    def run(self, values: Sequence[Floats], near: Pass | None = None) -> Pass:
        passes, rest = [], iter(values)
        for k, engine in enumerate(self.engines):
            passes.append(engine.run([next(rest) for _ in engine.tensors], near and near.kept[0][k]))
        scores = np.array([link(own.margin) for link, own in zip(self.links, passes, strict=True)])
        return Pass(values, self.combine(scores), (passes, scores))

    def scan(self, now: Pass, at: int, changes: Changes, stakes: Stakes) -> Effects:
        (member, own), (passes, scores) = self.owners[at], now.kept
        trial = scores.copy()

        def passes_at(margin: Floats) -> Bools:
            trial[member] = self.links[member](margin)
            return self.combine(trial) <= stakes.cut

        cut = last_float(passes_at, scores.shape[1])
        return self.engines[member].scan(passes[member], own, changes, replace(stakes, cut=cut))

    def place(self, at: int, index: int) -> dict[str, int]:
        member, own = self.owners[at]
        return self.engines[member].place(own, index)
