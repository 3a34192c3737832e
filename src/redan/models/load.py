"""From whatever the user holds to a `Detector`."""

import os
from pathlib import Path
from typing import Any

from redan.core.errors import InputError, require
from redan.models.detector import Detector, Options
from redan.models.function import from_function, from_object
from redan.models.libraries import libraries


def require_missing(error: Exception, path: Path) -> None:
    """Fail with the install command if `error` is about a library that Redan reads. A file can name any."""
    if (library := str(getattr(error, "name", "")).partition(".")[0]) in libraries():
        require(library, str(path))


def as_detector(model: Any, options: Options = Options()) -> Detector:  # noqa: B008
    """A detector from a fitted object, a path, or a function from a batch of rows to scores."""
    if isinstance(model, Detector):
        return model
    if isinstance(model, str | os.PathLike):
        from redan.models.files import open_detector

        return open_detector(Path(model), options)
    if isinstance(model, type):
        raise InputError(f"The model is the class {model.__name__} itself. Pass a fitted object of it.")
    if callable(getattr(type(model), "detector", None)):
        return model.detector(options)
    # The nearest class decides: an XGBClassifier is a scikit-learn estimator too.
    for kind in type(model).__mro__:
        if library := libraries().get(str(kind.__module__).partition(".")[0]):
            return library.adapt(model, options)
    if hasattr(model, "predict_proba") or hasattr(model, "decision_function"):
        return from_object(model, options)
    if callable(model):
        return from_function(model, options)
    raise InputError(
        f"The model is a {type(model).__name__}, which gives no scores. "
        "Pass a fitted classifier, the path of a model file, or a function from a batch of rows to scores."
    )
