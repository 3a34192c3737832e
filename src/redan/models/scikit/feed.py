"""Handing rows to a model in the form that it was fitted on, quietly, and leaving it as it was."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from redan.core.arrays import Bools, Floats, Matrix, blocks, to_csr, to_dense
from redan.core.errors import InputError, first_line
from redan.models.scikit.layout import Layout

_lock, _silenced, _inside = threading.Lock(), ExitStack(), 0


@contextmanager
def silence() -> Iterator[None]:
    """No warnings. Their filters belong to the process, so the last thread to leave restores them."""
    global _inside
    with _lock:
        if not _inside:
            _silenced.enter_context(warnings.catch_warnings(action="ignore"))
        _inside += 1
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        with _lock:
            _inside -= 1
            if not _inside:
                _silenced.close()


@dataclass(frozen=True)
class Feed:
    """A `Detector.score`. It gives NaN for each row that the model refuses."""

    respond: Callable[[Any], Floats]
    layout: Layout
    description: str
    # Whether the model needs a frame, may be given sparse rows, and might write to the rows.
    framed: bool
    takes_sparse: bool
    writes: bool
    # Whether even dense rows go to it as sparse ones.
    packs: bool = False

    def __call__(self, X: Matrix) -> Floats:
        X = to_csr(X) if self.packs else X
        with silence():
            if self.takes_sparse and sparse.issparse(X) and X.shape[0] and X.nnz < 2**31:
                odd = np.zeros(X.shape[0], bool)
                odd[np.searchsorted(X.indptr, np.flatnonzero(~np.isfinite(X.data)), "right") - 1] = True
                if odd.any() and not odd.all():
                    return _merge(odd, self._dense(X[odd]), self(X[~odd]))
                if not odd.any():
                    try:
                        return self.respond(self._packed(X))
                    except (TypeError, ValueError):
                        pass
            return self._dense(X)

    def _packed(self, X: Matrix) -> Any:
        parts = X.data.astype(self.layout.dtype), X.indices.astype(np.int32), X.indptr.astype(np.int32)
        return sparse.csr_matrix(parts, shape=X.shape)

    def _dense(self, X: Matrix) -> Floats:
        scores = np.full(X.shape[0], np.nan)
        for block in blocks(*X.shape):
            cells = to_dense(X[block], self.layout.dtype)
            if not self.layout.text:
                scores[block] = self._ask(cells)
            elif (valid := self.layout.valid(cells)).any():
                scores[block][valid] = self._ask(cells[valid])
        return scores

    def _ask(self, cells: Floats) -> Floats:
        try:
            given = cells.copy() if self.writes else cells
            return self.respond(self.layout.frame(given) if self.framed else given)
        except ValueError as error:
            message = str(error)
        except Exception as error:
            raise InputError(
                f"The model ({self.description}) failed on the data's rows: {first_line(error)}. "
                "Check that it takes these columns, and was saved by this version of scikit-learn."
            ) from error
        # One bad row fails its whole batch. Rows with bad cells in the same places are refused together.
        bad = np.where(np.isnan(cells), 1, 2 * (np.abs(cells) > np.finfo(np.float32).max)).astype(np.uint8)
        apart: Any = bad.any(axis=1)
        if apart.all():
            apart = (bad == bad[0]).all(axis=1)
        if len(cells) == 1 or (apart.all() and ("NaN" in message or "infinity" in message)):
            return np.full(len(cells), np.nan)
        if apart.all() or not apart.any() or (bad.any(axis=1).all() and apart.mean() < 0.25):
            apart = np.arange(len(cells)) < len(cells) // 2
        return _merge(apart, self._ask(cells[apart]), self._ask(cells[~apart]))


def _merge(chosen: Bools, theirs: Floats, others: Floats) -> Floats:
    scores = np.empty(len(chosen))
    scores[chosen], scores[~chosen] = theirs, others
    return scores
