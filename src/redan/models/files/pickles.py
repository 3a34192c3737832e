"""Pickles, joblib files and pickled PyTorch models, all of which run their author's code as they open."""

import itertools
import os
import pickletools
import re
from pathlib import Path

from redan.core.errors import InputError, first_line, require
from redan.models.adapt import adapt_object
from redan.models.detector import Detector, Options
from redan.models.libraries import require_missing

# How the files of `torch.save` started before they became ZIP archives.
LEGACY_TORCH_MAGIC = b"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19"
_SAFE_EXPORTS = (
    "scikit-learn: skops.io.dump(model, 'model.skops'); XGBoost: model.save_model('model.json'); "
    "LightGBM: model.booster_.save_model('model.txt'); CatBoost: model.save_model('model.cbm')"
)
_SAFE_TORCH = "torch.export.save(torch.export.export(model, (rows,)), 'model.pt2'), or ONNX"


def is_pickle(head: bytes) -> bool:
    """Whether a file that starts with these bytes is a pickle. Nothing is unpickled."""
    # Protocols 2 and up say so. So do joblib's files in LZ4 and in its oldest format.
    if re.match(rb"\x80[\x02-\x05]|\x04\x22\x4d\x18|ZF0x", head):
        return True
    # Protocols 0 and 1 start with an import or a container.
    if not re.match(rb"c[\w.]+\n[\w.]+\n|[(\]}]", head):
        return False
    # So may a text, so the first few opcodes must parse too.
    try:
        return len(list(itertools.islice(pickletools.genops(head), 5))) > 1
    except ValueError:
        return False


def open_pickle(path: Path, options: Options, *, from_torch: bool) -> Detector:
    """The model in a file of `torch.save`, or else of pickle or joblib, if the user trusts its author."""
    if not options.trust_pickle:
        exports = _SAFE_TORCH if from_torch else _SAFE_EXPORTS
        raise InputError(
            f"{path} is a pickle, and opening one can run any code. Export the model where it was trained "
            f"({exports}), or give --trust-pickle if you trust its author."
        )
    try:
        with path.open("rb") as file:
            if from_torch:
                model = require("torch", "This model").load(file, map_location="cpu", weights_only=False)
            else:
                model = require("joblib", "This model").load(file)
    except (ImportError, AttributeError) as error:
        require_missing(error, path)
        raise InputError(
            f"{path} needs code that is not installed here: {first_line(error)}. "
            "Install it, or load the model in Python and pass it to redan.audit."
        ) from error
    if isinstance(model, dict | str | os.PathLike):
        what = "weights without their network" if from_torch else f"a {type(model).__name__}, not a model"
        raise InputError(f"{path} holds {what}. Save the model itself.")
    return adapt_object(model, options)
