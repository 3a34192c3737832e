"""Branch and bound over units, against enumeration, sampling and a MILP on synthetic data."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import Bounds, LinearConstraint, milp
from support.numeric_problems import (
    cheapest,
    dense,
    flow_problem,
    problem_of,
    random_model,
    sampled,
    threat_of,
)

from redan.core.limits import UNLIMITED
from redan.models.forms import SINGLE, Dense, Layer, Linear, Lowered
from redan.rules.edits import Proposals
from redan.rules.expressions import Expression
from redan.search.plan import plan
from redan.search.problem import Problem, common_unit
from redan.search.stage_formulas import rounded, widened
from redan.search.units.search import UnitSearch

COMBINES = ("sum", "max", "l2")
KINDS = ("linear", "pieces", "relu", "leaky", "tanh", "sigmoid")


def names(width):
    return tuple(f"f{j}" for j in range(width))


def rules_for(width, combine, entries=(), entry=None, **more):
    every = {"match": "f*", "allow": "both", "price": 1.0, "binary": False} | (entry or {})
    features = [every, *({"allow": "both", "binary": False} | own for own in entries)]
    return threat_of(
        {"combine": combine, "features": features, **more}, names(width), np.full((1, width), 2.0)
    )


def network(rng, sizes, activation="relu", precision=SINGLE):
    layers = [
        Layer(rng.normal(size=shape) / np.sqrt(shape[0]), rng.normal(size=shape[1]) / 2, activation)
        for shape in itertools.pairwise(sizes)
    ]
    return Lowered(Dense((*layers, Layer(rng.normal(size=(sizes[-1], 1)), np.zeros(1))), precision))


def bounds(problem, X, search=UnitSearch):
    found = search(problem)(X)
    return found.lower, cheapest(problem, X, found.proposals)


def enumerated(problem, X, columns=4, reach=3):
    steps = np.array(list(itertools.product(range(-reach, reach + 1), repeat=columns)))
    every = (dense(row, np.arange(columns), X[row, :columns] + steps) for row in range(len(X)))
    return cheapest(problem, X, Proposals.joined(*every))


def assert_closed(problem, lower, upper, truth):
    within = truth <= problem.budget
    assert (lower <= truth).all()
    assert (lower[~within] > problem.budget).all()
    assert (upper[within] <= 1.05 * lower[within]).all()


@pytest.mark.parametrize("awkward", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_nothing_passes_below_lower_under_any_formulas(kind, awkward):
    proofs = 0
    for seed in range(4):
        rng = np.random.default_rng([seed, KINDS.index(kind)])
        threat, X, sample = flow_problem(rng, awkward=awkward)
        problem, X = problem_of(threat, random_model(rng, kind, sample), sample, X, 3.0, effort=0.02)
        lower, upper = bounds(problem, X)
        assert (lower <= np.minimum(upper, sampled(rng, problem, X))).all()
        proofs += np.count_nonzero(lower > 0.1)
    assert proofs >= 3


WHOLE_RULES = {
    "plain": {},
    "flat": {"entry": {"flat_price": 0.5}},
    "inequalities": {"constraints": ["f0 + 2 * f1 <= f2 + f3 + 9", "f3 >= old(f3) - 1"]},
    "equality": {"constraints": ["f0 - old(f0) + f1 - old(f1) == f2 - old(f2)"]},
    "quotient": {"entry": {"min": 1.0}, "constraints": ["f0 / f1 <= 2"]},
    "sum": {"derived": {"f4": "f0 + 2 * f1"}, "entries": [{"names": "f4", "allow": "none", "max": 18.0}]},
    "curve": {"derived": {"f4": "4 * log1p(f0)"}, "entries": [{"names": "f4", "allow": "none"}]},
}


@pytest.mark.parametrize("rules", WHOLE_RULES)
@pytest.mark.parametrize("combine", COMBINES)
@pytest.mark.parametrize("kind", ["linear", "pieces", "relu", "tanh"])
def test_whole_numbers_match_enumeration(kind, combine, rules):
    rng = np.random.default_rng(3)
    options = {"entries": [{"names": "f4", "allow": "none"}]} | WHOLE_RULES[rules]
    options["entry"] = {"integer": True, "min": 0.0} | options.get("entry", {})
    threat = rules_for(5, combine, **options)
    sample = rng.integers(1, 9, (200, 5)).astype(float)
    for column, formula in threat.derived:
        sample[:, column] = formula.evaluate(lambda j: sample[:, j])
    rows = sample[sample[:, 4] <= threat.high[4]][:8]
    problem, X = problem_of(threat, random_model(rng, kind, sample), sample, rows, 3.0)
    truth = enumerated(problem, X)
    assert (truth <= 3).any()
    assert_closed(problem, *bounds(problem, X), truth)


@pytest.mark.parametrize("combine", COMBINES)
def test_a_tie_with_the_threshold_passes(combine):
    hidden = Layer(np.array([[1.0, 0], [1, 1], [0, 1], [1, -1]]), np.zeros(2), "relu")
    lowered = Lowered(Dense((hidden, Layer(np.ones((2, 1)), np.array([-4.0]))), SINGLE))
    problem = Problem(rules_for(4, combine, entry={"integer": True}), lowered.score, lowered, 0.0, 3.0)
    X = np.array([[2.0, 2, 2, 2], [1, 2, 1, 0], [3, 1, 2, 1]])
    lower, upper = bounds(problem, X)
    truth = enumerated(problem, X)
    np.testing.assert_array_equal(upper, truth)
    assert_closed(problem, lower, upper, truth)


def test_a_proof_covers_the_rounding_of_float32():
    """In float32, 2**24 + 1 is 2**24, so the library passes an edit whose exact margin is 1."""
    first = Layer(np.array([[1.0, 0], [1, 0], [0, 1]]), np.zeros(2), "relu")
    form = Dense((first, Layer(np.array([[1.0], [-1]]), np.zeros(1))), SINGLE)

    def in_single(X):
        X = X.astype(np.float32)
        return (X[:, 0] + X[:, 1] - X[:, 2]).astype(float)

    frozen = [{"names": ["f0", "f2"], "allow": "none"}]
    threat = rules_for(3, "sum", frozen, {"integer": True, "min": 1.0})
    problem = Problem(threat, in_single, Lowered(form), 0.0, 1000.0)
    X = np.array([[2.0**24, 600, 2.0**24]])
    assert cheapest(problem, X, dense(0, np.array([1]), np.array([[1.0]])))[0] == 599
    assert 500 < UnitSearch(problem)(X).lower[0] <= 599


def by_milp(problem, row, most, constraints=()):
    """The cheapest `sum` or `max` cost for ReLU layers, over changes up to `most`, by a big-M program."""
    form, threat, width = problem.lowered.form, problem.threat, len(row)
    layers = form.layers if isinstance(form, Dense) else (form.layer,)
    size = 2 * width + 1 + 2 * sum(len(layer.bias) for layer in layers[:-1])
    unit = np.eye(size)
    up, down, cost = unit[:width], unit[width : 2 * width], unit[2 * width]
    whole = np.concatenate([threat.integer, threat.integer, np.zeros(size - 2 * width)])
    high = np.concatenate([np.minimum(threat.high - row, most), np.minimum(row - threat.low, most)])
    high = np.concatenate([high, np.full(size - 2 * width, np.inf)])
    spent = threat.price[:, None] * (up + down)
    rules = [LinearConstraint((spent.sum(axis=0) if threat.combine == "sum" else spent) - cost, ub=0)]
    rules += [LinearConstraint(weights @ (up - down), *ends) for weights, *ends in constraints]
    values, constant, first, big = up - down, row, 2 * width + 1, 100
    for layer in layers[:-1]:
        sums, bias, count = layer.weights.T @ values, constant @ layer.weights + layer.bias, len(layer.bias)
        values, on = unit[first : first + count], unit[first + count : first + 2 * count]
        whole[first + count : first + 2 * count] = high[first + count : first + 2 * count] = 1
        rules += [LinearConstraint(values - sums, lb=bias), LinearConstraint(values - big * on, ub=0)]
        rules.append(LinearConstraint(values - sums + big * on, ub=bias + big))
        constant, first = np.zeros(count), first + 2 * count
    last = layers[-1]
    rules.append(
        LinearConstraint(last.weights.T @ values, ub=problem.threshold - constant @ last.weights - last.bias)
    )
    answer = milp(
        cost, constraints=rules, integrality=whole, bounds=Bounds(0, high), options={"mip_rel_gap": 0}
    )
    return answer.fun * (1 + 1e-6) if answer.success else np.inf


@pytest.mark.parametrize("combine", ["sum", "max"])
def test_a_network_meets_its_milp(combine):
    rng = np.random.default_rng(0)
    sample = rng.normal(size=(100, 12))
    threat = rules_for(12, combine, entry={"min": -3.0, "max": 3.0})
    problem, X = problem_of(threat, network(rng, (12, 8, 5)), sample, sample[:6].clip(-3, 3), 2.0)
    assert_closed(problem, *bounds(problem, X), np.array([by_milp(problem, row, 3.0) for row in X]))


@pytest.mark.parametrize("integer", [False, True])
@pytest.mark.parametrize("combine", ["sum", "max"])
@pytest.mark.parametrize("pieces", [1, 3])
def test_a_linear_model_under_constraints_meets_its_milp(pieces, combine, integer):
    rng = np.random.default_rng(1)
    sums = rng.integers(-2, 3, (9, 24)) * (rng.random((9, 24)) < 0.4)
    texts = [" + ".join(f"{a} * (f{j} - old(f{j}))" for j, a in enumerate(row) if a) for row in sums]
    constraints = [f"{text} + 100 {'==' if k < 3 else '<='} 100" for k, text in enumerate(texts)]
    prices = [
        {"names": name, "price": rng.integers(5, 20) / 10, "integer": integer, "min": 0.0}
        for name in names(24)
    ]
    threat = rules_for(24, combine, prices, constraints=constraints)
    sample = rng.integers(0, 6, (100, 24)).astype(float)
    lowered = Lowered(Linear(Layer(rng.normal(size=(24, pieces)), np.zeros(pieces))))
    problem, X = problem_of(threat, lowered, sample, sample[:4], 12.0)
    ends = [(sums[:3], 0, 0), (sums[3:], -np.inf, 0)]
    assert_closed(problem, *bounds(problem, X), np.array([by_milp(problem, row, 24.0, ends) for row in X]))


def test_one_equality_on_a_linear_model_is_solved_exactly():
    left, right = (" + ".join(part) for part in (names(80)[:40], names(80)[40:]))
    threat = rules_for(
        80, "sum", entry={"allow": "increase", "integer": True}, constraints=[f"{left} == {right}"]
    )
    lowered = Lowered(Linear(Layer(np.r_[-1.0, np.full(79, 0.01)][:, None], np.array([100.5]))))
    lower, upper = bounds(Problem(threat, lowered.score, lowered, 0.0, 1000.0), np.zeros((1, 80)), plan)
    # Each pair of edits gains 0.99, so 102 pairs are needed.
    assert (lower[0], upper[0]) == (204, 204)


@pytest.mark.parametrize("activation", ["relu", "tanh", "gelu", "silu", "elu", "softplus", "abs", "square"])
@pytest.mark.parametrize("combine", COMBINES)
def test_any_activation_is_closed_and_no_sample_is_cheaper(activation, combine):
    rng = np.random.default_rng(2)
    sample = rng.normal(size=(100, 8))
    # Squares come in one layer, as in a quadratic classifier.
    lowered = network(rng, (8, 10) if activation == "square" else (8, 10, 6), activation)
    problem, X = problem_of(rules_for(8, combine), lowered, sample, sample[:4], 1.0)
    lower, upper = bounds(problem, X)
    assert (lower <= sampled(rng, problem, X)).all()
    assert ((lower > 1) | (upper <= 1.05 * lower)).all()


@pytest.mark.parametrize("combine", COMBINES)
def test_ramps_of_single_columns_match_enumeration(combine):
    rng = np.random.default_rng(4)
    ramps = Layer(np.repeat(np.eye(4), 3, axis=1) * rng.choice([-1, 2], 12), np.zeros(12), "relu", 0.1)
    ramps = replace(ramps, bias=-rng.uniform(1, 8, 12) * ramps.weights.sum(axis=0))
    lowered = Lowered(Dense((ramps, *network(rng, (12, 6)).form.layers)))
    sample = rng.integers(0, 9, (100, 4)).astype(float)
    problem, X = problem_of(rules_for(4, combine, entry={"integer": True}), lowered, sample, sample[:10], 3.0)
    assert len(UnitSearch(problem).packed.graph.curves) == 12
    assert_closed(problem, *bounds(problem, X), enumerated(problem, X))


@pytest.mark.parametrize("combine", COMBINES)
def test_an_unlimited_budget_finds_the_same_costs_or_proves_them_all(combine):
    rng = np.random.default_rng(5)
    sample = rng.uniform(-1, 1, (100, 8))
    lowered = network(rng, (8, 10, 6))
    problem, X = problem_of(rules_for(8, combine), lowered, sample, sample[:4], UNLIMITED)
    lower, upper = bounds(problem, X)
    assert (lower <= upper).all() and (upper <= 1.05 * lower).all()
    fenced = rules_for(8, combine, entry={"min": -1.0, "max": 1.0})
    assert (bounds(replace(problem, threat=fenced, threshold=-20.0), X)[0] > UNLIMITED).all()


def test_a_row_does_not_depend_on_its_batch():
    rng = np.random.default_rng(6)
    sample = rng.normal(size=(100, 10))
    threat = rules_for(10, "l2", constraints=["f0 <= f1 + 1"])
    problem, X = problem_of(threat, network(rng, (10, 16, 8)), sample, sample[:6], 2.0)
    search = UnitSearch(problem)
    together, alone = search(X), search(X[-1:])
    assert together.lower[-1] == alone.lower[0]
    last = together.proposals.take(np.flatnonzero(together.proposals.row == len(X) - 1))
    np.testing.assert_array_equal(last.value, alone.proposals.value)


NONLINEAR_RULES = {
    "product": {"constraints": ["f0 * f1 >= old(f0) * old(f1)", "f2 * f2 + f3 * f3 <= 18"]},
    "equality": {"constraints": ["f0 * old(f1) * old(f2) == old(f0) * f1 * f2"]},
    "alternatives": {
        "constraints": ["f0 >= old(f0) or f0 <= -50", "f1 <= old(f1) and f2 >= old(f2) or f3 > 50"]
    },
    "ratio": {"derived": {"f7": "f0 / f1 + f2 * f3"}, "entries": [{"names": "f7", "allow": "none"}]},
}


@pytest.mark.parametrize("rules", NONLINEAR_RULES)
def test_evasions_keep_rules_that_are_not_linear(rules):
    rng = np.random.default_rng(7)
    threat = rules_for(8, "l2", entry={"min": 0.5}, **NONLINEAR_RULES[rules])
    sample = rng.uniform(1, 3, (100, 8))
    for column, formula in threat.derived:
        sample[:, column] = formula.evaluate(lambda j: sample[:, j])
    problem, X = problem_of(threat, network(rng, (8, 10, 6)), sample, sample[:8], 3.0, effort=0.1)
    lower, upper = bounds(problem, X)
    by_sampling = sampled(rng, problem, X)
    assert (lower <= np.minimum(upper, by_sampling)).all()
    assert np.isfinite(by_sampling).any() and (upper <= 1.05 * by_sampling).all()


@pytest.mark.parametrize("flat_price", [0.0, 0.2])
@pytest.mark.parametrize("combine", COMBINES)
def test_a_network_behind_curves_is_decided_and_no_sample_is_cheaper(combine, flat_price):
    rng = np.random.default_rng(8)
    formulas = ("log1p(f0)", "sqrt(f1)", "min(f2, 2)", "floor(f3)")
    derived = dict(zip(names(8)[4:], formulas, strict=True))
    frozen = [{"names": list(derived), "allow": "none"}]
    threat = rules_for(8, combine, frozen, {"min": 0.0, "flat_price": flat_price}, derived=derived)
    sample = rng.uniform(0, 4, (100, 8))
    for column, formula in threat.derived:
        sample[:, column] = formula.evaluate(lambda j: sample[:, j])
    problem, X = problem_of(threat, network(rng, (8, 10, 6)), sample, sample[:6], 2.0, effort=0.2)
    lower, upper = bounds(problem, X)
    assert (lower <= np.minimum(upper, sampled(rng, problem, X))).all()
    assert ((lower > 2) | (upper <= np.minimum(1.2 * lower, 2))).all()


@pytest.mark.parametrize("entry", [{"flat_price": 5.0}, {"max": -3.0}, {"integer": True}], ids=str)
def test_a_proof_covers_the_rounding_of_a_curve_whose_input_stays(entry):
    # The margin is f1 + f2. The library may make f2 as low as f0 - 0.25, so a cost of 0.25 may do.
    threat = rules_for(2, "sum", [{"names": ["f0"], "price": 10.0} | entry])
    threat = widened(threat, {2: rounded(Expression("column", column=0), absolute=0.25)}, frozen=0)
    lowered = Lowered(Linear(Layer(np.array([[0.0], [1.0], [1.0]]), np.zeros(1))))
    lower, _ = bounds(Problem(threat, lowered.score, lowered, 0.0, 1.0), np.array([[0.5, 0.0, 0.5]]))
    assert 0.2 < lower[0] <= 0.25


@pytest.mark.parametrize(
    ("prices", "unit"),
    [
        ([0, 2, 3], 1),
        ([0.37, 1], 0.01),
        ([1 / 3, 0.5], 1 / 6),
        ([1, 2**0.5], 0),
        ([1e-9, 1], 0),
        ([1, np.inf], 0),
        ([0], 0),
    ],
)
def test_the_common_unit_of_prices(prices, unit):
    assert common_unit(np.array(prices, float)) == pytest.approx(unit, rel=1e-14, abs=0)
