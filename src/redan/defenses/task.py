"""The interface of a hardening method: the `Task` that it is given, and the `Fit` that it returns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from redan.core.arrays import Bools, Floats, Ints, Matrix, take_columns
from redan.core.progress import Progress, no_progress
from redan.core.stats import fewest_benign
from redan.data.table import Table
from redan.models.forms import Lowered
from redan.rules.threat import Threat
from redan.training.splits import labels_of, split
from redan.training.traffic import Traffic

# A row with more than this share of its class's traffic is never kept out of a fit.
HEAVY_SHARE = 0.05
# A benign row with more than this part of the false positives that are allowed is too heavy to calibrate on.
HEAVY_PART = 0.2
# The least and the most of the benign rows that are kept from a fit, to set its threshold on.
RESERVED_SHARES = (0.2, 0.5)
# Fits are compared at these multiples of the false-positive rate, since at any one a few benign rows decide.
FPR_MULTIPLES = np.linspace(0.5, 1.5, 9)


@dataclass(frozen=True)
class Task:
    """Rows to learn from, and the attacker to hold against."""

    # Distinct labelled rows over the threat's columns. A method may fit on all of them.
    table: Table
    threat: Threat
    # The most that the attacker spends, or the lowest of several such budgets; and
    # the false-positive rate to keep.
    budget: float
    fpr: float
    # The columns that a model may read. The others were left out, or are there only for the rules.
    inputs: Ints
    seed: int = 0
    # Threads. They never change the result.
    jobs: int = 1
    progress: Progress = no_progress
    # A fit that is only compared with others on validation rows, and may be smaller than the real one.
    trial: bool = False
    # How often each row of `table` occurs. None where each counts once.
    traffic: Traffic | None = None
    # Further budgets at which the detector is to hold, in rising order.
    higher_budgets: tuple[float, ...] = ()
    # For the families that would be given up otherwise: a factor on the weight of detecting their rows.
    emphasis: Mapping[str, float] = field(default_factory=dict)

    @property
    def budgets(self) -> tuple[float, ...]:
        return (self.budget, *self.higher_budgets)

    def take(self, rows: Ints) -> Self:
        """The task on the rows at these positions."""
        traffic = None if self.traffic is None else self.traffic.take(rows)
        return replace(self, table=self.table.take(rows), traffic=traffic)

    @property
    def occurrences(self) -> Floats:
        """Each row's weight in the traffic."""
        return np.ones(len(self.table)) if self.traffic is None else self.traffic.weights

    def is_heavy(self, share: float) -> Bools:
        """The rows that are more than `share` of their class's traffic, and ten times its median row."""
        y, weights = np.asarray(self.table.y), self.occurrences
        least = [max(share * own.sum(), 10 * np.median(own)) for own in (weights[y == 0], weights[y == 1])]
        return weights > np.array(least)[y]

    @property
    def weights(self) -> Floats:
        """Each row's weight in training, 1 on average in each class.

        Half follows the traffic. The other half is even, since new rows resemble the distinct ones.
        """
        y = np.asarray(self.table.y)
        return (1 + self.occurrences / (np.bincount(y, self.occurrences) / np.bincount(y).clip(1))[y]) / 2

    @property
    def detection_weights(self) -> Floats:
        """`weights` with the `emphasis`: the weight of judging each row rightly as it is, unedited."""
        if self.traffic is None or not self.emphasis:
            return self.weights
        extra = np.array([self.emphasis.get(name, 1) - 1 for name in self.traffic.families])
        return self.weights * (1 + self.traffic.by_family.T @ extra / self.traffic.weights)

    @property
    def binary(self) -> bool:
        """Whether every column that can be read or edited is 0/1, and stays so under the rules."""
        ignored = self.threat.frozen.copy()
        ignored[self.inputs] = False
        return bool(self.table.zero_one[~ignored].all() and self.threat.binary[self.threat.free].all())

    @property
    def kinds(self) -> set[str]:
        """The kinds of data that this counts as. 0/1 edits beside frozen numeric columns count as both."""
        if self.binary:
            return {"binary"}
        only_flips = self.threat.free.any() and self.threat.binary[self.threat.free].all()
        return {"numeric", "binary"} if only_flips else {"numeric"}

    def visible(self, X: Matrix) -> Matrix:
        """The rows with zeros in the columns that a model may not read."""
        source = np.full(X.shape[1], -1)
        source[self.inputs] = self.inputs
        return take_columns(X, source)

    @property
    def visible_table(self) -> Table:
        """The table with zeros in the columns that a model may not read."""
        return replace(self.table, X=self.visible(self.table.X))

    @property
    def reserved_share(self) -> float:
        """The share of the benign rows that leaves about five of them above the threshold."""
        return float(np.clip(5 * fewest_benign(self.fpr) / self.table.counts[0], *RESERVED_SHARES))

    @cached_property
    def reserved(self) -> tuple[Ints, Ints]:
        """The rows to fit on, and benign ones to set the threshold on: the latest, if rows have times."""
        y = labels_of(self.table)
        fewest = fewest_benign(self.fpr)
        held = split(self.visible_table, self.reserved_share, self.seed + 1).test
        calibration = held[(y[held] == 0) & ~self.is_heavy(HEAVY_PART * self.fpr)[held]]
        if len(calibration) < fewest:
            benign = np.random.default_rng(self.seed).permutation(np.flatnonzero(y == 0))
            calibration = np.sort(benign[:fewest])
        return np.setdiff1d(np.arange(len(y)), calibration), calibration


@dataclass(frozen=True)
class Fit:
    """What a method has learnt."""

    # Over the task's columns. Its margin is the score; the threshold is set afterwards.
    lowered: Lowered
    # From a method that cross-fits: each benign row's margin under the part of the model that never saw it.
    unseen: Floats | None = None


@dataclass(frozen=True)
class Method:
    """A way to train a detector that is hard to evade."""

    # As --method takes it.
    name: str
    # For people: "maximum of linear scores".
    title: str
    # Called with a Task and one of `settings` as keywords.
    fit: Callable[..., Fit]
    # The candidates that validation rows choose among, the most preferred first. Their values are JSON.
    settings: tuple[Mapping[str, object], ...] = ({},)
    # The `Task.kinds` that it can learn from, and those on which it competes when no method is named.
    suits: tuple[str, ...] = ("binary", "numeric")
    competes: tuple[str, ...] = ()
    # Lower ranks are preferred: a later candidate must win clearly to be chosen.
    rank: int = 1
    # Whether its Fit has `unseen`. Otherwise some benign rows are kept from it, to set the threshold on.
    cross_fits: bool = False
    # Whether it is quick enough to be fitted once more for each fold of the benign rows.
    is_quick: bool = False
    # Whether it can trade proofs for detection by `Task.emphasis`, so that small fits are worth their time.
    takes_emphasis: bool = False
    # Whether it builds a sum of trees, which the boosters' formats can hold.
    trees: bool = False
    # Whether it builds a `Pool`, which only a .redan file can hold.
    pooled: bool = False
