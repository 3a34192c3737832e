import io
import sys
import tomllib

import polars as pl
import pytest


@pytest.mark.parametrize(
    ("failure", "expected"), [(KeyError("slip"), 70), (MemoryError(), 2), (KeyboardInterrupt(), 130)]
)
def test_no_failure_takes_the_status_of_an_unmet_requirement(run, monkeypatch, failure, expected):
    def fail(*_, **__):
        raise failure

    monkeypatch.setattr("redan.api.audit", fail)
    status, said = run("redan audit m.redan apps.csv --require 0.5")
    assert status == expected and ("Traceback" in said) == (expected == 70)


def test_redirected_rules_are_utf8_in_any_locale(run, monkeypatch):
    pl.DataFrame({"é権限": [0, 1]}).write_csv("apps.csv")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stdout := io.TextIOWrapper(io.BytesIO(), "cp1252"))
        assert run("redan rules apps.csv")[0] == 0
    stdout.flush()
    assert tomllib.loads(stdout.buffer.getvalue().decode())["features"][0]["names"] == ["é権限"]
