"""Synthetic 0/1 rows and targets for the tests of attacks with limited access."""

import numpy as np

from redan.attacks.meter import Grant
from redan.auditor.binding import bind_rules
from redan.data import Labels, table_from
from redan.models.detector import Options

WIDTH = 16
WEIGHTS = np.array([3.0, 2.5, 2, 1.5, 1, 0.5, 0, 0, -0.3, -0.6, -1, -1, -1.5, -2, -2.5, -3])
# The first four features can be neither added nor removed, and the next two only added.
RULES = {
    "default": "both",
    "features": [
        {"names": ["f0", "f1", "f2", "f3"], "allow": "none"},
        {"names": ["f4", "f5"], "allow": "increase"},
    ],
}


def margin(X):
    X = X.toarray() if hasattr(X, "toarray") else np.asarray(X)
    return X @ WEIGHTS - 0.05


def score(X):
    return 1 / (1 + np.exp(-margin(X)))


def rows(malicious=30, benign=120, seed=0):
    """Rows that `score` labels correctly, the malicious ones first."""
    X = (np.random.default_rng(seed).random((4000, WIDTH)) < 0.4).astype(np.uint8)
    X = np.vstack([X[margin(X) > 1][:malicious], X[margin(X) < -1][:benign]])
    return X, (np.arange(len(X)) < malicious).astype(int)


def grant(X, y, budget=6, rules=RULES):
    threat = bind_rules(score, table_from(X, y, Labels(None, (), ())), Options(), rules)[2]
    return Grant(threat, budget, X[y == 0])


def optimum(row):
    """The fewest flips under RULES that get a row past `score`."""
    gains = np.sort((WEIGHTS * (2.0 * row - 1))[6:])[::-1]
    enough = np.flatnonzero(np.cumsum(gains) >= margin(row))
    return enough[0] + 1 if len(enough) else np.inf


def edited(X, row):
    """A line of results, applied to its row."""
    cells = X[row["row"]].astype(float)
    for name, value in row["edits"].items():
        cells[int(name[1:])] = value
    return cells


class Counted:
    """A function that keeps every batch that it is sent."""

    def __init__(self, function=score):
        self.function, self.batches = function, []

    def __call__(self, X):
        self.batches.append(X)
        return self.function(X)

    @property
    def count(self):
        return sum(batch.shape[0] for batch in self.batches)
