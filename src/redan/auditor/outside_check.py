"""The check from outside: does the user's own object agree with Redan's reading of it?

The searches and the referee score rows of Redan's table through an adapter. This check uses neither. It calls
the object's public `predict` on rows cut from the caller's own container: every audited row, the first benign
rows, a seeded sample of the evasions, and seeded valid edits to proven rows. After one disagreement no proof
stands, and only what the object itself confirms is reported.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from redan.auditor.owner_rows import CallerContainer, Container, RowBatch, from_table
from redan.auditor.randomness import differ, rounding_slack
from redan.auditor.referee import SteadyModel, judge
from redan.auditor.rows import STATUSES, Part
from redan.core.arrays import Bools, Floats, Ints, Matrix, blocks, cells_at, stored_cells
from redan.core.errors import InputError, first_line
from redan.core.limits import UNLIMITED
from redan.core.spool import Spool, Values, join_rows, recut
from redan.models.inputs import AlignedModel
from redan.rules.edits import Applied, Proposals, apply
from redan.rules.threat import Threat
from redan.search.problem import Findings, Problem

# Benign rows bear on no proof, and may outnumber the audited ones a thousandfold.
BENIGN_ROWS = 10_000
# The evasions that are checked, and the proven rows that are edited in two ways each.
SAMPLED_ROWS = 64


@dataclass(frozen=True)
class Disagreement:
    """A row on which the user's object contradicts Redan's reading of it."""

    # Its position in the input, and the edits made to it in words, if any.
    row: int
    edits: str | None
    # The verdict of the user's object.
    flagged: bool


class OutsideCheck:
    """Asks the user's own object, which must have a `public` interface, about a finished audit's rows.

    Rows are cut from `container` if that is the caller's array, matrix or frame, and else rebuilt from the
    table. `own_threshold` says whether the threshold is the one inside the model's `predict`.
    """

    def __init__(
        self, aligned: AlignedModel, problem: Problem, container: Container, own_threshold: bool
    ) -> None:
        assert aligned.detector.public is not None
        self.public = aligned.detector.public
        self.aligned = aligned
        self.problem = problem
        self.own_threshold = own_threshold
        self.caller = CallerContainer.of(container, aligned)
        # How rows are built. It is chosen on the first rows that are asked about.
        self.build: Callable[[RowBatch], Container] | None = None
        self.rows_checked = 0

    @classmethod
    def of(
        cls, aligned: AlignedModel, problem: Problem, container: Container, own_threshold: bool
    ) -> Self | None:
        """The check, or None where there is nothing else to ask, or one row has no one answer."""
        detector, public = aligned.detector, aligned.detector.public
        if public is None or detector.session is not None or detector.stateful:
            return None
        if public.scores is None and not (own_threshold and public.verdicts is not None):
            return None
        return cls(aligned, problem, container, own_threshold)

    def first_disagreement(self, parts: Spool[Part], benign_scores: Values) -> Disagreement | None:
        """Run the check on the audit's results, and on the scores that it has for the benign rows."""
        for batch, scores in self._batches(parts, benign_scores):
            wrong = np.flatnonzero(self._contradicts(batch, scores))
            if len(wrong):
                return self._described(batch, int(wrong[0]), not scores[wrong[0]] > self.problem.threshold)
        return None

    def without_proofs(self, part: Part) -> Part:
        """A chunk's results with no proofs, and with the verdicts and evasions of the user's object."""
        chunk, outcome = part.chunk, part.outcome
        flagged = self._verdicts(RowBatch(chunk.rows, chunk.X), chunk.scores)
        caught = np.flatnonzero(flagged)
        findings = Findings(np.zeros(len(caught)), part.evasions_of(caught, self.problem.threat))
        bounds = judge(self.problem, chunk.X[caught], findings, _OwnObject(self, chunk.rows[caught]))
        missed = ~flagged & ~np.isnan(chunk.scores)
        return Part(chunk, replace(outcome, caught=caught, missed=missed, bounds=bounds))

    def false_positives(self, benign_scores: Values) -> int:
        """The benign rows that the user's object flags."""
        batches = self._benign(benign_scores.joined())
        return sum(int(self._verdicts(batch, scores).sum()) for batch, scores in batches)

    def confirms(self, positions: Ints, applied: Applied) -> Bools:
        """Which edited rows the user's object passes. `positions` are those of the unedited rows."""
        passed = np.zeros(len(applied.valid), bool)
        chosen, batch = self._edited(positions, applied, applied.valid)
        scores = self.problem.score(batch.X)
        passed[chosen] = ~self._verdicts(batch, scores) & ~np.isnan(scores)
        return passed

    def _batches(self, parts: Spool[Part], benign_scores: Values) -> Iterator[tuple[RowBatch, Floats]]:
        """The rows to check, with Redan's scores for them."""
        chunks = ((RowBatch(part.chunk.rows, part.chunk.X), part.chunk.scores) for part in parts)
        benign = self._benign(next(recut(zip(benign_scores), BENIGN_ROWS), [np.empty(0)])[0])
        # A call on a wide frame costs more than its rows do, so one call takes as much as it can.
        together = [next(chunks), *benign]
        edited = self._sampled_edits(parts)
        # Any edit but a flip may widen a column's type, which must not happen to the unedited rows.
        flips_only = edited[0].changes is not None and np.isin(edited[0].changes.value, (0, 1)).all()
        yield _join_batches([*together, edited] if flips_only else together)
        yield from chunks
        if not flips_only:
            yield edited

    def _benign(self, scores: Floats) -> Iterator[tuple[RowBatch, Floats]]:
        """The first benign rows, as many as there are `scores`."""
        for chunk in self.aligned.table.chunks():
            if not len(scores):
                return
            benign = np.flatnonzero(chunk.y == 0)[: len(scores)]
            yield RowBatch(chunk.rows[benign], chunk.X[benign]), scores[: len(benign)]
            scores = scores[len(benign) :]

    def _sampled_edits(self, parts: Spool[Part]) -> tuple[RowBatch, Floats]:
        """Some of the evasions, and valid edits to some of the proven rows, with Redan's scores for them."""
        threat, budget = self.problem.threat, self.problem.budget
        rng = np.random.default_rng(self.problem.seed)
        positions, X, is_evaded, evasions = _sample_rows(parts, threat, budget, rng)
        proven = np.flatnonzero(~is_evaded)
        # The edits that evade on other rows are the likeliest to break a proof.
        count = min(len(proven), len(evasions.row))
        borrowed = replace(evasions.take(np.arange(count)), row=proven[:count])
        proposals = Proposals.joined(evasions, borrowed, _single_edits(threat, budget, X, proven, rng))
        applied = apply(threat, X, proposals)
        batch = self._edited(positions, applied, applied.valid & (applied.cost <= budget))[1]
        return batch, self.problem.score(batch.X)

    def _edited(self, positions: Ints, applied: Applied, wanted: Bools) -> tuple[Ints, RowBatch]:
        """Those of the `wanted` proposals that can be made in the caller's container, and their rows."""
        if self.caller is not None:
            wanted = wanted & self.caller.can_make(applied.changes)
        chosen = np.flatnonzero(wanted)
        changes = applied.changes.take(chosen)
        return chosen, RowBatch(positions[changes.row], applied.X[chosen], changes)

    def _contradicts(self, batch: RowBatch, scores: Floats) -> Bools:
        """Where the object's verdict is not the one that `scores` give, beyond the rounding of a batch."""
        threshold = self.problem.threshold
        wrong = self._verdicts(batch, scores) != (scores > threshold)
        if not wrong.any():
            return wrong
        rows = np.flatnonzero(wrong)
        if self.problem.lowered is not None:
            # No proof rests on a score within the form's rounding of the threshold.
            low, high = self.problem.lowered.score_range(batch.X[rows])
            wrong[rows] = ~((low <= threshold) & (threshold < high))
        else:
            tied = np.abs(scores[rows] - threshold) <= 2 * np.spacing(abs(threshold))
            # A proof by enumeration allows for no rounding, so only an evasion can be excused.
            flagged = scores[rows] > threshold
            wrong[rows] = flagged | tied | differ(scores[rows], threshold, rounding_slack(scores))
        return wrong

    def _verdicts(self, batch: RowBatch, scores: Floats) -> Bools:
        """Whether the user's object flags each row. It is not asked about rows that have no score."""
        flagged = np.zeros(len(scores), bool)
        scored = np.flatnonzero(~np.isnan(scores))
        dense = self.aligned.options.data.container != "sparse"
        width = batch.X.shape[1] if dense else stored_cells(batch.X).size // max(1, len(scores))
        for block in blocks(len(scored), width):
            rows = scored[block]
            piece = batch if len(rows) == len(scores) else batch.take(rows)
            flagged[rows] = self._ask(piece, scores[rows] > self.problem.threshold)
        self.rows_checked += len(scored)
        return flagged

    def _ask(self, batch: RowBatch, expected: Bools) -> Bools:
        """The object's verdicts. The first call settles how rows are built.

        The caller's container is used if the model takes it. A file does not say which container its owner
        loads it into, so the first one that gives the `expected` verdicts stands for it.
        """
        builders = [self.build] if self.build else [self.caller, *from_table(self.aligned)]
        answered = None
        failures = []
        for build in filter(None, builders):
            try:
                flagged = self._predict(build(batch))
            except Exception as error:
                failures.append(error)
                continue
            if build is self.caller or np.array_equal(flagged, expected):
                answered = build, flagged
                break
            answered = answered or (build, flagged)
        if answered is None:
            raise InputError(
                f"The model's own `predict` fails on these rows ({first_line(failures[0])}), so the audit "
                "cannot be checked against it. Give the rows as the model takes them in production."
            ) from failures[0]
        self.build = answered[0]
        return answered[1]

    def _predict(self, rows: Container) -> Bools:
        public = self.public
        if self.own_threshold and public.verdicts is not None:
            return np.asarray(public.verdicts(rows), bool)
        assert public.scores is not None
        return np.asarray(public.scores(rows), np.float64) > self.problem.threshold

    def _described(self, batch: RowBatch, index: int, flagged: bool) -> Disagreement:
        words = None
        if batch.changes is not None:
            words = _in_words(self.problem.threat, batch.changes.take(np.array([index]))) or None
        return Disagreement(int(batch.positions[index]), words, flagged)


@dataclass(frozen=True)
class _OwnObject:
    """The referee's policy after a disagreement: both Redan's reading and the user's object must pass."""

    check: OutsideCheck
    positions: Ints

    def passes(self, X: Matrix, proposals: Proposals, applied: Applied) -> Bools:
        read = SteadyModel(self.check.problem).passes(X, proposals, applied)
        return read & self.check.confirms(self.positions, applied)


def _join_batches(scored: list[tuple[RowBatch, Floats]]) -> tuple[RowBatch, Floats]:
    """Batches and their scores as one. Only the last batch may have edits."""
    batches, scores = zip(*scored, strict=True)
    positions = join_rows([batch.positions for batch in batches])
    changes = batches[-1].changes
    if changes is not None:
        start = np.r_[np.zeros(len(positions) - len(changes.row), np.int64), changes.start]
        changes = replace(changes, row=np.arange(len(positions)), start=start)
    return RowBatch(positions, join_rows([batch.X for batch in batches]), changes), join_rows(scores)


def _sample_rows(
    parts: Spool[Part], threat: Threat, budget: float, rng: np.random.Generator
) -> tuple[Ints, Matrix, Bools, Proposals]:
    """A sample of the evaded and of the proven rows, which does not depend on how the rows are chunked.

    Gives the rows' positions in the input, their cells, which of them are evaded, and the evasions of those.
    """
    statuses = [part.statuses(budget).astype(np.uint8) for part in parts]
    status = np.concatenate(statuses)
    chosen = np.zeros(len(status), bool)
    for name in ("evaded", "proven"):
        rows = np.flatnonzero(status == STATUSES.index(name))
        chosen[rng.choice(rows, min(SAMPLED_ROWS, len(rows)), replace=False)] = True
    positions, cells, evasions = [], [], []
    taken = 0
    for number, marks in enumerate(np.split(chosen, np.cumsum([len(each) for each in statuses])[:-1])):
        if marks.any() or not number:
            part = parts[number]
            rows = np.flatnonzero(marks)
            found = part.evasions_of(rows, threat)
            evasions.append(replace(found, row=found.row + taken))
            positions.append(part.chunk.rows[rows])
            cells.append(part.chunk.X[rows])
            taken += len(rows)
    is_evaded = status[chosen] == STATUSES.index("evaded")
    joined = Proposals.joined(*evasions)
    within_budget = joined.take(np.flatnonzero(is_evaded[joined.row]))
    return join_rows(positions), join_rows(cells), is_evaded, within_budget


def _single_edits(
    threat: Threat, budget: float, X: Matrix, rows: Ints, rng: np.random.Generator
) -> Proposals:
    """For each of `rows`, one random column moved as far as the budget and its range allow."""
    free = np.flatnonzero(threat.free)
    if not len(free):
        return Proposals.none()
    column = rng.choice(free, len(rows))
    old = np.nan_to_num(cells_at(X, rows, column))
    step = threat.costs(column).reach(budget)
    step = np.where(np.isinf(step) | (budget >= UNLIMITED), np.abs(old) + 1, step)
    step = np.where(threat.integer[column], np.floor(step), step)
    rises = threat.increase[column] & (~threat.decrease[column] | (rng.random(len(rows)) < 0.5))
    moved = np.clip(old + np.where(rises, step, -step), threat.low[column], threat.high[column])
    return Proposals(rows, np.arange(len(rows) + 1), column, np.where(threat.binary[column], 1 - old, moved))


def _in_words(threat: Threat, changes: Proposals) -> str:
    cells = zip(changes.column.tolist(), changes.value.tolist(), strict=True)
    return ", ".join(f"{threat.names[column]} = {value:g}" for column, value in cells)
