"""One hidden Markov model for each class, fitted by hmmlearn."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from hmmlearn.hmm import CategoricalHMM
from sklearn.base import BaseEstimator

from redan.core.arrays import Floats, Ints, Matrix, to_csr
from redan.core.errors import InputError
from redan.models.detector import Detector, Options
from redan.models.forms import Chain, Hmm, Lowered
from redan.models.forms.hmm import FLOOR


@dataclass(eq=False)
class HmmPair(BaseEstimator):
    """A row is the sequence of the columns that it has. The class under which it is likelier wins."""

    states: int = 6
    iterations: int = 10
    random_state: int = 0

    def fit(self, X: Matrix, y: Ints) -> Self:
        rows = to_csr(X != 0)
        self.models_ = [self._fit_class(rows[np.flatnonzero(y == label)]) for label in (1, 0)]
        return self

    def _fit_class(self, rows: Matrix) -> CategoricalHMM:
        """Baum-Welch. Its probabilities are then kept above FLOOR, and rounded to float32."""
        if not rows.nnz:
            raise InputError("All rows of one class are empty, so it has no sequences. Try another kind.")
        settings = {"n_iter": self.iterations, "random_state": self.random_state, "implementation": "scaling"}
        model = CategoricalHMM(self.states, n_features=rows.shape[1], **settings)
        lengths = np.diff(rows.indptr)
        model.fit(rows.indices[:, None], lengths[lengths > 0])
        for name in ("startprob_", "transmat_", "emissionprob_"):
            chances = np.maximum(getattr(model, name), FLOOR)
            chances /= chances.sum(axis=-1, keepdims=True)
            setattr(model, name, chances.astype(np.float32).astype(np.float64))
        return model

    def decision_function(self, X: Matrix) -> Floats:
        """The log-likelihood ratio of each row; 0 for an empty one."""
        rows = to_csr(X != 0)
        malicious, benign = self.models_
        sequences = np.split(rows.indices[:, None], rows.indptr[1:-1])
        return np.array([malicious.score(one) - benign.score(one) if len(one) else 0.0 for one in sequences])

    def detector(self, options: Options) -> Detector:
        malicious, benign = (Chain(m.startprob_, m.transmat_, m.emissionprob_) for m in self.models_)
        width = benign.emissions.shape[1]
        lowered = Lowered(Hmm(malicious, benign, np.arange(width), width))
        description = f"Two hidden Markov models of {self.states} states"
        return Detector(description, self.decision_function, lambda: lowered, 0.0, probability=False)
