import json
from dataclasses import replace
from pathlib import Path

import pytest
from support.scan_detectors import little_work, small

from redan.scan.detector import open_detector
from redan.scan.evaluation import audit
from redan.scan.scanners import attackers


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    little_work(monkeypatch)


def test_an_audit_is_saved_shown_again_and_repeated(run):
    replace(small(), limits=None).save("plain.redan")
    code, said = run(
        "redan scan audit plain.redan --ports 40 --sources 2 --agent bandit --episodes 3 --out a"
    )
    record = json.loads(Path("a/result.json").read_text())
    found = {one["attacker"]: one for one in record["attacks"]}
    assert code == 0
    assert "never raise an alarm" in said
    assert found["Plain scan"]["resolved"] < 5 < found["Knowing planner"]["resolved"] == 20
    assert found["Bandit, black box"]["training"]["curve"]
    page = Path("a/report.html").read_text()
    Path("a/report.html").unlink()
    assert run("redan report a")[0] == 0
    assert Path("a/report.html").read_text() == page
    run(" ".join([*record["command"], "--out", "b"]))
    assert json.loads(Path("b/result.json").read_text()) == record


def test_hardening_saves_the_detector_that_it_judged(run, monkeypatch):
    monkeypatch.setattr(attackers, "has_agents", lambda: False)
    code, said = run("redan scan harden --out hard.redan --report h --rounds 1 --ports 100 --sources 1")
    record = json.loads(Path("h/result.json").read_text())
    ports = {row["name"]: max(one["resolved"] for one in row["attacks"]) for row in record["variants"]}
    assert code == 0
    assert "pip install gymnasium stable-baselines3" in said
    assert ports["Hardened"] < 13 < ports["Hardened without memory per source and host"]
    assert ports["The paper's detector"] > 90
    assert audit.ScanSettings().record(open_detector("hard.redan"))["digest"] == record["digest"]
    assert "What each part buys" in run("redan report h")[1]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("audit apps.csv", "apps.csv"),
        ("audit scan.redan --agent dqm", "Did you mean 'dqn'"),
        ("audit scan.redan --visibility grey", "Did you mean 'gray'"),
        ("audit scan.redan --agent dqn --episodes 0", "--episodes 0"),
        ("audit scan.redan --weight nan", "--weight"),
        ("audit scan.redan --ports 20 --sources 21", "--sources"),
        ("harden --out hard.redan --model xgb", "xgb"),
        ("harden apps.csv --out apps.csv", "apps.csv"),
    ],
)
def test_bad_input_gets_one_message(run, line, cause):
    small().save("scan.redan")
    code, said = run(f"redan scan {line}")
    assert code == 2
    assert cause in said
    assert "Traceback" not in said
