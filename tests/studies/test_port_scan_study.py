import json
from dataclasses import replace

import pytest
from scan_detectors import corpus, small

from redan.core.errors import InputError
from redan.core.progress import silent
from redan.report.markdown import markdown
from redan.scan import training
from redan.scan.scanners import attackers, learning, planner
from redan.studies import port_scan
from redan.studies.port_scan import experiments, paper


def test_the_study_fills_every_table(monkeypatch):
    plan = planner.plan
    monkeypatch.setattr(experiments, "QUICK", experiments.Size(1, 2, 2, 20, 1))
    monkeypatch.setattr(learning, "LAST_EPISODES", 2)
    monkeypatch.setattr(
        attackers, "plan", lambda detector, job, moves, seed: plan(detector, job, moves[::75])
    )
    # The kinds of classifier have tests of their own.
    plain = replace(small(), limits=None, recipe={"gains": [1.0] * 154})
    monkeypatch.setattr(training, "simulated", lambda *_: corpus())
    monkeypatch.setattr(training, "fit", lambda *_, **__: plain)
    monkeypatch.setattr(training, "false_alerts", lambda *_, **__: 0.0)
    result = json.loads(json.dumps(port_scan.run(None, True, 0, 1, silent), allow_nan=False))
    tables = result["tables"]
    assert set(tables) == set(paper.PARTS) - {"real"}
    for key, part in paper.PARTS.items():
        assert not isinstance(part.paper, dict) or set(part.paper) <= set(tables[key])
    # One seed against one detector under three names: the same moves, and the same result anywhere.
    assert {value for row in tables["agreement"].values() for (value,) in row.values()} == {100}
    assert all(len({value for (value,) in row.values()}) == 1 for row in tables["transfer"].values())
    assert "92.9 ± 2.8" in markdown(port_scan.document(result))


def test_a_folder_without_logs_is_refused_at_once(tmp_path):
    with pytest.raises(InputError, match="Leave out --data"):
        port_scan.run(tmp_path, True, 0, 1, silent)
