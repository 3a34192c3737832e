"""What a network's output means, and the score and lowered form that follow from it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
from scipy.special import logsumexp

from redan.core.arrays import Bools, Floats, Matrix, blocks, to_dense
from redan.core.errors import InputError, first_line
from redan.models import classes
from redan.models.detector import NotLowerable, Options
from redan.models.forms import Link, Lowered, Step
from redan.models.graphs import operations
from redan.models.graphs.operations import Shares
from redan.models.graphs.signal import Signal

# From dense float64 rows, which it may overwrite, to the model's output with a row for each.
Run = Callable[[Floats], Any]


def probes(width: int) -> Floats:
    """Rows of 0 and 1, then as many of whole numbers of every size, to see what range an output has."""
    rng, count = np.random.default_rng(0), int(np.clip(2**20 // width, 4, 64))
    bits = rng.random((count, width)) < np.append(0, np.geomspace(0.5 / width, 1, count - 1))[:, None]
    return np.vstack([bits, np.round(rng.normal(size=bits.shape) * np.geomspace(1, 1e4, count)[:, None])])


def outputs(run: Run, X: Matrix, name: str) -> Floats:
    """The model's output as a matrix, worked out a block of rows at a time."""
    parts = []
    for block in blocks(X.shape[0], max(X.shape[1], 1024)):
        rows = np.array(to_dense(X[block]))
        try:
            answer = np.asarray(run(rows), np.float64)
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
    # A block of which no row could be scored has one column.
    columns = max(part.shape[1] for part in parts)
    return np.vstack([np.broadcast_to(part, (len(part), columns)) for part in parts])


@dataclass(frozen=True)
class Reading:
    """`values` are logits or decision values, `mirrored` a pair (-d, d), `logs` log-probabilities."""

    kind: Literal["probabilities", "logs", "values", "mirrored"]
    # For each class. A single column stands for the second of two.
    flagged: Bools
    columns: int
    labels: tuple[Any, ...]

    @classmethod
    def of(
        cls, run: Run, width: int, name: str, options: Options, linear: bool, labels: Sequence[Any] = ()
    ) -> Self:
        """Tell by the outputs on made-up rows. `linear` says that the last step is a weighted sum."""
        rows = probes(width)
        try:
            seen = outputs(run, rows, name)
        except InputError:
            seen = outputs(run, rows[: len(rows) // 2], name)
        columns, seen = seen.shape[1], seen[np.isfinite(seen).all(axis=1)]
        if not len(seen):
            raise InputError(f"The {name} gives no finite score for any row. Check its weights for NaN.")
        if len(labels) != max(columns, 2):
            if labels:
                raise InputError(
                    f"The {name} gives {columns} scores a row for {len(labels)} classes. "
                    "Export it with probabilities."
                )
            labels = range(max(columns, 2))
        within = bool(((seen > -1e-4) & (seen < 1 + 1e-4)).all())
        kind: Any = "values"
        if within and (not linear if columns == 1 else np.allclose(seen.sum(axis=1), 1, atol=0.02)):
            kind = "probabilities"
        elif columns > 1 and np.allclose(logsumexp(seen, axis=1), 0, atol=0.02):
            kind = "logs"
        elif columns == 2 and seen.any() and (seen[:, 0] == -seen[:, 1]).all():
            kind = "mirrored"
        return cls(kind, classes.malicious_classes(labels, options), columns, tuple(labels))

    @property
    def probability(self) -> bool:
        return self.kind in ("probabilities", "logs")

    @property
    def notes(self) -> tuple[str, ...]:
        named = classes.class_notes(self.labels, self.flagged)
        if self.columns == 1:
            return (
                f"The model's one output is read as a {'probability' if self.probability else 'logit'}.",
                *named,
            )
        if self.kind == "values":
            return ("The score is the model's highest malicious logit less its highest benign one.", *named)
        return named

    def scorer(self, run: Run, name: str) -> Callable[[Matrix], Floats]:
        return lambda X: self.score(outputs(run, X, name)) if X.shape[0] else np.empty(0)

    def score(self, answer: Floats) -> Floats:
        if answer.shape[1] == 1:
            return answer[:, 0] if self.flagged[1] else self.probability - answer[:, 0]
        if self.kind != "values":
            return classes.flagged_share(np.exp(answer) if self.kind == "logs" else answer, self.flagged)
        with np.errstate(invalid="ignore"):
            return answer[:, self.flagged].max(axis=1) - answer[:, ~self.flagged].max(axis=1)

    def lower(self, output: Any) -> Lowered:
        """The lowered form of `score`, given the graph's output."""
        if not operations.varies(output) or output.units != self.columns:
            raise NotLowerable("its output does not follow from the row")
        if isinstance(output, Shares):
            source, lowered = output.logits, self._softmax(output)
        else:
            source, lowered = output, self._plain(output)
        # A sum would carry a missing cell of a column that the model drops.
        fill = np.where(source.reads, source.fill, 0.0)
        return replace(lowered, fill=None if np.isnan(fill).all() else fill)

    def _softmax(self, shares: Shares) -> Lowered:
        counted = self.flagged if self.columns > 1 else np.array([True])
        times = np.bincount(shares.classes[counted], minlength=shares.logits.units)
        if not self.probability or shares.log != (self.kind == "logs") or times.max() > 1:
            raise NotLowerable("its output is not the probabilities of its softmax")
        flagged = (times == 1) if self.columns > 1 or self.flagged[1] else (times == 0)
        gaps = _gaps(shares.logits, flagged)
        return classes.softmax([gaps.take([unit]).form() for unit in range(gaps.units)], gaps.precision)

    def _plain(self, output: Signal) -> Lowered:
        if self.kind == "logs":
            raise NotLowerable("its log-probabilities do not come from a log-softmax")
        if self.columns == 1:
            return _linked(output if self.flagged[1] else output.scaled(-1.0, float(self.probability)))
        if self.kind != "values":
            return _linked(output.then(self.flagged[:, None].astype(np.float64)))
        if np.count_nonzero(~self.flagged) == 1 and not output.layers and output.leaves is None:
            return Lowered(_gaps(output, self.flagged).form())
        bad, good = (
            operations.maximum(output.take(np.flatnonzero(side))) for side in (self.flagged, ~self.flagged)
        )
        return _linked(operations.add(bad, good, -1))


def _gaps(logits: Signal, flagged: Bools) -> Signal:
    """Each malicious class's logit less the benign one's."""
    benign = np.eye(logits.units, 1, -classes.sole_benign(flagged))
    return logits.then(np.eye(logits.units)[:, flagged] - benign)


def _linked(score: Signal) -> Lowered:
    """One unit as a form, with a final sigmoid or tanh moved into the link."""
    weights, gross = to_dense(score.weights)[:, 0], to_dense(score.gross)[:, 0]
    used = np.flatnonzero(gross)
    curved = score.layers and score.layers[-1].activation in ("sigmoid", "tanh")
    if not curved or len(used) != 1 or not weights[used[0]]:
        return Lowered(score.form())
    scale, shift, steepness = float(weights[used[0]]), float(score.bias[0]), 1.0
    if score.layers[-1].activation == "tanh":
        scale, shift, steepness = 2 * scale, shift - scale, 2.0
    margin = score.undone().take(used)
    if scale < 0:
        margin, scale, shift = margin.scaled(-1.0), -scale, shift + scale
    steps = (
        Step("sigmoid", steepness),
        *([Step("affine", scale, shift)] if (scale, shift) != (1, 0) else []),
    )
    size = max(1.0, gross.sum() + score.gross_bias[0])
    return Lowered(margin.form(), Link(steps, (16 + score.roundings) * score.precision * size))
