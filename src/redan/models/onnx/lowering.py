"""Following an ONNX graph from its inputs to its scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from redan.core.errors import InputError
from redan.models.detector import NotLowerable
from redan.models.graphs import operations as ops
from redan.models.graphs.operations import Unsupported, signal, varies
from redan.models.graphs.signal import Signal
from redan.models.onnx import classical
from redan.models.onnx.session import GraphInput, run_node
from redan.models.onnx.survey import attributes

# The batch that a graph is followed with, if it takes any. A prime is seldom the size of another axis.
ROWS = 7
_MOVES = {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Gather", "Slice", "Split", "Concat"}
_MOVES |= {"ArrayFeatureExtractor", "Expand", "GatherND", "GatherElements"}


def follow(model: Any, inputs: Sequence[GraphInput], output: str) -> Any:
    """The graph's `output` as a function of the row."""
    width = sum(len(entry.columns) for entry in inputs)
    rows = next((entry.batch for entry in inputs if entry.batch), ROWS)
    values: dict[str, Any] = {
        tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer
    }
    for entry in inputs:
        if entry.dtype in (object, np.float16):
            raise NotLowerable(f"its input {entry.name!r} is {'text' if entry.is_text else 'float16'}")
        shape = [rows if size < 0 else size for size in entry.shape]
        values[entry.name] = Signal.cells(entry.columns, width, shape, entry.dtype != np.float64)
    graph = _Graph(model, any(entry.dtype.kind != "f" for entry in inputs))
    nodes, wanted = _needed(model.graph, output)
    for node in nodes:
        if not all(name in values for name in node.input if name):
            raise NotLowerable("its operators are out of order")
        given = [values[name] if name else None for name in node.input]
        try:
            results = graph.apply(node, given)
        except Unsupported as error:
            raise ops.declined(node.op_type, True) from error
        values |= {
            name: result for name, result in zip(node.output, results, strict=False) if result is not None
        }
        if any(name not in values for name in node.output if name in wanted):
            raise ops.declined(node.op_type, True)
    return values[output]


def _needed(graph: Any, output: str) -> tuple[list[Any], set[str]]:
    """The nodes and the tensors that `output` depends on."""
    wanted, nodes = {output}, []
    for node in reversed(graph.node):
        if wanted.intersection(node.output):
            wanted.update(filter(None, node.input))
            nodes.append(node)
    return nodes[::-1], wanted


@dataclass(frozen=True)
class _Norm:
    """The absolute values of a signal, or their sum."""

    of: Any
    summed: bool


class _Graph:
    def __init__(self, model: Any, integers: bool) -> None:
        self.model, self.integers = model, integers
        self.opset = max(
            (entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=1
        )

    def apply(self, node: Any, given: list[Any]) -> list[Any]:
        """The node's outputs, with None for one that cannot be followed."""
        kind, settings = node.op_type, attributes(node)
        graphs = any(attribute.HasField("g") for attribute in node.attribute)
        chancy = kind.startswith("Random") or kind in ("Bernoulli", "Multinomial")
        if node.domain not in ("", "ai.onnx", "ai.onnx.ml") or graphs or chancy:
            raise ops.declined(kind, False)
        if (total := self.summing(kind, settings, given)) is not None:
            return [total]
        if any(isinstance(part, _Norm) and part.summed for part in given):
            raise Unsupported
        given = [ops.rectify(part.of, -1) if isinstance(part, _Norm) else part for part in given]
        if kind == "Dropout" and len(given) > 2 and (varies(given[2]) or given[2]):
            raise Unsupported
        if kind in ("Identity", "Dropout", "ZipMap"):
            return given[:1]
        if kind == "Constant" and "value" in settings:
            return [settings["value"]]
        if kind in ("Shape", "Size") and varies(given):
            given = [np.zeros(given[0].shape, np.float32)]
        if not varies(given):
            return self.run(node, given)
        if kind in _MOVES:
            count = len(given) if kind == "Concat" else 1
            if varies(given[count:]):
                raise Unsupported
            return ops.moved(given[:count], lambda cells: self.run(node, [*cells, *given[count:]]))
        if node.domain == "ai.onnx.ml":
            scores = classical.apply(kind, settings, given[0])
            return [None, scores] if kind.endswith("Classifier") else [scores]
        return [self.compute(kind, settings, *given)]

    def summing(self, kind: str, settings: dict[str, Any], given: list[Any]) -> Any:
        """Follow x / sum(abs(x)), which is how float64 graphs spell a Normalizer."""
        x = given[0] if given else None
        if kind == "Abs" and varies(x):
            return _Norm(x, False)
        if kind == "ReduceSum" and isinstance(x, _Norm) and not x.summed and settings.get("keepdims", 1):
            axes = settings.get("axes", given[-1])
            if len(x.of.shape) == 2 and isinstance(axes, list | np.ndarray) and list(axes) in ([1], [-1]):
                return _Norm(x.of, True)
        if kind == "Div" and isinstance(given[1], _Norm) and given[1].summed and given[1].of is x:
            return classical.normalised(x, "L1")
        return None

    def run(self, node: Any, given: list[Any]) -> list[Any]:
        """One node's outputs for constant inputs, from onnxruntime itself."""
        try:
            return run_node(self.model, node, given)
        except InputError as error:
            raise Unsupported from error

    def compute(self, kind: str, settings: dict[str, Any], x: Any, *rest: Any) -> Any:
        padded: tuple[Any, ...] = (*rest, None, None)
        other, third = padded[:2]
        # Arithmetic on integers rounds and overflows in ways of its own.
        if kind in ("Add", "Sum", "Sub", "Mul", "Div", "MatMul", "Gemm", "Clip", "PRelu") and any(
            isinstance(part, np.ndarray) and part.dtype.kind != "f" for part in (x, *rest)
        ):
            raise Unsupported
        match kind:
            case "Cast" | "CastLike":
                if kind == "CastLike" and varies(other):
                    raise Unsupported
                to = settings.get("to") or helper.np_dtype_to_tensor_dtype(other.dtype)
                if to == TensorProto.FLOAT:
                    return ops.narrowed(x)
                if to == TensorProto.DOUBLE and not self.integers:
                    return x
                raise Unsupported
            case "Add" | "Sum":
                return reduce(lambda a, b: ops.add(a, b) if varies([a, b]) else a + b, rest, x)
            case "Sub":
                return ops.add(x, other, -1)
            case "Mul":
                return ops.multiply(x, other)
            case "Div":
                return ops.divide(x, other)
            case "Neg":
                return ops.multiply(x, -1)
            case "MatMul":
                return ops.matmul(x, other)
            case "Gemm":
                if settings.get("transA") or varies(other):
                    raise Unsupported
                product = ops.matmul(x, other.T if settings.get("transB") else other)
                product = product if settings.get("alpha", 1) == 1 else product.scaled(settings["alpha"])
                return product if third is None else ops.add(product, third, settings.get("beta", 1))
            case "BatchNormalization":
                if settings.get("training_mode"):
                    raise Unsupported
                return ops.batch_norm(
                    x, rest[2], rest[3], other, third, settings.get("epsilon", np.float32(1e-5))
                )
            case "Relu":
                return ops.rectify(x)
            case "LeakyRelu":
                return ops.rectify(x, settings.get("alpha", np.float32(0.01)))
            case "PRelu":
                return ops.rectify(x, other)
            case "Clip":
                return ops.clip(x, settings.get("min", other), settings.get("max", third))
            case "Tanh" | "Sigmoid":
                return signal(x).activated(kind.lower())
            case "Softmax" | "LogSoftmax":
                axis = settings.get("axis", -1 if self.opset >= 13 else 1)
                return ops.softmax(x, axis, kind == "LogSoftmax")
            case "Exp":
                return ops.exponential(x)
        raise ops.declined(kind, False)
