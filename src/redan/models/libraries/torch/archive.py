"""Reading the .pt2 files of `torch.export.save` without running any code of their author's.

`torch.export.load` unpickles, evaluates size expressions and executes guards, all taken from the file. So
Redan reads the graph's JSON and the raw weights itself, and calls only the operators listed here.
"""

import json
import math
import operator
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import torch

from redan.core import limits
from redan.core.errors import InputError, first_line
from redan.models.libraries.torch.program import ExportedModule, OperatorCall, Reference
from redan.models.libraries.torch.tracing import DROPOUTS, IDENTITIES, REARRANGING, WINDOWS, silence_torch

# A part of the archive's JSON, which is untrusted. `read_archive` reports any error in using it as damage.
_Json: TypeAlias = Any

_ARITHMETIC = """
    linear matmul mm mv addmm bmm add sub rsub mul div neg abs exp log log1p sqrt rsqrt pow square reciprocal
    sum mean amax amin max min maximum minimum argmax where gt ge lt le eq ne clamp clip clamp_min clamp_max
    relu relu6 leaky_relu prelu hardtanh tanh sigmoid log_sigmoid elu selu celu gelu silu mish softplus
    hardswish hardsigmoid softmax _softmax log_softmax _log_softmax nan_to_num linalg_vector_norm
    batch_norm _native_batch_norm_legit_no_training layer_norm native_layer_norm rms_norm _weight_norm
    erf var mse_loss l1_loss broadcast_tensors embedding
    to _to_copy type_as expand_as zeros_like ones_like sym_size sym_numel
    _assert_tensor_metadata _assert_scalar sym_constrain_range_for_size
"""
# ATen operators that only compute on tensors. Others read files, or call code by its name.
_ALLOWED_OPERATORS = {*_ARITHMETIC.split(), *REARRANGING, *IDENTITIES, *DROPOUTS, *WINDOWS}
_SIZE_ARITHMETIC = {
    f"_operator.{name}": getattr(operator, name) for name in ("add", "sub", "floordiv", "ge", "le", "eq")
}
# The version of the format that Redan reads, and the numbers that it gives to things.
_SCHEMA_VERSION = 8
_STRIDED_LAYOUT = 7
_KEYWORD_ARGUMENT = 2
_DTYPES = {
    1: torch.uint8,
    2: torch.int8,
    3: torch.int16,
    4: torch.int32,
    5: torch.int64,
    6: torch.float16,
    7: torch.float32,
    8: torch.float64,
    12: torch.bool,
    13: torch.bfloat16,
}


class _NeedsTrust(Exception):
    """The file may be sound, but only PyTorch's own loader can read it."""


def read_archive(path: Path, trusted: bool) -> ExportedModule | torch.export.ExportedProgram:
    """The program in a file. One that Redan cannot read itself goes to `torch.export.load`, if `trusted`."""
    try:
        try:
            with zipfile.ZipFile(path) as archive:
                limits.MODEL_BYTES.check(sum(entry.file_size for entry in archive.infolist()), path)
                return _read_program(archive)
        except _NeedsTrust as reason:
            if not trusted:
                raise InputError(
                    f"Cannot open {path} safely: {reason}, and torch.export.load can run code from a file. "
                    "Export the model with torch.onnx.export instead, or pass --trust-pickle if you made it."
                ) from None
        with silence_torch(), path.open("rb") as file:
            return torch.export.load(file)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"Cannot read {path} as an exported PyTorch program: {first_line(error)}. "
            "Save it again with torch.export.save."
        ) from error


def _read_program(archive: zipfile.ZipFile) -> ExportedModule:
    names = archive.namelist()
    root = names[0].partition("/")[0]
    if f"{root}/data/weights/model_weights_config.json" not in names:
        raise _NeedsTrust("it does not hold its weights as plain arrays")
    document = json.loads(archive.read(f"{root}/models/model.json"))
    if (
        document["schema_version"]["major"] != _SCHEMA_VERSION
        or archive.read(f"{root}/byteorder") != b"little"
    ):
        raise _NeedsTrust("Redan does not know this version of the format")
    tensors = _read_tensors(archive, root, "weights") | _read_tensors(archive, root, "constants")
    graph = document["graph_module"]["graph"]
    signature = document["graph_module"]["signature"]

    stored = {}
    # For each input that is not stored: its tensor, or None if it is anything else.
    inputs = []
    for kind, spec in map(_tag_and_value, signature["input_specs"]):
        if kind in ("parameter", "buffer", "tensor_constant"):
            stored[spec["arg"]["name"]] = tensors[spec[f"{kind}_name"]]
        else:
            inputs.append(spec["arg"].get("as_tensor") if kind == "user_input" else None)
    if len(inputs) != 1 or inputs[0] is None:
        raise ValueError("it does not take one batch of rows as its only input")
    input_name = inputs[0]["name"]
    shape = tuple(size.get("as_int", -1) for size in graph["tensor_values"][input_name]["sizes"])
    limits.COLUMNS.check(abs(math.prod(shape[1:])), "The program")
    outputs = [
        spec["arg"]["as_tensor"]["name"]
        for kind, spec in map(_tag_and_value, signature["output_specs"])
        if kind == "user_output"
    ]
    calls = map(_read_call, graph["nodes"])
    return ExportedModule(stored=stored, input_name=input_name, shape=shape, calls=calls, outputs=outputs)


def _tag_and_value(union: _Json) -> tuple[str, _Json]:
    """The format writes a value of a union type as an object with one key, which names the variant."""
    (entry,) = union.items()
    return entry


def _read_tensors(archive: zipfile.ZipFile, root: str, kind: str) -> dict[str, torch.Tensor]:
    """The archive's "weights" or "constants", by name."""
    folder = f"{root}/data/{kind}"
    tensors = {}
    total_bytes = 0
    for name, entry in json.loads(archive.read(f"{folder}/model_{kind}_config.json"))["config"].items():
        meta = entry["tensor_meta"]
        if entry["use_pickle"] or meta["layout"] != _STRIDED_LAYOUT or meta["dtype"] not in _DTYPES:
            raise _NeedsTrust(f"its tensor {name[:80]!r} is not a plain array")
        dtype = _DTYPES[meta["dtype"]]
        sizes = [size["as_int"] for size in meta["sizes"]]
        strides = [stride["as_int"] for stride in meta["strides"]]
        content = archive.read(f"{folder}/{entry['path_name']}")
        # With a stride of 0, a few bytes can stand for a tensor of any size.
        total_bytes += max(len(content), math.prod(sizes) * dtype.itemsize)
        limits.MODEL_BYTES.check(total_bytes, archive.filename)
        cells = torch.frombuffer(bytearray(content), dtype=dtype) if content else torch.empty(0, dtype=dtype)
        tensors[name] = cells.as_strided(sizes, strides, meta["storage_offset"]["as_int"]).clone()
    return tensors


def _read_call(node: _Json) -> OperatorCall:
    function = _allowed_function(node["target"])
    args = []
    kwargs = {}
    for entry in node["inputs"]:
        if entry.get("kind") == _KEYWORD_ARGUMENT:
            kwargs[entry["name"]] = _read_argument(entry["arg"])
        else:
            args.append(_read_argument(entry["arg"]))
    result: str | list[str | None] | None
    match [_read_argument(output) for output in node["outputs"]]:
        case []:
            result = None
        case [list() as outputs]:
            result = [_name(output) for output in outputs]
        case [output]:
            result = _name(output)
        case outputs:
            result = [_name(output) for output in outputs]
    return OperatorCall(result, function, tuple(args), kwargs)


def _name(output: object) -> str | None:
    return output.name if isinstance(output, Reference) else None


def _allowed_function(target: str) -> Callable[..., object]:
    """The function that a node names, as in "torch.ops.aten.add.Tensor", if it is known to be harmless."""
    if target in _SIZE_ARITHMETIC:
        return _SIZE_ARITHMETIC[target]
    name, _, overload = target.removeprefix("torch.ops.aten.").partition(".")
    if not target.startswith("torch.ops.aten.") or name.removesuffix("_") not in _ALLOWED_OPERATORS:
        raise _NeedsTrust(f"it calls {target[:80]!r}, which Redan has not vetted")
    overloads = getattr(torch.ops.aten, name)
    if overload not in overloads.overloads():
        raise ValueError(f"PyTorch has no operator {target[:80]}")
    return getattr(overloads, overload)


def _read_argument(union: _Json) -> object:
    """An operator's argument, as plain data or a `Reference`."""
    match _tag_and_value(union):
        case "as_none" | "as_memory_format", _:
            return None
        case ("as_int" | "as_bool", int() as value) | ("as_string", str() as value):
            return value
        case "as_float", value:
            return float(value)
        case "as_ints" | "as_floats" | "as_bools" | "as_tensors" as plural, list() as values:
            return [_read_argument({plural.removesuffix("s"): value}) for value in values]
        case ("as_tensor", {"name": name}) | ("as_name", name):
            return Reference(name)
        case "as_sym_int" | "as_sym_bool" | "as_optional_tensor", inner:
            return _read_argument(inner)
        case "as_sym_ints" | "as_optional_tensors", values:
            return [_read_argument(value) for value in values]
        case "as_scalar_type", number if number in _DTYPES:
            return _DTYPES[number]
        case "as_device", _:
            return torch.device("cpu")
        case "as_layout", number if number == _STRIDED_LAYOUT:
            return torch.strided
    raise _NeedsTrust("one of its operators takes an argument that Redan has not vetted")
