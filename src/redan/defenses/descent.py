"""Adam on a maximum of linear scores, each trained against its own worst case under a budget of 0/1 edits.

One linear score is a *piece*. A piece's worst case is a fractional knapsack: the attacker buys the edits with
the most gain per unit of price. The maximum over pieces is softened to a log-mean-exp, and the loss is the
generalised cross-entropy. The pieces are divided into *parts*, one for each budget, which share one loss.

Weights are features by pieces in float32, so every inner loop runs over pieces and is vectorised.
Nothing here is a proof: the model that comes out is audited like any other.
"""

from typing import NamedTuple

import numpy as np

from redan.core import jit
from redan.core.arrays import Floats, Ints
from redan.defenses.adam import F32, Singles, adam_step, bias_corrected, leaf_kernel

kernel = jit.kernel(fastmath=True, ieee_division=True)

# Steps of the bisection for the knapsack's critical gain per unit of price.
BISECTIONS = 7
# Steps between two rankings of each piece's best additions.
RANKED_EVERY = 8
# The price of an edit that cannot be bought. It is finite, since fastmath assumes that all numbers are.
UNAFFORDABLE = 1e30
# Rows and pieces whose part in the gradient is below these are skipped.
MIN_ROW_GRADIENT = 2e-4
MIN_PIECE_SHARE = 1e-3
# A benign row whose gradient was below this when it was last scored is scored at one visit in so many.
EASY_GRADIENT = 2e-3
EASY_VISITS = 4
# A part counts a row as held by a part of a higher budget only with this much score to spare.
HANDOVER = 3.0
# A prime, by which each row moves on in the shared random numbers.
NOISE_STRIDE = 7919


class BinaryRows(NamedTuple):
    """Labelled 0/1 rows in CSR form."""

    start: Ints
    column: Ints
    malicious: Ints


class EditPrices(NamedTuple):
    """What it costs to add and to remove each feature, and what the attacker may spend."""

    add: Singles
    remove: Singles
    # The budget against each of the first pieces. The others are not attacked.
    budget: Singles
    # How many additions each piece keeps in view: enough to spend the budget on those that a row lacks.
    depth: int


class DescentBuffers(NamedTuple):
    """One row and its candidate edits: first each piece's own `depth` additions, then the row's removals."""

    # The features that the row has, and for every feature 1 if the row lacks it.
    active: Ints
    lacks: Singles
    # Each piece's best additions, and how far each lowers its score.
    additions: Ints
    addition_gain: Singles
    # The feature of each removal.
    removals: Ints
    # Candidate edits by pieces.
    gain: Singles
    price: Singles
    # For each piece: gains per unit of price that bracket the budget, and what the edits above each cost.
    low: Singles
    high: Singles
    spent_low: Singles
    spent_high: Singles
    # The same for the bracket's middle. After `_attack`, `middle` is the share bought of each edit inside it.
    middle: Singles
    spent_middle: Singles


def buffers_for(width: int, pieces: int, depth: int) -> DescentBuffers:
    """Scratch arrays for one thread."""
    brackets = ("low", "high", "middle", "spent_low", "spent_high", "spent_middle")
    return DescentBuffers(
        active=np.zeros(width + 1, np.uint32),
        lacks=np.ones(width, F32),
        additions=np.zeros((depth, pieces), np.uint32),
        addition_gain=np.zeros((depth, pieces), F32),
        removals=np.zeros(width, np.uint32),
        gain=np.zeros((depth + width, pieces), F32),
        price=np.ones((depth + width, pieces), F32),
        **{name: np.zeros(pieces, F32) for name in brackets},
    )


@leaf_kernel
def _list_additions(weights: Singles, prices: EditPrices, buffers: DescentBuffers, rank: bool) -> None:
    """Refresh the gains of each piece's best additions. With `rank`, choose those afresh."""
    width, pieces = len(weights), len(prices.budget)
    additions = buffers.additions
    best = buffers.addition_gain
    last = prices.depth - 1
    if rank and last >= 0:
        best[:] = 0
        for j in range(width):
            if prices.add[j] >= UNAFFORDABLE:
                continue
            scale = F32(-1) / prices.add[j]
            for p in range(pieces):
                worth = weights[j, p] * scale
                if worth > best[last, p]:
                    t = last
                    while t > 0 and best[t - 1, p] < worth:
                        best[t, p] = best[t - 1, p]
                        additions[t, p] = additions[t - 1, p]
                        t -= 1
                    best[t, p] = worth
                    additions[t, p] = j
    for t in range(prices.depth):
        for p in range(pieces):
            # A place that the ranking left empty stays empty until the next one.
            if best[t, p] > 0:
                best[t, p] = max(-weights[additions[t, p], p], F32(1e-9))
                buffers.price[t, p] = prices.add[additions[t, p]]


@leaf_kernel
def _load_row(
    rows: BinaryRows, row: int, donor: int, share: float, noise: Singles, buffers: DescentBuffers
) -> int:
    """Load the row, with about `share` of its cells taken from the donor. Returns its number of features."""
    lacks = buffers.lacks
    active = buffers.active
    count = 0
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
                active[count] = j
                lacks[j] = 0
                count += 1
    return count


@leaf_kernel
def _score(weights: Singles, bias: Singles, active: Ints, scores: Singles) -> None:
    """Write each piece's score for the row with the features `active`."""
    for p in range(len(scores)):
        scores[p] = bias[p]
    for j in active:
        column = weights[j]
        for p in range(len(scores)):
            scores[p] += column[p]


@leaf_kernel
def _attack(
    weights: Singles,
    prices: EditPrices,
    buffers: DescentBuffers,
    count: int,
    strength: float,
    scores: Singles,
) -> int:
    """Lower each score by `strength` times what the budget can take from it. Returns the number of edits.

    The best edits are those above some gain per unit of price. Bisection finds it for all pieces at once,
    whatever the prices, and the edits inside its last bracket share what is left of the budget.
    """
    budget = prices.budget
    pieces = len(budget)
    lacks = buffers.lacks
    low, high, middle = buffers.low, buffers.high, buffers.middle
    spent_low, spent_high, spent_middle = buffers.spent_low, buffers.spent_high, buffers.spent_middle

    edits = prices.depth
    for t in range(edits):
        gain = buffers.gain[t]
        additions, addition_gain = buffers.additions[t], buffers.addition_gain[t]
        for p in range(pieces):
            gain[p] = addition_gain[p] * lacks[additions[p]]
    for j in buffers.active[:count]:
        if prices.remove[j] < UNAFFORDABLE:
            gain, price = buffers.gain[edits], buffers.price[edits]
            column = weights[j]
            cost = prices.remove[j]
            for p in range(pieces):
                gain[p] = max(column[p], F32(0))
                price[p] = cost
            buffers.removals[edits - prices.depth] = j
            edits += 1

    for p in range(pieces):
        low[p], high[p] = 0, 0
        spent_low[p], spent_high[p] = UNAFFORDABLE, 0
    # The edits above this gain per unit of price cannot cost more than the budget.
    for t in range(edits):
        gain = buffers.gain[t]
        for p in range(pieces):
            high[p] += gain[p] / budget[p]
    for _ in range(BISECTIONS):
        for p in range(pieces):
            middle[p] = F32(0.5) * (low[p] + high[p])
            spent_middle[p] = 0
        for t in range(edits):
            gain, price = buffers.gain[t], buffers.price[t]
            for p in range(pieces):
                cost = price[p]
                spent_middle[p] += cost if gain[p] > middle[p] * cost else F32(0)
        for p in range(pieces):
            if spent_middle[p] > budget[p]:
                low[p], spent_low[p] = middle[p], spent_middle[p]
            else:
                high[p], spent_high[p] = middle[p], spent_middle[p]

    for p in range(pieces):
        middle[p] = (budget[p] - spent_high[p]) / (spent_low[p] - spent_high[p]) if low[p] > 0 else F32(1)
    for t in range(edits):
        gain, price = buffers.gain[t], buffers.price[t]
        for p in range(pieces):
            scores[p] -= strength * gain[p] * _share_bought(gain[p], price[p], low[p], high[p], middle[p])
    return edits


@jit.inlined
def _share_bought(gain: float, price: float, low: float, high: float, inside: float) -> float | np.float32:
    """1 for an edit above the bracket, 0 for one below it, and otherwise `inside`."""
    return F32(1) if gain > high * price else (inside if gain > low * price else F32(0))


@leaf_kernel
def _log_mean_exp(scores: Singles, temperature: float) -> float:
    """A smooth maximum of the scores, which are replaced by its gradient, their softmax."""
    top = scores[0]
    total = F32(0)
    for p in range(len(scores)):
        top = max(top, scores[p])
    for p in range(len(scores)):
        # The exponential as (1 + x / 256) ** 256, which is close enough, and is vectorised.
        below = (scores[p] - top) / temperature
        power = F32(1) + max(below, F32(-8)) / F32(256)
        for _ in range(8):
            power *= power
        scores[p] = power if below > -8 else F32(0)
        total += scores[p]
    for p in range(len(scores)):
        scores[p] /= total
    return top + temperature * np.log(total / len(scores))


class DescentSchedule(NamedTuple):
    """What each step of `descend` trains on."""

    # Steps by batch size: a row, the malicious row that is mixed into it, and the share of cells mixed.
    batches: Ints
    donors: Ints
    shares: Singles
    # Uniform random numbers, which choose the cells to mix.
    noise: Singles
    # For each step: the learning rate, and the factor on the attacker's gain.
    rates: Floats
    strengths: Singles


class PartLayout(NamedTuple):
    """The runs of pieces that are each trained for one budget, in the order of their budgets, from 0."""

    # Where each part's pieces start and end.
    first: Ints
    end: Ints
    # The least and the most weight of each feature: 2 by features by parts.
    limits: Singles
    # Rows by parts: how much it counts to hold a malicious row at that part's budget.
    importance: Singles
    weight_decay: Floats


@leaf_kernel
def _part_slopes(
    tops: Floats, malicious: int, importance: Singles, temperature: float, q: float, slopes: Floats
) -> None:
    """Write the loss's derivative by each part's score, given those scores.

    With p the chance given to a row's own class, its generalised cross-entropy is (1 - p**q) / q. That is
    bounded, so a row that cannot be held is given up. A benign row has one loss, for the highest of the
    parts, so one that is flagged anyway costs the others nothing. A malicious row has one for each budget,
    which that budget's part or a later one can meet.
    """
    slopes[:] = 0
    sign = -1 if malicious else 1
    handover = HANDOVER if malicious else 0.0
    for level in range(len(tops) if malicious else 1):
        top = tops[level]
        for part in range(level + 1, len(tops)):
            top = max(top, tops[part] - handover)
        own = total = np.exp((tops[level] - top) / temperature)
        for part in range(level + 1, len(tops)):
            total += np.exp((tops[part] - handover - top) / temperature)
        p = 1 / (1 + np.exp(min(sign * (top + temperature * np.log(total)), 50)))
        slope = sign * (1 - p) * p**q * (importance[level] if malicious else 1) / total
        slopes[level] += slope * own
        for part in range(level + 1, len(tops)):
            slopes[part] += slope * np.exp((tops[part] - handover - top) / temperature)


@kernel
def descend(
    rows: BinaryRows,
    prices: EditPrices,
    buffers: DescentBuffers,
    weights: Singles,
    bias: Singles,
    parts: PartLayout,
    schedule: DescentSchedule,
    temperature: float,
    q: tuple[float, float],
) -> None:
    """Train `weights` and `bias` in place. `q` is the loss's exponent for benign and for malicious rows."""
    width, pieces = weights.shape
    # The last row of each is for the bias.
    gradient, mean, square = np.zeros((3, width + 1, pieces), F32)
    scores = np.empty(pieces, F32)
    tops, slopes = np.empty((2, len(parts.first)))
    batches, donors, shares, noise, rates, strengths = schedule
    batch_size = batches.shape[1]
    cursor = 0
    visits_to_skip = np.zeros(len(rows.malicious), np.int64)
    for step in range(len(batches)):
        strength = strengths[step]
        _list_additions(weights, prices, buffers, step % RANKED_EVERY == 0)
        for k in range(batch_size):
            row = batches[step, k]
            if visits_to_skip[row]:
                visits_to_skip[row] -= 1
                continue
            cursor = (cursor + NOISE_STRIDE) % (len(noise) - width)
            count = _load_row(rows, row, donors[step, k], shares[step, k], noise[cursor:], buffers)
            _score(weights, bias, buffers.active[:count], scores)
            malicious = rows.malicious[row]
            edits = _attack(weights, prices, buffers, count, strength, scores) if malicious else 0

            for part in range(len(tops)):
                tops[part] = _log_mean_exp(scores[parts.first[part] : parts.end[part]], temperature)
            _part_slopes(tops, malicious, parts.importance[row], temperature, q[malicious], slopes)
            steepest = 0.0
            for part in range(len(tops)):
                steepest = max(steepest, abs(slopes[part]))
                own = scores[parts.first[part] : parts.end[part]]
                factor = F32(slopes[part] / batch_size)
                for p in range(len(own)):
                    own[p] *= factor
            if steepest < EASY_GRADIENT and not malicious:
                visits_to_skip[row] = EASY_VISITS - 1
            if steepest < MIN_ROW_GRADIENT:
                continue
            # `scores` now holds the loss's derivative by each piece's score.
            for a in range(count + 1):
                column = gradient[buffers.active[a] if a < count else width]
                for p in range(pieces):
                    column[p] += scores[p]
            for p in range(len(prices.budget) if edits else 0):
                if -scores[p] * batch_size > MIN_PIECE_SHARE * steepest:
                    low, high, inside = buffers.low[p], buffers.high[p], buffers.middle[p]
                    for t in range(edits):
                        bought = _share_bought(buffers.gain[t, p], buffers.price[t, p], low, high, inside)
                        bought *= scores[p] * strength
                        if t < prices.depth:
                            gradient[buffers.additions[t, p], p] += bought
                        else:
                            gradient[buffers.removals[t - prices.depth], p] -= bought

        rate = F32(bias_corrected(rates[step], step))
        adam_step(bias, gradient[width], mean[width], square[width], F32(3 * rate), F32(1))
        for j in range(width):
            adam_step(weights[j], gradient[j], mean[j], square[j], rate, F32(1))
            for part in range(len(tops)):
                least, most = parts.limits[0, j, part], parts.limits[1, j, part]
                shrinkage = F32(1 - rates[step] * parts.weight_decay[part])
                own = weights[j, parts.first[part] : parts.end[part]]
                for p in range(len(own)):
                    own[p] = min(max(shrinkage * own[p], least), most)


@kernel
def worst_scores(
    rows: BinaryRows,
    prices: EditPrices,
    buffers: DescentBuffers,
    weights: Singles,
    bias: Singles,
    which: Ints,
) -> Singles:
    """Rows `which` by pieces: about the least that the attacker can make of each score."""
    scores = np.empty((len(which), len(bias)), F32)
    _list_additions(weights, prices, buffers, len(which) > 0)
    noise = np.ones(len(weights), F32)
    for k, row in enumerate(which):
        count = _load_row(rows, row, row, F32(0), noise, buffers)
        _score(weights, bias, buffers.active[:count], scores[k])
        _attack(weights, prices, buffers, count, F32(1), scores[k])
    return scores
