"""The search with full access, a chunk at a time: on threads or a cluster, and onwards from a journal."""

import hashlib
import pickle
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from redan.attacks.catalogue import published
from redan.auditor.baseline import BaselineScores, granted
from redan.auditor.caveats import NanTrackingScorer
from redan.auditor.journal import Journal
from redan.auditor.moving import over_every_draw
from redan.auditor.referee import judge
from redan.auditor.repeats import UnsteadyError, differ, slack_of, spot_checked
from redan.auditor.rows import Outcome, Part
from redan.auditor.runner import Task, searched
from redan.core.progress import Progress
from redan.core.spool import Spool
from redan.models.detector import NotLowerable
from redan.models.inputs import AlignedModel
from redan.models.parity import checked_in_chunks
from redan.search.plan import plan
from redan.search.problem import Findings, Problem, Search

if TYPE_CHECKING:
    from redan.auditor.cluster import Cluster


@dataclass(frozen=True)
class RunContext:
    """Where a search runs, and the folder that keeps its journal. Neither changes any row's result."""

    cluster: "Cluster | None" = None
    folder: Path | None = None


@dataclass(frozen=True)
class SearchRunner:
    bound: AlignedModel
    census: BaselineScores
    noting: NanTrackingScorer
    site: RunContext
    # The record so far. A journal is followed only if all of it is the same.
    inputs: dict[str, Any]
    progress: Progress

    def run(self, problem: Problem, attack: str | None) -> tuple[Spool[Part], Problem, str | None]:
        """The outcomes, the problem as searched and, if it has no form, why. Raises UnsteadyError."""
        slack = slack_of(self.census.audited.joined(2**20))
        # Without a form, all rests on the model's single answers.
        asked = replace(problem, score=spot_checked(problem.score, slack))
        if attack is not None:
            search = published()[attack].run(problem, granted(self.bound.table, problem.seed))
            return self._parts(asked, search, slack), asked, None
        try:
            flagged = partial(self.census.flagged, problem.threshold)
            lowered = checked_in_chunks(self.bound.detector, flagged, ~problem.threat.frozen, problem.seed)
            full = replace(problem, lowered=lowered)
            return self._parts(full, plan(full), None), full, None
        except NotLowerable as reason:
            parts = self._parts(asked, plan(asked), slack)
            if any(differ(chunk.scores, problem.score(chunk.X), slack).any() for chunk in self.census.chunks):
                raise UnsteadyError from None
            return parts, asked, str(reason)

    def _parts(self, problem: Problem, search: Search, slack: float | None) -> Spool[Part]:
        parts, bound, noting = Spool[Part](), self.bound, self.noting
        with ExitStack() as stack:
            journal = self._journal(problem, search)
            tasks = self._tasks(problem.threshold, journal and stack.enter_context(closing(journal)))
            results: Iterator[tuple[Task, Findings]] = (
                self.site.cluster.searched(bound, problem, slack, search.batch, noting, tasks)
                if self.site.cluster
                else ((task, searched(search, task, bound.options.jobs)) for task in tasks)
            )
            for chunk, (task, findings) in zip(self.census.chunks, results, strict=True):
                if journal:
                    journal.sync()
                verdicts = judge(problem, task.X, findings)
                verdicts = over_every_draw(verdicts, search) if bound.detector.session else verdicts
                caught = np.flatnonzero(chunk.scores > problem.threshold)
                outcome = Outcome(search.name, caught, chunk.scores <= problem.threshold, verdicts, [], {})
                parts.append(Part(chunk, outcome))
        return parts

    def _journal(self, problem: Problem, search: Search) -> Journal | None:
        """Equal scores on the data do not make two models the same. Their files or their forms must be.

        A pickle's file is not enough: it only names the code that it runs.
        """
        bound, table = self.bound, self.bound.table
        by_file = bound.detector.digest and not bound.options.trust_pickle
        if self.site.folder is None or not (problem.lowered or by_file):
            return None
        form = hashlib.sha256(pickle.dumps(problem.lowered)).hexdigest()
        # What the data's digest leaves out.
        shape = [len(self.census.chunks[0].rows), table.dtype.__name__, list(table.categories)]
        return Journal(self.site.folder, [self.inputs, self.census.behaviour(), form, search.name, shape])

    def _tasks(self, threshold: float, journal: Journal | None) -> Iterator[Task]:
        total, done = self.census.audited.above(threshold), journal.rows if journal else 0
        stage = f"Searching, resumed after {done:,} rows" if done else "Searching"

        def finished(number: int, first: int, findings: Findings) -> None:
            nonlocal done
            if journal:
                journal.add(number, first, bool(self.noting.notes), findings)
            done += len(findings.lower)
            self.progress(stage, done, total)

        for number, (X, _) in enumerate(self.census.flagged(threshold)):
            found, unscored = journal.recall(number) if journal else ({}, False)
            if unscored:
                self.noting.note()
            if total:
                self.progress(stage, done, total)
            yield Task(X, partial(finished, number), found)
