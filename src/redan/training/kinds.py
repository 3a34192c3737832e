"""The kinds of detector that `redan train` builds. A new kind is one entry of KINDS."""

import importlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy import sparse

from redan.core import limits
from redan.core.arrays import Bools, Matrix, stored
from redan.core.errors import InputError, listing, require, suggestion
from redan.models.forms import Link, Lowered, Step
from redan.training.prepare import Affine, Ramps, Raw, Scaling

# From this many columns on, a table counts as wide.
WIDE = 1_000


@dataclass(frozen=True)
class Kind:
    # The library, as it is imported, and its classifier.
    module: str
    estimator: str
    # The settings that define the kind. They are saved in the model's recipe.
    settings: Mapping[str, Any]
    # None for trees, which need no scaling.
    scaling: Callable[[Matrix, Bools], Scaling] | None = None
    # Settings that suit the size and layout of the scaled rows, given whether they are all 0/1.
    suited: Callable[[Matrix, bool], Mapping[str, Any]] = field(default=lambda X, binary: {})
    # On a wide table, a column needs this many non-zero cells to be learnt from.
    fewest: int = 1
    # The largest size of a scaled cell in training. One far-off stored point would drown all distances
    # in rounding error.
    reach: float | None = None
    # Restates the lowered model without changing its function.
    restate: Callable[[Any], Lowered] = field(default=lambda lowered: lowered)
    # The module of `redan.training.learners` that holds the classifier, where the library has none.
    learner: str | None = None
    # Whether it can learn from 0/1 features only.
    binary: bool = False
    # Where training takes time in the square of the rows, their limit.
    rows: limits.Limit | None = None

    def build(self, X: Matrix, binary: bool, settings: Mapping[str, Any], seed: int, jobs: int) -> Any:
        """The library's classifier, not yet fitted."""
        library = require(self.module, "This kind of model")
        if self.learner:
            library = importlib.import_module(f"redan.training.learners.{self.learner}")
        estimator = getattr(library, self.estimator)()
        shared = {"random_state": seed % 2**31} | ({"n_jobs": jobs} if self.scaling is None else {})
        known = {name: value for name, value in shared.items() if name in estimator.get_params()}
        return estimator.set_params(**{**known, **self.suited(X, binary), **settings})


def _linear(X: Matrix, binary: bool) -> dict[str, Any]:
    # Heavy tails leave numeric columns ill-conditioned after any affine scaling, and call for large
    # weights. L-BFGS stalls there, and so does the Cholesky solver, which falls back on it.
    return {"max_iter": 1000} if binary else {"solver": "newton-cg", "C": 1000.0}


def _mlp(X: Matrix, binary: bool) -> dict[str, Any]:
    # Every step updates every weight, so a wide table takes fewer and larger steps.
    rows, wide = X.shape[0], X.shape[1] >= WIDE
    batch, steps = (512, 250) if wide else (200, 2_500)
    return {
        "batch_size": min(batch, rows),
        "learning_rate_init": 0.003 if wide else 0.001,
        "max_iter": min(max(math.ceil(steps * batch / rows), 3), 300),
        "n_iter_no_change": 5,
    }


def _lightgbm(X: Matrix, binary: bool) -> dict[str, Any]:
    fewest = min(20, 1 + X.shape[0] // 20)
    steady = {"deterministic": True, "force_col_wise": True, "verbose": -1}
    return {"min_child_samples": fewest, "min_data_in_bin": min(3, fewest), **steady}


def _xgboost(X: Matrix, binary: bool) -> dict[str, Any]:
    return {"min_child_weight": min(1.0, X.shape[0] / 100)}


def _knn(X: Matrix, binary: bool) -> dict[str, Any]:
    return {"algorithm": "brute" if binary or sparse.issparse(X) else "auto"}


def _rbf(X: Matrix, binary: bool) -> dict[str, Any]:
    # The paper's 1 / columns makes all rows of a wide and thin table look alike. There, the mean squared
    # length of a row takes the place of the columns.
    length = float(np.square(stored(X), dtype=np.float64).sum()) / X.shape[0]
    return {"gamma": 1 / (X.shape[1] if X.shape[1] < WIDE else length)}


def _lstm(X: Matrix, binary: bool) -> dict[str, Any]:
    return {"updates": min(max(X.shape[0] // 8, 100), 600)}


def _in_votes(lowered: Any) -> Lowered:
    """A forest that adds whole votes. Fifty hundredths add up to just over 0.5, which would flag a tie."""
    trees = len(lowered.form.roots)
    votes = replace(lowered.form, value=np.round(lowered.form.value * trees, 15))
    return replace(lowered, form=votes, link=Link((Step("affine", 1 / trees),)))


KINDS: dict[str, Kind] = {
    "linear": Kind("sklearn.linear_model", "LogisticRegression", {}, Affine.of, _linear),
    "forest": Kind("sklearn.ensemble", "RandomForestClassifier", {"n_estimators": 100}, restate=_in_votes),
    "xgboost": Kind("xgboost", "XGBClassifier", {"n_estimators": 100}, suited=_xgboost),
    "lightgbm": Kind("lightgbm", "LGBMClassifier", {"n_estimators": 100}, suited=_lightgbm),
    "mlp": Kind(
        "sklearn.neural_network",
        "MLPClassifier",
        {"hidden_layer_sizes": [128, 64]},
        Ramps.of,
        _mlp,
        fewest=3,
    ),
    "knn": Kind(
        "sklearn.neighbors",
        "KNeighborsClassifier",
        {"n_neighbors": 5},
        Affine.of,
        _knn,
        reach=100,
    ),
    # With `mlp`, the models of "On the Effect of Bit-Level Parameter Perturbations in Machine Learning and
    # Deep Learning Models".
    "svm": Kind("sklearn.svm", "LinearSVC", {"C": 1.0, "max_iter": 5000}, Affine.of, reach=100),
    "nystrom": Kind(
        "sklearn.svm",
        "NystromSvm",
        {"anchors": 300, "C": 1.0, "max_iter": 5000},
        Affine.of,
        _rbf,
        reach=100,
        learner="nystrom",
    ),
    "rbf": Kind("sklearn.svm", "SVC", {"C": 1.0}, Affine.of, _rbf, reach=100, rows=limits.KERNEL_ROWS),
    "hmm": Kind("hmmlearn", "HmmPair", {"states": 6}, Raw.of, learner="hmm", binary=True),
    "lstm": Kind("torch", "LstmClassifier", {"hidden": 64}, Affine.of, _lstm, reach=100, learner="lstm"),
}


def kind_named(name: str) -> Kind:
    """The kind, once its library is known to be installed."""
    if name not in KINDS:
        hint = suggestion(name, KINDS) or f" Choose from {listing(KINDS, len(KINDS))}."
        raise InputError(f"{name!r} is not a kind of model.{hint}")
    kind = KINDS[name]
    require(kind.module, f"The model kind {name!r}")
    return kind
