"""When a row counts as near a remembered one, and exact searches for such rows.

Distances are edits: the bits in which two sketches differ. A sketch folded to two words differs in no more
bits than the whole, so a vectorised pass over the folds rules out nearly every row, and never a near one.
"""

from typing import Any

import numpy as np

from redan.core import jit
from redan.stateful.sketch import FLOW, WORDS

# What became of a row. EXCUSED rows passed near a flagged one: they vouch for no other, or a walk could
# bring its own witnesses along. SUSPECTED rows passed the model only, and KNOWN ones were preloaded.
PASSED, EXCUSED, FLAGGED, SUSPECTED, KNOWN = range(5)
# A flagged row reaches this share of a query's scale, less SPARED edits, since small rows are alike by
# chance; but at least one edit and at most FARTHEST.
SHARE, SPARED, FARTHEST = 0.55, 3, 32
# A suspected row reaches only as far as a walk's next step, so that suspicion does not spread. So does a
# known-bad flow. Other flows reach nothing from the memory: see trail.py.
STEP = 0.125
# Evasions keep what the malware needs, while unrelated rows lack some of it. So a removal costs this much
# more than an addition, up to twice the distance in all.
REMOVAL = 3
# A query's scale is its size, or its mean distance to SAMPLE remembered rows where that is less.
SAMPLE = 32
_BLOCK = 64
# In place of a size, these mark a row's reach.
_ONE_STEP, _NOWHERE = -1, -2


@jit.kernel(inline=True)
def _lowest(word: Any) -> tuple[int, Any]:
    """The place of the lowest bit that is set, and the word without it."""
    below = word - np.uint64(1)
    return jit.popcount(word ^ below) - 1, word & below


@jit.kernel(inline=True)
def _fold(code: Any) -> tuple[Any, Any]:
    return code[0] ^ code[2] ^ code[4] ^ code[6], code[1] ^ code[3] ^ code[5] ^ code[7]


@jit.kernel(inline=True)
def _at_least(folds: Any, slot: Any, folded: tuple[Any, Any]) -> int:
    return jit.popcount(folds[0, slot] ^ folded[0]) + jit.popcount(folds[1, slot] ^ folded[1])


@jit.kernel(inline=True)
def _apart(a: Any, b: Any) -> int:
    edits = 0
    for word in range(WORDS):
        edits += jit.popcount(a[word] ^ b[word])
    return edits


@jit.kernel(inline=True)
def _reaches(edits: int, size: int, other: int, near: int, far: int) -> bool:
    """`far` is in half edits: those beyond the row's growth are half removals and half additions."""
    cost = min(2 * edits + REMOVAL * max(edits - size + other, 0), 4 * edits)
    return ((edits <= near) & (other != _NOWHERE)) | ((other >= 0) & (cost <= far))


@jit.kernel
def put(held: Any, folds: Any, sizes: Any, slot: int, records: Any, row: int) -> None:
    held[slot] = records[row]
    folds[0, slot], folds[1, slot] = _fold(records[row].code)
    if records[row].numbers == FLOW:
        sizes[slot] = _ONE_STEP if records[row].kind == KNOWN else _NOWHERE
    else:
        sizes[slot] = _ONE_STEP if records[row].kind == SUSPECTED else records[row].size


@jit.kernel
def scale_of(records: Any, row: int, passed: Any, passes: int, flagged: Any, flags: int) -> float:
    """How many edits make a row another. The traffic tells where all rows share most of their cells."""
    size, count, total = records[row].size, passes + flags, 0
    taken = min(count, SAMPLE)
    for turn in range(taken):
        at = turn * count // taken
        total += _apart(records[row].code, passed[at].code if at < passes else flagged[at - passes].code)
    # A few rows may all be one walk, so they count for little against the row's own size.
    return min(size, (count * total / max(taken, 1) + SAMPLE * size) / (count + SAMPLE))


@jit.kernel
def nearest_flagged(
    held: Any, folds: Any, sizes: Any, count: int, records: Any, row: int, scale: float, reach: float
) -> tuple[int, int]:
    """Of the rows that reach this one, the least distance or -1, and a slot: the same client's, if one is."""
    code, size, owner = records[row].code, np.int64(records[row].size), records[row].owner
    far = int(2 * reach * min(SHARE * scale - SPARED, FARTHEST))
    near = max(1, int(reach * min(STEP * scale, FARTHEST)))
    folded, best, slot = _fold(code), max(near, far // 2), -1
    for start in range(0, count, _BLOCK):
        # Bit k of `hits` stands for slot start + k. Unsigned indices let the loop be vectorised.
        hits = np.uint64(0)
        for at in range(min(_BLOCK, count - start)):
            place = np.uint64(start + at)
            least = _at_least(folds, place, folded)
            hit = (least <= best) & _reaches(least, size, sizes[place], near, far)
            hits |= np.uint64(hit) << np.uint64(at)
        while hits:
            at, hits = _lowest(hits)
            edits = _apart(code, held[start + at].code)
            better = edits < best or (edits == best and (slot < 0 or held[start + at].owner == owner))
            if better and _reaches(edits, size, sizes[start + at], near, far):
                best, slot = edits, start + at
    return (best if slot >= 0 else -1), slot


@jit.kernel
def among(
    held: Any, folds: Any, count: int, records: Any, row: int, kind: int, most: int, enough: int, own: bool
) -> bool:
    """Whether `enough` rows of this kind, the same client's if `own`, lie within `most` edits.

    Rows with numbers do not count for a row of 0/1 cells, whose sketch they could copy by writing 1.01.
    """
    query = records[row]
    folded = _fold(query.code)
    for start in range(0, count, _BLOCK):
        hits = np.uint64(0)
        for at in range(min(_BLOCK, count - start)):
            hits |= np.uint64(_at_least(folds, np.uint64(start + at), folded) <= most) << np.uint64(at)
        while hits:
            at, hits = _lowest(hits)
            other = held[start + at]
            counts = other.kind == kind and (query.numbers > 0 or other.numbers == 0)
            if counts and (not own or other.owner == query.owner) and _apart(query.code, other.code) <= most:
                enough -= 1
                if not enough:
                    return True
    return False
