"""Small audits for the tests of reports."""

from dataclasses import replace

import numpy as np
import polars as pl

import redan
from redan.models.detector import Detector
from redan.models.forms import Layer, Linear, Lowered

HOSTILE = [
    "</script><img src=x onerror=alert(1)>",
    "$\\frac{a$ 日本語 #010203",
    '=cmd|"/c calc"!A1;=1+1',
    "\x1b[2J\u202e```\n# @admin [a](http://example.invalid)",
    "w" * 300,
    "{{ 7 * 7 }}",
]
WEIGHTS = [3, 2.5, 2, 1, -1, -2]
X = np.random.default_rng(0).integers(0, 2, (200, 6))
Y = (X @ WEIGHTS > 1.2).astype(int)


def line(weights=WEIGHTS, bias=-1.7, **changes):
    lowered = Lowered(Linear(Layer(np.array(weights, float)[:, None], np.array([bias], float))))
    return replace(Detector("a line", lowered.score, lambda: lowered, 0.0, width=len(weights)), **changes)


def audit(model=None, names="abcdef", rows=slice(None), **options):
    frame = pl.DataFrame(X[rows], list(names), orient="row")
    return redan.audit(model or line(), frame, Y[rows], **{"budget": 2, "jobs": 1} | options)


def flows_audit(**options):
    """Three flows, which pass once they last 3.5 s longer than their risk: missed, evaded and proven."""
    frame = pl.DataFrame({"seconds": [9.0, 2.0, 2.0], "risk": [0.0, 0.0, 50.0]})
    entry = {
        "names": ["seconds"],
        "allow": "increase",
        "price": 1.0,
        "integer": True,
        "says": "hold {} s longer",
    }
    model = line([-1, 1], 3.5)
    rules = {"default": "none", "features": [entry]}
    return redan.audit(model, frame, [1, 1, 1], **{"rules": rules, "budget": 3, "jobs": 1} | options)
