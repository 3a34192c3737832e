"""The affine layer that reads the row, for linear models and networks: a flip adds one row of its weights.

A wide table has too many columns to treat one by one at every node. So the columns that can be added are
ranked by the norm of their weights over their price. The *head* of that ranking, and the row's own columns,
get exact credits. For the rest, the *tail*, the Cauchy-Schwarz inequality bounds a credit by that norm.
"""

from typing import NamedTuple, Self

import numpy as np

from redan.core.arrays import Bools, Floats, Ints
from redan.models.forms import Layer
from redan.search.flips.hooks import MIN_PRICE, FlipNode, FlipRules, compiled

HEAD_COLUMNS = 512


class FirstLayer(NamedTuple):
    # Columns by units.
    weights: Floats
    bias: Floats
    # The columns that can be added, by falling norm of their weights over their price; and that ratio.
    ranked: Ints
    norm_per_price: Floats
    # The head is ranked[:head_size], and includes every free column.
    head_size: int
    in_head: Bools
    # Scratch: the units' sums for the unedited row and for the node's row; and `list_head`'s columns.
    unedited_sums: Floats
    sums: Floats
    listed: Ints

    def with_own_scratch(self) -> Self:
        return self._replace(
            unedited_sums=self.unedited_sums.copy(), sums=self.sums.copy(), listed=self.listed.copy()
        )


def first_layer(layer: Layer, rules: FlipRules) -> FirstLayer:
    """The layer, with its columns ranked for these rules."""
    weights = np.array(layer.weights, np.float64, order="C")
    norm_per_price = np.sqrt(np.einsum("ij,ij->i", weights, weights)) / np.maximum(rules.price, MIN_PRICE)
    addable = np.flatnonzero(rules.add)
    ranked = addable[np.argsort(-norm_per_price[addable], kind="stable")]
    head_size = min(len(ranked), max(HEAD_COLUMNS, int(np.count_nonzero(rules.price[ranked] == 0))))
    return FirstLayer(
        weights=weights,
        bias=np.array(layer.bias, np.float64),
        ranked=ranked,
        norm_per_price=norm_per_price[ranked],
        head_size=head_size,
        in_head=np.isin(np.arange(len(weights)), ranked[:head_size]),
        unedited_sums=np.zeros(len(layer.bias)),
        sums=np.zeros(len(layer.bias)),
        listed=np.zeros(len(weights), np.int64),
    )


@compiled
def add_scaled(total: Floats, factor: float, part: Floats) -> None:
    """total += factor * part, over the length of `total`."""
    for k in range(len(total)):
        total[k] += factor * part[k]


@compiled
def dot(a: Floats, b: Floats) -> float:
    """The dot product over the length of `a`."""
    total = 0.0
    for k in range(len(a)):
        total += a[k] * b[k]
    return total


@compiled
def start_row(first: FirstLayer, node: FlipNode) -> None:
    """Compute `unedited_sums`."""
    for unit in range(len(first.bias)):
        first.unedited_sums[unit] = first.bias[unit]
    for column in node.nonzero[: node.nonzero_count[0]]:
        add_scaled(first.unedited_sums, node.row[column], first.weights[column])


@compiled
def update_sums(first: FirstLayer, node: FlipNode, depth: int) -> None:
    """Compute `sums`. They start from the unedited row each time, so that no rounding error builds up."""
    for unit in range(len(first.bias)):
        first.sums[unit] = first.unedited_sums[unit]
    for column in node.path[:depth]:
        add_scaled(first.sums, 2.0 * node.row[column] - 1.0, first.weights[column])
    node.steps[0] += (depth + 1) * (8 + len(first.bias) // 4)


@compiled
def list_head(first: FirstLayer, node: FlipNode, budget_left: float) -> int:
    """Put the affordable open columns of the head and of the row in `listed`, and count them.

    Any other flip adds a column of the tail.
    """
    count = 0
    for column in first.ranked[: first.head_size]:
        if node.is_open[column] and node.price[column] <= budget_left:
            first.listed[count] = column
            count += 1
    for column in node.nonzero[: node.nonzero_count[0]]:
        if node.is_open[column] and node.price[column] <= budget_left and not first.in_head[column]:
            first.listed[count] = column
            count += 1
    return count


@compiled
def list_credits(first: FirstLayer, node: FlipNode, slopes: Floats, estimate: bool) -> int:
    """List, as `lower_bound` does, how far each open column can lower `dot(slopes, sums)`.

    With `estimate`, columns of the tail that cannot beat the best one are left out.
    """
    count = 0
    best_rate = 0.0
    exact_credits = list_head(first, node, np.inf)
    for column in first.listed[:exact_credits]:
        credit = (2.0 * node.row[column] - 1.0) * dot(slopes, first.weights[column])
        if credit > 0:
            node.credited[count], node.credit[count] = column, credit
            best_rate = max(best_rate, credit / max(node.price[column], MIN_PRICE))
            count += 1
    slopes_norm = np.sqrt(dot(slopes, slopes))
    for k in range(first.head_size, len(first.ranked)):
        column = first.ranked[k]
        max_rate = first.norm_per_price[k] * slopes_norm
        if estimate and max_rate < best_rate:
            break
        if node.is_open[column] and node.row[column] == 0:
            credit = max_rate * node.price[column]
            if max_rate > best_rate / 2:
                # Near enough to the best that the exact credit is worth its time.
                credit = -dot(slopes, first.weights[column])
                exact_credits += 1
            if credit > 0:
                node.credited[count], node.credit[count] = column, credit
                count += 1
    node.steps[0] += exact_credits * (6 + len(slopes) // 8) + 3 * count
    return count
