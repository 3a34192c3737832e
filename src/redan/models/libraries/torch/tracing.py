"""Symbolic execution of a module's forward, as `torch.export` records it in ATen operators.

The export runs on tensors that hold no values, with a free batch size. A forward that branches on its
input, or hands it to NumPy, fails there; it is never mistaken for the branch that one example takes.
"""

import contextlib
import io
import logging
import operator
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import fx

from redan.core.arrays import Floats, Ints
from redan.core.errors import first_line
from redan.models.detector import NotLowerable
from redan.models.graphs import layers
from redan.models.graphs import operations as ops
from redan.models.graphs.operations import Operand, UnsupportedUse, varies
from redan.models.graphs.symbolic import SymbolicTensor
from redan.models.libraries.torch._compat import aten_call

# Operators that only move cells about.
REARRANGING = {
    *("view", "_unsafe_view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "expand", "permute"),
    *("t", "transpose", "select", "slice", "narrow", "index", "index_select", "split", "split_with_sizes"),
    *("chunk", "unbind", "cat", "concat", "concatenate", "stack", "hstack", "column_stack", "flip"),
    *("repeat", "swapaxes", "movedim"),
}
IDENTITIES = {"clone", "contiguous", "detach", "alias", "lift_fresh_copy"}
DROPOUTS = {"dropout", "alpha_dropout", "feature_dropout", "feature_alpha_dropout", "native_dropout"}
# Operators on windows of their first argument: those that are linear in it, and those that take a maximum.
_LINEAR = {"conv1d", "conv_transpose1d", "avg_pool1d", "adaptive_avg_pool1d", "pad", "constant_pad_nd"}
_POOLING = {"max_pool1d", "adaptive_max_pool1d"}
WINDOWS = _LINEAR | _POOLING
# Operators that use only the shape and the type of their input.
_SHAPE_ONLY = {"sym_size", "sym_numel", "zeros_like", "ones_like", "new_zeros", "new_ones"}


def trace(module: torch.nn.Module, shape: tuple[int, ...], dtype: torch.dtype) -> Operand:
    """The module's one output as a function of the row. `shape` is its input's, with -1 for a free batch."""
    has_free_batch = shape[0] < 0
    example = torch.zeros(ops.EXAMPLE_ROWS if has_free_batch else shape[0], *shape[1:], dtype=dtype)
    program = _export(module, example, has_free_batch)
    signature = program.graph_signature
    stored = {**program.state_dict, **program.constants}
    mutated = {spec.target for spec in signature.output_specs if spec.kind.name == "BUFFER_MUTATION"}
    inputs = {spec.arg.name: spec for spec in signature.input_specs}
    (output,) = (node for node in program.graph.nodes if node.name in signature.user_outputs)

    values: dict[fx.Node, Operand] = {}
    for node in _ancestors(program.graph, output):
        if node.op == "call_function":
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = _apply(node, args, kwargs)
        elif node.op != "placeholder":
            raise NotLowerable("its forward has control flow, or changes precision part of the way")
        elif inputs[node.name].kind.name == "USER_INPUT":
            width = example[0].numel()
            is_float32 = dtype == torch.float32
            values[node] = SymbolicTensor.of_input(
                np.arange(width), width, example.shape, is_float32=is_float32
            )
        elif inputs[node.name].target in mutated:
            raise NotLowerable("its forward changes its own state")
        else:
            values[node] = stored[inputs[node.name].target].detach()
    return values[output]


def _ancestors(graph: fx.Graph, output: fx.Node) -> list[fx.Node]:
    """The output and the nodes that it depends on, in order."""
    needed = {output}
    for node in reversed(graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    return [node for node in graph.nodes if node in needed]


def _export(
    module: torch.nn.Module, example: torch.Tensor, has_free_batch: bool
) -> torch.export.ExportedProgram:
    dynamic_shapes = ({0: torch.export.Dim("rows", min=2)},) if has_free_batch else None
    try:
        with silence_torch(), torch.inference_mode(False), torch.autocast("cpu", enabled=False):
            program = torch.export.export(module, (example,), dynamic_shapes=dynamic_shapes, strict=False)
            # With no decompositions, this only rewrites the operators that work in place.
            return program.run_decompositions({})
    except Exception as error:
        if "DataDependent" in type(error).__name__:
            raise NotLowerable("its forward takes different paths for different rows") from error
        raise NotLowerable(f"torch.export cannot trace its forward ({first_line(error)})") from error


@contextlib.contextmanager
def silence_torch() -> Iterator[None]:
    """Keep PyTorch's warnings, logs and dumps of half-made graphs off the terminal."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)


def _apply(node: fx.Node, args: Sequence[Operand], kwargs: Mapping[str, Operand]) -> Operand:
    """The result of one call. PyTorch itself runs those that do not depend on the row's values."""
    target = node.target
    if target is operator.getitem:
        results, index = args
        if index >= len(results):
            raise ops.unsupported_use_of(str(node.all_input_nodes[0].target))
        return results[index]
    call = aten_call(target, args, kwargs)
    if call is None:
        is_size_arithmetic = getattr(target, "__module__", "") in ("_operator", "math") and not varies(args)
        if is_size_arithmetic:
            return target(*args)
        raise ops.unknown_operator(getattr(target, "__name__", str(target)))
    name, arguments = call
    if name in DROPOUTS:
        x, _, is_training = arguments
        if is_training is not False:
            raise NotLowerable("its forward uses dropout even in eval mode, so its scores are random")
        return [x] if name == "native_dropout" else x
    if torch.Tag.nondeterministic_seeded in target.tags:
        raise ops.unknown_operator(name)
    if not varies(arguments):
        return target(*args, **kwargs)
    if name in _SHAPE_ONLY:
        stand_in = torch.zeros(args[0].shape, dtype=node.all_input_nodes[0].meta["val"].dtype)
        return target(stand_in, *args[1:], **kwargs)
    try:
        if name in REARRANGING:
            return _rearrange(target, args, kwargs)
        dtype = _result_type(node)
        if name in ("to", "_to_copy") and dtype in (torch.int32, torch.int64):
            return args[0] if isinstance(args[0], ops.Codes) else ops.Codes(args[0])
        if name in ("lt", "add", "where") and any(isinstance(part, ops.Codes) for part in arguments):
            return layers.wrap_step("less" if name == "lt" else name, arguments)
        if dtype not in (torch.float32, torch.float64):
            raise UnsupportedUse
        if name in WINDOWS:
            result = _windows(name, target, arguments)
        else:
            result = _compute(name, [_as_numpy(argument) for argument in arguments])
    except UnsupportedUse as error:
        raise ops.unsupported_use_of(name) from error
    if dtype != torch.float32:
        return result
    return list(map(ops.to_float32, result)) if isinstance(result, list) else ops.to_float32(result)


def _result_type(node: fx.Node) -> torch.dtype:
    """The type of the call's result, or of the first of several, from the export's example of it."""
    example = node.meta["val"]
    return (example[0] if isinstance(example, tuple | list) else example).dtype


def _as_numpy(argument: Operand) -> Operand:
    return argument.to(torch.float64).numpy() if isinstance(argument, torch.Tensor) else argument


def _rearrange(
    target: Callable[..., Operand], args: Sequence[Operand], kwargs: Mapping[str, Operand]
) -> Operand:
    """An operator of REARRANGING. Its first argument is a tensor or a list of them."""
    first, *others = args
    # `view(dtype)` reads the same bits as another type.
    if varies([others, list(kwargs.values())]) or any(isinstance(other, torch.dtype) for other in others):
        raise UnsupportedUse
    takes_list = isinstance(first, list | tuple)

    def run(numbers: list[Ints]) -> Ints | list[Ints]:
        tensors = [torch.tensor(part) for part in numbers]
        result = target(tensors if takes_list else tensors[0], *others, **kwargs)
        return result.numpy() if isinstance(result, torch.Tensor) else [part.numpy() for part in result]

    return ops.rearrange(first if takes_list else [first], run)


def _windows(name: str, target: Callable[..., Operand], arguments: list[Operand]) -> Operand:
    """An operator of WINDOWS, whose weights or windows PyTorch itself shows."""
    x, *others = arguments
    # With two axes, the first is taken for channels, and not for rows.
    if varies(others) or (len(x.shape) != 3 and "pad" not in name):
        raise UnsupportedUse
    others = [other.double() if isinstance(other, torch.Tensor) else other for other in others]
    bias = None
    if name.startswith("conv"):
        bias, others[1] = others[1], None

    def run(cells: Floats) -> Floats:
        result = target(torch.tensor(cells), *others)
        return (result[0] if name == "adaptive_max_pool1d" else result).numpy()

    if name in _POOLING:
        largest = layers.window_maximum(x, run)
        return [largest] if name == "adaptive_max_pool1d" else largest
    result = layers.linear_map(x, run)
    return result if bias is None else ops.add(result, ops.per_channel(_as_numpy(bias), result))


def _compute(name: str, arguments: list[Operand]) -> Operand:
    """One numeric operator, given all the arguments of its schema in order."""
    match name, arguments:
        case "to" | "_to_copy" | "type_as", [x, *_] if varies(x):
            return x
        case _, [x, *_] if name in IDENTITIES:
            return x
        case "linear", [x, weight, bias] if not varies(weight):
            product = ops.matmul(x, weight.T)
            return product if bias is None else ops.add(product, bias)
        case "matmul" | "mm" | "mv", [x, matrix]:
            return ops.matmul(x, matrix)
        case "addmm", [bias, x, matrix, beta, alpha]:
            return ops.add(ops.multiply(ops.matmul(x, matrix), alpha), bias, beta)
        case "add", [a, b, alpha]:
            return ops.add(a, b, alpha)
        case "sub" | "subtract", [a, b, alpha]:
            return ops.add(a, b, -alpha)
        case "rsub", [a, b, alpha]:
            return ops.add(b, a, -alpha)
        case "mul" | "multiply", [a, b]:
            return ops.multiply(a, b)
        case "div" | "divide", [a, b]:
            return ops.divide(a, b)
        case "neg", [x]:
            return ops.multiply(x, -1)
        case "_native_batch_norm_legit_no_training", [x, scale, shift, mean, variance, _, epsilon]:
            return [
                ops.batch_norm(x, mean=mean, variance=variance, scale=scale, shift=shift, epsilon=epsilon)
            ]
        case "relu" | "leaky_relu", _:
            return ops.relu(*arguments)
        case "prelu", [x, slope] if not varies(slope):
            return ops.relu(x, ops.per_channel(slope, x))
        case "maximum", [a, b]:
            return ops.larger(a, b)
        case "relu6", [x]:
            return ops.clip(x, 0, 6)
        case "clamp" | "clip" | "hardtanh" | "clamp_min", _:
            return ops.clip(*arguments)
        case "clamp_max", [x, high]:
            return ops.clip(x, high=high)
        case "tanh" | "sigmoid" | "abs" | "square" | "silu" | "log" | "sqrt" | "rsqrt", [x]:
            return ops.activate(x, name)
        case "gelu", [x, approximation]:
            return ops.activate(x, "gelu" if approximation == "none" else "gelu_tanh")
        case "elu", _:
            return layers.elu(*arguments)
        case "selu", [x]:
            return layers.elu(x, layers.SELU_ALPHA, layers.SELU_SCALE)
        case "celu", [x, alpha]:
            return layers.elu(x, alpha, input_scale=1 / alpha)
        case "softplus", _:
            return layers.softplus(*arguments)
        case "erf", [x]:
            return layers.erf(x)
        case "log1p", [x]:
            return ops.add(x, 1).activated("log")
        case "pow", [x, exponent]:
            return ops.power(x, exponent)
        case "reciprocal", [x]:
            return ops.power(x, -1)
        case "softmax" | "_softmax", [x, axis, _]:
            return ops.softmax(x, axis)
        case "log_softmax" | "_log_softmax", [x, axis, _]:
            return ops.softmax(x, axis, log=True)
        case "exp", [x]:
            return ops.exp(x)
    return _reduce(name, arguments)


def _reduce(name: str, arguments: list[Operand]) -> Operand:
    """As `_compute`, for the operators that work along axes, the losses and embeddings."""
    match name, arguments:
        case "sum" | "mean", [x, axes, keep, _]:
            return layers.total(x, axes, keep=keep, mean=name == "mean")
        case "amax", [x, axes, keep]:
            return layers.largest(x, axes, keep=keep)
        case "max", [x, axis, keep]:
            return [layers.largest(x, [axis], keep=keep)]
        case "linalg_vector_norm", [x, order, axes, keep, _]:
            return layers.norm(x, order, axes, keep=keep)
        case "var", [x, axes, correction, keep]:
            return layers.variance(x, axes, keep=keep, correction=1 if correction is None else correction)
        case "layer_norm" | "native_layer_norm", [x, sizes, scale, shift, epsilon, *_]:
            result = layers.layer_norm(x, range(-len(sizes), 0), scale=scale, shift=shift, epsilon=epsilon)
            return result if name == "layer_norm" else [result]
        case "broadcast_tensors", [[a, b]] if varies(a) and varies(b) and a.shape == b.shape:
            return [a, b]
        case "mse_loss" | "l1_loss", [a, b, 0]:
            return ops.subtract(a, b).activated("square" if name == "mse_loss" else "abs")
        case "embedding", [table, codes, *_]:
            return layers.embedding(table, codes)
    raise ops.unknown_operator(name)
