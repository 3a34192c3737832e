"""Kernel machines and nearest neighbours: the bounds and the searches against exhaustive search."""

import numpy as np
import pytest
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from support.exhaustive import assert_agrees, cheapest, every_row, random_rules
from support.scikit_checks import fitted

import redan
from redan.models.load import as_detector
from redan.search.flips import kernel_machine, neighbours
from redan.search.flips.hooks import FlipRules, new_node

WIDTH = 9


def world(seed, model, rows=70):
    """Rare and common features; every third world has fractional points, and every other one a scaler."""
    rng = np.random.default_rng(seed)
    X = (rng.random((rows, WIDTH)) < rng.choice([0.06, 0.3, 0.6], WIDTH)).astype(float)
    mix = X @ rng.normal(size=WIDTH) + X[:, 0] * X[:, 1] + rng.normal(size=rows) / 2
    if seed % 3 == 0:
        X += rng.normal(size=X.shape) * (rng.random(X.shape) < 0.2) / 3
    model = fitted(make_pipeline(*[StandardScaler()] * (seed % 2), model), X, mix > np.quantile(mix, 0.3))
    rules = random_rules(rng, WIDTH, (0.0, 1.0, 2.0, 2.0, 3.0) if seed % 5 == 0 else (0.5, 1.0, 1.0, 1.5))
    rules["combine"] = "max" if seed % 7 == 6 else "sum"
    return model, rng.integers(0, 2, (24, WIDTH)).astype(float), rules if seed % 4 else None


def audit(model, X, rules, **options):
    return redan.audit(model, X, np.ones(len(X), int), rules=rules, budget=5, jobs=1, **options)


@pytest.mark.parametrize("paired", [True, False])
@pytest.mark.parametrize("curve", ["rbf", "poly", "sigmoid"])
def test_kernel_machines_are_solved_exactly(curve, paired, monkeypatch):
    monkeypatch.setattr(kernel_machine, "MAX_PAIRED_COLUMNS", WIDTH * paired)
    for seed in range(24):
        rng = np.random.default_rng(seed)
        settings = {"gamma": rng.choice([0.03, 0.2, 1]), "degree": rng.integers(1, 5), "coef0": rng.normal()}
        model, X, rules = world(seed, SVC(kernel=curve, C=rng.choice([1, 30]), max_iter=2000, **settings))
        scores = np.unique(model.decision_function(every_row(WIDTH)).round(4))
        # A low threshold makes for long evasions, where the bounds on three and more edits are at work.
        threshold = scores[len(scores) // rng.choice([3, 10, 60])] + 5e-5
        result = audit(model, X, rules, threshold=threshold)
        assert "kernel-search" in result.rows["attack"] or (result.rows["status"] != "evaded").all()
        truth = cheapest(model.decision_function, X, rules, threshold)
        assert_agrees(result, truth, exact=np.abs(scores - threshold).min() > 1e-5 and len(scores) > 100)


@pytest.mark.parametrize("count", [1, 2, 5, 8])
def test_neighbours_are_solved_as_far_as_ties_allow(count):
    closed = 0
    for seed in range(24):
        model, X, rules = world(seed, KNeighborsClassifier(count), rows=40 + 8 * seed)
        threshold = np.random.default_rng(seed).choice([0.0, 0.3, 0.5, 0.5, 0.8])
        detector = as_detector(model)
        result = audit(model, X, rules, threshold=threshold)
        assert_agrees(result, cheapest(detector.score, X, rules, threshold), exact=False)
        # Whichever way ties fall, the cost lies between these two, and the search must reach both.
        lowered = detector.lower()
        least, most = (
            cheapest(
                lambda rows, k=side, form=lowered.form: form.shares(rows)[k],
                X,
                rules,
                threshold - 1e-9 * side,
            )
            for side in (0, 1)
        )
        flagged = detector.score(X) > threshold
        lower, upper = result.rows["lower"].to_numpy(), result.rows["upper"].fill_null(np.inf).to_numpy()
        assert (lower >= np.minimum(least, 5) - 1e-9)[flagged].all()
        assert (upper <= most + 1e-9)[most <= 5].all()
        closed += np.count_nonzero((lower == upper) & flagged)
    assert closed > 100


def test_a_vote_that_is_exactly_at_the_threshold_passes():
    points = np.array([[1, 1, 1], [1, 1, 0], [0, 0, 0], [0, 0, 0]], float) * [1, 2, 4]
    model = fitted(KNeighborsClassifier(2), points, [1, 1, 0, 0])
    X = np.ones((1, 3))
    assert_agrees(audit(model, X, None), cheapest(lambda rows: model.predict_proba(rows)[:, 1], X))


def lower_bounds(module, form, rng, budget):
    """A bound and the true margin for each set of edits that `budget` buys, from uncompiled kernels."""
    x, price = rng.integers(0, 2, WIDTH).astype(float), rng.choice([1.0, 1.0, 1.5], WIDTH)
    rules = FlipRules(np.ones(WIDTH, bool), rng.random(WIDTH) < 0.8, price, np.zeros(WIDTH, bool))
    is_open, nonzero = (x == 0) | rules.remove, np.flatnonzero(x)
    node = new_node(rules, WIDTH)._replace(
        row=x, is_open=is_open, nonzero=nonzero, nonzero_count=np.array([len(nonzero)])
    )
    state = module.build(form, rules).new_state()
    module._begin(state, node)
    base, count = module._lower_bound(state, node, 0, budget)
    sets = every_row(WIDTH)
    sets = sets[(sets @ price <= budget) & (sets @ ~is_open == 0)]
    return base - sets[:, node.credited[:count]] @ node.credit[:count], form.margin(np.abs(x - sets))


@pytest.mark.parametrize("paired", [True, False])
@pytest.mark.parametrize("curve", ["rbf", "poly", "sigmoid"])
@pytest.mark.filterwarnings("ignore:overflow")
def test_a_kernel_machines_bound_is_under_every_affordable_row(curve, paired, monkeypatch):
    monkeypatch.setattr(kernel_machine, "MAX_PAIRED_COLUMNS", WIDTH * paired)
    for seed in range(30):
        rng = np.random.default_rng(seed)
        settings = {"gamma": rng.choice([0.05, 0.3, 1]), "degree": rng.integers(1, 5), "coef0": rng.normal()}
        form = as_detector(world(seed, SVC(kernel=curve, max_iter=2000, **settings), rows=12)[0]).lower().form
        for budget in (1.5, 2, 3, 4.5, 20):
            bound, margin = lower_bounds(kernel_machine, form, rng, budget)
            assert (bound <= margin + 1e-8 * (1 + np.abs(margin))).all()


def test_a_votes_bound_is_positive_only_where_no_affordable_row_passes():
    pruned = 0
    for seed in range(60):
        rng = np.random.default_rng(seed)
        vote = as_detector(world(seed, KNeighborsClassifier(1 + seed % 5), rows=40)[0]).lower().form
        for budget in (1, 2, 3, 4.5):
            form = neighbours.NeighbourRankMargin(vote, int(rng.integers(vote.count)) + 1, 1e-9)
            bound, margin = lower_bounds(neighbours, form, rng, budget)
            assert (margin > 0)[bound > 0].all()
            pruned += np.count_nonzero(bound > 0)
    assert pruned > 1000
