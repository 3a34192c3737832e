"""scikit-learn's private names exist, and losing one costs proofs or refuses a file, but never crashes."""

import numpy as np
import pytest
from sklearn import ensemble
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.model_selection import TunedThresholdClassifierCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import KBinsDiscretizer, OneHotEncoder, PowerTransformer, StandardScaler
from sklearn.svm import SVC
from support.parity_checks import bits

import redan
from redan.core.errors import InputError
from redan.models.detector import NotLowerable
from redan.models.files.estimators import make_safe
from redan.models.libraries.scikit import _compat

X, y = bits(120)
READERS = {
    name: value for name, value in vars(_compat).items() if isinstance(value, _compat.PrivateAttribute)
}


@pytest.fixture(scope="module")
def estimators():
    models = [
        ensemble.GradientBoostingClassifier(n_estimators=1),
        ensemble.HistGradientBoostingClassifier(max_iter=1),
        ensemble.IsolationForest(n_estimators=1),
        SVC(),
        KNeighborsClassifier(),
        make_column_transformer(("passthrough", [0])),
        OneHotEncoder(),
        KBinsDiscretizer(2, strategy="uniform"),
        PowerTransformer(),
        SimpleImputer(),
        TunedThresholdClassifierCV(LogisticRegression(), cv=2, thresholds=3),
    ]
    models = [model.fit(X, y) for model in models]
    return [*models, models[-1]._curve_scorer]


@pytest.mark.parametrize("reader", READERS.values(), ids=READERS)
def test_each_private_attribute_exists(reader, estimators):
    assert any(hasattr(estimator, reader.name) for estimator in estimators)


def test_each_private_import_exists():
    assert isinstance(ensemble.IsolationForest(n_estimators=1).fit(X)[0].tree_, _compat.native_tree_class())
    assert _compat.average_path_length()([2])[0] == 1


def test_the_optional_names_exist():
    assert _compat.outputs_frames(StandardScaler().set_output(transform="pandas"))
    assert _compat.label_binarizer(RidgeClassifier().fit(X, y)).y_type_ == "binary"


@pytest.mark.filterwarnings("ignore:Label")
def test_the_private_classes_in_saved_models_are_listed():
    member = CalibratedClassifierCV(LogisticRegression(), cv=2).fit(X, y).calibrated_classifiers_[0]
    boosted = ensemble.HistGradientBoostingClassifier(max_iter=1).fit(X, y)
    constant = OneVsRestClassifier(LogisticRegression()).fit(X, np.c_[y, np.ones_like(y)]).estimators_[1]
    assert type(member).__name__ == _compat.CALIBRATED_MEMBER
    for part in (member, member.calibrators[0], _compat.tree_predictors(boosted)[0][0], constant):
        assert f"{type(part).__module__}.{type(part).__name__}" in _compat.PLAIN_CLASSES


def test_a_missing_import_is_no_crash():
    with pytest.raises(NotLowerable, match=r"sklearn\.tree\._gone\.Tree"):
        _compat.PrivateImport("sklearn.tree._gone", "Tree")()


def test_an_audit_falls_back_on_scores_when_a_name_is_gone():
    model = ensemble.IsolationForest(n_estimators=3, random_state=0).fit(X)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_compat, "node_depths", _compat.PrivateAttribute("_renamed"))
        result = redan.audit(model, X, y, budget=1, jobs=1)
    assert "IsolationForest._renamed" in result.record["model"]["no_form"]
    assert result.summary["missed"] == np.count_nonzero(model.predict(X[y == 1]) == 1)


@pytest.mark.parametrize(
    ("model", "name"),
    [
        (ensemble.HistGradientBoostingClassifier(max_iter=1), "_predictors"),
        (KNeighborsClassifier(), "_fit_X"),
        (KNeighborsClassifier(), "_fit_method"),
        (SVC(), "_dual_coef_"),
    ],
)
def test_vetting_refuses_a_model_whose_arrays_it_cannot_find(model, name):
    state = vars(model.fit(X, y))
    state["_renamed"] = state.pop(name)
    with pytest.raises(InputError, match=f"cannot check that the model is safe.*{name}"):
        make_safe(model)
