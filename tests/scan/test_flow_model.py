"""A flow model on a log flags what `redan.predict` flags."""

from threading import Event

import numpy as np
import polars as pl
import pytest
from sklearn.tree import DecisionTreeClassifier
from support.connection_logs import zeek_frame, zeek_json, zeek_tsv
from support.scan_detectors import small
from support.scikit_checks import require_polars_names
from xgboost import XGBClassifier

import redan
from redan import InputError
from redan.scan import traffic
from redan.scan.records import address, in_order

RECORDS = in_order(traffic.benign_records(0.2, 6), traffic.plain_scans(6, hours=0.2))[:1500]
# One source to a flow, so that each flagged flow is an alert.
RECORDS["source"] = address("10.1.0.0") + np.arange(len(RECORDS))
FRAME = zeek_frame(RECORDS)
NUMBERS = FRAME.select("duration", "orig_bytes", "orig_pkts", "resp_pkts", "id.resp_p").cast(pl.Float64)


def own_model(folder):
    labelled = FRAME.with_columns(label=pl.Series(np.where(RECORDS["label"], "malicious", "benign")))
    (folder / "train.log").write_bytes(zeek_tsv(None, frame=labelled))
    redan.train(folder / "train.log", out=folder / "model.redan", jobs=1)
    return folder / "model.redan"


def booster_file(folder):
    XGBClassifier(n_estimators=5, n_jobs=1).fit(NUMBERS, RECORDS["label"]).save_model(folder / "model.json")
    return folder / "model.json"


def fitted_tree(_):
    require_polars_names()
    return DecisionTreeClassifier(max_depth=4, random_state=0).fit(NUMBERS.fill_null(0), RECORDS["label"])


@pytest.mark.parametrize("write", [zeek_tsv, zeek_json])
@pytest.mark.parametrize("make", [own_model, booster_file, fitted_tree])
def test_it_flags_the_flows_that_predict_flags_in_batches_of_any_size(tmp_path, make, write):
    model, logs = make(tmp_path), tmp_path / "logs"
    options = {"zeros": "value", "unset": "missing"} if make is booster_file else {"unset": "zero"}
    logs.mkdir()
    for number, part in enumerate(np.split(RECORDS, [1, 3, 40])):
        (logs / f"conn.{number}.log").write_bytes(write(part))
    (tmp_path / "whole.log").write_bytes(zeek_tsv(RECORDS))
    rows = redan.predict(model, tmp_path / "whole.log", **options).rows
    flagged = rows["flagged"].to_numpy() == 1
    assert 100 < flagged.sum() < len(RECORDS) - 100
    alerts = redan.watch(model, logs, settings={"updates": False}, **options).alerts
    expected = dict(zip(FRAME["id.orig_h"].filter(flagged), rows["score"].filter(flagged), strict=True))
    assert {alert["source"]: alert["evidence"]["score"] for alert in alerts} == pytest.approx(
        expected, abs=1e-5
    )


def test_a_followed_source_gets_one_alert_and_an_update(tmp_path):
    (tmp_path / "conn.log").write_bytes(zeek_tsv(traffic.scan("syn", 50)))
    stop = Event()
    stop.set()
    alert, update = redan.watch(own_model(tmp_path), tmp_path / "conn.log", follow=True, stop=stop).alerts
    assert (alert["reason"], alert["source"], update["id"]) == ("model", "240.0.0.1", alert["id"])
    assert update["extent"]["connections"] > 40


def test_models_and_options_that_do_not_fit_are_refused(tmp_path):
    (tmp_path / "conn.log").write_bytes(zeek_tsv(RECORDS))
    unnamed = DecisionTreeClassifier().fit(NUMBERS.to_numpy(), RECORDS["label"])
    with pytest.raises(InputError, match="does not name its inputs"):
        redan.watch(unnamed, tmp_path / "conn.log")
    with pytest.raises(InputError, match="do not apply to a scan detector"):
        redan.watch(small(), tmp_path / "conn.log", threshold=0.9)
