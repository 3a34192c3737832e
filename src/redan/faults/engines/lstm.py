"""Bit faults in an LSTM: every bit of its output layer is tried, and its gates' are picked by gradient."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.special import expit

from redan.core.arrays import Floats, Ints, Matrix
from redan.faults.engines.base import Changes, Effects, ForwardPass, Objective, Tensor, unchanged_tensors
from redan.faults.engines.linear import InputMatrix
from redan.models.forms import Lstm

# For each class: the rows that a gradient is taken on, and the bits of a tensor that it shortlists.
_GRADIENT_ROWS = 24
_SHORTLIST = 2
# The rows on which the shortlist is tried.
_TRIAL_ROWS = 96
# The id of the output layer's tensor.
_HEAD = 2


class LstmEngine:
    def __init__(self, form: Lstm, X: Matrix) -> None:
        self.form, self.X = form, X
        self.tensors = tuple(Tensor(name, getattr(form, name)) for name in ("inputs", "recurrent", "head"))

    def _final_states(self, values: Sequence[Floats], X: Matrix) -> Floats:
        if not all(np.isfinite(part).all() for part in values[:_HEAD]):
            return np.full((X.shape[0], len(self.form.head)), np.nan)
        return replace(self.form, inputs=values[0], recurrent=values[1]).states(X)

    def run(self, values: Sequence[Floats], previous: ForwardPass | None = None) -> ForwardPass:
        if previous and all(unchanged_tensors(values, previous)[:_HEAD]):
            cells = previous.cache
        else:
            cells = InputMatrix(self._final_states(values, self.X))
        return ForwardPass(values, cells.matrix @ values[_HEAD] + self.form.head_bias, cells)

    def scan(self, forward: ForwardPass, tensor_id: int, changes: Changes, objective: Objective) -> Effects:
        gap = forward.margin - objective.cutoff
        if tensor_id == _HEAD:
            return forward.cache.effects(changes.step, gap, objective.payoff, objective.grad)
        effects = Effects.none(changes)
        shortlist: set[int] = set()
        for sign in (1, -1):
            rows = np.argsort(-sign * objective.grad)[:_GRADIENT_ROWS]
            if len(rows := rows[sign * objective.grad[rows] > 0]):
                gradient = self.gradients(forward.values, rows, objective.grad[rows])[tensor_id]
                soft_gain = changes.step * gradient.reshape(-1, 1)
                effects.soft_gain[:] += soft_gain
                shortlist.update(np.argsort(-np.nan_to_num(soft_gain), axis=None)[:_SHORTLIST].tolist())
        counted = np.flatnonzero(objective.payoff)
        if not (len(counted) and shortlist):
            return effects
        stride = max(1, len(counted) // _TRIAL_ROWS)
        rows = counted[::stride]
        totals = {}
        for position in sorted(shortlist):
            values = [array.copy() for array in forward.values]
            values[tensor_id].flat[position // changes.new.shape[1]] = changes.new.flat[position]
            margin = self._final_states(values, self.X[rows]) @ values[_HEAD] + self.form.head_bias
            crosses = (margin > objective.cutoff[rows]) != (gap[rows] > 0)
            totals[position] = stride * (objective.payoff[rows] @ crosses)
        # Only the best is put forward: the search checks each estimate on all rows before it believes it.
        best = max(totals, key=lambda position: int(objective.damage(totals[position])))
        effects.totals.flat[best] = totals[best]
        return effects

    def gradients(self, values: Sequence[Floats], rows: Ints, grad: Floats) -> tuple[Floats, Floats]:
        """Backpropagation through time: of grad @ margins, for the input and the recurrent weights."""
        inputs, recurrent, head = values
        h = c = np.zeros((len(rows), len(head)))
        steps = []
        for x in self.form.sequences(self.X[rows]).transpose(1, 0, 2):
            # The input, forget, cell and output gates. `h` is the hidden state, and `c` the cell state.
            i, f, g, o = np.hsplit(x @ inputs + h @ recurrent + self.form.bias, 4)
            i, f, g, o = expit(i), expit(f), np.tanh(g), expit(o)
            c_before, c = c, f * c + i * g
            tanh_c = np.tanh(c)
            steps.append((x, h, c_before, i, f, g, o, tanh_c))
            h = o * tanh_c
        d_inputs, d_recurrent = np.zeros_like(inputs), np.zeros_like(recurrent)
        d_h, d_c = grad[:, None] * head, np.zeros_like(c)
        for x, h_before, c_before, i, f, g, o, tanh_c in reversed(steps):
            d_c = d_c + d_h * o * (1 - tanh_c**2)
            d_i, d_f = d_c * g * i * (1 - i), d_c * c_before * f * (1 - f)
            d_g, d_o = d_c * i * (1 - g**2), d_h * tanh_c * o * (1 - o)
            d_gates = np.hstack([d_i, d_f, d_g, d_o])
            d_inputs += x.T @ d_gates
            d_recurrent += h_before.T @ d_gates
            d_h, d_c = d_gates @ recurrent.T, d_c * f
        return d_inputs, d_recurrent

    def place(self, tensor_id: int, index: int) -> dict[str, int]:
        if tensor_id == _HEAD:
            return {"input": index}
        source, gate = divmod(index, len(self.form.bias))
        return {"input": source, "gate": gate // len(self.form.head), "unit": gate % len(self.form.head)}
