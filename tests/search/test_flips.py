"""The 0/1 search against exhaustive search, on small random models of every form."""

from itertools import pairwise

import numpy as np
import pytest
from scipy import sparse
from support.exhaustive import assert_agrees, cheapest, every_row, random_rules

import redan
from redan.models.detector import Detector
from redan.models.forms import Dense, Forest, Layer, Linear, Lowered
from redan.search.flips import first_layer
from redan.search.flips.uniform import SMOOTH

WIDTH = 9


def linear(rng, pieces=1):
    # Whole weights put many points exactly on the threshold.
    weights = rng.integers(-3, 4, (WIDTH, pieces)) if rng.random() < 0.5 else rng.normal(size=(WIDTH, pieces))
    return Linear(Layer(weights.astype(float), np.zeros(pieces)))


def forest(rng):
    """Trees that split on a column more than once, with splits that 0 and 1 do not tell apart."""
    nodes = []
    leaves = (lambda: float(rng.integers(2))) if rng.random() < 0.5 else rng.normal

    def grow(depth):
        at = len(nodes)
        nodes.append([-1, 0.0, False, -1, -1, leaves()])
        if depth and rng.random() < 0.85:
            cut = rng.choice([0.5, 0.5, 0.5, 0.5, 0.0, 1.0, -1.0])
            nodes[at][:5] = rng.integers(WIDTH), cut, rng.random() < 0.5, grow(depth - 1), grow(depth - 1)
        return at

    roots = [grow(rng.integers(2, 7)) for _ in range(rng.integers(2, 12))]
    kinds = (np.int32, float, bool, np.int32, np.int32, float)
    columns = [np.array(column, kind) for column, kind in zip(zip(*nodes, strict=True), kinds, strict=True)]
    return Forest(WIDTH, np.array(roots, np.int32), *columns)


def dense(rng):
    sizes = [WIDTH, *rng.integers(2, 12, rng.integers(0, 5))]
    whole = rng.random() < 0.3
    kinds = (
        [("relu", 0.0)] if whole else [("relu", 0.0), ("relu", 0.2), ("tanh",), ("sigmoid",), ("identity",)]
    )

    def draw(*shape):
        return rng.integers(-2, 3, shape).astype(float) if whole else rng.normal(size=shape)

    layers = [Layer(draw(a, b), draw(b), *kinds[rng.integers(len(kinds))]) for a, b in pairwise(sizes)]
    return Dense((*layers, Layer(draw(sizes[-1], 1), draw(1))))


def smooth(rng):
    """Layers of one smooth activation, or of several that the search makes out of one."""
    sizes = [WIDTH, *rng.integers(2, 8, rng.integers(1, 4))]
    mixes = [(name,) for name in SMOOTH] + [("gelu", "identity"), ("relu", "identity"), ("relu", "abs")]
    layers = []
    for a, b in pairwise(sizes):
        names = tuple(map(str, rng.choice(mixes[rng.integers(len(mixes))], b)))
        leak = 0.0 if "abs" in names else rng.choice([0, 0.2])
        layers.append(Layer(rng.normal(size=(a, b)), rng.normal(size=b), names, leak))
    return Dense((*layers, Layer(rng.normal(size=(sizes[-1], 1)), np.zeros(1))))


FORMS = {
    "linear": linear,
    "pieces": lambda rng: linear(rng, 5),
    "forest": forest,
    "dense": dense,
    "smooth": smooth,
}


def case(kind, seed):
    rng = np.random.default_rng([seed, len(kind)])
    while True:
        lowered = Lowered(FORMS[kind](rng))
        scores = np.unique(lowered.score(every_row(WIDTH)).round(6))
        if len(scores) > 2:
            break
    # Some point's own score, where that is exact: a tie, which is not flagged.
    at = int(rng.uniform(0, 0.6) * (len(scores) - 1))
    threshold = scores[at] if (scores % 1 == 0).all() and kind != "dense" else scores[at : at + 2].mean()
    detector = Detector(kind, lowered.score, lambda: lowered, threshold, width=WIDTH)
    return rng, detector, rng.integers(0, 2, (24, WIDTH)).astype(float)


def check(detector, X, rules, budget, valid=None, exact=True, given=None, **options):
    result = redan.audit(
        detector,
        X if given is None else given,
        np.ones(len(X)),
        rules=rules,
        budget=budget,
        jobs=1,
        **options,
    )
    assert result.record["model"]["no_form"] is None
    assert_agrees(result, cheapest(detector.score, X, rules, detector.threshold, valid), exact)
    return result


@pytest.mark.parametrize("kind", FORMS)
@pytest.mark.parametrize(
    "prices", [(1.0,), (0.1, 0.2, 0.3, 0.7), (0.0, 1.0, 2.0), (1 / 3, 2**0.5, np.pi / 4)]
)
def test_costs_are_those_of_exhaustive_search(kind, prices):
    evaded = 0
    for seed in range(20):
        rng, detector, X = case(kind, seed)
        given = sparse.csr_array(X) if seed % 2 else X
        budget = rng.choice([0, 0.3, 1, 2, 3.5, 20])
        evaded += check(detector, X, random_rules(rng, WIDTH, prices), budget, given=given).summary["evaded"]
    assert evaded > 30


@pytest.mark.parametrize("kind", FORMS)
def test_the_dearest_edit_sets_the_cost_under_max(kind):
    for seed in range(12):
        rng, detector, X = case(kind, seed)
        check(detector, X, random_rules(rng, WIDTH) | {"combine": "max"}, rng.choice([0.2, 1, 1.7, 5]))


@pytest.mark.parametrize("kind", FORMS)
def test_implications_and_one_hot_groups_are_kept(kind):
    def holds(x):
        group = x[..., :3].sum(axis=-1)
        ties = [x[..., 3] <= x[..., 4], x[..., 5] + x[..., 6] < 2 + x[..., 0], x[..., 7] == x[..., 8]]
        return np.stack([group <= 1, group >= 1, *ties], axis=-1)

    def valid(row, points):
        return (holds(points) | ~holds(row)).all(axis=1)

    extra = {"constraints": ["f3 <= f4", "f5 + f6 < 2 + f0", "f7 == f8"], "one_hot": [{"match": ["f[012]"]}]}
    for seed in range(25):
        rng, detector, X = case(kind, seed)
        X[:16, :3] = np.eye(3)[rng.integers(3, size=16)]
        check(detector, X, random_rules(rng, WIDTH) | extra, rng.choice([2, 4, 20]), valid)


def test_a_constraint_that_is_not_linear_breaks_no_proof():
    def valid(row, points):
        return (points[:, 0] * points[:, 1] <= points[:, 2]) | (row[0] * row[1] > row[2])

    for seed in range(10):
        rng, detector, X = case("forest", seed)
        check(
            detector, X, random_rules(rng, WIDTH) | {"constraints": ["f0 * f1 <= f2"]}, 5, valid, exact=False
        )


@pytest.mark.parametrize("combine", ["sum", "max"])
def test_a_missing_cell_may_be_filled(combine):
    for seed in range(15):
        rng, detector, X = case("forest", seed)
        X[rng.random(X.shape) < 0.08] = np.nan
        check(detector, X, random_rules(rng, WIDTH) | {"combine": combine}, rng.choice([1, 3]))


def test_too_many_missing_cells_lower_the_bound():
    for seed in range(4):
        _, detector, X = case("forest", seed)
        X[:4, 1:] = np.nan
        check(detector, X[:4], None, 6, exact=False)


@pytest.mark.parametrize("kind", FORMS)
def test_running_out_of_effort_leaves_rows_open(kind):
    left_open = 0
    for seed in range(15):
        rng, detector, X = case(kind, seed)
        effort = 10.0 ** rng.uniform(-7, -4)
        left_open += check(detector, X, random_rules(rng, WIDTH), 4, exact=False, effort=effort).summary[
            "open"
        ]
    assert left_open


@pytest.mark.parametrize("kind", ["pieces", "dense"])
def test_columns_bounded_together_in_wide_tables(kind, monkeypatch):
    monkeypatch.setattr(first_layer, "HEAD_COLUMNS", 2)
    for seed in range(40):
        rng, detector, X = case(kind, seed)
        check(detector, X, random_rules(rng, WIDTH), rng.choice([1, 2, 3.5]))
