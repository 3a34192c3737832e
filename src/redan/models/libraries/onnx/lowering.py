"""Symbolic execution of an ONNX graph, from its inputs to its scores.

Nodes with constant inputs, and nodes that only move cells about, are run by onnxruntime itself.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from redan.core.arrays import Floats
from redan.core.errors import InputError
from redan.models.detector import NotLowerable
from redan.models.forms.activations import Activation
from redan.models.graphs import layers
from redan.models.graphs import operations as ops
from redan.models.graphs.operations import Operand, UnsupportedUse, varies
from redan.models.graphs.symbolic import SymbolicTensor
from redan.models.libraries.onnx import classical
from redan.models.libraries.onnx.session import GraphInput, run_node
from redan.models.libraries.onnx.survey import STANDARD_DOMAINS, Attributes, attributes

# Operators that only move cells about.
_REARRANGING = {
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Slice", "Split", "Concat"),
    *("Gather", "GatherND", "GatherElements", "Tile", "ArrayFeatureExtractor"),
}
_ARITHMETIC = {"Add", "Sum", "Sub", "Mul", "Div", "MatMul", "Gemm", "Clip", "PRelu", "Max"}
# Operators on windows of their first input: those that are linear in it, and those that take a maximum.
_LINEAR = {"Conv", "ConvTranspose", "AveragePool", "GlobalAveragePool", "Pad"}
_POOLING = {"MaxPool", "GlobalMaxPool"}
_ACTIVATIONS: dict[str, Activation] = {"Tanh": "tanh", "Sigmoid": "sigmoid", "Log": "log", "Sqrt": "sqrt"}
# From this version of the operator set, a softmax is along the last axis by default, and not the second.
_LAST_AXIS_OPSET = 13


def trace(model: ModelProto, inputs: Sequence[GraphInput], output: str) -> Operand:
    """The graph's `output` as a function of the row."""
    values = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    values |= _symbolic_inputs(inputs)
    interpreter = _Interpreter(model, has_integer_inputs=any(entry.dtype.kind != "f" for entry in inputs))
    nodes, needed = _ancestors(model.graph, output)
    for node in nodes:
        if not all(name in values for name in node.input if name):
            raise NotLowerable("its operators are out of order")
        try:
            results = interpreter.apply(node, [values[name] if name else None for name in node.input])
        except UnsupportedUse as error:
            raise ops.unsupported_use_of(node.op_type) from error
        for name, result in zip(node.output, results, strict=False):
            if result is not None:
                values[name] = result
        if any(name not in values for name in node.output if name in needed):
            raise ops.unsupported_use_of(node.op_type)
    result = values[output]
    return result.tensor() if isinstance(result, _Magnitudes) else result


def _symbolic_inputs(inputs: Sequence[GraphInput]) -> dict[str, Operand]:
    width = sum(len(entry.columns) for entry in inputs)
    rows = next((entry.batch for entry in inputs if entry.batch), ops.EXAMPLE_ROWS)
    tensors = {}
    for entry in inputs:
        if entry.is_text or entry.dtype == np.float16:
            raise NotLowerable(f"its input {entry.name!r} is {'text' if entry.is_text else 'float16'}")
        shape = [rows if size < 0 else size for size in entry.shape]
        is_float32 = entry.dtype != np.float64
        tensors[entry.name] = SymbolicTensor.of_input(entry.columns, width, shape, is_float32=is_float32)
    return tensors


def _ancestors(graph: GraphProto, output: str) -> tuple[list[NodeProto], set[str]]:
    """The nodes, in order, and the tensors that `output` depends on."""
    tensors = {output}
    nodes = []
    for node in reversed(graph.node):
        if tensors.intersection(node.output):
            tensors.update(filter(None, node.input))
            nodes.append(node)
    return nodes[::-1], tensors


@dataclass(frozen=True)
class _Magnitudes:
    """abs(x), or its sum over each row: the first steps of what may turn out to be x / sum(abs(x))."""

    x: Operand
    is_summed: bool

    def tensor(self) -> SymbolicTensor:
        sizes = ops.activate(self.x, "abs")
        return layers.total(sizes, [1], keep=True) if self.is_summed else sizes


@dataclass(frozen=True)
class _IsMissing:
    """Whether each cell of x is NaN, which a Where may turn into an imputer."""

    x: Operand


def _idiom_step(operator: str, settings: Attributes, inputs: list[Operand]) -> Operand:
    """The next step of a Normalizer or an Imputer, as float64 graphs spell them out. Otherwise None."""
    match operator, inputs:
        case "IsNaN", [x] if varies(x):
            return _IsMissing(x)
        case "Where", [_IsMissing(x), fill, kept] if kept is x and not varies(fill):
            return classical.impute(ops.as_symbolic(x), ops.per_unit(x, fill))
        case "Abs", [x] if varies(x):
            return _Magnitudes(x, is_summed=False)
        case "ReduceSum", [_Magnitudes(x, is_summed=False), *_] if settings.get("keepdims", 1):
            axes = settings.get("axes", inputs[-1])
            if len(x.shape) == 2 and isinstance(axes, list | np.ndarray) and list(axes) in ([1], [-1]):
                return _Magnitudes(x, is_summed=True)
        case "Div", [dividend, _Magnitudes(x, is_summed=True)] if x is dividend:
            return classical.normalise(x, "L1")
    return None


class _Interpreter:
    """Applies the nodes of one model to operands."""

    def __init__(self, model: ModelProto, *, has_integer_inputs: bool) -> None:
        self.model = model
        self.has_integer_inputs = has_integer_inputs
        versions = (entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
        self.opset = max(versions, default=1)

    def apply(self, node: NodeProto, inputs: list[Operand]) -> list[Operand]:
        """The node's first outputs, with None for one that cannot be traced."""
        operator = node.op_type
        settings = attributes(node)
        has_subgraph = any(attribute.HasField("g") for attribute in node.attribute)
        is_random = operator.startswith("Random") or operator in ("Bernoulli", "Multinomial")
        if node.domain not in STANDARD_DOMAINS or has_subgraph or is_random:
            raise ops.unknown_operator(operator)
        if (step := _idiom_step(operator, settings, inputs)) is not None:
            return [step]
        if any(isinstance(part, _IsMissing) for part in inputs):
            raise UnsupportedUse
        inputs = [part.tensor() if isinstance(part, _Magnitudes) else part for part in inputs]

        # The third input of a Dropout turns it on.
        if operator == "Dropout" and len(inputs) > 2 and (varies(inputs[2]) or inputs[2]):
            raise UnsupportedUse
        if operator in ("Identity", "Dropout", "ZipMap"):
            return inputs[:1]
        if operator == "Constant" and "value" in settings:
            return [settings["value"]]
        if operator in ("Shape", "Size") and varies(inputs):
            inputs = [np.zeros(inputs[0].shape, np.float32)]
        if not varies(inputs):
            return self._run(node, inputs)
        if operator == "Gather" and not varies(inputs[0]) and settings.get("axis", 0) == 0:
            table, codes = inputs
            # Only a graph's own integer inputs reach here without a cast.
            return [
                layers.embedding(_floats(table), codes if isinstance(codes, ops.Codes) else ops.Codes(codes))
            ]
        if operator in ("Less", "Add", "Where") and any(isinstance(part, ops.Codes) for part in inputs):
            return [layers.wrap_step(operator.lower(), inputs)]
        if operator in _LINEAR | _POOLING:
            return [self._windows(node, inputs)]
        if operator in _REARRANGING:
            count = len(inputs) if operator == "Concat" else 1
            if varies(inputs[count:]):
                raise UnsupportedUse
            return ops.rearrange(inputs[:count], lambda cells: self._run(node, [*cells, *inputs[count:]]))
        if node.domain == "ai.onnx.ml":
            if isinstance(inputs[0], ops.Codes):
                raise UnsupportedUse
            scores = classical.apply(operator, settings, inputs[0])
            # A classifier's first output is its label.
            return [None, scores] if operator.endswith("Classifier") else [scores]
        return [self._compute(operator, settings, inputs)]

    def _run(self, node: NodeProto, constants: list[Operand]) -> list[Operand]:
        try:
            return run_node(self.model, node, constants)
        except InputError as error:
            raise UnsupportedUse from error

    def _windows(self, node: NodeProto, inputs: list[Operand]) -> Operand:
        """An operator on windows, whose weights or windows onnxruntime itself shows."""
        x, *others = inputs
        if varies(others):
            raise UnsupportedUse
        bias = others[1] if node.op_type.startswith("Conv") and len(others) > 1 else None
        if bias is not None:
            others[1] = np.zeros_like(bias)

        def run(cells: Floats) -> Floats:
            return self._run(node, [cells.astype(np.float32), *others])[0]

        result = (layers.window_maximum if node.op_type in _POOLING else layers.linear_map)(x, run)
        return result if bias is None else ops.add(result, ops.per_channel(bias, result))

    def _compute(self, operator: str, settings: Attributes, inputs: list[Operand]) -> Operand:
        """One numeric operator of the default domain, with at least one input that depends on the row."""
        # Arithmetic on integers rounds and overflows in ways of its own.
        has_integers = any(isinstance(part, np.ndarray) and part.dtype.kind != "f" for part in inputs)
        if operator in _ARITHMETIC and has_integers:
            raise UnsupportedUse
        match operator, inputs:
            case "Cast", [x]:
                return self._cast(x, settings["to"])
            case "CastLike", [x, like]:
                if varies(like):
                    raise UnsupportedUse
                return self._cast(x, helper.np_dtype_to_tensor_dtype(like.dtype))
            case "Add" | "Sum", terms:
                return reduce(lambda a, b: ops.add(a, b) if varies([a, b]) else a + b, terms)
            case "Sub", [a, b]:
                return ops.subtract(a, b)
            case "Mul", [a, b]:
                return ops.multiply(a, b)
            case "Div", [a, b]:
                return ops.divide(a, b)
            case "Neg", [x]:
                return ops.multiply(x, -1)
            case "MatMul", [x, matrix]:
                return ops.matmul(x, matrix)
            case "Gemm", _:
                return _gemm(settings, *inputs)
            case "BatchNormalization", [x, scale, shift, mean, variance]:
                if settings.get("training_mode"):
                    raise UnsupportedUse
                epsilon = settings.get("epsilon", np.float32(1e-5))
                return ops.batch_norm(
                    x, mean=mean, variance=variance, scale=scale, shift=shift, epsilon=epsilon
                )
            case "Relu", [x]:
                return ops.relu(x)
            case "LeakyRelu", [x]:
                return ops.relu(x, settings.get("alpha", np.float32(0.01)))
            case "PRelu", [x, slope]:
                return ops.relu(x, slope)
            case "Clip", [x]:
                # Older operator sets give the limits as attributes.
                return ops.clip(x, settings.get("min"), settings.get("max"))
            case "Clip", _:
                return ops.clip(*inputs)
            case "Max", [_, _, *_]:
                return reduce(lambda a, b: ops.larger(a, b) if varies([a, b]) else np.maximum(a, b), inputs)
            case "Softmax" | "LogSoftmax", [x]:
                axis = settings.get("axis", -1 if self.opset >= _LAST_AXIS_OPSET else 1)
                return ops.softmax(x, axis, log=operator == "LogSoftmax")
        if operator.startswith("Reduce") or operator.endswith("Normalization"):
            return _along_axes(operator, settings, inputs)
        return _curve(operator, settings, inputs)

    def _cast(self, x: Operand, element_type: int) -> Operand:
        if element_type == TensorProto.FLOAT:
            return ops.to_float32(x)
        if element_type == TensorProto.DOUBLE and not self.has_integer_inputs:
            return x
        if element_type in (TensorProto.INT32, TensorProto.INT64):
            return x if isinstance(x, ops.Codes) else ops.Codes(x)
        raise UnsupportedUse


def _floats(constant: Operand) -> Floats:
    if constant.dtype not in (np.float32, np.float64):
        raise UnsupportedUse
    return constant


def _curve(operator: str, settings: Attributes, inputs: list[Operand]) -> Operand:
    """An operator that applies a curved function to each cell."""
    match operator, inputs:
        case _, [x] if operator in _ACTIVATIONS:
            return ops.activate(x, _ACTIVATIONS[operator])
        case "Exp", [x]:
            return ops.exp(x)
        case "Gelu", [x]:
            return ops.activate(x, "gelu" if settings.get("approximate", "none") == "none" else "gelu_tanh")
        case "Swish", [x]:
            alpha = settings.get("alpha", 1.0)
            return ops.divide(ops.multiply(x, alpha).activated("silu"), alpha)
        case "Elu", [x]:
            return layers.elu(x, settings.get("alpha", 1.0))
        case "Selu", [x]:
            return layers.elu(
                x, settings.get("alpha", layers.SELU_ALPHA), settings.get("gamma", layers.SELU_SCALE)
            )
        case "Softplus", [x]:
            return layers.softplus(x)
        case "Erf", [x]:
            return layers.erf(x)
        case "Pow", [x, exponent]:
            return ops.power(x, exponent)
        case "Reciprocal", [x]:
            return ops.power(x, -1)
    raise ops.unknown_operator(operator)


def _along_axes(operator: str, settings: Attributes, inputs: list[Operand]) -> Operand:
    """A reduction or a normalisation."""
    x = inputs[0]
    second, third = [*inputs[1:], None, None][:2]
    axes, keep = settings.get("axes", second), bool(settings.get("keepdims", 1))
    match operator:
        case "ReduceSum" | "ReduceMean":
            return layers.total(x, axes, keep=keep, mean=operator == "ReduceMean")
        case "ReduceSumSquare":
            return layers.total(ops.activate(x, "square"), axes, keep=keep)
        case "ReduceL1" | "ReduceL2":
            return layers.norm(x, int(operator[-1]), axes, keep=keep)
        case "ReduceMax":
            return layers.largest(x, axes, keep=keep)
        case "LayerNormalization" | "RMSNormalization" if settings.get("stash_type", 1) == TensorProto.FLOAT:
            axes = range(settings.get("axis", -1) % len(x.shape), len(x.shape))
            epsilon = settings.get("epsilon", np.float32(1e-5))
            centre = operator == "LayerNormalization"
            return layers.layer_norm(
                ops.to_float32(x), axes, scale=second, shift=third, epsilon=epsilon, centre=centre
            )
    raise ops.unknown_operator(operator)


def _gemm(settings: Attributes, x: Operand, matrix: Operand, bias: Operand = None) -> SymbolicTensor:
    """alpha * x @ matrix + beta * bias."""
    if settings.get("transA") or varies(matrix):
        raise UnsupportedUse
    product = ops.matmul(x, matrix.T if settings.get("transB") else matrix)
    if settings.get("alpha", 1) != 1:
        product = product.scaled(settings["alpha"])
    return product if bias is None else ops.add(product, bias, settings.get("beta", 1))
