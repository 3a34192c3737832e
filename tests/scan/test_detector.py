from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from support.connection_logs import is_unsolicited, zeek_frame, zeek_tsv
from support.scan_detectors import corpus, little_work, slow_scan, small

import redan
from redan import InputError
from redan.core import container
from redan.models.forms import Dense, Layer
from redan.scan import traffic, training
from redan.scan.detection.classifier import Classifier
from redan.scan.detector import open_detector
from redan.scan.features import features
from redan.scan.logs import read_log
from redan.scan.probes import SCANNER, connection
from redan.scan.records import address, in_order


@pytest.mark.parametrize("kind", ["trees", "xgboost", "mlp", "cnn"])
def test_each_kind_learns_and_survives_its_file(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("redan.scan.training.learners._MAX_EPOCHS", 3)
    detector, records = training.fit(corpus(), kind), corpus().records[:2000]
    figures = training.judge(detector, corpus())
    assert figures.held_out.f1 > 0.9
    assert figures.scans_caught >= 0.95 * figures.scans
    assert figures.false_alerts == 0
    detector.save(tmp_path / "scan.redan")
    verdicts = redan.load(tmp_path / "scan.redan").monitor().observe(records)
    assert verdicts.tobytes() == detector.monitor().observe(records).tobytes()


def test_convolutions_match_torch():
    import torch

    rng = np.random.default_rng(0)
    rows, filters = rng.normal(size=(5, 154)), (rng.normal(size=(4, 2)), rng.normal(size=(7, 3)))
    values = torch.tensor(rows)[:, None]
    for each in map(torch.tensor, filters):
        values = torch.conv1d(values, each[:-1].T.reshape(each.shape[1], -1, 3), each[-1], stride=2).relu()
    head = Dense((Layer(rng.normal(size=(values[0].numel(), 1)) / 30, np.zeros(1)),))
    expected = torch.tensor(head.margin(values.transpose(1, 2).flatten(1).numpy())).sigmoid()
    np.testing.assert_allclose(Classifier(head, None, filters).scores(rows), expected, atol=1e-6)


def test_one_record_at_a_time_is_as_all_at_once():
    records, monitor = in_order(traffic.benign_records(0.2, 3), traffic.scan("syn", 40, 1)), small().monitor()
    whole = monitor.copy().observe(records)
    assert whole["alarm"].any()
    assert b"".join(monitor.observe(record).tobytes() for record in records) == whole.tobytes()
    assert np.array_equal(monitor.features, features(records)[-1])
    monitor.reset()
    assert monitor.observe(records).tobytes() == whole.tobytes()


def test_the_split_by_time_holds_out_the_latest_records():
    records, (fitted, checked, held) = corpus().records, corpus().parts
    assert len(np.unique(np.concatenate(corpus().parts))) == len(records)
    for label in (0, 1):
        times = [records["ts"][part][records["label"][part] == label] for part in (fitted, checked, held)]
        assert times[0].max() <= times[1].min() <= times[1].max() <= times[2].min()
    assert replace(corpus(), split="random").parts[2].min() < 100


def test_extra_records_are_learnt():
    scan = connection(ts=traffic.START + 60 * np.arange(300), port=60_000)
    scan["label"] = 1
    taught = training.fit(corpus(), hardened=False, extra=scan)
    before, after = (each.monitor().observe(scan)["score"].mean() for each in (small(), taught))
    assert before < 0.5 < after


def test_an_unlabelled_log_is_the_background_but_its_scanners_are_not(tmp_path):
    (tmp_path / "conn.log").write_bytes(zeek_tsv(in_order(traffic.benign_records(1, 5), slow_scan())))
    mixed = training.from_logs(tmp_path / "conn.log")
    labels = mixed.records["label"]
    assert set(labels[mixed.records["source"] == SCANNER]) == {-1}
    assert (labels == 0).sum() == len(traffic.benign_records(1, 5)) < (labels == 1).sum()
    assert "Simulated scans are mixed in" in " ".join(mixed.notes)


@pytest.mark.parametrize(
    "change", [{"limits": {"ports": -1.0}}, {"limits": {"other": 1.0}}, {"secret": 2**70}, {"model": 1}]
)
def test_a_malformed_file_is_refused(tmp_path, change):
    path = tmp_path / "scan.redan"
    small().save(path)
    contents = container.unpack(path)
    path.write_bytes(container.pack(replace(contents, meta=contents.meta | change)))
    with pytest.raises(InputError, match="not a valid scan detector"):
        open_detector(path)


def test_few_alarms_on_real_traffic(real_data):
    records = read_log(real_data / "ctu13/capture20110816.binetflow.gz")
    records = records[(records["source"] != address("147.32.84.165")) & ~is_unsolicited(records)]
    alarmed = set(records["source"][training.fit(training.simulate()).monitor().observe(records)["alarm"]])
    assert address("84.240.221.213") in alarmed, "it tries port 139 of 128 hosts"
    assert len(alarmed) <= 10
    assert alarmed.isdisjoint(records["source"][records["label"] == 0])


@pytest.mark.parametrize("is_worse", [True, False])
def test_hardening_leaves_out_a_log_that_makes_the_detector_worse(tmp_path, monkeypatch, is_worse):
    little_work(monkeypatch)
    records = in_order(traffic.benign_records(1, 5), traffic.plain_scans(8, hours=1))
    monkeypatch.setattr(training.DetectorMetrics, "is_worse_than", lambda *_: is_worse)
    names = np.where(records["label"] == 1, "scan", "benign")
    frame = zeek_frame(records).with_columns(label=pl.Series(names))
    (tmp_path / "conn.log").write_bytes(zeek_tsv(None, frame=frame))
    result = redan.scan_harden(tmp_path / "conn.log", rounds=0, ports=30, sources=1, episodes=0, jobs=1)
    notes = " ".join(result.record["notes"])
    assert ("does worse than the default" in notes, "Labels are in" in notes) == (is_worse, not is_worse)
    assert (result.detector.recipe["data"] == "simulated traffic") == is_worse


def test_sources_that_mostly_fail_are_not_learnt_as_benign(tmp_path):
    background = slow_scan(40, source=SCANNER + np.arange(40))
    (tmp_path / "conn.log").write_bytes(zeek_tsv(in_order(traffic.benign_records(1, 5), background)))
    records = training.from_logs(tmp_path / "conn.log").records
    assert set(records["label"][np.isin(records["source"], background["source"])]) == {-1}
