"""A lowered model as the few flat arrays that the kernels read."""

from typing import NamedTuple

import numpy as np

from redan.core.arrays import Bools, Floats, Ints, selector
from redan.models.forms import Blend, Dense, Forest, Form, Layer, Linear, Link, Lowered
from redan.search.boxes.cells import Records, record
from redan.search.boxes.program import Program

IDENTITY, RELU, TANH, SIGMOID = range(4)
_ACTIVATIONS = ("identity", "relu", "tanh", "sigmoid")
AFFINE, LOGISTIC, EXP, SOFTPLUS, ODDS, ABOVE, TABLE = range(7)
_LINKS = ("affine", "sigmoid", "exp", "softplus", "odds", "above", "table")
_PROBE = 1e100

# `low` and `high` are the extreme leaves under the node; `cell` is -1 at a leaf.
NODE = record("threshold low high", "cell left right", "missing_left")
# A layer's weights start at `weights`, input by input, and again at `flipped`, unit by unit.
LAYER = record("leak", "inputs units weights flipped first activation")
# Its trees, or else its layers, are [start, stop); its link's steps are [link, link_stop).
# `slack` is its rounding error where every cell is 0, and `error` that of its link.
MEMBER = record("weight bias slack error", "start stop link link_stop", "forest")
LINK = record("scale shift", "kind start stop")


class Trees(NamedTuple):
    nodes: Records
    roots: Ints


class Networks(NamedTuple):
    layers: Records
    weights: Floats
    biases: Floats
    # For each column's cell: whether some network reads it, and what it reads for a missing value.
    read: Bools
    fill: Floats


class Model(NamedTuple):
    """The margin is a weighted sum of members' scores. A plain form is one member, without a link."""

    members: Records
    links: Records
    table: Floats
    rounding: float
    # Members by cells: how fast the slack grows with the cell's size.
    growth: Floats
    trees: Trees
    networks: Networks


def members(lowered: Lowered) -> tuple[Lowered, ...]:
    form = lowered.form
    return form.members if isinstance(form, Blend) else (Lowered(form, Link()),)


def supported(lowered: Lowered | None) -> bool:
    """Whether boxes can be bounded for this model."""
    return lowered is not None and all(
        isinstance(member.form, Forest | Linear | Dense) for member in members(lowered)
    )


def layers_of(form: Form) -> tuple[Layer, ...]:
    return (form.layer,) if isinstance(form, Linear) else form.layers if isinstance(form, Dense) else ()


def columns_read(lowered: Lowered) -> Ints:
    parts = [
        form.used if isinstance(form, Forest) else np.flatnonzero(layers_of(form)[0].sizes.any(axis=1))
        for form in (member.form for member in members(lowered))
    ]
    return np.unique(np.concatenate(parts)).astype(np.int64)


def pack(lowered: Lowered, program: Program) -> Model:
    fill = np.full(lowered.form.width, np.nan) if lowered.fill is None else lowered.fill
    blend = lowered.form if isinstance(lowered.form, Blend) else None
    forms = [member.form for member in members(lowered)]
    links: list[tuple[float, ...]] = []
    entries, table = [], [np.empty((2, 0))]
    trees = layers = points = 0
    growth = np.zeros((len(forms), len(program.columns)))
    for index, member in enumerate(members(lowered)):
        form, first = member.form, len(links)
        for step in member.link.steps:
            links.append((step.scale, step.shift, _LINKS.index(step.kind), points, points + len(step.xs)))
            table.append(np.array([step.xs, step.ys], np.float64))
            points += len(step.xs)
        if isinstance(form, Forest):
            bias, start, stop = form.bias, trees, (trees := trees + len(form.roots))
        else:
            bias, start, stop = 0.0, layers, (layers := layers + len(layers_of(form)))
        weight = blend.weights[index] if blend else 1.0
        slack, growth[index] = _slack(form, program.columns)
        numbers = (weight, bias, slack, member.link.error)
        entries.append((*numbers, start, stop, first, len(links), isinstance(form, Forest)))
    return Model(
        np.array(entries, MEMBER),
        np.array(links, LINK),
        np.ascontiguousarray(np.concatenate(table, axis=1)),
        blend.rounding if blend else 0.0,
        growth,
        _trees([form for form in forms if isinstance(form, Forest)], program, fill),
        _networks([layers_of(form) for form in forms if not isinstance(form, Forest)], program, fill),
    )


def _slack(form: Form, columns: Ints) -> tuple[float, Floats]:
    """s and g such that the form's slack at x is at most s + g @ abs(x[columns]).

    With every cell counted as a term, a slack is the largest of some rising linear functions of the sizes.
    """
    base = float(form.slack(np.full((1, form.width), 1e-300))[0])
    if isinstance(form, Forest):
        return base, np.zeros(len(columns))
    probes = selector(columns, form.width).T.tocsr() * _PROBE
    return base, form.slack(probes, form.width) / _PROBE


def _trees(forests: list[Forest], program: Program, fill: Floats) -> Trees:
    parts, roots, offset = [np.zeros(0, NODE)], [np.zeros(0, np.int64)], 0
    for forest in forests:
        nodes = np.zeros(len(forest.feature), NODE)
        nodes["cell"] = np.where(forest.feature < 0, -1, program.cell[forest.feature])
        nodes["threshold"], (nodes["low"], nodes["high"]) = forest.threshold, forest.span
        nodes["left"], nodes["right"] = forest.left + offset, forest.right + offset
        filler = fill[forest.feature]
        nodes["missing_left"] = np.where(np.isnan(filler), forest.missing_left, filler <= forest.threshold)
        parts.append(nodes)
        roots.append(forest.roots.astype(np.int64) + offset)
        offset += len(nodes)
    return Trees(np.concatenate(parts, dtype=NODE), np.concatenate(roots))


def _networks(networks: list[tuple[Layer, ...]], program: Program, fill: Floats) -> Networks:
    entries, weights, biases = [], [np.empty(0)], [np.empty(0)]
    read = np.zeros(len(program.columns), bool)
    offset = first = 0
    for network in networks:
        read |= network[0].sizes[program.columns].any(axis=1)
        for depth, layer in enumerate(network):
            matrix = layer.weights if depth else layer.weights[program.columns]
            activation = _ACTIVATIONS.index(layer.activation)
            entries.append((layer.leak, *matrix.shape, offset, offset + matrix.size, first, activation))
            weights += [matrix.ravel(), matrix.T.ravel()]
            biases.append(layer.bias)
            offset, first = offset + 2 * matrix.size, first + len(layer.bias)
    filler = np.array(fill[program.columns], np.float64)
    return Networks(np.array(entries, LAYER), np.concatenate(weights), np.concatenate(biases), read, filler)
