"""The search with full access, a chunk at a time: on threads or a cluster, resuming from a journal."""

import hashlib
import pickle
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from redan.attacks.catalogue import named_attacks
from redan.auditor.baseline import BaselineScores, granted_rows
from redan.auditor.journal import Journal
from redan.auditor.moving import over_every_draw
from redan.auditor.randomness import UnsteadyError, differ, rounding_slack, spot_checked
from redan.auditor.referee import judge
from redan.auditor.repeats import Repeats
from redan.auditor.rows import Outcome, Part
from redan.auditor.runner import NanTrackingScorer, SearchTask, search_on_threads
from redan.core.arrays import Matrix
from redan.core.deadline import NEVER, Deadline
from redan.core.progress import Progress
from redan.core.spool import Spool
from redan.models.codes import require_known_hashes
from redan.models.detector import NotLowerable
from redan.models.inputs import AlignedModel
from redan.models.parity import checked_in_chunks
from redan.search.plan import plan
from redan.search.problem import Findings, Problem, Search

if TYPE_CHECKING:
    from redan.auditor.cluster import Cluster

# The scores from which the size of their rounding is estimated.
SLACK_SAMPLE = 2**20
# Most rows take little of the work that they may. Open rows share this much of that allowance, if it
# multiplies their effort by enough to be worth starting them afresh.
UNSPENT_SHARE = 1 / 8
LEAST_EFFORT_FACTOR = 4
MOST_EFFORT_FACTOR = 8
# In the first format, a journal numbered a chunk's repeated rows too.
_JOURNAL_FORMAT = 2


@dataclass(frozen=True)
class RunContext:
    """Where a search runs, the folder that keeps its journal, and when it must stop."""

    cluster: "Cluster | None" = None
    folder: Path | None = None
    deadline: Deadline = NEVER


@dataclass(frozen=True)
class Searched:
    """The results of every chunk, and the problem as it was searched."""

    parts: Spool[Part]
    problem: Problem
    # Why the model has no converted form, if a search wanted one.
    no_form: str | None = None

    def without_proofs(self, reason: str) -> "Searched":
        """The same evasions, with no lower bounds."""

        def unproven(part: Part) -> Part:
            bounds = replace(part.outcome.bounds, lower=np.zeros_like(part.outcome.bounds.lower))
            return replace(part, outcome=replace(part.outcome, bounds=bounds))

        return Searched(Spool(map(unproven, self.parts)), replace(self.problem, lowered=None), reason)


@dataclass(frozen=True)
class SearchRunner:
    """Searches the flagged rows under one reading of the model, and has the referee judge each chunk."""

    aligned: AlignedModel
    baseline: BaselineScores
    scorer: NanTrackingScorer
    context: RunContext
    # All that the search depends on, beside the model's scores and form. A journal is followed only if
    # all of it is the same.
    inputs: Mapping[str, object]
    progress: Progress

    def search(self, problem: Problem) -> Searched:
        """Search the model's converted form, or its scores alone if it has no faithful one."""
        try:
            flagged = partial(self.baseline.flagged, problem.threshold)
            lowered = checked_in_chunks(self.aligned.detector, flagged, ~problem.threat.frozen, problem.seed)
            hashed = self.aligned.source[sorted(self.aligned.unaligned.hashed_numbers())]
            require_known_hashes(hashed[hashed >= 0], problem.threat, (X for X, _ in flagged()))
            with_form = replace(problem, lowered=lowered)
            parts = self._run(with_form, plan(with_form), slack=None)
            if not self.aligned.detector.session:
                parts = self._with_unspent_effort(with_form, parts)
            return Searched(parts, with_form)
        except NotLowerable as reason:
            return self.search_scores(problem, str(reason))

    def search_scores(self, problem: Problem, no_form: str) -> Searched:
        """Search by the model's scores alone. Raises UnsteadyError if they turn out to be random."""
        checked, slack = self._spot_checked(problem)
        parts = self._run(checked, plan(checked), slack)
        if any(differ(chunk.scores, problem.score(chunk.X), slack).any() for chunk in self.baseline.chunks):
            raise UnsteadyError
        return Searched(parts, checked, no_form)

    def attack(self, problem: Problem, name: str) -> Searched:
        """Run a published attack in place of the search. Raises UnsteadyError as `search_scores` does."""
        checked, slack = self._spot_checked(problem)
        search = named_attacks()[name].run(problem, granted_rows(self.aligned.table, problem.seed))
        return Searched(self._run(checked, search, slack), checked)

    def _spot_checked(self, problem: Problem) -> tuple[Problem, float]:
        """Without a form, all rests on the model's single answers, so some are asked for twice."""
        slack = rounding_slack(self.baseline.audited.joined(SLACK_SAMPLE))
        return replace(problem, score=spot_checked(problem.score, slack)), slack

    def _run(self, problem: Problem, search: Search, slack: float | None) -> Spool[Part]:
        flagged = (X for X, _ in self.baseline.flagged(problem.threshold))
        parts = Spool[Part]()
        total = self.baseline.audited.above(problem.threshold)
        results = self._findings(problem, search, slack, flagged, total)
        for (X, findings), chunk in zip(results, self.baseline.chunks, strict=True):
            bounds = judge(problem, X, findings)
            if self.aligned.detector.session:
                bounds = over_every_draw(bounds, search)
            caught = np.flatnonzero(chunk.scores > problem.threshold)
            parts.append(Part(chunk, Outcome(search.name, caught, chunk.scores <= problem.threshold, bounds)))
        return parts

    def _with_unspent_effort(self, problem: Problem, parts: Spool[Part]) -> Spool[Part]:
        """Search the open rows again, with a share of the work that the decided ones were allowed."""
        undecided = sum(len(part.outcome.bounds.undecided(problem.budget)) for part in parts)
        decided = self.baseline.audited.above(problem.threshold) - undecided
        factor = min(decided * UNSPENT_SHARE // max(undecided, 1), MOST_EFFORT_FACTOR)
        if not undecided or factor < LEAST_EFFORT_FACTOR or self.context.deadline.passed:
            return parts
        problem = replace(problem, effort=problem.effort * factor)
        open_rows = (part.X[part.outcome.bounds.undecided(problem.budget)] for part in parts)
        results = self._findings(problem, plan(problem), None, open_rows, undecided, "Searching open rows")
        improved = Spool[Part]()
        for (X, findings), part in zip(results, parts, strict=True):
            bounds = part.outcome.bounds
            if X.shape[0]:
                bounds = bounds.improved(bounds.undecided(problem.budget), judge(problem, X, findings))
            improved.append(replace(part, outcome=replace(part.outcome, bounds=bounds)))
        return improved

    def _findings(
        self,
        problem: Problem,
        search: Search,
        slack: float | None,
        chunks: Iterator[Matrix],
        total: int,
        stage: str = "Searching",
    ) -> Iterator[tuple[Matrix, Findings]]:
        """Each chunk of rows with the search's findings for it. The chunks have `total` rows."""
        aligned, cluster, deadline = self.aligned, self.context.cluster, self.context.deadline
        # The chunks whose findings are yet to come. A cluster works on several at once.
        waiting = deque[Repeats]()

        def without_repeats(X: Matrix) -> Repeats:
            # Only an elastic search promises that the rest of a batch never sways a row's findings.
            waiting.append(Repeats.of(X) if search.elastic else Repeats.none(X))
            return waiting[-1]

        with ExitStack() as stack:
            journal = self._journal(problem, search)
            if journal:
                stack.enter_context(closing(journal))
            tasks = self._tasks(map(without_repeats, chunks), total, stage, journal)
            results: Iterator[tuple[SearchTask, Findings]]
            if cluster:
                results = cluster.search(aligned, problem, slack, search.batch, self.scorer, tasks, deadline)
            else:
                results = (
                    (task, search_on_threads(search, task, aligned.options.jobs, deadline)) for task in tasks
                )
            for _, findings in results:
                if journal:
                    journal.sync()
                chunk = waiting.popleft()
                yield chunk.X, chunk.for_every_row(findings)

    def _journal(self, problem: Problem, search: Search) -> Journal | None:
        """A journal, if the run has a folder and its model can be recognised on resuming.

        Equal scores on the data do not make two models the same: their files or their forms must be.
        A pickle's file is not enough, since it only names the code that it runs.
        """
        aligned, table = self.aligned, self.aligned.table
        known_by_file = aligned.detector.digest and not aligned.options.trust_pickle
        if self.context.folder is None or not (problem.lowered or known_by_file):
            return None
        form = hashlib.sha256(pickle.dumps(problem.lowered)).hexdigest()
        # What the data's digest leaves out.
        shape = [len(self.baseline.chunks[0].rows), table.dtype.__name__, list(table.categories)]
        return Journal(
            self.context.folder,
            [self.inputs, self.baseline.digest(), form, search.name, problem.effort, shape, _JOURNAL_FORMAT],
        )

    def _tasks(
        self, chunks: Iterator[Repeats], total: int, stage: str, journal: Journal | None
    ) -> Iterator[SearchTask]:
        """A task for each chunk, with what the journal holds of it."""
        done = journal.rows if journal else 0
        stage = f"{stage}, resumed after {done:,} rows" if done else stage

        def on_batch(chunk: int, first: int, findings: Findings) -> None:
            nonlocal done
            if journal:
                journal.add(chunk, first, self.scorer.saw_nan, findings)
            done += len(findings.lower)
            self.progress(stage, done, total)

        for chunk, repeats in enumerate(chunks):
            done += repeats.count
            found, saw_nan = journal.recall(chunk) if journal else ({}, False)
            self.scorer.saw_nan |= saw_nan
            if total:
                self.progress(stage, done, total)
            yield SearchTask(repeats.distinct, partial(on_batch, chunk), found)
