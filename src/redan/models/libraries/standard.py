"""The built-in libraries. An adapter that is slow to import waits until a model calls for it."""

from pathlib import Path

from redan.core.errors import require
from redan.core.startup import without
from redan.models import catboost, lightgbm, xgboost
from redan.models.detector import Detector, Options
from redan.models.libraries import Library


def _adapt_scikit(model: object, options: Options) -> Detector:
    from redan.models import scikit

    return scikit.adapt(model, options)


def _open_skops(path: Path, options: Options) -> Detector:
    # skops lists scikit-learn's estimators by importing every module, its bridges to these among them.
    with without("torch", "dask", "cupy", "jax", "pytest"):
        from redan.models.files import skops

    return skops.open_file(path, options)


def _require_onnx() -> None:
    require("onnx", "An ONNX model")
    require("onnxruntime", "An ONNX model")


def _adapt_onnx(model: object, options: Options) -> Detector:
    _require_onnx()
    from redan.models import onnx

    return onnx.adapt(model, options)


def _open_onnx(path: Path, options: Options) -> Detector:
    _require_onnx()
    from redan.models import onnx

    return onnx.open_file(path, options)


def _adapt_torch(model: object, options: Options) -> Detector:
    from redan.models import torch

    return torch.adapt(model, options)


def _open_torch(path: Path, options: Options) -> Detector:
    require("torch", "A PyTorch model")
    from redan.models import torch

    return torch.open_file(path, options)


def _adapt_keras(model: object, options: Options) -> Detector:
    from redan.models import keras

    return keras.adapt(model, options)


def _open_keras(path: Path, options: Options) -> Detector:
    from redan.models import keras

    return keras.open_file(path, options)


LIBRARIES = [
    Library("sklearn", _adapt_scikit, files="skops", open_file=_open_skops, archives=({"schema.json"},)),
    Library(
        "xgboost",
        xgboost.adapt,
        files="XGBoost (JSON or UBJSON)",
        start=rb'\{[iUIlL].{1,8}learner|\s*\{.*"learner"\s*:',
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
        _adapt_onnx,
        files="ONNX",
        # Protocol Buffers: the field `ir_version` with a small value, then the tag of another field.
        start=rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]",
        open_file=_open_onnx,
    ),
    Library("onnxruntime", _adapt_onnx),
    Library(
        "torch",
        _adapt_torch,
        files="torch.export",
        open_file=_open_torch,
        archives=({"archive_format"}, {"serialized_exported_program.json"}),
    ),
    Library(
        "keras",
        _adapt_keras,
        start=rb"\x89HDF",
        open_file=_open_keras,
        archives=({"config.json", "metadata.json"},),
    ),
]
