"""Weighted sums of several models' scores. With the others fixed, each member has its own cut on each row."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from redan.core.arrays import Floats, last_float
from redan.faults.engines.base import Changes, Effects, Engine, Pass, Stakes
from redan.models.forms import Link


class Members:
    def __init__(self, engines: Sequence[Engine], links: Sequence[Link], weights: Floats) -> None:
        self.engines, self.links, self.weights = engines, links, weights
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
        return Pass(values, self.weights @ scores, (passes, scores))

    def scan(self, now: Pass, at: int, changes: Changes, stakes: Stakes) -> Effects:
        (member, own), (passes, scores) = self.owners[at], now.kept
        others = np.delete(self.weights, member) @ np.delete(scores, member, axis=0)
        link, weight = self.links[member], self.weights[member]
        cut = last_float(lambda margin: others + weight * link(margin) <= stakes.cut, len(others))
        return self.engines[member].scan(passes[member], own, changes, replace(stakes, cut=cut))

    def place(self, at: int, index: int) -> dict[str, int]:
        member, own = self.owners[at]
        return self.engines[member].place(own, index)
