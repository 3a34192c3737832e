"""Planes, chains and splits of inputs in the unit search, against enumeration on synthetic networks."""

import itertools

import numpy as np
import pytest
from support.numeric_problems import threat_of

from redan.models.forms import SINGLE, Dense, Layer, Lowered
from redan.search.problem import Problem
from redan.search.units.branch import start_search
from redan.search.units.input_splits import split_inputs
from redan.search.units.row_search import UnitRowSearch
from redan.search.units.search import UnitSearch
from redan.search.units.workspace import new_workspace, whole_problem

WIDTH, BUDGET = 4, 3.0
PRICES = np.array([1.0, 0.5, 0.75, 1.5])
GRID = np.array(list(itertools.product(range(7), repeat=WIDTH)), float)
RULES = {
    "plain": {},
    "flat": {"flat_price": 0.5},
    "unpriced": {"price": 0.0, "flat_price": 1.0},
    "continuous": {"integer": False},
}
FRONTS = {
    "none": (),
    "log1p": (Layer(np.eye(4), np.zeros(4), "relu"), Layer(np.eye(4), np.ones(4), "log")),
    "ramps": (Layer(np.repeat(np.eye(4), 2, axis=1), -np.tile([0.5, 3.5], 4), "relu"),),
    "embedding": (
        Layer(
            np.eye(4)[:, [0, 0, 0, 1, 2, 3]], -np.r_[1.0, 2, 4, 0, 0, 0], ("code",) * 3 + ("identity",) * 3
        ),
        Layer(np.diag([-3.0, -3, -3, 1, 1, 1]), np.r_[3.0, 3, 3, 0, 0, 0], ("relu",) * 3 + ("identity",) * 3),
    ),
}
CASES = [
    *((kind, "none", "plain") for kind in ("relu", "gelu", "silu", "tanh", "abs", "square", "softplus")),
    *(("relu", front, rules) for front in FRONTS for rules in RULES if (front, rules) != ("none", "plain")),
]


def network(rng, activation, front):
    first = rng.normal(size=(len(FRONTS[front][-1].bias) if FRONTS[front] else WIDTH, 8)) / 2
    layers = (
        Layer(first, rng.normal(size=8) - 2 * first.sum(axis=0), activation),
        Layer(
            rng.normal(size=(8, 5)) / 2, rng.normal(size=5), "relu" if activation == "square" else activation
        ),
        Layer(rng.normal(size=(5, 1)), np.zeros(1)),
    )
    return Lowered(Dense((*FRONTS[front], *layers), SINGLE))


def loaded(lowered, rules, row, threshold, combine="sum"):
    """The search of `row`, whose first column has these `rules`, and the affordable points of GRID."""
    every = {"allow": "both", "binary": False, "integer": True, "min": 0.0, "max": 6.0}
    entries = [every | {"names": [f"f{j}"], "price": price} for j, price in enumerate(PRICES)]
    entries[0] |= RULES[rules]
    threat = threat_of({"combine": combine, "features": entries}, ("f0", "f1", "f2", "f3"), GRID)
    problem = Problem(threat, lowered.score, lowered, threshold, BUDGET)
    packed = UnitSearch(problem).packed
    ws, (own,) = new_workspace(packed.graph, packed.nodes, packed.entries), packed.rows(row[None])
    search = UnitRowSearch(problem, packed, ws, own, packed.load(own, ws))
    search.progress["cap"], search.progress["has_planes"] = search.cover_budget(), combine == "sum"
    costs = np.abs(GRID - row) * threat.price + threat.flat_price * (row != GRID)
    return search, GRID[np.linalg.norm(costs, {"sum": 1, "max": np.inf, "l2": 2}[combine], axis=1) <= BUDGET]


@pytest.mark.parametrize(("activation", "front", "rules"), CASES)
def test_planes_and_ranges_hold_at_every_affordable_point_of_a_box(activation, front, rules):
    rng, planes = np.random.default_rng(0), 0
    for trial in range(12):
        lowered, row = network(rng, activation, front), GRID[rng.integers(len(GRID))]
        search, points = loaded(lowered, rules, row, 0.0)
        ws, spans = search.ws, whole_problem(search.graph, search.ws)
        if trial % 2:
            corners = points[rng.integers(len(points), size=3)]
            low, high = corners.min(axis=0), corners.max(axis=0)
            spans["low"][:WIDTH], spans["high"][:WIDTH] = low, high
            spans["stays"][:WIDTH] = (low <= row) & (row <= high)
            points = points[((low <= points) & (points <= high)).all(axis=1)]
        assert start_search(search.graph, ws, search.limits, spans)
        moves = np.stack([points - row, row - points], axis=2).reshape(len(points), -1).clip(0)
        values, first = points, WIDTH
        for depth, layer in enumerate(lowered.form.layers[:-1]):
            sums, units = values @ layer.weights + layer.bias, first + np.arange(len(layer.bias))
            values, first = layer.activate(sums), units[-1] + 1
            if depth >= len(FRONTS[front]):
                assert ((ws.stack["low"][0, units] <= sums) & (sums <= ws.stack["high"][0, units])).all()
                heights = moves @ ws.planes[units, :-1].T + ws.planes[units, -1]
                has_plane = ws.nodes["plane_size"][units] > 0
                assert (heights >= values - 1e-12)[:, has_plane].all()
                planes += has_plane.sum()
    assert planes > 12


def test_a_first_layers_plane_is_exact_at_the_row():
    rng = np.random.default_rng(0)
    lowered, row = network(rng, "relu", "none"), np.full(WIDTH, 3.0)
    search, _ = loaded(lowered, "plain", row, 0.0)
    start_search(search.graph, search.ws, search.limits, whole_problem(search.graph, search.ws))
    first = lowered.form.layers[0]
    has_plane = search.ws.nodes["plane_size"][WIDTH : WIDTH + 8] > 0
    gaps = search.ws.planes[WIDTH : WIDTH + 8, -1] - first.activate(row @ first.weights + first.bias)
    assert has_plane.any() and (np.abs(gaps[has_plane]) < 1e-4).all()


@pytest.mark.parametrize("combine", ["sum", "max", "l2"])
@pytest.mark.parametrize(
    ("activation", "front", "rules"), [case for case in CASES if "continuous" not in case]
)
def test_splitting_inputs_proves_a_row_just_when_no_point_passes(activation, front, rules, combine):
    rng = np.random.default_rng(1)
    for _ in range(2):
        lowered, row = network(rng, activation, front), GRID[rng.integers(len(GRID))]
        least = lowered.score(loaded(lowered, rules, row, 0.0, combine)[1]).min()
        for threshold, is_safe in ((least, False), (least - 0.02, True)):
            search, _ = loaded(lowered, rules, row, threshold, combine)
            assert split_inputs(search.graph, search.ws, search.limits, 1e7, lambda: None) == is_safe


@pytest.mark.parametrize(("front", "curves"), [("log1p", 4), ("embedding", 3)])
def test_a_chain_becomes_curves(front, curves):
    search, _ = loaded(network(np.random.default_rng(0), "relu", front), "plain", GRID[0], 0.0)
    assert len(search.graph.curves) == curves


def test_a_chain_covers_the_rounding_of_float32():
    """In float32, 1 + 2**-30 * x is 1 for these x, so the library's logarithms are 0 and every row passes."""
    logs = Layer(np.eye(WIDTH) * 2.0**-30, np.ones(WIDTH), "log")
    lowered = Lowered(Dense((logs, Layer(np.full((WIDTH, 1), 2.0**30), np.zeros(1))), SINGLE))
    search, _ = loaded(lowered, "plain", np.full(WIDTH, 6.0), 0.0)
    assert not split_inputs(search.graph, search.ws, search.limits, 1e6, lambda: None)
