import json
from pathlib import Path

import numpy as np
from connection_logs import zeek_tsv
from scan_detectors import corpus, slow_scan, small

from redan.scan.records import in_order
from redan.scan.traffic import START
from redan.scan.training import Corpus


def test_train_then_watch(run, monkeypatch):
    monkeypatch.setattr("redan.scan.training.simulated", lambda **_: corpus())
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
    monkeypatch.setattr("redan.scan.training.simulated", lambda **_: Corpus(records, "a log"))
    for option, words in (("", "Its long memory still works"), ("--plain", "Do not rely")):
        assert words in run(f"redan scan train --out scan.redan {option}")[1]


def test_a_restart_adds_only_new_alerts(run, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("redan.scan.watch.Watcher.follow", lambda self, log, _: self.read(log))
    small().save("scan.redan")
    log, out = Path("conn.log"), Path("alerts.jsonl")
    out.write_text('{"cut')
    for more in ((), [slow_scan(start=START + 9000)]):
        log.write_bytes(zeek_tsv(in_order(slow_scan(), *more)))
        status, said = run("redan watch scan.redan conn.log --follow --out alerts.jsonl")
    assert (status, said) == (0, "2 alerts in 60 connections. alerts.jsonl already had 1 of them.\n")
    cut, *alerts = out.read_text().splitlines()
    assert (cut, [json.loads(line)["evidence"]["since"] - START for line in alerts]) == ('{"cut', [0, 9000])


def test_mistakes_get_one_message_and_spare_the_output(run):
    small().save("scan.redan")
    Path("alerts.jsonl").write_text("kept")
    other = Path(__file__).parents[1] / "models/format1/linear.redan"
    for line, cause in (
        ("watch scan.redan apps.csv --out alerts.jsonl", "not a connection log"),
        ("watch scan.redan apps.csv --out apps.csv", "also uses that file"),
        (f"watch {other} apps.csv", "redan scan train"),
        ("predict scan.redan apps.csv --out scores.csv", "redan watch"),
        ("scan train --model xgbost --out x.redan", "Did you mean 'xgboost'"),
    ):
        status, said = run(f"redan {line}")
        assert (status, cause in said) == (2, True), said
    assert Path("alerts.jsonl").read_text() == "kept"
