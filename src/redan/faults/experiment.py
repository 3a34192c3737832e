"""The searches on one model, as the entries of a result."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np

from redan.core import limits
from redan.core.errors import InputError, listing, suggestion
from redan.core.progress import Progress, silent
from redan.faults.engines.markov import Markov
from redan.faults.search import Flip, Paths, Search
from redan.faults.sensitivity import log_likelihoods
from redan.faults.settings import BitflipSettings
from redan.faults.subject import Subject

Entry = dict[str, Any]


@dataclass(frozen=True)
class Experiment:
    subject: Subject
    settings: BitflipSettings
    spread: Callable[..., Iterator[Any]] = map
    progress: Progress = silent

    @cached_property
    def search(self) -> Search:
        tensors, memory = self.subject.engine.tensors, self.subject.stored(self.settings.storage)
        stored = {tensor.name: at for at, tensor in enumerate(tensors) if memory[at]}
        for name in self.settings.tensor:
            if name not in stored:
                hint = suggestion(name, stored) or f" Choose from {listing(stored, 8)}."
                raise InputError(f"The model has no tensor {name!r} in {self.settings.storage}.{hint}")
        chosen = sorted({stored[name] for name in self.settings.tensor or stored})
        search = Search(self.subject, memory, chosen, self.settings.bits, self.settings.aim, self.spread)
        limits.FAULT_BITS.check(int(search.starts[-1]), "The model")
        return search

    def _paths(self, stage: str, search: Search) -> Paths:
        steps, done = self.settings.steps, count(1)
        self.progress(stage, 0, steps)
        return search.run(steps, self.settings.beam, lambda: self.progress(stage, next(done), steps))

    def _listed(self, flips: Sequence[Flip], judge: Subject | None = None) -> list[Entry]:
        """The flips made again from the start, each with the figures of a plain evaluation."""
        subject, entries, before = judge or self.subject, [], self.search.start()
        for flip in flips:
            state = self.search.after(before, flip)
            old, new = (float(own.now.values[flip.at].flat[flip.index]) for own in (before, state))
            entry = {"tensor": subject.engine.tensors[flip.at].name, "index": flip.index, "bit": flip.bit}
            entry |= subject.rates(subject.errors(state.now.margin)) | subject.place(flip.at, flip.index)
            if isinstance(subject.engine, Markov):
                entry["log_likelihood"] = log_likelihoods(subject, state.now)
            entries.append(entry | {"old": old, "new": new})
            before = state
        return entries

    @cached_property
    def paths(self) -> Paths:
        return self._paths("Searching the bits", self.search)

    def main(self) -> Entry:
        subject, paths = self.subject, self.paths
        start, flips = paths.best.errors[0], self._listed(paths.best.flips)
        tensors = []
        for at, tensor in enumerate(subject.engine.tensors):
            about = {"name": tensor.name, "role": tensor.role, "shape": list(tensor.values.shape)}
            worst = subject.rates(paths.singles[at]) if at in paths.singles else None
            hits = sum(flip.at == at for flip in paths.best.flips)
            tensors.append(
                about | {"stored": bool(self.search.memory[at]), "flips": hits, "worst_single": worst}
            )
        strongest = paths.strongest
        known = paths.best.flips[: len(strongest)] == strongest
        return {
            "original": subject.rates(subject.errors(subject.original.margin)),
            "baseline": subject.accuracy(start),
            "start": subject.rates(start),
            "constant_guess": subject.constant_guess,
            "candidates": int(self.search.starts[-1]),
            "flips": flips,
            "strongest": flips[: len(strongest)] if known else self._listed(strongest),
            "fewest": paths.fewest,
            "frontier": _frontier(subject, paths),
            "greedy": [subject.rates(errors) for errors in paths.greedy.errors[1:]],
            "tensors": tensors,
        }

    def beamed(self) -> list[Entry]:
        """The strongest flips, made up to the number asked for by the best step each time."""
        return self._listed(self.search.continued(self.paths.strongest, self.settings.steps).flips)

    def held_out(self) -> Entry | None:
        """Flips chosen on half of the distinct rows of each class, and judged on the others."""
        subject, rng = self.subject, np.random.default_rng(self.settings.seed)
        chosen = np.zeros(len(subject.malicious), bool)
        for kind in (subject.malicious > 0, subject.malicious == 0):
            chosen[rng.permutation(np.flatnonzero(kind))[::2]] = True
        choosing, judging = subject.only(chosen), subject.only(~chosen)
        if not all(choosing.totals + judging.totals):
            return None
        paths = self._paths("Searching on half of the rows", replace(self.search, subject=choosing))
        flips = self._listed(paths.best.flips, judging)
        for entry, errors in zip(flips, paths.best.errors[1:], strict=True):
            entry["chosen_on"] = choosing.rates(errors)
        start = judging.errors(self.search.start().now.margin)
        return {
            "chosen_on": sum(choosing.totals),
            "judged_on": sum(judging.totals),
            "baseline": judging.accuracy(start),
            "start": judging.rates(start),
            "flips": flips,
            "frontier": _frontier(judging, paths),
        }

    def by_tensor(self) -> dict[str, Entry]:
        """The search within each tensor alone: in a network, layer by layer."""
        found = {}
        for at in self.search.tensors:
            name = self.subject.engine.tensors[at].name
            paths = self._paths(f"Searching {name}", replace(self.search, tensors=[at]))
            found[name] = {
                "flips": self._listed(paths.best.flips),
                "frontier": _frontier(self.subject, paths),
            }
        return found


def _frontier(subject: Subject, paths: Paths) -> list[Entry]:
    return [subject.rates(subject.errors(margin)) for _, margin in paths.frontier]
