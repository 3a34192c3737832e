"""An audit by an attacker who can only query the model. It finds evasions, and proves nothing."""

from contextlib import suppress
from dataclasses import asdict, replace
from typing import cast

import numpy as np
import polars as pl

from redan.attacks.catalogue import OWN_ATTACKS, run_attack
from redan.attacks.meter import Claims, Grant, Meter, TooFewLabelsError
from redan.auditor.policies import RandomTarget, RepeatedQueries, StatefulTarget
from redan.auditor.randomness import NondeterminismCheck, PassRates, measure_pass_rates, rounding_slack
from redan.auditor.referee import Bounds, Ruling, rule_on
from redan.auditor.rows import CHANCE_SCHEMA, Outcome
from redan.auditor.settings import AuditSettings
from redan.core.arrays import Bools, Floats, Ints, Matrix, take_columns, to_dense, with_cells
from redan.core.deadline import Deadline
from redan.core.limits import UNLIMITED
from redan.core.progress import Progress
from redan.core.spool import join_rows
from redan.data import Table
from redan.models.detector import Detector
from redan.report.records import FingerprintRecord, MeanChances, QueryPoint, QuerySpending
from redan.rules.threat import COST_MARGIN
from redan.search.problem import Problem

# Queries a row, at effort 1, that stand in for the full search of a model that answers at random.
QUERIES_FOR_RANDOM_MODEL = 500
# With an unlimited budget, columns move by up to this many times their largest value in so many rows.
FAR_FACTOR = 100
RANGE_ROWS = 1000


class QueryAudit:
    """Runs one attack on the rows `X` through a query counter, and has the referee rule on its claims.

    `table` has the rows that the attacker may learn from. A policy is how the referee asks the target.
    """

    def __init__(
        self,
        detector: Detector,
        table: Table,
        problem: Problem,
        X: Matrix,
        settings: AuditSettings,
        progress: Progress,
        deadline: Deadline,
    ) -> None:
        # A moving target's score is each row's exact chance of being flagged. The attacker faces one
        # live instance of it, which answers with single draws.
        self.is_moving = detector.session is not None
        self.target = detector.session(settings.seed) if detector.session else problem.score
        self.stateful = StatefulTarget(self._ask, problem.threshold) if detector.stateful else None
        # An audit with full access comes here only when its model has been caught answering at random.
        self.known_random = self.is_moving or settings.access == "full"
        if settings.access == "full":
            queries = max(1, round(QUERIES_FOR_RANDOM_MODEL * settings.effort))
            settings = replace(settings, access="scores", queries=queries)
        self.problem = problem
        self.X = X
        self.settings = settings
        self.progress = progress
        self.deadline = deadline
        self.attack = settings.attack or OWN_ATTACKS[settings.access]
        benign = table.X[np.flatnonzero(table.y == 0)]
        # Redan's own attacks are not told of malicious rows beyond those that they attack.
        malicious = table.X[np.flatnonzero(table.y == 1)] if settings.attack else None
        self.grant = Grant(problem.threat, _useful_budget(problem, table), benign, malicious, settings.seed)
        self.attacker_queries = np.zeros(X.shape[0], np.int64)
        self.referee_queries = X.shape[0] + (benign.shape[0] if detector.stateful else 0)

    def run(self, scores: Floats, benign_scores: Floats) -> Outcome:
        """Attack the flagged rows. The arguments are the first answers for the unedited rows."""
        problem = self.problem
        self.randomness = NondeterminismCheck(self.known_random, rounding_slack(scores))
        self.randomness.observe(self.X, scores)
        missed = scores <= problem.threshold
        claims = self._attack(np.flatnonzero(scores > problem.threshold))
        policy = self.stateful or RepeatedQueries(problem, self._ask, self.randomness)
        ruling = rule_on(problem.threat, self.X, claims.proposals, policy)
        if self.randomness.random and not self.stateful:
            return self._random_outcome(claims, scores, benign_scores)
        return self._outcome(claims, ruling, scores, missed)

    def _outcome(self, claims: Claims, ruling: Ruling, scores: Floats, missed: Bools) -> Outcome:
        caught = np.flatnonzero(~np.isnan(scores) & ~missed)
        edits = replace(ruling.edits, row=np.searchsorted(caught, ruling.edits.row))
        return Outcome(
            attack=self.attack,
            caught=caught,
            missed=missed,
            bounds=Bounds(np.zeros(len(caught)), ruling.upper[caught], edits),
            columns=[pl.Series("queries", self.attacker_queries)],
            summary={"queries": self._spending(claims, ruling, len(caught))},
        )

    def _random_outcome(self, claims: Claims, scores: Floats, benign_scores: Floats) -> Outcome:
        """Against a random target, a row or an evasion passes only if it does so often enough."""
        problem = self.problem
        missed = scores <= problem.threshold
        unedited = PassRates.exactly(1 - scores) if self.is_moving else self._pass_rates(self.X)
        if not self.is_moving:
            lucky = missed
            unedited = unedited.with_first_verdicts(lucky)
            missed = ~np.isnan(scores) & (unedited.chance >= 0.5)
            # A row that first passed by luck has not been attacked yet.
            with suppress(TooFewLabelsError):
                claims = Claims.joined(claims, self._attack(np.flatnonzero(lucky & ~missed)))
            kept = np.flatnonzero(~missed[claims.proposals.row])
            claims = Claims(claims.proposals.take(kept), claims.spent[kept])
        least_pass_rate = 1 - problem.threshold if self.is_moving else 0.5
        policy = RandomTarget(self._pass_rates, needed=least_pass_rate)
        ruling = rule_on(problem.threat, self.X, claims.proposals, policy)
        outcome = self._outcome(claims, ruling, scores, missed)

        rates = _row_rates(unedited, policy.rates, ruling, problem.budget)
        benign = benign_scores[~np.isnan(benign_scores)]
        means = MeanChances(
            detected=_mean(rates.chance[outcome.caught]),
            evaded=_mean(rates.chance[ruling.upper <= problem.budget]),
            false_positive=_mean(benign if self.is_moving else benign > problem.threshold),
        )
        if len(outcome.caught):
            means["interval"] = rates.take(outcome.caught).mean_interval()
        columns = [
            pl.Series(name, values, nan_to_null=True)
            for name, values in zip(CHANCE_SCHEMA, (rates.chance, *rates.intervals().T), strict=True)
        ]
        return replace(
            outcome, columns=outcome.columns + columns, summary={**outcome.summary, "mean_chances": means}
        )

    def _attack(self, rows: Ints) -> Claims:
        """Run the attack on these of the audited rows."""
        threshold = 0.5 if self.is_moving else self.problem.threshold

        def target(batch: Matrix) -> Floats:
            scores = self.target(batch)
            self.randomness.observe(batch, scores, remember=scores <= threshold)
            if self.stateful:
                self.stateful.record(batch, scores <= threshold)
            return scores

        meter = Meter(
            target,
            threshold,
            self.problem.threat,
            self.X[rows],
            limit=self.settings.queries or 0,
            scores=self.settings.access == "scores",
            progress=self.progress,
            deadline=self.deadline,
        )
        try:
            claims = run_attack(self.attack, meter, self.grant)
        finally:
            self.attacker_queries[rows] = meter.spent
        return replace(claims, proposals=replace(claims.proposals, row=rows[claims.proposals.row]))

    def _ask(self, X: Matrix) -> Floats:
        """A query of the referee's own."""
        self.referee_queries += X.shape[0]
        scores = self.problem.score(X)
        self.randomness.observe(X, scores)
        return scores

    def _pass_rates(self, X: Matrix) -> PassRates:
        if self.is_moving:
            return PassRates.exactly(1 - self._ask(X))
        return measure_pass_rates(self._ask, self.problem.threshold, X)

    def _spending(self, claims: Claims, ruling: Ruling, caught: int) -> QuerySpending:
        """The queries spent, and the share of the `caught` rows evaded after each number of queries."""
        limit = self.settings.queries or 0
        evasions = ruling.confirmed & (ruling.applied.cost <= self.problem.budget)

        def least_by_row(values: Floats | Ints, among: Bools) -> Floats:
            least = np.full(self.X.shape[0], np.inf)
            np.minimum.at(least, claims.proposals.row[among], values[among])
            return least[np.isfinite(least)]

        curve: list[QueryPoint] = []
        # The curve has a point at every count up to 25, at some round ones, and on a log scale.
        steps = np.unique(np.r_[:26, 50, 100, 500, np.geomspace(1, max(limit, 1), 30).round()])
        for step in steps[steps <= limit].astype(int).tolist():
            costs = least_by_row(ruling.applied.cost, evasions & (claims.spent <= step))
            curve.append(
                {
                    "queries": step,
                    "evaded": len(costs),
                    "evasion_rate": len(costs) / caught if caught else None,
                    "mean_cost": _mean(costs),
                }
            )
        return {
            "limit": limit,
            "spent": int(self.attacker_queries.sum()),
            "mean_to_evade": _mean(least_by_row(claims.spent, evasions)),
            "referee": self.referee_queries,
            "curve": curve,
        }


def _mean(values: Floats | Bools) -> float | None:
    return float(values.mean()) if len(values) else None


def _useful_budget(problem: Problem, table: Table) -> float:
    """The budget, or for an unlimited one the cost of moving every column far past the table's values."""
    threat = problem.threat
    if problem.budget < UNLIMITED:
        return problem.budget
    free = np.flatnonzero(threat.free)
    cells = np.nan_to_num(to_dense(take_columns(table.X[:RANGE_ROWS], free)), posinf=0, neginf=0)
    far = np.where(threat.binary[free], 1, FAR_FACTOR * np.abs(cells).max(axis=0, initial=1))
    return float(threat.costs(free).of_edits(far)) * COST_MARGIN


def _row_rates(unedited: PassRates, claimed: PassRates, ruling: Ruling, budget: float) -> PassRates:
    """Each row's pass rate: that of its evasion, or else of its best affordable attempt, or else its own."""
    applied = ruling.applied
    affordable = applied.valid & (applied.cost <= budget)
    attempts = np.flatnonzero(affordable)[np.argsort(claimed.chance[affordable], kind="stable")]
    chance, draws = unedited.chance.copy(), unedited.draws.copy()
    # Of several assignments to one row, the last stands.
    for chosen in (attempts, ruling.best[affordable[ruling.best]]):
        rows = applied.changes.row[chosen]
        chance[rows] = claimed.chance[chosen]
        draws[rows] = claimed.draws[chosen]
    return PassRates(chance, draws)


def fingerprint_target(
    detector: Detector, table: Table, problem: Problem, X: Matrix, bounds: Bounds
) -> FingerprintRecord:
    """Whether the target is static, random or changes over time.

    It is probed mostly with the cheapest evasions of the rows `X`, since those lie at its decision boundary.
    """
    from redan.attacks.fingerprint import PROBES, fingerprint

    rng = np.random.default_rng(problem.seed)
    edits = bounds.edits.take(rng.permutation(len(bounds.edits.row))[: 3 * PROBES // 4])
    evasions = with_cells(X[edits.row].astype(np.float64), edits.owner, edits.column, edits.value)
    unedited = table.X[rng.permutation(len(table))[: PROBES - len(edits.row)]]
    session = detector.session
    target = session(problem.seed) if session else problem.score
    threshold = 0.5 if session else problem.threshold
    found = fingerprint(lambda rows: target(rows) > threshold, join_rows([evasions, unedited]))
    return cast(FingerprintRecord, asdict(found))
