from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from scipy import sparse

from redan.core.errors import InputError
from redan.data import HOST, TIME, table_from
from redan.training.splits import row_groups, split


def flows(times, hosts, rows=400):
    rng = np.random.default_rng(0)
    y = (np.arange(rows) % 4 == 0).astype(int)
    side = pl.DataFrame({TIME: times(rng, y), HOST: hosts(rng, y).astype(str)})
    return replace(table_from(rng.random((rows, 3)), y), side=side)


def many(rng, y):
    return rng.integers(40, size=len(y)).astype(float)


def one_for_malware(rng, y):
    return np.where(y, 0, many(rng, y))


def test_groups_are_exactly_the_equal_rows():
    X = np.random.default_rng(0).choice([0, -0.0, 1, -1, 2, 0.5, np.nan, -np.nan], (3000, 4))
    exact = np.unique(np.nan_to_num(X, nan=9) + 0.0, axis=0, return_inverse=True)[1]
    for groups in (row_groups(X), row_groups(sparse.csr_array(X))):
        assert len(set(groups)) == len(set(exact)) == len(set(zip(groups, exact, strict=True)))


@pytest.mark.parametrize("seed", range(3))
def test_equal_rows_stay_on_one_side_and_count_once(seed):
    rng = np.random.default_rng(seed)
    X = rng.integers(2, size=(2000, 8))
    y = (X[:, :2].sum(axis=1) == 2) ^ (rng.random(2000) < 0.01)
    parts = split(table_from(X, y), seed=seed)
    held = [(X[row].tobytes(), y[row]) for row in parts.test]
    assert len(set(held)) == len(held)
    assert {row for row, _ in held}.isdisjoint(X[row].tobytes() for row in parts.train)
    assert len({row for row, _ in held}) == pytest.approx(64, abs=1)
    assert y[parts.test].mean() == pytest.approx(0.25, abs=0.06)


def test_flows_are_split_by_time():
    table = flows(many, many)
    parts, times = split(table), table.side[TIME].to_numpy()
    assert "latest" in parts.notes[-1] and len(parts.test) == 100
    for label in (0, 1):
        early, late = (times[side][table.y[side] == label] for side in (parts.train, parts.test))
        assert early.max() <= late.min()


def test_every_kind_of_attack_is_on_both_sides_of_a_time_split():
    table = flows(lambda rng, y: np.arange(len(y), dtype=float), many)
    written = np.where(table.y, np.where(np.arange(400) < 320, "scan", "ddos"), "benign")
    parts = split(replace(table, side=table.side.with_columns(label=pl.Series(written)), label="label"))
    assert set(written[parts.train]) == set(written[parts.test]) == {"scan", "ddos", "benign"}


def test_a_class_from_one_time_falls_back_to_hosts():
    table = flows(one_for_malware, many)
    parts, hosts = split(table), table.side[HOST].to_numpy()
    assert parts.notes[0] == "Not split by time: the malicious rows come from one time."
    assert set(hosts[parts.train]).isdisjoint(hosts[parts.test])
    assert 60 < len(parts.test) < 140


def test_a_class_from_one_time_and_host_falls_back_to_chance():
    table = flows(one_for_malware, one_for_malware)
    notes = split(table).notes
    assert "one host" in notes[1] and "random" in notes[2]
    with pytest.raises(InputError, match="by host: the malicious rows come from one host"):
        split(table, by="host")


@pytest.mark.parametrize(
    ("y", "message"),
    [([1] * 8, "no benign rows"), ([0] * 8, "no malicious rows"), ([0] * 5 + [1] * 3, "too few")],
)
def test_tables_that_cannot_be_split_are_refused(y, message):
    with pytest.raises(InputError, match=message):
        split(table_from(np.eye(8), y))


def test_repeats_and_conflicting_labels_are_counted_as_a_set_would():
    rng = np.random.default_rng(0)
    X, y = rng.choice([0, -0.0, 1, np.nan], (500, 5)), rng.integers(2, size=500)
    rows = [tuple(row) for row in np.nan_to_num(X, nan=9)]
    labelled = set(zip(rows, y, strict=True))
    counts = split(table_from(X, y)).counts
    assert counts.repeats == 500 - len(labelled)
    assert counts.vectors == len(set(rows))
    assert counts.conflicts == sum((row, 0) in labelled and (row, 1) in labelled for row in set(rows))
