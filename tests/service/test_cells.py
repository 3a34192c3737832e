"""Which cells the service takes, and that it reads them as files and Python do. The data is synthetic."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import skops.io
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from support.serving import served

import redan
from redan.data import read_table, table_from
from redan.models.detector import Options
from redan.models.inputs import open_inputs
from redan.training.fit import fit

rng = np.random.default_rng(0)
APPS = pd.DataFrame(1 * (rng.random((300, 12)) < 0.4), columns=[f"p{j}" for j in range(12)])
Y = (APPS.iloc[:, :6].sum(axis=1) - APPS["p7"] + rng.random(300) > 2.5).to_numpy(int)
COUNTS = APPS * (1 + rng.poisson(40, APPS.shape) * (rng.random(APPS.shape) < 0.3))
FLOWS = pd.DataFrame({"size": rng.integers(2, 5000, 300) * 1.0, "proto": rng.choice(["tcp", "udp"], 300)})
BAD_FLOWS = ((FLOWS["size"] > 4000) | (FLOWS["proto"] == "udp")).to_numpy(int)
BLANK = dict.fromkeys(APPS, 0)
NOT_ZERO_OR_ONE = [1000, -1, 0.5, 1.0000001, 1e300, "2", "Infinity", "-inf"]


def trained(path, frame, y, kind, recorded=True):
    """Redan's own model. Unless `recorded`, its file does not list the 0/1 features, as in release 0.2.0."""
    model = fit(table_from(frame, y), kind)
    (model if recorded else replace(model, zero_one=None)).save(path / "m.redan")
    return path / "m.redan"


def statuses(client, name, cells, row=BLANK):
    return {client.ask(row | {name: cell}).status_code for cell in cells}


@pytest.mark.parametrize("recorded", [True, False], ids=["recorded", "0.2.0"])
@pytest.mark.parametrize("kind", ["linear", "mlp", "forest", "knn", "rbf"])
def test_redans_own_model_takes_only_what_it_was_trained_on(tmp_path, kind, recorded):
    with served(trained(tmp_path, APPS, Y, kind, recorded), guard=None) as client:
        assert statuses(client, "p7", NOT_ZERO_OR_ONE) == {422}
        assert statuses(client, "p7", [0, 1, 1.0, -0.0, True, None, "1", "?"]) == {200}
    with served(trained(tmp_path, COUNTS, Y, kind, recorded), guard=None) as client:
        assert statuses(client, "p7", [1000, 0.5]) == {200}


def test_beside_counts_a_0_1_feature_takes_any_number_that_gains_nothing(tmp_path):
    path = trained(tmp_path, APPS.assign(p11=COUNTS["p11"]), Y, "linear")
    caught = BLANK | {f"p{j}": 1 for j in range(6)}
    assert redan.load(path).predict(pd.DataFrame([caught, caught | {"p7": 1000}])).tolist() == [1, 0]
    with served(path) as client:
        assert statuses(client, "p7", [1000, 1e300], caught) == {422}
        assert statuses(client, "p0", [-1000], caught) == {422}
        assert client.flagged(BLANK | {"p7": 3}, caught | {"p0": 2}, caught | {"p11": 3}) == [
            False,
            True,
            True,
        ]


def test_data_overrules_what_the_model_shows(tmp_path):
    COUNTS.to_csv(tmp_path / "rows.csv", index=False)
    with served(trained(tmp_path, APPS, Y, "linear"), guard=None, data=tmp_path / "rows.csv") as client:
        assert statuses(client, "p7", [1000]) == {200}


def foreign(path, library, frame):
    if library == "xgboost":
        pytest.importorskip("xgboost").XGBClassifier(n_jobs=1).fit(frame, Y).save_model(path / "m.json")
        return path / "m.json"
    if library == "lightgbm":
        model = pytest.importorskip("lightgbm").LGBMClassifier(n_jobs=1, verbose=-1).fit(frame, Y)
        model.booster_.save_model(path / "m.txt")
        return path / "m.txt"
    models = {
        "forest": RandomForestClassifier(10, random_state=0),
        "neighbours": KNeighborsClassifier(),
        "linear": LogisticRegression(max_iter=1000),
    }
    skops.io.dump(models[library].fit(frame, Y), path / "m.skops")
    return path / "m.skops"


@pytest.mark.parametrize("library", ["xgboost", "lightgbm", "forest", "neighbours"])
def test_trees_and_neighbours_show_that_they_were_trained_on_0_1_features(tmp_path, library):
    settings = {"guard": None, "options": Options(zeros="value" if library == "xgboost" else None)}
    with served(foreign(tmp_path, library, APPS), **settings) as client:
        assert statuses(client, "p7", NOT_ZERO_OR_ONE) == {422}
    with served(foreign(tmp_path, library, COUNTS), **settings) as client:
        assert statuses(client, "p7", [1000]) == {200}


def test_the_operator_is_told_when_a_model_does_not_show_its_kinds(tmp_path):
    path = foreign(tmp_path, "linear", APPS)
    with served(path, guard=None) as client:
        assert client.worker.model.summary().unchecked_features == 12
    APPS.to_csv(tmp_path / "rows.csv", index=False)
    with served(path, guard=None, data=tmp_path / "rows.csv") as client:
        assert client.worker.model.summary().unchecked_features == 0
        assert statuses(client, "p7", NOT_ZERO_OR_ONE) == {422}


@pytest.mark.parametrize("kind", ["linear", "forest"])
def test_an_odd_row_gets_one_verdict_from_a_file_the_service_and_python(tmp_path, kind):
    path = trained(tmp_path, FLOWS, BAD_FLOWS, kind)
    sizes = {"Infinity": np.inf, "-Infinity": -np.inf, "inf": np.inf, "NA": np.nan, "?": np.nan, "4500": 4500}
    records = [{"size": size, "proto": proto} for size in sizes for proto in ("tcp", "udp", "UDP", "NA")]
    pd.DataFrame(records).to_csv(tmp_path / "rows.csv", index=False)
    aligned = open_inputs(path, read_table([tmp_path / "rows.csv"], need_labels=False), Options())
    from_file = (~(aligned.detector.score(aligned.table.X) <= aligned.threshold)).tolist()
    frame = pd.DataFrame([record | {"size": float(sizes[record["size"]])} for record in records])
    with served(path) as client:
        from_service = [client.ask(record).json().get("flagged", [True])[0] for record in records]
    assert from_service == from_file
    assert redan.guard(path).predict(frame).tolist() == from_file
    assert set(from_file) == {True, False}


def test_a_text_value_that_the_model_never_saw_is_counted(tmp_path):
    with served(trained(tmp_path, FLOWS, BAD_FLOWS, "linear")) as client:
        client.flagged(*({"size": 9, "proto": proto} for proto in ("udp", "UDP", "gre")))
        client.worker.report()
        assert {"event": "unseen_values", "column": "proto", "count": 2} in client.lines
        assert "redan_unseen_values_total 2.0" in client.get("/metrics").text
        assert statuses(client, "proto=udp", [1000], {"size": 9}) == {422}


def test_precision_is_the_operators_choice(tmp_path):
    model = LogisticRegression().fit([[0.0], [1.0]], [0, 1])
    model.coef_[:], model.intercept_[:] = 1, -(2**24 + 0.5)
    skops.io.dump(model, tmp_path / "m.skops")
    for precision, flagged in ((None, True), ("float32", False)):
        with served(tmp_path / "m.skops", options=Options(precision=precision)) as client:
            assert client.flagged({"f0": 2**24 + 1}) == [flagged]
