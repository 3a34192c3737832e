"""Which features a learning scanner is shown: none, the top twenty, or all."""

import numpy as np

from redan.core.arrays import Floats
from redan.scan import traffic
from redan.scan.classifier import Classifier
from redan.scan.detector import ScanDetector
from redan.scan.features import WIDTH, features

VISIBILITIES = ("black", "gray", "white")
TOP = 20


def visible(detector: ScanDetector, visibility: str) -> list[int]:
    """Gray takes the top features by XGBoost's gain, and for any other model by mean absolute SHAP value."""
    if visibility != "gray":
        return list(range({"black": 0, "white": WIDTH}[visibility]))
    merit = detector.recipe.get("gains")
    if not (isinstance(merit, list) and len(merit) == WIDTH and all(type(gain) is float for gain in merit)):
        rng = np.random.default_rng(0)
        classes = (traffic.benign(1), traffic.plain_scans(24))
        rows = np.vstack([rng.choice(features(records), 24) for records in classes])
        merit = np.mean([np.abs(shapley(detector.classifier, row, rows[::3], rng)) for row in rows], axis=0)
    return np.argsort(-np.array(merit), kind="stable")[:TOP].tolist()


def shapley(classifier: Classifier, row: Floats, background: Floats, rng: np.random.Generator) -> Floats:
    """Permutation SHAP: each feature's mean gain as background rows turn into `row`, in random order."""
    turn = rng.random((len(background), WIDTH)).argsort(axis=1)
    walks = np.where(turn[:, None] < np.arange(WIDTH + 1)[:, None], row, background[:, None])
    gains = np.diff(classifier.scores(walks.reshape(-1, WIDTH)).reshape(len(background), -1), axis=1)
    return np.take_along_axis(gains, turn, axis=1).mean(axis=0)
