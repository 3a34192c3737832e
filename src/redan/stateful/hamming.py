"""Exact Hamming-distance searches among sketches: a filtered linear scan.

Each stored sketch also has a fold: its eight words XORed down to two. Two folds differ in no more bits than
their sketches do. So a vectorised pass over the folds rules out nearly every row and never a near one, and
only the rest are compared in full.

The module also defines when a flagged row is near enough to make a query suspect: the query then lies within
that row's radius. Distances are in edits (see sketch.py). Radii are shares of the query's scale, which is
roughly the number of edits that would turn it into an unrelated row.
"""

import numpy as np

from redan.core.arrays import Ints
from redan.core.jit import inlined, kernel, popcount
from redan.stateful.sketch import BINARY, FLOW, KNOWN, SUSPECTED, WORDS, Records, Words

# The wide radius, of a row that the model flagged or that is known bad: this share of the scale, less
# CHANCE_EDITS, since small rows are alike by chance.
WIDE_SHARE = 0.55
CHANCE_EDITS = 3
# The step radius, which only covers a walk's next step, so that suspicion does not spread. It is that of a
# suspected row and of a known-bad flow, and is at least one edit. Other flows have no radius: see runs.py.
STEP_SHARE = 0.125
# The cap on either radius, before the guard's `reach` scales it.
MAX_RADIUS = 32
# Evasions keep what the malware needs, while unrelated rows lack some of it. So against the wide radius a
# removal counts as this many edits more than an addition, up to twice the distance in all.
REMOVAL_SURCHARGE = 3
# The remembered rows from which a query's scale is estimated.
SCALE_SAMPLE = 32

# The rows that one pass over the folds takes: one for each bit of a word.
_BLOCK = 64
# In the array `sizes`, these stand in place of the count of tokens for a row without the wide radius.
_STEP_RADIUS_ONLY = -1
_NO_RADIUS = -2

_Fold = tuple[np.uint64, np.uint64]


@inlined
def _pop_lowest_bit(word: np.uint64) -> tuple[int, np.uint64]:
    """The place of the lowest bit that is set, and the word without it."""
    below = word - np.uint64(1)
    return popcount(word ^ below) - 1, word & below


@inlined
def _fold(sketch: Words) -> _Fold:
    return sketch[0] ^ sketch[2] ^ sketch[4] ^ sketch[6], sketch[1] ^ sketch[3] ^ sketch[5] ^ sketch[7]


@inlined
def _fold_distance(folds: Words, slot: np.uint64, fold: _Fold) -> int:
    return popcount(folds[0, slot] ^ fold[0]) + popcount(folds[1, slot] ^ fold[1])


@inlined
def _distance(first: Words, second: Words) -> int:
    edits = 0
    for word in range(WORDS):
        edits += popcount(first[word] ^ second[word])
    return edits


@inlined
def _within_radius(edits: int, tokens: int, stored_size: int, step: int, twice_wide: int) -> bool:
    """Whether a query of `tokens` tokens, `edits` away from a stored row, lies within that row's radius.

    Edits that the query's growth does not explain are half removals and half additions. Costs are doubled to
    stay whole. The result never turns true as `edits` grows, so a lower bound on `edits` loses no row.
    """
    twice_removals = max(edits - (tokens - stored_size), 0)
    twice_cost = min(2 * edits + REMOVAL_SURCHARGE * twice_removals, 4 * edits)
    # `&` and `|` do not branch, which lets the caller's loop be vectorised.
    return ((edits <= step) & (stored_size != _NO_RADIUS)) | ((stored_size >= 0) & (twice_cost <= twice_wide))


@kernel
def put(stored: Records, folds: Words, sizes: Ints, slot: int, queries: Records, row: int) -> None:
    """Copy `queries[row]` into `slot` of the three arrays that the searches read."""
    query = queries[row]
    stored[slot] = query
    folds[0, slot], folds[1, slot] = _fold(query["sketch"])
    if query["row_type"] == FLOW:
        sizes[slot] = _STEP_RADIUS_ONLY if query["status"] == KNOWN else _NO_RADIUS
    else:
        sizes[slot] = _STEP_RADIUS_ONLY if query["status"] == SUSPECTED else query["tokens"]


@kernel
def scale_of(
    queries: Records, row: int, passed: Records, passed_count: int, flagged: Records, flagged_count: int
) -> float:
    """The scale of `queries[row]`: its count of tokens, or its mean distance to remembered rows if less.

    The mean is the smaller where all traffic shares most of its cells.
    """
    tokens = queries[row]["tokens"]
    count = passed_count + flagged_count
    sampled = min(count, SCALE_SAMPLE)
    total = 0
    for turn in range(sampled):
        at = turn * count // sampled
        other = passed[at]["sketch"] if at < passed_count else flagged[at - passed_count]["sketch"]
        total += _distance(queries[row]["sketch"], other)
    # A few rows may all be one walk, so the mean is shrunk towards the query's own size.
    return min(tokens, (count * total / max(sampled, 1) + SCALE_SAMPLE * tokens) / (count + SCALE_SAMPLE))


@kernel
def nearest_in_radius(
    stored: Records,
    folds: Words,
    sizes: Ints,
    count: int,
    queries: Records,
    row: int,
    scale: float,
    reach: float,
) -> tuple[int, int]:
    """The distance and slot of the nearest of `count` stored rows whose radius covers `queries[row]`.

    Both are -1 if there is none. A tie goes to a row of the same client. `reach` scales the radii.
    """
    sketch = queries[row]["sketch"]
    tokens = np.int64(queries[row]["tokens"])
    client = queries[row]["client"]
    twice_wide = int(2 * reach * min(WIDE_SHARE * scale - CHANCE_EDITS, MAX_RADIUS))
    step = max(1, int(reach * min(STEP_SHARE * scale, MAX_RADIUS)))
    fold = _fold(sketch)
    best = max(step, twice_wide // 2)
    best_slot = -1
    for start in range(0, count, _BLOCK):
        # Bit k of `candidates` stands for slot start + k. Unsigned indices let the loop be vectorised.
        candidates = np.uint64(0)
        for at in range(min(_BLOCK, count - start)):
            slot = np.uint64(start + at)
            least = _fold_distance(folds, slot, fold)
            possible = (least <= best) & _within_radius(least, tokens, sizes[slot], step, twice_wide)
            candidates |= np.uint64(possible) << np.uint64(at)
        while candidates:
            at, candidates = _pop_lowest_bit(candidates)
            other = stored[start + at]
            edits = _distance(sketch, other["sketch"])
            better = edits < best or (edits == best and (best_slot < 0 or other["client"] == client))
            if better and _within_radius(edits, tokens, sizes[start + at], step, twice_wide):
                best = edits
                best_slot = start + at
    return (best if best_slot >= 0 else -1), best_slot


@kernel
def has_neighbours(
    stored: Records,
    folds: Words,
    count: int,
    queries: Records,
    row: int,
    status: int,
    radius: int,
    needed: int,
    same_client: bool,
) -> bool:
    """Whether `needed` of `count` stored rows have this `status` and lie within `radius` of `queries[row]`.

    With `same_client`, other clients' rows do not count. Rows with numbers never count for a binary query,
    since a client could copy its sketch by writing 1.01 for 1.
    """
    query = queries[row]
    fold = _fold(query["sketch"])
    for start in range(0, count, _BLOCK):
        candidates = np.uint64(0)
        for at in range(min(_BLOCK, count - start)):
            possible = _fold_distance(folds, np.uint64(start + at), fold) <= radius
            candidates |= np.uint64(possible) << np.uint64(at)
        while candidates:
            at, candidates = _pop_lowest_bit(candidates)
            other = stored[start + at]
            if (
                other["status"] == status
                and (query["row_type"] != BINARY or other["row_type"] == BINARY)
                and (not same_client or other["client"] == query["client"])
                and _distance(query["sketch"], other["sketch"]) <= radius
            ):
                needed -= 1
                if not needed:
                    return True
    return False
