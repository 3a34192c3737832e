"""What each mode promises, over synthetic models, orders of arrival, clients and workers."""

import itertools

import numpy as np
import pytest

from redan.models.detector import Detector
from redan.models.forms import Layer, Linear, Lowered, Pool
from redan.models.saved import Model
from redan.stateful import Guard, GuardSettings

ROWS = 400
MODELS = ["narrow", "wide", "flows", "mixed", "pool"]
ORDERS = ["shuffled", "malware first", "sorted", "clustered", "poisoned", "two rows"]


def world(kind, seed):
    """A model, and rows in families, so that flagged and passed ones lie close together."""
    rng = np.random.default_rng(seed)
    width = {"narrow": 8, "wide": 700, "flows": 4}.get(kind, 40)
    families = rng.random((12, width)) < 0.4
    X = 1.0 * (families[rng.integers(12, size=ROWS)] ^ (rng.random((ROWS, width)) < 2 / width))
    if kind in ("flows", "mixed"):
        X[:, :4] = np.exp(rng.normal(4, 1, (ROWS, 4)))
    weights = rng.normal(size=(width, 2)) / np.maximum(X.std(axis=0), 0.3)[:, None]
    cuts = np.quantile(X @ weights, 0.6, axis=0) + 1e-6
    if kind != "pool":
        return Detector(kind, lambda rows: rows @ weights[:, 0], None, cuts[0]), X
    members = tuple(Linear(Layer(weights[:, [member]], np.zeros(1))) for member in (0, 1))
    return Model(Lowered(Pool(members, cuts, np.array([1, 3]), "draw")), None, 0.5, kind).detector(), X


def arrival(order, model, X, seed):
    scores = model.score(X)
    flagged = np.flatnonzero(scores > model.threshold)
    passed = np.flatnonzero(scores <= model.threshold)
    distances = np.abs(np.log1p(X[passed, None]) - np.log1p(X[flagged])).sum(axis=2)
    # Each passed row comes straight after the flagged row that is nearest to it, the closest pair first.
    pairs = np.column_stack([flagged[distances.argmin(axis=1)], passed])[distances.min(axis=1).argsort()]
    return {
        "shuffled": np.random.default_rng(seed).permutation(ROWS),
        "malware first": np.argsort(-scores),
        "sorted": np.lexsort(X.T),
        "clustered": np.argsort(np.abs(X - X[0]).sum(axis=1)),
        "poisoned": pairs.ravel(),
        "two rows": pairs[0],
    }[order]


def send(model, X, clients, block, known_bad, workers=1, served_by=None):
    """The verdicts and number of alerts of rows sent one by one, to the workers `served_by` or in turn."""
    events = []
    settings = GuardSettings(block=block, memory=50)
    guards = [Guard(model, None, settings, b"key", events.append, lambda: 0.0) for _ in range(workers)]
    for guard in guards:
        guard.preload(known_bad)
    flagged, alerts = [], 0
    for turn, (row, client) in enumerate(zip(X, clients, strict=True)):
        guard = guards[turn % workers if served_by is None else served_by[turn]]
        answer = guard.answer(row[None], str(client))
        flagged.append(answer.flagged[0])
        alerts += len(answer.alerts)
        for other in guards:
            if other is not guard:
                other.absorb(*events)
        events.clear()
    return np.array(flagged), alerts


def own_verdicts(model, X):
    """For a pool, the draws of a guard that has seen nothing else."""
    if model.session is None:
        return model.score(X) > model.threshold
    return np.array([send(model, row[None], [0], "none", X[:0])[0][0] for row in X])


@pytest.mark.parametrize(("seed", "kind"), list(enumerate(MODELS)))
def test_by_default_every_verdict_is_the_models_in_any_order(seed, kind):
    model, X = world(kind, seed)
    expected = own_verdicts(model, X)
    # Some of the known-bad rows are the same as benign ones, as they often are for a narrow model.
    known_bad = X[::40]
    added_by_blocking = 0
    for order, workers in zip(ORDERS, itertools.cycle([1, 2])):
        rows = arrival(order, model, X, seed)
        clients = np.random.default_rng(seed).integers(3, size=len(rows))
        flagged, alerts = send(model, X[rows], clients, "none", known_bad, workers)
        blocked, blocking_alerts = send(model, X[rows], clients, "all", known_bad, workers)
        assert np.array_equal(flagged, expected[rows]), order
        if kind != "pool":
            assert alerts == blocking_alerts == np.count_nonzero(blocked & ~flagged), order
        added_by_blocking += np.count_nonzero(blocked & ~flagged)
    assert added_by_blocking > ROWS / 10


def test_by_default_a_pool_flags_a_row_with_its_own_chance():
    model, X = world("pool", 0)
    rows = X[model.score(X) == 0.25]
    draws = [Guard(model, secret=str(secret).encode()).answer(rows).flagged for secret in range(600)]
    # A secret factor on the tickets would raise the mean to 0.264.
    assert np.mean(draws) == pytest.approx(0.25, abs=0.008)


@pytest.mark.parametrize(("seed", "kind"), list(enumerate(MODELS)))
def test_blocking_known_rows_adds_exactly_their_copies(seed, kind):
    model, X = world(kind, seed)
    is_known = (X[:, None] == X[::40]).all(axis=2).any(axis=1)
    flagged, _ = send(model, X, np.arange(ROWS) % 3, "known", X[::40])
    assert np.array_equal(flagged, own_verdicts(model, X) | is_known)


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize(("seed", "kind"), list(enumerate(MODELS)))
def test_blocking_by_client_gives_each_the_verdicts_that_it_would_get_alone(seed, kind, workers):
    model, X = world(kind, seed)
    changed_when_shared = 0
    for order in ORDERS:
        rows = X[arrival(order, model, X, seed)]
        clients = np.arange(len(rows)) % 2 if order == "poisoned" else np.arange(len(rows)) % 5 // 3
        own = clients == 1
        # The client's rows reach the same workers whether or not the other's are sent.
        served_by = np.arange(len(rows)) % workers
        alone = send(model, rows[own], clients[own], "client", X[::40], workers, served_by[own])[0]
        together = send(model, rows, clients, "client", X[::40], workers, served_by)[0]
        assert np.array_equal(together[own], alone), order
        shared = send(model, rows, clients, "all", X[::40], workers, served_by)[0]
        changed_when_shared += np.count_nonzero(shared[own] != alone)
    assert changed_when_shared > 0


def test_a_snapshot_keeps_the_clients_apart():
    model, X = world("wide", 0)
    walk = X[arrival("two rows", model, X, 0)]
    first, second = (Guard(model, settings=GuardSettings(block="client"), secret=b"key") for _ in range(2))
    first.answer(walk, "walker")
    first.answer(walk[1:], "bystander")
    second.absorb(*first.snapshot())
    assert second.answer(walk[1:], "walker").flagged.tolist() == [True]
    assert second.answer(walk[1:], "bystander").flagged.tolist() == [False]
