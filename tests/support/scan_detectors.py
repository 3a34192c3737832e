"""Small scan detectors, fitted once a process."""

from functools import cache

import numpy as np

from redan.scan import training
from redan.scan.evaluation import audit, harden
from redan.scan.moves import KNOWING_MOVES, PAPER_MOVES
from redan.scan.probes import Port, Probe, probe
from redan.scan.scanners import attackers, planner
from redan.scan.traffic import START
from redan.scan.training import fit, simulate


@cache
def corpus():
    return simulate(hours=1)


@cache
def small(kind="trees"):
    return fit(corpus(), kind)


def slow_scan(count=30, delay=60.0, kind=Probe.SYN, start=START, **ends):
    ends = {"port": 1 + np.arange(count)} | ends
    return probe(kind, Port.CLOSED, ts=start + delay * np.arange(count), **ends)


def little_work(monkeypatch):
    """Give the scan commands few moves and little traffic."""
    plan = planner.plan
    few = {PAPER_MOVES: PAPER_MOVES[::50], KNOWING_MOVES: KNOWING_MOVES[:2] + KNOWING_MOVES[-12:-10]}
    monkeypatch.setattr(
        attackers, "plan", lambda d, job, moves, seed: plan(d, job, few.get(moves, moves), seed, (2,))
    )
    monkeypatch.setattr(harden, "KNOWING_MOVES", KNOWING_MOVES[::20])
    for module in (audit, harden):
        monkeypatch.setattr(module, "false_alerts", lambda detector, _: alerts(detector))
    monkeypatch.setattr(training, "simulate", lambda **_: corpus())


def alerts(detector):
    benign = corpus().records[corpus().records["label"] == 0]
    return float(detector.monitor().observe(benign)["first"].sum())
