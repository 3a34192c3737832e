"""The model under test: its engine, its labelled rows, and the evaluation behind every reported figure."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self, cast

import numpy as np

from redan.core.arrays import Bools, Floats, Ints, Matrix, last_float
from redan.core.errors import InputError
from redan.faults.engines.base import FaultEngine, ForwardPass
from redan.faults.engines.build import form_engine, library_engines
from redan.faults.quantization import Memory, Storage, StoredTensor
from redan.faults.record import ParameterPlace, Rates, TensorLayout
from redan.models.detector import Detector, NotLowerable, Options
from redan.models.forms import Pool, Preprocessed
from redan.models.forms.composite import simple_forms
from redan.models.load import as_detector
from redan.models.parameters import LibraryParameters
from redan.models.parity import checked_form
from redan.training.splits import row_groups


class ErrorCounts(NamedTuple):
    missed: int
    false_alarms: int


@dataclass(frozen=True)
class FaultTarget:
    engine: FaultEngine
    # The engine's rows are distinct. Each stands for this many malicious, and this many benign, given rows.
    malicious: Ints
    benign: Ints
    # A row is flagged when its margin is above this.
    cutoff: float
    # The names of the engine's columns.
    names: Sequence[str]
    layout: TensorLayout = "redan"

    @cached_property
    def class_sizes(self) -> tuple[int, int]:
        return int(self.malicious.sum()), int(self.benign.sum())

    @property
    def constant_guess(self) -> float:
        """The accuracy of always answering with the larger class."""
        return max(self.class_sizes) / sum(self.class_sizes)

    @cached_property
    def original(self) -> ForwardPass:
        return self.run([None] * len(self.engine.tensors))

    def only(self, rows: Bools) -> Self:
        """The same model, with only these of the engine's rows counted."""
        return replace(self, malicious=self.malicious * rows, benign=self.benign * rows)

    def stored(self, storage: Storage) -> Memory:
        """The parameters as words. Thresholds become int8 only if that changes no row's margin."""
        memory: list[StoredTensor | None] = []
        for tensor in self.engine.tensors:
            fits = tensor.values.size and (storage == "float32" or np.isfinite(tensor.values).all())
            words = StoredTensor.of(tensor, storage) if fits else None
            if tensor.role == "thresholds" and storage == "int8":
                alone = self.run([words if other is tensor else None for other in self.engine.tensors])
                words = words if np.array_equal(alone.margin, self.original.margin) else None
            memory.append(words)
        return memory

    def run(self, memory: Memory, previous: ForwardPass | None = None) -> ForwardPass:
        pairs = zip(self.engine.tensors, memory, strict=True)
        with np.errstate(all="ignore"):
            return self.engine.run([(words or tensor).values for tensor, words in pairs], previous)

    def errors(self, margin: Floats) -> ErrorCounts:
        """A row whose margin is not a number is wrong, whatever its label."""
        missed = self.malicious @ ~(margin > self.cutoff)
        return ErrorCounts(int(missed), int(self.benign @ ~(margin <= self.cutoff)))

    def accuracy(self, errors: ErrorCounts) -> float:
        return (sum(self.class_sizes) - sum(errors)) / sum(self.class_sizes)

    def rates(self, errors: ErrorCounts) -> Rates:
        malicious, benign = self.class_sizes
        return {
            "accuracy": self.accuracy(errors),
            "detection": (malicious - errors.missed) / malicious,
            "false_positives": errors.false_alarms / benign,
        }

    def place(self, tensor_id: int, index: int) -> ParameterPlace:
        place = self.engine.place(tensor_id, index)
        feature = self.names[place["feature"]] if "feature" in place else None
        return cast(ParameterPlace, {**place, "feature": feature})


class _ModelWithRows(NamedTuple):
    """A model, or the final step of a pipeline, with the rows that it is given."""

    detector: Detector
    X: Matrix
    names: Sequence[str] | None


def fault_target(
    detector: Detector,
    X: Matrix,
    y: Ints,
    names: Sequence[str],
    threshold: float,
    options: Options = Options(),  # noqa: B008
) -> FaultTarget:
    """`X` has the detector's own columns, and rows that it can score."""
    groups = row_groups(X)
    X = X[np.unique(groups, return_index=True)[1]]
    malicious, benign = (np.bincount(groups[y == label], minlength=X.shape[0]) for label in (1, 0))
    scores = detector.score(X)
    for subject, library in _attempts(_ModelWithRows(detector, X, names), options):
        try:
            engine, cutoff = _checked_engine(subject, library, scores, threshold)
        except NotLowerable as error:
            reason = error
        else:
            layout: TensorLayout = "library" if library else "redan"
            return FaultTarget(engine, malicious, benign, cutoff, subject.names or (), layout)
    raise InputError(
        f"Redan cannot flip bits in this model ({detector.description}): {reason}. It takes linear models, "
        "feed-forward networks, tree ensembles, kernel SVMs, votes of those, and its own HMM and LSTM."
    )


def _attempts(
    whole: _ModelWithRows, options: Options
) -> Iterator[tuple[_ModelWithRows, LibraryParameters | None]]:
    """The library's arrays first, since the owner can replay flips in those. Then the lowered form's."""
    final = None
    library = whole.detector.parameters
    if library and library.final_step:
        with suppress(InputError, ValueError, TypeError):
            step = library.final_step(whole.X, whole.names)
            options = replace(
                options.with_data(names=(), categories={}, dtype=step.X.dtype.type),
                # With a threshold, the final step scores by its probability, as the whole pipeline does.
                threshold=0.5 if whole.detector.probability else None,
                zeros=options.zeros or ("missing" if step.is_sparse else None),
            )
            final = _ModelWithRows(as_detector(step.estimator, options), step.X, step.names)
    if library := (final or whole).detector.parameters:
        yield final or whole, library
    yield from ((subject, None) for subject in (whole, final) if subject)


def _checked_engine(
    subject: _ModelWithRows, library: LibraryParameters | None, scores: Floats, threshold: float
) -> tuple[FaultEngine, float]:
    """An engine that agrees with the whole model's `scores`, and the margin above which it flags a row."""
    detector = subject.detector
    if library and library.lower:
        detector = replace(detector, lower=library.lower)
    lowered = checked_form(detector, subject.X, scores, np.zeros(subject.X.shape[1], bool))
    if any(isinstance(part, Preprocessed) for part in simple_forms(lowered.form)):
        raise NotLowerable("bit faults are not followed through its preprocessing")
    X = lowered.filled(subject.X)
    form = lowered.form
    link: Callable[[Floats], Floats] = lowered.link
    if isinstance(form, Pool):
        if form.moves:
            raise NotLowerable("it is a moving target, which has no one verdict on a row")
        link, form = form.level, form.tally
    cutoff = float(last_float(lambda margin: link(margin) <= threshold, 1)[0])
    column = "feature" if subject.names else "input"
    if library is None:
        return form_engine(form, X, column), cutoff
    margin, slack = form.margin(X), form.slack(X)
    for engine in library_engines(library, form, X, column):
        computed = engine.run([tensor.values for tensor in engine.tensors]).margin
        if (np.abs(computed - margin) <= slack + 1e-9 * np.abs(margin)).all():
            return engine, cutoff
    raise NotLowerable("its library's arrays are not its lowered form's")
