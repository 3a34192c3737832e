"""Feeding rows to an onnxruntime session, and reading its outputs."""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from onnx import ModelProto, NodeProto, helper
from onnxruntime import InferenceSession, NodeArg, SessionOptions

from redan.core import limits
from redan.core.arrays import Bools, Floats, Ints
from redan.core.errors import InputError, first_line, listing
from redan.data.table import indicator
from redan.models.containers import Cells, cast_cells, holds, text_columns
from redan.models.detector import DataFacts
from redan.models.graphs.operations import MAX_FIXED_BATCH

# The ONNX element types whose NumPy names differ.
_NUMPY_NAMES = {"float": "float32", "double": "float64", "string": "object"}
_SCORE_TYPES = r"tensor\((float|double|float16)\)|seq\(map\(.*"
_LABEL_TYPES = r"tensor\((u?int\d+|bool|string)\)"
# Words in the names of outputs, in order of preference.
_SCORE_WORDS = ("prob", "score", "logit")
_LABEL_WORDS = ("label", "class", "pred", "flag", "verdict")
_LOG_FATAL_ONLY = 4


def start(model: ModelProto) -> InferenceSession:
    """A session on one thread, so that its sums have one order. Redan's own threads share it."""
    settings = SessionOptions()
    settings.intra_op_num_threads = 1
    settings.inter_op_num_threads = 1
    settings.log_severity_level = _LOG_FATAL_ONLY
    try:
        return InferenceSession(model.SerializeToString(), settings, ["CPUExecutionProvider"])
    except Exception as error:
        raise InputError(
            f"onnxruntime cannot load the model: {first_line(error)}. Export it again."
        ) from error


def run_node(model: ModelProto, node: NodeProto, inputs: Sequence[object]) -> list[Cells]:
    """The outputs of one node of `model` for these inputs, from onnxruntime itself."""
    feed = {name: np.asarray(cells) for name, cells in zip(node.input, inputs, strict=True) if name}
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(cells.dtype), cells.shape)
        for name, cells in feed.items()
    ]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output]
    graph = helper.make_graph([node], "node", declared, outputs)
    session = start(helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version))
    try:
        return session.run(None, feed)
    except Exception as error:
        raise InputError(f"The ONNX operator {node.op_type} failed: {first_line(error)}.") from error


@dataclass(frozen=True, kw_only=True)
class GraphInput:
    """One input of the graph, and the columns of the row that it takes."""

    name: str
    dtype: np.dtype
    # The number of rows that it must be given at a time, if that is fixed.
    batch: int | None
    # Its shape, with -1 for the batch.
    shape: tuple[int, ...]
    columns: Ints
    # The data's column that its name stands for, as converters give each column an input of its own.
    column_name: str

    @property
    def is_text(self) -> bool:
        """Whether it takes text. Its columns are then the indicators of that text's values."""
        return self.dtype == object


class SessionRunner:
    """Runs a session on dense rows of Redan's features."""

    def __init__(self, session: InferenceSession, data: DataFacts) -> None:
        self.session = session
        self.data = data
        # The features have names only if each column has an input of its own.
        self.inputs, self.names = _graph_inputs(session.get_inputs(), data)
        self.width = sum(len(entry.columns) for entry in self.inputs)
        self.batch = next((entry.batch for entry in self.inputs if entry.batch), None)

    def answers(self, names: Sequence[str], combine: Callable[..., Cells], rows: Floats) -> Floats:
        """`combine` of the outputs with these names, as a matrix. A row that cannot be scored gets NaN."""

        def ask(rows: Floats) -> Floats:
            return np.asarray(combine(*self.outputs(names, rows)), np.float64)

        try:
            answer = ask(rows)
        except InputError:
            raise
        except Exception:
            if not any(entry.is_text for entry in self.inputs):
                raise
            answer = self._ask_by_text(ask, rows)
        answer[self._truncated(rows)] = np.nan
        return answer

    def _truncated(self, rows: Floats) -> Bools:
        """The rows with a cell that an integer input cannot hold, which would be scored as other rows."""
        truncated = np.zeros(len(rows), bool)
        for entry in self.inputs:
            if entry.dtype.kind in "iub":
                truncated |= ~holds(entry.dtype, rows[:, entry.columns]).all(axis=1)
        return truncated

    def _ask_by_text(self, ask: Callable[[Floats], Floats], rows: Floats) -> Floats:
        """An encoder may refuse a whole batch for one value that it has not seen. Only those rows get NaN."""
        columns = np.concatenate([entry.columns for entry in self.inputs if entry.is_text])
        group_of_row = np.unique(rows[:, columns], axis=0, return_inverse=True)[1].ravel()
        parts = {}
        for group in np.unique(group_of_row):
            with suppress(Exception):
                parts[group] = ask(rows[group_of_row == group])
        answer = np.full((len(rows), max((part.shape[1] for part in parts.values()), default=1)), np.nan)
        for group, part in parts.items():
            answer[group_of_row == group] = part
        return answer

    def dictionary_keys(self, output: str) -> list[object]:
        """The classes of an output that is a list of dictionaries; none for any other output."""
        if not any(entry.name == output and "map" in entry.type for entry in self.session.get_outputs()):
            return []
        (dictionaries,) = self.session.run([output], self._feed(np.zeros((self.batch or 1, self.width))))
        return list(dictionaries[0])

    def outputs(self, names: Sequence[str], rows: Floats) -> list[Cells]:
        """Each of these outputs, as a matrix with a row for each row."""
        count = len(rows)
        step = self.batch or count
        if count % step:
            rows = np.vstack([rows, np.zeros((-count % step, self.width))])
        batches = [
            self.session.run(list(names), self._feed(rows[first : first + step]))
            for first in range(0, len(rows), step)
        ]
        return [
            np.vstack([_as_matrix(part, step) for part in parts])[:count]
            for parts in zip(*batches, strict=True)
        ]

    def _feed(self, rows: Floats) -> dict[str, Cells]:
        texts = text_columns(rows, self.data, self.names) if self.names else {}
        feed = {}
        for entry in self.inputs:
            cells = rows[:, entry.columns[0] : entry.columns[-1] + 1]
            if entry.is_text:
                cells = np.array([cell if isinstance(cell, str) else "" for cell in texts[entry.column_name]])
            feed[entry.name] = cast_cells(cells, entry.dtype).reshape(entry.shape)
        return feed


def _as_matrix(output: Cells | list[dict[object, float]], rows: int) -> Cells:
    if isinstance(output, list):
        output = np.array([list(probabilities.values()) for probabilities in output])
    if rows > 1 and output.shape[:1] != (rows,):
        raise ValueError(f"its output has the shape {output.shape} for {rows:,} rows")
    return output.reshape(rows, -1)


def _graph_inputs(
    declared: list[NodeArg], data: DataFacts
) -> tuple[list[GraphInput], tuple[str, ...] | None]:
    """The graph's inputs, and the names of its features if each column has an input of its own."""
    # Converters put an underscore for each character that an identifier cannot have.
    known = [*data.names, *data.categories]
    spelling = {re.sub(r"\W", "_", name): name for name in known} | {name: name for name in known}
    inputs: list[GraphInput] = []
    names: list[str] = []
    width = 0
    one_input_a_column = len(declared) > 1
    for entry in declared:
        dtype = _element_type(entry)
        column = spelling.get(entry.name, entry.name)
        batch, shape = _batch_and_shape(entry, len(declared) == 1, data)
        size = abs(math.prod(shape))
        one_input_a_column &= size == 1
        if dtype.kind != "O":
            names.append(column)
        elif size == 1 and column in data.categories:
            names += [indicator(column, value) for value in data.categories[column]]
            size = len(data.categories[column])
        else:
            raise InputError(
                f"The ONNX input {entry.name!r} takes text, but the data has no such text column. "
                "Give each text column an input of its name."
            )
        limits.COLUMNS.check(width + size, "The ONNX model")
        columns = width + np.arange(size)
        inputs.append(
            GraphInput(
                name=entry.name, dtype=dtype, batch=batch, shape=shape, columns=columns, column_name=column
            )
        )
        width += size
    if not inputs or (not one_input_a_column and any(entry.is_text for entry in inputs)):
        raise InputError("The ONNX model's inputs are not rows. Export it with one input, or one a column.")
    return inputs, tuple(names) if one_input_a_column else None


def _element_type(entry: NodeArg) -> np.dtype:
    element = entry.type.removeprefix("tensor(").removesuffix(")")
    if not re.fullmatch(r"float(16)?|double|string|bool|u?int(8|16|32|64)", element):
        raise InputError(f"The ONNX input {entry.name!r} is a {entry.type}. Export it for rows of numbers.")
    return np.dtype(_NUMPY_NAMES.get(element, element))


def _batch_and_shape(entry: NodeArg, is_sole: bool, data: DataFacts) -> tuple[int | None, tuple[int, ...]]:
    """An input's fixed number of rows, if any, and its shape with -1 for the rows."""
    sizes = [size if isinstance(size, int) and size > 0 else None for size in entry.shape] or [None, None]
    if is_sole and len(sizes) == 1 and sizes[0]:
        # It takes a single row, with no axis for the batch.
        return 1, (sizes[0],)
    if is_sole and sizes[1:] == [None] and data.names:
        sizes[1] = len(data.names)
    if None in sizes[1:] or (sizes[0] or 0) > MAX_FIXED_BATCH:
        raise InputError(
            f"The ONNX input {entry.name!r} has the shape {listing(entry.shape)}. "
            "Export it with a free number of rows and a fixed number of columns."
        )
    return sizes[0], (-1, *(size or 0 for size in sizes[1:]))


def score_and_label_outputs(session: InferenceSession) -> tuple[str | None, str | None]:
    """The names of the outputs that hold the scores and the predicted label. A graph has at least one."""
    declared = session.get_outputs()
    scores = [entry.name for entry in declared if re.fullmatch(_SCORE_TYPES, entry.type)]
    labels = [entry.name for entry in declared if re.fullmatch(_LABEL_TYPES, entry.type)]
    score = _choose(scores, _SCORE_WORDS, "scores")
    # A label may be a float too, but only its name can tell.
    labels = labels or [name for name in scores if name != score and _mentions(name, _LABEL_WORDS)]
    label = _choose(labels, _LABEL_WORDS, "label")
    if score is None and label is None:
        raise InputError("The ONNX model has no output of scores. Export it with its probabilities.")
    return score, label


def _mentions(name: str, words: Sequence[str]) -> bool:
    return any(word in name.lower() for word in words)


def _choose(outputs: list[str], words: Sequence[str], role: str) -> str | None:
    """The only one of these outputs, or else the only one whose name has the first word that any has."""
    if len(outputs) <= 1:
        return outputs[0] if outputs else None
    named = next((found for word in words if (found := [n for n in outputs if _mentions(n, [word])])), [])
    if len(named) != 1:
        raise InputError(
            f"Cannot tell which of the ONNX outputs {listing(outputs)} holds the {role}. "
            f"Export that one alone, or name only that one `{role}`."
        )
    return named[0]
