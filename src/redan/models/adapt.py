"""Choosing the adapter that turns a fitted object or a function into a `Detector`."""

from redan.core.errors import InputError
from redan.models.detector import Detector, Options
from redan.models.function import SCORING_METHODS, from_function, from_object
from redan.models.libraries import libraries


def adapt_object(model: object, options: Options) -> Detector:
    """The detector for a model that is already in memory."""
    if isinstance(model, Detector):
        return model
    if isinstance(model, type):
        raise InputError(f"The model is the class {model.__name__} itself. Pass a fitted object of it.")
    # Redan's own models and services adapt themselves.
    if callable(own_adapter := getattr(type(model), "detector", None)):
        return own_adapter(model, options)
    # The nearest class decides: an XGBClassifier is a scikit-learn estimator too.
    for ancestor in type(model).__mro__:
        if library := libraries().get(str(ancestor.__module__).partition(".")[0]):
            return library.adapt(model, options)
    if any(hasattr(model, method) for method in SCORING_METHODS):
        return from_object(model, options)
    if callable(model):
        return from_function(model, options)
    raise InputError(
        f"The model is a {type(model).__name__}, which gives no scores. "
        "Pass a fitted classifier, the path of a model file, or a function from a batch of rows to scores."
    )
