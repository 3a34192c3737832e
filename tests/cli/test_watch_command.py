import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from threading import Event

import numpy as np
import polars as pl
from support.connection_logs import zeek_frame, zeek_tsv
from support.scan_detectors import corpus, slow_scan, small

import redan
from redan.scan.records import in_order
from redan.scan.traffic import START
from redan.scan.training import ScanCorpus

CUT_LINE = '{"ts": 5.0, "time": "1970-'


def test_train_then_watch(run, monkeypatch):
    monkeypatch.setattr("redan.scan.training.simulate", lambda **_: corpus())
    status, said = run("redan scan train --out scan.redan")
    assert status == 0
    assert "all traffic is simulated" in said
    assert "Warning" not in said
    Path("conn.log").write_bytes(zeek_tsv(slow_scan()))
    assert run("redan watch scan.redan conn.log --out alerts.jsonl") == (0, "1 alert in 30 connections.\n")
    assert json.loads(Path("alerts.jsonl").read_text())["source"] == "203.0.113.10"


def test_a_classifier_that_misses_its_held_out_scans_is_called_out(run, monkeypatch):
    records = corpus().records.copy()
    scans, benign = (np.flatnonzero(records["label"] == label) for label in (1, 0))
    # The latest "scans" are ordinary connections.
    records["label"][scans[200:]], records["label"][benign[-60:]] = -1, 1
    monkeypatch.setattr("redan.scan.training.simulate", lambda **_: ScanCorpus(records, "a log"))
    for option, words in (("", "Its long memory still works"), ("--plain", "Do not rely")):
        assert words in run(f"redan scan train --out scan.redan {option}")[1]


def test_a_restart_that_lost_its_state_adds_only_new_alerts(run, monkeypatch):
    # The signal comes at once.
    monkeypatch.setattr("signal.signal", lambda _, handler: handler())
    small().save("scan.redan")
    log, out = Path("conn.log"), Path("alerts.jsonl")
    out.write_text(CUT_LINE)
    for more in ((), [slow_scan(start=START + 9000)]):
        log.write_bytes(zeek_tsv(in_order(slow_scan(), *more)))
        status, said = run("redan watch scan.redan conn.log --follow --out alerts.jsonl")
        shutil.rmtree("alerts.jsonl.state")
    assert (status, said) == (0, "2 alerts in 60 connections. alerts.jsonl already had 1 of them.\n")
    cut, *alerts = out.read_text().splitlines()
    assert (cut, [json.loads(line)["evidence"]["since"] - START for line in alerts]) == (CUT_LINE, [0, 9000])


def test_a_finished_watch_replaces_its_own_output_and_no_history(run):
    Path("conn.log").write_bytes(zeek_tsv(slow_scan()))
    small().save("scan.redan")
    stop = Event()
    stop.set()
    assert redan.watch("scan.redan", "conn.log", follow=True, out="history.jsonl", stop=stop).alert_count == 1
    assert run("redan watch scan.redan conn.log --out history.jsonl")[0] == 2
    for _ in range(2):
        assert run("redan watch scan.redan conn.log --out alerts.jsonl")[0] == 0
    assert Path("alerts.jsonl").read_text() == Path("history.jsonl").read_text()
    assert redan.watch(small(), "conn.log").alerts == [json.loads(Path("alerts.jsonl").read_text())]


def test_watch_ends_quietly_when_its_reader_leaves(tmp_path):
    (tmp_path / "conn.log").write_bytes(zeek_tsv(slow_scan()))
    small().save(tmp_path / "scan.redan")
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-c", "from redan.cli import main; main()", "watch", "scan.redan", "conn.log"]
    done = subprocess.run(command, cwd=tmp_path, stdout=writer, stderr=subprocess.PIPE, timeout=300)
    os.close(writer)
    assert done.returncode == 0
    assert b"Error" not in done.stderr


def test_mistakes_get_one_message_and_spare_the_output(run):
    small().save("scan.redan")
    Path("alerts.jsonl").write_text("kept")
    Path("conn.log").write_bytes(zeek_tsv(slow_scan()))
    other = Path(__file__).parents[1] / "models/format1/linear.redan"
    for line, cause in (
        ("watch scan.redan apps.csv --out new.jsonl", "not a connection log"),
        ("watch scan.redan apps.csv --out alerts.jsonl", "it exists"),
        ("watch scan.redan apps.csv --follow --out alerts.jsonl", "it exists"),
        ("scan train --out alerts.jsonl", "it exists"),
        ("watch scan.redan apps.csv --out apps.csv", "also uses that file"),
        (f"watch {other} conn.log", "of the model's columns"),
        ("predict scan.redan apps.csv --out scores.csv", "redan watch"),
        ("scan train --model xgbost --out x.redan", "Did you mean 'xgboost'"),
    ):
        status, said = run(f"redan {line}")
        assert (status, cause in said) == (2, True), said
    assert Path("alerts.jsonl").read_text() == "kept"


def test_a_log_that_teaches_the_wrong_thing_leaves_the_default(run, monkeypatch):
    monkeypatch.setattr("redan.scan.training.simulate", lambda **_: corpus())
    records = corpus().records
    # Only the latest probes are labelled so. The earlier "scans" are ordinary connections.
    is_scan = np.zeros(len(records), bool)
    is_scan[np.flatnonzero(records["label"] == 1)[-300:]] = True
    is_scan[np.flatnonzero(records["label"] == 0)[:900]] = True
    frame = zeek_frame(records).with_columns(label=pl.Series(np.where(is_scan, "scan", "benign")))
    Path("conn.log").write_bytes(zeek_tsv(None, frame=frame))
    status, said = run("redan scan train conn.log --out scan.redan --jobs 1")
    assert (status, "The default, from simulated traffic, is kept" in said) == (0, True)
    assert "in the log's own latest scans" in said
    assert redan.load("scan.redan").recipe["data"] == "simulated traffic"
