"""The built-in libraries. An adapter that is slow to import waits until a model calls for it."""

from pathlib import Path
from types import ModuleType

from redan.core.errors import require
from redan.core.startup import blocking_imports
from redan.models.detector import Detector, Options
from redan.models.libraries import Library, catboost, keras, lightgbm, xgboost
from redan.models.libraries.xgboost.dump import START as DUMP_START


def _adapt_scikit(model: object, options: Options) -> Detector:
    from redan.models.libraries import scikit

    return scikit.adapt(model, options)


def _open_skops(path: Path, options: Options) -> Detector:
    # skops lists scikit-learn's estimators by importing every module, its bridges to these among them.
    with blocking_imports("torch", "dask", "cupy", "jax", "pytest"):
        from redan.models.files import skops

    return skops.open_file(path, options)


def _onnx() -> ModuleType:
    require("onnx", "An ONNX model")
    require("onnxruntime", "An ONNX model")
    from redan.models.libraries import onnx

    return onnx


def _torch() -> ModuleType:
    require("torch", "A PyTorch model")
    from redan.models.libraries import torch

    return torch


LIBRARIES = [
    Library("sklearn", _adapt_scikit, files="skops", open_file=_open_skops, archives=({"schema.json"},)),
    Library(
        "xgboost",
        xgboost.adapt,
        files="XGBoost (JSON or UBJSON)",
        start=rb'\{[iUIlL].{1,8}learner|\s*\{.*"learner"\s*:|' + DUMP_START,
        open_bytes=xgboost.open_bytes,
    ),
    Library(
        "lightgbm",
        lightgbm.adapt,
        files="LightGBM (text)",
        start=rb"tree\r?\n",
        open_bytes=lightgbm.open_bytes,
    ),
    Library(
        "catboost",
        catboost.adapt,
        files="CatBoost",
        start=rb'CBM1|\s*\{.*"(features_info|ctr_data)"\s*:',
        open_bytes=catboost.open_bytes,
    ),
    Library(
        "onnx",
        lambda model, options: _onnx().adapt(model, options),
        files="ONNX",
        # Protocol Buffers: the field `ir_version` with a small value, then the tag of another field.
        start=rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]",
        open_file=lambda path, options: _onnx().open_file(path, options),
    ),
    Library("onnxruntime", lambda model, options: _onnx().adapt(model, options)),
    Library(
        "torch",
        lambda model, options: _torch().adapt(model, options),
        files="torch.export",
        open_file=lambda path, options: _torch().open_file(path, options),
        archives=({"archive_format"}, {"serialized_exported_program.json"}),
    ),
    Library(
        "keras",
        keras.adapt,
        start=rb"\x89HDF",
        open_file=keras.open_file,
        archives=({"config.json", "metadata.json"},),
    ),
]
