"""Calling the classifiers of scikit-learn, and those that share its interface."""

import warnings
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import DTypeLike
from scipy import sparse

from redan.core.arrays import Ints, Matrix, to_csr


class Estimator(Protocol):
    def fit(self, X: Matrix, y: Ints) -> object: ...


EstimatorT = TypeVar("EstimatorT", bound=Estimator)


def fitted(estimator: EstimatorT, X: Matrix, y: Ints) -> EstimatorT:
    """Fit and return the estimator. Ctrl-C is raised: scikit-learn's networks would only stop early."""
    # The limits on iterations are deliberate, and the held-out figures say whether they were enough.
    with warnings.catch_warnings(action="ignore"):
        warnings.filterwarnings("error", "Training interrupted")
        try:
            estimator.fit(X, y)
        except UserWarning:
            raise KeyboardInterrupt from None
    return estimator


def library_csr(X: Matrix, dtype: DTypeLike) -> Matrix:
    """CSR with the 32-bit indices that scikit-learn's trees insist on."""
    X = to_csr(X, dtype)
    return sparse.csr_matrix((X.data, X.indices.astype(np.int32), X.indptr.astype(np.int32)), shape=X.shape)
