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


def binetflow(path, capture, seed):
    """Synthetic flows in CTU-13's layout. One in ten is UDP, and lasts far longer than any other."""
    path.parent.mkdir(parents=True, exist_ok=True)
    udp, bot = pl.int_range(pl.len()) % 20 < 2, pl.lit(f"flow=From-Botnet-V{capture}-TCP")
    flows(300, seed).select(
        Dur=pl.col("Dur") + 1000 * udp,
        Proto=pl.when(udp).then(pl.lit("udp")).otherwise(pl.lit("tcp")),
        SrcAddr=pl.lit("192.0.2.1"),
        Sport=1000 + 200 * pl.int_range(pl.len()),
        Dport=pl.lit(80),
        sTos="Tos",
        TotPkts="Pkts",
        TotBytes=pl.col("Out") + pl.col("In"),
        SrcBytes="Out",
        Label=pl.when(pl.col("label") == 1).then(bot).otherwise(pl.lit("flow=From-Normal")),
    ).write_csv(path)
