"""Branch and bound over numeric columns, against sampling, grids and enumeration on synthetic data."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse
from scipy.optimize import linprog
from support.numeric_problems import (
    KINDS,
    ODD,
    attempts,
    cheapest,
    dense,
    flow_problem,
    problem_of,
    random_forest,
    random_model,
    sampled,
    threat_of,
)

from redan.core.limits import UNLIMITED
from redan.models.forms import Forest, Layer, Linear, Lowered
from redan.rules.edits import Proposals, apply
from redan.rules.ranges import worst_scores
from redan.rules.threat import NonFinite
from redan.search.blackbox.numeric import SamplingSearch
from redan.search.boxes.reach import reach
from redan.search.boxes.search import BoxSearch
from redan.search.problem import Problem

POWERS = (
    "(dur - 2) ** 2 + exp(-sent / 9)",
    "(dur - 3) ** 3 - (pkts - 4) ** -1",
    "(dur - 1) ** 0.5 + 1.2 ** pkts",
    "(sent - 8) ** (pkts / 4) / 50",
)


def worlds(kind, seeds, **options):
    for seed in seeds:
        rng = np.random.default_rng([seed, KINDS.index(kind)])
        threat, X, sample = flow_problem(rng, **options)
        problem, X = problem_of(threat, random_model(rng, kind, sample), sample, X, 3.0, effort=0.3)
        if len(X):
            yield rng, problem, X


def plain_rules(width, combine="sum", **more):
    entry = {"match": "f*", "allow": "both", "price": 1.0} | more
    return threat_of({"combine": combine, "features": [entry]}, names(width), np.full((1, width), 2.0))


def names(width):
    return tuple(f"f{j}" for j in range(width))


def stumps(width, splits, bias):
    """A forest of (column, threshold, value on the right); the left leaves are 0."""
    nodes = []
    for k, (column, threshold, value) in enumerate(splits):
        leaves = [(-1, 0, True, 0, 0, 0.0), (-1, 0, True, 0, 0, value)]
        nodes += [(column, threshold, True, 3 * k + 1, 3 * k + 2, 0.0), *leaves]
    kinds = (np.int32, np.float64, bool, np.int32, np.int32, np.float64)
    arrays = [np.array(part, kind) for part, kind in zip(zip(*nodes, strict=True), kinds, strict=True)]
    return Lowered(Forest(width, np.arange(0, len(nodes), 3, dtype=np.int32), *arrays, bias=bias))


def solve(threat, lowered, X, budget, search=BoxSearch):
    problem = Problem(threat, lowered.score, lowered, 0.0, budget)
    found = search(problem)(X)
    return found, cheapest(problem, X, found.proposals)


@pytest.mark.parametrize("odd", ODD + POWERS)
def test_reach_holds_every_valid_edit(odd):
    for seed in range(3):
        rng = np.random.default_rng(seed)
        threat, X, _ = flow_problem(rng, awkward=True, odd=odd)
        box = reach(threat, X, 2.5)
        for row in range(len(X)):
            applied = apply(threat, X, attempts(rng, threat, X, row, 2.5, 1500))
            rows = applied.X[applied.valid & (applied.cost <= 2.5)]
            inside = (box.low[row] <= rows) & (rows <= box.high[row])
            assert np.where(np.isnan(rows), box.missing[row], inside).all()
        np.testing.assert_array_equal(np.where(box.missing, np.nan, box.high)[:, 7], X[:, 7])


@pytest.mark.parametrize("awkward", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_nothing_passes_below_lower_and_upper_is_close(kind, awkward):
    closed = []
    for rng, problem, X in worlds(kind, range(7), awkward=awkward):
        found = BoxSearch(problem)(X)
        upper = cheapest(problem, X, found.proposals)
        assert apply(problem.threat, X, found.proposals).valid.all()
        assert (found.lower <= np.minimum(upper, sampled(rng, problem, X))).all()
        # Next to a formula's pole, a network's rounding is unbounded and nothing can be proven.
        tame = (reach(problem.threat, X, 3.0).size < 1e6).all(axis=1) | (kind == "forest")
        closed += list(((found.lower > 3) | (upper <= 1.05 * found.lower + 1e-4))[tame])
    assert np.mean(closed) >= 0.85


@pytest.mark.parametrize("combine", ["sum", "max"])
@pytest.mark.parametrize("search", [BoxSearch, SamplingSearch])
@pytest.mark.parametrize("kind", ["forest", "pieces", "relu"])
def test_whole_numbers_match_enumeration(kind, search, combine):
    rng = np.random.default_rng(3)
    threat = plain_rules(4, combine, integer=True, min=0.0)
    sample = rng.integers(0, 9, (200, 4)).astype(float)
    problem, X = problem_of(threat, random_model(rng, kind, sample), sample, sample[:12], 3.0)
    steps = np.array(list(itertools.product(range(-3, 4), repeat=4)))
    every = Proposals.joined(*(dense(row, np.arange(4), X[row] + steps) for row in range(len(X))))
    truth = cheapest(problem, X, every)
    found = search(problem)(X)
    within = truth <= 3
    assert within.any()
    np.testing.assert_array_equal(cheapest(problem, X, found.proposals)[within], truth[within])
    np.testing.assert_array_equal(found.lower[within], truth[within])
    assert (found.lower[~within] > 3).all()


@pytest.mark.parametrize("combine", ["sum", "max", "l2"])
@pytest.mark.parametrize("kind", ["forest", "linear", "relu", "blend"])
def test_flat_prices_and_norms_match_enumeration_without_a_budget(kind, combine):
    rng = np.random.default_rng(5)
    sample = rng.integers(0, 3, (200, 9)).astype(float)
    threat = plain_rules(9, combine, integer=True, min=0.0, max=2.0)
    prices = np.array([(1.0, 0.0), (0.0, 1.3), (0.4, 0.7)] * 3)
    threat = replace(threat, price=prices[:, 0], flat_price=prices[:, 1])
    problem, X = problem_of(threat, random_model(rng, kind, sample), sample, sample[:5], UNLIMITED)
    grid = np.array(list(itertools.product(range(3), repeat=9)), float)
    passing = grid[problem.score(grid) <= problem.threshold]
    truth = np.array([threat.costs(np.arange(9)).of_edits(passing - row).min() for row in X])
    found = BoxSearch(problem)(X)
    assert ((0.989 * truth <= found.lower) & (found.lower <= truth * (1 + 1e-9))).all()
    assert (cheapest(problem, X, found.proposals) <= 1.011 * truth).all()


@pytest.mark.parametrize("kind", ["forest", "linear", "tanh"])
@pytest.mark.parametrize(("combine", "flat_price"), [("l2", 0.0), ("l2", 0.3), ("sum", 0.3), ("max", 0.3)])
def test_nothing_passes_below_lower_under_other_costs(kind, combine, flat_price):
    closed = []
    for rng, problem, X in worlds(kind, range(3), awkward=True):
        flat = flat_price * (problem.threat.free & ~problem.threat.binary)
        priced = replace(problem, threat=replace(problem.threat, combine=combine, flat_price=flat))
        found = BoxSearch(priced)(X)
        upper = cheapest(priced, X, found.proposals)
        assert (found.lower <= np.minimum(upper, sampled(rng, priced, X))).all()
        tame = (reach(priced.threat, X, 3.0).size < 1e6).all(axis=1) | (kind == "forest")
        closed += list(((found.lower > 3) | (upper <= 1.05 * found.lower + 1e-4))[tame])
    assert np.mean(closed) >= 0.85


def test_the_euclidean_cost_of_a_linear_model_is_the_distance_to_its_plane():
    rng = np.random.default_rng(0)
    weights, X = rng.normal(size=40), rng.uniform(0, 1, (5, 40))
    lowered = Lowered(Linear(Layer(weights[:, None], np.array([0.5 - (X @ weights).min()]))))
    found, upper = solve(plain_rules(40, "l2"), lowered, X, UNLIMITED)
    distance = lowered.score(X) / np.linalg.norm(weights)
    assert ((0.999 * distance <= found.lower) & (found.lower <= distance * (1 + 1e-9))).all()
    assert (upper <= 1.002 * distance).all()


def test_a_forest_can_be_proven_at_any_cost():
    X = np.array([[0.0, 0.0], [0.0, 9.0]])
    lowered = stumps(2, [(0, 1e9, -2.0), (1, 5.0, 3.0)], 1.0)
    found, upper = solve(plain_rules(2, allow="increase"), lowered, X, UNLIMITED)
    assert upper[0] == pytest.approx(1e9, rel=1e-3)
    assert found.lower[1] > UNLIMITED


@pytest.mark.parametrize("kind", ["forest", "relu"])
@pytest.mark.parametrize(
    "constraint",
    [
        "f0 <= 0 or f1 > 2",
        "f0 == f1 or 1 <= f2 < f0 or (f1 > 3 and f2 >= f1)",
        "f0 ** f1 <= 2.5 or (f2 - 2) ** 3 > exp(f0 - 2) + 0.1",
        "(f0 - 2) ** 2 + 2 ** f1 <= 9.5 and f0 / f2 < 3",
    ],
)
def test_alternatives_and_powers_match_enumeration(kind, constraint):
    rng = np.random.default_rng(6)
    entry = {"match": "f*", "allow": "both", "price": 1.0, "integer": True, "min": 0.0}
    sample = rng.integers(0, 5, (200, 3)).astype(float)
    threat = threat_of({"features": [entry], "constraints": [constraint]}, names(3), sample)
    steps = np.array(list(itertools.product(range(-4, 5), repeat=3)))
    hindered = 0
    for _ in range(4):
        problem, X = problem_of(threat, random_model(rng, kind, sample), sample, sample[:30], 4.0)
        every = Proposals.joined(*(dense(row, np.arange(3), X[row] + steps) for row in range(len(X))))
        truth = np.minimum(cheapest(problem, X, every), 4.001)
        unconstrained = replace(problem, threat=replace(threat, constraints=()))
        hindered += (cheapest(unconstrained, X, every) < truth).sum()
        found = BoxSearch(problem)(X)
        np.testing.assert_array_equal(np.minimum(cheapest(problem, X, found.proposals), 4.001), truth)
        assert ((0.989 * truth <= found.lower) & (found.lower <= truth)).all()
    assert hindered


@pytest.mark.parametrize("odd", POWERS)
def test_powers_are_bounded_soundly(odd):
    for rng, problem, X in worlds("linear", range(3), odd=odd):
        found = BoxSearch(problem)(X)
        assert (found.lower <= sampled(rng, problem, X)).all()
        assert found.lower.max() > 0


def test_a_linear_model_meets_its_linear_program():
    rng = np.random.default_rng(0)
    weights, X = rng.normal(size=40), rng.uniform(0, 1, (10, 40))
    lowered = Lowered(Linear(Layer(weights[:, None], np.array([0.5 - (X @ weights).min()]))))
    found, upper = solve(plain_rules(40, min=0.0, max=1.0), lowered, X, 30.0)
    for row, margin in enumerate(lowered.score(X)):
        room = [(0, most) for most in np.where(weights > 0, X[row], 1 - X[row])]
        best = linprog(np.ones(40), -np.abs(weights)[None], [-margin], bounds=room).fun
        assert best * (1 - 1e-6) <= found.lower[row] <= best * (1 + 1e-9)
        assert upper[row] <= best * 1.001


@pytest.mark.parametrize("search", [BoxSearch, SamplingSearch])
def test_columns_of_very_different_scales(search):
    rules = [
        {"names": "f0", "allow": "both", "price": 10.0},
        {"names": "f1", "allow": "increase", "price": 1e-5},
    ]
    X = np.array([[0.2, 400_000.0]])
    threat = threat_of({"features": rules}, names(2), X)
    _, upper = solve(threat, stumps(2, [(0, 0.7, -2.0), (1, 449_999.5, -2.0)], 1.0), X, 1.0, search)
    assert upper[0] == pytest.approx(0.5, rel=3e-3)


@pytest.mark.parametrize("search", [BoxSearch, SamplingSearch])
def test_evasions_are_tidy_under_max(search):
    X = np.array([[1.2, 1.0, 1.0]])
    lowered = stumps(3, [(0, 3.2997, -2.0), (1, 1.4, -0.1), (2, 1.2, -0.1)], 1.0)
    found, _ = solve(plain_rules(3, "max"), lowered, X, 5.0, search)
    assert found.proposals.column.tolist() == [0]
    assert found.proposals.value[0] == 3.3 or search is SamplingSearch
    assert len(repr(float(found.proposals.value[0]))) <= 6


def test_a_tie_with_the_threshold_is_put_to_the_model():
    X = np.array([[0.0]])
    found, upper = solve(
        plain_rules(1, integer=True), stumps(1, [(0, 1.5, -1.0), (0, 3.5, -1.0)], 1.0), X, 9.0
    )
    assert found.lower[0] == upper[0] == 2


def test_a_stale_derived_value_stays_until_an_input_changes():
    rules = {
        "features": [{"names": ["f0", "f1"], "allow": "increase", "price": 1.0}],
        "derived": {"f2": "2 * f0"},
    }
    X = np.array([[1.0, 1.0, 50.0], [1.0, 1.0, 2.0]])
    lowered = stumps(3, [(2, 40.0, -1.0), (1, 3.0, -1.0)], 1.5)
    found, upper = solve(threat_of(rules, names(3), X), lowered, X, 5.0)
    assert upper[0] == pytest.approx(2, rel=1e-3)
    assert found.lower[0] <= upper[0]
    assert found.lower[1] > 5


def test_a_jump_in_a_formula_does_not_stop_a_proof():
    rules = {"features": [{"names": "f0", "allow": "increase", "price": 1.0}]}
    rules["derived"] = {"f1": "when(3 * f0 - 5, 9, 0)", "f2": "when(3 * f0 - 5, 0, 9)"}
    X = np.array([[1.0, 0.0, 9.0]])
    lowered = Lowered(Linear(Layer(np.array([[-1.0], [1.0], [1.0]]), np.array([-2.0]))))
    found, upper = solve(threat_of(rules, names(3), X), lowered, X, 10.0)
    assert 5.9 < found.lower[0] <= 6 <= upper[0] < 6.07


@pytest.mark.parametrize("threshold", [0.0, 0.3, -7.0])
@pytest.mark.parametrize("way", [1, -1])
def test_a_bin_is_reached_at_its_edge_from_above_and_just_past_it_from_below(threshold, way):
    rules = {"features": [{"names": "f0", "allow": "both", "price": 1.0, "binary": False}]}
    # Only a narrow bin passes, which has its upper edge and not its lower one.
    rules["derived"] = {"f1": f"when(f0 - ({threshold}), 1, 0) - when(f0 - ({threshold + 1e-3}), 1, 0)"}
    X = np.array([[threshold - way, 0.0]])
    lowered = Lowered(Linear(Layer(np.array([[0.0], [-2.0]]), np.array([1.0]))))
    found, upper = solve(threat_of(rules, names(2), X), lowered, X, 10.0)
    cost = 1.0 if way > 0 else 0.999
    assert 0.98 * cost < found.lower[0] <= cost <= upper[0] + 1e-9 < 1.02 * cost


def test_a_free_column_at_no_price_is_searched_to_any_distance():
    X = np.array([[3.0]])
    found, upper = solve(plain_rules(1, price=0.0), stumps(1, [(0, 1e12, -2.0)], 1.0), X, 0.0)
    assert found.lower[0] == upper[0] == 0


@pytest.mark.parametrize("kind", ["forest", "relu", "pieces"])
@pytest.mark.parametrize("search", [BoxSearch, SamplingSearch])
def test_ranges_are_proven_when_lucky_and_evaded_when_not(kind, search):
    evaded = 0
    for rng, problem, X in worlds(kind, range(4), odd="old(odd) + between(-dur, sent / 4)"):
        X[:, -1] = 1.0
        X = X[problem.score(X) > problem.threshold]
        if not len(X):
            continue
        found = search(problem)(X)
        assert (found.lower <= sampled(rng, problem, X, luck=rng.random)).all()
        if search is BoxSearch:
            _, worst = worst_scores(problem.threat, X, found.proposals, problem.score)
            assert (worst <= problem.threshold).all()
        evaded += len(found.proposals.row)
    assert evaded


@pytest.mark.parametrize("combine", ["sum", "max"])
def test_dozens_of_free_columns(combine):
    rng = np.random.default_rng(1)
    sample = rng.normal(size=(300, 40))
    lowered = Lowered(random_forest(rng, sample, trees=20))
    problem, X = problem_of(plain_rules(40, combine), lowered, sample, sample[:8], 4.0)
    found = BoxSearch(problem)(X)
    upper = cheapest(problem, X, found.proposals)
    assert (found.lower <= cheapest(problem, X, SamplingSearch(problem)(X).proposals)).all()
    assert np.median(found.lower / upper) > 0.95


@pytest.mark.parametrize("seed", range(6))
def test_crediting_many_columns_matches_enumeration(seed):
    rng = np.random.default_rng(seed)
    sample = rng.integers(0, 5, (200, 9)).astype(float)
    threat = replace(plain_rules(9, integer=True), price=rng.choice([1.0, 1.3, 2.0], 9))
    lowered = Lowered(random_forest(rng, sample, trees=25, depth=4))
    problem, X = problem_of(threat, lowered, sample, sample[:10], 4.0)
    moves = np.concatenate([np.zeros((1, 9)), np.eye(9), -np.eye(9)])
    steps = np.unique(moves[list(itertools.combinations_with_replacement(range(19), 4))].sum(axis=1), axis=0)
    every = Proposals.joined(*(dense(row, np.arange(9), X[row] + steps) for row in range(len(X))))
    truth = np.minimum(cheapest(problem, X, every), 4.00001)
    found = BoxSearch(problem)(X)
    assert ((0.989 * truth <= found.lower) & (found.lower <= truth)).all()


@pytest.mark.parametrize("kind", ["forest", "relu"])
@pytest.mark.parametrize("combine", ["sum", "max"])
def test_local_search_finds_valid_evasions_where_branching_runs_out(kind, combine):
    rng = np.random.default_rng(2)
    sample = rng.normal(size=(300, 60))
    lowered = (
        Lowered(random_forest(rng, sample, 80, 5)) if kind == "forest" else random_model(rng, kind, sample)
    )
    problem, X = problem_of(plain_rules(60, combine), lowered, sample, sample[:6], 30.0, effort=0.2)
    found = BoxSearch(problem)(X)
    upper, blind = (cheapest(problem, X, f.proposals) for f in (found, SamplingSearch(problem)(X)))
    assert (found.lower <= np.minimum(upper, blind)).all()
    assert np.median(upper / blind) <= 1.02


@pytest.mark.parametrize("search", [BoxSearch, SamplingSearch])
def test_a_row_does_not_depend_on_its_batch_or_its_storage(search):
    _, problem, X = next(worlds("blend", [1]))
    together, alone = search(problem)(X), search(problem)(sparse.csr_array(X[-1:]))
    assert together.lower[-1] == alone.lower[0]
    last = together.proposals.take(np.flatnonzero(together.proposals.row == len(X) - 1))
    np.testing.assert_allclose(last.value, alone.proposals.value, rtol=1e-9)


def test_less_effort_only_weakens_the_bounds():
    rng, problem, X = next(worlds("relu", [2]))
    found = BoxSearch(replace(problem, effort=1e-4))(X)
    assert (found.lower <= sampled(rng, problem, X)).all()


def test_a_forest_on_few_columns_gives_open_rows_a_second_search():
    rng = np.random.default_rng(0)
    sample = rng.normal(size=(300, 5))
    lowered = Lowered(random_forest(rng, sample, 60, 5))
    problem, X = problem_of(plain_rules(5, "max"), lowered, sample, sample[:40], 0.3)
    best = cheapest(problem, X, BoxSearch(problem)(X).proposals)
    hurried = BoxSearch(replace(problem, effort=2e-3))
    once, twice = hurried._search(X)[0].lower, hurried(X).lower
    assert (twice <= best).all()
    assert (twice > problem.budget).sum() > (once > problem.budget).sum()


def test_sampling_on_scores_alone_comes_near_the_optimum():
    ratios = []
    for kind in ("forest", "tanh"):
        for rng, problem, X in worlds(kind, range(4), awkward=True):
            blind = SamplingSearch(problem)(X)
            best, upper = (cheapest(problem, X, found.proposals) for found in (BoxSearch(problem)(X), blind))
            assert (blind.lower <= np.minimum(best, sampled(rng, problem, X))).all()
            ratios += list(upper[best <= 3] / np.maximum(best[best <= 3], 0.01))
    assert np.mean(np.array(ratios) < 1.05) > 0.7


@pytest.mark.parametrize("kind", ["forest", "linear", "relu"])
@pytest.mark.parametrize("recorded", [0.0, -1.0, np.inf, np.nan])
def test_a_division_by_zero_matches_enumeration(kind, recorded):
    rng = np.random.default_rng(4)
    rules = {
        "features": [{"names": ["f0", "f1"], "allow": "both", "price": 1.0, "integer": True, "min": 0.0}],
        "derived": {"f2": "f0 / f1"},
    }
    sample = rng.integers(1, 5, (200, 3)).astype(float)
    sample[:, 2] = sample[:, 0] / sample[:, 1]
    threat = replace(threat_of(rules, names(3), sample), non_finite={2: NonFinite(recorded, recorded)})
    steps = np.array(list(itertools.product(range(-3, 4), repeat=2)))
    for _ in range(4):
        problem, X = problem_of(threat, random_model(rng, kind, sample), sample, sample[:30], 3.0)
        every = Proposals.joined(*(dense(row, np.arange(2), X[row, :2] + steps) for row in range(len(X))))
        with np.errstate(invalid="ignore"):
            truth = np.minimum(cheapest(problem, X, every), 3.001)
            found = BoxSearch(problem)(X)
            upper = np.minimum(cheapest(problem, X, found.proposals), 3.001)
        assert (found.lower <= truth).all()
        if np.isfinite(recorded):
            np.testing.assert_array_equal(upper, truth)


@pytest.mark.parametrize("search", [BoxSearch, SamplingSearch])
@pytest.mark.parametrize(("score_if_missing", "cost"), [(-1.0, 2), (np.nan, np.inf)])
def test_no_proof_reaches_past_a_cell_that_goes_missing(search, score_if_missing, cost):
    rules = {
        "features": [{"names": "f0", "allow": "decrease", "price": 1.0, "integer": True, "min": 0.0}],
        "derived": {"f1": "6 / f0"},
    }
    X = np.array([[2.0, 3.0], [6.0, 1.0]])
    lowered = Lowered(Linear(Layer(np.array([[0.0], [1.0]]), np.array([1.0]))))

    def score(rows):
        return np.nan_to_num(lowered.score(rows), nan=score_if_missing)

    problem = Problem(threat_of(rules, names(2), X), score, lowered, 0.0, 4.0)
    found = search(problem)(X)
    assert 1.99 < found.lower[0] <= 2
    assert found.lower[1] > 4
    assert cheapest(problem, X, found.proposals)[0] == cost
