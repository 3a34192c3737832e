"""Bit faults in a vote or an average: with the other members fixed, one has its own cutoff on each row."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from redan.core.arrays import Bools, Floats, last_float
from redan.faults.engines.base import Changes, Effects, FaultEngine, ForwardPass, Objective
from redan.models.forms import Link


class MembersEngine:
    """`combine` makes the margin of the members' scores, members by rows. It never falls as one rises."""

    def __init__(
        self, engines: Sequence[FaultEngine], links: Sequence[Link], combine: Callable[[Floats], Floats]
    ) -> None:
        self.engines, self.links, self.combine = engines, links, combine
        # For each tensor: its member, and its id there.
        self.owners = [(k, i) for k, engine in enumerate(engines) for i in range(len(engine.tensors))]
        self.tensors = tuple(
            replace(tensor, name=f"members.{k}.{tensor.name}")
            for k, engine in enumerate(engines)
            for tensor in engine.tensors
        )

    def run(self, values: Sequence[Floats], previous: ForwardPass | None = None) -> ForwardPass:
        passes = []
        rest = iter(values)
        for k, engine in enumerate(self.engines):
            passes.append(engine.run([next(rest) for _ in engine.tensors], previous and previous.cache[0][k]))
        scores = np.array([link(member.margin) for link, member in zip(self.links, passes, strict=True)])
        return ForwardPass(values, self.combine(scores), (passes, scores))

    def scan(self, forward: ForwardPass, tensor_id: int, changes: Changes, objective: Objective) -> Effects:
        member, inner_id = self.owners[tensor_id]
        passes, scores = forward.cache
        trial = scores.copy()

        def passes_at(margin: Floats) -> Bools:
            trial[member] = self.links[member](margin)
            return self.combine(trial) <= objective.cutoff

        cutoff = last_float(passes_at, scores.shape[1])
        return self.engines[member].scan(passes[member], inner_id, changes, replace(objective, cutoff=cutoff))

    def place(self, tensor_id: int, index: int) -> dict[str, int]:
        member, inner_id = self.owners[tensor_id]
        return self.engines[member].place(inner_id, index)
