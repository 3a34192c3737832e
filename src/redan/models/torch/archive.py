"""Reading the files of `torch.export.save` without running any code of their author's.

`torch.export.load` unpickles, evaluates size expressions and executes guards, all taken from the file. So
Redan reads the graph's JSON and the raw weights itself, and calls only the operators listed here.
"""

import json
import math
import operator
import zipfile
from pathlib import Path
from typing import Any

import torch

from redan.core import limits
from redan.core.errors import InputError, first_line
from redan.models.torch.program import Call, Program, Value
from redan.models.torch.tracing import DROPOUTS, MOVES, SAME, quiet

_ARITHMETIC = """
    linear matmul mm mv addmm bmm add sub rsub mul div neg abs exp log log1p sqrt rsqrt pow square reciprocal
    sum mean amax amin max min maximum minimum argmax where gt ge lt le eq ne clamp clip clamp_min clamp_max
    relu relu6 leaky_relu prelu hardtanh tanh sigmoid log_sigmoid elu selu celu gelu silu mish softplus
    hardswish hardsigmoid softmax _softmax log_softmax _log_softmax nan_to_num linalg_vector_norm
    batch_norm _native_batch_norm_legit_no_training layer_norm native_layer_norm rms_norm _weight_norm
    conv1d max_pool1d avg_pool1d to _to_copy type_as expand_as zeros_like ones_like sym_size sym_numel
    _assert_tensor_metadata _assert_scalar sym_constrain_range_for_size
"""
_OPERATORS = {*_ARITHMETIC.split(), *MOVES, *SAME, *DROPOUTS}
_SIZES = {
    f"_operator.{name}": getattr(operator, name) for name in ("add", "sub", "floordiv", "ge", "le", "eq")
}
# The numbers that the format gives them.
_DTYPES = {1: torch.uint8, 2: torch.int8, 3: torch.int16, 4: torch.int32, 5: torch.int64, 6: torch.float16}
_DTYPES |= {7: torch.float32, 8: torch.float64, 12: torch.bool, 13: torch.bfloat16}
_STRIDED = 7


class _Unvetted(Exception):
    """The file may be sound, but only PyTorch's own loader can read it."""


def read_archive(path: Path, trusted: bool) -> Any:
    """A `Program`; or, from a trusted file that needs it, whatever `torch.export.load` gives."""
    try:
        try:
            with zipfile.ZipFile(path) as archive:
                limits.MODEL_BYTES.check(sum(entry.file_size for entry in archive.infolist()), path)
                return _program(archive)
        except _Unvetted as reason:
            if not trusted:
                raise InputError(
                    f"Cannot open {path} safely: {reason}, and torch.export.load can run code from a file. "
                    "Export the model with torch.onnx.export instead, or pass --trust-pickle if you made it."
                ) from None
        with quiet(), path.open("rb") as file:
            return torch.export.load(file)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"Cannot read {path} as an exported PyTorch program: {first_line(error)}. "
            "Save it again with torch.export.save."
        ) from error


def _program(archive: zipfile.ZipFile) -> Program:
    names = archive.namelist()
    root = names[0].partition("/")[0]
    if f"{root}/data/weights/model_weights_config.json" not in names:
        raise _Unvetted("it does not hold its weights as plain arrays")
    document = json.loads(archive.read(f"{root}/models/model.json"))
    if document["schema_version"]["major"] != 8 or archive.read(f"{root}/byteorder") != b"little":
        raise _Unvetted("Redan does not know this version of the format")
    held = _tensors(archive, f"{root}/data/weights", "weights")
    held |= _tensors(archive, f"{root}/data/constants", "constants")
    graph, signature = document["graph_module"]["graph"], document["graph_module"]["signature"]
    stored, sources = {}, []
    for kind, spec in map(_tagged, signature["input_specs"]):
        if kind in ("parameter", "buffer", "tensor_constant"):
            stored[spec["arg"]["name"]] = held[spec[f"{kind}_name"]]
        else:
            sources.append(spec["arg"].get("as_tensor") if kind == "user_input" else None)
    if len(sources) != 1 or sources[0] is None:
        raise ValueError("it does not take one batch of rows as its only input")
    shape = tuple(size.get("as_int", -1) for size in graph["tensor_values"][sources[0]["name"]]["sizes"])
    limits.COLUMNS.check(abs(math.prod(shape[1:])), "The program")
    results = (spec for kind, spec in map(_tagged, signature["output_specs"]) if kind == "user_output")
    outputs = [spec["arg"]["as_tensor"]["name"] for spec in results]
    return Program(stored, sources[0]["name"], shape, map(_call, graph["nodes"]), outputs)


def _tagged(union: dict[str, Any]) -> tuple[str, Any]:
    (entry,) = union.items()
    return entry


def _tensors(archive: zipfile.ZipFile, folder: str, kind: str) -> dict[str, Any]:
    tensors, total = {}, 0
    for name, entry in json.loads(archive.read(f"{folder}/model_{kind}_config.json"))["config"].items():
        meta = entry["tensor_meta"]
        if entry["use_pickle"] or meta["layout"] != _STRIDED or meta["dtype"] not in _DTYPES:
            raise _Unvetted(f"its tensor {name[:80]!r} is not a plain array")
        sizes, strides = ([size["as_int"] for size in meta[key]] for key in ("sizes", "strides"))
        content, dtype = archive.read(f"{folder}/{entry['path_name']}"), _DTYPES[meta["dtype"]]
        total += max(len(content), math.prod(sizes) * dtype.itemsize)
        limits.MODEL_BYTES.check(total, archive.filename)
        cells = torch.frombuffer(bytearray(content), dtype=dtype) if content else torch.empty(0, dtype=dtype)
        tensors[name] = cells.as_strided(sizes, strides, meta["storage_offset"]["as_int"]).clone()
    return tensors


def _call(node: dict[str, Any]) -> Call:
    target = node["target"]
    name, _, overload = target.removeprefix("torch.ops.aten.").partition(".")
    if target in _SIZES:
        function = _SIZES[target]
    elif target.startswith("torch.ops.aten.") and name.removesuffix("_") in _OPERATORS:
        packet = getattr(torch.ops.aten, name)
        if overload not in packet.overloads():
            raise ValueError(f"PyTorch has no operator {target[:80]}")
        function = getattr(packet, overload)
    else:
        raise _Unvetted(f"it calls {target[:80]!r}, which Redan has not vetted")
    args = tuple(_argument(entry["arg"]) for entry in node["inputs"] if entry.get("kind") != 2)
    kwargs = {entry["name"]: _argument(entry["arg"]) for entry in node["inputs"] if entry.get("kind") == 2}
    results = [_argument(output) for output in node["outputs"]]
    several = results[0] if len(results) == 1 and isinstance(results[0], list) else results
    if len(results) > 1 or several is not results:
        return Call([getattr(result, "name", None) for result in several], function, args, kwargs)
    return Call(getattr(results[0], "name", None) if results else None, function, args, kwargs)


def _argument(union: dict[str, Any]) -> Any:
    match _tagged(union):
        case "as_none" | "as_memory_format", _:
            return None
        case ("as_int" | "as_bool", int() as value) | ("as_string", str() as value):
            return value
        case "as_float", value:
            return float(value)
        case "as_ints" | "as_floats" | "as_bools" | "as_tensors" as kind, list() as values:
            return [_argument({kind[:-1]: value}) for value in values]
        case ("as_tensor", {"name": name}) | ("as_name", name):
            return Value(name)
        case "as_sym_int" | "as_sym_bool" | "as_optional_tensor", inner:
            return _argument(inner)
        case "as_sym_ints" | "as_optional_tensors", values:
            return [_argument(value) for value in values]
        case "as_scalar_type", number if number in _DTYPES:
            return _DTYPES[number]
        case "as_device", _:
            return torch.device("cpu")
        case "as_layout", number if number == _STRIDED:
            return torch.strided
    raise _Unvetted("one of its operators takes an argument that Redan has not vetted")
