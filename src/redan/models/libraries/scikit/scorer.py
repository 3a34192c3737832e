"""`Detector.score` for a scikit-learn model: its own methods, on rows in the form that it takes."""

import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from redan.core.arrays import Bools, Floats, Matrix, blocks, storing_zeros, to_csr, to_dense
from redan.core.errors import InputError, first_line
from redan.models.classes import match_verdicts, predicted_flags
from redan.models.containers import Batch, row_count
from redan.models.libraries.scikit._compat import Estimator
from redan.models.libraries.scikit.boosters import without_tiny_cells
from redan.models.libraries.scikit.kinds import chain, sklearn_name
from redan.models.libraries.scikit.layout import DOCUMENTS, InputLayout
from redan.models.libraries.scikit.verdict import Scoring
from redan.models.verdicts import follow_verdicts

# `predict` may round in another way than the score does, even in float32, so it decides rows this close.
_NEAR_THRESHOLD = 1e-6
# Gives one number for each row of a batch.
_Method = Callable[[Batch], Floats]


class _Silence:
    """No warnings. Their filters belong to the process, so the last thread to leave restores them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._filters = ExitStack()
        self._threads_inside = 0

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._threads_inside:
                self._filters.enter_context(warnings.catch_warnings(action="ignore"))
            self._threads_inside += 1
        try:
            with np.errstate(all="ignore"):
                yield
        finally:
            with self._lock:
                self._threads_inside -= 1
                if not self._threads_inside:
                    self._filters.close()


silence = _Silence()


@dataclass(frozen=True, kw_only=True)
class Scorer:
    """Scores rows, and gives NaN for each that the model refuses."""

    model: Estimator
    description: str
    layout: InputLayout
    verdict: Scoring
    # Whether the scores must agree with `predict` at the model's own threshold.
    follow_predict: bool
    # What `predict` calls each class.
    labels: Sequence[object]
    # Whether the model needs a frame, and whether it might write to its rows.
    needs_frame: bool
    may_write: bool
    # Whether sparse rows get the scores of dense ones, and so need not be made dense.
    takes_sparse: bool
    # Whether even dense rows go to it as a sparse matrix, and the columns in which that stores its zeros.
    needs_sparse: bool = False
    stored_zeros: tuple[int, ...] = ()
    # Whether XGBoost gets sparse rows, from Redan or from an encoder.
    drops_tiny_cells: bool

    def __call__(self, X: Matrix) -> Floats:
        X = self.layout.rounding.rows(X)
        if self.drops_tiny_cells and X.dtype.kind == "f":
            X = without_tiny_cells(X)
        threshold, rule = self.verdict.threshold, self.verdict.rule
        with silence():
            scores = self._answers(self._scores, X)
            if not self.follow_predict or threshold is None or rule == "largest":
                return scores
            near = np.inf if rule == "unknown" else _NEAR_THRESHOLD * max(1.0, abs(threshold))
            asked = np.flatnonzero(np.abs(scores - threshold) <= near)
            flags = self._answers(self._flags, X[asked])
        agree = follow_verdicts if rule == "unknown" else match_verdicts
        scores[asked] = np.where(np.isnan(flags), np.nan, agree(scores[asked], flags == 1, threshold))
        return scores

    def accepts_sparse(self) -> bool:
        """Whether the model answers a sparse row at all."""
        with silence(), suppress(Exception):
            self._scores(self._as_sparse(np.zeros((1, self.layout.width or 1)), self.layout.dtypes))
            return True
        return False

    @property
    def _refusals(self) -> tuple[type[Exception], ...]:
        """How the model refuses a row. `CategoricalNB` does not check that it knows a code."""
        is_categorical = sklearn_name(chain(self.model)[-1]) == "CategoricalNB"
        return (ValueError, IndexError) if is_categorical else (ValueError,)

    def _scores(self, rows: Batch) -> Floats:
        return self.verdict.scores(self.model, rows, follow_predict=self.follow_predict)

    def _flags(self, rows: Batch) -> Floats:
        predicted = np.ravel(self.model.predict(rows))
        if len(predicted) != row_count(rows) or not np.isin(predicted, np.array(self.labels)).all():
            raise InputError(
                f"The `predict` of the model ({self.description}) does not give one of its classes for each "
                "row. Give --threshold to go by its scores alone."
            )
        return predicted_flags(predicted, self.labels, self.verdict.malicious).astype(np.float64)

    def _answers(self, method: _Method, X: Matrix) -> Floats:
        """The method's answers. A row that its columns' integer types cannot hold goes in floating point."""
        fits = self.layout.fits_types(X)
        if fits.all():
            return self._in_types(method, X, self.layout.dtypes)
        own = self._in_types(method, X[fits], self.layout.dtypes)
        return _merge(fits, own, self._in_types(method, X[~fits], self.layout.float_dtypes))

    def _in_types(self, method: _Method, X: Matrix, dtypes: Sequence[np.dtype]) -> Floats:
        if not X.shape[0]:
            return np.empty(0)
        if DOCUMENTS in self.layout.tokens:
            valid = self.layout.valid(X)
            answers = method(self.layout.frame(X[valid], dtypes)) if valid.any() else np.empty(0)
            return _merge(valid, answers, np.full(np.count_nonzero(~valid), np.nan))
        if self.needs_sparse or (self.takes_sparse and sparse.issparse(X) and X.nnz < 2**31):
            X = to_csr(X, X.dtype)
            not_finite = np.zeros(X.shape[0], bool)
            not_finite[np.searchsorted(X.indptr, np.flatnonzero(~np.isfinite(X.data)), "right") - 1] = True
            if not not_finite.any():
                with suppress(TypeError, ValueError):
                    return method(self._as_sparse(X, dtypes))
            elif not not_finite.all():
                odd = self._in_blocks(method, X[not_finite], dtypes)
                return _merge(not_finite, odd, self._in_types(method, X[~not_finite], dtypes))
        return self._in_blocks(method, X, dtypes)

    def _in_blocks(self, method: _Method, X: Matrix, dtypes: Sequence[np.dtype]) -> Floats:
        def call(cells: Floats) -> Floats:
            if self.needs_sparse:
                return method(self._as_sparse(cells, dtypes))
            cells = cells.copy() if self.may_write else cells
            return method(self.layout.frame(cells, dtypes) if self.needs_frame else cells)

        answers = np.full(X.shape[0], np.nan)
        for block in blocks(*X.shape):
            cells = to_dense(X[block], self.layout.common_type(dtypes))
            if not (self.layout.text or self.layout.tokens):
                answers[block] = self._sparing_the_batch(call, cells)
            elif (valid := self.layout.valid(cells)).any():
                answers[block][valid] = self._sparing_the_batch(call, cells[valid])
        return answers

    def _as_sparse(self, X: Matrix, dtypes: Sequence[np.dtype]) -> Batch:
        """A fresh CSR matrix with the int32 indices that scikit-learn's trees insist on."""
        X = to_csr(X, self.layout.common_type(dtypes))
        X = storing_zeros(X, self.stored_zeros)
        parts = X.data.copy(), X.indices.astype(np.int32), X.indptr.astype(np.int32)
        return sparse.csr_matrix(parts, shape=X.shape)

    def _sparing_the_batch(self, call: Callable[[Floats], Floats], cells: Floats) -> Floats:
        """The answers, by splitting a batch that the model refuses until the rows at fault stand alone."""
        try:
            return call(cells)
        except InputError:
            raise
        except self._refusals as error:
            # scikit-learn raises a plain ValueError for every refusal, so only the text tells this one.
            blames_cells = "NaN" in str(error) or "infinity" in str(error)
        except Exception as error:
            raise InputError(
                f"The model ({self.description}) failed on the data's rows: {first_line(error)}. "
                "Check that it takes these columns, and was saved by this version of scikit-learn."
            ) from error
        group = None if len(cells) == 1 else _split_refused(cells, blames_cells)
        if group is None:
            return np.full(len(cells), np.nan)
        return _merge(
            group, self._sparing_the_batch(call, cells[group]), self._sparing_the_batch(call, cells[~group])
        )


def _split_refused(cells: Floats, blames_cells: bool) -> Bools | None:
    """One of two parts into which to split refused rows, or None if all are refused for the same cells."""
    # For each cell: 1 if it is missing, 2 if it is too large for float32, and otherwise 0.
    fault = np.where(np.isnan(cells), 1, 2 * (np.abs(cells) > np.finfo(np.float32).max)).astype(np.uint8)
    faulty = np.count_nonzero(fault, axis=1) > 0
    if faulty.any() and not faulty.all():
        return faulty
    if faulty.all():
        like_first = (fault == fault[0]).all(axis=1)
        if like_first.all() and blames_cells:
            return None
        # Peeling off a small group at a time would take as many calls as there are groups.
        if 0.25 <= like_first.mean() < 1:
            return like_first
    return np.arange(len(cells)) < len(cells) // 2


def _merge(chosen: Bools, theirs: Floats, others: Floats) -> Floats:
    merged = np.empty(len(chosen))
    merged[chosen] = theirs
    merged[~chosen] = others
    return merged
