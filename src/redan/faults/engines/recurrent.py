"""An LSTM. Every bit of its output layer is searched; those of its gates are shortlisted by gradient."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.special import expit

from redan.core.arrays import Floats, Ints, Matrix
from redan.faults.engines.base import Changes, Effects, Pass, Stakes, Tensor, shared
from redan.faults.engines.sums import Cells
from redan.models.forms import Lstm

# For each class: the rows that a gradient is taken on, and the bits of a tensor that it shortlists.
_STEERING, _SHORTLIST = 24, 2
# The rows on which the shortlist is tried.
_SAMPLE = 96


class Recurrent:
    def __init__(self, form: Lstm, X: Matrix) -> None:
        self.form, self.X = form, X
        self.tensors = tuple(Tensor(name, getattr(form, name)) for name in ("inputs", "recurrent", "head"))

    def _states(self, values: Sequence[Floats], X: Matrix) -> Floats:
        if not all(np.isfinite(part).all() for part in values[:2]):
            return np.full((X.shape[0], len(self.form.head)), np.nan)
        return replace(self.form, inputs=values[0], recurrent=values[1]).states(X)

    def run(self, values: Sequence[Floats], near: Pass | None = None) -> Pass:
        cells = near.kept if near and all(shared(values, near)[:2]) else Cells(self._states(values, self.X))
        return Pass(values, cells.matrix @ values[2] + self.form.head_bias, cells)

    def scan(self, now: Pass, at: int, changes: Changes, stakes: Stakes) -> Effects:
        gap = now.margin - stakes.cut
        if at == 2:
            return now.kept.effects(changes.step, gap, stakes.worth, stakes.pull)
        effects, shortlist = Effects.none(changes), set()
        for sign in (1, -1):
            rows = np.argsort(-sign * stakes.pull)[:_STEERING]
            if len(rows := rows[sign * stakes.pull[rows] > 0]):
                drift = changes.step * self.gradients(now.values, rows, stakes.pull[rows])[at].reshape(-1, 1)
                effects.drift[:] += drift
                shortlist |= set(np.argsort(-np.nan_to_num(drift), axis=None)[:_SHORTLIST].tolist())
        counted = np.flatnonzero(stakes.worth)
        if not len(counted):
            return effects
        stride = max(1, len(counted) // _SAMPLE)
        rows, positions, totals = counted[::stride], sorted(shortlist), []
        for position in positions:
            values = [part.copy() for part in now.values]
            values[at].flat[position // changes.new.shape[1]] = changes.new.flat[position]
            margin = self._states(values, self.X[rows]) @ values[2] + self.form.head_bias
            totals.append(stride * (stakes.worth[rows] @ ((margin > stakes.cut[rows]) != (gap[rows] > 0))))
        if positions:
            # Only the best is put forward: the search checks each estimate on all rows before it believes it.
            best = int(stakes.damage(np.array(totals)).argmax())
            effects.turned.flat[positions[best]] = totals[best]
        return effects

    def gradients(self, values: Sequence[Floats], rows: Ints, pull: Floats) -> tuple[Floats, Floats]:
        """Of the sum of pull * margin, for the input and the recurrent weights."""
        inputs, recurrent, head = values
        hidden = cell = np.zeros((len(rows), len(head)))
        tape = []
        for x in self.form.sequences(self.X[rows]).transpose(1, 0, 2):
            enter, keep, fresh, show = np.hsplit(x @ inputs + hidden @ recurrent + self.form.bias, 4)
            enter, keep, fresh, show = expit(enter), expit(keep), np.tanh(fresh), expit(show)
            before, cell = cell, keep * cell + enter * fresh
            tape.append((x, hidden, before, enter, keep, fresh, show, np.tanh(cell)))
            hidden = show * tape[-1][-1]
        by_input, by_hidden = np.zeros_like(inputs), np.zeros_like(recurrent)
        outer, inner = pull[:, None] * head, np.zeros_like(cell)
        for x, hidden, before, enter, keep, fresh, show, squashed in reversed(tape):
            inner = inner + outer * show * (1 - squashed**2)
            gates = np.hstack(
                [
                    inner * fresh * enter * (1 - enter),
                    inner * before * keep * (1 - keep),
                    inner * enter * (1 - fresh**2),
                    outer * squashed * show * (1 - show),
                ]
            )
            by_input += x.T @ gates
            by_hidden += hidden.T @ gates
            outer, inner = gates @ recurrent.T, inner * keep
        return by_input, by_hidden

    def place(self, at: int, index: int) -> dict[str, int]:
        if at == 2:
            return {"input": index}
        source, gate = divmod(index, len(self.form.bias))
        return {"input": source, "gate": gate // len(self.form.head), "unit": gate % len(self.form.head)}
