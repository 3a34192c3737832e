"""The private names of PyTorch that Redan uses. If one goes missing, the model is scored but not lowered."""

from collections.abc import Mapping, Sequence

import torch

from redan.models.detector import NotLowerable


def original_module(module: torch.nn.Module) -> torch.nn.Module:
    """The module that `torch.compile` was given, or else this one."""
    return getattr(module, "_orig_mod", module)


def has_hooks(module: object) -> bool:
    """Whether a module has forward hooks."""
    if not isinstance(module, torch.nn.Module):
        return False
    try:
        return bool(module._forward_hooks or module._forward_pre_hooks)
    except AttributeError as error:
        raise NotLowerable("Redan cannot see the hooks of this version of PyTorch") from error


def aten_call(
    target: object, args: Sequence[object], kwargs: Mapping[str, object]
) -> tuple[str, list[object]] | None:
    """An ATen operator's name, and all its arguments in the order of its schema. None for other callables."""
    schema = getattr(target, "_schema", None)
    if schema is None or getattr(target, "namespace", None) != "aten":
        return None
    arguments = [
        args[place] if place < len(args) else kwargs.get(argument.name, argument.default_value)
        for place, argument in enumerate(schema.arguments)
    ]
    return schema.name.removeprefix("aten::"), arguments
