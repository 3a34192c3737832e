"""Whether a booster saw zeros in training, or only their absence.

XGBoost reads a cell that a sparse matrix leaves out as missing, and a zero in a dense array as a
value. A saved model does not say which it met, and on the other kind it is another function.
"""

import numpy as np

from redan.core.arrays import Bools, Ints
from redan.core.errors import InputError
from redan.models.detector import Options
from redan.models.xgboost.document import Document

_MEANING = {
    True: "XGBoost reads a zero as missing, as in a sparse matrix",
    False: "XGBoost reads a zero as a value, as in a dense array",
}


def inferred(missing: bool) -> str:
    other = "value" if missing else "missing"
    return f"{_MEANING[missing]} (inferred from its splits; --zeros {other} overrides)."


def zeros_missing(document: Document, marker: float, options: Options) -> tuple[bool, str]:
    """Whether zeros take the missing branch, and a sentence that says so. `marker` is `missing=`."""
    if options.zeros is not None:
        given = options.zeros == "missing"
        return given, f"{_MEANING[given]} (set by --zeros)."
    if marker == 0:
        return True, f"{_MEANING[True]} (the model has missing=0)."
    missing, sure = _infer(document, options)
    if sure and missing is not None:
        return missing, inferred(missing)
    if missing is None:
        raise InputError(
            "The XGBoost model's splits do not settle whether it reads a zero as missing. "
            "Give --zeros missing if it was fitted on a sparse matrix, or else --zeros value."
        )
    other = f"--zeros {'value' if missing else 'missing'}"
    fitted = "a dense array" if missing else "a sparse matrix"
    return (
        missing,
        f"{_MEANING[missing]}. Its splits leave a doubt: if it was fitted on {fitted}, give {other}.",
    )


def _infer(document: Document, options: Options) -> tuple[bool | None, bool]:
    """The convention, or None where the signs conflict, and whether the splits settle it."""
    nodes = document.nodes
    at = np.flatnonzero(nodes.left >= 0)
    # Categorical columns come from frames.
    if document.sets or not len(at):
        return False, True
    cut, missing_left = document.conditions[at], nodes.missing_left[at]
    used, column = np.unique(nodes.feature[at], return_inverse=True)

    def any_split(marks: Bools) -> Bools:
        return np.bincount(column, marks) > 0

    # To part present cells from missing ones, XGBoost cuts at 2 * largest + tiny, or at -tiny.
    excess = cut - 2 * np.round(cut / 2)
    under = missing_left & (cut < 0) & (cut > -2e-5)
    presence = under | (~missing_left & (cut > 1) & (excess > 0) & (excess < 2e-5))
    ones_only = ~any_split(~presence | (cut > 3))
    # Only a zero lies below 1 in a column of counts, and only a zero in the data puts a cut at 0.
    counts = ~any_split(~presence & ((cut < 0) | (2 * cut != np.round(2 * cut))))
    saw_zero = (counts & any_split((cut == 1) | (cut == 0.5))) | any_split(cut == 0)
    # Where the data's own gaps do not account for cells that were absent, those were zeros.
    unexplained = ~_has_gaps(document, used, options)
    absent = min((any_split(presence | (missing_left == way)) & unexplained)[column].mean() for way in (0, 1))
    # Short of certainty, dense is a fair guess only if the data's gaps explain every absent cell.
    dense = None if absent else False
    if saw_zero.any() or ones_only.mean() > 0.5:
        few, many = sorted((int(ones_only.sum()), int(saw_zero.sum())))
        if ones_only.sum() > saw_zero.sum():
            return True, 4 * few < many
        # A column of fractions with a cut at 0.5 or 1 passes for counts, so a few such prove little.
        sure = bool(4 * few < many and (absent < 0.2 or saw_zero.mean() > 0.5))
        return (False, True) if sure else (options.data.container == "sparse" or dense, False)
    # Without missing cells in training, every split sends them one way, which depends on the method.
    if not presence.any() and missing_left.min() == missing_left.max():
        return False, True
    if options.data.container == "sparse":
        return True, False
    bits = ones_only & any_split(cut > 1)
    if bits.sum() > 1 or (bits & unexplained).any():
        return True, False
    signed = any_split((cut < 0) & ~under)[column].mean()
    return bool(absent >= 0.2 and signed < 0.5) or dense, False


def _has_gaps(document: Document, columns: Ints, options: Options) -> Bools:
    names = document.learner.get("feature_names") or options.data.names
    if len(names) != document.width or not {*names} <= {*options.data.names}:
        # The data's columns are not the model's, as behind a pipeline's transformers.
        return np.full(len(columns), bool(options.data.gaps))
    return np.array([names[column] in options.data.gaps for column in columns])
