import functools
import json
import os
import zipfile

import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
import skops.io
import xgboost as xgb
from scipy import sparse, stats
from sklearn import ensemble, feature_selection, model_selection, preprocessing
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import ColumnTransformer
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression, SGDClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier
from support.parity_checks import bits

from redan.core.errors import InputError
from redan.models.load import as_detector

pytestmark = pytest.mark.filterwarnings("ignore")
X, y = bits(120)
SMALL = {"n_estimators": 3, "max_depth": 3}


def dumped(tmp_path, model):
    skops.io.dump(model, tmp_path / "model.pkl")
    return tmp_path / "model.pkl"


MODELS = {
    "sgd": SGDClassifier(random_state=0),
    "forest": ensemble.RandomForestClassifier(**SMALL, n_jobs=-1),
    "boosting": ensemble.GradientBoostingClassifier(**SMALL),
    "histogram": ensemble.HistGradientBoostingClassifier(max_iter=3),
    "histogram on sets": ensemble.HistGradientBoostingClassifier(max_iter=3, categorical_features=[0, 2]),
    "network": MLPClassifier((4,), max_iter=5),
    "machine": SVC(),
    "neighbours": KNeighborsClassifier(algorithm="kd_tree"),
    "calibrated": CalibratedClassifierCV(DecisionTreeClassifier(max_depth=3), cv=model_selection.KFold(2)),
    "isotonic": CalibratedClassifierCV(LogisticRegression(), method="isotonic", cv=2),
    "vote": ensemble.VotingClassifier(
        [("a", LogisticRegression()), ("b", DecisionTreeClassifier())], voting="soft"
    ),
    "search": model_selection.RandomizedSearchCV(
        LogisticRegression(), {"C": stats.loguniform(0.1, 10)}, n_iter=2, cv=2, scoring="f1"
    ),
    "pipeline": make_pipeline(
        ColumnTransformer([("scale", preprocessing.StandardScaler(), [0, 1])], remainder="passthrough"),
        feature_selection.SelectKBest(k=5),
        LogisticRegression(),
    ),
    "xgboost": make_pipeline(preprocessing.StandardScaler(), xgb.XGBClassifier(**SMALL)),
    "stack": ensemble.StackingClassifier([("a", LogisticRegression())], cv=2),
    "threshold": model_selection.FixedThresholdClassifier(LogisticRegression(), threshold=0.3),
    "lightgbm": lgb.LGBMClassifier(**SMALL, verbose=-1),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_file_scores_as_its_model_did(tmp_path, name):
    model = MODELS[name].fit(X, y)
    before, after = as_detector(model), as_detector(dumped(tmp_path, model))
    assert after.score(X) == pytest.approx(before.score(X), abs=1e-12)
    assert (after.description, after.threshold) == (before.description, before.threshold)


def test_sparse_support_vectors(tmp_path):
    model = SVC().fit(sparse.csr_matrix(X), y)
    assert as_detector(dumped(tmp_path, model)).score(X) == pytest.approx(model.decision_function(X))


def test_xgboost_keeps_its_names_and_its_best_round(tmp_path):
    frame = pd.DataFrame(X, columns=list("abcdefgh"))
    model = xgb.XGBClassifier(learning_rate=1, early_stopping_rounds=5)
    model.fit(frame[:80], y[:80], eval_set=[(frame[80:], y[80:])], verbose=False)
    detector = as_detector(dumped(tmp_path, model))
    assert detector.names == tuple("abcdefgh")
    assert detector.score(X) == pytest.approx(model.predict_proba(frame)[:, 1])


@pytest.mark.parametrize(
    "step",
    [
        preprocessing.FunctionTransformer(os.getcwd),
        preprocessing.FunctionTransformer(functools.partial(print, "ran")),
        preprocessing.FunctionTransformer(np.load),
        # Trusted as an object, but not as something to call.
        preprocessing.FunctionTransformer(xgb.Booster),
        preprocessing.FunctionTransformer(lgb.LGBMClassifier),
        CountVectorizer(input="filename"),
    ],
    ids=lambda step: type(step).__name__,
)
def test_code_is_refused(tmp_path, step):
    with pytest.raises(InputError, match=r"model\.pkl holds types that Redan does not trust"):
        as_detector(dumped(tmp_path, make_pipeline(step, LogisticRegression().fit(X, y))))


def damage_tree(model):
    model.tree_.children_left[0] = 10**6


def loop_tree(model):
    model.tree_.children_left[0] = 0


def damage_stage(model):
    model.estimators_[0, 0].tree_.feature[0] = 10**6


def damage_histogram(model):
    model._predictors[0][0].nodes["right"][0] = 10**6


def damage_machine(model):
    model._n_support[0] = 10**6


def rename_method(model):
    model.stack_method_ = ["fit"]


def damage_neighbours(model):
    model._y[0] = 10**6


@pytest.mark.parametrize(
    ("model", "damage"),
    [
        (DecisionTreeClassifier(), damage_tree),
        (DecisionTreeClassifier(), loop_tree),
        (ensemble.GradientBoostingClassifier(**SMALL), damage_stage),
        (ensemble.HistGradientBoostingClassifier(max_iter=2), damage_histogram),
        (SVC(), damage_machine),
        (ensemble.StackingClassifier([("a", LogisticRegression())]), rename_method),
        (KNeighborsClassifier(), damage_neighbours),
    ],
)
def test_arrays_are_vetted_before_the_library_indexes_them(tmp_path, model, damage):
    damage(model.fit(X, y))
    with pytest.raises(InputError, match="is damaged"):
        as_detector(dumped(tmp_path, model))


def test_a_schema_that_doubles_at_each_level_is_refused(tmp_path):
    def listed(number, *content):
        return {
            "__class__": "list",
            "__module__": "builtins",
            "__loader__": "ListNode",
            "__id__": number,
            "content": content,
        }

    schema = listed(99, listed(1), *(listed(k, listed(k - 1), listed(k - 1)) for k in range(2, 60)))
    with zipfile.ZipFile(tmp_path / "model", "w") as archive:
        archive.writestr("schema.json", json.dumps(schema | {"protocol": 2}))
    with pytest.raises(InputError, match="objects"):
        as_detector(tmp_path / "model")
