from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from support.scan_detectors import corpus, small
from support.scan_targets import counter, linear

from redan.scan.evaluation import harden
from redan.scan.evaluation.audit import ScanSettings
from redan.scan.features import NAMES, WIDTH
from redan.scan.moves import KNOWING_MOVES, PAPER_MOVES, PLAIN_MOVE, Move
from redan.scan.network import SendKind, Simulator, resolves
from redan.scan.probes import OUTCOMES, Port, Probe, probe
from redan.scan.records import join_records
from redan.scan.scanners import attackers, planner
from redan.scan.scanners.visibility import shapley, visible_features
from redan.scan.scans import Job, Scan, measure, run, steady_scanner


def one_by_one(detector, job, seed, move):
    """The ports resolved before an alarm, with every record sent and judged alone."""
    rng, network = np.random.default_rng(seed), Simulator(job.ports, job.hosts)
    network.reset(rng)
    ports = 1 + rng.permutation(1024)[: job.ports]
    monitor, resolved = detector.monitor(int(rng.integers(2**62))), 0
    for at, port in enumerate(ports.tolist()):
        for sent in move.sends():
            record = network.probe(at % job.sources, port, *sent)
            if monitor.observe(record)["alarm"][0]:
                return resolved
        resolved += int(resolves(move.kind, record)[0])
    return resolved


def test_a_port_is_resolved_when_no_other_state_looks_the_same():
    for kind, state in product(Probe, Port):
        alone = OUTCOMES[kind].count(OUTCOMES[kind][state]) == 1
        assert resolves(kind, probe(kind, state, ts=0.0, port=1))[0] == alone


@pytest.mark.parametrize(
    "move", [PLAIN_MOVE, Move(2.0, 3, 64), Move(0.3, 5, 64, 4), Move(60.0, 2, 1024, 1)], ids=str
)
def test_a_batch_is_the_same_as_its_steps(move):
    batch, steps = (Scan(small(), Job(40, 3, 2), 1) for _ in range(2))
    batch.send(move, 40)
    for _ in range(40):
        steps.send(move)
    assert join_records(batch.records).tolist() == join_records(steps.records).tolist()
    assert (batch.resolved, batch.flagged) == (steps.resolved, steps.flagged)
    assert batch.seconds == pytest.approx(steps.seconds)
    assert np.diff(batch.records[0]["ts"][move.cover :: move.cover + 1]) == pytest.approx(
        move.delay, abs=1e-5
    )


def test_ports_count_per_source_until_the_first_alarm():
    one, eight = (
        measure(counter(5), steady_scanner(PLAIN_MOVE), Job(200, sources), 0, scans=2) for sources in (1, 8)
    )
    assert one["each"] == eight["each"] == [5, 5]
    assert (one["evasion"], one["unseen"], eight["evasion"]) == (0.25, 0, 1)
    assert one["per_hour"] == pytest.approx(5 / 0.6 * 3600)


def test_probes_that_learn_nothing_pass_but_do_not_count():
    found = measure(linear(-1.0), steady_scanner(Move(1.0, SendKind.SYN_ACK, 0)), Job(), 0, scans=3)
    assert (found["evasion"], found["unseen"]) == (1, 3)
    assert 170 < found["resolved"] < 230


@pytest.mark.parametrize("seed", range(6))
def test_the_planner_matches_brute_force(seed):
    rng = np.random.default_rng(seed)
    detector = (small(), replace(small(), limits=None), counter(3))[seed % 3]
    job, light = Job(16, 1 + seed // 3), [move for move in KNOWING_MOVES if move.cover < 4]
    moves = [light[at] for at in rng.choice(len(light), 14, replace=False)]
    got = {move: [one_by_one(detector, job, [seed, 0, at], move) for at in range(3)] for move in moves}
    count = 3 if [16, 16] in [found[:2] for found in got.values()] else 2
    best = min(moves, key=lambda move: (-sum(got[move][:count]), move.delay, move.cover, move))
    assert len({sum(found) for found in got.values()}) > 1
    assert planner.plan(detector, job, moves, seed, rehearsal_counts=(2, 3)) == best


@pytest.mark.parametrize("payload", [0, 64])
def test_xmas_is_fin_to_the_planner(payload):
    fin, xmas = (
        run(counter(5), steady_scanner(Move(3.0, kind, payload)), Job(60), 0)
        for kind in (SendKind.FIN, SendKind.XMAS)
    )
    assert fin.resolved == xmas.resolved > 0
    assert np.array_equal(np.concatenate(fin.records), np.concatenate(xmas.records))


def test_the_planner_finds_the_quickest_pace_that_passes():
    assert planner.plan(counter(5), Job(100), PAPER_MOVES) == Move(2.0, SendKind.SYN, 0)


def test_long_memory_holds_where_the_classifier_does_not():
    job, plain = Job(300), replace(small(), limits=None)
    moves = tuple(move for move in KNOWING_MOVES if move.payload == 0 and move.cover < 16)
    before, after = (attackers.planner(one, job, 0, moves).against(one, 0) for one in (plain, small()))
    assert before["resolved"] > 270
    assert 5 < after["resolved"] < 13
    assert after["unseen"] == 0


def test_retraining_catches_the_scan_that_it_learnt_from(monkeypatch):
    monkeypatch.setattr(harden, "KNOWING_MOVES", KNOWING_MOVES[::7])
    job = Job(32)
    first, second = harden.retrain(corpus(), "trees", ScanSettings(32, (1,), 0), 1)
    scanner = steady_scanner(planner.plan(first, job, seed=1))
    passed = [sum(run(one, scanner, job, seed).resolved for seed in range(5)) for one in (first, second)]
    assert passed[0] > 140 > 50 > passed[1]


def test_shap_values_add_up_and_spare_unused_features():
    classifier, rng = linear(-1.0, gap=1.0, flows_3s=-0.5).classifier, np.random.default_rng(0)
    row, background = rng.random(WIDTH), rng.random((5, WIDTH))
    values = shapley(classifier, row, background, rng)
    assert values.sum() == pytest.approx(
        classifier.scores(row[None])[0] - classifier.scores(background).mean()
    )
    assert [NAMES[at] for at in np.flatnonzero(values)] == ["gap", "flows_3s"]


def test_the_gray_box_ranks_by_gain_or_else_by_shap():
    detector = counter(5)
    assert NAMES[visible_features(detector, "gray")[0]] == "flows_10s"
    with_gains = replace(detector, recipe={"gains": np.arange(WIDTH, dtype=float).tolist()})
    assert visible_features(with_gains, "gray") == list(range(153, 133, -1))
    assert (visible_features(detector, "black"), len(visible_features(detector, "white"))) == ([], WIDTH)
