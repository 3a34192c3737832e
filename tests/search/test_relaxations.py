"""Activations and their linear relaxations, against grids; and networks of them, against sampling."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from support.general_networks import in_float32, mixed_network
from support.numeric_problems import cheapest, flow_problem, problem_of, sampled, threat_of

from redan.core import jit
from redan.models.forms import SINGLE, Dense, Layer, Lowered, storage
from redan.models.forms.activations import NAMES, SHAPES, slope, value
from redan.models.forms.backprop import input_gradient
from redan.search import relaxations
from redan.search.boxes.search import BoxSearch
from redan.search.plan import plan
from redan.search.problem import Problem
from redan.search.relaxations import ABOVE, BELOW

LEAK = 0.1


@jit.kernel(ieee_division=True)
def relaxed(kind, low, high, rate, side):
    offset, _ = relaxations.support(kind, LEAK, low, high, rate, side)
    return offset, relaxations.line(kind, LEAK, low, high, side)


@pytest.mark.parametrize("name", NAMES)
def test_the_table_states_each_shape(name):
    kind, shape = NAMES.index(name), SHAPES[name]
    z = np.linspace(max(shape.least_input + 0.05, -8), 8, 100_000)
    slopes = slope(kind, LEAK, z)
    smooth = np.abs(z) > 1e-3
    measured = (value(kind, LEAK, z + 1e-6) - value(kind, LEAK, z - 1e-6)) / 2e-6
    np.testing.assert_allclose(slopes[smooth], measured[smooth], rtol=1e-6, atol=1e-7)
    assert shape.least_slope <= slopes.min() <= slopes.max() <= shape.most_slope
    assert (np.diff(slopes[(shape.convex_from < z) & (z < shape.convex_to)]) >= -1e-13).all()
    for outside in (z < shape.convex_from, z > shape.convex_to):
        assert (np.diff(slopes[outside]) <= 1e-13).all()
    for bend in {shape.convex_from, shape.convex_to} - {-np.inf, 0, np.inf}:
        assert abs(slope(kind, LEAK, bend + 1e-5) - slope(kind, LEAK, bend - 1e-5)) < 1e-13


@pytest.mark.parametrize("name", NAMES)
def test_lines_enclose_the_curve_and_nearly_touch_it(name):
    kind, rng = NAMES.index(name), np.random.default_rng(0)
    for scale, side, _ in itertools.product((1e-7, 0.3, 3, 20), (BELOW, ABOVE), range(25)):
        low = max(rng.choice([0, rng.normal(), -scale * rng.random()]), SHAPES[name].least_input * 1e97)
        high = low + scale * rng.choice([0, 1, rng.random()])
        z = np.append(np.linspace(low, high, 2001), np.clip(0, low, high))
        curve, rate = value(kind, LEAK, z), rng.normal()
        offset, (best_rate, best_offset) = relaxed(kind, low, high, rate, side)
        for gaps in (curve - rate * z - offset, curve - best_rate * z - best_offset):
            assert -1e-12 * (1 + np.abs(curve).max()) <= (side * gaps).min() <= 1e-12 + 0.05 * np.ptp(gaps)


@pytest.mark.parametrize("name", [name for name in NAMES if SHAPES[name].least_input >= 0])
def test_no_line_holds_outside_the_domain(name):
    for side in (BELOW, ABOVE):
        offset, (_, best_offset) = relaxed(NAMES.index(name), -0.5, 2.0, 1.0, side)
        assert offset == best_offset == -side * np.inf


def test_units_of_every_kind_are_stored_differentiated_and_allowed_their_rounding():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 5))
    for lowered in (mixed_network(rng, X, units=40), mixed_network(rng, X, ("gelu", "elu", "abs"))):
        form, arrays = lowered.form, {}
        opened = storage.decode(storage.encode(lowered, arrays), arrays)
        np.testing.assert_array_equal(opened.score(X), lowered.score(X))
        step = 1e-7 * np.eye(5)[0]
        measured = (form.margin(X + step) - form.margin(X - step)) / 2e-7
        np.testing.assert_allclose(input_gradient(form.layers, X)[:, 0], measured, rtol=1e-4, atol=1e-5)
        low, high = lowered.score_range(X)
        assert ((low < in_float32(form, X)) & (in_float32(form, X) < high)).all()
        assert (np.abs(in_float32(form, X) - form.margin(X)) < form.slack(X)).all()
        assert np.median(high - low) < 0.01


def test_nothing_passes_below_lower_and_upper_is_close():
    closed = []
    for seed in range(12):
        rng = np.random.default_rng(seed)
        threat, X, sample = flow_problem(rng, odd="log1p(sent) - sqrt(dur)")
        problem, X = problem_of(threat, mixed_network(rng, sample), sample, X, 2.0, effort=0.3)
        found = BoxSearch(problem)(X)
        upper = cheapest(problem, X, found.proposals)
        assert (found.lower <= np.minimum(upper, sampled(rng, problem, X))).all()
        closed += list((found.lower > 2) | (upper <= 1.05 * found.lower + 1e-4))
    assert np.mean(closed) >= 0.85


@pytest.mark.parametrize("entry", [{"binary": True}, {"integer": True, "min": 0.0, "max": 1.0}])
def test_a_row_that_passes_only_by_rounding_is_not_proven(entry):
    grid = np.array(list(itertools.product([0.0, 1.0], repeat=6)))
    rules = {"features": [{"match": "f*", "allow": "both", "price": 1.0} | entry]}
    threat = threat_of(rules, tuple(f"f{j}" for j in range(6)), grid)
    for seed in range(8):
        lowered = mixed_network(np.random.default_rng(seed), grid)
        scores = in_float32(lowered.form, grid)
        problem = Problem(threat, lowered.score, lowered, float(scores.min()), 6.0)
        found = plan(problem)(np.delete(grid, scores.argmin(), axis=0))
        cost = np.delete(np.abs(grid - grid[scores.argmin()]).sum(axis=1), scores.argmin())
        assert (found.lower <= cost).all()
        assert (found.lower > cost - 1).mean() > 0.9


def test_a_logarithm_is_bounded_over_nine_orders_of_magnitude():
    layers = (Layer(np.ones((1, 1)), np.ones(1), "log"), Layer(-np.ones((1, 1)), np.zeros(1)))
    lowered, X = Lowered(Dense(layers, SINGLE)), np.zeros((1, 1))
    threat = threat_of({"features": [{"names": ["f"], "allow": "increase", "price": 1e-9}]}, ("f",), X + 2)
    problem = Problem(threat, lowered.score, lowered, -np.log(2e9), 1.9)
    assert BoxSearch(problem)(X).lower > 1.9
    found = BoxSearch(replace(problem, budget=3.0))(X)
    assert 1.95 < found.lower <= 2 <= cheapest(problem, X, found.proposals) + 1e-6 < 2.05
