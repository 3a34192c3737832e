"""A table's SHA-256 digest, which results record, and which must not change between releases."""

import hashlib
import json
from collections.abc import Iterator

import numpy as np
from scipy import sparse

from redan.core.arrays import Floats, Ints, Matrix, blocks, to_dense
from redan.core.spool import Spool
from redan.data.streams import map_ahead
from redan.data.table import BaseTable

# Blocks this many times smaller than usual stay in the processor's cache from one step to the next.
_SMALLER_BLOCKS = 32


def digest(table: BaseTable) -> str:
    """SHA-256 of the names, values and labels: the same however the values are stored or cut in chunks."""
    width = len(table.names)
    labels = Spool[np.ndarray]()

    def pieces() -> Iterator[tuple[int, Matrix]]:
        rows_before = 0
        for chunk in table.chunks():
            if chunk.y is not None:
                labels.append(chunk.y.astype(np.int8))
            if sparse.issparse(chunk.X):
                yield rows_before * width, chunk.X
            else:
                for block in blocks(len(chunk), _SMALLER_BLOCKS * width):
                    yield (rows_before + block.start) * width, chunk.X[block]
            rows_before += len(chunk)

    places_hash = hashlib.sha256()
    values_hash = hashlib.sha256()
    for places, others in map_ahead(lambda piece: _nonzero_cells(*piece), pieces()):
        places_hash.update(places.data)
        values_hash.update(others.data)
    total = hashlib.sha256(json.dumps([table.names, table.length, not len(labels)]).encode())
    total.update(places_hash.digest() + values_hash.digest())
    for y in labels:
        total.update(y.data)
    return total.hexdigest()


def _nonzero_cells(first: int, X: Matrix) -> tuple[Ints, Floats]:
    """The row-major places, from `first`, of the cells that are not 0; and (place, value) of those not 1."""
    height, width = X.shape
    if sparse.issparse(X):
        places = np.repeat(np.arange(height, dtype=np.int64) * width, np.diff(X.indptr)) + X.indices
        values = X.data
    else:
        cells = to_dense(X, X.dtype).ravel()
        places = np.flatnonzero(cells != 0)
        values = cells[places]
    places = (places + first).astype("<i8", copy=False)
    # 1, the commonest value by far, needs no bytes of its own. NaN has many bit patterns.
    other = np.flatnonzero(values != 1)
    others = np.column_stack([places[other], values[other].astype(np.float64, copy=False)])
    others[np.isnan(others)] = np.nan
    return places, others.ravel()
