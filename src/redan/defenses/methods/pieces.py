"""A maximum of linear scores, or *pieces*: a row is proven once one piece survives its own worst case.

Several sets of pieces are trained apart (see `redan.defenses.descent`) and averaged, which removes much of
the luck of one run. The average is convex but has far too many pieces to save, so its tangent planes at the
malicious rows stand for it. A second average, trained without an attacker, adds the rows that can be detected
but not proven. Each set is kept from one fold of the benign rows, whose scores then place the threshold.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from redan.core.arrays import Floats, Ints, Matrix
from redan.defenses import descent
from redan.defenses.bits import Bits
from redan.defenses.descent import F32, UNAFFORDABLE
from redan.defenses.task import Fit, Method, Task
from redan.models.forms import Layer, Linear

COLUMNS = 768
BATCH = 128
# The sets in each average, and the pieces in each set.
MEMBERS = 8
PIECES = 256
# The saved weights are dense, so a wide table gets fewer pieces.
MAX_SAVED_WEIGHTS = 2**24
MAX_SAVED_PIECES = 1_024
# The most malicious rows at which tangents are taken, and from which k-means starts the pieces.
TANGENT_ROWS = 3_000
CLUSTERED_ROWS = 5_000
KMEANS_ROUNDS = 4
# The share of training over which the attacker grows to full strength.
WARM_UP = 0.3
# A tangent mixes each set's pieces by a softmax at this temperature.
TANGENT_TEMPERATURE = 0.3
# No more tangents are saved once every row scores within this of its own.
TANGENT_TOLERANCE = 0.05


class PieceSet(NamedTuple):
    """Linear scores. The weights are features by pieces."""

    weights: Matrix
    bias: Matrix

    def form(self) -> Linear:
        """Their maximum, rounded to float32 so that an export can hold it exactly."""
        return Linear(Layer(self.weights.astype(F32).astype(float), self.bias.astype(F32).astype(float)))


@dataclass(frozen=True, kw_only=True)
class PieceSettings:
    """How the sets of one average are trained."""

    pieces: int
    epochs: int
    # Multiplies the attacker's gain.
    strength: float
    # Up to this share of a malicious row's cells is overwritten from another malicious row.
    mixing: float
    # The same for a benign row, which also takes its cells from a malicious one.
    benign_mixing: float = 0.0
    # Added to the finished scores. It sets this average's part of the false positives.
    offset: float = 0.0
    weight_decay: float = 0.05
    learning_rate: float = 0.02
    # Of the smooth maximum over pieces.
    temperature: float = 0.7
    # The exponent of the generalised cross-entropy, for benign and for malicious rows.
    q: tuple[float, float] = (0.2, 0.1)


def fit(task: Task, mixing: float) -> Fit:
    """`mixing` is the most of a malicious row that is overwritten from another, to stand for new variants."""
    bits = Bits.of(task, COLUMNS)
    rng = np.random.default_rng(task.seed)
    pieces, epochs, members = (PIECES // 2, 40, 1) if task.trial else (PIECES, 60, MEMBERS)
    robust = PieceSettings(pieces=pieces, epochs=epochs, strength=1.1, mixing=mixing)
    clean = PieceSettings(
        pieces=pieces // 2, epochs=30, strength=0.0, mixing=mixing, benign_mixing=0.75 * mixing, offset=mixing
    )
    benign = rng.permutation(np.flatnonzero(bits.y == 0))
    folds = [benign[member::MEMBERS] for member in range(members)]
    plan = [(settings, fold) for settings in (robust, clean) for fold in folds]

    def train_without_fold(job: tuple[PieceSettings, Ints], seed: int) -> PieceSet:
        settings, fold = job
        return train(bits.take(np.setdiff1d(np.arange(len(bits.y)), fold)), settings, seed)

    sets: list[PieceSet] = []
    with ThreadPoolExecutor(task.jobs) as threads:
        for piece_set in threads.map(train_without_fold, plan, rng.integers(2**63, size=len(plan))):
            sets.append(piece_set)
            task.progress("Training", len(sets), len(plan))
    unseen = np.full(len(bits.y), -np.inf)
    for (_, fold), piece_set in zip(plan, sets, strict=True):
        unseen[fold] = np.maximum(unseen[fold], piece_set.form().margin(bits.X[fold]))

    # A quarter of the saved pieces come from the average that was trained without an attacker.
    saved = max(8, min(MAX_SAVED_PIECES, MAX_SAVED_WEIGHTS // bits.width))
    rows = rng.permutation(np.flatnonzero(bits.y))[:TANGENT_ROWS]
    proving = tangents(bits, sets[:members], rows, bits.budget, most=saved - saved // 4)
    detecting = tangents(bits, sets[members:], rows, 0.0, most=saved // 4)
    joined = PieceSet(
        np.hstack([proving.weights, detecting.weights]), np.hstack([proving.bias, detecting.bias])
    )
    return Fit(bits.widened(joined.form()), unseen[benign])


def train(bits: Bits, settings: PieceSettings, seed: int) -> PieceSet:
    """One set of pieces."""
    rng = np.random.default_rng(seed)
    weights, bias = _initial_pieces(bits, settings.pieces, rng)
    steps = int(settings.epochs * np.clip(len(bits.y) / BATCH, 10, 80))
    elapsed = (np.arange(steps) + 0.5) / steps
    batches = bits.batches(steps, BATCH, rng)
    mixing = np.where(bits.y[batches], settings.mixing, settings.benign_mixing)
    strength = settings.strength if bits.budget > 0 else 0.0
    schedule = descent.DescentSchedule(
        batches=batches,
        donors=rng.choice(np.flatnonzero(bits.y), batches.shape),
        shares=(rng.random(batches.shape) * mixing).astype(F32),
        noise=rng.random(2**18 + 3 + len(weights), F32),
        # The rate falls to zero over the second half.
        rates=settings.learning_rate * np.minimum(1, 2 * (1 - elapsed)),
        strengths=(strength * np.minimum(1, elapsed / WARM_UP)).astype(F32),
    )
    descent.descend(
        *_kernel_inputs(bits, bits.budget, len(bias)),
        weights,
        bias,
        np.array(bits.limits(UNAFFORDABLE), F32),
        schedule,
        F32(settings.temperature),
        settings.weight_decay,
        settings.q,
    )
    return PieceSet(weights, bias + F32(settings.offset))


def _initial_pieces(bits: Bits, pieces: int, rng: np.random.Generator) -> PieceSet:
    """Each piece as the plane half-way between the mean row and one k-means centre of the malicious rows."""
    rows = bits.X[rng.permutation(np.flatnonzero(bits.y))[:CLUSTERED_ROWS]]
    centres = rows[:pieces].toarray().astype(float)
    for _ in range(KMEANS_ROUNDS):
        nearest = (np.square(centres).sum(axis=1) - 2 * (rows @ centres.T)).argmin(axis=1)
        membership = sparse.eye_array(len(centres), format="csr")[nearest].T
        sizes = membership.sum(axis=1)[:, None]
        centres = np.where(sizes > 0, (membership @ rows).toarray() / np.maximum(sizes, 1), centres)
    mean = bits.X.mean(axis=0)
    weights = np.clip(2 * (centres - mean) + 0.02 * rng.standard_normal(centres.shape), *bits.limits())
    bias = -(weights * (centres + mean)).sum(axis=1) / 2
    return PieceSet(np.ascontiguousarray(weights.T, F32), bias.astype(F32))


def _kernel_inputs(
    bits: Bits, budget: float, pieces: int
) -> tuple[descent.BinaryRows, descent.EditPrices, descent.DescentBuffers]:
    # The limits on the weights already leave nothing to gain from an edit that costs nothing.
    add, remove = (
        np.where((price > 0) & (price < np.inf), price, UNAFFORDABLE) for price in (bits.add, bits.remove)
    )
    # A few more additions than the budget buys, since a row may have some of the best already.
    depth = int(min(bits.edits + 9, (add < UNAFFORDABLE).sum()))
    rows = descent.BinaryRows(
        start=bits.X.indptr.astype(np.int64),
        column=bits.X.indices.astype(np.uint32),
        malicious=bits.y.astype(np.int64),
    )
    prices = descent.EditPrices(add.astype(F32), remove.astype(F32), F32(budget * (1 + 1e-6)), depth)
    return rows, prices, descent.buffers_for(len(add), pieces, depth)


def worst_case(bits: Bits, pieces: PieceSet, rows: Ints, budget: float) -> Floats:
    """Rows by pieces: about the least that the attacker can make of each score."""
    weights, bias = np.ascontiguousarray(pieces.weights, F32), pieces.bias.astype(F32)
    return descent.worst_scores(*_kernel_inputs(bits, budget, len(bias)), weights, bias, rows).astype(float)


def tangents(bits: Bits, sets: list[PieceSet], rows: Ints, budget: float, most: int) -> PieceSet:
    """At most `most` planes under the mean of the sets' maxima, each touching it at a row's worst case."""
    weights = np.zeros((len(bits.kept), len(rows)))
    bias = np.zeros(len(rows))
    for piece_set in sets:
        scores = worst_case(bits, piece_set, rows, budget)
        shares = np.exp((scores - scores.max(axis=1, keepdims=True)) / TANGENT_TEMPERATURE)
        shares = np.where(shares > descent.MIN_PIECE_SHARE, shares, 0)
        # A sparse product adds in one order, however many threads the linear algebra library has.
        mix = sparse.csr_array(shares / shares.sum(axis=1, keepdims=True) / len(sets))
        weights += (mix @ piece_set.weights.T).T
        bias += mix @ piece_set.bias
    chosen = _greedy_cover(worst_case(bits, PieceSet(weights, bias), rows, budget), most)
    return PieceSet(weights[:, chosen], bias[chosen])


def _greedy_cover(scores: Floats, most: int) -> list[int]:
    """From each row's score under each row's tangent, take in turn that of the row which is served worst."""
    own = np.diagonal(scores)
    reached = scores.min(axis=1) - 1
    chosen: list[int] = []
    while len(chosen) < most and (own - reached).max() > TANGENT_TOLERANCE:
        chosen.append(int((own - reached).argmax()))
        reached = np.maximum(reached, scores[:, chosen[-1]])
    return chosen


METHODS = [
    Method(
        "pieces",
        "maximum of linear scores",
        fit,
        settings=({"mixing": 0.2}, {"mixing": 0.05}),
        suits=("binary",),
        competes=("binary",),
        rank=0,
        cross_fits=True,
    )
]
