"""Whether a booster saw zeros in training, or only their absence.

XGBoost reads a cell that a sparse matrix leaves out as missing, and a zero in a dense array as a
value. A saved model does not say which it met, and on the other kind it is another function.
"""

import numpy as np

from redan.models.detector import Options
from redan.models.xgboost.document import Document

_MEANING = {
    True: "XGBoost reads a zero as missing, as in a sparse matrix",
    False: "XGBoost reads a zero as a value, as in a dense array",
}


def zeros_missing(document: Document, marker: float, options: Options) -> tuple[bool, str]:
    """Whether zeros take the missing branch, and a sentence that says so. `marker` is `missing=`."""
    if options.zeros is not None:
        missing = options.zeros == "missing"
        return missing, f"{_MEANING[missing]} (set by --zeros)."
    if marker == 0:
        return True, f"{_MEANING[True]} (the model has missing=0)."
    missing, sure = _infer(document, options.container == "sparse")
    other = f"--zeros {'value' if missing else 'missing'}"
    if sure:
        return missing, f"{_MEANING[missing]} (inferred from its splits; {other} overrides)."
    fitted = "a dense array" if missing else "a sparse matrix"
    return (
        missing,
        f"{_MEANING[missing]}. Its splits leave a doubt: if it was fitted on {fitted}, give {other}.",
    )


def _infer(document: Document, sparse_rows: bool) -> tuple[bool, bool]:
    """The convention, and whether the splits settle it."""
    nodes = document.nodes
    at = np.flatnonzero(nodes.left >= 0)
    # Categorical columns come from frames.
    if document.sets or not len(at):
        return False, True
    cut, missing_left = document.conditions[at], nodes.missing_left[at]
    column = np.unique(nodes.feature[at], return_inverse=True)[1]

    def any_split(marks: np.ndarray) -> np.ndarray:
        return np.bincount(column, marks) > 0

    # To part present cells from missing ones, XGBoost cuts at 2 * largest + tiny, or at -tiny.
    excess = cut - 2 * np.round(cut / 2)
    under = missing_left & (cut < 0) & (cut > -2e-5)
    presence = under | (~missing_left & (cut > 1) & (excess > 0) & (excess < 2e-5))
    ones_only = ~any_split(~presence | (cut > 3))
    # Only a zero lies below 1 in a column of counts, and only a zero in the data puts a cut at 0.
    counts = ~any_split(~presence & ((cut < 0) | (2 * cut != np.round(2 * cut))))
    saw_zero = (counts & any_split((cut == 1) | (cut == 0.5))) | any_split(cut == 0)
    if ones_only.any() or saw_zero.any():
        few, many = sorted((int(ones_only.sum()), int(saw_zero.sum())))
        return bool(ones_only.sum() > saw_zero.sum()), 4 * few < many
    # Without missing cells in training, every split sends them the same way.
    if not presence.any() and missing_left.min() == missing_left.max():
        return False, True
    if sparse_rows or document.has_vector_leaves:
        return sparse_rows, False

    # Some cells were absent. In a sparse matrix most are, so the branch that they take is the heavy one.
    weight = document.joined("sum_hessian").astype(np.float64)
    taken = weight[np.where(missing_left, nodes.left[at], nodes.right[at])]
    typical = np.average(taken / np.maximum(weight[at], 1e-30) > 0.4, weights=weight[at] + 1e-30)
    widespread = (any_split(presence) | (any_split(missing_left) & any_split(~missing_left)))[column].mean()
    return bool(typical > 0.9 and widespread > 0.5 and not (cut[~under] < 0).any()), False
