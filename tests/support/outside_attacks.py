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


def addition_breaks(score, threshold, rows, benign, budget, tries=300):
    """Add 0/1 features: those of one benign row, the nearest first, and random ones that benign rows have."""
    rng, broken = np.random.default_rng(0), []
    for x in rows:
        nearest = benign[np.argsort((x > benign).sum(axis=1))[:tries]]
        padding = rng.random(nearest.shape) < benign.mean(axis=0) * rng.uniform(0, 4, (len(nearest), 1))
        wanted = np.vstack([nearest > 0, padding]) & (x == 0)
        # Of more additions than the budget buys, a random few are kept.
        order = np.where(wanted, rng.random(wanted.shape), 2).argsort(axis=1).argsort(axis=1)
        broken.append((score(x + (wanted & (order < budget))) <= threshold).any())
    return np.array(broken, bool)


def zeek_padding_breaks(score, threshold, rows, benign, budget, names, tries=1_000):
    """As `padding_breaks`, for TON_IoT's columns, with the header bytes that each packet brings."""
    free = [names.index(name) for name in ("duration", "src_pkts", "dst_pkts", "src_bytes", "dst_bytes")]
    totals = [names.index(name) for name in ("src_ip_bytes", "dst_ip_bytes")]
    rng, reach, broken = np.random.default_rng(0), budget * np.array([1, 1, 1, 100, 100]), []
    for x in rows:
        gaps = benign[:, free] - x[free]
        copies = np.clip(gaps, 0, reach)
        copies = copies[np.argsort((np.abs(gaps - copies) / reach).sum(axis=1))[:tries]]
        padding = np.vstack([np.clip(rng.uniform(-0.3, 1.3, (tries, 5)), 0, 1) * reach, copies])
        padding[:, 1:] = np.floor(padding[:, 1:])
        padding[:, 2] *= x[free[2]] > 0
        edited = np.tile(x, (len(padding), 1))
        edited[:, free] += padding
        edited[:, totals] += padding[:, 3:] + (28 + 12 * x[names.index("proto=tcp")]) * padding[:, 1:3]
        seconds, packets, sent = edited[:, free[0]], edited[:, free[1:3]], edited[:, free[3:]]
        valid = (sent <= 1460 * packets).all(axis=1) & ((seconds == 0) | (packets.sum(axis=1) >= 2))
        valid &= (padding[:, 0] == 0) | (seconds >= 1e-6)
        broken.append((score(edited[valid]) <= threshold).any())
    return np.array(broken, bool)


def mimicry_breaks(score, threshold, rows, benign, budget, names, rules, tries=1_000):
    """Move each row towards benign ones, and pad it, until the budget is spent. `rules` is a parsed file.

    It reads entries by `names`, costs that are summed or `l2`, and formulas that are also Python.
    """
    entries = {name: entry for entry in rules["features"] for name in entry["names"]}

    def column(key, default):
        return np.array([entries.get(name, {}).get(key, default) for name in names])

    allow, price, binary = column("allow", "none"), column("price", 0.0), column("binary", False)
    whole, order = column("integer", False) | binary, 2 if rules.get("combine") == "l2" else 1
    low, high = column("min", -np.inf), np.where(binary, 1, column("max", np.inf))
    rng, broken = np.random.default_rng(0), []
    for x in rows:
        moves = benign[rng.integers(len(benign), size=tries)] - x
        moves *= rng.random(moves.shape) < rng.random((tries, 1)) ** 2
        moves *= (allow == "both") | ((allow == "increase") & (moves > 0))
        # Half of the tries go past the benign row if they can afford to.
        scale = budget / np.maximum(np.linalg.norm(moves * price, order, axis=1, keepdims=True), 1e-9)
        moves *= np.minimum(scale * (1 - 1e-9), np.resize([1, np.inf], (tries, 1)))
        edited = np.clip(x + np.where(whole, np.trunc(moves), moves), np.fmin(low, x), np.fmax(high, x))
        cells = dict(zip(names, edited.T, strict=True))
        for name, formula in rules.get("derived", {}).items():
            cells[name][:] = eval(formula, {}, cells)
        valid = np.all([np.ones(tries, bool), *(eval(c, {}, cells) for c in rules.get("constraints", ()))], 0)
        broken.append((score(edited)[valid] <= threshold).any())
    return np.array(broken, bool)
