import json
from pathlib import Path

from connection_logs import zeek_tsv
from scan_detectors import corpus, slow_scan, small


def test_train_then_watch(run, monkeypatch):
    monkeypatch.setattr("redan.scan.training.simulated", lambda **_: corpus())
    status, said = run("redan scan train --out scan.redan")
    assert status == 0
    assert "all traffic is simulated" in said
    Path("conn.log").write_bytes(zeek_tsv(slow_scan()))
    assert run("redan watch scan.redan conn.log --out alerts.jsonl") == (0, "1 alert in 30 connections.\n")
    assert json.loads(Path("alerts.jsonl").read_text())["source"] == "203.0.113.10"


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
