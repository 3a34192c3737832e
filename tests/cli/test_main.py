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


@pytest.mark.parametrize("line", ["redan --help", "redan scan --help", "redan protect --help"])
def test_help_cuts_no_summary_short_and_doubles_no_mark(run, monkeypatch, line):
    monkeypatch.setenv("COLUMNS", "80")
    usage, _, rest = run(line)[1].partition("\n")
    assert "[[" not in usage and "...\n" not in rest


def test_the_shell_completes_commands_and_options(run, monkeypatch):
    monkeypatch.setenv("_REDAN_COMPLETE", "complete_bash")
    for typed, expected in (("redan scan h", "harden"), ("redan audit --bu", "--budget")):
        monkeypatch.setenv("COMP_WORDS", typed)
        monkeypatch.setenv("COMP_CWORD", "2")
        assert run("redan") == (0, f"{expected}\n")
