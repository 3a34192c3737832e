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

from redan.core.arrays import Ints
from redan.core.errors import first_line
from redan.models.detector import NotLowerable
from redan.models.graphs import operations as ops
from redan.models.graphs.operations import Operand, UnsupportedUse, varies
from redan.models.graphs.symbolic import SymbolicTensor
from redan.models.libraries.torch._compat import aten_call

# Operators that only move cells about.
REARRANGING = {
    *("view", "_unsafe_view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "expand", "permute"),
    *("t", "transpose", "select", "slice", "narrow", "index", "index_select", "split", "split_with_sizes"),
    *("chunk", "unbind", "cat", "concat", "concatenate", "stack", "hstack", "column_stack", "flip"),
}
IDENTITIES = {"clone", "contiguous", "detach", "alias", "lift_fresh_copy"}
DROPOUTS = {"dropout", "alpha_dropout", "feature_dropout", "feature_alpha_dropout", "native_dropout"}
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
        dtypes = _result_types(node)
        if not dtypes <= {torch.float32, torch.float64}:
            raise UnsupportedUse
        result = _compute(name, [_as_numpy(argument) for argument in arguments])
    except UnsupportedUse as error:
        raise ops.unsupported_use_of(name) from error
    return ops.to_float32(result) if torch.float32 in dtypes and not isinstance(result, list) else result


def _result_types(node: fx.Node) -> set[torch.dtype]:
    """The types of the call's results, from the export's examples of them."""
    examples = node.meta["val"] if isinstance(node.meta["val"], tuple | list) else [node.meta["val"]]
    return {example.dtype for example in examples if example.numel()}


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
        case "sub", [a, b, alpha]:
            return ops.add(a, b, -alpha)
        case "rsub", [a, b, alpha]:
            return ops.add(b, a, -alpha)
        case "mul", [a, b]:
            return ops.multiply(a, b)
        case "div", [a, b]:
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
        case "abs", [x]:
            return ops.absolute(x)
        case "relu6", [x]:
            return ops.clip(x, 0, 6)
        case "clamp" | "clip" | "hardtanh" | "clamp_min", _:
            return ops.clip(*arguments)
        case "clamp_max", [x, high]:
            return ops.clip(x, high=high)
        case "tanh" | "sigmoid", [x]:
            return ops.as_symbolic(x).activated(name)
        case "softmax" | "_softmax", [x, axis, _]:
            return ops.softmax(x, axis)
        case "log_softmax" | "_log_softmax", [x, axis, _]:
            return ops.softmax(x, axis, log=True)
        case "exp", [x]:
            return ops.exp(x)
    raise ops.unknown_operator(name)
