"""Loading a `Detector` from whatever the user holds: a file, a fitted object or a function."""

import os
from pathlib import Path

from redan.models.adapt import adapt_object
from redan.models.detector import Detector, Options
from redan.models.files import open_detector


def as_detector(model: object, options: Options = Options()) -> Detector:  # noqa: B008
    """The detector for a path, a fitted object or a function, not yet matched to any table."""
    if isinstance(model, str | os.PathLike):
        return open_detector(Path(model), options)
    return adapt_object(model, options)
