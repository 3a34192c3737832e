"""Counting a table's missing and infinite cells, for a note to the user."""

import numpy as np
from scipy import sparse

from redan.core.arrays import Ints, Matrix, blocks, stored_cells
from redan.core.errors import listing
from redan.core.text import plural
from redan.data.table import Table

# Blocks this many times smaller than usual stay in the processor's cache between the tests of their cells.
_SMALLER_BLOCKS = 16


class NonFiniteCells:
    """The cells of one table that are NaN or infinite, counted over all its chunks."""

    def __init__(self) -> None:
        self._missing = _Tally("Kept as missing values")
        self._infinite = _Tally("Kept as infinities")

    def count(self, chunk: Table) -> Table:
        """Count in one more chunk, and give it back."""
        if chunk.X.dtype == np.uint8:
            return chunk
        values = stored_cells(chunk.X)
        width = values.size // max(1, len(values))
        missing = [np.empty(0, np.int64)]
        infinite = [np.empty(0, np.int64)]
        for block in blocks(len(values), _SMALLER_BLOCKS * width):
            piece = values[block]
            if not np.isfinite(piece).all():
                missing.append(np.flatnonzero(np.isnan(piece)) + block.start * width)
                infinite.append(np.flatnonzero(np.isinf(piece)) + block.start * width)
        self._missing.add(chunk.X, np.concatenate(missing))
        self._infinite.add(chunk.X, np.concatenate(infinite))
        return chunk

    def notes(self, names: tuple[str, ...]) -> list[str]:
        """A sentence for each kind of cell that occurs. `names` are the table's features."""
        return [tally.sentence(names) for tally in (self._missing, self._infinite) if tally.cells]


class _Tally:
    def __init__(self, heading: str) -> None:
        self.heading = heading
        self.cells = 0
        self.rows = 0
        self.columns: set[int] = set()

    def add(self, X: Matrix, places: Ints) -> None:
        """`places` are increasing positions among the values that `X` stores."""
        if not len(places):
            return
        if sparse.issparse(X):
            rows = np.searchsorted(X.indptr, places, side="right")
            columns = X.indices[places]
        else:
            rows, columns = np.divmod(places, X.shape[1])
        self.cells += len(places)
        self.rows += int(np.count_nonzero(np.diff(rows))) + 1
        self.columns.update(np.flatnonzero(np.bincount(columns)).tolist())

    def sentence(self, names: tuple[str, ...]) -> str:
        affected = listing((names[column] for column in sorted(self.columns)), 4)
        return f"{self.heading}: {plural(self.cells, 'cell')} of {plural(self.rows, 'row')}, in {affected}."
