"""Bit faults in a pair of hidden Markov models, by the forward-backward algorithm.

A flip multiplies one probability by some r, and renormalising multiplies its whole row by some c. Bounds
from one forward-backward pass show that most flips cannot change a sequence's verdict. The rest get a
forward pass each, LANES at a time. Emission flips with the same c share a lane: a sequence has each symbol
at most once, so its likelihood is linear in r.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from redan.core import jit
from redan.core.arrays import Bools, Floats, Ints, Matrix
from redan.faults.engines.base import Changes, Effects, ForwardPass, Objective, Tensor, unchanged_tensors
from redan.models.forms import Chain, Hmm
from redan.models.forms.hmm import FLOOR

# Forward passes that run side by side in vector instructions.
LANES = 16
CLASSES = ("malicious", "benign")
# Sequences' starts and symbols; initial probabilities; a 1 for each state; transitions; symbols by states.
PackedHmm = tuple[Ints, Ints, tuple[float, ...], tuple[float, ...], Floats, Floats]
# For each row: the change of log-likelihood that changes its verdict, whether that is a rise, and its payoff.
_Rows = tuple[Floats, Bools, Ints]


def probabilities(values: Floats) -> Floats:
    """Stored values as the model uses them: none below the floor, and each row adding up to 1."""
    floored = np.maximum(values, FLOOR)
    return floored / floored.sum(axis=1, keepdims=True)


class HmmEngine:
    """The margin is the log-likelihood under the malicious model (side 0) less that under the benign one."""

    def __init__(self, form: Hmm, X: Matrix, column: str) -> None:
        self.form, self.sequences, self.column = form, form.sequences(X), column
        self.chains = (form.malicious, form.benign)
        self.tensors = tuple(
            Tensor(f"{name}.{role}", getattr(chain, role), role)
            for name, chain in zip(CLASSES, self.chains, strict=True)
            for role in ("transitions", "emissions")
        )

    def run(self, values: Sequence[Floats], previous: ForwardPass | None = None) -> ForwardPass:
        """The cache holds each row's log-likelihood under each model."""
        same = unchanged_tensors(values, previous)
        cache = []
        for side, chain in enumerate(self.chains):
            stored = values[2 * side : 2 * side + 2]
            if previous and same[2 * side] and same[2 * side + 1]:
                cache.append(previous.cache[side])
            elif np.isfinite(matrices := np.hstack([probabilities(part) for part in stored])).all():
                changed = Chain(chain.start, *np.hsplit(matrices, [len(matrices)]))
                cache.append(changed.log_likelihood(self.sequences))
            else:
                cache.append(np.full(self.sequences.shape[0], np.nan))
        return ForwardPass(values, cache[0] - cache[1], cache)

    def packed(self, forward: ForwardPass, side: int) -> PackedHmm:
        transitions, emissions = (probabilities(part) for part in forward.values[2 * side : 2 * side + 2])
        starts, symbols = self.sequences.indptr.astype(np.int64), self.sequences.indices.astype(np.int64)
        start = tuple(self.chains[side].start.tolist())
        return starts, symbols, start, (1.0,) * len(start), transitions, emissions.T.copy()

    def scan(self, forward: ForwardPass, tensor_id: int, changes: Changes, objective: Objective) -> Effects:
        side, is_emission = divmod(tensor_id, 2)
        old = np.maximum(forward.values[tensor_id], FLOOR)[:, :, None]
        new = np.where(changes.step == 0, old.reshape(-1, 1), np.maximum(changes.new, FLOOR))
        new = new.reshape(*old.shape[:2], -1)
        # The others are added from both ends, since taking a huge value off the total would leave nothing.
        edge = np.zeros((len(old), 1, 1))
        others = np.hstack([edge, old[:, :-1].cumsum(axis=1)])
        others += np.hstack([old[:, :0:-1].cumsum(axis=1)[:, ::-1], edge])
        log_c = np.log((others + old) / (others + new))
        r = new / old
        gap = forward.margin - objective.cutoff
        rows = (gap if side else -gap, (gap > 0) == bool(side), objective.payoff)
        totals = np.zeros(r.shape, np.int64)
        model = self.packed(forward, side)
        if is_emission:
            # Factors that differ only through the floor, by less than a billionth, are one group.
            found = [np.unique(row.round(9), return_inverse=True) for row in log_c]
            counts = np.array([len(distinct) for distinct, _ in found])
            group = np.array([inverse for _, inverse in found])
            log_cs = np.array([np.pad(distinct, (0, counts.max() - len(distinct))) for distinct, _ in found])
            common = np.zeros(log_cs.shape, np.int64)
            _scan_emissions(model, rows, (log_cs, counts, group, r, np.log(r)), common, totals)
            totals += common[np.arange(len(r))[:, None, None], group]
        else:
            _scan_transitions(model, rows, log_c, np.log(r), totals)
        return Effects(totals.reshape(changes.step.shape), np.zeros(changes.step.shape))

    def place(self, tensor_id: int, index: int) -> dict[str, int]:
        state, target = divmod(index, self.tensors[tensor_id].values.shape[1])
        if tensor_id % 2 == 0:
            return {"state": state, "to": target}
        column = int(self.form.columns[target])
        return {"state": state} | ({self.column: column} if column >= 0 else {})


@jit.kernel
def forward_backward(
    symbols: Ints, start: Sequence[float], transitions: Floats, emissions: Floats
) -> tuple[Floats, Floats, Floats]:
    """Emissions rescaled to make the likelihood 1; each step's posterior states; expected transitions."""
    steps, states = len(symbols), len(start)
    scaled, alpha = np.empty((steps, states)), np.empty((steps, states))
    for t in range(steps):
        total = 0.0
        for j in range(states):
            prior = start[j] if t == 0 else 0.0
            for i in range(states if t else 0):
                prior += alpha[t - 1, i] * transitions[i, j]
            alpha[t, j] = prior * emissions[symbols[t], j]
            total += alpha[t, j]
        for j in range(states):
            alpha[t, j] /= total
            scaled[t, j] = emissions[symbols[t], j] / total
    beta, ahead, expected = np.ones(states), np.empty(states), np.zeros((states, states))
    for t in range(steps - 2, -1, -1):
        for j in range(states):
            ahead[j] = beta[j] * scaled[t + 1, j]
        for i in range(states):
            total = 0.0
            for j in range(states):
                total += transitions[i, j] * ahead[j]
                expected[i, j] += alpha[t, i] * transitions[i, j] * ahead[j]
            beta[i] = total
            alpha[t, i] *= total
    return scaled, alpha, expected


@jit.kernel(fastmath={"contract"})
def forward_lanes(
    first: Sequence[float], transitions: Floats, scaled: Floats, state: int, lanes: Floats, arrivals: Floats
) -> Floats:
    """A forward pass in every lane, each with its own transitions out of `state`. Returns the likelihoods.

    `lanes` holds those transitions, and then a factor on the state's emissions.
    `arrivals` gets, for each step, what arrives at `state` before emitting.
    `first` is a tuple, so that the number of states is a constant and the sums over them are unrolled.
    """
    states = len(first)
    alpha, after, in_state = np.empty((states, LANES)), np.empty((states, LANES)), np.empty(LANES)
    for j in range(states):
        for lane in range(LANES):
            after[j, lane] = first[j]
    for t in range(len(scaled)):
        for j in range(states):
            for lane in range(LANES):
                alpha[j, lane] = after[j, lane] * scaled[t, j]
        for lane in range(LANES):
            arrivals[t, lane] = after[state, lane]
        for lane in range(LANES):
            in_state[lane] = alpha[state, lane] * lanes[states, lane]
            alpha[state, lane] = 0.0
        for j in range(states):
            for lane in range(LANES):
                total = in_state[lane] * lanes[j, lane]
                for i in range(states):
                    total += alpha[i, lane] * transitions[i, j]
                after[j, lane] = total
    for j in range(states):
        for lane in range(LANES):
            in_state[lane] += alpha[j, lane]
    return in_state


@jit.kernel
def _scan_transitions(model: PackedHmm, rows: _Rows, log_c: Floats, log_r: Floats, totals: Ints) -> None:
    starts, symbols, start, _, transitions, emissions = model
    needed, rises, payoff = rows
    states, bits = len(start), log_c.shape[2]
    lanes, arrivals = np.ones((states + 1, LANES)), np.empty((len(emissions), LANES))
    pending = np.empty(states * bits, np.int64)
    for row in range(len(payoff)):
        steps, need = starts[row + 1] - starts[row], needed[row]
        if payoff[row] == 0 or steps < 2:
            continue
        sequence = symbols[starts[row] : starts[row + 1]]
        scaled, _gamma, expected = forward_backward(sequence, start, transitions, emissions)
        for state in range(states):
            count = 0
            leaving = expected[state].sum()
            for to in range(states):
                for bit in range(bits):
                    c, r = log_c[state, to, bit], log_r[state, to, bit]
                    # Up, no path gains more than the largest factor at each step. Down, Jensen's inequality.
                    most, least = (steps - 1) * max(c, c + r), leaving * c + expected[state, to] * r
                    if r != 0 and (most >= need if rises[row] else least <= need):
                        pending[count] = to * bits + bit
                        count += 1
            for first in range(0, count, LANES):
                for lane in range(min(LANES, count - first)):
                    to, bit = divmod(pending[first + lane], bits)
                    factor = np.exp(log_c[state, to, bit])
                    for j in range(states):
                        lanes[j, lane] = transitions[state, j] * factor
                    lanes[to, lane] *= np.exp(log_r[state, to, bit])
                ratio = forward_lanes(start, transitions, scaled, state, lanes, arrivals)
                for lane in range(min(LANES, count - first)):
                    to, bit = divmod(pending[first + lane], bits)
                    totals[state, to, bit] += payoff[row] * ((np.log(ratio[lane]) > need) == rises[row])


@jit.kernel
def _scan_emissions(
    model: PackedHmm, rows: _Rows, flips: tuple[NDArray[np.number], ...], common: Ints, totals: Ints
) -> None:
    """`common` is each group's effect as if no row had the flipped symbol, and `totals` corrects that."""
    starts, symbols, start, ones, transitions, emissions = model
    needed, rises, payoff = rows
    log_cs, counts, group, r, log_r = flips
    states = len(start)
    bits = r.shape[2]
    reverse = transitions.T.copy()
    # Index 0 is for the forward passes, and 1 for the backward ones.
    lanes, arrivals = np.ones((2, states + 1, LANES)), np.empty((2, len(emissions), LANES))
    slot, pending = np.empty(log_cs.shape[1], np.int64), np.empty(log_cs.shape[1], np.int64)
    for row in range(len(payoff)):
        sequence, need, rise = symbols[starts[row] : starts[row + 1]], needed[row], rises[row]
        steps = len(sequence)
        if payoff[row] == 0 or steps == 0:
            continue
        scaled, gamma, _ = forward_backward(sequence, start, transitions, emissions)
        backwards = scaled[::-1].copy()
        crossing = np.exp(need)
        for state in range(states):
            # As for transitions: upwards, c at every step. Downwards, Jensen's inequality.
            count = 0
            visits = gamma[:, state].sum()
            for g in range(counts[state]):
                slot[g] = -1
                if steps * log_cs[state, g] >= need if rise else visits * log_cs[state, g] <= need:
                    slot[g], pending[count] = count, g
                    count += 1
            for t in range(steps):
                for bit in range(bits):
                    g = group[state, sequence[t], bit]
                    if slot[g] >= 0:
                        continue
                    if rise:
                        gain = gamma[t, state] * (r[state, sequence[t], bit] - 1)
                        shortfall = need - steps * max(log_cs[state, g], 0.0)
                        may_cross = gain >= shortfall and np.log1p(gain) >= shortfall
                    else:
                        loss = gamma[t, state] * log_r[state, sequence[t], bit]
                        may_cross = visits * log_cs[state, g] + loss <= need
                    if may_cross:
                        slot[g], pending[count] = count, g
                        count += 1
            for first in range(0, count, LANES):
                used = min(LANES, count - first)
                for lane in range(LANES):
                    factor = np.exp(log_cs[state, pending[first + lane]]) if lane < used else 1.0
                    lanes[0, states, lane] = lanes[1, states, lane] = factor
                    for j in range(states):
                        lanes[0, j, lane], lanes[1, j, lane] = transitions[state, j], reverse[state, j]
                ratio = forward_lanes(start, transitions, scaled, state, lanes[0], arrivals[0])
                # The backward pass is a forward one over the reversed sequence, with transposed transitions.
                forward_lanes(ones, reverse, backwards, state, lanes[1], arrivals[1])
                for lane in range(used):
                    common[state, pending[first + lane]] += payoff[row] * ((ratio[lane] > crossing) == rise)
                for t in range(steps):
                    for bit in range(bits):
                        lane = slot[group[state, sequence[t], bit]] - first
                        if 0 <= lane < used:
                            emits = scaled[t, state] * lanes[0, states, lane]
                            through = arrivals[0, t, lane] * emits * arrivals[1, steps - 1 - t, lane]
                            exact = ratio[lane] + (r[state, sequence[t], bit] - 1) * through
                            change = int((exact > crossing) == rise) - int((ratio[lane] > crossing) == rise)
                            totals[state, sequence[t], bit] += payoff[row] * change
