"""A served model's verdicts are its library's, and `redan predict`'s."""

import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from support.captures import TCP, UDP, Connection, Segment
from support.sensor_logs import suricata
from support.serving import served

from redan.core.errors import InputError, IntegrityError
from redan.data import read_table
from redan.data.flows import zeek
from redan.models.detector import Options
from redan.models.forms import Layer, Linear, Lowered, Pool
from redan.models.inputs import open_inputs
from redan.models.load import as_detector
from redan.models.saved import Model
from redan.service.fast_path import verified_form
from redan.service.refusal import Refusal
from redan.service.served_model import ServedModel
from redan.service.settings import ServiceSettings

xgboost = pytest.importorskip("xgboost")
rng = np.random.default_rng(0)
BITS = (rng.random((300, 20)) < 0.3).astype(float)
Y = (BITS[:, :5].sum(axis=1) + rng.random(300) > 2).astype(int)
FLOWS = pd.DataFrame(
    {
        "size": rng.integers(0, 5000, 300) * 1.0,
        "syn": BITS[:, 0],
        "proto": rng.choice(["tcp", "udp", "gre"], 300),
    }
)
BAD = (((FLOWS["size"] > 2500) ^ (FLOWS["proto"] == "udp")) | (FLOWS["syn"] == 1)).astype(int)


def verdicts(path, rows, **settings):
    model = ServedModel(ServiceSettings(model=path, guard=None, **settings), b"")
    answer = model.answer(model.reader.read(json.dumps({"rows": rows}).encode(), Counter()).rows, "")
    assert not answer.unscored.any()
    return answer.flagged.tolist()


def boosted(path, X, y, **settings):
    model = xgboost.XGBClassifier(n_estimators=20, n_jobs=1, **settings).fit(X, y)
    model.save_model(path)
    return model


def listed(X):
    return [{f"f{j}": row[j] for j in np.flatnonzero(row)} for row in X]


@pytest.mark.parametrize("kind", ["dense", "sparse", "wide"])
def test_unnamed_columns_and_thresholds_that_rows_lie_on(tmp_path, kind):
    X = np.hstack([BITS, np.zeros((300, 2000 * (kind == "wide")))])
    given = X if kind == "dense" else sparse.csr_matrix(X)
    scores = boosted(tmp_path / "m.json", given, Y).predict_proba(given)[:, 1].astype(float)
    assert verdicts(tmp_path / "m.json", listed(X)) == (scores > 0.5).tolist()
    for threshold in (*scores[:3], *np.nextafter(scores[:3], 0)):
        assert (
            verdicts(tmp_path / "m.json", listed(X), options=Options(threshold=threshold))
            == (scores > threshold).tolist()
        )


def test_a_form_is_used_only_if_it_agrees_with_its_library(tmp_path):
    boosted(tmp_path / "m.json", BITS, Y)
    detector = as_detector(tmp_path / "m.json")
    lowered = verified_form(detector, BITS)
    wrong = replace(lowered, form=replace(lowered.form, bias=lowered.form.bias + 0.01))
    assert verified_form(replace(detector, lower=lambda: wrong), BITS) is None


def test_a_number_may_be_missing_but_not_left_out(tmp_path):
    frame = FLOWS[["size", "syn"]]
    model = boosted(tmp_path / "m.json", frame, BAD)
    expected = (
        model.predict(pd.DataFrame({"size": [np.nan, 4000.0], "syn": [0.0, 0.0]})).astype(bool).tolist()
    )
    assert verdicts(tmp_path / "m.json", [{"size": None}, {"size": 4000}]) == expected
    with pytest.raises(Refusal, match="Row 0 lacks 'size'"):
        verdicts(tmp_path / "m.json", [{"syn": 1}])
    with pytest.raises(Refusal, match="true for 'size'"):
        verdicts(tmp_path / "m.json", [{"size": True}])


def test_data_of_zeros_and_ones_rules_out_other_numbers(tmp_path):
    frame = pd.DataFrame(BITS, columns=[f'say "{j}"' for j in range(20)])
    model = boosted(path := tmp_path / "m.json", frame, Y)
    frame.to_csv(data := tmp_path / "rows.csv", index=False)
    rows = [*frame.to_dict("records"), {'say "0"': None, 'say "1"': True}]
    assert verdicts(path, rows, data=data)[:-1] == model.predict(frame).astype(bool).tolist()
    for value in (2, 1.01, -1, "Infinity"):
        with pytest.raises(Refusal, match="Give 0 or 1"):
            verdicts(path, [{'say "0"': value}], data=data)


def test_a_pipeline_takes_text_columns(tmp_path):
    import skops.io
    from sklearn.compose import make_column_transformer
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder
    from sklearn.tree import DecisionTreeClassifier

    columns = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ["proto"]), remainder="passthrough"
    )
    model = make_pipeline(columns, DecisionTreeClassifier(random_state=0)).fit(FLOWS, BAD)
    skops.io.dump(model, tmp_path / "m.skops")
    rows = FLOWS.replace({"proto": {"gre": "unseen"}})
    assert (
        verdicts(tmp_path / "m.skops", rows.to_dict("records")) == model.predict(rows).astype(bool).tolist()
    )


def test_data_supplies_the_categories_that_a_file_lacks(tmp_path):
    catboost = pytest.importorskip("catboost")
    settings = {"iterations": 10, "verbose": False, "allow_writing_files": False, "thread_count": 1}
    model = catboost.CatBoostClassifier(cat_features=["proto"], **settings).fit(FLOWS, BAD)
    model.save_model(str(path := tmp_path / "m.cbm"))
    seen = FLOWS[FLOWS["proto"] != "gre"]
    seen.to_csv(data := tmp_path / "rows.csv", index=False)
    assert verdicts(path, seen.to_dict("records"), data=data) == model.predict(seen).astype(bool).tolist()
    with pytest.raises(Refusal, match="'gre' for 'proto'"):
        verdicts(path, [{"size": 1, "proto": "gre"}], data=data)


@pytest.mark.parametrize(("layout", "unset"), [("argus", None), ("zeek", "zero"), ("zeek", "missing")])
def test_a_raw_flow_record_is_read_as_in_a_file(tmp_path, layout, unset):
    counts = rng.integers(0, 4, (300, 4)) * 100.0
    if layout == "argus":
        records = pd.DataFrame(
            np.add(counts, [0, 1, 300, 0]), columns=["Dur", "TotPkts", "TotBytes", "SrcBytes"]
        )
        records = records.assign(Proto="tcp", SrcAddr="192.0.2.1")
    else:
        records = pd.DataFrame(counts, columns=["orig_pkts", "resp_pkts", "orig_ip_bytes", "resp_ip_bytes"])
        records = records.assign(
            duration=np.where(Y, np.nan, 2), proto=FLOWS["proto"], conn_state="SF", uid="C1"
        )
    records.to_csv(tmp_path / "flows.csv", index=False)
    table = read_table([tmp_path / "flows.csv"], need_labels=False)
    assert table.layout == layout
    training = zeek.with_unset_as_missing(table) if unset == "missing" else table
    boosted(path := tmp_path / "m.json", pd.DataFrame(training.X, columns=table.names), Y)
    bound = open_inputs(path, table, options := Options(zeros="value", unset=unset))
    expected = (bound.detector.score(bound.table.X) > 0.5).tolist()
    assert verdicts(path, json.loads(records.to_json(orient="records")), options=options) == expected
    assert 0 < sum(expected) < 300
    if unset == "zero":
        with pytest.raises(InputError, match="--unset missing or --unset zero"):
            verdicts(path, [], options=Options(zeros="value"))


def test_a_bare_pool_draws_for_each_query_and_a_guarded_one_does_not(tmp_path):
    members = tuple(Linear(Layer(np.array([[weight], [0.0]]), np.zeros(1))) for weight in (1.0, -1.0))
    pool = Pool(members, np.zeros(2), np.ones(2, np.int64), "draw")
    Model(Lowered(pool), None, 0.5, "Two").save(tmp_path / "m.redan")
    assert set(verdicts(tmp_path / "m.redan", [{"f0": 1}] * 100)) == {False, True}
    with served(tmp_path / "m.redan") as client:
        assert len(set(client.flagged(*[{"f0": 1}] * 100))) == 1


def test_a_worker_will_not_serve_a_file_that_has_changed(model):
    with pytest.raises(InputError, match="has changed"):
        ServedModel(ServiceSettings(model=model), b"", digest="0" * 64)


def test_a_library_that_has_changed_in_memory_is_noticed(tmp_path, monkeypatch):
    boosted(tmp_path / "m.json", BITS, Y)
    served_model, predict = (
        ServedModel(ServiceSettings(model=tmp_path / "m.json", guard=None), b""),
        xgboost.Booster.inplace_predict,
    )
    assert served_model.check() == 0
    monkeypatch.setattr(xgboost.Booster, "inplace_predict", lambda *a, **k: predict(*a, **k) * 0.99)
    with pytest.raises(IntegrityError):
        served_model.check()


def test_a_raw_suricata_event_is_read_as_in_a_file(tmp_path):
    packets = ([Segment(0, True, int(size), "S")] for size in rng.integers(900, size=300))
    flows = [Connection(each, 2000, proto=UDP if bad else TCP) for each, bad in zip(packets, Y, strict=True)]
    (tmp_path / "eve.json").write_bytes(text := suricata(flows))
    table = read_table([tmp_path / "eve.json"], need_labels=False)
    names = ["flow.pkts_toserver", "flow.bytes_toserver", "tcp.tcp_flags_ts=", "tcp.tcp_flags_ts=02"]
    boosted(tmp_path / "m.json", pd.DataFrame(table.X, columns=table.names)[names], Y)
    events = [event for event in map(json.loads, text.splitlines()) if event["event_type"] == "flow"]
    assert verdicts(tmp_path / "m.json", events, options=Options(zeros="value")) == (Y == 1).tolist()
