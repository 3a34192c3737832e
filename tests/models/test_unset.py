"""Zeek's unset cells, against models that were fitted on pandas' reading of a synthetic log."""

import numpy as np
import pandas as pd
import pytest
from catboost import CatBoostClassifier
from lightgbm import LGBMClassifier
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from xgboost import XGBClassifier

import redan
from redan import InputError
from redan.data import read_table, table_from
from redan.models.detector import Options
from redan.models.inputs import open_inputs, open_readings
from redan.training.fit import fit

TIMED = ["duration", "orig_bytes", "resp_bytes"]


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    """The file, and its rows. Short connections are malicious, and those with unset cells mostly are not."""
    rng = np.random.default_rng(0)
    packets = rng.integers(1, 5, 400)
    frame = pd.DataFrame(
        {"proto": "tcp", "conn_state": np.where(packets > 1, "SF", "S0"), "orig_pkts": packets}
    )
    frame = frame.assign(resp_pkts=packets - 1, orig_ip_bytes=60 * packets, resp_ip_bytes=60 * (packets - 1))
    frame = frame.assign(duration=rng.uniform(0.1, 3, 400).round(3), orig_bytes=20.0, resp_bytes=10.0)
    frame.loc[packets == 1, TIMED] = np.nan
    frame["label"] = np.where(packets == 1, rng.random(400) < 0.2, frame["duration"] < 1.5).astype(int)
    path = tmp_path_factory.mktemp("zeek") / "conn.log"
    path.write_text("#fields\t" + frame.to_csv(sep="\t", na_rep="-", index=False))
    return path, frame


@pytest.fixture(scope="module")
def boosted(log):
    """Its imputer hides from the trees whether any cell was missing."""
    _, frame = log
    trees = HistGradientBoostingClassifier(max_iter=5, learning_rate=0.5)
    return make_pipeline(SimpleImputer(strategy="constant", fill_value=9), trees).fit(
        frame[TIMED], frame["label"]
    )


def flagged(reading):
    return reading.detector.score(reading.table.X) > reading.threshold


def test_a_file_is_read_both_ways_for_a_model_that_tells_them_apart(log, boosted):
    path, frame = log
    as_missing, as_zero = open_readings(boosted, read_table(path), Options()).readings
    np.testing.assert_array_equal(flagged(as_missing), boosted.predict(frame[TIMED]))
    np.testing.assert_array_equal(flagged(as_zero), boosted.predict(frame[TIMED].fillna(0)))
    np.testing.assert_allclose(
        as_zero.detector.lower().score(as_zero.table.X), as_zero.detector.score(as_zero.table.X)
    )
    with pytest.raises(InputError, match="--unset missing or --unset zero"):
        open_inputs(boosted, read_table(path), Options())


@pytest.mark.parametrize(("unset", "fill"), [("missing", np.nan), ("zero", 0)])
def test_the_option_settles_it(log, boosted, unset, fill):
    path, frame = log
    reading = open_inputs(boosted, read_table(path), Options(unset=unset))
    np.testing.assert_array_equal(flagged(reading), boosted.predict(frame[TIMED].fillna(fill)))


def test_cells_in_memory_are_not_in_doubt(log, boosted):
    _, frame = log
    (reading,) = open_readings(boosted, table_from(frame), Options()).readings
    np.testing.assert_array_equal(flagged(reading), boosted.predict(frame[TIMED]))


def test_a_model_that_cannot_score_a_missing_cell_gets_zeros(log):
    path, frame = log
    model = LogisticRegression().fit(frame[TIMED].fillna(0), frame["label"])
    (reading,) = open_readings(model, read_table(path), Options()).readings
    np.testing.assert_array_equal(flagged(reading), model.predict(frame[TIMED].fillna(0)))


def test_redans_own_model_gets_zeros_from_a_file_and_from_memory(log):
    path, frame = log
    model = fit(read_table(path), "xgboost", {"n_estimators": 5})
    for table in (read_table(path), table_from(frame)):
        (reading,) = open_readings(model, table, Options()).readings
        np.testing.assert_array_equal(flagged(reading), model.predict(frame.fillna(0)))


def test_no_row_is_proven_that_either_loading_lets_through(log, boosted):
    path, frame = log
    rows = redan.audit(boosted, path, budget=1, jobs=1).rows
    proven = frame.iloc[rows.filter(status="proven")["row"].to_numpy()][TIMED]
    assert len(proven) > 10
    for edited in (proven, proven.fillna(0), proven.fillna(0) + np.array([1, 0, 0])):
        assert boosted.predict(edited).all()


TREES = {
    "forest": lambda: RandomForestClassifier(5, random_state=0),
    "boosting": lambda: HistGradientBoostingClassifier(max_iter=10, learning_rate=0.5),
    "xgboost": lambda: XGBClassifier(n_estimators=10, n_jobs=1),
    "lightgbm": lambda: LGBMClassifier(n_estimators=10, learning_rate=0.5, verbose=-1, n_jobs=1),
    "catboost": lambda: CatBoostClassifier(
        iterations=10, learning_rate=1, silent=True, allow_writing_files=False
    ),
}


@pytest.mark.parametrize("fill", [np.nan, 0])
@pytest.mark.parametrize("library", TREES)
def test_trees_show_how_they_were_fitted(log, tmp_path, library, fill):
    frame = log[1].assign(label=(log[1]["duration"].isna() | log[1]["duration"].between(0.5, 1)) * 1)
    path = tmp_path / "conn.log"
    path.write_text("#fields\t" + frame.to_csv(sep="\t", na_rep="-", index=False))
    rows = frame[TIMED].fillna(fill)
    model = TREES[library]().fit(rows, frame["label"])
    (reading,) = open_readings(model, read_table(path), Options(precision="float64")).readings
    np.testing.assert_allclose(
        reading.detector.score(reading.table.X), model.predict_proba(rows)[:, 1], atol=1e-6
    )


def test_one_split_in_its_default_direction_is_no_evidence_of_zeros(log):
    path, frame = log
    stump = XGBClassifier(n_estimators=1, max_depth=1).fit(frame[TIMED], frame["label"])
    assert len(open_readings(stump, read_table(path), Options()).readings) == 2


@pytest.mark.parametrize("fill", [np.nan, 0])
def test_no_argus_flow_is_proven_that_passes_with_its_owners_rate(tmp_path, fill):
    rng = np.random.default_rng(0)
    packets = rng.integers(1, 4, 300)
    flows = pd.DataFrame({"Proto": "tcp", "State": "S_", "TotPkts": packets, "TotBytes": 60 * packets})
    flows = flows.assign(SrcBytes=60 * packets, Dur=np.where(packets > 1, rng.uniform(0.1, 4, 300), 0))
    rates = pd.DataFrame({"PktsPerSec": packets / flows["Dur"]}).replace(np.inf, fill)
    flows["label"] = np.where(packets == 1, rng.random(300) < 0.2, rates["PktsPerSec"] > 1).astype(int)
    flows.to_csv(tmp_path / "flows.csv", index=False)
    model = XGBClassifier(n_estimators=10, n_jobs=1).fit(rates, flows["label"])
    rows = redan.audit(model, tmp_path / "flows.csv", budget=0.1, jobs=1).rows
    proven = rows.filter(status="proven")["row"].to_numpy()
    assert len(proven) > 10
    assert model.predict(rates.iloc[proven]).all()
