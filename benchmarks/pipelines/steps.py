"""Preprocessing steps before boosted trees, a logistic regression and a network; and lists of tokens."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import CountVectorizer, HashingVectorizer, TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    KBinsDiscretizer,
    MinMaxScaler,
    Normalizer,
    OneHotEncoder,
    PolynomialFeatures,
    PowerTransformer,
    QuantileTransformer,
    StandardScaler,
    TargetEncoder,
)

from benchmarks.support.workloads import NUMERIC_TABLES, Kind, Workload, workload

# Numbers that name a category.
CODES = make_column_selector("(?i)port$|^protocol$|^tcp_flags$|^dns_qtype$|^nb_subdomains$|^page_rank$")
TEXT = make_column_selector(dtype_exclude="number")


def _boosted_trees() -> Any:
    from xgboost import XGBClassifier

    return XGBClassifier(n_estimators=100, max_depth=6, n_jobs=1)


def _log1p() -> list[Any]:
    """Some of the URL table's columns are negative."""
    clip = FunctionTransformer(np.clip, kw_args={"a_min": 0, "a_max": None})
    return [clip, FunctionTransformer(np.log1p), StandardScaler()]


MODELS: dict[str, Callable[[], Any]] = {
    "xgboost": _boosted_trees,
    "linear": lambda: LogisticRegression(max_iter=300),
    "mlp": lambda: MLPClassifier((32, 16), max_iter=60, random_state=0),
}
STEPS: dict[str, Callable[[], list[Any]]] = {
    "bare": lambda: [],
    "scaled": lambda: [StandardScaler()],
    "log1p": _log1p,
    "quantile": lambda: [QuantileTransformer(random_state=0)],
    "quantile-normal": lambda: [QuantileTransformer(output_distribution="normal", random_state=0)],
    "power": lambda: [PowerTransformer()],
    "bins": lambda: [KBinsDiscretizer(10, encode="onehot-dense")],
    "clip": lambda: [MinMaxScaler(clip=True)],
    "normalizer": lambda: [StandardScaler(), Normalizer()],
    "polynomial": lambda: [StandardScaler(), PolynomialFeatures(2)],
    "target": lambda: [
        make_column_transformer((TargetEncoder(), CODES), (TargetEncoder(), TEXT), remainder=StandardScaler())
    ],
    "one-hot": lambda: [
        make_column_transformer(
            (OneHotEncoder(handle_unknown="ignore", max_categories=20, sparse_output=False), CODES),
            remainder=StandardScaler(),
        )
    ],
    "pca": lambda: [StandardScaler(), PCA(8, random_state=0)],
}
VECTORIZERS: dict[str, Callable[[], list[Any]]] = {
    "counts": lambda: [CountVectorizer()],
    "tfidf": lambda: [TfidfVectorizer()],
    "hashing": lambda: [HashingVectorizer(n_features=2**16)],
    "hasher": lambda: [HashingVectorizer(n_features=2**16, norm=None)],
}


def _fit(steps: Callable[[], list[Any]], model: Callable[[], Any], load: Workload) -> Any:
    return make_pipeline(*steps(), model()).fit(load.X, load.y)


def _addable_tokens(model: Any) -> dict[str, Any]:
    """Hashing gets proofs only for tokens that the rules name. These are the benign apps'."""
    if not isinstance(model[0], HashingVectorizer):
        return {}
    load = workload("tokens", False)
    names = sorted(set(" ".join(load.X[load.y == 0]).split()))
    return {"rules": {"default": "decrease", "features": [{"names": names, "allow": "both"}]}}


KINDS = {
    f"{step}-{model}": Kind(
        partial(_fit, steps, MODELS[model]),
        tables=("tokens",) if step in VECTORIZERS else NUMERIC_TABLES,
        text=step == "target",
        options=_addable_tokens,
    )
    for step, steps in (STEPS | VECTORIZERS).items()
    for model in MODELS
    if step != "bare" or model == "xgboost"
}
