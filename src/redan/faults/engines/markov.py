"""A pair of hidden Markov models.

A flip multiplies one probability by some r, and renormalising multiplies its whole row by some c. Bounds
from one forward and backward pass settle most pairs of row and flip. The rest run side by side in lanes, and
all emission flips with the same c share a lane: a row has each symbol once, so r enters linearly.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from redan.core import jit
from redan.core.arrays import Floats, Ints, Matrix
from redan.faults.engines.base import Changes, Effects, Pass, Stakes, Tensor, shared
from redan.models.forms import Chain, Hmm
from redan.models.forms.hmm import FLOOR

LANES = 16
CLASSES = ("malicious", "benign")


def probabilities(values: Floats) -> Floats:
    """Stored values as the model uses them: none below the floor, and each row adding up to 1."""
    floored = np.maximum(values, FLOOR)
    return floored / floored.sum(axis=1, keepdims=True)


class Markov:
    def __init__(self, form: Hmm, X: Matrix, column: str) -> None:
        self.form, self.sequences, self.column = form, form.sequences(X), column
        self.chains = (form.malicious, form.benign)
        self.tensors = tuple(
            Tensor(f"{name}.{role}", getattr(chain, role), role)
            for name, chain in zip(CLASSES, self.chains, strict=True)
            for role in ("transitions", "emissions")
        )

    def run(self, values: Sequence[Floats], near: Pass | None = None) -> Pass:
        """It keeps each row's log-likelihood under each model."""
        same, kept = shared(values, near), []
        for side, chain in enumerate(self.chains):
            own = values[2 * side : 2 * side + 2]
            if near and same[2 * side] and same[2 * side + 1]:
                kept.append(near.kept[side])
            elif np.isfinite(matrices := np.hstack([probabilities(part) for part in own])).all():
                changed = Chain(chain.start, *np.hsplit(matrices, [len(matrices)]))
                kept.append(changed.log_likelihood(self.sequences))
            else:
                kept.append(np.full(self.sequences.shape[0], np.nan))
        return Pass(values, kept[0] - kept[1], kept)

    def arrays(self, now: Pass, side: int) -> tuple[Any, ...]:
        """The sequences and one model, as the kernels take them. Emissions are symbols by states."""
        moves, emitted = (probabilities(part) for part in now.values[2 * side : 2 * side + 2])
        places = self.sequences.indptr.astype(np.int64), self.sequences.indices.astype(np.int64)
        return *places, tuple(self.chains[side].start.tolist()), (1.0,) * len(moves), moves, emitted.T.copy()

    def scan(self, now: Pass, at: int, changes: Changes, stakes: Stakes) -> Effects:
        side, emissions = divmod(at, 2)
        old = np.maximum(now.values[at], FLOOR)[:, :, None]
        new = np.where(changes.step == 0, old.reshape(-1, 1), np.maximum(changes.new, FLOOR))
        new = new.reshape(*old.shape[:2], -1)
        # The others are added from both ends, since taking a huge value off the total would leave nothing.
        edge = np.zeros((len(old), 1, 1))
        others = np.hstack([edge, old[:, :-1].cumsum(axis=1)])
        others += np.hstack([old[:, :0:-1].cumsum(axis=1)[:, ::-1], edge])
        log_c, r = np.log((others + old) / (others + new)), new / old
        # The change of log-likelihood at which a row's verdict turns, and whether that is a rise.
        gap = now.margin - stakes.cut
        rows = (gap if side else -gap, (gap > 0) == bool(side), stakes.worth)
        turned, model = np.zeros(r.shape, np.int64), self.arrays(now, side)
        if emissions:
            # Factors that differ only through the floor, by less than a billionth, are one group.
            found = [np.unique(own.round(9), return_inverse=True) for own in log_c]
            counts, group = np.array([len(own) for own, _ in found]), np.array([own for _, own in found])
            levels = np.array([np.pad(own, (0, counts.max() - len(own))) for own, _ in found])
            common = np.zeros(levels.shape, np.int64)
            _emissions(model, rows, (levels, counts, group, r, np.log(r)), common, turned)
            turned += common[np.arange(len(r))[:, None, None], group]
        else:
            _transitions(model, rows, log_c, np.log(r), turned)
        return Effects(turned.reshape(changes.step.shape), np.zeros(changes.step.shape))

    def place(self, at: int, index: int) -> dict[str, int]:
        state, target = divmod(index, self.tensors[at].values.shape[1])
        if at % 2 == 0:
            return {"state": state, "to": target}
        column = int(self.form.columns[target])
        return {"state": state} | ({self.column: column} if column >= 0 else {})


@jit.kernel
def posterior(symbols: Ints, start: Any, moves: Floats, emitted: Floats) -> tuple[Floats, Floats, Floats]:
    """Emissions rescaled to make the sequence's likelihood 1; each step's states; the expected moves."""
    steps, states = len(symbols), len(start)
    scaled, alpha = np.empty((steps, states)), np.empty((steps, states))
    for t in range(steps):
        total = 0.0
        for j in range(states):
            prior = start[j] if t == 0 else 0.0
            for i in range(states if t else 0):
                prior += alpha[t - 1, i] * moves[i, j]
            alpha[t, j] = prior * emitted[symbols[t], j]
            total += alpha[t, j]
        for j in range(states):
            alpha[t, j] /= total
            scaled[t, j] = emitted[symbols[t], j] / total
    beta, ahead, taken = np.ones(states), np.empty(states), np.zeros((states, states))
    for t in range(steps - 2, -1, -1):
        for j in range(states):
            ahead[j] = beta[j] * scaled[t + 1, j]
        for i in range(states):
            total = 0.0
            for j in range(states):
                total += moves[i, j] * ahead[j]
                taken[i, j] += alpha[t, i] * moves[i, j] * ahead[j]
            beta[i] = total
            alpha[t, i] *= total
    return scaled, alpha, taken


@jit.kernel(fastmath={"contract"})
def sweep(first: Any, moves: Floats, scaled: Floats, state: int, own: Floats, seen: Floats) -> Floats:
    """The forward pass in every lane, each with its `own` moves out of `state`, and then a factor for it.

    It returns each lane's likelihood. `seen` gets, for each step, what arrives at `state` before emitting.
    `first` is a tuple, so that the number of states is a constant and the sums over them are unrolled.
    """
    states = len(first)
    now, after, held = np.empty((states, LANES)), np.empty((states, LANES)), np.empty(LANES)
    for j in range(states):
        for lane in range(LANES):
            after[j, lane] = first[j]
    for t in range(len(scaled)):
        for j in range(states):
            for lane in range(LANES):
                now[j, lane] = after[j, lane] * scaled[t, j]
        for lane in range(LANES):
            seen[t, lane] = after[state, lane]
        for lane in range(LANES):
            held[lane] = now[state, lane] * own[states, lane]
            now[state, lane] = 0.0
        for j in range(states):
            for lane in range(LANES):
                total = held[lane] * own[j, lane]
                for i in range(states):
                    total += now[i, lane] * moves[i, j]
                after[j, lane] = total
    for j in range(states):
        for lane in range(LANES):
            held[lane] += now[j, lane]
    return held


@jit.kernel
def _transitions(model: Any, rows: Any, log_c: Floats, log_r: Floats, turned: Ints) -> None:
    starts, symbols, start, _, moves, emitted = model
    bars, rises, worth = rows
    states, bits = len(start), log_c.shape[2]
    own, seen = np.ones((states + 1, LANES)), np.empty((len(emitted), LANES))
    waiting = np.empty(states * bits, np.int64)
    for row in range(len(worth)):
        steps, bar = starts[row + 1] - starts[row], bars[row]
        if worth[row] == 0 or steps < 2:
            continue
        scaled, _gamma, taken = posterior(symbols[starts[row] : starts[row + 1]], start, moves, emitted)
        for state in range(states):
            count, leaving = 0, taken[state].sum()
            for to in range(states):
                for bit in range(bits):
                    c, r = log_c[state, to, bit], log_r[state, to, bit]
                    # Up, no path gains more than the largest factor at each step. Down, Jensen's inequality.
                    far = (steps - 1) * max(c, c + r) if rises[row] else leaving * c + taken[state, to] * r
                    if r != 0 and (far >= bar if rises[row] else far <= bar):
                        waiting[count] = to * bits + bit
                        count += 1
            for first in range(0, count, LANES):
                for lane in range(min(LANES, count - first)):
                    to, bit = divmod(waiting[first + lane], bits)
                    factor = np.exp(log_c[state, to, bit])
                    for j in range(states):
                        own[j, lane] = moves[state, j] * factor
                    own[to, lane] *= np.exp(log_r[state, to, bit])
                ratio = sweep(start, moves, scaled, state, own, seen)
                for lane in range(min(LANES, count - first)):
                    to, bit = divmod(waiting[first + lane], bits)
                    turned[state, to, bit] += worth[row] * ((np.log(ratio[lane]) > bar) == rises[row])


@jit.kernel
def _emissions(model: Any, rows: Any, flips: Any, common: Ints, turned: Ints) -> None:
    """`common` is each group's effect as if no row had the flipped symbol, and `turned` corrects that."""
    starts, symbols, start, ones, moves, emitted = model
    bars, rises, worth = rows
    levels, counts, group, r, log_r = flips
    states, bits, back = len(start), r.shape[2], moves.T.copy()
    own, seen = np.ones((2, states + 1, LANES)), np.empty((2, len(emitted), LANES))
    slot, waiting = np.empty(levels.shape[1], np.int64), np.empty(levels.shape[1], np.int64)
    for row in range(len(worth)):
        sequence, bar, rise = symbols[starts[row] : starts[row + 1]], bars[row], rises[row]
        steps = len(sequence)
        if worth[row] == 0 or steps == 0:
            continue
        scaled, gamma, _ = posterior(sequence, start, moves, emitted)
        mirrored, level = scaled[::-1].copy(), np.exp(bar)
        for state in range(states):
            count, visits = 0, gamma[:, state].sum()
            for g in range(counts[state]):
                slot[g] = -1
                if steps * levels[state, g] >= bar if rise else visits * levels[state, g] <= bar:
                    slot[g], waiting[count] = count, g
                    count += 1
            for t in range(steps):
                for bit in range(bits):
                    g = group[state, sequence[t], bit]
                    if slot[g] >= 0:
                        continue
                    if rise:
                        gain = gamma[t, state] * (r[state, sequence[t], bit] - 1)
                        short = bar - steps * max(levels[state, g], 0.0)
                        doubt = gain >= short and np.log1p(gain) >= short
                    else:
                        doubt = (
                            visits * levels[state, g] + gamma[t, state] * log_r[state, sequence[t], bit]
                            <= bar
                        )
                    if doubt:
                        slot[g], waiting[count] = count, g
                        count += 1
            for first in range(0, count, LANES):
                used = min(LANES, count - first)
                for lane in range(LANES):
                    factor = np.exp(levels[state, waiting[first + lane]]) if lane < used else 1.0
                    own[0, states, lane] = own[1, states, lane] = factor
                    for j in range(states):
                        own[0, j, lane], own[1, j, lane] = moves[state, j], back[state, j]
                ratio = sweep(start, moves, scaled, state, own[0], seen[0])
                # The backward pass is a forward pass over the mirrored sequence, with the moves reversed.
                sweep(ones, back, mirrored, state, own[1], seen[1])
                for lane in range(used):
                    common[state, waiting[first + lane]] += worth[row] * ((ratio[lane] > level) == rise)
                for t in range(steps):
                    for bit in range(bits):
                        lane = slot[group[state, sequence[t], bit]] - first
                        if 0 <= lane < used:
                            emits = scaled[t, state] * own[0, states, lane]
                            through = seen[0, t, lane] * emits * seen[1, steps - 1 - t, lane]
                            exact = ratio[lane] + (r[state, sequence[t], bit] - 1) * through
                            change = int((exact > level) == rise) - int((ratio[lane] > level) == rise)
                            turned[state, sequence[t], bit] += worth[row] * change
