"""An ONNX session as its owner calls it, against which an audit checks Redan's own way of feeding it."""

from collections.abc import Sequence

import numpy as np
from onnxruntime import InferenceSession

from redan.models.containers import Batch, Cells
from redan.models.graphs.reading import dense_rows
from redan.models.onnx.session import GraphInput


def public_output(session: InferenceSession, inputs: Sequence[GraphInput], output: str, rows: Batch) -> Cells:
    """One output of the session, for rows in the owner's own container."""
    count = rows.shape[0]
    if any(entry.is_text for entry in inputs):
        tensors = [_frame_column(rows, entry) for entry in inputs]
    else:
        cells = np.asarray(dense_rows(rows))
        tensors = [cells[:, entry.columns] for entry in inputs]
    step = inputs[0].batch or count
    answers = []
    for first in range(0, count, step):
        # A graph with a fixed batch size gets the first rows again, to fill its last batch.
        taken = np.arange(first, first + step) % count
        with np.errstate(over="ignore"):
            feed = {
                entry.name: tensor[taken].astype(entry.dtype).reshape(entry.shape)
                for entry, tensor in zip(inputs, tensors, strict=True)
            }
        (answer,) = session.run([output], feed)
        if isinstance(answer, list):
            answer = [list(probabilities.values()) for probabilities in answer]
        answers.append(np.reshape(answer, (step, -1)))
    return np.concatenate(answers)[:count]


def _frame_column(frame: Batch, entry: GraphInput) -> Cells:
    column = frame[entry.column_name]
    if entry.is_text:
        return np.array([cell if isinstance(cell, str) else "" for cell in column], object)
    return np.asarray(column.to_numpy(), np.float64)
