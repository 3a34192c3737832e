"""Dual decomposition and the search in stages, against enumeration. The rows and forests are synthetic."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from support.numeric_problems import cheapest, dense, problem_of, random_forest, threat_of

from redan.core.limits import UNLIMITED
from redan.models.forms import Blend, Link, Lowered, Step
from redan.rules.edits import Proposals, apply
from redan.search.boxes.search import BoxSearch

WIDTH = 9
GRID = np.array(list(itertools.product(range(3), repeat=WIDTH)), float)
# So little that not every row closes.
EFFORT = 0.1


def names(width):
    return tuple(f"f{j}" for j in range(width))


def rules_for(free, width, combine="sum", entry=None, **more):
    features = [{"names": list(names(free)), "allow": "both", "price": 1.0} | (entry or {})]
    rules = {"combine": combine, "default": "none", "features": features} | more
    return threat_of(rules, names(width), np.full((1, width), 2.0))


@pytest.mark.parametrize("flat_price", [0.0, 0.2])
@pytest.mark.parametrize("combine", ["sum", "max", "l2"])
def test_continuous_columns_match_the_nearest_passing_cell(combine, flat_price):
    rng = np.random.default_rng(0)
    # The thresholds are 0 and 1, so each point of GRID stands for a cell. Some rows lie on a threshold.
    lowered = Lowered(random_forest(rng, rng.integers(0, 2, (50, WIDTH)) + 5.0, trees=120, depth=4))
    lowered = Lowered(replace(lowered.form, threshold=lowered.form.threshold - 5))
    threat = rules_for(WIDTH, WIDTH, combine, {"flat_price": flat_price})
    threat = replace(threat, price=rng.uniform(0.5, 2, WIDTH))
    X = rng.uniform(-0.6, 1.6, (5, WIDTH)).round(1) + 0.0
    threshold = float(np.quantile(lowered.score(GRID), 0.002))
    problem = replace(problem_of(threat, lowered, GRID, X, UNLIMITED)[0], threshold=threshold)
    cells = GRID[lowered.score(GRID) <= threshold]
    low = np.where(cells > 0, np.nextafter(cells - 1, 9), -np.inf)
    high = np.where(cells < 2, cells, np.inf)
    costs = threat.costs(np.arange(WIDTH))
    truth = np.array([costs.of_edits(np.clip(row, low, high) - row).min() for row in X])
    found = BoxSearch(problem)(X)
    assert (found.lower <= truth * (1 + 1e-9)).all()
    assert (cheapest(problem, X, found.proposals) <= 1.05 * found.lower + 1e-5).all()


@pytest.mark.parametrize("blend", [False, True])
@pytest.mark.parametrize("combine", ["sum", "l2"])
def test_formulas_constraints_and_missing_cells_match_enumeration(combine, blend):
    rng = np.random.default_rng(1)
    sample = rng.integers(0, 3, (200, WIDTH + 2)).astype(float)
    sample[:, WIDTH] = sample[:, 0] + sample[:, 1]
    sample[:, WIDTH + 1] = sample[:, 2] / np.where(sample[:, 3] > 0, sample[:, 3], np.nan)
    entry = {"integer": True, "min": 0.0, "max": 2.0}
    formulas = {"derived": {"f9": "f0 + f1", "f10": "f2 / f3"}, "constraints": ["f4 <= f5 + f6"]}
    threat = rules_for(WIDTH, WIDTH + 2, combine, entry, **formulas)
    forests = [random_forest(rng, np.nan_to_num(sample), trees=40, depth=4) for _ in range(2)]
    lowered = Lowered(forests[0])
    if blend:
        link = Link((Step("sigmoid", scale=0.2),))
        lowered = Lowered(Blend(tuple(Lowered(forest, link) for forest in forests), np.array([0.4, 0.6])))
    problem, _ = problem_of(threat, lowered, sample, sample, 5.0)
    problem = replace(problem, threshold=float(lowered.score(sample).min()))
    X = sample[lowered.score(sample) > problem.threshold][:5]
    X[0, 7] = np.nan
    every = Proposals.joined(*(dense(row, np.arange(WIDTH), GRID) for row in range(1, len(X))))
    kept = np.where(np.arange(WIDTH) == 7, np.nan, GRID)
    truth = cheapest(problem, X, Proposals.joined(every, dense(0, np.arange(WIDTH), kept)))
    found = BoxSearch(problem)(X)
    assert (found.lower <= truth).all()
    assert (found.lower >= 0.98 * np.minimum(truth, 5)).all()
    assert (cheapest(problem, X, found.proposals)[truth <= 5] <= 5).all()


def many_columns(seed, width=30):
    rng = np.random.default_rng(seed)
    sample = rng.normal(size=(300, width))
    return Lowered(random_forest(rng, sample, trees=150, depth=4)), sample


@pytest.mark.parametrize(("combine", "budget"), [("max", 0.15), ("l2", 0.4), ("sum", 0.8)])
def test_more_budget_finds_no_fewer_evasions(combine, budget):
    lowered, sample = many_columns(2)
    problem, X = problem_of(rules_for(30, 30, combine), lowered, sample, sample[:14], budget, EFFORT)
    evaded = []
    for larger in (budget, 1.3 * budget, 3 * budget, UNLIMITED):
        found = BoxSearch(replace(problem, budget=larger))(X)
        evaded.append(cheapest(problem, X, found.proposals) <= larger)
    assert evaded[0].any()
    assert (np.diff(np.array(evaded, int), axis=0) >= 0).all()
    assert evaded[-1].all()


def test_a_decomposed_row_does_not_depend_on_its_batch():
    lowered, sample = many_columns(3)
    problem, X = problem_of(rules_for(30, 30), lowered, sample, sample[:4], 9.0, EFFORT / 5)
    together, alone = BoxSearch(problem)(X), BoxSearch(problem)(X[-1:])
    assert together.lower[-1] == alone.lower[0]
    assert cheapest(problem, X, together.proposals)[-1] == cheapest(problem, X[-1:], alone.proposals)[0]


def test_an_edit_that_moves_many_columns_only_adds_evasions():
    lowered, sample = many_columns(4, width=70)
    slopes = np.random.default_rng(0).normal(size=70)
    derived = {f"f{j}": f"old(f{j}) + {slopes[j]:.3f} * (f20 - old(f20))" for j in range(21, 70)}
    fewer, X = problem_of(rules_for(20, 70), lowered, sample, sample[:20], 1.0, EFFORT / 10)
    more = replace(fewer, threat=rules_for(21, 70, derived=derived))
    before = cheapest(fewer, X, BoxSearch(fewer)(X).proposals)
    found = BoxSearch(more)(X)
    after = cheapest(more, X, found.proposals)
    assert apply(more.threat, X, found.proposals).valid.all()
    assert (after[before <= 1] <= 1.021 * before[before <= 1]).all()
    assert (after <= 1).sum() > (before <= 1).sum() > 0
