"""CROWN: a linear lower bound on a network's margin over a box of inputs.

The margin is the largest of the last layer's outputs. After the forward pass of `unit_ranges`, a backward
pass (Zhang et al., "Efficient Neural Network Robustness Certification with General Activation Functions")
gives one linear function that lies under the margin, and minimises it over the box.

The bound is sound because each activation is replaced by lines that enclose it on the whole range of its
input, and the backward pass takes the lower line for a positive weight and the upper for a negative one. The
rounding of both passes is within the allowance that a form's slack makes for Redan's own arithmetic.
"""

from redan.models.forms.activations import RELU
from redan.search.boxes.linear_bounds import back_substitute, minimise_linear
from redan.search.boxes.packing import PackedModel, PackedNetworks
from redan.search.boxes.program import FormulaProgram
from redan.search.boxes.registers import INF, Record, Records, helper
from redan.search.boxes.unit_ranges import (
    CENTRE,
    FALL,
    HIGH,
    LOW,
    LOWER_OFFSET,
    NOISE,
    RISE,
    SLOPE,
    UPPER_OFFSET,
    WEIGHT,
    CrownBuffers,
    add_scaled,
)
from redan.search.relaxations import ABOVE, BELOW, line

_FRANK_WOLFE_STEPS = 12


@helper
def input_gradient(
    program: FormulaProgram, model: PackedModel, registers: Records, buffers: CrownBuffers
) -> None:
    """After `backward_pass` at a single point, set each moving column's slope to the networks' gradient."""
    for j in range(program.n_moving):
        registers[j].slope = 0.0
        for member in model.members:
            if not member.forest:
                first = model.networks.layers[member.start]
                weights = model.networks.weights[first.weights + j * first.units :]
                for u in range(first.units):
                    registers[j].slope += member.weight * buffers.units[WEIGHT, first.first + u] * weights[u]


@helper
def _weigh_outputs(
    program: FormulaProgram,
    last: Record,
    registers: Records,
    spare_cost: float,
    buffers: CrownBuffers,
    count: int,
) -> None:
    """Set the WEIGHT of each of several outputs.

    Any weighted mean of the outputs is under their maximum, so any weights are sound. Frank-Wolfe steps look
    for the mean whose minimum over the box is highest.
    """
    units = buffers.units
    a = last.first
    b = last.first + last.units
    mixture = units[FALL, a:b]
    values = units[RISE, a:b]
    best = -INF
    mixture.fill(0.0)
    values.fill(0.0)
    add_scaled(values, 1.0, units[LOW], a)
    for turn in range(_FRANK_WOLFE_STEPS):
        top = 0
        for u in range(last.units):
            if values[u] > values[top]:
                top = u
        if mixture[top] == 1:
            break
        rate = 1 / (turn + 1)
        bound = 0.0
        for u in range(last.units):
            mixture[u] = (1 - rate) * mixture[u] + (rate if u == top else 0.0)
        for k in range(count):
            registers[buffers.moving[k]].slope = 0.0
        for u in range(last.units):
            values[u] = units[CENTRE, a + u]
            if mixture[u] != 0:
                bound += mixture[u] * values[u]
                for k in range(count):
                    registers[buffers.moving[k]].slope += mixture[u] * buffers.coefficients[k, a + u]
        bound += minimise_linear(program, registers, spare_cost)
        if bound > best or turn == 0:
            best = bound
            for u in range(last.units):
                units[WEIGHT, a + u] = mixture[u]
        for k in range(count):
            reg = registers[buffers.moving[k]]
            add_scaled(values, reg.argmin - reg.net_ref, buffers.coefficients[k], a)
    for k in range(count):
        reg = registers[buffers.moving[k]]
        lowest = INF
        highest = -INF
        for u in range(last.units):
            if mixture[u] != 0:
                lowest = min(lowest, buffers.coefficients[k, a + u])
                highest = max(highest, buffers.coefficients[k, a + u])
        reg.looseness += (highest - lowest) * (reg.net_hi - reg.net_lo)


@helper
def _attribute_looseness(
    registers: Records, buffers: CrownBuffers, count: int, u: int, amount: float
) -> None:
    """Share the gap of unit u's relaxation among the columns, by how much each widens its input."""
    total = 1e-300
    for k in range(count):
        reg = registers[buffers.moving[k]]
        total += abs(buffers.coefficients[k, u]) * (reg.net_hi - reg.net_lo)
    for k in range(count):
        reg = registers[buffers.moving[k]]
        reg.looseness += amount * (abs(buffers.coefficients[k, u]) * (reg.net_hi - reg.net_lo) / total)


@helper
def backward_pass(
    program: FormulaProgram,
    networks: PackedNetworks,
    member: Record,
    registers: Records,
    unedited: Records,
    spare_cost: float,
    buffers: CrownBuffers,
    count: int,
) -> float:
    """After `forward_pass`, the least that the member's margin can be.

    It also sets each free column's `argmin`, and adds to each column's `looseness`.
    """
    units = buffers.units
    last = networks.layers[member.stop - 1]
    for reg in registers:
        reg.slope = 0.0
    units[WEIGHT, last.first] = 1.0
    if last.units > 1:
        _weigh_outputs(program, last, registers, spare_cost, buffers, count)
    total = 0.0
    for depth in range(member.stop - 1, member.start - 1, -1):
        layer = networks.layers[depth]
        before = units[WEIGHT, layer.first - (layer.inputs if depth > member.start else 0) : layer.first]
        before.fill(0.0)
        for u in range(layer.first, layer.first + layer.units):
            weight = units[WEIGHT, u]
            slope = units[SLOPE, u]
            lower_offset = units[LOWER_OFFSET, u]
            upper_offset = units[UPPER_OFFSET, u]
            if upper_offset > lower_offset and weight != 0:
                _attribute_looseness(
                    registers, buffers, count, u, member.weight * abs(weight) * (upper_offset - lower_offset)
                )
                if networks.kinds[u] == RELU and weight > 0:
                    # Any line through 0 is under a ReLU. CROWN takes the one that leaves the least area.
                    slope = 1.0 if units[HIGH, u] > -units[LOW, u] else layer.leak
                    lower_offset = 0.0
                elif layer.noisy and networks.kinds[u] != RELU:
                    side = BELOW if weight > 0 else ABOVE
                    slope, lower_offset = line(
                        networks.kinds[u], layer.leak, units[LOW, u], units[HIGH, u], side
                    )
                    upper_offset = lower_offset
            total += weight * (lower_offset if weight > 0 else upper_offset)
            units[WEIGHT, u] = weight = weight * slope
            total -= abs(weight) * units[NOISE, u]
            if depth == member.start:
                total += weight * units[CENTRE, u]
            elif weight != 0:
                total += weight * networks.biases[u]
                add_scaled(
                    before, weight, networks.weights, layer.transposed + (u - layer.first) * layer.inputs
                )
    first = networks.layers[member.start]
    for k in range(count):
        reg = registers[buffers.moving[k]]
        reg.slope = 0.0
        for u in range(first.first, first.first + first.units):
            reg.slope += units[WEIGHT, u] * buffers.coefficients[k, u]
    drop = minimise_linear(program, registers, spare_cost)
    if program.n_moving > program.n_free:
        # The same line, with derived columns replaced by their formulas. Both bounds hold: keep the higher.
        offset = back_substitute(program, registers, unedited)
        substituted = offset + minimise_linear(program, registers, spare_cost)
        if drop < substituted < INF:
            drop = substituted
    return total + drop
