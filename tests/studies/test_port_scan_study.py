import json
from dataclasses import replace

import pytest
from support.scan_detectors import small

from redan.core.errors import InputError
from redan.report.markdown import markdown
from redan.scan.scanners import attackers
from redan.studies import port_scan
from redan.studies.harness import StudySettings
from redan.studies.port_scan.experiments import PAPER, PortScanSize


def test_the_study_fills_every_table():
    # The kinds of classifier have tests of their own.
    plain = replace(small(), limits=None, recipe={"gains": [1.0] * 154})
    result = port_scan.run(
        StudySettings(),
        PortScanSize(hours=1, episodes=2, short=2, ports=20, seeds=1),
        fit=lambda *_, **__: plain,
        planner=lambda detector, job, seed, moves: attackers.planner(detector, job, seed, moves[::75]),
    )
    result = json.loads(json.dumps(result, allow_nan=False))
    tables = result["tables"]
    assert set(tables) == set(PAPER.tables) - {"real"}
    for key, table in PAPER.tables.items():
        assert set(table.reported.get("The paper", ())) <= set(tables.get(key, ()))
    # One seed against one detector under three names: the same moves, and the same result anywhere.
    assert {value for row in tables["agreement"].values() for (value,) in row.values()} == {100}
    assert all(len({value for (value,) in row.values()}) == 1 for row in tables["transfer"].values())
    assert "92.9 ± 2.8" in markdown(port_scan.document(result))


def test_a_folder_without_logs_is_refused_at_once(tmp_path):
    with pytest.raises(InputError, match="Leave out --data"):
        port_scan.run(StudySettings(tmp_path))
