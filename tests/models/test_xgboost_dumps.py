"""XGBoost's JSON dumps, against the models that they were made from."""

import json

import numpy as np
import pandas as pd
import pytest
import xgboost

import redan
from redan.core.errors import InputError

BASE_SCORE = 0.3
STATED = {"objective": "binary:logistic", "base_score": BASE_SCORE}


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    cells = np.where(rng.random((300, 3)) < 0.1, np.nan, rng.normal(size=(300, 3)))
    return pd.DataFrame(cells, columns=["c", "b", "a"]).assign(count=rng.integers(0, 5, 300), unread=1.0)


def fitted(rows, frame, path):
    labels = (frame.iloc[:, :4].sum(axis=1) > 2).astype(int)
    model = xgboost.XGBClassifier(n_estimators=8, max_depth=3, base_score=BASE_SCORE, n_jobs=1)
    model.fit(rows, labels).get_booster().dump_model(path, dump_format="json")
    return model


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("as_strings", [False, True])
def test_a_dump_scores_as_its_model(tmp_path, frame, named, as_strings):
    rows, path = frame if named else frame.to_numpy(), tmp_path / "dump.json"
    model = fitted(rows, frame, path)
    if as_strings:
        path.write_text(json.dumps(model.get_booster().get_dump(dump_format="json", with_stats=True)))
    scores = redan.predict(path, frame, **STATED).rows["score"]
    np.testing.assert_array_equal(scores, model.predict_proba(rows)[:, 1])


def test_what_a_dump_lacks_is_never_guessed(tmp_path, frame):
    path = tmp_path / "dump.json"
    fitted(frame, frame, path)
    for partly in ({"threshold": 0.5}, {"base_score": BASE_SCORE}, {"objective": "binary:logistic"}):
        with pytest.raises(InputError, match="lacks the model"):
            redan.predict(path, frame, **partly)
    with pytest.raises(InputError, match="between 0 and 1"):
        redan.predict(path, frame, base_score=1)
    with pytest.raises(InputError, match="lacks their order"):
        redan.predict(path, frame.to_numpy()[:, :4], **STATED)
    fitted(frame.to_numpy(), frame, path)
    for doubtful in (frame.assign(src_port=80), frame.set_axis(["f1", "f2", "f3", "f4", "f5"], axis=1)):
        with pytest.raises(InputError, match="does not count them"):
            redan.predict(path, doubtful, **STATED)
    fitted(frame > 0, frame, path)
    with pytest.raises(InputError, match="cuts of boolean"):
        redan.predict(path, frame > 0, **STATED)


def trained(frame, labels, path, **settings):
    rows = xgboost.DMatrix(frame, labels)
    booster = xgboost.train({"nthread": 1, "max_depth": 3, "base_score": BASE_SCORE, **settings}, rows, 6)
    booster.dump_model(path, dump_format="json")
    return booster.predict(rows)


@pytest.mark.parametrize("objective", ["binary:hinge", "reg:logistic", "reg:squarederror"])
def test_other_objectives_score_as_their_models(tmp_path, frame, objective):
    path = tmp_path / "dump.json"
    expected = trained(frame, frame["a"] > 0.2 * frame["count"], path, objective=objective)
    found = redan.predict(path, frame, objective=objective, base_score=BASE_SCORE, threshold=0.5)
    np.testing.assert_array_equal(found.rows["score"], expected)


@pytest.mark.parametrize("classes", [2, 3, 4])
def test_a_dump_of_several_classes_is_refused_whatever_is_stated(tmp_path, frame, classes):
    path = tmp_path / "dump.json"
    labels = frame.fillna(0).to_numpy()[:, :classes].argmax(axis=1)
    trained(frame, labels, path, objective="multi:softprob", num_class=classes)
    with pytest.raises(InputError, match="several classes"):
        redan.predict(path, frame, **STATED)
    with pytest.raises(InputError, match="does not hold all"):
        redan.predict(path, frame, objective="multi:softprob", base_score=BASE_SCORE)
