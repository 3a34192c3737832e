"""What an analyst gets: alerts with true counts, closing updates, severities, the digest, and ECS."""

import json
from collections import Counter
from dataclasses import replace
from datetime import datetime
from ipaddress import ip_address

import numpy as np
import pytest
from support.connection_logs import zeek_tsv
from support.scan_detectors import slow_scan, small

import redan
from redan import InputError
from redan.scan import traffic, training
from redan.scan.alerting.ecs import to_ecs
from redan.scan.alerting.settings import read_settings
from redan.scan.logs import read_log
from redan.scan.probes import SCANNER, TARGET, connection
from redan.scan.records import ConnState, Proto, address, address_text, history_bits, in_order
from redan.scan.traffic import START
from redan.scan.watch import Watcher

INSIDE, ALLOWED = address("10.0.1.5"), address("10.0.1.250")
SITE = {"home": ["10.0.0.0/8"], "allow": ["10.0.1.250"]}
MIXED = in_order(
    *(slow_scan(source=SCANNER + number % 20, start=START + 5000 * number) for number in range(30)),
    slow_scan(source=INSIDE, start=START + 999),
    slow_scan(source=ALLOWED, start=START + 9999),
)


def lines(records, settings=None, pieces=1, detector=None):
    watcher = Watcher(detector or small(), None if settings is None else read_settings(settings))
    found = []
    for piece in np.array_split(records, pieces):
        found += [*watcher.feed(piece), *watcher.flush()]
    return [*found, *watcher.tracker.close()]


def test_an_alert_cites_the_sensor_s_records_and_is_closed_with_the_whole_extent(tmp_path):
    scan = slow_scan(300, 1, port=1 + np.arange(300) % 100, target=TARGET + np.arange(300) // 100)
    scan["uid"] = [f"C{number}" for number in range(300)]
    (tmp_path / "conn.log").write_bytes(zeek_tsv(scan))
    alert, update = redan.watch(small(), tmp_path / "conn.log", settings={}).alerts
    assert alert["record_ids"] == [f"C{number}" for number in range(alert["port"])]
    assert (alert["status"], update["status"], update["id"]) == ("open", "closed", alert["id"])
    counts = {"connections": 300, "hosts": 3, "ports": 100}
    assert update["extent"] == {"first": START, "last": START + 299, "complete": True} | counts
    assert (update["ts"], update["source"]) == (START + 299, alert["source"])


def test_without_settings_only_a_scan_of_several_hosts_gets_an_update():
    assert [line["status"] for line in lines(slow_scan())] == ["open"]
    six = in_order(*(slow_scan(100, 0.1, start=START + 3000 * n, target=TARGET + 256 * n) for n in range(6)))
    _, update = lines(six)
    assert update["targets"] == [f"10.0.{n}.10" for n in range(6)]


@pytest.mark.parametrize("seed", range(3))
def test_extents_match_a_plain_count_however_the_records_come(seed):
    records = traffic.plain_scans(12, hours=6, seed=seed)
    found = lines(records, {})
    assert lines(records, {}, pieces=37) == found
    updates = [line for line in found if line["status"] == "closed"]
    assert len(updates) >= 10
    for update in updates:
        own = records[records["source"] == address(update["source"])]
        own = own[(own["proto"] == Proto.TCP) | (own["resp_pkts"] == 0)]
        counts = [update["extent"][name] for name in ("connections", "hosts", "ports")]
        assert counts == [len(own), len(set(own["target"])), len(set(own["port"]))]


def test_an_extent_whose_start_was_dropped_says_so():
    flood = slow_scan(
        70_000, 0.0001, start=START + 61, source=1 + np.arange(70_000), port=80, target=TARGET + 1
    )
    _, update = lines(in_order(slow_scan(), flood), {}, pieces=40)
    assert not update["extent"]["complete"]
    assert "at least" in update["summary"]


def test_two_kinds_of_probe_on_a_port_are_one_port_in_the_summary():
    acks = slow_scan(start=START - 1)
    acks["history"] = history_bits("Ar")
    (alert,) = lines(in_order(acks, slow_scan()))
    assert f"tried {alert['port']} ports" in alert["summary"]
    assert alert["evidence"]["failures"] > alert["port"]


def test_a_scan_from_ever_new_ipv6_addresses_is_one_scan():
    scan = slow_scan(500, 0.1, source=1 + np.arange(500))
    scan["source_high"] = 0x20010DB8 << 32
    alert, update = lines(scan, {})
    assert alert["summary"].startswith("2001:db8::/64 tried")
    assert update["extent"]["ports"] == 500


def test_a_sweep_that_every_host_answers_is_found():
    alert, update = lines(
        connection(ts=START + np.arange(250), port=445, target=TARGET - 9 + np.arange(250)), {}
    )
    assert (alert["reason"], update["extent"]["hosts"]) == ("answered", 250)


def test_inside_outranks_outside_and_allowed_sources_get_no_alert():
    opened = [line for line in lines(MIXED, SITE) if line["status"] == "open"]
    assert Counter(line["severity"] for line in opened) == {"low": 30, "high": 1}
    assert len({line["id"] for line in opened}) == 31
    assert {line["severity"] for line in lines(MIXED)} == {"medium"}


def test_the_digest_lists_every_other_source():
    settings = SITE | {"digest_hours": 12}
    found = lines(MIXED, settings)
    assert lines(MIXED, settings, pieces=50) == found
    assert [line["source"] for line in found if line["status"] != "digest"] == ["10.0.1.5"] * 2
    digests = [line for line in found if line["status"] == "digest"]
    assert [line["ts"] - START for line in digests[:-1]] == [43_200, 86_400, 129_600]
    listed = {scan["source"]: scan["severity"] for line in digests for scan in line["scans"]}
    assert listed == {address_text(SCANNER + number): "low" for number in range(20)} | {"10.0.1.250": "info"}


def test_a_long_digest_comes_in_parts():
    number = np.arange(900 * 12)
    records = slow_scan(len(number), 0.01, source=SCANNER + number // 12, port=1 + number % 12)
    parts = lines(records, SITE | {"digest_hours": 24})
    assert sum(len(part["scans"]) for part in parts) == 900
    assert len({part["id"] for part in parts}) == len(parts) > 1
    assert max(len(json.dumps(to_ecs(part))) for part in parts) < 2**17


def test_the_sensitivity_moves_the_alert():
    ports = [lines(slow_scan(), {"sensitivity": level})[0]["port"] for level in (0.5, 1, 2)]
    assert ports[0] > ports[1] > ports[2]
    with pytest.raises(InputError, match="this model has none"):
        lines(slow_scan(), {"sensitivity": 2}, detector=replace(small(), limits=None))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("homes = []", "Did you mean 'home'"),
        ('home = ["10.0.0.1/8"]', "home has '10.0.0.1/8'"),
        ('allow = "10.0.0.1"', "Give a list"),
        ("sensitivity = nan", "from 0.1 to 4"),
        ("digest_hours = 6", "Set home"),
        ("home = [", "not valid TOML"),
    ],
)
def test_a_wrong_setting_is_named(tmp_path, text, cause):
    (tmp_path / "watch.toml").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_settings(tmp_path / "watch.toml")


# From the field list of ECS 9.4.0: each field's type, in a list if it is an array. A set has allowed values.
ECS_FIELDS = {
    **dict.fromkeys(["@timestamp", "event.start", "event.end"], "date"),
    **dict.fromkeys(["source.ip", "destination.ip"], "ip"),
    **dict.fromkeys(["event.severity", "destination.port"], "long"),
    **dict.fromkeys(["ecs.version", "message", "event.id", "event.action", "event.dataset"], "text"),
    **dict.fromkeys(["observer.product", "observer.type", "network.transport", "rule.name"], "text"),
    "related.ip": ["ip"],
    "event.kind": {"alert", "asset", "enrichment", "event", "metric", "state", "pipeline_error", "signal"},
    "event.category": [{"intrusion_detection", "network"}],
    # Those that the two categories expect.
    "event.type": [{"access", "allowed", "connection", "denied", "end", "info", "protocol", "start"}],
}


def fits(value, kind):
    if isinstance(kind, list):
        return isinstance(value, list) and all(fits(each, kind[0]) for each in value)
    if isinstance(kind, set):
        return value in kind
    parse = {"date": datetime.fromisoformat, "ip": ip_address}.get(kind, str)
    return type(value) is (int if kind == "long" else str) and bool(parse(value))


def test_ecs_documents_have_only_its_fields_and_types():
    seen = set()
    for line in lines(MIXED, SITE | {"digest_hours": 12}):
        document = to_ecs(line)
        assert document.pop("redan") == line
        for name, value in document.items():
            fields = (
                {f"{name}.{key}": v for key, v in value.items()} if type(value) is dict else {name: value}
            )
            assert all(fits(value, ECS_FIELDS[field]) for field, value in fields.items()), fields
            seen |= fields.keys()
    assert seen == ECS_FIELDS.keys()


def test_a_scanned_server_s_second_day(real_data):
    first, second = sorted((real_data / "server-logs").glob("conn.*"))
    records = read_log(second)
    failed = records[
        np.isin(records["state"], [ConnState.S0, ConnState.REJ]) & (records["proto"] <= Proto.UDP)
    ]
    ports = Counter(source for source, _ in set(failed[["source", "port"]].tolist()))
    scanners = {address_text(source) for source, count in ports.items() if count >= 10}
    trained = redan.scan_train(first, jobs=1)
    for detector in (trained.detector, trained.candidates[0][0], training.fit(training.simulate())):
        alerted = {alert["source"] for alert in redan.watch(detector, second).alerts}
        assert len(scanners & alerted) >= 0.95 * len(scanners) > 90
    items = redan.watch(detector, second, settings={"home": ["100.64.1.31"], "digest_hours": 6}).alerts
    assert len(items) < 20
    assert {scan["source"] for item in items for scan in item["scans"]} == alerted
