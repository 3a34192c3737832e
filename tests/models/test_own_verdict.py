"""By default, flagged means what the model's own `predict` says. All data here is synthetic."""

import catboost as cb
import lightgbm as lgb
import numpy as np
import pytest
import xgboost as xgb
from imblearn import pipeline as imblearn_pipeline
from imblearn.under_sampling import RandomUnderSampler
from sklearn import ensemble
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.feature_selection import RFE
from sklearn.linear_model import LogisticRegression, SGDClassifier
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.naive_bayes import BernoulliNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier
from support.exhaustive import assert_agrees, cheapest, random_rules
from support.parity_checks import bits
from support.scikit_checks import fitted

import redan
from redan.core.errors import InputError
from redan.models.detector import Options
from redan.models.load import as_detector

pytestmark = pytest.mark.filterwarnings("ignore")
X, y = bits(400)
ROWS = X[y == 1][:30]
# Four classes, of which the attacks are often mistaken for each other.
CLASSES = np.where(y, np.random.default_rng(0).choice([0, 2], len(y)), np.where(X[:, 5], 1, 3))
LINEAR = LogisticRegression()
STRICT = FixedThresholdClassifier(LINEAR, threshold=0.85)


def xgboost(**settings):
    return xgb.XGBClassifier(n_estimators=6, max_depth=3, n_jobs=1, **settings)


def lightgbm(**settings):
    return lgb.LGBMClassifier(
        n_estimators=8, num_leaves=5, learning_rate=0.3, n_jobs=1, verbose=-1, **settings
    )


def catboost(**settings):
    return cb.CatBoostClassifier(8, 0.5, 3, verbose=0, allow_writing_files=False, thread_count=1, **settings)


def audited(model, benign, *, given=None, exact=True):
    """An audit with default settings, checked against brute force through `predict`."""
    rules = random_rules(np.random.default_rng(3), X.shape[1])
    labels = np.full(len(ROWS), "attack")
    result = redan.audit(given or model, ROWS, labels, rules=rules, budget=3, benign=benign, jobs=1)
    truth = cheapest(lambda rows: ~np.isin(np.ravel(model.predict(rows)), benign), ROWS, rules)
    assert len(set(truth)) > 1
    assert_agrees(result, truth, exact)
    return result


MANY_CLASSES = {
    "logistic": LINEAR,
    "one against the rest": OneVsRestClassifier(LINEAR),
    "sgd": SGDClassifier("log_loss", alpha=0.01, random_state=0),
    "network": MLPClassifier((6,), max_iter=60, learning_rate_init=0.05, random_state=0),
    "tree": DecisionTreeClassifier(random_state=0),
    "histogram boosting": ensemble.HistGradientBoostingClassifier(max_iter=6),
    "xgboost": xgboost(),
    "xgboost softmax, scaled": make_pipeline(StandardScaler(), xgboost(objective="multi:softmax")),
    "lightgbm": lightgbm(),
    "lightgbm one against the rest": lightgbm(objective="multiclassova"),
    "catboost": catboost(),
    "catboost one against the rest": make_pipeline(
        StandardScaler(), catboost(loss_function="MultiClassOneVsAll")
    ),
}


@pytest.mark.parametrize("benign", [[1], [1, 3]], ids=["one benign class", "two"])
@pytest.mark.parametrize("model", MANY_CLASSES.values(), ids=MANY_CLASSES)
def test_the_top_class_is_searched_exactly(model, benign):
    result = audited(clone(model).fit(X, CLASSES), benign)
    assert result.record["model"]["no_form"] is None


@pytest.mark.parametrize("benign", [[1], [3]], ids=["between the attacks", "last"])
def test_a_tied_vote_goes_to_the_first_class(benign):
    distinct = np.unique(X, axis=0, return_index=True)[1]
    model = ensemble.RandomForestClassifier(4, random_state=0).fit(X[distinct], CLASSES[distinct])
    shares = model.predict_proba(X)
    assert (shares[:, benign[0]] == shares[:, [0, 2]].max(axis=1)).any()
    assert audited(model, benign).record["model"]["no_form"] is None


@pytest.mark.parametrize(
    ("model", "has_form"),
    [
        (KNeighborsClassifier(4), True),
        (ensemble.BaggingClassifier(n_estimators=4, random_state=0), True),
        (BernoulliNB(), True),
        (SVC(), False),
        (ensemble.VotingClassifier([("a", LINEAR), ("b", BernoulliNB()), ("c", SVC())]), False),
    ],
    ids=lambda value: type(value).__name__,
)
def test_other_models_of_many_classes_get_sound_bounds(model, has_form):
    result = audited(clone(model).fit(X, CLASSES), [1], exact=False)
    assert (result.record["model"]["no_form"] is None) == has_form


@pytest.mark.parametrize("name", ["xgboost", "network", "tree"])
def test_the_top_class_under_numeric_edits(name):
    rng = np.random.default_rng(0)
    counts = rng.integers(0, 8, (400, 3)).astype(float)
    attack = counts @ [-1, 1, 0.5] + rng.normal(size=400) > 2
    model = clone(MANY_CLASSES[name]).fit(counts, attack * rng.integers(1, 4, 400))
    rules = {"features": [{"match": ["*"], "allow": "both", "price": 1, "integer": True, "min": 0, "max": 7}]}
    rows = counts[attack][:30]
    result = redan.audit(model, rows, np.ones(30), rules=rules, budget=3, benign=0, jobs=1)
    grid = np.indices((8, 8, 8)).reshape(3, -1).T.astype(float)
    passing = grid[model.predict(grid) == 0]
    assert_agrees(result, np.abs(rows[:, None] - passing).sum(axis=2).min(axis=1))


def test_a_booster_file_of_many_classes_goes_by_its_top_class(tmp_path):
    model = lightgbm().fit(X, CLASSES)
    model.booster_.save_model(tmp_path / "model.txt")
    audited(model, [1], given=tmp_path / "model.txt")


def test_the_threshold_that_fpr_finds_applies_to_the_total_probability():
    model = clone(LINEAR).fit(X, np.where(y, CLASSES + 1, 0))
    result = redan.audit(model, X, y, fpr=0.1, budget=0, benign=0, jobs=1)
    total = model.predict_proba(X[y == 1])[:, 1:].sum(axis=1)
    assert result.summary["missed"] == np.count_nonzero(total <= result.threshold)


class Wary(LogisticRegression):
    def predict(self, X):
        return self.classes_[(self.predict_proba(X)[:, 1] > 0.9).astype(int)]


class Wrapper(ClassifierMixin, BaseEstimator):
    def fit(self, X, y):
        self.inner_ = LogisticRegression().fit(X, y)
        self.classes_ = self.inner_.classes_
        return self

    def predict_proba(self, X):
        return self.inner_.predict_proba(X)

    def predict(self, X):
        return (self.predict_proba(X)[:, 1] > 0.2).astype(int)


WRAPPED = {
    "sampler": (imblearn_pipeline.make_pipeline(RandomUnderSampler(random_state=0), STRICT), True),
    "searched threshold": (
        make_pipeline(StandardScaler(), GridSearchCV(STRICT, {"threshold": [0.85]}, cv=2)),
        True,
    ),
    "eliminated": (RFE(SVC(C=0.05, kernel="linear", probability=True), n_features_to_select=5), True),
    "threshold under one against the rest": (OneVsRestClassifier(STRICT), True),
    "calibrated threshold": (CalibratedClassifierCV(STRICT, cv=2), True),
    "voting thresholds": (ensemble.VotingClassifier([("a", STRICT), ("b", LINEAR), ("c", STRICT)]), True),
    "stacked threshold": (ensemble.StackingClassifier([("a", LINEAR)], STRICT, cv=2), True),
    "subclass": (make_pipeline(StandardScaler(), Wary()), False),
    "unknown wrapper": (Wrapper(), False),
}


@pytest.mark.parametrize(("model", "has_form"), WRAPPED.values(), ids=WRAPPED)
def test_a_threshold_inside_a_wrapper_is_followed(model, has_form):
    result = audited(fitted(clone(model), X, y), [0])
    assert (result.record["model"]["no_form"] is None) == has_form


def test_catboosts_own_threshold_is_followed_inside_a_pipeline():
    model = make_pipeline(StandardScaler(), catboost()).fit(X, y)
    model[-1].set_probability_threshold(0.8)
    assert audited(model, [0]).threshold == 0.8


def test_a_decision_value_too_small_for_the_probability_still_flags():
    model = clone(LINEAR).fit(X[:, :3], y)
    model.coef_[:] = [0.1, 0.2, -0.3]
    model.intercept_[:] = 0
    row = np.ones((1, 3))
    assert model.predict_proba(row)[0, 1] == 0.5
    assert (as_detector(model).score(row) > 0.5).tolist() == model.predict(row).tolist()


def test_a_predict_that_gives_no_class_is_refused():
    class Wordy(LogisticRegression):
        def predict(self, X):
            return np.where(super().predict(X), "block", "allow")

    with pytest.raises(InputError, match="--threshold"):
        as_detector(Wordy().fit(X, y)).score(X)


def test_a_booster_file_leaves_its_best_round_in_doubt(tmp_path):
    model = xgb.XGBClassifier(n_estimators=60, learning_rate=1, early_stopping_rounds=10, n_jobs=1)
    model.fit(X[:150], y[:150], eval_set=[(X[150:], y[150:])], verbose=False)
    path = tmp_path / "model.json"
    model.get_booster().save_model(path)
    with pytest.raises(InputError, match=r"rounds=.all. or rounds=.best."):
        redan.audit(path, X, y, budget=1, jobs=1)
    np.testing.assert_array_equal(
        as_detector(path, Options(rounds="best")).score(X), model.predict_proba(X)[:, 1]
    )
    whole = model.get_booster().inplace_predict(X)
    np.testing.assert_array_equal(as_detector(model, Options(rounds="all")).score(X), whole)


def test_the_public_interface_is_quiet_and_leaves_the_rows_alone(capfd):
    model = make_pipeline(StandardScaler(copy=False), ensemble.RandomForestClassifier(3)).fit(X.copy(), y)
    expected = model.predict(X.copy()) == 1
    model[-1].set_params(verbose=3, n_jobs=2)
    rows = X.copy()
    np.testing.assert_array_equal(as_detector(model).public.verdicts(rows), expected)
    np.testing.assert_array_equal(rows, X)
    assert capfd.readouterr() == ("", "")
