"""The libraries whose readers are large, and so stand beside this package until a model calls for them."""

import importlib
from collections.abc import Callable
from typing import Any

from redan.models.detector import Detector, Options
from redan.models.libraries import Library


def _later(reader: str, function: str = "adapt") -> Callable[[Any, Options], Detector]:
    return lambda *given: getattr(importlib.import_module(f"redan.models.{reader}"), function)(*given)


def _booster(module: str, files: str, start: bytes) -> Library:
    return Library(module, _later(module), files, start, _later(module, "open_bytes"))


# Those without a `start` keep archives or several files, which `redan.models.files` tells from pickles.
LIBRARIES = [
    Library("sklearn", _later("scikit"), "skops"),
    _booster("xgboost", "XGBoost (JSON or UBJSON)", rb'\{[iUIlL].{1,8}learner|\s*\{.*"learner"\s*:'),
    _booster("lightgbm", "LightGBM (text)", rb"tree\r?\n"),
    _booster("catboost", "CatBoost", rb'CBM1|\s*\{.*"(features_info|ctr_data)"\s*:'),
    Library("onnx", _later("onnx"), "ONNX"),
    Library("onnxruntime", _later("onnx")),
    Library("torch", _later("torch"), "torch.export"),
    Library("keras", _later("keras")),
]
