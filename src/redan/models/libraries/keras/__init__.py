"""The adapter for Keras 3 models, which Keras scores and which are lowered by way of ONNX."""

import contextlib
import importlib.util
import shutil
import tempfile
import threading
import warnings
import zipfile
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from redan.core.arrays import Floats
from redan.core.errors import InputError, first_line, install_command, require
from redan.models.containers import Batch, Cells
from redan.models.detector import Detector, NotLowerable, Options
from redan.models.forms import Lowered
from redan.models.graphs.interpretation import Interpretation
from redan.models.graphs.symbolic import graph_parameters
from redan.models.libraries.keras import _compat
from redan.models.public_rows import as_dense, as_matrix

# A model, a layer or an operation. Keras has no type annotations, and is imported only when it is needed.
KerasObject: TypeAlias = Any

NAME = "Keras model"
# An export records the path that one example takes. These layers are known to have only one.
_EXPORTABLE_LAYERS = {
    *("Sequential", "Functional", "InputLayer", "Dense"),
    *("Activation", "ReLU", "LeakyReLU", "PReLU", "ELU", "Softmax"),
    *("BatchNormalization", "LayerNormalization", "RMSNormalization", "Normalization", "Rescaling"),
    *("Conv1D", "Conv1DTranspose", "SeparableConv1D", "DepthwiseConv1D", "ZeroPadding1D", "Embedding"),
    *("MaxPooling1D", "AveragePooling1D", "GlobalMaxPooling1D", "GlobalAveragePooling1D"),
    *("Flatten", "Reshape", "Identity", "Permute"),
    *(
        "Dropout",
        "SpatialDropout1D",
        "AlphaDropout",
        "GaussianNoise",
        "GaussianDropout",
        "ActivityRegularization",
    ),
    *("Add", "Subtract", "Multiply", "Maximum", "Average", "Concatenate"),
}


class _ExportFailed(NotLowerable):
    """Keras cannot write the model as ONNX, as with layer normalisation on PyTorch."""


def open_file(path: Path, options: Options) -> Detector:
    """A detector from a .keras or .h5 file. Loading one imports and calls whatever its author named."""
    if not options.trust_pickle:
        raise InputError(
            f"Cannot open {path} safely: loading a Keras file can run code from it. Export the model with "
            "model.export('detector.onnx', format='onnx') instead, or pass --trust-pickle if you made it."
        )
    try:
        keras = require("keras", "A Keras model")
    except InputError as error:
        if importlib.util.find_spec("keras") is None:
            raise
        raise InputError(
            f"Keras cannot load its backend: {first_line(error.__cause__ or error)}. Install it, or name one "
            "that is installed, as with KERAS_BACKEND=torch."
        ) from error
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


def adapt(model: KerasObject, options: Options) -> Detector:
    """A detector from a built `keras.Model` with one input and one output."""
    keras = require("keras", "A Keras model")
    if not isinstance(model, keras.Model) or not model.built:
        raise InputError("The Keras object is not a built model. Pass a fitted keras.Model.")
    shape = _row_shape(model, len(options.data.names))
    width = int(np.prod(shape))
    lock = threading.Lock()
    on_torch = keras.backend.backend() == "torch"
    no_gradients = require("torch", "Keras").no_grad if on_torch else contextlib.nullcontext

    def run(rows: Floats) -> Cells:
        with lock, no_gradients(), np.errstate(over="ignore"):
            cells = rows.reshape(len(rows), *shape).astype(model.variable_dtype)
            (answer,) = keras.tree.flatten(model(keras.ops.convert_to_tensor(cells), training=False))
            return answer.cpu().double().numpy() if on_torch else keras.ops.convert_to_numpy(answer)

    def predict(rows: Batch) -> Cells:
        cells = np.array(as_dense(as_matrix(rows, {})), np.float64).reshape(-1, *shape)
        with lock, no_gradients(), np.errstate(over="ignore"):
            (answer,) = keras.tree.flatten(model.predict_on_batch(cells))
        return answer

    last = model.layers[-1] if model.layers and type(model).__name__ in _EXPORTABLE_LAYERS else None
    ends_in_sum = (
        type(last) is keras.layers.Dense and getattr(last, "activation", None) is keras.activations.linear
    )
    interpretation = Interpretation.of(run, width, NAME, options, ends_in_sum=ends_in_sum)

    @cache
    def lower() -> Lowered:
        _require_exportable(model, on_torch)
        if on_torch and any(weight.value.device.type != "cpu" for weight in model.weights):
            raise NotLowerable("it runs on an accelerator, whose rounding is unknown; export it to ONNX")
        signature = keras.InputSpec(model.variable_dtype, (None, *shape))
        with lock:
            try:
                output = _trace_export(model, signature, options)
            except _ExportFailed:
                if not on_torch:
                    raise
                output = _trace_on_torch(model, shape)
            return interpretation.lower(output)

    return Detector(
        f"Keras, {model.count_params():,} parameters",
        score=interpretation.scorer(run, NAME),
        lower=lower,
        threshold=interpretation.threshold,
        probability=interpretation.probability,
        width=width,
        notes=interpretation.notes,
        parameters=graph_parameters(lower, lambda: {weight.path: weight.numpy() for weight in model.weights}),
        public=interpretation.public(predict),
    )


def _row_shape(model: KerasObject, table_width: int) -> tuple[int, ...]:
    """The shape of one row. A subclassed model states none, and is given the table's."""
    shape = getattr(model, "input_shape", None) or (None, table_width or None)
    if not isinstance(shape, tuple) or None in shape[1:]:
        raise InputError(
            "The Keras model does not take rows of a known width. Give it one keras.Input((columns,))."
        )
    return shape[1:]


def _require_exportable(part: KerasObject, on_torch: bool) -> None:
    """Decline a model with any part whose export might not be the whole of its behaviour."""
    if _compat.is_plain_operation(part):
        return
    name = type(part).__name__
    if name not in _EXPORTABLE_LAYERS or not _compat.is_built_in(type(part)):
        raise NotLowerable(f"it has a {name}, which Redan cannot bound")
    activation = getattr(part, "activation", None)
    if hasattr(activation, "get_config"):
        # The activation is a layer itself.
        _require_exportable(activation, on_torch)
    elif activation is not None and not _compat.is_built_in(activation):
        raise NotLowerable(f"its layer {part.name} has an activation of its own")
    if part.dtype_policy.name not in ("float32", "float64"):
        raise NotLowerable(f"its layer {part.name} computes in {part.dtype_policy.name}")
    if on_torch:
        from redan.models.libraries.torch._compat import has_hooks

        if has_hooks(part):
            raise NotLowerable(f"its layer {part.name} has a hook")
    if _compat.is_called_in_training_mode(part):
        raise NotLowerable(f"its layer {part.name} is always in training mode")
    for inner in getattr(part, "operations", None) or getattr(part, "layers", ()):
        _require_exportable(inner, on_torch)


def _trace_on_torch(model: KerasObject, shape: tuple[int, ...]) -> object:
    """The model's output as a function of the row, traced as the PyTorch module that it is."""
    import torch

    from redan.models.libraries.torch.runner import CPU, ModuleRunner
    from redan.models.libraries.torch.tracing import trace

    runner = ModuleRunner(model, (-1, *shape), getattr(torch, model.variable_dtype), CPU)
    return trace(runner, runner.shape, runner.dtype)


def _trace_export(model: KerasObject, signature: KerasObject, options: Options) -> object:
    """The model's output as a function of the row, read from its export to ONNX."""
    try:
        from redan.models.libraries.onnx.files import read_model
        from redan.models.libraries.onnx.lowering import trace
        from redan.models.libraries.onnx.session import SessionRunner, start
    except ImportError as error:
        raise NotLowerable(f"that takes ONNX; install it with: {install_command('onnx')}") from error
    # On PyTorch, exporting puts the model's modules in eval mode. Their modes are restored below.
    modules = list(model.modules()) if hasattr(model, "modules") else []
    modes = [module.training for module in modules]
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        path = Path(folder) / "model.onnx"
        try:
            model.export(str(path), format="onnx", verbose=False, input_signature=[signature])
            exported = read_model(path)
            runner = SessionRunner(start(exported), options.data)
        except Exception as error:
            raise _ExportFailed(f"Keras cannot export it to ONNX ({first_line(error)})") from error
        finally:
            for module, training in zip(modules, modes, strict=True):
                module.training = training
    return trace(exported, runner.inputs, exported.graph.output[0].name)
