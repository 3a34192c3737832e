"""The features that a learning scanner is shown: none (black box), the top twenty (gray) or all (white)."""

import numpy as np

from redan.core.arrays import Floats
from redan.scan import traffic
from redan.scan.detection.classifier import Classifier
from redan.scan.detector import ScanDetector
from redan.scan.features import WIDTH, features

VISIBILITIES = ("black", "gray", "white")
_GRAY_FEATURES = 20
# The records of each class over which SHAP values are averaged. A third of them are the background.
_SHAP_RECORDS = 24


def visible_features(detector: ScanDetector, visibility: str) -> list[int]:
    """The positions of the detector's features that are shown under one of `VISIBILITIES`."""
    if visibility == "gray":
        return np.argsort(-_importances(detector), kind="stable")[:_GRAY_FEATURES].tolist()
    return {"black": [], "white": list(range(WIDTH))}[visibility]


def _importances(detector: ScanDetector) -> Floats:
    """XGBoost's gains where the detector has them, and otherwise mean absolute SHAP values."""
    gains = detector.recipe.get("gains")
    if isinstance(gains, list) and len(gains) == WIDTH and all(type(gain) is float for gain in gains):
        return np.array(gains)
    rng = np.random.default_rng(0)
    classes = (traffic.benign_records(hours=1), traffic.plain_scans(count=24))
    rows = np.vstack([rng.choice(features(records), _SHAP_RECORDS) for records in classes])
    return np.mean([np.abs(shapley(detector.classifier, row, rows[::3], rng)) for row in rows], axis=0)


def shapley(classifier: Classifier, row: Floats, background: Floats, rng: np.random.Generator) -> Floats:
    """Permutation SHAP: each feature's mean gain as background rows turn into `row`, in random order."""
    # Each background row takes on the features of `row` one at a time, in the order of their rank.
    rank = rng.random((len(background), WIDTH)).argsort(axis=1)
    paths = np.where(rank[:, None] < np.arange(WIDTH + 1)[:, None], row, background[:, None])
    gains = np.diff(classifier.scores(paths.reshape(-1, WIDTH)).reshape(len(background), -1), axis=1)
    return np.take_along_axis(gains, rank, axis=1).mean(axis=0)
