"""What got worse between two audits of the same rows, and McNemar's paired test of whether it is chance."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import bdtrc

from redan.auditor.result import Result
from redan.core.arrays import Bools, Ints
from redan.report.records import FamilyCounts, Worse, WorseFamily, WorseRow
from redan.report.terminal import WORST_TO_BEST

MOST_LISTED_ROWS = 200
_RANK = {status: rank for rank, status in enumerate(WORST_TO_BEST)}


@dataclass(frozen=True)
class Outcomes:
    """Each audited row's number, and the place of its status from worst to best."""

    rows: Ints
    rank: Ints
    stopped_early: bool

    @classmethod
    def of(cls, result: Result) -> Self:
        return cls(
            rows=result.statuses["row"].to_numpy(),
            rank=result.statuses["status"].replace_strict(_RANK).to_numpy().astype(np.int8),
            stopped_early=result.record.get("stopped_early", False),
        )

    @property
    def detected(self) -> Bools:
        return self.rank > _RANK["missed"]

    @property
    def proven(self) -> Bools:
        return self.rank == _RANK["proven"]

    @property
    def not_evaded(self) -> Ints:
        """2 for a proven row and 1 for an open one, unless a time limit may have kept the attack from it."""
        is_open = (self.rank == _RANK["open"]) & (not self.stopped_early)
        return 2 * self.proven + is_open


@dataclass(frozen=True)
class PairedChange:
    """Of `total` rows that both audits judged, those that got worse and those that got better."""

    worse: int
    better: int
    total: int

    @classmethod
    def between(cls, before: Bools | Ints, after: Bools | Ints) -> Self:
        """From each row's grade in both audits. A higher one is better."""
        return cls(int((after < before).sum()), int((after > before).sum()), len(before))

    @property
    def points_lost(self) -> float:
        return 100 * (self.worse - self.better) / max(self.total, 1)

    @property
    def p_value(self) -> float:
        """The chance of so many getting worse, if a row that changes is as likely to get better."""
        return float(bdtrc(self.worse - 1, self.worse + self.better, 0.5)) if self.worse else 1.0

    @property
    def least_p_value(self) -> float:
        return 0.5 ** (self.worse + self.better)


def level_of_each(least_p_values: Sequence[float], level: float) -> float:
    """Tarone's correction for many tests: Bonferroni's, counting only those with enough rows ever to fail."""
    least = np.asarray(least_p_values)
    count = 1
    while np.count_nonzero(least <= level / count) > count:
        count += 1
    return level / count


def what_got_worse(before: Result, after: Result) -> Worse:
    """The families that lost rows, and the rows whose status fell. The audits must be comparable."""
    old, new = Outcomes.of(before), Outcomes.of(after)
    fell = np.flatnonzero(new.rank < old.rank)
    listed = fell[np.argsort(new.rank[fell], kind="stable")[:MOST_LISTED_ROWS]]
    rows = [
        WorseRow(row=int(new.rows[at]), before=WORST_TO_BEST[old.rank[at]], after=WORST_TO_BEST[new.rank[at]])
        for at in listed
    ]

    def counts(family: FamilyCounts) -> tuple[int, int]:
        kept = family["proven"] + (0 if old.proven.any() else family["open"])
        return family["malicious"] - family["missed"], kept

    earlier = {family["name"]: family for family in before.summary.get("families", ())}
    families = []
    for family in after.summary.get("families", ()):
        if len(earlier) > 1 and family["name"] in earlier:
            detected, kept = map(list, zip(counts(earlier[family["name"]]), counts(family), strict=True))
            if detected[1] < detected[0] or kept[1] < kept[0]:
                name, size = family["name"], family["malicious"]
                families.append(WorseFamily(name=name, malicious=size, detected=detected, kept=kept))
    return Worse(families=families, rows=rows, row_count=len(fell))
