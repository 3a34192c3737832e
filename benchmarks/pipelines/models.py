"""Resampling ensembles, stacks, naive Bayes, kernels, regressors, many classes and native categories."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from catboost import CatBoostClassifier
from imblearn import ensemble as resampling
from imblearn.over_sampling import SMOTE
from imblearn.pipeline import make_pipeline
from lightgbm import LGBMClassifier
from sklearn import ensemble, naive_bayes, svm
from sklearn.calibration import CalibratedClassifierCV
from sklearn.cluster import KMeans
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neural_network import MLPRegressor
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from xgboost import XGBClassifier

from benchmarks.support.workloads import Kind, Workload

FLOWS = ("ton-iot", "nf-bot-iot")
KERNEL_TARGET = 0.15


def _kind(*steps: Callable[[], Any], **fields: Any) -> Kind:
    """A pipeline of these steps, or the one model."""

    def fit(load: Workload) -> Any:
        model = make_pipeline(*(step() for step in steps)) if len(steps) > 1 else steps[0]()
        return model.fit(load.X, load.y)

    return Kind(fit, **fields)


def _regressor(*steps: Callable[[], Any], **fields: Any) -> Kind:
    return _kind(
        *steps, score=lambda model, rows: model.predict(rows), options=lambda _: {"threshold": 0.5}, **fields
    )


def _many_classes(*steps: Callable[[], Any]) -> Kind:
    """The malicious rows are split into three families, which are clusters of the columns' ranks."""

    def fit(load: Workload) -> Any:
        y = load.y.copy()
        y[y == 1] = 1 + KMeans(3, random_state=0).fit_predict(load.X[y == 1].rank())
        return _kind(*steps).fit(replace(load, y=y))

    def lead(model: Any, rows: Any) -> Any:
        values = (model.decision_function if hasattr(model, "decision_function") else model.predict_proba)(
            rows
        )
        return values[:, 1:].max(axis=1) - values[:, 0]

    return Kind(fit, score=lead, cut=0.0, options=lambda _: {"benign": 0})


def _text_columns(load: Workload) -> list[str]:
    return list(load.X.select_dtypes(exclude="number"))


def _catboost(load: Workload) -> Any:
    return CatBoostClassifier(
        300, cat_features=_text_columns(load), verbose=0, thread_count=1, allow_writing_files=False
    )


def _categoricals(frame: Any) -> Any:
    return frame.astype(dict.fromkeys(frame.select_dtypes(exclude="number"), "category"))


def _calibrated_categories(load: Workload) -> Any:
    model = CalibratedClassifierCV(LGBMClassifier(n_jobs=1, verbose=-1), cv=3)
    return model.fit(_categoricals(load.X), load.y)


def _forest() -> Any:
    return ensemble.RandomForestClassifier(random_state=0)


def _xgboost() -> Any:
    return XGBClassifier(n_jobs=1)


def _linear() -> Any:
    return make_pipeline(StandardScaler(), LogisticRegression(max_iter=300))


def _stack() -> Any:
    return ensemble.StackingClassifier(
        [("forest", _forest()), ("xgboost", _xgboost()), ("linear", _linear())], cv=3
    )


KINDS = {
    "smote-xgboost": _kind(lambda: SMOTE(random_state=0), _xgboost),
    "balanced-forest": _kind(lambda: resampling.BalancedRandomForestClassifier(random_state=0)),
    "balanced-bagging": _kind(lambda: resampling.BalancedBaggingClassifier(random_state=0)),
    "easy-ensemble": _kind(lambda: resampling.EasyEnsembleClassifier(random_state=0)),
    "rus-boost": _kind(lambda: resampling.RUSBoostClassifier(random_state=0)),
    "stacking": _kind(_stack),
    "bayes-gaussian": _kind(naive_bayes.GaussianNB),
    "bayes-bernoulli": _kind(StandardScaler, naive_bayes.BernoulliNB),
    "bayes-multinomial": _kind(MinMaxScaler, naive_bayes.MultinomialNB),
    "bayes-complement": _kind(MinMaxScaler, naive_bayes.ComplementNB),
    "qda": _kind(StandardScaler, lambda: QuadraticDiscriminantAnalysis(reg_param=0.01)),
    "svm-rbf": _kind(StandardScaler, svm.SVC, target=KERNEL_TARGET),
    "svm-poly": _kind(StandardScaler, lambda: svm.SVC(kernel="poly"), target=KERNEL_TARGET),
    "svm-sigmoid": _kind(StandardScaler, lambda: svm.SVC(kernel="sigmoid"), target=KERNEL_TARGET),
    "regressor-forest": _regressor(lambda: ensemble.RandomForestRegressor(random_state=0, max_features=0.3)),
    "regressor-boosting": _regressor(ensemble.HistGradientBoostingRegressor),
    "regressor-ridge": _regressor(StandardScaler, Ridge),
    "regressor-mlp": _regressor(
        StandardScaler, lambda: MLPRegressor(hidden_layer_sizes=(32, 16), max_iter=60, random_state=0)
    ),
    "classes-adaboost": _many_classes(lambda: ensemble.AdaBoostClassifier(random_state=0)),
    "classes-calibrated-linear": _many_classes(
        StandardScaler, lambda: CalibratedClassifierCV(svm.LinearSVC(), cv=3)
    ),
    "classes-calibrated-forest": _many_classes(lambda: CalibratedClassifierCV(_forest(), cv=3)),
    "linear-trees": _kind(StandardScaler, lambda: LGBMClassifier(linear_tree=True, n_jobs=1, verbose=-1)),
    "categories-catboost": Kind(lambda load: _catboost(load).fit(load.X, load.y), tables=FLOWS, text=True),
    "categories-calibrated": Kind(
        _calibrated_categories,
        tables=FLOWS,
        text=True,
        score=lambda model, rows: model.predict_proba(_categoricals(rows))[:, 1],
    ),
}
