"""Small scan detectors, fitted once a process."""

from functools import cache

import numpy as np

from redan.scan.probes import Port, Probe, probe
from redan.scan.traffic import START
from redan.scan.training import fit, simulated


@cache
def corpus():
    return simulated(hours=1)


@cache
def small(kind="trees"):
    return fit(corpus(), kind)


def slow_scan(count=30, delay=60.0, kind=Probe.SYN, start=START, **ends):
    ends = {"port": 1 + np.arange(count)} | ends
    return probe(kind, Port.CLOSED, ts=start + delay * np.arange(count), **ends)
