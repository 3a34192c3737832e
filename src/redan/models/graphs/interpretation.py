"""Interpreting a model's output: what its columns mean, and the score and lowered form that follow."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from redan.core.arrays import Bools, Floats, Matrix, blocks, to_dense
from redan.core.errors import InputError, first_line
from redan.models import classes
from redan.models.containers import Batch
from redan.models.detector import NotLowerable, Options, PublicInterface
from redan.models.forms import Form, Link, Lowered, Step
from redan.models.graphs import operations
from redan.models.graphs.operations import SoftmaxOutput
from redan.models.graphs.symbolic import SymbolicTensor
from redan.models.verdicts import are_probabilities, probes

# From dense float64 rows, which it may overwrite, to the model's output with a row for each.
Run: TypeAlias = Callable[[Floats], ArrayLike]
# `values` are logits or decision values, `mirrored` a pair (-d, d), and `logs` log-probabilities.
OutputKind: TypeAlias = Literal["probabilities", "logs", "values", "mirrored"]

# Blocks are sized as if rows were at least this wide, since a network's hidden layers may be.
_HIDDEN_WIDTH = 1024
# How far the probabilities of the classes may be from adding up to 1, in half precision.
_LOOSE_SUM = 0.02
# The same, where "above 0.5" has to mean "the larger of two". Two separate sigmoids can pass the loose test.
_TIGHT_SUM = 1e-4
# A bound on the error of a library's sigmoid or tanh, in roundings.
_CURVE_ROUNDINGS = 16
# How PyTorch and onnxruntime say that a code is not in an embedding.
_UNKNOWN_CODE = ("index out of range in self", "indices element out of data bounds")


def outputs(run: Run, X: Matrix, name: str) -> Floats:
    """The model's output as a matrix, worked out a block of rows at a time."""
    parts = []
    for block in blocks(X.shape[0], max(X.shape[1], _HIDDEN_WIDTH)):
        rows = np.array(to_dense(X[block]))
        try:
            answer = _known_codes_only(run, rows)
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"The {name} failed on rows of {X.shape[1]:,} columns: {first_line(error)}. "
                "Check that the data has the columns that it was trained on."
            ) from error
        if answer.shape[:1] != (len(rows),) or not answer.size:
            raise InputError(
                f"The {name} gave an array of shape {answer.shape} for {len(rows):,} rows. "
                "It must give one score a row, or one a class."
            )
        parts.append(answer.reshape(len(rows), -1))
    return _joined(parts)


def _known_codes_only(run: Run, rows: Floats) -> Floats:
    """An embedding refuses a whole batch for one code that it lacks. Only those rows get NaN."""
    try:
        return np.asarray(run(rows), np.float64)
    except Exception as error:
        if not any(words in str(error) for words in _UNKNOWN_CODE):
            raise
    if len(rows) == 1:
        return np.full((1, 1), np.nan)
    return _joined([_known_codes_only(run, half).reshape(len(half), -1) for half in np.array_split(rows, 2)])


def _joined(parts: list[Floats]) -> Floats:
    # A block of which no row could be scored is one column of NaN.
    columns = max(part.shape[1] for part in parts)
    return np.vstack([np.broadcast_to(part, (len(part), columns)) for part in parts])


@dataclass(frozen=True, kw_only=True)
class Interpretation:
    """The meaning of a model's output, which has one column, or one for each class."""

    kind: OutputKind
    columns: int
    labels: tuple[object, ...]
    # Whether each class is malicious. A single column stands for the second of two.
    malicious: Bools
    # Whether the verdict is the class with the largest output, and not a threshold of the user's.
    by_largest_class: bool

    @classmethod
    def of(
        cls,
        run: Run,
        width: int,
        name: str,
        options: Options,
        *,
        ends_in_sum: bool,
        labels: Sequence[object] = (),
        malicious: Bools | None = None,
    ) -> Self:
        """Infer the interpretation from the outputs for made-up rows.

        A model that `ends_in_sum` gives no probability, however small its output. Classes are numbered
        from 0 unless it has `labels`, and `malicious` overrides what those labels say.
        """
        seen = _probe_outputs(run, width, name)
        columns = seen.shape[1]
        if labels and len(labels) != max(columns, 2):
            raise InputError(
                f"The {name} gives {columns} scores a row for {len(labels)} classes. "
                "Export it with probabilities."
            )
        if columns == width > 2 and not (labels or options.benign or options.malicious):
            raise InputError(
                f"The {name} gives one output for each of its {width:,} columns. If it is an autoencoder, "
                "make its output the reconstruction error, such as ((decoded - x) ** 2).mean(1), and give "
                "--threshold. If its outputs are classes, name the benign ones with --benign."
            )
        labels = tuple(labels or range(max(columns, 2)))
        by_largest_class = columns > 1 and classes.follows_predict(options)
        return cls(
            kind=_kind(seen, ends_in_sum, _TIGHT_SUM if by_largest_class else _LOOSE_SUM),
            columns=columns,
            labels=labels,
            malicious=classes.malicious_classes(labels, options) if malicious is None else malicious,
            by_largest_class=by_largest_class,
        )

    @property
    def probability(self) -> bool:
        return self.kind in ("probabilities", "logs")

    @property
    def threshold(self) -> float | None:
        """The score above which a malicious class is the largest, if the verdict goes by that."""
        if not self.by_largest_class:
            return None
        tie = 0.5 if self.probability else 0.0
        return tie if self.columns > 2 else classes.own_threshold(self.malicious, tie)

    @property
    def notes(self) -> tuple[str, ...]:
        named = classes.class_notes(self.labels, self.malicious)
        if self.columns > 1 and self.kind == "values":
            return ("The score is the model's highest malicious output less its highest benign one.", *named)
        return named

    def scorer(self, run: Run, name: str) -> Callable[[Matrix], Floats]:
        """A `Detector.score`. Where classes tie, the first is the verdict, as in `argmax`."""

        def score(X: Matrix) -> Floats:
            if not X.shape[0]:
                return np.empty(0)
            answer = outputs(run, X, name)
            if self.threshold is None:
                return self.score(answer)
            return classes.match_verdicts(
                self.score(answer), self.malicious[answer.argmax(axis=1)], self.threshold
            )

        return score

    def score(self, answer: Floats) -> Floats:
        """The score of each row, from the model's output."""
        if answer.shape[1] == 1:
            if self.malicious[1]:
                return answer[:, 0]
            return 1 - answer[:, 0] if self.probability else -answer[:, 0]
        if self.kind == "logs":
            answer = np.exp(answer)
        if self.kind == "values":
            with np.errstate(invalid="ignore"):
                return classes.top_class_gap(answer, self.malicious)
        if self.compares_many:
            return classes.top_class_share(answer, self.malicious)
        return classes.malicious_share(answer, self.malicious)

    @property
    def compares_many(self) -> bool:
        """Whether the verdict is the largest of more than two classes."""
        return self.by_largest_class and self.columns > 2

    def public(self, call: Callable[[Batch], ArrayLike]) -> PublicInterface:
        """The model as its owner calls it, given its output for the owner's rows.

        It checks `score`, and so works the score out again in its own way.
        """
        malicious_columns = np.flatnonzero(self.malicious)

        def matrix(rows: Batch) -> Floats:
            return np.asarray(call(rows), np.float64).reshape(rows.shape[0], -1)

        def verdicts(rows: Batch) -> Bools:
            return np.isin(matrix(rows).argmax(axis=1), malicious_columns)

        def scores(rows: Batch) -> Floats:
            values = np.exp(matrix(rows)) if self.kind == "logs" else matrix(rows)
            if values.shape[1] == 1:
                values = np.hstack([1 - values if self.probability else np.zeros_like(values), values])
            malicious = values[:, malicious_columns]
            benign = np.delete(values, malicious_columns, axis=1)
            if self.kind == "values":
                return malicious.max(axis=1) - benign.max(axis=1)
            if self.compares_many:
                return malicious.max(axis=1) / (malicious.max(axis=1) + benign.max(axis=1))
            return malicious.sum(axis=1)

        return PublicInterface(verdicts=verdicts if self.by_largest_class else None, scores=scores)

    def lower(self, output: object) -> Lowered:
        """The lowered form of `score`, given the graph's output as a function of the row."""
        if not isinstance(output, SymbolicTensor | SoftmaxOutput) or output.units != self.columns:
            raise NotLowerable("its output does not follow from the row")
        if isinstance(output, SoftmaxOutput):
            source = output.logits
            lowered = self._lower_softmax(output)
        else:
            source = output
            lowered = self._lower_values(output)
        # A column that the model drops gets 0 for a missing cell, since 0 * NaN would spoil every sum.
        fill = np.where(source.reads, source.fill, 0.0)
        return replace(lowered, fill=None if np.isnan(fill).all() else fill)

    def _lower_softmax(self, softmax: SoftmaxOutput) -> Lowered:
        counted = self.malicious if self.columns > 1 else np.array([True])
        times_counted = np.bincount(softmax.classes[counted], minlength=softmax.logits.units)
        if not self.probability or softmax.is_log != (self.kind == "logs") or times_counted.max() > 1:
            raise NotLowerable("its output is not the probabilities of its softmax")
        if self.compares_many:
            logits = softmax.logits.take(softmax.classes)
            return classes.softmax([_largest_margin(logits, self.malicious)], logits.precision)
        malicious = times_counted == 1
        if self.columns == 1 and not self.malicious[1]:
            malicious = ~malicious
        margins = _margins(softmax.logits, malicious)
        forms = [margins.take([unit]).form() for unit in range(margins.units)]
        return classes.softmax(forms, margins.precision)

    def _lower_values(self, output: SymbolicTensor) -> Lowered:
        if self.kind == "logs":
            raise NotLowerable("its log-probabilities do not come from a log-softmax")
        if self.columns == 1:
            return _with_link(output if self.malicious[1] else output.scaled(-1.0, float(self.probability)))
        if self.kind == "values":
            return Lowered(_largest_margin(output, self.malicious))
        if self.compares_many:
            raise NotLowerable("its probabilities do not come from a softmax")
        return _with_link(output.affine(self.malicious[:, None].astype(np.float64)))


def _probe_outputs(run: Run, width: int, name: str) -> Floats:
    """The model's finite outputs for made-up rows."""
    rows = probes(width)
    try:
        seen = outputs(run, rows, name)
    except InputError:
        # It may take only 0 and 1, which the first half holds.
        seen = outputs(run, rows[: len(rows) // 2], name)
    seen = seen[np.isfinite(seen).all(axis=1)]
    if not len(seen):
        raise InputError(f"The {name} gives no finite score for any row. Check its weights for NaN.")
    return seen


def _kind(seen: Floats, ends_in_sum: bool, tolerance: float) -> OutputKind:
    if seen.shape[1] == 1:
        return "probabilities" if are_probabilities(seen) and not ends_in_sum else "values"
    if are_probabilities(seen) and np.allclose(seen.sum(axis=1), 1, atol=tolerance):
        return "probabilities"
    if np.allclose(np.logaddexp.reduce(seen, axis=1), 0, atol=tolerance):
        return "logs"
    if seen.shape[1] == 2 and seen.any() and (seen[:, 0] == -seen[:, 1]).all():
        return "mirrored"
    return "values"


def _margins(logits: SymbolicTensor, malicious: Bools) -> SymbolicTensor:
    """Each malicious class's logit less that of the one benign class."""
    benign = np.eye(logits.units, 1, -classes.sole_benign(malicious))
    return logits.affine(np.eye(logits.units)[:, malicious] - benign)


def _largest_margin(logits: SymbolicTensor, malicious: Bools) -> Form:
    """The largest malicious logit less the largest benign one."""
    if not logits.layers:
        return classes.lower_top_class(lambda signs: logits.affine(signs[:, None]).form(), malicious).form
    # A network gains ReLU layers that take the maxima, and so stays one network.
    top_malicious = operations.maximum(logits.take(np.flatnonzero(malicious)))
    top_benign = operations.maximum(logits.take(np.flatnonzero(~malicious)))
    return operations.subtract(top_malicious, top_benign).form()


def _with_link(score: SymbolicTensor) -> Lowered:
    """One unit as a lowered form. A final sigmoid or tanh moves into the link, where it needs no bound."""
    weights = to_dense(score.weights)[:, 0]
    gross = to_dense(score.gross)[:, 0]
    used = np.flatnonzero(gross)
    ends_in_curve = bool(score.layers) and score.layers[-1].activation in ("sigmoid", "tanh")
    if not ends_in_curve or len(used) != 1 or not weights[used[0]]:
        return Lowered(score.form())

    # score = scale * sigmoid(steepness * margin) + shift
    margin = score.last_preactivation().take(used)
    scale = float(weights[used[0]])
    shift = float(score.bias[0])
    steepness = 1.0
    if score.layers[-1].activation == "tanh":
        # tanh(m) = 2 sigmoid(2 m) - 1
        shift -= scale
        scale *= 2
        steepness = 2.0
    if scale < 0:
        # A link must rise, and sigmoid(m) = 1 - sigmoid(-m).
        margin = margin.scaled(-1.0)
        shift += scale
        scale = -scale
    steps = [Step("sigmoid", steepness)]
    if (scale, shift) != (1, 0):
        steps.append(Step("affine", scale, shift))
    magnitude = max(1.0, gross.sum() + score.gross_bias[0])
    error = (_CURVE_ROUNDINGS + score.roundings) * score.precision * magnitude
    return Lowered(margin.form(), Link(tuple(steps), error))
