"""The interface of a hardening method: the `Task` that it is given, and the `Fit` that it returns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from redan.core.arrays import Floats, Ints, Matrix, take_columns
from redan.core.progress import Progress, no_progress
from redan.data.table import Table
from redan.models.forms import Lowered
from redan.rules.threat import Threat


@dataclass(frozen=True)
class Task:
    """Rows to learn from, and the attacker to hold against."""

    # Distinct labelled rows over the threat's columns. A method may fit on all of them.
    table: Table
    threat: Threat
    # The most that the attacker spends, and the false-positive rate to keep.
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
    # The benign rows of `table` with their repeats, as a detector meets them.
    traffic: Matrix | None = None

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
    # Whether it builds a sum of trees, which XGBoost's format can hold.
    trees: bool = False
    # Whether it builds a `Pool`, which only a .redan file can hold.
    pooled: bool = False
