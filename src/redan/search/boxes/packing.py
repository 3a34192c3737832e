"""Packing a converted model into the few flat arrays that the box kernels read.

Every model is packed as a weighted sum of members. A member is a forest or a network, with the link that
turns its margin into a score. A linear model is a network of one layer.
"""

from typing import NamedTuple

import numpy as np

from redan.core import jit
from redan.core.arrays import Bools, Floats, Ints, selector
from redan.models.forms import Blend, Dense, Forest, Form, Layer, Linear, Link, Lowered
from redan.search.boxes.program import CompiledRules
from redan.search.boxes.registers import Records, record_type

AFFINE, LOGISTIC, EXP, SOFTPLUS, ODDS, ABOVE, TABLE = range(7)
_LINKS = ("affine", "sigmoid", "exp", "softplus", "odds", "above", "table")
# An input so large that a form's slack there is all due to that input.
_LARGE_INPUT = 1e100

# A tree's node. `low` and `high` are the extreme leaves under it, and `register` is -1 at a leaf.
NODE = record_type(floats="threshold low high", ints="register left right", bools="missing_left")
# A layer's weights start at `weights`, input by input, and again at `transposed`, unit by unit.
# Its units are numbered from `first`. `leak` is a ReLU's slope below 0. If it is `noisy`, the passes carry
# its rounding themselves: its `Dense.error_rates` start at `errors`, input by input and then for the biases.
LAYER = record_type(floats="leak", ints="inputs units weights transposed errors first", bools="noisy")
# A member's trees, or else its layers, are [start, stop), and its link's steps are [link, link_stop).
# `slack` bounds the rounding error of its margin where every input is 0, and `error` that of its link.
MEMBER = record_type(floats="weight bias slack error", ints="start stop link link_stop", bools="forest")
# A step of a link. A TABLE interpolates between the points [start, stop) of `PackedModel.table`.
LINK = record_type(floats="scale shift", ints="kind start stop")


@jit.by_reference
class PackedTrees(NamedTuple):
    """The trees of all the members."""

    nodes: Records
    roots: Ints


@jit.by_reference
class PackedNetworks(NamedTuple):
    """The layers of all the members."""

    layers: Records
    weights: Floats
    # For each unit: its bias, and the kind of its activation.
    biases: Floats
    kinds: Ints
    # For each column's register: whether some network reads it, and what it reads for a missing value.
    read: Bools
    fill: Floats


@jit.by_reference
class PackedModel(NamedTuple):
    """The margin is a weighted sum of members' scores. A plain form is one member, without a link."""

    members: Records
    links: Records
    # The x and the y of the points of tabulated links, as two rows.
    table: Floats
    # The relative rounding error of the weighted sum.
    rounding: float
    # Members by registers: how fast the slack grows with the size of that input.
    growth: Floats
    trees: PackedTrees
    networks: PackedNetworks


def _members(lowered: Lowered) -> tuple[Lowered, ...]:
    form = lowered.form
    return form.members if isinstance(form, Blend) else (Lowered(form, Link()),)


def can_bound(lowered: Lowered | None) -> bool:
    """Whether this model can be bounded over a box."""
    return lowered is not None and all(
        isinstance(member.form, Forest | Linear | Dense) for member in _members(lowered)
    )


def _layers(form: Form) -> tuple[Layer, ...]:
    if isinstance(form, Linear):
        return (form.layer,)
    return form.layers if isinstance(form, Dense) else ()


def _error_rates(form: Form) -> tuple[tuple[Floats, Floats], ...]:
    """Those of a network whose layers are `noisy`. Any other form has its slack instead."""
    return form.error_rates if isinstance(form, Dense) and not form.plain else ()


def columns_read(lowered: Lowered) -> Ints:
    """The columns on which the model's margin depends."""
    parts = [
        form.used if isinstance(form, Forest) else np.flatnonzero(_layers(form)[0].sizes.any(axis=1))
        for form in (member.form for member in _members(lowered))
    ]
    return np.unique(np.concatenate(parts)).astype(np.int64)


def pack(lowered: Lowered, rules: CompiledRules) -> PackedModel:
    """The model over the registers of `rules`, which must have one for each of `columns_read(lowered)`."""
    fill = np.full(lowered.form.width, np.nan) if lowered.fill is None else lowered.fill
    blend = lowered.form if isinstance(lowered.form, Blend) else None
    members = _members(lowered)
    records = np.zeros(len(members), MEMBER)
    records["weight"] = blend.weights if blend else 1.0
    growth = np.zeros((len(members), len(rules.columns)))
    links: list[tuple[float, ...]] = []
    points = [np.empty((2, 0))]
    n_trees = n_layers = n_points = 0
    for index, (member, record) in enumerate(zip(members, records, strict=True)):
        record["link"] = len(links)
        for step in member.link.steps:
            links.append((step.scale, step.shift, _LINKS.index(step.kind), n_points, n_points + len(step.xs)))
            points.append(np.array([step.xs, step.ys], np.float64))
            n_points += len(step.xs)
        record["link_stop"] = len(links)
        record["error"] = member.link.error
        record["slack"], growth[index] = _linear_slack(member.form, rules.columns)
        if isinstance(member.form, Forest):
            record["forest"] = True
            record["bias"] = member.form.bias
            record["start"] = n_trees
            n_trees += len(member.form.roots)
            record["stop"] = n_trees
        else:
            record["start"] = n_layers
            n_layers += len(_layers(member.form))
            record["stop"] = n_layers
    forms = [member.form for member in members]
    return PackedModel(
        members=records,
        links=np.array(links, LINK),
        table=np.ascontiguousarray(np.concatenate(points, axis=1)),
        rounding=blend.rounding if blend else 0.0,
        growth=growth,
        trees=_pack_trees([form for form in forms if isinstance(form, Forest)], rules, fill),
        networks=_pack_networks([form for form in forms if not isinstance(form, Forest)], rules, fill),
    )


def _linear_slack(form: Form, columns: Ints) -> tuple[float, Floats]:
    """s and g such that the form's slack at x is at most s + g @ abs(x[columns]).

    With every input counted as a term, a slack is the largest of some rising linear functions of the
    inputs' sizes. So its value near 0 and its slope far out along each axis bound it everywhere.
    """
    if _error_rates(form):
        return 0.0, np.zeros(len(columns))
    base = float(form.slack(np.full((1, form.width), 1e-300))[0])
    if isinstance(form, Forest):
        return base, np.zeros(len(columns))
    probes = selector(columns, form.width).T.tocsr() * _LARGE_INPUT
    return base, form.slack(probes, form.width) / _LARGE_INPUT


def _pack_trees(forests: list[Forest], rules: CompiledRules, fill: Floats) -> PackedTrees:
    parts = [np.zeros(0, NODE)]
    roots = [np.zeros(0, np.int64)]
    offset = 0
    for forest in forests:
        nodes = np.zeros(len(forest.feature), NODE)
        nodes["register"] = np.where(forest.feature < 0, -1, rules.register[forest.feature])
        nodes["threshold"] = forest.threshold
        nodes["low"], nodes["high"] = forest.span
        nodes["left"] = forest.left + offset
        nodes["right"] = forest.right + offset
        # A missing cell that is filled first goes where its filler goes.
        filler = fill[forest.feature]
        nodes["missing_left"] = np.where(np.isnan(filler), forest.missing_left, filler <= forest.threshold)
        parts.append(nodes)
        roots.append(forest.roots.astype(np.int64) + offset)
        offset += len(nodes)
    return PackedTrees(nodes=np.concatenate(parts, dtype=NODE), roots=np.concatenate(roots))


def _pack_networks(forms: list[Form], rules: CompiledRules, fill: Floats) -> PackedNetworks:
    layers = []
    weights = [np.empty(0)]
    biases = [np.empty(0)]
    kinds: list[Ints] = [np.empty(0, np.int64)]
    read = np.zeros(len(rules.columns), bool)
    n_weights = n_units = 0
    for form in forms:
        network, error_rates = _layers(form), _error_rates(form)
        read |= network[0].sizes[rules.columns].any(axis=1)
        for depth, layer in enumerate(network):
            inputs = slice(None) if depth else rules.columns
            matrix = layer.weights[inputs]
            starts = n_weights + matrix.size * np.arange(3)
            layers.append((layer.leak, *matrix.shape, *starts, n_units, bool(error_rates)))
            parts = [matrix.ravel(), matrix.T.ravel()]
            if error_rates:
                parts += [error_rates[depth][0][inputs].ravel(), error_rates[depth][1]]
            weights += parts
            biases.append(layer.bias)
            kinds.append(layer.kinds)
            n_weights += sum(map(len, parts))
            n_units += len(layer.bias)
    return PackedNetworks(
        layers=np.array(layers, LAYER),
        weights=np.concatenate(weights),
        biases=np.concatenate(biases),
        kinds=np.concatenate(kinds),
        read=read,
        fill=np.array(fill[rules.columns], np.float64),
    )
