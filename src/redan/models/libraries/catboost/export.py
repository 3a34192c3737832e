"""CatBoost's JSON export, which is the only public account of its trees and of its hashes."""

import json
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from redan.core.errors import require
from redan.models.codes import HASHED
from redan.models.detector import NotLowerable

PURPOSE = "A CatBoost model"
# An object of the library, which is imported only once a model calls for it.
Native = Any
Json = dict[str, Any]


def export(model: Native, pool: Native = None) -> Json:
    with tempfile.TemporaryDirectory() as folder:
        try:
            model.save_model(str(Path(folder, "model")), "json", pool=pool)
        except require("catboost", PURPOSE).CatBoostError as error:
            raise NotLowerable("CatBoost cannot export its trees, as when one splits at infinity") from error
        return json.loads(Path(folder, "model").read_bytes().decode(errors="replace"))


@cache
def number_hashes() -> list[Json]:
    """The `hash` of each `value` in `HASHED`. The library tells them only beside a model."""
    catboost = require("catboost", PURPOSE)
    model = catboost.CatBoostRegressor(1, verbose=False, allow_writing_files=False, thread_count=1)
    model.fit([[0], [1]], [0, 1], cat_features=[0])
    numbers = catboost.Pool(np.array(HASHED)[:, None], cat_features=[0], thread_count=1)
    return export(model, numbers)["features_info"]["cat_features_hash"]
