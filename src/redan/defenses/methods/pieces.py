"""A maximum of linear scores, built to be proven: a row is safe once one piece survives its worst case.

Several sets of pieces are trained apart and averaged, which removes much of the luck of one run. The average
has far too many pieces to save, so its tangents at the malicious rows stand for it. A second average, trained
without an attacker, adds the rows that can be caught but not held.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from scipy import sparse

from redan.core.arrays import Floats, Ints
from redan.defenses import descent
from redan.defenses.bits import Bits
from redan.defenses.descent import F
from redan.defenses.task import Fit, Method, Task
from redan.models.forms import Layer, Linear

COLUMNS = 768
BATCH = 128
# The saved weights are dense, so a wide table gets fewer pieces.
MOST_WEIGHTS = 2**24
MOST_PIECES = 1_024
MEMBERS, PIECES = 8, 256
# Malicious rows at which tangents are taken.
ANCHORS = 3_000
# Weights, features by pieces, and biases.
Member: TypeAlias = tuple[Any, Any]


@dataclass(frozen=True)
class Branch:
    """How one average is trained."""

    pieces: int
    epochs: int
    # Multiplies the attacker's gain.
    strength: float
    # Up to this share of a malicious row's cells is overwritten from another malicious row.
    mixing: float
    # The same for a benign row, which also takes its cells from a malicious one.
    benign_mixing: float = 0.0
    # Added to the finished scores. It sets the branch's part of the false positives.
    lift: float = 0.0
    decay: float = 0.05
    rate: float = 0.02
    softness: float = 0.7
    patience: tuple[float, float] = (0.2, 0.1)


def fit(task: Task, mixing: float) -> Fit:
    bits, rng = Bits.of(task, COLUMNS), np.random.default_rng(task.seed)
    pieces = PIECES // 2 if task.trial else PIECES
    robust = Branch(pieces, 40 if task.trial else 60, 1.1, mixing)
    clean = Branch(pieces // 2, 30, 0.0, mixing, benign_mixing=0.75 * mixing, lift=mixing)
    # Each member is kept from one fold of the benign rows, and scores it for the threshold.
    members, benign = 1 if task.trial else MEMBERS, rng.permutation(np.flatnonzero(bits.y == 0))
    folds = [benign[member::MEMBERS] for member in range(members)]
    plan = [(branch, fold) for branch in (robust, clean) for fold in folds]

    def member(job: tuple[Branch, Ints], seed: int) -> Member:
        return train(bits.take(np.setdiff1d(np.arange(len(bits.y)), job[1])), job[0], seed)

    trained: list[Member] = []
    with ThreadPoolExecutor(task.jobs) as pool:
        for done in pool.map(member, plan, rng.integers(2**63, size=len(plan))):
            trained.append(done)
            task.progress("Training", len(trained), len(plan))
    unseen = np.full(len(bits.y), -np.inf)
    for (_, fold), own in zip(plan, trained, strict=True):
        unseen[fold] = np.maximum(unseen[fold], _form(*own).margin(bits.X[fold]))

    room = max(8, min(MOST_PIECES, MOST_WEIGHTS // bits.width))
    rows = rng.permutation(np.flatnonzero(bits.y))[:ANCHORS]
    held = tangents(bits, trained[:members], rows, bits.budget, room - room // 4)
    caught = tangents(bits, trained[members:], rows, 0.0, room // 4)
    form = _form(np.hstack([held[0], caught[0]]), np.concatenate([held[1], caught[1]]))
    return Fit(bits.widened(form), unseen[benign])


def _form(weights: Any, bias: Any) -> Linear:
    # Float32 values, so that an export can hold them exactly.
    return Linear(Layer(weights.astype(F).astype(float), bias.astype(F).astype(float)))


def train(bits: Bits, branch: Branch, seed: int) -> Member:
    """The weights and biases of one set of pieces."""
    rng = np.random.default_rng(seed)
    weights, bias = _start(bits, branch.pieces, rng)
    steps = int(branch.epochs * np.clip(len(bits.y) / BATCH, 10, 80))
    batches, time = bits.batches(steps, BATCH, rng), (np.arange(steps) + 0.5) / steps
    rows, attacker, scratch = _arguments(bits, bits.budget, len(bias))
    descent.descend(
        rows,
        attacker,
        scratch,
        weights,
        bias,
        np.array(bits.limits(descent.NEVER), F),
        batches,
        rng.choice(np.flatnonzero(bits.y), batches.shape),
        (rng.random(batches.shape) * np.where(bits.y[batches], branch.mixing, branch.benign_mixing)).astype(
            F
        ),
        rng.random(2**18 + 3 + len(weights), F),
        branch.rate * np.minimum(1, 2 * (1 - time)),
        (branch.strength * (bits.budget > 0) * np.minimum(1, time / 0.3)).astype(F),
        F(branch.softness),
        branch.decay,
        branch.patience,
    )
    return weights, bias + F(branch.lift)


def _start(bits: Bits, pieces: int, rng: np.random.Generator) -> Member:
    """Each piece as the plane half-way between the mean row and one k-means centre of the malicious rows."""
    rows = bits.X[rng.permutation(np.flatnonzero(bits.y))[:5_000]]
    centres = rows[:pieces].toarray().astype(float)
    for _ in range(4):
        nearest = (np.square(centres).sum(axis=1) - 2 * (rows @ centres.T)).argmin(axis=1)
        member = sparse.eye_array(len(centres), format="csr")[nearest].T
        sizes = member.sum(axis=1)[:, None]
        centres = np.where(sizes > 0, (member @ rows).toarray() / np.maximum(sizes, 1), centres)
    mean = bits.X.mean(axis=0)
    weights = np.clip(2 * (centres - mean) + 0.02 * rng.standard_normal(centres.shape), *bits.limits())
    return np.ascontiguousarray(weights.T, F), (-(weights * (centres + mean)).sum(axis=1) / 2).astype(F)


def _arguments(bits: Bits, budget: float, pieces: int) -> tuple[Any, Any, Any]:
    # The limits on the weights already leave nothing to gain from an edit that costs nothing.
    add, remove = (np.where((p > 0) & (p < np.inf), p, descent.NEVER) for p in (bits.add, bits.remove))
    depth = int(min(bits.edits + 9, (add < descent.NEVER).sum()))
    return (
        descent.Rows(
            bits.X.indptr.astype(np.int64), bits.X.indices.astype(np.uint32), bits.y.astype(np.int64)
        ),
        descent.Attacker(add.astype(F), remove.astype(F), F(budget * (1 + 1e-6)), depth),
        descent.scratch_for(len(add), pieces, depth),
    )


def worst(bits: Bits, weights: Any, bias: Any, rows: Ints, budget: float) -> Floats:
    """Rows by pieces: about the least that the attacker can make of each score."""
    weights, bias = np.ascontiguousarray(weights, F), bias.astype(F)
    return descent.worst_scores(*_arguments(bits, budget, len(bias)), weights, bias, rows).astype(float)


def tangents(
    bits: Bits, members: list[Member], rows: Ints, budget: float, most: int
) -> tuple[Floats, Floats]:
    """At most `most` planes under the members' average, each touching it at one row's worst case."""
    weights, bias = np.zeros((len(bits.kept), len(rows))), np.zeros(len(rows))
    for own_weights, own_bias in members:
        scores = worst(bits, own_weights, own_bias, rows, budget)
        shares = np.exp((scores - scores.max(axis=1, keepdims=True)) / 0.3)
        shares = np.where(shares > 1e-3, shares, 0)
        # A sparse product adds in one order, however many threads the linear algebra library has.
        mix = sparse.csr_array(shares / shares.sum(axis=1, keepdims=True) / len(members))
        weights += (mix @ own_weights.T).T
        bias += mix @ own_bias
    chosen = _covering(worst(bits, weights, bias, rows, budget), most)
    return weights[:, chosen], bias[chosen]


def _covering(scores: Floats, most: int) -> list[int]:
    """Pieces taken in turn for the row that those before serve worst, next to its own piece."""
    own, reached, chosen = np.diagonal(scores), scores.min(axis=1) - 1, list[int]()
    while len(chosen) < most and (own - reached).max() > 0.05:
        chosen.append(int((own - reached).argmax()))
        reached = np.maximum(reached, scores[:, chosen[-1]])
    return chosen


METHODS = [
    Method(
        "pieces",
        "maximum of linear scores",
        fit,
        ({"mixing": 0.2}, {"mixing": 0.05}),
        suits=("binary",),
        competes=("binary",),
        rank=0,
        cross_fits=True,
    )
]
