import numpy as np
import pytest
from support.connection_logs import as_dicts, slow_features

from redan.scan import traffic
from redan.scan.features import NAMES, SlidingWindows, WindowCapacity, features
from redan.scan.records import AMOUNTS, CONNECTION, in_order, join_records
from redan.scan.reorder import ReorderBuffer


def random_records(seed, count=300):
    """Few addresses and ports, and times on a grid, so that repeats, ties and windows' edges all occur."""
    rng = np.random.default_rng(seed)
    records = np.zeros(count, CONNECTION)
    records["ts"] = 1.7e9 + np.cumsum(rng.choice([0, 0.25, 1, 3, 70], count, p=[0.3, 0.4, 0.2, 0.09, 0.01]))
    for name, kinds in {"source": 3 + 9 * seed, "target": 4, "proto": 4, "state": 13, "service": 10}.items():
        records[name] = rng.integers(kinds, size=count)
    for name in ("port", "source_port"):
        records[name] = rng.choice([0, 22, 1023, 1024, 49151, 49152, 65535], count)
    for name in AMOUNTS:
        records[name] = rng.integers(3, size=count) * rng.integers(10**6, size=count)
    return records


def slowly(records, kept=None):
    every = as_dicts(records)
    starts = (0 if kept is None else max(at + 1 - kept, 0) for at in range(len(every)))
    pasts = (every[start : at + 1] for at, start in enumerate(starts))
    return [slow_features([each for each in past if each["source"] == past[-1]["source"]]) for past in pasts]


@pytest.mark.parametrize("seed", range(3))
def test_features_match_their_definitions(seed):
    records = random_records(seed)
    assert len(set(NAMES)) == 154
    np.testing.assert_allclose(features(records), slowly(records), atol=1e-6)


def test_pieces_and_copies_change_nothing():
    records, windows, rows = random_records(1), SlidingWindows(secret=7), []
    for piece in np.array_split(records, 70):
        windows.copy().push(records)
        rows.append(windows.push(piece))
    assert np.array_equal(np.vstack(rows), features(records))


def test_full_windows_keep_the_latest_records():
    records, windows = random_records(0), SlidingWindows(capacity=WindowCapacity(records=32))
    np.testing.assert_allclose(windows.push(records), slowly(records, kept=32), atol=1e-6)
    assert windows.evicted > 0


@pytest.mark.parametrize("capacity", [WindowCapacity(sources=8), WindowCapacity(keys=128)])
def test_windows_recover_from_a_crowd(capacity):
    crowd, calm, windows = random_records(20), random_records(0, 20), SlidingWindows(capacity=capacity)
    windows.push(crowd)
    calm["ts"] += 1e5
    assert windows.evicted > 0
    np.testing.assert_allclose(windows.push(calm), slowly(calm), atol=1e-6)


def test_a_late_record_counts_as_of_the_latest_time():
    records = random_records(0)
    late = records.copy()
    late["ts"][100], records["ts"][100] = 5, records["ts"][99]
    assert np.array_equal(features(late), features(records))


def test_the_reorder_buffer_gives_what_sorting_gives():
    rng = np.random.default_rng(0)
    records = traffic.benign_records(0.2, 4)
    records["ts"] = records["ts"].round(-1)
    buffer, waiting = ReorderBuffer(100), records[:0]
    for piece in np.array_split(rng.permutation(records), len(records) // 20):
        buffer.add(piece)
        waiting = in_order(waiting, piece)
        count = int(rng.integers(max(len(buffer) - 50, 0), len(buffer) + 1))
        assert buffer.take_earliest(count).tolist() == waiting[:count].tolist()
        waiting = waiting[count:]
        assert join_records(buffer.waiting(7)).tolist() == waiting.tolist()
