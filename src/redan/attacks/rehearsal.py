"""Redan's transfer attack: rehearse on substitutes, and commit to one edit a row without trying it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
from scipy.special import expit, logit

from redan.attacks.campaign import adaptive_attack
from redan.attacks.meter import Claims, Grant, Meter
from redan.attacks.stretching import affordable
from redan.attacks.transfer import substitute
from redan.core.arrays import Floats, Ints, Matrix, blocks, take_columns, to_dense
from redan.core.spool import join_rows
from redan.rules.edits import Proposals, apply

KINDS: dict[str, dict[str, Any]] = {
    "linear": {},
    "mlp": {"hidden_layer_sizes": [64], "max_iter": 60},
    "forest": {"n_estimators": 50},
}
# An edit should take the substitutes' mean logit below the first of these that the budget allows.
# With no answer to go by, a margin of safety is worth more than a low cost.
DEPTHS = (-7.0, -5.5, -4.0, -2.5, -1.0, 1.0)
# Queries a row to the substitutes at each depth, which cost nothing.
REHEARSALS = 10
# Each row also imitates this many benign rows, and keeps whichever edit the substitutes like best.
MIMICS = 12
# The most rows of each class to learn from, and the most edited rows to have labelled.
ROWS, LABELLED = 4000, 20_000


def rehearsed_attack(meter: Meter, grant: Grant) -> Claims:
    """The substitutes learn from the benign rows and the attacker's own.

    Any queries go on labels for random steps from the one towards the other, all chosen beforehand.
    """
    grant.need_benign("substitute-search")
    rng, count = np.random.default_rng(grant.seed), meter.X.shape[0]
    benign, own = (X[np.sort(rng.permutation(X.shape[0])[:ROWS])] for X in (grant.benign, meter.X))
    parts = [(benign, np.zeros(benign.shape[0], bool)), (own, np.ones(own.shape[0], bool))]
    for _ in range(min(meter.limit, -(-LABELLED // count))):
        steps = _steps(
            grant, meter.X, rng.permutation(np.flatnonzero(meter.open))[:LABELLED], rng, whole=False
        )
        answers = meter.ask(steps)
        sent = apply(grant.threat, meter.X, steps.take(np.flatnonzero(answers.valid)))
        parts.append((sent.X, ~answers.passed[answers.valid]))
    X, y = join_rows([rows for rows, _ in parts]), np.concatenate([labels for _, labels in parts])
    # With few malicious rows, a model that flags nothing would fit well.
    extra = np.resize(np.flatnonzero(y), max(0, (len(y) - 3 * y.sum()) // 2))
    X, y = join_rows([X, X[extra]]), np.r_[y, y[extra]]
    models = [substitute(X, y, kind, settings, grant.seed) for kind, settings in KINDS.items()]

    def score(rows: Matrix) -> Floats:
        # A forest that is unanimous is no surer than one more tree could make it.
        doubts = zip(models, (1e-9, 1e-9, 0.02), strict=True)
        return expit(
            np.mean([logit(model.score(rows).clip(least, 1 - least)) for model, least in doubts], axis=0)
        )

    best, lowest = [Proposals.none()], np.full(count, np.inf)
    mimics = (_steps(grant, meter.X, np.arange(count), rng, whole=True) for _ in range(MIMICS))
    for edits in chain(_rehearse(score, grant, meter.X), mimics):
        applied = apply(grant.threat, meter.X, edits)
        scores = np.where(applied.valid & (applied.cost <= grant.budget), score(applied.X), np.inf)
        better = np.flatnonzero(scores < lowest[edits.row])
        lowest[edits.row[better]] = scores[better]
        best.insert(0, edits.take(better))
    latest = Proposals.joined(*best)
    return meter.claim(latest.take(np.unique(latest.row, return_index=True)[1]))


def _rehearse(score: Callable[[Matrix], Floats], grant: Grant, X: Matrix) -> Iterator[Proposals]:
    """Redan's attack on the substitutes at one depth after another, for the rows that are still left."""
    left = np.arange(X.shape[0])
    for depth in DEPTHS:
        rehearsal = Meter(score, expit(depth), grant.threat, X[left], REHEARSALS, scores=True)
        found = adaptive_attack(rehearsal, grant).proposals
        within = np.flatnonzero(apply(grant.threat, rehearsal.X, found).cost <= grant.budget)
        done, first = np.unique(found.row[within], return_index=True)
        if len(done):
            yield replace(found.take(within[first]), row=left[done])
        left = np.delete(left, done)


def _steps(grant: Grant, X: Matrix, rows: Ints, rng: np.random.Generator, whole: bool) -> Proposals:
    """Each row moved towards a random benign one: as far as the budget goes, or a random part of that."""
    threat, free = grant.threat, np.flatnonzero(grant.threat.free)
    parts = [Proposals.none()]
    for block in blocks(len(rows), 4 * len(free)):
        some = rows[block]
        donors = grant.benign[rng.integers(grant.benign.shape[0], size=len(some))]
        old, goal = (to_dense(take_columns(cells, free)) for cells in (X[some], donors))
        step = np.nan_to_num(goal - old)
        step *= np.where(step > 0, threat.increase[free], threat.decrease[free])
        reach = np.full((len(some), 1), grant.budget * (1 - 1e-9))
        if not whole:
            step *= rng.random(step.shape) < rng.random(reach.shape)
            reach *= rng.random(reach.shape)
        share = affordable(threat, step, reach)
        step = np.where(threat.binary[free], step * (rng.random(step.shape) < share), step * share)
        owner, at = np.nonzero(step := np.where(threat.integer[free], np.trunc(step), step))
        start = np.searchsorted(owner, np.arange(len(some) + 1))
        parts.append(Proposals(some, start, free[at], (old + step)[owner, at]))
    return Proposals.joined(*parts)
