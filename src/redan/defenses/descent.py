"""Adam on a maximum of linear scores with bounded weights, under a margin loss on 0/1 rows.

One linear score is a *piece*. The maximum over pieces is softened to a log-mean-exp, and the loss is the
generalised cross-entropy. The pieces are divided into *parts*, one for each budget, which share one loss.
The bounds on a part's weights limit what an attacker can take from its scores, and that is its margin.

Weights are features by pieces in float32, so every inner loop runs over pieces and is vectorised.
Nothing here is a proof: the model that comes out is audited like any other.
"""

from typing import NamedTuple

import numpy as np

from redan.core import jit
from redan.core.arrays import Floats, Ints
from redan.defenses.adam import F32, Singles, adam_step, bias_corrected, leaf_kernel

# Rows and parts whose gradient is below this are skipped.
MIN_GRADIENT = 2e-4
# A benign row whose gradient was below this when it was last scored is scored at one visit in so many.
EASY_GRADIENT = 2e-3
EASY_VISITS = 4
# A prime, by which each row moves on in the shared random numbers.
NOISE_STRIDE = 7919


class BinaryRows(NamedTuple):
    """Labelled 0/1 rows in CSR form."""

    start: Ints
    column: Ints
    malicious: Ints


@leaf_kernel
def _load_row(rows: BinaryRows, row: int, donor: int, share: float, noise: Singles, active: Ints) -> int:
    """List the row's features, with about `share` of its cells taken from the donor. Returns their number."""
    count = 0
    for j in rows.column[rows.start[row] : rows.start[row + 1]]:
        active[count] = j
        count += noise[j] >= share
    for j in rows.column[rows.start[donor] : rows.start[donor + 1]]:
        active[count] = j
        count += noise[j] < share
    return count


@leaf_kernel
def _score(weights: Singles, bias: Singles, active: Ints, scores: Singles) -> None:
    """Write each piece's score for the row with the features `active`."""
    for p in range(len(scores)):
        scores[p] = bias[p]
    # Four features at a time, since storing the sums takes longer than adding.
    rest = len(active) % 4
    for j in active[:rest]:
        a = weights[j]
        for p in range(len(scores)):
            scores[p] += a[p]
    for k in range(rest, len(active), 4):
        a, b, c, d = (
            weights[active[k]],
            weights[active[k + 1]],
            weights[active[k + 2]],
            weights[active[k + 3]],
        )
        for p in range(len(scores)):
            scores[p] += a[p] + b[p] + c[p] + d[p]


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
    # For each step: the learning rate, and the factor on the margins.
    rates: Floats
    strengths: Singles


class PartLayout(NamedTuple):
    """The runs of pieces that are each trained for one budget, in the order of their budgets, from 0."""

    # Where each part's pieces start, and where the last ones end.
    starts: Ints
    # Budgets by parts: what is taken from a part's score for a malicious row, to hold it at that budget.
    margins: Floats
    # The least and the most weight of each feature: 2 by features by parts.
    limits: Singles
    # Rows by parts: how much it counts to hold a malicious row at that part's budget.
    importance: Singles
    weight_decay: Floats


@leaf_kernel
def _add_slopes(tops: Floats, sign: int, weight: float, temperature: float, q: float, slopes: Floats) -> None:
    """Add to `slopes` the derivative, by each of the scores `tops`, of the loss on their smooth maximum.

    `sign` is 1 for a benign row and -1 for a malicious one. With p the chance given to the row's own class,
    the generalised cross-entropy is (1 - p**q) / q. That is bounded, so a hopeless row is given up.
    """
    top = tops[0]
    for score in tops:
        top = max(top, score)
    total = 0.0
    for part in range(len(tops)):
        tops[part] = np.exp((tops[part] - top) / temperature)
        total += tops[part]
    p = 1 / (1 + np.exp(min(sign * (top + temperature * np.log(total)), 50)))
    slope = sign * weight * (1 - p) * p**q / total
    for part in range(len(tops)):
        slopes[part] += slope * tops[part]


@leaf_kernel
def _add_gradient(
    active: Ints, softmax: Singles, starts: Ints, slopes: Floats, batch_size: int, gradient: Singles
) -> float:
    """Add the gradient of a row with the features `active`. Returns the steepest of the parts' `slopes`."""
    steepest = 0.0
    for part in range(len(slopes)):
        steepest = max(steepest, abs(slopes[part]))
        if abs(slopes[part]) > MIN_GRADIENT:
            shares, slope = softmax[starts[part] : starts[part + 1]], F32(slopes[part] / batch_size)
            for j in active:
                own = gradient[j][starts[part] : starts[part + 1]]
                for p in range(len(own)):
                    own[p] += slope * shares[p]
    return steepest


@leaf_kernel
def _update(
    weights: Singles, bias: Singles, state: Singles, parts: PartLayout, rate: float, corrected: float
) -> None:
    """One step of AdamW, after which the weights are projected on their limits."""
    gradient, mean, square = state[0], state[1], state[2]
    adam_step(bias, gradient[-1], mean[-1], square[-1], F32(3 * corrected), F32(1))
    for j in range(len(weights)):
        adam_step(weights[j], gradient[j], mean[j], square[j], corrected, F32(1))
        for part in range(len(parts.margins)):
            least, most = parts.limits[0, j, part], parts.limits[1, j, part]
            shrinkage = F32(1 - rate * parts.weight_decay[part])
            own = weights[j][parts.starts[part] : parts.starts[part + 1]]
            for p in range(len(own)):
                own[p] = min(max(shrinkage * own[p], least), most)


@jit.kernel(fastmath=True, ieee_division=True)
def descend(
    rows: BinaryRows,
    weights: Singles,
    bias: Singles,
    parts: PartLayout,
    schedule: DescentSchedule,
    temperature: float,
    q: tuple[float, float],
) -> None:
    """Train `weights` and `bias` in place. `q` is the loss's exponent for benign and for malicious rows.

    A benign row has one loss, for the highest of the parts, so one that is flagged anyway costs the others
    nothing. A malicious row has one for each budget, which that budget's part or a later one can meet.
    """
    width, pieces = weights.shape
    starts, count = parts.starts, len(parts.margins)
    # The gradient and Adam's two averages. The last row of each is for the bias.
    state = np.zeros((3, width + 1, pieces), F32)
    scores, active = np.empty(pieces, F32), np.empty(width + 1, np.uint32)
    tops, worst, slopes = np.empty((3, count))
    batches, donors, shares, noise, rates, strengths = schedule
    batch_size = batches.shape[1]
    cursor = 0
    visits_to_skip = np.zeros(len(rows.malicious), np.int64)
    for step in range(len(batches)):
        for k in range(batch_size):
            row = batches[step, k]
            if visits_to_skip[row]:
                visits_to_skip[row] -= 1
                continue
            cursor = (cursor + NOISE_STRIDE) % (len(noise) - width)
            features = _load_row(rows, row, donors[step, k], shares[step, k], noise[cursor:], active)
            _score(weights, bias, active[:features], scores)
            for part in range(count):
                tops[part] = _log_mean_exp(scores[starts[part] : starts[part + 1]], temperature)
                slopes[part] = 0
            malicious = rows.malicious[row]
            for level in range(count if malicious else 1):
                for part in range(level, count):
                    worst[part] = tops[part] - malicious * strengths[step] * parts.margins[level, part]
                weight = parts.importance[row, level] if malicious else F32(1)
                _add_slopes(
                    worst[level:], 1 - 2 * malicious, weight, temperature, q[malicious], slopes[level:]
                )

            active[features] = width
            steepest = _add_gradient(active[: features + 1], scores, starts, slopes, batch_size, state[0])
            if steepest < EASY_GRADIENT and not malicious:
                visits_to_skip[row] = EASY_VISITS - 1
        _update(weights, bias, state, parts, rates[step], F32(bias_corrected(rates[step], step)))
