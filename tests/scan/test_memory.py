from collections import Counter

import numpy as np
import pytest
from support.scan_detectors import slow_scan

from redan.scan import traffic
from redan.scan.detection.memory import AlarmLimits, FailureMemory, Reason
from redan.scan.probes import SCANNER, TARGET, Port, Probe, connection, probe
from redan.scan.records import history_bits, in_order
from redan.scan.traffic import START

EXACT = AlarmLimits(jitter=0)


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
    assert judged(records, AlarmLimits(*limits, target=0, jitter=0, subnet=0))["alarm"].tolist() == expected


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
    cover = connection(ts=START + np.arange(800) / 4, port=443, target=SCANNER + np.arange(800))
    mixed = in_order(scan, cover)
    count, reason = first_alarm(mixed)
    assert (mixed[count - 1]["ts"], reason) == (scan["ts"][32], Reason.SUBNET)
    assert not judged(mixed, AlarmLimits(subnet=0))["alarm"].any()


def test_sources_that_share_a_target_are_caught_sooner():
    assert first_alarm(slow_scan(200, 1, source=SCANNER + np.arange(200) % 8)) == (41, Reason.TARGET)


def test_limits_are_keyed_and_never_above_the_stated_ones():
    counts = [first_alarm(slow_scan(), limits=AlarmLimits(), secret=secret)[0] for secret in [*range(30), 0]]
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
