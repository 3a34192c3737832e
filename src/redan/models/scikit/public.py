"""The `PublicInterface` of a scikit-learn model: the user's own object, called on the user's own rows."""

from collections.abc import Callable, Sequence

import joblib
import numpy as np

from redan.core.arrays import Bools, Floats
from redan.models.classes import predicted_flags
from redan.models.containers import Batch
from redan.models.detector import PublicInterface
from redan.models.public_rows import copied, quietly
from redan.models.scikit._compat import Estimator
from redan.models.scikit.verdict import Verdict


def public_interface(
    model: Estimator,
    verdict: Verdict,
    labels: Sequence[object],
    prepare: Callable[[Batch], object],
    columns: tuple[str, ...] | None,
) -> PublicInterface:
    """The model's own `predict` and scores.

    Args:
        model: The user's object.
        verdict: Says which classes are malicious, and which method gives the scores.
        labels: What `predict` calls each class.
        prepare: Turns a copy of the caller's rows into what the owner hands the model.
        columns: The columns that it reads.
    """
    flagged = verdict.flagged

    def call(method: str, rows: Batch) -> Floats:
        # A forest that adds its trees on several threads breaks a tie differently from call to call.
        with quietly(), joblib.parallel_config(backend="sequential"):
            return np.asarray(getattr(model, method)(prepare(copied(rows))))

    def verdicts(rows: Batch) -> Bools:
        return predicted_flags(call("predict", rows), labels, flagged)

    def scores(rows: Batch) -> Floats:
        if verdict.from_probabilities:
            return call("predict_proba", rows)[:, flagged].astype(np.float64).sum(axis=1)
        values = call("decision_function", rows).astype(np.float64)
        if len(flagged) > 2:
            return values[:, flagged].max(axis=1) - values[:, ~flagged].max(axis=1)
        return values.ravel() if flagged[1] else -values.ravel()

    method = "predict_proba" if verdict.from_probabilities else "decision_function"
    has_scores = hasattr(model, method) and not verdict.top_class
    return PublicInterface(
        verdicts=verdicts if hasattr(model, "predict") else None,
        scores=scores if has_scores else None,
        columns=columns,
    )
