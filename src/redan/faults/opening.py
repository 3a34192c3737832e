"""From a user's model and table to a `Subject`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from redan.core.arrays import Floats, Matrix, last_float, to_csr, to_dense
from redan.core.errors import InputError
from redan.faults.engines.base import Engine
from redan.faults.engines.forms import engine_for
from redan.faults.libraries import library_of, own_engines
from redan.faults.subject import Subject
from redan.models.detector import Detector, NotLowerable, Options
from redan.models.forms import Pool
from redan.models.graphs.symbolic import matrices_apart
from redan.models.load import as_detector
from redan.models.parity import checked
from redan.training.splits import row_groups


@dataclass(frozen=True)
class _Part:
    """A model, or the last step of a pipeline, with the rows that it is given."""

    detector: Detector
    X: Matrix
    names: Sequence[str] | None


def subject_of(
    detector: Detector,
    X: Matrix,
    y: Any,
    names: Sequence[str],
    threshold: float,
    options: Options = Options(),  # noqa: B008
) -> Subject:
    """`X` has the detector's own columns, and rows that it can score."""
    groups = row_groups(X)
    X = X[np.unique(groups, return_index=True)[1]]
    malicious, benign = (np.bincount(groups[y == label], minlength=X.shape[0]) for label in (1, 0))
    scores, reason = detector.score(X), None
    for part, own in _ways(_Part(detector, X, names), options):
        try:
            engine, cut = _engine(part, own, scores, threshold)
        except NotLowerable as error:
            reason = error
            continue
        return Subject(engine, malicious, benign, cut, part.names or (), "library" if own else "redan")
    raise InputError(
        f"Redan cannot flip bits in this model ({detector.description}): {reason}. It takes linear models, "
        "feed-forward networks, tree ensembles, kernel SVMs, votes of those, and its own HMM and LSTM."
    )


def _ways(whole: _Part, options: Options) -> Iterator[tuple[_Part, bool]]:
    """What to try, best first, and whether on the library's own arrays."""
    last = None
    if library_of(whole.detector.source) == "sklearn":
        with suppress(InputError, ValueError, TypeError):
            last = _last_step(whole, options)
    if whole.detector.source is not None:
        yield last or whole, True
    yield from ((part, False) for part in (whole, last) if part)


def _last_step(whole: _Part, options: Options) -> _Part | None:
    """A wrapper's own estimator, on what its pipeline's earlier steps make of the rows."""
    from redan.models.scikit.kinds import chain, transformers_of
    from redan.models.scikit.scorer import silence

    layers, feed = chain(whole.detector.source), whole.detector.score
    steps = [step for layer in layers for step in transformers_of(layer)]
    if len(layers) == 1:
        return None
    X, names = whole.X, whole.names
    with silence():
        if steps:
            layout = feed.layout  # type: ignore[attr-defined]
            dtype = layout.common_type(layout.float_dtypes)
            if feed.needs_sparse or (sparse.issparse(X) and feed.takes_sparse):  # type: ignore[attr-defined]
                X = sparse.csr_matrix(X, dtype=dtype, copy=True)
            else:
                X = np.array(to_dense(X, dtype))
                X = layout.frame(X, layout.float_dtypes) if layout.fitted else X
            names = layout.fitted or names
        for step in steps:
            X = step.transform(X)
            try:
                names = names and tuple(map(str, step.get_feature_names_out(names)))
            except (AttributeError, ValueError):
                names = None
    packed = sparse.issparse(X) and bool(steps)
    X = to_csr(X, X.dtype) if sparse.issparse(X) else np.asarray(X)
    X = X if X.dtype.kind == "f" else X.astype(np.float64)
    inner = replace(
        options.with_data(names=(), categories={}, dtype=X.dtype.type),
        # With a threshold, the last step scores by its probability, as the whole pipeline does.
        threshold=0.5 if whole.detector.probability else None,
        zeros=options.zeros or ("missing" if packed else None),
    )
    return _Part(as_detector(layers[-1], inner), X, names)


def _engine(part: _Part, own: bool, scores: Floats, threshold: float) -> tuple[Engine, float]:
    """The engine, and the margin above which it flags a row."""
    source, column = part.detector.source, "feature" if part.names else "input"
    detector = part.detector
    if own and library_of(source) in ("torch", "keras", "onnx"):
        # An adapter keeps its lowered form, and this one is of no use to an audit.
        uncached = getattr(detector.lower, "__wrapped__", detector.lower)
        detector = replace(detector, lower=partial(matrices_apart, uncached))
    lowered = checked(detector, part.X, scores, np.zeros(part.X.shape[1], bool))
    X, form = lowered.filled(part.X), lowered.form
    link: Callable[[Floats], Floats] = lowered.link
    if isinstance(form, Pool):
        if form.moves:
            raise NotLowerable("it is a moving target, which has no one verdict on a row")
        link, form = form.level, form.tally
    cut = float(last_float(lambda margin: link(margin) <= threshold, 1)[0])
    if not own:
        return engine_for(form, X, column), cut
    margin, slack = form.margin(X), form.slack(X)
    for engine in own_engines(source, form, X, column):
        found = engine.run([tensor.values for tensor in engine.tensors]).margin
        if (np.abs(found - margin) <= slack + 1e-9 * np.abs(margin)).all():
            return engine, cut
    raise NotLowerable("its library's arrays are not its lowered form's")
