"""Error-correcting code for any bytes: Reed-Solomon over 16-bit words, decoded by reedsolo.

Data is followed by its *trailer*: a SHA-256, the parity of both, and a short hash of all that, so that
intact bytes are known by hashing alone. The layout follows from the length, so it has no field to be
flipped. Codewords are interleaved, word i going to codeword i mod their number, which spreads a burst of
damage over all of them. The layout is part of the protected file's format.
"""

import hashlib
import importlib.util
from collections.abc import Iterable
from functools import cache, partial
from itertools import pairwise
from types import ModuleType

import numpy as np
from numpy.typing import NDArray
from reedsolo import gf_mult_noLUT

from redan.core import limits

# Damaged words that are repaired in each codeword. So this many flips always are, wherever they fall.
REPAIRS = 30
_DATA_WORDS, _PARITY_WORDS = 2048, 2 * REPAIRS
# The primitive polynomial of the field GF(2^16).
_POLYNOMIAL = 0x1100B
_DIGEST_BYTES, _CHECK_BYTES = 32, 8
# Codewords that are divided side by side. Their remainders stay in the processor's cache.
_LANES = 1024


class BeyondRepair(Exception):
    """The damage is more than the parity can undo."""


def trailer_for(data: bytes) -> bytes:
    """The bytes that, put after `data`, let `repair` undo damage to either."""
    sha = hashlib.sha256(data)
    digest = sha.digest()
    parity = _parity(_grid(data + digest)).tobytes()
    sha.update(digest + parity)
    return digest + parity + sha.digest()[:_CHECK_BYTES]


def data_length(total: int) -> int:
    """The length of the data that, with its trailer, has this length."""
    codewords = _divide_up(total - _CHECK_BYTES, 2 * (_DATA_WORDS + _PARITY_WORDS))
    return max(0, total - _CHECK_BYTES - 2 * _PARITY_WORDS * codewords - _DIGEST_BYTES)


def is_intact(parts: Iterable[bytes | memoryview], trailer: bytes) -> bool:
    """Whether these buffers, end to end, and their trailer are as they were."""
    sha = hashlib.sha256()
    for part in parts:
        sha.update(part)
    digest = sha.digest()
    sha.update(memoryview(trailer)[:-_CHECK_BYTES])
    return trailer[:_DIGEST_BYTES] == digest and trailer[-_CHECK_BYTES:] == sha.digest()[:_CHECK_BYTES]


def repair(data: bytes, trailer: bytes) -> tuple[bytes, bytes, int]:
    """The data and the trailer as they were, and the number of bits that differed."""
    grid = _grid(data + trailer[:_DIGEST_BYTES])
    if len(trailer) != _DIGEST_BYTES + 2 * _PARITY_WORDS * grid.shape[1] + _CHECK_BYTES:
        raise BeyondRepair
    # The code is linear: the remainder depends on the errors alone.
    remainder = _parity(grid) ^ np.frombuffer(trailer[_DIGEST_BYTES:-_CHECK_BYTES], "<u2").reshape(
        _PARITY_WORDS, -1
    )
    damaged = np.flatnonzero(remainder.any(axis=0))
    if len(damaged) > limits.DAMAGED_BLOCKS.most:
        raise BeyondRepair
    for codeword in damaged:
        grid[:, codeword] ^= _errors(remainder[:, codeword].tolist(), len(grid))
    repaired = grid.tobytes()
    good, digest = repaired[: len(data)], repaired[len(data) : len(data) + _DIGEST_BYTES]
    # Past its limit a decoder may settle on other data, which only the hash can tell.
    if hashlib.sha256(good).digest() != digest:
        raise BeyondRepair
    fresh = trailer_for(good)
    return good, fresh, bits_apart(data, good) + bits_apart(trailer, fresh)


def bits_apart(one: bytes, other: bytes) -> int:
    """The Hamming distance."""
    return int(np.bitwise_count(np.frombuffer(one, np.uint8) ^ np.frombuffer(other, np.uint8)).sum())


def _divide_up(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


def _grid(data: bytes) -> NDArray[np.uint16]:
    """Words by codewords, ending in zeros that are not stored."""
    codewords = _divide_up(len(data), 2 * _DATA_WORDS)
    grid = np.zeros((_divide_up(len(data), 2 * codewords), codewords), "<u2")
    grid.reshape(-1).view(np.uint8)[: len(data)] = np.frombuffer(data, np.uint8)
    return grid


def _parity(grid: NDArray[np.uint16]) -> NDArray[np.uint16]:
    """Each column's remainder by the generator polynomial. reedsolo's encoder would take seconds a megabyte.

    It is polynomial long division in a shift register, for many codewords at once.
    """
    multiples = _generator_multiples()
    stride = multiples.shape[1]
    parity = np.empty((_PARITY_WORDS, grid.shape[1]), "<u2")
    for first in range(0, grid.shape[1], _LANES):
        lanes = grid[:, first : first + _LANES]
        # The registers lie end to end, each followed by zeros. Moving on by one word shifts them all.
        size = lanes.shape[1] * stride
        registers = np.zeros(size + len(lanes), np.uint16)
        for shift, words in enumerate(lanes):
            leading = registers[shift : shift + size : stride]
            subtracted = multiples.take(leading ^ words, axis=0)
            leading[:] = 0
            registers[shift + 1 : shift + 1 + size] ^= subtracted.ravel()
        parity[:, first : first + _LANES] = registers[len(lanes) :].reshape(-1, stride)[:, :_PARITY_WORDS].T
    return parity


def _errors(remainder: list[int], words: int) -> NDArray[np.uint16]:
    """What was added to a codeword's data words, given its remainder."""
    reedsolo = _reedsolo()
    syndromes = reedsolo.rs_calc_syndromes(remainder, _PARITY_WORDS)
    try:
        locator = reedsolo.rs_find_error_locator(syndromes, _PARITY_WORDS)
        places = reedsolo.rs_find_errors(locator[::-1], words + _PARITY_WORDS)
        return np.array(
            reedsolo.rs_correct_errata([0] * (words + _PARITY_WORDS), syndromes, places)[:words], np.uint16
        )
    except (reedsolo.ReedSolomonError, ZeroDivisionError):
        raise BeyondRepair from None


@cache
def _generator_multiples() -> NDArray[np.uint16]:
    """The generator polynomial, less its leading 1, times every word. Rows are padded to 128 bytes."""
    # Without reedsolo's tables, which take longer to build than most models take to load.
    times = partial(gf_mult_noLUT, prim=_POLYNOMIAL, field_charac_full=2**16)
    generator = [1]
    root = 1
    for _ in range(_PARITY_WORDS):
        generator = [high ^ times(low, root) for low, high in pairwise([0, *generator, 0])]
        root = times(root, 2)
    # Multiplication is linear over bits, so each power of two doubles the table.
    table = np.zeros((2**16, 64), np.uint16)
    for bit in (1 << shift for shift in range(16)):
        table[bit, :_PARITY_WORDS] = [times(factor, bit) for factor in generator[1:]]
        table[bit : 2 * bit] = table[:bit] ^ table[bit]
    return table


@cache
def _reedsolo() -> ModuleType:
    """A copy of reedsolo of our own: it keeps its field in globals, which other users would reset."""
    spec = importlib.util.find_spec("reedsolo")
    assert spec is not None and spec.loader is not None
    reedsolo = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(reedsolo)
    reedsolo.init_tables(_POLYNOMIAL, c_exp=16)
    return reedsolo
