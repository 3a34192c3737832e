"""Chains of units that follow from one input, such as log1p or an embedding inside a network, as curves."""

from functools import partial

import numpy as np

from redan.core.arrays import Bools, Floats, Ints
from redan.models.forms.activations import IDENTITY, RELU, ROUNDINGS, SQUARE
from redan.search import relaxations
from redan.search.boxes.registers import Records, record_type
from redan.search.units.curves import Ranges, Tables
from redan.search.units.dual import output_size
from redan.search.units.workspace import UnitWorkspace, kernel

# A unit of a chain: its node, the one node that it reads, and its activation, weight and error rate.
# `error` is the activation's, for each unit of that part of its size which its value does not show.
LINK = record_type(floats="leak weight rate error", ints="node reads kind")


def find_chains(
    nodes: Records, usable: Bools, weights: Floats, rates: Floats, precision: float
) -> "Chains | None":
    """Make curves of the chains from the `usable` inputs, and take their units out of `weights` and `rates`.

    Chains of only ReLUs and squares are left alone, since their relaxations have no table's error.
    """
    source = np.full(len(nodes), -1)
    source[: len(usable)] = np.where(usable, np.arange(len(usable)), -1)
    for u in np.flatnonzero(nodes["count"] == 1):
        source[u] = source[nodes["first"][u]]
    is_curved = (source >= 0) & ~np.isin(nodes["kind"], (IDENTITY, RELU, SQUARE))
    # A chain is the bent units of an input that has a curved one, and all that lead to those.
    is_link = np.isin(source, source[is_curved]) & (nodes["kind"] != IDENTITY)
    units = np.flatnonzero(np.isin(source, source[is_curved]) & (nodes["count"] == 1))
    for u in units[::-1]:
        is_link[nodes["first"][u]] |= is_link[u]
    units = units[is_link[units]]
    if not len(units):
        return None
    links, starts = np.zeros(len(units), LINK), nodes["start"][units]
    links["node"], links["reads"] = units, nodes["first"][units]
    links["kind"], links["leak"] = nodes["kind"][units], nodes["leak"][units]
    links["weight"], links["rate"] = weights[starts], rates[starts]
    links["error"] = 2 * ROUNDINGS * precision
    weights[starts] = rates[starts] = nodes["count"][units] = 0
    nodes["kind"][units] = IDENTITY
    # A unit that only its chain reads needs no table.
    is_read = np.zeros(len(nodes), bool)
    for first, start, count in nodes[["first", "start", "count"]].tolist():
        is_read[first : first + count] |= rates[start : start + count] != 0
    curves = units[is_read[units]]
    nodes["source"][curves] = source[curves]
    return Chains(curves, source[curves], links)


class Chains(Tables):
    """The curves at the positions `nodes`, which follow from the inputs `sources` through these `links`."""

    def __init__(self, nodes: Ints, sources: Ints, links: Records) -> None:
        super().__init__(nodes, sources)
        self._links = links

    def load(self, ws: UnitWorkspace) -> None:
        """Set the links' own biases and noise aside, and give each curve its unedited value as its bias."""
        nodes, units = ws.nodes, self._links["node"]
        nodes["link_bias"][units], nodes["link_noise"][units] = (
            nodes["bias"][units],
            nodes["base_noise"][units],
        )
        old = nodes["old"][self.sources, None]
        low, high = self._ranges(ws, old, old)
        nodes["bias"][self.nodes] = np.nan_to_num(low + high, posinf=0, neginf=0)[:, 0] / 2

    def tabulate(self, ws: UnitWorkspace, cap: float) -> None:
        """Set the pieces for the edits that cost at most `cap`."""
        self.fit_pieces(ws, cap, partial(self._ranges, ws))

    def _ranges(self, ws: UnitWorkspace, starts: Floats, ends: Floats) -> Ranges:
        low, high = np.zeros((2, self._links["node"].max() + 1, starts.shape[1]))
        low[self.sources], high[self.sources] = starts, ends
        _follow_links(self._links, ws.nodes, low, high)
        return low[self.nodes], high[self.nodes]


@kernel
def _follow_links(links: Records, nodes: Records, low: Floats, high: Floats) -> None:
    """Interval arithmetic along the links, cell by cell, with the library's rounding."""
    for link in links:
        node = nodes[link.node]
        for cell in range(low.shape[1]):
            least, most = low[link.reads, cell], high[link.reads, cell]
            noise = node.link_noise + link.rate * max(-least, most)
            start = node.link_bias + min(link.weight * least, link.weight * most) - noise
            end = node.link_bias + max(link.weight * least, link.weight * most) + noise
            least, most = relaxations.value_range(link.kind, link.leak, start, end)
            error = link.error * output_size(link, start, end, 0.0)
            is_finite = abs(least) + abs(most) + error < np.inf
            low[link.node, cell] = least - error if is_finite else -np.inf
            high[link.node, cell] = most + error if is_finite else np.inf
