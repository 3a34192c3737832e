"""XGBoost behind a scaler, whose splits show how it was fitted only once they are in raw units."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from redan.core.arrays import Bools
from redan.models.detector import Detector, NotLowerable, Options
from redan.models.forms import Forest
from redan.models.forms.blend import plain_forms
from redan.models.xgboost.zeros import inferred

_LOST = (
    "Some of XGBoost's splits lie a rounding above a scaled 1, so they cannot tell it from 0. The model was "
    "probably fitted on another precision than this data's (float32 or float64). Audit data of the type "
    "that it gets in use; NPZ and Parquet files keep theirs."
)


def reviewed(detector: Detector, options: Options, adapt: Callable[[Options], Detector]) -> Detector:
    """The detector, with zeros as missing if its splits say so, and a note on splits lost to rounding."""
    try:
        form = detector.lower().form
    except (NotLowerable, ValueError):
        return detector
    members = plain_forms(form)
    splits = [
        (part.feature, part.threshold, part.missing_left) for part in members if isinstance(part, Forest)
    ]
    if not splits:
        return detector
    feature, cut, missing_left = map(np.concatenate, zip(*splits, strict=True))
    inner = feature >= 0
    column = np.unique(feature[inner], return_inverse=True)[1]

    def every_split(marks: Bools) -> Bools:
        return np.bincount(column, ~marks[inner]) == 0

    # Where a column holds only ones, XGBoost parts them from absent cells just over 2, or just under 0.
    ones_only = every_split(np.where(missing_left, (cut < 0) & (cut > -2e-5), (cut > 2) & (cut < 2 + 2e-5)))
    if options.zeros is None and 2 * ones_only.sum() > len(ones_only):
        detector = adapt(replace(options, zeros="missing"))
        notes = (inferred(True) if note.startswith("XGBoost reads") else note for note in detector.notes)
        return replace(detector, notes=tuple(notes))
    if every_split((cut >= 1) & (cut < 1.002)).any():
        return replace(detector, notes=(*detector.notes, _LOST))
    return detector
