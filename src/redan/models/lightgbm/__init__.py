"""LightGBM: its scikit-learn wrappers, bare boosters, and text files."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from redan.core.arrays import Floats, Ints, Matrix
from redan.core.errors import InputError, listing, require
from redan.core.startup import booster_library
from redan.models.classes import class_notes, malicious_classes, own_threshold
from redan.models.coding import Coding
from redan.models.detector import Detector, NotLowerable, Options
from redan.models.forms import Form, Lowered, Step
from redan.models.function import from_object, overrides
from redan.models.heads import Head, describe, softmax_rows
from redan.models.lightgbm.text import ZERO, Text
from redan.models.trees import below, float32_at_most

# Every other objective answers with the margin itself.
_STEPS: dict[str, Any] = {
    **dict.fromkeys(("binary", "cross_entropy", "multiclass", "multiclassova"), "sigmoid"),
    **dict.fromkeys(("poisson", "gamma", "tweedie"), "exp"),
    "cross_entropy_lambda": "softplus",
}


def adapt(model: Any, options: Options) -> Detector:
    lightgbm = require("lightgbm", "A LightGBM model")
    if isinstance(model, lightgbm.Booster):
        return _detector(model, Text.read(model.model_to_string()), options, None)
    if not isinstance(model, lightgbm.LGBMModel):
        raise InputError(f"The model is a LightGBM {type(model).__name__}. Pass a classifier or a booster.")
    if not model.__sklearn_is_fitted__():
        raise InputError(f"The {type(model).__name__} is not fitted. Fit it first.")
    if overrides(model, "lightgbm") or getattr(model, "pred_early_stop", False):
        return from_object(model, options)
    labels = model.classes_ if isinstance(model, lightgbm.LGBMClassifier) else None
    return _detector(model.booster_, Text.read(model.booster_.model_to_string()), options, labels)


def open_bytes(data: bytes, options: Options) -> Detector:
    """A saved model. Raises ValueError if it is damaged."""
    lightgbm = booster_library("lightgbm", "A LightGBM model")
    text = Text.read(data.decode(errors="replace"))
    return _detector(lightgbm.Booster(model_str=text.vetted()), text, options, None)


def _detector(booster: Any, text: Text, options: Options, labels: Any) -> Detector:
    objective, settings = text.objective
    classes = range(max(2, text.outputs)) if labels is None else labels
    # The margins of a custom objective with many classes are read as logits.
    logits = objective == "custom" and text.outputs > 1
    step = Step("sigmoid" if logits else _STEPS.get(objective, "affine"), float(settings.get("sigmoid", 1)))
    head = Head(malicious_classes(classes, options), step, one_vs_rest=objective == "multiclassova")
    names = _names(text.names, options)
    coding = Coding.of(names, text.width, _categories(text, names, options), options)
    # LightGBM compares in float64, so it is the caller's own type that rounds an edited cell.
    single = options.data.dtype == np.float32

    def score(X: Matrix) -> Floats:
        X = coding.encode(X)
        if not X.shape[0]:
            return np.empty(0)
        if single:
            with np.errstate(over="ignore"):
                X = X.astype(np.float32, copy=False)
        if sparse.issparse(X):
            # The library drops tiny cells from dense rows only.
            cells = np.where(np.abs(X.data) <= ZERO, 0, X.data).astype(np.float64)
            X = sparse.csr_matrix((cells, X.indices, X.indptr), X.shape)
        elif X.dtype != np.float32:
            X = X.astype(np.float32 if X.dtype.itemsize <= 2 else np.float64, copy=False)
        answer = booster.predict(X, num_threads=options.jobs)
        return head.score(softmax_rows(answer) if logits else answer)

    def lower() -> Lowered:
        if text.is_linear:
            raise NotLowerable("its leaves are linear models (linear_tree)")
        if "sqrt" in settings:
            raise NotLowerable("its output is squared (reg_sqrt)")
        if text.zero_as_missing.any() and (coding.texts or coding.numbers):
            coded = np.isin(text.nodes.feature, [*coding.texts, *coding.numbers])
            if (coded & text.zero_as_missing).any():
                raise NotLowerable("it reads the first of an ordered column's categories as missing")
        nodes = coding.rewrite(text.nodes.as_missing(-ZERO, ZERO, text.zero_as_missing), text.sets, _span)
        rounds = len(text.trees) // text.outputs
        scale = 1 / rounds if "average_output" in text.header else 1

        def form(signs: Floats) -> Form:
            forest = nodes.forest(coding.width, weights=scale * np.tile(signs, rounds))
            return replace(forest, threshold=float32_at_most(forest.threshold)) if single else forest

        return head.lower(text.outputs, form)

    threshold = (
        own_threshold(head.flagged) if labels is not None and head.probability and not logits else None
    )
    return Detector(
        describe("LightGBM", len(text.trees)),
        score,
        lower,
        threshold,
        head.probability,
        coding.names,
        coding.width,
        class_notes(classes, head.flagged),
        source=text,
    )


def _span(codes: Ints) -> tuple[Floats, Floats]:
    """A cell is cut toward 0 to make a code."""
    return np.where(codes == 0, np.nextafter(-1, 0), codes), below(codes + 1)


def _names(stored: list[str], options: Options) -> list[str] | None:
    """The columns as the data spells them: LightGBM stores a space in a name as an underscore."""
    if all(name == f"Column_{column}" for column, name in enumerate(stored)):
        return None
    given = {*options.data.names, *options.data.categories}
    spellings: dict[str, list[str]] = {}
    for name in given.difference(stored):
        spellings.setdefault(name.replace(" ", "_").strip("_"), []).append(name)
    matches = ([] if name in given else spellings.get(name.strip("_"), []) for name in stored)
    return [found[0] if len(found) == 1 else name for name, found in zip(stored, matches, strict=True)]


def _categories(text: Text, names: list[str] | None, options: Options) -> dict[int, Sequence[Any]]:
    """LightGBM stores a frame's lists of categories in order, but not the columns that they belong to."""
    lists, columns = text.frame_categories, text.categorical
    if not lists or names is None:
        return {}
    # Ordered categories are coded without being declared; declared columns may have been plain numbers.
    texts = [column for column, name in enumerate(names) if name in options.data.categories]
    for choice in (columns, sorted({*columns, *texts}), texts):
        if len(choice) == len(lists):
            return dict(zip(choice, lists, strict=True))
    raise InputError(
        f"Cannot tell which of the LightGBM model's columns have the categories {listing(lists, 3)}. "
        "Pass a function that builds the frame and calls the model."
    )
