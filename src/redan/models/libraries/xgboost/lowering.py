"""XGBoost's trees and linear weights as lowered forms, with its float32 casts in the thresholds."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from redan.core.arrays import Bools, Floats, Ints
from redan.models.coding import Coding
from redan.models.detector import NotLowerable
from redan.models.forms import SINGLE, Form, Layer, Linear, Step
from redan.models.heads import FormOfSigns
from redan.models.libraries.xgboost.document import BoosterDocument
from redan.models.trees import Nodes, float32_at_most, float32_below

_SIGMOID_OBJECTIVES = ("binary:logistic", "reg:logistic", "multi:softprob", "multi:softmax")
_EXP_OBJECTIVES = ("count:poisson", "reg:gamma", "reg:tweedie", "survival:cox", "survival:aft")
# The library keeps a base score this far inside (0, 1) before it takes the logit.
_BASE_SCORE_MARGIN = 1e-6


def output_step(document: BoosterDocument) -> Step:
    """The function that the objective applies to a margin."""
    if document.objective in _SIGMOID_OBJECTIVES:
        return Step("sigmoid")
    if document.objective in _EXP_OBJECTIVES:
        return Step("exp")
    return Step("above" if document.objective == "binary:hinge" else "affine")


def _base_margin(document: BoosterDocument) -> Floats:
    """The margin of each output before any tree."""
    kind = output_step(document).kind
    if document.outputs > 1 or kind not in ("sigmoid", "exp"):
        return document.base_score
    if kind == "exp":
        return np.log(document.base_score)
    # In float32, as in the library: near 1 its rounding shows.
    share = np.clip(document.base_score, _BASE_SCORE_MARGIN, 1 - _BASE_SCORE_MARGIN).astype(np.float32)
    return -np.log((1 / share - 1).astype(np.float64))


def linear_models(document: BoosterDocument) -> FormOfSigns:
    """The margins of a `gblinear` booster."""
    table = np.asarray(document.model["weights"], np.float32).astype(np.float64).reshape(-1, document.outputs)
    weights, biases = table[:-1], table[-1]
    # A linear booster adds the first class's base margin to every class.
    base = _base_margin(document)[0]

    def form_of(signs: Floats) -> Form:
        column = signs[:, None]
        layer = Layer(
            weights=weights @ column,
            bias=(biases + base) @ column,
            gross=np.abs(weights) @ np.abs(column),
            gross_bias=(np.abs(biases) + abs(base)) @ np.abs(column),
        )
        return Linear(layer, SINGLE)

    return form_of


def forests(
    document: BoosterDocument, trees: int, coding: Coding, zero_is_missing: Bools, marker: float
) -> FormOfSigns:
    """The margins of the first `trees` trees. Zeros in the columns marked, and any `marker`, are missing."""
    has_marker = not np.isnan(marker)
    if (has_marker or zero_is_missing.any()) and (document.sets or coding.has_categories):
        raise NotLowerable("it has categorical columns, and reads a number as missing")
    base = _base_margin(document)
    tree_weights = np.where(np.arange(len(document.trees)) < trees, 1.0, 0.0)
    roundings = trees + 8.0
    if document.drop_weights is not None:
        tree_weights *= document.drop_weights
        # DART adds the base margin to each tree and takes it away again.
        roundings += 2 * np.abs(tree_weights).sum()

    def over_features(nodes: Nodes) -> Nodes:
        nodes = _with_sets_on_the_left(nodes, list(document.sets))
        if zero_is_missing.any():
            splits = zero_is_missing[np.where(nodes.left >= 0, nodes.feature, 0)]
            nodes = nodes.as_missing(*_cells_read_as(0.0), where=splits)
        if has_marker:
            nodes = nodes.as_missing(*_cells_read_as(marker))
        return coding.rewrite(nodes, document.sets, _cells_of_codes)

    if document.has_vector_leaves:
        leaves = document.vector_leaves()
    else:
        shared_nodes = over_features(document.nodes)

    def form_of(signs: Floats) -> Form:
        # The size of the terms that the library rounds, and that cancel in this form.
        hidden_size = np.abs(base) @ np.abs(signs)
        if document.has_vector_leaves:
            nodes = over_features(replace(document.nodes, value=leaves @ signs))
            weights = tree_weights
            hidden_size += np.maximum.reduceat(np.abs(leaves) @ np.abs(signs), nodes.roots).sum()
        else:
            nodes = shared_nodes
            weights = tree_weights * signs[np.asarray(document.model["tree_info"], np.int64)]
        return nodes.forest(
            coding.width,
            bias=float(base @ signs),
            precision=SINGLE,
            extra_slack=roundings * SINGLE * hidden_size,
            weights=weights,
        )

    return form_of


def _with_sets_on_the_left(nodes: Nodes, categorical: list[int]) -> Nodes:
    """XGBoost sends a split's set of categories to the right, and `Coding` expects it on the left."""
    swap = np.isin(np.arange(len(nodes.left)), categorical)
    return replace(
        nodes,
        left=np.where(swap, nodes.right, nodes.left),
        right=np.where(swap, nodes.left, nodes.right),
        missing_left=nodes.missing_left ^ swap,
    )


def _least_cell_reaching(value: ArrayLike) -> Floats:
    """The least cell that is at least `value` once it is a float32."""
    return np.nextafter(float32_below(value), np.inf)


def _cells_read_as(value: float) -> tuple[float, float]:
    """The least and the greatest cell that equals `value` once both are float32."""
    single = np.float32(value)
    return float(_least_cell_reaching(single)), float(float32_at_most(single))


def _cells_of_codes(codes: Ints) -> tuple[Floats, Floats]:
    """The least and the greatest cell that the library reads as each code."""
    return _least_cell_reaching(codes), float32_below(codes + 1)
