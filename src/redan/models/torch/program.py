"""Exported graphs as modules that can be copied, moved and traced again."""

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from redan.core.errors import InputError
from redan.models.torch.tracing import DROPOUTS

# Checks of the device, type and batch size at export, which a copy need not share.
_CHECKS = ("aten._assert_tensor_metadata.", "aten._assert_scalar.", "aten.sym_constrain_range")


@dataclass(frozen=True)
class Value:
    """An argument that is the result of an earlier call, a stored tensor or the input."""

    name: str


class Call(NamedTuple):
    # The name of the result, or a list with a name for each of several.
    result: Any
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Program(torch.nn.Module):
    """Calls run in order, as at inference. `shape` is the input's, with -1 for a free batch size."""

    def __init__(
        self,
        stored: dict[str, Any],
        source: str,
        shape: tuple[int, ...],
        calls: Iterable[Call],
        outputs: list[str],
    ) -> None:
        super().__init__()
        if len(shape) < 2 or min(shape[1:]) < 1 or not -1 <= shape[0] <= 2**16 or not shape[0]:
            raise InputError(f"The program's input has the shape {shape}. Export it for a batch of rows.")
        self.names, self.source, self.shape, self.outputs = list(stored), source, shape, outputs
        self.tensors = torch.nn.ParameterList(
            torch.nn.Parameter(tensor.detach(), requires_grad=False) for tensor in stored.values()
        )
        self.calls = _Shared(_inferring(call) for call in calls if not str(call.function).startswith(_CHECKS))

    def forward(self, x: Any) -> Any:
        values = {**dict(zip(self.names, self.tensors, strict=True)), self.source: x}

        def resolve(argument: Any) -> Any:
            if isinstance(argument, list | tuple):
                return [resolve(part) for part in argument]
            if isinstance(argument, torch.device):
                return x.device
            return values[argument.name] if isinstance(argument, Value) else argument

        for call in self.calls:
            result = call.function(*resolve(call.args), **{key: resolve(v) for key, v in call.kwargs.items()})
            values |= (
                zip(call.result, result, strict=True)
                if isinstance(call.result, list)
                else {call.result: result}
            )
        return [values[name] for name in self.outputs]


class _Shared(tuple[Call, ...]):
    """Operators cannot be copied, and calls never change."""

    def __deepcopy__(self, memo: Any) -> "_Shared":
        return self


def _inferring(call: Call) -> Call:
    """The call with dropout off and batch norm on its stored statistics, even if exported while training."""
    name = str(call.function).split(".")[1:2]
    if name and name[0].rstrip("_") in DROPOUTS and len(call.args) == 3:
        return call._replace(args=(*call.args[:2], False))
    if name == ["batch_norm"] and len(call.args) > 5 and call.args[3] is not None:
        return call._replace(args=(*call.args[:5], False, *call.args[6:]))
    return call


def from_exported(exported: Any) -> Program:
    signature, held = exported.graph_signature, {**exported.state_dict, **exported.constants}
    stored = {spec.arg.name: held[spec.target] for spec in signature.input_specs if spec.target in held}
    inputs = [node for node in exported.graph.nodes if node.op == "placeholder" and node.name not in stored]
    if len(inputs) != 1 or not isinstance(inputs[0].meta.get("val"), torch.Tensor):
        raise InputError(
            "The program does not take one tensor. Export it with one batch of rows as its input."
        )
    calls = []
    for node in exported.graph.nodes:
        if node.op == "get_attr":
            part = operator.attrgetter(node.target)(exported.graph_module)
            calls.append(Call(node.name, lambda part=part: part, (), {}))
        elif node.op == "call_function":
            args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), lambda before: Value(before.name))
            calls.append(Call(node.name, node.target, args, dict(kwargs)))
    shape = tuple(size if isinstance(size, int) else -1 for size in inputs[0].meta["val"].shape)
    return Program(stored, inputs[0].name, shape, calls, list(signature.user_outputs))
