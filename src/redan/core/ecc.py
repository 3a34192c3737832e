"""Error correction for any run of bytes: Reed-Solomon over 16-bit words, decoded by reedsolo.

Data is followed by its tail: a SHA-256, the parity of both, and a short hash of all that, so that intact
bytes are known by hashing alone. The layout follows from the length, so it has no field to be flipped.
Word i belongs to codeword i mod the number of codewords, which spreads a burst over all of them.
"""

import hashlib
import importlib.util
from collections.abc import Iterable
from functools import cache, partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from reedsolo import gf_mult_noLUT

from redan.core import limits

# Damaged words that are repaired in each codeword. So this many flips always are, wherever they fall.
REPAIRS = 30
_SPARE, _WORDS, _POLYNOMIAL = 2 * REPAIRS, 2048, 0x1100B
_DIGEST, _CHECK = 32, 8
# Codewords that are divided side by side. Their remainders stay in the processor's cache.
_LANES = 1024


class BeyondRepair(Exception):
    """The damage is more than the parity can undo."""


def tail_for(data: bytes) -> bytes:
    sha = hashlib.sha256(data)
    digest = sha.digest()
    spare = _parity(_grid(data + digest)).tobytes()
    sha.update(digest + spare)
    return digest + spare + sha.digest()[:_CHECK]


def data_length(total: int) -> int:
    """The length of the data that, with its tail, has this length."""
    codewords = -(-(total - _CHECK) // (2 * (_WORDS + _SPARE)))
    return max(0, total - _CHECK - 2 * _SPARE * codewords - _DIGEST)


def intact(parts: Iterable[Any], tail: bytes) -> bool:
    """Whether these buffers, end to end, and their tail are as they were."""
    sha = hashlib.sha256()
    for part in parts:
        sha.update(part)
    digest = sha.digest()
    sha.update(memoryview(tail)[:-_CHECK])
    return tail[:_DIGEST] == digest and tail[-_CHECK:] == sha.digest()[:_CHECK]


def mend(data: bytes, tail: bytes) -> tuple[bytes, bytes, int]:
    """The data and the tail as they were, and the number of bits that differed."""
    grid = _grid(data + tail[:_DIGEST])
    if len(tail) != _DIGEST + 2 * _SPARE * grid.shape[1] + _CHECK:
        raise BeyondRepair
    # The code is linear: what is left over depends on the errors alone.
    left = _parity(grid) ^ np.frombuffer(tail[_DIGEST:-_CHECK], "<u2").reshape(_SPARE, -1)
    damaged = np.flatnonzero(left.any(axis=0))
    if len(damaged) > limits.DAMAGED_BLOCKS.most:
        raise BeyondRepair
    for codeword in damaged:
        grid[:, codeword] ^= _errors(left[:, codeword].tolist(), len(grid))
    mended = grid.tobytes()
    good, digest = mended[: len(data)], mended[len(data) : len(data) + _DIGEST]
    # Past its limit a decoder may settle on other data, which only the hash can tell.
    if hashlib.sha256(good).digest() != digest:
        raise BeyondRepair
    fresh = tail_for(good)
    return good, fresh, bits_apart(data, good) + bits_apart(tail, fresh)


def bits_apart(one: bytes, other: bytes) -> int:
    return int(np.bitwise_count(np.frombuffer(one, np.uint8) ^ np.frombuffer(other, np.uint8)).sum())


def _grid(data: bytes) -> NDArray[np.uint16]:
    """Words by codewords, ending in zeros that are not stored."""
    codewords = -(-len(data) // (2 * _WORDS))
    grid = np.zeros((-(-len(data) // (2 * codewords)), codewords), "<u2")
    grid.reshape(-1).view(np.uint8)[: len(data)] = np.frombuffer(data, np.uint8)
    return grid


def _parity(grid: NDArray[np.uint16]) -> NDArray[np.uint16]:
    """What reedsolo's encoder gives for each column, which would take it seconds a megabyte."""
    multiples, parity = _multiples(), np.empty((_SPARE, grid.shape[1]), "<u2")
    for first in range(0, grid.shape[1], _LANES):
        words = grid[:, first : first + _LANES]
        # The remainders lie end to end, each followed by zeros. Moving on by one word shifts them all.
        size = len(words[0]) * multiples.shape[1]
        line, step = np.zeros(size + len(words), np.uint16), multiples.shape[1]
        for at, word in enumerate(words):
            leading = line[at : at + size : step]
            taken = multiples.take(leading ^ word, axis=0)
            leading[:] = 0
            line[at + 1 : at + 1 + size] ^= taken.ravel()
        parity[:, first : first + _LANES] = line[len(words) :].reshape(-1, step)[:, :_SPARE].T
    return parity


def _errors(left: list[int], words: int) -> NDArray[np.uint16]:
    """What was added to a codeword's data words, given its remainder."""
    library = _library()
    syndromes = library.rs_calc_syndromes(left, _SPARE)
    try:
        locator = library.rs_find_error_locator(syndromes, _SPARE)
        places = library.rs_find_errors(locator[::-1], words + _SPARE)
        return np.array(
            library.rs_correct_errata([0] * (words + _SPARE), syndromes, places)[:words], np.uint16
        )
    except (library.ReedSolomonError, ZeroDivisionError):
        raise BeyondRepair from None


@cache
def _multiples() -> NDArray[np.uint16]:
    """The generator polynomial, less its leading 1, times every word. Rows are padded to 128 bytes."""
    # Without the library's tables, which take longer to build than most models take to load.
    times = partial(gf_mult_noLUT, prim=_POLYNOMIAL, field_charac_full=2**16)
    generator, root, table = [1], 1, np.zeros((2**16, 64), np.uint16)
    for _ in range(_SPARE):
        generator = [high ^ times(low, root) for low, high in pairwise([0, *generator, 0])]
        root = times(root, 2)
    for bit in (1 << shift for shift in range(16)):
        table[bit, :_SPARE] = [times(factor, bit) for factor in generator[1:]]
        table[bit : 2 * bit] = table[:bit] ^ table[bit]
    return table


@cache
def _library() -> Any:
    """A copy of reedsolo of our own: it keeps its field in globals, which other users would reset."""
    spec: Any = importlib.util.find_spec("reedsolo")
    library = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(library)
    library.init_tables(_POLYNOMIAL, c_exp=16)
    return library
