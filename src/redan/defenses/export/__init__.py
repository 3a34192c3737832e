"""Exporting a hardened model to ONNX, XGBoost or LightGBM, so that production needs no Redan.

Each format's module has `file_bytes`, which gives a file's bytes, and `runner`, which scores rows with them.
"""

import importlib
from pathlib import Path
from types import ModuleType

import numpy as np

from redan.core.arrays import Matrix, blocks, to_dense
from redan.core.errors import InputError, require
from redan.defenses.export.trees import measured_trees
from redan.models.forms import Forest, Pool
from redan.models.saved import Model
from redan.training.fit import CHECKED_ROWS

# Each suffix's module here, and the libraries that write and run the format.
_FORMATS = {
    ".onnx": ("onnx", "onnxruntime"),
    ".json": ("xgboost",),
    ".ubj": ("xgboost",),
    ".txt": ("lightgbm",),
}
# The most by which an export's score may differ from the model's. XGBoost computes in float32.
TOLERANCE = 1e-5


def exporter_for(path: Path) -> ModuleType:
    """The module that writes files of this name, once its libraries are known to be installed."""
    if (libraries := _FORMATS.get(path.suffix.lower())) is None:
        raise InputError(
            f"Cannot export to {path}. End the name in .onnx, for XGBoost in .json or .ubj, or for LightGBM "
            "in .txt."
        )
    for library in libraries:
        require(library, f"Exporting to {path.suffix}")
    return importlib.import_module(f"{__name__}.{libraries[0]}")


def check_format(path: Path, *, pool: bool, trees: bool) -> None:
    """Refuse a format that cannot hold the model, given whether that is a pool, or a sum of trees."""
    if pool:
        raise InputError(f"Cannot export to {path}: that format cannot hold a pool. Use the .redan file.")
    if not trees and path.suffix.lower() != ".onnx":
        raise InputError(
            f"Cannot export to {path}: that format holds only trees. Export to .onnx, or give "
            "--method xgboost."
        )


def export_bytes(model: Model, path: Path, rows: Matrix) -> bytes:
    """The file's bytes, once its own library gives the model's scores and verdicts on the first `rows`.

    All of those rows give trees their covers and gains.
    """
    exporter = exporter_for(path)
    check_format(
        path, pool=isinstance(model.lowered.form, Pool), trees=isinstance(model.lowered.form, Forest)
    )
    zero_one = np.zeros(model.n_features_in_, bool) if model.zero_one is None else model.zero_one
    if path.suffix.lower() == ".onnx":
        data = exporter.file_bytes(model, zero_one)
    else:
        data = exporter.file_bytes(model, measured_trees(model.lowered, zero_one, rows), path.suffix.lower())
    rows = rows[:CHECKED_ROWS]
    run = exporter.runner(data)
    for block in blocks(*rows.shape):
        cells = to_dense(rows[block])
        ours = model.lowered.score(cells)
        theirs, flagged = run(cells)
        scored = ~np.isnan(ours)
        differs = ~(np.abs(ours - theirs) <= TOLERANCE)
        differs |= (flagged != (ours > model.threshold)) & (np.abs(ours - model.threshold) > TOLERANCE)
        if (differs & scored).any():
            raise InputError(
                f"Cannot export to {path}: that format would score some rows differently from the model. "
                "Export to .onnx, which computes in double precision, or use the .redan file."
            )
    return data
