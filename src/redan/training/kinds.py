"""The kinds of detector that `redan train` builds. A new kind is one entry of KINDS."""

import importlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from scipy import sparse

from redan.core import limits
from redan.core.arrays import Bools, Matrix, stored_cells
from redan.core.errors import InputError, listing, require, suggestion
from redan.models.forms import Forest, Link, Lowered, Step
from redan.training.estimators import Estimator
from redan.training.prepare import AffineScaling, NoScaling, PiecewiseScaling, Scaling

# Parameters of a library's classifier.
Settings = Mapping[str, object]
# From this many columns on, a table counts as wide.
WIDE_COLUMNS = 1_000


@dataclass(frozen=True)
class Kind:
    """How to build one kind of classifier, and how to prepare its rows."""

    # The library, as it is imported, and its classifier.
    module: str
    estimator: str
    # The settings that define the kind. They are saved in the model's recipe.
    settings: Settings
    # Settings that suit the size and layout of the scaled rows, given whether they are all 0/1.
    data_settings: Callable[[Matrix, bool], Settings] = field(default=lambda X, binary: {})
    # Fits a scaling to the rows, given which columns are 0/1. None for trees, which need none.
    scaling: Callable[[Matrix, Bools], Scaling] | None = None
    # On a wide table, a column needs this many non-zero cells to be learnt from.
    min_nonzero: int = 1
    # Scaled cells are clipped to this size in training.
    clip: float | None = None
    # Restates the converted model without changing its function.
    restate: Callable[[Lowered], Lowered] = field(default=lambda lowered: lowered)
    # The module of `redan.training.learners` that holds the classifier, where the library has none.
    learner: str | None = None
    binary_only: bool = False
    # Where training takes time in the square of the rows, their limit.
    row_limit: limits.Limit | None = None

    def build(self, X: Matrix, binary: bool, settings: Settings, seed: int, jobs: int) -> Estimator:
        """The classifier for the scaled rows `X`, not yet fitted. `settings` overrule all others."""
        library = require(self.module, "This kind of model")
        if self.learner:
            library = importlib.import_module(f"redan.training.learners.{self.learner}")
        estimator = getattr(library, self.estimator)()
        shared = {"random_state": seed % 2**31}
        if self.scaling is None:
            shared["n_jobs"] = jobs
        accepted = {name: value for name, value in shared.items() if name in estimator.get_params()}
        return estimator.set_params(**{**accepted, **self.data_settings(X, binary), **settings})


def _linear_settings(X: Matrix, binary: bool) -> Settings:
    # Heavy tails leave numeric columns ill-conditioned after any affine scaling, and call for large
    # weights. L-BFGS stalls there, and so does the Cholesky solver, which falls back on it.
    return {"max_iter": 1000} if binary else {"solver": "newton-cg", "C": 1000.0}


def _mlp_settings(X: Matrix, binary: bool) -> Settings:
    # Every step updates every weight, so a wide table takes fewer and larger steps.
    rows, width = X.shape
    batch_size, steps, learning_rate = (512, 250, 0.003) if width >= WIDE_COLUMNS else (200, 2_500, 0.001)
    return {
        "batch_size": min(batch_size, rows),
        "learning_rate_init": learning_rate,
        "max_iter": min(max(math.ceil(steps * batch_size / rows), 3), 300),
        "n_iter_no_change": 5,
    }


def _lightgbm_settings(X: Matrix, binary: bool) -> Settings:
    # The default of 20 rows to a leaf would leave a small table without a split.
    leaf_rows = min(20, 1 + X.shape[0] // 20)
    return {
        "min_child_samples": leaf_rows,
        "min_data_in_bin": min(3, leaf_rows),
        "deterministic": True,
        "force_col_wise": True,
        "verbose": -1,
    }


def _xgboost_settings(X: Matrix, binary: bool) -> Settings:
    return {"min_child_weight": min(1.0, X.shape[0] / 100)}


def _knn_settings(X: Matrix, binary: bool) -> Settings:
    return {"algorithm": "brute" if binary or sparse.issparse(X) else "auto"}


def _rbf_settings(X: Matrix, binary: bool) -> Settings:
    # The usual 1 / columns makes all rows of a wide sparse table look alike. There, the mean squared
    # length of a row takes the place of the columns.
    squared_length = float(np.square(stored_cells(X), dtype=np.float64).sum()) / X.shape[0]
    return {"gamma": 1 / (X.shape[1] if X.shape[1] < WIDE_COLUMNS else squared_length)}


def _lstm_settings(X: Matrix, binary: bool) -> Settings:
    return {"updates": min(max(X.shape[0] // 8, 100), 600)}


def _with_whole_votes(lowered: Lowered) -> Lowered:
    """A forest that adds whole votes. Fifty hundredths add up to just over 0.5, which would flag a tie."""
    assert isinstance(lowered.form, Forest)
    trees = len(lowered.form.roots)
    votes = replace(lowered.form, value=np.round(lowered.form.value * trees, 15))
    return replace(lowered, form=votes, link=Link((Step("affine", 1 / trees),)))


# A kind that learns from distances or margins. One far-off row would drown them all in rounding error.
_clipped = partial(Kind, scaling=AffineScaling.of, clip=100)
_SVM = {"C": 1.0, "max_iter": 5000}
_TREES = {"n_estimators": 100}

KINDS: dict[str, Kind] = {
    "linear": Kind("sklearn.linear_model", "LogisticRegression", {}, _linear_settings, AffineScaling.of),
    "forest": Kind("sklearn.ensemble", "RandomForestClassifier", _TREES, restate=_with_whole_votes),
    "xgboost": Kind("xgboost", "XGBClassifier", _TREES, _xgboost_settings),
    "lightgbm": Kind("lightgbm", "LGBMClassifier", _TREES, _lightgbm_settings),
    "mlp": Kind(
        "sklearn.neural_network",
        "MLPClassifier",
        {"hidden_layer_sizes": [128, 64]},
        _mlp_settings,
        scaling=PiecewiseScaling.of,
        min_nonzero=3,
    ),
    "knn": _clipped("sklearn.neighbors", "KNeighborsClassifier", {"n_neighbors": 5}, _knn_settings),
    # With `mlp`, the models of "On the Effect of Bit-Level Parameter Perturbations in Machine Learning and
    # Deep Learning Models".
    "svm": _clipped("sklearn.svm", "LinearSVC", _SVM),
    "nystrom": _clipped(
        "sklearn.svm", "NystromSvm", {"anchors": 300, **_SVM}, _rbf_settings, learner="nystrom"
    ),
    "rbf": _clipped("sklearn.svm", "SVC", {"C": 1.0}, _rbf_settings, row_limit=limits.KERNEL_ROWS),
    "hmm": Kind("hmmlearn", "HmmPair", {"states": 6}, scaling=NoScaling.of, learner="hmm", binary_only=True),
    "lstm": _clipped("torch", "LstmClassifier", {"hidden": 64}, _lstm_settings, learner="lstm"),
}


def kind_named(name: str) -> Kind:
    """The kind, once its library is known to be installed."""
    if name not in KINDS:
        hint = suggestion(name, KINDS) or f" Choose from {listing(KINDS, len(KINDS))}."
        raise InputError(f"{name!r} is not a kind of model.{hint}")
    kind = KINDS[name]
    require(kind.module, f"The model kind {name!r}")
    return kind
