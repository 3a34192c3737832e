"""Reading an ONNX file, and the weights that it keeps in files beside it (its external data)."""

from collections.abc import Callable, Iterator
from pathlib import Path

from google.protobuf.message import Message
from onnx import ModelProto, TensorProto
from onnxruntime import InferenceSession

from redan.core import limits
from redan.core.errors import InputError, first_line
from redan.models.libraries.onnx._compat import model_source


def read_model(path: Path, on_read: Callable[[bytes], None] = lambda _: None) -> ModelProto:
    """The model with all its weights in memory, so that onnxruntime never opens a path that it names.

    `on_read` is given all the bytes that are read, in order.
    """
    try:
        total_bytes = path.stat().st_size
        limits.MODEL_BYTES.check(total_bytes, path)
        content = path.read_bytes()
        on_read(content)
        model = ModelProto.FromString(content)
        for tensor in _external_tensors(model):
            source, offset, length = _external_location(tensor, path)
            total_bytes += length
            limits.MODEL_BYTES.check(total_bytes, path)
            with source.open("rb") as file:
                file.seek(offset)
                weights = file.read(length)
            on_read(weights)
            tensor.raw_data = weights
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"Cannot read {path} as ONNX: {first_line(error)}. Export the model again."
        ) from error
    return model


def _external_location(tensor: TensorProto, path: Path) -> tuple[Path, int, int]:
    """The file, offset and length of a tensor's data, which must lie within the model's own folder."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    source = (path.parent / entries["location"]).resolve()
    if not source.is_relative_to(path.parent.resolve()):
        raise InputError(
            f"{path} takes weights from {entries['location'][:200]!r}, outside its own folder. "
            "Save it again with its weights beside it."
        )
    if not source.is_file():
        raise InputError(f"{path} keeps its weights in {source.name!r}. Put that file beside it.")
    size = source.stat().st_size
    offset = int(entries.get("offset", 0))
    length = int(entries.get("length", size - offset))
    if not 0 <= offset <= offset + length <= size:
        raise ValueError(f"{source.name!r} is too short for its weights")
    return source, offset, length


def self_contained_copy(model: ModelProto) -> ModelProto:
    """A copy that may be edited. A model with external data is refused, since its folder is unknown."""
    if any(_external_tensors(model)):
        raise InputError(
            "The ONNX model's weights are in other files. Pass the path of the .onnx file instead."
        )
    copy = ModelProto()
    copy.CopyFrom(model)
    return copy


def model_of(session: InferenceSession) -> ModelProto | None:
    """The model that a session was made from, if it can still be read."""
    source = model_source(session)
    if source is None:
        return None
    try:
        model = read_model(source) if isinstance(source, Path) else ModelProto.FromString(source)
    except Exception:
        # The file is gone, or it is in onnxruntime's own format.
        return None
    return model if model.graph.node and not any(_external_tensors(model)) else None


def _external_tensors(message: Message) -> Iterator[TensorProto]:
    """Every tensor whose data is in another file: in attributes, subgraphs and functions too."""
    if isinstance(message, TensorProto):
        if message.data_location == TensorProto.EXTERNAL:
            yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for part in [value] if isinstance(value, Message) else value:
                yield from _external_tensors(part)
