"""Building a model's engine: on the arrays of its lowered form, or on those that its library holds.

`column` is what a parameter's place calls a column of `X`: "feature", or "input" where they have no names.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from redan.core import limits
from redan.core.arrays import Floats, Matrix, to_dense
from redan.faults.engines.base import FaultEngine, Tensor
from redan.faults.engines.hmm import HmmEngine
from redan.faults.engines.linear import InputMatrix, LinearEngine
from redan.faults.engines.lstm import LstmEngine
from redan.faults.engines.members import MembersEngine
from redan.faults.engines.network import NetworkEngine, StoredLayer
from redan.faults.engines.trees import TreeEngine
from redan.models.detector import NotLowerable
from redan.models.forms import (
    Argmax,
    Blend,
    Dense,
    Forest,
    Form,
    Hmm,
    Kernel,
    Layer,
    Linear,
    LinearForest,
    Lstm,
)
from redan.models.parameters import LibraryParameters, StoredTrees
from redan.models.trees import Nodes


def form_engine(form: Form, X: Matrix, column: str) -> FaultEngine:
    """The engine whose tensors are the form's own arrays, under their names."""
    match form:
        case Linear(layer=layer):
            return LinearEngine(
                Tensor("layer.weights", layer.weights), InputMatrix.of(X), layer.bias, 1, column
            )
        case Dense(plain=False):
            raise NotLowerable("bit faults are followed only through layers of ReLU, tanh or sigmoid units")
        case Dense(layers=layers):
            tensors = (Tensor(f"layers.{k}.weights", layer.weights) for k, layer in enumerate(layers))
            return NetworkEngine(list(map(StoredLayer, tensors, layers)), X, column)
        case Kernel():
            return _kernel_engine(form, X, Tensor("dual", form.dual), 1)
        case Forest():
            return TreeEngine(StoredTrees(Nodes.from_forest(form), bias=form.bias), X, column)
        case LinearForest():
            raise NotLowerable("bit faults are not followed through linear leaves")
        case Hmm():
            return HmmEngine(form, X, column)
        case Lstm():
            return LstmEngine(form, X)
        case Blend(members=members) | Argmax(members=members):
            engines = [form_engine(member.form, X, column) for member in members]
            return MembersEngine(engines, [member.link for member in members], form.combine)
    raise NotLowerable("it votes among stored rows, and has no weights")


def library_engines(library: LibraryParameters, form: Form, X: Matrix, column: str) -> Iterator[FaultEngine]:
    """Engines on the library's arrays. The caller must find out which, if any, computes `form`."""
    if isinstance(form, Forest):
        yield from (TreeEngine(replace(trees, bias=form.bias), X, column) for trees in library.trees())
        return
    arrays = {
        name: to_dense(array)
        for name, array in library.arrays().items()
        if array.dtype.kind == "f" and array.ndim in (1, 2)
    }
    if isinstance(form, Kernel) and (found := _find(form.dual[:, None], arrays)):
        yield _kernel_engine(form, X, found.tensor, found.sign)
    elif isinstance(form, Linear) and (found := _find(form.layer.weights, arrays)):
        if found.tensor.values.size == form.width:
            yield LinearEngine(found.tensor, InputMatrix.of(X), form.layer.bias, found.sign, column)
    elif isinstance(form, Dense) and form.plain and (layers := _stored_layers(form.layers, arrays)):
        yield NetworkEngine(layers, X, column)


def _kernel_engine(form: Kernel, X: Matrix, tensor: Tensor, sign: int) -> FaultEngine:
    """With the points fixed, a kernel machine is a linear model of each row's similarities to them."""
    limits.FAULT_CELLS.check(X.shape[0] * len(form.dual), "The data, with this model,")
    similarities = np.empty((X.shape[0], len(form.dual)))
    done = 0
    for block in form.likeness.of(X):
        similarities[done : done + len(block)] = form.similarity(block)
        done += len(block)
    return LinearEngine(tensor, InputMatrix(similarities), np.array([form.bias]), sign, "point")


class _ArrayMatch(NamedTuple):
    tensor: Tensor
    transposed: bool
    sign: int


def _find(weights: Floats, arrays: Mapping[str, Floats]) -> _ArrayMatch | None:
    """The array that equals `weights`, perhaps once transposed or negated."""
    for name, values in arrays.items():
        for transposed, sign in ((False, 1), (True, 1), (False, -1), (True, -1)):
            matrix = sign * values.reshape(len(values), -1)
            matrix = matrix.T if transposed else matrix
            if matrix.shape == weights.shape and np.allclose(matrix, weights, 1e-9, 1e-12) and matrix.any():
                return _ArrayMatch(Tensor(name, values), transposed, sign)
    return None


def _stored_layers(layers: Sequence[Layer], arrays: Mapping[str, Floats]) -> list[StoredLayer] | None:
    """Group the layers around those that the library holds: scalers before them, normalisation after."""
    unused = {name: array for name, array in arrays.items() if array.ndim == 2}
    stored: list[StoredLayer] = []
    before = None
    for layer in layers:
        is_elementwise = (np.count_nonzero(layer.weights, axis=1) <= 1).all()
        if found := _find(layer.weights, unused):
            del unused[found.tensor.name]
            after = layer if found.sign > 0 else replace(layer, weights=-np.eye(len(layer.bias)))
            stored.append(StoredLayer(found.tensor, after, found.transposed, found.sign < 0, before))
            before = None
        elif before is None and stored and stored[-1].after.activation == "identity" and is_elementwise:
            last = stored[-1]
            weights = last.after.weights @ layer.weights if last.rescaled else layer.weights
            after = Layer(weights, last.after.bias @ layer.weights + layer.bias, layer.activation, layer.leak)
            stored[-1] = replace(
                last, after=after, rescaled=not np.array_equal(weights, np.eye(len(weights)))
            )
        elif before is None and layer.activation == "identity":
            before = layer
        else:
            return None
    return stored if before is None else None
