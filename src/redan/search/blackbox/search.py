"""Runs the hunts of many rows side by side, and puts their questions to the model in large batches."""

import zlib
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy import sparse

from redan.core.arrays import Floats, Ints, Matrix, blocks, to_dense
from redan.rules.edits import Proposals, apply
from redan.rules.threat import settle
from redan.search.blackbox.hunt import TIE, Hunt
from redan.search.blackbox.moves import Moves
from redan.search.problem import Findings, Problem

# Model evaluations for a row at effort 1: this many, and a few looks at each of its moves.
WORK, LOOKS = 2500, 3


class ScoreSearch:
    """`upper` comes from a local search on the model's scores, and `lower` from enumeration alone."""

    name = "score-search"
    elastic = False

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        threat = problem.threat
        # Every hunt of a batch remembers its answers, and holds a few arrays as wide as the table.
        held = self._work(int(threat.free.sum())) + len(threat.names)
        self.batch = int(np.clip(2**19 // held, 1, 64))
        # Cells that are not 0/1 are not searched, so their edits bound nothing.
        self._complete = bool(threat.binary[threat.free].all())
        # Hunts ask about valid edits only.
        self._unconstrained = replace(threat, constraints=())

    def _work(self, moves: int) -> int:
        return max(1, int(self.problem.effort * (WORK + LOOKS * moves)))

    def __call__(self, X: Matrix) -> Findings:
        hunts = [self._hunt(X[row : row + 1]) for row in range(X.shape[0])]
        runs = {row: hunt.run() for row, hunt in enumerate(hunts)}
        asked = {row: next(run) for row, run in runs.items()}
        while asked:
            answers = self._scores(X, hunts, asked)
            asked = {}
            for row, scores in answers.items():
                try:
                    asked[row] = runs[row].send(scores)
                except StopIteration:
                    continue
        lower = np.array([hunt.lower if self._complete else 0.0 for hunt in hunts])
        # With no set left to try, any finite cost above the budget will do.
        beyond = min(2 * self.problem.budget + 1, 1e300)
        # The referee may add the same prices in another order, so the last digit is rounded down.
        lower = settle(np.where(np.isfinite(lower), lower * (1 - 2 * TIE), beyond))
        return Findings(lower, Proposals.joined(Proposals.none(), *self._proposals(hunts)))

    def _hunt(self, row: Matrix) -> Hunt:
        cells = to_dense(row)[0]
        moves = Moves(self.problem.threat, cells)
        content = zlib.crc32(np.nan_to_num(cells + 0.0, nan=-1).tobytes())
        rng = np.random.default_rng([self.problem.seed % 2**64, content])
        return Hunt(self.problem, moves, self._work(moves.count), rng)

    def _proposals(self, hunts: list[Hunt]) -> Iterator[Proposals]:
        for row, hunt in enumerate(hunts):
            # The runners-up stand in if the referee's batch rounds the best one the other way.
            for edits in hunt.found[-3:]:
                if hunt.moves.cost(edits)[0] < hunt.budget:
                    yield hunt.moves.proposals(row, edits)

    def _scores(self, X: Matrix, hunts: list[Hunt], asked: dict[int, Ints]) -> dict[int, Floats]:
        """Score every row's sets, in calls of bounded size."""
        edits = Proposals.joined(*(hunts[row].moves.proposals(row, sets) for row, sets in asked.items()))
        cells = X.shape[1]
        if sparse.issparse(X):
            cells = 8 * (np.diff(X.indptr).max() + np.diff(edits.start).max() + 1)
        every, scores = np.arange(len(edits.row)), np.empty(len(edits.row))
        for block in blocks(len(every), cells):
            scores[block] = self.problem.score(apply(self._unconstrained, X, edits.take(every[block])).X)
        ends = np.cumsum([len(sets) for sets in asked.values()])
        return dict(zip(asked, np.split(scores, ends[:-1]), strict=True))
