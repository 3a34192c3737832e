"""Nyström approximation: a linear SVM on a row's RBF similarities to a few training rows, the anchors."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.svm import LinearSVC

from redan.core.arrays import Floats, Ints, Matrix
from redan.models.detector import Detector, Options
from redan.models.forms import Kernel, Lowered
from redan.models.libraries.scikit.columns import Columns
from redan.models.libraries.scikit.points import negative_distances


@dataclass(eq=False)
class NystromSvm(BaseEstimator):
    """The similarities are not whitened, so the weights are the dual coefficients of a kernel SVM."""

    anchors: int = 300
    gamma: float | None = None
    C: float = 1.0
    max_iter: int = 5000
    random_state: int = 0

    def fit(self, X: Matrix, y: Ints) -> Self:
        chosen = np.random.default_rng(self.random_state).permutation(X.shape[0])[: self.anchors]
        self.anchors_ = X[chosen].astype(np.float64)
        self.gamma_ = self.gamma or 1 / X.shape[1]
        self.svm_ = LinearSVC(C=self.C, max_iter=self.max_iter, dual=False).fit(self._similarities(X), y)
        return self

    def _similarities(self, X: Matrix) -> Floats:
        return rbf_kernel(X.astype(np.float64), self.anchors_, gamma=self.gamma_)

    def decision_function(self, X: Matrix) -> Floats:
        return self.svm_.decision_function(self._similarities(X))

    def detector(self, options: Options) -> Detector:
        count, width = self.anchors_.shape
        # The features reach the kernel untransformed, and need no names.
        columns = Columns.raw([""] * width, np.arange(width), width, np.float64)
        exponents = negative_distances(self.anchors_, columns, self.gamma_)
        lowered = Lowered(Kernel(exponents, self.svm_.coef_[0].copy(), float(self.svm_.intercept_[0])))
        title = f"Nyström RBF SVM, {count:,} anchors"
        return Detector(title, self.decision_function, lambda: lowered, threshold=0.0, probability=False)
