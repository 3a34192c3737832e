"""Symbolic interval propagation: the range of each unit of a network over a box of inputs.

This is the forward pass of `crown`. It keeps each unit's input as a linear function of the moving columns
plus an error, and replaces each activation by lines that enclose it on the whole range of that input. In
a noisy layer, the library's rounding is one more error in each unit's input (see `Dense.error_rates`).

Below, `count` is the number of moving columns, and [a, b) are the units of one layer.
"""

from typing import NamedTuple

import numpy as np

from redan.core import jit
from redan.core.arrays import Floats, Ints
from redan.models.forms.activations import IDENTITY, RELU
from redan.search.boxes.costs import as_cost
from redan.search.boxes.linear_bounds import shared_price
from redan.search.boxes.packing import PackedNetworks
from redan.search.boxes.program import FormulaProgram
from redan.search.boxes.registers import INF, Record, Records, helper
from redan.search.relaxations import ABOVE, BELOW, add_input, chord, support, value

# Rows of `CrownBuffers.units`. Over the box, a unit's input is within ERROR of CENTRE plus its linear part,
# and so within [LOW, HIGH].
CENTRE, ERROR, LOW, HIGH = range(4)
# Its activation is within [LOWER_OFFSET, UPPER_OFFSET] of SLOPE times its input.
SLOPE, LOWER_OFFSET, UPPER_OFFSET = range(4, 7)
# Its coefficient in the backward pass.
WEIGHT = 7
# Scratch: how far the columns that share the budget can move its input, in all and for each unit of cost.
FALL, RISE, FALL_RATE, RISE_RATE = range(8, 12)
# In a noisy layer: its input's rounding noise, its range by interval arithmetic, and that of its linear part.
NOISE, FLOOR, CEILING, DOWN, UP = range(12, 17)
_UNIT_ROWS = 17
# Sums of larger numbers could overflow, so such a box has no bound.
_LARGEST_INPUT = 1e290
# Multiply-adds in one step of work.
_OPERATIONS_PER_STEP = 16


@jit.by_reference
class CrownBuffers(NamedTuple):
    """Scratch arrays for the two passes."""

    # A column for each unit of every network, with the rows named above.
    units: Floats
    # coefficients[k, u] is the coefficient of register moving[k] in the input of unit u.
    coefficients: Floats
    # The registers that networks read and that vary within the current box.
    moving: Ints


def new_crown_buffers(program: FormulaProgram, networks: PackedNetworks) -> CrownBuffers:
    """Buffers that are large enough for any box."""
    units = len(networks.biases)
    moving = int(networks.read[: program.n_moving].sum())
    return CrownBuffers(np.zeros((_UNIT_ROWS, units)), np.zeros((moving, units)), np.zeros(moving, np.int64))


@helper
def fill_missing(program: FormulaProgram, networks: PackedNetworks, registers: Records) -> bool:
    """Set each column's `net_` fields. False if an input of a network is surely missing and has no fill."""
    for j in range(program.n_columns):
        reg = registers[j]
        fill = networks.fill[j]
        reg.net_lo = reg.lo
        reg.net_hi = reg.hi
        reg.net_ref = reg.ref
        if reg.maybe_nan and not np.isnan(fill):
            reg.net_lo, reg.net_hi = min(reg.lo, fill), max(reg.hi, fill)
        if reg.net_lo > reg.net_hi:
            if networks.read[j]:
                return False
            reg.net_lo = reg.net_hi = reg.net_ref = 0.0
        elif not reg.net_lo <= reg.net_ref <= reg.net_hi:
            reg.net_ref = fill if reg.maybe_nan and not np.isnan(fill) else reg.net_lo
    return True


@helper
def add_scaled(target: Floats, scale: float, source: Floats, start: int) -> None:
    """target += scale * source[start:], without allocating."""
    source = source[start : start + len(target)]
    for u in range(len(target)):
        target[u] += scale * source[u]


@helper
def _relax(kind: int, leak: float, low: float, high: float) -> tuple[float, float, float]:
    """The linear relaxation of the activation on [low, high]: two parallel lines, as a slope and offsets."""
    if kind == IDENTITY or (kind == RELU and low >= 0):
        return 1.0, 0.0, 0.0
    if kind == RELU and high <= 0:
        return leak, 0.0, 0.0
    if kind == RELU:
        slope = (high - leak * low) / (high - low)
        return slope, 0.0, max((leak - slope) * low, (1 - slope) * high)
    slope = chord(kind, leak, low, high)
    if low == high:
        offset = value(kind, leak, low) - slope * low
        return slope, offset, offset
    return (
        slope,
        support(kind, leak, low, high, slope, BELOW)[0],
        support(kind, leak, low, high, slope, ABOVE)[0],
    )


@helper
def _bound_noise(
    networks: PackedNetworks, member: Record, depth: int, registers: Records, buffers: CrownBuffers
) -> bool:
    """Set NOISE, FLOOR and CEILING for the units of a noisy layer. False if an input has no bound."""
    units = buffers.units
    layer = networks.layers[depth]
    a = layer.first
    b = layer.first + layer.units
    for u in range(a, b):
        noise = networks.weights[layer.errors + layer.inputs * layer.units + u - a]
        units[FLOOR, u], units[CEILING, u] = networks.biases[u] - noise, networks.biases[u] + noise
        units[NOISE, u] = noise
    sums = (units[FLOOR, a:b], units[CEILING, a:b], units[NOISE, a:b])
    for i in range(layer.inputs):
        if depth > member.start:
            v = a - layer.inputs + i
            kind, leak = networks.kinds[v], networks.layers[depth - 1].leak
            low, high = units[LOW, v], units[HIGH, v]
        elif networks.read[i]:
            kind, leak = IDENTITY, 0.0
            low, high = registers[i].net_lo, registers[i].net_hi
        else:
            continue
        weights = networks.weights[layer.weights + i * layer.units :][: layer.units]
        errors = networks.weights[layer.errors + i * layer.units :]
        if not add_input(kind, leak, low, high, weights, errors, sums):
            return False
    return True


@helper
def _preactivation_bounds(
    program: FormulaProgram,
    registers: Records,
    spare_cost: float,
    buffers: CrownBuffers,
    count: int,
    a: int,
    b: int,
) -> None:
    """Set LOW and HIGH for the units [a, b), over the edits within `spare_cost` of the reference point."""
    units = buffers.units
    low = units[LOW, a:b]
    high = units[HIGH, a:b]
    fall = units[FALL, a:b]
    rise = units[RISE, a:b]
    fall_rate = units[FALL_RATE, a:b]
    rise_rate = units[RISE_RATE, a:b]
    for u in range(b - a):
        low[u] = units[CENTRE, a + u] - units[ERROR, a + u]
        high[u] = units[CENTRE, a + u] + units[ERROR, a + u]
        fall[u] = rise[u] = fall_rate[u] = rise_rate[u] = 0.0
    for k in range(count):
        j = buffers.moving[k]
        coefficient = buffers.coefficients[k, a:b]
        down, up = registers[j].net_lo - registers[j].net_ref, registers[j].net_hi - registers[j].net_ref
        price = shared_price(program, registers, j, max(-down, up))
        lower, upper = (fall, rise) if price > 0 else (low, high)
        for u in range(b - a):
            lower[u] += min(coefficient[u] * down, coefficient[u] * up)
            upper[u] += max(coefficient[u] * down, coefficient[u] * up)
        if price > 0:
            down, up = np.sign(down) / price, np.sign(up) / price
            for u in range(b - a):
                falls = min(coefficient[u] * down, coefficient[u] * up)
                rises = max(coefficient[u] * down, coefficient[u] * up)
                fall_rate[u] = fall_rate[u] + falls**2 if program.squared else max(fall_rate[u], -falls)
                rise_rate[u] = rise_rate[u] + rises**2 if program.squared else max(rise_rate[u], rises)
    # Columns that share the budget move a unit by at most the budget times the dual norm of their rates.
    for u in range(b - a):
        low[u] += max(fall[u], -as_cost(program, spare_cost * fall_rate[u]))
        high[u] += min(rise[u], as_cost(program, spare_cost * rise_rate[u]))


@helper
def forward_pass(
    program: FormulaProgram,
    networks: PackedNetworks,
    member: Record,
    registers: Records,
    spare_cost: float,
    buffers: CrownBuffers,
) -> tuple[int, int]:
    """Bound and relax every unit of one member, layer by layer.

    Returns the number of moving columns, or -1 if some unit's range is too large to bound; and the work done.
    """
    units = buffers.units
    coefficients = buffers.coefficients
    weights = networks.weights
    count = work = 0
    for depth in range(member.start, member.stop):
        layer = networks.layers[depth]
        a = layer.first
        b = layer.first + layer.units
        centre = units[CENTRE, a:b]
        error = units[ERROR, a:b]
        for u in range(layer.units):
            centre[u] = networks.biases[a + u]
            error[u] = 0.0
        for k in range(count):
            coefficients[k, a:b].fill(0.0)
        for i in range(layer.inputs):
            start = layer.weights + i * layer.units
            if depth == member.start:
                if networks.read[i] and registers[i].net_ref != 0:
                    add_scaled(centre, registers[i].net_ref, weights, start)
                    work += layer.units
                if networks.read[i] and registers[i].net_lo < registers[i].net_hi:
                    buffers.moving[count] = i
                    coefficients[count, a:b].fill(0.0)
                    add_scaled(coefficients[count, a:b], 1.0, weights, start)
                    count += 1
                continue
            # The input is unit v of the layer before, replaced by its relaxation.
            v = a - layer.inputs + i
            slope = units[SLOPE, v]
            lower_offset = units[LOWER_OFFSET, v]
            upper_offset = units[UPPER_OFFSET, v]
            middle = slope * units[CENTRE, v] + (lower_offset + upper_offset) / 2
            value_error = abs(slope) * units[ERROR, v] + (upper_offset - lower_offset) / 2
            if middle != 0:
                add_scaled(centre, middle, weights, start)
                work += layer.units
            if value_error != 0:
                row = weights[start : start + layer.units]
                for u in range(layer.units):
                    error[u] += value_error * abs(row[u])
            if slope != 0:
                for k in range(count):
                    if coefficients[k, v] != 0:
                        add_scaled(coefficients[k, a:b], slope * coefficients[k, v], weights, start)
                        work += layer.units + 16
                work += 4 * count
        _preactivation_bounds(program, registers, spare_cost, buffers, count, a, b)
        if layer.noisy:
            if not _bound_noise(networks, member, depth, registers, buffers):
                return -1, work // _OPERATIONS_PER_STEP
            work += 4 * layer.inputs * layer.units
            for u in range(a, b):
                units[DOWN, u] = units[LOW, u] - units[CENTRE, u] + units[ERROR, u]
                units[UP, u] = units[HIGH, u] - units[CENTRE, u] - units[ERROR, u]
                units[ERROR, u] += units[NOISE, u]
                units[LOW, u] = max(units[LOW, u] - units[NOISE, u], units[FLOOR, u])
                units[HIGH, u] = min(units[HIGH, u] + units[NOISE, u], units[CEILING, u])
        for u in range(a, b):
            work += 4 * count + (200 if networks.kinds[u] > RELU else 20)
            if not -_LARGEST_INPUT < units[LOW, u] <= units[HIGH, u] < _LARGEST_INPUT:
                return -1, work // _OPERATIONS_PER_STEP
            units[SLOPE, u], units[LOWER_OFFSET, u], units[UPPER_OFFSET, u] = _relax(
                networks.kinds[u], layer.leak, units[LOW, u], units[HIGH, u]
            )
    return count, work // _OPERATIONS_PER_STEP


@helper
def output_range(networks: PackedNetworks, member: Record, buffers: CrownBuffers) -> tuple[float, float]:
    """After `forward_pass`, the least and the most that the margin can be."""
    units = buffers.units
    last = networks.layers[member.stop - 1]
    least = most = -INF
    for u in range(last.first, last.first + last.units):
        least, most = max(least, units[LOW, u]), max(most, units[HIGH, u])
    if not last.noisy:
        return least, most
    # The forward pass adds up errors by the sizes of the weights. Followed backwards, most of them cancel.
    error = 0.0
    units[RISE, last.first] = 1.0
    for depth in range(member.stop - 1, member.start - 1, -1):
        layer = networks.layers[depth]
        before = units[RISE, layer.first - (layer.inputs if depth > member.start else 0) : layer.first]
        before.fill(0.0)
        for u in range(layer.first, layer.first + layer.units):
            weight = units[RISE, u] * units[SLOPE, u]
            error += abs(units[RISE, u]) * (units[UPPER_OFFSET, u] - units[LOWER_OFFSET, u]) / 2
            error += abs(weight) * units[NOISE, u]
            if weight != 0:
                add_scaled(
                    before, weight, networks.weights, layer.transposed + (u - layer.first) * layer.inputs
                )
    centre = units[CENTRE, last.first]
    return max(least, centre + units[DOWN, last.first] - error), min(
        most, centre + units[UP, last.first] + error
    )
