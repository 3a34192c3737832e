"""Keras 3 models: scored by Keras, and lowered by way of ONNX."""

import contextlib
import shutil
import tempfile
import threading
import warnings
import zipfile
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from redan.core.arrays import Floats
from redan.core.errors import InputError, first_line, install_command, require
from redan.models.detector import Detector, NotLowerable, Options
from redan.models.forms import Lowered
from redan.models.graphs.reading import Reading

NAME = "Keras model"
# Keras exports the path that one example takes. These layers are known to have only one.
_LAYERS = """
    Sequential Functional InputLayer Dense Activation ReLU LeakyReLU PReLU Softmax BatchNormalization
    Normalization Rescaling Flatten Reshape Identity Permute Dropout AlphaDropout GaussianNoise
    GaussianDropout ActivityRegularization Add Subtract Average Concatenate
"""


def open_file(path: Path, options: Options) -> Detector:
    """A detector from a .keras or .h5 file. Loading one imports and calls whatever its author named."""
    if not options.trust_pickle:
        raise InputError(
            f"Cannot open {path} safely: loading a Keras file can run code from it. Export the model with "
            "model.export('detector.onnx', format='onnx') instead, or pass --trust-pickle if you made it."
        )
    keras = require("keras", "A Keras model")
    try:
        # Keras goes by a file's name.
        with tempfile.TemporaryDirectory() as folder:
            named = Path(folder) / ("model.keras" if zipfile.is_zipfile(path) else "model.h5")
            model = keras.saving.load_model(shutil.copyfile(path, named), compile=False, safe_mode=False)
    except Exception as error:
        raise InputError(
            f"Cannot read {path} as a Keras model: {first_line(error)}. Save it again."
        ) from error
    return adapt(model, options)


def adapt(model: Any, options: Options) -> Detector:
    keras = require("keras", "A Keras model")
    if not isinstance(model, keras.Model) or not model.built:
        raise InputError("The Keras object is not a built model. Pass a fitted keras.Model.")
    shape = _shape(model, options)
    width, lock = int(np.prod(shape)), threading.Lock()
    on_torch = keras.backend.backend() == "torch"
    untaped = require("torch", "Keras").no_grad if on_torch else contextlib.nullcontext

    def run(rows: Floats) -> Any:
        with lock, untaped(), np.errstate(over="ignore"):
            cells = rows.reshape(len(rows), *shape).astype(model.variable_dtype)
            answer = model(keras.ops.convert_to_tensor(cells), training=False)
            (answer,) = keras.tree.flatten(answer)
            return answer.cpu().double().numpy() if on_torch else keras.ops.convert_to_numpy(answer)

    last: Any = model.layers[-1] if model.layers else None
    linear = type(last) is keras.layers.Dense and last.activation is keras.activations.linear
    reading = Reading.of(run, width, NAME, options, linear and type(model).__name__ in _LAYERS.split())

    @cache
    def lower() -> Lowered:
        _vet(model)
        if on_torch and any(weight.value.device.type != "cpu" for weight in model.weights):
            raise NotLowerable("it runs on an accelerator, whose rounding is unknown; export it to ONNX")
        with lock:
            return reading.lower(
                _follow(model, keras.InputSpec(model.variable_dtype, (None, *shape)), options)
            )

    description = f"Keras, {model.count_params():,} parameters"
    score = reading.scorer(run, NAME)
    return Detector(
        description, score, lower, None, reading.probability, width=width, notes=reading.notes, source=model
    )


def _shape(model: Any, options: Options) -> tuple[int, ...]:
    """The shape of one row."""
    shape = getattr(model, "input_shape", None) or (None, len(options.data.names) or None)
    if not isinstance(shape, tuple) or None in shape[1:]:
        raise InputError(
            "The Keras model does not take rows of a known width. Give it one keras.Input((columns,))."
        )
    return shape[1:]


def _vet(part: Any) -> None:
    """Decline a model with any part whose export might not be the whole of its behaviour."""
    name, home = type(part).__name__, type(part).__module__
    if home in ("keras.src.ops.numpy", "keras.src.ops.nn"):
        return
    if name not in _LAYERS.split() or not home.startswith("keras.src."):
        raise NotLowerable(f"it has a {name}, which Redan cannot bound")
    activation = getattr(part, "activation", None)
    if activation is not None and not str(getattr(activation, "__module__", "")).startswith(
        "keras.src.activations"
    ):
        if not callable(getattr(activation, "get_config", None)):
            raise NotLowerable(f"its layer {part.name} has an activation of its own")
        _vet(activation)
    if part.dtype_policy.name not in ("float32", "float64"):
        raise NotLowerable(f"its layer {part.name} computes in {part.dtype_policy.name}")
    if any(getattr(part, hooks, None) for hooks in ("_forward_hooks", "_forward_pre_hooks")):
        raise NotLowerable(f"its layer {part.name} has a hook")
    if any(node.arguments.kwargs.get("training") for node in part._inbound_nodes):
        raise NotLowerable(f"its layer {part.name} is always in training mode")
    for inner in getattr(part, "operations", None) or getattr(part, "layers", ()):
        _vet(inner)


def _follow(model: Any, spec: Any, options: Options) -> Any:
    try:
        from redan.models.onnx.files import read_model
        from redan.models.onnx.lowering import follow
        from redan.models.onnx.session import Runner, start
    except ImportError as error:
        raise NotLowerable(f"that takes ONNX; install it with: {install_command('onnx')}") from error
    # On PyTorch, exporting puts the model's modules in eval mode.
    modes = [(module, module.training) for module in getattr(model, "modules", list)()]
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        path = Path(folder) / "model.onnx"
        try:
            model.export(str(path), format="onnx", verbose=False, input_signature=[spec])
            graph = read_model(path)
            runner = Runner(start(graph), options)
        except Exception as error:
            raise NotLowerable(f"Keras cannot export it to ONNX ({first_line(error)})") from error
        finally:
            for module, training in modes:
                module.training = training
    return follow(graph, runner.inputs, runner.output)
