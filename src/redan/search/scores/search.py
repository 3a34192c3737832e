"""Runs the hunts of many rows side by side, and puts their questions to the model in large batches."""

import zlib
from collections.abc import Iterator

import numpy as np
from scipy import sparse

from redan.core.arrays import BLOCK_CELLS, Floats, Ints, Matrix, blocks, to_dense
from redan.rules.threat import settle
from redan.search.problem import Findings, Problem, Proposals
from redan.search.scores.hunt import TIE, Hunt
from redan.search.scores.moves import Moves

# Model evaluations for a row at effort 1: this many, and a few looks at each of its moves.
WORK, LOOKS = 2500, 3


class ScoreSearch:
    """`upper` comes from a local search on the model's scores, and `lower` from enumeration alone."""

    name = "score-search"

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        threat = problem.threat
        # Every hunt of a batch remembers its answers, and holds a few arrays as wide as the table.
        held = self._work(np.count_nonzero(threat.free)) + len(threat.names)
        self.batch = int(np.clip(2**19 // held, 1, 64))
        # Cells that are not 0/1 are not searched, so their edits bound nothing.
        self._complete = bool(threat.binary[threat.free].all())
        self._derived = np.array([column for column, _ in threat.derived], np.int64)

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
                    own = edits[edits < hunt.moves.count]
                    own = own[np.argsort(hunt.moves.column[own])]
                    start = np.array([0, len(own)])
                    yield Proposals(np.array([row]), start, hunt.moves.column[own], hunt.moves.value[own])

    def _scores(self, X: Matrix, hunts: list[Hunt], asked: dict[int, Ints]) -> dict[int, Floats]:
        """Score every row's sets, in calls of bounded size."""
        scores, pending, size = [], [], 0
        for row, sets in asked.items():
            original = X[row : row + 1]
            cells = 8 * (original.nnz + sets.shape[1]) if sparse.issparse(X) else X.shape[1]
            for block in blocks(len(sets), cells):
                added = (block.stop - block.start) * cells
                if pending and size + added > BLOCK_CELLS:
                    scores.append(self._call(pending))
                    pending, size = [], 0
                pending.append(self._edited(original, hunts[row].moves, sets[block]))
                size += added
        scores.append(self._call(pending))
        ends = np.cumsum([len(sets) for sets in asked.values()])
        return dict(zip(asked, np.split(np.concatenate(scores), ends[:-1]), strict=True))

    def _call(self, parts: list[Matrix]) -> Floats:
        rows = sparse.vstack(parts, format="csr") if sparse.issparse(parts[0]) else np.vstack(parts)
        return np.asarray(self.problem.score(rows), np.float64)

    def _edited(self, original: Matrix, moves: Moves, sets: Ints) -> Matrix:
        """One copy of the row for each set, with its edits made."""
        which, place = np.nonzero(sets < moves.count)
        column, value = moves.column[sets[which, place]], moves.value[sets[which, place]]
        dtype = original.dtype
        if len(self._derived):
            cells, dtype = moves.cells(sets), np.float64
            which = np.concatenate([which, np.tile(np.arange(len(sets)), len(self._derived))])
            column = np.concatenate([column, np.repeat(self._derived, len(sets))])
            value = np.concatenate([value, *(cells(derived) for derived in self._derived.tolist())])
        if not sparse.issparse(original):
            rows = np.repeat(original.astype(dtype), len(sets), axis=0)
            rows[which, column] = value
            return rows
        # The stored cells are overwritten in place, and the others are added as a second matrix.
        stored, shape = original.nnz, (len(sets), original.shape[1])
        slot = np.searchsorted(original.indices, column)
        present = np.append(original.indices, -1)[slot] == column
        data = np.tile(original.data.astype(dtype), len(sets))
        data[which[present] * stored + slot[present]] = value[present]
        starts = np.arange(len(sets) + 1, dtype=np.int32) * stored
        kept = sparse.csr_array((data, np.tile(original.indices.astype(np.int32), len(sets)), starts), shape)
        places = (which[~present].astype(np.int32), column[~present].astype(np.int32))
        return kept + sparse.csr_array((value[~present].astype(dtype), places), shape)
