"""Reading an ONNX file, and the weights that it keeps in files beside it."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import onnx

from redan.core import limits
from redan.core.errors import InputError, first_line


def read_model(path: Path, saw: Callable[[bytes], None] = lambda _: None) -> onnx.ModelProto:
    """The model with all its weights in memory, so that onnxruntime never opens a path that it names.

    `saw` is given every byte that is read.
    """
    try:
        limits.MODEL_BYTES.check(size := path.stat().st_size, path)
        saw(content := path.read_bytes())
        model = onnx.ModelProto.FromString(content)
        for tensor in _external(model):
            entries = {entry.key: entry.value for entry in tensor.external_data}
            source = (path.parent / entries["location"]).resolve()
            if not source.is_relative_to(path.parent.resolve()):
                raise InputError(
                    f"{path} takes weights from {entries['location'][:200]!r}, outside its own folder. "
                    "Save it again with its weights beside it."
                )
            if not source.is_file():
                raise InputError(f"{path} keeps its weights in {source.name!r}. Put that file beside it.")
            offset, held = int(entries.get("offset", 0)), source.stat().st_size
            length = int(entries.get("length", held - offset))
            if not 0 <= offset <= offset + length <= held:
                raise ValueError(f"{source.name!r} is too short for its weights")
            limits.MODEL_BYTES.check(size := size + length, path)
            with source.open("rb") as file:
                file.seek(offset)
                saw(content := file.read(length))
            tensor.raw_data = content
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"Cannot read {path} as ONNX: {first_line(error)}. Export the model again."
        ) from error
    return model


def self_contained(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy that may be edited."""
    if any(_external(model)):
        raise InputError(
            "The ONNX model's weights are in other files. Pass the path of the .onnx file instead."
        )
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return copy


def behind(session: Any) -> onnx.ModelProto | None:
    """The model that a session was made from, where it still says."""
    path, content = getattr(session, "_model_path", None), getattr(session, "_model_bytes", None)
    try:
        model = read_model(Path(path)) if path else self_contained(onnx.ModelProto.FromString(content))
    except Exception:
        return None
    return model if model.graph.node else None


def _external(message: Any) -> Iterator[Any]:
    """Every tensor whose data is elsewhere: in attributes, subgraphs and functions too."""
    if isinstance(message, onnx.TensorProto):
        if message.data_location == onnx.TensorProto.EXTERNAL:
            yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for part in [value] if hasattr(value, "ListFields") else value:
                yield from _external(part)
