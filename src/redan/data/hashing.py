"""A table's SHA-256 digest, which results record, and which must not change between releases."""

import hashlib
import json
from collections.abc import Iterator

import numpy as np
from scipy import sparse

from redan.core.arrays import Ints, Matrix, blocks, to_dense
from redan.data.table import BaseTable


def digest(table: BaseTable) -> str:
    """SHA-256 of the names, values and labels: the same however the values are stored or cut in chunks."""
    places_hash = hashlib.sha256()
    values_hash = hashlib.sha256()
    rows_before = 0
    for chunk in table.chunks():
        for places, values in _nonzero_cells(chunk.X):
            places = places + rows_before * len(table.names)
            places_hash.update(places.astype("<i8", copy=False).data)
            # 1, the commonest value by far, needs no bytes of its own. NaN has many bit patterns.
            is_other = values != 1
            others = np.where(np.isnan(values[is_other]), np.nan, values[is_other])
            values_hash.update(np.column_stack([places[is_other], others]).tobytes())
        rows_before += len(chunk)
    unlabelled = next(table.chunks()).y is None
    total = hashlib.sha256(json.dumps([table.names, table.length, unlabelled]).encode())
    total.update(places_hash.digest() + values_hash.digest())
    for chunk in table.chunks():
        if chunk.y is not None:
            total.update(chunk.y.astype(np.int8).tobytes())
    return total.hexdigest()


def _nonzero_cells(X: Matrix) -> Iterator[tuple[Ints, np.ndarray]]:
    """The places in row-major order, and the values, of the cells that are not 0, some rows at a time."""
    height, width = X.shape
    if sparse.issparse(X):
        yield np.repeat(np.arange(height, dtype=np.int64) * width, np.diff(X.indptr)) + X.indices, X.data
        return
    for block in blocks(height, width):
        cells = to_dense(X[block], X.dtype).ravel()
        places = np.flatnonzero(cells != 0)
        yield places + block.start * width, cells[places]
