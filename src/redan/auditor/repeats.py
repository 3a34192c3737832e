"""Searching equal rows once. Scans and floods repeat their flows, and malware families their features."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import numpy as np
from scipy import sparse

from redan.core.arrays import Ints, Matrix
from redan.search.problem import Findings


@dataclass(frozen=True)
class Repeats:
    """The rows `X`, and those of them that are to be searched."""

    X: Matrix
    distinct: Matrix
    # For each row of `X`, its place in `distinct`.
    place: Ints

    @classmethod
    def none(cls, X: Matrix) -> Self:
        """Every row is searched."""
        return cls(X, X, np.arange(X.shape[0]))

    @classmethod
    def of(cls, X: Matrix) -> Self:
        """Rows are equal if their bytes are. A hash alone could hand one row another's proof."""
        if sparse.issparse(X):
            spans = pairwise(X.indptr.tolist())
            keys = (X.indices[start:end].tobytes() + X.data[start:end].tobytes() for start, end in spans)
        else:
            keys = (row.tobytes() for row in X)
        places: dict[bytes, int] = {}
        place = np.array([places.setdefault(key, len(places)) for key in keys], np.int64)
        return cls(X, X if len(places) == len(place) else X[np.unique(place, return_index=True)[1]], place)

    @property
    def count(self) -> int:
        """How many rows need no search of their own."""
        return self.X.shape[0] - self.distinct.shape[0]

    def for_every_row(self, findings: Findings) -> Findings:
        """The findings for `X`, given those for `distinct`, whose proposals are sorted by row."""
        if not self.count:
            return findings
        starts = np.searchsorted(findings.proposals.row, np.arange(len(findings.lower) + 1))
        counts = np.diff(starts)[self.place]
        rows = np.repeat(np.arange(len(self.place)), counts)
        within_row = np.arange(len(rows)) - np.searchsorted(rows, rows)
        proposals = findings.proposals.take(starts[self.place[rows]] + within_row)
        return Findings(findings.lower[self.place], replace(proposals, row=rows))
