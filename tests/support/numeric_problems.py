"""Small synthetic flow tables, rules and models, and a brute-force attacker to check searches against."""

import itertools

import numpy as np

from redan.data.table import Table
from redan.models.forms import SINGLE, Blend, Dense, Forest, Layer, Linear, Link, Lowered, Step
from redan.rules.edits import Proposals, apply
from redan.rules.resolve import resolve
from redan.rules.schema import parse_rules
from redan.search.problem import Problem

NAMES = ("dur", "pkts", "sent", "flag", "a", "b", "c", "fixed", "total", "rate", "size", "odd")
ODD = (
    "log1p(sent) - sqrt(dur)",
    "min(sent / dur, 40) + abs(pkts - 5)",
    "floor(sent / 7) * ratio(pkts, dur - 1)",
    "when(pkts - old(pkts), max(dur, 2), log(sent - 3))",
    "(dur - 2) * (sent - 10) / (pkts - 4)",
)
KINDS = ("forest", "linear", "pieces", "relu", "leaky", "tanh", "sigmoid", "blend")


def threat_of(rules, names, X):
    return resolve(parse_rules(rules, "test"), Table(names, X, None, np.arange(len(X))), "test")


def flow_problem(rng, rows=6, awkward=False, odd=None):
    """Flows and their rules. Awkward ones have zero durations, missing cells and stale derived values."""

    def entry(name, price, **more):
        return {"names": [name], "allow": str(rng.choice(["increase", "both"])), "price": price, **more}

    rules = {
        "combine": str(rng.choice(["sum", "max"])),
        "default": "none",
        "constraints": ["sent <= 9 * pkts", "flag <= b + c"][: rng.integers(3)],
        "features": [
            entry("dur", 1.0, min=float(rng.choice([0, 0.5])), max=6.0),
            entry("pkts", 0.7, integer=True, min=1.0),
            entry("sent", 0.25, integer=True, min=0.0),
            entry("flag", 0.9, binary=True),
            {"names": ["a", "b", "c"], "allow": "both", "price": 0.6, "binary": True},
            {"names": ["size"], "allow": "none", "max": 12.0},
        ],
        "one_hot": [{"names": ["a", "b", "c"]}],
        "derived": {
            "total": "sent + fixed",
            "rate": "total / dur",
            "size": "total / pkts",
            "odd": odd or str(rng.choice(ODD)),
        },
    }

    def draw(count):
        X = np.zeros((count, len(NAMES)))
        X[:, 0], X[:, 1] = rng.uniform(0.2, 5, count).round(2), rng.integers(1, 9, count)
        X[:, 2], X[:, 3], X[:, 7] = (
            rng.integers(0, 30, count),
            rng.integers(0, 2, count),
            rng.integers(0, 20, count),
        )
        X[np.arange(count), rng.integers(4, 7, count)] = 1
        return X

    X, sample = draw(rows), draw(200)
    threat = threat_of(rules, NAMES, X)
    if awkward:
        X[rng.random(rows) < 0.4, 0] = 0
    for table in (X, sample):
        for column, formula in threat.derived:
            values = formula.evaluate(lambda j, table=table: table[:, j])
            table[:, column] = np.where(np.isfinite(values), values, np.nan)
    if awkward:
        X[:, 8:] *= np.where(rng.random((rows, 4)) < 0.2, 1.5, 1)
        X[rng.random(X.shape) < 0.04] = np.nan
        X[rng.random(rows) < 0.1, 9] = np.inf
    return threat, X, np.nan_to_num(sample)


def random_forest(rng, sample, trees=8, depth=3):
    nodes, roots = [], []

    def grow(level):
        index = len(nodes)
        nodes.append([-1, 0.0, False, 0, 0, rng.normal()])
        if level:
            column = rng.integers(sample.shape[1])
            threshold = 0.5 if sample[:, column].max() <= 1 and sample[:, column].min() == 0 else None
            threshold = threshold or rng.choice(sample[:, column])
            nodes[index] = [column, threshold, rng.random() < 0.5, grow(level - 1), grow(level - 1), 0.0]
        return index

    roots = [grow(depth) for _ in range(trees)]
    kinds = (np.int32, np.float64, bool, np.int32, np.int32, np.float64)
    arrays = [np.array(part, kind) for part, kind in zip(zip(*nodes, strict=True), kinds, strict=True)]
    return Forest(sample.shape[1], np.array(roots, np.int32), *arrays, precision=SINGLE)


def random_model(rng, kind, sample):
    def first(units, *activation):
        weights = rng.normal(size=(sample.shape[1], units)) / (sample.std(axis=0)[:, None] + 0.1) / 2
        return Layer(weights, rng.normal(size=units) - sample.mean(axis=0) @ weights, *activation)

    sigmoid = Link((Step("sigmoid"),))
    if kind == "blend":
        table = Link((Step("table", xs=(-2.0, 0.0, 1.0), ys=(0.0, 0.2, 1.0)),))
        links = (sigmoid, table, Link((Step("softplus"), Step("odds"))))
        forms = [random_model(rng, part, sample).form for part in ("forest", "relu", "linear")]
        return Lowered(Blend(tuple(map(Lowered, forms, links)), rng.uniform(0.2, 1, 3)))
    fill = sample.mean(axis=0) if rng.random() < 0.4 else None
    if kind == "forest":
        return Lowered(random_forest(rng, sample), sigmoid, fill)
    if kind in ("linear", "pieces"):
        return Lowered(Linear(first(1 if kind == "linear" else 5)), sigmoid, fill)
    activation = ("relu", 0.1) if kind == "leaky" else (kind,)
    hidden = Layer(rng.normal(size=(6, 5)), rng.normal(size=5), *activation)
    last = Layer(rng.normal(size=(5, 1)) / 2, np.zeros(1))
    return Lowered(Dense((first(6, *activation), hidden, last), SINGLE), sigmoid, fill)


def problem_of(threat, lowered, sample, X, budget, effort=1.0):
    """A problem whose threshold flags most rows, and the rows of X that it flags."""
    threshold = float(np.quantile(lowered.score(sample), 0.15))
    return Problem(threat, lowered.score, lowered, threshold, budget, effort), X[lowered.score(X) > threshold]


def dense(row, columns, values):
    """Proposals for one row, from a matrix of values for `columns`. A NaN leaves its cell alone."""
    given = ~np.isnan(values)
    start = np.concatenate([[0], np.cumsum(given.sum(axis=1))])
    return Proposals(np.full(len(values), row), start, columns[np.nonzero(given)[1]], values[given])


def attempts(rng, threat, X, row, budget, count=4000):
    """Random edits of every size, and a grid over the first three free columns."""
    columns = np.flatnonzero(threat.free)
    old, reach = np.nan_to_num(X[row, columns]), budget / np.maximum(threat.price[columns], 0.01)
    steps = rng.uniform(-1, 1, (count, len(columns))) * rng.random((count, 1)) ** 2 * reach
    grid = np.zeros((17**3, len(columns)))
    grid[:, :3] = np.array(list(itertools.product(np.linspace(-1, 1, 17), repeat=3))) * reach[:3]
    steps = np.concatenate([steps * (rng.random(steps.shape) < 0.6), grid])
    steps = np.where(threat.decrease[columns], steps, np.abs(steps))
    values = np.clip(old + steps, threat.low[columns], threat.high[columns])
    values = np.where(threat.integer[columns], values.round(), values)
    binary = threat.binary[columns]
    values[:count, binary] = rng.integers(0, 2, (count, binary.sum()))
    kept = (steps == 0) & ~binary | (binary & (rng.random((len(steps), 1)) < 0.5))
    return dense(row, columns, np.where(kept, np.nan, values))


def cheapest(problem, X, proposals, luck=lambda: 0.5):
    """For each row, the cost of the cheapest of the proposals that is valid and passes."""
    applied = apply(problem.threat, X, proposals, luck)
    passed = applied.valid & (problem.score(applied.X) <= problem.threshold)
    best = np.full(len(X), np.inf)
    np.minimum.at(best, proposals.row[passed], applied.cost[passed])
    return best


def sampled(rng, problem, X, **options):
    tries = [attempts(rng, problem.threat, X, row, problem.budget) for row in range(len(X))]
    return cheapest(problem, X, Proposals.joined(Proposals.none(), *tries), **options)
