"""Attacks that share no code with Redan's searches or its rules. Each says which rows it broke."""

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp


def milp_breaks(weights, bias, rows, can_add, can_remove, budget, price=1.0):
    """Whether edits in the budget bring every piece of `rows @ weights + bias` to 0 or below, by HiGHS."""
    price, read = np.broadcast_to(price, len(weights)), weights.any(axis=1)
    broken = []
    for x in np.asarray(rows, float):
        free = np.flatnonzero(read & np.where(x == 1, can_remove, can_add))
        scores, effects = x @ weights + bias, (weights[free] * (1 - 2 * x[free, None])).T
        # Pieces join the programme only once a solution violates them.
        pieces, edits = [], np.zeros(len(free))
        while edits is not None and (reached := scores + effects @ edits).max() > 1e-6:
            pieces += list(np.argsort(-reached)[:10])
            limits = [
                LinearConstraint(effects[pieces], ub=-scores[pieces]),
                LinearConstraint(price[free], ub=budget + 1e-9),
            ]
            found = milp(np.zeros(len(free)), constraints=limits, integrality=1, bounds=Bounds(0, 1))
            assert found.status in (0, 2), found.message
            edits = None if found.x is None else np.round(found.x)
        broken.append(edits is not None)
    return np.array(broken, bool)


def flow_columns(factors):
    """Dur, TotPkts, SrcBytes and DstBytes, then TotBytes, BytesPerSec, PktsPerSec and BytesPerPkt."""
    seconds, packets, sent, received = factors.T
    total = sent + received
    return np.column_stack([factors, total, total / seconds, packets / seconds, total / packets])


def padding_breaks(score, threshold, rows, benign, budget, tries=2_000):
    """Pad each flow at random, to the corners of its reach, and into copies of benign flows."""
    rng, reach = np.random.default_rng(0), budget * np.array([1, 1, 100, 100])
    broken = []
    for x in rows[:, :4]:
        drawn = np.clip(rng.uniform(-0.3, 1.3, (tries, 4)), 0, 1) * reach
        padding = np.vstack([drawn, np.clip(benign[:, :4] - x, 0, reach)])
        padding[:, 1:] = np.floor(padding[:, 1:])
        broken.append((score(flow_columns(x + padding)) <= threshold).any())
    return np.array(broken, bool)
