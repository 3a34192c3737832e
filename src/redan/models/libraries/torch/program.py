"""An interpreter for the graphs of `torch.export`, as a module that can be copied, moved and traced again.

PyTorch's own `ExportedProgram.module()` is tied to the device, the batch size and the mode of its export.
"""

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from redan.core.errors import InputError
from redan.models.graphs.operations import MAX_FIXED_BATCH
from redan.models.libraries.torch.tracing import DROPOUTS

# Checks of the device, type and batch size at export, which a copy need not share.
_ASSERTIONS = ("aten._assert_tensor_metadata.", "aten._assert_scalar.", "aten.sym_constrain_range")
# The places of some arguments: dropout(input, p, train), and
# batch_norm(input, weight, bias, running_mean, running_var, training, ...).
_DROPOUT_TRAINING = 2
_BATCH_NORM_MEAN = 3
_BATCH_NORM_TRAINING = 5


@dataclass(frozen=True)
class Reference:
    """An argument that is the input, a stored tensor or the result of an earlier call."""

    name: str


@dataclass(frozen=True)
class OperatorCall:
    """One node of the graph."""

    # The name of the result, or a list with a name for each of several. An unused result may have none.
    result: str | list[str | None] | None
    function: Callable[..., Any]
    args: tuple[object, ...]
    kwargs: dict[str, object]

    def __deepcopy__(self, memo: object) -> Self:
        # Operators cannot be copied, and a call never changes.
        return self


class ExportedModule(torch.nn.Module):
    """Runs calls in order, as at inference. They refer by name to the input and to `stored` tensors.

    `shape` is the input's, with -1 for a free batch size.
    """

    def __init__(
        self,
        *,
        stored: dict[str, torch.Tensor],
        input_name: str,
        shape: tuple[int, ...],
        calls: Iterable[OperatorCall],
        outputs: list[str],
    ) -> None:
        super().__init__()
        if len(shape) < 2 or min(shape[1:]) < 1 or not (shape[0] == -1 or 0 < shape[0] <= MAX_FIXED_BATCH):
            raise InputError(f"The program's input has the shape {shape}. Export it for a batch of rows.")
        self.input_name = input_name
        self.shape = shape
        self.outputs = outputs
        self.names = list(stored)
        self.tensors = torch.nn.ParameterList(
            torch.nn.Parameter(tensor.detach(), requires_grad=False) for tensor in stored.values()
        )
        self.calls = [
            _for_inference(call) for call in calls if not str(call.function).startswith(_ASSERTIONS)
        ]

    def forward(self, x: torch.Tensor) -> list[torch.Tensor]:
        values: dict[str | None, torch.Tensor] = dict(zip(self.names, self.tensors, strict=True))
        values[self.input_name] = x

        def resolve(argument: object) -> object:
            if isinstance(argument, list | tuple):
                return [resolve(part) for part in argument]
            if isinstance(argument, torch.device):
                return x.device
            return values[argument.name] if isinstance(argument, Reference) else argument

        for call in self.calls:
            kwargs = {name: resolve(argument) for name, argument in call.kwargs.items()}
            result = call.function(*map(resolve, call.args), **kwargs)
            if isinstance(call.result, list):
                values.update(zip(call.result, result, strict=True))
            else:
                values[call.result] = result
        return [values[name] for name in self.outputs]


def _for_inference(call: OperatorCall) -> OperatorCall:
    """The call with dropout off and batch norm on its stored statistics, even if exported while training."""
    # An operator prints as "aten.dropout_.default".
    name = str(call.function).partition(".")[2].partition(".")[0]
    args = list(call.args)
    if name.rstrip("_") in DROPOUTS and len(args) > _DROPOUT_TRAINING:
        args[_DROPOUT_TRAINING] = False
    elif name == "batch_norm" and len(args) > _BATCH_NORM_TRAINING and args[_BATCH_NORM_MEAN] is not None:
        args[_BATCH_NORM_TRAINING] = False
    return replace(call, args=tuple(args))


def from_exported(exported: torch.export.ExportedProgram) -> ExportedModule:
    """The module for a program in memory."""
    signature = exported.graph_signature
    tensors = {**exported.state_dict, **exported.constants}
    stored = {spec.arg.name: tensors[spec.target] for spec in signature.input_specs if spec.target in tensors}
    inputs = [node for node in exported.graph.nodes if node.op == "placeholder" and node.name not in stored]
    if len(inputs) != 1 or not isinstance(inputs[0].meta.get("val"), torch.Tensor):
        raise InputError(
            "The program does not take one tensor. Export it with one batch of rows as its input."
        )
    calls = []
    for node in exported.graph.nodes:
        if node.op == "get_attr":
            subgraph = operator.attrgetter(node.target)(exported.graph_module)
            calls.append(OperatorCall(node.name, lambda subgraph=subgraph: subgraph, args=(), kwargs={}))
        elif node.op == "call_function":
            args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), lambda used: Reference(used.name))
            calls.append(OperatorCall(node.name, node.target, args, dict(kwargs)))
    return ExportedModule(
        stored=stored,
        input_name=inputs[0].name,
        shape=tuple(size if isinstance(size, int) else -1 for size in inputs[0].meta["val"].shape),
        calls=calls,
        outputs=list(signature.user_outputs),
    )
