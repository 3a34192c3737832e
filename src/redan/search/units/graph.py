"""Packing a network and the linear rules into one graph, and loading a row into it.

The inputs are the free columns, and the non-linear derived ones, which are taken to move freely within the
intervals that they can reach. Linear derived columns are folded into the first layer.
"""

from dataclasses import dataclass, replace

import numpy as np

from redan.core.arrays import Bools, Floats, Matrix, to_dense
from redan.models.forms import Dense, Layer, Linear
from redan.models.forms.activations import IDENTITY, RELU
from redan.models.forms.link import DOUBLE
from redan.rules.edits import broken
from redan.search.boxes.program import CompiledRules
from redan.search.boxes.reach import reachable_intervals
from redan.search.boxes.registers import Records
from redan.search.problem import Problem, common_unit
from redan.search.units.chains import find_chains
from redan.search.units.curves import PIECES, Formulas, Ramps
from redan.search.units.linear_rules import LinearRules
from redan.search.units.workspace import ENTRY, NODE, Graph, UnitWorkspace

# A linear formula or a constraint may be off by this share of its terms, for tolerance and rounding.
FORMULA_ERROR = 4e-12
# How far inside a strict inequality an evasion stays.
STRICTLY = 1e-7
_EXPONENTS = {"max": 0, "sum": 1, "l2": 2}


@dataclass(frozen=True)
class Row:
    """An unedited row."""

    cells: Floats
    # By how much each linear derived cell differs from its formula.
    residuals: Floats
    # The threat's constraints that it satisfies. Only those bind its edits.
    binding: Bools


def _layers_and_rates(form: Dense | Linear) -> tuple[tuple[Layer, ...], tuple[tuple[Floats, Floats], ...]]:
    if isinstance(form, Dense):
        return form.layers, form.error_rates
    total = Layer(np.ones((len(form.layer.bias), 1)), np.zeros(1))
    return (form.layer,), Dense((form.layer, total), form.precision).error_rates[:1]


def _unit_nodes(layers: tuple[Layer, ...], constant_noise: list[Floats], noise: list[Floats]) -> Records:
    """A NODE for each unit. It reads from the first to the last node that bears on it, by `noise`."""
    parts = []
    first = start = 0
    for layer, constant, matrix in zip(layers, constant_noise, noise, strict=True):
        nodes = np.zeros(len(layer.bias), NODE)
        nodes["kind"], nodes["leak"] = layer.kinds, layer.leak
        nodes["bias"], nodes["base_noise"] = layer.bias, constant
        read = matrix != 0
        skipped = (np.cumsum(read, axis=0) == 0).sum(axis=0)
        nodes["first"] = first + skipped
        end = (np.cumsum(read[::-1], axis=0) > 0).sum(axis=0)
        nodes["count"] = end - np.where(read.any(axis=0), skipped, 0)
        nodes["start"] = start + len(matrix) * np.arange(len(nodes)) + skipped
        parts.append(nodes)
        first += len(matrix)
        start += matrix.size
    return np.concatenate(parts, dtype=NODE)


class PackedGraph:
    """A problem's `graph` and `nodes`. `columns` gives the table's column for each input."""

    def __init__(self, problem: Problem, form: Dense | Linear) -> None:
        assert problem.lowered is not None
        self.threat = threat = problem.threat
        self.cuts = problem.lowered.link.cuts(problem.threshold)
        self.rules = rules = LinearRules(threat)
        layers, rates = _layers_and_rates(form)
        self.fill = np.full(form.width, np.nan) if problem.lowered.fill is None else problem.lowered.fill
        self.read = np.flatnonzero(layers[0].sizes.any(axis=1))
        self._reads, self._read_gross = rules.matrices(
            [rules.of_column(column) for column in self.read.tolist()]
        )
        free = threat.free
        sources = {
            column: [source for source in sorted(threat.with_inputs([column])) if free[source]]
            for column in sorted(rules.nonlinear.intersection(self.read.tolist()))
        }
        curves = {column: found[0] for column, found in sources.items() if len(found) == 1}
        self.loose = np.array([column for column in sources if column not in curves], np.int64)
        rules.add_tangents(threat, self.loose.tolist())
        self._sums, self._sum_gross = rules.matrices([constraint.form for constraint in rules.constraints])
        used = np.union1d(self._reads.indices, self._sums.indices).tolist()
        self.columns = np.union1d(
            np.intersect1d([*used, *curves.values()], np.flatnonzero(free)), self.loose
        ).astype(np.int64)
        self.free = free[self.columns]
        prices = np.append(threat.price[self.columns], threat.flat_price[self.columns])
        self.unit = common_unit(prices) if threat.combine == "sum" and self.free.all() else 0.0
        # The columns that the first layer reads as nodes: the inputs, and then the curves of formulas.
        self._moving = np.array([*self.columns, *curves], np.int64)

        self._weights = layers[0].weights[self.read]
        self._rates = rates[0][0][self.read] + (FORMULA_ERROR * np.abs(self._weights) if rules.derived else 0)
        self._bias, self._bias_noise, self._leak = layers[0].bias, rates[0][1], layers[0].leak
        if form.centre is not None:
            self._bias_noise = self._bias_noise + 2 * np.abs(form.centre[self.read]) @ self._rates
        weights = [self._reads[:, self._moving].T @ self._weights, *(layer.weights for layer in layers[1:])]
        noise = [self._read_gross[:, self._moving].T @ self._rates, *(rate for rate, _ in rates[1:])]
        units = _unit_nodes(layers, [constant for _, constant in rates], noise)
        others = [np.zeros(count, NODE) for count in (len(curves), len(rules.constraints))]
        self.nodes: Records = np.concatenate([self._input_nodes(), others[0], units, others[1]], dtype=NODE)
        self.nodes["source"] = -1
        flat_weights = np.concatenate([matrix.T.ravel() for matrix in weights]).astype(np.float64)
        flat_noise = np.concatenate([matrix.T.ravel() for matrix in noise]).astype(np.float64)
        self._loose_rules = CompiledRules(threat, self.loose) if len(self.loose) else None
        self.formulas = self._find_formulas(curves)
        usable = self.free & ~np.isin(np.arange(len(self.columns)), self.nodes["source"])
        self.chains = find_chains(self.nodes, usable, flat_weights, flat_noise, form.precision)
        self.ramps = self._find_ramps(flat_weights)
        curve_nodes = np.flatnonzero(self.nodes["source"] >= 0)
        self.nodes["table"][curve_nodes] = np.arange(len(curve_nodes))
        influence = np.concatenate([np.square(matrix).sum(axis=1) for matrix in weights])
        self.nodes["influence"][: len(influence)] = influence

        first_constraint = len(self._moving) + len(units)
        sums, gross = self._sums[:, self.columns], self._sum_gross[:, self.columns]
        counts = np.diff(sums.indptr)
        self.nodes["start"][first_constraint:] = sums.indptr[:-1]
        self.nodes["count"][first_constraint:] = counts
        dearness = self.nodes["price"][sums.indices] / (np.abs(sums.data) + 1e-200)
        order = np.lexsort((dearness, np.repeat(np.arange(len(counts)), counts)))
        self.entries = np.zeros(len(order), ENTRY)
        self.entries["input"], self.entries["coefficient"] = sums.indices[order], sums.data[order]
        self.entries["tolerance"] = FORMULA_ERROR * gross.data[order]
        self.graph = Graph(
            n_inputs=len(self.columns),
            outputs=first_constraint - len(layers[-1].bias),
            constraints=first_constraint,
            exponent=_EXPONENTS[threat.combine],
            rounding=8 * (len(self.nodes) + 16) * DOUBLE,
            weights=flat_weights,
            error_rates=flat_noise,
            curves=curve_nodes,
            n_pieces=max(PIECES if curves or self.chains else 0, self.ramps.pieces if self.ramps else 0),
        )

    def _find_formulas(self, curves: dict[int, int]) -> Formulas | None:
        """Make a curve of each of these derived columns, which follows from that free one."""
        if not curves:
            return None
        threat = self.threat
        # Without the other rules, which can only weaken a proof, each curve is a function of its input alone.
        unbounded = np.full(len(threat.names), np.inf)
        alone = replace(threat, constraints=(), low=-unbounded, high=unbounded)
        columns, source_columns = np.array(list(curves)), np.array(list(curves.values()))
        nodes = np.arange(len(self.columns), len(self._moving))
        self.nodes["source"][nodes] = sources = np.searchsorted(self.columns, source_columns)
        return Formulas(CompiledRules(alone, columns), nodes, columns, sources, source_columns)

    def _find_ramps(self, weights: Floats) -> Ramps | None:
        """Make a curve of each ReLU that reads one input, and move its weight out of `weights`."""
        nodes = self.nodes
        reads_one_input = (nodes["count"] == 1) & (nodes["first"] < len(self.columns))
        found = np.flatnonzero((nodes["kind"] == RELU) & reads_one_input)
        has_weight = weights[nodes["start"][found]] != 0
        found = found[has_weight & ~np.isin(nodes["first"][found], nodes["source"])]
        if not len(found):
            return None
        ramps = Ramps(found, nodes["first"][found], weights[nodes["start"][found]])
        weights[nodes["start"][found]] = 0
        nodes["source"][found], nodes["kind"][found] = nodes["first"][found], IDENTITY
        return ramps

    def _input_nodes(self) -> Records:
        nodes = np.zeros(len(self.columns), NODE)
        nodes["price"] = np.where(self.free, self.threat.price[self.columns], 0)
        nodes["flat_price"] = np.where(self.free, self.threat.flat_price[self.columns], 0)
        nodes["integer"] = (self.threat.integer | self.threat.binary)[self.columns] & self.free
        return nodes

    def rows(self, X: Matrix) -> list[Row]:
        """The rows of `X`, each with what the rules make of it."""
        cells = to_dense(X)
        residuals = np.zeros_like(cells)
        with np.errstate(invalid="ignore"):
            for column, formula in self.threat.derived:
                if column in self.rules.derived:
                    residuals[:, column] = np.abs(cells[:, column] - formula.evaluate(lambda j: cells[:, j]))
        return list(map(Row, cells, residuals, ~broken(self.threat, cells)))

    def load(self, row: Row, ws: UnitWorkspace) -> Floats | None:
        """Set the `nodes` for this row, and return the limits of the constraints' sums that a proof may use.

        None if a linear formula or an input of the network has no finite value there.
        """
        graph, width, nodes = self.graph, self.rules.width, ws.nodes
        nodes[:] = self.nodes
        if not np.isfinite(row.residuals).all():
            return None
        filled = np.where(np.isnan(row.cells), self.fill, row.cells)
        if not np.isfinite(filled[self.read]).all():
            return None
        self._load_inputs(row.cells[self.columns], filled[self.columns], nodes[: graph.n_inputs])
        fixed = np.concatenate([filled, row.cells, np.zeros(width), [1.0]])
        fixed[self._moving] = 0
        curves = nodes[graph.n_inputs : len(self._moving)]
        curves["bias"] = filled[self._moving[graph.n_inputs :]]
        if (np.isnan(row.cells) & self.threat.binary)[self.columns[curves["source"]]].any():
            return None
        first = nodes[len(self._moving) : len(self._moving) + len(self._bias)]
        first["bias"] = self._bias + (self._reads @ fixed) @ self._weights
        first["base_noise"] = self._bias_noise + (self._read_gross @ np.abs(fixed)) @ self._rates
        residuals = np.concatenate([np.zeros(2 * width), row.residuals, [0.0]])
        if row.residuals.any():
            first["base_noise"] += (self._read_gross @ residuals) @ np.abs(self._weights)
        if self.chains:
            self.chains.load(ws)
        if self.ramps:
            self.ramps.tabulate(ws, self._leak)
        if not self.rules.constraints:
            return np.empty((0, 2))
        constraints = nodes[graph.constraints :]
        with np.errstate(invalid="ignore"):
            constraints["bias"] = self._sums @ fixed
            constraints["base_noise"] = self._sum_gross @ (FORMULA_ERROR * np.abs(fixed) + residuals)
        return self._load_limits(row, constraints)

    def cover(self, row: Row, ws: UnitWorkspace, cap: float) -> None:
        """Describe the chains and the non-linear derived columns for all edits that cost at most `cap`."""
        if self.chains:
            self.chains.tabulate(ws, cap)
        if self.formulas:
            self.formulas.tabulate(ws, row.cells, self.fill, cap)
        if rules := self._loose_rules:
            intervals = reachable_intervals(rules, row.cells[None, rules.columns], cap)
            reached = intervals[0, rules.register[self.loose]]
            # A missing value with no fill leaves the range without end, and so without a proof.
            fill = self.fill[self.loose]
            low, high = np.where(np.isnan(fill), [[-np.inf], [np.inf]], fill)
            inputs = ws.nodes[: len(self.columns)]
            least, most, maybe_nan = reached["lo"], reached["hi"], reached["maybe_nan"]
            inputs["least"][~self.free] = np.where(maybe_nan, np.minimum(least, low), least)
            inputs["most"][~self.free] = np.where(maybe_nan, np.maximum(most, high), most)

    def _load_inputs(self, cells: Floats, filled: Floats, inputs: Records) -> None:
        threat, columns = self.threat, self.columns
        binary = threat.binary[columns] & self.free
        unset = np.isnan(cells) & binary
        # Filling a missing 0/1 cell is one unit, up to 1 or down to 0. Other such cells cannot be edited.
        start = np.where(unset, 0.5, cells)
        least = np.maximum(
            threat.low[columns], np.where(threat.decrease[columns], np.where(binary, 0, -np.inf), start)
        )
        most = np.minimum(
            threat.high[columns], np.where(threat.increase[columns], np.where(binary, 1, np.inf), start)
        )
        editable = np.isfinite(start) & self.free
        inputs["least"], inputs["most"] = np.where(editable, least, np.inf), np.where(editable, most, -np.inf)
        inputs["old"] = np.where(np.isfinite(filled), filled, 0)
        template = self.nodes[: len(inputs)]
        inputs["price"] = np.where(unset, 0, template["price"])
        inputs["flat_price"] = template["flat_price"] + np.where(unset, template["price"], 0)

    def _load_limits(self, row: Row, nodes: Records) -> Floats:
        threat = self.threat
        limits = np.array([(constraint.least, constraint.most) for constraint in self.rules.constraints])
        # A constraint on a cell that is not finite is left out, which can only weaken a proof.
        unusable = np.concatenate([np.tile(~np.isfinite(row.cells), 2), np.zeros(len(row.cells) + 1)])
        binds = self._sum_gross @ unusable == 0
        proves = binds.copy()
        nodes["first"] = -1
        for k, constraint in enumerate(self.rules.constraints):
            column, cell = constraint.column, row.cells[constraint.column]
            if constraint.source < 0 and column < 0:
                # The place of a tangent.
                binds[k] = False
            elif constraint.source < 0:
                # A cell that starts outside its bounds may stay there, and the attack keeps it there.
                if not constraint.least <= cell <= constraint.most:
                    proves[k], limits[k] = False, cell
            elif not row.binding[constraint.source]:
                binds[k] = False
            elif column >= 0:
                falls = (
                    column in self.rules.derived or column in self.rules.nonlinear or threat.decrease[column]
                )
                proves[k] = cell > 0 and (not falls or (threat.free[column] and threat.low[column] > 0))
                binds[k] &= cell > 0 or (cell == 0 and column in self.columns)
                nodes["first"][k] = np.searchsorted(self.columns, column) if cell == 0 and binds[k] else -1
        limits[~binds] = -np.inf, np.inf
        nodes["least"], nodes["most"] = limits.T
        nodes["most"] -= [STRICTLY * constraint.strict for constraint in self.rules.constraints]
        nodes["bias"][~binds] = nodes["base_noise"][~binds] = 0
        limits[~proves] = -np.inf, np.inf
        return limits
