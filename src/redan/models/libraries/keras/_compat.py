"""The private names of Keras that Redan uses. If one goes missing, the model is scored but not lowered."""

from typing import Any

from redan.models.detector import NotLowerable


def is_built_in(thing: object) -> bool:
    """Whether Keras itself defines this class or function."""
    return str(getattr(thing, "__module__", "")).startswith("keras.src.")


def is_plain_operation(part: object) -> bool:
    """Whether it is one of `keras.ops`, such as the `+` between two tensors, and not a layer."""
    return type(part).__module__ in ("keras.src.ops.numpy", "keras.src.ops.nn")


def is_called_in_training_mode(layer: Any) -> bool:
    """Whether a model calls this layer with `training=True`, as for Monte Carlo dropout."""
    try:
        return any(node.arguments.kwargs.get("training") for node in layer._inbound_nodes)
    except AttributeError as error:
        raise NotLowerable("Redan cannot see how this version of Keras calls its layers") from error
