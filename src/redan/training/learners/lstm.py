"""An LSTM over a row's cells, fitted by PyTorch."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import DTypeLike
from sklearn.base import BaseEstimator
from sklearn.linear_model import LogisticRegression

from redan.core.arrays import Floats, Ints, Matrix, blocks, take_columns, to_dense
from redan.models.detector import Detector, Options
from redan.models.forms import Link, Lowered, Lstm, Step

# A row is read one cell a step. A wider one is read several cells at a time, to keep within these steps.
MOST_STEPS = 256


@dataclass(eq=False)
class LstmClassifier(BaseEstimator):
    """With `sort`, columns are read from the most benign to the most malicious, as a linear model has them.

    Fed one cell a step, an LSTM knows a feature only by counting steps. Where neighbours mean much the
    same, a rough count will do, and it learns in a fraction of the updates.
    """

    hidden: int = 64
    updates: int = 600
    batch: int = 32
    rate: float = 0.02
    sort: bool = True
    random_state: int = 0

    def fit(self, X: Matrix, y: Ints) -> Self:
        rows, width = X.shape
        per_step = math.ceil(width / MOST_STEPS)
        order = np.arange(width)
        if self.sort:
            order = np.argsort(LogisticRegression().fit(X, y).coef_[0], kind="stable")
        # Steps by cells. -1 pads the first step with zeros.
        self.columns_ = np.append(np.full(-width % per_step, -1), order).reshape(-1, per_step)
        rng = np.random.default_rng(self.random_state)
        self._initialise(rng)
        parameters = [*self.lstm_.parameters(), *self.head_.parameters()]
        optimiser = torch.optim.Adam(parameters)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, self.rate, total_steps=self.updates)
        for _ in range(self.updates):
            batch = rng.integers(rows, size=self.batch)
            labels = torch.from_numpy(y[batch].astype(np.float32))
            optimiser.zero_grad()
            logits = self._logits(X[batch], np.float32)
            torch.nn.functional.binary_cross_entropy_with_logits(logits, labels).backward()
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)
            optimiser.step()
            schedule.step()
        # Gates that saturate make float32 answers differ from one processor to the next.
        self.lstm_.double()
        self.head_.double()
        return self

    def _initialise(self, rng: np.random.Generator) -> None:
        steps, per_step = self.columns_.shape
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.manual_seed(self.random_state)
            self.lstm_ = torch.nn.LSTM(per_step, self.hidden, batch_first=True)
            self.head_ = torch.nn.Linear(self.hidden, 1)
            # Units start with memories of every length up to the row's (Tallec and Ollivier, "Can recurrent
            # neural networks warp time?"). Otherwise the first columns are forgotten before they are learnt.
            forget_bias = torch.from_numpy(np.log(rng.uniform(1, max(steps, 2), self.hidden)))
            self.lstm_.bias_hh_l0.zero_()
            self.lstm_.bias_ih_l0[: 2 * self.hidden] = torch.cat([-forget_bias, forget_bias])
            self.lstm_.weight_ih_l0.normal_()

    def _logits(self, X: Matrix, dtype: DTypeLike) -> torch.Tensor:
        cells = to_dense(take_columns(X, self.columns_.ravel()), dtype).reshape(-1, *self.columns_.shape)
        _, (last_hidden, _) = self.lstm_(torch.from_numpy(cells))
        return self.head_(last_hidden[0])[:, 0]

    def _scores(self, X: Matrix) -> Floats:
        row_size = self.columns_.size + len(self.columns_) * self.hidden
        with torch.no_grad():
            logits = [self._logits(X[block], np.float64) for block in blocks(X.shape[0], row_size)]
        return torch.cat(logits).sigmoid().numpy()

    def detector(self, options: Options) -> Detector:
        inputs, recurrent, bias, second_bias = (part.detach().numpy() for part in self.lstm_.parameters())
        head, head_bias = (part.detach().numpy()[0] for part in self.head_.parameters())
        columns = self.columns_
        wiring = columns, np.ones(columns.shape), np.zeros(columns.shape), int(columns.max()) + 1
        form = Lstm(inputs.T.copy(), recurrent.T.copy(), bias + second_bias, head, float(head_bias), *wiring)
        lowered = Lowered(form, Link((Step("sigmoid"),)))
        return Detector(f"LSTM, {self.hidden} units", self._scores, lambda: lowered, 0.5)
