"""An audit by an attacker with limited access. It finds evasions, and proves nothing."""

from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import polars as pl

from redan.attacks.catalogue import OWN, run_attack
from redan.attacks.meter import Claims, Grant, Meter, TooFewLabelsError
from redan.auditor.referee import Verdicts, cheapest
from redan.auditor.repeats import Chances, Witness, sampled, slack_of
from redan.auditor.rows import CHANCE_SCHEMA, Outcome
from redan.auditor.settings import AuditSettings
from redan.auditor.stateful import Transcript
from redan.core.arrays import Bools, Floats, Ints, Matrix, with_cells
from redan.core.progress import Progress
from redan.core.spool import join_rows
from redan.models.inputs import AlignedModel
from redan.rules.edits import Applied, apply
from redan.search.problem import Problem

# The referee's own queries for a row while all answers agree, beside the one that first scored it.
REPEATS = 2
# Queries a row, at effort 1, in place of the full search of a model that answers at random.
AMPLE = 500


class QueryAudit:
    """Runs one attack through a meter, and judges its claims. `X` holds the audited rows."""

    def __init__(
        self, bound: AlignedModel, problem: Problem, X: Matrix, settings: AuditSettings, progress: Progress
    ) -> None:
        detector, table = bound.detector, bound.table
        # A target with sessions states each row's chance itself, and the attacker faces one live instance.
        self.stated = detector.session is not None
        self.target = detector.session(settings.seed) if detector.session else problem.score
        self.transcript = Transcript() if detector.stateful else None
        # An audit with full access comes here only when its model has been caught answering at random.
        self.known_random = self.stated or settings.access == "full"
        if settings.access == "full":
            settings = replace(settings, access="scores", queries=max(1, round(AMPLE * settings.effort)))
        self.problem, self.X, self.settings, self.progress = problem, X, settings, progress
        self.name = settings.attack or OWN[settings.access]
        benign, malicious = (table.X[np.flatnonzero(table.y == label)] for label in (0, 1))
        # Redan's own attacks are not told of malicious rows beyond those that they attack.
        self.grant = Grant(
            problem.threat, problem.budget, benign, malicious if settings.attack else None, settings.seed
        )
        self.queries, self.refereed = np.zeros(X.shape[0], np.int64), X.shape[0]
        self.refereed += benign.shape[0] if detector.stateful else 0

    def run(self, scores: Floats, benign_scores: Floats) -> Outcome:
        """`scores` are the first answers for the unedited rows."""
        problem, scored = self.problem, ~np.isnan(scores)
        self.witness = Witness(self.known_random, slack_of(scores))
        self.witness.hear(self.X, scores)
        missed = scores <= problem.threshold
        claims = self._attack(np.flatnonzero(scored & ~missed))
        applied = apply(problem.threat, self.X, claims.proposals)
        held = applied.valid & (self._received(applied) if self.transcript else self._repeat(claims, applied))
        random = self.witness.random and not self.transcript
        if random:
            unedited = Chances.exactly(1 - scores) if self.stated else self._chances(self.X)
            if not self.stated:
                # A row that first passed by luck has not been attacked yet.
                lucky, missed = missed, scored & (unedited.chance >= 0.5)
                with suppress(TooFewLabelsError):
                    claims = Claims.joined(claims, self._attack(np.flatnonzero(lucky & ~missed)))
                kept = np.flatnonzero(~missed[claims.proposals.row])
                claims = Claims(claims.proposals.take(kept), claims.spent[kept])
                applied = apply(problem.threat, self.X, claims.proposals)
            claimed = self._chances(applied.X)
            held = applied.valid & (claimed.chance >= (1 - problem.threshold if self.stated else 0.5))

        rows, best = np.flatnonzero(scored & ~missed), cheapest(applied, np.flatnonzero(held))
        edits, upper = applied.changes.take(best), np.full(len(scores), np.inf)
        upper[edits.row] = applied.cost[best]
        verdicts = Verdicts(
            np.zeros(len(rows)), upper[rows], replace(edits, row=np.searchsorted(rows, edits.row))
        )
        affordable = applied.valid & (applied.cost <= problem.budget)
        columns = [pl.Series("queries", self.queries)]
        summary: dict[str, Any] = {"queries": self._spending(claims, held & affordable, applied.cost, rows)}
        if random:
            # A row's chance is that of its evasion; with none, of its best attempt; with none, its own.
            chance, draws = unedited.chance.copy(), unedited.draws.copy()
            attempts = np.flatnonzero(affordable)[np.argsort(claimed.chance[affordable], kind="stable")]
            for which in (attempts, best[affordable[best]]):
                own = applied.changes.row[which]
                chance[own], draws[own] = claimed.chance[which], claimed.draws[which]
            values = (chance, *Chances(chance, draws).intervals().T)
            columns += [
                pl.Series(*pair, nan_to_null=True) for pair in zip(CHANCE_SCHEMA, values, strict=True)
            ]
            benign = benign_scores[~np.isnan(benign_scores)]
            parts = {
                "detected": chance[rows],
                "evaded": chance[upper <= problem.budget],
                "false_positive": benign if self.stated else benign > problem.threshold,
            }
            summary["mean_chances"] = {
                key: float(part.mean()) if len(part) else None for key, part in parts.items()
            }
            if len(rows):
                summary["mean_chances"]["interval"] = Chances(chance[rows], draws[rows]).mean_interval()
        return Outcome(self.name, rows, missed, verdicts, columns, summary)

    def _attack(self, rows: Ints) -> Claims:
        settings, threshold = self.settings, 0.5 if self.stated else self.problem.threshold

        def target(batch: Matrix) -> Floats:
            scores = self.target(batch)
            self.witness.hear(batch, scores, scores <= threshold)
            if self.transcript:
                self.transcript.hear(batch, scores <= threshold)
            return scores

        limit, scores = settings.queries or 0, settings.access == "scores"
        meter = Meter(target, threshold, self.problem.threat, self.X[rows], limit, scores, self.progress)
        try:
            claims = run_attack(self.name, meter, self.grant)
        finally:
            self.queries[rows] = meter.spent
        return replace(claims, proposals=replace(claims.proposals, row=rows[claims.proposals.row]))

    def _ask(self, X: Matrix) -> Floats:
        self.refereed += X.shape[0]
        scores = self.problem.score(X)
        self.witness.hear(X, scores)
        return scores

    def _received(self, applied: Applied) -> Bools:
        """The claims that passed when the attacker sent them. A row's cheapest unsent one is sent now."""
        assert self.transcript is not None
        sent, passed = self.transcript.recall(applied.X)
        untried = cheapest(applied, np.flatnonzero(applied.valid & ~sent))
        passed[untried] = self._ask(applied.X[untried]) <= self.problem.threshold
        return passed

    def _repeat(self, claims: Claims, applied: Applied) -> Bools:
        """Ask again about each row's cheapest claim, or about the row itself if it has none.

        Returns the claims that stand, should the target turn out steady.
        """
        finals = claims.proposals.take(cheapest(applied, np.flatnonzero(applied.valid)))
        others, passed = np.setdiff1d(np.arange(self.X.shape[0]), finals.row), np.ones(len(finals.row), bool)
        for turn in range(REPEATS):
            if self.witness.random:
                break
            # Where an edit leaves some columns to chance, the repeats are spent on other values of them.
            edited = apply(self.problem.threat, self.X, finals, np.random.default_rng(turn).random)
            passed &= edited.valid & (self._ask(edited.X) <= self.problem.threshold)
            self._ask(self.X[others])
        return np.isin(claims.proposals.row, finals.row[passed])

    def _chances(self, X: Matrix) -> Chances:
        return (
            Chances.exactly(1 - self._ask(X))
            if self.stated
            else sampled(self._ask, self.problem.threshold, X)
        )

    def _spending(self, claims: Claims, evasions: Bools, cost: Floats, rows: Ints) -> dict[str, Any]:
        """Evasion within the budget against the queries that a row had taken."""
        limit, curve = self.settings.queries or 0, []
        steps = np.unique(np.r_[:26, 50, 100, 500, np.geomspace(1, max(limit, 1), 30).round()])
        for step in steps[steps <= limit].astype(int).tolist():
            known, least = evasions & (claims.spent <= step), np.full(len(self.queries), np.inf)
            np.minimum.at(least, claims.proposals.row[known], cost[known])
            found = least[np.isfinite(least)]
            rate, mean = (
                len(found) / len(rows) if len(rows) else None,
                float(found.mean()) if len(found) else None,
            )
            curve.append({"queries": step, "evaded": len(found), "evasion_rate": rate, "mean_cost": mean})
        first = np.full(len(self.queries), np.inf)
        np.minimum.at(first, claims.proposals.row[evasions], claims.spent[evasions])
        first = first[np.isfinite(first)]
        return {
            "limit": limit,
            "spent": int(self.queries.sum()),
            "mean_to_evade": float(first.mean()) if len(first) else None,
            "referee": self.refereed,
            "curve": curve,
        }


def fingerprinted(bound: AlignedModel, problem: Problem, X: Matrix, verdicts: Verdicts) -> dict[str, Any]:
    """The target's nature, probed with the cheapest evasions of the rows `X`, which lie at its boundary."""
    from redan.attacks.fingerprint import PROBES, fingerprint

    rng, edits, session = np.random.default_rng(problem.seed), verdicts.edits, bound.detector.session
    edits = edits.take(rng.permutation(len(edits.row))[: 3 * PROBES // 4])
    probes = with_cells(X[edits.row].astype(np.float64), edits.owner, edits.column, edits.value)
    rest = bound.table.X[rng.permutation(len(bound.table))[: PROBES - len(edits.row)]]
    target, threshold = (session(problem.seed), 0.5) if session else (problem.score, problem.threshold)
    return asdict(fingerprint(lambda rows: target(rows) > threshold, join_rows([probes, rest])))
