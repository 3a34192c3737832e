"""A maximum of linear scores, or *pieces*: a row is proven once one piece survives its own worst case.

No edit takes more from a piece than a fixed *slope* times its price, because the weights are bounded so. The
piece's worst case is then at least its score less the slope times the budget, and training needs no attacker.
By the dual of the fractional knapsack, that gives up only the choice of another slope for each row.

A set of pieces has one *part* for each budget, and one for no attacker, which adds the rows that can be
detected but not proven. Its parts are trained together (see `redan.defenses.descent`). Several sets are
averaged part by part, which removes much of the luck of one run. The average is convex but has far too many
pieces to save, so its tangent planes at the malicious rows stand for it. Each set is kept from one fold of
the rows, whose scores share the false positives among the parts, and then place the threshold.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import sparse

from redan.core.arrays import Floats, Ints, Matrix
from redan.defenses import descent
from redan.defenses.adam import F32
from redan.defenses.bits import Bits
from redan.defenses.task import FPR_MULTIPLES, HEAVY_SHARE, Fit, Method, Task
from redan.models.forms import Layer, Linear
from redan.training.traffic import weighted_threshold

COLUMNS = 768
BATCH = 128
# The sets in the average, and the pieces that a set has for its lowest budget. Other parts have half.
MEMBERS = 8
PIECES = 384
EPOCHS = 40
# The saved weights are dense, so a wide table gets fewer pieces.
MAX_SAVED_WEIGHTS = 2**24
MAX_SAVED_PIECES = 1_024
# The most malicious rows at which tangents are taken, and from which k-means starts the pieces.
TANGENT_ROWS = 3_000
CLUSTERED_ROWS = 5_000
KMEANS_ROUNDS = 4
# The share of training over which the margins grow to their full size.
WARM_UP = 0.1
# A tangent mixes each set's pieces by a softmax at this temperature.
TANGENT_TEMPERATURE = 0.3
# No more tangents are saved once every row scores within this of its own.
TANGENT_TOLERANCE = 0.05
# Decay and mixing teach new variants, but against more edits than this they cost more proofs than they gain.
FEW_EDITS = 5
# What a budget of n edits may take from a score, in logits, is this times the square root of n.
MARGIN = 1.2
# A part counts a row as held by a part of a higher budget only with this much score to spare.
HANDOVER = 7.0
# A part's pieces are mixed into a tangent from this share on.
MIN_PIECE_SHARE = 1e-3
# The bound on any other weight. It is finite, since fastmath assumes that all numbers are.
MAX_WEIGHT = 1e30
# The changes that are tried in a part's offset. Training has shared the false positives already, and a few
# benign rows decide here, so an offset must gain this share of the rows for each squared logit.
OFFSET_STEPS = (0, -0.25, 0.25, -0.5, 0.5, -1, 1, -2, 2)
OFFSET_PENALTY = 0.01


class PieceSet(NamedTuple):
    """Linear scores. The weights are features by pieces."""

    weights: Matrix
    bias: Matrix

    def scores(self, X: Matrix) -> Matrix:
        """Rows by pieces. A sparse product adds in one order, however many threads there are."""
        return X @ self.weights + self.bias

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

    @property
    def slope(self) -> float:
        """The most that an edit may take from a score for each unit of its price."""
        return MARGIN * self.bits.edits**0.5 / self.bits.budget if self.bits.budget else 0.0

    @property
    def limits(self) -> Floats:
        """The least and the most weight of each feature."""
        prices = np.stack([-self.bits.add, self.bits.remove])
        return np.clip(prices * (self.slope or 1), -MAX_WEIGHT, MAX_WEIGHT)


@dataclass(frozen=True, kw_only=True)
class PieceSettings:
    """How a set is trained."""

    epochs: int
    # Up to this share of a malicious row's cells is overwritten from another malicious row.
    mixing: float
    # The same for a benign row, as a share of that. It also takes its cells from a malicious one.
    benign_mixing: float = 0.5
    weight_decay: float = 0.01
    learning_rate: float = 0.025
    # Of the smooth maximum over pieces.
    temperature: float = 1.5
    # The exponent of the generalised cross-entropy, for benign and for malicious rows.
    q: tuple[float, float] = (0.1, 0.25)
    # A part with a mildness of 0 has this share of the weight, since its proofs take many false positives.
    least_importance: float = 0.22


def fit(task: Task, mixing: float) -> Fit:
    """`mixing` is the most of a malicious row that is overwritten from another, to stand for new variants."""
    bits = Bits.of(task, COLUMNS)
    rng = np.random.default_rng(task.seed)
    pieces, members = (PIECES // 2, 1) if task.trial else (PIECES, MEMBERS)
    parts = parts_for(task, bits, pieces)
    settings = PieceSettings(epochs=EPOCHS, mixing=mixing)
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
    # Parts by rows: each row's score under the set that never saw it, or else any.
    unseen = np.full((len(parts), len(bits.y)), -np.inf)
    for fold, piece_sets in zip(folds, sets, strict=True):
        scored = np.r_[np.flatnonzero(heavy), fold]
        unseen[:, scored] = [each.scores(bits.X[scored]).max(axis=1) for each in piece_sets]
    offsets = share_false_positives(parts, unseen, task.fpr)

    saved = max(8, min(MAX_SAVED_PIECES, MAX_SAVED_WEIGHTS // bits.width))
    by_luck = np.argsort(rng.exponential(size=len(bits.y)) / task.detection_weights)
    rows = by_luck[bits.y[by_luck] == 1][:TANGENT_ROWS]
    planes = []
    for at, part in enumerate(parts):
        most = max(1, saved * part.pieces // sum(each.pieces for each in parts))
        weights, bias = tangents(bits.take(rows), [piece_sets[at] for piece_sets in sets], most)
        planes.append(PieceSet(weights, bias + offsets[at]))
    joined = PieceSet(*map(np.hstack, zip(*planes, strict=True)))
    return Fit(bits.widened(joined.form()), (unseen + offsets[:, None]).max(axis=0)[bits.y == 0])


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


def _margins(parts: list[PieceGroup]) -> Floats:
    """Budgets by parts: the most that a budget takes from a part's scores. Above its own, anything."""
    margins = np.outer([part.bits.budget for part in parts], [part.slope for part in parts])
    return np.where(np.tri(len(parts), k=-1, dtype=bool), MAX_WEIGHT, margins)


def share_false_positives(parts: list[PieceGroup], unseen: Floats, fpr: float) -> Floats:
    """An offset for each part's scores, by coordinate ascent on the rows held at every budget for `fpr`."""
    bits = parts[0].bits
    weights = np.ones(len(bits.y)) if bits.weights is None else bits.weights
    benign, malicious = (np.flatnonzero(np.isfinite(unseen[0]) & (bits.y == label)) for label in (0, 1))
    worth = np.array([part.importance for part in parts])[:, malicious] * weights[malicious]
    # Detection counts as much as all the budgets together.
    worth[0] *= max(1, len(parts) - 1)
    alarms, held = unseen[:, benign], unseen[:, None, malicious] - _margins(parts).T[:, :, None]

    def value(offsets: Floats) -> float:
        scores = (alarms + offsets[:, None]).max(axis=0)
        cuts = [weighted_threshold(scores, weights[benign], min(fpr * k, 0.99)) for k in FPR_MULTIPLES]
        passed = np.searchsorted(np.sort(cuts), (held + offsets[:, None, None]).max(axis=0)) / len(cuts)
        return float(np.average(passed, weights=worth) - OFFSET_PENALTY * offsets @ offsets)

    offsets = np.zeros(len(parts))
    for direction in 2 * list(np.eye(len(parts))):
        offsets = max((offsets + step * direction for step in OFFSET_STEPS), key=value)
    return offsets


def train(parts: list[PieceGroup], rows: Ints, settings: PieceSettings, seed: int) -> list[PieceSet]:
    """One set of pieces, part by part, fitted on these rows."""
    rng = np.random.default_rng(seed)
    bits = parts[0].bits.take(rows)
    starts = np.cumsum([0, *(part.pieces for part in parts)])
    weights, bias = map(np.hstack, zip(*(_initial_pieces(bits, part, rng) for part in parts), strict=True))
    mildness = np.array([part.mildness for part in parts])
    scales = settings.least_importance + (1 - settings.least_importance) * mildness**2
    # Detection counts as much as all the budgets together.
    scales[0] = max(1, scales[1:].sum())
    layout = descent.PartLayout(
        starts=starts,
        margins=_margins(parts) + HANDOVER * (1 - np.eye(len(parts))),
        limits=np.stack([part.limits for part in parts], axis=2).astype(F32),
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
        strengths=np.minimum(1, elapsed / WARM_UP).astype(F32),
    )
    packed = descent.BinaryRows(
        start=bits.X.indptr.astype(np.int64),
        column=bits.X.indices.astype(np.uint32),
        malicious=bits.y.astype(np.int64),
    )
    descent.descend(packed, weights, bias, layout, schedule, F32(settings.temperature), settings.q)
    return [PieceSet(weights[:, a:b], bias[a:b]) for a, b in pairwise(starts)]


def _initial_pieces(bits: Bits, part: PieceGroup, rng: np.random.Generator) -> PieceSet:
    """Each piece as the plane half-way between the mean row and one k-means centre of the malicious rows."""
    rows = bits.X[rng.permutation(np.flatnonzero(bits.y))[:CLUSTERED_ROWS]]
    centres = rows[np.arange(part.pieces) % rows.shape[0]].toarray().astype(float)
    for _ in range(KMEANS_ROUNDS):
        nearest = (np.square(centres).sum(axis=1) - 2 * (rows @ centres.T)).argmin(axis=1)
        membership = sparse.eye_array(len(centres), format="csr")[nearest].T
        sizes = membership.sum(axis=1)[:, None]
        centres = np.where(sizes > 0, (membership @ rows).toarray() / np.maximum(sizes, 1), centres)
    mean = bits.X.mean(axis=0)
    weights = np.clip(2 * (centres - mean) + 0.02 * rng.standard_normal(centres.shape), *part.limits)
    bias = -(weights * (centres + mean)).sum(axis=1) / 2
    return PieceSet(np.ascontiguousarray(weights.T, F32), bias.astype(F32))


def tangents(bits: Bits, sets: list[PieceSet], most: int) -> PieceSet:
    """At most `most` planes under the mean of the sets' maxima, each touching it at one of the rows."""
    weights = np.zeros(bits.X.shape[::-1], F32)
    bias = np.zeros(len(bits.y), F32)
    for piece_set in sets:
        scores = piece_set.scores(bits.X)
        shares = np.exp((scores - scores.max(axis=1, keepdims=True)) / TANGENT_TEMPERATURE)
        shares = np.where(shares > MIN_PIECE_SHARE, shares, 0)
        mix = sparse.csr_array(shares / shares.sum(axis=1, keepdims=True) / len(sets))
        weights += (mix @ piece_set.weights.T).T
        bias += mix @ piece_set.bias
    urgency = 1.0 if bits.weights is None else bits.weights
    chosen = _greedy_cover(PieceSet(weights, bias).scores(bits.X), urgency, most)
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
        settings=({"mixing": 0.15}, {"mixing": 0.03}),
        suits=("binary",),
        competes=("binary",),
        rank=0,
        cross_fits=True,
        takes_emphasis=True,
    )
]
