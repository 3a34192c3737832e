"""Brute force over small 0/1 tables. It shares no code with the searches or the referee."""

import itertools

import numpy as np


def every_row(width):
    return np.array(list(itertools.product((0.0, 1.0), repeat=width)))


def random_rules(rng, width, prices=(0.5, 1.0, 1.0, 1.5, 2.0), names=None):
    """Rules as `redan.audit` takes them, with mixed prices and directions."""
    names = names or [f"f{column}" for column in range(width)]
    ways = rng.choice(["both", "both", "both", "increase", "increase", "decrease", "none"], width)
    return {
        "features": [
            {"names": [name], "allow": str(way), "price": float(rng.choice(prices))}
            for name, way in zip(names, ways, strict=True)
        ]
    }


def cheapest(score, X, rules=None, threshold=0.5, valid=None):
    """The true cost of evading from each row: 0 if it is missed, inf if nothing passes.

    `rules` is None or has one entry a column, as from `random_rules`. `valid(row, points)` marks the
    points that keep the constraints.
    """
    X = np.asarray(X, float)
    entries = rules["features"] if rules else [{"allow": "both", "price": 1.0}] * X.shape[1]
    price = np.array([entry.get("price", 0) + entry.get("flat_price", 0) for entry in entries])
    up = np.array([entry["allow"] in ("both", "increase") for entry in entries])
    down = np.array([entry["allow"] in ("both", "decrease") for entry in entries])
    total = {"sum": np.sum, "max": np.max, "l2": np.linalg.norm}[(rules or {}).get("combine", "sum")]
    points = every_row(X.shape[1])
    passes = np.asarray(score(points)) <= threshold
    costs = []
    for row in X:
        here, ok = points, passes
        if np.isnan(row).any():
            cells = [(0.0, 1.0, np.nan) if np.isnan(cell) else (0.0, 1.0) for cell in row]
            here = np.array(list(itertools.product(*cells)))
            ok = np.asarray(score(here)) <= threshold
        moved = (here != row) & ~np.isnan(here)
        ok = ok & (~moved | np.where(here == 1, up, down)).all(axis=1)
        if valid is not None:
            ok = ok & valid(row, here)
        costs.append(total(moved * price, axis=1)[ok].min(initial=np.inf))
    return np.array(costs)


def assert_agrees(result, truth, exact=True):
    """The result's bounds hold `truth` between them and, if `exact`, meet it wherever it is within budget."""
    lower, upper = result.rows["lower"].to_numpy(), result.rows["upper"].fill_null(np.inf).to_numpy()
    assert len(lower) == len(truth)
    assert np.isfinite(lower).all()
    assert (lower <= truth + 1e-9).all(), "false proof"
    assert (upper >= truth - 1e-9).all(), "false evasion"
    if exact:
        within = truth <= result.budget + 1e-9
        np.testing.assert_allclose(lower[within], truth[within], atol=1e-9)
        np.testing.assert_allclose(upper[within], truth[within], atol=1e-9)
        assert (lower[~within] > result.budget).all()
