"""The usual complete verifier for a ReLU network: CROWN, and then a MILP on HiGHS for the rows left.

It only decides the budget. The MILP is that of Tjeng et al., "Evaluating Robustness of Neural Networks with
Mixed Integer Programming", with a binary for each unit that CROWN leaves unstable. Columns lie in [0, 1].
"""

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp

Layers = list[tuple[np.ndarray, np.ndarray]]


def _least(slopes: np.ndarray, row: np.ndarray, combine: str, budget: float) -> np.ndarray:
    """The minimum of each column of `slopes` times the edited row."""
    room = np.minimum(np.maximum(np.where(slopes > 0, row[:, None], 1 - row[:, None]), 0), budget)
    if combine == "sum":
        order = np.argsort(-np.abs(slopes), axis=0)
        spent = np.minimum(np.cumsum(np.take_along_axis(room, order, 0), axis=0), budget)
        np.put_along_axis(room, order, np.diff(spent, axis=0, prepend=0), 0)
    return row @ slopes - (np.abs(slopes) * room).sum(axis=0)


def crown(layers: Layers, row: np.ndarray, combine: str, budget: float) -> Layers:
    """The least and the most of each layer's sums."""
    ranges: Layers = []
    for depth, (weights, bias) in enumerate(layers):
        slopes, constant = np.hstack([weights, -weights]), np.concatenate([bias, -bias])
        for (before, shift), (low, high) in zip(layers[:depth][::-1], ranges[::-1], strict=True):
            chord = np.clip(high / np.maximum(high - low, 1e-300), 0, 1)
            constant = constant + (-chord * np.minimum(low, 0)) @ np.minimum(slopes, 0)
            slopes = slopes * np.where(slopes < 0, chord[:, None], (high > -low)[:, None])
            constant, slopes = constant + shift @ slopes, before @ slopes
        low, negated = np.split(constant + _least(slopes, row, combine, budget), 2)
        ranges.append((low, -negated))
    return ranges


def decide(layers: Layers, row: np.ndarray, combine: str, budget: float, seconds: float) -> str:
    """`evaded`, `proven`, or `open` if the MILP takes longer than `seconds`."""
    ranges = crown(layers, row, combine, budget)
    if ranges[-1][0][0] > 0:
        return "proven"
    width = len(row)
    unstable = [np.flatnonzero((low < 0) & (high > 0)) for low, high in ranges[:-1]]
    unit = np.eye(2 * width + 2 * sum(map(len, unstable)))
    most = np.ones(len(unit))
    most[: 2 * width] = np.clip(np.concatenate([1 - row, row]), 0, budget)
    whole = np.zeros(len(unit))
    rules = [LinearConstraint(unit[: 2 * width].sum(axis=0), ub=budget)] if combine == "sum" else []
    values, constant, first = unit[:width] - unit[width : 2 * width], row, 2 * width
    for (weights, bias), (low, high), units in zip(layers, ranges, unstable, strict=False):
        sums, shift = weights.T @ values, constant @ weights + bias
        outputs, switches = first + np.arange(2 * len(units)).reshape(2, -1)
        most[outputs], whole[switches] = high[units], 1
        if len(units):
            above, on = unit[outputs] - sums[units], unit[switches]
            rules.append(LinearConstraint(above, lb=shift[units]))
            rules.append(LinearConstraint(above - low[units, None] * on, ub=shift[units] - low[units]))
            rules.append(LinearConstraint(unit[outputs] - high[units, None] * on, ub=0))
        values, constant = sums * (low >= 0)[:, None], shift * (low >= 0)
        values[units] = unit[outputs]
        first += 2 * len(units)
    weights, bias = layers[-1]
    margin = (weights.T @ values)[0]
    rules.append(LinearConstraint(margin, ub=-(constant @ weights + bias)))
    # The margin guides the solver, and any feasible point ends the search.
    options = {"time_limit": seconds, "mip_rel_gap": 1e9}
    answer = milp(margin, constraints=rules, integrality=whole, bounds=Bounds(0, most), options=options)
    return "evaded" if answer.x is not None else "proven" if answer.status == 2 else "open"
