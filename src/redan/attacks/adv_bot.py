"""The attack of "Adv-Bot: Realistic Adversarial Botnet Attacks against Network Intrusion Detection Systems".

A factor is a numeric column that the attacker controls. It walks a flow's factors towards their benign means
in ever longer steps, tries each subset (mask) of them at every step, and stops at the first benign verdict.
"""

from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import Literal

import numpy as np

from redan.attacks.meter import RANGE_POINTS, Attack
from redan.core.arrays import Bools, Floats, Ints, Matrix, take_columns, to_dense
from redan.core.errors import InputError
from redan.data.flows.cicflowmeter import canonical_key
from redan.data.table import Table
from redan.rules.edits import Proposals, apply
from redan.rules.threat import Threat, settle
from redan.search.problem import Findings, Problem

# Up to this many factors, every subset is a mask. The paper's four give its 15.
ALL_SUBSETS = 6
# CICFlowMeter's factors are actions. Each is steered by the column that it raises, in the action's units.
_GAUGES = {
    "delay": ("flow_duration", 1e-6),
    "packets": ("tot_fwd_pkts", 1.0),
    "payload": ("fwd_pkt_len_mean", 1.0),
    "padding": ("fwd_pkt_len_mean", 1.0),
}
# Steps are tried several at a time, since each call of the rules and the model has a fixed cost.
_MOST_STEPS = 16


@dataclass(frozen=True)
class Walk:
    """The attack's settings. At step t a factor has moved by rate * t * its unit."""

    # The unit: the gap between the classes' means (the paper's Eq. 6), or their ratio (Eq. 5).
    unit: Literal["difference", "ratio"] = "difference"
    rate: float = 0.01
    steps: int = 100
    # Whether each step starts where the last one ended, and not from the original flow.
    cumulative: bool = False


def masks(separation: Floats) -> Bools:
    """Subsets of the factors, smallest first. Of many: each alone, then the k of most `separation`."""
    count = len(separation)
    if count <= ALL_SUBSETS:
        subsets = [subset for size in range(1, count + 1) for subset in combinations(range(count), size)]
        subsets.sort(key=lambda subset: (len(subset), sum(2**factor for factor in subset)))
    else:
        ranked = np.argsort(-separation, kind="stable").tolist()
        subsets = [(factor,) for factor in ranked] + [tuple(ranked[:k]) for k in range(2, count + 1)]
    return np.array([np.isin(np.arange(count), subset) for subset in subsets])


def gauges(threat: Threat, factors: Ints) -> tuple[Ints, Floats]:
    """The column that shows where each factor stands, and what turns it into the factor's units."""
    gauge, scale = factors.copy(), np.ones(len(factors))
    columns = (
        {canonical_key(name): column for column, name in enumerate(threat.names)} if threat.actions else {}
    )
    for k in np.flatnonzero(factors >= len(threat.names) - threat.actions):
        key, unit = _GAUGES.get(threat.names[factors[k]], ("", 1.0))
        if key in columns:
            gauge[k], scale[k] = columns[key], unit
    return gauge, scale


class AdvBot:
    """A `Search` on verdicts alone. `traffic` is the labelled rows that the attacker has sniffed."""

    name = "adv-bot"
    elastic = False

    def __init__(self, problem: Problem, traffic: Table, walk: Walk = Walk()) -> None:
        self.problem = problem
        self.walk = walk
        threat = problem.threat
        self.factors = np.flatnonzero(threat.free & ~threat.binary)
        if not len(self.factors):
            raise InputError(
                f"The attack adv-bot moves numeric columns, and none is free under {threat.source}. "
                "Leave --attack out, or free a numeric column."
            )
        if traffic.y is None or len(np.unique(traffic.y)) < 2:
            raise InputError(
                f"The attack adv-bot walks from the malicious rows' mean towards the benign rows', and "
                f"{traffic.source} does not have both. Add the other class, or leave --attack out."
            )
        self.is_action = self.factors >= len(threat.names) - threat.actions
        self.gauges, self.scale = gauges(threat, self.factors)
        cells = np.ma.masked_invalid(self._factor_values(traffic.X))
        self.target, malicious = (cells[traffic.y == label].mean(axis=0).filled(np.nan) for label in (0, 1))
        self.low, self.high = cells.min(axis=0).filled(-np.inf), cells.max(axis=0).filled(np.inf)
        with np.errstate(divide="ignore", invalid="ignore"):
            gap = np.abs(self.target - malicious)
            unit = gap if walk.unit == "difference" else np.abs(malicious / self.target)
            self.masks = masks(np.nan_to_num(gap / cells.std(axis=0).filled(np.nan)))
            # An action that no column shows has no mean to walk to, so it walks to the end of the budget.
            unmeasured = self.is_action & (self.gauges == self.factors)
            self.target[unmeasured] = self.high[unmeasured] = np.inf
            unit[unmeasured] = threat.costs(self.factors[unmeasured]).reach(problem.budget)
        self.unit = np.nan_to_num(unit, posinf=0)
        self.batch = int(np.clip(2**23 // (_MOST_STEPS * len(self.masks) * len(threat.names)), 1, 512))

    def __call__(self, X: Matrix) -> Findings:
        """Each row's first evasion and, if that costs more than the budget, its first within the budget."""
        values = self._factor_values(X)
        found = [Proposals.none()]
        seeking, evaded = np.ones(len(values), bool), np.zeros(len(values), bool)
        done = 0
        while done < self.walk.steps and len(rows := np.flatnonzero(seeking)):
            at_once = min(done + 1, _MOST_STEPS, self.walk.steps - done)
            steps = range(done + 1, done + at_once + 1)
            parts, costs = zip(*(self._trials(rows, values[rows], step) for step in steps), strict=True)
            trials = Proposals.joined(*parts)
            affordable = np.concatenate(costs) <= self.problem.budget
            wanted = np.flatnonzero(affordable | ~evaded[trials.row])
            passing = wanted[self._passing(X, trials.take(wanted))]
            first, cheap = (_firsts(trials, some) for some in (passing, passing[affordable[passing]]))
            found.append(trials.take(np.union1d(first[~evaded[trials.row[first]]], cheap)))
            evaded[trials.row[first]] = True
            seeking[trials.row[cheap]] = False
            done += at_once
        return Findings(np.zeros(len(values)), Proposals.joined(*found))

    def flows(self, X: Matrix) -> tuple[Ints, Floats]:
        """The flagged rows of `X` that it gets past the model, by position, and the flows that do it."""
        flagged = np.flatnonzero(self.problem.score(X) > self.problem.threshold)
        rows, flows = [flagged[:0]], [np.empty((0, X.shape[1]))]
        for start in range(0, len(flagged), self.batch):
            batch = flagged[start : start + self.batch]
            found = self(X[batch]).proposals
            first = found.take(_firsts(found, np.arange(len(found.row))))
            rows.append(batch[first.row])
            flows.append(to_dense(apply(self.problem.threat, X[batch], first).X))
        return np.concatenate(rows), np.vstack(flows)

    def _factor_values(self, X: Matrix) -> Floats:
        return to_dense(take_columns(X, self.gauges)) * self.scale

    def _moved(self, values: Floats, step: int) -> tuple[Floats, Floats]:
        """Each factor before and at this step, projected onto what the traffic shows and the rules allow."""
        threat = self.problem.threat
        length = step * (step + 1) / 2 if self.walk.cumulative else step
        direction = np.sign(self.target - values)
        moved = np.clip(values + direction * self.walk.rate * length * self.unit, self.low, self.high)
        start, moved = np.where(self.is_action, 0, values), np.where(self.is_action, moved - values, moved)
        # Counts round away from the start, so that every factor of a mask takes part from the first step.
        whole = threat.integer[self.factors]
        low = threat.low[self.factors]
        high = threat.high[self.factors]
        rounded = np.clip(direction * np.ceil(direction * moved), np.ceil(low), np.floor(high))
        moved = np.where(whole, rounded, np.clip(moved, low, high))
        allowed = np.where(direction > 0, threat.increase[self.factors], threat.decrease[self.factors])
        return start, np.where(allowed & ((moved - start) * direction > 0), moved, start)

    def _trials(self, rows: Ints, values: Floats, step: int) -> tuple[Proposals, Floats]:
        """Each row under each mask, in the masks' order, with the costs."""
        start, moved = self._moved(values, step)
        moves = (moved != start) & ~np.isnan(start)
        edits = self.masks & moves[:, None]
        # A mask with a factor that stays put repeats a smaller one, where every subset is a mask.
        repeats = len(self.factors) <= ALL_SUBSETS
        row, mask = np.nonzero((edits == self.masks).all(axis=2) if repeats else edits.any(axis=2))
        edits = edits[row, mask]
        cost = self.problem.threat.costs(self.factors).of_edits(np.where(edits, (moved - start)[row], 0))
        owner, factor = np.nonzero(edits)
        starts = np.concatenate([[0], np.cumsum(edits.sum(axis=1))])
        trials = Proposals(rows[row], starts, self.factors[factor], moved[row[owner], factor])
        return trials, settle(cost)

    def _passing(self, X: Matrix, trials: Proposals) -> Ints:
        """The trials that are valid and not flagged, wherever a column that is only bounded may fall."""
        alive = np.arange(len(trials.row))
        for point in RANGE_POINTS if self.problem.threat.ranged else RANGE_POINTS[:1]:
            if len(alive):
                applied = apply(self.problem.threat, X, trials.take(alive), partial(float, point))
                alive = alive[applied.valid]
            if len(alive):
                alive = alive[self.problem.score(applied.X[applied.valid]) <= self.problem.threshold]
        return alive


def _firsts(trials: Proposals, among: Ints) -> Ints:
    """Of these trials, the first of each row."""
    return among[np.unique(trials.row[among], return_index=True)[1]]


ATTACKS = [Attack(AdvBot.name, "full", AdvBot)]
