"""The engine for a lowered form. Its tensors are named after the form's arrays."""

from collections.abc import Sequence

import numpy as np

from redan.core import limits
from redan.core.arrays import Matrix
from redan.faults.engines.base import Engine, Tensor
from redan.faults.engines.markov import Markov
from redan.faults.engines.members import Members
from redan.faults.engines.network import Network, Stage
from redan.faults.engines.recurrent import Recurrent
from redan.faults.engines.sums import Cells, Sums
from redan.faults.engines.trees import Ensemble, Trees
from redan.models.detector import NotLowerable
from redan.models.forms import Argmax, Blend, Dense, Forest, Form, Hmm, Kernel, Layer, Linear, Lstm
from redan.models.trees import Nodes


def engine_for(form: Form, X: Matrix, column: str = "feature") -> Engine:
    """`column` is what a place calls a column of `X`."""
    match form:
        case Linear(layer=layer):
            return Sums(Tensor("layer.weights", layer.weights), Cells.fastest(X), layer.bias, 1.0, column)
        case Dense():
            return Network(_stages(form.layers), X, column)
        case Kernel():
            return kernel_engine(form, X, Tensor("dual", form.dual), 1.0)
        case Forest():
            return Trees(Ensemble(Nodes.from_forest(form), bias=form.bias), X, column)
        case Hmm():
            return Markov(form, X, column)
        case Lstm():
            return Recurrent(form, X)
        case Blend(members=members) | Argmax(members=members):
            engines = [engine_for(member.form, X, column) for member in members]
            return Members(engines, [member.link for member in members], form.combine)
    raise NotLowerable("it votes among stored rows, and has no weights")


def _stages(layers: Sequence[Layer]) -> list[Stage]:
    return [
        Stage(Tensor(f"layers.{k}.weights", layer.weights), False, layer) for k, layer in enumerate(layers)
    ]


def kernel_engine(form: Kernel, X: Matrix, tensor: Tensor, sign: float) -> Engine:
    """With the points fixed, a kernel machine is a linear model of each row's similarities to them."""
    limits.FAULT_CELLS.check(X.shape[0] * len(form.dual), "The data, with this model,")
    similar, done = np.empty((X.shape[0], len(form.dual))), 0
    for block in form.likeness.of(X):
        similar[done : done + len(block)] = form.similarity(block)
        done += len(block)
    return Sums(tensor, Cells(similar), np.array([form.bias]), sign, "point")
