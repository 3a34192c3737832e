"""Following a module's forward, as `torch.export` records it.

The export runs on tensors that hold no values, with a free batch size. A forward that branches on its
input, or hands it to NumPy, fails there; it is never mistaken for the branch that one example takes.
"""

import contextlib
import io
import logging
import operator
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from redan.core.errors import first_line
from redan.models.detector import NotLowerable
from redan.models.graphs import operations as ops
from redan.models.graphs.operations import Unsupported, signal, varies
from redan.models.graphs.signal import Signal
from redan.models.torch._compat import aten_call

# The batch that a module is followed with, if it takes any. A prime is seldom the size of another axis.
ROWS = 7
# Operators that only move cells about.
MOVES = {
    *("view", "_unsafe_view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "expand", "permute"),
    *("t", "transpose", "select", "slice", "narrow", "index", "index_select", "split", "split_with_sizes"),
    *("chunk", "unbind", "cat", "concat", "concatenate", "stack", "hstack", "column_stack", "flip"),
}
SAME = {"clone", "contiguous", "detach", "alias", "lift_fresh_copy"}
DROPOUTS = {"dropout", "alpha_dropout", "feature_dropout", "feature_alpha_dropout", "native_dropout"}


def follow(network: Any, shape: tuple[int, ...], dtype: Any) -> Any:
    """The network's output as a function of the row."""
    rows = torch.zeros(ROWS if shape[0] < 0 else shape[0], *shape[1:], dtype=dtype)
    program = _exported(network, rows, shape[0] < 0)
    signature, stored = program.graph_signature, {**program.state_dict, **program.constants}
    changed = {spec.target for spec in signature.output_specs if spec.kind.name == "BUFFER_MUTATION"}
    specs = {spec.arg.name: spec for spec in signature.input_specs}
    (output,) = (node for node in program.graph.nodes if node.name in signature.user_outputs)
    wanted = {output}
    for node in reversed(program.graph.nodes):
        if node in wanted:
            wanted.update(node.all_input_nodes)
    values: dict[Any, Any] = {}
    for node in filter(wanted.__contains__, program.graph.nodes):
        if node.op == "call_function":
            args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = _apply(node, args, kwargs)
        elif node.op != "placeholder":
            raise NotLowerable("its forward has control flow, or changes precision part of the way")
        elif specs[node.name].kind.name == "USER_INPUT":
            width = rows[0].numel()
            values[node] = Signal.cells(np.arange(width), width, rows.shape, dtype == torch.float32)
        elif specs[node.name].target in changed:
            raise NotLowerable("its forward changes its own state")
        else:
            values[node] = stored[specs[node.name].target].detach()
    return values[output]


def _exported(network: Any, rows: Any, free: bool) -> Any:
    batch = ({0: torch.export.Dim("rows", min=2)},) if free else None
    try:
        with quiet(), torch.inference_mode(False), torch.autocast("cpu", enabled=False):
            # With no decompositions, this only rewrites the operators that work in place.
            return torch.export.export(
                network, (rows,), dynamic_shapes=batch, strict=False
            ).run_decompositions({})
    except Exception as error:
        if "DataDependent" in type(error).__name__:
            raise NotLowerable("its forward takes different paths for different rows") from error
        raise NotLowerable(f"torch.export cannot trace its forward ({first_line(error)})") from error


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Keep PyTorch's warnings, logs and dumps of half-made graphs off the terminal."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)


def _apply(node: Any, args: Any, kwargs: Any) -> Any:
    target = node.target
    if target is operator.getitem:
        if args[1] >= len(args[0]):
            raise ops.declined(str(node.args[0].target), True)
        return args[0][args[1]]
    call = aten_call(target, args, kwargs)
    if call is None:
        # Python's arithmetic on sizes.
        if getattr(target, "__module__", "") in ("_operator", "math") and not varies(args):
            return target(*args)
        raise ops.declined(getattr(target, "__name__", str(target)), False)
    name, given = call
    try:
        if name in DROPOUTS:
            if given[2] is not False:
                raise NotLowerable("its forward uses dropout even in eval mode, so its scores are random")
            return given[:1] if name == "native_dropout" else given[0]
        if torch.Tag.nondeterministic_seeded in target.tags:
            raise ops.declined(name, False)
        if not varies(given):
            return target(*args, **kwargs)
        if name in ("sym_size", "sym_numel", "zeros_like", "ones_like", "new_zeros", "new_ones"):
            return target(
                torch.zeros(given[0].shape, dtype=node.args[0].meta["val"].dtype), *args[1:], **kwargs
            )
        if name in MOVES:
            return _moved(target, args, kwargs)
        examples = node.meta["val"] if isinstance(node.meta["val"], tuple | list) else [node.meta["val"]]
        dtypes = {example.dtype for example in examples if example.numel()}
        if not dtypes <= {torch.float32, torch.float64}:
            raise Unsupported
        result = _compute(name, *(_array(part) for part in given))
        return ops.narrowed(result) if torch.float32 in dtypes and not isinstance(result, list) else result
    except Unsupported as error:
        raise ops.declined(name, True) from error


def _array(part: Any) -> Any:
    return part.to(torch.float64).numpy() if isinstance(part, torch.Tensor) else part


def _moved(target: Any, args: Any, kwargs: Any) -> Any:
    several = isinstance(args[0], list | tuple)
    if varies([args[1:], list(kwargs.values())]) or any(isinstance(part, torch.dtype) for part in args):
        raise Unsupported

    def move(cells: list[Any]) -> Any:
        tensors = [torch.tensor(part) for part in cells]
        result = target(tensors if several else tensors[0], *args[1:], **kwargs)
        return result.numpy() if isinstance(result, torch.Tensor) else [part.numpy() for part in result]

    return ops.moved(args[0] if several else args[:1], move)


def _compute(name: str, x: Any, *rest: Any) -> Any:
    """One operator, given all the arguments of its schema in order."""
    match name, rest:
        case ("to" | "_to_copy" | "type_as", _) if varies(x):
            return x
        case (same, _) if same in SAME:
            return x
        case "linear", (weight, bias) if not varies(weight):
            product = ops.matmul(x, weight.T)
            return product if bias is None else ops.add(product, bias)
        case "matmul" | "mm" | "mv", (matrix,):
            return ops.matmul(x, matrix)
        case "addmm", (rows, matrix, beta, alpha):
            return ops.add(ops.multiply(ops.matmul(rows, matrix), alpha), x, beta)
        case "add" | "sub", (other, alpha):
            return ops.add(x, other, alpha if name == "add" else -alpha)
        case "rsub", (other, alpha):
            return ops.add(other, x, -alpha)
        case "mul", (other,):
            return ops.multiply(x, other)
        case "div", (other,):
            return ops.divide(x, other)
        case "neg", ():
            return ops.multiply(x, -1)
        case "_native_batch_norm_legit_no_training", (scale, shift, mean, variance, _, epsilon):
            return [ops.batch_norm(x, mean, variance, scale, shift, epsilon)]
        case "relu" | "leaky_relu", _:
            return ops.rectify(x, *rest)
        case "prelu", (slope,) if not varies(slope):
            return ops.rectify(x, slope.reshape(-1, *[1] * (len(x.shape) - 2)))
        case "abs", ():
            return ops.rectify(x, -1)
        case "relu6", ():
            return ops.clip(x, 0, 6)
        case "clamp" | "clip" | "hardtanh" | "clamp_min", _:
            return ops.clip(x, *(*rest, None)[:2])
        case "clamp_max", (high,):
            return ops.clip(x, None, high)
        case "tanh" | "sigmoid", ():
            return signal(x).activated(name)
        case "softmax" | "_softmax" | "log_softmax" | "_log_softmax", (axis, _):
            return ops.softmax(x, axis, "log" in name)
        case "exp", ():
            return ops.exponential(x)
    raise ops.declined(name, False)
