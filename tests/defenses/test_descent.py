from itertools import product

import numpy as np
import pytest
from scipy import sparse
from scipy.optimize import linprog

from redan.defenses.bits import Bits
from redan.defenses.methods.pieces import PieceGroup, PieceSet, PieceSettings, tangents, train, worst_case


def world(seed, prices, budget, width=10):
    rng = np.random.default_rng(seed)
    X, y = (
        sparse.csr_array((rng.random((60, width)) < 0.4).astype(np.float32)),
        np.arange(60, dtype=np.int8) % 2,
    )
    add, remove = rng.choice([*prices, np.inf], (2, width))
    return Bits(X, y, np.arange(width), width, add, remove, budget), rng


@pytest.mark.parametrize(("prices", "budget"), [((1,), 3), ((0.5, 1, 2), 2.5), ((1,), 50), ((0, 1), 2)])
def test_the_worst_case_is_that_of_the_fractional_knapsack(prices, budget):
    bits, rng = world(0, prices, budget)
    weights, bias = rng.normal(size=(10, 5)), rng.normal(size=5)
    found = worst_case(bits, PieceSet(weights, bias), np.arange(8))
    for (row, x), piece in product(enumerate(bits.X[:8].toarray()), range(5)):
        price = np.where(x == 1, bits.remove, bits.add)
        effect, able = weights[:, piece] * (1 - 2 * x), np.isfinite(price)
        drop = linprog(effect[able], [price[able]], [budget], bounds=(0, 1)).fun
        assert found[row, piece] == pytest.approx(x @ weights[:, piece] + bias[piece] + drop, abs=0.03)


def test_an_edit_that_costs_nothing_never_lowers_a_piece():
    bits, _ = world(1, (0, 1), 2)
    parts = [PieceGroup(bits, np.ones(60), pieces=8)] * 2
    weights, _ = train(parts, np.arange(60), PieceSettings(epochs=5, mixing=0.2), seed=0)[1]
    assert (bits.add == 0).any() and (weights[bits.add == 0] >= 0).all() and (weights < 0).any()
    assert (bits.remove == 0).any() and (weights[bits.remove == 0] <= 0).all()


def test_tangents_stay_under_the_average_and_keep_its_worst_cases():
    bits, rng = world(2, (1,), 2)
    members = [PieceSet(rng.normal(size=(10, 6)), 3 * rng.normal(size=6)) for _ in range(3)]
    rows = np.arange(60)
    weights, bias = tangents(bits, members, rows, 60)
    everywhere = np.array(list(product([0, 1], repeat=10)))
    average = np.mean([(everywhere @ w + b).max(axis=1) for w, b in members], axis=0)
    assert ((everywhere @ weights + bias).max(axis=1) <= average + 1e-9).all()
    apart = np.mean([worst_case(bits, member, rows).max(axis=1) for member in members], axis=0)
    assert (worst_case(bits, PieceSet(weights, bias), rows).max(axis=1) >= apart - 0.3).all()
