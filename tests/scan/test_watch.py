import time
from dataclasses import replace
from threading import Event

import numpy as np
import pytest
from support.connection_logs import zeek_json, zeek_tsv
from support.scan_detectors import slow_scan, small

from redan import InputError
from redan.scan import logs, traffic
from redan.scan import watch as module
from redan.scan.logs import ReadCounts
from redan.scan.logs.following import follow
from redan.scan.logs.reading import ConnectionReader, FlowBatch
from redan.scan.probes import SCANNER
from redan.scan.records import in_order
from redan.scan.traffic import START
from redan.scan.watch import Watcher

RECORDS = in_order(traffic.benign_records(1, 8), slow_scan(), traffic.scan("fin", 300, start=START + 2000))
RECORDS["uid"] = np.arange(len(RECORDS))


def watch(detector, logs):
    return Watcher(detector).read(logs)


def test_one_alert_for_each_scan_with_its_evidence(tmp_path):
    (tmp_path / "conn.log").write_bytes(zeek_tsv(RECORDS))
    slow, fast = watch(small(), tmp_path / "conn.log")
    assert (slow["source"], slow["target"], fast["source"]) == ("203.0.113.10", "10.0.0.10", "240.0.0.1")
    port, evidence = slow["port"], slow["evidence"]
    assert (slow["ts"], evidence["since"], evidence["failures"]) == (START + 60 * (port - 1), START, port)
    assert evidence["last_ports"] == list(range(port - 3, port + 1))
    count = fast["evidence"]["failures"]
    assert fast["evidence"]["last_minute"] == {"flows": count, "hosts": 1, "ports": count}


@pytest.mark.parametrize("hardened", [True, False])
def test_alerts_are_alike_whatever_the_form_the_pieces_and_the_order(tmp_path, monkeypatch, hardened):
    detector = small() if hardened else replace(small(), limits=None)
    (tmp_path / "whole.log").write_bytes(zeek_tsv(RECORDS))
    expected = list(watch(detector, tmp_path / "whole.log"))
    for name, value in (("BUFFER_RECORDS", 64), ("BLOCK_RECORDS", 16)):
        monkeypatch.setattr(module, name, value)
    monkeypatch.setattr(logs.reading, "PIECE_BYTES", 30_000)
    shuffled = RECORDS[
        np.argsort(np.arange(len(RECORDS)) + np.random.default_rng(0).uniform(0, 60, len(RECORDS)))
    ]
    (tmp_path / "conn.00.log").write_bytes(zeek_json(shuffled[:500]))
    (tmp_path / "conn.01.log").write_bytes(zeek_tsv(shuffled[500:]))
    assert list(watch(detector, tmp_path)) == expected != []


def test_a_log_that_goes_back_in_time_starts_afresh(monkeypatch):
    monkeypatch.setattr(module, "BUFFER_RECORDS", 8)
    monkeypatch.setattr(module, "BLOCK_RECORDS", 4)
    monkeypatch.setattr(module, "SETBACK_RECORDS", 4)
    watcher = Watcher(small())
    alerts = [*watcher.feed(slow_scan(start=START + 1e6)), *watcher.feed(slow_scan()), *watcher.flush()]
    assert [alert["ts"] > START + 1e6 for alert in alerts[:2]] == [True, False]
    assert watcher.late < 4


def test_following_misses_nothing_and_repeats_nothing(tmp_path):
    path, scan, tally = tmp_path / "conn.log", slow_scan(60), ReadCounts()
    text = zeek_tsv(scan[:20])
    path.write_bytes(text[:30])
    pieces = follow(path, ConnectionReader(str(path), tally))

    def new_ports():
        found = [next(pieces) for _ in range(6)]
        return [port for batches in found for flows in batches or () for port in flows.records["port"]]

    assert new_ports() == []
    with path.open("ab", buffering=0) as old:
        old.write(text[30:-20])
        assert new_ports() == list(range(1, 20))
        path.rename(tmp_path / "conn.1.log")
        assert new_ports() == []
        path.touch()
        assert new_ports() == []
        old.write(text[-20:] + b"#close\n")
    path.write_bytes(zeek_json(scan[20:30]))
    assert new_ports() == list(range(20, 31))
    path.write_bytes(zeek_tsv(scan[30:58]))
    assert new_ports() == list(range(31, 59)), "emptied, and already longer than before"
    path.write_bytes(bytes(100) + zeek_tsv(scan[58:], header=False))
    assert new_ports() == [59, 60], "emptied under a writer that goes on where it was"
    assert not tally.unreadable


def test_a_followed_log_alerts_without_waiting_for_more(tmp_path):
    path, stop, watcher = tmp_path / "conn.log", Event(), Watcher(small())
    path.write_bytes(
        zeek_tsv(in_order(slow_scan(1, start=time.time() + 1e6, source=SCANNER + 1), slow_scan()))
    )
    alerts = watcher.follow(path, stop, hold=0.05)
    assert next(alerts) == next(watch(small(), path))
    stop.set()
    assert list(alerts) == []


def followed(monkeypatch, *parts):
    """The alerts that come before the end, when the parts are written with a pause after each."""
    stop = Event()

    def arriving(*_, **__):
        for part in parts:
            yield from ([FlowBatch(part)], None)
        stop.set()
        yield None

    monkeypatch.setattr(module.following, "follow", arriving)
    monkeypatch.setattr(module, "POLL_SECONDS", 0)
    return [alert for alert in Watcher(small()).follow("conn.log", stop, hold=0) if not stop.is_set()]


@pytest.mark.parametrize("wrong", [-1e9, 7200, 1e6, 5e9])
def test_a_wrong_date_does_not_hide_a_followed_scan(monkeypatch, wrong):
    scan, wild = slow_scan(12), slow_scan(1, start=START + wrong, source=SCANNER + 1)
    expected = followed(monkeypatch, scan)
    assert followed(monkeypatch, scan[:4], wild, scan[4:7], wild, scan[7:]) == expected != []


def test_a_sensor_whose_clock_is_ahead_is_followed(monkeypatch):
    assert len(followed(monkeypatch, slow_scan(delay=600, start=time.time() + 1e6))) == 1


@pytest.mark.parametrize(("late", "duration"), [(300, 0), (7200, 7200)])
def test_a_flood_of_late_records_does_not_empty_the_memory(monkeypatch, late, duration):
    monkeypatch.setattr(module, "BLOCK_RECORDS", 256)
    scan, flood = slow_scan(12), slow_scan(600, 0.001, start=START + 240 - late, port=80)
    flood["source"], flood["duration"] = SCANNER + 1 + np.arange(600), duration
    expected = followed(monkeypatch, scan)
    assert followed(monkeypatch, scan[:5], flood, scan[5:]) == expected != []


@pytest.mark.parametrize("folder", [True, False])
def test_logrotate_s_files_are_all_read_and_oldest_first(tmp_path, monkeypatch, folder):
    (tmp_path / "whole").write_bytes(zeek_tsv(RECORDS))
    expected = list(watch(small(), tmp_path / "whole"))
    files = [tmp_path / name for name in ("conn.log", "conn.log.1", "conn.log.2", "conn.log-20260101")]
    for path, part in zip(files, np.array_split(RECORDS, 4)[::-1], strict=True):
        path.write_bytes(zeek_tsv(part))
    for name, value in (("BUFFER_RECORDS", 64), ("BLOCK_RECORDS", 16)):
        monkeypatch.setattr(module, name, value)
    assert list(watch(small(), tmp_path if folder else files)) == expected
    for path in (files[0], tmp_path / "whole"):
        path.unlink()
    assert set(logs.log_files(tmp_path)) == set(files[1:])


def test_a_followed_log_that_cannot_be_read_is_refused(tmp_path):
    (tmp_path / "conn.log").write_bytes(zeek_tsv(slow_scan(100)).replace(b"203.0.113.10", b"a.example"))
    with pytest.raises(InputError, match="Most lines"):
        next(follow(tmp_path / "conn.log", ConnectionReader("log", ReadCounts())))


def test_a_followed_log_with_no_known_protocol_is_refused(tmp_path):
    (tmp_path / "conn.log").write_bytes(zeek_tsv(slow_scan(100)).replace(b"\ttcp\t", b"\tstream\t"))
    with pytest.raises(InputError, match="has a protocol that Redan recognises"):
        next(follow(tmp_path / "conn.log", ConnectionReader("log", ReadCounts())))


def test_only_a_plain_file_is_followed(tmp_path):
    (tmp_path / "conn.log.gz").write_bytes(b"\x1f\x8b")
    for name, cause in (("", "not a plain file"), ("none", "Check the path"), ("conn.log.gz", "compressed")):
        with pytest.raises(InputError, match=cause):
            next(follow(tmp_path / name, ConnectionReader("log", ReadCounts())))
