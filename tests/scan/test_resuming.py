"""A followed watch loses and repeats nothing across stops, kills and rotations."""

import gzip
import json
import os
import shutil
import time
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from support import sensor_logs
from support.connection_logs import zeek_json, zeek_tsv
from support.scan_detectors import slow_scan, small

import redan
from redan import InputError
from redan.scan import watch as module
from redan.scan.probes import SCANNER, TARGET
from redan.scan.records import in_order
from redan.scan.traffic import START

# Eight scans, each of its own host, in turn.
RECORDS = in_order(
    *(slow_scan(start=START + 2000 * n, source=SCANNER + n, target=TARGET + n) for n in range(8))
)
LOG, OUT = Path("logs/current/conn.log"), Path("alerts.jsonl")


class Killed(BaseException):
    """Ends a watch with no checkpoint, as a kill does."""


class Script:
    """Stands for the `stop` event. At each pause of the log it takes a step, and after the last it stops."""

    def __init__(self, *steps):
        self.steps = [*steps, *[lambda: None] * 2]

    def wait(self, seconds):
        if seconds and self.steps:
            self.steps.pop(0)()
        return not self.steps


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(module.Watcher.follow, "__defaults__", (None, 0, None))
    LOG.parent.mkdir(parents=True)


def kill(*_):
    raise Killed


def follow(*steps, detector=None, **options):
    options = {"out": OUT, "settings": {}} | options
    return redan.watch(detector or small(), LOG, follow=True, stop=Script(*steps), **options)


def append(text):
    # A file's time is coarse, and rotated files are put in order by it.
    time.sleep(0.02)
    with LOG.open("ab") as file:
        file.write(text)


def written(*paths):
    return [json.loads(line) for path in paths or [OUT] for line in Path(path).read_text().splitlines()]


def expected(settings=None):
    """What one unbroken watch writes."""
    Path("whole.log").write_bytes(zeek_tsv(RECORDS))
    options = {"out": "whole.jsonl", "settings": settings or {}}
    redan.watch(small(), "whole.log", follow=True, stop=Script(), **options)
    assert len(written("whole.jsonl")) >= 4
    return written("whole.jsonl")


def without_record_ids(lines):
    return [line | {"record_ids": None} for line in lines]


def rename(number):
    LOG.rename(f"{LOG}.{number}")
    return True


def copy_and_truncate(number):
    shutil.copy(LOG, f"{LOG}-2026010{number}")
    os.truncate(LOG, 0)
    return False


def archive(number):
    day = Path("logs/2026-01-01")
    day.mkdir(exist_ok=True)
    (day / f"conn.0{number}:00:00-0{number + 1}:00:00.log.gz").write_bytes(gzip.compress(LOG.read_bytes()))
    LOG.unlink()
    return True


@pytest.mark.parametrize("killed", [False, True])
@pytest.mark.parametrize("rotate", [rename, copy_and_truncate, archive])
def test_scans_logged_and_rotated_while_it_was_down_are_found(rotate, killed):
    parts = np.split(RECORDS, [33, 70, 120, 183])
    append(zeek_tsv(parts[0]))
    if killed:
        with pytest.raises(Killed):
            follow(kill)
    else:
        follow()
    needs_header = False
    for number, part in enumerate(parts[1:]):
        append(zeek_tsv(part, header=needs_header))
        if number < 3:
            needs_header = rotate(number)
    assert follow().connections == len(RECORDS) - 33
    assert without_record_ids(written()) == without_record_ids(expected())


@pytest.mark.parametrize("stops", ["never", "stopped", "killed"])
def test_one_way_records_wait_for_their_replies_across_reads_and_restarts(stops):
    probes = [sensor_logs.probe(at, 20 + at) for at in range(15)]
    visits = [sensor_logs.visit(at, at)._replace(port=1000 + at, target="192.0.2.9") for at in range(30)]
    header, _, *lines = sensor_logs.vpc([*probes, *visits]).splitlines(keepends=True)
    requests, replies = b"".join([header, *lines[1::2]]), b"".join(lines[::2])
    Path("whole.log").write_bytes(requests + replies)
    (alert,) = redan.watch(small(), "whole.log").alerts
    assert (alert["source"], alert["evidence"]["state"]) == (sensor_logs.SCANNER, "REJ")
    append(requests)
    if stops != "never":
        with pytest.raises(Killed) if stops == "killed" else nullcontext():
            follow(*[kill] * (stops == "killed"))
    with pytest.MonkeyPatch.context() as patch:
        minutes = count(time.monotonic(), 60)
        later = partial(patch.setattr, module.time, "monotonic", minutes.__next__)
        follow(int, int, lambda: append(replies), later, int)
    assert [line for line in written() if line["status"] == "open"] == [alert]


def test_a_header_alone_does_not_pass_for_the_same_file():
    append(zeek_tsv(RECORDS[:0]))
    follow()
    append(zeek_tsv(RECORDS[:100], header=False))
    rename(1)
    append(zeek_tsv(RECORDS[100:]))
    follow()
    assert without_record_ids(written()) == without_record_ids(expected())


def test_lines_that_copytruncate_took_unread_are_read_from_the_copy():
    def rotate():
        append(zeek_tsv(RECORDS[50:150], header=False))
        copy_and_truncate(1)
        append(zeek_tsv(RECORDS[150:], header=False))

    append(zeek_tsv(RECORDS[:50]))
    assert follow(rotate).connections == len(RECORDS)


def test_with_no_state_the_layout_comes_from_the_rotated_copy():
    append(zeek_tsv(RECORDS[:30]))
    copy_and_truncate(1)
    append(zeek_tsv(RECORDS[30:60], header=False))
    result = follow(out=None, settings=None)
    assert (result.connections, len(result.alerts)) == (30, 1)


@pytest.mark.parametrize("checkpoints", [0, 60])
@pytest.mark.parametrize("settings", [{}, {"home": ["10.0.0.0/8"], "digest_hours": 1, "format": "ecs"}])
def test_a_kill_after_each_line_loses_and_repeats_none(monkeypatch, settings, checkpoints):
    monkeypatch.setattr(module, "CHECKPOINT_SECONDS", checkpoints)
    append(zeek_tsv(RECORDS))
    for _ in expected(settings):
        with pytest.raises(Killed):
            follow(settings=settings, on_alert=kill)
    follow(settings=settings, on_alert=kill)
    assert written() == written("whole.jsonl")


def test_the_journal_stands_in_for_alerts_that_were_rotated_away_or_only_printed():
    append(zeek_json(RECORDS[:0]))
    printed = []
    with pytest.raises(Killed):
        steps = (lambda: append(zeek_json(RECORDS)), lambda: None, kill)
        follow(*steps, out=None, state="state", on_alert=printed.append)
    assert follow(out=None, state="state", on_alert=printed.append).repeats == 8
    assert printed == expected()


def test_alerts_go_to_the_new_file_after_their_own_rotation():
    def rotate():
        OUT.rename("old.jsonl")
        append(zeek_tsv(RECORDS[100:], header=False))

    append(zeek_tsv(RECORDS[:100]))
    follow(rotate)
    assert written("old.jsonl") and written()
    assert without_record_ids(written("old.jsonl", OUT)) == without_record_ids(expected())


@pytest.mark.parametrize("second", [{}, {"state": "other"}, {"out": "other", "state": f"{OUT}.state"}])
def test_a_second_follower_is_refused(second):
    def start_another():
        with pytest.raises(InputError, match="Another `redan watch` is writing"):
            follow(**second)

    append(zeek_tsv(RECORDS))
    follow(start_another)
    assert written() == expected()


def test_a_new_detector_goes_on_from_the_same_place():
    append(zeek_tsv(RECORDS[:110]))
    follow()
    append(zeek_tsv(RECORDS[110:], header=False))
    follow(detector=replace(small(), secret=1))
    assert len([line for line in written() if line["status"] == "open"]) == 8


def test_the_alerts_of_release_0_2_are_not_repeated():
    old = {"ts": START + 300, "time": "2026-01-01T00:05:00", "source": "203.0.113.10"}
    OUT.write_text(json.dumps(old) + '\n{"ts": 5.0, "time": "1970-')
    append(zeek_tsv(RECORDS[:60]))
    assert follow(settings=None).repeats == 1
    assert json.loads(OUT.read_text().splitlines()[2])["source"] == "203.0.113.11"


def test_a_scan_is_closed_on_a_network_that_falls_silent(monkeypatch):
    append(zeek_tsv(RECORDS[:30]))
    hours = count(time.monotonic(), 3600)
    follow(lambda: monkeypatch.setattr(module.time, "monotonic", lambda: next(hours)))
    assert [line["status"] for line in written()] == ["open", "closed"]


def test_a_damaged_checkpoint_is_named():
    append(zeek_tsv(RECORDS))
    follow()
    os.truncate(f"{OUT}.state/checkpoint.npz", 2000)
    with pytest.raises(InputError, match="Delete it"):
        follow()
