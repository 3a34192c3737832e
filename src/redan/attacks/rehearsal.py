"""Redan's transfer attack: rehearse on substitutes, and commit to one edit a row without trying it."""

import numpy as np
from scipy.special import expit, logit

from redan.attacks.campaign import adaptive_attack
from redan.attacks.meter import Claims, Grant, Meter
from redan.attacks.transfer import stacked, substitute
from redan.core.arrays import Bools, Floats, Ints, Matrix, to_dense
from redan.rules.edits import Proposals, apply

KINDS = {"linear": {}, "mlp": {"hidden_layer_sizes": [64], "max_iter": 60}, "forest": {"n_estimators": 50}}
# An edit should take the substitutes' mean logit below the first of these that the budget allows.
# With no answer to go by, a margin of safety is worth more than a low cost.
DEPTHS = (-7.0, -5.5, -4.0, -2.5, -1.0, 1.0)
# Queries a row to the substitutes at each depth, which cost nothing.
REHEARSALS = 10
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
        parts.append(
            _labelled_steps(meter, grant, rng.permutation(np.flatnonzero(meter.open))[:LABELLED], rng)
        )
    X, y = stacked(*(rows for rows, _ in parts)), np.concatenate([labels for _, labels in parts])
    # With few malicious rows, a model that flags nothing would fit well.
    extra = np.resize(np.flatnonzero(y), max(0, (len(y) - 3 * y.sum()) // 2))
    X, y = stacked(X, X[extra]), np.r_[y, y[extra]]
    models = [substitute(X, y, kind, dict(settings), grant.seed) for kind, settings in KINDS.items()]

    def score(rows: Matrix) -> Floats:
        # A forest that is unanimous is no surer than one more tree could make it.
        doubts = zip(models, (1e-9, 1e-9, 0.02), strict=True)
        return expit(
            np.mean([logit(model.score(rows).clip(least, 1 - least)) for model, least in doubts], axis=0)
        )

    left, chosen = np.arange(count), [Proposals.none()]
    for depth in DEPTHS:
        if not len(left):
            break
        rehearsal = Meter(score, expit(depth), grant.threat, meter.X[left], REHEARSALS, scores=True)
        found = adaptive_attack(rehearsal, grant).proposals
        cost = apply(grant.threat, rehearsal.X, found).cost
        order = np.argsort(cost, kind="stable")[: np.count_nonzero(cost <= grant.budget)]
        done, first = np.unique(found.row[order], return_index=True)
        best = found.take(order[first])
        chosen.append(Proposals(left[done], best.start, best.column, best.value))
        left = np.delete(left, done)
    return meter.claim(Proposals.joined(*chosen))


def _labelled_steps(meter: Meter, grant: Grant, rows: Ints, rng: np.random.Generator) -> tuple[Matrix, Bools]:
    """Each row moved part of the way to a random benign one, as the rules allow, and its verdict."""
    threat, free = grant.threat, np.flatnonzero(grant.threat.free)
    parts = [Proposals.none()]
    for some in np.array_split(rows, 1 + len(rows) * len(free) // 2**22):
        old = to_dense(meter.X[some][:, free])
        step = np.nan_to_num(
            to_dense(grant.benign[rng.integers(grant.benign.shape[0], size=len(some))][:, free]) - old
        )
        step *= np.where(step > 0, threat.increase[free], threat.decrease[free])
        step *= rng.random(step.shape) < rng.random((len(some), 1))
        spent = np.abs(step) * threat.price[free]
        spent = spent.sum(axis=1, keepdims=True) if threat.combine == "sum" else spent
        share = np.minimum(1, grant.budget * rng.random((len(some), 1)) / np.maximum(spent, 1e-300))
        step = np.where(threat.binary[free], step * (rng.random(step.shape) < share), step * share)
        owner, at = np.nonzero(step := np.where(threat.integer[free], np.trunc(step), step))
        parts.append(
            Proposals(
                some, np.searchsorted(owner, np.arange(len(some) + 1)), free[at], (old + step)[owner, at]
            )
        )
    steps = Proposals.joined(*parts)
    answers = meter.ask(steps)
    return apply(threat, meter.X, steps.take(np.flatnonzero(answers.valid))).X, ~answers.passed[answers.valid]
