"""Kernels that train a maximum of linear scores against each piece's worst case.

Weights are features by pieces in float32, so every inner loop runs over pieces and is vectorised.
Nothing here is a proof: the model that comes out is audited like any other.
"""

from typing import Any, NamedTuple

import numpy as np

from redan.core import jit

F = np.float32
kernel = jit.kernel(fastmath=True, ieee_division=True)
# For kernels that allocate nothing: counting references to their many arrays would cost as much as the work.
inner = jit.kernel(fastmath=True, ieee_division=True, allocates=False)
HALVINGS = 7
# Steps between two rankings of each piece's best additions.
RANKED_EVERY = 8
# Stands for the price of an edit that cannot be bought.
NEVER = 1e30


class Rows(NamedTuple):
    start: Any
    column: Any
    malicious: Any


class Attacker(NamedTuple):
    add: Any
    remove: Any
    budget: Any
    # How many additions each piece keeps in view: enough to spend the budget on those that a row lacks.
    depth: int


class Scratch(NamedTuple):
    """One row and its candidate edits: first each piece's own additions, then the row's removals."""

    active: Any
    lacks: Any
    listed: Any
    listed_gain: Any
    removed: Any
    gain: Any
    price: Any
    # For each piece: gains per unit of price that bracket the budget, what is spent above each, and room.
    low: Any
    high: Any
    spent_low: Any
    spent_high: Any
    middle: Any
    spent: Any


def scratch_for(width: int, pieces: int, depth: int) -> Scratch:
    lists, edits = (depth, pieces), (depth + width, pieces)
    return Scratch(
        np.zeros(width + 1, np.uint32),
        np.ones(width, F),
        np.zeros(lists, np.uint32),
        np.zeros(lists, F),
        np.zeros(width, np.uint32),
        np.zeros(edits, F),
        np.ones(edits, F),
        *np.zeros((6, pieces), F),
    )


@inner
def _list_additions(weights: Any, attacker: Attacker, s: Scratch, rank: bool) -> None:
    width, pieces = weights.shape
    listed, best, last = s.listed, s.listed_gain, attacker.depth - 1
    if rank and last >= 0:
        best[:] = 0
        for j in range(width):
            if attacker.add[j] >= NEVER:
                continue
            scale = F(-1) / attacker.add[j]
            for p in range(pieces):
                worth = weights[j, p] * scale
                if worth > best[last, p]:
                    t = last
                    while t > 0 and best[t - 1, p] < worth:
                        best[t, p], listed[t, p] = best[t - 1, p], listed[t - 1, p]
                        t -= 1
                    best[t, p], listed[t, p] = worth, j
    for t in range(attacker.depth):
        for p in range(pieces):
            # A place that the ranking left empty stays empty until the next one.
            if best[t, p] > 0:
                best[t, p] = max(-weights[listed[t, p], p], F(1e-9))
                s.price[t, p] = attacker.add[listed[t, p]]


@inner
def _load(rows: Rows, row: int, donor: int, share: float, noise: Any, s: Scratch) -> int:
    """Make `s` hold the row, with about `share` of its cells overwritten by the donor's."""
    lacks, active, count = s.lacks, s.active, 0
    lacks[:] = 1
    for k in range(rows.start[row], rows.start[row + 1]):
        j = rows.column[k]
        active[count] = j
        stays = noise[j] >= share
        lacks[j] = 1 - stays
        count += stays
    if share > 0:
        for k in range(rows.start[donor], rows.start[donor + 1]):
            j = rows.column[k]
            if noise[j] < share:
                active[count], lacks[j] = j, 0
                count += 1
    return count


@inner
def _score(weights: Any, bias: Any, active: Any, z: Any) -> None:
    for p in range(len(z)):
        z[p] = bias[p]
    for j in active:
        column = weights[j]
        for p in range(len(z)):
            z[p] += column[p]


@inner
def _attack(weights: Any, attacker: Attacker, s: Scratch, count: int, strength: float, z: Any) -> int:
    """Lower each score by `strength` times what the budget can take from it. Returns the number of edits.

    The best edits are those above some gain per unit of price. Bisection finds it for all pieces at once,
    whatever the prices, and the edits inside its last bracket share what is left of the budget.
    """
    pieces, edits, budget, lacks = len(z), attacker.depth, attacker.budget, s.lacks
    low, high, spent_low, spent_high, middle, spent = s[7:]
    for t in range(edits):
        gain, listed, listed_gain = s.gain[t], s.listed[t], s.listed_gain[t]
        for p in range(pieces):
            gain[p] = listed_gain[p] * lacks[listed[p]]
    for j in s.active[:count]:
        if attacker.remove[j] < NEVER:
            gain, price, column, cost = s.gain[edits], s.price[edits], weights[j], attacker.remove[j]
            for p in range(pieces):
                gain[p], price[p] = max(column[p], F(0)), cost
            s.removed[edits - attacker.depth] = j
            edits += 1
    for p in range(pieces):
        low[p], high[p], spent_low[p], spent_high[p] = 0, 0, NEVER, 0
    for t in range(edits):
        gain = s.gain[t]
        for p in range(pieces):
            high[p] += gain[p] / budget
    for _ in range(HALVINGS):
        for p in range(pieces):
            middle[p], spent[p] = F(0.5) * (low[p] + high[p]), 0
        for t in range(edits):
            gain, price = s.gain[t], s.price[t]
            for p in range(pieces):
                cost = price[p]
                spent[p] += cost if gain[p] > middle[p] * cost else F(0)
        for p in range(pieces):
            if spent[p] > budget:
                low[p], spent_low[p] = middle[p], spent[p]
            else:
                high[p], spent_high[p] = middle[p], spent[p]
    for p in range(pieces):
        # From here on, `middle` is the share bought of each edit inside the bracket.
        middle[p] = (budget - spent_high[p]) / (spent_low[p] - spent_high[p]) if low[p] > 0 else F(1)
    for t in range(edits):
        gain, price = s.gain[t], s.price[t]
        for p in range(pieces):
            z[p] -= strength * gain[p] * _bought(gain[p], price[p], low[p], high[p], middle[p])
    return edits


@jit.inlined
def _bought(gain: float, price: float, low: float, high: float, share: float) -> Any:
    return F(1) if gain > high * price else (share if gain > low * price else F(0))


@inner
def _soften(z: Any, softness: float) -> Any:
    """The log-mean-exp of the scores, which are replaced by their shares in it."""
    top, total = z[0], F(0)
    for p in range(len(z)):
        top = max(top, z[p])
    for p in range(len(z)):
        # The exponential as (1 + x / 256) ** 256, which is close enough, and is vectorised.
        below = (z[p] - top) / softness
        power = F(1) + max(below, F(-8)) / F(256)
        for _ in range(8):
            power *= power
        z[p] = power if below > -8 else F(0)
        total += z[p]
    for p in range(len(z)):
        z[p] /= total
    return top + softness * np.log(total / len(z))


@inner
def adam(values: Any, gradient: Any, mean: Any, square: Any, rate: Any, keep: Any) -> None:
    # The tiny terms keep the averages of idle weights from turning subnormal, which is slow.
    for k in range(len(values)):
        slope, gradient[k] = gradient[k], 0
        mean[k] = F(0.9) * mean[k] + F(0.1) * slope + F(1e-20)
        square[k] = F(0.995) * square[k] + F(0.005) * slope * slope + F(1e-20)
        values[k] = keep * values[k] - rate * mean[k] / (np.sqrt(square[k]) + F(1e-8))


@kernel
def descend(
    rows: Rows,
    attacker: Attacker,
    s: Scratch,
    weights: Any,
    bias: Any,
    limits: Any,
    batches: Any,
    donors: Any,
    shares: Any,
    noise: Any,
    rates: Any,
    strengths: Any,
    softness: float,
    decay: float,
    patience: tuple[float, float],
) -> None:
    """One Adam step for each row of `batches`, in place.

    With p the chance given to a row's own class, its loss is (1 - p**patience) / patience, which is bounded:
    a row that cannot be won is given up.
    """
    width, pieces = weights.shape
    slope, mean, square = np.zeros((3, width + 1, pieces), F)
    z, size, cursor = np.empty(pieces, F), batches.shape[1], 0
    for step in range(len(batches)):
        strength = strengths[step]
        if strength > 0:
            _list_additions(weights, attacker, s, step % RANKED_EVERY == 0)
        for k in range(size):
            row, cursor = batches[step, k], (cursor + 7919) % (len(noise) - width)
            count = _load(rows, row, donors[step, k], shares[step, k], noise[cursor:], s)
            _score(weights, bias, s.active[:count], z)
            malicious, edits = rows.malicious[row], 0
            if malicious and strength > 0:
                edits = _attack(weights, attacker, s, count, strength, z)
            sign = -1 if malicious else 1
            right = 1 / (1 + np.exp(min(sign * _soften(z, softness), 50)))
            pull = (1 - right) * right ** patience[malicious]
            if pull < 2e-4:
                continue
            pull = F(sign * pull / size)
            for a in range(count + 1):
                column = slope[s.active[a] if a < count else width]
                for p in range(pieces):
                    column[p] += pull * z[p]
            for p in range(pieces if edits else 0):
                if z[p] > 1e-3:
                    for t in range(edits):
                        part = _bought(s.gain[t, p], s.price[t, p], s.low[p], s.high[p], s.middle[p])
                        part *= pull * z[p] * strength
                        if t < attacker.depth:
                            slope[s.listed[t, p], p] += part
                        else:
                            slope[s.removed[t - attacker.depth], p] -= part
        rate = F(rates[step] * np.sqrt(1 - 0.995 ** (step + 1)) / (1 - 0.9 ** (step + 1)))
        adam(bias, slope[width], mean[width], square[width], F(3 * rate), F(1))
        for j in range(width):
            column, least, most = weights[j], limits[0, j], limits[1, j]
            adam(column, slope[j], mean[j], square[j], rate, F(1 - rates[step] * decay))
            if least == 0 or most == 0:
                for p in range(pieces):
                    column[p] = min(max(column[p], least), most)


@kernel
def worst_scores(rows: Rows, attacker: Attacker, s: Scratch, weights: Any, bias: Any, which: Any) -> Any:
    """Rows `which` by pieces: about the least that the attacker can make of each score."""
    scores = np.empty((len(which), len(bias)), F)
    _list_additions(weights, attacker, s, len(which) > 0)
    noise = np.ones(len(weights), F)
    for k, row in enumerate(which):
        count = _load(rows, row, row, F(0), noise, s)
        _score(weights, bias, s.active[:count], scores[k])
        if attacker.budget > 0:
            _attack(weights, attacker, s, count, F(1), scores[k])
    return scores
