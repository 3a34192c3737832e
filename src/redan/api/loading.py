"""`redan.load`: opening a `.redan` file."""

import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from redan.core import container
from redan.models.saved import SCAN_KIND, Model, model_from

if TYPE_CHECKING:
    from redan.scan.detector import ScanDetector


def load(path: str | os.PathLike[str]) -> "Model | ScanDetector":
    """Open a `.redan` file: a model with scikit-learn's interface, or a scan detector.

    Args:
        path: The file. If it is protected and damaged, the model is repaired, with a warning.
    """
    contents = container.unpack(Path(path))
    for note in contents.protection.notes if contents.protection else ():
        warnings.warn(note, stacklevel=2)
    if contents.kind == SCAN_KIND:
        from redan.scan.detector import detector_from

        return detector_from(contents, Path(path))
    return model_from(contents, Path(path))
