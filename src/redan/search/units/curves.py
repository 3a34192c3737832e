"""Functions of a single input in front of a network, as piecewise-linear tables.

The input step minimises over such *curves* exactly, which is far tighter than relaxing them. They are the
first layer's ReLUs that read one input; chains of units that do, such as log1p or an embedding; and the
derived columns that follow from one free column. The last two are enclosed by interval arithmetic on a fine
grid, and each piece's `error` covers every cell within it.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import numpy as np

from redan.core.arrays import Floats, Ints
from redan.search.boxes.intervals import load_row, propagate_forward, reset_derived
from redan.search.boxes.program import CompiledRules, FormulaProgram
from redan.search.boxes.registers import INF, INTERVAL, Records, copy_intervals, kernel, set_interval
from redan.search.units.workspace import UnitWorkspace

# The least and the most of each curve, in each cell of its input.
Ranges: TypeAlias = tuple[Floats, Floats]
# A table's pieces, and the cells on each side of the old value, which narrow towards it.
PIECES = 24
_CELLS = 320
_GRID = np.linspace(-1, 1, 2 * _CELLS + 1) ** 3
# Stands for the end of a range that has none, and for the error of a piece that has no bound.
_VAST = 1e35
# Covers the rounding of a piece, here and in the input step.
_ERROR = 1e-12


class Ramps:
    """The ReLUs at the positions `nodes`, which read the inputs `sources` with these `weights`."""

    def __init__(self, nodes: Ints, sources: Ints, weights: Floats) -> None:
        self.nodes, self.sources, self.weights = nodes, sources, weights
        # Each ramp's place among those of its input, and the most pieces that an input has.
        self._rank = np.array(
            [np.count_nonzero(sources[:k] == source) for k, source in enumerate(sources)], np.int64
        )
        self.pieces = int(self._rank.max(initial=0)) + 2

    def tabulate(self, ws: UnitWorkspace, leak: float) -> None:
        """Turn the units, whose biases are set, into curves."""
        nodes, lines, size = ws.nodes, ws.lines, self.pieces
        bias = nodes["bias"][self.nodes]
        kinks = -bias / self.weights
        knots = np.full((len(lines), size + 1), INF)
        knots[:, 0] = -INF
        knots[self.sources, self._rank + 1] = kinks
        knots = np.sort(knots[self.sources], axis=1)
        lines["low"][self.sources, :size], lines["high"][self.sources, :size] = knots[:, :-1], knots[:, 1:]
        nodes["count"][self.sources] = np.bincount(self.sources)[self.sources] + 1
        slopes = np.where((knots[:, :-1] >= kinks[:, None]) == (self.weights > 0)[:, None], 1.0, leak)
        unedited = self.weights * nodes["old"][self.sources] + bias
        nodes["bias"][self.nodes] = value = np.maximum(unedited, leak * unedited)
        tables = nodes["table"][self.nodes]
        ws.pieces["rate"][tables, :size] = slopes * self.weights[:, None]
        ws.pieces["offset"][tables, :size] = slopes * unedited[:, None] - value[:, None]


class Tables:
    """The curves at the positions `nodes`, whose inputs are `sources`."""

    def __init__(self, nodes: Ints, sources: Ints) -> None:
        self.nodes = nodes
        self.sources, self._source_of = np.unique(sources, return_inverse=True)

    def fit_pieces(self, ws: UnitWorkspace, cap: float, enclose: Callable[[Floats, Floats], Ranges]) -> None:
        """Set the pieces for edits that cost at most `cap`. `enclose` bounds the curves in each cell."""
        inputs = ws.nodes[self.sources]
        old, whole = inputs["old"][:, None], inputs["integer"][:, None]
        with np.errstate(divide="ignore"):
            radius = np.minimum(cap * (1 + 1e-9) / inputs["price"], _VAST)
        down = np.clip(inputs["old"] - inputs["least"], 0, radius)[:, None]
        up = np.clip(inputs["most"] - inputs["old"], 0, radius)[:, None]
        grid = old + _GRID * np.where(_GRID < 0, down, up) * (1 + 1e-9)
        grid[:, 0], grid[:, -1] = np.nextafter(grid[:, 0], -INF), np.nextafter(grid[:, -1], INF)
        # Just outside its column's bounds, a formula may have no value.
        grid = np.clip(
            grid, np.minimum(inputs["least"][:, None], old), np.maximum(inputs["most"][:, None], old)
        )
        # A cell of whole numbers holds those from its start up to, but not including, its end.
        starts = np.where(whole, np.ceil(grid[:, :-1]), grid[:, :-1])
        ends = np.where(whole, np.ceil(grid[:, 1:]) - 1, grid[:, 1:])
        ends[:, -1] = np.where(inputs["integer"], np.floor(grid[:, -1]), grid[:, -1])
        # After the cells comes the old value by itself.
        low, high = enclose(np.hstack([starts, old]), np.hstack([np.maximum(starts, ends), old]))
        low, high = np.clip(low, -_VAST, _VAST), np.clip(high, -_VAST, _VAST)
        self._cover_unedited(ws, low[:, -1], high[:, -1])
        low, high = low[:, :-1], high[:, :-1]
        # On each side, the pieces share out the cells and the curves' rise, so a jump gets its own.
        rise = np.zeros(starts.shape)
        np.add.at(rise, self._source_of, np.abs(np.diff(high, axis=1, prepend=low[:, :1])))
        rise = rise.reshape(len(rise), 2, _CELLS)
        length = rise / (rise.sum(axis=2, keepdims=True) + 1e-300) + 1 / _CELLS
        middles = (np.cumsum(length, axis=2) - length / 2) / length.sum(axis=2, keepdims=True)
        pieces = (middles * (PIECES // 2)).astype(np.int64)
        pieces[:, 1] += PIECES // 2
        pieces = pieces.reshape(starts.shape)
        for curve, (node, k) in enumerate(zip(self.nodes, self._source_of, strict=True)):
            source, table = self.sources[k], ws.nodes[node]["table"]
            ws.nodes["count"][source] = _fit(
                ws.lines[source],
                ws.pieces[table],
                pieces[k],
                starts[k],
                ends[k],
                old[k, 0],
                low[curve] - ws.nodes[node]["bias"],
                high[curve] - ws.nodes[node]["bias"],
            )

    def _cover_unedited(self, ws: UnitWorkspace, low: Floats, high: Floats) -> None:
        """A library rounds unedited curves too. That is noise, unless a piece has the old value for free."""
        inputs, bias = ws.nodes[self.sources[self._source_of]], ws.nodes["bias"][self.nodes]
        old = inputs["old"]
        in_pieces = (inputs["least"] <= old) & (old <= inputs["most"]) & (inputs["flat_price"] == 0)
        in_pieces &= ~inputs["integer"] | (old % 1 == 0)
        ws.nodes["base_noise"][self.nodes] = np.where(in_pieces, 0, np.maximum(high - bias, bias - low))


class Formulas(Tables):
    """The derived `columns` at the positions `nodes`, whose inputs are `sources`, or `source_columns`."""

    def __init__(
        self, rules: CompiledRules, nodes: Ints, columns: Ints, sources: Ints, source_columns: Ints
    ) -> None:
        super().__init__(nodes, sources)
        self.rules, self.columns = rules, columns
        self._registers = rules.register[source_columns[np.unique(sources, return_index=True)[1]]]

    def tabulate(self, ws: UnitWorkspace, cells: Floats, fill: Floats, cap: float) -> None:
        """Set the pieces for the edits of the row `cells` that cost at most `cap`."""
        self.fit_pieces(ws, cap, partial(self._ranges, cells[self.rules.columns], fill[self.columns]))

    def _ranges(self, row: Floats, fill: Floats, starts: Floats, ends: Floats) -> Ranges:
        rules = self.rules
        boxes = np.zeros((starts.shape[1], rules.program.n_moving), INTERVAL)
        _enclose(rules.program, rules.new_registers(), row, self._registers, starts, ends, boxes)
        boxes = boxes[:, rules.register[self.columns]].T
        low, high = boxes["lo"], boxes["hi"]
        if boxes["maybe_nan"].any():
            filler = np.where(np.isnan(fill), _VAST, fill)[:, None]
            low = np.where(boxes["maybe_nan"], np.minimum(low, filler), low)
            high = np.where(boxes["maybe_nan"], np.maximum(high, filler), high)
        return low, high


@kernel
def _fit(
    lines: Records,
    pieces: Records,
    piece_of: Ints,
    starts: Floats,
    ends: Floats,
    old: float,
    low: Floats,
    high: Floats,
) -> int:
    """Give each piece the chord through its cells, and an error that covers [low, high] in each of them.

    Returns the number of pieces. Those with no cell are left out, unless all are.
    """
    cell = k = 0
    for piece in range(PIECES):
        first = last = -1
        while cell < len(starts) and piece_of[cell] == piece:
            if starts[cell] <= ends[cell]:
                first, last = cell if first < 0 else first, cell
            cell += 1
        lines[k].low, lines[k].high = (starts[first], ends[last]) if first >= 0 else (INF, -INF)
        run = starts[last] + ends[last] - starts[first] - ends[first]
        rate = (low[last] + high[last] - low[first] - high[first]) / run if run > 0 else 0.0
        least, most, size = INF, -INF, 0.0
        for i in range(first, last + 1):
            if starts[i] <= ends[i]:
                at_start, at_end = rate * (starts[i] - old), rate * (ends[i] - old)
                least, most = (
                    min(least, low[i] - max(at_start, at_end)),
                    max(most, high[i] - min(at_start, at_end)),
                )
                size = max(size, abs(at_start) + abs(at_end) + abs(low[i]) + abs(high[i]))
        pieces[k].rate = rate
        pieces[k].offset, pieces[k].error = (
            ((least + most) / 2, (most - least) / 2 + _ERROR * size) if least <= most else (0.0, 0.0)
        )
        k += first >= 0
    return max(k, 1)


@kernel
def _enclose(
    program: FormulaProgram,
    registers: Records,
    row: Floats,
    moved: Ints,
    starts: Floats,
    ends: Floats,
    boxes: Records,
) -> None:
    """Set `boxes[k]` to the columns' intervals while each of the registers `moved` is in its cell k."""
    load_row(program, registers, row)
    for k in range(len(boxes)):
        for i in range(len(moved)):
            if abs(row[moved[i]]) < INF:
                set_interval(registers[moved[i]], starts[i, k], ends[i, k], False)
        reset_derived(program, registers)
        propagate_forward(program, registers, np.nan)
        copy_intervals(registers, boxes[k], program.n_moving)
