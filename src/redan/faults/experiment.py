"""The bit searches that are run on one model, each as its part of the result."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count

import numpy as np

from redan.core import limits
from redan.core.errors import InputError, listing, suggestion
from redan.core.progress import Progress, no_progress
from redan.faults.record import BitSearchRecord, FlipPath, FlipRecord, HeldOutFlips, Rates, TensorRecord
from redan.faults.search import BitSearch, Flip, FlipPaths, ParallelMap
from redan.faults.sensitivity import log_likelihoods
from redan.faults.settings import BitflipSettings
from redan.faults.target import FaultTarget


@dataclass(frozen=True)
class BitflipExperiment:
    target: FaultTarget
    settings: BitflipSettings
    parallel_map: ParallelMap = map
    progress: Progress = no_progress

    @cached_property
    def search(self) -> BitSearch:
        settings = self.settings
        memory = self.target.stored(settings.storage)
        stored = {tensor.name: k for k, tensor in enumerate(self.target.engine.tensors) if memory[k]}
        for name in settings.tensor:
            if name not in stored:
                hint = suggestion(name, stored) or f" Choose from {listing(stored, 8)}."
                raise InputError(f"The model has no tensor {name!r} in {settings.storage}.{hint}")
        tensor_ids = sorted({stored[name] for name in settings.tensor or stored})
        search = BitSearch(self.target, memory, tensor_ids, settings.bits, settings.aim, self.parallel_map)
        limits.FAULT_BITS.check(int(search.offsets[-1]), "The model")
        return search

    @cached_property
    def paths(self) -> FlipPaths:
        return self._run("Searching the bits", self.search)

    def main(self) -> BitSearchRecord:
        """The search of all the chosen tensors, on all the rows."""
        target, paths = self.target, self.paths
        start = self.search.start()
        flips = self._replay(paths.best.flips, target)
        tensors = [
            TensorRecord(
                name=tensor.name,
                role=tensor.role,
                shape=list(tensor.values.shape),
                stored=bool(self.search.memory[k]),
                flips=sum(flip.tensor_id == k for flip in paths.best.flips),
                worst_single=target.rates(paths.singles[k]) if k in paths.singles else None,
            )
            for k, tensor in enumerate(target.engine.tensors)
        ]
        is_prefix = paths.best.flips[: len(paths.strongest)] == paths.strongest
        return {
            "original": target.rates(target.errors(target.original.margin)),
            "baseline": target.accuracy(start.errors[0]),
            "start": {**target.rates(start.errors[0]), **log_likelihoods(target, start.forward)},
            "constant_guess": target.constant_guess,
            "candidates": int(self.search.offsets[-1]),
            "flips": flips,
            "strongest": flips[: len(paths.strongest)]
            if is_prefix
            else self._replay(paths.strongest, target),
            "fewest": paths.fewest,
            "frontier": _frontier(paths, target),
            "greedy": [target.rates(errors) for errors in paths.greedy.errors[1:]],
            "tensors": tensors,
        }

    def strongest_continued(self) -> list[FlipRecord]:
        """The strongest flips, made up to the number asked for by greedy steps."""
        return self._replay(
            self.search.continued(self.paths.strongest, self.settings.steps).flips, self.target
        )

    def held_out(self) -> HeldOutFlips | None:
        """Flips chosen on half of the distinct rows of each class, and judged on the others."""
        rng = np.random.default_rng(self.settings.seed)
        chosen = np.zeros(len(self.target.malicious), bool)
        for in_class in (self.target.malicious > 0, self.target.malicious == 0):
            chosen[rng.permutation(np.flatnonzero(in_class))[::2]] = True
        choosing, judging = self.target.only(chosen), self.target.only(~chosen)
        if 0 in (*choosing.class_sizes, *judging.class_sizes):
            return None
        paths = self._run("Searching on half of the rows", replace(self.search, target=choosing))
        flips = self._replay(paths.best.flips, judging)
        for flip, errors in zip(flips, paths.best.errors[1:], strict=True):
            flip["chosen_on"] = choosing.rates(errors)
        start = judging.errors(self.search.start().forward.margin)
        return {
            "chosen_on": sum(choosing.class_sizes),
            "judged_on": sum(judging.class_sizes),
            "baseline": judging.accuracy(start),
            "start": judging.rates(start),
            "flips": flips,
            "frontier": _frontier(paths, judging),
        }

    def by_tensor(self) -> dict[str, FlipPath]:
        """The search within each tensor alone: in a network, layer by layer."""
        found = {}
        for tensor_id in self.search.tensor_ids:
            name = self.target.engine.tensors[tensor_id].name
            paths = self._run(f"Searching {name}", replace(self.search, tensor_ids=[tensor_id]))
            flips = self._replay(paths.best.flips, self.target)
            found[name] = FlipPath(flips=flips, frontier=_frontier(paths, self.target))
        return found

    def _run(self, stage: str, search: BitSearch) -> FlipPaths:
        steps = self.settings.steps
        done = count(1)
        self.progress(stage, 0, steps)
        return search.run(steps, self.settings.beam, lambda: self.progress(stage, next(done), steps))

    def _replay(self, flips: Sequence[Flip], target: FaultTarget) -> list[FlipRecord]:
        """The flips made again from the start, each with the rates on the rows of `target`."""
        records: list[FlipRecord] = []
        before = self.search.start()
        for flip in flips:
            after = self.search.after(before, flip)
            records.append(
                {
                    "tensor": target.engine.tensors[flip.tensor_id].name,
                    "index": flip.index,
                    "bit": flip.bit,
                    **target.rates(target.errors(after.forward.margin)),
                    **target.place(flip.tensor_id, flip.index),
                    **log_likelihoods(target, after.forward),
                    "old": float(before.forward.values[flip.tensor_id].flat[flip.index]),
                    "new": float(after.forward.values[flip.tensor_id].flat[flip.index]),
                }
            )
            before = after
        return records


def _frontier(paths: FlipPaths, target: FaultTarget) -> list[Rates]:
    return [target.rates(target.errors(margin)) for _, margin in paths.frontier]
