"""The black-box search of 0/1 features: it runs many rows' searches in step, and batches their queries."""

import zlib
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy import sparse

from redan.core.arrays import Floats, Ints, Matrix, blocks, to_dense
from redan.rules.edits import Proposals, apply
from redan.rules.threat import settle
from redan.search.blackbox.binary import COST_TOLERANCE, RowSearch
from redan.search.blackbox.flip_sets import FlipSets
from redan.search.problem import Findings, Problem

# Model evaluations for a row at effort 1: this many, and a few more for each of its flips.
WORK = 2500
WORK_PER_FLIP = 3
# A batch holds about this many remembered scores, in at most this many rows.
_BATCH_SCORES = 2**19
_MOST_ROWS = 64
# Besides its best evasion, a row proposes this many earlier ones, in case the referee rounds the best up.
_RUNNERS_UP = 2


class ScoreSearch:
    """`upper` comes from a local search on the model's scores, and `lower` from enumeration alone."""

    name = "score-search"
    elastic = False

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        threat = problem.threat
        # Every search of a batch remembers its answers, and holds a few arrays as wide as the table.
        held = self._work(int(threat.free.sum())) + len(threat.names)
        self.batch = int(np.clip(_BATCH_SCORES // held, 1, _MOST_ROWS))
        # Cells that are not 0/1 are not searched, so their edits bound nothing.
        self._complete = bool(threat.binary[threat.free].all())
        # The searches ask about valid edits only.
        self._unconstrained = replace(threat, constraints=())

    def _work(self, flips: int) -> int:
        """The model evaluations allowed for a row with this many flips."""
        return max(1, int(self.problem.effort * (WORK + WORK_PER_FLIP * flips)))

    def __call__(self, X: Matrix) -> Findings:
        """Search each of the flagged rows `X`."""
        searches = [self._row_search(X[row : row + 1]) for row in range(X.shape[0])]
        runs = {row: search.run() for row, search in enumerate(searches)}
        asked = {row: next(run) for row, run in runs.items()}
        while asked:
            answers = self._scores(X, searches, asked)
            asked = {}
            for row, scores in answers.items():
                try:
                    asked[row] = runs[row].send(scores)
                except StopIteration:
                    continue
        lower = np.array([search.lower if self._complete else 0.0 for search in searches])
        # With no set left to try, any finite cost above the budget will do.
        beyond = min(2 * self.problem.budget + 1, 1e300)
        # The referee may add the same prices in another order, so the last digit is rounded down.
        lower = settle(np.where(np.isfinite(lower), lower * (1 - 2 * COST_TOLERANCE), beyond))
        return Findings(lower, Proposals.joined(Proposals.none(), *self._proposals(searches)))

    def _row_search(self, row: Matrix) -> RowSearch:
        cells = to_dense(row)[0]
        flips = FlipSets(self.problem.threat, cells)
        # The seed depends on the row itself, and not on its place in the batch.
        content = zlib.crc32(np.nan_to_num(cells + 0.0, nan=-1).tobytes())
        rng = np.random.default_rng([self.problem.seed % 2**64, content])
        return RowSearch(self.problem, flips, self._work(flips.count), rng)

    def _proposals(self, searches: list[RowSearch]) -> Iterator[Proposals]:
        for row, search in enumerate(searches):
            for edits in search.found[-1 - _RUNNERS_UP :]:
                if search.flips.cost(edits)[0] < search.budget:
                    yield search.flips.proposals(row, edits)

    def _scores(self, X: Matrix, searches: list[RowSearch], asked: dict[int, Ints]) -> dict[int, Floats]:
        """Score every row's sets of flips, in calls of bounded size."""
        edits = Proposals.joined(*(searches[row].flips.proposals(row, sets) for row, sets in asked.items()))
        cells = X.shape[1]
        if sparse.issparse(X):
            cells = 8 * (np.diff(X.indptr).max() + np.diff(edits.start).max() + 1)
        every = np.arange(len(edits.row))
        scores = np.empty(len(edits.row))
        for block in blocks(len(every), cells):
            scores[block] = self.problem.score(apply(self._unconstrained, X, edits.take(every[block])).X)
        ends = np.cumsum([len(sets) for sets in asked.values()])
        return dict(zip(asked, np.split(scores, ends[:-1]), strict=True))
