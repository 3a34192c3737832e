"""The guard's rules of suspicion, seen through a guard that blocks every row that it suspects."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse

from redan.core.errors import InputError
from redan.models.detector import Detector
from redan.models.forms import Layer, Linear, Lowered, Pool
from redan.models.saved import Model
from redan.stateful import Guard, GuardSettings, hamming
from redan.stateful.runs import CROWD, MAX_RETRIES
from redan.stateful.sketch import FLOW, KNOWN, RECORD, SUSPECTED, Sketcher
from redan.stateful.store import SketchCache

WIDTH = 120
# Feature 0 is malicious, and feature 1 outweighs it.
MODEL = Detector("two features", lambda X: X @ np.r_[1.0, -1, np.zeros(X.shape[1] - 2)], None, 0.5)
BAD = [0, *range(10, 40)]


def blocking(model, threshold=None, memory=100_000, **options):
    return Guard(model, threshold, GuardSettings(block="all", memory=memory), **options)


def rows(*active, width=WIDTH):
    X = np.zeros((len(active), width))
    for row, columns in zip(X, active, strict=True):
        row[list(columns)] = 1
    return X


def noise(count, bad, seed=0):
    X = (np.random.default_rng(seed).random((count, WIDTH)) < 0.3).astype(float)
    X[:, :2] = bad, 0
    return X


def verdicts(guard, X, client=""):
    return guard.answer(X, client).flagged.tolist()


def apart(records, record):
    return np.bitwise_count(records["sketch"] ^ record["sketch"]).sum(axis=1).astype(int)


def test_sketches_count_the_edits_of_narrow_rows_exactly_and_of_wide_ones_nearly():
    X = noise(50, 1)
    records = Sketcher(b"key").records(X)
    assert np.array_equal(apart(records, records[0]), (X[0] != X).sum(axis=1))
    wide = sparse.csr_array(rows(*(range(0, 999 * count, 999) for count in range(40, 61)), width=100_000))
    records = Sketcher(b"key").records(wide)
    assert set(np.arange(21) - apart(records, records[0])) <= {0, 2}


def test_a_number_is_one_edit_for_each_doubling_whatever_its_unit():
    for unit in (2.0**-20, 1, -(2.0**20)):
        records = Sketcher(b"key").records(unit * np.array([[4.0], [4.2], [8], [32]]))
        assert apart(records, records[0]).tolist() == [0, 0, 1, 3]
        assert len(set(records["key"])) == 4


def test_a_row_has_one_record_in_any_container():
    X = np.array([[1, 0, np.nan, 2.5, -np.inf], [0, -0.0, 0, 0, 0], [0, 1, -np.nan, 0, 1e30]], np.float32)
    sketcher = Sketcher(b"key")
    unsorted = sparse.csr_array(X[:, ::-1])
    unsorted = sparse.csr_array((unsorted.data, 4 - unsorted.indices, unsorted.indptr), X.shape)
    for same in (X.astype(float), np.asfortranarray(X), sparse.csr_array(X), unsorted):
        assert sketcher.records(same).tobytes() == sketcher.records(X).tobytes()
    assert not set(Sketcher(b"other").records(X)["key"]) & set(sketcher.records(X)["key"])


@pytest.mark.parametrize("reach", [0.5, 1.0, 2.0])
def test_the_pruned_searches_agree_with_brute_force(reach):
    rng = np.random.default_rng(0)
    families = rng.random((6, 700)) < np.linspace(0.01, 0.1, 6)[:, None]
    X = families[rng.integers(6, size=700)] ^ (rng.random((700, 700)) < 0.03 * rng.random((700, 1)) ** 2)
    records, cache, outcomes = Sketcher(b"key").records(X), SketchCache(300), set()
    records["status"], records["client"], records["row_type"] = rng.integers([5, 3, 3], size=(700, 3)).T
    for row, record in enumerate(records):
        held, scale = cache.records[: len(cache)], float(record["tokens"])
        edits = apart(held, record)
        removed = np.maximum(edits - (int(record["tokens"]) - held["tokens"]), 0) / 2
        cost = np.minimum(edits + hamming.REMOVAL_SURCHARGE * removed, 2 * edits)
        far = reach * min(hamming.WIDE_SHARE * scale - hamming.CHANCE_EDITS, hamming.MAX_RADIUS)
        step = max(1, reach * min(hamming.STEP_SHARE * scale, hamming.MAX_RADIUS))
        near = np.where(
            held["row_type"] == FLOW,
            (held["status"] == KNOWN) & (edits <= step),
            (edits <= step) | ((held["status"] != SUSPECTED) & (cost <= far)),
        )
        least, slot = cache.nearest(records, row, scale, reach)
        assert least == (edits[near].min() if near.any() else -1)
        own = held["client"] == record["client"]
        assert least < 0 or (
            near[slot] and edits[slot] == least and own[slot] == own[near & (edits == least)].any()
        )
        alike = (held["status"] == 0) & (edits <= 9) & ((held["row_type"] == 0) | (record["row_type"] > 0))
        assert cache.has_neighbours(records, row, 0, 9, 3) == (alike.sum() >= 3)
        assert cache.has_neighbours(records, row, 0, 9, same_client=True) == (alike & own).any()
        outcomes.add((near.any(), alike.sum() >= 3))
        cache.add(records, row, row, 0)
    assert len(outcomes) >= 3 and len(cache) == 300


@pytest.mark.parametrize(
    "evasion",
    [[*BAD, 1], [*BAD, 1, *range(50, 59)], [*BAD[:-1], 1, *range(50, 58)], BAD[1:]],
    ids=["step", "jump", "jump and removal", "removal"],
)
def test_an_evasion_near_a_flagged_row_is_flagged_for_any_client(evasion):
    assert verdicts(blocking(MODEL), rows(evasion)) == [False]
    for client in ("first", "second"):
        guard = blocking(MODEL)
        assert guard.answer(rows(BAD), "first").alerts == []
        answer = guard.answer(rows(range(60, 90), evasion), client)
        (alert,) = answer.alerts
        assert answer.flagged.tolist() == [False, True]
        assert (alert.row, alert.reason, alert.same_client) == (1, "walk", client == "first")
        assert alert.distance == len(set(evasion) ^ set(BAD))


def test_a_walk_is_followed_beyond_the_first_rows_reach():
    walk = rows(BAD, *([*BAD, 1, *range(50, end)] for end in range(50, WIDTH)))
    assert all(verdicts(blocking(MODEL), walk))
    assert verdicts(blocking(MODEL), walk[[0, -1]]) == [True, False]


def test_poison_spares_a_passed_row_and_its_next_version_but_no_walk_from_there():
    app, guard = list(range(10, 40)), blocking(MODEL)
    assert verdicts(guard, rows(app, [*app, 0, 50, 51, 52])) == [False, True]
    assert verdicts(guard, rows(app, [*app, 60], [*app, 50], [*app, 50, 51])) == [False] * 4
    assert verdicts(guard, rows([*app, 50, 51, 52])) == [True]
    assert verdicts(guard, rows([*app, 0], app)) == [True, False]


def test_a_walk_gets_no_cover_from_other_clients_rows():
    app = list(range(10, 40))
    for walker, flagged in (("gateway", False), ("stranger", True)):
        guard = blocking(MODEL)
        guard.answer(rows(app), "gateway")
        assert verdicts(guard, rows([*app, 0, 50], [*app, 50]), walker) == [True, flagged]
        assert verdicts(guard, rows([*app, 60]), "gateway") == [False]


def test_the_guard_shortens_its_reach_where_all_rows_share_most_cells():
    rng = np.random.default_rng(0)
    X = np.hstack(
        [rng.random((1500, 1)) < 0.5, np.zeros((1500, 1)), rng.random((1500, 40)) < 0.5, np.ones((1500, 60))]
    )
    flagged = blocking(MODEL).answer(X).flagged
    assert flagged[500:][X[500:, 0] == 0].mean() < 0.05


def test_a_creeping_flow_is_flagged_but_a_crowd_of_like_flows_is_let_through():
    guard = blocking(Detector("short", lambda X: -X[:, 0], None, -10.0))
    flows = np.column_stack([np.r_[9.9, np.linspace(10.1, 11, 40)], np.full((41, 3), [8, 900, 4000])])
    assert verdicts(guard, flows) == [True] * (1 + CROWD) + [False] * (40 - CROWD)


def test_repeats_clear_a_flow_and_never_a_row_of_zeros_and_ones():
    guard = blocking(Detector("short", lambda X: -X[:, 0], None, -10.0))
    flows = np.column_stack([np.r_[9.9, np.full(40, 10.1)], np.full((41, 3), [8, 900, 4000])])
    assert verdicts(guard, flows) == [True] * (2 + MAX_RETRIES) + [False] * (39 - MAX_RETRIES)
    assert all(verdicts(guard, flows[[0] * 40]))
    assert all(verdicts(blocking(MODEL), rows(BAD, *[[*BAD, 1]] * 100)))


def test_a_crowd_of_jittered_rows_does_not_clear_the_row_of_zeros_and_ones():
    guard, evasion = blocking(MODEL), rows([*BAD, 1])
    guard.answer(np.vstack([rows(BAD), *(evasion * (1 + step / 1000) for step in range(1, 3 * CROWD))]))
    assert verdicts(guard, evasion) == [True]


def test_known_bad_rows_outlast_floods_and_overrule_an_earlier_pass():
    guard, missed = blocking(MODEL, memory=20), list(range(60, 90))
    assert verdicts(guard, rows(missed)) == [False]
    guard.preload(rows(missed, missed))
    assert verdicts(guard, rows([*missed, 5, 6])) == [True]
    guard.answer(np.vstack([noise(50, 0), noise(50, 1, 1)]))
    answer = guard.answer(rows(missed, [*missed, 7, 8, 9]))
    assert answer.flagged.all() and {alert.reason for alert in answer.alerts} == {"known-bad"}
    assert guard.counters().items() >= {"remembered": 40, "preloaded": 1, "forgotten": 63}.items()


def test_a_flood_displaces_the_flooders_own_passed_rows():
    guard, app = blocking(MODEL, memory=20, secret=b"key"), list(range(10, 40))
    guard.answer(rows(app), "gateway")
    guard.answer(np.vstack([noise(200, 0), rows(BAD)]), "flooder")
    assert verdicts(guard, rows(app), "gateway") == [False]


def test_it_takes_a_whole_memory_of_flagged_rows_to_forget_one():
    for flood, flagged in ((19, True), (20, False)):
        guard = blocking(MODEL, memory=20)
        guard.answer(np.vstack([rows(BAD), noise(flood, 1)]))
        assert verdicts(guard, rows([*BAD, 1])) == [flagged]


def test_a_row_that_cannot_be_scored_is_flagged_and_not_remembered():
    guard = blocking(MODEL)
    answer = guard.answer(np.full((1, WIDTH), np.nan))
    assert answer.flagged[0] and answer.unscored[0] and not guard.counters()["remembered"]
    assert verdicts(guard, np.empty((0, WIDTH))) == []


def test_workers_share_what_they_saw_once_and_refuse_foreign_events():
    events, X = [], np.vstack([rows(BAD, [*BAD, 1], range(60, 90)), noise(30, 0)])
    first, second = blocking(MODEL, secret=b"key", publish=events.append), blocking(MODEL, secret=b"key")
    flags = [verdicts(first, row[None], "client")[0] for row in X]
    assert verdicts(first, X) == flags and len(events) == len(X)
    assert sum(map(second.absorb, events[::-1] + events)) == len(X) and not first.absorb(events[0])
    assert verdicts(second, X) == flags
    assert second.answer(rows([*BAD, 1, 50]), "client").alerts[0].same_client
    assert sum(map(blocking(MODEL, secret=b"key").absorb, first.snapshot())) == len(X)
    strangers = (
        blocking(MODEL),
        Guard(MODEL, secret=b"key"),
        blocking(MODEL, 0.6, secret=b"key"),
        blocking(replace(MODEL, digest="0"), secret=b"key"),
    )
    assert [(guard.absorb(events[0]), guard.counters()["refused"]) for guard in strangers] == [(0, 1)] * 4
    assert not any(map(second.absorb, (b"", events[0][:-1], events[0][:8] + b"\xff" * RECORD.itemsize)))
    assert second.counters()["refused"] == 3


def test_workers_that_raced_agree_on_the_pass():
    first, second = blocking(MODEL, secret=b"key"), blocking(MODEL, secret=b"key")
    X = rows(BAD, BAD[1:])
    assert verdicts(first, X) == [True, True] and verdicts(second, X[1:]) == [False]
    for guard, other in ((first, second), (second, first)):
        guard.absorb(other.snapshot()[0])
        assert verdicts(guard, X) == [True, False]


def test_threads_lose_no_row():
    guard, X = blocking(MODEL, memory=300), np.vstack([noise(400, 0), noise(400, 1, 1)])
    with ThreadPoolExecutor(4) as pool:
        flags = np.concatenate(list(pool.map(lambda part: guard.answer(part).flagged, np.split(X, 200))))
    assert (flags == X[:, 0]).all()
    assert guard.counters().items() >= {"queries": 800, "remembered": 600, "forgotten": 200}.items()


def pool_guard(now=0.0, secret=b"key", policy="draw"):
    """Member k flags rows with feature k."""
    members = tuple(Linear(Layer(np.eye(WIDTH)[:, [k]], np.zeros(1))) for k in (0, 1))
    pool = Pool(members, np.full(2, 0.5), np.ones(2, np.int64), policy)
    return blocking(Model(Lowered(pool), None, 0.5, "pool").detector(), secret=secret, clock=lambda: now)


@pytest.mark.parametrize("policy", ["draw", "turns"])
def test_a_draw_follows_the_secret_and_the_clock_and_nothing_that_clients_do(policy):
    X, guard = noise(200, 1), pool_guard(policy=policy)
    flags = verdicts(guard, X)
    assert 30 < sum(flags) < 170 and verdicts(guard, X, "another") == flags
    assert verdicts(pool_guard(policy=policy), X[::-1]) == flags[::-1]
    assert verdicts(pool_guard(secret=b"other"), X) != flags
    later = pool_guard(7200.0)
    assert verdicts(later.copy(), X) != flags
    later.absorb(guard.snapshot()[0])
    assert verdicts(later, X) == flags


def test_a_pool_moves_once_a_period_at_uneven_moments():
    epochs = np.array([pool_guard(now).pool.epoch() for now in np.arange(0, 10 * 3600 + 1, 180.0)])
    assert epochs[::20].tolist() == list(range(11))
    assert len(set(np.flatnonzero(np.diff(epochs)) % 20)) > 4


def test_every_member_has_a_veto_just_beyond_the_reach():
    padded, reasons = rows([*BAD, *range(50, 90)]), set()
    for secret in range(12):
        guard = pool_guard(secret=bytes([secret]))
        alone = verdicts(guard.copy(), padded)[0]
        answer = guard.answer(np.vstack([rows([*BAD, 1]), padded, rows([*BAD[1:], *range(80, 120)])]))
        assert answer.flagged.tolist() == [True, True, False]
        assert [alert.reason for alert in answer.alerts] == ([] if alone else ["veto"])
        reasons.add(alone)
    assert reasons == {True, False}


@pytest.mark.parametrize(
    "wrong", [{"memory": 0}, {"memory": 1.5}, {"reach": float("nan")}, {"period": "1"}, {"block": True}]
)
def test_settings_out_of_range_are_refused(wrong):
    with pytest.raises(InputError, match=next(iter(wrong))):
        GuardSettings(**wrong)
