"""Small synthetic tables for the tests of hardening."""

import numpy as np
import polars as pl

from redan.defenses import certified
from redan.defenses.methods import boosting, minmax, pieces, retrain
from support.outside_attacks import flow_columns

FLOW = ["Dur", "TotPkts", "SrcBytes", "DstBytes", "Total", "ByteRate", "PacketRate", "Size"]
FLOW_RULES = {
    "combine": "max",
    "features": [
        {"names": ["Dur"], "allow": "increase", "price": 1},
        {"names": ["TotPkts"], "allow": "increase", "price": 1, "integer": True},
        {"names": ["SrcBytes", "DstBytes"], "allow": "increase", "price": 0.01, "integer": True},
    ],
    "derived": {
        "Total": "SrcBytes + DstBytes",
        "ByteRate": "Total / Dur",
        "PacketRate": "TotPkts / Dur",
        "Size": "Total / TotPkts",
    },
}


def apps(rows, seed=0, width=40):
    """Four families of malware and eight of benign apps, each with its own likely features."""
    habits = np.where(np.random.default_rng(0).random((12, width)) < 0.35, 0.85, 0.08)
    rng = np.random.default_rng(seed + 1)
    family = rng.integers(12, size=rows)
    return (rng.random((rows, width)) < habits[family]).astype(np.uint8), (family < 4).astype(np.int8)


def flows(rows, seed=0):
    """Short probes among larger benign flows, a few of which are as small as a padded probe."""
    rng = np.random.default_rng(seed)
    y = rng.random(rows) < 0.4
    probes = rng.uniform([2, 2, 100, 0], [3, 4, 200, 50], (rows, 4))
    benign = np.exp(rng.normal(np.log([2, 25, 1_500, 4_000]), [1.5, 0.7, 0.8, 1], (rows, 4))) + 1
    factors = np.where(y[:, None], probes, benign)
    factors[:, 1:] = np.floor(factors[:, 1:])
    return pl.DataFrame(flow_columns(factors), FLOW), y.astype(np.int8)


def small_fits(monkeypatch):
    monkeypatch.setattr(pieces, "MEMBERS", 2)
    monkeypatch.setattr(pieces, "PIECES", 16)
    monkeypatch.setattr(minmax, "STEPS", 50)
    monkeypatch.setattr(boosting, "TREES", 45)
    monkeypatch.setattr(certified, "STEPS", 600)
    monkeypatch.setattr(retrain, "ROUNDS", 1)
