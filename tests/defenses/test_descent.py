from itertools import product

import numpy as np
import pytest
from scipy import sparse

from redan.defenses.bits import Bits
from redan.defenses.methods.pieces import PieceGroup, PieceSet, PieceSettings, tangents, train


def world(seed, prices, budget, width=10):
    rng = np.random.default_rng(seed)
    X, y = (
        sparse.csr_array((rng.random((60, width)) < 0.4).astype(np.float32)),
        np.arange(60, dtype=np.int8) % 2,
    )
    add, remove = rng.choice([*prices, np.inf], (2, width))
    return Bits(X, y, np.arange(width), width, add, remove, budget), rng


@pytest.mark.parametrize(("prices", "budget"), [((1,), 3), ((0.5, 1, 2), 2.5), ((1,), 50), ((0, 1), 2)])
def test_no_edits_within_the_budget_take_more_than_the_margin_from_a_piece(prices, budget):
    bits, _ = world(0, prices, budget)
    part = PieceGroup(bits, np.ones(60), pieces=8)
    weights, _ = train([part] * 2, np.arange(60), PieceSettings(epochs=20, mixing=0.2), seed=0)[1]
    flips = np.array(list(product([False, True], repeat=10)))
    drops = []
    for x in bits.X.toarray():
        cost = np.where(flips, np.where(x == 1, bits.remove, bits.add), 0).sum(axis=1)
        drops.append((flips[cost <= budget] * (2 * x - 1) @ weights).max())
    assert 0 < max(drops) <= part.slope * budget + 1e-5


def test_an_edit_that_costs_nothing_never_lowers_a_piece():
    bits, _ = world(1, (0, 1), 2)
    parts = [PieceGroup(bits, np.ones(60), pieces=8)] * 2
    weights, _ = train(parts, np.arange(60), PieceSettings(epochs=5, mixing=0.2), seed=0)[1]
    assert (bits.add == 0).any() and (weights[bits.add == 0] >= 0).all() and (weights < 0).any()
    assert (bits.remove == 0).any() and (weights[bits.remove == 0] <= 0).all()


def test_tangents_stay_under_the_average_and_touch_it_at_the_rows():
    bits, rng = world(2, (1,), 2)
    members = [PieceSet(rng.normal(size=(10, 6)), 3 * rng.normal(size=6)) for _ in range(3)]
    weights, bias = tangents(bits, members, 60)
    everywhere = np.array(list(product([0, 1], repeat=10)))
    average = np.mean([(everywhere @ w + b).max(axis=1) for w, b in members], axis=0)
    assert ((everywhere @ weights + bias).max(axis=1) <= average + 1e-9).all()
    apart = np.mean([member.scores(bits.X).max(axis=1) for member in members], axis=0)
    assert (PieceSet(weights, bias).scores(bits.X).max(axis=1) >= apart - 0.3).all()
