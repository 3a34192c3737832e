"""A stored result is checked against its type when it is read, and only that check reports damage."""

import json
import re
import shutil
from pathlib import Path
from pkgutil import resolve_name

import pytest
from support.adv_bot_flows import binetflow
from support.small_audits import audit

import redan
from redan import api
from redan.api.reports import VIEWS
from redan.report.folder import validate_record
from redan.report.records import AuditRecord

PINNED = Path(__file__).parents[1] / "pinned"
# A folder of each kind, and the path to one of its numbers.
STORED = {
    "audit": ("expected/audit-flows", "summary.freezing.trials.0.proven"),
    "bitflip": ("expected/bitflip", "steps.0.bit"),
    "comparison": ("expected/compare", "runs.1.proven"),
    "hardening": ("expected/harden", "after.far.proven.0"),
    "scan-audit": ("expected/scan-audit", "attacks.0.resolved"),
    "scan-hardening": ("stored/scan-hardening", "variants.0.false_alarms"),
    "scan-lab": ("stored/scan-lab", "nmap.0.alerts"),
}


@pytest.fixture
def stored_audit(tmp_path):
    return shutil.copytree(PINNED / STORED["audit"][0], tmp_path / "audit")


def change(folder, key, value):
    record = parent = json.loads((folder / "result.json").read_text())
    *steps, last = (int(step) if step.isdigit() else step for step in key.split("."))
    for step in steps:
        parent = parent[step]
    parent[last] = value
    (folder / "result.json").write_text(json.dumps(record))


@pytest.mark.parametrize("kind", VIEWS)
def test_a_wrong_value_is_damage_that_names_its_key(kind, tmp_path):
    source, key = STORED[kind]
    folder = shutil.copytree(PINNED / source, tmp_path / "stored")
    change(folder, key, "3")
    with pytest.raises(redan.InputError, match=rf"result\.json is damaged \({key}: "):
        api.report(folder)


@pytest.mark.parametrize("kind", VIEWS)
@pytest.mark.parametrize("bug", [KeyError, TypeError, ValueError, OSError])
def test_a_bug_in_a_view_is_not_damage(kind, bug, monkeypatch):
    def broken(*_):
        raise bug("a bug in the view")

    module, name = VIEWS[kind].document.split(":")
    monkeypatch.setattr(resolve_name(module), name, broken)
    with pytest.raises(bug, match="a bug in the view") as raised:
        api.report(PINNED / STORED[kind][0], rebuild=False)
    assert not isinstance(raised.value, redan.InputError)


@pytest.mark.parametrize(
    "reader",
    [api.report, api.evasions_csv, redan.Result.load, lambda run: redan.compare({"a": run, "b": run})],
)
def test_every_reader_of_an_audit_checks_it(reader, stored_audit):
    change(stored_audit, "curve", [])
    with pytest.raises(redan.InputError, match=r"damaged \(curve: "):
        reader(stored_audit)


@pytest.mark.parametrize("reader", [api.report, redan.Result.load])
def test_a_damaged_row_names_its_key(reader, stored_audit):
    rows = stored_audit / "rows.jsonl"
    rows.write_text(rows.read_text().replace('"edits"', '"edit"', 1))
    with pytest.raises(redan.InputError, match=r"rows\.jsonl is damaged \((0\.)?edits: "):
        reader(stored_audit)


@pytest.mark.parametrize(
    "content", [b"", b"[]", b"{}", b'{"format": 1}', b"\xff{", b"[" * 10**5, b"1" * 5000], ids=range(7)
)
def test_a_file_that_is_no_record_is_damage(content, tmp_path):
    (tmp_path / "result.json").write_bytes(content)
    with pytest.raises(redan.InputError, match="damaged"):
        api.report(tmp_path)


def test_a_record_opens_whole_with_unknown_keys_and_undecodable_names(stored_audit):
    change(stored_audit, "summary.from_a_later_release", [1])
    change(stored_audit, "data.source", "caf\udce9.csv")
    stored = json.loads((stored_audit / "result.json").read_text())
    stored["inputs"]["rules"] = "flows.toml"
    assert redan.Result.load(stored_audit).record == stored


@pytest.mark.parametrize(
    ("title", "given"),
    [
        ("no rules (any feature, either way, at price 1)", None),
        ("the argus preset", "argus"),
        ("the rules", "RULES"),
        ("-flows.toml", "./-flows.toml"),
    ],
)
def test_an_earlier_result_gets_its_rules_argument_from_their_title(title, given, stored_audit):
    change(stored_audit, "rules.source", title)
    assert redan.Result.load(stored_audit).record["inputs"]["rules"] == given


@pytest.mark.parametrize(
    ("rules", "given"),
    [(None, None), ("add-only", "add-only"), ({"default": "both"}, "RULES"), ("the rules", "the rules")],
)
def test_an_audit_records_its_rules_argument(rules, given, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("the rules").write_text('default = "both"')
    audit(rules=rules, out="run")
    assert redan.Result.load("run").record["inputs"]["rules"] == given


def test_the_default_preset_of_a_flow_log_is_recorded(tmp_path):
    binetflow(tmp_path / "flows.binetflow", capture=1, seed=0)
    model = api.train(tmp_path / "flows.binetflow", model="linear", jobs=1).model
    record = redan.audit(model, tmp_path / "flows.binetflow", budget=1, limit=1, jobs=1).record
    assert record["rules"]["source"] == "the argus preset"
    assert record["inputs"]["rules"] == "argus"


@pytest.mark.parametrize(
    "options",
    [{}, {"fpr": 0.1, "require": 0.1, "limit": 9}, {"access": "labels", "queries": 5, "fingerprint": True}],
)
def test_a_new_audit_has_its_type_and_no_other_keys(options, tmp_path):
    record = audit(out=tmp_path, **options).record
    assert validate_record(record, AuditRecord, tmp_path) is record
    assert record.keys() <= AuditRecord.__annotations__.keys()


def test_a_report_is_rebuilt_only_if_asked(stored_audit):
    (saved,) = api.report(stored_audit, rebuild=False)
    assert not saved.page.exists()
    api.report(stored_audit)
    assert saved.page.exists()


@pytest.mark.parametrize("name", ["audit-flows", "audit-labels", "bitflip", "compare", "scan-audit"])
def test_the_terminal_shows_a_stored_result_as_its_command_did(name):
    (saved,) = api.report(PINNED / "expected" / name, rebuild=False)
    printed = (PINNED / "expected" / name / "terminal.txt").read_text("utf-8")
    findings = [line for line in printed.splitlines() if not line.endswith(("...", "report.html"))]
    # Words may be added, so each of the old ones is sought after the one before.
    words = iter(re.findall(r"\w+", repr(saved)))
    assert all(word in words for word in re.findall(r"\w+", " ".join(findings)))
