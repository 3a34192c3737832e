"""XGBoost's JSON dumps, against the models that they were made from."""

import json

import numpy as np
import pandas as pd
import pytest
import xgboost

import redan
from redan.core.errors import InputError

BASE_SCORE = 0.3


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
    scores = redan.predict(path, frame, base_score=BASE_SCORE).rows["score"]
    np.testing.assert_array_equal(scores, model.predict_proba(rows)[:, 1])


def test_what_a_dump_lacks_is_never_guessed(tmp_path, frame):
    path = tmp_path / "dump.json"
    fitted(frame, frame, path)
    with pytest.raises(InputError, match="lacks the model"):
        redan.predict(path, frame, threshold=0.5)
    with pytest.raises(InputError, match="between 0 and 1"):
        redan.predict(path, frame, base_score=1)
    with pytest.raises(InputError, match="lacks their order"):
        redan.predict(path, frame.to_numpy()[:, :4], base_score=BASE_SCORE)
    fitted(frame.to_numpy(), frame, path)
    for doubtful in (frame.assign(src_port=80), frame.set_axis(["f1", "f2", "f3", "f4", "f5"], axis=1)):
        with pytest.raises(InputError, match="does not count them"):
            redan.predict(path, doubtful, base_score=BASE_SCORE)
    fitted(frame > 0, frame, path)
    with pytest.raises(InputError, match="cuts of boolean"):
        redan.predict(path, frame > 0, base_score=BASE_SCORE)
