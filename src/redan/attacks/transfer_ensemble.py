"""Redan's transfer attack: evade an ensemble of substitute models, and claim one edit a row untried."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain

import numpy as np
from scipy.special import expit, logit

from redan.attacks.meter import Claims, Grant, Meter, sample_rows
from redan.attacks.query.adaptive import adaptive_attack
from redan.attacks.transfer import substitute
from redan.core.arrays import Bools, Floats, Ints, Matrix, blocks, take_columns, to_dense
from redan.core.spool import join_rows
from redan.rules.edits import Proposals, apply

# Each substitute's kind, its settings, and how near to 0 or 1 its score is believed.
# A forest that is unanimous is no surer than one more tree could make it.
ENSEMBLE: list[tuple[str, dict[str, object], float]] = [
    ("linear", {}, 1e-9),
    ("mlp", {"hidden_layer_sizes": [64], "max_iter": 60}, 1e-9),
    ("forest", {"n_estimators": 50}, 0.02),
]
# An edit should take the substitutes' mean logit below the first of these that the budget allows.
# With no answer to go by, a margin of safety is worth more than a low cost.
TARGET_LOGITS = (-7.0, -5.5, -4.0, -2.5, -1.0, 1.0)
# Queries a row to the substitutes for each of those. They are not charged.
SUBSTITUTE_QUERIES = 10
# Each row also imitates this many benign rows, and keeps whichever edit the substitutes score lowest.
MIMICRY_DRAWS = 12
# The most rows of each class to learn from, and the most edited rows to have labelled.
MAX_ROWS, MAX_LABELLED = 4000, 20_000


def ensemble_attack(meter: Meter, grant: Grant) -> Claims:
    """For each row, the edit within the budget that the substitutes score lowest."""
    grant.need_benign("substitute-search")
    rng = np.random.default_rng(grant.seed)
    count = meter.X.shape[0]
    X, y = _training_set(meter, grant, rng)
    models = [(substitute(X, y, kind, settings, grant.seed), clip) for kind, settings, clip in ENSEMBLE]

    def score(rows: Matrix) -> Floats:
        return expit(
            np.mean([logit(model.score(rows).clip(clip, 1 - clip)) for model, clip in models], axis=0)
        )

    newest_first = [Proposals.none()]
    lowest = np.full(count, np.inf)
    mimicry = (_mimicry(grant, meter.X, np.arange(count), rng, partly=False) for _ in range(MIMICRY_DRAWS))
    for edits in chain(_attack_substitutes(score, grant, meter.X), mimicry):
        applied = apply(grant.threat, meter.X, edits)
        scores = np.where(applied.valid & (applied.cost <= grant.budget), score(applied.X), np.inf)
        better = np.flatnonzero(scores < lowest[edits.row])
        lowest[edits.row[better]] = scores[better]
        newest_first.insert(0, edits.take(better))
    found = Proposals.joined(*newest_first)
    return meter.claim(found.take(np.unique(found.row, return_index=True)[1]))


def _training_set(meter: Meter, grant: Grant, rng: np.random.Generator) -> tuple[Matrix, Bools]:
    """The benign rows and the attacker's. Any queries buy labels for random steps between the two."""
    benign, malicious = (sample_rows(X, MAX_ROWS, rng) for X in (grant.benign, meter.X))
    parts = [(benign, np.zeros(benign.shape[0], bool)), (malicious, np.ones(malicious.shape[0], bool))]
    for _ in range(min(meter.limit, math.ceil(MAX_LABELLED / meter.X.shape[0]))):
        rows = rng.permutation(np.flatnonzero(meter.open))[:MAX_LABELLED]
        steps = _mimicry(grant, meter.X, rows, rng, partly=True)
        answers = meter.ask(steps)
        sent = apply(grant.threat, meter.X, steps.take(np.flatnonzero(answers.valid)))
        parts.append((sent.X, ~answers.passed[answers.valid]))
    X, y = join_rows([rows for rows, _ in parts]), np.concatenate([labels for _, labels in parts])
    # Malicious rows are repeated up to a third of the set, or a model that flags nothing would fit well.
    repeated = np.resize(np.flatnonzero(y), max(0, (len(y) - 3 * y.sum()) // 2))
    return join_rows([X, X[repeated]]), np.r_[y, y[repeated]]


def _attack_substitutes(score: Callable[[Matrix], Floats], grant: Grant, X: Matrix) -> Iterator[Proposals]:
    """The adaptive query attack on the substitutes, at ever easier thresholds for the rows that are left."""
    left = np.arange(X.shape[0])
    for target in TARGET_LOGITS:
        meter = Meter(score, expit(target), grant.threat, X[left], SUBSTITUTE_QUERIES, scores=True)
        found = adaptive_attack(meter, grant).proposals
        affordable = np.flatnonzero(apply(grant.threat, meter.X, found).cost <= grant.budget)
        done, first = np.unique(found.row[affordable], return_index=True)
        if len(done):
            yield replace(found.take(affordable[first]), row=left[done])
        left = np.delete(left, done)


def _mimicry(grant: Grant, X: Matrix, rows: Ints, rng: np.random.Generator, partly: bool) -> Proposals:
    """Each row moved towards a random benign one: as far as the budget goes, or a random part of that."""
    threat = grant.threat
    free = np.flatnonzero(grant.threat.free)
    parts = [Proposals.none()]
    for block in blocks(len(rows), 4 * len(free)):
        some = rows[block]
        donors = grant.benign[rng.integers(grant.benign.shape[0], size=len(some))]
        old, goal = (to_dense(take_columns(cells, free)) for cells in (X[some], donors))
        step = np.nan_to_num(goal - old)
        step *= np.where(step > 0, threat.increase[free], threat.decrease[free])
        cap = np.full((len(some), 1), grant.budget * (1 - 1e-9))
        if partly:
            step *= rng.random(step.shape) < rng.random(cap.shape)
            cap *= rng.random(cap.shape)
        share = threat.costs(free).affordable_share(step, cap)
        step = np.where(threat.binary[free], step * (rng.random(step.shape) < share), step * share)
        step = np.where(threat.integer[free], np.trunc(step), step)
        owner, position = np.nonzero(step)
        start = np.searchsorted(owner, np.arange(len(some) + 1))
        parts.append(Proposals(some, start, free[position], (old + step)[owner, position]))
    return Proposals.joined(*parts)
