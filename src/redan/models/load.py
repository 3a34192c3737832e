"""Loading a `Detector` from whatever the user holds: a file, a fitted object or a function."""

import os
from pathlib import Path

from redan.models.adapt import adapt_object
from redan.models.detector import Detector, Options
from redan.models.files import open_detector


def as_detector(model: object, options: Options = Options()) -> Detector:  # noqa: B008
    """Open a model, without matching it to a table.

    Args:
        model: The path of a model file, a fitted object, or a function from a batch of rows to scores.
        options: The user's choices about how to read it.
    """
    if isinstance(model, str | os.PathLike):
        return open_detector(Path(model), options)
    return adapt_object(model, options)
