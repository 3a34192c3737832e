"""Bounding a network, or the largest of several linear pieces, over a box.

A forward pass keeps each unit as a linear function of the moving columns plus an error, which gives the
units' ranges. A backward pass (Zhang et al., "Efficient Neural Network Robustness Certification with
General Activation Functions") then gives one line under the output. The rounding of both passes is
within the allowance that a form's slack makes for Redan's own arithmetic.
"""

from typing import NamedTuple

import numpy as np

from redan.core.arrays import Floats, Ints
from redan.search.boxes.cells import INF, Record, Records, kernel
from redan.search.boxes.packing import IDENTITY, RELU, SIGMOID, Model, Networks
from redan.search.boxes.program import FormulaProgram
from redan.search.boxes.slopes import descend, priced, substitute

# Rows of `Sheet.units`. The activation of a unit is within [UNDER, OVER] of SLOPE times its input.
CENTRE, ERROR, LOW, HIGH, SLOPE, UNDER, OVER, PULL, FALL, RISE, FALL_RATE, RISE_RATE = range(12)
_MIXES = 12


class Sheet(NamedTuple):
    """Working space. forms[k, u] is the coefficient of cell moving[k] in the input of unit u."""

    units: Floats
    forms: Floats
    moving: Ints


def sheet(tape: FormulaProgram, networks: Networks) -> Sheet:
    units, moving = len(networks.biases), int(networks.read[: tape.moving].sum())
    return Sheet(np.zeros((12, units)), np.zeros((moving, units)), np.zeros(moving, np.int64))


@kernel
def view(tape: FormulaProgram, networks: Networks, cells: Records) -> bool:
    """Set each column as a network reads it. False if one is surely missing, which no network can score."""
    for j in range(tape.width):
        cell, fill = cells[j], networks.fill[j]
        cell.least, cell.most, cell.mid = cell.lo, cell.hi, cell.at
        if cell.nan and fill == fill:
            cell.least, cell.most = min(cell.lo, fill), max(cell.hi, fill)
        if cell.least > cell.most:
            if networks.read[j]:
                return False
            cell.least = cell.most = cell.mid = 0.0
        elif not cell.least <= cell.mid <= cell.most:
            cell.mid = fill if cell.nan and fill == fill else cell.least
    return True


@kernel
def _add(target: Floats, scale: float, source: Floats, start: int) -> None:
    source = source[start : start + len(target)]
    for u in range(len(target)):
        target[u] += scale * source[u]


@kernel
def _activate(layer: Record, z: float) -> float:
    if layer.activation == RELU:
        return z if z > 0 else layer.leak * z
    if layer.activation == SIGMOID:
        return 0.5 + 0.5 * np.tanh(z / 2)
    return z if layer.activation == IDENTITY else np.tanh(z)


@kernel
def _relax(layer: Record, low: float, high: float) -> tuple[float, float, float]:
    """Two parallel lines around the activation on [low, high]: their slope and their offsets."""
    if layer.activation == IDENTITY or (layer.activation == RELU and low >= 0):
        return 1.0, 0.0, 0.0
    if layer.activation == RELU and high <= 0:
        return layer.leak, 0.0, 0.0
    start = _activate(layer, low)
    if low == high:
        return 0.0, start, start
    end = _activate(layer, high)
    slope = min(max((end - start) / (high - low), 0.0), 1.0)
    under, over = min(start - slope * low, end - slope * high), max(start - slope * low, end - slope * high)
    if layer.activation == RELU:
        return slope, min(under, 0.0), over
    # The curve is furthest from the line where it has the line's slope.
    scale = 2.0 if layer.activation == SIGMOID else 1.0
    turn = scale * np.arccosh(max(1 / (scale * np.sqrt(slope)), 1.0))
    for z in (max(min(turn, high), low), max(min(-turn, high), low)):
        offset = _activate(layer, z) - slope * z
        under, over = min(under, offset), max(over, offset)
    return slope, under, over


@kernel
def _ranges(
    tape: FormulaProgram, cells: Records, spare: float, sheet: Sheet, count: int, a: int, b: int
) -> None:
    """The ranges of the inputs of units [a, b)."""
    units = sheet.units
    low, high, fall, rise = units[LOW, a:b], units[HIGH, a:b], units[FALL, a:b], units[RISE, a:b]
    fall_rate, rise_rate = units[FALL_RATE, a:b], units[RISE_RATE, a:b]
    for u in range(b - a):
        low[u], high[u] = (
            units[CENTRE, a + u] - units[ERROR, a + u],
            units[CENTRE, a + u] + units[ERROR, a + u],
        )
        fall[u] = rise[u] = fall_rate[u] = rise_rate[u] = 0.0
    for k in range(count):
        j, form = sheet.moving[k], sheet.forms[k, a:b]
        down, up = cells[j].least - cells[j].mid, cells[j].most - cells[j].mid
        shared = priced(tape, cells, j)
        lower, upper = (fall, rise) if shared else (low, high)
        for u in range(b - a):
            lower[u] += min(form[u] * down, form[u] * up)
            upper[u] += max(form[u] * down, form[u] * up)
        if shared:
            down, up = np.sign(down) / tape.rules[j].price, np.sign(up) / tape.rules[j].price
            for u in range(b - a):
                fall_rate[u] = min(fall_rate[u], min(form[u] * down, form[u] * up))
                rise_rate[u] = max(rise_rate[u], max(form[u] * down, form[u] * up))
    for u in range(b - a):
        low[u] += max(fall[u], spare * fall_rate[u])
        high[u] += min(rise[u], spare * rise_rate[u])


@kernel
def sweep(
    tape: FormulaProgram, networks: Networks, member: Record, cells: Records, spare: float, sheet: Sheet
) -> tuple[int, int]:
    """The forward pass. Returns the number of moving columns, -1 if a range is not finite, and the work."""
    units, forms, weights = sheet.units, sheet.forms, networks.weights
    count = work = 0
    for depth in range(member.start, member.stop):
        layer = networks.layers[depth]
        a, b = layer.first, layer.first + layer.units
        centre, error = units[CENTRE, a:b], units[ERROR, a:b]
        for u in range(layer.units):
            centre[u], error[u] = networks.biases[a + u], 0.0
        for k in range(count):
            forms[k, a:b].fill(0.0)
        for i in range(layer.inputs):
            start = layer.weights + i * layer.units
            if depth == member.start:
                if networks.read[i] and cells[i].mid != 0:
                    _add(centre, cells[i].mid, weights, start)
                    work += layer.units
                if networks.read[i] and cells[i].least < cells[i].most:
                    sheet.moving[count] = i
                    forms[count, a:b].fill(0.0)
                    _add(forms[count, a:b], 1.0, weights, start)
                    count += 1
                continue
            v = a - layer.inputs + i
            slope, under, over = units[SLOPE, v], units[UNDER, v], units[OVER, v]
            value, doubt = (
                slope * units[CENTRE, v] + (under + over) / 2,
                slope * units[ERROR, v] + (over - under) / 2,
            )
            if value != 0:
                _add(centre, value, weights, start)
                work += layer.units
            if doubt != 0:
                row = weights[start : start + layer.units]
                for u in range(layer.units):
                    error[u] += doubt * abs(row[u])
            if slope != 0:
                for k in range(count):
                    if forms[k, v] != 0:
                        _add(forms[k, a:b], slope * forms[k, v], weights, start)
                        work += layer.units + 16
                work += 4 * count
        _ranges(tape, cells, spare, sheet, count, a, b)
        work += (4 * count + (200 if layer.activation > RELU else 20)) * layer.units
        for u in range(a, b):
            if not -1e290 < units[LOW, u] <= units[HIGH, u] < 1e290:
                return -1, work // 16
            units[SLOPE, u], units[UNDER, u], units[OVER, u] = _relax(layer, units[LOW, u], units[HIGH, u])
    return count, work // 16


@kernel
def ceiling(networks: Networks, member: Record, sheet: Sheet) -> float:
    """After `sweep`, the most that the margin can be."""
    last = networks.layers[member.stop - 1]
    most = -INF
    for u in range(last.first, last.first + last.units):
        most = max(most, sheet.units[HIGH, u])
    return most


@kernel
def gradient(tape: FormulaProgram, model: Model, cells: Records, sheet: Sheet) -> None:
    """After `network_floor` at a point, set each moving column's slope to the networks' there."""
    for j in range(tape.moving):
        cells[j].slope = 0.0
        for member in model.members:
            if not member.forest:
                first = model.networks.layers[member.start]
                weights = model.networks.weights[first.weights + j * first.units :]
                for u in range(first.units):
                    cells[j].slope += member.weight * sheet.units[PULL, first.first + u] * weights[u]


@kernel
def _mix(tape: FormulaProgram, last: Record, cells: Records, spare: float, sheet: Sheet, count: int) -> None:
    """Weigh the pieces. Any average of them is under their maximum; Frank-Wolfe steps look for a high one."""
    units, a, b = sheet.units, last.first, last.first + last.units
    trial, values, best = units[FALL, a:b], units[RISE, a:b], -INF
    trial.fill(0.0)
    values.fill(0.0)
    _add(values, 1.0, units[LOW], a)
    for turn in range(_MIXES):
        top = 0
        for u in range(last.units):
            top = u if values[u] > values[top] else top
        if trial[top] == 1:
            break
        rate, floor = 1 / (turn + 1), 0.0
        for u in range(last.units):
            trial[u] = (1 - rate) * trial[u] + (rate if u == top else 0.0)
        for k in range(count):
            cells[sheet.moving[k]].slope = 0.0
        for u in range(last.units):
            values[u] = units[CENTRE, a + u]
            if trial[u] != 0:
                floor += trial[u] * values[u]
                for k in range(count):
                    cells[sheet.moving[k]].slope += trial[u] * sheet.forms[k, a + u]
        floor += descend(tape, cells, spare)
        if floor > best or turn == 0:
            best = floor
            for u in range(last.units):
                units[PULL, a + u] = trial[u]
        for k in range(count):
            cell = cells[sheet.moving[k]]
            _add(values, cell.aim - cell.mid, sheet.forms[k], a)
    for k in range(count):
        cell, lowest, highest = cells[sheet.moving[k]], INF, -INF
        for u in range(last.units):
            if trial[u] != 0:
                lowest, highest = min(lowest, sheet.forms[k, a + u]), max(highest, sheet.forms[k, a + u])
        cell.blame += (highest - lowest) * (cell.most - cell.least)


@kernel
def _blame(cells: Records, sheet: Sheet, count: int, u: int, amount: float) -> None:
    total = 1e-300
    for k in range(count):
        total += abs(sheet.forms[k, u]) * (cells[sheet.moving[k]].most - cells[sheet.moving[k]].least)
    for k in range(count):
        cell = cells[sheet.moving[k]]
        cell.blame += amount * (abs(sheet.forms[k, u]) * (cell.most - cell.least) / total)


@kernel
def network_floor(
    tape: FormulaProgram,
    networks: Networks,
    member: Record,
    cells: Records,
    unedited: Records,
    spare: float,
    sheet: Sheet,
    count: int,
) -> float:
    """After `sweep`, the least that the margin can be. Sets each free column's `aim`, and blames columns."""
    units, last = sheet.units, networks.layers[member.stop - 1]
    for cell in cells:
        cell.slope = 0.0
    units[PULL, last.first] = 1.0
    if last.units > 1:
        _mix(tape, last, cells, spare, sheet, count)
    total = 0.0
    for depth in range(member.stop - 1, member.start - 1, -1):
        layer = networks.layers[depth]
        before = units[PULL, layer.first - (layer.inputs if depth > member.start else 0) : layer.first]
        before.fill(0.0)
        for u in range(layer.first, layer.first + layer.units):
            pull, slope, under, over = units[PULL, u], units[SLOPE, u], units[UNDER, u], units[OVER, u]
            if over > under and pull != 0:
                _blame(cells, sheet, count, u, member.weight * abs(pull) * (over - under))
                if layer.activation == RELU and pull > 0:
                    slope, under = 1.0 if units[HIGH, u] > -units[LOW, u] else layer.leak, 0.0
            total += pull * (under if pull > 0 else over)
            units[PULL, u] = pull = pull * slope
            if depth == member.start:
                total += pull * units[CENTRE, u]
            elif pull != 0:
                total += pull * networks.biases[u]
                _add(before, pull, networks.weights, layer.flipped + (u - layer.first) * layer.inputs)
    first = networks.layers[member.start]
    for k in range(count):
        cell = cells[sheet.moving[k]]
        cell.slope = 0.0
        for u in range(first.first, first.first + first.units):
            cell.slope += units[PULL, u] * sheet.forms[k, u]
    drop = descend(tape, cells, spare)
    if tape.moving > tape.free:
        other = substitute(tape, cells, unedited) + descend(tape, cells, spare)
        drop = other if drop < other < INF else drop
    return total + drop
