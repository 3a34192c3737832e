from collections import Counter

import numpy as np
import pytest
from support.scan_detectors import slow_scan

from redan.scan import traffic
from redan.scan.detection.memory import FailureMemory
from redan.scan.detection.verdicts import AlarmLimits, Reason
from redan.scan.probes import SCANNER, TARGET, Port, Probe, connection, probe
from redan.scan.records import ConnState, history_bits, in_order
from redan.scan.traffic import START

EXACT = AlarmLimits(jitter=0, daily=0)


def judged(records, limits=EXACT, score=0.0, secret=0):
    return FailureMemory(limits, 0.5, secret).judge(records, np.full(len(records), score))


def first_alarm(records, **options):
    verdicts = judged(records, **options)
    at = np.flatnonzero(verdicts["alarm"])[0]
    return at + 1, Reason(verdicts["reason"][at])


@pytest.mark.parametrize("seed", range(3))
def test_tallies_match_a_plain_count(seed):
    """With no time passing nothing leaks, and the three tallies are plain counts and walks."""
    rng, count = np.random.default_rng(seed), 1500
    ends = {
        name: rng.integers(1, most, count) for name, most in (("source", 25), ("target", 9), ("port", 12))
    }
    records, good = probe(Probe.SYN, Port.CLOSED, ts=np.full(count, START), **ends), rng.random(count) < 0.4
    records[good] = connection(ts=np.full(count, START), **ends)[good]
    limits, seen, weights, over, expected = (4.5, 9.5, 3.5), set(), Counter(), set(), []
    for source, target, port, success in zip(*ends.values(), good, strict=True):
        keys = [("host", source, target), ("any", source), ("port", source, port)]
        first = (source, target, port) not in seen
        seen.add((source, target, port))
        for key, limit in zip(keys, limits, strict=True):
            if first and key not in over:
                weights[key] = max(weights[key] + (-(key[0] != "host") if success else 1), 0)
                over |= {key} if weights[key] > limit else set()
        expected.append(first and not success and not over.isdisjoint(keys))
    assert 50 < sum(expected) < 600
    only_three = AlarmLimits(*limits, target=0, jitter=0, subnet=0, daily=0)
    assert judged(records, only_three)["alarm"].tolist() == expected


@pytest.mark.parametrize("kind", list(Probe), ids=lambda kind: kind.name)
def test_neither_delay_nor_cover_hides_a_scan(kind):
    scan = slow_scan(kind=kind)
    cover = connection(ts=START + np.arange(1800), port=443, target=TARGET + np.arange(1800))
    mixed = in_order(scan, cover)
    assert first_alarm(scan) == (11, Reason.PORTS)
    assert mixed[first_alarm(mixed)[0] - 1]["ts"] == scan["ts"][10]


def test_a_cheap_first_contact_does_not_excuse_the_probe_after_it():
    acks = slow_scan(kind=Probe.NULL, target=TARGET + np.arange(30), port=22, start=START - 1)
    acks["history"] = history_bits("Ar")
    assert not judged(acks)["alarm"].any()
    assert first_alarm(in_order(acks, slow_scan(target=acks["target"], port=22))) == (26, Reason.SWEEP)


def test_the_classifier_halves_the_probes_needed():
    assert first_alarm(slow_scan(), score=1.0) == (6, Reason.PORTS)
    assert first_alarm(slow_scan(target=TARGET + np.arange(30))) == (25, Reason.WALK)


def test_cover_does_not_hide_a_scan_that_is_spread_over_a_subnet():
    scan = slow_scan(200, 1, target=TARGET + np.arange(200))
    cover = connection(ts=START + np.arange(800) / 4, port=443, target=SCANNER + 2**16 + np.arange(800))
    mixed = in_order(scan, cover)
    count, reason = first_alarm(mixed)
    assert (mixed[count - 1]["ts"], reason) == (scan["ts"][32], Reason.SUBNET)
    assert not judged(mixed, AlarmLimits(subnet=0))["alarm"].any()


def test_sources_that_share_a_target_are_caught_sooner():
    assert first_alarm(slow_scan(200, 1, source=SCANNER + np.arange(200) % 8)) == (41, Reason.TARGET)


def test_limits_are_keyed_and_never_above_the_stated_ones():
    counts = [
        first_alarm(slow_scan(), limits=AlarmLimits(daily=0), secret=secret)[0] for secret in [*range(30), 0]
    ]
    assert set(counts) == {9, 10, 11}
    assert counts[0] == counts[-1]


def test_one_scan_is_opened_once_and_then_forgotten():
    stray = slow_scan(1, start=START + 100_000, port=9999)
    verdicts = judged(in_order(slow_scan(1000), stray, slow_scan(start=START + 110_000)))
    assert np.flatnonzero(verdicts["first"]).tolist() == [10, 1011]


def test_hard_benign_traffic_passes():
    records = traffic.benign_records(24, seed=5)
    assert (records["resp_bytes"] == 0).mean() > 0.05
    assert not judged(records, AlarmLimits(), score=0.3)["alarm"].any()


def test_a_flood_does_not_flush_a_scanner():
    number = np.arange(60_000)
    flood = probe(Probe.SYN, Port.FILTERED, ts=START + 1.5 + number / 100, port=80, source=1 + number)
    records = in_order(flood, slow_scan(2, 1, port=np.array([100, 101])), slow_scan(18, 30, start=START + 60))
    kept = FailureMemory(EXACT, 0.5, 0, max_buckets=64)
    opening = records[kept.judge(records, np.zeros(len(records)))["first"]]
    assert opening[["source", "port"]].tolist() == [(SCANNER, 9)], "all 11 failures count, and make one alert"
    assert [len(table) for table in kept._tables] == [64, 64]


@pytest.mark.parametrize("hours", [0.5, 1.01, 2, 7, 25])
def test_a_poll_of_closed_ports_never_adds_up(hours):
    rounds = [slow_scan(3, 1, start=START + 3600 * hours * number) for number in range(60)]
    verdicts = judged(in_order(*rounds), AlarmLimits(), score=1.0)
    assert not verdicts["alarm"].any()
    assert verdicts["failures"].max() == 3


def test_a_scan_that_is_repeated_hours_later_is_found_again():
    assert judged(in_order(slow_scan(), slow_scan(start=START + 10_000)))["first"].sum() == 2


def test_ten_ports_are_found_however_slowly_unless_a_day_lies_between():
    assert first_alarm(slow_scan(delay=80_000), limits=AlarmLimits()) == (10, Reason.PORTS)
    assert not judged(slow_scan(delay=90_000), AlarmLimits())["alarm"].any()


@pytest.mark.parametrize(
    ("state", "history", "packets"), [("SH", "SADF", 9), ("S0", "SA", 2), ("OTH", "", 0)]
)
def test_browsing_of_which_the_sensor_sees_one_side_or_none_passes(state, history, packets):
    records = connection(ts=START + np.arange(200), port=443, target=TARGET + 256 * np.arange(200))
    records["state"], records["history"] = ConnState[state], history_bits(history)
    records["orig_pkts"], records["resp_pkts"], records["resp_bytes"] = packets, 0, 0
    assert not judged(records, AlarmLimits(), score=1.0)["alarm"].any()


def test_an_ack_after_each_syn_does_not_hide_a_scan_of_a_host_or_a_subnet():
    for scan in (slow_scan(99, 1), slow_scan(99, 1, port=22, target=TARGET + np.arange(99))):
        scan["state"], scan["history"], scan["resp_pkts"] = ConnState.S0, history_bits("SA"), 0
        assert judged(scan)["alarm"].any()


def unanswered(records, rows):
    """The records, of which the sensor saw only a SYN and an ACK in these `rows`."""
    for name, value in (("state", ConnState.S0), ("history", history_bits("SA")), ("resp_pkts", 0)):
        records[name][rows] = value
    return records


@pytest.mark.parametrize("port", [22, 443])
def test_an_ack_after_each_syn_does_not_hide_a_sparse_sweep_that_finds_a_host(port):
    sweep = connection(ts=START + np.arange(200), port=port, target=TARGET + 256 * np.arange(200))
    # Four one-sided connections after the answer weigh as one failure.
    assert first_alarm(unanswered(sweep, np.arange(200) != 10)) == (11 + 4 * 12 + 1, Reason.SWEEP)


def test_a_client_passes_if_the_sensor_misses_half_its_replies_or_those_of_other_networks():
    visits = {"ts": START + np.arange(2000), "port": 443}
    near, far = (connection(**visits, target=TARGET + step * np.arange(2000)) for step in (32, 2**16))
    near["source"] += 2**24
    assert not judged(unanswered(near, np.random.default_rng(0).random(2000) < 0.5))["alarm"].any()
    assert not judged(unanswered(far, np.arange(2000) % 100 > 0))["alarm"].any()


def test_browsing_a_content_network_is_no_sweep():
    hosts = {"ts": START + np.arange(200), "port": 443, "target": TARGET + np.arange(200)}
    assert not judged(connection(**hosts))["alarm"].any()
    assert first_alarm(connection(**hosts, source=TARGET + 300))[1] == Reason.ANSWERED


def test_the_clients_of_one_ipv6_network_are_no_scanner():
    records = slow_scan(600, 1, source=1 + np.arange(600) // 3, port=8000 + np.arange(600) % 3)
    records["source_high"] = 1
    assert not judged(records, AlarmLimits(), score=1.0)["alarm"].any()
    records["source"], records["target"] = 1 + np.arange(600), TARGET + np.arange(600)
    records["port"] = 22
    assert first_alarm(records) == (13, Reason.SWEEP)
