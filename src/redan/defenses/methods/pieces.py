"""A maximum of linear scores, or *pieces*: a row is proven once one piece survives its own worst case.

A set of pieces has one *part* for each budget, and one for no attacker, which adds the rows that can be
detected but not proven. Its parts are trained together (see `redan.defenses.descent`). Several sets are
averaged part by part, which removes much of the luck of one run. The average is convex but has far too many
pieces to save, so its tangent planes at the malicious rows stand for it. Each set is kept from one fold of
the rows, whose scores share the false positives among the parts, and then place the threshold.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from redan.core.arrays import Floats, Ints, Matrix
from redan.defenses import descent
from redan.defenses.adam import F32
from redan.defenses.bits import Bits
from redan.defenses.descent import UNAFFORDABLE
from redan.defenses.task import HEAVY_SHARE, Fit, Method, Task
from redan.models.forms import Layer, Linear
from redan.training.traffic import weighted_threshold

COLUMNS = 768
BATCH = 128
# The sets in the average, and the pieces that a set has for its lowest budget. Other parts have half.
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
# Decay and mixing teach new variants, but against more edits than this they cost more proofs than they gain.
FEW_EDITS = 5
# The changes that are tried in a part's offset. Each is judged at these multiples of the false-positive rate,
# since at any one of them a few benign rows decide.
OFFSET_STEPS = (0, -0.25, 0.25, -0.5, 0.5, -1, 1, -2, 2)
FPR_MULTIPLES = np.linspace(0.5, 1.5, 9)


class PieceSet(NamedTuple):
    """Linear scores. The weights are features by pieces."""

    weights: Matrix
    bias: Matrix

    def form(self) -> Linear:
        """Their maximum, rounded to float32 so that an export can hold it exactly."""
        return Linear(Layer(self.weights.astype(F32).astype(float), self.bias.astype(F32).astype(float)))


class PieceGroup(NamedTuple):
    """The attacker that some pieces are trained against, and how much it counts to hold each row there."""

    bits: Bits
    importance: Floats
    pieces: int

    @property
    def mildness(self) -> float:
        """1 against a few edits, and towards 0 against more."""
        free = (self.bits.add == 0) | (self.bits.remove == 0)
        return 0.0 if free.mean() > 0.5 else FEW_EDITS / max(self.bits.edits, FEW_EDITS)


@dataclass(frozen=True, kw_only=True)
class PieceSettings:
    """How a set is trained."""

    epochs: int
    # Up to this share of a malicious row's cells is overwritten from another malicious row.
    mixing: float
    # The same for a benign row, as a share of that. It also takes its cells from a malicious one.
    benign_mixing: float = 0.5
    # Multiplies the attacker's gain.
    strength: float = 1.05
    weight_decay: float = 0.04
    learning_rate: float = 0.02
    # Of the smooth maximum over pieces.
    temperature: float = 1.3
    # The exponent of the generalised cross-entropy, for benign and for malicious rows.
    q: tuple[float, float] = (0.1, 0.1)
    # A part with a mildness of 0 has this share of the weight, since its proofs take many false positives.
    least_importance: float = 0.2


def fit(task: Task, mixing: float) -> Fit:
    """`mixing` is the most of a malicious row that is overwritten from another, to stand for new variants."""
    bits = Bits.of(task, COLUMNS)
    rng = np.random.default_rng(task.seed)
    pieces, epochs, members = (PIECES // 2, 30, 1) if task.trial else (PIECES, 50, MEMBERS)
    parts = parts_for(task, bits, pieces)
    settings = PieceSettings(epochs=epochs, mixing=mixing)
    # Malicious rows that are much of the traffic stay in every set.
    heavy = task.is_heavy(HEAVY_SHARE) & (bits.y == 1)
    order = rng.permutation(np.flatnonzero(~heavy))
    order = order[np.argsort(bits.y[order], kind="stable")]
    folds = [order[member::MEMBERS] for member in range(members)]

    def train_without_fold(fold: Ints, seed: int) -> list[PieceSet]:
        return train(parts, np.setdiff1d(np.arange(len(bits.y)), fold), settings, seed)

    sets: list[list[PieceSet]] = []
    with ThreadPoolExecutor(task.jobs) as threads:
        for piece_sets in threads.map(train_without_fold, folds, rng.integers(2**63, size=members)):
            sets.append(piece_sets)
            task.progress("Training", len(sets), members)
    # Parts by budgets by rows: each row's worst case under the set that never saw it, or else any.
    unseen = np.full((len(parts), len(parts), len(bits.y)), -np.inf)
    for fold, piece_sets in zip(folds, sets, strict=True):
        scored = np.r_[np.flatnonzero(heavy), fold]
        for at, level in np.ndindex(len(parts), len(parts)):
            rows = scored[bits.y[scored] == 1][:TANGENT_ROWS] if level else scored
            unseen[at, level, rows] = worst_case(parts[level].bits, piece_sets[at], rows).max(axis=1)
    offsets = share_false_positives(parts, unseen, task.fpr)

    saved = max(8, min(MAX_SAVED_PIECES, MAX_SAVED_WEIGHTS // bits.width))
    by_luck = np.argsort(rng.exponential(size=len(bits.y)) / task.detection_weights)
    rows = by_luck[bits.y[by_luck] == 1][:TANGENT_ROWS]
    planes = []
    for at, part in enumerate(parts):
        most = max(1, saved * part.pieces // sum(each.pieces for each in parts))
        weights, bias = tangents(part.bits, [piece_sets[at] for piece_sets in sets], rows, most)
        planes.append(PieceSet(weights, bias + offsets[at]))
    joined = PieceSet(*map(np.hstack, zip(*planes, strict=True)))
    return Fit(bits.widened(joined.form()), (unseen[:, 0] + offsets[:, None]).max(axis=0)[bits.y == 0])


def parts_for(task: Task, bits: Bits, pieces: int) -> list[PieceGroup]:
    """One for no attacker, and one for each budget at which some feature is still worth reading."""
    no_edits = np.full(len(bits.kept), np.inf)
    unedited = replace(bits, add=no_edits, remove=no_edits, budget=0.0)
    parts = [PieceGroup(unedited, task.detection_weights / task.weights, max(1, pieces // 2))]
    for budget in task.budgets:
        attacker = bits.against(task.threat, budget)
        if ((attacker.add > 0) | (attacker.remove > 0)).any():
            size = pieces if budget == task.budget else max(1, pieces // 2)
            parts.append(PieceGroup(attacker, np.ones(len(bits.y)), size))
    return parts


def share_false_positives(parts: list[PieceGroup], unseen: Floats, fpr: float) -> Floats:
    """An offset for each part's scores, by coordinate ascent on the rows held at every budget for `fpr`."""
    bits = parts[0].bits
    weights = np.ones(len(bits.y)) if bits.weights is None else bits.weights
    scored = np.isfinite(unseen.min(axis=0))
    benign, malicious = np.flatnonzero(scored[0] & (bits.y == 0)), np.flatnonzero(scored.all(axis=0))
    worth = np.array([part.importance for part in parts])[:, malicious] * weights[malicious]
    # Detection counts as much as all the budgets together.
    worth[0] *= max(1, len(parts) - 1)
    alarms, held = unseen[:, 0, benign], unseen[:, :, malicious]

    def value(offsets: Floats) -> float:
        scores = (alarms + offsets[:, None]).max(axis=0)
        cuts = [weighted_threshold(scores, weights[benign], min(fpr * k, 0.99)) for k in FPR_MULTIPLES]
        return float(
            (worth * np.searchsorted(np.sort(cuts), (held + offsets[:, None, None]).max(axis=0))).sum()
        )

    offsets = np.zeros(len(parts))
    for direction in 2 * list(np.eye(len(parts))):
        offsets = max((offsets + step * direction for step in OFFSET_STEPS), key=value)
    return offsets


def train(parts: list[PieceGroup], rows: Ints, settings: PieceSettings, seed: int) -> list[PieceSet]:
    """One set of pieces, part by part, fitted on these rows."""
    rng = np.random.default_rng(seed)
    attackers = [part.bits.take(rows) for part in parts]
    bits = attackers[0]
    sizes = np.array([part.pieces for part in parts])
    budgets = np.array([attacker.budget for attacker in attackers])
    # The kernel attacks the first pieces. The limits alone hold those of the parts that have no priced edit.
    order = np.argsort(budgets == 0, kind="stable")
    end = np.cumsum(sizes[order])[np.argsort(order)]
    starts = [_initial_pieces(attackers[at], sizes[at], rng) for at in order]
    weights, bias = map(np.hstack, zip(*starts, strict=True))
    mildness = np.array([part.mildness for part in parts])
    scales = settings.least_importance + (1 - settings.least_importance) * mildness
    layout = descent.PartLayout(
        first=end - sizes,
        end=end,
        limits=np.stack([attacker.limits(UNAFFORDABLE) for attacker in attackers], axis=2).astype(F32),
        importance=(np.column_stack([part.importance[rows] for part in parts]) * scales).astype(F32),
        weight_decay=settings.weight_decay * mildness**2,
    )

    steps = int(settings.epochs * np.clip(len(bits.y) / BATCH, 10, 80))
    elapsed = (np.arange(steps) + 0.5) / steps
    batches = bits.batches(steps, BATCH, rng)
    mixing = settings.mixing * mildness[1:].mean() * np.where(bits.y[batches], 1, settings.benign_mixing)
    schedule = descent.DescentSchedule(
        batches=batches,
        donors=rng.choice(np.flatnonzero(bits.y), batches.shape),
        shares=(rng.random(batches.shape) * mixing).astype(F32),
        noise=rng.random(2**18 + 3 + len(weights), F32),
        # The rate falls to zero over the second half.
        rates=settings.learning_rate * np.minimum(1, 2 * (1 - elapsed)),
        strengths=(settings.strength * np.minimum(1, elapsed / WARM_UP)).astype(F32),
    )
    # The prices are those of the highest budget that buys only some edits.
    inputs = _kernel_inputs(attackers[budgets.argmax()], np.repeat(budgets, sizes * (budgets > 0)))
    descent.descend(*inputs, weights, bias, layout, schedule, F32(settings.temperature), settings.q)
    return [PieceSet(weights[:, a:b], bias[a:b]) for a, b in zip(layout.first, end, strict=True)]


def _initial_pieces(bits: Bits, pieces: int, rng: np.random.Generator) -> PieceSet:
    """Each piece as the plane half-way between the mean row and one k-means centre of the malicious rows."""
    rows = bits.X[rng.permutation(np.flatnonzero(bits.y))[:CLUSTERED_ROWS]]
    centres = rows[np.arange(pieces) % rows.shape[0]].toarray().astype(float)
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
    bits: Bits, budgets: Floats
) -> tuple[descent.BinaryRows, descent.EditPrices, descent.DescentBuffers]:
    """`budgets` has one entry for each piece that is attacked."""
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
    prices = descent.EditPrices(
        add.astype(F32), remove.astype(F32), (budgets * (1 + 1e-6)).astype(F32), depth
    )
    return rows, prices, descent.buffers_for(len(add), len(budgets), depth)


def worst_case(bits: Bits, pieces: PieceSet, rows: Ints) -> Floats:
    """Rows by pieces: about the least that the attacker can make of each score."""
    # An edit that costs nothing is made wherever it helps.
    least, most = (limit[:, None] for limit in bits.limits())
    weights = np.ascontiguousarray(np.clip(pieces.weights, least, most), F32)
    bias = (pieces.bias + np.minimum(pieces.weights - least, 0).sum(axis=0)).astype(F32)
    budgets = np.full(len(bias) if bits.budget > 0 else 0, bits.budget)
    return descent.worst_scores(*_kernel_inputs(bits, budgets), weights, bias, rows).astype(float)


def tangents(bits: Bits, sets: list[PieceSet], rows: Ints, most: int) -> PieceSet:
    """At most `most` planes under the mean of the sets' maxima, each touching it at a row's worst case."""
    weights = np.zeros((len(bits.kept), len(rows)))
    bias = np.zeros(len(rows))
    for piece_set in sets:
        scores = worst_case(bits, piece_set, rows)
        shares = np.exp((scores - scores.max(axis=1, keepdims=True)) / TANGENT_TEMPERATURE)
        shares = np.where(shares > descent.MIN_PIECE_SHARE, shares, 0)
        # A sparse product adds in one order, however many threads the linear algebra library has.
        mix = sparse.csr_array(shares / shares.sum(axis=1, keepdims=True) / len(sets))
        weights += (mix @ piece_set.weights.T).T
        bias += mix @ piece_set.bias
    urgency = 1.0 if bits.weights is None else bits.weights[rows]
    chosen = _greedy_cover(worst_case(bits, PieceSet(weights, bias), rows), urgency, most)
    return PieceSet(weights[:, chosen], bias[chosen])


def _greedy_cover(scores: Floats, urgency: Floats | float, most: int) -> list[int]:
    """From each row's score under each row's tangent, take in turn that of the row which is served worst."""
    own = np.diagonal(scores)
    reached = scores.min(axis=1) - 1
    chosen: list[int] = []
    while len(chosen) < most and (own - reached).max() > TANGENT_TOLERANCE:
        chosen.append(int((urgency * (own - reached)).argmax()))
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
        takes_emphasis=True,
    )
]
