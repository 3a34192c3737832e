"""Feeding rows to an onnxruntime session."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnxruntime

from redan.core import limits
from redan.core.arrays import Floats, Ints
from redan.core.errors import InputError, first_line, listing
from redan.data.table import indicator
from redan.models.detector import Options
from redan.models.function import raw_columns

_TYPES = {"float": "float32", "double": "float64", "string": "object"}
_SCORES = ("tensor(float)", "tensor(double)", "tensor(float16)")
_MOST_BATCH = 2**16


def start(model: Any) -> Any:
    """A session on one thread, so that its sums have one order. Redan's own threads share it."""
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = settings.inter_op_num_threads = 1
    settings.log_severity_level = 4
    try:
        return onnxruntime.InferenceSession(model.SerializeToString(), settings, ["CPUExecutionProvider"])
    except Exception as error:
        raise InputError(
            f"onnxruntime cannot load the model: {first_line(error)}. Export it again."
        ) from error


@dataclass(frozen=True)
class Input:
    name: str
    dtype: np.dtype
    # The rows that it must be given at a time, if that is fixed.
    batch: int | None
    # Its shape, with -1 for the batch.
    shape: tuple[int, ...]
    # Its columns of the row, and for text the data's column that they are the indicators of.
    columns: Ints
    text: str | None = None


class Runner:
    """A session as a function from rows to their scores. One input a column gives the columns names."""

    def __init__(self, session: Any, options: Options) -> None:
        self.session, self.options = session, options
        self.inputs, self.names = _inputs(session.get_inputs(), options)
        self.width = sum(len(entry.columns) for entry in self.inputs)
        self.batch = next((entry.batch for entry in self.inputs if entry.batch), None)
        self.output, self.verdict = _outputs(session.get_outputs())

    def __call__(self, rows: Floats) -> Floats:
        try:
            answer = self._run(self.output, rows).astype(np.float64)
        except Exception:
            if not any(entry.text for entry in self.inputs):
                raise
            answer = self._by_text(rows)
        for entry in self.inputs:
            if entry.dtype.kind in "iub":
                # A cell that an integer cannot hold would be cut short, and the row scored as another.
                cells = rows[:, entry.columns]
                answer[(_cast(cells, entry.dtype) != cells).any(axis=1)] = np.nan
        return answer

    def _by_text(self, rows: Floats) -> Floats:
        """An encoder may refuse a whole batch for one value that it has not seen. Only those rows get NaN."""
        columns = np.concatenate([entry.columns for entry in self.inputs if entry.text])
        group = np.unique(rows[:, columns], axis=0, return_inverse=True)[1].ravel()
        parts = {}
        for key in range(group.max() + 1):
            with suppress(Exception):
                parts[key] = self._run(self.output, rows[group == key])
        answer = np.full((len(rows), max((part.shape[1] for part in parts.values()), default=1)), np.nan)
        for key, part in parts.items():
            answer[group == key] = part
        return answer

    def labels(self, rows: Floats) -> Any:
        return self._run(self.verdict, rows)[:, 0]

    def keys(self) -> list[Any]:
        """The classes of an output that is a list of dictionaries."""
        if not any(out.name == self.output and "map" in out.type for out in self.session.get_outputs()):
            return []
        return list(self._ask(self.output, np.zeros((self.batch or 1, self.width)))[0])

    def _run(self, output: Any, rows: Floats) -> Any:
        count, step = len(rows), self.batch or len(rows)
        if count % step:
            rows = np.vstack([rows, np.zeros((-count % step, self.width))])
        parts = []
        for start in range(0, len(rows), step):
            answer = self._ask(output, rows[start : start + step])
            if isinstance(answer, list):
                answer = np.array([list(shares.values()) for shares in answer])
            if step > 1 and answer.shape[:1] != (step,):
                raise ValueError(f"its output has the shape {answer.shape} for {step:,} rows")
            parts.append(answer.reshape(step, -1))
        return np.vstack(parts)[:count]

    def _ask(self, output: str, rows: Floats) -> Any:
        feed = {}
        for entry in self.inputs:
            cells = rows[:, entry.columns[0] : entry.columns[-1] + 1]
            if entry.text is not None and self.names is not None:
                names = tuple(self.names[column] for column in entry.columns)
                cells = np.array([text or "" for text in raw_columns(cells, names, self.options)[entry.text]])
            feed[entry.name] = _cast(cells, entry.dtype).reshape(entry.shape)
        return self.session.run([output], feed)[0]


def _cast(cells: Any, dtype: np.dtype) -> Any:
    with np.errstate(over="ignore", invalid="ignore"):
        return np.ascontiguousarray(cells, dtype)


def _inputs(declared: list[Any], options: Options) -> tuple[list[Input], tuple[str, ...] | None]:
    # Converters put an underscore for each character that an identifier cannot have.
    known = [*options.data.names, *options.data.categories]
    spelling = {re.sub(r"\W", "_", name): name for name in known} | {name: name for name in known}
    inputs: list[Input] = []
    names: list[str] = []
    width, named = 0, len(declared) > 1
    for entry in declared:
        kind, name = (
            entry.type.removeprefix("tensor(").removesuffix(")"),
            spelling.get(entry.name, entry.name),
        )
        if not re.fullmatch(r"float(16)?|double|string|bool|u?int(8|16|32|64)", kind):
            raise InputError(
                f"The ONNX input {entry.name!r} is a {entry.type}. Export it for rows of numbers."
            )
        batch, shape = _shape(entry, len(declared), options)
        size, text = -math.prod(shape) if -1 in shape else math.prod(shape), None
        named &= size == 1
        if kind == "string":
            if size != 1 or name not in options.data.categories:
                raise InputError(
                    f"The ONNX input {entry.name!r} takes text, but the data has no such text column. "
                    "Give each text column an input of its name."
                )
            text, size = name, len(options.data.categories[name])
        names += (
            [name] if text is None else [indicator(name, value) for value in options.data.categories[name]]
        )
        limits.COLUMNS.check(width + size, "The ONNX model")
        inputs.append(
            Input(entry.name, np.dtype(_TYPES.get(kind, kind)), batch, shape, width + np.arange(size), text)
        )
        width += size
    if not inputs or (not named and any(entry.text for entry in inputs)):
        raise InputError("The ONNX model's inputs are not rows. Export it with one input, or one a column.")
    return inputs, tuple(names) if named else None


def _shape(entry: Any, count: int, options: Options) -> tuple[int | None, tuple[int, ...]]:
    sizes = [size if isinstance(size, int) and size > 0 else None for size in entry.shape] or [None, None]
    if len(sizes) == 1 and count == 1 and sizes[0]:
        return 1, (sizes[0],)
    if sizes[1:] == [None] and count == 1 and options.data.names:
        sizes[1] = len(options.data.names)
    if None in sizes[1:] or (sizes[0] or 0) > _MOST_BATCH:
        raise InputError(
            f"The ONNX input {entry.name!r} has the shape {listing(entry.shape)}. "
            "Export it with a free number of rows and a fixed number of columns."
        )
    return sizes[0], (-1, *(size or 0 for size in sizes[1:]))


def _outputs(declared: list[Any]) -> tuple[str, str | None]:
    """The output that holds the scores, and the one that holds the predicted label."""
    scores = [out.name for out in declared if out.type in _SCORES or out.type.startswith("seq(map(")]
    labels = [out for out in declared if out.type in ("tensor(int64)", "tensor(int32)", "tensor(string)")]
    if not scores:
        if len(labels) != 1 or "string" in labels[0].type:
            raise InputError("The ONNX model has no output of scores. Export it with its probabilities.")
        return labels[0].name, None
    named = [name for word in ("prob", "score", "logit") for name in scores if word in name.lower()]
    if len(scores) > 1 and not named:
        raise InputError(
            f"Cannot tell which of the ONNX outputs {listing(scores)} holds the scores. "
            "Export that one alone, or name it `scores`."
        )
    return (named or scores)[0], labels[0].name if labels else None
