"""A table's missing cells, counted for the user."""

import numpy as np
from scipy import sparse

from redan.core.arrays import blocks, stored
from redan.core.errors import listing
from redan.core.text import counted
from redan.data.table import Table


class Gaps:
    def __init__(self, from_file: bool) -> None:
        self.from_file = from_file
        self.cells = self.rows = self.infinite = 0
        self.columns: set[int] = set()

    def count(self, chunk: Table) -> Table:
        """Count its missing cells, after making a file's infinite ones missing in place."""
        X = chunk.X
        if X.dtype == np.uint8:
            return chunk
        values, found = stored(X), []
        for block in blocks(len(values), 16 * values.size // max(1, len(values))):
            piece = values[block]
            if np.isfinite(piece).all():
                continue
            if self.from_file and (endless := np.isinf(piece)).any():
                self.infinite += int(endless.sum())
                piece[endless] = np.nan
            found.append(np.flatnonzero(np.isnan(piece)) + block.start * (piece.size // len(piece)))
        if not found or not len(at := np.concatenate(found)):
            return chunk
        if sparse.issparse(X):
            rows, columns = np.searchsorted(X.indptr, at, side="right"), X.indices[at]
        else:
            rows, columns = np.divmod(at, X.shape[1])
        self.cells, self.rows = self.cells + len(at), self.rows + int(np.count_nonzero(np.diff(rows))) + 1
        self.columns.update(np.flatnonzero(np.bincount(columns)).tolist())
        return chunk

    def notes(self, names: tuple[str, ...]) -> list[str]:
        if not self.cells:
            return []
        affected = listing((names[column] for column in sorted(self.columns)), 4)
        were = f" ({self.infinite:,} infinite in the file)" if self.infinite else ""
        cells, rows = counted(self.cells, "cell"), counted(self.rows, "row")
        return [f"Kept as missing values: {cells}{were} of {rows}, in {affected}."]
