"""Synthetic flows and rules for the tests of Adv-Bot and its defense."""

import numpy as np
import polars as pl

RULES = {
    "combine": "max",
    "default": "none",
    "budget": 20.0,
    "features": [
        {"names": ["Dur"], "allow": "both", "price": 1.0, "min": 0.0},
        {"names": ["Pkts"], "allow": "increase", "price": 1.0, "integer": True},
        {"names": ["Out", "In"], "allow": "both", "price": 0.01, "integer": True, "min": 0.0},
    ],
    "derived": {"Rate": "(Out + In) / Dur"},
    "constraints": ["Out + In <= 400 * Pkts"],
}


def flows(rows=400, seed=0):
    """Bots send short, small flows. A few flows have no duration, and so no rate."""
    rng = np.random.default_rng(seed)
    y = np.arange(rows) % 2
    size = np.exp(rng.normal(np.where(y, 0, 2)[:, None], np.where(y, 0.1, 0.3)[:, None], (rows, 4)))
    frame = pl.DataFrame(size * [2, 4, 200, 100], ["Dur", "Pkts", "Out", "In"], orient="row")
    frame = frame.with_columns(
        pl.col("Pkts", "Out", "In").round(), pl.col("Dur") * pl.Series(rng.random(rows) > 0.05)
    )
    rate = pl.when(pl.col("Dur") > 0).then((pl.col("Out") + pl.col("In")) / pl.col("Dur"))
    return frame.with_columns(Rate=rate, Tos=pl.Series(rng.integers(3, size=rows) * 8.0), label=pl.Series(y))
